"""Source text: finding it, reading and decoding it, and locating nodes in it."""

import ast
import os
from pathlib import Path

from planppl.diagnostics import Source, Span, make_error

MAX_SOURCE_BYTES = 2_000_000  # per file; it bounds the time and memory of parsing

LOCATED_NODE_TYPES = (ast.stmt, ast.expr, ast.arg, ast.keyword, ast.alias)  # those that have a position


def get_resource_directory(name: str) -> Path:
    """Return the directory `name`, "grammar" or "stdlib". A checkout has it beside the package, not in it."""
    package_directory = Path(__file__).parent.parent
    installed_directory = package_directory / name
    return installed_directory if installed_directory.is_dir() else package_directory.parent / name


def is_python_file(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` names a Python file, whose models are its functions with `@planppl.model`."""
    return Path(path).suffix == ".py"


def read_source(path: str | os.PathLike[str]) -> Source:
    """Return the normalized program at `path`. Raise `Error` if it is unreadable, too large or not UTF-8."""
    name = os.fspath(path)
    return decode_source(name, read_program_bytes(name, MAX_SOURCE_BYTES + 1))


def read_program_bytes(name: str, max_byte_count: int | None = None) -> bytes:
    """Return the file `name`, or its first `max_byte_count` bytes. Raise `Error` if it is unreadable."""
    try:
        with open(name, "rb") as file:
            return file.read(max_byte_count)
    except (OSError, ValueError) as error:  # `open` raises ValueError for a path that contains a NUL
        reason = error.strerror if isinstance(error, OSError) else error
        raise make_error("cannot-read", f"cannot read the program: {reason}", Span(Source(name), 0)) from None


def decode_source(name: str, content: bytes) -> Source:
    """Return `content` as the normalized source `name`. Raise `Error` if it is too large or not UTF-8."""
    validate_source_size(name, len(content))
    try:
        return normalize_source(Source(name, content.decode("utf-8-sig")))
    except UnicodeDecodeError as error:
        span = Span(Source(name), error.object.count(b"\n", 0, error.start) + 1)
        raise make_error("bad-encoding", "this is not UTF-8 text: save the program as UTF-8", span) from None


def normalize_source(source: Source) -> Source:
    """Return `source` without a byte-order mark, and with a line feed for every line ending."""
    return Source(source.name, source.text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))


def validate_source_size(name: str, size: int) -> None:
    """Raise `Error` if the `size` of the file `name` exceeds `MAX_SOURCE_BYTES`."""
    if size > MAX_SOURCE_BYTES:
        message = f"a program is limited to {MAX_SOURCE_BYTES:,} bytes: move data to a file, for `read_csv`"
        raise make_error("source-too-large", message, Span(Source(name), 0))


def get_node_span(source: Source, node: ast.AST) -> Span:
    """Return the span of `node` in `source`. `node` must be one of `LOCATED_NODE_TYPES`."""
    assert isinstance(node, LOCATED_NODE_TYPES)
    assert node.end_lineno is not None and node.end_col_offset is not None
    return Span(source, node.lineno, node.col_offset + 1, node.end_lineno, node.end_col_offset + 1)


def find_library_module(function_name: str) -> str | None:
    """Return the module of the standard library that defines `function_name`, if one does."""
    paths = sorted(get_resource_directory("stdlib").glob("*.ppl"))
    return next((path.stem for path in paths if f"\ndef {function_name}(" in path.read_text()), None)
