"""The record of one scored forecast, and the mean scores of many."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Forecast(NamedTuple):
    """The forecast of one observation from one origin. NaN stands for no value."""

    origin: int  # the number of rows that it saw
    row: int  # from 0
    observed: float
    mean: float
    sd: float
    lower: float  # the 5% quantile
    median: float
    upper: float  # the 95% quantile
    crps: float
    log_score: float
    naive: float  # the last observation before the origin


def convert_number(value: float) -> float | None:
    """Return `value`, or None if it is not finite."""
    return value if math.isfinite(value) else None


@np.errstate(all="ignore")
def summarize_forecasts(forecasts: Sequence[Forecast]) -> dict[str, float | None]:
    """Return the mean scores of those `forecasts` that have an observed value."""
    table = np.array([item for item in forecasts if not math.isnan(item.observed)], float)
    columns = dict(zip(Forecast._fields, table.reshape(-1, len(Forecast._fields)).T, strict=True))
    observed, lower, upper = columns["observed"], columns["lower"], columns["upper"]
    naive_errors = np.abs(observed - columns["naive"])
    terms = {
        "mae": np.abs(observed - columns["median"]),
        "rmse": np.square(observed - columns["mean"]),
        "crps": columns["crps"],
        "log_score": columns["log_score"],
        "coverage_90": np.where(np.isnan(lower), np.nan, (lower <= observed) & (observed <= upper)),
        "naive_mae": naive_errors[~np.isnan(naive_errors)],
    }
    means = {name: float(values.mean()) if len(values) else math.nan for name, values in terms.items()}
    means["rmse"] = math.sqrt(means["rmse"])
    return {name: convert_number(mean) for name, mean in means.items()}
