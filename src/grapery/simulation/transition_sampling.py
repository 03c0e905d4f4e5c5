"""Inverse-CDF sampling of transitions inside kernels, for sparse models and for factored models from equations.

The generator is SplitMix64, whose state is one integer that NumPy seeds.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from grapery.core.arrays import Array, make_read_only
from grapery.core.jit import inline_kernel, int64, kernel, uint64
from grapery.core.simd import prefetch
from grapery.models.equations.dynamics import FactoredDynamics
from grapery.models.equations.factors import (
    ModelFactors,
    compute_grid_offsets,
    compute_layout_strides,
    compute_strides,
    list_tensor_axes,
    merge_tables,
)
from grapery.models.equations.kernels.q_values import (
    PackedTables,
    PairTables,
    StateIndexSplit,
    get_pair_reward,
    get_table_offset,
)
from grapery.models.equations.sparse_expansion import expand_pair_rows
from grapery.models.mdp import MDP

PREFETCH_THRESHOLD_PAIRS = 50_000  # a table with more state-action pairs exceeds a core's private cache
SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_MIX_1, _MIX_2 = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def create_rng_state(rng: np.random.Generator) -> Array:
    return rng.integers(2**64, size=1, dtype=np.uint64)


@inline_kernel
def draw_uniform(rng_state: Array) -> float:
    """Return a draw from [0, 1), and advance `rng_state`."""
    z = rng_state[0] + SPLITMIX_INCREMENT
    rng_state[0] = z
    return hash_to_uniform(z)


@inline_kernel
def hash_to_uniform(z: int) -> float:
    """Return SplitMix64's output for the state `z`, as a number in [0, 1)."""
    z = (z ^ (z >> uint64(30))) * _MIX_1
    z = (z ^ (z >> uint64(27))) * _MIX_2
    return int64((z ^ (z >> uint64(31))) >> uint64(11)) * 2.0**-53


@inline_kernel
def search_cdf(cdf: Array, first: int, stop: int, u: float) -> int:
    """Return the first index in [first, stop) at which `cdf` exceeds `u`, by a branch-free binary search."""
    low = uint64(first)
    count = uint64(stop - first)
    while count > uint64(8):
        half = count >> uint64(1)
        low += half * uint64(cdf[low + half - uint64(1)] <= u)
        count -= half
    index = low
    for k in range(low + uint64(1), low + count):  # `count - 1` would wrap around on an empty row
        index += uint64(cdf[k - uint64(1)] <= u)
    return index


def compute_cdf(probabilities: Array) -> Array:
    """Return cumulative sums along the last axis that end at exactly 1, so that no draw selects probability 0."""
    totals = np.cumsum(probabilities, -1)
    return totals / totals[..., -1:]


@kernel
def fill_row_cdfs(probabilities: Array, rows: Array, totals: Array) -> None:
    """Write `compute_cdf(probabilities[rows])` into `totals[rows]`."""
    for row in rows:
        total = 0.0
        for column in range(probabilities.shape[1]):
            total += probabilities[row, column]
            totals[row, column] = total
        for column in range(probabilities.shape[1]):
            totals[row, column] /= total


@kernel
def accumulate_ragged_cdfs(indptr: Array, probabilities: Array) -> None:
    """Apply `compute_cdf` in place to each row of a CSR matrix's `probabilities`."""
    for pair in range(indptr.size - 1):
        for k in range(indptr[pair] + 1, indptr[pair + 1]):
            probabilities[k] += probabilities[k - 1]
        for k in range(indptr[pair], indptr[pair + 1]):
            probabilities[k] /= probabilities[indptr[pair + 1] - 1]


class SparseSamplingTables(NamedTuple):
    """The outcomes in CSR order: those of pair i are `indptr[i]:indptr[i + 1]`."""

    indptr: Array
    cdf: Array
    next_state: Array
    reward: Array
    reward_is_by_pair: bool
    terminated: Array  # or one False, if no outcome ends an episode


def build_sparse_sampling_tables(mdp: MDP, terminal_mask: Array) -> SparseSamplingTables:
    """Return the tables, from the matrix if it suffices: listing a large model's outcomes costs millions of steps."""
    reward_is_by_pair = not mdp.rewards_vary_by_outcome and mdp.dynamics.to_sparse().termination is None
    if reward_is_by_pair:
        dynamics = mdp.dynamics.to_sparse()
        rows = dynamics.rows.pack()
        indptr = np.append(rows.start, rows.data.size).astype(np.int64)
        cdf = rows.data
        cdf.setflags(write=True)  # the packed rows are a private copy
        next_state = rows.columns
        reward = dynamics.rewards.ravel()
        terminated = terminal_mask[next_state] if terminal_mask.any() else np.zeros(1, np.bool_)
    else:
        outcomes = mdp.outcomes
        indptr = outcomes.compute_pair_offsets(mdp.n_states * mdp.n_actions)
        cdf = outcomes.probability.astype(float)
        next_state = outcomes.next_state.astype(np.uint32)
        reward = outcomes.reward
        terminated = outcomes.terminated | terminal_mask[next_state]
    accumulate_ragged_cdfs(indptr, cdf)
    rewards = make_read_only(np.ascontiguousarray(reward, float).view())
    return SparseSamplingTables(indptr, cdf, make_read_only(next_state), rewards, reward_is_by_pair, terminated)


@inline_kernel
def sample_sparse_transition(
    tables: SparseSamplingTables, state: int, action: int, n_actions: int, rng_state: Array
) -> tuple[int, float, bool]:
    pair = uint64(state) * uint64(n_actions) + uint64(action)
    k = search_cdf(tables.cdf, tables.indptr[pair], tables.indptr[pair + uint64(1)], draw_uniform(rng_state))
    reward_index = k + uint64(tables.reward_is_by_pair) * (pair - k)
    return tables.next_state[k], tables.reward[reward_index], tables.terminated[k * uint64(tables.terminated.size > 1)]


@inline_kernel
def prefetch_sparse_transition(tables: SparseSamplingTables, pair: int, has_row_bounds: bool) -> None:
    """Prefetch the pair's row bounds; or, once those have had time to load, its outcomes."""
    if has_row_bounds:
        first = tables.indptr[pair]
        prefetch(tables.cdf, first)
        prefetch(tables.cdf, tables.indptr[pair + 1] - 1)
        prefetch(tables.next_state, first)
        prefetch(tables.reward, int64(pair) if tables.reward_is_by_pair else first)
        if tables.terminated.size > 1:
            prefetch(tables.terminated, first)
    else:
        prefetch(tables.indptr, int64(pair))


def find_sparse_zero_reward_loops(tables: SparseSamplingTables, n_actions: int) -> Array:
    """Return the mask [S, A] of self-loops with reward 0."""
    pair_count = tables.indptr.size - 1
    pair = np.repeat(np.arange(pair_count), np.diff(tables.indptr))
    reward = tables.reward[pair] if tables.reward_is_by_pair else tables.reward
    has_effect = (tables.next_state != pair // n_actions) | (reward != 0) | tables.terminated
    previous_cdf = np.roll(tables.cdf, 1)
    previous_cdf[tables.indptr[:-1][np.diff(tables.indptr) > 0]] = 0
    is_possible = tables.cdf > previous_cdf
    return (np.bincount(pair, has_effect & is_possible, pair_count) == 0).reshape(-1, n_actions)


class FactoredSamplingTables(NamedTuple):
    """The first `lookup` tables hold each random factor's row; the others, deterministic terms of the next state.

    With intermediate factors, they give an index on intermediate axes, which each of those factors in turn advances.
    """

    pairs: PairTables
    lookup: PackedTables
    action_offsets: Array  # [A, tables]: each action's offset in each table
    first_rows: Array  # each random factor's first row in `indptr`
    indptr: Array
    cdf: Array
    offsets: Array  # each entry's term of the next state's index
    intermediate_axes: Array  # [factors, axes, 3]: see `_describe_intermediate_axes`
    intermediate_starts: Array  # each intermediate factor's first entry in `intermediate_rows`
    intermediate_rows: Array  # the row in `indptr` of each combination of a factor's sources
    terminal_mask: Array


type SamplingTables = SparseSamplingTables | FactoredSamplingTables


def build_factored_sampling_tables(dynamics: FactoredDynamics, terminal_mask: Array) -> FactoredSamplingTables:
    factors = dynamics.plan.factors
    random_factors = [factor for factor in factors.transitions if factor.rows is not None]
    tables = [factor.row_indices for factor in random_factors] + merge_tables(factors.compute_deterministic_offsets())
    axis_count = len(factors.states.axes)
    action_offsets = [
        compute_grid_offsets(factors.actions.shape, compute_strides(table.shape)[axis_count:]) for table in tables
    ]
    rows = [factors.map_columns_to_offsets(factor).pack() for factor in random_factors]
    intermediate_factors = factors.intermediate_factors[::-1]
    layouts = [sorted(axes) for axes in list_tensor_axes(factors.intermediate_factors, range(axis_count))[::-1]]
    for factor, layout in zip(intermediate_factors, layouts[1:], strict=True):
        strides = compute_layout_strides(layout, factors.axis_lengths)
        rows.append(factors.map_columns_to_offsets(factor.with_rows(factors.axis_lengths), strides).pack())
    first_rows = np.cumsum([0, *(packed.start.size for packed in rows)])[:-1]
    intermediate_rows = [
        factor.row_indices + first_row
        for factor, first_row in zip(intermediate_factors, first_rows[len(random_factors) :], strict=True)
    ]
    lengths = np.concatenate([[0], *(packed.stop - packed.start for packed in rows)])
    indptr = np.cumsum(lengths, dtype=np.int64)
    cdf = np.concatenate([np.empty(0), *(packed.data for packed in rows)])
    accumulate_ragged_cdfs(indptr, cdf)
    return FactoredSamplingTables(
        dynamics.plan.pair_tables,
        StateIndexSplit(factors.states.shape).pack_tables(tables, np.int32),
        np.column_stack(action_offsets),
        first_rows[: len(random_factors)],
        indptr,
        cdf,
        np.concatenate([np.empty(0, np.uint32), *(packed.columns for packed in rows)]),
        _describe_intermediate_axes(factors, layouts),
        np.cumsum([0, *map(len, intermediate_rows)])[:-1],
        np.concatenate([np.empty(0, np.int64), *intermediate_rows]),
        terminal_mask,
    )


def _describe_intermediate_axes(factors: ModelFactors, layouts: list[list[int]]) -> Array:
    """Return each axis's length, its stride in a factor's sources, and its stride after the factor, last axis first.

    `layouts` has the axes before and after each intermediate factor, in the order of their draws.
    """
    lengths = factors.axis_lengths
    table = np.ones((len(layouts) - 1, max(map(len, layouts)), 3), np.int64)
    for entries, factor, (before, after) in zip(
        table, factors.intermediate_factors[::-1], pairwise(layouts), strict=True
    ):
        columns = lengths, compute_layout_strides(factor.sources, lengths), compute_layout_strides(after, lengths)
        entries[: len(before)] = np.transpose(columns)[before[::-1]]
    return table


@inline_kernel
def sample_factored_transition(
    tables: FactoredSamplingTables, state: int, action: int, n_actions: int, rng_state: Array
) -> tuple[int, float, bool]:
    """Return the next state, the pair's reward, and whether the episode terminates."""
    high, low = divmod(int64(state), len(tables.lookup.low_offsets))
    successor = 0
    for table in range(tables.action_offsets.shape[1]):
        entry = int64(
            tables.lookup.data[get_table_offset(tables.lookup, table, high, low) + tables.action_offsets[action, table]]
        )
        if table < tables.first_rows.size:
            row = tables.first_rows[table] + entry
            k = search_cdf(tables.cdf, tables.indptr[row], tables.indptr[row + 1], draw_uniform(rng_state))
            entry = int64(tables.offsets[k])
        successor += entry
    for factor in range(tables.intermediate_starts.size):
        source = tables.intermediate_starts[factor]
        remainder, successor = successor, 0
        for axis in range(tables.intermediate_axes.shape[1]):
            remainder, coordinate = divmod(remainder, tables.intermediate_axes[factor, axis, 0])
            source += coordinate * tables.intermediate_axes[factor, axis, 1]
            successor += coordinate * tables.intermediate_axes[factor, axis, 2]
        row = tables.intermediate_rows[source]
        k = search_cdf(tables.cdf, tables.indptr[row], tables.indptr[row + 1], draw_uniform(rng_state))
        successor += int64(tables.offsets[k])
    return uint64(successor), get_pair_reward(tables.pairs, high, low, int64(action)), tables.terminal_mask[successor]


def find_factored_zero_reward_loops(dynamics: FactoredDynamics) -> Array:
    """Return the mask [S, A] of self-loops with reward 0."""
    is_loop = dynamics.rewards == 0
    states, actions = np.nonzero(is_loop)
    rows = expand_pair_rows(dynamics.plan.factors, states, actions)
    is_self_loop = rows.stop - rows.start == 1
    is_self_loop[is_self_loop] = rows.columns[rows.start[is_self_loop]] == states[is_self_loop]
    is_loop[states, actions] = is_self_loop
    return is_loop
