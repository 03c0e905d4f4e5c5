"""Tabular policies: an action, or a distribution over actions, for each of finitely many states."""

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from grapery.core.array_validation import SUM_TOLERANCE, require_all, to_float_array, validate_probabilities
from grapery.core.arrays import Array, find_unique_with_inverse, make_read_only
from grapery.core.errors import InputError
from grapery.core.grid import VariableGrid
from grapery.core.labels import (
    Labels,
    build_label_index,
    find_label_indices,
    format_label_preview,
    to_builtin,
    to_label_array,
    to_label_list,
    validate_labels,
)
from grapery.core.memory import require_memory
from grapery.models.equations.constraints import ActionConstraints, Corners
from grapery.models.policy_average import is_deterministic, to_action_probabilities
from grapery.policies.actions import is_range_product, parse_action_mask, restrict_to_legal, sample_actions

_INDEX_HINT = "pass the index of an action, counting from 0"
_ONE_BASED_HINT = "its actions seem to count from 1, and indices count from 0, so subtract 1"
_ROW_SUM_ROUNDOFF = 1e-14  # a row this close to 1 is not rescaled, so that saving and loading changes no bit


class Policy:
    """An action, or a distribution over actions, for each of finitely many states.

    `policy[state]` is the label of that state's likeliest action. A policy with labels is matched to a model or a log
    by label, and one without them by position.

    Args:
        table: [S] action indices, or [S, A] probabilities. A state with no choice has the index -1, or a row of zeros.
        states: the labels of the states, in array order.
        actions: the labels of the actions, in array order.

    Attributes:
        states: the labels of the states.
        action_labels: the labels of the actions.
        deterministic: whether it takes one action in each state.
    """

    states: Labels
    action_labels: Labels
    labelled = True
    deterministic = True
    fitted_on: str | None = None  # the fingerprint of its training log, on which an estimate would be biased
    is_from_indices = False  # action indices do not determine the number of actions
    constraints: ActionConstraints | None = None  # of its model, if some actions are illegal between grid points

    def __init__(
        self, table: ArrayLike, states: Iterable[Hashable] | None = None, actions: Iterable[Hashable] | None = None
    ) -> None:
        if isinstance(table, str) or (isinstance(table, list) and any(isinstance(cell, str) for cell in table)):
            raise InputError(
                "policy holds text; pass action indices, a mapping {state: action}, or gy.load_policy(file)"
            )
        array = to_float_array(table, "policy")
        if array.ndim not in (1, 2) or not array.size:
            raise InputError(f"policy has shape {array.shape}; pass [S] action indices or [S, A] probabilities")
        if actions is not None and not isinstance(actions, range | VariableGrid):
            actions = to_label_list(actions, "actions")
        if array.ndim == 1:
            self.actions = make_read_only(_validate_action_indices(array, None if actions is None else len(actions)))
            self.is_from_indices = True
            action_count = max(int(array.max()) + 1, 1) if actions is None else len(actions)
        else:
            action_count = array.shape[1]
        self.states = validate_labels(states, len(array), "states")
        self.action_labels = validate_labels(actions, action_count, "actions")
        self.labelled = states is not None or actions is not None
        self._state_indices: dict[Hashable, int] = {}
        if array.ndim == 2:
            self.probabilities = make_read_only(_normalize_rows(array, self.states))
            self.deterministic = is_deterministic(self.probabilities)

    @classmethod
    def create_unvalidated(
        cls, table: Array, states: Labels, actions: Labels, state_indices: dict[Hashable, int] | None = None
    ) -> Policy:
        """Wrap a table that this library computed. Policies with the same `states` can share `state_indices`."""
        policy = cls.__new__(cls)
        policy.states = states
        policy.action_labels = actions
        policy._state_indices = {} if state_indices is None else state_indices
        if table.ndim == 1:
            policy.actions = make_read_only(table)
        else:
            policy.probabilities = make_read_only(table)
            policy.deterministic = False
        return policy

    @cached_property
    def actions(self) -> Array:
        """[S]: the index of each state's likeliest action, or -1 where it has none."""
        return make_read_only(np.where(self.probabilities.any(1), self.probabilities.argmax(1), -1))

    @cached_property
    def probabilities(self) -> Array:
        """[S, A]: the probability of each action in each state."""
        require_memory(8 * len(self.states) * len(self.action_labels), "the policy's table", "use `actions` instead")
        return make_read_only(to_action_probabilities(self.actions, len(self.action_labels)))

    @property
    def table(self) -> Array:
        """`actions` if the policy is deterministic, and otherwise `probabilities`."""
        return self.actions if self.deterministic else self.probabilities

    def get_state_index(self, state: object) -> int:
        """Return the index of a state's label, or of the nearest grid point of a `Continuous` variable."""
        if isinstance(self.states, VariableGrid):
            index = self.states.find_index(state, nearest=True)
        else:
            if not self._state_indices:
                self._state_indices.update(build_label_index(self.states))
            index = self._state_indices.get(to_builtin(state), -1)
        if index < 0:  # a label that was read from a file matches the one that it spells
            index = int(find_label_indices([to_builtin(state)], self.states)[0])
        if index < 0:
            raise InputError(f"the policy has no state {state!r}; its states are {format_label_preview(self.states)}")
        return index

    def act(self, state: object, rng: np.random.Generator | None = None, *, legal: Any = None) -> Any:
        """The label of the action to take in a state.

        Between the grid points of a `Continuous` variable, it is that of the nearest point whose action is legal there.

        Args:
            state: the state's label. An array of states, as a vector environment gives, gets an array of actions.
            rng: the NumPy generator with which a stochastic policy draws its action.
            legal: a mask over the actions, which the choice must obey.
        """
        if legal is None and (actions := self._act_on_columns(state, rng)) is not None:
            return actions
        if (batch := self._parse_batch(state)) is not None:
            masks = [None] * len(batch) if legal is None else legal
            return to_label_array([self.act(item, rng, legal=mask) for item, mask in zip(batch, masks, strict=True)])
        index = self.get_state_index(state)
        if self.actions[index] < 0:
            raise InputError(f"the policy has no action for state {state!r}; add one")
        if self.deterministic and legal is None and self.constraints is None:
            return self.action_labels[self.actions[index]]
        probabilities = self.compute_probabilities(state, legal)
        action = probabilities.argmax() if self.deterministic else sample_actions(probabilities[None], rng)[0]
        return self.action_labels[int(action)]

    def _act_on_columns(self, states: object, rng: np.random.Generator | None) -> Array | None:
        """Return the actions for a batch of states of a grid, or None unless it is one and each state has an action."""
        if not isinstance(self.states, VariableGrid) or (batch := self.states.split_batch(states)) is None:
            return None
        columns = [column.ravel() for column in batch]
        indices = self.states.find_indices_from_columns(columns, nearest=True)
        if not indices.size or indices.min() < 0 or (actions := self.actions[indices]).min() < 0:
            return None
        if not self.deterministic or self.constraints is not None:
            probabilities = self.compute_batch_probabilities(columns, require_legal=True)
            actions = probabilities.argmax(1) if self.deterministic else sample_actions(probabilities, rng)
        used_actions, positions = find_unique_with_inverse(actions)
        return to_label_array([self.action_labels[action] for action in used_actions.tolist()])[positions]

    def _parse_batch(self, state: object) -> list[Any] | Array | None:
        """Return the states of a batch, or None if `state` is one state."""
        if isinstance(self.states, VariableGrid):
            batch = self.states.parse_batch(state)
            return None if batch is None else batch[0]
        if not isinstance(state, np.ndarray):
            return None
        if isinstance(self.states, range):
            return state if state.ndim == 1 else None
        has_tuple_labels = np.ndim(np.array(self.states[0], object)) == 1
        return state if state.ndim == 2 and has_tuple_labels else None

    def compute_probabilities(self, state: object, legal: object = None) -> Array:
        """Return the probabilities [A] of the actions in `state`, restricted by `legal` or by `constraints`."""
        index = self.get_state_index(state)
        mask = None if legal is None else self._parse_mask(legal)
        constraints = self.constraints
        if constraints is None or state in self.states or not constraints.find_corners(state).size:
            row = self._get_rows(np.array(index))
            return row if mask is None else restrict_to_legal(row, mask)
        mask = constraints.find_legal_actions(state) if mask is None else mask
        corners = constraints.locate_points(constraints.states.parse_labels([state])[0])
        return self._select_legal_rows(constraints, corners, mask[None])[0]

    def compute_batch_probabilities(self, columns: Sequence[Array], require_legal: bool = False) -> Array:
        """Return `compute_probabilities` [N, A] in the states whose variables have the values `columns` [N].

        Unless `require_legal`, a state with no action that is known to be legal gets the nearest grid point's row.
        """
        assert isinstance(self.states, VariableGrid)
        probabilities = self._get_rows(self.states.find_indices_from_columns(columns, nearest=True))
        if (constraints := self.constraints) is None:
            return probabilities
        corners = constraints.locate_points(columns)
        masks = constraints.compute_legal_masks(columns, corners)
        is_between = (self.states.find_indices_from_columns(columns) < 0) & corners.is_active.any(1)
        if require_legal:
            constraints.require_legal_actions([column[is_between] for column in columns], masks[is_between])
        is_between &= masks.any(1)
        return np.where(is_between[:, None], self._select_legal_rows(constraints, corners, masks), probabilities)

    def _select_legal_rows(self, constraints: ActionConstraints, corners: Corners, masks: Array) -> Array:
        """Return for each of N states the probabilities [N, A] of the nearest corner that has a legal action."""
        rows = np.zeros(masks.shape)
        pending = np.arange(len(masks))
        for indices, is_active in zip(corners.indices.T, corners.is_active.T, strict=True):
            rows[pending] = self._get_rows(indices[pending]) * (masks[pending] & is_active[pending, None])
            pending = pending[~rows[pending].any(1)]
        # No corner's action is legal, so take the legal one that is closest on the grid of actions.
        nearest_actions = self.actions[corners.indices[pending, corners.is_active[pending].argmax(1)]]
        coordinates = np.indices(constraints.actions.shape).reshape(-1, 1, masks.shape[1])
        distances = np.abs(coordinates - coordinates[:, 0, nearest_actions, None]).sum(0)
        rows[pending, np.where(masks[pending], distances, np.inf).argmin(1)] = 1.0
        return rows / rows.sum(1, keepdims=True)

    def _get_rows(self, indices: Array) -> Array:
        """Return probabilities [..., A], without building the [S, A] table of a deterministic policy."""
        if self.deterministic:
            return 1.0 * (np.arange(len(self.action_labels)) == self.actions[indices][..., None])
        return self.probabilities[indices]

    def _parse_mask(self, legal: object) -> Array:
        labels = self.action_labels
        mask = parse_action_mask(legal, labels if is_range_product(labels) else range(len(labels)))
        if not mask.any():
            raise InputError(f"legal is {legal!r}; allow at least one action")
        return mask

    def __getitem__(self, state: object) -> Any:
        """The label of the state's likeliest action, or None if it has none."""
        action = self.actions[self.get_state_index(state)]
        if action >= 0 and self.constraints is not None:
            action = self.compute_probabilities(state).argmax()
        return self.action_labels[action] if action >= 0 else None

    def locate_states(self, states: Labels) -> Array:
        """Return the row of `table` that applies in each of `states`, or -1 if none does without `constraints`."""
        if isinstance(self.states, VariableGrid) and self.states.is_continuous:
            return self.states.find_indices(states, nearest=self.constraints is None)
        return find_label_indices(states, self.states)

    def align_probabilities(self, states: Labels, actions: Labels, name: str = "policy") -> Array:
        """Return probabilities [S, A] in the order of `states` and `actions`, with zeros for a state it omits."""
        if self.labelled:
            return self._align_by_label(states, actions, name)
        return self._align_by_position(len(states), len(actions), name)

    def _align_by_position(self, state_count: int, action_count: int, name: str) -> Array:
        column_count = len(self.action_labels)
        states_match = len(self.states) == state_count
        if self.is_from_indices and states_match and _is_one_based(self.actions, action_count):
            raise InputError(f"{name} takes action {action_count} of {action_count}; {_ONE_BASED_HINT}")
        actions_match = column_count == action_count or (self.is_from_indices and column_count < action_count)
        if not (states_match and actions_match):
            raise InputError(
                f"{name} is for {len(self.states)} states and {column_count} actions; pass [S] action indices or "
                f"[S, A] probabilities with S = {state_count} and A = {action_count}"
            )
        return np.pad(self.probabilities, [(0, 0), (0, action_count - column_count)])

    def _align_by_label(self, states: Labels, actions: Labels, name: str) -> Array:
        rows = self.locate_states(states)
        is_known = rows >= 0
        require_memory(8 * rows.size * len(self.action_labels), "the policy's table", "use `actions` instead")
        probabilities = self._get_rows(rows) * is_known[:, None]
        if self.constraints is not None:
            is_known = self.constraints.states.find_indices(states, nearest=True) >= 0
        if not is_known.any():
            raise InputError(
                f"{name} has the states {format_label_preview(self.states)}; use these labels: "
                f"{format_label_preview(states)}"
            )
        for off_grid_index in np.flatnonzero(is_known & (rows < 0)).tolist():
            probabilities[off_grid_index] = self.compute_probabilities(states[off_grid_index])
        columns = find_label_indices(self.action_labels, actions)
        for state, unknown_column in np.argwhere(probabilities[:, columns < 0])[:1]:
            action = self.action_labels[np.flatnonzero(columns < 0)[unknown_column]]
            raise InputError(
                f"{name} takes {action!r} in state {states[state]!r}; use one of {format_label_preview(actions)}"
            )
        table = np.zeros((len(states), len(actions)))
        table[:, columns[columns >= 0]] = probabilities[:, columns >= 0]
        return table

    def __repr__(self) -> str:
        adjective = "deterministic" if self.deterministic else "stochastic"
        return f"Policy({adjective}, {len(self.states):,} states, {len(self.action_labels):,} actions)"


def _is_one_based(indices: Array, action_count: int) -> bool:
    return bool(indices.min() >= 1 and indices.max() == action_count)


def _validate_action_indices(array: Array, action_count: int | None) -> Array:
    """Return `array` [S] as int64, given that each entry is an action's index or -1."""
    upper_bound = 2**31 if action_count is None else action_count
    is_valid = (array >= -1) & (array < upper_bound) & (array == np.floor(array))
    require_all(is_valid, array, "policy", _ONE_BASED_HINT if _is_one_based(array, upper_bound) else _INDEX_HINT)
    return array.astype(np.int64)


def _normalize_rows(table: Array, states: Labels) -> Array:
    """Return a copy of `table` [S, A] whose rows sum to 1, or to 0 for an omitted state."""
    table = validate_probabilities(table, "policy")
    totals = table.sum(1)
    errors = np.abs(totals - 1)
    for state in np.flatnonzero((totals != 0) & ~(errors <= SUM_TOLERANCE))[:1]:
        raise InputError(f"the policy's row for state {states[state]!r} sums to {totals[state]:.8g}; make it sum to 1")
    return table / np.where((totals == 0) | (errors < _ROW_SUM_ROUNDOFF), 1, totals)[:, None]
