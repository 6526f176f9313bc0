"""Adaptive inference finds every mode of a posterior, and gives each its correct weight."""

import pytest

import planppl
from tests.inference.modes import make_case
from tests.inference.references import assert_moments_close, get_warning_codes

# A subset of `modes.CASES`. `benchmarks/modes.py` runs them all.
CASE_NAMES = [
    "mixture_3",
    "aliases_600",
    "change_point",
    "conflict",
    "line_or_parabola",
    "mirrored",
    "mixture_3_drawn",
    "aliases_drawn",
    "evidence_reversal_drawn",
    "trend_or_step_drawn",
]


@pytest.mark.parametrize("name", CASE_NAMES)
@pytest.mark.subsampled(2)
def test_multimodal_posterior_matches_quadrature(name):
    case = make_case(name)
    posterior = planppl.loads(case.source).run(case.data, seed=1, threads=1)
    assert_moments_close(posterior.result, case.result, 0.2, 0.15)
    assert posterior.log_evidence == pytest.approx(case.log_evidence, abs=0.25)
    assert not get_warning_codes(posterior)
