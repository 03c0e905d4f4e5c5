"""The neural learners: online from an environment, and offline for a fixed policy's values from a log."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.hints import format_argument
from grapery.core.memory import require_memory
from grapery.learning.config import LearningConfig, TrainingSchedule
from grapery.learning.function_approximation import FunctionApproximationLearner
from grapery.learning.learner import Learner, Metrics, StateDict, ValueEstimates
from grapery.learning.neural.networks import Network, create_network
from grapery.learning.neural.normalization import Normalizer
from grapery.learning.neural.policy import NeuralPolicy, make_score_function
from grapery.learning.neural.reward_search import RewardSearch
from grapery.learning.neural.trainer import DEFAULT_VALUE_PERIOD, Trainer
from grapery.learning.settings import NETWORK_SETTINGS, REPLAY_SETTINGS, REPORTING_SETTINGS, SAMPLING_SETTINGS
from grapery.logs.log import Log
from grapery.offline.problem import validate_log_discount
from grapery.offline.target_policy import compute_row_probabilities, make_feature_policy_function
from grapery.policies.continuous import ActionBox
from grapery.policies.observation_encoding import ObservationLayout
from grapery.simulation.environment.action_selection import SoftmaxSelector
from grapery.simulation.environment.encoders import pack_records
from grapery.simulation.environment.spaces import build_observation_layout, get_action_labels, get_observation_space
from grapery.simulation.replay_buffer import ReplayBuffer
from grapery.simulation.transitions import TransitionBatch

_DEFAULT_STEP_COUNT = 100_000
_DEFAULT_BUFFER_SIZE = 100_000
DEFAULT_EXPLORATION = 0.05
EXPLORATION_DECAY_STEPS = 5000  # steps over which exploration decays from 1
_EXPLORATION_DECAY_REWARD_COUNT = 100  # with sparse rewards, the decay also lasts until this many non-zero rewards
WARM_UP_PERIOD_COUNT = 8  # value periods before the first update
_INITIAL_PERIODS_PER_REPORT = 20  # value periods between reports, at first
_REPORTS_BEFORE_DOUBLING = 10  # afterwards, the report period doubles whenever the step count does
_NORMALIZER_SAMPLE_SIZE = 1024  # the latest observations, and as many from the buffer's newer half

_MIN_OFFLINE_UPDATE_COUNT = 300
_OFFLINE_UPDATES_PER_HORIZON = 8  # per step of the effective horizon; the error then decays to about exp(-8)
_MAX_OFFLINE_REPORT_COUNT = 30


class NeuralLearner(FunctionApproximationLearner):
    """Learns from an environment. No schedule depends on the step budget, so a run can be extended."""

    supported_settings: ClassVar[tuple[str, ...]] = (*SAMPLING_SETTINGS, *REPLAY_SETTINGS, *NETWORK_SETTINGS, "start")
    error_context = "with a network"
    default_exploration = DEFAULT_EXPLORATION
    replay_buffer_class = ReplayBuffer

    def __init__(self, config: LearningConfig, env: Any) -> None:
        self._set_config(config)
        period = config.get("value_period", DEFAULT_VALUE_PERIOD)
        self.schedule = TrainingSchedule.from_config(
            config,
            config.steps or _DEFAULT_STEP_COUNT,
            value_period=period,
            policy_period=period,
            buffer_size=_DEFAULT_BUFFER_SIZE,
            exploration=self.default_exploration,
        )
        network = self._resolve_network(env)
        self._attach_environment(env, network.layout)
        self.trainer = self._create_trainer(network, period)
        self.method = self.trainer.agent.method
        self.replay_buffer = self.replay_buffer_class(self.schedule.buffer_size)
        if pixel_count := network.layout.pixel_count:
            size = min(self.schedule.buffer_size, self.schedule.steps) * pixel_count * self.encoder.pixel_dtype.itemsize
            require_memory(size, "a buffer of these images", "lower buffer_size")
        self._reward_search: RewardSearch | None = None
        self._refresh_behavior(0)

    def _resolve_network(self, env: Any) -> Network:
        config = self.config
        output_count = self._count_outputs(env)
        layout = build_observation_layout(get_observation_space(env), for_network=True)
        if (start := config.get("start")) is not None:
            if "network" in config.settings:
                raise InputError("start already defines the network; omit network")
            if set(start.layout.fields) != set(layout.fields):
                raise InputError(
                    "start was learned on other observations; pass a policy from this environment's spaces"
                )
            return start.network
        if "layout" in config.resumed_defaults:
            layout = ObservationLayout.from_dict(config.resumed_defaults["layout"])
        return create_network(config.get("network", self._choose_default_widths(layout)), layout, output_count)

    def _choose_default_widths(self, layout: ObservationLayout) -> tuple[int, ...] | None:
        """Return the hidden layers' widths, or None to leave them to `create_network`."""
        return None

    def _count_outputs(self, env: Any) -> int:
        return len(get_action_labels(env))

    def _create_trainer(self, network: Network, value_period: int) -> Trainer:
        return Trainer(self.config, network, value_period, self.encoder.to_vectors, self.encoder.feature_dtype)

    @property
    def _is_warmed_up(self) -> bool:
        return self.trainer.reward_rms.count > 0 and self.replay_buffer.total_added >= self._warm_up_steps

    @property
    def _warm_up_steps(self) -> int:
        return min(WARM_UP_PERIOD_COUNT * self.schedule.value_period, self.schedule.steps)

    def store_transitions(self, transitions: TransitionBatch) -> None:
        was_warmed_up = self._is_warmed_up
        super().store_transitions(transitions)
        trainer = self.trainer
        trainer.reward_rms.add(transitions.reward)
        self._update_reward_search(transitions)
        if self._is_warmed_up:
            new_observations = self.encoder.to_vectors(transitions.next_state)
            self._needs_refit = not was_warmed_up or trainer.normalizer.needs_refit(new_observations)

    def _update_reward_search(self, transitions: TransitionBatch) -> None:
        """Start a search if the random phase has found no reward, and end it once there are enough to learn from."""
        reward_count = self.trainer.reward_rms.count
        to_vectors = self.encoder.to_vectors
        if reward_count >= _EXPLORATION_DECAY_REWARD_COUNT:
            self._reward_search = None
        elif self._reward_search is not None:
            self._reward_search.update(to_vectors(transitions.state), to_vectors(transitions.next_state), transitions)
        elif not reward_count and self.replay_buffer.total_added >= EXPLORATION_DECAY_STEPS and self._may_search:
            self._reward_search = RewardSearch.from_observations(
                self._sample_observations(), len(self.actions), self.schedule.buffer_size
            )

    @property
    def _may_search(self) -> bool:
        """Whether the actions are finite, and the user has left the behaviour to the learner."""
        has_user_behavior = {"behavior", "start", "exploration"} & self.config.settings.keys()
        return self.config.is_control and not has_user_behavior and not isinstance(self.actions, ActionBox)

    def _sample_observations(self) -> Array:
        """Return the observations [N, D] to which the normaliser is fitted."""
        if len(self.replay_buffer) <= _NORMALIZER_SAMPLE_SIZE:
            return self.encoder.to_vectors(self.replay_buffer.get_all().state)
        states = (
            self.replay_buffer.select_evenly_spaced(_NORMALIZER_SAMPLE_SIZE, len(self.replay_buffer) // 2).state,
            self.replay_buffer.get_latest(_NORMALIZER_SAMPLE_SIZE).next_state,
        )
        return self.encoder.to_vectors(np.concatenate(states))

    def update(self, step_count: int) -> None:
        """Dispatch a value update. The next rollout runs concurrently, with the policy from before it."""
        if not self._is_warmed_up or len(self.replay_buffer) < self.trainer.agent.sequence_length:
            self._refresh_behavior(step_count)
            return
        self.trainer.update_normalizer(
            self._sample_observations if self._needs_refit or self.is_report_due(step_count) else None
        )
        batch = self.trainer.sample_batch(self.replay_buffer)
        self._refresh_behavior(step_count)
        self.trainer.update(batch, step_count)

    def _refresh_behavior(self, step_count: int) -> None:
        self.update_behavior(step_count, partial(self._make_selector, step_count))

    def _make_selector(self, step_count: int, exploration: float) -> SoftmaxSelector:
        trainer = self.trainer
        if self._reward_search is not None:
            return SoftmaxSelector(self._reward_search.compute_scores, math.inf, exploration)
        if self.initial_policy is None and not trainer.normalizer.reward_scale:
            return self.make_random_selector(1.0)
        scores = make_score_function(trainer.network, trainer.agent.actor.weights, trainer.normalizer)
        return SoftmaxSelector(scores, trainer.agent.beta, self._compute_exploration_rate(step_count, exploration))

    def _compute_exploration_rate(self, step_count: int, exploration: float) -> float:
        """Return the rate at `step_count`, which falls from 1 to `exploration` without a schedule or `start`."""
        if self.initial_policy is not None or callable(self.schedule.exploration):
            return exploration
        reward_count = self.trainer.reward_rms.count
        progress = min(step_count / EXPLORATION_DECAY_STEPS, reward_count / _EXPLORATION_DECAY_REWARD_COUNT)
        return max(exploration, 1 - progress)

    def is_report_due(self, step_count: int) -> bool:
        initial_period = _INITIAL_PERIODS_PER_REPORT * self.schedule.value_period
        doublings = ((step_count - 1) // (_REPORTS_BEFORE_DOUBLING * initial_period)).bit_length()
        return step_count % (initial_period * 2**doublings) == 0

    def compute_metrics(self, step_count: int) -> Metrics:
        self._refresh_behavior(step_count)
        return self.trainer.compute_metrics(self.replay_buffer, step_count)

    def create_snapshot(self) -> StateDict:
        agent = self.trainer.agent
        return {
            "weights": np.asarray(agent.actor.average_weights),
            "units": self.trainer.normalizer.to_stored(),
            "beta": agent.beta,
        }

    def make_score_function(self, snapshot: StateDict) -> Callable[[Array], Array]:
        return make_score_function(self.trainer.network, snapshot["weights"], Normalizer.from_stored(snapshot["units"]))

    def build_policies(self, snapshot: StateDict) -> tuple[Any, Any]:
        if not self.config.is_control:
            return self.config.policy, self.config.policy
        normalizer = Normalizer.from_stored(snapshot["units"])
        network = self.trainer.network
        soft_policy = NeuralPolicy(
            network, snapshot["weights"], normalizer, self.actions, snapshot["beta"], self.encoder.masked
        )
        return replace(soft_policy, beta=math.inf), soft_policy

    def build_estimates(self, step_count: int) -> ValueEstimates:
        trainer = self.trainer
        offset = trainer.estimate_value_offset(self.replay_buffer)
        value_function = trainer.build_value_function(
            self.actions, self.get_evaluated_policy, offset, self.encoder.masked
        )
        value_function.undiscounted_values = trainer.fit_undiscounted_values(self.replay_buffer, self.actions)
        return value_function.to_estimates(trainer.agent.resolve_method())

    def get_resolved_defaults(self) -> StateDict:
        return super().get_resolved_defaults() | self.trainer.get_resolved_defaults()

    def get_state(self) -> StateDict:
        search = {"reward_search": self._reward_search.get_state()} if self._reward_search else {}
        return super().get_state() | {"trainer": self.trainer.get_state()} | search

    def restore(self, state: StateDict) -> None:
        super().restore(state)
        self.trainer.restore(state["trainer"])
        if search := state.get("reward_search"):
            self._reward_search = RewardSearch.from_state(search, self.schedule.buffer_size)
        self._refresh_behavior(self.replay_buffer.total_added)


class OfflineNeuralLearner(Learner):
    """Fitted evaluation of a fixed policy, with the log as the replay buffer.

    Nothing is sampled, and each update counts as `DEFAULT_VALUE_PERIOD` steps.
    """

    supported_settings = (*REPORTING_SETTINGS, *NETWORK_SETTINGS)
    error_context = "on a log, which is not sampled from"

    def __init__(self, config: LearningConfig, log: Log) -> None:
        self._set_config(config)
        if log.features is None:
            raise InputError("a network needs numeric columns, and this log has none; name them, or use `evaluate`")
        log.reject_weights("a network")
        validate_log_discount(log, config.discount)
        self._log, pi, pi_next = compute_row_probabilities(log, config.policy)
        log = self._log
        self.schedule = _create_offline_schedule(config, log)
        transitions = _convert_log(log, pi, pi_next)
        network = create_network(
            config.get("network"),
            ObservationLayout.from_array_shape(transitions.state["numbers"].shape[1:]),
            len(log.actions),
        )
        self._trainer = Trainer(config, network, DEFAULT_VALUE_PERIOD, lambda states: states["numbers"], np.float64)
        self.method = self._trainer.agent.method
        _require_support(log, pi, self.method.lam, self._trainer.agent.sequence_length)
        self._start_states = transitions.state[log.episode_start_rows]
        self._replay = ReplayBuffer(int(log.complete_mask.sum()))
        self._replay.add(transitions.select(log.complete_mask))
        self._trainer.reward_rms.add(self._replay.ring.reward)
        self._trainer.update_normalizer(lambda: self._replay.ring.state["numbers"])

    def pop_returns(self) -> tuple[float, int]:
        return 0.0, 0

    def get_rollout_length(self, step_count: int) -> int:
        return DEFAULT_VALUE_PERIOD

    def collect_transitions(self, count: int) -> TransitionBatch:
        return self._replay.ring.select(slice(0))

    def store_transitions(self, transitions: TransitionBatch) -> None:
        """Do nothing: the replay buffer already contains the log."""

    def update(self, step_count: int) -> None:
        self._trainer.update(self._trainer.sample_batch(self._replay), step_count)

    def is_report_due(self, step_count: int) -> bool:
        return step_count % self.schedule.compute_report_period(_MAX_OFFLINE_REPORT_COUNT) == 0

    def compute_metrics(self, step_count: int) -> Metrics:
        return self._trainer.compute_metrics(self._replay, step_count) | {"estimate": self._estimate_start_value()}

    def _estimate_start_value(self) -> float:
        return self._trainer.agent.reward_scale * float(
            self._trainer.compute_q_and_values(self._start_states)[1].mean()
        )

    def create_snapshot(self) -> StateDict:
        return {}

    def build_policies(self, snapshot: StateDict) -> tuple[Any, Any]:
        return self.config.policy, self.config.policy

    def build_estimates(self, step_count: int) -> ValueEstimates:
        actions = range(len(self._log.actions))
        value_function = self._trainer.build_value_function(
            actions, lambda: _LogPolicyFunction(self.config.policy, self._log), 0.0
        )
        return value_function.to_estimates(self.method)._replace(start_value=self._estimate_start_value())


@dataclass
class _LogPolicyFunction:
    """The user's fixed policy, as a function from features [D] or [N, D] to probabilities."""

    policy: Any
    log: Log

    def __call__(self, features: Any, legal: Any) -> Array:
        if not callable(self.policy) and self.log.has_states:
            raise InputError("the policy is by state, so it cannot be applied to features; pass it as a function")
        rows = np.array(features, float)
        pi = make_feature_policy_function(self.policy, self.log)(np.atleast_2d(rows))
        return pi if rows.ndim == 2 else pi[0]


def _create_offline_schedule(config: LearningConfig, log: Log) -> TrainingSchedule:
    horizon = 1 / (1 - config.discount * (1 - log.terminated.mean()))
    update_count = max(_MIN_OFFLINE_UPDATE_COUNT, math.ceil(_OFFLINE_UPDATES_PER_HORIZON * horizon))
    if config.steps is not None:
        update_count = math.ceil(config.steps / DEFAULT_VALUE_PERIOD)
    return TrainingSchedule(
        update_count * DEFAULT_VALUE_PERIOD, DEFAULT_VALUE_PERIOD, DEFAULT_VALUE_PERIOD, DEFAULT_VALUE_PERIOD, 0.0
    )


def _convert_log(log: Log, pi: Array, pi_next: Array) -> TransitionBatch:
    """Return the log's rows as transitions, truncated wherever the next row does not continue the trajectory."""
    assert log.features is not None and log.next_features is not None
    legal = np.ones(pi.shape, np.bool_)
    states = pack_records(numbers=log.features, legal=legal, pi=pi)
    next_states = pack_records(numbers=log.next_features, legal=legal, pi=pi_next)
    propensities = np.ones(len(log)) if log.behavior_prob is None else log.behavior_prob  # unused at lam = 0
    truncated = log.truncated | np.roll(log.first | ~log.complete_mask, -1)
    return TransitionBatch(states, log.action, log.reward, next_states, propensities, log.terminated, truncated)


def _require_support(log: Log, pi: Array, lam: float, sequence_length: int) -> None:
    if lam and log.behavior_prob is None:
        raise InputError(f"traces need the log's behavior_prob; add that column, or use {format_argument('lam', 0)}")
    if log.complete_mask.sum() < sequence_length:
        raise InputError(f"traces need at least {sequence_length} rows; use {format_argument('lam', 0)}")
    is_logged = np.bincount(log.action[log.complete_mask], minlength=len(log.actions)) > 0
    if (unlogged_actions := np.flatnonzero(pi.any(0) & ~is_logged)).size:
        raise InputError(
            f"the policy takes {log.actions[unlogged_actions[0]]!r}, which the log never shows, so a network "
            "cannot estimate its value; `evaluate` returns bounds in that case"
        )
