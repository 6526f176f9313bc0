"""Digests of the rows that a saved state has read, which detect repeated rows and unrelated data.

A digest depends on the cells alone: not on how the rows were batched, nor on whether they were a table.
"""

import hashlib
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from planppl.data.conversion import DataSequence
from planppl.data.table import Table
from planppl.inference.streaming.row_log import Rows, count_rows, freeze_row, slice_rows
from planppl.persistence.json_values import Json, decode_integer, decode_items, decode_object, decode_string

MAX_LEADING_ROWS = (
    32  # of a state, whose digests it keeps; even Boolean rows seldom match that many by chance
)
MIN_LEADING_ROWS = 3  # that must match, even if the call that created the state had fewer

_pack_float = struct.Struct("<d").pack


def _encode_text(text: str) -> float:
    """Return a number that stands for `text`: a 48-bit hash, at a scale that real data does not have."""
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
    return math.ldexp(1 + int.from_bytes(digest[:6]), -900)


def _encode_entry(entry: str | DataSequence) -> float:
    """Return a number that stands for `entry`, the text or the list in a cell of a table."""
    return _encode_text(entry if isinstance(entry, str) else _encode_cell(freeze_row(entry)).hex())


def _encode_cell(cell: object) -> bytes:
    if isinstance(cell, DataSequence):
        return b"".join(map(_encode_cell, cell.items))
    number = cell if isinstance(cell, float) else _encode_text(str(cell))
    return _pack_float(number + 0.0 if number == number else math.nan)


def _encode_rows(rows: Rows) -> bytes:
    if not isinstance(rows, Table):
        return _encode_cell(rows)
    values = np.where(np.isnan(rows.values), math.nan, rows.values + 0.0)
    if rows.is_text.any():
        text_indices, inverse = np.unique(values[rows.is_text], return_inverse=True)
        values[rows.is_text] = np.array([_encode_entry(rows.texts[int(index)]) for index in text_indices])[
            inverse
        ]
    return values.astype("<f8").tobytes()


def list_leading_digests(rows: Rows, max_count: int) -> list[str]:
    """Return a digest for each of the first `max_count` of `rows`."""
    encoded_rows = (
        _encode_rows(slice_rows(rows, row, row + 1)) for row in range(min(max_count, count_rows(rows)))
    )
    return [hashlib.sha256(encoded).hexdigest()[:16] for encoded in encoded_rows]


class RowDigests(NamedTuple):
    """Identifies the first rows of a state, and those of the last call that added any."""

    leading_digests: Sequence[str] = ()  # of up to `MAX_LEADING_ROWS` rows
    first_call_row_count: int = 0
    last_call_row_count: int = 0
    last_call_digest: str = ""  # empty if all those rows are equal, since they may then recur by chance

    @property
    def required_digests(self) -> Sequence[str]:
        """Return the digests of the rows with which a run must begin to count as a repetition."""
        return self.leading_digests[: max(self.first_call_row_count, MIN_LEADING_ROWS)]

    def encode_fields(self) -> Json:
        """Return the JSON object for these digests."""
        return {
            "leading": self.leading_digests,
            "first_count": self.first_call_row_count,
            "last_count": self.last_call_row_count,
            "last": self.last_call_digest,
        }

    @classmethod
    def decode_fields(cls, value: object) -> Self:
        """Return the digests in `value`, a result of `encode_fields`."""
        fields = decode_object(value)
        return cls(
            decode_items(fields["leading"], decode_string),
            decode_integer(fields["first_count"]),
            decode_integer(fields["last_count"]),
            decode_string(fields["last"]),
        )


class RowDigester:
    """Digests the rows of one call, which continues a state with the digests `resumed`."""

    def __init__(self, resumed: RowDigests) -> None:
        self.resumed = resumed
        self.leading_digests = list(resumed.leading_digests)
        self.row_count = 0
        self._hash = hashlib.sha256()
        self._first_row = b""
        self._has_distinct_rows = False

    def add_rows(self, rows: Rows) -> None:
        """Append `rows` to those of this call."""
        if len(self.leading_digests) < MAX_LEADING_ROWS:
            self.leading_digests += list_leading_digests(rows, MAX_LEADING_ROWS - len(self.leading_digests))
        encoded, row_count = _encode_rows(rows), count_rows(rows)
        if not self._has_distinct_rows and row_count:
            self._first_row = self._first_row or _encode_rows(slice_rows(rows, 0, 1))
            self._has_distinct_rows = encoded != self._first_row * row_count
        self._hash.update(encoded)
        self.row_count += row_count

    def repeats_last_call(self, rows: Rows) -> bool:
        """Return whether, with `rows`, this call begins with all the rows of the last one that saved."""
        missing_count = self.resumed.last_call_row_count - self.row_count
        if not (self.resumed.last_call_digest and 0 < missing_count <= count_rows(rows)):
            return False
        digest = self._hash.copy()
        digest.update(_encode_rows(slice_rows(rows, 0, missing_count)))
        return digest.hexdigest() == self.resumed.last_call_digest

    def build_digests(self) -> RowDigests:
        """Return the digests for a state that is saved now."""
        if not self.row_count:
            return self.resumed
        return RowDigests(
            self.leading_digests,
            self.resumed.first_call_row_count or self.row_count,
            self.row_count,
            self._hash.hexdigest() if self._has_distinct_rows else "",
        )
