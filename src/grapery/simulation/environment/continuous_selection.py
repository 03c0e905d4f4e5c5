"""Selecting a continuous action: by a user's policy, or by a learner's policy with persistent exploration."""

import math
from collections.abc import Callable

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.policies.adapter import unwrap_policy
from grapery.policies.continuous import ActionBox, ContinuousPolicy
from grapery.policies.functions import has_step_parameter
from grapery.policies.observation_encoding import EncodedObservation
from grapery.simulation.environment.action_log import SampledAction
from grapery.simulation.environment.encoders import EncodedBatch
from grapery.simulation.environment.runner import ActionSelector

_MAX_REPEAT_COUNT = 64
_REPEAT_PROBABILITY = 2 / _MAX_REPEAT_COUNT  # so that half of the exploratory steps are repeats
_MEAN_DURATION = 1 + _REPEAT_PROBABILITY * _MAX_REPEAT_COUNT / 2  # steps of an exploratory action


def make_continuous_selector(policy: object, box: ActionBox, rng: np.random.Generator) -> ActionSelector:
    """Return the selector of "uniform", a learned policy, a function of the observation, or one fixed action."""
    policy = unwrap_policy(policy)
    if isinstance(policy, str) and policy == "uniform":
        return lambda encoded, _: (box.from_unit_actions(rng.uniform(-1, 1, len(box))), 1.0)
    if isinstance(policy, ContinuousPolicy):
        if (policy.action_box.low, policy.action_box.high) != (box.low, box.high):
            raise InputError(f"policy acts in {policy.action_box}; pass one that acts in {box}")
        return lambda encoded, _: policy.select_actions(policy.flatten_observations(encoded.observation), rng)
    if hasattr(policy, "action_labels") or has_step_parameter(policy, 1):
        raise InputError(
            f"policy has finite actions or depends on the step; pass a function from an observation to an action "
            f"in {box}"
        )
    if callable(policy):
        return lambda encoded, _: (box.parse_actions(policy(encoded.observation), "the policy's action")[0], math.inf)
    action = box.parse_actions(policy, "policy")[0]
    return lambda encoded, _: (action, math.inf)


class PersistentExplorer:
    """Follows a policy, except in a fraction of the steps, when it takes a uniform action, and may repeat it.

    Independent noise cancels out in a system with inertia, and repetition does not (Dabney et al., arXiv:2006.01782).
    With only repeats, the early data would lack the states near the start, where the first policies must act.
    A repeated action is a point mass, so its density is inf and it cuts a trace.
    """

    def __init__(self, box: ActionBox, env_count: int, rng: np.random.Generator) -> None:
        self._box = box
        self._rng = rng
        self._actions = np.tile(box.centre, (env_count, 1))
        self._remaining_steps = np.zeros(env_count, np.int64)

    def set_policy(self, policy: ContinuousPolicy, exploration: float) -> None:
        self._policy = policy
        self._start_probability = exploration / (exploration + (1 - exploration) * _MEAN_DURATION)

    def _select_exploratory_action(self, env_index: int) -> SampledAction:
        if self._remaining_steps[env_index]:
            self._remaining_steps[env_index] -= 1
            return self._actions[env_index].copy(), math.inf
        self._actions[env_index] = action = self._box.from_unit_actions(self._rng.uniform(-1, 1, len(self._box)))
        if self._rng.random() < _REPEAT_PROBABILITY:
            self._remaining_steps[env_index] = self._rng.integers(_MAX_REPEAT_COUNT + 1)
        return action, 1.0

    def select_action(self, encoded: EncodedObservation, draw: float) -> SampledAction:
        if draw < self._start_probability or self._remaining_steps[0]:
            return self._select_exploratory_action(0)
        action, density = self._policy.select_actions(encoded.vector, self._rng)
        return action, float(density)

    def select_actions(
        self, to_vectors: Callable[[Array], Array], batch: EncodedBatch, env_indices: Array, draws: Array
    ) -> tuple[Array, Array]:
        """Return actions and their densities at `env_indices`. `to_vectors` flattens the batch's records."""
        actions, policy_densities = self._policy.select_actions(to_vectors(batch.states[env_indices]), self._rng)
        densities = np.array(policy_densities)
        for row in np.flatnonzero((draws < self._start_probability) | (self._remaining_steps[env_indices] > 0)):
            actions[row], densities[row] = self._select_exploratory_action(env_indices[row])
        return actions, densities

    def get_state(self) -> dict[str, Array]:
        return {"actions": self._actions, "remaining_steps": self._remaining_steps}

    def restore(self, state: dict[str, Array]) -> None:
        self._actions = state["actions"]
        self._remaining_steps = state["remaining_steps"]
