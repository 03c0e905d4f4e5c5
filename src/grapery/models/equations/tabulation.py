"""Tabulation of the user's functions as validated `ModelFactors`.

Masks come first, because they determine which entries of the other tables must be valid. In each stage, rewards come
next, because a reward of -inf makes more actions illegal. Transitions come last.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import numpy as np

from grapery.core.arrays import UNIT_ROUNDOFF, Array, make_read_only
from grapery.core.display import ProgressBar
from grapery.core.errors import InputError
from grapery.core.grid import VariableGrid
from grapery.models.equations.active_pairs import ActivePairs
from grapery.models.equations.chunks import ChunkedGrid
from grapery.models.equations.constraints import LegalFunction
from grapery.models.equations.error_hints import DIVISION_HINT
from grapery.models.equations.factors import (
    ModelFactors,
    UncutFactors,
    find_first_point,
    get_varying_axes,
    merge_tables,
)
from grapery.models.equations.network import FactorNetwork
from grapery.models.equations.reward_terms import RewardTerm
from grapery.models.equations.stage_tabulation import StageTabulator
from grapery.models.equations.stages import ValidatedStage
from grapery.models.equations.traced_stage import TabulationContext, TracedStage
from grapery.models.equations.tracing import TracedFunction, VariableSpace, require_boolean, trace_legal, trace_terminal

# A cut is undone if its largest tensor would cost more to multiply during a solve than it saves, or exceeds 4 GB.
_MIN_SAVED_POINTS_PER_ENTRY = 4
_MAX_CUT_ENTRIES = 2**29


def tabulate_factors(
    stages: Sequence[ValidatedStage],
    states: VariableGrid,
    actions: VariableGrid,
    legal: Callable[..., object] | None,
    terminal: Callable[..., object] | None,
    minimize: bool,
    progress: ProgressBar,
) -> ModelFactors:
    """Return the reward tables and transition factors of a model from equations."""
    tabulate = partial(_tabulate_stages, stages, states, actions, legal, terminal, minimize)
    factors, saved_point_count = tabulate(progress, can_cut=True)
    if not saved_point_count:
        return factors
    max_entries = min(saved_point_count // _MIN_SAVED_POINTS_PER_ENTRY, _MAX_CUT_ENTRIES)
    if max(factors.intermediate_sizes, default=0) > max_entries:
        with suppress(InputError):  # the model is too large without cuts
            return tabulate(progress, can_cut=False)[0]
    if len(stages) > 1:
        return factors
    uncut = UncutFactors(lambda: tabulate(ProgressBar("Building", False), can_cut=False)[0], factors.rewards)
    return replace(factors, uncut=uncut)


def _tabulate_stages(
    stages: Sequence[ValidatedStage],
    states: VariableGrid,
    actions: VariableGrid,
    legal: Callable[..., object] | None,
    terminal: Callable[..., object] | None,
    minimize: bool,
    progress: ProgressBar,
    can_cut: bool,
) -> tuple[ModelFactors, int]:
    """Return the factors, and the number of grid points that conditioning on coupled shocks saved."""
    space = VariableSpace(states, actions, [shock.axis for shock in stages[0].shocks])
    active_pairs = ActivePairs(space, [], None)
    network = FactorNetwork(active_pairs)
    context = TabulationContext(network, actions, minimize, progress)
    tabulator = StageTabulator(context, can_cut)
    variables = dict(zip(states.names, network.pair_variables, strict=False))
    terms: list[RewardTerm] = []
    for index, stage in enumerate(stages):
        is_last = index == len(stages) - 1
        with _locate_errors(index, len(stages)):
            traced_stage = TracedStage(context, stage, variables, states.names if is_last else None)
            tabulator.validate_outputs(traced_stage)
        if index == 0:
            terminal_mask = None if terminal is None else _tabulate_terminal(space, terminal, progress)
            legal_masks = [] if legal is None else _tabulate_legal(space, legal, terminal_mask, progress)
            active_pairs.terminal_mask = terminal_mask
            active_pairs.legal_masks += legal_masks
        with _locate_errors(index, len(stages)):
            terms += tabulator.tabulate_rewards(traced_stage)
            if is_last:
                tabulator.tabulate_next_state(traced_stage, states)
            else:
                variables = tabulator.tabulate_intermediate_variables(traced_stage)
            tabulator.validate_unused_shocks(traced_stage)

    transitions, intermediate_factors = network.split_factors()
    sum_roundoff = max(term.roundoff for term in terms) + (len(terms) - 1) * UNIT_ROUNDOFF
    positive_bound = sum(term.max_positive_mean for term in terms)
    negative_bound = sum(term.max_negative_mean for term in terms)
    factors = ModelFactors(
        states,
        actions,
        transitions,
        rewards=[make_read_only(table) for table in _merge_rewards_and_masks(terms, legal_masks)],
        terminal=terminal_mask,
        reward_roundoff=2 * sum_roundoff + (2 * UNIT_ROUNDOFF if sum_roundoff else 0.0),
        cancellation_bound=min(positive_bound, negative_bound),
        row_adjustment=max(tabulator.row_adjustment, *(term.row_adjustment for term in terms)),
        legal_function=None if legal is None else LegalFunction(legal, states, actions),
        legal_masks=() if terminal_mask is None else tuple(legal_masks),
        intermediate_shape=tuple(network.lengths[len(states.axes) :]) if intermediate_factors else (),
        intermediate_factors=intermediate_factors,
        has_random_rewards=tabulator.has_random_rewards,
    )
    return factors, tabulator.saved_point_count


@contextmanager
def _locate_errors(stage_index: int, stage_count: int) -> Iterator[None]:
    """Add the stage's index to the message of an InputError, if there are several stages."""
    try:
        yield
    except InputError as error:
        if stage_count > 1:
            error.args = (f"step[{stage_index}]: {error}",)
        raise


def _tabulate_masks(
    space: VariableSpace, function: TracedFunction, function_name: str, progress: ProgressBar
) -> tuple[list[Array], list[Array]]:
    """Return the masks, and masks of the entries that depend on an integer division by zero, which are set to True."""
    masks, undefined_masks = [], []
    for name, axes in function.dependencies.items():
        grid = ChunkedGrid(space, axes, function_name, progress)
        grid.require_memory(2 * grid.pair_count)
        mask = np.empty(grid.pair_count, np.bool_)
        is_undefined = np.zeros(grid.pair_count, np.bool_)
        for chunk, results in grid.map(partial(function.evaluate, names=[name])):
            require_boolean(results.values[name], function_name)
            mask[grid.get_flat_slice(chunk)] = results.values[name].ravel()
            if name in results.undefined:
                is_undefined[grid.get_flat_slice(chunk)] = results.undefined[name].ravel()
        if is_undefined.any():
            mask |= is_undefined
            undefined_masks.append(is_undefined.reshape(grid.pair_shape))
        masks.append(make_read_only(mask.reshape(grid.pair_shape)))
    return masks, undefined_masks


def _tabulate_terminal(space: VariableSpace, terminal: Callable[..., object], progress: ProgressBar) -> Array | None:
    """Return the mask of the terminal states, or None if there are none."""
    (mask,), undefined_masks = _tabulate_masks(space, trace_terminal(space, terminal), "terminal", progress)
    if undefined_masks and (point := find_first_point(undefined_masks)):
        state = space.describe_point(point[: space.n_state_axes])
        raise InputError(f"terminal divides an integer by zero at {state}; {DIVISION_HINT}")
    return mask if mask.any() else None


def _tabulate_legal(
    space: VariableSpace, legal: Callable[..., object], terminal_mask: Array | None, progress: ProgressBar
) -> list[Array]:
    """Return masks that all hold for a legal action."""
    masks, undefined_masks = _tabulate_masks(space, trace_legal(space, legal), "legal", progress)
    for is_undefined in undefined_masks:
        if (point := find_first_point([is_undefined, *ActivePairs(space, masks, terminal_mask).masks])) is not None:
            raise InputError(f"legal divides an integer by zero at {space.describe_point(point)}; {DIVISION_HINT}")
    return masks


def _merge_rewards_and_masks(terms: Sequence[RewardTerm], legal_masks: Sequence[Array]) -> list[Array]:
    """Return a few tables whose sum is the reward, and is -inf exactly for the illegal actions."""
    tables = [term.table for term in terms]
    penalties = [  # a table that has all axes of a mask is already -inf wherever the mask is false
        np.where(mask, 0.0, -np.inf)
        for mask in legal_masks
        if not any(get_varying_axes(mask) <= get_varying_axes(table) for table in tables)
    ]
    return merge_tables(tables + penalties, overwrite=True)
