"""`--explain` says what the program does that forces a sample, at the line that does it."""

import pytest

import planppl

UNKNOWN_DRIFT = """def model(rows):
    drift = sample(Gamma(2, 2))
    x = sample(Gaussian(0, drift))
    observe(Gaussian(x, 1), rows[0])
"""
MIXTURE = """def model(rows):
    center = sample(Gaussian(0, 10))
    group:symbolic = sample(Bernoulli(0.5))
    observe(Gaussian(center, [1, 4][group]), rows[0])
"""
PRODUCT = """def model(rows):
    gain = sample(Gaussian(0, 1))
    signal = gain * sample(Gaussian(0, 1))
    observe(Gaussian(1 + signal, 1), rows[0])
    if gain > rows[1]:
        observe(Gaussian(0, 1), rows[1])
"""


@pytest.mark.parametrize(
    ("source", "name", "expected_line", "expected_cause"),
    [
        (UNKNOWN_DRIFT, "drift", 3, "`drift`, which is Gamma, is in the variance of a Gaussian"),
        (UNKNOWN_DRIFT, "x", 4, "an unknown mean and an unknown variance, in `x` and `drift`"),
        (MIXTURE, "center", 4, "both finite and continuous unknowns: `center` and `group`"),
        (PRODUCT, "signal#1", 3, "`gain * sample(Gaussian(0, 1))` is in the mean of a Gaussian"),
        (PRODUCT, "gain", 5, "a condition needs a value for `gain`"),
    ],
)
def test_explanation_has_the_cause_and_its_line(source, name, expected_line, expected_cause):
    explanation = planppl.loads(source).run([0.5, 1.0], particles=20, seed=1).explanation
    [line] = [line for line in explanation if line.startswith(f"`{name}`")]
    assert f":{expected_line}: " in line and expected_cause in line
