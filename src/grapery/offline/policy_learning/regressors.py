"""Weighted regressions along a path of regularization, from which cross-validation selects one point."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.special import expit

from grapery.core.arrays import Array
from grapery.policies.boosted_trees import BoostedTrees, choose_lightgbm_threads, import_lightgbm

if TYPE_CHECKING:
    from lightgbm import Booster

_MAX_NEWTON_STEPS = 20
_NEWTON_TOLERANCE = 0.02  # on the change in a log-odds
_MAX_LOGIT_CHANGE = 4.0  # in one Newton step, which could otherwise overshoot on separable data
_INTERCEPT_PENALTY = 0.5  # shrinks a rare action's log-odds to those of all actions
_ROUND_COUNTS = (6, 12, 24, 48, 96, 192)  # at which boosting is validated
_LEARNING_RATE = 0.2
_ROWS_PER_LEAF = 400
_LEAF_COUNT_RANGE = (5, 31)
_MIN_LEAF_FRACTION = 0.02
_MIN_LEAF_ROWS_RANGE = (10, 100)
_BOOSTING_SETTINGS = {
    "objective": "l2",
    "metric": "none",
    "boost_from_average": False,
    "verbosity": -1,
    "deterministic": True,
    "force_col_wise": True,
    "max_bin": 127,
    "min_data_per_group": 10,
    "learning_rate": _LEARNING_RATE,
}


class Regression(NamedTuple):
    """A weighted least-squares problem: `inputs` [n, P], `targets` [n] and `weights` [n]."""

    inputs: Array
    targets: Array
    weights: Array

    def select_rows(self, rows: Array) -> Regression:
        return Regression(self.inputs[rows], self.targets[rows], self.weights[rows])


def solve_ridge_path(regression: Regression, penalties: Array) -> tuple[Array, Array]:
    """Return the weighted mean [P] of the inputs, and the slopes [P, K] on the centered inputs for K `penalties`."""
    inputs, targets, weights = regression
    center = weights @ inputs / (weights.sum() or 1.0)
    scaled = (inputs - center) * np.sqrt(weights)[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(scaled.T @ scaled)
    projections = eigenvectors.T @ (scaled.T @ (np.sqrt(weights) * targets))
    return center, eigenvectors @ (projections[:, None] / (eigenvalues.clip(0)[:, None] + penalties))


def generate_logistic_path(regression: Regression, penalties: Array, prior_logit: float) -> Iterator[Array]:
    """Yield the intercept and slopes [1 + P] of a ridge logistic regression for each of the decreasing `penalties`."""
    inputs, targets, weights = regression
    center = weights @ inputs / (weights.sum() or 1.0)
    design = np.column_stack([np.ones(len(inputs)), inputs - center])
    coefficients = np.zeros(design.shape[1])
    for penalty in penalties:
        diagonal = np.append(_INTERCEPT_PENALTY, np.full(center.size, penalty))
        for _ in range(_MAX_NEWTON_STEPS):
            p = expit(prior_logit + design @ coefficients)
            gradient = design.T @ (weights * (targets - p)) - diagonal * coefficients
            scaled = design * np.sqrt(weights * p * (1 - p))[:, None]
            step = np.linalg.solve(scaled.T @ scaled + np.diag(diagonal), gradient)
            logit_change = np.abs(design @ step).max(initial=0.0)
            coefficients = coefficients + step / max(logit_change / _MAX_LOGIT_CHANGE, 1.0)
            if logit_change < _NEWTON_TOLERANCE:
                break
        yield np.append(prior_logit + coefficients[0] - center @ coefficients[1:], coefficients[1:])


def cross_validate_boosting(
    regression: Regression, categorical_indices: Sequence[int], rows: Array, x: Array, validation_masks: Sequence[Array]
) -> tuple[int, Array]:
    """Return the number of rounds with the least validation loss, and the out-of-fold predictions [N] at it.

    `regression` is on the `rows` of `x` [N, D], and each of `validation_masks` [N] selects one fold of `x`.
    """
    _, targets, weights = regression
    best_round_count, best_predictions = 0, np.zeros(len(x))
    masks = [mask for mask in validation_masks if mask.any() and targets[~mask[rows]].any()]
    boosters = [_create_booster(regression.select_rows(~mask[rows]), categorical_indices) for mask in masks]
    for round_count in _ROUND_COUNTS:
        predictions = np.zeros(len(x))
        for (booster, scale), mask in zip(boosters, masks, strict=True):
            _add_rounds(booster, round_count - best_round_count)
            predictions[mask] = booster.predict(x[mask], num_threads=choose_lightgbm_threads(len(x)))
            predictions[mask] *= scale
        if weights @ (targets - predictions[rows]) ** 2 >= weights @ (targets - best_predictions[rows]) ** 2:
            break
        best_round_count, best_predictions = round_count, predictions
    return best_round_count, best_predictions


def fit_boosted_trees(regression: Regression, categorical_indices: Sequence[int], round_count: int) -> BoostedTrees:
    if not round_count:
        return BoostedTrees()
    booster, scale = _create_booster(regression, categorical_indices)
    _add_rounds(booster, round_count)
    return BoostedTrees(booster.model_to_string(), scale=scale)


def _create_booster(regression: Regression, categorical_indices: Sequence[int]) -> tuple[Booster, float]:
    """Return a booster without trees, and the unit of its targets. LightGBM's tolerances are absolute."""
    lightgbm = import_lightgbm()
    inputs, targets, weights = regression
    scale = float(np.abs(targets).mean())
    settings = _BOOSTING_SETTINGS | {
        "num_leaves": int(np.clip(targets.size // _ROWS_PER_LEAF, *_LEAF_COUNT_RANGE)),
        "min_data_in_leaf": int(np.clip(_MIN_LEAF_FRACTION * targets.size, *_MIN_LEAF_ROWS_RANGE)),
        "num_threads": choose_lightgbm_threads(targets.size),
        "feature_pre_filter": False,
    }
    dataset = lightgbm.Dataset(
        inputs, targets / scale, weight=weights / weights.mean(), categorical_feature=[*categorical_indices]
    )
    return lightgbm.Booster(settings, dataset), scale


def _add_rounds(booster: Booster, round_count: int) -> None:
    for _ in range(round_count):
        if booster.update():  # no split is left
            break
