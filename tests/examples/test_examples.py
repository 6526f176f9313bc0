"""Compare the introductory examples with closed forms."""

from pathlib import Path

import numpy as np
from scipy import special, stats

import planppl
from tests.examples.oracles import assert_exact_report, collect_moments, compute_beta_moments

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples"


def run_example(name, particle_count=1):
    return planppl.load(EXAMPLE_DIRECTORY / f"{name}.ppl").run(particles=particle_count, seed=1).to_dict()


def read_columns(name):
    return np.loadtxt(EXAMPLE_DIRECTORY / f"{name}.csv", delimiter=",", skiprows=1, unpack=True)


def test_coin_matches_beta_posterior():
    assert_exact_report(run_example("coin"), "result", compute_beta_moments(8, 4), special.betaln(8, 4))


def test_regression_matches_normal_inverse_gamma_posterior():
    x, y = read_columns("regression")
    design = np.column_stack([x, np.ones_like(x)])
    unit_covariance = np.linalg.inv(design.T @ design + np.eye(2) / 100)  # for a noise variance of 1
    coefficient_means = unit_covariance @ design.T @ y
    noise = stats.invgamma(2 + len(y) / 2, scale=1 + y @ (y - design @ coefficient_means) / 2)
    coefficient_sds = np.sqrt(np.diag(unit_covariance) * noise.mean())
    expected = [*zip(coefficient_means, coefficient_sds, strict=True), (noise.mean(), noise.std())]
    marginal = stats.multivariate_t(shape=(100 * design @ design.T + np.eye(len(y))) / 2, df=4)
    assert_exact_report(run_example("regression"), "result", expected, marginal.logpdf(y))


def test_nile_matches_joint_gaussian_conditioning():
    _, flows = read_columns("nile")
    times = np.arange(1, len(flows) + 1)
    level_covariance = 1e6 + 1469.1 * np.minimum.outer(times, times)
    flow_covariance = level_covariance + 15099 * np.eye(len(flows))
    gain = np.linalg.solve(flow_covariance, level_covariance).T
    means = 1000 + gain @ (flows - 1000)
    sds = np.sqrt(np.diag(level_covariance - gain @ level_covariance))
    log_evidence = stats.multivariate_normal(cov=flow_covariance).logpdf(flows - 1000)
    assert_exact_report(run_example("nile"), "result", np.transpose([means, sds]), log_evidence)


def test_tracker_keeps_plan_and_follows_observations():
    report, observations = run_example("tracker", 2000), read_columns("tracker").T
    assert report["plan"] == {"q": "sample", "r": "sample", "x": "symbolic", "a": "sample", "other": "sample"}
    mean_path = collect_moments(report["result"][0][1:])[:, 0].reshape(observations.shape)
    assert np.median(abs(mean_path - observations)) < 1  # the observation noise has an sd of at least 0.7
