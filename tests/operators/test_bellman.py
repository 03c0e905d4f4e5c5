"""Each Bellman backup against its equation on dense arrays."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.special import logsumexp, softmax
from support.reference import draw_policy

import grapery as gy
from grapery.operators import action_elimination
from grapery.operators.action_elimination import ActionEliminationOperator
from grapery.operators.bellman import GreedyOperator, SoftBellmanOperator


@pytest.mark.parametrize("operator", [ActionEliminationOperator, GreedyOperator])
def test_greedy_backup_stays_exact_as_values_rise_and_fall(model, operator):
    rng = np.random.default_rng(0)
    greedy = operator(model.mdp(sparse=True).dynamics)
    v = np.zeros(5)
    for _ in range(60):
        v = v + rng.normal(size=5) * rng.choice([0.01, 1, 30])
        backup = greedy.compute_backup(v)
        best = model.q(v).max(1)
        assert backup.values == pytest.approx(best)
        assert (backup.min_residual, backup.max_residual) == pytest.approx(((best - v).min(), (best - v).max()))
        assert model.q(v)[np.arange(5), greedy.get_policy()] == pytest.approx(best)


@pytest.mark.parametrize("termination", [0.0, 0.3])
@pytest.mark.parametrize(("state_count", "action_count"), [(700, 7), (8, 2100)])
def test_prefetching_backup_is_exact_and_breaks_ties_by_first_action(
    state_count, action_count, termination, monkeypatch
):
    rng = np.random.default_rng(0)
    shape = state_count, action_count
    rows = np.repeat(np.arange(state_count * action_count), 2)
    probabilities = np.full(rows.size, (1 - termination) / 2)
    transitions = sp.csr_array((probabilities, (rows, rng.integers(state_count, size=rows.size))))
    rewards = np.where(rng.random(shape) < 0.2, -np.inf, rng.integers(40, size=shape))
    rewards[:, -1] = 0.0
    mdp = gy.MDP(transitions, rewards, 0.5, termination=np.full(shape, termination))
    monkeypatch.setattr(action_elimination, "_eliminate_actions", None)
    monkeypatch.setattr(ActionEliminationOperator, "_should_prefetch", lambda _: True)
    greedy = ActionEliminationOperator(mdp.dynamics)
    v = np.zeros(state_count)
    for _ in range(30):  # integer values make ties common; the shifts make all values positive or all negative
        v = v + rng.integers(-1, 2, state_count) * rng.choice([0, 1, 8]) + rng.choice([-200, 0, 200])
        q = mdp.dynamics.compute_q_values(v)
        previous_actions = greedy.get_policy()
        backup = greedy.compute_backup(v)
        assert backup.values == pytest.approx((rewards + 0.5 * (transitions @ v).reshape(shape)).max(1))
        assert np.array_equal(greedy.get_policy(), q.argmax(1))
        assert backup.switch_count == np.count_nonzero(q.argmax(1) != previous_actions)


def test_soft_backup_is_mellowmax_under_prior(model):
    rng = np.random.default_rng(0)
    prior, v = draw_policy(rng, model.legal), rng.normal(size=5)
    soft = SoftBellmanOperator(model.mdp().dynamics, prior, 0.3, bonus=np.arange(5.0))
    assert soft.compute_backup(v).values == pytest.approx(logsumexp(0.3 * model.q(v), 1, prior) / 0.3 + np.arange(5))
    weights = prior * softmax(0.3 * model.q(v), 1)
    assert soft.get_policy() == pytest.approx(weights / weights.sum(1, keepdims=True))
