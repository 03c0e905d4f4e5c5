"""The results of `learn`: the learning curve, its reports, and `Learned`."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from grapery.core.arrays import Array
from grapery.core.display import DisplayableResult, format_significant
from grapery.core.errors import InputError
from grapery.io.api import save
from grapery.io.dataframes import build_policy_frame
from grapery.io.files import PathLike, prepare_output_path
from grapery.io.tables.writer import write_table
from grapery.linalg.graph import find_nonterminating_states
from grapery.linalg.sparse import wrap_scipy_matrix
from grapery.methods import Method
from grapery.models.mdp import MDP
from grapery.models.policy_average import average_rows
from grapery.policies.adapter import to_policy_probabilities
from grapery.policies.continuous import ContinuousPolicy
from grapery.solvers.api import evaluate_on_model


class Report(Mapping[str, float]):
    """One row of a run's history, as the callback `watch` of `learn` gets it.

    It is a mapping from the history's column names to numbers, such as `report["return"]`.

    Attributes:
        step: The number of training steps so far.
    """

    def __init__(self, step: int, metrics: dict[str, Any], build_policy: Callable[[], Any]) -> None:
        self.step = step
        self.metrics = {"step": step} | metrics
        self._build_policy = build_policy

    @cached_property
    def policy(self) -> Any:
        """The greedy policy at that step."""
        return self._build_policy()

    def __getitem__(self, name: str) -> float:
        if name not in self.metrics:
            raise KeyError(f"{name!r} is not in this report, which has {list(self.metrics)}")
        return _resolve_metric(self.metrics, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.metrics)

    def __len__(self) -> int:
        return len(self.metrics)

    def __repr__(self) -> str:
        return f"Report({', '.join(f'{name}={value:.6g}' for name, value in self.items())})"


class LearningCurve:
    """The rows of the history, also logged to the TensorBoard `writer` if there is one.

    An expensive metric is stored as a function, and evaluated on demand.
    """

    def __init__(self, writer: Any = None) -> None:
        self.writer = writer
        self._rows: list[dict[str, Any]] = []

    @staticmethod
    def build_episode_metrics(return_sum: float, episode_count: int) -> dict[str, Any]:
        return {"episodes": episode_count, "return": float(return_sum) / episode_count if episode_count else math.nan}

    @property
    def last_step(self) -> int:
        return self._rows[-1]["step"] if self._rows else 0

    def record(self, report: Report) -> None:
        self._rows.append(report.metrics)
        if self.writer is not None:
            for name, value in report.items():
                if name != "step" and math.isfinite(value):
                    self.writer.add_scalar(name, value, report.step)

    def format_status(self) -> str:
        """Return the progress bar's text."""
        if not self._rows:
            return ""
        last = self._rows[-1]
        return f"{last['step']:,} steps" + (f", return {last['return']:.4g}" if last["episodes"] else "")

    def has_column(self, name: str) -> bool:
        return any(name in row for row in self._rows)

    def to_columns(self) -> dict[str, Array]:
        names = dict.fromkeys(name for row in self._rows for name in row)
        return {name: np.array([_resolve_metric(row, name) for row in self._rows]) for name in names}

    def get_state(self) -> list[dict[str, float]]:
        return [{name: _resolve_metric(row, name) for name in row} for row in self._rows]

    def restore(self, rows: list[dict[str, float]]) -> None:
        self._rows = rows


def _resolve_metric(row: dict[str, Any], name: str) -> float:
    """Return the metric `name`, or NaN if `row` lacks it. A lazy metric is evaluated and cached in `row`."""
    if callable(row.get(name)):
        row[name] = row[name]()
    return row.get(name, math.nan)


@contextmanager
def open_learning_curve(tensorboard: PathLike | None) -> Iterator[LearningCurve]:
    if tensorboard is None:
        yield LearningCurve()
        return
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise InputError(
            "tensorboard needs tensorboardX; in grapery's directory, run: pip install '.[tensorboard]'"
        ) from None
    with SummaryWriter(str(prepare_output_path(Path(tensorboard, "events")).parent), flush_secs=5) as writer:
        curve = LearningCurve(writer)
        yield curve
        writer.flush()
        curve.writer = None  # `Learned` must be picklable


def compute_exact_start_value(mdp: MDP, policy: object) -> float:
    """Return the policy's start value, or NaN if at discount 1 it may not terminate from a start state."""
    pi = to_policy_probabilities(policy, mdp)
    if mdp.discount == 1:  # unreachable states become terminal, so that their cycles cannot prevent the evaluation
        chain = average_rows(mdp.dynamics.to_sparse().rows, pi)
        reversed_chain = wrap_scipy_matrix(chain.to_scipy(mdp.n_states).T)
        unreachable_states = find_nonterminating_states(reversed_chain, mdp.initial > 0)
        mdp = copy(mdp)
        mdp.dynamics = mdp.dynamics.restrict(None, unreachable_states)
    try:
        return evaluate_on_model(mdp, pi).value
    except InputError:
        return np.nan


@dataclass(repr=False, eq=False)
class Learned(DisplayableResult):
    """The result of `learn` on a simulator, or of a neural critic on a log.

    Attributes:
        method: The method, with every default filled in.
        policy: The greedy policy; or the given one, if a fixed policy was evaluated.
        soft_policy: The method's own, stochastic policy.
        last_policy: The greedy policy at the end. It differs from `policy` if trials found an earlier one better.
        policy_step: The step that `policy` is from.
        values: The last estimate of V. For a table it is an array [S], with NaN in a state without data. Otherwise it
            is a function of an observation and, if there are action masks, of `legal`.
        advantages: The last estimate of Q - V, in the same form, with the gap term's inflation divided out. With
            continuous actions, it is a function of an observation and an action.
        steps: The number of training steps that were taken.
        trial_steps: The steps that greedy trials took, on top of `steps`.
        seed: The seed that repeats this run.
        discount: The discount that was requested.
        policy_discount: The discount for which `policy` was optimised. It is `discount`, except that features and
            networks use 0.99 for 1 where a cycle may have zero reward. `advantages` are at this discount, and so are
            `values` if no episode terminated.
        mdp: The source's model, if one is known.
        estimate: From a log, the fixed policy's estimated value at the log's start states.
    """

    JSON_FIELDS: ClassVar[tuple[str, ...]] = (
        "value",
        "estimate",
        "method",
        "steps",
        "trial_steps",
        "policy_step",
        "seed",
        "discount",
        "policy_discount",
        "history",
        "states",
        "actions",
        "policy",
        "soft_policy",
        "values",
        "advantages",
    )

    method: Method
    policy: Any
    soft_policy: Any
    last_policy: Any
    values: Any
    advantages: Any
    steps: int
    seed: int
    discount: float
    policy_discount: float
    curve: LearningCurve = field(default_factory=LearningCurve)
    mdp: MDP | None = None
    estimate: float | None = None
    policy_step: int = 0
    trial_steps: int = 0

    @property
    def states(self) -> Any:
        """The labels of a table's states; None for features and networks."""
        return getattr(self.policy, "states", None)

    @property
    def actions(self) -> Any:
        """The labels of the actions."""
        return getattr(self.policy, "action_labels", None)

    @property
    def q(self) -> Any:
        """The estimated action values, `values` plus `advantages`: an array [S, A], or a function as those are."""
        if isinstance(self.policy, ContinuousPolicy):
            return self._compute_continuous_q
        return self._compute_q if callable(self.values) else self.values[:, None] + self.advantages

    def _compute_q(self, observation: Any, legal: Any = None) -> Array:
        return np.asarray(self.values(observation, legal))[..., None] + self.advantages(observation, legal)

    def _compute_continuous_q(self, observation: Any, action: Any) -> Array:
        return self.values(observation) + self.advantages(observation, action)

    def to_frame(self, library: str = "pandas") -> Any:
        """For a table: states, actions and estimated values under your labels, as a "pandas" or "polars" frame."""
        if callable(self.values):
            raise InputError(
                "continuous observations have no table; call result.policy.act(observations) and "
                "result.values(observations)"
            )
        return build_policy_frame(self.policy, self.get_table_columns(), library)

    def get_table_columns(self) -> dict[str, Array]:
        return {"value": self.values}

    @cached_property
    def value(self) -> float | None:
        """The exact start value of `policy`, if the model is known."""
        return None if self.mdp is None else compute_exact_start_value(self.mdp, self.policy)

    @cached_property
    def history(self) -> dict[str, Array]:
        """The learning curve, as arrays by column name, with a row for each report.

        It always has `step`, and the `episodes` since the row before with their mean undiscounted `return`,
        exploration included. With a model, it has the greedy policy's exact `value`, or for a fixed policy the largest
        `error` in its values. With features or a network, it has `loss`, `mean_value` and `action_gap`. With trials,
        it has their `greedy_return`, `trial_episodes` and the `trial_steps` so far. What was not measured is NaN.
        """
        return self.curve.to_columns()

    def plot(self, path: PathLike | None = None) -> Any:
        """The learning curve as a Matplotlib figure, also written to `path` if one is given."""
        from grapery.plotting import plot_learning_curve

        return plot_learning_curve(self.history, repr(self.method), path)

    def save(self, folder: PathLike) -> None:
        """Write policy.npz, history.csv and history.png into `folder`; and last_policy.npz, if that differs."""
        if hasattr(self.policy, "act"):
            save(self.policy, Path(folder, "policy.npz"))
        if self.last_policy is not self.policy:
            save(self.last_policy, Path(folder, "last_policy.npz"))
        write_table(self.history, Path(folder, "history.csv"))
        self.plot(Path(folder, "history.png"))

    def summarize(self) -> dict[str, str]:
        lines = {"method": repr(self.method), "steps": f"{self.steps:,}, seed {self.seed}, discount {self.discount:g}"}
        if self.policy_discount != self.discount:
            lines["policy"] = f"optimised at discount {self.policy_discount:g}, because a cycle may have zero reward"
        if self.value is not None:
            lines["value"] = (
                "none: the policy never ends"
                if np.isnan(self.value)
                else f"{format_significant(self.value)}, exact, from the model"
            )
        elif self.estimate is not None:
            lines["estimate"] = f"{self.estimate:.6g}, from the log's start states, with no interval"
        elif np.isfinite(last_return := self.history["return"][-1]):
            lines["return"] = f"{last_return:.4g} on average in the last episodes, while exploring"
        if self.curve.has_column("greedy_return"):
            lines["trials"] = self._format_trial_summary()
        return lines

    def _format_trial_summary(self) -> str:
        trial_returns = self.history["greedy_return"][self.history["step"] == self.policy_step]
        if not np.isfinite(trial_returns).any():
            return f"{self.trial_steps:,} steps, too few for an episode of the policy returned; raise trials or steps"
        score = trial_returns[0]
        return f"{self.trial_steps:,} steps; the policy is from step {self.policy_step:,}, and scored {score:.4g}"
