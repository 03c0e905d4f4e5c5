"""Control at discount 1, where cycles whose rewards sum to 0 tie with the way to the goal."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from support.learning_tasks import CELL_CENTERS, encode_quarter, make_corridor

import grapery as gy


class LadderEnv(gymnasium.Env):
    """Actions go down, stay or go up, and rung 12 terminates. Every episode that reaches it from rung 0 returns 1.

    The reward is paid at the top, or if `is_shaped`, as the change in height.
    """

    observation_space = spaces.Box(0, 12, (1,))
    action_space = spaces.Discrete(3)

    def __init__(self, is_shaped):
        self.is_shaped = is_shaped

    def reset(self, *, seed=None, options=None):
        self.rung = 0
        return np.float32([0]), {}

    def step(self, action):
        change = max(action - 1, -self.rung)
        self.rung += change
        reward = change / 12 if self.is_shaped else float(self.rung == 12)
        return np.float32([self.rung]), reward, self.rung == 12, False, {}


def encode_rung(observation):
    return np.eye(13)[int(observation[0])]


@pytest.mark.parametrize("is_shaped", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"features": encode_rung, "value_period": 500},
        {"features": encode_rung, "value_period": 500, "method": gy.PolicyIteration()},
        {"value_period": 32, "batches": 16, "batch_size": 64},
    ],
    ids=["linear", "least squares", "neural"],
)
def test_greedy_policy_terminates_and_values_are_undiscounted(is_shaped, options):
    """At the training discount alone, the start would be worth about 0.9 with the reward at the top."""
    env = gymnasium.wrappers.TimeLimit(LadderEnv(is_shaped), 200)
    result = gy.learn(env, steps=6000, discount=1, seed=0, trials=0, **options)
    assert gy.score(env, result.policy, episodes=2).value == pytest.approx(1)
    assert result.values([0]) == pytest.approx(1, abs=0.04)
    assert result.policy_discount == 0.99 and "optimised at discount 0.99" in str(result)


class DelayedPayment(gymnasium.Env):
    """The first action takes 1 now, or 1.4 after 50 steps, which at discount 0.99 is worth 0.86."""

    DELAY = 50
    action_space = spaces.Discrete(2)

    def __init__(self, is_one_hot):
        self.is_one_hot = is_one_hot
        self.observation_space = spaces.Box(0, 1, (self.DELAY + 1 if is_one_hot else 1,))

    def get_observation(self):
        return np.float32(np.eye(self.DELAY + 1)[self.time] if self.is_one_hot else [1 - self.time / self.DELAY])

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.get_observation(), {}

    def step(self, action):
        self.time += 1
        reward = 1.0 if self.time == 1 and action else 1.4 * (self.time == self.DELAY)
        return self.get_observation(), reward, reward > 0, False, {}


@pytest.mark.parametrize(
    ("is_one_hot", "options"),
    [
        (True, {"features": np.asarray, "value_period": 500, "method": gy.PolicyIteration()}),
        (False, {"value_period": 32, "batches": 16, "batch_size": 64}),
    ],
    ids=["least squares", "neural"],
)
def test_finite_horizon_is_learned_without_discounting(is_one_hot, options):
    result = gy.learn(DelayedPayment(is_one_hot), steps=6000, discount=1, seed=0, trials=0, **options)
    assert result.policy_discount == 1
    assert gy.score(DelayedPayment(is_one_hot), result.policy, episodes=2).value == pytest.approx(1.4)


@pytest.mark.parametrize("time_limit", [30, 10_000])
def test_step_counter_without_final_termination_is_no_finite_horizon(time_limit):
    env = gymnasium.wrappers.TimeAwareObservation(gymnasium.wrappers.TimeLimit(LadderEnv(False), time_limit))
    result = gy.learn(env, steps=3000, discount=1, seed=0, trials=0, features=lambda x: x / time_limit)
    assert result.policy_discount == 0.99


def test_costs_in_every_step_are_learned_without_discounting():
    result = gy.learn(make_corridor, gy.PolicyIteration(), steps=3000, discount=1, seed=0, features=encode_quarter)
    assert result.values(np.array(CELL_CENTERS)) == pytest.approx([-4, -3, -2, -1], abs=0.01)
    assert result.advantages(CELL_CENTERS[1]) == pytest.approx([-2, 0], abs=0.01)
