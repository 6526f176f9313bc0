"""The default run on non-conjugate state-space models matches grid filters and quadrature."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp, softmax

import planppl
from tests.inference.grid_filter import build_grid, compute_grid_posterior
from tests.inference.random_models import compute_mean_errors, compute_reference, generate_model
from tests.inference.references import assert_moments_close

COUNTS = [7, 9, 6, None, 8, 11, 7, 60, 9, 8, None, 6, 10, 7, 31, 35, 29, 38, 33, 36]
COUNT_GRID = build_grid(-3, 7, 0.02)
COUNT_MODEL = """
def model(counts):
    {setup}
    x = sample(Gaussian(2, 1))
    for count in counts:
        x = sample(Gaussian(x, sd={step_sd}))
        observe(Poisson(exp(x)), count)
        {output}
    return {result}
"""


def load_count_model(output="pass", result="x", setup="pass", step_sd=0.1):
    return planppl.loads(COUNT_MODEL.format(setup=setup, step_sd=step_sd, output=output, result=result))


def compute_random_walk_posterior(grid, prior, step_sd, readings, compute_log_density):
    log_likelihoods = np.array([0 * grid if y is None else compute_log_density(y) for y in readings])
    return compute_grid_posterior(grid, prior.logpdf(grid), grid, step_sd, log_likelihoods)


def compute_count_posterior(counts=COUNTS, step_sd=0.1):
    distribution = stats.poisson(np.exp(COUNT_GRID))
    return compute_random_walk_posterior(COUNT_GRID, stats.norm(2, 1), step_sd, counts, distribution.logpmf)


def list_moments(moments):
    return list(zip(*moments, strict=True))


def run_smoother(model, rows, **options):
    posterior = model.run(rows, seed=1, **options)
    assert (posterior.to_dict()["effort"]["method"], posterior.warnings) == ("smoother", [])
    return posterior


# Cauchy, Laplace, outlier mixture, bearing, negative binomial and volatility, with shifts, spikes and gaps.
# Model 494 has scattered first readings, each of which holds a mode.
@pytest.mark.parametrize("seed", [26, 39, 52, 6, 8, 11, 494])
@pytest.mark.subsampled(2)
def test_yields_and_evidence_of_random_models_match_the_grid_filter(seed):
    model = generate_model(seed)
    reference = compute_reference(model)
    posterior = run_smoother(planppl.loads(model.build_source()), model.rows)
    assert compute_mean_errors([item["mean"] for item in posterior.yields], reference.filtered).max() < 0.25
    assert posterior.log_evidence == pytest.approx(reference.log_evidence, abs=0.15)


def test_history_quantiles_draws_and_forecast_match_the_grid_smoother():
    reference = compute_count_posterior([*COUNTS, None, None])
    model = load_count_model("xs.append(x)", "xs", "xs = []")
    posterior = run_smoother(model, COUNTS, forecast=2, quantiles=[0.5])
    assert_moments_close(posterior.result, list_moments(reference.smoothed), 0.08, 0.08)
    medians = np.array([item["quantiles"]["0.5"] for item in posterior.result])
    draws = np.array(posterior.draws(2000))
    for centres in medians, draws.mean(axis=1):
        assert (np.abs(centres - reference.smoothed.means) < 0.15 * reference.smoothed.sds).all()
    assert posterior.log_evidence == pytest.approx(reference.log_evidence, abs=0.02)


def test_nonlinear_and_discontinuous_yields_match_the_nearly_gaussian_filter():
    means, sds = compute_count_posterior().filtered
    rates = stats.lognorm(sds, scale=np.exp(means))
    smooth = run_smoother(load_count_model("yield exp(x)"), COUNTS)
    assert_moments_close(smooth.yields, list_moments((rates.mean(), rates.std())), 0.05, 0.05)
    events = run_smoother(load_count_model("yield x > 2.2, x"), COUNTS, quantiles=[0.9])
    probabilities = [event["mean"] for event, _ in events.yields]
    assert probabilities == pytest.approx(stats.norm.sf(2.2, means, sds), abs=0.06)
    quantiles = np.array([state["quantiles"]["0.9"] for _, state in events.yields])
    assert (np.abs(quantiles - stats.norm.ppf(0.9, means, sds)) < 0.25 * sds).all()


def test_dead_flags_are_summed_out_and_early_readings_are_revised():
    source = """
from tracking import observe_with_outliers
def model(readings):
    level = sample(Gaussian(0, 400))
    for reading in readings:
        level = sample(Gaussian(level, 0.01))
        is_outlier = observe_with_outliers(level, 1, reading)
        yield level, is_outlier
    return level
"""
    readings, grid = [0.1, -0.1] * 3 + [20.2, 19.8] * 6, build_grid(-60, 60, 0.05)

    def compute_log_density(y):
        return np.log(0.95 * stats.norm.pdf(y, grid) + 0.05 * stats.norm.pdf(y, grid, 10))

    reference = compute_random_walk_posterior(grid, stats.norm(0, 20), 0.1, readings, compute_log_density)
    posterior = run_smoother(planppl.loads(source), readings)
    levels, flags = zip(*posterior.yields, strict=True)
    assert compute_mean_errors([level["mean"] for level in levels], reference.filtered).max() < 0.15
    assert_moments_close(posterior.result, list_moments(reference.filtered)[-1])
    assert flags[6]["mean"] > 0.99 and flags[-1]["mean"] < 0.05
    assert posterior.log_evidence == pytest.approx(reference.log_evidence, abs=0.05)


def test_symbolic_velocity_stays_symbolic_and_the_state_matches_the_kalman_filter():
    source = """
def model(readings):
    x:sample = sample(Gaussian(0, 100))
    velocity:symbolic = sample(Gaussian(0, 1))
    for reading in readings:
        velocity:symbolic = sample(Gaussian(velocity, 0.01))
        x:sample = sample(Gaussian(x + velocity, 0.1))
        observe(Gaussian(x, 1e-4), reading)
        yield x, velocity
    return velocity
"""
    readings = np.cumsum(np.random.default_rng(0).normal(1, 0.4, 70))
    exact = planppl.loads(source.replace(":sample", ":symbolic")).run(readings)
    posterior = run_smoother(planppl.loads(source), readings)
    assert exact.exact and posterior.plan == {"x": "sample", "velocity": "symbolic"}
    expected = [[(item["mean"], item["sd"]) for item in pair] for pair in exact.yields]
    assert_moments_close(posterior.yields, expected, 1e-6, 1e-6)
    assert posterior.log_evidence == pytest.approx(exact.log_evidence, abs=1e-6)


@pytest.mark.parametrize("output", ["pass", "yield step_sd"])
def test_static_parameter_matches_quadrature(output):
    step_sds = np.arange(1, 16) / 10
    counts = COUNTS[:10]

    def compute_moments(row_count):
        evidences = [compute_count_posterior(counts[:row_count], sd).log_evidence for sd in step_sds]
        log_masses = evidences + stats.gamma.logpdf(step_sds, 6, scale=1 / 15) + np.log(0.1)
        mean = softmax(log_masses) @ step_sds
        return (mean, np.sqrt(softmax(log_masses) @ (step_sds - mean) ** 2)), logsumexp(log_masses)

    model = load_count_model(output, "step_sd", "step_sd = sample(Gamma(6, 15))", "step_sd")
    posterior = run_smoother(model, counts)
    moments, log_evidence = compute_moments(10)
    assert_moments_close(posterior.result, moments)
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=0.1)
    if posterior.yields:
        assert_moments_close(posterior.yields[4], compute_moments(5)[0], 0.15)


def test_modes_that_the_surrogate_misses_are_left_to_the_particle_filter():
    source = """
def model(readings):
    x = sample(Gaussian(0, 4))
    for reading in readings:
        x = sample(Gaussian(x / 2 + 25 * x / (1 + x * x) + 1, 10))
        observe(Gaussian(x * x / 20, 1), reading)
    return x
"""
    readings, grid = [9.1, 2.2, 3.9, 0.3, 14.0, 6.3, 1.1, 0.2, 8.5, 4.4], build_grid(-40, 40, 0.04)
    log_likelihoods = stats.norm.logpdf(np.array(readings)[:, None], grid**2 / 20)
    means = grid / 2 + 25 * grid / (1 + grid**2) + 1
    reference = compute_grid_posterior(grid, stats.norm.logpdf(grid, 0, 2), means, 10**0.5, log_likelihoods)
    posterior = planppl.loads(source).run(readings, seed=1)
    assert_moments_close(posterior.result, list_moments(reference.filtered)[-1])
    assert posterior.log_evidence == pytest.approx(reference.log_evidence, abs=0.2)


def test_impossible_reading_is_reported_at_its_row():
    with pytest.raises(planppl.Error, match="weight zero after this, at row 2"):
        load_count_model("yield x").run([3, 2.5, 1], seed=1)


def test_unknown_noise_of_a_gaussian_sensor_beside_counts_matches_quadrature():
    source = """
def model(rows):
    noise_sd = sample(Gamma(6, 10))
    x:sample = sample(Gaussian(2, 1))
    for count, reading in rows:
        x:sample = sample(Gaussian(x, sd=0.1))
        observe(Poisson(exp(x)), count)
        observe(Gaussian(x, sd=noise_sd), reading)
    return noise_sd
"""
    rows = [[7, 2.6], [9, 1.5], [6, 2.0], [8, 2.9], [11, 1.7], [7, 2.4], [9, 1.6], [8, 2.2]]
    noise_sds = np.arange(2, 31) / 20

    def compute_log_evidence(sd):
        def compute_log_density(row):
            return stats.poisson.logpmf(row[0], np.exp(COUNT_GRID)) + stats.norm.logpdf(
                row[1], COUNT_GRID, sd
            )

        return compute_random_walk_posterior(COUNT_GRID, stats.norm(2, 1), 0.1, rows, compute_log_density)[2]

    log_masses = list(map(compute_log_evidence, noise_sds)) + stats.gamma.logpdf(noise_sds, 6, scale=0.1)
    mean = softmax(log_masses) @ noise_sds
    posterior = run_smoother(planppl.loads(source), rows)
    assert_moments_close(posterior.result, (mean, np.sqrt(softmax(log_masses) @ (noise_sds - mean) ** 2)))
    assert posterior.log_evidence == pytest.approx(logsumexp(log_masses) + np.log(1 / 20), abs=0.1)
