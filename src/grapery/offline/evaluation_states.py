"""The states in which a policy and its values are needed: a log's rows, and their successors."""

from functools import cached_property

import numpy as np

from grapery.core.arrays import Array, find_unique_with_inverse
from grapery.logs.features import build_covariate_matrix, build_feature_schema
from grapery.logs.log import Log

_MIN_ROWS_PER_CELL = 30
_PROBE_ROWS = 2000  # enough to detect a continuous column


class EvaluationStates:
    """The states of the log's N rows, and then the successors that are not rows themselves: M in all.

    Attributes:
        x: the covariates [M, D]. If `is_time_indexed`, the step is an extra column after those of `schema`.
        next_index: [N], the index of each row's successor, or of the row itself if it has none.
        source_row: [M], the row that each state comes from.
    """

    def __init__(self, log: Log, is_time_indexed: bool = False) -> None:
        self.log = log
        self.is_time_indexed = is_time_indexed
        self.schema = build_feature_schema(log)
        rows = np.arange(len(log))
        last_rows = np.flatnonzero(log.truncated & log.complete_mask)
        self.next_index = rows + ~(log.terminated | log.truncated)
        self.next_index[last_rows] = len(log) + np.arange(last_rows.size)
        self.source_row = np.append(rows, last_rows)
        self.step = np.append(log.step, log.step[last_rows] + 1)
        self.state = np.append(log.state, log.next_state[last_rows])
        features = np.empty((self.state.size, 0)) if log.features is None else log.features
        if log.next_features is not None and last_rows.size:
            features = np.concatenate([features, log.next_features[last_rows]])
        self.x = build_covariate_matrix(log, features, self.state)
        if is_time_indexed:
            self.x = np.column_stack([self.x, self.step])

    def __len__(self) -> int:
        return len(self.x)

    @cached_property
    def cells(self) -> Array | None:
        """An index [M] of each combination of covariates, or None unless all are frequent enough for a table."""
        cells = np.zeros(len(self), np.int64)
        max_cells = len(self) // _MIN_ROWS_PER_CELL
        for column in self.x.T:
            if np.unique(column[:_PROBE_ROWS]).size > min(max_cells, _PROBE_ROWS // 2):
                return None
            values, codes = np.unique(column, return_inverse=True)
            cells = find_unique_with_inverse(cells * values.size + codes)[1].astype(np.int64)
            if cells.max() >= max_cells:
                return None
        return cells if np.bincount(cells).min() >= _MIN_ROWS_PER_CELL else None

    def to_tabular_log(self) -> Log:
        """Return the log whose states are the cells."""
        log, cells = self.log, self.cells
        assert cells is not None
        next_state = np.where(log.complete_mask, cells[self.next_index], -1)
        labels = range(cells.max() + 1)
        return log.drop_features(states=labels, state=cells[: len(log)], next_state=next_state, state_names=())
