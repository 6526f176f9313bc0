"""Compare the coordinated turn, range and bearing, and data association with closed forms and enumeration."""

import itertools

import numpy as np
import pytest
from scipy import linalg, stats

import planppl
from tests.examples.oracles import collect_moments

CLUTTER_SOURCE = """
from tracking import observe_in_clutter
def model(scans):
    offset = sample(Gaussian(0, 0.5))
    positions = [sample(Gaussian(start + offset, 1)) for start in [0, 1, 3]]
    for detections in scans:
        indices = observe_in_clutter([Gaussian(x, 0.3) for x in positions], detections, 0.8, 0.1)
    return positions
"""


@pytest.mark.parametrize("turn_rate", [0.0, 1e-9, -0.3, 2.0])
def test_coordinated_turn_matches_matrix_exponential(turn_rate):
    source = """
from tracking import coordinated_turn
def model(rate):
    return coordinated_turn(1, 2, 3, -4, rate, 0.6, 2)
"""
    generator = [[0, 0, 1, 0], [0, 0, 0, 1], [0, 0, 0, -turn_rate], [0, 0, turn_rate, 0]]
    means, sds = collect_moments(planppl.loads(source).run(turn_rate, particles=1).result).T
    assert means == pytest.approx(linalg.expm(2 * np.array(generator)) @ [1, 2, 3, -4], abs=1e-10)
    assert sds**2 == pytest.approx([1.6, 1.6, 1.2, 1.2])


def test_bearing_across_cut_matches_quadrature():
    source = """
from tracking import observe_range_bearing
def model(scans):
    x, y = sample(Gaussian(-10, 1)), sample(Gaussian(0, 1))
    for distance, bearing in scans:
        observe_range_bearing(x, y, distance, bearing, 0.25, 0.01)
    return x, y
"""
    x, y = np.meshgrid(np.linspace(-14, -6, 161), np.linspace(-4, 4, 161))
    direction = np.arctan2(y, x) % (2 * np.pi)
    joint = stats.norm.pdf(x, -10) * stats.norm.pdf(y) * stats.norm.pdf(10.5, np.hypot(x, y), 0.5)
    joint *= stats.norm.pdf(3.1, direction, 0.1) * stats.norm.pdf(2 * np.pi - 3.0, direction, 0.1)
    posterior = planppl.loads(source).run([(10.5, 3.1), (None, -3.0)], particles=30_000, seed=1)
    expected = [np.average(coordinate, weights=joint) for coordinate in (x, y)]
    assert collect_moments(posterior.result)[:, 0] == pytest.approx(expected, abs=0.03)
    assert posterior.log_evidence == pytest.approx(np.log(joint.sum() * 0.05**2), abs=0.05)


def list_associations(detection_count):
    """Return each assignment of three targets to distinct detections, with -1 for none."""
    candidates = itertools.product(range(-1, detection_count), repeat=3)
    return [indices for indices in candidates if all(i < 0 or indices.count(i) == 1 for i in indices)]


def test_clutter_matches_enumeration_of_associations(tmp_path):
    scans = [[0.4, 2.2, 9.0], [], [0.7]]
    prior_mean, prior_covariance = np.array([0.0, 1, 3]), np.eye(3) + 0.5
    weights, means = [], []
    for history in itertools.product(*(list_associations(len(scan)) for scan in scans)):
        mean, covariance, weight = prior_mean, prior_covariance, 1.0
        for scan, indices in zip(scans, history, strict=True):
            for target, index in enumerate(indices):
                weight *= 0.2 if index < 0 else 0.8 / 0.1
                if index >= 0:
                    variance, residual = covariance[target, target] + 0.3, scan[index] - mean[target]
                    weight *= np.exp(-0.5 * residual**2 / variance) / np.sqrt(2 * np.pi * variance)
                    gain = covariance[target] / variance
                    mean, covariance = mean + gain * residual, covariance - variance * np.outer(gain, gain)
        weights.append(weight)
        means.append(mean)
    model = planppl.loads(CLUTTER_SOURCE)
    model.run([scans[0], None], particles=20_000, seed=1, save_state=tmp_path / "state")
    posterior = model.run(scans[1:], resume=tmp_path / "state")
    assert posterior.log_evidence == pytest.approx(np.log(sum(weights)), abs=0.03)
    assert collect_moments(posterior.result)[:, 0] == pytest.approx(np.average(means, 0, weights), abs=0.03)
