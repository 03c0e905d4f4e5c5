"""Markov chains as shocks, and the discretisation of AR(1) processes by the methods of Rouwenhorst and Tauchen."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from grapery.core.array_validation import validate_distribution, validate_shape
from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.memory import require_memory
from grapery.core.validation import require_count, require_number
from grapery.models.equations.variables import parse_axis


@dataclass(frozen=True, eq=False)
class Markov:
    """A Markov chain for a shock that depends on its last value.

    Args:
        values: [N], the chain's states. Pass the same values to the state variable that remembers the shock.
        matrix: [N, N], in which `matrix[i, j]` is the probability of moving from the i-th value to the j-th.
    """

    values: Array
    matrix: Array

    def __post_init__(self) -> None:
        values = parse_axis("values", self.values, "Markov").values
        matrix = validate_shape(self.matrix, "matrix", (values.size, values.size), "a row for each value")
        for row, probabilities in enumerate(matrix):
            validate_distribution(probabilities, f"matrix[{row}]", probabilities.shape)
        object.__setattr__(self, "values", values)
        object.__setattr__(self, "matrix", matrix.copy())

    def after(self, state: str, shock: str | None = None) -> tuple[Array, Callable[[Any, Any, Any], Array]]:
        """The shock that is the chain's next value, as `(values, probabilities)` for `MDP.from_equations`.

        Args:
            state: the name of the state variable that holds the chain's present value.
            shock: the name of the shock, if it is not the same.
        """
        axis = parse_axis("values", self.values, "Markov")

        def compute_probabilities(s: Any, a: Any, w: Any) -> Array:
            if not hasattr(w, shock or state):
                raise InputError(f"no shock is named {shock or state!r}; write .after({state!r}, shock='ITS_NAME')")
            rows, is_off_axis = axis.find_nearest(np.asarray(getattr(s, state)))
            if is_off_axis.any():
                raise InputError(f"states[{state!r}] holds values that the chain lacks; pass it the chain's .values")
            return self.matrix[rows, axis.find_nearest(np.asarray(getattr(w, shock or state)))[0]]

        return self.values, compute_probabilities


def rouwenhorst(points: int, persistence: float, sigma: float, mean: float = 0.0) -> Markov:
    """Rouwenhorst's (1995) Markov chain for the AR(1) process `x' = mean + persistence * (x - mean) + e`.

    The chain has the process's mean, variance and autocorrelation exactly.

    Args:
        points: the number of values, at least 2.
        persistence: the autocorrelation, between -1 and 1.
        sigma: the standard deviation of the innovation `e`.
        mean: the long-run mean. QuantEcon's `mu` is the intercept, which is `mean * (1 - persistence)`.
    """
    points = require_count("points", points, 2)
    persistence = require_number("persistence", persistence, -1, 1, "()")
    half_width = require_number("sigma", sigma, 0, math.inf, "()") * math.sqrt((points - 1) / (1 - persistence**2))
    require_memory(24 * points**2, f"a chain of {points:,} points", "use fewer")
    # The i-th value counts how many of points - 1 two-state chains are up.
    stay_probability = (1 + persistence) / 2
    binomials = [np.ones(1)]
    for _ in range(points - 1):
        binomials.append(np.convolve(binomials[-1], [1 - stay_probability, stay_probability]))
    matrix = [np.convolve(binomials[up_count], binomials[points - 1 - up_count][::-1]) for up_count in range(points)]
    center = require_number("mean", mean, brackets="()")
    return Markov(center + np.linspace(-half_width, half_width, points), np.array(matrix))


def tauchen(points: int, persistence: float, sigma: float, mean: float = 0.0, width: float = 3.0) -> Markov:
    """Tauchen's (1986) Markov chain for the AR(1) process `x' = mean + persistence * (x - mean) + e`, with `e` normal.

    Each next value is rounded to the nearest of evenly spaced points. At a persistence near 1, `rouwenhorst` has the
    more accurate moments.

    Args:
        points: the number of values, at least 2.
        persistence: the autocorrelation, between -1 and 1.
        sigma: the standard deviation of the innovation `e`.
        mean: the long-run mean, as in `rouwenhorst`.
        width: how many long-run standard deviations the values extend to either side of the mean.
    """
    from scipy.special import ndtr

    points = require_count("points", points, 2)
    persistence = require_number("persistence", persistence, -1, 1, "()")
    sigma = require_number("sigma", sigma, 0, math.inf, "()")
    half_width = require_number("width", width, 0, math.inf, "()") * sigma / math.sqrt(1 - persistence**2)
    require_memory(48 * points**2, f"a chain of {points:,} points", "use fewer")
    values = np.linspace(-half_width, half_width, points)
    edges = np.concatenate([[-np.inf], (values[1:] + values[:-1]) / 2, [np.inf]])
    scores = (edges - persistence * values[:, None]) / sigma
    matrix = np.where(scores[:, 1:] < 0, np.diff(ndtr(scores)), -np.diff(ndtr(-scores)))  # tails keep their digits
    return Markov(require_number("mean", mean, brackets="()") + values, matrix)
