"""A finished pass gets the quantiles of its result without a second pass over the data."""

import numpy as np
import pytest

import planppl
from planppl.inference.execution import cost_model
from planppl.inference.smc.particle_filter import ParticleFilter

SOURCE = """
def model(rows):
    scale = PARAMETER
    x = sample(Gaussian(0, 4))
    path, count = [], 0
    for y in rows:
        x = sample(Gaussian(x, scale))
        count:sample = sample(Poisson(0.5 + count / 2))
        observe(Gaussian(x, 1 + count), y)
        path.append((x, count))
    return path, scale
"""


def flatten_numbers(tree):
    if isinstance(tree, list | dict):
        return [*flatten_numbers(item) for item in (tree.values() if isinstance(tree, dict) else tree)]
    return [tree]


@pytest.mark.parametrize("parameter", ["0.5", "sample(Uniform(0.1, 2))"])
def test_added_quantiles_equal_those_of_a_repeated_pass(parameter, monkeypatch):
    model, rows = planppl.loads(SOURCE.replace("PARAMETER", parameter)), np.sin(np.arange(11.0))
    monkeypatch.setattr(cost_model, "DEFAULT_WORK_BUDGET", 1e8)
    outcomes, try_add_quantiles = [], ParticleFilter.try_add_quantiles

    def record_outcome(output_pass, levels):
        outcomes.append(try_add_quantiles(output_pass, levels))
        return outcomes[-1]

    monkeypatch.setattr(ParticleFilter, "try_add_quantiles", record_outcome)
    actual = model.run(rows, quantiles=[0.1, 0.9], seed=1, executor="looped")
    monkeypatch.setattr(ParticleFilter, "try_add_quantiles", lambda *arguments: False)
    expected = model.run(rows, quantiles=[0.1, 0.9], seed=1, executor="looped")
    assert outcomes == [True]
    assert flatten_numbers(actual.result) == pytest.approx(flatten_numbers(expected.result), abs=1e-9)
