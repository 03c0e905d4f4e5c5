"""Gauss-Seidel value iteration on one large component, which is tried before policy iteration.

In depth-first postorder, only the back edges, which close a cycle, read a stale value. Where episodes take few of
those, as in a protocol that rarely retries, the sweeps converge in less time than a few factorizations take.

A sweep is a function of the values at the back edges' targets, so only those need to converge. Under one policy they
depend only on the states that they reach, so the sweeps that evaluate a policy skip all other states.
"""

import numpy as np

from grapery.core.arrays import UNIT_ROUNDOFF, Array
from grapery.core.jit import kernel, uint64
from grapery.linalg.ragged_model import RaggedModel
from grapery.solvers.decomposition.kernels import (
    FORCING_TERM,
    SwitchTolerance,
    compute_row_value,
    run_gauss_seidel_sweep,
)

# The sweeps continue while their total change shrinks by this ratio over each window.
# Set on benchmarks/storm.py and benchmarks/solver_family.py.
_SWEEP_WINDOW = 5
_LONG_SWEEP_WINDOW = 30  # after one successful solve, since a change may have to cross many back edges in turn
_MAX_CHANGE_RATIO = 0.35


class ValueIterationSolver:
    """Solves the component `states` of `model` for any rewards."""

    def __init__(self, model: RaggedModel, states: range) -> None:
        self._model = model
        self._states = states
        self._is_target = np.zeros(len(states), np.bool_)
        _mark_back_edge_targets(model, states.start, self._is_target)
        self._targets = np.flatnonzero(self._is_target) + states.start
        self._window = _SWEEP_WINDOW

    def solve(self, rewards: Array, tolerance: SwitchTolerance, v: Array, policy: Array) -> bool:
        """Update `v` and `policy` at the states. Return True on convergence, or False as soon as it is slow."""
        first, last = self._states.start, self._states.stop
        monitor = _SweepMonitor(v, self._targets, self._window)
        while True:
            switch_count = run_gauss_seidel_sweep(self._model, rewards, first, last, False, tolerance, v, policy)
            max_change = monitor.record_sweep()
            if max_change <= monitor.get_threshold(tolerance.absolute):
                self._window = _LONG_SWEEP_WINDOW
                return True
            if monitor.is_slow:
                return False
            if not switch_count or monitor.sweep_count > _SWEEP_WINDOW:  # an earlier policy may well be improper
                target_change = max(tolerance.absolute, FORCING_TERM * max_change if switch_count else 0.0)
                if not self._evaluate_policy(rewards, target_change, v, policy):
                    return False
                monitor.record_values()

    def _evaluate_policy(self, rewards: Array, target_change: float, v: Array, policy: Array) -> bool:
        """Sweep the states that the targets reach under `policy`, and return whether they converged quickly."""
        is_reached = self._is_target.copy()
        _mark_reached_states(self._model, self._states.start, policy, is_reached)
        states = np.flatnonzero(is_reached) + self._states.start
        rows = policy.take(states)
        monitor = _SweepMonitor(v, self._targets, self._window)
        while not monitor.is_slow:
            _sweep_rows(self._model, rewards, states, rows, v)
            if monitor.record_sweep() <= monitor.get_threshold(target_change):
                return True
        return False


class _SweepMonitor:
    """Measures the change of `v` at `targets` in each sweep."""

    def __init__(self, v: Array, targets: Array, window: int) -> None:
        self.is_slow = False
        self._v = v
        self._targets = targets
        self._window = window
        self._total_changes: list[float] = []
        self.record_values()

    @property
    def sweep_count(self) -> int:
        return len(self._total_changes)

    def record_values(self) -> None:
        self._values = self._v.take(self._targets)

    def record_sweep(self) -> float:
        """Return the largest change since the values were last recorded, or NaN after an overflow."""
        previous_values = self._values
        self.record_values()
        with np.errstate(over="ignore", invalid="ignore"):
            changes = np.abs(self._values - previous_values)
            total_change = float(changes.sum())
        self._total_changes.append(total_change)
        recent_changes = self._total_changes[-1 - self._window :]
        has_stalled = self.sweep_count > self._window and total_change > _MAX_CHANGE_RATIO * max(recent_changes)
        self.is_slow = has_stalled or not total_change < np.inf
        return float(changes.max()) if total_change < np.inf else np.nan

    def get_threshold(self, target_change: float) -> float:
        """Return `target_change`, or the rounding error of the values if that is larger."""
        return max(target_change, 16 * UNIT_ROUNDOFF * float(np.abs(self._values).max()))


@kernel
def _mark_back_edge_targets(model: RaggedModel, first: int, is_target: Array) -> None:
    """Mark each state that an earlier state leads to. `is_target` is indexed from the state `first`."""
    rows = model.rows
    for s in range(uint64(first), uint64(first + is_target.size)):
        for k in range(rows.start[model.row_offsets[s]], rows.stop[model.row_offsets[s + uint64(1)] - 1]):
            if rows.columns[k] > s:
                is_target[rows.columns[k] - first] = True


@kernel
def _mark_reached_states(model: RaggedModel, first: int, policy: Array, is_reached: Array) -> None:
    """Close `is_reached` under `policy`. One pass suffices, since the back edges' targets are already marked."""
    rows = model.rows
    for index in range(is_reached.size - 1, -1, -1):
        if is_reached[index]:
            row = policy[first + index]
            for k in range(rows.start[row], rows.stop[row]):
                if rows.columns[k] >= first:
                    is_reached[rows.columns[k] - first] = True


@kernel
def _sweep_rows(model: RaggedModel, rewards: Array, states: Array, rows: Array, v: Array) -> None:
    for index in range(states.size):
        v[uint64(states[index])] = compute_row_value(model, rewards, rows[index], v)
