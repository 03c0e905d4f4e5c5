"""`Solution` and `Evaluation`, the results of `solve` and of `evaluate` on a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from grapery.core.arrays import Array, make_read_only
from grapery.core.display import DisplayableResult, format_significant, format_upper_bound
from grapery.core.errors import InputError
from grapery.core.grid import VariableGrid
from grapery.core.labeled_data import interpolate_states
from grapery.core.labels import Labels, interpolate_labels
from grapery.io.dataframes import build_policy_frame
from grapery.io.files import PathLike
from grapery.methods import Method
from grapery.models.mdp import MDP
from grapery.models.nonstationary import NonstationaryModel
from grapery.models.uncertainty_sets import L1, Intervals
from grapery.policies.tabular import Policy
from grapery.solvers.criterion_values import CriterionValues, StepValues
from grapery.solvers.driver import DEFAULT_TOLERANCE, SolverRun
from grapery.solvers.gradients import Gradient, validate_gradient_weights
from grapery.solvers.grid_lookup import find_optimal_actions, interpolate_q, locate_state

_PREVIEW_ROW_COUNT = 20
_MIN_REPORTED_ROW_ADJUSTMENT = 1e-12
_COMMON_JSON_FIELDS = (
    "value",
    "value_error",
    "tolerance",
    "widened",
    "converged",
    "iterations",
    "method",
    "discount",
    "row_adjustment",
    "states",
    "actions",
    "values",
    "q",
    "advantages",
    "policy",
)


class LimitReport(NamedTuple):
    """How a solution meets its `limits`. The dictionaries are keyed by the limits' names."""

    totals: dict[Any, float]
    prices: dict[Any, float]
    bounds: dict[Any, float]
    error: float


@dataclass(repr=False, eq=False, kw_only=True)
class CertifiedResult(DisplayableResult):
    """What `Evaluation` and `Solution` share. `Evaluation` documents the fields.

    A property that belongs to another criterion raises AttributeError, so `hasattr` is False for it.
    """

    criterion: CriterionValues
    method: Method
    value_error: float
    tolerance: float
    widened: bool
    converged: bool
    errors: Array

    @classmethod
    def from_run(cls, run: SolverRun, criterion: CriterionValues, **other_fields: Any) -> Self:
        """Return the result of `run`, or raise it inside `NotConverged` if the run did not converge."""
        result = cls(
            criterion=criterion,
            method=run.plan.method,
            value_error=run.last_iterate.value_error,
            tolerance=run.tolerance,
            widened=run.widened,
            converged=run.converged,
            errors=np.array(run.errors),
            **other_fields,
        )
        run.require_convergence(result)
        return result

    @property
    def mdp(self) -> MDP:
        """The model, or the model of step 0."""
        return self.criterion.mdp

    @property
    def policy(self) -> Any:
        """A `Policy`, or over a horizon a `TimedPolicy`."""
        return self.criterion.policy

    @property
    def first_step_policy(self) -> Policy:
        """The policy at the first step."""
        return self.criterion.first_step_policy

    @property
    def values(self) -> Array:
        """[S], read-only: each state's value, in the order of `states`.

        For the average it holds the gains, with `reach` or `avoid` the probabilities of success, and over a horizon
        the values at step 0.
        """
        return make_read_only(self.criterion.values.view())

    @property
    def value(self) -> float:
        """The mean of `values` over the start distribution."""
        initial = self.mdp.initial
        values = self.values[initial > 0]
        return float((initial[initial > 0] * values).sum().clip(values.min(), values.max()))

    @property
    def iterations(self) -> int:
        """How many iterations the method took."""
        return self.errors.size

    @property
    def q(self) -> Array:
        """[S, A]: the value of taking each action and then following the policy. It is infinite for an illegal action.

        It is computed when first read. Each entry is within `value_error`, besides the rounding of the entry itself,
        which counts only where a reward dwarfs the values.
        """
        return self.criterion.q

    @property
    def advantages(self) -> Array:
        """[S, A]: `q` less the state's own value. Where both are infinite it is 0 for a legal action."""
        return self.criterion.advantages

    @property
    def states(self) -> Labels:
        """The labels of the states, in array order."""
        return self.mdp.states

    @property
    def actions(self) -> Labels:
        """The labels of the actions, in array order."""
        return self.mdp.actions

    @property
    def discount(self) -> float:
        """The model's discount."""
        return self.mdp.discount

    @property
    def row_adjustment(self) -> float:
        """How far the model's worst row was from summing to 1, before it was rescaled."""
        return self.mdp.row_adjustment

    @property
    def visits(self) -> Array:
        """[S]: the expected number of steps taken in each state from the start distribution, each discounted.

        For the average it equals `stationary`. At discount 1, it is infinite where the policy may stay for ever.
        """
        return self.criterion.visits

    @property
    def occupancy(self) -> Array:
        """[S]: each state's fraction of `visits`. For steady-state means, use `stationary` instead."""
        return self.criterion.compute_occupancy()

    @cached_property
    def stationary(self) -> Array:
        """[S]: the stationary distribution, or the long-run fraction of time in each state.

        It is reached from the start distribution, and does not depend on the discount. A terminal state keeps what
        reaches it.
        """
        return self.criterion.compute_stationary()

    @property
    def gain(self) -> float:
        """For the average only: the long-run reward for each step or unit of time, from the start distribution."""
        self._require_field("gain", self.criterion.bias, "average=True")
        return self.value

    @property
    def bias(self) -> Array:
        """For the average only, [S], read-only: how much more a state earns in all than the first of its class."""
        return make_read_only(self._require_field("bias", self.criterion.bias, "average=True").view())

    @property
    def horizon(self) -> int:
        """Over a horizon only: the number of steps."""
        return len(self._require_field("horizon", self.criterion.models, "a horizon"))

    @property
    def models(self) -> NonstationaryModel:
        """Over a horizon only: the model of each step."""
        return self._require_field("models", self.criterion.models, "a horizon")

    @property
    def values_by_step(self) -> StepValues:
        """Over a horizon only, [T + 1, S], read-only: from `values` to the terminal values.

        It is a list where the steps have different states.
        """
        rows = self._require_field("values_by_step", self.criterion.values_by_step, "a horizon")
        if isinstance(rows, list):
            return [make_read_only(row.view()) for row in rows]
        return make_read_only(rows.view())

    @cached_property
    def distribution(self) -> StepValues:
        """Over a horizon only: the distribution over states at each step, shaped like `values_by_step`.

        A terminal state keeps what has reached it.
        """
        self._require_field("distribution", self.criterion.models, "a horizon")
        return self.criterion.compute_distribution()

    @property
    def at(self) -> Callable[[int], CertifiedResult]:
        """Over a horizon only: `at(step)` gives the result for what is left from that step on."""
        self._require_field("at", self.criterion.models, "a horizon")
        return self._slice_from_step

    @property
    def uncertainty(self) -> L1 | Intervals:
        """With `robust` only: the set of transitions that was passed."""
        return self._require_field("uncertainty", self.criterion.uncertainty, "robust")

    @property
    def worst_case(self) -> MDP | list[MDP]:
        """With `robust` only: an ordinary model that has these values, or over a horizon a list of them."""
        self._require_field("worst_case", self.criterion.uncertainty, "robust")
        return self.criterion.build_worst_case()

    def value_of(self, state: Any) -> float | Array:
        """The value of the state with this label. Between the points of a `Continuous` variable, it is interpolated.

        For a model from equations, the state's variables may be arrays, and the result is then an array.
        """
        values = self.criterion.values
        if isinstance(self.states, VariableGrid) and (batch := self.states.split_batch(state)) is not None:
            columns = [column.ravel() for column in batch]
            interpolation = self.states.interpolate_columns(columns, np.ones((), np.bool_), clamp=False)
            if interpolation.missing.any():  # parsing each label accepts more types, and names an unknown state
                interpolation = interpolate_states(self.states.list_labels(columns), self.states, "value_of")
            return interpolation.gather(values).reshape(batch[0].shape)
        return float(locate_state(self.criterion, state, "value_of").gather(values)[0])

    def q_of(self, state: Any) -> dict[Any, float]:
        """The Q of each legal action in the state with this label, as `{action: Q}`.

        Between the points of a `Continuous` variable it is interpolated. An action that is legal in the state, but
        not at every point around it, gets the state's value plus its mean advantage at the points where it is legal.
        """
        q, legal = interpolate_q(self.criterion, state)
        return {self.actions[action]: float(q[action]) for action in np.flatnonzero(legal).tolist()}

    def total(self, table: object, *, discount: float | None = None) -> float:
        """What the policy collects of another reward from the start distribution, by the same criterion.

        Args:
            table: a number, [S], [S, A], an array shaped like the transitions, a mapping by state, or a function of a
                state and an action. Over a horizon it may also be a list with one of those for each step, or a function
                that takes the step too. It keeps its own sign, whether or not the model is minimised.
            discount: a discount to use in place of the model's.
        """
        return self.criterion.compute_total(table, discount)

    def gradient(self, *, values: object = None, q: object = None) -> Gradient:
        """The gradient of a weighted sum of the values and Q, with respect to the model's rewards and transitions.

        With no weights, it is the gradient of `value`. It costs one linear solve.

        Args:
            values: a weight for each state's value: [S], a mapping by label, or a function of a label.
            q: a weight for each Q, [S, A].

        Returns:
            An object with `rewards` [S, A], and `transitions`, which is sparse [S*A, S] on the model's own entries.
                With a model for each step, each is a list by step.
        """
        self._require_gradient()
        return self.criterion.compute_gradient(validate_gradient_weights(self.mdp, values, q))

    def transfer_values(self, states: Labels, name: str, *, clamp: bool = False, field: str = "values") -> Array:
        """Return the array `field` at another model's `states`, for the argument `name` of a call on that model.

        States are matched by label, with interpolation, or by index if the two models name them differently.
        `clamp` is for a warm start, which may be inexact: it allows states that this result does not cover.
        """
        values = getattr(self, field).copy()
        interpolation = interpolate_labels(states, self.states, clamp)
        if not interpolation.missing.any():
            return interpolation.gather(values)
        names = [sorted(labels.names) for labels in (states, self.states) if isinstance(labels, VariableGrid)]
        has_same_variables = len(names) == 2 and names[0] == names[1]
        if len(states) == values.size and (clamp or not has_same_variables):
            return values
        raise InputError(
            f"{name} is a result that does not cover the state {states[int(interpolation.missing.argmax())]!r}; pass "
            f"a result whose states cover this model's, or an array of shape {(len(states),)}"
        )

    def to_frame(self, library: str = "pandas") -> Any:
        """The states, the policy's actions and the values as a data frame, under your labels.

        Args:
            library: "pandas" or "polars".
        """
        return build_policy_frame(self.policy, self.get_table_columns(), library)

    def plot(
        self, path: PathLike | None = None, *, shape: tuple[int, int] | None = None, at: Mapping[str, Any] | None = None
    ) -> Any:
        """Draw the values, the policy and how the proved error fell, and return the Matplotlib figure.

        Args:
            path: a .png, .svg or .pdf file to write.
            shape: (rows, columns), to lay numbered states out as a grid, row by row.
            at: for a model from equations, values for some state variables by name. One or two others are drawn.
        """
        from grapery.plotting import plot_solution

        value_label = "cost" if self.mdp.minimize else self.VALUE_NAME
        label = value_label if self.criterion.bias is None else "bias"
        baseline = self.criterion.baseline
        title = repr(self.method)
        return plot_solution(self.mdp, self.first_step_policy, baseline, label, self.errors, title, shape, at, path)

    @property
    def VALUE_NAME(self) -> str:
        """The heading of `values` in summaries and tables."""
        if self.criterion.is_probability:
            return "chance"
        return "value" if self.criterion.bias is None else "gain"

    @property
    def JSON_FIELDS(self) -> tuple[str, ...]:  # type: ignore[override]
        if self.criterion.bias is not None:
            return *_COMMON_JSON_FIELDS, "gain", "bias"
        if self.criterion.models is not None:
            return *_COMMON_JSON_FIELDS, "horizon", "values_by_step"
        return _COMMON_JSON_FIELDS

    def get_table_columns(self) -> dict[str, Array]:
        """Return the columns that a table shows beside the policy: [S] each, or over a horizon [T, S]."""
        if (rows := self.criterion.values_by_step) is None:
            return self._get_first_step_columns()
        return {self.VALUE_NAME: self.policy.stack_step_arrays(rows[:-1], np.nan)}

    def summarize(self) -> dict[str, str]:
        progress = "1 iteration" if self.iterations == 1 else f"{self.iterations:,} iterations"
        if not self.converged:
            progress += ", not converged"
        lines = {
            "model": f"{self.mdp.describe()}, {self.criterion.description}",
            "method": f"{self.method!r}, {progress}",
            self.VALUE_NAME: f"{self._format_value(self.value)} from the start distribution",
            "value error": f"at most {format_upper_bound(self.value_error)} (proved)",
        }
        if self.widened:
            tolerance = format_upper_bound(self.tolerance)
            lines["tolerance"] = f"widened to {tolerance}, the best that float64 can certify here"
        if self.row_adjustment > _MIN_REPORTED_ROW_ADJUSTMENT:
            lines["rows"] = f"rescaled by up to {self.row_adjustment:.1e} to sum to 1"
        return lines

    def format_preview_rows(self) -> tuple[list[list[str]], int]:
        policy = self.first_step_policy
        columns = self._get_first_step_columns()
        rows = [["state", "action" if self.criterion.models is None else "first action", *columns]]
        for state, action in enumerate(policy.actions[:_PREVIEW_ROW_COUNT]):
            probability = "" if policy.deterministic else f" ({policy.probabilities[state, action]:.1%})"
            action_cell = "(terminal)" if state in self.mdp.terminal else f"{self.actions[action]}{probability}"
            value_cells = [self._format_value(column[state]) for column in columns.values()]
            rows.append([str(self.states[state]), action_cell, *value_cells])
        return rows, max(len(self.states) - _PREVIEW_ROW_COUNT, 0)

    def _get_first_step_columns(self) -> dict[str, Array]:
        columns = {self.VALUE_NAME: self.values}
        return columns if self.criterion.bias is None else columns | {"bias": self.bias}

    def _format_value(self, value: float) -> str:
        """Return `value` with only the digits that the error bound supports."""
        error = self.value_error if self.converged else 0.0
        if self.widened:  # value_error is that of the largest values, and each state has six digits of its own scale
            error = min(error, DEFAULT_TOLERANCE * abs(value))
        return format_significant(value, error)

    def _require_field[T](self, name: str, value: T | None, option: str) -> T:
        """Return `value`, or raise AttributeError for the property `name` if it is None."""
        if value is None:
            raise AttributeError(f"this {type(self).__name__} has no {name!r}, which only a result with {option} has")
        return value

    def _require_gradient(self) -> None:
        """Raise if the result has no gradient, whatever its criterion."""

    def _slice_from_step(self, step: int) -> CertifiedResult:
        return replace(self, criterion=self.criterion.slice_from_step(step))


@dataclass(repr=False, eq=False, kw_only=True)
class Evaluation(CertifiedResult):
    """A policy's values on a model, with a proved bound on their error. `evaluate` returns it.

    It prints a summary, in a terminal or a notebook. If the model is to be minimised, its numbers are costs. It lacks
    the members that belong to other criteria, so `hasattr(result, "gain")` is True only for the average.

    Attributes:
        value_error: a proved bound on the largest error in `values`, rounding included. For a soft method, the error is
            measured from its regularised answer.
        tolerance: the tolerance that was given or chosen, or the one that could be certified if `widened`.
        widened: whether float64 could not certify the default tolerance for the largest values. Each value still has
            six digits of the rewards that its state collects.
        converged: False only on the partial result inside `NotConverged`.
        errors: the proved error after each iteration.
        method: the method that was run, with every setting filled in.
    """


@dataclass(repr=False, eq=False, kw_only=True)
class Solution(CertifiedResult):
    """The best policy of a model and its values, with proved bounds. `solve` returns it.

    It has every field of an `Evaluation`, and these besides.

    Attributes:
        policy_loss: a proved bound on how much the best policy can gain over `policy`, in any state. The best policy is
            not regularised, even if the method is soft. With `limits`, the policy is the best only from the start
            distribution, and `value_error` and `policy_loss` bound how far `value` is from that best.
    """

    policy_loss: float
    limit_report: LimitReport | None = None

    def __post_init__(self) -> None:
        self.policy.fitted_on = self.mdp.fitted_on

    @property
    def totals(self) -> dict[Any, float]:
        """With `limits` only: by name, what the policy collects of each limited reward."""
        return self._require_field("totals", self.limit_report, "limits").totals

    @property
    def prices(self) -> dict[Any, float]:
        """With `limits` only: by name, the Lagrange multiplier, which is never negative.

        It is how much `value` improves for each unit that the limit is raised by.
        """
        return self._require_field("prices", self.limit_report, "limits").prices

    @property
    def limit_error(self) -> float:
        """With `limits` only: a proved bound on how far any total lies above its limit."""
        return self._require_field("limit_error", self.limit_report, "limits").error

    def optimal_actions(self, state: Any) -> list[Any]:
        """The labels of every action that the certificate cannot rule out as best in this state.

        Between the points of a `Continuous` variable, they are the legal ones among those of the point whose action
        `policy.act` takes. With `limits`, they are the actions that the policy takes.
        """
        if self.limit_report is None:
            mask = find_optimal_actions(self.criterion, state, self.tolerance)
        else:
            mask = self.first_step_policy.compute_probabilities(state) > 0
        return [self.actions[action] for action in np.flatnonzero(mask).tolist()]

    @property
    def JSON_FIELDS(self) -> tuple[str, ...]:  # type: ignore[override]
        limit_fields = () if self.limit_report is None else ("totals", "prices", "limit_error")
        return *limit_fields, "policy_loss", *super().JSON_FIELDS

    def summarize(self) -> dict[str, str]:
        lines = super().summarize()
        lines["policy loss"] = f"at most {format_upper_bound(self.policy_loss)} (proved)"
        if (report := self.limit_report) is not None:
            for name, total in report.totals.items():
                usage = f"{format_significant(total)} of at most {report.bounds[name]:.10g}"
                lines[f"total {name}"] = f"{usage}, at a price of {format_significant(report.prices[name])}"
            lines["limit error"] = f"at most {format_upper_bound(report.error)} (proved)"
        return lines

    def _require_gradient(self) -> None:
        if self.limit_report is not None:
            raise InputError(
                "a result with limits has no gradient, since its policy moves to stay within them; read its prices, or "
                "take the gradient of gy.evaluate(mdp, result.policy)"
            )

    def _slice_from_step(self, step: int) -> CertifiedResult:
        result = super()._slice_from_step(step)
        if self.limit_report is None:
            return result
        # The limits and the policy's optimality hold only from step 0.
        return Evaluation(**{field.name: getattr(result, field.name) for field in fields(Evaluation)})
