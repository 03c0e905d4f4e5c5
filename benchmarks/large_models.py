"""`learn` on equations, against published costs and exact solutions.

    python benchmarks/large_models.py [lost-sales | queues | exact | methods | short] [--only NAME ...] [--seeds 0 1 2]

With no suite it runs all five. Each run prints a row as it ends. Times are CPU seconds of the whole call of `learn`.
"""

import argparse
import functools
import itertools
import time

import numpy as np
from large_problems import (
    HELD_OUT_MODELS,
    LOST_SALES_COSTS,
    PPO_COSTS,
    TUNING_MODELS,
    build_lost_sales,
    build_queueing_network,
    build_random_queues,
)
from queue_simulation import estimate_job_counts
from timing import format_mean_interval, print_header, print_row

import grapery as gy

EVALUATION_SEED = 2**20
EVALUATION_HORIZONS = {6: 40_000, 9: 60_000, 12: 80_000}  # by the number of classes
EVALUATION_PATH_COUNT = 1024
MAX_RULE_CLASS_COUNT = 9  # racing the 1,296 rules of twelve classes takes longer than learning
SHORT_RUN_STEPS = 10_000, 50_000, 200_000
METHODS = [gy.ValueIteration(), gy.CVI(0.5), gy.CVI(0.9), gy.LambdaPolicyIteration(0.5), gy.LambdaPolicyIteration(0.9)]


def time_learning(model, method=None, **settings):
    start_time = time.process_time()
    learned = gy.learn(model, method, **settings)
    return learned, f"{time.process_time() - start_time:.0f}"


def estimate_lost_sales_cost(model, policy, penalty):
    """Return the mean cost on new paths and its 95% margin.

    Each step's cost is replaced by its expectation given the stock, and the demand, whose mean is known, is a control
    variate. That is unbiased, and removes most of the variance.
    """
    (demand,) = model.shocks
    surplus = np.arange(len(model.state_variables["stock"]))[:, None] - demand.axis.values
    costs = np.maximum(surplus, -penalty * surplus) @ demand.probabilities
    outputs = {"cost": lambda s, a, w: costs[s.stock], "demand": lambda s, a, w: w.demand}
    paths = gy.simulate(
        model, policy, 2000, horizon=1000, warmup=100, average=True, outputs=outputs, seed=EVALUATION_SEED
    )
    noise = paths.outputs["demand"] - demand.axis.values @ demand.probabilities
    adjusted = paths.outputs["cost"] - np.polyfit(noise, paths.outputs["cost"], 1)[0] * noise
    return adjusted.mean(), 1.96 * adjusted.std() / np.sqrt(adjusted.size)


def list_lost_sales_instances(is_selected):
    for (distribution, penalty), costs in LOST_SALES_COSTS.items():
        for lead_time, cost in zip((6, 8, 10), costs, strict=True):
            if is_selected(name := f"{distribution}-{penalty}-{lead_time}"):
                yield name, build_lost_sales(distribution, penalty, lead_time), penalty, cost


def run_lost_sales(is_selected, seeds, methods=(None,), steps=None):
    print_header("demand-penalty-lead time", "method", "seed", "cost", "published", "excess", "recoveries", "CPU s")
    excesses = []
    for name, model, penalty, published in list_lost_sales_instances(is_selected):
        for method, seed in itertools.product(methods, seeds):
            learned, seconds = time_learning(model, method, steps=steps, average=True, seed=seed)
            cost, margin = estimate_lost_sales_cost(model, learned.policy, penalty)
            excesses.append(cost / published - 1)
            cells = f"{cost:.3f} ± {margin:.3f}", published, f"{excesses[-1]:.2%}", learned.recoveries, seconds
            print_row(name, method or "default", seed, *cells)
    if excesses:
        print(f"\nmean excess {np.mean(excesses):.2%}, largest {max(excesses):.2%}")


def run_methods(is_selected, seeds):
    """Use a quarter of the default steps, at which the methods differ more."""
    names = list(filter(is_selected, ["poisson-9-8", "geometric-39-10"]))
    run_lost_sales(names.__contains__, seeds, METHODS, steps=512_000)


def tune_priority_rule(model, station_count):
    """Return the best rule that gives each station a fixed order of its classes, by racing all 6 ** stations."""
    orders = np.array(list(itertools.permutations(range(3))))

    def choose_classes(s, rule):
        choices = []
        for station in range(station_count):
            first, second, third = (orders[rule // 6**station % 6, rank] for rank in range(3))
            x, y, z = s[3 * station : 3 * station + 3]
            is_waiting = [np.where(index == 0, x, np.where(index == 1, y, z)) > 0 for index in (first, second)]
            choices.append(np.where(is_waiting[0], first, np.where(is_waiting[1], second, third)))
        return tuple(choices)

    parameters = {"rule": range(6**station_count)}
    return gy.tune_policy(model, choose_classes, parameters, 128, average=True, horizon=16_000, seed=0).policy


def run_queues(is_selected, seeds):
    print_header("classes", "seed", "jobs", "published PPO", "gain over the best rule", "interval of learn", "CPU s")
    for class_count, published in PPO_COSTS.items():
        if not is_selected(f"classes-{class_count}"):
            continue
        model = build_queueing_network(class_count)
        settings = EVALUATION_PATH_COUNT, EVALUATION_HORIZONS[class_count], EVALUATION_SEED
        rule_counts = None
        if class_count <= MAX_RULE_CLASS_COUNT:
            rule_counts = estimate_job_counts(model, tune_priority_rule(model, class_count // 3), *settings)
            print_row(class_count, "rule", format_mean_interval(rule_counts, 3), published, "", "", "")
        for seed in seeds:
            try:
                learned, seconds = time_learning(model, average=True, seed=seed)
            except gy.NotConverged as error:
                print_row(class_count, seed, error, published, "", "", "")
                continue
            counts = estimate_job_counts(model, lambda s, act=learned.policy.act: tuple(act(s).values()), *settings)
            gain = "" if rule_counts is None else format_mean_interval(rule_counts - counts, 3)
            cells = format_mean_interval(counts, 3), published, gain
            print_row(class_count, seed, *cells, "{:.2f} to {:.2f}".format(*learned.interval), seconds)


def compute_exact_value(model, policy, states, average):
    """Return the value of `policy` on the tabulated model, which interpolates a continuous variable."""
    mdp = gy.load(model)
    columns = states.get_columns(np.arange(states.size))
    actions = policy.act(columns)
    actions = list(actions.values()) if isinstance(actions, dict) else [actions]
    return gy.evaluate(mdp, mdp.actions.find_indices_from_columns(actions), average=average).value


def run_exact(is_selected, seeds):
    print_header("model", "seed", "optimum", "learned", "exact loss", "95% interval of learn", "recoveries", "CPU s")
    for name, build_model in (TUNING_MODELS | HELD_OUT_MODELS).items():
        if not is_selected(name):
            continue
        model = build_model()
        average = model.discount == 1 and model.terminal is None
        solution = gy.solve(model, average=average)
        for seed in seeds:
            learned, seconds = time_learning(model, average=average, seed=seed)
            value = compute_exact_value(model, learned.policy, solution.policy.states, average)
            cells = f"{solution.value:.5g}", f"{value:.5g}", f"{abs(value / solution.value - 1):.3%}"
            print_row(name, seed, *cells, "{:.5g} to {:.5g}".format(*learned.interval), learned.recoveries, seconds)


def run_short(is_selected, seeds):
    """Check short runs against exact values. Each seed gives a random model for each length; half have a baseline."""
    print_header("model", "steps", "optimum", "baseline", "exact", "95% interval of learn", "outcome", "CPU s")
    for seed, (index, steps) in itertools.product(seeds, enumerate(SHORT_RUN_STEPS)):
        if not is_selected(name := f"random-{(model_seed := len(SHORT_RUN_STEPS) * seed + index)}"):
            continue
        model = build_random_queues(model_seed)
        baseline = serve_longest_queue if model_seed % 2 else None
        optimum, baseline_cost = (
            gy.solve(model, average=True).value,
            gy.evaluate(model, serve_longest_queue, average=True).value,
        )
        start_time = time.process_time()
        try:
            learned = gy.learn(model, steps=steps, average=True, baseline=baseline, seed=seed)
        except gy.NotConverged as error:
            learned = error.result
        seconds = f"{time.process_time() - start_time:.0f}"
        cost = gy.evaluate(model, learned.policy, average=True).value
        low, high = learned.interval or (np.nan, np.nan)
        outcome = (
            "unsettled" if learned.interval is None else "covered" if low - 1e-6 <= cost <= high + 1e-6 else "missed"
        )
        if baseline is not None:
            outcome += ", baseline" if learned.is_baseline else ", worse" if cost > baseline_cost else ", better"
        costs = f"{optimum:.4g}", f"{baseline_cost:.4g}" if baseline else "", f"{cost:.5g}"
        print_row(name, steps, *costs, f"{low:.5g} to {high:.5g}", outcome, seconds)


def serve_longest_queue(s):
    lengths = s if isinstance(s, tuple) else (s,)
    longest = functools.reduce(np.maximum, lengths)
    return np.select([length == longest for length in lengths], range(1, len(lengths) + 1)) * (longest > 0)


SUITES = {
    "lost-sales": run_lost_sales,
    "queues": run_queues,
    "exact": run_exact,
    "methods": run_methods,
    "short": run_short,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", choices=SUITES)
    parser.add_argument("--only", nargs="+", help="the names of instances, such as poisson-9-8, classes-6 or fishery")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    for suite in arguments.suites or SUITES:
        SUITES[suite](lambda name: not arguments.only or name in arguments.only, arguments.seeds)
        print()
