"""The parser returns the same tree as Python's `ast.parse`, including positions."""

import ast
import collections
import keyword
import random
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from planppl.diagnostics import Error, Source
from planppl.frontend import decode_source, parse_source
from planppl.frontend.parsing import lark_parser
from planppl.frontend.parsing.table_generator import generate_tables
from tests.frontend.support import PROGRAM_PATHS, ROOT, collect_diagnostics
from tests.fuzzing import FUZZ_CASE_COUNT, mutate_tokens


def dump_planppl_ast(text):
    return ast.dump(parse_source(Source("model.ppl", text)), include_attributes=text.isascii())


def dump_python_ast(text):
    """Return the dump of Python's tree. It counts columns in bytes, so only ASCII `text` gets positions."""
    with warnings.catch_warnings(action="ignore"):
        tree = ast.dump(ast.parse(text), include_attributes=text.isascii())
    return tree.replace(", is_lazy=0", "")  # `AstBuilder` leaves this field of imports unset


def test_prebuilt_tables_match_the_grammar():
    is_current = generate_tables() == (ROOT / "grammar/tables.json").read_text()  # too long for a diff
    assert is_current, "run `python -m planppl.frontend.parsing.table_generator`"


def test_parser_is_built_from_the_grammar_for_another_lark_series(monkeypatch):
    prebuilt_parser = lark_parser.load_parser()
    assert prebuilt_parser.source_path == "<deserialized>"
    monkeypatch.setattr(lark_parser, "get_lark_series", lambda: "0.0")
    rebuilt_parser = lark_parser.load_parser.__wrapped__()
    assert rebuilt_parser.source_path != "<deserialized>"
    assert rebuilt_parser.parse(LF_TEXT) == prebuilt_parser.parse(LF_TEXT)


def test_threads_can_share_the_parser():
    texts = [f"def f(x):\n{' ' * width}if x:\n{' ' * 2 * width}x = (1,\n2)\n" * 50 for width in range(1, 9)]
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(dump_planppl_ast, texts)) == list(map(dump_python_ast, texts))


@pytest.mark.parametrize(
    "text",
    ["", "\n", "  ", "# comment", "  # comment\nx = 1", " \fx = 1", "if x:\n  y = 1;\n\n# comment\n  "],
)
def test_blank_lines_and_comments_do_not_affect_layout(text):
    assert dump_planppl_ast(text) == dump_python_ast(text)


@pytest.mark.parametrize(
    ("text", "expected_line", "expected_fragment"),
    [
        (" x = 1", 1, "unexpected indent"),
        ("if x:\n    y = 1\n  z = 2", 3, "unindent"),
        ("if x:\n\ty = 1\n        z = 2", 3, "tabs and spaces"),  # Lark's indenter alone accepts this
        ("x = 1 +\n", 1, "unexpected end of line"),
        ("x = $", 1, "unexpected `$`"),
        ("x = class", 1, "unexpected `class`"),
        ("x = 1\nf(a=1, 2)", 2, "positional argument"),
    ],
)
def test_syntax_error_has_line_and_message(text, expected_line, expected_fragment):
    [diagnostic] = collect_diagnostics(text)
    assert (diagnostic.code, diagnostic.span.line) == ("syntax-error", expected_line)
    assert expected_fragment in diagnostic.message


@pytest.mark.parametrize("path", PROGRAM_PATHS, ids=lambda path: path.stem)
def test_repository_program_matches_python_ast(path):
    text = path.read_text()
    try:
        assert dump_planppl_ast(text) == dump_python_ast(text)
    except Error:
        assert ROOT / "tests" in path.parents  # only the tests contain invalid programs


def fill_templates(field_strategy, *templates):
    """Return a strategy for one of `templates`, with a string from `field_strategy` in each field."""
    return st.sampled_from(templates).flatmap(
        lambda template: st.tuples(*[field_strategy] * template.count("{}")).map(
            lambda fields: template.format(*fields)
        )
    )


ATOMS = ["x", "_y1", "iffy", "1", "0x1F", "1_000", "2.", ".5e-3", "1e5", "True", "None", "'a'", r'"\n" r"\d"']
ATOMS += [r'"a\"b"', r"'a\'b\\'", r'"""a\""""']
OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "@", "<", "<=", "==", "!=", "and", "or", "in", "not in"]
EXPRESSIONS = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: fill_templates(
        inner,
        *(f"{{}} {operator} {{}}" for operator in OPERATORS),
        *["-{}", "+{}", "(not {})", "({})", "({},)", "({}, {})", "[{},\n {},]", "[]", "()", "{{'k': {}}}"],
        *["({} if ({}) else {})", "f({}, k={})", "x[{}]", "x[{}:]", "x[::{}]", "x[{}, :{}]", "({}).T"],
        *["[{} for a, b in ({}) if ({})]", "sum({} for a in ({}) for b in x)", "(({}) is not None)"],
        *["(lambda: {})", "f(lambda a, b={}: {}, 1)", "{{a: {} for a in ({}) if ({})}}"],
    ),
    max_leaves=8,
)
SIMPLE_STATEMENTS = fill_templates(
    EXPRESSIONS,
    *["x = {}", "x = y = {}, {}", "a, (b, c) = {}", "[a, b] = {}", "x[{}] += {}", "x:symbolic = {}", "{}"],
    *[
        "return {}",
        "return",
        "yield {}, {}",
        "pass; break;",
        "nonlocal a, b",
        "assert {}, {}",
        "x **= \\\n  {}  # note",
    ],
)


@st.composite
def generate_block(draw, indent, depth=0):
    """Return a block of statements with the indentation `indent`, inside `depth` other blocks."""
    text = ""
    for _ in range(draw(st.integers(1, 2))):
        compound_statements = [
            ["if {}:"],
            ["if {}:", "elif {}:", "else:"],
            ["for a, b in {}:"],
            ["while {}:"],
        ]
        if depth == 2 or draw(st.booleans()):
            text += indent + draw(SIMPLE_STATEMENTS) + draw(st.sampled_from(["\n", "\n\n", "\n # comment\n"]))
            continue
        for header in draw(st.sampled_from(compound_statements)):
            body_indent = indent + draw(st.sampled_from([" ", "    ", "\t"]))
            body = draw(
                SIMPLE_STATEMENTS.map(lambda line: f" {line}\n")
                | generate_block(body_indent, depth + 1).map("\n".__add__)
            )
            text += indent + header.format(draw(EXPRESSIONS)) + body
    return text


@settings(derandomize=True, deadline=None, max_examples=60)
@given(generate_block("  "))
def test_generated_program_matches_python_ast(body):
    text = f"from a import b as c, d\ndef f(x: list[A * B], y=1,) -> int | None:\n{body}"
    assert dump_planppl_ast(text) == dump_python_ast(text)


LF_TEXT = "def f(x):\n    '''Two\n    lines.'''\n    if x:\n        return 1\n"


@pytest.mark.parametrize(
    "variant",
    [
        LF_TEXT.replace("\n", "\r\n"),
        LF_TEXT.replace("\n", "\r"),
        "\ufeff" + LF_TEXT,
        LF_TEXT.rstrip(),
        LF_TEXT + "   ",
    ],
)
def test_line_endings_and_byte_order_mark_do_not_affect_the_ast(variant):
    assert dump_planppl_ast(decode_source("model.ppl", variant.encode()).text) == dump_python_ast(LF_TEXT)


def test_columns_count_characters():
    [diagnostic] = collect_diagnostics("def f(é, µ):\n\treturn 'ü', é + missing + μ\n")
    assert diagnostic.span[1:] == (2, 18, 2, 25)


REPLACEMENT_TOKENS = [
    *keyword.kwlist,
    *"()[]{}:;,.=+-*/%@<>!&|^~'\"\\#$?\n\t\f\r\0 éλ²\xa0\u2028\ufeff",
    "\n    ",
    "'''",
]
REPLACEMENT_TOKENS += [
    "0",
    "09",
    "1e",
    "1_",
    "0b2",
    "1j",
    "f'{x}'",
    "b''",
    "'\\N'",
    "->",
    ":=",
    "...",
    "infer",
    "sample",
]


def is_rejected_by_python(text):
    try:
        return not dump_python_ast(text)
    except SyntaxError, ValueError:
        return True


def is_in_annotation(text, span):
    """Return whether `span` starts on a line of an annotation, where Python accepts more than the grammar."""
    nodes = map(vars, ast.walk(ast.parse(text)))
    annotations = filter(None, (node.get("annotation") or node.get("returns") for node in nodes))
    return any(annotation.lineno <= span.line <= annotation.end_lineno for annotation in annotations)


def test_mutated_program_matches_python_ast_or_is_rejected():
    rng, outcomes = random.Random(1), collections.Counter()
    texts = [re.findall(r"\w+|\s+|.", path.read_text()) for path in PROGRAM_PATHS]
    for _ in range(FUZZ_CASE_COUNT):
        text = (
            "".join(mutate_tokens(rng, rng.choice(texts), REPLACEMENT_TOKENS))
            .lstrip("\ufeff")
            .replace("\r", "\n")
        )
        for diagnostic in collect_diagnostics(text):
            assert 1 <= diagnostic.span.line <= diagnostic.span.source.text.count("\n") + 1, text
        try:
            tree = dump_planppl_ast(text)
        except Error as error:
            outcomes[error.diagnostics[0].code] += 1
            if error.diagnostics[0].code == "syntax-error" and not re.search(r"\\\n|\t", text):
                assert is_rejected_by_python(text) or is_in_annotation(text, error.diagnostics[0].span), text
        else:
            outcomes["parsed"] += 1
            assert tree == dump_python_ast(text), text
    print(outcomes)
    assert outcomes.keys() >= {"parsed", "syntax-error"}
