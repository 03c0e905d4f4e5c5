"""SIGTERM unwinds a command as Ctrl-C does, and no output replaces another."""

import signal

import pytest

import grapery as gy
from grapery.cli import solve as solve_command
from grapery.experiments import sweep_tasks
from grapery.io import files


def raise_sigterm(*arguments):
    assert callable(signal.getsignal(signal.SIGTERM))  # the default action would kill pytest
    signal.raise_signal(signal.SIGTERM)


@pytest.fixture(autouse=True)
def require_restored_handler():
    yield
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_sigterm_writes_checkpoint(command, tmp_path, monkeypatch):
    original_solve = gy.solve

    def solve_until_sigterm(*arguments, watch, **options):
        return original_solve(*arguments, watch=lambda iterate: raise_sigterm(watch(iterate)), **options)

    monkeypatch.setattr(solve_command.gy, "solve", solve_until_sigterm)
    command("solve", "forest", "--method", "vi", "--checkpoint", tmp_path / "values.npz", status=143)
    assert [path.name for path in tmp_path.iterdir()] == ["values.npz"]


def test_sigterm_removes_temporary_file(command, tmp_path, monkeypatch):
    monkeypatch.setattr(files.os, "fsync", raise_sigterm)
    command("solve", "forest", "--out", tmp_path / "policy.csv", status=143)
    assert not list(tmp_path.iterdir())


def test_wrapped_interrupt_stops_sweep(command, tmp_path, monkeypatch):
    def wrap_interrupt(*arguments):
        try:
            raise_sigterm()
        except KeyboardInterrupt as error:
            raise SystemError("as compiled code does") from error

    monkeypatch.setattr(sweep_tasks, "solve", wrap_interrupt)
    (tmp_path / "grid.toml").write_text('verb = "solve"\nproblems = "forest"')
    command("sweep", tmp_path / "grid.toml", "--out", tmp_path, status=143)
    assert not (tmp_path / "failures.csv").exists()


def test_outputs_with_the_same_path_are_rejected(command, tmp_path):
    outputs = ["--out", tmp_path / "x.npz", "--checkpoint", tmp_path / "other/../x.npz"]
    assert "same file" in command("solve", "forest", *outputs, status=2)
