"""Calls of the user's functions on chunks of the grid, and tracing of the variables that each output depends on.

Each variable is an array on an axis of its own, so broadcasting gives an output the shape of the variables that it
uses. That inference is valid only for an elementwise function, which `verify_elementwise` checks. The first and last
chunks of each output must also agree with the points that it verified.
"""

import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from grapery.core.array_validation import require_unmasked
from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.grid import GridAxis, VariableGrid, make_record_type
from grapery.core.user_functions import (
    ArrayResults,
    NotElementwiseError,
    call_on_arrays,
    format_location,
    verify_elementwise,
)
from grapery.models.equations.error_hints import BOOLEAN_SUM_HINT, ELEMENTWISE_HINT, find_hint, format_error_location
from grapery.models.equations.variables import validate_name

type GridChunk = Sequence[slice]  # a slice of each axis of a `VariableSpace`
type NamedOutputs = dict[str, object]  # the keys are the names that messages use

END_FLAG_OUTPUT = "the end flag"  # the optional third result of `step`
MAX_VARIABLES = 60  # NumPy's arrays have up to 64 axes
_MAX_AXES_PER_TRACE = 14  # a tracing call has 2**14 points
_STEP_FORMAT_HINT = (
    "return a pair: the next state as {name: value}, and the reward, or a tuple of terms that add up to it"
)


class VariableSpace:
    """The axes of all variables: those of the states, then of the actions, then of the shocks.

    The shocks in `conditions` are conditioned on. They precede the other shocks, and count among the pair axes.
    """

    def __init__(
        self, states: VariableGrid, actions: VariableGrid, shocks: Sequence[GridAxis], conditions: Collection[str] = ()
    ) -> None:
        ordered_shocks = sorted(shocks, key=lambda axis: axis.name not in conditions)
        self.axes = [*states.axes, *actions.axes, *ordered_shocks]
        if len(self.axes) > MAX_VARIABLES:
            raise InputError(f"the model has {len(self.axes)} variables and the limit is {MAX_VARIABLES}; use fewer")
        self.names = {"State": states.names, "Action": actions.names, "Shock": tuple(axis.name for axis in shocks)}
        self.shape = tuple(map(len, self.axes))
        self.ndim = len(self.axes)
        self.n_state_axes = len(states.axes)
        self._first_shock_axis = len(states.axes) + len(actions.axes)
        self.n_pair_axes = self._first_shock_axis + len(conditions)
        self.shock_axes = {axis.name: index for index, axis in enumerate(ordered_shocks, self._first_shock_axis)}
        self._record_types = [make_record_type(type_name, names) for type_name, names in self.names.items()]
        self._open_grid = [self.reshape_along_axis(index, axis.values) for index, axis in enumerate(self.axes)]

    def reshape_along_axis(self, axis: int, values: Array) -> Array:
        return values.reshape([-1 if other == axis else 1 for other in range(self.ndim)])

    def slice_values(self, chunk: GridChunk) -> list[Array]:
        """Return each variable's values in `chunk`, on an axis of its own."""
        return [self._open_grid[axis][(slice(None),) * axis + (span,)] for axis, span in enumerate(chunk)]

    def build_arguments(self, values: Sequence[object]) -> list[tuple[object, ...]]:
        """Return the named tuples s, a and w, from a value for each variable."""
        state_type, action_type, shock_type = self._record_types
        return [
            state_type._make(values[: self.n_state_axes]),
            action_type._make(values[self.n_state_axes : self._first_shock_axis]),
            shock_type._make([values[self.shock_axes[name]] for name in self.names["Shock"]]),
        ]

    def get_subgrid_shape(self, axes: Iterable[int]) -> tuple[int, ...]:
        """Return `shape` with length 1 along every axis that is not in `axes`."""
        axes = set(axes)
        return tuple(length if axis in axes else 1 for axis, length in enumerate(self.shape))

    def describe_point(self, point: Sequence[int], shock_axes: Iterable[int] = ()) -> str:
        """Return text that names the state, the action if `point` includes one, and the shocks in `shock_axes`."""

        def format_values(axes: Iterable[int]) -> str:
            return ", ".join(f"{self.axes[i].name}={self.axes[i].values[point[i]].item()!r}" for i in axes)

        text = f"state ({format_values(range(self.n_state_axes))})"
        if len(point) > self.n_state_axes:
            text += f", action ({format_values(range(self.n_state_axes, self._first_shock_axis))})"
        shocks = format_values([*range(self._first_shock_axis, self.n_pair_axes), *sorted(shock_axes)])
        return f"{text}, shock ({shocks})" if shocks else text


class TracedFunction:
    """A verified function of the first `arity` of (s, a, w). `unpack` converts its return value to named outputs.

    Attributes:
        dependencies: the axes that each output depends on.
    """

    def __init__(
        self,
        space: VariableSpace,
        name: str,
        function: Callable[..., object],
        arity: int,
        unpack: Callable[[object], NamedOutputs],
    ) -> None:
        self._signature = f"{name}({', '.join('saw'[:arity])})"
        self._space = space
        self._function = function
        self._arity = arity
        self._unpack = unpack
        self.dependencies = self._trace_dependencies()
        argument_axis_count = (space.n_state_axes, space.n_pair_axes, space.ndim)[arity - 1]
        unused_axes = [GridAxis(axis.name, axis.values[:1]) for axis in space.axes[argument_axis_count:]]
        axes = space.axes[:argument_axis_count] + unused_axes
        with self.explain_errors():
            self._sample = verify_elementwise(self.call_by_name, axes, self._signature)

    def evaluate(self, chunk: GridChunk, names: Iterable[str]) -> ArrayResults:
        """Return all outputs on `chunk`, of which those in `names` are checked.

        Each has length 1 along the axes that it does not depend on.
        """
        results = self.call(self._space.slice_values(chunk))
        if not results.values.keys() == self.dependencies.keys() == self._sample.results.keys():
            raise self._create_elementwise_error("its number of results")
        for name in names:
            axes = self.dependencies[name]
            expected_shape = tuple(span.stop - span.start if axis in axes else 1 for axis, span in enumerate(chunk))
            output = results.fill_undefined(name)
            if output.shape != expected_shape:
                raise self._create_elementwise_error(name)
            is_first = all(chunk[axis].start == 0 for axis in axes)
            is_last = all(chunk[axis].stop == self._space.shape[axis] for axis in axes)
            if (is_first or is_last) and not self._sample.is_consistent_with(name, output, chunk, axes):
                raise self._create_elementwise_error(name)
        return results

    def evaluate_arrays(self, chunk: GridChunk, names: Sequence[str]) -> list[Array]:
        """Return the outputs in `names` on `chunk`, with NaN where they depend on an integer division by zero."""
        return list(map(self.evaluate(chunk, names).fill_undefined, names))

    def call(self, arrays: Sequence[Array]) -> ArrayResults:
        """Return the outputs for an array of each variable. The arrays and outputs all have `space.ndim` axes."""
        with self.explain_errors():
            outputs, undefined = call_on_arrays(self.call_by_name, arrays)
        return ArrayResults({name: self._validate_output(name, output) for name, output in outputs.items()}, undefined)

    def _trace_dependencies(self) -> dict[str, frozenset[int]]:
        """Return the axes of each output, from calls on two values of each variable."""
        dependencies: dict[str, frozenset[int]] = {}
        for first_axis in range(0, self._space.ndim, _MAX_AXES_PER_TRACE):
            varied_axes = range(first_axis, first_axis + _MAX_AXES_PER_TRACE)
            chunk = [slice(0, 2 if axis in varied_axes else 1) for axis in range(self._space.ndim)]
            for name, output in self.call(self._space.slice_values(chunk)).values.items():
                axes = {axis for axis, length in enumerate(output.shape) if length != 1}
                dependencies[name] = dependencies.get(name, frozenset()) | axes
        return dependencies

    def call_by_name(self, values: Sequence[object]) -> NamedOutputs:
        outputs = self._unpack(self._function(*self._space.build_arguments(values)[: self._arity]))
        for name, output in outputs.items():
            if isinstance(output, np.ndarray) and hasattr(output, "mask"):  # np.ma takes milliseconds to import
                require_unmasked(output, f"in {self._signature}, {name}")
            elif isinstance(output, (list, tuple, dict)):
                raise self._create_type_error(name, output)
        return outputs

    def _validate_output(self, name: str, output: Array) -> Array:
        if output.dtype.kind not in "biufU":
            raise self._create_type_error(name, output if output.ndim else output.item())
        if output.ndim not in (0, self._space.ndim):
            raise self._create_elementwise_error(name)
        return output if output.ndim else output.reshape((1,) * self._space.ndim)

    @contextmanager
    def explain_errors(self) -> Iterator[None]:
        """Convert an exception that array arguments typically cause to an InputError with a location and a hint."""
        try:
            yield
        except NotElementwiseError as error:
            raise InputError(f"{error}; {BOOLEAN_SUM_HINT if error.adds_booleans else ELEMENTWISE_HINT}") from None
        except InputError:
            raise
        except Exception as error:
            if (hint := self._find_signature_hint(error) or find_hint(error)) is None:
                error.add_note(f"in {self._signature}, where each variable is an array")
                raise
            raise InputError(f"{self._signature} fails{format_error_location(error)}: {hint}") from error

    def _find_signature_hint(self, error: Exception) -> str | None:
        """Return the fix for an unknown variable or a wrong number of parameters, or None for any other exception."""
        if isinstance(error, AttributeError) and (type_name := type(error.obj).__name__) in self._space.names:
            for argument, fields in zip("saw", self._space.names.values(), strict=True):
                if error.name in fields:
                    return f"{error.name!r} is a field of {argument}; write {argument}.{error.name}"
            names = ", ".join(self._space.names[type_name]) or "none"
            return f"there is no {type_name.lower()} variable {error.name!r}; declare it, or use one of these: {names}"
        *_, (innermost_frame, _) = traceback.walk_tb(error.__traceback__)
        if isinstance(error, TypeError) and innermost_frame.f_code is TracedFunction.call_by_name.__code__:
            return f"{error}; it must take {self._arity} of them"
        return None

    def _create_elementwise_error(self, name: str) -> InputError:
        code = getattr(self._function, "__code__", None)
        location = f" at {format_location(code, code.co_firstlineno)}" if code else ""
        return InputError(
            f"in {self._signature}{location}, {name} mixes different states, actions or shocks; {ELEMENTWISE_HINT}"
        )

    def _create_type_error(self, name: str, output: object) -> InputError:
        return InputError(f"in {self._signature}, {name} is {output!r:.80}; return a number or an array expression")


def format_next_state_name(variable_name: str) -> str:
    """Return the name of the output of `step` that holds the next value of a state variable."""
    return f"the next {variable_name}"


def find_output_names(space: VariableSpace, step: Callable[..., object]) -> tuple[str, ...]:
    """Return the names of the intermediate variables that `step` returns, for a stage that is not the last."""
    names: list[str] = []

    def record_names(result: object) -> NamedOutputs:
        names[:] = _to_mapping(_split_step_result(result)[0])
        return {"the number of variables": len(names)}

    TracedFunction(space, "step", step, 3, record_names)
    if not names:
        raise InputError("a Stage returns no variables; return those that later stages use, as in s._asdict()")
    for name in names:
        validate_name(name, "a Stage's result")
    return tuple(names)


def trace_step(
    space: VariableSpace, step: Callable[..., object], minimize: bool, next_names: Iterable[str] | None = None
) -> TracedFunction:
    """Return `step`, with an output for each of `next_names` (default: those of s) and then for each reward term."""
    next_names = space.names["State"] if next_names is None else next_names
    output_names = {name: format_next_state_name(name) for name in next_names}
    unpack = partial(_unpack_step, output_names, "the cost" if minimize else "the reward")
    return TracedFunction(space, "step", step, 3, unpack)


def trace_legal(space: VariableSpace, legal: Callable[..., object]) -> TracedFunction:
    """Return `legal`, with an output for each of its masks."""
    return TracedFunction(space, "legal", legal, 2, partial(_name_terms, "the mask", True))


def trace_terminal(space: VariableSpace, terminal: Callable[..., object]) -> TracedFunction:
    """Return `terminal`, which has one output."""
    traced = TracedFunction(space, "terminal", terminal, 1, partial(_name_terms, "the mask", True))
    if len(traced.dependencies) > 1:
        raise InputError("terminal returns several masks; join them with | or &")
    return traced


def require_boolean(mask: Array, function_name: str) -> None:
    if mask.dtype != np.bool_:
        raise InputError(
            f"{function_name} returns {mask.dtype}; return True or False, as s.x > 0 does, and join masks with | or &"
        )


def _unpack_step(output_names: Mapping[str, str], reward_name: str, result: object) -> NamedOutputs:
    """Return the named outputs in the `result` of `step`. `output_names` has the name for each state variable."""
    next_state, reward, *end_flag = _split_step_result(result)
    if type(next_state) is not dict or next_state.keys() != output_names.keys():
        next_state = _validate_next_state(next_state, output_names.keys())
    outputs = {output_name: next_state[name] for name, output_name in output_names.items()}
    outputs |= _name_terms(reward_name, 0.0, reward)
    return outputs | {END_FLAG_OUTPUT: end_flag[0]} if end_flag else outputs


def _split_step_result(result: object) -> Sequence[Any]:
    """Return the next state, the reward and, if there is one, the end flag."""
    if not isinstance(result, (tuple, list)) or len(result) not in (2, 3):
        raise InputError(f"step(s, a, w) returns a {type(result).__name__} that is not a pair; {_STEP_FORMAT_HINT}")
    return result


def _to_mapping(next_state: Any) -> Mapping[str, object]:
    next_state = next_state._asdict() if hasattr(next_state, "_asdict") else next_state
    if not isinstance(next_state, Mapping):
        type_name = type(next_state).__name__
        raise InputError(f"step(s, a, w) returns a {type_name} as the next state; {_STEP_FORMAT_HINT}")
    return next_state


def _validate_next_state(result: object, names: Collection[str]) -> Mapping[str, object]:
    """Return a mapping or named tuple as a mapping that has exactly the keys `names`."""
    next_state = _to_mapping(result)
    if unknown := [name for name in next_state if name not in names]:
        raise InputError(
            f"step(s, a, w) returns a next {unknown[0]!r}, which is no state variable; add it to states, or use one "
            f"of these: {', '.join(names)}"
        )
    if missing := [name for name in names if name not in next_state]:
        raise InputError(f"step(s, a, w) returns no next {missing[0]!r}; add it, as s.{missing[0]} if it is unchanged")
    return next_state


def _name_terms(name: str, identity: object, terms: object) -> NamedOutputs:
    """Return an output for one value, or for each item of a tuple. An empty tuple stands for `identity`."""
    if not isinstance(terms, (tuple, list)):
        return {name: terms}
    return {f"term {number} of {name}": term for number, term in enumerate(terms or [identity], 1)}
