"""Checks the Dirichlet family, whose samples are tuples, against SciPy."""

import math

import numpy as np
import pytest
from scipy import stats

from planppl.distributions import FAMILIES
from tests.distributions.evaluation import SAMPLE_COUNT, evaluate_outputs, parametrize_operand_kinds


@pytest.mark.parametrize("alphas", [(1, 1, 1), (0.3, 2, 5.5, 0.7), (3000, 1, 9000)])
@parametrize_operand_kinds
def test_dirichlet_matches_reference(alphas, operand_kind):
    family, reference = FAMILIES["Dirichlet"], stats.dirichlet(alphas)
    marginal_params = [(alpha, sum(alphas) - alpha) for alpha in alphas]
    components = evaluate_outputs(family.draw_sample, alphas, operand_kind, SAMPLE_COUNT)
    for samples, params in zip(components, marginal_params, strict=True):
        assert stats.kstest(samples, stats.beta(*params).cdf).pvalue > 1e-4
    for point in np.transpose(components)[:20]:
        actual = family.compute_log_density(tuple(point.tolist()), *alphas)
        assert actual == pytest.approx(reference.logpdf(point), abs=1e-9)
    assert family.compute_log_density((0.9,) * len(alphas), *alphas) == -math.inf
    moments = [FAMILIES["Beta"].compute_moments(*params) for params in marginal_params]
    np.testing.assert_allclose(np.transpose(moments), [reference.mean(), reference.var()])
