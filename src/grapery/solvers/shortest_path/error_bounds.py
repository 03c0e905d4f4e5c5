"""The error bound at discount 1, where the Bellman operator is no contraction and one residual bounds nothing.

Let d be the advantages of some v, and let W >= d + P W hold for every row: W is a supersolution. Then v + W is an
upper bound on the value of every proper policy. If W >= -d + P W also holds for the rows of one proper policy, then
that policy's value is at least v - W. W is computed by solving the model with those rewards plus a small margin, and is
verified in one pass.

`bound_values_by_gaussian_elimination` and `plateau_bounds` handle episodes that are too long for a margin on each step.
"""

from collections.abc import Iterator
from typing import NamedTuple, SupportsFloat

import numpy as np

from grapery.core.arrays import UNIT_ROUNDOFF, Array
from grapery.linalg.incomplete_lu import LUFactors
from grapery.linalg.linear_solver import EXACT_LU_OPERATIONS_PER_ENTRY
from grapery.linalg.preconditioner import LinearSystem, factorize_exactly
from grapery.linalg.ragged_model import extract_subproblem
from grapery.models.dynamics import Dynamics
from grapery.solvers.decomposition.advantages import (
    UNDERFLOW_ERROR,
    bound_advantages,
    bound_compensated_advantages,
    compute_compensated_advantages,
)
from grapery.solvers.decomposition.quotient import QuotientModel
from grapery.solvers.decomposition.solver import DecompositionSolver
from grapery.solvers.driver import compute_target_error

TIGHT_BOUND_RTOL = 1e-12  # of the largest value; no other strategy is tried to improve on such a bound
_MAX_REFINEMENTS = 4
_SAFETY_FACTOR = 4
_MAX_FIRST_BOUND_RATIO = 16  # to the target error; the first supersolution is abandoned above that
_MIN_ERROR_REDUCTION = 0.25  # a refinement that leaves a larger fraction of the error is the last
_MAX_EPISODE_LENGTH = 2.0**50  # beyond this, the rounding error of W exceeds the margin
_MIN_SUPERSOLUTION_RTOL = 2.0**-30  # of the largest residual, for the first part of a two-part supersolution
_SUPERSOLUTION_TIE_RTOL = 4 * UNIT_ROUNDOFF

_MAX_ELIMINATION_OPERATIONS = 2e9
_MAX_LENGTH_WITHOUT_UNDERFLOW = 1e250  # in shorter episodes, underflow is negligible


class CoefficientErrorBounds(NamedTuple):
    """Bounds on how far the exact model may be from the stored coefficients."""

    roundoff: float  # bounds |row sum - 1|, and the relative rounding error of a sum over a row
    probability_rtol: float  # relative, for each probability
    reward_errors: Array | float  # absolute, by row

    def select_rows(self, rows: Array) -> CoefficientErrorBounds:
        """Return the bounds for a model that consists of these `rows`."""
        if isinstance(self.reward_errors, np.ndarray):
            return self._replace(reward_errors=self.reward_errors[rows])
        return self


class ValueEnclosure(NamedTuple):
    """The optimal values, and the values of `policy` (a row for each state), are both within `error` of `values`."""

    values: Array
    error: float
    policy: Array


def bound_coefficient_errors(
    dynamics: Dynamics, rewards: Array, reward_errors: Array | None = None
) -> CoefficientErrorBounds:
    """Return the bounds for rows of `dynamics` with these `rewards`. `reward_errors` overrides the model's own bound.

    A model whose rewards were derived by computation is assumed to have derived probabilities too.
    """
    is_derived = dynamics.reward_error or dynamics.reward_roundoff
    absolute_errors = dynamics.reward_error if reward_errors is None else reward_errors
    relative_errors = dynamics.reward_roundoff * np.abs(rewards) if dynamics.reward_roundoff else 0.0
    probability_rtol = dynamics.roundoff if is_derived else 0.0
    return CoefficientErrorBounds(dynamics.roundoff, probability_rtol, absolute_errors + relative_errors)


def select_tighter_enclosure(current: ValueEnclosure | None, new: ValueEnclosure) -> ValueEnclosure:
    return new if current is None or new.error < current.error else current


def is_within_rtol(enclosure: ValueEnclosure | None, rtol: float) -> bool:
    """Return whether there is an `enclosure` whose error is at most `rtol` times its largest |value|."""
    return enclosure is not None and enclosure.error <= rtol * np.abs(enclosure.values).max()


def build_enclosure(lower: Array, upper: Array, error: float, policy: Array) -> ValueEnclosure | None:
    """Return the midpoint of two bounds [S] that each hold within `error`, or None if they are not finite."""
    if not (np.isfinite(lower).all() and np.isfinite(upper).all()):
        return None
    half_width = float(np.abs(upper - lower).max()) / 2
    rounding_error = 4 * UNIT_ROUNDOFF * float(np.maximum(np.abs(lower), np.abs(upper)).max())
    return ValueEnclosure(lower / 2 + upper / 2, half_width + error + rounding_error, policy)


def iterate_enclosures(
    solver: DecompositionSolver,
    rewards: Array,
    coefficient_errors: CoefficientErrorBounds,
    policy: Array,
    tolerance: SupportsFloat = 0.0,
) -> Iterator[ValueEnclosure]:
    """Yield a solution in float64, and then its iterative refinements in compensated arithmetic.

    The first bound also covers the rounding of the model's row sums. An error is infinite if no supersolution was
    found, and nothing is yielded if the values overflow. `policy` is the initial one, and is improved in place.
    """
    model = solver.model
    roundoff, probability_rtol, reward_errors = coefficient_errors
    if (v := solver.solve(rewards, policy)) is None:
        return
    target_error = max(compute_target_error(tolerance, v) / _SAFETY_FACTOR, UNIT_ROUNDOFF * float(np.abs(v).max()))
    residuals, max_residual = bound_advantages(model, rewards, v, roundoff, roundoff, reward_errors, policy)
    max_width = _MAX_FIRST_BOUND_RATIO * target_error
    width = _bound_supersolution(solver, residuals, max_residual, policy, roundoff, roundoff, max_width)
    yield _build_rounded_enclosure(v, width, policy)

    episode_length = width / max_residual if 0 < width < np.inf else _estimate_episode_length(v, rewards[policy])
    advantages, errors = compute_compensated_advantages(model, rewards, v, probability_rtol)
    errors += roundoff * np.abs(rewards)  # normalizing a row is equivalent to scaling its reward
    total_correction = np.zeros(v.size)
    previous_error = np.inf
    for _ in range(_MAX_REFINEMENTS):
        policy = policy.copy()
        sufficient_residual = target_error / episode_length
        target_residual = sufficient_residual / _SAFETY_FACTOR
        if not np.isfinite(errors).all() or (correction := solver.solve(advantages, policy, target_residual)) is None:
            return
        advantages, new_errors = compute_compensated_advantages(model, advantages, correction, probability_rtol)
        errors += new_errors
        total_correction += correction
        residuals, max_residual = bound_compensated_advantages(model, advantages, errors, reward_errors, policy)
        if max_residual <= sufficient_residual:
            width = _bound_supersolution(solver, residuals, max_residual, policy, roundoff)
        else:
            width = _bound_two_part_supersolution(solver, residuals, max_residual, policy, roundoff, target_residual)
        correction_magnitude = float(np.abs(correction).max() + np.abs(total_correction).max())
        width += 2 * _MAX_REFINEMENTS * UNIT_ROUNDOFF * correction_magnitude
        enclosure = _build_rounded_enclosure(v + total_correction, width, policy)
        yield enclosure
        if not enclosure.error < _MIN_ERROR_REDUCTION * previous_error:
            return
        previous_error = enclosure.error
        episode_length = np.inf  # the estimate was too low, so later solves use full accuracy


def _estimate_episode_length(v: Array, policy_rewards: Array) -> float:
    """Return the length of a long episode if most steps have a reward. It affects only the solver's effort."""
    median_reward = float(np.median(np.abs(policy_rewards)))
    return max(_SAFETY_FACTOR * float(np.abs(v).max()) / median_reward, 1.0) if median_reward else np.inf


def _build_rounded_enclosure(values: Array, width: float, policy: Array) -> ValueEnclosure:
    """Return the enclosure `values` ± `width`, widened for the rounding of both."""
    error = width + UNIT_ROUNDOFF * float(np.abs(values).max())
    return ValueEnclosure(values, error * (1 + 8 * UNIT_ROUNDOFF), policy)


def _bound_supersolution(
    solver: DecompositionSolver,
    residuals: Array,
    max_residual: float,
    policy: Array,
    roundoff: float,
    row_sum_error: float = 0.0,
    max_width: float = np.inf,
) -> float:
    """Return max W for a verified W >= residuals + P W, or inf if none was found below `max_width`."""
    if not 0 < max_residual < np.inf:
        return max_residual
    if max_residual >= max_width:
        return np.inf
    margin = max_residual  # added to each transition's reward, to absorb the error of the solve
    rewards = margin * solver.model.exit_probability
    rewards += residuals
    max_magnitude = min(_MAX_EPISODE_LENGTH * margin, max_width)
    w = solver.solve(rewards, policy.copy(), margin / _SAFETY_FACTOR, _SUPERSOLUTION_TIE_RTOL, max_magnitude)
    if w is None:
        return np.inf
    _, max_violation = bound_advantages(solver.model, residuals, w, roundoff, row_sum_error)
    return np.inf if max_violation else float(w.max())


def _bound_two_part_supersolution(
    solver: DecompositionSolver,
    residuals: Array,
    max_residual: float,
    policy: Array,
    roundoff: float,
    target_residual: float,
) -> float:
    """Return max W for W = W1 + W2, where W1 is solved without a margin and W2 covers what W1 leaves.

    One large residual then does not set the margin of every step.
    """
    if max_residual == np.inf:
        return np.inf
    policy = policy.copy()
    target_residual = max(target_residual, _MIN_SUPERSOLUTION_RTOL * max_residual)
    w = solver.solve(residuals, policy, target_residual, max_magnitude=_MAX_EPISODE_LENGTH * max_residual)
    if w is None:
        return np.inf
    remaining, max_remaining = bound_advantages(solver.model, residuals, w, roundoff)
    return float(w.max()) + _bound_supersolution(solver, remaining, max_remaining, policy, roundoff)


def bound_values_by_gaussian_elimination(
    quotient: QuotientModel, coefficient_errors: CoefficientErrorBounds
) -> ValueEnclosure | None:
    """Return an enclosure of a reward process whose error does not grow with the length of its episodes.

    By the Markov chain tree theorem, a relative change e in one row's entries changes each reward's contribution to
    each value by a relative 3 e at most. Elimination without subtraction makes one such change for each operation. So
    the values of the positive rewards and of the negative rewards both keep nearly all their digits.

    Return None if a state has several rows, if the elimination costs too much, or if it leaves the range of float64.
    """
    model = quotient.model
    roundoff, probability_rtol, reward_errors = coefficient_errors
    n_states = model.row_offsets.size - 1
    if quotient.rewards.size > n_states:
        return None
    policy = np.arange(n_states, dtype=np.uint32)
    rows, rewards, termination = extract_subproblem(model, quotient.rewards, policy, range(n_states), np.empty(0))
    operations_per_entry = max(
        int(_MAX_ELIMINATION_OPERATIONS / (rows.data.size + n_states)), EXACT_LU_OPERATIONS_PER_ENTRY
    )
    factorization = factorize_exactly(LinearSystem(rows, 1.0, termination, None), operations_per_entry)
    if factorization is None:
        return None
    max_row_length = int((rows.stop - rows.start).max()) + 2
    rounding_count = _count_roundings(factorization.factors) + max_row_length * n_states
    rtol = np.expm1(3 * (rounding_count * UNIT_ROUNDOFF + n_states * probability_rtol) + roundoff)
    with np.errstate(over="ignore", invalid="ignore"):
        positive_values = factorization.solve(rewards.clip(0))
        negative_values = factorization.solve((-rewards).clip(0))
        propagated_errors = factorization.solve(reward_errors / model.exit_probability)
        max_length = factorization.solve(np.ones(n_states)).max()
        magnitudes = positive_values + negative_values
        underflow_error = UNDERFLOW_ERROR * rounding_count * max_length * (1 + float(magnitudes.max()))
        error = float((rtol * magnitudes + (1 + rtol) * propagated_errors).max() + underflow_error)
    if not (max_length < _MAX_LENGTH_WITHOUT_UNDERFLOW and error < np.inf):
        return None
    return ValueEnclosure(positive_values - negative_values, error, policy)


def _count_roundings(factors: LUFactors) -> float:
    """Return a bound on the number of rounding errors in elimination and substitution, each of which is in one row."""
    lengths: Array = np.diff(factors.row_offsets.astype(np.int64))  # alternately a row of L and a row of U
    upper_lengths = lengths[1::2]
    is_lower_entry = np.repeat(np.arange(lengths.size) % 2 == 0, lengths)
    pivots = factors.columns[: is_lower_entry.size][is_lower_entry]
    return float(upper_lengths[pivots].sum() + 6 * pivots.size + 3 * upper_lengths.sum() + 8 * upper_lengths.size)
