"""Shrinkage of tabular Q estimates to an additive model, so that states with few rows share their evidence."""

import math

import numpy as np

from grapery.core.arrays import Array
from grapery.offline.division import divide_safely, normalize_rows

PRIOR_COUNT = 50.0  # an estimate from n rows keeps n / (n + PRIOR_COUNT) of its deviation; tuned on ICU-Sepsis
_BACKFITTING_ITERATIONS = 20


def fit_additive_model(q: Array, counts: Array) -> tuple[Array, Array]:
    """Return the state levels [S] and the action effects [A] whose sum is the least-squares fit to `q` [S, A].

    Actions are compared only within states, so states cannot confound them. The effects have mean 0 over the rows.
    """
    state_counts, action_counts = counts.sum(1), counts.sum(0)
    state_totals, action_totals = (counts * q).sum(1), (counts * q).sum(0)
    effects = np.zeros(q.shape[1])
    for _ in range(_BACKFITTING_ITERATIONS):
        levels = divide_safely(state_totals - counts @ effects, state_counts)
        effects = divide_safely(action_totals - levels @ counts, action_counts)
    effects -= effects @ normalize_rows(action_counts)
    return divide_safely(state_totals - counts @ effects, state_counts), effects


def compute_pooled_advantages(q: Array, counts: Array) -> Array:
    """Return the advantages [S, A] over the logging policy if each action had the same effect in every state."""
    action_counts = counts.sum(0)
    effects = fit_additive_model(q, counts)[1] * action_counts / (action_counts + PRIOR_COUNT)
    return effects - (normalize_rows(counts) @ effects)[:, None]


def estimate_prior_count(q: Array, counts: Array, td_errors: Array) -> float:
    """Return the variance of the noise over that of the state-action interactions, or inf if none is detected."""
    pair_count = np.count_nonzero(counts)
    degrees_of_freedom = pair_count - np.count_nonzero(counts.sum(1)) - np.count_nonzero(counts.sum(0)) + 1
    repeat_count = td_errors.size - pair_count
    if degrees_of_freedom < 1 or repeat_count < 1:
        return math.inf
    noise_variance = td_errors @ td_errors / repeat_count
    levels, effects = fit_additive_model(q, counts)
    sum_of_squares = (counts * (q - levels[:, None] - effects) ** 2).sum()
    excess = sum_of_squares - noise_variance * (degrees_of_freedom + math.sqrt(2 * degrees_of_freedom))
    return noise_variance * (counts * (1 - normalize_rows(counts))).sum() / excess if excess > 0 else math.inf
