"""What each default for continuous actions is worth: a short run's result without it, on the task that it is for.

Usage: python benchmarks/continuous_ablation.py [--seeds N] [TASK ...]     (HalfCheetah needs MuJoCo)
"""

import argparse
import statistics
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

from continuous_control import SCORE_SEED, compute_excess_cost
from neural_speed import format_numbers
from regulators import FAMILIES, Regulator
from timing import create_single_thread_pool, print_header, print_row

import grapery as gy
from grapery.learning.neural.normalization import DEFAULT_MAX_SHRINK_RATIO
from grapery.learning.neural.updates import compile_cached
from grapery.simulation.replay_buffer import ReplayBuffer

FIRST_SEED = 300
LEARNER = "grapery.learning.neural.continuous."
EXPLORER = "grapery.simulation.environment.continuous_selection."


def measure_return(name, steps, seed):
    return gy.score(name, gy.learn(name, steps=steps, seed=seed, trials=0).policy, 5, seed=SCORE_SEED).value


def measure_excess_percentage(seed):
    env = Regulator(seed, 6, 1, FAMILIES["unstable"])
    return 100 * compute_excess_cost(env, gy.learn(env, steps=30_720, seed=seed, trials=0).policy, 40)


# For each task: its measure, and for each variant the names that it replaces.
TASKS = {
    "HalfCheetah": (
        partial(measure_return, "HalfCheetah-v5", 15_360),
        {
            "one critic": {LEARNER + "agents.ContinuousCVIAgent.critic_member_count": 1},
            "the critic's learning rate for the actor": {LEARNER + "updates._ACTOR_LEARNING_RATE_RATIO": 1},
            "SAC's target entropy": {LEARNER + "updates._TARGET_DIVERGENCE": 1.7},
            "16 batches in an iteration": {LEARNER + "agents.ContinuousCVIAgent.batches_per_iteration": 16},
            "64 units": {LEARNER + "learner._WIDE_LAYERS": (64, 64)},
        },
    ),
    "MountainCar": (
        partial(measure_return, "MountainCarContinuous-v0", 10_240),
        {"no repeated actions": {EXPLORER + "_REPEAT_PROBABILITY": 0, EXPLORER + "_MEAN_DURATION": 1}},
    ),
    "regulator": (
        measure_excess_percentage,
        {
            "no divergence filter": {LEARNER + "divergence._INITIAL_COST_RATIO": 0},
            "replay of the whole run": {LEARNER + "learner.ContinuousLearner.replay_buffer_class": ReplayBuffer},
            "late rescaling": {LEARNER + "trainer.ContinuousTrainer.max_shrink_ratio": DEFAULT_MAX_SHRINK_RATIO},
        },
    ),
}


def measure_variant(task, replacements, seed):
    compile_cached.cache_clear()  # compiled updates contain the constants
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(patch(name, replacement))
        return TASKS[task][0](seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("tasks", nargs="*", default=[*TASKS])
    parser.add_argument("--seeds", type=int, default=6)
    options = parser.parse_args()
    seeds = range(FIRST_SEED, FIRST_SEED + options.seeds)
    pool = create_single_thread_pool()
    print_header("Task", "Variant", "Return, or percentage above the Riccati cost, by seed", "Mean")
    for task in options.tasks:
        for variant, replacements in ({"the defaults": {}} | TASKS[task][1]).items():
            results = list(pool.map(partial(measure_variant, task, replacements), seeds))
            print_row(task, variant, format_numbers(results), f"{statistics.mean(results):,.1f}")
