"""The symmetric Gauss-Seidel preconditioner for I - g P, which needs no factorization.

A loop over a short row of a triangular matrix ends in a mispredicted branch, which costs more than the row's
arithmetic. Each row is therefore padded to a whole number of updates with four terms, and a solve is one loop.
"""

from typing import NamedTuple

import numpy as np

from grapery.core.arrays import UNIT_ROUNDOFF, Array
from grapery.core.jit import inline_kernel, int64, kernel, summing_kernel, uint64
from grapery.linalg.sparse import SparseRows, count_entries

_TERM_COUNT = 4  # of one update; `_run_updates` is unrolled for it


class Updates(NamedTuple):
    """Update i adds `weights[k] * x[columns[k]]`, for k from 4 i to 4 i + 3, to `x[targets[i]]`."""

    targets: Array
    columns: Array
    weights: Array

    @staticmethod
    def allocate(entry_count: int, row_count: int) -> Updates:
        """Return unfilled updates with capacity for the entries and for the padding of each row."""
        capacity = entry_count // _TERM_COUNT + row_count + 2
        term_count = _TERM_COUNT * capacity
        return Updates(np.empty(capacity, np.uint32), np.empty(term_count, np.uint32), np.empty(term_count))

    def truncate(self, term_count: int) -> Updates:
        return self._replace(targets=self.targets[: term_count // _TERM_COUNT])


class GaussSeidelSystem:
    """The matrix I - g P = D (I - L - U), preconditioned by symmetric Gauss-Seidel. It needs g < 1 and sparse rows.

    L is strictly lower triangular and U is strictly upper. The preconditioned matrix (I - L)^-1 (I - L - U) (I - U)^-1
    maps y to t + (I - L)^-1 (y - t), where t = (I - U)^-1 y, so a product reads P only once (Eisenstat, 1981).

    With `deflate`, the rows must sum to 1, and g mean(x) is added to each entry of (I - g P) x. That moves the
    eigenvalue of the constant vector from 1 - g to 1, and changes a solution's residual only by a constant.
    """

    def __init__(self, rows: SparseRows, discount: float, deflate: bool) -> None:
        state_count = rows.start.size
        entry_count = count_entries(rows)
        lower = Updates.allocate(entry_count, state_count)
        upper = Updates.allocate(entry_count, state_count)
        self._inverse_diagonal = np.empty(state_count)
        lower_count, upper_count = _split_rows(rows, discount, self._inverse_diagonal, lower, upper)
        self._lower = lower.truncate(lower_count)
        self._upper = upper.truncate(upper_count)
        self._deflation_weight = discount / state_count if deflate else 0.0
        self._buffer = np.empty(state_count)

    def precondition_residual(self, residual: Array) -> Array:
        """Return (I - L)^-1 D^-1 `residual`. If no row of P sums to over 1, that at worst halves the max norm."""
        preconditioned = residual * self._inverse_diagonal
        _run_updates(self._lower, False, preconditioned)
        return preconditioned

    def apply(self, y: Array, out: Array) -> None:
        """Write the product of the preconditioned matrix with `y` into `out`."""
        _apply_preconditioned_matrix(
            self._lower, self._upper, self._inverse_diagonal, self._deflation_weight, y, self._buffer, out
        )

    def recover_solution(self, y: Array) -> Array:
        """Overwrite a solution `y` of the preconditioned system with that of the original system, and return it."""
        _run_updates(self._upper, True, y)
        return y


@kernel
def _run_updates(updates: Updates, backward: bool, x: Array) -> None:
    targets, columns, weights = updates
    for offset in range(targets.size):
        i = uint64(targets.size - 1 - offset if backward else offset)
        k0 = i * uint64(_TERM_COUNT)
        k1, k2, k3 = k0 + uint64(1), k0 + uint64(2), k0 + uint64(3)
        first_half = weights[k0] * x[columns[k0]] + weights[k1] * x[columns[k1]]
        x[targets[i]] += first_half + (weights[k2] * x[columns[k2]] + weights[k3] * x[columns[k3]])


@summing_kernel
def _apply_preconditioned_matrix(
    lower: Updates, upper: Updates, inverse_diagonal: Array, deflation_weight: float, y: Array, t: Array, out: Array
) -> None:
    for s in range(uint64(y.size)):
        t[s] = y[s]
    _run_updates(upper, y.size >= 0, t)  # computed Booleans, since Numba would compile the callee for each literal
    total = 0.0
    for s in range(uint64(y.size)):
        total += t[s]
    for s in range(uint64(y.size)):
        out[s] = y[s] - t[s] + deflation_weight * total * inverse_diagonal[s]
    _run_updates(lower, y.size < 0, out)
    for s in range(uint64(y.size)):
        out[s] += t[s]


@inline_kernel
def _write_term(updates: Updates, index: int, target: int, column: int, weight: float) -> None:
    updates.targets[uint64(index) // uint64(_TERM_COUNT)] = target
    updates.columns[uint64(index)] = column
    updates.weights[uint64(index)] = weight


@inline_kernel
def _pad_update(updates: Updates, term_count: int, target: int) -> int:
    """Complete the last update with terms of weight 0, and return the new `term_count`."""
    for offset in range(_TERM_COUNT - 1):  # a fixed count needs no branch; the next row overwrites any excess
        updates.columns[uint64(term_count + offset)] = target
        updates.weights[uint64(term_count + offset)] = 0.0
    return (term_count + _TERM_COUNT - 1) & -_TERM_COUNT


@kernel
def _split_rows(
    rows: SparseRows, discount: float, inverse_diagonal: Array, lower: Updates, upper: Updates
) -> tuple[int, int]:
    """Fill D^-1, L and U, and return the numbers of terms of `lower` and `upper`."""
    lower_count = upper_count = 0
    for s in range(uint64(inverse_diagonal.size)):
        self_loop = 0.0
        for k in range(rows.start[s], rows.stop[s]):
            self_loop += rows.data[k] * (rows.columns[k] == s)
        inverse_diagonal[s] = scale = 1 / max(1 - discount * self_loop, UNIT_ROUNDOFF)
        for k in range(rows.start[s], rows.stop[s]):  # both lists get the term, and at most one retains it
            column = rows.columns[k]
            weight = discount * scale * rows.data[k]
            _write_term(lower, lower_count, s, column, weight)
            _write_term(upper, upper_count, s, column, weight)
            lower_count += int64(column < s)
            upper_count += int64(column > s)
        lower_count = _pad_update(lower, lower_count, s)
        upper_count = _pad_update(upper, upper_count, s)
    return lower_count, upper_count
