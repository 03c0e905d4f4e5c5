"""Division of counts and weights that may be 0."""

import numpy as np

from grapery.core.arrays import Array

MIN_DIVISOR = 1e-300


def divide_safely(numerators: Array | float, denominators: Array | float) -> Array:
    """Return the ratios, with 0 for 0 / 0."""
    return numerators / np.maximum(denominators, MIN_DIVISOR)


def normalize_rows(counts: Array) -> Array:
    return divide_safely(counts, counts.sum(-1, keepdims=True))
