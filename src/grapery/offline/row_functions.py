"""Calls of a user's function on a log's rows, and the parsing of its decisions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from grapery.core.array_validation import SUM_TOLERANCE, require_all, validate_shape
from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.labels import Labels, find_label_indices, format_label_preview, to_builtin
from grapery.logs.log import is_categorical
from grapery.offline.evaluation_states import EvaluationStates
from grapery.policies.functions import DecisionParser

_PROBE_ROW_COUNTS = (7, 11, 13)  # a probe must differ from the numbers of columns and actions, to identify its axis


def parse_decisions(decisions: Sequence[object], actions: Labels, name: str) -> Array:
    """Return probabilities [M, A], parsing each distinct decision once."""
    keys = [tuple(item.items()) if isinstance(item, Mapping) else to_builtin(item) for item in decisions]
    distinct_decisions = dict(zip(keys, decisions, strict=True))
    key_indices = {key: index for index, key in enumerate(distinct_decisions)}
    parser = DecisionParser(actions, name)
    distinct_rows = np.array([parser.to_probabilities(item) for item in distinct_decisions.values()])
    return distinct_rows[[key_indices[key] for key in keys]]


class NamedRow:
    """One row of a log, whose cells are read by name, as attributes, or by position."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, column_indices: Mapping[str, int], cells: tuple[object, ...]) -> None:
        self._column_indices = column_indices
        self._cells = cells

    def __getitem__(self, key: str | int | slice) -> object:
        return self._cells[self._column_indices[key] if isinstance(key, str) else key]

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or name not in self._column_indices:
            raise AttributeError(name)
        return self[name]

    def __len__(self) -> int:
        return len(self._cells)

    def keys(self) -> Iterable[str]:
        return self._column_indices.keys()

    def get(self, name: str, default: object = None) -> object:
        return self[name] if name in self._column_indices else default

    def __contains__(self, name: object) -> bool:
        return name in self._column_indices

    def __eq__(self, other: object) -> NoReturn:
        # Otherwise a function of the state would accept a row, and take the same branch for all of them.
        raise TypeError("a row is not a label; compare one of its cells")


Mapping.register(NamedRow)  # so that `case {"age": 30}` matches a row


def iterate_named_rows(columns: Mapping[str, Array]) -> Iterator[NamedRow]:
    column_indices = {name: index for index, name in enumerate(columns)}
    cells_by_row = zip(*(column.tolist() for column in columns.values()), strict=True)
    return (NamedRow(column_indices, cells) for cells in cells_by_row)


class RowFunctionCaller:
    """Calls a function on all rows as an array or a frame, on one row, or on one state: the first that it accepts.

    Each row gets a separate result, so a function that draws its action is sampled row by row.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        states: EvaluationStates,
        takes_step: bool,
        actions: Labels,
        name: str = "policy",
    ) -> None:
        self._function = function
        self._states = states
        self._takes_step = takes_step
        self._actions = actions
        self._name = name
        self._columns = states.schema.decode_matrix(states.x)

    def compute_probabilities(self) -> Array:
        """Return the probabilities [M, A] in the evaluation states."""
        states = self._states
        callers: dict[str, Callable[[Array], Any]] = {
            "an array of all rows": self._call_on_array,
            "a frame": self._call_on_frame,
            "one row": self._call_on_rows,
        }
        if states.log.has_states:
            callers["one state"] = self._call_on_states
        axis_sizes = len(self._actions), len(states.log.feature_names), len(states.schema.names)
        probe_size = min({*_PROBE_ROW_COUNTS, sum(axis_sizes) + 1} - set(axis_sizes))
        probe_rows = np.arange(probe_size) % len(states)
        failures = []
        for description, call in callers.items():
            try:
                _require_result_count(call(probe_rows), probe_size)
            except Exception as error:  # a function that is written for another argument can raise anything
                failures.append(f"on {description}, {type(error).__name__}: {str(error)[:120]}")
            else:
                return self._parse_results(call(np.arange(len(states))))
        raise InputError(
            f"the {self._name} cannot be called ({'; '.join(failures)}). Pass a function from a row to an action, "
            f"or from features [N, D] to probabilities [N, {len(self._actions)}]; the columns are "
            f"{format_label_preview(states.schema.names)}"
        )

    def _select_columns(self, rows: Array) -> dict[str, Array]:
        return {name: column[rows] for name, column in self._columns.items()}

    def _call_on_batch(self, batch: object, rows: Array) -> Any:
        return self._function(batch, self._states.step[rows]) if self._takes_step else self._function(batch)

    def _call_on_items(self, items: Iterator[object], rows: Array) -> list[object]:
        steps = [self._states.step[rows].tolist()] if self._takes_step else []
        return list(map(self._function, items, *steps, strict=False))

    def _call_on_array(self, rows: Array) -> Any:
        """Pass floats [N, D], or objects if a feature is text."""
        log = self._states.log
        if not any(map(is_categorical, log.categories)):
            return self._call_on_batch(self._states.x[rows, : len(log.feature_names)], rows)
        return self._call_on_batch(np.column_stack([self._columns[name][rows] for name in log.feature_names]), rows)

    def _call_on_frame(self, rows: Array) -> Any:
        import pandas

        return self._call_on_batch(pandas.DataFrame(self._select_columns(rows)).infer_objects(), rows)

    def _call_on_rows(self, rows: Array) -> list[object]:
        return self._call_on_items(iterate_named_rows(self._select_columns(rows)), rows)

    def _call_on_states(self, rows: Array) -> list[object]:
        labels = self._states.log.states
        return self._call_on_items((labels[state] for state in self._states.state[rows].tolist()), rows)

    def _parse_results(self, results: Any) -> Array:
        """Return probabilities [M, A] from a decision for each row, or from an array or frame of probabilities."""
        row_count = len(self._states)
        _require_result_count(results, row_count)
        if hasattr(results, "sort_index") and (ordered := results.sort_index()).index.tolist() == [*range(row_count)]:
            results = ordered  # the function may have sorted the frame
        if hasattr(results, "columns"):
            column_order = find_label_indices(self._actions, list(results.columns))
            results = np.asarray(results)[:, column_order] if column_order.min() >= 0 else results
        if isinstance(results, list):
            return parse_decisions(results, self._actions, self._name)
        if (array := np.asarray(results)).ndim == 1:
            return parse_decisions(array.tolist(), self._actions, self._name)
        description = "a row of probabilities, in the order of log.actions, for each row of features"
        table = validate_shape(array, "policy(features)", (row_count, len(self._actions)), description)
        totals = table.sum(1)
        is_distribution = (table >= 0).all(1) & (np.abs(totals - 1) <= SUM_TOLERANCE)
        require_all(is_distribution, totals, "the sum of policy(features)", "return probabilities that sum to 1")
        return table


def _require_result_count(results: Any, row_count: int) -> None:
    if isinstance(results, str | Mapping) or not hasattr(results, "__len__") or len(results) != row_count:
        raise ValueError(f"it returns {results!r:.40} for {row_count} rows")
