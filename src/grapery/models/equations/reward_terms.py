"""Tabulation of one term of the reward: its expectation over the shocks, at each state and action."""

from typing import NamedTuple

import numpy as np

from grapery.core.array_validation import MAX_REWARD
from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.jit import int64, summing_kernel
from grapery.models.equations.chunks import get_chunk_shape
from grapery.models.equations.error_hints import NONFINITE_HINT
from grapery.models.equations.grid_evaluator import GridEvaluator
from grapery.models.equations.tracing import GridChunk


class RewardTerm(NamedTuple):
    table: Array  # rewards, even for a model of costs; -inf for an entry that represents no active pair
    roundoff: float  # of an expectation, relative to the sum of its positive and negative parts
    max_positive_mean: float  # the largest expectation of the positive part
    max_negative_mean: float  # the largest expectation of the negative part
    row_adjustment: float
    has_illegal_actions: bool  # the term is -inf at some active pair
    has_invalid_entries: bool  # the table holds NaN, which is an error unless another term makes the action illegal


def tabulate_reward_term(evaluator: GridEvaluator, name: str, minimize: bool, strict: bool = False) -> RewardTerm:
    """Return the table of the output `name`. An invalid entry raises InputError if `strict`, and is otherwise NaN."""
    grid = evaluator.grid
    grid.require_memory(8 * grid.pair_count)
    table = np.empty(grid.pair_count)
    shock_axes = tuple(range(len(grid.pair_shape), len(grid.shape)))
    sign = -1.0 if minimize else 1.0

    def describe_invalid(value: object, location: str) -> str:
        return f"{name} is {value} at {location}; {NONFINITE_HINT}"

    def fill_chunk(chunk: GridChunk) -> tuple[float, float, float, bool, bool]:
        """Return the last five fields of `RewardTerm` for `chunk`."""
        (output,), (probabilities, row_adjustment) = evaluator.evaluate(chunk, [name])
        if output.dtype.kind == "U":
            raise InputError(f"in step(s, a, w), {name} is text; return numbers")
        values = grid.to_pair_matrix(output, chunk, np.float64)
        weights = grid.to_pair_matrix(probabilities, chunk, np.float64, allow_single_row=True)
        is_active = evaluator.compute_active_mask(chunk)
        out = table[grid.get_flat_slice(chunk)]
        max_positive, max_negative, has_nonfinite = _compute_expectations(values, weights, is_active, sign, out)
        if not has_nonfinite:
            return max_positive, max_negative, row_adjustment, False, False
        rewards = sign * values.reshape(get_chunk_shape(chunk))
        is_illegal = ((rewards == -np.inf) & (probabilities > 0)).any(shock_axes, keepdims=True)
        is_invalid = ~(np.abs(rewards) <= MAX_REWARD) & ~is_illegal
        if strict:
            evaluator.validator.reject_invalid(chunk, is_invalid, probabilities, output, describe_invalid)
        is_invalid_pair = (is_invalid & (probabilities > 0)).any(shock_axes).ravel() & is_active
        out[is_invalid_pair] = np.nan
        return max_positive, max_negative, row_adjustment, True, bool(is_invalid_pair.any())

    statistics = zip(*(result for _, result in grid.map(fill_chunk)), strict=True)
    return RewardTerm(table.reshape(grid.pair_shape), evaluator.roundoff, *map(max, statistics))


@summing_kernel
def _compute_expectations(
    values: Array, weights: Array, is_active: Array, sign: float, out: Array
) -> tuple[float, float, bool]:
    """Write the expectations of `sign * values` [pairs, draws] to `out`, with -inf for inactive or non-finite pairs.

    Return the largest means of the positive and negative parts, and whether an active pair has a non-finite entry.
    An entry beyond MAX_REWARD counts as non-finite.
    """
    if values.shape[1] == 1:
        return _copy_rewards(values, is_active, sign, out)
    max_positive = max_negative = 0.0
    has_nonfinite = False
    for pair in range(out.size):
        row = pair if len(weights) > 1 else 0
        positive = negative = 0.0
        is_nonfinite = False
        for draw in range(values.shape[1]):
            reward = sign * values[pair, draw] if weights[row, draw] > 0 else 0.0
            is_nonfinite |= not abs(reward) <= MAX_REWARD
            positive += weights[row, draw] * (reward if reward > 0 else 0.0)
            negative -= weights[row, draw] * (reward if reward < 0 else 0.0)
        has_nonfinite |= is_nonfinite and is_active[pair]
        out[pair] = -np.inf
        if is_active[pair] and not is_nonfinite:
            out[pair] = positive - negative
            max_positive = max(max_positive, positive)
            max_negative = max(max_negative, negative)
    return max_positive, max_negative, has_nonfinite


@summing_kernel
def _copy_rewards(values: Array, is_active: Array, sign: float, out: Array) -> tuple[float, float, bool]:
    """`_compute_expectations` for one draw. Magnitudes are compared as integers, which lets the loop use SIMD."""
    max_positive = max_negative = 0
    has_nonfinite = False
    for pair in range(out.size):
        reward = sign * values.flat[pair] + 0.0
        is_finite = abs(reward) <= MAX_REWARD
        is_included = is_finite & is_active[pair]
        has_nonfinite |= is_active[pair] & (not is_finite)
        out[pair] = reward if is_included else -np.inf
        bits = int64(np.float64(abs(reward)).view(np.int64))
        max_positive = max(max_positive, bits if is_included & (reward > 0) else 0)
        max_negative = max(max_negative, bits if is_included & (reward < 0) else 0)
    return np.int64(max_positive).view(np.float64), np.int64(max_negative).view(np.float64), has_nonfinite
