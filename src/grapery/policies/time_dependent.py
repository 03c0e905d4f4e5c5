"""Time-dependent (non-stationary) policies, such as the optimal policy over a finite horizon."""

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from grapery.core.array_validation import to_float_array
from grapery.core.arrays import Array, make_read_only
from grapery.core.errors import InputError
from grapery.core.labels import Labels, build_label_index
from grapery.core.memory import require_memory
from grapery.core.validation import require_count
from grapery.models.equations.constraints import ActionConstraints
from grapery.policies.tabular import Policy


def require_step(step: int | None, horizon: int) -> int:
    """Return `step` as an integer, given that it is from 0 to `horizon - 1`."""
    if step is None or (step := require_count("step", step, 0)) >= horizon:
        raise InputError(f"step is {step}, and the horizon is {horizon}; pass 0 to {horizon - 1}")
    return step


class TimedPolicy:
    """A `Policy` for each step of a finite horizon. Steps count from 0, and `len(policy)` is their number.

    Args:
        table: action indices [T, S], or probabilities [T, S, A].
        states: the labels of the states, in array order.
        action_labels: the labels of the actions, in array order.
    """

    table: Array
    states: Labels
    action_labels: Labels
    fitted_on: str | None = None  # as in `Policy`
    constraints: Sequence[ActionConstraints | None] = ()  # for each step, or empty

    def __init__(self, table: ArrayLike, states: Iterable[Hashable], action_labels: Iterable[Hashable]) -> None:
        array = to_float_array(table, "policy")
        if array.ndim not in (2, 3) or not array.size:
            raise InputError(f"the policy has shape {array.shape}; pass [T, S] actions or [T, S, A] probabilities")
        labelled = Policy(np.full(array.shape[1], -1), states, action_labels)
        self.states = labelled.states
        self.action_labels = labelled.action_labels
        self.table = make_read_only(np.array([self._validate_step_table(step, row) for step, row in enumerate(array)]))
        self._state_indices: dict[Hashable, int] = {}

    def _validate_step_table(self, step: int, table: Array) -> Array:
        try:
            policy = Policy(table, None, range(len(self.action_labels)))
        except InputError as error:
            raise InputError(f"at step {step}, {error}") from None
        return policy.actions if table.ndim == 1 else policy.probabilities

    @classmethod
    def create_unvalidated(cls, table: Array, states: Labels, actions: Labels) -> TimedPolicy:
        """Wrap a table that this library computed, without validating it."""
        policy = cls.__new__(cls)
        policy.table = table
        policy.states = states
        policy.action_labels = actions
        policy._state_indices = {}
        return policy

    def __getitem__(self, state: object) -> NoReturn:
        raise InputError(f"this policy depends on the step; write policy.at(step)[{state!r}]")

    def __len__(self) -> int:
        return len(self.table)

    @property
    def actions(self) -> Array:
        """[T, S]: the index of the likeliest action at each step and state, or -1 where there is none."""
        return self.table if self.table.ndim == 2 else np.where(self.table.any(2), self.table.argmax(2), -1)

    def validate_step(self, step: int) -> int:
        return require_step(step, len(self))

    def at(self, step: int) -> Policy:
        """The `Policy` of one step."""
        policy = self._get_step(step := self.validate_step(step))
        policy.fitted_on = self.fitted_on
        policy.constraints = self.constraints[step] if self.constraints else None
        return policy

    def slice_from_step(self, step: int) -> TimedPolicy:
        """Return the policy of the steps from `step` on."""
        policy = self._slice_steps(step := self.validate_step(step))
        policy.constraints = self.constraints[step:]
        return policy

    def _get_step(self, step: int) -> Policy:
        return Policy.create_unvalidated(self.table[step], self.states, self.action_labels, self._state_indices)

    def _slice_steps(self, start: int) -> TimedPolicy:
        return TimedPolicy.create_unvalidated(self.table[start:], self.states, self.action_labels)

    def stack_step_arrays(self, by_step: Sequence[Array] | Array, fill_value: float) -> Array:
        """Return [T, S] from an array over each step's states, with `fill_value` where a step lacks a state."""
        return np.asarray(by_step)

    def act(self, state: object, step: int, rng: np.random.Generator | None = None, *, legal: object = None) -> Any:
        """The label of the action to take in a state at a step.

        Args:
            state: the state's label.
            step: the step, from 0.
            rng: the NumPy generator with which a stochastic policy draws its action.
            legal: a mask over the actions, which the choice must obey.
        """
        return self.at(step).act(state, rng, legal=legal)

    def __repr__(self) -> str:
        return f"TimedPolicy({len(self):,} steps, {len(self.states):,} states, {len(self.action_labels):,} actions)"


def build_timed_policy(tables: Sequence[Array] | Array, labels: Sequence[tuple[Labels, Labels]]) -> TimedPolicy:
    """Return the policy with a table for each step. `labels` has each step's states and actions, or one shared pair."""
    if len(labels) > 1:
        return RaggedTimedPolicy(
            [Policy.create_unvalidated(table, *pair) for table, pair in zip(tables, labels, strict=True)]
        )
    if not isinstance(tables, np.ndarray) and len({table.ndim for table in tables}) > 1:
        tables = [Policy.create_unvalidated(table, *labels[0]).probabilities for table in tables]
    return TimedPolicy.create_unvalidated(np.asarray(tables), *labels[0])


class RaggedTimedPolicy(TimedPolicy):
    """A policy whose labels differ by step. `states`, `action_labels` and `table` span their union, on demand."""

    def __init__(self, steps: list[Policy]) -> None:
        self._steps = steps

    def __len__(self) -> int:
        return len(self._steps)

    def _get_step(self, step: int) -> Policy:
        return self._steps[step]

    def _slice_steps(self, start: int) -> TimedPolicy:
        return RaggedTimedPolicy(self._steps[start:])

    @cached_property
    def states(self) -> Labels:  # type: ignore[override]
        return list(dict.fromkeys(chain.from_iterable(policy.states for policy in self._steps)))

    @cached_property
    def action_labels(self) -> Labels:  # type: ignore[override]
        return list(dict.fromkeys(chain.from_iterable(policy.action_labels for policy in self._steps)))

    @cached_property
    def table(self) -> Array:  # type: ignore[override]
        action_indices = build_label_index(self.action_labels)
        is_deterministic = all(policy.deterministic for policy in self._steps)
        tables = []
        for policy in self._steps:
            columns = np.array([action_indices[action] for action in policy.action_labels])
            if is_deterministic:
                tables.append(columns[policy.actions])
            else:
                tables.append(np.zeros((len(policy.states), len(action_indices))))
                tables[-1][:, columns] = policy.probabilities
        return self.stack_step_arrays(tables, -1 if is_deterministic else 0.0)

    def stack_step_arrays(self, by_step: Sequence[Array] | Array, fill_value: float) -> Array:
        shape = len(self), len(self.states), *by_step[0].shape[1:]
        require_memory(8 * float(np.prod(shape)), "a table of every step's states", "take one step's, with at(step)")
        table = np.full(shape, fill_value, by_step[0].dtype)
        state_indices = build_label_index(self.states)
        for row, policy, values in zip(table, self._steps, by_step, strict=True):
            row[[state_indices[state] for state in policy.states]] = values
        return table
