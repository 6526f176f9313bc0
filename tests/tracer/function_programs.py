"""Generates random programs with closures, sequence built-ins and dicts, and compares them with Python."""

import random
import re

import pytest

import planppl
from tests.tracer.list_programs import DETERMINISTIC_MODEL, SAMPLING_MODEL
from tests.tracer.test_semantics import flatten_numbers

# The variables are the numbers `a` and `b`, the functions `f` and `g`, the list `xs`, the list of functions
# `fs` and the dict `table`. No function calls one of those variables, so none recurses. The first production
# of each nonterminal is not recursive.
GRAMMAR = {
    "leaf": ["a", "b", "a", "b", "k", "y", "0.5", "xs[-1]", "len(fs)", "table.get(k, 1)"],
    "number": [
        *["{leaf}", "({number} - {number}) / 2", "f({number})", "g({number})", "fs[0](y)", "fs[-1](a)"],
        *["({number} if {number} > 0 else {number})", "round({number})", "round({number}, 1)"],
        *["sum({sequence})", "max({sequence}, key={function})", "min(xs, key=abs)", "{sequence}[0]"],
        *["sum(filter(lambda v: v > {leaf}, xs))", "sum(table.values())", "len(unique(ys))", "{function}(y)"],
    ],
    "function": [
        *[
            "(lambda v: v / 2 + {leaf})",
            "(lambda v, w={leaf}: w - v)",
            "f",
            "g",
            "abs",
            "make_adder({number})",
        ],
        *["compose({function}, {function})", "(lambda w: lambda v: v - w + {leaf})({number})"],
    ],
    "sequence": [
        *["xs", "ys[:3]", "[{number}, {number}]", "list(map({function}, {sequence}))", "sorted({sequence})"],
        *[
            "sorted({sequence}, key={function}, reverse=k > 0)",
            "list(reversed({sequence}))",
            "tuple({sequence})",
        ],
        *["list(map(lambda v, w: v - w, {sequence}, xs))", "[h(1) for h in [lambda v: v + a for a in xs]]"],
    ],
    "statement": [
        *["a = {number}", "b = {number}", "a, b = b, {number}", "f = {function}", "g = {function}"],
        *["xs = list({sequence})", "xs[0] = {number}", "fs[-1] = {function}", "table[k] = {number}"],
        *["table = {key: {number} for key in range(2)}", "table[y > 0] = table.get(y > 0, 0) + 1"],
        "def f(v):\n    nonlocal a\n    a = (a + v) / 2\n    return a",
        "def g(v):\n    def add(w):\n        return w + v / 2 + b\n    return add({leaf})",
        *["if y > 0:\n    a = {number}", "if k:\n    b = {number}", "if k and y > 0:\n    g = {function}"],
    ],
}
MAX_DEPTH = 3
PROLOGUE = """
def make_adder(offset):
    return lambda value: value + offset

def compose(outer, inner):
    return lambda value: outer(inner(value))

def body(k, ys):
    a, b, y, xs, table = 1, k, 0.25, [0.5, -1, k], {}
    f, g, fs = abs, lambda v: v - a, [lambda v: v + b]
"""
# A function with effects exposes when it is called, so `map` must be eager as it is in planppl.
PYTHON_BUILTINS = {
    "unique": lambda values: list(dict.fromkeys(values)),
    "map": lambda *arguments: list(map(*arguments)),  # noqa: B912
}


def generate_function_program(seed):
    """Return the source of a random deterministic function `body(k, ys)` and of its helper functions."""
    rng = random.Random(seed)

    def expand_symbol(symbol, depth=0):
        productions = GRAMMAR[symbol] if depth < MAX_DEPTH or symbol == "leaf" else GRAMMAR[symbol][:1]
        return re.sub(r"\{(\w+)\}", lambda match: expand_symbol(match[1], depth + 1), rng.choice(productions))

    def generate_block(indentation, count):
        lines = "\n".join(expand_symbol("statement") for _ in range(count)).split("\n")
        return "".join(f"{indentation}{line}\n" for line in lines)

    loop = "    for y in ys:\n" + generate_block(" " * 8, 3)
    result = f"    return a, b, xs, f(1), g(2), fs[0](3), {expand_symbol('number')}\n"
    return PROLOGUE + generate_block(" " * 4, 2) + loop + generate_block(" " * 4, 1) + result


def assert_function_program_matches_python(seed):
    """Assert that planppl and Python compute the same result for the program of `seed`.

    For an even `seed`, `k` comes from the data. For an odd one, it is sampled and conditioned on the data.
    """
    source = generate_function_program(seed)
    rng = random.Random(seed)
    ys = [rng.randint(-8, 8) / 4 for _ in range(5)]  # exact in binary, so that no tie depends on rounding
    k = seed // 2 % 2
    namespace = dict(PYTHON_BUILTINS)
    exec(source, namespace)
    model = SAMPLING_MODEL if seed % 2 else DETERMINISTIC_MODEL
    posterior = planppl.loads(source + model).run([k, ys], particles=24, seed=1)
    expected = flatten_numbers(namespace["body"](k, ys))
    assert flatten_numbers(posterior.result, "mean") == pytest.approx(expected), source
