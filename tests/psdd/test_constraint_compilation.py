"""Compilation of IR formulas to BDDs and uniform circuits."""

import math
import subprocess
import sys

import pytest
from pytest import approx

from planppl.diagnostics import Error
from planppl.ir.dataflow import and_, apply_operation, equal, maximum, mul, not_, or_, select, sum_terms
from planppl.ir.operations import Opcode
from planppl.psdd import uniform
from planppl.psdd.constraints import compilation
from tests.psdd.brute_force import (
    build_formula,
    compute_truth_table,
    generate_clauses,
    is_permutation_matrix,
    make_cardinality_predicate,
    make_cnf_predicate,
    tabulate_psdd,
)

ARITHMETIC_PREDICATES = [
    lambda bits: sum_terms(bits) <= 2,
    lambda bits: sum_terms(bits) > 3,
    lambda bits: not_(equal(sum_terms(bits), 3)),
    lambda bits: sum_terms(bits[:3]) < sum_terms(bits[3:]),
    lambda bits: (
        sum_terms(mul(weight, bit) for weight, bit in zip([3, 1, 4, 1, 5, -9], bits, strict=True)) <= 6
    ),
    lambda bits: (
        sum_terms(mul(weight, bit) for weight, bit in zip([0.1, 0.2, 0.3, 0.4, 0.5, 0.6], bits, strict=True))
        <= 0.6
    ),
    lambda bits: equal(apply_operation(Opcode.MOD, sum_terms(bits), 2.0), 1),
    lambda bits: equal(mul(sum_terms(bits[:3]), sum_terms(bits[3:])), 2),
    lambda bits: select(bits[0], sum_terms(bits[1:3]), sum_terms(bits[3:])) >= maximum(bits[1], bits[5]) + 1,
    lambda bits: equal(bits[0], bits[5]),
    lambda bits: sum_terms([bits[0], bits[0], bits[1], not_(bits[1])]) >= 2,
    lambda bits: sum_terms(bits[:2]),
]


@pytest.mark.parametrize(
    "predicate", ARITHMETIC_PREDICATES + [make_cnf_predicate(generate_clauses(6, seed)) for seed in range(10)]
)
def test_uniform_matches_truth_table(predicate):
    support = compute_truth_table(6, predicate)
    assert tabulate_psdd(uniform(build_formula(6, predicate))) == approx(
        support / support.sum(), rel=1e-9, abs=0
    )


def test_permutation_model_count_is_factorial():
    assert uniform(build_formula(64, is_permutation_matrix)).model_count() == math.factorial(8)


def test_halves_are_interleaved_when_given_order_exceeds_limit(monkeypatch):
    monkeypatch.setattr(compilation, "MAX_BDD_NODES", 2_000)
    disjoint = build_formula(60, lambda bits: and_(*(not_(and_(bits[i], bits[i + 30])) for i in range(30))))
    assert uniform(disjoint).model_count() == 3**30


def test_unsatisfiable_constraint_raises():
    with pytest.raises(Error, match="unsatisfiable"):
        uniform(build_formula(3, make_cardinality_predicate(4)))


def test_random_constraint_raises():
    with pytest.raises(Error, match="only on its bits"):
        uniform(build_formula(2, lambda bits: or_(bits[0], bits[0].builder.random_normal() < 0)))


def test_constraint_above_node_limit_raises(monkeypatch):
    monkeypatch.setattr(compilation, "MAX_BDD_NODES", 2_000)
    with pytest.raises(Error, match="limit of 2,000 nodes"):
        uniform(build_formula(144, is_permutation_matrix))


def test_package_import_loads_no_numerical_library():
    script = (
        "import sys, planppl.psdd, planppl.psdd.formula, planppl.psdd.learning.options;"
        "print(sorted({'numpy', 'oxidd', 'scipy'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
