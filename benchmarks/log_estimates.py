"""Coverage and width of the default estimator on the random family of logs, and with each component removed.

Usage: python benchmarks/log_estimates.py [--seeds 3000 3300] [--no-ablations] [--out results.jsonl]

Seeds below 3000 are for tuning, and seeds from 3000 are held out.

The table is the evidence for each component. Coverage counts both intervals, and the width is a median ratio for the
gain. It is from seeds 2000 to 2299, and from a variant of the estimator with a slightly wider margin for clusters, no
product of features and no allowance for the second Markov test. With nothing removed, coverage is 95.2%.

                                          In the logs that changed
    Removed                   Coverage    Logs    With it    Without it    Width without it
    pseudo-observation        93.0%       273     95.4%      93.0%         0.95
    skewness                  95.7%       298     95.1%      95.6%         1.00
    degrees of freedom        94.8%       299     95.2%      94.8%         0.99
    half-sample allowance     95.2%       38      98.7%      98.7%         0.96
    propensity threshold      95.2%       8       100.0%     100.0%        0.94
    empty regions             93.2%       39      100.0%     84.6%         0.22
    mean ratio check          94.5%       7       100.0%     71.4%         0.66
    state support             95.2%       3       100.0%     100.0%        0.81
    calibration to the basis  94.8%       94      92.0%      91.0%         0.99
    linear Markov test        94.7%       65      90.0%      87.7%         0.96
    nonlinear Markov test     94.2%       11      100.0%     72.7%         0.06
    sequential weights        95.5%       60      87.5%      89.2%         0.98

log_corrections.py measures the five components that do not raise coverage here.
"""

import argparse
import copy
import json
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import log_family
import numpy as np
from scipy import special
from timing import print_header, print_row

import grapery as gy
from grapery.offline.estimation import estimate_policy
from grapery.offline.markov_test import HistoryCorrections, TailEffect
from grapery.offline.problem import LOGGED

# name: the attribute under grapery to patch, and its replacement
ABLATIONS = {
    "pseudo-observation": ("offline.intervals.compute_pseudo_score", lambda *_: 0.0),
    "skewness": ("core.intervals.compute_gamma_quantile", lambda _, level: special.ndtri(level)),
    "degrees of freedom": ("offline.intervals.compute_degrees_of_freedom", lambda _: 1e9),
    "half-sample allowance": ("offline.estimation.bound_remainder", lambda estimate, _: estimate),
    "propensity threshold": ("offline.nuisance.cross_fitting.find_support_threshold", lambda *_: 0.0),
    "empty regions": ("offline.empty_regions.EmptyRegionSearch.list_regions", lambda *_: []),
    "mean ratio check": ("offline.checks.check_mean_ratio", lambda *_: None),
    "state support": ("offline.fitted_q.compute_excess_fractions", lambda log, _: np.zeros(len(log))),
    "calibration to the basis": ("offline.model_selection.build_additive_basis", lambda x, _: np.ones((len(x), 1))),
    "linear Markov test": (
        "offline.checks.compute_history_corrections",
        lambda fit: HistoryCorrections([0 * fit.row_weights], 0 * fit.row_weights),
    ),
    "nonlinear Markov test": ("offline.checks.find_tail_effect", lambda _: TailEffect()),
    "sequential weights": ("offline.checks.has_usable_weights", lambda _: False),
}
MULTI_STEP_ABLATIONS = (
    "state support",
    "calibration to the basis",
    "linear Markov test",
    "nonlinear Markov test",
    "sequential weights",
)
DERIVED_NUISANCES = ("supported", "behavior_policy")


def copy_problem(problem):
    """Return a copy that shares the fitted trees, and recomputes everything that is derived from them."""
    result = replace(problem)
    if "feature_nuisances" in vars(problem):
        nuisances = vars(result)["feature_nuisances"] = copy.copy(problem.feature_nuisances)
        for name in DERIVED_NUISANCES:
            vars(nuisances).pop(name, None)
    if "forest" in vars(problem):
        vars(result)["forest"] = problem.forest
    return result


def needs_refit(name, process):
    """Return False if the component affects only the interval, or does not apply to the process."""
    target = ABLATIONS[name][0]
    if ".intervals." in target or (process.step_count == 1 and name in MULTI_STEP_ABLATIONS):
        return False
    return target.startswith("offline.checks.") or not process.is_tabular


def measure_process(process, ablation_names):
    start_time = time.process_time()
    estimate = gy.evaluate(process.log, process.policy, baseline=process.baseline, seed=process.seed, **process.options)
    record = {"interval": estimate.interval, "gain_interval": estimate.gain_interval, "notes": estimate.notes}
    record |= {"seconds": time.process_time() - start_time, "value": estimate.value, "gain": estimate.gain}
    true_value = process.compute_value(process.policy)
    record |= {"true_value": true_value, "true_gain": true_value - process.compute_value(process.baseline)}
    record |= {"unsupported": estimate.unsupported, "oracle_width": process.compute_oracle_width(), "ablations": {}}
    baseline = LOGGED if process.baseline == "logged" else process.baseline
    for name in ablation_names:
        target, replacement = ABLATIONS[name]
        value, gain = estimate._estimate, estimate._gain
        with patch(f"grapery.{target}", replacement):
            if needs_refit(name, process):
                _, _, value, gain, _, _ = estimate_policy(copy_problem(value.problem), process.policy, baseline)
            intervals = value.compute_interval(0.95), gain.compute_interval(0.95)
        record["ablations"][name] = dict(zip(("interval", "gain_interval"), intervals, strict=True))
    return record


def count_misses(records, variants):
    """Return the number of intervals, for the value and for the gain, that exclude the truth."""
    keys = ("interval", "true_value"), ("gain_interval", "true_gain")
    pairs = zip(records, variants, strict=True)
    return sum(
        not variant[key][0] <= record[truth] <= variant[key][1] for record, variant in pairs for key, truth in keys
    )


def print_ablations(records, ablation_names):
    print_header(
        "Removed", "Coverage", "Logs changed", "Their coverage with it", "Without it", "Their width without it"
    )
    print_row("nothing", f"{1 - count_misses(records, records) / len(records) / 2:.1%}", "", "", "", "")
    for name in ablation_names:
        coverage = 1 - count_misses(records, [record["ablations"][name] for record in records]) / len(records) / 2
        changed = [
            record
            for record in records
            if not np.allclose(record["gain_interval"], record["ablations"][name]["gain_interval"], rtol=1e-6)
        ]
        cells = ["", "", ""]
        if variants := [record["ablations"][name] for record in changed]:
            widths = [[np.ptp(item["gain_interval"]) for item in items] for items in (variants, changed)]
            cells = [f"{1 - count_misses(changed, items) / len(changed) / 2:.1%}" for items in (changed, variants)]
            cells.append(f"{np.median(np.divide(*widths)):.2f}")
        print_row(name, f"{coverage:.1%}", len(changed), *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", nargs=2, type=int, default=(3000, 3300), metavar=("START", "STOP"))
    parser.add_argument("--no-ablations", action="store_true")
    parser.add_argument("--out", type=Path, help="append a line of JSON for each log to this file")
    options = parser.parse_args()
    names = [] if options.no_ablations else list(ABLATIONS)
    records = []
    for record in log_family.measure_processes(range(*options.seeds), lambda item: measure_process(item, names)):
        records.append(record)
        if options.out:
            with options.out.open("a") as file:
                print(json.dumps(record), file=file)
    log_family.print_summary(records)
    print()
    print_ablations([record for record in records if "error" not in record], names)


if __name__ == "__main__":
    main()
