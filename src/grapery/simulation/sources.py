"""Opening a source (a model, a log or an environment), and choosing its sampler and its episode length limit."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from grapery import problems
from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.memory import MAX_INDEX
from grapery.core.user_functions import get_positional_parameters, get_signature
from grapery.core.validation import require_count
from grapery.io.api import is_file_source, load_with_default_discount
from grapery.io.gymnasium_models import (
    TableMismatchError,
    build_gymnasium_model,
    has_builtin_dynamics,
    is_environment,
    make_environment,
)
from grapery.logs.log import Log
from grapery.models.mdp import MDP
from grapery.models.nonstationary import is_nonstationary
from grapery.policies.adapter import unwrap_policy
from grapery.policies.tabular import Policy
from grapery.simulation.environment.discrete import DiscreteEnvSampler
from grapery.simulation.environment.spaces import (
    count_space_elements,
    get_observation_space,
    get_time_limit,
    is_vector_env,
)
from grapery.simulation.environment.truncation import AdaptiveTruncationSchedule, TruncationSchedule
from grapery.simulation.model_sampler import ModelSampler
from grapery.simulation.sampler import TabularSampler

DEFAULT_DISCOUNT = 0.99
MAX_EPISODE_STEPS = 10_000  # the default limit where an episode's full return is needed
_MIN_DEFAULT_HORIZON = 1000
_EFFECTIVE_HORIZON_MULTIPLE = 10  # the default horizon, in units of 1 / (1 - discount) steps


@contextmanager
def open_source(source: object, discount: float | None, **options: Any) -> Iterator[Any]:
    """Yield a model, a log or an environment. An environment created from its id or a factory is closed on exit."""
    if (env := call_environment_factory(source)) is not None:
        with closing(env):
            yield env
    elif isinstance(source, MDP | Log) or is_environment(source) or is_nonstationary(source):
        yield source.with_discount(discount) if isinstance(source, MDP) else source
    elif isinstance(source, str) and not is_file_source(source) and source.lower() not in problems.PROBLEMS:
        with make_environment(source, **options) as env:
            yield env
    else:
        yield load_with_default_discount(source, discount, DEFAULT_DISCOUNT, **options)


def call_environment_factory(source: object) -> Any:
    """Return the environment that `source()` creates, or None if `source` is no such function or class."""
    if not callable(source) or is_environment(source):
        return None
    try:
        get_signature(source).bind()
    except TypeError, ValueError:  # it requires an argument, as a function from the step to a model does
        return None
    created = source()
    if is_environment(created):
        return created
    if isinstance(created, MDP) and get_positional_parameters(source):
        return None
    raise InputError(
        f"the function or class returned a {type(created).__name__}; pass one that returns a Gymnasium environment"
    )


def get_source_time_limit(source: Any) -> int | None:
    return None if isinstance(source, MDP) or is_nonstationary(source) else get_time_limit(source)


def choose_horizon(source: Any, discount: float, horizon: int | None) -> int:
    """Return the step at which episodes are truncated, so that a run cannot stay in one region for ever."""
    limit = get_source_time_limit(source)
    if horizon is not None:
        return min(require_count("horizon", horizon), limit or MAX_INDEX)
    return limit or max(_compute_default_horizon(discount), MAX_EPISODE_STEPS if is_vector_env(source) else 0)


def _compute_default_horizon(discount: float) -> int:
    return int(max(_MIN_DEFAULT_HORIZON, _EFFECTIVE_HORIZON_MULTIPLE / (1 - discount) if discount < 1 else 0))


def create_truncation_schedule(source: Any, discount: float, horizon: int | None) -> TruncationSchedule:
    if horizon is None and get_source_time_limit(source) is None:
        return AdaptiveTruncationSchedule(_compute_default_horizon(discount))
    return TruncationSchedule(choose_horizon(source, discount, horizon))


def has_finite_states(source: Any) -> bool:
    """Return whether the states of a model or an environment can be enumerated."""
    return isinstance(source, MDP) or count_space_elements(get_observation_space(source)) < math.inf


def create_tabular_sampler(
    source: Any,
    discount: float,
    truncation: TruncationSchedule,
    rng: np.random.Generator,
    use_action_masks: bool = True,
) -> tuple[TabularSampler, MDP | None]:
    """Return the sampler of a source with finite states, and its model if that is known.

    A model is sampled in place of an environment only if no code of the user's could make the two differ.
    """
    if isinstance(source, MDP):
        return ModelSampler(source, truncation.horizon, rng), source
    mdp = _find_environment_model(source, discount)
    if mdp is not None and has_builtin_dynamics(source) and not source.has_wrapper_attr("action_masks"):
        has_masks = use_action_masks and hasattr(source.unwrapped, "action_mask")
        legal = _tabulate_action_masks(source, mdp) if has_masks else None
        return ModelSampler(mdp, truncation.horizon, rng, legal), mdp
    return DiscreteEnvSampler(source, truncation, rng, None if mdp is None else mdp.legal), mdp


def reject_masked_actions(sampler: TabularSampler, name: str, policy: object, table: Array) -> None:
    """Make `sampler` raise in a state whose mask excludes every action of `policy`, which `table` [S, A] tabulates.

    A `Policy` is exempt: its `act` defines a choice there, since a learned one cannot know an unvisited state's mask.
    """
    if isinstance(sampler, DiscreteEnvSampler):
        sampler.unmasked_policies.pop(name, None)
        if not isinstance(unwrap_policy(policy), Policy):
            sampler.unmasked_policies[name] = table


def _find_environment_model(env: Any, discount: float) -> MDP | None:
    """Return the model from the environment's transition table, or None if it has none that matches its steps."""
    if is_vector_env(env) or not hasattr(env.unwrapped, "initial_state_distrib"):
        return None
    try:
        return build_gymnasium_model(env, discount)
    except TableMismatchError:
        return None


def _tabulate_action_masks(env: Any, mdp: MDP) -> Array:
    return np.array([env.unwrapped.action_mask(state) for state in mdp.states]) != 0
