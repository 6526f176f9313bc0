"""Compare the hierarchy with quadrature, and the nested-inference puzzle with elimination by hand."""

import csv
from itertools import product

import numpy as np
import pytest
from scipy import stats

import planppl
from tests.examples.test_examples import EXAMPLE_DIRECTORY


def test_clinics_matches_quadrature_over_the_spreads():
    rows = list(csv.DictReader((EXAMPLE_DIRECTORY / "clinics.csv").read_text().splitlines()))
    names = list(dict.fromkeys(row["clinic"] for row in rows))
    design = np.array([[row["clinic"] == name for name in names] for row in rows], float)
    residuals = np.array([float(row["minutes"]) for row in rows]) - 30
    log_weights, means = [], []
    for between, within in product(np.arange(0.5, 20, 1), np.arange(3, 8, 0.3)):
        wait_covariance = 400 + between**2 * np.eye(len(names))
        covariance = design @ wait_covariance @ design.T + within**2 * np.eye(len(rows))
        solution = np.linalg.solve(covariance, residuals)
        log_prior = stats.norm.logpdf([between, within], scale=10).sum()
        log_weights.append(log_prior - (np.linalg.slogdet(covariance)[1] + residuals @ solution) / 2)
        means.append([between, within, *(30 + wait_covariance @ design.T @ solution)])
    expected_means = np.average(means, axis=0, weights=np.exp(log_weights - np.max(log_weights)))

    result = planppl.load(EXAMPLE_DIRECTORY / "clinics.ppl").run(seed=1, threads=1).result
    assert list(result["wait"]) == names
    summaries = [result["between"], result["within"], *result["wait"].values()]
    for summary, expected_mean in zip(summaries, expected_means, strict=True):
        assert summary["mean"] == pytest.approx(expected_mean, abs=0.1 * summary["sd"])


def test_consecutive_matches_elimination_of_pairs():
    pairs = [(ada, ben) for ada, ben in product(range(1, 11), repeat=2) if abs(ada - ben) == 1]
    for turn, knows in enumerate([False, False, True, True]):
        own_numbers = [pair[turn % 2] for pair in pairs]
        pairs = [pair for pair in pairs if (own_numbers.count(pair[turn % 2]) == 1) == knows]
    posterior = planppl.load(EXAMPLE_DIRECTORY / "consecutive.ppl").run()
    assert posterior.exact and 1 < len(pairs) < 18
    assert [item["mean"] for item in posterior.result] == pytest.approx(np.mean(pairs, axis=0))
    assert [item["sd"] for item in posterior.result] == pytest.approx(np.std(pairs, axis=0))
