"""The one path from a policy and a baseline to their estimates, which `evaluate`, `learn` and `tree` share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.labels import Labels
from grapery.methods import CriticMethod, CrossChecked, EmpiricalModel, ImportanceSampling, Method, MethodVisitor
from grapery.offline.checks import bound_remainder, check_estimate, has_usable_weights
from grapery.offline.estimators import WeightedSample
from grapery.offline.model_selection import PolicyModels, arrange_values
from grapery.offline.populations import compute_population_weights
from grapery.offline.problem import OffPolicyProblem, RowProbabilities
from grapery.offline.value_estimate import ValueEstimate, pool_value_estimates
from grapery.offline.value_models.base import FittedValueModel, FittedValues, SampleWeights, ValueModel
from grapery.offline.value_models.doubly_robust import DoublyRobustModel

_DEFAULT_METHOD = CrossChecked()
_DEFAULT_RESAMPLES = 100
_DIVERGENCE_FACTOR = 2  # times the value of the largest reward in every step


class PairedEstimate(NamedTuple):
    """A policy's value and its gain over a baseline. `method` has its defaults; `v` and `q` are those of `Estimate`."""

    method: Method
    actions: Labels
    policy: ValueEstimate
    gain: ValueEstimate | None
    v: Array
    q: Array


def estimate_policy(
    problem: OffPolicyProblem,
    policy: object,
    baseline: object = None,
    method: Method = _DEFAULT_METHOD,
    rows: Array | None = None,
) -> PairedEstimate:
    """In a one-step log, `rows` restricts the estimate to those indices, with the nuisances of the whole log."""
    return compare_methods(problem, policy, baseline, [method], rows)[0]


def compare_methods(
    problem: OffPolicyProblem,
    policy: object,
    baseline: object,
    methods: Sequence[Method],
    rows: Array | None = None,
    population: object = None,
) -> list[PairedEstimate]:
    is_row_wise = rows is not None or population is not None
    has_column = any(isinstance(item, RowProbabilities) for item in (policy, baseline))
    for method in methods:
        if (is_row_wise or (has_column and problem.log.features is None)) and not isinstance(method, CrossChecked):
            raise InputError(f"{method!r} cannot estimate a population or a column of actions; omit the method")
    population_weights, notes = None, {}
    if population is not None:
        population_weights, notes["population"] = compute_population_weights(problem, population, policy, baseline)
    policy_visitor = EstimatorVisitor(problem, policy, rows, population_weights)
    baseline_visitor = None if baseline is None else EstimatorVisitor(problem, baseline, rows, population_weights)
    results = []
    for method in methods:
        result = method.accept(policy_visitor)
        estimate = result.policy.with_notes(**notes)
        gain = None if baseline_visitor is None else estimate - method.accept(baseline_visitor).policy
        results.append(result._replace(policy=estimate, gain=gain))
    return results


def pool_estimates(parts: Sequence[PairedEstimate], problem: OffPolicyProblem, rows: Sequence[Array]) -> PairedEstimate:
    """Return the mean of estimates on disjoint clusters. `rows` has each part's indices in the problem's log."""
    all_rows = np.concatenate(rows)
    pooled_problem = problem.select_rows(np.sort(all_rows))
    gains = [part.gain for part in parts if part.gain is not None]
    pooled = parts[-1]._replace(
        policy=pool_value_estimates([part.policy for part in parts], pooled_problem),
        gain=pool_value_estimates(gains, pooled_problem) if gains else None,
    )
    if problem.log.features is None:
        return pooled
    order = np.argsort(all_rows)
    return pooled._replace(
        v=np.concatenate([part.v for part in parts])[order], q=np.concatenate([part.q for part in parts])[order]
    )


class EstimatorVisitor(MethodVisitor[PairedEstimate]):
    """Estimates one policy's value. All methods but the default share one fit of the direct model."""

    def __init__(
        self, problem: OffPolicyProblem, policy: object, rows: Array | None, population: SampleWeights | None
    ) -> None:
        self._models = PolicyModels(problem, policy)
        self._rows = rows
        self._is_row_wise = rows is not None or population is not None
        self._problem = problem = problem if rows is None else problem.select_rows(rows)
        weights = SampleWeights(problem.sample_weights, problem.sample_weights[problem.log.episode_start_rows])
        self._weights = weights if population is None else weights.multiply(population)

    def _resample(self, model: ValueModel, multiplicities: SampleWeights) -> WeightedSample:
        return WeightedSample(model, self._weights.multiply(multiplicities))

    def _estimate_from_model(self, sample: WeightedSample) -> ValueEstimate:
        problem, fit = self._problem, sample.fit
        support = fit.compute_support_bounds(problem.value_range)
        outcome = "the reward" if problem.log.is_one_step else "the reward and of the next state"
        notes = {"assumed": sample.model.assumption.format(outcome=outcome)}
        if (censoring := problem.censoring) is not None and censoring.last_row_mask.any():
            support = censoring.widen_bounds(support, fit.row_weights.clip(0), problem.discount, problem.value_range)
            notes["beyond"] = censoring.note
        return ValueEstimate(
            problem=problem,
            influence=fit.compute_influence(),
            support=support,
            episode_weights=sample.episode_weights,
            refit=lambda multiplicities: self._resample(sample.model, multiplicities).fit.value,
            resample_count=problem.resample_count or 0,
            notes=notes,
        )

    def _build_result(
        self, method: Method, estimate: ValueEstimate, fit: FittedValueModel, values: FittedValues | None = None
    ) -> PairedEstimate:
        if (factor := _compute_imputation_factor(fit, self._problem.imputation_ratio)) > 1:
            influence = replace(estimate.influence, residual_terms=factor * estimate.influence.residual_terms)
            estimate = replace(estimate, influence=influence)
        v, q = arrange_values(self._problem, fit.values if values is None else values)
        return PairedEstimate(method, self._models.actions, estimate, None, v, q)

    @cached_property
    def _direct_sample(self) -> WeightedSample:
        return WeightedSample(self._models.direct_model, self._weights)

    @cached_property
    def _direct_estimate(self) -> ValueEstimate:
        _reject_diverged_value(self._direct_sample.fit.value, self._problem)
        return self._estimate_from_model(self._direct_sample)

    def _estimate_with_bootstrap(self, estimator: Callable[[WeightedSample], float]) -> ValueEstimate:
        return replace(
            self._direct_estimate,
            influence=replace(self._direct_estimate.influence, value=estimator(self._direct_sample)),
            refit=lambda multiplicities: estimator(self._resample(self._direct_sample.model, multiplicities)),
            resample_count=self._problem.resample_count or _DEFAULT_RESAMPLES,
        )

    def visit_cross_checked(self, method: CrossChecked) -> PairedEstimate:
        model = self._models.build_aipw_model(self._rows) if self._is_row_wise else self._models.default_model
        sample = WeightedSample(model, self._weights)
        estimate = self._estimate_from_model(sample)
        estimate = replace(estimate, notes={"basis": ""} | estimate.notes)  # the first line of the notes
        estimate = check_estimate(estimate, sample)
        if isinstance(model, DoublyRobustModel) and (half_model := self._models.build_half_sample_model(self._rows)):
            estimate = bound_remainder(estimate, half_model.fit(self._weights).compute_influence())
        return self._build_result(method, estimate, sample.fit)

    def visit_empirical_model(self, method: EmpiricalModel) -> PairedEstimate:
        return self._build_result(method, self._direct_estimate, self._direct_sample.fit)

    def visit_critic(self, method: CriticMethod) -> PairedEstimate:
        context = "on a log, where the fixed point is solved for directly"
        method.reject_settings("beta", "kl", "eta", "decay", context=context)
        if "update" in method.list_custom_equations():
            method.require_built_in_equations(context, "override only trace_weights, or use a model")
        if method.alpha == 1:
            raise InputError("alpha is 1, at which evaluation from trajectories is inconsistent; use an alpha below 1")
        method = method.with_defaults(lam=0.0)
        estimate, values = self._direct_estimate, None
        if method.lam:
            values = self._direct_sample.solve_trace_fixed_point(method)
            estimate = self._estimate_with_bootstrap(
                lambda sample: sample.fit.compute_start_value(sample.solve_trace_fixed_point(method))
            )
        if "alpha" in method.get_settings():
            estimate = estimate.with_notes(alpha="has no effect here, since the fixed point does not depend on it")
        return self._build_result(method, estimate, self._direct_sample.fit, values)

    def visit_importance_sampling(self, method: ImportanceSampling) -> PairedEstimate:
        sample = self._direct_sample
        if count := sample.log.discontinuity_count:
            raise InputError(
                f"{method!r} needs whole episodes, and the next row is not the successor of {count:,} rows; omit the "
                "method"
            )
        estimate = self._estimate_with_bootstrap(lambda sample: sample.estimate_by_importance_sampling(method))
        weights = sample.compute_sequential_weights(method.is_self_normalized)
        if method.is_doubly_robust:
            influence = sample.fit.compute_reweighted_influence(weights)
        else:
            terms, zeros = sample.compute_importance_terms(method.is_self_normalized), np.zeros(weights.size)
            influence = replace(
                estimate.influence, start_terms=zeros, residual_terms=terms, singleton_std=zeros, weights=weights
            )
        estimate = replace(
            estimate,
            influence=replace(influence, value=estimate.influence.value),
            is_vacuous=not has_usable_weights(estimate.episode_weights),
            notes={"assumed": "the logging policy's probabilities are right"},
        )
        return self._build_result(method, estimate, sample.fit)


def _reject_diverged_value(value: float, problem: OffPolicyProblem) -> None:
    """Off-policy LSTD can be nearly singular, and its standard error is then meaningless."""
    log = problem.log
    step_count = 1 / (1 - problem.discount) if problem.discount < 1 else len(log)
    limit = _DIVERGENCE_FACTOR * step_count * np.abs(log.reward).max()
    if log.features is not None and not log.is_one_step and not abs(value) <= limit:
        raise InputError(f"the linear model's values diverge on this log, to {value:.3g}; omit the method")


def _compute_imputation_factor(fit: FittedValueModel, imputation_ratio: float) -> float:
    """Return the factor by which the TD errors understate the standard error, as imputed successors are duplicates."""
    log, errors = fit.model.log, fit.td_errors
    has_successor = log.complete_mask & ~log.terminated
    if not imputation_ratio or not has_successor.any() or not (total := errors @ errors):
        return 1.0
    value_changes = fit.model.discount * (fit.values.next_v - fit.values.row_v)
    successor_variance = min(errors[has_successor].var(), value_changes[has_successor].var())  # two upper bounds
    return math.sqrt(1 + imputation_ratio * has_successor.sum() * successor_variance / total)
