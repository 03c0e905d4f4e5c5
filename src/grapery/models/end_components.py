"""Maximal end components, almost-sure termination and absorbing states.

An end component is a set of states in which some policy stays forever and visits each of them.
"""

from typing import NamedTuple

import numpy as np

from grapery.core.arrays import Array, make_read_only
from grapery.core.jit import inline_kernel, int64, kernel, run_in_parallel, uint32, uint64
from grapery.linalg.graph import (
    StronglyConnectedComponents,
    TransitionGraph,
    build_graph,
    compute_attractor,
    find_exit_rows,
    find_invariant_set,
    find_strongly_connected_components,
)
from grapery.linalg.sparse import SparseRows, transpose_rows
from grapery.models.dynamics import SparseDynamics

_INITIAL_SEARCH_LIMIT = 64  # entries that one search for a small closed set may read; it quadruples each round


class EndComponents(NamedTuple):
    internal_rows: Array  # the mask of rows that stay in their state's end component
    representative: Array  # for each state, the first state of its end component, or itself if it is in none


class ClosedComponents(NamedTuple):
    """The states of the strongly connected components that no action leaves, with their component's properties."""

    states: Array
    can_terminate: Array
    is_absorbing: Array  # all its rewards are 0, and it has one state or never terminates


def find_end_components(
    graph: TransitionGraph, allowed: Array, components: StronglyConnectedComponents | None = None
) -> EndComponents:
    """Return the maximal end components of the rows in the mask `allowed`.

    `components` are those of `graph`, if they are already known.
    """
    internal_rows = np.zeros_like(allowed)
    if allowed.any():
        components = components or find_strongly_connected_components(_select_rows(graph, allowed))
        internal_rows = find_invariant_set(graph, allowed, components.labels).rows
    representative = np.arange(graph.n_states, dtype=np.uint32)
    if (rows := np.flatnonzero(internal_rows)).size:
        states, subgraph = build_subgraph(graph, rows)
        internal_rows[rows], labels = _remove_exit_rows(subgraph)
        _, first_members, indices = np.unique(labels[:-1], return_index=True, return_inverse=True)
        representative[states] = states[first_members][indices]
    return EndComponents(internal_rows, representative)


def find_almost_sure_termination(graph: TransitionGraph, legal: Array, can_terminate: Array) -> tuple[Array, Array]:
    """Return the states from which some policy terminates with probability 1, and the legal rows that stay in them.

    `legal` and `can_terminate` are masks of rows. In the quotient by end components, an episode can only be infinite in
    a component without an exit, so the excluded states are the attractor of those components.
    """
    internal_rows, representative = find_end_components(graph, legal & ~can_terminate)
    exit_rows = legal & ~internal_rows
    row_states = representative[graph.compute_row_states()]
    rows = graph.rows.with_empty_rows(~exit_rows).pack()
    quotient_rows = rows._replace(columns=make_read_only(representative[rows.columns]))
    exit_counts = np.bincount(row_states[exit_rows], minlength=graph.n_states)
    attractor, unsafe_rows = compute_attractor(transpose_rows(quotient_rows, graph.n_states), row_states, exit_counts)
    return ~attractor[representative], legal & ~unsafe_rows & ~attractor[row_states]


def find_closed_components(
    dynamics: SparseDynamics, graph: TransitionGraph, components: StronglyConnectedComponents
) -> ClosedComponents:
    has_exit = np.zeros(components.n_components, np.bool_)
    kernel_args = graph, components.labels, has_exit
    run_in_parallel(_mark_components_with_exit, graph.n_states, graph.rows.start.size, *kernel_args)
    states = np.flatnonzero(~has_exit.take(components.labels))
    labels = np.unique(components.labels[states], return_inverse=True)[1]
    rewards = dynamics.rewards[states]
    legal = rewards > -np.inf

    def has_pair_in_component(pair_mask: Array) -> Array:
        return np.bincount(labels, (pair_mask & legal).any(1))[labels] > 0

    terminating_pairs = np.zeros_like(legal) if dynamics.termination is None else dynamics.termination[states] > 0
    can_terminate = has_pair_in_component(terminating_pairs)
    is_singleton = np.bincount(labels)[labels] == 1
    is_absorbing = ~has_pair_in_component(rewards != 0) & (~can_terminate | is_singleton)
    return ClosedComponents(states, can_terminate, is_absorbing)


def find_absorbing_states(dynamics: SparseDynamics, closed: ClosedComponents | None = None) -> Array:
    """Return the mask [S] of the states in closed components whose rewards are all 0."""
    if closed is None:
        graph = build_graph(dynamics.rows, dynamics.shape[1])
        closed = find_closed_components(dynamics, graph, find_strongly_connected_components(graph))
    absorbing_mask = np.zeros(dynamics.shape[0], np.bool_)
    absorbing_mask[closed.states[closed.is_absorbing]] = True
    return absorbing_mask


def find_states_with_exit(dynamics: SparseDynamics) -> Array:
    """Return the mask [S] of the states that have a transition to another state."""
    graph = build_graph(dynamics.rows, dynamics.shape[1])
    return np.bincount(graph.compute_row_states(), find_exit_rows(graph, np.arange(graph.n_states))) > 0


def _select_rows(graph: TransitionGraph, row_mask: Array) -> TransitionGraph:
    """Return the graph in which the rows outside `row_mask` are empty."""
    return graph._replace(rows=graph.rows.with_empty_rows(~row_mask))


def build_subgraph(graph: TransitionGraph, rows: Array) -> tuple[Array, TransitionGraph]:
    """Return the states of `rows`, and the graph of those rows, in which one extra state replaces all other states."""
    row_states = graph.compute_row_states()[rows]
    first_rows = np.flatnonzero(np.diff(row_states, prepend=-1))
    states = row_states[first_rows]
    new_indices = np.full(graph.n_states, states.size, np.uint32)
    new_indices[states] = np.arange(states.size)
    selected = graph.rows.select(rows).pack()
    row_offsets = np.append(first_rows, [rows.size, rows.size]).astype(np.uint32)
    return states, TransitionGraph(
        row_offsets, selected._replace(columns=make_read_only(new_indices[selected.columns]))
    )


def _remove_exit_rows(graph: TransitionGraph) -> tuple[Array, Array]:
    """Remove rows that leave their strongly connected component until none does.

    Return the mask of the remaining rows, and each state's component.
    """
    active_rows = np.ones(graph.rows.start.size, np.bool_)
    row_states = graph.compute_row_states()
    incoming = transpose_rows(graph.rows, graph.n_states)
    search_limit = _INITIAL_SEARCH_LIMIT
    while True:
        remaining = _select_rows(graph, active_rows)
        labels = find_strongly_connected_components(remaining).labels
        exit_rows = find_exit_rows(remaining, labels)
        if not exit_rows.any():
            return active_rows, labels
        active_rows &= ~exit_rows
        pending = np.zeros(graph.n_states, np.bool_)
        pending[row_states[exit_rows]] = True
        visit_ids = np.zeros(graph.n_states, np.int64)
        buffers = np.empty((2, graph.n_states), np.uint32)
        _split_closed_sets(graph, incoming, row_states, active_rows, pending, search_limit, visit_ids, buffers)
        search_limit = min(4 * search_limit, graph.rows.data.size)


@kernel
def _split_closed_sets(
    graph: TransitionGraph,
    incoming: SparseRows,
    row_states: Array,
    active_rows: Array,
    pending: Array,
    search_limit: int,
    visit_ids: Array,
    buffers: Array,
) -> None:
    """Search for a small closed set around each `pending` state, and remove the rows that enter it from outside.

    The states of those rows become pending too. Without this, a chain of small end components needs one round each.
    """
    stack = buffers[0]
    members = buffers[1]
    depth = search_id = 0
    for s in range(pending.size):
        stack[depth] = s
        depth += pending[s]
    budget = 2 * graph.rows.data.size  # entries that unsuccessful searches may read in total
    while depth and budget > 0:
        depth -= 1
        root = stack[depth]
        pending[root] = False
        search_id += 1
        member_count, cost = _list_reachable(graph, active_rows, root, search_limit, search_id, visit_ids, members)
        has_removed_row = False
        for index in range(member_count):
            for k in range(incoming.start[members[index]], incoming.stop[members[index]]):
                row = incoming.columns[k]
                cost += 1
                if active_rows[row] and visit_ids[row_states[row]] != search_id:
                    active_rows[row] = False
                    has_removed_row = True
                    if not pending[row_states[row]]:
                        pending[row_states[row]] = True
                        stack[depth] = row_states[row]
                        depth += 1
        # A success adds budget for a few failures, since searches from the adjacent states may fail.
        budget += 4 * search_limit if has_removed_row else -cost


@inline_kernel
def _list_reachable(
    graph: TransitionGraph,
    active_rows: Array,
    root: int,
    search_limit: int,
    search_id: int,
    visit_ids: Array,
    members: Array,
) -> tuple[int, int]:
    """Write the states reachable from `root` to `members`.

    Return their number, or 0 if that needs more than `search_limit` entries, and the number of entries read.
    """
    row_offsets, rows = graph
    members[0] = root
    visit_ids[root] = search_id
    member_count = 1
    head = cost = 0
    while head < member_count:
        for row in range(row_offsets[members[head]], row_offsets[members[head] + 1]):
            cost += 1 + (int64(rows.stop[row] - rows.start[row]) if active_rows[row] else 0)
            if cost > search_limit:
                return 0, search_limit
            if active_rows[row]:
                for k in range(rows.start[row], rows.stop[row]):
                    if rows.data[k] > 0 and visit_ids[rows.columns[k]] != search_id:
                        visit_ids[rows.columns[k]] = search_id
                        members[member_count] = rows.columns[k]
                        member_count += 1
        head += 1
    return member_count, cost


@kernel
def _mark_components_with_exit(first: int, last: int, graph: TransitionGraph, labels: Array, has_exit: Array) -> None:
    """Only True is written, so threads may share a component."""
    row_offsets, rows = graph
    for s in range(uint64(first), uint64(last)):
        row = row_offsets[s]
        while row < row_offsets[s + uint64(1)] and not has_exit[labels[s]]:
            for k in range(rows.start[row], rows.stop[row]):
                if rows.data[k] > 0 and labels[rows.columns[k]] != labels[s]:
                    has_exit[labels[s]] = True
                    break
            row = uint32(row + 1)
