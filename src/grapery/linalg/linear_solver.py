"""The linear solver for policy evaluation, (I - g P) x = b, which selects the cheapest strategy that converges.

The strategies are, in order: Gaussian elimination, for a small chain; sweeps, which win where the chain mixes fast;
exact LU factors, for a very sparse chain; BiCGSTAB, with the Gauss-Seidel preconditioner on discounted sparse rows; and
BiCGSTAB with increasingly accurate ILU factors. A strategy that fails is discarded, so the next policy's chain starts
with the one that worked.

Costs are operation counts, never times, so a run repeats exactly. The result is not certified: callers compute error
bounds from its residual.
"""

import math
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from grapery.core.arrays import UNIT_ROUNDOFF, Array
from grapery.linalg.gauss_seidel import GaussSeidelSystem
from grapery.linalg.incomplete_lu import (
    INFER_TERMINATION,
    LUFactors,
    factorize_incomplete_lu,
    solve_lu,
    solve_lu_transposed,
)
from grapery.linalg.krylov import LinearMap, solve_bicgstab
from grapery.linalg.preconditioner import (
    ILUPreconditioner,
    LinearSystem,
    LUFactorization,
    factorize_exactly,
    permute_states,
)
from grapery.linalg.sparse import SparseRows
from grapery.linalg.transition_operator import (
    Chain,
    apply_deflated_matrix,
    apply_system_matrix,
    estimate_sweep_cost,
    run_sweeps,
    transpose_chain,
)

# Costs are in multiply-adds, and were tuned on benchmarks/solve.py.
EXACT_LU_OPERATIONS_PER_ENTRY = 300  # for a chain that is solved many times, or needs full relative precision
_CALL_COST = 4000  # of one call from Python
_MAX_DIRECT_STATES = 48  # up to this size, elimination costs less than the calls of any other strategy
_SHORT_ELIMINATION_COST = 6 * _CALL_COST
_MIN_KRYLOV_SWEEP_COST = 4 * _CALL_COST  # below it, factors cost less than trying BiCGSTAB without them
_KRYLOV_CALLS_PER_DIGIT = 12
_KRYLOV_PASSES_PER_DIGIT = 70  # over the chain, where sweeps are slow although the constant mode is deflated
_STAGED_KRYLOV_PASSES_PER_DIGIT = 25  # the same through stages; set on benchmarks/equations/published.py
_SWEEP_WINDOW = 5  # the sweeps over which the convergence rate is measured
_MAX_SWEEPS_BEFORE_LU = 100  # in one solve
_CHEAP_LU_OPERATIONS_PER_ENTRY = 25  # such exact factors cost less than those sweeps
_VERY_SPARSE_ENTRIES_PER_STATE = 3  # with so few, a BiCGSTAB cycle costs more than an attempt at exact factors
_VERY_SPARSE_LU_OPERATIONS_PER_ENTRY = 3
_MAX_CHANGED_ROWS_FOR_REUSE = 12  # stale factors cost about one more iteration for every few changed rows
_MAX_STORED_ENTRIES = 40_000_000  # of an implicit chain that is stored for its factors, which then take about 2 GB
_CHEAP_STORAGE_ENTRIES_PER_STATE = 8
_MAX_KRYLOV_CYCLES = 60
_KRYLOV_RTOL = 1e-13  # below it, BiCGSTAB's recursive residual diverges from the true residual


class _KrylovCycle(NamedTuple):
    """The iterations between two restarts of BiCGSTAB."""

    max_iterations: int
    max_residual_ratio: float  # a cycle that leaves more of the residual has stalled


_TRIAL_CYCLE = _KrylovCycle(6, 0.35)
_DEFAULT_CYCLE = _KrylovCycle(16, 0.05)
_IMPLICIT_CHAIN_CYCLE = _KrylovCycle(60, 0.03)
_FALLBACK_CYCLE = _KrylovCycle(100, 0.9)

# From a residual, its target and an iteration limit to a correction of the iterate.
_CorrectionSolver = Callable[[Array, float, int], Array]


class _CycleStatus(Enum):
    CONVERGED = auto()
    PROGRESSING = auto()
    STALLED = auto()


class _SolveHints(NamedTuple):
    """The optional arguments of `ChainSolver.solve`."""

    values: Array | None
    changed_row_count: float
    max_sweeps: float
    termination_probability: Array


class ChainSolver:
    """A solver for the chains of successive policies on the same states.

    Args:
        stochastic: every row sums to 1, so that the constant component of x is known in closed form.
        exact: full precision will be requested, so that a small or very sparse chain is worth eliminating.
        left: solve x (I - g P) = b, which propagates a distribution.
    """

    def __init__(self, discount: float, stochastic: bool, exact: bool = False, left: bool = False) -> None:
        self.discount = discount
        self.left = left
        self.stochastic = stochastic and discount < 1 and not left
        self._fallback = _PreconditionedKrylovStrategy()
        self._strategies: list[_Strategy] = []
        if exact:
            self._strategies.append(_EliminationStrategy(_SHORT_ELIMINATION_COST))
        if exact and discount < 1:
            self._strategies.append(_SweepStrategy(_MAX_SWEEPS_BEFORE_LU))
            self._strategies.append(_ExactLUStrategy(_CHEAP_LU_OPERATIONS_PER_ENTRY))
        if discount < 1:
            self._strategies.append(_SweepStrategy())
            self._strategies.append(
                _ExactLUStrategy(_VERY_SPARSE_LU_OPERATIONS_PER_ENTRY, _VERY_SPARSE_ENTRIES_PER_STATE)
            )
        self._strategies.append(_KrylovStrategy(_MIN_KRYLOV_SWEEP_COST if self.stochastic else 0))
        self._strategies.append(self._fallback)

    @property
    def uses_sweeps(self) -> bool:
        """Whether sweeps have converged fast enough so far."""
        return any(isinstance(strategy, _SweepStrategy) for strategy in self._strategies)

    @property
    def uses_factorization(self) -> bool:
        """Whether the chains mix so slowly that they need LU factors."""
        return isinstance(self._strategies[0], _ExactLUStrategy | _PreconditionedKrylovStrategy)

    @property
    def has_exact_factors(self) -> bool:
        """Whether the last factors were exact."""
        strategy = self._strategies[0]
        source = strategy if isinstance(strategy, _ExactLUStrategy) else self._fallback.preconditioner
        return source.last_factorization is not None and not source.last_factorization.dropped_mass

    def solve(
        self,
        chain: Chain,
        b: Array,
        target_residual: float,
        values: Array | None = None,
        changed_row_count: float = math.inf,
        max_sweeps: float = math.inf,
        termination_probability: Array = INFER_TERMINATION,
    ) -> Array:
        """Return an x whose residual is at most `target_residual` in the max norm, if that is attainable.

        Args:
            values: approximate state values, which suggest an ordering for the factors.
            changed_row_count: how many rows differ from those of the last call, which decides if factors are reused.
            max_sweeps: sweeps that converge fast enough stop after this many, even short of the target.
            termination_probability: 1 minus each row's sum. Pass it if it may be too small to compute by subtraction.
        """
        hints = _SolveHints(values, changed_row_count, max_sweeps, termination_probability)
        task = _SolveTask(chain, b, target_residual, self, hints)
        if b.size <= _MAX_DIRECT_STATES:
            x = _EliminationStrategy(8 * _MAX_DIRECT_STATES**3).solve(task)
            if x is not None:
                return x
        while (x := self._strategies[0].solve(task)) is None:
            del self._strategies[0]
        return x


def make_reusable_solver(
    chain: Chain, discount: float, left: bool = False, termination_probability: Array = INFER_TERMINATION
) -> Callable[[Array], Array]:
    """Return the function b -> x, accurate to rounding error, for a chain that is solved many times."""
    if isinstance(chain, SparseRows):
        chain = chain.pack() if chain.is_dense else chain
        system = LinearSystem(chain, discount, termination_probability, None)
        if factorization := factorize_exactly(system, EXACT_LU_OPERATIONS_PER_ENTRY):
            return partial(factorization.solve, left=left)
    solver = ChainSolver(discount, stochastic=False, left=left)

    def solve(b: Array) -> Array:
        target = 100 * UNIT_ROUNDOFF * float(np.abs(b).max())
        return solver.solve(chain, b, target, changed_row_count=0, termination_probability=termination_probability)

    return solve


class _SolveTask:
    """One linear system and its current iterate, which one strategy passes to the next."""

    def __init__(self, chain: Chain, b: Array, target_residual: float, solver: ChainSolver, hints: _SolveHints) -> None:
        self.chain = chain
        self.b = b
        self.target_residual = target_residual
        self.discount = solver.discount
        self.left = solver.left
        self.stochastic = solver.stochastic
        self.hints = hints
        self.oriented_chain = self.transpose_if_left(chain)
        self.x: Array | None = None
        self.residual = b
        self.residual_offset = 0.0  # the constant subtracted from the residual, whose effect on x has a closed form
        self.residual_norm = math.inf

    def transpose_if_left(self, chain: Chain) -> Chain:
        return transpose_chain(chain) if self.left else chain

    def make_lu_solver(self, factors: LUFactors) -> LinearMap:
        return partial(solve_lu_transposed if self.left else solve_lu, factors)

    def center_residual(self, minimum: float, maximum: float) -> tuple[float, float]:
        """Return the constant to subtract from a residual with this range, and the max norm of the remainder."""
        offset = (minimum + maximum) / 2 if self.stochastic else 0.0
        return offset, max(maximum - offset, offset - minimum)

    @property
    def suits_gauss_seidel(self) -> bool:
        return isinstance(self.chain, SparseRows) and not self.chain.is_dense and self.discount < 1

    def make_krylov_solver(self) -> _CorrectionSolver:
        """Return BiCGSTAB with the Gauss-Seidel preconditioner if the chain suits it, and otherwise with none."""
        chain = self.oriented_chain
        if not self.suits_gauss_seidel:
            matrix = partial(apply_deflated_matrix if self.stochastic else apply_system_matrix, chain, self.discount)
            return partial(solve_bicgstab, matrix, None, use_random_shadow=self.left)
        assert isinstance(chain, SparseRows)
        system = GaussSeidelSystem(chain, self.discount, deflate=self.stochastic)

        def solve(residual: Array, target: float, max_iterations: int) -> Array:
            b = system.precondition_residual(residual)
            return system.recover_solution(solve_bicgstab(system.apply, None, b, target / 2, max_iterations, self.left))

        return solve

    def run_krylov_cycle(self, solver: _CorrectionSolver, order: Array | slice, cycle: _KrylovCycle) -> _CycleStatus:
        """Correct the iterate by one cycle of `solver`, whose states are permuted by `order`."""
        if self.x is None:
            self.x = np.zeros(self.b.size)
            self.residual_norm = float(np.abs(self.b).max())
        previous_norm = self.residual_norm
        target = max(self.target_residual, _KRYLOV_RTOL * previous_norm)
        self.x[order] += solver(self.residual[order], target, cycle.max_iterations)
        if self.set_iterate(self.x):
            return _CycleStatus.CONVERGED
        if self.residual_norm <= previous_norm * cycle.max_residual_ratio:
            return _CycleStatus.PROGRESSING
        return _CycleStatus.STALLED

    def set_iterate(self, x: Array) -> bool:
        """Make `x` the iterate, and return whether its residual meets the target or the limit of precision."""
        self.x = x
        self.residual = np.empty(x.size)
        minimum, maximum, magnitude = run_sweeps(self.oriented_chain, self.b, self.discount, x, self.residual)
        self.residual_offset, self.residual_norm = self.center_residual(minimum, maximum)
        self.residual -= x
        self.residual -= self.residual_offset
        return self.residual_norm <= max(self.target_residual, 16 * UNIT_ROUNDOFF * magnitude)

    def compute_solution(self) -> Array:
        """Return the iterate after one more sweep, with its constant component restored."""
        assert self.x is not None
        shift = self.residual_offset / (1 - self.discount) if self.residual_offset else 0.0
        return self.x + self.residual + shift


class _Strategy(Protocol):
    def solve(self, task: _SolveTask) -> Array | None:
        """Return the solution, or None if the next strategy is expected to be faster."""


class _EliminationStrategy:
    """Gaussian elimination without reordering, for a small chain."""

    def __init__(self, operation_budget: int) -> None:
        self._operation_budget = operation_budget

    def solve(self, task: _SolveTask) -> Array | None:
        rows = task.chain
        if not isinstance(rows, SparseRows):
            return None
        if task.b.size > _MAX_DIRECT_STATES and estimate_sweep_cost(rows) >= _CALL_COST:
            return None
        termination_probability = task.hints.termination_probability
        result = factorize_incomplete_lu(rows, task.discount, 0.0, self._operation_budget, termination_probability)
        if result is None:
            return None
        factors, _ = result
        x = np.empty(task.b.size)
        task.make_lu_solver(factors)(task.b, x)
        return x


class _SweepStrategy:
    """Fixed-point iteration, until it converges slowly or a solve has taken more than `max_sweeps`.

    At a moderate rate, a few sweeps are the cheapest way to a rough solution, but BiCGSTAB finishes an accurate one.
    """

    def __init__(self, max_sweeps: float = math.inf) -> None:
        self._max_sweeps = max_sweeps
        self._sweep_count = 0  # in the last solve

    def solve(self, task: _SolveTask) -> Array | None:
        if self._sweep_count > self._max_sweeps:
            return None
        discount = task.discount
        sweep_cost = estimate_sweep_cost(task.oriented_chain)
        batch_size = _SWEEP_WINDOW if sweep_cost < 8 * _CALL_COST else 1
        max_ratio = _compute_break_even_ratio(sweep_cost, _estimate_krylov_passes_per_digit(task))
        is_unlimited = task.hints.max_sweeps == self._max_sweeps == math.inf
        can_accelerate = is_unlimited and task.suits_gauss_seidel and sweep_cost >= _MIN_KRYLOV_SWEEP_COST
        acceleration_ratio = _compute_break_even_ratio(sweep_cost, _KRYLOV_CALLS_PER_DIGIT) if can_accelerate else 1.0
        x = task.b.copy()
        buffer = np.empty(x.size)
        norms = []
        while True:
            minimum, maximum, magnitude = run_sweeps(task.oriented_chain, task.b, discount, x, buffer, batch_size)
            x, buffer = buffer, x
            offset, norm = task.center_residual(minimum, maximum)
            norms.append(norm)
            self._sweep_count = len(norms) * batch_size
            has_converged = norm <= max(task.target_residual, 4 * UNIT_ROUNDOFF * magnitude)
            if not has_converged and self._sweep_count > _SWEEP_WINDOW + 1:
                window_start_norm = norms[-1 - _SWEEP_WINDOW // batch_size]
                if not norm < window_start_norm * max_ratio:
                    task.set_iterate(x)
                    return None
                if not norm < window_start_norm * acceleration_ratio:
                    task.set_iterate(x)
                    return _KrylovStrategy(0).solve(task)
            if has_converged or self._sweep_count >= task.hints.max_sweeps:
                x += offset * discount / (1 - discount)
                return x


def _estimate_krylov_passes_per_digit(task: _SolveTask) -> int:
    passes_per_digit = _KRYLOV_PASSES_PER_DIGIT if task.stochastic else _KRYLOV_CALLS_PER_DIGIT
    is_staged = getattr(task.oriented_chain, "is_staged", False)
    return min(passes_per_digit, _STAGED_KRYLOV_PASSES_PER_DIGIT) if is_staged else passes_per_digit


def _compute_break_even_ratio(sweep_cost: int, passes_per_digit: int) -> float:
    """Return the ratio of residuals over _SWEEP_WINDOW sweeps at which BiCGSTAB is equally fast."""
    krylov_cost_per_digit = _KRYLOV_CALLS_PER_DIGIT * _CALL_COST + passes_per_digit * sweep_cost
    sweeps_per_digit = krylov_cost_per_digit / (_CALL_COST + sweep_cost)
    return 0.1 ** (_SWEEP_WINDOW / sweeps_per_digit)


class _ExactLUStrategy:
    """Exact factors within `operations_per_entry`, for chains with at most `max_entries_per_state`."""

    def __init__(self, operations_per_entry: int, max_entries_per_state: float = math.inf) -> None:
        self._operations_per_entry = operations_per_entry
        self._max_entries_per_state = max_entries_per_state
        self.last_factorization: LUFactorization | None = None

    def solve(self, task: _SolveTask) -> Array | None:
        rows = task.chain
        max_entries = self._max_entries_per_state * task.b.size
        if not isinstance(rows, SparseRows) or rows.is_dense or rows.data.size > max_entries:
            return None
        previous = self.last_factorization
        if previous and not task.hints.changed_row_count and task.set_iterate(previous.solve(task.b, task.left)):
            return task.compute_solution()
        system = LinearSystem(rows, task.discount, task.hints.termination_probability, None)
        order = previous.order if previous else None
        self.last_factorization = factorize_exactly(system, self._operations_per_entry, order)
        return None if self.last_factorization is None else self.last_factorization.solve(task.b, task.left)


class _KrylovStrategy:
    """BiCGSTAB without factors, for chains whose sweep costs at least `min_sweep_cost`."""

    def __init__(self, min_sweep_cost: int) -> None:
        self._min_sweep_cost = min_sweep_cost
        self._cycle = _TRIAL_CYCLE

    def solve(self, task: _SolveTask) -> Array | None:
        unstored_entry_count = 0 if isinstance(task.chain, SparseRows) else task.chain.entry_count
        if unstored_entry_count > _MAX_STORED_ENTRIES:
            return _solve_matrix_free(task)
        if estimate_sweep_cost(task.oriented_chain) < self._min_sweep_cost:
            return None
        is_expensive_to_store = unstored_entry_count > _CHEAP_STORAGE_ENTRIES_PER_STATE * task.b.size
        if task.suits_gauss_seidel and self._cycle is _TRIAL_CYCLE:  # its convergence starts slowly, then accelerates
            self._cycle = _TRIAL_CYCLE._replace(max_residual_ratio=_FALLBACK_CYCLE.max_residual_ratio)
        solver = task.make_krylov_solver()
        for _ in range(_MAX_KRYLOV_CYCLES):
            cycle = _IMPLICIT_CHAIN_CYCLE if is_expensive_to_store else self._cycle
            status = task.run_krylov_cycle(solver, slice(None), cycle)
            if status is _CycleStatus.STALLED:
                return None
            self._cycle = _DEFAULT_CYCLE
            if status is _CycleStatus.CONVERGED:
                break
        return task.compute_solution()


def _solve_matrix_free(task: _SolveTask) -> Array:
    """Return the solution for a chain too large to store: BiCGSTAB, with sweeps where it stalls, as on a long cycle."""
    sweep_count = 2 * _FALLBACK_CYCLE.max_iterations + 1
    solver = task.make_krylov_solver()
    for _ in range(_MAX_KRYLOV_CYCLES):
        status = task.run_krylov_cycle(solver, slice(None), _FALLBACK_CYCLE)
        if status is _CycleStatus.CONVERGED:
            break
        if status is _CycleStatus.STALLED:
            previous_norm = task.residual_norm
            x = np.empty(task.b.size)
            run_sweeps(task.oriented_chain, task.b, task.discount, task.x + task.residual, x, sweep_count)
            if task.set_iterate(x) or not task.residual_norm < _FALLBACK_CYCLE.max_residual_ratio * previous_norm:
                break
    return task.compute_solution()


class _PreconditionedKrylovStrategy:
    """BiCGSTAB with ILU factors, which are improved until it converges. It always returns a solution."""

    def __init__(self) -> None:
        self.preconditioner = ILUPreconditioner()

    def solve(self, task: _SolveTask) -> Array:
        preconditioner = self.preconditioner
        rows = task.chain if isinstance(task.chain, SparseRows) else task.chain.to_sparse()
        rows = rows.pack() if rows.is_dense else rows
        system = LinearSystem(rows, task.discount, task.hints.termination_probability, task.hints.values)
        previous = preconditioner.last_factorization
        can_reuse = task.hints.changed_row_count <= _MAX_CHANGED_ROWS_FOR_REUSE
        if previous and can_reuse and self._iterate(task, previous._replace(rows=permute_states(rows, previous.order))):
            return task.compute_solution()
        factorization = preconditioner.factorize(system)
        while factorization.dropped_mass:
            if self._iterate(task, factorization) or not preconditioner.can_improve:
                return task.compute_solution()
            factorization = preconditioner.improve(system)
        return factorization.solve(task.b, task.left)

    def _iterate(self, task: _SolveTask, factorization: LUFactorization) -> bool:
        """Run BiCGSTAB cycles with `factorization`, and return False if they stall."""
        cycle = _DEFAULT_CYCLE if self.preconditioner.can_improve else _FALLBACK_CYCLE
        matrix = partial(apply_system_matrix, task.transpose_if_left(factorization.rows), task.discount)
        lu_solver = task.make_lu_solver(factorization.factors)
        solver = partial(solve_bicgstab, matrix, lu_solver, use_random_shadow=task.left)
        for _ in range(_MAX_KRYLOV_CYCLES):
            status = task.run_krylov_cycle(solver, factorization.order, cycle)
            if status is not _CycleStatus.PROGRESSING:
                return status is _CycleStatus.CONVERGED
        return True
