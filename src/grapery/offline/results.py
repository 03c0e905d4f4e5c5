"""A policy's value from a log, with an interval and a diagnosis."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from grapery.core.arrays import Array
from grapery.core.display import DisplayableResult
from grapery.io.dataframes import gather_label_objects, to_dataframe
from grapery.io.files import PathLike
from grapery.offline.estimation import PairedEstimate
from grapery.offline.intervals import compute_effective_size
from grapery.offline.ranges import Interval


class Estimate(DisplayableResult):
    """The result of `evaluate` on a log: an off-policy estimate of a policy's value, with a confidence interval.

    Attributes:
        value: The estimated value, on average over the log's start states.
        gain: `value` less the baseline's value on the same rows, or None if no baseline was given.
        held_out: Whether the policy was learned from this log, so that the estimate is from rows that it had not seen.
        confidence: The confidence level of both intervals.
        values: The model's value of each state [S], in the order of `states`, or of each row if the log has features.
            Importance weights do not correct these.
        q: The model's action values [S, A], in the order of `states` and `actions`, or [N, A] with features.
        value_range: The least and the most that an action without data is taken to be worth.
        behavior_estimated: Whether the propensities were estimated, because the log has no `behavior_prob`.
        method: The estimator, with its defaults filled in.
        discount: The discount that was used.
        seed: The seed, which repeats the result when it is given to `evaluate`.
        log: The rows that the estimate is from.
        states: The log's state labels.
        actions: The log's action labels, and any others that the policy takes.
    """

    JSON_FIELDS = (
        "value",
        "interval",
        "gain",
        "gain_interval",
        "held_out",
        "confidence",
        "support_bounds",
        "plausible_bounds",
        "unsupported",
        "effective_sample_size",
        "largest_weight",
        "value_range",
        "method",
        "notes",
        "discount",
        "seed",
        "behavior_estimated",
        "states",
        "actions",
        "values",
        "advantages",
    )

    def __init__(
        self, result: PairedEstimate, confidence: float, held_out: bool = False, end_summary: str | None = None
    ) -> None:
        self._estimate = result.policy
        self._gain = result.gain
        self._end_summary = end_summary  # of the log before a horizon was applied
        problem = result.policy.problem
        self.method = result.method
        self.log = problem.original_log
        self.states = self.log.states
        self.actions = result.actions
        self.discount = problem.discount
        self.seed = problem.seed
        self.value_range = problem.value_range
        self.confidence = confidence
        self.held_out = held_out
        self.behavior_estimated = self.log.behavior_prob is None
        self.value = result.policy.value
        self.gain = None if result.gain is None else result.gain.value
        self.values = result.v
        self.q = result.q

    @property
    def advantages(self) -> Array:
        """`q` less `values`: how much better each action is than following the policy."""
        return self.q - self.values[:, None]

    @property
    def unsupported(self) -> float:
        """The fraction of the policy's discounted decisions that are outside the overlap, where the log has no data."""
        return self._estimate.support.fraction

    @property
    def support_bounds(self) -> Interval:
        """The estimate if every unsupported action were worth the least, or the most, of `value_range`."""
        return self._estimate.shift_value(self._estimate.support.worst)

    @property
    def plausible_bounds(self) -> Interval:
        """As `support_bounds`, but an action that is missing only by chance is taken to be near its state's others."""
        return self._estimate.identified_bounds

    @cached_property
    def interval(self) -> Interval:
        """The confidence interval for `value`, as `(low, high)`. Any resampling is done when this is first read."""
        return self._estimate.compute_interval(self.confidence)

    @cached_property
    def gain_interval(self) -> Interval | None:
        """The paired confidence interval for `gain`, or None if no baseline was given."""
        return None if self._gain is None else self._gain.compute_interval(self.confidence)

    @property
    def largest_weight(self) -> float:
        """The largest importance weight, which is an episode's product of probability ratios."""
        return float(self._estimate.episode_weights.max())

    @property
    def effective_sample_size(self) -> float:
        """How many of the policy's own episodes the log is worth to importance sampling."""
        return compute_effective_size(self._estimate.episode_weights)

    @property
    def notes(self) -> dict[str, str]:
        """What the estimate rests on, and what its checks found."""
        problem = self._estimate.problem
        notes = (self._gain or self._estimate).notes | {
            "independent": f"{problem.clusters.size:,} {problem.clusters.name}"
        }
        if problem.is_time_indexed:
            notes["stages"] = f"values depend on the step, of which there are {self.log.step.max() + 1:,}"
        if np.ptp(self.log.reward) == 0:
            notes["rewards"] = "are all alike, so the log cannot show how far they vary; say that with value_range"
        if self.held_out:
            notes["held out"] = (
                "the policy was learned from this log, so each part is judged by what the ones before taught"
            )
        return notes

    def to_frame(self, library: str = "pandas") -> Any:
        """Each state's value, or each row's if the log has features, in a frame of `library`: "pandas" or "polars"."""
        codes = self.log.state if self.log.features is not None else np.arange(len(self.states))
        return to_dataframe({"state": gather_label_objects(self.states, codes), "value": self.values}, library)

    def plot(self, path: PathLike | None = None) -> Any:
        """A Matplotlib figure of the value and its interval, which is also written to `path` if one is given."""
        return Comparison([self]).plot(path)

    def format_headlines(self) -> dict[str, str]:
        """The summary's lines for the value and the gain."""
        lines = {"value": f"{self.value:.6g}, {format_interval(self.interval, self.confidence)}"}
        if self.gain_interval is not None:
            lines["gain"] = (
                f"{self.gain:+.4g} over the baseline, {format_interval(self.gain_interval, self.confidence, '+')}"
            )
        return lines

    def format_diagnostics(self) -> dict[str, str]:
        """The summary's lines on the log, the importance weights and the overlap."""
        lines = self.log.summarize() | {
            "weights": f"largest {self.largest_weight:.3g}; effective sample size {self.effective_sample_size:,.1f}",
            "support": f"{self.unsupported:.2%} of the policy's visits are unsupported by the log",
        }
        if self._end_summary is not None:
            lines["ends"] = self._end_summary
        if self.unsupported:
            template = "{:.4g} to {:.4g}, if those visits are worth from {:.4g} to {:.4g}; if not, pass value_range"
            lines["bounds"] = template.format(*self.support_bounds, *self.value_range)
        return lines

    def summarize(self) -> dict[str, str]:
        method = {"method": f"{self.method!r}, discount {self.discount:g}, seed {self.seed}"}
        return self.format_headlines() | method | self.format_diagnostics() | self.notes


def format_interval(interval: Interval, confidence: float, sign: str = "") -> str:
    """Return the interval with enough digits to distinguish its ends, and at least four."""
    digits = next((n + 1 for n in range(3, 15) if f"{interval[0]:.{n}g}" != f"{interval[1]:.{n}g}"), 4)
    low, high = (f"{end + 0.0:{sign}.{digits}g}" for end in interval)
    return f"{100 * confidence:g}% interval {low} to {high}"


@dataclass(repr=False, eq=False)
class Comparison(DisplayableResult):
    """The result of `evaluate` on a log with a list of methods, or with "all".

    Attributes:
        estimates: An `Estimate` for each method, in order.
    """

    JSON_FIELDS = ("estimates",)

    estimates: list[Estimate]

    def summarize(self) -> dict[str, str]:
        headlines = {
            repr(estimate.method): "; ".join(estimate.format_headlines().values()) for estimate in self.estimates
        }
        return headlines | self.estimates[0].format_diagnostics() | self.estimates[0].notes

    def plot(self, path: PathLike | None = None) -> Any:
        """A Matplotlib figure of each value and interval, which is also written to `path` if one is given."""
        from grapery.plotting import plot_intervals

        rows = {repr(estimate.method): (estimate.value, *estimate.interval) for estimate in self.estimates}
        return plot_intervals(rows, f"value, with its {self.estimates[0].confidence:.0%} interval", path)
