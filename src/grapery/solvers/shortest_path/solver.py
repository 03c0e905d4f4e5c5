"""The default method at discount 1, for a model in which every state can terminate with probability 1.

The states of a zero-reward end component share one value, that of the best exit, so each such component is merged into
one state. The quotient is solved by strongly connected components. If the bound from `error_bounds` is not tight, the
fallbacks are `plateau_bounds`, Gaussian elimination, and finally arbitrary precision.
"""

from collections.abc import Hashable, Iterator
from functools import cached_property, partial
from typing import SupportsFloat

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError, UnboundedCycleError, UndiscountedModelError
from grapery.core.labels import Labels
from grapery.linalg.graph import StronglyConnectedComponents, build_graph, find_strongly_connected_components
from grapery.models.dynamics import SparseDynamics
from grapery.models.end_components import EndComponents, find_end_components
from grapery.solvers.decomposition.advantages import bound_advantages
from grapery.solvers.decomposition.high_precision import (
    USABLE_RTOL,
    BudgetExceededError,
    HighPrecisionSolver,
    PositiveRewardCycleError,
    select_operation_budget,
)
from grapery.solvers.decomposition.proper_policy import UNASSIGNED_ROW, build_proper_policy
from grapery.solvers.decomposition.quotient import QuotientModel, build_quotient
from grapery.solvers.decomposition.solver import DecompositionSolver, SlowSweepsError, allocate_unassigned_policy
from grapery.solvers.driver import compute_target_error
from grapery.solvers.error_bounds import BoundedIterate
from grapery.solvers.shortest_path.acyclic import solve_acyclic_model
from grapery.solvers.shortest_path.error_bounds import (
    TIGHT_BOUND_RTOL,
    CoefficientErrorBounds,
    ValueEnclosure,
    bound_coefficient_errors,
    bound_values_by_gaussian_elimination,
    build_enclosure,
    is_within_rtol,
    iterate_enclosures,
    select_tighter_enclosure,
)
from grapery.solvers.shortest_path.plateau_bounds import iterate_plateau_bounds
from grapery.solvers.shortest_path.quotient_operator import expand_quotient_policy

_MIN_RTOL_IN_ROUNDOFFS = 8  # no strategy can prove a smaller error, relative to the largest value


class EpisodeTooLongError(UndiscountedModelError):
    """No error bound could be proved. `estimate` holds the values that were computed, if any."""

    estimate: BoundedIterate | None = None


class ShortestPathSolver:
    """Solves for the best total reward among the proper policies.

    `reward_errors` [S, A] bounds the rewards' absolute errors, and overrides the model's own bound. `components` are
    the model's strongly connected components, if they are already known. `original_states` holds each state's index
    in `states`, if the model is a part of a larger one.
    """

    def __init__(
        self,
        dynamics: SparseDynamics,
        states: Labels,
        components: StronglyConnectedComponents | None = None,
        reward_errors: Array | None = None,
        original_states: Array | None = None,
    ) -> None:
        assert dynamics.termination is not None
        self._dynamics = dynamics
        self._states = states
        self._original_states = original_states
        self._try_sweeps = True
        self._graph = build_graph(dynamics.rows, dynamics.shape[1])
        self._rewards = dynamics.rewards.ravel()
        self._termination = dynamics.termination.ravel()
        self._reward_errors = None if reward_errors is None else reward_errors.ravel()
        self._components = components or find_strongly_connected_components(self._graph)

    @cached_property
    def zero_reward_components(self) -> EndComponents:
        zero_reward_rows = (self._rewards == 0) & (self._termination == 0)
        return find_end_components(self._graph, zero_reward_rows, self._components)

    @cached_property
    def quotient(self) -> QuotientModel:
        """The model with each zero-reward end component merged. Raises if a row inside one has a positive reward."""
        representative = self.zero_reward_components.representative
        arrays = self._graph, self._rewards, self._termination
        quotient = build_quotient(*arrays, self._components, representative, for_sweeps=self._try_sweeps)
        if quotient.positive_loop >= 0:
            raise self._make_cycle_error(np.array([quotient.positive_loop]))
        return quotient

    @cached_property
    def _coefficient_errors(self) -> CoefficientErrorBounds:
        """The bounds for the rows of `quotient`."""
        row_errors = None if self._reward_errors is None else self._reward_errors[self.quotient.original_rows]
        return bound_coefficient_errors(self._dynamics, self.quotient.rewards, row_errors)

    def find_proper_exit_pairs(self) -> Array:
        """Return the row s*A + a by which each state, or its zero-reward component, exits under a proper policy."""
        return self.quotient.get_original_rows(self._proper_policy)

    def iterate(self, tolerance: SupportsFloat = 0.0, start: Array | None = None) -> Iterator[BoundedIterate]:
        """Yield ever tighter solutions, from the values `start` [S] if any. The last is at the precision limit."""
        if (one_pass := self._solve_if_acyclic(tolerance)) is not None:
            yield one_pass
            if one_pass.at_precision_limit:
                return
        try:
            yield from self._iterate_on_quotient(tolerance, start)
        except SlowSweepsError:  # raised before the first iterate
            self._try_sweeps = False
            for name in ("quotient", "_coefficient_errors", "_proper_policy"):  # in the old order of the states
                vars(self).pop(name, None)
            yield from self._iterate_on_quotient(tolerance, start)

    def _iterate_on_quotient(self, tolerance: SupportsFloat, start: Array | None) -> Iterator[BoundedIterate]:
        quotient = self.quotient
        solver = DecompositionSolver(quotient.model, quotient.component_offsets, try_sweeps=quotient.has_few_back_edges)
        best = None
        for best in self._iterate_strategies(solver, start, tolerance):
            if is_within_rtol(best, _MIN_RTOL_IN_ROUNDOFFS * self._coefficient_errors.roundoff):
                break
            yield self._to_iterate(best, at_precision_limit=False)
        if best is None or best.error == np.inf:
            raise self._make_failure_error(solver, best)
        yield self._to_iterate(best, at_precision_limit=True)

    def _solve_if_acyclic(self, tolerance: SupportsFloat) -> BoundedIterate | None:
        if self._components.n_components < self._graph.n_states:
            return None
        errors = bound_coefficient_errors(self._dynamics, self._rewards, self._reward_errors)
        order = self._components.order
        return solve_acyclic_model(self._graph, order, self._rewards, self._termination, errors, tolerance)

    def _get_label(self, state: int) -> Hashable:
        return self._states[state if self._original_states is None else int(self._original_states[state])]

    def _iterate_strategies(
        self, solver: DecompositionSolver, start: Array | None, tolerance: SupportsFloat
    ) -> Iterator[ValueEnclosure]:
        """Yield the tightest enclosure so far after each attempt, with the cheapest strategy first."""
        quotient = self.quotient
        errors = self._coefficient_errors
        first = best = None
        while True:
            for index, enclosure in enumerate(self._iterate_supersolution_bounds(solver, start, tolerance)):
                first = first if index else enclosure
                yield (best := select_tighter_enclosure(best, enclosure))
            if is_within_rtol(best, USABLE_RTOL) or not solver.has_used_sweeps:
                break
            # On a plateau, sweeps can select a policy whose episodes are too long to bound. Policy iteration starts
            # from short episodes instead.
            solver.try_sweeps = solver.has_used_sweeps = False
        if not is_within_rtol(best, USABLE_RTOL):
            by_elimination = bound_values_by_gaussian_elimination(quotient, errors)
            if by_elimination is not None:
                yield (best := select_tighter_enclosure(best, by_elimination))
        if not is_within_rtol(best, TIGHT_BOUND_RTOL):
            operation_budget = select_operation_budget(is_within_rtol(best, USABLE_RTOL))
            if (in_high_precision := self._solve_in_high_precision(first, operation_budget)) is not None:
                yield select_tighter_enclosure(best, in_high_precision)

    def _iterate_supersolution_bounds(
        self, solver: DecompositionSolver, start: Array | None, tolerance: SupportsFloat
    ) -> Iterator[ValueEnclosure]:
        """Yield the first solution, its refinements, and the plateau bounds if those are not tight."""
        quotient = self.quotient
        errors = self._coefficient_errors
        policy = allocate_unassigned_policy(solver.model) if start is None else self._compute_greedy_policy(start)
        refinements = iterate_enclosures(solver, quotient.rewards, errors, policy, tolerance)
        if (first := next(refinements, None)) is None:
            return
        yield (best := first)
        if first.error < np.inf and (refined := next(refinements, None)):  # an infinite error suggests a plateau
            yield (best := select_tighter_enclosure(best, refined))
        has_choices = quotient.rewards.size > policy.size
        if has_choices and not is_within_rtol(best, TIGHT_BOUND_RTOL):
            target_error = compute_target_error(tolerance, first.values)
            for enclosure in iterate_plateau_bounds(quotient, first, errors, target_error):
                yield (best := select_tighter_enclosure(best, enclosure))
                if is_within_rtol(best, TIGHT_BOUND_RTOL):
                    return
        yield from refinements

    @cached_property
    def _proper_policy(self) -> Array:
        model = self.quotient.model
        return build_proper_policy(model.graph, self.quotient.rewards, model.termination_probability)

    def _compute_greedy_policy(self, values: Array) -> Array:
        """Return each quotient state's first greedy row for `values`, which are by original state."""
        model = self.quotient.model
        v = np.empty(model.row_offsets.size - 1)
        v[self.quotient.state_map] = values
        advantages = bound_advantages(model, self.quotient.rewards, v, 0.0)[0] / model.exit_probability
        first_rows = model.row_offsets[:-1].astype(np.int64)
        max_advantages = np.repeat(np.maximum.reduceat(advantages, first_rows), np.diff(model.row_offsets))
        greedy_rows = np.where(advantages < max_advantages, UNASSIGNED_ROW, np.arange(advantages.size))
        return np.minimum.reduceat(greedy_rows, first_rows).astype(np.uint32)

    def _to_iterate(self, enclosure: ValueEnclosure, at_precision_limit: bool) -> BoundedIterate:
        """Return `enclosure` in terms of the original states and actions."""
        values = enclosure.values.take(self.quotient.state_map)
        get_policy = partial(self._expand_policy, enclosure.policy)
        return BoundedIterate(values, 0.0, enclosure.error, 2 * enclosure.error, at_precision_limit, get_policy)

    def _expand_policy(self, policy: Array) -> Array:
        exit_pairs = self.quotient.get_original_rows(policy)
        return expand_quotient_policy(self._graph, self.zero_reward_components.internal_rows, exit_pairs)

    def _solve_in_high_precision(
        self, estimate: ValueEnclosure | None, operation_budget: float
    ) -> ValueEnclosure | None:
        """Return an enclosure from decimal arithmetic, or None if that exceeds `operation_budget` or overflows."""
        quotient = self.quotient
        roundoff, probability_rtol, reward_errors = self._coefficient_errors
        # By the Markov chain tree theorem, errors in the probabilities scale each reward's contribution by this much.
        rtol = 2 * roundoff + np.expm1(2.1 * quotient.component_offsets[-1] * probability_rtol)
        reward_errors = rtol * np.abs(quotient.rewards) + 2 * reward_errors
        try:
            solver = HighPrecisionSolver(quotient.model, quotient.component_offsets, quotient.rewards, operation_budget)
            start = self._proper_policy if estimate is None else estimate.policy
            lower, upper, policy = solver.solve_for_bounds(reward_errors, start)
        except BudgetExceededError:
            return None
        except PositiveRewardCycleError as cycle:
            raise self._make_cycle_error(quotient.original_rows[cycle.rows]) from None
        return build_enclosure(np.array(lower, float), np.array(upper, float), solver.error, policy)

    def _make_failure_error(self, solver: DecompositionSolver, best: ValueEnclosure | None) -> InputError:
        """Return the error that explains why no finite bound was proved."""
        quotient = self.quotient
        if solver.cycle_rows is not None and quotient.rewards[solver.cycle_rows].max() > 0:
            return self._make_cycle_error(quotient.original_rows[solver.cycle_rows])
        if best is None:  # name a state of the largest component
            worst_state = quotient.component_offsets[np.diff(quotient.component_offsets).argmax()]
        else:
            worst_state = np.abs(best.values).argmax()
        error = make_episode_too_long_error(self._get_label(int(np.argmax(quotient.state_map == worst_state))))
        error.estimate = None if best is None else self._to_iterate(best, at_precision_limit=True)
        return error

    def _make_cycle_error(self, cycle_pairs: Array) -> UnboundedCycleError:
        """Return an error that names the state with the largest reward among `cycle_pairs`."""
        pair = int(cycle_pairs[self._rewards[cycle_pairs].argmax()])
        state = self._get_label(pair // self._dynamics.shape[1])
        return UnboundedCycleError(
            f"at discount 1 there is no finite value to certify: state {state!r} lies on a cycle that can be followed "
            "forever, and whose total reward is positive or cancels to 0; use a discount below 1, or add a cost to "
            "the cycle"
        )


def run_to_precision_limit(iterates: Iterator[BoundedIterate]) -> BoundedIterate:
    """Return the first of `iterates` that more iterations cannot improve."""
    return next(iterate for iterate in iterates if iterate.at_precision_limit)


def make_episode_too_long_error(state: Hashable) -> EpisodeTooLongError:
    return EpisodeTooLongError(
        f"at discount 1, episodes from state {state!r} can last too long for float64 to represent or certify their "
        "value; add a small termination probability to each step, by `termination` or a discount below 1"
    )
