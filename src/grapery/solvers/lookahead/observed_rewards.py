"""A tabulated backup for finite actions whose observed shocks affect only the rewards, as in discrete choice models.

Tv(s) = E max_a [r(s, a, shock) + (M v)(s, a)], so M v is computed once for all the shocks. Each action's rewards are
stored only over the state variables that they vary with.
"""

from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from grapery.core.array_validation import MAX_REWARD
from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.jit import kernel, run_in_parallel, uint64
from grapery.core.memory import require_memory
from grapery.models.equations.chunks import iterate_chunks
from grapery.models.equations.tracing import GridChunk
from grapery.models.lookahead.pairs import GridModel, PairBatch, add_reward_terms, build_transitions, list_reward_terms
from grapery.solvers.lookahead.backups import Backup, add_blocks, compute_max_magnitude

_ENTRIES_PER_BLOCK = 2**22
_BYTES_PER_PAIR = 100


class _RewardBlock(NamedTuple):
    """The rewards of N consecutive states: `constants[s, a] + rows[row_indices[s, a], draw]`."""

    constants: Array  # [N, A]; -inf for an action that is never legal
    row_indices: Array  # [N, A]
    rows: Array  # [R, D]


class ObservedRewardBackup:
    """The optimal backup from tables. The constructor raises InputError if they are invalid or do not fit in memory."""

    @staticmethod
    def is_applicable(model: GridModel) -> bool:
        functions = model.functions
        reward_axes = frozenset().union(*(functions.step.dependencies[name] for name in functions.reward_names))
        has_unobserved_rewards = any(axis >= functions.space.n_pair_axes for axis in reward_axes)
        has_observed_transitions = functions.uses_observations(functions.transition_axes)
        return functions.continuous_index is None and not (has_unobserved_rewards or has_observed_transitions)

    def __init__(self, model: GridModel) -> None:
        self._model = model
        action_count = model.functions.finite_actions[0].size
        require_memory(_BYTES_PER_PAIR * model.states.size * action_count, "the rewards", "use fewer values")
        draw_count = model.functions.observation_probabilities.size
        chunks = list(iterate_chunks(model.states.shape, _ENTRIES_PER_BLOCK // (action_count * draw_count)))
        self._blocks: list[_RewardBlock] = []
        for index, chunk in enumerate(chunks, 1):
            self._blocks.append(_tabulate_rewards(model, chunk))
            require_memory(self._blocks[-1].rows.nbytes * (len(chunks) - index), "the rewards", "use fewer values")
        self._constants = np.concatenate([block.constants for block in self._blocks])
        self._constants[model.terminal_mask] = -np.inf
        self._matrix = _build_pair_transitions(model, self._constants.ravel() > -np.inf)
        self._max_discount = float(self._matrix.sum(1).max()) * (1 + model.roundoff)
        self._max_row = max(compute_max_magnitude(block.rows) for block in self._blocks)

    def __call__(self, v: Array) -> Backup:
        model = self._model
        q = self._constants + (self._matrix @ v).reshape(self._constants.shape)
        values = np.empty(v.size)
        start = 0
        for block in self._blocks:
            stop = start + len(block.constants)
            probabilities = model.functions.observation_probabilities
            arguments = block, q[start:stop], probabilities, values[start:stop]
            run_in_parallel(_average_maxima, stop - start, block.constants.size * probabilities.size, *arguments)
            start = stop
        values[model.terminal_mask] = 0.0
        magnitude = compute_max_magnitude(values) + 2 * (self._max_row + self._max_discount * compute_max_magnitude(v))
        return Backup(values, self._max_discount, model.roundoff * magnitude)


def _tabulate_rewards(model: GridModel, chunk: GridChunk) -> _RewardBlock:
    functions = model.functions
    ndim = len(chunk) + 2  # the actions, each state variable, and the draws
    states = np.ix_(*(axis.values[span] for axis, span in zip(model.states.axes, chunk, strict=True)))
    shape = np.broadcast(*states).shape
    actions = [column.reshape((-1,) + (1,) * (ndim - 1)) for column in functions.finite_actions]
    arrays = [*(column[..., None] for column in states), *functions.observations, *actions]
    terms = list_reward_terms(functions, functions.call(functions.step, arrays, ndim))
    terms += [np.where(mask, 0.0, -np.inf) for mask in functions.compute_legal_masks(arrays, ndim)]
    draw_count = functions.observation_probabilities.size
    action_count = len(actions[0])
    constants = np.empty((*shape, action_count))
    row_indices = np.empty(constants.shape, np.int64)
    rows: list[Array] = []
    row_count = 0
    for action in range(action_count):
        constant, varying = _split_terms([_drop_constant_axes(term[min(action, len(term) - 1)]) for term in terms])
        constants[..., action] = np.where(varying.max(-1) > -np.inf, constant[..., 0], -np.inf)
        rows.append(np.broadcast_to(varying, (*varying.shape[:-1], draw_count)).reshape(-1, draw_count))
        row_indices[..., action] = row_count + np.arange(len(rows[-1])).reshape(varying.shape[:-1])
        row_count += len(rows[-1])
    return _RewardBlock(constants.reshape(-1, action_count), row_indices.reshape(-1, action_count), np.vstack(rows))


def _split_terms(terms: list[Array]) -> tuple[Array, Array]:
    """Return the sums of the terms that are constant over the draws, and of the others."""
    if not all(term.max() <= MAX_REWARD for term in terms):
        terms = [add_reward_terms(terms)]
        if not terms[0].max() <= MAX_REWARD:
            raise InputError("a reward is not finite")
    constant = [term for term in terms if term.shape[-1] == 1]
    varying = [term for term in terms if term.shape[-1] > 1]
    zero = np.zeros((1,) * terms[0].ndim)
    return reduce(np.add, constant or [zero]), reduce(np.add, varying or [zero])


def _drop_constant_axes(table: Array) -> Array:
    """Return a view of `table` that has length 1 along each axis along which it is constant."""
    for axis in reversed(range(table.ndim)):
        first, last = (table[(slice(None),) * axis + (span,)] for span in (slice(1), slice(-1, None)))
        if table.shape[axis] > 1 and (first == last).all() and (table == first).all():
            table = first
    return table


def _build_pair_transitions(model: GridModel, is_legal: Array) -> csr_array:
    """Return the discounted transition matrix [S*A, S] of the pairs in the mask `is_legal` [S*A]."""
    functions = model.functions
    action_count = functions.finite_actions[0].size
    shape = is_legal.size, model.states.size
    pairs = np.flatnonzero(is_legal)
    batch_size = model.pairs_per_batch
    blocks = []
    for start in range(0, pairs.size, batch_size):
        rows = pairs[start : start + batch_size]
        states, actions = np.divmod(rows, action_count)
        observations = [np.full(rows.size, column[0]) for column in functions.observations]
        action_columns = [column[actions] for column in functions.finite_actions]
        batch = PairBatch(model, [*model.states.get_columns(states).values(), *observations, *action_columns])
        outcomes = batch.compute_outcomes()._replace(legal=np.ones(rows.size, np.bool_), rewards=np.zeros((1, 1)))
        batch.compute_q_values(outcomes, np.zeros(shape[1]))  # validates the outcomes
        blocks.append(build_transitions(outcomes.successors, rows, np.ones(rows.size), shape))
    return add_blocks(blocks, shape, is_legal)


def _average_maxima(start: int, stop: int, block: _RewardBlock, q: Array, probabilities: Array, out: Array) -> None:
    _fill_mean_maxima(start, stop, block, q, probabilities, np.empty(probabilities.size), out)


@partial(kernel, fastmath={"nnan", "nsz", "reassoc", "contract"})
def _fill_mean_maxima(
    start: int, stop: int, block: _RewardBlock, q: Array, probabilities: Array, maxima: Array, out: Array
) -> None:
    """Write E max_a (q + row) to `out`. A pass over the draws takes four actions, so few passes use `maxima`."""
    last = q.shape[1] - 1
    for s in range(start, stop):
        if last > 3:
            for draw in range(maxima.size):
                maxima[draw] = -np.inf
        total = 0.0
        for a in range(0, last + 1, 4):
            b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
            row_a, row_b = block.rows[block.row_indices[s, a]], block.rows[block.row_indices[s, b]]
            row_c, row_d = block.rows[block.row_indices[s, c]], block.rows[block.row_indices[s, d]]
            q_a, q_b, q_c, q_d = q[s, a], q[s, b], q[s, c], q[s, d]
            total = 0.0
            for draw in range(uint64(maxima.size)):
                best = max(max(row_a[draw] + q_a, row_b[draw] + q_b), max(row_c[draw] + q_c, row_d[draw] + q_d))
                if last > 3:
                    best = maxima[draw] = max(best, maxima[draw])
                total += probabilities[draw] * best
        out[s] = total
