"""Expected visits, stationary distributions and limiting distributions of a Markov chain."""

from dataclasses import dataclass, replace

import numpy as np

from grapery.core.arrays import Array, make_read_only
from grapery.core.jit import int64, kernel
from grapery.linalg.graph import build_graph, find_exit_rows, find_nonterminating_states, label_recurrent_classes
from grapery.linalg.incomplete_lu import INFER_TERMINATION, LUFactors
from grapery.linalg.linear_solver import EXACT_LU_OPERATIONS_PER_ENTRY, make_reusable_solver
from grapery.linalg.preconditioner import LinearSystem, factorize_exactly
from grapery.linalg.ragged_model import Subproblem, extract_subproblem, merge_states
from grapery.linalg.sparse import SparseRows, wrap_scipy_matrix
from grapery.linalg.transition_operator import Chain, ImplicitChain

_LONG_RUN_DISCOUNT = 1 - 1e-7  # discounted visits at this discount approximate the long-run frequencies
_MIN_REFERENCE_VISIT_RATIO = 1e-6  # of a reference state's visits to those of the most visited state
_MAX_REFERENCE_UPDATES = 20
_MAX_RESOLVENT_ITERATIONS = 200
_RESOLVENT_TOLERANCE = 1e-8  # on the L1 change of the distribution


def compute_discounted_visits(
    chain: Chain, discount: float, initial: Array, termination_probability: Array = INFER_TERMINATION
) -> Array:
    """Return `initial` (I - g P)^-1 for a non-negative `initial` [S]. At discount 1 the chain must terminate."""
    solve = make_reusable_solver(chain, discount, left=True, termination_probability=termination_probability)
    return np.maximum(solve(np.array(initial, np.float64)), 0.0)


def compute_expected_visits(chain: SparseRows, termination_probability: Array, initial: Array) -> Array:
    """Return the undiscounted visits [S], which are infinite in each recurrent class that `initial` can reach."""
    classes = label_recurrent_classes(chain, find_nonterminating_states(chain, termination_probability > 0))
    visits = _compute_visits_until(chain, termination_probability, classes >= 0, initial)
    reached_classes = np.unique(classes[(visits > 0) & (classes >= 0)])
    visits[np.isin(classes, reached_classes)] = np.inf
    return visits


def compute_limiting_distribution(chain: Chain, initial: Array, termination_probability: Array | None = None) -> Array:
    """Return the Cesàro limit [S] of the distribution from `initial`. It sums to the probability of never terminating.

    `termination_probability` is None if no row terminates. The rows of an implicit chain sum to 1 or are empty, and a
    state with an empty row is absorbing.
    """
    if not isinstance(chain, SparseRows):
        return _compute_limit_by_resolvent(chain, initial)
    if termination_probability is None:
        termination_probability = np.zeros(initial.size)
    classes = label_recurrent_classes(chain, find_nonterminating_states(chain, termination_probability > 0))
    recurrent_states = np.flatnonzero(classes >= 0)
    distribution = np.zeros(initial.size)
    if recurrent_states.size:
        labels = np.unique(classes[recurrent_states], return_inverse=True)[1]
        arrivals = _compute_visits_until(chain, termination_probability, classes >= 0, initial)[recurrent_states]
        stationary = _compute_stationary_distributions(_restrict_chain(chain, recurrent_states), labels)
        distribution[recurrent_states] = stationary * np.bincount(labels, arrivals)[labels]
    return distribution


@dataclass(frozen=True, eq=False)
class _AbsorbingChain:
    """An implicit chain with a self-loop added to each state of `absorbing_mask`."""

    chain: ImplicitChain
    absorbing_mask: Array

    @property
    def entry_count(self) -> float:
        return self.chain.entry_count

    def apply(self, x: Array, out: Array) -> None:
        self.chain.apply(x, out)
        np.add(out, x, out=out, where=self.absorbing_mask)

    def transpose(self) -> ImplicitChain:
        return replace(self, chain=self.chain.transpose())

    def to_sparse(self) -> SparseRows:
        from scipy.sparse import diags_array

        matrix = self.chain.to_sparse().to_scipy(self.absorbing_mask.size)
        return wrap_scipy_matrix(matrix + diags_array(1.0 * self.absorbing_mask))


def _compute_limit_by_resolvent(chain: ImplicitChain, initial: Array) -> Array:
    """Return the limit of `initial` ((1 - g) (I - g P)^-1)^n, which is the Cesàro limit for any g and needs no graph.

    Each power is computed as a correction to the last, so that the linear solver's error shrinks with the residual.
    """
    product = np.empty(initial.size)
    chain.apply(np.ones(initial.size), product)
    chain = _AbsorbingChain(chain, product == 0)
    transposed = chain.transpose()
    solve = make_reusable_solver(chain, _LONG_RUN_DISCOUNT, left=True)
    distribution = initial
    for _ in range(_MAX_RESOLVENT_ITERATIONS):
        previous = distribution
        transposed.apply(previous, product)
        distribution = np.maximum(previous + solve(_LONG_RUN_DISCOUNT * (product - previous)), 0.0)
        distribution *= previous.sum() / distribution.sum()
        if np.abs(distribution - previous).sum() < _RESOLVENT_TOLERANCE:
            break
    return distribution


def _restrict_chain(chain: SparseRows, states: Array) -> SparseRows:
    """Return the chain on the closed set `states`, indexed from 0."""
    state_map = np.zeros(chain.start.size, np.uint32)
    state_map[states] = np.arange(states.size)
    rows = chain.select(states).pack()
    return rows._replace(columns=make_read_only(state_map[rows.columns]))


def _compute_stationary_distributions(chain: SparseRows, labels: Array) -> Array:
    """Return each state's stationary probability [S] within its recurrent class `labels[s]`."""
    state_count = labels.size
    if state_count == labels.max() + 1:
        return np.ones(state_count)
    jump_chain, exit_probability = _build_jump_chain(chain, np.zeros(state_count))
    system = LinearSystem(jump_chain.rows, 1.0, jump_chain.termination_probability, None)
    if factorization := factorize_exactly(system, EXACT_LU_OPERATIONS_PER_ENTRY):
        log_visits = np.empty(state_count)
        _compute_log_visits(factorization.factors, log_visits)
        log_visits[factorization.order] = log_visits.copy()
        log_visits -= np.log(exit_probability)
        class_maxima = log_visits[_find_argmax_by_label(log_visits, labels)]
        visits = np.exp(log_visits - class_maxima[labels])
    else:
        approximate_visits = compute_discounted_visits(jump_chain.rows, _LONG_RUN_DISCOUNT, np.ones(state_count))
        visits = _compute_visits_between_returns(chain, labels, approximate_visits)
    return visits / np.bincount(labels, visits)[labels]


@kernel
def _compute_log_visits(factors: LUFactors, out: Array) -> None:
    """Write the log of each state's visits per visit to the last state of its block. The ratios could overflow."""
    block_offsets, offsets, columns, entries, inverse_pivots = factors
    for i in range(out.size):
        out[i] = -np.inf
    for block in range(block_offsets.size - 1):
        last_state = int64(block_offsets[block + 1]) - 1
        for i in range(last_state, int64(block_offsets[block]) - 1, -1):
            out[i] = 0.0 if i == last_state else out[i] + np.log(inverse_pivots[i])
            for k in range(offsets[2 * i], offsets[2 * i + 1]):
                out[columns[k]] = np.logaddexp(out[columns[k]], out[i] + np.log(entries[k]))


def _compute_visits_between_returns(chain: SparseRows, labels: Array, visits: Array) -> Array:
    """Return the visits [S] between returns to a reference state of each class, chosen from approximate `visits`."""
    state_count = labels.size
    for _ in range(_MAX_REFERENCE_UPDATES):
        references = _find_argmax_by_label(visits, labels)
        reference_mask = np.zeros(state_count, np.bool_)
        reference_mask[references] = True
        reference_rows = chain.select(references).pack()
        initial = np.bincount(reference_rows.columns, reference_rows.data, state_count)
        visits = _compute_visits_until(chain, np.zeros(state_count), reference_mask, initial)
        visits = np.nan_to_num(visits, nan=0.0, posinf=np.finfo(float).max / state_count)
        visits[references] = 1.0
        if visits.max() * _MIN_REFERENCE_VISIT_RATIO <= 1:
            break
    return visits


def _find_argmax_by_label(visits: Array, labels: Array) -> Array:
    """Return for each label the first state with the maximum of `visits`."""
    class_maxima = np.full(labels.max() + 1, -np.inf)
    np.maximum.at(class_maxima, labels, visits)
    candidates = np.flatnonzero(visits >= class_maxima[labels])
    return candidates[np.unique(labels[candidates], return_index=True)[1]]


def _compute_visits_until(chain: SparseRows, termination_probability: Array, stop_mask: Array, initial: Array) -> Array:
    """Return the visits [S] up to and including the first visit to a state in `stop_mask`."""
    termination_probability = np.where(stop_mask, 1.0, termination_probability)
    jump_chain, exit_probability = _build_jump_chain(chain.with_empty_rows(stop_mask), termination_probability)
    with np.errstate(over="ignore"):
        arrivals = compute_discounted_visits(jump_chain.rows, 1.0, initial, jump_chain.termination_probability)
        return arrivals / exit_probability


def _build_jump_chain(chain: SparseRows, termination_probability: Array) -> tuple[Subproblem, Array]:
    """Return the chain without self-loops, and each state's exit probability. An absorbing state terminates at once."""
    state_count = termination_probability.size
    states = np.arange(state_count, dtype=np.uint32)
    graph = build_graph(chain)
    absorbing_mask = ~find_exit_rows(graph, states) & (termination_probability == 0)
    termination_probability = np.where(absorbing_mask, 1.0, termination_probability)
    model = merge_states(graph, termination_probability, np.zeros(state_count), states, states).model
    jump_chain = extract_subproblem(model, np.zeros(state_count), states, range(state_count), np.empty(0))
    return jump_chain, model.exit_probability
