"""Model files: planppl's JSON format, and `.psdd` text with a JSON header in its first comment.

Model files and saved states contain the keys that this module spells out, so they must not change within a
format version. `docs/psdd.md` specifies the format.
"""

import json
import os
from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np

from planppl.diagnostics import Source, Span
from planppl.psdd.circuits.circuit import Circuit, FloatArray
from planppl.psdd.dimacs import FilePath, iterate_records, make_malformed_file_error
from planppl.psdd.formats.psdd_text import format_circuit_lines, parse_circuit
from planppl.psdd.formats.validation import InvalidModelError, ValidatingCircuitBuilder
from planppl.psdd.formula import MAX_VARIABLES
from planppl.support.files import write_atomically

type JsonObject = dict[str, object]

FORMAT_NAME = "planppl-psdd"
FORMAT_VERSION = 1
HEADER_COMMENT_PREFIX = "c planppl-psdd "  # precedes the JSON header in a `.psdd` file
LOG_WEIGHT_SUM_TOLERANCE = 1e-9  # allows only rounding error, since JSON keeps every digit of a weight


class ModelRecord(NamedTuple):
    """The content of a model file. `Psdd` documents the fields."""

    circuits: tuple[Circuit, ...]
    log_weights: FloatArray
    names: tuple[str, ...] | None
    has_shared_support: bool
    learned: Mapping[str, object]


def write_model_file(record: ModelRecord, path: FilePath) -> None:
    """Write `record` atomically: as text if it has one circuit and `path` ends in `.psdd`, else as JSON."""
    if len(record.circuits) == 1 and os.fspath(path).lower().endswith(".psdd"):
        header_line = HEADER_COMMENT_PREFIX + json.dumps(_encode_header(record))
        text = "\n".join([header_line, *format_circuit_lines(record.circuits[0])])
    else:
        text = format_json(record)
    write_atomically(path, text.encode() + b"\n")


def format_json(record: ModelRecord) -> str:
    """Return `record` in the JSON format, on one line."""
    document = _encode_header(record) | {
        "one_support": record.has_shared_support,
        "log_weights": record.log_weights.tolist(),
        "circuits": [_encode_circuit(circuit) for circuit in record.circuits],
    }
    return json.dumps(document, separators=(",", ":"))


def _encode_header(record: ModelRecord) -> JsonObject:
    return {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        "variables": record.circuits[0].variable_count,
        "names": record.names,
        "learned": dict(record.learned),
    }


def _encode_circuit(circuit: Circuit) -> JsonObject:
    return {
        "widths": circuit.widths[circuit.true_node + 1 :].tolist(),
        "primes": circuit.primes.tolist(),
        "subs": circuit.subs.tolist(),
        "log_theta": circuit.log_theta.tolist(),
    }


def parse_model(source: Source) -> ModelRecord:
    """Return the validated model in `source`, which is JSON or `.psdd` text."""
    try:
        if source.text.lstrip().startswith("{"):
            document = _parse_header(source.text)
            return _apply_header(_decode_ensemble(document), document)
        return _parse_text_model(source)
    except InvalidModelError as error:
        # The span has no text, because the diagnostic would quote the entire JSON line.
        raise make_malformed_file_error(str(error), Span(source._replace(text=""), 1)) from None


def _parse_text_model(source: Source) -> ModelRecord:
    first_record = next(iterate_records(source), None)
    if first_record is None or first_record.tag != "psdd":
        message = "expected a model that planppl saved, or a .psdd, .sdd or .cnf file"
        raise make_malformed_file_error(message, first_record.span if first_record else Span(source, 1))
    header = None
    if source.text.startswith(HEADER_COMMENT_PREFIX):
        header = _parse_header(source.text.partition("\n")[0].removeprefix(HEADER_COMMENT_PREFIX))
    record = ModelRecord(
        (parse_circuit(source),), np.zeros(1), names=None, has_shared_support=True, learned={}
    )
    return record if header is None else _apply_header(record, header)


def _parse_header(text: str) -> JsonObject:
    """Return the JSON object in `text`, after validating its format name, version and variable count."""
    try:
        header = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidModelError(f"the model is not valid JSON: {error}") from None
    if not isinstance(header, dict) or header.get("format") != FORMAT_NAME:
        raise InvalidModelError(f'this is not a planppl model: the field `format` must be "{FORMAT_NAME}"')
    if (version := _get_field(header, "version", int)) != FORMAT_VERSION:
        raise InvalidModelError(
            f"the model has format version {version}, but this planppl reads version {FORMAT_VERSION}"
        )
    if not 1 <= (variable_count := _get_field(header, "variables", int)) <= MAX_VARIABLES:
        raise InvalidModelError(
            f"the field `variables` must be from 1 to {MAX_VARIABLES:,}, got {variable_count}"
        )
    return header


def _apply_header(record: ModelRecord, header: JsonObject) -> ModelRecord:
    """Return `record` with the column names and the learner's settings from `header`."""
    names = None if header.get("names") is None else tuple(_get_list_field(header, "names", str))
    variable_count = record.circuits[0].variable_count
    if header["variables"] != variable_count or (names is not None and len(names) != variable_count):
        raise InvalidModelError("the header and the circuit disagree on the number of variables")
    return record._replace(names=names, learned=_get_field(header, "learned", dict))


def _decode_ensemble(document: JsonObject) -> ModelRecord:
    variable_count = _get_field(document, "variables", int)
    circuits = tuple(
        _decode_circuit(fields, variable_count) for fields in _get_list_field(document, "circuits", dict)
    )
    log_weights = np.array(_get_list_field(document, "log_weights", float))
    if len(log_weights) != len(circuits) or not np.isfinite(log_weights).all():
        raise InvalidModelError("each circuit must have one finite log-weight")
    if abs(np.logaddexp.reduce(log_weights)) > LOG_WEIGHT_SUM_TOLERANCE:
        raise InvalidModelError("the circuits' weights do not sum to 1")
    has_shared_support = _get_field(document, "one_support", bool)
    return ModelRecord(circuits, log_weights, names=None, has_shared_support=has_shared_support, learned={})


def _decode_circuit(fields: JsonObject, variable_count: int) -> Circuit:
    widths = _get_list_field(fields, "widths", int)
    primes = _get_list_field(fields, "primes", int)
    subs = _get_list_field(fields, "subs", int)
    log_theta = _get_list_field(fields, "log_theta", float)
    if min(widths, default=0) < 1 or not sum(widths) == len(primes) == len(subs) == len(log_theta):
        raise InvalidModelError("a circuit's `widths`, `primes`, `subs` and `log_theta` disagree in length")
    builder = ValidatingCircuitBuilder(variable_count)
    remaining_elements = zip(primes, subs, log_theta, strict=True)
    for node, width in enumerate(widths, builder.true_node + 1):
        elements = list(islice(remaining_elements, width))
        if not all(0 <= prime < node and 0 <= sub < node for prime, sub, _ in elements):
            raise InvalidModelError(f"node {node} has a child that does not precede it")
        builder.add_decision(elements)
    return builder.build_circuit(builder.true_node + len(widths))


def _get_field[ValueT](fields: JsonObject, key: str, value_type: type[ValueT]) -> ValueT:
    """Return `fields[key]`, whose type must be exactly `value_type`, so that a bool is not an int."""
    value = fields.get(key)
    if type(value) is not value_type:
        raise _make_field_error(key)
    return value


def _get_list_field[ItemT](fields: JsonObject, key: str, item_type: type[ItemT]) -> list[ItemT]:
    """Return `fields[key]`, which must be a list of items whose type is exactly `item_type`."""
    items = _get_field(fields, key, list)
    if item_type is float:  # tools that rewrite JSON turn 0.0 into 0
        items = [float(item) if type(item) is int and abs(item) < 2**53 else item for item in items]
    if set(map(type, items)) - {item_type}:
        raise _make_field_error(key)
    return items


def _make_field_error(key: str) -> InvalidModelError:
    return InvalidModelError(f"the field `{key}` is missing or has the wrong type")
