"""The Lark parser for grammar/planppl.lark.

Analyzing the grammar takes longer than a whole `planppl check`, so the parser is loaded from prebuilt tables.
"""

import ast
import json
from functools import cache

import lark
from lark import Lark
from lark.exceptions import UnexpectedCharacters, UnexpectedToken, VisitError

from planppl.frontend.parsing.ast_builder import AstBuilder
from planppl.frontend.parsing.postlexer import PostLexer, make_unexpected_token_error
from planppl.frontend.parsing.syntax_errors import ParseError, Position
from planppl.frontend.sources import get_resource_directory

TABLES_FILE_NAME = "tables.json"


def get_lark_series() -> str:
    """Return the major and minor version of the installed Lark, such as "1.3"."""
    return ".".join(lark.__version__.split(".")[:2])


def build_parser() -> Lark:
    """Return a parser that is built from the grammar."""
    grammar = (get_resource_directory("grammar") / "planppl.lark").read_text()
    # The contextual lexer would compile a regular expression per parser state, which slows start-up.
    return Lark(
        grammar, parser="lalr", lexer="basic", start="module", postlex=PostLexer(), propagate_positions=True
    )


@cache
def load_parser() -> Lark:
    """Return the parser from the prebuilt tables, or from the grammar if they are for another Lark series."""
    tables = json.loads((get_resource_directory("grammar") / TABLES_FILE_NAME).read_bytes())
    if tables["lark_series"] != get_lark_series():  # Lark does not promise a stable serialized form
        return build_parser()
    tables["data"]["options"]["postlex"] = PostLexer()
    return Lark.load(tables)


def parse_text(text: str) -> ast.Module:
    """Return the AST of `text`, whose lines end in line feeds. Raise `ParseError` if it is invalid."""
    _reject_nul_character(text)
    try:
        parse_tree = load_parser().parse(text)
        return AstBuilder().transform(parse_tree)
    except UnexpectedToken as error:
        raise make_unexpected_token_error(error.token) from None
    except UnexpectedCharacters as error:
        start, end = Position(error.line, error.column), Position(error.line, error.column + 1)
        raise ParseError(f"unexpected `{error.char}`", start, end) from None
    except VisitError as error:  # Lark wraps every exception of a transformer
        raise error.orig_exc from None


def _reject_nul_character(text: str) -> None:
    """Raise `ParseError` if `text` contains a NUL, which usually means that the file is UTF-16."""
    offset = text.find("\0")
    if offset >= 0:
        position = Position(text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset))
        raise ParseError("a program cannot contain a NUL character: save it as UTF-8", position, position)
