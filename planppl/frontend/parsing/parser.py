"""The entry point of parsing, which turns every failure into located diagnostics."""

import ast

from planppl.diagnostics import Error, Source
from planppl.frontend.parsing.tree_cache import load_tree, store_tree
from planppl.frontend.sources import normalize_source, validate_source_size
lazy from planppl.frontend.parsing.lark_parser import parse_text
lazy from planppl.frontend.parsing.subset_check import find_unsupported_syntax
lazy from planppl.frontend.parsing.syntax_errors import ParseError, diagnose_parse_error


def parse_source(source: Source) -> ast.Module:
    """Return the tree that `ast.parse` returns for `source`, but with columns in characters, not bytes.

    Raise `Error` if `source` has a syntax error or uses Python syntax outside the subset.
    """
    validate_source_size(source.name, len(source.text))
    source = normalize_source(source)
    if tree := load_tree(source.text):
        return tree
    try:
        tree = parse_text(source.text)
    except ParseError as error:
        raise Error(*diagnose_parse_error(source, error)) from None
    if diagnostics := find_unsupported_syntax(source, tree):
        raise Error(*diagnostics)
    store_tree(source.text, tree)
    return tree
