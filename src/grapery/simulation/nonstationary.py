"""Sampling episodes under a time-dependent policy, or from a model for each step."""

from collections.abc import Callable, Hashable, Iterator
from functools import cache, lru_cache
from typing import Any

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.labels import Labels, build_label_index
from grapery.core.validation import require_count
from grapery.io.gymnasium_models import is_environment
from grapery.models.mdp import MDP
from grapery.models.nonstationary import (
    NonstationaryModel,
    is_nonstationary,
    map_state_indices,
    require_successors_in_next_model,
    to_nonstationary_model,
)
from grapery.policies.actions import sample_actions
from grapery.policies.adapter import (
    PolicyForm,
    StepPolicyLookup,
    classify_policy,
    get_policy_horizon,
    tabulate_sampler_policy,
    to_policy_table,
    to_step_policy_lookup,
)
from grapery.simulation.environment.spaces import is_vector_env
from grapery.simulation.environment.truncation import TruncationSchedule
from grapery.simulation.equations.grid_sampler import make_equation_sampler
from grapery.simulation.model_sampler import ModelSampler, make_transition_sampler
from grapery.simulation.sampler import Sampler
from grapery.simulation.sources import (
    DEFAULT_DISCOUNT,
    MAX_EPISODE_STEPS,
    create_tabular_sampler,
    get_source_time_limit,
    reject_masked_actions,
)
from grapery.simulation.transitions import (
    TransitionBatch,
    collect_episodes,
    concatenate_batches,
    require_episode_memory,
)

_BYTES_PER_STEP = 100


def is_time_dependent(source: object, policy: object) -> bool:
    return is_nonstationary(source) or to_step_policy_lookup(policy) is not None


def resolve_step_count(source: Any, policy: object, horizon: int | None) -> int:
    """Return the step at which a time-dependent episode is truncated: the lowest limit that any argument sets."""
    if is_vector_env(source):
        raise InputError("a policy that depends on the step cannot run in a vector environment; pass a single one")
    model_count = len(source) if is_nonstationary(source) and hasattr(source, "__len__") else None
    lengths = [length for length in (get_policy_horizon(policy), model_count) if length is not None]
    if horizon is not None and require_count("horizon", horizon) > min(lengths, default=horizon):
        raise InputError(f"horizon is {horizon}, and the policy or the models have {min(lengths)} steps; omit horizon")
    if horizon is None and len(set(lengths)) > 1:
        raise InputError(f"the policy has {lengths[0]} steps, and there are models for {lengths[1]}; make them equal")
    limits = lengths + [int(limit) for limit in (horizon, get_source_time_limit(source)) if limit is not None]
    if limits:
        return min(limits)
    if is_environment(source) and classify_policy(policy).form is PolicyForm.STEP_FEATURE:
        return MAX_EPISODE_STEPS  # it was learned from episodes that terminate at a fixed step
    raise InputError("a function of the step does not determine the number of steps; pass horizon")


def sample_time_dependent_episodes(
    source: Any, policy: object, episode_count: int, horizon: int | None, rng: np.random.Generator
) -> tuple[Labels, Labels, TransitionBatch]:
    """Return the state labels, the action labels and the episodes of a source with finite states."""
    get_step_policy = to_step_policy_lookup(policy) or (lambda _: policy)
    step_count = resolve_step_count(source, policy, horizon)
    if is_environment(source):
        truncation = TruncationSchedule(step_count)
        sampler, mdp = create_tabular_sampler(source, DEFAULT_DISCOUNT, truncation, rng, use_action_masks=False)
        if not isinstance(sampler, ModelSampler):

            @cache
            def tabulate_step(step: int) -> tuple[object, Array]:
                step_policy = get_step_policy(step)
                return step_policy, tabulate_sampler_policy(step_policy, sampler, mdp, f"the policy at step {step}")

            def set_step_behavior(step: int) -> None:
                step_policy, table = tabulate_step(step)
                reject_masked_actions(sampler, "policy", step_policy, table)
                sampler.set_behavior(table, slice(None))

            transitions = sample_step_by_step(sampler, set_step_behavior, episode_count)
            return sampler.states, sampler.actions, transitions
        source = mdp
    if isinstance(source, MDP):
        source.require_unit_steps("sampling, as in collect and score,")
    models = to_nonstationary_model(source, len(source) if hasattr(source, "__len__") else step_count)
    return _CohortSampler(models, step_count, rng).sample_episodes(get_step_policy, episode_count)


def sample_step_by_step(
    sampler: Sampler, set_step_behavior: Callable[[int], None], episode_count: int
) -> TransitionBatch:
    """Return episodes of a single environment, calling `set_step_behavior(step)` before each transition."""

    def sample_episode() -> TransitionBatch:
        batches: list[TransitionBatch] = []
        while not batches or not (batches[-1].terminated[0] or batches[-1].truncated[0]):
            set_step_behavior(len(batches))
            batches.append(sampler.sample(1))
        return concatenate_batches(batches)

    return collect_episodes(sample_episode, episode_count)


class _LabelUnion:
    """Assigns common indices to the labels of all steps. It builds no dictionary while the steps' labels are equal."""

    def __init__(self, first_labels: Labels) -> None:
        self._first_labels = first_labels
        self._indices: dict[Hashable, int] = {}

    @property
    def labels(self) -> Labels:
        return list(self._indices) or self._first_labels

    def map_indices(self, step_labels: Labels, step_indices: Array) -> Array:
        """Return the common index of each of `step_indices`, which index `step_labels`."""
        if not self._indices:
            if step_labels is self._first_labels or step_labels == self._first_labels:
                return step_indices
            self._indices = build_label_index(self._first_labels)
        distinct, inverse = np.unique(step_indices, return_inverse=True)
        common = [self._indices.setdefault(step_labels[index], len(self._indices)) for index in distinct.tolist()]
        return np.array(common, np.int32)[inverse]


class _CohortSampler:
    """Advances all episodes together, so that each step's model and policy are built once."""

    def __init__(self, models: NonstationaryModel, step_count: int, rng: np.random.Generator) -> None:
        self._models = models
        self._step_count = step_count
        self._rng = rng
        self._get_transition_sampler = lru_cache(1)(
            lambda model: (make_equation_sampler if model.has_averaged_rewards else make_transition_sampler)(model, rng)
        )
        self._get_terminal_mask = lru_cache(1)(lambda model: np.isin(np.arange(model.n_states), model.terminal))
        self._states = _LabelUnion(models[0].states)
        self._actions = _LabelUnion(models[0].actions)

    def sample_episodes(
        self, get_step_policy: StepPolicyLookup, episode_count: int
    ) -> tuple[Labels, Labels, TransitionBatch]:
        if not (self._models[0].terminal.size or self._models[0].dynamics.can_terminate):
            require_episode_memory(_BYTES_PER_STEP * episode_count * self._step_count, episode_count)
        episode_indices, batches = zip(*self._iterate_steps(get_step_policy, episode_count), strict=True)
        order = np.argsort(np.concatenate(episode_indices), kind="stable")
        return self._states.labels, self._actions.labels, concatenate_batches(batches).select(order)

    def _iterate_steps(
        self, get_step_policy: StepPolicyLookup, episode_count: int
    ) -> Iterator[tuple[Array, TransitionBatch]]:
        """Yield, for each step, the indices of the running episodes and their transitions."""
        running = np.arange(episode_count)
        states = self._sample_start_states(episode_count)
        row_count = 0
        tabulated: tuple[object, MDP] | None = None  # the policy and the model of `policy_table`
        for step in range(self._step_count):
            row_count += running.size
            if step.bit_count() == 1:
                require_episode_memory(_BYTES_PER_STEP * (row_count + running.size * step), episode_count)
            model = self._models[step]
            for state in np.intersect1d(states, model.dead_ends)[:1].tolist() if model.dead_ends.size else ():
                raise InputError(
                    f"an episode reached state {model.states[state]!r} at step {step}, where no action is legal; pass "
                    "a policy that avoids it, or add an action with a finite penalty there"
                )
            policy = get_step_policy(step)
            if tabulated is None or tabulated[0] is not policy or tabulated[1] is not model:
                policy_table = to_policy_table(policy, model, f"the policy at step {step}")
                tabulated = policy, model
            actions, probabilities = self._select_actions(policy_table, states)
            batch = self._get_transition_sampler(model)(states * model.n_actions + actions)
            next_model = self._models[min(step + 1, len(self._models) - 1)]
            states = self._map_to_next_model(batch.next_state, model, next_model, step)
            terminated = batch.terminated | (states < 0) | self._get_terminal_mask(next_model)[states]
            relabeled = batch._replace(
                state=self._states.map_indices(model.states, batch.state),
                action=self._actions.map_indices(model.actions, batch.action),
                next_state=self._states.map_indices(model.states, batch.next_state).copy(),
                behavior_prob=probabilities,
                terminated=terminated,
                truncated=np.full(running.size, step == self._step_count - 1),
            )
            # Log the next step's state, which differs from the successor if that was interpolated onto another grid.
            relabeled.next_state[states >= 0] = self._states.map_indices(next_model.states, states[states >= 0])
            yield running, relabeled
            running = running[~terminated]
            states = states[~terminated]
            if not running.size:
                return

    def _sample_start_states(self, episode_count: int) -> Array:
        initial = self._models[0].initial.copy()
        initial[self._models[0].terminal] = 0.0
        if not initial.any():
            raise InputError("every start state is terminal, so there is nothing to sample; pass another initial")
        return self._rng.choice(initial.size, episode_count, p=initial / initial.sum())

    def _select_actions(self, policy_table: Array, states: Array) -> tuple[Array, Array]:
        """Return an action for each of `states`, and its probability."""
        if policy_table.ndim == 1:
            return policy_table[states], np.ones(states.size)
        actions = sample_actions(policy_table[states], self._rng)
        return actions, policy_table[states, actions]

    def _map_to_next_model(self, successors: Array, model: MDP, next_model: MDP, step: int) -> Array:
        """Return the index in `next_model` of each successor in `model`, or -1 for a terminal state that it lacks."""
        states = successors.astype(np.int64)
        if (interpolation := map_state_indices(model, next_model)) is None:
            return states
        require_successors_in_next_model(model, interpolation, step)
        return interpolation.sample(states, self._rng)
