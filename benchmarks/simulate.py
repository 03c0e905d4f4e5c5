"""Time `simulate` beside a hand-written NumPy loop over the same `step`, and tune base-stock levels.

python benchmarks/simulate.py            # speed
python benchmarks/simulate.py --threads  # where a second thread pays; it needs two idle cores
python benchmarks/simulate.py --tune     # the best base-stock costs, beside the published ones
"""

import argparse
import time
from collections import namedtuple
from functools import partial
from unittest.mock import patch

import numpy as np
from scipy import stats
from timing import format_seconds, print_header, print_row

import grapery as gy
from grapery.simulation.equations import paths

# Temizöz et al., Deep Controlled Learning for Inventory Control, for Poisson demand: by penalty and lead time.
PUBLISHED_BASE_STOCK_COSTS = {(4, 6): 5.508, (9, 8): 8.318, (39, 10): 14.236}


def define_lost_sales(penalty, lead_time):
    """Return the arguments of a lost-sales model whose ranges are wide enough for any base-stock level below 100."""
    names = ["stock", *(f"due{day}" for day in range(1, lead_time))]

    def step(s, a, w):
        left = np.maximum(s.stock - w.demand, 0)
        lost = np.maximum(w.demand - s.stock, 0)
        return dict(zip(names, [left + s.due1, *s[2:], a.order], strict=True)), left + penalty * lost

    return {
        "step": step,
        "states": dict.fromkeys(names, range(100)),
        "actions": {"order": range(100)},
        "shocks": {"demand": gy.shocks.truncated(stats.poisson(5))},
        "initial": dict.fromkeys(names, 0),
    }


def order_up_to(s, level):
    return np.maximum(level - sum(s), 0)


def define_tandem_queues(queue_count):
    """Return the arguments of queues in series, in which each server can be idle. One event happens in each step."""
    names = [f"queue{index}" for index in range(queue_count)]
    rates = np.array([0.6] + [1.0] * queue_count)

    def step(s, a, w):
        flows = [1 * (w.event == 0), *(1 * ((w.event == i + 1) & (s[i] > 0)) for i in range(queue_count))]
        flows[0] = flows[0] * a.admit
        return {name: s[i] + flows[i] - flows[i + 1] for i, name in enumerate(names)}, sum(s)

    return {
        "step": step,
        "states": dict.fromkeys(names, range(10**6)),
        "actions": {"admit": range(2)},
        "shocks": {"event": (range(queue_count + 1), rates / rates.sum())},
        "initial": dict.fromkeys(names, 0),
    }


def build_model(definition):
    return gy.EquationModel(**definition, discount=1, minimize=True)


def simulate_by_hand(definition, policy, episode_count, horizon):
    """Return the mean total cost, from a loop that validates nothing."""
    rng = np.random.default_rng(0)
    state_type, action_type, shock_type = (namedtuple(key, definition[key]) for key in ("states", "actions", "shocks"))
    ((values, probabilities),) = definition["shocks"].values()
    values, cdf = np.asarray(values), np.cumsum(probabilities)
    state = state_type(*(np.full(episode_count, value) for value in definition["initial"].values()))
    totals = np.zeros(episode_count)
    for _ in range(horizon):
        shock = shock_type(values[np.searchsorted(cdf, rng.random(episode_count))])
        next_state, costs = definition["step"](state, action_type(policy(state)), shock)
        state = state_type(**next_state)
        totals += costs
    return totals.mean()


def simulate_with_grapery(definition, policy, episode_count, horizon):
    return gy.simulate(build_model(definition), policy, episode_count, horizon=horizon, seed=0).value


CASES = {
    "Lost sales, lead time 10": (define_lost_sales(9, 10), partial(order_up_to, level=55)),
    "Six queues": (define_tandem_queues(6), lambda s: 1 * (s.queue0 < 5)),
}


def print_speed(clock):
    print_header("Model", "Episodes", "Steps", "By hand", "`simulate`", "Ratio", "Cost by hand", "Cost")
    for name, (definition, policy) in CASES.items():
        for episode_count, horizon in ((100, 2000), (1000, 2000), (4000, 2000), (64_000, 250)):
            seconds, costs = [np.inf, np.inf], [0, 0]
            for index, run in [*enumerate([simulate_by_hand, simulate_with_grapery])] * 5:
                start = clock()
                costs[index] = run(definition, policy, episode_count, horizon) / horizon
                seconds[index] = min(seconds[index], clock() - start)
            times = *map(format_seconds, seconds), f"{seconds[0] / seconds[1]:.2f}"
            print_row(name, f"{episode_count:,}", f"{horizon:,}", *times, *(f"{cost:.3f}" for cost in costs))


def print_thread_speedup(clock):
    """Time one block of episodes against two blocks in two threads."""
    episode_counts = 2048, 4096, 8192, 16_384, 32_768
    print_header("Speedup from a second thread", *(f"{count:,} episodes" for count in episode_counts))
    for name, (definition, policy) in CASES.items():
        speedups = []
        for episode_count in episode_counts:
            seconds = {1: np.inf, 2: np.inf}
            for block_count in [1, 2] * 3:
                with patch.object(paths, "_MAX_BLOCK_EPISODES", episode_count // block_count):
                    start = clock()
                    simulate_with_grapery(definition, policy, episode_count, 2**22 // episode_count)
                    seconds[block_count] = min(seconds[block_count], clock() - start)
            speedups.append(f"{seconds[1] / seconds[2]:.2f}")
        print_row(name, *speedups)


def print_tuned_costs(clock):
    print_header("Penalty", "Lead time", "Level", "Cost", "Published", "Time")
    for (penalty, lead_time), published in PUBLISHED_BASE_STOCK_COSTS.items():
        start = clock()
        model = build_model(define_lost_sales(penalty, lead_time))
        tuned = gy.tune_policy(model, order_up_to, {"level": range(20, 90)}, average=True, seed=0)
        cost = f"{tuned.value:.3f} ± {tuned.interval[1] - tuned.value:.3f}"
        print_row(penalty, lead_time, tuned.parameters["level"], cost, published, format_seconds(clock() - start))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", action="store_true", help="tune base-stock levels instead")
    parser.add_argument("--threads", action="store_true", help="time one thread against two instead")
    parser.add_argument("--cpu", action="store_true", help="report CPU time, for a machine that is shared")
    options = parser.parse_args()
    report = print_tuned_costs if options.tune else print_thread_speedup if options.threads else print_speed
    report(time.process_time if options.cpu else time.perf_counter)
