"""Reachability, safety and reach-avoid probabilities with no horizon. Rewards and the discount are not used.

Each is a problem at discount 1 that pays 1 for success, which `shortest_path.probabilities` solves.
"""

from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from grapery.core.arrays import Array, make_read_only
from grapery.core.errors import InputError
from grapery.core.jit import kernel, run_in_parallel, uint64
from grapery.core.labeled_data import parse_state_set
from grapery.linalg.sparse import SparseRows
from grapery.methods.base import SOLVE
from grapery.models.dynamics import (
    SparseDynamics,
    induce_sparse_reward_process,
    make_states_terminal,
)
from grapery.models.mdp import MDP
from grapery.models.policy_average import compute_policy_average
from grapery.models.reward_tables import parse_pair_table
from grapery.policies.adapter import parse_model_policy, wrap_policy_table
from grapery.policies.tabular import Policy
from grapery.solvers.arguments import parse_warm_start_values
from grapery.solvers.criteria.base import DEFAULT_METHOD, Criterion, MethodArgument
from grapery.solvers.criteria.total_reward import compute_undiscounted_total
from grapery.solvers.criterion_values import CriterionValues
from grapery.solvers.driver import IterationPlan, SolverDriver, SolverRun
from grapery.solvers.occupancy import compute_undiscounted_occupancy, normalize_visits
from grapery.solvers.policy_iteration import MAX_POLICY_ITERATIONS
from grapery.solvers.results import Evaluation, Solution
from grapery.solvers.shortest_path.probabilities import iterate_probabilities


class ReachTargets(NamedTuple):
    reach_mask: Array  # [S]
    avoid_mask: Array  # [S]
    is_safety: bool  # whether an episode that never enters a listed state is a success
    description: str

    @property
    def listed_mask(self) -> Array:
        return self.reach_mask | self.avoid_mask

    @property
    def success_mask(self) -> Array:
        """[S]: the states in which an episode that ends has succeeded."""
        return ~self.avoid_mask if self.is_safety else self.reach_mask


class ReachabilityCriterion(Criterion):
    """With both options, the probability of reaching a state in `reach` before any in `avoid`."""

    selector = "reach"
    options = ("reach", "avoid", "start")

    def __init__(self, mdp: MDP, reach: object = None, avoid: object = None, start: object = None) -> None:
        self.mdp = to_probability_model(mdp.terminate_dead_ends())
        self._start = parse_warm_start_values(start, self.mdp)
        self._targets = parse_targets(self.mdp, reach, avoid)
        self._success_dynamics, self._can_fail = build_success_dynamics(self.mdp, self._targets)

    def solve(self, method: MethodArgument, driver: SolverDriver) -> Solution:
        self.require_default_method(SOLVE, method)
        run = self._run_solver(self._success_dynamics, self._can_fail, None, driver, bounds_policy_loss=True)
        criterion = self._build_values(run, wrap_policy_table(self.mdp, run.last_iterate.get_policy()))
        return Solution.from_run(run, criterion, policy_loss=run.last_iterate.policy_loss)

    def evaluate(self, policy: object, method: MethodArgument, behavior: object, driver: SolverDriver) -> Evaluation:
        self.reject_options(method=method, behavior=behavior)
        target = parse_model_policy(policy, self.mdp)
        process, reward_errors = induce_sparse_reward_process(self._success_dynamics, target.table)
        can_fail = compute_policy_average(target.probabilities, self._can_fail)[:, None] > 0
        run = self._run_solver(process, can_fail, reward_errors, driver, bounds_policy_loss=False)
        return Evaluation.from_run(run, self._build_values(run, target))

    def _run_solver(
        self,
        dynamics: SparseDynamics,
        can_fail: Array,
        reward_errors: Array | None,
        driver: SolverDriver,
        bounds_policy_loss: bool,
    ) -> SolverRun:
        iterates = iterate_probabilities(
            dynamics, can_fail, reward_errors, self._targets.is_safety, self.mdp.states, driver.tolerance, self._start
        )
        plan = IterationPlan(DEFAULT_METHOD, iterates, MAX_POLICY_ITERATIONS, bounds_policy_loss=bounds_policy_loss)
        return driver.run(plan, self.mdp)

    def _build_values(self, run: SolverRun, policy: Policy) -> ReachabilityValues:
        iterate = run.last_iterate
        return ReachabilityValues.from_iterate(
            iterate, self.mdp, policy, iterate.base_values, targets=self._targets, dynamics=self._success_dynamics
        )


class SafetyCriterion(ReachabilityCriterion):
    selector = "avoid"


@dataclass(repr=False, eq=False, kw_only=True)
class ReachabilityValues(CriterionValues):
    """`values` and Q are probabilities of success, and `visits` count the steps before a listed state is reached."""

    is_probability = True

    targets: ReachTargets
    dynamics: SparseDynamics  # from `build_success_dynamics`

    @property
    def description(self) -> str:
        return self.targets.description

    def compute_q(self) -> Array:
        return np.minimum(self.dynamics.compute_q_values(self.values), 1.0)

    def compute_q_row(self, state: int) -> Array:
        return self.q[state]

    def bound_q_errors(self, state: int, q: Array) -> Array | float:
        return self.value_error + self.dynamics.bound_rounding_error(float(self.values.max()), 0.0)

    def compute_visits(self) -> Array:
        visits = compute_undiscounted_occupancy(self.dynamics, self.policy.table, self.mdp.initial)
        return np.where(self.targets.listed_mask, 0.0, visits)

    def compute_occupancy(self) -> Array:
        return normalize_visits(self.dynamics, self.visits, self.policy.table, self.mdp.initial)

    def compute_total(self, table: object, discount: float | None) -> float:
        """Return the total of `table` until a listed state is reached."""
        if discount is not None:
            raise InputError("discount has no effect with reach or avoid; omit it")
        mdp = self.mdp
        mdp.require_unchanged()
        reward_scale = 1.0 if mdp.timing is None else mdp.timing.compute_reward_scale(1.0)
        rewards = parse_pair_table(table, mdp, "table") * reward_scale
        listed_mask = self.targets.listed_mask
        model = mdp.with_dynamics(make_states_terminal(mdp.dynamics.to_sparse(), listed_mask))
        model.timing = None
        visits = compute_undiscounted_occupancy(model.dynamics, self.policy.table, mdp.initial)
        return compute_undiscounted_total(model, self.policy, rewards, np.where(listed_mask, 0.0, visits))


def to_probability_model(mdp: MDP) -> MDP:
    """Return a copy of `mdp` that is maximised at discount 1, as a probability of success is."""
    model = copy(mdp.with_discount(1))
    model.minimize = False
    return model


def parse_targets(mdp: MDP, reach: object, avoid: object) -> ReachTargets:
    empty_mask = np.zeros(mdp.n_states, np.bool_)
    reach_mask = empty_mask if reach is None else parse_state_set(reach, mdp.states, "reach")
    avoid_mask = empty_mask if avoid is None else parse_state_set(avoid, mdp.states, "avoid")
    if (conflicts := np.flatnonzero(reach_mask & avoid_mask)).size:
        raise InputError(f"state {mdp.states[int(conflicts[0])]!r} is in both reach and avoid; remove it from one")
    parts = [] if reach is None else [f"reach {_format_state_count(reach_mask)}"]
    parts += [] if avoid is None else [f"avoid {_format_state_count(avoid_mask)}"]
    return ReachTargets(reach_mask, avoid_mask, reach is None, ", ".join(parts))


def build_success_dynamics(mdp: MDP, targets: ReachTargets) -> tuple[SparseDynamics, Array]:
    """Return dynamics that end at the listed states, and the mask [S, A] of the pairs that can fail at once.

    A pair's reward is its probability of succeeding at once.
    """
    dynamics = mdp.dynamics.to_sparse()
    shape = dynamics.shape
    termination = np.zeros(shape) if dynamics.termination is None else dynamics.termination.copy()
    rewards = np.zeros(shape)
    can_fail = np.zeros(shape, np.bool_)
    terminal_mask = targets.listed_mask
    terminal_mask[mdp.terminal] = True
    if dynamics.can_terminate and termination[~terminal_mask].any():  # such a transition still names its next state
        outcomes = mdp.outcomes.select(mdp.outcomes.terminated)
        is_success = targets.success_mask[outcomes.next_state]
        failures = np.bincount(outcomes.pair, outcomes.probability * ~is_success, rewards.size).reshape(shape)
        successes = np.bincount(outcomes.pair, outcomes.probability * is_success, rewards.size).reshape(shape)
        np.divide(successes, successes + failures, out=rewards, where=successes > 0)
        rewards *= termination
        can_fail = failures > 0
    stop = np.empty(rewards.size, np.uint32)
    kernel_args = dynamics.rewards, dynamics.rows, terminal_mask, targets.success_mask, rewards, termination, can_fail
    run_in_parallel(_fill_success_tables, terminal_mask.size, rewards.size, *kernel_args, stop)
    rows = dynamics.rows._replace(stop=make_read_only(stop))
    return replace(dynamics, rows=rows, rewards=make_read_only(rewards), termination=termination), can_fail


@kernel
def _fill_success_tables(
    first: int,
    last: int,
    model_rewards: Array,
    rows: SparseRows,
    terminal_mask: Array,
    success_mask: Array,
    rewards: Array,
    termination: Array,
    can_fail: Array,
    stop: Array,
) -> None:
    """Write the rows' `stop`, and complete the tables [S, A] at the illegal pairs and the terminal states."""
    row = uint64(first * rewards.shape[1])
    for s in range(uint64(first), uint64(last)):
        for a in range(uint64(rewards.shape[1])):
            stop[row] = rows.start[row] if terminal_mask[s] else rows.stop[row]
            row += uint64(1)
            if terminal_mask[s]:
                rewards[s, a] = success_mask[s]
                can_fail[s, a] = not success_mask[s]
                termination[s, a] = 1.0
            rewards[s, a] = rewards[s, a] if model_rewards[s, a] > -np.inf else -np.inf


def _format_state_count(mask: Array) -> str:
    count = np.count_nonzero(mask)
    return "1 state" if count == 1 else f"{count:,} states"
