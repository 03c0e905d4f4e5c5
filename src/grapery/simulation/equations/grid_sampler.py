"""Transitions of a tabulated model, drawn from its equations so that each reward goes with its shocks."""

from collections.abc import Callable
from copy import copy

import numpy as np

from grapery.core.arrays import Array
from grapery.core.grid import VariableGrid
from grapery.models.equations.outcome_rewards import count_draws, enumerate_pair_outcomes
from grapery.models.equations.point_evaluator import PointEvaluator
from grapery.models.equations.specification import EquationModel
from grapery.models.mdp import MDP, build_model_from_outcomes
from grapery.simulation.equations.stepper import Stepper
from grapery.simulation.transitions import TransitionBatch

_OPERATION = "sampling, as in collect and score,"
_OUTCOMES_PER_STEP = 500  # listing this many costs less than one call of the equations on a few episodes
_MAX_LISTED_OUTCOMES = 2**22


def _count_outcomes_per_pair(equations: EquationModel, states: VariableGrid) -> int:
    return count_draws(equations) * 2 ** sum(axis.continuous for axis in states.axes)


def build_training_model(mdp: MDP) -> MDP:
    """Return the model that a tabular learner samples.

    It pays each outcome's reward if those are cheap to list. Otherwise it pays their means, which give the same values.
    """
    equations = mdp.equations
    if equations is not None and len(equations.stages) == 1 and isinstance(mdp.states, VariableGrid):
        outcome_count = mdp.n_states * mdp.n_actions * _count_outcomes_per_pair(equations, mdp.states)
        if outcome_count <= _MAX_LISTED_OUTCOMES:
            return mdp.with_outcome_rewards("learn", keep_distinct_rewards=True)
    mdp = copy(mdp)
    mdp.has_averaged_rewards = mdp.has_merged_rewards = False
    return mdp


def build_outcome_model(mdp: MDP, policy_table: Array, horizon: int) -> MDP | None:
    """Return the model that lists each outcome of a policy's actions, which a kernel can sample.

    Return None if calling the equations at each of `horizon` steps is cheaper.
    """
    equations = mdp.get_reward_equations(_OPERATION)
    mdp.require_unit_steps(_OPERATION)
    states, actions = mdp.states, mdp.actions
    assert isinstance(states, VariableGrid) and isinstance(actions, VariableGrid)
    is_deterministic = policy_table.ndim == 1
    pairs = np.arange(states.size) * actions.size + policy_table if is_deterministic else np.flatnonzero(policy_table)
    pairs = pairs[~np.isin(pairs // actions.size, mdp.terminal)]
    outcome_count = pairs.size * _count_outcomes_per_pair(equations, states)
    is_cheap = outcome_count + states.size * actions.size <= min(_OUTCOMES_PER_STEP * horizon, _MAX_LISTED_OUTCOMES)
    if not is_cheap or not pairs.size or len(equations.stages) > 1 or mdp.dead_ends.size:
        return None
    mdp.require_unchanged_equations(_OPERATION)
    outcomes = enumerate_pair_outcomes(PointEvaluator(equations), states, actions, pairs)
    outcomes = outcomes._replace(reward=mdp.apply_objective_sign(outcomes.reward))
    return build_model_from_outcomes(outcomes, mdp.discount, states, actions, mdp.initial)


def make_equation_sampler(mdp: MDP, rng: np.random.Generator) -> Callable[[Array], TransitionBatch]:
    """Return `make_transition_sampler`'s function. A continuous variable moves to a grid point, as in `mdp`."""
    mdp.require_unchanged_equations(_OPERATION)
    stepper = Stepper(mdp.get_reward_equations(_OPERATION))
    states, actions = mdp.states, mdp.actions
    assert isinstance(states, VariableGrid) and isinstance(actions, VariableGrid)

    def sample_transitions(pairs: Array) -> TransitionBatch:
        state, action = np.divmod(pairs, actions.size)
        uniforms = rng.random((stepper.uniform_count, pairs.size))
        transition = stepper.step(states.get_columns(state), actions.get_columns(action), uniforms)
        columns = list(transition.next_states.values())
        if states.is_continuous:
            interpolation = states.interpolate_columns(columns, np.ones((), np.bool_), clamp=True)
            next_state = interpolation.sample(np.arange(pairs.size), rng)
        else:
            next_state = states.find_indices_from_columns(columns)
        has_ended = np.broadcast_to(False if transition.end_flags is None else transition.end_flags, pairs.shape)
        indices = (column.astype(np.int32) for column in (state, action, np.where(has_ended, state, next_state)))
        state, action, next_state = indices
        rewards = mdp.apply_objective_sign(transition.rewards)
        return TransitionBatch(state, action, rewards, next_state, np.ones(pairs.size), has_ended, ~has_ended)

    return sample_transitions
