"""One compiled iteration of the continuous actor-critic."""

import numpy as np
import pytest

import grapery as gy
from grapery.learning.neural.continuous import updates
from grapery.learning.neural.continuous.ensemble import Ensemble
from grapery.learning.neural.continuous.policy import to_distribution
from grapery.learning.neural.networks import create_network
from grapery.learning.neural.updates import TrainingSpec, TrainState, compile_cached
from grapery.policies.observation_encoding import ObservationLayout


def test_policy_step_is_shortened_to_kl_limit():
    critic, actor = (create_network((), ObservationLayout.from_array_shape((n,)), 3 - n) for n in (2, 1))
    spec = updates.ActorCriticSpec(TrainingSpec(Ensemble(critic, 1), 64), TrainingSpec(actor, 64))
    critic_weights = np.float32([0, 1, 0])  # Q is the action
    initial_states = TrainState.initialize(critic_weights), TrainState.initialize(np.zeros(4, np.float32))
    state = updates.ActorCriticState(*initial_states, critic_weights, np.float32(1))
    x, noise = np.random.default_rng(0).standard_normal((2, 1, 1, 64, 1), np.float32)
    zeros = np.zeros((1, 1, 64), np.float32)
    batch = updates.ContinuousBatch(x, x, np.tanh(noise), zeros, zeros, zeros, zeros, noise, noise)
    fit = compile_cached(updates.fit_critic_method, spec, gy.GRAPE(0, 0, kl=1e-4))
    weights = fit(state, np.float32(0.03), batch, np.float32(0.5), {}).actor.weights
    before, after = (to_distribution(np, actor.make_inference_function(w)(x)) for w in (np.zeros(4), weights))
    assert after.mean.mean() > 0
    assert after.compute_divergence(np, before).mean() == pytest.approx(1e-4, rel=0.15)


def test_psi_backs_up_minimum_of_members_and_q_backs_up_mean():
    member, actor = (create_network((), ObservationLayout.from_array_shape((n,)), 2) for n in (2, 1))
    spec = updates.ActorCriticSpec(TrainingSpec(Ensemble(member, 2), 64), TrainingSpec(actor, 64))
    outputs = np.float32([[8, 2], [4, 12]])  # each member's constant Psi and Q
    critic_weights = np.pad(outputs, [(0, 0), (4, 0)]).ravel()
    initial_states = TrainState.initialize(critic_weights), TrainState.initialize(np.zeros(4, np.float32))
    state = updates.ActorCriticState(*initial_states, critic_weights, np.float32(0))
    x, rewards = np.zeros((1, 1, 64, 1), np.float32), np.ones((1, 1, 64), np.float32)
    is_ended = np.zeros(rewards.shape, bool)
    batch = updates.ContinuousBatch(x, x, x, rewards, rewards, is_ended, is_ended, x, x)
    fit = compile_cached(updates.fit_conservative, spec, gy.CVI(0))
    loss = fit(state, np.float32(0), batch, np.float32(0.5), {}).critic.loss
    targets = 1 + 0.5 * np.array([4, 7])
    assert float(loss) == pytest.approx(0.5 * ((outputs - targets) ** 2).mean())
