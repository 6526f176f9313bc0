"""The normal CDF and the truncated sampler in the IR agree with SciPy's."""

import numpy as np
import pytest
from scipy import special, stats

from planppl.distributions import gaussian_tails
from tests.distributions.evaluation import SAMPLE_COUNT, evaluate_outputs, parametrize_operand_kinds

Z_SCORES = np.concatenate([np.linspace(-37, 37, 2961), [-1e-300, 1e-300, -1e300, 1e300, -np.inf, np.inf]])


def test_probabilities_match_scipy():
    below, above = evaluate_outputs(
        lambda _, z: gaussian_tails.compute_normal_probabilities(z), (), "varying", len(Z_SCORES), [Z_SCORES]
    )
    # Rounding z * z changes either result by this much.
    tolerances = 5e-16 * (2 + np.clip(Z_SCORES, -40, 40) ** 2)
    for actual, expected in (below, special.ndtr(Z_SCORES)), (above, special.ndtr(-Z_SCORES)):
        assert (abs(actual - expected) <= tolerances * expected).all()


@pytest.mark.parametrize("z", [-np.inf, -30.0, -1.0, 0.0, 2.5, 1e300])
def test_probabilities_fold_on_literals(z):
    expected = special.ndtr([z, -z])
    assert gaussian_tails.compute_normal_probabilities(z) == pytest.approx(expected, rel=1e-12, abs=0)


def test_log_tail_matches_scipy():
    z_scores = np.append(Z_SCORES, np.geomspace(40, 1e150, 50))
    (actual,) = evaluate_outputs(
        lambda _, z: [gaussian_tails.compute_normal_log_tail(z)], (), "varying", len(z_scores), [z_scores]
    )
    assert actual == pytest.approx(special.log_ndtr(-z_scores), rel=1e-12, abs=0)


def draw_truncated_samples(params, operand_kind):
    """Return `SAMPLE_COUNT` samples for `params`, which are the mean, the sd and the bound."""

    def build_outputs(builder, *operands):
        return [gaussian_tails.sample_truncated_gaussian(builder, *operands)]

    return evaluate_outputs(build_outputs, params, operand_kind, SAMPLE_COUNT)[0]


@parametrize_operand_kinds
@pytest.mark.parametrize("z", [-1e300, -1.0, -1e-9, 0.0, 0.5, 6.0, 1000.0])
def test_truncated_samples_match_scipy(z, operand_kind):
    samples = draw_truncated_samples((1.0, 2.0, 1 + 2 * z), operand_kind)
    assert stats.kstest(samples, stats.truncnorm(max(z, -40), np.inf, 1, 2).cdf).pvalue > 1e-3


@pytest.mark.parametrize("params", [(np.nan, 1.0, 0.0), (0.0, 0.0, 0.0), (0.0, 0.0, 1.0), (0.0, 1.0, np.inf)])
def test_truncated_sampler_terminates_for_invalid_parameters(params):
    assert len(draw_truncated_samples(params, "varying")) == SAMPLE_COUNT
