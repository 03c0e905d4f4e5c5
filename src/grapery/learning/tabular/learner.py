"""The base class of tabular learners, which sample a model or an environment with discrete observations."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np

from grapery.core.arrays import Array, make_read_only
from grapery.core.errors import InputError
from grapery.core.grid import VariableGrid
from grapery.core.jit import kernel, run_in_background
from grapery.learning.config import MAX_ROLLOUT_STEPS, LearningConfig, TrainingSchedule
from grapery.learning.learner import Learner, Metrics, StateDict, ValueEstimates, compute_reward_horizon
from grapery.learning.results import compute_exact_start_value
from grapery.learning.settings import TRIAL_SETTINGS, evaluate_schedule
from grapery.methods import Method
from grapery.models.mdp import MDP
from grapery.policies.actions import restrict_to_legal
from grapery.policies.adapter import tabulate_sampler_policy
from grapery.policies.tabular import Policy
from grapery.simulation.environment.discrete import DiscreteEnvSampler
from grapery.simulation.environment.rollout import ActionFunction
from grapery.simulation.environment.runner import EnvironmentRunner
from grapery.simulation.equations.grid_sampler import build_training_model
from grapery.simulation.model_sampler import GenerativeSampler, ModelSampler
from grapery.simulation.sampler import TabularSampler
from grapery.simulation.sources import create_tabular_sampler, create_truncation_schedule, reject_masked_actions
from grapery.simulation.transitions import TransitionBatch
from grapery.solvers.api import evaluate_on_model

_DEFAULT_STEP_COUNT = 1_000_000
_DEFAULT_SWEEP_COUNT = 1000
_POLICY_UPDATE_COUNT = 100
_MIN_POLICY_UPDATE_COUNT = 10  # for a large table or a short run
_MIN_POLICY_PERIOD = 2000
_MAX_REPORT_COUNT = 50
_ALL_STATES = slice(None)


class TabularAgent(Protocol):
    """The value estimates and policies that a `TabularLearner` trains."""

    @property
    def method(self) -> Method: ...

    @property
    def acting_policy(self) -> Array:
        """The policy [S, A] to which exploration is added to form the behaviour."""

    def process_transitions(self, transitions: TransitionBatch) -> None:
        """Store `transitions`, and perform the value updates that are due."""

    def restrict_actions(self, states: Array, legal: Array) -> None:
        """Apply the action masks `legal` [N, A] of newly visited `states` [N]."""

    def update_policy(self) -> Array:
        """Update the policy, and return the states at which it may have changed."""

    def check_divergence(self, states: Array, reward_horizon: float, step_count: int) -> None:
        """Raise NotConverged if the estimates at `states` have diverged."""

    def find_estimated_states(self) -> Array:
        """Return the indices of the states whose values come from data."""

    def get_values(self) -> Array: ...

    def compute_advantages(self) -> Array: ...

    def get_soft_policy(self) -> Array: ...

    def compute_greedy_actions(self) -> Array: ...

    def make_greedy_getter(self, report_number: int, is_last: bool) -> Callable[[], Array] | None:
        """Return a function that later returns the current greedy actions, or None to omit this report's value."""

    def resolve_method(self) -> Method:
        """Return the method with the defaults that were chosen during training."""

    def get_state(self) -> StateDict: ...

    def restore(self, state: StateDict) -> None: ...


class TabularLearner(Learner):
    """Samples transitions for a `TabularAgent`. A subclass creates the agent and the default schedule."""

    agent: TabularAgent
    sampler: TabularSampler

    def __init__(self, config: LearningConfig, source: Any) -> None:
        self._set_config(config)
        self.is_generative = "generative" in config.settings
        self._create_sampler(source)
        if self.is_generative:
            self.schedule = self._create_generative_schedule()
        else:
            self.schedule = self._create_schedule(config.steps or _DEFAULT_STEP_COUNT)
        self._report_period = config.resumed_defaults.get(
            "report_period", self.schedule.compute_report_period(_MAX_REPORT_COUNT)
        )
        self._is_on_policy = config.is_control and "behavior" not in config.settings
        self._wait_for_update: Callable[[], Any] = lambda: None
        self.agent = self._create_agent()
        self.method = self.agent.method
        self._terminal_mask = self.sampler.terminal_mask.copy()  # an environment reveals more as episodes end
        self._exact_values = _ExactValues(self.mdp, None if config.is_control else self.agent.acting_policy.copy())
        self._behavior = self._build_initial_behavior()
        self.sampler.set_behavior(self._behavior, _ALL_STATES)

    @property
    def runner(self) -> EnvironmentRunner | None:
        return self.sampler.runner if isinstance(self.sampler, DiscreteEnvSampler) else None

    @abstractmethod
    def _create_schedule(self, steps: int) -> TrainingSchedule: ...

    @abstractmethod
    def _create_agent(self) -> TabularAgent: ...

    def _create_sampler(self, source: Any) -> None:
        config = self.config
        truncation = create_truncation_schedule(source, config.discount, config.get("horizon"))
        sampled_source = build_training_model(source) if isinstance(source, MDP) else source
        self.sampler, mdp = create_tabular_sampler(sampled_source, config.discount, truncation, config.rng)
        self.mdp = source if isinstance(source, MDP) else mdp
        if self.is_generative:
            if mdp is None:
                raise InputError("the generative setting needs a finite model and a table; leave generative out")
            self.sampler = GenerativeSampler(mdp, truncation.horizon, config.rng, self.sampler.legal)
        if config.discount == 1 and config.is_control and isinstance(self.sampler, ModelSampler):
            self.sampler.exclude_zero_reward_loops()

    def _choose_policy_period(self, steps: int) -> int:
        sufficient_period = max(self.sampler.legal.size, _MIN_POLICY_PERIOD)
        return max(steps // _POLICY_UPDATE_COUNT, min(steps // _MIN_POLICY_UPDATE_COUNT, sufficient_period), 1)

    def _create_generative_schedule(self) -> TrainingSchedule:
        """Return a schedule in complete sweeps, each of which samples every active pair once."""
        config = self.config
        unused = "value_period", "buffer_size", "exploration", "behavior", "horizon", *TRIAL_SETTINGS
        config.reject_settings(*unused, context="in the generative setting")
        assert isinstance(self.sampler, GenerativeSampler)
        sweep_size = self.sampler.active_pairs.size
        sweep_count = config.steps // sweep_size if config.steps else _DEFAULT_SWEEP_COUNT
        default_period = sweep_count // _POLICY_UPDATE_COUNT * sweep_size
        sweeps_per_update = max(config.get("policy_period", default_period) // sweep_size, 1)
        return TrainingSchedule(
            steps=sweep_count * sweep_size or config.steps or 0,  # TrainingSchedule rejects less than one sweep
            value_period=sweep_size,
            policy_period=sweeps_per_update * sweep_size,
            buffer_size=sweep_size,
            exploration=0.0,
        )

    def _build_initial_behavior(self) -> Array:
        """Return the initial behaviour [S, A]. In evaluation, it must cover the fixed policy's actions."""
        sampler = self.sampler
        user_behavior = self.config.get("behavior")
        if user_behavior is None:
            behavior = np.empty(sampler.legal.shape)
            self._apply_exploration(behavior, _ALL_STATES, 0)
        else:
            behavior = tabulate_sampler_policy(user_behavior, sampler, self.mdp, "behavior")
            reject_masked_actions(sampler, "behavior", user_behavior, behavior)
        if not self.config.is_control and not (user_behavior is None and callable(self.schedule.exploration)):
            uncovered = np.argwhere((self.agent.acting_policy > 0) & (behavior == 0) & ~sampler.terminal_mask[:, None])
            for state, action in uncovered[:1]:
                raise InputError(
                    f"behavior never takes {sampler.actions[action]!r} in state {sampler.states[state]!r}, and the "
                    "policy does; behavior must be positive wherever policy is"
                )
        return behavior

    def _apply_exploration(self, behavior: Array, states: Array | slice, step_count: int) -> None:
        """Set the rows `states` of `behavior` to the acting policy mixed with the uniform policy."""
        rows = np.arange(len(behavior)) if isinstance(states, slice) else states
        exploration = float(evaluate_schedule(self.schedule.exploration, step_count))
        legal = make_read_only(np.ascontiguousarray(self.sampler.legal).view())
        _mix_with_uniform(np.ascontiguousarray(self.agent.acting_policy), legal, exploration, rows, behavior)

    def get_rollout_length(self, step_count: int) -> int:
        sweep_size = self.schedule.value_period if self.is_generative else 1
        return self.schedule.get_rollout_length(step_count, max(MAX_ROLLOUT_STEPS // sweep_size, 1) * sweep_size)

    def collect_transitions(self, count: int) -> TransitionBatch:
        return self.sampler.sample(count)

    def store_transitions(self, transitions: TransitionBatch) -> None:
        self._wait_for_update()
        self._new_transitions = transitions
        if isinstance(self.sampler, DiscreteEnvSampler):
            self._terminal_mask[transitions.next_state[transitions.terminated]] = True
        self._apply_new_masks()

    def _apply_new_masks(self) -> None:
        if isinstance(self.sampler, DiscreteEnvSampler) and (masked_states := self.sampler.pop_newly_masked()):
            self.agent.restrict_actions(np.array(masked_states), self.sampler.legal[masked_states])

    def update(self, step_count: int) -> None:
        if self.schedule.is_policy_update_due(step_count):
            self.agent.process_transitions(self._new_transitions)
            self._update_policy(step_count)
        elif isinstance(self.sampler, ModelSampler):
            # The behaviour is unchanged, so the next rollout can run concurrently.
            self._wait_for_update = run_in_background(self.agent.process_transitions, self._new_transitions)
        else:
            self.agent.process_transitions(self._new_transitions)

    def _update_policy(self, step_count: int) -> None:
        states = self.agent.update_policy()
        self.agent.check_divergence(
            states, compute_reward_horizon(self.config.discount, self.sampler.horizon), step_count
        )
        has_exploration_schedule = callable(self.schedule.exploration)
        if has_exploration_schedule or self._is_on_policy:
            changed_states = _ALL_STATES if has_exploration_schedule else states
            self._apply_exploration(self._behavior, changed_states, step_count)
            self.sampler.set_behavior(self._behavior, changed_states)

    def is_report_due(self, step_count: int) -> bool:
        return step_count % self._report_period == 0

    def compute_metrics(self, step_count: int) -> Metrics:
        if self.mdp is None:
            return {}
        if self.config.is_control:
            get_greedy_actions = self.agent.make_greedy_getter(
                step_count // self._report_period, step_count == self.schedule.steps
            )
            return {
                "value": np.nan
                if get_greedy_actions is None
                else partial(_evaluate_greedy_policy, self.mdp, get_greedy_actions)
            }
        values = self.mdp.apply_objective_sign(self.agent.get_values().copy())
        return {"error": partial(self._exact_values.compute_max_error, values)}

    def create_snapshot(self) -> StateDict:
        return {"pi": self.agent.get_soft_policy().copy(), "greedy": self.agent.compute_greedy_actions()}

    def build_policies(self, snapshot: StateDict) -> tuple[Any, Any]:
        soft_policy = self._build_policy(snapshot["pi"])
        return self._build_policy(snapshot["greedy"]) if self.config.is_control else soft_policy, soft_policy

    def _build_policy(self, table: Array) -> Policy:
        policy = Policy.create_unvalidated(table, self.sampler.states, self.sampler.actions)
        if self.mdp is not None and self.mdp.factors is not None:
            policy.constraints = self.mdp.factors.constraints
        return policy

    def make_greedy_actor(self, snapshot: StateDict) -> ActionFunction:
        """Return the greedy actor. It handles action masks of states that training has not visited."""
        states = self.sampler.states

        def act(observation: Any, mask: Any) -> int:
            if isinstance(states, VariableGrid):  # trial_env may be off the grid of a Continuous variable
                state = states.find_index(observation, nearest=True)
            elif isinstance(self.sampler, DiscreteEnvSampler):
                state = self.sampler.encode(observation, mask)
            else:
                state = states.index(observation)
            action = snapshot["greedy"][state]
            legal = self.sampler.legal[state]
            return int(action if legal[action] else restrict_to_legal(snapshot["pi"][state], legal).argmax())

        return act

    def build_estimates(self, step_count: int) -> ValueEstimates:
        has_estimate = self.sampler.legal | (self.agent.get_soft_policy() > 0)
        values = np.where(self._terminal_mask, 0.0, np.nan)
        states = self.agent.find_estimated_states()
        values[states] = self.agent.get_values()[states]
        advantages = np.where(np.isnan(values)[:, None], np.nan, self.agent.compute_advantages())
        advantages[~has_estimate] = -np.inf
        if self.mdp is not None:
            values = self.mdp.apply_objective_sign(values)
            advantages = self.mdp.apply_objective_sign(advantages)
        return ValueEstimates(self.agent.resolve_method(), values, advantages)

    def get_input_arrays(self) -> dict[str, Array]:
        # Keys in stored checkpoints: never reword them.
        tables = {"the shape of the table": np.array(self.sampler.legal.shape)}
        tables |= {} if self.mdp is None else {"the start distribution": self.mdp.initial}
        tables |= {} if self.config.is_control else {"policy": self.agent.acting_policy}
        return tables | ({"behavior": self._behavior} if "behavior" in self.config.settings else {})

    def get_resolved_defaults(self) -> StateDict:
        return super().get_resolved_defaults() | {"report_period": self._report_period}

    def get_state(self) -> StateDict:
        return {"agent": self.agent.get_state(), "behavior": self._behavior, "terminal": self._terminal_mask}

    def restore(self, state: StateDict) -> None:
        self.agent.restore(state["agent"])
        self._behavior = state["behavior"]
        # A checkpoint of 0.2.0 does not say which of an environment's states without data are terminal.
        self._terminal_mask |= state.get("terminal", self.runner is not None)
        self.sampler.set_behavior(self._behavior, _ALL_STATES)


@kernel
def _mix_with_uniform(pi: Array, legal: Array, exploration: float, states: Array, mixed: Array) -> None:
    """Set mixed = (1 - exploration) pi + exploration uniform(legal) in the rows `states`."""
    for state in states:
        legal_count = 0
        for action in range(legal.shape[1]):
            legal_count += legal[state, action]
        for action in range(legal.shape[1]):
            mixed[state, action] = (1 - exploration) * pi[state, action] + exploration * (
                legal[state, action] / max(legal_count, 1)
            )


def _evaluate_greedy_policy(mdp: MDP, get_greedy_actions: Callable[[], Array]) -> float:
    return compute_exact_start_value(mdp, get_greedy_actions())


class _ExactValues:
    """A fixed policy's exact values, computed on first use."""

    def __init__(self, mdp: MDP | None, pi: Array | None) -> None:
        self._mdp = mdp
        self._pi = pi
        self._values: Array | None = None

    def compute_max_error(self, values: Array) -> float:
        assert self._mdp is not None
        if self._values is None:
            self._values = evaluate_on_model(self._mdp, self._pi).values
        return float(np.abs(values - self._values).max())
