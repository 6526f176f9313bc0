"""Conversion between a `Psdd` and the text of a file. A constraint file is also accepted as a model."""

from planppl.diagnostics import Source
from planppl.psdd.constraints.compilation import parse_constraint
from planppl.psdd.dimacs import FilePath, read_circuit_source
from planppl.psdd.formats import model_file
from planppl.psdd.formats.constraint_text import is_constraint_source
from planppl.psdd.model import Psdd


def load(path: FilePath) -> Psdd:
    """Return the model in the file at `path`, whose format is detected from its content.

    A `.cnf` or `.sdd` file denotes the uniform distribution over its satisfying states.
    """
    return parse_psdd(read_circuit_source(path))


def parse_psdd(source: Source) -> Psdd:
    """Return the model in `source`, which has any format that `load` accepts."""
    if is_constraint_source(source):
        return Psdd.from_circuit(parse_constraint(source).build_uniform_circuit())
    return Psdd.from_record(model_file.parse_model(source))


def encode_json(psdd: Psdd) -> str:
    """Return the JSON text of `psdd`, which `parse_psdd` reads."""
    return model_file.format_json(psdd.to_record())
