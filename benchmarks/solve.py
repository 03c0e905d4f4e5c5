"""Arrays in memory to an answer within 1e-6, beside QuantEcon and mdpsolver at their best settings for each model.

Usage: python benchmarks/solve.py [headline | others | tuning | random | MODEL ...]
"""

import multiprocessing
import statistics
import sys
import time
from functools import partial
from importlib.metadata import version
from itertools import pairwise

import numpy as np
import scipy.sparse as sp
from models import HEADLINE, OTHERS, RANDOM, TUNING
from quantecon.markov import DiscreteDP
from timing import format_seconds, print_header, print_row, time_fastest, time_interleaved

import grapery as gy

TOLERANCE = 1e-6


def prepare_quantecon_runs(transitions, rewards, discount):
    """Each setting as a function that builds and solves, likeliest winners first. Their input is prepared untimed."""
    forms = {}
    if sp.issparse(transitions):
        legal = np.isfinite(rewards)
        forms[""] = rewards[legal], transitions[legal.ravel()], discount, *np.nonzero(legal)
    if not sp.issparse(transitions) or len(rewards) <= 1000:
        full = transitions.toarray().reshape(*rewards.shape, -1) if sp.issparse(transitions) else transitions
        forms[", dense"] = rewards, full, discount
    settings = {f"mpi k={k}": {"method": "mpi", "k": k} for k in (100, 20, 5, 500)} | {"pi": {"method": "pi"}}
    return {
        name + form: lambda arguments=arguments, setting=setting: (
            DiscreteDP(*arguments).solve(**setting, epsilon=TOLERANCE, max_iter=10**7).v
        )
        for form, arguments in forms.items()
        for name, setting in settings.items()
    }


def build_mdpsolver_model(transitions, rewards, discount):
    """Loading goes through Python lists and is slow, so it is left out of the time."""
    import mdpsolver

    matrix, n_actions = sp.csr_matrix(transitions.reshape(rewards.size, -1)), rewards.shape[1]
    spans = [slice(*span) for span in pairwise(matrix.indptr.tolist())]
    probabilities, columns = (
        [[part[span] for span in spans[s : s + n_actions]] for s in range(0, rewards.size, n_actions)]
        for part in (matrix.data.tolist(), matrix.indices.tolist())
    )
    model = mdpsolver.model()
    model.mdp(discount, np.maximum(rewards, -1e6).tolist(), tranMatProbs=probabilities, tranMatColumns=columns)
    return model


def run_in_subprocess(work, limit):
    """What `work` returns in a forked process, or None if it is not done in `limit` seconds."""
    receiver, sender = multiprocessing.Pipe(False)
    child = multiprocessing.get_context("fork").Process(target=lambda: sender.send(work()))
    child.start()
    result = receiver.recv() if receiver.poll(limit) else None
    child.kill()
    child.join()
    return result


def find_best_setting(runs, exact, limit):
    """The name of QuantEcon's quickest run that is accurate. Each is stopped once it has lost, or at `limit`."""
    best = np.inf, None
    for name, run in runs.items():
        result = run_in_subprocess(lambda run=run: time_fastest(run, 0.2, 1), min(limit, 1.2 * best[0]) + 0.6)
        if result and np.abs(result[1] - exact).max() < 2 * TOLERANCE:
            best = min(best, (result[0], name))
    return best[1] or find_best_setting(runs, exact, 4 * limit)


def time_best_mdpsolver(model, exact, limit):
    solver, best = build_mdpsolver_model(*model), (np.inf, "none")

    def run(**setting):
        start_time = time.perf_counter()
        solver.solve(tolerance=TOLERANCE, **setting)
        return time.perf_counter() - start_time, np.array(solver.getValueVector())

    for setting in (
        {"algorithm": "mpi"},
        {"algorithm": "mpi", "parallel": False},
        {"algorithm": "pi"},
        {"algorithm": "vi"},
    ):
        result = run_in_subprocess(lambda setting=setting: run(**setting), min(limit, best[0]) + 0.5)
        # Its values can be off by a constant, which is forgiven here.
        if result and np.ptp(result[1] - exact) < 1000 * TOLERANCE:
            best = min(best, (result[0], setting["algorithm"]))
    return best


def solve(model):
    return gy.solve(gy.MDP(*model), tolerance=TOLERANCE)


def main(names):
    for build in (OTHERS["garnet 10"], OTHERS["dense 10"]):  # compile QuantEcon before anything forks
        for run in prepare_quantecon_runs(*build()).values():
            run()
    print_header("Model", "grapery", f"QuantEcon {version('quantecon')}", f"mdpsolver {version('mdpsolver')}", "Ratio")
    ratios = []
    for name in names:
        model = (HEADLINE | OTHERS | TUNING | RANDOM)[name]()
        first, solution = time_fastest(partial(solve, model), 0.1)
        runs = prepare_quantecon_runs(*model)
        setting = find_best_setting(runs, solution.values, 25 * first)
        (ours, _), (theirs, _) = time_interleaved([partial(solve, model), runs[setting]], min(40 * first + 0.3, 4), 1)
        peers = [(theirs, setting), time_best_mdpsolver(model, solution.values, theirs)]
        ratios.append(min(peers)[0] / ours)
        cells = (
            f"{format_seconds(seconds)} ({setting})" if seconds < np.inf else "slower" for seconds, setting in peers
        )
        print_row(name, format_seconds(ours), *cells, f"{ratios[-1]:.1f}")
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.1f}. Minimum: {min(ratios):.1f}")


if __name__ == "__main__":
    groups = {"headline": list(HEADLINE), "others": list(OTHERS), "tuning": list(TUNING), "random": list(RANDOM)}
    main([name for word in sys.argv[1:] or ["headline"] for name in groups.get(word, [word])])
