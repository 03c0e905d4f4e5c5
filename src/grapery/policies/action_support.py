"""The actions that a log supports in each row of features: the overlap condition, as plain data."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from grapery.core.arrays import Array

_MIN_PROPENSITY = 1e-300  # keeps a supported action's probability positive


class ExcludedRegion(NamedTuple):
    """The actions that the log lacks in the cells of a grid over `columns`.

    Each column has its bin `edges`, and a last bin for missing values. `excluded_indices` are flat indices into a
    table [bins..., A].
    """

    columns: Sequence[int]
    edges: Sequence[Sequence[float]]
    excluded_indices: Sequence[int]

    def compute_excluded_mask(self, x: Array, action_count: int) -> Array:
        """Return the mask [N, A] of the excluded actions in each row of `x`."""
        table = np.zeros((*(len(edges) + 2 for edges in self.edges), action_count), np.bool_)
        table.flat[list(self.excluded_indices)] = True
        return table[tuple(map(assign_bins, x.T[list(self.columns)], self.edges, strict=True))]


def assign_bins(values: Array, edges: Sequence[float] | Array) -> Array:
    return np.where(np.isnan(values), len(edges) + 1, np.searchsorted(edges, values))


class ActionSupport(NamedTuple):
    """The overlap condition: an action is supported where it has its minimum propensity and is not excluded."""

    min_propensities: Sequence[float]
    excluded_regions: Sequence[ExcludedRegion]

    def compute_supported_mask(self, x: Array, propensities: Array) -> Array:
        """Return the mask [N, A] of supported actions. A row without any gets its likeliest, if possible unexcluded."""
        is_allowed = np.ones(propensities.shape, np.bool_)
        for region in self.excluded_regions:
            is_allowed &= ~region.compute_excluded_mask(x, propensities.shape[1])
        supported = is_allowed & (propensities >= np.asarray(self.min_propensities))
        unsupported_rows = np.flatnonzero(~supported.any(1))
        supported[unsupported_rows, (propensities[unsupported_rows] + is_allowed[unsupported_rows]).argmax(1)] = True
        return supported


def restrict_to_supported(propensities: Array, supported: Array) -> Array:
    """Return the logging policy [N, A], conditioned on a supported action."""
    weights = np.maximum(propensities, _MIN_PROPENSITY) * supported
    return weights / weights.sum(1, keepdims=True)
