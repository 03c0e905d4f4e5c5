"""Sampling trajectories of a finite model in compiled kernels."""

from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from grapery.core.arrays import Array, make_read_only
from grapery.core.errors import InputError
from grapery.core.jit import int64, kernel, overload, uint64
from grapery.core.simd import prefetch
from grapery.models.end_components import find_absorbing_states, find_states_with_exit
from grapery.models.equations.dynamics import FactoredDynamics
from grapery.models.mdp import MDP
from grapery.simulation.transition_sampling import (
    PREFETCH_THRESHOLD_PAIRS,
    SamplingTables,
    SparseSamplingTables,
    build_factored_sampling_tables,
    build_sparse_sampling_tables,
    compute_cdf,
    create_rng_state,
    draw_uniform,
    fill_row_cdfs,
    find_factored_zero_reward_loops,
    find_sparse_zero_reward_loops,
    prefetch_sparse_transition,
    sample_factored_transition,
    sample_sparse_transition,
    search_cdf,
)
from grapery.simulation.transitions import RolloutResult, TransitionBatch, collect_episodes

_OPERATION = "sampling, as in learn, collect and score,"
# A lane runs episodes into its own slice of the output. Lanes are interleaved, so that their memory reads overlap.
_LANE_COUNT = 8
_PREFETCHING_LANE_COUNT = 32  # for tables that exceed the cache
_MIN_STEPS_PER_LANE = 256
_EPISODE_BATCH_STEPS = 50_000
_NO_REFERENCE_COUNTING: dict[str, Any] = {"_nrt": False, "forceinline": True}  # as in the calling kernel


class _SamplingModel(NamedTuple):
    tables: SamplingTables
    starts: Array
    start_cdf: Array


def _build_sampling_tables(mdp: MDP, terminal_mask: Array) -> SamplingTables:
    mdp.require_unchanged()
    mdp = mdp.with_outcome_rewards(_OPERATION, keep_distinct_rewards=True)
    if isinstance(mdp.dynamics, FactoredDynamics) and not mdp.rewards_vary_by_outcome:
        return build_factored_sampling_tables(mdp.dynamics, terminal_mask)
    return build_sparse_sampling_tables(mdp, terminal_mask)


def make_transition_sampler(mdp: MDP, rng: np.random.Generator) -> Callable[[Array], TransitionBatch]:
    """Return a function from pair indices s * A + a to a sampled transition for each.

    `terminated` marks only outcomes that end the episode themselves, and not arrivals in a terminal state.
    """
    model = _SamplingModel(
        _build_sampling_tables(mdp, np.zeros(mdp.n_states, np.bool_)), np.zeros(1, np.int64), np.ones(1)
    )
    rng_state = create_rng_state(rng)

    def sample_transitions(pairs: Array) -> TransitionBatch:
        transitions = _allocate_batch(pairs.size)
        _sample_pairs(model, pairs, mdp.n_actions, rng_state, transitions)
        return transitions

    return sample_transitions


def compute_episode_end_mask(mdp: MDP) -> Array:
    """Return the mask [S] of the states in which an episode neither starts nor continues."""
    if isinstance(mdp.dynamics, FactoredDynamics):
        return mdp.dynamics.plan.factors.build_terminal_mask().copy()
    dynamics = mdp.dynamics.to_sparse()
    if ((dynamics.rewards != 0) & (dynamics.rewards > -np.inf)).any(1).all():  # avoids a graph search
        return np.zeros(mdp.n_states, np.bool_)
    is_absorbing = find_absorbing_states(dynamics)
    if is_absorbing.all():  # a model without rewards, whose transitions may still be of interest
        return ~find_states_with_exit(dynamics)
    return is_absorbing


class ModelSampler:
    """The `TabularSampler` of a model. An episode terminates in a state from which no more reward can follow."""

    def __init__(
        self,
        mdp: MDP,
        horizon: int,
        rng: np.random.Generator,
        legal: Array | None = None,
        terminal_mask: Array | None = None,
    ) -> None:
        mdp.require_unit_steps(_OPERATION)
        mdp.require_no_dead_ends(_OPERATION)
        self.states = mdp.states
        self.actions = mdp.actions
        self.horizon = horizon
        self._mdp = mdp
        self._action_mask = legal
        self.terminal_mask = compute_episode_end_mask(mdp) if terminal_mask is None else terminal_mask
        initial = mdp.initial * ~self.terminal_mask
        if not initial.any():
            raise InputError("every start state is terminal, so there is nothing to sample; pass another initial")
        starts = np.flatnonzero(initial)
        self._model = _SamplingModel(
            _build_sampling_tables(mdp, self.terminal_mask), starts, compute_cdf(initial[starts])
        )
        self._rng_state = create_rng_state(rng)
        self.reset_episodes()
        self._totals = np.zeros(2)  # the total return and the number of the episodes since `pop_returns`

    @cached_property
    def legal(self) -> Array:
        legal = self._mdp.legal
        return legal if self._action_mask is None else legal & (self._action_mask | self.terminal_mask[:, None])

    def exclude_zero_reward_loops(self) -> None:
        """Make self-loops with reward 0 illegal.

        At discount 1 they tie with the best action, and their noise-free estimates would win, although a policy that
        takes them never terminates.
        """
        remaining = self.legal & ~self._find_zero_reward_loops()
        self.legal = np.where(remaining.any(1, keepdims=True), remaining, self.legal)

    def _find_zero_reward_loops(self) -> Array:
        if isinstance(self._model.tables, SparseSamplingTables):
            return find_sparse_zero_reward_loops(self._model.tables, len(self.actions))
        assert isinstance(self._mdp.dynamics, FactoredDynamics)
        return find_factored_zero_reward_loops(self._mdp.dynamics)

    def reset_episodes(self) -> None:
        """Discard the running episodes."""
        exceeds_cache = self._mdp.n_states * self._mdp.n_actions > PREFETCH_THRESHOLD_PAIRS
        lane_count = _PREFETCHING_LANE_COUNT if exceeds_cache else _LANE_COUNT
        self._lane_states = np.zeros((lane_count, 2), np.int64)  # each lane's state and episode length
        self._lane_returns = np.zeros(lane_count)

    def set_behavior(self, behavior: Array, changed_states: Array | slice) -> None:
        """Act by probabilities [S, A], of which only the rows `changed_states` are reread, or by actions [S]."""
        self._deterministic_actions = behavior.astype(np.uint32) if behavior.ndim == 1 else np.empty(0, np.uint32)
        if behavior.ndim == 1:
            behavior = np.ones((1, len(self.actions)))
        if isinstance(changed_states, slice):
            self._behavior_cdf = np.empty(behavior.shape)
        self._behavior = np.ascontiguousarray(behavior)
        rows = np.arange(len(behavior)) if isinstance(changed_states, slice) else changed_states.astype(np.int64)
        fill_row_cdfs(make_read_only(self._behavior.view()), rows, self._behavior_cdf)

    def sample_episodes(self, count: int) -> TransitionBatch:
        return collect_episodes(lambda: self._sample_lanes(_EPISODE_BATCH_STEPS, 1), count)

    def sample(self, count: int) -> TransitionBatch:
        candidates = len(self._lane_returns), _LANE_COUNT
        lane_count = next((candidate for candidate in candidates if count >= _MIN_STEPS_PER_LANE * candidate), 1)
        transitions = self._sample_lanes(count, lane_count)
        lane_length = -(-count // lane_count)
        transitions.truncated[lane_length - 1 :: lane_length] = transitions.truncated[-1] = True
        return transitions

    def _sample_lanes(self, count: int, lane_count: int) -> TransitionBatch:
        transitions = _allocate_batch(count)
        behavior = make_read_only(self._behavior.view()), self._behavior_cdf.ravel(), self._deterministic_actions
        _sample_trajectories(
            self._model,
            *behavior,
            self.horizon,
            self._rng_state,
            lane_count,
            self._lane_states,
            self._lane_returns,
            self._totals,
            transitions,
        )
        return transitions

    def pop_returns(self) -> tuple[float, int]:
        total, episodes = self._totals
        self._totals = np.zeros(2)
        return total, int(episodes)

    def run_episode(self, actions: Array, seed: int, max_steps: int) -> RolloutResult:
        """Run one episode under the deterministic policy `actions` [S], without changing the running episodes."""
        sampler = copy(self)
        sampler._rng_state = create_rng_state(np.random.default_rng(seed))
        sampler._totals = np.zeros(2)
        sampler.reset_episodes()
        sampler.set_behavior(actions, slice(None))
        transitions = sampler._sample_lanes(min(self.horizon, max_steps), 1)
        end_rows = np.flatnonzero(transitions.terminated | transitions.truncated)
        if not end_rows.size:
            return RolloutResult([], max_steps)
        return RolloutResult([float(transitions.reward[: end_rows[0] + 1].sum())], int(end_rows[0]) + 1)

    def start_action_log(self) -> None:
        """Do nothing: unlike an environment, this sampler's state can be stored directly."""

    def get_state(self) -> dict[str, Array]:
        return {
            "stream": self._rng_state,
            "places": self._lane_states,
            "earned": self._lane_returns,
            "totals": self._totals,
        }

    def restore(self, state: dict[str, Array]) -> None:
        for name, array in self.get_state().items():
            array[...] = state[name]


class GenerativeSampler(ModelSampler):
    """A generative model: each sweep draws one successor for every active state-action pair."""

    @property
    def active_pairs(self) -> Array:
        return np.flatnonzero(self.legal & ~self.terminal_mask[:, None])

    def sample(self, count: int) -> TransitionBatch:
        transitions = _allocate_batch(count)
        _sample_pairs(self._model, self.active_pairs, len(self.actions), self._rng_state, transitions)
        return transitions


def _allocate_batch(count: int) -> TransitionBatch:
    dtypes = np.int32, np.int32, np.float64, np.int32, np.float64, np.bool_, np.bool_
    return TransitionBatch(*(np.empty(count, dtype) for dtype in dtypes))


def _sample_transition(
    tables: SamplingTables, state: int, action: int, n_actions: int, rng_state: Array
) -> tuple[int, float, bool]:
    """Return the next state, the reward, and whether the episode terminates."""
    sample: Any = sample_sparse_transition if isinstance(tables, SparseSamplingTables) else sample_factored_transition
    return sample(tables, state, action, n_actions, rng_state)


@overload(_sample_transition, inline="always", strict=False)
def _select_transition_sampler(tables: Any, state: Any, action: Any, n_actions: Any, rng_state: Any) -> Any:
    """Return the implementation for the Numba type of `tables`, at compile time."""
    is_sparse = tables.instance_class is SparseSamplingTables
    sample: Any = sample_sparse_transition if is_sparse else sample_factored_transition
    return sample.py_func


def _prefetch_transition(tables: SamplingTables, pair: int, has_row_bounds: bool) -> None:
    """Prefetch what `_sample_transition` will read. Factored tables are small, and need no prefetch."""


@overload(_prefetch_transition, strict=False, jit_options=_NO_REFERENCE_COUNTING)
def _select_transition_prefetch(tables: Any, pair: Any, has_row_bounds: Any) -> Any:
    prefetch_sparse: Any = prefetch_sparse_transition
    return prefetch_sparse.py_func if tables.instance_class is SparseSamplingTables else _prefetch_transition


@kernel
def _sample_trajectories(
    model: _SamplingModel,
    behavior: Array,
    behavior_cdf: Array,
    deterministic_actions: Array,
    horizon: int,
    rng_state: Array,
    lane_count: int,
    lane_states: Array,
    lane_returns: Array,
    totals: Array,
    out: TransitionBatch,
) -> None:
    """Fill `out` with one slice of consecutive transitions per lane, and update the lanes and `totals`."""
    n_actions = uint64(behavior.shape[1])
    size = uint64(out.action.size)
    prefetches = lane_count > _LANE_COUNT
    lane_length = uint64(-(-out.action.size // lane_count))
    for offset in range(lane_length):
        active_lane_count = (size - offset + lane_length - uint64(1)) // lane_length
        for lane in range(active_lane_count):
            if lane_states[lane, 1] == 0:
                lane_states[lane, 0] = model.starts[
                    search_cdf(model.start_cdf, 0, model.starts.size, draw_uniform(rng_state))
                ]
            t = lane * lane_length + offset
            state = uint64(lane_states[lane, 0])
            out.state[t] = state
            if deterministic_actions.size:
                draw_uniform(rng_state)  # so that a seed gives the same episodes in either form of a policy
                out.action[t] = deterministic_actions[state]
                out.behavior_prob[t] = 1.0
            else:
                row_start = state * n_actions
                action = search_cdf(behavior_cdf, row_start, row_start + n_actions, draw_uniform(rng_state)) - row_start
                out.action[t] = action
                out.behavior_prob[t] = behavior[state, action]
            if prefetches:
                _prefetch_transition(model.tables, int64(state * n_actions) + out.action[t], False)
        if prefetches:
            for lane in range(active_lane_count):
                t = lane * lane_length + offset
                _prefetch_transition(model.tables, out.state[t] * int64(n_actions) + out.action[t], True)
        for lane in range(active_lane_count):
            t = lane * lane_length + offset
            successor, reward, terminated = _sample_transition(
                model.tables, out.state[t], out.action[t], n_actions, rng_state
            )
            if prefetches:
                prefetch(behavior_cdf, int64(successor * n_actions))
                prefetch(behavior, int64(successor * n_actions))
            length = lane_states[lane, 1] + 1
            total = lane_returns[lane] + reward
            out.reward[t] = reward
            out.next_state[t] = successor
            out.terminated[t] = terminated
            out.truncated[t] = length == horizon
            is_over = terminated | (length == horizon)
            lane_states[lane, 0] = successor
            lane_states[lane, 1] = length * (not is_over)
            lane_returns[lane] = total * (not is_over)
            totals[0] += total * is_over
            totals[1] += is_over


@kernel
def _sample_pairs(model: _SamplingModel, pairs: Array, n_actions: int, rng_state: Array, out: TransitionBatch) -> None:
    """Fill `out` with a transition from each of `pairs`, cyclically."""
    for t in range(out.action.size):
        state, action = divmod(pairs[t % pairs.size], n_actions)
        out.state[t] = state
        out.action[t] = action
        out.behavior_prob[t] = 1.0
        out.next_state[t], out.reward[t], out.terminated[t] = _sample_transition(
            model.tables, state, action, n_actions, rng_state
        )
        out.truncated[t] = True
