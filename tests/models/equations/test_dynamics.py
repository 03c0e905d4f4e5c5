"""Random equations must give the answers of their enumerated models, under every contraction order."""

import sys
from functools import cache

import numpy as np
import pytest
from support.listed_equations import draw_equations, enumerate_equations

import grapery as gy
from grapery.models.equations import chunks, dynamics
from grapery.models.equations.contraction_order import ContractionOrder
from grapery.models.equations.contraction_plan import ContractionPlan

SEEDS = range(60)


@cache
def build_case(seed):
    equations = draw_equations(seed)
    return equations, enumerate_equations(**equations)


def iterate_dynamics(mdp):
    """Yield the sparse dynamics, and the factored dynamics for each number of deferred factors."""
    yield mdp.dynamics.to_sparse()
    stochastic = [factor for factor in mdp.factors.transitions if factor.rows is not None]
    for count in range(len(stochastic) + 1):
        plan = ContractionOrder(stochastic[:count], stochastic[count:], 0, 0)
        yield dynamics.FactoredDynamics(ContractionPlan(mdp.factors, plan), mdp.discount)


@pytest.mark.parametrize("seed", SEEDS)
def test_solution_and_bounds_match_enumerated_model(seed, monkeypatch):
    equations, reference = build_case(seed)
    monkeypatch.setattr(chunks, "MAX_POINTS_PER_CHUNK", [2**17, 40][seed % 3 == 0])
    mdp = gy.MDP.from_equations(**equations)
    assert mdp.transitions.toarray() == pytest.approx(reference.transitions.toarray(), abs=1e-14)
    assert mdp.rewards == pytest.approx(reference.rewards, abs=1e-14)
    exact = gy.solve(reference, "pi")
    for plan in list(iterate_dynamics(mdp)):
        mdp.dynamics = plan
        for tolerance in (0.1, 1e-6):
            actual = gy.solve(mdp, tolerance=tolerance)
            assert np.abs(actual.values - exact.values).max() <= actual.value_error + exact.value_error
            policy_value = gy.evaluate(reference, actual.policy.actions)
            loss = reference.apply_objective_sign(exact.values - policy_value.values).max()
            assert loss <= actual.policy_loss + exact.value_error + policy_value.value_error
            assert actual.value_error <= actual.policy_loss <= tolerance
        assert actual.q == pytest.approx(exact.q, abs=3e-6)
        state = mdp.states[-1]
        assert list(actual.q_of(state).values()) == pytest.approx(list(exact.q_of(mdp.n_states - 1).values()), abs=3e-6)


@pytest.mark.parametrize("seed", SEEDS)
def test_policy_chain_and_transpose_match_matrix(seed):
    equations, reference = build_case(seed)
    mdp = gy.MDP.from_equations(**equations)
    rng = np.random.default_rng(seed)
    weights = rng.random(reference.rewards.shape) * reference.legal
    x = rng.normal(size=mdp.n_states)
    out = np.empty(x.size)
    for policy_table in (weights.argmax(1), weights / weights.sum(1, keepdims=True)):
        matrix = reference.dynamics.build_policy_chain(policy_table).to_scipy(x.size).toarray()
        for plan in list(iterate_dynamics(mdp))[1:]:
            chain = plan.build_policy_chain(policy_table)
            for operator, expected in ((chain, matrix), (chain.transpose(), matrix.T)):
                operator.apply(x, out)
                assert out == pytest.approx(expected @ x, abs=1e-13)
                assert operator.to_sparse().to_scipy(x.size).toarray() == pytest.approx(expected, abs=1e-14)


@pytest.mark.parametrize("seed", SEEDS[:20])
def test_each_criterion_matches_enumerated_model(seed, force_factored):
    equations, reference = build_case(seed)
    mdp = gy.MDP.from_equations(**equations)
    assert not mdp.dynamics.has_explicit_rows
    for criterion in ({}, {"horizon": 5}, {"average": True}):
        best = gy.solve(mdp, **criterion)
        assert best.values == pytest.approx(gy.solve(reference, **criterion).values, abs=2e-6)
        assert gy.evaluate(mdp, best, **criterion).values == pytest.approx(best.values, abs=3e-6)
        uniform, expected = (gy.evaluate(model, "uniform", **criterion) for model in (mdp, reference))
        assert uniform.values == pytest.approx(expected.values, abs=2e-6)
        assert uniform.visits == pytest.approx(expected.visits, abs=1e-5)


def test_backup_with_many_tiles_matches_einsum(force_factored):
    """Wide enough for BLAS, the unrolled loops and several threads."""
    rng = np.random.default_rng(0)
    dense = rng.dirichlet(np.ones(50), 50)

    def step(s, a, w):
        next_state = {"x": w.x, "y": np.clip(s.y + w.y, 0, 36), "z": np.minimum(s.z // 2 + a.push, 40)}
        return next_state, (np.sin(s.x * s.y), np.cos(s.z) - 0.1 * a.push)

    sizes = {"x": 50, "y": 37, "z": 41}
    shocks = {"x": (range(50), lambda s, a, w: dense[s.x, w.x]), "y": ([-1, 0, 2], [0.5, 0.25, 0.25])}
    band = sum(
        probability * np.eye(37)[np.clip(np.arange(37) + move, 0, 36)]
        for move, probability in zip(*shocks["y"], strict=True)
    )
    v = rng.normal(size=tuple(sizes.values()))
    x, y, z, push = np.ix_(*map(range, [*sizes.values(), 3]))
    expected = np.einsum("xa,yb,abz->xyz", dense, band, v, optimize=True)[x, y, np.minimum(z // 2 + push, 40)]
    expected = np.sin(x * y) + np.cos(z) - 0.1 * push + 0.9 * expected
    for order in ([0, 1, 2], [2, 1, 0], [1, 0, 2]):
        states = {name: range(sizes[name]) for name in np.array(list(sizes))[order].tolist()}
        mdp = gy.MDP.from_equations(step, states, {"push": range(3)}, shocks, 0.9)
        q = expected.transpose([*order, 3]).reshape(-1, 3)
        assert np.abs(mdp.dynamics.compute_q_values(v.transpose(order).ravel()) - q).max() < 1e-12
        values, actions = mdp.dynamics.compute_greedy_backup(v.transpose(order).ravel())
        assert np.abs(values - q.max(1)).max() < 1e-12 and (actions == q.argmax(1)).all()


def test_common_part_of_rows_is_contracted_separately(force_factored):
    probabilities = np.random.default_rng(0).dirichlet(np.ones(90))

    def step(s, a, w):
        return {"x": np.where(a.keep & ~w.lost, s.x, w.draw), "y": s.y}, np.where(a.keep, s.x * s.y, 30)

    shocks = {"draw": (range(90), probabilities), "lost": ([False, True], [0.9, 0.1])}
    mdp = gy.MDP.from_equations(step, {"x": range(90), "y": range(40)}, {"keep": [False, True]}, shocks, 0.9)
    assert len(mdp.dynamics.plan.contractions) == 2  # for one factor
    actual, expected = (gy.solve(model) for model in (mdp, gy.MDP(mdp.transitions, mdp.rewards, 0.9)))
    assert actual.values == pytest.approx(expected.values, abs=2e-6) and actual.visits == pytest.approx(expected.visits)


@pytest.mark.parametrize("n_actions", [200, 333])
def test_pruned_backup_equals_full_backup(n_actions, force_factored):
    """Integer rewards make many exact ties, of which the first must be chosen."""
    rng = np.random.default_rng(0)
    rewards = rng.integers(30, size=(350, n_actions)) - np.abs(np.arange(350)[:, None] - np.arange(n_actions)) // 4

    def step(s, a, w):
        return {"x": a.to, "z": w.z}, (rewards[s.x, a.to - 3], s.z)

    masks = {"legal": lambda s, a: a.to <= 2 * s.x + 3, "terminal": lambda s: s.x == 7}
    axes = {"x": range(350), "z": range(3)}, {"to": range(3, 3 + n_actions)}, {"z": (range(3), [0.5, 0.25, 0.25])}
    model = gy.MDP.from_equations(step, *axes, 0.5, **masks).dynamics
    for size in (1, 10, 1000):
        v = 4.0 * rng.integers(size, size=1050)
        values, actions = model.compute_greedy_backup(v)
        q = model.to_sparse().compute_q_values(v)
        assert (values == q.max(1)).all() and (actions == q.argmax(1)).all()
    assert model.plan.reward_upper_bounds is not None


@pytest.mark.parametrize("scale", [1e-50, 1, 1e50])
def test_block_elimination_equals_full_backup(scale, force_factored):
    rng = np.random.default_rng(0)
    rewards = scale * rng.integers(40, size=(60, 70))
    successors = rng.integers(60, size=(60, 70))

    def step(s, a, w):
        return {"x": (successors[s.x, a.k] + w.slip) % 60}, rewards[s.x, a.k]

    axes = {"x": range(60)}, {"k": range(70)}, {"slip": ([0, 1], [0.5, 0.5])}
    model = gy.MDP.from_equations(
        step, *axes, 0.9, legal=lambda s, a: a.k <= s.x + 5, terminal=lambda s: s.x == 3
    ).dynamics
    backup = model.make_greedy_backup()
    v = np.zeros(60)
    for size in [0, 30, 1, 1, 0, 0.1, 10, *[0.3] * 60]:
        v = v + scale * size * np.sign(np.arange(60) % 3 - 1 + 0.3 * rng.normal(size=60))
        for actual, expected in zip(backup(v), model.compute_greedy_backup(v), strict=True):
            assert (actual == expected).all()
    assert scale < 1 or (backup._margins > 0).mean() > 0.5


def test_each_kernel_has_one_signature_across_models(force_factored):
    for seed in SEEDS[:15]:
        gy.solve(gy.MDP.from_equations(**draw_equations(seed)))
    modules = [module for name, module in sys.modules.items() if name.startswith("grapery.models.equations.")]
    members = [
        member
        for module in modules
        for member in vars(module).values()
        if getattr(member, "__module__", "") == module.__name__
    ]
    versions = {member.__name__: len(member.signatures) for member in members if getattr(member, "signatures", None)}
    assert versions.pop("_count_within", 0) <= 2  # simulation, in other tests, calls it on integers and on floats
    assert len(versions) > 5 and versions == dict.fromkeys(versions, 1)
