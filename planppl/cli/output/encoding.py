"""Encodes JSON and numeric CSV with orjson, which is much faster than `json` and `repr`."""

# orjson imports dataclasses, datetime and uuid on first use, and crashes if Ctrl-C arrives meanwhile.
import dataclasses  # noqa: F401
import datetime  # noqa: F401
import io
import json
import sys
import uuid  # noqa: F401
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import batched

import orjson

OUTPUT_CHUNK_SIZE = 4096  # values per write; larger chunks make fewer calls and take more memory

_encode_json_line = partial(orjson.dumps, option=orjson.OPT_APPEND_NEWLINE)


def iterate_chunks[T](values: Iterable[T]) -> Iterator[tuple[T, ...]]:
    """Return `values` in consecutive chunks of at most `OUTPUT_CHUNK_SIZE`."""
    return batched(values, OUTPUT_CHUNK_SIZE, strict=False)


def encode_json(value: object) -> str:
    """Return `value` as strict JSON in ASCII. An infinity or a NaN is null."""
    try:
        text = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY).decode()
        if text.isascii():
            return text
    except TypeError:  # orjson rejects a lone surrogate, and very deep nesting
        text = json.dumps(value)
    return json.dumps(json.loads(text, parse_constant=lambda _: None))


def write_json_lines(values: Iterable[object]) -> None:
    """Write each of `values` to standard output as a line of JSON, in the form of `encode_json`."""
    for chunk in iterate_chunks(values):
        try:
            buffer = io.BytesIO()  # `join` would hold every line, each with kilobytes of spare capacity
            buffer.writelines(map(_encode_json_line, chunk))
            text = buffer.getvalue().decode("ascii")
        except TypeError, UnicodeDecodeError:
            text = "".join(encode_json(value) + "\n" for value in chunk)
        sys.stdout.write(text)


def format_numeric_rows(rows: Sequence[Sequence[object]]) -> list[str]:
    """Return a CSV line without its newline for each of `rows`, whose cells must be numbers or None."""
    encoded = orjson.dumps(rows, option=orjson.OPT_SERIALIZE_NUMPY)  # such as [[1.0,null],[2.0,3.0]]
    return encoded[2:-2].decode().replace("null", "").split("],[")
