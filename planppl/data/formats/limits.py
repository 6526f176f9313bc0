"""The limits that bound the memory of reading, and the errors that name a file."""

from planppl.diagnostics import Error, Source, Span, make_error

MAX_FILE_BYTES = 2**29  # after decompression
MAX_TABLE_CELLS = 50_000_000  # each item of a list counts as a cell
MAX_LINE_BYTES = 2**24


def make_file_error(code: str, message: str, file_name: str, line: int = 0) -> Error:
    """Return the error `code` at `line` of the file `file_name`, or at the whole file."""
    return make_error(code, message, Span(Source(file_name), line))


def check_byte_count(file_name: str, byte_count: int) -> None:
    """Raise `data-too-large` if `byte_count` exceeds `MAX_FILE_BYTES`."""
    if byte_count > MAX_FILE_BYTES:
        raise _make_size_error(file_name, f"{MAX_FILE_BYTES >> 20} MiB after decompression")


def check_cell_count(file_name: str, cell_count: int) -> None:
    """Raise `data-too-large` if `cell_count` exceeds `MAX_TABLE_CELLS`."""
    if cell_count > MAX_TABLE_CELLS:
        raise _make_size_error(file_name, f"{MAX_TABLE_CELLS:,} cells")


def check_line_length(file_name: str, length: int) -> None:
    """Raise `data-too-large` if `length` exceeds `MAX_LINE_BYTES`."""
    if length > MAX_LINE_BYTES:
        raise make_file_error("data-too-large", f"a line is limited to {MAX_LINE_BYTES >> 20} MiB", file_name)


def _make_size_error(file_name: str, limit: str) -> Error:
    message = f"a data file is limited to {limit}: stream a longer one with `--data -`"
    return make_file_error("data-too-large", message, file_name)
