"""Application of the edits of a fix to a text, and to the bytes of a file."""

import re
from collections.abc import Iterable

from planppl.diagnostics.messages import Edit, Fix, Source, Span, make_error

_BEFORE_LINE_PATTERN = r"^\ufeff?|\r\n|\r|\n"  # each match ends where a line starts


def group_edits_by_source(fix: Fix) -> dict[Source, list[Edit]]:
    """Return the distinct edits of `fix`, by the source that they change."""
    edits_by_source: dict[Source, list[Edit]] = {}
    for edit in dict.fromkeys(fix.edits):
        edits_by_source.setdefault(edit.span.source, []).append(edit)
    return edits_by_source


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    """Apply the disjoint `edits` to `text`, which may have a byte-order mark and any line endings."""
    line_offsets = [match.end() for match in re.finditer(_BEFORE_LINE_PATTERN, text)]
    # Edit from the end, so that the offsets of the remaining edits stay valid.
    for span, replacement in sorted(edits, key=lambda edit: edit.span[1:], reverse=True):
        start = line_offsets[span.line - 1] + span.column - 1
        end = line_offsets[span.end_line - 1] + span.end_column - 1
        text = text[:start] + replacement + text[end:]
    return text


def apply_edits_to_bytes(content: bytes, source: Source, edits: Iterable[Edit]) -> bytes:
    """Return `content` with `edits` made and no other byte changed. Raise `Error` unless it is `source`."""
    text = content.decode(errors="surrogateescape")
    normalized_text = re.sub(_BEFORE_LINE_PATTERN, "\n", text).removeprefix("\n")
    if normalized_text != source.text:
        raise make_error("cannot-fix", "the file has changed since it was checked", Span(source, 0))
    return apply_edits(text, edits).encode()
