"""A fingerprint matches rounded and rescaled copies of its log, and no independent log."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import grapery as gy
from grapery.logs.fingerprint import compute_fingerprint, match_fingerprint

FEATURES = ["age", "basket", "channel"]


def draw_table(seed, noise_seed=0, noise=1.0, row_count=1000):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"age": rng.uniform(18, 80, row_count), "basket": rng.gamma(4, 10, row_count)})
    table["channel"] = rng.choice(["app", "web"], row_count)
    table["action"] = rng.choice(["coupon", "nothing"], row_count)
    errors = np.random.default_rng([seed, noise_seed, 1]).normal(0, noise, row_count)
    return table.assign(reward=(table.age - 49) / 18 + errors)


def load_table(table):
    return gy.load_log(table, features=FEATURES, one_step=True)


def match_tables(original, other):
    return match_fingerprint(compute_fingerprint(load_table(original), FEATURES), load_table(other), FEATURES)


@pytest.mark.parametrize(
    "export",
    [
        lambda table: table.round(1),
        lambda table: table.round(2).sort_values("basket"),
        lambda table: table.assign(reward=100 * table.reward + 5, age=12 * table.age),
        lambda table: table.round(3).iloc[2:],
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_exported_copy_overlaps(export, seed):
    assert match_tables(draw_table(seed), export(draw_table(seed))) == "overlapping"


@pytest.mark.parametrize("seed", range(5))
def test_independent_log_does_not_match(seed):
    assert match_tables(draw_table(seed), draw_table(seed + 100)) is None


@pytest.mark.parametrize("noise", [0.3, 1.0])
@pytest.mark.parametrize("seed", range(5))
def test_fresh_rewards_on_same_rows_do_not_match(seed, noise):
    assert match_tables(draw_table(seed, 0, noise), draw_table(seed, 1, noise)) is None


def test_episodes_with_deterministic_rewards_match_by_their_visits():
    garnet = gy.load("garnet", states=10, discount=0.9)
    log, independent = (gy.collect(garnet, episodes=20, horizon=20, seed=seed) for seed in (0, 1))
    fingerprint = compute_fingerprint(log)
    assert match_fingerprint(fingerprint, replace(log, reward=log.reward.round(1))) == "overlapping"
    assert match_fingerprint(fingerprint, independent) is None


def test_evaluate_rejects_rounded_copy_of_training_log(tmp_path):
    table = draw_table(0, row_count=300).assign(state=lambda table: table.age // 5)[["state", "action", "reward"]]
    gy.save(gy.learn(gy.load_log(table, one_step=True), seed=0), tmp_path / "policy.csv")
    with pytest.raises(gy.InputError, match="would bias its value"):
        gy.evaluate(gy.load_log(table.round(2), one_step=True), gy.load_policy(tmp_path / "policy.csv"))
