"""Environments are sampled through their `step`, for any transition table, wrappers and autoreset mode."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.toy_text import CliffWalkingEnv, TaxiEnv
from gymnasium.wrappers import TimeLimit
from support.environments import ParityEnv

import grapery as gy


def double_rewards(step):
    def step_with_double_reward(*arguments):
        observation, reward, *rest = step(*arguments)
        return observation, 2 * reward, *rest

    return step_with_double_reward


class DoubleRewardCliff(CliffWalkingEnv):
    step = double_rewards(CliffWalkingEnv.step)


class DoubleRewardLimit(TimeLimit):
    step = double_rewards(TimeLimit.step)


def patch_step(env):
    env.step = double_rewards(env.step)
    return env


def wrap_in_fake_time_limit(env):
    return type("TimeLimit", (gymnasium.Wrapper,), {"step": double_rewards(gymnasium.Wrapper.step)})(env)


@pytest.mark.parametrize(
    "make_env",
    [
        DoubleRewardCliff,
        lambda: patch_step(CliffWalkingEnv()),
        lambda: patch_step(TimeLimit(CliffWalkingEnv(), 50)),
        lambda: DoubleRewardLimit(CliffWalkingEnv(), 50),
        lambda: wrap_in_fake_time_limit(CliffWalkingEnv()),
    ],
    ids=["subclass", "instance", "wrapper's instance", "wrapper's subclass", "fake TimeLimit"],
)
def test_overridden_step_is_sampled_instead_of_transition_table(make_env):
    with pytest.raises(gy.InputError, match="there is no model"):
        gy.load(make_env(), 0.9)
    assert gy.score(make_env(), np.zeros(48, int), 2, horizon=5).value == -10
    assert gy.learn(make_env(), steps=3000, seed=0, discount=0).values[36] == pytest.approx(-2, abs=0.1)


def test_load_reads_modified_transition_table():
    class ModifiedCliff(CliffWalkingEnv):
        def __init__(self):
            super().__init__()
            self.P[36][0] = [(1.0, 24, -5, False)]

    assert gy.solve(gy.load(ModifiedCliff(), 1)).value == pytest.approx(-17)


class LadderEnv(gymnasium.Env):
    """Has a transition table, which its `step` contradicts if `fee` or `stay_probability` is changed."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(1)

    def __init__(self, fee=0, stay_probability=0.5, start=None):
        self.P = {s: {0: [(0.5, s, -1, False), (0.5, s + 1, -1, s == 1)]} for s in range(2)} | {2: {}}
        self.fee = fee
        self.stay_probability = stay_probability
        if start is not None:
            self.initial_state_distrib = start

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rung = 0
        return 0, {}

    def step(self, action):
        self.rung += self.np_random.random() >= self.stay_probability
        return self.rung, -1 - self.fee, self.rung == 2, False, {}


@pytest.mark.parametrize("change", [{"fee": 1}, {"stay_probability": 0.75}], ids=str)
def test_custom_step_that_contradicts_table_is_sampled_directly(change):
    with pytest.raises(gy.InputError, match="`P` gives that the probability"):
        gy.load(LadderEnv(**change, start=[1, 0, 0]), 1)
    assert gy.score(LadderEnv(**change, start=[1, 0, 0]), "uniform", 2000, seed=0).value == pytest.approx(-8, abs=0.4)


def test_custom_table_that_matches_step_gives_exact_values():
    assert gy.learn(LadderEnv(start=[1, 0, 0]), steps=500, seed=0, discount=1).value == pytest.approx(-4)


class NearGoalCliff(CliffWalkingEnv):
    def reset(self, **arguments):
        super().reset(**arguments)
        self.s = 35
        return 35, {}


@pytest.mark.parametrize(
    ("env", "start", "value"), [(LadderEnv(), 0, -4), (LadderEnv(start=[0, 1, 0]), 0, -4), (NearGoalCliff(), 35, -1)]
)
def test_unpublished_start_distribution_comes_from_reset(env, start, value):
    with pytest.raises(gy.InputError, match="initial="):
        gy.load(env, 1)
    assert gy.solve(gy.load(env, 1, initial={start: 1})).value == pytest.approx(value)
    log = gy.collect(env, episodes=3, seed=0, horizon=4)
    assert [log.states[s] for s in log.state[log.episode_start_rows]] == [start] * 3


def test_masks_apply_in_environment_with_transition_table():
    class NorthOnlyTaxi(TaxiEnv):
        def action_masks(self):
            return np.arange(6) == 1

    with pytest.raises(gy.InputError, match="those from `P`"):
        gy.load(NorthOnlyTaxi(), 0.9)
    assert set(gy.collect(NorthOnlyTaxi(), episodes=2, seed=0, horizon=9).action) == {1}
    assert gy.score(NorthOnlyTaxi(), gy.Policy(np.zeros(500, int)), 2, horizon=9).overruled == 18
    assert gy.score(NorthOnlyTaxi(), np.ones(500, int), 2, horizon=9).overruled == 0


@pytest.mark.parametrize("policy", [lambda hand: [1, 0] if hand[0] > 16 else [0, 1], lambda hand: int(hand[0] <= 16)])
def test_policy_function_receives_discrete_observation(policy):
    log = gy.collect("Blackjack-v1", policy, 20, seed=0)
    assert log.action.tolist() == [log.states[state][0] <= 16 for state in log.state]
    assert gy.score("Blackjack-v1", policy, 20, seed=0).returns.sum() == log.reward.sum()
    assert gy.score("CliffWalking-v1", lambda state: np.eye(4)[0], 2, horizon=3).value == -3


def test_reward_array_is_accepted_only_with_one_element():
    assert gy.score(gymnasium.wrappers.TransformReward(ParityEnv(), np.atleast_1d), "uniform", 2, horizon=3).value == 3
    with pytest.raises(gy.InputError, match="one number"):
        gy.score(gymnasium.wrappers.TransformReward(ParityEnv(), lambda reward: [reward] * 2), "uniform")


class MaskedBandit(gymnasium.Env):
    """Each action pays its index, and action 0 is masked."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.Discrete(3)

    def action_masks(self):
        return np.array([False, True, True])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, float(action), True, False, {}


@pytest.mark.parametrize(
    "operation",
    [
        lambda: gy.score(MaskedBandit(), 0),
        lambda: gy.score(MaskedBandit(), lambda state, step: 0, horizon=2),
        lambda: gy.collect(MaskedBandit(), lambda state: [1, 0, 0]),
        lambda: gy.learn(MaskedBandit(), policy={0: 0}, steps=10),
        lambda: gy.learn(MaskedBandit(), behavior={0: 0}, steps=10),
    ],
)
def test_policy_with_only_masked_actions_is_rejected(operation):
    with pytest.raises(gy.InputError, match="takes only masked actions at 0"):
        operation()


def test_score_of_masked_policy_object_follows_its_act():
    policy = gy.Policy([0], actions=range(3))
    score = gy.score(MaskedBandit(), policy, 20, seed=0)
    assert set(score.returns) == {policy.act(0, legal=MaskedBandit().action_masks())}
    assert score.overruled == 20
