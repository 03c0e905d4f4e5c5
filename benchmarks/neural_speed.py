"""Deep CVI beside the DQN of SBX and the MaskablePPO of sb3-contrib. Each run is a new process with every core.

Compilation is counted, and imports are not. A peer's evaluation episodes are never counted; ours are shown both ways.

Usage: python benchmarks/neural_speed.py [--seeds N] [--timeout TIMES] [ID | shop | copies | equal ...]
"""

import argparse
import math
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module

import gymnasium
from timing import format_seconds, print_header, print_row

EQUAL_STEPS = 20_480
COPIES = 1, 8, 32
COPIES_STEPS = 50_000
SHOP_STEPS = 30_000
SHOP_GOAL = 0.98
CHECK_EVERY = 2560
# The RL Zoo's tuned DQN for each task: its budget of steps, and its settings.
BUDGETS = {"CartPole-v1": 50_000, "Acrobot-v1": 100_000}
ZOO = {
    "CartPole-v1": {
        "learning_rate": 2.3e-3,
        "batch_size": 64,
        "buffer_size": 100_000,
        "learning_starts": 1000,
        "target_update_interval": 10,
        "train_freq": 256,
        "gradient_steps": 128,
        "exploration_fraction": 0.16,
        "exploration_final_eps": 0.04,
    },
    "Acrobot-v1": {
        "learning_rate": 6.3e-4,
        "batch_size": 128,
        "buffer_size": 50_000,
        "learning_starts": 0,
        "target_update_interval": 250,
        "train_freq": 4,
        "gradient_steps": 4,
        "exploration_fraction": 0.12,
        "exploration_final_eps": 0.1,
    },
}


class Stopwatch:
    """Measures the time since its creation, except for the calls of `call_untimed`."""

    def __init__(self):
        self.start_time = time.perf_counter()
        self.excluded_seconds = 0.0

    def call_untimed(self, function, *arguments):
        start_time = time.perf_counter()
        result = function(*arguments)
        self.excluded_seconds += time.perf_counter() - start_time
        return result

    def get_seconds(self):
        return time.perf_counter() - self.start_time - self.excluded_seconds


def build_sbx_dqn(name, seed, **changes):
    settings = ZOO[name] | changes | {"policy_kwargs": {"net_arch": [256, 256]}}
    return import_module("sbx").DQN("MlpPolicy", gymnasium.make(name), seed=seed, **settings)


def time_peer_until(build, is_good, budget, timeout):
    """Seconds until the peer's greedy policy is good; inf if the budget or the timeout runs out first."""
    stopwatch = Stopwatch()
    model = build()
    reached = [math.inf]

    def should_continue(*_):
        if model.num_timesteps % CHECK_EVERY == 0 and stopwatch.call_untimed(is_good, model):
            reached[0] = stopwatch.get_seconds()
        return reached[0] == math.inf and stopwatch.get_seconds() < timeout

    model.learn(budget, callback=should_continue)
    return reached[0]


def time_sbx_to_threshold(name, seed, timeout):
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    import_module("sbx")
    trials = make_vec_env(name, 10, seed=1000 + seed)
    threshold = gymnasium.spec(name).reward_threshold

    def is_good(model):
        return evaluate_policy(model, trials, 10)[0] >= threshold

    return time_peer_until(lambda: build_sbx_dqn(name, seed), is_good, BUDGETS[name], timeout)


def time_ppo_on_shop(seed, timeout):
    """With its defaults. Rewards are normalised, without which it learns the shop far more slowly."""
    from learning_tasks import Shop
    from sb3_contrib import MaskablePPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    def build():
        env = DummyVecEnv([lambda: gymnasium.wrappers.TimeLimit(Shop(), 100)])
        return MaskablePPO("MultiInputPolicy", VecNormalize(env, norm_obs_keys=["stock"]), seed=seed)

    def is_good(model):
        def act(observation, mask):
            return model.predict(model.env.normalize_obs(observation), action_masks=mask, deterministic=True)[0]

        return Shop.compute_fraction_of_optimum(act) >= SHOP_GOAL

    return time_peer_until(build, is_good, 10**7, timeout)


def time_learn(source, steps, seed, watch=None, **settings):
    """The result, and the seconds without and with trials. `watch` is not counted."""
    import grapery as gy

    import_module("grapery.learning.neural.learners")
    from grapery.learning import evaluation_episodes as trials

    learn = gy.learn
    play = trials.run_episode
    stopwatch = Stopwatch()
    in_trials = Stopwatch()
    trials.run_episode = lambda *arguments: in_trials.call_untimed(play, *arguments)
    result = learn(
        source, None, steps, seed, watch=watch and (lambda report: stopwatch.call_untimed(watch, report)), **settings
    )
    return result, stopwatch.get_seconds() - in_trials.excluded_seconds, stopwatch.get_seconds()


def time_learn_to_threshold(name, seed):
    threshold = gymnasium.spec(name).reward_threshold
    result, *seconds = time_learn(name, BUDGETS[name], seed, stop_at=threshold)
    return (*seconds, result.steps) if result.steps < BUDGETS[name] else (math.inf,) * 3


def time_learn_on_vector_env(seed, copies):
    source = "Acrobot-v1" if copies == 1 else gymnasium.make_vec("Acrobot-v1", copies, "sync")
    result, _, seconds = time_learn(source, COPIES_STEPS, seed)
    return import_module("grapery").score("Acrobot-v1", result.policy, 20, seed=1000 + seed).value, seconds


def time_learn_on_shop(seed):
    from learning_tasks import Shop

    def is_good(report):
        return (
            Shop.compute_fraction_of_optimum(lambda observation, mask: report.policy.act(observation, legal=mask))
            >= SHOP_GOAL
        )

    result, *seconds = time_learn(gymnasium.wrappers.TimeLimit(Shop(), 100), 4 * SHOP_STEPS, seed, is_good)
    return *seconds, result.steps


def time_equal_work(learner):
    """CartPole with the Zoo's network, batch and number of updates. All start updating after 2,048 steps."""
    import equinox as eqx
    import jax

    import_module("sbx" if learner == "SBX" else "grapery")
    stopwatch = Stopwatch()
    if learner == "SBX":
        build_sbx_dqn("CartPole-v1", 0, learning_starts=2047).learn(EQUAL_STEPS)
        return stopwatch.get_seconds()
    network = [256, 256]
    if learner == "the same network, as a module":
        network = eqx.filter_jit(lambda: eqx.nn.MLP(4, 2, 256, 2, key=jax.random.key(0)))()
    same = {"value_period": 256, "batch_size": 64, "batches": 128, "trials": 0}
    return stopwatch.get_seconds() + time_learn("CartPole-v1", EQUAL_STEPS, 0, network=network, **same)[1]


def run_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def format_numbers(numbers, digits=1):
    return ", ".join("-" if number == math.inf else f"{number:,.{digits}f}" for number in numbers)


def report_race(task, options):
    """A peer is stopped once it has taken `timeout` times our median, and is then shown as a dash."""
    our_call = (time_learn_on_shop,) if task == "shop" else (time_learn_to_threshold, task)
    name, *peer = ("MaskablePPO", time_ppo_on_shop) if task == "shop" else ("SBX", time_sbx_to_threshold, task)
    ours = [run_in_new_process(*our_call, seed) for seed in range(options.seeds)]
    without_trials, with_trials, steps = zip(*ours, strict=True)
    print_header(task, "Seconds, by seed", "Median", "The peer's over it")
    timeout = options.timeout * statistics.median(without_trials)
    theirs = [run_in_new_process(*peer, seed, timeout) for seed in range(options.seeds)]
    least = min(statistics.median(theirs), timeout)
    bound = "more than " if least == timeout else ""
    for learner, seconds in (("grapery", without_trials), ("grapery, with its trials", with_trials)):
        median = statistics.median(seconds)
        print_row(learner, format_numbers(seconds), f"{median:.1f}", f"{bound}{least / median:.1f}")
    print_row(name, format_numbers(theirs), f"{bound}{least:.1f}", "")
    print(f"Our steps: {format_numbers(steps, 0)}")


def report_copies(options):
    print_header(
        f"Copies of Acrobot, {COPIES_STEPS:,} steps", "Mean of 20 fresh episodes, by seed", "Seconds, with trials"
    )
    rounds = [
        [run_in_new_process(time_learn_on_vector_env, seed, copies) for copies in COPIES]
        for seed in range(options.seeds)
    ]
    for copies, runs in zip(COPIES, zip(*rounds, strict=True), strict=True):
        scores, seconds = zip(*runs, strict=True)
        print_row(copies, format_numbers(scores, 0), format_numbers(seconds))


def report_equal_work(options):
    print_header("Equal work", "Median", "Ratio")
    cases = "SBX", "the same network, as a module", "our normalised layers, of the same widths"
    rounds = [[run_in_new_process(time_equal_work, learner) for learner in cases] for _ in range(options.seeds)]
    medians = list(map(statistics.median, zip(*rounds, strict=True)))
    for learner, seconds in zip(cases, medians, strict=True):
        print_row(learner, format_seconds(seconds), f"{medians[0] / seconds:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=[*BUDGETS, "shop", "copies", "equal"])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--timeout", type=float, default=30)
    options = parser.parse_args()
    for part in options.parts:
        reports = {"copies": report_copies, "equal": report_equal_work}
        reports[part](options) if part in reports else report_race(part, options)
        print()
