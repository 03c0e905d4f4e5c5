"""Conversion of data keyed by label (mappings, pandas objects, functions and sets of states) to arrays."""

from collections.abc import Iterable, Mapping
from keyword import iskeyword
from typing import Any, NoReturn

import numpy as np

from grapery.core.array_validation import require_unmasked, validate_shape
from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.grid import Interpolation, VariableGrid, make_record_type
from grapery.core.labels import Labels, find_label_indices, format_label_preview, interpolate_labels, to_builtin
from grapery.core.user_functions import evaluate_at_labels, evaluate_on_grid


def _has_pandas_index(data: object) -> bool:
    return hasattr(getattr(data, "index", None), "is_unique")


def _list_index_labels(index: Any) -> list[Any]:
    """Return the labels of a pandas index. Named levels give named tuples, which are matched by name."""
    names = tuple(index.names)
    is_field = (isinstance(name, str) and name.isidentifier() and not iskeyword(name) for name in names)
    if len(set(names)) == len(names) > 1 and all(is_field) and not any(name.startswith("_") for name in names):
        return list(map(make_record_type("State", names)._make, index))
    return list(index)


def align_to_labels(data: Any, *axes: Labels) -> Any:
    """Return `data` with each pandas axis that holds exactly the labels of `axes` reordered to match them."""
    for axis, labels in enumerate(axes[: data.ndim] if _has_pandas_index(data) else ()):
        indices = find_label_indices(labels, _list_index_labels(data.axes[axis]))
        if len(labels) == data.shape[axis] and (indices >= 0).all():
            data = data.take(indices, axis)
    return data


def convert_pandas_to_mapping(data: Any, name: str) -> Any:
    """Return a pandas object as a mapping from its index, which an array would lose; other `data` unchanged."""
    if not _has_pandas_index(data):
        return data
    if not data.index.is_unique:
        raise InputError(f"{name} has {data.index[data.index.duplicated()][0]!r} twice in its index; keep one")
    mapping = data.to_dict() if data.ndim == 1 else data.to_dict("index")
    return dict(zip(_list_index_labels(data.index), mapping.values(), strict=True))


def _tabulate_on_grid(data: Any, states: VariableGrid, name: str) -> Any:
    """Return values [S] from a function of a state or an array of the grid's shape; other `data` unchanged."""
    if callable(data):
        results = evaluate_on_grid(data, [states], ["value"], f"{name}(s)")
        if results is None or results.undefined:
            return evaluate_at_labels(data, [states], [np.arange(states.size)])
        return np.broadcast_to(results.values["value"], states.shape).ravel()
    return data.reshape(-1) if isinstance(data, np.ndarray) and data.shape == states.shape else data


def find_state_indices(labels: list[Any], states: Labels, name: str) -> Array:
    """Return the index of each of `labels`. Raises InputError for one that is not a state."""
    if isinstance(states, range) and set(map(type, labels)) <= {int} and all(map(states.__contains__, labels)):
        return (np.array(labels, np.int64) - states.start) // states.step
    try:
        indices = find_label_indices(labels, states)
    except TypeError:
        raise InputError(
            f"{name} holds something that cannot be a label; the states are {format_label_preview(states)}"
        ) from None
    if (indices < 0).any():
        reject_unknown_state(labels[int(indices.argmin())], states, name)
    return indices


def reject_unknown_state(label: object, states: Labels, name: str) -> NoReturn:
    if isinstance(states, VariableGrid) and (reason := states.describe_off_grid(label)):
        raise InputError(f"in {name}, {reason}")
    raise InputError(f"{name} names the state {label!r}; the model's states are {format_label_preview(states)}")


def interpolate_states(labels: list[Any], states: Labels, name: str) -> Interpolation:
    """Return the interpolation at `labels`, each of which must be a state or lie between states."""
    interpolation = interpolate_labels(labels, states)
    if interpolation.missing.any():
        reject_unknown_state(labels[int(interpolation.missing.argmax())], states, name)
    return interpolation


def distribute_state_weights(weights: Any, states: Labels, name: str) -> Any:
    """Return `tabulate_by_state(weights)`, dividing the weight of an off-grid state among its neighbours."""
    is_continuous = isinstance(states, VariableGrid) and states.is_continuous
    if not (is_continuous and isinstance(convert_pandas_to_mapping(weights, name), Mapping)):
        return tabulate_by_state(weights, states, name)
    weights = convert_pandas_to_mapping(weights, name)
    numbers = validate_shape(list(weights.values()), name, (len(weights),), "a number for each state")
    return interpolate_states(list(weights), states, name).scatter(numbers, len(states))


def tabulate_by_state(data: Any, states: Labels, name: str) -> Any:
    """Return values [S] from a function of a state or a mapping (0 if absent); other `data` unchanged."""
    if isinstance(states, VariableGrid):
        data = _tabulate_on_grid(data, states, name)
    if callable(data):
        return [data(state) for state in states]
    data = convert_pandas_to_mapping(data, name)
    if not isinstance(data, Mapping):
        return data
    indices = find_state_indices(list(data), states, name)
    numbers = validate_shape(list(data.values()), name, indices.shape, "a number for each state")
    return np.bincount(indices, numbers, len(states))


def parse_state_set(selection: Any, states: Labels, name: str) -> Array:
    """Return a mask [S] from one label, several labels, a Boolean mask, or a predicate on labels."""
    if callable(selection):
        return np.fromiter(map(bool, tabulate_by_state(selection, states, name)), np.bool_, len(states))
    require_unmasked(selection, name)
    if isinstance(selection, np.ndarray) and selection.dtype == np.bool_ and selection.shape == (len(states),):
        return selection.copy()
    labels = _list_selected_labels(selection, states, name)
    if labels and isinstance(labels[0], bool) and not isinstance(states[0], bool):
        if len(labels) != len(states):
            raise InputError(f"{name} has {len(labels):,} Booleans; pass one for each of the {len(states):,} states")
        return np.array(labels, np.bool_)
    if len(labels) == len(states) > 2 and all(label in (0, 1) for label in labels):
        raise InputError(f"{name} holds a 0 or a 1 for every state; pass True and False, or the states' labels")
    mask = np.zeros(len(states), np.bool_)
    mask[find_state_indices(labels, states, name)] = True
    return mask


def _list_selected_labels(selection: Any, states: Labels, name: str) -> list[Any]:
    """Return the labels in `selection`.

    A tuple, or a mapping from variable names, may be one label. Another mapping or a Boolean series is a mask by label.
    """
    if getattr(selection, "dtype", None) == np.bool_:
        selection = convert_pandas_to_mapping(selection, name)
    may_be_grid_label = isinstance(selection, Mapping | tuple)
    if may_be_grid_label and isinstance(states, VariableGrid) and states.find_index(selection, nearest=True) >= 0:
        return [selection]
    if isinstance(selection, Mapping):
        find_state_indices([to_builtin(state) for state in selection], states, name)
        return [to_builtin(state) for state, is_selected in selection.items() if is_selected]
    if not isinstance(selection, Iterable) or isinstance(selection, str | bytes) or getattr(selection, "ndim", 1) == 0:
        return [to_builtin(selection)]
    if isinstance(selection, tuple | frozenset) and find_label_indices([to_builtin(selection)], states)[0] >= 0:
        return [to_builtin(selection)]
    if isinstance(selection, np.ndarray) and selection.ndim == 1 and selection.dtype.kind in "iu":
        return selection.tolist()
    return [to_builtin(label) for label in (selection.tolist() if isinstance(selection, np.ndarray) else selection)]
