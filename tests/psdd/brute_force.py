"""Reference results by enumeration of all states, and random test inputs.

The enumeration shares no evaluation code with the package. A predicate maps a list of bits to a Boolean, and
accepts both IR nodes and Python Booleans. A table has one entry per row of `enumerate_states`.
"""

import itertools
import math
import random

import numpy as np

from planppl.ir.dataflow import IrBuilder, and_, equal, not_, or_, sum_terms
from planppl.psdd import Formula, Psdd, learn
from planppl.psdd.learning.strudel import StrudelGrowth
from planppl.psdd.learning.training_set import TrainingSet

RANDOM_MODEL_OPTIONS = [
    {"method": "bdd"},
    {"method": "chow-liu"},
    {"method": "sample", "circuits": 1, "primes": 4, "split_free": True},
    {"method": "sample", "circuits": 3, "primes": 3, "weights": "uniform"},
    {"method": "mixture", "circuits": 3, "weights": "uniform"},
]
STRUDEL_SEEDS = range(44, 48)  # `generate_psdd` returns a circuit with splits, of 5 to 8 variables


def enumerate_states(variable_count):
    """Return all states in lexicographic order, one per row."""
    return np.array(list(itertools.product((0, 1), repeat=variable_count)), np.int8)


def encode_states(states):
    """Return the index of each of `states` in `enumerate_states`."""
    return states @ 2 ** np.arange(states.shape[-1])[::-1]


def build_formula(variable_count, predicate):
    builder = IrBuilder()
    bits = tuple(builder.read_slot(index, True, True) for index in range(variable_count))
    return Formula(predicate(bits), bits)


def compute_truth_table(variable_count, predicate):
    states = enumerate_states(variable_count).astype(bool).tolist()
    return np.array([bool(predicate(state)) for state in states])


def make_cardinality_predicate(true_count):
    return lambda bits: equal(sum_terms(bits), true_count)


def make_cnf_predicate(clauses):
    def evaluate_clause(clause, bits):
        return or_(*(bits[literal - 1] if literal > 0 else not_(bits[-literal - 1]) for literal in clause))

    return lambda bits: and_(*(evaluate_clause(clause, bits) for clause in clauses))


def is_permutation_matrix(bits):
    size = math.isqrt(len(bits))
    is_one_hot = make_cardinality_predicate(1)
    return and_(
        *(and_(is_one_hot(bits[size * i : size * i + size]), is_one_hot(bits[i::size])) for i in range(size))
    )


def generate_clauses(variable_count, seed):
    """Return random clauses of signed literals that start at 1. One planted state satisfies them all."""
    rng = random.Random(seed)
    planted = [rng.choice((variable, -variable)) for variable in range(1, variable_count + 1)]
    clauses = []
    for _ in range(rng.randint(1, 2 * variable_count)):
        true_literal, *other_literals = rng.sample(planted, min(variable_count, rng.randint(2, 3)))
        clauses.append([true_literal, *(rng.choice((literal, -literal)) for literal in other_literals)])
    return clauses


def tabulate_circuit(circuit):
    """Return each state's probability. Assert normalization, determinism and consistency with the vtree."""
    states = enumerate_states(circuit.variable_count)
    values = [(states[:, node // 2] == node % 2) * 1.0 for node in range(circuit.true_node)] + [1.0]
    scopes = [(node // 2,) for node in range(circuit.true_node)] + [()]
    vtree = circuit.vtree
    splits = {(vtree.scopes[left], vtree.scopes[right]) for left, right in vtree.children}
    splits |= {((variable,), ()) for variable in range(circuit.variable_count)}
    for elements in circuit.node_elements[circuit.true_node + 1 :]:
        [(left, right)] = {(scopes[prime], scopes[sub]) for prime, sub, _ in elements}
        assert (left, right) in splits
        assert math.isclose(sum(math.exp(log_theta) for _, _, log_theta in elements), 1)
        terms = np.array(
            [math.exp(log_theta) * values[prime] * values[sub] for prime, sub, log_theta in elements]
        )
        assert (terms > 0).sum(axis=0).max() == 1
        values.append(terms.sum(axis=0))
        scopes.append(left + right)
    assert sorted(scopes[-1]) == list(range(circuit.variable_count))
    assert math.isclose(values[-1].sum(), 1)
    return values[-1]


def tabulate_psdd(psdd):
    """Return each state's probability under `psdd`, with the assertions of `tabulate_circuit`."""
    assert math.isclose(np.exp(psdd.log_weights).sum(), 1)
    return np.exp(psdd.log_weights) @ [tabulate_circuit(circuit) for circuit in psdd.circuits]


def sample_rows(variable_count, support, row_count, seed):
    """Return `row_count` rows from a random distribution on the truth table `support`."""
    rng = np.random.default_rng(seed)
    weights = support * rng.gamma(0.5, size=2**variable_count)
    return enumerate_states(variable_count)[
        rng.choice(2**variable_count, row_count, p=weights / weights.sum())
    ]


def generate_problem(variable_count, seed, row_count=80):
    """Return random training rows, their constraint, and its truth table."""
    predicate = make_cnf_predicate(generate_clauses(variable_count, seed))
    support = compute_truth_table(variable_count, predicate)
    rows = sample_rows(variable_count, support, row_count, seed)
    return rows, build_formula(variable_count, predicate), support


def grow_strudel(rows, formula, seed):
    """Return the history of up to 20 splits of the constrained Chow-Liu tree, and its training set."""
    training_set = TrainingSet.from_bits(rows, np.random.default_rng(seed)).select_fold(0)
    growth = StrudelGrowth(learn(rows, formula, method="chow-liu").circuits[0], training_set, None)
    growth.grow_circuit(20, lambda fraction: None)
    return growth, training_set


def randomize_parameters(structure, seed):
    log_weights = np.random.default_rng(seed).normal(size=structure.element_count)
    return structure.replace_log_theta(log_weights).normalize_weights()[0]


def generate_psdd(seed):
    """Return a learned model. Seeds cover single circuits and ensembles, and varied vtrees."""
    rows, formula, _ = generate_problem(1 + seed % 8, seed, 60)
    if seed in STRUDEL_SEEDS:
        return Psdd.from_circuit(
            randomize_parameters(grow_strudel(rows, formula, seed)[0].build_structure(20), seed)
        )
    options = RANDOM_MODEL_OPTIONS[seed % len(RANDOM_MODEL_OPTIONS)]
    return learn(rows, formula, seed=seed, **options)
