"""Checksums that detect writes to transition probabilities that a model shares with the caller.

Indices are always copied, so no kernel can read out of bounds. Probabilities are copied too, unless there are so many
that the copy would cost as much as a solve. Those are shared, and their checksum is verified before each use. Action
elimination skips most rows, so long rows have one checksum each and only the rows that are read are verified.
"""

from typing import NamedTuple

import numpy as np

from grapery.core.arrays import Array, make_read_only
from grapery.core.errors import InputError
from grapery.core.hashing import compute_checksum, compute_parallel_checksum
from grapery.core.jit import int64, kernel, run_in_parallel, uint64
from grapery.linalg.deduplication import deduplicate_rows
from grapery.linalg.sparse import SparseRows

MAX_COPIED_ENTRIES = 2**18
MIN_ENTRIES_FOR_ROW_CHECKSUM = 128  # mean row length from which each row has its own checksum
_ROWS_PER_BLOCK = 512  # small enough to stay in the cache between the two passes of `_copy_columns`
_MODIFIED_MESSAGE = "transitions was changed after the model was built from it; build the MDP again, or pass a copy"


class SharedBuffer(NamedTuple):
    """Rows whose probabilities are the caller's array, and their checksums at validation."""

    rows: SparseRows
    checksum: int  # of all entries; unused if there are `row_checksums`
    row_checksums: Array  # one for each row, or empty
    message: str = _MODIFIED_MESSAGE  # of the error that a modification raises

    @classmethod
    def from_rows(cls, rows: SparseRows, message: str) -> SharedBuffer:
        """Record the current checksum of `rows`."""
        return cls(rows, _compute_data_checksum(rows), np.empty(0, np.uint64), message)

    def require_unchanged(self) -> None:
        """Raise `InputError` if any probability has been modified."""
        if self.row_checksums.size:
            self.require_rows_unchanged(np.arange(self.row_checksums.size))
        elif _compute_data_checksum(self.rows) != self.checksum:
            raise InputError(self.message)

    def require_rows_unchanged(self, row_indices: Array) -> None:
        """Raise `InputError` if one of these rows has been modified. This needs `row_checksums`."""
        words = self.rows.data.view(np.uint64)
        cost = row_indices.size * (words.size // self.row_checksums.size)
        kernel_args = row_indices, self.rows, words, self.row_checksums
        if not all(run_in_parallel(_match_row_checksums, row_indices.size, cost, *kernel_args)):
            raise InputError(self.message)


class RowVerifier:
    """Verifies each row of a shared buffer once, when a solver first depends on it."""

    def __init__(self, buffer: SharedBuffer) -> None:
        self._buffer = buffer
        self._verified_mask = np.zeros(buffer.row_checksums.size, np.bool_)

    def require_unchanged(self, read_mask: Array) -> None:
        """Raise `InputError` if a row in `read_mask` [S*A] that was not verified earlier has been modified."""
        self._buffer.require_rows_unchanged(np.flatnonzero(read_mask & ~self._verified_mask))
        self._verified_mask |= read_mask


def copy_or_share_rows(rows: SparseRows, deduplicate: bool = False) -> tuple[SparseRows, bool]:
    """Return rows with private indices, and whether their probabilities are still the caller's array."""
    if rows.data.size <= MAX_COPIED_ENTRIES:
        return SparseRows(*(make_read_only(array.copy()) for array in rows)), False
    if rows.is_dense:
        return rows, True
    if deduplicate and (deduplicated := deduplicate_rows(rows)):
        return deduplicated, False
    offsets = make_read_only(np.append(rows.start, rows.stop[-1]))
    columns = np.empty(rows.columns.size, np.uint32)
    columns[: offsets[0]] = columns[offsets[-1] :] = 0  # the entries that belong to no row
    unsorted_counts = run_in_parallel(_copy_columns, rows.start.size, columns.size, offsets, rows.columns, columns)
    copied = SparseRows(offsets[:-1], offsets[1:], make_read_only(columns), rows.data)
    if sum(unsorted_counts):  # SciPy sorts and merges such rows in place, even to compute a sum
        return copied._replace(data=make_read_only(rows.data.copy())), False
    return copied, True


def compute_array_checksum(array: Array) -> tuple[int, bytes]:
    """Return the checksum of the complete 64-bit words of an array of any type, and the remaining bytes."""
    octets = make_read_only(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    aligned_size = octets.size // 8 * 8
    return compute_parallel_checksum(octets[:aligned_size].view(np.uint64)), octets[aligned_size:].tobytes()


def _compute_data_checksum(rows: SparseRows) -> int:
    return compute_parallel_checksum(rows.data.view(np.uint64))


@kernel
def _match_row_checksums(
    first: int, last: int, row_indices: Array, rows: SparseRows, words: Array, row_checksums: Array
) -> bool:
    for row in row_indices[first:last]:
        if compute_checksum(int64(rows.start[row]), int64(rows.stop[row]), words) != row_checksums[row]:
            return False
    return True


@kernel
def _copy_columns(first: int, last: int, offsets: Array, columns: Array, out: Array) -> int:
    """Copy `columns` to `out`. Return the number of columns that do not exceed their predecessor in the same row."""
    unsorted_count = 0
    one = uint64(1)
    for block_start in range(first, last, _ROWS_PER_BLOCK):
        block_stop = min(block_start + _ROWS_PER_BLOCK, last)
        start = uint64(offsets[block_start])
        stop = min(uint64(offsets[block_stop]), uint64(columns.size))
        for k in range(start, stop):
            out[k] = columns[k]
        for k in range(start + one, stop):
            unsorted_count += columns[k] <= columns[k - one]
        for row in range(block_start + 1, block_stop):  # subtract the comparisons across a row boundary
            k = uint64(offsets[row])
            if start < k < stop and offsets[row + 1] > k:
                unsorted_count -= columns[k] <= columns[k - one]
    return unsorted_count
