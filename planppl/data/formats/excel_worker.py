"""A script that converts the Excel workbook on its standard input to tab-separated text.

It has a process of its own, with limited memory, because calamine allocates the whole rectangle of a sheet,
copies a shared string into each of its cells, and aborts if memory runs out. A few bytes can thus take
gigabytes. The script imports nothing from planppl, so that it starts quickly.
"""

import contextlib
import csv
import datetime
import io
import sys

from python_calamine import CalamineSheet, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

INVALID_WORKBOOK_STATUS = 2
SHEET_SAMPLE_ROWS = 100  # that are searched for a number or a date


def limit_memory(byte_count: int) -> None:
    """Limit the address space to `byte_count`, where the platform allows it and no lower limit applies."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
        if soft_limit == resource.RLIM_INFINITY or soft_limit > byte_count:
            resource.setrlimit(resource.RLIMIT_AS, (byte_count, hard_limit))


def find_data_sheet(workbook: CalamineWorkbook) -> CalamineSheet:
    """Return the first visible sheet that has a number in two rows, or else the first visible sheet."""
    names = [
        sheet.name
        for sheet in workbook.sheets_metadata
        if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
    ]
    for name in names:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        rows = sheet.to_python(nrows=SHEET_SAMPLE_ROWS)
        if sum(not all(isinstance(cell, str) for cell in row) for row in rows) > 1:
            return sheet
    return workbook.get_sheet_by_name(names[0], load_merged_cells=False)


def format_cell(cell: object) -> object:
    """Return `cell` in the form that the reader of delimited text expects, on one line."""
    if type(cell) is float:
        if cell.is_integer() and abs(cell) < 2**53:
            return int(cell)
        text = repr(cell)
        return text + "0" if text[-4:-3] == "." and "e" not in text else text  # 1.234 could be 1,234
    if type(cell) is str:
        return cell.replace("\r", " ").replace("\n", " ")
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    return cell.value if isinstance(cell, CellError) else cell


def convert_workbook() -> None:
    """Write a line for each row of the data sheet, from the sheet's first row."""
    limit_memory(int(sys.argv[1]))
    output = io.TextIOWrapper(sys.stdout.buffer, "utf-8", newline="")
    try:
        sheet = find_data_sheet(CalamineWorkbook.from_filelike(io.BytesIO(sys.stdin.buffer.read())))
        if sheet.start is not None:
            rows = sheet.iter_rows(preserve_errors=True)
            csv.writer(output, delimiter="\t", lineterminator="\n").writerows(
                map(format_cell, row) for row in rows
            )
    except MemoryError:
        raise
    except BaseException as error:  # a panic in calamine is not an `Exception`
        print(error, file=sys.stderr)
        sys.exit(1 if "limit exceeded" in str(error) else INVALID_WORKBOOK_STATUS)
    output.flush()


if __name__ == "__main__":
    convert_workbook()
