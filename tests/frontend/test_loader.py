"""The code, line and message of each diagnostic that loading a program can give."""

import pytest

from planppl.diagnostics import Error
from planppl.frontend import read_source
from tests.frontend.support import collect_diagnostics, load_text


def wrap_in_model(body):
    """Return a program in which `body` starts on line 2, inside the model function."""
    return "def model(data):\n    " + body.replace("\n", "\n    ") + "\n"


@pytest.mark.parametrize(
    ("body", "expected_suggestion"),
    [
        ("import numpy", "`exp(x)` with no import"),
        ("import os", "only `.ppl` files"),
        ("return np.exp(1)", "write plain `exp`"),
        ("return np.random.normal(0, 1)", "`Gaussian(mean, var)`"),
        ("return math.pi", "write plain `pi`"),
        ("f = lambda *xs: xs", "take a list"),
        ("class A: pass", "dict or a tuple"),
        ("print(data)", "`return` it"),
        ("return f'{data}'", "no f-strings"),
        ("return sample(Normal(0, 1))", "sd=s"),
        ("try: pass\nexcept: pass", "test the condition"),
        ("raise ValueError", "assume"),
        ("with open('x') as f: pass", "read_csv"),
        ("global x", "pass the value in"),
        ("del data", "`pop`"),
        ("a, *b = data", "slice"),
        ("return {1, 2}", "write a list"),
        ("return 2 ^ 3", "`**` for a power"),
        ("return data | 1", "`or`"),
        ("return data is True", "`==`"),
        ("data.x = 1", "dict"),
        ("nonlocal x", "enclosing function"),
        ("x = yield 1", "statement of its own"),
        ("return data.mean()", "no method `mean`"),
        ("return __import__('os')", "not defined"),
    ],
)
def test_unsupported_python_gets_a_suggestion(body, expected_suggestion):
    [diagnostic] = collect_diagnostics(wrap_in_model(body))
    assert (diagnostic.severity, diagnostic.span.line) == ("error", 2)
    assert expected_suggestion in diagnostic.message


@pytest.mark.parametrize(
    ("text", "expected_code", "expected_line", "expected_fragment"),
    [
        (wrap_in_model("level = 1\nreturn levle"), "undefined-name", 3, "did you mean `level`?"),
        (wrap_in_model("x:symbolc = sample(data)"), "bad-annotation", 2, "did you mean `symbolic`?"),
        (wrap_in_model("x:symbolic = 1"), "misplaced-plan", 2, "only a `sample`"),
        (wrap_in_model("observe(data)"), "wrong-arguments", 2, "missing `value`"),
        (wrap_in_model("model(1, 2)"), "wrong-arguments", 2, "at most 1 argument"),
        (wrap_in_model("Gaussian(0, sdd=1)"), "wrong-arguments", 2, "did you mean `sd`?"),
        (wrap_in_model("return pi()"), "not-callable", 2, "constant"),
        (wrap_in_model("break"), "misplaced-statement", 2, "outside a loop"),
        (wrap_in_model("x = 1\nif x\n  pass"), "syntax-error", 3, "':'"),
        (wrap_in_model("x = (1 +\ny = 2"), "syntax-error", 2, "never closed"),
        (wrap_in_model("x = 1\n  y = 2"), "syntax-error", 3, "indent"),
        ("x = 1\n# \0", "syntax-error", 2, "NUL"),
        ("x = 0or 1", "syntax-error", 1, "octal"),
        ("def f(a, a): pass", "duplicate-parameter", 1, "`a`"),
        ("x = sample(1)", "misplaced-statement", 1, "inside the model"),
        ("def f(): pass\ninfer(f)\ninfer(f)", "bad-infer", 3, "at most one"),
        ("def f(): pass\ninfer(f())", "bad-infer", 2, "infer(model, data)"),
        ("from numpy import exp", "unsupported-python", 1, "built in"),
        ("from logik import exactly", "unknown-module", 1, "did you mean `logic`?"),
        (wrap_in_model("x = sample(data)\nassume(data)"), "unused-variable", 2, "`x`"),
        (wrap_in_model("return sample(data)"), "never-conditions", 1, "the prior"),
    ],
)
def test_diagnostic_has_code_line_and_message(text, expected_code, expected_line, expected_fragment):
    [diagnostic] = collect_diagnostics(text)
    assert (diagnostic.code, diagnostic.span.line) == (expected_code, expected_line)
    assert expected_fragment in diagnostic.message


def test_all_errors_are_reported_in_one_pass():
    diagnostics = collect_diagnostics(wrap_in_model("a = b\nobserve(1)\nx:sample = 2"))
    assert [diagnostic.span.line for diagnostic in diagnostics] == [2, 3, 4]


def test_imports_resolve_or_report_an_error(tmp_path):
    (tmp_path / "steps.ppl").write_text("def step(x):\n    return x\n")
    (tmp_path / "loop.ppl").write_text("from model import f\n")
    (tmp_path / "model.ppl").write_text("from loop import f\n")
    (tmp_path / "code.py").write_text("def step(x): pass\n")
    assert (
        load_text("from steps import step as s", tmp_path).main_module.resolve_function("s")[1].name == "step"
    )
    for text, expected_code in [
        ("from steps import stop", "unknown-import"),
        ("from steps import step\nx = step()", "wrong-arguments"),
        ("from loop import f", "import-cycle"),
        ("from code import step", "unsupported-python"),
    ]:
        assert [diagnostic.code for diagnostic in collect_diagnostics(text, tmp_path)] == [expected_code]


@pytest.mark.parametrize(
    ("text", "expected_code"),
    [
        ("x = 1\n" * 400_000, "source-too-large"),
        ("x = " + "(" * 5000 + ")" * 5000, "too-deep"),
        ("x = " + "-" * 5000 + "1", "too-deep"),
        ("x = " + "1 + " * 5000 + "1", "too-deep"),
        ("x = y" + ".a" * 5000, "too-deep"),
        ("def f(x):\n" + "".join(" " * n + "if x:\n" for n in range(1, 200)), "too-deep"),
        ("def f(x):\n if x: pass\n" + " elif x: pass\n" * 2000, "too-deep"),
        ("def f(x: " + "-" * 5000 + "1): pass\ny = z", "undefined-name"),
        ("x = " + "9" * 400, "unsupported-python"),
        ("x = " + "9" * 5000, "syntax-error"),
    ],
    ids=lambda value: value[:20],
)
def test_size_and_nesting_limits_give_diagnostics(text, expected_code):
    assert collect_diagnostics(text)[0].code == expected_code


def test_read_source_rejects_unreadable_files(tmp_path):
    (tmp_path / "latin.ppl").write_bytes("x = 1\n# é\n".encode("latin-1"))
    with pytest.raises(Error, match=r"latin\.ppl:2: .*UTF-8"):
        read_source(tmp_path / "latin.ppl")
    for path in tmp_path, tmp_path / "absent.ppl":
        with pytest.raises(Error, match="cannot read"):
            read_source(path)
