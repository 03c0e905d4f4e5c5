"""Fitted Q evaluation with a frozen forest of extremely randomised trees.

Each prediction is a convex combination of the targets in a state's leaves. Such an averager is a non-expansion in the
sup norm, so the iteration cannot diverge. Its fixed point is the value of a Markov chain on the leaves, and the
stationary flow of that chain estimates the policy's density ratios.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import NotConverged
from grapery.offline.division import divide_safely
from grapery.offline.evaluation_states import EvaluationStates

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_TREE_COUNT_RANGE = (2, 12)  # for each action
_MAX_LEAF_INDICES = 3e6  # states times actions times trees
_MAX_TRAINING_ROWS = 10_000  # of each tree
_MIN_ROWS_TO_SPLIT = 15  # or more in a large log, in proportion to the square root of the rows
_MIN_ROWS_PER_LEAF = 3
_MIN_SPLIT_CANDIDATES = 4  # a node becomes a leaf if every column's one random threshold leaves too few rows
_MAX_DISCOUNT = 1 - 1e-6  # a closed class of leaves then has finitely many visits
_GMRES_SETTINGS = {"rtol": 1e-6, "restart": 100, "maxiter": 30}


class ForestAverager:
    """One forest for each action, whose leaves average their rows with `row_weights` [N]."""

    def __init__(self, states: EvaluationStates, discount: float, row_weights: Array, seed: int) -> None:
        from scipy.sparse import csr_array

        log = states.log
        self._next_index = states.next_index
        self._continuation = min(discount, _MAX_DISCOUNT) * ~log.terminated
        self._leaves = _assign_leaves(states, seed)  # [M, A, T]
        self._leaf_count = int(self._leaves.max()) + 1
        self._row_leaves = self._leaves[np.arange(len(log)), log.action]
        tree_count = self._leaves.shape[2]
        weights = (row_weights * log.complete_mask).repeat(tree_count)
        indices = self._row_leaves.ravel()
        weights = divide_safely(weights, np.bincount(indices, weights)[indices])
        offsets = np.arange(len(log) + 1) * tree_count
        self._averages = csr_array((weights, indices, offsets), (len(log), self._leaf_count))

    @cached_property
    def leverage(self) -> Array:
        return self._averages.sum(1) / self._leaves.shape[2]

    def solve_q(self, pi: Array, rewards: Array, survival: Array | float = 1.0) -> Array:
        """Return Q [M, A] of `pi`. An episode continues from each row with probability `survival` [N]."""
        membership = self._build_membership(pi)
        continuation = self._continuation * survival
        transposed = self._averages.T
        leaf_q = _solve_fixed_point(
            lambda values: transposed @ (continuation * (membership @ values)[self._next_index]), transposed @ rewards
        )
        return leaf_q[self._leaves].mean(2)

    def compute_visits(self, pi: Array, start_weights: Array, survival: Array | float = 1.0) -> Array:
        """Return the discounted visits [N] of `pi` to each row, from the distribution `start_weights` [N]."""
        transposed = self._build_membership(pi).T
        continuation = self._continuation * survival
        leaf_visits = _solve_fixed_point(
            lambda visits: (
                transposed @ np.bincount(self._next_index, continuation * (self._averages @ visits), len(pi))
            ),
            transposed @ np.pad(start_weights, (0, len(pi) - start_weights.size)),
        )
        return self._averages @ np.maximum(leaf_visits, 0.0)

    def smooth_weights(self, weights: Array) -> Array:
        """Return `weights` [N] redistributed among the rows of each leaf."""
        tree_count = self._leaves.shape[2]
        totals = np.bincount(self._row_leaves.ravel(), weights.repeat(tree_count), self._leaf_count)
        return self._averages @ totals / tree_count

    def _build_membership(self, pi: Array) -> csr_array:
        """Return the probability [M, L] of each leaf, for an action from `pi` and a uniformly drawn tree."""
        from scipy.sparse import csr_array

        tree_count = self._leaves.shape[2]
        is_taken = pi > 0
        offsets = np.append(0, is_taken.sum(1).cumsum() * tree_count)
        probabilities = (pi[is_taken] / tree_count).repeat(tree_count)
        return csr_array((probabilities, self._leaves[is_taken].ravel(), offsets), (len(pi), self._leaf_count))


def _assign_leaves(states: EvaluationStates, seed: int) -> Array:
    """Return leaf indices [M, A, T], from trees that predict the reward, the termination and the next state."""
    from sklearn.tree import ExtraTreeRegressor

    log = states.log
    rng = np.random.default_rng(seed)
    x = _standardize(states.x)
    split_columns = np.tile(x, -(-_MIN_SPLIT_CANDIDATES // x.shape[1]))
    outcomes = _standardize(np.column_stack([log.reward, log.terminated]))
    tree_count = int(np.clip(_MAX_LEAF_INDICES / (len(x) * len(log.actions)), *_TREE_COUNT_RANGE))
    leaves = np.zeros((len(log.actions), tree_count, len(x)), np.int32)
    leaf_count = 1  # leaf 0 is empty, for actions without outcomes
    for action in np.unique(log.action[log.complete_mask]):
        action_rows = np.flatnonzero(log.complete_mask & (log.action == action))
        min_rows = max(_MIN_ROWS_TO_SPLIT, math.isqrt(min(action_rows.size, 2 * _MAX_TRAINING_ROWS)) // 2)
        settings = {"min_samples_split": min_rows, "min_samples_leaf": _MIN_ROWS_PER_LEAF}
        for index in range(tree_count):
            # Half of the rows choose the splits, which limits overfitting. The leaves then average all rows.
            rows = rng.permutation(action_rows)[: min((action_rows.size + 1) // 2, _MAX_TRAINING_ROWS)]
            next_x = np.nan_to_num(x[states.next_index[rows]])
            targets = np.column_stack([outcomes[rows], next_x / np.sqrt(x.shape[1])])
            tree = ExtraTreeRegressor(random_state=rng.integers(2**32), **settings)
            tree = tree.fit(split_columns[rows], targets).tree_
            leaves[action, index] = (leaf_count - 1 + np.cumsum(tree.children_left < 0))[tree.apply(split_columns)]
            leaf_count += tree.n_leaves
    return np.ascontiguousarray(leaves.transpose(2, 0, 1))


def _standardize(x: Array) -> Array:
    """Return float32 columns with mean 0 and variance 1, since the trees' thresholds have an absolute tolerance."""
    sample = np.ma.masked_invalid(x[:: len(x) // _MAX_TRAINING_ROWS + 1])
    std = sample.std(0).filled(0)
    return np.ascontiguousarray((x - sample.mean(0).filled(0)) / np.where(std > 0, std, 1), np.float32)


def _solve_fixed_point(apply_matrix: Callable[[Array], Array], constant: Array) -> Array:
    """Return x such that x = constant + apply_matrix(x)."""
    from scipy.sparse.linalg import LinearOperator, gmres

    system = LinearOperator((constant.size, constant.size), lambda x: x - apply_matrix(x), dtype=float)
    solution, status = gmres(system, constant, **_GMRES_SETTINGS)
    if status:
        raise NotConverged("fitted Q evaluation has not converged on this log; pass a lower discount or a horizon")
    return solution
