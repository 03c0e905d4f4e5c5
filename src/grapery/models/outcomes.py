"""The outcome list of an MDP: one entry for each transition, as tables, environments and simulators have it."""

from functools import partial
from typing import NamedTuple

import numpy as np

from grapery.core.arrays import Array
from grapery.core.jit import kernel
from grapery.core.labels import Labels
from grapery.linalg.sparse import SparseRows, to_coordinates, wrap_csr_arrays
from grapery.models.dynamics import SparseDynamics
from grapery.models.validation import assemble_dynamics, describe_pair

MEAN_REWARDS_HINT = "to use the means anyway, pass mdp.with_rewards(mdp.rewards), or mdp.with_costs(mdp.costs)"


class OutcomeList(NamedTuple):
    """Parallel arrays, sorted by `pair` = s*A + a. Unlike a matrix, they hold a reward and a flag for each outcome."""

    pair: Array
    next_state: Array
    probability: Array
    reward: Array
    terminated: Array

    def select(self, indices_or_mask: Array) -> OutcomeList:
        return OutcomeList(*(column[indices_or_mask] for column in self))

    def sort_by_pair(self) -> OutcomeList:
        """Return the outcomes in a stable order by pair."""
        if (self.pair[1:] >= self.pair[:-1]).all():
            return self
        order = np.empty(self.pair.size, np.int64)
        pair = np.array(self.pair, np.int64)
        _sort_by_counting(pair, self.compute_pair_offsets(int(pair.max()) + 1), order)
        return self.select(order)

    def with_dead_ends(self, states: Array, action_count: int) -> OutcomeList:
        """Add a self-loop with reward -inf for each of `states`, since a state with no outcomes reads as terminal."""
        if not states.size:
            return self
        loops: tuple[Array | float, ...] = states * action_count, states, 1.0, -np.inf, False
        indices = np.searchsorted(self.pair, loops[0])
        return OutcomeList(*(np.insert(column, indices, loop) for column, loop in zip(self, loops, strict=True)))

    def compute_pair_offsets(self, n_pairs: int) -> Array:
        """Return offsets [n_pairs + 1], such that pair i has the entries `offsets[i]:offsets[i + 1]`."""
        return np.concatenate([[0], np.cumsum(np.bincount(self.pair, minlength=n_pairs))])

    def aggregate(self, n_states: int, n_actions: int) -> tuple[SparseRows, Array, Array | None]:
        """Return the rows, the expected rewards (-inf for a pair without outcomes), and terminations or None."""
        n_pairs = n_states * n_actions

        def sum_by_pair(weights: Array) -> Array:
            return np.bincount(self.pair, weights, n_pairs).reshape(n_states, n_actions)

        totals = sum_by_pair(self.probability)
        mean_rewards = sum_by_pair(self.probability * self.reward) / np.where(totals > 0, totals, 1)
        has_outcomes = np.bincount(self.pair, minlength=n_pairs).reshape(n_states, n_actions) > 0
        rewards = np.where(has_outcomes, mean_rewards, -np.inf)
        can_terminate = self.terminated.any()
        continuing = self.select(~self.terminated) if can_terminate else self
        rows = wrap_csr_arrays(continuing.compute_pair_offsets(n_pairs), continuing.next_state, continuing.probability)
        return rows, rewards, sum_by_pair(self.probability * self.terminated) if can_terminate else None


class ValidatedOutcomes(NamedTuple):
    dynamics: SparseDynamics
    terminal_mask: Array
    row_adjustment: float
    outcomes: OutcomeList  # those with positive probability and a legal action, in rewards to maximise


def validate_outcomes(
    outcomes: OutcomeList, discount: float, states: Labels, actions: Labels, minimize: bool
) -> ValidatedOutcomes:
    """Aggregate outcomes into dynamics. Duplicates are summed, and an action without outcomes is illegal.

    A state is terminal if it has no actions, or if each of them terminates with reward 0. An outcome with reward -inf
    makes its action illegal, and a state that lists only such actions is a dead end.
    """
    shape = len(states), len(actions)
    outcomes = outcomes.sort_by_pair()
    if minimize:
        outcomes = outcomes._replace(reward=0 - outcomes.reward)
    outcomes, forbidden = _remove_forbidden_pairs(outcomes, shape)
    rows, rewards, termination = outcomes.aggregate(*shape)

    is_inactive = np.isneginf(rewards) & ~forbidden
    if termination is not None:
        mean_abs_rewards = np.bincount(outcomes.pair, outcomes.probability * np.abs(outcomes.reward), rewards.size)
        is_inactive |= (termination == 1) & ((mean_abs_rewards == 0) & (rows.start == rows.stop)).reshape(shape)
    terminal_mask = np.asarray(is_inactive.all(1))

    describe_row = partial(describe_pair, states, actions)
    validated = assemble_dynamics(rows, rewards, discount, terminal_mask, termination, describe_row, minimize=minimize)
    if not (is_possible := outcomes.probability > 0).all():
        outcomes = outcomes.select(is_possible)
    return ValidatedOutcomes(validated.dynamics, terminal_mask, validated.row_adjustment, outcomes)


def list_outcomes(dynamics: SparseDynamics, entry_rewards: Array | None) -> OutcomeList:
    """Return the outcomes of a transition matrix. A termination has no successor, so it takes the current state."""
    n_actions = dynamics.shape[1]
    pair, successor, probability = to_coordinates(dynamics.rows)
    termination = np.empty(0)
    if dynamics.termination is not None:
        termination = (dynamics.termination * np.isfinite(dynamics.rewards)).ravel()
    terminating_pairs = np.flatnonzero(termination)
    all_pairs = np.concatenate([pair, terminating_pairs])
    if entry_rewards is None:
        reward = dynamics.rewards.ravel()[all_pairs]
    else:
        reward = np.concatenate([entry_rewards, np.zeros(terminating_pairs.size)])
    outcomes = OutcomeList(
        pair=all_pairs,
        next_state=np.concatenate([successor, (terminating_pairs // n_actions).astype(np.int32)]),
        probability=np.concatenate([probability, termination[terminating_pairs]]),
        reward=reward,
        terminated=np.arange(reward.size) >= pair.size,
    )
    if not probability.all():
        outcomes = outcomes.select(outcomes.probability > 0)
    return outcomes.sort_by_pair()


def _remove_forbidden_pairs(outcomes: OutcomeList, shape: tuple[int, int]) -> tuple[OutcomeList, Array]:
    """Return the outcomes without the pairs that can have reward -inf, and the mask [S, A] of those pairs."""
    forbidden = np.zeros(shape, np.bool_)
    is_infinite = outcomes.reward == -np.inf
    if not is_infinite.any():
        return outcomes, forbidden
    forbidden.flat[outcomes.pair[is_infinite & (outcomes.probability > 0)]] = True
    outcomes = outcomes._replace(reward=np.where(is_infinite, 0.0, outcomes.reward))
    return outcomes.select(~forbidden.ravel()[outcomes.pair]), forbidden


@kernel
def _sort_by_counting(keys: Array, offsets: Array, order: Array) -> None:
    """Write the stable sorting permutation of `keys` to `order`. `offsets` is overwritten."""
    for n in range(keys.size):
        order[offsets[keys[n]]] = n
        offsets[keys[n]] += 1
