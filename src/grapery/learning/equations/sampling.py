"""Training paths of an `EquationModel`, and the shocks on which its expectations are taken."""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.learning.equations.encoding import ActionTable
from grapery.learning.learner import StateDict
from grapery.models.equations.domains import Columns, describe_first_point
from grapery.simulation.equations.stepper import Stepper, Transition

PATH_COUNT = 128
SEGMENT_LENGTH = 16  # the steps of each path between updates
BATCH_SIZE = PATH_COUNT * SEGMENT_LENGTH

_MAX_EXACT_OUTCOMES = 16
_MAX_UNIFORM = math.nextafter(1, 0)
_IS_SHORT_PATH = np.arange(PATH_COUNT) % 4 == 0
_MAX_IDLE_SEGMENTS = 2  # in which no long path ends, before the short paths start anywhere
_SHORT_PATH_RESTART_PROBABILITY = 0.01
_LONG_PATH_RESTART_PROBABILITY = 1e-4


class PathSegments(NamedTuple):
    """The next steps of all paths, flattened from [SEGMENT_LENGTH, PATH_COUNT]."""

    states: Columns
    logits: Array  # [BATCH_SIZE, A], with -inf for illegal actions
    discounts: Array  # 0 where the path restarts


class TrainingPaths:
    """Parallel paths, which restart when an episode ends and otherwise at random.

    Below discount 1 the restarts make the states follow a discounted occupancy. A quarter of the paths restart
    frequently in any case, so that a poor policy cannot keep all of them in an absorbing region. Without a discount
    the episodes must end; while they do not, that quarter starts from any state.
    """

    def __init__(self, stepper: Stepper, action_table: ActionTable, average: bool, rng: np.random.Generator) -> None:
        self._stepper = stepper
        self._action_table = action_table
        self._rng = rng
        discount = stepper.model.discount  # NaN for a function
        long_probability = max(
            _LONG_PATH_RESTART_PROBABILITY, (1 - discount) / 2 if not average and discount < 1 else 0
        )
        self._restart_probabilities = np.full(PATH_COUNT, long_probability)
        self._restart_probabilities[_IS_SHORT_PATH] = max(long_probability, _SHORT_PATH_RESTART_PROBABILITY)
        self._states = self._sample_starts(PATH_COUNT)
        self._episode_returns = np.zeros(PATH_COUNT)
        self._must_end = discount == 1 and not average
        self._idle_segment_count = 0
        self._return_sum = 0.0
        self._episode_count = 0

    def sample_segments(self, compute_logits: Callable[[Columns], Array], exploration: float) -> PathSegments:
        """Advance by the softmax of the logits, or with the probability `exploration` by a uniform legal action."""
        rng = self._rng
        shape = SEGMENT_LENGTH, PATH_COUNT
        starts = {name: column.reshape(shape) for name, column in self._sample_starts(BATCH_SIZE).items()}
        if self._must_end and self._idle_segment_count >= _MAX_IDLE_SEGMENTS:
            self._randomize_short_path_starts(starts)
        self._idle_segment_count += 1
        is_exploring = rng.random((*shape, 1)) < exploration
        restarts = rng.random(shape) < self._restart_probabilities
        discounts = np.empty(shape)
        visited = []
        logits = np.empty((*shape, self._action_table.count), np.float32)
        for step in range(SEGMENT_LENGTH):
            visited.append(self._states)
            logits[step] = compute_logits(self._states)
            behavior = np.where(is_exploring[step] & (logits[step] > -np.inf), 0, logits[step])
            actions = self._action_table.get_actions(add_gumbel_noise(behavior, rng).argmax(1))
            uniforms = rng.random((self._stepper.uniform_count, PATH_COUNT))
            transition = sample_transitions(self._stepper, self._states, actions, uniforms)
            self._record_returns(transition)
            restarts[step] |= transition.terminated
            discounts[step] = np.where(restarts[step], 0, transition.discounts)
            self._states = transition.next_states
            if restarts[step].any():
                self._restart(restarts[step], {name: column[step] for name, column in starts.items()})
        states = {name: np.concatenate([columns[name] for columns in visited]) for name in self._states}
        return PathSegments(states, logits.reshape(BATCH_SIZE, -1), discounts.ravel())

    def restart_paths(self, paths: slice) -> None:
        mask = np.zeros(PATH_COUNT, np.bool_)
        mask[paths] = True
        self._restart(mask, self._sample_starts(PATH_COUNT))

    def _restart(self, mask: Array, starts: Columns) -> None:
        self._states = {name: np.where(mask, starts[name], column) for name, column in self._states.items()}
        self._episode_returns[mask] = 0

    def _sample_starts(self, count: int) -> Columns:
        """Return `count` start states that are not terminal."""
        starts = self._stepper.sample_initial(BATCH_SIZE, self._rng)
        rows = np.flatnonzero(~self._stepper.compute_terminal_mask(starts))
        if not rows.size:
            raise InputError(f"{BATCH_SIZE:,} draws from initial are all terminal; pass another start as initial=")
        return {name: column[np.resize(rows, count)] for name, column in starts.items()}

    def _randomize_short_path_starts(self, starts: dict[str, Array]) -> None:
        """Replace the short paths' `starts` by uniformly drawn states, some of which are near the end of an episode."""
        shape = SEGMENT_LENGTH, PATH_COUNT
        states = {
            name: domain.get_values(self._rng.integers(domain.size, size=shape))
            for name, domain in self._stepper.state_domains.items()
        }
        is_replaced = _IS_SHORT_PATH & ~self._stepper.compute_terminal_mask(states)
        for name, column in states.items():
            starts[name] = np.where(is_replaced, column, starts[name])

    def _record_returns(self, transition: Transition) -> None:
        self._episode_returns += transition.rewards
        if transition.terminated.any():
            self._return_sum += float(self._episode_returns[transition.terminated].sum())
            self._episode_count += int(transition.terminated.sum())
            if (transition.terminated & ~_IS_SHORT_PATH).any():
                self._idle_segment_count = 0

    def pop_returns(self) -> tuple[float, int]:
        totals = self._return_sum, self._episode_count
        self._return_sum, self._episode_count = 0.0, 0
        return totals

    def start_action_log(self) -> None:
        """Do nothing, since the states are stored directly."""

    def get_state(self) -> StateDict:
        return {
            "states": {f"state {name}": column for name, column in self._states.items()},
            "episode_returns": self._episode_returns,
            "idle_segments": self._idle_segment_count,
            "return_sum": self._return_sum,
            "episode_count": self._episode_count,
        }

    def restore(self, state: StateDict) -> None:
        self._states = {name: state["states"][f"state {name}"] for name in self._states}
        self._episode_returns = state["episode_returns"]
        self._idle_segment_count = state["idle_segments"]
        self._return_sum = state["return_sum"]
        self._episode_count = state["episode_count"]


class ShockQuadrature:
    """Uniform numbers and weights for an expectation over the shocks.

    It is exact for a few outcomes with fixed probabilities. Otherwise it is a Latin hypercube sample for each state.
    A single shock has narrower strata in its tails, where costs such as a shortage lie.
    """

    def __init__(self, stepper: Stepper) -> None:
        self._uniform_count = stepper.uniform_count
        self._exact_rule: tuple[Array, Array] | None = None
        distributions = _list_fixed_probabilities(stepper)
        if distributions is not None and math.prod(map(np.count_nonzero, distributions)) <= _MAX_EXACT_OUTCOMES:
            masses = [probabilities[probabilities > 0] for probabilities in distributions]
            weights = reduce(np.multiply.outer, masses, np.ones(())).reshape(-1, 1)
            midpoints = np.meshgrid(*map(_compute_cdf_midpoints, distributions), indexing="ij")
            self._exact_rule = np.reshape(midpoints, (len(masses), *weights.shape)), weights

    @property
    def is_exact(self) -> bool:
        return self._exact_rule is not None

    def sample_rule(self, state_count: int, sample_count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return uniform numbers [shocks, K, N] and weights [K, N], with K = `sample_count`; if exact, N is 1."""
        if self._exact_rule is not None:
            return self._exact_rule
        shape = self._uniform_count, sample_count, state_count
        strata = np.broadcast_to(np.arange(sample_count)[:, None], shape).copy()
        rng.permuted(strata[1:], axis=1, out=strata[1:])
        edges = np.linspace(0, 1, sample_count + 1)
        if self._uniform_count == 1:
            edges = edges**2 * (3 - 2 * edges)
        widths = np.diff(edges)
        return np.minimum(edges[strata] + widths[strata] * rng.random(shape), _MAX_UNIFORM), widths[:, None]


def sample_equiprobable_uniforms(stepper: Stepper, count: int, rng: np.random.Generator) -> Array:
    """Return numbers [shocks, count] that give all possible outcomes of a shock equally often.

    If the probabilities are not fixed, they give its first and its last possible outcome in two thirds of the draws.
    """
    shape = stepper.uniform_count, count
    if (distributions := _list_fixed_probabilities(stepper)) is None:
        return np.clip(rng.uniform(-1, 2, shape), 0, _MAX_UNIFORM)
    return np.reshape([rng.choice(_compute_cdf_midpoints(item), count) for item in distributions], shape)


def _compute_cdf_midpoints(probabilities: Array) -> Array:
    """Return a uniform number for each outcome of positive probability."""
    masses = probabilities[probabilities > 0]
    return np.minimum(masses.cumsum() - masses / 2, _MAX_UNIFORM)


def _list_fixed_probabilities(stepper: Stepper) -> list[Array] | None:
    """Return the distribution that each uniform number inverts, or None unless all of them are known and fixed."""
    first_stage = stepper.evaluator
    distributions = [first_stage.shocks[name].probabilities for name in first_stage.shock_order]
    fixed = [probabilities for probabilities in distributions if isinstance(probabilities, np.ndarray)]
    return fixed if len(fixed) == stepper.uniform_count else None


def sample_transitions(stepper: Stepper, states: Columns, actions: Columns, uniforms: Array) -> Transition:
    """Return `stepper.step`, and reject an infinite reward, since a policy must know its actions without `step`."""
    transition = stepper.step(states, actions, uniforms)
    if (is_forbidden := np.isinf(transition.rewards)).any():
        raise InputError(
            f"step returns an infinite reward at {describe_first_point(is_forbidden, states, actions)}; for learn, "
            "rule that action out with legal="
        )
    return transition


def add_gumbel_noise(logits: Array, rng: np.random.Generator) -> Array:
    """Return scores whose largest entries in a row are a sample without replacement from the softmax of `logits`."""
    return logits - np.log(rng.standard_exponential(logits.shape, np.float32) + np.float32(1e-30))
