"""A policy's values in the empirical model of a log with discrete states."""

from functools import cached_property

import numpy as np

from grapery.core.arrays import Array, find_unique_with_inverse
from grapery.linalg.graph import find_nonterminating_states, label_recurrent_classes
from grapery.linalg.linear_solver import ChainSolver
from grapery.linalg.sparse import SparseRows, wrap_csr_arrays, wrap_scipy_matrix
from grapery.logs.log import Log
from grapery.models.empirical import TransitionCounts
from grapery.offline.clusters import Clusters
from grapery.offline.division import MIN_DIVISOR, normalize_rows
from grapery.offline.ranges import Interval
from grapery.offline.value_models.base import (
    FittedValueModel,
    FittedValues,
    SampleWeights,
    SupportBounds,
    TDResiduals,
    ValueModel,
)
from grapery.offline.value_models.pair_statistics import PairGroups, estimate_avoided_fraction, estimate_q_margin

_MIN_CLOSED_CLASS_ROWS = 30  # a closed class with fewer rows may have an exit that was never observed
_OMITTED_PAIR_WEIGHT = 1e-6  # of the rows of a pair that a resample omits
_RTOL = 1e-11
_RESAMPLE_RTOL = 1e-8


class TabularValueModel(ValueModel):
    """`pi` [S, A] is the policy. `use_propensities` weights each pair's rows by their inverse logged propensities."""

    assumption = "the state determines the distribution of {outcome}"

    def __init__(
        self, log: Log, pi: Array, discount: float, clusters: Clusters, use_propensities: bool = False
    ) -> None:
        super().__init__(log, discount, clusters)
        self.pi = pi
        self.transitions = transitions = TransitionCounts(log)
        self.pairs = PairGroups(log)
        self.ipw_weights = self.pairs.ipw_weights if use_propensities else None
        self.uses_propensities = self.ipw_weights is not None
        state_count = len(log.states)
        edge_keys = transitions.state * (state_count + 1) + transitions.successor
        edges, self._transition_edge = find_unique_with_inverse(edge_keys)
        self._sources, targets = np.divmod(edges, state_count + 1)
        self._is_continuing = targets < state_count
        row_lengths = np.bincount(self._sources[self._is_continuing], minlength=state_count)
        self._offsets = np.append(0, row_lengths.cumsum()).astype(np.int32)
        self._columns = targets[self._is_continuing].astype(np.int32)

    @cached_property
    def nonterminal_mask(self) -> Array:
        """False for the states that occur only as the successor of a termination."""
        mask = np.ones(len(self.log.states), np.bool_)
        mask[self.log.next_state[self.log.terminated]] = False
        mask[self.log.state] = True
        mask[self._columns] = True
        return mask

    @cached_property
    def target_probabilities(self) -> Array:
        return self.pi.ravel()[self.pairs.row_pair]

    @property
    def observed_probability(self) -> float:
        return float((self.pi * (self.pairs.counts > 0)).sum(1)[self.log.state].mean())

    def compute_propensities(self, weights: SampleWeights) -> Array:
        logged = self.log.behavior_prob
        return self.pairs.compute_frequencies(weights.rows) if logged is None else logged

    def fit(self, weights: SampleWeights) -> FittedTabularValueModel:
        """A pair that a resample omits retains its estimate, since imputing a supported pair would add variance."""
        if weights.is_resample:
            is_omitted = self.pairs.sum_by_pair(weights.rows).ravel() == 0
            weights = weights._replace(rows=weights.rows + _OMITTED_PAIR_WEIGHT * is_omitted[self.pairs.row_pair])
        return FittedTabularValueModel(self, weights)

    def build_chain(self, transition_probabilities: Array) -> tuple[SparseRows, Array]:
        """Return the Markov chain on states, and each state's termination probability."""
        probabilities = np.bincount(self._transition_edge, transition_probabilities, self._sources.size)
        is_terminating = ~self._is_continuing
        termination = np.bincount(self._sources[is_terminating], probabilities[is_terminating], len(self.pi))
        return wrap_csr_arrays(self._offsets, self._columns, probabilities[self._is_continuing]), termination


class FittedTabularValueModel(FittedValueModel):
    """The logging policy replaces an unsupported action. A state without data earns the mean reward in every step."""

    model: TabularValueModel

    def __init__(self, model: TabularValueModel, weights: SampleWeights) -> None:
        self.model = model
        self.weights = weights
        transitions = model.transitions
        self.fit_weights = weights.rows if model.ipw_weights is None else model.ipw_weights * weights.rows
        transition_counts, self.counts = transitions.compute_counts(self.fit_weights)
        self._divisor = np.maximum(self.counts, MIN_DIVISOR)
        self._probabilities = transition_counts / self._divisor.ravel()[transitions.pair]
        self.mu = normalize_rows(self.counts)
        termination_count = transition_counts[transitions.successor == len(self.mu)].sum()
        self._stop_count = transition_counts.sum() * (1 - model.discount) + model.discount * termination_count
        self._solver = ChainSolver(model.discount, False)
        self.set_policy(model.pi)

    def set_policy(self, pi: Array) -> None:
        """Set the policy that `solve` evaluates. Cached properties are not recomputed."""
        self._pi = pi
        self.supported = self.counts > 0
        self._restrict_policy()
        if self.model.discount == 1 and (closed_mask := self._find_closed_classes()).any():
            self.supported[closed_mask] = False
            self._restrict_policy()
            if (closed_mask := self._find_closed_classes()).any():
                self._restricted_pi[closed_mask] = 0
                self._chain, _ = self._build_chain(self._restricted_pi)

    def _restrict_policy(self) -> None:
        supported_pi = self._pi * self.supported
        self._restricted_pi = supported_pi + np.maximum(1 - supported_pi.sum(1, keepdims=True), 0) * self.mu
        self._chain, self._termination = self._build_chain(self._restricted_pi)

    def _build_chain(self, pi: Array) -> tuple[SparseRows, Array]:
        return self.model.build_chain(self._probabilities * pi.ravel()[self.model.transitions.pair])

    def _find_closed_classes(self) -> Array:
        """Return the mask of states in the recurrent classes from which the restricted policy never terminates."""
        mask = find_nonterminating_states(self._chain, (self._termination > 0) | ~self._restricted_pi.any(1))
        return label_recurrent_classes(self._chain, mask) >= 0 if mask.any() else mask

    def solve(self, rewards: Array) -> FittedValues:
        model = self.model
        transitions = model.transitions
        reward_sums = model.pairs.sum_by_pair(rewards * self.fit_weights)
        mean_rewards = reward_sums / self._divisor
        has_action = self._restricted_pi.any(1)
        default_v = model.nonterminal_mask * (reward_sums.sum() / self._stop_count if self._stop_count else 0.0)
        state_rewards = np.where(has_action, np.einsum("sa,sa->s", self._restricted_pi, mean_rewards), default_v)
        rtol = _RESAMPLE_RTOL if self.weights.is_resample else _RTOL
        v = self._solver.solve(self._chain, state_rewards, rtol * np.abs(state_rewards).max())
        next_v = transitions.sum_by_pair(self._probabilities * np.append(v, 0.0)[transitions.successor])
        q = mean_rewards + model.discount * next_v
        behavior_v = np.where(has_action, np.einsum("sa,sa->s", self.mu, q), default_v)
        q = np.where(self.supported, q, behavior_v[:, None])
        return FittedValues(v, q, v[model.log.state], v[model.log.next_state], q.ravel()[model.pairs.row_pair])

    def _compute_visits(self, chain: SparseRows) -> Array:
        """Return the discounted visits to each state."""
        start = np.bincount(self.model.log.state, self.start_weights, len(self.mu))
        if not chain.data.any():
            return start
        transposed = wrap_scipy_matrix(chain.to_scipy(len(self.mu)).T)
        return np.maximum(ChainSolver(self.model.discount, False).solve(transposed, start, _RTOL * start.max()), 0)

    @cached_property
    def visits(self) -> Array:
        return self._compute_visits(self._chain)

    def _distribute_to_rows(self, pair_values: Array) -> Array:
        unit_values = (pair_values * self.supported / self._divisor).ravel()[self.model.pairs.row_pair]
        return unit_values * self.model.log.complete_mask * self.fit_weights

    @cached_property
    def row_weights(self) -> Array:
        return self._distribute_to_rows(self.visits[:, None] * self._restricted_pi)

    @property
    def direct_value(self) -> float:
        model = self.model
        return TabularValueModel(model.log, model.pi, model.discount, model.clusters).fit(self.weights).value

    def project_weights(self, weights: Array) -> Array:
        return self._distribute_to_rows(self.model.pairs.sum_by_pair(weights))

    @cached_property
    def residuals(self) -> TDResiduals:
        model = self.model
        return model.pairs.correct_residuals(self.td_errors, self.values.row_q, model.clusters, self.fit_weights)

    def _find_unsupported_pairs(self) -> Array:
        """Return the mask of unobserved pairs, and of the pairs in a closed class that has too few rows."""
        discount = self.model.discount
        mask = ~self.supported
        if discount < 1 and (closed_mask := self._find_closed_classes()).any():
            classes = label_recurrent_classes(self._chain, closed_mask) + 1
            counts = self.model.pairs.counts
            row_counts = np.bincount(classes, (counts * (self._restricted_pi > 0)).sum(1))
            is_small = row_counts < min(_MIN_CLOSED_CLASS_ROWS, 3 * discount / (1 - discount), counts.sum())
            mask[(classes > 0) & is_small[classes]] = True
        return mask

    def compute_support_bounds(self, value_range: Interval) -> SupportBounds:
        pi, pairs = self._pi, self.model.pairs
        unsupported = self._find_unsupported_pairs()
        has_action = pi.any(1)
        probability = np.where(has_action, (pi * unsupported).sum(1), 1.0)
        if not probability.any() or not self.visits @ probability:
            return SupportBounds()
        supported_pi = pi * ~unsupported
        imputed = (self.values.v - (supported_pi * self.values.q).sum(1)) * (probability > 0)
        supported_visits = self._compute_visits(self._build_chain(supported_pi)[0])
        low, high = (float(supported_visits @ (probability * extreme - imputed)) for extreme in value_range)
        # Only an unobserved action in a state with supported actions can be compared with those.
        is_comparable = self.counts.any(1) & ~(unsupported & (self.counts > 0)).any(1) & has_action
        span = value_range[1] - value_range[0]
        q_margin = min(estimate_q_margin(pairs.counts, self.values.q, self.td_errors), span)
        margin = float(self.visits @ (probability * np.where(is_comparable, q_margin, span)))
        random_shifts = np.clip([-margin, margin], min(low, 0.0), max(high, 0.0))
        avoided = estimate_avoided_fraction(pairs, (self.visits * is_comparable)[:, None] * pi)
        down, up = (avoided * np.array([low, high]) + (1 - avoided) * random_shifts).tolist()
        fraction = float(np.clip(self.visits @ probability / self.visits.sum(), 0, 1))
        return SupportBounds(fraction, (low, high), (down, up))
