"""Checks that samplers terminate and stay accurate for extreme and invalid parameters."""

import math

import numpy as np
import pytest
from scipy import stats

from planppl.distributions import FAMILIES
from planppl.distributions.samplers import compute_scaled_poisson_log_pmf
from planppl.ir.dataflow import IrBuilder, sort_topologically
from planppl.ir.numpy_evaluator import evaluate_ir_values
from planppl.ir.operations import Opcode
from tests.distributions.evaluation import compute_log_densities, draw_samples, parametrize_operand_kinds
from tests.distributions.references import REFERENCES

EDGE_VALUES = [
    *(math.nan, math.inf, -math.inf, -1e9, -30, -1, -0.5, 0),
    *(1e-320, 0.5, 1, 2, 33.3, 1e20, 1e40, 1e308),
]


@pytest.mark.parametrize("name", REFERENCES)
def test_sampler_terminates_for_any_parameters(name, monkeypatch):
    """A particle that had not left the loop would get another value from one more iteration."""
    family = FAMILIES[name]
    _, parameter_sets = REFERENCES[name]
    parameter_count = len(parameter_sets[-1])
    varying_slots = np.random.default_rng(1).choice(EDGE_VALUES, (parameter_count, 4000))
    builder = IrBuilder()
    sample = family.draw_sample(
        builder, *(builder.read_slot(index, False) for index in range(parameter_count))
    )
    results = []
    for iteration_limit in (100, 101):
        monkeypatch.setattr("planppl.ir.numpy_evaluator.MAX_LOOP_ITERATIONS", iteration_limit)
        results.append(evaluate_ir_values([sample], 4000, 1, varying_slots)[0])
    np.testing.assert_array_equal(*results)
    for params in varying_slots.T[:50].tolist():  # constant folding must not raise
        family.draw_sample(builder, *params)
        family.compute_moments(*params)
        assert not math.isnan(family.compute_log_density(1.0, *params))


@pytest.mark.parametrize(
    ("name", "params"),
    [
        *((name, (0.001, 0.001)) for name in ("Gamma", "InvGamma", "Beta", "Lomax")),
        ("StudentT", (0.002, 0, 1)),
        ("LogNormal", (0, 1e6)),
        ("Beta", (0.001, 1)),
    ],
)
@parametrize_operand_kinds
def test_samples_stay_in_support_for_extreme_parameters(name, params, operand_kind):
    samples = draw_samples(FAMILIES[name], params, operand_kind)
    assert np.isfinite(compute_log_densities(FAMILIES[name], params, operand_kind, samples)).all()


@pytest.mark.parametrize("mean", [10.0, 77.7])
def test_scaled_poisson_log_pmf_matches_reference(mean):
    counts = np.arange(150.0)
    expected = stats.poisson.logpmf(counts, mean) + 0.5 * math.log(2 * math.pi * mean)
    actual = [compute_scaled_poisson_log_pmf(k, mean) for k in counts.tolist()]
    assert actual == pytest.approx(expected, abs=1e-12, rel=0)


def test_beta_with_tiny_shapes_has_correct_mean():
    assert draw_samples(FAMILIES["Beta"], (1e-5, 3e-5), "varying").mean() == pytest.approx(0.25, abs=0.015)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("Poisson", (1e15,)),
        ("Binomial", (4e15, 0.25)),
        ("NegativeBinomial", (1e15, 0.5)),
        ("BetaBinomial", (1e15, 1e15, 3e15)),
        ("BetaNegativeBinomial", (1e15, 1e15, 3e15)),
        ("Gamma", (1e15, 1)),
        ("InvGamma", (1e15, 1)),
        ("Beta", (1e15, 2e15)),
    ],
)
def test_huge_parameters_reach_gaussian_limit(name, params):
    family = FAMILIES[name]
    mean, variance = family.compute_moments(*params)
    limit = stats.norm(mean, math.sqrt(variance))
    samples = draw_samples(family, params, "varying")
    assert stats.kstest(samples, limit.cdf).pvalue > 1e-4
    actual = compute_log_densities(family, params, "varying", samples)
    assert actual == pytest.approx(limit.logpdf(samples), abs=1e-5)


def test_gamma_sampler_has_no_loop_for_literal_shape_one():
    nodes = sort_topologically([FAMILIES["InvGamma"].draw_sample(IrBuilder(), 1, 1)])
    assert [node.opcode for node in nodes] == [Opcode.RANDOM_UNIFORM, Opcode.LOG, Opcode.NEG, Opcode.DIV]
