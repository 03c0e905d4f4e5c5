"""Design matrices over the evaluation states of a log: bases for linear models, and the input of a user's model."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.memory import require_memory
from grapery.offline.evaluation_states import EvaluationStates
from grapery.policies.basis_functions import FeatureBasis, create_basis

_MAX_TERMS = 64
_MAX_BASIS_ENTRIES = 2.5e7
_ROWS_PER_TERM = 25
_TAIL_FRACTION = 0.002  # winsorised at each end of a column, so that an outlier has no leverage
_QUANTILE_ROWS = 20_000
_RESOLUTIONS = ((3, 24), (1, 8), (1, 2))  # linear pieces of a numeric column, and labels of a categorical one
_MAX_INDICATORS = 100  # of one column


def build_additive_basis(states: EvaluationStates, sample_size: float) -> Array:
    """Return a constant and a piecewise linear function of each column, as fine as `sample_size` rows can fit."""
    max_terms = min(_MAX_TERMS, sample_size / _ROWS_PER_TERM, _MAX_BASIS_ENTRIES / len(states))
    sample = states.x[:: len(states) // _QUANTILE_ROWS + 1]
    for resolution in _RESOLUTIONS:
        term_count = sum(1 for _ in _generate_terms(states, sample, sample, *resolution))
        if 1 + term_count <= max_terms:
            return _stack_with_constant(_generate_terms(states, states.x, sample, *resolution), term_count, len(states))
    return np.ones((len(states), 1))


def _generate_terms(
    states: EvaluationStates, x: Array, sample: Array, piece_count: int, max_labels: int
) -> Iterator[Array]:
    for column in range(x.shape[1]):
        values = np.ascontiguousarray(x[:, column])
        observed = sample[~np.isnan(sample[:, column]), column]
        if observed.size < len(sample):
            yield np.isnan(values)
        if not observed.size:
            continue
        is_step = column == len(states.schema.names)
        if column in states.schema.categorical_indices or (is_step and observed.max() < max_labels):
            yield from _generate_indicators(values, observed, max_labels)
        else:
            knots = np.unique(np.quantile(observed, np.linspace(_TAIL_FRACTION, 1 - _TAIL_FRACTION, piece_count + 1)))
            for low, high in pairwise(knots):
                yield np.nan_to_num(np.clip((values - low) / (high - low), 0, 1))


def _generate_indicators(codes: Array, observed: Array, max_labels: int) -> Iterator[Array]:
    """Yield indicators of the most frequent labels. At least one label is omitted, as the reference level."""
    counts = np.bincount(observed.astype(np.int64))
    for code in np.argsort(-counts, kind="stable")[: min(max_labels, np.count_nonzero(counts) - 1)]:
        yield codes == code


def _stack_with_constant(terms: Iterable[Array], term_count: int, row_count: int) -> Array:
    basis = np.ones((1 + term_count, row_count))
    for index, term in enumerate(terms, 1):
        basis[index] = term - term.mean()
    return basis.T


def build_numeric_matrix(states: EvaluationStates) -> Array:
    """Return the numeric columns with means for missing values, then indicators of missing values and of labels."""
    numbers, indicators = _split_columns(states)
    return np.column_stack([numbers, *indicators])


def _split_columns(states: EvaluationStates) -> tuple[Array, list[Array]]:
    is_missing = np.isnan(states.x)
    indicators = [column for column in is_missing.T if column.any()]
    for column in states.schema.categorical_indices:
        if (observed := states.x[~is_missing[:, column], column]).size:
            indicators += _generate_indicators(states.x[:, column], observed, _MAX_INDICATORS)
    require_memory(16 * len(states) * len(indicators), "the indicators of this log's labels", "use fewer text columns")
    means = np.nansum(states.x, 0) / np.maximum((~is_missing).sum(0), 1)
    return np.delete(np.where(is_missing, means, states.x), states.schema.categorical_indices, 1), indicators


def build_linear_basis(states: EvaluationStates, features: object) -> Array:
    """Return the user's basis `features` over the numeric columns, or else a constant and the standardised columns."""
    numbers, indicators = _split_columns(states)
    is_varying = np.ptp(numbers, 0) > 0
    if features is None:
        terms = [*(numbers / np.where(is_varying, numbers.std(0), 1)).T, *indicators]
        return _stack_with_constant(terms, len(terms), len(states))
    basis = create_basis(features) if isinstance(features, str) else features
    if not isinstance(basis, FeatureBasis):
        raise InputError(f"features is {features!r}; pass Tiles, Fourier or Radial, or add your own as columns")
    if not numbers.shape[1]:
        raise InputError("features is a basis over numeric columns, and this log has none; omit it")
    basis = basis.with_bounds(numbers.min(0), np.where(is_varying, numbers.max(0), numbers.min(0) + 1))
    require_memory(32 * len(states) * basis.size, "the features of this log", "use a coarser basis")
    design = basis(numbers)
    return np.column_stack([design if isinstance(design, np.ndarray) else design.toarray(), *indicators])
