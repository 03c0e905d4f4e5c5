"""Files written at commit b3c485f must give the recorded results, and files written now must have the same keys.

The fixtures come from version2/make.py, and are never regenerated.
"""

import json
import re
import shutil
from pathlib import Path
from urllib.parse import parse_qsl

import numpy as np
import pytest
from pytest import approx
from stored.version2 import make

import grapery as gy
from grapery.io.npz.container import FORMAT_VERSIONS

EXPECTED = json.loads((make.DIRECTORY / "expected.json").read_text())
FITTED_MODEL_KEY = re.compile(r"/ensemble|/derived/|/overlap/1/|/offsets/[1-9]|trees[1-9]")


def get_fixture_path(name):
    return make.DIRECTORY / f"{name}.npz"


def read_npz(path):
    with np.load(path) as archive:
        arrays = dict(archive)
    return json.loads(arrays.pop("grapery").tobytes()), arrays


def read_schema(path):
    """Return each path in the header with its string or its type, and each array's name with its dtype and rank."""
    header, arrays = read_npz(path)
    array_types = {name: (array.dtype.name, array.ndim) for name, array in arrays.items()}
    del header["version"]  # 0.2.0 wrote version 1 of a model that needs nothing of version 2
    schema = set()

    def visit(node, path):
        if isinstance(node, dict) and "__array__" in node:  # a checkpoint numbers its arrays arbitrarily
            schema.add((path, array_types.pop(node["__array__"])))
        elif isinstance(node, dict | list):
            for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                visit(child, f"{path}/{key}")
        elif path == "/fitted_on" and node:
            unwritten_keys = ("moments", "actions", "luck", "labels")  # only fixtures or only new files have these
            fields = [(key, value) for key, value in parse_qsl(node) if key not in unwritten_keys]
            schema.update((f"{path}/{key}", value if value.isalpha() else "") for key, value in fields)
        else:
            schema.add((path, node if node is None or isinstance(node, str | bool) else "number"))

    visit(header, "")
    return schema | set(array_types.items())


def assert_matches(actual, expected, rtol):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_matches(actual[key], expected[key], rtol)
    elif expected is None or isinstance(expected, str):
        assert actual == expected
    else:
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=rtol)


def skip_if_dependency_is_missing(name):
    if name.startswith("neural"):
        pytest.importorskip("optax")
        pytest.importorskip("equinox")
    if name.startswith("feature"):
        pytest.importorskip("lightgbm")


def test_every_version_of_every_format_has_a_fixture():
    headers = [read_npz(path)[0] for path in Path(__file__).parent.rglob("*.npz")]
    expected = {(name, version) for name, latest in FORMAT_VERSIONS.items() for version in range(1, latest + 1)}
    assert {(header["format"], header["version"]) for header in headers} == expected


@pytest.mark.parametrize("name", make.MODELS)
def test_model_loads_with_recorded_values(name):
    assert_matches(make.summarize_model(gy.load(get_fixture_path(name))), EXPECTED[name], rtol=1e-9)


@pytest.mark.parametrize("name", make.LOGS)
def test_log_loads_with_recorded_columns(name):
    assert_matches(make.summarize_log(gy.load_log(get_fixture_path(name))), EXPECTED[name], rtol=1e-12)


@pytest.mark.parametrize("name", make.POLICIES)
def test_policy_loads_with_recorded_probabilities(name):
    skip_if_dependency_is_missing(name)
    assert_matches(make.summarize_policy(name, gy.load_policy(get_fixture_path(name))), EXPECTED[name], rtol=1e-9)


@pytest.mark.parametrize("name", make.LEARNED_POLICIES)
def test_parametric_policy_loads_with_recorded_scores(name):
    skip_if_dependency_is_missing(name)
    summary = make.summarize_policy(name, make.load_policy(name, get_fixture_path(name)))
    assert_matches(summary, {key: EXPECTED[name]["finished"][key] for key in summary}, rtol=1e-4)


@pytest.mark.parametrize("name", [*make.MODELS, *make.LOGS, *make.POLICIES, *make.LEARNED_POLICIES])
def test_saving_a_loaded_fixture_reproduces_it(name, tmp_path):
    skip_if_dependency_is_missing(name)
    path = get_fixture_path(name)
    if name in make.MODELS:
        loaded = gy.load(path)
    else:
        loaded = gy.load_log(path) if name in make.LOGS else make.load_policy(name, path)
    gy.save(loaded, tmp_path / "copy.npz")
    header, arrays = read_npz(tmp_path / "copy.npz")
    expected_header, expected_arrays = read_npz(path)
    assert header == expected_header | {"version": FORMAT_VERSIONS[header["format"]]}
    if name == "neural_module":
        del arrays["probe_outputs"]  # a later addition
    assert_matches(arrays, expected_arrays, rtol=1e-14)


@pytest.mark.parametrize("name", [*make.MODELS, *make.LOGS, *make.POLICIES])
def test_new_file_has_the_keys_of_its_fixture(name, tmp_path):
    skip_if_dependency_is_missing(name)
    gy.save((make.MODELS | make.LOGS | make.POLICIES)[name](), tmp_path / "new.npz")
    schemas = [read_schema(path) for path in (tmp_path / "new.npz", get_fixture_path(name))]
    if name.startswith("feature"):  # the number of fitted models varies, and version 2 adds the key "ensemble"
        schemas = [{entry for entry in schema if not FITTED_MODEL_KEY.match(entry[0])} for schema in schemas]
    assert schemas[0] == schemas[1]


@pytest.mark.parametrize("name", make.SOURCE_LOGS)
def test_stored_fingerprint_identifies_the_training_log(name):
    """Evaluation on the training log learns the policy again from the stored provenance."""
    skip_if_dependency_is_missing(name)
    policy = gy.load_policy(get_fixture_path(name))
    log = gy.load_log(get_fixture_path(make.SOURCE_LOGS[name]))
    options = {"discount": 0.9 if log.has_states else None, "seed": 0}
    expected = gy.evaluate(log, make.POLICIES[name](), **options)
    assert gy.evaluate(log, policy, **options).value == approx(expected.value)
    if not log.has_states:
        with pytest.raises(gy.InputError, match="fitted on"):
            gy.evaluate(log.split(seed=0)[0], policy, **options)


@pytest.mark.parametrize("name", make.RUNS)
@pytest.mark.parametrize(("stage", "steps"), [("finished", make.STEPS), ("resumed", make.RESUMED_STEPS)])
def test_checkpoint_resumes_with_recorded_results(name, stage, steps, tmp_path):
    """The first row of the history gets a sentinel, which a run that started again would not have."""
    skip_if_dependency_is_missing(name)
    header, arrays = read_npz(get_fixture_path(f"checkpoint_{name}"))
    header["state"]["curve"].insert(0, dict.fromkeys(EXPECTED[name][stage]["history"], -1))
    np.savez(tmp_path / "checkpoint.npz", grapery=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
    summary = make.summarize_run(name, make.run_learning(name, tmp_path, steps))
    assert {column.pop(0) for column in summary["history"].values()} == {-1}
    assert_matches(summary, EXPECTED[name][stage], rtol=1e-3 if name.startswith("neural") else 1e-5)


@pytest.mark.parametrize("name", make.RUNS)
def test_new_checkpoint_has_the_keys_of_its_fixture(name, tmp_path):
    skip_if_dependency_is_missing(name)
    make.run_learning(name, tmp_path)
    added_keys = (
        "/start",
        "/schedules/exploration",
        "/schedules/learning_rate",
        "/state/learner/trainer/probe_outputs",
        "/state/learner/terminal",
    )
    schema = {(key, value) for key, value in read_schema(tmp_path / "checkpoint.npz") if key not in added_keys}
    assert schema == read_schema(get_fixture_path(f"checkpoint_{name}"))


def test_solver_resumes_from_stored_checkpoint(command, tmp_path):
    path = shutil.copy(get_fixture_path("solver_checkpoint"), tmp_path)
    arguments = "solve", "forest", "--discount", 0.9, "--method", "vi", "--json"
    resumed = command(*arguments, "--checkpoint", path)
    from_zero = command(*arguments)
    assert resumed["iterations"] < from_zero["iterations"]
    assert resumed["value"] == approx(from_zero["value"], rel=1e-5)
    assert read_schema(path) == read_schema(get_fixture_path("solver_checkpoint"))


def test_sweep_reuses_stored_output_directory(tmp_path):
    """A run's file name depends on the source code, so the runs are computed again and the old ones are kept."""
    stored_directory = make.DIRECTORY / "sweep"
    output_directory = shutil.copytree(stored_directory, tmp_path / "sweep")
    result = make.run_sweep(output_directory)
    expected = np.genfromtxt(stored_directory / "results.csv", delimiter=",", names=True, deletechars="")
    assert len(result.table) == len(expected.dtype.names)
    assert result.table["value"] == approx(expected["value"], rel=1e-5)
    run_paths = list(output_directory.glob("runs/*.npz"))
    assert len(run_paths) == 4
    assert len({frozenset(read_schema(path)) for path in run_paths}) == 1
    records = [json.loads((root / "runs/.written.json").read_text()) for root in (stored_directory, output_directory)]
    assert records[0].keys() == records[1].keys()
