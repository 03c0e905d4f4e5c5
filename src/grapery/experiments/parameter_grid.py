"""Parameter grids: the validation of a sweep's TOML file, and its expansion into runs."""

import itertools
import json
import math
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from grapery.core.errors import InputError
from grapery.core.validation import require_count
from grapery.experiments.cache_keys import EnvRegistration, hash_script
from grapery.experiments.runner import RunSpec
from grapery.experiments.sweep_tasks import (
    POLICY_OPTIONS,
    compute_input_digest,
    run_sweep_task,
)
from grapery.io.api import is_file_source
from grapery.io.files import PathLike, hash_file, parse_script_reference, require_file, resolve_input_path
from grapery.learning.settings import OPTION_SPECS
from grapery.methods import create_method, parse_method
from grapery.methods.base import ANALYZE, LEARN, SOLVE
from grapery.problems import PROBLEMS

OPTIONS_BY_VERB = {
    "solve": ("tolerance", "max_iterations", "horizon", "average", "reach", "avoid"),
    "learn": ("steps", "policy", *OPTION_SPECS),
    "analyze": ("iterations", "policy", "behavior", "noise", "bias", "samples"),
    "simulate": ("policy", "baseline", "episodes", "horizon", "warmup", "average"),
}
CURVE_COLUMNS_BY_VERB = {
    "solve": ("iterations", "value_error"),
    "learn": ("step", "value", "error", "greedy_return", "return"),
    "analyze": ("iteration", "error"),
    "simulate": ("steps", "value"),
}

MAX_RUN_COUNT = 1_000_000
_GRID_KEYS = ("verb", "seeds", "options", "problems", "methods")
_LIST_VALUED_PARAMETERS = ("weights", "desc", "initial", "network")
_OPERATIONS_BY_VERB = {"solve": SOLVE, "learn": LEARN, "analyze": ANALYZE}
_STRING_PARAMETERS = ("source", "sheet", "initial")  # strings that may resemble numbers
_BOOLEAN_STRINGS = ("true", "false")
_NUMBER_PATTERN = re.compile(r"\s*[-+]?(inf|[\d_]*\.?\d+(e[-+]?\d+)?)\s*", re.IGNORECASE)


class RunFactory:
    """Creates runs, resolving paths relative to the grid's directory and adding file digests to the cache key.

    Code can read any input, so where code builds a model, the key has the digest of the model and not of the code.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        # Cached, because every run repeats these calls.
        self._require_file = cache(lambda name: require_file(resolve_input_path(name)))
        self._hash_file = cache(lambda file: hash_script(file) if file.suffix == ".py" else hash_file(file))
        self._get_registration = cache(EnvRegistration)

    def create_run(self, settings: dict[str, Any]) -> RunSpec:
        problem = dict(settings["problem"])
        options = dict(settings["options"])
        input_names = []
        registration = None
        if is_file_source(problem["source"]):
            problem["source"] = self._resolve_path("source", problem["source"])
            input_names.append(problem["source"])
        elif problem["source"].lower() not in PROBLEMS:
            registration = self._get_registration(problem["source"])
        for name in POLICY_OPTIONS:
            if options.get(name, "uniform") != "uniform":
                options[name] = self._resolve_path(name, options[name])
                input_names.append(options[name])
        files = tuple(map(self._require_file, input_names))
        verb = settings["verb"]
        is_script = parse_script_reference(problem["source"]) is not None
        digest = "".join(map(self._hash_file, files[1:] if is_script else files))
        if registration and verb == "learn":
            digest += registration.digest
        scripts = list(filter(parse_script_reference, map(options.get, POLICY_OPTIONS)))
        digest_run = None
        if is_script or registration or scripts:
            arguments = {"verb": verb, "problem": problem, "policy_scripts": scripts}
            digest_run = RunSpec(compute_input_digest, arguments, prepare=registration)
        settings = settings | {"problem": problem, "options": options}
        records_files = digest_run is not None and verb != "solve"  # the tables are all that `solve` uses
        return RunSpec(run_sweep_task, settings, digest, files, registration, digest_run, records_files)

    def _resolve_path(self, option: str, name: object) -> str:
        if not isinstance(name, str):
            raise InputError(f"{option} is {name!r}; pass a name in quotes")
        return str(self._directory / Path(name).expanduser())


def expand_axes(**axes: Any) -> list[dict[str, Any]]:
    """Return the Cartesian product of the arguments. A list or range is an axis, and other values are constants."""
    values_by_axis = {name: _parse_axis(name, value) for name, value in axes.items()}
    _check_run_count(math.prod(map(len, values_by_axis.values())))
    return [dict(zip(values_by_axis, values, strict=True)) for values in itertools.product(*values_by_axis.values())]


def _parse_axis(name: str, value: object) -> Sequence[object]:
    """Return the values of one axis. For a list-valued parameter, only a list of lists is an axis."""
    if not isinstance(value, list | range):
        return [value]
    if not value:
        raise InputError(f"{name} is an empty list, which leaves no runs; add a value")
    return [value] if name in _LIST_VALUED_PARAMETERS and not isinstance(value[0], list) else value


def _check_run_count(run_count: int) -> None:
    if run_count > MAX_RUN_COUNT:
        raise InputError(f"the grid has {run_count:,} runs, and the limit is {MAX_RUN_COUNT:,}; split it")


def read_grid(source: PathLike | Mapping[str, Any]) -> list[RunSpec]:
    """Return the runs of a TOML file, or of a mapping with the same structure."""
    if isinstance(source, Mapping):
        return _expand_grid(_to_builtin_types(source), Path.cwd())
    file = require_file(source)
    try:
        return _expand_grid(tomllib.loads(file.read_text("utf-8-sig")), file.resolve().parent)
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise InputError(f"{file} is not TOML in UTF-8 ({error}); correct it") from None
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def _to_builtin_types(value: Any) -> Any:
    """Return `value` with NumPy scalars and arrays converted to built-in types, and paths to strings."""
    if isinstance(value, Mapping):
        return {name: _to_builtin_types(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_to_builtin_types(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _expand_grid(grid: Mapping[str, Any], directory: Path) -> list[RunSpec]:
    if unknown := [key for key in grid if key not in _GRID_KEYS]:
        raise InputError(f"there is no key {unknown[0]!r}; the keys are {', '.join(_GRID_KEYS)}")
    verb = grid.get("verb")
    if not isinstance(verb, str) or verb not in OPTIONS_BY_VERB:
        raise InputError(f'verb is {verb!r}; write verb = "solve", "simulate", "learn" or "analyze"')
    problems = _expand_tables(grid, "problems", "source")
    for problem in problems:
        _check_problem(problem)
    runs = expand_axes(
        problem=problems,
        method=_expand_methods(grid, verb),
        options=_expand_options(grid, verb),
        seed=_parse_seeds(grid),
    )
    factory = RunFactory(directory)
    return [factory.create_run(settings | {"verb": verb}) for settings in runs]


def _expand_tables(grid: Mapping[str, Any], key: str, required_key: str) -> list[dict[str, Any]]:
    """Return the expanded combinations of the tables `grid[key]`. A string abbreviates {required_key: string}."""
    tables = grid.get(key)
    tables = tables if isinstance(tables, list) else [tables]
    tables = [{required_key: table} if isinstance(table, str) else table for table in tables]
    if not all(isinstance(table, Mapping) and required_key in table for table in tables):
        raise InputError(
            f'{key} is {grid.get(key)!r}; pass one or more [[{key}]] tables, each with {required_key} = "..."'
        )
    return [combination for table in tables for combination in expand_axes(**table)]


def _check_problem(problem: dict[str, Any]) -> None:
    source = problem["source"]
    if not isinstance(source, str):
        raise InputError(f"source is {source!r}; pass a name in quotes")
    is_environment = not is_file_source(source) and source.lower() not in PROBLEMS
    has_custom_parameters = is_environment or parse_script_reference(source) is not None
    for name, value in problem.items():
        is_quoted_boolean = isinstance(value, str) and value.lower() in _BOOLEAN_STRINGS
        may_be_string = name in _STRING_PARAMETERS or (
            has_custom_parameters and name != "discount" and not is_quoted_boolean
        )
        _check_value(name, value, reject_quoted=not may_be_string)


def _expand_methods(grid: Mapping[str, Any], verb: str) -> list[dict[str, Any]]:
    if "methods" not in grid:
        return [{}]
    if verb == "simulate":
        raise InputError("methods has no effect on simulate; omit it, and list the policies in [options]")
    methods = _expand_tables(grid, "methods", "name")
    for method in methods:
        for name, value in method.items():
            _check_value(name, value, reject_quoted=True)
        parse_method(_OPERATIONS_BY_VERB[verb], create_method(**method | {"name": str(method["name"])}))
    return methods


def _expand_options(grid: Mapping[str, Any], verb: str) -> list[dict[str, Any]]:
    options = grid.get("options", {})
    if not isinstance(options, Mapping) or any(name not in OPTIONS_BY_VERB[verb] for name in options):
        raise InputError(f"options is {options!r}; for {verb}, [options] can hold {', '.join(OPTIONS_BY_VERB[verb])}")
    if verb == "simulate" and "policy" not in options:
        raise InputError('simulate needs a policy; in [options], write policy = "FILE.py:NAME", a file or "uniform"')
    combinations = expand_axes(**options)
    for combination in combinations:
        for name, value in combination.items():
            _check_value(name, value, name not in POLICY_OPTIONS)
    return combinations


def _check_value(name: str, value: object, reject_quoted: bool) -> None:
    """Require a JSON value; with `reject_quoted`, also reject a string that spells a number or a Boolean."""
    try:
        json.dumps(value, sort_keys=True)
    except TypeError:
        raise InputError(f"{name} is {value!r}, which a run cannot record; pass numbers, text or lists") from None
    if not reject_quoted or not isinstance(value, str):
        return
    if value.lower() in _BOOLEAN_STRINGS or _NUMBER_PATTERN.fullmatch(value):
        raise InputError(f"{name} is the text {value!r}; write it without quotes, as {name} = {value.lower().strip()}")


def _parse_seeds(grid: Mapping[str, Any]) -> Sequence[int] | None:
    if grid["verb"] == "solve":
        if "seeds" in grid:
            raise InputError("seeds has no effect on solve; for random models, set seed = [0, 1, ...] in the problem")
        return None
    seeds = grid.get("seeds", 1)
    if not isinstance(seeds, list | range):
        _check_value("seeds", seeds, reject_quoted=True)
        return range(require_count("seeds", seeds))
    _check_run_count(len(seeds))
    return list(dict.fromkeys(require_count("a seed", seed, 0) for seed in seeds))
