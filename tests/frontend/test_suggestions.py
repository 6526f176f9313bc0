"""A suggestion keeps the meaning of the program, and a spelling hint never names something else."""

import pytest

from planppl.frontend.foreign_names import NAME_SUGGESTIONS
from planppl.frontend.suggestions import suggest_similar_name
from planppl.tracer.interpreter.builtin_functions import get_builtin_signatures
from tests.frontend.support import collect_diagnostics

BUILTIN_NAMES = list(get_builtin_signatures())


@pytest.mark.parametrize(
    ("name", "expected_name"),
    [
        *[("Guassian", "Gaussian"), ("gaussian", "Gaussian"), ("student_t", "StudentT"), ("sqtr", "sqrt")],
        *[("Bernouli", "Bernoulli"), ("obseve", "observe"), ("lenn", "len"), ("Poison", "Poisson")],
        *[(name, None) for name in ("asinh", "atanh", "sinc", "sign", "exp2", "erfinv", "sec", "Pareto")],
        *[(name, None) for name in ("LogitNormal", "InvGaussian", "HalfLaplace", "Wishart", "Gumbel", "std")],
    ],
)
def test_builtin_is_suggested_only_for_a_misspelling(name, expected_name):
    expected_hint = f": did you mean `{expected_name}`?" if expected_name else ""
    assert suggest_similar_name(name, (), BUILTIN_NAMES) == expected_hint


def test_no_builtin_is_suggested_for_another():
    for name in BUILTIN_NAMES:
        others = [other for other in BUILTIN_NAMES if other != name and other.lower() != name.lower()]
        assert suggest_similar_name(name, (), others) == ""
    assert NAME_SUGGESTIONS.keys().isdisjoint(BUILTIN_NAMES)


@pytest.mark.parametrize(
    ("text", "expected_fragment"),
    [
        ("with ImportanceSampling(num_particles=10):\n    d = infer(f)", "--method importance"),
        ("with inference.Enumeration():\n    d = infer(f)", "--method enumerate"),
        ("def f() → float:\n    return 1", "write `->`"),
        ("def f(x):\n    return x≤1", "write `<=`"),
        ("def f(y):\n    y ~ Gaussian(0, 1)", "`observe(D, y)`"),
        ("def f(y):\n    return viz(y)", "--plot"),
        ("@cache\ndef f(key):\n    return sample(Bernoulli(0.5))", "one value for each argument"),
        ("@functools.lru_cache(None)\ndef f(key):\n    return key", "one value for each argument"),
        ("from mu_ppl import *", "sd=sigma"),
        ("def f(d):\n    return d.log_prob(1)", "`log_density(D, x)`"),
        ("def f(xs):\n    return np.mean(xs)", "`sum(xs) / len(xs)`"),
        ("def f(x):\n    return local_level(x, 1)", "`from timeseries import local_level`"),
    ],
)
def test_foreign_construct_gets_equivalent_code(text, expected_fragment):
    [diagnostic] = collect_diagnostics(text)
    assert expected_fragment in diagnostic.message
