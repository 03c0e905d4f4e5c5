"""Statistics of a log's rows by state and action, and of the pairs that have no rows."""

import math
from functools import cached_property

import numpy as np

from grapery.core.arrays import Array, find_unique_with_inverse
from grapery.logs.log import Log
from grapery.offline.clusters import Clusters
from grapery.offline.division import MIN_DIVISOR, divide_safely
from grapery.offline.value_models.base import TDResiduals

_PROPENSITY_RTOL = 0.01  # logged propensities are often rounded
_MAX_LEVERAGE = 1 - 1e-9
_MIN_RESIDUALS_PER_ACTION = 10  # to estimate the variance of its outcomes
_MAX_ODDS_OF_ABSENCE = 4.0  # an action that is less likely to be observed counts as avoided
_MAX_RARITY = 3  # relative to uniform; in a state with few rows, it allows larger odds
_CRITICAL_Z = 2.5
_Q_MARGIN_STDS = 2
_MIN_CONTRASTS = 20  # between actions of one state, to estimate the standard deviation of Q


class PairGroups:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.shape = len(log.states), len(log.actions)
        self.row_pair = log.state.astype(np.int64) * len(log.actions) + log.action

    def sum_by_pair(self, row_values: Array | float) -> Array:
        """Return the sums [S, A] over the rows whose outcome is known."""
        sums = np.bincount(self.row_pair, row_values * self.log.complete_mask, math.prod(self.shape))
        return sums.reshape(self.shape)

    @cached_property
    def counts(self) -> Array:
        return self.sum_by_pair(1.0)

    def compute_frequencies(self, weights: Array) -> Array:
        """Return for each row the weighted frequency of its action in its state."""
        pair_totals = np.maximum(np.bincount(self.row_pair, weights), MIN_DIVISOR)
        return divide_safely(pair_totals[self.row_pair], np.bincount(self.log.state, weights)[self.log.state])

    @cached_property
    def mean_propensities(self) -> Array:
        """The harmonic mean [S, A] of each pair's logged propensities."""
        assert self.log.behavior_prob is not None
        return divide_safely(self.counts, self.sum_by_pair(1 / self.log.behavior_prob))

    @cached_property
    def ipw_weights(self) -> Array | None:
        """Inverse logged propensities with mean 1 in each pair, or None if they are constant in every pair.

        If they vary, the logging policy used a variable that the state lacks, and these weights remove its confounding.
        """
        log = self.log
        if log.behavior_prob is None:
            return None
        weights = np.where(log.complete_mask, self.mean_propensities.ravel()[self.row_pair] / log.behavior_prob, 1.0)
        return weights if np.abs(weights - 1).max() > _PROPENSITY_RTOL else None

    def correct_residuals(self, errors: Array, predictions: Array, clusters: Clusters, weights: Array) -> TDResiduals:
        """Return `errors` divided by sqrt(1 - leverage), where leverage is their cluster's fraction of their pair."""
        log = self.log
        leverage = self._compute_leverage(clusters, log.complete_mask * weights)
        is_singleton = log.complete_mask & (leverage > _MAX_LEVERAGE)
        corrected = np.where(leverage > _MAX_LEVERAGE, 0.0, errors / np.sqrt(np.maximum(1 - leverage, MIN_DIVISOR)))
        singleton_std: Array | float = 0.0
        if is_singleton.any():
            action_std = self._estimate_action_std(corrected, predictions + errors, is_singleton)
            singleton_std = is_singleton * action_std[log.action]
        if not log.is_one_step:
            return TDResiduals(corrected, singleton_std)
        # The variance of the start states' estimates already includes 1 / n of the variance of the outcomes.
        scale = np.sqrt(1 - 1 / self.counts.sum(1)[log.state])
        return TDResiduals(corrected * scale, singleton_std * scale)

    def _compute_leverage(self, clusters: Clusters, weights: Array) -> Array:
        totals = np.maximum(self.sum_by_pair(weights), MIN_DIVISOR).ravel()
        if clusters.are_rows:
            return weights / totals[self.row_pair]
        _, groups = find_unique_with_inverse(clusters.row_cluster.astype(np.int64) * totals.size + self.row_pair)
        return np.bincount(groups, weights)[groups] / totals[self.row_pair]

    def _estimate_action_std(self, errors: Array, targets: Array, is_singleton: Array) -> Array:
        """Return each action's standard deviation within pairs, or with too few residuals, across all states."""
        log = self.log

        def sum_by_action(row_values: Array | float) -> Array:
            return np.bincount(log.action, row_values * log.complete_mask, self.shape[1])

        row_counts = sum_by_action(1.0)
        residual_counts = sum_by_action(~is_singleton)
        centered = targets - (sum_by_action(targets) / np.maximum(row_counts, 1))[log.action]
        total_variance = sum_by_action(centered**2) / np.maximum(row_counts - 1, 1)
        total_variance[row_counts < _MIN_RESIDUALS_PER_ACTION] = targets[log.complete_mask].var()
        within_variance = sum_by_action(errors**2) / np.maximum(residual_counts, 1)
        return np.sqrt(np.where(residual_counts >= _MIN_RESIDUALS_PER_ACTION, within_variance, total_variance))


def estimate_avoided_fraction(pairs: PairGroups, visits: Array) -> float:
    """Return the fraction of the `visits` [S, A] to unobserved pairs that random absence does not explain.

    An observed pair with odds o of being absent represents o absent pairs, as in the Horvitz-Thompson estimator.
    Without logged propensities, the null hypothesis is that all states have the same action frequencies.
    """
    counts = pairs.counts
    is_logged = pairs.log.behavior_prob is not None
    unobserved = visits * (counts == 0)
    if not (total := float(unobserved.sum())):
        return 0.0
    state_counts = counts.sum(1, keepdims=True)
    frequencies = counts.sum(0) / counts.sum()
    absence = np.maximum(1 - (pairs.mean_propensities if is_logged else frequencies), 0.0) ** state_counts
    max_odds = np.maximum(_MAX_ODDS_OF_ABSENCE, _MAX_RARITY * counts.shape[1] / np.maximum(state_counts, 1))
    odds = (counts > 0) * np.minimum(divide_safely(absence, 1 - absence), max_odds)
    expected = float((visits * odds).sum())
    # The second estimate is for a few small states, to which no observed pair is comparable.
    small_state_variance = (unobserved**2 * (1 - frequencies) ** state_counts * (frequencies > 0)).sum()
    margin = _CRITICAL_Z * math.sqrt(max((visits**2 * odds * (1 + odds)).sum(), small_state_variance))
    avoided = 0.0 if total <= expected + margin else total - max(expected - margin, 0.0)
    if is_logged and pairs.ipw_weights is None:
        # If the propensities of a state's observed actions sum to 1, every other action has probability 0.
        is_exhausted = pairs.mean_propensities.sum(1) > 1 - _PROPENSITY_RTOL / counts.shape[1]
        avoided = max(avoided, float(unobserved[is_exhausted].sum()))
    return avoided / total


def estimate_q_margin(counts: Array, q: Array, td_errors: Array) -> float:
    """Return how far the Q of a randomly absent action may be from its state's mean, or inf with too little data.

    Its unit is an upper confidence limit on the standard deviation of Q between actions, by analysis of variance.
    """
    pair_count = np.count_nonzero(counts)
    state_counts = counts.sum(1, keepdims=True)
    contrast_count = pair_count - np.count_nonzero(state_counts)
    residual_degrees = counts.sum() - pair_count
    if contrast_count < _MIN_CONTRASTS or not residual_degrees:
        return math.inf
    noise = contrast_count * (td_errors @ td_errors) / residual_degrees
    mu = counts / np.maximum(state_counts, 1)
    between = (counts * (q - (mu * q).sum(1, keepdims=True)) ** 2).sum()
    upper_limit = max(between - noise, 0) + 2 * math.sqrt(2 / contrast_count) * max(between, noise)
    return _Q_MARGIN_STDS * math.sqrt(upper_limit / (counts * (1 - mu)).sum()) or math.inf
