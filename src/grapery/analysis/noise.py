"""Noise models: the errors that `analyze` injects into each iteration."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from grapery.core.array_validation import to_float_array, validate_distribution
from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.validation import require_count, require_number
from grapery.models.mdp import MDP

_DEFAULT_ITERATIONS = 100


class PendingUpdate(NamedTuple):
    """The iteration that an error is about to be added to."""

    iteration: int
    values: Array  # the V that it backs up
    compute_exact: Callable[[], Array]  # returns its table without error
    learning_rate: float | Array  # scales the error


ErrorSampler = Callable[[PendingUpdate], ArrayLike]
ErrorFunction = Callable[[int, Array], ArrayLike]  # of the iteration's index and its error-free table


class NoiseModel(ABC):
    @abstractmethod
    def make_sampler(self, mdp: MDP, rng: np.random.Generator) -> ErrorSampler: ...


@dataclass(frozen=True)
class Gaussian(NoiseModel):
    """Independent errors with standard deviation `sigma`."""

    sigma: float

    def make_sampler(self, mdp: MDP, rng: np.random.Generator) -> ErrorSampler:
        sigma = require_number("sigma", self.sigma, 0, np.inf, "[)")
        return lambda _: sigma * rng.standard_normal(mdp.rewards.shape)


@dataclass(frozen=True)
class Bias(NoiseModel):
    """The same error in every iteration: a number, or a table [S, A]."""

    amount: ArrayLike

    def make_sampler(self, mdp: MDP, rng: np.random.Generator) -> ErrorSampler:
        if np.ndim(self.amount):
            return lambda _: self.amount
        table = np.full(mdp.rewards.shape, require_number("amount", self.amount))
        return lambda _: table


@dataclass(frozen=True)
class Sampling(NoiseModel):
    """The error of averaging r + g V(y) over `samples` draws from the model, in place of the exact one-step backup."""

    samples: int = 1

    def make_sampler(self, mdp: MDP, rng: np.random.Generator) -> ErrorSampler:
        outcomes = mdp.with_outcome_rewards("Sampling", keep_distinct_rewards=True).outcomes
        samples = require_count("samples", self.samples)
        offsets = outcomes.compute_pair_offsets(mdp.rewards.size)
        pairs = np.flatnonzero(np.diff(offsets))
        probabilities = outcomes.probability / np.bincount(outcomes.pair, outcomes.probability)[outcomes.pair]
        starts = offsets[pairs]
        lengths = np.diff(offsets)[pairs]

        def sample_error(update: PendingUpdate) -> Array:
            counts = np.zeros(probabilities.size)
            remaining_samples = np.full(pairs.size, samples)
            remaining_mass = np.ones(pairs.size)
            for outcome_index in range(lengths.max()):  # a multinomial for each pair, as a chain of binomials
                active = np.flatnonzero(lengths > outcome_index)
                entries = starts[active] + outcome_index
                conditional = probabilities[entries] / np.maximum(remaining_mass[active], probabilities[entries])
                success_probability = np.where(lengths[active] == outcome_index + 1, 1, conditional)
                counts[entries] = drawn = rng.binomial(remaining_samples[active], success_probability)
                remaining_samples[active] -= drawn
                remaining_mass[active] -= probabilities[entries]
            returns = outcomes.reward + mdp.discount * ~outcomes.terminated * update.values[outcomes.next_state]
            deviations = (counts / samples - probabilities) * returns
            return np.bincount(outcomes.pair, deviations, mdp.rewards.size).reshape(mdp.rewards.shape)

        return sample_error


@dataclass(frozen=True)
class Projection(NoiseModel):
    """The error of fitting each table by least squares on `features`: [S, A, D], or [S, D] for each action apart."""

    features: ArrayLike
    weights: ArrayLike | None = None  # a distribution [S, A]; uniform if omitted

    def make_sampler(self, mdp: MDP, rng: np.random.Generator) -> ErrorSampler:
        features = to_float_array(self.features, "features")
        shape = mdp.rewards.shape
        if features.shape[:-1] not in (shape, shape[:1]) or not np.isfinite(features).all():
            raise InputError(
                f"features has shape {features.shape}; pass finite numbers as [S, A, D] or [S, D], with (S, "
                f"A) = {shape}"
            )
        if features.ndim == 2:
            features = np.einsum("sd,ab->sabd", features, np.eye(shape[1]))
        weights = 1.0 if self.weights is None else validate_distribution(self.weights, "weights", shape)
        basis = features.reshape(mdp.rewards.size, -1)
        sqrt_weights = np.sqrt(weights * compute_estimated_pair_mask(mdp)).ravel()
        least_squares_map = np.linalg.pinv(basis * sqrt_weights[:, None]) * sqrt_weights

        def compute_error(update: PendingUpdate) -> Array:
            table = update.compute_exact()
            projected = (basis @ (least_squares_map @ table.ravel())).reshape(shape)
            return (projected - table) / update.learning_rate

        return compute_error


def compute_estimated_pair_mask(mdp: MDP) -> Array:
    """Return the mask [S, A] of legal actions in non-terminal states. Only those pairs receive errors."""
    mask = mdp.legal.copy()
    mask[mdp.terminal] = False
    return mask


def create_error_sampler(
    errors: ArrayLike | NoiseModel | ErrorFunction | None, iterations: int | None, mdp: MDP, rng: np.random.Generator
) -> tuple[ErrorSampler, int]:
    """Return the sampler for the `errors` argument of `analyze`, and the number of iterations."""
    count = _DEFAULT_ITERATIONS if iterations is None else require_count("iterations", iterations)
    if errors is None or isinstance(errors, NoiseModel):
        return (errors or Bias(0.0)).make_sampler(mdp, rng), count
    if callable(errors):
        return lambda update: errors(update.iteration, update.compute_exact()), count
    error_tables = to_float_array(errors, "errors")
    if error_tables.shape[1:] != mdp.rewards.shape or len(error_tables) < (count if iterations else 1):
        raise InputError(
            f"errors has shape {error_tables.shape}; pass [n, S, A] = {(iterations or 'n', *mdp.rewards.shape)}, a "
            "noise model or a function"
        )
    return lambda update: error_tables[update.iteration], count if iterations else len(error_tables)


def create_noise_model(
    noise: float | None = None, bias: float | None = None, samples: int | None = None
) -> NoiseModel | None:
    """Return the noise model that the options of a command or a sweep select, or None."""
    models: list[NoiseModel] = []
    if noise is not None:
        models.append(Gaussian(noise))
    if bias is not None:
        models.append(Bias(bias))
    if samples is not None:
        models.append(Sampling(samples))
    if len(models) > 1:
        raise InputError("noise, bias and samples each choose the errors; pass one of them")
    return models[0] if models else None
