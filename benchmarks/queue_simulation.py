"""A low-variance estimate of the mean number of jobs in the networks of large_problems.py.

In steady state the expected change of any function of the state is 0. Those of all monomials up to degree 2 are control
variates (Henderson and Glynn, 2002), which also cancel most of the initial transient. The policy is called only when
the state changes, and step t of a path has the same event under every policy.
"""

import numba
import numpy as np
from large_problems import MAX_QUEUE_LENGTH

_FOLD_COUNT = 8


@numba.njit(cache=True)
def _get_move(event, queues, choices):
    """Return the class that loses a job and the class that gains one, with -1 for none."""
    class_count = len(queues)
    if event >= class_count:
        source, target = -1, 2 * (event - class_count)
    elif queues[event] and choices[event // 3] == event % 3:
        source, target = event, event + 3 if event + 3 < class_count else 1 if event == class_count - 3 else -1
    else:
        return -1, -1
    return source, -1 if target >= 0 and queues[target] == MAX_QUEUE_LENGTH else target


@numba.njit(cache=True)
def _advance_paths(queues, choices, events, steps, warmup, probabilities, job_sums, drift_sums):
    """Advance each path to its next change of state, and add the steps after `warmup` to the sums."""
    class_count = queues.shape[1]
    for path in range(len(queues)):
        x = queues[path]
        start = max(steps[path], warmup)
        source, target = -1, -1
        while max(source, target) < 0 and steps[path] < events.shape[1]:
            source, target = _get_move(events[path, steps[path]], x, choices[path])
            steps[path] += 1
        duration = steps[path] - start
        if duration > 0:
            job_sums[path] += duration * x.sum()
            drifts = drift_sums[path]  # row i has x_i times each x_j, and then x_i alone; the caller symmetrises it
            for event in range(len(probabilities)):
                losing, gaining = _get_move(event, x, choices[path])
                for i, sign in ((losing, -1), (gaining, 1)):
                    if i >= 0:
                        weight = sign * duration * probabilities[event]
                        for j in range(class_count):
                            drifts[i, j] += weight * (x[j] + 0.5 * (j == gaining) - 0.5 * (j == losing))
                        drifts[i, class_count] += weight
        if source >= 0:
            x[source] -= 1
        if target >= 0:
            x[target] += 1


def estimate_job_counts(model, choose_classes, path_count, horizon, seed):
    """Return each path's adjusted mean. `choose_classes` maps the queues' columns to a column for each station."""
    probabilities = model.shocks[0].probabilities
    class_count = len(probabilities) - 2
    warmup = horizon // 4
    rng = np.random.default_rng(seed)
    events = np.empty((path_count, warmup + horizon), np.int8)
    for row in events:
        row[:] = rng.choice(len(probabilities), row.size, p=probabilities)
    queues = np.full((path_count, class_count), 2)
    steps = np.zeros(path_count, np.int64)
    job_sums, drift_sums = np.zeros(path_count), np.zeros((path_count, class_count, class_count + 1))
    while steps.min() < events.shape[1]:
        choices = np.column_stack(choose_classes(tuple(queues.T)))
        _advance_paths(queues, choices, events, steps, warmup, probabilities, job_sums, drift_sums)
    rows, columns = np.triu_indices(class_count)
    controls = np.hstack([drift_sums[:, rows, columns] + drift_sums[:, columns, rows], drift_sums[:, :, -1]])
    return _subtract_controls(job_sums / horizon, controls / horizon)


def _subtract_controls(means, controls):
    """Each fold's coefficients are fitted to the other folds, so that they add no bias."""
    design = np.column_stack([controls, np.ones(len(means))])
    adjusted = np.empty_like(means)
    for fold in range(_FOLD_COUNT):
        is_held_out = np.arange(len(means)) % _FOLD_COUNT == fold
        coefficients = np.linalg.lstsq(design[~is_held_out], means[~is_held_out])[0]
        adjusted[is_held_out] = means[is_held_out] - controls[is_held_out] @ coefficients[:-1]
    return adjusted
