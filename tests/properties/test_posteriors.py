"""Every engine returns the same posterior for a random program as the plain Python oracle."""

import math
from functools import cache

import numpy as np
import pytest

import planppl
from tests.properties.oracle import SizeLimitError, ZeroProbabilityError, compute_exact_posterior
from tests.properties.programs import generate_rows, generate_tractable_program

PARTICLE_COUNT = 20_000
MAX_PATHS = 500
TOLERANCE_STANDARD_ERRORS = 8


@cache
def generate_problem(seed):
    """Return a program's source, its rows, its exact posterior, and its importance sampling efficiency.

    The efficiency is the effective sample size per sample from the prior, E[w] ** 2 / E[w ** 2].
    """
    for attempt in range(100):
        source = generate_tractable_program(f"{seed}.{attempt}")
        for row_count in (7, 4, 2):
            rows = generate_rows(seed, row_count)
            try:
                expected = compute_exact_posterior(source, rows, MAX_PATHS)
                log_second_moment = compute_exact_posterior(source, rows, MAX_PATHS, power=2).log_evidence
            except SizeLimitError, ZeroProbabilityError:
                continue
            efficiency = math.exp(2 * expected.log_evidence - log_second_moment)
            if efficiency > 0.1 and expected.log_evidence < -1 and expected.sds.max() > 0.1:
                return source, rows, expected, efficiency
    raise AssertionError(f"no nontrivial program with at most {MAX_PATHS} paths for seed {seed}")


@pytest.mark.parametrize("engine", ["ssi", "ds", "bp", "none"])
@pytest.mark.parametrize("seed", range(15))
@pytest.mark.subsampled(2)
def test_engine_matches_oracle(seed, engine):
    source, rows, expected, efficiency = generate_problem(seed)
    report = planppl.loads(source).run(rows, particles=PARTICLE_COUNT, seed=1, engine=engine).to_dict()
    means = np.array([summary["mean"] for summary in report["result"]])
    sds = np.array([summary["sd"] for summary in report["result"]])
    if report["exact"]:
        # The oracle's quadrature limits the accuracy for Gamma and InvGamma variables.
        tolerance = 1e-4 if "Gamma(" in source else 1e-7
        absolute_tolerance = 1e-7
    else:
        tolerance = TOLERANCE_STANDARD_ERRORS * math.sqrt(len(rows) / 2 / (PARTICLE_COUNT * efficiency))
        # Allow for outcomes that are too rare to be sampled.
        absolute_tolerance = tolerance**2 * (1 + abs(expected.means))
    mean_tolerances = tolerance * expected.sds + absolute_tolerance
    message = f"{source}\nrows = {rows}\nexpected {expected}\nactual {report['log_evidence']} {means} {sds}"
    assert abs(report["log_evidence"] - expected.log_evidence) <= tolerance, message
    assert (abs(means - expected.means) <= mean_tolerances).all(), message
    assert (abs(sds - expected.sds) <= 2 * mean_tolerances).all(), message


def test_missing_value_stays_missing_after_break_on_finite_variable():
    source = """
def model(rows):
    bits, y = [False], 0.5
    for t, y in enumerate(rows):
        bit = sample(Bernoulli(0.4))
        bits.append(bit)
        if bits[t % len(bits)]:
            break
        observe(Gaussian(0, 2), y)
    observe(Gaussian(0, 1), y)
    return (t,)
"""
    rows = [-0.14, 0.87, -0.39, None, -0.26, -0.5]
    actual = planppl.loads(source).run(rows, particles=PARTICLE_COUNT, seed=1)
    assert actual.log_evidence == pytest.approx(
        compute_exact_posterior(source, rows, MAX_PATHS).log_evidence, abs=0.05
    )


@pytest.mark.parametrize("engine", ["ssi", "ds"])
def test_static_parameters_stay_symbolic_across_regime_switches(engine):
    source = """
def model(rows):
    p:symbolic = sample(Beta(2, 3))
    x:symbolic = sample(Gaussian(0, 1))
    probability, alternative, mean = p, 0.9, x
    for flag in rows:
        switches:sample = sample(Bernoulli(0.4))
        if switches:
            probability, alternative, mean = alternative, probability, 1 - 0.5 * mean if flag else 2
        observe(Bernoulli(probability), flag)
        observe(Gaussian(mean, 1), flag)
    return probability, mean, p
"""
    model = planppl.loads(source)
    rows = [1, 1, 0, 1, 1, 1]
    actual = model.run(rows, particles=PARTICLE_COUNT, seed=1, engine=engine)
    expected = compute_exact_posterior(source, rows, 1000)
    assert actual.log_evidence == pytest.approx(expected.log_evidence, abs=0.05)
    assert [summary["mean"] for summary in actual.to_dict()["result"]] == pytest.approx(
        expected.means, abs=0.02
    )
    assert model.run(rows * 50, particles=8, seed=1, engine=engine).to_dict()["violations"] == []


def test_oracle_matches_closed_form():
    source = """
def model(rows):
    p = sample(Beta(2, 3))
    observe(Bernoulli(p), 1)
    x = sample(Gaussian(1, 4))
    observe(Gaussian(2 * x, 2), 5)
    return p, x
"""
    actual = compute_exact_posterior(source, [], 100)
    assert actual.log_evidence == pytest.approx(math.log(0.4) - 9 / 36 - math.log(36 * math.pi) / 2)
    assert actual.means == pytest.approx([1 / 2, 7 / 3])
    assert actual.sds**2 == pytest.approx([1 / 28, 4 / 9])


def test_single_category_sample_is_a_valid_index():
    source = "def model(rows):\n    k:sample = sample(Categorical([1.0]))\n    return [7][k]"
    assert planppl.loads(source).run([], particles=1).result["mean"] == 7
