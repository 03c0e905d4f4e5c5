"""The interface of policy learners, and how a method turns their advantages into a policy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from grapery.core.arrays import Array
from grapery.methods import CVI, CriticMethod, Method, MethodVisitor
from grapery.offline.problem import OffPolicyProblem
from grapery.operators.soft import find_beta_for_kl_limit
from grapery.policies.actions import compute_log_probabilities
from grapery.policies.decision_trees import DecisionNode
from grapery.policies.tabular import Policy
from grapery.policies.time_dependent import TimedPolicy
from grapery.policies.tree_based import FeaturePolicy

type LearnedPolicy = Policy | TimedPolicy | FeaturePolicy

_DEFAULT_KL = 0.1
_MULTI_STEP_FRACTIONS = (0.25, 0.55)  # each tested part must be large enough to fit a value model to


class ImprovementStep(NamedTuple):
    """The update prior * exp(beta * advantages), applied once or, if `iterates`, until the policy is its own target.

    `compute_beta` is a function of the prior [S, A], the advantages [S, A] and the states' weights [S].
    """

    method: Method
    iterates: bool
    compute_beta: Callable[[Array, Array, Array], float]


class ImprovementStepVisitor(MethodVisitor[ImprovementStep]):
    """Maps a method to its `ImprovementStep`. `default_beta` is that of CVI's limiting policy."""

    _CONTEXT = "on a log, where the policy's values are solved for directly"

    def __init__(self, default_beta: float) -> None:
        self._default_beta = default_beta

    def visit_conservative(self, method: CVI) -> ImprovementStep:
        method.reject_settings("prior", "form", "eta", "decay", "backup", "clip", context=self._CONTEXT)
        method.require_built_in_equations(self._CONTEXT, "learn from a simulator, or use CVI itself")
        method = method.with_defaults(alpha=0.0)
        method = method.with_defaults(beta=self._default_beta * (1 - (method.alpha or 0.0) or 1))
        return ImprovementStep(method, True, lambda *_: method.limit_beta)

    def visit_critic(self, method: CriticMethod) -> ImprovementStep:
        method.reject_settings("alpha", "lam", "eta", "decay", context=self._CONTEXT)
        method.require_built_in_equations(self._CONTEXT, "learn from a simulator, or use GRAPE itself")
        if (beta := method.get_settings().get("beta")) is not None:
            return ImprovementStep(method, False, lambda *_: beta)
        method = method.with_defaults(kl=_DEFAULT_KL)

        def find_beta(prior: Array, advantages: Array, weights: Array) -> float:
            log_prior = compute_log_probabilities(prior)
            return find_beta_for_kl_limit(
                log_prior, np.ascontiguousarray(advantages), weights, method.get_settings()["kl"]
            )

        return ImprovementStep(method, False, find_beta)


class ActionScores(NamedTuple):
    """For n rows of a log: the covariates [n, D], and the scores and the mask of supported actions [n, A]."""

    x: Array
    scores: Array
    supported: Array


class PolicyLearner(ABC):
    """Learns from the first `fraction` of the log's clusters, in one random order. Which actions are supported does not
    depend on rewards, so it is read from the whole log, and is the same for every `fraction`.
    """

    step: ImprovementStep
    one_step_fractions: tuple[float, ...] = tuple(np.arange(1, 10) / 10)

    def __init__(self, problem: OffPolicyProblem) -> None:
        self.problem = problem
        self.log = problem.log
        self.get_policy: Callable[[float], Any] = cache(self._fit_policy)

    @property
    def training_fractions(self) -> tuple[float, ...]:
        """The fractions whose policies are tested, each on the rows up to the next fraction."""
        return self.one_step_fractions if self.log.is_one_step else _MULTI_STEP_FRACTIONS

    @cached_property
    def ranks(self) -> Array:
        """Each row's rank in [0, 1). A single trajectory is ranked backward, so that its start is in a tested part."""
        if self.log.n_episodes > 1:
            return self.problem.clusters.draw_ranks(self.problem.seed)
        return np.arange(len(self.log))[::-1] / len(self.log)

    @abstractmethod
    def _fit_policy(self, fraction: float) -> LearnedPolicy: ...

    def compute_probabilities(self, policy: Any, rows: Array) -> Array:
        """Return the probabilities [n, A] of `policy`, which this learner built, at `rows` of a one-step log."""
        return policy.probabilities[self.log.state[rows]]

    def compute_mean_costs(self) -> dict[Hashable, float]:
        """Return the final policy's mean cost on the log's rows, for each limit."""
        return {}

    @abstractmethod
    def compute_advantages(self, fraction: float, rows: Array) -> Array:
        """Return the advantages [n, A] over the logging policy at `rows`, as estimated from `fraction`."""

    @abstractmethod
    def compute_action_scores(self, fraction: float, rows: Array) -> ActionScores:
        """Return the scores that the policy of `fraction` maximizes at `rows`."""

    @abstractmethod
    def build_rule_policy(self, rule: DecisionNode) -> LearnedPolicy:
        """Return the policy that takes the action of `rule` wherever the log supports it."""

    @property
    @abstractmethod
    def overlap_fraction(self) -> float:
        """The fraction of the log's rows in which more than one action is supported."""
