"""Learning from rows with missing bits."""

import numpy as np
import pytest
from pytest import approx

from planppl.psdd import learn
from planppl.psdd.learning import missing_bits
from planppl.routines import libraries
from tests.psdd.brute_force import enumerate_states, generate_problem, tabulate_psdd


def erase_bits(rows, fraction, seed):
    return np.where(np.random.default_rng(seed).random(rows.shape) < fraction, np.nan, rows)


def test_independent_bits_match_their_observed_frequencies():
    rows = [[1, None, None], [1, 0, None], [None, 1, None], [0, 1, None], [None, None, None], [1, 1, None]]
    assert learn(rows, method="bdd", smoothing=2).marginals() == approx([4 / 6, 4 / 6, 1 / 2], abs=1e-3)


@pytest.mark.parametrize("is_native", [True, False])
def test_em_converges_to_its_fixed_point_by_enumeration(is_native, monkeypatch):
    """The estimate equals that from the expected completions of the rows under the estimate."""
    monkeypatch.setattr(libraries, "HAS_NATIVE_BACKEND", is_native)
    monkeypatch.setattr(missing_bits, "ROUND_THRESHOLDS", ())
    rows, formula, support = generate_problem(4, 1, 24)
    rows, states = erase_bits(rows, 0.2, 0), enumerate_states(4)
    table = tabulate_psdd(learn(rows, formula, method="bdd", smoothing=1e-9))
    joint = table * ((rows[:, None] == states) | np.isnan(rows[:, None])).all(axis=2)
    expected_frequencies = (joint / joint.sum(axis=1, keepdims=True))[~np.isnan(rows).all(axis=1)].mean(
        axis=0
    )
    assert table @ states == approx(expected_frequencies @ states, abs=1e-3)
    assert not table[~support].any()


@pytest.mark.parametrize("method", ["auto", "chow-liu", "strudel"])
def test_bits_missing_at_random_give_unbiased_estimate(method):
    """Bit 2 is mostly missing where bit 1 is true, so the complete rows and the observed cells mislead."""
    rng, expected = np.random.default_rng(0), np.array([0.45, 0.05, 0.1, 0.4])
    rows = enumerate_states(2)[rng.choice(4, 6_000, p=expected)].astype(float)
    rows[(rows[:, 0] == 1) & (rng.random(len(rows)) < 0.8), 1] = np.nan
    assert tabulate_psdd(learn(rows, method=method, circuits=2)) == approx(expected, abs=0.02)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "chow-liu", "circuits": 2},
        {"method": "strudel", "circuits": 2},
        {"method": "sample", "circuits": 2, "exact": True},
    ],
    ids=str,
)
def test_support_equals_constraint_and_threads_do_not_matter(options, monkeypatch):
    monkeypatch.setattr(missing_bits, "MAX_ITERATIONS", 3)
    monkeypatch.setattr(missing_bits, "BATCH_CELLS", 1)
    rows, formula, support = generate_problem(7, 2, 300)
    rows = erase_bits(rows, 0.09, 0)
    serial, parallel = (
        tabulate_psdd(learn(rows, formula, threads=n, smoothing=1, **options)) for n in (1, 2)
    )
    assert ((serial > 0) == support).all()
    assert (serial == parallel).all()
