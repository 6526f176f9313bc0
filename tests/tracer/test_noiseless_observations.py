"""An observed Gaussian may have variance 0 where its predictive variance is positive."""

import textwrap

import numpy as np
import pytest
from scipy import stats

import planppl

ZERO_VARIANCE_PATTERN = "variance of an observed Gaussian must be > 0"


def load_model(body):
    """Return a model of `rows` that creates the standard normals `x` and `z`, and then runs `body`."""
    header = "x = sample(Gaussian(0, 1))\nz = sample(Gaussian(0, 1))\n"
    return planppl.loads("def model(rows):\n" + textwrap.indent(header + body, "    "))


@pytest.mark.parametrize("seed", range(6))
def test_arma_with_zero_and_positive_noise_matches_dense_conditioning(seed):
    rng = np.random.default_rng(seed)
    phi, theta = rng.uniform(-0.9, 0.9, 2).tolist()
    row_count = 25
    values = rng.normal(size=row_count)
    noise_variances = rng.choice([0.0, 0.0, 0.5], row_count)
    is_present = rng.random(row_count) < 0.8
    model = load_model(f"""for y, noise in rows:
    shock:symbolic = sample(Gaussian(0, 1))
    x, z = {phi} * x + {theta} * z + shock, shock
    observe(Gaussian(x, noise), y)
return z""")
    rows = list(zip(np.where(is_present, values, None).tolist(), noise_variances.tolist(), strict=True))
    posterior = model.run(rows, particles=1, executor=("arrays", "looped", "native")[seed % 3])

    x, z, *shocks = np.eye(row_count + 2)  # as coefficients on independent standard normals
    loadings = []
    for shock in shocks:
        x, z = phi * x + theta * z + shock, shock
        loadings.append(x)
    observed = np.array(loadings)[is_present]
    covariance = observed @ observed.T + np.diag(noise_variances[is_present])
    log_evidence = stats.multivariate_normal(cov=covariance).logpdf(values[is_present])
    assert posterior.exact
    assert posterior.log_evidence == pytest.approx(log_evidence, rel=1e-9)
    expected_mean = np.linalg.solve(covariance, observed @ z) @ values[is_present]
    assert posterior.result["mean"] == pytest.approx(expected_mean, abs=1e-9)


def test_noiseless_observation_fixes_variable():
    posterior = load_model("observe(Gaussian(2 * x, 0), rows[0])\nreturn x").run([3.0])
    assert posterior.result == {"mean": 1.5, "sd": 0}
    assert posterior.log_evidence == pytest.approx(stats.norm(0, 2).logpdf(3))


def test_variance_may_be_zero_in_some_particles():
    model = load_model("b = sample(Bernoulli(0.5))\nobserve(Gaussian(x, 0 if b else 3), 1)\nreturn b")
    posterior = model.run([], particles=20_000, seed=1)
    densities = stats.norm(0, [1, 2]).pdf(1)
    assert posterior.result["mean"] == pytest.approx(densities[0] / densities.sum(), abs=0.02)


def test_possible_zero_variance_that_no_particle_samples_is_valid():
    model = load_model("b = sample(Bernoulli(1e-9))\nobserve(Gaussian(x, 0 if b else 3), 1)\nreturn x")
    assert model.run([], particles=10, seed=1).result["mean"] == pytest.approx(0.25)


def test_unknown_scale_stays_exact():
    body = "s = sample(InvGamma(3, 2))\nw = sample(Gaussian(0, s))\nobserve(Gaussian(w, 0), 2)\nreturn s"
    posterior = load_model(body).run([], particles=1)
    assert posterior.log_evidence == pytest.approx(stats.t(6, 0, np.sqrt(2 / 3)).logpdf(2))
    assert posterior.result["mean"] == pytest.approx(4 / 2.5)


def test_large_state_matches_dense_conditioning():
    weights = np.random.default_rng(0).normal(size=(6, 60))
    body = """ws = array([sample(Gaussian(0, 1)) for _ in range(60)])
for row in rows:
    observe(Gaussian(ws @ array(row), 0), 1)"""
    posterior = load_model(body).run(weights.tolist(), particles=1)
    expected = stats.multivariate_normal(cov=weights @ weights.T).logpdf(np.ones(6))
    assert posterior.log_evidence == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    "body",
    [
        "observe(Gaussian(1, 0), 1)",
        "observe(Gaussian(rows[0], 0), 1)",
        "w:sample = sample(Gaussian(0, 1))\nobserve(Gaussian(w, 0), 1)",
        "observe(Gaussian(sin(x), 0), 0.5)",
        "observe(Gaussian(rows[1] * x, rows[1]), 1)",
        "observe(Gaussian(x, 0), 1)\nobserve(Gaussian(x, 0), 1)",
        "for _ in rows:\n    observe(Gaussian(0.3 * x + 0.7 * z, 0), 1)",
        "b = sample(Bernoulli(0.5))\nobserve(Gaussian(x if b else 1, 0), 1)",
        "b = sample(Bernoulli(0.5))\nobserve(Gaussian(sin(x), 0 if b else 1), 1)",
        "observe(MvGaussian([x, x], [[1, 1], [1, 1]]), [1, 1])",
    ],
)
def test_zero_predictive_variance_is_a_located_error(body):
    with pytest.raises(planppl.Error, match=ZERO_VARIANCE_PATTERN) as raised:
        load_model(body).run([2.0, 0.0], particles=100, seed=1)
    (diagnostic,) = raised.value.diagnostics
    assert (diagnostic.code, diagnostic.span.line) == ("invalid-parameter", 4 + body.count("\n"))


@pytest.mark.parametrize("seed", range(10))
def test_rounding_does_not_hide_zero_predictive_variance(seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=3) * rng.normal(size=(2, 1))  # the second row is a multiple of the first
    body = """w = sample(Gaussian(x, 2))
for a, b, c in rows:
    observe(Gaussian(a * x + b * z + c * w, 0), 1)"""
    with pytest.raises(planppl.Error, match=ZERO_VARIANCE_PATTERN):
        load_model(body).run(rows.tolist(), particles=1)


def test_missing_value_needs_no_variance():
    model = load_model("for y in rows:\n    observe(Gaussian(x, 0), y)\nreturn x")
    assert model.run([None, 2.0, None], particles=1).result == {"mean": 2, "sd": 0}


def test_state_saved_after_a_zero_variance_resumes(tmp_path):
    model = planppl.loads("""
def model(rows):
    x = sample(Gaussian(0, 1))
    for reading, variance in rows:
        x = sample(Gaussian(x, 1))
        observe(Gaussian(x, variance), reading)
    return x
""")
    model.run([(1.0, 1.0), (3.0, 0.0)], save_state=tmp_path / "state")
    posterior = model.run([(2.0, 1.0)], resume=tmp_path / "state")
    assert posterior.result == pytest.approx({"mean": 2.5, "sd": 0.5**0.5})  # the prior is Gaussian(3, 1)
