"""What the scalar and the vectorised search for reachable states share: size limits, and storage of outcomes."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from grapery.core.array_validation import MAX_REWARD, require_unmasked, validate_distribution
from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.hashing import get_next_slot, mix_word
from grapery.core.jit import kernel, uint64
from grapery.core.labels import Labels, to_builtin
from grapery.core.memory import MAX_INDEX, require_memory
from grapery.models.outcomes import OutcomeList

# The user's functions choose their own types for states and actions.
type ActionSource = Callable[[Any], object] | Iterable[Hashable]
type OutcomeFunction = Callable[[Any, Any], Any]
type StartStates = Sequence[Any] | Array

OUTCOME_FORMAT_HINT = "return (probability, next state, reward) for each outcome, with an optional fourth, terminated"
UNBOUNDED_STATE_SPACE_HINT = "If the state space is infinite, bound it, as with min(stock, capacity)"
_EQUATIONS_HINT = "write it with MDP.from_equations, which does not list the outcomes"

MAX_UNMERGED_OUTCOMES = 2**20  # a larger model lists its distinct rewards only when it is sampled
_BYTES_PER_OUTCOME = 55  # one copy in discovery order and one sorted
_MIN_FRONTIER_FOR_PROJECTION = 2000
_PROJECTION_SAMPLE_SIZE = 200  # states
_PROJECTION_GROUP_COUNT = 5
_PROJECTION_SAFETY_FACTOR = 0.7  # this fraction of a projected size must exceed a limit


class StateSearchResult(NamedTuple):
    outcomes: OutcomeList
    states: Labels
    actions: Labels
    state_indices: Array  # the final index of each state, in discovery order
    has_merged_rewards: bool  # whether some outcome's reward is the mean of several


def format_outcomes_call(state: object, action: object) -> str:
    return f"outcomes({state!r:.200}, {action!r:.200})"


def parse_start_states(start: object) -> tuple[StartStates, Array | None]:
    """Return the start states, and their probabilities if `start` is a mapping. A tuple or a string is one state."""
    require_unmasked(start, "start")
    probabilities = None
    if isinstance(start, Mapping):
        probabilities = validate_distribution(list(start.values()), "start", (len(start),))
    states: StartStates
    if isinstance(start, np.ndarray):
        states = start
    elif isinstance(start, Iterable) and not isinstance(start, tuple | str | bytes | frozenset):
        states = list(start)
    else:
        states = [to_builtin(start)]
    if not len(states):
        raise InputError("start is empty; pass a state, a list of states, or a mapping from states to probabilities")
    return states, probabilities


def try_sort_labels(labels: Labels, sort: bool = True) -> tuple[list[Hashable], Array]:
    """Return the labels in sorted order, and the permutation. Labels that cannot be compared keep their order."""
    order = list(range(len(labels)))
    if sort:
        with suppress(TypeError):
            order = sorted(order, key=labels.__getitem__)
    return [labels[index] for index in order], np.array(order, np.int64)


@dataclass
class SearchLimits:
    """Stops a search that is infinite or cannot fit in memory, as early as that can be predicted."""

    max_states: int
    max_outcomes: int
    keeps_distinct_rewards: bool = False  # whether outcomes are merged only if their rewards are equal too
    _next_projection_frontier: int = _MIN_FRONTIER_FOR_PROJECTION

    def check_counts(self, state_count: int, outcome_count: int, latest_state: object) -> None:
        limits = ("states", state_count, self.max_states), ("outcomes", outcome_count, self.max_outcomes)
        for name, count, max_count in limits:
            limit = min(max_count, MAX_INDEX)
            if count > limit:
                raise InputError(
                    f"more than {limit:,} {name} can be reached, and the search stopped at {latest_state!r:.200}. "
                    f"{UNBOUNDED_STATE_SPACE_HINT}; otherwise {_format_limit_hint(name, count)}"
                )

    def check_memory(self, outcome_count: int) -> None:
        _require_outcome_memory(outcome_count, f"{outcome_count:,} outcomes")

    def check_projected_size(
        self, expanded_count: int, state_count: int, outcome_count: int, count_outcomes: Callable[[Array], int]
    ) -> None:
        """Raise `InputError` if a sample of the frontier predicts that it alone has too many outcomes.

        `count_outcomes` returns the number of distinct outcomes of some states, without changing the search.
        """
        frontier_size = state_count - expanded_count
        if frontier_size < self._next_projection_frontier:
            return
        self._next_projection_frontier = 2 * frontier_size
        rng = np.random.default_rng(0)
        sample = expanded_count + np.sort(rng.choice(frontier_size, _PROJECTION_SAMPLE_SIZE, replace=False))
        # The median of means is robust to one state with very many outcomes.
        groups = [sample[offset::_PROJECTION_GROUP_COUNT] for offset in range(_PROJECTION_GROUP_COUNT)]
        outcomes_per_state = np.median([count_outcomes(group) / group.size for group in groups])
        projected_count = int(outcome_count + outcomes_per_state * frontier_size)
        rounded_count = float(f"{projected_count:.2g}")
        size = f"at least {state_count:,} states and about {rounded_count:,.0f} outcomes"
        _require_outcome_memory(_PROJECTION_SAFETY_FACTOR * projected_count, size)
        limit = min(self.max_outcomes, MAX_INDEX)
        if _PROJECTION_SAFETY_FACTOR * projected_count > limit:
            hint = _format_limit_hint("outcomes", projected_count)
            raise InputError(f"the model has {size}, and the limit is {limit:,} outcomes; {hint}")


def _require_outcome_memory(outcome_count: float, size: str) -> None:
    hint = f"{_EQUATIONS_HINT}. {UNBOUNDED_STATE_SPACE_HINT}"
    require_memory(_BYTES_PER_OUTCOME * outcome_count, f"a model of {size}", hint)


def _format_limit_hint(name: str, count: int) -> str:
    return f"raise max_{name}, or {_EQUATIONS_HINT}" if count <= MAX_INDEX else _EQUATIONS_HINT


class OutcomeColumns(NamedTuple):
    next_state: Array
    probability: Array
    reward: Array
    terminated: Array

    @classmethod
    def allocate(cls, size: int) -> OutcomeColumns:
        return cls(np.empty(size, np.int32), np.empty(size), np.empty(size), np.empty(size, np.bool_))


class OutcomeBlock(NamedTuple):
    """Some pairs and their concatenated outcomes. States and actions are indexed in discovery order."""

    state: Array
    action: Array
    counts: Array  # the number of outcomes of each pair
    outcomes: OutcomeColumns

    @property
    def size(self) -> int:
        return self.outcomes.reward.size

    def validate(self, describe_call: Callable[[int, int], str]) -> None:
        def require_valid(is_valid: Array, name: str, column: Array, hint: str) -> None:
            if not is_valid.all():
                index = is_valid.argmin()
                pair = np.searchsorted(np.cumsum(self.counts), index, "right")
                call = describe_call(self.state[pair], self.action[pair])
                raise InputError(f"{call} returned the {name} {column[index]}; {hint}")

        _, probabilities, rewards, _ = self.outcomes
        is_valid = (probabilities > 0) & (probabilities < np.inf)
        require_valid(is_valid, "probability", probabilities, "return a number from 0 to 1")
        is_valid = (np.abs(rewards) <= MAX_REWARD) | np.isinf(rewards)  # `validate_outcomes` checks the sign of inf
        require_valid(is_valid, "reward", rewards, "return a finite one, and omit illegal actions")


class OutcomeAccumulator:
    """Validates and stores blocks of outcomes, and merges their duplicates once the model is large."""

    def __init__(self, describe_call: Callable[[int, int], str], keeps_distinct_rewards: bool) -> None:
        self.size = 0
        self.blocks: list[OutcomeBlock] = []
        self._describe_call = describe_call
        self._keeps_distinct_rewards = keeps_distinct_rewards
        self._is_merging = False
        self._has_merged_rewards = False

    def merge_duplicates(self, block: OutcomeBlock) -> OutcomeBlock:
        """Merge each pair's outcomes that have the same successor and flag into one, with their mean reward."""
        counts = block.counts.copy()
        merged = OutcomeColumns.allocate(block.size)
        slots = np.full(4 << int(counts.max(initial=0)).bit_length(), -1, np.int64)
        size, has_merged_rewards = _merge_outcomes(counts, block.outcomes, self._keeps_distinct_rewards, slots, merged)
        self._has_merged_rewards |= has_merged_rewards
        return block._replace(counts=counts, outcomes=OutcomeColumns(*(column[:size].copy() for column in merged)))

    def add(self, block: OutcomeBlock) -> None:
        block.validate(self._describe_call)
        if not self._is_merging and self.size + block.size > MAX_UNMERGED_OUTCOMES:
            self._is_merging = True
            self.blocks = list(map(self.merge_duplicates, self.blocks))
            self.size = sum(earlier.size for earlier in self.blocks)
        self.blocks.append(self.merge_duplicates(block) if self._is_merging else block)
        self.size += self.blocks[-1].size

    def finalize(self, states: Labels, state_order: Array, actions: Labels, action_order: Array) -> StateSearchResult:
        """Renumber the outcomes and sort them by pair, releasing each block as it is copied.

        The labels are in their final order, and each `order` lists the discovery index of each label.
        """
        if not self.size:
            raise InputError("no start state has an action; check what `actions` returns")
        state_indices = np.argsort(state_order).astype(np.int32)
        action_indices = np.argsort(action_order).astype(np.int32)
        n_actions = np.int64(len(actions))
        blocks = self.blocks
        pairs = np.concatenate(
            [state_indices[block.state] * n_actions + action_indices[block.action] for block in blocks]
        )
        counts = np.concatenate([block.counts for block in blocks])
        order = np.argsort(pairs, kind="stable")
        offsets = np.empty(pairs.size, np.int64)
        offsets[order] = np.cumsum(counts[order]) - counts[order]
        columns = OutcomeColumns.allocate(self.size)
        while blocks:
            block = blocks.pop()
            offsets, block_offsets = np.split(offsets, [offsets.size - block.counts.size])
            renumbered = block.outcomes._replace(next_state=state_indices[block.outcomes.next_state])
            scatter_outcomes(np.arange(block_offsets.size), block.counts, renumbered, block_offsets, columns)
        outcomes = OutcomeList(pairs[order].repeat(counts[order]), *columns)
        return StateSearchResult(outcomes, states, actions, state_indices, self._has_merged_rewards)


@kernel
def scatter_outcomes(
    pairs: Array, counts: Array, outcomes: OutcomeColumns, offsets: Array, out: OutcomeColumns
) -> None:
    """Copy the `counts[k]` outcomes of `pairs[k]` to `out` at `offsets[pairs[k]]`, and advance that offset."""
    source = uint64(0)
    for k in range(pairs.size):
        target = uint64(offsets[pairs[k]])
        for _ in range(counts[k]):
            out.next_state[target] = outcomes.next_state[source]
            out.probability[target] = outcomes.probability[source]
            out.reward[target] = outcomes.reward[source]
            out.terminated[target] = outcomes.terminated[source]
            source += uint64(1)
            target += uint64(1)
        offsets[pairs[k]] = target


@kernel
def _merge_outcomes(
    counts: Array, outcomes: OutcomeColumns, keeps_distinct_rewards: bool, slots: Array, out: OutcomeColumns
) -> tuple[int, bool]:
    """Write the merged outcomes to `out`, and update `counts`. Return their number, and whether a reward is a mean.

    `slots` is a hash table of indices into `out`. An index below the current pair's start marks a free slot.
    """
    mask = uint64(slots.size - 1)
    first = end = 0
    has_merged_rewards = False
    for pair in range(counts.size):
        start = end
        for k in range(first, first + counts[pair]):
            successor = outcomes.next_state[k]
            terminated = outcomes.terminated[k]
            reward = outcomes.reward[k]
            word = mix_word(successor)
            if keeps_distinct_rewards:
                bits = np.float64(reward).view(np.uint64)
                word = mix_word(word ^ bits ^ (bits >> uint64(40)))  # a round number has only high bits
            slot = word & mask
            index = slots[slot]
            while index >= start and (
                (out.next_state[index], out.terminated[index]) != (successor, terminated)
                or (keeps_distinct_rewards and out.reward[index] != reward)
            ):
                slot = get_next_slot(slot, mask)
                index = slots[slot]
            if index >= start:
                total = out.probability[index] + outcomes.probability[k]
                if reward != out.reward[index]:
                    has_merged_rewards = True
                    weighted = out.probability[index] * out.reward[index] + outcomes.probability[k] * reward
                    out.reward[index] = weighted / total
                out.probability[index] = total
            else:
                slots[slot] = end
                out.next_state[end] = successor
                out.probability[end] = outcomes.probability[k]
                out.reward[end] = reward
                out.terminated[end] = terminated
                end += 1
        first += counts[pair]
        counts[pair] = end - start
    return end, has_merged_rewards
