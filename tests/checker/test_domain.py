"""The order and the join of the abstract domain, and a program that reaches each of its classes."""

from itertools import combinations, product

import pytest

import planppl
from planppl.checker import analysis_passes
from planppl.checker.domain.scalar_join import ScalarJoiner
from planppl.ir.dataflow import IrNode
from planppl.ir.operations import Opcode
from planppl.symbolic.abstract_values import TopD, TopE, UnkC, UnkD, UnkE, join_tops
from planppl.symbolic.expressions import build_expression, make_variable_reference
from planppl.symbolic.nodes import Node
from planppl.symbolic.normalization.shapes import ShapeExtractor, ShapeInstantiator
from planppl.symbolic.psdd_nodes import UnloadedPsddNode
from planppl.symbolic.substitution import Substitution
from planppl.tracer.core.errors import AnalysisAborted
from planppl.tracer.core.trace import Trace
from planppl.tracer.operations.psdd_variables import get_bit


def run_analysis(source, engine="ssi"):
    return planppl.loads(source)._loaded.create_verdict(None, engine, None).analysis


class Domain:
    """A trace of the checker with the Gaussian variables `x` and `y`, and some expressions over them."""

    def __init__(self):
        analysis = run_analysis("def model():\n    return 0\n")
        self.trace = Trace(analysis.bytecode, analysis.settings, analysis)
        self.x, self.y = (self.trace.graph.add_node(Node("Gaussian", 0.0, 1.0), frozenset()) for _ in "xy")
        x, y = make_variable_reference(self.x), make_variable_reference(self.y)
        self.exponential = build_expression(Opcode.EXP, x)
        self.product = build_expression(Opcode.MUL, x, y)
        self.expressions = [x, build_expression(Opcode.ADD, x, y), self.exponential, self.product, UnkE([y])]

    def join_scalars(self, left, right):
        joiner = ScalarJoiner(self.trace)
        if (joined := joiner.join_structurally(left, right)) is not None:
            return joined
        return joiner.join_as_choice([left, right], lambda variables: variables)

    def extract_shape(self, scalar):
        """Return the shape of `scalar`, with a new slot for each use of an unknown constant."""
        extractor = ShapeExtractor(self.trace.graph)
        return extractor.extract_scalar(scalar, lambda number: extractor.allocate_slot(number, False))


@pytest.fixture
def domain():
    return Domain()


def test_join_of_different_literals_is_unkc(domain):
    assert domain.join_scalars(1.0, 1.0) == 1.0
    assert isinstance(domain.join_scalars(1.0, 2.0).immediate, UnkC)


def test_unkc_has_an_identity(domain):
    first, second = domain.trace.make_unknown(), domain.trace.make_unknown()
    assert first is not second
    assert first + second is second + first


def test_join_of_different_nonlinear_expressions_is_unke_over_all_variables(domain):
    joined = domain.join_scalars(domain.exponential, domain.product)
    assert isinstance(joined, UnkE)
    assert list(joined.variables) == [domain.x, domain.y]


def test_join_is_idempotent(domain):
    for expression in domain.expressions:
        actual = domain.extract_shape(domain.join_scalars(expression, expression))
        assert actual == domain.extract_shape(expression)


def test_join_is_commutative(domain):
    for left, right in combinations(domain.expressions, 2):
        actual = domain.extract_shape(domain.join_scalars(left, right))
        assert actual == domain.extract_shape(domain.join_scalars(right, left))


def test_join_is_an_upper_bound(domain):
    for operands in combinations(domain.expressions, 2):
        joined = domain.join_scalars(*operands)
        for operand in operands:
            actual = domain.extract_shape(domain.join_scalars(joined, operand))
            assert actual == domain.extract_shape(joined)


def test_unke_is_above_its_variables_and_nonlinear_expressions_over_them(domain):
    upper_bound = UnkE(map(make_variable_reference, (domain.x, domain.y)))
    for expression in make_variable_reference(domain.x), domain.exponential, domain.product:
        actual = domain.extract_shape(domain.join_scalars(upper_bound, expression))
        assert actual == domain.extract_shape(upper_bound)


def test_unke_becomes_a_number_once_all_its_variables_are_sampled(domain):
    expression = UnkE(map(make_variable_reference, (domain.x, domain.y)))
    remainder = Substitution({domain.x: domain.trace.make_unknown()})(expression)
    assert isinstance(remainder, UnkE) and list(remainder.variables) == [domain.y]
    assert isinstance(Substitution({domain.y: domain.trace.make_unknown()})(remainder), IrNode)


def test_unke_is_preserved_across_a_step_boundary(domain):
    extractor = ShapeExtractor(domain.trace.graph)
    shape = extractor.extract_scalar(UnkE([domain.product]), extractor.store_keeping_literals)
    instantiator = ShapeInstantiator(domain.trace.builder, extractor.extract_variables())
    assert isinstance(instantiator.instantiate_scalar(shape), UnkE)


def test_join_tops_returns_the_greater_element():
    chain = [None, TopD(0), TopE(0)]
    for old, new in product(chain, chain[1:]):
        assert join_tops(old, new) is max(old, new, key=chain.index)


@pytest.mark.parametrize(
    ("expected_class", "body"),
    [
        (UnkC, "return array(data)"),
        (UnkE, "bits = sample(load_psdd('absent.json'))\n    return sum(bits)"),
        (UnkE, "x = sample(Gaussian(0, 1))\n    for y in data:\n        x = sin(x)\n    return x"),
        (UnkD, "x = sample(Gaussian(0, 1))\n    return sample(Gaussian(x, 1))"),
        (UnloadedPsddNode, "return sample(load_psdd('absent.json'))"),
    ],
)
def test_program_constructs_class(expected_class, body, monkeypatch):
    constructed_classes, initialize = set(), expected_class.__init__

    def record_class(instance, *args, **keywords):
        constructed_classes.add(type(instance))
        if initialize is not object.__init__:
            initialize(instance, *args, **keywords)

    monkeypatch.setattr(expected_class, "__init__", record_class)
    assert run_analysis(f"def model(data):\n    {body}\n").top is None
    assert expected_class in constructed_classes


# The width of `data` is unknown, so the sample of `k` is forced in an imprecise state. `z` is never a parent.
IMPRECISE_PROGRAM = """
def model(data):
    x:symbolic = sample(Gaussian(0, 1))
    z:symbolic = sample(Gaussian(0, 1))
    observe(Gaussian(x, 1), 0)
    k = sample(Categorical(data))
    observe(Gaussian(k, 1), 0)
"""


def test_topd_leaves_only_parents_unproved():
    analysis = run_analysis(IMPRECISE_PROGRAM, "ds")
    assert isinstance(analysis.top, TopD)
    assert [analysis.bytecode.sites[site].name for site in analysis.unproved_sites] == ["x"]


def test_tope_leaves_every_annotation_unproved(monkeypatch):
    monkeypatch.setattr(analysis_passes, "MAX_ANALYSIS_WORK", 10)
    analysis = run_analysis(IMPRECISE_PROGRAM)
    assert isinstance(analysis.top, TopE)
    assert [analysis.bytecode.sites[site].name for site in analysis.unproved_sites] == ["x", "z"]


def test_bit_of_unke_is_tope(domain):
    with pytest.raises(AnalysisAborted) as abort:
        get_bit(domain.trace, UnkE([domain.product]), 0)
    assert isinstance(abort.value.top, TopE)
