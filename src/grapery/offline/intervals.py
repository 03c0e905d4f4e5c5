"""Confidence intervals from an estimate's influence function.

The error of an estimate is a sum of independent cluster scores, and the pseudo-observation is at the extreme reward.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from grapery.core.arrays import Array
from grapery.core.intervals import compute_upper_margin, shrink_pseudo_score
from grapery.offline.ranges import Interval

_ADDITIVE_FIELDS = ("start_terms", "residual_terms", "singleton_std", "weights")
_SOLVER_RTOL = 1e-6  # smaller TD errors, relative to the range of rewards, are numerical error


@dataclass(frozen=True, eq=False)
class Influence:
    """An estimate, and each row's contribution to its error. All arrays are [N].

    Attributes:
        start_terms: the contribution of sampling the row as a start state.
        residual_terms: the contribution of its outcome, which is its weight times its TD error.
        singleton_std: the standard deviation of that term, where the row is fitted exactly and its TD error is 0.
        weights: the derivative of the estimate with respect to the row's reward.
    """

    value: float
    row_cluster: Array
    rewards: Array
    start_terms: Array
    residual_terms: Array
    singleton_std: Array
    weights: Array
    td_error_range: Interval

    def __sub__(self, other: Influence) -> Influence:
        """Return the paired difference of two estimates from the same rows."""
        differences = {name: getattr(self, name) - getattr(other, name) for name in _ADDITIVE_FIELDS}
        return replace(self, value=self.value - other.value, **differences)

    @property
    def row_terms(self) -> Array:
        return self.start_terms + self.residual_terms

    def sum_by_cluster(self, row_values: Array) -> Array:
        return np.bincount(self.row_cluster, row_values)

    @cached_property
    def scores(self) -> Array:
        totals = self.sum_by_cluster(self.row_terms)
        return totals - totals.mean()

    @cached_property
    def standard_error(self) -> float:
        return math.sqrt(_sum_squares(self.scores) + _sum_squares(self.singleton_std))

    def with_min_standard_error(self, standard_error: float) -> Influence:
        extra_variance = max(standard_error**2 - self.standard_error**2, 0.0)
        return replace(self, singleton_std=np.sqrt(self.singleton_std**2 + extra_variance / self.weights.size))


def pool_influences(parts: Sequence[Influence], fractions: Array) -> Influence:
    """Return the weighted mean of estimates from disjoint clusters."""
    weighted = list(zip(parts, fractions.tolist(), strict=True))
    arrays = {
        name: np.concatenate([fraction * getattr(part, name) for part, fraction in weighted])
        for name in _ADDITIVE_FIELDS
    }
    offsets = np.cumsum([0, *(part.row_cluster.max() + 1 for part in parts[:-1])])
    lows, highs = zip(*(part.td_error_range for part in parts), strict=True)
    return Influence(
        value=sum(fraction * part.value for part, fraction in weighted),
        row_cluster=np.concatenate([part.row_cluster + offset for part, offset in zip(parts, offsets, strict=True)]),
        rewards=np.concatenate([part.rewards for part in parts]),
        td_error_range=(min(lows), max(highs)),
        **arrays,
    )


def compute_margins(influence: Influence, reward_range: Interval, is_one_step: bool, confidence: float) -> Interval:
    """Return the distances from the estimate to the lower and to the upper end of its interval."""
    if influence.scores.size < 2:
        return math.inf, math.inf
    degrees = compute_degrees_of_freedom(influence)

    def compute_margin(side: int) -> float:
        pseudo_score = compute_pseudo_score(influence, reward_range, is_one_step, side)
        return compute_upper_margin(
            side * influence.scores, influence.standard_error, pseudo_score, degrees, confidence
        )

    return compute_margin(-1), compute_margin(1)


def compute_pseudo_score(influence: Influence, reward_range: Interval, is_one_step: bool, side: int) -> float:
    """Return the shift towards `side` from one more row with a typical weight and an extreme reward.

    Its residual is at most the largest TD error, since the state may explain the rest of the range of rewards.
    """
    min_error, max_error = influence.td_error_range
    max_residual = max(max_error, -min_error)
    if max_residual <= _SOLVER_RTOL * (reward_range[1] - reward_range[0]):
        max_residual = math.inf
    shifts = [0.0]
    for sign in (1, -1):  # a difference has weights of both signs
        weights = np.maximum(sign * influence.weights, 0.0)
        if total := weights.sum():
            is_upward = side == sign
            residual = min(abs(reward_range[is_upward] - weights @ influence.rewards / total), max_residual)
            if not is_one_step:
                residual = max(residual, max_error if is_upward else -min_error)
            shifts.append(weights @ weights / total * residual)
    shift = float(max(shifts))
    return shrink_pseudo_score(shift, influence.standard_error) if is_one_step else shift


def compute_degrees_of_freedom(influence: Influence) -> float:
    """Return Satterthwaite's degrees of freedom of the variance, which are few if a few clusters have most weight."""
    max_degrees = influence.scores.size - 1
    residual_variance = _sum_squares(influence.sum_by_cluster(influence.residual_terms))
    if not residual_variance or not influence.standard_error:
        return max_degrees
    variances = influence.sum_by_cluster(np.abs(influence.weights) * (influence.residual_terms != 0)) ** 2
    residual_degrees = max(compute_effective_size(variances) - 1, 1.0)
    other_variance = _sum_squares(influence.sum_by_cluster(influence.start_terms))
    other_variance += _sum_squares(influence.singleton_std)
    fraction = residual_variance / (residual_variance + other_variance)
    return min(1 / (fraction**2 / residual_degrees + (1 - fraction) ** 2 / max_degrees), max_degrees)


def compute_effective_size(weights: Array) -> float:
    """Return Kish's effective sample size, (sum |w|)^2 / sum w^2."""
    scaled = np.abs(weights) / (np.abs(weights).max() or 1.0)
    return float(scaled.sum() ** 2 / (scaled @ scaled)) if scaled.any() else 0.0


def _sum_squares(values: Array) -> float:
    return float(values @ values)
