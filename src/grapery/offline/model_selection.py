"""The choice of a value model for a policy on a log."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from grapery.core.arrays import Array
from grapery.logs.log import Log
from grapery.offline.fitted_q import FittedQModel
from grapery.offline.horizon import TimeIndexedLog
from grapery.offline.intervals import compute_effective_size
from grapery.offline.nuisance.design_matrix import build_additive_basis, build_linear_basis
from grapery.offline.problem import LOGGED, OffPolicyProblem, RowProbabilities
from grapery.offline.target_policy import compute_state_probabilities, tabulate_on_log
from grapery.offline.value_models.base import FittedValues, ValueModel
from grapery.offline.value_models.doubly_robust import DoublyRobustModel
from grapery.offline.value_models.linear import LinearValueModel
from grapery.offline.value_models.pair_statistics import estimate_avoided_fraction
from grapery.offline.value_models.row_wise import RowPolicy
from grapery.offline.value_models.tabular import TabularValueModel

MIN_EFFECTIVE_SIZE = 30  # below it, importance weights cannot estimate their own variance
_MIN_ROWS_FOR_NORMALIZATION = 20  # normalising weights within a smaller pair leaves some confounding
_MAX_ROWS_FOR_HALF_SAMPLE = 200_000  # beyond it, the models are fitted to a sample anyway


def compute_policy_probabilities(problem: OffPolicyProblem, policy: object) -> Array:
    """Return [M, A'], whose columns beyond the log's A actions are for actions that only the policy has."""
    return policy.pi if isinstance(policy, RowProbabilities) else compute_state_probabilities(problem.states, policy)[1]


class PolicyModels:
    """The value models of one policy: `default_model` for CrossChecked, and `direct_model` for the other methods."""

    def __init__(self, problem: OffPolicyProblem, policy: object) -> None:
        log = problem.log
        self.actions = ["logged"] if policy is LOGGED else log.actions
        self._is_logged_one_step = policy is LOGGED and log.is_one_step
        if policy is LOGGED and not log.is_one_step:
            # The logging policy is the only policy of the log in which all actions are merged.
            merged = replace(log, actions=[0], action=np.zeros_like(log.action), behavior_prob=None)
            problem = replace(problem, log=merged, models=problem.models._replace(propensity_model=None))
            policy = "uniform"
        self._problem = problem
        self._policy = policy
        self._table: tuple[Log, Array] | None = None  # a log with discrete states, and the policy [S, A] on it
        if policy is not LOGGED and log.features is None and not isinstance(policy, RowProbabilities):
            log, tables = tabulate_on_log(problem.log, policy)
            self.actions = log.actions
            self._table = log, tables[0]
            if problem.is_time_indexed:
                log, step, state = TimeIndexedLog.from_log(log)
                self._table = log, tables[np.minimum(step, len(tables) - 1), state]

    @cached_property
    def direct_model(self) -> ValueModel:
        problem = self._problem
        if self._is_logged_one_step:
            return self.build_aipw_model()
        if self._table is not None:
            return TabularValueModel(*self._table, problem.discount, problem.clusters)
        basis = build_linear_basis(problem.states, problem.basis)
        return LinearValueModel(problem.log, self._row_policy, problem.discount, problem.clusters, basis)

    @cached_property
    def default_model(self) -> ValueModel:
        problem = self._problem
        if self._table is not None:
            model = TabularValueModel(*self._table, problem.discount, problem.clusters, use_propensities=True)
            return self._pool_small_states(model) or model
        if (table := self._tabulate_features()) is not None:
            return TabularValueModel(*table, problem.discount, problem.clusters, use_propensities=True)
        if problem.log.is_one_step:
            return self.build_aipw_model()
        policy = self._row_policy
        if problem.basis is not None:
            return FittedQModel(problem, policy, build_linear_basis(problem.states, problem.basis))
        ratios = policy.pi[np.arange(len(problem.log)), problem.log.action] / policy.propensities
        return FittedQModel(problem, policy, build_additive_basis(problem.states, compute_effective_size(ratios)))

    @cached_property
    def _pi(self) -> Array:
        return compute_policy_probabilities(self._problem, self._policy)

    @cached_property
    def _row_policy(self) -> RowPolicy:
        """The policy, with the logging policy in place of each unsupported action."""
        problem = self._problem
        log, nuisances = problem.log, problem.nuisances
        if self._is_logged_one_step:
            is_taken = np.eye(len(log.actions))[log.action]
            return RowPolicy.from_supported(is_taken, np.ones(len(log)), np.arange(len(log)))
        is_supported = np.pad(nuisances.supported, ((0, 0), (0, self._pi.shape[1] - len(log.actions))))
        unsupported_probability = (self._pi * ~is_supported).sum(1)
        behavior_policy = nuisances.behavior_policy
        pi = (self._pi * is_supported)[:, : len(log.actions)] + unsupported_probability[:, None] * behavior_policy
        next_index = problem.states.next_index
        return RowPolicy(pi, nuisances.row_propensities, next_index, unsupported_probability, behavior_policy)

    def build_half_sample_model(self, rows: Array | None) -> DoublyRobustModel | None:
        """Return AIPW with nuisances from half the rows, or None unless their errors can bias the estimate."""
        log = self._problem.log
        if not log.is_one_step or log.features is None or log.behavior_prob is not None or self._is_logged_one_step:
            return None
        if len(log) > _MAX_ROWS_FOR_HALF_SAMPLE:
            return None
        nuisances = self._problem.feature_nuisances.half_sample
        policy = self._row_policy._replace(propensities=nuisances.row_propensities)
        return self.build_aipw_model(rows, policy, nuisances.expected_rewards)

    def build_aipw_model(
        self, rows: Array | None = None, policy: RowPolicy | None = None, q: Array | None = None
    ) -> DoublyRobustModel:
        """Return the one-step model, optionally on `rows` only. The nuisance functions are those of the whole log."""
        problem = self._problem
        policy = self._row_policy if policy is None else policy
        q = problem.nuisances.expected_rewards if q is None else q
        basis = np.ones((len(q), 1))
        if problem.basis is not None and not self._is_logged_one_step:
            basis = build_linear_basis(problem.states, problem.basis)
        if rows is not None:
            problem, q, basis = problem.select_rows(rows), q[rows], basis[rows]
            policy = RowPolicy(*(array[rows] for array in policy))._replace(next_index=np.arange(rows.size))
        ratios = policy.pi[np.arange(len(q)), problem.log.action] / policy.propensities
        return DoublyRobustModel(problem.log, policy, problem.discount, problem.clusters, q, ratios, basis)

    def _pool_small_states(self, table: TabularValueModel) -> ValueModel | None:
        """Return AIPW if logged propensities can replace the estimates of pairs with few rows, or randomly none."""
        log = table.log
        if not log.is_one_step or log.behavior_prob is None or len(log.actions) > len(self._problem.log.actions):
            return None
        counts = table.pairs.counts
        visits = counts.sum(1, keepdims=True) * table.pi
        is_small = counts < (_MIN_ROWS_FOR_NORMALIZATION if table.uses_propensities else 1)
        if not visits[is_small].any() or estimate_avoided_fraction(table.pairs, visits):
            return None
        if compute_effective_size(table.target_probabilities / log.behavior_prob) < MIN_EFFECTIVE_SIZE:
            return None
        policy = RowPolicy.from_supported(table.pi[log.state], log.behavior_prob, np.arange(len(log)))
        return self.build_aipw_model(policy=policy)

    def _tabulate_features(self) -> tuple[Log, Array] | None:
        """Return a log and a policy table, if the features have few combinations and the policy depends on no more."""
        problem = self._problem
        if self._is_logged_one_step or problem.log.features is None:
            return None
        if problem.basis is not None or problem.models.is_specified or self._pi.shape[1] > len(problem.log.actions):
            return None
        if (cells := problem.states.cells) is None:
            return None
        table = np.zeros((cells.max() + 1, self._pi.shape[1]))
        table[cells] = self._pi
        return (problem.states.to_tabular_log(), table) if np.allclose(table[cells], self._pi) else None


def arrange_values(problem: OffPolicyProblem, values: FittedValues) -> tuple[Array, Array]:
    """Return V and Q by row if the log has features, and otherwise by state, at the first step where it occurs."""
    log = problem.log
    is_by_row = values.v is values.row_v
    state_count = len(log.states)
    if log.features is not None:
        return values.row_v, values.q if is_by_row else values.q[problem.states.to_tabular_log().state]
    if is_by_row:
        sums = [np.bincount(log.state, column, state_count) for column in (values.v, *values.q.T)]
        means = np.column_stack(sums) / np.maximum(np.bincount(log.state, minlength=state_count), 1)[:, None]
        return means[:, 0], means[:, 1:]
    if not problem.is_time_indexed:
        return values.v, values.q
    indexed = TimeIndexedLog.from_log(log)
    return indexed.select_earliest(values.v, state_count), indexed.select_earliest(values.q, state_count)
