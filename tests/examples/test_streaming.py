"""Compare the streaming examples with closed forms, a Kalman filter or the forward algorithm."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from scipy import linalg, special, stats

import planppl
from tests.examples.oracles import KalmanFilter, assert_exact_report, collect_moments, compute_beta_moments

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples" / "streaming"


def load_example(name):
    return planppl.load(EXAMPLE_DIRECTORY / f"{name}.ppl")


def run_example(name, particle_count=1, data=None):
    return load_example(name).run(data, particles=particle_count, seed=1).to_dict()


def read_rows(name):
    return np.genfromtxt(EXAMPLE_DIRECTORY / f"{name}.csv", delimiter=",", skip_header=1)


def test_beta_bernoulli_matches_beta_posterior_at_each_row():
    flips = read_rows("beta_bernoulli")
    a, b = 1 + np.cumsum(flips), 1 + np.cumsum(1 - flips)
    expected = np.transpose(compute_beta_moments(a, b))
    assert_exact_report(run_example("beta_bernoulli"), "yields", expected, special.betaln(a[-1], b[-1]))


@pytest.mark.parametrize(
    ("name", "prior_covariance", "transition", "process_covariance", "sensors"),
    [
        ("kalman", [[2500]], [[1]], [[1]], [([1], 1)]),
        (
            "tree",
            [[100, 100], [100, 110]],
            [[1, 0], [1, 0]],
            np.diag([0, 10]),
            [([0, 1], 1000), ([1, 0], 1000)],
        ),
        ("wheels", 2500 * np.eye(2), np.eye(2), np.eye(2), [([1, -2], 1), ([1, 2], 0.95)]),
    ],
    ids=["kalman", "tree", "wheels"],
)
def test_linear_gaussian_example_matches_kalman_filter(
    name, prior_covariance, transition, process_covariance, sensors
):
    kalman = KalmanFilter(np.zeros(len(prior_covariance)), prior_covariance)
    expected = []
    for row in read_rows(name):
        for (coefficients, variance), y in zip(sensors, np.atleast_1d(row), strict=True):
            kalman.observe_value(coefficients, variance, y)
        expected.append(kalman.get_moments())
        kalman.predict_state(transition, process_covariance)
    assert_exact_report(run_example(name), "yields", expected, kalman.log_evidence)


@pytest.mark.parametrize("name", ["robot", "delayed_gps"])
def test_robot_matches_augmented_kalman_filter(name):
    # The state is the position, velocity and acceleration, followed by the five previous positions.
    unit_vectors = np.eye(8)
    process_covariance = np.diag([0.01] * 3 + [0] * 5)
    transition = linalg.block_diag([[1, 0.1, 0], [0, 1, 0.1], [0, 0, 0]], np.eye(5, k=-1))
    transition[3, 0] = 1
    kalman = KalmanFilter([50, 0, 0.5] + [50] * 5, process_covariance)
    expected = []
    for control_input, acceleration, gps_fix, *delay in read_rows(name):
        kalman.mean[2] += control_input
        kalman.observe_value(unit_vectors[2], 0.1, acceleration)
        if not np.isnan(gps_fix):
            position_index = 2 + int(delay[0]) if delay else 0
            kalman.observe_value(unit_vectors[position_index], 0.001, gps_fix)
        expected.append(kalman.get_moments(3))
        kalman.predict_state(transition, process_covariance)
    assert_exact_report(run_example(name), "yields", expected, kalman.log_evidence)


@pytest.mark.parametrize(
    ("name", "particle_count"), [("gaussian_gaussian", 150), ("outlier", 65), ("slam", 800), ("mtt", 60)]
)
def test_hybrid_plan_has_no_violations(name, particle_count):
    report = run_example(name, particle_count)
    assert report["violations"] == []
    assert len(report["yields"]) == 500
    assert report["plan"] == load_example(name).check().plan


def test_gaussian_gaussian_matches_quadrature():
    y, sd_grid = read_rows("gaussian_gaussian")[:20], np.linspace(0.01, 6, 600)
    joint_densities = [
        2 * stats.norm.pdf(sd) * stats.multivariate_normal(cov=10 + sd * sd * np.eye(20)).pdf(y)
        for sd in sd_grid
    ]
    expected_variance = np.average(sd_grid**2, weights=joint_densities)
    report = run_example("gaussian_gaussian", 50_000, y)
    assert report["log_evidence"] == pytest.approx(np.log(np.trapezoid(joint_densities, sd_grid)), abs=0.06)
    assert report["yields"][-1][1]["mean"] == pytest.approx(expected_variance, rel=0.02)


def test_slam_matches_forward_algorithm():
    maps = np.arange(2**11)[:, None] >> np.arange(11) & 1
    joint = np.tile(np.eye(11)[0] / len(maps), (len(maps), 1))  # indexed by map and position
    rows = read_rows("slam")[:25]
    for command, observation in rows:
        move_matrix = np.eye(11)[np.clip(np.arange(11) + int(command), 0, 10)]
        joint = joint @ (0.1 * np.eye(11) + 0.9 * move_matrix) * np.where(maps == observation, 0.9, 0.1)
    expected_means = np.append(joint.sum(0) @ np.arange(11), joint.sum(1) @ maps) / joint.sum()
    report = run_example("slam", 50_000, rows)
    assert report["log_evidence"] == pytest.approx(np.log(joint.sum()), abs=0.06)
    assert collect_moments(report["yields"][-1])[:, 0] == pytest.approx(expected_means, abs=0.06)


def test_mtt_evidence_of_one_row_matches_enumeration():
    # Each of two points is clutter or a new target. A third target has a factor of exp(-10), and is ignored.
    points = np.array([[0.5, -1], [3, 2]])
    clutter_densities = stats.norm(0, np.sqrt(10)).pdf(points).prod(1)
    target_densities = stats.norm(0, np.sqrt(2.011)).pdf(points).prod(1)
    likelihoods = [
        clutter_densities.prod(),
        target_densities @ clutter_densities[::-1] / 2,
        target_densities.prod(),
    ]
    evidence = sum(
        stats.poisson.pmf(target_count, 0.1) * stats.poisson.pmf(2 - target_count, 1) * likelihood
        for target_count, likelihood in enumerate(likelihoods)
    )
    report = run_example("mtt", 20_000, [(2, *points.ravel().tolist(), None, None)])
    assert report["log_evidence"] == pytest.approx(np.log(evidence), abs=0.06)


@pytest.fixture
def import_script(monkeypatch):
    """Return a function that imports a script of the example directory, which is not a package."""
    monkeypatch.syspath_prepend(EXAMPLE_DIRECTORY)
    return importlib.import_module


@pytest.mark.parametrize("name", ["robot", "delayed_gps"])
def test_robot_controller_reaches_origin(name, import_script):
    stream = load_example(name).stream(particles=1)
    import_script(f"drive_{name}").run_control_loop(stream, np.random.default_rng(1), 151)
    position_draws, _, _ = stream.draws(100)
    assert abs(np.mean(position_draws)) < 3  # the initial position is 50


def test_slam_controller_error_is_below_uninformed_estimate(import_script):
    stream = load_example("slam").stream(particles=800, seed=1)
    error = import_script("drive_slam").run_control_loop(stream, np.random.default_rng(1), 60)
    assert error < 10 + 11 / 4  # the error of estimating the middle position, and 0.5 for every cell
