"""Withholding the steps of diverged episodes from the replay buffer, early in a run.

Before an unstable system is controlled, its costs grow exponentially along an episode. They would set the scales of the
inputs and rewards, at which a network cannot resolve the small region where bounded actions can stabilise it.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from grapery.core.arrays import Array
from grapery.simulation.transitions import TransitionBatch

_INITIAL_COST_RATIO = 30.0  # of the cost limit to the largest absolute reward of an episode's first step
_DOUBLING_STEPS = 5000  # of the cost limit
_MAX_DOUBLINGS = 1000  # keeps the limit finite


@dataclass
class DivergenceFilter:
    """Drops each step that follows a cost above a limit, which grows exponentially with the number of steps.

    That is a truncation: whether a step is dropped does not depend on its own outcome, so rare costs are not biased.

    Attributes:
        open_observations: The next observations [N, D] of the last batch's truncated rows, which this one may continue.
        open_rewards: The rewards [N] of those rows.
    """

    open_observations: Array
    open_rewards: Array
    first_reward_scale: float = 0.0
    step_count: int = 0

    def filter_transitions(self, transitions: TransitionBatch) -> TransitionBatch:
        previous_rewards = self._find_previous_rewards(transitions)
        first_rewards = transitions.reward[np.isnan(previous_rewards)]
        self.first_reward_scale = float(np.abs(first_rewards).max(initial=self.first_reward_scale))
        self.step_count += len(previous_rewards)
        self.open_observations = transitions.next_state["numbers"][transitions.truncated]
        self.open_rewards = transitions.reward[transitions.truncated]
        growth = 2 ** min(self.step_count / _DOUBLING_STEPS, _MAX_DOUBLINGS)
        min_reward = -_INITIAL_COST_RATIO * growth * self.first_reward_scale or -math.inf
        truncated = transitions.truncated | (transitions.reward < min_reward)
        return transitions._replace(truncated=truncated).select(~(previous_rewards < min_reward))

    def _find_previous_rewards(self, transitions: TransitionBatch) -> Array:
        """Return the reward of the step before each row, or NaN for the first step of an episode."""
        previous_rewards = np.roll(transitions.reward, 1)
        for row in np.flatnonzero(np.roll(transitions.terminated | transitions.truncated, 1)):
            matches = self.open_rewards[(self.open_observations == transitions.state["numbers"][row]).all(1)]
            previous_rewards[row] = matches[0] if matches.size else math.nan
        return previous_rewards

    def get_state(self) -> dict[str, Any]:
        return {
            "open_observations": self.open_observations,
            "open_rewards": self.open_rewards,
            "first_reward_scale": self.first_reward_scale,
            "step_count": self.step_count,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.open_observations = state["open_observations"]
        self.open_rewards = state["open_rewards"]
        self.first_reward_scale = state["first_reward_scale"]
        self.step_count = state["step_count"]
