"""Measure `backtest`: its cost against one fit and against statsmodels refits, and its coverage.

python -m benchmarks.backtesting [--rows 240 500] [--only speed coverage] [--series 40]

The times are CPU seconds on one thread, in one process after a warm-up, so they leave out imports. The model
is a local linear trend with a monthly season, and four unknown standard deviations.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from statsmodels.tsa.statespace.structural import UnobservedComponents

import planppl
from benchmarks.markdown import print_header, print_row
from benchmarks.processes import BENCHMARK_DIRECTORY

ORIGIN_COUNT = 20
HORIZON = 6
COVERAGE_ROW_COUNT = 200
COVERAGE_MODELS = ("level", "noisy_level", "structural")

type FloatArray = NDArray[np.float64]


def generate_series(row_count: int) -> FloatArray:
    """Return a monthly series with a wandering trend and a season."""
    rng = np.random.default_rng(row_count)
    slopes = 0.1 + np.cumsum(rng.normal(0, 0.01, row_count))
    season = 3 * np.sin(2 * np.pi * np.arange(row_count) / 12)
    levels = 100 + np.cumsum(slopes + rng.normal(0, 0.3, row_count))
    return levels + season + rng.normal(0, 0.5, row_count)


def measure_cpu_seconds[Result](function: Callable[[], Result]) -> tuple[float, Result]:
    start_time = time.process_time()
    result = function()
    return time.process_time() - start_time, result


def refit_with_statsmodels(series: FloatArray, origins: Sequence[int], is_warm: bool) -> float:
    """Return the mean absolute error of a refit at each origin. A warm one starts from the previous fit."""
    errors, parameters = [], None
    for origin in origins:
        model = UnobservedComponents(series[:origin], "local linear trend", seasonal=12)
        with warnings.catch_warnings(action="ignore"):
            fit = model.fit(parameters, disp=False, cov_type="none")
        parameters = fit.params if is_warm else None
        errors.append(fit.forecast(HORIZON) - series[origin : origin + HORIZON])
    return float(np.abs(errors).mean())


def print_speed(row_counts: Sequence[int]) -> None:
    model = planppl.load(BENCHMARK_DIRECTORY / "models" / "structural.ppl")
    model.backtest(generate_series(30), horizon=1, origins=1, particles=100, threads=1)
    refit_with_statsmodels(generate_series(40), [30], False)
    columns = ("one fit", "backtest", "ratio", "statsmodels", "from the last fit", "MAE", "statsmodels' MAE")
    print_header("rows", *columns, title=f"{ORIGIN_COUNT} origins with a horizon of {HORIZON}")
    for row_count in row_counts:
        series = generate_series(row_count)
        fit_seconds, _ = measure_cpu_seconds(partial(model.run, series, seed=1, threads=1))
        seconds, backtest = measure_cpu_seconds(
            partial(model.backtest, series, horizon=HORIZON, origins=ORIGIN_COUNT, seed=1, threads=1)
        )
        (cold_seconds, peer_error), (warm_seconds, _) = (
            measure_cpu_seconds(partial(refit_with_statsmodels, series, backtest.origins, is_warm))
            for is_warm in (False, True)
        )
        figures = (fit_seconds, seconds, seconds / fit_seconds, cold_seconds, warm_seconds)
        errors = (backtest.scores["reading"]["mae"], peer_error)
        print_row(row_count, *(f"{figure:.2f}" for figure in figures), *(f"{error:.3f}" for error in errors))


def print_coverage(series_count: int) -> None:
    title = f"{series_count} series of {COVERAGE_ROW_COUNT} rows from each model's prior"
    print_header("model", "90% coverage", "standard error", "series with a warning", title=title)
    for name in COVERAGE_MODELS:
        model = planppl.load(BENCHMARK_DIRECTORY / "models" / f"{name}.ppl")
        backtests = [
            model.backtest(
                model.simulate(COVERAGE_ROW_COUNT, seed=seed),
                horizon=HORIZON,
                origins=ORIGIN_COUNT,
                seed=seed,
            )
            for seed in range(series_count)
        ]
        coverages = np.array([scores["coverage_90"] for item in backtests for scores in item.scores.values()])
        error = coverages.std(ddof=1) / np.sqrt(len(coverages))
        print_row(
            name, f"{coverages.mean():.1%}", f"{error:.1%}", sum(bool(b.diagnostics) for b in backtests)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=("speed", "coverage"), default=("speed", "coverage"))
    parser.add_argument("--rows", nargs="+", type=int, default=(240, 500), help="the lengths for `speed`")
    parser.add_argument("--series", type=int, default=40, help="the series of each model for `coverage`")
    arguments = parser.parse_args()
    if "speed" in arguments.only:
        print_speed(arguments.rows)
    if "coverage" in arguments.only:
        print_coverage(arguments.series)


if __name__ == "__main__":
    main()
