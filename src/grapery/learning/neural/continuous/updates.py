"""The compiled updates for continuous actions, as pure functions.

The critic maps an observation and a unit action to Psi or Q. An iteration computes its targets, fits the critic to
them, and then fits the actor to the maximiser of

    E[critic(x, u)] - temperature * KL(pi(. | x) || reference(. | x)),    u ~ pi(. | x),

which is proportional to reference * exp(critic / temperature). With a uniform reference that is CVI's policy (2.5), and
with the previous policy it is the policy step (3.19).

CVI's Psi includes the gap term and later entropy penalties. So its critic has a second output, the policy's Q without
either, which only the value estimates read. It is also an ensemble, whose minimum is backed up, because the actor seeks
out a critic's positive errors (clipped double Q-learning).
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from grapery.learning.neural.continuous.ensemble import Ensemble
from grapery.learning.neural.continuous.policy import to_distribution
from grapery.learning.neural.networks import Tensor
from grapery.learning.neural.updates import ApplyFunction, TrainingSpec, TrainState, compute_outputs, fit_minibatches
from grapery.methods import CVI, CriticMethod
from grapery.policies.continuous import SquashedGaussian
from grapery.targets.backends import ArrayBackend, compute_one_step_target
from grapery.targets.traces import compute_trace_targets

_TARGET_DIVERGENCE = 1.2  # of CVI's policy from the uniform one, per component; SAC's target entropy gives 1.7
_TEMPERATURE_RATE = 0.05  # the change of ln(temperature) per iteration and unit of excess divergence
_ACTOR_LEARNING_RATE_RATIO = np.float32(0.3)  # of CVI, whose policy step has no KL limit
_MIN_LOG_DENSITY = -2.0  # per component, in CVI's gap term; a Gaussian's tails would otherwise dominate the loss
_MAX_LOG_RATIO = 20.0  # keeps pi / mu finite in float32
_MIN_VARIANCE = 1e-12
_CRITIC_BATCHES_PER_ACTOR_BATCH = 2


class ContinuousBatch(NamedTuple):
    """Normalised transitions. The leading axes are [iterations, consecutive steps, sequences]."""

    x: Tensor
    x_next: Tensor
    action: Tensor  # a unit action
    reward: Tensor
    log_behavior_density: Tensor
    terminated: Tensor
    truncated: Tensor
    noise: Tensor  # standard normal, to sample the policy at x
    noise_next: Tensor


class ActorCriticSpec(NamedTuple):
    critic: TrainingSpec
    actor: TrainingSpec

    def split_outputs(self, critic_outputs: jax.Array) -> jax.Array:
        return cast("Ensemble", self.critic.network).split_outputs(critic_outputs)


class ActorCriticState(NamedTuple):
    critic: TrainState
    actor: TrainState
    previous_weights: Tensor  # the critic's, before the last iteration
    temperature: Any  # 1 / beta, in the critic's units


def _compute_critic_outputs(spec: ActorCriticSpec, weights: Tensor, x: Tensor, action: Tensor) -> Any:
    """Return the outputs [..., members, outputs of a member]."""
    return spec.split_outputs(compute_outputs(spec.critic, weights, jnp.concatenate([x, action], -1)))


def _compute_q(spec: ActorCriticSpec, weights: Tensor, x: Tensor, action: Tensor) -> Any:
    return _compute_critic_outputs(spec, weights, x, action)[..., 0].mean(-1)


def _compute_policies(spec: ActorCriticSpec, weights: Tensor, batch: ContinuousBatch) -> list[SquashedGaussian]:
    """Return the policy at the states and at the next states."""
    outputs = compute_outputs(spec.actor, weights, jnp.concatenate([batch.x, batch.x_next]))
    return [to_distribution(jnp, part) for part in jnp.split(outputs, 2)]


def _sample_q_pair(spec: ActorCriticSpec, weights: Tensor, x: Tensor, pi: SquashedGaussian, noise: Tensor) -> Any:
    """Return Q [2, ...] at an antithetic pair of actions, whose mean has no error from the slope of Q."""
    actions = jnp.concatenate([pi.sample(jnp, noise)[0], pi.sample(jnp, -noise)[0]])
    return _compute_q(spec, weights, jnp.concatenate([x, x]), actions).reshape(2, *x.shape[:-1])


def _fit_critic(
    spec: ActorCriticSpec, state: ActorCriticState, learning_rate: np.float32, batch: ContinuousBatch, target: Tensor
) -> ActorCriticState:
    def compute_loss(network: ApplyFunction, inputs: Tensor, target: Tensor) -> Any:
        return 0.5 * (spec.split_outputs(network(inputs)) - target[:, None]) ** 2

    inputs = jnp.concatenate([batch.x, batch.action], -1)
    critic = fit_minibatches(compute_loss, spec.critic, state.critic, learning_rate, inputs, target)
    return state._replace(critic=critic, previous_weights=state.critic.weights)


def _fit_actor(
    spec: ActorCriticSpec,
    state: ActorCriticState,
    learning_rate: np.float32,
    batch: ContinuousBatch,
    reference: SquashedGaussian | None,
) -> TrainState:
    """Return the actor after reparameterised gradient steps. A `reference` of None is the uniform distribution."""

    def compute_loss(network: ApplyFunction, x: Tensor, noise: Tensor, *reference: Tensor) -> Any:
        pi = to_distribution(jnp, network(x))
        action, log_density = pi.sample(jnp, noise)
        outputs = spec.critic.network.apply(state.critic.weights, jnp.concatenate([x, action], -1))
        q = spec.split_outputs(outputs)[..., 0].mean(-1)
        divergence = pi.compute_divergence(jnp, SquashedGaussian(*reference)) if reference else log_density
        return state.temperature * divergence - q

    batch_size = spec.actor.batch_size
    row_count = -(-batch.reward.size // (batch_size * _CRITIC_BATCHES_PER_ACTOR_BATCH)) * batch_size
    arrays = [
        array.reshape(1, -1, array.shape[-1])[:, :row_count] for array in (batch.x, batch.noise, *(reference or ()))
    ]
    return fit_minibatches(compute_loss, spec.actor, state.actor, learning_rate, *arrays)


def iterate_conservative(
    spec: ActorCriticSpec,
    method: CVI,
    learning_rate: np.float32,
    discount: np.float32,
    state: ActorCriticState,
    batch: ContinuousBatch,
) -> ActorCriticState:
    """Return `state` after one iteration of CVI. Without `method.beta`, the temperature adapts to a target entropy.

    At CVI's policy, Psi - V = ln(pi / uniform) / beta. So the policy's log-density gives both the gap term and the
    mellowmax, as in Vieillard et al. (arXiv:2108.07041).
    """
    pi, pi_next = _compute_policies(spec, state.actor.weights, batch)
    action_next, log_density_next = pi_next.sample(jnp, batch.noise_next)
    outputs_next = _compute_critic_outputs(spec, state.critic.weights, batch.x_next, action_next)
    psi_next = outputs_next[..., 0].min(-1)
    q_next = outputs_next[..., 1].mean(-1)  # a minimum would bias the value estimates
    back_up = partial(compute_one_step_target, batch.reward, ~batch.terminated, discount=discount)
    log_density = jnp.maximum(pi.compute_log_density(jnp, batch.action), _MIN_LOG_DENSITY * batch.action.shape[-1])
    psi_target = method.update(
        back_up(psi_next - state.temperature * log_density_next), state.temperature * log_density
    )
    state = _fit_critic(spec, state, learning_rate, batch, jnp.stack([psi_target, back_up(q_next)], -1))
    state = state._replace(actor=_fit_actor(spec, state, _ACTOR_LEARNING_RATE_RATIO * learning_rate, batch, None))
    if method.beta is not None:
        return state
    excess = log_density_next.mean() / batch.action.shape[-1] - _TARGET_DIVERGENCE
    return state._replace(temperature=state.temperature * jnp.exp(_TEMPERATURE_RATE * excess.clip(-1, 1)))


def iterate_critic_method(
    spec: ActorCriticSpec,
    method: CriticMethod,
    learning_rate: np.float32,
    discount: np.float32,
    state: ActorCriticState,
    batch: ContinuousBatch,
) -> ActorCriticState:
    """Return `state` after one iteration of the critic (3.17) or (3.18), and one policy step (3.19)."""
    pi, pi_next = _compute_policies(spec, state.actor.weights, batch)
    weights = state.critic.weights
    q_taken = _compute_q(spec, weights, batch.x, batch.action)
    q_pair = _sample_q_pair(spec, weights, batch.x, pi, batch.noise)
    gap = previous_gap = q_taken - q_pair.mean(0)
    if method.uses_previous_gap:
        previous_value = _sample_q_pair(spec, state.previous_weights, batch.x, pi, batch.noise).mean(0)
        previous_gap = _compute_q(spec, state.previous_weights, batch.x, batch.action) - previous_value
    value_next = _sample_q_pair(spec, weights, batch.x_next, pi_next, batch.noise_next).mean(0)
    log_ratio = pi.compute_log_density(jnp, batch.action) - batch.log_behavior_density
    ratio = jnp.exp(jnp.minimum(log_ratio, _MAX_LOG_RATIO))
    target = compute_trace_targets(
        method,
        ArrayBackend(q_taken),
        q_taken,
        (gap, previous_gap),
        value_next,
        method.trace_weights(ratio, jnp.ones_like(ratio)),
        batch.reward,
        batch.terminated,
        batch.truncated,
        discount,
    )
    state = _fit_critic(spec, state, learning_rate, batch, target[..., None])
    kl_limit = method.get_settings().get("kl")
    if kl_limit is None:
        return state._replace(actor=_fit_actor(spec, state, learning_rate, batch, pi))
    # To second order, the step's KL divergence is Var(Q) / (2 temperature^2).
    state = state._replace(temperature=jnp.sqrt((q_pair.var(0).mean() + _MIN_VARIANCE) / (2 * kl_limit)))
    actor = _fit_actor(spec, state, learning_rate, batch, pi)
    pi_new = to_distribution(jnp, compute_outputs(spec.actor, actor.weights, batch.x))
    step_size = jnp.minimum(jnp.sqrt(kl_limit / jnp.maximum(pi_new.compute_divergence(jnp, pi).mean(), kl_limit)), 1)
    shortened = state.actor.weights + step_size * (actor.weights - state.actor.weights)
    return state._replace(actor=actor._replace(weights=shortened))


def run_iterations(
    iterate: Callable[..., ActorCriticState],
    spec: ActorCriticSpec,
    method: Any,
    state: ActorCriticState,
    learning_rate: np.float32,
    batch: ContinuousBatch,
    discount: np.float32,
    scaled_settings: Any,
) -> ActorCriticState:
    """Return `state` after `iterate` on each part of `batch`. `scaled_settings` depend on the reward scale."""
    method = type(method).create_unvalidated(**vars(method) | scaled_settings)
    iterate = partial(iterate, spec, method, learning_rate, discount)
    return jax.lax.scan(lambda state, part: (iterate(state, part), None), state, batch)[0]


fit_conservative = partial(run_iterations, iterate_conservative)
fit_critic_method = partial(run_iterations, iterate_critic_method)
