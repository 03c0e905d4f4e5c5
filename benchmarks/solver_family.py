"""A seeded family of models that vary in size, branching, mixing time, components, discount and state order.

Each structure takes a generator and a number of states, and returns transitions [S*A, S] in which every state can reach
state 0. That state is terminal at discount 1.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).parent / "equations"))

import fresh
import numpy as np
import problems
import published
from hard import assemble_transitions

import grapery as gy

DISCOUNTS = [0.9, 0.99, 0.999, 0.99999]
MIN_STATES, MAX_STATES = 200, 30_000


class Case(NamedTuple):
    name: str
    solve: Callable[[], gy.Solution]


def draw_actions(rng, draw_successors, successor_count, action_count):
    probabilities = rng.dirichlet(np.full(successor_count, 4), action_count)
    return [[(probability, draw_successors()) for probability in row] for row in probabilities]


def build_random(rng, n):
    """Uniformly random successors, and one action that steps toward state 0."""
    actions = draw_actions(rng, lambda: rng.integers(n, size=n), rng.choice([1, 2, 3, 8]), rng.integers(1, 6))
    return assemble_transitions([(1, np.arange(n) // 2)], *actions)


def build_banded(rng, n):
    """Successors within a fixed distance on a line."""
    states, width = np.arange(n), rng.choice([2, 10, 50])
    actions = draw_actions(rng, lambda: (states + rng.integers(-width, width + 1, n)).clip(0, n - 1), 3, 2)
    return assemble_transitions([(0.7, (states - 1).clip(0)), (0.3, states)], *actions)


def build_ring(rng, n):
    """A step to either side, which may fail."""
    states, error_rate = np.arange(n), rng.choice([0, 0.2])
    return assemble_transitions(*([(1 - error_rate, np.roll(states, step)), (error_rate, states)] for step in (1, -1)))


def build_river(rng, n):
    states, up = np.arange(n), rng.uniform(0.2, 0.6)
    below, above = (states - 1).clip(0), (states + 1).clip(max=n - 1)
    return assemble_transitions([(1, below)], [(up, above), (0.95 - up, states), (0.05, below)])


def list_lattice_moves(n, dimension):
    """Return each state's neighbour below and above, along each axis: two arrays [dimension, S]."""
    side = round(n ** (1 / dimension))
    coordinates = np.indices((side,) * dimension).reshape(dimension, -1)[::-1]
    states, strides = np.arange(side**dimension), side ** np.arange(dimension)[:, None]
    return states - strides * (coordinates > 0), states + strides * (coordinates < side - 1)


def build_grid(rng, n):
    moves, error_rate = np.vstack(list_lattice_moves(n, 2)), rng.uniform(0.02, 0.25)
    return assemble_transitions(
        *([(1 - 2 * error_rate, moves[a]), (error_rate, moves[a - 1]), (error_rate, moves[a - 3])] for a in range(4))
    )


def build_queues(rng, n):
    """One server chooses among two or three queues."""
    shorter, longer = list_lattice_moves(n, rng.integers(2, 4))
    load = rng.uniform(0.5, 0.95)
    arrivals = [(load / (1 + load) / len(longer), successors) for successors in longer]
    return assemble_transitions(*([*arrivals, (1 / (1 + load), successors)] for successors in shorter))


def build_clusters(rng, n, is_sequence=False):
    """Random moves within a cluster, and rarely to any state, or with `is_sequence` to the previous cluster."""
    size, escape = rng.choice([5, 40, n // 8]), 10 ** rng.uniform(-6, -1)
    first = np.arange(n) // size * size
    actions = draw_actions(rng, lambda: (first + rng.integers(size, size=n)).clip(max=n - 1), 2, 2)
    exits = (first - 1).clip(0) if is_sequence else rng.integers(np.arange(n).clip(1))
    if not is_sequence:
        exits = np.where(rng.random(n) < 0.5, exits, rng.integers(n, size=n))
    return assemble_transitions(
        *([(escape, exits), *(((1 - escape) * p, successors) for p, successors in action)] for action in actions)
    )


def build_periodic(rng, n):
    """Each layer leads only to the one before, and the first to the last."""
    width = n // rng.choice([2, 20, 100])
    n -= n % width
    first = (np.arange(n) // width * width - width) % n
    actions = draw_actions(rng, lambda: first + rng.integers(width, size=n), 3, 3)
    return assemble_transitions([(1, first)], *actions)


def build_replacement(rng, n):
    """A machine wears by a random amount, or is replaced."""
    states = np.arange(n)
    wear = [(p, (states + step).clip(max=n - 1)) for step, p in enumerate(rng.dirichlet(np.ones(4)))]
    return assemble_transitions(wear, [(1, 0 * states)])


def build_protocol(rng, n, restart_fraction=0.002):
    """Every step makes progress, except that a few states restart from the last state."""
    states = np.arange(n)

    def draw_successors():
        forward = (states - rng.integers(1, n // 50, n)).clip(0)
        return np.where(rng.random(n) < restart_fraction, n - 1, forward)

    return assemble_transitions([(1, (states - 1).clip(0))], *draw_actions(rng, draw_successors, 2, 2))


STRUCTURES = {
    "random": build_random,
    "banded": build_banded,
    "ring": build_ring,
    "river": build_river,
    "grid": build_grid,
    "queues": build_queues,
    "clusters": build_clusters,
    "sequence": partial(build_clusters, is_sequence=True),
    "periodic": build_periodic,
    "replacement": build_replacement,
    "protocol": build_protocol,
    "acyclic": partial(build_protocol, restart_fraction=0),
}


def draw_costs(rng, state_count, action_count):
    """Return costs [S, A] that are random, or increase with the state, or are low in only one state."""
    noise = rng.random((state_count, action_count))
    states = np.arange(state_count)[:, None]
    return [noise, states / state_count + noise[:1] / 10, 1.01 - (states == state_count - 1) + 0 * noise][
        rng.integers(3)
    ]


def draw_case(seed, index, criterion, method=None):
    """Return model `index` of the family `seed`, for the `criterion` "discounted", "total" or "average"."""
    rng = np.random.default_rng([seed, index, len(criterion)])
    structure = list(STRUCTURES)[index % len(STRUCTURES)]
    size_fraction = rng.random() ** 0.5  # most of the rules concern large models
    transitions = STRUCTURES[structure](rng, round(MIN_STATES * (MAX_STATES / MIN_STATES) ** size_fraction))
    n = transitions.shape[1]
    costs = draw_costs(rng, n, transitions.shape[0] // n)
    if rng.random() < 0.3:
        order = np.r_[0, 1 + rng.permutation(n - 1)]
        transitions = transitions[np.arange(costs.size).reshape(costs.shape)[order].ravel()][:, order]
        costs = costs[order]
    discount = rng.choice(DISCOUNTS) if criterion == "discounted" else 1
    terminal = [0] if criterion == "total" else None

    def solve():
        model = gy.MDP(transitions, costs, discount, terminal=terminal, minimize=True)
        return gy.solve(model, method, average=criterion == "average")

    return Case(f"{structure} {n:,} {discount if criterion == 'discounted' else criterion}", solve)


def draw_long_episode_case(seed, index):
    """Return a model at discount 1 whose episodes can be too long for the first error bound."""
    rng = np.random.default_rng([seed, index])
    structure = ["maze", "walk", "strip", "ladder"][index % 4]
    side = rng.integers(20, 100)
    left, up, right, down = moves = np.vstack(list_lattice_moves(side**2, 2))
    states = np.arange(side**2)
    options = {}
    if structure == "maze":  # the probability of reaching a corner is nearly constant between the pits
        is_pit = (rng.random(states.size) < rng.uniform(0.02, 0.1)) & (states > 0)
        moves = np.where(is_pit, states, moves)
        actions = [[(0.8, moves[a]), (0.1, moves[a - 1]), (0.1, moves[a - 3])] for a in range(4)]
        options = {"reach": 0}
    elif structure == "walk":
        actions = [[(0.5, (states - 1).clip(0)), (0.5, (states + 1).clip(max=states[-1]))]]
    elif structure == "strip":  # the drift is away from the terminal state
        drift = rng.uniform(0.3, 0.4)
        actions = [[(0.25, left), (0.25, right), (0.5 - drift, up), (drift, down)]]
    else:  # every step may fall back to the bottom, and only the top is terminal
        states = np.arange(2 * side)
        climb, fall = (states - 1).clip(0), np.full(states.size, states[-1])
        actions = [[(probability, climb), (1 - probability, fall)] for probability in rng.uniform(0.3, 0.6, 2)]
    transitions = assemble_transitions(*actions)

    def solve():
        return gy.solve(gy.MDP(transitions, np.ones(states.size), 1, terminal=[0], minimize=True), **options)

    return Case(f"{structure} {states.size:,}", solve)


# Each takes a size from 0.5 to 1, and returns the arguments of `MDP.from_equations`.
EQUATIONS = {
    "perishable": lambda size: problems.build_perishable(3, 1 + round(size)),
    "lost sales": lambda size: problems.build_lost_sales(round(4 * size)),
    "savings": lambda size: problems.build_savings(round(600 * size), 15),
    "fleet": lambda size: problems.build_fleet(round(5 * size)),
    "mountain car": lambda size: problems.build_mountain_car(round(200 * size)),
    "job search": lambda size: fresh.build_job_search(round(100 * size), 40),
    "two products": lambda size: fresh.build_two_products(round(24 * size), 8),
    "criss-cross": lambda size: fresh.build_criss_cross(round(30 * size)),
    "platelets": lambda size: published.build_platelets(3, round(14 * size)),
}


def draw_equation_case(seed, index):
    """Return a factored model from equations, with its own discount in the first cycle of `EQUATIONS`."""
    rng = np.random.default_rng([seed, index])
    name = list(EQUATIONS)[index % len(EQUATIONS)]
    arguments = EQUATIONS[name](rng.uniform(0.5, 1))
    if index >= len(EQUATIONS):
        arguments["discount"] = rng.choice(DISCOUNTS[:3])
    model = gy.MDP.from_equations(**arguments)
    average = model.discount == 1 and not model.terminal.size
    return Case(f"{name} {model.n_states:,} {model.discount}", partial(gy.solve, model, average=average))
