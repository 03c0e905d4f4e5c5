"""Nuisance functions of a log with features. Each state is predicted by models that were fitted to other clusters."""

import copy
from collections.abc import Callable
from functools import cached_property

import numpy as np

from grapery.core.arrays import Array
from grapery.core.memory import require_memory
from grapery.offline.clusters import Clusters
from grapery.offline.empty_regions import EmptyRegionSearch
from grapery.offline.evaluation_states import EvaluationStates
from grapery.offline.nuisance.base import Nuisances
from grapery.offline.nuisance.boosting import (
    LARGE_SAMPLE_ROWS,
    BoostingConfigCache,
    TrainingSet,
    fit_classification,
    fit_regression,
)
from grapery.offline.nuisance.design_matrix import build_additive_basis, build_numeric_matrix
from grapery.offline.nuisance.interactions import find_column_product
from grapery.offline.nuisance.user_models import UserNuisanceModels, fit_user_classifier, fit_user_regressors
from grapery.offline.support import compute_min_propensities, find_support_threshold
from grapery.offline.value_models.calibration import WeightedLSTD
from grapery.policies.action_support import ActionSupport
from grapery.policies.boosted_trees import PropensityModel

_MAX_TRAINING_ROWS = 100_000  # the remaining error of the models has only a second-order effect
_VALIDATION_PERIOD = 5  # one cluster in five is for early stopping
_MIN_CLUSTERS_FOR_VALIDATION = 50  # with fewer, rows are drawn instead
_MAX_TREE_EVALUATIONS = 1e8  # for all states and actions
_MAX_TREES_RANGE = (25, 200)
_POLICY_SAFETY_FACTOR = 2  # on the minimum propensities, so that another log also supports a learned policy
_UNREACHABLE_PROPENSITY = 2.0


class FeatureNuisances(Nuisances):
    def __init__(
        self, states: EvaluationStates, clusters: Clusters, models: UserNuisanceModels, sample_weights: Array, seed: int
    ) -> None:
        self.log = log = states.log
        self._states = states
        self._models = models
        self._sample_weights = sample_weights
        self._seed = seed
        pair_count = len(states) * len(log.actions)
        require_memory(64 * pair_count, "the values of every action in every row", "use fewer rows")
        self._max_trees = int(np.clip(_MAX_TREE_EVALUATIONS / pair_count, *_MAX_TREES_RANGE))
        fold_count = 3 if log.is_one_step and len(log) < 2 * _MAX_TRAINING_ROWS else 2
        rng = np.random.default_rng([seed, fold_count])
        ranks = rng.permutation(clusters.size)[clusters.row_cluster]
        self._fold = ranks % fold_count
        has_many_clusters = clusters.size >= _MIN_CLUSTERS_FOR_VALIDATION
        validation_ranks = ranks // fold_count if has_many_clusters else rng.permutation(len(log))
        self._validation_mask = validation_ranks % _VALIDATION_PERIOD == 0
        self._sampling_keys = rng.random(len(log))
        self._training_mask = np.ones(len(log), np.bool_)
        self._propensity_cache = BoostingConfigCache()
        self._outcome_cache = BoostingConfigCache()

    @cached_property
    def half_sample(self) -> FeatureNuisances:
        """The same nuisance functions, with every model fitted to half as many rows."""
        result = copy.copy(self)
        result._training_mask = self._sampling_keys < 0.5
        for name in ("propensities", "row_propensities", "expected_rewards"):
            vars(result).pop(name, None)
        return result

    def sample_rows(self, mask: Array) -> Array:
        """Return the indices of the rows in `mask`, or a random sample of about 100,000 of them."""
        return np.flatnonzero(mask & (self._sampling_keys * mask.sum() <= _MAX_TRAINING_ROWS))

    def build_training_set(self, rows: Array, cache: BoostingConfigCache | None = None) -> TrainingSet:
        categorical_indices = self._states.schema.categorical_indices
        validation_mask = self._validation_mask[rows]
        return TrainingSet(self._states.x[rows], categorical_indices, validation_mask, self._max_trees, cache)

    def _cross_fit(self, fit_predict: Callable[[Array, Array], Array], mask: Array, default: float) -> Array:
        """Return [M, A] from `fit_predict(training_rows, test_states)`, trained on the other folds' rows in `mask`."""
        predictions = np.full((len(self._states), len(self.log.actions)), default)
        for fold in np.unique(self._fold):
            test_states = np.flatnonzero(self._fold[self._states.source_row] == fold)
            if (rows := self.sample_rows(mask & self._training_mask & (self._fold != fold))).size:
                predictions[test_states] = fit_predict(rows, test_states)
        return predictions

    @cached_property
    def _numeric_matrix(self) -> Array:
        return build_numeric_matrix(self._states)

    # Propensities and support

    def _fit_propensity_model(self, rows: Array) -> PropensityModel:
        training = self.build_training_set(rows, self._propensity_cache)
        return fit_classification(training, self.log.action[rows], len(self.log.actions), self._sample_weights[rows])

    def _predict_propensities(self, rows: Array, test_states: Array) -> Array:
        if (model := self._models.propensity_model) is None:
            return self._fit_propensity_model(rows)(self._states.x[test_states])
        x = self._numeric_matrix
        return fit_user_classifier(model, x[rows], self.log.action[rows], self.log.actions, self._seed)(x[test_states])

    @cached_property
    def propensities(self) -> Array:
        log = self.log
        uniform = 1 / len(log.actions)
        is_uniform = log.behavior_prob is not None and np.allclose(log.behavior_prob, uniform, rtol=0.01)
        needs_model = not is_uniform or self._models.propensity_model is not None
        return self._cross_fit(self._predict_propensities, np.full(len(log), needs_model), uniform)

    @cached_property
    def row_propensities(self) -> Array:
        log = self.log
        if log.behavior_prob is not None:
            return log.behavior_prob
        return np.maximum(self.propensities[np.arange(len(log)), log.action], compute_min_propensities(log)[log.action])

    @cached_property
    def _region_search(self) -> EmptyRegionSearch:
        return EmptyRegionSearch(self.log, self._states.x[: len(self.log)], self._states.schema)

    def _build_support(self, has_safety_margin: bool) -> ActionSupport:
        log = self.log
        minima = compute_min_propensities(log) * (_POLICY_SAFETY_FACTOR if has_safety_margin else 1)
        thresholds = [_UNREACHABLE_PROPENSITY] * len(log.actions)
        for action in np.unique(log.action[log.complete_mask]):
            predictions = self.propensities[: len(log), action]
            thresholds[action] = find_support_threshold(predictions, log.action == action, minima[action])
        return ActionSupport(thresholds, self._region_search.list_regions(has_safety_margin))

    @cached_property
    def supported(self) -> Array:
        support = self._build_support(has_safety_margin=False)
        return support.compute_supported_mask(self._states.x, self.propensities)

    def fit_policy_support(self) -> tuple[PropensityModel, ActionSupport]:
        """Return a storable propensity model of all rows, with thresholds that exclude as many rows as cross-fitted."""
        rows = self.sample_rows(np.ones(len(self.log), np.bool_))
        support = self._build_support(has_safety_margin=True)  # first, so that cross-fitting selects the configuration
        model = self._fit_propensity_model(rows)
        sorted_predictions = np.sort(model(self._states.x[rows]), 0)
        thresholds = list(support.min_propensities)
        for action, count in enumerate((self.propensities[rows] < thresholds).sum(0).tolist()):
            if count:
                thresholds[action] = float(np.nextafter(sorted_predictions[count - 1, action], np.inf))
        return model, support._replace(min_propensities=thresholds)

    # Outcomes

    @cached_property
    def expected_rewards(self) -> Array:
        return self.cross_fit_outcomes(self.log.reward)

    def cross_fit_outcomes(self, targets: Array) -> Array:
        """Return the regression [M, A] of `targets` [N] on the state and the action."""
        log = self.log
        if (model := self._models.outcome_model) is not None:
            x = self._numeric_matrix

            def predict_with_user_model(rows: Array, test_states: Array) -> Array:
                predict = fit_user_regressors(
                    model, x[rows], log.action[rows], targets[rows], len(log.actions), self._seed
                )
                return predict(x[test_states])

            return self._cross_fit(predict_with_user_model, log.complete_mask, 0.0)
        # Trees need many rows to approximate a linear function, so in a small log they fit its residuals.
        basis = build_additive_basis(self._states, len(log) / 2 if len(log) < 2 * LARGE_SAMPLE_ROWS else 0)

        def predict_with_trees(rows: Array, test_states: Array) -> Array:
            weights = self._sample_weights[rows]
            coefficients = WeightedLSTD(basis[rows], weights, rows, np.zeros(rows.size)).solve_coefficients(
                targets[rows]
            )
            residuals = targets[rows] - basis[rows] @ coefficients
            training = self.build_training_set(rows, self._outcome_cache)
            action_column = training.x.shape[1]
            training_x = np.column_stack([training.x, log.action[rows]])
            x = np.pad(self._states.x[test_states], ((0, 0), (0, 1)))
            if product := find_column_product(training.x, training.categorical_indices, residuals):
                training_x, x = (np.column_stack([item, product.compute_values(item)]) for item in (training_x, x))
            training = training._replace(
                x=training_x, categorical_indices=[*training.categorical_indices, action_column]
            )
            trees = fit_regression(training, residuals, weights)
            q = np.tile((basis[test_states] @ coefficients)[:, None], len(log.actions))
            for action in range(len(log.actions)):
                x[:, action_column] = action
                q[:, action] += trees(x)
            return np.clip(q, targets.min(), targets.max())  # linear leaves can extrapolate

        return self._cross_fit(predict_with_trees, log.complete_mask, 0.0)
