"""Model-free tabular learning by CVI or a critic (the thesis's Algorithm 1), and its default hyperparameters.

Value updates replay blocks of consecutive transitions, and alternate with policy updates. Q-learning is CVI at alpha =
0 and beta = inf.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.hints import format_argument
from grapery.learning.config import MAX_ROLLOUT_STEPS, LearningConfig, TrainingSchedule
from grapery.learning.learner import check_divergence, compute_reward_horizon
from grapery.learning.settings import REPLAY_SETTINGS, SAMPLING_SETTINGS
from grapery.learning.tabular.learner import TabularLearner
from grapery.learning.tabular.update_kernels import (
    BOLTZMANN_BACKUP,
    EXPECTED_BACKUP,
    GAP_SCALE_INDEX,
    MAX_REWARD_INDEX,
    MELLOWMAX_BACKUP,
    MIN_REWARD_INDEX,
    QTable,
    UpdateRule,
    replay_blocks,
    update_state_values,
)
from grapery.methods import CVI, CriticMethod, Method, MethodVisitor
from grapery.methods.update_rules import UNCLIPPED, RatioClipping
from grapery.operators.method_updates import resolve_learning_rates
from grapery.operators.soft import find_beta_for_kl_limit, update_policy_logits
from grapery.policies.actions import compute_log_probabilities, make_uniform_policy, restrict_to_legal
from grapery.policies.adapter import tabulate_sampler_policy
from grapery.simulation.replay_buffer import ReplayBuffer
from grapery.simulation.sources import reject_masked_actions
from grapery.simulation.transition_sampling import create_rng_state
from grapery.simulation.transitions import TransitionBatch
from grapery.solvers.arguments import build_prior_table

_RELATIVE_BETA = 100.0  # the default beta is this divided by the range of the rewards
_MIN_LOG_PROBABILITY = -30.0  # under a KL limit, lets an action recover from early underestimates
_DIVERGENCE_SAMPLE_SIZE = 2000  # states sampled at each policy update

_MIN_UPDATE_COUNT = 2000
_UPDATES_PER_HORIZON = 20  # the initial error then decays by exp(-20) at a learning rate of 1
_DEFAULT_BUFFER_SIZE = 500_000
_DEFAULT_EXPLORATION = 0.5
_TIME_CONSTANT_COUNT = 20  # alpha is set so that the run spans this many time constants of 1 / (1 - alpha) updates
_CONTROL_TIME_CONSTANT_COUNT = 200  # for a critic, whose older targets belong to outdated policies
_ALPHA_RANGE = 0.5, 0.999
_PAIRS_PER_BLOCK_STEP = 10  # without a gap term, so that few visits of a pair are averaged into one update
_LOW_VISIT_COUNT = 10_000  # mean visits per pair
_MIN_TRACE_BLOCK_SIZE = 100
_RATE_SUM_PER_HORIZON = 7
_RATE_SUM_PER_SQRT_VISITS = 2.5  # in control, limits the sum of the rates to this times sqrt(visits per pair)
_DECAY_CANDIDATES = [twentieths / 20 for twentieths in range(12, 0, -1)]  # from 0.6 down
_MIN_CONSTANT_RATE = 0.02  # for a method whose rate cannot decay


class _BackupSpec(NamedTuple):
    """The parts of the update rule that depend on the method family."""

    backup_type: int
    clipping: RatioClipping
    lam: float
    uses_previous_gap: bool


class _BackupSpecBuilder(MethodVisitor[_BackupSpec]):
    def visit_conservative(self, method: CVI) -> _BackupSpec:
        backup_type = BOLTZMANN_BACKUP if method.backup == "boltzmann" else MELLOWMAX_BACKUP
        return _BackupSpec(backup_type, RatioClipping(UNCLIPPED, UNCLIPPED), lam=0.0, uses_previous_gap=False)

    def visit_critic(self, method: CriticMethod) -> _BackupSpec:
        assert method.lam is not None
        return _BackupSpec(EXPECTED_BACKUP, method.clipping, method.lam, method.uses_previous_gap and method.lam > 0)


class ModelFreeAgent:
    """A `TabularAgent` with a replay buffer and a Q table.

    `pi` is CVI's prior or a critic's initial policy. The critic improves it unless `is_policy_fixed`.
    """

    def __init__(
        self,
        method: Any,
        discount: float,
        pi: Array,
        is_policy_fixed: bool,
        schedule: TrainingSchedule,
        rng: np.random.Generator,
    ) -> None:
        hint = f"learn with {format_argument('network')} or with {format_argument('features')}"
        method.require_built_in_equations("in a table's compiled loop", hint)
        self.method = method
        self.schedule = schedule
        self._is_policy_fixed = is_policy_fixed
        settings = method.get_settings()
        rates = resolve_learning_rates(method, pi.shape)
        backup = method.accept(_BackupSpecBuilder())
        self.rule = UpdateRule(
            backup_type=backup.backup_type,
            clipping=backup.clipping,
            lam=backup.lam,
            discount=discount,
            alpha=method.alpha,
            beta=settings.get("beta", _RELATIVE_BETA),
            is_beta_relative="beta" not in settings,
            eta=rates if isinstance(rates, float) else 1.0,
            decay=settings.get("decay", 0.0),
        )
        self.table = _allocate_table(pi, rates, backup.uses_previous_gap, counts_updates=self.rule.decay > 0)
        self._has_policy_step = not is_policy_fixed and self.rule.backup_type == EXPECTED_BACKUP
        self._log_pi = compute_log_probabilities(pi) if self._has_policy_step else np.empty((0, 0))
        self._replay = ReplayBuffer(
            min(schedule.buffer_size + MAX_ROLLOUT_STEPS + schedule.value_period, schedule.steps)
        )
        self._rng_state = create_rng_state(rng)
        self._pair_buffer = np.empty(schedule.value_period + 1, np.uint64)

    @property
    def reward_range(self) -> float:
        """The range of the replayed rewards and 0."""
        return float(self.table.statistics[MAX_REWARD_INDEX] - self.table.statistics[MIN_REWARD_INDEX])

    @property
    def beta(self) -> float:
        return self.rule.beta / (self.reward_range or 1.0) if self.rule.is_beta_relative else self.rule.beta

    @property
    def acting_policy(self) -> Array:
        return self.table.pi

    def get_soft_policy(self) -> Array:
        return self.table.pi

    def find_estimated_states(self) -> Array:
        return np.flatnonzero(self.table.last_update >= 0)

    def get_values(self) -> Array:
        return self.table.values

    def compute_advantages(self, states: Array | None = None) -> Array:
        """Return the normalised advantages A / Z, at `states` or at all states."""
        q = self.table.q if states is None else self.table.q.take(states, 0)
        values = self.table.values if states is None else self.table.values.take(states)
        advantages = q - values[:, None]
        advantages /= self.table.statistics[GAP_SCALE_INDEX] or 1.0
        return advantages

    def compute_greedy_actions(self) -> Array:
        """Return each state's first most probable action. CVI's policy orders actions as its table does."""
        return self.table.pi.argmax(1)

    def make_greedy_getter(self, report_number: int, is_last: bool) -> Callable[[], Array]:
        return partial(np.asarray, self.compute_greedy_actions().astype(np.min_scalar_type(self.table.q.shape[1])))

    def resolve_method(self) -> Method:
        is_beta_unused = self._is_policy_fixed or "kl" in self.method.get_settings()
        return self.method if is_beta_unused else replace(self.method, beta=self.beta)

    def restrict_actions(self, states: Array, legal: Array) -> None:
        restricted_prior = restrict_to_legal(self.table.prior[states], legal)
        self.table.prior[states] = self.table.pi[states] = restricted_prior
        if self._has_policy_step:
            self._log_pi[states] = compute_log_probabilities(restricted_prior)

    def process_transitions(self, transitions: TransitionBatch) -> None:
        period = self.schedule.value_period
        first_update_step = (self._replay.total_added // period + 1) * period
        self._replay.add(transitions)
        update_steps = np.arange(first_update_step, self._replay.total_added + 1, period)
        window = self.schedule.buffer_size
        replay_blocks(
            self.table, self.rule, self._replay.ring, update_steps, window, period, self._rng_state, self._pair_buffer
        )

    def update_policy(self) -> Array:
        """Update the policy at the states replayed since the last call, and return those states."""
        table = self.table
        states = np.sort(table.visited[: table.visited[-1]]).view(np.int64)
        if self._has_policy_step and states.size:
            self._step_policy(states)
        table.visits[states] = 0
        table.visited[-1] = 0
        return states

    def _step_policy(self, states: Array) -> None:
        """Apply the policy update (3.19) at `states`."""
        log_pi = self._log_pi.take(states, 0)
        advantages = self.compute_advantages(states)
        if self.method.kl is None:
            update_policy_logits(log_pi, advantages, self.beta, -np.inf)
        else:
            beta = find_beta_for_kl_limit(log_pi, advantages, self.table.visits[states], self.method.kl)
            update_policy_logits(log_pi, advantages, beta, _MIN_LOG_PROBABILITY)
        self._log_pi[states] = log_pi
        self.table.pi[states] = np.exp(log_pi)
        update_state_values(self.table, self.rule, states.view(np.uint64), states.size)

    def check_divergence(self, states: Array, reward_horizon: float, step_count: int) -> None:
        sampled_states = states[:: states.size // _DIVERGENCE_SAMPLE_SIZE + 1]
        value_bound = self.reward_range * reward_horizon
        check_divergence(
            self.method,
            self.compute_advantages(sampled_states),
            self.table.values[sampled_states],
            value_bound,
            step_count,
        )

    def _get_arrays(self) -> dict[str, Array]:
        """Return the mutable arrays. The names are keys in stored checkpoints: never reword them."""
        table = self.table
        return {
            "q": table.q,
            "pi": table.pi,
            "prior": table.prior,
            "values": table.values,
            "visits": table.visits,
            "visited": table.visited,
            "stamps": table.last_update,
            "sums": table.target_sums,
            "last_gap": table.previous_gap,
            "rates": table.learning_rates,
            "ages": table.update_counts,
            "tallies": table.statistics,
            "log_pi": self._log_pi,
            "stream": self._rng_state,
        }

    def get_state(self) -> dict[str, Any]:
        return self._get_arrays() | {"replay": self._replay.get_state()}

    def restore(self, state: dict[str, Any]) -> None:
        for name, array in self._get_arrays().items():
            array[...] = state[name]
        self._replay.restore(state["replay"])


def _allocate_table(pi: Array, rates: float | Array, uses_previous_gap: bool, counts_updates: bool) -> QTable:
    n_states = len(pi)
    empty = np.empty((0, 0))
    return QTable(
        q=np.zeros(pi.shape),
        pi=pi.copy(),
        prior=pi.copy(),
        values=np.zeros(n_states),
        visits=np.zeros(n_states),
        visited=np.zeros(n_states + 1, np.uint64),
        last_update=np.full(n_states, -1.0),
        target_sums=np.zeros((pi.size, 2)),
        previous_gap=np.zeros(pi.shape) if uses_previous_gap else empty,
        learning_rates=empty if isinstance(rates, float) else rates.copy(),
        update_counts=np.zeros(pi.shape) if counts_updates else empty,
        statistics=np.zeros(4),
    )


class ModelFreeLearner(TabularLearner):
    supported_settings = (*SAMPLING_SETTINGS, *REPLAY_SETTINGS, "policy_period", "generative")
    error_context = "on a table"

    def _create_schedule(self, steps: int) -> TrainingSchedule:
        """Return the schedule, whose `value_period` is the block size.

        The gap term needs large blocks, which update a state's actions together. A learning rate needs many blocks.
        """
        updates_to_converge = _UPDATES_PER_HORIZON * _compute_effective_horizon(self.config.discount)
        update_count = max(_MIN_UPDATE_COUNT, math.isqrt(steps) // 2, updates_to_converge)
        block_size = max(steps // update_count, 1)
        method = self.config.resolve_method()
        settings = method.get_settings()
        if getattr(method, "alpha", None) == 0 and not _is_low_sample_control(
            method, self.config, steps / self._pair_count
        ):
            min_block_size = _MIN_TRACE_BLOCK_SIZE if settings.get("lam") else 1
            block_size = min(block_size, max(self._pair_count // _PAIRS_PER_BLOCK_STEP, min_block_size))
        return TrainingSchedule.from_config(
            self.config,
            steps,
            value_period=block_size,
            policy_period=max(self._choose_policy_period(steps), block_size),
            buffer_size=max(_DEFAULT_BUFFER_SIZE, block_size),
            exploration=_DEFAULT_EXPLORATION,
        )

    @property
    def _pair_count(self) -> int:
        return int(np.count_nonzero(self.sampler.legal[~self.sampler.terminal_mask]))

    def _create_agent(self) -> ModelFreeAgent:
        config = self.config
        update_count = self.schedule.steps // self.schedule.value_period
        visits_per_pair = self.schedule.steps / self._pair_count
        method = config.resolve_method().accept(
            _DefaultResolver(config, update_count, visits_per_pair, self.is_generative)
        )
        pi = self._build_initial_policy(method)
        return ModelFreeAgent(method, config.discount, pi, not config.is_control, self.schedule, config.rng)

    def _build_initial_policy(self, method: Any) -> Array:
        if not self.config.is_control:
            table = tabulate_sampler_policy(self.config.policy, self.sampler, self.mdp, "policy")
            reject_masked_actions(self.sampler, "policy", self.config.policy, table)
            return table
        if (prior := method.get_settings().get("prior")) is None:
            return make_uniform_policy(self.sampler.legal)
        table = (
            build_prior_table(method, self.mdp)
            if self.mdp
            else tabulate_sampler_policy(prior, self.sampler, None, "prior")
        )
        return restrict_to_legal(table, self.sampler.legal)


def _is_low_sample_control(method: Method, config: LearningConfig, visits_per_pair: float) -> bool:
    """Return whether a critic takes policy steps with few visits per pair.

    Policy steps accumulate, so the errors of unconverged values should be equal across actions. Large blocks achieve
    that, by updating frequent and rare pairs about equally often.
    """
    return config.is_control and method.has_setting("kl") and visits_per_pair < _LOW_VISIT_COUNT


def _compute_effective_horizon(discount: float) -> int:
    """Return the number of updates that propagate a reward across the horizon, at one step per update."""
    return round(compute_reward_horizon(discount, episode_length=1))


@dataclass
class _DefaultResolver(MethodVisitor[Method]):
    """Returns the method with defaults for alpha, lam, eta and decay that suit the length of the run."""

    config: LearningConfig
    update_count: int
    visits_per_pair: float  # mean visits per pair
    generative: bool

    def _choose_alpha(self, time_constant_count: int) -> float:
        return float(np.clip(round(1 - time_constant_count / self.update_count, 4), *_ALPHA_RANGE))

    def _with_default_rate[M: Method](self, method: M) -> M:
        """Return `method` with the lowest default learning rate at which the initial error decays.

        Without a gap term, only the learning rate averages noise. The rates must sum to several horizons. In control,
        noise harms the policy more than a uniform bias does, so a short run uses a smaller sum.
        """
        if not method.is_unset("eta"):
            return method
        if _is_low_sample_control(method, self.config, self.visits_per_pair):
            return method.with_defaults(eta=1.0, decay=_DECAY_CANDIDATES[0])
        rate_sum: float = _RATE_SUM_PER_HORIZON * _compute_effective_horizon(self.config.discount)
        if self.config.is_control:
            rate_sum = min(rate_sum, _RATE_SUM_PER_SQRT_VISITS * math.sqrt(self.visits_per_pair))
        updates_per_pair = max(min(self.update_count, self.visits_per_pair), 1)
        if not method.has_setting("decay"):
            return method.with_defaults(
                eta=float(np.clip(round(rate_sum / updates_per_pair, 3), _MIN_CONSTANT_RATE, 1))
            )
        # The sum of n^-decay over N updates is about N^(1 - decay) / (1 - decay).
        sufficient_decays = (
            decay for decay in _DECAY_CANDIDATES if updates_per_pair ** (1 - decay) / (1 - decay) >= rate_sum
        )
        return method.with_defaults(eta=1.0, decay=next(sufficient_decays, 0.0))

    def visit_conservative(self, method: CVI) -> CVI:
        method.reject_settings("clip", context="when a table is learned")
        if method.alpha == 0 and not self.generative:
            return self._with_default_rate(method)
        return method.with_defaults(alpha=1.0 if self.generative else self._choose_alpha(_TIME_CONSTANT_COUNT))

    def visit_critic(self, method: CriticMethod) -> CriticMethod:
        if self.generative and method.lam:
            raise InputError("lam needs trajectories, and the generative setting has single steps; omit it")
        if self.config.is_control:
            alpha = self._choose_alpha(_CONTROL_TIME_CONSTANT_COUNT)
        else:
            alpha = 1.0 if self.generative else self._choose_alpha(_TIME_CONSTANT_COUNT)
        return self._with_default_rate(self.config.with_policy_step(method)).with_defaults(alpha=alpha, lam=0.0)
