"""Fixtures for the tests of programs that use a PSDD."""

import pytest

from planppl.ir.dataflow import or_
from planppl.psdd import learn
from tests.psdd.brute_force import build_formula, compute_truth_table, make_cardinality_predicate, sample_rows


@pytest.fixture(scope="session")
def prior():
    """Return an ensemble over five bits, of which one to three are true."""

    def has_one_to_three_true(bits):
        return or_(*(make_cardinality_predicate(true_count)(bits) for true_count in (1, 2, 3)))

    rows = sample_rows(5, compute_truth_table(5, has_one_to_three_true), 80, 0)
    return learn(
        rows, build_formula(5, has_one_to_three_true), method="mixture", circuits=3, weights="uniform"
    )


@pytest.fixture(scope="session")
def prior_directory(prior, tmp_path_factory):
    """Return a directory that contains `prior` as `prior.json`."""
    directory = tmp_path_factory.mktemp("prior")
    prior.save(directory / "prior.json")
    return directory
