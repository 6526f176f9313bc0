"""Checks the Boolean samples of the Bernoulli family."""

import numpy as np
import pytest

from planppl.distributions import FAMILIES
from planppl.ir.dataflow import IrBuilder
from planppl.ir.numpy_evaluator import evaluate_ir_values


def test_bernoulli_samples_are_booleans_with_a_density():
    bernoulli = FAMILIES["Bernoulli"]
    sample = bernoulli.draw_sample(IrBuilder(), 0.3)
    samples, log_masses = evaluate_ir_values([sample, bernoulli.compute_log_density(sample, 0.2)], 100)
    assert samples.dtype == bool
    assert np.exp(log_masses) == pytest.approx(np.where(samples, 0.2, 0.8))
