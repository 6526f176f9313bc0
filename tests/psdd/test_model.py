"""The queries and operations of `Psdd`, against enumeration of all states."""

import math

import numpy as np
import pytest
from pytest import approx

from planppl.diagnostics import Error
from planppl.ir.dataflow import and_
from planppl.psdd import Psdd, learn, model, uniform
from tests.psdd.brute_force import (
    STRUDEL_SEEDS,
    build_formula,
    compute_truth_table,
    encode_states,
    enumerate_states,
    generate_clauses,
    generate_psdd,
    make_cardinality_predicate,
    make_cnf_predicate,
    sample_rows,
    tabulate_psdd,
)

SEEDS = [*range(40), *STRUDEL_SEEDS]


def find_consistent_states(states, given):
    """Return whether each of `states` agrees with the partial assignment `given`."""
    return (states[:, [variable - 1 for variable in given]] == list(given.values())).all(axis=1)


@pytest.mark.parametrize("seed", SEEDS)
def test_queries_match_enumeration(seed):
    psdd, rng = generate_psdd(seed), np.random.default_rng(seed)
    states, p = enumerate_states(psdd.variables), tabulate_psdd(psdd)
    assert psdd.model_count() == (p > 0).sum()
    assert psdd.entropy() == approx((-(p[p > 0] @ np.log(p[p > 0])), 0.0))
    assert np.exp(psdd.log_likelihood(states)) == approx(p, rel=1e-9, abs=0)
    for _ in range(4):
        row = rng.choice([0, 1, None, None], psdd.variables).tolist()
        given = {variable: value for variable, value in enumerate(row, 1) if value is not None}
        joint = p * find_consistent_states(states, given)
        assert psdd.probability(given) == approx(joint.sum(), rel=1e-9, abs=0)
        assert np.exp(psdd.log_likelihood([row])) == approx([joint.sum()], rel=1e-9, abs=0)
        if not joint.any():
            with pytest.raises(Error, match="probability zero"):
                psdd.marginals(given)
            continue
        assert psdd.marginals(given) == approx(joint @ states / joint.sum())
        state, probability, is_exact = psdd.mpe(given)
        assert is_exact and probability == approx(joint.max() / joint.sum())
        assert joint[int("".join(map(str, state)), 2)] == approx(joint.max())
        sampled_indices = encode_states(psdd.sample(5_000, given, seed))
        expected = 5_000 * joint / joint.sum()
        assert joint[sampled_indices].all()
        actual = np.bincount(sampled_indices, minlength=len(p))
        assert (abs(actual - expected) < 5 * np.sqrt(expected) + 3).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_conjoin_matches_enumeration(seed):
    psdd = generate_psdd(seed)
    variable_count = psdd.variables
    event = (
        make_cnf_predicate(generate_clauses(variable_count, seed + 100)[:4])
        if seed % 2
        else make_cardinality_predicate(variable_count // 2)
    )
    joint = tabulate_psdd(psdd) * compute_truth_table(variable_count, event)
    result, log_mass = psdd.conjoin(build_formula(variable_count, event))
    assert math.exp(log_mass) == approx(joint.sum(), rel=1e-9, abs=0)
    assert (result is None) == (not joint.any())
    if result:
        assert tabulate_psdd(result) == approx(joint / joint.sum(), rel=1e-9, abs=0)
        assert result.model_count() == (joint > 0).sum()


@pytest.mark.parametrize("seed", range(20))
def test_kl_and_multiply_match_enumeration(seed):
    variable_count = 2 + seed % 6
    models = []
    for index in (0, 1):  # equal seeds give equal vtrees
        predicate = make_cnf_predicate(
            generate_clauses(variable_count, seed + index)[: 2 - index * (1 + seed % 2)]
        )
        rows = sample_rows(variable_count, compute_truth_table(variable_count, predicate), 50, index)
        options = {"method": "sample", "circuits": 1, "primes": 3 + index, "exact": True, "seed": seed}
        models.append(learn(rows, build_formula(variable_count, predicate), **options))
    first, second = models
    p, q = tabulate_psdd(first), tabulate_psdd(second)
    common_support = (p > 0) & (q > 0)
    expected_kl = math.inf
    if common_support[p > 0].all():
        expected_kl = p[common_support] @ np.log(p[common_support] / q[common_support])
    assert first.kl(second) == approx(expected_kl)
    assert first.kl(first) == approx(0, abs=1e-12)
    product, log_mass = first.multiply(second)
    assert math.exp(log_mass) == approx(p @ q)
    assert tabulate_psdd(product) == approx(p * q / (p @ q), rel=1e-9, abs=0)


def test_kl_rejects_ensembles_and_different_vtrees():
    rows = enumerate_states(6)
    first, second = (learn(rows, method="sample", circuits=1, seed=seed) for seed in (1, 2))
    with pytest.raises(Error, match="same vtree"):
        first.kl(second)
    with pytest.raises(Error, match="ensemble of 2"):
        Psdd(first.circuits + second.circuits, np.log([0.5, 0.5])).kl(first)


def test_large_ensemble_marks_results_as_estimates(monkeypatch):
    psdd = generate_psdd(39)
    p = tabulate_psdd(psdd)
    monkeypatch.setattr(model, "MAX_ENUMERATED_STATES", 1)
    value, standard_error = psdd.entropy()
    assert 0 < standard_error < 0.02
    assert value == approx(-(p[p > 0] @ np.log(p[p > 0])), abs=4 * standard_error)
    assert psdd.mpe()[1:] == (approx(p.max()), False)


def test_wide_models_have_exact_counts_and_no_underflow():
    has_five = make_cardinality_predicate(5)
    teams = uniform(build_formula(226, lambda bits: and_(has_five(bits[:113]), has_five(bits[113:]))))
    assert teams.model_count() == math.comb(113, 5) ** 2
    unconstrained = uniform(build_formula(3_000, lambda bits: True))
    assert unconstrained.model_count() == 2**3_000
    assert unconstrained.log_likelihood([[1] * 2_999 + [None], [0] * 3_000]) == approx(
        np.log(0.5) * np.r_[2_999, 3_000]
    )
    assert unconstrained.marginals(dict.fromkeys(range(1, 3_000), 1))[-2:] == approx([1, 0.5])
