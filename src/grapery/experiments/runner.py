"""Parallel execution of runs with a result cache: in this process, in a process pool, or on a Dask cluster.

Results are stored as they finish, so an interrupted call loses no completed run, and the next call repeats none.
"""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from grapery.core.display import ProgressBar
from grapery.core.errors import InputError
from grapery.core.interrupts import is_interrupt
from grapery.core.validation import require_count
from grapery.experiments.cache_keys import get_software_versions
from grapery.experiments.data_dependencies import hash_data_file, record_files
from grapery.io.npz.container import read_npz, write_npz

_SINGLE_THREAD_ENV = dict.fromkeys(
    ["NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1"
)
_SHARED_GPU_ENV = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # otherwise the first worker takes most of its memory
# loky mistakes JAX's import for a memory leak, and a restarted worker would compile again.
_NO_RESTART_ENV = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}
_IDLE_TIMEOUT_SECONDS = 10  # idle workers exit, so that none outlives a killed sweep
_QUEUED_PER_WORKER = 2
_QUEUED_ON_CLUSTER = 2000

RunResult = dict[str, Any] | str  # a run's columns, or its error message
_KEY_LENGTH = 32


class _CompletedRun(NamedTuple):
    columns: dict[str, Any]
    file_digests: dict[str, str]  # of the data files that it read, by path


class _SerialExecutor(Executor):
    """Runs each call synchronously in this process."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(*arguments, **options))
        return future


class _ProcessPoolExecutor(Executor):
    """A loky process pool, which needs no `__main__` guard in the user's script and is replaced if a worker dies."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._pool: Any = None

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        import loky

        environment = _SINGLE_THREAD_ENV | _SHARED_GPU_ENV | _NO_RESTART_ENV
        self._pool = loky.get_reusable_executor(self._workers, timeout=_IDLE_TIMEOUT_SECONDS, env=environment)
        try:
            return self._pool.submit(function, *arguments, **options)
        except loky.BrokenProcessPool:  # a worker died after get_reusable_executor returned
            return self.submit(function, *arguments, **options)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if self._pool is not None:
            self._pool.shutdown(kill_workers=True)


@contextmanager
def open_executor(workers: int | None, scheduler: str | None, run_count: int) -> Iterator[tuple[Executor, int]]:
    """Yield an executor, and the maximum number of runs to have submitted to it at a time."""
    if scheduler is None:
        import loky

        workers = min(loky.cpu_count() if workers is None else require_count("workers", workers), run_count)
        if workers <= 1:
            yield _SerialExecutor(), 1
            return
        with _ProcessPoolExecutor(workers) as pool:
            yield pool, _QUEUED_PER_WORKER * workers
        return
    if workers is not None:
        raise InputError("workers sizes the local pool, and a scheduler has its own; pass only one of them")
    try:
        from distributed import Client

        client = Client(scheduler, timeout=10, set_as_default=False)
    except ImportError:
        raise InputError("a scheduler needs Dask; in grapery's directory, run: pip install '.[cluster]'") from None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach the Dask scheduler {scheduler} ({error}); check that it is running") from None
    with client:
        yield client.get_executor(pure=False), _QUEUED_ON_CLUSTER


class RunSpec(NamedTuple):
    """One run: `task(**settings)` returns its result columns."""

    task: Callable[..., dict[str, Any]]
    settings: dict[str, Any]
    input_digest: str = ""  # a digest of the files and environments that it reads
    input_files: tuple[Path, ...] = ()
    prepare: Callable[[], None] | None = None  # called first, wherever the run executes
    digest_run: RunSpec | None = None  # its column `digest` extends `input_digest`; if it fails, so does this run
    records_files: bool = False  # whether it runs a user's code, whose data files only the run itself reveals

    @property
    def cache_key(self) -> str:
        """A digest of the task, its settings and inputs, and the software versions."""
        key_fields = [
            self.task.__module__,
            self.task.__name__,
            self.settings,
            self.input_digest,
            get_software_versions(),
        ]
        return hashlib.sha256(json.dumps(key_fields, sort_keys=True).encode()).hexdigest()[:_KEY_LENGTH]


class ExecutionResult(NamedTuple):
    results: list[RunResult]
    reused_count: int


def execute_runs(
    runs: Sequence[RunSpec], cache_directory: Path, workers: int | None, scheduler: str | None, progress: bool | None
) -> ExecutionResult:
    """Return each run's result, from `cache_directory` or by executing and storing it. Failures are not cached."""
    with (
        _limit_blas_threads(),  # restores this process's limits at the end
        open_executor(workers, scheduler, len(runs)) as (executor, capacity),
        ProgressBar("Running", progress) as bar,
    ):
        keys, results = _compute_keys(runs, executor, capacity)
        runs_by_key = dict(zip(keys, runs, strict=True))
        for key in runs_by_key.keys() - results.keys():
            with suppress(InputError):
                header, columns = read_npz(cache_directory / f"{key}.npz", ["run"])
                if all(hash_data_file(path) == digest for path, digest in header.get("files", {}).items()):
                    results[key] = columns
        reused_count = sum(isinstance(results.get(key), dict) for key in keys)
        missing = {key: run for key, run in runs_by_key.items() if key not in results}
        for key, result in _execute_with_retry(missing, executor, capacity):
            results[key] = result if isinstance(result, str) else result.columns
            if not isinstance(result, str):
                files = {"files": result.file_digests} if result.file_digests else {}
                write_npz(
                    cache_directory / f"{key}.npz", "run", result.columns, settings=runs_by_key[key].settings, **files
                )
            bar.update(len(results) / len(runs_by_key), f"{len(results):,} of {len(runs_by_key):,} runs")
    return ExecutionResult([results[key] for key in keys], reused_count)


def _compute_keys(runs: Sequence[RunSpec], executor: Executor, capacity: int) -> tuple[list[str], dict[str, RunResult]]:
    """Execute each distinct `digest_run`. Return every run's key, and by key the errors of those that failed."""
    digest_runs = {run.digest_run.cache_key: run.digest_run for run in runs if run.digest_run}
    digests = dict(_execute_with_retry(digest_runs, executor, capacity))
    keys = []
    failures: dict[str, RunResult] = {}
    for run in runs:
        result = digests[run.digest_run.cache_key] if run.digest_run else None
        if isinstance(result, _CompletedRun):
            run = run._replace(input_digest=run.input_digest + result.columns["digest"].item())
        keys.append(run.cache_key)
        if isinstance(result, str):
            failures[keys[-1]] = result
    return keys, failures


def _limit_blas_threads() -> threadpool_limits:
    """Limit BLAS to one thread, because its rounding depends on the thread count."""
    import scipy.linalg  # noqa: F401 (SciPy has its own BLAS, and the limit applies only to loaded libraries)

    return threadpool_limits(1)


def _execute_with_retry(
    runs: dict[str, RunSpec], executor: Executor, capacity: int
) -> Iterator[tuple[str, _CompletedRun | str]]:
    """Execute `runs`, and yield (key, result) in order of completion.

    A worker crash also fails the other submitted runs. Those are retried one at a time, to isolate the cause.
    """
    pending_keys = deque(runs)
    retry_keys: deque[str] = deque()
    running: dict[Future[_CompletedRun | str], tuple[str, bool]] = {}
    while pending_keys or retry_keys or running:
        while (pending_keys and len(running) < capacity) or (retry_keys and not running):
            is_retry = not pending_keys
            key = (retry_keys if is_retry else pending_keys).popleft()
            running[executor.submit(_execute_run, runs[key], get_software_versions())] = key, is_retry
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            key, is_retry = running.pop(future)
            if not future.cancelled() and future.exception() is None:
                yield key, future.result()
            elif is_retry:
                yield key, "its worker died twice, perhaps out of memory"
            else:
                retry_keys.append(key)


def _execute_run(run: RunSpec, expected: dict[str, str]) -> _CompletedRun | str:
    """Return the run's columns, or an error message if it raises or the worker's software versions differ."""
    try:
        versions = get_software_versions()
        if differing := [name for name, version in expected.items() if versions.get(name) != version]:
            return f"the worker has another version of {', '.join(differing)}; install the same everywhere"
        _limit_blas_threads()  # not restored here, since a Dask worker's other threads may be in a run
        if run.prepare is not None:
            run.prepare()
        with record_files() if run.records_files else nullcontext() as recorder:
            columns = {name: np.atleast_1d(column) for name, column in run.task(**run.settings).items()}
        return _CompletedRun(columns, recorder.input_digests if recorder else {})
    except Exception as error:  # a failed run must not abort the others
        if is_interrupt(error):
            raise
        return f"{type(error).__name__}: {error}"
