"""Checks programs with angles against a filter on a grid over the circle."""

import csv
import math

import numpy as np
import pytest
from scipy import stats

import planppl
from planppl.cli import main
from tests.distributions.test_circular import compute_reference_log_density, wrap

HEADING = """
def model(readings):
    heading = sample(Gaussian(0, 9))
    for reading in readings:
        heading:symbolic = sample(WrappedGaussian(heading, {drift}))
        observe(WrappedGaussian(heading, {noise}), reading)
        yield heading
"""
GRID = np.linspace(-math.pi, math.pi, 400, endpoint=False) + math.pi / 400


def filter_on_grid(readings, name, drift, noise):
    """Return the mean, the sd and their circular forms after each of `readings`, and the log evidence."""
    step_density = np.exp(compute_reference_log_density(name, drift, GRID - GRID[0]))
    masses = np.exp(compute_reference_log_density("WrappedGaussian", 9, GRID))
    masses /= masses.sum()
    statistics, log_evidence = [], 0.0
    for reading in readings:
        masses = np.fft.irfft(np.fft.rfft(masses) * np.fft.rfft(step_density / step_density.sum()))
        if reading is not None:
            masses *= np.exp(compute_reference_log_density(name, noise, GRID - reading))
        log_evidence += math.log(masses.sum())
        masses /= masses.sum()
        mean, resultant = masses @ GRID, masses @ np.exp(1j * GRID)
        sd = math.sqrt(masses @ (GRID - mean) ** 2)
        statistics.append([mean, sd, np.angle(resultant), math.sqrt(-2 * math.log(abs(resultant)))])
    return np.array(statistics), log_evidence


@pytest.mark.parametrize(
    ("name", "drift", "noise", "tolerance"),
    [("WrappedGaussian", 0.02, 0.04, 0.01), ("WrappedGaussian", 0.8, 1.5, 0.04), ("VonMises", 8, 5, 0.06)],
)
def test_filter_matches_grid(name, drift, noise, tolerance):
    readings = [2.7, 3.1, -3.0, None, 3.5, -2.5]
    source = HEADING.format(drift=drift, noise=noise)
    if name == "VonMises":
        source = source.replace("WrappedGaussian", name).replace(":symbolic", "")
    model = planppl.loads(source)
    assert model.check().satisfiable
    posterior = model.run(readings, particles=20_000, seed=1)
    expected, log_evidence = filter_on_grid(readings, name, drift, noise)
    keys = ("mean", "sd", "circular_mean", "circular_sd")
    actual = np.array([[summary[key] for key in keys] for summary in posterior.yields])
    assert wrap(actual - expected) == pytest.approx(0, abs=tolerance)
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=0.05)


def test_heading_across_cut_keeps_coverage():
    rng = np.random.default_rng(1)
    headings = math.pi + np.cumsum(rng.normal(0, 0.1, 4000))
    readings = wrap(headings + rng.normal(0, 0.3, 4000))
    assert (abs(np.diff(readings)) > math.pi).sum() > 50
    summaries = (
        planppl.loads(HEADING.format(drift=0.01, noise=0.09)).run(readings, particles=50, seed=1).yields
    )
    means, sds = np.array([[summary["circular_mean"], summary["circular_sd"]] for summary in summaries]).T
    assert (abs(wrap(headings - means)) < 1.96 * sds).mean() == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize("plan", ["sample", "symbolic"])
def test_angles_keep_circular_statistics_in_histories_and_saved_states(plan, tmp_path):
    model = planppl.loads(f"""
def model(readings):
    offset:{plan} = sample(Gaussian(3.1, 0.04))
    angle = wrap_angle(offset)
    angles = []
    for reading in readings:
        observe(Gaussian(0, 1), reading)
        angles.append(wrap_angle(angle + reading))
    return angle, angles, angle + 0.5
""")
    model.run([0.0] * 6, particles=4000, seed=1, save_state=tmp_path / "state")
    angle, angles, shifted = model.run([1.0], resume=tmp_path / "state").result
    assert "circular_mean" not in shifted
    assert [summary["circular_mean"] for summary in (angle, *angles)] == pytest.approx(
        [3.1] * 7 + [4.1 - math.tau], abs=0.02
    )
    assert angles[0]["circular_sd"] == pytest.approx(0.2, abs=0.01)


def test_von_mises_parameters_are_inferred_across_cut():
    readings = stats.vonmises.rvs(6, 3.1, size=30, random_state=1)
    source = """
def model(readings):
    direction = sample(VonMises(0, 0))
    for reading in readings:
        observe(VonMises(direction, 6), reading)
    return direction
"""
    resultant = np.exp(1j * readings).sum()
    result = planppl.loads(source).run(readings, seed=1).result
    assert wrap(result["circular_mean"] - np.angle(resultant)) == pytest.approx(0, abs=0.01)
    assert result["circular_sd"] == pytest.approx((6 * abs(resultant)) ** -0.5, rel=0.1)


def test_csv_and_notebook_table_have_circular_statistics(tmp_path, capsys):
    path = tmp_path / "heading.ppl"
    path.write_text("def model():\n    factor(0)\n    return sample(WrappedGaussian(3.125, 0.0625))\n")
    assert main(["run", str(path), "--format", "csv"]) == 0
    means = {row["path"]: float(row["mean"]) for row in csv.DictReader(capsys.readouterr().out.splitlines())}
    assert (means["circular_mean"], means["circular_sd"]) == pytest.approx((3.125, 0.25))
    table = planppl.load(path).run()._repr_html_()
    assert "<th>circular_mean</th><th>circular_sd</th>" in table and "<td>3.125</td><td>0.25</td>" in table
