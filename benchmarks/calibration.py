"""Run simulation-based calibration of the default run, and measure the coverage of its 90% intervals.

python -m benchmarks.calibration [--repeats 200] [--rows 25] [MODEL...]
python -m benchmarks.calibration --repeats 50 --rows 100 tracker

Each repeat samples the true values from the prior and data from the model, in NumPy. If inference is correct,
the rank of a true value among the posterior draws is uniform.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

import planppl
from benchmarks.markdown import print_header, print_row

MODEL_DIRECTORY = Path(__file__).parent / "models" / "calibration"
DRAW_COUNT = 199  # gives 200 possible ranks, which divide evenly among the bins
BIN_COUNT = 10
INTERVAL_PROBABILITY = 0.9


class Simulation(NamedTuple):
    """Hold simulated data and its true values.

    `select_draws` maps the draws of the model's return values to those of each true value, in order.
    """

    data: np.ndarray
    true_values: dict[str, float]
    select_draws: Callable[..., Sequence[np.ndarray]]


class TrialResult(NamedTuple):
    """Hold the rank of each true value in one run, from 0 to `DRAW_COUNT`."""

    ranks: dict[str, int]
    cpu_seconds: float
    has_warnings: bool


def simulate_tracker(rng: np.random.Generator, row_count: int) -> Simulation:
    q, r = 1 / rng.exponential(size=2)
    path = np.cumsum(rng.normal(0, q**0.5, (row_count, 2)), axis=0)
    variances = r + (path[:, 1:] < 5) / rng.exponential(size=(row_count, 1))
    return Simulation(
        rng.normal(path, variances**0.5),
        {"q": q, "r": r, "first a": path[0, 1], "last x": path[-1, 0]},
        lambda q, r, history: (q, r, history[1][1], history[-1][0]),
    )


def simulate_outlier(rng: np.random.Generator, row_count: int) -> Simulation:
    rate = rng.beta(100, 1000)
    path = np.cumsum(rng.normal(0, [50] + [1] * (row_count - 1)))
    return Simulation(
        np.where(rng.random(row_count) < rate, rng.normal(0, 100, row_count), rng.normal(path)),
        {"rate": rate, "first x": path[0], "last x": path[-1]},
        lambda rate, history: (rate, history[0], history[-1]),
    )


def simulate_switching(rng: np.random.Generator, row_count: int) -> Simulation:
    stay_probability, noise_variance = rng.beta(8, 2), 2 / rng.gamma(3)
    is_volatile = np.cumsum(rng.random(row_count) > stay_probability) % 2
    path = np.cumsum(rng.normal(0, np.where(is_volatile, 9, 0.1) ** 0.5))
    return Simulation(
        rng.normal(path, noise_variance**0.5),
        {"stay": stay_probability, "noise": noise_variance, "middle x": path[row_count // 2]},
        lambda stay, noise, history: (stay, noise, history[row_count // 2]),
    )


def simulate_psdd(rng: np.random.Generator, row_count: int) -> Simulation:
    noise_variance = rng.gamma(2, 5)
    lit_indices = rng.choice(list(combinations(range(8), 3)))
    return Simulation(
        rng.normal(np.isin(np.arange(8), lit_indices), noise_variance**0.5, (row_count, 8)),
        {"noise": noise_variance, "lamps": (2**lit_indices).sum()},
        lambda noise, bit_mask: (noise, bit_mask),
    )


SIMULATORS = frozendict(
    tracker=simulate_tracker, outlier=simulate_outlier, switching=simulate_switching, psdd=simulate_psdd
)


@cache
def load_model(name: str) -> planppl.Model:
    return planppl.load(MODEL_DIRECTORY / f"{name}.ppl")


def run_trial(name: str, row_count: int, seed: int) -> TrialResult:
    """Simulate `row_count` rows of the model `name`, run it, and rank the true values; ties are random."""
    rng = np.random.default_rng([seed, row_count])
    start_time = time.process_time()
    data, true_values, select_draws = SIMULATORS[name](rng, row_count)
    posterior = load_model(name).run(data, seed=seed, threads=1)
    cpu_seconds = time.process_time() - start_time
    ranks = {}
    selected_draws = select_draws(*posterior.draws(DRAW_COUNT))
    for (variable, true_value), draws in zip(true_values.items(), selected_draws, strict=True):
        tie_count = (draws == true_value).sum()
        ranks[variable] = (draws < true_value).sum() + rng.integers(tie_count + 1)
    return TrialResult(ranks, cpu_seconds, bool(posterior.warnings))


def print_model_rows(name: str, results: list[TrialResult]) -> None:
    """Print a table row for each variable in `results`. The first also has the timing of model `name`."""
    cpu_seconds = [result.cpu_seconds for result in results]
    time_cell = f"{np.median(cpu_seconds):.2f} / {max(cpu_seconds):.1f}"
    warning_count = sum(result.has_warnings for result in results)
    for index, variable in enumerate(results[0].ranks):
        quantiles = (np.array([result.ranks[variable] for result in results]) + 0.5) / (DRAW_COUNT + 1)
        bin_counts = np.bincount((quantiles * BIN_COUNT).astype(int), minlength=BIN_COUNT)
        p_value = stats.chisquare(bin_counts).pvalue
        coverage = np.mean(abs(quantiles - 0.5) < INTERVAL_PROBABILITY / 2)
        cells = variable, " ".join(map(str, bin_counts)), f"{p_value:.2f}", f"{coverage:.0%}"
        if index == 0:
            print_row(name, *cells, time_cell, warning_count)
        else:
            print_row("", *cells, "", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", choices=SIMULATORS, metavar="MODEL", help="default: all")
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--rows", type=int, default=25)
    parser.add_argument("--workers", type=int, default=1, help="processes")
    options = parser.parse_args()
    print_header("Model", "Variable", "Ranks by decile", "p", "In 90%", "CPU s, median / max", "Warned")
    with ProcessPoolExecutor(options.workers) as pool:
        for name in options.models or SIMULATORS:
            results = pool.map(partial(run_trial, name, options.rows), range(options.repeats))
            print_model_rows(name, list(results))


if __name__ == "__main__":
    main()
