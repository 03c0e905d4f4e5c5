"""The Bellman equation that a method solves, and the iterates of each named method with their error bounds.

The equation is regularized or not, and discounted or undiscounted (a stochastic shortest path problem).
"""

import math
from collections.abc import Callable, Iterator
from copy import copy
from functools import cached_property, partial
from typing import SupportsFloat

import numpy as np

from grapery.core.arrays import UNIT_ROUNDOFF, Array
from grapery.core.errors import InputError, UndiscountedModelError
from grapery.core.labels import Labels
from grapery.methods import CVI, OptimisticMethod
from grapery.models.dynamics import Dynamics, induce_process, induce_sparse_reward_process
from grapery.operators.action_elimination import create_greedy_operator
from grapery.operators.bellman import (
    BellmanBackup,
    BellmanOperator,
    SoftBellmanOperator,
    compute_difference_range,
    summarize_backup,
)
from grapery.operators.method_updates import ConservativeIterate, CriticIterate, OptimisticUpdate
from grapery.solvers.convergence import MAX_POLICY_ITERATIONS, StallCounter
from grapery.solvers.error_bounds import BoundedIterate, bound_policy_loss, compute_error_bounds
from grapery.solvers.policy_iteration import iterate_adaptive_policy_iteration
from grapery.solvers.refinement import Refiner
from grapery.solvers.shortest_path.dead_ends import (
    TerminationAnalysis,
    analyze_termination,
    reject_zero_reward_cycle_policy,
)
from grapery.solvers.shortest_path.magnitude_bounds import enclose_by_magnitude
from grapery.solvers.shortest_path.quotient_operator import QuotientBellmanOperator
from grapery.solvers.shortest_path.soft import iterate_soft_shortest_path, reject_positive_entropy_cycles
from grapery.solvers.shortest_path.solver import ShortestPathSolver, run_to_precision_limit


class FixedPointProblem:
    """The equation v = Tv, where T is `soft_operator` if there is one, and otherwise the optimality operator.

    Attributes:
        dynamics: the model. At discount 1 its absorbing states and dead ends are terminal, so iterates are 0 there.
        termination_analysis: set only at discount 1.
    """

    termination_analysis: TerminationAnalysis

    def __init__(
        self,
        dynamics: Dynamics,
        states: Labels,
        soft: SoftBellmanOperator | None = None,
        reward_errors: Array | None = None,
    ) -> None:
        """`reward_errors` is as for `ShortestPathSolver`."""
        self.original_dynamics = self.dynamics = dynamics
        self.states = states
        self.soft_operator = soft
        self.is_undiscounted = dynamics.discount == 1
        self._reward_errors = reward_errors
        if self.is_undiscounted:
            self.termination_analysis = analyze_termination(dynamics.to_sparse(), states)
            self.dynamics = self.termination_analysis.dynamics

    @property
    def terminal_mask(self) -> Array:
        """[S], at discount 1: the states that are terminal in `dynamics`, including the dead ends."""
        return self.termination_analysis.terminal_mask | self.termination_analysis.dead_end_mask

    def require_terminating_state(self) -> None:
        """Raise if every nonterminal state is a dead end, which suggests that terminal states were not marked."""
        if not self.is_undiscounted:
            return
        analysis = self.termination_analysis
        if analysis.dead_end_mask.any() and self.terminal_mask.all() and analysis.zero_reward_cycle_actions.max() < 0:
            state = self.states[int(analysis.dead_end_mask.argmax())]
            raise UndiscountedModelError(
                f"at discount 1 an episode must be able to end with probability 1; state {state!r} cannot, nor can any "
                "other nonterminal state. Mark terminal states or terminating transitions, or use a discount below 1"
            )

    def set_soft_operator(self, soft: SoftBellmanOperator | None) -> None:
        self.soft_operator = soft
        if self.is_undiscounted and soft is not None and soft.bonus is not None:
            dead_end_mask = self.termination_analysis.dead_end_mask
            if dead_end_mask.any():
                reject_positive_entropy_cycles(self.original_dynamics.to_sparse(), dead_end_mask, soft, self.states)

    def mark_dead_end_values(self, values: Array) -> Array:
        """Return `values` [S] with -inf at the dead ends."""
        return np.where(self.termination_analysis.dead_end_mask, -np.inf, values) if self.is_undiscounted else values

    def restore_zero_reward_cycle_actions(self, policy_table: Array) -> Array:
        """Convert a policy of `dynamics` to one of `original_dynamics`, in place, and return it."""
        if self.is_undiscounted:
            cycle_actions = self.termination_analysis.zero_reward_cycle_actions
            cycle_states = np.flatnonzero(cycle_actions >= 0)
            if cycle_states.size:
                actions = cycle_actions[cycle_states]
                is_deterministic = policy_table.ndim == 1
                policy_table[cycle_states] = (
                    actions if is_deterministic else np.arange(policy_table.shape[1]) == actions[:, None]
                )
        return policy_table

    def create_quotient_operator(self) -> QuotientBellmanOperator:
        """Return the optimality operator at discount 1."""
        solver = self._shortest_path_solver
        return QuotientBellmanOperator(
            self.termination_analysis.dynamics, solver.zero_reward_components, solver.find_proper_exit_pairs()
        )

    def iterate_default_method(self, start: Array | None, tolerance: SupportsFloat) -> Iterator[BoundedIterate]:
        """Return the iterates of the default method, from the values `start` [S] if there are any."""
        if not self.is_undiscounted:
            operator = self.soft_operator or create_greedy_operator(self.dynamics)
            v = np.zeros(len(self.states)) if start is None else start
            return iterate_adaptive_policy_iteration(operator, v, tolerance)
        if self.soft_operator is not None:
            return self._iterate_soft_shortest_path(self.soft_operator)
        return self._shortest_path_solver.iterate(tolerance, start)

    @cached_property
    def reference_solution(self) -> BoundedIterate:
        """The solution at discount 1. Other methods are compared with it, since one backup cannot bound their error."""
        if self.soft_operator is None:
            return self._unregularized_solution
        # A copy, so that the operator keeps its initial state for the method itself.
        return run_to_precision_limit(self._iterate_soft_shortest_path(copy(self.soft_operator)))

    def compute_error_bounds(
        self, backup: BellmanBackup, get_policy: Callable[[], Array], table: Array
    ) -> BoundedIterate:
        """Return the bounds for any method's iterate `table`, given its backup by this problem's operator."""
        if not self.is_undiscounted:
            return compute_error_bounds(self.dynamics, backup, get_policy, table)
        reference = self.reference_solution
        min_difference, max_difference, max_abs_value = compute_difference_range(backup.values, reference.base_values)
        distance = max(max_difference, -min_difference)
        error = (distance + reference.value_error + UNIT_ROUNDOFF * max_abs_value) * (1 + 4 * UNIT_ROUNDOFF)
        at_precision_limit = distance <= 2 * reference.value_error
        return BoundedIterate(backup.values, 0.0, error, math.inf, at_precision_limit, get_policy, table)

    def create_refiner(self, terminal: Array, evaluated: tuple[Dynamics, Array] | None) -> Refiner:
        """Return the `Refiner` of this problem. That class documents the arguments."""
        enclose_episodes = None if self.soft_operator else partial(enclose_by_magnitude, self.dynamics, self.states)
        return Refiner(self.dynamics, terminal, self.soft_operator, evaluated, enclose_episodes)

    def bound_policy_loss(self, values: Array, q: Array, pi: Array) -> float:
        """Return a bound on max(V* - V_pi), where V* is not regularized."""
        if not self.is_undiscounted:
            return bound_policy_loss(self.dynamics, values, q, pi)
        try:
            evaluation_problem = build_evaluation_problem(self.dynamics, self.states, pi)
            evaluation = evaluation_problem.reference_solution
        except InputError:
            return math.inf
        optimum = self._unregularized_solution
        policy_values = evaluation_problem.mark_dead_end_values(evaluation.base_values)
        loss = max(float((optimum.base_values - policy_values).max()), 0.0)
        return (loss + optimum.value_error + evaluation.value_error) * (1 + 16 * UNIT_ROUNDOFF)

    def _iterate_soft_shortest_path(self, operator: SoftBellmanOperator) -> Iterator[BoundedIterate]:
        return iterate_soft_shortest_path(operator, self._unregularized_solution.base_values, self.states)

    @cached_property
    def _shortest_path_solver(self) -> ShortestPathSolver:
        analysis = self.termination_analysis
        return ShortestPathSolver(analysis.dynamics, self.states, analysis.components, self._reward_errors)

    @cached_property
    def _unregularized_solution(self) -> BoundedIterate:
        return run_to_precision_limit(self._shortest_path_solver.iterate())


def build_evaluation_problem(dynamics: Dynamics, states: Labels, policy_table: Array) -> FixedPointProblem:
    """Return the problem of the reward process that a policy induces, whose solution is the policy's value."""
    if dynamics.discount < 1:
        return FixedPointProblem(induce_process(dynamics, policy_table), states)
    process, reward_errors = induce_sparse_reward_process(dynamics.to_sparse(), policy_table)
    problem = FixedPointProblem(process, states, reward_errors=reward_errors)
    terminal_mask = problem.termination_analysis.terminal_mask
    reject_zero_reward_cycle_policy(dynamics.to_sparse(), process, terminal_mask, states)
    if not terminal_mask.any() and not process.can_terminate:
        problem.require_terminating_state()
    return problem


def iterate_optimistic_policy_iteration(
    problem: FixedPointProblem, method: OptimisticMethod, start: Array | None
) -> Iterator[BoundedIterate]:
    """Yield the iterates of value iteration, policy iteration, or modified, lambda or optimistic policy iteration.

    Exact policy iteration can need more iterations than there are states, and its bound need not fall meanwhile. Its
    values rise in every iteration, so it is at the precision limit once their sum has stopped rising.
    """
    stalls = StallCounter()
    update = OptimisticUpdate(method, problem.dynamics)
    v = np.zeros(len(problem.states)) if start is None else start
    quotient = problem.create_quotient_operator() if problem.is_undiscounted else None
    operator: BellmanOperator = quotient or create_greedy_operator(problem.dynamics)
    get_policy: Callable[[], Array] = operator.get_policy
    if quotient is not None:
        quotient.keep_policy_proper = update.is_multistep
        get_policy = partial(_get_proper_policy, quotient, quotient.exit_pairs)
        if start is None and update.is_multistep:
            v = quotient.evaluate_current_policy()  # from a proper policy's values, every greedy policy is proper
    while True:
        if quotient is not None:
            v = quotient.broadcast_representative_values(v)
        backup = operator.compute_backup(v)
        iterate = problem.compute_error_bounds(backup, get_policy, v)
        iterate.at_precision_limit |= stalls.count >= MAX_POLICY_ITERATIONS
        yield iterate
        if update.is_multistep:
            v = update.update_values(operator.get_policy_chain(), v, backup.policy_values, backup.switch_count)
        else:
            v = backup.values
        if method.tail_ratio == 1:
            stalls.update(-float(v.sum()))


def iterate_conservative_value_iteration(
    problem: FixedPointProblem, method: CVI, prior: Array, start: Array
) -> Iterator[BoundedIterate]:
    """Yield the iterates of CVI. The operator of its limit bounds their error, and supplies the Q of the update."""
    if problem.is_undiscounted and problem.soft_operator is None:
        yield from _iterate_cvi_on_quotient(problem, method, prior, start)
        return
    limit_operator = problem.soft_operator or SoftBellmanOperator(problem.dynamics, prior, np.inf)
    iterate = ConservativeIterate(method, prior, start)
    while True:
        backup = limit_operator.compute_backup(iterate.values)
        yield problem.compute_error_bounds(backup, limit_operator.get_policy, iterate.table)
        iterate.step(limit_operator.q)


def iterate_critic(problem: FixedPointProblem, critic: CriticIterate, report_table: bool) -> Iterator[BoundedIterate]:
    """Yield the iterates of `critic`, given the evaluation `problem` of its policy. `report_table` adds its Q."""
    operator = create_greedy_operator(problem.dynamics)
    while True:
        table = critic.values[:, None] + critic.advantages if report_table else critic.values
        yield problem.compute_error_bounds(operator.compute_backup(critic.values), operator.get_policy, table)
        critic.step()


def _iterate_cvi_on_quotient(
    problem: FixedPointProblem, method: CVI, prior: Array, start: Array
) -> Iterator[BoundedIterate]:
    """Yield the iterates of an unregularized CVI at discount 1, where each zero-reward end component has one value."""
    quotient = problem.create_quotient_operator()
    proper_pairs = quotient.exit_pairs
    prior = np.where(quotient.dynamics.rewards > -np.inf, prior, 0.0)  # excludes the actions inside a component
    prior /= np.where(prior.any(1), prior.sum(1), 1)[:, None]
    limit_operator = SoftBellmanOperator(problem.dynamics, prior, np.inf)
    iterate = ConservativeIterate(method, prior, start)

    def get_policy() -> Array:
        quotient.compute_backup(iterate.values)
        return _get_proper_policy(quotient, proper_pairs)

    while True:
        iterate.values = quotient.broadcast_component_maxima(iterate.values)
        backed_up = quotient.broadcast_component_maxima(limit_operator.compute_backup(iterate.values).values)
        backup = summarize_backup(problem.dynamics, iterate.values, backed_up, 0)
        yield problem.compute_error_bounds(backup, get_policy, iterate.table)
        iterate.step(limit_operator.q)


def _get_proper_policy(operator: QuotientBellmanOperator, proper_pairs: Array) -> Array:
    """Return the operator's actions [S], with those of `proper_pairs` in the states that would never terminate."""
    operator.restore_proper_policy(proper_pairs)
    return operator.get_policy()
