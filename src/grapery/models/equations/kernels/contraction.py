"""Tensor contractions of the value array: permuting its axes, and multiplying by a factor along one axis."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from grapery.core import simd
from grapery.core.arrays import Array
from grapery.core.jit import inline_kernel, int64, kernel, run_in_parallel, uint64
from grapery.core.simd import LANE_COUNT
from grapery.linalg.sparse import SparseRows, compute_row_dot, wrap_scipy_matrix
from grapery.models.equations.factors import compute_strides
from grapery.models.equations.kernels.q_values import StateIndexSplit

_MIN_BLAS_DENSITY = 0.2  # the fraction of non-zeros from which BLAS is faster,
_MIN_BLAS_WIDTH = 48  # if the factor has this many columns
_MAX_REMAINDER_DENSITY = 0.05
_RUN_LENGTH = 64 * LANE_COUNT  # entries along the inner axis in one task


class TensorContraction(Protocol):
    """A linear map from a flat array `x` to the first `output_size` entries of `out`."""

    output_size: int

    def apply(self, x: Array, out: Array) -> None: ...

    def transpose(self) -> TensorContraction: ...


class AxisPermutation:
    """The output's axis i is the input's axis `order[i]`."""

    def __init__(self, shape: Sequence[int], order: Sequence[int]) -> None:
        self.output_size = math.prod(shape)
        self._order = order
        self._shape = [shape[axis] for axis in order]
        self._source_offsets = StateIndexSplit(self._shape).compute_offsets(
            [compute_strides(shape)[axis] for axis in order]
        )

    def apply(self, x: Array, out: Array) -> None:
        run_in_parallel(_permute_axes, self._source_offsets[0].size, self.output_size, *self._source_offsets, x, out)

    def transpose(self) -> TensorContraction:
        return AxisPermutation(self._shape, np.argsort(self._order).tolist())


@kernel
def _permute_axes(first: int, last: int, highs: Array, lows: Array, x: Array, out: Array) -> None:
    for high in range(first, last):
        for low in range(lows.size):
            out[uint64(high * lows.size + low)] = x[uint64(highs[high] + lows[low])]


def build_axis_contractions(rows: SparseRows, outer: int, width: int, inner: int) -> list[TensorContraction]:
    """Return contractions that together multiply by `rows` along the middle axis of [outer, width, inner]."""
    if rows.data.size < _MIN_BLAS_DENSITY * rows.start.size * width or width < _MIN_BLAS_WIDTH:
        return [_SparseProduct(rows, outer, width, inner)]
    matrix = rows.to_scipy(width).toarray()
    common = matrix.min(0)
    if np.count_nonzero(matrix - common) > _MAX_REMAINDER_DENSITY * matrix.size:
        return [_DenseProduct(matrix, outer, inner)]
    # The part common to all rows, such as an independent redraw, is applied once and appended as one more column.
    from scipy.sparse import csr_array, eye_array, vstack

    augmentation = wrap_scipy_matrix(vstack([eye_array(width), csr_array(common[None])]))
    remainder = wrap_scipy_matrix(csr_array(np.column_stack([matrix - common, np.ones(len(matrix))])))
    return [_SparseProduct(augmentation, outer, width, inner), _SparseProduct(remainder, outer, width + 1, inner)]


class _DenseProduct:
    def __init__(self, matrix: Array, outer: int, inner: int) -> None:
        self.output_size = outer * len(matrix) * inner
        self._matrix = matrix
        self._outer = outer
        self._inner = inner

    def apply(self, x: Array, out: Array) -> None:
        x = x[: self._outer * self._matrix.shape[1] * self._inner].reshape(self._outer, -1, self._inner)
        out = out[: self.output_size].reshape(self._outer, -1, self._inner)
        if self._inner == 1:
            np.matmul(x[..., 0], self._matrix.T, out=out[..., 0])
        else:
            np.matmul(self._matrix, x, out=out)

    def transpose(self) -> TensorContraction:
        return _DenseProduct(self._matrix.T, self._outer, self._inner)


class _SparseProduct:
    def __init__(self, rows: SparseRows, outer: int, width: int, inner: int) -> None:
        self.output_size = outer * rows.start.size * inner
        self._rows = rows
        self._shape = outer, width, inner
        is_short = (
            inner == 1 and width < _MIN_BLAS_WIDTH and width * -(-rows.start.size // LANE_COUNT) <= 2 * rows.data.size
        )
        self._columns = np.ascontiguousarray(rows.to_scipy(width).toarray().T) if is_short else None

    def apply(self, x: Array, out: Array) -> None:
        outer, width, inner = self._shape
        work = outer * -(-inner // LANE_COUNT) * self._rows.data.size + self.output_size
        if self._columns is not None:
            run_in_parallel(_contract_short_last_axis, outer, work, self._columns, x, out)
        elif inner == 1:
            run_in_parallel(_contract_last_axis, self.output_size, work, self._rows, width, x, out)
        elif inner <= LANE_COUNT <= outer:
            run_in_parallel(_contract_narrow_axis, outer, work, self._rows, width, inner, x, out)
        else:
            task_count = outer * -(-inner // _RUN_LENGTH) * self._rows.start.size
            run_in_parallel(_contract_axis, task_count, work, self._rows, width, inner, x, out)

    def transpose(self) -> TensorContraction:
        outer, width, inner = self._shape
        return _SparseProduct(wrap_scipy_matrix(self._rows.to_scipy(width).T), outer, self._rows.start.size, inner)


@kernel
def _contract_last_axis(first: int, last: int, rows: SparseRows, width: int, x: Array, out: Array) -> None:
    outer, row = divmod(first, rows.start.size)
    for index in range(uint64(first), uint64(last)):
        out[index] = compute_row_dot(rows, uint64(row), x[uint64(outer * width) :])
        row += 1
        if row == rows.start.size:
            outer += 1
            row = 0


@kernel
def _contract_short_last_axis(first: int, last: int, columns: Array, x: Array, out: Array) -> None:
    """Contract with `columns`, the dense transpose of the factor, so that the lanes run along the factor's rows."""
    width, row_count = columns.shape
    for row in range(0, row_count, LANE_COUNT):
        for outer in range(first, last):
            total = simd.broadcast(0.0)
            for column in range(width):
                entries = simd.load_masked(columns, column * row_count + row, row_count - row)
                total = simd.add_scaled(total, x[uint64(outer * width + column)], entries)
            simd.store_masked(out, outer * row_count + row, total, row_count - row)


@kernel
def _contract_narrow_axis(
    first: int, last: int, rows: SparseRows, width: int, inner: int, x: Array, out: Array
) -> None:
    """Contract where the inner axis fits in one SIMD vector."""
    for outer in range(first, last):
        for row in range(uint64(rows.start.size)):
            total = simd.broadcast(0.0)
            for k in range(uint64(rows.start[row]), uint64(rows.stop[row])):
                index = (outer * width + int64(rows.columns[k])) * inner
                total = simd.add_scaled(total, rows.data[k], simd.load_masked(x, index, inner))
            simd.store_masked(out, (outer * rows.start.size + int64(row)) * inner, total, inner)


@kernel
def _contract_axis(first: int, last: int, rows: SparseRows, width: int, inner: int, x: Array, out: Array) -> None:
    """Run tasks `first:last`. A task applies one row to one run of the inner axis, which stays in the cache."""
    row_count = rows.start.size
    run_count = -(-inner // _RUN_LENGTH)
    for block in range(first // row_count, -(-last // row_count)):
        outer, run = divmod(block, run_count)
        length = min(_RUN_LENGTH, inner - run * _RUN_LENGTH)
        source = outer * width * inner + run * _RUN_LENGTH
        for row in range(max(first - block * row_count, 0), min(last - block * row_count, row_count)):
            target = (outer * row_count + row) * inner + run * _RUN_LENGTH
            multiply_run(rows, row, _get_strided_offset, inner, x, source, out, target, length)


@inline_kernel
def _get_strided_offset(stride: int, column: int) -> int:
    return int64(column) * stride


@inline_kernel
def multiply_run[Layout](
    rows: SparseRows,
    row: int,
    get_offset: Callable[[Layout, int], int],
    layout: Layout,
    x: Array,
    source: int,
    out: Array,
    target: int,
    length: int,
) -> None:
    """Write one row's weighted sum of runs of `x` to `out[target : target + length]`.

    A column's run starts at `source + get_offset(layout, column)`.
    """
    entries = range(uint64(rows.start[row]), uint64(rows.stop[row]))
    unrolled_length = length - length % (4 * LANE_COUNT)
    for i in range(0, unrolled_length, 4 * LANE_COUNT):
        a = b = c = d = simd.broadcast(0.0)  # four sums, to hide the latency of an addition
        for k in entries:
            index = source + get_offset(layout, rows.columns[k]) + i
            a = simd.add_scaled(a, rows.data[k], simd.load(x, index))
            b = simd.add_scaled(b, rows.data[k], simd.load(x, index + LANE_COUNT))
            c = simd.add_scaled(c, rows.data[k], simd.load(x, index + 2 * LANE_COUNT))
            d = simd.add_scaled(d, rows.data[k], simd.load(x, index + 3 * LANE_COUNT))
        simd.store(out, target + i, a)
        simd.store(out, target + i + LANE_COUNT, b)
        simd.store(out, target + i + 2 * LANE_COUNT, c)
        simd.store(out, target + i + 3 * LANE_COUNT, d)
    for i in range(unrolled_length, length, LANE_COUNT):
        total = simd.broadcast(0.0)
        for k in entries:
            index = source + get_offset(layout, rows.columns[k]) + i
            total = simd.add_scaled(total, rows.data[k], simd.load_masked(x, index, length - i))
        simd.store_masked(out, target + i, total, length - i)
