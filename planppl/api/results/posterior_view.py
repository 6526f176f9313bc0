"""The part of a posterior's interface on which exports and plots depend."""

from collections.abc import Sequence
from typing import Protocol

from planppl.api.output_names import OutputNames
from planppl.api.results.series import Series
from planppl.api.results.types import ResultTree, WarningSummary
from planppl.data.table import OptionalIndex
lazy from planppl.inference.reporting.predictions import Predictions


class PosteriorView(Protocol):
    """A source of named series and of joint draws. `Posterior` implements and documents each member."""

    output_names: OutputNames
    has_predictive: bool
    row_count: int
    forecast_row_count: int
    time_index: OptionalIndex

    @property
    def result(self) -> ResultTree: ...

    @property
    def warnings(self) -> list[WarningSummary]: ...

    @property
    def yields(self) -> list[ResultTree]: ...

    def compute_summaries(
        self, covariance: bool = False, probabilities: bool = False
    ) -> tuple[ResultTree, list[ResultTree]]: ...

    @property
    def predictions(self) -> Predictions: ...

    def compute_predictions(self, levels: Sequence[float] | None) -> Predictions: ...

    def extract_series(self) -> dict[str, list[Series]]: ...

    def draws(self, count: int, histories: bool = True) -> ResultTree: ...
