"""Error bounds at discount 1 for models with plateaus: many connected states with nearly equal values.

On a plateau, a policy can take astronomically many steps at no measurable cost, so no margin can be added to each step.
Merging each plateau into one state can only raise the values, so it gives an upper bound, and a tight one. The lower
bound is the value of one policy.
"""

from collections.abc import Iterator

import numpy as np

from grapery.core.arrays import UNIT_ROUNDOFF, Array
from grapery.linalg.graph import find_strongly_connected_components
from grapery.linalg.ragged_model import RaggedModel, merge_states
from grapery.models.end_components import find_end_components
from grapery.solvers.decomposition.quotient import QuotientModel, build_quotient
from grapery.solvers.decomposition.solver import DecompositionSolver, allocate_unassigned_policy
from grapery.solvers.shortest_path.error_bounds import (
    TIGHT_BOUND_RTOL,
    CoefficientErrorBounds,
    ValueEnclosure,
    is_within_rtol,
    iterate_enclosures,
    select_tighter_enclosure,
)

# A plateau's width is the largest difference in value that a transition inside it may have.
_WIDTH_PER_TARGET_ERROR = 1 / 256
_MIN_WIDTH_IN_ROUNDOFFS = 300
_MAX_WIDTH_RTOL = 1e-8  # of the largest value
_MAX_COST_RTOL = 1e-12  # of the largest |reward|, for a row inside a plateau


def iterate_plateau_bounds(
    quotient: QuotientModel, estimate: ValueEnclosure, coefficient_errors: CoefficientErrorBounds, target_error: float
) -> Iterator[ValueEnclosure]:
    """Yield enclosures for the policy of `estimate`, from narrow plateaus of its values and then from wide ones."""
    max_abs_value = float(np.abs(estimate.values).max())
    min_width = _MIN_WIDTH_IN_ROUNDOFFS * coefficient_errors.roundoff * max_abs_value
    max_width = _MAX_WIDTH_RTOL * max_abs_value
    first_width = float(np.clip(_WIDTH_PER_TARGET_ERROR * target_error, min_width, max_width))
    evaluation = None
    for width in dict.fromkeys([first_width, max_width]):
        upper = _compute_upper_bound(quotient, estimate.values, width, coefficient_errors)
        if upper is None:
            continue
        evaluation = evaluation or _evaluate_policy(quotient, estimate.policy, coefficient_errors)
        if evaluation is None:
            return
        error = max(float((upper - evaluation.values).max()), evaluation.error) + 4 * UNIT_ROUNDOFF * max_abs_value
        yield ValueEnclosure(evaluation.values, error, estimate.policy)


def _compute_upper_bound(
    quotient: QuotientModel, v: Array, width: float, coefficient_errors: CoefficientErrorBounds
) -> Array | None:
    """Return an upper bound [S] from merging the plateaus of `v`, or None if there are none or no bound is proved."""
    model = quotient.model
    rewards = quotient.rewards
    max_cost = min(width, _MAX_COST_RTOL * float(np.abs(rewards).max()))
    low_cost_rows = (rewards <= 0) & (rewards >= -max_cost) & (model.termination_probability == 0)
    if not low_cost_rows.any():
        return None
    representative = _find_plateaus(model, low_cost_rows, v, width)
    order = np.arange(v.size, dtype=np.uint32)
    merged, rewards, original_rows, state_map, positive_loop = merge_states(
        model.graph, model.termination_probability, rewards, order, representative
    )
    has_plateaus = merged.row_offsets.size < model.row_offsets.size
    if not has_plateaus or positive_loop >= 0:
        return None

    # Merging can create zero-reward end components, which must be merged too.
    components = find_strongly_connected_components(merged.graph)
    zero_reward_rows = (rewards == 0) & (merged.termination_probability == 0)
    representative = find_end_components(merged.graph, zero_reward_rows, components).representative
    coarse = build_quotient(merged.graph, rewards, merged.termination_probability, components, representative)
    if coarse.positive_loop >= 0:
        return None
    solver = DecompositionSolver(coarse.model, coarse.component_offsets)
    coarse_errors = coefficient_errors.select_rows(original_rows[coarse.original_rows])
    enclosure = _find_tightest_enclosure(solver, coarse.rewards, coarse_errors, width)
    return None if enclosure is None else enclosure.values[coarse.state_map][state_map] + enclosure.error


def _evaluate_policy(
    quotient: QuotientModel, policy: Array, coefficient_errors: CoefficientErrorBounds
) -> ValueEnclosure | None:
    _, rows, termination_probability, exit_probability = quotient.model
    row_offsets = np.arange(policy.size + 1, dtype=np.uint32)
    chain = RaggedModel(
        row_offsets, rows.select(policy).pack(), termination_probability[policy], exit_probability[policy]
    )
    solver = DecompositionSolver(chain, quotient.component_offsets)
    return _find_tightest_enclosure(solver, quotient.rewards[policy], coefficient_errors.select_rows(policy), 0.0)


def _find_tightest_enclosure(
    solver: DecompositionSolver, rewards: Array, coefficient_errors: CoefficientErrorBounds, target_error: float
) -> ValueEnclosure | None:
    """Return the best of `iterate_enclosures`, stopping at `target_error`, or None if none has a finite error."""
    best = None
    policy = allocate_unassigned_policy(solver.model)
    for enclosure in iterate_enclosures(solver, rewards, coefficient_errors, policy, target_error):
        best = select_tighter_enclosure(best, enclosure)
        if best.error <= target_error or is_within_rtol(best, TIGHT_BOUND_RTOL / 10):
            break
    return best if best and best.error < np.inf else None


def _find_plateaus(model: RaggedModel, row_mask: Array, v: Array, width: float) -> Array:
    """Return each state's representative: the first state linked to it by rows that change v by at most `width`.

    Only the rows in `row_mask` count.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    entry_rows = np.repeat(np.arange(row_mask.size), model.rows.stop - model.rows.start)
    sources = model.graph.compute_row_states()[entry_rows]
    successors = model.rows.columns
    is_flat_row = row_mask.copy()
    is_flat_row[entry_rows[np.abs(v[sources] - v[successors]) > width]] = False
    is_edge = is_flat_row[entry_rows]
    edges = coo_array((model.rows.data[is_edge], (sources[is_edge], successors[is_edge])), (v.size, v.size))
    _, labels = connected_components(edges, directed=False)
    _, first_states, plateau_indices = np.unique(labels, return_index=True, return_inverse=True)
    return first_states[plateau_indices].astype(np.uint32)
