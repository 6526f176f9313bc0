"""What a global name of a Python function denotes in the language."""

import ast
import math
import sys
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import NamedTuple

from planppl.diagnostics import Source
from planppl.frontend.foreign_names import NAME_SUGGESTIONS
from planppl.frontend.program import LANGUAGE_PACKAGE
from planppl.frontend.sources import get_resource_directory
from planppl.frontend.suggestions import MODULE_SUGGESTIONS

_COMMON_FUNCTIONS = (
    "exp expm1 log log1p sqrt hypot floor sin cos tan tanh asin acos atan atan2 radians degrees"
)
# The members of `math` and NumPy that mean the same as a built-in, with the name of that built-in.
BUILTINS_BY_QUALIFIED_NAME = frozendict(
    {
        **{f"math.{name}": name for name in f"{_COMMON_FUNCTIONS} erf lgamma".split()},
        **{f"numpy.{name}": name for name in f"{_COMMON_FUNCTIONS} abs array eye zeros diag".split()},
        **{f"numpy.arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2")},
        **{f"numpy.linalg.{name}": name for name in ("solve", "inv", "cholesky")},
    }
)
_CONSTANTS_BY_QUALIFIED_NAME = frozendict(
    {f"{package}.{name}": getattr(math, name) for package in ("math", "numpy") for name in ("pi", "e", "inf")}
)
_EXTERNAL_PACKAGES = frozenset({"planppl", "numpy", "scipy", "pandas", "polars", "jax", "torch"})

type Binding = Builtin | LibraryFunction | Definition | Opaque
type Resolver = Callable[[str], Binding]


class Builtin(NamedTuple):
    """A built-in of the language. Name resolution reports a `name` that is none."""

    name: str


class LibraryFunction(NamedTuple):
    """The function `name` of the standard library's module `module_name`."""

    module_name: str
    name: str


class SourceFile(NamedTuple):
    """A Python file or a notebook cell, and the `directory` of its data files."""

    source: Source
    directory: Path


class Definition(NamedTuple):
    """A function or a constant, which becomes a top-level statement of the program."""

    key: Hashable  # equal for the definitions of one object
    # Returns a new tree, with the resolver of its free names. Raises `UnsupportedValueError`.
    load: Callable[[], tuple[ast.FunctionDef | ast.expr, Resolver]]
    file: SourceFile | None = None  # None if the tree has no positions, and so takes those of its first use
    is_assignment: bool = False  # whether it is an expression of the file that Python has not evaluated


class Opaque(NamedTuple):
    """An object, such as a module, of which a model may use only the attributes."""

    problem: str  # the predicate of the error for a use of the object itself
    resolve_attribute: Resolver | None = None
    is_unknown: bool = False  # whether only running the file would give its value
    name: str = ""  # the qualified name, if it is a member of an external package


class UnsupportedValueError(Exception):
    """A value has no form in the language. The message is a predicate of its name."""


def define_constant(key: Hashable, expression: Callable[[], ast.expr]) -> Definition:
    """Return the definition of the result of `expression`, in which each name is a built-in."""
    return Definition(key, lambda: (expression(), Builtin))


def is_external_module(module_name: str) -> bool:
    """Return whether `module_name` belongs to a library, so that its code is not part of a model."""
    package = module_name.partition(".")[0]
    return package in _EXTERNAL_PACKAGES or package in sys.stdlib_module_names


def resolve_external_name(qualified_name: str) -> Binding:
    """Return the binding of `qualified_name`, an external module or one of its members."""
    if qualified_name in BUILTINS_BY_QUALIFIED_NAME:
        return Builtin(BUILTINS_BY_QUALIFIED_NAME[qualified_name])
    if qualified_name in _CONSTANTS_BY_QUALIFIED_NAME:
        value = _CONSTANTS_BY_QUALIFIED_NAME[qualified_name]
        return define_constant(qualified_name, lambda: ast.Constant(value))
    owner, _, name = qualified_name.rpartition(".")
    if owner == "builtins" or (owner == LANGUAGE_PACKAGE and not is_library_module(name)):
        return Builtin(name)
    package, _, module_name = owner.rpartition(".")
    if package == LANGUAGE_PACKAGE:
        return LibraryFunction(module_name, name) if is_library_module(module_name) else Builtin(name)
    suggestion = NAME_SUGGESTIONS.get(name) or MODULE_SUGGESTIONS.get(qualified_name.partition(".")[0])
    problem = f"is Python's `{qualified_name}`, which a model cannot use"
    return Opaque(
        f"{problem}: {suggestion}" if suggestion else problem,
        lambda attribute: resolve_external_name(f"{qualified_name}.{attribute}"),
        name=qualified_name,
    )


def is_library_module(name: str) -> bool:
    """Return whether the standard library has a module `name`."""
    return (get_resource_directory("stdlib") / f"{name}.ppl").is_file()
