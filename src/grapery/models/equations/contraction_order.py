"""The choice of which factors to contract with the value array, and which to defer.

A factor with about as many rows as columns is contracted with all values at once. That gives W, the post-decision
values. A factor with far more rows would multiply the size of W, so it is deferred, and applied only at the requested
pairs. The deferred factors are joined into one. If that is no smaller than the model's matrix, there is no structure to
use, and the model is expanded to sparse rows.
"""

import math
from operator import attrgetter
from typing import NamedTuple

from grapery.core.memory import MAX_INDEX
from grapery.models.equations.factors import (
    ModelFactors,
    TransitionFactor,
    compute_broadcast_shape,
    count_grid_points,
)

MAX_ALWAYS_EXPANDED_ENTRIES = 200_000  # entries of a matrix that is quicker to store than to plan for
MIN_COMPRESSION_RATIO = 3  # how many times smaller than the matrix a plan must be
# The cost model of a solve, in units of one scalar multiply-add.
_SWEEPS_PER_SOLVE = 40
_BACKUPS_PER_SOLVE = 8
_SIMD_MULTIPLY_COST = 0.2
_WRITE_COST = 1.5
_JOIN_COST = 10
_MEMORY_PENALTY_ENTRIES = 2**27  # about a gigabyte, beyond which memory counts for more than time


class ContractionOrder(NamedTuple):
    contracted: list[TransitionFactor]  # in the order of their application
    deferred: list[TransitionFactor]
    entry_count: float  # the entries that a backup reads or writes, apart from the work at each pair
    cost: float


def choose_contraction_order(factors: ModelFactors) -> ContractionOrder:
    """Return the cheapest order that contracts first the factors that shrink the array most."""
    ordered = sorted(
        factors.stochastic_factors, key=lambda factor: factor.nonempty_row_count / factors.count_columns(factor)
    )
    candidates = (_estimate_order(factors, ordered[:count], ordered[count:]) for count in range(len(ordered), -1, -1))
    return min(candidates, key=attrgetter("cost"))


def should_expand_to_sparse(factors: ModelFactors, order: ContractionOrder) -> bool:
    entry_count = factors.n_pairs * factors.mean_successors
    return entry_count <= MAX_ALWAYS_EXPANDED_ENTRIES or entry_count <= MIN_COMPRESSION_RATIO * order.entry_count


def _estimate_order(
    factors: ModelFactors, contracted: list[TransitionFactor], deferred: list[TransitionFactor]
) -> ContractionOrder:
    """Return the order with its estimated size and the estimated cost of a solve."""
    array_size = peak_size = float(count_grid_points(factors.target_axes, factors.axis_lengths))
    contraction_cost = estimate_intermediate_cost(factors)
    entry_count = float(sum(factors.intermediate_sizes))
    for factor in contracted:
        array_size *= factor.nonempty_row_count / factors.count_columns(factor)
        peak_size = max(peak_size, array_size)
        factor_size = factor.nonempty_row_count * factor.mean_row_length
        entry_count += array_size + factor_size
        contraction_cost += array_size * (_WRITE_COST + factor.mean_row_length * _SIMD_MULTIPLY_COST) + factor_size
    row_length = math.prod(factor.mean_row_length for factor in deferred)
    table_size = math.prod(compute_broadcast_shape(factor.row_indices for factor in deferred)) if deferred else 0
    joined_size = min(table_size, math.prod(factor.nonempty_row_count for factor in deferred)) * row_length
    cost = _SWEEPS_PER_SOLVE * (contraction_cost + factors.states.size * row_length)
    cost += _BACKUPS_PER_SOLVE * (contraction_cost + factors.n_pairs * row_length * _SIMD_MULTIPLY_COST)
    if len(deferred) > 1:
        cost += _JOIN_COST * (joined_size + table_size)
        peak_size = max(peak_size, joined_size, table_size)
    cost *= math.inf if peak_size > MAX_INDEX else max(peak_size / _MEMORY_PENALTY_ENTRIES, 1) ** 2
    return ContractionOrder(contracted, deferred, entry_count + joined_size, cost)


def estimate_intermediate_cost(factors: ModelFactors) -> float:
    """Return the cost of applying the intermediate factors once."""
    products = zip(factors.intermediate_factors, factors.intermediate_sizes, strict=True)
    return sum(size * (_WRITE_COST + factor.mean_row_length * _SIMD_MULTIPLY_COST) for factor, size in products)
