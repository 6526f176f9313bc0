"""Reads the bytes of a file or a stream, which may be gzipped, and decodes them to text."""

import codecs
import contextlib
import io
import unicodedata
from collections.abc import Iterable, Iterator
from typing import IO, Any
lazy import gzip
lazy import zlib

lazy from bs4 import UnicodeDammit

from planppl.data.formats import limits
from planppl.data.formats.limits import make_file_error

CHUNK_SIZE = 2**18  # bytes or characters parsed at once; more amortize the calls, and take more memory

_GZIP_FIRST_BYTE = b"\x1f"
# The last encoding accepts any bytes, so Beautiful Soup never guesses with another package, and never
# replaces a byte. That result is rejected.
_ENCODINGS = ("utf-8", "windows-1252", "iso-8859-1")
_ENCODING_ADVICE = "name its encoding, as in `--encoding shift_jis`, or save it as UTF-8"


def read_bytes(file_name: str) -> bytes:
    """Return the decompressed contents of the file `file_name`."""
    with _translate_read_errors(file_name), open(file_name, "rb") as file:
        reader = _open_decompressed(file)
        contents = io.BytesIO()
        while block := reader.read(2**22):
            limits.check_byte_count(file_name, contents.tell() + len(block))
            contents.write(block)
    return contents.getvalue()


def read_blocks(file: IO[bytes], file_name: str) -> Iterator[bytes]:
    """Yield the decompressed contents of `file` as they arrive, without waiting for a block to fill."""
    with _translate_read_errors(file_name):
        reader = _open_decompressed(file)
        while block := reader.read1(CHUNK_SIZE):
            yield block


@contextlib.contextmanager
def _translate_read_errors(file_name: str) -> Iterator[None]:
    """Turn the exceptions of I/O and decompression into a `cannot-read` error at `file_name`."""
    try:
        yield
    except (OSError, EOFError, ValueError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise make_file_error("cannot-read", f"cannot read the data: {reason}", file_name) from None


def _open_decompressed(file: Any) -> io.BufferedIOBase:
    """Return a buffered reader of any binary `file`, which decompresses it if it is gzipped."""
    reader = file if hasattr(file, "peek") else io.BufferedReader(file)
    return gzip.GzipFile(fileobj=reader) if reader.peek(1).startswith(_GZIP_FIRST_BYTE) else reader


def decode_text(file_name: str, data: bytes, encoding: str | None) -> str:
    """Return `data` as text in Unicode's composed form, in which every line ends with a line feed.

    Raise `bad-encoding` if it is not in `encoding` or, without that, in one of the default encodings.
    """
    if encoding is not None or data.isascii():  # ASCII avoids the import of Beautiful Soup
        with _translate_decoding_errors(file_name, encoding):
            text = data.decode(encoding or "ascii")
    else:
        decoded = UnicodeDammit(data, user_encodings=_ENCODINGS)
        if decoded.original_encoding == _ENCODINGS[-1]:
            message = f"this file is not in UTF-8 or Windows-1252: {_ENCODING_ADVICE}"
            raise make_file_error("bad-encoding", message, file_name)
        text = decoded.unicode_markup or ""
    if "\0" in text:
        message = "text cannot have a NUL character: save this file as CSV in UTF-8, or give its `--encoding`"
        raise make_file_error("bad-encoding", message, file_name, text.count("\n", 0, text.index("\0")) + 1)
    text = unicodedata.normalize("NFC", text.removeprefix("\ufeff"))
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text if text.endswith("\n") else text + "\n"


@contextlib.contextmanager
def _translate_decoding_errors(file_name: str, encoding: str | None) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        message = f"this file is not in the encoding `{encoding}`: correct `--encoding` ({error})"
        raise make_file_error("bad-encoding", message, file_name) from None


def decode_line_chunks(file_name: str, blocks: Iterable[bytes], encoding: str | None) -> Iterator[str]:
    """Yield the `decode_text` of `blocks`, in chunks of complete lines."""
    if encoding is not None:  # a line feed is one byte only after the conversion
        blocks = (text.encode(errors="surrogatepass") for text in codecs.iterdecode(blocks, encoding))
    line_encoding = encoding and "utf-8"
    incomplete_line = b""
    with _translate_decoding_errors(file_name, encoding):
        for block in blocks:
            lines, line_feed, incomplete_line = (incomplete_line + block).rpartition(b"\n")
            limits.check_line_length(file_name, len(incomplete_line))
            if line_feed:
                yield decode_text(file_name, lines + line_feed, line_encoding)
    if incomplete_line:
        yield decode_text(file_name, incomplete_line, line_encoding)


def split_into_chunks(file_name: str, text: str, start: int, stop: int) -> Iterator[str]:
    """Yield `text[start:stop]`, which ends with a line feed, in chunks of complete lines."""
    while start < stop:
        end = text.find("\n", start + CHUNK_SIZE, stop) + 1 or stop
        limits.check_line_length(file_name, end - start - CHUNK_SIZE)
        yield text[start:end]
        start = end
