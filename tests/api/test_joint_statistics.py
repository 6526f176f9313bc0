"""Tests `covariance` and `probabilities` against closed forms and brute force."""

import csv
import io
import itertools
import json
import pickle

import numpy as np
import pytest
from scipy import stats

import planppl
from planppl.cli import main

TRACKER = """
def track(readings, origin=0.0, scale=1.0):
    x = sample(Gaussian(origin, 4 * scale))
    v = sample(Gaussian(0, scale))
    for reading in readings:
        v = sample(Gaussian(v, 0.25 * scale))
        x = sample(Gaussian(x + v, 0.5 * scale))
        observe(Gaussian(x, scale), reading)
        yield x, v
    return {"x": x, "unit": "m", "v": v, "one": 1}
"""
REGIMES = """
def regimes(readings):
    state = sample(Categorical([0.5, 0.3, 0.2]))
    states = []
    for reading in readings:
        state = sample(Categorical([[0.8, 0.1, 0.1], [0.2, 0.6, 0.2], [0.1, 0.2, 0.7]][state]))
        observe(Gaussian([-1, 0, 2][state], 1), reading)
        states.append(state)
        yield state, state == 2
    return states, state, state == 2
"""
READINGS = [0.3, 1.1, 2.4, 2.0, -0.7]


def compute_kalman_covariances(row_count):
    transition, covariance, covariances = np.array([[1.0, 1], [0, 1]]), np.diag([4.0, 1]), []
    for _ in range(row_count):
        covariance = transition @ covariance @ transition.T + [[0.75, 0.25], [0.25, 0.25]]
        covariance = covariance - np.outer(covariance[0], covariance[0]) / (covariance[0, 0] + 1)
        covariances.append(covariance)
    return np.array(covariances)


def enumerate_regimes(readings):
    """Return the posterior probability of each regime at each of `readings`."""
    transition = np.array([[0.8, 0.1, 0.1], [0.2, 0.6, 0.2], [0.1, 0.2, 0.7]])
    masses = np.zeros((len(readings), 3))
    for path in map(np.array, itertools.product(range(3), repeat=len(readings))):
        prior = ([0.5, 0.3, 0.2] @ transition)[path[0]] * transition[path[:-1], path[1:]].prod()
        likelihood = np.exp(-0.5 * (np.array([-1, 0, 2])[path] - readings) ** 2).prod()
        masses[range(len(readings)), path] += prior * likelihood
    return masses / masses.sum(axis=1, keepdims=True)


def list_probabilities(number):
    return [number["probabilities"].get(str(value), 0.0) for value in range(3)]


@pytest.mark.parametrize("row_count", [3, 40])
@pytest.mark.parametrize(("origin", "scale"), [(0.0, 1.0), (5e6, 1e-4)])
def test_exact_covariance_equals_the_kalman_filter(row_count, origin, scale):
    posterior = planppl.loads(TRACKER).run(
        [origin] * row_count, arg={"origin": origin, "scale": scale}, covariance=True
    )
    expected = scale * compute_kalman_covariances(row_count)
    covariance = pickle.loads(pickle.dumps(posterior)).to_dict()["covariance"]
    assert posterior.exact
    np.testing.assert_allclose(covariance["yields"], expected, rtol=1e-10)
    np.testing.assert_allclose(covariance["result"], np.pad(expected[-1], (0, 1)), rtol=1e-10)


@pytest.mark.parametrize("plan", [{"v": "sample"}, {"v": "sample", "x": "sample"}])
@pytest.mark.parametrize("options", [{"particles": 30_000}, {}])
def test_sampled_covariance_is_accurate_far_from_the_origin(plan, options):
    arguments = {"origin": 5e6, "scale": 1e-4}
    model = planppl.loads(TRACKER)
    posterior = model.run([5e6] * 4, arg=arguments, plan=plan, covariance=True, seed=1, threads=1, **options)
    expected = 1e-4 * compute_kalman_covariances(4)
    np.testing.assert_allclose(posterior.covariance["yields"], expected, atol=6e-6)
    np.testing.assert_allclose(posterior.covariance["result"], np.pad(expected[-1], (0, 1)), atol=6e-6)


@pytest.mark.parametrize("method", ["importance", "mh", "pmmh", "hmc", "laplace"])
def test_each_method_reports_the_covariance_and_the_probabilities(method):
    model = planppl.loads("""
def pair(readings):
    a: sample = sample(Gaussian(0, 1))
    b: sample = sample(Gaussian(a, 1))
    for reading in readings:
        observe(Gaussian(b, 2), reading)
    return a, b, a > 0
""")
    posterior = model.run([0.0], method=method, covariance=True, probabilities=True, seed=2, threads=1)
    matrix = np.array(posterior.covariance["result"])
    np.testing.assert_allclose(matrix[:2, :2], [[0.75, 0.5], [0.5, 1.0]], atol=0.13)
    assert posterior.result[2]["probabilities"] == pytest.approx({"0": 0.5, "1": 0.5}, abs=0.06)
    assert "probabilities" not in posterior.result[0]


def test_conjugate_pairs_have_closed_form_covariances():
    posterior = planppl.loads("""
def conjugate():
    variance = sample(InvGamma(4, 3))
    mean = sample(Gaussian(1, variance))
    shares = sample(Dirichlet([1, 2, 3]))
    return variance, mean, 2 * mean, shares
""").run(covariance=True)
    expected = np.zeros((6, 6))
    expected[0, 0], expected[1:3, 1:3], expected[3:, 3:] = (
        0.5,
        [[1, 2], [2, 4]],
        stats.dirichlet([1, 2, 3]).cov(),
    )
    assert posterior.exact
    np.testing.assert_allclose(posterior.covariance["result"], expected, atol=1e-12)


def test_a_pair_with_no_closed_form_is_estimated_and_a_missing_moment_is_none():
    posterior = planppl.loads("""
def pair():
    x = sample(Gaussian(0, 0.25))
    return x, exp(x), sample(StudentT(1.5, 0, 1))
""").run(covariance=True, seed=3)
    matrix = posterior.covariance["result"]
    assert not posterior.exact
    assert matrix[0][1] == pytest.approx(0.25 * np.exp(0.125), rel=0.03)
    assert matrix[2] == [None] * 3 and matrix[0][2] is None


@pytest.mark.parametrize("covariance", [True, None])
def test_a_stream_has_the_mean_and_the_covariance_of_its_last_yield(covariance):
    stream = planppl.loads(TRACKER).stream(covariance=covariance)
    with pytest.raises(planppl.Error, match="has yielded"):
        _ = stream.mean
    for reading, expected in zip(READINGS, compute_kalman_covariances(5), strict=True):
        position, velocity = stream.step(reading)
        assert stream.mean.tolist() == [position["mean"], velocity["mean"]]
        np.testing.assert_allclose(stream.covariance, expected, rtol=1e-10)


@pytest.mark.parametrize(
    ("options", "tolerance"), [({}, 1e-12), ({"plan": {"state": "sample"}, "particles": 20_000}, 0.025)]
)
def test_regime_probabilities_equal_brute_force(options, tolerance):
    model = planppl.loads(REGIMES)
    posterior = model.run(READINGS, probabilities=True, covariance=True, seed=4, threads=1, **options)
    filtered = [enumerate_regimes(READINGS[:stop])[-1] for stop in range(1, 6)]
    actual = [list_probabilities(state) for state, _ in posterior.yields]
    np.testing.assert_allclose(actual, filtered, atol=tolerance)
    smoothed = list(map(list_probabilities, posterior.result[0]))
    np.testing.assert_allclose(smoothed, enumerate_regimes(READINGS), atol=tolerance)
    expected = np.cov([[0, 1, 2], [0, 0, 1]], aweights=filtered[-1], bias=True)
    np.testing.assert_allclose(posterior.covariance["result"], expected, atol=tolerance)  # with no history
    np.testing.assert_allclose(posterior.covariance["yields"][-1], expected, atol=tolerance)

    partial = model.run(READINGS, probabilities="result", seed=4, threads=1, **options)
    np.testing.assert_allclose(list_probabilities(partial.result[1]), filtered[-1], atol=tolerance)
    assert "probabilities" not in partial.yields[0][0]


@pytest.mark.parametrize("probabilities", [True, "result"])
def test_only_a_number_with_few_integer_values_has_probabilities(probabilities):
    result = planppl.loads("""
def counts():
    return sample(Binomial(3, 0.5)) - 1, 7, 0.5, sample(Binomial(64, 0.5)), sample(Gaussian(0, 1))
""").run(probabilities=probabilities).result  # fmt: skip
    assert result[0]["probabilities"] == pytest.approx({"-1": 1 / 8, "0": 3 / 8, "1": 3 / 8, "2": 1 / 8})
    assert result[1]["probabilities"] == {"7": 1.0}
    assert not any("probabilities" in number for number in result[2:])


def test_each_format_has_the_covariance_and_the_probabilities(tmp_path, capsys):
    (tmp_path / "model.ppl").write_text(REGIMES)
    (tmp_path / "data.csv").write_text("y\n" + "\n".join(map(str, READINGS)))
    outputs = {}
    for name in ("json", "jsonl", "csv"):
        options = ["--data", str(tmp_path / "data.csv"), "--covariance", "--probabilities", "--format", name]
        assert main(["run", str(tmp_path / "model.ppl"), *options]) == 0
        outputs[name] = capsys.readouterr().out
    expected = planppl.loads(REGIMES).run(READINGS, covariance=True, probabilities=True)
    assert json.loads(outputs["json"])["covariance"] == expected.covariance
    *lines, summary = map(json.loads, outputs["jsonl"].splitlines())
    assert [line["covariance"] for line in lines] == expected.covariance["yields"]
    assert summary["covariance"] == {"result": expected.covariance["result"]}
    means = {tuple(row[:3]): row[3] for row in csv.reader(io.StringIO(outputs["csv"]))}
    assert float(means["yield_covariance", "2", "[0][1]"]) == expected.covariance["yields"][2][0][1]
    assert float(means["result", "", "[1].probabilities[2]"]) == expected.result[1]["probabilities"]["2"]


def test_a_running_maximum_has_its_row_in_the_covariance():
    posterior = planppl.loads("""
def peak(rows):
    highest = -100
    for y in rows:
        x = sample(Gaussian(0, 2))
        observe(Gaussian(x, 2), y)
        highest = max(x, highest)
    return highest, x
""").run([0.0, 0.0], covariance=True, seed=5, threads=1)
    np.testing.assert_allclose(posterior.covariance["result"], [[1 - 1 / np.pi, 0.5], [0.5, 1]], atol=0.06)


def test_the_result_of_a_large_gaussian_state_gets_the_probabilities_of_its_finite_numbers():
    result = planppl.loads("""
from timeseries import seasonal, seasonal_start
def season(rows):
    effects = seasonal_start(14, 4)
    for y in rows:
        effects = seasonal(effects, 1)
        observe(Gaussian(effects[0], 1), y)
    return effects[0], sample(Bernoulli(0.25))
""").run(READINGS * 4, probabilities="result").result  # fmt: skip
    assert "probabilities" not in result[0]
    assert result[1]["probabilities"] == pytest.approx({"0": 0.75, "1": 0.25})
