"""Compares the mathematical built-ins with Python, SciPy and NumPy, on data and on symbolic variables."""

import math

import numpy as np
import pytest
from scipy import special

import planppl

POINTS = [
    -1e200,
    -700.5,
    -3.3,
    -1.0,
    -0.49,
    -1e-9,
    1e-200,
    0.12,
    0.5000001,
    0.9999999,
    1.0,
    6.0,
    700.0,
    1e200,
]
FUNCTIONS = {
    **{name: getattr(math, name) for name in ("asin", "acos", "atan", "radians", "degrees")},
    **{name: getattr(math, name) for name in ("erf", "lgamma", "log1p", "expm1")},
    "sigmoid": special.expit,
    "logit": lambda p: math.log(p * (1 - p)) and special.logit(p),  # raises outside the domain
    "wrap_angle": lambda x: math.remainder(x, math.tau) if abs(x) < 1e6 else math.log(-1),
}


def get_means(tree):
    return tree["mean"] if isinstance(tree, dict) else list(map(get_means, tree))


def evaluate_source(expression, data=0.0):
    return get_means(planppl.loads(f"def model(x):\n    return {expression}").run(data, particles=1).result)


def is_defined(function, x):
    try:
        return math.isfinite(function(x))
    except ValueError, OverflowError:
        return False


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_matches_reference_on_data_and_on_particles(name):
    points = [x for x in POINTS if is_defined(FUNCTIONS[name], x)]
    root_error = 1e-15 if name == "lgamma" else 0  # near its roots, `math.lgamma` has this absolute error too
    source = f"""
def model(points):
    for x in points:
        copy:sample = sample(Gaussian(x, 0 * x))
        yield {name}(x), {name}(copy)
"""
    actual = get_means(planppl.loads(source).run(points, particles=1).yields)
    assert np.array(actual) == pytest.approx(
        np.array([[FUNCTIONS[name](x)] * 2 for x in points]), rel=2e-13, abs=root_error
    )


@pytest.mark.parametrize("expression", ["asin(x)", "logit(x)", "log1p(-x)", "lgamma(-x)"])
def test_argument_outside_domain_is_located_error(expression):
    with pytest.raises(planppl.Error, match=r"needs a number .*, got -?2"):
        evaluate_source(expression, 2.0)


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
def test_hypot_does_not_overflow(scale):
    assert evaluate_source("hypot(3 * x, -4 * x) / x, hypot(x, 2 * x, 2 * x) / x", scale) == pytest.approx(
        [5, 3]
    )


def test_logsumexp_matches_reference():
    terms = [-1000.0, -1001.5, -999.0]
    actual = evaluate_source("logsumexp(x), logsumexp([-inf, 2]), logsumexp([inf, 1]) == inf", terms)
    assert actual == pytest.approx([special.logsumexp(terms), 2, 1])


def test_functions_keep_variables_symbolic_until_they_are_needed():
    model = planppl.loads("""
def model(readings):
    x:symbolic = sample(Gaussian(0, 1))
    k:symbolic = sample(RandInt(0, 2))
    for y in readings:
        observe(Gaussian(radians(x), 1), y)
        observe(Bernoulli(sigmoid(k)), True)
    return x, hypot(k, 1), sigmoid(x)
""")
    assert model.check().satisfiable
    result = model.run([40.0], particles=1).result
    assert result[0]["mean"] == pytest.approx(40 * math.radians(1) / (1 + math.radians(1) ** 2))
    assert result[1]["mean"] == pytest.approx(
        np.average(np.hypot([0, 1, 2], 1), weights=special.expit([0, 1, 2]))
    )


def test_matrix_functions_match_numpy():
    matrix = np.random.default_rng(1).normal(size=(4, 4))
    matrix[0, 0] = 0  # needs a pivot
    expression = (
        "inv(x), solve(x, [1, 2, 3, 4]), cholesky(array(x) @ array(x).T), diag(x), diag(x[0]), zeros((2, 3))"
    )
    expected = [
        np.linalg.inv(matrix),
        np.linalg.solve(matrix, [1, 2, 3, 4]),
        np.linalg.cholesky(matrix @ matrix.T),
        np.diag(matrix),
        np.diag(matrix[0]),
        np.zeros((2, 3)),
    ]
    for actual_array, expected_array in zip(
        evaluate_source(expression, matrix.tolist()), expected, strict=True
    ):
        assert np.array(actual_array) == pytest.approx(expected_array, rel=1e-10)


def test_solution_is_affine_in_right_side():
    model = planppl.loads("""
def model(matrix):
    b:symbolic = sample(MvGaussian(zeros(len(matrix)), eye(len(matrix))))
    observe(Gaussian(solve(matrix, b)[0], 1), 3)
    return b[0]
""")
    assert model.check().satisfiable
    assert model.run([[2, 0], [1, 1]], particles=1).result["mean"] == pytest.approx(3 * 0.5 / 1.25)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("inv([[x, 2 * x], [2, 4]])", "singular"),
        ("cholesky([[x, 2], [2, 1]])", "positive semi-definite"),
        ("solve([[1, 2]], [x])", "square matrix"),
        ("inv(eye(65))", "limited to a matrix of 64 rows"),
        ("zeros(-1)", "sizes that are >= 0"),
    ],
)
def test_invalid_matrix_is_rejected(expression, message):
    with pytest.raises(planppl.Error, match=message):
        evaluate_source(expression, 1.0)


def test_program_names_shadow_builtins():
    source = """
def noisy(x):
    observe(Gaussian(0, 1), x)
    return x + 1
cdf = noisy
def mean(xs):
    return sum(xs) / len(xs)
def model(xs):
    variance = 2
    total = 0
    for x in xs:
        total += cdf(x)
    return mean(xs), variance, total
"""
    posterior = planppl.loads(source).run([1.0, 3.0], particles=1)
    assert get_means(posterior.result) == [2, 2, 6]
    assert posterior.log_evidence == pytest.approx(-5 - math.log(math.tau))
