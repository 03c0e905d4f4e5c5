"""Compiled kernels of topological policy iteration: Gauss-Seidel sweeps, and exact solves of small components.

A policy is an array [S] of row indices into a `RaggedModel`. A segment is a range of consecutive states that is solved
in one way.
"""

from typing import NamedTuple

import numpy as np

from grapery.core.arrays import Array, make_read_only
from grapery.core.jit import inline_kernel, int64, kernel, uint64
from grapery.core.memory import MAX_INDEX
from grapery.linalg.graph import (
    StronglyConnectedComponents,
    TransitionGraph,
    allocate_components,
    list_successors,
    run_tarjan_search,
)
from grapery.linalg.incomplete_lu import (
    MIN_PIVOT,
    LUFactors,
    LUWorkspace,
    allocate_lu_factors,
    allocate_lu_workspace,
    fill_lu_factors,
    solve_lu,
)
from grapery.linalg.preconditioner import fill_permuted_rows
from grapery.linalg.ragged_model import RaggedModel, Subproblem, allocate_subproblem, fill_subproblem
from grapery.linalg.sparse import SparseRows
from grapery.solvers.decomposition.proper_policy import UNASSIGNED_ROW

# A component that exceeds one of these limits goes to the iterative solver. They were set on benchmarks/storm.py.
_LU_OPERATIONS_PER_ENTRY = 20
_LU_BASE_OPERATIONS = 100_000  # about the call overhead of the iterative solver
_LU_FILL_RATIO = 8  # entries of the factors, for each entry of the chain
_MAX_DIRECT_ITERATIONS = 50  # of policy iteration, and of the sweeps that find its initial policy

FORCING_TERM = 0.01  # the fraction of its residual that an evaluation may leave while the policy changes

SEGMENT_ACYCLIC = 0  # states on no cycle, which take one backup each
SEGMENT_DIRECT = 1  # a component whose policies are evaluated by LU factorization
SEGMENT_DIRECT_FROM_PROPER_POLICY = 2  # the same, from an initial policy that the caller builds
SEGMENT_ITERATIVE = 3  # a component that the caller solves


class SwitchTolerance(NamedTuple):
    """The improvement that a state needs to switch rows, so that rounding error cannot break ties."""

    absolute: float
    relative: float


class ComponentWorkspace(NamedTuple):
    """Buffers for evaluating a policy on one small component.

    The linear algebra kernels are compiled for read-only arrays, so three fields are read-only views of others.
    """

    chain: Subproblem
    graph: TransitionGraph  # a view of `chain.rows`
    ordered: Subproblem  # `chain`, permuted to block triangular form
    ordered_rows: SparseRows  # a view
    ordered_termination: Array  # a view
    components: StronglyConnectedComponents
    factors: LUFactors
    lu_workspace: LUWorkspace
    tarjan_buffer: Array
    successor_offsets: Array
    successors: Array
    solution: Array


def allocate_component_workspace(n_states: int, n_entries: int) -> ComponentWorkspace:
    chain = allocate_subproblem(n_states, n_entries)
    ordered = allocate_subproblem(n_states, n_entries)
    factor_capacity = min(n_states**2 + n_entries, _LU_FILL_RATIO * n_entries + _LU_BASE_OPERATIONS, MAX_INDEX)
    return ComponentWorkspace(
        chain=chain,
        graph=TransitionGraph(np.arange(n_states + 1, dtype=np.uint32), _make_read_only_view(chain.rows)),
        ordered=ordered,
        ordered_rows=_make_read_only_view(ordered.rows),
        ordered_termination=make_read_only(ordered.termination_probability.view()),
        components=allocate_components(n_states),
        factors=allocate_lu_factors(n_states, factor_capacity),
        lu_workspace=allocate_lu_workspace(n_states),
        tarjan_buffer=np.empty((5, n_states), np.uint32),
        successor_offsets=np.empty(n_states + 1, np.uint32),
        successors=np.empty(n_entries, np.uint32),
        solution=np.empty(n_states),
    )


def _make_read_only_view(rows: SparseRows) -> SparseRows:
    return SparseRows(*(make_read_only(array.view()) for array in rows))


@inline_kernel
def compute_row_value(model: RaggedModel, rewards: Array, row: int, v: Array) -> float:
    """Return the value of repeating `row` until it leaves its state."""
    total = rewards[row]
    for k in range(model.rows.start[row], model.rows.stop[row]):
        total += model.rows.data[k] * v[model.rows.columns[k]]
    return total / model.exit_probability[row]


@inline_kernel
def find_best_row(
    model: RaggedModel, rewards: Array, s: int, tolerance: SwitchTolerance, v: Array, policy: Array
) -> tuple[int, float]:
    """Return the best row of state `s` and its value. The row in `policy` wins within `tolerance`."""
    current_row = best_row = model.row_offsets[s] if policy[s] == UNASSIGNED_ROW else policy[s]
    best_q = compute_row_value(model, rewards, current_row, v)
    for row in range(model.row_offsets[s], model.row_offsets[s + uint64(1)]):
        if row != current_row:
            q = compute_row_value(model, rewards, row, v)
            if q > best_q + tolerance.absolute:
                magnitude = abs(q) + abs(rewards[row]) / model.exit_probability[row]
                if q > best_q + tolerance.absolute + tolerance.relative * magnitude:
                    best_q = q
                    best_row = row
    return best_row, best_q


@kernel
def run_gauss_seidel_sweep(
    model: RaggedModel,
    rewards: Array,
    first: int,
    last: int,
    backward: bool,
    tolerance: SwitchTolerance,
    v: Array,
    policy: Array,
) -> int:
    """Back up `v` and improve `policy` in place over the states `first:last`. Return how many states switched."""
    switch_count = 0
    for offset in range(last - first):
        s = uint64(last - 1 - offset if backward else first + offset)
        best_row, best_q = find_best_row(model, rewards, s, tolerance, v, policy)
        v[s] = best_q
        switch_count += best_row != policy[s]
        policy[s] = best_row
    return switch_count


@kernel
def compute_policy_residuals(
    model: RaggedModel, rewards: Array, first: int, v: Array, policy: Array, out: Array
) -> tuple[float, float]:
    """Write T_pi v - v into `out` for the states from `first` on, where a backup runs until it leaves the state.

    Return the maximum of |out|, and the maximum absolute residual of a single step. The sums are over differences of
    values, so they stay accurate where those are small relative to the values.
    """
    rows = model.rows
    max_residual = max_step_residual = 0.0
    for i in range(out.size):
        value = v[first + i]
        row = policy[first + i]
        step_residual = rewards[row] - model.termination_probability[row] * value
        for k in range(rows.start[row], rows.stop[row]):
            step_residual += rows.data[k] * (v[rows.columns[k]] - value)
        out[i] = step_residual / model.exit_probability[row]
        max_residual = max(max_residual, abs(out[i])) if np.isfinite(out[i]) else np.inf
        max_step_residual = max(max_step_residual, abs(step_residual))
    return max_residual, max_step_residual


@kernel
def compute_mean_bandwidth(model: RaggedModel, first: int, last: int) -> float:
    """Return the mean of |successor - state| over the transitions inside the component `first:last`."""
    total_distance = 0.0
    transition_count = 0
    for s in range(first, last):
        for k in range(model.rows.start[model.row_offsets[s]], model.rows.stop[model.row_offsets[s + 1] - 1]):
            if model.rows.columns[k] >= first:
                total_distance += abs(int64(model.rows.columns[k]) - s)
                transition_count += 1
    return total_distance / max(transition_count, 1)


@kernel
def solve_segments(
    model: RaggedModel,
    rewards: Array,
    segments: Array,
    index: int,
    tolerance: SwitchTolerance,
    v: Array,
    policy: Array,
    workspace: ComponentWorkspace,
) -> int:
    """Solve `segments[index:]` in order. Return the index of the first that the caller must handle, or their count.

    Each row of `segments` is (first state, last state + 1, strategy).
    """
    # Computed Booleans, since Numba would compile the sweep again for each literal.
    forward = index < 0
    backward = index >= 0
    while index < len(segments):
        first = segments[index, 0]
        last = segments[index, 1]
        strategy = segments[index, 2]
        if strategy == SEGMENT_ACYCLIC:
            run_gauss_seidel_sweep(model, rewards, first, last, forward, tolerance, v, policy)
            index += 1
            continue
        is_cold_start = policy[first] == UNASSIGNED_ROW
        if strategy == SEGMENT_ITERATIVE or (is_cold_start and strategy == SEGMENT_DIRECT_FROM_PROPER_POLICY):
            return index
        has_policy = not is_cold_start or _initialize_proper_policy(model, rewards, first, last, v, policy)
        if not (has_policy and _evaluate_policy(model, rewards, first, last, v, policy, workspace)):
            policy[first] = UNASSIGNED_ROW if is_cold_start else policy[first]
            return index
        for iteration in range(_MAX_DIRECT_ITERATIONS):
            if not run_gauss_seidel_sweep(model, rewards, first, last, forward, tolerance, v, policy):
                break
            run_gauss_seidel_sweep(model, rewards, first, last, backward, tolerance, v, policy)
            is_last_iteration = iteration == _MAX_DIRECT_ITERATIONS - 1
            if is_last_iteration or not _evaluate_policy(model, rewards, first, last, v, policy, workspace):
                return index
        index += 1
    return index


@kernel
def _initialize_proper_policy(
    model: RaggedModel, rewards: Array, first: int, last: int, v: Array, policy: Array
) -> bool:
    """Assign each state a row that can terminate or reach an assigned state. Return whether every state has one.

    The scores, which are written into `v`, are those of `build_proper_policy`, computed by sweeps instead of a heap.
    """
    rows = model.rows
    for s in range(first, last):
        v[s] = -np.inf
    unassigned_count = last - first
    for sweep in range(_MAX_DIRECT_ITERATIONS):
        for offset in range(last - first):
            s = last - 1 - offset if sweep % 2 else first + offset
            if v[s] > -np.inf:
                continue
            best_score = -np.inf
            for row in range(model.row_offsets[s], model.row_offsets[s + 1]):
                total = rewards[row]
                assigned_probability = model.termination_probability[row]
                for k in range(rows.start[row], rows.stop[row]):
                    if v[rows.columns[k]] > -np.inf:
                        total += rows.data[k] * v[rows.columns[k]]
                        assigned_probability += rows.data[k]
                if assigned_probability > 0:
                    score = total / assigned_probability
                    if score - 1e-9 * abs(score) > best_score:  # so that rounding cannot break ties
                        best_score = score
                        policy[s] = row
            v[s] = best_score
            unassigned_count -= best_score > -np.inf
        if not unassigned_count:
            return True
    return False


@kernel
def _evaluate_policy(
    model: RaggedModel, rewards: Array, first: int, last: int, v: Array, policy: Array, workspace: ComponentWorkspace
) -> bool:
    """Write the policy's exact values into `v[first:last]`. Return False if it is improper or its LU is too costly."""
    n_states = last - first
    chain = workspace.chain
    ordered = workspace.ordered
    offsets = workspace.successor_offsets
    n_entries = int64(fill_subproblem(model, rewards, policy[first:last], first, v, chain))

    # Permute the chain to block triangular form, so that only the diagonal blocks are factorized.
    graph = TransitionGraph(workspace.graph.row_offsets[: n_states + 1], workspace.graph.rows)
    list_successors(graph, 0.0, offsets, workspace.successors)
    components = workspace.components
    n_blocks = run_tarjan_search(offsets[: n_states + 1], workspace.successors, components, workspace.tarjan_buffer)
    order = components.order[:n_states]
    fill_permuted_rows(graph.rows, order, offsets, ordered.rows)
    for i in range(n_states):
        ordered.rewards[i] = chain.rewards[order[i]]
        ordered.termination_probability[i] = chain.termination_probability[order[i]]

    _, row_offsets, columns, weights, inverse_pivots = workspace.factors
    factors = LUFactors(components.offsets[: n_blocks + 1], row_offsets, columns, weights, inverse_pivots)
    budget = _LU_OPERATIONS_PER_ENTRY * n_entries + _LU_BASE_OPERATIONS
    termination = workspace.ordered_termination
    if fill_lu_factors(workspace.ordered_rows, termination, 1.0, 0.0, budget, factors, workspace.lu_workspace) < 0:
        return False
    solve_lu(factors, ordered.rewards, workspace.solution)
    for i in range(n_states):
        if not (np.isfinite(workspace.solution[i]) and inverse_pivots[i] < 0.5 / MIN_PIVOT):
            return False
    for i in range(n_states):
        v[first + order[i]] = workspace.solution[i]
    return True
