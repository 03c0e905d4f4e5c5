"""A model on a grid of states, and the outcomes, Q values and transitions of batches of its pairs."""

from collections.abc import Iterator
from copy import copy
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from grapery.core.array_validation import MAX_REWARD
from grapery.core.arrays import UNIT_ROUNDOFF, Array, make_read_only
from grapery.core.errors import InputError
from grapery.core.grid import VariableGrid
from grapery.models.equations.end_flag import require_boolean_flag
from grapery.models.equations.factors import compute_strides
from grapery.models.equations.tracing import END_FLAG_OUTPUT
from grapery.models.equations.transition_factors import describe_off_axis
from grapery.models.lookahead.functions import Columns, ModelFunctions, to_numbers
from grapery.models.lookahead.kernels import (
    OFF_GRID,
    IntervalLocator,
    Successors,
    add_continuation_values,
    locate_intervals,
)

if TYPE_CHECKING:
    from scipy.sparse import coo_array

_OUTCOMES_PER_BATCH = 2**16  # keeps a batch's arrays in the cache
_OPERATIONS_PER_CORNER = 10


class PointBatch(NamedTuple):
    columns: Columns
    states: Array  # the index of each point's state
    probabilities: Array  # of each point's observed shocks


class Outcomes(NamedTuple):
    """The outcomes of N pairs under W combinations of shocks. Tables are [W or 1, N or 1]."""

    legal: Array  # [N]
    rewards: Array  # to maximise
    probabilities: Array
    discounts: Array  # 0 where the episode ends
    mean_discounts: Array  # [N or 1]
    successors: Successors


class QValues(NamedTuple):
    q: Array
    max_discount: float  # the largest mean discount of a legal pair that was evaluated
    max_cancellation: float  # the largest mean of the smaller of a reward's positive and negative parts


class GridModel:
    """A model's functions with a grid of states, which may be coarser than the model's own.

    Attributes:
        batch_size: how many points to evaluate at once, with all their finite actions.
        roundoff: bounds the error of a backup, relative to the magnitudes of its terms.
    """

    def __init__(self, functions: ModelFunctions, states: VariableGrid) -> None:
        self.functions = functions
        self.states = states
        self.strides = compute_strides(states.shape)
        self.locators = {
            index: IntervalLocator.from_axis(axis, self.strides[index])
            for index, axis in enumerate(states.axes)
            if axis.continuous
        }
        self.terminal_mask = functions.compute_terminal_mask(list(states.get_columns(np.arange(states.size)).values()))
        self.batch_size = max(_OUTCOMES_PER_BATCH // (functions.shock_count * functions.finite_actions[0].size), 1)
        self.pairs_per_batch = self.batch_size * functions.finite_actions[0].size
        term_count = functions.shock_count + functions.observation_probabilities.size + len(functions.reward_names)
        self.roundoff = 4 * (term_count + _OPERATIONS_PER_CORNER * 2 ** len(self.locators)) * UNIT_ROUNDOFF

    def apply_objective_sign(self, values: Array) -> Array:
        """Convert between the rewards that solvers maximise and the user's units."""
        return 0 - values if self.functions.model.minimize else values

    def select_states(self, mask: Array) -> GridModel:
        """Return a model in which the states outside `mask` [S] are terminal, so that a backup skips them."""
        other = copy(self)
        other.terminal_mask = self.terminal_mask | ~mask
        return other

    def iterate_points(self) -> Iterator[PointBatch]:
        """Yield the points of the states that are not terminal, in order."""
        active_states = np.flatnonzero(~self.terminal_mask)
        probabilities = self.functions.observation_probabilities
        point_count = active_states.size * probabilities.size
        for start in range(0, point_count, self.batch_size):
            rows, draws = np.divmod(np.arange(start, min(start + self.batch_size, point_count)), probabilities.size)
            yield PointBatch(self.get_points(active_states[rows], draws), active_states[rows], probabilities[draws])

    def get_points(self, states: Array, draws: Array) -> Columns:
        """Return the points at indices [N] of states and of combinations of observed shocks."""
        return [*self.states.get_columns(states).values(), *(column[draws] for column in self.functions.observations)]


class PairBatch:
    """N pairs. Their continuous action can be replaced, which keeps the tables that do not depend on it."""

    def __init__(self, model: GridModel, columns: Columns, discounted: bool = True) -> None:
        self._discounted = discounted
        self._model = model
        self._functions = model.functions
        self._columns = list(columns)
        self._probabilities: Array | None = None
        self._finite_offsets: Array | None = None
        self._weighting: tuple[Array, Array, Array] | None = None
        self._strides = np.array([locator.stride for locator in model.locators.values()], np.int64)
        self._finite_axes = [index for index in range(len(model.strides)) if index not in model.locators]
        dependencies = self._functions.step.dependencies
        used_axes = frozenset().union(*(dependencies[self._functions.next_state_names[i]] for i in self._finite_axes))
        self._keeps_offsets = not self._functions.uses_continuous_action(used_axes)
        self._keeps_probabilities = not self._functions.uses_continuous_action(self._functions.probability_axes)
        self._keeps_weighting = not self._functions.uses_continuous_action(self._functions.weight_axes)

    def set_continuous_action(self, values: Array) -> None:
        assert self._functions.continuous_index is not None
        self._columns[len(self._functions.point_axes) + self._functions.continuous_index] = values
        self._probabilities = self._probabilities if self._keeps_probabilities else None
        self._weighting = self._weighting if self._keeps_weighting else None
        self._finite_offsets = self._finite_offsets if self._keeps_offsets else None

    def compute_outcomes(self) -> Outcomes:
        functions, columns = self._functions, self._columns
        outputs = functions.call(functions.step, [*columns, *functions.shocks])
        next_states = [outputs[name] for name in functions.next_state_names]
        if self._probabilities is None:
            self._probabilities = functions.compute_probabilities(columns)
        if self._finite_offsets is None:
            self._finite_offsets = self._compute_finite_offsets(next_states)
        if self._weighting is None:
            self._weighting = self._compute_weighting(self._probabilities, outputs.get(END_FLAG_OUTPUT))
        legal = reduce(np.logical_and, functions.compute_legal_masks(columns), np.ones((1, columns[0].size), np.bool_))
        rewards = add_reward_terms(list_reward_terms(functions, outputs))
        discounts, mean_discounts, weights = self._weighting
        successors = Successors(weights, self._finite_offsets, *self._locate(next_states), self._strides)
        return Outcomes(legal[0], rewards, self._probabilities, discounts, mean_discounts, successors)

    def _compute_weighting(self, probabilities: Array, end_flag: Array | None) -> tuple[Array, Array, Array]:
        """Return the discounts, their means and their products with `probabilities`."""
        discounts = self._functions.compute_discounts(self._columns) if self._discounted else np.ones((1, 1))
        if end_flag is not None:
            require_boolean_flag(end_flag)
            discounts = np.where(end_flag, 0.0, discounts)
        weights = probabilities * np.where((discounts >= 0) & (discounts < np.inf), discounts, np.nan)
        np.copyto(weights, 0.0, where=probabilities == 0)
        return discounts, weights.sum(0), np.ascontiguousarray(weights)

    def _compute_finite_offsets(self, next_states: Columns) -> Array:
        offsets = np.zeros((1, 1), np.int64)
        for index in self._finite_axes:
            indices, is_off_axis = self._model.states.axes[index].find_nearest(next_states[index])
            offsets = offsets + np.where(is_off_axis, OFF_GRID, indices * self._model.strides[index])
        return np.ascontiguousarray(offsets)

    def _locate(self, next_states: Columns) -> tuple[Array, Array]:
        """Return the `cell_offsets` and the `upper_weights` of `Successors`."""
        locators = self._model.locators
        shape = np.broadcast_shapes((1, 1), *(next_states[index].shape for index in locators))
        offsets, weights = np.zeros(shape, np.int64), np.empty((len(locators), *shape))
        for (index, locator), axis_weights in zip(locators.items(), weights, strict=True):
            values = next_states[index] if next_states[index].shape == shape else next_states[index] + np.zeros(shape)
            values = make_read_only(to_numbers(values, self._functions.next_state_names[index]).reshape(-1))
            locate_intervals(locator, values, offsets.reshape(-1), axis_weights.reshape(-1))
        return offsets, weights

    def compute_q_values(self, outcomes: Outcomes, v: Array) -> QValues:
        """Return E[r + g v(s')], of shape [N]. Raise InputError if a legal pair has an invalid outcome."""
        means, magnitudes = _compute_mean_rewards(outcomes)
        q = np.zeros(outcomes.legal.size)
        add_continuation_values(outcomes.successors, make_read_only(v.view()), q)
        is_legal = outcomes.legal & (means != -np.inf)
        with np.errstate(invalid="ignore"):
            q = np.where(is_legal, q + means, -np.inf)
            cancellation = 0.0 if len(outcomes.rewards) == 1 else _find_max(magnitudes - np.abs(means), is_legal) / 2
        if not (q.max() < np.inf and _find_max(magnitudes, is_legal) <= MAX_REWARD):
            is_invalid = is_legal & ~((q < np.inf) & (magnitudes <= MAX_REWARD))
            raise InputError(next(self._describe_invalid_outcomes(outcomes, int(is_invalid.argmax()))))
        return QValues(q, _find_max(outcomes.mean_discounts, is_legal), cancellation)

    def _describe_invalid_outcomes(self, outcomes: Outcomes, pair: int) -> Iterator[str]:
        functions = self._functions
        outputs = functions.call(functions.step, [*self._columns, *functions.shocks])

        def get_column(table: Array) -> Array:
            return np.broadcast_to(table, (functions.shock_count, outcomes.legal.size))[:, pair]

        probabilities = get_column(outcomes.probabilities)
        if np.isnan(probabilities).any():
            location = functions.describe(self._columns, pair)
            yield f"a shock's probabilities are invalid at {location}; return numbers from 0 to 1 that sum to 1"
        for shock in np.flatnonzero(probabilities).tolist():
            location = functions.describe(self._columns, pair, shock)
            if not abs(reward := get_column(outcomes.rewards)[shock]) <= MAX_REWARD:
                name, value = ("cost", -reward) if functions.model.minimize else ("reward", reward)
                yield f"the {name} is {value} at {location}; return a finite number, or rule the action out with legal="
            if not 0 <= (discount := get_column(outcomes.discounts)[shock]) < np.inf:
                yield f"discount is {discount} at {location}; return a finite number that is not negative"
            for axis, name in zip(self._model.states.axes, functions.next_state_names, strict=True):
                next_value = get_column(outputs[name])[shock : shock + 1]
                if discount and (axis.find_intervals if axis.continuous else axis.find_nearest)(next_value)[-1].any():
                    yield describe_off_axis(axis, next_value.item(), location)
        yield f"the values overflow at {functions.describe(self._columns, pair)}; use smaller rewards or discounts"


def _compute_mean_rewards(outcomes: Outcomes) -> tuple[Array, Array]:
    """Return the means [N or 1] of the rewards and of their magnitudes. A possible -inf makes the first -inf."""
    if len(outcomes.rewards) == 1:
        return outcomes.rewards[0], np.abs(outcomes.rewards[0])
    with np.errstate(invalid="ignore"):
        terms = np.where(outcomes.probabilities == 0, 0.0, outcomes.probabilities * outcomes.rewards)
        return np.where((terms == -np.inf).any(0), -np.inf, terms.sum(0)), np.abs(terms).sum(0)


def _find_max(values: Array, mask: Array) -> float:
    """Return the greatest of `values` [N or 1] within `mask` [N], or 0."""
    return float(values.max() if mask.all() else np.where(mask, values, 0.0).max())


def list_reward_terms(functions: ModelFunctions, outputs: dict[str, Array]) -> list[Array]:
    """Return the terms of the reward to maximise, among the `outputs` of `step`."""
    terms = [to_numbers(outputs[name], f"in step(s, a, w), {name}") for name in functions.reward_names]
    return [-term for term in terms] if functions.model.minimize else terms


def add_reward_terms(terms: Columns) -> Array:
    """Return the sum of `terms`, which is -inf wherever one of them is, even if another is NaN."""
    if len(terms) == 1:
        return terms[0]
    with np.errstate(invalid="ignore"):
        total = reduce(np.add, terms)
    if np.isnan(total).any():
        return np.where(reduce(np.logical_or, map(np.isneginf, terms)), -np.inf, total)
    return total


def build_transitions(successors: Successors, rows: Array, row_weights: Array, shape: tuple[int, int]) -> coo_array:
    """Return the matrix to which pair n adds `row_weights[n]` times its discounted distribution, in row `rows[n]`.

    The pairs of positive weight must have been validated.
    """
    from scipy.sparse import coo_array

    weights = (successors.weights * row_weights)[None]
    columns = (successors.finite_offsets + successors.cell_offsets)[None]
    for stride, upper_weights in zip(successors.strides, successors.upper_weights, strict=True):
        weights = np.concatenate([weights * (1 - upper_weights), weights * upper_weights])
        columns = np.concatenate([columns, columns + stride])
    is_entry = weights > 0
    coordinates = tuple(np.broadcast_to(indices, weights.shape)[is_entry] for indices in (rows, columns))
    return coo_array((weights[is_entry], coordinates), shape).tocsr().tocoo()
