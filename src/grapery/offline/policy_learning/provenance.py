"""The record of a policy's training log and settings, from which `evaluate` repeats the learning to test it there."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from grapery.core.errors import InputError
from grapery.logs.fingerprint import LogRelation, compute_fingerprint, match_fingerprint, parse_fingerprint
from grapery.logs.log import Log
from grapery.methods import CVI, Method, create_method
from grapery.offline.horizon import has_fixed_horizon
from grapery.offline.policy_learning.base import LearnedPolicy, PolicyLearner
from grapery.offline.policy_learning.decision_tree import DecisionTreeLearner
from grapery.offline.policy_learning.features import FeaturePolicyLearner
from grapery.offline.policy_learning.finite_horizon import FiniteHorizonPolicyLearner
from grapery.offline.policy_learning.tabular import TabularPolicyLearner
from grapery.offline.problem import OffPolicyProblem
from grapery.offline.target_policy import compute_state_probabilities
from grapery.policies.tree_based import FeaturePolicy

_SETTING_PREFIX = "method."
_MAX_POLICY_DISTANCE = 0.005  # the fraction of decisions in which a retrained policy may differ
_HOLDOUT_HINT = (
    "For a held-out estimate, read `estimate` or `gain` from gy.learn(log); or fit on one part of log.split() and "
    "evaluate on the other; or use newer rows only"
)


def create_policy_learner(problem: OffPolicyProblem, method: Method, limits: object = None) -> PolicyLearner:
    problem = replace(problem, is_time_indexed=has_fixed_horizon(problem.original_log))
    method = method.to_cvi()
    if limits is not None and not problem.log.is_one_step:
        raise InputError("limits bounds the mean cost of single decisions, and this log has several steps; omit it")
    if limits is not None and not isinstance(method, CVI):
        raise InputError(f"limits cannot be combined with {method!r}, which takes one bounded step; use CVI")
    if problem.log.features is not None:
        return FeaturePolicyLearner(problem, method, limits)
    if problem.is_time_indexed:
        return FiniteHorizonPolicyLearner(problem, method)
    return TabularPolicyLearner(problem, method, limits)


def fit_final_policy(learner: PolicyLearner, method: Method, has_limits: bool) -> LearnedPolicy:
    """Return the policy from the whole log, whose `fitted_on` identifies the log and the settings."""
    problem = learner.problem
    # These keys and values are stored. The names of methods and of their settings are public.
    provenance = {"seed": problem.seed, "discount": problem.discount, "method": type(method).__name__}
    provenance |= {_SETTING_PREFIX + name: value for name, value in method.get_settings().items()}
    provenance |= {"depth": learner.depth} if isinstance(learner, DecisionTreeLearner) else {}
    provenance |= {"models": "own"} if problem.models.is_specified else {}
    provenance |= {"limits": "own"} if has_limits else {}
    fingerprint = compute_fingerprint(problem.original_log, problem.log.feature_names, **provenance)
    policy = learner.get_policy(1.0)
    if isinstance(policy, FeaturePolicy):
        return replace(policy, fitted_on=fingerprint)
    policy.fitted_on = fingerprint
    return policy


def _get_feature_names(policy: object) -> tuple[str, ...]:
    if not isinstance(policy, FeaturePolicy):
        return ()
    return policy.columns.names[: len(policy.columns.names) - policy.columns.state_column_count]


def was_fitted_on(policy: object, log: Log, name: str) -> bool:
    """Return whether `log` is the policy's training log. Raises InputError if the two only share some rows."""
    relation = _match_training_log(policy, log, name)
    if relation == "overlapping":
        raise InputError(
            f"the {name} was fitted on some of this log's rows, or on a rounded or rescaled copy, which would bias its "
            f"value. {_HOLDOUT_HINT}"
        )
    return relation is not None


def _match_training_log(policy: object, log: Log, name: str = "policy") -> LogRelation | None:
    if not (fingerprint := getattr(policy, "fitted_on", None)):
        return None
    try:
        return match_fingerprint(fingerprint, log, _get_feature_names(policy))
    except KeyError, ValueError:
        raise InputError(
            f"the {name}'s fitted_on is {fingerprint!r:.60}, not as grapery wrote it; save it again"
        ) from None


def select_fitted_columns(policy: object, log: Log) -> Log:
    """Return `log`, without its features if `policy` was learned without any."""
    return log if _get_feature_names(policy) else log.drop_features()


def retrain_policy(policy: object, problem: OffPolicyProblem) -> PolicyLearner:
    """Return the learner that gave `policy` on the log of `problem`."""
    provenance = parse_fingerprint(getattr(policy, "fitted_on", ""))
    message = "the policy was fitted on this log, which would bias its value"
    if "method" not in provenance or "limits" in provenance:
        raise InputError(f"{message}. {_HOLDOUT_HINT}")
    with suppress(KeyError, ValueError):  # the method was a user's subclass, or the file was edited
        settings = {
            key.removeprefix(_SETTING_PREFIX): float(value)
            for key, value in provenance.items()
            if key.startswith(_SETTING_PREFIX)
        }
        original = replace(problem, seed=int(provenance["seed"]), discount=float(provenance["discount"]), basis=None)
        learner = create_policy_learner(original, create_method(provenance["method"], **settings))
        learner = DecisionTreeLearner(learner, int(provenance["depth"])) if "depth" in provenance else learner
        has_user_models = problem.models.is_specified or "models" in provenance
        if learner.problem.is_time_indexed == problem.is_time_indexed and _is_reproduced(
            learner, policy, has_user_models
        ):
            return learner
    raise InputError(
        f"{message}, and learning does not give it again: it was edited, or learned by an earlier release, with other "
        "columns or another horizon, or with your own models, which must be passed again with the rows in the same "
        f"order. {_HOLDOUT_HINT}"
    )


def _is_reproduced(learner: PolicyLearner, policy: object, has_user_models: bool) -> bool:
    """Return whether `learner` gives `policy`. Folds depend on the row order, so after a shuffle it checks less."""
    problem = learner.problem
    is_reordered = _match_training_log(policy, problem.original_log) == "reordered"
    if isinstance(policy, FeaturePolicy) and is_reordered and not has_user_models:
        return set(policy.columns.names) == set(problem.states.schema.names)
    pi, retrained_pi = (compute_state_probabilities(problem.states, p)[1] for p in (policy, learner.get_policy(1.0)))
    return pi.shape == retrained_pi.shape and bool(np.abs(pi - retrained_pi).sum(1).mean() / 2 <= _MAX_POLICY_DISTANCE)
