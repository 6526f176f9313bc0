"""Measure the fixed costs around inference: `Stream.step`, short commands, reports and pooled groups.

python -m benchmarks.interfaces [--only step commands reports groups] [--repeats 7]

Each figure is the minimum over the repeats, which alternate with those of the baseline. Commands are timed by
the wall clock, and the rest in CPU time on one thread. Requires Linux.
"""

import argparse
import contextlib
import datetime
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

import planppl
from benchmarks.baselines.problems import PROBLEMS
from benchmarks.feature_cases import (
    EXAMPLE_DIRECTORY,
    MODEL_DIRECTORY,
    generate_grouped_rows,
    generate_series,
)
from benchmarks.markdown import print_header, print_row
from benchmarks.processes import BENCHMARK_DIRECTORY, PLANPPL_COMMAND, run_process
from planppl.cli import main as run_cli

STEP_ROW_COUNT = 5000  # in one repeat
SLOW_STEP_ROW_COUNT = 300  # in one repeat of a stream that is not one exact series
COMMAND_ROW_COUNT = 100
EXACT_REPORT_ROW_COUNT = 100_000
SAMPLED_REPORT_ROW_COUNT = 300
GROUPED_ROW_COUNT = 100_000
QUANTILE_LEVELS = (0.05, 0.95)
FIRST_DAY = datetime.datetime(1800, 1, 13)
LEVEL_SOURCE = """
def level(rows):
    x = sample(Gaussian(0, 100))
    for row in rows:
        x = sample(Gaussian(x, 1))
        observe(Gaussian(x, 1), {cell})
        {ending}
    return x
"""

type Timer = Callable[[], float]  # runs a case once, and returns its seconds


def make_cpu_timer(function: Callable[[], object]) -> Timer:
    def time_function() -> float:
        start_time = time.process_time()
        function()
        return time.process_time() - start_time

    return time_function


def measure_minima(timers: Mapping[str, Timer], repeat_count: int) -> dict[str, float]:
    """Return the least seconds of each of `timers`, which run in turn, after one round that fills caches."""
    rounds = [[timer() for timer in timers.values()] for _ in range(1 + repeat_count)]
    return dict(zip(timers, map(min, zip(*rounds[1:], strict=True)), strict=True))


def filter_with_numpy(observations: Sequence[float]) -> float:
    """Run the textbook Kalman filter of the model `level` on 1 by 1 matrices, and return the last mean."""
    transition = design = process_noise = observation_noise = identity = np.eye(1)
    mean, covariance = np.zeros((1, 1)), 100 * identity
    for y in observations:
        mean = transition @ mean
        covariance = transition @ covariance @ transition.T + process_noise
        gain = covariance @ design.T / (design @ covariance @ design.T + observation_noise)
        mean = mean + gain @ (y - design @ mean)
        covariance = (identity - gain @ design) @ covariance
    return mean.item()


def make_step_timer(
    source: str, make_row: Callable[[int, float], object], row_count: int, **options
) -> Timer:
    """Return a timer of `step` on the next `row_count` rows of one stream, in seconds for each row."""
    stream = planppl.loads(source).stream(**options)
    observations = generate_series(row_count).ravel().tolist()

    def time_steps() -> float:
        rows = list(map(make_row, range(stream.rows, stream.rows + row_count), observations, strict=True))
        return make_cpu_timer(lambda: list(map(stream.step, rows)))() / row_count

    return time_steps


def measure_steps(repeat_count: int) -> None:
    """Print the time of `Stream.step` under default options, beside a Kalman step in NumPy."""

    def make_exact_timer(
        cell: str, make_row: Callable[[int, float], object], ending: str = "yield x"
    ) -> Timer:
        return make_step_timer(LEVEL_SOURCE.format(cell=cell, ending=ending), make_row, STEP_ROW_COUNT)

    def make_dated_row(date_format: str, index: int, y: float) -> dict[str, object]:
        return {"day": f"{FIRST_DAY + datetime.timedelta(index):{date_format}}", "y": y}

    time_numpy = make_cpu_timer(partial(filter_with_numpy, generate_series(STEP_ROW_COUNT).ravel().tolist()))
    level = LEVEL_SOURCE.format(cell="row.y", ending="yield x")
    volatility = (MODEL_DIRECTORY / "volatility.ppl").read_text().replace("y)", "y.y)")
    make_slow_timer = partial(make_step_timer, row_count=SLOW_STEP_ROW_COUNT, threads=1)
    make_iso_row = partial(make_dated_row, "%Y-%m-%d")
    timers = {
        "NumPy, 1 by 1 matrices": lambda: time_numpy() / STEP_ROW_COUNT,
        "a number": make_exact_timer("row", lambda index, y: y),
        "a number, no `yield`": make_exact_timer("row", lambda index, y: y, "pass"),
        "a tuple": make_exact_timer("row[1]", lambda index, y: (index, y)),
        "a dict": make_exact_timer("row.y", lambda index, y: {"t": index, "y": y}),
        "a dict with an ISO date": make_exact_timer("row.y", make_iso_row),
        "a dict with a day-first date": make_exact_timer("row.y", partial(make_dated_row, "%d/%m/%Y")),
        "`by`, 5 groups": make_slow_timer(level, lambda index, y: {"g": index % 5, "y": y}, by="g"),
        "volatility, 1,000 particles, ISO date": make_slow_timer(volatility, make_iso_row, particles=1000),
    }
    seconds = measure_minima(timers, repeat_count)
    print_header("Row", "µs", "Over NumPy", title="`Stream.step`")
    for name, value in seconds.items():
        print_row(name, f"{1e6 * value:.1f}", f"{value / next(iter(seconds.values())):.2f}")


def measure_commands(repeat_count: int) -> None:
    """Print the time of entire short commands with a warm cache, beside the NumPy script's on those rows."""
    print_header("planppl", "ms", "NumPy script, ms", "Ratio", title="Short commands")
    with tempfile.TemporaryDirectory() as directory:
        data_paths = {name: Path(directory, f"{name}.csv") for name in PROBLEMS}
        for name, path in data_paths.items():
            PROBLEMS[name].write_csv(path, COMMAND_ROW_COUNT)
        programs = {name: BENCHMARK_DIRECTORY / "baselines" / "models" / f"{name}.ppl" for name in PROBLEMS}

        def compare_command(label: str, name: str, *arguments: object) -> None:
            script = sys.executable, "-m", "benchmarks.baselines.run", "--peer=numpy", "--particles=16"
            commands = {
                "planppl": [*PLANPPL_COMMAND, *arguments],
                "NumPy": [*script, "--repeats=1", "--model", name, "--data", data_paths[name]],
            }
            timers = {
                key: lambda command=command: run_process(command).wall_seconds
                for key, command in commands.items()
            }
            ours, theirs = measure_minima(timers, repeat_count).values()
            print_row(label, f"{1e3 * ours:.0f}", f"{1e3 * theirs:.0f}", f"{ours / theirs:.2f}")

        compare_command("`check`, tracker", "tracker", "check", programs["tracker"])
        compare_command("`run`, the Nile", "kalman", "run", EXAMPLE_DIRECTORY / "nile.ppl")
        for name in PROBLEMS:
            arguments = "run", programs[name], "--data", data_paths[name], "--seed=1"
            if name == "tracker":  # its default run takes seconds, to fit two variances
                compare_command("`run --particles 16`, tracker", name, *arguments, "--particles=16")
            else:
                compare_command(f"`run`, {name}", name, *arguments)


def measure_reports(repeat_count: int) -> None:
    """Print the time for each row of several reports, beside that of the same run with no `yield`."""
    print_header("Model x particles", "Report", "µs a row", title="Reports on each row")
    level_path = MODEL_DIRECTORY / "level.ppl"
    with tempfile.TemporaryDirectory() as directory, open(os.devnull, "w") as null_file:
        data_path = Path(directory, "data.csv")
        np.savetxt(data_path, generate_series(EXACT_REPORT_ROW_COUNT), "%.5f", header="y", comments="")

        def write_output(*flags: str) -> None:
            with contextlib.redirect_stdout(null_file):
                run_cli(["run", str(level_path), "--data", str(data_path), *flags])

        cases = ("level", EXACT_REPORT_ROW_COUNT, 1), ("volatility", SAMPLED_REPORT_ROW_COUNT, 10_000)
        for name, row_count, particle_count in cases:
            source, rows = (MODEL_DIRECTORY / f"{name}.ppl").read_text(), generate_series(row_count)
            options = {"data": rows, "particles": particle_count, "seed": 1, "threads": 1}
            run_silently = partial(planppl.loads(source.replace("yield", "pass  #")).run, **options)
            run = partial(planppl.loads(source).run, **options)
            functions = {
                "none": lambda run=run_silently: run().to_dict(),
                "`yields`": lambda run=run: run().to_dict(),
                "with two quantiles": lambda run=run: run(quantiles=QUANTILE_LEVELS).to_dict(),
            }
            if particle_count == 1:
                functions["`to_frame`"] = lambda run=run: run().to_frame()
                for output_format in "json", "jsonl", "csv":
                    label = f"`--format {output_format}`, with reading the file"
                    functions[label] = partial(write_output, "--format", output_format)
            timers = {label: make_cpu_timer(function) for label, function in functions.items()}
            for label, seconds in measure_minima(timers, repeat_count).items():
                print_row(f"{name} x {particle_count:,}", label, f"{1e6 * seconds / row_count:.2f}")


def measure_groups(repeat_count: int) -> None:
    """Print the time of a short run of a pooled model, and that of each further row, by its group count."""
    print_header("Groups", "100 rows, s", "Each further row, µs", title="Pooled groups")
    source = (MODEL_DIRECTORY / "many_groups.ppl").read_text()
    for group_count in 100, 1000, 3000:
        model = planppl.loads(source.replace("1000", str(group_count)))
        rows = generate_grouped_rows(GROUPED_ROW_COUNT, group_count)
        timers = {
            "run": make_cpu_timer(partial(model.run, rows[:COMMAND_ROW_COUNT], threads=1)),
            "feed": make_cpu_timer(partial(model.stream(threads=1).feed, rows)),
        }
        run_seconds, feed_seconds = measure_minima(timers, min(repeat_count, 2)).values()
        print_row(f"{group_count:,}", f"{run_seconds:.2f}", f"{1e6 * feed_seconds / len(rows):.2f}")


SECTIONS = frozendict(
    step=measure_steps, commands=measure_commands, reports=measure_reports, groups=measure_groups
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="default: all")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    for name in options.only:
        SECTIONS[name](options.repeats)


if __name__ == "__main__":
    main()
