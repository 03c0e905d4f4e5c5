"""Confidence intervals for statistics of episodes, and the test of whether the paths of an average have settled."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.intervals import compute_upper_margin, shrink_pseudo_score

_CONFIDENCE = 0.95
_DRIFT_CONFIDENCE = 0.9999  # so settled paths are rejected once in 10,000 calls at most
_DRIFT_RTOL = 0.005  # a smaller drift, such as that of a cycle that the horizon cuts, only widens the interval
_MIN_GROWTH_RATIO = 0.25  # of the second half's increase to the first's; a random walk has at least 0.41


class UnsettledError(InputError):
    """The paths are too short for their criterion: the mean reward still changes, or episodes have not ended."""


class Drift(NamedTuple):
    """The mean reward in the first and the second half of the paths."""

    first_mean: float
    second_mean: float
    is_significant: bool
    is_settled: bool

    @property
    def bias_allowance(self) -> float:
        """The bias of the average if the second half is unbiased, or 0 if the halves differ only by noise."""
        return abs(self.second_mean - self.first_mean) / 2 if self.is_significant else 0.0


def compute_half_width(samples: Array, confidence: float = _CONFIDENCE) -> Array:
    """Return the half-width of Student's interval for the mean along the last axis."""
    from scipy.special import stdtrit

    count = samples.shape[-1]
    return stdtrit(count - 1, (1 + confidence) / 2) * samples.std(-1, ddof=1) / np.sqrt(count)


def compute_interval(
    samples: Array, bias_allowance: float = 0.0, effective_count: float | None = None
) -> tuple[float, float]:
    """Return the 95% interval for the mean, which allows for skewness and for one more sample at either extreme.

    `effective_count` is the number of samples that determine the variance, if that is not all of them.
    """
    count = samples.size
    mean = float(samples.mean())
    scores = (samples - mean) / math.sqrt(count * (count - 1))
    standard_error = math.sqrt(scores @ scores)
    degrees = (effective_count or count) - 1

    def compute_margin(signed_scores: Array) -> float:
        pseudo_score = shrink_pseudo_score(max(float(signed_scores.max()), 0.0), standard_error)
        return compute_upper_margin(signed_scores, standard_error, pseudo_score, degrees, _CONFIDENCE) + bias_allowance

    return mean - compute_margin(-scores), mean + compute_margin(scores)


def compute_quantile_interval(samples: Array, probability: float) -> tuple[float, float]:
    """Return the order statistics that enclose a quantile of any distribution with at least 95% confidence."""
    from scipy.special import bdtr

    cdf = bdtr(np.arange(samples.size + 1), samples.size, probability)  # of the number of samples below the quantile
    low_rank, high_rank = np.searchsorted(cdf, [(1 - _CONFIDENCE) / 2, (1 + _CONFIDENCE) / 2])
    padded = np.concatenate([[-np.inf], np.sort(samples), [np.inf]])
    return float(padded[low_rank]), float(padded[high_rank + 1])


def compute_cvar_interval(losses: Array, level: float) -> tuple[float, float]:
    """Return the 95% interval for the mean of the largest `1 - level` of `losses`.

    That is the mean of q + max(loss - q, 0) / (1 - level), where q is the quantile (Rockafellar and Uryasev, 2000).
    """
    tail_count = (1 - level) * losses.size
    if tail_count < 2:
        return compute_interval(losses)[0], math.inf
    threshold = np.quantile(losses, level, method="inverted_cdf")
    return compute_interval(threshold + np.maximum(losses - threshold, 0) / (1 - level), effective_count=tail_count)


def describe_equal_returns(returns: Array) -> dict[str, str]:
    """Return the summary's line for `returns` whose interval has no width, with the rule of three's bound."""
    if np.ptp(returns):
        return {}
    probability = 1 - (1 - _CONFIDENCE) ** (1 / returns.size)
    return {"note": f"all returns are equal; others may occur in up to {100 * probability:.2g}% of episodes"}


def measure_drift(half_means: Array, last_rewards: Array) -> Drift:
    """Compare each episode's mean rewards [2, N] in the two halves of its path."""
    first_mean, second_mean = half_means.mean(1).tolist()
    is_significant = _is_significant(half_means[1] - half_means[0])
    scale = max(abs(second_mean), float(np.abs(last_rewards).mean()))
    is_settled = not is_significant or abs(second_mean - first_mean) <= _DRIFT_RTOL * scale
    return Drift(first_mean, second_mean, is_significant, is_settled)


def describe_growth(snapshots: Mapping[str, Array]) -> str | None:
    """Return a clause about the state variable [3, N] that grows fastest throughout the paths, if there is one."""
    growing = {}
    for name, values in snapshots.items():
        if values.dtype.kind in "if":
            increases = np.diff(np.abs(values), axis=0).astype(np.float64)
            first_increase, second_increase = increases.mean(1)
            if second_increase > _MIN_GROWTH_RATIO * first_increase > 0 and _is_significant(increases[1]):
                growing[name] = second_increase
    if not growing:
        return None
    name = max(growing, key=growing.__getitem__)
    start, middle, end = snapshots[name].mean(1)
    return f"{name} appears to grow without bound, as its mean goes from {start:.4g} to {middle:.4g} to {end:.4g}"


def _is_significant(differences: Array) -> bool:
    return bool(abs(differences.mean()) > compute_half_width(differences, _DRIFT_CONFIDENCE))
