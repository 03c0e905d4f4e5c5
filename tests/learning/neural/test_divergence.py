"""Withholding the steps of diverged episodes."""

import numpy as np
import pytest

from grapery.learning.neural.continuous.divergence import DivergenceFilter
from grapery.simulation.environment.encoders import pack_records
from grapery.simulation.transitions import TransitionBatch


def filter_episodes(rewards, batch_size, divergence_filter):
    """Return the retained transitions of the episodes `rewards` [episodes, steps]. The observation is the step."""
    steps = np.indices(rewards.shape)[1].reshape(-1, 1)
    states, next_states = (pack_records(numbers=steps + shift, legal=np.ones(steps.shape, bool)) for shift in (0, 1))
    rows = np.arange(rewards.size)
    truncated = (steps[:, 0] == steps.max()) | (rows % batch_size == batch_size - 1)
    transitions = TransitionBatch(states, rows, rewards.ravel(), next_states, rows, rows < 0, truncated)
    batches = [transitions.select(slice(start, start + batch_size)) for start in rows[::batch_size]]
    return TransitionBatch(*map(np.concatenate, zip(*map(divergence_filter.filter_transitions, batches), strict=True)))


def create_filter(step_count=0):
    return DivergenceFilter(np.zeros((0, 1)), np.zeros(0), step_count=step_count)


@pytest.mark.parametrize("batch_size", [1, 3, 12])
def test_episode_is_truncated_after_first_cost_above_limit(batch_size):
    retained = filter_episodes(-(10.0 ** np.tile(np.arange(6), (2, 1))), batch_size, create_filter())
    assert retained.reward.tolist() == [-1, -10, -100] * 2
    assert retained.truncated[[2, 5]].all()


@pytest.mark.parametrize(
    ("rewards", "step_count"),
    [([1, 1e3, 1e6], 0), ([-1, -1, -1e6], 0), ([0, -1e3, -1e6], 0), ([-1, -1e3, -1e6], 100_000)],
    ids=["gains", "sudden cost", "no first reward", "late in the run"],
)
def test_other_episodes_are_retained(rewards, step_count):
    assert filter_episodes(np.array([rewards]), 1, create_filter(step_count)).reward.tolist() == rewards
