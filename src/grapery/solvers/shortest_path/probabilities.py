"""Maximum probabilities of success at discount 1.

The graph alone decides which states have a probability of exactly 0 or 1. Each of those two sets is merged into one
terminal state, and only the remaining states are solved numerically.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, SupportsFloat

import numpy as np

from grapery.core.arrays import Array, make_read_only
from grapery.core.jit import kernel, run_in_parallel, uint64
from grapery.core.labels import Labels
from grapery.linalg.graph import TransitionGraph, build_graph, find_invariant_set, find_strongly_connected_components
from grapery.models.dynamics import SparseDynamics, get_termination_probabilities
from grapery.models.end_components import build_subgraph, find_almost_sure_termination
from grapery.solvers.decomposition.proper_policy import UNASSIGNED_ROW, build_proper_policy
from grapery.solvers.error_bounds import BoundedIterate
from grapery.solvers.shortest_path.acyclic import solve_acyclic_model
from grapery.solvers.shortest_path.error_bounds import CoefficientErrorBounds
from grapery.solvers.shortest_path.solver import ShortestPathSolver

_SINK_COUNT = 2  # the reduced model's states 0 and 1 have the probabilities 0 and 1


class _DecidedStates(NamedTuple):
    is_zero: Array
    is_one: Array
    actions: Array  # [S]: legal everywhere, and sure to succeed where `is_one`


def iterate_probabilities(
    dynamics: SparseDynamics,
    can_fail: Array,
    reward_errors: Array | None,
    is_safety: bool,
    states: Labels,
    tolerance: SupportsFloat,
    start: Array | None = None,
) -> Iterator[BoundedIterate]:
    """Yield the maximum probabilities of success.

    A pair's reward is its probability of succeeding at once, and `can_fail` [S, A] marks those that can fail at once.
    With `is_safety`, an episode that never ends is a success.
    """
    is_zero, is_one, actions = _find_decided_states(dynamics, can_fail, is_safety)
    undecided = np.flatnonzero(~(is_zero | is_one))
    if not undecided.size:
        yield BoundedIterate(is_one * 1.0, 0.0, 0.0, 0.0, True, actions.copy)
        return
    state_map = is_one.astype(np.uint32)
    state_map[undecided] = np.arange(_SINK_COUNT, _SINK_COUNT + undecided.size)
    original_states = np.append(undecided[:1].repeat(_SINK_COUNT), undecided)  # the sinks' entries are placeholders
    if reward_errors is not None:
        reward_errors = np.append(np.zeros(_SINK_COUNT), reward_errors[undecided])
    if start is not None:
        start = np.append([0.0, 1.0], start[undecided])

    def expand_policy(iterate: BoundedIterate) -> Array:
        policy = actions.copy()
        policy[undecided] = iterate.get_policy()[_SINK_COUNT:]
        return policy

    reduced = _build_reduced_dynamics(dynamics, original_states, state_map)
    for iterate in ShortestPathSolver(reduced, states, None, reward_errors, original_states).iterate(tolerance, start):
        values = np.append([0.0, 1.0], iterate.base_values[_SINK_COUNT:].clip(0, 1)).take(state_map)
        yield replace(iterate, base_values=values, get_policy=partial(expand_policy, iterate), state_errors=None)


def _find_decided_states(dynamics: SparseDynamics, can_fail: Array, is_safety: bool) -> _DecidedStates:
    action_count = dynamics.shape[1]
    graph = build_graph(dynamics.rows, action_count)
    legal = (dynamics.rewards > -np.inf).ravel()
    cannot_fail = legal & ~can_fail.ravel()
    can_succeed = dynamics.rewards.ravel() > 0
    if is_safety:  # a policy that is sure never to fail succeeds
        is_one, sure_rows = find_invariant_set(graph, cannot_fail)
        can_succeed |= sure_rows
    is_zero, _ = find_invariant_set(graph, ~can_succeed, require_all_rows=True)
    if not is_safety:
        is_one, sure_rows = _find_sure_policy(graph, cannot_fail & ~is_zero.repeat(action_count), can_succeed)
    actions = np.empty(graph.n_states, np.int64)
    run_in_parallel(_select_actions, actions.size, legal.size, legal, sure_rows, actions)
    return _DecidedStates(is_zero, is_one, actions)


@kernel
def _select_actions(first: int, last: int, legal: Array, sure_rows: Array, actions: Array) -> None:
    """Write each state's first action in the mask `sure_rows`, or if there is none, its first `legal` action."""
    action_count = legal.size // actions.size
    for s in range(first, last):
        best_rank = best_action = 0
        for a in range(action_count):
            row = uint64(s * action_count + a)
            rank = legal[row] + sure_rows[row]
            best_action = a if rank > best_rank else best_action
            best_rank = max(best_rank, rank)
        actions[s] = best_action


def _find_sure_policy(graph: TransitionGraph, allowed: Array, can_succeed: Array) -> tuple[Array, Array]:
    """Return the mask [S] of the states that succeed surely by `allowed` rows, and that of their quickest rows."""
    is_one = np.zeros(graph.n_states, np.bool_)
    quickest_rows = np.zeros_like(allowed)
    if (rows := np.flatnonzero(find_invariant_set(graph, allowed).rows)).size:
        states, subgraph = build_subgraph(graph, rows)
        termination_probability = can_succeed[rows].astype(np.float64)
        routes = _find_quickest_rows(subgraph, termination_probability)
        if (routes == UNASSIGNED_ROW).any():  # some states avoid failure only by never ending
            _, sure_rows = find_almost_sure_termination(subgraph, np.ones(rows.size, np.bool_), can_succeed[rows])
            routes = build_proper_policy(subgraph, np.where(sure_rows, -1.0, -np.inf), termination_probability)[:-1]
        is_one[states] = is_sure = routes != UNASSIGNED_ROW
        quickest_rows[rows[routes[is_sure]]] = True
    return is_one, quickest_rows


def _find_quickest_rows(subgraph: TransitionGraph, termination_probability: Array) -> Array:
    """Return a row with a short episode for each state of `build_subgraph`, or `UNASSIGNED_ROW` if it has none."""
    rewards = make_read_only(np.full(termination_probability.size, -1.0))
    graph = subgraph._replace(row_offsets=subgraph.row_offsets[:-1])  # no invariant row leads to the extra state
    components = find_strongly_connected_components(graph)
    if components.n_components == graph.n_states:  # one pass costs a tenth of Dijkstra's algorithm
        exact = CoefficientErrorBounds(0.0, 0.0, 0.0)
        solution = solve_acyclic_model(graph, components.order, rewards, termination_probability, exact, 0.0)
        if solution is not None:
            return graph.row_offsets[:-1] + solution.get_policy()
    return build_proper_policy(subgraph, rewards, termination_probability)[:-1]


def _build_reduced_dynamics(dynamics: SparseDynamics, original_states: Array, state_map: Array) -> SparseDynamics:
    """Return the dynamics of `original_states`, with successors indexed by `state_map`, and the first two as sinks."""
    start, stop, rewards, termination = (
        table.reshape(dynamics.shape).take(original_states, 0)
        for table in (*dynamics.rows[:2], dynamics.rewards, get_termination_probabilities(dynamics))
    )
    stop[:_SINK_COUNT] = start[:_SINK_COUNT]
    rewards[:_SINK_COUNT] = -np.inf
    rewards[:_SINK_COUNT, 0] = 0, (state_map == 1).any()  # an unused value of 1 would set the scale of the errors
    termination[:_SINK_COUNT] = 1.0
    rows = dynamics.rows._replace(start=make_read_only(start.ravel()), stop=make_read_only(stop.ravel())).pack()
    rows = rows._replace(columns=make_read_only(state_map.take(rows.columns)))
    return replace(dynamics, rows=rows, rewards=make_read_only(rewards), termination=termination)
