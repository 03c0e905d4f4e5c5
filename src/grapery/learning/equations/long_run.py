"""The long-run average of a policy, from paths that continue until they have forgotten their start."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np

from grapery.core.arrays import Array
from grapery.learning.equations.recurrence import require_recurrence
from grapery.models.equations.domains import Columns
from grapery.simulation.equations.api import summarize_paths
from grapery.simulation.equations.estimates import UnsettledError
from grapery.simulation.equations.paths import Episodes, PathSettings, PathSummary, run_paths
from grapery.simulation.equations.policies import BatchPolicy, Selector
from grapery.simulation.equations.results import Simulation
from grapery.simulation.transition_sampling import SPLITMIX_INCREMENT

# Each window's warm-up consists of all earlier steps, so no step is simulated twice.
DEFAULT_WINDOWS = [PathSettings(horizon, horizon - 2000, True) for horizon in (4000, 8000, 16_000, 32_000, 64_000)]
_MAX_CORRELATION = 0.25  # of the halves of a window, each of which then spans about three relaxation times
_SPREAD_RTOL = 1e-3  # a smaller persistent difference between paths, as from the phase of a cycle, is ignored


class IncrementalSelector:
    """A deterministic, stationary `Selector` that is called only for the paths whose state has changed.

    Most steps of a uniformised model are self-loops, and the network and its mask cost more than `step`.
    """

    def __init__(self, select: Selector) -> None:
        self._select = select
        self._states: Columns = {}
        self._actions: Columns = {}

    def __call__(self, states: Columns, step: int, uniforms: Array) -> Columns:
        if (rows := self._find_changed_rows(states)) is None:
            self._actions = self._select(states, step, uniforms)
        elif rows.size:
            selected = self._select({name: column[rows] for name, column in states.items()}, step, uniforms[rows])
            self._actions = {name: column.copy() for name, column in self._actions.items()}
            for name, column in selected.items():
                self._actions[name][rows] = column
        self._states = states
        return self._actions

    def _find_changed_rows(self, states: Columns) -> Array | None:
        """Return None if more than half of the rows have changed."""
        is_changed = np.False_
        for name, column in states.items():
            if name not in self._states or self._states[name].shape != column.shape:
                return None
            is_changed = is_changed | (self._states[name] != column)
            if 2 * np.count_nonzero(is_changed) > column.size:
                return None
        return np.flatnonzero(is_changed)


def simulate_long_run(
    policies: Sequence[BatchPolicy], windows: Sequence[PathSettings], episode_count: int, seed: int
) -> Simulation:
    """Return the simulation of a policy and its baseline, if any, in the first of `windows` in which both settle.

    Raises:
        UnsettledError: if the last window drifts, or a policy can reach a state that has another average.
    """
    stepper = policies[0].stepper
    rng = np.random.default_rng(seed)
    episodes = Episodes.sample(stepper, episode_count, rng)
    summaries = [run_paths(policy, episodes, windows[0]) for policy in policies]
    for window, next_window in pairwise(windows):
        if all(map(_is_mixed, summaries)):
            with suppress(UnsettledError):
                simulation = summarize_paths(policies, summaries, window, seed)
                break
        if window is windows[0]:  # paths that are gradually absorbed would go through all windows
            for policy, summary in zip(policies, summaries, strict=True):
                require_recurrence(policy, summary, window.horizon, rng, absorbing_only=True)
        draw_count = np.array([next_window.warmup * (stepper.uniform_count + 1)], np.uint64)
        keys = episodes.keys + draw_count * SPLITMIX_INCREMENT
        ends = [{name: states[-1] for name, states in summary.snapshots.items()} for summary in summaries]
        summaries = [
            run_paths(policy, Episodes(states, keys), replace(next_window, warmup=0))
            for policy, states in zip(policies, ends, strict=True)
        ]
    else:
        simulation = summarize_paths(policies, summaries, windows[-1], seed)
    for policy, summary in zip(policies, summaries, strict=True):
        require_recurrence(policy, summary, simulation.horizon, rng)
    return simulation


def _is_mixed(summary: PathSummary) -> bool:
    """Return whether a path's mean reward in the second half of the window is nearly independent of the first.

    The test for drift alone accepts a window as short as the relaxation time, whose bias is several standard errors.
    """
    (first_variance, covariance), (_, second_variance) = np.cov(summary.half_means)
    tolerance = (_SPREAD_RTOL * np.abs(summary.last_rewards).mean()) ** 2
    return bool(covariance <= _MAX_CORRELATION * np.sqrt(first_variance * second_variance) + tolerance)
