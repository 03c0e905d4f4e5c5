"""Random linear-quadratic regulators as Gymnasium environments, with their Riccati solutions."""

from typing import NamedTuple

import gymnasium
import numpy as np
from scipy import linalg

DISCOUNT = 0.99
NOISE_STD = 0.1


class Family(NamedTuple):
    radius_range: tuple[float, float]  # of the spectral radius of A
    episode_length: int
    bound_in_stds: float  # of the optimal first action, so that the bounds almost never bind


FAMILIES = {
    "short episodes": Family((0.8, 1.02), 50, 4),
    "long episodes, wide bounds": Family((0.9, 1.0), 200, 10),
    "unstable": Family((1.02, 1.1), 100, 6),
}


class Regulator(gymnasium.Env):
    """x' = A x + B u + noise, at the cost x'Qx + u'Ru. Nothing bounds x.

    Each state, each action and the cost are reported in a unit of their own, from 0.01 to 100.
    """

    def __init__(self, seed, state_count, action_count, family=FAMILIES["short episodes"]):
        self.length = family.episode_length
        rng = np.random.default_rng(seed)
        self.a = rng.normal(size=(state_count, state_count))
        self.a *= rng.uniform(*family.radius_range) / np.abs(np.linalg.eigvals(self.a)).max()
        self.b = rng.normal(size=(state_count, action_count)) / np.sqrt(state_count)
        self.q = rng.uniform(0.5, 2, state_count)
        self.r = rng.uniform(0.1, 1, action_count)
        p = linalg.solve_discrete_are(
            np.sqrt(DISCOUNT) * self.a, np.sqrt(DISCOUNT) * self.b, np.diag(self.q), np.diag(self.r)
        )
        self.gain = -np.linalg.solve(
            np.diag(self.r) + DISCOUNT * self.b.T @ p @ self.b, DISCOUNT * self.b.T @ p @ self.a
        )
        self.state_units, self.action_units, self.cost_unit = (
            10 ** rng.uniform(-2, 2, size) for size in (state_count, action_count, None)
        )
        bounds = family.bound_in_stds * np.linalg.norm(self.gain, axis=1) * self.action_units
        self.action_space = gymnasium.spaces.Box(-bounds, bounds, dtype=np.float64)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (state_count,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.normal(size=len(self.q))
        self.step_count = 0
        return self.x * self.state_units, {}

    def step(self, action):
        u = action / self.action_units
        cost = self.q @ self.x**2 + self.r @ u**2
        self.x = self.a @ self.x + self.b @ u + self.np_random.normal(0, NOISE_STD, len(self.q))
        self.step_count += 1
        return self.x * self.state_units, -float(cost * self.cost_unit), False, self.step_count == self.length, {}

    def compute_optimal_action(self, observation):
        action = self.gain @ (observation / self.state_units) * self.action_units
        return action.clip(self.action_space.low, self.action_space.high)


class Integrator(gymnasium.Env):
    """x' = x + u at the cost x^2 + u^2. Random actions take x to 20 times the range of the start states."""

    DISCOUNT = 0.9
    observation_space = gymnasium.spaces.Box(-21, 21, (1,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 1)
        self.step_count = 0
        return self.x, {}

    def step(self, action):
        cost = float(self.x @ self.x + action @ action)
        self.x = self.x + action
        self.step_count += 1
        return self.x, -cost, False, self.step_count == 20, {}

    @classmethod
    def compute_optimal_action(cls, observation):
        p = cls.DISCOUNT * linalg.solve_discrete_are(cls.DISCOUNT**0.5, cls.DISCOUNT**0.5, 1, 1).item()
        return -p / (1 + p) * observation
