"""An ensemble of networks, against its members."""

import numpy as np
import pytest

from grapery.learning.neural.continuous.ensemble import Ensemble
from grapery.learning.neural.networks import DefaultNetwork
from grapery.policies.observation_encoding import ObservationLayout

MEMBER = DefaultNetwork(ObservationLayout.from_array_shape((4,)), 2, (8,))
ENSEMBLE = Ensemble(MEMBER, 3)
WEIGHTS = ENSEMBLE.initialize_weights(5)
INPUTS = np.random.default_rng(0).standard_normal((6, 4), np.float32)


def compute_outputs(weights, inputs):
    return ENSEMBLE.make_inference_function(weights)(inputs)


def test_outputs_are_those_of_differently_seeded_members():
    expected = [MEMBER.make_inference_function(MEMBER.initialize_weights(seed))(INPUTS) for seed in (5, 6, 7)]
    for outputs in (compute_outputs(WEIGHTS, INPUTS), np.asarray(ENSEMBLE.apply(WEIGHTS, INPUTS))):
        assert ENSEMBLE.split_outputs(outputs) == pytest.approx(np.stack(expected, 1), abs=1e-5)


def test_rescaling_applies_to_every_member():
    factors, shifts = np.random.default_rng(1).standard_normal((2, 4), np.float32)
    weights = ENSEMBLE.scale_outputs(ENSEMBLE.transform_inputs(WEIGHTS, factors, shifts), 7)
    expected = 7 * compute_outputs(WEIGHTS, factors * INPUTS + shifts)
    assert compute_outputs(weights, INPUTS) == pytest.approx(expected, abs=1e-4)
