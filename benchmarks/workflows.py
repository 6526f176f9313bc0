"""Measure entire commands: the memory of a stream, many series in one file, and long input and output.

python -m benchmarks.workflows [--repeats 2]

Each figure is the minimum over the repeats, which are separate processes. Requires Linux.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.markdown import print_header, print_row
from benchmarks.processes import PLANPPL_COMMAND, ProcessResult, run_process

VOLATILITY_SOURCE = """
def volatility(returns):
    h:sample = sample(Gaussian(-1, 0.4))
    for row in returns:
        h:sample = sample(Gaussian(-1 + 0.95 * (h + 1), 0.04))
        observe(Gaussian(0, exp(h)), row.y)
    return h
"""
KALMAN_SOURCE = """
def kalman(rows):
    x = sample(Gaussian(0, 100))
    for y in rows:
        x = sample(Gaussian(x, 1))
        observe(Gaussian(x, 1), y)
        yield x
"""
COMMANDS = (
    "run kalman.ppl --data - --format jsonl < y200000.csv",
    "run kalman.ppl --data - --format jsonl < y2000000.csv",
    "run volatility.ppl --data one.csv --particles 100 --format json",
    "run volatility.ppl --data many.csv --by series --particles 100 --format json",
    "run volatility.ppl --data many.csv --by series --particles 100 --format json --save-state many.state",
    "run kalman.ppl --data y1000000.csv --format json",
    "run kalman.ppl --data y1000000.csv --format jsonl",
    "run kalman.ppl --data y1000000.csv --format csv",
    "run kalman.ppl --data y1000000.csv --format csv --quantiles 0.05,0.95",
    "simulate kalman.ppl --steps 1000000",
)


def write_inputs(directory: Path) -> None:
    """Write the programs and the data files that `COMMANDS` name into `directory`."""
    (directory / "volatility.ppl").write_text(VOLATILITY_SOURCE)
    (directory / "kalman.ppl").write_text(KALMAN_SOURCE)
    observations = np.random.default_rng(0).normal(0, 0.6, 2_000_000)
    for row_count in 200_000, 1_000_000, 2_000_000:
        np.savetxt(directory / f"y{row_count}.csv", observations[:row_count], "%.5f", header="y", comments="")
    for name, series_length in ("one", 100_000), ("many", 100):
        lines = (f"s{index // series_length},{y:.5f}\n" for index, y in enumerate(observations[:100_000]))
        (directory / f"{name}.csv").write_text("series,y\n" + "".join(lines))


def run_command(command: str, directory: Path) -> ProcessResult:
    """Run planppl in `directory` with the arguments in `command`, which may end with `< FILE`."""
    arguments, _, stdin_name = command.partition(" < ")
    return run_process(
        [*PLANPPL_COMMAND, *arguments.split()],
        working_directory=directory,
        stdin_path=directory / stdin_name if stdin_name else None,
        capture_stdout=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_inputs(directory)
        print_header("planppl", "Seconds", "CPU seconds", "Peak MB")
        for command in COMMANDS:
            processes = [run_command(command, directory) for _ in range(options.repeats)]
            print_row(
                f"`{command}`",
                f"{min(process.wall_seconds for process in processes):.2f}",
                f"{min(process.cpu_seconds for process in processes):.2f}",
                f"{min(process.peak_memory_mb for process in processes):.0f}",
            )


if __name__ == "__main__":
    main()
