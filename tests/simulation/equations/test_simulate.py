"""`simulate`, against exact evaluation and closed forms."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import grapery as gy
from grapery.simulation.equations import paths
from grapery.simulation.equations.estimates import compute_interval
from grapery.simulation.equations.stepper import Stepper

DEMAND = gy.shocks.truncated(stats.poisson(2))


def step_shop(s, a, w):
    left = np.maximum(s.stock - w.demand, 0)
    return {"stock": np.minimum(left + s.due, 9), "due": a.order}, (left, 4 * np.maximum(w.demand - s.stock, 0))


def build_shop(**changes):
    arguments = {
        "step": step_shop,
        "states": {"stock": range(10), "due": range(4)},
        "actions": {"order": range(4)},
        "shocks": {"demand": DEMAND},
        "discount": 0.8,
        "minimize": True,
    }
    return gy.EquationModel(**arguments | changes)


def build_queue(arrival_probability):
    def step(s, a, w):
        return {"queue": np.maximum(s.queue + 2 * w.arrives - 1, 0)}, s.queue

    shocks = {"arrives": ([0, 1], [1 - arrival_probability, arrival_probability])}
    return gy.EquationModel(step, {"queue": range(10**12)}, {}, shocks, 1, minimize=True, initial=0)


def build_walk(discount=1):
    shocks = {"move": ([-1, 1], [0.6, 0.4])}
    return gy.EquationModel(
        lambda s, a, w: ({"x": np.minimum(s.x + w.move, 4)}, 1 + w.move * s.x),
        {"x": range(5)},
        {},
        shocks,
        discount,
        terminal=lambda s: s.x == 0,
    )


def order_up_to_six(s):
    return np.clip(6 - s.stock - s.due, 0, 3)


def measure_coverage(intervals, exact):
    return np.mean([low <= exact <= high for low, high in intervals])


def build_lottery(values, probabilities, minimize=True):
    shocks = {"loss": (values, probabilities)}
    return gy.EquationModel(lambda s, a, w: ({"x": 0}, w.loss), {"x": [0]}, {}, shocks, 0, minimize=minimize)


def assert_within_noise(result, expected):
    assert abs(result.value - expected) <= 2 * (result.interval[1] - result.value) + 1e-6


@pytest.mark.parametrize(
    ("model", "policy", "settings"),
    [
        (build_shop(discount=0.2), order_up_to_six, {}),
        (build_shop(), order_up_to_six, {"average": True, "horizon": 8}),
        (build_walk(), 0, {"horizon": 20}),
    ],
    ids=["discounted", "average", "episodic"],
)
def test_intervals_cover_exact_value_at_stated_rate(model, policy, settings):
    """Each row of 1,000 independent episodes is a default simulation. The coverage has a standard error of 0.011."""
    exact = gy.evaluate(model, policy, **({"average": True} if "average" in settings else settings)).value
    result = gy.simulate(model, policy, 400_000, seed=0, warmup=12 if "average" in settings else 0, **settings)
    assert measure_coverage(map(compute_interval, result.returns.reshape(400, 1000)), exact) == pytest.approx(
        0.95, abs=0.025
    )
    assert result.interval == compute_interval(result.returns)
    assert_within_noise(result, exact)


@pytest.mark.parametrize(
    "policy",
    [
        order_up_to_six,
        lambda s: 3 if s.stock < 3 else 0,
        lambda s: {0: 0.25, 3: 0.75} if s.stock < 3 else 1,
        lambda s: {"order": 1 * (s.stock < 4) + (s.due < 2)},
        "uniform",
        2,
        np.arange(40) % 4,
        np.tile([0.5, 0, 0, 0.5], (40, 1)),
        {(stock, due): 3 * (stock < 2) for stock in range(10) for due in range(4)},
        lambda s, step: 3 * (s.stock < 4) if step < 2 else 0,
        [order_up_to_six, lambda s: 3] * 3,
    ],
)
def test_each_form_of_policy_has_its_exact_value(policy):
    model = build_shop()
    result = gy.simulate(model, policy, 2000, horizon=6, seed=0)
    assert_within_noise(result, gy.evaluate(model, policy, horizon=6).value)


@pytest.mark.parametrize("horizon", [None, 4])
def test_solution_has_its_value(horizon):
    best = gy.solve(build_shop(), horizon=horizon)
    assert_within_noise(gy.simulate(best.mdp, best, seed=0), best.value)


def test_episodes_run_until_terminal_state():
    result = gy.simulate(build_walk(), 0, seed=0)
    assert result.truncated == 0
    assert_within_noise(result, gy.solve(build_walk()).value)


def test_table_acts_between_grid_points_as_act_does():
    def step(s, a, w):
        return {"cash": np.clip(s.cash - a.spent + w.income, 0, 4)}, np.sqrt(a.spent)

    model = gy.EquationModel(
        step,
        {"cash": gy.Continuous(np.linspace(0, 4, 5))},
        {"spent": np.linspace(0, 2, 9)},
        {"income": ([0.13, 0.91], [0.5, 0.5])},
        0.3,
        legal=lambda s, a: a.spent <= s.cash,
        initial=2.6,
    )
    policy = gy.solve(model).policy
    frame = gy.simulate(model, policy, 10, horizon=6, record=True, seed=0).to_frame()
    assert set(frame.cash[frame.step == 0]) == {2.6}
    assert frame.spent.tolist() == [policy.act(cash) for cash in frame.cash]
    assert (frame.spent != [policy.act(round(cash)) for cash in frame.cash]).any()


def test_record_reproduces_equations_returns_and_outputs(tmp_path):
    outputs = {"lost": lambda s, a, w: np.maximum(w.demand - s.stock, 0)}
    result = gy.simulate(build_shop(), order_up_to_six, 7, horizon=5, warmup=2, outputs=outputs, record=True, seed=0)
    frame = result.to_frame()
    assert list(frame) == ["episode", "step", "stock", "due", "order", "demand", "lost", "cost"]
    assert frame.step.tolist() == [2, 3, 4, 5, 6] * 7
    assert frame.due[frame.step > 2].tolist() == frame.order[frame.step < 6].tolist()
    assert frame.cost.tolist() == (np.maximum(frame.stock - frame.demand, 0) + 4 * frame.lost).tolist()
    weights = 0.8 ** np.arange(5)
    assert frame.cost.to_numpy().reshape(7, 5) @ weights == pytest.approx(result.returns)
    assert frame.lost.to_numpy().reshape(7, 5) @ weights == pytest.approx(result.outputs["lost"])
    figure = result.plot()
    assert [axes.get_title() for axes in figure.axes] == ["", "stock", "due", "order", "lost"]
    assert figure.axes[1].lines[0].get_ydata() == pytest.approx(frame.groupby("step").stock.mean())


@pytest.mark.parametrize(("minimize", "expected_cvar"), [(True, 5.0), (False, 0.0)])
def test_cvar_is_mean_of_worst_tail(minimize, expected_cvar):
    result = gy.simulate(build_lottery([0, 10], [0.9, 0.1], minimize), 0, 20_001, seed=0)
    assert result.cvar(0.8) == pytest.approx(expected_cvar, abs=0.3)
    assert result.cvar(0) == pytest.approx(result.value)
    assert result.quantile([0.85, 0.95]).tolist() == [0, 10]


@pytest.mark.parametrize(("episode_count", "probability"), [(30, 0.12), (100, 0.04), (1000, 0.005)])
def test_interval_covers_probability_of_rare_event(episode_count, probability):
    """The coverage is a sum over the binomial distribution. That of Student's interval is at most 0.91."""
    counts = np.arange(25)
    low, high = np.transpose([compute_interval(1.0 * (np.arange(episode_count) < count)) for count in counts])
    assert stats.binom.pmf(counts, episode_count, probability) @ ((low <= probability) & (probability <= high)) > 0.95


@pytest.mark.parametrize("sign", [1, -1])
def test_tail_intervals_cover_exact_values(sign):
    """The losses are 1,000 quantiles of the exponential distribution. The coverage has a standard error of 0.01."""
    losses = stats.expon.ppf((np.arange(1000) + 0.5) / 1000)
    result = gy.simulate(build_lottery(sign * losses, np.full(1000, 0.001), sign > 0), 0, 100_000, seed=0)
    trials = [replace(result, returns=row) for row in result.returns.reshape(500, 200)]
    cvar_coverage = measure_coverage((trial.cvar_interval(0.9) for trial in trials), sign * losses[900:].mean())
    quantile_intervals = (trial.quantile_interval(0.5 + 0.4 * sign) for trial in trials)
    assert 0.93 < cvar_coverage < 0.99
    assert 0.94 < measure_coverage(quantile_intervals, sign * losses[899]) < 0.99


def test_tail_intervals_are_unbounded_with_few_episodes():
    result = gy.simulate(build_shop(), order_up_to_six, 20, seed=0)
    assert result.quantile_interval(0.95)[1] == result.cvar_interval(0.95)[1] == np.inf
    assert result.quantile_interval(0.5) == tuple(np.sort(result.returns)[[5, 14]])  # the sign test's ranks, 6 and 15
    assert result.cvar_interval(0) == pytest.approx(result.interval)


def test_summary_bounds_probability_of_unobserved_returns():
    assert "up to 3% of episodes" in str(gy.simulate(build_lottery([0, 1], [1 - 1e-6, 1e-6]), 0, 100, seed=0))
    assert "returns are equal" not in str(gy.simulate(build_lottery([0, 1], [0.5, 0.5]), 0, 100, seed=0))


def test_baseline_runs_on_same_random_numbers():
    model = build_shop()
    result = gy.simulate(model, order_up_to_six, baseline=1, seed=3)
    assert result.baseline_returns.tolist() == gy.simulate(model, 1, seed=3).returns.tolist()
    low, high = result.improvement_interval
    assert low <= gy.evaluate(model, 1).value - gy.evaluate(model, order_up_to_six).value <= high
    assert gy.simulate(model, 1, baseline=lambda s: 1, seed=3).improvement_interval == (0, 0)


def test_results_do_not_depend_on_blocks_or_threads(monkeypatch):
    expected = gy.simulate(build_walk(), 0, 50, record=True, seed=0)
    monkeypatch.setattr(paths, "_MAX_BLOCK_EPISODES", 7)
    monkeypatch.setattr(paths, "THREAD_COUNT", 3)
    actual = gy.simulate(build_walk(), 0, 50, record=True, seed=0)
    assert actual.returns.tolist() == expected.returns.tolist()
    assert actual.to_frame().equals(expected.to_frame())


def step_named_shop(s, a, w):
    return s._replace(stock=np.minimum(np.maximum(s.stock - w.demand, 0) + s.due, 9), due=a.order), (0.1 * s.stock, 2)


@pytest.mark.parametrize("settings", [{}, {"horizon": 70, "warmup": 9}, {"average": True, "horizon": 90}], ids=repr)
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"step": step_named_shop, "legal": lambda s, a: a.order <= 9 - s.stock},
        {
            "shocks": {"demand": DEMAND, "unused": ([0.5, 2], [0.5, 0.5])},
            "states": {"stock": range(10), "due": range(6)},
        },
    ],
    ids=["plain", "legal", "two shocks"],
)
def test_blocks_of_steps_equal_single_steps(changes, settings, monkeypatch):
    def run_simulation():
        outputs = {"lost": lambda s, a, w: w.demand > s.stock + a.order}
        return gy.simulate(build_shop(**changes), order_up_to_six, 500, outputs=outputs, seed=0, **settings)

    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "step", None)  # no step may be taken alone
        actual = run_simulation()
    monkeypatch.setattr(paths, "count_block_steps", lambda *_: 0)
    expected = run_simulation()
    assert np.array_equal(actual.returns, expected.returns)
    assert np.array_equal(actual.outputs["lost"], expected.outputs["lost"])
    assert (actual.horizon, actual.interval) == (expected.horizon, expected.interval)


@pytest.mark.parametrize(
    ("changes", "policy", "message"),
    [
        ({"states": {"t": range(300)}}, lambda s: 0 * s, r"the next t is 300 at state \(t=299\)"),
        ({}, lambda s: 2 * (s == 299), r"policy takes a=2 in state \(t=299\)"),
        ({"legal": lambda s, a: a.a == 0}, lambda s: 1 * (s == 299), r"illegal in the model at state \(t=299\)"),
        ({"step": lambda s, a, w: ({"t": s.t + 1}, np.sqrt(298.0 - s.t))}, lambda s: 0 * s, r"nan at state \(t=299\)"),
    ],
)
def test_invalid_step_within_block_is_reported(changes, policy, message):
    arguments = {"step": lambda s, a, w: ({"t": s.t + 1}, s.t), "states": {"t": range(999)}, "actions": {"a": range(2)}}
    with pytest.raises(gy.InputError, match=message):
        gy.simulate(gy.EquationModel(**arguments | changes, discount=1, initial=0), policy, 100, horizon=400)


def test_memory_does_not_grow_with_horizon():
    def measure_peak_bytes(horizon):
        tracemalloc.start()
        try:
            gy.simulate(build_queue(0.1), 0, 4000, horizon=horizon, seed=0)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_bytes(1)  # loads the kernels
    assert measure_peak_bytes(300) < 1.2 * measure_peak_bytes(10)


def test_stable_queue_has_its_stationary_mean():
    """The queue's length is geometric, with ratio p / (1 - p)."""
    assert_within_noise(gy.simulate(build_queue(0.4), 0, 200, average=True, seed=0), 2)


@pytest.mark.parametrize("arrival_probability", [0.5, 0.6])
def test_growing_queue_is_reported(arrival_probability):
    with pytest.raises(gy.InputError, match="queue appears to grow without bound"):
        gy.simulate(build_queue(arrival_probability), 0, horizon=200, average=True, seed=0)


@pytest.mark.parametrize("episode_count", [2, 20, 50])
@pytest.mark.parametrize("seed", range(3))
def test_growing_queue_is_reported_with_few_episodes(episode_count, seed):
    with pytest.raises(gy.InputError, match="have not settled"):
        gy.simulate(build_queue(0.5), 0, episode_count, horizon=200, average=True, seed=seed)


def test_average_is_rejected_while_initial_queue_drains():
    with pytest.raises(gy.InputError, match=r"have not settled.*second; pass a longer warmup"):
        gy.simulate(build_queue(0.1).with_initial(100), 0, horizon=200, average=True, seed=0)


def test_default_horizon_of_average_grows_until_paths_settle():
    result = gy.simulate(build_queue(0.1).with_initial(500), 0, 20, average=True, seed=0)
    assert result.horizon == 4000
    assert_within_noise(result, 0.125)


def test_interval_of_deterministic_cycle_covers_its_average():
    model = gy.EquationModel(lambda s, a, w: ({"x": (s.x + 1) % 7}, s.x), {"x": range(7)}, {}, None, 1, initial=0)
    low, high = gy.simulate(model, 0, 2, average=True, seed=0).interval
    assert low <= 3 <= high < 3.02


@pytest.mark.parametrize(
    ("model", "policy", "settings", "message"),
    [
        (build_shop(legal=lambda s, a: a.order <= s.stock), 1, {}, r"policy is illegal .* state \(stock=0"),
        (build_shop(step=lambda s, a, w: (s, np.where(a.order > s.due, np.inf, 0))), 1, {}, "policy is illegal"),
        (build_shop(), lambda s: s.stock, {}, r"policy takes order=\d in state"),
        (build_shop(), 0, {"baseline": 0.5}, "baseline takes order=0.5"),
        (build_shop(), lambda s: np.random.default_rng().integers(4), {}, "draws random numbers"),
        (build_shop(), 0, {"outputs": {"ratio": lambda s, a, w: 1 / s.stock}}, r"outputs\['ratio'\] is inf at"),
        (build_shop(discount=1), 0, {}, "pass horizon, or average=True"),
        (build_walk(), 0, {"average": True}, "episodes end under policy"),
        (gy.load("forest"), 0, {}, "has no equations"),
    ],
)
def test_invalid_request_is_rejected(model, policy, settings, message):
    with pytest.raises(gy.InputError, match=message):
        gy.simulate(model, policy, seed=0, **settings)


def test_stages_match_tabulated_model():
    def compute_probability(s, a, w):
        return stats.binom.pmf(w.units, a.order, 0.7)

    def deliver(s, a, w):
        return {"available": s.stock + w.units}, 0.5 * w.units

    def sell(s, a, w):
        return {"stock": np.clip(s.available - w.units, 0, 5)}, np.abs(s.available - w.units)

    stages = [gy.Stage(deliver, {"units": (range(4), compute_probability)}), gy.Stage(sell, {"units": DEMAND})]
    model = gy.EquationModel(stages, {"stock": range(6)}, {"order": range(4)}, None, 0.5, minimize=True)
    best = gy.solve(model)
    result = gy.simulate(model, best, outputs={"demand": lambda s, a, w: w.units_1}, seed=0)
    assert_within_noise(result, best.value)
    assert result.outputs["demand"].mean() == pytest.approx(4, rel=0.05)
    with pytest.raises(gy.InputError, match=r"reads 'available'.*start of the period \(stock\)"):
        gy.simulate(model, best, outputs={"available": lambda s, a, w: s.available})


def test_observed_shock_and_end_flag_match_closed_form():
    """An offer of 3, with probability 1/4, is accepted. So v = 3/4 + (3/4) 0.9 v."""
    model = gy.EquationModel(
        lambda s, a, w: ({"x": s.x + a.accept}, s.offer * a.accept, a.accept),
        {"x": [0]},
        {"accept": [False, True]},
        discount=0.9,
        observed_shocks={"offer": ([1, 3], [0.75, 0.25])},
    )
    assert_within_noise(gy.simulate(model, lambda s: s.offer > 2, seed=0), 0.75 / (1 - 0.675))


def test_continuous_action_and_discount_function_match_closed_form():
    """Half of the cake is eaten at each step, and the mean discount is 0.6. So v = 0.5 / (1 - 0.3)."""
    model = gy.EquationModel(
        lambda s, a, w: ({"cake": s.cake - a.eaten}, a.eaten),
        {"cake": gy.Continuous([0, 1])},
        {"eaten": gy.ContinuousAction(0, lambda s: s.cake)},
        {"factor": ([0.1, 1.1], [0.5, 0.5])},
        lambda s, a, w: w.factor,
        initial=1.0,
    )
    assert_within_noise(gy.simulate(model, lambda s: s / 2, seed=0), 0.5 / 0.7)
    with pytest.raises(gy.InputError, match=r"illegal in the model at state \(cake=0.25\)"):
        gy.simulate(model, 0.75, seed=0)


@pytest.mark.parametrize(
    "rule",
    [
        lambda s, level, cap: np.clip(level - s.stock - s.due, 0, cap),
        lambda s, level, cap: min(max(level - s.stock - s.due, 0), cap),
    ],
    ids=["arrays", "scalars"],
)
def test_tuning_finds_exactly_best_parameters(rule):
    model = build_shop()
    exact_costs = {
        (level, cap): gy.evaluate(model, np.clip(level - np.indices((10, 4)).sum(0), 0, cap), horizon=10).value
        for level in range(2, 10)
        for cap in (1, 2, 3)
    }
    tuned = gy.tune_policy(model, rule, {"level": range(2, 10), "cap": [1, 2, 3]}, 300, horizon=10, seed=0)
    assert tuple(tuned.parameters.values()) == min(exact_costs, key=exact_costs.get)
    assert_within_noise(tuned, min(exact_costs.values()))
    assert tuned.returns.tolist() == gy.simulate(model, tuned, 300, horizon=10, seed=0).returns.tolist()


def test_tuned_value_has_no_selection_bias():
    """Every action has mean reward 0, and its own noise. The winner's mean in the race would be well above 0."""
    noise = np.random.default_rng(0).permuted(np.tile([-1, 1], (200, 32)), axis=1)
    shocks = {"draw": (range(64), np.full(64, 1 / 64))}
    model = gy.EquationModel(lambda s, a, w: (s, noise[a.arm, w.draw]), {"x": [0]}, {"arm": range(200)}, shocks, 0)
    values = [gy.tune_policy(model, lambda s, arm: arm, {"arm": range(200)}, 50, seed=seed).value for seed in range(8)]
    assert abs(np.mean(values)) < 3 / np.sqrt(8 * 50)


def order_up_to(s, low, high):
    return np.where(s.stock <= low, high - s.stock, 0)


def test_tuning_names_parameters_that_lead_out_of_range():
    model = build_shop(states={"stock": range(10), "due": range(3)})
    with pytest.raises(gy.InputError, match=r"state \(stock=0, due=\d\), .*, the rule's parameters \(low=0, high=3\)"):
        gy.tune_policy(model, order_up_to, {"low": [0], "high": [1, 3]}, 100, horizon=5, seed=0)


def test_tuning_drops_candidates_that_take_invalid_action():
    """An order is negative if low exceeds high, and `legal` forbids an order of 3."""
    model = build_shop(legal=lambda s, a: a.order < 3)
    tuned = gy.tune_policy(model, order_up_to, {"low": range(4), "high": range(1, 4)}, 100, horizon=5, seed=0)
    pairs = [(low, high) for low in range(4) for high in range(1, 4)]
    assert [tuple(item.values()) for item in tuned.invalid] == [pair for pair in pairs if not pair[0] <= pair[1] < 3]
    assert tuned.parameters["high"] == 2


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"low": [3], "high": [0]}, r"With low=3, high=0, rule takes order=-\d in state \(stock=\d, due=\d\);"),
        ({"lo": [1], "high": [2]}, "parameters has lo, high, and rule takes s, low, high"),
    ],
)
def test_tuning_rejects_parameters_without_valid_candidate(parameters, message):
    with pytest.raises(gy.InputError, match=message):
        gy.tune_policy(build_shop(), order_up_to, parameters, 100, horizon=5, seed=0)
