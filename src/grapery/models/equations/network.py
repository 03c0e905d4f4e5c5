"""The Bayesian network of one period, which tabulation extends factor by factor.

Its axes are numbered: those of the next state, then those of the state and the action, then the intermediate ones. An
intermediate axis lists the combinations of positive probability of one or more variables.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from grapery.core.arrays import UNIT_ROUNDOFF, Array, find_unique_with_inverse, make_read_only
from grapery.core.grid import GridAxis
from grapery.models.equations.active_pairs import ActivePairs
from grapery.models.equations.elimination import (
    apply_contractions,
    build_eliminations,
    find_ancestors,
    order_factors,
    transpose_contractions,
)
from grapery.models.equations.factors import (
    TransitionFactor,
    compute_grid_offsets,
    compute_layout_strides,
    count_grid_points,
    get_varying_axes,
    list_tensor_axes,
    project_masks,
)

_MIN_SHRINK_RATIO = 4  # by which a factor of the pairs must shrink a tensor, to be eliminated rather than planned
_MIN_MERGE_RATIO = 2  # by which merging equivalent pairs must shrink a factor


class NetworkVariable(NamedTuple):
    """A variable whose value at index i of the network's axis `axis` is `domain.values[indices[i]]`."""

    domain: GridAxis
    axis: int
    indices: Array


class FactorNetwork:
    """The factors of a period in the order of their draws. Each has flat `row_indices`, over its `sources`."""

    def __init__(self, active_pairs: ActivePairs) -> None:
        space = active_pairs.space
        self.active_pairs = active_pairs
        self.lengths = [*space.shape[: space.n_state_axes], *space.shape[: space.n_pair_axes]]
        self.factors: list[TransitionFactor] = []
        self._pair_axes = range(space.n_state_axes, len(self.lengths))
        self.pair_variables = [
            NetworkVariable(domain, axis, np.arange(len(domain)))
            for axis, domain in zip(self._pair_axes, space.axes, strict=False)
        ]

    def add_axis(self, length: int) -> int:
        self.lengths.append(length)
        return len(self.lengths) - 1

    def add_factor(
        self, factor: TransitionFactor, support: Array, domains: Sequence[GridAxis]
    ) -> list[NetworkVariable]:
        """Add `factor`, whose columns are flat indices on `domains`, with new target axes. Return the variables.

        `support` lists the columns of positive probability, in order. A variable that takes all of its values with
        every combination of the others gets an axis of its own, and the remaining variables share one.
        """
        coordinates = np.unravel_index(support, [len(domain) for domain in domains])
        variables: dict[int, NetworkVariable] = {}
        targets = []
        columns = np.zeros(support.size, np.int64)  # of each entry of `support`, on the new axes
        for group in _split_support(coordinates):
            first_indices, inverse = _enumerate_combinations([coordinates[index] for index in group])
            targets.append(axis := self.add_axis(first_indices.size))
            columns = columns * first_indices.size + inverse
            for index in group:
                variables[index] = NetworkVariable(domains[index], axis, coordinates[index][first_indices])

        def renumber(old_columns: Array) -> Array:
            return columns[np.searchsorted(support, old_columns).clip(max=support.size - 1)]

        self.factors.append(_map_columns(factor, tuple(targets), renumber))
        return [variables[index] for index in range(len(domains))]

    def assign_next_state(self, variables: dict[int, NetworkVariable]) -> None:
        """Add factors that set each next-state axis in `variables` to the value of its variable."""
        for axis in sorted({variable.axis for variable in variables.values()}):
            targets = tuple(target for target, variable in variables.items() if variable.axis == axis)
            indices = [variables[target].indices for target in targets]
            columns = np.ravel_multi_index(indices, [self.lengths[target] for target in targets])
            self.factors.append(TransitionFactor(targets, make_read_only(columns.astype(np.int32)), None, 0.0, (axis,)))

    def find_reachable(self, axes: Sequence[int]) -> Array:
        """Return the mask on `axes` of the combinations that have positive probability after some active pair."""
        ancestors, pair_axes = self._order_ancestors(axes)
        masks = project_masks(self.active_pairs.masks, [axis - self._pair_axes.start for axis in pair_axes])
        is_active = reduce(np.logical_and, masks, np.ones(self._get_pair_shape(pair_axes), np.bool_))
        supports = [  # counts of paths cannot underflow, as products of probabilities can
            factor._replace(
                rows=factor.rows and factor.rows._replace(data=make_read_only(np.ones(factor.rows.data.size)))
            )
            for factor in ancestors
        ]
        contractions = transpose_contractions(build_eliminations(supports, self.lengths, axes, pair_axes))
        return (apply_contractions(contractions, is_active) > 0).reshape([self.lengths[axis] for axis in axes])

    def compute_expectation(self, table: Array, axes: Sequence[int]) -> tuple[Array, float]:
        """Return the expectation of `table` on `axes` as a table of the pairs, and its relative rounding error."""
        ancestors, pair_axes = self._order_ancestors(axes)
        means = apply_contractions(build_eliminations(ancestors, self.lengths, axes, pair_axes), table)
        means = means.reshape(self._get_pair_shape(pair_axes))
        for mask in project_masks(self.active_pairs.masks, get_varying_axes(means)):
            np.copyto(means, -np.inf, where=~mask)
        return means, sum(factor.roundoff + (factor.max_row_length + 1) * UNIT_ROUNDOFF for factor in ancestors)

    def split_factors(self) -> tuple[list[TransitionFactor], list[TransitionFactor]]:
        """Return the `transitions` and the `intermediate_factors` of `ModelFactors`."""
        next_axes = range(self._pair_axes.start)
        factors = self._merge_equivalent_pairs(find_ancestors(self.factors, next_axes))
        eliminated = [factor for factor in factors if not self._depends_only_on_pairs(factor)]
        planned: list[TransitionFactor] = []
        for factor in sorted(filter(self._depends_only_on_pairs, factors), key=lambda factor: factor.rows is None):
            (eliminated if self._should_eliminate(factor, eliminated) else planned).append(factor)
        eliminated = order_factors(eliminated, self.lengths, next_axes)
        axes = list_tensor_axes(eliminated, next_axes)[-1]
        planned = [self._drop_unused_targets(factor, axes) for factor in planned]
        planned += [  # an intermediate factor reads these variables of the state or the action
            TransitionFactor((axis,), make_read_only(np.arange(self.lengths[axis], dtype=np.int32)), None, 0.0, (axis,))
            for axis in axes.intersection(self._pair_axes)
        ]
        transitions = [
            factor._replace(row_indices=factor.row_indices.reshape(self._get_pair_shape(factor.sources)), sources=())
            for factor in sorted(planned, key=lambda factor: factor.targets)
        ]
        return transitions, eliminated

    def _order_ancestors(self, axes: Sequence[int]) -> tuple[list[TransitionFactor], list[int]]:
        """Return the factors that `axes` depend on, in the order of elimination, and the pair axes that remain."""
        ancestors = order_factors(find_ancestors(self.factors, axes), self.lengths, axes)
        return ancestors, sorted(list_tensor_axes(ancestors, axes)[-1])

    def _get_pair_shape(self, axes: Sequence[int]) -> list[int]:
        return [self.lengths[axis] if axis in axes else 1 for axis in self._pair_axes]

    def _depends_only_on_pairs(self, factor: TransitionFactor) -> bool:
        return all(axis in self._pair_axes for axis in factor.sources)

    def _should_eliminate(self, factor: TransitionFactor, eliminated: Sequence[TransitionFactor]) -> bool:
        """Return whether a factor of the pairs should join `eliminated`, since it adds few axes or none."""
        axes = {axis for other in eliminated for axis in other.sources}
        new_axes = set(factor.sources) - axes
        if factor.sources and not new_axes:
            return True
        removed_size = count_grid_points(axes.intersection(factor.targets), self.lengths)
        return factor.rows is not None and _MIN_SHRINK_RATIO * count_grid_points(new_axes, self.lengths) <= removed_size

    def _merge_equivalent_pairs(self, factors: Sequence[TransitionFactor]) -> list[TransitionFactor]:
        """Let intermediate factors read a post-decision state instead of the pair axes, if it has fewer values."""
        read_axes = [axis for factor in factors if not self._depends_only_on_pairs(factor) for axis in factor.sources]
        merged = []
        for factor in factors:
            pair_axes = tuple(axis for axis in factor.sources if axis in self._pair_axes)  # these come first
            if pair_axes and pair_axes != factor.sources and all(read_axes.count(axis) == 1 for axis in pair_axes):
                table = factor.row_indices.reshape(count_grid_points(pair_axes, self.lengths), -1)
                classes: dict[bytes, int] = {}
                labels = np.array([classes.setdefault(row.tobytes(), len(classes)) for row in table], np.int32)
                if _MIN_MERGE_RATIO * len(classes) <= len(table):
                    axis = self.add_axis(len(classes))
                    merged.append(TransitionFactor((axis,), make_read_only(labels), None, 0.0, pair_axes))
                    row_indices = np.frombuffer(b"".join(classes), np.int32)
                    factor = factor._replace(row_indices=row_indices, sources=(axis, *factor.sources[len(pair_axes) :]))
            merged.append(factor)
        return merged

    def _drop_unused_targets(self, factor: TransitionFactor, used_axes: set[int]) -> TransitionFactor:
        """Return the marginal distribution of the targets in `used_axes`."""
        targets = tuple(axis for axis in factor.targets if axis in used_axes)
        if targets == factor.targets:
            return factor
        strides = compute_layout_strides(targets, self.lengths)
        shape = [self.lengths[axis] for axis in factor.targets]
        return _map_columns(
            factor, targets, compute_grid_offsets(shape, [strides[axis] for axis in factor.targets]).take
        )


def _map_columns(
    factor: TransitionFactor, targets: tuple[int, ...], convert: Callable[[Array], Array]
) -> TransitionFactor:
    if factor.rows is None:
        return factor._replace(
            targets=targets, row_indices=make_read_only(convert(factor.row_indices).astype(np.int32))
        )
    columns = make_read_only(convert(factor.rows.columns).astype(np.uint32))
    return factor._replace(targets=targets, rows=factor.rows._replace(columns=columns))


def _split_support(coordinates: Sequence[Array]) -> list[list[int]]:
    """Return groups of variables whose values have the points at `coordinates` as their Cartesian product."""

    def count_combinations(group: Iterable[int]) -> int:
        return _enumerate_combinations([coordinates[index] for index in group])[0].size

    groups = []
    remaining = list(range(len(coordinates)))
    for index in range(len(coordinates)):
        others = [other for other in remaining if other != index]
        if others and count_combinations([index]) * count_combinations(others) == count_combinations(remaining):
            groups.append([index])
            remaining = others
    return [remaining, *groups]


def _enumerate_combinations(coordinates: Sequence[Array]) -> tuple[Array, Array]:
    """Return one point for each distinct combination of `coordinates`, and the index of each point's combination."""
    keys = np.ravel_multi_index(coordinates, [int(indices.max()) + 1 for indices in coordinates])
    distinct_keys, inverse = find_unique_with_inverse(keys)
    points = np.empty(distinct_keys.size, np.int64)
    points[inverse] = np.arange(keys.size)
    return points, inverse
