"""The result of `simulate`."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from grapery.core.array_validation import to_float_array
from grapery.core.arrays import Array
from grapery.core.display import DisplayableResult
from grapery.core.validation import require_number
from grapery.io.dataframes import shorten_variable_names, to_dataframe
from grapery.io.files import PathLike
from grapery.simulation.equations.estimates import (
    compute_cvar_interval,
    compute_interval,
    compute_quantile_interval,
    describe_equal_returns,
)

_MAX_PLOTTED_VARIABLES = 11
_PANEL_COLUMN_COUNT = 3
_BIN_COUNT = 40


@dataclass(repr=False, eq=False, kw_only=True)
class Simulation(DisplayableResult):
    """The simulated episodes of a policy, as `simulate` gives them. All numbers are in the model's units.

    Attributes:
        value: The mean of `returns`.
        interval: The 95% confidence interval for it, which is asymmetric if `returns` is skewed.
        returns: [episodes]: each episode's discounted sum of rewards or costs, or their average for each step.
        outputs: [episodes] for each named output, by the same criterion.
        baseline_returns: `returns` of the baseline, on the same random numbers. None without a baseline.
        improvement: How much better the policy is than the baseline, so that a positive number is better.
        improvement_interval: The paired 95% confidence interval for that.
        criterion: "discounted", "total" or "average".
        minimize: Whether the returns are costs.
        horizon: The number of steps that were counted, at most.
        warmup: The number of steps before those.
        truncated: How many episodes `horizon` cut short. It is 0 for an average.
        seed: The seed that repeats these episodes.
    """

    JSON_FIELDS: ClassVar[tuple[str, ...]] = (
        *("value", "interval", "improvement", "improvement_interval", "criterion", "minimize", "horizon", "warmup"),
        *("truncated", "seed", "returns", "outputs"),
    )

    value: float
    interval: tuple[float, float]
    returns: Array
    outputs: dict[str, Array]
    baseline_returns: Array | None = None
    improvement: float | None = None
    improvement_interval: tuple[float, float] | None = None
    criterion: str
    minimize: bool
    horizon: int
    warmup: int
    truncated: int
    seed: int
    records: dict[str, Array]  # the columns of the paths, in order of episode and step; empty without record=True

    def quantile(self, probability: ArrayLike) -> Any:
        """The quantile of `returns` at a probability, or an array of them for several."""
        probabilities = to_float_array(probability, "probability")
        for number in probabilities.flat:
            require_number("probability", number, 0, 1)
        return np.quantile(self.returns, probabilities)

    def quantile_interval(self, probability: float) -> tuple[float, float]:
        """The 95% confidence interval for a quantile. An end is infinite if too few episodes lie beyond it."""
        return compute_quantile_interval(self.returns, require_number("probability", probability, 0, 1))

    def cvar(self, level: float = 0.95) -> float:
        """The conditional value at risk: the mean of the worst `1 - level` of `returns`.

        The worst are the highest costs, or the lowest rewards.
        """
        tail_count = (1 - require_number("level", level, 0, 1, "[)")) * self.returns.size
        worst_first = np.sort(self.returns)[:: -1 if self.minimize else 1]
        weights = np.clip(tail_count - np.arange(self.returns.size), 0, 1)
        return float(weights @ worst_first / tail_count)

    def cvar_interval(self, level: float = 0.95) -> tuple[float, float]:
        """The 95% confidence interval for `cvar(level)`. An end is infinite if the tail has fewer than two episodes."""
        level = require_number("level", level, 0, 1, "[)")
        low, high = compute_cvar_interval(self.returns if self.minimize else -self.returns, level)
        return (low, high) if self.minimize else (0.0 - high, 0.0 - low)

    def to_summary_row(self) -> dict[str, float]:
        """Return the columns of a sweep's table."""
        row = {
            "steps": self.horizon,
            "value": self.value,
            "value_low": self.interval[0],
            "value_high": self.interval[1],
        }
        if self.improvement is not None and self.improvement_interval is not None:
            low, high = self.improvement_interval
            row |= {"improvement": self.improvement, "improvement_low": low, "improvement_high": high}
        return row | {"cvar": self.cvar()}

    def to_columns(self) -> dict[str, Array]:
        """The columns of `to_frame`, as arrays."""
        if self.records:
            return shorten_variable_names(self.records)
        columns = {"episode": np.arange(self.returns.size), "return": self.returns}
        if self.baseline_returns is not None:
            columns["baseline_return"] = self.baseline_returns
        return shorten_variable_names(columns | {f"output.{name}": values for name, values in self.outputs.items()})

    def to_frame(self, library: str = "pandas") -> Any:
        """A pandas or Polars data frame with a row for each episode or, with `record=True`, each episode and step."""
        return to_dataframe(self.to_columns(), library)

    def plot(self, path: PathLike | None = None) -> Any:
        """Draw a histogram of `returns` and, with `record=True`, each numeric variable over time.

        Args:
            path: a .png, .svg or .pdf file to write.
        """
        from grapery.plotting import create_subplots, draw_curves, save_figure

        columns = self.to_columns() if self.records else {}
        variables = [
            (name, values)
            for key, (name, values) in zip(self.records, columns.items(), strict=True)
            if key.startswith(("state.", "action.", "output.")) and values.dtype.kind != "U"
        ][:_MAX_PLOTTED_VARIABLES]
        panel_count = 1 + len(variables)
        figure, (histogram, *panels) = create_subplots(panel_count, columns=min(panel_count, _PANEL_COLUMN_COUNT))
        samples = {"policy": self.returns, "baseline": self.baseline_returns}
        samples = {name: returns for name, returns in samples.items() if returns is not None}
        histogram.hist(list(samples.values()), _BIN_COUNT, histtype="stepfilled", alpha=0.6, label=list(samples))
        histogram.set(xlabel=self._quantity, ylabel="episodes")
        histogram.legend(fontsize=7.5)
        for axes, (name, values) in zip(panels, variables, strict=True):
            curve = _summarize_by_step(self.records["step"], values)
            draw_curves(axes, {"mean, and 5% to 95%": curve}, xlabel="step", title=name)
        return save_figure(figure, path)

    @property
    def _quantity(self) -> str:
        return f"{self.criterion} {'cost' if self.minimize else 'reward'}"

    def summarize(self) -> dict[str, str]:
        lines = {self._quantity: format_estimate(self.value, self.interval)}
        if self.improvement is not None and self.improvement_interval is not None:
            lines["improvement"] = format_estimate(self.improvement, self.improvement_interval)
        low, median, high = self.quantile([0.05, 0.5, 0.95])
        lines["quantiles"] = f"5% {low:.6g}, 50% {median:.6g}, 95% {high:.6g}"
        lines["95% CVaR"] = format_estimate(self.cvar(), self.cvar_interval())
        for name, values in self.outputs.items():
            lines[f"output {name}"] = format_estimate(float(values.mean()), compute_interval(values))
        truncation = f", of which horizon cut {self.truncated:,}" if self.truncated else ""
        lines["episodes"] = f"{self.returns.size:,}{truncation}"
        lines["settings"] = f"seed {self.seed}, horizon {self.horizon:,}, warmup {self.warmup:,}"
        return lines | describe_equal_returns(self.returns)


def format_estimate(value: float, interval: tuple[float, float]) -> str:
    return "{:.6g}, 95% interval {:.6g} to {:.6g}".format(value, *interval)


def _summarize_by_step(steps: Array, values: Array) -> tuple[Array, ...]:
    """Return the distinct steps, and at each the mean of `values` and their 5% and 95% quantiles."""
    distinct_steps, counts = np.unique(steps, return_counts=True)
    ordered = values[np.lexsort([values, steps])].astype(np.float64)
    starts = np.cumsum(counts) - counts
    low, high = (ordered[starts + (level * counts).astype(np.intp)] for level in (0.05, 0.95))
    return distinct_steps, np.add.reduceat(ordered, starts) / counts, low, high
