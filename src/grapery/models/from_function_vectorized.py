"""Breadth-first search for reachable numeric states, which calls the user's functions on arrays of states."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from grapery.core.array_validation import NEGATIVE_PROBABILITY_TOLERANCE, require_unmasked
from grapery.core.arrays import Array
from grapery.core.display import ProgressBar
from grapery.core.errors import InputError
from grapery.core.hashing import RowHashTable
from grapery.core.user_functions import CallRecord, convert_result, record_call, wrap_arrays
from grapery.models.numeric_states import NumericStateIndex
from grapery.models.search_verification import verify_actions, verify_outcomes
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
    scatter_outcomes,
    try_sort_labels,
)

# Each round and each outcome of a call is one Python iteration, however few states it covers.
_MAX_ROUNDS = 100_000
_MAX_OUTCOMES_PER_CALL = 100_000
_MAX_FRONTIER_SIZE = 2**18  # states in one call of `actions`
_MAX_BATCH_SIZE = 2**14  # states in one call of `outcomes`, few enough for its arrays to stay in the cache
_MAX_PENDING_OUTCOMES = 2**22  # of one call, before duplicates are merged
_MIN_FRONTIER_FOR_MEMORY_CHECK = 1000
_ROUNDS_PER_MEMORY_CHECK = 100  # with smaller frontiers
_MAX_VERIFIED_ZERO_DIVISIONS = 64


def search_states_vectorized(
    actions: ActionSource, outcomes: OutcomeFunction, start: StartStates, limits: SearchLimits, progress: ProgressBar
) -> tuple[StateSearchResult, Array]:
    """Return the result of the search, and the discovery index of each start state."""
    states = NumericStateIndex(start)
    search = _VectorizedSearch(actions, outcomes, states, limits)
    accumulator = search.accumulator
    expanded_count = round_count = 0
    while expanded_count < len(states):
        if round_count == _MAX_ROUNDS:
            raise InputError(
                f"states lie more than {_MAX_ROUNDS:,} steps from the start, such as "
                f"{states.get_label(expanded_count)}. {UNBOUNDED_STATE_SPACE_HINT}; otherwise list every state in start"
            )
        limits.check_projected_size(expanded_count, len(states), accumulator.size, search.count_outcomes)
        frontier = np.arange(expanded_count, min(len(states), expanded_count + _MAX_FRONTIER_SIZE), dtype=np.int32)
        for block in search.iter_blocks(frontier):
            accumulator.add(block)
            search.check_limits()
        if frontier.size > _MIN_FRONTIER_FOR_MEMORY_CHECK or not round_count % _ROUNDS_PER_MEMORY_CHECK:
            limits.check_memory(accumulator.size)
        expanded_count += frontier.size
        round_count += 1
        progress.update(None, f"{expanded_count:,} of {len(states):,} states so far, {accumulator.size:,} outcomes")
    if accumulator.blocks:
        search.verify_against_scalar_calls()
    state_order = np.lexsort(states.get_columns(slice(None))[::-1])
    ordered_actions = try_sort_labels(list(search.action_indices), sort=False)
    return accumulator.finalize(states.get_labels(state_order), state_order, *ordered_actions), states.start_indices


class _OutcomeChunk(NamedTuple):
    """Outcomes for a subset of a batch of states."""

    positions: Array  # in the batch
    counts: Array
    outcomes: OutcomeColumns


class _VectorizedSearch:
    def __init__(
        self, actions: ActionSource, outcomes: OutcomeFunction, states: NumericStateIndex, limits: SearchLimits
    ) -> None:
        self._actions: Callable[[Any], object] | dict[Hashable, bool] = (
            actions if callable(actions) else dict.fromkeys(actions, True)
        )
        self._outcomes = outcomes
        self._limits = limits
        self._states = states
        self.action_indices: dict[Hashable, int] = {}
        self.accumulator = OutcomeAccumulator(self._describe_call, limits.keeps_distinct_rewards)
        self._pair_count = 0
        self._zero_division_pairs: list[int] = []
        self._zero_division_states: list[int] = []

    def iter_blocks(self, frontier: Array) -> Iterator[OutcomeBlock]:
        """Yield the outcomes of the states in `frontier`, in blocks of one action. New successors are indexed."""
        for action, legal_states in self._iter_legal_states(frontier):
            action_index = self.action_indices.setdefault(action, len(self.action_indices))
            for start in range(0, legal_states.size, _MAX_BATCH_SIZE):
                batch = legal_states[start : start + _MAX_BATCH_SIZE]
                with record_call() as record:
                    block = self._expand_batch(batch, action, action_index)
                self._zero_division_pairs += [self._pair_count + i for i in _find_zero_divisors(record, batch)]
                self._pair_count += batch.size
                yield block

    def count_outcomes(self, state_indices: Array) -> int:
        """Return the number of distinct outcomes of these states, by a separate search."""
        rows = self._states.table.rows[state_indices]
        states = copy(self._states)
        states.table = RowHashTable(rows.shape[1])
        frontier = states.table.insert_rows(rows)
        search = _VectorizedSearch(self._actions, self._outcomes, states, self._limits)
        return sum(search.accumulator.merge_duplicates(block).size for block in search.iter_blocks(frontier))

    def check_limits(self, pending_outcome_count: int = 0) -> None:
        state_count = len(self._states)
        outcome_count = self.accumulator.size + pending_outcome_count
        if state_count > self._limits.max_states or outcome_count > self._limits.max_outcomes:
            self._limits.check_counts(state_count, outcome_count, self._states.get_label(state_count - 1))

    def verify_against_scalar_calls(self) -> None:
        results = self._states, list(self.action_indices), self.accumulator.blocks
        verify_outcomes(self._outcomes, *results, self._zero_division_pairs[:_MAX_VERIFIED_ZERO_DIVISIONS])
        if callable(self._actions):
            verify_actions(self._actions, *results, self._zero_division_states[:_MAX_VERIFIED_ZERO_DIVISIONS])

    def _describe_call(self, state_index: int, action_index: int) -> str:
        return format_outcomes_call(self._states.get_label(state_index), list(self.action_indices)[action_index])

    def _iter_legal_states(self, frontier: Array) -> Iterator[tuple[Hashable, Array]]:
        """Yield each action with the states of `frontier` in which it is legal, if there are any."""
        masks: object = self._actions
        if callable(self._actions):
            with record_call() as record:
                masks = self._actions(wrap_arrays(self._states.get_batch(frontier)))
            self._zero_division_states += [int(frontier[i]) for i in _find_zero_divisors(record, frontier)]
        if not isinstance(masks, Mapping):
            raise InputError(
                "with vectorized=True, actions(states) must return {action: mask of the states where it is legal}"
            )
        for action, mask in masks.items():
            legal_states = frontier if mask is True else frontier[_validate_mask(mask, action, frontier.shape)]
            if legal_states.size:
                yield action, legal_states

    def _expand_batch(self, batch: Array, action: Hashable, action_index: int) -> OutcomeBlock:
        """Return the outcomes of `action` in the states `batch`, from one call of the user's function."""
        full_chunk = _OutcomeChunk(np.arange(batch.size), np.ones(batch.size, np.int64), OutcomeColumns.allocate(0))
        result = self._outcomes(wrap_arrays(self._states.get_batch(batch)), action)
        chunks: list[_OutcomeChunk] = []
        pending_count = merged_count = 0
        for index, outcome in enumerate(result if hasattr(result, "__iter__") else ()):
            try:
                if index == _MAX_OUTCOMES_PER_CALL:
                    raise ValueError(f"more than {_MAX_OUTCOMES_PER_CALL:,} outcomes")
                chunks.append(self._parse_outcome(batch, full_chunk, *outcome))
            except (TypeError, ValueError) as error:
                hint = f"{OUTCOME_FORMAT_HINT}, each a number or an array with an entry for each state"
                raise InputError(f"outcomes(states, {action!r}) cannot be read ({error}); {hint}") from None
            pending_count += chunks[-1].positions.size
            if pending_count > _MAX_PENDING_OUTCOMES + merged_count:
                block = _join_chunks(chunks, batch, action_index)
                block.validate(self._describe_call)
                block = self.accumulator.merge_duplicates(block)
                chunks = [full_chunk._replace(counts=block.counts, outcomes=block.outcomes)]
                pending_count = 0
                merged_count = block.size
                self._limits.check_memory(self.accumulator.size + merged_count)
            self.check_limits(max(merged_count, index))
        block = _join_chunks(chunks, batch, action_index)
        if not block.counts.all():
            call = format_outcomes_call(self._states.get_label(batch[block.counts.argmin()]), action)
            raise InputError(f"{call} returned no possible outcome; {OUTCOME_FORMAT_HINT}, or omit the action")
        return block

    def _parse_outcome(
        self,
        batch: Array,
        full_chunk: _OutcomeChunk,
        probability: object,
        successor: object,
        reward: object,
        terminated: object = False,
    ) -> _OutcomeChunk:
        """Return one outcome for the states in which it is possible. It is copied, since the user may reuse arrays."""
        require_unmasked((probability, successor, reward, terminated), "an outcome")
        probabilities = np.full(batch.size, convert_result(probability), np.float64)
        rewards = np.full(batch.size, convert_result(reward), np.float64)
        is_terminated = np.full(batch.size, convert_result(terminated), np.bool_)
        is_possible = ~((probabilities <= 0) & (probabilities >= -NEGATIVE_PROBABILITY_TOLERANCE))
        is_continuing = is_possible & ~is_terminated
        selection = slice(None) if is_continuing.all() else is_continuing
        next_states = batch.copy()
        next_states[selection] = self._states.insert_states(successor, batch.size, selection)
        outcomes = OutcomeColumns(next_states, probabilities, rewards, is_terminated)
        if is_possible.all():
            return full_chunk._replace(outcomes=outcomes)
        outcomes = OutcomeColumns(*(column[is_possible] for column in outcomes))
        return _OutcomeChunk(full_chunk.positions[is_possible], full_chunk.counts[is_possible], outcomes)


def _validate_mask(mask: object, action: Hashable, shape: tuple[int, ...]) -> Array:
    """Return the legality of `action`, broadcast to `shape`."""
    require_unmasked(mask, "actions(states)")
    array = np.asarray(mask)
    if array.shape not in ((), shape) or array.dtype != np.bool_:
        raise InputError(f"actions(states)[{action!r}] is {array!r:.80}; return True or False, or one for each state")
    return np.broadcast_to(array, shape)


def _find_zero_divisors(record: CallRecord, states: Array) -> list[int]:
    """Return the first and the last index in `states` at which the call divided an integer by zero."""
    if record.zero_divisors is None:
        return []
    is_per_state = record.zero_divisors.shape == states.shape
    return np.flatnonzero(record.zero_divisors)[[0, -1]].tolist() if is_per_state else [0]


def _join_chunks(chunks: list[_OutcomeChunk], batch: Array, action_index: int) -> OutcomeBlock:
    """Return the outcomes of `chunks`, grouped by state."""
    counts = np.zeros(batch.size, np.int64)
    for chunk in chunks:
        counts[chunk.positions if chunk.positions.size < batch.size else slice(None)] += chunk.counts
    stops = np.cumsum(counts)
    offsets = stops - counts
    outcomes = OutcomeColumns.allocate(stops[-1])
    for chunk in chunks:
        scatter_outcomes(chunk.positions, chunk.counts, chunk.outcomes, offsets, outcomes)
    return OutcomeBlock(batch, np.full(batch.size, action_index, np.int32), counts, outcomes)
