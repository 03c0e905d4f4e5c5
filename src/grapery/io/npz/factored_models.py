"""Models from equations in .npz files. The file holds their factors, and no code."""

from dataclasses import replace

import numpy as np

from grapery.core.array_validation import MAX_REWARD
from grapery.core.arrays import UNIT_ROUNDOFF, Array, make_read_only
from grapery.core.grid import VariableGrid
from grapery.io.npz.container import Header, deserialize_labels
from grapery.linalg.sparse import SparseRows, wrap_csr_arrays
from grapery.models.equations.constraints import LegalFunction
from grapery.models.equations.dynamics import create_dynamics
from grapery.models.equations.factors import (
    EMPTY_ROW,
    ModelFactors,
    TransitionFactor,
    count_grid_points,
    find_first_point,
    list_tensor_axes,
)
from grapery.models.mdp import MDP, build_model_from_factors

_ROW_SUM_TOLERANCE = 1e-9
# The least `reward_roundoff` of a mean over a shock. It is the default test for the key "random_rewards".
_MIN_EXPECTATION_ROUNDOFF = 12 * UNIT_ROUNDOFF
_MAX_REWARD_TERM = 1e6 * MAX_REWARD  # a stored term may be a sum of terms that were each in range


def serialize_factors(factors: ModelFactors, initial: Array) -> tuple[dict[str, Array | None], Header]:
    """Return the arrays and the header fields. A uniform start distribution is not stored."""
    arrays = {"terminal": factors.terminal}
    if np.ptp(initial):
        start_indices = np.flatnonzero(initial)
        arrays |= {"starts": start_indices, "initial": initial[start_indices]}
    arrays |= {f"reward{index}": table for index, table in enumerate(factors.rewards)}
    if factors.states.is_continuous:
        arrays |= {f"legal{index}": mask for index, mask in enumerate(factors.legal_masks)}
    for index, factor in enumerate([*factors.transitions, *factors.intermediate_factors]):
        arrays[f"choice{index}"] = factor.row_indices
        if (rows := factor.rows) is not None:
            arrays[f"indptr{index}"] = np.append(rows.start, rows.stop[-1])
            arrays[f"indices{index}"] = rows.columns
            arrays[f"data{index}"] = rows.data
    metadata: Header = {
        "factors": [{"targets": factor.targets, "roundoff": factor.roundoff} for factor in factors.transitions],
        "reward_terms": len(factors.rewards),
        "reward_roundoff": factors.reward_roundoff,
        "cancelled": factors.cancellation_bound,
        "adjustment": factors.row_adjustment,
    }
    if factors.has_random_rewards != (factors.reward_roundoff >= _MIN_EXPECTATION_ROUNDOFF):  # from version 3
        metadata["random_rewards"] = factors.has_random_rewards
    if factors.legal_function is not None and not factors.legal_function.is_convex:
        metadata["nonconvex"] = True
    if factors.intermediate_factors:  # from version 3
        metadata["intermediate_shape"] = factors.intermediate_shape
        metadata["intermediate_factors"] = [
            {"sources": factor.sources, "targets": factor.targets, "roundoff": factor.roundoff}
            for factor in factors.intermediate_factors
        ]
    return arrays, metadata


def deserialize_factored_model(header: Header, arrays: dict[str, Array]) -> MDP:
    """Return the model. Raises ValueError or KeyError if the file is inconsistent."""
    states = deserialize_labels(header["states"])
    actions = deserialize_labels(header["actions"])
    if not (isinstance(states, VariableGrid) and isinstance(actions, VariableGrid)):
        raise ValueError("its states or actions have no axes")
    factors = ModelFactors(
        states,
        actions,
        [_deserialize_factor(metadata, arrays, index) for index, metadata in enumerate(header["factors"])],
        [_require_dtype(arrays[f"reward{index}"], np.float64) for index in range(header["reward_terms"])],
        _require_dtype(arrays["terminal"], np.bool_) if "terminal" in arrays else None,
        reward_roundoff=abs(float(header["reward_roundoff"])),
        cancellation_bound=abs(float(header["cancelled"])),
        row_adjustment=abs(float(header["adjustment"])),
        legal_function=LegalFunction(None, states, actions) if header.get("nonconvex") else None,
        legal_masks=[_require_dtype(array, np.bool_) for name, array in arrays.items() if name.startswith("legal")],
        has_random_rewards=bool(header.get("random_rewards", header["reward_roundoff"] >= _MIN_EXPECTATION_ROUNDOFF)),
        intermediate_shape=tuple(map(int, header.get("intermediate_shape", ()))),
        intermediate_factors=[
            _deserialize_factor(metadata, arrays, index)._replace(sources=tuple(map(int, metadata["sources"])))
            for index, metadata in enumerate(header.get("intermediate_factors", ()), len(header["factors"]))
        ],
    )
    _validate_factors(factors)
    initial = np.bincount(arrays["starts"], arrays["initial"], len(states)) if "starts" in arrays else None
    return build_model_from_factors(factors, header["discount"], initial, header["minimize"])


def _deserialize_factor(metadata: Header, arrays: dict[str, Array], index: int) -> TransitionFactor:
    rows = None
    if f"data{index}" in arrays:
        rows = wrap_csr_arrays(
            _require_dtype(arrays[f"indptr{index}"], np.uint32).ravel(),
            _require_dtype(arrays[f"indices{index}"], np.uint32).ravel(),
            _require_dtype(arrays[f"data{index}"], np.float64).ravel(),
        )
    targets = tuple(map(int, metadata["targets"]))
    row_indices = _require_dtype(arrays[f"choice{index}"], np.int32)
    return TransitionFactor(targets, row_indices, rows, abs(float(metadata["roundoff"])))


def _require_dtype(array: Array, dtype: type) -> Array:
    """Return the array, contiguous and read-only."""
    if array.dtype != dtype:
        raise ValueError(f"an array holds {array.dtype}")
    return make_read_only(np.ascontiguousarray(array))


def _validate_factors(factors: ModelFactors) -> None:
    """Kernels use these tables as indices without bounds checks, and the error bounds rely on the row sums."""
    state_axis_count = len(factors.states.axes)
    row_index_tables = [factor.row_indices for factor in factors.transitions]
    nonterminal_masks = [] if factors.terminal is None else [~factors.terminal]
    for table in (*row_index_tables, *factors.rewards, *factors.legal_masks, *nonterminal_masks):
        if any(length not in (1, full) for length, full in zip(table.shape, factors.pair_shape, strict=True)):
            raise ValueError("a table does not fit the axes")
    _validate_axes(factors)
    if not factors.rewards or any(max(mask.shape[state_axis_count:]) > 1 for mask in nonterminal_masks):
        raise ValueError("it lacks rewards, or its terminal states depend on the action")
    if not all(((np.abs(table) <= _MAX_REWARD_TERM) | np.isneginf(table)).all() for table in factors.rewards):
        raise ValueError("a reward is not a number")
    active_masks = [*(table > -np.inf for table in factors.rewards), *nonterminal_masks]
    for factor in factors.transitions:
        _validate_indices(factor, factors.count_columns(factor))
        if factor.rows is None and len(factor.targets) != 1:
            raise ValueError("an index is out of range")
        has_empty_row = factor.rows is not None and (factor.row_indices == EMPTY_ROW).any()
        if has_empty_row and find_first_point([factor.row_indices == EMPTY_ROW, *active_masks]):
            raise ValueError("a legal action has no row")
    for factor in factors.intermediate_factors:
        _validate_indices(factor, factors.count_columns(factor))
    if factors.intermediate_factors:
        _validate_total_probabilities(factors)


def _validate_axes(factors: ModelFactors) -> None:
    """Check that each axis is drawn once, before it is read, and that the factors lead to the next state."""
    lengths = factors.axis_lengths
    drawn_axes = factors.target_axes
    for factor in reversed(factors.intermediate_factors):
        is_ordered = len(set(factor.sources).intersection(drawn_axes)) == len(factor.sources)
        if not is_ordered or factor.row_indices.shape != (count_grid_points(factor.sources, lengths),):
            raise ValueError("a table does not fit the axes")
        drawn_axes += factor.targets
    are_axes_valid = min(lengths) > 0 and len(set(drawn_axes).intersection(range(len(lengths)))) == len(drawn_axes)
    final_axes = list_tensor_axes(factors.intermediate_factors, range(len(factors.states.axes)))[-1]
    if not are_axes_valid or sorted(final_axes) != factors.target_axes:
        raise ValueError("its factors do not cover the state variables")


def _validate_total_probabilities(factors: ModelFactors) -> None:
    """Check that no legal action leads to an empty row of an intermediate factor."""
    penalties = [make_read_only(np.where(table > -np.inf, 0.0, -np.inf)) for table in factors.rewards]
    dynamics = create_dynamics(replace(factors, rewards=penalties), 1.0)
    min_totals = -dynamics.compute_greedy_backup(np.full(factors.states.size, -1.0))[0]
    if (min_totals[~factors.build_terminal_mask()] < 1 - _ROW_SUM_TOLERANCE).any():
        raise ValueError("a legal action has no row")


def _validate_indices(factor: TransitionFactor, column_count: int) -> None:
    index_limit = column_count if factor.rows is None else factor.rows.start.size
    if not (factor.row_indices.min() >= 0 and factor.row_indices.max() < index_limit):
        raise ValueError("an index is out of range")
    if factor.rows is not None:
        _validate_distributions(factor.rows, column_count)


def _validate_distributions(rows: SparseRows, column_count: int) -> None:
    """Check that the first row is empty, and that every other row is a probability distribution."""
    are_offsets_valid = (
        rows.stop[EMPTY_ROW] == 0 and (rows.start[1:] < rows.stop[1:]).all() and rows.stop[-1] <= rows.data.size
    )
    if not (are_offsets_valid and 0 < rows.columns.size == rows.data.size and rows.columns.max() < column_count):
        raise ValueError("an index is out of range")
    row_sums = np.add.reduceat(rows.data[: rows.stop[-1]], rows.start[1:]) if rows.start.size > 1 else np.ones(1)
    if not (rows.data.min() >= 0 and np.abs(row_sums - 1).max() <= _ROW_SUM_TOLERANCE):
        raise ValueError("a row does not sum to 1")
