"""The machine-readable formats of `planppl run`: JSON, JSON Lines and CSV."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, count, groupby, repeat
from operator import itemgetter

from planppl.api.results.series import OPTIONAL_STATISTICS, is_numeric_leaf
from planppl.api.results.types import ResultTree, RunSummary
from planppl.cli.output.columns import LeafColumns, try_split_columns
from planppl.cli.output.encoding import (
    OUTPUT_CHUNK_SIZE,
    encode_json,
    format_numeric_rows,
    iterate_chunks,
    write_json_lines,
)
from planppl.cli.output.writer import Labels, ResultWriter, iterate_leaves
from planppl.inference.reporting.covariance import read_yield_covariance
from planppl.support.files import escape_spreadsheet_text
lazy from planppl.api.results.predictions import LabeledPredictions
lazy from planppl.cli.output import prediction_formats

MIN_BULK_ROWS = 32  # from this length, a list in the result is formatted by columns
_POSITION_MARKER = "9081726354" * 4  # stands for a position while a path is escaped, which keeps digits


class JsonWriter(ResultWriter):
    """Writes one JSON object. It buffers yields as text, which takes a fifth of the memory of their trees."""

    def __init__(self, quantiles: Sequence[float], is_grouped: bool) -> None:
        super().__init__(quantiles, is_grouped)
        self._yield_fragments = defaultdict[str, list[str]](list)  # the inside of each group's JSON array
        self._covariance_fragments = defaultdict[str, list[str]](list)
        self._predictions = defaultdict[str, list[LabeledPredictions]](list)  # whose arrays are smaller still

    def add_yields(self, yields: list[ResultTree], group: str = "", labels: Labels = None) -> None:
        if yields:
            _append_items(self._yield_fragments[group], yields)
            if self.has_covariance:
                _append_items(self._covariance_fragments[group], list(map(read_yield_covariance, yields)))

    def add_predictions(self, labeled: LabeledPredictions, group: str = "") -> None:
        self._predictions[group].append(labeled)

    def write_summary(self, summary: RunSummary) -> None:
        encoded_groups = {
            group: self._encode_group(group, group_summary)
            for group, group_summary in self.get_group_summaries(summary).items()
        }
        if self.is_grouped:
            sys.stdout.writelines(_encode_object({"groups": _encode_object(encoded_groups)}))
        else:
            sys.stdout.writelines(encoded_groups[""])
        print()

    def _encode_group(self, group: str, summary: RunSummary) -> Iterator[str]:
        """Yield the fragments of the JSON of `summary`, including the buffered yields of `group`."""
        if not (group in self._yield_fragments or self.has_predictive) or "error" in summary:
            yield encode_json(summary)
            return
        self.add_yields(summary["yields"], group)
        yield_fragments = ["[", *self._yield_fragments[group], "]"]
        members: dict[str, Iterable[str]] = {
            key: yield_fragments if key == "yields" else [encode_json(value)]
            for key, value in summary.items()
        }
        if self.has_covariance:
            result = [encode_json(summary["covariance"]["result"])]
            matrices = ["[", *self._covariance_fragments[group], "]"]
            members["covariance"] = _encode_object({"result": result, "yields": matrices})
        if self.has_predictive:
            members["predictive"] = _encode_object(prediction_formats.encode_arrays(self._predictions[group]))
        yield from _encode_object(members)


def _append_items(fragments: list[str], items: Sequence[object]) -> None:
    """Append `items`, of which there is at least one, to the `fragments` of the inside of a JSON array."""
    if fragments:
        fragments.append(",")
    fragments.append(encode_json(items)[1:-1])


def _encode_object(members: Mapping[str, Iterable[str]]) -> Iterator[str]:
    """Yield the fragments of a JSON object, given the fragments of each of its `members`."""
    yield "{"
    for index, (key, fragments) in enumerate(members.items()):
        separator = "," if index else ""
        yield f"{separator}{encode_json(key)}:"
        yield from fragments
    yield "}"


class JsonLinesWriter(ResultWriter):
    """Writes a line of JSON for each yield, then one for the rest of the summary, or of each group's."""

    @property
    def needs_labels(self) -> bool:
        return self.has_row_diagnostics

    def add_yields(self, yields: list[ResultTree], group: str = "", labels: Labels = None) -> None:
        has_fields = self.has_row_diagnostics or self.has_covariance
        if self.has_covariance:
            yields = [
                {**(item if self.has_row_diagnostics else {"yield": item}), "covariance": matrix}
                for item, matrix in zip(yields, map(read_yield_covariance, yields), strict=True)
            ]
        if labels:
            yields = [{**fields, "index": label} for fields, label in zip(yields, labels, strict=True)]
        if not self.is_grouped:
            write_json_lines(yields)
        elif has_fields:
            write_json_lines({"group": group, **fields} for fields in yields)
        else:
            write_json_lines({"group": group, "yield": tree} for tree in yields)

    def add_predictions(self, labeled: LabeledPredictions, group: str = "") -> None:
        sys.stdout.writelines(
            prediction_formats.iterate_lines(labeled, {"group": group} if self.is_grouped else {})
        )

    def write_summary(self, summary: RunSummary) -> None:
        for group_summary in self.get_group_summaries(summary).values():
            group_summary.pop("predictive", None)  # each has had its own line
        if self.is_grouped:
            write_json_lines({"group": group, **fields} for group, fields in summary["groups"].items())
        else:
            self.add_yields(summary["yields"])
            fields = {key: value for key, value in summary.items() if key != "yields"}
            if self.has_covariance:
                fields["covariance"] = {"result": summary["covariance"]["result"]}
            write_json_lines([fields])


class CsvWriter(ResultWriter):
    """Writes a CSV row for each leaf of the yields and of the result, and one for the log evidence."""

    @property
    def needs_labels(self) -> bool:
        return self.has_index

    def __init__(self, quantiles: Sequence[float], is_grouped: bool) -> None:
        super().__init__(quantiles, is_grouped)
        self._has_written_header = self._has_index_column = False
        self._yield_counts = Counter[str]()

    def add_yields(self, yields: list[ResultTree], group: str = "", labels: Labels = None) -> None:
        if yields:  # the header waits for the first rows, which tell whether there is an index
            steps = count(self._yield_counts[group])
            self._write_trees(group, "yield", zip(steps, yields, labels or repeat(None), strict=False))
            if self.has_covariance:
                matrices = (_convert_matrix(read_yield_covariance(tree)) for tree in yields)
                entries = zip(
                    count(self._yield_counts[group]), matrices, labels or repeat(None), strict=False
                )
                self._write_trees(group, "yield_covariance", entries)
        self._yield_counts[group] += len(yields)

    def add_predictions(self, labeled: LabeledPredictions, group: str = "") -> None:
        self._write_header_once()
        prefix = f"{_format_csv_field(group)},predictive" if self.is_grouped else "predictive"
        for name, rows, statistics, labels, scores in prediction_formats.iterate_csv_columns(labeled):
            path = _format_csv_field(name)
            lines = [
                f"{prefix},{row},{path},{numbers},"
                f"{',' + (label or '') if self._has_index_column else ''},{score}\n"
                for row, numbers, label, score in zip(rows, statistics, labels, scores, strict=True)
            ]
            sys.stdout.write("".join(lines))

    def write_summary(self, summary: RunSummary) -> None:
        self._write_header_once()  # even if there is no group
        for group, group_summary in self.get_group_summaries(summary).items():
            if "error" in group_summary:
                self._write_trees(group, "error", [("", group_summary["error"]["message"], None)])
                continue
            self.add_final_yields(group_summary["yields"], group)
            if group_summary["result"] is not None:
                self._write_result(group, group_summary["result"], group_summary.get("index"))
            if self.has_covariance:
                matrix = _convert_matrix(group_summary["covariance"]["result"])
                self._write_trees(group, "result_covariance", [("", matrix, None)])
            log_evidence = {"mean": group_summary["log_evidence"], "sd": None}
            self._write_trees(group, "log_evidence", [("", log_evidence, None)])

    def _write_header_once(self) -> None:
        if not self._has_written_header:
            header = [
                "part",
                "step",
                "path",
                "mean",
                "sd",
                *(f"q{level}" for level in self.quantiles),
                "text",
                *(["index"] if self.has_index else []),
                *(prediction_formats.SCORE_COLUMNS if self.has_predictive else []),
            ]
            self._has_index_column = self.has_index
            print(*(["group", *header] if self.is_grouped else header), sep=",")
            self._has_written_header = True

    def _write_result(self, group: str, result: ResultTree, index: Labels) -> None:
        """Write the leaves of `result`. A returned tuple is not itself a series."""
        posterior = self.posteriors.get(group)
        name_count = len(posterior.output_names.result.tuple_items) if posterior else 0
        is_tuple = isinstance(result, list) and len(result) == name_count > 1
        items = (
            [(f"[{position}]", item) for position, item in enumerate(result)] if is_tuple else [("", result)]
        )
        if isinstance(result, dict) and not is_numeric_leaf(result):
            items = list(result.items())
        for is_long, run in groupby(
            items, lambda pair: type(pair[1]) is list and len(pair[1]) >= MIN_BULK_ROWS
        ):
            if is_long:
                for path, series in run:
                    self._write_result_series(group, path, series, index)
            else:
                leaves = (("", *leaf) for path, item in run for leaf in iterate_leaves(item, path, index))
                self._write_leaves(group, "result", leaves)

    def _write_result_series(self, group: str, path: str, series: list[ResultTree], index: Labels) -> None:
        """Write the leaves of `series`, the list at `path` in the result."""
        has_labels = index is not None and len(index) == len(series)
        inner_index = None if has_labels else index
        for start in range(0, len(series), OUTPUT_CHUNK_SIZE):
            trees = series[start : start + OUTPUT_CHUNK_SIZE]
            labels = index[start : start + len(trees)] if index and has_labels else [None] * len(trees)
            positions = range(start, start + len(trees))
            columns = try_split_columns(trees, f"{path}[{_POSITION_MARKER}]", self._quantile_keys)
            if columns is not None and not (inner_index and len(columns) >= len(inner_index)):
                self._write_columns(group, "result", columns, positions, labels)
                continue
            leaves = (
                ("", *leaf)
                for position, tree, label in zip(positions, trees, labels, strict=True)
                for leaf in iterate_leaves(tree, f"{path}[{position}]", inner_index, label)
            )
            self._write_leaves(group, "result", leaves)

    def _write_columns(
        self,
        group: str,
        output: str,
        columns: Sequence[LeafColumns],
        positions: Sequence[int | str],
        labels: Sequence[str | None],
    ) -> None:
        """Write the rows of `columns`, tree by tree. Each of `positions` is a step, or is part of a path."""
        prefix, line_end = self._start_part(group, output)
        line_ends = (
            [f",{label or ''}{line_end}" for label in labels] if self._has_index_column else repeat(line_end)
        )
        lines_by_leaf = []
        for path, statistics in columns:
            head, tail = f"{prefix},", f",{path and _format_csv_field(path)},"
            if output == "result":
                head, _, tail = f"{prefix},{tail}".rpartition(_POSITION_MARKER)
            rows = zip(
                positions, format_numeric_rows(list(zip(*statistics, strict=True))), line_ends, strict=False
            )
            lines_by_leaf.append(
                [f"{head}{position}{tail}{numbers},{end}" for position, numbers, end in rows]
            )
        sys.stdout.write("".join(chain.from_iterable(zip(*lines_by_leaf, strict=True))))

    def _start_part(self, group: str, output: str) -> tuple[str, str]:
        """Write any header, and return the start and the end of each line of the part `output`."""
        self._write_header_once()
        prefix = f"{_format_csv_field(group)},{output}" if self.is_grouped else output
        return prefix, "," * len(prediction_formats.SCORE_COLUMNS) + "\n" if self.has_predictive else "\n"

    def _write_trees(
        self, group: str, output: str, trees: Iterable[tuple[int | str, ResultTree, str | None]]
    ) -> None:
        """Write the leaves of `trees`, each with its step and its label, in the part `output`."""
        for chunk in iterate_chunks(trees):
            steps, chunk_trees, labels = (list(map(itemgetter(field), chunk)) for field in range(3))
            if (columns := try_split_columns(chunk_trees, "", self._quantile_keys)) is not None:
                self._write_columns(group, output, columns, steps, labels)
                continue
            leaves = [
                (step, path, leaf, label)
                for step, tree, label in chunk
                for path, leaf, _ in iterate_leaves(tree, "")
            ]
            self._write_leaves(group, output, leaves)

    def _write_leaves(
        self, group: str, output: str, all_leaves: Iterable[tuple[int | str, str, ResultTree, str | None]]
    ) -> None:
        """Write a row for each of `all_leaves`: a step, a path, a value and a label."""
        prefix, line_end = self._start_part(group, output)
        missing_statistics: list[float | None] = [None] * (2 + len(self.quantiles))
        for chunk in iterate_chunks(all_leaves):
            leaves = list(chunk)
            leaves += [  # the header precedes the first yield, so these cannot be columns
                (step, f"{path}.{name}" if path else name, {"mean": leaf[name], "sd": None}, label)
                for step, path, leaf, label in leaves
                if type(leaf) is dict and len(leaf) > 2
                for name in OPTIONAL_STATISTICS
                if name in leaf
            ]
            leaves += [
                (step, f"{path}.probabilities[{value}]".lstrip("."), {"mean": mean, "sd": None}, label)
                for step, path, leaf, label in leaves
                if type(leaf) is dict and "probabilities" in leaf
                for value, mean in leaf["probabilities"].items()
            ]
            statistics = [
                self.get_statistics(leaf) if type(leaf) is dict else missing_statistics
                for _, _, leaf, _ in leaves
            ]
            lines = [
                f"{prefix},{step},{path and _format_csv_field(path)},{numbers},"
                f"{_format_csv_field(leaf) if type(leaf) is str else ''}"
                f"{',' + (label or '') if self._has_index_column else ''}{line_end}"
                for (step, path, leaf, label), numbers in zip(
                    leaves, format_numeric_rows(statistics), strict=True
                )
            ]
            sys.stdout.write("".join(lines))


def _convert_matrix(matrix: Sequence[Sequence[float | None]] | None) -> ResultTree:
    """Return a tree with each entry of `matrix` as the mean of a number."""
    return [[{"mean": entry, "sd": None} for entry in row] for row in matrix or ()]


@lru_cache(1024)  # the same paths recur at every step
def _format_csv_field(text: str) -> str:
    text = escape_spreadsheet_text(text)
    needs_quotes = "," in text or '"' in text or "\n" in text
    return '"' + text.replace('"', '""') + '"' if needs_quotes else text


WRITER_BY_FORMAT: frozendict[str, type[ResultWriter]] = frozendict(
    json=JsonWriter, jsonl=JsonLinesWriter, csv=CsvWriter
)
