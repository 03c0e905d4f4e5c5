"""The reward of each outcome of a tabulated model, which its tables hold only as a mean over the shocks."""

import math

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.grid import VariableGrid
from grapery.core.memory import require_memory
from grapery.models.equations.point_evaluator import PointEvaluator
from grapery.models.equations.specification import EquationModel
from grapery.models.outcomes import MEAN_REWARDS_HINT, OutcomeList

_MAX_CASES = 10**9  # combinations of a pair and the shocks
_CHUNK_CASES = 2**18
_BYTES_PER_OUTCOME = 120  # includes the copies that merge them


def count_draws(model: EquationModel) -> int:
    """Return the number of combinations of the shocks."""
    return math.prod(len(shock.axis) for stage in model.stages for shock in stage.shocks)


def enumerate_outcomes(
    model: EquationModel,
    states: VariableGrid,
    actions: VariableGrid,
    pairs: Array,
    operation: str,
    keep_distinct_rewards: bool,
) -> OutcomeList:
    """Return the outcomes of the active `pairs`, in rewards to maximise.

    Outcomes with one successor are merged into their mean reward or, with `keep_distinct_rewards`, only if it is equal.
    """
    if len(model.stages) > 1:
        raise InputError(
            f"{operation} needs the reward of each outcome, which a model of several stages does not list; write one "
            f"step function or, {MEAN_REWARDS_HINT}"
        )
    evaluator = PointEvaluator(model)
    draw_count = count_draws(model)
    if pairs.size * draw_count > _MAX_CASES:
        raise InputError(
            f"{operation} needs the reward of each of {pairs.size * draw_count:,} outcomes, and the limit is "
            f"{_MAX_CASES:,}; use fewer values or, {MEAN_REWARDS_HINT}"
        )
    chunks = []
    for chunk in np.array_split(pairs, min(1 + pairs.size * draw_count // _CHUNK_CASES, max(pairs.size, 1))):
        outcomes = enumerate_pair_outcomes(evaluator, states, actions, chunk)
        chunks.append(_merge_by_successor(outcomes, states.size, keep_distinct_rewards))
        if len(chunks) == 1:
            outcome_count = chunks[0].pair.size * pairs.size / max(chunk.size, 1)
            require_memory(
                _BYTES_PER_OUTCOME * outcome_count, f"listing the outcomes for {operation}", MEAN_REWARDS_HINT
            )
    outcomes = OutcomeList(*map(np.concatenate, zip(*chunks, strict=True)))
    return outcomes._replace(reward=0 - outcomes.reward) if model.minimize else outcomes


def enumerate_pair_outcomes(
    evaluator: PointEvaluator, states: VariableGrid, actions: VariableGrid, pairs: Array
) -> OutcomeList:
    """Return an outcome for each of `pairs`, each combination of shocks that can occur, and each grid point reached."""

    def get_variables() -> tuple[dict[str, Array], dict[str, Array]]:
        return states.get_columns(pairs // actions.size), actions.get_columns(pairs % actions.size)

    probabilities = np.ones(pairs.size)
    shocks: dict[str, Array] = {}
    for name in evaluator.shock_order:
        joint = probabilities[:, None] * evaluator.compute_shock_probabilities(name, *get_variables(), shocks)
        rows, indices = np.nonzero(joint)
        pairs, probabilities = pairs[rows], joint[rows, indices]
        shocks = {key: values[rows] for key, values in shocks.items()}
        shocks[name] = evaluator.shocks[name].axis.values[indices]
    next_states, rewards, has_ended, _ = evaluator.step(*get_variables(), shocks)
    successors = states.interpolate_columns(list(next_states.values()), np.ones((), np.bool_), clamp=True)
    rows, corners = np.nonzero(successors.weights)
    terminated = np.broadcast_to(False if has_ended is None else has_ended, pairs.shape)[rows]
    next_indices = np.where(terminated, pairs[rows] // actions.size, successors.indices[rows, corners])
    probabilities = probabilities[rows] * successors.weights[rows, corners]
    return OutcomeList(pairs[rows], next_indices, probabilities, rewards[rows], terminated)


def _merge_by_successor(outcomes: OutcomeList, state_count: int, keep_distinct_rewards: bool) -> OutcomeList:
    """Merge the continuing outcomes of a pair that have the same successor, and sort all by pair."""
    continuing = outcomes.select(~outcomes.terminated)
    keys = (continuing.pair - outcomes.pair[:1]) * state_count + continuing.next_state
    if keep_distinct_rewards:
        _, key_ranks = np.unique(keys, return_inverse=True)
        distinct_rewards, reward_ranks = np.unique(continuing.reward, return_inverse=True)
        keys = key_ranks * distinct_rewards.size + reward_ranks
    _, first_indices, groups = np.unique(keys, return_index=True, return_inverse=True)
    merged = continuing.select(first_indices)
    probabilities = np.bincount(groups, continuing.probability)
    differences = np.bincount(groups, continuing.probability * (continuing.reward - merged.reward[groups]))
    merged = merged._replace(probability=probabilities, reward=merged.reward + differences / probabilities)
    parts = zip(merged, outcomes.select(outcomes.terminated), strict=True)
    combined = OutcomeList(*map(np.concatenate, parts))
    return combined.select(np.argsort(combined.pair, kind="stable"))
