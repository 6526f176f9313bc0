"""The commands on `.py` files, which they never run."""

import json
from pathlib import Path

import pytest

HEADER = """\
import numpy as np
import planppl
from planppl.language import *
from planppl.language.timeseries import local_level

raise SystemExit("the file was run")
"""
LEVEL = """
PRIOR, NOISE = np.array([0.0, 3.0]), 2 - 1

@planppl.model
def start():
    x: symbolic = sample(Gaussian(PRIOR[0], PRIOR[1]))
    return x

@planppl.model
def level(readings, noise=NOISE):
    x = local_level(start(), 0)
    for reading in readings:
        observe(Gaussian(x, noise), reading)
    return x
"""
UNSATISFIABLE = """
@planppl.model
def spread(readings):
    é = 1; r: symbolic = sample(InvGamma(1, 1))
    observe(Gaussian(0, r + é + OFFSET), readings[0])
"""


def get_verdicts(result):
    return {item["model"]: item["satisfiable"] for item in map(json.loads, result.stdout.splitlines())}


def test_check_reports_each_model_that_no_other_calls(run_cli):
    Path("models.py").write_text(HEADER + LEVEL + "OFFSET = 0" + UNSATISFIABLE)
    result = run_cli("check models.py --format json")
    assert (result.status, get_verdicts(result)) == (1, {"level": True, "spread": False})
    assert get_verdicts(run_cli("check models.py --format json --model start")) == {"start": True}
    assert run_cli("check models.py").stdout.startswith("models.py:24:12: error: `r` cannot stay symbolic")
    assert run_cli("check models.py --fix").status == 0
    assert Path("models.py").read_text().endswith(UNSATISFIABLE.replace("r: symbolic", "r:sample"))


@pytest.mark.parametrize(
    "content", [b"", b"def broken(:", b"\xff", b"import planppl\n@other.model\ndef f(): ..."]
)
def test_file_without_a_model_passes_quietly(run_cli, content):
    Path("script.py").write_bytes(content)
    assert run_cli("check script.py --format human") == (0, "", "")


def test_run_takes_the_last_model(run_cli):
    Path("models.py").write_text(HEADER + LEVEL)
    result = json.loads(run_cli("run models.py --data y.csv --format json").stdout)["result"]
    assert result == pytest.approx({"mean": 3.6, "sd": 0.3**0.5})


@pytest.mark.parametrize(
    "assignment",
    [
        "OFFSET = np.std([1, 2])",
        "OFFSET = 0\nif __debug__:\n    OFFSET = 1",
        "ITEMS = [0]\nITEMS[0] = 1\nOFFSET = ITEMS[0]",
        "def compute():\n    return float(input())\nOFFSET = compute()",
    ],
)
def test_computed_value_is_arbitrary_data_and_cannot_run(run_cli, assignment):
    Path("models.py").write_text(HEADER + assignment + UNSATISFIABLE)
    result = run_cli("check models.py")
    assert result.status == 1 and "[unknown-value]" in result.stdout
    assert run_cli("check models.py --plan r=sample") == (0, "", "")
    result = run_cli("run models.py --data y.csv")
    assert result.status == 2 and "only running the file gives the value of `OFFSET`" in result.stderr


def test_imports_are_followed_within_a_package(run_cli):
    Path("package").mkdir()
    Path("package/__init__.py").write_text("raise SystemExit")
    Path("package/parts.py").write_text("SCALE = 2\ndef double(x):\n    return SCALE * x + missing\n")
    text = (
        "from planppl import model\nfrom . import parts\nfrom package.parts import double as twice\n"
        "def make(scale):\n    @model\n    def inner(rows):\n        return parts.double(twice(scale))\n"
    )
    result = run_cli("check - --stdin-filename package/main.py", stdin=text)
    assert result.stdout == "package/parts.py:3:24: error: `missing` is not defined [undefined-name]\n"
