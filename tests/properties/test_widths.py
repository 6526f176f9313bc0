"""The checker's abstract array must reach every statement that a concrete array of any width reaches."""

import random
import re

import pytest

import planppl

# Maps each nonterminal to its productions, in which `{symbol}` is a nonterminal.
GRAMMAR = {
    "vector": [
        *["a", "b", "array(rows[0])", "array({numbers})", "({vector} + {vector})", "({vector} * {number})"],
        *["({matrix} @ {vector})", "({vector} @ {matrix})", "{vector}[1:]", "{vector}[:2]", "{matrix}[-1]"],
        *["{matrix}[:, 0]", "({vector} - {numbers})", "{vector}.copy()", "tanh({vector})", "({vector} > 0)"],
        "sample(MvGaussian({vector}, eye({size})))",
    ],
    "matrix": [
        *["m", "array(rows)", "eye({size})", "{matrix}.T", "({matrix} @ {matrix})", "({matrix} + {vector})"],
        *["array([{vector}, {vector}])", "{matrix}[1:]", "({matrix} - {matrix})", "{matrix}[:2, 1:]"],
    ],
    "numbers": ["[1]", "[1, 2]", "[1, 2, 3, 4]", "[1, 2, 3, 4, 5]", "rows[0]", "[1] * len(rows)", "shares"],
    "number": [
        "2",
        "{vector}[3]",
        "{vector}[-4]",
        "sum({vector})",
        "({vector} @ {vector})",
        "{matrix}[1, 3]",
    ],
    "size": ["len(rows)", "len(a)", "len(m[0])", "2", "4"],
    "statement": [
        *["a = {vector}", "b = {vector}", "m = {matrix}", "a += {vector}", "m += {matrix}", "m -= {vector}"],
        *["a[3] = {number}", "a[1:] = {vector}", "m[0] = {vector}", "m[:, 1] = {vector}", "m[:] = {matrix}"],
        *["_, _ = {vector}", "_, _, _, _ = {vector}", "shares.append(0)", "shares[3] = 0", "shares.pop()"],
        *["observe(MvGaussian({vector}, eye({size})), {numbers})", "assert len({vector}) > 3"],
        *["assert len({matrix}) == len({vector})", "assert [0 for _ in {vector}] == [0, 0, 0, 0]"],
        "assert a",
    ],
}
# The last statement forces a sample of `x`, so the plan is violated whenever execution reaches it.
PROGRAM_TEMPLATE = """
def model(rows):
    m = array(rows)
    a, b = m[0].copy(), m[-1] + 1
    shares = sample(Dirichlet(rows[0]))
    {}
    {}
    x:symbolic = sample(Gaussian(0, 1))
    observe(Gaussian(x * x, 1), 0)
"""


def expand_symbol(rng, symbol, depth=0):
    """Return a random expansion of the nonterminal `symbol`, using only terminals from `depth` 2."""
    productions = [production for production in GRAMMAR[symbol] if depth < 2 or "{" not in production]
    return re.sub(
        r"\{(\w+)\}", lambda match: expand_symbol(rng, match[1], depth + 1), rng.choice(productions)
    )


def is_run_successful(model, width):
    """Return whether `model` runs without an error on a `width` by `width` matrix of ones."""
    try:
        model.run([[1.0] * width] * width, particles=1, force=True, executor="arrays")
    except planppl.Error:
        return False
    return True


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.subsampled(2)
def test_checker_reports_reachable_violation_after_array_operations(seed):
    rng = random.Random(seed)
    source = PROGRAM_TEMPLATE.format(expand_symbol(rng, "statement"), expand_symbol(rng, "statement"))
    model = planppl.loads(source)
    report = model.check()
    if report.satisfiable is False:
        errors = [diagnostic for diagnostic in report.diagnostics if diagnostic.severity == "error"]
        assert [error.variable for error in errors] == ["x"]
    else:
        assert not any(is_run_successful(model, width) for width in range(1, 7)), source
