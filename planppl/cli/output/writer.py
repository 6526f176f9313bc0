"""The base class of the output formats of `planppl run`, and the traversal of result trees."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from planppl.api.results.posterior_view import PosteriorView
from planppl.api.results.series import is_numeric_leaf
from planppl.api.results.types import ResultTree, RunSummary
from planppl.cli.output.error_reporting import print_diagnostics
from planppl.diagnostics import Diagnostic, Span
lazy from planppl.api.results.predictions import LabeledPredictions

type Labels = Sequence[str | None] | None  # of the time index, one for each item of a series


class ResultWriter(ABC):
    """Writes a run's result to standard output: any number of `add_yields`, then one `write_summary`.

    Without `by`, the only group is the empty string.
    """

    def __init__(self, quantiles: Sequence[float], is_grouped: bool) -> None:
        self.quantiles = list(dict.fromkeys(quantiles))
        self.is_grouped = is_grouped
        self.has_row_diagnostics = False  # each yield is already a dict with the key "yield"
        self.has_index = False
        self.has_covariance = False
        self.has_predictive = False
        self.remaining_labels: dict[str, Iterator[str | None]] = {}  # of each group's final yields
        self.posteriors: Mapping[str, PosteriorView] = {}  # by group, once the run has finished
        self._quantile_keys = list(map(str, self.quantiles))
        self._reported_diagnostics: set[tuple[str, Span | None]] = set()

    @property
    def needs_labels(self) -> bool:
        """Whether it shows a label beside each yield."""
        return False

    @abstractmethod
    def add_yields(self, yields: list[ResultTree], group: str = "", labels: Labels = None) -> None:
        """Write `yields`, the next of `group`, with any `labels`, or buffer them until `write_summary`."""

    def add_predictions(self, labeled: LabeledPredictions, group: str = "") -> None:  # noqa: B027
        """Write `labeled`, the next predictions of `group`, or buffer them until `write_summary`."""

    def add_final_yields(self, yields: list[ResultTree], group: str = "") -> None:
        """Apply `add_yields` to `yields` of the result, with the next of `remaining_labels`."""
        self.add_yields(
            yields, group, list(islice(self.remaining_labels.get(group, ()), len(yields))) or None
        )

    @abstractmethod
    def write_summary(self, summary: RunSummary) -> None:
        """Write `summary`, whose yields follow those already added."""

    def report_diagnostics(self, diagnostics: Sequence[Diagnostic]) -> None:
        """Print on standard error those of `diagnostics` that no earlier call has printed."""
        reported = self._reported_diagnostics
        print_diagnostics(item for item in diagnostics if (item.message, item.span) not in reported)
        reported.update((item.message, item.span) for item in diagnostics)

    def get_group_summaries(self, summary: RunSummary) -> dict[str, RunSummary]:
        """Return the summary of each group in `summary`."""
        return summary["groups"] if self.is_grouped else {"": summary}

    def get_statistics(self, leaf: ResultTree) -> list[float | None]:
        """Return the mean, the standard deviation and the quantiles of the numeric `leaf`."""
        if not self.quantiles:
            return [leaf["mean"], leaf["sd"]]
        return [leaf["mean"], leaf["sd"], *map(leaf.get("quantiles", {}).get, self._quantile_keys)]


def iterate_leaves(
    tree: ResultTree, path: str, index: Labels = None, label: str | None = None
) -> Iterator[tuple[str, ResultTree, str | None]]:
    """Yield the path, which extends `path`, the value and the label of each numeric leaf, string or None.

    The outermost list in `tree` that is as long as `index` takes its labels. Any other leaf has `label`.
    """
    if isinstance(tree, list | tuple):
        for position, item in enumerate(tree):
            if index and len(index) == len(tree):
                yield from iterate_leaves(item, f"{path}[{position}]", None, index[position])
            else:
                yield from iterate_leaves(item, f"{path}[{position}]", index, label)
    elif isinstance(tree, dict) and not is_numeric_leaf(tree):
        for key, item in tree.items():
            yield from iterate_leaves(item, f"{path}.{key}" if path else key, index, label)
    else:
        yield path, tree, label
