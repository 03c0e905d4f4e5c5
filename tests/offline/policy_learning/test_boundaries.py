import numpy as np
import pandas as pd
import pytest

import grapery as gy
from grapery.offline.evaluation_states import EvaluationStates
from grapery.offline.policy_learning.boundaries import find_boundary_regions


def compute_excluded_masks(shifts, terminal_x=np.inf):
    """Return the excluded actions at x = -3, 0 and 3, where action a adds `shifts[a]` to a standard normal x."""
    rng = np.random.default_rng(0)
    x, action = rng.normal(size=2000), rng.integers(len(shifts), size=2000)
    next_x = x + np.take(shifts, action) + rng.normal(0, 0.05, 2000)
    columns = {"episode": range(2000), "x": x, "next_x": next_x, "action": action, "terminated": next_x > terminal_x}
    states = EvaluationStates(gy.load_log(pd.DataFrame(columns | {"reward": 0.0}), features=["x"]))
    excluded = np.zeros((3, len(shifts)), np.bool_)
    for region in find_boundary_regions(states):
        excluded |= region.compute_excluded_mask(np.array([[-3.0], [0.0], [3.0]]), len(shifts))
    return excluded.astype(int).tolist()


def test_outward_actions_are_excluded_in_both_tails():
    assert compute_excluded_masks([-0.2, 0.2]) == [[1, 0], [0, 0], [0, 1]]


@pytest.mark.parametrize("shifts", [[0, 0], [1, 2]], ids=["uncontrolled", "clock"])
def test_no_action_is_excluded_if_none_leads_back(shifts):
    assert not np.any(compute_excluded_masks(shifts))


def test_tail_in_which_episodes_terminate_is_not_restricted():
    assert compute_excluded_masks([-0.2, 0.2], terminal_x=2.3) == [[1, 0], [0, 0], [0, 0]]
