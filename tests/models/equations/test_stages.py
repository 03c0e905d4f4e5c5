"""Stages and coupled shocks: the tabulated model against plain enumeration, published answers, and error messages."""

import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.random_stages import build_random_stages, enumerate_paths, force_cuts

import grapery as gy
from grapery.io.npz.container import read_npz, write_npz
from grapery.linalg import deduplication
from grapery.models.equations import backups, chunks, contraction_plan, coupled_shocks, elimination
from grapery.models.equations.kernels.elimination import BlockedElimination

sys.path.append(str(Path(__file__).parents[3] / "benchmarks" / "equations"))
import published

COIN = {"coin": ([0, 1], [0.25, 0.75])}


def build_two_stages(first, second, shocks=COIN, **options):
    stages = [gy.Stage(first, shocks), gy.Stage(second)]
    return gy.MDP.from_equations(stages, {"x": range(4)}, {"u": range(3)}, discount=0.5, **options)


def to_dense(mdp):
    return mdp.dynamics.to_sparse().rows.to_scipy(mdp.n_states).toarray().reshape(mdp.n_states, mdp.n_actions, -1)


@pytest.mark.parametrize("seed", range(8, 32))
def test_random_stages_match_enumeration_within_the_rounding_bounds(seed, force_factored):
    arguments = build_random_stages(seed)
    transitions, rewards, terminal = enumerate_paths(**arguments)
    with force_cuts():
        mdp = gy.MDP.from_equations(**arguments, discount=0.9)
    dynamics = mdp.dynamics
    assert_allclose(dynamics.rewards, rewards, rtol=dynamics.reward_roundoff, atol=dynamics.reward_error)
    assert np.abs(to_dense(mdp) - transitions).sum(-1).max() <= dynamics.to_sparse().roundoff

    rng = np.random.default_rng(seed)
    v = rng.uniform(-1, 1, mdp.n_states)
    expectations = dynamics.with_discount(1.0).compute_q_values(v, np.zeros(rewards.shape))
    assert np.abs(expectations - transitions @ v)[rewards > -np.inf].max() <= dynamics.roundoff

    actions = np.where(rewards > -np.inf, rng.random(rewards.shape), -1).argmax(1)
    next_mass = np.empty(v.size)
    dynamics.build_policy_chain(actions).transpose().apply(v, next_mass)
    assert_allclose(next_mass, v @ transitions[np.arange(v.size), actions], atol=1e-13)
    assert (mdp.factors.build_terminal_mask() == terminal).all()


@pytest.mark.parametrize("seed", [3, 6, 16])
def test_sampled_transitions_follow_the_enumerated_distribution(seed, force_factored):
    from grapery.simulation.model_sampler import make_transition_sampler

    arguments = build_random_stages(seed)
    transitions, _, _ = enumerate_paths(**arguments)
    with force_cuts():
        mdp = gy.MDP.from_equations(**arguments, discount=0.9)
    assert mdp.factors.intermediate_factors
    rows = transitions.reshape(-1, mdp.n_states)
    sample = make_transition_sampler(mdp.with_rewards(mdp.rewards), np.random.default_rng(0))
    for pair in np.flatnonzero(rows.any(1))[::7]:
        counts = np.bincount(sample(np.full(10_000, pair)).next_state, minlength=mdp.n_states)
        assert_allclose(counts / 10_000, rows[pair], atol=0.025)  # five standard deviations


def test_platelets_give_the_published_policy(shared_data):
    expected = np.loadtxt(
        shared_data / "platelets_policy.csv", int, delimiter=",", quotechar='"', skiprows=1, usecols=1
    )
    assert (gy.solve(gy.EquationModel(**published.build_platelets(3))).policy.actions == expected).all()


def test_platelets_match_value_iteration_on_explicit_matrices():
    best = gy.solve(gy.EquationModel(**published.build_platelets(3, max_order=6)))
    assert_allclose(best.values, published.solve_platelets(3, max_order=6), atol=1e-5)


def test_coupled_products_give_the_published_gain():
    mdp = gy.MDP.from_equations(**published.build_hendrix(2, 10))
    assert mdp.factors.intermediate_factors
    assert gy.solve(mdp, average=True).value == pytest.approx(4.503203, abs=1e-6)  # Hendrix et al. report 4.503


def test_post_decision_values_in_slabs_give_the_same_results(monkeypatch):
    def compute_results():
        mdp = gy.MDP.from_equations(**published.build_hendrix(3, 4) | {"discount": 0.8})
        best, uniform = gy.solve(mdp), gy.evaluate(mdp, "uniform")
        slab_count = len(list(mdp.dynamics.plan.iterate_post_decision_values(best.values)))
        last_q = list(best.q_of(mdp.states[-1]).values())
        return slab_count, [best.values, last_q, best.q, best.visits, uniform.values, uniform.visits]

    slab_count, expected = compute_results()
    assert slab_count == 1
    monkeypatch.setattr(contraction_plan, "MAX_SLAB_ENTRIES", 50_000)
    slab_count, actual = compute_results()
    assert slab_count > 2
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert_allclose(actual_array, expected_array, atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_pruning_by_outcome_bounds_equals_reading_every_action(seed, monkeypatch):
    monkeypatch.setattr(contraction_plan, "MAX_SLAB_ENTRIES", 200_000)
    rng = np.random.default_rng(seed)
    is_legal = rng.random((8, 8)) < (1, 0.7, 0.2)[seed]
    arguments = published.build_hendrix(3, 7) | {"legal": lambda s, a: is_legal[a.a, a.b]}
    dynamics = gy.MDP.from_equations(**arguments).dynamics
    assert backups._has_outcome_bounds(dynamics.plan)
    states = np.indices(dynamics.factors.states.shape).reshape(6, -1)
    v = (0.5 * (states[0] + states[3]), -0.1 * (states.sum(0) - 20) ** 2, rng.normal(size=states.shape[1]))[seed]
    values, actions = dynamics.compute_greedy_backup(v)  # the first v makes all actions tie, up to rounding
    monkeypatch.setattr(backups, "_MIN_BLOCKS_FOR_OUTCOME_BOUNDS", 99)
    expected_values, expected_actions = dynamics.compute_greedy_backup(v)
    assert (values == expected_values).all()
    assert (actions == expected_actions).all()


def test_products_in_blocks_give_the_same_results(monkeypatch, force_factored):
    def compute_results():
        mdp = gy.MDP.from_equations(**published.build_platelets(5, max_order=2))
        best = gy.solve(mdp)
        is_blocked = any(isinstance(product, BlockedElimination) for product in mdp.dynamics.plan.contractions)
        return is_blocked, np.stack([best.values, best.visits])

    was_blocked, expected = compute_results()
    monkeypatch.setattr(elimination, "MAX_UNBLOCKED_ENTRIES", 0)
    monkeypatch.setattr(elimination, "_MIN_BLOCK_RATIO", 0)
    is_blocked, actual = compute_results()
    assert is_blocked and not was_blocked
    assert_allclose(actual, expected, atol=1e-9)


def test_resizing_arrays_keeps_the_rows(monkeypatch):
    monkeypatch.setattr(chunks, "MAX_POINTS_PER_CHUNK", 500)
    expected = gy.MDP.from_equations(**published.build_platelets(3, max_order=4)).compute_digest()
    monkeypatch.setattr(deduplication, "_MIN_ENTRIES_TO_RESIZE", 0)
    assert gy.MDP.from_equations(**published.build_platelets(3, max_order=4)).compute_digest() == expected


def test_cut_does_not_change_the_digest_or_prevent_pickling():
    arguments = build_random_stages(16) | {"discount": 0.9}
    uncut = gy.MDP.from_equations(**arguments)
    with force_cuts():
        cut = gy.MDP.from_equations(**arguments)
    assert cut.factors.intermediate_factors and not uncut.factors.intermediate_factors
    assert cut.compute_digest() == uncut.compute_digest()
    assert_allclose(to_dense(pickle.loads(pickle.dumps(cut))), to_dense(uncut), atol=1e-14)


def test_common_shock_is_cut_and_read_through_post_decision_states(monkeypatch, force_factored):
    def step(s, a, w):
        first = np.clip(s.first + a.first - w.weather - w.first, 0, 7)
        second = np.clip(s.second + a.second - w.weather - w.second, 0, 7)
        return {"first": first, "second": second}, (np.sin(first), np.cos(second))

    names = ["first", "second"]
    shocks = dict.fromkeys(["weather", *names], (range(3), [0.2, 0.3, 0.5]))
    arguments = step, dict.fromkeys(names, range(8)), dict.fromkeys(names, range(8)), shocks, 0.9
    uncut = gy.MDP.from_equations(*arguments)
    monkeypatch.setattr(coupled_shocks, "MIN_POINTS_TO_CUT", 0)
    cut = gy.MDP.from_equations(*arguments)
    assert 0 < max(cut.factors.intermediate_sizes) < cut.factors.n_pairs
    assert_allclose(gy.solve(cut).values, gy.solve(uncut).values, atol=1e-5)


def test_impossible_combination_of_intermediate_values_is_not_validated():
    def add(s, a, w):
        return {"total": s.x + a.u + w.coin, "coin": w.coin}, 0

    def subtract(s, a, w):  # off the axis wherever total, u and coin do not come from one state
        return {"x": s.total - a.u - s.coin}, 1 / (s.total - a.u - s.coin + 1)

    assert_allclose(gy.solve(build_two_stages(add, subtract)).values, 2 / np.arange(1, 5))


def test_intermediate_values_keep_their_types_and_every_bit():
    def draw(s, a, w):
        fraction = np.where(w.coin, 0.1 + 0.2, 0.3)
        return {"label": np.where(w.coin, "heads", "tails"), "fraction": fraction, "index": 3 // a.u}, 0

    def pay(s, a, w):
        return {"x": 0}, ((s.fraction > 0.3), 10 * (s.label == "tails"), np.array([0, 100, 0, 300])[s.index])

    mdp = build_two_stages(draw, pay, legal=lambda s, a: a.u > 0)
    assert_allclose(mdp.rewards[0], [-np.inf, 303.25, 103.25])
    assert mdp.factors.has_random_rewards


def test_last_stage_interpolates_a_continuous_state():
    def grow(s, a, w):
        return {"cash": s.wealth * (1 + 0.3 * w.coin)}, 0

    def spend(s, a, w):
        return {"wealth": np.minimum(a.saved * s.cash, 2)}, np.sqrt((1 - a.saved) * s.cash)

    def step(s, a, w):
        return spend(SimpleNamespace(**grow(s, a, w)[0]), a, w)

    variables = {"states": {"wealth": gy.Continuous(np.linspace(0, 2, 9))}, "actions": {"saved": [0.5, 0.9]}}
    staged = gy.MDP.from_equations([gy.Stage(grow, COIN), gy.Stage(spend)], **variables, discount=0.9)
    plain = gy.MDP.from_equations(step, **variables, shocks=COIN, discount=0.9)
    assert_allclose(to_dense(staged), to_dense(plain), atol=1e-15)
    assert_allclose(staged.rewards, plain.rewards)


def add_coin(s, a, w):
    return {"y": s.x + w.coin}, 0


def clip_sum(s, a, w):
    return {"x": np.minimum(s.y, 3)}, 0


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (add_coin, lambda s, a, w: ({"x": s.y}, 0), r"step\[1\]: the next x is 4 at state \(y=4\)"),
        (add_coin, lambda s, a, w: ({"x": s.x}, 0), r"step\[1\]: .* no state variable 'x'.* y"),
        (add_coin, lambda s, a, w: ({"x": 0}, np.sqrt(3.0 - s.y)), r"step\[1\]: the reward is nan at state \(y=4\)"),
        (add_coin, lambda s, a, w: ({"x": 0}, 0, s.y > 1), r"step\[1\]: a Stage cannot return an end flag"),
        (lambda s, a, w: ({"y": 1 / s.x}, 0), clip_sum, r"step\[0\]: the next y is inf at state \(x=0\)"),
        (lambda s, a, w: ({}, 0), clip_sum, r"step\[0\]: a Stage returns no variables"),
        (lambda s, a, w: ({"two words": 0}, 0), clip_sum, r"step\[0\]: .*'two words'"),
    ],
)
def test_error_names_the_stage(first, second, message):
    with pytest.raises(gy.InputError, match=message):
        build_two_stages(first, second)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": []}, "a list of gy.Stage"),
        ({"step": [add_coin]}, r"step\[0\] is .*pass gy.Stage"),
        ({"step": [gy.Stage(add_coin, {"coin": 1})]}, r"in step\[0\], shocks\['coin'\]"),
        ({"shocks": COIN}, "pass each to its gy.Stage"),
        ({"observed_shocks": COIN}, "several gy.Stage cannot be combined with observed_shocks"),
    ],
)
def test_invalid_declaration_of_stages_is_rejected(options, message):
    arguments = {"step": [gy.Stage(add_coin, COIN), gy.Stage(clip_sum)], "states": {"x": range(4)}, "actions": {}}
    with pytest.raises(gy.InputError, match=message):
        gy.EquationModel(**arguments | options, discount=0.9)


@pytest.mark.parametrize("corruption", ["index", "empty row", "source", "target", "length"])
def test_corrupt_intermediate_factor_is_rejected(corruption, tmp_path):
    stages = [gy.Stage(add_coin, COIN), gy.Stage(lambda s, a, w: ({"x": (s.y + w.coin) % 4}, 0), COIN)]
    gy.save(gy.MDP.from_equations(stages, {"x": range(4)}, {}, discount=0.5), path := tmp_path / "model.npz")
    header, arrays = read_npz(path, ["model of factors"])
    table = arrays[f"choice{len(header['factors'])}"]
    match corruption:
        case "index":
            table[0] = 99
        case "empty row":
            table[0] = 0
        case "source" | "target":
            header["intermediate_factors"][0][f"{corruption}s"] = [1]
        case "length":
            header["intermediate_shape"][-1] += 1
    write_npz(path, header.pop("format"), arrays, **header)
    with pytest.raises(gy.InputError, match="is not as grapery wrote it"):
        gy.load(path)
