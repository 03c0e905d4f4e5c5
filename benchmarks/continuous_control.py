"""Continuous actions, beside SBX's SAC, TQC and CrossQ with the settings of RL Zoo 2.9.

A race gives each run a new process, and counts its CPU seconds: with compilation and our trials, and without imports or
a peer's evaluation episodes. To compare on one core, run it under `NPROC=1 taskset -c 0`. The held-out tasks and the
random regulators with these seeds were not used to choose the defaults.

Usage: python benchmarks/continuous_control.py [--seeds N] [--peer-seeds N] [--seconds S] [--steps N] [PART ...]
"""

import argparse
import math
import statistics
import time
from importlib import import_module

import gymnasium
from learning_tasks import SparseChain
from neural_speed import format_numbers, run_in_new_process
from regulators import FAMILIES, Integrator, Regulator
from timing import print_header, print_row

PENDULUM_TARGET = -200
PENDULUM_STEPS = 20_000
PEER_TIMEOUT_RATIO = 6  # to our median
PEER_EVALUATION_PERIOD = 500
PENDULUM_PEERS = {
    "SAC": {"learning_rate": 1e-3},
    "TQC": {"learning_rate": 1e-3},
    "CrossQ": {"policy_delay": 2, "policy_kwargs": {"net_arch": [256, 256]}},
}
MUJOCO_TASKS = "Hopper-v5", "HalfCheetah-v5"
MUJOCO_SAC = {"learning_starts": 10_000}
HELD_OUT_TASKS = "InvertedDoublePendulum-v5", "Reacher-v5"
REGULATOR_SIZES = (1, 1), (2, 1), (3, 2), (4, 1), (5, 2), (6, 3), (6, 1), (4, 3)  # states and actions
FIRST_REGULATOR_SEED = 200
SCORE_SEED = 1000
MUJOCO_EPISODE_COUNT = 20
MAX_REPORT_RATIO = 1.2  # of the step counts at consecutive reports, after 12,800 steps


def import_grapery():
    import_module("grapery.learning.neural.continuous.learner")
    import_module("grapery.learning.api")
    return import_module("grapery")


def score_peer(name, model, episodes):
    def act(observation):
        return model.predict(observation, deterministic=True)[0]

    return import_module("grapery").score(name, act, episodes, seed=SCORE_SEED).value


def time_pendulum(seed):
    """Seconds until a trial of 10 episodes reaches the target, the steps, and the mean of 50 fresh episodes."""
    gy = import_grapery()
    start_time = time.process_time()
    result = gy.learn("Pendulum-v1", steps=PENDULUM_STEPS, seed=seed, stop_at=PENDULUM_TARGET)
    seconds = time.process_time() - start_time if result.steps < PENDULUM_STEPS else math.inf
    return seconds, result.steps, gy.score("Pendulum-v1", result.policy, 50, seed=SCORE_SEED).value


def time_peer_on_pendulum(peer, seed, timeout):
    """Seconds until 10 episodes reach the target, or inf after `timeout`; and the steps."""
    algorithm = getattr(import_module("sbx"), peer)
    start_time = time.process_time()
    model = algorithm("MlpPolicy", "Pendulum-v1", seed=seed, **PENDULUM_PEERS[peer])
    while (seconds := time.process_time() - start_time) < timeout:
        if model.num_timesteps and score_peer("Pendulum-v1", model, 10) >= PENDULUM_TARGET:
            return seconds, model.num_timesteps
        start_time = time.process_time() - seconds
        model.learn(PEER_EVALUATION_PERIOD, reset_num_timesteps=False)
    return math.inf, model.num_timesteps


def report_pendulum(options):
    print_header("Pendulum", "CPU seconds, by seed", "Steps", "Median", "Over ours")
    seconds, steps, scores = zip(
        *(run_in_new_process(time_pendulum, seed) for seed in range(options.seeds)), strict=True
    )
    our_median = statistics.median(seconds)
    print_row("grapery", format_numbers(seconds), format_numbers(steps, 0), f"{our_median:.1f}", "")
    timeout = PEER_TIMEOUT_RATIO * our_median
    for peer in PENDULUM_PEERS:
        runs = [run_in_new_process(time_peer_on_pendulum, peer, seed, timeout) for seed in range(options.peer_seeds)]
        seconds, steps = zip(*runs, strict=True)
        median = statistics.median(seconds)
        bound, median = ("more than ", timeout) if median == math.inf else ("", median)
        ratio = f"{bound}{median / our_median:.1f}"
        print_row(peer, format_numbers(seconds), format_numbers(steps, 0), f"{bound}{median:.1f}", ratio)
    print(f"Our policies on 50 fresh episodes: {format_numbers(scores, 0)}")


def learn_for_seconds(name, seed, seconds):
    """Return the steps, the mean return of the policy that `learn` returns, and the seconds, with its trials.

    A run can stop only at a report, so it stops when the next one may come after `seconds`.
    """
    gy = import_grapery()
    start_time = time.process_time()

    def is_last_report(_):
        return MAX_REPORT_RATIO * (time.process_time() - start_time) >= seconds

    result = gy.learn(name, steps=10**7, seed=seed, watch=is_last_report)
    elapsed_seconds = time.process_time() - start_time
    return result.steps, gy.score(name, result.policy, MUJOCO_EPISODE_COUNT, seed=SCORE_SEED).value, elapsed_seconds


def learn_peer_for_seconds(name, seed, seconds):
    sbx = import_module("sbx")
    deadline = time.process_time() + seconds
    model = sbx.SAC("MlpPolicy", name, seed=seed, **MUJOCO_SAC)
    model.learn(10**6, callback=lambda *_: time.process_time() < deadline)
    return model.num_timesteps, score_peer(name, model, MUJOCO_EPISODE_COUNT), seconds


def report_mujoco(options):
    print_header("Task", "Learner", "Steps", "Return", "CPU seconds")
    contestants = ("grapery", learn_for_seconds, options.seconds), ("SAC", learn_peer_for_seconds, 2 * options.seconds)
    for name in MUJOCO_TASKS:
        for learner, run, seconds in contestants:
            runs = [run_in_new_process(run, name, seed, seconds) for seed in range(options.peer_seeds)]
            print_row(name, learner, *(format_numbers(column, 0) for column in zip(*runs, strict=True)))


def report_returns(names, options):
    gy = import_grapery()
    print_header("Task", "Steps", "Threshold", "Mean of 10 fresh episodes, by seed")
    for name in names:
        results = (gy.learn(name, steps=options.steps, seed=seed) for seed in range(options.seeds))
        scores = [gy.score(name, result.policy, 10, seed=SCORE_SEED).value for result in results]
        print_row(name, f"{options.steps:,}", gymnasium.spec(name).reward_threshold, format_numbers(scores))


def compute_excess_cost(env, policy, episodes):
    """Return the cost of `policy` over the Riccati policy's on the same episodes, minus 1."""
    score = import_grapery().score
    ours, optimal = (score(env, each, episodes, seed=SCORE_SEED).value for each in (policy, env.compute_optimal_action))
    return ours / optimal - 1


def report_regulators(options):
    gy = import_grapery()
    print_header("Family", "States, actions", "Steps", "Cost above the Riccati policy's, on the same 100 episodes")
    for name, family in FAMILIES.items():
        for seed, sizes in enumerate(REGULATOR_SIZES[: options.seeds], FIRST_REGULATOR_SEED):
            env = Regulator(seed, *sizes, family)
            policy = gy.learn(env, steps=options.steps, seed=seed).policy
            print_row(name, sizes, f"{options.steps:,}", f"{compute_excess_cost(env, policy, 100):.1%}")


def report_integrator(options):
    gy = import_grapery()
    print_header("Integrator, by seed", "Steps", "Cost above the Riccati policy's")
    for seed in range(options.seeds):
        learned = gy.learn(Integrator, steps=options.steps, seed=seed, discount=Integrator.DISCOUNT)
        ours, optimal = (
            gy.score(Integrator, policy, 40, seed=SCORE_SEED, discount=Integrator.DISCOUNT).value
            for policy in (learned.policy, Integrator.compute_optimal_action)
        )
        print_row(seed, f"{options.steps:,}", f"{ours / optimal - 1:.1%}")


def report_chains(options):
    """Finite actions. A setting for `exploration` turns the search for a first reward off."""
    gy = import_grapery()
    print_header("Chain", "Steps", "Seeds solved", "Of one seed without the search")
    for name, is_one_hot, is_shuffled in (("a number", False, False), ("one-hot, shuffled", True, True)):
        solved = []
        for seed, settings in [*((seed, {}) for seed in range(options.seeds)), (0, {"exploration": 0.05})]:
            env = SparseChain(is_one_hot, seed if is_shuffled else None)
            policy = gy.learn(env, steps=options.steps, seed=seed, **settings).policy
            solved.append(int(gy.score(env, policy, 2).value))
        print_row(name, f"{options.steps:,}", f"{sum(solved[:-1])} of {options.seeds}", solved[-1])


def report_methods(options):
    """The comparison that chooses the default method."""
    gy = import_grapery()
    print_header("Method", "Pendulum after 5,120 steps, by seed", "Cost above Riccati, by regulator")
    for method in (gy.CVI(0), gy.CVI(0.5), gy.CVI(0.9), gy.GRAPE(), gy.Retrace()):
        returns, excess_costs = [], []
        for seed in range(options.seeds):
            policy = gy.learn("Pendulum-v1", method, 5120, seed, trials=0).policy
            returns.append(gy.score("Pendulum-v1", policy, 10, seed=SCORE_SEED).value)
            env = Regulator(seed, 6, 3)
            policy = gy.learn(env, method, options.steps, seed, trials=0).policy
            excess_costs.append(f"{compute_excess_cost(env, policy, 20):.1%}")
        print_row(repr(method), format_numbers(returns, 0), ", ".join(excess_costs))


REPORTS = {
    "pendulum": report_pendulum,
    "mountain-car": lambda options: report_returns(["MountainCarContinuous-v0"], options),
    "regulators": report_regulators,
    "integrator": report_integrator,
    "mujoco": report_mujoco,
    "held-out": lambda options: report_returns(HELD_OUT_TASKS, options),
    "chains": report_chains,
    "methods": report_methods,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=[*REPORTS])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--peer-seeds", type=int, default=3, help="also our seeds in the part mujoco")
    parser.add_argument("--seconds", type=float, default=600, help="ours in the part mujoco; SAC gets twice as many")
    parser.add_argument("--steps", type=int, default=100_000)
    options = parser.parse_args()
    for part in options.parts:
        REPORTS[part](options)
        print()
