"""What compilation adds to the first use of a feature: each command with an empty kernel cache, and then again.

Usage: python benchmarks/first_run.py [FEATURE...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import format_seconds, print_header, print_row

EQUATIONS = f"{Path(__file__).with_name('features.py')}:build_warehouse_equations"
COMMANDS = {
    "readme": ["solve", "Taxi-v4", "--discount", "0.99"],
    "sparse": ["solve", "garnet", "--param", "states=20000", "--discount", "0.99"],
    "undiscounted": ["solve", "Taxi-v4", "--discount", "1"],
    "horizon": ["solve", "Taxi-v4", "--horizon", "20"],
    "average": ["solve", "forest", "--average"],
    "robust": ["solve", "FrozenLake8x8-v1", "--discount", "0.99", "--radius", "0.1"],
    "equations": ["solve", EQUATIONS, "--param", "side=250"],
    "learn": ["learn", "FrozenLake8x8-v1", "--discount", "0.99", "--steps", "10000"],
}


def measure_cpu_seconds(arguments, cache_directory):
    environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
    before = os.times()
    subprocess.run(
        [sys.executable, "-m", "grapery", *arguments], env=environment, stdout=subprocess.DEVNULL, check=True
    )
    after = os.times()
    return (after.children_user + after.children_system) - (before.children_user + before.children_system)


if __name__ == "__main__":
    print_header("Feature", "First run, CPU", "Second run, CPU", "Compilation", "Kernels")
    for feature in sys.argv[1:] or COMMANDS:
        with tempfile.TemporaryDirectory() as directory:
            first, second = (measure_cpu_seconds(COMMANDS[feature], directory) for _ in range(2))
            kernel_count = len(list(Path(directory).rglob("*.nbc")))
        print_row(feature, *map(format_seconds, (first, second, first - second)), kernel_count)
