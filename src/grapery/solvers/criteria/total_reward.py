"""The expected total reward: discounted, or at discount 1 until the episode ends."""

import math
from dataclasses import dataclass, replace

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.methods import (
    CVI,
    ControlMethod,
    CriticMethod,
    MethodVisitor,
    NewtonMethod,
    OptimisticMethod,
    parse_method,
)
from grapery.methods.base import EVALUATE_ON_MODEL, SOLVE
from grapery.models.dynamics import make_states_terminal
from grapery.models.mdp import MDP
from grapery.models.policy_average import compute_policy_average, to_action_probabilities
from grapery.models.reward_tables import parse_pair_table
from grapery.operators.method_updates import CriticIterate
from grapery.operators.soft import compute_mellowmax
from grapery.policies.adapter import parse_model_policy, to_policy_probabilities, wrap_policy_table
from grapery.policies.tabular import Policy
from grapery.solvers.arguments import (
    build_prior_table,
    create_soft_operator,
    parse_warm_start,
    reduce_to_state_values,
    resolve_method_defaults,
)
from grapery.solvers.criteria.base import DEFAULT_METHOD, Criterion, MethodArgument, compute_policy_value
from grapery.solvers.criterion_values import CriterionValues
from grapery.solvers.driver import IterationPlan, SolverDriver, SolverRun, compute_default_max_iterations
from grapery.solvers.error_bounds import BoundedIterate
from grapery.solvers.fixed_point import (
    FixedPointProblem,
    build_evaluation_problem,
    iterate_conservative_value_iteration,
    iterate_critic,
    iterate_optimistic_policy_iteration,
)
from grapery.solvers.gradients import Gradient, GradientWeights, compute_discounted_gradient
from grapery.solvers.occupancy import compute_discounted_occupancy
from grapery.solvers.policy_iteration import MAX_POLICY_ITERATIONS
from grapery.solvers.results import Evaluation, Solution

_MAX_ITERATIONS_AT_ALPHA_ONE = 100_000  # CVI does not contract there, so no modulus gives a limit


class TotalRewardCriterion(Criterion):
    selector = "discount"
    options = ("start",)

    def __init__(self, mdp: MDP, start: object = None) -> None:
        mdp.reject_discount_above_one("solve or evaluate", "lower it, or give a horizon")
        self.mdp = mdp
        self._start = parse_warm_start(start, mdp)

    def verifies_shared_buffer(self, method: MethodArgument) -> bool:
        return method is None and self.mdp.discount < 1 and self.mdp.get_lazily_verified_dynamics() is not None

    def solve(self, method: MethodArgument, driver: SolverDriver) -> Solution:
        mdp = self.mdp
        lazy_dynamics = mdp.get_lazily_verified_dynamics() if self.verifies_shared_buffer(method) else None
        problem = FixedPointProblem(lazy_dynamics or mdp.dynamics, mdp.states)
        problem.require_terminating_state()
        control: ControlMethod = DEFAULT_METHOD
        if method is not None:
            control = resolve_method_defaults(parse_method(SOLVE, method), mdp)
            problem.set_soft_operator(
                create_soft_operator(control, mdp, problem.dynamics, lambda: self._get_terminal_states(problem))
            )
        plan = control.accept(_ControlPlanner(control, mdp, problem, self._start, driver))
        run = self._run_plan(plan, problem, driver)
        values = self._extract_values(run.last_iterate, problem)
        policy_table, policy_loss = _extract_policy(problem, run.last_iterate, values)
        policy = wrap_policy_table(mdp, problem.restore_zero_reward_cycle_actions(policy_table))
        criterion = TotalRewardValues.from_iterate(run.last_iterate, mdp, policy, problem.mark_dead_end_values(values))
        return Solution.from_run(run, criterion, policy_loss=policy_loss)

    def evaluate(self, policy: object, method: MethodArgument, behavior: object, driver: SolverDriver) -> Evaluation:
        mdp = self.mdp
        parsed_method = parse_method(EVALUATE_ON_MODEL, DEFAULT_METHOD if method is None else method)
        parsed_method = resolve_method_defaults(parsed_method, mdp)
        target = parse_model_policy(policy, mdp)
        problem = build_evaluation_problem(mdp.dynamics, mdp.states, target.table)
        plan = parsed_method.accept(_EvaluationPlanner(mdp, problem, target, behavior, self._start, driver))
        run = self._run_plan(plan, problem, driver, target)
        values = problem.mark_dead_end_values(self._extract_values(run.last_iterate, problem))
        return Evaluation.from_run(run, TotalRewardValues.from_iterate(run.last_iterate, mdp, target, values))

    def _run_plan(
        self, plan: IterationPlan, problem: FixedPointProblem, driver: SolverDriver, target: Policy | None = None
    ) -> SolverRun:
        """Return the run of `plan`, with refinement. `target` is the policy being evaluated, if any."""

        def refine_iterate(iterate: BoundedIterate) -> BoundedIterate | None:
            evaluated = None if target is None else (self.mdp.dynamics, target.table)
            return problem.create_refiner(self._get_terminal_states(problem), evaluated).refine(iterate)

        def mark_dead_ends(iterate: BoundedIterate) -> BoundedIterate:
            return replace(iterate, base_values=problem.mark_dead_end_values(iterate.base_values))

        plan = plan._replace(refine=refine_iterate)
        if problem.is_undiscounted and driver.watch is not None:
            plan = plan._replace(iterates=map(mark_dead_ends, plan.iterates))
        return driver.run(plan, self.mdp)

    def _get_terminal_states(self, problem: FixedPointProblem) -> Array:
        """Return the states that are terminal in `problem`, as indices or a mask."""
        return problem.terminal_mask if problem.is_undiscounted else self.mdp.terminal

    def _extract_values(self, iterate: BoundedIterate, problem: FixedPointProblem) -> Array:
        values = iterate.base_values + iterate.shift
        if problem.dynamics.can_terminate:
            values[self._get_terminal_states(problem)] = 0.0
        return values


class TotalRewardValues(CriterionValues):
    @property
    def description(self) -> str:
        return f"discount {self.mdp.discount:.10g}"

    def compute_visits(self) -> Array:
        return np.maximum(compute_discounted_occupancy(self.mdp.dynamics, self.policy.table, self.mdp.initial), 0.0)

    def compute_total(self, table: object, discount: float | None) -> float:
        return compute_discounted_total(self.mdp.with_discount(discount), self.policy, table)

    def compute_gradient(self, weights: GradientWeights) -> Gradient:
        return compute_discounted_gradient(self.mdp, self.policy.table, weights, self.values)


def compute_discounted_total(mdp: MDP, policy: Policy, table: object) -> float:
    """Return the value of `policy` from the start distribution, with the user's `table` as the rewards."""
    mdp.require_unchanged()
    mdp.reject_discount_above_one("a total without a horizon")
    rewards = parse_pair_table(table, mdp, "table")
    if mdp.discount < 1:
        return compute_policy_value(TotalRewardCriterion(mdp.with_reward_table(rewards)), policy)
    visits = compute_discounted_occupancy(mdp.dynamics, policy.table, mdp.initial)
    return compute_undiscounted_total(mdp, policy, rewards, visits)


def compute_undiscounted_total(mdp: MDP, policy: Policy, rewards: Array, visits: Array) -> float:
    """Return the total of `rewards` [S, A] at discount 1. It is infinite if a state with infinite `visits` has one."""
    recurrent_rewards = compute_policy_average(policy.probabilities, rewards)[np.isinf(visits)]
    if recurrent_rewards.min(initial=0.0) < 0 < recurrent_rewards.max(initial=0.0):
        raise InputError("the policy may never end, and table then has both signs; use a discount below 1")
    if recurrent_rewards.any():
        return math.copysign(math.inf, recurrent_rewards.sum())
    model = mdp.with_reward_table(rewards)
    model.dynamics = make_states_terminal(model.dynamics.to_sparse(), (visits == 0) | np.isinf(visits))
    return compute_policy_value(TotalRewardCriterion(model), policy)


def _extract_policy(problem: FixedPointProblem, iterate: BoundedIterate, values: Array) -> tuple[Array, float]:
    """Return the policy table of the last iterate, and a bound on its loss in the unregularised problem."""
    if (soft_operator := problem.soft_operator) is not None:
        q = problem.dynamics.compute_q_values(values)
        pi = compute_mellowmax(q, soft_operator.prior, soft_operator.beta).policy
        return pi, problem.bound_policy_loss(values, q, pi)
    actions = iterate.get_policy()
    if iterate.policy_loss < math.inf:
        return actions, iterate.policy_loss
    q = problem.dynamics.compute_q_values(values)
    return actions, problem.bound_policy_loss(values, q, to_action_probabilities(actions, q.shape[1]))


@dataclass(slots=True)
class _ControlPlanner(MethodVisitor[IterationPlan]):
    """Builds the iteration plan of each family of control methods."""

    user_method: ControlMethod  # a special case of CVI is visited as CVI, and reported under its own name
    mdp: MDP
    problem: FixedPointProblem
    start: Array | None
    driver: SolverDriver

    def visit_newton(self, method: NewtonMethod) -> IterationPlan:
        start_values = reduce_to_state_values(self.start, self.mdp)
        iterates = self.problem.iterate_default_method(start_values, self.driver.tolerance)
        max_iterations = max(MAX_POLICY_ITERATIONS, self.mdp.n_states)
        return IterationPlan(method, iterates, max_iterations, bounds_policy_loss=method.bounds_policy_loss)

    def visit_optimistic(self, method: OptimisticMethod) -> IterationPlan:
        start_values = reduce_to_state_values(self.start, self.mdp)
        iterates = iterate_optimistic_policy_iteration(self.problem, method, start_values)
        return IterationPlan(method, iterates, compute_default_max_iterations(self.mdp.discount), self._hint)

    def visit_conservative(self, method: CVI) -> IterationPlan:
        table = np.zeros(self.mdp.dynamics.shape)
        if self.start is not None:
            table += self.start.reshape(len(table), -1)
        prior = build_prior_table(method, self.mdp)
        iterates = iterate_conservative_value_iteration(self.problem, method, prior, table)
        if method.alpha == 1:
            hint = f"at alpha = 1 the error falls only as 1 / iterations; {self._hint}"
            return IterationPlan(self.user_method, iterates, _MAX_ITERATIONS_AT_ALPHA_ONE, hint)
        max_iterations = compute_default_max_iterations(max(self.mdp.discount, method.alpha or 0.0))
        return IterationPlan(self.user_method, iterates, max_iterations, self._hint)

    @property
    def _hint(self) -> str:
        soft_operator = self.problem.soft_operator
        faster = (
            "the default method" if soft_operator is None else f"SoftPolicyIteration(beta={soft_operator.beta:.6g})"
        )
        return f"use {faster}, which reaches the same answer far sooner, or raise max_iterations or the tolerance"


@dataclass(slots=True)
class _EvaluationPlanner(MethodVisitor[IterationPlan]):
    """Builds the iteration plan of each family of evaluation methods."""

    mdp: MDP
    problem: FixedPointProblem
    target: Policy
    behavior: object
    start: Array | None
    driver: SolverDriver

    def visit_newton(self, method: NewtonMethod) -> IterationPlan:
        if self.behavior is not None:
            raise InputError("behavior has no effect on an exact solve; omit it, or pass a method such as Retrace")
        start = self.start
        if start is not None and start.ndim == 2:
            start = (self.target.probabilities * start).sum(1)
        iterates = self.problem.iterate_default_method(start, self.driver.tolerance)
        return IterationPlan(method, iterates, MAX_POLICY_ITERATIONS)

    def visit_critic(self, method: CriticMethod) -> IterationPlan:
        mdp = self.mdp
        pi = self.target.probabilities
        mu = pi if self.behavior is None else to_policy_probabilities(self.behavior, mdp, "behavior")
        start = np.zeros(pi.shape) if self.start is None else self.start.reshape(len(pi), -1) * mdp.legal
        dynamics = mdp.dynamics
        if self.problem.is_undiscounted:
            dynamics = make_states_terminal(dynamics.to_sparse(), self.problem.terminal_mask)
        critic = CriticIterate(dynamics, method, pi, mu, start)
        iterates = iterate_critic(self.problem, critic, report_table=self.driver.watch is not None)
        modulus = 1 - float(np.min(critic.eta)) * (1 - mdp.discount)
        hint = "omit the method for an exact solve, or raise max_iterations"
        return IterationPlan(method, iterates, compute_default_max_iterations(modulus), hint)
