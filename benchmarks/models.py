"""The benchmark models, as the arrays that a user would hold: (transitions, rewards, discount)."""

from functools import partial

import numpy as np
import scipy.sparse as sp

import grapery as gy

MAX_RANDOM_ENTRIES = 4_000_000  # limits the running time of the group `random`


def build_arrays(name, **parameters):
    mdp = gy.problems.build(name, **parameters)
    transitions = sp.csr_matrix(mdp.transitions)
    if name == "dense":
        transitions = transitions.toarray().reshape(mdp.n_states, mdp.n_actions, -1)
    return transitions, mdp.rewards.copy(), mdp.discount


def build_shuffled(name, **parameters):
    transitions, rewards, discount = build_arrays(name, **parameters)
    order = np.random.default_rng(0).permutation(len(rewards))
    rows = (order[:, None] * rewards.shape[1] + np.arange(rewards.shape[1])).ravel()
    return transitions[rows][:, order].sorted_indices(), rewards[order], discount


def build_layered(layers, width, actions, successors, discount):
    """Each layer leads only to the next, and the last to the first: every policy is periodic."""
    rng, states = np.random.default_rng(1), layers * width
    rows = np.repeat(np.arange(states * actions), successors)
    columns = (rows // actions // width + 1) % layers * width + rng.integers(width, size=rows.size)
    probabilities = rng.dirichlet(np.ones(successors), states * actions).ravel()
    return (
        sp.csr_matrix((probabilities, (rows, columns)), (states * actions, states)),
        rng.random((states, actions)),
        discount,
    )


def build_savings(assets=400, incomes=7, discount=0.96):
    """A household picks next period's assets under a persistent income: many actions, some of them illegal."""
    wealth, income = np.linspace(0, 20, assets), np.linspace(0.3, 1.7, incomes)
    persistence = np.exp(-np.abs(np.subtract.outer(income, income)) * 8)
    persistence /= persistence.sum(1, keepdims=True)
    consumption = (1.03 * wealth[:, None] + income).reshape(-1, 1) - wealth
    rewards = np.where(consumption > 0, np.log(np.maximum(consumption, 1e-9)), -np.inf)
    block = sp.vstack([sp.kron(sp.eye(assets), row) for row in persistence])
    return sp.csr_matrix(sp.vstack([block] * assets)), rewards, discount


def build_random(seed):
    """Draw the size, actions, branching, locality and discount of a sparse model, and then its arrays."""
    rng = np.random.default_rng(seed)
    state_count, action_count, successor_count = np.rint(
        np.exp(rng.uniform(np.log([1000, 2, 2]), np.log([100_000, 30, 20])))
    ).astype(int)
    action_count = min(action_count, MAX_RANDOM_ENTRIES // (state_count * successor_count))
    window = rng.choice([30, 300, state_count])  # successors are drawn from this many states around the current one
    discount = float(rng.choice([0.9, 0.95, 0.99, 0.999]))
    pair_count = state_count * action_count
    rows = np.repeat(np.arange(pair_count), successor_count)
    columns = (rows // action_count + rng.integers(window, size=rows.size) - window // 2) % state_count
    probabilities = rng.dirichlet(np.ones(successor_count), pair_count).ravel()
    transitions = sp.csr_matrix((probabilities, (rows, columns)), (pair_count, state_count))
    return transitions, rng.random((state_count, action_count)), discount


HEADLINE = {
    "garnet": lambda: build_arrays("garnet", states=100_000, actions=10, successors=10),
    "inventory": lambda: build_arrays("inventory"),
    "dense": lambda: build_arrays("dense"),
    "grid": lambda: build_arrays("grid"),
    "tandem": lambda: build_arrays("tandem"),
    "replacement": lambda: build_arrays("replacement"),
}
OTHERS = {
    "shuffled grid": lambda: build_shuffled("grid", side=150, seed=3),
    "shuffled tandem": lambda: build_shuffled("tandem", size=120),
    "shuffled replacement": lambda: build_shuffled("replacement"),
    "shuffled inventory": lambda: build_shuffled("inventory", capacity=1000),
    "period 2": lambda: build_layered(2, 20_000, 5, 5, 0.99),
    "period 50": lambda: build_layered(50, 500, 5, 3, 0.999),
    "ring": lambda: build_layered(20_000, 1, 3, 1, 0.9999),
    "one successor": lambda: build_arrays("garnet", states=50_000, actions=4, successors=1),
    "two successors": lambda: build_arrays("garnet", states=100_000, actions=4, successors=2),
    "500 actions": lambda: build_arrays("garnet", states=2000, actions=500, successors=5),
    "savings": build_savings,
    "forest": lambda: build_arrays("forest", states=100_000, discount=0.96),
    "garnet 10": lambda: build_arrays("garnet", states=10),
    "garnet 100": lambda: build_arrays("garnet", states=100),
    "garnet 1,000": lambda: build_arrays("garnet", states=1000),
    "garnet 10,000": lambda: build_arrays("garnet", states=10_000),
    "dense 10": lambda: build_arrays("dense", states=10, actions=4),
    "dense 100": lambda: build_arrays("dense", states=100, actions=10),
    "grid 100": lambda: build_arrays("grid", side=10),
    "grid 900": lambda: build_arrays("grid", side=30),
    "tandem 400": lambda: build_arrays("tandem", size=20),
}
TUNING = {f"random {seed}": partial(build_random, seed) for seed in range(7001, 7013)}
# Held out: tune on other seeds.
RANDOM = {f"random {seed}": partial(build_random, seed) for seed in range(8001, 8013)}
