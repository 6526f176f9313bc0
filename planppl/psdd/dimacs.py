"""Tokenization of DIMACS-style files (`.cnf`, `.sdd`, `.psdd`, `.vtree`), with located errors.

A record is a line that is neither blank nor a comment. Its first field is its tag. Files number variables
from 1, and write a negative literal with a minus sign.
"""

import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from planppl.diagnostics import Error, Source, Span, make_error
from planppl.psdd.formula import MAX_VARIABLES

type FilePath = str | os.PathLike[str]

MAX_FILE_CHARACTERS = 2**28  # bounds the memory that reading a file takes
MAX_FILE_LINES = 2_100_000  # enough for a circuit of `MAX_CIRCUIT_ELEMENTS` elements and its literals


def make_malformed_file_error(message: str, span: Span) -> Error:
    """Return a `malformed-file` error at `span`."""
    return make_error("malformed-file", message, span)


def read_circuit_source(path: FilePath) -> Source:
    """Return the text of the model or constraint file at `path`. Raise if it is unreadable or too large."""
    file_name = os.fspath(path)
    file_span = Span(Source(file_name), 0)
    try:
        with open(file_name, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_FILE_CHARACTERS + 1)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise make_error("cannot-read", f"cannot read the file: {reason}", file_span) from None
    if len(text) > MAX_FILE_CHARACTERS or text.count("\n") > MAX_FILE_LINES:
        message = f"a circuit file is limited to {MAX_FILE_CHARACTERS >> 20} MiB and {MAX_FILE_LINES:,} lines"
        raise make_error("too-large", message, file_span)
    return Source(file_name, text)


class DimacsRecord(NamedTuple):
    """One line, split at whitespace. Its methods raise a `malformed-file` error at `span`."""

    fields: list[str]
    span: Span

    @property
    def tag(self) -> str:
        return self.fields[0]

    def make_error(self, message: str) -> Error:
        """Return a `malformed-file` error at this line."""
        return make_malformed_file_error(message, self.span)

    def require_field_count(self, field_count: int, syntax: str) -> None:
        """Raise unless there are `field_count` fields. The message quotes `syntax`."""
        if len(self.fields) != field_count:
            raise self.make_error(f"expected {field_count} fields ({syntax}), got {len(self.fields)}")

    def parse_integer(self, index: int) -> int:
        """Return field `index` as an integer."""
        try:
            return int(self.fields[index])
        except IndexError:
            raise self.make_error(f"expected at least {index + 1} fields, got {len(self.fields)}") from None
        except ValueError:
            raise self.make_error(f"expected an integer, got {self.fields[index][:40]!r}") from None

    def parse_float(self, index: int) -> float:
        """Return field `index`, which must exist, as a float."""
        try:
            return float(self.fields[index])
        except ValueError:
            raise self.make_error(f"expected a number, got {self.fields[index][:40]!r}") from None

    def parse_literal(self, index: int) -> tuple[int, bool]:
        """Return the zero-based variable of the literal in field `index`, and whether it is positive."""
        literal = self.parse_integer(index)
        if not 1 <= abs(literal) <= MAX_VARIABLES:
            raise self.make_error(
                f"variables are numbered from 1 to at most {MAX_VARIABLES:,}, got {literal}"
            )
        return abs(literal) - 1, literal > 0

    def parse_variable(self, index: int) -> int:
        """Return the zero-based variable in field `index`, which must not be negated."""
        variable, is_positive = self.parse_literal(index)
        if not is_positive:
            raise self.make_error(f"expected a variable, got the literal {self.fields[index]}")
        return variable

    def parse_new_node_id(self, nodes_by_id: Mapping[int, object]) -> int:
        """Return the node id that this record defines, which must not be in `nodes_by_id`."""
        node_id = self.parse_integer(1)
        if node_id in nodes_by_id:
            raise self.make_error(f"node {self.fields[1]} is defined twice")
        return node_id

    def resolve_child[NodeT](self, index: int, nodes_by_id: Mapping[int, NodeT]) -> NodeT:
        """Return the entry of `nodes_by_id` for the node id in field `index`."""
        node_id = self.parse_integer(index)
        if node_id not in nodes_by_id:
            raise self.make_error(f"node {self.fields[index]} is used before it is defined")
        return nodes_by_id[node_id]


def iterate_records(source: Source) -> Iterator[DimacsRecord]:
    """Yield each line of `source` that is neither blank nor a comment."""
    for line_number, line in enumerate(source.text.split("\n"), 1):
        fields = line.split()
        if fields and not fields[0].startswith("c"):
            yield DimacsRecord(fields, Span(source, line_number))


def read_node_records(source: Source, header_tag: str) -> list[DimacsRecord]:
    """Return the records of `source` after the header `header_tag COUNT`. There is at least one.

    `COUNT` is ignored, because it is often wrong in files from other tools.
    """
    records = list(iterate_records(source))
    if not records or records[0].tag != header_tag:
        span = records[0].span if records else Span(source, 0)
        raise make_malformed_file_error(f"expected the header `{header_tag} COUNT`", span)
    if len(records) == 1:
        raise records[0].make_error("the file has no nodes")
    return records[1:]
