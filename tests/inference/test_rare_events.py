"""A reported event keeps its relative precision however rare it is. Expected values come from SciPy."""

import pytest
from scipy import integrate, stats

import planppl

NORMAL = stats.norm
PLANE = "x:symbolic = sample(Gaussian(0, 1))\n y:symbolic = sample(Gaussian(0, 1))"
FIVE_GAUSSIANS = "xs = [sample(Gaussian(0, 1)) for _ in range(5)]"


def run_expression(statements, expression):
    return planppl.loads(f"def model():\n {statements}\n return {expression}").run(seed=1, threads=1)


@pytest.mark.parametrize(
    ("statements", "expression", "expected"),
    [
        (PLANE, "(x - 4) ** 2 + y * y < 0.25", stats.ncx2.cdf(0.25, 2, 16)),
        (PLANE, "abs(x) > 6", 2 * NORMAL.sf(6)),
        (PLANE, "4 < x < 4.001 and abs(y) > 3", (NORMAL.sf(4) - NORMAL.sf(4.001)) * 2 * NORMAL.sf(3)),
        (PLANE, "1000 * x > 5000 or y / 1000 > 0.0051", NORMAL.sf(5) + NORMAL.sf(5.1)),
        (PLANE, "max(x - 5, 0)", NORMAL.pdf(5) - 5 * NORMAL.sf(5)),
        (PLANE, "x if x > 5 else 0", NORMAL.pdf(5)),
        (PLANE, "x * x < -1", 0),
        (FIVE_GAUSSIANS, "sum([x > 2.5 for x in xs]) >= 4", stats.binom.sf(3, 5, NORMAL.sf(2.5))),
        (f"{PLANE}\n k = sample(Categorical([0.5, 0.49999, 1e-5]))", "k == 2 and x > 1", 1e-5 * NORMAL.sf(1)),
        ("x = sample(StudentT(5, 0, 1))", "abs(x) > 30", 2 * stats.t.sf(30, 5)),
        (
            "scale:sample = sample(Uniform(0.5, 1))\n x = sample(Gaussian(0, sd=scale))",
            "abs(x) > 5",
            integrate.quad(lambda scale: 4 * NORMAL.sf(5 / scale), 0.5, 1)[0],
        ),
    ],
)
def test_subset_simulation_estimates_rare_event(statements, expression, expected):
    assert run_expression(statements, expression).result["mean"] == pytest.approx(expected, rel=0.35, abs=0)


@pytest.mark.parametrize(
    ("distribution", "expression", "expected"),
    [
        ("Poisson(300)", "x > 400", stats.poisson.sf(400, 300)),
        ("Poisson(300)", "x >= 400", stats.poisson.sf(399, 300)),
        ("Poisson(300)", "2 * x < 400", stats.poisson.cdf(199, 300)),
        ("Poisson(300)", "x <= 200.5", stats.poisson.cdf(200, 300)),
        ("Poisson(30)", "x == 0", stats.poisson.pmf(0, 30)),
        ("Gamma(3, 1)", "x < 0.002", stats.gamma.cdf(0.002, 3)),
        ("StudentT(5, 0, 1)", "1 if x > 100 else 0", stats.t.sf(100, 5)),
        ("Gaussian(0, 1)", "10 * exp(x) - 1 > 9999", stats.lognorm.sf(1000, 1)),
    ],
)
def test_one_comparison_of_any_family_is_exact(distribution, expression, expected):
    posterior = run_expression(f"x = sample({distribution})", expression)
    assert posterior.exact
    assert posterior.result["mean"] == pytest.approx(expected, rel=1e-5, abs=0)


def test_yielded_condition_keeps_state_symbolic():
    model = planppl.loads("""
def is_near(x):
    return abs(x - 4) < 0.5 and x > 0

def model(readings):
    x:symbolic = sample(Gaussian(0, 1))
    for reading in readings:
        observe(Gaussian(x, 1), reading)
        alarm = is_near(x) or x < -40
        yield alarm
""")
    posterior = model.run([0.0], seed=1)
    assert posterior.yields[0]["mean"] == pytest.approx(NORMAL.sf(3.5 * 2**0.5), rel=0.5)


def test_condition_that_also_reaches_a_parameter_is_sampled():
    model = planppl.loads("""
def model(readings):
    x:symbolic = sample(Gaussian(0, 1))
    sign = 1 if x > 0 else -1
    observe(Gaussian(sign, 1), readings[0])
    return sign
""")
    assert not model.check().satisfiable


@pytest.mark.parametrize("arm", ["[1, 2][5]", "readings[0] + 1", "1 / (len(readings) - 1)"])
def test_error_in_reported_arm_is_raised(arm):
    model = planppl.loads(f"def model(readings):\n x = sample(Gaussian(0, 1))\n return {arm} if x > 0 else 0")
    with pytest.raises(planppl.Error):
        model.run(["text"], seed=1)


def test_reported_arm_may_be_missing_cell():
    model = planppl.loads("def model(rows):\n x = sample(Gaussian(0, 1))\n return rows[0] if x > 0 else 3")
    cases = model.run([None], seed=1).result["cases"]
    assert [case["probability"]["mean"] for case in cases] == pytest.approx([0.5, 0.5], abs=0.05)
