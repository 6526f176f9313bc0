"""A saved state stays readable when comments, docstrings or formatting move the program's code."""

import ast
import json
import shutil
from pathlib import Path

import pytest

import planppl
from planppl.cli import main
from tests.persistence.test_fixtures import (
    STATE_FIXTURES,
    approximate_floats,
    assert_output_matches,
    read_json,
)

# The two producers start on lines 3 and 5, and `SHIFTS` moves them onto and past each other's lines.
TWO_PRODUCERS = """def model(rows):
    levels = [sample(Gaussian(0, 4))]
    for index in range(100):
        levels.append(sample(Gaussian(levels[-1], 0.5)))
    offsets = [sample(Gaussian(0, 2)) for _ in range(90)]
    for index, row in enumerate(rows):
        observe(Gaussian(levels[index] + 2 * offsets[index], 1), row)
        yield levels[index], offsets[index]
"""
SHIFTS = [1, 2, 5, 95]  # lines; the last two give the positions different numbers of digits


def add_comments(source):
    """Return `source` with a comment and a blank line before every line."""
    return "".join(f"# A comment.\n\n{line}\n" for line in source.splitlines())


def add_docstrings_and_indentation(source):
    """Return `source` with twice the indentation, and a docstring at the top and in each function."""
    lines = source.splitlines()
    for node in reversed(ast.parse(source).body):
        if isinstance(node, ast.FunctionDef):
            lines.insert(node.body[0].lineno - 1, " " * node.body[0].col_offset + '"""A function."""')
    indented_lines = [" " * (len(line) - len(line.lstrip())) + line for line in lines]
    return "\n".join(['"""A module."""', *indented_lines, ""])


@pytest.mark.parametrize("reformat", [add_comments, add_docstrings_and_indentation])
@pytest.mark.parametrize("directory", STATE_FIXTURES, ids=lambda directory: directory.name)
@pytest.mark.subsampled(3)
def test_fixture_resumes_after_reformatting(directory, reformat, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(directory, tmp_path / "fixture"))
    program_path = Path("model.ppl")
    source = program_path.read_text()
    program_path.write_text(reformat(source))
    arguments = ["--resume", "saved.state", "--data", "new.csv", "--format", "json"]
    exit_status = main(["run", "model.ppl", *arguments, *read_json("options.json")])
    stdout, stderr = capsys.readouterr()
    assert exit_status == 0, stdout + stderr
    output, expected_output = json.loads(stdout), read_json("expected.json")
    new_lines = program_path.read_text().splitlines()
    for violation, expected in zip(
        output.get("violations", ()), expected_output.get("violations", ()), strict=True
    ):
        assert new_lines[violation["line"] - 1].strip() == source.splitlines()[expected["line"] - 1].strip()
        violation["line"] = expected["line"]
    assert_output_matches(output, "expected.json")


@pytest.mark.parametrize("line_shift", SHIFTS)
@pytest.mark.subsampled(4)
def test_nested_fusions_keep_their_registers(line_shift, tmp_path):
    state_path, rows = tmp_path / "state", [0.5 * index for index in range(12)]
    model, shifted_model = planppl.loads(TWO_PRODUCERS), planppl.loads("\n" * line_shift + TWO_PRODUCERS)
    expected_yields = model.run(rows).yields
    model.run(rows[:4], save_state=state_path)
    assert state_path.read_text().count('"TURNS ') == 2

    resumed = shifted_model.run(rows[4:8], resume=state_path, save_state=state_path)
    assert resumed.yields == approximate_floats(expected_yields[4:8])
    assert model.run(rows[8:], resume=state_path).yields == approximate_floats(expected_yields[8:])


def test_string_equal_to_function_key_is_not_translated(tmp_path):
    source = 'def model(rows):\n    label = "0.model:1"\n    for row in rows:\n        yield label\n'
    planppl.loads(source).run([1], save_state=tmp_path / "state")
    assert planppl.loads("\n" + source).run([2], resume=tmp_path / "state").yields == ["0.model:1"]
