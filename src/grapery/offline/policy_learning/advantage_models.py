"""Each action's advantage as a function of the features: several learners, stacked by their cross-validated R-loss.

Rows are weighted so that action a has the same probability f[a] at every x where it is supported. The weight is
h(x) f[a] / propensity, with the overlap weight h(x) = 1 / sum_a f[a]^2 / mu(a | x). For the outcome y
and its mean m(x) under f, the R-loss of scores g (Nie and Wager, 2017) is the weighted sum of

    (y - m(x) - g(x, a) + sum_b f[b] g(x, b))^2.

It is least where g differs from Q by a function of x alone, so no learner is rewarded for predicting that function.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from grapery.core.arrays import Array
from grapery.offline.policy_learning.regressors import (
    Regression,
    cross_validate_boosting,
    fit_boosted_trees,
    generate_logistic_path,
    solve_ridge_path,
)
from grapery.policies.boosted_trees import BoostedTrees, TreeScores
from grapery.policies.linear_scores import LinearScores, TermBasis
from grapery.policies.tree_based import ScoreModel

type OutcomeLearner = Callable[[Array], Callable[[Array], Array]]  # training rows -> (rows -> outcomes [n, A])

_FOLD_COUNT = 3
_MAX_ROWS_FOR_ALL_FOLDS = 20_000  # with more, one fold is enough to compare the learners
_RIDGE_PENALTIES = np.geomspace(300, 0.003, 11)
_LOGISTIC_PENALTIES = np.geomspace(3, 0.003, 4)
_MIN_ROWS_FOR_TREES = 100  # of one regression
_MIN_STACKING_WEIGHT = 0.02
_SUM_CONSTRAINT_WEIGHT = 100.0  # of the equation that makes the stacking weights sum to 1
_APPROXIMATION_PENALTY = 1e-9
_APPROXIMATION_RTOL = 1e-6
_APPROXIMATION_ROUND_COUNT = 100


class ActionRegression(NamedTuple):
    """The `rows` of a sample whose `targets` have the score of `action` as their conditional mean."""

    action: int
    rows: Array
    targets: Array
    weights: Array


class Candidate(NamedTuple):
    """A learner's out-of-fold scores [n, A], and a function that fits it to all rows."""

    predictions: Array
    fit_models: Callable[[], Sequence[ScoreModel]]


@dataclass(frozen=True, eq=False)
class AdvantageSample:
    """The training rows of an advantage model.

    Attributes:
        x: The covariates [n, D].
        action: The logged action [n].
        outcomes: The reward [n], plus the discounted value of the successor if there are several steps.
        q: A preliminary estimate [n, A] of the outcomes, which only reduces the variance.
        behavior_policy: The estimated logging policy [n, A], which is 0 for unsupported actions.
        inverse_propensities: The sampling weight over the probability of the logged action [n].
        cluster_ranks: A number [n] that is equal within a cluster, and puts the clusters in random order.
    """

    x: Array
    categorical_indices: Sequence[int]
    action: Array
    outcomes: Array
    q: Array
    behavior_policy: Array
    inverse_propensities: Array
    cluster_ranks: Array

    @property
    def action_count(self) -> int:
        return self.q.shape[1]

    @cached_property
    def frequencies(self) -> Array:
        return (np.bincount(self.action, minlength=self.action_count) + 1) / (self.action.size + self.action_count)

    @cached_property
    def reference_policy(self) -> Array:
        """The probabilities f [n, A] that the actions have under `weights`."""
        probabilities = self.frequencies * (self.behavior_policy > 0)
        return probabilities / probabilities.sum(1, keepdims=True)

    @cached_property
    def weights(self) -> Array:
        f = self.reference_policy
        overlap_weights = 1 / (f**2 / np.where(f > 0, self.behavior_policy, 1.0)).sum(1)
        weights = overlap_weights * self._select_logged(f) * self.inverse_propensities
        return weights / (weights.mean() or 1.0)

    @cached_property
    def validation_masks(self) -> list[Array]:
        folds = np.unique_inverse(self.cluster_ranks).inverse_indices % _FOLD_COUNT
        return [folds == fold for fold in range(_FOLD_COUNT if folds.size <= _MAX_ROWS_FOR_ALL_FOLDS else 1)]

    @cached_property
    def regressions(self) -> list[ActionRegression]:
        """One regression for each action. Two actions need one contrast, which all rows inform."""
        residuals = self.outcomes - self.q @ self.frequencies
        if self.action_count == 2:
            rows = np.flatnonzero(self.reference_policy.all(1))
            contrasts = self.action[rows] - self.frequencies[1]
            weights = self.weights[rows] * contrasts**2
            return [ActionRegression(1, rows, residuals[rows] / contrasts, weights)] if rows.size else []
        row_groups = (np.flatnonzero((self.action == a) & (self.weights > 0)) for a in range(self.action_count))
        return [
            ActionRegression(action, rows, residuals[rows], self.weights[rows])
            for action, rows in enumerate(row_groups)
            if rows.size
        ]

    def compute_r_residuals(self, scores: Array) -> Array:
        """Return the residuals [n] whose sum of squares is the R-loss of `scores` [n, A] on the validation rows."""
        errors = self.outcomes - self._select_logged(scores) - (self.reference_policy * (self.q - scores)).sum(1)
        return np.sqrt(self.weights) * np.any(self.validation_masks, 0) * errors

    def _select_logged(self, table: Array) -> Array:
        return table[np.arange(self.action.size), self.action]


def fit_advantage_model(
    sample: AdvantageSample, bases: Sequence[TermBasis], user_learner: OutcomeLearner | None = None
) -> list[ScoreModel]:
    """Return models whose sum is the convex combination of learners with the least R-loss. `bases[0]` is linear."""
    means = _shrink_mean_effects(sample)
    candidates = list(_generate_candidates(sample, bases, means, user_learner))
    weights = _compute_stacking_weights(
        np.column_stack([sample.compute_r_residuals(c.predictions) for c in candidates])
    )
    return [
        model.multiply_by(weight)
        for candidate, weight in zip(candidates, weights.tolist(), strict=True)
        if weight
        for model in candidate.fit_models()
    ]


def _generate_candidates(
    sample: AdvantageSample, bases: Sequence[TermBasis], means: Array, user_learner: OutcomeLearner | None
) -> Iterator[Candidate]:
    yield Candidate(np.tile(means, (sample.action.size, 1)), lambda: [LinearScores.from_constants(means)])
    for basis in bases:
        yield _cross_validate_ridge(sample, basis, means)
    yield _cross_validate_trees(sample, means)
    if np.unique(sample.outcomes).size == 2:
        yield _cross_validate_logistic(sample, bases[0])
    if user_learner is not None:
        yield _cross_validate_user_learner(sample, bases[0], user_learner)


def _compute_stacking_weights(residuals: Array) -> Array:
    """Return the weights [K] on the simplex that minimize the norm of `residuals` [n, K] @ weights."""
    from scipy.optimize import nnls

    normalized = residuals / (np.linalg.norm(residuals[:, 0]) or 1.0)
    matrix = np.vstack([normalized, np.full(residuals.shape[1], _SUM_CONSTRAINT_WEIGHT)])
    weights = nnls(matrix, np.append(np.zeros(len(residuals)), _SUM_CONSTRAINT_WEIGHT))[0]
    weights[weights < _MIN_STACKING_WEIGHT] = 0
    return weights / weights.sum()


def _shrink_mean_effects(sample: AdvantageSample) -> Array:
    """Return each action's mean score [A], shrunk by empirical Bayes so that a rare action does not win by chance."""
    means, effective_counts = np.zeros((2, sample.action_count))
    squared_error = total_weight = 0.0
    for action, _, targets, weights in sample.regressions:
        means[action] = np.average(targets, weights=weights)
        effective_counts[action] = weights.sum() ** 2 / (weights @ weights)
        squared_error += weights @ (targets - means[action]) ** 2
        total_weight += weights.sum()
    if len(sample.regressions) < 2 or not squared_error:
        return means
    precisions = effective_counts * total_weight / squared_error
    grand_mean = np.average(means, weights=precisions)
    # DerSimonian and Laird's variance between the actions, and at least the sampling variance of the best-known mean.
    excess = precisions @ (means - grand_mean) ** 2 - (len(sample.regressions) - 1)
    prior_variance = np.maximum(
        excess / (precisions.sum() - precisions @ precisions / precisions.sum()), 1 / precisions.max()
    )
    return grand_mean + precisions / (precisions + 1 / prior_variance) * (means - grand_mean)


def _cross_validate_ridge(sample: AdvantageSample, basis: TermBasis, means: Array) -> Candidate:
    design = basis(sample.x)

    def generate_path(training_mask: Array) -> Iterator[LinearScores]:
        intercepts = np.tile(means, (_RIDGE_PENALTIES.size, 1))
        slopes = np.zeros((_RIDGE_PENALTIES.size, basis.term_count, sample.action_count))
        for action, rows, targets, weights in sample.regressions:
            is_used = training_mask[rows]
            regression = Regression(design[rows[is_used]], targets[is_used], weights[is_used])
            center, path = solve_ridge_path(regression, _RIDGE_PENALTIES)
            intercepts[:, action] -= center @ path
            slopes[..., action] = path.T
        return map(partial(LinearScores, basis), intercepts, slopes, strict=True)

    return _cross_validate_path(sample, design, generate_path)


def _cross_validate_logistic(sample: AdvantageSample, basis: TermBasis) -> Candidate:
    """Return a logistic regression for each action, for outcomes with two values."""
    design = basis(sample.x)
    is_high = (sample.outcomes > sample.outcomes.min()).astype(float)
    regression = Regression(design, is_high, sample.weights)
    prior_logit = float(logit(is_high.mean()))

    def generate_path(training_mask: Array) -> Iterator[LinearScores]:
        row_groups = (training_mask & (sample.action == action) for action in range(sample.action_count))
        paths = [
            generate_logistic_path(regression.select_rows(rows), _LOGISTIC_PENALTIES, prior_logit)
            for rows in row_groups
        ]
        for coefficients in map(np.transpose, zip(*paths, strict=True)):
            yield LinearScores(basis, coefficients[0], coefficients[1:], float(np.ptp(sample.outcomes)), True)

    return _cross_validate_path(sample, design, generate_path)


def _cross_validate_path(
    sample: AdvantageSample, design: Array, generate_path: Callable[[Array], Iterator[LinearScores]]
) -> Candidate:
    """Return the first minimum of the R-loss along `generate_path(training_mask)`, whose penalties decrease."""
    best_loss, best_index, best_predictions = np.inf, 0, np.zeros(sample.q.shape)
    paths = [generate_path(~mask) for mask in sample.validation_masks]
    for index, models in enumerate(zip(*paths, strict=True)):
        predictions = np.zeros(sample.q.shape)
        for model, mask in zip(models, sample.validation_masks, strict=True):
            predictions[mask] = model.apply_to_design(design[mask])
        if (loss := float(np.linalg.norm(sample.compute_r_residuals(predictions)))) >= best_loss:
            break
        best_loss, best_index, best_predictions = loss, index, predictions
    all_rows = np.ones(len(design), np.bool_)
    return Candidate(best_predictions, lambda: list(islice(generate_path(all_rows), best_index, best_index + 1)))


def _cross_validate_trees(sample: AdvantageSample, means: Array) -> Candidate:
    predictions = np.tile(means, (sample.action.size, 1))
    selections = {}
    for action, rows, targets, weights in sample.regressions:
        if rows.size >= _MIN_ROWS_FOR_TREES:
            regression = Regression(sample.x[rows], targets - means[action], weights)
            round_count, deviations = cross_validate_boosting(
                regression, sample.categorical_indices, rows, sample.x, sample.validation_masks
            )
            selections[action] = regression, sample.categorical_indices, round_count
            predictions[:, action] += deviations

    def fit_models() -> list[ScoreModel]:
        trees = [fit_boosted_trees(*selections[a]) if a in selections else BoostedTrees() for a in range(means.size)]
        return [LinearScores.from_constants(means), TreeScores(trees)]

    return Candidate(predictions, fit_models)


def _cross_validate_user_learner(sample: AdvantageSample, basis: TermBasis, learner: OutcomeLearner) -> Candidate:
    """Return the user's learner. Its fit to all rows is approximated, since only pickle could store the original."""
    predictions = np.zeros(sample.q.shape)
    for mask in filter(np.any, sample.validation_masks):
        predictions[mask] = learner(np.flatnonzero(~mask))(np.flatnonzero(mask))

    def fit_models() -> list[ScoreModel]:
        rows = np.arange(sample.action.size)
        q = learner(rows)(rows)
        return approximate_scores(sample.x, sample.categorical_indices, basis, q - (q @ sample.frequencies)[:, None])

    return Candidate(predictions, fit_models)


def approximate_scores(
    x: Array, categorical_indices: Sequence[int], basis: TermBasis, scores: Array
) -> list[ScoreModel]:
    """Return storable models whose sum at `x` is near the noiseless `scores` [n, A]: a linear fit, and trees."""
    design = basis(x)
    weights = np.ones(len(x))
    intercepts = scores.mean(0)
    slopes = np.zeros((basis.term_count, intercepts.size))
    trees = []
    for action, targets in enumerate((scores - intercepts).T):
        center, path = solve_ridge_path(Regression(design, targets, weights), np.array([_APPROXIMATION_PENALTY]))
        slopes[:, action] = path[:, 0]
        intercepts[action] -= center @ path[:, 0]
        residuals = targets - (design - center) @ path[:, 0]
        is_exact = np.abs(residuals).max() <= _APPROXIMATION_RTOL * np.abs(scores).max()
        round_count = 0 if is_exact else _APPROXIMATION_ROUND_COUNT
        trees.append(fit_boosted_trees(Regression(x, residuals, weights), categorical_indices, round_count))
    return [LinearScores(basis, intercepts, slopes), TreeScores(trees)]
