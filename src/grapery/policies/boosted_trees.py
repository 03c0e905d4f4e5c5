"""Gradient-boosted trees in LightGBM's text format, which is stored without pickle."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.jit import THREAD_COUNT

_MIN_ROWS_FOR_THREADS = 50_000  # on fewer rows, threads cost more than they save


def import_lightgbm() -> ModuleType:
    """Import LightGBM, whose wheels link to an OpenMP runtime that they do not include."""
    try:
        import lightgbm
    except OSError as error:
        raise InputError(
            f"LightGBM cannot be loaded ({' '.join(str(error).split())}); install the OpenMP runtime that it needs: "
            "`apt install libgomp1` or `dnf install libgomp` on Linux, `brew install libomp` on macOS, or the Visual "
            "C++ Redistributable on Windows"
        ) from None
    return lightgbm


def _disable_lightgbm_threads() -> None:
    """Limit LightGBM to one thread. In a forked process, libgomp would wait forever for its parent's threads."""
    if (module := sys.modules.get("lightgbm.basic")) is not None:
        module._LIB.LGBM_SetMaxThreads(1)  # part of the C API, without a Python wrapper


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disable_lightgbm_threads)


def choose_lightgbm_threads(row_count: int) -> int:
    return THREAD_COUNT if row_count >= _MIN_ROWS_FOR_THREADS else 1


class DerivedFeatures(NamedTuple):
    """Extra columns, which trees would need many splits to approximate.

    Attributes:
        categorical_columns: integer columns that may be codes, each with its sorted values. They are repeated as
            categorical columns.
        centre, directions: linear combinations [D, K] of the columns minus `centre` [D]. A missing value counts as 0.
    """

    categorical_columns: Sequence[tuple[int, Sequence[float]]] = ()
    centre: Sequence[float] = ()
    directions: Sequence[Sequence[float]] = ()

    def append_columns(self, x: Array) -> Array:
        derived_columns = [
            _find_category_codes(x[:, column], np.asarray(values)) for column, values in self.categorical_columns
        ]
        if self.directions:
            derived_columns.append(np.nan_to_num(x - np.asarray(self.centre)) @ np.asarray(self.directions))
        return np.column_stack([x, *derived_columns]) if derived_columns else x


def _find_category_codes(numbers: Array, values: Array) -> Array:
    """Return the index of each number in the sorted `values`, or NaN if it is absent."""
    indices = np.minimum(np.searchsorted(values, numbers), values.size - 1)
    return np.where(values[indices] == numbers, indices, np.nan)


@dataclass(frozen=True, eq=False)
class BoostedTrees:
    """A LightGBM model in its text format, times `scale`, plus `constant`. Without text it is the constant alone."""

    model_text: str = ""
    constant: float = 0.0
    scale: float = 1.0
    derived: DerivedFeatures = DerivedFeatures()  # noqa: RUF009 (it is immutable)

    @cached_property
    def _booster(self) -> Any:
        lightgbm = import_lightgbm()
        try:
            return lightgbm.Booster(model_str=self.model_text)
        except lightgbm.basic.LightGBMError as error:
            raise InputError(f"the policy's trees cannot be read ({error}); save the policy again") from None

    def __call__(self, x: Array) -> Array:
        if not self.model_text:
            return np.full(len(x), self.constant)
        predicted = self._booster.predict(self.derived.append_columns(x), num_threads=choose_lightgbm_threads(len(x)))
        return self.constant + self.scale * np.asarray(predicted)


class TreeScores(NamedTuple):
    """Each action's score, from one boosted model for each action."""

    models: Sequence[BoostedTrees]

    def __call__(self, x: Array) -> Array:
        return np.column_stack([model(x) for model in self.models])

    def multiply_by(self, factor: float) -> TreeScores:
        return TreeScores(
            [replace(model, constant=factor * model.constant, scale=factor * model.scale) for model in self.models]
        )


class PropensityModel(NamedTuple):
    """The logging policy's probabilities: from `trees`, or if those are empty, `action_frequencies` in every row."""

    trees: BoostedTrees
    action_frequencies: Sequence[float]

    def __call__(self, x: Array) -> Array:
        if not self.trees.model_text:
            return np.tile(self.action_frequencies, (len(x), 1))
        propensities = self.trees(x)
        return propensities if propensities.ndim == 2 else np.column_stack([1 - propensities, propensities])
