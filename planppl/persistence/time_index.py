"""Encodes and decodes the time index of a series in a saved state."""

from typing import get_args

import numpy as np

from planppl.data.dates import find_zone
from planppl.data.stream_index import SavedIndex
from planppl.data.time_index import MAX_LABEL_MICROSECONDS, LabelStyle, TimeIndex
from planppl.persistence.json_values import (
    DamagedStateError,
    Json,
    decode_array,
    decode_integer,
    decode_items,
    decode_object,
    decode_string,
    encode_array,
    require_valid,
)


def encode_index(saved: SavedIndex | None) -> Json:
    """Return the JSON object for `saved`, or None for a series with no index."""
    if saved is None:
        return None
    return {
        "name": saved.context.name,
        "style": saved.context.style,
        "times": encode_array(saved.context.times.ravel(), np.float64),
        "zone": getattr(saved.context.zone, "key", None),
        "column": saved.index_column,
        "last_rows": saved.last_row_digests,
    }


def decode_index(value: object, column_count: int) -> SavedIndex | None:
    """Return the index in `value`, a result of `encode_index` for data with `column_count` columns."""
    if value is None:
        return None
    fields = decode_object(value)
    styles: list[LabelStyle] = [style for style in get_args(LabelStyle.__value__) if style == fields["style"]]
    times = decode_array(fields["times"], np.float64)
    require_valid(styles and len(times) % 2 == 0, "the index is malformed")
    require_valid(
        styles == ["number"] or not (abs(times) > MAX_LABEL_MICROSECONDS).any(), "a date is out of range"
    )
    try:
        zone = None if fields["zone"] is None else find_zone(decode_string(fields["zone"]))
    except LookupError, ValueError, OSError:
        raise DamagedStateError("the time zone of the index is unknown") from None
    return SavedIndex(
        TimeIndex(decode_string(fields["name"]), styles[0], times.reshape(-1, 2), zone),
        None if fields["column"] is None else decode_integer(fields["column"], 0, column_count - 1),
        decode_items(fields["last_rows"], decode_string),
    )
