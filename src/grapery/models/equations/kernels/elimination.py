"""The elimination of a factor's target axes from a tensor, which is one sparse product for all other axes at once.

    out[sources, others] = sum over targets of P(targets | sources) x[targets, shared sources, others]

The axes may be anywhere in the two tensors. The other axes that end both form a contiguous run, which uses SIMD.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from itertools import cycle, islice, pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from grapery.core.arrays import Array, make_read_only
from grapery.core.jit import inline_kernel, int64, kernel, run_in_parallel, uint64
from grapery.core.memory import require_memory
from grapery.core.simd import LANE_COUNT
from grapery.linalg.sparse import SparseRows
from grapery.models.equations.factors import (
    TransitionFactor,
    compute_grid_offsets,
    compute_layout_strides,
    count_grid_points,
)
from grapery.models.equations.kernels.contraction import TensorContraction, multiply_run

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_RUN_LENGTH = 32 * LANE_COUNT  # entries of the contiguous run in one task


class _EliminationTables(NamedTuple):
    """Offsets in the input and output tensors, by combination of the sources, of the targets, and of the outer axes."""

    rows: SparseRows
    row_indices: Array
    source_inputs: Array
    source_outputs: Array
    target_inputs: Array
    outer_inputs: Array
    outer_outputs: Array
    inner: int  # the length of the contiguous run


class EliminationStep(NamedTuple):
    """A factor, with the layouts of the tensor before and after it is applied."""

    factor: TransitionFactor
    inputs: Sequence[int]
    outputs: Sequence[int]


class FactorElimination:
    """One step's product. It covers only the entries at which each axis in `fixed` has the given index."""

    def __init__(self, step: EliminationStep, lengths: Sequence[int], fixed: Mapping[int, int] | None = None) -> None:
        factor, inputs, outputs = step
        fixed = fixed or {}

        def compute_offsets(axes: Sequence[int], layout: Sequence[int], start: Mapping[int, int]) -> Array:
            strides = compute_layout_strides(layout, lengths)
            offsets = compute_grid_offsets([lengths[axis] for axis in axes], [strides[axis] for axis in axes])
            offsets += sum(index * strides[axis] for axis, index in start.items())
            return make_read_only(offsets.astype(np.uint32))

        self.input_size = count_grid_points(inputs, lengths)
        self.output_size = count_grid_points(outputs, lengths)
        sources = [axis for axis in factor.sources if axis not in fixed]
        outer_axes = [axis for axis in outputs if axis not in factor.sources and axis not in fixed]
        inner = 1
        for input_axis, output_axis in zip(reversed(inputs), reversed(outputs), strict=False):
            if input_axis != output_axis or input_axis not in outer_axes:
                break
            inner *= lengths[outer_axes.pop()]
        rows = factor.with_rows(lengths).rows
        assert rows is not None
        row_indices = factor.row_indices.reshape([lengths[axis] for axis in factor.sources])
        self._tables = _EliminationTables(
            rows,
            make_read_only(row_indices[*(fixed.get(axis, slice(None)) for axis in factor.sources), ...].ravel()),
            source_inputs=compute_offsets(sources, inputs, {}),
            source_outputs=compute_offsets(sources, outputs, {}),
            target_inputs=compute_offsets(factor.targets, inputs, {}),
            outer_inputs=compute_offsets(outer_axes, inputs, fixed),
            outer_outputs=compute_offsets(outer_axes, outputs, fixed),
            inner=inner,
        )
        self._mean_row_length = factor.mean_row_length

    @property
    def run_length(self) -> int:
        return self._tables.inner

    @property
    def _block_count(self) -> int:
        return self._tables.outer_inputs.size * -(-self.run_length // _RUN_LENGTH)

    @property
    def _work(self) -> int:
        entry_count = self._tables.outer_inputs.size * self._tables.row_indices.size * self.run_length
        return int(entry_count * (1 + self._mean_row_length / min(self.run_length, LANE_COUNT)))

    def apply(self, x: Array, out: Array) -> None:
        function = _eliminate_scalars if self._tables.inner == 1 else _eliminate_runs
        run_in_parallel(function, self._block_count * self._tables.row_indices.size, self._work, self._tables, x, out)

    def transpose(self) -> TensorContraction:
        return _TransposedElimination(self)

    def select_slab(self, start: int, stop: int, length: int) -> FactorElimination:
        """Return the product for `start:stop` of the `length` values of the axes that lead sources and output."""
        tables = self._tables
        source_count = tables.row_indices.size // length
        sources = slice(start * source_count, stop * source_count)
        slab = copy(self)
        slab.output_size = self.output_size // length * (stop - start)
        slab._tables = tables._replace(
            row_indices=tables.row_indices[sources],
            source_inputs=tables.source_inputs[sources],
            source_outputs=tables.source_outputs[: (stop - start) * source_count],
        )
        return slab

    def select_run_entries(self, entries: range) -> FactorElimination:
        """Return the product for only these entries of each contiguous run."""
        tables = self._tables
        selection = copy(self)
        selection._tables = tables._replace(
            outer_inputs=make_read_only(tables.outer_inputs + entries.start),
            outer_outputs=make_read_only(tables.outer_outputs + entries.start),
            inner=len(entries),
        )
        return selection

    def add_transpose(self, x: Array, out: Array) -> None:
        """Add the product of the transpose with `x` to `out`."""
        run_in_parallel(_scatter_runs, self._block_count, self._work, self._tables, x, out)

    @property
    def entry_count(self) -> int:
        """The number of entries of `to_scipy()`."""
        rows, row_indices = self._tables[:2]
        return int((rows.stop - rows.start)[row_indices].sum()) * (self.output_size // row_indices.size)

    def to_scipy(self) -> csr_array:
        """Return the matrix [output_size, input_size]."""
        from scipy.sparse import csr_array

        tables = self._tables
        rows = tables.rows.select(tables.row_indices).pack()
        lengths = rows.stop - rows.start
        inputs = np.repeat(tables.source_inputs, lengths) + tables.target_inputs[rows.columns]
        outputs = np.repeat(tables.source_outputs, lengths)
        run = np.arange(tables.inner, dtype=np.uint32)
        row_indices = np.add.outer(np.add.outer(tables.outer_outputs, run), outputs).ravel()
        columns = np.add.outer(np.add.outer(tables.outer_inputs, run), inputs).ravel()
        data = np.tile(rows.data, tables.outer_inputs.size * tables.inner)
        return csr_array((data, (row_indices, columns)), (self.output_size, self.input_size))


type Elimination = FactorElimination | BlockedElimination


class BlockedElimination:
    """Consecutive products, applied for one value of an axis at a time. `blocks` has the products for each value.

    The tensors between the products lack that axis, so they need a fraction of the memory.
    """

    def __init__(self, blocks: Sequence[Sequence[Elimination]]) -> None:
        self._blocks = blocks
        self.input_size: int = blocks[0][0].input_size
        self.output_size: int = blocks[0][-1].output_size
        self._buffer_size = max((product.output_size for product in blocks[0][:-1]), default=0)

    def apply(self, x: Array, out: Array) -> None:
        buffers = self._allocate_buffers()
        for products in self._blocks:
            tensors = [x, *islice(cycle(buffers), len(products) - 1), out]
            for product, (source, target) in zip(products, pairwise(tensors), strict=True):
                product.apply(source, target)

    def transpose(self) -> TensorContraction:
        return _TransposedElimination(self)

    def add_transpose(self, x: Array, out: Array) -> None:
        """Add the product of the transpose with `x` to `out`."""
        buffers = self._allocate_buffers()
        for first, *others in self._blocks:
            source = x
            for product, target in zip(reversed(others), cycle(buffers), strict=False):
                product.transpose().apply(source, target)
                source = target
            first.add_transpose(source, out)

    def _allocate_buffers(self) -> Array:
        require_memory(
            16 * self._buffer_size, f"a table of {self._buffer_size:,} intermediate values", "use fewer values"
        )
        return np.empty((2, self._buffer_size))


class _TransposedElimination:
    def __init__(self, elimination: Elimination) -> None:
        self.output_size = elimination.input_size
        self._elimination = elimination

    def apply(self, x: Array, out: Array) -> None:
        out[: self.output_size] = 0.0
        self._elimination.add_transpose(x, out)

    def transpose(self) -> TensorContraction:
        return self._elimination


@kernel
def _eliminate_scalars(first: int, last: int, tables: _EliminationTables, x: Array, out: Array) -> None:
    """`_eliminate_runs` for runs of length 1."""
    rows = tables.rows
    source_count = tables.row_indices.size
    for outer in range(first // source_count, -(-last // source_count)):
        for source in range(max(first - outer * source_count, 0), min(last - outer * source_count, source_count)):
            row = uint64(tables.row_indices[source])
            start = uint64(tables.outer_inputs[outer]) + uint64(tables.source_inputs[source])
            total = 0.0
            for k in range(uint64(rows.start[row]), uint64(rows.stop[row])):
                total += rows.data[k] * x[start + uint64(tables.target_inputs[rows.columns[k]])]
            out[uint64(tables.outer_outputs[outer]) + uint64(tables.source_outputs[source])] = total


@kernel
def _eliminate_runs(first: int, last: int, tables: _EliminationTables, x: Array, out: Array) -> None:
    """Run tasks `first:last`. A task applies the row of one combination of the sources to one part of a run."""
    rows = tables.rows
    source_count = tables.row_indices.size
    part_count = -(-tables.inner // _RUN_LENGTH)
    for block in range(first // source_count, -(-last // source_count)):
        outer, part = divmod(block, part_count)
        length = min(_RUN_LENGTH, tables.inner - part * _RUN_LENGTH)
        for source in range(max(first - block * source_count, 0), min(last - block * source_count, source_count)):
            start = int64(tables.outer_inputs[outer]) + int64(tables.source_inputs[source]) + part * _RUN_LENGTH
            target = int64(tables.outer_outputs[outer]) + int64(tables.source_outputs[source]) + part * _RUN_LENGTH
            row = uint64(tables.row_indices[source])
            multiply_run(rows, row, _get_tabulated_offset, tables.target_inputs, x, start, out, target, length)


@inline_kernel
def _get_tabulated_offset(offsets: Array, column: int) -> int:
    return int64(offsets[column])


@kernel
def _scatter_runs(first: int, last: int, tables: _EliminationTables, x: Array, out: Array) -> None:
    """Add the transpose of `_eliminate_runs` to `out`, for the blocks `first:last`, which write disjoint entries."""
    rows = tables.rows
    part_count = -(-tables.inner // _RUN_LENGTH)
    for block in range(first, last):
        outer, part = divmod(block, part_count)
        length = uint64(min(_RUN_LENGTH, tables.inner - part * _RUN_LENGTH))
        for source in range(tables.row_indices.size):
            start = int64(tables.outer_inputs[outer]) + int64(tables.source_inputs[source]) + part * _RUN_LENGTH
            origin = int64(tables.outer_outputs[outer]) + int64(tables.source_outputs[source]) + part * _RUN_LENGTH
            row = uint64(tables.row_indices[source])
            has_mass = False
            for i in range(length):
                has_mass |= x[uint64(origin) + i] != 0
            for k in range(uint64(rows.start[row]), uint64(rows.stop[row] if has_mass else rows.start[row])):
                index = uint64(start + int64(tables.target_inputs[rows.columns[k]]))
                probability = rows.data[k]
                for i in range(length):
                    out[index + i] += probability * x[uint64(origin) + i]
