"""Loading of programs with a small set of built-ins, so that these tests need only the front end."""

from pathlib import Path

from planppl.diagnostics import Error, Source
from planppl.frontend import Signature, load_program

ROOT = Path(__file__).parents[2]
PROGRAM_PATHS = sorted([*(ROOT / name).rglob("*.ppl") for name in ("examples", "stdlib", "tests")])

BUILTINS = {
    **dict.fromkeys(["sample", "exp", "len", "assume", "read_csv"], Signature(("x",), 1)),
    "Gaussian": Signature(("mean", "var", "sd"), 1),
    "observe": Signature(("distribution", "value"), 2),
    "pi": None,
}


def load_text(text, directory=Path()):
    """Return the program `text`, whose imports are in `directory`."""
    return load_program(Source("model.ppl", text), directory, BUILTINS)


def collect_diagnostics(text, directory=Path()):
    """Return the errors of the program `text`, or its warnings if it has none."""
    try:
        return load_text(text, directory).warnings
    except Error as error:
        return list(error.diagnostics)
