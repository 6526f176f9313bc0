"""Time the programs in `natural/`, whose styles the examples lack, as whole commands on one thread."""

import argparse
import json
import random
import tempfile
from pathlib import Path

from benchmarks.markdown import print_header, print_row
from benchmarks.processes import BENCHMARK_DIRECTORY, PLANPPL_COMMAND, run_process

PROGRAM_DIRECTORY = BENCHMARK_DIRECTORY / "natural"
TEAM_COUNT = 12


def write_data(path: Path, row_count: int) -> None:
    """Write `row_count` rows with every column that the programs read. `y` follows a slow autoregression."""
    rng, level, lines = random.Random(row_count), 0.0, ["y,x,count,home,away"]
    for index in range(row_count):
        level = 0.95 * level + rng.gauss(0, 0.3)
        home = index % TEAM_COUNT
        away = (home + rng.randrange(1, TEAM_COUNT)) % TEAM_COUNT
        reading, spend, count = level + rng.gauss(0, 1), rng.expovariate(1), rng.binomialvariate(20, 0.1)
        lines.append(f"{reading:.3f},{spend:.3f},{count},team {home},team {away}")
    path.write_text("\n".join(lines) + "\n")


def time_program(program_path: Path, data_path: Path) -> str:
    """Return the CPU seconds, peak memory, method and warnings of a run on one thread, as a table cell."""
    options = ("--data", data_path, "--threads", 1, "--seed", 1, "--format", "json")
    process = run_process([*PLANPPL_COMMAND, "run", program_path, *options])
    output = json.loads(process.stdout)
    labels = [output["effort"]["method"], *(warning["code"] for warning in output["warnings"])]
    return f"{process.cpu_seconds:.1f} s, {process.peak_memory_mb:.0f} MB, {', '.join(labels)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the programs to run; all by default")
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 2000], help="the sizes of the data")
    arguments = parser.parse_args()
    names = arguments.names or sorted(path.stem for path in PROGRAM_DIRECTORY.glob("*.ppl"))
    with tempfile.TemporaryDirectory() as directory:
        data_paths = [Path(directory, f"{row_count}.csv") for row_count in arguments.rows]
        for data_path, row_count in zip(data_paths, arguments.rows, strict=True):
            write_data(data_path, row_count)
        print_header("Program", *(f"{row_count:,} rows" for row_count in arguments.rows))
        for name in names:
            print_row(name, *(time_program(PROGRAM_DIRECTORY / f"{name}.ppl", path) for path in data_paths))


if __name__ == "__main__":
    main()
