"""Continuous variables on random grids: look-ups against SciPy's interpolation, and actions against the user's rule."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import RegularGridInterpolator

import grapery as gy
from grapery.solvers import occupancy

SEEDS = range(6)
ATOL = 1e-5


def draw_grid(rng, upper_bound=10):
    return np.r_[0, np.sort(rng.uniform(0, upper_bound, rng.integers(1, 7))), upper_bound]


def build_static_model(rng, upper_bound=10, names=("x", "y")):
    """The state never changes, so with discount 0.5 its value is twice the best reward."""
    return gy.MDP.from_equations(
        lambda s, a, w: (s._asdict(), np.sin(s.x + a.u) * s.y),
        {name: gy.Continuous(draw_grid(rng, upper_bound)) for name in names},
        {"u": range(2)},
        discount=0.5,
    )


def interpolate(mdp, values, states):
    table = np.reshape(values, mdp.shape)
    points = [[getattr(state, name) for name in mdp.states.names] for state in states]
    return RegularGridInterpolator([axis.values for axis in mdp.states.axes], table)(points)


def draw_states(mdp, rng, count):
    return [type(mdp.states[0])(*point) for point in rng.uniform(0, 10, (count, 2)).tolist()]


@pytest.mark.parametrize("seed", SEEDS)
def test_results_are_interpolated_between_grid_points(seed):
    rng = np.random.default_rng(seed)
    mdp = build_static_model(rng)
    best = gy.solve(mdp)
    states = draw_states(mdp, rng, 5)
    expected = interpolate(mdp, best.values, states)
    x, y = np.transpose(states)
    for batch in (np.array(states), (x, y), {"y": y, "x": x}):
        assert_allclose(best.value_of(batch), expected)
    assert_allclose([best.value_of(state) for state in states], expected)
    assert_allclose([best.q_of(state)[1] for state in states], interpolate(mdp, best.q[:, 1], states))
    weights = dict.fromkeys(states, 0.2)
    assert_allclose(gy.solve(mdp.with_initial(weights)).value, expected.mean(), atol=ATOL)
    assert_allclose((best.gradient(values=weights).rewards * mdp.rewards).sum(), expected.mean(), atol=ATOL)


@pytest.mark.parametrize("seed", SEEDS)
def test_values_are_interpolated_between_two_grids(seed):
    rng = np.random.default_rng(seed)
    first, second = build_static_model(rng), build_static_model(rng, names=("y", "x"))
    later = gy.solve(second)
    expected = interpolate(second, later.values, first.states)
    assert_allclose(gy.solve(first, horizon=1, terminal_values=later).values_by_step[1], expected)
    assert_allclose(gy.solve(first, start=later).values, 2 * first.rewards.max(1), atol=ATOL)

    best = gy.solve([first, second])
    continuation = interpolate(second, second.rewards.max(1), first.states)
    assert_allclose(best.values, first.rewards.max(1) + 0.5 * continuation, atol=1e-12)
    assert_allclose(best.distribution[1] @ second.rewards.max(1), continuation.mean())
    score = gy.score([first, second], best, 20_000, seed=0)
    assert score.value == pytest.approx(best.total(lambda s, a: np.sin(s.x + a) * s.y, discount=1), abs=0.25)


def test_states_off_the_grid_are_neither_snapped_nor_clamped():
    rng = np.random.default_rng(0)
    mdp = build_static_model(rng)
    narrow = build_static_model(np.random.default_rng(0), upper_bound=5)
    for state, message in [((50, 0), "x is 50, and its axis runs"), ({"x": 0, "y": 9.999}, "between grid points")]:
        for arguments in ({"reach": state}, {"avoid": [state]}):
            with pytest.raises(gy.InputError, match=message):
                gy.solve(mdp, **arguments)
    with pytest.raises(gy.InputError, match="x is 50"):
        gy.solve(mdp).value_of((np.array([1, 50]), 0))
    with pytest.raises(gy.InputError, match="does not cover"):
        gy.solve(mdp, horizon=1, terminal_values=gy.solve(narrow))
    with pytest.raises(gy.InputError, match="the model of step 1 lacks"):
        gy.solve([mdp, narrow])


def build_budget_model(rng, constraint, income_scale=1.0):
    """Return a model in which the best action is close to the budget, and its rule of legality."""
    width = rng.uniform(7, 9)

    def is_legal(s, a):
        budget = s.x + income_scale * s.y / 10
        return (a.u <= budget) & ((a.u >= budget - width) | (constraint != "band"))

    def step(s, a, w):
        return s._asdict(), np.where(is_legal(s, a), a.u, -np.inf) if constraint == "reward" else a.u

    mdp = gy.MDP.from_equations(
        step,
        {"x": gy.Continuous(np.union1d(draw_grid(rng), [3, 6])), "y": gy.Continuous(draw_grid(rng))},
        {"u": np.linspace(0, 12, 25)},
        discount=0.5,
        legal=None if constraint == "reward" else is_legal,
        terminal=(lambda s: s.x == 0) if constraint == "terminal" else None,
    )
    return mdp, lambda state, action: is_legal(state, type("Action", (), {"u": action}))


@pytest.mark.parametrize("constraint", ["budget", "band", "reward", "terminal"])
@pytest.mark.parametrize("seed", SEEDS[:3])
def test_actions_are_legal_between_grid_points(seed, constraint, tmp_path):
    rng = np.random.default_rng(seed)
    mdp, is_legal = build_budget_model(rng, constraint)
    best = gy.solve(mdp)
    gy.save(mdp, tmp_path / "model.npz")
    gy.save(best.policy, tmp_path / "policy.npz")
    policies = [
        best.policy,
        gy.load_policy(tmp_path / "policy.npz"),
        gy.solve(gy.load(tmp_path / "model.npz")).policy,
        pickle.loads(pickle.dumps(best.policy)),
        gy.evaluate(mdp, "uniform").policy,
        gy.solve(mdp, robust=gy.L1(0.1)).policy,
        gy.solve(mdp, limits={"u": (lambda s, a: a, 100)}).policy,
        gy.solve(mdp, horizon=2, robust=gy.L1(0.1)).policy.at(1),
        gy.solve(mdp, horizon=2, limits={"u": (lambda s, a: a, 100)}).policy.at(1),
        gy.learn(mdp, steps=2000, seed=0).policy,
    ]
    states = draw_states(mdp, rng, 25)
    assert not all(
        is_legal(state, mdp.actions[best.policy.actions[best.policy.get_state_index(state)]]) for state in states
    )
    for index, policy in enumerate(policies):
        assert all(map(is_legal, states, policy.act(np.array(states), rng), strict=True)), index
    for state in states:
        assert all(is_legal(state, action) for action in [best.policy[state], *best.optimal_actions(state)])
    other_grid, _ = build_budget_model(np.random.default_rng(seed + 100), "budget")
    if constraint in ("budget", "reward"):
        assert (
            gy.evaluate(other_grid, best.policy).policy.act(other_grid.states[5]) == best.policy[other_grid.states[5]]
        )


def test_each_step_keeps_its_own_constraints(tmp_path):
    models, rules = zip(*(build_budget_model(np.random.default_rng(0), "budget", c) for c in (2, 0, 1)), strict=True)
    policy = gy.solve(list(models)).policy
    gy.save(policy, tmp_path / "policy.npz")
    states = draw_states(models[0], np.random.default_rng(0), 25)
    for version in (policy, gy.load_policy(tmp_path / "policy.npz")):
        for step, is_legal in enumerate(rules):
            assert all(is_legal(state, version.slice_from_step(step).act(state, 0)) for state in states)


def solve_one_variable_model(legal):
    return gy.solve(
        gy.MDP.from_equations(
            lambda s, a, w: ({"x": s.x}, a.u), {"x": gy.Continuous(range(4))}, {"u": range(4)}, None, 0.5, legal=legal
        )
    )


def test_legal_function_decides_until_the_policy_is_saved(tmp_path):
    policy = solve_one_variable_model(lambda s, a: a.u == (s.x > 1.2)).policy
    assert policy.act(np.array([1.1, 1.3, 50])).tolist() == [0, 1, 1]
    gy.save(policy, tmp_path / "policy.npz")
    loaded = gy.load_policy(tmp_path / "policy.npz")
    for state in (1.3, 50):
        with pytest.raises(gy.InputError, match="legal=mask"):
            loaded.act(state)
        with pytest.raises(gy.InputError, match="legal=mask"):
            loaded.act(np.array([0.5, state]))
        assert loaded.act(state, legal=np.arange(4) == 1) == 1


def test_stored_policy_does_not_assume_convexity_that_its_legal_function_lacks(tmp_path):
    best = solve_one_variable_model(lambda s, a: (a.u < 3) | (abs(s.x - 1.5) > 0.01))
    assert best.policy.act(1.5) == 2
    gy.save(best.policy, tmp_path / "policy.npz")
    gy.save(best.mdp, tmp_path / "model.npz")
    for policy in (
        gy.load_policy(tmp_path / "policy.npz"),
        gy.solve(gy.load(tmp_path / "model.npz")).policy,
        pickle.loads(pickle.dumps(best.policy)),
    ):
        with pytest.raises(gy.InputError, match="legal=mask"):
            policy.act(1.5)
        assert policy.act(1.5, legal=np.arange(4) < 3) == 2
        assert policy.act(np.array([1.0, 2.0])).tolist() == [3, 3]


def test_legal_function_is_not_trusted_after_its_closure_changes():
    credit = [0]
    policy = solve_one_variable_model(lambda s, a: a.u <= s.x + credit[0]).policy
    credit[0] = 5
    assert policy.act(2.6) == 2


@pytest.mark.parametrize("terminal", [None, lambda s: s.x == 0])
def test_stationary_without_the_matrix_matches_the_stored_chain(terminal, force_factored, monkeypatch):
    """A random walk, with one closed class for each y."""
    mdp = gy.MDP.from_equations(
        lambda s, a, w: ({"x": np.clip(s.x + w.move * (s.y > 0), 0, 29), "y": s.y}, s.x),
        {"x": gy.Continuous(range(30)), "y": range(3)},
        {"u": [0]},
        {"move": ([-1.5, 1], [0.4, 0.6])},
        0.5,
        terminal=terminal,
    )
    expected = gy.solve(mdp).stationary
    monkeypatch.setattr(occupancy, "MAX_STORED_ENTRIES", 0)
    assert_allclose(gy.solve(mdp).stationary, expected, atol=1e-7)
