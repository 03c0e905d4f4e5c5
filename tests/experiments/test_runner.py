"""Parallel execution gives the serial result, also after a worker or the sweep is killed."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
from threadpoolctl import threadpool_info

import grapery as gy
from grapery.experiments.runner import RunSpec, execute_runs

GRID = """
verb = "learn"
seeds = 6
options = { steps = 1_000_000 }

[[problems]]
source = ["FrozenLake-v1", "garnet"]

[[methods]]
name = ["cvi", "grape"]
"""

SCRIPT = """
import numpy as np

import grapery as gy


def step(s, a, w):
    return {"jobs": np.maximum(s.jobs - a.served, 0) + w.arrives}, s.jobs + a.served


def model(arrival):
    shocks = {"arrives": ([0, 1], [1 - arrival, arrival])}
    return gy.EquationModel(step, {"jobs": range(10**12)}, {"served": range(2)}, shocks, 0.5, minimize=True, initial=0)


def serve(s):
    return 1 * (s.jobs > 1)
"""


@pytest.fixture(scope="module")
def serial_sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("serial")
    (grid := directory / "grid.toml").write_text(GRID)
    gy.sweep(grid, directory, workers=1)
    return grid, (directory / "results.csv").read_bytes()


@contextmanager
def start_sweep_process(grid, out, *options):
    """Start the sweep command in a subprocess, and yield it once it has stored three more runs."""
    target_run_count = len(list(out.glob("runs/[!.]*"))) + 3
    with subprocess.Popen([sys.executable, "-m", "grapery", "sweep", grid, "--out", out, *options]) as process:
        try:
            while len(list(out.glob("runs/[!.]*"))) < target_run_count:
                assert process.poll() is None
                time.sleep(0.01)
            yield process
        finally:
            process.kill()


def test_pool_survives_killed_worker(serial_sweep, tmp_path):
    with start_sweep_process(serial_sweep[0], tmp_path, "--workers", "2") as process:
        next(child for child in psutil.Process(process.pid).children() if "popen_loky" in str(child.cmdline())).kill()
        assert process.wait() == 0
    assert (tmp_path / "results.csv").read_bytes() == serial_sweep[1]


def test_killed_sweep_resumes(serial_sweep, tmp_path):
    with start_sweep_process(serial_sweep[0], tmp_path, "--workers", "1"):
        pass
    stored = {file: file.stat().st_mtime_ns for file in tmp_path.glob("runs/[!.]*")}
    assert gy.sweep(serial_sweep[0], tmp_path, workers=2).reused == len(stored) < 24
    assert all(file.stat().st_mtime_ns == written for file, written in stored.items())
    assert (tmp_path / "results.csv").read_bytes() == serial_sweep[1]


def assert_equation_sweeps_equal_serial_ones(scheduler, directory):
    (script := directory / "jobs.py").write_text(SCRIPT)
    for verb, options in {"simulate": {"policy": f"{script}:serve"}, "learn": {"steps": 1}}.items():
        grid = {"verb": verb, "problems": {"source": f"{script}:model", "arrival": [0.2, 0.6]}, "options": options}
        serial, distributed = directory / verb / "serial", directory / verb / "distributed"
        gy.sweep(grid, serial, workers=1)
        result = gy.sweep(grid, distributed, scheduler=scheduler)
        assert result.table["value" if verb == "simulate" else "final_value"].min() > 0
        assert (distributed / "results.csv").read_bytes() == (serial / "results.csv").read_bytes()


def test_dask_sweeps_equal_serial_ones_and_survive_killed_worker(serial_sweep, tmp_path):
    """One test does both, since starting a cluster takes seconds."""
    from distributed import Client, LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster, Client(cluster) as client:
        assert_equation_sweeps_equal_serial_ones(cluster.scheduler_address, tmp_path)
        worker = psutil.Process(next(iter(client.run(os.getpid).values())))
        sockets = psutil.Process().net_connections() + worker.net_connections()
        assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}
        with start_sweep_process(serial_sweep[0], tmp_path, "--scheduler", cluster.scheduler_address):
            pass
        with start_sweep_process(serial_sweep[0], tmp_path, "--scheduler", cluster.scheduler_address) as process:
            worker.kill()
            assert process.wait() == 0
    assert (tmp_path / "results.csv").read_bytes() == serial_sweep[1]


def test_worker_crash_fails_only_its_run(tmp_path):
    def compute_square(number):
        return os._exit(1) if number == 2 else {"square": number**2}

    results = execute_runs(
        [RunSpec(compute_square, {"number": number}) for number in range(5)], tmp_path, 2, None, False
    ).results
    assert "died" in results.pop(2) and [result["square"][0] for result in results] == [0, 1, 9, 16]


def get_thread_counts():
    return {"thread_count": [library["num_threads"] for library in threadpool_info()]}


def test_runs_use_one_blas_thread_and_restore_the_limit(tmp_path):
    import scipy.linalg  # noqa: F401

    expected = get_thread_counts()
    (result,) = execute_runs([RunSpec(get_thread_counts, {})], tmp_path, 1, None, False).results
    assert set(result["thread_count"]) == {1}
    assert get_thread_counts() == expected
