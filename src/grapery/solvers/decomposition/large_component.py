"""Policy iteration on one large strongly connected component, with an iterative linear solver.

An inexact evaluation is biased downward by its target residual, so that the values never exceed the policy's own.
Overestimated values would favor policies with very long episodes, whose evaluation cannot correct the overestimate in
any affordable number of iterations. That cannot happen where every row can terminate, as under a discount.
"""

from dataclasses import dataclass

import numpy as np

from grapery.core.arrays import UNIT_ROUNDOFF, Array
from grapery.linalg.graph import TransitionGraph, find_nonterminating_states, find_recurrent_class
from grapery.linalg.linear_solver import ChainSolver
from grapery.linalg.ragged_model import RaggedModel, Subproblem, extract_subproblem
from grapery.solvers.convergence import MAX_POLICY_ITERATIONS, StallCounter
from grapery.solvers.decomposition.kernels import (
    FORCING_TERM,
    SwitchTolerance,
    compute_policy_residuals,
    run_gauss_seidel_sweep,
)
from grapery.solvers.decomposition.proper_policy import UNASSIGNED_ROW, build_proper_policy
from grapery.solvers.decomposition.value_iteration import ValueIterationSolver

# These were set on benchmarks/storm.py and benchmarks/growth.py.
# Above this ratio of backward to forward switches, both sweeps are repeated. The mountain car in benchmarks/equations
# needs 10 evaluations with the rule, and 14 without.
_REPEAT_SWEEP_RATIO = 0.3
_MAX_INEXACT_STALLS = 4  # inexact evaluations can cycle, so they become exact after this many stalls
_MAX_STALLS = 12
_NOISE_FACTOR = 1000  # times the residual tolerance; a stall below that is attributed to the linear solver's error
_MAX_COST = 1e250


@dataclass
class IterativeComponentSolver:
    """Solves the component `states`, and writes its part of `v` and `policy` in place.

    Attributes:
        cycle_rows: the rows of a closed class that a policy improvement would have entered, if there was one.
    """

    model: RaggedModel
    rewards: Array
    states: range
    v: Array
    policy: Array
    cycle_rows: Array | None = None

    def __post_init__(self) -> None:
        self._values = self.v[self.states.start : self.states.stop]
        self._policy_rows = self.policy[self.states.start : self.states.stop]
        self._row_offsets = self.model.row_offsets[self.states.start : self.states.stop + 1]

    def reset_to_proper_policy(self) -> None:
        """Replace the policy with one that heads for the best exits."""
        first_row = self._row_offsets[0]
        all_rows = np.arange(first_row, self._row_offsets[-1], dtype=np.uint32)
        if all_rows.size == self._policy_rows.size:
            self._policy_rows[:] = all_rows
            return
        rows, rewards, termination = extract_subproblem(self.model, self.rewards, all_rows, self.states, self.v)
        with np.errstate(over="ignore", invalid="ignore"):
            is_exit = termination > 0
            best_value = (rewards[is_exit] / termination[is_exit]).max()
            rewards -= best_value * termination  # every proper policy terminates once, so their ranking is unchanged
        rewards = np.nan_to_num(rewards).clip(-_MAX_COST, 0.0)
        graph = TransitionGraph(self._row_offsets - first_row, rows)
        self._policy_rows[:] = build_proper_policy(graph, rewards, termination) + first_row

    def try_value_iteration(self, solver: ValueIterationSolver, tolerance: SwitchTolerance, needs_policy: bool) -> bool:
        """Return whether sweeps converged quickly, with `needs_policy` to a proper one. If not, `policy` is kept."""
        previous_rows = self._policy_rows.copy()
        has_converged = solver.solve(self.rewards, tolerance, self.v, self.policy)
        if has_converged and not (needs_policy and _find_improper_states(self._extract_chain()).any()):
            return True
        self._policy_rows[:] = previous_rows
        return False

    def solve(self, solver: ChainSolver, tolerance: SwitchTolerance, max_magnitude: float, center: bool) -> bool:
        """Return whether the values stayed below `max_magnitude`. With `center`, they are right up to a constant."""
        self._values[:] = 0.0
        if self._policy_rows[0] == UNASSIGNED_ROW or _find_improper_states(chain := self._extract_chain()).any():
            self.reset_to_proper_policy()
            chain = self._extract_chain()
        residuals = np.empty(len(self.states))
        stalls = StallCounter(progress_ratio=0.5)
        switch_count = 0
        max_abs_value = 0.0
        min_step_residual = np.inf
        forcing_term = FORCING_TERM
        for iteration in range(max(MAX_POLICY_ITERATIONS, residuals.size)):
            max_residual, step_residual = compute_policy_residuals(
                self.model, self.rewards, self.states.start, self.v, self.policy, residuals
            )
            residual_tolerance = max(tolerance.absolute, 16 * UNIT_ROUNDOFF * max_abs_value)
            if iteration:
                stalls.update(max_residual, switch_count)
                if not switch_count and (max_residual <= residual_tolerance or stalls.count > 1):
                    break
                noise_level = _NOISE_FACTOR * max(residual_tolerance, tolerance.relative * max_abs_value)
                if stalls.count > _MAX_STALLS and max_residual < noise_level:
                    break

            # Policy evaluation.
            if stalls.count >= _MAX_INEXACT_STALLS:
                forcing_term = 0.0
            min_step_residual = min(min_step_residual, step_residual)
            inexact_residual = forcing_term * min_step_residual if switch_count or not iteration else 0.0
            target_residual = max(residual_tolerance / 8, inexact_residual)
            if inexact_residual > residual_tolerance and self._needs_downward_bias(chain, solver):
                residuals -= inexact_residual
            if not max_residual < np.inf:
                return False
            max_abs_value = self._correct_values(solver, chain, residuals, target_residual, switch_count, center)
            if not max_abs_value < max_magnitude:
                return False

            # Policy improvement.
            previous_rows = self._policy_rows.copy()
            min_improvement = max(tolerance.absolute, tolerance.relative * max_abs_value)
            self._improve_policy(SwitchTolerance(min_improvement, tolerance.relative))
            if (self._policy_rows != previous_rows).any():
                chain = self._restore_proper_policy(previous_rows)
            if self.cycle_rows is not None and max_magnitude < np.inf:  # the values would exceed any limit
                return False
            switch_count = int(np.count_nonzero(self._policy_rows != previous_rows))
        return True

    def _needs_downward_bias(self, chain: Subproblem, solver: ChainSolver) -> bool:
        """Return whether an overestimate could lead to a policy with very long episodes."""
        has_choices = self._row_offsets[-1] - self._row_offsets[0] > self._policy_rows.size
        return has_choices and not solver.has_exact_factors and not chain.termination_probability.all()

    def _correct_values(
        self,
        solver: ChainSolver,
        chain: Subproblem,
        residuals: Array,
        target_residual: float,
        switch_count: int,
        center: bool,
    ) -> float:
        """Add (I - P)^-1 `residuals` to the values, and return their new maximum magnitude."""
        values = self._values
        termination = chain.termination_probability
        with np.errstate(over="ignore", invalid="ignore"):
            value_hint = values if values.any() else None
            values += solver.solve(
                chain.rows, residuals, target_residual, value_hint, switch_count, termination_probability=termination
            )
            if center:  # a constant in the values costs digits, and is equivalent to a reward on termination
                rows = slice(self._row_offsets[0], self._row_offsets[-1])
                self.rewards[rows] -= values[0] * self.model.termination_probability[rows]
                values -= values[0]
            return float(np.abs(values).max())

    def _extract_chain(self) -> Subproblem:
        return extract_subproblem(self.model, self.rewards, self._policy_rows, self.states, self.v)

    def _improve_policy(self, tolerance: SwitchTolerance) -> None:
        """Update `v` and `policy` by Gauss-Seidel sweeps in both directions, which carry improvements either way."""
        first, last = self.states.start, self.states.stop

        def run_sweep(backward: bool) -> int:
            return run_gauss_seidel_sweep(
                self.model, self.rewards, first, last, backward, tolerance, self.v, self.policy
            )

        forward_switch_count = run_sweep(backward=False)
        if forward_switch_count and run_sweep(backward=True) > _REPEAT_SWEEP_RATIO * forward_switch_count:
            run_sweep(backward=False)
            run_sweep(backward=True)

    def _restore_proper_policy(self, previous_rows: Array) -> Subproblem:
        """Revert each state that can no longer terminate to `previous_rows`, and return the policy's chain."""
        chain = self._extract_chain()
        is_improper = _find_improper_states(chain)
        if not is_improper.any():
            return chain
        self.cycle_rows = self._policy_rows[find_recurrent_class(chain.rows, is_improper)]
        self._policy_rows[is_improper] = previous_rows[is_improper]
        return self._extract_chain()


def _find_improper_states(chain: Subproblem) -> Array:
    """Return the mask of the states that have no path to termination."""
    can_terminate = chain.termination_probability > 0
    if can_terminate.all():
        return ~can_terminate
    return find_nonterminating_states(chain.rows, can_terminate)
