"""Strudel and MixStrudel. `generate_psdd` supplies split circuits to the tests of queries and the filter."""

import math

import numpy as np
import pytest
from pytest import approx

from planppl.psdd import Psdd, learn, load
from planppl.psdd.learning.chow_liu import ChowLiuTree
from planppl.psdd.learning.fitting import compute_flow_counts, fit_flow_counts
from tests.psdd.brute_force import (
    encode_states,
    enumerate_states,
    generate_problem,
    grow_strudel,
    randomize_parameters,
    tabulate_circuit,
    tabulate_psdd,
)


@pytest.mark.parametrize("seed", range(8))
def test_splits_preserve_support_and_track_held_out_likelihood(seed):
    rows, formula, support = generate_problem(4 + seed % 5, seed)
    growth, training_set = grow_strudel(rows, formula, seed)
    for split_count in 0, 1, 5, len(growth.splits):
        structure = growth.build_structure(split_count)
        counts = compute_flow_counts(structure, training_set.rows, training_set.training_counts)[:, 0]
        circuit = fit_flow_counts(structure, counts, 1 / structure.widths[structure.element_owners]).circuit
        table = tabulate_circuit(circuit)
        assert ((table > 0) == support).all()
    held_out_counts = training_set.held_out_counts[:, 0]
    assert growth.held_out_score == approx(held_out_counts @ np.log(table[encode_states(training_set.rows)]))


def test_product_and_divergence_of_split_circuits_match_enumeration():
    rows, formula, _ = generate_problem(7, 3)
    growth, _ = grow_strudel(rows, formula, 0)
    left, right = (Psdd.from_circuit(randomize_parameters(growth.build_structure(n), n)) for n in (6, 20))
    assert any(len({prime for prime, _, _ in node}) < len(node) for node in right.circuits[0].node_elements)
    p, q = tabulate_psdd(left), tabulate_psdd(right)
    product, log_mass = left.multiply(right)
    assert (tabulate_psdd(product), log_mass) == (approx(p * q / (p @ q)), approx(math.log(p @ q)))
    assert left.kl(right) == approx(p[p > 0] @ np.log(p[p > 0] / q[p > 0]))


def test_tree_is_rooted_at_its_center():
    path = ChowLiuTree([0, 1, 2, 3, 4], [0, 0, 1, 2, 3])
    assert path.move_root_to_center().parents == [1, 2, 2, 2, 3]


@pytest.mark.parametrize("circuit_count", [1, 2])
def test_splits_learn_parity_that_no_tree_represents(circuit_count, tmp_path):
    states = enumerate_states(5)
    even_states = states[states.sum(axis=1) % 2 == 0]
    rows = even_states[np.random.default_rng(0).integers(16, size=1_600)]
    options = {"method": "strudel", "circuits": circuit_count}
    psdd, tree = learn(rows, **options), learn(rows, splits=0, **options)
    assert psdd.log_likelihood(even_states).mean() == approx(-math.log(16), abs=0.02)
    assert tree.learned["splits"] == 0 < psdd.learned["splits"]
    assert tree.log_likelihood(even_states).mean() < -math.log(16) - 0.2
    assert len({circuit.primes.tobytes() + circuit.subs.tobytes() for circuit in psdd.circuits}) == 1
    psdd.save(tmp_path / "model.psdd")
    assert tabulate_psdd(load(tmp_path / "model.psdd")) == approx(tabulate_psdd(psdd))
