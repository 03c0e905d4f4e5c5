"""Blocks of consecutive steps that call the user's functions directly, and are validated together afterwards.

With a few thousand paths or fewer, validating each step takes as long as the step. A block is accepted only if stepping
one at a time would give the same numbers. Anything else, errors included, is left to `Stepper.step`.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import repeat
from operator import is_, itemgetter
from typing import Any, NamedTuple

import numpy as np

from grapery.core.array_validation import MAX_REWARD
from grapery.core.arrays import Array
from grapery.core.grid import make_record_type
from grapery.core.user_functions import split_result
from grapery.models.equations.domains import Columns, Domain, is_within
from grapery.simulation.equations.policies import BatchPolicy
from grapery.simulation.equations.random_numbers import draw_uniforms

type OutputFunction = Callable[[Columns, Columns, Columns], Array]

_BLOCK_POINTS = 2**15  # steps times paths; the arrays of a block stay in a core's cache
_MIN_BLOCK_STEPS = 8


class StepBlock(NamedTuple):
    next_states: dict[str, Array]  # [N], after the last step
    rewards: Array  # [K, N]
    outputs: list[Array]  # [K, N] each


class _RejectedBlockError(Exception):
    """A result is invalid, or needs a conversion."""


def count_block_steps(policy: BatchPolicy, path_count: int) -> int:
    """Return the largest number of steps in a block, or 0 if the steps must be taken one at a time."""
    stepper = policy.stepper
    model = stepper.model
    is_supported = (
        policy.plain_function is not None
        and len(model.stages) == 1
        and stepper.evaluator.uses_plain_arrays
        and len(stepper.fixed_shocks) == stepper.uniform_count
        and not stepper.can_terminate
        and model.discount_function is None
    )
    step_count = _BLOCK_POINTS // path_count
    return step_count if is_supported and step_count >= _MIN_BLOCK_STEPS else 0


def try_run_steps(
    policy: BatchPolicy, states: Columns, keys: Array, steps: range, outputs: Sequence[OutputFunction]
) -> StepBlock | None:
    """Return the results of `steps` from `states` [N], or None if they must be taken one at a time."""
    with suppress(Exception):  # the functions may have received invalid states
        return _run_steps(policy, states, keys, steps, outputs)
    return None


def _run_steps(
    policy: BatchPolicy, states: Columns, keys: Array, steps: range, outputs: Sequence[OutputFunction]
) -> StepBlock:
    stepper = policy.stepper
    stride = stepper.uniform_count + 1
    shocks = {
        name: shock.invert(draw_uniforms(keys, steps.start * stride + index, len(steps), stride))
        for index, (name, shock) in enumerate(stepper.fixed_shocks.items())
    }
    state_rows, action_rows, reward_rows = _call_functions(policy, states, shocks, len(steps))
    shape = len(steps), keys.size
    state_history = dict(zip(stepper.state_domains, zip(*state_rows, strict=True), strict=True))
    action_history = dict(zip(stepper.action_domains, zip(*action_rows, strict=True), strict=True))
    actions = {name: _stack_members(rows, stepper.action_domains[name], shape) for name, rows in action_history.items()}
    for name, rows in state_history.items():
        group, source_name = stepper.evaluator.valid_sources[name] or (None, "")
        source_rows = (state_history, action_history)[group][source_name] if group in (0, 1) else None
        if source_rows is None or not all(map(is_, rows[1:], source_rows, strict=False)):
            _stack_members(rows[1:], stepper.state_domains[name], shape)
    rewards = np.broadcast_to(_add_terms(reward_rows), shape)
    output_values = []
    if outputs or stepper.evaluator.has_illegal_actions:
        visited = {name: np.array(rows[:-1]) for name, rows in state_history.items()}
        if not stepper.compute_legal_mask(visited, actions).all():
            raise _RejectedBlockError
        output_values = [function(visited, actions, shocks) for function in outputs]
    return StepBlock({**states, **state_rows[-1]._asdict()}, rewards, output_values)


@np.errstate(all="ignore", divide="raise")
def _call_functions(
    policy: BatchPolicy, states: Columns, shocks: Columns, step_count: int
) -> tuple[list[Any], list[Any], list[Any]]:
    """Return the named tuples of K + 1 states and K actions, and the K rewards as `step` returned them."""
    stepper = policy.stepper
    select = policy.plain_function
    assert select is not None
    step: Callable[..., Any] = stepper.model.stages[0].step
    names = tuple(stepper.state_domains)
    state_type = make_record_type("State", names)
    action_type = make_record_type("Action", tuple(stepper.action_domains))
    shock_type = make_record_type("Shock", tuple(stepper.evaluator.shocks))
    shock_rows = zip(*(shocks[name] for name in shock_type._fields), strict=True) if shocks else [()] * step_count
    parameters = [column for name, column in states.items() if name not in names]
    get_variables = itemgetter(*names) if len(names) > 1 else lambda variables: (variables[names[0]],)
    make = tuple.__new__
    action_names = action_type._fields
    s = make(state_type, get_variables(states))
    state_rows, action_rows, reward_rows = [s], [], []
    for w in map(make, repeat(shock_type), shock_rows):
        action = select(s, *parameters) if parameters else select(s)
        a = make(action_type, (action,) if type(action) is np.ndarray else split_result(action, action_names))
        next_state, reward = step(s, a, w)
        if type(next_state) is not dict and hasattr(next_state, "_asdict"):
            next_state = next_state._asdict()
        s = make(state_type, get_variables(next_state))
        state_rows.append(s)
        action_rows.append(a)
        reward_rows.append(reward)
    return state_rows, action_rows, reward_rows


def _stack_members(rows: Sequence[Array], domain: Domain, shape: tuple[int, int]) -> Array:
    """Return `rows` as one array of `shape`, if `domain.snap` would leave each of them unchanged."""
    if type(rows[0]) is not np.ndarray:
        raise _RejectedBlockError
    values = np.concatenate(rows, dtype=domain.dtype, casting="no")
    members, is_outside = domain.snap(values)
    if is_outside is not None or not (members is values or (members == values).all()):
        raise _RejectedBlockError
    return values.reshape(shape)


def _add_terms(reward_rows: Sequence[Any]) -> Array:
    """Return the rewards, which broadcast to [K, N], if each is a finite number or a tuple of such terms."""
    terms = zip(*reward_rows, strict=True) if isinstance(reward_rows[0], tuple | list) else [reward_rows]
    total = None
    for rows in terms:
        if hasattr(rows[0], "mask"):  # stacking would drop it
            raise _RejectedBlockError
        term = np.array(rows, np.float64).reshape(len(rows), -1)
        total = term if total is None else total + term
    if total is None or not is_within(total.ravel(), -MAX_REWARD, MAX_REWARD):
        raise _RejectedBlockError
    return total
