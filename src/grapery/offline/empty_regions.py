"""Regions in which the log never takes an action, found by counting rows on grids over one to three columns.

A propensity model smooths over a small region, so this scan statistic tests every box of a grid.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from grapery.core.arrays import Array
from grapery.logs.features import FeatureSchema
from grapery.logs.log import Log
from grapery.policies.action_support import ExcludedRegion, assign_bins

_BINS = 32  # of a single column
_FALSE_POSITIVE_RATE = 0.01  # family-wise, for regions of a single column
_POLICY_FALSE_POSITIVE_RATE = 0.05  # for each label, where a false positive only costs a learned policy one choice
_SCREENED_ROWS = 100_000
_MAX_BOXES = 3_000_000
_MAX_REFINED_GRIDS = 8  # grids that are searched again with finer bins
# The next three are expected counts of the action in a box, at its overall frequency.
_MIN_SCREENING_COUNT = 10
_MIN_REGION_COUNT = 22
_MIN_EXTENSION_COUNT = 8  # an empty box that overlaps a region extends it
_MIN_SURPRISAL = 10.0  # minus the log probability that a box is empty, given the frequency around it
_SURROUNDING_WIDTHS = 2  # widths of a box, on each side


class GridSearchSpec(NamedTuple):
    """Grids over `size` of the `max_columns` most associated columns, screened with `coarse_bins` in each."""

    size: int
    max_columns: int
    coarse_bins: int


_SEARCHES = (GridSearchSpec(2, 16, 12), GridSearchSpec(3, 6, 6))
_FINE_BINS = (48, 32, 16)  # the first that is within _MAX_BOXES


class BinnedColumn(NamedTuple):
    """A column in bins, the last of which is for missing values. A side of a box is a run of bins, or one label."""

    column: int
    edges: Array
    bins: Array  # of each row
    ordered: bool
    exact: bool  # each bin holds one value

    @property
    def size(self) -> int:
        return self.edges.size + 2

    @property
    def runs(self) -> tuple[Array, Array]:
        """The first and the last bin of each side."""
        if not self.ordered:
            return np.arange(self.size), np.arange(self.size)
        first, last = np.triu_indices(self.size - 1)
        return np.append(first, self.size - 1), np.append(last, self.size - 1)

    def build_sides(self, extension: int = 0) -> Array:
        """Indicators [sides, bins], extended by `extension` widths. A missing value or a label extends to all bins."""
        first, last = self.runs
        padding = extension * (last - first + 1)
        index = np.arange(self.size)
        sides = (index >= (first - padding)[:, None]) & (index <= np.minimum(last + padding, self.size - 2)[:, None])
        sides[-1] = index == self.size - 1
        if extension:
            sides[-1 if self.ordered else slice(None)] = True
        return sides.astype(np.float32)

    def build_adjacency(self) -> Array:
        """Indicators [bins, bins] of each bin and of those next to it. Any label is next to any other."""
        if not self.ordered:
            return np.ones((self.size, self.size), np.float32)
        near = np.eye(self.size, dtype=np.float32)
        index = np.arange(self.size - 1)
        near[:-1, :-1] = np.abs(index - index[:, None]) <= 1
        return near


class EmptyRegionSearch:
    """`x` [N, D] holds the covariates of the log's rows."""

    def __init__(self, log: Log, x: Array, columns: FeatureSchema) -> None:
        self._x = x
        self._columns = columns
        self._action = log.action
        self._frequencies = np.bincount(self._action, minlength=len(log.actions)) / self._action.size
        self._get_axis = cache(self._bin_column)
        self._joint_regions = list(self._search_grids())

    def list_regions(self, has_safety_margin: bool) -> list[ExcludedRegion]:
        """Return the empty regions. With `has_safety_margin`, include the cells that are adjacent to them."""
        grids = [self._search_column(column, has_safety_margin) for column in range(self._x.shape[1])]
        for axes, excluded in self._joint_regions:
            margins = [
                axis.build_adjacency() if has_safety_margin and not axis.exact else np.eye(axis.size) for axis in axes
            ]
            grids.append((axes, _contract_axes(excluded, margins) > 0))
        return [
            ExcludedRegion(
                [axis.column for axis in axes], [axis.edges.tolist() for axis in axes], np.flatnonzero(cells).tolist()
            )
            for axes, cells in grids
            if cells.any()
        ]

    def _bin_column(self, column: int, max_bins: int, stride: int = 1) -> BinnedColumn:
        columns = self._columns
        values = np.ascontiguousarray(self._x[::stride, column])
        labels = columns.categories[column] if column in columns.categorical_indices else None
        edges, exact = _choose_edges(values, max_bins) if labels is None else (np.arange(len(labels) - 1) + 0.5, True)
        return BinnedColumn(column, edges, assign_bins(values, edges), labels is None, exact)

    def _count_actions(self, axes: Sequence[BinnedColumn], stride: int = 1) -> Array:
        """Return the number of rows [bins..., A] with each action in each cell."""
        shape = (*(axis.size for axis in axes), self._frequencies.size)
        cells = np.ravel_multi_index((*(axis.bins for axis in axes), self._action[::stride]), shape)
        return np.bincount(cells, minlength=math.prod(shape)).reshape(shape).astype(np.float32)

    def _search_column(self, column: int, has_safety_margin: bool) -> tuple[list[BinnedColumn], Array]:
        axis = self._get_axis(column, _BINS)
        counts = self._count_actions([axis])
        level = _FALSE_POSITIVE_RATE / (counts.size * self._x.shape[1])
        if has_safety_margin and not axis.ordered:
            columns = self._columns
            level = 1.0 if column >= len(columns.names) - columns.state_column_count else _POLICY_FALSE_POSITIVE_RATE
        return [axis], (counts == 0) & ((1 - self._frequencies) ** counts.sum(1, keepdims=True) < level)

    def _search_grids(self) -> Iterator[tuple[list[BinnedColumn], Array]]:
        """Yield fine grids with their empty cells, for the columns that coarse grids on a sample select."""
        stride = -(-self._action.size // _SCREENED_ROWS)
        ranked = sorted(range(self._x.shape[1]), key=lambda column: -self._compute_association(column, stride))
        for search in _SEARCHES:
            candidates = []
            for columns in combinations(ranked[: search.max_columns], search.size):
                axes = [self._get_axis(column, search.coarse_bins, stride) for column in columns]
                candidates.append((self._screen_grid(axes, stride), columns))
            for surprisal, columns in sorted(candidates, reverse=True)[:_MAX_REFINED_GRIDS]:
                grids = ([self._get_axis(column, bins) for column in columns] for bins in _FINE_BINS)
                if surprisal and (axes := next(filter(_is_within_budget, grids), [])):
                    yield axes, self._find_empty_cells(axes)

    def _compute_association(self, column: int, stride: int) -> float:
        """Return Pearson's statistic for the dependence of the action on the column, as a z-score."""
        counts = self._count_actions([self._get_axis(column, _SEARCHES[0].coarse_bins, stride)], stride)
        expected = counts.sum(1, keepdims=True) * self._frequencies
        used = expected > 0
        degrees = max(int(used.any(1).sum()) - 1, 1) * max(int(np.count_nonzero(self._frequencies)) - 1, 1)
        return float((((counts - expected)[used] ** 2 / expected[used]).sum() - degrees) / math.sqrt(2 * degrees))

    def _screen_grid(self, axes: list[BinnedColumn], stride: int) -> float:
        """Return the largest surprisal of an empty box on a coarse grid, or 0 if it is insignificant."""
        if not _is_within_budget(axes):
            return 0.0
        grids = self._build_grids(axes, stride, _MIN_SCREENING_COUNT)
        surprisal = max((grid.compute_surprisals(_MIN_SCREENING_COUNT).max() for _, grid in grids), default=0.0)
        return float(surprisal) if surprisal >= _MIN_SURPRISAL * _MIN_SCREENING_COUNT / _MIN_REGION_COUNT else 0.0

    def _find_empty_cells(self, axes: list[BinnedColumn]) -> Array:
        excluded = np.zeros((*(axis.size for axis in axes), self._frequencies.size), np.bool_)
        for action, grid in self._build_grids(axes, 1, _MIN_REGION_COUNT):
            excluded[..., action] = grid.find_cells()
        return excluded

    def _build_grids(
        self, axes: list[BinnedColumn], stride: int, min_count: float
    ) -> Iterator[tuple[int, ActionCountGrid]]:
        """Yield a grid for each action whose empty cells have a total expected count of `min_count`."""
        counts = self._count_actions(axes, stride)
        rows = counts.sum(-1)
        for action, frequency in enumerate(self._frequencies.tolist()):
            if frequency * rows[counts[..., action] == 0].sum() >= min_count:
                yield action, ActionCountGrid(axes, rows * frequency, counts[..., action])


class ActionCountGrid:
    """One action's count in each cell, and its expected count at the action's overall frequency."""

    def __init__(self, axes: list[BinnedColumn], expected: Array, taken: Array) -> None:
        self._axes = axes
        self._expected = expected
        self._taken = taken
        self._sides = [axis.build_sides() for axis in axes]
        self._empty = _contract_axes(expected, self._sides) * (
            _contract_axes(taken, self._sides) == 0
        )  # expected counts

    def compute_surprisals(self, min_count: float) -> Array:
        """Return the surprisal of each large empty box, given its surroundings along the most similar axis.

        An action that is only rare there, or that fewer columns exclude, therefore has a low surprisal.
        """
        large = self._empty >= min_count
        surprisals = np.where(large, np.float32(np.inf), np.float32(0))
        for index, axis in enumerate(self._axes if large.any() else ()):
            wider = [*self._sides[:index], axis.build_sides(_SURROUNDING_WIDTHS), *self._sides[index + 1 :]]
            outside = 1 - self._empty[large] / _contract_axes(self._expected, wider)[large]
            surprisal = -_contract_axes(self._taken, wider)[large] * np.log(
                np.maximum(outside, np.finfo(np.float32).eps)
            )
            surprisals[large] = np.minimum(surprisals[large], surprisal)
        return surprisals

    def find_cells(self) -> Array:
        """Return the cells of the significant boxes, and of the empty boxes that overlap those under any label."""
        cells = self._to_cells(self.compute_surprisals(_MIN_REGION_COUNT) >= _MIN_SURPRISAL)
        if not cells.any():
            return cells
        near = _contract_axes(cells, [axis.build_adjacency() for axis in self._axes])
        return self._to_cells((self._empty >= _MIN_EXTENSION_COUNT) & (_contract_axes(near, self._sides) > 0))

    def _to_cells(self, boxes: Array) -> Array:
        return _contract_axes(boxes, [sides.T for sides in self._sides]) > 0


def _contract_axes(table: Array, matrices: Sequence[Array]) -> Array:
    """Return `table` with each matrix applied along the corresponding axis."""
    for index, matrix in enumerate(matrices):
        table = np.moveaxis(np.tensordot(matrix, table, (1, index)), 0, index)
    return table


def _is_within_budget(axes: Sequence[BinnedColumn]) -> bool:
    boxes = math.prod(axis.size * (axis.size // 2 if axis.ordered else 1) for axis in axes)
    return max(boxes, *(axis.size**2 for axis in axes)) <= _MAX_BOXES


def _choose_edges(values: Array, max_bins: int) -> tuple[Array, bool]:
    """Return edges between all distinct values if they are few, or else at quantiles; and whether they are few."""
    ordered = np.sort(values[~np.isnan(values)])
    boundaries = np.flatnonzero(np.diff(ordered)) + 1
    is_exact = boundaries.size < max_bins
    if not is_exact:
        quantile_indices = np.linspace(0, ordered.size, max_bins + 1)[1:-1]
        boundaries = np.unique(
            boundaries[np.minimum(np.searchsorted(boundaries, quantile_indices), boundaries.size - 1)]
        )
    return (ordered[boundaries - 1] + ordered[boundaries]) / 2, is_exact
