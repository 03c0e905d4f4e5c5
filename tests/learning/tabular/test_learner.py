"""The sources, spaces and action masks of tabular learning."""

import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit, TransformReward

import grapery as gy
from grapery.simulation.environment.discrete import DiscreteEnvSampler
from grapery.simulation.environment.runner import TruncationSchedule


class Counter(gymnasium.Env):
    """Counts up to `top` and stays. Action 1 pays 100, and is masked if `masked`; action 0 pays 1."""

    def __init__(self, top=0, actions=1, masked=False):
        self.observation_space, self.action_space = spaces.Discrete(top + 1), spaces.Discrete(actions)
        self.top, self.info = top, {"action_mask": np.int8([1, 0])} if masked else {}

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return 0, dict(self.info)

    def step(self, action):
        assert not (action and self.info)
        self.count = min(self.count + 1, self.top)
        return self.count, 100.0 if action else 1.0, False, False, dict(self.info)


def make_wrapped_env(name, **parameters):
    return TransformReward(gymnasium.make(name, **parameters), float)


def test_truncation_does_not_stop_bootstrapping():
    for source, horizon in [(TimeLimit(Counter(), 5), None), (gy.MDP([[[1]]], [[1]], 0.9), 5)]:
        result = gy.learn(source, gy.CVI(), 5000, 0, discount=0.9, horizon=horizon)
        assert result.values == pytest.approx([10]) and result.history["return"][-1] == 5


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_next_states_are_correct_in_every_autoreset_mode(mode):
    factories = [lambda: TimeLimit(Counter(9), 3), lambda: TimeLimit(Counter(9), 2)]
    env = SyncVectorEnv(factories, autoreset_mode=mode) if mode else factories[0]()
    sampler = DiscreteEnvSampler(env, TruncationSchedule(99), np.random.default_rng(0))
    sampler.set_behavior(np.ones((10, 1)), slice(None))
    transitions = sampler.sample(40)
    assert (
        (transitions.next_state == transitions.state + 1).all()
        and transitions.next_state.max() == 3
        and (transitions.reward == 1).all()
    )
    assert len(transitions.state) == 40 and not transitions.terminated.any()
    assert ((transitions.next_state[:-1] == transitions.state[1:]) | transitions.truncated[:-1]).all()


@pytest.mark.parametrize("method", [None, gy.CVI(), gy.GRAPE()], ids=repr)
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_masked_action_is_never_taken(method, mode):
    def make_source():
        return TimeLimit(Counter(2, 2, masked=True), 4)

    result = gy.learn(
        SyncVectorEnv([make_source] * 3, autoreset_mode=mode) if mode else make_source(), method, 3000, 0, discount=0.5
    )
    assert result.values == pytest.approx([2, 2, 2]) and result.policy.act(1) == 0


@pytest.mark.parametrize(
    ("name", "parameters"), [("FrozenLake-v1", {"max_episode_steps": 7, "desc": ["SFH", "FFG"]}), ("Taxi-v4", {})]
)
def test_compiled_and_stepped_sources_agree(name, parameters):
    compiled, stepped = (
        gy.learn(source, steps=40_000, seed=0, behavior="uniform")
        for source in (gymnasium.make(name, **parameters), make_wrapped_env(name, **parameters))
    )
    assert compiled.mdp is not None and stepped.mdp is None
    episodes = [result.history["episodes"].sum() for result in (compiled, stepped)]
    returns = [np.nanmean(result.history["return"]) for result in (compiled, stepped)]
    assert episodes[0] == pytest.approx(episodes[1], rel=0.05) and returns[0] == pytest.approx(returns[1], rel=0.12)


def test_undiscounted_policy_terminates():
    assert gy.learn("Taxi-v4", discount=1, seed=0).value == pytest.approx(7.93)
    assert gy.learn(gy.load("gambler", goal=8, heads=0.25), seed=0).policy[4] == 4  # not the free stake of 0


def test_tuple_observations_are_learned_and_saved(tmp_path):
    gy.learn("Blackjack-v1", steps=60_000, seed=0, discount=1).save(tmp_path)
    policy = gy.load_policy(tmp_path)
    assert [policy.act(hand) for hand in [(20, 10, 0), (19, 10, 0), np.array([9, 10, 0])]] == [0, 0, 1]


def test_multidiscrete_observations_and_offset_actions_are_decoded():
    env = gymnasium.wrappers.TransformObservation(
        Counter(1, 2), lambda n: np.array([n + 3, 0]), spaces.MultiDiscrete([2, 2], start=[3, 0])
    )
    env = gymnasium.wrappers.TransformAction(env, lambda action: action + 5, spaces.Discrete(2, start=-5))
    assert gy.learn(env, steps=5000, seed=0, horizon=5).policy.act(np.array([4, 0])) == -4


def test_seed_is_reproducible_across_processes():
    runs = "[gy.learn(name, steps=3000, seed={}).q for name in ('garnet', 'Blackjack-v1')]"
    script = f"import grapery as gy; print([q.sum() for q in {runs.format(0)}])"
    same, other = (str([q.sum() for q in eval(runs.format(seed))]) for seed in (0, 1))
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == same != other


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("forest", {"method": gy.GRAPE(1), "policy": [0, 0, 0]}, "alpha below 1"),
        ("forest", {"method": gy.TD()}, "pass policy="),
        ("forest", {"method": gy.LogitChoice()}, "choose from .*CVI"),
        ("forest", {"policy": [0, 0, 0], "behavior": [1, 1, 1]}, "never takes 'wait'"),
        ("forest", {"steps": 0}, "steps is 0"),
        ("Blackjack-v1", {"generative": True}, "finite model"),
    ],
)
def test_invalid_arguments_are_rejected(source, options, message):
    with pytest.raises(gy.InputError, match=message):
        gy.learn(source, **options)


def test_command_writes_policy_and_history(command, tmp_path):
    result = command("learn", "FrozenLake-v1", "--steps", "1e6", "--seed", 0, "--out", tmp_path, "--json")
    again = command("evaluate", "FrozenLake-v1", "--discount", 0.99, "--policy", tmp_path, "--json")
    assert again["value"] == pytest.approx(result["value"]) and result["value"] > 0.5
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "history.csv").read_text().startswith("step,episodes,return,value\n")


@pytest.mark.parametrize("method", [None, "cvi", "grape"])
@pytest.mark.parametrize("is_stepped", [False, True])
def test_unvisited_state_has_no_value_and_terminal_state_has_zero(method, is_stepped):
    lake = gymnasium.make("FrozenLake-v1", desc=["SGF"], is_slippery=False)  # the last cell lies behind the goal
    source = TransformReward(lake, float) if is_stepped else lake
    result = gy.learn(source, method, steps=2000, seed=0)
    assert result.values[0] > 0
    assert result.values[1] == 0
    assert np.isnan(result.q[2]).all()
    assert gy.solve(gy.load(lake, 0.99), start=result.values).value == pytest.approx(1)
