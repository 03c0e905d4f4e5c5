"""Two published perishable-inventory models, from equations to a certified answer, beside solvers written by hand.

Usage: python benchmarks/equations/published.py (platelets | hendrix) SHELF_LIFE MAX_ORDER [--no-baseline]

Platelets: Mirjalili (2022), whose deliveries have random ages; it needs stages. Hendrix et al. (2019): two products, of
which one substitutes for the other; that shock couples them. Times include building, and exclude compilation.
"""

import resource
import sys
import time

import numba
import numpy as np
from scipy import sparse, special, stats

import grapery as gy

TOLERANCE = 1e-6
MAX_PLATELET_DEMAND = 20
PLATELET_DISCOUNT = 0.95
# By weekday, the size and the mean of a negative binomial demand.
WEEKDAY_DEMANDS = np.array([[3.5, 5.7], [11.0, 6.9], [7.2, 6.5], [11.1, 6.2], [5.9, 5.8], [5.5, 3.3], [2.2, 3.4]])
AGE_LOGITS = {3: [0.5, 1.0, 0.0], 5: [1.6, 2.8, 2.6, 1.6, 0.0]}  # of a delivered unit's age, by shelf life
PRODUCT_DEMAND = gy.shocks.truncated(stats.poisson(5))  # of each of Hendrix's products


def compute_leftovers(stocks, demand):
    """Return the units of each age, youngest first, that remain if the oldest are issued first."""
    return [np.clip(sum(stocks[age:]) - demand, 0, stocks[age]) for age in range(len(stocks))]


def tabulate_weekday_demands():
    """Return the probabilities [weekday, demand]. The largest demand includes the tail."""
    sizes, means = WEEKDAY_DEMANDS.T[..., None]
    cumulative = stats.nbinom.cdf(np.arange(MAX_PLATELET_DEMAND), sizes, sizes / (sizes + means))
    return np.diff(cumulative, prepend=0, append=1)


def compute_age_hazards(shelf_life):
    """Return for each age the probability that a delivered unit has it, given that it is no younger."""
    probabilities = special.softmax(AGE_LOGITS[shelf_life])
    return probabilities / np.cumsum(probabilities[::-1])[::-1]


def build_platelets(shelf_life, max_order=20):
    """Return the model's arguments. A delivery's multinomial ages are drawn in one binomial stage for each age."""
    names = [f"age{age}" for age in range(shelf_life)]
    demand_probabilities = tabulate_weekday_demands()

    def submit_order(s, a, w):
        return s._asdict() | {"age0": 0, "pending": a.order}, 10 * (a.order > 0)

    def create_delivery(name, hazard):
        def receive(s, a, w):
            stock = np.minimum(getattr(s, name) + w.units, max_order)
            return s._asdict() | {name: stock, "pending": s.pending - w.units}, 0

        units = range(max_order + 1), lambda s, a, w: stats.binom.pmf(w.units, s.pending, hazard)
        return gy.Stage(receive, {"units": units})

    def meet_demand(s, a, w):
        stocks = [getattr(s, name) for name in names]
        *carried, expired = compute_leftovers(stocks, w.demand)
        excess = sum(stocks) - w.demand
        next_state = {"weekday": (s.weekday + 1) % 7} | dict(zip(names[1:], carried, strict=True))
        return next_state, np.maximum(excess, -20 * excess) + 5 * expired

    demand = range(MAX_PLATELET_DEMAND + 1), lambda s, a, w: demand_probabilities[s.weekday, w.demand]
    deliveries = map(create_delivery, names, compute_age_hazards(shelf_life), strict=True)
    return {
        "step": [gy.Stage(submit_order), *deliveries, gy.Stage(meet_demand, {"demand": demand})],
        "states": {"weekday": range(7)} | dict.fromkeys(names[1:], range(max_order + 1)),
        "actions": {"order": range(max_order + 1)},
        "discount": PLATELET_DISCOUNT,
        "minimize": True,
    }


def build_hendrix(shelf_life, max_order):
    """Return the model's arguments. Each customer who finds no B asks for A with probability 1/2."""
    names = [f"{product}{age}" for product in "ab" for age in range(shelf_life)]

    def step(s, a, w):
        stocks_a, stocks_b = s[:shelf_life], s[shelf_life:]
        demand_a = w.a + w.substitutes
        values = [a.a, *compute_leftovers(stocks_a, demand_a)[:-1], a.b, *compute_leftovers(stocks_b, w.b)[:-1]]
        sales = np.minimum(sum(stocks_a), demand_a), np.minimum(sum(stocks_b), w.b)
        return dict(zip(names, values, strict=True)), (*sales, -(a.a + a.b) / 2)

    def compute_substitution_probability(s, a, w):
        return stats.binom.pmf(w.substitutes, np.maximum(w.b - sum(s[shelf_life:]), 0), 0.5)

    substitutes = PRODUCT_DEMAND.values, compute_substitution_probability
    return {
        "step": step,
        "states": dict.fromkeys(names, range(max_order + 1)),
        "actions": dict.fromkeys("ab", range(max_order + 1)),
        "shocks": {"a": PRODUCT_DEMAND, "b": PRODUCT_DEMAND, "substitutes": substitutes},
        "discount": 1,
    }


def to_matrix(columns, probabilities, column_count):
    """Return the sparse matrix that sums `probabilities` into `columns`, which broadcast to [rows, outcomes]."""
    row_indices, columns, data = np.broadcast_arrays(np.arange(len(columns))[:, None], columns, probabilities)
    matrix = sparse.csr_array((data.ravel(), (row_indices.ravel(), columns.ravel())), (len(columns), column_count))
    matrix.eliminate_zeros()
    return matrix


def enumerate_stocks(age_count, level_count):
    """Return a column [stocks, 1] of the units of each age."""
    return list(np.indices([level_count] * age_count).reshape(age_count, -1, 1))


def solve_platelets(shelf_life, max_order=20):
    """Return the optimal costs, by value iteration with matrices for the delivery and for the demand."""
    level_count = max_order + 1
    stocks = enumerate_stocks(shelf_life, level_count)
    carried_count = level_count ** (shelf_life - 1)
    demands = np.arange(MAX_PLATELET_DEMAND + 1)
    *carried, expired = compute_leftovers(stocks, demands)
    excess = sum(stocks) - demands
    demand_probabilities = tabulate_weekday_demands()
    costs = (np.maximum(excess, -20 * excess) + 5 * expired) @ demand_probabilities.T
    columns = np.ravel_multi_index(carried, [level_count] * (shelf_life - 1))
    sales = [to_matrix(columns, probabilities, carried_count) for probabilities in demand_probabilities]
    deliveries = []
    for order in range(level_count):
        units = np.hstack(stocks)[sum(stocks)[:, 0] == order]
        probabilities = stats.multinomial.pmf(units, order, special.softmax(AGE_LOGITS[shelf_life]))
        totals = [np.minimum(stock[:carried_count] + units[:, age], max_order) for age, stock in enumerate(stocks)]
        columns = np.ravel_multi_index(totals, [level_count] * shelf_life)
        deliveries.append(to_matrix(columns, probabilities, len(costs)))
    delivery = sparse.vstack(deliveries, "csr")
    order_costs = 10 * (np.arange(level_count) > 0)[:, None, None]
    values = np.zeros((carried_count, 7))
    scale = PLATELET_DISCOUNT / (1 - PLATELET_DISCOUNT)
    while True:
        future = np.column_stack([matrix @ values[:, (day + 1) % 7] for day, matrix in enumerate(sales)])
        q = (delivery @ (costs + PLATELET_DISCOUNT * future)).reshape(level_count, -1, 7) + order_costs
        changes, values = q.min(0) - values, q.min(0)
        if scale * np.ptp(changes) <= 2 * TOLERANCE:
            return (values + scale * (changes.min() + changes.max()) / 2).T.ravel()


@numba.njit(parallel=True, fastmath=True)
def maximize_orders(indptr, indices, data, post_values, substitution_values, total_b, out):
    """Write to `out` [A stocks, B stocks] the best value over the orders, which are the last axis of both tables."""
    for stock_a in numba.prange(len(out)):
        q = np.empty(post_values.shape[2])
        for stock_b in range(out.shape[1]):
            row = substitution_values[stock_a, total_b[stock_b]]
            for action in range(q.size):
                q[action] = row[action]
            for entry in range(indptr[stock_b], indptr[stock_b + 1]):
                row, probability = post_values[stock_a, indices[entry]], data[entry]
                for action in range(q.size):
                    q[action] += probability * row[action]
            best = q[0]
            for action in range(q.size):
                best = max(best, q[action])
            out[stock_a, stock_b] = best


def solve_hendrix(shelf_life, max_order):
    """Return the gain, by relative value iteration. A substitution leaves no B, so it depends only on B's total."""
    level_count = max_order + 1
    carried_count = level_count ** (shelf_life - 1)
    demands, probabilities = PRODUCT_DEMAND
    stocks = enumerate_stocks(shelf_life, level_count)
    totals = sum(stocks)[:, 0]

    def tabulate_demand(extra_demand, weights):
        carried = compute_leftovers(stocks, demands + extra_demand)[:-1]
        return to_matrix(np.ravel_multi_index(carried, [level_count] * (shelf_life - 1)), weights, carried_count)

    shortages = np.maximum(demands - np.arange(totals.max() + 1)[:, None], 0)
    substitutions = probabilities @ stats.binom.pmf(demands, shortages[..., None], 0.5)  # [total of B, substitutes]
    matrices_a = [tabulate_demand(count, probabilities) for count in demands]
    matrix_b = tabulate_demand(0, probabilities * 0.5 ** shortages[totals])  # the outcomes without substitution
    sales_a = np.minimum(totals[:, None, None], demands[:, None] + demands) @ probabilities
    revenues = sales_a @ substitutions[totals].T + np.minimum(totals[:, None], demands) @ probabilities
    order_costs = sum(enumerate_stocks(2, level_count))[:, 0] / 2
    values, backup = np.zeros_like(revenues), np.empty_like(revenues)
    while True:
        by_order = values.reshape(level_count, carried_count, level_count, carried_count).transpose(1, 3, 0, 2)
        by_order = by_order.reshape(carried_count, carried_count, -1) - order_costs
        substitution_values = substitutions[:, 1:] @ np.stack([matrix @ by_order[:, 0] for matrix in matrices_a[1:]], 1)
        for first in range(0, len(values), level_count):  # in slabs, which stay in the cache
            slab = slice(first, first + level_count)
            post_values = (matrices_a[0][slab] @ by_order.reshape(carried_count, -1)).reshape(-1, *by_order.shape[1:])
            csr_arrays = matrix_b.indptr, matrix_b.indices, matrix_b.data
            maximize_orders(*csr_arrays, post_values, substitution_values[slab], totals, backup[slab])
        backup += revenues
        changes = backup - values
        if np.ptp(changes) <= 2 * TOLERANCE:
            return (changes.min() + changes.max()) / 2
        values = backup - backup[0, 0]


def report_run(label, run):
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    result = run()
    seconds = f"{time.perf_counter() - wall_start:.2f} s, {time.process_time() - cpu_start:.2f} CPU s"
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{label}: {result}; {seconds}, peak so far {peak_gigabytes:.2f} GB", flush=True)


def compare_solvers(name, shelf_life, max_order, with_baseline):
    build, solve_by_hand = {"platelets": (build_platelets, solve_platelets), "hendrix": (build_hendrix, solve_hendrix)}[
        name
    ]

    def build_and_solve(*sizes):
        best = gy.solve(gy.EquationModel(**build(*sizes)), tolerance=TOLERANCE, average=name == "hendrix")
        return f"{best.values[0]:.6f} ± {best.value_error:.1e} in the first of {best.mdp.n_states:,} states"

    build_and_solve(3, 6)  # compiles the kernels
    report_run("grapery", lambda: build_and_solve(shelf_life, max_order))
    if with_baseline:
        solve_by_hand(3, 2)
        report_run("by hand", lambda: f"{np.ravel(solve_by_hand(shelf_life, max_order))[0]:.6f}")


if __name__ == "__main__":
    compare_solvers(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), "--no-baseline" not in sys.argv)
