"""The advantage r + P v - v of each row, with a bound on its rounding error.

The advantages of any v are shaped rewards: the model with those rewards has the same optimal policies, and its values
are V* - v. So a solution can be refined, and its error bounded, by solving the same model for smaller rewards.
"""

import numpy as np

from grapery.core.arrays import UNIT_ROUNDOFF, Array
from grapery.core.jit import inline_kernel, kernel, run_in_parallel, uint64
from grapery.linalg.ragged_model import RaggedModel

UNDERFLOW_ERROR = 1e-305  # an absolute error that covers products in the subnormal range
_ROUND_UP = 1 + 16 * UNIT_ROUNDOFF
_NO_POLICY = np.empty(0, np.uint32)
_VELTKAMP_FACTOR = 2.0**27 + 1  # splits a float64 into two halves whose products are exact


def bound_advantages(
    model: RaggedModel,
    rewards: Array,
    v: Array,
    roundoff: float,
    row_sum_error: float = 0.0,
    reward_errors: Array | float = 0.0,
    policy: Array = _NO_POLICY,
) -> tuple[Array, float]:
    """Return an upper bound on each row's advantage d, and on |d| for the rows of `policy`.

    Also return the maximum of 0 and those bounds, each divided by its row's exit probability. The bounds cover any
    model whose probabilities have a relative error of `roundoff`, whose row sums differ from these by `row_sum_error`,
    and whose rewards differ by `reward_errors`.
    """
    bounds = np.empty(rewards.size)
    rtol = 2 * roundoff + 4 * UNIT_ROUNDOFF
    operation_count = model.rows.data.size + 2 * rewards.size
    reward_errors = np.array(reward_errors, np.float64, ndmin=1)
    kernel_args = model, rewards, v, rtol, row_sum_error, reward_errors, policy, bounds
    return bounds, max(run_in_parallel(_fill_advantage_bounds, v.size, operation_count, *kernel_args))


def bound_compensated_advantages(
    model: RaggedModel, advantages: Array, errors: Array, reward_errors: Array | float, policy: Array
) -> tuple[Array, float]:
    """Return the same as `bound_advantages`, given the result of `compute_compensated_advantages`."""
    with np.errstate(over="ignore", invalid="ignore"):
        bounds = advantages.copy()
        bounds[policy] = np.abs(advantages[policy])
        bounds += _ROUND_UP * (errors + reward_errors)
        max_bound = float((bounds / model.exit_probability).max(initial=0.0))
    return bounds, np.inf if np.isnan(max_bound) else max_bound


def compute_compensated_advantages(
    model: RaggedModel, rewards: Array, v: Array, probability_rtol: float
) -> tuple[Array, Array]:
    """Return each row's advantage and its error bound, in compensated arithmetic, which doubles the precision.

    The bounds also cover a relative error of `probability_rtol` in each probability.
    """
    advantages = np.empty(rewards.size)
    errors = np.empty(rewards.size)
    kernel_args = model, rewards, v, probability_rtol, advantages, errors
    run_in_parallel(_fill_compensated_advantages, v.size, 8 * model.rows.data.size, *kernel_args)
    return advantages, errors


@kernel
def _fill_advantage_bounds(
    first: int,
    last: int,
    model: RaggedModel,
    rewards: Array,
    v: Array,
    rtol: float,
    row_sum_error: float,
    reward_errors: Array,
    policy: Array,
    bounds: Array,
) -> float:
    """The sums are over differences of values, which are accurate where those are small relative to the values."""
    rows = model.rows
    last_error = uint64(reward_errors.size - 1)  # a single entry applies to every row
    max_bound = 0.0
    for s in range(uint64(first), uint64(last)):
        value = v[s]
        policy_row = policy[s] if policy.size else model.row_offsets[s + uint64(1)]
        for row in range(model.row_offsets[s], model.row_offsets[s + uint64(1)]):
            total = rewards[row] - model.termination_probability[row] * value
            magnitude = abs(rewards[row]) + model.termination_probability[row] * abs(value)
            can_underflow = value != 0
            for k in range(rows.start[row], rows.stop[row]):
                term = rows.data[k] * (v[rows.columns[k]] - value)
                total += term
                magnitude += abs(term)
                can_underflow |= v[rows.columns[k]] != 0
            error = rtol * magnitude + row_sum_error * abs(value) + (UNDERFLOW_ERROR if can_underflow else 0.0)
            error += reward_errors[min(uint64(row), last_error)]
            bound = bounds[row] = (abs(total) if row == policy_row else total) + _ROUND_UP * error
            if not bound <= max_bound * model.exit_probability[row]:
                max_bound = np.inf if np.isnan(bound) else bound / model.exit_probability[row]
    return max_bound


@inline_kernel
def _add_with_error(a: float, b: float) -> tuple[float, float]:
    """Return the rounded sum and its exact error (Knuth's TwoSum)."""
    total = a + b
    rounded_b = total - a
    return total, (a - (total - rounded_b)) + (b - rounded_b)


@inline_kernel
def _multiply_with_error(a: float, b: float) -> tuple[float, float]:
    """Return the rounded product and its exact error (Dekker's TwoProduct)."""
    a_high = _VELTKAMP_FACTOR * a - (_VELTKAMP_FACTOR * a - a)
    b_high = _VELTKAMP_FACTOR * b - (_VELTKAMP_FACTOR * b - b)
    a_low = a - a_high
    b_low = b - b_high
    product = a * b
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


@kernel
def _fill_compensated_advantages(
    first: int,
    last: int,
    model: RaggedModel,
    rewards: Array,
    v: Array,
    probability_rtol: float,
    advantages: Array,
    errors: Array,
) -> None:
    rows = model.rows
    for s in range(first, last):
        for row in range(model.row_offsets[s], model.row_offsets[s + 1]):
            term, term_error = _multiply_with_error(model.termination_probability[row], -v[s])
            total, compensation = _add_with_error(rewards[row], term)
            compensation += term_error
            magnitude = abs(term)
            can_underflow = v[s] != 0
            for k in range(rows.start[row], rows.stop[row]):
                difference, difference_error = _add_with_error(v[rows.columns[k]], -v[s])
                term, term_error = _multiply_with_error(rows.data[k], difference)
                total, sum_error = _add_with_error(total, term)
                compensation += sum_error + term_error + rows.data[k] * difference_error
                magnitude += abs(term)
                can_underflow |= difference != 0
            advantages[row] = total + compensation
            second_order_rtol = (2 * (rows.stop[row] - rows.start[row] + 4) * UNIT_ROUNDOFF) ** 2
            error = 2 * UNIT_ROUNDOFF * abs(advantages[row]) + second_order_rtol * (magnitude + abs(rewards[row]))
            errors[row] = error + probability_rtol * magnitude + (UNDERFLOW_ERROR if can_underflow else 0.0)
