"""`planppl check` and `planppl plans`, as a user or an editor calls them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from planppl import Model
from tests.cli.conftest import UNSATISFIABLE

EDITORS_PAGE = (Path(__file__).parents[2] / "docs/editors.md").read_text(encoding="utf-8")


def get_documented_snippet(language):
    """Return the first code block of `language` in docs/editors.md."""
    return re.search(rf"```{language}\n(.*?)```", EDITORS_PAGE, re.DOTALL)[1]


def test_exit_status_is_the_highest_of_all_files(run_cli):
    assert run_cli("check level.ppl") == (0, "", "")
    assert run_cli("check unsatisfiable.ppl level.ppl").status == 1
    status, stdout, _ = run_cli("check absent.ppl broken.ppl --format json unsatisfiable.ppl level.ppl")
    verdicts = list(map(json.loads, stdout.splitlines()))
    assert (status, [verdict["satisfiable"] for verdict in verdicts]) == (2, [None, None, False, True])
    assert verdicts[3] == {
        "file": "level.ppl",
        "satisfiable": True,
        "plan": {"x": "symbolic"},
        "diagnostics": [],
    }


@pytest.mark.parametrize(
    ("output_format", "expected"),
    [
        ("gnu", "unsatisfiable.ppl:2:12: error: `r` cannot stay symbolic"),
        ("gnu --columns bytes", "unsatisfiable.ppl:2:13: error: "),
        ("human", "  --> unsatisfiable.ppl:2:12\n"),
        ("github", "::error file=unsatisfiable.ppl,line=2,col=12,"),
        ("sarif --columns bytes", '"startColumn": 12'),
    ],
)
def test_each_format_locates_the_rejected_annotation(run_cli, output_format, expected):
    status, stdout, stderr = run_cli(f"check unsatisfiable.ppl --format {output_format}")
    assert (status, stderr) == (1, "") and expected in stdout


def test_warning_does_not_change_exit_status(run_cli):
    status, stdout, _ = run_cli("check -", "def f():\n    return sample(Gaussian(0, 1))\n")
    assert status == 0 and re.fullmatch(r"<stdin>:1:1: warning: .* \[never-conditions\]\n", stdout)


def test_stdin_program_imports_from_the_directory_of_its_filename(run_cli):
    Path("sub").mkdir()
    Path("sub/parts.ppl").write_text("def one():\n    return 1\n")
    program = "from parts import one\n" + UNSATISFIABLE.replace("é = 1", "é = one()")
    status, stdout, _ = run_cli("check - --stdin-filename sub/new.ppl", program)
    assert status == 1 and stdout.startswith("sub/new.ppl:3:16: error: ")


def test_fix_changes_only_the_annotation(run_cli):
    original_bytes = ("\ufeff" + UNSATISFIABLE.replace("\n", "  \r\n").rstrip()).encode()
    Path("unsatisfiable.ppl").write_bytes(original_bytes)
    assert run_cli("check unsatisfiable.ppl --fix --plan r=symbolic").status == 2
    assert run_cli("check unsatisfiable.ppl --fix").status == 0
    assert Path("unsatisfiable.ppl").read_bytes() == original_bytes.replace(b"r:symbolic", b"r:sample")


def test_plans_lists_satisfiable_plans(run_cli):
    assert json.loads(run_cli("plans unsatisfiable.ppl --format json").stdout)["plans"] == [{"r": "sample"}]
    assert run_cli("plans level.ppl") == (
        0,
        "--plan x=symbolic\n#   exact in each particle, on any data: x\n",
        "",
    )
    assert run_cli("check unsatisfiable.ppl --plan r=sample").status == 0


def test_internal_error_is_reported_without_a_traceback(run_cli, monkeypatch):
    monkeypatch.setattr(Model, "check", lambda *_, **__: 1 / 0)
    monkeypatch.setattr(Model, "plans", lambda *_, **__: 1 / 0)
    status, stdout, _ = run_cli("check level.ppl broken.ppl")
    assert status == 2 and "a bug in planppl" in stdout and "broken.ppl:1" in stdout
    status, _, stderr = run_cli("plans level.ppl")
    assert status == 70 and "a bug in planppl" in stderr and "Traceback" not in stderr


@pytest.mark.parametrize(("output_format", "expected_packages"), [("gnu", set()), ("human", {"rich"})])
def test_check_imports_no_heavy_package(output_format, expected_packages):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "planppl",
        "check",
        "unsatisfiable.ppl",
        "--format",
        output_format,
    ]
    import_log = subprocess.run(command, capture_output=True, text=True).stderr
    imported = set(re.findall(r"\| +(\w+)$", import_log, re.MULTILINE))
    assert "planppl" in imported
    assert imported & {"numpy", "scipy", "llvmlite", "oxidd", "rich", "orjson"} == expected_packages


@pytest.mark.skipif(not shutil.which("vim"), reason="needs Vim")
def test_vim_puts_the_cursor_on_the_rejected_annotation():
    Path("vimrc").write_text(
        "set nocompatible encoding=utf-8 shell=/bin/sh\n" + get_documented_snippet("vim")
    )
    Path("unsatisfiable.ppl").rename("my model.ppl")
    cursor_expression = "[bufname(), line('.'), getline('.')[col('.') - 1:][:9], getqflist()[0].type]"
    vim_commands = [
        "silent make",
        f"call writefile([json_encode({cursor_expression})], 'cursor.json')",
        "qall!",
    ]
    subprocess.run(
        [
            "vim",
            "-es",
            "-n",
            "-u",
            "vimrc",
            "-i",
            "NONE",
            "my model.ppl",
            *(f"+{text}" for text in vim_commands),
        ],
        env={**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=60,
    )
    assert json.loads(Path("cursor.json").read_text()) == ["my model.ppl", 2, "r:symbolic", "e"]


def test_vs_code_problem_matcher_matches_every_line(run_cli):
    pattern = json.loads(get_documented_snippet("json"))["tasks"][0]["problemMatcher"]["pattern"]
    matches = [
        re.match(pattern["regexp"], line) for line in run_cli("check unsatisfiable.ppl").stdout.splitlines()
    ]
    assert all(matches)
    captured = [matches[0][pattern[key]] for key in ("file", "line", "column", "severity", "code")]
    assert captured == ["unsatisfiable.ppl", "2", "12", "error", "unsatisfiable-plan"]
