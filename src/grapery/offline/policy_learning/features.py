"""Learning a `FeaturePolicy`: an advantage model, restricted to the actions that the log supports.

Over several steps, the outcome of a row is its reward plus the discounted value of its successor, from fitted Q
iteration that is pessimistic beyond the logged states.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property

import numpy as np

from grapery.core.arrays import Array
from grapery.methods import Method
from grapery.offline.nuisance.design_matrix import build_numeric_matrix
from grapery.offline.nuisance.user_models import fit_user_regressors
from grapery.offline.policy_learning.advantage_models import (
    AdvantageSample,
    OutcomeLearner,
    approximate_scores,
    fit_advantage_model,
)
from grapery.offline.policy_learning.base import ActionScores, ImprovementStepVisitor, PolicyLearner
from grapery.offline.policy_learning.bases import build_bases
from grapery.offline.policy_learning.boundaries import find_boundary_regions
from grapery.offline.policy_learning.limits import Limits, find_prices, tabulate_limits
from grapery.offline.problem import OffPolicyProblem
from grapery.offline.row_functions import iterate_named_rows
from grapery.policies.decision_trees import DecisionNode
from grapery.policies.tree_based import FeaturePolicy, ScoreModel, compute_boltzmann_policy, sum_scores
from grapery.targets.backends import compute_one_step_target


class FeaturePolicyLearner(PolicyLearner):
    one_step_fractions = (0.1, 0.25, 0.55)

    def __init__(self, problem: OffPolicyProblem, method: Method, limits: object = None) -> None:
        super().__init__(problem)
        self.step = method.accept(ImprovementStepVisitor(math.inf))
        self._x = problem.states.x[: len(self.log)]
        self._categorical_indices = problem.states.schema.categorical_indices
        self._sampled_rows = problem.feature_nuisances.sample_rows(np.ones(len(self.log), np.bool_))
        self._limits = None if limits is None else self._tabulate_limits(limits)
        self._bases = build_bases(self._x, self._categorical_indices)
        propensities, support = problem.feature_nuisances.fit_policy_support()
        boundaries = [] if self.log.is_one_step else find_boundary_regions(problem.states)
        self._unscored_policy = FeaturePolicy(
            problem.states.schema,
            self.log.actions,
            (),
            propensities,
            support._replace(excluded_regions=[*support.excluded_regions, *boundaries]),
            timed=problem.states.is_time_indexed,
            fill_values=self._compute_fill_values(),
        )
        self._prior = self._unscored_policy.compute_prior(self._x)

    def _compute_fill_values(self) -> list[tuple[int, float]]:
        """Return the median of each numeric column without missing values, where LightGBM would read NaN as 0."""
        return [
            (column, float(np.quantile(values[self._sampled_rows], 0.5, method="lower")))
            for column, values in enumerate(self._x.T)
            if column not in self._categorical_indices and not np.isnan(values).any()
        ]

    def _fit_policy(self, fraction: float) -> FeaturePolicy:
        is_training = self.ranks < fraction
        rows = self.problem.feature_nuisances.sample_rows(is_training & self.log.complete_mask)
        outcomes, q = self._compute_outcomes(is_training, rows)
        sample = AdvantageSample(
            self._x[rows],
            self._categorical_indices,
            self.log.action[rows],
            outcomes,
            q,
            self._prior[rows],
            self.problem.sample_weights[rows] / self.problem.nuisances.row_propensities[rows],
            self.ranks[rows],
        )
        models = fit_advantage_model(sample, self._bases, self._create_user_learner(rows, outcomes))
        policy = replace(self._unscored_policy, scores=models)
        rows = self._sampled_rows
        scores = policy.compute_scores(self._x[rows])
        weights = self.problem.sample_weights[rows]
        beta = self.step.compute_beta(self._prior[rows], scores, weights)
        if self._limits is None:
            return replace(policy, beta=beta)
        priced_costs = np.array([sum_scores(models, self._x[rows], q.shape[1]) for models in self._cost_models])
        prices, beta = find_prices(self._limits, priced_costs, scores, self._prior[rows], weights, beta)
        penalties = [
            model.multiply_by(price)
            for models, price in zip(self._cost_models, prices.tolist(), strict=True)
            for model in models
        ]
        return replace(policy, penalties=penalties, beta=beta)

    def _compute_outcomes(self, is_training: Array, rows: Array) -> tuple[Array, Array]:
        """Return the outcomes [n] of `rows` and their preliminary estimates [n, A]."""
        log = self.log
        if log.is_one_step:
            return log.reward[rows], self.problem.nuisances.expected_rewards[rows]
        problem = self.problem if is_training.all() else self.problem.select_rows(np.flatnonzero(is_training))
        prior = self._unscored_policy.compute_prior(problem.states.x)

        def select_policy(q: Array) -> Array:
            if not self.step.iterates:
                return prior
            return compute_boltzmann_policy(q, prior, self.step.compute_beta(prior, q, np.ones(len(q))))

        q = problem.compute_pessimistic_q(select_policy)
        indices = np.cumsum(is_training)[rows] - 1
        next_v = (select_policy(q) * q).sum(1)[problem.states.next_index[indices]]
        return compute_one_step_target(log.reward[rows], ~log.terminated[rows], next_v, problem.discount), q[indices]

    def _create_user_learner(self, rows: Array, outcomes: Array) -> OutcomeLearner | None:
        """Return the user's outcome model as a learner, with a copy for each action. Its indices are into `rows`."""
        if (model := self.problem.models.outcome_model) is None:
            return None
        inputs = build_numeric_matrix(self.problem.states)[rows]
        action = self.log.action[rows]

        def fit_copies(training: Array) -> Callable[[Array], Array]:
            samples = inputs[training], action[training], outcomes[training]
            predict = fit_user_regressors(model, *samples, len(self.log.actions), self.problem.seed)
            return lambda indices: predict(inputs[indices])

        return fit_copies

    def _tabulate_limits(self, limits: object) -> Limits:
        columns = self.problem.states.schema.decode_matrix(self._x[self._sampled_rows])
        return tabulate_limits(limits, list(iterate_named_rows(columns)), self.log.actions)

    @cached_property
    def _cost_models(self) -> list[list[ScoreModel]]:
        """A storable model of each limit's cost, since the user's function cannot be stored."""
        assert self._limits is not None
        x = self._x[self._sampled_rows]
        return [approximate_scores(x, self._categorical_indices, self._bases[0], costs) for costs in self._limits.costs]

    def compute_mean_costs(self) -> dict[Hashable, float]:
        if self._limits is None:
            return {}
        rows = self._sampled_rows
        probabilities = self.compute_probabilities(self.get_policy(1.0), rows)
        return self._limits.compute_named_totals(probabilities, self.problem.sample_weights[rows])

    def compute_probabilities(self, policy: FeaturePolicy, rows: Array) -> Array:
        return compute_boltzmann_policy(policy.compute_scores(self._x[rows]), self._prior[rows], policy.beta)

    def compute_advantages(self, fraction: float, rows: Array) -> Array:
        return self.get_policy(fraction).compute_advantages(self._x[rows], self._prior[rows])

    def compute_action_scores(self, fraction: float, rows: Array) -> ActionScores:
        x = self._x[rows]
        return ActionScores(x, self.get_policy(fraction).compute_scores(x), self._prior[rows] > 0)

    def build_rule_policy(self, rule: DecisionNode) -> FeaturePolicy:
        return replace(self._unscored_policy, rule=rule)

    @property
    def overlap_fraction(self) -> float:
        return float(np.mean(np.count_nonzero(self._prior, 1) > 1))
