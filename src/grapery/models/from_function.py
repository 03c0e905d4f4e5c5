"""Breadth-first search for the states that are reachable under a user's functions, one hashable state at a time."""

from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from grapery.core.array_validation import NEGATIVE_PROBABILITY_TOLERANCE
from grapery.core.arrays import Array
from grapery.core.display import ProgressBar
from grapery.core.errors import InputError
from grapery.core.labels import to_builtin
from grapery.core.memory import MAX_INDEX
from grapery.core.validation import require_count, require_flag
from grapery.models.from_function_vectorized import search_states_vectorized
from grapery.models.state_search import (
    OUTCOME_FORMAT_HINT,
    UNBOUNDED_STATE_SPACE_HINT,
    ActionSource,
    OutcomeAccumulator,
    OutcomeBlock,
    OutcomeColumns,
    OutcomeFunction,
    SearchLimits,
    StartStates,
    StateSearchResult,
    format_outcomes_call,
    parse_start_states,
    try_sort_labels,
)

DEFAULT_MAX_STATES = 1_000_000
DEFAULT_MAX_OUTCOMES = 20_000_000
DEFAULT_MAX_STATES_VECTORIZED = 10_000_000
DEFAULT_MAX_OUTCOMES_VECTORIZED = 100_000_000
_OUTCOMES_PER_BLOCK = 2**18
_MAX_ACTIONS_PER_STATE = 1_000_000
_MAX_LABEL_LENGTH = 4000  # characters
_STATES_PER_LIMIT_CHECK = 256

type _Outcome = Sequence[Any]  # (probability, next state, reward), and optionally terminated


def enumerate_reachable_states(
    actions: ActionSource,
    outcomes: OutcomeFunction,
    start: object,
    vectorized: bool,
    max_states: int | None,
    max_outcomes: int | None,
    progress: bool | None,
) -> tuple[StateSearchResult, Array, Callable[[], StateSearchResult]]:
    """Return the reachable states with their outcomes, and the initial distribution. See `MDP.from_function`.

    The third result repeats the search, but merges only outcomes with equal rewards.
    """
    if not callable(outcomes) or not (callable(actions) or isinstance(actions, Iterable)) or isinstance(actions, str):
        raise InputError("pass actions as a function of a state or as a list, and outcomes as a function of both")
    if require_flag("vectorized", vectorized):
        search = search_states_vectorized
        limits = SearchLimits(DEFAULT_MAX_STATES_VECTORIZED, DEFAULT_MAX_OUTCOMES_VECTORIZED)
    else:
        search = search_states
        limits = SearchLimits(DEFAULT_MAX_STATES, DEFAULT_MAX_OUTCOMES)
    start_states, start_probabilities = parse_start_states(start)
    if max_states is not None:
        limits.max_states = require_count("max_states", max_states)
    if max_outcomes is not None:
        limits.max_outcomes = require_count("max_outcomes", max_outcomes)

    def run_search(action_source: ActionSource, search_limits: SearchLimits) -> tuple[StateSearchResult, Array]:
        with ProgressBar("Exploring", progress) as progress_bar:
            return search(action_source, outcomes, start_states, search_limits, progress_bar)

    result, start_indices = run_search(actions, limits)
    action_source = actions if callable(actions) else result.actions  # an iterator is now exhausted
    distinct_limits = SearchLimits(limits.max_states, MAX_INDEX, keeps_distinct_rewards=True)
    initial = np.bincount(result.state_indices[start_indices], start_probabilities, len(result.states))
    return result, initial / initial.sum(), lambda: run_search(action_source, replace(distinct_limits))[0]


def search_states(
    actions: ActionSource, outcomes: OutcomeFunction, start: StartStates, limits: SearchLimits, progress: ProgressBar
) -> tuple[StateSearchResult, Array]:
    """Return the result of the search, and the discovery index of each start state."""
    if callable(actions):
        search = _ScalarSearch(partial(_list_actions, actions), outcomes, limits)
    else:
        common_actions = _list_actions(lambda _: actions, start[0])
        search = _ScalarSearch(lambda _: common_actions, outcomes, limits)
    try:
        start_indices = np.array([search.states[to_builtin(state)] for state in start])
    except TypeError as error:
        raise InputError(f"a start state cannot be hashed ({error}); use numbers, text or tuples") from None
    states = search.states.labels
    for index, state in enumerate(states):  # the list is the queue, and grows during the loop
        search.expand_state(index, state)
        if len(states) > limits.max_states or not index % _STATES_PER_LIMIT_CHECK:
            _require_short_label(states[-1])
            limits.check_counts(len(states), 0, states[-1])
            limits.check_projected_size(index + 1, len(states), search.accumulator.size, search.count_outcomes)
            progress.update(None, f"{index:,} of {len(states):,} states so far, {search.outcome_count:,} outcomes")
    search.accumulator.add(search.take_block())
    sorted_actions = try_sort_labels(search.actions.labels, sort=callable(actions))
    return search.accumulator.finalize(*try_sort_labels(states), *sorted_actions), start_indices


class _LabelIndex(dict[Hashable, int]):
    """Assigns the next index to each new label."""

    def __init__(self) -> None:
        self.labels: list[Hashable] = []

    def __missing__(self, label: Hashable) -> int:
        self[label] = index = len(self.labels)
        self.labels.append(label)
        return index


class _UnhashableStateError(Exception):
    """An outcome's next state cannot be a dictionary key."""


class _ScalarSearch:
    """Calls the user's functions, and buffers the outcomes of the current block in typed arrays."""

    def __init__(
        self, list_actions: Callable[[Hashable], list[Hashable]], outcomes: OutcomeFunction, limits: SearchLimits
    ) -> None:
        self._list_actions = list_actions
        self._outcomes = outcomes
        self._limits = limits
        self._max_outcomes_per_call = max(limits.max_states, DEFAULT_MAX_STATES)  # they are held as Python objects
        self.states = _LabelIndex()
        self.actions = _LabelIndex()
        self.accumulator = OutcomeAccumulator(
            lambda state, action: format_outcomes_call(self.states.labels[state], self.actions.labels[action]),
            limits.keeps_distinct_rewards,
        )
        self._reset_block()

    @property
    def outcome_count(self) -> int:
        return self.accumulator.size + len(self._probabilities)

    def expand_state(self, state_index: int, state: Hashable) -> None:
        """Record the outcomes of each of the state's actions, and enqueue their new successors."""
        limits = self._limits
        for action in self._list_actions(state):
            try:
                result = self._outcomes(state, action)
                outcomes = list(islice(result, self._max_outcomes_per_call + 1)) if hasattr(result, "__iter__") else []
            except Exception as error:
                error.add_note(f"in {format_outcomes_call(state, action)}")
                raise
            if len(outcomes) > limits.max_outcomes:
                limits.check_counts(0, len(outcomes), state)
            if len(outcomes) > self._max_outcomes_per_call:
                raise InputError(
                    f"{format_outcomes_call(state, action)} returned more than {self._max_outcomes_per_call:,} "
                    "outcomes; add the probability of an infinite tail to the last outcome, or raise max_states"
                )
            try:
                self._append_pair(state_index, action, outcomes)
            except (_UnhashableStateError, TypeError, ValueError, IndexError, OverflowError) as error:
                description = _describe_invalid_outcomes(outcomes, result, error)
                raise InputError(f"{format_outcomes_call(state, action)} returned {description}") from None
            block_size = len(self._probabilities)
            if block_size > _OUTCOMES_PER_BLOCK or self.accumulator.size + block_size > limits.max_outcomes:
                self.accumulator.add(self.take_block())
                limits.check_counts(0, self.accumulator.size, state)
                limits.check_memory(self.accumulator.size)

    def count_outcomes(self, state_indices: Array) -> int:
        """Return the number of distinct outcomes of these states, by a separate search."""
        search = _ScalarSearch(self._list_actions, self._outcomes, self._limits)
        for index in state_indices:
            state = self.states.labels[index]
            search.expand_state(search.states[state], state)
        return search.accumulator.size + search.accumulator.merge_duplicates(search.take_block()).size

    def take_block(self) -> OutcomeBlock:
        """Return the buffered outcomes, and start a new block."""
        state, action, counts = np.frombuffer(self._pairs, np.int32).reshape(-1, 3).T
        outcomes = OutcomeColumns(
            next_state=np.frombuffer(self._successors, np.int32),
            probability=np.frombuffer(self._probabilities),
            reward=np.frombuffer(self._rewards),
            terminated=np.zeros(len(self._probabilities), np.bool_),
        )
        outcomes.terminated[np.frombuffer(self._terminated_indices, np.int64)] = True
        self._reset_block()
        return OutcomeBlock(state, action, counts.astype(np.int64), outcomes)

    def _reset_block(self) -> None:
        self._pairs = array("i")  # triples of state, action and outcome count
        self._successors = array("i")
        self._probabilities = array("d")
        self._rewards = array("d")
        self._terminated_indices = array("q")

    def _append_pair(self, state_index: int, action: Hashable, outcomes: list[_Outcome]) -> None:
        """Raises `IndexError` if no outcome is possible."""
        if len(outcomes[0]) != 3 or len(outcomes[-1]) != 3 or len(set(map(len, outcomes))) > 1:
            outcomes = self._extract_terminations(outcomes, self.states.labels[state_index])
        probabilities, successors, rewards = zip(*outcomes, strict=True)
        if min(probabilities) <= 0 and not all(map(_is_possible, probabilities)):
            # The successor of an impossible outcome must not be explored.
            self._append_pair(state_index, action, [outcome for outcome in outcomes if _is_possible(outcome[0])])
            return
        self._probabilities.extend(probabilities)
        self._rewards.extend(rewards)
        try:
            self._successors.extend(map(self.states.__getitem__, successors))
        except TypeError as error:
            raise _UnhashableStateError(error) from None
        self._pairs.extend((state_index, self.actions[action], len(outcomes)))

    def _extract_terminations(self, outcomes: list[_Outcome], state: Hashable) -> list[_Outcome]:
        """Record the `terminated` flags, and return the possible outcomes as triples.

        A terminating outcome gets `state` as its successor, so that its next state is not explored.
        """
        triples: list[_Outcome] = []
        for outcome in outcomes:
            probability, successor, reward, terminated = (*outcome, False) if len(outcome) == 3 else outcome
            if not _is_possible(probability):
                continue
            if terminated:
                self._terminated_indices.append(len(self._probabilities) + len(triples))
            triples.append((probability, state if terminated else successor, reward))
        return triples


def _is_possible(probability: float) -> bool:
    """An invalid probability counts as possible, so that validation reports it with its state and action."""
    return not -NEGATIVE_PROBABILITY_TOLERANCE <= probability <= 0


def _list_actions(function: Callable[[Hashable], object], state: Hashable) -> list[Hashable]:
    """Return the validated result of `function(state)`."""
    try:
        result = function(state)
        actions = list(islice(result, _MAX_ACTIONS_PER_STATE + 1)) if hasattr(result, "__iter__") else None
    except Exception as error:
        error.add_note(f"in actions({state!r:.200})")
        raise
    if actions is not None and not isinstance(result, str):
        try:
            if len(set(actions)) == len(actions) <= _MAX_ACTIONS_PER_STATE:
                return actions
        except TypeError:
            pass
    raise InputError(
        f"actions({state!r:.200}) returned {result!r:.200}; return a list of up to {_MAX_ACTIONS_PER_STATE:,} "
        "distinct, hashable actions, which is empty for a terminal state"
    )


def _describe_invalid_outcomes(outcomes: list[_Outcome], result: object, error: Exception) -> str:
    if isinstance(error, _UnhashableStateError):
        return f"a next state that cannot be hashed ({error}); use numbers, text or tuples"
    if isinstance(error, IndexError):
        return f"{outcomes or result!r:.200}, which has no possible outcome; {OUTCOME_FORMAT_HINT}, or omit the action"
    return f"{outcomes[:3]!r:.200}; in a list, {OUTCOME_FORMAT_HINT}"


def _require_short_label(state: Hashable) -> None:
    """States whose size is unbounded would exhaust the memory long before `max_states` is reached."""
    try:
        if len(repr(state)) <= _MAX_LABEL_LENGTH:
            return
    except RecursionError, ValueError:
        pass
    raise InputError(
        f"a state has grown past {_MAX_LABEL_LENGTH:,} characters or is nested too deeply. {UNBOUNDED_STATE_SPACE_HINT}"
    )
