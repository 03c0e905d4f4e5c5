"""A test for rarely reached states from which a policy does not return, such as a full queue whose server idles.

The long-run average is that of such a closed class however rarely it is entered, and ordinary paths may never enter it.
Multilevel splitting drives copies of the paths, called probes, to extreme states by transitions of positive
probability under the policy. The probes must then return to the range of the paths that they were copied from.
"""

from contextlib import suppress

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.learning.equations.sampling import sample_equiprobable_uniforms
from grapery.models.equations.domains import Columns, describe_first_point
from grapery.simulation.equations.estimates import UnsettledError, measure_drift
from grapery.simulation.equations.paths import Episodes, PathSettings, PathSummary, run_paths
from grapery.simulation.equations.policies import BatchPolicy
from grapery.simulation.equations.stepper import Stepper

_ROUND_COUNT = 64  # the last draws all outcomes of a shock equally often, to find the effects of rare ones
_SHALLOW_ROUND_COUNT = 8
_ROUND_LENGTH = 8
_GROUP_SIZE = 8  # the probes that share a direction and an origin
_RANDOM_DIRECTION_COUNT = 16  # besides two for each coordinate
_MIN_RETURN_STEPS = 8000
_RETURN_STEPS_PER_HORIZON = 2
_COMPARISON_EPISODE_COUNT = 128


def require_recurrence(
    policy: BatchPolicy, summary: PathSummary, horizon: int, rng: np.random.Generator, absorbing_only: bool = False
) -> None:
    """Raise UnsettledError if the paths of `summary` can reach a state from which the average is different.

    With `absorbing_only`, that state must have a variable that stays constant, which slow mixing does not cause.
    """
    message = None
    for round_count in _ROUND_COUNT, _SHALLOW_ROUND_COUNT:
        # `step` or a baseline may be invalid at a bound that the user expects no path to reach.
        with suppress(InputError):
            message = _RecurrenceTest(policy, summary, rng, absorbing_only).describe_failure(round_count, horizon)
            break
    if message is not None:
        raise UnsettledError(message)


class _RecurrenceTest:
    def __init__(
        self, policy: BatchPolicy, summary: PathSummary, rng: np.random.Generator, absorbing_only: bool
    ) -> None:
        self._policy = policy
        self._absorbing_only = absorbing_only
        self._stepper = policy.stepper
        self._rng = rng
        coordinates = _compute_coordinates(self._stepper, summary.snapshots)  # [D, snapshots, paths]
        axes = np.eye(len(coordinates))
        scales = coordinates.std((1, 2))
        random_directions = rng.normal(size=(_RANDOM_DIRECTION_COUNT, len(axes))) / np.where(scales > 0, scales, 1)
        self._directions = np.concatenate([axes, -axes, random_directions])
        origins = np.arange(len(self._directions)) % coordinates.shape[-1]
        self._origin_states = {name: states[-1, origins] for name, states in summary.snapshots.items()}
        self._lows, self._highs = coordinates[..., origins].min(1), coordinates[..., origins].max(1)

    def describe_failure(self, round_count: int, horizon: int) -> str | None:
        step_count = max(_MIN_RETURN_STEPS, _RETURN_STEPS_PER_HORIZON * horizon)
        states, groups = self._find_transient_probes(self._find_extreme_states(round_count), step_count)
        if not groups.size:
            return None
        # A variable that never returns, such as a cumulative count, need not affect the reward.
        rows = np.resize(np.arange(groups.size), _COMPARISON_EPISODE_COUNT)
        starts = {name: np.r_[self._origin_states[name][groups[rows]], states[name][rows]] for name in states}
        keys = np.tile(self._rng.integers(2**64, size=rows.size, dtype=np.uint64), 2)
        summary = run_paths(self._policy, Episodes(starts, keys), PathSettings(horizon, horizon // 2, average=True))
        averages = summary.totals[0].reshape(2, -1)
        if measure_drift(averages, summary.last_rewards).is_settled:
            return None
        worst = np.abs(averages[1] - averages[0]).argmax()
        point = describe_first_point(np.arange(groups.size) == rows[worst], states)
        return (
            f"the paths of {self._policy.name} have not settled: they can reach the {point}, from which they do not "
            f"return within {step_count:,} steps, and the mean {'cost' if self._stepper.model.minimize else 'reward'} "
            f"is {averages[1, worst]:.6g} from there and {averages[0].mean():.6g} elsewhere; exclude the actions that "
            "stay there with legal=, or add that state to initial= so that training visits it"
        )

    def _find_extreme_states(self, round_count: int) -> Columns:
        """Return a state for each direction. Each round restarts a group from the furthest state that it visited."""
        stepper = self._stepper
        extremes = self._origin_states
        groups = np.arange(len(self._directions))
        shape = _ROUND_LENGTH, groups.size, _GROUP_SIZE
        for round_number in range(1, round_count + 1):
            states: Columns = {name: column.repeat(_GROUP_SIZE) for name, column in extremes.items()}
            visited = []
            for _ in range(_ROUND_LENGTH):
                visited.append(states := self._advance(states, is_equiprobable=round_number == _ROUND_COUNT))
            candidates = {name: np.reshape([item[name] for item in visited], shape) for name in states}
            scores = np.einsum("gd,dtgi->gti", self._directions, _compute_coordinates(stepper, candidates))
            steps, members = np.divmod(scores.reshape(groups.size, -1).argmax(1), _GROUP_SIZE)
            extremes = {name: values[steps, groups, members] for name, values in candidates.items()}
        return extremes

    def _find_transient_probes(self, extremes: Columns, step_count: int) -> tuple[Columns, Array]:
        """Return the final states and the groups of the probes that do not return, in groups of which most do not.

        A probe has returned once each coordinate has reached or crossed the range of its origin's snapshots.
        """
        groups = np.arange(len(self._directions)).repeat(_GROUP_SIZE)
        states: Columns = {name: column[groups] for name, column in extremes.items()}
        lows = highs = _compute_coordinates(self._stepper, states)
        for _ in range(step_count):
            is_outside = (lows > self._highs[:, groups]) | (highs < self._lows[:, groups])
            is_away = (is_outside & (lows == highs) if self._absorbing_only else is_outside).any(0)
            if not is_away.all():
                is_away &= 2 * np.bincount(groups, is_away)[groups] > _GROUP_SIZE
                states = {name: column[is_away] for name, column in states.items()}
                groups, lows, highs = groups[is_away], lows[:, is_away], highs[:, is_away]
                if not groups.size:
                    break
            states = self._advance(states)
            coordinates = _compute_coordinates(self._stepper, states)
            lows, highs = np.minimum(lows, coordinates), np.maximum(highs, coordinates)
        return states, groups

    def _advance(self, states: Columns, is_equiprobable: bool = False) -> Columns:
        stepper, rng = self._stepper, self._rng
        count = len(next(iter(states.values())))
        actions = self._policy(states, 0, rng.random(count))
        if is_equiprobable:
            return stepper.step(states, actions, sample_equiprobable_uniforms(stepper, count, rng)).next_states
        return stepper.step(states, actions, rng.random((stepper.uniform_count, count))).next_states


def _compute_coordinates(stepper: Stepper, states: Columns) -> Array:
    """Return a row for each numeric variable, and an indicator for each value of a text variable."""
    rows = []
    for name, domain in stepper.state_domains.items():
        is_text = domain.dtype.kind == "U"
        rows += [states[name] == value for value in domain.sample_axis.values] if is_text else [states[name]]
    return np.array(rows, np.float64)
