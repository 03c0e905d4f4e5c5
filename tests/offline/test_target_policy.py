from collections import namedtuple
from dataclasses import make_dataclass

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support.known_logs import (
    EXAMPLE_ROWS,
    LOGGED_OFFER_VALUE,
    OFFER_COLUMNS,
    OPTIMAL_OFFER_VALUE,
    build_one_step_log,
    compute_width,
    contains_value,
    load_rows,
    sample_binary_actions,
    simulate_offers,
)

import grapery as gy


def test_array_policy_is_indexed_by_label_if_log_skips_labels():
    log = load_rows([(0, 0, 1, 2, False), (2, 2, 5, 2, True), (0, 2, 9, 2, True)])
    assert gy.evaluate(log, [0, 1, 2], discount=1).value == pytest.approx(6)
    assert gy.evaluate(load_rows([(1, 1, 1, 2, False), (2, 2, 5, 2, True)]), [0, 1], discount=1).value == pytest.approx(
        6
    )


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"well": "rest"}, "no action for state 'ill'"),
        ({"x": "rest"}, "use these labels"),
        ({"ill": 0}, "log's labels"),
        ({"ill": "Rest", "well": "rest"}, "'Rest', and the log 'rest'"),
    ],
)
def test_invalid_tabular_policy_is_rejected(policy, message):
    with pytest.raises(gy.InputError, match=message):
        gy.evaluate(gy.load_log(EXAMPLE_ROWS), policy, discount=1)


def simulate_calls(codes):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.integers(3, size=600), "zip": rng.choice(codes, 600)})
    table["action"] = rng.choice(["call", "none"], 600)
    return table.assign(reward=(table.action == "call") * np.where(table.zip == "10001", 10, -10))


def select_by_pattern(row):
    match row:
        case {"zip": "10001"}:
            return "call"
    return "none"


RULES = {
    "get": lambda row: "call" if row.get("zip") == "10001" else "none",
    "match": select_by_pattern,
    "sorted": lambda rows: rows.sort_values("age").zip.eq("10001").map({True: "call", False: "none"}),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("source", ["pandas", "categories", "polars", "csv"])
def test_numeric_text_is_passed_to_policy_as_text(tmp_path, source, rule):
    table = simulate_calls(["10001", "02134" if source == "csv" else "94110"])
    table.to_csv(tmp_path / "log.csv", index=False)
    inputs = {"pandas": table, "categories": table.astype({"zip": "category"}), "polars": pl.from_pandas(table)}
    log = gy.load_log(inputs.get(source, tmp_path / "log.csv"), features=["age", "zip"], one_step=True)
    assert gy.evaluate(log, RULES[rule], seed=0).value == pytest.approx(10 * (table.zip == "10001").mean())


def test_learned_policy_reads_records_by_name_and_rejects_typo():
    table = simulate_calls(["10001", "Abroad"])
    policy = gy.learn(gy.load_log(table, features=["age", "zip"], one_step=True), seed=0).policy
    for record in (namedtuple("Row", "zip age"), make_dataclass("Row", ["zip", "age"])):
        assert [policy.act(record(code, 1)) for code in ("10001", "Abroad")] == ["call", "none"]
    with pytest.raises(gy.InputError, match="spell it alike"):
        policy.act({"age": 1, "zip": "abroad"})


def simulate_monthly_rows():
    rng = np.random.default_rng(0)
    customer, month = np.divmod(np.arange(400), 4)
    columns = {"customer": customer, "step": 202601 + month, "state": 0, "action": rng.integers(2, size=400)}
    return pd.DataFrame(columns).assign(reward=lambda rows: rows.action, terminated=(month == 3) & (customer % 2 == 0))


def test_step_is_passed_to_parameter_with_default():
    log = gy.load_log(simulate_monthly_rows(), unit="customer")
    assert gy.evaluate(log, lambda state, step=0: int(step == 0), discount=1, horizon=3).value == pytest.approx(1)


@pytest.fixture(scope="module")
def log():
    return gy.load_log(simulate_offers(np.random.default_rng(0)), features=OFFER_COLUMNS, one_step=True)


OPTIMAL_POLICIES = {
    "row": lambda row: "discount" if row["age"] < 40 and row.device == "mobile" else "none",
    "probabilities": lambda row: {"discount": 1.0} if row["age"] < 40 and row["device"] == "mobile" else {"none": 1.0},
    "frame": lambda rows: np.where(rows["age"].lt(40) & rows["device"].isin(["mobile"]), "discount", "none"),
    "array": lambda x: np.eye(2)[1 - ((x[:, 0] < 40) & (x[:, 1] == "mobile"))],
}


@pytest.mark.parametrize("form", OPTIMAL_POLICIES)
def test_every_function_form_is_accepted_with_mixed_features(log, form):
    estimate = gy.evaluate(log, OPTIMAL_POLICIES[form], baseline="logged", seed=0)
    assert contains_value(estimate.interval, OPTIMAL_OFFER_VALUE) and compute_width(estimate.interval) < 0.15
    assert contains_value(estimate.gain_interval, OPTIMAL_OFFER_VALUE - LOGGED_OFFER_VALUE) and not estimate.unsupported


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda row: row["income"], "cannot be called.*'income'"),
        (lambda row: "free", "returns 'free'; return one of the actions"),
        (lambda age, device: "none", "first argument is the whole"),
        ("discont", "pass one of the actions"),
    ],
)
def test_invalid_policy_function_is_rejected(log, policy, message):
    with pytest.raises(gy.InputError, match=message):
        gy.evaluate(log, policy)


def test_state_is_used_as_additional_feature():
    rng = np.random.default_rng(0)
    tier, x = rng.choice(["gold", "plain"], 3000), rng.normal(size=3000)
    action, _ = sample_binary_actions(rng, np.where(tier == "gold", 0.8, 0.2))
    reward = rng.normal(x + 2 * (tier == "gold") + action * np.where(tier == "gold", 1, -1), 0.5)
    log = build_one_step_log(["x"], state=tier, x=x, action=action, reward=reward)
    for policy in ({"gold": 1, "plain": 0}, lambda state: int(state == "gold"), lambda row: int(row.state == "gold")):
        assert contains_value(gy.evaluate(log, policy, seed=0).interval, 1.5)
    rows = pd.DataFrame({"state": ["gold", "plain"], "x": 0.0})
    assert gy.learn(log, seed=0).policy.act(rows).tolist() == [1, 0]


@pytest.mark.parametrize("extension", [".csv", ".parquet", ".npz"])
def test_function_receives_booleans_and_integers(extension, tmp_path):
    frame = pd.DataFrame({"member": [True, False] * 60, "asked": [True, None, False] * 40, "size": [0, 1, 2, 1] * 30})
    action = np.arange(120) // 60
    gy.save(build_one_step_log(list(frame), **frame, action=action, reward=action), tmp_path / f"log{extension}")
    log = gy.load_log(tmp_path / f"log{extension}", features=() if extension == ".npz" else list(frame))
    by_row = gy.evaluate(log, lambda row: [1, 1, 0][row["size"]] * (row.member is True and row.asked is None), seed=0)
    assert by_row.value == pytest.approx(1 / 12, abs=0.01)
    assert gy.evaluate(log, lambda rows: np.where(~rows.member, 1, 0), seed=0).value == pytest.approx(0.5, abs=0.01)
    assert gy.evaluate(log, lambda x: np.exp(x[:, 2]) > 5, seed=0).value == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("convert", [lambda column: column, np.asarray, list, pl.from_pandas])
@pytest.mark.parametrize("features", [(), ["x"]])
def test_column_policy_matches_true_value(convert, features):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.choice([-1, 1], 1000), "action": rng.choice(["a", "b"], 1000)})
    table["reward"] = rng.normal(table.x * (table.action == "a"), 0.1)
    column = convert(table.x.map({1: "a", -1: "b"}))
    estimate = gy.evaluate(gy.load_log(table, features=features, one_step=True), column, seed=0)
    assert contains_value(estimate.interval, np.mean(table.x > 0))
    assert compute_width(estimate.interval) < 0.2


def test_column_policy_is_rejected_for_multi_step_log():
    with pytest.raises(gy.InputError, match="single steps"):
        gy.evaluate(gy.load_log(EXAMPLE_ROWS), EXAMPLE_ROWS.action, discount=0.9)


def build_log_with_a_state_per_row(states):
    table = pd.DataFrame({"state": states, "action": [0, 1, 1, 0], "reward": [1.0, 2.0, 3.0, 4.0]})
    return table, gy.load_log(table, one_step=True)


def test_column_is_read_by_row_if_its_index_is_not_the_states():
    table, log = build_log_with_a_state_per_row(["d", "c", "a", "b"])
    estimate = gy.evaluate(log, table.action, seed=0)
    assert (estimate.value, estimate.unsupported) == pytest.approx((2.5, 0))


@pytest.mark.parametrize("convert", [pd.Series, np.array, list])
def test_vector_that_differs_by_row_and_by_state_is_rejected(convert):
    table, log = build_log_with_a_state_per_row([1, 0, 3, 2])
    with pytest.raises(gy.InputError, match=r"that many rows and that many states.*dict\(zip"):
        gy.evaluate(log, convert(table.action), seed=0)
    assert gy.evaluate(log, dict(zip(table["state"], table.action, strict=True)), seed=0).unsupported == 0


@pytest.mark.parametrize("convert", [pd.Series, np.array])
def test_vector_that_agrees_by_row_and_by_state_is_accepted(convert):
    table, log = build_log_with_a_state_per_row([0, 1, 2, 3])
    assert gy.evaluate(log, convert(table.action), seed=0).unsupported == 0


def test_series_indexed_by_state_is_read_by_state():
    table, log = build_log_with_a_state_per_row([1, 0, 3, 2])
    assert gy.evaluate(log, table.set_index("state").action, seed=0).unsupported == 0
