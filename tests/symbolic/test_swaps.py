"""A swap preserves the joint density: p(parent) p(child | parent) = p(child) p(parent | child)."""

import math

import numpy as np
import pytest

from planppl.diagnostics import NO_SPAN
from planppl.ir.operations import Opcode
from planppl.symbolic import conjugacy
from planppl.symbolic.expressions import (
    Apply,
    SymbolicOpcode,
    Table,
    Var,
    build_expression,
    make_variable_reference,
)
from planppl.symbolic.finite_tables import swap_finite_parent
from planppl.symbolic.nodes import POTENTIAL, SWAP_RULES, Node, Refusal, Swap
from planppl.symbolic.substitution import Substitution


def make_variable(*domain):
    return Var(frozenset(), domain)


PARENT, OTHER, SCALE = make_variable(), make_variable(), make_variable()
X, Z, S = map(make_variable_reference, (PARENT, OTHER, SCALE))


def mul(a, b):
    return build_expression(Opcode.MUL, a, b)


def add(a, b):
    return build_expression(Opcode.ADD, a, b)


def div(a, b):
    return build_expression(Opcode.DIV, a, b)


DIRICHLET_ITEMS = [Apply(SymbolicOpcode.ITEM, (X, i), NO_SPAN) for i in range(3)]
CONJUGATE_PAIRS = [
    (Node("Gaussian", 1.5, 2.0), Node("Gaussian", X, 0.3)),
    (Node("Gaussian", add(Z, 1.0), 2.0), Node("Gaussian", add(mul(-3.0, X), mul(Z, 0.5)), 0.3)),
    (Node("Gaussian", Z, mul(S, 2.0)), Node("Gaussian", add(mul(X, 0.5), 4.0), mul(S, 0.3))),
    (Node("Gaussian", 0.5, div(2.0, S)), Node("Gaussian", add(X, Z), div(0.3, S))),
    (Node("InvGamma", 2.5, 1.5), Node("Gaussian", 1.0, X)),
    (Node("InvGamma", 0.4, 3.0), Node("Gaussian", -1.0, mul(X, 7.0))),
    (Node("Gamma", 2.5, 1.5), Node("Gaussian", 1.0, div(3.0, X))),
    (Node("Gamma", 2.5, 1.5), Node("Gaussian", 1.0, div(1.0, mul(X, 4.0)))),
    (Node("Beta", 2.5, 0.7), Node("Bernoulli", X, domain=(False, True))),
    (Node("Beta", 2.5, 0.7), Node("Binomial", 6, X)),
    (Node("Beta", 2.5, 0.7), Node("NegativeBinomial", 3.5, X)),
    (Node("Gamma", 2.5, 1.5), Node("Poisson", mul(X, 0.4))),
    (Node("Gamma", 2.5, 1.5), Node("Exponential", mul(X, 3.0))),
    (Node("Gamma", 2.5, 1.5), Node("Gamma", 1.0, mul(X, 3.0))),
    (Node("Dirichlet", 0.5, 2.0, 4.0), Node("Categorical", *DIRICHLET_ITEMS, domain=(0, 1, 2))),
    (Node("Dirichlet", 0.5, 2.0, 4.0), Node("Multinomial", 7, *DIRICHLET_ITEMS)),
]


def compute_log_density(node, value, values):
    """Return the log-density of `value` under `node`, with `values` substituted for its parents."""
    params = list(map(Substitution(values), node.params))
    return params[0] if node.family_name == POTENTIAL else node.family.compute_log_density(value, *params)


def sample_support_value(node, rng):
    """Return a random value in the support of `node`."""
    if node.family_name == "Dirichlet":
        return tuple(rng.dirichlet(np.ones(len(node.params))).tolist())
    if node.family_name == "Multinomial":
        return tuple(rng.multinomial(node.params[0], [0.2, 0.3, 0.5]).tolist())
    if node.domain:
        return node.domain[rng.integers(len(node.domain))]
    return float(rng.integers(5)) if node.family.is_discrete else rng.uniform(0.05, 0.95)


def assert_joint_preserved(swap, parent, prior, child, child_value, values):
    """Assert that `swap` preserves the joint log-density at `values`, and return that log-density.

    `child_value` is a number, or a reference to a variable in `values`.
    """
    assert isinstance(swap, Swap)
    assert parent not in swap.marginal.parents
    y = Substitution(values)(child_value)
    expected = compute_log_density(prior, values[parent], values) + compute_log_density(child, y, values)
    actual = compute_log_density(swap.marginal, y, values) + compute_log_density(
        swap.posterior(Table((), y) if isinstance(y, tuple) else child_value), values[parent], values
    )
    assert actual == pytest.approx(expected, abs=1e-10)
    return expected


def test_conjugate_pairs_cover_every_rule():
    assert conjugacy.gaussian_mean in SWAP_RULES.values()
    assert set(SWAP_RULES) == {(prior.family_name, child.family_name) for prior, child in CONJUGATE_PAIRS}


@pytest.mark.parametrize(
    ("prior", "child"),
    CONJUGATE_PAIRS,
    ids=[f"{prior.family_name}-{child.family_name}" for prior, child in CONJUGATE_PAIRS],
)
def test_swap_rule_preserves_joint_density(prior, child):
    rng, child_variable = np.random.default_rng(1), make_variable()
    swap = SWAP_RULES[prior.family_name, child.family_name](PARENT, prior, child)
    for _ in range(20):
        y = sample_support_value(child, rng)
        values = {
            PARENT: sample_support_value(prior, rng),
            OTHER: rng.normal(),
            SCALE: rng.uniform(0.2, 3),
            child_variable: y,
        }
        assert math.isfinite(assert_joint_preserved(swap, PARENT, prior, child, y, values))
        if prior.family_name == "Gaussian":
            assert_joint_preserved(
                swap, PARENT, prior, child, make_variable_reference(child_variable), values
            )


@pytest.mark.parametrize("family_name", ["Bernoulli", "Categorical", POTENTIAL])
def test_finite_swap_preserves_joint_density(family_name):
    rng = np.random.default_rng(1)
    grandparent, parent = make_variable(False, True), make_variable(0, 1, 2)
    first_probability = build_expression(Opcode.SELECT, make_variable_reference(grandparent), 0.6, 0.0)
    prior = Node(
        "Categorical",
        first_probability,
        build_expression(Opcode.SUB, 0.7, first_probability),
        0.3,
        domain=parent.domain,
    )
    probability = add(
        mul(make_variable_reference(parent), 0.25), mul(make_variable_reference(grandparent), 0.1)
    )
    child = {
        "Bernoulli": Node(family_name, probability, domain=(False, True)),
        "Categorical": Node(
            family_name, probability, 0.2, build_expression(Opcode.SUB, 0.8, probability), domain=(0, 1, 2)
        ),
        POTENTIAL: Node(family_name, mul(probability, -900.0)),
    }[family_name]
    swap, child_variable = swap_finite_parent(parent, prior, child), make_variable(*child.domain)
    for _ in range(60):
        y = sample_support_value(child, rng) if child.domain else 0.0
        values = {
            grandparent: bool(rng.integers(2)),
            parent: sample_support_value(prior, rng),
            child_variable: y,
        }
        for child_value in (y, make_variable_reference(child_variable)) if child.domain else (y,):
            assert_joint_preserved(swap, parent, prior, child, child_value, values)


@pytest.mark.parametrize(
    ("prior", "child"),
    [
        (Node("Gaussian", 0.0, 1.0), Node("Gaussian", mul(X, X), 1.0)),
        (Node("Gaussian", 0.0, 1.0), Node("Gaussian", X, S)),
        (Node("Gaussian", 0.0, S), Node("Gaussian", X, div(1.0, S))),
        (Node("InvGamma", 1.0, 1.0), Node("Gaussian", 0.0, add(X, 1.0))),
        (Node("InvGamma", 1.0, 1.0), Node("Gaussian", X, X)),
        (Node("InvGamma", 1.0, 1.0), Node("Gaussian", 0.0, div(1.0, X))),
        (Node("Gamma", 1.0, 1.0), Node("Gaussian", 0.0, X)),
        (Node("Gamma", 1.0, 1.0), Node("Poisson", add(X, 1.0))),
        (Node("Beta", 1.0, 1.0), Node("Bernoulli", mul(X, 0.5), domain=(False, True))),
        (
            Node("Dirichlet", 1.0, 2.0, 3.0),
            Node("Categorical", *DIRICHLET_ITEMS[:2], DIRICHLET_ITEMS[0], domain=(0, 1, 2)),
        ),
    ],
)
def test_non_conjugate_pair_returns_refusal(prior, child):
    assert isinstance(SWAP_RULES[prior.family_name, child.family_name](PARENT, prior, child), Refusal)
