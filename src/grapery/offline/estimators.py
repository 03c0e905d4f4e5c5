"""Importance sampling and the fixed points of traces, under one weighting of a log."""

from functools import cached_property

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import NotConverged
from grapery.core.jit import kernel
from grapery.methods import CriticMethod, ImportanceSampling
from grapery.offline.division import divide_safely
from grapery.offline.value_models.base import FittedValueModel, FittedValues, SampleWeights, ValueModel
from grapery.targets.backends import ArrayBackend

_MAX_WEIGHT = 1e150
_GMRES_SETTINGS = {"rtol": 1e-5, "restart": 30, "maxiter": 10}
_GMRES_ATOL = 1e-9  # relative to the norm of the rewards


class WeightedSample:
    """A value model under sample weights, with the quantities that several estimators share."""

    def __init__(self, model: ValueModel, weights: SampleWeights) -> None:
        self.model = model
        self.weights = weights
        self.log = model.log

    @cached_property
    def fit(self) -> FittedValueModel:
        return self.model.fit(self.weights)

    @cached_property
    def ratios(self) -> Array:
        """pi / mu of each row's action, or 0 if the row has no weight."""
        return self._mask_rows(self.model.target_probabilities / self.model.compute_propensities(self.weights))

    @cached_property
    def cumulative_ratios(self) -> tuple[Array, Array]:
        """Each row's product of ratios since the start of its episode, and their mean over episodes at its step."""
        log = self.log
        products, means = np.empty((2, len(log)))
        offsets = np.append(log.episode_start_rows, len(log))
        _accumulate_ratios(self.ratios, offsets, self.weights.starts, products, np.zeros((2, len(log) + 1)), means)
        return products, means

    @property
    def episode_weights(self) -> Array:
        return (self.cumulative_ratios[0] * self.weights.rows)[self.log.episode_end_rows]

    def _mask_rows(self, row_values: Array) -> Array:
        return np.where(self.weights.rows > 0, row_values, 0.0)

    def compute_sequential_weights(self, is_normalized: bool) -> Array:
        """Return each row's weight in per-decision importance sampling, discount^t rho_0 ... rho_t / episodes."""
        products, means = self.cumulative_ratios
        weights = divide_safely(products, means) if is_normalized else products
        return weights * self.weights.rows * self.model.discount**self.log.step / self.log.n_episodes

    @cached_property
    def _outcomes(self) -> Array:
        """The rewards, plus the model's value after the end of a truncated episode."""
        log = self.log
        if not log.truncated.any():
            return log.reward
        values = self.fit.values
        bootstrapped = np.where(log.complete_mask, log.reward + self.model.discount * values.next_v, values.row_q)
        return np.where(log.truncated, bootstrapped, log.reward)

    def estimate_by_importance_sampling(self, method: ImportanceSampling) -> float:
        weights = self.compute_sequential_weights(method.is_self_normalized)
        if method.is_doubly_robust:
            return self.fit.value + float(weights @ self.fit.td_errors)
        return float(weights @ self._outcomes)

    def compute_importance_terms(self, is_normalized: bool) -> Array:
        """Return each row's influence on importance sampling, including its effect on the normalising constants."""
        log, step = self.log, self.log.step
        terms = self.compute_sequential_weights(is_normalized) * self._outcomes
        if not is_normalized:
            return terms
        products, means = self.cumulative_ratios
        derivatives = np.bincount(step, divide_safely(terms, means)) / log.n_episodes
        # An episode's last weight is also part of the normalising constants of all later steps.
        later_derivatives = np.append(np.cumsum(derivatives[::-1])[::-1], 0.0)[step + 1]
        is_last = np.append(log.first[1:], True)
        return terms - products * self.weights.rows * (derivatives[step] + is_last * later_derivatives)

    def solve_trace_fixed_point(self, method: CriticMethod) -> FittedValues:
        """Return the values at which the mean of the method's targets over the log equals Q.

        The gap term cancels there, so alpha has no effect. What remains is the one-step fit to the rewards plus the
        later TD errors in each trace, which is one linear system.
        """
        from scipy.sparse.linalg import LinearOperator, gmres

        log, model = self.log, self.model
        backend = ArrayBackend(log.reward)
        decay = model.discount * method.lam * ~(log.terminated | log.truncated)
        pi, mu = model.target_probabilities.copy(), model.compute_propensities(self.weights).copy()
        error_weights, trace_weights = (self._mask_rows(np.asarray(item)) for item in method.trace_weights(pi, mu))

        def sum_traces(corrections: Array, rewards: Array | float) -> Array:
            td_errors = model.compute_td_errors(self.fit.solve(rewards + corrections), rewards)
            return backend.scan_backward(np.zeros(len(log)), td_errors, error_weights, trace_weights, decay)

        system = LinearOperator((len(log),) * 2, lambda x: x - sum_traces(x, 0.0), dtype=float)
        atol = _GMRES_ATOL * np.linalg.norm(log.reward)
        corrections, status = gmres(system, sum_traces(np.zeros(len(log)), log.reward), atol=atol, **_GMRES_SETTINGS)
        if status:
            raise NotConverged(f"{method!r} has no stable fixed point on this log, whose traces are noisy; lower lam")
        return self.fit.solve(log.reward + corrections)


@kernel
def _accumulate_ratios(
    ratios: Array, offsets: Array, episode_weights: Array, products: Array, totals: Array, means: Array
) -> None:
    """A finished episode contributes its last product to the means of later steps, as from an absorbing state."""
    max_length = 0
    for episode in range(episode_weights.size):
        product = 1.0
        length = offsets[episode + 1] - offsets[episode]
        for step in range(length):
            product = min(product * ratios[offsets[episode] + step], _MAX_WEIGHT)
            products[offsets[episode] + step] = product
            totals[0, step] += episode_weights[episode] * product
        totals[1, length] += episode_weights[episode] * product
        max_length = max(max_length, length)
    for step in range(1, max_length):
        totals[1, step] += totals[1, step - 1]
    for episode in range(episode_weights.size):
        for step in range(offsets[episode + 1] - offsets[episode]):
            means[offsets[episode] + step] = (totals[0, step] + totals[1, step]) / episode_weights.size
