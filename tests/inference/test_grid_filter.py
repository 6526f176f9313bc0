"""The reference for the random models agrees with closed forms, and with itself on a larger grid."""

import numpy as np
import pytest
from scipy import stats

from tests.inference.grid_filter import build_grid, compute_grid_posterior
from tests.inference.random_models import compute_mean_errors, compute_reference, generate_model


def test_grid_posterior_matches_joint_gaussian_after_extreme_spike():
    readings = np.array([0.3, -0.2, 150.0, 0.1, 0.4])  # the spike's log density is about -6,000
    grid = build_grid(-20, 100, 0.4)
    log_likelihoods = stats.norm.logpdf(readings[:, None], grid)
    posterior = compute_grid_posterior(grid, stats.norm.logpdf(grid, 0, 2), 0.9 * grid, 0.7, log_likelihoods)

    loadings = np.tril(0.9 ** (np.arange(1, 6)[:, None] - np.arange(6)), 1) * [2, *[0.7] * 5]
    for row_count in range(1, 6):
        covariance = loadings[:row_count] @ loadings[:row_count].T
        gain = covariance @ np.linalg.inv(covariance + np.eye(row_count))
        means, sds = gain @ readings[:row_count], np.sqrt(np.diag(gain))
        assert np.transpose(posterior.filtered)[row_count - 1] == pytest.approx([means[-1], sds[-1]])
    assert np.array(posterior.smoothed) == pytest.approx(np.array([means, sds]))
    expected_log_evidence = stats.multivariate_normal.logpdf(readings, cov=covariance + np.eye(5))
    assert posterior.log_evidence == pytest.approx(expected_log_evidence)


@pytest.mark.parametrize("seed", [2, 8, 16, 35])
def test_reference_does_not_depend_on_grid(seed):
    model = generate_model(seed)
    low, high, spacing = model.grid_range
    larger_range = low - 50 * spacing, high + 50 * spacing, spacing / 1.3
    reference, expected = compute_reference(model), compute_reference(model._replace(grid_range=larger_range))
    assert compute_mean_errors(reference.filtered.means, expected.filtered).max() < 1e-6
    assert reference.log_evidence == pytest.approx(expected.log_evidence, abs=1e-6)
