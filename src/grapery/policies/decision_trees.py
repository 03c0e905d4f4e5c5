"""Decision trees that map a row of features to an action."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from grapery.core.arrays import Array
from grapery.core.labels import Labels

_INDENT = "    "


class TreeSplit(NamedTuple):
    """The test `column <= threshold`, or without a threshold `column in codes`. NaN gives `matches_missing`."""

    column: int
    threshold: float | None
    codes: Sequence[int]
    matches_missing: bool
    description: str

    def match_rows(self, x: Array) -> Array:
        values = x[:, self.column]
        matches = np.isin(values, self.codes) if self.threshold is None else values <= self.threshold
        return np.where(np.isnan(values), self.matches_missing, matches)


class DecisionNode(NamedTuple):
    """A node of a decision tree: a leaf with an `action`, or a `split` with two `branches`."""

    action: int
    split: TreeSplit | None = None
    branches: Sequence[Any] = ()  # the nodes for the rows that match the split, and for the others

    def predict_actions(self, x: Array) -> Array:
        if self.split is None:
            return np.full(len(x), self.action)
        if_true, if_false = (branch.predict_actions(x) for branch in self.branches)
        return np.where(self.split.match_rows(x), if_true, if_false)

    def format_lines(self, actions: Labels) -> Iterator[str]:
        if self.split is None:
            yield f"take {actions[self.action]!r}"
            return
        for heading, branch in zip((f"if {self.split.description}:", "else:"), self.branches, strict=True):
            yield heading
            yield from (_INDENT + line for line in branch.format_lines(actions))
