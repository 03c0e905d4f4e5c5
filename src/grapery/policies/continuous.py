"""Continuous actions: a bounded box of them, and policies that are Gaussians squashed into it by tanh.

Densities are relative to the uniform distribution on the box, so they do not depend on the units of an action.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.methods.update_rules import Tensor
from grapery.policies.observation_encoding import ObservationLayout

_MAX_UNIT_ACTION = 1 - 1e-6  # keeps arctanh finite in float32
_LOG_DENSITY_CONSTANT = -math.log(2 * math.sqrt(2 * math.pi))  # Gaussian normaliser * 2 (uniform) / 4 (Jacobian)
_BOUND_RTOL = 1e-6  # of the bounds' magnitude; allows for float32 rounding


@dataclass(frozen=True)
class ActionBox:
    """The bounds of a continuous action. A *unit action* is the flat action, mapped linearly to [-1, 1]."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        return cls(tuple(stored["low"]), tuple(stored["high"]), tuple(stored["shape"]), stored["dtype"])

    def to_stored(self) -> dict[str, Any]:
        return {"low": self.low, "high": self.high, "shape": self.shape, "dtype": self.dtype}

    def __len__(self) -> int:
        """Return the number of components of an action."""
        return len(self.low)

    def __str__(self) -> str:
        low, high = (np.array2string(bound, precision=6, threshold=8, separator=", ") for bound in self._bounds)
        return f"the box of shape {self.shape} from {low} to {high}"

    @cached_property
    def _bounds(self) -> tuple[Array, Array]:
        return np.array(self.low), np.array(self.high)

    @cached_property
    def centre(self) -> Array:
        return np.mean(self._bounds, 0)

    @cached_property
    def radius(self) -> Array:
        return self._bounds[1] - self.centre

    @property
    def volume(self) -> float:
        """The volume of the components whose bounds differ."""
        return float(np.prod(2 * self.radius[self.radius > 0]))

    def to_unit_actions(self, actions: Array) -> Array:
        return (actions - self.centre) / np.where(self.radius > 0, self.radius, 1)

    def from_unit_actions(self, unit_actions: Array) -> Array:
        low, high = self._bounds
        return np.minimum(np.maximum(self.centre + self.radius * unit_actions, low), high)

    def to_env_actions(self, actions: Array) -> Array:
        """Return a copy of the flat `actions` [..., K] in the shape and dtype of the action space."""
        return actions.astype(self.dtype).reshape((*actions.shape[:-1], *self.shape))

    def parse_actions(self, actions: object, name: str, count: int = 1) -> Array:
        """Return `count` flat actions [count, K], and raise unless they lie in the box."""
        try:
            rows = np.array(actions, np.float64).reshape(count, len(self))
        except TypeError, ValueError:
            expected = "an action" if count == 1 else f"{count} actions"
            raise InputError(f"{name} is {actions!r:.60}; it must be {expected} in {self}") from None
        low, high = self._bounds
        is_inside = np.abs(rows - self.centre) <= self.radius + _BOUND_RTOL * np.maximum(-low, high)
        if not is_inside.all():
            row = rows[~is_inside.all(1)][0]
            hint = "return numbers, and not NaN" if np.isnan(row).any() else "clip it, as with numpy.clip"
            raise InputError(f"{name} is {row}, outside {self}; {hint}")
        return np.minimum(np.maximum(rows, low), high)


class SquashedGaussian(NamedTuple):
    """The distribution of the unit action tanh(z), where z has independent normal components [..., K].

    `xp` is numpy or jax.numpy.
    """

    mean: Tensor
    log_std: Tensor

    def sample(self, xp: ModuleType, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the unit actions for standard normal `noise` [..., K], and their log densities [...]."""
        z = self.mean + xp.exp(self.log_std) * noise
        return xp.tanh(z), self._compute_log_density(xp, z, noise)

    def compute_log_density(self, xp: ModuleType, unit_actions: Tensor) -> Tensor:
        z = xp.arctanh(xp.clip(unit_actions, -_MAX_UNIT_ACTION, _MAX_UNIT_ACTION))
        return self._compute_log_density(xp, z, (z - self.mean) * xp.exp(-self.log_std))

    def _compute_log_density(self, xp: ModuleType, z: Tensor, noise: Tensor) -> Tensor:
        return (2 * xp.logaddexp(z, -z) - 0.5 * noise * noise - self.log_std + _LOG_DENSITY_CONSTANT).sum(-1)

    def compute_divergence(self, xp: ModuleType, other: SquashedGaussian) -> Tensor:
        """Return KL(self || other) [...], which tanh leaves unchanged."""
        log_ratio = self.log_std - other.log_std
        shift = (self.mean - other.mean) * xp.exp(-other.log_std)
        return (0.5 * (xp.exp(2 * log_ratio) + shift * shift - 1) - log_ratio).sum(-1)


class ContinuousPolicy(ABC):
    """A policy for continuous actions, as `learn` returns one for an environment whose actions are a Box.

    A stochastic one draws from a Gaussian that tanh squashes into the box, and a deterministic one takes its median.
    """

    action_box: ActionBox
    is_stochastic: bool
    layout: ObservationLayout

    @abstractmethod
    def compute_distribution(self, vectors: Array) -> SquashedGaussian:
        """Return the distribution at flat observations [D] or [N, D]."""

    def flatten_observations(self, observation: object) -> Array:
        """Return a vector [D] for one observation, or [N, D] for a batch."""
        count = self.layout.get_batch_size(observation)
        vectors = self.layout.flatten(observation) if count is None else self.layout.flatten_batch(observation, count)
        if not np.isfinite(vectors).all():
            raise InputError(f"the observation gives {vectors.squeeze()}; this policy needs finite numbers")
        return vectors

    def select_actions(self, vectors: Array, rng: np.random.Generator | None) -> tuple[Array, Tensor]:
        """Return flat actions [..., K] at flat observations [..., D], and their densities; inf if deterministic."""
        distribution = self.compute_distribution(vectors)
        if not self.is_stochastic:
            return self.action_box.from_unit_actions(np.tanh(distribution.mean)), math.inf
        noise = (rng or np.random.default_rng()).standard_normal(distribution.mean.shape)
        unit_actions, log_densities = distribution.sample(np, noise)
        return self.action_box.from_unit_actions(unit_actions), np.exp(log_densities)

    def act(self, observation: object, rng: np.random.Generator | None = None) -> Array:
        """The action to take, in the shape and dtype of the action space; or for a batch, an array of actions.

        Args:
            observation: one observation, or a batch in the form that a vector environment gives.
            rng: the NumPy generator with which a stochastic policy draws its action.
        """
        return self.action_box.to_env_actions(self.select_actions(self.flatten_observations(observation), rng)[0])

    def __call__(self, observation: object) -> Array:
        """The same as `act`."""
        return self.act(observation)
