"""Models from a user's own Python file."""

import numpy as np
import pytest

import grapery as gy
from grapery.cli import solve as solve_command

SCRIPT = """
import grapery as gy
from wages import WAGE

def model(bonus=0, discount=0.5):
    return dict(
        step=lambda s, a, w: ({"x": a.move, "y": s.y}, WAGE + bonus + a.move),
        states={"x": range(2), "y": ["a", "b"]}, actions={"move": range(2)}, discount=discount,
    )

ready = gy.MDP.from_equations(**model())
number = 3
if __name__ == "__main__":
    raise SystemExit("this is for running the file itself")
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "wages.py").write_text("WAGE = 1")
    (tmp_path / "job.py").write_text(SCRIPT)
    return tmp_path / "job.py"


def test_script_model_works_in_solve_evaluate_and_learn(command, script, tmp_path):
    source = [f"{script}:model", "--param", "bonus=3", "--discount", 0.9, "--json"]
    solved = command("solve", *source, "--out", tmp_path / "policy.csv")
    assert solved["value"] == pytest.approx(50) and solved["states"][1] == [0, "b"]
    assert command("evaluate", *source, "--policy", tmp_path / "policy.csv")["value"] == pytest.approx(50)
    assert command("learn", *source, "--steps", 20_000, "--seed", 0)["value"] == pytest.approx(50)
    assert command("solve", f"{script}:ready", "--initial", "(0, 'b')", "--json")["value"] == pytest.approx(4)
    assert gy.solve(gy.load(script, bonus=1)).value == pytest.approx(6)


@pytest.mark.parametrize(
    ("suffix", "options", "message"),
    [
        (":shop", [], "It has model, ready"),
        (":number", [], "gives a int"),
        (":model", ["--param", "lead=3"], "its parameters are: bonus, discount"),
        (":ready", ["--param", "bonus=3"], "no parameter 'bonus'"),
        ("x.py:model", [], "does not exist"),
    ],
)
def test_invalid_script_reference_is_rejected(command, script, suffix, options, message):
    assert message in command("solve", f"{script}{suffix}", *options, status=2)


def test_a_sweep_follows_edits_to_the_script(script, tmp_path):
    grid = tmp_path / "grid.toml"
    grid.write_text('verb = "solve"\n[[problems]]\nsource = "job.py:model"\nbonus = [0, 1]')
    for expected in ([4, 6], [6, 8]):
        gy.sweep(grid, tmp_path / "out", workers=1)
        assert np.genfromtxt(tmp_path / "out/results.csv", delimiter=",", names=True)["value"] == pytest.approx(
            expected
        )
        script.write_text(SCRIPT.replace("WAGE + bonus", "2 + bonus"))


def test_interrupted_solve_resumes_from_checkpoint(command, tmp_path, monkeypatch):
    arguments = ["solve", "garnet", "--method", "vi", "--json"]
    uninterrupted = command(*arguments)
    arguments += ["--checkpoint", tmp_path / "values.npz"]
    solve = gy.solve

    def solve_until_interrupted(*positional, watch, **options):
        def interrupt(iterate):
            watch(iterate)
            if iterate.iteration == uninterrupted["iterations"] - 5:
                raise KeyboardInterrupt

        return solve(*positional, watch=interrupt, **options)

    with monkeypatch.context() as patch:
        patch.setattr(solve_command.gy, "solve", solve_until_interrupted)
        command(*arguments, status=130)
    resumed = command(*arguments)
    assert resumed["iterations"] <= 6 and resumed["value"] == pytest.approx(uninterrupted["value"], abs=2e-6)
    assert "shape" in command(*arguments, "--param", "states=7", status=2)
    np.savez(tmp_path / "values.npz", mine=np.ones(3))
    assert "not a checkpoint" in command(*arguments, status=2)


@pytest.mark.parametrize("start_state", ["(0.25, 3)", "State(price=3.0, level=0.25)"])
def test_a_start_may_be_written_as_states_print(command, tmp_path, start_state):
    (file := tmp_path / "dam.py").write_text(
        "import grapery as gy\n"
        "states = {'level': gy.Continuous([0, 1]), 'price': [2.0, 3.0]}\n"
        "step = lambda s, a, w: (s._asdict(), s.level * s.price)\n"
        "model = gy.MDP.from_equations(step, states, {'u': [0]}, discount=0.5)\n"
    )
    assert command("solve", f"{file}:model", "--initial", start_state, "--json")["value"] == pytest.approx(1.5)


def test_missing_environment_module_error_has_working_hint(tmp_path, monkeypatch):
    entry_point = "gymnasium.envs.classic_control:PendulumEnv"
    source = f"import gymnasium\ngymnasium.register('Own-v0', {entry_point!r}, max_episode_steps=3)\n"
    (tmp_path / "own_environment.py").write_text(source)
    with pytest.raises(gy.InputError, match="add its directory to PYTHONPATH"):
        gy.collect("own_environment:Own-v0", episodes=1)
    monkeypatch.syspath_prepend(tmp_path)
    assert len(gy.collect("own_environment:Own-v0", episodes=1)) == 3
