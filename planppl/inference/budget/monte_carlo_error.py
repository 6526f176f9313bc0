"""Estimates the Monte Carlo error of a pass from the differences between its summaries and another's."""

import math
from collections.abc import Iterator

from planppl.inference.reporting.trees import SummaryTree
from planppl.inference.smc.particle_filter import ParticleFilter
lazy from planppl.inference.reporting.predictions import PredictionSeries

# Monte Carlo errors, in posterior standard deviations. They trade accuracy against run time.
WARNING_ERROR_SD = 0.1  # above this, the result has the warning `unsteady`
ASSUMED_ERROR_SD = 0.2  # reported where an error is likely but cannot be measured

# Cap on one difference, in posterior standard deviations, since a degenerate pass reports a tiny `sd`.
MAX_DIFFERENCE_SD = 100.0
# Floor on a standard deviation, relative to the mean, so that rounding errors do not count as differences.
MIN_RELATIVE_SD = 1e-9
# Evenly spaced items of a list that are compared, which bounds the cost on a long series.
MAX_COMPARED_ITEMS = 256
# Difference in log evidence, in nats, that counts as one posterior standard deviation.
LOG_EVIDENCE_ERROR_PER_SD = 8.0


def _iterate_mean_differences(first: SummaryTree, second: SummaryTree) -> Iterator[float]:
    """Yield the distances between corresponding means of two summaries, in standard deviations.

    Values that exist in only some particles are skipped.
    """
    match first, second:
        case list(first_items), list(second_items):
            item_count = min(len(first_items), len(second_items))
            for index in range(item_count - 1, -1, -1 - item_count // MAX_COMPARED_ITEMS):
                yield from _iterate_mean_differences(first_items[index], second_items[index])
        case (
            {"mean": float(first_mean), "sd": float(first_sd)},
            {"mean": float(second_mean), "sd": float(second_sd)},
        ):
            sd_floors = MIN_RELATIVE_SD * abs(first_mean), MIN_RELATIVE_SD * abs(second_mean)
            if sd := max(first_sd, second_sd, *sd_floors):
                yield min(abs(first_mean - second_mean) / sd, MAX_DIFFERENCE_SD)
        case dict(first_fields), dict(second_fields):
            for key in first_fields.keys() & second_fields.keys():
                if key != "cases" and not (key == "items" and "length" in first_fields):
                    yield from _iterate_mean_differences(first_fields[key], second_fields[key])


def _list_prediction_differences(first: PredictionSeries, second: PredictionSeries) -> list[float]:
    """Return the distances between corresponding means of two series, in standard deviations."""
    if len(first.rows) != len(second.rows):
        return []
    entries = slice(None, None, -1 - len(first.rows) // MAX_COMPARED_ITEMS)
    trees: list[SummaryTree] = [
        [
            {"mean": mean, "sd": sd}
            for mean, sd in zip(series.mean[entries].tolist(), series.sd[entries].tolist(), strict=True)
        ]
        for series in (first, second)
    ]
    return [distance for distance in _iterate_mean_differences(*trees) if not math.isnan(distance)]


def estimate_monte_carlo_error(larger_pass: ParticleFilter, smaller_pass: ParticleFilter) -> float:
    """Return the Monte Carlo error of the worst means of `larger_pass`, in posterior standard deviations."""
    differences = list(
        _iterate_mean_differences(
            [larger_pass.result, larger_pass.yields], [smaller_pass.result, smaller_pass.yields]
        )
    )
    for name, series in larger_pass.predictions.items():
        if other_series := smaller_pass.predictions.get(name):
            differences += _list_prediction_differences(series, other_series)
    # The maximum of n standard normal errors is about sqrt(2 log n).
    expected_maximum = math.sqrt(max(2.0 * math.log(len(differences) or 1), 1.0))
    evidence_difference = abs(larger_pass.log_evidence - smaller_pass.log_evidence)
    difference = max(
        max(differences, default=0.0) / expected_maximum,
        min(evidence_difference / LOG_EVIDENCE_ERROR_PER_SD, MAX_DIFFERENCE_SD),
    )
    if larger_pass.alarms:  # the error of a degenerate pass does not fall with its particle count
        return max(difference, *differences, larger_pass.effective_draws**-0.5)
    # Most of the difference is the smaller pass's error, since the variance is inverse to the particle count.
    variance_ratio = max(larger_pass.particle_count / smaller_pass.particle_count - 1.0, 1.0)
    return max(difference / math.sqrt(variance_ratio), larger_pass.min_ess**-0.5)
