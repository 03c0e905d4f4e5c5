"""Bellman backups through a model's functions, for the best action or for a given policy."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.user_functions import split_result
from grapery.models.equations.tracing import TracedFunction
from grapery.models.equations.variables import compute_bound_tolerance
from grapery.models.lookahead.functions import Columns, ModelFunctions
from grapery.models.lookahead.pairs import GridModel, PairBatch, build_transitions
from grapery.models.lookahead.search import Choices, Objective, find_best_actions
from grapery.policies.functions import has_step_parameter
from grapery.policies.lookahead import LookaheadPolicy
from grapery.solvers.error_bounds import BoundedIterate

if TYPE_CHECKING:
    from scipy.sparse import coo_array, csr_array

type DecisionRule = Callable[[Objective, Columns], Choices]

_LOSS_PER_ERROR = 2  # the values are within the error of both the optimum and the policy's own values


class Backup(NamedTuple):
    values: Array  # Tv [S], before the shocks are observed
    max_discount: float  # the largest mean discount of an action that was considered
    rounding_error: float
    choices: Sequence[Choices] = ()  # for each batch of points, if they were asked for


def compute_backup(
    model: GridModel,
    rule: DecisionRule,
    v: Array,
    with_choices: bool = False,
    step_reward: float | None = None,
    source: GridModel | None = None,
) -> Backup:
    """Return Tv at the states of `source`, by default the model's own. T takes the actions that `rule` chooses."""
    objective = Objective(model, v, step_reward)
    source = source or model
    values = np.zeros(source.states.size)
    max_discount = max_term = 0.0
    batch_choices = []
    for points, states, probabilities in source.iterate_points():
        choices = rule(objective, points)
        np.add.at(values, states, probabilities * choices.q)
        max_discount = choices.max_discount
        max_term = max(max_term, compute_max_magnitude(choices.q) + 2 * choices.max_cancellation)
        if with_choices:
            batch_choices.append(choices)
    rounding_error = model.roundoff * (max_term + (1 + 2 * max_discount) * compute_max_magnitude(v))
    return Backup(values, max_discount * (1 + model.roundoff), rounding_error, batch_choices)


def create_iterate(v: Array, error: float, at_precision_limit: bool) -> BoundedIterate:
    """Return `v` for the driver. Its table of actions is empty, since a policy looks ahead from the values."""
    return BoundedIterate(v, 0.0, error, _LOSS_PER_ERROR * error, at_precision_limit, partial(np.empty, 0))


def build_chain(model: GridModel, backup: Backup, discounted: bool = True) -> csr_array:
    """Return the transition matrix of the choices of `backup`. It has empty rows where Tv is -inf."""
    size = model.states.size
    blocks = []
    for (points, states, probabilities), choices in zip(model.iterate_points(), backup.choices, strict=True):
        batch = PairBatch(model, [*points, *choices.actions], discounted)
        outcomes = batch.compute_outcomes()._replace(legal=choices.q > -np.inf)
        if not discounted:  # validates the next states of the outcomes whose discount is 0
            batch.compute_q_values(outcomes, np.zeros(size))
        blocks.append(build_transitions(outcomes.successors, states, probabilities * outcomes.legal, (size, size)))
    return add_blocks(blocks, (size, size), backup.values > -np.inf)


def compute_rewards(model: GridModel, backup: Backup) -> Array:
    """Return the mean rewards [S] of the choices of `backup`, with 0 where Tv is -inf."""
    rewards = np.zeros(model.states.size)
    objective = Objective(model, np.zeros(model.states.size))
    for (points, states, probabilities), choices in zip(model.iterate_points(), backup.choices, strict=True):
        q = objective.evaluate(PairBatch(model, [*points, *choices.actions]), choices.q > -np.inf)
        np.add.at(rewards, states, probabilities * q)
    return np.where(backup.values > -np.inf, rewards, 0.0)


def add_blocks(blocks: list[coo_array], shape: tuple[int, int], row_mask: Array) -> csr_array:
    """Return the sum of `blocks`, in which the rows outside `row_mask` are empty."""
    from scipy.sparse import coo_array, csr_array

    if not blocks:
        return csr_array(shape)
    data, rows, columns = map(np.concatenate, zip(*((block.data, *block.coords) for block in blocks), strict=True))
    if not row_mask.all():
        data, rows, columns = (array[row_mask[rows]] for array in (data, rows, columns))
    return coo_array((data, (rows, columns)), shape).tocsr()


def compute_max_magnitude(values: Array) -> float:
    """Return the largest finite magnitude, or 0."""
    return float(np.abs(values).max(where=np.isfinite(values), initial=0.0))


def create_policy_rule(functions: ModelFunctions, policy: Any, step: int | None) -> DecisionRule:
    """Return the rule that follows `policy`, a `LookaheadPolicy` or a function, at `step`."""
    names = functions.actions.names
    if isinstance(policy, LookaheadPolicy):
        policy_space = policy.model.functions.space
        if any(policy_space.names[group] != functions.space.names[group] for group in ("State", "Action")):
            raise InputError("the policy's variables differ from the model's; pass a function that calls policy.act")
        return partial(_follow_policy, lambda points: policy.choose_actions(points, step)[0])
    if not callable(policy):
        raise InputError(
            f"the policy is a {type(policy).__name__}, and the model has {functions.model.nontabular_feature}; pass a "
            "function of s, or a result of solve on such a model"
        )
    takes_step = has_step_parameter(policy, 1)
    if takes_step and step is None:
        raise InputError("the policy is a function that depends on the step; pass horizon")

    def name_actions(result: object) -> dict[str, object]:
        if not (parts := split_result(result, names)):
            raise InputError(f"the policy returns {result!r:.80}; return a value for each of {', '.join(names)}")
        return dict(zip(names, parts, strict=True))

    function = (lambda s: policy(s, step)) if takes_step else policy
    traced = TracedFunction(functions.space, "policy", function, 1, name_actions)
    return partial(_follow_policy, partial(functions.call, traced, ndim=1))


def _follow_policy(act: Callable[[Columns], dict[str, Array]], objective: Objective, points: Columns) -> Choices:
    """Return the policy's choices. An illegal action is an error, unless the point has no legal one."""
    model = objective.model
    functions = model.functions
    requested = [np.broadcast_to(column, points[0].shape) for column in act(points).values()]
    actions, is_feasible = _match_actions(functions, points, requested)
    batch = PairBatch(model, [*points, *actions])
    q = objective.evaluate(batch, is_feasible)
    if (q == -np.inf).any():
        myopic = Objective(model, np.zeros(model.states.size))
        illegal = np.flatnonzero(myopic.evaluate(batch, is_feasible) == -np.inf)
        best_q = find_best_actions(myopic, [column[illegal] for column in points]).q if illegal.size else q[:0]
        for index in illegal[best_q > -np.inf][:1]:
            location = functions.describe([*points, *requested], index)
            raise InputError(f"the policy takes an illegal action at {location}; return one that the model allows")
    return objective.to_choices(actions, q)


def _match_actions(functions: ModelFunctions, points: Columns, requested: Columns) -> tuple[list[Array], Array]:
    """Return the nearest actions of the model to those `requested`, and the mask [N] of those that are equal."""
    actions = []
    is_feasible = np.ones(points[0].size, np.bool_)
    for index, (axis, column) in enumerate(zip(functions.actions.axes, requested, strict=True)):
        if index == functions.continuous_index and column.dtype.kind != "U":
            low, high = functions.compute_bounds(points)
            actions.append(column.clip(low, high))
            is_feasible &= (low <= high) & (np.abs(actions[-1] - column) <= compute_bound_tolerance(low, high))
        else:
            indices, is_off_axis = axis.find_nearest(column)
            actions.append(axis.values[indices])
            is_feasible &= ~is_off_axis
    return actions, is_feasible
