"""The default network, Equinox modules, and their compilation."""

from dataclasses import replace

import equinox as eqx
import gymnasium
import jax
import numpy as np
import psutil
import pytest
from gymnasium.wrappers import TransformObservation
from support.learning_tasks import CELL_CENTERS, FAST_SETTINGS, make_corridor

import grapery as gy
from grapery.learning.neural.networks import XLA_PARALLEL_TASK_PASS, compile_float32, create_network
from grapery.policies.observation_encoding import ObservationField, ObservationLayout


def test_image_observations_are_learned_and_saved(tmp_path):
    def render_image(x):
        return np.outer(np.eye(6)[int(4 * x[0])], np.ones(5)).astype(np.uint8)

    result = gy.learn(
        TransformObservation(make_corridor(), render_image, gymnasium.spaces.Box(0, 1, (6, 5), np.uint8)),
        steps=960,
        **FAST_SETTINGS,
    )
    result.save(tmp_path)
    assert [gy.load_policy(tmp_path).act(render_image(x)) for x in CELL_CENTERS] == [1] * 4


def test_equinox_module_is_trained_and_loaded(tmp_path):
    module, other_module = (eqx.nn.MLP(1, 2, 16, 1, key=jax.random.key(n)) for n in range(2))
    settings = FAST_SETTINGS | {"steps": 1280, "checkpoint": tmp_path / "run"}
    result = gy.learn(make_corridor(), network=module, **settings)
    result.save(tmp_path)
    assert gy.load_policy(tmp_path, network=other_module).scores([0.3]).tolist() == result.policy.scores([0.3]).tolist()
    with_other_activation = eqx.nn.MLP(1, 2, 16, 1, jax.nn.tanh, key=jax.random.key(0))
    with pytest.raises(gy.InputError, match="other outputs"):
        gy.load_policy(tmp_path, network=with_other_activation)
    with pytest.raises(gy.InputError, match="another network"):
        gy.learn(make_corridor(), network=with_other_activation, **settings)
    assert gy.learn(make_corridor(), network=other_module, **settings).values([0.3]) == result.values([0.3])
    with pytest.raises(gy.InputError, match="pass network="):
        gy.load_policy(tmp_path)
    with pytest.raises(gy.InputError, match=r"must give \(2,\)"):
        gy.learn(make_corridor(), network=eqx.nn.Linear(1, 3, key=jax.random.key(0)))


def test_equinox_inference_matches_direct_call():
    first = eqx.nn.Linear(6, 5, key=jax.random.key(0))
    last = eqx.nn.Linear(5, 3, key=jax.random.key(1))
    module = eqx.nn.Sequential([eqx.nn.Lambda(jax.numpy.ravel), first, eqx.nn.LayerNorm(5), last])
    observations = np.random.default_rng(0).normal(0, 3, (4, 2, 3)).astype(np.float32)
    network = create_network(module, ObservationLayout.from_array_shape((2, 3)), 3)
    outputs = network.make_inference_function(network.initialize_weights(0))
    with jax.default_matmul_precision("float32"):
        expected = jax.vmap(module)(observations)
    np.testing.assert_allclose([outputs(x.ravel()) for x in observations], expected, atol=1e-5)
    np.testing.assert_allclose(outputs(observations.reshape(4, 6)), expected, atol=1e-5)


@pytest.mark.parametrize(("shape", "axes"), [((0,), ()), ((5, 4), (0, 1))])
def test_transformed_weights_keep_outputs(shape, axes):
    layout = ObservationLayout.from_array_shape(shape, axes)
    layout = replace(layout, fields=(*layout.fields, ObservationField(("numbers",), (3,))))
    network = create_network(None, layout, 2)
    weights = network.initialize_weights(0)
    factors, shifts = np.array([0.1, 5]), np.array([2, -1])
    x = np.random.default_rng(0).normal(size=(4, layout.size))
    original_x = x.copy()
    original_x[:, -3:-1] = factors * x[:, -3:-1] + shifts
    outputs = network.make_inference_function(network.transform_inputs(weights, factors, shifts))(x)
    assert outputs == pytest.approx(network.make_inference_function(weights)(original_x), abs=1e-5)


def test_disabled_xla_pass_exists():
    """XLA ignores a name that it does not know, so look for what the pass does: it partitions a large loop."""

    def is_partitioned(build):
        return "outer_dimension_partitions" in build(jax.numpy.tanh).lower(np.zeros((4096, 4096))).compile().as_text()

    if len(psutil.Process().cpu_affinity()) < 2 or jax.default_backend() != "cpu":
        pytest.skip("parallel loops need the CPU backend and two cores")
    assert is_partitioned(jax.jit) and not is_partitioned(compile_float32), (
        f"XLA no longer has the pass {XLA_PARALLEL_TASK_PASS}"
    )


@pytest.mark.parametrize(("shape", "axes"), [((3,), ()), ((7, 6), (0, 1)), ((2, 40, 33), (1, 2))])
def test_numpy_inference_matches_jax(shape, axes):
    network = create_network(None, ObservationLayout.from_array_shape(shape, axes), 3)
    observations = np.random.default_rng(0).normal(size=(4, np.prod(shape))).astype(np.float32)
    numpy_outputs = np.array([network.make_inference_function(network.initialize_weights(0))(x) for x in observations])
    assert numpy_outputs == pytest.approx(
        np.asarray(compile_float32(network.apply)(network.initialize_weights(0), observations)), abs=1e-5
    )
