"""An MDP with any number of rows for each state and no self-loops, as solving by components uses it.

`merge_states` builds a quotient model, and `extract_subproblem` restricts one to a range of states.
"""

from typing import NamedTuple

import numpy as np

from grapery.core.arrays import Array, make_read_only
from grapery.core.jit import int64, kernel, uint64
from grapery.core.simd import prefetch
from grapery.linalg.graph import TransitionGraph
from grapery.linalg.sparse import SparseRows, allocate_rows, count_entries, wrap_csr_arrays

_PREFETCH_DISTANCE = 8  # states


class RaggedModel(NamedTuple):
    """State s chooses among the rows `row_offsets[s]:row_offsets[s + 1]`, which omit their self-loops.

    A row is repeated until it leaves its state, so its value is (reward + row @ v) / exit_probability. The exit
    probability is a sum, not 1 minus the self-loop, so it keeps its relative precision however small it is.
    """

    row_offsets: Array
    rows: SparseRows
    termination_probability: Array
    exit_probability: Array

    @property
    def graph(self) -> TransitionGraph:
        return TransitionGraph(self.row_offsets, self.rows)


class MergedModel(NamedTuple):
    model: RaggedModel
    rewards: Array  # by row
    original_rows: Array  # each row's index before merging
    state_map: Array  # each original state's new index
    positive_loop: int  # the original row with the largest positive reward that never leaves its new state, or -1


class Subproblem(NamedTuple):
    """Rows restricted to a range of states, each divided by its exit probability."""

    rows: SparseRows  # the transitions within the range, whose states are indexed from 0
    rewards: Array  # including the expected values of the states outside the range
    termination_probability: Array  # including the transitions to those states


def merge_states(
    graph: TransitionGraph,
    termination_probability: Array,
    rewards: Array,
    order: Array,
    representative: Array,
    discount: float = 1.0,
) -> MergedModel:
    """Return the model with one state for each distinct `representative` [S], indexed in the sequence of `order`.

    It retains the legal rows that can leave their new state. `discount` becomes a termination probability.
    """
    state_map = np.empty(order.size, np.uint32)
    members = np.empty(order.size, np.uint32)
    state_count = _index_groups(order, representative, state_map, members, np.zeros(order.size + 1, np.uint32))

    max_rows = int(np.count_nonzero(rewards > -np.inf))
    row_offsets = np.empty(state_count + 1, np.uint32)
    entry_offsets = np.empty(max_rows + 1, np.uint32)
    buffer = allocate_rows(entry_offsets, count_entries(graph.rows))
    out = RaggedModel(row_offsets, buffer, np.empty(max_rows), np.empty(max_rows))
    merged = MergedModel(out, np.empty(max_rows), np.empty(max_rows, np.uint32), state_map, -1)
    rewards = make_read_only(rewards.view())
    positive_loop = _copy_merged_rows(graph, termination_probability, rewards, discount, members, merged)

    row_count = row_offsets[-1]
    entry_count = entry_offsets[row_count]
    rows = wrap_csr_arrays(entry_offsets[: row_count + 1], buffer.columns[:entry_count], buffer.data[:entry_count])
    model = RaggedModel(row_offsets, rows, out.termination_probability[:row_count], out.exit_probability[:row_count])
    return MergedModel(model, merged.rewards[:row_count], merged.original_rows[:row_count], state_map, positive_loop)


@kernel
def _index_groups(order: Array, representative: Array, state_map: Array, members: Array, offsets: Array) -> int:
    """Write each state's group into `state_map` and the states sorted by group into `members`; return the count."""
    group_count = 0
    for s in order:
        if representative[s] == s:
            state_map[s] = group_count
            members[group_count] = s
            group_count += 1
    if group_count == order.size:
        return group_count
    for s in range(order.size):
        state_map[s] = state_map[representative[s]]
        offsets[state_map[s] + 1] += 1
    for group in range(group_count):
        offsets[group + 1] += offsets[group]
    for s in range(order.size):
        members[offsets[state_map[s]]] = s
        offsets[state_map[s]] += 1
    return group_count


@kernel
def _copy_merged_rows(
    graph: TransitionGraph,
    termination_probability: Array,
    rewards: Array,
    discount: float,
    members: Array,
    merged: MergedModel,
) -> int:
    """Fill `merged`, whose `state_map` is given, and return its `positive_loop`."""
    row_offsets, rows = graph
    out, out_rewards, original_rows, state_map, _ = merged
    row_count = entry_count = uint64(0)
    positive_loop = -1
    max_loop_reward = 0.0
    out.row_offsets[0] = 0
    if original_rows.size:
        out.rows.start[0] = 0
    for i in range(members.size):
        # `members` is in no regular order. Each level of indirection is prefetched one distance before the next.
        if i + 3 * _PREFETCH_DISTANCE < members.size:
            prefetch(row_offsets, members[uint64(i + 3 * _PREFETCH_DISTANCE)])
            upcoming_row = row_offsets[members[uint64(i + 2 * _PREFETCH_DISTANCE)]]
            prefetch(rows.start, upcoming_row)
            prefetch(rows.stop, upcoming_row)
            prefetch(rewards, upcoming_row)
            prefetch(termination_probability, upcoming_row)
            upcoming_entry = rows.start[row_offsets[members[uint64(i + _PREFETCH_DISTANCE)]]]
            prefetch(rows.columns, upcoming_entry)
            prefetch(rows.data, upcoming_entry)
        s = members[i]
        merged_state = state_map[s]
        for row in range(row_offsets[s], row_offsets[s + uint64(1)]):
            if rewards[row] == -np.inf:
                continue
            exit_probability = (1 - discount) + discount * termination_probability[row]
            out.termination_probability[row_count] = exit_probability
            for k in range(rows.start[row], rows.stop[row]):
                successor = state_map[rows.columns[k]]
                if rows.data[k] > 0 and successor != merged_state:
                    probability = discount * rows.data[k]
                    out.rows.columns[entry_count] = successor
                    out.rows.data[entry_count] = probability
                    exit_probability += probability
                    entry_count += uint64(1)
            if exit_probability > 0:
                out.rows.stop[row_count] = entry_count
                out.exit_probability[row_count] = exit_probability
                out_rewards[row_count] = rewards[row]
                original_rows[row_count] = row
                row_count += uint64(1)
            elif rewards[row] > max_loop_reward:
                positive_loop = int64(row)
                max_loop_reward = rewards[row]
        out.row_offsets[merged_state + uint64(1)] = row_count
    return positive_loop


def allocate_subproblem(row_count: int, entry_count: int) -> Subproblem:
    rows = allocate_rows(np.zeros(row_count + 1, np.uint32), entry_count)
    return Subproblem(rows, np.empty(row_count), np.empty(row_count))


def extract_subproblem(
    model: RaggedModel, rewards: Array, row_indices: Array, states: range, values: Array
) -> Subproblem:
    """Return the rows `row_indices`, restricted to `states`.

    They may lead only to `states` and to earlier states, whose `values` are known.
    """
    subproblem = allocate_subproblem(row_indices.size, _count_selected_entries(model.rows, row_indices))
    entry_count = fill_subproblem(model, rewards, row_indices, states.start, values, subproblem)
    start, stop, columns, data = subproblem.rows
    rows = SparseRows(*map(make_read_only, (start, stop, columns[:entry_count], data[:entry_count])))
    return subproblem._replace(rows=rows)


@kernel
def _count_selected_entries(rows: SparseRows, row_indices: Array) -> int:
    total = 0
    for row in row_indices:
        total += int64(rows.stop[row] - rows.start[row])
    return total


@kernel
def fill_subproblem(
    model: RaggedModel, rewards: Array, row_indices: Array, first_state: int, values: Array, out: Subproblem
) -> int:
    """Write the subproblem of the states from `first_state` on into `out`, and return its number of entries."""
    rows = model.rows
    entry_count = uint64(0)
    for i in range(row_indices.size):
        row = row_indices[i]
        scale = 1 / model.exit_probability[row]
        reward = rewards[row]
        termination_probability = model.termination_probability[row]
        for k in range(rows.start[row], rows.stop[row]):
            if rows.columns[k] >= first_state:
                out.rows.columns[entry_count] = rows.columns[k] - first_state
                out.rows.data[entry_count] = rows.data[k] * scale
                entry_count += uint64(1)
            else:
                reward += rows.data[k] * values[rows.columns[k]]
                termination_probability += rows.data[k]
        out.rows.stop[i] = entry_count
        out.rewards[i] = reward * scale
        out.termination_probability[i] = termination_probability * scale
    return entry_count
