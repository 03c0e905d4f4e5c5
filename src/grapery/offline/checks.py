"""The checks of the default estimator, and its choice between marginal and sequential importance weights."""

import math
from dataclasses import replace

import numpy as np

from grapery.core.arrays import Array
from grapery.offline.estimators import WeightedSample
from grapery.offline.intervals import Influence, compute_degrees_of_freedom, compute_effective_size
from grapery.offline.markov_test import compute_history_corrections, find_tail_effect
from grapery.offline.model_selection import MIN_EFFECTIVE_SIZE
from grapery.offline.ranges import Interval
from grapery.offline.value_estimate import ValueEstimate
from grapery.offline.value_models.base import SupportBounds

_MIN_MEAN_WEIGHT = 0.8  # the expectation is 1, so far below that the important episodes are not in the log
_MAX_SEQUENTIAL_VARIANCE_RATIO = 4.0  # the price of not assuming a Markov state
_CRITICAL_Z = 2.5
_LINEAR_CRITICAL_Z = 3.0  # for 3 statistics
_TAIL_CRITICAL_Z = 3.8  # for 48
_TAIL_EVIDENCE_RANGE = (2.2, _TAIL_CRITICAL_Z)  # of z, over which the allowance grows from 0 to its full size
_MIN_SHIFT = 0.2  # in standard errors of the estimate; a smaller bias does not affect coverage
_RATIO_CRITICAL_Z = 3.5
_MAX_LOGGED_RATIO_ERROR = 0.1  # of the mean importance ratio
_MAX_ESTIMATED_RATIO_ERROR = 0.3
_NUMERICAL_RTOL = 1e-6  # of the range of values


def has_usable_weights(episode_weights: Array) -> bool:
    is_large = compute_effective_size(episode_weights) >= MIN_EFFECTIVE_SIZE
    return is_large and float(episode_weights.mean()) >= _MIN_MEAN_WEIGHT


def check_estimate(estimate: ValueEstimate, sample: WeightedSample) -> ValueEstimate:
    """Return the fitted model's `estimate` with its notes, corrected or widened wherever a check fails."""
    if (failed := check_mean_ratio(estimate, sample)) is not None:
        return failed
    if sample.log.is_one_step:
        return _compare_with_direct_method(_describe_weighting(estimate, sample, "doubly robust"), sample)
    return check_markov_assumption(estimate, sample)


def _describe_weighting(estimate: ValueEstimate, sample: WeightedSample, name: str) -> ValueEstimate:
    if sample.log.behavior_prob is not None:
        assumption = "the logged probabilities are right"
        return estimate.with_notes(basis=f"{name}, with logged probabilities", assumed=assumption)
    assumption = "the log's columns hold whatever drove both the decisions and their outcomes"
    return estimate.with_notes(basis=f"{name}, with estimated probabilities", assumed=assumption)


def check_mean_ratio(estimate: ValueEstimate, sample: WeightedSample) -> ValueEstimate | None:
    """Return None if the importance ratios have mean 1, less the policy's probability of unobserved actions."""
    model = sample.model
    is_logged = sample.log.behavior_prob is not None
    if not is_logged and not model.uses_propensities:
        return None
    weights = sample.weights.rows / sample.weights.rows.sum()
    mean = float(weights @ sample.ratios)
    error = max(mean - 1, model.observed_probability - mean)
    standard_error = np.linalg.norm(np.bincount(model.clusters.row_cluster, weights * (sample.ratios - mean)))
    max_error = _MAX_LOGGED_RATIO_ERROR if is_logged else _MAX_ESTIMATED_RATIO_ERROR
    if error <= max(_RATIO_CRITICAL_Z * standard_error, max_error):
        return None
    if compute_effective_size(sample.ratios) < MIN_EFFECTIVE_SIZE:
        return None
    message = f"the {'logged' if is_logged else 'estimated'} probabilities give ratios with mean {mean:.3g}, not 1"
    if is_logged:
        message += " (behavior_prob must be that of the action that was taken)"
    estimate = replace(estimate, has_failed_check=True)
    if not model.uses_propensities:
        return estimate.with_notes(basis="the model alone", check=f"{message}, so they are not used")
    low, high = (min(error, 1.0) * (extreme - estimate.value) for extreme in estimate.problem.value_range)
    return replace(estimate, bias_bounds=(min(low, 0.0), max(high, 0.0))).with_notes(
        basis="the weighted model", check=f"{message}; the interval allows all of value_range for the difference"
    )


def _compare_with_direct_method(estimate: ValueEstimate, sample: WeightedSample) -> ValueEstimate:
    if not sample.model.uses_propensities:
        return estimate
    direct_value = sample.fit.direct_value
    margin = _RATIO_CRITICAL_Z * estimate.influence.standard_error + _compute_tolerance(estimate)
    if abs(estimate.influence.value - direct_value) <= margin:
        return estimate
    return estimate.with_notes(check=f"the model of outcomes alone gives {direct_value:.4g}; the weights correct it")


def bound_remainder(estimate: ValueEstimate, half_sample: Influence) -> ValueEstimate:
    """Extrapolate the change from nuisances that were fitted to half the rows, for a bias proportional to n^-1/2."""
    change = estimate.influence - half_sample
    z_score = _compute_z_score(change, _compute_tolerance(estimate))
    estimate = replace(estimate, remainder=compute_evidence_weight(z_score) * change.value / (math.sqrt(2) - 1))
    if z_score <= _CRITICAL_Z:
        return estimate
    return estimate.with_notes(
        underfit=f"models fitted to half the rows move the estimate by {-change.value:+.3g}; the interval is wider"
    )


def check_markov_assumption(estimate: ValueEstimate, sample: WeightedSample) -> ValueEstimate:
    """Use sequential weights, which need no Markov state, if they cost little or if the history predicts TD errors."""
    fit = sample.fit
    marginal = estimate.influence
    tolerance = _compute_tolerance(estimate)
    corrections = compute_history_corrections(fit)
    shifts = [fit.compute_influence(correction) - marginal for correction in corrections.by_decay]
    large_shifts = [item for item in shifts if abs(item.value) > _MIN_SHIFT * marginal.standard_error]
    z_score, shift = max(((_compute_z_score(item, tolerance), item.value) for item in large_shifts), default=(0.0, 0.0))
    tail_z_score, tail_error = find_tail_effect(fit)
    is_rejected = z_score > _LINEAR_CRITICAL_Z or tail_z_score > _TAIL_CRITICAL_Z
    check = "earlier actions do not predict the model's errors"
    if is_rejected:
        check = (
            f"earlier actions predict the model's errors (z = {max(z_score, tail_z_score):.1f}), so the state may not "
            f"hold all that matters; the model alone gives {estimate.value:.4g}"
        )
    if not sample.log.discontinuity_count and has_usable_weights(estimate.episode_weights):
        weights = sample.compute_sequential_weights(is_normalized=False)
        sequential = fit.compute_reweighted_influence(weights)
        max_variance = _MAX_SEQUENTIAL_VARIANCE_RATIO * (marginal.weights @ marginal.weights)
        is_inconsistent = _compute_z_score(sequential - marginal, tolerance) > _CRITICAL_Z
        if is_rejected or is_inconsistent or sequential.weights @ sequential.weights <= max_variance:
            estimate = replace(estimate, influence=sequential)
            if is_rejected and sample.log.truncated.any():
                estimate = _bound_later_steps(estimate, sample, len(sample.log))
            return _describe_weighting(estimate, sample, "doubly robust over whole episodes").with_notes(check=check)
    step_count = _count_followed_steps(sample)
    if not is_rejected:
        tail_shift = tail_error * _sum_later_visits(sample, step_count)
        remainder = compute_evidence_weight(z_score) * shift
        remainder += compute_evidence_weight(tail_z_score, _TAIL_EVIDENCE_RANGE) * tail_shift
        return replace(estimate, remainder=remainder).with_notes(
            basis="the model, since weights over whole episodes carry too little data",
            check=check,
            histories=f"enough episodes follow the policy for {step_count} steps; later steps rest on the Markov state",
        )
    estimate = replace(estimate, influence=fit.compute_influence(corrections.joint), has_failed_check=True)
    estimate = _bound_later_steps(estimate, sample, step_count)
    basis = f"a linear model of the history for the value; for the interval, {step_count} doubly robust steps"
    return _describe_weighting(estimate, sample, basis).with_notes(
        check=check, histories="later steps are unsupported; to narrow the interval, add the history to the state"
    )


def _count_followed_steps(sample: WeightedSample) -> int:
    """Return the number of initial steps for which the sequential weights are usable."""
    log = sample.log
    if log.discontinuity_count:
        return 0
    weights = sample.cumulative_ratios[0] * sample.weights.rows
    lengths = log.episode_end_rows - log.episode_start_rows + 1
    for step in range(lengths.max()):
        if not has_usable_weights(weights[log.episode_start_rows + np.minimum(step, lengths - 1)]):
            return step
    return int(lengths.max())


def _sum_later_visits(sample: WeightedSample, step_count: int) -> float:
    """Return the policy's discounted number of steps after the first `step_count`."""
    weights = sample.compute_sequential_weights(is_normalized=False)
    return max(float(sample.fit.row_weights.sum() - weights[sample.log.step < step_count].sum()), 0.0)


def _bound_later_steps(estimate: ValueEstimate, sample: WeightedSample, step_count: int) -> ValueEstimate:
    """Return `estimate` with an interval that needs no model of the history.

    The first `step_count` steps have sequential weights, and whatever follows them is unsupported.
    """
    fit, log, problem = sample.fit, sample.log, estimate.problem
    step = log.step
    weights = sample.compute_sequential_weights(is_normalized=False) * (step < step_count)
    sequential = fit.compute_reweighted_influence(weights)
    probabilities, values = fit.start_weights, fit.values.row_v
    if step_count:
        is_last = ~log.terminated & (log.truncated | (step == step_count - 1))
        probabilities = weights * is_last * np.where(log.complete_mask, problem.discount, 1.0)
        values = np.where(log.complete_mask, fit.values.next_v, fit.values.row_q)
    # At discount 1, the default range of values is that of the logged returns, which the policy may exceed.
    has_limits = problem.discount == 1 and np.isfinite(problem.value_limits).all()
    ends = problem.value_limits if has_limits else problem.value_range
    value = estimate.influence.value
    shifts = np.array([sequential.value - value + probabilities @ (end - values) for end in ends])
    followed_fraction = np.clip(weights.sum() / (fit.row_weights.sum() or 1.0), 0, 1)
    fraction, worst, plausible = estimate.support
    support = SupportBounds(
        max(fraction, 1 - float(followed_fraction)), tuple(shifts + worst), tuple(shifts + plausible)
    )
    return replace(estimate, influence=replace(sequential, value=value), support=support)


def compute_evidence_weight(z_score: float, z_range: Interval = (1.0, _CRITICAL_Z)) -> float:
    """Return a weight that rises from 0 to 1 over `z_range`, since a bias too small to detect still lowers coverage."""
    return float(np.interp(z_score, z_range, (0.0, 1.0)))


def _compute_z_score(shift: Influence, tolerance: float) -> float:
    """Return the normal quantile that has the same tail probability as the t statistic of `shift`."""
    from scipy.special import ndtri, stdtr

    if shift.scores.size < 2 or abs(shift.value) <= tolerance:
        return 0.0
    t_statistic = abs(shift.value) / (shift.standard_error + tolerance)
    return float(min(-ndtri(stdtr(compute_degrees_of_freedom(shift), -t_statistic)), t_statistic))


def _compute_tolerance(estimate: ValueEstimate) -> float:
    low, high = estimate.problem.value_range
    return _NUMERICAL_RTOL * (high - low or abs(high))
