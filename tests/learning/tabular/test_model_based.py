"""Model-based tabular learning, which is the default for a table."""

import numpy as np
import pytest

import grapery as gy
from grapery.experiments.thesis.noise_study import build_study_model
from grapery.learning.tabular import model_based
from grapery.learning.tabular.empirical_problem import EmpiricalProblem, RunningTransitionCounts
from grapery.simulation.transitions import TransitionBatch


def test_values_and_policy_converge_under_noise():
    mdp = build_study_model("stock", 2, 1, 0.99)
    optimal = gy.solve(mdp)
    short, long = (gy.learn(mdp, steps=steps, seed=0) for steps in (30_000, 3_000_000))
    errors = [np.abs(result.values - optimal.values).mean() for result in (short, long)]
    assert errors[1] < min(errors[0] / 3, 0.02 * optimal.value) and long.value > 0.995 * optimal.value
    assert long.method == gy.EmpiricalModel() and np.isfinite(long.q[mdp.legal]).all()


def test_optimism_finds_reward_unreachable_by_random_actions():
    def list_outcomes(state, moves_forward):
        return [(1.0, min(state + 1, 24), float(state == 24))] if moves_forward else [(1.0, 0, 0.001)]

    mdp = gy.MDP.from_function([0, 1], list_outcomes, 0, 0.99)
    assert gy.learn(mdp, steps=300_000, seed=0).value == pytest.approx(gy.solve(mdp).value)


def test_cost_model_with_termination_gives_exact_q():
    mdp = gy.MDP([[[0.5], [0.9]]], [[3, 0.5]], 1, termination=[[0.5, 0.1]], minimize=True)
    result = gy.learn(mdp, gy.EmpiricalModel(), 200_000, 0)
    assert result.policy.act(0) == 1 and result.q[0] == pytest.approx([5.5, 5], rel=0.03)


def test_replay_setting_selects_model_free_method():
    assert gy.learn("forest", steps=1000, value_period=10).method.alpha is not None
    with pytest.raises(gy.InputError, match="replays nothing"):
        gy.learn("forest", gy.EmpiricalModel(), value_period=10)


def test_large_model_history_is_evaluated_at_powers_of_two(monkeypatch):
    eager = gy.learn("garnet", steps=20_000, seed=0)
    monkeypatch.setattr(model_based, "_MAX_EAGER_PAIR_COUNT", 0)
    lazy = gy.learn("garnet", steps=20_000, seed=0)
    evaluated_rows = [0, 1, 3, 7, 9]
    assert np.flatnonzero(np.isfinite(lazy.history["value"])).tolist() == evaluated_rows
    assert lazy.history["value"][evaluated_rows].tolist() == eager.history["value"][evaluated_rows].tolist()


@pytest.mark.parametrize("seed", range(5))
def test_empirical_q_equals_value_iteration_on_dense_counts(seed):
    """The last states have no action taken, or are never seen. The counts are merged in batches, and restored."""
    rng = np.random.default_rng(seed)
    counts = RunningTransitionCounts(30, 3)
    dense_counts, reward_sums = np.zeros((30, 3, 31)), np.zeros((30, 3))
    for _ in range(4):
        state, action, next_state = rng.integers([20, 3, 25], size=(30, 3)).T
        next_state = np.where(state < 3, state, next_state)
        reward, terminated = rng.normal(1, size=30), rng.random(30) < 0.1
        counts.add(TransitionBatch(state, action, reward, next_state, np.ones(30), terminated, ~terminated))
        counts.flush()
        np.add.at(dense_counts, (state, action, np.where(terminated, 30, next_state)), 1)
        np.add.at(reward_sums, (state, action), reward)
    restored = RunningTransitionCounts(30, 3)
    restored.restore(counts.get_state())
    problem = EmpiricalProblem(restored, np.ones((30, 3), bool))

    visits = dense_counts.sum(2)
    is_explored = (visits >= 8) | (visits > np.einsum("sas->sa", dense_counts[..., :30]))
    mean_return = reward_sums.sum() / (120 - 0.9 * dense_counts[..., :30].sum())
    unexplored_q = np.where(is_explored.any(1, keepdims=True), -np.inf, mean_return)
    q = np.zeros((30, 3))
    for _ in range(300):
        returns = (reward_sums + 0.9 * dense_counts[..., :30] @ q.max(1)) / np.maximum(visits, 1)
        q = np.where(is_explored, returns, unexplored_q)
    visited = np.flatnonzero(visits.any(1) | dense_counts.any((0, 1))[:30])
    assert problem.states.tolist() == visited.tolist()
    assert problem.solve_certainty_equivalent_q(0.9)[visited] == pytest.approx(q[visited], abs=1e-5)
