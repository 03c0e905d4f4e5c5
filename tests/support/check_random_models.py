"""Run seeded random models through every operation, and compare with dense NumPy.

test_bounds_checking.py runs this script with NUMBA_BOUNDSCHECK=1, which Numba reads only at import.
"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import random_stages
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import grapery as gy
from grapery.models.equations import contraction_plan as planning
from grapery.models.equations import coupled_shocks, tabulation
from grapery.models.equations.contraction_order import ContractionOrder
from grapery.models.equations.contraction_plan import ContractionPlan
from grapery.models.equations.dynamics import FactoredDynamics

DISCOUNT = 0.8
HORIZON = 3
ATOL = 1e-5
STAGED_MODELS_PER_SEED = 4

# The sizes of the state variables, the number of actions, and how each variable moves. Between them, they reach every
# kernel of the equations package. Each seed adds 0 or 1 to the sizes, which varies the partial vectors.
MODEL_SHAPES = [
    ((20, 9), 5, ("shift", "iid")),  # far fewer post-decision states than states
    ((5, 12), 3, ("dense", "noisy_shift")),
    ((50, 2), 3, ("dense", "noisy_shift")),  # BLAS
    ((2, 35), 35, ("iid", "noisy_shift")),  # margins
    ((2, 50), 2, ("noisy_shift", "band")),
    ((60, 1), 2, ("reset", "shift")),  # a row that is shared, plus a sparse remainder
    ((8, 2, 3), 17, ("band", "dense", "shift")),
    ((4, 33), 2, ("band", "shift")),  # the unrolled loop
    ((193,), 193, ("action",)),  # pruning
    ((18, 4), 18, ("action", "band")),
]


class DenseModel(NamedTuple):
    transitions: np.ndarray  # [S, A, S]
    rewards: np.ndarray  # [S, A]
    terminal: np.ndarray  # [S]

    def compute_q(self, v, discount=DISCOUNT):
        return self.rewards + discount * (self.transitions @ v)

    def compute_optimal_values(self, step_count=120, v=None):
        v = np.zeros(len(self.rewards)) if v is None else v
        for _ in range(step_count):
            v = self.compute_q(v).max(1)
        return v

    def induce_chain(self, pi):
        return np.einsum("sa,sat->st", pi, self.transitions), (pi * np.where(pi > 0, self.rewards, 0)).sum(1)


def build_variable(kind, size, action_count, rng):
    """Return next values [size, A, W] and probabilities [size or 1, W], with length 1 on axes that have no effect."""
    x, action, shock = np.ix_(range(size), range(action_count), range(3))
    every_value = np.arange(size)[None, None]
    match kind:
        case "shift":
            return (x + action) % size, None
        case "action":
            return action % size, None
        case "band":
            return (x + shock) % size, rng.dirichlet(np.ones(3), 1)
        case "noisy_shift":
            return (x + action + shock) % size, rng.dirichlet(np.ones(3), 1)
        case "iid":
            return every_value, rng.dirichlet(np.ones(size), 1)
        case "dense":
            return every_value, rng.dirichlet(np.ones(size), size)
        case "reset":
            return every_value, 0.5 * rng.dirichlet(np.ones(size), 1) + 0.5 * np.eye(size)


def build_models(sizes, action_count, kinds, rng, has_terminal):
    """Return a random model from equations, and the same model as dense arrays."""
    sizes = [size + int(rng.integers(2)) for size in sizes]
    names = [f"x{index}" for index in range(len(sizes))]
    variables = [build_variable(kind, size, action_count, rng) for kind, size in zip(kinds, sizes, strict=True)]
    reward_table = rng.normal(size=(sizes[-1], action_count))
    reward_table[:, 1:][rng.random((sizes[-1], action_count - 1)) < 0.2] = -np.inf

    def look_up(table, *indices):
        return table[tuple(index if length > 1 else 0 for index, length in zip(indices, table.shape, strict=True))]

    def step(s, a, w):
        next_state = {
            name: look_up(next_values, getattr(s, name), a.u, getattr(w, name, 0))
            for name, (next_values, _) in zip(names, variables, strict=True)
        }
        return next_state, (reward_table[s[-1], a.u], np.sin(s.x0))

    def build_shock(name, table):
        return range(table.shape[1]), lambda s, a, w: look_up(table, getattr(s, name), getattr(w, name))

    def is_terminal(s):
        return s[0] == 1

    shocks = {name: build_shock(name, p) for name, (_, p) in zip(names, variables, strict=True) if p is not None}
    states = dict(zip(names, map(range, sizes), strict=True))
    terminal = is_terminal if has_terminal else None
    mdp = gy.MDP.from_equations(step, states, {"u": range(action_count)}, shocks, DISCOUNT, terminal=terminal)

    transitions = np.ones((1, action_count, 1))
    for size, (next_values, probabilities) in zip(sizes, variables, strict=True):
        factor = np.zeros((size, action_count, size))
        x, action, _ = np.ix_(range(size), range(action_count), [0])
        np.add.at(factor, (x, action, next_values), 1.0 if probabilities is None else probabilities[:, None])
        transitions = np.einsum("sat,xay->sxaty", transitions, factor).reshape(
            len(transitions) * size, action_count, -1
        )
    coordinates = np.indices(sizes).reshape(len(sizes), -1)
    rewards = reward_table[coordinates[-1]] + np.sin(coordinates[0])[:, None]
    terminal_mask = is_terminal(coordinates) & has_terminal
    transitions[terminal_mask] = rewards[terminal_mask] = 0
    return mdp, DenseModel(transitions, rewards, terminal_mask)


def iterate_plans(mdp):
    """Yield the model with each number of its factors applied as stages, and then as a sparse matrix."""
    factors = [factor for factor in mdp.factors.transitions if factor.rows is not None]
    for count in range(len(factors) + 1):
        plan = ContractionOrder(factors[:count], factors[count:], 0, 0)
        yield mdp.with_dynamics(FactoredDynamics(ContractionPlan(mdp.factors, plan), DISCOUNT))
    yield mdp.with_dynamics(mdp.dynamics.to_sparse())


def compute_limit_matrix(chain, terminal):
    """Return the Cesaro limit of the powers of `chain`, with its terminal states made absorbing."""
    limit = (chain + np.diag(1.0 + terminal)) / 2
    for _ in range(20):
        limit = limit @ limit
    return limit


def check_discounted(mdp, dense, optimal_values):
    best = gy.solve(mdp)
    assert_allclose(best.values, optimal_values, atol=ATOL)
    q = dense.compute_q(optimal_values)
    assert_allclose(list(best.q_of(mdp.states[-1]).values()), q[-1][q[-1] > -np.inf], atol=ATOL)
    assert_allclose(best.q, q, atol=ATOL)
    for result in (best, gy.evaluate(mdp, "uniform")):
        pi = result.policy.probabilities
        chain, rewards = dense.induce_chain(pi)
        resolvent = np.linalg.inv(np.eye(len(chain)) - DISCOUNT * chain)
        visits = mdp.initial @ resolvent * ~dense.terminal
        assert_allclose(result.values, resolvent @ rewards, atol=ATOL)
        assert_allclose(result.visits, visits, atol=ATOL)
        assert_allclose(result.gradient().rewards, visits[:, None] * pi, atol=ATOL)
        assert_allclose(result.total(np.cos(rewards)), visits @ np.cos(rewards), atol=ATOL)
    chain, _ = dense.induce_chain(best.policy.probabilities)
    assert_allclose(best.stationary, mdp.initial @ compute_limit_matrix(chain, dense.terminal), atol=ATOL)


def check_horizon(mdp, dense):
    best = gy.solve(mdp, horizon=HORIZON)
    assert_allclose(best.values, dense.compute_optimal_values(HORIZON), atol=ATOL)
    distribution = mdp.initial
    for step in range(HORIZON):
        chain, _ = dense.induce_chain(best.policy.at(step).probabilities)
        distribution = distribution @ (chain + np.diag(dense.terminal))
    assert_allclose(best.distribution[-1], distribution, atol=ATOL)


def check_average(mdp, dense):
    best = gy.solve(mdp, average=True)
    chain, rewards = dense.induce_chain(best.policy.probabilities)
    limit = compute_limit_matrix(chain, dense.terminal)
    assert_allclose(best.values, limit @ rewards, atol=ATOL)
    assert_allclose(best.visits, mdp.initial @ limit * ~dense.terminal, atol=ATOL)
    assert best.values.max() >= (dense.compute_q(best.bias, 1).max(1) - best.bias).min() - ATOL


def check_limits(mdp, dense):
    """By duality, the constrained optimum is the unconstrained one at the reported price, plus price times limit."""
    costs = np.broadcast_to(1.0 * (np.arange(mdp.n_actions) > 0), dense.rewards.shape)
    best = gy.solve(mdp, limits={"cost": (costs, 0.5)})
    price = best.prices["cost"]
    priced = dense._replace(rewards=dense.rewards - price * costs * ~dense.terminal[:, None])
    assert best.totals["cost"] <= 0.5 + ATOL
    assert_allclose(best.value, mdp.initial @ priced.compute_optimal_values() + 0.5 * price, atol=1e-4)


def check_robust(mdp, dense):
    """The values must satisfy the robust Bellman equation, whose inner problem is solved by a linear program."""
    best = gy.solve(mdp, robust=gy.L1(0.2))
    state = mdp.n_states - 1
    action = best.policy.actions[state]
    support = np.flatnonzero(row := dense.transitions[state, action])
    v = best.values[support]
    ones = np.ones(support.size)
    bounds = [(0, None)] * support.size + [(0, p) for p in row[support]]
    worst = linprog(np.r_[v, -v], [np.r_[ones, ones]], [0.2], [np.r_[ones, -ones]], [0], bounds)
    expected = dense.rewards[state, action] + DISCOUNT * (row @ best.values + worst.fun)
    assert_allclose([best.values[state], best.q[state, action]], expected, atol=ATOL)


def check_reach(mdp, dense):
    targets = np.arange(mdp.n_states) % 7 == 0
    best = gy.solve(mdp, reach=targets)
    q = np.where(dense.rewards > -np.inf, dense.transitions @ best.values, 0)
    assert_allclose(best.values, np.where(targets, 1, q.max(1)), atol=ATOL)


def check_undiscounted(mdp, dense):
    """With every reward negative, the Bellman equation has one solution."""
    costly = dense._replace(rewards=(dense.rewards - 10) * ~dense.terminal[:, None])
    costly.transitions[~dense.terminal] *= 0.9
    costly.transitions[~dense.terminal, :, dense.terminal.argmax()] += 0.1
    best = gy.solve(gy.MDP(costly.transitions, costly.rewards, 1, dense.terminal))
    assert_allclose(best.values, costly.compute_q(best.values, 1).max(1), atol=ATOL)


def check_sampling(mdp, dense, optimal_values):
    log = gy.collect(mdp, episodes=50, horizon=10, seed=0)
    assert (dense.transitions[log.state, log.action, log.next_state] > 0).all()
    assert_allclose(log.reward, dense.rewards[log.state, log.action])
    best = gy.solve(mdp, horizon=HORIZON)
    assert (
        abs(gy.score(mdp, best, 2000, seed=0).value - best.total(np.nan_to_num(dense.rewards, neginf=0), discount=1))
        < 0.4
    )
    for method in (None, gy.CVI(), gy.GRAPE()):
        chain, rewards = dense.induce_chain(gy.learn(mdp, method, 2000, seed=0).policy.probabilities)
        values = np.linalg.solve(np.eye(len(chain)) - DISCOUNT * chain, rewards)
        assert np.isfinite(values).all()
        assert (values <= optimal_values + ATOL).all()


def check_soft(mdp, dense):
    values = gy.solve(mdp, gy.SoftValueIteration(beta=2)).values
    prior = np.isfinite(dense.rewards) / np.isfinite(dense.rewards).sum(1, keepdims=True)
    assert_allclose(values, np.log((prior * np.exp(2 * dense.compute_q(values))).sum(1)) / 2, atol=ATOL)


def check_round_trip(mdp, optimal_values):
    with tempfile.TemporaryDirectory() as directory:
        gy.save(mdp, path := Path(directory, "model.npz"))
        assert_allclose(gy.solve(gy.load(path)).values, optimal_values, atol=ATOL)


def check_staged_model(seed):
    """Random stages and coupled shocks, against the enumeration of every path."""
    arguments = random_stages.build_random_stages(seed)
    dense = DenseModel(*random_stages.enumerate_paths(**arguments))
    with random_stages.force_cuts():
        model = gy.MDP.from_equations(**arguments, discount=DISCOUNT)
    optimal_values = dense.compute_optimal_values()
    check_round_trip(model, optimal_values)
    for mdp in iterate_plans(model):
        best = gy.solve(mdp)
        assert np.abs(best.values - optimal_values).max() <= best.value_error + 1e-10
        check_discounted(mdp, dense, optimal_values)
        check_horizon(mdp, dense)
        check_average(mdp, dense)
    factored = next(iterate_plans(model))
    limits = {"cost": (1.0 * (np.indices(dense.rewards.shape)[1] > 0), 0.5)}
    enumerated = gy.MDP(dense.transitions, dense.rewards, DISCOUNT, dense.terminal)
    assert_allclose(gy.solve(factored, limits=limits).value, gy.solve(enumerated, limits=limits).value, atol=ATOL)
    check_reach(factored, dense)
    check_soft(factored, dense)
    log = gy.collect(factored, episodes=50, horizon=10, seed=0)
    assert (dense.transitions[log.state, log.action, log.next_state] > 0).all()


def check_slabs(seed):
    """A shock of y's also moves x, so W is in slabs of x and has pruned blocks of actions. The reference has no cut."""
    rng = np.random.default_rng(seed)
    x_count, y_count, order_count = 12 + seed % 2, 12, 49 + seed % 2
    next_x = rng.integers(x_count, size=(x_count, 2, 12))
    next_y, spills = rng.integers(y_count, size=(y_count, 12)), rng.dirichlet(np.ones(2), 12)
    rewards, costs = rng.normal(size=(x_count, y_count, order_count)), rng.random(order_count)

    def step(s, a, w):
        next_state = {"x": next_x[s.x, w.spill, w.x], "y": next_y[s.y, w.y], "order": a.order}
        return next_state, (rewards[s.x, s.y, s.order], -costs[a.order])

    shocks = {name: (range(12), rng.dirichlet(np.ones(12))) for name in "xy"}
    shocks["spill"] = range(2), lambda s, a, w: spills[w.y, w.spill]
    states = {"x": range(x_count), "y": range(y_count), "order": range(order_count)}
    arguments = step, states, {"order": range(order_count)}, shocks, DISCOUNT
    expected = gy.solve(gy.MDP.from_equations(*arguments))
    with (
        patch.object(coupled_shocks, "MIN_POINTS_TO_CUT", 0),
        patch.object(tabulation, "_MIN_SAVED_POINTS_PER_ENTRY", 1e-9),
        patch.object(planning, "MAX_SLAB_ENTRIES", 6000),
    ):
        mdp = next(iterate_plans(gy.MDP.from_equations(*arguments)))
    assert mdp.dynamics.plan.has_action_runs
    best = gy.solve(mdp)
    assert np.abs(best.values - expected.values).max() <= best.value_error + expected.value_error
    assert_allclose(best.visits, expected.visits, atol=ATOL)


def check_model(shape_index, seed):
    rng = np.random.default_rng([shape_index, seed])
    has_terminal = (shape_index + seed) % 2 == 1
    model, dense = build_models(*MODEL_SHAPES[shape_index], rng, has_terminal)
    optimal_values = dense.compute_optimal_values(70)
    check_round_trip(model, optimal_values)
    for mdp in iterate_plans(model):
        check_discounted(mdp, dense, optimal_values)
        check_horizon(mdp, dense)
        check_average(mdp, dense)
    for mdp in list(iterate_plans(model))[-2:]:
        check_sampling(mdp, dense, optimal_values)
        check_limits(mdp, dense)
    for method in ("pi", "vi", gy.ModifiedPolicyIteration()):
        assert_allclose(gy.solve(model, method).values, optimal_values, atol=ATOL)
    check_soft(model, dense)
    check_robust(model, dense)
    check_reach(model, dense)
    if has_terminal:
        check_undiscounted(model, dense)


if __name__ == "__main__":
    for seed in map(int, sys.argv[1:]):
        for shape_index in range(len(MODEL_SHAPES)):
            print(f"shape {shape_index}, seed {seed}", flush=True)
            check_model(shape_index, seed)
        for staged_seed in range(STAGED_MODELS_PER_SEED * seed, STAGED_MODELS_PER_SEED * (seed + 1)):
            print(f"staged model {staged_seed}", flush=True)
            check_staged_model(staged_seed)
        check_slabs(seed)
