"""Running many paths of a policy in lockstep, and accumulating their rewards and outputs."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from grapery.core.arrays import Array
from grapery.core.jit import THREAD_COUNT
from grapery.core.memory import require_memory
from grapery.models.equations.domains import Columns
from grapery.simulation.equations.policies import BatchPolicy
from grapery.simulation.equations.random_numbers import draw_uniforms
from grapery.simulation.equations.step_blocks import OutputFunction, count_block_steps, try_run_steps
from grapery.simulation.equations.stepper import Stepper

_MAX_BLOCK_EPISODES = 2**14  # the arrays of a block stay in a core's cache


class Episodes(NamedTuple):
    """Start states, and the keys [N] of the episodes' random numbers. `starts` may have further, constant columns."""

    starts: Columns
    keys: Array

    @classmethod
    def sample(cls, stepper: Stepper, count: int, rng: np.random.Generator) -> Episodes:
        require_memory(8 * count * (len(stepper.state_domains) + 8), f"{count:,} episodes", "pass fewer episodes")
        keys = rng.integers(2**64, size=count, dtype=np.uint64)
        return cls(stepper.sample_initial(count, rng), keys)

    def select(self, rows: Array | slice) -> Episodes:
        return Episodes({name: column[rows] for name, column in self.starts.items()}, self.keys[rows])


@dataclass(frozen=True)
class PathSettings:
    horizon: int  # the number of steps after the warm-up
    warmup: int = 0
    average: bool = False
    min_weight: float = 0.0  # an episode ends once the product of its discounts is at most this
    outputs: Mapping[str, OutputFunction] = field(default_factory=dict)
    record: bool = False


class PathSummary(NamedTuple):
    """The results of N episodes. Each array has the episodes along its last axis."""

    totals: Array  # [1 + outputs, N]: the rewards and the outputs, discounted or averaged
    is_running: Array  # whether the episode was truncated
    step_counts: Array  # [blocks]: the steps that each block of episodes took
    half_means: Array  # [2, N]: for an average, the mean reward in each half of the path
    last_rewards: Array
    snapshots: dict[str, Array]  # for an average, each state variable [3, N] at the start, the middle and the end
    records: dict[str, Array]  # with a row for each episode and step, in order of step


def run_paths(
    policy: BatchPolicy,
    episodes: Episodes,
    settings: PathSettings,
    report_progress: Callable[[float], None] = lambda fraction: None,
) -> PathSummary:
    """Run `episodes` in blocks, which do not depend on the number of threads."""
    count = episodes.keys.size
    block_count = math.ceil(count / _MAX_BLOCK_EPISODES)
    bounds = list(pairwise(count * index // block_count for index in range(block_count + 1)))
    thread_count = min(THREAD_COUNT, block_count) if policy.is_thread_safe else 1
    is_cancelled = threading.Event()

    def run_block(index: int) -> PathSummary:
        def report_step(fraction: float) -> bool:
            if index % thread_count == 0:
                report_progress(min((index + thread_count * fraction) / block_count, 1))
            return is_cancelled.is_set()

        start, stop = bounds[index]
        return _run_block(policy, episodes.select(slice(start, stop)), start, settings, report_step, count)

    if thread_count == 1:
        return _concatenate(list(map(run_block, range(block_count))))
    with ThreadPoolExecutor(thread_count) as executor:
        try:
            return _concatenate(list(executor.map(run_block, range(block_count))))
        finally:
            is_cancelled.set()


def _run_block(
    policy: BatchPolicy,
    episodes: Episodes,
    first_episode: int,
    settings: PathSettings,
    report_step: Callable[[float], bool],
    total_count: int,
) -> PathSummary:
    """Run one block. `report_step` takes the completed fraction, and returns whether to stop."""
    stepper = policy.stepper
    count = episodes.keys.size
    constants = episodes.starts.keys() - stepper.state_domains.keys()
    states, keys = episodes
    running = np.arange(count)  # the episodes that have not ended; the next three variables are restricted to them
    sums = np.zeros((1 + len(settings.outputs), count))
    weights: Array | float = 1.0
    has_ended = stepper.compute_terminal_mask(states)
    totals = np.zeros(sums.shape)
    first_half_totals = rewards = np.zeros(count)
    is_discounted = not settings.average and stepper.model.discount != 1
    draw_count = max(stepper.uniform_count + policy.may_draw, 1)  # the last draw of a step is the policy's
    snapshots = []
    records = []
    step_count = settings.warmup + settings.horizon
    half_length = settings.horizon // 2
    snapshot_steps = [settings.warmup + offset for offset in (0, half_length, settings.horizon)]
    max_block_steps = 0 if settings.record else count_block_steps(policy, count)
    step = 0
    while True:
        if np.count_nonzero(has_ended):
            totals[:, running[has_ended]] = sums[:, has_ended]
            remaining = np.flatnonzero(~has_ended)
            states, keys = Episodes(states, keys).select(remaining)
            running, sums = running[remaining], sums[:, remaining]
            weights = weights[remaining] if isinstance(weights, np.ndarray) else weights
        if settings.average and step in snapshot_steps:
            snapshots.append(states)
            if step - settings.warmup == half_length:
                first_half_totals = np.bincount(running, sums[0], count)
        if step == step_count or not running.size or report_step(step / step_count):
            break
        if max_block_steps:
            stop = min(step + max_block_steps, *(later for later in snapshot_steps if later > step))
            is_counted = step >= settings.warmup
            discount = stepper.model.discount if is_counted and is_discounted else 1.0
            step_weights = _list_weights(weights, discount, stop - step, settings.min_weight)
            steps = range(step, step + len(step_weights) - 1)
            functions = list(settings.outputs.values()) if is_counted else []
            if block := try_run_steps(policy, states, keys, steps, functions):
                for total, rows in zip(sums, [block.rewards, *block.outputs] if is_counted else [], strict=False):
                    terms = np.array(step_weights[:-1])[:, None] * rows if is_discounted else rows
                    np.concatenate([total[None], terms]).sum(0, out=total)  # in the order of single steps
                states, rewards, weights, step = block.next_states, block.rewards[-1], step_weights[-1], steps.stop
                has_ended = np.full(count, weights <= settings.min_weight)
                continue
            max_block_steps = 0
        uniforms = draw_uniforms(keys, step * (stepper.uniform_count + 1), draw_count)
        actions = policy(states, step, uniforms[-1])
        next_states, rewards, discounts, has_ended, shocks, active, _ = stepper.step(states, actions, uniforms)
        if active is not None:
            raise policy.create_illegal_action_error(~active, states, actions)
        if step >= settings.warmup:
            outputs = {name: function(states, actions, shocks) for name, function in settings.outputs.items()}
            for row, values in enumerate([rewards, *outputs.values()]):
                sums[row] += weights * values if is_discounted else values
            if settings.record:
                columns = {"episode": first_episode + running, "step": np.full(running.size, step)}
                for role, group in {"state": states, "action": actions, "shock": shocks, "output": outputs}.items():
                    columns |= {f"{role}.{name}": values for name, values in group.items()}
                records.append(columns | {"cost" if stepper.model.minimize else "reward": rewards})
                _require_record_memory(records, total_count / count)
            if is_discounted:
                weights = weights * discounts
                if (is_negligible := weights <= settings.min_weight) is not False:
                    has_ended = has_ended | is_negligible
        states = next_states | {name: states[name] for name in constants} if constants else next_states
        step += 1
    totals[:, running] = sums
    return PathSummary(
        totals / settings.horizon if settings.average else totals,
        np.isin(np.arange(count), running),
        np.array([step]),
        np.array(
            [
                first_half_totals / max(half_length, 1),
                (totals[0] - first_half_totals) / (settings.horizon - half_length),
            ]
        ),
        rewards,
        _merge_columns(snapshots, np.stack) if running.size == count else {},
        _merge_columns(records, np.concatenate),
    )


def _list_weights(weight: Any, discount: float, step_count: int, min_weight: float) -> list[float]:
    """Return `weight` and its value after each of `step_count` steps, until one is at most `min_weight`."""
    if discount == 1:
        return [weight] * (step_count + 1)
    weights = [weight]
    while len(weights) <= step_count and weights[-1] > min_weight:
        weights.append(weights[-1] * discount)
    return weights


def _require_record_memory(records: Sequence[Columns], block_count: float) -> None:
    """Check, each time the record has doubled, that it can double again and be concatenated."""
    if len(records).bit_count() == 1:
        byte_count = sum(column.nbytes for record in records for column in record.values())
        require_memory(3 * byte_count * block_count, "record=True", "pass fewer episodes or a shorter horizon")


def _merge_columns(parts: Sequence[Columns], merge: Callable[[list[Array]], Array]) -> dict[str, Array]:
    return {name: merge([part[name] for part in parts]) for name in parts[0]} if parts and all(parts) else {}


def _concatenate(blocks: Sequence[PathSummary]) -> PathSummary:
    concatenate = partial(np.concatenate, axis=-1)
    totals, is_running, step_counts, half_means, last_rewards, snapshots, records = zip(*blocks, strict=True)
    return PathSummary(
        concatenate(totals),
        concatenate(is_running),
        concatenate(step_counts),
        concatenate(half_means),
        concatenate(last_rewards),
        _merge_columns(snapshots, concatenate),
        _merge_columns([columns for columns in records if columns], concatenate),
    )
