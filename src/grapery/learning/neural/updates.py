"""The compiled gradient updates of the neural agents, as pure functions.

An iteration computes the targets of all its samples once, with the current weights, and then fits them in minibatches
within one compiled call. This mirrors an iteration of the tabular method, and needs no target network.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from grapery.core.arrays import Array
from grapery.learning.neural.networks import Network, Tensor, choose_device, compile_float32
from grapery.targets.conservative import compute_conservative_targets
from grapery.targets.traces import compute_critic_targets

_CHUNK_SIZE = 512  # observations per forward pass when computing targets
_AVERAGING_EXPONENT = 5  # the weight average covers about the last 1 / 5 of the run
DEFAULT_BATCHES_PER_ITERATION = 16
_ADAM = optax.scale_by_adam()
_COMPILE_CACHE_SIZE = 64

ApplyFunction = Callable[[Tensor], jax.Array]  # a network with its weights bound


class TrainingBatch(NamedTuple):
    """Normalised transitions. The leading axes are [consecutive steps, sequences]."""

    x: Tensor
    x_next: Tensor
    legal: Tensor
    legal_next: Tensor
    action: Tensor
    reward: Tensor
    behavior_prob: Tensor
    terminated: Tensor
    truncated: Tensor
    pi: Tensor | None = None  # a fixed policy's
    pi_next: Tensor | None = None


class TrainState(NamedTuple):
    """A network's weights and optimiser state."""

    weights: Tensor
    optimizer_state: optax.ScaleByAdamState
    average_weights: Tensor  # a running average of the weights after each iteration
    update_count: Any
    loss: Any  # the mean over the last iteration

    @classmethod
    def initialize(cls, weights: Tensor) -> TrainState:
        shapes = jax.eval_shape(_ADAM.init, weights)  # zeros, without compiling
        moments = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), shapes)
        return cls(weights, moments, weights, np.float32(0), np.float32(0))

    @classmethod
    def from_stored(cls, arrays: Iterator[Array]) -> TrainState:
        """Consume the next arrays, in the order of `to_stored`."""
        weights, step_count, mu, nu, average, update_count, loss = islice(arrays, 7)
        moments = optax.ScaleByAdamState(count=step_count, mu=mu, nu=nu)
        return cls(
            weights=weights, optimizer_state=moments, average_weights=average, update_count=update_count, loss=loss
        )

    def to_stored(self) -> list[Any]:
        """Return the arrays in the order in which a checkpoint stores them."""
        moments = self.optimizer_state
        return [self.weights, moments.count, moments.mu, moments.nu, self.average_weights, self.update_count, self.loss]


class TrainingSpec(NamedTuple):
    network: Network
    batch_size: int

    def to_device[Tree](self, tree: Tree) -> Tree:
        """Return `tree` on the training device. Compiled calls run on the device that holds their weights."""
        return jax.device_put(tree, choose_device(self.network.size * self.batch_size))


@lru_cache(_COMPILE_CACHE_SIZE)
def compile_cached(function: Callable[..., Any], *static_args: Any) -> Any:
    """Return `function` compiled with `static_args` bound. Runs that differ only in their seed share the result."""
    return compile_float32(partial(function, *static_args))


def compile_for_method(function: Callable[..., Any], spec: Hashable, method: Any) -> Any:
    """Return `function` compiled for `method`; uncached if it has custom equations, which may read any state."""
    return (compile_cached.__wrapped__ if method.list_custom_equations() else compile_cached)(function, spec, method)


def compute_outputs(spec: TrainingSpec, weights: Tensor, x: Tensor) -> Any:
    """Return the network's outputs at `x`, in chunks large enough for fast products and small enough for the cache."""
    size = spec.batch_size if spec.network.layout.pixel_count else math.lcm(spec.batch_size, _CHUNK_SIZE)
    chunks = x.reshape(-1, math.gcd(size, math.prod(x.shape[:2])), x.shape[-1])
    return jax.lax.map(partial(spec.network.apply, weights), chunks).reshape(*x.shape[:2], -1)


def _compute_current_and_next_outputs(spec: TrainingSpec, weights: Tensor, batch: TrainingBatch) -> Any:
    """Return the outputs at the states and next states. One pass compiles faster, but images are too large to join."""
    if spec.network.layout.pixel_count:
        return compute_outputs(spec, weights, batch.x), compute_outputs(spec, weights, batch.x_next)
    return jnp.split(compute_outputs(spec, weights, jnp.concatenate([batch.x, batch.x_next])), 2)


def mask_logits(scores: Tensor, legal: Tensor) -> Any:
    return jnp.where(legal, scores, -jnp.inf)


def fit_minibatches(
    loss: Callable[..., Any], spec: TrainingSpec, state: TrainState, learning_rate: np.float32, *arrays: Tensor
) -> TrainState:
    """Return `state` after one Adam step per minibatch. `loss` takes an `ApplyFunction` and a minibatch of `arrays`."""

    def compute_mean_loss(weights: Tensor, *minibatch: Any) -> Any:
        return loss(partial(spec.network.apply, weights), *minibatch).mean()

    def apply_gradient_step(carry: tuple[Any, Any], minibatch: tuple[Any, ...]) -> tuple[tuple[Any, Any], Any]:
        weights, moments = carry
        loss_value, gradient = jax.value_and_grad(compute_mean_loss)(weights, *minibatch)
        direction, moments = _ADAM.update(gradient, moments)
        return (weights - learning_rate * direction, moments), loss_value

    minibatches = tuple(array.reshape(-1, spec.batch_size, *array.shape[2:]) for array in arrays)
    (weights, moments), losses = jax.lax.scan(apply_gradient_step, (state.weights, state.optimizer_state), minibatches)
    average = state.average_weights + (weights - state.average_weights) * _AVERAGING_EXPONENT / (
        _AVERAGING_EXPONENT + state.update_count
    )
    return TrainState(weights, moments, average, state.update_count + 1, losses.mean().astype(jnp.float32))


def compute_value_loss(network: ApplyFunction, x: Tensor, action: Tensor, target: Tensor) -> Any:
    """Return the squared error of Q. The Huber loss would tend to the median, and underweight rare large rewards."""
    q = network(x)
    return optax.l2_loss((q * jax.nn.one_hot(action, q.shape[-1], dtype=q.dtype)).sum(-1), target)


def _compute_policy_loss(network: ApplyFunction, x: Tensor, legal: Tensor, target: Tensor) -> Any:
    """Return the cross-entropy between the probabilities `target` and the network's masked softmax."""
    return -(target * jnp.where(legal, jax.nn.log_softmax(mask_logits(network(x), legal)), 0)).sum(-1)


fit_values = partial(fit_minibatches, compute_value_loss)
fit_policy = partial(fit_minibatches, _compute_policy_loss)


def count_iterations(batch_count: int, batches_per_iteration: int = DEFAULT_BATCHES_PER_ITERATION) -> int:
    """Return how many times the targets are computed in an update of `batch_count` minibatches."""
    return batch_count // batches_per_iteration if batch_count % batches_per_iteration == 0 else 1


def fit_conservative(
    spec: TrainingSpec,
    method: Any,
    state: TrainState,
    learning_rate: np.float32,
    batch: TrainingBatch,
    discount: float,
    scaled_settings: Any,
) -> TrainState:
    """Return `state` after a CVI update, split into iterations that each propagate values by one step.

    `scaled_settings` has the method's settings that depend on the reward scale.
    """
    method = type(method).create_unvalidated(**vars(method) | scaled_settings)
    iteration_count = count_iterations(batch.action.size // spec.batch_size)

    def run_iteration(state: TrainState, chunk: TrainingBatch) -> tuple[TrainState, None]:
        q, q_next = _compute_current_and_next_outputs(spec, state.weights, chunk)
        transitions = chunk.action, chunk.reward, chunk.terminated
        target = compute_conservative_targets(method, q, q_next, *transitions, discount, chunk.legal, chunk.legal_next)
        return fit_values(spec, state, learning_rate, chunk.x, chunk.action, target), None

    iteration_batches = jax.tree.map(lambda x: x.reshape(iteration_count, 1, -1, *x.shape[2:]), batch)
    return jax.lax.scan(run_iteration, state, iteration_batches)[0]


def compute_network_targets(
    spec: TrainingSpec,
    method: Any,
    weights: Tensor,
    previous_weights: Tensor,
    batch: TrainingBatch,
    discount: float,
    q: Tensor | None,
) -> Any:
    """Return a critic's targets. `q` is the network's output at `batch.x`, or None to compute it here."""
    return compute_critic_targets(
        method,
        compute_outputs(spec, weights, batch.x) if q is None else q,
        compute_outputs(spec, weights, batch.x_next),
        batch.pi,
        batch.pi_next,
        batch.action,
        batch.reward,
        batch.behavior_prob,
        batch.terminated,
        batch.truncated,
        discount,
        compute_outputs(spec, previous_weights, batch.x) if method.uses_previous_gap else None,
    )


def compute_actor_outputs(spec: TrainingSpec, critic: Tensor, actor: Tensor, batch: TrainingBatch) -> tuple[Any, ...]:
    """Return the critic's Q, the actor's pi at the states and next states, log pi, and the unscaled advantages."""
    q = compute_outputs(spec, critic, batch.x)
    logits = mask_logits(compute_outputs(spec, actor, batch.x), batch.legal)
    pi = jax.nn.softmax(logits)
    pi_next = jax.nn.softmax(mask_logits(compute_outputs(spec, actor, batch.x_next), batch.legal_next))
    return q, pi, pi_next, jax.nn.log_softmax(logits), q - (pi * q).sum(-1, keepdims=True)
