"""The scalar and the vectorised search of `MDP.from_function`."""

import itertools
import pickle
from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
from support.reference import draw_model

import grapery as gy
from grapery.models import from_function, from_function_vectorized, state_search

FOREST_VALUES = [26.244, 29.484, 33.484]  # at discount 0.9, by solving the linear system of "always wait"


Position = namedtuple("Position", "x y")


BOTH_SEARCHES = pytest.mark.parametrize("vectorized", [False, True])


def list_forest_outcomes(age, action):
    if action == "cut":
        return [(1, 0, age)]
    return [(0.9, np.minimum(age + 1, 2), 4 * (age == 2)), (0.1, 0, 4 * (age == 2))]


@BOTH_SEARCHES
def test_forest_has_known_values(vectorized):
    solution = gy.solve(gy.MDP.from_function(["wait", "cut"], list_forest_outcomes, 1, 0.9, vectorized=vectorized))
    assert solution.values == pytest.approx(FOREST_VALUES) and solution.value == pytest.approx(FOREST_VALUES[1])
    assert solution.q_of(2) == pytest.approx({"wait": FOREST_VALUES[2], "cut": 2 + 0.9 * FOREST_VALUES[0]})


@BOTH_SEARCHES
@pytest.mark.parametrize("seed", range(20))
def test_functions_and_arrays_have_equal_optimal_values(seed, vectorized):
    model = draw_model(seed, 0.9)
    n, m = model.r.shape

    def list_actions(s):
        return {a: model.legal[s, a] for a in range(m)} if vectorized else np.flatnonzero(model.legal[s])

    def list_outcomes(s, a):
        yield from ((model.p[s, a, y], y, model.r[s, a]) for y in range(n))
        yield 1 - model.p[s, a].sum(-1), 10**6, model.r[s, a], True

    mdp = gy.MDP.from_function(list_actions, list_outcomes, range(n)[::-1], 0.9, vectorized=vectorized)
    assert list(mdp.states) == list(range(n))
    assert gy.solve(mdp).values == pytest.approx(model.compute_optimal_values().astype(float), abs=1e-6)


@BOTH_SEARCHES
def test_named_tuple_states_terminal_states_and_costs_survive_saving(vectorized, tmp_path):
    def list_actions(position):
        legal = {"east": position.x < 3, "north": position.y < 1}
        return legal if vectorized else [action for action in legal if legal[action]]

    def list_outcomes(position, action):
        yield 1, Position(position.x + (action == "east"), position.y + 0.5 * (action == "north")), 1
        yield 0, Position(position.x - 100, position.y), 1  # impossible, so its successor is not explored

    start = {Position(0, 0.0): 0.25, Position(3, 0.5): 0.75}
    mdp = gy.MDP.from_function(list_actions, list_outcomes, start, 1, minimize=True, vectorized=vectorized)
    gy.save(mdp, tmp_path / "model.npz")
    solution = gy.solve(gy.load(tmp_path / "model.npz"))
    assert (mdp.n_states, solution.value_of((0, 0)), solution.value) == pytest.approx((12, 5, 2))
    assert solution.optimal_actions(Position(1, 0)) == ["east", "north"]
    for library in ("pandas", "polars"):
        frame = solution.to_frame(library)
        assert list(frame["value"]) == pytest.approx(list(3 - frame["x"] + 2 - 2 * frame["y"]))
        assert list(frame["state"]) == mdp.states


def test_series_frames_and_functions_are_read_by_label():
    mdp, backward = gy.MDP.from_function(["wait", "cut"], list_forest_outcomes, 1, 0.9), [2, 1, 0]
    expected = gy.evaluate(mdp, [0, 0, 1]).values
    wide = pd.DataFrame({"cut": [1.0, 0, 0], "wait": [0, 1.0, 1]}, backward)
    for policy in (pd.Series(["cut", "wait", "wait"], backward), wide, lambda age: "cut" if age == 2 else "wait"):
        assert gy.evaluate(mdp, policy).values.tolist() == expected.tolist()
    assert gy.MDP(mdp.transitions, wide, 0.9, actions=mdp.actions).rewards.tolist() == [[1, 0], [1, 0], [0, 1]]
    series = pd.Series([0.75, 0.25, 0], backward)
    assert mdp.with_initial(series).initial.tolist() == [0, 0.25, 0.75]
    assert gy.solve(mdp, horizon=1, terminal_values=series).values_by_step[1].tolist() == [0, 0.25, 0.75]
    with pytest.raises(gy.InputError, match="twice in its index"):
        mdp.with_initial(pd.Series([0.5, 0.5], [1, 1]))
    with pytest.raises(gy.InputError, match="load_policy"):
        gy.evaluate(mdp, gy.solve(mdp).to_frame())
    with pytest.raises(gy.InputError, match=r"at\(step\)"):
        gy.solve(mdp, horizon=2).policy[0]


def test_unorderable_states_keep_discovery_order():
    successors = {"begin": (1, 2), (1, 2): frozenset({3}), frozenset({3}): None}
    mdp = gy.MDP.from_function(lambda s: ["go"] * (s in successors), lambda s, _: [(1, successors[s], 1)], "begin", 1)
    assert mdp.states == [*successors, None] and gy.solve(mdp).values == pytest.approx([3, 2, 1, 0])


@pytest.mark.parametrize(
    ("step", "start", "options", "message"),
    [
        (lambda n: n + 1, 0, {"max_states": 5000}, "more than 5,000 states.*infinite"),
        (lambda n: n + 1, 0, {"max_states": 500, "vectorized": True}, "more than 500 states.*infinite"),
        (lambda n: n + 1, 0, {"max_outcomes": 50}, "raise max_outcomes"),
        (lambda text: text + "a", "", {}, "grown past"),
        (lambda nest: (nest,), (), {}, "nested too deeply"),
        (lambda n: 2 * n, 1, {}, "grown past"),
        (lambda n: n / 2, 1, {"vectorized": True}, "start from floats"),
        (lambda n: [n], 0, {}, r"outcomes\(0, 'go'\).*cannot be hashed"),
        (lambda s: s, "a", {"vectorized": True}, "tuple of numbers"),
    ],
)
def test_unbounded_or_malformed_states_are_rejected(step, start, options, message):
    with pytest.raises(gy.InputError, match=message):
        gy.MDP.from_function(["go"], lambda state, _: [(1, step(state), 0)], start, 0.9, **options)


def test_infinite_outcome_iterator_is_rejected():
    with pytest.raises(gy.InputError, match=r"more than 1,000,000 outcomes; add .* an infinite tail"):
        gy.MDP.from_function(["go"], lambda *_: ((0.5**n, n, 0) for n in itertools.count(1)), 0, 0.9)


@BOTH_SEARCHES
@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([(0.5, 0, 1)], "state 0, action 'go'.*sums to 0.5"),
        ([(1.5, 0, 1), (-0.5, 0, 1, True)], r"outcomes\(0, 'go'\) returned the probability -0.5"),
        ([(1, 0, np.nan)], "the reward nan"),
        ([(1, 0)], "probability, next state, reward"),
        ((1, 0, 1), "probability, next state, reward"),
        ([("half", 0, 1)], "probability, next state, reward"),
        ([(0, 0, 1)], "no possible outcome"),
        (None, "no possible outcome"),
        (itertools.repeat((0.1, 0, 1)), "more than 100 outcomes"),
    ],
)
def test_invalid_outcomes_are_rejected(result, message, vectorized):
    with pytest.raises(gy.InputError, match=message):
        gy.MDP.from_function(["go"], lambda *_: result, 0, 0.9, vectorized=vectorized, max_outcomes=100)


@pytest.mark.parametrize("result", [None, "go", ["go", "go"], [["go"]], itertools.count()], ids=str)
def test_invalid_actions_are_rejected(result):
    with pytest.raises(gy.InputError, match=r"actions\(0\) returned"):
        gy.MDP.from_function(lambda _: result, lambda *_: [(1, 0, 0)], 0, 0.9)


def test_exception_in_user_function_names_the_call():
    with pytest.raises(ZeroDivisionError) as caught:
        gy.MDP.from_function(["go"], lambda n, _: [(1, n - 1, 1 / n)], 2, 0.9)
    assert caught.value.__notes__ == ["in outcomes(0, 'go')"]


def iter_inventory_outcomes(stock, order):
    for demand in range(12):
        yield 1 / 12, np.minimum(np.maximum(stock - demand, 0) + order, 5), -np.maximum(demand - stock, 0), demand == 11


@pytest.mark.parametrize("vectorized", [False, True])
def test_duplicate_outcomes_of_large_model_are_merged(vectorized, monkeypatch):
    unmerged = gy.MDP.from_function(range(3), iter_inventory_outcomes, 0, 0.9, vectorized=vectorized)
    monkeypatch.setattr(state_search, "MAX_UNMERGED_OUTCOMES", 30)
    monkeypatch.setattr(from_function_vectorized, "_MAX_PENDING_OUTCOMES", 4)
    monkeypatch.setattr(from_function, "_OUTCOMES_PER_BLOCK", 20)
    merged = gy.MDP.from_function(range(3), iter_inventory_outcomes, 0, 0.9, vectorized=vectorized, max_outcomes=100)
    assert unmerged.outcomes.pair.size == 6 * 3 * 12 and merged.outcomes.pair.size == unmerged.transitions.nnz + 6 * 3
    assert merged.transitions.toarray() == pytest.approx(unmerged.transitions.toarray(), abs=1e-15)
    assert merged.rewards == pytest.approx(unmerged.rewards) and merged.termination == pytest.approx(
        unmerged.termination
    )


@pytest.mark.parametrize("vectorized", [False, True])
def test_oversized_model_is_rejected_from_a_sample(vectorized):
    batch_sizes = []

    def list_outcomes(state, action):
        batch_sizes.append(np.size(state))
        return [(1 / 50, (state + jump) % 100_000, 0) for jump in range(50)]

    with pytest.raises(gy.InputError, match=r"100,000 states and about 200,000,000 outcomes.*from_equations"):
        gy.MDP.from_function(range(40), list_outcomes, np.arange(100_000), 0.9, vectorized=vectorized)
    assert sum(batch_sizes) < 10_000


@pytest.fixture
def merge_small_models(monkeypatch):
    monkeypatch.setattr(state_search, "MAX_UNMERGED_OUTCOMES", 0)


def build_lottery(prizes, **options):
    """Return a model whose actions pay each of `prizes` with equal probability, with the same next state."""

    def list_outcomes(state, action):
        return [(1 / len(prizes), 1 - state, prize + action) for prize in prizes]

    return gy.MDP.from_function(iter([0, 10]), list_outcomes, 0, 0.5, **options)


@pytest.mark.parametrize("options", [{}, {"vectorized": True}, {"minimize": True}])
def test_merged_model_samples_each_distinct_reward(options, merge_small_models, tmp_path):
    mdp = build_lottery([-3, 1, 1, 5], **options)
    assert mdp.outcomes.pair.size == 4
    assert set(gy.score(mdp, 10, 200, horizon=1, seed=0).returns) == {7, 11, 15}
    assert set(gy.score(mdp, lambda state, step: 0, 200, horizon=1, seed=0).returns) == {-3, 1, 5}
    gy.save(mdp, tmp_path / "model.csv")
    assert gy.load(tmp_path / "model.csv", 0.5).outcomes.probability.tolist() == [0.25, 0.5, 0.25] * 4


def test_loaded_merged_model_rejects_sampling_only(merge_small_models, tmp_path):
    mdp = build_lottery([-3, 5])
    gy.save(mdp, tmp_path / "model.npz")
    for loaded in (gy.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(mdp))):
        with pytest.raises(gy.InputError, match=r"has only their means.*mdp.with_rewards\(mdp.rewards\)"):
            gy.score(loaded, 0, horizon=1)
        assert gy.score(loaded.with_rewards(loaded.rewards), 0, horizon=1).value == 1
        assert gy.solve(loaded, robust=gy.L1(0.1)).value == pytest.approx(22)


def test_loaded_model_that_merged_only_equal_rewards_is_sampled(merge_small_models, tmp_path):
    gy.save(build_lottery([2, 2]), tmp_path / "model.npz")
    assert gy.score(gy.load(tmp_path / "model.npz"), 0, horizon=1).value == 2


def test_merged_model_rejects_sampling_after_its_data_changes(merge_small_models):
    prizes = [-3, 5]
    mdp = build_lottery(prizes)
    prizes[0] = 0
    with pytest.raises(gy.InputError, match="has changed since it was built"):
        gy.score(mdp, 0, horizon=1)
