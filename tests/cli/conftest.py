"""A working directory with sample programs and data, and a fixture that runs the command line in-process."""

import io
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from planppl.cli import main

LEVEL = """\
def level(data):
    x = sample(Gaussian(0, 1))
    for y in data:
        observe(Gaussian(x, 1), y)
        yield x
    return x
"""

# The non-ASCII name makes the annotation's column differ between characters and bytes.
UNSATISFIABLE = """\
def model(data):
    é = 1; r:symbolic = sample(InvGamma(1, 1))
    for y in data:
        observe(Gaussian(0, r + é), y)
    return r
"""


class CommandResult(NamedTuple):
    """The exit status and the output of one command."""

    status: int
    stdout: str
    stderr: str


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Change to a temporary directory that has the sample files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PLANPPL_DEBUG", raising=False)
    Path("level.ppl").write_text(LEVEL)
    Path("unsatisfiable.ppl").write_text(UNSATISFIABLE)
    Path("broken.ppl").write_text("def model(:\n")
    Path("y.csv").write_text("y\n2\n4\n6\n")


@pytest.fixture
def run_cli(capsys, monkeypatch):
    """Provide a function that runs a `command_line`, split at spaces, with the text `stdin` as input."""

    def run_command_line(command_line, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        return CommandResult(main(command_line.split()), *capsys.readouterr())

    return run_command_line
