"""Graph algorithms, and the searches built on them, against SciPy and their definitions."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components
from support.rational import compute_reachability

from grapery.linalg.graph import (
    build_graph,
    find_invariant_set,
    find_nonterminating_states,
    find_strongly_connected_components,
    label_recurrent_classes,
)
from grapery.linalg.ragged_model import merge_states
from grapery.linalg.sparse import transpose_rows, wrap_dense_array, wrap_scipy_matrix
from grapery.models import end_components
from grapery.models.end_components import find_almost_sure_termination, find_end_components
from grapery.solvers.decomposition.proper_policy import UNASSIGNED_ROW, build_proper_policy

SEEDS = range(25)


def build_random_transitions(seed, states=7, actions=2):
    """Return transitions [S, A, S] with one or two successors, each within two states of the source."""
    rng = np.random.default_rng(seed)
    transitions = np.zeros((states, actions, states))
    for s, a in np.ndindex(states, actions):
        transitions[s, a, (s + rng.integers(-2, 3, rng.integers(1, 3))).clip(0, states - 1)] = rng.uniform(0.1, 1)
    return transitions / transitions.sum(2, keepdims=True)


def to_graph(transitions):
    return build_graph(wrap_dense_array(transitions), transitions.shape[1])


@pytest.mark.parametrize("seed", SEEDS)
def test_components_are_in_reverse_topological_order(seed):
    transitions = build_random_transitions(seed, 60)
    components = find_strongly_connected_components(to_graph(transitions))
    count, label = connected_components(transitions.sum(1), connection="strong")
    assert components.n_components == count == len(set(zip(components.labels, label, strict=True)))
    sources, _, targets = np.nonzero(transitions)
    assert (components.labels[sources] >= components.labels[targets]).all()
    assert sorted(components.order) == list(range(60))
    assert (components.labels[components.order] == np.repeat(np.arange(count), components.sizes)).all()


def test_weak_edges_and_stored_zeros_are_ignored():
    def count_components(edge_probability, weak_edge_fraction):
        matrix = sp.csr_array(([1 - edge_probability, edge_probability, 1.0, 1.0], [1, 2, 0, 0], [0, 2, 3, 4]))
        return find_strongly_connected_components(
            build_graph(wrap_scipy_matrix(matrix)), weak_edge_fraction
        ).n_components

    assert (count_components(1e-9, 0), count_components(1e-9, 1e-3), count_components(0, 0)) == (1, 2, 2)


@pytest.mark.parametrize("seed", SEEDS)
def test_transpose_and_recurrent_classes_match_reachability(seed):
    chain = build_random_transitions(seed, 12, 1)[:, 0]
    rows = wrap_dense_array(chain)
    assert (transpose_rows(rows, 12).to_scipy(12).toarray() == chain.T).all()
    reachability = compute_reachability(chain > 0)
    can_terminate = np.arange(12) == seed % 12
    nonterminating = ~reachability[:, can_terminate].any(1)
    assert (find_nonterminating_states(rows, can_terminate) == nonterminating).all()
    assert (
        (label_recurrent_classes(rows, nonterminating) >= 0) == nonterminating & (reachability <= reachability.T).all(1)
    ).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_end_components_hold_the_pairs_that_some_policy_repeats(seed):
    transitions = build_random_transitions(seed)
    states = np.arange(7)
    expected = np.zeros((7, 2), bool)
    for actions in itertools.product(range(2), repeat=7):
        reachability = compute_reachability(transitions[states, actions] > 0)
        expected[states, actions] |= (reachability <= reachability.T).all(1)
    components = find_end_components(to_graph(transitions), np.ones(14, bool))
    assert (components.internal_rows.reshape(7, 2) == expected).all()
    assert (
        components.representative == compute_reachability((transitions * expected[..., None]).any(1)).argmax(1)
    ).all()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("require_all_rows", [False, True])
def test_invariant_set_matches_fixed_point_iteration(seed, require_all_rows):
    transitions = build_random_transitions(seed, 40)
    rng = np.random.default_rng(seed)
    allowed = rng.random((40, 2)) < (0.98 if require_all_rows else 0.75)
    labels = (rng.random(40) < 0.05 * (seed % 2)).astype(np.uint32)
    keeps_label = ~((transitions > 0) & (labels != labels[:, None, None])).any(2)
    expected = np.ones(40, bool)
    for _ in range(41):
        stays = allowed & keeps_label & (transitions @ ~expected == 0)
        expected = stays.all(1) if require_all_rows else stays.any(1)
    mask, rows = find_invariant_set(to_graph(transitions), allowed.ravel(), labels, require_all_rows)
    assert (mask == expected).all()
    assert (rows.reshape(40, 2) == stays)[mask | (not require_all_rows)].all()


def test_sequence_of_end_components_needs_few_searches(monkeypatch):
    searches = []
    monkeypatch.setattr(
        end_components,
        "find_strongly_connected_components",
        lambda graph: searches.append(1) or find_strongly_connected_components(graph),
    )
    states = np.arange(4000)
    identity = sp.eye_array(4000, format="csr")
    walk = (identity[(states - 2).clip(0)] + identity[(states + 2).clip(max=3999)]) / 2
    rows = wrap_scipy_matrix(sp.vstack([identity[states ^ 1], walk]).tocsr()[np.arange(8000).reshape(2, -1).T.ravel()])
    components = find_end_components(build_graph(rows, 2), ~np.isin(np.arange(8000), (1, 3)))
    assert (components.representative == states & ~1).all() and len(searches) <= 4


@pytest.mark.parametrize("seed", SEEDS)
def test_almost_sure_termination_matches_enumeration(seed):
    transitions = build_random_transitions(seed)
    can_terminate = np.random.default_rng(seed).random((7, 2)) < 0.1
    states = np.arange(7)

    def find_terminating_states(actions):
        reachability = compute_reachability(transitions[states, actions] > 0)
        return ~reachability[:, ~reachability[:, can_terminate[states, actions]].any(1)].any(1)

    expected = np.any([find_terminating_states(actions) for actions in itertools.product(range(2), repeat=7)], 0)
    terminates, safe_rows = find_almost_sure_termination(
        to_graph(transitions), np.ones(14, bool), can_terminate.ravel()
    )
    assert (terminates == expected).all()
    rows = build_proper_policy(to_graph(transitions), np.where(safe_rows, -1.0, -np.inf), can_terminate.ravel() / 2)
    assert ((rows != UNASSIGNED_ROW) == terminates).all() and find_terminating_states(rows % 2)[terminates].all()


def test_proper_policy_takes_shortest_paths():
    costs = np.random.default_rng(0).uniform(1, 9, (40, 3))
    successors = np.random.default_rng(1).integers(40, size=(40, 3))
    transitions = np.eye(40)[successors]
    transitions[0] = 0
    rows = build_proper_policy(to_graph(transitions), -costs.ravel(), np.arange(120) < 3)
    distances = np.r_[costs[0].min(), np.full(39, np.inf)]
    for _ in range(40):
        distances[1:] = (costs + distances[successors]).min(1)[1:]
    assigned_states = np.flatnonzero(rows != UNASSIGNED_ROW)[1:]
    assert (costs + distances[successors]).ravel()[rows[assigned_states]] == pytest.approx(
        distances[assigned_states], abs=0.1
    )


def test_merging_states_drops_internal_transitions():
    transitions = np.array([[[0, 1, 0], [0.5, 0.25, 0.25]], [[1, 0, 0], [0, 0, 1]], [[0, 0, 0.5], [0, 0, 1]]], float)
    can_terminate = np.array([0, 0, 0, 0, 0.5, 0])
    order, representative = np.array([[2, 1, 0], [0, 0, 2]], np.uint32)
    model, rewards, original_rows, state_map, positive_loop = merge_states(
        to_graph(transitions), can_terminate, np.array([1.0, 2, 9, 4, 5, 6]), order, representative
    )
    assert (rewards.tolist(), positive_loop) == ([5, 2, 4], 2)
    assert (original_rows.tolist(), state_map.tolist(), model.row_offsets.tolist()) == ([4, 1, 3], [1, 1, 0], [0, 1, 3])
    assert model.rows.to_scipy(2).toarray().tolist() == [[0, 0], [0.25, 0], [1, 0]]
    assert model.exit_probability.tolist() == [0.5, 0.25, 1]
