"""The stage between Lark's lexer and its parser, which applies Python's rules for names and layout.

Lark's `PythonIndenter` derives the layout tokens `_INDENT` and `_DEDENT` from the indentation in each
`_NEWLINE`. This module adds the checks that it lacks.
"""

import keyword
from collections.abc import Iterator
from typing import override
lazy import unicodedata

from lark import Token
from lark.indenter import DedentError, PythonIndenter
from lark.lark import PostLex

from planppl.frontend.parsing.syntax_errors import ParseError, Position

# Levels of brackets, and of blocks. It is below Python's limit of 100 blocks, since `ast.parse` diagnoses
# syntax errors.
MAX_NESTING_DEPTH = 90

_LAYOUT_TOKEN_TYPES = ("_NEWLINE", "_INDENT", "_DEDENT", "$END")
_INCONSISTENT_INDENTATION_MESSAGE = "this indentation matches no enclosing block"


class PostLexer(PostLex):
    """The `postlex` option of the parser. It has no state, so threads can share one parser."""

    @override
    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        return _CheckedIndenter().process(stream)


def make_unexpected_token_error(token: Token) -> ParseError:
    """Return the error for a `token` that the grammar does not allow at its position."""
    if token.type in _LAYOUT_TOKEN_TYPES:
        return ParseError("unexpected end of line", _get_end(token), _get_end(token))
    return ParseError(f"unexpected `{token.value}`", _get_start(token), _get_end(token))


class _CheckedIndenter(PythonIndenter):
    """An indenter for one text, which also skips blank lines and enforces `MAX_NESTING_DEPTH`."""

    def __init__(self) -> None:
        super().__init__()
        self._previous_indentation = ""
        self._line_start = Position(1, 1)  # of the first token after the current `_NEWLINE`

    @override
    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        tokens = super().process(self._merge_line_breaks(stream))  # type: ignore[no-untyped-call]
        for token in tokens:
            if token.type == "NAME":
                _normalize_name(token)
            elif token.type in self.OPEN_PAREN_types and self.paren_level >= MAX_NESTING_DEPTH:
                message = f"brackets are limited to {MAX_NESTING_DEPTH} levels"
                raise ParseError(message, _get_start(token), _get_end(token), "too-deep")
            yield token

    @override
    def handle_NL(self, token: Token) -> Iterator[Token]:
        try:
            yield from super().handle_NL(token)
        except DedentError:
            raise self._make_indentation_error(_INCONSISTENT_INDENTATION_MESSAGE) from None
        if self.paren_level > 0:
            return
        # Lark compares widths. Comparing the text too makes the result independent of the width of a tab.
        shorter, longer = sorted([self._previous_indentation, token[1:]], key=len)
        if not longer.startswith(shorter):
            raise self._make_indentation_error(_INCONSISTENT_INDENTATION_MESSAGE)
        self._previous_indentation = token[1:]
        if len(self.indent_level) - 1 > MAX_NESTING_DEPTH:
            raise self._make_indentation_error(
                f"blocks are limited to {MAX_NESTING_DEPTH} levels", "too-deep"
            )

    def _make_indentation_error(self, message: str, code: str = "syntax-error") -> ParseError:
        return ParseError(message, self._line_start, self._line_start, code)

    def _merge_line_breaks(self, tokens: Iterator[Token]) -> Iterator[Token]:
        """Yield `tokens` with one `_NEWLINE` after each non-blank line, holding the next one's indentation.

        An indented first line also gets one, which the parser rejects.
        """
        previous_end: Position | None = None
        indentation: str | None = None  # of the next token, if it starts a line
        for token in tokens:
            if token.type == self.NL_type:
                indentation = token.removeprefix("\n").rpartition("\f")[2]  # a form feed resets it
                continue
            if indentation is not None and (previous_end or indentation):
                self._line_start = _get_start(token)
                yield _make_line_break(indentation, previous_end or self._line_start)
            indentation = None
            previous_end = _get_end(token)
            yield token
        if previous_end:
            yield _make_line_break("", previous_end)


def _make_line_break(indentation: str, position: Position) -> Token:
    """Return a `_NEWLINE` of zero width at `position`, so that a block ends where its last token does."""
    line, column = position
    return Token("_NEWLINE", "\n" + indentation, None, line, column, line, column)


def _normalize_name(token: Token) -> None:
    """Set the value of the `NAME` `token` to its NFKC form, as Python does. Reject an invalid name."""
    if not token.isascii():
        if not token.isidentifier():
            raise ParseError(f"{token.value!r} is not a valid name", _get_start(token), _get_end(token))
        token.value = unicodedata.normalize("NFKC", token.value)
    if keyword.iskeyword(token.value):  # one that the grammar lacks, such as `class`
        raise make_unexpected_token_error(token)


def _get_start(token: Token) -> Position:
    assert token.line and token.column
    return Position(token.line, token.column)


def _get_end(token: Token) -> Position:
    assert token.end_line and token.end_column
    return Position(token.end_line, token.end_column)
