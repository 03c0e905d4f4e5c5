"""Any form of a user's policy, as a function that selects the actions of many paths at once."""

from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, Protocol, runtime_checkable

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.grid import GridAxis, VariableGrid
from grapery.core.user_functions import (
    EnumAxis,
    InvalidFunctionError,
    RepeatedFunction,
    bind_labels,
    call_on_scalars,
    split_result,
    verify_elementwise,
)
from grapery.models.equations.domains import (
    NO_COLUMNS,
    Columns,
    broadcast_column,
    describe_first_point,
    get_first_entry,
)
from grapery.models.equations.variables import build_grid, require_enumerable
from grapery.models.mdp import tabulate_if_equations
from grapery.policies.actions import invert_cdf
from grapery.policies.adapter import (
    PolicyForm,
    classify_policy,
    parse_model_policy,
    to_step_policy_lookup,
    unwrap_policy,
)
from grapery.policies.functions import DecisionParser, require_repeatable
from grapery.policies.lookahead import LookaheadPolicy
from grapery.policies.tabular import Policy
from grapery.simulation.equations.stepper import Stepper

type Selector = Callable[[Columns, int, Array], Columns]  # from states [N], the step and uniform draws [N] to actions

_MAX_CACHED_STATES = 2**16
_MAX_CACHED_STEPS = 256
_PROBE_STATE_COUNT = 16


class InvalidActionError(InputError):
    """A policy selected an action that is illegal or is not among the model's. `states` has the paths where it did."""

    def __init__(self, message: str, states: Columns = NO_COLUMNS) -> None:
        super().__init__(message)
        self.states = states


@runtime_checkable
class ActionSelecting(Protocol):
    """A policy that acts on arrays of states by itself, as one that was learned from equations does."""

    def select_actions(self, states: Columns, stepper: Stepper) -> Columns: ...


@dataclass(frozen=True)
class BatchPolicy:
    """A `Selector` whose actions are checked to be values of their variables, and legal."""

    select: Selector
    stepper: Stepper
    name: str
    is_thread_safe: bool = True
    may_draw: bool = True  # whether `select` reads its uniform draws
    # The user's function of the named tuple of a state and a rule's parameters, if it can take plain arrays.
    plain_function: Callable[..., Any] | None = None

    def __call__(self, states: Columns, step: int, uniforms: Array) -> dict[str, Array]:
        selected = self.select(states, step, uniforms)
        actions = {}
        for name, domain in self.stepper.action_domains.items():
            values = broadcast_column(np.asarray(selected[name]), uniforms.shape)
            actions[name], is_outside = domain.snap(values)
            if is_outside is not None:
                raise InvalidActionError(
                    f"{self.name} takes {name}={get_first_entry(values, is_outside).item()!r} in "
                    f"{self._describe_point(is_outside, states)}; return one of the values of {name}, which run from "
                    f"{domain.low!r} to {domain.high!r}",
                    {key: column[is_outside] for key, column in states.items()},
                )
        if self.stepper.evaluator.has_illegal_actions:
            is_legal = self.stepper.compute_legal_mask(states, actions)
            if not is_legal.all():
                raise self.create_illegal_action_error(~is_legal, states, actions)
        return actions

    def create_illegal_action_error(self, is_illegal: Array, states: Columns, actions: Columns) -> InputError:
        point = self._describe_point(is_illegal, states, actions)
        invalid_states = {key: column[is_illegal] for key, column in states.items()}
        return InvalidActionError(
            f"{self.name} is illegal in the model at {point}; choose a legal action", invalid_states
        )

    def _describe_point(self, mask: Array, states: Columns, actions: Columns = NO_COLUMNS) -> str:
        """Name the first point in `mask`, without the columns that hold a rule's parameters."""
        return describe_first_point(mask, {name: states[name] for name in self.stepper.state_domains}, actions)


def parse_batch_policy(policy: object, stepper: Stepper, name: str = "policy") -> BatchPolicy:
    """Return `policy`, in any form that `evaluate` takes. Only a table without a grid makes the model be tabulated."""
    policy = unwrap_policy(policy)
    if isinstance(policy, ActionSelecting):
        return BatchPolicy(lambda states, step, uniforms: policy.select_actions(states, stepper), stepper, name)
    if isinstance(policy, LookaheadPolicy):
        return BatchPolicy(lambda states, step, uniforms: policy.select_actions_at(states, step), stepper, name)
    if (get_step_policy := to_step_policy_lookup(policy)) is not None:
        parse_step = lru_cache(_MAX_CACHED_STEPS)(lambda step: parse_batch_policy(get_step_policy(step), stepper, name))
        return BatchPolicy(
            lambda states, step, draws: parse_step(step).select(states, step, draws), stepper, name, False
        )
    form = classify_policy(policy).form
    action_names = tuple(stepper.action_domains)
    if form is PolicyForm.UNIFORM:
        return BatchPolicy(_UniformSelector(stepper, name), stepper, name)
    if form is PolicyForm.FUNCTION and callable(policy):
        return parse_policy_function(policy, stepper, name)
    if form is PolicyForm.ACTION or isinstance(policy, tuple | dict):
        parts = split_result(policy, action_names)
        if parts and all(map(np.isscalar, parts)):
            action = dict(zip(action_names, map(np.asarray, parts), strict=True))
            return BatchPolicy(lambda states, step, uniforms: action, stepper, name)
    return BatchPolicy(_TableSelector(policy, stepper, name), stepper, name)


def parse_policy_function(
    function: Callable[..., object], stepper: Stepper, name: str, parameters: Sequence[GridAxis] = ()
) -> BatchPolicy:
    """Return `function(s, *parameters)`, which is called on arrays if it is elementwise and otherwise for each state.

    The values of the `parameters` are further columns of the states.
    """
    state_grid = stepper.evaluator.sample_states
    axes = [*state_grid.axes, *parameters]
    call = bind_labels(
        function, [state_grid, *(VariableGrid("Parameter", [replace(axis, name="value")]) for axis in parameters)]
    )
    action_names = tuple(stepper.action_domains)
    scalar_selector = _ScalarSelector(call, axes, stepper, name)
    scalar_selector.reject_random_draws()

    def call_by_name(values: Sequence[object]) -> dict[str, object]:
        return dict(zip(action_names, split_result(call(*values), action_names), strict=True))

    try:
        sample = verify_elementwise(call_by_name, axes, f"{name}(s)")
        is_elementwise = all(result.dtype.kind in "biufU" for result in sample.results.values())
    except InvalidFunctionError:
        raise
    except Exception:  # the scalar calls raise any error that is not caused by the arrays
        is_elementwise = False
    if not is_elementwise:
        return BatchPolicy(scalar_selector, stepper, name, is_thread_safe=False)
    repeated = RepeatedFunction(call_by_name, axes)

    def select(states: Columns, step: int, uniforms: Array) -> Columns:
        results = repeated.call([states[axis.name] for axis in axes])
        return {key: results.fill_undefined(key) for key in action_names} if results.undefined else results.values

    state_function = function if len(state_grid.axes) > 1 else lambda s, *values: call(*s, *values)
    plain_function = state_function if repeated.uses_plain_arrays else None
    return BatchPolicy(select, stepper, name, may_draw=False, plain_function=plain_function)


def _build_action_grid(stepper: Stepper, name: str) -> VariableGrid:
    if stepper.model.continuous_action is not None:
        raise InputError(f"{name} is a distribution or a table, and an action is continuous; pass a function of s")
    require_enumerable(stepper.model.action_variables, "actions")
    return build_grid(stepper.model.action_variables, "actions")


class _UniformSelector:
    def __init__(self, stepper: Stepper, name: str) -> None:
        self._stepper = stepper
        grid = _build_action_grid(stepper, name)
        self._actions = grid.get_columns(np.arange(grid.size))

    def __call__(self, states: Columns, step: int, uniforms: Array) -> Columns:
        legal = self._stepper.compute_legal_mask(
            {key: column[:, None] for key, column in states.items()}, self._actions
        )
        indices = invert_cdf(legal, uniforms)
        return {key: column[indices] for key, column in self._actions.items()}


class _ScalarSelector:
    """Calls a function on Python values, once for each distinct state. It may return a distribution."""

    def __init__(self, call: Callable[..., object], axes: Sequence[GridAxis], stepper: Stepper, name: str) -> None:
        self._call = call
        self._axes = axes
        self._stepper = stepper
        self._name = name
        self._decisions: dict[tuple[object, ...], tuple[list[Any], list[float]]] = {}  # the actions and their CDF

    def reject_random_draws(self) -> None:
        rng = np.random.default_rng(0)
        probe = self._list_states({axis.name: rng.choice(axis.values, _PROBE_STATE_COUNT) for axis in self._axes})
        require_repeatable(lambda: call_on_scalars(self._call, probe), self._name, _PROBE_STATE_COUNT)

    def __call__(self, states: Columns, step: int, uniforms: Array) -> Columns:
        decisions = self._decisions
        if len(decisions) > _MAX_CACHED_STATES:
            decisions.clear()
        rows = self._list_states(states)
        new_rows = [row for row in dict.fromkeys(rows) if row not in decisions]
        for row, result in zip(new_rows, call_on_scalars(self._call, new_rows), strict=True):
            try:
                decisions[row] = self._parse_decision(result)
            except InputError as error:
                raise InputError(f"in state {row!r}, {error}") from None
        draws = zip(map(decisions.__getitem__, rows), uniforms.tolist(), strict=True)
        selected = [actions[bisect(cdf, draw * cdf[-1])] for (actions, cdf), draw in draws]
        return dict(zip(self._stepper.action_domains, map(np.array, zip(*selected, strict=True)), strict=True))

    def _list_states(self, states: Columns) -> list[tuple[object, ...]]:
        def list_scalars(axis: GridAxis) -> list[object]:
            if isinstance(axis, EnumAxis):
                return [axis.members[index] for index in axis.find_indices(states[axis.name]).tolist()]
            return states[axis.name].tolist()

        return list(zip(*map(list_scalars, self._axes), strict=True))

    @cached_property
    def _action_grid(self) -> VariableGrid:
        return _build_action_grid(self._stepper, self._name)

    @cached_property
    def _parser(self) -> DecisionParser:
        return DecisionParser(self._action_grid, self._name)

    def _parse_decision(self, result: object) -> tuple[list[Any], list[float]]:
        parts = split_result(result, tuple(self._stepper.action_domains))
        if parts and not isinstance(result, list) and all(map(np.isscalar, parts)):
            return [parts], [1.0]
        probabilities = self._parser.to_probabilities(result)
        support = np.flatnonzero(probabilities)
        columns = [column.tolist() for column in self._action_grid.get_columns(support).values()]
        return list(zip(*columns, strict=True)), list(accumulate(probabilities[support].tolist()))


class _TableSelector:
    """Looks actions up in a table. Between grid points it does as `Policy.act` does."""

    def __init__(self, policy: Any, stepper: Stepper, name: str) -> None:
        if not _has_variables(policy, stepper):
            mdp = tabulate_if_equations(stepper.model)
            policy = parse_model_policy(policy, mdp, name)
            policy.constraints = None if mdp.factors is None else mdp.factors.constraints
        self._policy = policy
        self._name = name
        self._actions = policy.action_labels.get_columns(np.arange(len(policy.action_labels)))

    def __call__(self, states: Columns, step: int, uniforms: Array) -> Columns:
        policy = self._policy
        columns = [states[name] for name in policy.states.names]
        rows = policy.states.find_indices_from_columns(columns, nearest=True)
        indices = policy.actions[rows]
        if (is_missing := (rows < 0) | (indices < 0)).any():
            raise InputError(f"{self._name} has no action for {describe_first_point(is_missing, states)}; add one")
        if policy.constraints is not None or not policy.deterministic:
            indices = invert_cdf(policy.compute_batch_probabilities(columns), uniforms)
        return {name: column[indices] for name, column in self._actions.items()}


def _has_variables(policy: object, stepper: Stepper) -> bool:
    """Return whether `policy` is a table on grids of the model's variables, whose values may differ."""
    return isinstance(policy, Policy) and all(
        isinstance(grid, VariableGrid) and set(grid.names) == set(domains)
        for grid, domains in ((policy.states, stepper.state_domains), (policy.action_labels, stepper.action_domains))
    )
