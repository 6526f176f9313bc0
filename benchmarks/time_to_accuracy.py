"""Measure the CPU time to an error of 0.1 sd, for the default run and for a Numba bootstrap filter.

python -m benchmarks.time_to_accuracy --python peers/bin/python [SEED...]

The models are those of `benchmarks.random_models`. An error is the median over three seeds of the largest
error of a filtered mean. The bootstrap filter doubles its particle count until it is accurate, and only its
last run is charged. Its time excludes compilation; planppl's includes the check and the tracing.
"""

import argparse
import json
import subprocess
import sys
from typing import NamedTuple

import numpy as np

from benchmarks.markdown import print_header, print_row
from benchmarks.processes import REPOSITORY_ROOT
from benchmarks.random_models import load_reference, score_model
from tests.inference.random_models import compute_mean_errors, generate_model

TARGET_ERROR = 0.1  # in posterior sd
# Range, counts, volatility, heavy tails and outliers, outside the 300 that `random_models` scores.
DEFAULT_SEEDS = (1001, 1003, 1007, 1009, 1012)
FIRST_PARTICLE_COUNT = 128


class Measurement(NamedTuple):
    """The `error` that a filter reached, in posterior sd, and the least CPU time of its runs."""

    error: float
    cpu_seconds: float


def measure_default_run(seed: int) -> Measurement:
    """Return the measurement of planppl's default run on the model of `seed`."""
    scores = [score_model(seed, "file", run_seed) for run_seed in range(3)]
    return Measurement(
        np.median([score.mean_error for score in scores]), min(score.cpu_seconds for score in scores)
    )


def measure_bootstrap_filter(python: str, seed: int, max_seconds: float) -> tuple[int, Measurement]:
    """Return the first particle count that is accurate or exceeds `max_seconds`, and its measurement."""
    expected = load_reference(seed).filtered
    command = [python, "-m", "benchmarks.baselines.bootstrap_numba", str(seed)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=REPOSITORY_ROOT) as process:
        particle_count = FIRST_PARTICLE_COUNT
        while True:
            print(particle_count, file=process.stdin, flush=True)
            runs = json.loads(process.stdout.readline())
            error = np.median([compute_mean_errors(means, expected).max() for means in runs["means"]])
            if error <= TARGET_ERROR or runs["cpu_seconds"] > max_seconds:
                return particle_count, Measurement(error, runs["cpu_seconds"])
            particle_count *= 2


def format_speedup(default_run: Measurement, bootstrap: Measurement) -> str:
    """Return the ratio of the CPU times, which is a lower bound if the bootstrap filter is not accurate."""
    if default_run.error > TARGET_ERROR:
        return "not accurate"
    ratio = f"{bootstrap.cpu_seconds / default_run.cpu_seconds:.3g}"
    return f"over {ratio}" if bootstrap.error > TARGET_ERROR else ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("seeds", nargs="*", type=int, metavar="SEED", default=DEFAULT_SEEDS)
    parser.add_argument("--python", default=sys.executable, help="an interpreter that has Numba and SciPy")
    parser.add_argument("--max-seconds", type=float, default=5, help="for one run of the bootstrap filter")
    options = parser.parse_args()
    print_header(
        "Seed", "Model", "Rows", "planppl: error", "CPU ms", "Numba: particles", "error", "CPU ms", "Speed-up"
    )
    for seed in options.seeds:
        model, default_run = generate_model(seed), measure_default_run(seed)
        particle_count, bootstrap = measure_bootstrap_filter(options.python, seed, options.max_seconds)
        print_row(
            seed,
            model.description,
            len(model.readings),
            f"{default_run.error:.3f}",
            f"{1000 * default_run.cpu_seconds:.1f}",
            f"{particle_count:,}",
            f"{bootstrap.error:.3f}",
            f"{1000 * bootstrap.cpu_seconds:.1f}",
            format_speedup(default_run, bootstrap),
        )


if __name__ == "__main__":
    main()
