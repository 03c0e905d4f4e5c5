"""Neural policies and their .npz format."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.labels import Labels
from grapery.io.files import PathLike
from grapery.io.npz.container import read_npz, write_npz
from grapery.learning.neural.migration_v1 import infer_v1_layout
from grapery.learning.neural.networks import Network, Tensor, create_network
from grapery.learning.neural.normalization import Normalizer
from grapery.policies.actions import deserialize_actions, serialize_actions
from grapery.policies.observation_encoding import ObservationLayout
from grapery.policies.parametric import ParametricPolicy

_FORMAT_NAME = "neural policy"
_MAX_CHUNK_ENTRIES = 2**20  # observation entries per forward pass
_MIN_ROW_WIDTH = 256  # accounts for the hidden activations of small observations


def make_score_function(network: Network, weights: Tensor, normalizer: Normalizer) -> Callable[[Array], Array]:
    """Return the function from flat observations [D] or [N, D] to the network's outputs."""
    compute_outputs = network.make_inference_function(weights)
    normalize = normalizer.make_transform()
    return lambda vectors: compute_outputs(normalize(vectors))


@dataclass(frozen=True, eq=False, repr=False)
class NeuralPolicy(ParametricPolicy):
    """A policy whose scores are a network's outputs."""

    network: Network
    weights: Array
    normalizer: Normalizer
    action_labels: Labels
    beta: float = math.inf
    masked: bool = False

    @property
    def layout(self) -> ObservationLayout:  # type: ignore[override]
        return self.network.layout

    @cached_property
    def _scorer(self) -> Callable[[Array], Array]:
        return make_score_function(self.network, self.weights, self.normalizer)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_scorer"}

    def score_rows(self, features: Array) -> Array:
        if features.shape[1] != self.layout.size:
            raise InputError(f"the policy needs {self.layout.size} features, not {features.shape[1]}")
        if len(features) == 1:
            return self._scorer(features[0])[None].astype(np.float64)
        chunk_size = max(_MAX_CHUNK_ENTRIES // max(self.layout.size, _MIN_ROW_WIDTH), 1)
        chunks = [self._scorer(features[start : start + chunk_size]) for start in range(0, len(features), chunk_size)]
        return np.concatenate(chunks or [np.zeros((0, len(self.action_labels)))], dtype=np.float64)

    def write(self, path: PathLike) -> None:
        arrays = {"weights": self.weights, "beta": self.beta, **self.normalizer.to_stored()}
        arrays |= self.network.compute_fingerprint(self.weights)
        metadata = {"layout": self.layout.to_stored(), "widths": self.network.widths, "masked": self.masked}
        write_npz(path, _FORMAT_NAME, arrays, **metadata, actions=serialize_actions(self.action_labels))

    @classmethod
    def read(cls, path: PathLike, module: object) -> NeuralPolicy:
        header, arrays = read_npz(path, [_FORMAT_NAME])
        if header["widths"] is None and module is None:
            raise InputError(
                f"the policy in {path} needs a module of the architecture that it was learned with; pass network="
            )
        if header["widths"] is not None and module is not None:
            raise InputError(f"the policy in {path} contains its network; omit network")
        layout = (
            infer_v1_layout(header["shape"])
            if header["version"] == 1
            else ObservationLayout.from_dict(header["layout"])
        )
        actions = deserialize_actions(header["actions"])
        network = create_network(header["widths"] if module is None else module, layout, len(actions))
        weights = arrays["weights"]
        if weights.shape != (network.size,):
            raise InputError(f"{path} has {weights.size} weights and the network {network.size}; pass the same network")
        if not network.matches_fingerprint(weights, arrays):
            raise InputError(f"network computes other outputs from the weights in {path}; pass the same network")
        normalizer = Normalizer.from_stored(arrays)
        return cls(network, weights, normalizer, actions, float(arrays["beta"]), header.get("masked", False))

    def __repr__(self) -> str:
        return f"NeuralPolicy({self.weights.size:,} weights, {len(self.action_labels)} actions, beta {self.beta:g})"
