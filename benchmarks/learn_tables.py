"""Every method for a table under its defaults, by the exact loss of the policy that it learns.

The loss is the share of the uniform policy's loss that is left, with Student's 95% interval over seeds. Defaults were
chosen on the first group of models, and the second was set aside.

Usage: python benchmarks/learn_tables.py [tuning] [aside] [values]
"""

import sys

import numpy as np
from timing import format_mean_interval, print_header, print_row

import grapery as gy
from grapery.experiments.thesis.noise_study import build_study_model

STEPS = 1_000_000
SEEDS = range(10)
METHODS = {
    "Default": None,
    "CVI": gy.CVI(),
    "Q-learning": gy.ValueIteration(),
    "GRAPE": gy.GRAPE(),
    "Retrace": gy.Retrace(),
}


def build_river(length=12):
    """Swimming upstream mostly fails and pays only at the far end; drifting down pays a little at once."""

    def list_outcomes(position, upstream):
        if not upstream:
            return [(1.0, max(position - 1, 0), 0.005 * (position == 0))]
        moves = ((0.35, min(position + 1, length - 1)), (0.6, position), (0.05, max(position - 1, 0)))
        return [
            (probability, next_position, float(position == next_position == length - 1))
            for probability, next_position in moves
        ]

    return gy.MDP.from_function([0, 1], list_outcomes, 0, 0.99)


MODELS = {
    "tuning": {
        "FrozenLake8x8": lambda: gy.load("FrozenLake8x8-v1", 0.99),
        "Taxi": lambda: gy.load("Taxi-v4", 0.99),
        "garnet": lambda: gy.load("garnet", 0.99),
        "stock": lambda: build_study_model("stock", 0, 1, 0.99),
        "stock, noise 4": lambda: build_study_model("stock", 4, 1, 0.99),
        "river": build_river,
    },
    "aside": {
        "CliffWalking, slippery": lambda: gy.load("CliffWalking-v1", 0.99, is_slippery=True),
        "garnet, 5,000 states": lambda: gy.load("garnet", 0.99, states=5000),
        "queue": lambda: build_study_model("queue", 0, 1, 0.99),
        "queue, noise 4": lambda: build_study_model("queue", 4, 1, 0.99),
        "replacement": lambda: build_study_model("replacement", 0, 1, 0.99),
        "replacement, noise 4": lambda: build_study_model("replacement", 4, 1, 0.99),
    },
}


def report_losses(group):
    print_header("Model", *METHODS)
    for name, build in MODELS[group].items():
        mdp = build()
        best = gy.solve(mdp).value
        uniform_loss = best - gy.evaluate(mdp, "uniform").value
        loss_percentages = [
            [100 * (best - gy.learn(mdp, method, STEPS, seed).value) / uniform_loss for seed in SEEDS]
            for method in METHODS.values()
        ]
        print_row(name, *(format_mean_interval(each, 2) for each in loss_percentages))


def report_value_errors():
    print_header("Mean error of the values on noisy stock", *METHODS)
    mdp = build_study_model("stock", 1, 1, 0.99)
    truth = gy.solve(mdp).values
    for steps in (10**5, 10**6, 10**7, 10**8):
        errors = [
            np.abs(np.nan_to_num(gy.learn(mdp, method, steps, 0).values) - truth).mean() for method in METHODS.values()
        ]
        print_row(f"{steps:,} steps", *(f"{error / np.abs(truth).mean():.2%}" for error in errors))


if __name__ == "__main__":
    for part in sys.argv[1:] or ["tuning", "aside", "values"]:
        report_value_errors() if part == "values" else report_losses(part)
        print()
