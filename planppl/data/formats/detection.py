"""Identifies the format of a file by its signature and its name."""

import re
from typing import Literal

from planppl.data.formats.limits import make_file_error

type FileFormat = Literal["csv", "jsonl", "parquet", "xlsx"]

SIGNATURE_BYTES = 256  # at the start of a file, that identify its format

_ZIP_SIGNATURE = b"PK\x03\x04"
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz")
_JSON_START = rb'(?:\xef\xbb\xbf)?\s*(?:\{\s*"|\[\s*(?:\{|\[|-?[0-9.]+\s*,))'
# The pattern at the start of each format that is recognized but not read.
_UNSUPPORTED_FORMATS = frozendict(
    {
        "a legacy Excel workbook (.xls), or an encrypted one": rb"\xd0\xcf\x11\xe0",
        "an OpenDocument spreadsheet (.ods)": rb"PK\x03\x04.{26}mimetypeapplication/vnd\.oasis",
        "an Arrow or Feather file": rb"ARROW1|FEA1|\xff\xff\xff\xff..\x00\x00",
        "an ORC file": rb"ORC[\x00-\x08\x0a-\x1f]",
        "an Avro file": rb"Obj\x01",
        "an HDF5 or NetCDF file": rb"\x89HDF|CDF[\x01\x02\x05]",
        "an SQLite database": rb"SQLite format 3\x00",
        "a NumPy array file": rb"\x93NUMPY",
        "a Python pickle": rb"\x80[\x02-\x05]",
        "an R data file": rb"RDX[23]\n|X\n\x00\x00\x00",
        "a MATLAB file": rb"MATLAB [0-9.]+ MAT-file",
        "a Stata file": rb"<stata_dta>|[\x71-\x73][\x01\x02]\x01\x00",
        "an SPSS file": rb"\$FL[23]",
        "a SAS file": rb"\x00{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}",
        "a PDF document": rb"%PDF-",
        "an image": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a",
        "an HTML or XML document": rb"(?i:(?:\xef\xbb\xbf)?\s*<(?:\?xml|!doctype|html|table))",
        "a bzip2 archive": rb"BZh[1-9]1AY",
        "an xz archive": rb"\xfd7zXZ",
        "a Zstandard archive": rb"\x28\xb5\x2f\xfd",
        "a 7-Zip archive": rb"7z\xbc\xaf",
    }
)
_ADVICE = "save the table as CSV, JSON Lines, Parquet or .xlsx"


def detect_format(file_name: str, head: bytes, input_format: str | None) -> FileFormat:
    """Return the format of the file `file_name`, which starts with `head`. Raise `bad-format` if it has none.

    `input_format`, if given, selects among the text formats.
    """
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    # Every signature of a format that is not read has a control character, or starts with a symbol.
    if not head[:1].isalnum() or b"\0" in head or not head.isascii():
        for description, pattern in _UNSUPPORTED_FORMATS.items():
            if re.match(pattern, head, re.DOTALL):
                raise make_file_error("bad-format", f"this is {description}: {_ADVICE}", file_name)
    if head.startswith(_ZIP_SIGNATURE):
        return "xlsx"
    if input_format == "jsonl" or (input_format is None and file_name.lower().endswith(_JSON_LINES_SUFFIXES)):
        return "jsonl"
    if input_format is None and not head[:1].isalnum() and re.match(_JSON_START, head):
        message = (
            "this is JSON, not delimited text: for one object on each line, name the file .jsonl or pass "
            "`--input-format jsonl`"
        )
        raise make_file_error("bad-format", message, file_name)
    if head and file_name.lower().endswith(".parquet"):
        raise make_file_error("bad-format", "this file does not start as a Parquet file does", file_name)
    return "csv"
