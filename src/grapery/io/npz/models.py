"""Models in .npz files: either the arguments of `MDP` as named arrays, or the formats that `save` writes."""

from collections.abc import Mapping

import numpy as np

from grapery.core.array_validation import validate_finite
from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.labels import GridLayout, to_builtin
from grapery.io.files import PathLike
from grapery.io.named_arrays import build_model_from_arguments, extract_model_arguments
from grapery.io.npz.container import (
    FACTORED_MODEL_FORMAT,
    MODEL_FORMAT,
    Header,
    deserialize_labels,
    read_npz,
    serialize_labels,
    translate_corruption_errors,
    write_npz,
)
from grapery.io.npz.factored_models import deserialize_factored_model, serialize_factors
from grapery.models.mdp import MDP, build_model_from_outcomes
from grapery.models.outcomes import OutcomeList
from grapery.models.semi_markov import ExponentialTiming, parse_durations, validate_interest


def read_model_npz(
    path: PathLike,
    discount: float | None,
    keys: Mapping[str, str] | None = None,
    layout: str = "SAS",
    minimize: bool = False,
) -> MDP:
    header, arrays = read_npz(path, [MODEL_FORMAT, FACTORED_MODEL_FORMAT])
    if not header:
        return build_model_from_arguments(extract_model_arguments(arrays, path, keys, minimize), discount, layout)
    if keys or layout != "SAS" or (minimize and not header.get("minimize")):
        raise InputError(f"{path} was saved by grapery and describes itself; omit keys, layout and minimize")
    with translate_corruption_errors(path):
        if header["format"] == FACTORED_MODEL_FORMAT:
            mdp = deserialize_factored_model(header, arrays)
        else:
            mdp = _deserialize_sparse_model(header, arrays)
            mdp.grid_layout = header["grid"] and GridLayout(*map(to_builtin, header["grid"]))  # type: ignore[arg-type]
            mdp.has_averaged_rewards = bool(header.get("random_rewards"))
            mdp.has_merged_rewards = bool(header.get("merged_rewards"))
        _restore_optional_fields(mdp, header, arrays)
    return mdp.with_discount(discount)


def write_model_npz(mdp: MDP, path: PathLike) -> None:
    if mdp.factors is None:
        format_name = MODEL_FORMAT
        arrays = _serialize_sparse_model(mdp)
        metadata: Header = {"grid": mdp.grid_layout and [mdp.grid_layout.shape, mdp.grid_layout.moves]}
        if mdp.has_averaged_rewards:  # a model from equations with an end flag
            metadata["random_rewards"] = True
        if mdp.has_merged_rewards:
            metadata["merged_rewards"] = True
    else:
        format_name = FACTORED_MODEL_FORMAT
        arrays, metadata = serialize_factors(mdp.factors, mdp.initial)
    arrays["durations"] = None if mdp.timing is None else mdp.durations
    arrays["counts"] = mdp.counts
    if isinstance(mdp.timing, ExponentialTiming):
        metadata["interest"] = mdp.timing.interest
    write_npz(
        path,
        format_name,
        arrays,
        discount=mdp.discount,
        minimize=mdp.minimize,
        states=serialize_labels(mdp.states),
        actions=serialize_labels(mdp.actions),
        **metadata,
    )


def _restore_optional_fields(mdp: MDP, header: Header, arrays: dict[str, Array]) -> None:
    """Set the transition counts of an empirical model, and the timing of a semi-Markov model (from version 2)."""
    if "counts" in arrays:
        mdp.counts = np.abs(validate_finite(arrays["counts"], "counts", mdp.dynamics.shape, "[S, A]"))
    if "durations" in arrays or "interest" in header:
        mdp.timing = parse_durations(arrays["durations"], mdp)
    if "interest" in header:
        mdp.timing = ExponentialTiming(mdp.durations, validate_interest(header["interest"]))


def _serialize_sparse_model(mdp: MDP) -> dict[str, Array | None]:
    """Return a CSR matrix with expected rewards, or a list of outcomes if each outcome has its own reward."""
    arrays: dict[str, Array | None] = {"initial": mdp.initial, "terminal": mdp.terminal}
    if mdp.rewards_vary_by_outcome:
        outcomes = mdp.outcomes
        return arrays | {
            "pair": outcomes.pair,
            "next_state": outcomes.next_state,
            "probability": outcomes.probability,
            "reward": mdp.apply_objective_sign(outcomes.reward),
            "terminated": outcomes.terminated,
        }
    matrix = mdp.transitions
    return arrays | {
        "data": matrix.data,
        "indices": matrix.indices,
        "indptr": matrix.indptr,
        "rewards": mdp.apply_objective_sign(mdp.rewards),
        "termination": mdp.dynamics.to_sparse().termination,
    }


def _deserialize_sparse_model(header: Header, arrays: dict[str, Array]) -> MDP:
    from scipy.sparse import csr_array

    states = deserialize_labels(header["states"])
    actions = deserialize_labels(header["actions"])
    shape = (len(states) * len(actions), len(states))
    if "pair" in arrays:
        outcomes = OutcomeList(
            pair=arrays["pair"],
            next_state=arrays["next_state"],
            probability=arrays["probability"],
            reward=arrays["reward"],
            terminated=arrays["terminated"],
        )
        _validate_outcome_indices(outcomes, shape)
        return build_model_from_outcomes(
            outcomes, header["discount"], states, actions, arrays["initial"], header["minimize"]
        )
    return MDP(
        csr_array((arrays["data"], arrays["indices"], arrays["indptr"]), shape),
        arrays["rewards"],
        header["discount"],
        terminal=np.isin(np.arange(len(states)), arrays["terminal"]),
        initial=arrays["initial"],
        termination=arrays.get("termination"),
        states=states,
        actions=actions,
        minimize=header["minimize"],
    )


def _validate_outcome_indices(outcomes: OutcomeList, shape: tuple[int, int]) -> None:
    """Kernels use these indices without bounds checks."""
    if {column.shape for column in outcomes} != {(outcomes.pair.size,)}:
        raise ValueError("its outcomes' arrays differ in length")
    for indices, count in zip((outcomes.pair, outcomes.next_state), shape, strict=True):
        if indices.dtype.kind != "i" or ((indices < 0) | (indices >= count)).any():
            raise ValueError("an index is out of range")
