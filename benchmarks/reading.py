"""Measure the CPU time of `planppl run` on long dated files, and on a short plain one.

The model only counts the rows. `--baseline` adds the time of another checkout, such as a release.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.markdown import print_header, print_row
from benchmarks.processes import PLANPPL_COMMAND, REPOSITORY_ROOT, run_process

MODEL = "def model(rows):\n    return len(rows)\n"
SHORT_ROW_COUNT = 100
SHORT_RUN_REPEATS = 15  # of which the fastest counts

type Writer = Callable[[pd.DataFrame, Path], object]

# By description: the file's suffix, and how to write it. A baseline reads only the suffix .csv.
WRITERS: dict[str, tuple[str, Writer]] = {
    "ISO 8601": (".csv", lambda frame, path: frame.to_csv(path, index=False)),
    "ISO 8601 with offsets": (
        ".csv",
        lambda frame, path: frame.assign(time=frame.time.astype(str) + "+01:00").to_csv(path, index=False),
    ),
    "day first": (".csv", lambda frame, path: frame.to_csv(path, index=False, date_format="%d/%m/%Y %H:%M")),
    "JSON Lines": (
        ".jsonl",
        lambda frame, path: frame.to_json(path, orient="records", lines=True, date_format="iso"),
    ),
    "Parquet": (".parquet", lambda frame, path: frame.to_parquet(path)),
}


def measure_seconds(checkouts: list[Path], path: Path, repeat_count: int) -> list[float]:
    """Return the least CPU seconds of a run on `path` for each of `checkouts`, which take turns."""
    command = [*PLANPPL_COMMAND, "run", path.with_name("model.ppl"), "--data", path, "--threads", 1]
    seconds = [
        [
            run_process(
                command, working_directory=checkout, environment={"PYTHONPATH": str(checkout)}
            ).cpu_seconds
            for checkout in checkouts
        ]
        for _ in range(repeat_count)
    ]
    return list(np.min(seconds, axis=0))


def print_times(description: str, seconds: list[float]) -> None:
    current, *baseline = seconds
    comparison = [f"{baseline[0]:.3g}", f"{current / baseline[0]:.2f}"] if baseline else ["", ""]
    print_row(description, f"{current:.3g}", *comparison)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="the root of another checkout")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    checkouts = [REPOSITORY_ROOT.resolve(), *([arguments.baseline.resolve()] if arguments.baseline else [])]
    readings = np.random.default_rng(0).normal(size=arguments.rows).round(3)
    times = pd.date_range("2020-01-01", periods=arguments.rows, freq="min")
    frame = pd.DataFrame({"time": times, "y": readings, "x": np.arange(arguments.rows) % 97})

    print_header("File", "CPU seconds", "Baseline", "Ratio")
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "model.ppl").write_text(MODEL)
        short_path = Path(directory, "short.csv")
        frame[["y", "x"]].head(SHORT_ROW_COUNT).to_csv(short_path, index=False)
        print_times(
            f"{SHORT_ROW_COUNT} plain rows", measure_seconds(checkouts, short_path, SHORT_RUN_REPEATS)
        )
        for description, (suffix, write_file) in WRITERS.items():
            path = Path(directory, "long" + suffix)
            write_file(frame, path)
            readers = checkouts if suffix == ".csv" else checkouts[:1]
            print_times(description, measure_seconds(readers, path, arguments.repeats))


if __name__ == "__main__":
    main()
