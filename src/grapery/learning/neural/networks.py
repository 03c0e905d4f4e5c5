"""Q networks as functions of one flat weight vector, and their compilation and device placement.

A flat vector is cheap to pass to compiled code, to optimise and to store.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.memory import require_memory
from grapery.policies.observation_encoding import ObservationLayout

Tensor = jax.Array | Array

# Elementwise loops stay on one CPU thread. Spreading them gains nothing at these sizes, and stalls for a time slice
# whenever two workers share a core, which made wide networks ten times slower. The pass's name is private to XLA.
XLA_PARALLEL_TASK_PASS = "cpu-parallel-task-assigner"
_COMPILER_OPTIONS = {
    "xla_disable_hlo_passes": XLA_PARALLEL_TASK_PASS,
    "xla_cpu_prefer_vector_width": 512,  # if the CPU supports it
}

_MIN_ACCELERATOR_WORKLOAD = 4_000_000  # weights times samples in a batch; see benchmarks/neural_devices.py

_DEFAULT_WIDTHS = (64, 64)
_DEFAULT_IMAGE_WIDTHS = (64,)
_CONVOLUTION_CHANNEL_COUNT = 16
_MAX_WINDOW_COUNT = 16  # approximate, along an image's longer side
_RMS_EPSILON = 1e-5
_BYTES_PER_WEIGHT = 40  # with its moments, its gradient and its averages
_FINGERPRINT_RTOL = 1e-3  # of the largest output; another device rounds differently


def compile_float32(function: Callable[..., Any]) -> jax.stages.Wrapped:
    """Return `function` compiled with full float32 matrix products, as in NumPy. A GPU's default is less precise."""

    def call_in_float32(*arguments: Any) -> Any:
        with jax.default_matmul_precision("float32"):
            return function(*arguments)

    return jax.jit(call_in_float32, compiler_options=_COMPILER_OPTIONS)


def choose_device(workload: int) -> jax.Device | None:
    """Return the CPU for a small `workload`, where launching an accelerator's kernels takes longer than the work.

    Otherwise return None, for JAX's default; also if the user has set a default device, or excluded the CPU.
    """
    platforms = jax.config.jax_platforms
    has_default_device = jax.config.jax_default_device is not None
    if has_default_device or workload >= _MIN_ACCELERATOR_WORKLOAD or (platforms and "cpu" not in platforms):
        return None
    return jax.local_devices(backend="cpu")[0]


class Network(ABC):
    """A function from flat float32 observations to one output per action. It is hashable, to key compiled code."""

    layout: ObservationLayout
    n_actions: int
    widths: tuple[int, ...] | None  # None for a user's module
    needs_normalization: bool  # whether its input is centred and scaled

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of its weights."""

    @abstractmethod
    def initialize_weights(self, seed: int) -> Array: ...

    @abstractmethod
    def apply(self, weights: Tensor, x: Tensor) -> jax.Array:
        """Return the outputs [N, A] for the observations `x` [N, D], in JAX."""

    @abstractmethod
    def make_inference_function(self, weights: Tensor) -> Callable[[Array], Array]:
        """Return a function on NumPy arrays from observations [D] or [N, D] to outputs [A] or [N, A]."""

    def scale_outputs(self, weights: Array, factor: float) -> Array:
        """Return weights whose outputs are multiplied by `factor`, or `weights` if the network cannot do that."""
        return weights

    def compute_fingerprint(self, weights: Tensor) -> dict[str, Array]:
        """Return the arrays to store with `weights`, if a file cannot describe this network's architecture."""
        return {}

    def matches_fingerprint(self, weights: Tensor, stored: dict[str, Any]) -> bool:
        """Return whether `weights` define the function that they did in `stored`. Older files have no fingerprint."""
        return all(
            np.allclose(outputs, stored[key], 0, _FINGERPRINT_RTOL * np.abs(outputs).max())
            for key, outputs in self.compute_fingerprint(weights).items()
            if key in stored
        )


@dataclass(frozen=True)
class DefaultNetwork(Network):
    """A multilayer perceptron with RMS normalisation, preceded by a convolution if the observation has an image.

    The same forward pass runs in JAX for training and in NumPy for acting, where a call has less overhead and does not
    wait for the device.
    """

    layout: ObservationLayout
    n_actions: int
    widths: tuple[int, ...]
    needs_normalization = True

    @cached_property
    def _convolution(self) -> _Convolution | None:
        return _Convolution(self.layout) if self.layout.pixel_count else None

    @cached_property
    def _shapes(self) -> list[tuple[int, int]]:
        """The shape (inputs, outputs) of each layer's weight matrix."""
        convolution = self._convolution
        inputs = self.layout.size - self.layout.pixel_count + (convolution.outputs if convolution else 0)
        dense = list(zip((inputs, *self.widths), (*self.widths, self.n_actions), strict=True))
        return [(convolution.inputs, _CONVOLUTION_CHANNEL_COUNT), *dense] if convolution else dense

    @property
    def size(self) -> int:
        return sum((inputs + 1) * outputs for inputs, outputs in self._shapes)

    def initialize_weights(self, seed: int) -> Array:
        require_memory(_BYTES_PER_WEIGHT * self.size, "this network", "reduce the widths in network")
        rng = np.random.default_rng(seed)
        layers = [rng.uniform(-1, 1, (inputs + 1) * outputs) / inputs**0.5 for inputs, outputs in self._shapes]
        return np.concatenate(layers, dtype=np.float32)

    def scale_outputs(self, weights: Array, factor: float) -> Array:
        last_layer = (self._shapes[-1][0] + 1) * self.n_actions
        return np.concatenate([weights[:-last_layer], weights[-last_layer:] * np.float32(factor)])

    def transform_inputs(self, weights: Array, factors: Array, shifts: Array) -> Array:
        """Return weights whose outputs at x equal those of `weights` at `factors` * x + `shifts`.

        Both are [K], for the first K inputs that are not pixels.
        """
        weights = weights.copy()
        matrix, bias = self._split_layers(np, weights)[bool(self._convolution)]  # views
        rows = matrix[self._convolution.outputs if self._convolution else 0 :][: len(factors)]
        bias += shifts @ rows
        rows *= factors[:, None]
        return weights

    def _split_layers(self, xp: ModuleType, weights: Tensor) -> list[tuple[Any, Any]]:
        """Return each layer's (matrix, bias). `xp` is numpy or jax.numpy."""
        counts = [count for inputs, outputs in self._shapes for count in (inputs * outputs, outputs)]
        parts = xp.split(weights, np.cumsum(counts)[:-1])
        return [(parts[2 * n].reshape(shape), parts[2 * n + 1]) for n, shape in enumerate(self._shapes)]

    def _run_forward_pass(self, xp: ModuleType, layers: list[tuple[Any, Any]], x: Any) -> Any:
        if self._convolution:
            x = self._convolution.apply(xp, *layers[0], x)
            layers = layers[1:]
        for matrix, bias in layers[:-1]:
            x = x @ matrix + bias
            squares = x @ x if x.ndim == 1 else (x * x).sum(-1, keepdims=True)
            x = xp.maximum(x, 0) / xp.sqrt(squares / len(bias) + _RMS_EPSILON)
        matrix, bias = layers[-1]
        return x @ matrix + bias

    def apply(self, weights: Tensor, x: Tensor) -> jax.Array:
        return self._run_forward_pass(jnp, self._split_layers(jnp, weights), x)

    def make_inference_function(self, weights: Tensor) -> Callable[[Array], Array]:
        return partial(self._run_forward_pass, np, self._split_layers(np, np.asarray(weights)))


class _Convolution:
    """A convolution as a product with a patch matrix, which on a CPU is six times faster than XLA's convolution."""

    def __init__(self, layout: ObservationLayout) -> None:
        self._pixel_count = layout.pixel_count
        self._shape = layout.fields[0].shape
        channel_axes = [axis for axis in range(len(self._shape)) if axis not in layout.image_axes]
        self._axis_order = 0, *(1 + axis for axis in (*layout.image_axes, *channel_axes))
        self._image_size = [self._shape[axis] for axis in layout.image_axes]
        stride = math.ceil(max(self._image_size) / _MAX_WINDOW_COUNT)
        kernel_size = min(2 + stride, *self._image_size)
        row_slices, column_slices = (
            [slice(n, length - kernel_size + n + 1, stride) for n in range(kernel_size)] for length in self._image_size
        )
        self._windows = [(slice(None), rows, columns) for rows in row_slices for columns in column_slices]
        self.inputs = kernel_size**2 * layout.pixel_count // math.prod(self._image_size)
        self.outputs = _CONVOLUTION_CHANNEL_COUNT * math.prod(
            (length - kernel_size) // stride + 1 for length in self._image_size
        )

    def apply(self, xp: ModuleType, matrix: Any, bias: Any, x: Any) -> Any:
        """Return the image's features, concatenated with the other inputs."""
        images = x[..., : self._pixel_count].reshape(-1, *self._shape).transpose(self._axis_order)
        grid = images.reshape(len(images), *self._image_size, -1)
        patches = xp.concatenate([grid[window] for window in self._windows], -1).reshape(-1, self.inputs)
        features = xp.maximum(patches @ matrix + bias, 0).reshape(*x.shape[:-1], -1)
        return xp.concatenate([features, x[..., self._pixel_count :]], -1)


class EquinoxNetwork(Network):
    """A user's Equinox module, which receives observations without normalisation."""

    widths = None
    needs_normalization = False

    def __init__(self, module: Any, layout: ObservationLayout, n_actions: int) -> None:
        import equinox as eqx

        self.layout = layout
        self.n_actions = n_actions
        self._module = module
        trainable, self._static = eqx.partition(module, eqx.is_inexact_array)
        self._leaves, self._tree = jax.tree.flatten(trainable)
        # In JAX's x64 mode the weights may be float64, and a convolution requires its input to match them.
        self._input_dtype = jnp.result_type(jnp.float32, *self._leaves)
        try:
            output_shape = jax.eval_shape(lambda x: module(x), jnp.zeros(layout.shape, self._input_dtype)).shape
        except (TypeError, ValueError, AttributeError) as error:
            output_shape = f"an error ({error})"
        if output_shape != (n_actions,):
            raise InputError(
                f"network gives {output_shape} for an observation of shape {layout.shape}; it must give {(n_actions,)}"
            )
        if not self._leaves:
            raise InputError("network has no weights to train; pass an Equinox module, or the hidden layers' widths")
        self._compiled_apply = compile_float32(self._apply)

    def __reduce__(self) -> tuple[Any, ...]:
        return EquinoxNetwork, (self._module, self.layout, self.n_actions)

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in self._leaves)

    def initialize_weights(self, seed: int) -> Array:
        """Return the module's weights, which the user has initialised, so `seed` is unused."""
        return np.concatenate([np.asarray(leaf).ravel() for leaf in self._leaves])

    def _split_leaves(self, xp: ModuleType, weights: Tensor) -> list[Any]:
        parts = xp.split(weights, np.cumsum([leaf.size for leaf in self._leaves])[:-1])
        return [part.reshape(leaf.shape).astype(leaf.dtype) for part, leaf in zip(parts, self._leaves, strict=True)]

    def _apply(self, leaves: list[Any], x: Any) -> Any:
        import equinox as eqx

        module = eqx.combine(jax.tree.unflatten(self._tree, leaves), self._static)
        shaped = x.reshape(*x.shape[:-1], *self.layout.shape).astype(self._input_dtype)
        return module(shaped) if x.ndim == 1 else jax.vmap(module)(shaped)

    def apply(self, weights: Tensor, x: Tensor) -> jax.Array:
        return self._apply(self._split_leaves(jnp, weights), x)

    def make_inference_function(self, weights: Tensor) -> Callable[[Array], Array]:
        leaves = jax.device_put(self._split_leaves(np, np.asarray(weights)), choose_device(self.size))
        return lambda x: np.asarray(self._compiled_apply(leaves, x))

    def compute_fingerprint(self, weights: Tensor) -> dict[str, Array]:
        """Return the outputs at fixed inputs, with 0 where the module is undefined. Never change the inputs."""
        signed = np.sin(np.arange(1, 2 * self.layout.size + 1) ** 2).astype(np.float32).reshape(2, -1)
        outputs = np.array(list(map(self.make_inference_function(weights), (*signed, *np.abs(signed)))), np.float32)
        return {"probe_outputs": np.nan_to_num(outputs, posinf=0, neginf=0)}


def create_network(network: object, layout: ObservationLayout, n_actions: int) -> Network:
    """Return the network for the setting `network`: None, the hidden layers' widths, or an Equinox module."""
    if network is None:
        return DefaultNetwork(layout, n_actions, _DEFAULT_IMAGE_WIDTHS if layout.pixel_count else _DEFAULT_WIDTHS)
    if isinstance(network, list | tuple):
        return DefaultNetwork(layout, n_actions, tuple(network))
    return EquinoxNetwork(network, layout, n_actions)
