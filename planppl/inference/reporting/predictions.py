"""The predictions of a run's observations, as arrays.

A *prediction* is the distribution of an observed number given all the earlier observations, with every
variable of the model integrated out.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.ir.prng import FloatArray
lazy from planppl.inference.reporting.predictive_mixtures import PredictiveMixture

FAN_LEVELS = (0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975)  # of the median and the 50%, 80% and 95% intervals


class PredictionSeries(NamedTuple):
    """Holds an entry for each executed observation of one name, in order. NaN stands for no value."""

    rows: NDArray[np.int64]  # of the data, from 0, or -1 if the observation belongs to none
    observed: FloatArray
    mean: FloatArray
    sd: FloatArray
    pit: FloatArray  # the probability integral transform; the midpoint of a jump of the CDF
    log_likelihood: FloatArray
    log_likelihood_variance: FloatArray  # of its Monte Carlo error, roughly
    quantiles: FloatArray  # (entries, levels)
    levels: tuple[float, ...]
    is_discrete: bool
    # Empty unless the settings keep mixtures. They are kept for the entries with no observed value.
    mixtures: Sequence[PredictiveMixture | None] = ()

    def select_entries(self, entries: slice | NDArray[np.intp]) -> PredictionSeries:
        """Return the series of `entries`, a slice or an array of indices."""
        arrays = {name: getattr(self, name)[entries] for name in _ARRAY_FIELDS}
        mixtures = np.array(self.mixtures, object)[entries].tolist() if self.mixtures else ()
        return self._replace(**arrays, mixtures=mixtures)


type Predictions = dict[str, PredictionSeries]  # by the name of the observed value

_ARRAY_FIELDS = PredictionSeries._fields[: PredictionSeries._fields.index("levels")]


def concatenate_predictions(parts: Iterable[Predictions]) -> Predictions:
    """Return the entries of all `parts`, in order."""
    series_by_name: dict[str, list[PredictionSeries]] = {}
    for part in parts:
        for name, series in part.items():
            series_by_name.setdefault(name, []).append(series)
    return {name: _concatenate_series(series_list) for name, series_list in series_by_name.items()}


def _concatenate_series(series_list: Sequence[PredictionSeries]) -> PredictionSeries:
    if len(series_list) == 1:
        return series_list[0]
    arrays = {name: np.concatenate([getattr(item, name) for item in series_list]) for name in _ARRAY_FIELDS}
    return series_list[0]._replace(
        **arrays,  # type: ignore[arg-type]  # mypy matches a dict's values against every field
        is_discrete=all(item.is_discrete for item in series_list),
        mixtures=[*item.mixtures for item in series_list],
    )


def select_rows_from(predictions: Predictions, first_row: int) -> Predictions:
    """Return the entries of `predictions` from `first_row` on. Those with no row count as the first row's."""
    indices = {
        name: np.flatnonzero(np.maximum(item.rows, 0) >= first_row) for name, item in predictions.items()
    }
    return {
        name: item.select_entries(indices[name]) for name, item in predictions.items() if len(indices[name])
    }


def sum_log_likelihoods(predictions: Predictions) -> float:
    """Return the sum of the log-likelihoods of the observed entries of `predictions`."""
    return math.fsum(np.nansum(series.log_likelihood) for series in predictions.values())
