"""Target populations of a one-step estimate, as a tilting function h(x) of the log's distribution of covariates.

The estimand is E[h(x) V(x)] / E[h(x)]. Where h depends on the propensities mu, the efficient influence function weights
each residual by h, and each start state by the derivative of h with respect to mu(A | x) at the logged action A.
"""

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.offline.model_selection import compute_policy_probabilities
from grapery.offline.problem import LOGGED, OffPolicyProblem
from grapery.offline.target_policy import compute_row_mask
from grapery.offline.value_models.base import SampleWeights

_MIN_PROPENSITY = 1e-12


def compute_population_weights(
    problem: OffPolicyProblem, population: object, policy: object, baseline: object
) -> tuple[SampleWeights, str]:
    """Return the weights of the population, and its description for the summary."""
    if not problem.log.is_one_step:
        raise InputError("population needs a log of single steps; omit it, or load only that population's episodes")
    if not isinstance(population, str):
        mask = compute_row_mask(problem.states, population, "population").astype(float)
        _reject_selection_by_action(problem, mask > 0)
        weights, description = SampleWeights(mask, mask), f"the {int(mask.sum()):,} selected rows"
    elif population == "treated":
        weights, description = _compute_treated_weights(problem, policy), "the rows that took the policy's action (ATT)"
    elif population == "overlap":
        weights, description = (
            _compute_overlap_weights(problem, policy, baseline),
            "all rows, with overlap weights (ATO)",
        )
    else:
        raise InputError(f"population is {population!r}; pass 'treated', 'overlap', or a function of a row")
    if not weights.starts.any():
        raise InputError("population contains no row of the log; pass a population that does, or omit it")
    return weights, description


def _reject_selection_by_action(problem: OffPolicyProblem, mask: Array) -> None:
    log = problem.log
    if mask.any() and not mask.all() and np.array_equal(mask, log.action == (action := log.action[mask.argmax()])):
        raise InputError(
            f"population is the rows with the action {log.actions[action]!r}, which cannot be compared among "
            "themselves; pass population='treated', with that action as the policy"
        )


def _compute_treated_weights(problem: OffPolicyProblem, policy: object) -> SampleWeights:
    """h(x) = sum_a pi(a | x) mu(a | x), the probability that the logged action is the policy's."""
    if policy is LOGGED:
        raise InputError("population='treated' needs a policy other than 'logged'; pass the treatment as the policy")
    log = problem.log
    pi = compute_policy_probabilities(problem, policy)[:, : len(log.actions)]
    return SampleWeights((pi * _complete_propensities(problem)).sum(1), pi[np.arange(len(log)), log.action])


def _compute_overlap_weights(problem: OffPolicyProblem, policy: object, baseline: object) -> SampleWeights:
    """h(x) = 1 / sum_a 1 / mu(a | x) over the compared actions, which for two actions is mu (1 - mu)."""
    log = problem.log
    is_compared = np.ones(len(log.actions), np.bool_)
    if baseline is not None and baseline is not LOGGED and policy is not LOGGED:
        tables = (compute_policy_probabilities(problem, item)[:, : len(log.actions)] for item in (policy, baseline))
        is_compared = np.logical_or(*(table.any(0) for table in tables))
    mu = np.maximum(_complete_propensities(problem), _MIN_PROPENSITY)
    tilting_weights = problem.nuisances.supported[:, is_compared].all(1) / (1 / mu[:, is_compared]).sum(1)
    return SampleWeights(
        tilting_weights, is_compared[log.action] * (tilting_weights / problem.nuisances.row_propensities) ** 2
    )


def _complete_propensities(problem: OffPolicyProblem) -> Array:
    """Return mu [N, A]: the row's propensity for its action, and the remainder in proportion to the estimates."""
    nuisances = problem.nuisances
    is_taken = problem.log.action[:, None] == np.arange(len(problem.log.actions))
    others = np.maximum(nuisances.propensities, _MIN_PROPENSITY) * ~is_taken
    row_propensities = nuisances.row_propensities[:, None]
    remainder = (1 - row_propensities) * others / np.maximum(others.sum(1, keepdims=True), _MIN_PROPENSITY)
    return np.where(is_taken, row_propensities, remainder)
