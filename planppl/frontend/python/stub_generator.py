"""Writes the module of `planppl.language` for each module of the standard library.

Run `python -m planppl.frontend.python.stub_generator` after a change to a signature or a docstring in stdlib.
"""

import ast
from pathlib import Path

from planppl.frontend.sources import get_resource_directory

LANGUAGE_DIRECTORY = Path(__file__).parents[2] / "language"
_HEADER = '''"""The standard library's module `{name}`, for functions that `planppl.model` decorates."""

# Generated from stdlib/{name}.ppl by `python -m planppl.frontend.python.stub_generator`.
# ruff: noqa: B006, E501, RUF100
# fmt: off

from planppl.language.values import Value, make_call_error
'''


def generate_stubs() -> dict[Path, str]:
    """Return the text of each module, by its path."""
    return {
        LANGUAGE_DIRECTORY / f"{path.stem}.py": _generate_module(path)
        for path in sorted(get_resource_directory("stdlib").glob("*.ppl"))
    }


def _generate_module(path: Path) -> str:
    parts = [_HEADER.format(name=path.stem)]
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef):
            for parameter in node.args.args:
                parameter.annotation = ast.Name("Value")
            node.returns = ast.Name("Value")
            docstring = node.body[:1] if ast.get_docstring(node) else []
            node.body = [*docstring, *ast.parse(f"raise make_call_error({node.name!r})").body]
            parts.append(ast.unparse(node) + "\n")
    return "\n\n".join(parts)


if __name__ == "__main__":
    for stub_path, text in generate_stubs().items():
        stub_path.write_text(text)
