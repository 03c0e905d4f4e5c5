"""Support over states: near either end of a feature's logged range, actions that lead further out are excluded.

A fitted value function has few rows there and is constant beyond them, so it cannot be relied on to turn a policy back.
"""

import math

import numpy as np

from grapery.core.arrays import Array
from grapery.offline.evaluation_states import EvaluationStates
from grapery.policies.action_support import ExcludedRegion

_TAIL_ROWS_FACTOR = 2  # a tail has this many times sqrt(N) rows, so that visits to it have a supported density ratio
_MIN_Z_SCORE = 3.0  # of an action's mean outward change
_MAX_TERMINATION_RATIO = 2.0  # a tail in which episodes end more often than this is an end of the state space


def find_boundary_regions(states: EvaluationStates) -> list[ExcludedRegion]:
    """Return for each tail of each numeric column the actions that leave it outward, if another leads back."""
    log = states.log
    action_count = len(log.actions)
    is_transition = log.complete_mask & ~(states.is_time_indexed & (log.step == log.step.max()))
    regions = []
    for column in sorted(set(range(len(states.schema.names))) - set(states.schema.categorical_indices)):
        values = states.x[: len(log), column]
        changes = states.x[states.next_index, column] - values
        rows = np.flatnonzero(is_transition & ~np.isnan(changes))
        tail_size = math.ceil(_TAIL_ROWS_FACTOR * math.sqrt(rows.size))
        if rows.size <= 2 * tail_size:
            continue
        for sign, bin_index in ((-1, 0), (1, 1)):
            threshold = float(np.sort(sign * values[rows])[-tail_size - 1])
            tail = rows[sign * values[rows] > threshold]
            if log.terminated[tail].sum() > _MAX_TERMINATION_RATIO * log.terminated[rows].mean() * tail.size:
                continue
            tail = tail[~log.terminated[tail]]
            if (actions := _find_outward_actions(log.action[tail], sign * changes[tail], action_count)).size:
                edge = threshold if sign > 0 else math.nextafter(-threshold, -math.inf)
                regions.append(ExcludedRegion([column], [[edge]], (bin_index * action_count + actions).tolist()))
    return regions


def _find_outward_actions(action: Array, changes: Array, action_count: int) -> Array:
    """Return the actions whose mean of `changes` is not negative, if one mean is negative and one clearly positive."""
    counts = np.bincount(action, minlength=action_count)
    means = np.bincount(action, changes, action_count) / np.maximum(counts, 1)
    degrees_of_freedom = max(action.size - int(np.count_nonzero(counts)), 1)
    noise_std = math.sqrt(((changes - means[action]) ** 2).sum() / degrees_of_freedom)
    is_controlled = (means < 0).any() and (means * np.sqrt(counts) > _MIN_Z_SCORE * noise_std).any()
    return np.flatnonzero((means >= 0) & is_controlled)
