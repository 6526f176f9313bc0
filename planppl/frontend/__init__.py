"""The front end: from source text to a checked `Program`, by parsing, importing and resolving names."""

from planppl.frontend.loader import load_program
from planppl.frontend.parsing.parser import parse_source
from planppl.frontend.program import Program, Signature, SourceModule
from planppl.frontend.sources import decode_source, get_node_span, read_source

__all__ = [
    "Program",
    "Signature",
    "SourceModule",
    "decode_source",
    "get_node_span",
    "load_program",
    "parse_source",
    "read_source",
]
