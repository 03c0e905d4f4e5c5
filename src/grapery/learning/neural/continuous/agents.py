"""The agents for continuous actions, which hold an actor, a critic and the temperature of the policy update."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.learning.config import LearningConfig
from grapery.learning.neural.agents import ERROR_CONTEXT, TRACE_SEQUENCE_LENGTH, UNSUPPORTED_SETTINGS, NeuralAgent
from grapery.learning.neural.continuous import updates
from grapery.learning.neural.continuous.ensemble import Ensemble
from grapery.learning.neural.continuous.updates import ActorCriticSpec, ActorCriticState
from grapery.learning.neural.networks import DefaultNetwork, Tensor
from grapery.learning.neural.updates import DEFAULT_BATCHES_PER_ITERATION, TrainingSpec, TrainState, compile_for_method
from grapery.methods import CVI, CriticMethod, Method, MethodVisitor
from grapery.policies.observation_encoding import ObservationField

_INITIAL_TEMPERATURE = 0.1  # for normalised rewards


class ContinuousAgent(NeuralAgent):
    """`spec` is the critic's, as in the base class."""

    critic_output_count = 1  # the last output is Q, with its advantages multiplied by `gap_scale`
    critic_member_count = 1
    batches_per_iteration = DEFAULT_BATCHES_PER_ITERATION

    def __init__(
        self, method: Method, actor_spec: TrainingSpec, discount: float, actor_weights: Array, seed: int
    ) -> None:
        self._actor_network = actor = cast("DefaultNetwork", actor_spec.network)
        action_field = ObservationField(("action",), (actor.n_actions // 2,))
        critic_layout = replace(actor.layout, fields=(*actor.layout.fields, action_field))
        member = replace(actor, layout=critic_layout, n_actions=self.critic_output_count)
        self.critic_network = critic = Ensemble(member, self.critic_member_count)
        spec = TrainingSpec(critic, actor_spec.batch_size)
        super().__init__(method, spec, discount, critic.initialize_weights(seed + 1))
        self._actor = spec.to_device(TrainState.initialize(actor_weights))
        self._previous_weights = self.critic.weights
        self.temperature: Any = spec.to_device(np.float32(_INITIAL_TEMPERATURE))
        fit = updates.fit_conservative if self.uses_mellowmax else updates.fit_critic_method
        self._fit = compile_for_method(fit, ActorCriticSpec(spec, actor_spec), method)

    @property
    def actor(self) -> TrainState:
        return self._actor

    def get_arrays(self) -> list[Tensor]:
        return [*self._actor.to_stored(), *super().get_arrays(), self._previous_weights, self.temperature]

    def set_arrays(self, arrays: Iterator[Array]) -> None:
        self._actor = self.spec.to_device(TrainState.from_stored(arrays))
        super().set_arrays(arrays)
        self._previous_weights, self.temperature = self.spec.to_device(tuple(arrays))

    def _scale_outputs(self, factor: float) -> None:
        super()._scale_outputs(factor)
        self._previous_weights = self._scale_weights(self._previous_weights, factor)
        self.temperature = self.spec.to_device(np.float32(float(self.temperature) * factor))

    def transform_inputs(self, factors: Array, shifts: Array) -> None:
        """Keep both networks' functions, when a normalised input x becomes (x - `shifts`) / `factors`."""

        def transform(network: DefaultNetwork | Ensemble, weights: Tensor) -> Tensor:
            return self.spec.to_device(network.transform_inputs(np.asarray(weights), factors, shifts))

        self._actor, self.critic = (
            state._replace(
                weights=transform(network, state.weights), average_weights=transform(network, state.average_weights)
            )
            for network, state in ((self._actor_network, self._actor), (self.critic_network, self.critic))
        )
        self._previous_weights = transform(self.critic_network, self._previous_weights)

    def _compute_fixed_temperature(self) -> float:
        """Return the temperature that the user's beta sets."""
        return 1 / (self.method.beta * self.reward_scale)

    def _dispatch_update(self, batch: Any, learning_rate: np.float32) -> None:
        if self.method.beta is not None:
            self.temperature = self.spec.to_device(np.float32(self._compute_fixed_temperature()))
        state = ActorCriticState(self.critic, self._actor, self._previous_weights, self.temperature)
        state = self._fit(state, learning_rate, batch, self.discount, self._get_scaled_settings())
        self.critic, self._actor, self._previous_weights, self.temperature = state


class ContinuousCVIAgent(ContinuousAgent):
    uses_mellowmax = True
    critic_output_count = 2  # Psi and Q
    critic_member_count = 2
    batches_per_iteration = 32

    @property
    def gap_scale(self) -> float:
        return 1.0

    def _get_scaled_settings(self) -> dict[str, np.float32]:
        return {} if self.method.clip is None else {"clip": np.float32(self.method.clip / self.reward_scale)}


class ContinuousActorCriticAgent(ContinuousAgent):
    @property
    def sequence_length(self) -> int:  # type: ignore[override]
        return TRACE_SEQUENCE_LENGTH if self.method.lam else 1

    def _compute_fixed_temperature(self) -> float:
        return self.gap_scale * super()._compute_fixed_temperature()


@dataclass
class ContinuousAgentFactory(MethodVisitor[ContinuousAgent]):
    """Creates the agent of a method family, with the method's defaults for continuous actions."""

    config: LearningConfig
    actor_spec: TrainingSpec
    actor_weights: Array
    unsupported_hint = "with continuous actions, use CVI, GRAPE, RGRAPE or Retrace"

    def _create_agent(self, agent_class: type[ContinuousAgent], method: Method) -> ContinuousAgent:
        method.reject_settings(*UNSUPPORTED_SETTINGS, context=ERROR_CONTEXT)
        return agent_class(method, self.actor_spec, self.config.discount, self.actor_weights, self.config.seed)

    def visit_conservative(self, method: CVI) -> ContinuousAgent:
        if method.beta == math.inf:
            raise InputError(
                "beta is inf, at which a policy over continuous actions has no density; use CVI with a finite beta, or "
                "with none"
            )
        return self._create_agent(ContinuousCVIAgent, method.with_defaults(alpha=0.0))

    def visit_critic(self, method: CriticMethod) -> ContinuousAgent:
        method = self.config.with_policy_step(method).with_defaults(alpha=0.5, lam=0.0)
        return self._create_agent(ContinuousActorCriticAgent, method)
