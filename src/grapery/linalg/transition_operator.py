"""Matrix-vector products with a policy's transition matrix P, sparse or implicit, and sweeps x <- b + g P x."""

from typing import Protocol

import numpy as np

from grapery.core.arrays import Array
from grapery.core.jit import count_threads, finite_kernel, kernel, run_in_parallel, uint64
from grapery.core.memory import MAX_INDEX
from grapery.linalg.sparse import SparseRows, compute_row_dot, transpose_rows


class ImplicitChain(Protocol):
    """A policy's transition matrix P [S, S], as a linear operator that need not be stored."""

    @property
    def entry_count(self) -> float:
        """The estimated number of entries of `to_sparse()`."""

    def apply(self, x: Array, out: Array) -> None:
        """Write P x into `out`."""

    def transpose(self) -> ImplicitChain: ...

    def to_sparse(self) -> SparseRows:
        """Return P explicitly, for a chain that mixes so slowly that it needs a factorization."""


Chain = SparseRows | ImplicitChain


def estimate_sweep_cost(chain: Chain) -> int:
    """Return the multiply-adds of one sweep. An implicit chain is assumed to be large."""
    if not isinstance(chain, SparseRows):
        return MAX_INDEX
    return chain.start.size**2 if chain.is_dense else chain.data.size


def transpose_chain(chain: Chain) -> Chain:
    return transpose_rows(chain, chain.start.size) if isinstance(chain, SparseRows) else chain.transpose()


def propagate_distribution(chain: Chain, distribution: Array) -> Array:
    """Return `distribution` P, the distribution one step later."""
    if isinstance(chain, SparseRows):
        return distribution @ chain.to_scipy(distribution.size)
    next_distribution = np.empty(distribution.size)
    chain.transpose().apply(distribution, next_distribution)
    return next_distribution


def run_sweeps(
    chain: Chain, b: Array, discount: float, x: Array, out: Array, sweep_count: int = 1
) -> tuple[float, float, float]:
    """Apply x <- b + g P x an odd `sweep_count` times, into `out`. More than one sweep overwrites `x`.

    Return the minimum and the maximum change in the last sweep, and max |out|.
    """
    cost = estimate_sweep_cost(chain)
    if isinstance(chain, SparseRows) and count_threads(cost) == 1:
        return _sweep_range(0, b.size, chain, b, discount, x, out, sweep_count)
    for _ in range(sweep_count):
        if isinstance(chain, SparseRows):
            statistics = run_in_parallel(_sweep_range, b.size, cost, chain, b, discount, x, out, 1)
        else:
            chain.apply(x, out)
            statistics = run_in_parallel(_finish_sweep, b.size, b.size, b, discount, x, out)
        x, out = out, x
    min_changes, max_changes, magnitudes = zip(*statistics, strict=True)
    return min(min_changes), max(max_changes), max(magnitudes)


@kernel
def _sweep_range(
    start: int, stop: int, rows: SparseRows, b: Array, discount: float, x: Array, out: Array, sweep_count: int
) -> tuple[float, float, float]:
    for _ in range(sweep_count - 1):
        for s in range(uint64(start), uint64(stop)):
            out[s] = b[s] + discount * compute_row_dot(rows, s, x)
        x, out = out, x
    min_change = np.inf
    max_change = -np.inf
    magnitude = 0.0
    for s in range(uint64(start), uint64(stop)):
        out[s] = value = b[s] + discount * compute_row_dot(rows, s, x)
        change = value - x[s]
        min_change = change if change < min_change else min_change  # one instruction, unlike `min`
        max_change = change if change > max_change else max_change
        magnitude = abs(value) if abs(value) > magnitude else magnitude
    return min_change, max_change, magnitude


@finite_kernel
def _finish_sweep(start: int, stop: int, b: Array, discount: float, x: Array, out: Array) -> tuple[float, float, float]:
    """Replace P x in `out` with b + g P x, and return the statistics of `run_sweeps`."""
    min_change = np.inf
    max_change = -np.inf
    magnitude = 0.0
    for s in range(uint64(start), uint64(stop)):
        out[s] = value = b[s] + discount * out[s]
        min_change = min(min_change, value - x[s])
        max_change = max(max_change, value - x[s])
        magnitude = max(magnitude, abs(value))
    return min_change, max_change, magnitude


def apply_system_matrix(chain: Chain, discount: float, x: Array, out: Array) -> None:
    """Write (I - g P) x into `out`."""
    if isinstance(chain, SparseRows):
        run_in_parallel(_apply_system_to_range, x.size, estimate_sweep_cost(chain), chain, discount, x, out)
    else:
        chain.apply(x, out)
        run_in_parallel(_finish_system_product, x.size, x.size, discount, x, out)


def apply_deflated_matrix(chain: Chain, discount: float, x: Array, out: Array) -> None:
    """Write (I - g P) x into `out`, shifted to have the mean of `x`.

    If the rows sum to 1, this deflation moves the eigenvalue of the constant vector from 1 - g to 1 and leaves the
    others. It changes a solution's residual only by a constant.
    """
    apply_system_matrix(chain, discount, x, out)
    out += x.mean() - out.mean()


@kernel
def _apply_system_to_range(start: int, stop: int, rows: SparseRows, discount: float, x: Array, out: Array) -> None:
    for s in range(uint64(start), uint64(stop)):
        out[s] = x[s] - discount * compute_row_dot(rows, s, x)


@kernel
def _finish_system_product(start: int, stop: int, discount: float, x: Array, out: Array) -> None:
    """Replace P x in `out` with x - g P x."""
    for s in range(uint64(start), uint64(stop)):
        out[s] = x[s] - discount * out[s]
