"""How often the 95% intervals of `simulate` and `score` contain the exact values, on seeded random models.

Each cell has the coverage over all models of a kind, and in brackets that of the worst model. The intervals were chosen
on the models of seeds 0 to 9.

Usage: python benchmarks/simulate_coverage.py [--first-seed 100] [--models 10] [--trials 400]
"""

import argparse
from dataclasses import replace

import numpy as np
from scipy import stats
from timing import print_header, print_row

import grapery as gy
from grapery.simulation.equations.estimates import compute_interval

KINDS = ("symmetric", "skewed", "long outage", "rare loss", "rare event")
EPISODE_COUNTS = (10, 30, 100, 1000)
STATE_COUNT, SHOCK_COUNT, HORIZON = 4, 50, 6
LEVEL = 0.95


def draw_tables(kind, seed):
    """Return next states and integer costs [state, shock], and the shocks' probabilities. Shock 0 may be rare."""
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    shape = STATE_COUNT, SHOCK_COUNT
    next_states, costs = rng.integers(STATE_COUNT, size=shape), rng.integers(20, size=shape)
    probabilities = np.full(SHOCK_COUNT, 1 / SHOCK_COUNT)
    if kind == "skewed":
        costs = np.minimum(rng.lognormal(1, rng.uniform(1, 2), shape), 2000).astype(int)
    elif kind == "long outage":
        next_states = 1 * (rng.random(shape) < [[0.1], [0.8], [0], [0]])
        costs[1] += 100
    elif kind != "symmetric":  # it occurs in 0.5% to 10% of the episodes
        probabilities[0] = stats.loguniform.rvs(0.005, 0.1, random_state=rng) / HORIZON
        costs *= kind == "rare loss"
        costs[:, 0] = rng.integers(100, 1000, STATE_COUNT) if kind == "rare loss" else 1
    return next_states, costs, probabilities / probabilities.sum()


def build_model(next_states, costs, probabilities):
    def step(s, a, w):
        return {"x": next_states[s.x, w.shock]}, costs[s.x, w.shock]

    shocks = {"shock": (range(SHOCK_COUNT), probabilities)}
    return gy.EquationModel(step, {"x": range(STATE_COUNT)}, {}, shocks, 1, minimize=True, initial=0)


def compute_exact_values(next_states, costs, probabilities):
    """Return the mean, the quantile and the CVaR of the total cost, from its distribution by forward recursion."""
    totals = np.arange(HORIZON * costs.max() + 1)
    joint = np.zeros((STATE_COUNT, totals.size))
    joint[0, 0] = 1
    for _ in range(HORIZON):
        previous, joint = joint, np.zeros(joint.shape)
        for (state, shock), cost in np.ndenumerate(costs):
            joint[next_states[state, shock], cost:] += probabilities[shock] * previous[state, : totals.size - cost]
    masses = joint.sum(0)
    quantile = np.searchsorted(masses.cumsum(), LEVEL)
    return masses @ totals, quantile, quantile + masses @ np.maximum(totals - quantile, 0) / (1 - LEVEL)


def compute_student_interval(returns):
    from scipy.special import stdtrit

    return returns.mean() + stdtrit(returns.size - 1, [0.025, 0.975]) * returns.std(ddof=1) / np.sqrt(returns.size)


def measure_model(kind, seed, trial_count):
    """Return the coverage [statistic, episode count], and the mean's width over Student's [episode count]."""
    tables = draw_tables(kind, seed)
    mean, quantile, cvar = compute_exact_values(*tables)
    exact = np.array([mean, mean, quantile, cvar])
    result = gy.simulate(build_model(*tables), 0, trial_count * max(EPISODE_COUNTS), horizon=HORIZON, seed=seed)
    coverages, width_ratios = [], []
    for count in EPISODE_COUNTS:
        trials = [replace(result, returns=row[:count]) for row in result.returns.reshape(trial_count, -1)]
        low, high = np.transpose(
            [
                (
                    compute_student_interval(trial.returns),
                    compute_interval(trial.returns),
                    trial.quantile_interval(LEVEL),
                    trial.cvar_interval(LEVEL),
                )
                for trial in trials
            ],
            (2, 0, 1),
        )
        coverages.append(((low <= exact + 1e-9) & (exact - 1e-9 <= high)).mean(0))
        width_ratios.append((high - low)[:, 1].mean() / (high - low)[:, 0].mean())
    return np.transpose(coverages), width_ratios


def report_simulate(seeds, trial_count):
    print_header("Kind", "Interval", *(f"{count:,} episodes" for count in EPISODE_COUNTS))
    for kind in KINDS:
        coverages, width_ratios = zip(*(measure_model(kind, seed, trial_count) for seed in seeds), strict=True)
        names = "Student's", "mean", "95% quantile", "95% CVaR"
        for name, rows in zip(names, np.transpose(coverages, (1, 2, 0)), strict=True):
            print_row(kind, name, *(f"{row.mean():.1%} ({row.min():.0%})" for row in rows))
        print_row(kind, "width over Student's", *(f"{ratio:.2f}" for ratio in np.mean(width_ratios, 0)))


def report_score(trial_count):
    """An episode of FrozenLake returns 0 or 1."""
    lake = gy.load("FrozenLake-v1", 0.99)
    best = gy.solve(lake).policy.probabilities
    print_header("`score` on FrozenLake: exact value", "Episodes", "Student's", "mean")
    for exploration in (0, 0.3, 0.6):
        policy = (1 - exploration) * best + exploration / lake.n_actions
        exact = gy.evaluate(lake.with_discount(1), policy, horizon=200).value
        for count in (10, 100):
            scores = [gy.score(lake, policy, count, horizon=200, seed=seed) for seed in range(trial_count)]
            low, high = np.transpose([(compute_student_interval(s.returns), s.interval) for s in scores], (2, 0, 1))
            print_row(f"{exact:.3f}", count, *(f"{rate:.1%}" for rate in ((low <= exact) & (exact <= high)).mean(0)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--models", type=int, default=10, help="for each kind")
    parser.add_argument("--trials", type=int, default=400, help="for each model")
    options = parser.parse_args()
    report_simulate(range(options.first_seed, options.first_seed + options.models), options.trials)
    print()
    report_score(options.trials)
