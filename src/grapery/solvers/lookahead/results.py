"""`EquationResult`, the result for a model with a continuous action, observed shocks or a variable discount."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from grapery.core.arrays import Array, make_read_only
from grapery.core.display import DisplayableResult, format_significant, format_upper_bound
from grapery.core.errors import InputError
from grapery.core.grid import VariableGrid
from grapery.core.labeled_data import interpolate_states
from grapery.core.labels import Labels, interpolate_labels
from grapery.core.memory import require_memory
from grapery.io.dataframes import to_dataframe
from grapery.linalg.markov_chain import compute_limiting_distribution
from grapery.linalg.sparse import wrap_scipy_matrix
from grapery.models.lookahead.pairs import GridModel
from grapery.models.lookahead.search import Objective
from grapery.solvers.lookahead.backups import DecisionRule, build_chain, compute_backup

_BYTES_PER_CELL = 24


@dataclass(repr=False, eq=False, kw_only=True)
class EquationResult(DisplayableResult):
    """What `solve` and `evaluate` return for a model with a continuous action, observed shocks or a variable discount.

    Attributes:
        policy: from `solve`, a `LookaheadPolicy`; from `evaluate`, the policy that was passed.
        horizon: the number of steps, or None.
        value_error: a proved bound on the largest difference between `values` and the values of `policy`. From `solve`
            with finite actions, it bounds their difference from the optimal values too. With a `ContinuousAction`, an
            infinite value is only what the search found, and no bound covers it.
        policy_loss: a proved bound on how much the best policy can gain over `policy`. It is infinite from `evaluate`,
            and with a `ContinuousAction`.
        search_loss: the same, for the best policy that keeps a `ContinuousAction` to its search points.
        tolerance: the tolerance that was given or chosen, or the one that could be certified if `widened`.
        widened: whether rounding, or the precision of the search, put the default tolerance out of reach.
        converged: False only on the partial result inside `NotConverged`.
        iterations: the number of policies, or over a horizon of steps.
    """

    JSON_FIELDS = ("value", "value_error", "policy_loss", "search_loss", "converged", "iterations", "states", "values")

    model: GridModel
    initial: Array
    reward_values: Array  # [T + 1, S] over a horizon, and otherwise [1, S]
    create_rule: Callable[[int | None], DecisionRule]  # from a step
    policy: Any
    horizon: int | None
    value_error: float
    policy_loss: float
    search_loss: float
    tolerance: float
    widened: bool
    converged: bool
    iterations: int

    @property
    def states(self) -> VariableGrid:
        """The labels of the states, in array order. `states.shape` has the sizes of the variables."""
        return self.model.states

    @cached_property
    def _signed_values(self) -> Array:
        return make_read_only(self.model.apply_objective_sign(self.reward_values))

    @property
    def values(self) -> Array:
        """[S], read-only: each state's value before its shocks are observed. Over a horizon, it is that at step 0."""
        return self._signed_values[0]

    @property
    def values_by_step(self) -> Array:
        """Over a horizon only, [T + 1, S], read-only: from `values` to the terminal values."""
        if self.horizon is None:
            raise AttributeError("this EquationResult has no 'values_by_step', which only a result with a horizon has")
        return self._signed_values

    @property
    def value(self) -> float:
        """The mean of `values` over the start distribution."""
        return float(self.initial[self.initial > 0] @ self.values[self.initial > 0])

    @cached_property
    def stationary(self) -> Array:
        """[S]: the long-run fraction of time in each state, from the start distribution. It ignores the discount.

        A terminal state keeps what reaches it, as does a state worth -inf. What an end flag ends is missing.
        """
        from scipy.sparse import diags_array

        if self.horizon is not None:
            raise InputError("stationary cannot be used with a horizon on this model; use gy.simulate")
        v = self.reward_values[0]
        backup = compute_backup(self.model, self.create_rule(None), v, with_choices=True)
        chain = build_chain(self.model, backup, discounted=False)
        chain = chain + diags_array(1.0 * (self.model.terminal_mask | (v == -np.inf)))
        missing = 1 - chain.sum(1)
        termination = np.where(missing > self.model.roundoff, missing, 0.0)
        return compute_limiting_distribution(wrap_scipy_matrix(chain), self.initial, termination)

    def value_of(self, state: Any) -> float | Array:
        """The value of a state, which is interpolated between grid points. Its variables may be arrays."""
        labels, shape = self.states.parse_batch(state) or ([state], ())
        values = interpolate_states(labels, self.states, "value_of").gather(self.values)
        return values.reshape(shape) if shape else float(values[0])

    def transfer_values(self, states: Labels, name: str, *, clamp: bool = False) -> Array:
        """Return `values` at another model's `states`, for its argument `name`. `clamp` extends the end values."""
        interpolation = interpolate_labels(states, self.states, clamp)
        if interpolation.missing.any():
            state = states[int(interpolation.missing.argmax())]
            raise InputError(f"{name} is a result that does not cover the state {state!r}; pass one that does")
        return interpolation.gather(self.values)

    def to_frame(self, library: str = "pandas") -> Any:
        """The action and the value at each step, state and observed shock, as a frame. Terminal states are omitted.

        A row's value is that after its shocks are observed, so a state's rows average to its entry in `values`.

        Args:
            library: "pandas" or "polars".
        """
        return to_dataframe(self.build_columns(), library)

    def build_columns(self) -> dict[str, Array]:
        """Return the columns of `to_frame`. A name that is taken gets the prefix `state.` or `action.`."""
        functions = self.model.functions
        names = ["value"] if self.horizon is None else ["step", "value"]
        for role, axes in ("state", functions.point_axes), ("action", functions.actions.axes):
            names[-1:-1] = [f"{role}.{axis.name}" if axis.name in names else axis.name for axis in axes]
        row_count = (self.horizon or 1) * self.states.size * functions.observation_probabilities.size
        require_memory(_BYTES_PER_CELL * row_count * len(names), f"a table of {row_count:,} rows", "use policy.act")
        blocks = []
        for step in [None] if self.horizon is None else range(self.horizon):
            rule = self.create_rule(step)
            objective = Objective(self.model, self.reward_values[0 if step is None else step + 1])
            for points, states, _ in self.model.iterate_points():
                steps = [] if step is None else [np.full(states.size, step)]
                choices = rule(objective, points)
                values = choices.q if functions.observations else self.reward_values[step or 0, states]
                blocks.append([*steps, *points, *choices.actions, self.model.apply_objective_sign(values)])
        return dict(zip(names, map(np.concatenate, zip(*blocks, strict=True)), strict=False))

    def summarize(self) -> dict[str, str]:
        method = "policy iteration" if self.horizon is None else "backward induction"
        value = format_significant(self.value, self.value_error if self.converged else 0.0)
        dead_end_count = int(np.isinf(self.values).sum())
        proved = "proved for the finite values" if dead_end_count else "proved"
        lines = {
            "model": repr(self.model.functions.model),
            "method": f"{method}, {self.iterations:,} iterations{'' if self.converged else ', not converged'}",
            "value": f"{value} from the start distribution",
            "value error": f"at most {format_upper_bound(self.value_error)} ({proved})",
        }
        if math.isfinite(self.search_loss):
            scope = "" if math.isfinite(self.policy_loss) else " against the search points only"
            lines["policy loss"] = f"at most {format_upper_bound(self.search_loss)} ({proved}{scope})"
        if dead_end_count:
            is_searched = math.isfinite(self.search_loss) and math.isinf(self.policy_loss)
            caveat = ", where the search found no action of finite value (not proved)" if is_searched else ""
            lines["dead ends"] = f"{dead_end_count:,} of {self.states.size:,} states{caveat}"
        if self.widened:
            lines["tolerance"] = f"widened to {format_upper_bound(self.tolerance)}"
        return lines
