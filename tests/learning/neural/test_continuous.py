"""Learning with continuous actions."""

import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from support.continuous_tasks import HIGH, LOW, Tracking, compute_optimal_fractions, to_fractions

import grapery as gy

SETTINGS = {"seed": 0, "discount": 0.5, "network": [32], "batch_size": 64, "batches": 32, "learning_rate": 0.005}
OBSERVATIONS = np.linspace(-0.8, 0.8, 5)[:, None]


def make_vector_env(mode=AutoresetMode.NEXT_STEP):
    return SyncVectorEnv([Tracking] * 4, autoreset_mode=mode)


def assert_near_optimal(policy):
    assert to_fractions(policy.act(OBSERVATIONS)) == pytest.approx(compute_optimal_fractions(OBSERVATIONS), abs=0.05)


@pytest.fixture(scope="module")
def learned():
    return gy.learn(Tracking, steps=5120, **SETTINGS)


def test_default_method_learns_actions_of_mixed_scales(learned):
    assert_near_optimal(learned.policy)


def test_advantages_are_differences_of_rewards(learned):
    best, worse = (LOW + (HIGH - LOW) * (compute_optimal_fractions(OBSERVATIONS) + error) for error in (0, 0.15))
    differences = learned.advantages(OBSERVATIONS, best) - learned.advantages(OBSERVATIONS, worse)
    assert differences.mean() == pytest.approx(4 * 2 * 0.15**2, rel=0.25)


def test_values_are_expected_returns_without_entropy_penalties():
    """No constant offset is estimated once an episode terminates. The penalties would subtract about 0.4."""

    class TerminatingTracking(Tracking):
        def step(self, action):
            observation, reward, *_ = super().step(action)
            return observation, reward, self.np_random.random() < 0.02, False, {}

    result = gy.learn(TerminatingTracking, gy.CVI(0.5, beta=1), 3072, trials=0, **SETTINGS)
    actions = result.soft_policy.act(np.tile(OBSERVATIONS, (400, 1)), np.random.default_rng(0))
    errors = to_fractions(actions) - compute_optimal_fractions(np.tile(OBSERVATIONS, (400, 1)))
    expected = (1 - 4 * (errors**2).sum(1).mean()) / (1 - 0.5 * 0.98)
    assert result.values(OBSERVATIONS).mean() == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize("method", [gy.GRAPE(lam=0.5), gy.RGRAPE(lam=0.5, beta=2)], ids=repr)
def test_critic_methods_learn_policy_and_values(method):
    result = gy.learn(make_vector_env(), method, 7680, trials=0, **SETTINGS)
    assert_near_optimal(result.policy)
    assert result.values(OBSERVATIONS) == pytest.approx(1 / (1 - 0.5), abs=0.15)


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
def test_stop_at_is_reached_in_vector_environment(mode):
    result = gy.learn(make_vector_env(mode), steps=20_000, stop_at=9.5, **SETTINGS)
    assert result.steps < 6000 and result.history["greedy_return"][-1] >= 9.5


@pytest.mark.parametrize("make_env", [Tracking, make_vector_env])
def test_resumed_run_equals_uninterrupted_run(make_env, tmp_path):
    settings = SETTINGS | {"value_period": 32, "buffer_size": 1000}
    gy.learn(make_env, steps=700, checkpoint=tmp_path, trials=0, **settings)
    resumed = gy.learn(make_env, steps=1280, checkpoint=tmp_path, trials=0, **settings)
    uninterrupted = gy.learn(make_env, steps=1280, trials=0, **settings)
    np.testing.assert_array_equal(resumed.policy.weights, uninterrupted.policy.weights)


def test_q_is_value_plus_advantage(learned):
    expected = learned.values(OBSERVATIONS) + learned.advantages(OBSERVATIONS, [LOW] * 5)
    assert learned.q(OBSERVATIONS, [LOW] * 5) == pytest.approx(expected)


def test_stored_policy_keeps_its_actions(learned, tmp_path):
    for policy in (learned.policy, learned.soft_policy):
        gy.save(policy, tmp_path / "policy.npz")
        expected = policy.act(OBSERVATIONS, np.random.default_rng(0))
        for copy in (gy.load_policy(tmp_path), pickle.loads(pickle.dumps(policy))):
            np.testing.assert_array_equal(copy.act(OBSERVATIONS, np.random.default_rng(0)), expected)


def test_act_command_writes_column_for_each_component(learned, command, tmp_path):
    gy.save(learned.policy, tmp_path / "policy.npz")
    np.savetxt(tmp_path / "rows.csv", OBSERVATIONS, header="x0", comments="")
    command("act", tmp_path / "policy.npz", tmp_path / "rows.csv", "--out", tmp_path / "actions.csv")
    table = np.genfromtxt(tmp_path / "actions.csv", delimiter=",", names=True)
    assert np.column_stack([table["action0"], table["action1"]]) == pytest.approx(learned.policy.act(OBSERVATIONS))


def test_logged_densities_give_unbiased_importance_weights(learned):
    log = gy.collect(Tracking, learned.soft_policy, 100, seed=0)
    centres = learned.policy.act(log.features)
    is_near = (np.abs(to_fractions(log.action) - to_fractions(centres)) < 0.03).all(1)
    assert np.mean(is_near / log.behavior_density) == pytest.approx(np.prod(0.06 * (HIGH - LOW)), rel=0.2)


def test_unbounded_box_is_rejected_with_working_hint():
    env = Tracking()
    env.action_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    with pytest.raises(gy.InputError, match=r"unbounded.*TransformAction\(env, lambda action: action, "):
        gy.learn(env)
    bounded = gymnasium.wrappers.TransformAction(env, lambda action: action, gymnasium.spaces.Box(-1, 1, (2,)))
    assert len(gy.collect(bounded, episodes=1)) == 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": gy.ValueIteration()}, "beta is inf"),
        ({"method": gy.EmpiricalModel()}, "use CVI, GRAPE"),
        ({"policy": "uniform"}, "omit policy"),
        ({"discount": 1}, "discount is 1"),
        ({"features": "tiles"}, "features has no effect with continuous actions"),
        ({"behavior": "uniform"}, "behavior has no effect with continuous actions"),
        ({"network": np.tanh}, "pass their widths"),
        ({"trial_env": "MountainCarContinuous-v0"}, "same spaces"),
    ],
)
def test_unsupported_arguments_are_rejected(arguments, message):
    with pytest.raises(gy.InputError, match=message):
        gy.learn(Tracking, **arguments)
