"""Tests `compare` against closed forms and quadrature."""

import json

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import planppl
from planppl.cli import main

READINGS = [1.2, 0.7, 2.9, 1.8, 0.4]


def make_source(statement, prior="pass"):
    return f"def model(rows):\n    {prior}\n    for y in rows:\n        {statement}\n"


GAUSSIAN = make_source("observe(Gaussian(1, 2), y)")
LOG_NORMAL = make_source("observe(LogNormal(0, 1), y)")


def test_the_command_ranks_exact_models(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    odd_name = "[red]\x1b.ppl"
    (tmp_path / odd_name).write_text(GAUSSIAN)
    (tmp_path / "log.ppl").write_text(LOG_NORMAL)
    (tmp_path / "data.csv").write_text("y\n" + "\n".join(map(str, READINGS)))
    command = ["compare", odd_name, "--data", "data.csv", "log.ppl"]
    assert main([*command, "--format", "json"]) == 0
    best, other = stats.lognorm.logpdf(READINGS, 1).sum(), stats.norm.logpdf(READINGS, 1, 2**0.5).sum()
    probability = 1 / (1 + np.exp(other - best))
    assert json.loads(capsys.readouterr().out)["models"] == [
        {"file": "log.ppl", "log_evidence": approx(best), "error": 0, "probability": approx(probability)},
        {"file": odd_name, "log_evidence": approx(other), "error": 0, "probability": approx(1 - probability)},
    ]
    assert main(command) == 0
    assert "[red]\\x1b.ppl" in capsys.readouterr().out


@pytest.mark.parametrize("particles", [None, 200])
def test_the_error_bounds_the_distance_from_quadrature(particles):
    sampled = planppl.loads(make_source("observe(Laplace(m, 1), y)", "m = sample(Uniform(-2, 4))"), "sampled")
    comparison = planppl.compare([sampled, planppl.loads(GAUSSIAN)], READINGS, particles=particles, seed=1)
    centers = np.linspace(-2, 4, 6001)[:, None]
    expected = np.log(stats.laplace.pdf(READINGS, centers).prod(axis=1).mean())
    [model] = (model for model in comparison.models if model["file"] == "sampled")
    assert 0 < model["error"] < 0.15
    assert model["log_evidence"] == approx(expected, abs=3 * model["error"])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (make_source("observe(Gaussian(0, 1), log(y))"), "5 values of `log\\(y\\)`"),
        (GAUSSIAN.replace("in rows", "in rows[1:]"), "observe the same rows"),
    ],
)
def test_models_that_observe_different_values_are_refused(source, message):
    with pytest.raises(planppl.Error, match=message) as error:
        planppl.compare([planppl.loads(GAUSSIAN), planppl.loads(source)], READINGS)
    assert error.value.diagnostics[0].code == "different-observations"


def test_one_model_is_refused():
    with pytest.raises(planppl.Error, match="at least two"):
        planppl.compare([planppl.loads(GAUSSIAN)], READINGS)
