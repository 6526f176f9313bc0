"""Fits of Student-t mixtures to weighted points."""

import numpy as np
import pytest

from planppl.inference.proposals.student_t import StudentTMixture


@pytest.mark.parametrize("cluster_count", [1, 2, 7])
def test_fitted_mixture_has_one_component_per_cluster(cluster_count):
    rng = np.random.default_rng(cluster_count)
    centers = np.array([30.0 * np.arange(cluster_count), np.zeros(cluster_count)])
    points = np.repeat(centers, 200, axis=1) + rng.normal(size=(2, 200 * cluster_count))
    components = StudentTMixture.fit_to_points(points, np.ones(200 * cluster_count)).components
    assert sorted(component.mean[0] for component in components) == pytest.approx(centers[0], abs=0.3)
