"""Validation of the state variables, action variables and shocks that a user declares."""

import enum
import keyword
import math
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal, NamedTuple

import numpy as np

from grapery.core.array_validation import require_all, require_unmasked, to_float_array, validate_distribution
from grapery.core.arrays import Array, make_read_only
from grapery.core.errors import InputError
from grapery.core.grid import GridAxis, VariableGrid
from grapery.core.memory import MAX_INDEX, require_memory
from grapery.core.user_functions import EnumAxis
from grapery.core.validation import require_count, require_number

type Variables = dict[str, GridAxis | range]  # a range is not expanded, so it can have any length
type ActionBound = float | Callable[[Any], object]
type VariableRole = Literal["states", "actions"]

_BYTES_PER_LABEL = {"states": 80, "actions": 100}  # the vectors of a solve
_RECORD_NAMES = {"states": "State", "actions": "Action"}
WIDE_DTYPES = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64}  # by dtype.kind
_BOUND_RTOL = 1e-12  # a policy may compute an action's bound with other rounding


@dataclass(frozen=True, eq=False)
class Continuous:
    """A state variable of `MDP.from_equations` that can take any value between the ends of a grid.

    A next value between two points is split between them in proportion, which is linear interpolation and makes the
    model finite. A policy acts as it does at the nearest point.

    Args:
        points: two or more numbers, in increasing order.
    """

    points: Array

    def __post_init__(self) -> None:
        points = to_float_array(self.points, "the points of Continuous").copy()
        if points.ndim != 1 or points.size < 2 or not (np.isfinite(points).all() and (np.diff(points) > 0).all()):
            raise InputError("Continuous takes two or more finite points in increasing order, such as np.linspace(...)")
        object.__setattr__(self, "points", make_read_only(points))


@dataclass(frozen=True, eq=False)
class ContinuousAction:
    """An action variable of an `EquationModel` that can take any value in an interval.

    The interval is searched at evenly spaced points, and the best local maxima among those are refined.

    Args:
        low: the least value: a number, or a function of `s`.
        high: the greatest value, likewise. A state in which it is below `low` has no legal action.
        points: the number of search points, ends included. A peak narrower than their spacing can be missed.
    """

    low: ActionBound
    high: ActionBound
    points: int = 32

    def __post_init__(self) -> None:
        require_count("points", self.points, 2)
        low = -math.inf if callable(self.low) else require_number("low", self.low, brackets="()")
        if not callable(self.high):
            require_number("high", self.high, low, math.inf, "[)")


@dataclass(frozen=True, eq=False, kw_only=True)
class ContinuousActionAxis(GridAxis):
    """A `ContinuousAction` under its name. `values` holds only the samples at which functions are verified."""

    low: ActionBound
    high: ActionBound
    search_point_count: int

    @classmethod
    def from_declaration(cls, name: str, action: ContinuousAction) -> ContinuousActionAxis:
        numbers = [bound for bound in (action.low, action.high) if not callable(bound)]
        samples = np.linspace(numbers[0], numbers[1], 3) if len(set(numbers)) == 2 else np.array([0.25, 0.5, 0.75])
        return cls(name, samples, True, low=action.low, high=action.high, search_point_count=action.points)


def compute_bound_tolerance(low: Array, high: Array) -> Array:
    """Return how far a policy's continuous action may lie outside its bounds `low` and `high`."""
    return _BOUND_RTOL * (abs(low) + abs(high))


class ValidatedShock(NamedTuple):
    axis: GridAxis
    probabilities: Array | Callable[..., object]  # a distribution [N], or the user's function of (s, a, w)
    row_adjustment: float = 0.0  # |sum - 1| of the probabilities before normalisation


def parse_variables(declaration: object, role: VariableRole) -> Variables:
    """Return the validated variables of the argument `states` or `actions`, without expanding any range."""
    if not isinstance(declaration, Mapping) or not declaration:
        raise InputError(
            f"{role} is {declaration!r:.80}; pass each variable's values by name, as in {{'x': range(10)}}"
        )
    variables: Variables = {}
    for name, values in declaration.items():
        if isinstance(values, range):
            _require_range(values, validate_name(name, role))
            variables[name] = values
        else:
            variables[name] = parse_axis(name, values, role)
    return variables


def count_values(values: object) -> int:
    """Return the length of `values`, or 1 if it has none. Unlike len(), this accepts a range of any length."""
    if isinstance(values, range):
        return max(0, -((values.start - values.stop) // values.step))
    return len(values) if isinstance(values, Sized) and getattr(values, "shape", None) != () else 1


def count_combinations(variables: Variables) -> int:
    return math.prod(map(count_values, variables.values()))


def require_enumerable(variables: Variables, role: VariableRole) -> None:
    """Raise InputError if the combinations of `variables` exceed the index limit or the available memory."""
    size = count_combinations(variables)
    alternative = ", or pass a gy.EquationModel to gy.learn, which enumerates no states" if role == "states" else ""
    if size > MAX_INDEX:
        count = f"{size:,}" if size < 10**15 else f"{Decimal(size):.1e}"
        raise InputError(f"the model has {count} {role} and the limit is {MAX_INDEX:,}; use fewer values{alternative}")
    description = f"solving a model of {size:,} {role}"
    require_memory(_BYTES_PER_LABEL[role] * size, description, f"use fewer variables or fewer values{alternative}")


def build_grid(variables: Variables, role: VariableRole) -> VariableGrid:
    """Return the grid of `variables`, with each range expanded to an array."""
    axes = [parse_axis(name, axis, role) if isinstance(axis, range) else axis for name, axis in variables.items()]
    return VariableGrid(_RECORD_NAMES[role], axes)


def parse_axis(name: str, declaration: object, argument: str, require_unique: bool = True) -> GridAxis:
    """Return the axis of one variable. `argument` names the mapping that declares it, for messages."""
    location = validate_name(name, argument)
    if isinstance(declaration, ContinuousAction):
        if argument != "actions":
            raise InputError(f"{location} is a ContinuousAction; for a state variable use gy.Continuous(points)")
        return ContinuousActionAxis.from_declaration(name, declaration)
    if isinstance(declaration, Continuous):
        if argument == "actions":
            raise InputError(
                f"{location} is Continuous, which only a state variable can be; list the values to use, as in "
                "np.linspace(low, high, 101), or in a gy.EquationModel use gy.ContinuousAction(low, high)"
            )
        return GridAxis(name, declaration.points, continuous=True)
    if isinstance(declaration, range):
        _require_range(declaration, location)
        require_memory(8 * count_values(declaration), location, "use fewer values")
        offsets = declaration.step * np.arange(len(declaration), dtype=np.int64)
        return GridAxis(name, make_read_only(declaration.start + offsets))
    values = make_read_only(_parse_values(declaration, location))
    if values.dtype.kind == "f":
        require_all(np.isfinite(values), values, location, "pass finite numbers")
    if require_unique:
        ordered = np.sort(values)
        if (duplicates := ordered[1:][ordered[1:] == ordered[:-1]]).size:
            raise InputError(f"{location} holds {duplicates[0].item()!r} more than once; list each value once")
    if isinstance(declaration, enum.EnumType | list | tuple) and isinstance(next(iter(declaration)), enum.Enum):
        return EnumAxis(name, values, members=tuple(declaration))
    return GridAxis(name, values)


def parse_shocks(declaration: object, argument: str = "shocks") -> list[ValidatedShock]:
    if declaration is None:
        return []
    if not isinstance(declaration, Mapping):
        raise InputError(
            f"{argument} is {declaration!r:.80}; pass each by name, as in {{'demand': (values, probabilities)}}"
        )
    return [_parse_shock(name, shock, argument) for name, shock in declaration.items()]


def parse_observed_shocks(declaration: object, states: Variables) -> list[ValidatedShock]:
    shocks = parse_shocks(declaration, "observed_shocks")
    for axis, probabilities, _ in shocks:
        location = f"observed_shocks[{axis.name!r}]"
        if axis.name in states:
            raise InputError(f"{location} has the name of a state variable, and both are fields of s; rename one")
        if callable(probabilities):
            raise InputError(f"{location} has a function as its probabilities; pass numbers, or make it a state")
    return shocks


def find_continuous_action(actions: Variables) -> ContinuousActionAxis | None:
    axes = [axis for axis in actions.values() if isinstance(axis, ContinuousActionAxis)]
    if len(axes) > 1:
        raise InputError(
            f"actions {axes[0].name!r} and {axes[1].name!r} are both a ContinuousAction, and only one can be; list "
            "the values of the other, as in np.linspace(low, high, 21)"
        )
    return axes[0] if axes else None


def _parse_shock(name: str, declaration: object, argument: str) -> ValidatedShock:
    location = f"{argument}[{name!r}]"
    if not isinstance(declaration, tuple | list) or len(declaration) != 2:
        raise InputError(
            f"{location} is {declaration!r:.80}; pass (values, probabilities). gy.shocks makes that pair from a SciPy "
            "distribution, as in gy.shocks.truncated(stats.poisson(5))"
        )
    values, probabilities = declaration
    axis = parse_axis(name, values, argument, require_unique=False)
    if callable(probabilities):
        return ValidatedShock(axis, probabilities)
    description = f"the probabilities of {location}"
    probabilities = to_float_array(probabilities, description)
    if probabilities.shape == (len(axis), len(axis)):
        raise InputError(
            f"{description} are a matrix; for a Markov shock pass gy.shocks.Markov(values, matrix).after('STATE'), or "
            "a function of (s, a, w)"
        )
    normalized = validate_distribution(probabilities, f"{location}: probabilities", (len(axis),))
    return ValidatedShock(axis, normalized, abs(float(probabilities.sum()) - 1))


def validate_name(name: object, argument: str) -> str:
    """Return how messages refer to the variable, if `name` is a valid field of a named tuple."""
    location = f"{argument}[{name!r}]"
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name) or name.startswith("_"):
        raise InputError(
            f"{location} cannot be written after a dot; name it with letters, digits and inner underscores"
        )
    return location


def _parse_values(declaration: object, location: str) -> Array:
    """Return a copy of the values as bool, int64, float64 or str, so that the user's arithmetic does not wrap."""
    is_unordered = isinstance(declaration, set | frozenset | Mapping)
    if is_unordered or isinstance(declaration, str) or not isinstance(declaration, Iterable):
        raise _create_values_error(declaration, location)
    require_memory(8 * count_values(declaration), location, "use fewer values")
    require_unmasked(declaration, location)
    try:
        items = declaration if isinstance(declaration, np.ndarray) and declaration.dtype != object else [*declaration]
        values = np.array(items)
    except TypeError, ValueError:
        raise _create_values_error(declaration, location) from None
    dtype_kind = values.dtype.kind
    if dtype_kind in "uO" or (dtype_kind == "f" and isinstance(items, list)):  # NumPy's types for large integers
        _require_int64([item for item in items if isinstance(item, int | np.integer)], location)
    if values.ndim != 1 or not values.size or dtype_kind not in "biufU":
        raise _create_values_error(declaration, location)
    if dtype_kind == "U" and not all(isinstance(item, str) for item in items):
        raise _create_values_error(declaration, location)
    if dtype_kind == "U" and (altered := [item for item in items if str(item) != item]):
        raise InputError(
            f"{location} holds {altered[0]!r}, which NumPy would convert to {str(altered[0])!r}; derive its class "
            "from enum.StrEnum, or pass str values"
        )
    return values.astype(WIDE_DTYPES.get(dtype_kind, values.dtype))


def _create_values_error(declaration: object, location: str) -> InputError:
    return InputError(
        f"{location} is {declaration!r:.80}; pass a range, or a list of numbers or of text, with at least one value"
    )


def _require_range(values: range, location: str) -> None:
    if not values:
        raise _create_values_error(values, location)
    _require_int64([values[0], values[-1]], location)


def _require_int64(integers: Iterable[int | np.integer], location: str) -> None:
    largest = max(map(int, integers), key=abs, default=0)
    if abs(largest) >= 2**63:
        raise InputError(
            f"{location} holds {largest}, which does not fit in 64 bits; use integers below the limit of 2**63, or text"
        )
