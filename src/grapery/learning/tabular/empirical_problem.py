"""Transition counts, and the empirical model that they define.

Planning reads only the visited states and the observed transitions, so its cost does not grow with the table.
"""

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import NotConverged
from grapery.learning.learner import StateDict
from grapery.models.mdp import MDP
from grapery.simulation.transitions import TransitionBatch
from grapery.solvers.api import solve

_MIN_SELF_LOOP_VISITS = 8  # for a pair with only self-transitions, whose reward would repeat forever
_MAX_DISCOUNT = 1 - 1e-7  # replaces discount 1, at which a spurious empirical cycle would have no value
_MAX_PENDING_COUNT = 2**20  # transitions buffered before they are merged with the earlier ones


class RunningTransitionCounts:
    """Incremental counts of transitions. Only the rewards' sums and moments are current before `flush`.

    Attributes:
        keys: each distinct transition as `pair * (S + 1) + successor`, sorted. The successor S is termination.
        key_counts: how often each occurred. `flush` replaces this array and `keys`, and never modifies them.
        explored_mask: [S, A]: whether the visits of a pair suffice to estimate it.
        visited_mask: [S + 1]: whether a transition starts or ends in a state.
        reward_moments: the count, the sum and the sum of squares of all rewards.
    """

    def __init__(self, n_states: int, n_actions: int) -> None:
        self.n_states = n_states
        self.n_actions = n_actions
        self.keys = np.empty(0, np.int64)
        self.key_counts = np.empty(0)
        self.visits = np.zeros((n_states, n_actions))
        self.explored_mask = np.zeros((n_states, n_actions), np.bool_)
        self.visited_mask = np.zeros(n_states + 1, np.bool_)
        self.termination_count = 0.0
        self.reward_sums = np.zeros((n_states, n_actions))
        self.reward_moments = np.zeros(3)
        self._pending: list[Array] = []

    def add(self, transitions: TransitionBatch) -> None:
        pairs = transitions.state.astype(np.int64) * self.n_actions + transitions.action
        successors = np.where(transitions.terminated, self.n_states, transitions.next_state)
        self._pending.append(pairs * (self.n_states + 1) + successors)
        np.add.at(self.reward_sums.ravel(), pairs, transitions.reward)
        self.reward_moments += transitions.reward.size, transitions.reward.sum(), np.square(transitions.reward).sum()
        if len(self._pending) * pairs.size > _MAX_PENDING_COUNT:
            self.flush()

    def flush(self) -> None:
        if self._pending:
            keys, counts = np.unique(np.concatenate(self._pending), return_counts=True)
            self._merge(keys, counts.astype(np.float64))
            self._pending = []

    def _merge(self, keys: Array, counts: Array) -> None:
        """Add `counts` of the distinct and sorted `keys`."""
        pairs, successors = np.divmod(keys, self.n_states + 1)
        states = pairs // self.n_actions
        np.add.at(self.visits.ravel(), pairs, counts)
        is_explored = (successors != states) | (self.visits.take(pairs) >= _MIN_SELF_LOOP_VISITS)
        self.explored_mask.put(pairs[is_explored], True)
        self.visited_mask[states] = self.visited_mask[successors] = True
        self.termination_count += counts[successors == self.n_states].sum()
        positions = np.searchsorted(self.keys, keys)
        is_new = self.keys.take(positions, mode="clip") != keys if self.keys.size else np.ones(keys.size, np.bool_)
        self.keys = np.insert(self.keys, positions[is_new], keys[is_new])
        self.key_counts = np.insert(self.key_counts, positions[is_new], 0)
        self.key_counts[positions + np.cumsum(is_new) - is_new] += counts

    def get_state(self) -> StateDict:
        """Return the counts as a CSR matrix [S*A, S + 1], and the sums of the rewards."""
        pairs, successors = np.divmod(self.keys, self.n_states + 1)
        return {
            "data": self.key_counts,
            "indices": successors,
            "indptr": np.append(0, np.bincount(pairs, minlength=self.visits.size).cumsum()),
            "rewards": self.reward_sums.ravel(),
            "moments": self.reward_moments,
        }

    def restore(self, state: StateDict) -> None:
        """Load the result of `get_state` into counts that are empty."""
        pairs = np.repeat(np.arange(self.visits.size), np.diff(state["indptr"]))
        self._merge(pairs * (self.n_states + 1) + state["indices"], state["data"])
        self.reward_sums = state["rewards"].reshape(self.visits.shape)
        self.reward_moments = state["moments"]


class EmpiricalProblem:
    """A snapshot of the empirical model of `counts`. Its tables [N, A] have a row for each of the visited `states`."""

    def __init__(self, counts: RunningTransitionCounts, legal: Array) -> None:
        counts.flush()
        self.states = np.flatnonzero(counts.visited_mask[:-1])
        self.legal = legal.take(self.states, 0)
        self.visits = counts.visits.take(self.states, 0)
        self.explored_mask = counts.explored_mask.take(self.states, 0) & self.legal
        self._reward_sums = counts.reward_sums.take(self.states, 0)
        self._all_legal = legal
        self._keys = counts.keys
        self._key_counts = counts.key_counts
        step_count, reward_sum, sum_of_squares = counts.reward_moments
        self._mean_reward = reward_sum / step_count
        reward_variance = max(sum_of_squares / step_count - self._mean_reward**2, 0)
        self.reward_std = np.sqrt(reward_variance) or abs(self._mean_reward) or 1.0  # positive, as it is a scale
        self._termination_rate = counts.termination_count / step_count

    def estimate_rewards(self, rows: Array, bonus: float = 0.0) -> Array:
        """Return the mean rewards plus `bonus` / sqrt(visits) in `rows`, and -inf for an unexplored pair."""
        visits = np.maximum(self.visits.take(rows, 0), 1)
        rewards = self._reward_sums.take(rows, 0) / visits + bonus / np.sqrt(visits)
        return np.where(self.explored_mask.take(rows, 0), rewards, -np.inf)

    def solve_q(
        self, rows: Array, rewards: Array, exit_value: float, discount: float, tolerance: float | None = None
    ) -> Array:
        """Return the optimal Q in `rows`, which have `rewards`, if every other state has the value `exit_value`."""
        from scipy.sparse import csr_array

        if not rows.size:
            return rewards
        n_states, n_actions = self._all_legal.shape
        state_indices = np.full(n_states + 1, -1, np.int32)
        state_indices[self.states[rows]] = np.arange(rows.size)
        entries = np.flatnonzero((state_indices >= 0).take(self._keys // (n_actions * (n_states + 1))))
        table_pairs, successors = np.divmod(self._keys.take(entries), n_states + 1)
        states, actions = np.divmod(table_pairs, n_actions)
        pairs = state_indices.take(states) * np.int64(n_actions) + actions
        probabilities = self._key_counts.take(entries) / self.visits.take(rows, 0).take(pairs)
        columns = state_indices.take(successors)

        def sum_by_pair(mask: Array) -> Array:
            return np.bincount(pairs, probabilities * mask, rewards.size).reshape(rewards.shape)

        inner = np.flatnonzero(columns >= 0)
        indptr = np.append(0, np.bincount(pairs.take(inner), minlength=rewards.size).cumsum())
        transitions = csr_array((probabilities.take(inner), columns.take(inner), indptr), (rewards.size, rows.size))
        exit_rewards = discount * exit_value * sum_by_pair((columns < 0) & (successors < n_states))
        model = MDP(transitions, rewards + exit_rewards, discount, termination=sum_by_pair(columns < 0))
        try:
            return solve(model, tolerance=tolerance).q
        except NotConverged as error:  # the precision limit is far below the sampling error
            return error.result.q

    def solve_certainty_equivalent_q(self, discount: float) -> Array:
        """Return the empirical model's optimal Q [S, A].

        Unexplored actions are excluded, unless a state has no explored action; then they have the mean return.
        """
        discount = min(discount, _MAX_DISCOUNT)
        mean_return = self._mean_reward / (1 - discount * (1 - self._termination_rate))
        q = np.where(self._all_legal, 0.0, -np.inf)
        q[self.states] = np.where(self.legal, mean_return, -np.inf)
        rows = np.flatnonzero(self.explored_mask.any(1))
        q[self.states[rows]] = self.solve_q(rows, self.estimate_rewards(rows), mean_return, discount)
        return q
