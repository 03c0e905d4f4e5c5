"""The models of large_models.py, and their published costs."""

import numpy as np
from scipy import stats

import grapery as gy

# Deep Controlled Learning (Temizöz et al.), from the authors' logs, at the lead times 6, 8 and 10.
LOST_SALES_COSTS = {
    ("poisson", 4): (4.872, 4.951, 5.019),
    ("poisson", 9): (7.229, 7.491, 7.676),
    ("poisson", 19): (9.648, 10.175, 10.574),
    ("poisson", 39): (11.948, 12.811, 13.487),
    ("geometric", 4): (10.751, 10.838, 10.871),
    ("geometric", 9): (17.133, 17.478, 17.708),
    ("geometric", 19): (24.200, 25.074, 25.713),
    ("geometric", 39): (31.458, 33.049, 34.292),
}
PPO_COSTS = {6: 14.130, 9: 23.269, 12: 32.171}  # Dai and Gluzman, by the number of classes
MAX_QUEUE_LENGTH = 150


def build_lost_sales(distribution, penalty, lead_time):
    """Zipkin's model. Orders and stock are bounded by the newsvendor quantiles, which an optimal policy obeys."""

    def build_demand(periods):
        return stats.poisson(5 * periods) if distribution == "poisson" else stats.nbinom(periods, 1 / 6)

    order_limit, stock_limit = (int(build_demand(n).ppf(penalty / (penalty + 1))) for n in (1, lead_time + 1))
    states = {"stock": range(stock_limit + 1)} | {f"due{i}": range(order_limit + 1) for i in range(1, lead_time)}

    def step(s, a, w):
        surplus = s.stock - w.demand
        stock = np.minimum(np.maximum(surplus, 0) + s.due1, stock_limit)
        return dict(zip(states, [stock, *s[2:], a.order], strict=True)), np.maximum(surplus, -penalty * surplus)

    shocks = {"demand": gy.shocks.truncated(build_demand(1))}
    actions = {"order": range(order_limit + 1)}
    return gy.EquationModel(step, states, actions, shocks, 1, minimize=True, initial=dict.fromkeys(states, 0))


def build_queueing_network(class_count):
    """Dai and Gluzman's extended six-class network, uniformised. Each station serves one of its three classes."""
    station_count = class_count // 3
    rates = np.array([*([1 / 8, 1 / 2, 1 / 4, 1 / 6, 1 / 7, 1] * station_count)[:class_count], 9 / 140, 9 / 140])
    states = {f"queue{i}": range(MAX_QUEUE_LENGTH + 1) for i in range(class_count)}

    def step(s, a, w):
        served = [(w.event == i) & (s[i] > 0) & (a[i // 3] == i % 3) for i in range(class_count)]
        entering = [w.event == class_count, served[-3], w.event == class_count + 1, *served[:-3]]
        lengths = [np.minimum(s[i] + entering[i] - served[i], MAX_QUEUE_LENGTH) for i in range(class_count)]
        return dict(zip(states, lengths, strict=True)), sum(s)

    def is_busy_if_possible(s, a):
        stations = [s[3 * j : 3 * j + 3] for j in range(station_count)]
        return tuple(
            (x + y + z == 0) | ((choice == 0) & (x > 0)) | ((choice == 1) & (y > 0)) | ((choice == 2) & (z > 0))
            for (x, y, z), choice in zip(stations, a, strict=True)
        )

    return gy.EquationModel(
        step,
        states,
        {f"station{j}": range(3) for j in range(station_count)},
        {"event": (range(class_count + 2), rates / rates.sum())},
        1,
        minimize=True,
        legal=is_busy_if_possible,
        initial=dict.fromkeys(states, 2),
    )


def build_random_queues(seed):
    """One server for up to three small queues, with random routes and no mask, so a policy can idle at a full queue."""
    rng = np.random.default_rng(seed)
    class_count, capacity = int(rng.integers(1, 4)), int(rng.integers(8, 26))
    has_upstream = np.r_[False, rng.random(class_count - 1) < 0.5]  # such a class receives the previous one's jobs
    service_rates = rng.uniform(1, 3, class_count)
    arrival_rate = rng.uniform(0.3, 0.85) / np.sum(1 / service_rates)
    rates = np.r_[service_rates, arrival_rate * ~has_upstream]
    holding_costs, service_cost = rng.uniform(0.5, 2, class_count), rng.uniform(0, 3)
    states = {f"queue{i}": range(capacity + 1) for i in range(class_count)}

    def step(s, a, w):
        served = [(w.event == i) & (a.serve == i + 1) & (s[i] > 0) for i in range(class_count)]
        entering = [served[i - 1] if has_upstream[i] else w.event == class_count + i for i in range(class_count)]
        lengths = [np.minimum(s[i] + entering[i] - served[i], capacity) for i in range(class_count)]
        costs = service_cost * (a.serve > 0), *(cost * x for cost, x in zip(holding_costs, s, strict=True))
        return dict(zip(states, lengths, strict=True)), costs

    shocks = {"event": (range(2 * class_count), rates / rates.sum())}
    actions = {"serve": range(class_count + 1)}
    return gy.EquationModel(step, states, actions, shocks, 1, minimize=True, initial=dict.fromkeys(states, 0))


def build_joint_replenishment():
    """Two products that share a fixed cost for an order: two action variables, and a mask for the capacity."""

    def step(s, a, w):
        x, y = s.x + a.x - w.x, s.y + a.y - w.y
        costs = 12 * (a.x + a.y > 0), np.maximum(x, -9 * x), np.maximum(0.5 * y, -6 * y)
        return {"x": np.maximum(x, 0), "y": np.maximum(y, 0)}, costs

    return gy.EquationModel(
        step,
        dict.fromkeys("xy", range(21)),
        dict.fromkeys("xy", range(16)),
        {"x": gy.shocks.truncated(stats.poisson(3)), "y": gy.shocks.truncated(stats.poisson(2))},
        0.97,
        minimize=True,
        legal=lambda s, a: (s.x + a.x <= 20) & (s.y + a.y <= 20),
    )


def build_fishery():
    """A continuous stock with logistic growth, and a Markov price."""
    price = gy.shocks.rouwenhorst(5, 0.8, 0.2)

    def step(s, a, w):
        remaining = s.stock * (1 - a.fraction)
        stock = np.clip((remaining + 0.7 * remaining * (1 - remaining / 100)) * w.growth, 0, 150)
        return {"stock": stock, "price": w.price}, np.exp(s.price) * s.stock * a.fraction - 20 * a.fraction**2

    return gy.EquationModel(
        step,
        {"stock": gy.Continuous(np.linspace(0, 150, 301)), "price": price.values},
        {"fraction": np.linspace(0, 1, 21)},
        {"growth": ([0.7, 1.0, 1.3], [0.25, 0.5, 0.25]), "price": price.after("price")},
        0.95,
        initial={"stock": 30.0, "price": price.values[2]},
    )


def build_seat_pricing():
    """Prices for 20 seats over 60 periods: an episode that ends, with no discount."""

    def step(s, a, w):
        is_sold = w.valuation * (1.5 - s.periods / 60) >= a.price
        return {"seats": np.maximum(s.seats - is_sold, 0), "periods": np.maximum(s.periods - 1, 0)}, a.price * is_sold

    return gy.EquationModel(
        step,
        {"seats": range(21), "periods": range(61)},
        {"price": range(50, 301, 10)},
        {"valuation": (np.arange(2.5, 200, 5), np.full(40, 1 / 40))},
        1,
        terminal=lambda s: (s.seats == 0) | (s.periods == 0),
        initial={"seats": 20, "periods": 60},
    )


def build_maintenance():
    """Three machines that wear faster at a high load, with one crew: text variables and the long-run average."""

    def step(s, a, w):
        wear = [
            np.where(a.replace == i + 1, 0, np.minimum(s[i] + w[i] * (1 + (s.load == "high")), 9)) for i in range(3)
        ]
        load = np.where(w.switch == (s.load == "high"), "low", "high")
        downtime = np.where(s.load == "high", 14, 5) * (a.replace > 0)
        return dict(zip("xyz", wear, strict=True)) | {"load": load}, (
            downtime,
            *(0.1 * x**2 + 15 * (x == 9) for x in s[:3]),
        )

    shocks = {name: ([0, 1], [1 - p, p]) for name, p in zip("xyz", (0.2, 0.3, 0.4), strict=True)}
    return gy.EquationModel(
        step,
        dict.fromkeys("xyz", range(10)) | {"load": ["low", "high"]},
        {"replace": range(4)},
        shocks | {"switch": ([False, True], [0.9, 0.1])},
        1,
        minimize=True,
    )


def build_battery():
    """A continuous charge that is traded at a Markov price, with losses and a mask for the capacity."""
    price = gy.shocks.rouwenhorst(9, 0.85, 4, mean=30)

    def step(s, a, w):
        charge = np.clip(0.995 * (s.charge + a.flow), 0, 20)
        return {"charge": charge, "price": w.price}, -s.price * a.flow - np.abs(a.flow) - 0.2 * a.flow**2

    return gy.EquationModel(
        step,
        {"charge": gy.Continuous(np.linspace(0, 20, 801)), "price": price.values},
        {"flow": np.linspace(-4, 4, 17)},
        {"price": price.after("price")},
        0.98,
        legal=lambda s, a: (s.charge + a.flow >= 0) & (s.charge + a.flow <= 20),
    )


def build_ferry_crossing():
    """A shortest path across a river with a random current, which is strongest in the middle."""

    def step(s, a, w):
        dx, dy = (a.heading == "east") * 1 - (a.heading == "west"), (a.heading == "north") * 1 - (a.heading == "south")
        drift = w.current * (np.abs(s.x - 10) <= 4)
        x, y = np.clip(s.x + dx, 0, 20), np.clip(s.y + dy - drift, 0, 20)
        return {"x": x, "y": y}, 1 + 5 * (y == 0)

    return gy.EquationModel(
        step,
        dict.fromkeys("xy", range(21)),
        {"heading": ["north", "east", "south", "west"]},
        {"current": ([0, 1, 2], [0.4, 0.4, 0.2])},
        1,
        minimize=True,
        terminal=lambda s: (s.x == 20) & (np.abs(s.y - 10) <= 1),
        initial={"x": 0, "y": 5},
    )


def build_admission_control():
    """Two queues in series with one server, who also decides whether to admit the next arrival."""

    def step(s, a, w):
        admitted = (w.event == "arrival") & a.admit
        moved = (w.event == "first") & (a.serve == "first") & (s.first > 0) & (s.second < 30)
        finished = (w.event == "second") & (a.serve == "second") & (s.second > 0)
        next_state = {"first": s.first + admitted - moved, "second": s.second + moved - finished}
        return {name: np.minimum(length, 30) for name, length in next_state.items()}, (
            60 * finished - 0.5 * s.first - 0.4 * s.second
        )

    return gy.EquationModel(
        step,
        dict.fromkeys(["first", "second"], range(31)),
        {"admit": [False, True], "serve": ["first", "second"]},
        {"event": (["arrival", "first", "second"], [0.2, 0.35, 0.45])},
        1,
        legal=lambda s, a: (s.first < 30) | ~a.admit,
        initial={"first": 0, "second": 0},
    )


def build_dice_game():
    """Solitaire Pig: reach 60 points in the fewest turns. Rolling a 1 loses the turn's points."""

    def step(s, a, w):
        is_turn_over = a.hold | (w.die == 1)
        score = np.minimum(s.score + a.hold * s.points, 60)
        return {"score": score, "points": np.where(is_turn_over, 0, np.minimum(s.points + w.die, 60))}, 1 * is_turn_over

    return gy.EquationModel(
        step,
        {"score": range(61), "points": range(61)},
        {"hold": [False, True]},
        {"die": (range(1, 7), np.full(6, 1 / 6))},
        1,
        minimize=True,
        terminal=lambda s: s.score == 60,
        initial={"score": 0, "points": 0},
    )


TUNING_MODELS = {
    "replenishment": build_joint_replenishment,
    "fishery": build_fishery,
    "seats": build_seat_pricing,
    "ferry": build_ferry_crossing,
}
HELD_OUT_MODELS = {
    "maintenance": build_maintenance,
    "battery": build_battery,
    "admission": build_admission_control,
    "dice": build_dice_game,
}
