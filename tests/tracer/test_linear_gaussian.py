"""Linear-Gaussian models with large states or long histories stay exact, with few traced steps.

Expected values come from dense linear algebra. A variable's *loadings* are its coefficients on independent
standard normal noise terms; a matrix of loadings has one row per variable.
"""

import numpy as np
import pytest
from scipy.stats import multivariate_normal

import planppl

SERIES = np.random.default_rng(0).normal(size=80).cumsum()
# Loadings of a random walk with unit variance increments and one state per element of `SERIES`.
WALK = np.tril(np.ones((len(SERIES), len(SERIES))))
OBSERVATION_VARIANCE = 2


def compute_gaussian_posterior(observation_loadings, result_loadings, observations):
    """Return the log evidence, and the posterior means and sds of the variables in `result_loadings`.

    `observations` are the variables in `observation_loadings` plus noise of `OBSERVATION_VARIANCE`.
    """
    noise_covariance = OBSERVATION_VARIANCE * np.eye(len(observation_loadings))
    covariance = observation_loadings @ observation_loadings.T + noise_covariance
    gain = np.linalg.solve(covariance, observation_loadings @ result_loadings.T).T
    variances = np.diag(result_loadings @ result_loadings.T - gain @ observation_loadings @ result_loadings.T)
    return multivariate_normal(cov=covariance).logpdf(observations), gain @ observations, np.sqrt(variances)


def count_traced_steps(posterior):
    """Return the number of distinct steps that were traced to compute `posterior`."""
    return len(posterior._inference_result.step_cache.cached_steps)


def assert_exact(source, data, observation_loadings, result_loadings, observations=SERIES, max_steps=15):
    """Assert that `source` on `data` matches the dense posterior and traces at most `max_steps` steps."""
    posterior = planppl.loads(source).run(data, particles=1)
    log_evidence, means, sds = compute_gaussian_posterior(
        np.array(observation_loadings), np.array(result_loadings), observations
    )
    assert posterior.exact
    assert posterior.log_evidence == pytest.approx(log_evidence, rel=1e-9)
    assert [summary["mean"] for summary in posterior.result] == pytest.approx(means, abs=1e-7)
    assert [summary["sd"] for summary in posterior.result] == pytest.approx(sds, abs=1e-7)
    assert count_traced_steps(posterior) <= max_steps


@pytest.mark.parametrize("shift", ["[new_effect] + effects[:-1]", "effects[1:] + [new_effect]"])
@pytest.mark.parametrize("annotation", ["", ":symbolic"])
def test_seasonal_model_with_long_period_is_exact(shift, annotation):
    source = f"""
def model(series):
    level = sample(Gaussian(0, 1))
    effects = []
    for _ in range(23):
        initial_effect{annotation} = sample(Gaussian(0, 1))
        effects.append(initial_effect)
    for y in series:
        observe(Gaussian(level + effects[0], 2), y)
        level = sample(Gaussian(level, 1))
        new_effect{annotation} = sample(Gaussian(-sum(effects), 1))
        effects = {shift}
    return [level] + effects
"""
    noise_terms = iter(np.eye(24 + 2 * len(SERIES)))
    level = next(noise_terms)
    effects = [next(noise_terms) for _ in range(23)]
    observation_loadings = []
    for _ in SERIES:
        observation_loadings.append(level + effects[0])
        level = level + next(noise_terms)
        effects = eval(shift, {"new_effect": next(noise_terms) - sum(effects), "effects": effects})
    assert_exact(source, SERIES, observation_loadings, [level, *effects])


def test_regression_with_data_dependent_width_is_exact():
    source = """
def model(rows):
    weights = [sample(Gaussian(0, 1)) for _ in rows[0][1:]]
    for row in rows:
        observe(Gaussian(sum([w * x for w, x in zip(weights, row[1:])]), 2), row[0])
    return weights
"""
    predictors = np.random.default_rng(1).normal(size=(len(SERIES), 14))
    assert_exact(source, np.column_stack([SERIES, predictors]), predictors, np.eye(14))


# The initial list, the statement that adds a state, and the expression for the latest state.
HISTORY_STYLES = {
    "negative index": ("[]", "xs.append(sample(Gaussian(xs[-1] if xs else 0, 1)))", "xs[-1]"),
    "loop counter index": ("[]", "xs.append(sample(Gaussian(xs[t - 1] if t else 0, 1)))", "xs[t]"),
    "preallocated": ("[None] * len(series)", "xs[t] = sample(Gaussian(xs[t - 1] if t else 0, 1))", "xs[t]"),
}


@pytest.mark.parametrize(
    ("result_expression", "result_loadings"), [("xs", WALK), ("[sum(xs), xs[3]]", [sum(WALK), WALK[3]])]
)
@pytest.mark.parametrize("style", HISTORY_STYLES)
def test_random_walk_history_is_exact(style, result_expression, result_loadings):
    initializer, transition, latest_state = HISTORY_STYLES[style]
    source = f"""
def model(series):
    xs = {initializer}
    for t in range(len(series)):
        {transition}
        observe(Gaussian({latest_state}, 2), series[t])
    return {result_expression}
"""
    assert_exact(source, SERIES, WALK, result_loadings)


def test_moments_of_gaussian_products_and_exponentials_are_exact():
    source = """
def model():
    x = sample(Gaussian(1, 0.25))
    y = sample(Gaussian(2 * x, 1))
    return x ** 2 - y * x / 2 + y, exp(x)
"""
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    x = 1 + 0.5 * nodes[:, None]
    weights = np.outer(weights, weights) / weights.sum() ** 2
    y = 2 * x + nodes
    posterior = planppl.loads(source).run(particles=1)
    assert posterior.exact
    for summary, values in zip(posterior.result, [x**2 - y * x / 2 + y, np.exp(x)], strict=True):
        mean = (weights * values).sum()
        sd = np.sqrt((weights * (values - mean) ** 2).sum())
        assert summary == pytest.approx({"mean": mean, "sd": sd})
