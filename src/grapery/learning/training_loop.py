"""The training loop of every learner: sample, store, update, and periodically checkpoint and report."""

from typing import Any, Protocol

from grapery.core.display import ProgressBar
from grapery.learning.checkpoint import Checkpoint
from grapery.learning.evaluation_episodes import PolicyEvaluator
from grapery.learning.learner import Learner, Metrics, StateDict
from grapery.learning.results import Learned, LearningCurve, Report


class SnapshotEvaluator(Protocol):
    """Evaluates the snapshot of each report. `PolicyEvaluator` documents the members."""

    @property
    def is_enabled(self) -> bool: ...

    @property
    def is_pending(self) -> bool: ...

    @property
    def reached_target(self) -> bool: ...

    def start_evaluation(self, snapshot: StateDict, step_count: int) -> None: ...

    def finish_evaluation(self) -> Metrics: ...

    def get_state(self) -> StateDict: ...

    def restore(self, state: StateDict) -> None: ...


class TrainingLoop:
    """Runs a learner until the step budget is spent, `stop_at` is reached, or `watch` returns True.

    A report is pending while its evaluation waits for a training episode to end. Checkpoints are saved just before a
    report, so that a resumed run equals an uninterrupted one although a run's final report is computed differently.
    """

    def __init__(
        self, learner: Learner[Any], evaluator: SnapshotEvaluator, curve: LearningCurve, checkpoint: Checkpoint | None
    ) -> None:
        self._learner = learner
        self._evaluator = evaluator
        self._curve = curve
        self._checkpoint = checkpoint
        self._step_budget = learner.schedule.steps
        self._step_count = 0
        self._is_stopped = False
        self._pending_report: Report | None = None

    def run(self, progress: ProgressBar) -> int:
        """Train, and return the number of steps that were taken."""
        if self._checkpoint is not None:
            self._resume(self._checkpoint)
        while self._step_count < self._step_budget and not self._is_stopped:
            self._advance()
            progress.update(self._step_count / self._step_budget, self._curve.format_status())
        return self._step_count

    def _advance(self) -> None:
        learner = self._learner
        rollout_length = learner.get_rollout_length(self._step_count)
        learner.store_transitions(learner.collect_transitions(rollout_length))
        self._step_count += rollout_length
        learner.update(self._step_count)
        is_periodic_report_due = learner.is_report_due(self._step_count)
        is_report_due = is_periodic_report_due or self._step_count == self._step_budget
        if self._pending_report is not None and (is_report_due or not self._evaluator.is_pending):
            self._finish_report(self._pending_report)
        if is_report_due and not self._is_stopped:
            if is_periodic_report_due and self._checkpoint is not None:
                self._checkpoint.save(learner, self._get_state())
            self._start_report()

    def _start_report(self) -> None:
        learner = self._learner
        metrics = learner.compute_metrics(self._step_count)
        return_sum, episode_count = learner.pop_returns()
        return_sum = return_sum if learner.mdp is None else learner.mdp.apply_objective_sign(return_sum)
        snapshot = learner.create_snapshot() if self._evaluator.is_enabled or "watch" in learner.config.settings else {}
        metrics = LearningCurve.build_episode_metrics(return_sum, episode_count) | metrics
        self._pending_report = Report(self._step_count, metrics, lambda: learner.build_policies(snapshot)[0])
        self._evaluator.start_evaluation(snapshot, self._step_count)
        if not self._evaluator.is_pending:
            self._finish_report(self._pending_report)

    def _finish_report(self, report: Report) -> None:
        self._pending_report = None
        report.metrics |= self._evaluator.finish_evaluation()
        self._curve.record(report)
        watch = self._learner.config.get("watch")
        is_stop_requested = watch is not None and bool(watch(report))
        self._is_stopped = self._evaluator.reached_target or is_stop_requested

    def _get_state(self) -> StateDict:
        return {
            "done": self._step_count,
            "rng": self._learner.config.rng.bit_generator.state,
            "curve": self._curve.get_state(),
            "trials": self._evaluator.get_state(),
            "source": self._learner.source.get_state(),
            "learner": self._learner.get_state(),
        }

    def _resume(self, checkpoint: Checkpoint) -> None:
        learner = self._learner
        learner.source.start_action_log()
        if (state := checkpoint.load(learner)) is None:
            return
        self._step_count = state["done"]
        self._curve.restore(state["curve"])
        self._evaluator.restore(state["trials"])
        if state["source"] is None:  # version 1 did not store the environment's state
            assert learner.runner is not None
            learner.runner.reset_episodes(self._step_count)
        else:
            learner.source.restore(state["source"])
        learner.restore(state["learner"])
        learner.config.rng.bit_generator.state = state["rng"]
        if self._curve.last_step < self._step_count:
            self._start_report()


def build_learned(learner: Learner, evaluator: PolicyEvaluator, curve: LearningCurve, step_count: int) -> Learned:
    config = learner.config
    last_snapshot = learner.create_snapshot()
    best = evaluator.select_best(last_snapshot, step_count)
    policy, soft_policy = learner.build_policies(best.snapshot)
    estimates = learner.build_estimates(step_count)
    return Learned(
        method=estimates.method,
        policy=policy,
        soft_policy=soft_policy,
        last_policy=policy if best.step == step_count else learner.build_policies(last_snapshot)[0],
        values=estimates.values,
        advantages=estimates.advantages,
        steps=step_count,
        seed=config.seed,
        discount=config.discount,
        policy_discount=learner.policy_discount,
        curve=curve,
        mdp=learner.mdp,
        estimate=estimates.start_value,
        policy_step=best.step,
        trial_steps=evaluator.steps_used,
    )
