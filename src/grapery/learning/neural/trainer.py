"""The trainer of a neural agent: normalisation, batch sampling and metrics, for any source of transitions."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError, NotConverged
from grapery.core.labels import Labels
from grapery.core.memory import require_memory
from grapery.learning.config import LearningConfig
from grapery.learning.function_approximation import (
    METRIC_SAMPLE_SIZE,
    ValueFunction,
    compute_expected_q,
    compute_q_metrics,
)
from grapery.learning.learner import Metrics, StateDict
from grapery.learning.neural.agents import NeuralAgent, NeuralAgentFactory, NeuralCVIAgent
from grapery.learning.neural.networks import Network, Tensor
from grapery.learning.neural.normalization import DEFAULT_MAX_SHRINK_RATIO, Normalizer, RunningRewardRMS
from grapery.learning.neural.policy import NeuralPolicy
from grapery.learning.neural.updates import TrainingBatch, TrainingSpec, count_iterations
from grapery.learning.settings import evaluate_schedule
from grapery.learning.undiscounted import (
    EVALUATION_BACKUPS,
    GreedyValues,
    needs_final_evaluation,
    select_training_discount,
)
from grapery.methods import CVI
from grapery.policies.actions import compute_softmax, mask_illegal_actions
from grapery.simulation.replay_buffer import ReplayBuffer
from grapery.simulation.transitions import TransitionBatch
from grapery.targets import mellowmax

DEFAULT_VALUE_PERIOD = 128
_DEFAULT_LEARNING_RATE = 2e-3
_DEFAULT_BATCH_SIZE = 128
_REPLAY_RATIO = 64  # samples fitted per environment step
_IMAGE_REPLAY_RATIO = 8
_BYTES_PER_NUMBER = 32  # per input of an update's observations, including copies
_OFFSET_SAMPLE_SIZE = 16_384

RecordFlattener = Callable[[Array], Array]  # from state records to flat observations


class Trainer:
    """Owns a `NeuralAgent` and its `Normalizer`, and builds its batches from a replay buffer."""

    max_shrink_ratio = DEFAULT_MAX_SHRINK_RATIO

    def __init__(
        self,
        config: LearningConfig,
        network: Network,
        value_period: int,
        flatten_records: RecordFlattener,
        observation_dtype: type,
    ) -> None:
        self._config = config
        self._flatten_records = flatten_records
        self.network = network
        self.learning_rate = config.get("learning_rate", _DEFAULT_LEARNING_RATE)
        self.batch_size = config.get("batch_size", _DEFAULT_BATCH_SIZE)
        replayed_count = value_period * (_IMAGE_REPLAY_RATIO if network.layout.pixel_count else _REPLAY_RATIO)
        self.batches = config.get("batches", math.ceil(replayed_count / self.batch_size))
        self._samples_per_update = self.batches * self.batch_size
        numbers_per_sample = network.layout.size + network.n_actions
        require_memory(
            _BYTES_PER_NUMBER * self._samples_per_update * numbers_per_sample, "a value update", "lower batches"
        )
        start = config.get("start")
        weights = network.initialize_weights(config.seed) if start is None else start.weights
        self.agent = self._create_agent(TrainingSpec(network, self.batch_size), weights)
        if self._samples_per_update % self.agent.sequence_length:
            raise InputError(f"with lam above 0, make batch_size a multiple of {self.agent.sequence_length}")
        self.normalizer = Normalizer.create_unfitted(network, observation_dtype) if start is None else start.normalizer
        self.agent.reward_scale = self.normalizer.reward_scale or 1.0
        self.reward_rms = RunningRewardRMS()

    def _create_agent(self, spec: TrainingSpec, weights: Array) -> NeuralAgent:
        return self._config.resolve_method().accept(NeuralAgentFactory(self._config, spec, weights))

    def update_normalizer(self, get_observations: Callable[[], Array] | None) -> None:
        """Update the reward scale, and unless `get_observations` is None, refit the inputs to its result [N, D]."""
        if get_observations is not None and self.network.needs_normalization:
            self.normalizer = self.normalizer.fit(get_observations(), self.network.layout, self.max_shrink_ratio)
        if (reward_scale := self.reward_rms.choose_scale(self.normalizer.reward_scale)) != self.normalizer.reward_scale:
            if self.normalizer.reward_scale:
                self.agent.rescale_rewards(reward_scale)
            self.agent.reward_scale = reward_scale
            self.normalizer = replace(self.normalizer, reward_scale=reward_scale)

    def sample_batch(self, replay: ReplayBuffer) -> TrainingBatch:
        sequence_length = self.agent.sequence_length
        self.agent.discount = np.float32(select_training_discount(self._config, replay))
        indices = replay.sample_sequence_indices(
            sequence_length, self._samples_per_update // sequence_length, self._config.rng
        )
        return self._build_batch(replay.gather(indices))

    def _build_batch(self, transitions: TransitionBatch) -> TrainingBatch:
        normalize = self.normalizer.make_transform()
        target_probabilities = (
            () if self._config.is_control else (transitions.state["pi"], transitions.next_state["pi"])
        )
        return TrainingBatch(
            normalize(self._flatten_records(transitions.state)),
            normalize(self._flatten_records(transitions.next_state)),
            np.ascontiguousarray(transitions.state["legal"]),
            np.ascontiguousarray(transitions.next_state["legal"]),
            transitions.action,
            (transitions.reward / self.agent.reward_scale).astype(np.float32),
            transitions.behavior_prob.astype(np.float32),
            transitions.terminated,
            transitions.truncated,
            *(pi.astype(np.float32) for pi in target_probabilities),
        )

    def update(self, batch: TrainingBatch, step_count: int) -> None:
        self.agent.update(batch, evaluate_schedule(self.learning_rate, step_count))

    def build_policy(self, weights: Tensor, actions: Labels, masked: bool = False) -> NeuralPolicy:
        return NeuralPolicy(self.network, np.asarray(weights), self.normalizer, actions, self.agent.beta, masked)

    def compute_q_and_values(self, states: Array) -> tuple[Array, Array]:
        """Return Q or Psi [N, A] and V [N] at the records `states`, divided by the reward scale."""
        agent = self.agent
        vectors = self._flatten_records(states)
        actions = range(self.network.n_actions)
        q = mask_illegal_actions(self.build_policy(agent.q_weights, actions).score_rows(vectors), states["legal"])
        if agent.uses_mellowmax:
            return q, mellowmax(q, agent.beta)
        if not self._config.is_control:
            return q, compute_expected_q(states["pi"], q)
        logits = self.build_policy(agent.actor.average_weights, actions).score_rows(vectors)
        return q, compute_expected_q(compute_softmax(mask_illegal_actions(logits, states["legal"]), 1.0), q)

    def compute_metrics(self, replay: ReplayBuffer, step_count: int) -> Metrics:
        if not all(np.isfinite(leaf).all() for leaf in self.agent.get_arrays()):
            raise NotConverged(f"{self.agent.method!r} diverged within {step_count:,} steps; lower learning_rate")
        if not self.agent.critic.update_count:
            return dict.fromkeys(("loss", "mean_value", "action_gap"), math.nan)
        loss = self.agent.reward_scale**2 * float(self.agent.critic.loss)
        return self._compute_value_metrics(replay.select_evenly_spaced(METRIC_SAMPLE_SIZE).state, loss)

    def _compute_value_metrics(self, states: Array, loss: float) -> Metrics:
        reward_scale = self.agent.reward_scale
        q, values = self.compute_q_and_values(states)
        return compute_q_metrics(reward_scale * q, states["legal"], reward_scale * values, loss)

    def estimate_value_offset(self, replay: ReplayBuffer) -> float:
        """Return the constant to add to all values, or 0 if any replayed episode has terminated.

        Without terminations, the slowest-decaying error is a constant, which each update multiplies only by the
        discount. It does not affect the policy, and equals the mean TD error / (1 - discount).
        """
        discount = self._config.discount
        if discount == 1 or not self.agent.critic.update_count or replay.get_all().terminated.any():
            return 0.0
        transitions = replay.select_evenly_spaced(
            METRIC_SAMPLE_SIZE if self.network.layout.pixel_count else _OFFSET_SAMPLE_SIZE
        )
        return self.agent.reward_scale * self._compute_mean_td_error(transitions) / (1 - discount)

    def _compute_mean_td_error(self, transitions: TransitionBatch) -> float:
        q, values = self.compute_q_and_values(transitions.state)
        q_taken = q[np.arange(len(q)), transitions.action]
        next_values = self.compute_q_and_values(transitions.next_state)[1]
        backed_up = transitions.reward / self.agent.reward_scale + self._config.discount * next_values
        return float(np.mean(self.agent.get_scaled_method().update(backed_up, q_taken - values) - q_taken))

    def fit_undiscounted_values(self, replay: ReplayBuffer, actions: Labels) -> GreedyValues | None:
        """Evaluate the greedy policy at discount 1, by value iteration in which only its action is legal."""
        agent = self.agent
        if not agent.critic.update_count or not needs_final_evaluation(self._config, replay):
            return None
        policy = self.build_policy(agent.actor.average_weights, actions)
        evaluator = NeuralCVIAgent(CVI(alpha=0, beta=math.inf), agent.spec, 1.0, np.asarray(agent.q_weights))
        backup_count = min(EVALUATION_BACKUPS, int(agent.critic.update_count))  # no longer than the training took
        for _ in range(math.ceil(backup_count / count_iterations(self.batches))):
            transitions = replay.gather(replay.sample_sequence_indices(1, self._samples_per_update, self._config.rng))
            next_states = transitions.next_state[0]
            scores = mask_illegal_actions(policy.score_rows(self._flatten_records(next_states)), next_states["legal"])
            is_greedy = np.arange(len(actions)) == scores.argmax(1, keepdims=True)
            batch = self._build_batch(transitions)._replace(legal_next=is_greedy[None])
            evaluator.update(batch, _DEFAULT_LEARNING_RATE if callable(self.learning_rate) else self.learning_rate)
        return GreedyValues(policy, self.build_policy(evaluator.q_weights, actions), agent.reward_scale)

    def build_value_function(
        self, actions: Labels, get_policy: Callable[[], Callable[..., Array]], offset: float, masked: bool = False
    ) -> ValueFunction:
        """Return the value estimates. `get_policy` returns the evaluated policy, and is called only for a critic."""
        agent = self.agent
        evaluated_policy = None if agent.uses_mellowmax else get_policy()
        return ValueFunction(
            self.build_policy(agent.q_weights, actions, masked),
            evaluated_policy,
            agent.gap_scale,
            agent.reward_scale,
            offset,
        )

    def get_resolved_defaults(self) -> StateDict:
        rate = {} if callable(self.learning_rate) else {"learning_rate": self.learning_rate}
        return rate | {
            "batch_size": self.batch_size,
            "batches": self.batches,
            "layout": self.network.layout.to_stored(),
        }

    def get_state(self) -> StateDict:
        return {
            "trained": {str(index): np.asarray(array) for index, array in enumerate(self.agent.get_arrays())},
            "units": self.normalizer.to_stored(),
            "reward_size": {"squares": self.reward_rms.sum_of_squares, "count": self.reward_rms.count},
            **self.network.compute_fingerprint(self.agent.actor.weights),
        }

    def restore(self, state: StateDict) -> None:
        stored = list(state["trained"].values())
        has_same_shapes = [array.shape for array in self.agent.get_arrays()] == [array.shape for array in stored]
        if not has_same_shapes or not self.network.matches_fingerprint(stored[0], state):  # the actor's weights
            raise InputError(
                "the checkpoint is from a run with another network; pass the same network, or use another directory"
            )
        self.agent.set_arrays(iter(stored))
        self.normalizer = Normalizer.from_stored(state["units"])
        self.agent.reward_scale = self.normalizer.reward_scale or 1.0
        self.reward_rms = RunningRewardRMS(
            sum_of_squares=state["reward_size"]["squares"], count=state["reward_size"]["count"]
        )
