"""Operations on a tabulated model that need the reward of each outcome, against the same model from functions."""

import itertools
import pickle
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from support.listed_equations import draw_equations

import grapery as gy
from grapery.simulation.equations import grid_sampler

DEMANDS, PROBABILITIES = [0, 1, 2, 3], [0.4, 0.3, 0.2, 0.1]


@pytest.fixture(params=["listed outcomes", "calls at each step"])
def each_sampler(request, monkeypatch):
    if request.param == "calls at each step":
        monkeypatch.setattr(grid_sampler, "_MAX_LISTED_OUTCOMES", 0)


def compute_outcome(stock, order, demand):
    left = stock + order - demand
    return np.clip(left, 0, 2), order + np.abs(left) ** 2


def build_from_equations():
    def step(s, a, w):
        stock, cost = compute_outcome(s.stock, a.order, w.demand)
        return {"stock": stock}, cost

    shocks = {"demand": (DEMANDS, PROBABILITIES)}
    return gy.MDP.from_equations(step, {"stock": range(3)}, {"order": range(2)}, shocks, 0.8, minimize=True)


def build_from_function():
    def list_outcomes(stock, order):
        outcomes = [map(int, compute_outcome(stock, order, demand)) for demand in DEMANDS]
        return [(probability, *outcome) for probability, outcome in zip(PROBABILITIES, outcomes, strict=True)]

    return gy.MDP.from_function(range(2), list_outcomes, [0, 1, 2], 0.8, minimize=True)


@pytest.mark.parametrize("horizon", [None, 3])
def test_robust_values_match_model_from_function(horizon):
    actual, expected = (
        gy.solve(build(), robust=gy.L1(0.3), horizon=horizon) for build in (build_from_equations, build_from_function)
    )
    assert actual.values == pytest.approx(expected.values)


def test_transition_gradient_matches_model_from_function():
    actual, expected = (gy.solve(build()).gradient() for build in (build_from_equations, build_from_function))
    assert actual.transitions.toarray() == pytest.approx(expected.transitions.toarray())


@pytest.mark.parametrize("policy", [1, "uniform", lambda s, step: step % 2])
def test_logged_rows_are_outcomes_of_equations(policy, each_sampler):
    log = gy.collect(build_from_equations(), policy, 400, horizon=4, seed=0)
    actual = set(zip(log.state, log.action, log.next_state, -log.reward, strict=True))
    orders = [1] if policy == 1 else range(2)
    assert actual == {(s, a, *compute_outcome(s, a, w)) for s in range(3) for a in orders for w in DEMANDS}


def test_score_has_spread_of_rewards_whose_mean_is_zero(each_sampler):
    shocks = {"payoff": ([-1, 1], [0.5, 0.5])}
    model = gy.MDP.from_equations(lambda s, a, w: (s, w.payoff), {"x": [0, 1]}, {}, shocks, 0.9)
    score = gy.score(model, 0, 2000, horizon=16, seed=0)
    assert score.value == pytest.approx(0, abs=0.3)
    assert score.returns.std() == pytest.approx(4, rel=0.05)


def test_score_follows_interpolation_and_terminal_states(each_sampler):
    model = gy.MDP.from_equations(
        lambda s, a, w: ({"x": np.maximum(s.x - w.use, 0)}, w.use * s.x),
        {"x": gy.Continuous([0, 1, 3])},
        {},
        {"use": ([0.2, 0.7], [0.5, 0.5])},
        1,
        terminal=lambda s: s.x == 0,
    )
    score = gy.score(model, 0, 4000, seed=0)
    assert score.truncated == 0
    assert score.value == pytest.approx(gy.solve(model).value, rel=0.06)


@pytest.mark.parametrize(
    "operation",
    [
        lambda mdp: gy.score(mdp, 0, horizon=3),
        lambda mdp: gy.collect(mdp, horizon=3),
        lambda mdp: gy.analyze(mdp, "vi", errors=gy.Sampling(1), iterations=1),
        lambda mdp: gy.solve(mdp, robust=gy.L1(0.1)),
        lambda mdp: gy.solve(mdp).gradient().transitions,
    ],
)
def test_model_without_equations_says_that_rewards_are_means(operation, tmp_path):
    gy.save(build_from_equations(), tmp_path / "model.npz")
    for mdp in (gy.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(build_from_equations()))):
        with pytest.raises(gy.InputError, match=r"has only their means.*mdp.with_costs\(mdp.costs\)"):
            operation(mdp)
        assert operation(mdp.with_costs(mdp.costs)) is not None


def test_saved_table_has_reward_of_each_shock(tmp_path):
    gy.save(build_from_equations(), tmp_path / "model.csv")
    table = pd.read_csv(tmp_path / "model.csv")
    expected = Counter()
    for stock, order, demand in itertools.product(range(3), range(2), DEMANDS):
        expected[stock, order, *compute_outcome(stock, order, demand)] += PROBABILITIES[demand]
    actual = table.set_index(["state", "action", "next_state", "cost"])["probability"].to_dict()
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(12))
def test_saved_table_keeps_values_of_random_equations(seed, tmp_path):
    mdp = gy.MDP.from_equations(**draw_equations(seed))
    gy.save(mdp, tmp_path / "model.csv")
    loaded = gy.load(tmp_path / "model.csv", mdp.discount)
    assert np.sort(gy.solve(loaded).values) == pytest.approx(np.sort(gy.solve(mdp).values), abs=1e-5)


def test_saving_mean_rewards_as_table_needs_explicit_choice(tmp_path):
    mdp = pickle.loads(pickle.dumps(build_from_equations()))
    with pytest.raises(gy.InputError, match=r"saving as a table needs.*mdp.with_costs\(mdp.costs\)"):
        gy.save(mdp, tmp_path / "model.csv")
    gy.save(mdp.with_costs(mdp.costs), tmp_path / "model.csv")
    assert gy.load(tmp_path / "model.csv", 0.8).costs == pytest.approx(mdp.costs)


def build_with_end_flag():
    shocks = {"prize": ([0, 1, 5], [0.5, 0.25, 0.25])}
    return gy.MDP.from_equations(lambda s, a, w: (s, w.prize, w.prize > 0), {"x": [0]}, {}, shocks, 0.9)


def test_episode_ends_with_reward_of_its_last_shock(each_sampler):
    score = gy.score(build_with_end_flag(), 0, 200, seed=0)
    assert set(score.returns) == {1, 5}
    assert score.truncated == 0


def test_saved_model_with_end_flag_says_that_rewards_are_means(tmp_path):
    gy.save(build_with_end_flag(), tmp_path / "model.npz")
    with pytest.raises(gy.InputError, match="has only their means"):
        gy.score(gy.load(tmp_path / "model.npz"), 0)


def test_saved_table_with_end_flag_keeps_final_rewards(tmp_path):
    gy.save(build_with_end_flag(), tmp_path / "model.csv")
    assert set(gy.score(gy.load(tmp_path / "model.csv", 0.9), 0, 200, seed=0).returns) == {1, 5}


def build_coin():
    """Return a model of one state whose reward has mean 1 and standard deviation 3."""
    shocks = {"sign": ([-1, 1], [0.5, 0.5])}
    return gy.MDP.from_equations(lambda s, a, w: (s, 1 + 3 * w.sign), {"x": [0]}, {}, shocks, 0.0)


def test_sampling_errors_include_reward_noise():
    trace = gy.analyze(build_coin(), "vi", errors=gy.Sampling(1), iterations=1, seed=0)
    assert trace.table.item() in (-2, 4)


@pytest.mark.parametrize("options", [{}, {"generative": True}])
def test_learned_table_sees_reward_noise(options):
    values = [gy.learn(build_coin(), steps=100, seed=seed, **options).values.item() for seed in range(30)]
    assert np.std(values) == pytest.approx(3 / np.sqrt(100), rel=0.4)


def test_learned_table_uses_mean_rewards_of_a_loaded_or_large_model(tmp_path, monkeypatch):
    gy.save(build_coin(), tmp_path / "model.npz")
    for generative in (False, True):
        learned = gy.learn(gy.load(tmp_path / "model.npz"), steps=100, seed=0, generative=generative)
        assert learned.values.item() == pytest.approx(1)
    monkeypatch.setattr(grid_sampler, "_MAX_LISTED_OUTCOMES", 1)
    assert gy.learn(build_coin(), steps=100, seed=0).values.item() == pytest.approx(1)


@pytest.mark.parametrize(
    "operation",
    [
        lambda mdp: gy.score(mdp, 0, horizon=3),
        lambda mdp: gy.collect([mdp, mdp]),
        lambda mdp: gy.simulate(mdp, 0, horizon=3),
        lambda mdp: gy.solve(mdp, robust=gy.L1(0.1)),
    ],
)
def test_equations_that_read_a_changed_variable_are_rejected(operation, each_sampler):
    shocks = {"sold": ([0, 1], [0.5, 0.5])}
    first, last = [
        gy.MDP.from_equations(lambda s, a, w: (s, price * w.sold), {"x": [0]}, {}, shocks, 0.5)  # noqa: B023
        for price in (1, 2)
    ]
    with pytest.raises(gy.InputError, match="has changed since it was built"):
        operation(first)
    assert operation(last) is not None
