"""Coverage on the kind of log that each component of the estimator is for, with and without that component.

Usage: python benchmarks/log_corrections.py [COMPONENT ...] [--logs COUNT]

These components do not raise coverage on the random family of log_estimates.py, which seldom draws such logs.

    Component              Kind of log           Logs    Coverage with it    Without it    Width without it
    half-sample allowance  wavy_confounder       40      85%                 72.5%         0.88
    propensity threshold   oblique_boundary      5       100%                60%           0.59
    state support          random_walk           5       60%                 0%            0.30
    sequential weights     interacting_stages    40      97.5%               95%           22.6
    skewness               rare_purchases        200     96.5%               96%           1.00

The skewness hardly changes coverage. It makes the interval match Clopper-Pearson's: with no click in n rows, the upper
limit is 3.69 / n with it and 2.96 / n without.
"""

import argparse
from unittest.mock import patch

import log_kinds
import numpy as np
from log_estimates import ABLATIONS, copy_problem
from timing import print_header, print_row

import grapery as gy
from grapery.offline.estimation import estimate_policy

# component: the kind of log, and the default number of logs
CASES = {
    "skewness": (log_kinds.simulate_rare_purchases, 200),
    "half-sample allowance": (log_kinds.simulate_wavy_confounder, 40),
    "propensity threshold": (log_kinds.simulate_oblique_boundary, 5),
    "state support": (log_kinds.simulate_random_walk, 5),
    "sequential weights": (log_kinds.simulate_interacting_stages, 40),
}


def measure_errors(name, seed):
    """Return the errors of the estimate and of its interval's ends [2, 3], with and without the component."""
    example = CASES[name][0](np.random.default_rng(seed))
    estimate = gy.evaluate(example.load_log(), example.policy, discount=example.discount, seed=seed)
    results = [(estimate.value, *estimate.interval)]  # outside the patch, since the interval is computed lazily
    target, replacement = ABLATIONS[name]
    with patch(f"grapery.{target}", replacement):
        ablated = estimate_policy(copy_problem(estimate._estimate.problem), example.policy).policy
        results.append((ablated.value, *ablated.compute_interval(0.95)))
    return np.subtract(results, example.true_value)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("components", nargs="*", default=list(CASES), metavar="COMPONENT")
    parser.add_argument("--logs", type=int, metavar="COUNT")
    options = parser.parse_args()
    print_header("Component", "Kind", "Logs", "Coverage with it", "Without it", "Width without it")
    for name in options.components:
        kind, count = CASES[name]
        _, low, high = np.transpose([measure_errors(name, seed) for seed in range(options.logs or count)])
        coverages = (f"{fraction:.1%}" for fraction in ((low <= 0) & (high >= 0)).mean(1))
        width_ratio = np.median((high - low)[1] / (high - low)[0])
        print_row(name, kind.__name__.removeprefix("simulate_"), low.shape[1], *coverages, f"{width_ratio:.2f}")


if __name__ == "__main__":
    main()
