"""The learners for rows without a constraint, and the routines under them."""

import itertools
import math

import numpy as np
import pytest
from pytest import approx

from benchmarks.psdd_learnspn import learn_spn
from planppl.psdd import learn
from planppl.psdd.circuits.flow_matrix import FlowMatrix
from planppl.psdd.circuits.flows import RowEvaluator
from planppl.psdd.learning import learner, network_search, worker_pool
from planppl.psdd.learning.network_mixture import NetworkMixture, Smoothing
from planppl.routines import libraries
from planppl.routines.boolean_network import FamilyScore, RowBlocks, grow_network
from tests.psdd.brute_force import (
    STRUDEL_SEEDS,
    encode_states,
    enumerate_states,
    generate_psdd,
    sample_rows,
    tabulate_circuit,
    tabulate_psdd,
)


@pytest.mark.parametrize("seed", range(8))
def test_network_routines_match_numpy_and_circuit(seed, monkeypatch):
    rng, variable_count = np.random.default_rng(seed), 1 + seed
    rows = rng.integers(2, size=(30 * seed, variable_count), dtype=np.int8)
    row_weights, states = rng.integers(3, size=len(rows)) / 2, enumerate_states(variable_count)
    score = FamilyScore(*rng.random((2, len(rows) + 1)), np.array([0.5, 1.0, 2.0]))
    smoothing, results = Smoothing(1.0, 2.0), []
    for is_native in True, False:
        monkeypatch.setattr(libraries, "HAS_NATIVE_BACKEND", is_native)
        parents = grow_network(rows, score, seed // 2)
        counts = RowBlocks(rows).count_families(parents, row_weights)
        mixture = NetworkMixture(parents[None], counts.reshape(1, variable_count, -1, 2))
        scores = RowBlocks(states).score_rows(parents, mixture.estimate_log_conditionals(smoothing)[0])
        assert tabulate_psdd(mixture.build_circuits(smoothing).build_psdd()) == approx(np.exp(scores))
        results.append((parents.tolist(), counts.tolist()))
    assert results[0] == results[1]


@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize("seed", [6, 7, 12, STRUDEL_SEEDS[0]])
def test_flow_matrix_matches_enumeration(seed, is_native, monkeypatch):
    circuit = generate_psdd(seed).circuits[0]
    monkeypatch.setattr(libraries, "HAS_NATIVE_BACKEND", is_native)
    table, states = tabulate_circuit(circuit), enumerate_states(circuit.variable_count)
    assert np.exp(RowEvaluator(states).compute_log_likelihoods(circuit)) == approx(table, rel=1e-9, abs=0)
    rows = sample_rows(circuit.variable_count, table > 0, 300, seed)
    matrix, log_likelihoods = FlowMatrix(circuit, rows), np.log(table[encode_states(rows)])
    assert matrix.score_rows(np.outer(circuit.log_theta, [1, 2])) == approx(np.outer(log_likelihoods, [1, 2]))
    assert circuit.log_theta @ matrix.count_flows(np.eye(len(rows))) == approx(log_likelihoods)


def test_one_circuit_learns_one_hot_groups_that_no_tree_represents():
    """Each group of three bits is uniform over four states."""
    rows = np.eye(4, 3, dtype=int)[np.random.default_rng(0).integers(4, size=(2_000, 3))].reshape(-1, 9)
    psdd = learn(rows, circuits=1)
    assert (tabulate_psdd(psdd) > 0).all()
    assert psdd.log_likelihood(rows).mean() == approx(-3 * math.log(4), abs=0.01)
    assert learn(rows, method="chow-liu").log_likelihood(rows).mean() < -3 * math.log(4) - 0.3


def test_rows_too_wide_for_trees_give_mixture_of_independent_bits(monkeypatch):
    monkeypatch.setattr(network_search, "MAX_TREE_VARIABLES", 0)
    monkeypatch.setattr(learner, "MIXTURE_SIZES", (1, 2, 4))
    psdd = learn([[0] * 8, [1] * 8] * 20)
    assert psdd.learned["method"] == "mixture"
    assert np.exp(psdd.log_likelihood([[0] * 8, [1] * 8])).sum() > 0.9


@pytest.mark.parametrize(("variable_count", "row_count"), [(1, 1), (5, 1), (3, 2), (7, 4_000)])
def test_model_is_normalized_at_any_thread_count(variable_count, row_count, monkeypatch):
    monkeypatch.setattr(worker_pool, "MIN_TASK_COST_NS", 1)
    monkeypatch.setattr(network_search, "MAX_ROUNDS", 2)
    monkeypatch.setattr(learner, "MIXTURE_SIZES", (1, 3))
    rows, fractions = sample_rows(variable_count, np.ones(2**variable_count), row_count, 0), []
    serial = tabulate_psdd(learn(rows, threads=1, progress=fractions.append))
    assert (serial > 0).all()
    assert (serial == tabulate_psdd(learn(rows, threads=3))).all()
    assert all(earlier <= later for earlier, later in itertools.pairwise(fractions))


def test_learnspn_baseline_is_normalized_and_finds_clusters():
    rng, states = np.random.default_rng(0), enumerate_states(6)
    true_table = (np.where(states, 0.9, 0.1).prod(axis=1) + np.where(states, 0.1, 0.9).prod(axis=1)) / 2
    log_table = learn_spn(states[rng.choice(64, 600, p=true_table)]).log_likelihood(states)
    assert np.exp(log_table).sum() == approx(1)
    assert true_table @ (np.log(true_table) - log_table) < 0.15  # independent bits are at 1.5


def test_few_rows_of_fair_bits_give_nearly_uniform_model():
    rows, test_rows = np.random.default_rng(0).integers(2, size=(2, 30, 100))
    assert learn(rows, circuits=1).log_likelihood(test_rows).mean() == approx(-100 * math.log(2), abs=0.3)
