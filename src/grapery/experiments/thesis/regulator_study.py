"""GRAPE with continuous actions, on linear-quadratic regulators, where advantages and policies have exact errors."""

import itertools
from importlib.util import find_spec
from typing import Any

import numpy as np

from grapery.core.arrays import Array
from grapery.experiments.result_table import ResultTable, compute_half_width
from grapery.experiments.runner import RunSpec
from grapery.experiments.thesis.figure import Claim, Panel, ThesisFigure, build_panel, build_run_grid
from grapery.methods import GRAPE, Retrace

_ALPHAS = {"GRAPE": 0.9, "alpha 0": 0.0, "Retrace": 0.0}
_LAM = 0.5
_LEARNING_RATES = (1e-3, 3e-3, 1e-2, 3e-2)
_REWARD_NOISES = (0.0, 2.0)  # standard deviations, in units of the mean cost of a start state
_SEED_COUNT = 20
_ITERATION_COUNT = 150
_ERROR_NAMES = ("advantage error", "policy loss")
_BASELINES = {
    "Retrace": ("Retrace", "last"),
    "alpha 0": ("alpha 0", "last"),
    "alpha 0 with averaged weights": ("alpha 0", "averaged"),
}


def run_regulator_control(
    method: str, lam: float, noise: float, rates: tuple[float, ...], seed_count: int, iteration_count: int
) -> dict[str, Any]:
    """Return the exact errors for each learning rate and seed, of the last weights and of the averaged weights."""
    from grapery.experiments.thesis.regulator_training import train_on_regulator

    # Without traces, Retrace is GRAPE at alpha 0, and shares its compiled update.
    critic = Retrace(lam, kl=0.01) if method == "Retrace" and lam else GRAPE(0.0, lam, kl=0.01)
    rows = [
        {"rate": rate, "seed": seed, "weights": weights, **dict(zip(_ERROR_NAMES, errors, strict=True))}
        for rate, seed in itertools.product(rates, range(seed_count))
        for weights, errors in train_on_regulator(critic, _ALPHAS[method], rate, noise, iteration_count, seed).items()
    ]
    return dict(ResultTable.concatenate(rows))


def _build_runs(quick: bool) -> list[RunSpec]:
    return build_run_grid(
        run_regulator_control,
        method=list(_ALPHAS),
        lam=[0.0 if quick else _LAM],
        noise=list(_REWARD_NOISES),
        rates=[_LEARNING_RATES[1:3] if quick else _LEARNING_RATES],
        seed_count=[2 if quick else _SEED_COUNT],
        iteration_count=[10 if quick else _ITERATION_COUNT],
    )


def select_tuned_errors(rows: ResultTable, error_name: str) -> Array:
    """Return each seed's error at the learning rate that is best on the other seeds."""
    errors = np.array([group[error_name] for _, group in rows.group_by("rate")])  # [rates, seeds]
    best_rates = (errors.sum(1, keepdims=True) - errors).argmin(0)
    return errors[best_rates, np.arange(errors.shape[1])]


def _compare_with_baseline(table: ResultTable, error_name: str, noise: float, baseline: str) -> Claim:
    grape_errors, baseline_errors = (
        select_tuned_errors(table.filter_rows(noise=noise, method=method, weights=weights), error_name)
        for method, weights in (("GRAPE", "last"), _BASELINES[baseline])
    )
    lead = baseline_errors - grape_errors
    margin = compute_half_width(lead.std(ddof=1) / np.sqrt(lead.size), lead.size - 1)
    return Claim(
        f"{'With' if noise else 'Without'} reward noise, GRAPE has a lower {error_name} than {baseline}.",
        "the 95% interval of the paired lead is above 0",
        f"{grape_errors.mean():.3g} against {baseline_errors.mean():.3g}; lead {lead.mean():.3g} ± {margin:.2g}",
        lead.mean() > margin,
    )


def _summarize(table: ResultTable) -> tuple[list[Panel], list[Claim]]:
    cases = list(itertools.product(_ERROR_NAMES, _REWARD_NOISES))
    panels = [
        build_panel(
            table.filter_rows(noise=noise),
            ["method", "weights"],
            "rate",
            error_name,
            band=False,
            title=f"{error_name}, reward noise {noise:g}",
            xlabel="learning rate",
            ylabel=f"{error_name}, %",
            xscale="log",
            yscale="log",
        )
        for error_name, noise in cases
    ]
    return panels, [_compare_with_baseline(table, *case, baseline) for case in cases for baseline in _BASELINES]


REGULATOR_FIGURE = ThesisFigure(
    "noise-regulators",
    "Continuous actions under noise, by exact error",
    f"An actor-critic on {_SEED_COUNT} random regulators, with lam {_LAM} and for GRAPE alpha {_ALPHAS['GRAPE']}. The "
    "advantage error is the critic's mean squared error, in percent of the exact advantages' variance. The policy loss "
    "is the cost above the Riccati solution's, in percent of that cost. Each seed is scored at the learning rate that "
    "is best on the other seeds.",
    _build_runs,
    _summarize,
    column_count=2,
    is_available=find_spec("optax") is not None,
)
