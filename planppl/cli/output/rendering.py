"""Human-readable tables and fields. Rich is slow to import, so it is used only on a terminal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import IO, NamedTuple

lazy from rich.cells import cell_len

from planppl.diagnostics.escaping import escape_unprintable
lazy from planppl.cli.output.terminal import TerminalRenderer

# Magnitudes in this range are printed with one decimal, and others with six significant digits.
MIN_FIXED_POINT_MAGNITUDE = 1e5
MAX_FIXED_POINT_MAGNITUDE = 1e12


class TextTable(NamedTuple):
    """The cells of a table. A row may be shorter than `header`."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def measure_width(text: str) -> int:
    """Return the number of columns that `text` fills on a terminal."""
    return len(text) if text.isascii() else cell_len(text)


class PlainTextRenderer:
    """The counterpart of `TerminalRenderer` for a file or a pipe, which has no styles and no width limit."""

    def __init__(self, file: IO[str]) -> None:
        self.file = file

    def write_line(self, text: str = "", style: str = "") -> None:
        """Write `text` with its unprintable characters escaped. `style` is ignored."""
        print(escape_unprintable(text).rstrip(), file=self.file)

    def write_table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """Write `rows` under `header`, with all columns but the first right-aligned. A row may be short."""
        lines = [[*map(escape_unprintable, row), *[""] * (len(header) - len(row))] for row in (header, *rows)]
        widths = [max(map(measure_width, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        for line in lines:
            padding = [" " * (width - measure_width(cell)) for cell, width in zip(line, widths, strict=True)]
            right_aligned = map(str.__add__, padding[1:], line[1:], strict=True)
            self.write_line("   ".join([line[0] + padding[0], *right_aligned]))

    def write_fields(self, fields: Mapping[str, str]) -> None:
        """Write a line for each name and value in `fields`, with the values aligned."""
        name_width = max(map(len, fields), default=0)
        for name, value in fields.items():
            self.write_line(name.ljust(name_width + 2) + value)


def create_renderer(file: IO[str]) -> PlainTextRenderer | TerminalRenderer:
    """Return the renderer that suits `file`."""
    return TerminalRenderer(file) if file.isatty() else PlainTextRenderer(file)


def format_value(value: object) -> str:
    """Return the text of `value` in a table."""
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case float() if MIN_FIXED_POINT_MAGNITUDE <= abs(value) <= MAX_FIXED_POINT_MAGNITUDE:
            return f"{value:.1f}"
        case float():
            return f"{value:.6g}"
        case dict():
            return ", ".join(f"{name}={format_value(item)}" for name, item in value.items())
        case list():
            return ", ".join(map(format_value, value))
        case _:
            return str(value)


def format_plan_fields(plan: Mapping[str, str]) -> dict[str, str]:
    """Return the comma-separated variables of `plan` by choice: "symbolic", "sample", then "dynamic"."""
    choices = sorted(set(plan.values()), reverse=True)
    return {choice: ", ".join(name for name in plan if plan[name] == choice) for choice in choices}
