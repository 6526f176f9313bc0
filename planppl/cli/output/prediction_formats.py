"""Encodes predictions for the machine-readable formats, a batch at a time."""

import heapq
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, cycle
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import orjson

from planppl.api.results.predictions import (
    ENTRIES_PER_BATCH,
    LabeledPredictions,
    iterate_batches,
)
from planppl.cli.output.encoding import encode_json, format_numeric_rows
from planppl.inference.reporting.predictions import PredictionSeries, concatenate_predictions

SCORE_COLUMNS = ("observed", "pit", "log_likelihood")  # the last of the CSV format
# Bytes that stand for the keys of an object. The encoded text is ASCII, so it has none from this one on.
FIRST_MARKER = 128
MAX_MARKER_COUNT = 16  # each costs a pass over the text


class CsvColumns(NamedTuple):
    """Holds the cells of some predictions of `name`. `statistics` and `scores` are several, with commas."""

    name: str
    rows: list[int | str]
    statistics: list[str]
    labels: list[str | None]
    scores: list[str]


def encode_arrays(parts: Iterable[LabeledPredictions]) -> dict[str, Iterator[str]]:
    """Return, by name, the fragments of the JSON array of the predictions in `parts`."""
    predictions = concatenate_predictions(part.predictions for part in parts)
    return {name: _encode_array(series) for name, series in predictions.items()}


def _encode_array(series: PredictionSeries) -> Iterator[str]:
    for index, batch in enumerate(iterate_batches(series)):
        yield ",{" if index else "[{"
        yield _encode_members(batch, b"},{").decode()
        yield "}"
    yield "]"


def _encode_members(series: PredictionSeries, separator: bytes) -> bytes:
    """Return the members of each of `summarize_series(series)` as JSON, with `separator` between the objects.

    It encodes all the numbers as one array, and replaces each comma by a key. Dicts are much slower.
    """
    rows = np.where(series.rows < 0, math.nan, series.rows)
    quantile_keys = [f'"{level}":'.encode() for level in series.levels]
    keys = [b',"observed":', b',"mean":', b',"sd":', b',"pit":', b',"log_likelihood":', separator + b'"row":']
    if quantile_keys:
        keys[3:4] = (
            b',"quantiles":{' + quantile_keys[0],
            *(b"," + key for key in quantile_keys[1:]),
            b'},"pit":',
        )
    columns = (
        rows,
        series.observed,
        series.mean,
        series.sd,
        series.quantiles,
        series.pit,
        series.log_likelihood,
    )
    encoded = orjson.dumps(np.column_stack(columns).ravel(), option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]
    if len(keys) > MAX_MARKER_COUNT:
        pieces = zip(encoded.split(b","), cycle(keys), strict=False)
        text = b"".join(chain.from_iterable(pieces)).removesuffix(keys[-1])
        return b'"row":' + text.replace(b".0" + keys[0], keys[0])
    characters = np.frombuffer(bytearray(encoded), np.uint8)
    markers = np.arange(FIRST_MARKER, FIRST_MARKER + len(keys), dtype=np.uint8)
    comma_indices = np.flatnonzero(characters == ord(","))
    characters[comma_indices] = np.tile(markers, len(rows))[:-1]
    row_ends = comma_indices[:: len(keys)][
        series.rows >= 0
    ]  # a row is an integer, so its key starts over ".0"
    characters[row_ends - 2], characters[row_ends - 1], characters[row_ends] = (
        *keys[0][:2],
        FIRST_MARKER + len(keys),
    )
    text = characters.tobytes().replace(bytes([FIRST_MARKER + len(keys)]), keys[0][2:])
    for marker, key in zip(markers, keys, strict=True):
        text = text.replace(marker.tobytes(), key)
    return b'"row":' + text


def iterate_lines(labeled: LabeledPredictions, fields: Mapping[str, str]) -> Iterator[str]:
    """Yield a line of JSON with `fields` for each of the predictions `labeled`, in the order of their rows.

    Each item may hold several lines.
    """
    labels_by_name = labeled.format_row_labels() if labeled.time_index is not None else {}

    def iterate_blocks(name: str) -> Iterator[str]:
        head = encode_json({**fields, "predictive": name})[:-1] + ","
        for batch in iterate_batches(labeled.predictions[name]):
            yield head + _encode_members(batch, b"}\n" + head.encode()).decode() + "}\n"

    def iterate_row_lines(name: str) -> Iterator[tuple[int, str]]:
        lines = (*block.splitlines(keepends=True) for block in iterate_blocks(name))
        if name in labels_by_name:
            pairs = zip(lines, labels_by_name[name], strict=True)
            lines = (f'{line[:-2]},"index":{encode_json(label)}}}\n' for line, label in pairs)
        return zip(labeled.predictions[name].rows.tolist(), lines, strict=True)

    if len(labeled.predictions) == 1 and not labels_by_name:
        return iterate_blocks(*labeled.predictions)
    return map(itemgetter(1), heapq.merge(*map(iterate_row_lines, labeled.predictions), key=itemgetter(0)))


def iterate_csv_columns(labeled: LabeledPredictions) -> Iterator[CsvColumns]:
    """Yield the cells of the predictions `labeled`, in batches."""
    for name, labels in labeled.format_row_labels().items():
        for index, batch in enumerate(iterate_batches(labeled.predictions[name])):
            start = index * ENTRIES_PER_BATCH
            scores = np.column_stack([batch.observed, batch.pit, batch.log_likelihood])
            yield CsvColumns(
                name,
                [row if row >= 0 else "" for row in batch.rows.tolist()],
                format_numeric_rows(np.column_stack([batch.mean, batch.sd, batch.quantiles]).tolist()),
                labels[start : start + ENTRIES_PER_BATCH].tolist(),
                format_numeric_rows(scores.tolist()),
            )
