"""Time the default run on large linear-Gaussian states, as whole commands on one thread."""

import argparse
import math
import random
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.markdown import print_header, print_row
from benchmarks.natural_programs import time_program

MISSING_FRACTION = 0.05  # of the readings

SEASON = """
from timeseries import local_level, seasonal, seasonal_start
def model(rows):
    noise_var, level_var, season_var = {variances}
    level = sample(Gaussian(0, 100))
    effects = seasonal_start({period}, 10)
    signals = []
    for row in rows:
        level = local_level(level, level_var)
        effects = seasonal(effects, season_var)
        observe(Gaussian(level + effects[0], noise_var), row.y)
        signals.append(level + effects[0])
    return signals
"""
AIRLINE = """
from timeseries import arima, arima_start, invertible_coefficients
def model(rows):
    ma, seasonal_ma = invertible_coefficients(1), invertible_coefficients(1)
    var = sample(HalfNormal(1)) ** 2
    state = arima_start([], ma, var, d=1, seasonal_ma=seasonal_ma, seasonal_d=1, period=12, start_var=1e3)
    values = []
    for row in rows:
        value, state = arima(state)
        observe(Gaussian(value, 0), row.y)
        values.append(value)
    return values
"""
PROCESS = """
def model(rows):
    amplitude, length, noise_var = {parameters}
    kernel = array([[amplitude * exp(-((a.t - b.t) / length) ** 2) for b in rows] for a in rows])
    values = sample(MvGaussian(zeros(len(rows)), kernel + 1e-6 * eye(len(rows))))
    for index, row in enumerate(rows):
        observe(Gaussian(values[index], noise_var), row.y)
    return values
"""
UNKNOWN_VARIANCES = "sample(InvGamma(2, 0.1)), sample(InvGamma(2, 0.01)), sample(InvGamma(2, 0.001))"
UNKNOWN_KERNEL = "sample(LogNormal(0, 1)), sample(LogNormal(2, 1)), sample(LogNormal(-2, 1))"


class Case(NamedTuple):
    source: str
    row_count: int
    period: int  # of the data


CASES = {
    "season of 365, known variances": Case(
        SEASON.format(period=365, variances="0.1, 0.01, 0.001"), 1000, 365
    ),
    "season of 52, unknown variances": Case(SEASON.format(period=52, variances=UNKNOWN_VARIANCES), 260, 52),
    "airline ARIMA, unknown parameters": Case(AIRLINE, 144, 12),
    "Gaussian process, known kernel": Case(PROCESS.format(parameters="1, 8, 0.1"), 200, 40),
    "Gaussian process, unknown kernel": Case(PROCESS.format(parameters=UNKNOWN_KERNEL), 100, 40),
}


def write_data(path: Path, case: Case) -> None:
    """Write the rows of `case`: a random walk, a sinusoid and noise."""
    rng, level, lines = random.Random(case.row_count), 0.0, ["t,y"]
    for index in range(case.row_count):
        level += rng.gauss(0, 0.1)
        reading = level + math.sin(math.tau * index / case.period) + rng.gauss(0, 0.3)
        lines.append(f"{index}," + ("" if rng.random() < MISSING_FRACTION else f"{reading:.3f}"))
    path.write_text("\n".join(lines) + "\n")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_header("Model, with its smoothed values", "Rows", "CPU time, memory, method")
    with tempfile.TemporaryDirectory() as directory:
        program_path, data_path = Path(directory, "model.ppl"), Path(directory, "rows.csv")
        for name, case in CASES.items():
            program_path.write_text(case.source)
            write_data(data_path, case)
            print_row(name, f"{case.row_count:,}", time_program(program_path, data_path))


if __name__ == "__main__":
    main()
