"""One table in many file formats, and helpers that read file contents as a stream."""

import gzip
import io

from planppl.data.reading import stream_rows

CLEAN_CSV = "day,place,flow\n2024-03-01,Zürich,1.5\n2024-03-02,Bern,\n2024-03-03,Zürich,-1234.25\n"
CLEAN_COLUMN_NAMES = ("day", "place", "flow")
CLEAN_ROWS = [("2024-03-01", "Zürich", 1.5), ("2024-03-02", "Bern", None), ("2024-03-03", "Zürich", -1234.25)]
EUROPEAN_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",")

# By description: the same table, as programs and people save it.
FILE_VARIANTS = {
    "clean": CLEAN_CSV,
    "byte-order mark": "\ufeff" + CLEAN_CSV,
    "Windows line ends": CLEAN_CSV.replace("\n", "\r\n"),
    "doubled carriage returns": CLEAN_CSV.replace("\n", "\r\r\n"),
    "old Mac line ends": CLEAN_CSV.replace("\n", "\r"),
    "no final newline": CLEAN_CSV.rstrip(),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "bars": CLEAN_CSV.replace(",", "|"),
    "semicolons": CLEAN_CSV.replace(",", ";"),
    "decimal commas": EUROPEAN_CSV,
    "tabs and decimal commas": EUROPEAN_CSV.replace(";", "\t"),
    "points for thousands": EUROPEAN_CSV.replace("1234", "1.234"),
    "spaces for thousands": EUROPEAN_CSV.replace("1234", "1\N{NO-BREAK SPACE}234"),
    "commas for thousands": CLEAN_CSV.replace("-1234.25", '"-1,234.25"'),
    "quoted decimal commas": CLEAN_CSV.replace("1.5", '"1,5"').replace("-1234.25", '"-1234,25"'),
    "Excel's separator line": "sep=;\n" + EUROPEAN_CSV,
    "spaces after commas": CLEAN_CSV.replace(",", ", "),
    "spaces around commas": CLEAN_CSV.replace(",", " , "),
    "quoted cells": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN_CSV.splitlines()),
    "title": "River flows\n" + CLEAN_CSV,
    "titles and a blank": "River flows\nExported on 1 May, 2024\n\n" + CLEAN_CSV,
    "padded title": "River flows,,\n,,\n" + CLEAN_CSV,
    "title as wide as the table": "Flows of rivers, by day, in Switzerland\n" + CLEAN_CSV,
    "title with commas above semicolons": "Flows, daily\n" + EUROPEAN_CSV,
    "headings over groups of columns": "where,,what\n" + CLEAN_CSV,
    "comments": "# made by a logger\n# a,b,c\n" + CLEAN_CSV,
    "blank rows": "\n" + CLEAN_CSV.replace("\n", "\n\n") + "  \n",
    "trailing delimiters": CLEAN_CSV.replace("\n", ",\n"),
    "trailing delimiters below the header": CLEAN_CSV.replace("\n", ",\n").replace("flow,", "flow"),
    "trailing delimiter in the header": CLEAN_CSV.replace("flow", "flow,"),
    "empty first column": "".join("," + line for line in CLEAN_CSV.splitlines(True)),
    "spaces": CLEAN_CSV.replace("Bern,", "Bern,NA").replace(",", " "),
    "aligned with spaces": CLEAN_CSV.replace("Bern,", "Bern,NA").replace(",", "   ").replace("\n", " \n  "),
    "minus sign": CLEAN_CSV.replace("-1234", "\N{MINUS SIGN}1234"),
    "exponents": CLEAN_CSV.replace("1.5", "+15E-1"),
    **{
        marker: CLEAN_CSV.replace("Bern,", "Bern," + marker)
        for marker in ["NA", "NaN", "nan", "null", "#N/A", " "]
    },
    "gzip": gzip.compress(CLEAN_CSV.encode()),
    "Windows-1252": CLEAN_CSV.encode("cp1252"),
    "UTF-16": CLEAN_CSV.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "big-endian UTF-16": ("\ufeff" + CLEAN_CSV).encode("utf-16-be"),
}


def encode_content(content):
    """Return `content`, a string or bytes, as bytes."""
    return content.encode() if isinstance(content, str) else content


class SingleByteReader(io.RawIOBase):
    """A pipe that delivers one byte of `content` for each read."""

    def __init__(self, content):
        self._source = io.BytesIO(encode_content(content))

    def readable(self):
        return True

    def readinto(self, buffer):
        return self._source.readinto(memoryview(buffer)[:1])


def read_streamed_rows(file):
    """Return the rows of all the batches that `stream_rows` reads from `file`."""
    return [*batch.to_rows() for batch in stream_rows(file)]
