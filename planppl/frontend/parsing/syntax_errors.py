"""Syntax errors, and their diagnosis with the help of Python's own parser."""

import ast
import warnings
from typing import NamedTuple

from planppl.diagnostics import Diagnostic, Source, Span
from planppl.frontend.parsing.subset_check import find_unsupported_syntax
from planppl.frontend.suggestions import explain_symbol


class Position(NamedTuple):
    """A position in a text. Both fields count from 1, and `column` counts characters."""

    line: int
    column: int


class ParseError(Exception):
    """The text from `start` to `end`, which is exclusive, is not valid in the language."""

    def __init__(self, message: str, start: Position, end: Position, code: str = "syntax-error") -> None:
        super().__init__(message)
        self.message = message
        self.start = start
        self.end = end
        self.code = code


def diagnose_parse_error(source: Source, error: ParseError) -> list[Diagnostic]:
    """Return the most helpful diagnostics for `source`, whose parsing failed with `error`.

    Python's parser either describes the mistake more precisely, or accepts a construct outside the subset,
    for which there is a suggestion.
    """
    fallback = Diagnostic(error.code, error.message, Span(source, *error.start, *error.end))
    if error.code != "syntax-error":
        return [fallback]
    if message := _explain_first_symbol(source, error):
        return [fallback._replace(message=message)]
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source.text, "")
    except SyntaxError as python_error:
        return [_convert_python_error(source, python_error, error.start) or fallback]
    except ValueError, RecursionError, MemoryError:
        return [fallback]
    convert_columns_to_characters(tree, source.text)
    return find_unsupported_syntax(source, tree) or [fallback]


def _explain_first_symbol(source: Source, error: ParseError) -> str | None:
    """Return the message for the first mathematical symbol in the token at which `error` occurs, if any."""
    line = "".join(source.text.split("\n")[error.start.line - 1 : error.start.line])
    token = line[
        error.start.column - 1 : error.end.column - 1 if error.end.line == error.start.line else None
    ]
    follows_operand = line[: error.start.column - 1].rstrip()[-1:] not in "=([,+-*/ "
    # Before an operand, `~` is Python's bit operator.
    symbols = (character for character in token if character != "~" or follows_operand)
    return next(filter(None, map(explain_symbol, symbols)), None)


def _convert_python_error(source: Source, error: SyntaxError, lark_position: Position) -> Diagnostic | None:
    """Return `error` as a diagnostic, or None if it adds nothing to Lark's error at `lark_position`."""
    is_same_line = error.lineno == lark_position.line
    if not error.lineno or (is_same_line and error.msg == "invalid syntax"):
        return None
    column = max(error.offset or 1, 1)
    if is_same_line and not (error.text or "").isascii():
        column = lark_position.column  # Python does not count the offset in characters for every error
    line = min(error.lineno, source.text.count("\n") + 1)
    return Diagnostic("syntax-error", error.msg, Span(source, line, column, line, column + 1))


def convert_columns_to_characters(tree: ast.Module, text: str) -> None:
    """Convert the columns of `tree`, which Python parsed from `text`, from UTF-8 bytes to characters."""
    non_ascii_lines = {
        line_number: line.encode()
        for line_number, line in enumerate(text.split("\n"), 1)
        if not line.isascii()
    }
    for attributes in map(vars, ast.walk(tree)):
        for line_key, column_key in ("lineno", "col_offset"), ("end_lineno", "end_col_offset"):
            if attributes.get(line_key) in non_ascii_lines:
                prefix = non_ascii_lines[attributes[line_key]][: attributes[column_key]]
                attributes[column_key] = len(prefix.decode(errors="ignore"))
