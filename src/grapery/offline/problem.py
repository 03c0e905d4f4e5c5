"""A validated log under one discount, with the fitted models that all policies on it share."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.validation import validate_discount
from grapery.logs.imputation import compute_imputation_ratio, impute_next_states
from grapery.logs.log import Log
from grapery.offline.censoring import CensoredEpisodes, find_censored_episodes
from grapery.offline.clusters import Clusters, build_clusters
from grapery.offline.evaluation_states import EvaluationStates
from grapery.offline.nuisance.base import Nuisances
from grapery.offline.nuisance.cross_fitting import FeatureNuisances
from grapery.offline.nuisance.forest import ForestAverager
from grapery.offline.nuisance.tabular import TabularNuisances
from grapery.offline.nuisance.user_models import UserNuisanceModels
from grapery.offline.ranges import Interval, compute_reward_range, compute_value_limits, resolve_value_range
from grapery.offline.support import compute_excess_fractions

LOGGED = object()  # the logging policy, wherever a policy is expected
_MIN_DOSE_LEVELS = 20
_MIN_ROWS_PER_DOSE = 10
_POLICY_ITERATIONS = 8


class RowProbabilities(NamedTuple):
    """A policy as its probabilities [M, A] in a problem's evaluation states."""

    pi: Array


@dataclass(frozen=True, eq=False)
class OffPolicyProblem:
    """`log` has imputed successors, and its censored episodes terminate. `original_log` is the log for summaries."""

    log: Log
    original_log: Log
    discount: float
    value_range: Interval
    seed: int
    is_time_indexed: bool = False
    basis: object = None  # the user's basis over the numeric features
    models: UserNuisanceModels = field(default_factory=UserNuisanceModels)
    resample_count: int | None = None
    progress: bool | None = None
    imputation_ratio: float = 0.0  # rows with an imputed successor, for each donor
    censoring: CensoredEpisodes | None = None

    @cached_property
    def clusters(self) -> Clusters:
        return build_clusters(self.log)

    @cached_property
    def reward_range(self) -> Interval:
        return compute_reward_range(self.log, self.value_range)

    @cached_property
    def value_limits(self) -> Interval:
        return compute_value_limits(self.log, self.discount, self.value_range, self.is_time_indexed)

    @cached_property
    def sample_weights(self) -> Array:
        """The sampling weights [N], with mean 1 over episodes."""
        log = self.log
        return np.ones(len(log)) if log.weight is None else log.weight / log.weight[log.episode_start_rows].mean()

    @property
    def start_weights(self) -> Array:
        return self.log.first * self.sample_weights / self.log.n_episodes

    @cached_property
    def states(self) -> EvaluationStates:
        return EvaluationStates(self.log, self.is_time_indexed)

    @cached_property
    def feature_nuisances(self) -> FeatureNuisances:
        return FeatureNuisances(self.states, self.clusters, self.models, self.sample_weights, self.seed)

    @cached_property
    def nuisances(self) -> Nuisances:
        if self.log.features is None:
            return TabularNuisances(self.log, self.clusters, self.sample_weights, self.seed)
        return self.feature_nuisances

    @cached_property
    def forest(self) -> ForestAverager:
        """Inverse propensity weights remove the confounding that remains within a leaf."""
        row_weights = self.sample_weights / self.nuisances.row_propensities
        return ForestAverager(self.states, self.discount, row_weights, self.seed)

    def select_rows(self, rows: Array) -> OffPolicyProblem:
        log = self.log.select_rows(rows)
        original_log = log if self.original_log is self.log else self.original_log.select_rows(rows)
        censoring = self.censoring and self.censoring.select_rows(rows)
        return replace(self, log=log, original_log=original_log, censoring=censoring)

    def compute_pessimistic_q(self, select_policy: Callable[[Array], Array]) -> Array:
        """Return Q [M, A] from policy iteration in the forest, where an unsupported visit has the lowest value."""
        log, forest = self.log, self.forest
        excess = np.zeros(len(log))
        q = forest.solve_q(self.nuisances.behavior_policy, log.reward)
        for _ in range(_POLICY_ITERATIONS):
            pi = select_policy(q)
            excess = np.maximum(excess, compute_excess_fractions(log, forest.compute_visits(pi, self.start_weights)))
            q = forest.solve_q(pi, (1 - excess) * log.reward + excess * self.value_range[0], 1 - excess)
        return q


def build_off_policy_problem(
    log: Log, discount: Any, seed: int, models: UserNuisanceModels, value_range: object = None, **options: Any
) -> OffPolicyProblem:
    """`options` are further fields of the problem."""
    _reject_continuous_actions(log)
    models.validate(log.features is not None, log.is_one_step)
    imputed_log = impute_next_states(log)
    discount = validate_log_discount(imputed_log, discount)
    censoring = find_censored_episodes(log, imputed_log, discount)
    return OffPolicyProblem(
        log=imputed_log if censoring is None else censoring.terminate_episodes(imputed_log, discount),
        original_log=imputed_log,
        discount=discount,
        value_range=resolve_value_range(imputed_log, discount, value_range),
        seed=seed,
        models=models,
        imputation_ratio=compute_imputation_ratio(log, imputed_log),
        censoring=censoring,
        **options,
    )


def validate_log_discount(log: Log, discount: Any) -> float:
    discount = 1.0 if discount is None and log.is_one_step else validate_discount(discount)
    if discount == 1 and not log.terminated.any():
        raise InputError(
            "no row of the log is marked terminated, so at discount 1 it has no finite value; add a column "
            "`terminated` that is true where an episode really ends, or load it with ends='terminated' if all do, or "
            "use a discount below 1"
        )
    if not log.complete_mask.any():
        raise InputError(
            "no row of the log has a successor or is terminated; add a column `next_state` or `terminated`"
        )
    return discount


def _reject_continuous_actions(log: Log) -> None:
    action_count = len(log.actions)
    if action_count < _MIN_DOSE_LEVELS or len(log) >= _MIN_ROWS_PER_DOSE * action_count:
        return
    if all(isinstance(label, Real) for label in log.actions) and any(label % 1 for label in log.actions):
        raise InputError(
            f"the action has {action_count:,} distinct values in {len(log):,} rows, so it is a continuous dose, and "
            "actions must be discrete; bin it, as with table['action'] = pandas.qcut(table['action'], 5, "
            "labels=False, duplicates='drop'), and drop any behavior_prob that is a density"
        )
