"""Time each feature from Python and from the command line, on a small and a large input, as Markdown.

python -m benchmarks.features [--siren-data DIRECTORY] [--only TEXT ...]

The peers need `pip install --group benchmarks-features`. Each figure is one process, on one thread, with a
warm kernel cache. Rows are sorted by their gap: the large run's `run_s` over the peer's time or, without a
peer, over 1 ns per IR operation and particle.
"""

import argparse
import json
import sys
import tempfile
import timeit
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
lazy from threadpoolctl import threadpool_limits

from benchmarks.baselines.problems import FloatArray
from benchmarks.feature_cases import (
    FEATURES,
    Feature,
    Size,
    make_siren_features,
)
from benchmarks.markdown import format_row, print_row
from benchmarks.processes import PLANPPL_COMMAND, WORKER_DIRECTORY, run_process
from benchmarks.siren_data import SIREN_DATA_HELP, parse_siren_data_directory

SECONDS_PER_OPERATION = 1e-9  # the baseline of a feature that has no peer
MIN_OPERATION_COUNT = 1e6  # at or below this, there is too little arithmetic to compare with that baseline
EVIDENCE_TOLERANCE = 1e-6  # relative; both planppl and the peer are exact
PEER_REPEAT_COUNT = 3


class Measurement(NamedTuple):
    """Hold the figures of one feature at one size. `rows` is the data, if it was generated."""

    call_seconds: float  # `load`, `run` and `to_dict`
    run_seconds: float
    operation_count: float
    log_evidence: float
    command_seconds: float
    rows: FloatArray | None


def format_flags(options: Mapping[str, object]) -> list[str]:
    """Return the command-line arguments that are equivalent to the keywords `options` of `Model.run`."""
    arguments = []
    for name, value in options.items():
        arguments.append(f"--{name}")
        if isinstance(value, list):
            arguments.append(",".join(map(str, value)))
        elif value is not True:
            arguments.append(str(value))
    return arguments


def measure_feature(feature: Feature, size: Size, temporary_directory: Path) -> Measurement:
    """Run `feature` at `size`, from Python and from the command line."""
    data_path, rows = feature.data, None
    if callable(feature.data):
        rows = feature.data(size.row_count).round(6)  # the peer must read the same values as the file has
        data_path = temporary_directory / "data.csv"
        header = ",".join(f"c{index}" for index in range(rows.shape[1]))
        np.savetxt(data_path, rows, "%.6f", ",", header=header, comments="")
    options = dict(feature.options)
    if size.particle_count is not None:
        options["particles"] = size.particle_count
    worker = [sys.executable, WORKER_DIRECTORY / "time_feature.py", feature.program, json.dumps(options)]
    command = [*PLANPPL_COMMAND, "run", feature.program, *format_flags(options)]
    command += "--seed=1", "--threads=1", "--format=json"
    if data_path is not None:
        worker.append(data_path)
        command += "--data", data_path
    run_process(worker)  # fills the kernel cache
    figures = json.loads(run_process(worker).stdout)
    return Measurement(**figures, command_seconds=run_process(command).wall_seconds, rows=rows)


def compute_gap(feature: Feature, measurement: Measurement) -> float | None:
    """Return the `run_s` in `measurement` over the baseline of `feature`, or None if it has no baseline."""
    if feature.prepare_peer is None:
        if measurement.operation_count <= MIN_OPERATION_COUNT:
            return None
        return measurement.run_seconds / (SECONDS_PER_OPERATION * measurement.operation_count)
    compute_log_likelihood = feature.prepare_peer(measurement.rows)
    with threadpool_limits(1):
        expected, actual = compute_log_likelihood(), measurement.log_evidence
        peer_seconds = min(timeit.repeat(compute_log_likelihood, number=1, repeat=PEER_REPEAT_COUNT))
    if abs(expected / actual - 1) > EVIDENCE_TOLERANCE:
        sys.exit(f"{feature.name}: the log evidence is {actual} in planppl and {expected} in the peer")
    return measurement.run_seconds / peer_seconds


def format_cells(size: Size, measurement: Measurement) -> list[str]:
    """Return the cells for `size` and for the Python and command-line times in `measurement`."""
    rows = "own" if size.row_count is None else f"{size.row_count:,}"
    particles = "auto" if size.particle_count is None else f"{size.particle_count:,}"
    return [f"{rows} x {particles}", f"{measurement.call_seconds:.2f}", f"{measurement.command_seconds:.2f}"]


def print_feature_table(features: list[Feature]) -> None:
    """Measure `features` and print them by descending gap. Progress goes to standard error."""
    gaps_and_lines = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        for feature in features:
            small_run = measure_feature(feature, feature.small_size, Path(temporary_directory))
            large_run = measure_feature(feature, feature.large_size, Path(temporary_directory))
            gap = compute_gap(feature, large_run)
            line = format_row(
                feature.name,
                *format_cells(feature.small_size, small_run),
                *format_cells(feature.large_size, large_run),
                f"{large_run.run_seconds:.3f}",
                "" if gap is None else f"{gap:.2f}",
            )
            gaps_and_lines.append((gap or 0, line))
            print(line, file=sys.stderr, flush=True)
    print_row("Feature", *["Rows x particles", "Python, s", "Command, s"] * 2, "`run_s`", "Gap")
    print_row("---", *["---:"] * 8)
    for _, line in sorted(gaps_and_lines, key=lambda pair: -pair[0]):
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--siren-data", type=parse_siren_data_directory, metavar="DIRECTORY", help=SIREN_DATA_HELP
    )
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="run the features whose name contains one")
    options = parser.parse_args()

    def is_selected(name: str) -> bool:
        return options.only is None or any(text in name for text in options.only)

    features = list(FEATURES)
    if options.siren_data:
        features += make_siren_features(options.siren_data)
    print_feature_table([feature for feature in features if is_selected(feature.name)])


if __name__ == "__main__":
    main()
