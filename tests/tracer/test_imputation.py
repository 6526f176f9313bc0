"""`y = observe(D, y)` returns the value, or a variable where it is missing."""

import numpy as np
import pytest
from scipy import stats

import planppl

ARMA = """
def model(ys):
    previous, shock = 0, 0
    values = []
    for y in ys:
        predicted = 0.6 * previous + 0.3 * shock
        previous:symbolic = observe(Gaussian(predicted, 2), y)
        shock = previous - predicted
        values.append(previous)
    return values
"""


def condition_gaussian(covariance, values):
    """Return the log density of the present `values`, and the mean and sd of all given those."""
    is_present = np.array([value is not None for value in values])
    present_values = np.array(values)[is_present].astype(float)
    present_covariance = covariance[np.ix_(is_present, is_present)]
    gain = covariance[:, is_present] @ np.linalg.inv(present_covariance)
    variances = np.diag(covariance - gain @ covariance[is_present]).clip(0)
    log_density = stats.multivariate_normal(cov=present_covariance).logpdf(present_values)
    return log_density, gain @ present_values, variances**0.5


def assert_posterior_is_conditional(posterior, covariance, values):
    log_density, means, sds = condition_gaussian(covariance, values)
    assert posterior.exact
    assert posterior.log_evidence == pytest.approx(log_density)
    assert [item["mean"] for item in posterior.result] == pytest.approx(means)
    assert [item["sd"] for item in posterior.result] == pytest.approx(sds, abs=1e-6)


def test_arma_with_gaps_is_exact():
    ys = [None if t % 17 in (3, 4) else float(np.sin(t)) for t in range(80)]
    impulse_response = [1, *(0.9 * 0.6**lag for lag in range(len(ys) - 1))]
    loadings = sum(weight * np.eye(len(ys), k=-lag) for lag, weight in enumerate(impulse_response))
    assert_posterior_is_conditional(planppl.loads(ARMA).run(ys), 2 * loadings @ loadings.T, ys)


@pytest.mark.parametrize("row", [[None, 1.5, None], [0.5, None, -1.0], [1.0, 2.0, 3.0]])
def test_missing_items_of_a_vector_are_conditional_on_the_others(row):
    covariance = [[2, 1, 0.5], [1, 3, -1], [0.5, -1, 4]]
    model = planppl.loads(f"""
def model(rows):
    level = sample(Gaussian(0, 1))
    return observe(MvGaussian([level] * 3, {covariance}), rows[0])
""")
    assert_posterior_is_conditional(model.run([row]), np.array(covariance) + 1, row)


def test_missing_boolean_is_marginalized():
    model = planppl.loads("""
def model(ys):
    state = True
    for y in ys:
        state = observe(Bernoulli(0.9 if state else 0.2), y)
    return state
""")
    posterior = model.run([1, None, 0])
    assert posterior.log_evidence == pytest.approx(np.log(0.9 * (0.9 * 0.1 + 0.1 * 0.8)))


def test_simulation_feeds_each_value_back():
    model = planppl.loads("""
def model(ys):
    previous = 0
    for y in ys:
        step = sample(infer(lambda: sample(RandInt(1, 1))))
        previous = observe(Gaussian(previous + step, 1e-12), y)
""")
    assert np.ravel(model.simulate(4, seed=1)) == pytest.approx([1, 2, 3, 4], abs=1e-4)
