"""Gradient-boosted trees from LightGBM, with early stopping and model selection on validation rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from grapery.core.arrays import Array
from grapery.policies.boosted_trees import (
    BoostedTrees,
    DerivedFeatures,
    PropensityModel,
    choose_lightgbm_threads,
    import_lightgbm,
)

LARGE_SAMPLE_ROWS = 50_000  # from which one configuration suffices
_MIN_TRAINING_ROWS = 40
_MIN_CODES = 8  # fewer integer values are separated by a few splits
_MIN_ROWS_PER_CODE = 3
_MAX_DIRECTIONS = 8
_EARLY_STOPPING_ROUNDS = 15
_TOTAL_LEARNING_RATE = 20.0  # the learning rate times max_trees
_LEARNING_RATE_RANGE = (0.15, 0.5)
_ROWS_PER_LEAF = 400
_LEAF_COUNT_RANGE = (16, 31)
_MAX_LOG_ODDS_STEP = 2.0
_MIN_RELATIVE_IMPORTANCE = 0.2
_MIN_RELATIVE_IMPROVEMENT = 0.01
_SETTINGS = {
    "verbosity": -1,
    "deterministic": True,
    "force_col_wise": True,
    "max_bin": 127,
    "min_data_per_group": 5,
    "max_cat_threshold": 128,
    "cat_smooth": 2,
    "cat_l2": 1,
    "feature_pre_filter": False,
}
_SIGNIFICANT_SPLITS = {"min_gain_to_split": 6.0}  # a chi-square statistic with one degree of freedom
_LINEAR_LEAVES = {"extra_trees": True, "min_data_in_leaf": 10, "linear_tree": True, "linear_lambda": 1.0}
_RANDOM_SPLITS = {"extra_trees": True, "min_data_in_leaf": 5}


class BoostingConfig(NamedTuple):
    """LightGBM's settings, the derived columns to add, and optionally the only columns to split on."""

    settings: dict
    use_codes: bool = False
    use_directions: bool = False
    columns: Sequence[int] = ()


@dataclass
class BoostingConfigCache:
    """The configuration that the first fold selected, which the other folds reuse."""

    config: BoostingConfig | None = None


class TrainingSet(NamedTuple):
    """Rows `x` [N, D]. Those in `validation_mask` serve only for early stopping and model selection."""

    x: Array
    categorical_indices: Sequence[int]
    validation_mask: Array
    max_trees: int
    cache: BoostingConfigCache | None = None

    def select_rows(self, rows: Array) -> TrainingSet:
        return self._replace(x=self.x[rows], validation_mask=self.validation_mask[rows])


class BoostingCandidate(NamedTuple):
    config: BoostingConfig
    booster: Any
    derived: DerivedFeatures
    validation_loss: float


def fit_regression(training: TrainingSet, targets: Array, weights: Array | None = None) -> BoostedTrees:
    """Return the mean of `targets` plus boosted trees, or the mean alone if no tree improves on it."""
    if not targets.size:
        return BoostedTrees()
    mean = float(np.average(targets, weights=weights))
    scale = float(targets.std())
    if not scale > np.finfo(float).eps * abs(mean):
        return BoostedTrees(constant=mean)
    standardized = (targets - mean) / scale  # LightGBM has single precision and absolute thresholds
    objective = {"objective": "l2", "boost_from_average": False}
    return replace(_fit_trees(training, standardized, weights, standardized**2, objective), constant=mean, scale=scale)


def fit_classification(training: TrainingSet, actions: Array, action_count: int, weights: Array) -> PropensityModel:
    frequencies = (np.bincount(actions, weights, action_count) + 1 / action_count) / (weights.sum() + 1)
    if np.unique(actions[~training.validation_mask]).size < 2:
        return PropensityModel(BoostedTrees(), frequencies.tolist())
    objective = {"objective": "binary"} if action_count == 2 else {"objective": "multiclass", "num_class": action_count}
    settings = objective | {"max_delta_step": _MAX_LOG_ODDS_STEP}
    trees = _fit_trees(training, actions, weights, -np.log(frequencies[actions]), settings)
    return PropensityModel(trees, frequencies.tolist())


def _fit_trees(
    training: TrainingSet, targets: Array, weights: Array | None, null_losses: Array, objective: dict
) -> BoostedTrees:
    """Return the best configuration's trees, or none unless they improve on a constant, which has `null_losses` [N]."""
    validation = training.validation_mask
    training_count = np.count_nonzero(~validation)
    if training_count < _MIN_TRAINING_ROWS or not validation.any():
        return BoostedTrees()
    weights = weights / weights.mean() if weights is not None and np.ptp(weights) else None
    null_loss = float(np.average(null_losses[validation], weights=None if weights is None else weights[validation]))
    settings = _SETTINGS | objective
    settings["learning_rate"] = float(np.clip(_TOTAL_LEARNING_RATE / training.max_trees, *_LEARNING_RATE_RANGE))
    settings["num_leaves"] = int(np.clip(training_count // _ROWS_PER_LEAF, *_LEAF_COUNT_RANGE))
    settings["num_threads"] = choose_lightgbm_threads(len(targets))
    class_count = objective.get("num_class")
    derived = _derive_features(training, targets[:, None] if class_count is None else np.eye(class_count)[targets])
    train = partial(_train_booster, training, targets, weights, settings, derived)
    cache = training.cache or BoostingConfigCache()
    if len(targets) >= LARGE_SAMPLE_ROWS:
        best = train(BoostingConfig({}, use_codes=True, use_directions=True))
    else:
        best = train(cache.config) if cache.config else _select_candidate(train, null_loss)
    cache.config = best.config
    if best.validation_loss >= null_loss:
        return BoostedTrees()
    return BoostedTrees(best.booster.model_to_string(), derived=best.derived)


def _select_candidate(train: Callable[[BoostingConfig], BoostingCandidate], null_loss: float) -> BoostingCandidate:
    """Significant splits suit step functions but miss a pure interaction. Random splits suit smooth functions.

    If a few columns explain most of the target, trees with linear leaves over those columns are a third candidate.
    """
    configs = BoostingConfig(_SIGNIFICANT_SPLITS, use_codes=True), BoostingConfig(_RANDOM_SPLITS, use_directions=True)
    best = min(map(train, configs), key=attrgetter("validation_loss"))
    importances = best.booster.feature_importance("gain")
    is_important = importances > _MIN_RELATIVE_IMPORTANCE * importances.max()
    if is_important.all() or best.validation_loss >= (1 - _MIN_RELATIVE_IMPROVEMENT) * null_loss:
        return best
    restricted = train(best.config._replace(settings=_LINEAR_LEAVES, columns=np.flatnonzero(is_important).tolist()))
    return restricted if restricted.validation_loss < (1 - _MIN_RELATIVE_IMPROVEMENT) * best.validation_loss else best


def _derive_features(training: TrainingSet, targets: Array) -> DerivedFeatures:
    """Return the integer columns that may be codes, and the least-squares direction of each of `targets` [N, K]."""
    x = training.x
    is_numeric = np.isin(np.arange(x.shape[1]), training.categorical_indices, invert=True)
    code_columns = []
    for column in np.flatnonzero(is_numeric).tolist():
        values = np.unique(x[~np.isnan(x[:, column]), column])
        if _MIN_CODES <= values.size <= len(x) / _MIN_ROWS_PER_CODE and np.all(values == np.floor(values)):
            code_columns.append((column, values.tolist()))
    if is_numeric.sum() < 2 or targets.shape[1] > _MAX_DIRECTIONS:
        return DerivedFeatures(code_columns)
    rows = ~training.validation_mask
    center = np.nansum(x, 0) / np.maximum(np.count_nonzero(~np.isnan(x), 0), 1)
    centered = np.nan_to_num(x[rows] - center) * is_numeric
    scale = np.where(centered.any(0), np.abs(centered).max(0), 1.0)
    slopes = np.linalg.lstsq(centered / scale, targets[rows] - targets[rows].mean(0))[0]
    return DerivedFeatures(code_columns, center.tolist(), (slopes / scale[:, None] * is_numeric[:, None]).tolist())


def _train_booster(
    training: TrainingSet,
    targets: Array,
    weights: Array | None,
    settings: dict,
    derived: DerivedFeatures,
    config: BoostingConfig,
) -> BoostingCandidate:
    lightgbm = import_lightgbm()
    derived = derived if config.use_codes else derived._replace(categorical_columns=())
    derived = derived if config.use_directions else DerivedFeatures(derived.categorical_columns)
    x = derived.append_columns(training.x)
    code_indices = (training.x.shape[1] + index for index in range(len(derived.categorical_columns)))
    categorical_indices = [*training.categorical_indices, *code_indices]
    settings = settings | config.settings
    max_trees = training.max_trees
    if columns := [column for column in config.columns if column < x.shape[1]]:  # another fold may derive more
        settings["interaction_constraints"] = [columns]
        max_trees *= 2

    def build_dataset(rows: Array, reference: Any) -> Any:
        row_weights = None if weights is None else weights[rows]
        return lightgbm.Dataset(x[rows], targets[rows], reference, row_weights, categorical_feature=categorical_indices)

    training_data = build_dataset(~training.validation_mask, None)
    validation_data = build_dataset(training.validation_mask, training_data)
    callbacks: list[Any] = [lightgbm.early_stopping(_EARLY_STOPPING_ROUNDS, verbose=False)]
    booster = lightgbm.train(settings, training_data, max_trees, [validation_data], callbacks=callbacks)
    (loss,) = booster.best_score["valid_0"].values()
    return BoostingCandidate(config, booster, derived, loss)
