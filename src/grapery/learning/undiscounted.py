"""Control at discount 1 with function approximation.

On a cycle whose rewards sum to 0, the undiscounted backup is no contraction. The maximum's overestimation accumulates
there without bound, and even with exact values the cycle ties with termination, so a greedy policy may never
terminate. Where the replayed steps allow such a cycle, the learners therefore train at a lower discount. At the end
they estimate the undiscounted values of the greedy policy pi by fitted Q evaluation, starting from the trained weights:

    Q(s, a) = E[r + Q(s', pi(s'))],    V(s) = Q(s, pi(s)).

That recursion has no maximum, so its errors do not accumulate in one direction.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg

from grapery.core.arrays import Array
from grapery.learning.config import LearningConfig
from grapery.policies.parametric import ParametricPolicy
from grapery.simulation.replay_buffer import ReplayBuffer
from grapery.simulation.transitions import TransitionBatch

TRAINING_DISCOUNT = 0.99
EVALUATION_BACKUPS = 200  # each adds one step of lookahead; twice the horizon of TRAINING_DISCOUNT
_COUNTER_SAMPLE_SIZE = 2048  # the latest transitions, to which a step counter is fitted
_MIN_SAMPLES_PER_INPUT = 4  # with fewer, least squares could fit a counter to noise
_COUNTER_ATOL = 0.1  # in steps
_RIDGE = 1e-10
_MIN_FULL_EPISODE_COUNT = 5  # fewer episodes could share the greatest length by chance


def select_training_discount(config: LearningConfig, replay: ReplayBuffer) -> float:
    """Return the requested discount, unless it is 1 in control and the replayed steps allow a zero-sum cycle."""
    if config.discount < 1 or not config.is_control:
        return config.discount
    transitions = replay.ring.select(slice(len(replay)))
    rewards = transitions.reward[~transitions.terminated]
    has_one_sign = (rewards > 0).all() or (rewards < 0).all()
    return 1.0 if has_one_sign or _has_finite_horizon(transitions, replay) else TRAINING_DISCOUNT


def _has_finite_horizon(transitions: TransitionBatch, replay: ReplayBuffer) -> bool:
    """Return whether a linear function of the observation counts the steps, and episodes terminate at its maximum."""
    coefficients = _fit_step_counter(replay.get_latest(_COUNTER_SAMPLE_SIZE))
    if coefficients is None:
        return False
    steps, next_steps = (states["numbers"] @ coefficients for states in (transitions.state, transitions.next_state))
    is_counted = np.abs(next_steps - steps - 1) < _COUNTER_ATOL
    is_last = steps > steps.max() - _COUNTER_ATOL
    return is_last.sum() >= _MIN_FULL_EPISODE_COUNT and (transitions.terminated | is_counted & ~is_last).all()


def _fit_step_counter(transitions: TransitionBatch) -> Array | None:
    """Return coefficients [D] of a function that each non-terminal step increases by 1, or None if there is none."""
    continuing = transitions.select(~transitions.terminated)
    changes = continuing.next_state["numbers"].astype(np.float64) - continuing.state["numbers"]
    if len(changes) < _MIN_SAMPLES_PER_INPUT * changes.shape[1] or not changes.any(1).all():
        return None
    gram = changes.T @ changes
    ridge = np.diag(np.where(gram.diagonal() > 0, _RIDGE * gram.diagonal(), 1))
    coefficients = linalg.cho_solve(linalg.cho_factor(gram + ridge), changes.sum(0))
    return coefficients if np.abs(changes @ coefficients - 1).max() < _COUNTER_ATOL else None


def needs_final_evaluation(config: LearningConfig, replay: ReplayBuffer) -> bool:
    """Return whether training lowered the discount, and undiscounted values exist, which requires a termination."""
    is_discounted = select_training_discount(config, replay) < config.discount
    return is_discounted and bool(replay.ring.terminated[: len(replay)].any())


@dataclass
class GreedyValues:
    """Q(s, pi(s)) as a function of an observation. The scores of `q_function` are Q in units of `reward_scale`."""

    policy: ParametricPolicy
    q_function: ParametricPolicy
    reward_scale: float = 1.0

    def __call__(self, observation: Any, legal: Any) -> Array:
        actions = self.policy.scores(observation, legal).argmax(-1, keepdims=True)
        q = self.q_function.scores(observation, legal)
        return self.reward_scale * np.take_along_axis(q, actions, -1)[..., 0]
