"""Styled output through Rich. All text passes through `make_literal_text`, so none is read as markup."""

from collections.abc import Iterable, Mapping, Sequence
from typing import IO

from rich.console import Console
from rich.text import Text
lazy from rich.box import SIMPLE_HEAD
lazy from rich.table import Table

from planppl.diagnostics.escaping import escape_unprintable

NON_TERMINAL_WIDTH = 110  # characters, for a file or a pipe


class TerminalRenderer(Console):
    """A Rich console that writes lines, tables and fields of literal text."""

    def __init__(self, file: IO[str]) -> None:
        width = None if file.isatty() else NON_TERMINAL_WIDTH
        super().__init__(file=file, width=width, markup=False, emoji=False, highlight=False)

    def on_broken_pipe(self) -> None:
        """Raise instead of exiting, as Rich would, so that `main` chooses the exit status."""
        raise BrokenPipeError

    def write_line(self, text: str = "", style: str = "") -> None:
        """Write `text` in the Rich `style`, without wrapping it."""
        self.print(make_literal_text(text, style), soft_wrap=True)

    def write_table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """Write `rows` under `header`, with all columns but the first right-aligned. A row may be short."""
        table = Table(box=SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for index, name in enumerate(header):
            table.add_column(make_literal_text(name), justify="right" if index else "left", overflow="fold")
        for row in rows:
            table.add_row(*map(make_literal_text, row))
        self.print(table)

    def write_fields(self, fields: Mapping[str, str]) -> None:
        """Write a line for each name and value in `fields`, with the values aligned."""
        name_width = max(map(len, fields), default=0)
        for name, value in fields.items():
            label = make_literal_text(name.ljust(name_width + 2), "bold")
            self.print(label + make_literal_text(value), soft_wrap=True)


def make_literal_text(text: str, style: str = "") -> Text:
    """Return `text` in the Rich `style`, with its control characters escaped and no markup parsed."""
    return Text.assemble((escape_unprintable(text), style))
