"""The set of values of one variable, with a fast membership test that does not expand a long range."""

from collections.abc import Mapping

import numpy as np

from grapery.core.arrays import Array
from grapery.core.grid import GridAxis, VariableGrid
from grapery.core.jit import kernel
from grapery.models.equations.variables import ContinuousActionAxis, count_values, parse_axis

type Columns = Mapping[str, Array]  # each variable's values by name, in arrays that broadcast together

NO_COLUMNS: Columns = {}
PARAMETER_PREFIX = (
    "rule."  # of the columns that hold a rule's parameters beside the state; no variable's name has a dot
)
_KERNEL_DTYPES = np.dtype(np.int64), np.dtype(np.float64)
_MAX_EXPANDED_RANGE = 2**16
_MAX_RANGE_SAMPLES = 256  # the values of a range on which functions are verified
_INTEGER_ATOL = 1e-6  # a float this close to an integer of a range is that integer, as in `GridAxis`


class Domain:
    """The values of a state variable, an action variable or a shock.

    Attributes:
        size: the number of values, or of grid points.
        sample_axis: the values, or for a long range evenly spaced ones that include its ends.
        values: all values [size], or None for a range that is too long to expand.
        low, high: the smallest and the largest value.
    """

    def __init__(self, name: str, variable: GridAxis | range) -> None:
        self.name = name
        self.size = count_values(variable)
        self._range = variable if isinstance(variable, range) else None
        if isinstance(variable, range):
            sample_count = min(self.size, _MAX_RANGE_SAMPLES)
            indices = (i * (self.size - 1) // max(sample_count - 1, 1) for i in range(sample_count))
            self.sample_axis = GridAxis(name, np.array([variable[index] for index in indices], np.int64))
            self.values = parse_axis(name, variable, "states").values if self.size <= _MAX_EXPANDED_RANGE else None
        else:
            self.sample_axis = variable
            self.values = variable.values
        self.is_continuous = self.sample_axis.continuous
        self.dtype = self.sample_axis.values.dtype
        self.low, self.high = np.sort(self.sample_axis.values)[[0, -1]].tolist()
        if isinstance(variable, ContinuousActionAxis):  # bounds that depend on the state are checked as legality
            self.low = -np.inf if callable(variable.low) else float(variable.low)
            self.high = np.inf if callable(variable.high) else float(variable.high)
        distinct_count = self.size if self._range is not None else np.unique(self.sample_axis.values).size
        self._is_interval = self.is_continuous or (
            self.dtype.kind in "bi" and self.high - self.low + 1 == distinct_count
        )

    def get_values(self, indices: Array) -> Array:
        return (
            self.sample_axis.values[indices] if self._range is None else self._range.start + self._range.step * indices
        )

    def snap(self, values: Array) -> tuple[Array, Array | None]:
        """Return the members nearest to `values`, and the mask of those that are not members, or None if all are."""
        if self._is_interval and values.dtype == self.dtype and is_within(values, self.low, self.high):
            return values, None
        members, is_outside = self._find_members(values)
        return members, is_outside if is_outside.any() else None

    def is_superset(self, other: Domain) -> bool:
        """Return whether `snap` leaves every value of `other` unchanged."""
        if self.dtype != other.dtype:
            return False
        if self._is_interval:
            return self.low <= other.low and other.high <= self.high
        if other.values is None or other.is_continuous:
            return other is self
        return np.array_equal(self.snap(other.values)[0], other.values)

    def _find_members(self, values: Array) -> tuple[Array, Array]:
        axis = self.sample_axis
        if values.dtype.kind not in "biuf" or not (self.is_continuous or self._range is not None):
            indices, is_outside = axis.find_nearest(values)
            return axis.values[indices], is_outside
        if self._range is None:
            is_outside = ~((values >= self.low - axis.tolerance) & (values <= self.high + axis.tolerance))
            return np.where(is_outside, self.low, np.clip(values.astype(np.float64), self.low, self.high)), is_outside
        rounded = np.rint(values) if values.dtype.kind == "f" else values.astype(np.int64)
        is_inside = (rounded >= self.low) & (rounded <= self.high)
        integers = np.where(is_inside, rounded, self.low).astype(np.int64)
        is_inside &= np.abs(values - integers) <= _INTEGER_ATOL
        if not self._is_interval:
            is_inside &= (integers - self.low) % self._range.step == 0
        return np.where(is_inside, integers, self.low), ~is_inside


def is_within(values: Array, low: float, high: float) -> bool:
    """Return whether all `values` lie from `low` to `high`, which NaN does not."""
    if values.dtype in _KERNEL_DTYPES and values.ndim == 1 and values.flags.carray:  # so only two kernels are compiled
        return _count_within(values, low, high) == values.size
    return not values.size or bool(low <= values.min() and values.max() <= high)


@kernel
def _count_within(values: Array, low: float, high: float) -> int:
    count = 0
    for index in range(values.size):
        count += (values[index] >= low) & (values[index] <= high)
    return count


def build_domains(variables: Mapping[str, GridAxis | range]) -> dict[str, Domain]:
    return {name: Domain(name, variable) for name, variable in variables.items()}


def build_sample_grid(type_name: str, domains: Mapping[str, Domain]) -> VariableGrid:
    return VariableGrid(type_name, [domain.sample_axis for domain in domains.values()])


def get_joint_shape(*groups: Columns) -> tuple[int, ...]:
    """Return the shape to which all columns broadcast."""
    shapes = {column.shape for columns in groups for column in columns.values()}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def broadcast_column(column: Array, shape: tuple[int, ...]) -> Array:
    """Return `np.broadcast_to(column, shape)`, which takes microseconds even if the shape is the same."""
    return column if column.shape == shape else np.broadcast_to(column, shape)


def get_first_entry(column: Array, mask: Array) -> Array:
    """Return the entry of `column` at the first point where `mask`, which has the joint shape, is true."""
    return np.broadcast_to(column, mask.shape)[np.unravel_index(mask.argmax(), mask.shape)]


def describe_first_point(
    mask: Array, states: Columns, actions: Columns = NO_COLUMNS, shocks: Columns = NO_COLUMNS
) -> str:
    """Return text that names the first point where `mask`, which has the joint shape, is true."""

    def format_values(columns: Columns) -> str:
        return ", ".join(f"{name}={get_first_entry(column, mask).item()!r}" for name, column in columns.items())

    variables = {name: column for name, column in states.items() if not name.startswith(PARAMETER_PREFIX)}
    parameters = {name.removeprefix(PARAMETER_PREFIX): states[name] for name in states if name not in variables}
    groups = {"state": variables, "action": actions, "shock": shocks, "the rule's parameters": parameters}
    return ", ".join(f"{role} ({format_values(columns)})" for role, columns in groups.items() if columns)
