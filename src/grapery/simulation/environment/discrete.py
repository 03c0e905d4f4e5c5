"""Sampling an environment with discrete observations, which are encoded as state indices."""

import itertools
from bisect import bisect_right
from typing import Any

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.hints import format_argument
from grapery.core.labels import build_label_index, to_builtin
from grapery.core.memory import require_memory
from grapery.policies.actions import make_masked_action_error, parse_action_mask, restrict_to_legal
from grapery.simulation.environment.action_log import SampledAction
from grapery.simulation.environment.encoders import UNKNOWN_MASK, EncodedBatch, ObservationBatch, encode_individually
from grapery.simulation.environment.rollout import create_runner
from grapery.simulation.environment.spaces import (
    Environment,
    count_space_elements,
    enumerate_space,
    get_action_labels,
    get_observation_space,
)
from grapery.simulation.environment.truncation import TruncationSchedule

_BYTES_PER_LABEL = 500
_BYTES_PER_PAIR = 100


class DiscreteEnvSampler:
    """The `TabularSampler` of an environment, and its runner's encoder. A state's first mask sets its legal actions."""

    def __init__(
        self, env: Environment, truncation: TruncationSchedule, rng: np.random.Generator, legal: Array | None = None
    ) -> None:
        self._space = get_observation_space(env)
        self.actions = get_action_labels(env)
        count = count_space_elements(self._space)
        byte_count = count * (_BYTES_PER_LABEL + _BYTES_PER_PAIR * len(self.actions))
        hint = f"learn with network=[64, 64], or with {format_argument('features')}"
        require_memory(byte_count, f"a table of {count:,.0f} states", hint)
        self.states = enumerate_space(self._space)
        self._model_legal = np.ones((len(self.states), len(self.actions)), np.bool_) if legal is None else legal
        self.legal = self._model_legal.copy()
        self.terminal_mask = np.zeros(len(self.states), np.bool_)
        self._has_mask = np.zeros(len(self.states), np.bool_)
        self._newly_masked: list[int] = []
        self._state_indices = build_label_index(self.states)
        self._mask_bytes: dict[int, bytes] = {}
        self._cached_rows: dict[int, tuple[list[float], list[float]]] = {}  # the behavior's CDF and probabilities
        self.unmasked_policies: dict[str, Array] = {}  # tables [S, A] by name, which must have a legal action
        self.runner = create_runner(env, self, truncation, rng)
        self.runner.set_action_selector(self._select_action)
        self.sample = self.runner.sample
        self.sample_episodes = self.runner.sample_episodes
        self.pop_returns = self.runner.pop_returns
        self.start_action_log = self.runner.start_action_log

    @property
    def horizon(self) -> int:
        return self.runner.horizon

    def set_behavior(self, behavior: Array, changed_states: Array | slice) -> None:
        self._behavior = behavior
        for state in list(self._cached_rows) if isinstance(changed_states, slice) else changed_states.tolist():
            self._cached_rows.pop(state, None)

    def pop_newly_masked(self) -> list[int]:
        """Return the states whose masks were first observed since the last call."""
        states = self._newly_masked
        self._newly_masked = []
        return states

    def encode(self, observation: object, mask: object) -> int:
        try:
            state = self._state_indices[observation]
        except KeyError, TypeError:
            if (state := self._state_indices.get(to_builtin(observation), -1)) < 0:
                raise InputError(
                    f"the observation {observation!r} is outside {self._space}; correct the space"
                ) from None
        if mask is None or mask is UNKNOWN_MASK:
            return state
        mask_bytes = mask.tobytes() if isinstance(mask, np.ndarray) else parse_action_mask(mask, self.actions).tobytes()
        if self._mask_bytes.get(state) != mask_bytes:
            self._record_mask(state, parse_action_mask(mask, self.actions) & self._model_legal[state])
            self._mask_bytes[state] = mask_bytes
        return state

    def stack(self, states: list[int]) -> Array:
        return np.array(states, np.int32)

    def encode_batch(self, batch: ObservationBatch) -> EncodedBatch:
        return encode_individually(self, batch)

    def is_legal(self, state: int, action: int) -> bool:
        return bool(self.legal[state, action])

    def _record_mask(self, state: int, legal: Array) -> None:
        if not legal.any():
            raise InputError(f"the action mask at {self.states[state]!r} allows no action; allow one, or terminate")
        if not self._has_mask[state]:
            self.legal[state] = legal
            self._has_mask[state] = True
            self._newly_masked.append(state)
            self._cached_rows.pop(state, None)
        elif (legal != self.legal[state]).any():
            raise InputError(
                f"the action mask at {self.states[state]!r} varies; include what determines it in the observation"
            )

    def _select_action(self, state: int, draw: float) -> SampledAction:
        """Sample as `invert_cdf` does, from a cached list, which is faster than NumPy for one row."""
        if (row := self._cached_rows.get(state)) is None:
            for name, table in self.unmasked_policies.items():
                if not table[state] @ self.legal[state]:
                    raise make_masked_action_error(name, self.states[state])
            behavior = self._behavior[state]
            probabilities = (
                restrict_to_legal(behavior, self.legal[state]) if self._has_mask[state] else behavior
            ).tolist()
            row = self._cached_rows[state] = list(itertools.accumulate(probabilities)), probabilities
        cdf, probabilities = row
        action = bisect_right(cdf, draw * cdf[-1])
        return action, probabilities[action]

    def get_state(self) -> dict[str, Any]:
        return {"legal": self.legal, "has_mask": self._has_mask, "stepper": self.runner.get_state()}

    def restore(self, state: dict[str, Any]) -> None:
        self.legal[:] = state["legal"]
        self._has_mask[:] = state["has_mask"]
        self._mask_bytes.clear()
        self._newly_masked = []
        self.runner.restore(state["stepper"])
