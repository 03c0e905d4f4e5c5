"""The trainer of an agent for continuous actions, and its value estimates."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from grapery.core.arrays import Array
from grapery.learning.config import LearningConfig
from grapery.learning.learner import Metrics
from grapery.learning.neural.continuous.agents import ContinuousAgent, ContinuousAgentFactory
from grapery.learning.neural.continuous.ensemble import Ensemble
from grapery.learning.neural.continuous.policy import ContinuousNeuralPolicy
from grapery.learning.neural.continuous.updates import ContinuousBatch
from grapery.learning.neural.networks import Network, Tensor
from grapery.learning.neural.trainer import RecordFlattener, Trainer
from grapery.learning.neural.updates import TrainingSpec, count_iterations
from grapery.policies.continuous import ActionBox
from grapery.simulation.transitions import TransitionBatch

_EXPECTATION_PAIR_COUNT = 8  # antithetic pairs of actions in an estimate of V


@dataclass
class ContinuousValueFunction:
    """V and the advantages of the stochastic `policy`.

    Attributes:
        critic: The last output of each member is (Q - offset) / reward_scale.
        gap_scale: The factor Z by which the gap term has scaled that output's advantages.
    """

    policy: ContinuousNeuralPolicy
    critic: Ensemble
    weights: Array
    gap_scale: float
    reward_scale: float
    offset: float = 0.0

    def compute_values(self, observation: Any) -> Array | float:
        values = self.reward_scale * self.estimate_values(self.policy.flatten_observations(observation)) + self.offset
        return values if np.ndim(values) else float(values)

    def compute_advantages(self, observation: Any, action: Any) -> Array:
        vectors = self.policy.flatten_observations(observation)
        actions = self.policy.action_box.parse_actions(action, "action", len(np.atleast_2d(vectors)))
        return self.reward_scale * self.estimate_advantages(vectors, actions.reshape(*vectors.shape[:-1], -1))

    def estimate_advantages(self, vectors: Array, actions: Array) -> Array:
        """Return Q - V in the critic's units, without the gap term, at `vectors` [..., D] and `actions` [..., K]."""
        q = self._make_q_function(vectors)(self.policy.action_box.to_unit_actions(actions))
        return (q - self.estimate_values(vectors)) / self.gap_scale

    def estimate_values(self, vectors: Array) -> Array:
        """Return the mean of Q under the policy. The sample of actions is fixed, so that a call is repeatable."""
        noise = np.random.default_rng(0).standard_normal((_EXPECTATION_PAIR_COUNT, len(self.policy.action_box)))
        noise /= np.sqrt((noise * noise).mean(0))
        pi = self.policy.compute_distribution(vectors)
        compute_q = self._make_q_function(vectors)
        return np.mean([compute_q(pi.sample(np, row)[0]) for row in (*noise, *-noise)], 0)

    def _make_q_function(self, vectors: Array) -> Callable[[Array], Array]:
        """Return the critic as a function of unit actions."""
        x = self.policy.normalizer.make_transform()(vectors)
        compute_outputs = self.critic.make_inference_function(self.weights)

        def compute_q(unit_actions: Array) -> Array:
            outputs = compute_outputs(np.concatenate([x, unit_actions], -1, dtype=np.float32))
            return self.critic.split_outputs(outputs)[..., -1].mean(-1)

        return compute_q


class ContinuousTrainer(Trainer):
    """`network` is the actor."""

    agent: ContinuousAgent
    max_shrink_ratio = 4.0  # a regulator needs precision in the small range to which it confines the state

    def __init__(
        self,
        config: LearningConfig,
        network: Network,
        value_period: int,
        flatten_records: RecordFlattener,
        observation_dtype: type,
        action_box: ActionBox,
    ) -> None:
        super().__init__(config, network, value_period, flatten_records, observation_dtype)
        self._action_box = action_box

    def _create_agent(self, spec: TrainingSpec, weights: Array) -> ContinuousAgent:
        return self._config.resolve_method().accept(ContinuousAgentFactory(self._config, spec, weights))

    def update_normalizer(self, get_observations: Callable[[], Array] | None) -> None:
        """Also keep the policy across a refit, which would otherwise multiply a controller's gain."""
        old = self.normalizer
        super().update_normalizer(get_observations)
        if get_observations is None:
            return
        numbers = slice(self.network.layout.pixel_count, None)
        was_set = old.scale > 0
        divisor = np.where(was_set, old.scale, 1)
        factors = np.where(was_set, self.normalizer.scale / divisor, 1)
        shifts = np.where(was_set, (self.normalizer.centre - old.centre) / divisor, 0)
        self.agent.transform_inputs(factors[numbers], shifts[numbers])

    def _build_batch(self, transitions: TransitionBatch) -> Any:
        normalize = self.normalizer.make_transform()
        with np.errstate(divide="ignore"):
            log_densities = np.log(transitions.behavior_prob)
        columns = (
            normalize(self._flatten_records(transitions.state)),
            normalize(self._flatten_records(transitions.next_state)),
            self._action_box.to_unit_actions(transitions.action),
            transitions.reward / self.agent.reward_scale,
            log_densities,
            transitions.terminated,
            transitions.truncated,
            *self._config.rng.standard_normal((2, *transitions.action.shape), np.float32),
        )
        iteration_count = count_iterations(self.batches, self.agent.batches_per_iteration)
        return ContinuousBatch(*(_split_sequences(column, iteration_count) for column in columns))

    def build_actor_policy(self, weights: Tensor) -> ContinuousNeuralPolicy:
        return ContinuousNeuralPolicy(self.network, np.asarray(weights), self.normalizer, self._action_box, True)

    def build_critic(self, offset: float = 0.0) -> ContinuousValueFunction:
        agent = self.agent
        return ContinuousValueFunction(
            self.build_actor_policy(agent.actor.average_weights),
            agent.critic_network,
            np.asarray(agent.q_weights),
            agent.gap_scale,
            agent.reward_scale,
            offset,
        )

    def _compute_value_metrics(self, states: Array, loss: float) -> Metrics:
        values = self.build_critic().estimate_values(self._flatten_records(states))
        return {"loss": loss, "mean_value": self.agent.reward_scale * float(values.mean()), "action_gap": np.nan}

    def _compute_mean_td_error(self, transitions: TransitionBatch) -> float:
        critic = self.build_critic()
        vectors = self._flatten_records(transitions.state)
        q_taken = critic.estimate_values(vectors) + critic.estimate_advantages(vectors, transitions.action)
        next_values = critic.estimate_values(self._flatten_records(transitions.next_state))
        backed_up = transitions.reward / self.agent.reward_scale + self._config.discount * next_values
        return float(np.mean(backed_up - q_taken))


def _split_sequences(column: Array, count: int) -> Array:
    """Return `column` [T, B, ...] as [count, T, B / count, ...], in float32 unless it is Boolean."""
    parts = column.reshape(len(column), count, -1, *column.shape[2:]).swapaxes(0, 1)
    return np.ascontiguousarray(parts, np.bool_ if column.dtype == np.bool_ else np.float32)
