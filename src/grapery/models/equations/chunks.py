"""Division of a grid into chunks that fit in the cache, and their evaluation in parallel threads."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import DTypeLike

from grapery.core.arrays import Array, make_read_only
from grapery.core.display import ProgressBar
from grapery.core.errors import InputError
from grapery.core.jit import THREAD_COUNT
from grapery.core.memory import raise_malloc_thresholds, require_memory
from grapery.models.equations.tracing import GridChunk, VariableSpace

MAX_POINTS_PER_CHUNK = 2**18
MAX_GRID_POINTS = 10**11  # about a quarter of an hour
_BYTES_PER_POINT = 100  # for the user's temporary arrays and ours
DEFAULT_SIZE_HINT = "make it depend on fewer variables, or use fewer values"


class ChunkedGrid:
    """The subgrid of `axes`. Each chunk holds all values of the shocks for a run of consecutive state-action pairs.

    Messages call the tabulated output `name`, and offer `size_hint` if it is too large.
    """

    def __init__(
        self,
        space: VariableSpace,
        axes: Iterable[int],
        name: str,
        progress: ProgressBar,
        size_hint: str = DEFAULT_SIZE_HINT,
    ) -> None:
        self.shape = space.get_subgrid_shape(axes)
        self.pair_shape = self.shape[: space.n_pair_axes]
        self.pair_count = math.prod(self.pair_shape)
        self.draw_count = math.prod(self.shape[space.n_pair_axes :])  # combinations of the shocks
        variable_names = [axis.name for axis, length in zip(space.axes, self.shape, strict=True) if length > 1]
        self._name = name
        self._description = f"{name}, which depends on {', '.join(variable_names) or 'nothing'},"
        self._size_hint = size_hint
        self._progress = progress
        if (point_count := math.prod(self.shape)) > MAX_GRID_POINTS:
            raise InputError(
                f"{self._description} has {point_count:,} cases and the limit is {MAX_GRID_POINTS:,}; {size_hint}"
            )
        self.require_memory(_BYTES_PER_POINT * self.draw_count * THREAD_COUNT)

    def require_memory(self, byte_count: float) -> None:
        require_memory(byte_count, self._description, self._size_hint)

    def map[Result](self, function: Callable[[GridChunk], Result]) -> Iterator[tuple[GridChunk, Result]]:
        """Yield each chunk with its result, in order. NumPy releases the GIL, so large grids use several threads."""
        if math.prod(self.shape) > MAX_POINTS_PER_CHUNK:
            raise_malloc_thresholds()
        if THREAD_COUNT == 1 or math.prod(self.shape) <= 2 * MAX_POINTS_PER_CHUNK:
            yield from self._report_progress(map(function, self._iterate_chunks()))
            return
        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            yield from self._report_progress(pool.map(function, self._iterate_chunks(), buffersize=2 * THREAD_COUNT))

    def get_flat_slice(self, chunk: GridChunk) -> slice:
        """Return the range of `chunk` in a flat table with an entry for each pair."""
        start = 0
        for length, span in zip(self.pair_shape, chunk, strict=False):
            start = start * length + span.start
        return slice(start, start + math.prod(get_chunk_shape(chunk)[: len(self.pair_shape)]))

    def to_pair_matrix(self, table: Array, chunk: GridChunk, dtype: DTypeLike, allow_single_row: bool = False) -> Array:
        """Return `table`, broadcast to `chunk`, as a read-only matrix [pairs, draws] for a kernel.

        With `allow_single_row`, a table that depends only on the shocks becomes [1, draws].
        """
        pair_axis_count = len(self.pair_shape)
        shape = get_chunk_shape(chunk)
        if allow_single_row and max(table.shape[:pair_axis_count]) == 1:
            shape = table.shape[:pair_axis_count] + shape[pair_axis_count:]
        broadcast = table if table.shape == shape else np.broadcast_to(table, shape)
        return make_read_only(np.ascontiguousarray(broadcast, dtype).reshape(math.prod(shape[:pair_axis_count]), -1))

    def _iterate_chunks(self) -> Iterator[GridChunk]:
        shock_spans = [slice(0, length) for length in self.shape[len(self.pair_shape) :]]
        chunks = iterate_chunks(self.pair_shape, MAX_POINTS_PER_CHUNK // self.draw_count)
        return ((*chunk, *shock_spans) for chunk in chunks)

    def _report_progress[Result](self, results: Iterable[Result]) -> Iterator[tuple[GridChunk, Result]]:
        for chunk, result in zip(self._iterate_chunks(), results, strict=True):
            self._progress.update(self.get_flat_slice(chunk).stop / self.pair_count, self._name)
            yield chunk, result


def iterate_chunks(shape: Sequence[int], max_size: int) -> Iterator[GridChunk]:
    """Yield consecutive boxes of a grid in C order, each of at most `max_size` points or of one."""
    capacity = max(max_size, 1)
    spans_by_axis = []
    for length in reversed(shape):
        span_count = -(-length // capacity)
        span_length = -(-length // span_count)
        starts = range(0, length, span_length)
        spans_by_axis.append([slice(start, min(start + span_length, length)) for start in starts])
        capacity = max(capacity // length, 1)
    return itertools.product(*reversed(spans_by_axis))


def get_chunk_shape(chunk: GridChunk) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in chunk)


def slice_table(table: Array, chunk: GridChunk) -> Array:
    """Return the entries in `chunk` of a table that has length 1 along the axes that it does not depend on."""
    return table[tuple(span if length > 1 else slice(None) for length, span in zip(table.shape, chunk, strict=False))]
