"""The average that `learn` reports, against exact `evaluate`: its interval covers, or the paths are unsettled."""

import numpy as np
import pytest

import grapery as gy
from grapery.learning.equations.long_run import simulate_long_run
from grapery.simulation.equations.estimates import UnsettledError
from grapery.simulation.equations.paths import PathSettings
from grapery.simulation.equations.policies import parse_batch_policy
from grapery.simulation.equations.stepper import Stepper

WINDOWS = [PathSettings(horizon, horizon - 100, True) for horizon in (200, 400, 800, 1600, 3200)]


@pytest.fixture(autouse=True)
def shorten_recurrence_test(monkeypatch):
    monkeypatch.setattr("grapery.learning.equations.recurrence._MIN_RETURN_STEPS", 1000)
    monkeypatch.setattr("grapery.learning.equations.recurrence._ROUND_COUNT", 24)


def build_model(step, states, shocks, initial):
    return gy.EquationModel(step, states, {"serve": [0, 1]}, shocks, 1, minimize=True, initial=initial)


def build_queue(arrival_probability, capacity=20):
    def step(s, a, w):
        return {"x": np.clip(s.x + np.where(w.arrival, 1, -a.serve), 0, capacity)}, s.x

    shocks = {"arrival": ([False, True], [1 - arrival_probability, arrival_probability])}
    return build_model(step, {"x": range(capacity + 1)}, shocks, {"x": 0})


def build_random_tandem_queue(rng):
    """One server chooses between two queues in series, and can choose an empty one."""
    capacity = int(rng.integers(12, 20))

    def step(s, a, w):
        moved, finished = ((w.event == i) & (a.serve == i) & (s[i] > 0) for i in range(2))
        lengths = {"x": s.x + (w.event == 2) - moved, "y": s.y + moved - finished}
        return {name: np.minimum(length, capacity) for name, length in lengths.items()}, s.x + s.y

    rates = np.array([*rng.uniform(1, 2, 2), rng.uniform(0.1, 0.2)])
    states = dict.fromkeys("xy", range(capacity + 1))
    return build_model(step, states, {"event": (range(3), rates / rates.sum())}, {"x": 0, "y": 0}), capacity


def simulate_policy(model, policy, windows=WINDOWS[:1]):
    return simulate_long_run([parse_batch_policy(policy, Stepper(model))], windows, 256, seed=0)


def assert_near_interval(result, exact):
    """Twice the 95% margin leaves a seeded test no realistic chance of failing by noise."""
    assert result.value == pytest.approx(exact, abs=np.ptp(result.interval))


@pytest.mark.parametrize("seed", range(3))
def test_policy_that_idles_in_rare_states_is_unsettled(seed):
    rng = np.random.default_rng(seed)
    model, capacity = build_random_tandem_queue(rng)
    threshold = int(rng.integers(capacity - 2, capacity + 1))

    def serve_last_first(s):
        return 1 * (s.y > 0)

    def idle_above_threshold(s):
        return 1 * ((s.y > 0) | (s.x >= threshold))

    assert_near_interval(
        simulate_policy(model, serve_last_first), gy.evaluate(model, serve_last_first, average=True).gain
    )
    assert gy.evaluate(model, idle_above_threshold, average=True).gain == pytest.approx(capacity)
    with pytest.raises(UnsettledError, match=rf"can reach the state \(x={capacity}, y=0\)"):
        simulate_policy(model, idle_above_threshold)


@pytest.mark.parametrize("seed", range(2))
def test_short_run_reports_exact_average_or_raises(seed):
    model, _ = build_random_tandem_queue(np.random.default_rng(seed))
    try:
        result = gy.learn(model, steps=10_000, average=True, horizon=400, seed=seed)
    except gy.NotConverged as error:
        assert gy.evaluate(model, error.result.policy, average=True).gain > 5
    else:
        assert_near_interval(result, gy.evaluate(model, result.policy, average=True).gain)


@pytest.mark.parametrize(
    "probabilities",
    [[0.5, 1e-9, 0.5 - 1e-9], lambda s, a, w: np.where(w.event == 1, 1e-9, 0.5 * (1 - 1e-9))],
    ids=["fixed", "function"],
)
def test_absorbing_state_after_rare_shock_is_unsettled(probabilities):
    def step(s, a, w):
        return {"status": np.where(w.event == 1, "failed", s.status)}, w.event + 5 * (s.status == "failed")

    values = [0, 2, 1] if callable(probabilities) else [0, 1, 2]
    model = build_model(step, {"status": ["working", "failed"]}, {"event": (values, probabilities)}, "working")
    with pytest.raises(UnsettledError, match="status='failed'"):
        simulate_policy(model, 0)


def test_gradual_absorption_is_reported_after_first_window():
    with pytest.raises(UnsettledError, match=r"state \(x=8\), from which they do not return within 1,000 steps"):
        simulate_policy(build_queue(0.3, capacity=8), lambda s: 1 * (s.x < 8), WINDOWS)


def test_unreachable_absorbing_state_is_ignored():
    def step(s, a, w):
        return {"x": np.where(s.x == 9, 9, w.x)}, s.x

    model = build_model(step, {"x": range(10)}, {"x": ([0, 2, 9], [0.5, 0.5, 0])}, {"x": 0})
    assert_near_interval(simulate_policy(model, 0), 1)


def test_constant_and_cumulative_variables_are_accepted():
    def step(s, a, w):
        return {"price": s.price, "total": s.total + w.sales}, s.price * w.sales

    states = {"price": [1, 5], "total": range(10**9)}
    model = build_model(step, states, {"sales": ([0, 1], [0.5, 0.5])}, {(1, 0): 0.9, (5, 0): 0.1})
    assert_near_interval(simulate_policy(model, 0), 0.7)


def test_bound_that_only_the_search_exceeds_is_accepted():
    def step(s, a, w):
        return {"x": np.maximum(s.x + w.change, 0)}, s.x

    model = build_model(step, {"x": range(20)}, {"change": ([-1, 1], [0.8, 0.2])}, {"x": 0})
    assert_near_interval(simulate_policy(model, 0), 1 / 3)


def test_slowly_mixing_paths_continue_as_one_simulation():
    model = build_queue(0.47, capacity=25)
    result = simulate_policy(model, 1, WINDOWS)
    assert result.horizon > WINDOWS[0].horizon
    assert_near_interval(result, gy.evaluate(model, 1, average=True).gain)
    expected = gy.simulate(model, 1, 256, horizon=result.horizon, warmup=result.warmup, average=True, seed=0)
    np.testing.assert_allclose(result.returns, expected.returns)


def test_baseline_replaces_network_with_absorbing_state(monkeypatch):
    def select_actions(self, states, stepper):
        return {"serve": 1 * (states["x"] < 20)}

    def serve_above_one(s):
        return 1 * (s.x > 1)

    monkeypatch.setattr("grapery.learning.equations.policy.EquationPolicy.select_actions", select_actions)
    result = gy.learn(build_queue(0.2), steps=1, average=True, horizon=200, seed=0, baseline=serve_above_one)
    assert result.policy is serve_above_one
    assert_near_interval(result, 4 / 3)
