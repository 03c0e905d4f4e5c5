"""Learning a table of discrete states, by policy iteration on the empirical model with shrunken advantages."""

from collections.abc import Hashable
from functools import cache, cached_property

import numpy as np

from grapery.core.arrays import Array
from grapery.logs.features import build_covariate_matrix
from grapery.methods import Method
from grapery.offline.division import divide_safely, normalize_rows
from grapery.offline.policy_learning.base import ActionScores, ImprovementStepVisitor, PolicyLearner
from grapery.offline.policy_learning.limits import find_prices, tabulate_limits
from grapery.offline.policy_learning.shrinkage import PRIOR_COUNT, compute_pooled_advantages, estimate_prior_count
from grapery.offline.problem import OffPolicyProblem
from grapery.offline.value_models.base import SampleWeights
from grapery.offline.value_models.pair_statistics import PairGroups
from grapery.offline.value_models.tabular import FittedTabularValueModel, TabularValueModel
from grapery.policies.decision_trees import DecisionNode
from grapery.policies.tabular import Policy
from grapery.policies.tree_based import compute_boltzmann_policy

_MAX_ITERATIONS = 50
_PROBABILITY_TOLERANCE = 1e-3  # the largest change in a probability at which iteration stops
DEFAULT_BETA_FACTOR = 300.0  # the default beta times the standard deviation of the TD errors; tuned on ICU-Sepsis


def compute_behavior_policy(counts: Array) -> Array:
    """Return the action frequencies [S, A]. A state without rows takes the action that the most states show."""
    mu = normalize_rows(counts)
    mu[~mu.any(1), np.count_nonzero(mu, 0).argmax()] = 1.0
    return mu


class TabularPolicyLearner(PolicyLearner):
    def __init__(self, problem: OffPolicyProblem, method: Method, limits: object = None) -> None:
        super().__init__(problem)
        log = self.log
        self._counts = PairGroups(log).counts
        self._prior = compute_behavior_policy(self._counts)
        self._state_weights = np.bincount(log.state, problem.sample_weights * log.complete_mask, len(log.states))
        self._limits = None if limits is None else tabulate_limits(limits, log.states, log.actions)
        self._value_model = TabularValueModel(
            log, normalize_rows(self._counts), problem.discount, problem.clusters, use_propensities=True
        )
        fit = self._fit_values(1.0)
        noise_std = (fit.td_errors + fit.values.row_q - fit.values.row_v)[log.complete_mask].std()
        self.step = method.accept(ImprovementStepVisitor(DEFAULT_BETA_FACTOR / (float(noise_std) or 1.0)))
        self._get_advantages = cache(self._fit_advantages)

    def _fit_values(self, fraction: float) -> FittedTabularValueModel:
        weights = self.problem.sample_weights * (self.ranks < fraction)
        return self._value_model.fit(SampleWeights(weights, weights[self.log.episode_start_rows]))

    def _fit_advantages(self, fraction: float) -> Array:
        """Return the advantages [S, A], of which a pair with n rows keeps n / (n + k) of its own estimate.

        They are exact in the model in which the pair's action is taken with that probability, and otherwise the
        logging policy acts and the action's pooled advantage is paid. So the policy cannot rely on rare pairs.
        """
        log = self.log
        is_training = self.ranks < fraction
        fit = self._fit_values(fraction)
        q = fit.values.q
        counts = PairGroups(log).sum_by_pair(is_training)
        prior_count = estimate_prior_count(q, counts, fit.td_errors[is_training & log.complete_mask])
        pooled = compute_pooled_advantages(q, counts)
        if not log.is_one_step:
            # An advantage over the logging policy carries over to a better one only if states differ little.
            pooled *= 1 - PRIOR_COUNT / (prior_count + PRIOR_COUNT)
            prior_count = PRIOR_COUNT
        reliability = divide_safely(counts, counts + prior_count)
        pi = self._prior
        for _ in range(_MAX_ITERATIONS):
            advantages = reliability * (q - (fit.mu * q).sum(1, keepdims=True)) + (1 - reliability) * pooled
            if log.is_one_step or not self.step.iterates:
                break
            previous_pi, pi = pi, compute_boltzmann_policy(advantages, self._prior, self._compute_beta(advantages))
            if np.abs(pi - previous_pi).max() < _PROBABILITY_TOLERANCE:
                break
            fit.set_policy(pi * reliability + (1 - (pi * reliability).sum(1, keepdims=True)) * fit.mu)
            q = fit.solve(log.reward + (pi * (1 - reliability) * pooled).sum(1)[log.state]).q
        return advantages

    def _compute_beta(self, advantages: Array) -> float:
        return self.step.compute_beta(self._prior, advantages, self._state_weights)

    def _fit_policy(self, fraction: float) -> Policy:
        scores = self._get_advantages(fraction)
        beta = self._compute_beta(scores)
        if (limits := self._limits) is not None:
            prices, beta = find_prices(limits, limits.costs, scores, self._prior, self._state_weights, beta)
            scores = scores - np.tensordot(prices, limits.costs, 1)
        return self._build_policy(scores, beta)

    def _build_policy(self, scores: Array, beta: float) -> Policy:
        pi = compute_boltzmann_policy(scores, self._prior, beta)
        return Policy.create_unvalidated(pi, self.log.states, self.log.actions)

    @cached_property
    def _covariates(self) -> Array:
        return build_covariate_matrix(self.log, None, np.arange(len(self.log.states)))

    def compute_mean_costs(self) -> dict[Hashable, float]:
        if self._limits is None:
            return {}
        return self._limits.compute_named_totals(self.get_policy(1.0).probabilities, self._state_weights)

    def compute_advantages(self, fraction: float, rows: Array) -> Array:
        return self._get_advantages(fraction)[self.log.state[rows]]

    def compute_action_scores(self, fraction: float, rows: Array) -> ActionScores:
        states = self.log.state[rows]
        return ActionScores(self._covariates[states], self.compute_advantages(fraction, rows), self._prior[states] > 0)

    def build_rule_policy(self, rule: DecisionNode) -> Policy:
        return self._build_policy(np.eye(len(self.log.actions))[rule.predict_actions(self._covariates)], np.inf)

    @property
    def overlap_fraction(self) -> float:
        return compute_overlap_fraction(self._counts)


def compute_overlap_fraction(counts: Array) -> float:
    """Return the fraction of the rows that are in a state with more than one logged action."""
    return float(counts[np.count_nonzero(counts, 1) > 1].sum() / counts.sum())
