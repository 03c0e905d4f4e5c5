"""Learning a `TimedPolicy` from episodes with a fixed horizon, by backward induction that pools the steps.

A time limit need not change the rewards or the transitions. So at each step, the rows of all steps estimate a pair's Q
from the next step's values, and the step's own rows correct that estimate as far as they are shown to differ.
"""

import math
from functools import cache

import numpy as np

from grapery.core.arrays import Array
from grapery.core.memory import require_memory
from grapery.logs.features import build_covariate_matrix
from grapery.methods import Method
from grapery.models.empirical import TransitionCounts
from grapery.offline.division import divide_safely, normalize_rows
from grapery.offline.policy_learning.base import ActionScores, ImprovementStepVisitor, PolicyLearner
from grapery.offline.policy_learning.shrinkage import PRIOR_COUNT
from grapery.offline.policy_learning.tabular import (
    DEFAULT_BETA_FACTOR,
    compute_behavior_policy,
    compute_overlap_fraction,
)
from grapery.offline.problem import OffPolicyProblem
from grapery.offline.value_models.pair_statistics import PairGroups
from grapery.policies.decision_trees import DecisionNode
from grapery.policies.time_dependent import TimedPolicy
from grapery.policies.tree_based import compute_boltzmann_policy

_MIN_ABSENCE_PROBABILITY = 1e-3  # an action is unavailable at a step where its absence is less probable
_BYTES_PER_ENTRY = 80  # of the tables [T, S, A]


class FiniteHorizonPolicyLearner(PolicyLearner):
    def __init__(self, problem: OffPolicyProblem, method: Method) -> None:
        super().__init__(problem)
        log = self.log
        self._steps = log.step
        self._pairs = PairGroups(log)
        self._transitions = TransitionCounts(log)
        self._shape = int(self._steps.max()) + 1, len(log.states), len(log.actions)
        require_memory(_BYTES_PER_ENTRY * math.prod(self._shape), "a policy for each step", "use fewer states")
        self._row_weights = problem.sample_weights * (
            1.0 if self._pairs.ipw_weights is None else self._pairs.ipw_weights
        )
        self._step_counts = np.zeros(self._shape)
        np.add.at(self._step_counts, (self._steps, log.state, log.action), log.complete_mask)
        self._prior = _estimate_step_behavior(self._step_counts)
        self.step = method.accept(ImprovementStepVisitor(DEFAULT_BETA_FACTOR / (float(log.reward.std()) or 1.0)))
        self._get_advantages = cache(self._fit_advantages)

    def _fit_advantages(self, fraction: float) -> Array:
        """Return the advantages [T, S, A], of which a pair with n rows keeps n / (n + PRIOR_COUNT)."""
        log = self.log
        step_count, state_count, _ = self._shape
        is_training = (self.ranks < fraction) & log.complete_mask
        # Every episode ends at the last step, whose rows therefore say nothing about the other steps' transitions.
        pooled_weights = self._row_weights * (is_training & (self._steps < step_count - 1))
        transitions, pair_weights = self._transitions.compute_counts(pooled_weights)
        reward_totals = self._pairs.sum_by_pair(pooled_weights * log.reward)
        pooled_counts = self._pairs.sum_by_pair(pooled_weights > 0)
        successors = np.where(log.terminated, state_count, log.next_state)
        training_rows = np.flatnonzero(is_training)
        training_rows = training_rows[np.argsort(self._steps[training_rows], kind="stable")]
        row_groups = np.split(training_rows, np.searchsorted(self._steps[training_rows], range(1, step_count)))
        advantages = np.zeros(self._shape)
        v = np.zeros(state_count + 1)  # the last entry is for termination
        for step, rows in reversed(list(enumerate(row_groups))):
            next_totals = self._transitions.sum_by_pair(transitions * v[self._transitions.successor])
            pooled_q = divide_safely(reward_totals + self.problem.discount * next_totals, pair_weights)
            targets = log.reward[rows] + self.problem.discount * v[successors[rows]]
            q, counts = self._estimate_step_q(pooled_q, pooled_counts, rows, targets)
            prior = self._prior[step]
            mu = normalize_rows(prior * (counts > 0))
            behavior_v = (mu * q).sum(1)
            advantages[step] = counts / (counts + PRIOR_COUNT) * (q - behavior_v[:, None])
            pi = self._compute_policy(advantages[step], step) if self.step.iterates else mu
            v[:-1] = behavior_v + (pi * advantages[step]).sum(1)
            if (has_data := mu.any(1)).any():
                v[:-1][~has_data] = v[:-1][has_data].min()  # pessimistic beyond the data
        return advantages

    def _estimate_step_q(
        self, pooled_q: Array, pooled_counts: Array, rows: Array, targets: Array
    ) -> tuple[Array, Array]:
        """Return Q [S, A] at the step of `rows`, and the effective number of rows [S, A] behind it.

        The step's mean `targets` deviate from `pooled_q` by a common shift, by a random effect of each pair, and by
        noise. The variance of the random effects is estimated by the method of moments.
        """
        pairs = np.ravel_multi_index((self.log.state[rows], self.log.action[rows]), pooled_q.shape)
        weights = self._row_weights[rows]
        counts, weight_totals, target_totals = (
            np.bincount(pairs, values, pooled_q.size).reshape(pooled_q.shape)
            for values in (None, weights, weights * targets)
        )
        step_q = divide_safely(target_totals, weight_totals)
        compared_counts = counts * (pooled_counts > 0)
        compared_count = float(compared_counts.sum())
        shift = divide_safely((compared_counts * (step_q - pooled_q)).sum(), compared_count)
        deviations = step_q - pooled_q - shift
        repeat_count = rows.size - np.count_nonzero(counts)
        noise_variance = ((targets - step_q.flat[pairs]) ** 2).sum() / max(repeat_count, 1)
        excess = (compared_counts * deviations**2).sum() - noise_variance * np.count_nonzero(compared_counts)
        effect_variance = divide_safely(max(excess, 0.0), compared_count) if repeat_count else 0.0
        step_weights = divide_safely(counts * effect_variance, counts * effect_variance + noise_variance)
        step_weights[pooled_counts == 0] = 1.0
        # The pooled rows determine Q at this step only to within the random effect.
        pooled_precision = 1 + divide_safely(pooled_counts * effect_variance, noise_variance + effect_variance)
        return pooled_q + shift + step_weights * deviations, counts + pooled_counts / pooled_precision

    def _compute_policy(self, advantages: Array, step: int) -> Array:
        prior = self._prior[step]
        beta = self.step.compute_beta(prior, advantages, self._step_counts[step].sum(1))
        return compute_boltzmann_policy(advantages, prior, beta)

    def _fit_policy(self, fraction: float) -> TimedPolicy:
        tables = [self._compute_policy(table, step) for step, table in enumerate(self._get_advantages(fraction))]
        return TimedPolicy.create_unvalidated(np.array(tables), self.log.states, self.log.actions)

    def _build_covariates(self, states: Array, steps: Array) -> Array:
        return np.column_stack([build_covariate_matrix(self.log, None, states), steps])

    def compute_advantages(self, fraction: float, rows: Array) -> Array:
        return self._get_advantages(fraction)[self._steps[rows], self.log.state[rows]]

    def compute_action_scores(self, fraction: float, rows: Array) -> ActionScores:
        states, steps = self.log.state[rows], self._steps[rows]
        supported = self._prior[steps, states] > 0
        return ActionScores(self._build_covariates(states, steps), self.compute_advantages(fraction, rows), supported)

    def build_rule_policy(self, rule: DecisionNode) -> TimedPolicy:
        steps, states = np.indices(self._shape[:2]).reshape(2, -1)
        scores = np.eye(self._shape[2])[rule.predict_actions(self._build_covariates(states, steps))]
        tables = compute_boltzmann_policy(scores, self._prior.reshape(scores.shape), np.inf).reshape(self._shape)
        return TimedPolicy.create_unvalidated(tables, self.log.states, self.log.actions)

    @property
    def overlap_fraction(self) -> float:
        return compute_overlap_fraction(self._step_counts.reshape(-1, self._shape[2]))


def _estimate_step_behavior(counts: Array) -> Array:
    """Return the logging policy [T, S, A], with an action that a state shows at other steps if chance can explain its
    absence from this one.
    """
    pooled_mu = compute_behavior_policy(counts.sum(0))
    absence_in_state = (1 - pooled_mu) ** counts.sum(2, keepdims=True)
    absence_in_step = np.where(counts.any(1, keepdims=True), 1.0, absence_in_state.prod(1, keepdims=True))
    is_available = np.minimum(absence_in_state, absence_in_step) >= _MIN_ABSENCE_PROBABILITY
    weights = counts + pooled_mu * is_available
    return np.where(weights.any(2, keepdims=True), normalize_rows(weights), pooled_mu)
