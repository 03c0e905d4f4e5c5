"""Graph algorithms on a chain or a model: components, attractors, invariant sets and recurrent classes."""

from typing import NamedTuple

import numpy as np

from grapery.core.arrays import Array
from grapery.core.jit import inline_kernel, int64, kernel, uint32, uint64
from grapery.linalg.sparse import SparseRows, count_entries

_ASSIGNED_LOWLINK = np.iinfo(np.uint32).max  # marks a state whose component is complete; above every discovery time
_NO_LABELS = np.empty(0, np.uint32)


class TransitionGraph(NamedTuple):
    """State s has the rows `row_offsets[s]:row_offsets[s + 1]`, one in a chain. Entries of 0 are not edges."""

    row_offsets: Array
    rows: SparseRows

    @property
    def n_states(self) -> int:
        return self.row_offsets.size - 1

    def compute_row_states(self) -> Array:
        """Return the state that each row belongs to."""
        return np.repeat(np.arange(self.n_states, dtype=np.uint32), np.diff(self.row_offsets))


class StronglyConnectedComponents(NamedTuple):
    """Components in reverse topological order: each leads only to components before it.

    Component c holds the states `order[offsets[c]:offsets[c + 1]]`, in depth-first postorder, and `labels[s]` is the
    component of state s.
    """

    labels: Array
    order: Array
    offsets: Array

    @property
    def n_components(self) -> int:
        return self.offsets.size - 1

    @property
    def sizes(self) -> Array:
        return np.diff(self.offsets)


def build_graph(rows: SparseRows, n_actions: int = 1) -> TransitionGraph:
    """Return the graph of `rows`, in which the pair (s, a) is row `s * n_actions + a`."""
    row_offsets = np.arange(0, rows.start.size + 1, n_actions, dtype=np.uint32)
    return TransitionGraph(row_offsets, rows.pack() if rows.is_dense else rows)


def find_strongly_connected_components(
    graph: TransitionGraph, weak_edge_fraction: float = 0.0
) -> StronglyConnectedComponents:
    """Return the components, ignoring entries up to `weak_edge_fraction` of their row's largest off-diagonal entry."""
    state_count = graph.n_states
    offsets = np.empty(state_count + 1, np.uint32)
    successors = np.empty(count_entries(graph.rows), np.uint32)
    list_successors(graph, weak_edge_fraction, offsets, successors)
    components = allocate_components(state_count)
    component_count = run_tarjan_search(offsets, successors, components, np.empty((5, state_count), np.uint32))
    return components._replace(offsets=components.offsets[: component_count + 1])


def allocate_components(state_count: int) -> StronglyConnectedComponents:
    labels = np.empty(state_count, np.uint32)
    return StronglyConnectedComponents(labels, np.empty_like(labels), np.empty(state_count + 1, np.uint32))


@kernel
def list_successors(graph: TransitionGraph, weak_edge_fraction: float, offsets: Array, successors: Array) -> None:
    """Write the successors of each state s, other than s, into `successors[offsets[s]:offsets[s + 1]]`."""
    row_offsets, rows = graph
    edge_count = uint64(0)
    offsets[0] = 0
    for s in range(uint64(row_offsets.size - 1)):
        for row in range(row_offsets[s], row_offsets[s + uint64(1)]):
            max_entry = 0.0
            if weak_edge_fraction:
                for k in range(rows.start[row], rows.stop[row]):
                    if rows.columns[k] != s:
                        max_entry = max(max_entry, rows.data[k])
            for k in range(rows.start[row], rows.stop[row]):
                if rows.data[k] > weak_edge_fraction * max_entry and rows.columns[k] != s:
                    successors[edge_count] = rows.columns[k]
                    edge_count += uint64(1)
        offsets[s + uint64(1)] = edge_count


@kernel
def run_tarjan_search(
    offsets: Array, successors: Array, components: StronglyConnectedComponents, workspace: Array
) -> int:
    """Fill `components` by Tarjan's algorithm without recursion, and return their number. `workspace` is [5, S]."""
    lowlink = workspace[0]  # the earliest discovery time that a state is known to reach; 0 if it is undiscovered
    path = workspace[1]  # by depth, as are the next two
    discovery_times = workspace[2]
    edge_cursors = workspace[3]
    stack = workspace[4]  # the finished states whose component is not yet complete
    one = uint64(1)  # unsigned indices need no test for a negative value
    time = component_count = stack_size = assigned_count = uint64(0)
    components.offsets[0] = 0
    for s in range(offsets.size - 1):
        lowlink[s] = 0
    for root in range(uint64(offsets.size - 1)):
        path_length = uint64(not lowlink[root])
        path[0] = root
        while path_length:
            depth = path_length - one
            s = path[depth]
            if not lowlink[s]:
                time += one
                lowlink[s] = discovery_times[depth] = time
                edge_cursors[depth] = offsets[s]
            k = edge_cursors[depth]
            stop = offsets[s + one]
            while k < stop and lowlink[successors[k]]:
                lowlink[s] = min(lowlink[s], lowlink[successors[k]])
                k = uint32(k + 1)
            if k < stop:
                edge_cursors[depth] = k
                path[path_length] = successors[k]
                path_length += one
                continue
            stack[stack_size] = s
            stack_size += one
            if lowlink[s] == discovery_times[depth]:
                stack_top = stack_size
                while stack_size and lowlink[stack[stack_size - one]] >= discovery_times[depth]:
                    stack_size -= one
                for index in range(stack_size, stack_top):
                    member = components.order[assigned_count] = stack[index]
                    components.labels[member] = component_count
                    lowlink[member] = _ASSIGNED_LOWLINK
                    assigned_count += one
                component_count += one
                components.offsets[component_count] = assigned_count
            path_length = depth
    return int64(component_count)


def find_exit_rows(graph: TransitionGraph, labels: Array) -> Array:
    """Return the mask of rows that can lead to a state whose entry in `labels` [S] differs from their state's."""
    exit_rows = np.empty(graph.rows.start.size, np.bool_)
    _mark_exit_rows(graph, labels.astype(np.uint32, copy=False), exit_rows)
    return exit_rows


@kernel
def _mark_exit_rows(graph: TransitionGraph, labels: Array, exit_rows: Array) -> None:
    row_offsets, rows = graph
    for s in range(labels.size):
        for row in range(row_offsets[s], row_offsets[s + 1]):
            is_exit = False
            for k in range(rows.start[row], rows.stop[row]):
                is_exit |= (rows.data[k] > 0) & (labels[rows.columns[k]] != labels[s])
            exit_rows[row] = is_exit


def compute_attractor(incoming: SparseRows, row_states: Array, required_counts: Array) -> tuple[Array, Array]:
    """Return the mask of states in an attractor, and the mask of rows that can lead into it.

    State s joins once `required_counts[s]` of its rows can lead into the attractor, so counts of 0 mark the targets.
    With 1 elsewhere, the attractor is the states that can reach a target. With each state's number of rows, it is the
    states that cannot avoid the targets with probability 1. `incoming` holds the transposed rows.
    """
    remaining_counts = required_counts.astype(np.int64)
    entering_rows = np.zeros(row_states.size, np.bool_)
    stack = np.empty(remaining_counts.size, np.uint32)
    _expand_attractor(incoming, row_states, remaining_counts, entering_rows, stack)
    return remaining_counts <= 0, entering_rows


@kernel
def _expand_attractor(
    incoming: SparseRows, row_states: Array, remaining_counts: Array, entering_rows: Array, stack: Array
) -> None:
    stack_size = 0
    for s in range(remaining_counts.size):
        stack[stack_size] = s
        stack_size += remaining_counts[s] <= 0
    while stack_size:
        stack_size -= 1
        s = stack[stack_size]
        for k in range(incoming.start[s], incoming.stop[s]):
            row = incoming.columns[k]
            if not entering_rows[row]:
                entering_rows[row] = True
                remaining_counts[row_states[row]] -= 1
                if remaining_counts[row_states[row]] == 0:
                    stack[stack_size] = row_states[row]
                    stack_size += 1


class InvariantSet(NamedTuple):
    mask: Array  # [S]
    rows: Array  # the mask of the qualifying rows; with `require_all_rows`, it is undefined outside the set


class _IncomingEdges(NamedTuple):
    """One linked list for each state, of the edges that lead to it. Edge 0 ends a list."""

    heads: Array  # by state; the others are by edge
    links: Array
    sources: Array
    rows: Array
    queue: Array


def find_invariant_set(
    graph: TransitionGraph, allowed: Array, labels: Array = _NO_LABELS, require_all_rows: bool = False
) -> InvariantSet:
    """Return the largest set in which each state has a row in the mask `allowed` whose successors are all in the set.

    With `labels` [S], they must also have the state's label. With `require_all_rows`, each of its rows must qualify.

    This is the complement of an attractor, found in one pass that transposes only the rows that still qualify.
    """
    result = InvariantSet(np.ones(graph.n_states, np.bool_), np.zeros(allowed.size, np.bool_))
    buffers = np.empty((4, count_entries(graph.rows) + 1), np.uint32)
    edges = _IncomingEdges(np.zeros(graph.n_states, np.uint32), *buffers)
    row_counts = np.empty(graph.n_states, np.int32)
    _shrink_to_invariant_set(graph, allowed, labels, require_all_rows, result, row_counts, edges)
    return result


def find_nonterminating_states(chain: SparseRows, can_terminate: Array) -> Array:
    """Return the mask of states from which `chain` never reaches a state in the mask `can_terminate`."""
    return find_invariant_set(build_graph(chain), ~can_terminate).mask


@kernel
def _shrink_to_invariant_set(
    graph: TransitionGraph,
    allowed: Array,
    labels: Array,
    require_all_rows: bool,
    result: InvariantSet,
    row_counts: Array,
    edges: _IncomingEdges,
) -> None:
    """Shrink `result` to the invariant set. State s is removed once `row_counts[s]` more of its rows are."""
    row_offsets, rows = graph
    mask = result.mask
    edge = uint64(0)
    for offset in range(mask.size):
        s = uint64(mask.size - 1 - offset)  # a search usually numbers a state before its successors
        row_count = 0
        for row in range(row_offsets[s], row_offsets[s + uint64(1)]):
            if allowed[row] and _is_row_invariant(rows, row, s, labels, mask):
                result.rows[row] = True
                row_count = 1 if require_all_rows else row_count + 1
                for k in range(rows.start[row], rows.stop[row]):
                    if rows.data[k] > 0:
                        edge += uint64(1)
                        edges.sources[edge] = s
                        edges.rows[edge] = row
                        edges.links[edge] = edges.heads[rows.columns[k]]
                        edges.heads[rows.columns[k]] = edge
            elif require_all_rows:
                row_count = 0
                break
        row_counts[s] = row_count
        if not row_count:
            _remove_state(s, result, row_counts, edges)


@inline_kernel
def _is_row_invariant(rows: SparseRows, row: int, s: int, labels: Array, mask: Array) -> bool:
    k = rows.start[row]
    while k < rows.stop[row]:
        successor = rows.columns[k]
        if (not mask[successor] or (labels.size > 0 and labels[successor] != labels[s])) and rows.data[k] > 0:
            break
        k = uint32(k + 1)
    return k == rows.stop[row]


@inline_kernel
def _remove_state(state: int, result: InvariantSet, row_counts: Array, edges: _IncomingEdges) -> None:
    """Remove `state`, the rows that lead to it, and so on backward.

    The queue holds edges and not states, so the loop has no unpredictable branch and its cache misses overlap.
    """
    heads, links, sources, rows, queue = edges
    result.mask[state] = False
    queue[0] = heads[state]
    index = uint64(0)
    length = uint64(heads[state] > 0)
    while index < length:
        edge = queue[index]
        index += uint64(1)
        queue[length] = links[edge]
        length += uint64(links[edge] > 0)
        s = sources[edge]
        was_invariant = result.rows[rows[edge]]
        result.rows[rows[edge]] = False
        row_counts[s] -= was_invariant
        result.mask[s] = row_counts[s] > 0
        queue[length] = heads[s]
        length += uint64(was_invariant & (row_counts[s] == 0) & (heads[s] > 0))


def label_recurrent_classes(chain: SparseRows, nonterminating: Array) -> Array:
    """Return a label [S] for each closed class within the mask `nonterminating`, and -1 for every other state."""
    graph = build_graph(chain)
    components = find_strongly_connected_components(graph)
    is_transient = np.zeros(components.n_components, np.bool_)
    is_transient[components.labels[find_exit_rows(graph, components.labels) | ~nonterminating]] = True
    return np.where(is_transient[components.labels], -1, components.labels.astype(np.int64))


def find_recurrent_class(chain: SparseRows, nonterminating: Array) -> Array:
    """Return the states of one closed class within the mask `nonterminating`."""
    labels = label_recurrent_classes(chain, nonterminating)
    return np.flatnonzero(labels == labels[np.argmax(labels >= 0)])
