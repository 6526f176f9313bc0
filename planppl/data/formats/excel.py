"""Converts an Excel workbook to delimited text, so that titles, headers and cells follow the same rules."""

import io
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from planppl.data.formats import limits
from planppl.data.formats.limits import make_file_error
from planppl.support.optional_packages import require_package

MAX_WORKER_BYTES = 2**31  # of address space; a cell of a sheet's rectangle takes 32 bytes, plus its text

_WORKER_PATH = Path(__file__).with_name("excel_worker.py")
_INVALID_WORKBOOK_STATUS = 2  # as in the worker


def convert_workbook(file_name: str, data: bytes) -> bytes:
    """Return the data sheet of the workbook `data` as tab-separated UTF-8, with a line for each row."""
    _check_archive(file_name, data)
    require_package("python_calamine", "an Excel file", extra="formats")
    command = [sys.executable, "-P", str(_WORKER_PATH), str(MAX_WORKER_BYTES)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "RUST_BACKTRACE": "0"}
    with tempfile.TemporaryFile() as workbook, tempfile.TemporaryFile() as messages:
        workbook.write(data)
        workbook.seek(0)
        with subprocess.Popen(
            command, stdin=workbook, stdout=subprocess.PIPE, stderr=messages, env=environment
        ) as worker:
            assert worker.stdout is not None
            text = io.BytesIO()
            try:
                while block := worker.stdout.read(2**20):
                    limits.check_byte_count(file_name, text.tell() + len(block))
                    text.write(block)
                status = worker.wait()
            finally:
                worker.kill()
        messages.seek(0)
        reason = messages.read(2**16).decode(errors="replace").strip().rpartition("\n")[2]
    if status == _INVALID_WORKBOOK_STATUS:
        raise make_file_error("cannot-read", f"cannot read this Excel workbook: {reason}", file_name)
    if status:
        message = (
            f"an Excel sheet is limited to {MAX_WORKER_BYTES >> 30} GiB of memory, for the rectangle around "
            "all its cells: delete any distant cell, or save the table as CSV"
        )
        raise make_file_error("data-too-large", message, file_name)
    return text.getvalue()


def _check_archive(file_name: str, data: bytes) -> None:
    """Raise unless `data` is the ZIP archive of a workbook, and within the limit on its expanded size."""
    try:
        members = zipfile.ZipFile(io.BytesIO(data)).infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        message = f"this ZIP archive or Excel workbook is damaged ({error}): save the table again, or as CSV"
        raise make_file_error("cannot-read", message, file_name) from None
    if not any(member.filename.lower().startswith("xl/workbook") for member in members):
        message = "this is a ZIP archive, but not an Excel workbook: extract the table from it"
        raise make_file_error("bad-format", message, file_name)
    limits.check_byte_count(file_name, sum(member.file_size for member in members))
