"""The user's scikit-learn estimators as nuisance models. They receive a numeric matrix without missing values."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.labels import Labels, find_label_indices

_MIN_ROWS_PER_ACTION = 10  # with fewer, the prediction is their mean
_SEED_MODULUS = 2**32  # the limit of scikit-learn's random_state
_TARGET_DESCRIPTIONS = {
    "outcome_model": "rewards, or over several steps rewards plus discounted values, which may be negative",
    "propensity_model": "action indices",
}


class UserNuisanceModels(NamedTuple):
    outcome_model: Any = None
    propensity_model: Any = None

    @property
    def is_specified(self) -> bool:
        return any(model is not None for model in self)

    def validate(self, has_features: bool, is_one_step: bool) -> None:
        for name, model in self._asdict().items():
            if model is not None and not has_features:
                raise InputError(f"{name} has no effect on a log without features; name some with features=[...]")
        _require_estimator(self.outcome_model, "outcome_model", "predict", "regressor")
        _require_estimator(self.propensity_model, "propensity_model", "predict_proba", "classifier")
        if hasattr(self.outcome_model, "predict_proba") and not is_one_step:
            raise InputError("outcome_model is a classifier, which cannot predict multi-step values; pass a regressor")


def fit_user_regressors(
    model: Any, x: Array, actions: Array, targets: Array, action_count: int, seed: int
) -> Callable[[Array], Array]:
    """Return the predictor of targets [n, A], from a copy of `model` that is fitted to the rows of each action."""
    masks = (actions == action for action in range(action_count))
    predictors = [_fit_regressor(model, x[mask], targets[mask], seed) for mask in masks]
    return lambda rows: np.column_stack([predict(rows) for predict in predictors])


def _fit_regressor(model: Any, x: Array, targets: Array, seed: int) -> Callable[[Array], Array]:
    """Return the predictor of a fitted copy of `model`. A classifier predicts the expected target."""
    if targets.size < _MIN_ROWS_PER_ACTION or not np.ptp(targets):
        return lambda rows: np.full(len(rows), targets.mean() if targets.size else 0.0)
    estimator = _copy_estimator(model, seed)
    is_classifier = hasattr(estimator, "predict_proba")
    classes, codes = np.unique(targets, return_inverse=True)
    is_encoded = is_classifier and classes.size == 2 and (classes % 1).any()  # class labels cannot be fractions
    with _report_errors("outcome_model"):
        estimator.fit(x, codes if is_encoded else targets)

    def predict(rows: Array) -> Array:
        with _report_errors("outcome_model"):
            return estimator.predict_proba(rows) @ classes if is_classifier else np.ravel(estimator.predict(rows))

    return predict


def fit_user_classifier(model: Any, x: Array, actions: Array, labels: Labels, seed: int) -> Callable[[Array], Array]:
    """Return the predictor of probabilities [n, A] of a copy of `model` that is fitted to the indices `actions`."""
    class_columns = np.eye(len(labels))[np.unique(actions)]
    if len(class_columns) == 1:
        return lambda rows: np.tile(class_columns, (len(rows), 1))
    estimator = _copy_estimator(model, seed)
    for name, value in _get_parameters(estimator).items():
        if name.endswith("class_weight") and isinstance(value, Mapping):
            indices = find_label_indices(list(value), labels).tolist()
            if min(indices, default=-1) >= 0:
                estimator.set_params(**{name: dict(zip(indices, value.values(), strict=True))})
    with _report_errors("propensity_model"):
        estimator.fit(x, actions)

    def predict(rows: Array) -> Array:
        with _report_errors("propensity_model"):
            return estimator.predict_proba(rows) @ class_columns

    return predict


def _require_estimator(model: Any, name: str, method_name: str, estimator_type: str) -> None:
    if model is not None and (isinstance(model, type) or not hasattr(model, "fit") or not hasattr(model, method_name)):
        raise InputError(
            f"{name} is {model!r:.80}; pass an instance of a scikit-learn {estimator_type}, with fit and {method_name}"
        )


def _get_parameters(estimator: Any) -> dict[str, Any]:
    return estimator.get_params() if hasattr(estimator, "get_params") else {}


def _copy_estimator(model: Any, seed: int) -> Any:
    """Return an unfitted copy in which every unset random_state is `seed`, those of CV splitters included."""
    from sklearn.base import clone

    estimator = clone(model, safe=False)
    for name, value in _get_parameters(estimator).items():
        if name.endswith("random_state") and value is None:
            estimator.set_params(**{name: seed % _SEED_MODULUS})
        elif hasattr(value, "get_n_splits") and getattr(value, "random_state", 0) is None:
            splitter = copy.copy(value)
            splitter.random_state = seed % _SEED_MODULUS
            estimator.set_params(**{name: splitter})
    return estimator


@contextmanager
def _report_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{name} failed ({error}); it is fitted to part of the log, with text as indicator columns, and its "
            f"targets are {_TARGET_DESCRIPTIONS[name]}"
        ) from error
