"""Each output format of a diagnostic, compared with its full expected text."""

import io
import json
import sys
from pathlib import Path

import jsonschema
import pytest

from planppl.cli.output.source_snippets import render_diagnostic
from planppl.diagnostics import Diagnostic, Edit, Fix, Label, Source, Span, formats

SOURCE = Source("a b.ppl", "def f(y):\n    é = 1; r:symbolic = sample(D)\n\n\tobserve('温', r + y)\n")
EDIT = Edit(Span(SOURCE, 2, 14, 2, 22), "sample")
PLAN_ERROR = Diagnostic(
    "unsatisfiable-plan",
    "`r` cannot stay symbolic",
    Span(SOURCE, 2, 12, 2, 22),
    label="this annotation",
    related=(Label(Span(SOURCE, 4, 15, 4, 20), "a sum"),),
    cause="no rule",
    variable="r",
    fix=Fix("sample `r` instead", {"r": "sample"}, (EDIT,)),
)
HELP = "help: sample `r` instead (checked: the plan holds after this edit)"
TEXT_WITH_ESCAPES = "[bold]x[/bold] :smile: \x1b[2J\r\n::error::50%0A \u202e\udc80 [a](b) {0}"
SOURCE_WITH_ESCAPES = Source("a,b:\n::c.ppl", "x = '\x1b[2J[red]'")
EDGE_CASES = [
    Diagnostic(
        "odd",
        TEXT_WITH_ESCAPES,
        Span(SOURCE_WITH_ESCAPES, 1, 1, 1, 2),
        "warning",
        TEXT_WITH_ESCAPES,
        cause=TEXT_WITH_ESCAPES,
    ),
    Diagnostic("data", "a cell", Span(Source("/data/d.csv"), 4)),
    Diagnostic("file", "a file", Span(Source("d.csv"), 0)),
    Diagnostic("call", "a call"),
]


def render_human_format(diagnostic):
    render_diagnostic(diagnostic, file := io.StringIO())
    return file.getvalue()


def test_human_format_shows_snippets_cause_and_fix():
    assert render_human_format(PLAN_ERROR).split("\n") == [
        "error[unsatisfiable-plan]: `r` cannot stay symbolic",
        "  --> a b.ppl:2:12",
        "   |",
        " 2 |     é = 1; r:symbolic = sample(D)",
        "   |            ^^^^^^^^^^ this annotation",
        "...",
        " 4 |     observe('温', r + y)",
        "   |                   ----- a sum",
        "   |",
        "   = cause: no rule",
        HELP,
        "   |",
        " 2 -     é = 1; r:symbolic = sample(D)",
        " 2 +     é = 1; r:sample = sample(D)",
        "",
        "",
    ]


def test_long_line_is_truncated_around_the_span():
    text = render_human_format(
        Diagnostic("c", "m", Span(Source("f", "a" * 9000 + "X" + "b" * 9000), 1, 9001, 1, 9002))
    )
    source_line, caret_line = text.split("\n")[3:5]
    assert source_line.index("X") == caret_line.index("^") and len(source_line) < 200


def test_gnu_format_has_one_line_per_note():
    assert list(formats.format_gnu_lines(PLAN_ERROR)) == [
        "a b.ppl:2:12: error: `r` cannot stay symbolic [unsatisfiable-plan]",
        "a b.ppl:4:15: note: a sum",
        "a b.ppl:2:12: note: cause: no rule",
        f"a b.ppl:2:12: note: {HELP}",
    ]
    assert [next(formats.format_gnu_lines(diagnostic)) for diagnostic in EDGE_CASES[1:]] == [
        "/data/d.csv:4: error: a cell [data]",
        "d.csv: error: a file [file]",
        "planppl: error: a call [call]",
    ]


def test_json_format_with_columns_in_bytes():
    def make_position_fields(line, column, end_column):
        return {"file": "a b.ppl", "line": line, "column": column, "end_line": line, "end_column": end_column}

    assert formats.convert_to_json(formats.convert_columns_to_bytes(PLAN_ERROR)) == {
        "severity": "error",
        "code": "unsatisfiable-plan",
        "message": "`r` cannot stay symbolic",
        "variable": "r",
        **make_position_fields(2, 13, 23),
        "related": [{"message": "a sum", **make_position_fields(4, 17, 22)}],
        "cause": "no rule",
        "fix": {
            "message": "sample `r` instead",
            "plan": {"r": "sample"},
            "edits": [{"replacement": "sample", **make_position_fields(2, 15, 23)}],
        },
    }


def test_github_format_is_one_workflow_command():
    assert formats.format_github_annotation(PLAN_ERROR) == (
        "::error file=a b.ppl,line=2,col=12,endLine=2,endColumn=22,title=unsatisfiable-plan::"
        f"`r` cannot stay symbolic%0Aa b.ppl:4:15: a sum%0Acause: no rule%0A{HELP}"
    )


def test_control_characters_and_markup_are_escaped():
    annotation = formats.format_github_annotation(EDGE_CASES[0])
    assert annotation.startswith(r"::warning file=a%2Cb%3A\n%3A%3Ac.ppl,line=1,") and "50%250A" in annotation
    assert all(line.isprintable() for line in [annotation, *formats.format_gnu_lines(EDGE_CASES[0])])
    rendered = render_human_format(EDGE_CASES[0])
    assert rendered.replace("\n", "").isprintable()
    assert r"[bold]x[/bold] :smile: \x1b[2J\r\n" in rendered and r"x = '\x1b[2J[red]'" in rendered


def test_sarif_result_has_location_and_fix():
    [result] = formats.build_sarif_log([PLAN_ERROR], "1")["runs"][0]["results"]
    region = {"startLine": 2, "startColumn": 12, "endLine": 2, "endColumn": 22}
    assert result["locations"] == [
        {"physicalLocation": {"artifactLocation": {"uri": "a%20b.ppl"}, "region": region}}
    ]
    assert result["fixes"][0]["artifactChanges"][0]["replacements"] == [
        {"deletedRegion": {**region, "startColumn": 14}, "insertedContent": {"text": "sample"}}
    ]


@pytest.mark.parametrize("diagnostics", [[], [PLAN_ERROR, *EDGE_CASES]])
def test_sarif_log_conforms_to_the_schema(diagnostics):
    schema = Path(sys.prefix, "sarif-schema.json")
    if not schema.exists():
        pytest.skip(".ci/run fetches the schema")
    validator = jsonschema.Draft4Validator(json.loads(schema.read_bytes()))
    assert list(validator.iter_errors(formats.build_sarif_log(diagnostics, "1"))) == []
