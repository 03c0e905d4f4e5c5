"""Budgets in policy learning: upper bounds on the mean costs of a policy's decisions, met by pricing each cost.

The best policy within the bounds b maximizes scores - prices @ costs. With an entropy term of weight 1 / beta, the
prices minimize the smooth convex dual

    mean over x of log(sum_a prior(a | x) exp(beta (scores(x, a) - prices @ costs(x, a)))) / beta + prices @ b.

A large beta keeps the policy deterministic except at ties, where a budget can be used in full only by randomizing.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from grapery.core.array_validation import require_all, validate_shape
from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.labels import Labels
from grapery.policies.actions import compute_log_probabilities
from grapery.policies.tree_based import compute_boltzmann_policy
from grapery.solvers.constrained.criterion import validate_limits

_DEFAULT_BETA = 3000.0  # in units of one over the scale of the scores
_BETA_FACTORS = (1e-3, 1e-2, 1e-1, 1.0, 1.0, 1.0)  # each dual starts from the solution of a smoother one
_MAX_PRICE = 1e6  # in units of the scale of the scores over that of the cost
_MARGIN = 1e-5  # below each bound, relative to the scale of its cost, for the optimizer's error
_VIOLATION_TOLERANCE = 1e-3


class Limits(NamedTuple):
    """K limits: their `names`, their `costs` [K, n, A] in n rows or states, and their `bounds` [K] on the mean."""

    names: list[Hashable]
    costs: Array
    bounds: Array

    def compute_totals(self, probabilities: Array, weights: Array) -> Array:
        """Return the mean costs [K] of the policy `probabilities` [n, A], for rows with these `weights` [n]."""
        return np.tensordot(self.costs, probabilities * (weights / weights.sum())[:, None])

    def compute_named_totals(self, probabilities: Array, weights: Array) -> dict[Hashable, float]:
        return dict(zip(self.names, self.compute_totals(probabilities, weights).tolist(), strict=True))


class Prices(NamedTuple):
    """The price [K] of a unit of each cost, and the `beta` at which the priced policy meets the limits."""

    values: Array
    beta: float


def tabulate_limits(limits: object, rows: Sequence[object], actions: Labels) -> Limits:
    """Return the user's `limits`, whose costs are functions of one of `rows` and an action, or given by action."""
    validated = validate_limits(limits)
    costs = [_tabulate_cost(cost, f"limits[{name!r}]", rows, actions) for name, (cost, _) in validated.items()]
    return Limits(list(validated), np.array(costs), np.array([bound for _, bound in validated.values()]))


def _tabulate_cost(cost: object, name: str, rows: Sequence[object], actions: Labels) -> Array:
    shape = len(rows), len(actions)
    if callable(cost):
        try:
            values = [[cost(row, action) for action in actions] for row in rows]
        except (TypeError, LookupError, AttributeError) as error:
            raise InputError(
                f"the cost of {name} raised {error!r}; pass a function of one row (or state) and one action, which "
                "reads only the log's features"
            ) from error
        table = validate_shape(values, f"the cost of {name}", shape, "one number for a row and an action")
    else:
        if isinstance(cost, Mapping):
            if cost.keys() != set(actions):
                raise InputError(f"the cost of {name} has the keys {list(cost)!r:.80}; pass {list(actions)!r:.80}")
            cost = [cost[action] for action in actions]
        description = "a number for each of log.actions, or a function of a row and an action"
        table = np.broadcast_to(validate_shape(cost, f"the cost of {name}", shape[1:], description), shape)
    require_all(np.isfinite(table), table, f"the cost of {name}", "return a finite number, for missing features too")
    return table


def find_prices(
    limits: Limits, priced_costs: Array, scores: Array, prior: Array, weights: Array, beta: float
) -> Prices:
    """Return the prices at which prior * exp(beta * (scores - prices @ priced_costs)) meets `limits`.

    `priced_costs` [K, n, A] are the costs as a stored policy can compute them, which may only approximate the true
    ones. The bounds are shifted by the difference. An infinite `beta` is replaced by a large one.
    """
    from scipy.optimize import minimize

    weights = weights / weights.sum()
    _require_attainable_bounds(limits, prior, weights)
    score_scale = float(weights @ np.ptp(scores, axis=1)) or 1.0
    cost_scales = np.ptp(limits.costs, axis=2) @ weights
    cost_scales[cost_scales == 0] = 1.0
    beta = _DEFAULT_BETA / score_scale if beta == math.inf else beta
    priced_limits = limits._replace(costs=priced_costs)
    log_prior = compute_log_probabilities(prior)
    price_units = score_scale / cost_scales

    def compute_dual(unit_prices: Array, step_beta: float, bounds: Array) -> tuple[float, Array]:
        logits = log_prior + step_beta * (scores - np.tensordot(unit_prices * price_units, priced_costs, 1))
        max_logits = logits.max(1)
        exponentials = np.exp(logits - max_logits[:, None])
        sums = exponentials.sum(1)
        soft_value = weights @ (max_logits + np.log(sums)) / (step_beta * score_scale)
        slack = bounds - priced_limits.compute_totals(exponentials / sums[:, None], weights)
        return soft_value + unit_prices @ (bounds / cost_scales), slack / cost_scales

    unit_prices = np.zeros(cost_scales.size)
    cost_errors = np.zeros(cost_scales.size)
    for factor in _BETA_FACTORS:
        unit_prices = minimize(
            compute_dual,
            unit_prices,
            (factor * beta, limits.bounds - cost_errors - _MARGIN * cost_scales),
            "L-BFGS-B",
            jac=True,
            bounds=[(0, _MAX_PRICE)] * cost_scales.size,
            options={"ftol": 0, "gtol": _MARGIN / 10, "maxls": 60},
        ).x
        net_scores = scores - np.tensordot(unit_prices * price_units, priced_costs, 1)
        probabilities = compute_boltzmann_policy(net_scores, prior, factor * beta)
        totals = limits.compute_totals(probabilities, weights)
        cost_errors = totals - priced_limits.compute_totals(probabilities, weights)
    if (totals > limits.bounds + _VIOLATION_TOLERANCE * cost_scales).any():
        raise InputError(
            f"no policy was found that meets all of the limits {limits.names!r:.80} with the actions that the log "
            "supports; raise a bound"
        )
    return Prices(unit_prices * price_units, beta)


def _require_attainable_bounds(limits: Limits, prior: Array, weights: Array) -> None:
    min_totals = np.where(prior > 0, limits.costs, np.inf).min(2) @ weights
    for name, min_total, bound in zip(limits.names, min_totals.tolist(), limits.bounds.tolist(), strict=True):
        if min_total > bound and not math.isclose(min_total, bound):
            raise InputError(
                f"limits[{name!r}] has the bound {bound:g}, and the actions that the log supports cost at least "
                f"{min_total:.6g} for each row on average; pass a larger bound"
            )
