"""`Groups`, the result of a run with `by`."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Literal, overload

from planppl.api.exceptions import InternalError, translate_exceptions
from planppl.api.output_names import OutputNames
from planppl.api.results.posterior import Posterior
from planppl.api.results.types import (
    DataFrame,
    FrameBackend,
    PandasFrame,
    PlotFigure,
    PolarsFrame,
    RunSummary,
)
from planppl.data.conversion import format_group_key
from planppl.diagnostics import Diagnostic, Error
lazy from planppl.api.options import FilePath
lazy from planppl.api.results.exports import build_data_frame
lazy from planppl.api.results.plot_options import validate_coordinate_names, validate_plot_path
lazy from planppl.api.results.plots import plot_diagnostics, plot_posteriors
lazy from planppl.api.results.predictions import build_prediction_frame

MAX_REPORTED_GROUPS = 10  # groups whose diagnostics are listed; one warning counts the rest

type GroupResult = Posterior | Error | InternalError
type GroupResults = dict[str, GroupResult]


def name_group(diagnostic: Diagnostic, key: str) -> Diagnostic:
    """Return `diagnostic` with a message that names the group `key`."""
    return diagnostic._replace(message=f"in group `{key}`: {diagnostic.message}")


class Groups(Mapping[str, Posterior]):
    """A mapping from each value of the `by` column, as text, to the `Posterior` of its rows.

    It holds the groups that succeeded, in order of their first rows. `errors` maps each group that failed to
    its exception, which indexing raises. A number is also a valid key: `groups[7]` is `groups["7"]`. After a
    batch run a group keeps only its summaries, so its `draws` and `explanation` run it again.
    """

    def __init__(
        self, results: GroupResults, output_names: OutputNames, common_warnings: Sequence[Diagnostic]
    ) -> None:
        """Wrap `results`. `common_warnings` concern every group, and are reported once."""
        self._results = results
        self._common_warnings = common_warnings
        self.output_names = output_names
        self.errors: dict[str, Error | InternalError] = {
            key: result for key, result in results.items() if not isinstance(result, Posterior)
        }

    def __getitem__(self, key: object) -> Posterior:
        result = self._results[format_group_key(key)]
        if not isinstance(result, Posterior):
            raise result
        return result

    def __contains__(self, key: object) -> bool:
        return isinstance(self._results.get(format_group_key(key)), Posterior)

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._results if key not in self.errors)

    def __len__(self) -> int:
        return len(self._results) - len(self.errors)

    def __repr__(self) -> str:
        return f"<planppl.Groups: {len(self):,} succeeded, {len(self.errors):,} failed>"

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """The warnings common to all groups, then the diagnostics of up to ten groups, failed ones first."""
        failures_first: GroupResults = {**self.errors, **self}
        diagnostics_by_group = {}
        for key, result in failures_first.items():
            specific = [item for item in result.diagnostics if item not in self._common_warnings]
            if specific:
                diagnostics_by_group[key] = specific

        diagnostics = list(self._common_warnings)
        for key, specific in islice(diagnostics_by_group.items(), MAX_REPORTED_GROUPS):
            diagnostics += [name_group(item, key) for item in specific]
        if (omitted_count := len(diagnostics_by_group) - MAX_REPORTED_GROUPS) > 0:
            message = f"{omitted_count:,} more groups have errors or warnings: `--format json` lists them"
            diagnostics.append(Diagnostic("more-groups", message, severity="warning"))
        return diagnostics

    @property
    def explanation(self) -> list[str]:
        """The `explanation` of the first group that succeeded, or an empty list."""
        return next((posterior.explanation for posterior in self.values()), [])

    def to_dict(self) -> RunSummary:
        """Return the object that `planppl run --by COLUMN --format json` prints.

        Its key `groups` maps each group to its `Posterior.to_dict()`, or to an `error` with a `code`, a
        `message` and an exit `status`.
        """
        return {"groups": {key: _summarize_result(result) for key, result in self._results.items()}}

    @overload
    def to_frame(self, backend: Literal["pandas"] = "pandas") -> PandasFrame: ...

    @overload
    def to_frame(self, backend: Literal["polars"]) -> PolarsFrame: ...

    @translate_exceptions
    def to_frame(self, backend: FrameBackend = "pandas") -> DataFrame:
        """Return the rows of each group's `Posterior.to_frame(backend)`, with a leading column `group`."""
        return build_data_frame(self, backend, is_grouped=True)

    @overload
    def predictive(self, backend: Literal["pandas"] = "pandas") -> PandasFrame: ...

    @overload
    def predictive(self, backend: Literal["polars"]) -> PolarsFrame: ...

    @translate_exceptions
    def predictive(self, backend: FrameBackend = "pandas") -> DataFrame:
        """Return the rows of each group's `Posterior.predictive(backend)`, with a leading column `group`."""
        groups = {key: posterior.label_predictions() for key, posterior in self.items()}
        return build_prediction_frame(groups, backend, is_grouped=True)

    @translate_exceptions
    def plot(self, path: FilePath | None = None, xy: Sequence[str] | None = None) -> PlotFigure:
        """Return one figure with the panels of the first groups' `Posterior.plot`; save it to any `path`."""
        return plot_posteriors(self, validate_plot_path(path), validate_coordinate_names("xy", xy))

    @translate_exceptions
    def plot_diagnostics(self, path: FilePath | None = None) -> PlotFigure:
        """Return one figure with the first groups' `Posterior.plot_diagnostics`; save it to any `path`."""
        return plot_diagnostics(self, validate_plot_path(path))


def _summarize_result(result: GroupResult) -> RunSummary:
    if isinstance(result, Posterior):
        return result.to_dict()
    code = result.diagnostics[0].code
    return {"error": {"code": code, "message": str(result), "status": result.exit_status}}
