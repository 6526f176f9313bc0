"""Integer-valued variables, as states that accumulate over rows and as indices."""

import math

import numpy as np
import pytest
from scipy import stats

import planppl
from tests.tracer.test_linear_gaussian import count_traced_steps

SERIES = np.random.default_rng(0).normal(size=90).cumsum()


def run_forward_algorithm(states, apply_boundary):
    """Return the log evidence of `SERIES` and the final mean of a random walk on the sorted `states`.

    The walk starts at 0 with uniform increments in -1..1; `apply_boundary` maps the sum back into `states`.
    """
    probabilities = (states == 0).astype(float)
    log_evidence = 0.0
    for observation in SERIES:
        predicted = np.zeros(len(states))
        for increment in (-1, 0, 1):
            successor_indices = np.searchsorted(states, apply_boundary(states + increment))
            np.add.at(predicted, successor_indices, probabilities / 3)
        probabilities = predicted * stats.norm(states, 3).pdf(observation)
        log_evidence += math.log(probabilities.sum())
        probabilities /= probabilities.sum()
    return log_evidence, probabilities @ states


def load_walk_model(boundary_expression):
    """Load the model of `run_forward_algorithm`, with `boundary_expression` in `n` as the boundary rule."""
    return planppl.loads(f"""
def model(series):
    n = 0
    for y in series:
        n += sample(RandInt(-1, 1))
        n = {boundary_expression}
        observe(Gaussian(n, 9), y)
    return n
""")


@pytest.mark.parametrize(
    ("boundary_expression", "apply_boundary"),
    [("n % 12", lambda n: n % 12), ("min(max(n, 0), 11)", lambda n: n.clip(0, 11))],
)
def test_bounded_walk_is_exact(boundary_expression, apply_boundary):
    posterior = load_walk_model(boundary_expression).run(SERIES, particles=1)
    assert posterior.exact
    expected = run_forward_algorithm(np.arange(12), apply_boundary)
    assert (posterior.log_evidence, posterior.result["mean"]) == pytest.approx(expected)


def test_walk_exceeding_table_size_matches_forward_algorithm():
    posterior = load_walk_model("n").run(SERIES, particles=50_000, seed=1)
    expected = run_forward_algorithm(np.arange(-100, 101), lambda n: n.clip(-100, 100))
    assert (posterior.log_evidence, posterior.result["mean"]) == pytest.approx(expected, abs=0.15)
    assert count_traced_steps(posterior) < 60


def test_birth_death_process_matches_closed_form():
    """The 20 initial individuals survive independently; the surviving immigrant count is Poisson."""
    source = """
def model():
    n = 20
    t = sample(Exponential(1 + n / 10))
    while t < 5:
        n += 1 if sample(Bernoulli(1 / (1 + n / 10))) else -1
        t += sample(Exponential(1 + n / 10))
    return n
"""
    survival_probability = math.exp(-0.5)
    expected = {
        "mean": 10 + 10 * survival_probability,
        "sd": math.sqrt((1 - survival_probability) * (10 + 20 * survival_probability)),
    }
    assert planppl.loads(source).run(particles=40_000, seed=1).result == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("index", ["sample(Categorical([1]))", "sample(Binomial(0, 0.5))", "0 * rows[0]"])
def test_constant_folded_integer_is_a_valid_index(index):
    source = f"def model(rows):\n    k = {index}\n    return [4, 5][k], len(range(k + 2))"
    assert [summary["mean"] for summary in planppl.loads(source).run([3], particles=2).result] == [4, 2]


@pytest.mark.parametrize("expression", ["rows[1.0]", "rows[len(rows) / 2]", "rows[: 4 / 2]", "range(4 / 2)"])
def test_float_index_is_rejected(expression):
    with pytest.raises(planppl.Error, match="write `//`"):
        planppl.loads(f"def model(rows):\n    return {expression}").run([1, 2])


def test_random_index_selects_distribution_within_family():
    source = """
def model(rows):
    component:symbolic = sample(RandInt(0, 2))
    observe([Gaussian(0, 1), Gaussian(1, 4), Gaussian(2, 9)][component], rows[0])
    return component
"""
    densities = stats.norm([0, 1, 2], [1, 2, 3]).pdf(1.5)
    posterior = planppl.loads(source).run([1.5], particles=1)
    assert posterior.result["mean"] == pytest.approx(densities @ [0, 1, 2] / densities.sum())


def test_random_index_selects_distribution_across_families():
    source = """
def model(rows):
    component = sample(RandInt(0, 2))
    distributions = [Gaussian(0, 1), Laplace(1, 2), Exponential(1)]
    observe(distributions[component], rows[0])
    return sample(distributions[component])
"""
    distributions = [stats.norm(), stats.laplace(1, 2), stats.expon()]
    densities = np.array([distribution.pdf(1.5) for distribution in distributions])
    posterior = planppl.loads(source).run([1.5], particles=50_000, seed=1)
    assert posterior.result["mean"] == pytest.approx(densities @ [0, 1, 1] / densities.sum(), abs=0.02)


def test_ode_with_data_dependent_step_count_matches_quadrature():
    source = """
def model(rows):
    x = sample(Gaussian(1, 1))
    for step_count, y in rows:
        for _ in range(step_count):
            x = x + sin(x) / 500
        observe(Gaussian(x, 1), y)
    return x
"""
    rows = [(300, 2.0), (170, 1.0), (45, 2.5)]
    grid = np.linspace(-7, 9, 4001)
    weights = stats.norm(1).pdf(grid)
    for step_count, y in rows:
        for _ in range(step_count):
            grid = grid + np.sin(grid) / 500
        weights *= stats.norm(grid).pdf(y)
    posterior = planppl.loads(source).run(rows, particles=20_000, seed=1)
    assert posterior.result["mean"] == pytest.approx(weights @ grid / weights.sum(), abs=0.02)
    assert count_traced_steps(posterior) < 40
