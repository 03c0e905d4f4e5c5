"""A change of software or environment invalidates cached runs, and environments reach the workers."""

import shutil
import sys
import threading
from importlib.util import module_from_spec, spec_from_file_location

import gymnasium
import pytest

import grapery as gy
from grapery.experiments import cache_keys
from grapery.experiments.parameter_grid import read_grid
from grapery.experiments.runner import execute_runs

LAKE = """
from gymnasium.envs.toy_text import FrozenLakeEnv

class Pond(FrozenLakeEnv):
    def __init__(self, lock=None, goal="G"):
        super().__init__(desc=["S%s" + goal], is_slippery=False)
"""


def run_sweep(out, workers=1, **problem):
    return gy.sweep({"verb": "solve", "problems": {"source": "forest"} | problem}, out, workers=workers)


@pytest.mark.parametrize("library", ["jax", "scipy", "numba", "numpy"])
def test_library_upgrade_invalidates_runs(tmp_path, monkeypatch, library):
    run_sweep(tmp_path)
    get_installed_version = cache_keys.version
    with monkeypatch.context() as patch:
        patch.setattr(cache_keys, "version", lambda name: "99" if name == library else get_installed_version(name))
        cache_keys.get_software_versions.cache_clear()
        reused = run_sweep(tmp_path).reused
    cache_keys.get_software_versions.cache_clear()
    assert reused == 0


@pytest.fixture
def register(tmp_path, monkeypatch):
    """Return a function that registers a lake from a module that no worker can import."""

    def register_lake(ice="", source=None, **parameters):
        (tmp_path / "pond.py").write_text(source or LAKE % ice)
        shutil.rmtree(tmp_path / "__pycache__", ignore_errors=True)
        spec = spec_from_file_location("pond", tmp_path / "pond.py")
        monkeypatch.setitem(sys.modules, "pond", module_from_spec(spec))
        spec.loader.exec_module(sys.modules["pond"])
        entry = gymnasium.envs.registration.EnvSpec("Pond-v0", "pond:Pond", kwargs=parameters)
        monkeypatch.setitem(gymnasium.registry, "Pond-v0", entry)

    return register_lake


def test_registered_environment_reaches_workers(tmp_path, register):
    register("FF")
    result = run_sweep(tmp_path, workers=2, source="Pond-v0", discount=[0.5, 0.9])
    assert not result.failures
    assert result.table["value"] == pytest.approx([0.25, 0.81])


def test_edited_environment_invalidates_runs(tmp_path, register):
    outcomes = []
    for ice, parameters in [("F", {}), ("F", {}), ("FF", {}), ("FF", {"goal": "FG"})]:
        register(ice, **parameters)
        result = run_sweep(tmp_path, source="Pond-v0", discount=0.5)
        outcomes.append((result.reused, round(result.table["value"][0], 6)))
    assert outcomes == [(0, 0.5), (1, 0.5), (0, 0.25), (0, 0.125)]


def test_unpicklable_environment_error_suggests_one_worker(tmp_path, register):
    register("F", lock=threading.Lock())
    assert "workers=1" in run_sweep(tmp_path, workers=2, source="Pond-v0", discount=[0.5, 0.9]).failures[0]["error"]


def test_edit_to_module_imported_by_environment_invalidates_learning_runs(tmp_path, register):
    (tmp_path / "tariffs").mkdir()
    (tmp_path / "fees.py").write_text("from tariffs.city import RATE")
    grid = {"verb": "learn", "problems": {"source": "Pond-v0", "discount": 0.5}, "options": {"steps": 20}}
    reused_counts = []
    for name, rate in [("tariffs/city.py", 1), ("unrelated.py", 1), ("tariffs/city.py", 2)]:
        (tmp_path / name).write_text(f"RATE = {rate}")
        register("F")
        with (tmp_path / "pond.py").open("a") as file:
            file.write("def load_fees(): import fees\n")
        result = gy.sweep(grid, tmp_path / "out", workers=1)
        assert not result.failures
        reused_counts.append(result.reused)
    assert reused_counts == [0, 1, 0]


def test_edit_to_module_imported_by_policy_script_invalidates_runs(tmp_path):
    (tmp_path / "rule.py").write_text(
        "from thresholds import AGE\ndef cut(age): return 'cut' if age >= AGE else 'wait'"
    )
    options = {"policy": f"{tmp_path / 'rule.py'}:cut", "iterations": 2}
    grid = {"verb": "analyze", "problems": "forest", "methods": "retrace", "options": options}
    reused_counts = []
    for name, age in [("thresholds.py", 1), ("unrelated.py", 1), ("thresholds.py", 2)]:
        (tmp_path / name).write_text(f"AGE = {age}")
        result = gy.sweep(grid, tmp_path / "out", workers=1)
        assert not result.failures
        reused_counts.append(result.reused)
    assert reused_counts == [0, 1, 0]


READERS = {
    "python": "float(__import__('pathlib').Path({path!r}).read_text())",
    "native": "__import__('polars').read_csv({path!r}, has_header=False).item()",
}
PRICED_POND = """
import time

from gymnasium.envs.toy_text import FrozenLakeEnv

AT_IMPORT = {at_import}

class Pond(FrozenLakeEnv):
    def __init__(self):
        super().__init__(desc=["SFG"], is_slippery=False)
        self.started = time.perf_counter()
        self.price = {at_construction}

    def step(self, action):
        state, _, *rest = super().step(action)
        return state, AT_IMPORT + self.price + {at_step}, *rest
"""


def count_reused_runs(grid, data_file, prepare=lambda: None):
    """Return the reused runs of three sweeps, of which the last follows an edit to `data_file`."""
    counts = []
    for text in ("1", "1", "2"):
        data_file.write_text(text)
        prepare()
        (result,), reused_count = execute_runs(read_grid(grid), data_file.parent / "runs", 1, None, False)
        assert isinstance(result, dict), result
        counts.append(reused_count)
    return counts


@pytest.mark.parametrize(
    ("moment", "reader"), [("at_import", "python"), ("at_construction", "native"), ("at_step", "python")]
)
def test_edit_to_data_file_of_environment_invalidates_learning_runs(tmp_path, register, moment, reader):
    expressions = {"at_import": 0, "at_construction": 0, "at_step": 0}
    expressions[moment] = READERS[reader].format(path=str(tmp_path / "price.csv"))
    grid = {"verb": "learn", "problems": {"source": "Pond-v0", "discount": 0.5}, "options": {"steps": 20}}
    source = PRICED_POND.format(**expressions)
    assert count_reused_runs(grid, tmp_path / "price.csv", lambda: register(source=source)) == [0, 1, 0]


@pytest.mark.parametrize(
    "script",
    [
        "AGE = {native}\ndef cut(age): return 'cut' if age >= AGE else 'wait'",
        "def cut(age): return 'cut' if age >= {python} else 'wait'",
    ],
)
def test_edit_to_data_file_of_policy_script_invalidates_runs(tmp_path, script):
    expressions = {name: reader.format(path=str(tmp_path / "age.csv")) for name, reader in READERS.items()}
    (tmp_path / "rule.py").write_text(script.format(**expressions))
    options = {"policy": f"{tmp_path / 'rule.py'}:cut", "iterations": 2}
    grid = {"verb": "analyze", "problems": "forest", "methods": "retrace", "options": options}
    assert count_reused_runs(grid, tmp_path / "age.csv") == [0, 1, 0]


def test_edit_to_spread_of_rewards_invalidates_learning_runs(tmp_path):
    (tmp_path / "coin.py").write_text(
        f"SPREAD = {READERS['native'].format(path=str(tmp_path / 'spread.csv'))}\n"
        "model = dict(step=lambda s, a, w: (s, 1 + SPREAD * w.sign), states={'x': [0]}, actions={}, "
        "shocks={'sign': ([-1, 1], [0.5, 0.5])}, discount=0.5)"
    )
    grid = {"verb": "learn", "problems": f"{tmp_path / 'coin.py'}:model", "options": {"steps": 20}}
    assert count_reused_runs(grid, tmp_path / "spread.csv") == [0, 1, 0]
