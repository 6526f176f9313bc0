"""docs/diagnostics.md lists every diagnostic code in the source, and each example produces its code."""

import ast
import re
import shutil
from pathlib import Path

import pytest

import planppl
from planppl.cli import main

ROOT = Path(__file__).parents[2]
CATALOGUE_ROWS = re.findall(
    r"^\| `([a-z-]+)` \| .+ \| (.+) \|$", (ROOT / "docs/diagnostics.md").read_text(), re.MULTILINE
)
EXAMPLES_BY_CODE = {
    code: example[1:-1] for code, example in CATALOGUE_ROWS if re.fullmatch("`[^`]+`", example)
}


def list_parameters(definition):
    """Return the positional parameters of a function or a class, as pairs of a name and an annotation."""
    if isinstance(definition, ast.FunctionDef):
        return [(node.arg, node.annotation) for node in definition.args.args if node.arg != "self"]
    for node in definition.body:
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            return list_parameters(node)
    fields = (node for node in definition.body if isinstance(node, ast.AnnAssign))
    return [(ast.unparse(field.target), field.annotation) for field in fields]


def find_code_parameters(nodes):
    """Return the name of each callable among `nodes` that takes `code: str`, with that parameter's index."""
    return {
        (node.name, index)
        for node in nodes
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
        for index, (name, annotation) in enumerate(list_parameters(node))
        if name == "code" and annotation and ast.unparse(annotation) == "str"
    }


def iterate_codes(nodes):
    """Yield the string literals that the calls among `nodes` pass for a parameter named `code`."""
    code_parameters = find_code_parameters(nodes)
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        callee = ast.unparse(call.func).rpartition(".")[2]
        arguments = [node for index, node in enumerate(call.args) if (callee, index) in code_parameters]
        arguments += [keyword.value for keyword in call.keywords if keyword.arg == "code"]
        for argument in arguments:
            choices = (argument.body, argument.orelse) if isinstance(argument, ast.IfExp) else (argument,)
            for choice in choices:
                if isinstance(choice, ast.Constant) and isinstance(choice.value, str):
                    yield choice.value


def test_catalogue_lists_exactly_the_codes_in_the_source():
    nodes = [*ast.walk(ast.parse(path.read_text())) for path in Path(planppl.__file__).parent.rglob("*.py")]
    source_codes = {code for code in iterate_codes(nodes) if " " not in code}
    assert sorted(code for code, _ in CATALOGUE_ROWS) == sorted(source_codes)


@pytest.mark.parametrize("code", EXAMPLES_BY_CODE)
def test_example_produces_its_code(code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("streaming"))
    if EXAMPLES_BY_CODE[code].startswith("planppl "):
        main(EXAMPLES_BY_CODE[code].split()[1:])
    else:
        Path("model.ppl").write_text(
            f"def model(data):\n    {EXAMPLES_BY_CODE[code]}\n\ninfer(model, [0.5, 1.5])\n"
        )
        if main(["check", "model.ppl"]) == 0:
            main(["run", "model.ppl", "--particles", "10"])
    assert f"[{code}]" in "".join(capsys.readouterr())
