"""Policies over a log's features in .npz files. Each boosted model is stored in LightGBM's text format.

The boosted models form one list: the propensity model, then a group with one model per action for each `TreeScores`.
Version 2 adds the key "ensemble", which holds the linear models, the penalties and the fill values. Without that key,
there is at most one group, which gives the scores.
"""

from collections.abc import Sequence
from itertools import batched

import numpy as np

from grapery.core.arrays import Array
from grapery.io.files import PathLike
from grapery.io.npz.container import (
    FEATURE_POLICY_FORMAT,
    Header,
    JsonValue,
    deserialize_labels,
    serialize_labels,
    write_npz,
)
from grapery.logs.features import FeatureSchema
from grapery.policies.action_support import ActionSupport, ExcludedRegion
from grapery.policies.boosted_trees import BoostedTrees, DerivedFeatures, PropensityModel, TreeScores
from grapery.policies.decision_trees import DecisionNode, TreeSplit
from grapery.policies.linear_scores import LinearScores, TermBasis
from grapery.policies.tree_based import FeaturePolicy, ScoreModel


def write_feature_policy(policy: FeaturePolicy, path: PathLike) -> None:
    tree_groups = [model for model in (*policy.scores, *policy.penalties) if isinstance(model, TreeScores)]
    models = [policy.propensities.trees, *(model for group in tree_groups for model in group.models)]
    ensemble = {
        "scores": _serialize_score_models(policy.scores),
        "penalties": _serialize_score_models(policy.penalties),
        "fill_values": policy.fill_values,
    }
    arrays = {f"trees{index}": np.frombuffer(model.model_text.encode(), np.uint8) for index, model in enumerate(models)}
    regions = [[region.columns, region.edges, region.excluded_indices] for region in policy.overlap.excluded_regions]
    write_npz(
        path,
        FEATURE_POLICY_FORMAT,
        arrays | {"beta": policy.beta},
        names=policy.columns.names,
        categories=[None if labels is None else serialize_labels(labels) for labels in policy.columns.categories],
        n_state=policy.columns.state_column_count,
        actions=serialize_labels(policy.action_labels),
        offsets=[(model.constant, model.scale) for model in models],
        derived=[
            [model.derived.categorical_columns, model.derived.centre, model.derived.directions] for model in models
        ],
        shares=policy.propensities.action_frequencies,
        overlap=[policy.overlap.min_propensities, regions],
        timed=policy.timed,
        rule=policy.rule and _serialize_rule(policy.rule),
        fitted_on=policy.fitted_on,
        **({} if ensemble == _get_default_ensemble(len(tree_groups)) else {"ensemble": ensemble}),
    )


def deserialize_feature_policy(header: Header, arrays: dict[str, Array]) -> FeaturePolicy:
    categories = tuple(None if labels is None else deserialize_labels(labels) for labels in header["categories"])
    models = []
    for index, (constant, scale) in enumerate(header["offsets"]):
        model_text = arrays[f"trees{index}"].tobytes().decode()
        models.append(BoostedTrees(model_text, constant, scale, DerivedFeatures(*header["derived"][index])))
    propensity_trees, *score_trees = models
    actions = deserialize_labels(header["actions"])
    tree_groups = [TreeScores(group) for group in batched(score_trees, len(actions), strict=True)]
    ensemble = header.get("ensemble") or _get_default_ensemble(len(tree_groups))
    scores, penalties = (
        [tree_groups.pop(0) if stored is None else _deserialize_linear_scores(stored) for stored in ensemble[key]]
        for key in ("scores", "penalties")
    )
    min_propensities, stored_regions = header["overlap"]
    regions = [
        ExcludedRegion(columns=columns, edges=edges, excluded_indices=indices)
        for columns, edges, indices in stored_regions
    ]
    return FeaturePolicy(
        FeatureSchema(tuple(header["names"]), categories, header["n_state"]),
        actions,
        scores,
        PropensityModel(propensity_trees, header["shares"]),
        ActionSupport(min_propensities, regions),
        float(arrays["beta"]),
        header["timed"],
        header["rule"] and _deserialize_rule(header["rule"]),
        header["fitted_on"],
        penalties,
        ensemble["fill_values"],
    )


def _get_default_ensemble(tree_group_count: int) -> JsonValue:
    return {"scores": [None] * tree_group_count, "penalties": [], "fill_values": ()}


def _serialize_score_models(models: Sequence[ScoreModel]) -> JsonValue:
    """Return each linear model's fields, and None for each group of boosted models."""
    return [
        None
        if isinstance(model, TreeScores)
        else {
            "ramps": model.basis.ramps,
            "indicators": model.basis.indicators,
            "products": model.basis.products,
            "intercepts": model.intercepts.tolist(),
            "slopes": model.slopes.tolist(),
            "scale": model.scale,
            "logistic": model.is_logistic,
        }
        for model in models
    ]


def _deserialize_linear_scores(stored: JsonValue) -> LinearScores:
    basis = TermBasis(ramps=stored["ramps"], indicators=stored["indicators"], products=stored["products"])
    intercepts = np.array(stored["intercepts"], float)
    slopes = np.array(stored["slopes"], float).reshape(basis.term_count, intercepts.size)
    return LinearScores(basis, intercepts, slopes, stored["scale"], stored["logistic"])


def _serialize_rule(rule: DecisionNode) -> JsonValue:
    """Return the decision tree as nested lists: [action, split or None, branches]."""
    split = rule.split
    stored_split = split and [split.column, split.threshold, split.codes, split.matches_missing, split.description]
    return [rule.action, stored_split, [_serialize_rule(branch) for branch in rule.branches]]


def _deserialize_rule(stored: JsonValue) -> DecisionNode:
    action, stored_split, branches = stored
    if stored_split is None:
        return DecisionNode(action=action)
    column, threshold, codes, matches_missing, description = stored_split
    split = TreeSplit(
        column=column, threshold=threshold, codes=codes, matches_missing=matches_missing, description=description
    )
    return DecisionNode(action=action, split=split, branches=[_deserialize_rule(branch) for branch in branches])
