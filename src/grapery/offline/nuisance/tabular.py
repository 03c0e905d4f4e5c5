"""Nuisance functions of a one-step log with discrete states."""

from functools import cached_property

import numpy as np

from grapery.core.arrays import Array
from grapery.logs.log import Log
from grapery.offline.clusters import Clusters
from grapery.offline.division import divide_safely
from grapery.offline.nuisance.base import Nuisances
from grapery.offline.value_models.pair_statistics import PairGroups

_FOLD_COUNT = 10
_INTERACTION_PRIOR_COUNT = 50  # a pair with n rows retains n / (n + 50) of its interaction


class TabularNuisances(Nuisances):
    def __init__(self, log: Log, clusters: Clusters, sample_weights: Array, seed: int) -> None:
        self.log = log
        self._pairs = PairGroups(log)
        self._sample_weights = sample_weights
        self._fold = (clusters.draw_ranks(seed) * _FOLD_COUNT).astype(int)

    @cached_property
    def propensities(self) -> Array:
        totals = self._pairs.sum_by_pair(self._sample_weights)[self.log.state]
        return totals / totals.sum(1, keepdims=True)

    @cached_property
    def supported(self) -> Array:
        return self.propensities > 0

    @cached_property
    def row_propensities(self) -> Array:
        """Frequencies give the smaller variance, unless the logged propensities depend on more than the state."""
        if self.log.behavior_prob is not None and self._pairs.ipw_weights is not None:
            return self.log.behavior_prob
        return self._pairs.compute_frequencies(self._sample_weights)

    @cached_property
    def expected_rewards(self) -> Array:
        ipw_weights = self._pairs.ipw_weights
        weights = self._sample_weights * (1.0 if ipw_weights is None else ipw_weights)
        predictions = np.empty((len(self.log), len(self.log.actions)))
        for is_test in (self._fold == fold for fold in np.unique(self._fold)):
            predictions[is_test] = self._fit_rewards(weights * ~is_test)[self.log.state[is_test]]
        return predictions

    def _fit_rewards(self, weights: Array) -> Array:
        """Return [S, A]: the mean, plus action effects, random state effects and shrunken interactions."""
        log = self.log
        counts = self._pairs.sum_by_pair(weights)
        state_counts = counts.sum(1)
        mean = divide_safely(weights @ log.reward, weights.sum())
        sums = self._pairs.sum_by_pair(weights * (log.reward - mean))
        action_effects = sums.sum(0) / (counts.sum(0) + 1)
        state_effects = divide_safely((sums - counts * action_effects).sum(1), state_counts)
        residuals = log.reward - mean - action_effects[log.action] - state_effects[log.state]
        state_count = np.count_nonzero(state_counts)
        noise = weights @ residuals**2 / max(counts.sum() - state_count, 1)
        signal = divide_safely(max(state_counts @ state_effects**2 - state_count * noise, 0.0), counts.sum())
        reliability = divide_safely(state_counts * signal, state_counts * signal + noise)
        additive = (reliability * state_effects)[:, None] * (counts.sum() > state_count + 1) + action_effects
        return mean + additive + (sums - counts * additive) / (counts + _INTERACTION_PRIOR_COUNT)
