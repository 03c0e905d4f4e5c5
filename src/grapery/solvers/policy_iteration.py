"""Adaptive policy iteration, the default method below discount 1.

Each policy is evaluated only as accurately as the progress so far justifies, as in an inexact Newton method. On a model
that mixes slowly, rounds of modified policy iteration replace some evaluations, and if convergence is still slow, the
model is solved by strongly connected components.
"""

import itertools
import math
from collections.abc import Iterator
from typing import SupportsFloat

import numpy as np

from grapery.core.arrays import Array
from grapery.linalg.linear_solver import ChainSolver
from grapery.linalg.transition_operator import estimate_sweep_cost, run_sweeps
from grapery.operators.bellman import BellmanBackup, PolicyImprovementOperator, center_values
from grapery.solvers.convergence import EVALUATION_TOLERANCE_FRACTION, StallCounter
from grapery.solvers.convergence import MAX_POLICY_ITERATIONS as MAX_POLICY_ITERATIONS
from grapery.solvers.decomposition.solver import has_only_small_components, solve_discounted_by_components
from grapery.solvers.error_bounds import BoundedIterate, compute_error_bounds

# benchmarks/ablation.py measures what each of these is worth. Exceeding any of the first four starts decomposition.
_MAX_ITERATIONS_BEFORE_DECOMPOSITION = 30
_MAX_FACTORIZED_ITERATIONS = 12
_MPI_ROUND_BUDGET = 120  # rounds of modified policy iteration (MPI) in one solve
_MAX_SPAN_GROWTH = 3  # after an exact evaluation; more means that improvements accumulate as they propagate

_EXACT_MPI_ROUND_COST = 3  # charged to the budget if the factors stay exact, since decomposition is then cheap
_MAX_EXACT_ENTRIES_PER_STATE = 2  # the factors of so sparse a chain stay exact as its policy changes
_SWEEPS_PER_MPI_ROUND = 9
_MPI_ROUNDS_PER_SOLVE = 100  # the cost of a factorized solve, on a model with one action
_MAX_STATES_PER_SWITCH = 2000  # an MPI round with fewer switches than that is not repeated

_INITIAL_FORCING_TERM = 0.02
# Each later evaluation gets one more sweep, however cheap a backup is. The job search in benchmarks/equations needs 24
# iterations with the rule, and 87 without.
_ITERATIONS_BEFORE_SWEEP_GROWTH = 6
_MAX_SWEEPS_PER_POLICY = 15  # while the policy changes, more sweeps would refine values that are about to change


def iterate_adaptive_policy_iteration(
    operator: PolicyImprovementOperator, v: Array, tolerance: SupportsFloat, continue_if_slow: bool = True
) -> Iterator[BoundedIterate]:
    """Yield the iterates of policy iteration from `v`. On a soft operator this is Newton's method.

    `tolerance` is read again in each iteration, since it may depend on the values. Without `continue_if_slow`, the
    iterator ends as soon as a model with explicit rows turns out to mix slowly.
    """
    dynamics = operator.dynamics
    evaluator = _InexactEvaluator(operator)
    monitor = _ConvergenceMonitor(evaluator.solver)
    can_decompose = operator.has_discrete_switches and dynamics.has_explicit_rows
    for iteration in itertools.count():
        if iteration and not dynamics.can_terminate:
            center_values(v)
        backup = operator.compute_backup(v)
        yield compute_error_bounds(dynamics, backup, operator.get_policy)
        if not iteration and (exact_values := operator.try_solve_exactly()) is not None:
            v = exact_values
            continue
        if can_decompose and backup.switch_count:
            monitor.update(backup, iteration)
            if not continue_if_slow and (monitor.factorized_count or iteration >= _MAX_ITERATIONS_BEFORE_DECOMPOSITION):
                return
            if monitor.is_slow or (monitor.is_first_factorization and has_only_small_components(dynamics.to_sparse())):
                can_decompose = False
                if (estimate := solve_discounted_by_components(dynamics.to_sparse(), float(tolerance))) is not None:
                    v = estimate
                    continue
            if monitor.should_run_mpi:
                round_cost = _get_mpi_round_cost(operator, evaluator.solver)
                max_rounds = math.ceil(monitor.remaining_round_budget / round_cost)
                v, backup, round_count = _run_modified_policy_iteration(operator, v, backup, max_rounds)
                monitor.remaining_round_budget -= round_cost * round_count
        v = v + evaluator.compute_correction(v, backup, float(tolerance), iteration)


class _InexactEvaluator:
    """Evaluates each greedy policy until the residual has shrunk by the forcing term."""

    def __init__(self, operator: PolicyImprovementOperator) -> None:
        self.solver = ChainSolver(operator.dynamics.discount, not operator.dynamics.can_terminate)
        self._operator = operator
        self._forcing_term = _INITIAL_FORCING_TERM
        self._stalls = StallCounter()

    def compute_correction(self, v: Array, backup: BellmanBackup, tolerance: float, iteration: int) -> Array:
        """Return approximately V_pi - v for the policy of `backup`, up to a constant if no episode ends."""
        operator = self._operator
        dynamics = operator.dynamics
        offset = 0.0 if dynamics.can_terminate else (backup.min_residual + backup.max_residual) / 2
        residual_norm = max(backup.max_residual - offset, offset - backup.min_residual)
        target_residual = max(
            self._update_forcing_term(backup, residual_norm) * residual_norm,
            EVALUATION_TOLERANCE_FRACTION * tolerance * (1 - dynamics.discount),
            backup.rounding_error / 4,
        )
        max_sweeps = math.inf
        if operator.has_discrete_switches and backup.switch_count:
            min_sweeps = iteration - _ITERATIONS_BEFORE_SWEEP_GROWTH
            max_sweeps = min(max(dynamics.backup_cost, min_sweeps), _MAX_SWEEPS_PER_POLICY)
        residuals = backup.values - v
        residuals -= offset
        chain = operator.get_policy_chain()
        return self.solver.solve(chain, residuals, target_residual, backup.values, backup.switch_count, max_sweeps)

    def _update_forcing_term(self, backup: BellmanBackup, residual_norm: float) -> float:
        """Return the fraction of the residual that this evaluation may leave, which is 0 if the policy looks final."""
        if self._stalls.update(residual_norm) > 1:  # inexact evaluations can cycle
            self._forcing_term /= 2
        n_states, n_actions = self._operator.dynamics.shape
        if n_actions == 1 or not backup.switch_count:
            return 0.0
        if self._operator.has_discrete_switches and self.solver.uses_sweeps:
            return min(2.5 * self._forcing_term, 3 * backup.switch_count / n_states)
        return self._forcing_term


class _ConvergenceMonitor:
    """Detects slow mixing, whose first sign is that the linear solver needs a factorization."""

    def __init__(self, solver: ChainSolver) -> None:
        self.factorized_count = 0  # iterations whose evaluation used a factorization
        self.remaining_round_budget = _MPI_ROUND_BUDGET
        self.is_first_factorization = False
        self.is_slow = False
        self.should_run_mpi = False
        self._solver = solver
        self._previous_span = math.inf

    def update(self, backup: BellmanBackup, iteration: int) -> None:
        solver = self._solver
        self.is_first_factorization = solver.uses_factorization and not self.factorized_count
        self.factorized_count += solver.uses_factorization
        is_span_growing = (
            self.should_run_mpi
            and solver.has_exact_factors
            and backup.residual_span > _MAX_SPAN_GROWTH * self._previous_span
        )
        is_stalled = is_span_growing or self.factorized_count >= _MAX_FACTORIZED_ITERATIONS
        is_over_budget = iteration >= _MAX_ITERATIONS_BEFORE_DECOMPOSITION or self.remaining_round_budget <= 0
        self.is_slow = is_stalled or is_over_budget
        self.should_run_mpi = self.factorized_count > 0
        self._previous_span = backup.residual_span


def _get_mpi_round_cost(operator: PolicyImprovementOperator, solver: ChainSolver) -> int:
    """Return how much of `_MPI_ROUND_BUDGET` one round uses."""
    max_entries = _MAX_EXACT_ENTRIES_PER_STATE * operator.dynamics.shape[0]
    is_exact = solver.has_exact_factors and estimate_sweep_cost(operator.get_policy_chain()) <= max_entries
    return _EXACT_MPI_ROUND_COST if is_exact else 1


def _run_modified_policy_iteration(
    operator: PolicyImprovementOperator, v: Array, backup: BellmanBackup, max_rounds: int
) -> tuple[Array, BellmanBackup, int]:
    """Alternate sweeps and backups while that switches more states for its cost than the last linear solve did.

    This replaces many solves where improvements propagate slowly, as from a distant goal. Return the new v, its backup
    with the total switch count, and the number of rounds.
    """
    dynamics = operator.dynamics.to_sparse()
    chain = operator.get_policy_chain()  # a view, which each backup updates
    correction = np.empty(v.size)
    rounds_per_solve = _MPI_ROUNDS_PER_SOLVE * estimate_sweep_cost(chain) / dynamics.rows.data.size
    min_switch_count = max(backup.switch_count / rounds_per_solve, v.size / _MAX_STATES_PER_SWITCH)
    total_switch_count = backup.switch_count
    round_count = 0
    while round_count < min(2 * rounds_per_solve, max_rounds) and backup.switch_count > min_switch_count:
        residuals = backup.values - v
        run_sweeps(chain, residuals, dynamics.discount, residuals.copy(), correction, _SWEEPS_PER_MPI_ROUND)
        v = v + correction
        backup = operator.compute_backup(v)
        total_switch_count += backup.switch_count
        round_count += 1
    return v, backup._replace(switch_count=total_switch_count), round_count
