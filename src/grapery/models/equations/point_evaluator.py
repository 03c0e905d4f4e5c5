"""Calls of an `EquationModel`'s functions at arbitrary points, as a simulator needs, for a model of any size.

Points are given as `Columns`, and results have the shape to which those broadcast.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from grapery.core.array_validation import MAX_REWARD, NEGATIVE_PROBABILITY_TOLERANCE, SUM_TOLERANCE
from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.grid import GridAxis, VariableGrid
from grapery.core.user_functions import ArrayResults, RepeatedFunction
from grapery.models.equations.domains import (
    NO_COLUMNS,
    Columns,
    Domain,
    broadcast_column,
    build_domains,
    build_sample_grid,
    describe_first_point,
    get_first_entry,
    get_joint_shape,
    is_within,
)
from grapery.models.equations.end_flag import require_boolean_flag
from grapery.models.equations.error_hints import DIVISION_HINT, NONFINITE_HINT
from grapery.models.equations.shock_distribution import PROBABILITY_OUTPUT, ShockDistribution
from grapery.models.equations.specification import EquationModel
from grapery.models.equations.stages import ValidatedStage
from grapery.models.equations.tracing import (
    END_FLAG_OUTPUT,
    TracedFunction,
    VariableSpace,
    find_output_names,
    format_next_state_name,
    require_boolean,
    trace_legal,
    trace_step,
    trace_terminal,
)
from grapery.models.equations.transition_factors import describe_off_axis
from grapery.models.equations.variables import ContinuousActionAxis, compute_bound_tolerance

_add_quietly = np.errstate(invalid="ignore")(np.add)  # for infinities of both signs


class PointFunction:
    """A traced function of the variables of `space`, called at points."""

    def __init__(self, space: VariableSpace, traced: TracedFunction) -> None:
        self._traced = traced
        self._function = RepeatedFunction(traced.call_by_name, space.axes)
        self._defaults = [
            (group, name, axis.values[:1])
            for (group, name), axis in zip(
                [(group, name) for group, names in enumerate(space.names.values()) for name in names],
                space.axes,
                strict=True,
            )
        ]

    @property
    def uses_plain_arrays(self) -> bool:
        return self._function.uses_plain_arrays

    def call(self, states: Columns, actions: Columns = NO_COLUMNS, shocks: Columns = NO_COLUMNS) -> ArrayResults:
        """Return the outputs, which broadcast to the points. An omitted variable has its first value."""
        groups = states, actions, shocks
        arrays = [groups[group].get(name, default) for group, name, default in self._defaults]
        try:
            return self._function.call(arrays)
        except Exception:
            with self._traced.explain_errors():
                raise


class NumberFunction:
    """A user's function of (s, a, w) that returns one finite number, which is at least `minimum`."""

    def __init__(
        self, space: VariableSpace, name: str, function: Callable[..., object], minimum: float = -MAX_REWARD
    ) -> None:
        self._name = name
        self._minimum = minimum
        self._function = PointFunction(space, TracedFunction(space, name, function, 3, lambda x: {"the result": x}))

    def call(self, states: Columns, actions: Columns, shocks: Columns, active: Array | None = None) -> Array:
        values = self._function.call(states, actions, shocks).fill_undefined("the result")
        if values.dtype.kind == "U":
            raise InputError(f"{self._name} returns text; return numbers, or compare the text with ==")
        shape = get_joint_shape(states, actions, shocks)
        if not (values.min() >= self._minimum and values.max() <= MAX_REWARD):
            is_valid = (values >= self._minimum) & (values <= MAX_REWARD)
            if (is_invalid := _restrict(~is_valid, active, shape)).any():
                point = describe_first_point(is_invalid, states, actions, shocks)
                hint = "return a finite number" + (" that is not negative" if self._minimum == 0 else "")
                raise InputError(f"{self._name} is {get_first_entry(values, is_invalid)} at {point}; {hint}")
            values = np.where(is_valid, values, 0)
        return broadcast_column(values, shape)


class StageResult(NamedTuple):
    variables: dict[str, Array]
    rewards: Array  # costs for a model to minimise
    has_ended: Array | None  # the end flag, if the stage returns one
    active: Array | None  # the given mask, less the points whose reward is infinite because that forbids the action


class StageEvaluator:
    """Evaluates a stage's functions at points, with the same arithmetic as tabulation.

    The constructor verifies that they are elementwise, at a cost that does not depend on the number of states.

    Args:
        next_domains: those of the next state, or None for a stage that returns intermediate variables.

    Attributes:
        shock_order: the shocks' names, in an order in which each can be drawn given the earlier ones.
        valid_sources: for each next variable, the input that needs no validation if it is passed through, or None.
    """

    def __init__(
        self,
        stage: ValidatedStage,
        state_domains: dict[str, Domain],
        action_domains: dict[str, Domain],
        next_domains: dict[str, Domain] | None,
        minimize: bool,
    ) -> None:
        self.state_domains = state_domains
        self.action_domains = action_domains
        self.shocks = {shock.axis.name: shock for shock in stage.shocks}
        self.sample_states = build_sample_grid("State", state_domains)
        self._shock_domains = build_domains({name: shock.axis for name, shock in self.shocks.items()})
        self._next_domains = next_domains or {}
        self._forbidding_reward = np.inf if minimize else -np.inf
        self._space = space = self.build_space([shock.axis for shock in stage.shocks])
        next_names = next_domains or find_output_names(space, stage.step)
        self._output_names = {name: format_next_state_name(name) for name in next_names}
        traced_step = trace_step(space, stage.step, minimize, next_names)
        self.has_end_flag = END_FLAG_OUTPUT in traced_step.dependencies
        self._step = PointFunction(space, traced_step)
        self.valid_sources = {name: self._find_valid_source(name, traced_step) for name in self._next_domains}
        distribution = ShockDistribution(space, stage.shocks)
        self._probability_functions = {
            space.axes[axis].name: PointFunction(space, function) for axis, function in distribution.functions.items()
        }
        self.shock_order = [space.axes[axis].name for axis in distribution.axes]

    @property
    def uses_plain_arrays(self) -> bool:
        """Whether the stage's function gives the right results on plain NumPy arrays."""
        return self._step.uses_plain_arrays

    def build_space(self, shock_axes: Sequence[GridAxis]) -> VariableSpace:
        return VariableSpace(self.sample_states, build_sample_grid("Action", self.action_domains), shock_axes)

    def step(self, states: Columns, actions: Columns, shocks: Columns, active: Array | None = None) -> StageResult:
        """Return the results of the stage's function.

        Only the points in the mask `active` are validated. Any other gets an arbitrary valid next state, as does one
        that ends the episode or whose reward forbids the action.
        """
        results = self._step.call(states, actions, shocks)
        shape = get_joint_shape(states, actions, shocks)
        outputs = results.values
        for name in results.undefined:
            outputs[name] = results.fill_undefined(name)
        variables = {name: outputs.pop(output_name) for name, output_name in self._output_names.items()}
        has_ended = outputs.pop(END_FLAG_OUTPUT, None)
        rewards = broadcast_column(_add_terms(outputs), shape)
        if not is_within(rewards, -MAX_REWARD, MAX_REWARD):
            is_forbidden = self._validate_rewards(outputs, (states, actions, shocks), active)
            rewards = np.where(is_forbidden, self._forbidding_reward, rewards)
            active = ~is_forbidden if active is None else active & ~is_forbidden
        continues = active
        if has_ended is not None:
            require_boolean_flag(has_ended)
            continues = _restrict(~has_ended, active, shape)
        self._snap_next_state(variables, (states, actions, shocks), continues)
        for name, values in variables.items():
            if values.shape != shape:
                variables[name] = np.broadcast_to(values, shape)
        return StageResult(variables, rewards, has_ended, active)

    def _find_valid_source(self, name: str, traced_step: TracedFunction) -> tuple[int, str] | None:
        """Return the group and the name of the only input of the next `name`, if all its values are valid as that."""
        groups = self.state_domains, self.action_domains, self._shock_domains
        inputs = [(group, domain) for group, domains in enumerate(groups) for domain in domains.values()]
        match [inputs[axis] for axis in traced_step.dependencies[self._output_names[name]]]:
            case [(group, domain)] if self._next_domains[name].is_superset(domain):
                return group, domain.name
        return None

    def _snap_next_state(
        self, variables: dict[str, Array], point: tuple[Columns, Columns, Columns], active: Array | None
    ) -> None:
        """Replace each of `variables` by members of its domain. An input that is passed through may need no check."""
        for name, domain in self._next_domains.items():
            values = variables[name]
            if (source := self.valid_sources[name]) and values is point[source[0]][source[1]]:
                continue
            variables[name], is_outside = domain.snap(values)
            if is_outside is not None and (is_invalid := _restrict(is_outside, active, get_joint_shape(*point))).any():
                value = get_first_entry(values, is_invalid).item()
                raise InputError(describe_off_axis(domain.sample_axis, value, describe_first_point(is_invalid, *point)))

    def compute_shock_probabilities(
        self, name: str, states: Columns, actions: Columns, shocks: Columns, active: Array | None = None
    ) -> Array:
        """Return the probabilities [..., K] of the K values of the shock `name`, which broadcast to the points.

        `shocks` must hold the shocks that precede `name` in `shock_order`. Points outside the mask `active` are not
        validated, and get an arbitrary distribution.
        """
        shock = self.shocks[name]
        shape = get_joint_shape(states, actions, shocks)
        if not callable(shock.probabilities):
            return np.broadcast_to(shock.probabilities, (*shape, len(shock.axis)))
        s, a, w = ({key: column[..., None] for key, column in group.items()} for group in (states, actions, shocks))
        results = self._probability_functions[name].call(s, a, w | {name: shock.axis.values})
        output = results.fill_undefined(PROBABILITY_OUTPUT).astype(np.float64, copy=False)
        output = np.broadcast_to(output, np.broadcast_shapes(output.shape, (1,) * len(shape) + (len(shock.axis),)))
        probabilities = np.maximum(output, 0.0)
        totals = probabilities @ np.ones(len(shock.axis))
        is_valid = np.abs(totals - 1) <= SUM_TOLERANCE
        if not is_valid.all() or output.min(initial=0) < -NEGATIVE_PROBABILITY_TOLERANCE:
            is_valid &= (output >= -NEGATIVE_PROBABILITY_TOLERANCE).all(-1)
            if (is_invalid := _restrict(~is_valid, active, shape)).any():
                row = np.broadcast_to(output, (*shape, len(shock.axis)))[is_invalid][0]
                raise InputError(
                    f"shocks[{name!r}] has the probabilities {row} at "
                    f"{describe_first_point(is_invalid, states, actions)}; return probabilities between 0 and 1 that "
                    "sum to 1"
                )
            probabilities[~is_valid] = 1.0
            totals = probabilities.sum(-1)
        return probabilities / totals[..., None]

    def _validate_rewards(self, terms: Columns, point: tuple[Columns, Columns, Columns], active: Array | None) -> Array:
        """Return the mask of the points at which a term forbids the action. Raise if another term is not finite."""
        shape = get_joint_shape(*point)
        is_forbidden = reduce(np.logical_or, (term == self._forbidding_reward for term in terms.values()))
        for name, term in terms.items():
            if (is_invalid := _restrict(~(np.abs(term) <= MAX_REWARD) & ~is_forbidden, active, shape)).any():
                raise InputError(
                    f"{name} is {get_first_entry(term, is_invalid)} at {describe_first_point(is_invalid, *point)}; "
                    f"{NONFINITE_HINT}"
                )
        return is_forbidden


class PointEvaluator(StageEvaluator):
    """Evaluates the first stage of `model`, which is usually the only one, and its masks and discount.

    Attributes:
        variable_domains: those of the state variables. `state_domains` has the observed shocks too.
        has_illegal_actions: whether `compute_legal_mask` can be false.
    """

    def __init__(self, model: EquationModel) -> None:
        self.variable_domains = build_domains(model.state_variables)
        observed_domains = build_domains({shock.axis.name: shock.axis for shock in model.observed_shocks})
        next_domains = self.variable_domains if len(model.stages) == 1 else None
        action_domains = build_domains(model.action_variables)
        state_domains = self.variable_domains | observed_domains
        super().__init__(model.stages[0], state_domains, action_domains, next_domains, model.minimize)
        space = self._space
        self._masks = {} if model.legal is None else {"legal": PointFunction(space, trace_legal(space, model.legal))}
        if (axis := model.continuous_action) is not None and (callable(axis.low) or callable(axis.high)):
            self._masks["the bounds"] = PointFunction(space, trace_legal(space, partial(_is_within_bounds, axis)))
        self.has_illegal_actions = bool(self._masks)
        self._terminal = None
        if model.terminal is not None:
            state_space = VariableSpace(
                build_sample_grid("State", self.variable_domains), VariableGrid("Action", []), []
            )
            self._terminal = PointFunction(state_space, trace_terminal(state_space, model.terminal))
        discount = model.discount_function
        self.discount_function = None if discount is None else NumberFunction(space, "discount", discount, 0)

    def compute_legal_mask(self, states: Columns, actions: Columns) -> Array:
        """Return the mask of the pairs that `legal` and an action's bounds allow. A reward of -inf may forbid more."""
        if not self._masks:
            return np.ones(get_joint_shape(states, actions), np.bool_)
        masks = (_compute_mask(function, name, states, actions) for name, function in self._masks.items())
        return reduce(np.logical_and, masks)

    def compute_terminal_mask(self, states: Columns) -> Array:
        if self._terminal is None:
            return np.zeros(get_joint_shape(states), np.bool_)
        return _compute_mask(self._terminal, "terminal", states, {})


def _is_within_bounds(axis: ContinuousActionAxis, s: Any, a: Any) -> tuple[Array, Array]:
    bounds: list[Any] = [bound(s) if callable(bound) else bound for bound in (axis.low, axis.high)]
    low, high = bounds
    action = getattr(a, axis.name)
    tolerance = compute_bound_tolerance(low, high)
    return action >= low - tolerance, action <= high + tolerance


def _add_terms(terms: Columns) -> Array:
    """Return the sum of the terms of a reward as floats."""
    total = None
    for name, term in terms.items():
        if term.dtype.kind == "U":
            raise InputError(f"in step(s, a, w), {name} is text; return numbers")
        total = term.astype(np.float64, copy=False) if total is None else _add_quietly(total, term)
    return np.asarray(total)


def _restrict(mask: Array, active: Array | None, shape: tuple[int, ...]) -> Array:
    return np.broadcast_to(mask if active is None else mask & active, shape)


def _compute_mask(function: PointFunction, name: str, states: Columns, actions: Columns) -> Array:
    """Return the conjunction of the masks of `function`. One that is undefined must not decide the result."""
    shape = get_joint_shape(states, actions)
    masks, undefined = function.call(states, actions)
    for mask in masks.values():
        require_boolean(mask, name)
    conjunction = reduce(
        np.logical_and, (mask | undefined[key] if key in undefined else mask for key, mask in masks.items())
    )
    if undefined and (is_invalid := _restrict(reduce(np.logical_or, undefined.values()), conjunction, shape)).any():
        point = describe_first_point(is_invalid, states, actions)
        raise InputError(f"{name} divides an integer by zero at {point}; {DIVISION_HINT}")
    return broadcast_column(conjunction, shape)
