"""The learner for an environment whose actions are a Box."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.hints import format_argument
from grapery.learning.config import LearningConfig
from grapery.learning.learner import StateDict, ValueEstimates
from grapery.learning.neural.continuous.divergence import DivergenceFilter
from grapery.learning.neural.continuous.policy import ContinuousNeuralPolicy
from grapery.learning.neural.continuous.trainer import ContinuousTrainer
from grapery.learning.neural.learners import EXPLORATION_DECAY_STEPS, NeuralLearner
from grapery.learning.neural.networks import Network
from grapery.learning.neural.normalization import Normalizer
from grapery.learning.settings import NETWORK_SETTINGS, REPLAY_SETTINGS, SAMPLING_SETTINGS, evaluate_schedule
from grapery.policies.continuous import ActionBox
from grapery.policies.observation_encoding import ObservationLayout
from grapery.simulation.environment.continuous_selection import PersistentExplorer
from grapery.simulation.environment.rollout import ActionFunction
from grapery.simulation.replay_buffer import ReplayBuffer
from grapery.simulation.transitions import TransitionBatch

_WIDE_LAYERS = 128, 128
_MAX_NARROW_INPUT_COUNT = 8  # up to this many inputs, wide layers only cost time


class _RecentReplayBuffer(ReplayBuffer):
    """Retains only the newer half of a run.

    Random actions can drive a system to costs that are orders of magnitude above a good policy's. Their squared errors
    would dominate the loss for the whole run.
    """

    def __len__(self) -> int:
        return min(super().__len__(), max(self.total_added // 2, EXPLORATION_DECAY_STEPS))

    def select_evenly_spaced(self, max_count: int, latest_count: int | None = None) -> TransitionBatch:
        return super().select_evenly_spaced(max_count, latest_count or len(self))


class ContinuousLearner(NeuralLearner):
    supported_settings = tuple(
        name for name in (*SAMPLING_SETTINGS, *REPLAY_SETTINGS, *NETWORK_SETTINGS) if name != "behavior"
    )
    error_context = "with continuous actions"
    default_exploration = 0.0  # the policy's own noise remains
    replay_buffer_class = _RecentReplayBuffer
    trainer: ContinuousTrainer

    def __init__(self, config: LearningConfig, env: Any, action_box: ActionBox) -> None:
        _reject_unsupported_arguments(config)
        self._action_box = action_box
        self._explorer = PersistentExplorer(action_box, getattr(env, "num_envs", 1), config.rng)
        self._divergence_filter = DivergenceFilter(np.zeros((0, 1)), np.zeros(0))
        super().__init__(config, env)

    def _count_outputs(self, env: Any) -> int:
        return 2 * len(self._action_box)

    def _choose_default_widths(self, layout: ObservationLayout) -> tuple[int, ...] | None:
        return None if layout.pixel_count or layout.size <= _MAX_NARROW_INPUT_COUNT else _WIDE_LAYERS

    def _create_trainer(self, network: Network, value_period: int) -> ContinuousTrainer:
        encoder = self.encoder
        return ContinuousTrainer(
            self.config, network, value_period, encoder.to_vectors, encoder.feature_dtype, self._action_box
        )

    def store_transitions(self, transitions: TransitionBatch) -> None:
        super().store_transitions(self._divergence_filter.filter_transitions(transitions))

    def update(self, step_count: int) -> None:
        if self.is_report_due(step_count):  # the reward scale follows the buffer, which drops early costs
            self.trainer.reward_rms.refit(self.replay_buffer.get_all().reward)
        super().update(step_count)

    def _refresh_behavior(self, step_count: int) -> None:
        explorer = self._explorer
        exploration = self._compute_exploration_rate(
            step_count, evaluate_schedule(self.schedule.exploration, step_count)
        )
        explorer.set_policy(self.trainer.build_actor_policy(self.trainer.agent.actor.weights), exploration)
        self.sampler.set_action_selector(
            explorer.select_action, partial(explorer.select_actions, self.encoder.to_vectors)
        )

    def make_greedy_actor(self, snapshot: StateDict) -> ActionFunction:
        policy = self.build_policies(snapshot)[0]
        return lambda observation, mask: policy.select_actions(self.encoder.encode(observation, mask).vector, None)[0]

    def build_policies(self, snapshot: StateDict) -> tuple[Any, Any]:
        normalizer = Normalizer.from_stored(snapshot["units"])
        policy = ContinuousNeuralPolicy(self.trainer.network, snapshot["weights"], normalizer, self._action_box)
        return policy, replace(policy, is_stochastic=True)

    def build_estimates(self, step_count: int) -> ValueEstimates:
        critic = self.trainer.build_critic(self.trainer.estimate_value_offset(self.replay_buffer))
        return ValueEstimates(self.trainer.agent.resolve_method(), critic.compute_values, critic.compute_advantages)

    def get_input_arrays(self) -> dict[str, Array]:
        # A key in stored checkpoints: never reword it.
        bounds = np.array([self._action_box.low, self._action_box.high])
        return super().get_input_arrays() | {"the bounds of an action": bounds}

    def get_state(self) -> StateDict:
        state = {"explorer": self._explorer.get_state(), "divergence_filter": self._divergence_filter.get_state()}
        return super().get_state() | state

    def restore(self, state: StateDict) -> None:
        super().restore(state)
        self._explorer.restore(state["explorer"])
        self._divergence_filter.restore(state["divergence_filter"])


def _reject_unsupported_arguments(config: LearningConfig) -> None:
    if not config.is_control:
        raise InputError(
            "learn cannot fit the values of a fixed policy with continuous actions; omit policy, or estimate its "
            "return with gy.score"
        )
    if config.discount == 1:
        raise InputError(
            f"discount is 1, and continuous actions need a lower one; pass {format_argument('discount', 0.999)}"
        )
    if callable(config.get("network")):
        raise InputError("network is a module, and continuous actions need an actor and a critic; pass their widths")
