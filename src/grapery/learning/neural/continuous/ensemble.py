"""Independent networks of one architecture, which are trained as a single network."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from grapery.core.arrays import Array
from grapery.learning.neural.networks import DefaultNetwork, Network, Tensor
from grapery.policies.observation_encoding import ObservationLayout


@dataclass(frozen=True)
class Ensemble(Network):
    """Its weights are the concatenation of `member_count` weight vectors of `member`, and so are its outputs."""

    member: DefaultNetwork
    member_count: int

    @property
    def layout(self) -> ObservationLayout:  # type: ignore[override]
        return self.member.layout

    @property
    def size(self) -> int:
        return self.member_count * self.member.size

    def initialize_weights(self, seed: int) -> Array:
        return np.concatenate([self.member.initialize_weights(seed + index) for index in range(self.member_count)])

    def apply(self, weights: Tensor, x: Tensor) -> jax.Array:
        return jnp.concatenate([self.member.apply(part, x) for part in jnp.split(weights, self.member_count)], -1)

    def make_inference_function(self, weights: Tensor) -> Callable[[Array], Array]:
        functions = [self.member.make_inference_function(part) for part in self._split_weights(weights)]
        return lambda x: np.concatenate([function(x) for function in functions], -1)

    def scale_outputs(self, weights: Array, factor: float) -> Array:
        return np.concatenate([self.member.scale_outputs(part, factor) for part in self._split_weights(weights)])

    def transform_inputs(self, weights: Array, factors: Array, shifts: Array) -> Array:
        parts = self._split_weights(weights)
        return np.concatenate([self.member.transform_inputs(part, factors, shifts) for part in parts])

    def split_outputs[T: (jax.Array, Array)](self, outputs: T) -> T:
        """Return `outputs` as [..., members, outputs of a member]."""
        return outputs.reshape(*outputs.shape[:-1], self.member_count, -1)

    def _split_weights(self, weights: Tensor) -> list[Array]:
        return np.split(np.asarray(weights), self.member_count)
