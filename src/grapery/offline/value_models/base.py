"""The interface between the estimators and a model of a policy's action values."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np

from grapery.core.arrays import Array
from grapery.logs.log import Log
from grapery.offline.clusters import Clusters
from grapery.offline.intervals import Influence
from grapery.offline.ranges import Interval
from grapery.targets.backends import compute_one_step_target


class SampleWeights(NamedTuple):
    """The weights of a log's rows [N] and start states [E], from sampling, a target population or the bootstrap."""

    rows: Array
    starts: Array
    is_resample: bool = False

    def multiply(self, other: SampleWeights) -> SampleWeights:
        return SampleWeights(self.rows * other.rows, self.starts * other.starts, other.is_resample)


class SupportBounds(NamedTuple):
    """The fraction of a policy's discounted visits that is unsupported, and how far they can shift the estimate."""

    fraction: float = 0.0
    worst: Interval = (0.0, 0.0)
    plausible: Interval = (0.0, 0.0)


class FittedValues(NamedTuple):
    """`v` and `q` are by state for a table, and otherwise by row. The other arrays are by row."""

    v: Array
    q: Array
    row_v: Array
    next_v: Array
    row_q: Array  # of the logged action


class TDResiduals(NamedTuple):
    """TD errors that are corrected for leverage, and their standard deviation where the leverage is 1."""

    errors: Array
    singleton_std: Array | float = 0.0


class ValueModel(ABC):
    """A log and a policy, prepared for fits under any sample weights."""

    assumption: str  # for the summary; it may contain {outcome}
    uses_propensities = False

    def __init__(self, log: Log, discount: float, clusters: Clusters) -> None:
        self.log = log
        self.discount = discount
        self.clusters = clusters

    def compute_td_errors(self, values: FittedValues, rewards: Array | float) -> Array:
        targets = compute_one_step_target(rewards, ~self.log.terminated, values.next_v, self.discount)
        return self.log.complete_mask * (targets - values.row_q)

    @property
    def observed_probability(self) -> float:
        """The policy's mean probability of the actions that occur in a row's state."""
        return 1.0

    @property
    @abstractmethod
    def target_probabilities(self) -> Array:
        """The policy's probability [N] of each row's action."""

    @abstractmethod
    def compute_propensities(self, weights: SampleWeights) -> Array:
        """Return the logging policy's probability [N] of each row's action, logged or estimated."""

    @abstractmethod
    def fit(self, weights: SampleWeights) -> FittedValueModel: ...


class FittedValueModel(ABC):
    model: ValueModel
    weights: SampleWeights
    fit_weights: Array  # [N], under which the TD errors have mean 0; a multi-step default model defines them

    @abstractmethod
    def solve(self, rewards: Array) -> FittedValues:
        """Return the fixed point for `rewards` [N]."""

    @abstractmethod
    def compute_support_bounds(self, value_range: Interval) -> SupportBounds:
        """Return the effect of the unsupported decisions, if the value of each is in `value_range`."""

    @property
    @abstractmethod
    def row_weights(self) -> Array:
        """The derivative [N] of the estimate with respect to each reward: the marginal importance weights."""

    @property
    @abstractmethod
    def residuals(self) -> TDResiduals: ...

    @abstractmethod
    def project_weights(self, weights: Array) -> Array:
        """Return the component of `weights` [N] to which the fit has already made the TD errors orthogonal."""

    @cached_property
    def values(self) -> FittedValues:
        return self.solve(self.model.log.reward)

    @cached_property
    def td_errors(self) -> Array:
        return self.model.compute_td_errors(self.values, self.model.log.reward)

    @cached_property
    def start_weights(self) -> Array:
        """The start distribution, over rows [N]."""
        log = self.model.log
        return np.bincount(log.episode_start_rows, self.weights.starts / self.weights.starts.sum(), len(log))

    @property
    def value(self) -> float:
        return self.compute_start_value(self.values)

    @property
    def direct_value(self) -> float:
        """The estimate of the direct method, which does not use propensities."""
        return self.value

    def compute_start_value(self, values: FittedValues) -> float:
        return float(self.start_weights @ values.row_v)

    def compute_reweighted_influence(self, weights: Array) -> Influence:
        """Return the influence of the doubly robust estimate with the importance `weights` [N]."""
        return self.compute_influence(weights - self.project_weights(weights))

    def compute_influence(self, correction: Array | None = None) -> Influence:
        """Return the influence of the estimate, or of the estimate plus the TD errors weighted by `correction` [N]."""
        model = self.model
        value = self.value
        start_terms = self.start_weights * (self.values.row_v - value) * model.clusters.bessel_factor
        weights = self.row_weights
        if correction is not None:
            weights = weights + correction
            value += float(correction @ self.td_errors)
        errors, singleton_std = self.residuals
        return Influence(
            value=value,
            row_cluster=model.clusters.row_cluster,
            rewards=model.log.reward,
            start_terms=start_terms,
            residual_terms=weights * errors,
            singleton_std=weights * singleton_std,
            weights=weights,
            td_error_range=(float(self.td_errors.min()), float(self.td_errors.max())),
        )
