"""Renders a diagnostic in the human format: its message, underlined source lines, cause and fix.

The gutter is the margin on the left of the source lines, which holds their line numbers.
"""

import itertools
import textwrap
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

from rich.cells import cell_len
from rich.text import Text

from planppl.cli.output.terminal import TerminalRenderer, make_literal_text
from planppl.diagnostics import Diagnostic, Fix, Source, Span
from planppl.diagnostics.escaping import escape_unprintable
from planppl.diagnostics.fixes import apply_edits, group_edits_by_source
from planppl.diagnostics.formats import format_fix_help, format_location

SEVERITY_STYLES = frozendict(error="bold red", warning="bold yellow")
GUTTER_STYLE = "bold blue"
MIN_GUTTER_WIDTH = 2  # digits
CAUSE_WRAP_WIDTH = 84  # characters
CONTEXT_LENGTH = 80  # characters that are shown before, inside and after a span on a very long line


class _Underline(NamedTuple):
    """A span to underline with `character`, and the message that follows the underline."""

    span: Span
    message: str
    character: str
    style: str


def render_diagnostic(diagnostic: Diagnostic, file: IO[str]) -> None:
    """Write `diagnostic` to `file`, followed by a blank line."""
    TerminalRenderer(file).print(Text("\n").join(_render_lines(diagnostic)), soft_wrap=True, end="\n\n")


def _render_lines(diagnostic: Diagnostic) -> Iterator[Text]:
    severity_style = SEVERITY_STYLES.get(diagnostic.severity, GUTTER_STYLE)
    heading = make_literal_text(f"{diagnostic.severity}[{diagnostic.code}]", severity_style)
    yield heading + make_literal_text(f": {diagnostic.message}", "bold")

    underlines = []
    if diagnostic.span:
        underlines.append(_Underline(diagnostic.span, diagnostic.label, "^", severity_style))
    underlines += [_Underline(span, message, "-", GUTTER_STYLE) for span, message in diagnostic.related]
    spans = [underline.span for underline in underlines]
    sources = list(dict.fromkeys(span.source for span in spans))
    if diagnostic.fix:
        spans += [edit.span for edit in diagnostic.fix.edits]
    margin = " " * max([MIN_GUTTER_WIDTH, *(len(str(span.line)) for span in spans)])

    for source in sources:
        source_underlines = [underline for underline in underlines if underline.span.source == source]
        yield from _render_excerpt(source, source_underlines, margin)
    if diagnostic.cause:
        if underlines:
            yield _render_gutter_line(f"{margin} |")
        cause = f"cause: {escape_unprintable(diagnostic.cause)}"
        for index, line in enumerate(textwrap.wrap(cause, CAUSE_WRAP_WIDTH, break_on_hyphens=False)):
            yield _render_gutter_line(f"{margin} = " if index == 0 else f"{margin}   ", line)
    if diagnostic.fix:
        help_text = make_literal_text(f": {format_fix_help(diagnostic.fix)}")
        yield make_literal_text("help", "bold green") + help_text
        yield from _render_diff(diagnostic.fix, sources[0] if sources else None, margin)


def _render_gutter_line(gutter: str, text: str = "", style: str = "") -> Text:
    return make_literal_text(gutter, GUTTER_STYLE) + make_literal_text(text, style)


def _render_excerpt(source: Source, underlines: Sequence[_Underline], margin: str) -> Iterator[Text]:
    """Yield the lines of `source` that have `underlines`, or only their locations if it lacks the text."""
    lines = source.text.split("\n") if source.text else []
    visible = [underline for underline in underlines if 0 < underline.span.line <= len(lines)]
    if not visible:
        for underline in underlines:
            suffix = f": {underline.message}" if underline.message else ""
            yield _render_gutter_line(f"{margin}--> ", format_location(underline.span) + suffix)
        return

    yield _render_gutter_line(f"{margin}--> ", format_location(visible[0].span))
    yield _render_gutter_line(f"{margin} |")
    visible.sort(key=lambda underline: underline.span.line)
    previous_line_number = None
    for line_number, line_underlines in itertools.groupby(visible, lambda underline: underline.span.line):
        if previous_line_number and line_number > previous_line_number + 1:
            yield _render_gutter_line("...")
        previous_line_number = line_number
        previous_code = None
        for underline in line_underlines:
            before, inside, after = _split_line(lines[line_number - 1], underline.span)
            code = before + inside + after
            if code != previous_code:  # a long line is truncated differently for each span
                yield _render_gutter_line(f"{line_number:>{len(margin)}} | ", code.rstrip())
            previous_code = code
            marker = " " * cell_len(before) + underline.character * max(cell_len(inside), 1)
            annotation = f"{marker} {underline.message}".rstrip()
            yield _render_gutter_line(f"{margin} | ", annotation, underline.style)


def _split_line(line: str, span: Span) -> tuple[str, str, str]:
    """Return the displayed text of `line` before, inside and after `span`."""
    start = span.column - 1 if span.column else len(line) - len(line.lstrip())
    end = max(span.end_column - 1, start) if span.column and span.end_line == span.line else len(line)
    before, inside, after = line[:start], line[start:end], line[end:]
    if len(line) > 3 * CONTEXT_LENGTH:
        if len(before) > CONTEXT_LENGTH:
            before = "..." + before[-CONTEXT_LENGTH:]
        after = inside[CONTEXT_LENGTH:] + after
        inside = inside[:CONTEXT_LENGTH]
        if len(after) > CONTEXT_LENGTH:
            after = after[:CONTEXT_LENGTH] + "..."
    return _escape_code(before), _escape_code(inside), _escape_code(after)


def _escape_code(code: str) -> str:
    return escape_unprintable(code.replace("\t", "    "))


def _render_diff(fix: Fix, primary_source: Source | None, margin: str) -> Iterator[Text]:
    """Yield the lines that `fix` removes and adds. A file other than `primary_source` is named first."""
    for source, edits in group_edits_by_source(fix).items():
        if source != primary_source:
            yield _render_gutter_line(f"{margin}--> ", source.name)
        yield _render_gutter_line(f"{margin} |")
        old_lines = source.text.split("\n")
        edits.sort(key=lambda edit: edit.span.line)
        for first_line, grouped_edits in itertools.groupby(edits, lambda edit: edit.span.line):
            line_edits = list(grouped_edits)
            last_line = max(edit.span.end_line for edit in line_edits)
            new_lines = apply_edits("\n".join(old_lines[:last_line]), line_edits).split("\n")
            removed = ("-", "red", old_lines[first_line - 1 : last_line])
            added = ("+", "green", new_lines[first_line - 1 :])
            for sign, style, lines in removed, added:
                for line_number, line in enumerate(lines, first_line):
                    gutter = f"{line_number:>{len(margin)}} "
                    yield _render_gutter_line(gutter, f"{sign} {_escape_code(line)}", style)
