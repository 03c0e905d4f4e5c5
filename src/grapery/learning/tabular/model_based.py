"""Model-based tabular learning: count transitions, and solve the empirical model (certainty equivalence).

Exploration follows the optimal policy of an optimistic model, with a count-based reward bonus.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from grapery.core.arrays import Array
from grapery.learning.config import TrainingSchedule
from grapery.learning.settings import SAMPLING_SETTINGS, evaluate_schedule
from grapery.learning.tabular.empirical_problem import EmpiricalProblem, RunningTransitionCounts
from grapery.learning.tabular.learner import TabularLearner
from grapery.methods import EmpiricalModel, Method
from grapery.policies.actions import make_uniform_policy
from grapery.simulation.transitions import TransitionBatch

_DEFAULT_EXPLORATION = 0.2
_BONUS_SCALE = 1.0  # the bonus is this many reward standard deviations over sqrt(visit count)
_WARM_UP_FRACTION = 0.3  # of the run, during which a pair is unexplored until it has several visits
_MAX_WARM_UP_VISITS = 30  # a few visits can miss a rare transition
_VISITS_PER_WARM_UP_VISIT = 20  # mean visits per pair over the run, for each required warm-up visit
_MAX_EXPLORATION_DISCOUNT = 0.999
_EXPLORATION_RTOL = 1e-3  # relative to the rewards' standard deviation
_MAX_EAGER_PAIR_COUNT = 20_000


def _solve_greedy_actions(problem: EmpiricalProblem, discount: float) -> Array:
    return problem.solve_certainty_equivalent_q(discount).argmax(1)


class ModelBasedAgent:
    """A `TabularAgent` that explores with an optimistic model, and takes its results from the empirical model."""

    def __init__(
        self, method: Method, discount: float, legal: Array, schedule: TrainingSchedule, is_optimistic: bool
    ) -> None:
        self.method = method
        self.acting_policy = make_uniform_policy(legal)
        self._discount = discount
        self._legal = legal  # shared with the sampler, which updates it with observed action masks
        self._schedule = schedule
        self._is_optimistic = is_optimistic
        self._counts = RunningTransitionCounts(*legal.shape)
        self._cached_q: Array | None = None

    def process_transitions(self, transitions: TransitionBatch) -> None:
        self._counts.add(transitions)

    def restrict_actions(self, states: Array, legal: Array) -> None:
        self.acting_policy[states] = make_uniform_policy(legal)

    def update_policy(self) -> Array:
        self._cached_q = None
        self._problem = problem = EmpiricalProblem(self._counts, self._legal)
        if self._is_optimistic:
            self.acting_policy[problem.states] = make_uniform_policy(self._find_optimistic_actions(problem))
        return problem.states

    def _find_optimistic_actions(self, problem: EmpiricalProblem) -> Array:
        """Return the mask of the best actions with a count-based reward bonus, and an upper bound at unknown pairs.

        A state with an unknown pair has that bound as its value, so only the other states are solved.
        """
        known_mask = problem.explored_mask & (problem.visits >= self._compute_required_visits(problem))
        best_mask = problem.legal & ~known_mask
        rows = np.flatnonzero(~best_mask.any(1))
        discount = min(self._discount, _MAX_EXPLORATION_DISCOUNT)
        rewards = problem.estimate_rewards(rows, _BONUS_SCALE * problem.reward_std)
        value_bound = (rewards.max(initial=0) + problem.reward_std) / (1 - discount)
        q = problem.solve_q(rows, rewards, value_bound, discount, _EXPLORATION_RTOL * problem.reward_std)
        best_mask[rows] = q >= q.max(1, keepdims=True)
        return best_mask

    def _compute_required_visits(self, problem: EmpiricalProblem) -> float:
        budget = self._schedule.steps
        if self._counts.reward_moments[0] > _WARM_UP_FRACTION * budget:
            return 1
        return float(np.clip(budget / (_VISITS_PER_WARM_UP_VISIT * problem.legal.sum()), 1, _MAX_WARM_UP_VISITS))

    @property
    def _q(self) -> Array:
        if self._cached_q is None:
            self._cached_q = self._problem.solve_certainty_equivalent_q(self._discount)
        return self._cached_q

    def make_greedy_getter(self, report_number: int, is_last: bool) -> Callable[[], Array] | None:
        """Return a function for the greedy actions, which for a large model defers solving it.

        Solving a large model takes longer than sampling it. Deferred models occupy memory, so only reports 1, 2, 4, 8,
        ... retain theirs, and the others return None.
        """
        if is_last or self._problem.visits.size <= _MAX_EAGER_PAIR_COUNT:
            return partial(np.asarray, self.compute_greedy_actions())
        return partial(_solve_greedy_actions, self._problem, self._discount) if report_number.bit_count() == 1 else None

    def find_estimated_states(self) -> Array:
        return self._problem.states[self._problem.explored_mask.any(1)]

    def get_values(self) -> Array:
        return self._q.max(1)

    def compute_advantages(self) -> Array:
        """Return Q - V [S, A]. An unexplored action gets the lowest advantage of its state's explored actions."""
        advantages = self._q - self._q.max(1, keepdims=True)
        is_explored = np.isfinite(advantages)
        return np.where(is_explored, advantages, np.where(is_explored, advantages, 0).min(1, keepdims=True))

    def compute_greedy_actions(self) -> Array:
        return self._q.argmax(1)

    def get_soft_policy(self) -> Array:
        """Return the epsilon-greedy policy at the run's final exploration rate."""
        exploration = evaluate_schedule(self._schedule.exploration, self._schedule.steps)
        pi = exploration * make_uniform_policy(self._legal)
        pi[np.arange(len(pi)), self.compute_greedy_actions()] += 1 - exploration
        return pi

    def resolve_method(self) -> Method:
        return self.method

    def check_divergence(self, states: Array, reward_horizon: float, step_count: int) -> None:
        """Do nothing: the values of an empirical model cannot diverge."""

    def get_state(self) -> dict[str, Any]:
        return self._counts.get_state() | {"acting": self.acting_policy}

    def restore(self, state: dict[str, Any]) -> None:
        self._counts.restore(state)
        self.acting_policy = state["acting"]
        self._problem = EmpiricalProblem(self._counts, self._legal)


class ModelBasedLearner(TabularLearner):
    supported_settings = (*SAMPLING_SETTINGS, "policy_period", "generative")
    error_context = "with EmpiricalModel, which replays nothing"

    def _create_schedule(self, steps: int) -> TrainingSchedule:
        return TrainingSchedule.from_config(
            self.config,
            steps,
            value_period=1,
            policy_period=self._choose_policy_period(steps),
            buffer_size=1,
            exploration=_DEFAULT_EXPLORATION,
        )

    def _create_agent(self) -> ModelBasedAgent:
        is_optimistic = self._is_on_policy and not self.is_generative
        method = self.config.method or EmpiricalModel()
        return ModelBasedAgent(method, self.config.discount, self.sampler.legal, self.schedule, is_optimistic)
