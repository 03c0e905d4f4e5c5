"""Finite shocks for `MDP.from_equations`: truncation, quadrature and Markov chains for AR(1) processes."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from grapery.core.array_validation import SUM_TOLERANCE
from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.validation import require_count, require_number
from grapery.models.equations.joint_shocks import Joint, multinomial, multivariate_normal
from grapery.models.equations.markov_shocks import Markov, rouwenhorst, tauchen

__all__ = [
    "Joint",
    "Markov",
    "Shock",
    "multinomial",
    "multivariate_normal",
    "quadrature",
    "rouwenhorst",
    "tauchen",
    "truncated",
]

_MAX_VALUES = 10**6
_MAX_NODES = 50
_LOGIT_RANGES = (80, 160, 320)  # quadrature reads quantiles out to tails of exp(-80), or further if it must
_LOGIT_STEP = 1 / 32
_MAX_TAIL_MOMENT_FRACTION = 1e-8  # the fraction of the highest moment that may lie in the outermost quantiles
_LOG_TAIL_PROBABILITIES = (-15, -30)  # from one to the other, an exponential's quantile doubles,
_HEAVY_TAIL_RATIO = 2.5  # and a heavy tail's grows by more than this
_GENERIC_ISF_LIMIT = 1e-10  # SciPy's generic isf(q) is ppf(1 - q), which is inexact below this and inf below 1e-16
_MEAN_TOLERANCE = 0.01  # of the mean absolute deviation


class Shock(NamedTuple):
    """A finite shock, as `MDP.from_equations` takes one.

    Attributes:
        values: [N], the values that it can take.
        probabilities: [N], the probability of each.
    """

    values: Array
    probabilities: Array


class _Distribution(NamedTuple):
    """The methods of a SciPy distribution, under their names in the classic interface."""

    cdf: Callable[[ArrayLike], Any]
    sf: Callable[[ArrayLike], Any]
    ppf: Callable[[ArrayLike], Any]
    isf: Callable[[ArrayLike], Any]
    median: Callable[[], Any]
    pmf: Callable[[ArrayLike], Any] | None  # None for a continuous distribution


def _parse_distribution(distribution: Any) -> _Distribution:
    """Accept a classic distribution, such as stats.norm(0, 1), or a random variable, such as stats.Normal()."""
    with suppress(AttributeError, TypeError, ValueError):
        low, high = map(float, distribution.support())  # NaN if a parameter is invalid
        if low <= high:
            cdf, median, pmf = distribution.cdf, distribution.median, getattr(distribution, "pmf", None)
            if not hasattr(distribution, "icdf"):
                return _Distribution(cdf, distribution.sf, distribution.ppf, distribution.isf, median, pmf)
            pmf = pmf if pmf is not None and pmf(median()) > 0 else None  # a continuous one has a pmf of 0
            return _Distribution(cdf, distribution.ccdf, distribution.icdf, distribution.iccdf, median, pmf)
    raise InputError(
        f"distribution is {distribution!r:.80}; pass one from scipy.stats with valid parameters, as in "
        "stats.poisson(5) or stats.norm(0, 1)"
    )


def truncated(distribution: object, tail: float = 1e-9) -> Shock:
    """A shock on the integers, from a distribution that is cut at its tails.

    Args:
        distribution: one from `scipy.stats`, such as `stats.poisson(5)` or `stats.Binomial(n=10, p=0.3)`. A
            continuous one is rounded to the nearest integer.
        tail: the largest probability to cut from each side. It is put on the last value that is kept.
    """
    methods = _parse_distribution(distribution)
    tail = require_number("tail", tail, 1e-15, 0.5, "[)")
    low = float(methods.ppf(tail))
    # SciPy's generic isf sums the pmf out to the quantile, so bound the support first.
    is_too_wide = all(methods.sf(low + width) > tail for width in (100, 10**4, _MAX_VALUES))
    high = math.inf if is_too_wide else float(methods.isf(tail))
    if not high - low < _MAX_VALUES:
        raise InputError(
            f"a tail of {tail:g} leaves over {_MAX_VALUES:,} values; pass a larger tail, or use larger units"
        )
    values = np.arange(math.floor(low + 0.5), max(math.ceil(high - 0.5), math.floor(low + 0.5)) + 1)
    if methods.pmf is None:
        below = np.concatenate([[0], methods.cdf(values[:-1] + 0.5), [1]])
        above = np.concatenate([[1], methods.sf(values[:-1] + 0.5), [0]])
        probabilities = np.where(below[1:] < 0.5, np.diff(below), -np.diff(above))  # the small side keeps its digits
    else:
        probabilities = np.array(methods.pmf(values), np.float64)
        probabilities[0] = methods.cdf(low)
        probabilities[-1] += max(methods.sf(high), 0)
        if not (low.is_integer() and high.is_integer() and abs(probabilities.sum() - 1) <= SUM_TOLERANCE):
            raise InputError("this distribution has values that are not integers; pass (values, probabilities) instead")
    return Shock(values, probabilities / probabilities.sum())


def quadrature(distribution: object, points: int) -> Shock:
    """A shock of a few values that stands for a continuous distribution in expectations.

    It is Gaussian quadrature, which keeps the first `2 * points - 1` moments. With heavy tails that would put nearly
    all points far out, so it is then Gauss-Hermite quadrature through the distribution's quantiles. For a lognormal,
    that is the usual rule: the exponentials of a normal's points.

    Args:
        distribution: a continuous one from `scipy.stats`, such as `stats.norm(0, 1)`. It must have a mean.
        points: the number of values, from 1 to 50.
    """
    methods = _parse_distribution(distribution)
    if methods.pmf is not None:
        raise InputError("this distribution is discrete; use gy.shocks.truncated")
    points = int(require_number("points", require_count("points", points), 1, _MAX_NODES))
    if points == 1 or not _has_heavy_tail(methods):
        grid = _discretize_for_moment(methods, 2 * points - 1)
        if grid is not None:
            return _compute_gauss_rule(grid, points)
    if (grid := _discretize_for_moment(methods, 1)) is None:
        raise InputError(
            "the distribution's tails are too heavy for it to have a usable mean; use a bounded one, such as "
            "stats.truncpareto, or pass (values, probabilities) yourself"
        )
    shock = _transform_hermite_rule(methods, points)
    mean = grid.values @ grid.probabilities
    rule_mean = shock.values @ shock.probabilities
    if abs(rule_mean - mean) > _MEAN_TOLERANCE * (np.abs(grid.values - mean) @ grid.probabilities):
        raise InputError(
            f"the distribution's tails are too heavy for {points} points, which have the mean {rule_mean:.4g} and not "
            f"{mean:.4g}; pass more points, or use a bounded distribution"
        )
    return shock


def _has_heavy_tail(distribution: _Distribution) -> bool:
    center = distribution.median()
    sides = (
        np.abs(quantile(np.exp(_LOG_TAIL_PROBABILITIES)) - center) for quantile in (distribution.ppf, distribution.isf)
    )
    return any(outer > _HEAVY_TAIL_RATIO * inner for inner, outer in sides)


def _discretize_for_moment(distribution: _Distribution, order: int) -> Shock | None:
    """Return the distribution on a fine grid, or None if no grid in range captures its moment of this `order`."""
    center = float(distribution.median())
    scale = float(distribution.isf(0.25) - distribution.ppf(0.25))
    for half_width in _LOGIT_RANGES:
        quantiles, weights = _compute_logit_quantiles(distribution, half_width)
        log_contributions = np.log(weights) + order * np.log(np.maximum(np.abs(quantiles - center) / scale, 1))
        if max(log_contributions[0], log_contributions[-1]) < log_contributions.max() + math.log(
            _MAX_TAIL_MOMENT_FRACTION
        ):
            return Shock(quantiles, weights / weights.sum())
    return None


def _transform_hermite_rule(distribution: _Distribution, points: int) -> Shock:
    """Return the Gauss-Hermite rule, with its nodes mapped through the quantile function."""
    from scipy.special import ndtr, roots_hermitenorm

    scores, weights = roots_hermitenorm(points)
    values = _compute_tail_quantiles(distribution, ndtr(-np.abs(scores)), scores < 0)
    is_finite = np.isfinite(values)
    return Shock(values[is_finite], weights[is_finite] / weights[is_finite].sum())


def _compute_tail_quantiles(distribution: _Distribution, tails: Array, is_lower: Array) -> Array:
    """Return the quantiles with tail probabilities `tails`. Those that SciPy cannot compute are not finite."""
    with np.errstate(all="ignore"):
        quantiles = np.where(is_lower, distribution.ppf(tails), distribution.isf(tails))
        is_extreme = ~is_lower & (tails < _GENERIC_ISF_LIMIT)
        if not np.isfinite(quantiles[is_extreme]).all():
            roots = _invert_survival_function(distribution, tails[is_extreme])
            quantiles[is_extreme] = np.where(np.isnan(roots), quantiles[is_extreme], roots)
    return quantiles


def _invert_survival_function(distribution: _Distribution, tails: Array) -> Array:
    """Solve sf(x) = tail by bisection on log(x - median). The result is NaN where sf is too inexact for that."""
    median = float(distribution.median())
    low, high = np.full(tails.shape, -700.0), np.full(tails.shape, 700.0)
    for _ in range(60):
        middle = (low + high) / 2
        is_below = distribution.sf(median + np.exp(middle)) > tails
        low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
    roots = median + np.exp(high)
    return np.where(np.isclose(distribution.sf(roots), tails, rtol=1e-6, atol=0), roots, np.nan)


def _compute_logit_quantiles(distribution: _Distribution, half_width: float) -> tuple[Array, Array]:
    """Return the quantiles at evenly spaced log-odds, and their weights under the trapezoid rule."""
    logits = np.arange(-half_width, half_width + _LOGIT_STEP / 2, _LOGIT_STEP)
    tails = 1 / (1 + np.exp(np.abs(logits)))
    quantiles = _compute_tail_quantiles(distribution, tails, logits < 0)
    is_finite = np.isfinite(quantiles)
    return quantiles[is_finite], (tails * (1 - tails))[is_finite]


def _compute_gauss_rule(grid: Shock, points: int) -> Shock:
    """Return the Gauss rule of `grid`, by Golub and Welsch (1969).

    Its nodes are the eigenvalues of multiplication by x in the basis of orthonormal polynomials, which Lanczos builds.
    """
    mean = grid.values @ grid.probabilities
    x = grid.values - mean
    basis = np.empty((points, x.size))
    basis[0] = np.sqrt(grid.probabilities)
    for degree in range(1, points):
        polynomial = x * basis[degree - 1]
        for _ in range(2):  # one pass of Gram-Schmidt leaves too much rounding error
            polynomial -= basis[:degree].T @ (basis[:degree] @ polynomial)
        basis[degree] = polynomial / np.linalg.norm(polynomial)
    nodes, vectors = np.linalg.eigh((basis * x) @ basis.T)
    probabilities = vectors[0] ** 2
    return Shock(mean + nodes, probabilities / probabilities.sum())
