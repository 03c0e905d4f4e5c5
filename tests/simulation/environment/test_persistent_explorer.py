"""The frequencies of exploratory and repeated continuous actions."""

from types import SimpleNamespace

import numpy as np
import pytest

from grapery.policies.continuous import ActionBox
from grapery.simulation.environment.continuous_selection import PersistentExplorer


@pytest.mark.parametrize("exploration", [0.3, 1.0])
def test_exploration_is_fraction_of_steps_and_half_of_them_are_repeats(exploration):
    rng = np.random.default_rng(0)
    explorer = PersistentExplorer(ActionBox((-1.0,), (1.0,), (1,), "float64"), 1, rng)
    explorer.set_policy(SimpleNamespace(select_actions=lambda *_: (np.zeros(1), 1.0)), exploration)
    observation = SimpleNamespace(vector=None)
    actions = np.array([explorer.select_action(observation, draw)[0][0] for draw in rng.random(50_000)])
    is_exploratory = actions != 0
    is_repeat = actions == np.roll(actions, 1)
    assert is_exploratory.mean() == pytest.approx(exploration, abs=0.03)
    assert is_repeat[is_exploratory].mean() == pytest.approx(0.5, abs=0.05)
