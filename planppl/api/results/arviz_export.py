"""Converts a posterior to ArviZ's groups, with its observations and their replicates."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import arviz

from planppl.api.results.posterior_view import PosteriorView
from planppl.api.results.row_alignment import find_first_row
from planppl.api.results.series import extract_result_series
from planppl.api.results.types import ArvizData, ResultTree
from planppl.diagnostics import Diagnostic, make_error
from planppl.inference.reporting.observation_draws import JointDraws, ObservationDraws, evaluate_observations
from planppl.inference.result import InferenceResult
from planppl.ir.prng import FloatArray
from planppl.support.option_validation import make_option_error
from planppl.support.optional_packages import require_package

MAX_OBSERVATION_DRAWS = 20_000_000  # rows times draws, up to which the observations are exported by default
MONTE_CARLO_CODES = ("degenerate", "collapsed", "unsteady", "unmixed", "few-samples")
RESERVED_NAMES = ("chain", "draw", "sample", "index", "row")  # dimensions; a variable gets a suffix instead

type AnyArray = NDArray[np.generic]


class _Group(NamedTuple):
    """Holds the `arrays` of a group by name, the `dims` of each after those of the draws, and `coords`."""

    arrays: dict[str, AnyArray]
    dims: dict[str, list[str]]
    coords: dict[str, AnyArray]


def _choose_name(text: str, used_names: Sequence[str]) -> str:
    """Return `text` as the name of an xarray variable that is no dimension, and is not in `used_names`."""
    name = text.replace("/", "\N{DIVISION SLASH}")  # xarray treats a slash as a path separator
    while name in RESERVED_NAMES or name in used_names:
        name += "_"
    return name


class _Exporter:
    """Collects the groups of `posterior`."""

    def __init__(self, posterior: PosteriorView) -> None:
        self.posterior = posterior
        self.groups: dict[str, _Group] = {}
        self.notes: list[str] = []  # on what is left out

    def add_variable(
        self, group_name: str, name: str, array: AnyArray, rows: NDArray[np.int64] | None
    ) -> None:
        """Add `array` to a group. Its last axis runs over any `rows`, which then label it if they can."""
        arrays, dims, coords = self.groups.setdefault(group_name, _Group({}, {}, {}))
        arrays[name] = array
        if rows is None:
            return
        dimension, labels = self._label_rows(rows)
        if len(np.unique(labels)) == len(labels):
            if not np.array_equal(coords.get(dimension, labels), labels):
                dimension = f"{name}_{dimension}"
            dims[name], coords[dimension] = [dimension], labels

    def _label_rows(self, rows: NDArray[np.int64]) -> tuple[str, AnyArray]:
        """Return "index" and the label of each of `rows` if those are distinct, and else "row" and `rows`."""
        if (index := self.posterior.time_index) is not None:
            offsets = rows - (self.posterior.row_count - len(index))
            if offsets.min() >= 0 and offsets.max() < len(index):
                labels = index.to_array()[offsets]
                if not np.isnan(labels).any() and len(np.unique(labels)) == len(labels):
                    return "index", labels
        return "row", rows

    def add_result(self, result: ResultTree) -> None:
        """Add the group `posterior`, with the draws `result` of the model's return value."""
        names: list[str] = []
        for series in extract_result_series(result, self.posterior.output_names.result):
            names.append(name := _choose_name(series.name, names))
            draws = series.values[0] if series.steps is None else np.column_stack(series.values)
            first_row = find_first_row(self.posterior, series, is_yield=False)
            rows = None if first_row is None else first_row + np.array(series.steps, np.int64)
            self.add_variable("posterior", name, draws[np.newaxis], rows)
        if not names:
            raise make_error("no-result", "`to_arviz` needs a model that returns a number")

    def add_observations(self, draws: JointDraws) -> None:
        """Add the groups of the observations in `draws`. Those with no value are the `predictions`."""
        observations_by_name: dict[str, list[ObservationDraws]] = {}
        for observation in draws.observations:
            observations_by_name.setdefault(observation.key.name, []).append(observation)
        if not draws.is_complete:
            self.notes.append("the observations of a PSDD, an LKJ or a nested posterior are left out")
        names: list[str] = []
        for text, observations in observations_by_name.items():
            if not all(item.is_executed.all() and _is_constant(item.observed) for item in observations):
                self.notes.append(f"`{text}` is left out, since its observed values differ between the draws")
                continue
            names.append(name := _choose_name(text, names))
            if present := [item for item in observations if not math.isnan(item.observed[0])]:
                self._add_observed_values(name, present)
            if missing := [item for item in observations if math.isnan(item.observed[0])]:
                self.add_variable("predictions", name, _stack_replicates(missing), _list_rows(missing))

    def _add_observed_values(self, name: str, observations: Sequence[ObservationDraws]) -> None:
        rows, replicates = _list_rows(observations), _stack_replicates(observations)
        observed = np.array([item.observed[0] for item in observations]).astype(replicates.dtype)
        self.add_variable("observed_data", name, observed, rows)
        self.add_variable("posterior_predictive", name, replicates, rows)
        log_likelihoods = np.column_stack([item.log_likelihoods for item in observations])
        if np.isfinite(log_likelihoods).all():
            self.add_variable("log_likelihood", name, log_likelihoods[np.newaxis], rows)
        else:
            self.notes.append(
                f"`{name}` has no `log_likelihood`, since it has no density given the variables"
            )


def _is_constant(array: FloatArray) -> bool:
    return np.array_equal(array[1:], array[:-1], equal_nan=True)


def _list_rows(observations: Sequence[ObservationDraws]) -> NDArray[np.int64]:
    return np.array([item.key.row for item in observations], np.int64)


def _stack_replicates(observations: Sequence[ObservationDraws]) -> AnyArray:
    """Return the replicates of `observations` as one chain, of integers if they all are."""
    replicates = np.column_stack([item.replicates for item in observations])[np.newaxis]
    if all(item.is_discrete for item in observations):
        with np.errstate(invalid="ignore"):
            integers = replicates.astype(np.int64)
        if np.array_equal(integers, replicates):
            return integers
    return replicates


def _find_omission_reason(posterior: PosteriorView, draw_count: int, can_run: bool) -> str | None:
    """Return why the observations of `posterior` are left out by default, or None if they are not."""
    if not can_run:
        return "the posterior of a stream, or a copy, cannot run the model again"
    if posterior.row_count * draw_count > MAX_OBSERVATION_DRAWS:
        return f"rows times `draws` exceed {MAX_OBSERVATION_DRAWS:,}"
    return None


def convert_to_arviz(
    posterior: PosteriorView,
    draw_count: int,
    observations: bool | None,
    run_with_observations: Callable[[], InferenceResult] | None,
    diagnostics: Sequence[Diagnostic],
) -> ArvizData:
    """Return `draw_count` draws of `posterior` as one chain, with `observations` as in `Posterior.to_arviz`.

    The attributes have the `diagnostics`. One of Monte Carlo error is also a Python warning, since ArviZ
    cannot detect it from the draws.
    """
    require_package("arviz", "`to_arviz`")
    if not isinstance(observations, bool | None):
        raise make_option_error("observations", "True, False or None", observations)
    exporter = _Exporter(posterior)
    reason = _find_omission_reason(posterior, draw_count, run_with_observations is not None)
    if run_with_observations and (observations or (observations is None and not reason)):
        result = run_with_observations()
        output_pass, rng = result.output_pass, np.random.default_rng(result.output_pass.options.seed)
        subpopulations = output_pass.sample_subpopulations(draw_count, histories=True)
        draws = evaluate_observations(result.step_cache, subpopulations, draw_count, rng)
        exporter.add_result(draws.result)
        exporter.add_observations(draws)
        diagnostics = [*diagnostics, *(item for item in result.warnings if item.code in MONTE_CARLO_CODES)]
    elif observations:
        raise make_error("bad-option", f"`observations` is not available, since {reason}")
    else:
        exporter.add_result(posterior.draws(draw_count))
        if observations is None:
            exporter.notes.append(f"the observations are left out, since {reason}: see `observations`")
    lines = list(dict.fromkeys(f"{item.code}: {item.message}" for item in diagnostics))
    for message in [
        *(line for line in lines if line.partition(":")[0] in MONTE_CARLO_CODES),
        *exporter.notes,
    ]:
        warnings.warn(f"planppl: {message}", RuntimeWarning, stacklevel=4)
    attributes = {"inference_library": "planppl", "warnings": "\n".join([*lines, *exporter.notes])}
    data: ArvizData = arviz.from_dict({}, attrs={"/": attributes})
    for group_name, (arrays, dims, coords) in exporter.groups.items():
        sample_dims = [] if group_name == "observed_data" else ["chain", "draw"]
        data[group_name] = arviz.dict_to_dataset(
            arrays, attrs=attributes, coords=coords, dims=dims, sample_dims=sample_dims
        )
    return data
