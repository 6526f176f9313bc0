"""Observations that each select two of many Booleans, against a sum over all their values."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import planppl

SOURCE = """
def model(games):
    is_strong = [sample(Bernoulli(0.5)) for _ in range(COUNT)]
    for home, away, margin in games:
        observe(Gaussian(is_strong[home] - is_strong[away], 1), margin)
    return is_strong
"""


def test_many_linked_booleans_are_enumerated():
    count, rng = 11, np.random.default_rng(0)
    games = [(*rng.choice(count, 2, replace=False).tolist(), rng.normal()) for _ in range(25)]
    states = np.array(list(itertools.product([0, 1], repeat=count)))
    log_weights = sum(stats.norm.logpdf(y, states[:, home] - states[:, away]) for home, away, y in games)
    posterior = planppl.loads(SOURCE.replace("COUNT", str(count))).run(games)
    assert posterior.exact
    assert posterior.log_evidence == pytest.approx(special.logsumexp(log_weights) - count * np.log(2))
    assert [item["mean"] for item in posterior.result] == pytest.approx(special.softmax(log_weights) @ states)


def test_the_checker_reports_that_they_are_sampled():
    report = planppl.loads(SOURCE.replace("COUNT", "20")).check()
    assert report.satisfiable
    assert "symbolic" not in report.plan.values()
