"""The validation of grids, and the model digests that decide whether a script's runs are reused."""

import numpy as np
import pytest

import grapery as gy
from grapery.experiments.sweep_tasks import compute_input_digest

GRID = """
verb = "learn"
seeds = 6
options = { steps = 1_000_000 }

[[problems]]
source = ["FrozenLake-v1", "garnet"]

[[methods]]
name = ["cvi", "grape"]
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds", "seed", "no key 'seed'"),
        ("= 6", "= ", "line 3"),
        ("= 6", "= 1e9", "limit"),
        ("steps", "epochs", "can hold"),
        ('"grape"', '"logit"', "cannot learn"),
    ],
)
def test_invalid_grid_is_rejected(command, tmp_path, old, new, message):
    (tmp_path / "grid.toml").write_text(GRID.replace(old, new))
    assert message in command("sweep", tmp_path / "grid.toml", "--out", tmp_path, status=2)


EQUATIONS = (
    "gy.MDP.from_equations(lambda s, a, w: (s._asdict(), %s), dict(x=[0, 1], y=[0, 1]), dict(u=[0]), discount=0.5)"
)
DISTINCT_MODELS = [
    "gy.MDP(P, R, 0.5)",
    "gy.MDP(P, R + 1, 0.5)",
    "gy.MDP(P[::-1], R, 0.5)",
    "gy.MDP(P, R, 0.6)",
    "gy.MDP(P, -R, 0.5, minimize=True)",
    "gy.MDP(P, R, 0.5, initial=[1, 0])",
    "gy.MDP(P, R, 0.5, terminal=[1])",
    "gy.MDP(P, R, 0.5, states=['a', 'b'])",
    "gy.MDP(P, R, 0.5, actions=['a'])",
    "gy.MDP(P, R, 0.5, durations=2)",
    "gy.MDP(P, R, 0.5, durations=3)",
    "gy.MDP(P, np.array([[[0, 2]], [[1, 1]]]), 0.5)",
    "gy.MDP(P, np.array([[[2, 0]], [[1, 1]]]), 0.5)",
    "[gy.MDP(P, R, 0.5)] * 2",
    EQUATIONS % "s.x",
    EQUATIONS % "s.y",
]
PREAMBLE = "import grapery as gy, numpy as np\nP = np.array([[[0.5, 0.5]], [[0, 1]]])\nR = np.ones((2, 1))\n"


def test_digest_is_repeatable_and_distinguishes_models(tmp_path):
    digests = []
    for expression in DISTINCT_MODELS * 2:
        (tmp_path / "script.py").write_text(f"{PREAMBLE}model = {expression}")
        digests.append(compute_input_digest("solve", {"source": tmp_path / "script.py"}, [])["digest"])
    assert digests == list(dict.fromkeys(digests)) * 2


def test_sweep_follows_data_file_and_ignores_comments(tmp_path):
    data_path = tmp_path / "reward.txt"
    grid = {"verb": "solve", "problems": {"source": tmp_path / "script.py"}}
    for index, (reward, reused_count) in enumerate([(1, 0), (1, 1), (3, 0), (1, 1)]):
        data_path.write_text(str(reward))
        source = f"{PREAMBLE}model = gy.MDP(P, R * np.loadtxt({str(data_path)!r}), 0.5)  # edit {index}"
        (tmp_path / "script.py").write_text(source)
        result = gy.sweep(grid, tmp_path / "output", workers=1)
        assert result.reused == reused_count
        assert result.table["value"] == pytest.approx([2 * reward])
    data_path.unlink()
    result = gy.sweep(grid, tmp_path / "output", workers=1)
    assert result.reused == 0
    assert "reward.txt" in result.failures[0]["error"]


MODEL = "state,action,next_state,probability,reward\nopen,sell,open,1,1\n"


def run_sweep(out, workers=1, **problem):
    return gy.sweep({"verb": "solve", "problems": {"source": "forest"} | problem}, out, workers=workers)


@pytest.mark.parametrize(
    ("line", "corrected"),
    [
        ('problems = {source = "forest", discount = "0.9"}', "discount = 0.9"),
        ('problems = {source = "forest", states = [3, "4"]}', "states = 4"),
        ('problems = {source = "FrozenLake-v1", discount = 0.9, is_slippery = "False"}', "is_slippery = false"),
        ('problems = "forest"\noptions = {tolerance = "1e-6"}', "tolerance = 1e-6"),
        ('problems = "forest"\nmethods = {name = "cvi", beta = "inf"}', "beta = inf"),
    ],
)
def test_quoted_number_is_rejected(command, tmp_path, line, corrected):
    (tmp_path / "grid.toml").write_text(f'verb = "solve"\n{line}')
    assert f"without quotes, as {corrected}" in command("sweep", tmp_path / "grid.toml", "--out", tmp_path, status=2)


def test_grid_accepts_paths_and_arrays(tmp_path):
    (tmp_path / "model.csv").write_text(MODEL)
    result = run_sweep(tmp_path, source=tmp_path / "model.csv", discount=np.array([0.5, 0.75]))
    assert result.table["value"] == pytest.approx([2, 4])
