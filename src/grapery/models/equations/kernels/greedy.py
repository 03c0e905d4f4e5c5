"""The greedy Bellman backup of a factored model: each state's maximum Q, and the first action that attains it.

There is one kernel for each access mode, so that a model compiles only the one that it needs.

With many contiguous actions and no deferred factor, blocks of actions are pruned. No Q in a block exceeds the block's
maximum reward plus discount times its maximum W. Rounding is monotone, so that holds for the computed numbers too, and
the result equals that of reading every action.
"""

from typing import NamedTuple

import numpy as np

from grapery.core import simd
from grapery.core.arrays import Array
from grapery.core.jit import inline_kernel, int64, kernel, run_in_parallel, uint32, uint64
from grapery.core.simd import LANE_COUNT
from grapery.models.equations.kernels.q_values import (
    ACTION_BLOCK_SIZE,
    CONTIGUOUS_ACCESS,
    GATHER_ACCESS,
    ROW_DOT_ACCESS,
    PairTables,
    SimdVector,
    TileWorkspace,
    compute_block_expectations,
    count_tiles,
    get_table_offset,
    get_tile,
    load_tile_row,
    sum_block_entries,
)

_MIN_ACTIONS_FOR_PRUNING = 12 * ACTION_BLOCK_SIZE
_PREFETCH_RADIUS = 4 * ACTION_BLOCK_SIZE  # actions on each side of the expected best one
# A margin is stored as float32, and must never round up.
_MARGIN_SCALE = 1 - 1e-6
_MARGIN_OFFSET = 1e-37
_MAX_MARGIN = 1e37


class BackupArguments(NamedTuple):
    post_decision_values: Array
    discount: float
    values: Array
    actions: Array
    margins: Array  # [S, blocks] or empty: lower bounds on the state's maximum Q minus each block's
    drift: float  # bounds how much a margin has decreased since the last backup
    relative_error: float  # bounds the part of the error of a margin that is relative to the best Q


@inline_kernel
def update_lane_argmax(
    maxima: SimdVector, argmaxima: SimdVector, q: SimdVector, action: int
) -> tuple[SimdVector, SimdVector]:
    """Return each lane's maximum Q, and the first action of the first vector that attained it."""
    return simd.select_greater(q, maxima, q, maxima), simd.select_greater(
        q, maxima, simd.broadcast(float(action)), argmaxima
    )


@inline_kernel
def reduce_argmax(maxima: SimdVector, argmaxima: SimdVector) -> tuple[float, int]:
    """Return the maximum over the lanes, and the smallest action that attains it."""
    best = simd.reduce_max(maxima)
    negated = simd.add_scaled(simd.broadcast(0.0), -1.0, simd.add(argmaxima, simd.make_lane_indices()))
    candidates = simd.select_greater(simd.broadcast(best), maxima, simd.broadcast(-np.inf), negated)
    return best, int64(-simd.reduce_max(candidates))


@inline_kernel
def update_block_argmax(
    maxima: SimdVector, argmaxima: SimdVector, lower_half: SimdVector, upper_half: SimdVector, action: int
) -> tuple[SimdVector, SimdVector]:
    maxima, argmaxima = update_lane_argmax(maxima, argmaxima, lower_half, action)
    return update_lane_argmax(maxima, argmaxima, upper_half, action + LANE_COUNT)


@inline_kernel
def compute_q_block(
    access_mode: int,
    pairs: PairTables,
    arguments: BackupArguments,
    workspace: TileWorkspace,
    index: int,
    high: int,
    low: int,
    action: int,
) -> tuple[SimdVector, SimdVector]:
    """Return the Q-values of a block of actions as two vectors, with -inf past the last action."""
    count = pairs.n_actions - action
    lower_half, upper_half = compute_block_expectations(
        access_mode, pairs, arguments.post_decision_values, workspace, index, high, low, action
    )
    first, second = sum_block_entries(workspace.rewards[index], pairs.pair_rewards, high, low, action, count)
    lower_half = simd.mask_tail(simd.add_scaled(first, arguments.discount, lower_half), count, -np.inf)
    return lower_half, simd.mask_tail(
        simd.add_scaled(second, arguments.discount, upper_half), count - LANE_COUNT, -np.inf
    )


@inline_kernel
def _maximize_q(
    access_mode: int,
    thread_index: int,
    thread_count: int,
    pairs: PairTables,
    arguments: BackupArguments,
    workspace: TileWorkspace,
    block_maxima: Array,
) -> None:
    """Write the backup of this thread's tiles, skipping each block whose margin exceeds the drift."""
    high_count = len(pairs.terminal.high_offsets)
    low_count = len(pairs.terminal.low_offsets)
    uses_margins = arguments.margins.size > 0
    for tile_index in range(thread_index, count_tiles(high_count, low_count), thread_count):
        highs, first, count = get_tile(tile_index, high_count, low_count)
        for high in highs:
            load_tile_row(pairs, high, first, count, workspace)
            for index in range(count):
                state = uint64(high * low_count + first + index)
                if workspace.terminal[index]:
                    arguments.values[state] = arguments.actions[state] = 0
                    continue
                maxima = simd.broadcast(-np.inf)
                argmaxima = simd.broadcast(0.0)
                for block in range(block_maxima.size):
                    if uses_margins and arguments.margins[state, block] > arguments.drift:
                        continue
                    a = block * ACTION_BLOCK_SIZE
                    lower_half, upper_half = compute_q_block(
                        access_mode, pairs, arguments, workspace, index, high, first + index, a
                    )
                    maxima, argmaxima = update_block_argmax(maxima, argmaxima, lower_half, upper_half, a)
                    if uses_margins:
                        block_maxima[block] = simd.reduce_max(
                            simd.select_greater(lower_half, upper_half, lower_half, upper_half)
                        )
                arguments.values[state], arguments.actions[state] = reduce_argmax(maxima, argmaxima)
                if uses_margins:
                    _update_margins(arguments, state, block_maxima)


@inline_kernel
def _update_margins(arguments: BackupArguments, state: int, block_maxima: Array) -> None:
    """Subtract the drift from the margins of the skipped blocks, and recompute the others."""
    best = arguments.values[state]
    for block in range(block_maxima.size):
        margin = arguments.margins[state, block] - arguments.drift
        margin = margin if margin > 0 else best - block_maxima[block] - arguments.relative_error * abs(best)
        arguments.margins[state, block] = min(margin * _MARGIN_SCALE - _MARGIN_OFFSET, _MAX_MARGIN)


@kernel
def _maximize_contiguous(
    thread_index: int,
    thread_count: int,
    pairs: PairTables,
    arguments: BackupArguments,
    workspace: TileWorkspace,
    block_maxima: Array,
) -> None:
    _maximize_q(CONTIGUOUS_ACCESS, thread_index, thread_count, pairs, arguments, workspace, block_maxima)


@kernel
def _maximize_gathered(
    thread_index: int,
    thread_count: int,
    pairs: PairTables,
    arguments: BackupArguments,
    workspace: TileWorkspace,
    block_maxima: Array,
) -> None:
    _maximize_q(GATHER_ACCESS, thread_index, thread_count, pairs, arguments, workspace, block_maxima)


@kernel
def _maximize_row_dots(
    thread_index: int,
    thread_count: int,
    pairs: PairTables,
    arguments: BackupArguments,
    workspace: TileWorkspace,
    block_maxima: Array,
) -> None:
    _maximize_q(ROW_DOT_ACCESS, thread_index, thread_count, pairs, arguments, workspace, block_maxima)


GREEDY_KERNELS = {
    CONTIGUOUS_ACCESS: _maximize_contiguous,
    GATHER_ACCESS: _maximize_gathered,
    ROW_DOT_ACCESS: _maximize_row_dots,
}


class BlockUpperBounds(NamedTuple):
    rewards: Array  # [rows of the table, blocks]
    post_decision_values: Array  # from `compute_value_upper_bounds`


def compute_reward_upper_bounds(pairs: PairTables) -> Array | None:
    """Return each block's maximum reward, or None unless there are many contiguous actions with one reward table."""
    if (
        pairs.access_mode != CONTIGUOUS_ACCESS
        or pairs.n_actions < _MIN_ACTIONS_FOR_PRUNING
        or pairs.pair_rewards.high_offsets.shape[1] != 1
    ):
        return None
    table = pairs.pair_rewards.data.reshape(-1, pairs.n_actions)
    upper_bounds = np.empty((len(table), -(-pairs.n_actions // ACTION_BLOCK_SIZE)))
    run_in_parallel(_compute_block_maxima, len(table), table.size, table, upper_bounds)
    return upper_bounds


@kernel
def _compute_block_maxima(first: int, last: int, table: Array, out: Array) -> None:
    action_count = table.shape[1]
    full_block_count = action_count // ACTION_BLOCK_SIZE
    for row in range(first, last):
        for block in range(full_block_count):
            start = row * action_count + block * ACTION_BLOCK_SIZE
            lower_half = simd.load(table, start)
            upper_half = simd.load(table, start + LANE_COUNT)
            out[row, block] = simd.reduce_max(simd.select_greater(lower_half, upper_half, lower_half, upper_half))
        if full_block_count < out.shape[1]:
            maximum = -np.inf
            for action in range(uint64(full_block_count * ACTION_BLOCK_SIZE), uint64(action_count)):
                maximum = max(maximum, table[row, action])
            out[row, full_block_count] = maximum


def compute_value_upper_bounds(w: Array) -> Array:
    """Return [B, blocks], whose entry (i, j) is the maximum of B = ACTION_BLOCK_SIZE entries from w[j * B + i]."""
    window_maxima = np.full((w.size // ACTION_BLOCK_SIZE + 2) * ACTION_BLOCK_SIZE, -np.inf)
    window_maxima[: w.size] = w
    window = 1
    while window < ACTION_BLOCK_SIZE:
        window_maxima[:-window] = np.maximum(window_maxima[:-window], window_maxima[window:])
        window *= 2
    return np.ascontiguousarray(window_maxima.reshape(-1, ACTION_BLOCK_SIZE).T)


@inline_kernel
def _bound_blocks(
    upper_bounds: BlockUpperBounds, row: int, offset: int, base: float, discount: float, bounds: Array
) -> int:
    """Write an upper bound on Q for each block to `bounds`, and return the block with the largest."""
    n_blocks = upper_bounds.rewards.shape[1]
    rewards = upper_bounds.rewards[row]
    w = upper_bounds.post_decision_values[offset % ACTION_BLOCK_SIZE]
    maxima = simd.broadcast(-np.inf)
    argmaxima = simd.broadcast(0.0)
    for block in range(0, n_blocks, LANE_COUNT):
        count = n_blocks - block
        bound = simd.add(simd.broadcast(base), simd.load_masked(rewards, block, count))
        bound = simd.add_scaled(bound, discount, simd.load_masked(w, offset // ACTION_BLOCK_SIZE + block, count))
        simd.store_masked(bounds, block, bound, count)
        maxima, argmaxima = update_lane_argmax(maxima, argmaxima, simd.mask_tail(bound, count, -np.inf), block)
    return reduce_argmax(maxima, argmaxima)[1]


@inline_kernel
def _prefetch_around(pairs: PairTables, high: int, low: int, action: int) -> None:
    """Prefetch the rewards around `action`, since neighbouring states usually have similar best actions."""
    middle = get_table_offset(pairs.pair_rewards, 0, high, low) + action
    for index in range(middle - _PREFETCH_RADIUS, middle + _PREFETCH_RADIUS + ACTION_BLOCK_SIZE, LANE_COUNT):
        simd.prefetch_to_l2(pairs.pair_rewards.data, index)


@kernel
def maximize_with_pruning(
    thread_index: int,
    thread_count: int,
    pairs: PairTables,
    arguments: BackupArguments,
    workspace: TileWorkspace,
    upper_bounds: BlockUpperBounds,
    bounds: Array,
) -> None:
    """Write the backup of this thread's tiles, skipping each block whose upper bound is below an attained Q."""
    high_count = len(pairs.terminal.high_offsets)
    low_count = len(pairs.terminal.low_offsets)
    for tile_index in range(thread_index, count_tiles(high_count, low_count), thread_count):
        highs, first, count = get_tile(tile_index, high_count, low_count)
        for high in highs:
            load_tile_row(pairs, high, first, count, workspace)
            for index in range(count):
                low = first + index
                state = uint64(high * low_count + low)
                if workspace.terminal[index]:
                    arguments.values[state] = arguments.actions[state] = 0
                    continue
                row = get_table_offset(pairs.pair_rewards, 0, high, low) // pairs.n_actions
                offset = uint32(workspace.offsets[index])
                best_block = _bound_blocks(
                    upper_bounds, row, offset, workspace.rewards[index], arguments.discount, bounds
                )
                best_action = best_block * ACTION_BLOCK_SIZE
                lower_half, upper_half = compute_q_block(
                    CONTIGUOUS_ACCESS, pairs, arguments, workspace, index, high, low, best_action
                )
                if index + 1 < count:
                    _prefetch_around(pairs, high, low + 1, best_action)
                lower_bound = simd.reduce_max(simd.select_greater(lower_half, upper_half, lower_half, upper_half))
                maxima = simd.broadcast(-np.inf)
                argmaxima = simd.broadcast(0.0)
                for block in range(bounds.size):
                    if bounds[block] >= lower_bound:
                        a = block * ACTION_BLOCK_SIZE
                        lower_half, upper_half = compute_q_block(
                            CONTIGUOUS_ACCESS, pairs, arguments, workspace, index, high, low, a
                        )
                        maxima, argmaxima = update_block_argmax(maxima, argmaxima, lower_half, upper_half, a)
                arguments.values[state], arguments.actions[state] = reduce_argmax(maxima, argmaxima)
