"""The five baseline models: their data columns, returned variables and data simulators."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from random import Random

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float64]
type FilterResult = tuple[float, list[float]]  # the log evidence and the posterior means
type PreparedFilter = Callable[[], FilterResult]
type RowIterator = Iterator[tuple[float, ...]]

DATA_SEED = 0  # independent of the filter's seed, so that every filter reads the same rows


@dataclass(frozen=True)
class Problem:
    """Describe one model's data. `generate_rows` yields infinitely many rows of `column_names`."""

    column_names: tuple[str, ...]
    result_names: tuple[str, ...]
    generate_rows: Callable[[Random], RowIterator]

    def simulate_rows(self, row_count: int) -> FloatArray:
        """Return simulated data of shape (`row_count`, columns)."""
        return np.array(list(islice(self.generate_rows(Random(DATA_SEED)), row_count)))

    def write_csv(self, path: Path, row_count: int) -> None:
        """Write `row_count` simulated rows to `path`, with a header and at full precision."""
        header = ",".join(self.column_names)
        np.savetxt(path, self.simulate_rows(row_count), "%.17g", ",", header=header, comments="")

    def read_csv(self, path: Path, row_count: int | None) -> FloatArray:
        """Return this model's columns in the first `row_count` rows of `path`, or all rows for None."""
        header, *lines = path.read_text().splitlines() or [""]
        header_names = [name.strip() for name in header.split(",")]
        if not set(self.column_names) <= set(header_names):
            raise ValueError(f"{path} must have the columns {', '.join(self.column_names)}, got {header!r}")
        lines = [line for line in lines if line.strip()][:row_count]
        min_row_count = row_count or 1
        if len(lines) < min_row_count:
            raise ValueError(f"{path} must have at least {min_row_count} rows, got {len(lines)}")
        column_indices = [header_names.index(name) for name in self.column_names]
        return np.loadtxt(lines, delimiter=",", usecols=column_indices, ndmin=2)


def sample_gaussian(rng: Random, mean: float, variance: float) -> float:
    return rng.gauss(mean, math.sqrt(variance))


def generate_tracker_rows(rng: Random) -> RowIterator:
    q = r = 1.0  # fixed, because a sample of the heavy-tailed InvGamma(1, 1) prior is often atypical
    position = altitude = 0.0
    while True:
        position = sample_gaussian(rng, position, q)
        altitude = sample_gaussian(rng, altitude, q)
        extra_variance = 1 / rng.gammavariate(1, 1)
        variance = r + extra_variance if altitude < 5 else r
        yield sample_gaussian(rng, position, variance), sample_gaussian(rng, altitude, variance)


def generate_volatility_rows(rng: Random) -> RowIterator:
    log_variance = sample_gaussian(rng, -1, 0.4)
    while True:
        log_variance = sample_gaussian(rng, -1 + 0.95 * (log_variance + 1), 0.04)
        yield (sample_gaussian(rng, 0, math.exp(log_variance)),)


def generate_outlier_rows(rng: Random) -> RowIterator:
    outlier_rate = rng.betavariate(100, 1000)
    position = sample_gaussian(rng, 0, 2500)
    while True:
        position = sample_gaussian(rng, position, 1)
        is_outlier = rng.random() < outlier_rate
        yield (sample_gaussian(rng, 0, 10000) if is_outlier else sample_gaussian(rng, position, 1),)


def generate_maneuver_rows(rng: Random) -> RowIterator:
    x, y, vx, vy = (sample_gaussian(rng, 0, 100) for _ in range(4))
    is_maneuvering = False
    while True:
        is_maneuvering = rng.random() < (0.8 if is_maneuvering else 0.05)
        variance = 4.0 if is_maneuvering else 0.01
        vx, vy = sample_gaussian(rng, vx, variance), sample_gaussian(rng, vy, variance)
        x, y = sample_gaussian(rng, x + vx, 0.01), sample_gaussian(rng, y + vy, 0.01)
        yield sample_gaussian(rng, x, 1), sample_gaussian(rng, y, 1)


def generate_kalman_rows(rng: Random) -> RowIterator:
    position = 0.0
    while True:
        position = sample_gaussian(rng, position, 1)
        yield (sample_gaussian(rng, position, 1),)


PROBLEMS = frozendict(
    tracker=Problem(("xo", "ao"), ("x", "a", "q", "r"), generate_tracker_rows),
    volatility=Problem(("y",), ("h",), generate_volatility_rows),
    outlier=Problem(("y",), ("x", "p"), generate_outlier_rows),
    maneuver=Problem(("px", "py"), ("x", "y"), generate_maneuver_rows),
    kalman=Problem(("y",), ("x",), generate_kalman_rows),
)
