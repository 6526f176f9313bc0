"""`planppl simulate`: samples a data set from the model, as CSV that `run` reads."""

import io
import os
import sys
from argparse import ArgumentParser, Namespace
from typing import TextIO

lazy import numpy as np

import planppl
from planppl.cli.options import (
    READ_OPTION_NAMES,
    add_program_argument,
    add_shared_options,
    extract_api_options,
    make_integer_parser,
)
from planppl.diagnostics import make_error
from planppl.support.files import require_distinct_from_inputs, require_writable, write_atomically, write_csv
lazy from planppl.cli.output.encoding import OUTPUT_CHUNK_SIZE, format_numeric_rows
lazy from planppl.data.table import Table


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the arguments of `simulate` on `parser`."""
    add_program_argument(parser)
    parser.add_argument(
        "--steps",
        type=make_integer_parser(0),
        default=100,
        metavar="T",
        help="the number of rows (default: 100)",
    )
    parser.add_argument(
        "--data", metavar="FILE", help="a table of the columns that the model reads but does not observe"
    )
    parser.add_argument(
        "--replicates",
        type=make_integer_parser(1),
        metavar="N",
        help="simulate N data sets, which the last column, `replicate`, numbers from 0",
    )
    parser.add_argument(
        "--truth", metavar="FILE", help="write the values that the model returned to this CSV file"
    )
    add_shared_options(parser, "seed", "arg", "model", *READ_OPTION_NAMES)
    parser.add_argument("--out", metavar="FILE", help="the output file (default: standard output)")


def run_command(arguments: Namespace) -> int:
    """Write a data set sampled from the program in `arguments`, and return the exit status."""
    if arguments.out:
        require_distinct_from_inputs(arguments.out, [arguments.file, arguments.data])
        if arguments.truth and os.path.realpath(arguments.truth) == os.path.realpath(arguments.out):
            raise make_error("cannot-write", "`--out` and `--truth` must be different files")
        require_writable(arguments.out)
    table = planppl.load(arguments.file).simulate_table(**extract_api_options(arguments, "out"))
    if arguments.out:
        buffer = io.StringIO()
        _write_table(buffer, table)
        write_atomically(arguments.out, buffer.getvalue().encode())
    else:
        _write_table(sys.stdout, table)
    return 0


def _write_table(file: TextIO, table: Table) -> None:
    write_csv(file, [table.column_names])
    for start in range(0, len(table), OUTPUT_CHUNK_SIZE):
        chunk = table.select_rows(slice(start, start + OUTPUT_CHUNK_SIZE))
        rows = list(zip(*map(chunk.get_column, range(chunk.column_count)), strict=True))
        if chunk.is_text.any() or not np.isfinite(chunk.values).all():
            write_csv(file, rows)
        else:  # the fast path, for finite numbers
            file.write("\n".join(format_numeric_rows(rows)) + "\n")
