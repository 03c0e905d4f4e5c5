"""The `Dynamics` interface on a factored model, which has no transition matrix."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from grapery.core.arrays import UNIT_ROUNDOFF, Array, make_read_only
from grapery.core.errors import InputError
from grapery.core.jit import run_in_parallel
from grapery.core.memory import require_memory
from grapery.linalg.sparse import SparseRows
from grapery.linalg.transition_operator import ImplicitChain
from grapery.models.dynamics import Dynamics, SparseDynamics
from grapery.models.equations.backups import BlockEliminationBackup, compute_factored_backup, should_track_margins
from grapery.models.equations.contraction_order import choose_contraction_order, should_expand_to_sparse
from grapery.models.equations.contraction_plan import ContractionPlan
from grapery.models.equations.factors import ModelFactors
from grapery.models.equations.kernels.q_values import add_continuation_values, allocate_tile_workspace, gather_rewards
from grapery.models.equations.policy_chains import DeterministicPolicyChain, StochasticPolicyChain
from grapery.models.equations.sparse_expansion import expand_to_sparse_dynamics, to_kernel_indices
from grapery.models.policy_average import bound_policy_average_error, compute_policy_average

_ALL_STATES = to_kernel_indices(np.empty(0))  # how `gather_rewards` is asked for one pair in each state
_TABLE_HINT = "ask for single states, as q_of does, and keep to deterministic policies and the default method"


def create_dynamics(factors: ModelFactors, discount: float) -> Dynamics:
    """Return factored dynamics, or sparse ones if the model is small or has no structure."""
    order = choose_contraction_order(factors)
    if should_expand_to_sparse(factors, order):
        with suppress(InputError):  # the factors may fit where the rows do not
            return expand_to_sparse_dynamics(factors, discount)
    return FactoredDynamics(ContractionPlan(factors, order), discount)


@dataclass
class _ExpansionCache:
    """Explicit tables that are built on demand, and shared by the copies of a model at other discounts."""

    rewards: Array | None = None
    sparse_dynamics: SparseDynamics | None = None


class FactoredDynamics(Dynamics):
    """Dynamics whose products with the transition matrix follow a `ContractionPlan`."""

    def __init__(self, plan: ContractionPlan, discount: float) -> None:
        self.plan = plan
        self.discount = discount
        self.roundoff = plan.roundoff
        self.reward_error = plan.factors.reward_error
        self.reward_roundoff = plan.factors.reward_roundoff
        self._cache = _ExpansionCache()

    @property
    def factors(self) -> ModelFactors:
        return self.plan.factors

    @property
    def shape(self) -> tuple[int, int]:
        return self.factors.states.size, self.factors.actions.size

    @property
    def can_terminate(self) -> bool:
        return self.factors.terminal is not None

    @property
    def backup_cost(self) -> float:
        return self.plan.backup_cost

    @property
    def rewards(self) -> Array:  # type: ignore[override]
        if self._cache.rewards is None:
            self._cache.rewards = make_read_only(self._build_reward_table())
        return self._cache.rewards

    def get_rewards(self, states: Array | None, actions: Array) -> Array:
        out = np.empty(actions.size)
        states = _ALL_STATES if states is None else to_kernel_indices(states)
        kernel_args = self.plan.pair_tables, states, to_kernel_indices(actions), out
        run_in_parallel(gather_rewards, out.size, 4 * out.size, *kernel_args)
        return out

    def with_rewards(self, rewards: Array, error: float = 0.0) -> Dynamics:
        other = FactoredDynamics(self.plan.with_rewards(make_read_only(rewards), error), self.discount)
        other._cache.rewards = rewards
        return other

    def to_sparse(self) -> SparseDynamics:
        if self._cache.sparse_dynamics is None:
            self._cache.sparse_dynamics = expand_to_sparse_dynamics(self.factors, self.discount)
        return self._cache.sparse_dynamics.with_discount(self.discount)

    def compute_greedy_backup(self, v: Array) -> tuple[Array, Array]:
        return compute_factored_backup(self.plan, self.discount, v)

    def make_greedy_backup(self) -> Callable[[Array], tuple[Array, Array]]:
        if should_track_margins(self.plan):
            return BlockEliminationBackup(self.plan, self.discount, self.bound_rounding_error)
        return self.compute_greedy_backup

    def compute_q_values(self, v: Array, rewards: Array | None = None) -> Array:
        q = self._build_reward_table() if rewards is None else np.array(rewards, np.float64, order="C")
        self._add_continuation_values(q, v, first_state=0)
        return q

    def compute_q_row(self, v: Array, state: int) -> Array:
        actions = np.arange(self.shape[1])
        q = self.get_rewards(np.full(actions.size, state), actions)
        self._add_continuation_values(q[None], v, first_state=int(state))
        return q

    def build_policy_chain(self, policy_table: Array) -> ImplicitChain:
        if policy_table.ndim == 1:
            return DeterministicPolicyChain(self.plan, policy_table)
        return StochasticPolicyChain(self.plan, policy_table)

    def induce_reward_process(self, policy_table: Array) -> Dynamics:
        chain = self.build_policy_chain(policy_table)
        if policy_table.ndim == 1:
            return FactoredRewardProcess(self, chain, self.get_rewards(None, policy_table))
        roundoff = bound_policy_average_error(policy_table)
        magnitude = float(compute_policy_average(policy_table, np.abs(self.rewards)).max())
        rewards = compute_policy_average(policy_table, self.rewards)
        return FactoredRewardProcess(self, chain, rewards, roundoff, (roundoff + self.reward_roundoff) * magnitude)

    def _build_reward_table(self) -> Array:
        pair_count = self.factors.n_pairs
        require_memory(16 * pair_count, f"a table of {pair_count:,} states and actions", _TABLE_HINT)
        return self.factors.build_reward_table()

    def _add_continuation_values(self, q: Array, v: Array, first_state: int) -> None:
        """Add discount * P v to `q` [N, A], whose rows are those of the states from `first_state` on."""

        def add_rows(first: int, last: int, w: Array, state: int, rows: Array) -> None:
            workspace = allocate_tile_workspace()
            add_continuation_values(first, last, self.plan.pair_tables, w, self.discount, workspace, state, rows)

        for states, w in self.plan.iterate_post_decision_values(v, range(first_state, first_state + len(q))):
            state = max(states.start, first_state)
            rows = q[state - first_state : states.stop - first_state]
            run_in_parallel(add_rows, len(rows), rows.size * self.plan.row_length, w, state, rows)


class FactoredRewardProcess(Dynamics):
    """The Markov reward process that a policy induces on a factored model, as dynamics with one action.

    `roundoff` and `reward_error` are the errors that averaging over a stochastic policy adds to those of `model`.
    """

    def __init__(
        self,
        model: FactoredDynamics,
        chain: ImplicitChain,
        rewards: Array,
        roundoff: float = 0.0,
        reward_error: float = 0.0,
    ) -> None:
        self._factors = model.factors
        self._chain = chain
        self.rewards = make_read_only(rewards[:, None])
        self.discount = model.discount
        self.roundoff = model.roundoff + roundoff
        self.reward_error = model.reward_error + reward_error
        self.reward_roundoff = model.reward_roundoff

    @property
    def shape(self) -> tuple[int, int]:
        return self.rewards.shape

    @property
    def can_terminate(self) -> bool:
        return self._factors.terminal is not None

    def compute_q_values(self, v: Array, rewards: Array | None = None) -> Array:
        q = np.empty(v.size)
        self._chain.apply(v, q)
        q *= self.discount
        q += (self.rewards if rewards is None else rewards)[:, 0]
        return q[:, None]

    def compute_greedy_backup(self, v: Array) -> tuple[Array, Array]:
        return self.compute_q_values(v).reshape(-1), np.zeros(v.size, np.int32)

    def build_policy_chain(self, policy_table: Array) -> ImplicitChain | SparseRows:
        if policy_table.ndim == 1 or (policy_table == 1).all():
            return self._chain
        return self.to_sparse().build_policy_chain(policy_table)

    def induce_reward_process(self, policy_table: Array) -> Dynamics:
        return self

    def to_sparse(self) -> SparseDynamics:
        termination = self._factors.build_terminal_mask()[:, None] * 1.0 if self.can_terminate else None
        rows = self._chain.to_sparse()
        term_count = int((rows.stop - rows.start).max()) + self._factors.merged_term_count
        roundoff = self.roundoff + 2 * term_count * UNIT_ROUNDOFF
        reward_errors = self.reward_error, self.reward_roundoff
        return SparseDynamics(rows, self.rewards, self.discount, termination, roundoff, *reward_errors)
