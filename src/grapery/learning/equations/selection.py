"""Choosing among a run's snapshots and the baseline by paired simulation, and valuing the choice on fresh paths.

Each decision has paths of its own, so the reported value is not biased by the selection.
"""

import math
from dataclasses import replace
from enum import IntEnum

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import NotConverged
from grapery.learning.equations.learner import EquationLearner
from grapery.learning.equations.long_run import DEFAULT_WINDOWS, IncrementalSelector, simulate_long_run
from grapery.learning.equations.results import LearnedPolicy
from grapery.learning.learner import Metrics, StateDict
from grapery.learning.results import LearningCurve
from grapery.simulation.equations.api import SimulationPlan
from grapery.simulation.equations.estimates import UnsettledError, compute_interval
from grapery.simulation.equations.paths import Episodes, PathSettings, run_paths
from grapery.simulation.equations.policies import BatchPolicy, parse_batch_policy
from grapery.simulation.equations.results import Simulation

_MIN_EPISODE_COUNT = 256
_MAX_EPISODE_COUNT = 50_000
_MAX_EPISODE_STEPS = 20_000  # a policy that never ends is detected at this cost
_MAX_TRIAL_HORIZON = 2000
_AVERAGE_TRIAL_HORIZON = 200
_MIN_TRIAL_WEIGHT = 0.01
_MIN_DIVERGENCE_STEPS = 400_000  # since the best snapshot; early oscillations are shorter, and end by themselves
_DIVERGENCE_RTOL = 0.1  # two snapshots in a row that are this much worse than the best count as divergence


class _Stream(IntEnum):
    TRIALS = 1
    SNAPSHOT_CHOICE = 2
    BASELINE_CHOICE = 3
    RESULT = 4


class SnapshotSelector:
    """The training loop's evaluator for equations. It runs every snapshot on the same short paths."""

    is_enabled = True
    is_pending = False
    reached_target = False

    def __init__(self, learner: EquationLearner) -> None:
        config = learner.config
        self._learner = learner
        self._stepper = stepper = learner.stepper
        self._sign = -1 if stepper.model.minimize else 1
        self._plan = SimulationPlan.create(stepper, config.get("horizon"), None, config.get("average", False))
        settings = self._plan.attempts[0]
        if self._plan.must_end and stepper.model.discount == 1:
            self._plan = replace(self._plan, attempts=[replace(settings, horizon=_MAX_EPISODE_STEPS)])
        horizon = min(settings.horizon, _AVERAGE_TRIAL_HORIZON if settings.average else _MAX_TRIAL_HORIZON)
        if settings.average and "horizon" not in config.settings:
            self._plan = replace(self._plan, attempts=DEFAULT_WINDOWS)
        self._trial_settings = replace(
            settings, horizon=horizon, warmup=min(settings.warmup, horizon // 2), min_weight=_MIN_TRIAL_WEIGHT
        )
        self._episode_length = float(horizon)  # the mean in the latest trial
        self._baseline = None
        if "baseline" in config.settings:
            self._baseline = parse_batch_policy(config.get("baseline"), stepper, "baseline")
            self._run_trial(self._baseline)  # an invalid baseline fails before training
        self._latest_rewards = self._best_rewards = np.zeros(0)
        self._best_step = 0

    def start_evaluation(self, snapshot: StateDict, step_count: int) -> None:
        previous_rewards = self._latest_rewards
        self._latest_rewards = rewards = self._run_trial(self._build_batch_policy(snapshot))
        if not self._best_rewards.size or rewards.mean() >= self._best_rewards.mean():
            self._learner.best_snapshot, self._best_rewards, self._best_step = snapshot, rewards, step_count
        elif self._best_step + _MIN_DIVERGENCE_STEPS <= step_count < self._learner.schedule.steps:
            threshold = self._best_rewards - _DIVERGENCE_RTOL * abs(self._best_rewards.mean())
            if _is_significant(threshold - rewards) and _is_significant(threshold - previous_rewards):
                self._learner.recover()

    def finish_evaluation(self) -> Metrics:
        value = self._sign * float(self._latest_rewards.mean())
        return {"greedy_return": value, "recoveries": self._learner.recovery_count}

    def get_state(self) -> StateDict:
        return {
            "latest_rewards": self._latest_rewards,
            "best_rewards": self._best_rewards,
            "best_step": self._best_step,
            "episode_length": self._episode_length,
        }

    def restore(self, state: StateDict) -> None:
        self._latest_rewards = state["latest_rewards"]
        self._best_rewards = state["best_rewards"]
        self._best_step = state["best_step"]
        self._episode_length = state["episode_length"]

    def build_result(self, step_count: int, curve: LearningCurve) -> LearnedPolicy:
        """Return the best snapshot or the baseline. Raise NotConverged if neither has a value."""
        result = self._evaluate_snapshot(self._learner.create_snapshot(), step_count, step_count, curve)
        if self._best_step < step_count and self._is_earlier_snapshot_better(result):
            earlier = self._evaluate_snapshot(self._learner.best_snapshot, self._best_step, step_count, curve)
            result = result if earlier.simulation is None else earlier
        if self._baseline is not None and not self._is_better_than_baseline(result, self._baseline):
            simulation, note = self._simulate([self._baseline, self._baseline])
            if simulation is None:
                network_note = result.note if result.simulation is None else "the network does not beat baseline"
                note = f"{network_note}. Also, {note}"
            result = replace(result, policy=self._learner.config.get("baseline"), simulation=simulation, note=note)
        if result.simulation is None:
            raise NotConverged(f"{result.note}. More steps may also help; this error's result has the policy", result)
        return result

    def _evaluate_snapshot(
        self, snapshot: StateDict, step: int, step_count: int, curve: LearningCurve
    ) -> LearnedPolicy:
        learner = self._learner
        policy = learner.build_policies(snapshot)[0]
        simulation, note = self._simulate_with_baseline(self._build_batch_policy(snapshot))
        return LearnedPolicy(
            policy=policy,
            network_policy=policy,
            policy_step=step,
            simulation=simulation,
            note=note,
            method=learner.method,
            steps=step_count,
            seed=learner.config.seed,
            recoveries=learner.recovery_count,
            history=curve.to_columns(),
        )

    def _is_earlier_snapshot_better(self, last: LearnedPolicy) -> bool:
        """Return whether the best snapshot beat the last significantly on the short paths, and wins on long ones."""
        if last.simulation is None:
            return True
        if not _is_significant(self._best_rewards - self._latest_rewards):
            return False
        rival = self._build_batch_policy(self._learner.best_snapshot)
        return bool(self._compute_gains(last.policy, rival, last.simulation, _Stream.SNAPSHOT_CHOICE).mean() < 0)

    def _is_better_than_baseline(self, result: LearnedPolicy, baseline: BatchPolicy) -> bool:
        if result.simulation is None or (result.improvement is not None and result.improvement <= 0):
            return False
        return _is_significant(self._compute_gains(result.policy, baseline, result.simulation, _Stream.BASELINE_CHOICE))

    def _simulate_with_baseline(self, policy: BatchPolicy) -> tuple[Simulation | None, str | None]:
        if self._baseline is None:
            return self._simulate([policy])
        simulation, paired_note = self._simulate([policy, self._baseline])
        if simulation is not None:
            return simulation, None
        simulation, note = self._simulate([policy])
        return simulation, note or paired_note

    def _simulate(self, policies: list[BatchPolicy]) -> tuple[Simulation | None, str | None]:
        """Return the simulation on the fresh paths, or the reason why they give no value."""
        settings = self._plan.attempts[0]
        count, seed = self._count_episodes(settings), self._get_seed(_Stream.RESULT)
        try:
            if settings.average:
                return simulate_long_run(policies, self._plan.attempts, count, seed), None
            return self._plan.run(policies, count, seed, lambda fraction: None), None
        except UnsettledError as error:
            return None, str(error)

    def _compute_gains(self, policy: object, rival: BatchPolicy, simulation: Simulation, stream: _Stream) -> Array:
        """Return by how much `policy` is better in each of some new episodes, as long as those of `simulation`."""
        settings = next(item for item in self._plan.attempts if item.horizon >= simulation.horizon)
        episodes = self._sample_episodes(max(simulation.returns.size // 2, _MIN_EPISODE_COUNT), stream)
        totals = run_paths(self._parse_network_policy(policy), episodes, settings).totals[0]
        return self._sign * (totals - run_paths(rival, episodes, settings).totals[0])

    def _run_trial(self, policy: BatchPolicy) -> Array:
        """Return each episode's reward or negated cost."""
        summary = run_paths(policy, self._sample_episodes(_MIN_EPISODE_COUNT, _Stream.TRIALS), self._trial_settings)
        self._episode_length = max(float(summary.step_counts.mean()), 1.0)
        return self._sign * summary.totals[0]

    def _count_episodes(self, settings: PathSettings) -> int:
        """Return the number of episodes that take about as many steps as training."""
        length = settings.warmup + settings.horizon if settings.average else self._episode_length
        if settings.min_weight and self._stepper.model.discount < 1:  # trials stop at a larger weight
            length *= math.log(settings.min_weight, _MIN_TRIAL_WEIGHT)
        return min(max(math.ceil(self._learner.schedule.steps / length), _MIN_EPISODE_COUNT), _MAX_EPISODE_COUNT)

    def _sample_episodes(self, count: int, stream: _Stream) -> Episodes:
        return Episodes.sample(self._stepper, count, np.random.default_rng(self._get_seed(stream)))

    def _get_seed(self, stream: _Stream) -> int:
        return int(np.random.default_rng([self._learner.config.seed, stream]).integers(2**32))

    def _build_batch_policy(self, snapshot: StateDict) -> BatchPolicy:
        return self._parse_network_policy(self._learner.build_policies(snapshot)[0])

    def _parse_network_policy(self, network_policy: object) -> BatchPolicy:
        policy = parse_batch_policy(network_policy, self._stepper, "the learned policy")
        if not self._trial_settings.average:
            return policy
        return replace(policy, select=IncrementalSelector(policy.select), is_thread_safe=False)


def _is_significant(gains: Array) -> bool:
    """Return whether the 95% interval of the mean gain lies above 0."""
    return compute_interval(gains)[0] > 0
