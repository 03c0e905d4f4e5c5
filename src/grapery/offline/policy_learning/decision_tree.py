"""Distilling a learned policy into a small decision tree that a person can read."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from grapery.core.arrays import Array
from grapery.core.labels import Labels
from grapery.logs.dates import convert_days_to_datetimes
from grapery.logs.features import FeatureSchema, build_feature_schema, to_category_codes
from grapery.offline.policy_learning.base import ActionScores, LearnedPolicy, PolicyLearner
from grapery.policies.decision_trees import DecisionNode, TreeSplit

_MAX_TRAINING_ROWS = 50_000
_MAX_LABELS = 50  # of a categorical column; only the most frequent can be split on
_MIN_LEAF_FRACTION = 0.01  # of the weight
_MIN_IMPURITY_DECREASE = 0.002  # for a split to be worth reading
_MAX_MISCLASSIFIED_FRACTION = 0.002  # of the rows, by rounding a threshold


class DecisionTreeLearner(PolicyLearner):
    """Fits to each policy of `teacher` the tree that agrees with it best, weighted by the cost of disagreeing."""

    def __init__(self, teacher: PolicyLearner, depth: int) -> None:
        super().__init__(teacher.problem)
        self.step = teacher.step
        self.one_step_fractions = teacher.one_step_fractions
        self.teacher = teacher
        self.depth = depth
        self.get_rule = cache(self._fit_rule)

    def _sample_training_rows(self, fraction: float) -> Array:
        rows = np.flatnonzero((self.ranks < fraction) & self.log.complete_mask)
        return rows[:: rows.size // _MAX_TRAINING_ROWS + 1]

    def _fit_rule(self, fraction: float) -> DecisionNode:
        rows = self._sample_training_rows(fraction)
        action_scores = self.compute_action_scores(fraction, rows)
        weights = self.problem.sample_weights[rows]
        return fit_decision_tree(action_scores, weights, build_feature_schema(self.log), self.depth)

    def _fit_policy(self, fraction: float) -> LearnedPolicy:
        return self.build_rule_policy(self.get_rule(fraction))

    def compute_unsupported_fraction(self) -> float:
        """Return the fraction of the rows in which the log does not support the final rule's action."""
        x, _, supported = self.compute_action_scores(1.0, self._sample_training_rows(1.0))
        return float(1 - supported[np.arange(len(x)), self.get_rule(1.0).predict_actions(x)].mean())

    def compute_probabilities(self, policy: LearnedPolicy, rows: Array) -> Array:
        return self.teacher.compute_probabilities(policy, rows)

    def compute_advantages(self, fraction: float, rows: Array) -> Array:
        return self.teacher.compute_advantages(fraction, rows)

    def compute_action_scores(self, fraction: float, rows: Array) -> ActionScores:
        return self.teacher.compute_action_scores(fraction, rows)

    def build_rule_policy(self, rule: DecisionNode) -> LearnedPolicy:
        return self.teacher.build_rule_policy(rule)

    @property
    def overlap_fraction(self) -> float:
        return self.teacher.overlap_fraction


class SplitFeature(NamedTuple):
    """The `values` [n] of a numeric column, of integer `labels`, or of the indicator of the label `code`."""

    column: int
    name: str
    values: Array
    labels: Labels | None = None
    code: int | None = None
    is_date: bool = False

    def compute_ranks(self) -> Array:
        """Return the rank of each value. scikit-learn would round the values and merge those within 1e-7."""
        return np.where(np.isnan(self.values), np.nan, np.unique(self.values, return_inverse=True)[1])

    def build_split(self, rank_threshold: float, missing_goes_left: bool) -> tuple[TreeSplit, bool]:
        """Return the split between the ranks around `rank_threshold`, and whether the rows on the left match it."""
        if self.labels is not None and self.code is not None:
            return TreeSplit(self.column, None, [self.code], False, f"{self.name} is {self.labels[self.code]!r}"), False
        distinct_values = np.unique(self.values[~np.isnan(self.values)])
        if rank_threshold >= distinct_values.size - 1:
            return TreeSplit(self.column, None, [], True, f"{self.name} is missing"), False
        below, above = distinct_values[int(rank_threshold) :][:2].tolist()
        threshold = below if self.is_date else _round_threshold(below, above, self.values)
        matches_missing = missing_goes_left and bool(np.isnan(self.values).any())
        text = f"{threshold:.15g}"
        if self.is_date:
            text = str(np.datetime_as_string(convert_days_to_datetimes(np.array([threshold]))[0], unit="auto"))
        description = f"{self.name} <= {text}" + " or is missing" * matches_missing
        if self.labels is None:
            return TreeSplit(self.column, threshold, [], matches_missing, description), True
        codes = [code for code, label in enumerate(self.labels) if label <= threshold]
        return TreeSplit(self.column, None, codes, matches_missing, description), True


def _round_threshold(below: float, above: float, values: Array) -> float:
    """Return the number with the fewest digits that splits `values` almost as `below` does."""
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 18) for value in (below, (below + above) / 2))
    return next(c for c in candidates if np.mean((values <= c) != (values <= below)) <= _MAX_MISCLASSIFIED_FRACTION)


def _generate_split_features(x: Array, schema: FeatureSchema) -> Iterator[SplitFeature]:
    columns = zip(x.T, (*schema.names, "step"), (*schema.categories, None), strict=False)
    for column, (values, name, labels) in enumerate(columns):
        if labels is None:
            yield SplitFeature(column, name, values, is_date=name in schema.date_names)
            continue
        codes = to_category_codes(values)
        if all(type(label) is int for label in labels):
            yield SplitFeature(column, name, np.array([*labels, np.nan])[codes], labels)
        counts = np.bincount(codes[codes >= 0], minlength=1)
        for code in np.argsort(-counts, kind="stable")[: min(_MAX_LABELS, np.count_nonzero(counts))].tolist():
            yield SplitFeature(column, name, (codes == code).astype(float), labels, code)


def fit_decision_tree(action_scores: ActionScores, weights: Array, schema: FeatureSchema, depth: int) -> DecisionNode:
    """Return a classification tree for each row's best supported action."""
    from sklearn.tree import DecisionTreeClassifier

    x, scores, supported = action_scores
    best_actions = np.where(supported, scores, -np.inf).argmax(1)
    if not (features := list(_generate_split_features(x, schema))):
        return DecisionNode(int(np.bincount(best_actions).argmax()))
    classifier = DecisionTreeClassifier(
        max_depth=depth,
        min_weight_fraction_leaf=_MIN_LEAF_FRACTION,
        min_impurity_decrease=_MIN_IMPURITY_DECREASE,
        random_state=0,
    )
    ranks = np.column_stack([feature.compute_ranks() for feature in features])
    tree = classifier.fit(ranks, best_actions, weights * _compute_regrets(scores, supported, best_actions)).tree_

    def convert_node(node: int) -> DecisionNode:
        action = int(classifier.classes_[tree.value[node].argmax()])
        if tree.children_left[node] < 0:
            return DecisionNode(action)
        branches = [convert_node(tree.children_left[node]), convert_node(tree.children_right[node])]
        if branches[0] == branches[1]:
            return branches[0]
        feature = features[tree.feature[node]]
        split, left_matches = feature.build_split(float(tree.threshold[node]), bool(tree.missing_go_to_left[node]))
        return DecisionNode(action, split, branches if left_matches else branches[::-1])

    return convert_node(0)


def _compute_regrets(scores: Array, supported: Array, best_actions: Array) -> Array:
    """Return the mean loss [n] from another supported action, scaled to mean 1. A row without another gets 1."""
    alternative_counts = supported.sum(1) - 1
    losses = supported * (scores[np.arange(best_actions.size), best_actions, None] - scores)
    regrets = losses.sum(1) / np.maximum(alternative_counts, 1)
    if not regrets.any():
        return np.ones(best_actions.size)
    return np.where(alternative_counts > 0, regrets / regrets[alternative_counts > 0].mean(), 1.0)
