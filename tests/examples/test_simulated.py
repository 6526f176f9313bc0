"""Check that the examples with simulated data recover the states and the parameters that generated it."""

import numpy as np
import pytest

import planppl
from examples.simulations import simulate_example
from tests.examples.oracles import collect_moments
from tests.examples.test_examples import EXAMPLE_DIRECTORY

MAX_Z_SCORE = 3.5


def run_example(name, **options):
    posterior = planppl.load(EXAMPLE_DIRECTORY / f"{name}.ppl").run(seed=1, **options)
    assert not posterior.warnings
    return posterior


def assert_covers_states(summaries, states):
    """Assert that most 95% intervals of `summaries` contain `states`, and that they are informative."""
    means, sds = collect_moments(summaries).T
    assert (abs(means - states.ravel()) <= 2 * sds + 1e-9).mean() > 0.85
    assert np.std(means - states.ravel()) < 0.6 * states.std()


@pytest.mark.parametrize(
    ("name", "has_states", "parameters"),
    [
        ("seasonal_forecast", True, [1, 3]),
        ("arma", False, [1.1, -0.5, 0.4, 2, 10]),
        ("seasonal_counts", True, [0.04, 25]),
        ("volatility", True, [-0.5, 0.95, 0.25]),
        ("regimes", True, [0.9, -0.7, 0.6, 0.07, 0.25]),
        ("epidemic", False, [2.2, 5, 0.4, 1e-4 * simulate_example("epidemic").states.sum()]),
    ],
)
@pytest.mark.subsampled(2)
def test_default_run_recovers_simulation(name, has_states, parameters):
    result = run_example(name).result
    means, sds = collect_moments(result[has_states:]).T
    assert (abs(means - parameters) < MAX_Z_SCORE * sds).all()
    if has_states:
        assert_covers_states(result[0], simulate_example(name).states)


@pytest.mark.parametrize(("name", "options"), [("radar", {}), ("clutter", {"particles": 500})])
def test_filter_follows_simulated_tracks(name, options):
    assert_covers_states(run_example(name, **options).yields, simulate_example(name).states)
