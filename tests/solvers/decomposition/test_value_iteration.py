"""Gauss-Seidel value iteration on a large component, and the fallbacks from it."""

import numpy as np
import pytest
import scipy.sparse as sp

import grapery as gy
from grapery.linalg.linear_solver import ChainSolver
from grapery.solvers.decomposition.value_iteration import ValueIterationSolver

STATE_COUNT = 12_000  # too many for the direct solver


def compute_max_residual(transitions, rewards, values):
    return np.abs((rewards + (transitions @ values).reshape(-1, 2)).max(1) - values)[1:].max()


def build_restart_model(restart_probability):
    """Both actions step toward state 0 along a line or by a jump, and from state 1 may restart from the last state."""
    rng = np.random.default_rng(0)
    states = np.arange(STATE_COUNT)
    successors = np.column_stack([states - 1, states - rng.integers(1, 500, STATE_COUNT)]).clip(1)
    transitions = sp.eye_array(STATE_COUNT, format="csr")[successors.ravel()].tolil()
    transitions[2:4, [0, 1, STATE_COUNT - 1]] = 1 - restart_probability, 0, restart_probability
    return transitions.tocsr(), -rng.random((STATE_COUNT, 2))


def test_rare_restarts_are_solved_without_a_linear_solver(monkeypatch):
    monkeypatch.setattr(ChainSolver, "solve", None)
    transitions, rewards = build_restart_model(0.3)
    solution = gy.solve(gy.MDP(transitions, rewards, 1, terminal=[0]))
    assert compute_max_residual(transitions, rewards, solution.values) < 1e-12
    assert solution.value_error < 1e-8


@pytest.mark.parametrize("seed", range(3))
def test_sweeps_over_many_back_edges_match_policy_iteration(seed, monkeypatch):
    """Steps lead toward state 0, and one in 50 may instead return to the next state or to the last."""
    rng = np.random.default_rng(seed)
    pairs = np.arange(2 * STATE_COUNT)
    successors = (pairs // 2 - rng.integers(1, 2000, pairs.size)).clip(0)
    successors[::2] = (np.arange(STATE_COUNT) - 1).clip(0)
    returns = np.where(rng.random(pairs.size) < 0.5, STATE_COUNT, pairs // 2 + 1).clip(max=STATE_COUNT - 1)
    return_probabilities = 0.1 * (rng.random(pairs.size) < 0.02)
    coordinates = np.tile(pairs, 2), np.r_[successors, returns]
    transitions = sp.csr_array((np.r_[1 - return_probabilities, return_probabilities], coordinates))
    mdp = gy.MDP(transitions, -rng.random((STATE_COUNT, 2)) - [1, 0], 1, terminal=[0])
    with monkeypatch.context() as patch:
        patch.setattr(ValueIterationSolver, "solve", lambda *_: False)
        expected = gy.solve(mdp)
    monkeypatch.setattr(ChainSolver, "solve", None)
    solution = gy.solve(mdp)
    assert np.abs(solution.values - expected.values).max() <= solution.value_error + expected.value_error < 1e-9
    assert (solution.policy.actions == expected.policy.actions).all()


def test_slow_sweeps_are_tried_only_once(monkeypatch):
    results = []
    run = ValueIterationSolver.solve
    monkeypatch.setattr(ValueIterationSolver, "solve", lambda *args: results.append(run(*args)) or results[-1])
    transitions, rewards = build_restart_model(0.99)
    solution = gy.solve(gy.MDP(transitions, rewards, 1, terminal=[0]))
    assert results == [False]
    assert compute_max_residual(transitions, rewards, solution.values) < 1e-9


def test_policy_iteration_replaces_sweeps_whose_result_has_no_bound(monkeypatch):
    def report_false_convergence(solver, rewards, tolerance, v, policy):
        run(solver, rewards, tolerance, v, policy)
        v[1:] = -1e200
        return True

    run = ValueIterationSolver.solve
    monkeypatch.setattr(ValueIterationSolver, "solve", report_false_convergence)
    transitions, rewards = build_restart_model(0.3)
    solution = gy.solve(gy.MDP(transitions, rewards, 1, terminal=[0]))
    assert solution.errors[0] > 1
    assert compute_max_residual(transitions, rewards, solution.values) == pytest.approx(0, abs=1e-9)
