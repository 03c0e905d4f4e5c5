"""Action elimination: an exact Bellman backup on explicit rows that skips the actions which cannot be greedy.

Between two backups, no Q-value rises by more than g max(v_new - v_old). The running sum of those increments is the
drift. When a row is read, its Q-value minus the drift is stored, so the stored number plus the current drift is an
upper bound on its current Q-value. An action whose upper bound is below the Q-value of the state's current action is
eliminated from that backup, and its row is not read.

Where few rows survive, each costs a mispredicted branch and a chain of cache misses. The backup then lists the
survivors of a block of states first, and prefetches them.
"""

from typing import NamedTuple

import numpy as np

from grapery.core import simd
from grapery.core.arrays import UNIT_ROUNDOFF, Array, make_read_only
from grapery.core.jit import inline_kernel, int64, kernel, run_in_parallel, uint32, uint64
from grapery.linalg.deduplication import UniqueRowExpectations, get_cached_expectation
from grapery.linalg.incomplete_lu import (
    INFER_TERMINATION,
    LUFactors,
    LUWorkspace,
    allocate_lu_factors,
    allocate_lu_workspace,
    fill_lu_factors,
    solve_lu,
)
from grapery.linalg.sparse import SparseRows, compute_row_dot
from grapery.models.dynamics import Dynamics, SparseDynamics
from grapery.operators.bellman import (
    BellmanBackup,
    GreedyOperator,
    PolicyImprovementOperator,
    compute_difference_range,
    summarize_backup,
)

# Limits of exact policy iteration in one compiled call.
_MAX_EXACT_MODEL_SIZE = 5000  # entries of the policy's chain, plus pairs
_MAX_EXACT_LU_OPERATIONS = 25_000
_MAX_EXACT_ITERATIONS = 100
_EXACT_RESIDUAL_RTOL = 64 * UNIT_ROUNDOFF

_PAIRS_PER_BLOCK = 2048  # whose list fits in the L1 cache
_PREFETCH_DISTANCE = 8  # rows


def create_greedy_operator(dynamics: Dynamics) -> PolicyImprovementOperator:
    """Return the optimality operator of any model."""
    if dynamics.has_explicit_rows:
        return ActionEliminationOperator(dynamics.to_sparse())
    return GreedyOperator(dynamics)


def advance_drift(dynamics: Dynamics, drift: float, v: Array, previous_v: Array) -> float:
    """Return `drift` plus a bound on how much any Q-value rises from `previous_v` to `v`, rounding included."""
    if drift == np.inf:  # its rounding error would be NaN, which would eliminate every action
        return drift
    min_change, max_change, previous_magnitude = compute_difference_range(v, previous_v)
    if dynamics.can_terminate:  # termination is a successor whose value does not change
        max_change = max(max_change, 0.0)
    magnitude = previous_magnitude + max(max_change, -min_change)
    rounding_error = 4 * dynamics.bound_rounding_error(magnitude, abs(drift))
    return drift + (dynamics.discount * max_change + rounding_error)


def _bound_continuation(dynamics: Dynamics, v: Array) -> float:
    """Return a bound on the computed g P v of every row, for a finite `v`."""
    min_value, max_value = float(v.min()), float(v.max())
    rounding_error = 4 * dynamics.bound_rounding_error(max(max_value, -min_value), 0.0)
    return dynamics.discount * (max(max_value, 0.0) if dynamics.can_terminate else max_value) + rounding_error


class PolicyRows(NamedTuple):
    """A deterministic policy with a compact copy of its rows, and an upper bound on the Q-value of every other row."""

    pairs: Array  # [S], each state's row s*A + a
    chain: SparseRows  # [S, S], with capacity for each state's longest row
    rewards: Array  # [S]
    q_upper_bounds: Array  # [S*A], each minus the drift when it was computed; -inf for the rows in `pairs`

    @staticmethod
    def from_max_rewards(dynamics: SparseDynamics) -> PolicyRows:
        """Return the greedy policy for v = 0."""
        rows = dynamics.rows
        rewards = dynamics.rewards.ravel()
        n_states = dynamics.shape[0]
        start = np.empty(n_states, np.uint32)
        capacity = _fill_chain_offsets(rows, start)
        columns = np.empty(capacity if rows.columns.size else 0, np.uint32)
        chain = SparseRows(start, np.empty(n_states, np.uint32), columns, np.empty(capacity))
        policy = PolicyRows(np.empty(n_states, np.int64), chain, np.empty(n_states), np.empty(rewards.size))
        run_in_parallel(_select_max_rewards, n_states, capacity + rewards.size, rows, rewards, policy)
        return policy

    def compute_backup_with_elimination(
        self, dynamics: SparseDynamics, v: Array, drift: float, out: Array, operation_count: int, prefetch: bool
    ) -> tuple[int, int]:
        """Write Tv into `out`. Return the number of states that switched, and of entries read outside `chain`."""
        kernel_args = dynamics.rows, dynamics.rewards.ravel(), self, dynamics.discount, v, drift, out
        max_continuation = _bound_continuation(dynamics, v) if prefetch else np.inf

        def back_up_states(first: int, last: int) -> tuple[int, int]:
            if not prefetch:
                return _eliminate_actions(first, last, *kernel_args)
            buffers = np.empty((2, max(_PAIRS_PER_BLOCK, dynamics.shape[1])), np.uint32)
            return _eliminate_actions_in_blocks(first, last, *kernel_args, max_continuation, buffers)

        counts = run_in_parallel(back_up_states, v.size, operation_count)
        if len(counts) == 1:
            return counts[0]
        switch_counts, entry_counts = zip(*counts, strict=True)
        return sum(switch_counts), sum(entry_counts)

    def compute_backup_from_expectations(self, dynamics: SparseDynamics, expectations: Array, out: Array) -> int:
        """Write Tv into `out`, given P v for each distinct row. Return the number of states that switched.

        A lookup costs less than maintaining `q_upper_bounds`, so those are not updated.
        """
        kernel_args = dynamics.rows, dynamics.rewards.ravel(), self, dynamics.discount, expectations, out
        return sum(run_in_parallel(_maximize_cached_q_values, out.size, dynamics.rewards.size, *kernel_args))


class ActionEliminationOperator:
    """The optimality operator of a model with explicit rows.

    Attributes:
        pairs: [S], each state's greedy row s*A + a. Each backup updates it in place.
    """

    def __init__(self, dynamics: SparseDynamics) -> None:
        n_states, n_actions = dynamics.shape
        self.dynamics = dynamics
        self.has_discrete_switches = n_actions > 1
        self._policy = PolicyRows.from_max_rewards(dynamics)
        self.pairs = self._policy.pairs
        self._chain = SparseRows(*(make_read_only(array.view()) for array in self._policy.chain))
        self._previous_v = np.zeros(n_states)
        self._drift = 0.0
        self._is_initial = True  # the policy and the upper bounds are still those of v = 0
        self._compute_expectations = UniqueRowExpectations(dynamics.rows)
        self._read_entry_count = 0  # of the last backup, to estimate the cost of the next
        self._row_verifier = dynamics.create_row_verifier()
        self._verify_read_rows()

    def compute_backup(self, v: Array) -> BellmanBackup:
        """Return Tv, breaking ties by the first action. `v` is retained, so the caller must not modify it."""
        dynamics = self.dynamics
        policy = self._policy
        if self._is_initial and not np.count_nonzero(v):
            return summarize_backup(dynamics, v, policy.rewards.copy(), v.size)
        is_first, self._is_initial = self._is_initial, False
        self._drift = advance_drift(dynamics, self._drift, v, self._previous_v)
        self._previous_v = v
        backed_up = np.empty(v.size)
        expectations = self._compute_expectations(v)
        if expectations.size:
            switch_count = policy.compute_backup_from_expectations(dynamics, expectations, backed_up)
        else:
            read_entry_count = dynamics.rows.data.size if is_first else self._read_entry_count
            operation_count = self._chain.data.size + dynamics.rewards.size + read_entry_count
            switch_count, self._read_entry_count = policy.compute_backup_with_elimination(
                dynamics, v, self._drift, backed_up, operation_count, self._should_prefetch()
            )
            self._verify_read_rows()
        return summarize_backup(dynamics, v, backed_up, switch_count)

    def try_solve_exactly(self) -> Array | None:
        """Run exact policy iteration in one compiled call, if the model is so small that call overhead dominates.

        Return the last policy's values, or None if the model or its first LU factorization is too large.
        """
        dynamics = self.dynamics
        n_states = self.pairs.size
        if not self.has_discrete_switches or self._chain.data.size + dynamics.rewards.size > _MAX_EXACT_MODEL_SIZE:
            return None
        v = np.empty(n_states)
        factors = allocate_lu_factors(n_states, min(n_states**2, _MAX_EXACT_MODEL_SIZE) + n_states)
        model_args = dynamics.rows, dynamics.rewards.ravel(), self._policy, self._chain, INFER_TERMINATION
        if not run_exact_policy_iteration(*model_args, dynamics.discount, v, factors, allocate_lu_workspace(n_states)):
            return None
        self._is_initial = False
        self._drift = np.inf  # the upper bounds were not maintained, so every later backup reads every row
        return v

    def get_policy_chain(self) -> SparseRows:
        """Return a view that is valid until the next backup."""
        return self._chain

    def get_policy(self) -> Array:
        return self.pairs % self.dynamics.shape[1]

    def _should_prefetch(self) -> bool:
        """Return whether the model is large and sparse, and the last backup skipped most rows outside the chain."""
        rows = self.dynamics.rows
        is_large = rows.columns.size > _MAX_EXACT_MODEL_SIZE
        return is_large and self._drift < np.inf and 2 * self._read_entry_count < rows.data.size - self._chain.data.size

    def _verify_read_rows(self) -> None:
        """Raise if the user modified a row that was read. A row whose upper bound is still its reward was not."""
        if self._row_verifier is not None:
            self._row_verifier.require_unchanged(self._policy.q_upper_bounds != self.dynamics.rewards.ravel())


@kernel
def _fill_chain_offsets(rows: SparseRows, start: Array) -> int:
    """Write offsets into `start` [S] that fit each state's longest row, and return the total capacity."""
    n_actions = rows.start.size // start.size
    capacity = 0
    for s in range(start.size):
        start[s] = capacity
        max_length = 0
        for row in range(uint64(s * n_actions), uint64((s + 1) * n_actions)):
            max_length = max(max_length, int64(rows.stop[row] - rows.start[row]))
        capacity += max_length
    return capacity


@inline_kernel
def _copy_row(rows: SparseRows, row: int, chain: SparseRows, s: int) -> None:
    """Copy `row` of `rows` into row `s` of `chain`."""
    source = uint64(rows.start[row])
    target = uint64(chain.start[s])
    length = uint64(rows.stop[row] - source)
    if rows.columns.size:
        for k in range(length):
            chain.data[target + k] = rows.data[source + k]
            chain.columns[target + k] = rows.columns[source + k]
    else:
        for k in range(length):
            chain.data[target + k] = rows.data[source + k]
    chain.stop[s] = target + length


@inline_kernel
def _prefetch_row(rows: SparseRows, row: int) -> None:
    """Start loading both ends of a row, which are all of a short one."""
    for k in (int64(rows.start[row]), int64(rows.stop[row]) - 1):
        simd.prefetch_to_l2(rows.data, k)
        simd.prefetch_to_l2(rows.columns, k)


@inline_kernel
def _compute_threshold(best_q: float, drift: float) -> float:
    """Return the entry of `q_upper_bounds` below which an action cannot reach `best_q`."""
    return best_q - drift - 4 * UNIT_ROUNDOFF * abs(best_q)


@kernel
def _select_max_rewards(first: int, last: int, rows: SparseRows, rewards: Array, policy: PolicyRows) -> None:
    """Initialize `policy` for the states `first:last`, with the first action that has the maximum reward."""
    pairs, chain, policy_rewards, q_upper_bounds = policy
    n_actions = uint64(rewards.size // pairs.size)
    for s in range(uint64(first), uint64(last)):
        best_row = s * n_actions
        best_reward = -np.inf
        for row in range(s * n_actions, s * n_actions + n_actions):
            q_upper_bounds[row] = rewards[row]
            best_row = row if rewards[row] > best_reward else best_row
            best_reward = max(best_reward, rewards[row])
        pairs[s] = best_row
        policy_rewards[s] = best_reward
        q_upper_bounds[best_row] = -np.inf
    for s in range(uint64(first), uint64(last)):
        _prefetch_row(rows, uint64(pairs[min(int64(s) + _PREFETCH_DISTANCE, last - 1)]))
        _copy_row(rows, uint64(pairs[s]), chain, s)


@kernel
def _eliminate_actions(
    first: int,
    last: int,
    rows: SparseRows,
    rewards: Array,
    policy: PolicyRows,
    discount: float,
    v: Array,
    drift: float,
    out: Array,
) -> tuple[int, int]:
    """Back up the states `first:last` into `out`. Return the switch count, and the entries read outside the chain."""
    pairs, chain, policy_rewards, q_upper_bounds = policy
    n_actions = uint64(rewards.size // pairs.size)
    switch_count = read_entry_count = 0
    # A separate loop lets the loads of many states overlap, which the mispredicted branches below would prevent.
    for s in range(uint64(first), uint64(last)):
        out[s] = policy_rewards[s] + discount * compute_row_dot(chain, s, v)
    for s in range(uint64(first), uint64(last)):
        current_q = best_q = out[s]
        current_row = best_row = uint64(pairs[s])
        threshold = _compute_threshold(best_q, drift)
        for row in range(s * n_actions, s * n_actions + n_actions):
            if q_upper_bounds[row] >= threshold:  # false for an illegal action, unless the state has no legal one
                q = rewards[row] + discount * compute_row_dot(rows, row, v)
                q_upper_bounds[row] = q - drift
                read_entry_count += int64(rows.stop[row] - rows.start[row])
                if q > best_q or (q == best_q and row < best_row):
                    best_q = q
                    best_row = row
                    threshold = _compute_threshold(q, drift)
        out[s] = best_q
        if best_row != current_row:
            q_upper_bounds[current_row] = current_q - drift
            q_upper_bounds[best_row] = -np.inf
            pairs[s] = best_row
            policy_rewards[s] = rewards[best_row]
            _copy_row(rows, best_row, chain, s)
            switch_count += 1
    return switch_count, read_entry_count


@kernel
def _eliminate_actions_in_blocks(
    first: int,
    last: int,
    rows: SparseRows,
    rewards: Array,
    policy: PolicyRows,
    discount: float,
    v: Array,
    drift: float,
    out: Array,
    max_continuation: float,
    buffers: Array,
) -> tuple[int, int]:
    """Do the work of `_eliminate_actions` with prefetching. `buffers` is [2, pairs in a block].

    `max_continuation` bounds the computed g P v of every row. It is tighter than the drift where the values that rise
    most are the lowest, as on a model that mixes fast.
    """
    pairs, chain, policy_rewards, q_upper_bounds = policy
    survivors, states = buffers[0], buffers[1]
    n_actions = uint64(rewards.size // pairs.size)
    block_size = survivors.size // int64(n_actions)
    switch_count = read_entry_count = 0
    for block_start in range(first, last, block_size):
        # Each list is filtered without a branch: an item is always written, and is retained by advancing the count.
        candidate_count = 0
        for s in range(uint64(block_start), uint64(min(block_start + block_size, last))):
            out[s] = policy_rewards[s] + discount * compute_row_dot(chain, s, v)
        for s in range(uint64(block_start), uint64(min(block_start + block_size, last))):
            threshold = _compute_threshold(out[s], drift)
            for row in range(s * n_actions, s * n_actions + n_actions):
                survivors[uint64(candidate_count)] = row
                candidate_count += q_upper_bounds[row] >= threshold
        survivor_count = 0
        for i in range(uint64(candidate_count)):
            row = uint64(survivors[i])
            s = uint64(uint32(row) // uint32(n_actions))
            upper_bound = rewards[row] + max_continuation
            q_upper_bounds[row] = upper_bound - drift
            survivors[uint64(survivor_count)] = row
            states[uint64(survivor_count)] = s
            survivor_count += not upper_bound < out[s]
            simd.prefetch(rows.start, row)

        switched_count = 0  # the states that switch overwrite the entries of `states` that have been read
        last_switched = uint64(last)
        for i in range(-_PREFETCH_DISTANCE if survivor_count else 0, survivor_count):
            _prefetch_row(rows, uint64(survivors[min(i + _PREFETCH_DISTANCE, survivor_count - 1)]))
            if i < 0:
                continue
            row = uint64(survivors[i])
            s = uint64(states[i])
            q = rewards[row] + discount * compute_row_dot(rows, row, v)
            q_upper_bounds[row] = q - drift
            read_entry_count += int64(rows.stop[row] - rows.start[row])
            if q > out[s] or (q == out[s] and row < uint64(pairs[s])):
                q_upper_bounds[pairs[s]] = out[s] - drift
                q_upper_bounds[row] = -np.inf
                pairs[s] = row
                out[s] = q
                switched_count += s != last_switched
                states[switched_count - 1] = last_switched = s
        for s in states[:switched_count]:
            policy_rewards[s] = rewards[pairs[s]]
            _copy_row(rows, uint64(pairs[s]), chain, s)
        switch_count += switched_count
    return switch_count, read_entry_count


@kernel
def _maximize_cached_q_values(
    first: int,
    last: int,
    rows: SparseRows,
    rewards: Array,
    policy: PolicyRows,
    discount: float,
    expectations: Array,
    out: Array,
) -> int:
    """Back up the states `first:last` into `out` from cached `expectations`, and return the switch count."""
    pairs, chain, policy_rewards, _ = policy
    n_actions = uint64(rewards.size // pairs.size)
    switch_count = 0
    for s in range(uint64(first), uint64(last)):
        best_q = -np.inf
        best_row = uint64(pairs[s])
        for row in range(s * n_actions, s * n_actions + n_actions):
            q = rewards[row] + discount * get_cached_expectation(rows, row, expectations)
            if q > best_q:
                best_q = q
                best_row = row
        out[s] = best_q
        if best_row != uint64(pairs[s]):
            pairs[s] = best_row
            policy_rewards[s] = rewards[best_row]
            _copy_row(rows, best_row, chain, s)
            switch_count += 1
    return switch_count


@kernel
def run_exact_policy_iteration(
    rows: SparseRows,
    rewards: Array,
    policy: PolicyRows,
    chain: SparseRows,
    termination_probability: Array,
    discount: float,
    v: Array,
    factors: LUFactors,
    workspace: LUWorkspace,
) -> bool:
    """Improve `policy` in place and write its values into `v`. Return False if no policy could be evaluated.

    `chain` is a read-only view of `policy.chain`.
    """
    # Typed variables instead of literals, so that Numba reuses the compiled signatures of the callees.
    first = int64(0)
    operation_budget = int64(_MAX_EXACT_LU_OPERATIONS)
    backed_up = workspace.dense_row
    for iteration in range(_MAX_EXACT_ITERATIONS):
        if fill_lu_factors(chain, termination_probability, discount, 0.0, operation_budget, factors, workspace) < 0:
            return iteration > 0
        solve_lu(factors, policy.rewards, v)
        switch_count, _ = _eliminate_actions(first, v.size, rows, rewards, policy, discount, v, np.inf, backed_up)
        _, max_residual, max_abs_value = compute_difference_range(backed_up, v)
        if not switch_count or max_residual <= _EXACT_RESIDUAL_RTOL * max_abs_value:
            break
    return True
