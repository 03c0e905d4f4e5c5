"""Monte Carlo simulation of a policy: `collect` logs its episodes, and `score` estimates its mean return."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from grapery.core.arrays import Array
from grapery.core.display import DisplayableResult
from grapery.core.labels import Labels
from grapery.core.validation import require_count, resolve_seed, validate_discount
from grapery.io.gymnasium_models import is_environment
from grapery.logs.continuous_log import ContinuousLog
from grapery.logs.log import Log
from grapery.models.mdp import MDP
from grapery.models.nonstationary import is_nonstationary
from grapery.policies.adapter import (
    PolicyForm,
    classify_policy,
    parse_model_policy,
    parse_observation_policy,
    tabulate_sampler_policy,
    to_policy_table,
    to_step_policy_lookup,
    to_tabular_policy,
)
from grapery.simulation.environment.action_selection import make_action_selector
from grapery.simulation.environment.continuous_episodes import sample_continuous_log
from grapery.simulation.environment.encoders import FlatObservationEncoder
from grapery.simulation.environment.rollout import create_runner
from grapery.simulation.environment.runner import ActionSelector
from grapery.simulation.environment.spaces import (
    Environment,
    build_observation_layout,
    find_action_box,
    get_observation_space,
    is_numeric_space,
)
from grapery.simulation.environment.truncation import TruncationSchedule
from grapery.simulation.equations.estimates import compute_interval, describe_equal_returns
from grapery.simulation.equations.grid_sampler import build_outcome_model
from grapery.simulation.model_sampler import ModelSampler, compute_episode_end_mask
from grapery.simulation.nonstationary import (
    is_time_dependent,
    resolve_step_count,
    sample_step_by_step,
    sample_time_dependent_episodes,
)
from grapery.simulation.sources import (
    DEFAULT_DISCOUNT,
    MAX_EPISODE_STEPS,
    choose_horizon,
    create_tabular_sampler,
    get_source_time_limit,
    has_finite_states,
    open_source,
    reject_masked_actions,
)
from grapery.simulation.transitions import TransitionBatch


def collect(
    source: object,
    policy: object = "uniform",
    episodes: int = 100,
    *,
    seed: int | None = None,
    horizon: int | None = None,
) -> Log | ContinuousLog:
    """Run `policy` in a model or an environment, and log its episodes with their action probabilities.

    Continuous observations become the log's features x0, x1 and so on. Continuous actions give a `ContinuousLog`.

    Args:
        source: A Gymnasium id or environment, single or vector; a function that returns one; a model; a model for
            each step, as in `evaluate`; or anything that `load` takes.
        policy: A policy in any of the forms that `evaluate` takes. A function receives the state or the observation.
        episodes: How many episodes to log.
        seed: If omitted, a fresh one.
        horizon: The step at which an episode is truncated. If omitted, it is the environment's time limit. Without one
            it is 1,000, or 10,000 in a vector environment; for a model, 10 / (1 - discount) if that is more.
    """
    episodes = require_count("episodes", episodes)
    with open_source(source, None) as source:
        return _sample_log(source, policy, episodes, resolve_seed(seed), horizon, returns_only=False)


@dataclass(repr=False, eq=False)
class Score(DisplayableResult):
    """A policy's mean return over fresh episodes, as `score` gives it.

    Attributes:
        value: The mean of the episodes' returns.
        interval: The 95% confidence interval for that mean, which is asymmetric if `returns` is skewed.
        returns: Each episode's sum of rewards, or of costs if the model minimises.
        discount: The discount in those sums.
        seed: The seed that repeats these episodes.
        truncated: How many episodes a time limit or `horizon` truncated.
        overruled: At how many steps the environment's mask excluded every action of a `Policy`, which then acts as
            its `act` does with `legal`.
    """

    JSON_FIELDS = ("value", "interval", "discount", "seed", "truncated", "overruled", "returns")

    value: float
    interval: tuple[float, float]
    returns: Array
    discount: float
    seed: int
    truncated: int
    overruled: int = 0

    def summarize(self) -> dict[str, str]:
        lines = {
            "mean return": "{:.6g}, 95% interval {:.4g} to {:.4g}".format(self.value, *self.interval),
            "episodes": f"{self.returns.size:,}, of which a time limit cut {self.truncated:,}",
            "settings": f"seed {self.seed}, discount {self.discount:g}",
        }
        if self.overruled:
            lines["overruled"] = f"{self.overruled:,} steps, whose action was masked and replaced by a legal one"
        return lines | describe_equal_returns(self.returns)


def score(
    source: object,
    policy: object,
    episodes: int = 100,
    *,
    discount: float = 1.0,
    seed: int | None = None,
    horizon: int | None = None,
) -> Score:
    """Run a policy for fresh episodes, and return their mean return with a confidence interval.

    Args:
        source: A Gymnasium id or environment, single or vector; a function that returns one; a model; or anything
            that `load` takes.
        policy: A policy in any of the forms that `evaluate` takes. A function receives the state or the observation.
        episodes: How many episodes to run, at least 2. On a model, one that starts in a terminal state has return 0.
        discount: The discount in each episode's sum. It is 1 by default, also on a model that has a discount; pass
            the model's to compare the result with `evaluate`.
        seed: If omitted, a fresh one, which the result records.
        horizon: The step at which an episode is truncated, which ends its sum. If omitted, it is the environment's time
            limit, or 10,000 if there is none.
    """
    episodes = require_count("episodes", episodes, 2)
    discount = validate_discount(discount)
    seed = resolve_seed(seed)
    with open_source(source, None) as opened:
        is_stationary = not is_time_dependent(opened, policy)
        if horizon is None and is_stationary and get_source_time_limit(opened) is None:
            horizon = MAX_EPISODE_STEPS
        first_model = _get_first_model(opened)
        log = _sample_log(opened, policy, episodes, seed, horizon, returns_only=True)
    returns = np.bincount(log.episode, log.reward * discount**log.step)
    truncated = np.bincount(log.episode, log.truncated)
    if first_model is not None:
        # The sampler never starts in a terminal state, so replace that fraction of its episodes by empty ones.
        uses_end_mask = is_stationary and not first_model.has_averaged_rewards
        terminal = compute_episode_end_mask(first_model) if uses_end_mask else first_model.terminal
        is_empty = np.random.default_rng([seed, 1]).random(episodes) < first_model.initial[terminal].sum()
        returns = first_model.apply_objective_sign(np.where(is_empty, 0.0, returns))
        truncated = np.where(is_empty, 0.0, truncated)
    overruled = _count_overruled_steps(policy, log) if is_environment(opened) and is_stationary else 0
    return Score(
        float(returns.mean()), compute_interval(returns), returns, discount, seed, int(truncated.sum()), overruled
    )


def _get_first_model(source: Any) -> MDP | None:
    """Return the model of step 0, or None for an environment."""
    if is_nonstationary(source) and source:
        source = source(0) if callable(source) else source[0]
    return source if isinstance(source, MDP) else None


def _count_overruled_steps(policy: object, log: Log | ContinuousLog) -> int:
    """Return how many logged actions have probability 0 under `policy`, because a mask replaced its action."""
    if isinstance(log, ContinuousLog) or not log.has_states or classify_policy(policy).form is PolicyForm.UNIFORM:
        return 0
    tabular = to_tabular_policy(policy, log.states, log.actions, "policy", np.unique(log.state))
    table = tabular.align_probabilities(log.states, log.actions)
    return int(np.count_nonzero((table[log.state, log.action] == 0) & table.any(1)[log.state]))


def _sample_log(
    source: Any, policy: object, episodes: int, seed: int, horizon: int | None, returns_only: bool
) -> Log | ContinuousLog:
    """Return the episodes as a log. With `returns_only`, its features and action probabilities are not needed."""
    rng = np.random.default_rng(seed)
    if is_environment(source) and find_action_box(source):
        step_limit = choose_horizon(source, DEFAULT_DISCOUNT, horizon)
        return sample_continuous_log(source, policy, episodes, step_limit, rng, returns_only)
    form = classify_policy(policy).form
    if is_environment(source) and (form is PolicyForm.PARAMETRIC or not has_finite_states(source)):
        return _sample_observation_log(source, policy, episodes, horizon, rng, returns_only)
    if is_time_dependent(source, policy):
        return _build_log(*sample_time_dependent_episodes(source, policy, episodes, horizon, rng))
    discount = source.discount if isinstance(source, MDP) else DEFAULT_DISCOUNT
    truncation = TruncationSchedule(choose_horizon(source, discount, horizon))
    if isinstance(source, MDP) and source.has_averaged_rewards:
        return _sample_log_with_shocks(source, policy, episodes, truncation.horizon, rng)
    sampler, mdp = create_tabular_sampler(source, discount, truncation, rng, form is PolicyForm.UNIFORM)
    if isinstance(source, MDP):  # whose sampler also takes action indices [S], which need no [S, A] table
        sampler.set_behavior(to_policy_table(policy, source), slice(None))
    else:
        table = tabulate_sampler_policy(policy, sampler, mdp, "policy")
        reject_masked_actions(sampler, "policy", policy, table)
        sampler.set_behavior(table, slice(None))
    return _build_log(sampler.states, sampler.actions, sampler.sample_episodes(episodes))


def _sample_log_with_shocks(mdp: MDP, policy: object, episodes: int, horizon: int, rng: np.random.Generator) -> Log:
    """Return episodes of a model from equations, whose rewards are those of the drawn shocks."""
    tabular = parse_model_policy(policy, mdp)
    if (outcome_model := build_outcome_model(mdp, tabular.table, horizon)) is None:
        return _build_log(*sample_time_dependent_episodes(mdp, tabular, episodes, horizon, rng))
    sampler = ModelSampler(outcome_model, horizon, rng, terminal_mask=np.isin(np.arange(mdp.n_states), mdp.terminal))
    sampler.set_behavior(tabular.table, slice(None))
    return _build_log(mdp.states, mdp.actions, sampler.sample_episodes(episodes))


def _sample_observation_log(
    env: Environment, policy: object, episodes: int, horizon: int | None, rng: np.random.Generator, returns_only: bool
) -> Log:
    """Return a log without states, whose features are the flattened observations unless `returns_only`."""
    space = get_observation_space(env)
    has_layout = not returns_only or is_numeric_space(space)
    layout = build_observation_layout(space, for_network=False) if has_layout else None
    encoder = FlatObservationEncoder(env, None if returns_only else layout)
    get_step_policy = to_step_policy_lookup(policy)
    if get_step_policy is None:
        step_limit = choose_horizon(env, DEFAULT_DISCOUNT, horizon)
    else:
        step_limit = resolve_step_count(env, policy, horizon)
    runner = create_runner(env, encoder, TruncationSchedule(step_limit), rng)

    @cache
    def get_selector(step: int) -> ActionSelector:
        step_policy = policy if get_step_policy is None else get_step_policy(step)
        return make_action_selector(
            parse_observation_policy(step_policy, "policy", runner.actions, layout=layout, allows_draws=returns_only)
        )

    if get_step_policy is None:
        runner.set_action_selector(get_selector(0))
        transitions = runner.sample_episodes(episodes)
    else:
        transitions = sample_step_by_step(runner, lambda step: runner.set_action_selector(get_selector(step)), episodes)
    zeros = np.zeros(len(transitions.action), np.int32)
    stateless = transitions._replace(state=zeros, next_state=zeros)
    if returns_only:
        return _build_log([None], runner.actions, stateless)
    features = encoder.to_vectors(transitions.state).astype(np.float64)
    next_features = encoder.to_vectors(transitions.next_state).astype(np.float64)
    names = tuple(f"x{column}" for column in range(features.shape[1]))
    return _build_log([None], runner.actions, stateless, features, next_features, names)


def _build_log(
    states: Labels,
    actions: Labels,
    transitions: TransitionBatch,
    features: Array | None = None,
    next_features: Array | None = None,
    feature_names: tuple[str, ...] = (),
) -> Log:
    state, action, reward, next_state, behavior_prob, terminated, truncated = transitions
    is_first = np.roll(terminated | truncated, 1)
    columns = state, action, reward, next_state, is_first, terminated, truncated & ~terminated, behavior_prob
    return Log(states, actions, *columns, features, next_features, feature_names)
