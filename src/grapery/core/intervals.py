"""The margins of a confidence interval for a sum of independent scores, which may be skewed or mostly equal.

Each margin is a quantile of the Bayesian bootstrap of the sum, which weights the scores by independent exponential
variables. One pseudo-observation at the extreme accounts for outcomes too rare to have occurred, so binary outcomes get
almost the Clopper-Pearson interval. The quantile is that of the gamma distribution with the same three moments, so
nothing is sampled.
"""

import math

import numpy as np

from grapery.core.arrays import Array

_MIN_SKEWNESS = 1e-4


def compute_upper_margin(
    scores: Array, standard_error: float, pseudo_score: float, degrees_of_freedom: float, confidence: float
) -> float:
    """Return the distance from an estimate to the upper end of its interval. Negated `scores` give the lower margin."""
    from scipy.special import ndtri, stdtrit

    level = (1 + confidence) / 2
    t_factor = float(stdtrit(degrees_of_freedom, level) / ndtri(level))
    if not (std := math.hypot(t_factor * standard_error, pseudo_score)):
        return 0.0
    standardized = np.append(t_factor * scores, pseudo_score) / std
    skewness = 2 * float((standardized * standardized) @ standardized)
    return pseudo_score + std * compute_gamma_quantile(skewness, level)


def shrink_pseudo_score(pseudo_score: float, standard_error: float) -> float:
    """Phase out the pseudo-observation where many observed outcomes already determine the variance."""
    return pseudo_score * min(2 * pseudo_score / standard_error, 1.0) if standard_error else pseudo_score


def compute_gamma_quantile(skewness: float, level: float) -> float:
    """Return a quantile of the gamma distribution, mirrored if `skewness` is negative, with mean 0 and variance 1."""
    from scipy.special import gammaincinv, ndtri

    if abs(skewness) < _MIN_SKEWNESS:
        return float(ndtri(level))
    shape = 4 / skewness**2
    return float(gammaincinv(shape, level if skewness > 0 else 1 - level) - shape) * skewness / 2
