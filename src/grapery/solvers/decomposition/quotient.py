"""The quotient model: groups of states merged, and the states sorted by strongly connected component."""

from typing import NamedTuple

import numpy as np

from grapery.core.arrays import Array
from grapery.core.jit import kernel
from grapery.linalg.graph import (
    StronglyConnectedComponents,
    TransitionGraph,
    build_graph,
    find_strongly_connected_components,
)
from grapery.linalg.preconditioner import sort_by_component
from grapery.linalg.ragged_model import RaggedModel, merge_states
from grapery.models.dynamics import SparseDynamics, get_termination_probabilities

_MAX_UNORDERED_COMPONENT_SIZE = 1000  # states; any order of so few fits the cache, and sweeps cross them quickly
_MAX_BACK_EDGE_FRACTION = 0.15  # of the transitions inside large components; set on benchmarks/storm.py


class QuotientModel(NamedTuple):
    """A model whose component c holds the states `component_offsets[c:c + 2]`, and leads only to earlier components."""

    model: RaggedModel
    rewards: Array  # by row
    component_offsets: Array
    original_rows: Array  # each row's index in the original model
    state_map: Array  # each original state's index here
    positive_loop: int  # as in `MergedModel`
    has_few_back_edges: bool  # the states are in depth-first postorder, and few transitions lead to a later state

    def get_original_rows(self, policy: Array) -> Array:
        """Return, for each original state, the original row that `policy` takes in its merged state."""
        return self.original_rows.take(policy).take(self.state_map).astype(np.int64)


def build_quotient(
    graph: TransitionGraph,
    rewards: Array,
    termination_probability: Array,
    components: StronglyConnectedComponents,
    representative: Array | None = None,
    discount: float = 1,
    for_sweeps: bool = False,
) -> QuotientModel:
    """Return the quotient that merges the states with one `representative`, which must lie in one component.

    `rewards` and `termination_probability` are by row. A `discount` becomes a termination probability.
    With `for_sweeps`, the states keep their postorder if it has few back edges.
    """
    states = np.arange(graph.n_states, dtype=np.uint32)
    order, has_few_back_edges = _choose_state_order(graph, components, states, for_sweeps)
    if representative is None:
        representative = states
    model, rewards, original_rows, state_map, positive_loop = merge_states(
        graph, termination_probability, rewards, order, representative, float(discount)
    )
    offsets = components.offsets
    has_merged_states = model.row_offsets.size <= states.size
    if has_merged_states:
        is_representative = (representative == states)[order]
        offsets = np.append(0, np.cumsum(is_representative))[offsets]
    return QuotientModel(model, rewards, offsets, original_rows, state_map, positive_loop, has_few_back_edges)


def sort_states_by_component(dynamics: SparseDynamics, rewards: Array) -> QuotientModel:
    """Return the quotient of `dynamics` with `rewards` [S, A] that merges no states."""
    graph = build_graph(dynamics.rows, dynamics.shape[1])
    termination = get_termination_probabilities(dynamics).ravel()
    components = find_strongly_connected_components(graph)
    return build_quotient(graph, rewards.ravel(), termination, components, discount=dynamics.discount)


def _choose_state_order(
    graph: TransitionGraph, components: StronglyConnectedComponents, states: Array, for_sweeps: bool
) -> tuple[Array, bool]:
    """Return the states by component, and whether large components have few back edges.

    If so, each keeps its postorder, which suits Gauss-Seidel sweeps. If not, index order wins if it has less bandwidth.
    """
    if components.sizes.max() <= _MAX_UNORDERED_COMPONENT_SIZE:
        return components.order, False
    positions = np.empty(states.size, np.uint32)
    bandwidth, back_edge_fraction = _measure_order(graph, components, components.order, positions)
    if for_sweeps and back_edge_fraction <= _MAX_BACK_EDGE_FRACTION:
        return components.order, True
    index_order = sort_by_component(components, states)
    is_narrower = _measure_order(graph, components, index_order, positions)[0] <= bandwidth
    return index_order if is_narrower else components.order, False


@kernel
def _measure_order(
    graph: TransitionGraph, components: StronglyConnectedComponents, order: Array, positions: Array
) -> tuple[float, float]:
    """Return the total distance in `order` of the transitions inside large components, and the fraction that ascend.

    Both are estimated from a sample of each component's states.
    """
    row_offsets, rows = graph
    total = 0.0
    edge_count = back_edge_count = 0
    for component in range(components.offsets.size - 1):
        members = order[components.offsets[component] : components.offsets[component + 1]]
        if members.size <= _MAX_UNORDERED_COMPONENT_SIZE:
            continue
        for i in range(members.size):
            positions[members[i]] = i
        for s in members[:: members.size // _MAX_UNORDERED_COMPONENT_SIZE]:
            for row in range(row_offsets[s], row_offsets[s + 1]):
                for k in range(rows.start[row], rows.stop[row]):
                    if components.labels[rows.columns[k]] == component and rows.data[k] > 0:
                        distance = float(positions[rows.columns[k]]) - float(positions[s])
                        total += abs(distance)
                        edge_count += 1
                        back_edge_count += distance > 0
    return total, back_edge_count / max(edge_count, 1)
