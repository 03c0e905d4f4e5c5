"""The interface between the training loop and a learner, and the detection of divergence."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import NotConverged
from grapery.learning.config import LearningConfig, TrainingSchedule
from grapery.methods import Method
from grapery.models.mdp import MDP
from grapery.simulation.environment.rollout import ActionFunction
from grapery.simulation.environment.runner import EnvironmentRunner
from grapery.simulation.sampler import Sampler
from grapery.simulation.transitions import TransitionBatch

StateDict = dict[str, Any]  # values are dictionaries, arrays or JSON types
Metrics = dict[str, float | Callable[[], float]]  # an expensive metric is a function, evaluated on demand

_DIVERGENCE_FACTOR = 100  # by which an estimate must exceed its bound to count as diverged
_MAX_OVERSHOOT = 1e6
_UNDISCOUNTED_EPISODE_COUNT = 100.0  # at discount 1, rewards are assumed to accumulate over this many episodes


class ValueEstimates(NamedTuple):
    method: Method  # with all defaults resolved
    values: Array | Callable[..., Array | float]
    advantages: Array | Callable[..., Array]
    start_value: float | None = None


class ResumableSource(Protocol):
    """What the training loop needs of a learner's source of transitions. `Sampler` documents the methods."""

    def pop_returns(self) -> tuple[float, int]: ...

    def start_action_log(self) -> None: ...

    def get_state(self) -> StateDict: ...

    def restore(self, state: StateDict, /) -> None: ...


class Learner[Batch = TransitionBatch](ABC):
    """Samples a source and updates value estimates, when `TrainingLoop` tells it to.

    Attributes:
        supported_settings: The names of the `LearningSettings` that it accepts. Others raise InputError.
        error_context: Completes the message "<setting> has no effect ...".
        default_trial_fraction: The default of the setting `trials`.
        sampler: The source of transitions. A learner on a log has none, and one on equations has only a `source`.
        mdp: The source's model, if it is known.
    """

    supported_settings: ClassVar[tuple[str, ...]]
    error_context: ClassVar[str]
    default_trial_fraction: ClassVar[float] = 0.0

    config: LearningConfig
    method: Method
    schedule: TrainingSchedule
    sampler: Sampler
    mdp: MDP | None = None

    @property
    def runner(self) -> EnvironmentRunner | None:
        """The runner of the training environment; None if a model or a log is sampled."""
        return None

    @property
    def source(self) -> ResumableSource:
        return self.sampler

    @property
    def policy_discount(self) -> float:
        """The discount for which the policy is being optimised."""
        return self.config.discount

    def pop_returns(self) -> tuple[float, int]:
        """Return the total reward and the number of the episodes that have ended since the last call."""
        return self.source.pop_returns()

    def _set_config(self, config: LearningConfig) -> None:
        config.reject_unsupported_settings(self.supported_settings, self.error_context)
        self.config = config

    @abstractmethod
    def get_rollout_length(self, step_count: int) -> int:
        """Return the number of steps to sample after `step_count`, without passing a report or the step budget."""

    @abstractmethod
    def collect_transitions(self, count: int) -> Batch: ...

    @abstractmethod
    def store_transitions(self, transitions: Batch) -> None: ...

    @abstractmethod
    def update(self, step_count: int) -> None:
        """Perform the value, policy and behaviour updates that are due at `step_count`."""

    @abstractmethod
    def is_report_due(self, step_count: int) -> bool:
        """Return whether a periodic report is due. The training loop adds the final report."""

    @abstractmethod
    def compute_metrics(self, step_count: int) -> Metrics:
        """Return this learner's columns of the history. Raises NotConverged if it has diverged."""

    @abstractmethod
    def create_snapshot(self) -> StateDict:
        """Return the parameters of the current policy, which later updates do not modify."""

    @abstractmethod
    def build_policies(self, snapshot: StateDict) -> tuple[Any, Any]:
        """Return the greedy policy and the method's stochastic policy of `snapshot`."""

    def build_estimates(self, step_count: int) -> ValueEstimates:
        """Return the final value estimates. Required for a `Learned` result."""
        raise NotImplementedError

    def make_greedy_actor(self, snapshot: StateDict) -> ActionFunction:
        """Return the greedy policy of `snapshot` for evaluation episodes. Required by `TRIAL_SETTINGS`."""
        raise NotImplementedError

    def get_state(self) -> StateDict:
        """Return the learner's mutable state. Required by the setting `checkpoint`."""
        raise NotImplementedError

    def restore(self, state: StateDict) -> None:
        raise NotImplementedError

    def get_input_arrays(self) -> dict[str, Array]:
        """Return, by name, the arrays derived from the source and the policies, which must match on resuming.

        The names are keys in stored checkpoints: never reword them.
        """
        return {}

    def get_resolved_defaults(self) -> StateDict:
        """Return the defaults that this learner chose, which a resumed run keeps even with a larger step budget."""
        schedule = self.schedule
        defaults: StateDict = {
            "value_period": schedule.value_period,
            "policy_period": schedule.policy_period,
            "buffer_size": schedule.buffer_size,
        }
        if not callable(schedule.exploration):
            defaults["exploration"] = schedule.exploration
        method_defaults = {
            name: value for name, value in self.method.get_settings().items() if isinstance(value, float)
        }
        supported = {name: value for name, value in defaults.items() if name in self.supported_settings}
        return supported | {"method": method_defaults}


def check_divergence(
    method: Method, advantages: Array, values: Array, value_bound: float, step_count: int, hint: str = ""
) -> None:
    """Raise NotConverged if the estimates far exceed `value_bound`, the largest possible absolute value.

    After a policy step, values may legitimately overshoot by a factor of 1 / (1 - alpha).
    """
    settings = method.get_settings()
    overshoot = 1 / max(1 - settings.get("alpha", 0), 1 / _MAX_OVERSHOOT)
    are_advantages_bounded = (np.abs(advantages) <= _DIVERGENCE_FACTOR * value_bound).all()
    are_values_bounded = (np.abs(values) <= _DIVERGENCE_FACTOR * overshoot * value_bound).all()
    if are_advantages_bounded and are_values_bounded:
        return
    setting_to_lower = next((name for name in ("lam", "alpha") if settings.get(name)), "the discount")
    raise NotConverged(
        f"{method!r} diverged within {step_count:,} steps: its estimates are far beyond the {value_bound:.3g} that the "
        f"rewards allow; lower {setting_to_lower}{hint}"
    )


def compute_reward_horizon(discount: float, episode_length: int) -> float:
    """Return the effective horizon: the number of steps over which rewards accumulate in a value."""
    return 1 / (1 - discount) if discount < 1 else _UNDISCOUNTED_EPISODE_COUNT * episode_length
