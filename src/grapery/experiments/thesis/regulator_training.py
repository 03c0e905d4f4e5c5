"""The continuous actor-critic of `learn` on a linear-quadratic regulator, scored by the Lyapunov and Riccati equations.

The control is the action before tanh, and the actor is linear with a fixed variance. So every policy of the run is
linear-Gaussian, and has a quadratic Q function. Each iteration has fresh samples from a wider Gaussian.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg

from grapery.core.arrays import Array
from grapery.learning.neural.continuous.ensemble import Ensemble
from grapery.learning.neural.continuous.policy import to_distribution
from grapery.learning.neural.continuous.updates import (
    ActorCriticSpec,
    ActorCriticState,
    ContinuousBatch,
    fit_critic_method,
)
from grapery.learning.neural.networks import DefaultNetwork, Network, Tensor
from grapery.learning.neural.updates import TrainingSpec, TrainState, compile_cached
from grapery.methods import CriticMethod
from grapery.policies.continuous import SquashedGaussian
from grapery.policies.observation_encoding import ObservationLayout

DISCOUNT = 0.9
STATE_COUNT = 3
ACTION_COUNT = 2
_CONTROL_COST = 0.5
_SPECTRAL_RADIUS = 0.9
_BEHAVIOR_LOG_STD = -0.7  # the policy's is -1
_SEQUENCE_LENGTH = 4
_SEQUENCE_COUNT = 128  # in an iteration
_BATCH_SIZE = 64
_ITERATIONS_PER_BEHAVIOR = 10
_TEST_SHAPE = 16, 256  # actions at each state, and states
_MAX_ERROR = 100.0  # in percent; also the score of a run that diverged


class Regulator(NamedTuple):
    """x' = x a + z b, for row vectors, at the cost (|x|^2 + 0.5 |z|^2) / 3. A `gain` is the policy z = x gain."""

    a: Array
    b: Array

    @classmethod
    def draw(cls, rng: np.random.Generator) -> Self:
        a = rng.normal(size=(STATE_COUNT, STATE_COUNT))
        return cls(a * _SPECTRAL_RADIUS / _compute_spectral_radius(a), rng.normal(size=(ACTION_COUNT, STATE_COUNT)))

    def step(self, x: Array, z: Array) -> tuple[Array, Array]:
        """Return the next states and the rewards."""
        return x @ self.a + z @ self.b, -((x * x).sum(-1) + _CONTROL_COST * (z * z).sum(-1)) / STATE_COUNT

    def compute_cost_matrix(self, gain: Array) -> Array | None:
        """Return P, for which the policy's discounted cost is x P x'; or None if that cost is infinite."""
        closed_loop = np.sqrt(DISCOUNT) * (self.a + gain @ self.b)
        if not np.isfinite(gain).all() or _compute_spectral_radius(closed_loop) >= 1:
            return None
        step_cost = (np.eye(STATE_COUNT) + _CONTROL_COST * gain @ gain.T) / STATE_COUNT
        return linalg.solve_discrete_lyapunov(closed_loop, step_cost)

    def compute_optimal_cost_matrix(self) -> Array:
        dynamics = np.sqrt(DISCOUNT) * self.a.T, np.sqrt(DISCOUNT) * self.b.T
        costs = np.eye(STATE_COUNT), _CONTROL_COST * np.eye(ACTION_COUNT)
        return linalg.solve_discrete_are(*dynamics, *costs) / STATE_COUNT

    def compute_q(self, cost_matrix: Array, x: Array, z: Array) -> Array:
        """Return Q, without the constant that the policy's own noise costs."""
        x_next, reward = self.step(x, z)
        return reward - DISCOUNT * (x_next @ cost_matrix * x_next).sum(-1)


def _compute_spectral_radius(matrix: Array) -> float:
    return float(np.abs(np.linalg.eigvals(matrix)).max())


@dataclass(frozen=True)
class _LinearActor(Network):
    """Its weights are the flat gain."""

    layout = ObservationLayout.from_array_shape((STATE_COUNT,))
    size = STATE_COUNT * ACTION_COUNT

    def initialize_weights(self, seed: int) -> Array:
        return np.zeros(self.size, np.float32)

    def apply(self, weights: Tensor, x: Tensor) -> jax.Array:
        return self._compute_outputs(jnp, weights, x)

    def make_inference_function(self, weights: Tensor) -> Callable[[Array], Array]:
        return lambda x: self._compute_outputs(np, np.asarray(weights), x)

    def _compute_outputs(self, xp: Any, weights: Tensor, x: Tensor) -> Any:
        mean = x @ weights.reshape(STATE_COUNT, ACTION_COUNT)
        return xp.concatenate([mean, xp.zeros_like(mean)], -1)


_ACTOR = _LinearActor()
_CRITIC = Ensemble(DefaultNetwork(ObservationLayout.from_array_shape((STATE_COUNT + ACTION_COUNT,)), 1, (32, 32)), 1)
_SPEC = ActorCriticSpec(TrainingSpec(_CRITIC, _BATCH_SIZE), TrainingSpec(_ACTOR, _BATCH_SIZE))


def _sample_batch(regulator: Regulator, gain: Array, reward_noise: float, rng: np.random.Generator) -> ContinuousBatch:
    shape = _ITERATIONS_PER_BEHAVIOR, _SEQUENCE_COUNT
    x = rng.normal(size=(*shape, STATE_COUNT))
    is_ended = np.zeros(shape, np.float32)
    steps = []
    for _ in range(_SEQUENCE_LENGTH):
        behavior_noise, *policy_noises = rng.normal(size=(3, *shape, ACTION_COUNT))
        action, log_density = SquashedGaussian(x @ gain, _BEHAVIOR_LOG_STD).sample(np, behavior_noise)
        x_next, reward = regulator.step(x, x @ gain + np.exp(_BEHAVIOR_LOG_STD) * behavior_noise)
        reward += rng.normal(0, reward_noise, shape)
        steps.append((x, x_next, action, reward, log_density, is_ended, is_ended, *policy_noises))
        x = x_next
    return ContinuousBatch(*(np.stack(column, 1, dtype=np.float32) for column in zip(*steps, strict=True)))


def _compute_errors(regulator: Regulator, actor: Tensor, critic: Tensor, gap_scale: float) -> tuple[float, float]:
    """Return the advantage error and the policy loss, in percent, at standard normal states."""
    cost_matrix = regulator.compute_cost_matrix(np.asarray(actor, np.float64).reshape(STATE_COUNT, ACTION_COUNT))
    if cost_matrix is None:
        return _MAX_ERROR, _MAX_ERROR
    rng = np.random.default_rng(0)
    x = np.broadcast_to(rng.normal(size=(_TEST_SHAPE[1], STATE_COUNT)), (*_TEST_SHAPE, STATE_COUNT))
    pi = to_distribution(np, _ACTOR.make_inference_function(actor)(x))
    z = pi.mean + np.exp(pi.log_std) * rng.normal(size=pi.mean.shape)
    exact = regulator.compute_q(cost_matrix, x, z)
    estimate = _CRITIC.make_inference_function(critic)(np.concatenate([x, np.tanh(z)], -1))[..., 0] / gap_scale
    advantage_error = (estimate - exact).var(0).mean() / exact.var(0).mean()  # centring over actions removes V
    policy_loss = np.trace(cost_matrix) / np.trace(regulator.compute_optimal_cost_matrix()) - 1
    return float(np.fmin(100 * advantage_error, _MAX_ERROR)), min(100 * policy_loss, _MAX_ERROR)


def train_on_regulator(
    method: CriticMethod, alpha: float, learning_rate: float, reward_noise: float, iteration_count: int, seed: int
) -> dict[str, tuple[float, float]]:
    """Return the errors of the "last" and the "averaged" weights. `alpha` replaces the method's without recompiling."""
    rng = np.random.default_rng(seed)
    regulator = Regulator.draw(rng)
    critic, actor = (TrainState.initialize(network.initialize_weights(seed)) for network in (_CRITIC, _ACTOR))
    state = _SPEC.critic.to_device(ActorCriticState(critic, actor, critic.weights, np.float32(1)))
    fit = compile_cached(fit_critic_method, _SPEC, method)
    for _ in range(iteration_count // _ITERATIONS_PER_BEHAVIOR):
        gain = np.asarray(state.actor.weights).reshape(STATE_COUNT, ACTION_COUNT)
        batch = _sample_batch(regulator, gain, reward_noise, rng)
        state = fit(state, np.float32(learning_rate), batch, np.float32(DISCOUNT), {"alpha": np.float32(alpha)})
    gap_scale = (1 - alpha**iteration_count) / (1 - alpha)
    return {
        "last": _compute_errors(regulator, state.actor.weights, state.critic.weights, gap_scale),
        "averaged": _compute_errors(regulator, state.actor.average_weights, state.critic.average_weights, gap_scale),
    }
