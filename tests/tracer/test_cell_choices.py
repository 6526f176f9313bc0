"""A finite variable may select among data cells of which some are missing."""

from itertools import product

import numpy as np
import pytest
from scipy import stats

import planppl

OBSERVATIONS = [
    "observe(Gaussian(mean, 1), first if is_first else second)",
    "observe(Gaussian(mean, 1), first if is_first else (0 if is_first else second))",
    "cell = second\n        if is_first:\n            cell = first\n        observe(Gaussian(mean, 1), cell)",
]


def load_model(statement, annotation=""):
    """Return a model in which `statement` runs on each row of two cells."""
    return planppl.loads(f"""
def model(rows):
    mean:symbolic = sample(Gaussian(0, 4))
    for first, second in rows:
        is_first{annotation} = sample(Bernoulli(0.3))
        {statement}
    return mean
""")


def enumerate_posterior(rows):
    """Return the log evidence and the posterior mean, by enumerating the choice on each of `rows`."""
    weights, means = [], []
    for choices in product((0, 1), repeat=len(rows)):
        cells = [row[choice] for row, choice in zip(rows, choices, strict=True) if row[choice] is not None]
        density = stats.multivariate_normal(cov=4 + np.eye(len(cells))).pdf(cells) if cells else 1.0
        weights.append(density * np.prod([(0.3, 0.7)[choice] for choice in choices]))
        means.append(sum(cells) / (len(cells) + 0.25))
    return np.log(sum(weights)), np.average(means, weights=weights)


@pytest.mark.parametrize("seed", range(6))
def test_choice_with_missing_cells_matches_enumeration(seed):
    rng = np.random.default_rng(seed)
    rows = np.where(rng.random((5, 2)) < 0.3, None, rng.normal(1, 1, (5, 2))).tolist()
    rows[seed % 5][seed % 2] = None
    posterior = load_model(OBSERVATIONS[seed % 3]).run(rows, particles=20_000, seed=seed)
    log_evidence, mean = enumerate_posterior(rows)
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=0.1)
    assert posterior.result["mean"] == pytest.approx(mean, abs=0.05)


@pytest.mark.parametrize("annotation", ["", ":symbolic"])
def test_choice_between_present_cells_stays_exact(annotation):
    model = load_model("observe(Gaussian(first if is_first else second, 1), 0)", annotation)
    posterior = model.run([[1.0, 2.0]], particles=1)
    assert posterior.exact
    assert posterior.log_evidence == pytest.approx(np.log(stats.norm.pdf([1, 2]) @ [0.3, 0.7]))


@pytest.mark.parametrize("annotation", ["", ":symbolic"])
def test_missing_cell_as_parameter_is_an_error(annotation):
    model = load_model("observe(Gaussian(first if is_first else second, 1), 0)", annotation)
    with pytest.raises(planppl.Error, match="is missing, but a number is needed"):
        model.run([[1.0, 2.0], [None, 2.0]], particles=100, seed=1)


def test_checker_agrees_that_observed_choice_is_sampled():
    assert load_model(OBSERVATIONS[0]).check().satisfiable
    assert not load_model(OBSERVATIONS[0], ":symbolic").check().satisfiable
