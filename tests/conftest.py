import gc
import json
import os
from pathlib import Path

import pytest

from grapery.cli import main


def pytest_configure():
    # The workers inherit these. Every core has a worker, whose time an idle thread would take by spinning.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    gc.set_threshold(100_000)  # the imported libraries make each full garbage collection slow


@pytest.fixture
def shared_data():
    """Other people's models, which are not part of this project."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the published models are not beside this checkout")
    return directory


@pytest.fixture
def command(capsys):
    """Run the command line in this process. Returns its JSON, or its text if there is none; `status` is asserted."""

    def run(*arguments, status=0):
        exit_status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert exit_status == status, err
        if status == 2:
            assert not out and len(err.strip().splitlines()) == 1
        return err if status else json.loads(out) if "--json" in arguments else out

    return run
