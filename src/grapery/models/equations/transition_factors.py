"""Tabulation of a transition factor: the distribution of a group of next-state variables that share shocks."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from grapery.core.arrays import UNIT_ROUNDOFF, Array, make_read_only
from grapery.core.errors import InputError
from grapery.core.grid import GridAxis
from grapery.core.labels import format_label_preview
from grapery.core.memory import MAX_INDEX
from grapery.linalg.deduplication import HashedRows, RowDeduplicator, merge_duplicate_columns
from grapery.models.equations.error_hints import NONFINITE_HINT
from grapery.models.equations.factors import TransitionFactor
from grapery.models.equations.grid_evaluator import GridEvaluator
from grapery.models.equations.tracing import GridChunk, format_next_state_name
from grapery.models.equations.variables import WIDE_DTYPES

_INTERPOLATION_ROUNDOFF = 10 * UNIT_ROUNDOFF  # of the two weights of a value between grid points, and of their use
_MIN_ENTRIES_TO_EXTRAPOLATE = 2**23  # with fewer, later rows may still turn out to be duplicates
_BYTES_PER_ENTRY = 30  # includes the unused capacity of a growing array
_BYTES_PER_OUTCOME = 50


class _ExactAxis(GridAxis):
    """An axis of sorted values that are matched exactly, since tabulation can find two that differ only by rounding."""

    def find_nearest(self, queries: Array) -> tuple[Array, Array]:
        indices = np.searchsorted(self.values, queries).clip(max=len(self) - 1)
        return indices, self.values[indices] != queries


def find_output_values(evaluator: GridEvaluator, variable_names: Sequence[str]) -> list[GridAxis]:
    """Return an axis for each intermediate variable, with the values that have positive probability."""
    names = list(map(format_next_state_name, variable_names))

    def find_in_chunk(chunk: GridChunk) -> list[Array]:
        outputs, (probabilities, _) = evaluator.evaluate(chunk, names)
        is_possible = (probabilities > 0) & evaluator.validator.compute_active_mask(chunk)
        values = []
        for name, output in zip(names, outputs, strict=True):
            if output.dtype.kind == "f":
                describe = partial(_describe_nonfinite, name)
                evaluator.validator.reject_invalid(chunk, ~np.isfinite(output), probabilities, output, describe)
            broadcast_output, mask = np.broadcast_arrays(output, is_possible)
            values.append(np.unique(broadcast_output[mask]))
        return values

    chunk_values = zip(*(values for _, values in evaluator.grid.map(find_in_chunk)), strict=True)
    axes: list[GridAxis] = []
    for variable_name, name, parts in zip(variable_names, names, chunk_values, strict=True):
        values = np.unique(np.concatenate(parts))
        dtype = np.dtype(WIDE_DTYPES.get(evaluator.get_dtype(name).kind, values.dtype))
        if not values.size:  # no pair is active
            values = np.zeros(1, dtype)
        elif (values.astype(dtype) == values).all():  # an integer division by zero elsewhere makes floats of integers
            values = values.astype(dtype)
        axes.append(_ExactAxis(variable_name, make_read_only(values)))
    return axes


def tabulate_transition_factor(
    evaluator: GridEvaluator, axes: Sequence[GridAxis], targets: tuple[int, ...] = ()
) -> tuple[TransitionFactor, float]:
    """Return the factor of the variables `axes`, and the largest row adjustment of its shocks."""
    grid = evaluator.grid
    if (column_count := math.prod(map(len, axes))) > MAX_INDEX:
        raise InputError(
            f"the variables {', '.join(axis.name for axis in axes)} have {column_count:,} combinations of values, and "
            f"the limit is {MAX_INDEX:,}; return fewer variables, or round their values"
        )
    corner_count = 2 ** sum(axis.continuous for axis in axes)
    outcome_count = grid.draw_count * corner_count
    grid.require_memory(4 * grid.pair_count + _BYTES_PER_OUTCOME * outcome_count)
    row_indices = np.empty(grid.pair_count, np.int32)
    if outcome_count == 1:
        for chunk, (columns, _, _) in grid.map(partial(_compute_outcomes, evaluator, axes)):
            row_indices[grid.get_flat_slice(chunk)] = columns[:, 0]
        return TransitionFactor(targets, make_read_only(row_indices.reshape(grid.pair_shape)), None, 0.0), 0.0

    def compute_rows(chunk: GridChunk) -> tuple[HashedRows, float]:
        columns, probabilities, row_adjustment = _compute_outcomes(evaluator, axes, chunk)
        return merge_duplicate_columns(columns, probabilities, evaluator.compute_active_mask(chunk)), row_adjustment

    deduplicator = RowDeduplicator()
    max_adjustment = 0.0
    for chunk, (rows, row_adjustment) in grid.map(compute_rows):
        span = grid.get_flat_slice(chunk)
        previous_count = deduplicator.entry_count
        deduplicator.insert_rows(rows, row_indices[span])
        max_adjustment = max(max_adjustment, row_adjustment)
        if (entry_count := deduplicator.entry_count) > _MIN_ENTRIES_TO_EXTRAPOLATE:
            at_last_rate = (entry_count - previous_count) * (grid.pair_count - span.stop) / (span.stop - span.start)
            at_mean_rate = entry_count * grid.pair_count / span.stop
            grid.require_memory(_BYTES_PER_ENTRY * min(at_last_rate, at_mean_rate))
    roundoff = corner_count * evaluator.roundoff + (corner_count - 1) * _INTERPOLATION_ROUNDOFF
    table = make_read_only(row_indices.reshape(grid.pair_shape))
    return TransitionFactor(targets, table, deduplicator.to_sparse(), roundoff), max_adjustment


def _compute_outcomes(
    evaluator: GridEvaluator, axes: Sequence[GridAxis], chunk: GridChunk
) -> tuple[Array, Array, float]:
    """Return each outcome's flat index on `axes` and its probability, as [pairs, outcomes], and the row adjustment.

    Each continuous axis doubles the outcomes, by linear interpolation between two grid points.
    """
    grid = evaluator.grid
    names = [format_next_state_name(axis.name) for axis in axes]
    outputs, (probabilities, row_adjustment) = evaluator.evaluate(chunk, names)
    columns = np.zeros((1,) * len(chunk), np.int64)
    interpolations = []
    stride = math.prod(map(len, axes))
    for axis, name, output in zip(axes, names, outputs, strict=True):
        stride //= len(axis)
        if (output.dtype.kind == "U") == axis.is_numeric:
            raise InputError(f"{name} holds {output.dtype}; return one of {format_label_preview(axis.values.tolist())}")
        if axis.continuous:
            indices, upper_weights, is_off_axis = axis.find_intervals(output)
            interpolations.append((stride, grid.to_pair_matrix(upper_weights, chunk, np.float64)))
        else:
            indices, is_off_axis = axis.find_nearest(output)
        evaluator.validator.reject_invalid(chunk, is_off_axis, probabilities, output, partial(describe_off_axis, axis))
        columns = columns + (indices if stride == 1 else indices * stride)
    columns = grid.to_pair_matrix(columns, chunk, np.int64)
    weights = grid.to_pair_matrix(probabilities, chunk, np.float64, allow_single_row=True)
    for stride, upper_weights in interpolations:
        upper_weights = np.tile(upper_weights, columns.shape[1] // upper_weights.shape[1])
        columns = make_read_only(np.hstack([columns, columns + stride]))
        weights = make_read_only(np.hstack([weights * (1 - upper_weights), weights * upper_weights]))
    return columns, weights, row_adjustment


def _describe_nonfinite(name: str, value: object, location: str) -> str:
    return f"{name} is {value} at {location}; {NONFINITE_HINT}"


def describe_off_axis(axis: GridAxis, value: object, location: str) -> str:
    """Return the error message for a next `value` that is not on `axis`."""
    prefix = f"{format_next_state_name(axis.name)} is {value!r} at {location}"
    if not axis.is_numeric:
        return f"{prefix}; return one of {format_label_preview(axis.values.tolist())}"
    if value != value:
        return f"{prefix}; return a number, check for a division by zero, or rule the action out with legal="
    low, high = axis.values.min().item(), axis.values.max().item()
    if low < value < high:
        return f"{prefix}, between two values of its axis; round it to one, or make the axis gy.Continuous(points)"
    return (
        f"{prefix}, and its axis runs from {low!r} to {high!r}; widen the axis, bound the value with np.clip, or rule "
        "the action out with legal="
    )
