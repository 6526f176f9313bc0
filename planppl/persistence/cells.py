"""Encodes and decodes the cell heap of a saved state."""

import numpy as np

from planppl.data.stream_heap import SavedCells, StreamHeap
from planppl.persistence.json_values import (
    DamagedStateError,
    Json,
    decode_array,
    decode_float,
    decode_integer,
    decode_items,
    decode_object,
    decode_pairs,
    decode_string,
    encode_array,
)


def encode_cells(cells: StreamHeap) -> dict[str, Json]:
    """Return the JSON object for `cells`."""
    saved = cells.export_state()
    return {
        "heap": encode_array(saved.heap, np.float64),
        "origins": encode_array(saved.origins, np.uint32),
        "fixed": saved.fixed_cell_count,
        "layouts": [list(names) for names in saved.column_names],
        "places": [list(location) for location in saved.locations],
        "texts": [[text_id, text] for text_id, text in saved.texts],
        "words": saved.program_texts,
        "streams": saved.streams.tolist(),
        "details": encode_array(saved.details, np.float64) if saved.details.size else None,
        "observed": saved.observed_columns,
    }


def decode_cells(value: object) -> StreamHeap:
    """Return the cell heap that `value` encodes. Raise `DamagedStateError` if it is inconsistent."""
    fields = decode_object(value)
    saved = SavedCells(
        heap=decode_array(fields["heap"], np.float64),
        origins=decode_array(fields["origins"], np.uint32),
        fixed_cell_count=decode_integer(fields["fixed"]),
        column_names=decode_items(fields["layouts"], lambda names: decode_items(names, decode_string)),
        locations=decode_pairs(fields["places"], decode_string, decode_string),
        texts=decode_pairs(fields["texts"], decode_integer, decode_string),
        program_texts=decode_items(fields["words"], decode_string),
        streams=np.array(decode_items(fields["streams"], decode_float), np.float64),
        details=np.zeros(0) if fields["details"] is None else decode_array(fields["details"], np.float64),
        observed_columns=decode_items(fields["observed"], decode_string),
    )
    try:
        return StreamHeap.import_state(saved)
    except LookupError, ValueError, OverflowError:
        raise DamagedStateError("the data cells are inconsistent") from None
