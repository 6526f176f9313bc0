"""The default run agrees with a grid filter on random models. `benchmarks/random_models.py` scores 300."""

import pytest

import planppl
from tests.inference.random_models import FAMILIES, compute_mean_errors, compute_reference, generate_model

TOLERANCE = 0.25  # in posterior sd


def find_first_disturbed_model(family):
    """Return the first model of `family` with a shift or a spike, and a small grid."""
    for seed in range(list(FAMILIES).index(family), 1000, len(FAMILIES)):
        model = generate_model(seed)
        low, high, spacing = model.grid_range
        if {"shift", "spike"}.intersection(model.disturbances) and high - low < 1000 * spacing:
            return model
    raise AssertionError(f"no seed gives such a model of the family {family}")


@pytest.mark.parametrize("family", ["student_t", "outliers", "bearing", "poisson", "volatility"])
def test_yields_match_grid_filter(family):
    model = find_first_disturbed_model(family)
    posterior = planppl.loads(model.build_source()).run(model.rows, seed=0, threads=1)
    reference = compute_reference(model)
    means = [summary["mean"] for summary in posterior.yields]
    assert compute_mean_errors(means, reference.filtered).max() < TOLERANCE
    assert posterior.log_evidence == pytest.approx(reference.log_evidence, abs=0.6)
    assert posterior.warnings == []
