"""The plan that carries out a `ContractionOrder`: it maps v to W, the post-decision values, and locates pairs in W.

The intermediate factors of stages and coupled shocks are applied first. They turn v into values on intermediate axes,
which the other factors treat as they do the axes of the next state. If that leaves a large W that is indexed by the
first state variables, it is computed in slabs, each just before the states that read it.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, reduce
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from grapery.core.arrays import UNIT_ROUNDOFF, Array, find_unique_with_inverse
from grapery.core.errors import InputError
from grapery.core.memory import MAX_INDEX, require_memory
from grapery.linalg.sparse import SparseRows
from grapery.models.equations.contraction_order import (
    ContractionOrder,
    estimate_intermediate_cost,
)
from grapery.models.equations.elimination import SIZE_HINT, build_eliminations, transpose_contractions
from grapery.models.equations.factors import (
    ModelFactors,
    TransitionFactor,
    compute_broadcast_shape,
    compute_strides,
    count_grid_points,
    get_varying_axes,
    merge_tables,
)
from grapery.models.equations.kernels.contraction import AxisPermutation, TensorContraction, build_axis_contractions
from grapery.models.equations.kernels.elimination import FactorElimination
from grapery.models.equations.kernels.greedy import compute_reward_upper_bounds
from grapery.models.equations.kernels.q_values import (
    ACTION_BLOCK_SIZE,
    CONTIGUOUS_ACCESS,
    GATHER_ACCESS,
    ROW_DOT_ACCESS,
    PackedTables,
    PairTables,
    StateIndexSplit,
)
from grapery.models.equations.sparse_expansion import UNIT_ROWS, multiply_factor_rows

MAX_SLAB_ENTRIES = 2**20  # of the part of W that is computed at once, which then stays in the cache
_ITERATION_OVERHEAD_SWEEPS = 1.5  # the cost of an iteration apart from its backup
_CACHE_LINE_BYTES = 64
_MAX_MERGED_ENTRIES = 2**19  # of a sum of tables; a tile of states reads little enough of it to stay in the cache


class _PostDecisionAxis(NamedTuple):
    """An axis of W: the rows of the factor of some target axes, or one target axis of a deferred factor."""

    targets: tuple[int, ...]
    factor: TransitionFactor | None  # None for a deferred variable


class _Slab(NamedTuple):
    """A range of states, and the last contraction for the part of W that they read."""

    states: slice
    contraction: FactorElimination


class ContractionPlan:
    """The contractions that map v to the post-decision values W, and the tables that locate each pair in W."""

    def __init__(self, factors: ModelFactors, order: ContractionOrder) -> None:
        self.factors = factors
        self._state_axis_count = len(factors.states.axes)
        self._split = StateIndexSplit(factors.states.shape)
        axes = self._order_axes(order)
        self.contractions, shape = self._build_contractions(axes, order.contracted)
        self.post_decision_count = math.prod(shape)
        self._slabs: list[_Slab] = []
        slab_axis_count = self._count_slab_axes(axes, order)
        if slab_axis_count:
            self._split_last_contraction(math.prod(shape[:slab_axis_count]))
        peak_size = max(self.post_decision_count, *(contraction.output_size for contraction in self.contractions))
        if peak_size > MAX_INDEX:
            raise InputError(
                f"the model has {peak_size:,} post-decision states, and the limit is {MAX_INDEX:,}; {SIZE_HINT}"
            )
        require_memory(16 * peak_size, f"the values of {peak_size:,} post-decision states", SIZE_HINT)
        # The transposed contractions write what the forward ones read, which includes one entry for each state.
        self._buffer_size = max(peak_size, factors.states.size) + ACTION_BLOCK_SIZE
        self.pair_tables = self._build_pair_tables(axes, compute_strides(shape), order.deferred, slab_axis_count)
        deferred_terms = int((self.pair_tables.rows.stop - self.pair_tables.rows.start).max())
        contracted_terms = sum(factor.max_row_length for factor in order.contracted)
        contracted_terms += sum(factor.max_row_length + 1 for factor in factors.intermediate_factors)
        term_count = deferred_terms + contracted_terms + 4 * len(factors.transitions) + 1
        self.roundoff = factors.bound_transition_roundoff(term_count)
        self.is_fully_contracted = not order.deferred
        self.row_length = max(round(math.prod(factor.mean_row_length for factor in order.deferred)), 1)

    @property
    def backup_cost(self) -> float:
        """The cost in policy sweeps. A block of contiguous actions costs about two."""
        is_blocked = self.pair_tables.access_mode == CONTIGUOUS_ACCESS and not self.is_fully_contracted
        pair_cost = 2 * self.block_count if is_blocked else self.pair_tables.n_actions
        shared_cost = estimate_intermediate_cost(self.factors) / (self.factors.states.size * self.row_length)
        return _ITERATION_OVERHEAD_SWEEPS + (pair_cost + shared_cost) / (1 + shared_cost)

    @property
    def block_count(self) -> int:
        """The number of blocks of actions in a state."""
        return math.ceil(self.pair_tables.n_actions / ACTION_BLOCK_SIZE)

    @cached_property
    def has_action_runs(self) -> bool:
        """Whether W is in slabs whose contiguous runs each have one entry for every action."""
        tables = self.pair_tables
        if not self._slabs or tables.access_mode != CONTIGUOUS_ACCESS:
            return False
        is_aligned = not any(
            (offsets % tables.n_actions).any() for offsets in (tables.state_offsets.data, tables.rows.columns)
        )
        return is_aligned and self._slabs[0].contraction.run_length == tables.n_actions

    @cached_property
    def reward_upper_bounds(self) -> Array | None:
        """The maximum reward in each block of actions, if blocks can be pruned."""
        return compute_reward_upper_bounds(self.pair_tables) if self.is_fully_contracted else None

    def with_rewards(self, rewards: Array, error: float) -> ContractionPlan:
        """Return the same contractions with one table [S, A] of rewards that are known within `error`."""
        other = copy(self)
        vars(other).pop("reward_upper_bounds", None)
        tables = [rewards.reshape(self.factors.pair_shape)]
        other.factors = replace(
            self.factors,
            rewards=tables,
            has_random_rewards=False,
            reward_roundoff=UNIT_ROUNDOFF,
            cancellation_bound=error / (2 * UNIT_ROUNDOFF),
        )
        state_rewards, pair_rewards = self._pack_rewards(tables)
        other.pair_tables = self.pair_tables._replace(state_rewards=state_rewards, pair_rewards=pair_rewards)
        return other

    def restrict_to_actions(self, actions: Array) -> ContractionPlan:
        """Return a plan whose W may be valid only for the policy `actions` [S], if that saves work."""
        if not self.has_action_runs:
            return self
        other = copy(self)
        other._thread_local = self._thread_local
        other._slabs = [
            _Slab(
                states,
                contraction.select_run_entries(range(int(actions[states].min()), int(actions[states].max()) + 1)),
            )
            for states, contraction in self._slabs
        ]
        return other

    def iterate_post_decision_values(self, v: Array, required: range | None = None) -> Iterator[tuple[slice, Array]]:
        """Yield ranges that cover the `required` states (default: all), each with the W that their offsets refer to.

        W is in a buffer that is valid until this thread requests another.
        """
        x = self._apply_contractions(self.contractions, np.require(v, np.float64, ["C", "W"]))
        if not self._slabs:
            yield slice(0, v.size), x
            return
        w = self._get_buffer(len(self.contractions))
        for states, contraction in self._slabs:
            if required is None or (states.start < required.stop and required.start < states.stop):
                contraction.apply(x, w)
                yield states, w

    def propagate_to_next_states(self, mass: Array, scatter_add: Callable[[Array, slice, Array], None]) -> Array:
        """Apply the transposed contractions. `scatter_add(mass, states, w)` adds the mass of `states` to their W."""
        state_count = self.factors.states.size
        w = np.zeros(self.post_decision_count)
        if self._slabs:
            x = np.zeros(self._slabs[0].contraction.input_size)
            for states, contraction in self._slabs:
                if mass[states].any():
                    scatter_add(mass, states, w)
                    contraction.add_transpose(w, x)
                    w[:] = 0.0
        else:
            scatter_add(mass, slice(0, state_count), x := w)
        return self._apply_contractions(self._transposed_contractions, x)[:state_count]

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_thread_local"}

    @cached_property
    def _thread_local(self) -> threading.local:
        return threading.local()

    @cached_property
    def _transposed_contractions(self) -> list[TensorContraction]:
        return transpose_contractions(self.contractions)

    def _apply_contractions(self, contractions: Sequence[TensorContraction], x: Array) -> Array:
        for index, contraction in enumerate(contractions):
            out = self._get_buffer(index)
            contraction.apply(x, out)
            x = out
        return x

    def _get_buffer(self, contraction_index: int) -> Array:
        """Return this thread's buffer for the output of a contraction. Two alternate."""
        buffers = vars(self._thread_local).setdefault("buffers", [])
        while len(buffers) <= contraction_index % 2:
            buffers.append(_allocate_aligned(self._buffer_size))
        return buffers[contraction_index % 2]

    def _count_slab_axes(self, axes: Sequence[_PostDecisionAxis], order: ContractionOrder) -> int:
        """Return how many state variables are the leading axes of both a large W and the last factor's sources."""
        is_large = self.post_decision_count > MAX_SLAB_ENTRIES and len(self.contractions) > 1
        if not (is_large and order.deferred and isinstance(self.contractions[-1], FactorElimination)):
            return 0
        sources = self.factors.intermediate_factors[-1].sources
        count = 0
        for (targets, factor), source in zip(axes[: self._split.split_axis], sources, strict=False):
            if targets != (source,) or not self._is_identity(factor, count):
                break
            count += 1
        return count

    def _is_identity(self, factor: TransitionFactor | None, state_axis: int) -> bool:
        """Return whether the factor's one target is a copy of a state variable."""
        if factor is None or factor.rows is not None or get_varying_axes(factor.row_indices) != {state_axis}:
            return False
        return np.array_equal(factor.row_indices.ravel(), np.arange(self.factors.count_columns(factor)))

    def _split_last_contraction(self, length: int) -> None:
        """Replace the last contraction by slabs, which divide the `length` values of the leading axes of W."""
        contraction = self.contractions.pop()
        assert isinstance(contraction, FactorElimination)
        slab_length = max(MAX_SLAB_ENTRIES * length // self.post_decision_count, 1)
        state_count = self.factors.states.size // length
        for start in range(0, length, slab_length):
            stop = min(start + slab_length, length)
            states = slice(start * state_count, stop * state_count)
            self._slabs.append(_Slab(states, contraction.select_slab(start, stop, length)))
        self.post_decision_count = self._slabs[0].contraction.output_size

    def _order_axes(self, order: ContractionOrder) -> list[_PostDecisionAxis]:
        """Return the axes of W. Those that depend only on the action come last, so that actions are contiguous."""

        def find_first_dependency(factor: TransitionFactor) -> int:
            return min(get_varying_axes(factor.row_indices), default=0)

        applied = sorted([*order.contracted, *self.factors.deterministic_factors], key=attrgetter("targets"))
        by_state = [factor for factor in applied if find_first_dependency(factor) < self._state_axis_count]
        by_action = [factor for factor in applied if find_first_dependency(factor) >= self._state_axis_count]
        deferred_targets = sorted(target for factor in order.deferred for target in factor.targets)
        return [
            *(_PostDecisionAxis(factor.targets, factor) for factor in by_state),
            *(_PostDecisionAxis((target,), None) for target in deferred_targets),
            *(_PostDecisionAxis(factor.targets, factor) for factor in sorted(by_action, key=find_first_dependency)),
        ]

    def _build_contractions(
        self, axes: Sequence[_PostDecisionAxis], contracted: Sequence[TransitionFactor]
    ) -> tuple[list[TensorContraction], list[int]]:
        """Return the contractions from v to W, and the shape of W."""
        lengths = self.factors.axis_lengths
        state_axes = range(self._state_axis_count)
        layout = [target for axis in axes for target in axis.targets]
        contractions = build_eliminations(self.factors.intermediate_factors, lengths, state_axes, layout)
        if not contractions and not contracted:  # W must be in a padded buffer, so it cannot be v
            contractions.append(AxisPermutation(self.factors.states.shape, state_axes))
        shape = [count_grid_points(axis.targets, lengths) for axis in axes]
        for factor in contracted:
            assert factor.rows is not None
            index = [axis.targets for axis in axes].index(factor.targets)
            rows = factor.rows.select(np.arange(factor.rows.start.size)[-factor.nonempty_row_count :])
            outer, inner = math.prod(shape[:index]), math.prod(shape[index + 1 :])
            contractions += build_axis_contractions(rows, outer, shape[index], inner)
            shape[index] = factor.nonempty_row_count
        return contractions, shape

    def _build_pair_tables(
        self,
        axes: Sequence[_PostDecisionAxis],
        strides: Sequence[int],
        deferred: Sequence[TransitionFactor],
        slab_axis_count: int,
    ) -> PairTables:
        offset_tables = []
        target_strides = [0] * len(self.factors.axis_lengths)
        for (targets, factor), stride in zip(axes, strides, strict=True):
            target_strides[targets[0]] = stride
            if factor is not None:  # W has no entry for the empty row
                indices = factor.row_indices if factor.rows is None else np.maximum(factor.row_indices - 1, 0)
                offset_tables.append(indices * np.int32(stride))
        if slab_axis_count:  # an offset is relative to the state's slab
            offset_tables[:slab_axis_count] = [
                reduce(np.add, offset_tables[:slab_axis_count]) % self.post_decision_count
            ]
        rows, row_indices = self._join_factors(deferred, target_strides)
        state_offsets, pair_offsets = self._partition_tables(offset_tables)
        state_rows, pair_rows = self._partition_tables([row_indices])
        access_mode = ROW_DOT_ACCESS if deferred else GATHER_ACCESS
        if not pair_rows and (first_offset := self._find_contiguous_offset(pair_offsets)) is not None:
            access_mode = CONTIGUOUS_ACCESS
            state_offsets.append(first_offset)
            pair_offsets = []
        state_rewards, pair_rewards = self._pack_rewards(self.factors.rewards)
        return PairTables(
            state_rewards,
            pair_rewards,
            state_offsets=self._pack_tables(state_offsets),
            pair_offsets=self._pack_tables(pair_offsets),
            state_rows=self._pack_tables(state_rows),
            pair_rows=self._pack_tables(pair_rows),
            terminal=self._pack_tables([] if self.factors.terminal is None else [self.factors.terminal]),
            rows=rows,
            n_actions=self.factors.actions.size,
            access_mode=access_mode,
        )

    def _join_factors(self, deferred: Sequence[TransitionFactor], strides: Sequence[int]) -> tuple[SparseRows, Array]:
        """Return the product rows of `deferred`, whose columns are offsets in W, and the table of each pair's row."""
        if not deferred:
            return UNIT_ROWS, np.ones((1,) * len(self.factors.pair_shape), np.int32)
        rows = self.factors.map_columns_to_offsets(deferred[0], strides)
        row_indices = deferred[0].row_indices
        for factor in deferred[1:]:
            shape = compute_broadcast_shape([row_indices, factor.row_indices])
            require_memory(32 * math.prod(shape), "joining the factors of the model", SIZE_HINT)
            row_count = factor.nonempty_row_count + 1
            pair_keys = row_indices * np.int64(row_count) + factor.row_indices
            keys, inverse = find_unique_with_inverse(np.append(0, pair_keys))  # key 0 keeps the empty row first
            factor_rows = self.factors.map_columns_to_offsets(factor, strides)
            selections = [(rows, keys // row_count), (factor_rows, keys % row_count)]
            offsets = np.zeros(keys.size, np.int32)
            rows = multiply_factor_rows(selections, offsets, "the joined factors of the model", SIZE_HINT)
            row_indices = inverse[1:].reshape(shape)
        return rows, row_indices

    def _partition_tables(self, tables: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """Return the tables that do not depend on the action, and the others broadcast to every action."""
        axis_count = self._state_axis_count
        by_state = [table for table in tables if max(table.shape[axis_count:]) == 1]
        by_pair = [table for table in tables if max(table.shape[axis_count:]) > 1]
        shapes = [table.shape[:axis_count] + self.factors.actions.shape for table in by_pair]
        copied_size = sum(
            math.prod(shape) for shape, table in zip(shapes, by_pair, strict=True) if shape != table.shape
        )
        require_memory(16 * copied_size, "the tables of the model", SIZE_HINT)
        return by_state, list(map(np.broadcast_to, by_pair, shapes, strict=True))

    def _find_contiguous_offset(self, pair_offsets: Sequence[Array]) -> Array | None:
        """Return the first action's offset, as a table, if the other actions follow it in every state; else None."""
        action_count = self.factors.actions.size
        if any(table.size > action_count for table in pair_offsets):
            return None
        offsets = sum((table.ravel() for table in pair_offsets), np.zeros(action_count, np.int32))
        return offsets[:1].reshape((1,) * len(self.factors.pair_shape)) if (np.diff(offsets) == 1).all() else None

    def _pack_rewards(self, tables: Sequence[Array]) -> tuple[PackedTables, PackedTables]:
        by_state, by_pair = self._partition_tables(tables)
        return self._pack_tables(by_state, np.float64), self._pack_tables(by_pair, np.float64)

    def _pack_tables(self, tables: Sequence[Array], dtype: DTypeLike = np.int32) -> PackedTables:
        max_entries = min(_MAX_MERGED_ENTRIES, self.factors.n_pairs // 16)
        return self._split.pack_tables(merge_tables(tables, max_entries), dtype)


def _allocate_aligned(size: int) -> Array:
    """Return zeros that start on a cache line, since a vector load that straddles two lines costs twice as much."""
    padded = np.zeros(size + _CACHE_LINE_BYTES)
    return padded[-padded.ctypes.data % _CACHE_LINE_BYTES // padded.itemsize :][:size]
