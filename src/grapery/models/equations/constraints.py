"""Action constraints: the legal actions in a state between the grid points of a model from equations.

The user's `legal` decides, if it is available and reproduces the model's masks at the surrounding points. Otherwise an
action must be legal at all of those points. That implies legality between them if the states in which the action is
legal form a convex set, as they do under a budget or capacity constraint. Before `legal` is lost to a file or a pickle,
that is tested at random points, and if it fails no action is known to be legal between grid points.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.grid import VariableGrid, make_record_type
from grapery.core.user_functions import wrap_arrays

_MAX_PROBE_COUNT = 2**16
_MAX_PROBED_PAIRS = 2**23


@dataclass(frozen=True, eq=False)
class LegalFunction:
    """The user's `legal(s, a)`, or with `function` None, a lost one that the grid's masks cannot replace."""

    function: Callable[..., object] | None
    states: VariableGrid
    actions: VariableGrid

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        """Omit the function, because a lambda cannot be sent to another process."""
        return (type(None), ()) if self.is_convex else (LegalFunction, (None, self.states, self.actions))

    @cached_property
    def is_convex(self) -> bool:
        """Whether, at random states, every action that is legal at all surrounding grid points is legal."""
        if self.function is None or not self.states.is_continuous:
            return self.function is not None
        corner_count = 2 ** sum(axis.continuous for axis in self.states.axes)
        count = int(np.clip(_MAX_PROBED_PAIRS // (corner_count * self.actions.size), 1, _MAX_PROBE_COUNT))
        rng = np.random.default_rng(0)
        columns = [
            np.interp(rng.uniform(0, len(axis) - 1, count), np.arange(len(axis)), axis.values)
            if axis.continuous
            else rng.choice(axis.values, count)
            for axis in self.states.axes
        ]
        is_violated = ~self.compute_mask(columns)
        for corners in self.states.interpolate_columns(columns, np.ones((), np.bool_), clamp=True).indices.T:
            is_violated &= self.compute_mask(list(self.states.get_columns(corners).values()))
        return not is_violated.any()

    def compute_mask(self, state_columns: Sequence[Array]) -> Array:
        """Return the legality [N, A] of every action, given each state variable's values [N]."""
        states, actions = self.states, self.actions
        if self.function is None:
            return np.zeros((state_columns[0].size, actions.size), np.bool_)
        s = make_record_type(states.type_name, states.names)._make(column[:, None] for column in state_columns)
        action_columns = actions.get_columns(np.arange(actions.size)).values()
        a = make_record_type(actions.type_name, actions.names)._make(column[None] for column in action_columns)
        with np.errstate(all="ignore"):
            result = self.function(*wrap_arrays([s, a]))
        all_legal = np.ones((state_columns[0].size, actions.size), np.bool_)
        masks = result if isinstance(result, tuple | list) else [result]
        return reduce(np.logical_and, map(np.asarray, masks), all_legal)


class Corners(NamedTuple):
    indices: Array  # [N, C]: the grid points around each of N states, nearest first
    is_active: Array  # [N, C]: whether the point has a positive weight and is not terminal


@dataclass(frozen=True, eq=False)
class ActionConstraints:
    """The part of a model that its policies keep, in order to act between grid points."""

    states: VariableGrid
    actions: VariableGrid
    masks: Sequence[Array]  # from `pack_mask`; an action is legal if all of them allow it
    terminal: Array | None  # a mask that broadcasts to `states.shape`
    legal_function: LegalFunction | None = None

    @classmethod
    def from_arrays(
        cls, states: VariableGrid, actions: VariableGrid, arrays: Mapping[str, Array], prefix: str
    ) -> ActionConstraints:
        """Invert `to_arrays`. Raise ValueError if an array does not fit the axes."""
        masks = [array for name, array in arrays.items() if name.startswith(f"{prefix}mask")]
        terminal = arrays.get(f"{prefix}terminal")
        for mask in masks:
            np.broadcast_to(mask.astype(np.uint8, casting="no", copy=False), (*states.shape, -(-actions.size // 8)))
        if terminal is not None:
            np.broadcast_to(terminal.astype(np.bool_, casting="no", copy=False), states.shape)
        lost_function = LegalFunction(None, states, actions) if f"{prefix}nonconvex" in arrays else None
        return cls(states, actions, masks, terminal, lost_function)

    def to_arrays(self, prefix: str) -> dict[str, Array | None]:
        """Return the arrays that a file stores, under names that start with `prefix`."""
        masks = {f"{prefix}mask{index}": mask for index, mask in enumerate(self.masks)}
        is_convex = self.legal_function is None or self.legal_function.is_convex
        return {
            **masks,
            f"{prefix}terminal": self.terminal,
            f"{prefix}nonconvex": None if is_convex else np.array(True),
        }

    def locate_points(self, columns: Sequence[Array]) -> Corners:
        """Return the grid points around the states whose variables have the values `columns` [N]."""
        interpolation = self.states.interpolate_columns(columns, np.ones((), np.bool_), clamp=True)
        order = np.argsort(-interpolation.weights, kind="stable")
        indices = np.take_along_axis(interpolation.indices, order, 1)
        has_weight = np.take_along_axis(interpolation.weights, order, 1) > 0
        indices = np.where(has_weight, indices, indices[:, :1])
        return Corners(indices, has_weight & ~self._is_terminal(indices))

    def compute_legal_masks(self, columns: Sequence[Array], corners: Corners) -> Array:
        """Return the masks [N, A] of the actions that are known to be legal in those states."""
        points, inverse = np.unique(corners.indices, return_inverse=True)
        point_masks = self._get_masks(points)
        legal = point_masks[inverse].all(1)
        if self.legal_function is None:
            return legal
        pairs = zip(columns, self.states.get_columns(points).values(), strict=True)
        state_columns = [np.append(values, grid_values).astype(grid_values.dtype) for values, grid_values in pairs]
        function_masks = self.legal_function.compute_mask(state_columns)
        # They differ if a reward of -inf forbids more, or if the function reads a variable that has since changed.
        is_exact = (function_masks[len(legal) :] == point_masks).all(1) | self._is_terminal(points)
        return function_masks[: len(legal)] & (legal | is_exact[inverse].all(1, keepdims=True))

    def find_corners(self, state: object) -> Array:
        """Return the indices of the grid points around `state` that are not terminal, nearest first."""
        columns, is_valid = self.states.parse_labels([state])
        corners = self.locate_points(columns)
        return corners.indices[corners.is_active & is_valid]

    def find_legal_actions(self, state: object) -> Array:
        """Return a mask [A] of the actions that are known to be legal in `state`. Raise if there are none."""
        columns = self.states.parse_labels([state])[0]
        masks = self.compute_legal_masks(columns, self.locate_points(columns))
        self.require_legal_actions(columns, masks)
        return masks[0]

    def require_legal_actions(self, columns: Sequence[Array], masks: Array) -> None:
        """Raise InputError unless `masks`, from `compute_legal_masks`, holds a legal action for each state."""
        if self.legal_function is None:
            self._require_in_range(columns)
        for index in np.flatnonzero(~masks.any(1))[:1]:
            state = ", ".join(
                f"{name}={column[index].item()!r}" for name, column in zip(self.states.names, columns, strict=True)
            )
            raise InputError(
                f"no action is known to be legal at {state}, which is not a grid point; pass a mask of the legal "
                "actions, as in policy.act(state, legal=mask)"
            )

    def _gather_states(self, table: Array, indices: Array) -> Array:
        """Index a table whose leading axes broadcast to the shape of the states."""
        shape = self.states.shape
        return np.broadcast_to(table, shape + table.shape[len(shape) :])[np.unravel_index(indices, shape)]

    def _is_terminal(self, indices: Array) -> Array:
        return (
            np.zeros(indices.shape, np.bool_) if self.terminal is None else self._gather_states(self.terminal, indices)
        )

    def _get_masks(self, indices: Array) -> Array:
        legal = np.ones((indices.size, self.actions.size), np.bool_)
        for mask in self.masks:
            legal &= np.unpackbits(self._gather_states(mask, indices), 1, self.actions.size).view(np.bool_)
        return legal

    def _require_in_range(self, columns: Sequence[Array]) -> None:
        """Raise InputError if a state is beyond the ends of an axis that the masks depend on."""
        for index, (axis, values) in enumerate(zip(self.states.axes, columns, strict=True)):
            is_constrained = axis.continuous and any(mask.shape[index] > 1 for mask in self.masks)
            if is_constrained and (is_outside := axis.find_intervals(values)[2]).any():
                raise InputError(
                    f"{axis.name} is {values[is_outside][0].item()!r}, outside its axis from {axis.values[0]} to "
                    f"{axis.values[-1]}, where the legal actions are unknown; pass a mask of them, as in "
                    "policy.act(state, legal=mask)"
                )


def pack_mask(mask: Array, actions: VariableGrid) -> Array:
    """Return a mask over state and action axes with one bit for each action, and length 1 where it is constant."""
    state_shape = mask.shape[: mask.ndim - len(actions.shape)]
    packed = np.packbits(np.broadcast_to(mask, state_shape + actions.shape).reshape(*state_shape, -1), -1)
    for axis in range(len(state_shape)):
        if (packed == (first := packed.take([0], axis))).all():
            packed = first
    return packed
