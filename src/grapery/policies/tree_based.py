"""Policies over a log's features: a sum of score models or one decision tree, restricted to supported actions.

Every part is plain data or LightGBM's text format, so a policy is stored without pickle.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, is_dataclass
from typing import Any

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.labels import Labels, format_label_preview
from grapery.core.memory import require_memory
from grapery.logs.features import FeatureSchema
from grapery.policies.action_support import ActionSupport, restrict_to_supported
from grapery.policies.actions import sample_actions
from grapery.policies.boosted_trees import (
    PropensityModel,
    TreeScores,
)
from grapery.policies.decision_trees import DecisionNode
from grapery.policies.linear_scores import LinearScores

type ScoreModel = LinearScores | TreeScores


def sum_scores(models: Sequence[ScoreModel], x: Array, action_count: int) -> Array:
    """Return the sum [N, A] of the `models` at the rows `x` [N, D]."""
    return sum((model(x) for model in models), np.zeros((len(x), action_count)))


def compute_boltzmann_policy(scores: Array, prior: Array, beta: float) -> Array:
    """Return prior * exp(beta * scores), normalised. At beta = inf it is greedy, and `prior` breaks ties."""
    shifted = np.where(prior > 0, scores, -np.inf)
    shifted = shifted - shifted.max(1, keepdims=True)
    if beta == math.inf:
        return np.eye(scores.shape[1])[(prior * (shifted == 0)).argmax(1)]
    weights = prior * np.exp(beta * np.where(prior > 0, shifted, 0.0))
    return weights / weights.sum(1, keepdims=True)


@dataclass(frozen=True, eq=False, repr=False)
class FeaturePolicy:
    """A policy over a log's features, as `learn` gives it. It is saved with `save` and read with `load_policy`.

    It takes the action with the best score among those that the log supports for the row. With a finite `beta`, it
    instead tilts the logging policy's probabilities by exp(beta score).

    Attributes:
        action_labels: The actions, in the order of the columns of `probabilities`.
        beta: How sharply the policy prefers the best score. At infinity it always takes the best.
        timed: Whether the policy depends on the step, as it does where the log's episodes have a last stage.
        fitted_on: A fingerprint of the log that it was learned from, by which `evaluate` recognises that log.
    """

    columns: FeatureSchema
    action_labels: Labels
    scores: Sequence[ScoreModel]  # their sum is Q, up to a function of the row
    propensities: PropensityModel
    overlap: ActionSupport
    beta: float = math.inf
    timed: bool = False  # the step is one more column, after the others
    rule: DecisionNode | None = None  # replaces `scores`
    fitted_on: str | None = None
    penalties: Sequence[ScoreModel] = ()  # subtracted from the scores: the cost of each limit times its price
    fill_values: Sequence[tuple[int, float]] = ()  # (column, median) where the log had no missing values to learn from

    def probabilities(self, rows: object, step: int | Array | None = None) -> Array:
        """The probability of each action in each row, as an array [N, A].

        Args:
            rows: A data frame, a mapping from names to columns, or an array with the log's features in order. Other
                columns are ignored, and a label that the log never showed counts as missing. A missing number counts
                as its column's median if the log had no missing value in that column.
            step: For a timed policy, the step counting from 0: one number, or one for each row.
        """
        x = self._encode_rows(rows, step)
        if not len(x):
            return np.empty((0, len(self.action_labels)))
        return compute_boltzmann_policy(self.compute_scores(x), self.compute_prior(x), self.beta)

    def predict_advantages(self, rows: object, step: int | Array | None = None) -> Array:
        """How much more each action is expected to earn than the logging policy's choice, as an array [N, A].

        The columns are in the order of `action_labels`, and the difference of two is the conditional average treatment
        effect (CATE), or uplift. For an action that the log does not support in a row, it is an extrapolation.

        Args:
            rows: Rows as for `probabilities`.
            step: For a timed policy, the step counting from 0: one number, or one for each row.
        """
        if self.rule is not None:
            raise InputError("a decision tree has no action values; call predict_advantages on the full policy")
        x = self._encode_rows(rows, step)
        return self.compute_advantages(x, self.compute_prior(x)) if len(x) else np.empty((0, len(self.action_labels)))

    def _encode_rows(self, rows: object, step: int | Array | None) -> Array:
        x = self.columns.encode_rows(rows)
        if self.timed == (step is None):
            problem = "depends on the step; pass step=, counting from 0" if self.timed else "takes no step; omit step="
            raise InputError(f"this policy {problem}")
        if step is not None:
            if np.shape(step) not in ((), (len(x),)):
                raise InputError(f"step has shape {np.shape(step)}; pass one number, or one for each row")
            x = np.column_stack([x, np.broadcast_to(step, len(x))])
        require_memory(32 * len(x) * len(self.action_labels), "the policy's probabilities", "pass fewer rows at a time")
        for column, value in self.fill_values:
            x[np.isnan(x[:, column]), column] = value
        return x

    def compute_prior(self, x: Array) -> Array:
        """Return the logging policy [N, A] restricted to the supported actions, for encoded rows `x`."""
        propensities = self.propensities(x)
        return restrict_to_supported(propensities, self.overlap.compute_supported_mask(x, propensities))

    def compute_advantages(self, x: Array, prior: Array) -> Array:
        """Return Q minus its mean under `prior`, [N, A], for encoded rows `x`."""
        q = sum_scores(self.scores, x, len(self.action_labels))
        return q - (prior * q).sum(1, keepdims=True)

    def compute_scores(self, x: Array) -> Array:
        """Return the scores [N, A] that the policy maximizes, for encoded rows `x`."""
        action_count = len(self.action_labels)
        if self.rule is not None:
            return np.eye(action_count)[self.rule.predict_actions(x)]
        return sum_scores(self.scores, x, action_count) - sum_scores(self.penalties, x, action_count)

    def act(self, rows: object, step: int | Array | None = None, rng: np.random.Generator | None = None) -> Any:
        """An array with an action for each row, or a single action for a single row.

        Args:
            rows: Rows as for `probabilities`, or one row as a mapping, a record, a pandas series or a vector.
            step: For a timed policy, the step counting from 0: one number, or one for each row.
            rng: The generator to draw with, which matters only if `beta` is finite.
        """
        single_row = _wrap_single_row(rows)
        actions = sample_actions(self.probabilities(rows if single_row is None else single_row, step), rng)
        if single_row is not None:
            return self.action_labels[actions[0]]
        are_numbers = set(map(type, self.action_labels)) in ({int}, {float})
        labels = np.array(self.action_labels) if are_numbers else np.fromiter(self.action_labels, object)
        return labels[actions]

    def __repr__(self) -> str:
        columns = format_label_preview(self.columns.names)
        return f"FeaturePolicy(columns {columns}; actions {format_label_preview(self.action_labels)})"


def _wrap_single_row(rows: Any) -> Any:
    """Return a single row as a table of one row, or None if `rows` is a table already."""
    if hasattr(rows, "columns"):
        return None
    if is_dataclass(rows) or hasattr(rows, "_asdict"):
        rows = rows._asdict() if hasattr(rows, "_asdict") else asdict(rows)
    if isinstance(rows, Mapping) or hasattr(rows, "items"):
        cells = dict(rows.items())
        return None if any(np.ndim(cell) for cell in cells.values()) else {name: [cell] for name, cell in cells.items()}
    return [list(rows)] if np.ndim(rows) == 1 else None
