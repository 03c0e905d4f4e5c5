"""Arrays in memory to a certified answer at discount 1, beside the best sound setting of the model checker Storm.

Usage: python benchmarks/storm.py DIRECTORY [headline | tuning | others | fresh]

DIRECTORY holds the PRISM files named below, from the Quantitative Verification Benchmark Set. The first three groups
guided the tuning. `fresh` was fixed beforehand and not run: it is `others` with the opposite optimum and each constant
raised by half, less the one question that is then in `headline`.
Storm expands each file, untimed. Our time includes checking the arrays; Storm's starts from its built model.
"""

import statistics
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import stormpy
from stormpy.environments import MinMaxMethod
from timing import format_seconds, print_header, print_row, time_fastest, time_interleaved

import grapery as gy

TOLERANCE = 1e-6
SOUND_METHODS = ["TOPOLOGICAL", "OPTIMISTIC_VALUE_ITERATION"]


class Query(NamedTuple):
    file: str
    constants: str
    operator: str
    goal: str


FINISHED, DISAGREED, DELIVERED, SENT = '"finished"', '"finished" & !"agree"', '"all_delivered"', "s1=12 & s2=12"
QUERIES = {
    "headline": [
        Query("consensus.4.prism", "K=4", 'R{"steps"}max', FINISHED),
        Query("consensus.4.prism", "K=4", "Pmax", DISAGREED),
        Query("csma.2-6.prism", "", 'R{"time"}max', DELIVERED),
        Query("wlan.4.prism", "COL=0", 'R{"time"}max', SENT),
        Query("wlan.4.prism", "COL=0", 'R{"cost"}min', SENT),
        Query("csma.3-2.prism", "", 'R{"time"}min', DELIVERED),
        Query("firewire.false.prism", "delay=36,deadline=200", 'R{"time"}max', '"done"'),
        Query("zeroconf.prism", "N=1000,K=4,reset=false", "Pmax", "l=4 & ip=1"),
        Query("wlan_dl.0.prism", "deadline=80", "Pmin", SENT),
    ],
    "tuning": [
        Query("consensus.4.prism", "K=2", 'R{"steps"}min', FINISHED),
        Query("consensus.4.prism", "K=8", 'R{"steps"}max', FINISHED),
        Query("consensus.4.prism", "K=8", "Pmax", DISAGREED),
        Query("consensus.4.prism", "K=6", "Pmin", '"finished" & "all_coins_equal_1"'),
        Query("csma.2-6.prism", "", 'R{"time"}min', DELIVERED),
        Query("csma.2-6.prism", "", "Pmax", '"collision_max_backoff"'),
        Query("wlan.4.prism", "COL=2", 'R{"time"}min', SENT),
        Query("wlan.4.prism", "COL=2", 'R{"cost"}max', SENT),
        Query("wlan.4.prism", "COL=4", "Pmax", "col=4"),
    ],
    "others": [
        Query("consensus.4.prism", "K=3", 'R{"steps"}min', FINISHED),
        Query("consensus.4.prism", "K=5", "Pmin", '"finished" & "all_coins_equal_0"'),
        Query("csma.2-6.prism", "", 'R{"time"}max', '"one_delivered"'),
        Query("csma.3-2.prism", "", 'R{"time"}max', DELIVERED),
        Query("csma.3-2.prism", "", "Pmin", '"collision_max_backoff"'),
        Query("wlan.4.prism", "COL=1", 'R{"collisions"}max', SENT),
        Query("firewire.false.prism", "delay=6,deadline=200", 'R{"time"}min', '"done"'),
        Query("firewire.false.prism", "delay=24,deadline=200", 'R{"time_sending"}max', '"done"'),
        Query("zeroconf.prism", "N=100,K=2,reset=false", "Pmin", "l=4 & ip=1"),
        Query("zeroconf.prism", "N=500,K=3,reset=false", "Pmax", "l=4 & ip=1"),
        Query("wlan_dl.0.prism", "deadline=70", "Pmax", SENT),
    ],
    "fresh": [
        Query("consensus.4.prism", "K=5", 'R{"steps"}max', FINISHED),
        Query("consensus.4.prism", "K=8", "Pmax", '"finished" & "all_coins_equal_0"'),
        Query("csma.2-6.prism", "", 'R{"time"}min', '"one_delivered"'),
        Query("csma.3-2.prism", "", "Pmax", '"collision_max_backoff"'),
        Query("wlan.4.prism", "COL=2", 'R{"collisions"}min', SENT),
        Query("firewire.false.prism", "delay=9,deadline=300", 'R{"time"}max', '"done"'),
        Query("firewire.false.prism", "delay=36,deadline=300", 'R{"time_sending"}min', '"done"'),
        Query("zeroconf.prism", "N=150,K=3,reset=false", "Pmax", "l=4 & ip=1"),
        Query("zeroconf.prism", "N=750,K=5,reset=false", "Pmin", "l=4 & ip=1"),
        Query("wlan_dl.0.prism", "deadline=105", "Pmin", SENT),
    ],
}


def expand(directory, query):
    """Storm's model and its form of the question."""
    program = stormpy.parse_prism_program(str(directory / query.file))
    if query.constants:
        program, _ = stormpy.instantiate_constants(program, query.constants)
    properties = stormpy.parse_properties(f"{query.operator}=? [F {query.goal}]", program)
    return stormpy.build_model(program, properties), properties[0]


def read_transition_matrix(model):
    """The matrix with a row for each choice. Storm's binary export is far faster to read than its Python iterators."""
    members = {"branch-to-probability.bin": "<f8", "branch-to-target.bin": "<i8", "choice-to-branches.bin": "<i8"}
    with tempfile.TemporaryDirectory() as directory:
        stormpy.io.export_to_umb(model, path := Path(directory) / "model.umb")
        with tarfile.open(path) as archive:
            arrays = tuple(np.frombuffer(archive.extractfile(name).read(), dtype) for name, dtype in members.items())
    return sp.csr_array(arrays, (model.nr_choices, model.nr_states))


def convert_to_arrays(model, formula):
    """Transitions [S*A, S], rewards [S, A] with NaN where a state has fewer actions, and the goal's states."""
    row_offsets = np.array(model.nondeterministic_choice_indices)
    counts = np.diff(row_offsets)
    row_states = np.repeat(np.arange(counts.size), counts)
    pairs = row_states * counts.max() + np.arange(row_states.size) - row_offsets[row_states]
    matrix = read_transition_matrix(model).tocoo()
    coordinates = pairs[matrix.row].astype(np.int32), matrix.col.astype(np.int32)
    transitions = sp.csr_array((matrix.data, coordinates), (counts.size * counts.max(), counts.size))
    rewards = np.full((counts.size, counts.max()), np.nan)
    rewards.flat[pairs] = 0.0
    for reward_model in model.reward_models.values():
        if reward_model.has_state_rewards:
            rewards.flat[pairs] += np.array(reward_model.state_rewards)[row_states]
        if reward_model.has_state_action_rewards:
            rewards.flat[pairs] += reward_model.state_action_rewards
    goal = stormpy.model_checking(model, formula.get_raw_formula().subformula.subformula).get_truth_values_vector()
    return transitions, rewards, np.array(list(goal))


def prepare_grapery_run(query, transitions, rewards, goal):
    """A function that builds, solves, and gives every state's answer."""
    minimize = query.operator.endswith("min")
    rewards = np.nan_to_num(rewards, nan=np.inf if minimize else -np.inf)

    def solve(terminal=None, **criterion):
        model = gy.MDP(transitions, rewards, 1, terminal=terminal, minimize=minimize)
        return gy.solve(model, tolerance=TOLERANCE, **criterion).values

    if query.operator == "Pmax":
        return lambda: solve(reach=goal)
    if query.operator == "Pmin":
        return lambda: 1 - solve(avoid=goal)
    return lambda: solve(terminal=goal)


def prepare_storm_run(model, formula, method):
    environment = stormpy.Environment()
    environment.solver().force_soundness = True
    settings = environment.solver().min_max()
    settings.method = getattr(MinMaxMethod, method)
    settings.precision = stormpy.Rational(TOLERANCE)
    settings.relative_termination_criterion = False
    return lambda: stormpy.model_checking(model, formula, environment=environment)


def compare(directory, query):
    model, formula = expand(directory, query)
    solve = prepare_grapery_run(query, *convert_to_arrays(model, formula))
    solve()  # loads the compiled kernels
    runs = {method: prepare_storm_run(model, formula, method) for method in SOUND_METHODS}
    times = {method: time_fastest(run, 0.2, 1)[0] for method, run in runs.items()}
    method = min(times, key=times.get)
    (ours, values), (theirs, result) = time_interleaved([solve, runs[method]], 0.6, 1 if times[method] > 1 else 2)
    theirs = min(theirs, times[method])
    start = model.initial_states[0]
    assert abs(values[start] - float(result[start])) <= 3 * TOLERANCE, (values[start], float(result[start]))
    name = f"{query.file.removesuffix('.prism')} {query.constants}"
    setting = f"{format_seconds(theirs)} ({method.split('_')[0].lower()})"
    cells = name, f"`{query.operator}`", f"{values.size:,}", f"{values[start]:.10g}", format_seconds(ours), setting
    print_row(*cells, f"{theirs / ours:.1f}")
    return theirs / ours


def main(directory, group="headline"):
    print_header("Model", "Question", "States", "Answer", "grapery", f"Storm {stormpy.__version__}", "Ratio")
    ratios = [compare(Path(directory), query) for query in QUERIES[group]]
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
