"""`simulate`: Monte Carlo evaluation of a policy on the equations of a model of any size."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from grapery.core.arrays import Array
from grapery.core.display import ProgressBar
from grapery.core.errors import InputError
from grapery.core.validation import require_count, require_flag, resolve_seed
from grapery.io.scripts import load_equations
from grapery.policies.adapter import resolve_policy_horizon
from grapery.simulation.equations.estimates import UnsettledError, compute_interval, describe_growth, measure_drift
from grapery.simulation.equations.paths import Episodes, PathSettings, PathSummary, run_paths
from grapery.simulation.equations.policies import BatchPolicy, parse_batch_policy
from grapery.simulation.equations.results import Simulation
from grapery.simulation.equations.stepper import Stepper

_MIN_WEIGHT = 1e-7  # without a horizon, a discounted episode ends once its rewards have this weight
_MAX_EPISODE_STEPS = 100_000  # without a horizon, unless the discount alone needs more
_AVERAGE_HORIZONS = (1000, 4000, 16_000)  # without a horizon, these are tried until the paths settle
_HORIZON_PER_WARMUP = 4
_MIN_DRIFT_EPISODES = 128  # on fewer paths, the drift test often misses a random walk


def simulate(
    model: object,
    policy: object,
    episodes: int = 1000,
    *,
    horizon: int | None = None,
    warmup: int | None = None,
    average: bool = False,
    baseline: object = None,
    outputs: Mapping[str, Callable[..., object]] | None = None,
    record: bool = False,
    seed: int | None = None,
    progress: bool | None = None,
) -> Simulation:
    """Run a policy on a model's equations, with drawn shocks, and estimate its value. The model can have any size.

    Args:
        model: An `EquationModel`, an `MDP` from `from_equations`, or a script's "FILE.py:NAME".
        policy: A policy in any of the forms that `evaluate` takes, or one that `learn` found for the equations.
        episodes: How many independent paths to run, at least 2.
        horizon: How many steps to count. If omitted, an episode runs until it ends or its discount has fallen to 1e-7,
            and an average takes 1,000 steps, or up to 16,000 until the paths settle.
        warmup: How many steps to run before those. The default is a quarter of `horizon` for an average, else 0.
        average: Whether to estimate the long-run reward for each step, in place of the discounted sum.
        baseline: Another policy, which is run on the same random numbers for a paired comparison.
        outputs: Functions of `(s, a, w)` by name, which are summed or averaged as the reward is.
        record: Whether to keep every step, for `to_frame` and `plot`.
        seed: If omitted, a fresh one, which the result records.
        progress: Whether to show a progress bar. By default, one appears on a terminal during long work.

    Raises:
        InputError: also if the paths of an average have not settled, as when a queue grows without bound.
    """
    episodes = require_count("episodes", episodes, 2)
    seed = resolve_seed(seed)
    stepper = Stepper(load_equations(model))
    policies = [parse_batch_policy(policy, stepper)]
    if baseline is not None:
        policies.append(parse_batch_policy(baseline, stepper, "baseline"))
    plan = SimulationPlan.create(
        stepper, resolve_policy_horizon(baseline, resolve_policy_horizon(policy, horizon)), warmup, average
    )
    if not isinstance(outputs, Mapping | None):
        raise InputError(f"outputs is {outputs!r:.80}; pass functions by name, as in {{'x': lambda s, a, w: s.x}}")
    functions = {
        name: stepper.trace_output(function, f"outputs[{name!r}]") for name, function in (outputs or {}).items()
    }
    settings = [replace(item, outputs=functions, record=require_flag("record", record)) for item in plan.attempts]
    with ProgressBar("Simulating", progress) as progress_bar:
        return replace(plan, attempts=settings).run(policies, episodes, seed, progress_bar.update)


@dataclass(frozen=True)
class SimulationPlan:
    """The criterion of a simulation. `attempts` has longer and longer paths, of which the first to settle is used."""

    attempts: Sequence[PathSettings]
    must_end: bool = False  # whether a truncated episode is an error, because no horizon was passed

    @classmethod
    def create(cls, stepper: Stepper, horizon: int | None, warmup: int | None, average: bool) -> SimulationPlan:
        average = require_flag("average", average)
        horizon = None if horizon is None else require_count("horizon", horizon, 2 if average else 1)
        warmup = None if warmup is None else require_count("warmup", warmup, 0)
        if average:
            lengths = _AVERAGE_HORIZONS if horizon is None else [horizon]
            return cls([PathSettings(n, n // _HORIZON_PER_WARMUP if warmup is None else warmup, True) for n in lengths])
        if horizon is not None:
            return cls([PathSettings(horizon, warmup or 0)])
        discount = stepper.model.discount
        if discount > 1 or (discount == 1 and not stepper.can_terminate):
            raise InputError(
                f"discount is {discount:g} and no episode {'need' if discount > 1 else 'can'} end; pass horizon, or "
                "average=True for the long-run average"
            )
        needed_steps = math.log(_MIN_WEIGHT) / math.log(discount) if 0 < discount < 1 else 0
        settings = PathSettings(max(_MAX_EPISODE_STEPS, int(needed_steps) + 2), warmup or 0, min_weight=_MIN_WEIGHT)
        return cls([settings], must_end=True)

    def run(
        self, policies: Sequence[BatchPolicy], episode_count: int, seed: int, report_progress: Callable[[float], None]
    ) -> Simulation:
        """Return the simulation of a policy, which the second of `policies`, if any, is the baseline of."""
        stepper = policies[0].stepper
        rng = np.random.default_rng(seed)
        episodes = Episodes.sample(stepper, episode_count, rng)

        def run_attempt(settings: PathSettings) -> Simulation:
            plain_settings = replace(settings, outputs={}, record=False)
            if settings.average and episode_count < _MIN_DRIFT_EPISODES:
                test_episodes = Episodes.sample(stepper, 2 * _MIN_DRIFT_EPISODES, rng)
                for policy in policies:
                    summary = self.run_paths(policy, test_episodes, plain_settings, report_progress)
                    _require_settled(policy, summary, plain_settings)
            summaries = [self.run_paths(policies[0], episodes, settings, report_progress)]
            summaries += [self.run_paths(item, episodes, plain_settings, report_progress) for item in policies[1:]]
            return summarize_paths(policies, summaries, settings, seed)

        for settings in self.attempts[:-1]:
            with suppress(UnsettledError):
                return run_attempt(settings)
        return run_attempt(self.attempts[-1])

    def run_paths(
        self, policy: BatchPolicy, episodes: Episodes, settings: PathSettings, report_progress: Callable[[float], None]
    ) -> PathSummary:
        """Return `run_paths`, if the episodes end or continue as the criterion needs."""
        summary = run_paths(policy, episodes, settings, report_progress)
        running_count = int(summary.is_running.sum())
        if self.must_end and running_count:
            raise UnsettledError(
                f"under {policy.name}, {running_count:,} of {summary.is_running.size:,} episodes have not ended after "
                f"{settings.horizon:,} steps; pass horizon, or average=True for the long-run average"
            )
        if settings.average and running_count < summary.is_running.size:
            raise InputError(
                f"episodes end under {policy.name}, so average=True has no long run to average over; omit it to get "
                "each episode's total"
            )
        return summary


def _require_settled(policy: BatchPolicy, summary: PathSummary, settings: PathSettings) -> float:
    """Return the allowance for the bias of an average. Raise UnsettledError if its paths have not settled."""
    if not settings.average:
        return 0.0
    drift = measure_drift(summary.half_means, summary.last_rewards)
    if drift.is_settled:
        return drift.bias_allowance
    growth = describe_growth(summary.snapshots)
    quantity = "cost" if policy.stepper.model.minimize else "reward"
    raise UnsettledError(
        f"the paths of {policy.name} have not settled after warmup={settings.warmup:,}: over horizon="
        f"{settings.horizon:,} steps the mean {quantity} moves from {drift.first_mean:.6g} in the first half to "
        f"{drift.second_mean:.6g} in the second"
        + (f", and {growth}; use a policy that keeps it stable, or" if growth else ";")
        + " pass a longer warmup and horizon"
    )


def summarize_paths(
    policies: Sequence[BatchPolicy], summaries: Sequence[PathSummary], settings: PathSettings, seed: int
) -> Simulation:
    """Return the result for a policy and its baseline, if any. Raise UnsettledError if an average still drifts."""
    allowances = [_require_settled(*pair, settings) for pair in zip(policies, summaries, strict=True)]
    model = policies[0].stepper.model
    summary = summaries[0]
    returns, *outputs = summary.totals
    result = Simulation(
        value=float(returns.mean()),
        interval=compute_interval(returns, allowances[0]),
        returns=returns,
        outputs=dict(zip(settings.outputs, outputs, strict=True)),
        criterion="average" if settings.average else "total" if model.discount == 1 else "discounted",
        minimize=model.minimize,
        horizon=int(summary.step_counts.max()) - settings.warmup if settings.min_weight else settings.horizon,
        warmup=settings.warmup,
        truncated=0 if settings.average else int(summary.is_running.sum()),
        seed=seed,
        records=_sort_by_episode(summary.records),
    )
    if len(summaries) > 1:
        result.baseline_returns = baseline_returns = summaries[1].totals[0]
        gains = baseline_returns - returns if model.minimize else returns - baseline_returns
        result.improvement = float(gains.mean())
        result.improvement_interval = compute_interval(gains, sum(allowances))
    return result


def _sort_by_episode(records: dict[str, Array]) -> dict[str, Array]:
    """Sort the rows in place, one column at a time."""
    if records:
        order = np.argsort(records["episode"], kind="stable")
        for name, column in records.items():
            records[name] = column[order]
    return records
