"""A model that implements only `Dynamics` has the same solution as one with explicit rows.

Policy iteration runs for as long as it makes progress.
"""

from copy import copy
from dataclasses import dataclass, replace

import numpy as np
import pytest
import scipy.sparse as sp
from support.reference import draw_policy

import grapery as gy
from grapery.models.dynamics import Dynamics


@dataclass
class MatrixChain:
    matrix: np.ndarray

    @property
    def entry_count(self):
        return np.inf

    def apply(self, x, out):
        out[:] = self.matrix @ x

    def transpose(self):
        return MatrixChain(self.matrix.T)


@dataclass
class ImplicitDynamics(Dynamics):
    transitions: np.ndarray  # [S, A, S]
    rewards: np.ndarray
    discount: float
    roundoff: float = 1e-14
    reward_error: float = 1e-15
    can_terminate = False

    @property
    def shape(self):
        return self.rewards.shape

    def compute_q_values(self, v, rewards=None):
        return (self.rewards if rewards is None else rewards) + self.discount * self.transitions @ v

    def build_policy_chain(self, policy_table):
        return MatrixChain(self.induce_reward_process(policy_table).transitions[:, 0])

    def induce_reward_process(self, policy_table):
        pi = policy_table if policy_table.ndim == 2 else np.eye(self.shape[1])[policy_table]
        transitions = np.einsum("sa,say->sy", pi, self.transitions)
        return ImplicitDynamics(transitions[:, None], (pi * self.rewards).sum(1, keepdims=True), self.discount)

    def with_discount(self, discount):
        return replace(self, discount=discount)

    def to_sparse(self):
        raise AssertionError("to_sparse must not be called")


@pytest.fixture(
    params=[("garnet", {"states": 60}), ("replacement", {"states": 60, "upkeep": 0.1})], ids=["fast", "slow"]
)
def models(request):
    name, sizes = request.param
    explicit = gy.load(name, 0.97, **sizes)
    implicit = copy(explicit)
    implicit.dynamics = ImplicitDynamics(
        explicit.transitions.toarray().reshape(60, -1, 60), explicit.rewards, explicit.discount
    )
    return explicit, implicit


@pytest.mark.parametrize("method", [None, "vi", "pi", "mpi", "lpi", "cvi", "spi", "logit"])
def test_solve_needs_no_explicit_rows(models, method):
    explicit, implicit = (gy.solve(mdp, method) for mdp in models)
    assert np.abs(implicit.values - explicit.values).max() <= implicit.value_error + explicit.value_error
    assert implicit.q_of(5) == pytest.approx(explicit.q_of(5), abs=2e-6)
    assert implicit.visits == pytest.approx(explicit.visits, abs=1e-4)


@pytest.mark.parametrize("method", [None, "retrace", "grape"])
def test_evaluate_needs_no_explicit_rows(models, method):
    pi = draw_policy(np.random.default_rng(0), models[0].legal)
    explicit, implicit = (gy.evaluate(mdp, pi, method) for mdp in models)
    assert np.abs(implicit.values - explicit.values).max() <= implicit.value_error + explicit.value_error


def test_backward_induction_needs_no_explicit_rows(models):
    explicit, implicit = (gy.solve(mdp, horizon=9) for mdp in models)
    assert implicit.values_by_step == pytest.approx(explicit.values_by_step)
    assert implicit.visits == pytest.approx(explicit.visits)


def test_policy_iteration_may_take_more_iterations_than_states():
    """Only the top of a line has a reward, so each iteration turns one more state toward it."""
    state_count, discount = 2001, 0.99999
    states = np.arange(state_count)
    successors = np.column_stack([states - 1, states + 1]).clip(0, state_count - 1)
    rewards = np.column_stack([0 * states, states == state_count - 1]) - [0, 1e-3]
    solution = gy.solve(gy.MDP(sp.eye_array(state_count, format="csr")[successors.ravel()], rewards, discount), "pi")
    assert solution.iterations > state_count
    assert solution.values == pytest.approx((discount ** states[::-1] - 1e-3) / (1 - discount), abs=1e-4)


def test_policy_iteration_stops_when_its_values_stop_rising(monkeypatch):
    monkeypatch.setattr("grapery.solvers.fixed_point.MAX_POLICY_ITERATIONS", 5)
    monkeypatch.setattr("grapery.solvers.fixed_point.OptimisticUpdate.update_values", lambda _, chain, v, *rest: v)
    assert gy.solve(gy.load("forest", 0.99999), "pi", tolerance=1e-3).iterations == 7
