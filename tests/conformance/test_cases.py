"""Run each check of each conformance case through the command line's entry point, in this process."""

import json
from pathlib import Path

import pytest

from planppl.cli import main

CHECKS = [
    pytest.param(case_path.with_suffix(".ppl"), check, id=f"{case_path.parent.name}/{case_path.stem}-{index}")
    for case_path in sorted(Path(__file__).with_name("cases").glob("*/*.json"))
    for index, check in enumerate(json.loads(case_path.read_text())["checks"])
]


def get_value_at_path(tree, dotted_path):
    """Return the value in the JSON `tree` at `dotted_path`, whose list indices may be negative."""
    for key in dotted_path.split("."):
        tree = tree[int(key) if isinstance(tree, list) else key]
    return tree


@pytest.mark.parametrize(("program", "check"), CHECKS)
def test_command_gives_expected_status_and_output(program, check, capsys):
    seed_arguments = ["--seed", "1"] if check["command"] == "run" else []
    status = main(
        [check["command"], str(program), *seed_arguments, *check.get("args", []), "--format", "json"]
    )
    stdout, stderr = capsys.readouterr()
    assert status == check["exit"], stderr
    for substring in check.get("mentions", []):
        assert substring.lower() in (stdout + stderr).lower()
    output = json.loads(stdout) if check.get("expect") else None
    for dotted_path, expected in check.get("expect", {}).items():
        actual = get_value_at_path(output, dotted_path)
        assert isinstance(actual, bool) == isinstance(expected, bool), dotted_path  # since True == 1
        if isinstance(expected, dict) and expected.keys() == {"value", "tol"}:
            expected = pytest.approx(expected["value"], abs=expected["tol"])
        assert actual == expected, dotted_path
