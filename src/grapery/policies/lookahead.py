"""The policy that chooses each action by one-step lookahead through a model's equations."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.labels import format_label_preview
from grapery.core.user_functions import split_result
from grapery.models.lookahead.functions import Columns
from grapery.models.lookahead.pairs import GridModel
from grapery.models.lookahead.search import Objective, find_best_actions
from grapery.policies.time_dependent import require_step


class LookaheadPolicy:
    """The policy of an `EquationResult`, which maximises the reward plus the discounted value of the next state.

    It calls the model's functions at the state that it is given, so its action is feasible between grid points too.

    Attributes:
        horizon: the number of steps, or None if the policy is stationary.
    """

    def __init__(self, model: GridModel, next_values: Array, horizon: int | None = None) -> None:
        self.model = model
        self.horizon = horizon
        self.next_values = next_values  # as rewards: [S], or over a horizon [T, S]

    def act(self, state: Any, step: int | None = None) -> Any:
        """The action in a state: its value, or with several action variables a mapping by name.

        Args:
            state: a mapping by name or a tuple, with the observed shocks after the state variables; or the value of the
                only variable. Values may be arrays that broadcast together, and the action then has their shape.
            step: over a horizon, the step, from 0.
        """
        actions = self.select_actions_at(state, step)
        columns = {name: column if column.ndim else column.item() for name, column in actions.items()}
        return columns if len(columns) > 1 else columns.popitem()[1]

    def select_actions_at(self, state: object, step: int | None) -> dict[str, Array]:
        """Return the actions of `act` as arrays by name."""
        functions = self.model.functions
        points, shape = self._parse_points(state)
        actions, is_legal = self.choose_actions(points, step)
        if not is_legal.all() and not (is_valid := is_legal | functions.compute_terminal_mask(points)).all():
            location = functions.describe(points, int(is_valid.argmin()))
            raise InputError(f"no legal action was found at {location}; pass a state that has one")
        return {name: column.reshape(shape) for name, column in actions.items()}

    def choose_actions(self, points: Columns, step: int | None) -> tuple[dict[str, Array], Array]:
        """Return each action variable's values [N] at `points`, and the mask of the points with a legal action."""
        functions = self.model.functions
        v = self._get_next_values(step)
        actions = [np.empty(points[0].size, column.dtype) for column in functions.finite_actions]
        is_legal = np.zeros(points[0].size, np.bool_)
        for values in (v, np.zeros(v.size)):  # where every action leads to a dead end, take the best for one step
            remaining = np.flatnonzero(~is_legal)
            for start in range(0, remaining.size, self.model.batch_size):
                indices = remaining[start : start + self.model.batch_size]
                choices = find_best_actions(Objective(self.model, values), [column[indices] for column in points])
                is_legal[indices] = choices.q > -np.inf
                for column, chosen in zip(actions, choices.actions, strict=True):
                    column[indices] = chosen
        return dict(zip(functions.actions.names, actions, strict=True)), is_legal

    def _get_next_values(self, step: int | None) -> Array:
        return self.next_values if self.horizon is None else self.next_values[require_step(step, self.horizon)]

    def _parse_points(self, state: object) -> tuple[list[Array], tuple[int, ...]]:
        """Return a flat column for each state variable and observed shock, and the shape that they broadcast to."""
        axes = self.model.functions.point_axes
        names = [axis.name for axis in axes]
        is_bare = len(axes) == 1 and not isinstance(state, Mapping | tuple)
        if not (parts := (state,) if is_bare else split_result(state, names)):
            raise InputError(f"the state is {state!r:.80}; pass a value for each of {', '.join(names)}")
        try:
            arrays = np.broadcast_arrays(*parts)
        except ValueError:
            raise InputError("the state's variables differ in shape; pass arrays that broadcast together") from None
        columns = []
        for index, (axis, column) in enumerate(zip(axes, map(np.ravel, arrays), strict=True)):
            is_observed_number = index >= len(self.model.states.axes) and axis.values.dtype.kind == "f"
            if (axis.continuous or is_observed_number) and column.dtype.kind in "biuf":
                values, is_invalid = column.astype(np.float64), ~np.isfinite(column)
            else:
                indices, is_invalid = axis.find_nearest(column)
                values = axis.values[indices]
            if is_invalid.any():
                expected = "a number" if axis.continuous else f"one of {format_label_preview(axis.values.tolist())}"
                raise InputError(f"{axis.name} is {column[is_invalid].tolist()[0]!r}; pass {expected}")
            columns.append(values)
        return columns, arrays[0].shape

    def __repr__(self) -> str:
        steps = "" if self.horizon is None else f"{self.horizon:,} steps, "
        return f"LookaheadPolicy({steps}{self.model.states.size:,} states)"
