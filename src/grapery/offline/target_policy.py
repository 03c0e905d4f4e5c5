"""The target policy of off-policy evaluation, as probabilities on a log.

`policies.adapter` classifies the policy and parses its decisions. This module adds what is specific to a log: it need
not contain every state or action that the policy names, and a function may take its rows of features.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.labels import Labels, find_label_indices, find_near_duplicates, format_label_preview
from grapery.core.memory import require_memory
from grapery.core.user_functions import get_positional_parameters
from grapery.logs.imputation import impute_next_states
from grapery.logs.log import Log, is_categorical
from grapery.offline.evaluation_states import EvaluationStates
from grapery.offline.row_functions import RowFunctionCaller, parse_decisions
from grapery.policies.actions import compute_softmax
from grapery.policies.adapter import (
    TIME_DEPENDENT_FORMS,
    ClassifiedPolicy,
    PolicyForm,
    classify_policy,
    find_action_index,
    get_policy_horizon,
    to_step_policy_lookup,
    to_tabular_policy,
)
from grapery.policies.parametric import ParametricPolicy
from grapery.policies.tabular import Policy

_FUNCTION_FORMS = (PolicyForm.FUNCTION, PolicyForm.STEP_FUNCTION)
_FEATURE_FORMS = (PolicyForm.FEATURE, PolicyForm.STEP_FEATURE)


def depends_on_step(policy: object, log: Log) -> bool:
    return _classify_on_log(policy, log).form in TIME_DEPENDENT_FORMS


def _classify_on_log(policy: object, log: Log) -> ClassifiedPolicy:
    """Return the policy's form. A function with a parameter per column is rejected, or it would receive the step."""
    classified = classify_policy(policy, log.actions)
    if classified.form in _FUNCTION_FORMS:
        parameters = get_positional_parameters(classified.value)
        required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
        if len(required) > 2 or set(required[1:]) & {*log.feature_names, *log.state_names}:
            raise InputError(
                f"the policy takes {', '.join(required)}; its first argument is the whole state or row, its second "
                "the step"
            )
    return classified


# Logs with states


def tabulate_on_log(log: Log, policy: object) -> tuple[Log, Array]:
    """Return the log with the policy's other actions added to its labels, and the policy's probabilities [T, S, A].

    T is 1 unless the policy depends on the step. A state that the policy omits has a row of zeros.
    """
    classified = _classify_on_log(policy, log)
    shape = 1, len(log.states), len(log.actions)
    if classified.form is PolicyForm.UNIFORM:
        return log, np.full(shape, 1 / len(log.actions))
    if classified.form is PolicyForm.ACTION:
        tables = np.zeros(shape)
        tables[..., find_action_index(classified.value, log.actions, "policy")] = 1
        return log, tables
    if not log.has_states:
        raise InputError("this log has features and no states; pass the policy as one action, or a function of a row")
    logged_states = np.unique(log.state)
    step_policies = [_tabulate_step(item, log, logged_states) for item in _list_step_policies(classified, log)]
    for step_policy in step_policies:
        log = _add_actions(log, step_policy.action_labels)
    byte_count = 8 * len(step_policies) * len(log.states) * len(log.actions)
    require_memory(byte_count, "the policy's table", "group the states into fewer labels, or load columns as features")
    tables = np.array([step_policy.align_probabilities(log.states, log.actions) for step_policy in step_policies])
    _require_actions_in_reached_states(log, tables)
    return log, tables


def _list_step_policies(classified: ClassifiedPolicy, log: Log) -> list[object]:
    if (get_step_policy := to_step_policy_lookup(classified)) is None:
        return [classified]
    return list(map(get_step_policy, range(get_policy_horizon(classified) or log.step.max() + 1)))


def _tabulate_step(policy: object, log: Log, logged_states: Array) -> Policy:
    """Return a stationary policy as a `Policy` with labels."""
    classified = classify_policy(policy)
    if classified.form in (PolicyForm.PARAMETRIC, PolicyForm.FEATURE):
        raise InputError("this policy acts on features; name them with load_log(..., features=[...]) or --feature")
    is_function = classified.form is PolicyForm.FUNCTION
    if is_function:
        classified = replace(classified, value=partial(_call_on_state, classified.value))
    tabular = to_tabular_policy(classified, log.states, log.actions, "policy", logged_states)
    if is_function and (tabular.actions < 0).all():
        raise InputError(
            f"the policy has no action for any of the states {format_label_preview(log.states)}; pass a function of "
            "one state"
        )
    return tabular if tabular.labelled else _add_labels(tabular, log)


def _call_on_state(function: Callable[[Any], object], state: object) -> object:
    """Return `function(state)`, or None if a lookup fails, which is an error only if the policy reaches `state`."""
    try:
        return function(state)
    except LookupError:
        return None
    except (TypeError, AttributeError) as error:
        raise InputError(
            f"the policy fails on the state {state!r} ({error}); for a function of other columns, name them with "
            "load_log(..., features=[...])"
        ) from error


def _require_actions_in_reached_states(log: Log, tables: Array) -> None:
    """Raise if the policy omits a state that it reaches from a start state along the logged transitions."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import breadth_first_order

    last_step = len(tables) - 1
    step = np.minimum(log.step, last_step)
    is_omitted = tables.sum(2)[step, log.state] == 0
    if not is_omitted.any():
        return
    nodes = step * len(log.states) + log.state
    next_nodes = np.minimum(step + 1, last_step) * len(log.states) + log.next_state
    is_edge = (tables[step, log.state, log.action] > 0) & log.complete_mask & ~log.terminated
    root = len(tables) * len(log.states)  # an extra node, with an edge to each start state
    tails = np.append(nodes[is_edge], np.full(log.n_episodes, root))
    heads = np.append(next_nodes[is_edge], nodes[log.episode_start_rows])
    graph = csr_array((np.ones(tails.size), (tails, heads)), (root + 1, root + 1))
    is_reached = np.isin(nodes, breadth_first_order(graph, root)[0])
    for row in np.flatnonzero(is_omitted & is_reached)[:1]:
        state = log.states[log.state[row]]
        raise InputError(f"the policy has no action for state {state!r}, which it reaches in the log; add one")


def _add_actions(log: Log, actions: Labels) -> Log:
    """Return the log with those of `actions` that it lacks appended to its labels, unless they look like typos."""
    indices = find_label_indices(actions, log.actions)
    new_actions = [action for action, index in zip(actions, indices, strict=True) if index < 0]
    if len(new_actions) == len(actions) and set(map(type, actions)) != set(map(type, log.actions)):
        raise InputError(
            f"the policy has the actions {format_label_preview(actions)}; use the log's labels: "
            f"{format_label_preview(log.actions)}"
        )
    labels = [*log.actions, *new_actions]
    for logged_index, new_index in find_near_duplicates(labels):
        if logged_index < len(log.actions) <= new_index:
            raise InputError(
                f"the policy has the action {labels[new_index]!r}, and the log {labels[logged_index]!r}; spell it alike"
            )
    return replace(log, actions=labels) if new_actions else log


def _add_labels(policy: Policy, log: Log) -> Policy:
    """Label an array in the log's order; or by index, if the log's labels count from 0 and skip some integers."""
    is_zero_based = 0 in (log.states[0], log.actions[0])

    def choose_labels(count: int, labels: Labels, name: str, is_count_exact: bool) -> Labels:
        are_indices = is_zero_based and all(type(label) is int and label >= 0 for label in labels)
        if is_count_exact and count == len(labels):
            return labels
        if are_indices and (labels[-1] < count or (not is_count_exact and labels[-1] < len(labels))):
            return range(max(count, len(labels)))
        if not is_count_exact and not are_indices and count <= len(labels):
            return labels
        raise InputError(
            f"the policy is an array for {count} {name}, and the log has {len(labels)}: "
            f"{format_label_preview(labels)}; label it with gy.Policy(table, states=..., actions=...)"
        )

    states = choose_labels(len(policy.states), log.states, "states", True)
    actions = choose_labels(len(policy.action_labels), log.actions, "actions", not policy.is_from_indices)
    return Policy(policy.actions if policy.is_from_indices else policy.probabilities, states, actions)


# Logs with features


def compute_state_probabilities(states: EvaluationStates, policy: object) -> tuple[Log, Array]:
    """Return the log with the policy's other actions added, and the policy's probabilities [M, A] at `states`."""
    log = states.log
    classified = _classify_on_log(policy, log)
    value = classified.value
    is_timed = classified.form in TIME_DEPENDENT_FORMS
    if classified.form in _FEATURE_FORMS:
        log = _add_actions(log, value.action_labels)
        probabilities = value.probabilities(states.schema.decode_matrix(states.x), states.step if is_timed else None)
        return log, _reorder_actions(probabilities, value.action_labels, log)
    if classified.form is PolicyForm.PARAMETRIC:
        _require_numeric_features(log, "this policy")
        log = _add_actions(log, value.action_labels)
        return log, _compute_parametric_probabilities(value, log, states.x[:, : len(log.feature_names)])
    if classified.form in _FUNCTION_FORMS:
        return log, RowFunctionCaller(value, states, is_timed, log.actions).compute_probabilities()
    log, tables = tabulate_on_log(log, classified)
    probabilities = tables[np.minimum(states.step, len(tables) - 1), states.state]
    return log, np.where(probabilities.any(1, keepdims=True), probabilities, 1 / len(log.actions))


def compute_row_probabilities(log: Log, policy: object) -> tuple[Log, Array, Array]:
    """Return the log, and the policy's probabilities [N, A] at each row's state and at its successor."""
    _require_numeric_features(log, "a network")
    states = EvaluationStates(impute_next_states(log))
    log, pi = compute_state_probabilities(states, policy)
    return log, pi[: len(log)], pi[states.next_index]


def make_feature_policy_function(policy: object, log: Log) -> Callable[[Array], Array]:
    """Return a function from features [N, D] to probabilities [N, A] in the order of the log's actions."""
    classified = classify_policy(policy, log.actions)
    if classified.form is PolicyForm.PARAMETRIC:
        return partial(_compute_parametric_probabilities, classified.value, log)
    return lambda features: compute_state_probabilities(
        EvaluationStates(_build_one_step_log(log, features)), classified
    )[1]


def _compute_parametric_probabilities(policy: ParametricPolicy, log: Log, features: Array) -> Array:
    return _reorder_actions(compute_softmax(policy.score_rows(features), policy.beta), policy.action_labels, log)


def _reorder_actions(probabilities: Array, actions: Labels, log: Log) -> Array:
    """Return `probabilities` of `actions` with a column for each of the log's actions."""
    return probabilities @ np.eye(len(log.actions))[find_label_indices(actions, log.actions)]


def _require_numeric_features(log: Log, subject: str) -> None:
    assert log.features is not None and log.next_features is not None
    missing_counts = (np.isnan(log.features) | np.isnan(log.next_features)).sum(0)
    for name, labels, missing_count in zip(log.feature_names, log.categories, missing_counts, strict=True):
        if is_categorical(labels) or missing_count:
            raise InputError(
                f"{subject} needs numeric features without missing values, unlike {name!r}; impute or omit that column"
            )


def _build_one_step_log(log: Log, features: Array) -> Log:
    """Return a log with the labels of `log`, and one terminal step for each row of `features`."""
    zeros = np.zeros(len(features), np.int32)
    is_true = np.ones(len(features), np.bool_)
    columns = zeros, zeros, zeros, zeros, is_true, is_true, ~is_true, None
    return Log([None], log.actions, *columns, features, features, log.feature_names)


# Columns


def is_action_column(policy: object, log: Log) -> bool:
    """Return whether `policy` is a vector with an entry for each row, and not for each state or step."""
    if not hasattr(policy, "__array__") and not (isinstance(policy, list) and log.is_one_step):
        return False
    if hasattr(policy, "columns") or (isinstance(policy, list) and not all(map(np.isscalar, policy))):
        return False
    shape = np.shape(cast("ArrayLike", policy))
    if len(shape) != 1:
        return False
    has_row_count = shape[0] in (len(log), log.table_row_count)
    if log.has_states and shape[0] == len(log.states):
        return has_row_count and log.is_one_step and _resolve_ambiguous_vector(policy, log)
    return has_row_count or (not log.has_states and shape[0] > len(log.actions))


def _resolve_ambiguous_vector(vector: Any, log: Log) -> bool:
    """Return whether a vector is a column, where the log has as many states as rows. Raise if that is ambiguous."""
    entries = np.asarray(vector)
    if is_series := hasattr(vector, "iloc"):
        index = vector.index
        if not index.equals(log.table_index) and list(index) != list(range(len(index))):
            return False  # labelled by state
        state_positions = find_label_indices(log.states, list(index))
        if state_positions.min() < 0:
            return True
        entries = entries[state_positions]
    elif entries.dtype.kind not in "iuf":  # by state, an array holds action indices
        return True
    are_entries_labels = is_series or list(log.actions) == list(range(len(log.actions)))
    if are_entries_labels and np.array_equal(entries[log.state], log.align_column(vector)):
        return False
    raise InputError(
        f"the policy has {len(entries):,} entries, and the log has that many rows and that many states; pass a mapping "
        "by state, such as dict(zip(table['state'], column)) for a column, or dict(zip(log.states, actions))"
    )


def parse_action_column(column: Any, log: Log, name: str) -> Array:
    """Return the probabilities [N, A] of a column with an action for each row."""
    if not log.is_one_step:
        raise InputError(
            f"{name} is a column of actions, which needs a log of single steps; pass a function of a row, or load the "
            "log with one_step=True"
        )
    return parse_decisions(log.align_column(column, name).tolist(), log.actions, name)


def compute_row_mask(states: EvaluationStates, selection: Any, name: str) -> Array:
    """Return the mask [N] of a one-step log's rows, from a function of a row or from a Boolean column."""
    if callable(selection):
        return RowFunctionCaller(selection, states, False, (False, True), name).compute_probabilities()[:, 1] > 0
    if np.ndim(selection) != 1 or (mask := states.log.align_column(selection, name)).dtype != np.bool_:
        raise InputError(f"{name} is {selection!r:.40}; pass a function of a row, or a Boolean for each row")
    return mask
