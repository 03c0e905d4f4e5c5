"""A sketch of a log that survives rounding, rescaling and reordering, and identifies such a copy.

The sketch is the mean of the standardised reward times each of 48 random Fourier features of the rest of the row. The
sketches of independent logs differ by their sampling error, and those of copies by a small fraction of it.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from grapery.core.arrays import Array

# These two and the random stream define a stored format.
_SKETCH_SIZE = 48
_FREQUENCY = 4.0  # radians per standard deviation of the numeric columns

_CHUNK_SIZE = 1024  # rows, whose features fit in the cache
_MIN_RELATIVE_VARIANCE = 0.03  # directions of less variance would magnify rounding
_STANDARDIZATION_FREEDOM = 2  # degrees of freedom that the reward's mean and standard deviation can take
_MAX_P_VALUE = 1e-6
# Fresh rewards on the same rows differ by only the reward's noise, so the p-value alone would take them for a copy.
_MAX_VARIANCE_FRACTION = 0.015
_ROUNDOFF = 1e-9  # of a standardised reward


class RowColumns(NamedTuple):
    labels: Array  # a hash of the action and of all other labels
    numbers: Sequence[Array]  # the numeric features
    reward: Array


def compute_sketch(rows: RowColumns) -> Array:
    reward = _standardize(rows.reward).astype(np.float32)
    sums = [reward[chunk] @ features for chunk, features in _iter_fourier_features(rows)]
    return np.sum(sums, 0, np.float64) / reward.size


def is_near_copy(rows: RowColumns, sketch: Array, row_count: int) -> bool:
    """Return whether `sketch`, of `row_count` rows, is far closer to that of `rows` than sampling error allows."""
    from scipy.special import chdtr

    if abs(rows.reward.size - row_count) > 2 * _MAX_VARIANCE_FRACTION * row_count:  # the extra rows alone exceed it
        return False
    noise = (_standardize(rows.reward) if rows.numbers else compute_label_residuals(rows)).astype(np.float32)
    covariance = np.zeros((_SKETCH_SIZE, _SKETCH_SIZE))
    for chunk, features in _iter_fourier_features(rows):
        terms = noise[chunk, None] * features
        covariance += terms.T @ terms / noise.size
    variances, directions = np.linalg.eigh(covariance * (1 / noise.size + 1 / row_count))
    is_used = variances > max(_MIN_RELATIVE_VARIANCE * variances[-1], np.finfo(np.float32).eps ** 2)
    distance = np.sum(((compute_sketch(rows) - sketch) @ directions[:, is_used]) ** 2 / variances[is_used])
    freedom = np.count_nonzero(is_used) - _STANDARDIZATION_FREEDOM
    return bool(distance < _MAX_VARIANCE_FRACTION * freedom and chdtr(freedom, distance) < _MAX_P_VALUE)


def compute_label_residuals(rows: RowColumns) -> Array:
    """Return each standardised reward less the mean for its labels, whose frequencies a design may fix."""
    reward = _standardize(rows.reward)
    _, groups, sizes = np.unique(rows.labels, return_inverse=True, return_counts=True)
    residuals = reward - (np.bincount(groups, reward) / sizes)[groups]
    return np.where(np.abs(residuals) > _ROUNDOFF, residuals, 0.0)


def _standardize(values: Array) -> Array:
    """Return z-scores, with 0 for a missing value."""
    known = values[~np.isnan(values)]
    if not known.size:
        return np.zeros(values.size)
    scale = np.abs(known).max() or 1.0  # avoids overflow
    return np.nan_to_num(values / scale - np.mean(known / scale)) / (np.std(known / scale) or 1.0)


def _iter_fourier_features(rows: RowColumns) -> Iterator[tuple[slice, Array]]:
    """Yield chunks of rows, and their features [n, 48]."""
    rng = np.random.RandomState(0)  # the only generator whose stream NumPy keeps across versions
    multipliers = rng.randint(2**32, size=_SKETCH_SIZE, dtype=np.uint32) | np.uint32(1)
    column_count = len(rows.numbers)
    frequencies = rng.standard_normal((column_count, _SKETCH_SIZE)) * _FREQUENCY / np.sqrt(max(column_count, 1))
    numbers = np.reshape(list(map(_standardize, rows.numbers)), (-1, rows.reward.size))
    labels = rows.labels.astype(np.uint32)
    for start in range(0, labels.size, _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        phases = (labels[chunk, None] * multipliers).view(np.int32).astype(np.float32) * np.float32(2 * np.pi / 2**32)
        yield chunk, np.cos(phases + (numbers[:, chunk].T @ frequencies).astype(np.float32))
