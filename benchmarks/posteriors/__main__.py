"""Score and time the default run on reference posteriors, beside NumPyro's NUTS, on one thread.

DIRECTORY has a subdirectory for each posterior, with `model.ppl`, `data.csv` and `reference.json`. Times are
CPU seconds. planppl's are medians over the seeds, after one run that fills its kernel cache, and its errors
are the worst. NumPyro's are its warm-up and its sampling up to an effective sample size of 400.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.markdown import print_header, print_row
from benchmarks.posteriors.summaries import compare_with_reference
from benchmarks.processes import BENCHMARK_DIRECTORY, REPOSITORY_ROOT, WORKER_DIRECTORY, run_process

PEER_SCRIPT = Path(__file__).parent / "peer_numpyro.py"
# The posteriors whose sampling time matters most, which the geometric mean covers.
COSTLY_NAMES = ("hierarchical_logistic", "hmm3", "stochastic_volatility", "structural")
SERIES_LENGTH = 50


def run_planppl(arguments: list[object], seed: int, cache_directory: str) -> tuple[dict, float]:
    """Return the JSON output and the CPU seconds of `planppl run` with `arguments`."""
    command = [sys.executable, WORKER_DIRECTORY / "time_run_on_cpu.py", "run", *arguments]
    command += ["--seed", seed, "--threads", 1, "--format", "json"]
    environment = {"PLANPPL_CACHE": cache_directory, "PYTHONPATH": str(REPOSITORY_ROOT)}
    process = run_process(command, environment=environment | {"OPENBLAS_NUM_THREADS": "1"})
    return json.loads(process.stdout), process.cpu_seconds


def compare_posterior(directory: Path, name: str, options: argparse.Namespace, cache_directory: str) -> float:
    """Print the row of the posterior `name`, and return the speed-up without compile time."""
    arguments = [directory / name / "model.ppl"]
    reference = json.loads((directory / name / "reference.json").read_text())["parameters"]
    cold_seconds = run_planppl(arguments, 0, cache_directory)[1]
    runs = [run_planppl(arguments, seed, cache_directory) for seed in range(1, options.seeds + 1)]
    errors = [compare_with_reference(output["result"], reference) for output, _ in runs]
    process_seconds = statistics.median(seconds for _, seconds in runs)
    run_seconds = statistics.median(output["timing"]["run_s"] for output, _ in runs)
    cells = [
        f"`{name}`",
        ", ".join(sorted({f"`{output['effort']['method']}`" for output, _ in runs})),
        f"{max(error['mean_error'] for error in errors):.2f} sd",
        f"{max(error['sd_error'] for error in errors):.0%}",
        sum(bool(output["warnings"]) for output, _ in runs),
        f"{cold_seconds:.1f}",
        f"{process_seconds:.2f}",
        f"{run_seconds:.2f}",
    ]
    if not options.python:
        print_row(*cells)
        return 1.0
    peer = json.loads(run_process([options.python, PEER_SCRIPT, directory, name]).stdout)
    peer_seconds = peer["seconds_to_ess_400"]
    peer_total = peer["compile_s"] + peer_seconds
    speed_up = peer_seconds / run_seconds
    print_row(
        *cells,
        f"{peer_total:.1f}",
        f"{peer_seconds:.2f}",
        f"{peer_total / process_seconds:.1f}",
        f"{speed_up:.2f}",
    )
    return speed_up


def time_pooled_series(series_count: int, cache_directory: str) -> None:
    """Print the time of a partially pooled model of `series_count` simulated random walks, in each layout."""
    rng = np.random.default_rng(0)
    drifts, step_sizes = rng.normal(0.2, 0.1, (series_count, 1)), rng.lognormal(-1, 0.4, (series_count, 1))
    levels = np.cumsum(drifts + step_sizes * rng.standard_normal((series_count, SERIES_LENGTH)), axis=1)
    readings = rng.normal(levels, 0.5)
    series_indices = np.repeat(np.arange(series_count), SERIES_LENGTH)
    tables = {
        "pooled_rows": (readings, ",".join(f"t{index}" for index in range(SERIES_LENGTH))),
        "pooled_readings": (np.column_stack([series_indices, readings.ravel()]), "series,reading"),
    }
    for name, (table, header) in tables.items():
        data_path = Path(cache_directory) / "series.csv"
        np.savetxt(data_path, table, "%.6g", ",", header=header, comments="")
        arguments = [BENCHMARK_DIRECTORY / "models" / f"{name}.ppl", "--data", data_path]
        if name == "pooled_readings":
            arguments += ["--arg", f"series_count={series_count}"]
        output, seconds = run_planppl(arguments, 1, cache_directory)
        effort = output["effort"]
        print_row(
            f"`{name}`", series_count, f"`{effort['method']}`", f"{effort['error']:.3f} sd", f"{seconds:.1f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", nargs="?", type=Path, metavar="DIRECTORY")
    parser.add_argument("--python", help="an interpreter with NumPyro; without it, only planppl runs")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--series", type=int, nargs="+", default=[], help="time pooled models of these sizes")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache_directory:
        if directory := options.directory:
            columns = [
                "Posterior",
                "Method",
                "Error in a mean",
                "in an sd",
                "Warned",
                "First run",
                "Process",
                "Sampling",
            ]
            if options.python:
                columns += ["NumPyro: total", "sampling", "Speed-up: total", "sampling"]
            print_header(*columns)
            names = options.only or sorted(path.parent.name for path in directory.glob("*/model.ppl"))
            speed_ups = {
                name: compare_posterior(directory.resolve(), name, options, cache_directory) for name in names
            }
            if options.python and speed_ups.keys() >= set(COSTLY_NAMES):
                mean = statistics.geometric_mean(speed_ups[name] for name in COSTLY_NAMES)
                print(f"\nGeometric mean of the sampling speed-up on {', '.join(COSTLY_NAMES)}: {mean:.2f}")
        if options.series:
            print_header("Model", "Series", "Method", "Estimated error", "Process", title="Pooled series")
            for series_count in options.series:
                time_pooled_series(series_count, cache_directory)


main()
