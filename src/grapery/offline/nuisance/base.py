"""The nuisance functions of the doubly robust estimator: propensities, expected rewards and support."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from grapery.core.arrays import Array
from grapery.logs.log import Log
from grapery.policies.action_support import restrict_to_supported


def compute_doubly_robust_scores(q: Array, actions: Array, rewards: Array, propensities: Array) -> Array:
    """Return the AIPW scores [N, A], q(x, a) + 1{a = A} (R - q(x, a)) / mu(a | x), for cross-fitted `q` [N, A]."""
    is_taken = actions[:, None] == np.arange(q.shape[1])
    return q + is_taken * (rewards[:, None] - q) / propensities[:, None]


class Nuisances(ABC):
    """Arrays over M states, of which the first N are the log's rows."""

    log: Log

    @property
    @abstractmethod
    def propensities(self) -> Array:
        """The estimated logging policy [M, A], which determines the support even if propensities were logged."""

    @property
    @abstractmethod
    def supported(self) -> Array:
        """The mask [M, A] of the supported actions."""

    @property
    @abstractmethod
    def row_propensities(self) -> Array:
        """The logged or estimated probability [N] of each row's action."""

    @property
    @abstractmethod
    def expected_rewards(self) -> Array:
        """The expected reward [M, A], predicted from other clusters."""

    @cached_property
    def behavior_policy(self) -> Array:
        """The logging policy [M, A], conditioned on a supported action."""
        return restrict_to_supported(self.propensities, self.supported)

    @cached_property
    def doubly_robust_scores(self) -> Array:
        log = self.log
        q = self.expected_rewards[: len(log)]
        return compute_doubly_robust_scores(q, log.action, log.reward, self.row_propensities)
