"""Discrete action sets, action masks, and distributions over actions.

The action set of a policy over observations is a range, or the Cartesian product of ranges. Distributions lie along
the last axis of an array.
"""

import itertools
import math
from typing import Any

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.labels import Labels

MAX_ACTION_COUNT = 4096  # of a product, since a policy has a separate score for each combination


def get_action_ranges(labels: Labels) -> list[range]:
    """Return the ranges whose Cartesian product is `labels`."""
    if isinstance(labels, range):
        return [labels]
    return [range(first, last + 1) for first, last in zip(labels[0], labels[-1], strict=True)]


def is_range_product(labels: Labels) -> bool:
    try:
        return bool(labels) and list(itertools.product(*get_action_ranges(labels))) == list(labels)
    except TypeError, ValueError:
        return False


def serialize_actions(labels: Labels) -> list[int] | list[list[int]]:
    """Return [start, stop] for a range, or a list of those for a product."""
    bounds = [[factor.start, factor.stop] for factor in get_action_ranges(labels)]
    return bounds[0] if isinstance(labels, range) else bounds


def deserialize_actions(stored: list[Any]) -> Labels:
    if isinstance(stored[0], int):
        return range(*stored)
    return list(itertools.product(*(range(*bounds) for bounds in stored)))


def parse_action_mask(mask: object, labels: Labels) -> Array:
    """Return `mask` as Booleans [A].

    For a product, `mask` has one mask per factor, in a tuple or concatenated, or else one flag per combination.
    """
    factor_sizes = [len(factor) for factor in get_action_ranges(labels)]
    is_product = len(factor_sizes) > 1
    try:
        if is_product and isinstance(mask, tuple | list) and len(mask) == len(factor_sizes):
            flags = np.concatenate(mask) != 0
        else:
            flags = np.asarray(mask, np.float64) != 0
    except TypeError, ValueError:
        flags = np.zeros(0, np.bool_)
    if is_product and flags.shape == (sum(factor_sizes),):
        factor_masks = np.split(flags, np.cumsum(factor_sizes)[:-1])
        return np.logical_and.reduce(np.meshgrid(*factor_masks, indexing="ij")).ravel()
    if flags.size != len(labels):
        raise InputError(f"the action mask is {mask!r}; pass a flag for each of the {len(labels)} actions")
    return flags.ravel()


def make_uniform_policy(legal: Array) -> Array:
    """Return the uniform distribution over each row's legal actions, or zeros if it has none."""
    return legal / np.maximum(legal.sum(-1, keepdims=True), 1)


def restrict_to_legal(probabilities: Array, legal: Array) -> Array:
    """Return each row conditioned on a legal action.

    A row without legal mass takes the first legal action if it is deterministic, and otherwise a uniform one.
    """
    weights = probabilities * legal
    if not (has_mass := weights.any(-1, keepdims=True)).all():
        is_deterministic = np.count_nonzero(probabilities, -1, keepdims=True) == 1
        weights = np.where(has_mass, weights, legal * (~is_deterministic | (np.cumsum(legal, -1) == 1)))
    return weights / weights.sum(-1, keepdims=True)


def compute_log_probabilities(probabilities: Array) -> Array:
    """Return the logarithms, with -inf and no warning for a probability of 0."""
    return np.log(probabilities, where=probabilities > 0, out=np.full(probabilities.shape, -np.inf))


def make_masked_action_error(name: str, observation: object) -> InputError:
    return InputError(
        f"{name} takes only masked actions at {observation!r}; assign a positive probability to a legal action"
    )


def compute_softmax(scores: Array, beta: float) -> Array:
    """Return exp(beta * scores), normalised. At beta = inf, it is uniform over the maxima. A score of -inf gets 0."""
    shifted = scores - scores.max(-1, keepdims=True)
    weights = (shifted == 0) * 1.0 if beta == math.inf else np.exp(beta * shifted)
    return weights / weights.sum(-1, keepdims=True)


def mask_illegal_actions(scores: Array, legal: Array) -> Array:
    return np.where(legal, scores, -np.inf)


def invert_cdf(probabilities: Array, uniform_draws: Array) -> Array:
    """Inverse-CDF sampling: return an index [N] for each row of `probabilities` [N, A], from draws [N] in [0, 1)."""
    cdf = probabilities.cumsum(1)
    thresholds = uniform_draws[:, None] * cdf[:, -1:]  # scaled, so that rounding never selects probability 0
    return (cdf > thresholds).argmax(1)


def sample_actions(probabilities: Array, rng: np.random.Generator | None) -> Array:
    """Return an action index [N] drawn from each row of `probabilities` [N, A]."""
    return invert_cdf(probabilities, (rng or np.random.default_rng()).random(len(probabilities)))
