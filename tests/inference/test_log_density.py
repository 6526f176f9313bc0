"""The differentiable log density: its gradient against finite differences, and its integral and supports."""

import math
import textwrap

import numpy as np
import pytest
from scipy import stats

import planppl
from planppl.api.call_options import CallOptions
from planppl.api.dispatch import create_inputs
from planppl.api.preparation import prepare_run
from planppl.inference.density.errors import UnsupportedDensityError
from planppl.inference.density.log_density import LogDensity
from planppl.inference.options import InferenceOptions
from planppl.runtime import sweeps

ROWS = [[index % 3, round(math.sin(index), 2), index % 4] for index in range(12)]
ROWS[5][1] = None

POSITIVE_PRIORS = [
    "sample(Gamma(2, 2))",
    "sample(InvGamma(3, 2))",
    "sample(LogNormal(a, 0.2))",
    "abs(sample(Gaussian(0.3, 1)))",
    "sample(Uniform(0.2, 2))",
    "sample(Beta(2, 3)) + 0.1",
    "sample(HalfCauchy(1))",
]
REAL_PRIORS = ["sample(Gaussian(a, sd=s))", "sample(StudentT(4, a, s))", "sample(Laplace(0, s))"]
UPDATES = [
    "x = sample(Gaussian(0.5 * tanh(a) * x + b, sd=s))",
    "x = 0.5 * x + sin(b)",
    "x = effects[row[0]] + a * row[2]",
    "x = sample(Gaussian(tanh(x), sd=s))",
    "effects[row[0]] = 0.5 * effects[row[0]] + b\nx = effects[(row[0] + 1) % 3]",
    "x = a if row[2] > 1 else log(s) * b",
    "state = sample(Categorical(transitions[state]))\nx = effects[state]",
    "history.append(a * history[-1] * 0.3 + b)\nx = history[row[0]]",
]
OBSERVATIONS = [
    "observe(Gaussian(x, sd=s), row[1])",
    "observe(StudentT(2 + s, x, s), row[1])",
    "observe(Poisson(exp(x)), row[2])",
    "observe(Bernoulli(1 / (1 + exp(-x))), row[2] > 1)",
    "observe(NegativeBinomial(mean=exp(x), dispersion=s), row[2])",
    "observe(Gamma(1 + s, exp(x)), row[2] + 1)",
]


def create_density(body, rows=ROWS, header="", **options):
    source = f"{header}\ndef model(rows):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
    loaded = planppl.loads(source)._loaded
    problem = prepare_run(loaded, {}, has_data=True).problem
    return LogDensity(
        problem, create_inputs(loaded, rows, CallOptions({})), InferenceOptions(seed=1, threads=1, **options)
    )


def generate_program(seed):
    rng = np.random.default_rng(seed)
    loop_body = f"{UPDATES[seed % len(UPDATES)]}\n{rng.choice(OBSERVATIONS)}"
    return "\n".join(
        [
            "a = sample(Gaussian(0, 0.3))",
            f"s = {rng.choice(POSITIVE_PRIORS)}",
            f"b = {rng.choice(REAL_PRIORS)}",
            f"effects = [{rng.choice(REAL_PRIORS)} for _ in range(3)]",
            "transitions = [sample(Dirichlet([2, 1 + s, 1])) for _ in range(3)]",
            "x, state, history = sample(Gaussian(0, 1)), 0, [0.0, 0.1, a]",
            "for row in rows:",
            textwrap.indent(loop_body, "    "),
            "return a",
        ]
    )


def assert_gradient_matches(density, step=1e-6):
    rng = np.random.default_rng(0)
    points, directions = 0.4 * rng.standard_normal((2, density.dimension_count, 19))
    density.pseudo_likelihoods = rng.random(density.pseudo_likelihoods.shape)
    log_densities, gradients = density.compute_gradients(points)
    assert np.isfinite(log_densities).all()
    assert np.array_equal(log_densities, density.compute_log_densities(points))
    assert np.array_equal(gradients, density.compute_gradients(points, includes_density=False)[1])
    upper, lower = (density.compute_log_densities(points + shift * directions) for shift in (step, -step))
    np.testing.assert_allclose(
        (gradients * directions).sum(axis=0), (upper - lower) / (2 * step), rtol=1e-5, atol=1e-5
    )


@pytest.mark.parametrize("seed", range(16))
def test_gradient_of_random_program_matches_finite_differences(seed):
    assert_gradient_matches(create_density(generate_program(seed), executor="looped"))


def test_gradient_passes_through_dense_gaussian_routines():
    body = """
    noise, drift, damping = sample(Gamma(2, 2)), sample(Gamma(2, 20)), sample(Beta(20, 2))
    effects = seasonal_start(45, 1)
    for row in rows:
        effects = [sample(Gaussian(0.1 * noise - damping * sum(effects), drift))] + effects[:-1]
        observe(Gaussian(effects[0] + 0.1 * sum(effects), noise), row[1])
    return noise
    """
    density = create_density(body, ROWS[4:7], "from timeseries import seasonal_start", executor="looped")
    assert density.dimension_count == 3
    assert any(kernel.routines for kernel in density._program._backward_sweep._kernels)
    assert_gradient_matches(density)


def test_gradient_passes_through_psdd_routines():
    header = "from logic import at_most\ndef is_sparse(bits):\n    return at_most(2, bits)"
    body = """
    hit, false_alarm = sample(Beta(4, 2)), sample(Beta(2, 4))
    bits:symbolic = sample(uniform_psdd(4, is_sparse))
    for row in rows:
        observe(Bernoulli(hit if bits[row[2]] else false_alarm), row[0] > 0)
    return hit
    """
    density = create_density(body, header=header, executor="looped")
    assert any(kernel.routines for kernel in density._program._backward_sweep._kernels)
    assert_gradient_matches(density)


def test_compiled_kernels_give_the_bits_of_the_interpreter(monkeypatch):
    monkeypatch.setattr(sweeps._LoweredKernel, "should_compile", lambda kernel, _: len(kernel.times) > 3)
    densities = [create_density(generate_program(0), executor=kind) for kind in ("looped", "auto")]
    points = np.random.default_rng(0).standard_normal((densities[0].dimension_count, 16))
    interpreted, compiled = (np.vstack(density.compute_gradients(points)) for density in densities)
    assert any(kernel.library for kernel in densities[1]._program._backward_sweep._kernels)
    assert np.array_equal(interpreted, compiled)


@pytest.mark.parametrize(
    ("body", "probability"),
    [
        ("x = sample(Cauchy(0, 2))\nassume(x > 2)", 0.25),
        ("x = sample(Gaussian(1, 4))\nassume(not x > 0)", stats.norm.cdf(-0.5)),
        ("x = abs(sample(Gaussian(1, 1)))\nfactor(0 * x)", 1.0),
        ("x = sample(Exponential(1))\nassume(1 < x and 2 * x < 4)", math.exp(-1) - math.exp(-2)),
        ("x, y = sample(Gaussian(0, 1)), sample(Gaussian(0, 1))\nassume(0 < x < y)", 1 / 8),
        ("x, y = sample(Uniform(0, 1)), sample(Uniform(0, 1))\nassume(x + y < 1)", 1 / 2),
        ("p = sample(Dirichlet([2, 3, 4]))\nobserve(Categorical(p), 1)", 1 / 3),
        ("s = sample(Gamma(3, 2))\nx = sample(LogNormal(0, s))", 1.0),
        ("x = sample(Gaussian(0, 1))\nif rows[0][0] > 0:\n    y = sample(Gamma(2, x * x))", 1.0),
    ],
)
def test_density_is_positive_everywhere_and_integrates_to_the_evidence(body, probability):
    density = create_density(body + "\nreturn 0", executor="looped")
    density.pseudo_likelihoods = np.full(density.pseudo_likelihoods.shape, 0.1)
    axis, spacing = np.linspace(-18, 18, 181, retstep=True)
    points = np.array(np.meshgrid(*[axis] * density.dimension_count)).reshape(density.dimension_count, -1)
    log_densities = density.compute_log_densities(points)
    assert np.isfinite(log_densities[np.abs(points).max(axis=0) < 5]).all()
    assert np.exp(log_densities).sum() * spacing**density.dimension_count == pytest.approx(
        probability, rel=1e-3
    )


def test_density_without_jacobian_is_that_of_the_values():
    body = "s = sample(Gamma(3, 2))\nx = sample(LogNormal(1, s))\np = sample(Dirichlet([2, 3, 4]))\nreturn x"
    density = create_density(body, executor="looped")
    density.includes_jacobian = False
    points = np.random.default_rng(0).standard_normal((4, 5))
    s, x, *log_ratios = density.compute_values(points)
    weights = np.exp([*log_ratios, np.zeros(5)])
    expected = stats.gamma.logpdf(s, 3, scale=0.5) + stats.lognorm.logpdf(x, np.sqrt(s), scale=math.e)
    expected += stats.dirichlet.logpdf(weights / weights.sum(axis=0), [2, 3, 4])
    np.testing.assert_allclose(density.compute_log_densities(points), expected)


def test_states_stay_symbolic_under_the_parameters_of_an_outer_loop():
    body = """
    mean_drift = sample(Gaussian(0, 1))
    for series in rows:
        step = exp(sample(Gaussian(0, 1)))
        level = sample(Gaussian(0, 1))
        for y in series:
            level = sample(Gaussian(level + mean_drift, sd=step))
            observe(Gaussian(level, 1), y)
    return mean_drift
    """
    density = create_density(body, np.random.default_rng(0).normal(size=(5, 7)).tolist(), executor="looped")
    assert (density.dimension_count, density.has_latent_states) == (6, False)
    assert_gradient_matches(density)


@pytest.mark.parametrize(
    ("initial_level", "extra_line", "stays_symbolic"),
    [
        ("sample(Gaussian(0, 1))", "pass", True),
        ("0.0", "pass", True),
        ("0.0", "observe(Gaussian(levels[0], 1), row[1])", False),
    ],
)
def test_list_of_states_indexed_by_the_data_matches_a_joint_gaussian(
    initial_level, extra_line, stays_symbolic
):
    body = f"""
    step = sample(Gamma(2, 2))
    levels = [{initial_level} for _ in range(8)]
    for row in rows:
        levels[row[0]] = sample(Gaussian(levels[row[0]], step))
        observe(Gaussian(levels[row[0]], 0.5), row[1])
        {extra_line}
    return step
    """
    rng = np.random.default_rng(0)
    groups, readings = rng.integers(8, size=30), rng.normal(size=30)
    density = create_density(
        body, [*map(list, zip(groups.tolist(), readings.tolist(), strict=True))], executor="looped"
    )
    assert (density.dimension_count == 1) == stays_symbolic
    assert_gradient_matches(density)
    if stays_symbolic:
        density.includes_jacobian = False
        step = density.compute_values(np.ones((1, 1))).item()
        is_same_group = groups[:, None] == groups
        ranks = np.tril(is_same_group).sum(axis=1)
        covariance = is_same_group * ((initial_level != "0.0") + step * np.minimum.outer(ranks, ranks))
        expected = stats.multivariate_normal.logpdf(readings, cov=covariance + 0.5 * np.eye(30))
        expected += stats.gamma.logpdf(step, 2, scale=0.5)
        assert density.compute_log_densities(np.ones((1, 1))).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("k = sample(Poisson(3))\nobserve(Gaussian(k, 1), 2)", "`k` has to be sampled"),
        ("k:sample = sample(Poisson(3))\nfor row in rows:\n    x = k\nobserve(Gaussian(x, 1), 2)", "`k` has"),
        ("x = sample(Uniform(0, 2))\nobserve(Gaussian(rows[int(x)][0], 1), 2)", "selects an entry"),
        (
            "z:symbolic = sample(Bernoulli(0.5))\nx = 0\nfor row in rows:\n"
            "    x:sample = sample(Gaussian(x, 1 if z else 2))\n    observe(Gaussian(x, 1), row[1])",
            "a finite variable selects",
        ),
        ("x = sample(Gamma(2, 1))\nwhile x > 1:\n    x = x / 2\nfactor(x)", "control flow"),
    ],
)
def test_program_without_a_density_is_refused(body, reason):
    with pytest.raises(UnsupportedDensityError, match=reason):
        create_density(body + "\nreturn 0")
