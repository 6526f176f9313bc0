"""`Model.tune` measures the Monte Carlo error of each plan, and chooses the best."""

from pytest import approx

import planppl
from tests.api.models import LEVEL


def test_exact_plan_wins_with_one_particle():
    tuning = planppl.loads(LEVEL).tune([1.0, 2.0], budget=0.01)
    assert (tuning["plan"], tuning["particles"]) == ({"x": "symbolic"}, 1)
    assert [trial["exact"] for trial in tuning["trials"]] == [True, False]


def test_error_matches_standard_error_of_independent_samples():
    """The mean of n independent samples has a standard error of 1 / sqrt(n) standard deviations."""
    model = planppl.loads("""\
def model():
    x = sample(Gaussian(0, 1))
    return [sample(Gaussian(0, 1)) for _ in range(30)]
""")
    [trial] = model.tune(budget=0.01, engine="none", seed=1)["trials"]
    assert trial["error"] * trial["particles"] ** 0.5 == approx(1, abs=0.2)
