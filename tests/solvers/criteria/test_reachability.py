"""Reachability and safety probabilities with no horizon."""

import numpy as np
import pandas as pd
import pytest

import grapery as gy

HOLES = [5, 7, 11, 12]


@pytest.fixture(scope="module")
def lake():
    return gy.load("FrozenLake-v1", discount=0.5)


def build_ruin_model(minimize=False):
    """Stake 1 at odds of 2 to 3, or wait, until one has 0 or 4."""

    def outcomes(state, action):
        return [(1, state, 7)] if action == "wait" else [(0.4, (state[0] + 1, "$"), 1), (0.6, (state[0] - 1, "$"), 1)]

    def actions(state):
        return ["wait", "bet"] if 0 < state[0] < 4 else []

    return gy.MDP.from_function(actions, outcomes, (2, "$"), 0.9, minimize=minimize)


def test_a_step_that_ends_the_episode_still_arrives(lake):
    best = gy.solve(lake, reach=15)
    assert best.value == pytest.approx(14 / 17, abs=1e-12) and best.values[[15, *HOLES]].tolist() == [1, 0, 0, 0, 0]
    assert gy.evaluate(lake, best.policy, reach=15).value == pytest.approx(14 / 17, abs=1e-12)
    assert best.q[14].max() == pytest.approx(best.values[14])
    assert gy.evaluate(lake, best.policy, avoid=HOLES).value == pytest.approx(14 / 17, abs=1e-12)


def test_endless_episode_avoids_and_does_not_reach(lake):
    safest = gy.solve(lake, avoid=HOLES)
    assert (safest.value, gy.evaluate(lake, safest.policy, avoid=HOLES).value) == (1, 1)
    assert gy.evaluate(lake, np.full(16, 3), reach=15).value == 0
    assert np.isinf(safest.visits[0]) and safest.occupancy.sum() == pytest.approx(1)


@pytest.mark.parametrize("minimize", [False, True])
def test_policy_attains_probability_without_looping(minimize):
    best = gy.solve(build_ruin_model(minimize), reach=(4, "$"))
    assert best.value == pytest.approx(4 / 13) and best.policy[2, "$"] == "bet"
    assert best.q_of((3, "$")) == pytest.approx({"wait": 38 / 65, "bet": 38 / 65})
    assert list(best.to_frame())[-1] == "chance" and "reach 1 state" in repr(best)
    assert best.visits.sum() == pytest.approx(2 / (1 - 2 * 0.24))


@pytest.mark.parametrize("has_cycle", [False, True])
def test_sure_policy_minimizes_episode_length(has_cycle):
    """Every action reaches state 0 surely: by one step or two, by two with probability 0.1, or after a step back."""
    one_step, two_steps = np.eye(21, k=-1), np.eye(21, k=-2)
    two_steps[1, 0] = 1
    detour = np.eye(21)[np.minimum(np.arange(1, 22), 20)] if has_cycle else one_step
    transitions = np.stack([one_step, 0.1 * two_steps + 0.9 * np.eye(21), detour, two_steps], 1)
    solution = gy.solve(gy.MDP(transitions, np.zeros(21), 1, terminal=[0]), reach=0)
    assert (solution.values == 1).all()
    assert (solution.policy.actions[2::2] == 3).all()


def test_reaching_before_another_state():
    assert gy.solve(build_ruin_model(), reach=(4, "$"), avoid=(1, "$")).value == pytest.approx(0.16 / (1 - 0.24))


@pytest.mark.parametrize(
    "build_targets",
    [
        lambda _: [(3, "$"), (4, "$")],
        lambda _: {(3, "$"), (4, "$")},
        lambda _: ((3, "$"), (4, "$")),
        lambda _: lambda state: state[0] > 2,
        lambda states: [state[0] > 2 for state in states],
        lambda states: np.array([state[0] > 2 for state in states]),
        lambda states: pd.Series({state: state[0] > 2 for state in reversed(states)}),
    ],
)
def test_every_form_of_state_set_is_accepted(build_targets):
    mdp = build_ruin_model()
    assert gy.solve(mdp, reach=build_targets(mdp.states)).value == pytest.approx(10 / 19)


def test_tiny_probability_has_relative_accuracy():
    mdp = gy.load("nchain", 1, states=60, slip=0.8)
    evaluation = gy.evaluate(mdp, np.ones(60, int), reach=59)
    assert sorted(evaluation.values[1:-1]) == pytest.approx(
        (4.0 ** np.arange(1, 59) - 1) / (4.0**59 - 1), rel=1e-9, abs=0
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reach": 16}, "names the state 16"),
        ({"avoid": "hole"}, "names the state 'hole'"),
        ({"reach": [True, False]}, "one for each of the 16"),
        ({"reach": np.eye(16, dtype=int)[15]}, "True and False"),
        ({"reach": 15, "avoid": [14, 15]}, "15 is in both"),
        ({"reach": 15, "average": True}, "choose one"),
        ({"avoid": 5, "method": "vi"}, "omit the method"),
    ],
)
def test_invalid_targets_raise(lake, options, message):
    with pytest.raises(gy.InputError, match=message):
        gy.solve(lake, **options)


def test_command_solves_and_evaluates_reachability(command, tmp_path):
    holes = [word for hole in HOLES for word in ("--avoid", hole)]
    assert command("solve", "FrozenLake-v1", *holes, "--json")["value"] == 1
    gy.save(build_ruin_model(), model := tmp_path / "ruin.csv")
    best = command("solve", model, "--reach", (4, "$"), "--out", tmp_path / "policy.csv", "--json")
    again = command("evaluate", model, "--reach", (4, "$"), "--policy", tmp_path / "policy.csv", "--json")
    assert sorted(best["values"]) == pytest.approx([0, 8 / 65, 20 / 65, 38 / 65, 1])
    assert again["values"] == pytest.approx(best["values"])
    assert "no effect with --reach" in command("solve", model, "--reach", (4, "$"), "--discount", 0.9, status=2)
    assert "names the state 'rich'" in command("solve", model, "--reach", "rich", status=2)
