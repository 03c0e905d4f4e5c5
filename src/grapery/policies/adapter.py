"""The policy adapter, which interprets every form of a user's policy for every function that takes one.

`classify_policy` determines the form. The other functions convert it to what a source needs:

- a model: `to_policy_table` and `to_policy_probabilities`;
- other finite states, as in a discrete environment or a log: `to_tabular_policy` and `tabulate_sampler_policy`;
- continuous observations: `parse_observation_policy`;
- equations of any size: `parse_batch_policy` in `simulation/equations/policies.py`;
- a finite horizon: `to_step_policy_lookup`, whose result at each step goes to one of the above.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain
from typing import Any, Protocol, runtime_checkable

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.grid import VariableGrid
from grapery.core.labeled_data import convert_pandas_to_mapping
from grapery.core.labels import Labels, build_label_index, find_label_indices, format_label_preview, to_builtin
from grapery.core.user_functions import evaluate_at_labels, evaluate_on_grid
from grapery.core.validation import require_count
from grapery.models.mdp import MDP
from grapery.models.policy_average import compress_policy_table
from grapery.policies.actions import get_action_ranges, make_masked_action_error, make_uniform_policy, restrict_to_legal
from grapery.policies.functions import (
    MIN_REPEATED_CALLS,
    Decision,
    DecisionParser,
    call_without_draws,
    has_step_parameter,
    require_repeatable,
)
from grapery.policies.lookahead import LookaheadPolicy
from grapery.policies.observation_encoding import (
    EncodedObservation,
    ObservationLayout,
    ObservationPolicy,
    to_feature_vector,
)
from grapery.policies.parametric import ParametricPolicy
from grapery.policies.tabular import Policy
from grapery.policies.time_dependent import TimedPolicy
from grapery.policies.tree_based import FeaturePolicy

type StepPolicyLookup = Callable[[int], object]  # from a time step to a stationary policy, in any form

_TRANSITION_ATOL = 1e-14  # on the L1 distance between the transition rows of two equivalent actions


class PolicyForm(Enum):
    UNIFORM = auto()
    ACTION = auto()  # one action's label, for every state
    TABLE = auto()  # a `Policy`, an array, a mapping, or a pandas series or frame
    FUNCTION = auto()  # of a state, an observation or a log's rows
    PARAMETRIC = auto()
    FEATURE = auto()  # a `FeaturePolicy` that is stationary, or at one step
    STEP_SEQUENCE = auto()  # a `TimedPolicy`, or a list with a policy for each step
    STEP_FUNCTION = auto()
    STEP_FEATURE = auto()


TIME_DEPENDENT_FORMS = (PolicyForm.STEP_SEQUENCE, PolicyForm.STEP_FUNCTION, PolicyForm.STEP_FEATURE)


@dataclass(frozen=True)
class ClassifiedPolicy:
    form: PolicyForm
    value: Any  # its type depends on `form`
    step: int | None = None  # at which a time-dependent `FeaturePolicy` is evaluated


class FiniteSource(Protocol):
    """The labels of finite states and actions, and the mask [S, A] of legal actions."""

    @property
    def states(self) -> Labels: ...

    @property
    def actions(self) -> Labels: ...

    @property
    def legal(self) -> Array: ...


@runtime_checkable
class VariablePolicy(Protocol):
    """A policy over named variables, as `learn` finds for equations. Its class is in a higher layer."""

    def tabulate_actions(self, mdp: MDP, state_indices: Array) -> Array:
        """Return its legal choices at `state_indices`, as indices into the actions of `mdp`."""


# Classification


def unwrap_policy(policy: object) -> object:
    """Return the policy of a result, or the fitted policy whose method `act` this is, or else `policy` itself."""
    owner = getattr(policy, "__self__", None)
    if getattr(policy, "__name__", None) == "act" and getattr(owner, "fitted_on", None):
        return owner
    has_labels_as_attributes = hasattr(policy, "columns") or hasattr(policy, "iloc")
    return policy if has_labels_as_attributes else getattr(policy, "policy", policy)


def classify_policy(policy: object, actions: Labels = ()) -> ClassifiedPolicy:
    """Return the form of `policy`. A tuple is one action if it is among `actions`, and otherwise an array."""
    if isinstance(policy, ClassifiedPolicy):
        return policy
    policy = unwrap_policy(policy)
    return ClassifiedPolicy(_find_form(policy, actions), policy)


def _find_form(policy: object, actions: Labels) -> PolicyForm:
    match policy:
        case str("uniform"):
            return PolicyForm.UNIFORM
        case str() | int() | float() | np.generic() | Enum():
            return PolicyForm.ACTION
        case ParametricPolicy():
            return PolicyForm.PARAMETRIC
        case FeaturePolicy():
            return PolicyForm.STEP_FEATURE if policy.timed else PolicyForm.FEATURE
        case TimedPolicy():
            return PolicyForm.STEP_SEQUENCE
        case list() | tuple() if policy and all(map(_is_complete_policy, policy)):
            return PolicyForm.STEP_SEQUENCE
        case tuple() if len(actions) and find_label_indices([to_builtin(policy)], actions)[0] >= 0:
            return PolicyForm.ACTION
        case _ if callable(policy):
            return PolicyForm.STEP_FUNCTION if has_step_parameter(policy, 1) else PolicyForm.FUNCTION
    return PolicyForm.TABLE


def _is_complete_policy(item: object) -> bool:
    """Return whether `item` of a list is one step's policy, as opposed to one state's entry in an array."""
    return callable(item) or isinstance(unwrap_policy(item), Policy | FeaturePolicy | Mapping)


def _classify_stationary(policy: object, states: Labels, actions: Labels, name: str) -> ClassifiedPolicy:
    is_index_array = isinstance(policy, tuple) and len(policy) == len(states)
    classified = classify_policy(policy, () if is_index_array else actions)
    if classified.form in TIME_DEPENDENT_FORMS:
        raise InputError(
            f"{name} depends on the step; pass one step's policy, as in policy.at(0), or use evaluate, collect or score"
        )
    return classified


def find_action_index(action: object, actions: Labels, name: str) -> int:
    """Return the index of the action that a policy of the form `ACTION` takes."""
    if (index := int(find_label_indices([to_builtin(action)], actions)[0])) < 0:
        raise InputError(
            f"{name} is {action!r}; pass one of the actions ({format_label_preview(actions)}), 'uniform', a mapping "
            "or a function, or read a file with gy.load_policy"
        )
    return index


# Finite horizons


def get_policy_horizon(policy: object) -> int | None:
    """Return the number of steps of a policy over a horizon or of a list of policies, and None for other forms."""
    if isinstance(unwrapped := unwrap_policy(policy), LookaheadPolicy):
        return unwrapped.horizon
    classified = classify_policy(policy)
    return len(classified.value) if classified.form is PolicyForm.STEP_SEQUENCE else None


def to_step_policy_lookup(policy: object) -> StepPolicyLookup | None:
    """Return a function from a step to its policy, or None if `policy` is stationary."""
    classified = classify_policy(policy)
    value = classified.value
    match classified.form:
        case PolicyForm.STEP_SEQUENCE:
            return value.at if isinstance(value, TimedPolicy) else value.__getitem__
        case PolicyForm.STEP_FUNCTION:
            return lambda step: lambda state: value(state, step)
        case PolicyForm.STEP_FEATURE:
            return lambda step: ClassifiedPolicy(PolicyForm.FEATURE, value, step)
    return None


def resolve_policy_horizon(policy: object, horizon: int | None) -> int | None:
    """Return the policy's number of steps if it has one, and otherwise `horizon`."""
    step_count = get_policy_horizon(policy)
    if step_count is None:
        return horizon
    if horizon is not None and require_count("horizon", horizon) != step_count:
        raise InputError(f"horizon is {horizon}, and the policy has {step_count} steps; omit horizon")
    return step_count


# Finite states


def to_tabular_policy(
    policy: object, states: Labels, actions: Labels, name: str, state_indices: Array, legal: Array | None = None
) -> Policy:
    """Return a stationary policy as a `Policy`, which the caller aligns with `states` and `actions`.

    A table keeps its own labels. Other forms are evaluated at `state_indices` only, and have no action elsewhere.
    `legal` [S, A] is the mask for the forms that take one: "uniform" and a parametric policy.
    """
    classified = _classify_stationary(policy, states, actions, name)
    if classified.form is PolicyForm.TABLE:
        return _parse_table(classified.value, actions, name)
    if classified.form is PolicyForm.FUNCTION:
        return _tabulate_function(classified.value, states, actions, name, state_indices)
    if classified.form is PolicyForm.ACTION:
        action_indices = np.full(len(states), -1)
        action_indices[state_indices] = find_action_index(classified.value, actions, name)
        return Policy.create_unvalidated(action_indices, states, actions)
    labels = [states[index] for index in state_indices.tolist()]
    if classified.form is PolicyForm.FEATURE:
        actions = classified.value.action_labels
        rows = classified.value.probabilities(_to_feature_rows(labels, states, classified.value), classified.step)
    else:
        masks = np.ones((len(labels), len(actions)), np.bool_) if legal is None else legal[state_indices]
        compute_probabilities = parse_observation_policy(classified, name, actions)
        rows = [
            compute_probabilities(EncodedObservation(label, np.zeros(0), mask))
            for label, mask in zip(labels, masks, strict=True)
        ]
    table = np.zeros((len(states), len(actions)))
    table[state_indices] = rows
    return Policy.create_unvalidated(table, states, actions)


def _parse_table(table: Any, actions: Labels, name: str) -> Policy:
    if isinstance(table, Policy):
        return table
    if isinstance(table, VariablePolicy):
        raise InputError(
            f"{name} was learned from equations, and acts on their variables; pass that model as the source"
        )
    if {"state", "action"} <= set(getattr(table, "columns", ())):
        raise InputError(f"{name} is a table with the columns state and action; read it with gy.load_policy")
    if not isinstance(table := convert_pandas_to_mapping(table, name), Mapping):
        return Policy(table)
    decisions = list(map(DecisionParser(actions, name).parse, table.values()))
    return _build_policy(decisions, list(table), np.arange(len(table)), actions)


def _tabulate_function(
    function: Callable[[Any], object], states: Labels, actions: Labels, name: str, state_indices: Array
) -> Policy:
    """Return the policy from one call on arrays if the labels are grids that allow it, or else one call per state."""
    probe_indices = state_indices[:: max(state_indices.size // MIN_REPEATED_CALLS, 1)]
    require_repeatable(lambda: _call_at_states(function, states, probe_indices), name, probe_indices.size)
    if isinstance(states, VariableGrid) and isinstance(actions, VariableGrid):
        array_results = evaluate_on_grid(function, [states], actions.names, f"{name}(s)")
        if array_results is not None:
            variables = [array_results.fill_undefined(variable) for variable in actions.names]
            return _build_grid_policy(variables, states, actions, name, state_indices)
    results = call_without_draws(lambda: _call_at_states(function, states, state_indices), name)
    parser = DecisionParser(actions, name)
    decisions: list[Decision] = []
    try:
        for result in results:
            decisions.append(parser.parse(result))
    except InputError as error:
        raise InputError(f"in state {states[state_indices[len(decisions)]]!r}, {error}") from None
    return _build_policy(decisions, states, state_indices, actions)


def _call_at_states(function: Callable[[Any], object], states: Labels, state_indices: Array) -> list[object]:
    if isinstance(states, VariableGrid):
        return evaluate_at_labels(function, [states], [state_indices])
    results = map(function, [states[index] for index in state_indices.tolist()])
    return [result if result.__class__ in (int, str) else copy(result) for result in results]  # it may reuse a buffer


def _build_policy(decisions: Sequence[Decision], states: Labels, state_indices: Array, actions: Labels) -> Policy:
    """Return the policy with `decisions` at `state_indices`. Its action labels are those that the decisions name."""
    is_stochastic = any(issubclass(cls, Mapping) for cls in set(map(type, decisions)))
    distributions = [item if isinstance(item, Mapping) else {item: 1.0} for item in decisions] if is_stochastic else []
    labels = dict.fromkeys(chain.from_iterable(distributions) if is_stochastic else decisions)
    if None in labels and None not in actions:
        del labels[None]
    action_labels: list[Any] = list(labels) or [actions[0]]
    table: Array
    if is_stochastic:
        table = np.zeros((len(states), len(action_labels)), object)  # `Policy` checks that the entries are numbers
        table[state_indices] = [[weights.get(label, 0.0) for label in action_labels] for weights in distributions]
    else:
        columns = build_label_index(action_labels)
        table = np.full(len(states), -1)
        table[state_indices] = [columns.get(decision, -1) for decision in decisions]
    return Policy(table, states, action_labels)


def _build_grid_policy(
    variables: list[Array], states: VariableGrid, actions: VariableGrid, name: str, state_indices: Array
) -> Policy:
    """Return the policy whose action variables have the values `variables`, which broadcast to the state grid."""
    action_indices = np.broadcast_to(actions.find_indices_from_columns(variables), states.shape).flatten()
    for state in state_indices[action_indices[state_indices] < 0][:1].tolist():
        action = ", ".join(repr(np.broadcast_to(values, states.shape).flat[state].item()) for values in variables)
        raise InputError(
            f"{name} takes {action} in state {states[state]!r}; use one of {format_label_preview(actions)}"
        )
    return Policy.create_unvalidated(np.maximum(action_indices, 0), states, actions)


def _to_feature_rows(labels: list[Any], states: Labels, policy: FeaturePolicy) -> object:
    """Return the parts of the state labels as columns: by name if the policy's columns are variables, else in order."""
    rows = [list(label) if isinstance(label, tuple) else [label] for label in labels]
    if isinstance(states, VariableGrid) and set(policy.columns.names) <= set(states.names):
        return dict(zip(states.names, zip(*rows, strict=True), strict=True))
    return rows


def tabulate_sampler_policy(policy: object, sampler: FiniteSource, mdp: MDP | None, name: str) -> Array:
    """Return the probabilities [S, A] of `policy` in the states of `sampler`, whose model is `mdp` if that is known."""
    classified = _classify_stationary(policy, sampler.states, sampler.actions, name)
    if classified.form is PolicyForm.UNIFORM:
        return make_uniform_policy(sampler.legal)
    if mdp is not None:
        return to_policy_probabilities(classified, mdp, name)
    states, actions = sampler.states, sampler.actions
    tabular = to_tabular_policy(classified, states, actions, name, np.arange(len(states)), sampler.legal)
    table = tabular.align_probabilities(states, actions, name)
    if (omitted := np.flatnonzero(~table.any(1))).size:
        raise InputError(f"{name} has no action for the observation {states[omitted[0]]!r}; add one")
    return table


# Models


def wrap_policy_table(mdp: MDP, policy_table: Array) -> Policy:
    """Return a table that this library computed as a `Policy` with the labels of `mdp`."""
    return Policy.create_unvalidated(policy_table, mdp.states, mdp.actions)


def parse_model_policy(policy: object, mdp: MDP, name: str = "policy") -> Policy:
    return wrap_policy_table(mdp, to_policy_table(policy, mdp, name))


def to_policy_table(policy: object, mdp: MDP, name: str = "policy") -> Array:
    """Return action indices [S] if `policy` is deterministic, and otherwise probabilities [S, A]."""
    classified = _classify_stationary(policy, mdp.states, mdp.actions, name)
    if classified.form is PolicyForm.UNIFORM:
        return compress_policy_table(make_uniform_policy(mdp.legal))
    tabular = _tabulate_on_model(classified, mdp, name)
    if not tabular.deterministic or (actions := _align_actions(tabular, mdp)) is None:
        return compress_policy_table(to_policy_probabilities(tabular, mdp, name))
    if (is_illegal := np.isneginf(mdp.dynamics.get_rewards(None, actions))).any():
        state = int(is_illegal.argmax())
        raise _make_illegal_action_error(state * mdp.n_actions + int(actions[state]), mdp, name)
    return actions


def to_policy_probabilities(policy: object, mdp: MDP, name: str = "policy") -> Array:
    """Return probabilities [S, A]. An omitted state is uniform if it is terminal or its actions are equivalent."""
    classified = _classify_stationary(policy, mdp.states, mdp.actions, name)
    legal = mdp.legal
    if classified.form is PolicyForm.UNIFORM:
        return make_uniform_policy(legal)
    table = _tabulate_on_model(classified, mdp, name).align_probabilities(mdp.states, mdp.actions, name)
    if (illegal_pairs := np.flatnonzero((table > 0) & ~legal)).size:
        raise _make_illegal_action_error(illegal_pairs[0], mdp, name)
    omitted = np.flatnonzero(~table.any(1))
    table[omitted] = make_uniform_policy(legal[omitted])
    nonterminal = np.setdiff1d(omitted, mdp.terminal)
    if nonterminal.size and (required := _find_states_with_distinct_actions(mdp, nonterminal)).size:
        raise InputError(
            f"{name} has no action for state {mdp.states[required[0]]!r}, where the choice matters; add one"
        )
    return table


def _tabulate_on_model(classified: ClassifiedPolicy, mdp: MDP, name: str) -> Policy:
    table = classified.value
    if classified.form is PolicyForm.TABLE and not isinstance(table, VariablePolicy):
        # On a grid of shape (S, 1) with one action, indices are all 0 and probabilities all 1.
        is_grid_shaped = isinstance(table, np.ndarray) and table.shape == mdp.shape
        if is_grid_shaped and not (table.shape == (mdp.n_states, mdp.n_actions) and table.any()):
            table = table.reshape(-1)
        return _parse_table(table, mdp.actions, name)
    nonterminal = np.delete(np.arange(mdp.n_states), mdp.terminal)
    if isinstance(table, VariablePolicy):
        actions = np.full(mdp.n_states, -1)
        actions[nonterminal] = table.tabulate_actions(mdp, nonterminal)
        return wrap_policy_table(mdp, actions)
    legal = mdp.legal if classified.form is PolicyForm.PARAMETRIC else None  # an equations model builds it on demand
    return to_tabular_policy(classified, mdp.states, mdp.actions, name, nonterminal, legal)


def _align_actions(policy: Policy, mdp: MDP) -> Array | None:
    """Return the model's action indices [S] without an [S, A] table, or None if a state is omitted or mismatched."""
    if policy.labelled:
        rows = policy.locate_states(mdp.states)
        model_indices = np.append(find_label_indices(policy.action_labels, mdp.actions), -1)
        actions = np.where(rows < 0, -1, model_indices[policy.actions[rows]])
    elif policy.is_from_indices and len(policy.states) == mdp.n_states and len(policy.action_labels) <= mdp.n_actions:
        actions = policy.actions.copy()
    else:
        return None
    if isinstance(mdp.states, VariableGrid):
        actions[mdp.terminal] = np.maximum(actions[mdp.terminal], 0)
    return actions if actions.min() >= 0 else None


def _find_states_with_distinct_actions(mdp: MDP, states: Array) -> Array:
    """Return those of `states` in which a legal action differs from the first in reward or transitions."""
    legal = mdp.legal[states]
    positions, actions = np.nonzero(legal)
    pairs = states[positions] * mdp.n_actions + actions
    first_pairs = (states * mdp.n_actions + legal.argmax(1))[positions]
    rows = mdp.dynamics.to_sparse().rows
    differences = rows.select(pairs).to_scipy(mdp.n_states) - rows.select(first_pairs).to_scipy(mdp.n_states)
    transitions_differ = abs(differences).sum(1) > _TRANSITION_ATOL
    rewards_differ = mdp.rewards.flat[pairs] != mdp.rewards.flat[first_pairs]
    return states[positions[transitions_differ | rewards_differ]]


def _make_illegal_action_error(pair: int, mdp: MDP, name: str) -> InputError:
    return InputError(f"{name}{mdp.describe_pair(pair)} is illegal in the model; choose a legal action")


# Continuous observations


def parse_observation_policy(
    policy: object,
    name: str,
    actions: Labels,
    takes_features: bool = False,
    *,
    layout: ObservationLayout | None = None,
    allows_draws: bool = False,
) -> ObservationPolicy:
    """Return a function from an encoded observation to probabilities [A], conditioned on a legal action.

    Args:
        takes_features: whether a user's function takes the feature vector instead of the observation.
        layout: flattens a nested observation into the columns of a `FeaturePolicy`, as `collect` does.
        allows_draws: whether a function may draw its action. It is called at every step, so its episodes have the
            right distribution, but the probabilities that are recorded for its actions are wrong.
    """
    classified = _classify_stationary(policy, (), actions, name)
    value = classified.value
    if classified.form is PolicyForm.UNIFORM:
        return lambda encoded: make_uniform_policy(encoded.legal)
    if classified.form is PolicyForm.PARAMETRIC:
        if list(value.action_labels) != list(actions):
            raise _make_action_mismatch_error(value.action_labels, actions, name)
        mask_shape = [len(factor) for factor in get_action_ranges(value.action_labels)]
        return lambda encoded: value(encoded.observation, encoded.legal.reshape(mask_shape))
    function = _to_observation_function(classified, actions, name, layout)
    is_user_function = classified.form is PolicyForm.FUNCTION
    parser = DecisionParser(actions, name)
    call_count = 0

    def compute_probabilities(encoded: EncodedObservation) -> Array:
        nonlocal call_count
        argument = encoded.vector if takes_features and is_user_function else encoded.observation
        probabilities = parser.to_probabilities(function(argument))
        call_count += 1
        is_check_due = is_user_function and not allows_draws and call_count.bit_count() == 1  # O(log n) checks
        if is_check_due and probabilities.max() == 1:
            require_repeatable(lambda: [function(argument)], name, MIN_REPEATED_CALLS)
        if not probabilities @ encoded.legal:
            raise make_masked_action_error(name, encoded.observation)
        return probabilities if encoded.legal.all() else restrict_to_legal(probabilities, encoded.legal)

    return compute_probabilities


def _to_observation_function(
    classified: ClassifiedPolicy, actions: Labels, name: str, layout: ObservationLayout | None
) -> Callable[[Any], object]:
    """Return a function from an observation to a result that `DecisionParser` accepts."""
    value = classified.value
    if classified.form is PolicyForm.FUNCTION:
        return value
    if classified.form is PolicyForm.ACTION:
        action = actions[find_action_index(value, actions, name)]
        return lambda _: action
    is_feature_policy = classified.form is PolicyForm.FEATURE
    if not is_feature_policy and not (isinstance(value, Policy) and isinstance(value.states, VariableGrid)):
        raise InputError(
            f"{name} is a {type(value).__name__} over finite states, and the observations are continuous; pass a "
            "function from an observation to an action or to probabilities"
        )
    columns = find_label_indices(value.action_labels, actions)
    if (columns < 0).any():
        raise _make_action_mismatch_error(value.action_labels, actions, name)

    def compute_probabilities(observation: object) -> Array:
        if is_feature_policy:
            vector = to_feature_vector(observation, None) if layout is None else layout.flatten(observation)
            probabilities = value.probabilities(vector[None], classified.step)[0]
        else:
            probabilities = value.compute_probabilities(observation)
        return np.bincount(columns, probabilities, len(actions))

    return compute_probabilities


def _make_action_mismatch_error(policy_actions: Labels, actions: Labels, name: str) -> InputError:
    return InputError(
        f"{name} has the actions {format_label_preview(policy_actions)}; pass a policy with these actions: "
        f"{format_label_preview(actions)}"
    )
