"""Models from Gymnasium environments that publish a transition table `P`, and inspection of their wrappers.

If the user wrote the environment's `step` or `reset`, it is run, and a binomial test compares the outcomes with `P`.
"""

import sys
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from grapery.core.errors import InputError
from grapery.core.labels import DOWN, LEFT, RIGHT, UP, GridLayout
from grapery.models.mdp import MDP, build_model_from_outcomes
from grapery.models.outcomes import OutcomeList

if TYPE_CHECKING:
    from gymnasium import Space

type Environment = Any  # an Env, a VectorEnv or a wrapper, with attributes such as `P` that no Gymnasium class declares
type _TransitionTable = dict[int, dict[int, list[tuple[float, int, float, bool]]]]
type _OutcomeCounts = dict[tuple[int, int], Counter[tuple[int, float, bool]]]  # by (state, action)

USE_LEARN_HINT = "learn from it with gy.learn or `grapery learn`"

_CHECK_STEP_COUNT = 2000
_CHECK_EPISODE_LENGTH = 200
_CHECK_RESET_COUNT = 200
_SIGNIFICANCE_LEVEL = 1e-12
_REWARD_RTOL = 1e-6
_GRID_MOVES = {"FrozenLakeEnv": (LEFT, DOWN, RIGHT, UP), "CliffWalkingEnv": (UP, RIGHT, DOWN, LEFT)}


class TableMismatchError(InputError):
    """The table `P` does not describe the environment's behavior."""


def is_environment(source: object) -> bool:
    gymnasium = sys.modules.get("gymnasium")  # if it has not been imported, nothing is an environment
    return gymnasium is not None and isinstance(source, gymnasium.Env | gymnasium.vector.VectorEnv)


def make_environment(name: str, **parameters: Any) -> Environment:
    import gymnasium

    try:
        return gymnasium.make(name, **parameters)
    except gymnasium.error.UnregisteredEnv as error:
        from grapery.problems import PROBLEMS

        raise InputError(
            f"{name!r} is not a file, a Gymnasium id or a built-in problem ({', '.join(PROBLEMS)}). {error}"
        ) from None
    except ModuleNotFoundError as error:
        raise InputError(
            f"Gymnasium cannot make {name!r} ({error}); install that module, or add its directory to PYTHONPATH"
        ) from None
    except (gymnasium.error.Error, ImportError, TypeError, ValueError, KeyError) as error:
        raise InputError(f"Gymnasium cannot make {name!r} ({error}); check the id and its parameters") from None


def list_wrapper_chain(env: Environment) -> list[Environment]:
    """Return the wrappers, outermost first, followed by the base environment."""
    import gymnasium

    is_wrapper = isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper)
    return [env, *list_wrapper_chain(env.env)] if is_wrapper else [env]


def get_discrete_labels(space: Space[Any]) -> range:
    from gymnasium.spaces import Discrete

    if not isinstance(space, Discrete):
        raise InputError(
            f"the space {space} is not Discrete, as a model or a log needs; use gy.learn on the environment"
        )
    return range(int(space.start), int(space.start) + int(space.n))  # the sum can overflow the space's dtype


def get_action_mask(env: Environment, info: dict[str, Any]) -> Any:
    """Return the current action mask of a single environment, or None."""
    if not env.has_wrapper_attr("action_masks"):
        return info.get("action_mask")
    masks = env.get_wrapper_attr("action_masks")
    return masks() if callable(masks) else masks


def has_builtin_dynamics(env: Environment) -> bool:
    """Return whether `step` and `reset` run only Gymnasium's code, so that `P` can be sampled in their place."""
    return all(_is_builtin_method(layer, name) for layer in list_wrapper_chain(env) for name in ("step", "reset"))


def build_gymnasium_model(env: Environment, discount: float | None, initial: Any = None) -> MDP:
    """Return the model in `P`. Raises `TableMismatchError` if `P` may not describe the environment."""
    name = getattr(env.spec, "id", type(env.unwrapped).__name__)
    if reason := _describe_table_mismatch(env):
        raise TableMismatchError(f"there is no model of {name}: {reason}")
    base_env = env.unwrapped
    states = get_discrete_labels(base_env.observation_space)
    actions = get_discrete_labels(base_env.action_space)
    start = _get_start_distribution(base_env, name) if initial is None else initial
    mdp = build_model_from_outcomes(_read_outcomes(base_env, states, actions), discount, states, actions, start)

    has_masks = hasattr(base_env, "action_masks")
    if has_masks and np.delete(mdp.legal, mdp.terminal, 0).all():
        raise _make_mask_mismatch_error(name)
    is_runnable = _list_definitions(base_env, "step") and _list_definitions(base_env, "reset")
    if is_runnable and (has_masks or not has_builtin_dynamics(base_env)):
        _check_transition_table(base_env, name)
    if initial is None and not _is_builtin_method(base_env, "reset"):
        _check_start_distribution(base_env, mdp, name)

    env_class = type(base_env)
    if env_class.__module__.startswith("gymnasium.") and (moves := _GRID_MOVES.get(env_class.__name__)):
        mdp.grid_layout = GridLayout(base_env.desc.shape if hasattr(base_env, "desc") else base_env.shape, moves)
    return mdp


def _read_outcomes(base_env: Environment, states: range, actions: range) -> OutcomeList:
    try:
        rows = [
            (states.index(state) * len(actions) + actions.index(action), states.index(int(next_state)), p, reward, done)
            for state, by_action in _iterate_items(base_env.P)
            for action, outcomes in _iterate_items(by_action)
            for p, next_state, reward, done in outcomes
        ]
        pair, next_state, probability, reward, terminated = np.array(rows, float).T
    except (TypeError, ValueError) as error:
        raise TableMismatchError(
            f"the table `P` cannot be read ({error}); P[s][a] must list (probability, next state, reward, terminated)"
        ) from None
    return OutcomeList(
        pair.astype(np.int64), next_state.astype(np.int32), probability.copy(), reward.copy(), terminated > 0
    )


def _iterate_items(table: Any) -> Iterable[tuple[int, Any]]:
    """Return the (index, value) pairs of a mapping or a sequence."""
    return ((int(key), value) for key, value in table.items()) if hasattr(table, "items") else enumerate(table)


def _get_start_distribution(base_env: Environment, name: str) -> Any:
    start = getattr(base_env, "initial_state_distrib", None)
    if _is_overridden(base_env, "reset") or (start is None and _list_definitions(base_env, "reset")):
        raise _make_unknown_start_error(name)
    return start


def _describe_table_mismatch(env: Environment) -> str | None:
    """Return why `P` cannot describe the environment, judging from its classes alone; or None."""
    *wrappers, base_env = list_wrapper_chain(env)
    if not hasattr(base_env, "P"):
        return f"it has no transition table `P`; {USE_LEARN_HINT}"
    if _is_overridden(base_env, "step"):
        return (
            "it overrides `step`, which its table `P` may no longer describe; make the change in `P` instead, or "
            f"{USE_LEARN_HINT}"
        )
    if getattr(base_env, "fickle_passenger", False):
        return f"its table `P` omits the fickle passenger; {USE_LEARN_HINT}"
    for wrapper in wrappers:
        if not _is_transparent_wrapper(wrapper):
            return (
                f"its table `P` ignores the wrapper {type(wrapper).__name__}; pass env.unwrapped for the bare model, "
                f"or {USE_LEARN_HINT}"
            )
    return None


def _is_transparent_wrapper(wrapper: Environment) -> bool:
    """Return whether `wrapper` preserves observations, actions, rewards and termination. A subclass might not."""
    from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, RecordEpisodeStatistics, TimeLimit

    has_known_class = type(wrapper) in (TimeLimit, OrderEnforcing, PassiveEnvChecker, RecordEpisodeStatistics)
    return has_known_class and _is_builtin_method(wrapper, "step") and _is_builtin_method(wrapper, "reset")


def _list_definitions(env: Environment, method_name: str) -> list[object]:
    """Return the definitions of a method in lookup order, on the instance and its classes except `gymnasium.Env`."""
    import gymnasium

    namespaces = [vars(owner) for owner in (env, *type(env).__mro__) if owner is not gymnasium.Env]
    return [namespace[method_name] for namespace in namespaces if method_name in namespace]


def _is_builtin_method(env: Environment, method_name: str) -> bool:
    """Return whether the method is Gymnasium's own, and so is known to agree with `P`."""
    if method_name in vars(env):
        return False
    definitions = _list_definitions(env, method_name)
    return not definitions or getattr(definitions[0], "__globals__", {}).get("__name__", "").startswith("gymnasium.")


def _is_overridden(env: Environment, method_name: str) -> bool:
    replaces_another = method_name in vars(env) or len(_list_definitions(env, method_name)) > 1
    return replaces_another and not _is_builtin_method(env, method_name)


def _check_start_distribution(base_env: Environment, mdp: MDP, name: str) -> None:
    start_counts = Counter(int(base_env.reset(seed=seed)[0]) for seed in range(_CHECK_RESET_COUNT))
    for state, count in start_counts.items():
        probability = mdp.initial[mdp.states.index(state)] if state in mdp.states else 0.0
        if _is_significant(count, _CHECK_RESET_COUNT, probability):
            raise _make_unknown_start_error(name)


def _check_transition_table(base_env: Environment, name: str) -> None:
    table = {state: dict(_iterate_items(by_action)) for state, by_action in _iterate_items(base_env.P)}
    for (state, action), counts in _sample_random_walk(base_env, table, name).items():
        for (next_state, reward, terminated), count in counts.items():
            probability = sum(
                p
                for p, table_next_state, table_reward, table_terminated in table[state][action]
                if (table_next_state, bool(table_terminated)) == (next_state, terminated)
                and np.isclose(table_reward, reward, rtol=_REWARD_RTOL, atol=0)
            )
            if _is_significant(count, counts.total(), probability):
                raise TableMismatchError(
                    f"there is no model of {name}: action {action} in state {state} led to {next_state}, with the "
                    f"reward {reward:g} and terminated={terminated}, {count} times in {counts.total()}, and its table "
                    f"`P` gives that the probability {probability:g}; correct `P`, or {USE_LEARN_HINT}"
                )


def _sample_random_walk(base_env: Environment, table: _TransitionTable, name: str) -> _OutcomeCounts:
    """Return how often each (next state, reward, terminated) followed each pair under uniformly random actions."""
    rng = np.random.default_rng(0)
    counts: _OutcomeCounts = {}
    needs_reset = True
    for step in range(_CHECK_STEP_COUNT):
        if needs_reset or step % _CHECK_EPISODE_LENGTH == 0:
            state, info = base_env.reset(seed=step)
        mask = get_action_mask(base_env, info)
        table_actions = [action for action, outcomes in table.get(int(state), {}).items() if len(outcomes)]
        legal_actions = [a for a in table_actions if mask is None or mask[a - base_env.action_space.start]]
        if len(legal_actions) < len(table_actions) and hasattr(base_env, "action_masks"):
            raise _make_mask_mismatch_error(name)
        if not legal_actions:
            needs_reset = True
            continue
        action = legal_actions[rng.integers(len(legal_actions))]
        pair_counts = counts.setdefault((int(state), action), Counter())
        state, reward, terminated, truncated, info = base_env.step(action)
        pair_counts[int(state), float(reward), bool(terminated)] += 1
        needs_reset = terminated or truncated
    return counts


def _is_significant(count: int, trial_count: int, probability: float) -> bool:
    """Return whether P(X >= count) is below the significance level, for X ~ Binomial(trial_count, probability)."""
    from scipy.special import bdtrc

    return bool(bdtrc(count - 1, trial_count, min(probability, 1)) < _SIGNIFICANCE_LEVEL)


def _make_unknown_start_error(name: str) -> TableMismatchError:
    return TableMismatchError(
        f"only `reset` knows where {name} starts; pass the start with initial={{STATE: 1}} or --initial STATE"
    )


def _make_mask_mismatch_error(name: str) -> TableMismatchError:
    return TableMismatchError(
        f"there is no model of {name}: its table `P` lists actions that `action_masks` may forbid; omit those from "
        f"`P`, or {USE_LEARN_HINT}"
    )
