"""From equations to a certified 1e-6 answer, building included, beside mdpax and solvers written by hand.

Usage: python benchmarks/equations/run.py [tuned | fresh | MODEL ... | mdpax [PYTHON [SOLVER ...]] | scale | ends]

PYTHON is an interpreter that has mdpax 0.2.2; left out, this one.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import by_hand
import fresh
import numpy as np
import problems
from timing import format_seconds, print_header, print_row, time_fastest, time_interleaved

import grapery as gy

TOLERANCE = 1e-6
_SECONDS = 4.0  # of repeats; a virtual machine is slow to hand over memory that a process has not touched yet
TUNED = {
    "perishable": (4, 2),
    "lost_sales": (5,),
    "savings": (1500, 25),
    "fleet": (7,),
    "mountain_car": (400,),
}
HELD_OUT = {"job_search": (200, 100), "two_products": (30, 12), "criss_cross": (50,)}


def build_and_solve(source, name, *sizes):
    mdp = gy.MDP.from_equations(**getattr(source, f"build_{name}")(*sizes))
    return gy.solve(mdp, tolerance=TOLERANCE, average=name == "lost_sales")


def compare_with_custom_solvers(names):
    print_header("Model", "States x actions", "grapery", "By hand", "Ratio")
    for name in names:
        source = problems if name in TUNED else fresh
        hand = getattr(by_hand if name in TUNED else fresh, f"solve_{name}")
        sizes = (TUNED | HELD_OUT)[name]
        runs = partial(build_and_solve, source, name, *sizes), partial(hand, *sizes)
        (ours, solution), (theirs, values) = time_interleaved(runs, _SECONDS)
        assert np.abs(solution.values - values).max() < 2 * TOLERANCE, name
        shape = f"{solution.mdp.n_states:,} x {solution.mdp.n_actions:,}"
        print_row(
            f"`{name}({', '.join(map(str, sizes))})`",
            shape,
            format_seconds(ours),
            format_seconds(theirs),
            f"{theirs / ours:.1f}",
        )


def compare_with_mdpax(python=sys.executable, *solvers):
    ours, solution = time_fastest(lambda: build_and_solve(problems, "perishable", 4, 2))
    print_header("Solver", "Time", "Iterations", "Ratio")
    print_row("grapery", format_seconds(ours), solution.iterations, "")
    with tempfile.TemporaryDirectory() as directory:
        for solver in solvers or ("ValueIteration", "PolicyIteration"):
            command = [
                python,
                Path(__file__).with_name("mdpax_peer.py"),
                solver,
                "4",
                "2",
                Path(directory, "values.npy"),
            ]
            peer = json.loads(subprocess.check_output(command, cwd=directory).splitlines()[-1])
            # It stops on the span, so its values can be off by a constant, which is forgiven here.
            assert np.ptp(np.load(Path(directory, "values.npy")) - solution.values) < 100 * TOLERANCE
            print_row(
                f"mdpax {solver}", format_seconds(peer["seconds"]), peer["iterations"], f"{peer['seconds'] / ours:.0f}"
            )


def report_scale():
    build_and_solve(problems, "perishable", 4, 2)
    print_header("Model", "States", "Time", "For each state", "Peak memory")
    for lead in (2, 3):
        start_time = time.perf_counter()
        states = build_and_solve(problems, "perishable", 5, lead).mdp.n_states
        seconds = time.perf_counter() - start_time
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        cells = format_seconds(seconds), f"{1e9 * seconds / states:.0f} ns", f"{peak / 1e9:.2f} GB"
        print_row(f"`perishable(5, {lead})`", f"{states:,}", *cells)


def report_extremes(states=100_000, actions=5, draws=8):
    """A tiny model, and one with no structure beside vectorised `from_function`."""

    def step_small(s, a, w):
        left = np.maximum(s.stock - w.demand, 0)
        return {"stock": np.minimum(left + a.order, 99)}, 5 * (s.stock - left) - 2 * a.order - 0.1 * left

    shocks = {"demand": (range(31), problems.POISSON_DEMAND)}
    small = step_small, {"stock": range(100)}, {"order": range(10)}, shocks, 0.99
    print("100 states:", format_seconds(time_fastest(lambda: gy.solve(gy.MDP.from_equations(*small)))[0]))

    def scramble_state(state, action, draw):
        return (state * state * (2 * draw + 3) + 7919 * action * (state + draw) + draw) % states

    def step(s, a, w):
        return {"x": scramble_state(s.x, a.move, w.draw)}, np.sin(s.x + 7 * a.move)

    def list_outcomes(state, action):
        reward = np.sin(state + 7 * action)
        return [(1 / draws, scramble_state(state, action, draw), reward) for draw in range(draws)]

    axes = {"x": range(states)}, {"move": range(actions)}, {"draw": (range(draws), [1 / draws] * draws)}
    ours, first = time_fastest(lambda: gy.solve(gy.MDP.from_equations(step, *axes, 0.99)))
    listing = range(actions), list_outcomes, np.arange(states), 0.99
    theirs, second = time_fastest(lambda: gy.solve(gy.MDP.from_function(*listing, vectorized=True)))
    assert np.abs(first.values - second.values).max() < 2 * TOLERANCE
    print(f"No structure: {format_seconds(ours)}, and {format_seconds(theirs)} by from_function")


if __name__ == "__main__":
    word, *rest = sys.argv[1:] or ["tuned"]
    if word in ("mdpax", "scale", "ends"):
        {"mdpax": compare_with_mdpax, "scale": report_scale, "ends": report_extremes}[word](*rest)
    else:
        compare_with_custom_solvers({"tuned": TUNED, "fresh": HELD_OUT}.get(word, [word, *rest]))
