"""Topological policy iteration: each strongly connected component is solved after those that it leads to.

A state on no cycle takes one backup. A small component gets exact policy iteration in compiled code, and a large one
gets policy iteration with an iterative linear solver. The only guarantee is that the policy is proper: the caller
bounds the error of the values.
"""

import numpy as np

from grapery.core.arrays import Array
from grapery.linalg.graph import build_graph, find_strongly_connected_components
from grapery.linalg.linear_solver import ChainSolver
from grapery.linalg.ragged_model import RaggedModel
from grapery.models.dynamics import SparseDynamics
from grapery.solvers.convergence import EVALUATION_TOLERANCE_FRACTION
from grapery.solvers.decomposition.kernels import (
    SEGMENT_ACYCLIC,
    SEGMENT_DIRECT,
    SEGMENT_DIRECT_FROM_PROPER_POLICY,
    SEGMENT_ITERATIVE,
    SwitchTolerance,
    allocate_component_workspace,
    compute_mean_bandwidth,
    solve_segments,
)
from grapery.solvers.decomposition.large_component import IterativeComponentSolver
from grapery.solvers.decomposition.proper_policy import UNASSIGNED_ROW
from grapery.solvers.decomposition.quotient import sort_states_by_component
from grapery.solvers.decomposition.value_iteration import ValueIterationSolver

TIE_RTOL = 2.0**-44  # a smaller relative improvement may be the solver's own error
_SEGMENTS_PER_CALL = 2000  # compiled code cannot be interrupted by Ctrl-C

# These were set on benchmarks/storm.py and benchmarks/growth.py.
_MAX_DIRECT_STATES = 10_000  # LU factorization is always tried on a component up to this size
_MAX_DIRECT_BANDWIDTH = 4  # and on a larger one up to this mean bandwidth
_MAX_DISCOUNTED_COLD_START_STATES = 500  # if every row can terminate, a larger one needs `build_proper_policy`
_MAX_SEARCH_ENTRIES_PER_STATE = 60  # with more, a graph search costs as much as many backups
_MAX_SMALL_COMPONENT_FRACTION = 0.25  # of the states


class SlowSweepsError(Exception):
    """The first attempt at value iteration failed, and policy iteration needs another order of the states."""


class DecompositionSolver:
    """Solves the `model` of a `QuotientModel` for any rewards.

    With `center`, no component may lead to another, and each one's values are computed only up to a constant. With
    `try_sweeps`, a large component first gets value iteration.

    Attributes:
        cycle_rows: the rows of a closed class that a policy improvement would have entered, if there was one.
        has_used_sweeps: whether value iteration has solved a component.
    """

    def __init__(
        self, model: RaggedModel, component_offsets: Array, center: bool = False, try_sweeps: bool = False
    ) -> None:
        self.try_sweeps = try_sweeps
        self.has_used_sweeps = False
        self._was_called = False
        self.model = model
        self.component_offsets = component_offsets
        self.cycle_rows: Array | None = None
        self._center = center
        self._segments = _build_segments(model, component_offsets)
        is_direct = (self._segments[:, 2] != SEGMENT_ACYCLIC) & (self._segments[:, 2] != SEGMENT_ITERATIVE)
        first, last, _ = self._segments[is_direct].T
        entry_counts = model.rows.stop[model.row_offsets[last] - 1] - model.rows.start[model.row_offsets[first]]
        max_states = int((last - first).max(initial=0))
        self._workspace = allocate_component_workspace(max_states, int(entry_counts.max(initial=0)))
        self._chain_solvers: dict[int, ChainSolver] = {}  # by segment, so that later solves reuse the preconditioners
        self._sweep_solvers: dict[int, ValueIterationSolver] = {}

    def solve(
        self,
        rewards: Array,
        policy: Array,
        target_residual: float = 0.0,
        tie_rtol: float = TIE_RTOL,
        max_magnitude: float = np.inf,
    ) -> Array | None:
        """Return the optimal values to about `target_residual`, or None if they overflow or reach `max_magnitude`.

        `policy` is the initial policy and is improved in place. It holds each state's row, or `UNASSIGNED_ROW`
        throughout a component. With a finite `max_magnitude`, only the values matter, and it may end improper.
        """
        is_first_call = not self._was_called
        self._was_called = True
        v = np.zeros(policy.size)
        rewards = rewards.copy() if self._center else rewards
        tolerance = SwitchTolerance(float(target_residual), tie_rtol)
        index = 0
        while index < len(self._segments):
            batch = self._segments[: index + _SEGMENTS_PER_CALL]
            index = solve_segments(self.model, rewards, batch, index, tolerance, v, policy, self._workspace)
            if index == len(batch):
                continue
            first, last, strategy = batch[index].tolist()
            component = IterativeComponentSolver(self.model, rewards, range(first, last), v, policy)
            if strategy == SEGMENT_DIRECT_FROM_PROPER_POLICY and policy[first] == UNASSIGNED_ROW:
                component.reset_to_proper_policy()
                continue
            batch[index, 2] = SEGMENT_ITERATIVE  # later solves skip the direct attempt
            # A segment has a chain solver only after the sweeps have failed on it.
            if self.try_sweeps and index not in self._chain_solvers:
                if index not in self._sweep_solvers:
                    self._sweep_solvers[index] = ValueIterationSolver(self.model, component.states)
                if component.try_value_iteration(self._sweep_solvers[index], tolerance, max_magnitude == np.inf):
                    self.has_used_sweeps = True
                    index += 1
                    continue
            if self.try_sweeps and is_first_call and not self.has_used_sweeps:
                raise SlowSweepsError
            chain_solver = self._chain_solvers.setdefault(index, ChainSolver(1.0, False))
            is_bounded = component.solve(chain_solver, tolerance, max_magnitude, self._center)
            if component.cycle_rows is not None:
                self.cycle_rows = component.cycle_rows
            if not is_bounded:
                return None
            index += 1
        return v if max(v.max(), -v.min()) < max_magnitude else None


def allocate_unassigned_policy(model: RaggedModel) -> Array:
    """Return the policy that makes `DecompositionSolver.solve` start cold."""
    return np.full(model.row_offsets.size - 1, UNASSIGNED_ROW, np.uint32)


def has_only_small_components(dynamics: SparseDynamics) -> bool:
    """Return whether every strongly connected component is small, or False if finding them would cost too much."""
    n_states, n_actions = dynamics.shape
    if dynamics.rows.traversal_cost > _MAX_SEARCH_ENTRIES_PER_STATE * n_states:
        return False
    components = find_strongly_connected_components(build_graph(dynamics.rows, n_actions))
    return components.sizes.max() <= _MAX_SMALL_COMPONENT_FRACTION * n_states


def solve_discounted_by_components(dynamics: SparseDynamics, tolerance: float) -> Array | None:
    """Return an estimate of the optimal values [S] below discount 1, or None if they overflow."""
    quotient = sort_states_by_component(dynamics, dynamics.rewards)
    solver = DecompositionSolver(quotient.model, quotient.component_offsets)
    target_residual = EVALUATION_TOLERANCE_FRACTION * tolerance * (1 - dynamics.discount)
    v = solver.solve(quotient.rewards, allocate_unassigned_policy(quotient.model), target_residual)
    return None if v is None else v[quotient.state_map]


def _build_segments(model: RaggedModel, component_offsets: Array) -> Array:
    """Return (first state, last state + 1, strategy) for each cyclic component and each acyclic range between them."""
    cyclic = np.flatnonzero(np.diff(component_offsets) > 1)
    cyclic_bounds = np.column_stack([component_offsets[cyclic], component_offsets[cyclic + 1]]).ravel()
    bounds = np.concatenate([[0], cyclic_bounds, component_offsets[-1:]])
    strategies = np.resize([SEGMENT_ACYCLIC, SEGMENT_DIRECT], bounds.size - 1)
    segments = np.column_stack([bounds[:-1], bounds[1:], strategies]).astype(np.int64)
    is_discounted = model.termination_probability.all()
    max_cold_start_states = _MAX_DISCOUNTED_COLD_START_STATES if is_discounted else _MAX_DIRECT_STATES
    for index in np.flatnonzero((strategies == SEGMENT_DIRECT) & (np.diff(bounds) > max_cold_start_states)):
        first, last, _ = segments[index]
        is_direct = (
            last - first <= _MAX_DIRECT_STATES or compute_mean_bandwidth(model, first, last) <= _MAX_DIRECT_BANDWIDTH
        )
        segments[index, 2] = SEGMENT_DIRECT_FROM_PROPER_POLICY if is_direct else SEGMENT_ITERATIVE
    return segments[segments[:, 1] > segments[:, 0]]
