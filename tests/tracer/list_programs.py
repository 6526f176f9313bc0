"""Generates random programs that build, read and mutate long lists, and compares them with plain Python."""

import random

import pytest

import planppl
from tests.tracer.test_semantics import flatten_numbers

ROW_COUNT = 70
INITIALIZERS = [
    "[k]",
    "[1, 2, k]",
    "[0.5] * (len(ys) + 1)",
    "[y + 1 for y in ys] + [0]",
    "[k, 1] + [y for y in ys]",
]
# In `READS` and `RESULTS`, every `{}` of a template is the name of the same list.
READS = [
    "{}[-1]",
    "{}[-1]",
    "{}[len({}) - 1]",
    "len({})",
    "sum({}[-2:])",
    "{}[0]",
    "last({})",
    "{}[t % len({})]",
    "{}[-1 - t % min(3, len({}))]",
    "at({}, max(len({}) - 3, 0))",
]
# `{x}` is the name of a list, and `{e}` is a numeric expression.
MUTATIONS = [
    *["{x}.append({e})"] * 4,
    "{x} += [{e}]",
    "{x} = {x} + [{e}]",
    "push({x}, {e})",
    "box['items'].append(({e}, t))",
    "{x}[-1] = {e}",
    "{x}[max(len({x}) - 2, 0)] = {e}",
    "total = {e}",
    "{x}.append({e})\n        {x}.append({x}.pop() + 1)",
]
LOOP_HEADERS = ["for t, y in enumerate(ys):", "for t in range(len(ys)):\n        y = ys[t]"]
CONDITIONS = ["y > 0", "t % 9 == 8", "t == 20", "k == 1", "k == 1 and t == 30"]
STATEMENTS_AFTER_LOOP = [
    "pass",
    "pass",
    "c = a",
    "a = a[1:] + [0]",
    "b[0] = 7",
    "a.append(3)",
    "b = b[::-1]",
    "c = [a[i] - a[i - 1] for i in range(len(a)) if i % 5 != 1]",
    "c = [u + y for u, y in zip(b, ys)]",
    "c = b.copy()",
]
RESULTS = ["{}", "{}", "{}[1:]", "sum({})", "len({})", "{}[-1]", "[2 * v for v in {}]", "{}[len({}) // 2]"]
HELPER_FUNCTIONS = """
def push(items, item):
    items.append(item)

def at(items, index):
    return items[index]

def last(items):
    return items[-1]
"""
DETERMINISTIC_MODEL = """
def model(rows):
    return body(rows[0], rows[1])
"""
SAMPLING_MODEL = """
def model(rows):
    k:sample = sample(RandInt(0, 1))
    value = body(k, rows[1])
    assume(k == rows[0])
    return value
"""


def generate_list_program(seed):
    """Return the source of a random deterministic function `body(k, ys)` and of its helper functions."""
    rng = random.Random(seed)

    def generate_expression(templates):
        return rng.choice(templates).replace("{}", rng.choice("abc"))

    def generate_statement():
        template = rng.choice(MUTATIONS)
        list_name = rng.choice("aabc")
        expression = f"0.5 * {generate_expression(READS)} + {rng.choice('yyk')}"
        statement = template.format(x=list_name, e=expression)
        if rng.choice([True, False, False]):
            return f"if {rng.choice(CONDITIONS)}:\n            " + statement.replace("\n", "\n    ")
        return statement

    lines = [f"{name} = {rng.choice(INITIALIZERS)}" for name in "abc"]
    lines += ["box = {'items': []}", "total = 0"]
    for _ in range(rng.choice([1, 1, 2])):
        lines.append(rng.choice(LOOP_HEADERS))
        lines += ["    " + generate_statement() for _ in range(rng.choice([1, 2, 3]))]
        if rng.choice([False, True]):
            lines.append("    factor(0)")
        lines.append(rng.choice(STATEMENTS_AFTER_LOOP))
    results = ", ".join(generate_expression(RESULTS) for _ in range(2))
    lines.append(f"return {results}, total, {rng.choice(['0', 'box'])}")
    return HELPER_FUNCTIONS + "\ndef body(k, ys):\n" + "".join(f"    {line}\n" for line in lines)


def assert_list_program_matches_python(seed):
    """Assert that planppl and Python compute the same result for the program of `seed`.

    For an even `seed`, `k` comes from the data. For an odd one, it is sampled and conditioned on the data.
    """
    source = generate_list_program(seed)
    rng = random.Random(seed)
    ys = [round(rng.gauss(0, 1), 2) for _ in range(ROW_COUNT)]
    k = seed // 2 % 2
    namespace = {"factor": lambda log_weight: None}
    exec(source, namespace)
    model = SAMPLING_MODEL if seed % 2 else DETERMINISTIC_MODEL
    posterior = planppl.loads(source + model).run([k, ys], particles=24, seed=1)
    expected = flatten_numbers(namespace["body"](k, ys))
    assert flatten_numbers(posterior.result, "mean") == pytest.approx(expected), source
