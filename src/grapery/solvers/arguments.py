"""Parsing the arguments of `solve` and `evaluate`: method defaults, priors, warm starts and tables by step."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from grapery.core.array_validation import is_sparse, require_all, to_float_array, validate_probabilities
from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.labels import find_label_indices
from grapery.methods import ControlMethod
from grapery.models.dynamics import Dynamics
from grapery.models.mdp import MDP
from grapery.models.nonstationary import NonstationaryModel
from grapery.operators.bellman import SoftBellmanOperator
from grapery.policies.actions import make_uniform_policy
from grapery.policies.adapter import to_policy_probabilities
from grapery.policies.functions import has_step_parameter

_PENALTY_RATIO = 1e6  # of a big-M penalty to the best rewards; the default beta must not depend on such a penalty


def require_model(mdp: object) -> None:
    if not isinstance(mdp, MDP):
        raise InputError(
            f"the model is a {type(mdp).__name__}; build one with gy.MDP(...) or gy.load(source, discount=...)"
        )
    mdp.require_unchanged()


def compute_reward_range(mdp: MDP) -> float:
    """Return the range of the rewards, with 0 if episodes end and without big-M penalties, or 1 if that is 0."""
    rewards = mdp.rewards[mdp.legal]
    best_rewards = mdp.rewards.max(1)
    if (sizes := np.abs(best_rewards[best_rewards != 0])).size:
        typical_size = max(np.quantile(sizes, 0.5, method="lower"), best_rewards.max())
        rewards = rewards[np.abs(rewards) <= _PENALTY_RATIO * typical_size]
    if mdp.dynamics.can_terminate:
        rewards = np.append(rewards, 0.0)
    return float(np.ptp(rewards)) or 1.0


def resolve_method_defaults(method: Any, mdp: MDP) -> Any:
    """Return `method` with the defaults that depend on the model's reward scale."""
    return method.with_model_defaults(lambda: compute_reward_range(mdp))


def build_prior_table(method: ControlMethod, mdp: MDP) -> Array:
    """Return the method's prior policy [S, A], which is uniform by default."""
    prior = method.prior
    if prior is None:
        return make_uniform_policy(mdp.legal)
    if isinstance(prior, np.ndarray | list) and np.shape(prior) == mdp.rewards.shape:
        prior = validate_probabilities(to_float_array(prior, "prior"), "prior")
        totals = prior.sum(1, keepdims=True)
        legal_prior = prior * mdp.legal  # a prior is conditioned on what is legal
        prior = legal_prior * totals / np.where(legal_prior.any(1), legal_prior.sum(1), 1)[:, None]
    table = to_policy_probabilities(prior, mdp, "prior")
    return table / table.sum(1, keepdims=True)


def create_soft_operator(
    method: ControlMethod, mdp: MDP, dynamics: Dynamics, get_terminal_states: Callable[[], Array]
) -> SoftBellmanOperator | None:
    """Return the operator of the regularised problem that `method` converges to, or None if it is unregularised."""
    if method.limit_beta < math.inf:
        bonus = method.compute_entropy_bonus(mdp.legal.sum(1))
        if bonus is not None:
            bonus[get_terminal_states()] = 0.0
        return SoftBellmanOperator(dynamics, build_prior_table(method, mdp), method.limit_beta, bonus)
    if method.prior is None:
        return None
    if (excluded_pairs := np.flatnonzero(mdp.legal & (build_prior_table(method, mdp) == 0))).size:
        raise InputError(
            f"prior{mdp.describe_pair(excluded_pairs[0])} is 0, and {method!r} converges to the plain optimum; "
            "make the prior positive, or mark the action illegal"
        )
    return None


def parse_warm_start(start: object, mdp: MDP) -> Array | None:
    """Return a warm start as a new [S] or [S, A] array of rewards, with 0 for illegal actions, infinities and NaN."""
    if start is None:
        return None
    if hasattr(start, "transfer_values"):
        start = start.transfer_values(mdp.states, "start", clamp=True)
    array = to_float_array(start, "start")
    if array.shape == mdp.shape:
        array = array.reshape(-1)
    if array.shape == mdp.dynamics.shape:
        array = np.where(mdp.legal, array, 0.0)
    elif array.shape != (mdp.n_states,):
        raise InputError(
            f"start has shape {array.shape}; pass a result, values {(mdp.n_states,)} or a table {mdp.dynamics.shape}"
        )
    array = np.where(np.isfinite(array), array, 0.0)
    require_all(np.abs(array) < 1e250, array, "start", "pass numbers below 1e250 in size")
    return mdp.apply_objective_sign(array)


def reduce_to_state_values(start: Array | None, mdp: MDP) -> Array | None:
    """Return a warm start as values [S]."""
    return start if start is None or start.ndim == 1 else np.where(mdp.legal, start, -np.inf).max(1)


def parse_warm_start_values(start: object, mdp: MDP) -> Array | None:
    return reduce_to_state_values(parse_warm_start(start, mdp), mdp)


def parse_time_dependent_table(table: Any, models: NonstationaryModel, name: str) -> Callable[[int], Any] | None:
    """Return a function from a step to its unparsed table, or None if one table serves all steps."""
    if has_step_parameter(table, 2):
        return lambda step: partial(_call_with_step, table, step)
    if isinstance(table, Mapping) and not models.is_stationary:
        return _split_mapping_by_step(table, models, name)
    if not _is_list_of_steps(table, models, name):
        return None
    if len(table) != len(models):
        raise InputError(f"{name} lists {len(table)} tables, and there are {len(models)} steps; pass one for each")
    return table.__getitem__


def _is_list_of_steps(table: Any, models: NonstationaryModel, name: str) -> bool:
    """Return whether `table` has an item for each step. An array must be [T, S, A], and nested lists go by length."""
    if not isinstance(table, list | tuple) and not (isinstance(table, np.ndarray) and table.ndim == 3):
        return False
    if isinstance(table, list | tuple) and any(map(_is_complete_table, table)):
        return True
    if len(table) != len(models):
        return False
    if _has_single_model_shape(table, models) and (np.isscalar(table[0]) or _has_single_model_shape(table[0], models)):
        raise InputError(
            f"{name} could be by step or by state, since there are {len(table)} of each; pass a function of the state, "
            "the action and the step, or one table as an array [S] or [S, A]"
        )
    return not _has_single_model_shape(table, models)


def _split_mapping_by_step(table: Mapping[Any, float], models: NonstationaryModel, name: str) -> Callable[[int], Any]:
    """Return a function from a step to the part of `table` for its states. A state need only be in some step."""
    labels = list(table)
    is_present = np.array([find_label_indices(labels, model.states) >= 0 for model in models])
    if not is_present.any(0).all():
        raise InputError(
            f"{name} names the state {labels[is_present.any(0).argmin()]!r}, which no step has; correct it"
        )
    return lambda step: {label: table[label] for label in compress(labels, is_present[step])}


def _call_with_step(function: Callable[[Any, Any, int], float], step: int, state: Any, action: Any) -> float:
    return function(state, action, step)


def _is_complete_table(item: object) -> bool:
    return callable(item) or isinstance(item, dict) or is_sparse(item) or len(getattr(item, "shape", ())) > 0


def _has_single_model_shape(table: Any, models: NonstationaryModel) -> bool:
    """Return whether `table` has a shape that the first model accepts."""
    n_states, n_actions = models[0].dynamics.shape
    try:
        return np.shape(table) in ((n_states,), (n_states, n_actions), (n_states, n_actions, n_states))
    except ValueError:  # its rows differ in length
        return False
