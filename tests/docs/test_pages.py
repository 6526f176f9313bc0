"""Execute the code blocks of the README and the manual, in order, in a directory with a copy of `examples/`.

| Fence | Treatment |
| --- | --- |
| `sh`, `sh status=1` | run by bash; must exit with that status, 0 by default |
| `python`, whose first line is `# NAME.ppl` | saved under that name; must load |
| `python` that calls `sample` and does not contain `planppl` | a planppl program; must load |
| `python` | executed, in one namespace per page |
| `python fragment` | parsed only |
| `csv NAME.csv`, or any language followed by a file name | saved under that name |
| `sh norun`, and any other | skipped |
"""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import planppl
import planppl.symbolic.conjugacy  # registers the built-in rules, before `SWAP_RULES` is patched
from planppl.symbolic.nodes import SWAP_RULES

REPOSITORY_ROOT = Path(__file__).parents[2]
PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
FENCE_PATTERN = re.compile(r"^```(\w+) *(.*?)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
RELATIVE_LINK_PATTERN = re.compile(r"\]\(([^):#]+)[^):]*\)")
# A shell block that contains one of these needs the checkout or the network.
SKIPPED_COMMANDS = ("pytest", "pip ", "benchmarks")


def run_shell_block(script, expected_status):
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["bash", "-e", "-o", "pipefail", "-c", script.replace("scripts/dev ", "")]
    environment = os.environ | {"PATH": search_path}
    process = subprocess.run(command, env=environment, input="", capture_output=True, text=True)
    assert process.returncode == expected_status, (
        f"{script}\n{process.stdout[-2000:]}{process.stderr[-2000:]}"
    )


def run_python_block(code, page, namespace):
    """Load `code` if it is a planppl program, and otherwise execute it in `namespace`."""
    if file_name_match := re.match(r"# (\S+\.ppl)\b", code):
        Path(file_name_match[1]).write_text(code)
        planppl.load(file_name_match[1])
    elif "sample(" in code and "planppl" not in code:
        planppl.loads(code)
    else:
        exec(compile(code, page.name, "exec"), namespace)


def run_code_blocks(page):
    namespace = {}
    for language, argument, code in FENCE_PATTERN.findall(page.read_text()):
        if "." in argument:
            Path(argument).write_text(code)
        elif language == "sh":
            if argument != "norun" and not any(command in code for command in SKIPPED_COMMANDS):
                run_shell_block(code, int(argument.removeprefix("status=") or 0))
        elif language == "python" and argument == "fragment":
            ast.parse(code)
        elif language == "python":
            run_python_block(code, page, namespace)


@pytest.mark.timeout(120)
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(REPOSITORY_ROOT / "examples", "examples")
    with mock.patch.dict(SWAP_RULES):  # one page registers a rule, which must not leak into other tests
        run_code_blocks(page)
    if page.name == "tutorial.md":
        for name in ("forecast.png", "errors.png", "backtest.png"):
            assert Path(name).read_bytes().startswith(b"\x89PNG")
        assert len(Path("prior.csv").read_text().splitlines()) == 1 + 100 * 96
    if page.name == "tutorial-tracking.md":
        assert Path("track.png").read_bytes().startswith(b"\x89PNG")
        assert Path("track.jsonl").read_text().count('"covariance":[[') == 60


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    prose = FENCE_PATTERN.sub("", page.read_text())
    for target in RELATIVE_LINK_PATTERN.findall(prose):
        assert (page.parent / target).exists(), f"{page.name} links to {target}, which does not exist"
