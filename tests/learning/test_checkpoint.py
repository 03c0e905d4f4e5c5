"""A checkpoint resumes exactly, and only under the source, settings and functions that its run used."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from learning.learner_cases import CONSTANT_FEATURE_OPTIONS, LEARNERS, parametrize_learners
from support.learning_tasks import FAST_SETTINGS, make_corridor, make_gate

import grapery as gy

LINEAR = {"features": gy.Tiles(2, 2), "value_period": 32, "seed": 0, "trials": 0}
NEURAL = {"network": [4], "value_period": 8, "batches": 2, "batch_size": 16, "seed": 0, "trials": 0}


@pytest.mark.parametrize(
    ("make_source", "options", "name"),
    [
        (partial(gy.load, "forest"), {"seed": 0}, "exploration"),
        (make_corridor, LINEAR, "exploration"),
        (make_corridor, NEURAL, "learning_rate"),
    ],
)
def test_schedule_changed_at_completed_steps_is_rejected(make_source, options, name, tmp_path):
    def run(steps, schedule):
        return gy.learn(make_source(), steps=steps, checkpoint=tmp_path, **options, **{name: schedule})

    run(320, lambda step: 0.01)
    run(640, lambda step: 0.01)
    with pytest.raises(gy.InputError, match=rf"{name}\(1\d\d\) was 0.01"):
        run(960, lambda step: 0.02 if 100 < step < 200 else 0.01)


def test_schedule_changed_at_later_steps_matches_uninterrupted_run(tmp_path):
    def get_exploration(step):
        return 0.5 if step <= 320 else 0.1

    gy.learn(make_corridor, steps=320, checkpoint=tmp_path, exploration=lambda step: 0.5, **LINEAR)
    resumed = gy.learn(make_corridor, steps=640, checkpoint=tmp_path, exploration=get_exploration, **LINEAR)
    uninterrupted = gy.learn(make_corridor, steps=640, exploration=get_exploration, **LINEAR)
    assert np.array_equal(resumed.policy.weights, uninterrupted.policy.weights)


def test_changed_behavior_function_is_rejected(tmp_path):
    run = partial(gy.learn, make_corridor, checkpoint=tmp_path, **LINEAR)
    run(steps=64, behavior=lambda observation: [0.3, 0.7])
    assert run(steps=128, behavior=lambda observation: [0.3, 0.7]).steps == 128
    with pytest.raises(gy.InputError, match="behavior gives other probabilities"):
        run(steps=192, behavior=lambda observation: [0.5, 0.5])


def test_changed_start_policy_is_rejected(tmp_path):
    first, second = (gy.learn(make_corridor, steps=steps, **LINEAR).policy for steps in (32, 64))
    run = partial(gy.learn, make_corridor, checkpoint=tmp_path, value_period=32, seed=0)
    run(steps=64, start=first)
    assert run(steps=128, start=first).steps == 128
    with pytest.raises(gy.InputError, match="start was"):
        run(steps=192, start=second)


class SimulatedInterruptError(Exception):
    pass


def make_interrupting_watch(report_number):
    reports = []

    def watch(report):
        reports.append(report)
        if len(reports) == report_number:
            raise SimulatedInterruptError

    return watch


def assert_resumes_identically(make_source, options, directory):
    uninterrupted = gy.learn(make_source(), steps=1500, trials=0.5, **options)
    with pytest.raises(SimulatedInterruptError):
        gy.learn(
            make_source(), steps=1500, trials=0.5, checkpoint=directory, watch=make_interrupting_watch(3), **options
        )
    reports = []
    resumed = gy.learn(make_source(), steps=1500, trials=0.5, checkpoint=directory, watch=reports.append, **options)
    assert len(reports) == len(uninterrupted.history["step"]) - 2
    assert all(
        np.array_equal(uninterrupted.history[name], column, equal_nan=True) for name, column in resumed.history.items()
    )
    first, second = (getattr(result.policy, "weights", result.values) for result in (uninterrupted, resumed))
    assert np.array_equal(first, second, equal_nan=True)


@parametrize_learners
def test_interrupted_run_resumes_identically(make_source, options, tmp_path):
    assert_resumes_identically(make_source, options, tmp_path)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_environment_resumes_mid_episode(mode, tmp_path):
    assert_resumes_identically(partial(SyncVectorEnv, [make_gate] * 3, autoreset_mode=mode), FAST_SETTINGS, tmp_path)


def test_tabular_run_resumes_with_more_steps(tmp_path):
    short = gy.learn("garnet", gy.CVI(), 20_000, 0, checkpoint=tmp_path)
    longer = gy.learn("garnet", gy.CVI(), 60_000, checkpoint=tmp_path)
    assert longer.history["value"][:10].tolist() == short.history["value"].tolist() and longer.steps == 60_000
    with pytest.raises(gy.InputError, match="source was the model"):
        gy.learn("forest", gy.CVI(), 60_000, discount=0.99, checkpoint=tmp_path)


@pytest.mark.parametrize("name", ["network", "features", "model-based table"])
@pytest.mark.parametrize("env_count", [0, 2])
def test_changed_environment_is_rejected(name, env_count, tmp_path):
    make_source, options = LEARNERS[name]

    def make_scaled_env(factor):
        def make_env():
            return gymnasium.wrappers.TransformReward(make_source(), lambda reward: factor * reward)

        return SyncVectorEnv([make_env] * env_count) if env_count else make_env()

    gy.learn(make_scaled_env(1), steps=640, checkpoint=tmp_path, **options)
    with pytest.raises(gy.InputError, match="environment has changed"):
        gy.learn(make_scaled_env(1.01), steps=1280, checkpoint=tmp_path, **options)
    assert (
        gy.learn(make_scaled_env(1 + 1e-7), steps=700, checkpoint=tmp_path, **options).steps == 700
    )  # as rounding may do


def test_changed_problem_is_rejected(tmp_path):
    def assert_rejected(message, first, second):
        directory = tmp_path / message
        gy.learn(**first, steps=4000, seed=0, checkpoint=directory)
        with pytest.raises(gy.InputError, match=message):
            gy.learn(**first | second, steps=8000, checkpoint=directory)

    lake = {"source": "FrozenLake-v1"}
    assert_rejected("is_slippery", lake, {"source": gymnasium.make("FrozenLake-v1", is_slippery=False)})
    assert_rejected("time limit", lake, {"source": gymnasium.make("FrozenLake-v1", max_episode_steps=9)})
    assert_rejected("policy was", lake | {"policy": gy.Policy([1] * 16)}, {"policy": gy.Policy([2] * 16)})
    forest = gy.load("forest", 0.9)
    assert_rejected("start", {"source": forest.with_initial([1, 0, 0])}, {"source": forest.with_initial([0, 1, 0])})


def test_unseeded_environment_resumes_with_warning(tmp_path):
    noise = np.random.default_rng(0)
    env = gymnasium.wrappers.TransformReward(make_corridor(), lambda reward: reward + noise.normal())
    gy.learn(env, steps=400, checkpoint=tmp_path, **CONSTANT_FEATURE_OPTIONS)
    with pytest.warns(UserWarning, match="cannot be checked"):
        assert gy.learn(env, steps=800, checkpoint=tmp_path, **CONSTANT_FEATURE_OPTIONS).steps == 800


def test_sweep_gives_each_run_its_own_checkpoint(tmp_path):
    gymnasium.register("Corridor-v0", entry_point=make_corridor)
    options = {"steps": 320, "value_period": 16, "network": [[4], [8]], "checkpoint": str(tmp_path / "checkpoints")}
    result = gy.sweep({"verb": "learn", "problems": ["Corridor-v0"], "options": options}, tmp_path / "out", workers=1)
    assert not result.failures and len(list(tmp_path.glob("checkpoints/*/checkpoint.npz"))) == 2
