"""The tasks that a sweep's workers execute: one run, and the digest of the model that a run depends on."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from grapery.analysis.api import analyze
from grapery.analysis.noise import create_noise_model
from grapery.experiments.cache_keys import hash_script
from grapery.experiments.data_dependencies import hash_reachable_data
from grapery.io.api import load, load_with_default_discount
from grapery.io.files import resolve_input_path
from grapery.io.gymnasium_models import Environment, is_environment, list_wrapper_chain
from grapery.io.npz.container import serialize_labels
from grapery.io.scripts import load_equations
from grapery.learning.api import learn, open_learning_source
from grapery.learning.equations.results import LearnedPolicy
from grapery.learning.policy_loading import load_policy_argument
from grapery.learning.settings import OPTION_SPECS, POLICY_SETTINGS
from grapery.methods import create_method
from grapery.models.equations.specification import EquationModel
from grapery.models.mdp import MDP
from grapery.simulation.equations.api import simulate
from grapery.simulation.equations.fingerprint import compute_equations_digest
from grapery.simulation.equations.stepper import Stepper
from grapery.simulation.sources import DEFAULT_DISCOUNT
from grapery.solvers.api import solve

POLICY_OPTIONS = ("policy", *POLICY_SETTINGS)
DIRECTORY_OPTIONS = tuple(name for name, setting in OPTION_SPECS.items() if setting.option_type is Path)


def _assign_run_directories(options: dict[str, Any], run_settings: object) -> dict[str, Any]:
    """Return `options`, with each directory replaced by a subdirectory that is unique to the run."""
    subdirectory = hashlib.sha256(json.dumps(run_settings, sort_keys=True).encode()).hexdigest()[:12]
    return {name: Path(value, subdirectory) if name in DIRECTORY_OPTIONS else value for name, value in options.items()}


def run_sweep_task(
    verb: str, problem: dict[str, Any], method: dict[str, Any], options: dict[str, Any], seed: int | None
) -> dict[str, Any]:
    """Execute one run of a grid, and return its result columns."""
    options = _assign_run_directories(options, [problem, method, options, seed])
    method_instance = create_method(**method) if method else None
    problem = dict(problem)
    source = problem.pop("source")
    discount = problem.pop("discount", None)
    options = {
        name: load_policy_argument(value) if name in POLICY_OPTIONS else value for name, value in options.items()
    }
    if verb == "simulate":
        needs_discount = not options.get("average") and "horizon" not in options
        result = simulate(
            load_equations(source, discount, problem, needs_discount), seed=seed, progress=False, **options
        )
        return result.to_summary_row()
    if verb == "learn":
        with open_learning_source(source, discount, **problem) as simulator:
            learned = learn(simulator, method_instance, seed=seed, discount=discount, progress=False, **options)
        return learned.to_columns() if isinstance(learned, LearnedPolicy) else learned.history
    mdp = load(source, discount, **problem)
    if verb == "analyze":
        errors = create_noise_model(*(options.pop(name, None) for name in ("noise", "bias", "samples")))
        return analyze(mdp, method_instance, errors=errors, seed=seed, progress=False, **options).to_columns()
    solution = solve(mdp, method_instance, **options)
    return {name: getattr(solution, name) for name in ("value", "value_error", "policy_loss", "iterations")}


def compute_input_digest(verb: str, problem: dict[str, Any], policy_scripts: list[str]) -> dict[str, str]:
    """Hash the model or environment that a user's code builds, and the data of the policies from scripts."""
    parameters = dict(problem)
    source, discount = parameters.pop("source"), parameters.pop("discount", None)
    digests = [hash_reachable_data(load_policy_argument(script)) for script in policy_scripts]
    if verb == "simulate":
        digests.append(_hash_equations(load_equations(source, discount, parameters, needs_discount=False), source))
    elif verb != "learn":
        model = load_with_default_discount(source, discount, DEFAULT_DISCOUNT, **parameters)
        digests.append(_hash_tables(model, source, is_sampled=verb == "analyze"))
    else:
        with open_learning_source(source, discount, **parameters) as model:
            if isinstance(model, EquationModel):
                digests.append(_hash_equations(model, source))
            elif is_environment(model):
                with open_learning_source(source, discount, **parameters) as second_env:
                    digests.append(_hash_environment(model, second_env))
            else:
                digests.append(_hash_tables(model, source, is_sampled=True))
    return {"digest": "".join(digests)}


def _hash_code(model: object, source: str) -> str:
    """Hash the functions of a script's model by their source, and by the data that they refer to."""
    return hash_script(resolve_input_path(source)) + hash_reachable_data(model)


def _hash_equations(model: EquationModel, source: str) -> str:
    return compute_equations_digest(Stepper(model)) + _hash_code(model, source)


def _hash_environment(env: Environment, second_env: Environment) -> str:
    """Hash the data of an environment after a reset, except attributes that vary between instances, such as times."""

    def hash_attributes(instance: Environment) -> set[str]:
        instance.reset(seed=0)
        return {
            hash_reachable_data([name, value])
            for layer in list_wrapper_chain(instance)
            for name, value in (vars(layer) | {"class": type(layer)}).items()
            if name not in ("env", "spec")  # the next layer, and the registration, which has its own digest
        }

    return hash_reachable_data(hash_attributes(env) & hash_attributes(second_env))


def _hash_tables(model: Any, source: str, is_sampled: bool) -> str:
    digest = hashlib.sha256()
    for mdp in [model] if isinstance(model, MDP) else model:
        arrays = [mdp.initial, mdp.terminal]
        metadata = [
            mdp.compute_digest() if mdp.factors is None else None,
            repr(mdp),
            mdp.discount,
            serialize_labels(mdp.states),
            serialize_labels(mdp.actions),
        ]
        if mdp.timing is not None:
            arrays.append(mdp.durations)
        if mdp.rewards_vary_by_outcome:
            arrays += mdp.outcomes
        if mdp.factors is not None:  # a table's shape says which variables it depends on
            arrays += mdp.factors.list_arrays()
            metadata += [factor.targets for factor in mdp.factors.transitions]
        if is_sampled and (mdp.has_averaged_rewards or mdp.has_merged_rewards):
            metadata.append(_hash_code(mdp, source))  # the tables lack the rewards' spread
        digest.update(json.dumps([metadata, [array.shape for array in arrays]], default=repr).encode())
        for array in arrays:
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
