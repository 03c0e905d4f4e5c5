"""The user's functions behind a model of mean rewards, which are called again for the reward of each outcome.

They may read variables that have changed since, as a lambda in a loop does, so their results are checked.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.models.outcomes import MEAN_REWARDS_HINT, OutcomeList, validate_outcomes

if TYPE_CHECKING:
    from grapery.models.equations.factors import ModelFactors
    from grapery.models.equations.specification import EquationModel
    from grapery.models.state_search import StateSearchResult

_MEAN_RTOL = 1e-9  # relative to the mean absolute value, for sums in another order


def _make_changed_functions_error(operation: str) -> InputError:
    return InputError(
        f"{operation} calls the model's functions again, and a variable that they read has changed since it was built; "
        "build it again. In a loop, bind the variable, as in lambda s, a, w, price=price: ..., or use functools.partial"
    )


@dataclass(frozen=True, eq=False)
class TabulatedEquations:
    """Equations, and the factors that they gave when the `MDP` was built."""

    model: EquationModel
    factors: ModelFactors

    def require_unchanged(self, operation: str) -> None:
        expected, actual = (list(factors.list_arrays()) for factors in (self.factors, self.model.tabulate()))
        if len(expected) != len(actual) or not all(
            np.array_equal(*arrays, equal_nan=True) for arrays in zip(expected, actual, strict=True)
        ):
            raise _make_changed_functions_error(operation)


@dataclass(frozen=True, eq=False)
class MergedSearch:
    """A search of `MDP.from_function` that merged outcomes with different rewards."""

    repeat: Callable[[], StateSearchResult]
    minimize: bool

    @cached_property
    def _distinct_outcomes(self) -> OutcomeList:
        search = self.repeat()
        return validate_outcomes(search.outcomes, 0.0, search.states, search.actions, self.minimize).outcomes

    def list_distinct_outcomes(self, merged: OutcomeList, operation: str) -> OutcomeList:
        """Return the outcomes of the pairs of `merged`, each with its own reward."""
        try:
            outcomes = self._distinct_outcomes
        except InputError as error:
            raise InputError(
                f"{operation} needs each outcome's reward, and listing them failed ({error}); {MEAN_REWARDS_HINT}"
            ) from error
        if not (is_retained := np.isin(outcomes.pair, merged.pair, kind="table")).all():
            outcomes = outcomes.select(is_retained)
        for name in ("reward", "next_state", "terminated"):
            expected, actual = (_compute_means(part, getattr(part, name)) for part in (merged, outcomes))
            scale = _compute_means(outcomes, np.abs(getattr(outcomes, name)))
            if expected.shape != actual.shape or (np.abs(expected - actual) > _MEAN_RTOL * scale).any():
                raise _make_changed_functions_error(operation)
        return outcomes


def _compute_means(outcomes: OutcomeList, column: Array) -> Array:
    return np.bincount(outcomes.pair, outcomes.probability * column)
