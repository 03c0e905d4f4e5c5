"""What each rule of the default solver is worth: CPU time with the rule removed, over CPU time with it.

Usage: python benchmarks/ablation.py [--seed SEED | --benchmarks] [RULE ...]

The models are those of solver_family.py, or with --benchmarks those of solve.py and growth.py.
A run fails if it raises, or takes `TIMEOUT_RATIO` times as long.
"""

import argparse
import math
import signal
import statistics
import sys
import time
from contextlib import ExitStack
from functools import cache, partial
from itertools import product
from unittest.mock import patch

import growth
import hard
import models
from solver_family import EQUATIONS, Case, draw_case, draw_equation_case, draw_long_episode_case
from timing import print_header, print_row

import grapery as gy
from grapery.linalg import linear_solver, preconditioner
from grapery.solvers import policy_iteration
from grapery.solvers.decomposition import value_iteration
from grapery.solvers.shortest_path import error_bounds

TIMEOUT_RATIO = 8
DISCOUNTED, UNDISCOUNTED, LONG_EPISODES, NAMED_METHOD = "discounted", "undiscounted", "long episodes", "named method"
FACTORED, BENCHMARKS = "factored", "benchmarks"
ANY_DISCOUNTED = [DISCOUNTED, FACTORED]
BOTH, EPISODIC = [DISCOUNTED, UNDISCOUNTED, FACTORED], [UNDISCOUNTED, LONG_EPISODES]
ITERATION = "solvers.policy_iteration."
LINEAR = "linalg.linear_solver."
ILU = "linalg.preconditioner."
COMPONENTS = "solvers.decomposition."
LARGE = "solvers.decomposition.large_component."
SWEEPS = "solvers.decomposition.value_iteration."
EPISODES = "solvers.shortest_path.solver."
BOUNDS = "solvers.shortest_path.error_bounds."


def return_none(*_):
    return None


def bound_in_one_part(solver, residuals, max_residual, policy, roundoff, _):
    return error_bounds._bound_supersolution(solver, residuals, max_residual, policy, roundoff)


# For each rule: its groups of models, the name that is replaced to remove it, and the replacement.
RULES = {
    "none (noise)": (ANY_DISCOUNTED, ITERATION + "_MPI_ROUND_BUDGET", policy_iteration._MPI_ROUND_BUDGET),
    "iteration limit": (ANY_DISCOUNTED, ITERATION + "_MAX_ITERATIONS_BEFORE_DECOMPOSITION", math.inf),
    "factorization limit": (ANY_DISCOUNTED, ITERATION + "_MAX_FACTORIZED_ITERATIONS", math.inf),
    "round budget": (ANY_DISCOUNTED, ITERATION + "_MPI_ROUND_BUDGET", 10**9),
    "span growth": (ANY_DISCOUNTED, ITERATION + "_MAX_SPAN_GROWTH", math.inf),
    "exact round cost": (ANY_DISCOUNTED, ITERATION + "_EXACT_MPI_ROUND_COST", 1),
    "modified policy iteration": (ANY_DISCOUNTED, ITERATION + "_MPI_ROUNDS_PER_SOLVE", 1e-9),
    "few switches": (ANY_DISCOUNTED, ITERATION + "_MAX_STATES_PER_SWITCH", math.inf),
    "sweep limit": (ANY_DISCOUNTED, ITERATION + "_MAX_SWEEPS_PER_POLICY", math.inf),
    "small components": (ANY_DISCOUNTED, ITERATION + "has_only_small_components", return_none),
    "forcing by switches": (ANY_DISCOUNTED, LINEAR + "ChainSolver.uses_sweeps", False),
    "small chains skip bicgstab": (ANY_DISCOUNTED, LINEAR + "_MIN_KRYLOV_SWEEP_COST", 0),
    "very sparse lu": (ANY_DISCOUNTED, LINEAR + "_VERY_SPARSE_ENTRIES_PER_STATE", 0),
    "factor reuse": (BOTH, LINEAR + "_MAX_CHANGED_ROWS_FOR_REUSE", -1),
    "trial cycle": (BOTH, LINEAR + "_TRIAL_CYCLE", linear_solver._DEFAULT_CYCLE),
    "bicgstab": (BOTH, LINEAR + "_KrylovStrategy.solve", return_none),
    "short elimination": ([NAMED_METHOD], LINEAR + "_SHORT_ELIMINATION_COST", 0),
    "cheap lu": ([NAMED_METHOD], LINEAR + "_CHEAP_LU_OPERATIONS_PER_ENTRY", 0),
    "order by value": (BOTH, ILU + "_order_by_value", preconditioner._order_by_bfs),
    "budget padding": (BOTH, ILU + "_BUDGET_PADDING_ENTRIES", 0),
    "banded direct": (BOTH, COMPONENTS + "solver._MAX_DIRECT_BANDWIDTH", 0),
    "discounted cold start": (ANY_DISCOUNTED, COMPONENTS + "solver._MAX_DISCOUNTED_COLD_START_STATES", 10_000),
    "inexact components": ([UNDISCOUNTED], LARGE + "FORCING_TERM", 0),
    "downward bias": (EPISODIC, LARGE + "IterativeComponentSolver._needs_downward_bias", return_none),
    "back edge test": ([UNDISCOUNTED], COMPONENTS + "quotient._MAX_BACK_EDGE_FRACTION", 1),
    "value iteration": ([UNDISCOUNTED], SWEEPS + "ValueIterationSolver.solve", return_none),
    "policy sweeps": ([UNDISCOUNTED], SWEEPS + "ValueIterationSolver._evaluate_policy", lambda *_: True),
    "long sweep window": ([UNDISCOUNTED], SWEEPS + "_LONG_SWEEP_WINDOW", value_iteration._SWEEP_WINDOW),
    "acyclic pass": ([UNDISCOUNTED], EPISODES + "solve_acyclic_model", return_none),
    "refinement": (EPISODIC, BOUNDS + "_MAX_REFINEMENTS", 0),
    "two-part bound": (EPISODIC, BOUNDS + "_bound_two_part_supersolution", bound_in_one_part),
    "first bound limit": (EPISODIC, BOUNDS + "_MAX_FIRST_BOUND_RATIO", math.inf),
    "length estimate": (EPISODIC, BOUNDS + "_estimate_episode_length", lambda *_: math.inf),
    "plateaus": ([LONG_EPISODES], EPISODES + "iterate_plateau_bounds", lambda *_: ()),
    "elimination bound": ([LONG_EPISODES], EPISODES + "bound_values_by_gaussian_elimination", return_none),
    "decimal": ([LONG_EPISODES], EPISODES + "ShortestPathSolver._solve_in_high_precision", return_none),
}


def solve_arrays(arrays):
    return gy.solve(gy.MDP(*arrays), tolerance=1e-6)


def list_benchmark_cases():
    """Return the models of solve.py, and those of growth.py at 10,000 and 100,000 states."""
    cases = [Case(name, partial(solve_arrays, build())) for name, build in (models.HEADLINE | models.OTHERS).items()]
    for (name, criteria), size in product(growth.MODELS.items(), growth.SIZES[:2]):
        arrays = getattr(hard, f"build_{name}")(size)
        cases += [Case(f"{name} {size:,} {key}", partial(growth.CRITERIA[key], *arrays)) for key in criteria]
    return cases


def draw_cases(seed, group):
    if group == BENCHMARKS:
        return list_benchmark_cases()
    if group == DISCOUNTED:
        return [draw_case(seed, index, "discounted") for index in range(60)]
    if group == UNDISCOUNTED:
        return [draw_case(seed, index, "total") for index in range(36)]
    if group == FACTORED:
        return [draw_equation_case(seed, index) for index in range(2 * len(EQUATIONS))]
    if group == NAMED_METHOD:
        return [draw_case(seed, index, "discounted", "pi") for index in range(36)]
    return [draw_long_episode_case(seed, index) for index in range(16)]


def raise_timeout(*_):
    raise TimeoutError


def measure_cpu_seconds(case, replacements, timeout):
    """Return the CPU time of one solve, or inf if it fails."""
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(patch(f"grapery.{name}", replacement))
        stack.callback(signal.setitimer, signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_PROF, timeout)
        start_time = time.thread_time()
        try:
            case.solve()
        except TimeoutError, gy.InputError, gy.NotConverged:
            return math.inf
        return time.thread_time() - start_time


@cache
def measure_baselines(seed, group):
    """Return each case that the unchanged solver answers, with its CPU time."""
    runs = [(case, min(measure_cpu_seconds(case, {}, 0) for _ in range(2))) for case in draw_cases(seed, group)]
    for case, seconds in runs:
        if seconds == math.inf:
            print(f"Not solved with every rule: {case.name}", file=sys.stderr)
    return [run for run in runs if run[1] < math.inf]


def measure_ratio(case, baseline, replacements):
    """Return the ratio of times, or inf on failure. Unless it is near 1, both are measured again, in turns."""
    timeout = TIMEOUT_RATIO * baseline + 0.1
    seconds = measure_cpu_seconds(case, replacements, timeout)
    for _ in range(2):
        if 0.8 < seconds / baseline < 1.25 or seconds == math.inf:
            break
        baseline = measure_cpu_seconds(case, {}, 0)
        seconds = measure_cpu_seconds(case, replacements, timeout)
    return seconds / baseline


def main(rules, seed, benchmarks):
    signal.signal(signal.SIGPROF, raise_timeout)
    print_header("Rule removed", "Models", "Failed", "Geometric mean", "Slower by 1.5", "Faster by 1.5", "Worst")
    for rule in rules:
        groups, target, replacement = RULES[rule]
        runs = [run for group in ([BENCHMARKS] if benchmarks else groups) for run in measure_baselines(seed, group)]
        ratios = {case.name: measure_ratio(case, baseline, {target: replacement}) for case, baseline in runs}
        finite = [ratio for ratio in ratios.values() if ratio < math.inf]
        worst = sorted(ratios, key=ratios.get, reverse=True)[:2]
        print_row(
            rule,
            len(ratios),
            len(ratios) - len(finite),
            f"{statistics.geometric_mean(finite):.2f}",
            sum(ratio > 1.5 for ratio in finite),
            sum(ratio < 1 / 1.5 for ratio in finite),
            "; ".join(f"{ratios[name]:.1f} on {name}" for name in worst),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("rules", nargs="*", default=list(RULES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--benchmarks", action="store_true")
    main(**vars(parser.parse_args()))
