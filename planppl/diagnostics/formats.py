"""Machine-readable formats of diagnostics: GNU lines, JSON, GitHub annotations and SARIF."""

from collections.abc import Iterable, Iterator
from pathlib import Path
lazy from urllib.parse import quote

from planppl.diagnostics.escaping import escape_unprintable
from planppl.diagnostics.fixes import group_edits_by_source
from planppl.diagnostics.messages import Diagnostic, Fix, Span

type JsonObject = dict[str, object]

SARIF_SCHEMA_URL = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)

# Each format's names for the line, the column, the end line and the end column of a span.
_JSON_POSITION_KEYS = ("line", "column", "end_line", "end_column")
_GITHUB_POSITION_KEYS = ("line", "col", "endLine", "endColumn")
_SARIF_POSITION_KEYS = ("startLine", "startColumn", "endLine", "endColumn")


def convert_columns_to_bytes(diagnostic: Diagnostic) -> Diagnostic:
    """Return `diagnostic` with the columns of all its spans counted in UTF-8 bytes, not in characters."""
    span = diagnostic.span and _convert_span_to_bytes(diagnostic.span)
    related = tuple(label._replace(span=_convert_span_to_bytes(label.span)) for label in diagnostic.related)
    fix = diagnostic.fix
    if fix:
        edits = tuple(edit._replace(span=_convert_span_to_bytes(edit.span)) for edit in fix.edits)
        fix = fix._replace(edits=edits)
    return diagnostic._replace(span=span, related=related, fix=fix)


def _convert_span_to_bytes(span: Span) -> Span:
    if not span.column or span.source.text.isascii():
        return span
    lines = span.source.text.split("\n")

    def convert_column(line_number: int, column: int) -> int:
        line = lines[line_number - 1] if 1 <= line_number <= len(lines) else ""
        prefix = line[: max(column - 1, 0)]
        return column + len(prefix.encode(errors="replace")) - len(prefix)

    return span._replace(
        column=convert_column(span.line, span.column),
        end_column=convert_column(span.end_line, span.end_column),
    )


def format_fix_help(fix: Fix) -> str:
    """Return the help text that proposes `fix`."""
    return f"{fix.message} (checked: the plan holds after this edit)"


def format_location(span: Span | None) -> str:
    """Return "file:line:column" with as many fields as `span` has, or the program's name if it is None."""
    if not span:
        return "planppl"
    return f"{span.location}:{span.column}" if span.line and span.column else span.location


def _format_notes(diagnostic: Diagnostic) -> list[str]:
    """Return a line for the cause and a line for the fix of `diagnostic`, where it has them."""
    notes = []
    if diagnostic.cause:
        notes.append(f"cause: {diagnostic.cause}")
    if diagnostic.fix:
        notes.append(f"help: {format_fix_help(diagnostic.fix)}")
    return notes


def _get_position_fields(span: Span, keys: tuple[str, str, str, str]) -> dict[str, int]:
    """Return the nonzero line and column numbers of `span`, under the corresponding `keys`."""
    numbers = span.line, span.column, span.end_line, span.end_column
    return {key: number for key, number in zip(keys, numbers, strict=True) if number}


def format_gnu_lines(diagnostic: Diagnostic) -> Iterator[str]:
    """Yield the lines of `diagnostic` in the GNU format, "file:line:column: severity: message"."""
    location = format_location(diagnostic.span)
    yield escape_unprintable(f"{location}: {diagnostic.severity}: {diagnostic.message} [{diagnostic.code}]")
    for span, message in diagnostic.related:
        yield escape_unprintable(f"{format_location(span)}: note: {message}")
    for note in _format_notes(diagnostic):
        yield escape_unprintable(f"{location}: note: {note}")


def convert_to_json(diagnostic: Diagnostic) -> JsonObject:
    """Return the JSON object of `diagnostic`. Every key is present, with null for a missing value."""
    return {
        "severity": diagnostic.severity,
        "code": diagnostic.code,
        "message": diagnostic.message,
        "variable": diagnostic.variable,
        **_convert_span_to_json(diagnostic.span),
        "related": [
            {"message": message, **_convert_span_to_json(span)} for span, message in diagnostic.related
        ],
        "cause": diagnostic.cause or None,
        "fix": diagnostic.fix and _convert_fix_to_json(diagnostic.fix),
    }


def _convert_span_to_json(span: Span | None) -> JsonObject:
    fields = _get_position_fields(span, _JSON_POSITION_KEYS) if span else {}
    return {"file": span and span.source.name, **{key: fields.get(key) for key in _JSON_POSITION_KEYS}}


def _convert_fix_to_json(fix: Fix) -> JsonObject:
    edits = [{"replacement": replacement, **_convert_span_to_json(span)} for span, replacement in fix.edits]
    return {"message": fix.message, "plan": fix.plan, "edits": edits}


def format_github_annotation(diagnostic: Diagnostic) -> str:
    """Return `diagnostic` as a workflow command of GitHub Actions, on one line."""
    properties: dict[str, str | int] = {}
    if span := diagnostic.span:
        if span.end_line != span.line:  # GitHub accepts columns only within one line
            span = span._replace(column=0, end_column=0)
        if span.source.name:
            properties["file"] = span.source.name
        properties |= _get_position_fields(span, _GITHUB_POSITION_KEYS)
    properties["title"] = diagnostic.code
    property_list = ",".join(
        f"{key}={_escape_github_property(str(value))}" for key, value in properties.items()
    )
    related_lines = [f"{format_location(label.span)}: {label.message}" for label in diagnostic.related]
    lines = [diagnostic.message, *related_lines, *_format_notes(diagnostic)]
    command = "notice" if diagnostic.severity == "note" else diagnostic.severity
    return f"::{command} {property_list}::{'%0A'.join(map(_escape_github_data, lines))}"


def _escape_github_data(text: str) -> str:
    return escape_unprintable(text).replace("%", "%25")


def _escape_github_property(text: str) -> str:
    return _escape_github_data(text).replace(":", "%3A").replace(",", "%2C")


def build_sarif_log(diagnostics: Iterable[Diagnostic], version: str) -> JsonObject:
    """Return a SARIF 2.1.0 log of `diagnostics`, from one run of that `version` of planppl."""
    diagnostics = list(diagnostics)
    rules = [{"id": code} for code in sorted({diagnostic.code for diagnostic in diagnostics})]
    run = {
        "tool": {"driver": {"name": "planppl", "version": version, "rules": rules}},
        "columnKind": "unicodeCodePoints",
        "results": [_build_sarif_result(diagnostic) for diagnostic in diagnostics],
    }
    return {"$schema": SARIF_SCHEMA_URL, "version": "2.1.0", "runs": [run]}


def _build_sarif_result(diagnostic: Diagnostic) -> JsonObject:
    result: JsonObject = {
        "ruleId": diagnostic.code,
        "level": diagnostic.severity,
        "message": _build_sarif_message(diagnostic.message, *_format_notes(diagnostic)),
        "locations": [_build_sarif_location(diagnostic.span)] if diagnostic.span else [],
        "relatedLocations": [
            {"id": index, "message": _build_sarif_message(message), **_build_sarif_location(span)}
            for index, (span, message) in enumerate(diagnostic.related)
        ],
    }
    if diagnostic.fix and diagnostic.fix.edits:
        result["fixes"] = [_build_sarif_fix(diagnostic.fix)]
    return result


def _build_sarif_fix(fix: Fix) -> JsonObject:
    changes = []
    for source, edits in group_edits_by_source(fix).items():
        replacements = [
            {
                "deletedRegion": _get_position_fields(span, _SARIF_POSITION_KEYS),
                "insertedContent": {"text": replacement},
            }
            for span, replacement in edits
        ]
        changes.append({"artifactLocation": _build_sarif_artifact(source.name), "replacements": replacements})
    return {"description": _build_sarif_message(fix.message), "artifactChanges": changes}


def _build_sarif_message(*lines: str) -> JsonObject:
    """Return a message of `lines`. Escape SARIF's links, `[a](b)`, and its placeholders, `{0}`."""
    text = "\n".join(map(escape_unprintable, lines))
    return {"text": text.replace("](", "] (").replace("{", "{{").replace("}", "}}")}


def _build_sarif_artifact(file_name: str) -> JsonObject:
    path = Path(file_name)
    return {"uri": path.as_uri() if path.is_absolute() else quote(path.as_posix(), errors="surrogateescape")}


def _build_sarif_location(span: Span) -> JsonObject:
    location: JsonObject = {"artifactLocation": _build_sarif_artifact(span.source.name)}
    if span.line:
        location["region"] = _get_position_fields(span, _SARIF_POSITION_KEYS)
    return {"physicalLocation": location}
