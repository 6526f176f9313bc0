"""`assume` of an inequality of Gaussians samples a truncated distribution, and weights by its mass."""

import numpy as np
import pytest
from scipy import stats

import planppl

PARTICLE_COUNT = 20_000


@pytest.mark.parametrize("seed", range(9))
def test_correlated_gaussians_match_closed_form(seed):
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=2)
    mean = np.array([1.0, 1.0, 1.0])
    covariance = np.array([[4.0, 4, 4], [4, 9, 4], [4, 4, 5]])
    cross_covariance = covariance[:, :2] @ weights
    sd = np.sqrt(cross_covariance[:2] @ weights)
    z = rng.uniform(-2, 2) if seed < 3 else rng.uniform(5, 50)
    total, bound = f"{weights[0]} * x + {weights[1]} * y", weights.sum() + z * sd
    condition = (f"{total} > {bound}", f"not {total} <= {bound}", f"-({total}) <= {-bound}")[seed // 3]
    source = f"""
def model():
    x = sample(Gaussian(1, 4))
    y = sample(Gaussian(x, 5))
    child:symbolic = sample(Gaussian(x, 1))
    assume({condition})
    return x, y, child
"""
    executor = ("arrays", "looped", "native")[seed % 3]
    posterior = planppl.loads(source).run(particles=PARTICLE_COUNT, seed=seed, executor=executor)
    tail, slopes = stats.truncnorm(z, np.inf), cross_covariance / sd
    expected_sds = np.sqrt(np.diag(covariance) + slopes**2 * (tail.var() - 1))
    means, sds = np.array([[summary["mean"], summary["sd"]] for summary in posterior.result]).T
    assert posterior.log_evidence == pytest.approx(stats.norm.logsf(z), rel=1e-10)
    assert (abs(means - mean - slopes * tail.mean()) < 0.04 * expected_sds).all()
    assert sds == pytest.approx(expected_sds, rel=0.04)


@pytest.mark.parametrize("bound", [-1e300, -np.inf, 6.0, 1e4, 1e9, 1e100])
def test_every_particle_satisfies_extreme_bound(bound):
    source = f"def m():\n x = sample(Gaussian(0, 1))\n assume(x > {bound})\n return x"
    posterior = planppl.loads(source).run(particles=1000, seed=1)
    assert posterior.ess == pytest.approx(1000)
    assert posterior.log_evidence == pytest.approx(stats.norm.logsf(bound), rel=1e-12)
    assert posterior.result["mean"] == pytest.approx(max(bound, 0), rel=1e-12, abs=0.2)


def test_assumption_under_mask_affects_only_its_particles():
    source = """
def model():
    x = sample(Gaussian(0, 1))
    b:sample = sample(Bernoulli(0.5))
    if b:
        assume(x > 1)
    return b, x
"""
    is_truncated, x = planppl.loads(source).run(particles=PARTICLE_COUNT, seed=1).result
    total_mass = 1 + stats.norm.sf(1)
    assert is_truncated["mean"] == pytest.approx(stats.norm.sf(1) / total_mass, abs=0.01)
    assert x["mean"] == pytest.approx(stats.norm.pdf(1) / total_mass, abs=0.03)


def test_censored_rows_match_quadrature():
    source = """
def model(bounds):
    level:symbolic = sample(Gaussian(0, 1))
    for bound in bounds:
        assume(sample(Gaussian(level, 1)) > bound)
    return level
"""
    bounds = np.array([9.0] + [4.0, 3.0, 2.0] * 5)
    posterior = planppl.loads(source).run(bounds.tolist(), particles=PARTICLE_COUNT, seed=1)
    grid = np.linspace(-10, 20, 3001)
    density = stats.norm.pdf(grid) * stats.norm.sf(bounds[:, None] - grid).prod(0)
    assert posterior.log_evidence == pytest.approx(np.log(np.trapezoid(density, grid)), abs=0.05)
    assert posterior.result["mean"] == pytest.approx(np.average(grid, weights=density), abs=0.03)


def test_constant_sum_is_tested_directly():
    model = planppl.loads("def m(rows):\n x = sample(Gaussian(2, rows[0]))\n assume(x >= rows[1])\n return x")
    assert model.run([0.0, 2.0], particles=10, seed=1).result == {"mean": 2, "sd": 0}
    with pytest.raises(planppl.Error, match="weight zero"):
        model.run([0.0, 3.0], particles=10, seed=1)


def test_checker_rejects_truncated_symbolic_variable():
    model = planppl.loads("def m():\n x:symbolic = sample(Gaussian(0, 1))\n assume(x > 0)\n return x")
    assert not model.check().satisfiable


@pytest.mark.parametrize(
    ("condition", "low", "high"),
    [("-31 < x < -30", -31, -30), ("x < 9 and 8 <= x", 8, 9), ("0.5 < x < 0.51", 0.5, 0.51)],
)
def test_interval_matches_truncated_normal(condition, low, high):
    model = planppl.loads(f"def model():\n x = sample(Gaussian(0, 1))\n assume({condition})\n return x")
    posterior = model.run(particles=2000, seed=1)
    expected = stats.truncnorm(low, high)
    assert posterior.result["mean"] == pytest.approx(expected.mean(), abs=0.004 * (high - low) ** 0.5)
    assert posterior.log_evidence == pytest.approx(stats.norm.logpdf(high) - expected.logpdf(high), abs=1e-6)


def test_conjunction_truncates_each_variable_and_keeps_finite_one_symbolic():
    model = planppl.loads("""
def model():
    x, y = sample(Gaussian(0, 1)), sample(Gaussian(0, 1))
    k:symbolic = sample(RandInt(0, 3))
    assume(x > 6 and k >= 2 and y < -7)
""")
    expected = stats.norm.logsf([6, 7]).sum() + np.log(0.5)
    assert model.run(particles=10, seed=1).log_evidence == pytest.approx(expected)


def test_empty_interval_has_weight_zero():
    model = planppl.loads("def model():\n x = sample(Gaussian(0, 1))\n assume(2 < x < 1)")
    with pytest.raises(planppl.InferenceError):
        model.run(particles=10, seed=1)


def test_default_run_meets_far_bound_in_second_statement():
    model = planppl.loads("def m():\n x = sample(Gaussian(0, 1))\n assume(x < 9)\n assume(x > 8)\n return x")
    assert model.run(seed=1, threads=1).result["mean"] == pytest.approx(stats.truncnorm.mean(8, 9), abs=0.02)
