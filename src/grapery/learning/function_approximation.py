"""Value function approximation: the base class and value estimates shared by the linear and neural learners."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.labels import Labels
from grapery.learning.evaluation_episodes import DEFAULT_TRIAL_FRACTION
from grapery.learning.learner import Learner, Metrics, StateDict, ValueEstimates
from grapery.learning.settings import evaluate_schedule
from grapery.learning.undiscounted import GreedyValues, select_training_discount
from grapery.methods import Method
from grapery.policies.actions import mask_illegal_actions, parse_action_mask
from grapery.policies.adapter import parse_observation_policy
from grapery.policies.observation_encoding import (
    EncodedObservation,
    ObservationLayout,
    ObservationPolicy,
    get_batch_item,
    to_feature_vector,
)
from grapery.policies.parametric import ParametricPolicy
from grapery.simulation.environment.action_selection import SoftmaxSelector, make_action_selector
from grapery.simulation.environment.encoders import FlatObservationEncoder, drop_unknown_mask_transitions
from grapery.simulation.environment.rollout import ActionFunction, create_runner
from grapery.simulation.environment.runner import EnvironmentRunner
from grapery.simulation.environment.spaces import get_action_set
from grapery.simulation.replay_buffer import ReplayBuffer
from grapery.simulation.sources import create_truncation_schedule
from grapery.simulation.transitions import TransitionBatch
from grapery.targets import mellowmax

METRIC_SAMPLE_SIZE = 1024  # replayed states over which a report's metrics are averaged


class FunctionApproximationLearner(Learner):
    """Learns from an environment's encoded observations, through a replay buffer."""

    default_trial_fraction = DEFAULT_TRIAL_FRACTION
    replay_buffer: ReplayBuffer
    layout: ObservationLayout | None
    sampler: EnvironmentRunner

    @property
    def runner(self) -> EnvironmentRunner:
        return self.sampler

    @property
    def policy_discount(self) -> float:
        return select_training_discount(self.config, self.replay_buffer)

    def _attach_environment(
        self, env: Any, layout: ObservationLayout | None, feature_function: Callable[..., Any] | None = None
    ) -> None:
        config = self.config
        self.actions = cast("Labels", get_action_set(env))  # the learner of an `ActionBox` reads no labels
        self.target_policy = self._parse_policy(config.policy, "policy", feature_function)
        self.behavior = self._parse_policy(config.get("behavior"), "behavior", feature_function)
        self.layout = layout
        self.encoder = FlatObservationEncoder(
            env, None if feature_function else layout, feature_function, self.target_policy
        )
        truncation = create_truncation_schedule(env, config.discount, config.get("horizon"))
        self.sampler = create_runner(env, self.encoder, truncation, config.rng)
        self.sampler.behavior = self.behavior
        self.initial_policy = config.get("start")
        if self.initial_policy is not None and list(self.initial_policy.action_labels) != list(self.actions):
            raise InputError("start has other actions than this environment; pass a policy that was learned on it")

    def _parse_policy(
        self, policy: Any, name: str, feature_function: Callable[..., Any] | None
    ) -> ObservationPolicy | None:
        if policy is None:
            return None
        return parse_observation_policy(policy, name, self.actions, feature_function is not None)

    def get_rollout_length(self, step_count: int) -> int:
        return self.schedule.get_rollout_length(step_count, self.schedule.value_period)

    def collect_transitions(self, count: int) -> TransitionBatch:
        transitions = self.sampler.sample(count)
        transitions.truncated[-1] = True  # the next batch may start in another sub-environment
        return transitions

    def store_transitions(self, transitions: TransitionBatch) -> None:
        self.replay_buffer.add(drop_unknown_mask_transitions(transitions))

    def make_random_selector(self, exploration: float) -> SoftmaxSelector:
        return SoftmaxSelector(lambda vectors: np.zeros((*vectors.shape[:-1], len(self.actions))), 1.0, exploration)

    def update_behavior(self, step_count: int, make_selector: Callable[[float], SoftmaxSelector]) -> None:
        """Set the sampler's action selector: `behavior`, else the fixed policy, else `make_selector(exploration)`."""
        exploration = evaluate_schedule(self.schedule.exploration, step_count)
        if self.behavior is not None:
            self.sampler.set_action_selector(make_action_selector(self.behavior))
        elif self.target_policy is not None:
            self.sampler.set_action_selector(make_action_selector(self.target_policy, exploration))
        else:
            selector = make_selector(exploration)
            self.sampler.set_action_selector(
                selector.select_action, partial(selector.select_actions, self.encoder.to_vectors)
            )

    @abstractmethod
    def make_score_function(self, snapshot: StateDict) -> Callable[[Array], Array]:
        """Return the function from observation vectors [D] or [N, D] to the policy's scores [A] or [N, A]."""

    def make_greedy_actor(self, snapshot: StateDict) -> ActionFunction:
        select_action = SoftmaxSelector(self.make_score_function(snapshot)).select_greedy_action
        return lambda observation, mask: select_action(self.encoder.encode(observation, mask))

    def get_evaluated_policy(self) -> Callable[[Any, Any], Array]:
        """Return the policy that the critic evaluates, as a function from (observation, mask) to probabilities."""
        if self.config.is_control:
            return replace(self.build_policies(self.create_snapshot())[1], masked=False)
        return _FixedPolicyFunction(self.config.policy, self.actions, self.encoder.feature_function, self.layout)

    def get_input_arrays(self) -> dict[str, Array]:
        # A key in stored checkpoints: never reword it.
        return {"the size of an observation": np.array([self.layout.size])} if self.layout else {}

    def get_state(self) -> StateDict:
        return {"replay": self.replay_buffer.get_state(), "masked": self.encoder.masked}

    def restore(self, state: StateDict) -> None:
        self.replay_buffer.restore(state["replay"])
        self.encoder.masked = state["masked"]


@dataclass
class _FixedPolicyFunction:
    """The user's fixed policy, as a function from observations and action masks to probabilities."""

    policy: Any
    actions: Labels
    feature_function: Callable[..., Any] | None
    layout: ObservationLayout | None

    def __call__(self, observation: Any, legal: Any) -> Array:
        if self.layout is None or (batch_size := self.layout.get_batch_size(observation)) is None:
            return self._compute_probabilities(observation, legal)
        masks = [None] * batch_size if legal is None else legal
        return np.array(
            [
                self._compute_probabilities(get_batch_item(observation, index), masks[index])
                for index in range(batch_size)
            ]
        )

    def _compute_probabilities(self, observation: Any, legal: Any) -> Array:
        if legal is None and self.layout is not None:
            legal = self.layout.extract_action_mask(observation)
        legal_mask = np.ones(len(self.actions), np.bool_) if legal is None else parse_action_mask(legal, self.actions)
        vector = np.zeros(0) if self.feature_function is None else to_feature_vector(observation, self.feature_function)
        raw_observation = np.asarray(observation) if isinstance(observation, list) else observation
        probabilities = parse_observation_policy(self.policy, "policy", self.actions, self.feature_function is not None)
        return probabilities(EncodedObservation(raw_observation, vector, legal_mask))


@dataclass
class ValueFunction:
    """Values and advantages as functions of an observation and an optional action mask.

    Attributes:
        q_function: Its scores are (Q - offset) / reward_scale, or the same of Psi.
        policy: The policy under which Q is averaged; None for mellowmax at the beta of `q_function`.
        gap_scale: The factor Z by which the gap term has scaled the advantages.
        undiscounted_values: Replaces the values, if training used a lower discount than the requested 1.
    """

    q_function: ParametricPolicy
    policy: Callable[[Any, Any], Array] | None
    gap_scale: float
    reward_scale: float = 1.0
    offset: float = 0.0
    undiscounted_values: GreedyValues | None = None

    def compute_values(self, observation: Any, legal: Any = None) -> Array | float:
        q = self._compute_q(observation, legal)
        if self.undiscounted_values is None:
            values = self.reward_scale * self._aggregate_actions(q, observation, legal) + self.offset
        else:
            values = self.undiscounted_values(observation, legal)
        return values if np.ndim(values) else float(values)

    def compute_advantages(self, observation: Any, legal: Any = None) -> Array:
        q = self._compute_q(observation, legal)
        return self.reward_scale * (q - self._aggregate_actions(q, observation, legal)[..., None]) / self.gap_scale

    def _compute_q(self, observation: Any, legal: Any) -> Array:
        layout = self.q_function.layout
        if legal is None and self.q_function.masked and not (layout and layout.mask_path):
            raise InputError("these estimates were learned under action masks; pass the current mask as legal=")
        return self.q_function.scores(observation, legal)

    def _aggregate_actions(self, q: Array, observation: Any, legal: Any) -> Array:
        if self.policy is None:
            return np.asarray(mellowmax(q, self.q_function.beta))
        return np.asarray(compute_expected_q(self.policy(observation, legal), q))

    def to_estimates(self, method: Method) -> ValueEstimates:
        return ValueEstimates(method, self.compute_values, self.compute_advantages)


def compute_expected_q(pi: Array, q: Array) -> Array:
    """Return sum_a pi(a) q(a) over the last axis. q may be infinite where pi is 0."""
    return (pi * np.where(pi > 0, q, 0)).sum(-1)


def compute_q_metrics(q: Array, legal: Array, values: Array, loss: float) -> Metrics:
    """Return the history's columns, from Q or Psi [N, A] at a sample of replayed states.

    The action gap is the best minus the second-best action value, not divided by the gap scale Z.
    """
    sorted_q = np.sort(mask_illegal_actions(q, legal)[legal.sum(1) > 1], 1)
    gap = float((sorted_q[:, -1] - sorted_q[:, -2]).mean()) if len(sorted_q) else np.nan
    return {"loss": loss, "mean_value": float(values.mean()), "action_gap": gap}
