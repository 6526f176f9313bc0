"""Each program in `rejected/` is stored beside its full output. `NAME.ds.ppl` is checked under `ds`."""

import shutil
from pathlib import Path

import pytest

import planppl
from planppl.cli import main

REJECTED_DIRECTORY = Path(__file__).with_name("rejected")
FILE_NAMES = sorted(path.name for path in REJECTED_DIRECTORY.glob("*.ppl"))
ALWAYS_FAILING_FILE_NAME = "two_errors.ppl"  # every other program has a rejected plan


def get_engine(file_name):
    return Path(file_name).with_suffix("").suffix.removeprefix(".") or "ssi"


@pytest.mark.parametrize("file_name", FILE_NAMES)
def test_check_prints_stored_output(file_name, capsys, monkeypatch):
    monkeypatch.chdir(REJECTED_DIRECTORY)
    status = main(["check", file_name, "--format", "human", "--engine", get_engine(file_name)])
    assert capsys.readouterr().out == Path(file_name).with_suffix(".txt").read_text()
    assert status == (2 if file_name == ALWAYS_FAILING_FILE_NAME else 1)


@pytest.mark.parametrize("file_name", [name for name in FILE_NAMES if name != ALWAYS_FAILING_FILE_NAME])
def test_fix_is_satisfiable_as_plan_and_as_edits(file_name, tmp_path):
    path = shutil.copy(REJECTED_DIRECTORY / file_name, tmp_path)
    engine = get_engine(file_name)
    model = planppl.load(path)
    fix = model.check(engine=engine).diagnostics[0].fix
    assert model.check(fix.plan, engine).satisfiable
    assert main(["check", path, "--fix", "--engine", engine]) == 0
    assert planppl.load(path).check(engine=engine).satisfiable
