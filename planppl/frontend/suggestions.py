"""Suggestions for error messages: replacements for Python idioms, and corrections of misspelled names."""

import ast
import re
from collections.abc import Iterable
from itertools import groupby, takewhile
from types import EllipsisType

from planppl.frontend.foreign_names import INFERENCE_METHOD_SUGGESTIONS, SYMBOL_SUGGESTIONS

# Characters of a name from which a second typo is corrected. In a shorter one, two make another word.
MIN_LENGTH_FOR_TWO_TYPOS = 9
# Characters of a built-in name from which any one typo is corrected. A shorter one has too many neighbours
# with other meanings, such as `sinh` and `log2`, so only a transposition or a repeated letter counts.
MIN_BUILTIN_LENGTH_FOR_TYPO = 6

_NO_EXCEPTIONS = "there are no exceptions: test the condition with `if`"
_NO_ASYNC = "there is no `async`: write a plain `def`, call or `for`"
_NO_SETS = "there are no sets: write a list, which also supports `in`"
_NO_F_STRINGS = "there are no f-strings: `return` or `yield` the values, in a dict to name them"

# For unsupported syntax, by the type of the AST node or of the constant's value.
CONSTRUCT_SUGGESTIONS: frozendict[type, str] = frozendict(
    {
        ast.ClassDef: "there are no classes: keep the fields in a dict or a tuple, and write functions",
        ast.JoinedStr: _NO_F_STRINGS,
        ast.TemplateStr: _NO_F_STRINGS,
        ast.Try: _NO_EXCEPTIONS,
        ast.TryStar: _NO_EXCEPTIONS,
        ast.Raise: "there is no `raise`: write `assert condition`, or `assume(condition)` to exclude it",
        ast.Global: "a function cannot rebind a global: pass the value in and return the new one",
        ast.Delete: "there is no `del`: remove a list item with `pop`. Unused variables are freed for you",
        ast.Match: "there is no `match`: write `if` and `elif`",
        ast.TypeAlias: "there are no type aliases: remove the line, since a type hint may use any name",
        ast.AsyncFunctionDef: _NO_ASYNC,
        ast.AsyncFor: _NO_ASYNC,
        ast.AsyncWith: _NO_ASYNC,
        ast.Await: _NO_ASYNC,
        ast.Starred: "`*` cannot unpack: name each item, or take a slice such as `xs[1:]`",
        ast.Set: _NO_SETS,
        ast.SetComp: _NO_SETS,
        ast.NamedExpr: "there is no `:=`: assign on a line of its own",
        ast.YieldFrom: "there is no `yield from`: write a `for` loop that yields each item",
        bytes: "there are no bytes: write a plain string",
        complex: "there are no complex numbers: keep the two parts in a tuple",
        EllipsisType: "`...` is not a value: write `pass` or `None`",
    }
)

_USE_BUILTIN_MATH = (
    "`exp`, `log`, `sqrt`, `pi`, `array` and more are built in, so write `exp(x)` with no import"
)
_USE_BUILTIN_DISTRIBUTIONS = "distributions are built in, so write `sample(Gaussian(0, 1))` with no import"

# For Python modules, by their names and their customary aliases.
MODULE_SUGGESTIONS = frozendict(
    {
        **dict.fromkeys(["math", "numpy", "np", "jax", "jnp", "torch"], _USE_BUILTIN_MATH),
        **dict.fromkeys(
            ["random", "scipy", "stats", "pyro", "numpyro", "pymc", "dist", "planppl"],
            _USE_BUILTIN_DISTRIBUTIONS,
        ),
        **dict.fromkeys(["pandas", "pd", "polars", "csv"], "`read_csv(path)` is built in, with no import"),
        "mu_ppl": "`sample`, `observe`, `infer` and the distributions are built in, so remove the import. "
        "Write `Gaussian(mu, sd=sigma)`, since the second parameter here is the variance",
        **dict.fromkeys(["matplotlib", "plt", "seaborn", "sns"], "run with `--plot FILE` to plot the result"),
        **dict.fromkeys(
            ["statsmodels", "sm"], "import its models' parts from the standard module `timeseries`"
        ),
        **dict.fromkeys(["typing", "__future__"], "a type hint may use any name, with no import"),
    }
)


def format_import_suggestion(module_name: str) -> str:
    """Return the error message for an import of the Python module `module_name`, which may contain dots."""
    if suggestion := MODULE_SUGGESTIONS.get(module_name.partition(".")[0]):
        return f"a program cannot use the Python module `{module_name}`: {suggestion}"
    stem = module_name.rpartition(".")[2]
    return f"a program imports only `.ppl` files: for {stem}.ppl beside it, write `from {stem} import NAME`"


def explain_with_statement(node: ast.With) -> str:
    """Return the error message for `node`, which may select an inference method as in mu-ppl."""
    match node.items[0].context_expr:
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if name in INFERENCE_METHOD_SUGGESTIONS:
            return f"there is no `with`: {INFERENCE_METHOD_SUGGESTIONS[name]}"
        case ast.Call(ast.Name("open")):
            return "there is no `with`: read data with `read_csv(path)`"
        case ast.Call(ast.Name("plate") | ast.Attribute(attr="plate")):
            return "there is no `with`: write a `for` loop or a comprehension in place of a plate"
    return "there is no `with`: remove this line, and unindent its body"


def explain_decorator(decorator: ast.expr) -> str:
    """Return the error message for `decorator`. Removing a cache would change the meaning of a model."""
    name = ast.unparse(decorator.func if isinstance(decorator, ast.Call) else decorator).rpartition(".")[2]
    if name in ("cache", "lru_cache", "mem", "memoize", "memo"):
        return (
            "there are no decorators: if the function samples, keep one value for each argument in a dict, "
            "as in `if key not in memo: memo[key] = f(key)`. Otherwise remove the `@` line: a nested `infer` "
            "is already cached"
        )
    return "there are no decorators: remove the `@` line, and apply one of your own as `f = decorator(f)`"


def explain_symbol(character: str) -> str | None:
    """Return the error message for the mathematical symbol `character`, or None if there is no advice."""
    suggestion = SYMBOL_SUGGESTIONS.get(character)
    return suggestion and f"`{character}` is not part of the language: {suggestion}"


def suggest_similar_name(name: str, candidates: Iterable[str], builtin_names: Iterable[str] = ()) -> str:
    """Return ": did you mean ...?" if `name` is a misspelling of a candidate or a built-in name, else ""."""
    max_distance = 0 if len(name) < 3 else 2 if len(name) >= MIN_LENGTH_FOR_TWO_TYPOS else 1
    distances = {candidate: _count_typos(name, candidate, max_distance) for candidate in candidates}
    for builtin_name in builtin_names:
        if builtin_name[0].lower() != name[0].lower():  # a prefix changes the meaning, as in `lgamma`
            continue
        if len(builtin_name) >= MIN_BUILTIN_LENGTH_FOR_TYPO or _sort_letters(name) == _sort_letters(
            builtin_name
        ):
            distance = _count_typos(name, builtin_name, max_distance)
            distances.setdefault(builtin_name, distance if distance <= 1 else max_distance + 1)
    closest = min(distances, key=lambda candidate: (distances[candidate], candidate), default=None)
    return f": did you mean `{closest}`?" if closest and distances[closest] <= max_distance else ""


def _sort_letters(name: str) -> list[str]:
    """Return the letters of `name` in lower case and in order, with a doubled letter counted once."""
    return sorted(letter for letter, _ in groupby(name.lower()))


def _count_typos(name: str, candidate: str, max_count: int) -> int:
    """Return the number of insertions, deletions, substitutions and transpositions between two names.

    Case and underscores do not count. It is `max_count + 1` if it is greater, or if the digits differ.
    """
    first, second = (text.lower().replace("_", "") for text in (name, candidate))
    if re.findall(r"\d", first) != re.findall(r"\d", second):
        return max_count + 1
    return _count_edits(first, second, max_count)


def _count_edits(first: str, second: str, max_count: int) -> int:
    prefix_length = len(list(takewhile(bool, map(str.__eq__, first, second, strict=False))))
    first, second = first[prefix_length:], second[prefix_length:]
    if not (first and second) or not max_count:
        return min(max(len(first), len(second)), max_count + 1)
    remainders = [(first[1:], second[1:]), (first[1:], second), (first, second[1:])]
    if first[:2] == second[1::-1]:
        remainders.append((first[2:], second[2:]))
    return 1 + min(_count_edits(*pair, max_count - 1) for pair in remainders)
