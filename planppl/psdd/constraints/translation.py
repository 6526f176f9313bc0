"""Translation of a `Formula` to a BDD.

Each IR node becomes a set of cases: each value that it can take, with the BDD of the states in which it takes
that value. A comparison of linear sums has a faster translation, by dynamic programming over partial sums.
"""

import heapq
import math
from collections.abc import Callable, Generator, Sequence
from itertools import product, starmap

from oxidd.bdd import BDDFunction

from planppl.diagnostics import make_error
from planppl.ir.dataflow import IrNode, IrValue, as_boolean, sort_topologically
from planppl.ir.operations import OPERATIONS, Opcode
from planppl.psdd.circuits.bdd import BddManager
from planppl.psdd.formula import Formula
from planppl.psdd.trampoline import run_trampolined

type ValueCases = dict[float, BDDFunction]  # the BDDs are satisfiable and partition the states
type LinearTerm = tuple[float, ValueCases]  # a coefficient and the value that it multiplies

MAX_ARITHMETIC_CASES = 2_000_000  # per formula; bounds the translation time
MAX_VALUES_PER_NODE = 128  # in `find_possible_values`, whose time per node is quadratic in this

# Multiples of 1 / FIXED_POINT_SCALE add exactly, in any order, while their sum is below MAX_EXACT_SUM.
FIXED_POINT_SCALE = 1024.0
MAX_EXACT_SUM = 2.0**40

_OPERAND_SIGNS = frozendict({Opcode.ADD: (1, 1), Opcode.SUB: (1, -1), Opcode.NEG: (-1,)})


def translate_formula(formula: Formula, manager: BddManager) -> BDDFunction:
    """Return the BDD, in `manager`, of the states in which `formula.root` is true or non-zero."""
    cases = run_trampolined(_Translator(formula, manager).translate_node, as_boolean(formula.root))
    return cases.get(True, manager.false)


def find_possible_values(formula: Formula, max_count: int) -> list[float]:
    """Return a sorted superset of the values of `formula.root`.

    Return an empty list if that superset has more than `max_count` values or contains NaN.
    """
    node_values: dict[IrValue, set[float]] = {bit: {False, True} for bit in formula.bits}

    def get_values(value: IrValue) -> set[float]:
        return node_values[value] if isinstance(value, IrNode) else {value}

    for node in sort_topologically([formula.root]):
        if node.is_boolean:
            node_values[node] = {False, True}
            continue
        operand_tuples = product(*map(get_values, node.args))
        node_values[node] = set(starmap(OPERATIONS[node.opcode].fold_constants, operand_tuples))
        if len(node_values[node]) > MAX_VALUES_PER_NODE:
            return []
    values = get_values(formula.root)
    return sorted(values) if len(values) <= max_count and not any(map(_is_nan, values)) else []


def _is_nan(value: float) -> bool:
    return value != value  # `math.isnan` overflows on a large integer


def _flatten_operands(node: IrNode) -> list[IrValue]:
    """Return the distinct leaves of the tree of nodes under `node` that have its opcode."""
    leaves = []
    visited = set()
    stack = list(node.args)
    while stack:
        operand = stack.pop()
        if operand not in visited:
            visited.add(operand)
            if isinstance(operand, IrNode) and operand.opcode == node.opcode:
                stack += operand.args
            else:
                leaves.append(operand)
    return leaves


def _expand_difference(left: IrValue, right: IrValue) -> list[tuple[float, IrValue]]:
    """Return `left - right` as (coefficient, value) terms, with sums, differences and negations expanded."""
    terms: list[tuple[float, IrValue]] = []
    coefficients: dict[IrNode, float] = {}
    # The newest node is expanded first, so a node's coefficient is final when it leaves the heap.
    heap: list[tuple[int, IrNode]] = []

    def add_term(coefficient: float, value: IrValue) -> None:
        if not isinstance(value, IrNode):
            terms.append((coefficient, value))
            return
        if value not in coefficients:
            heapq.heappush(heap, (-value.creation_index, value))
        coefficients[value] = coefficients.get(value, 0.0) + coefficient

    add_term(1.0, left)
    add_term(-1.0, right)
    while heap:
        _, node = heapq.heappop(heap)
        signs = _OPERAND_SIGNS.get(node.opcode)
        if signs is None:
            terms.append((coefficients[node], node))
            continue
        for sign, operand in zip(signs, node.args, strict=True):
            add_term(sign * coefficients[node], operand)
    return terms


def _is_exact_sum(terms: Sequence[LinearTerm]) -> bool:
    """Return whether `terms` add without rounding error, so that they may be reordered."""
    magnitude = sum(max(abs(coefficient), 1) * max(map(abs, cases)) for coefficient, cases in terms)
    return magnitude < MAX_EXACT_SUM and all(
        value * FIXED_POINT_SCALE % 1 == 0 for _, cases in terms for value in cases
    )


class _Translator:
    """The state of one formula's translation. `translate_node` runs under `run_trampolined`."""

    def __init__(self, formula: Formula, manager: BddManager) -> None:
        self.manager = manager
        self.bit_bdds = dict(zip(formula.bits, manager.variable_bdds, strict=True))
        self.case_count = 0

    def translate_node(self, node: IrValue) -> Generator[IrValue, ValueCases, ValueCases]:
        """Return the cases of `node`, yielding each operand to receive its cases."""
        manager = self.manager
        if not isinstance(node, IrNode):
            return {node: manager.true}
        if node in self.bit_bdds:
            return self.make_boolean_cases(self.bit_bdds[node])
        if node.opcode not in OPERATIONS:
            raise make_error("bad-constraint", "a constraint may depend only on its bits and on constants")
        if node.opcode in (Opcode.AND, Opcode.OR):
            operand_bdds = []
            for operand in _flatten_operands(node):
                operand_bdds.append((yield operand).get(True, manager.false))
            combine = manager.build_conjunction if node.opcode == Opcode.AND else manager.build_disjunction
            return self.make_boolean_cases(combine(operand_bdds))
        if node.opcode in (Opcode.LT, Opcode.LE, Opcode.EQ):
            terms = []
            for coefficient, value in _expand_difference(*node.args):
                terms.append((coefficient, (yield value)))
            if _is_exact_sum(terms):
                compare = OPERATIONS[node.opcode].fold_constants
                return self.make_boolean_cases(self.translate_linear_comparison(terms, compare))
        operands = []
        for operand in node.args:
            operands.append((yield operand))
        if node.opcode == Opcode.SELECT:
            return self.translate_select(*operands)
        return self.translate_operation(OPERATIONS[node.opcode].fold_constants, operands)

    def record_cases(self, case_count: int) -> None:
        """Add `case_count` to the formula's total, and raise above `MAX_ARITHMETIC_CASES`."""
        self.case_count += case_count
        if self.case_count > MAX_ARITHMETIC_CASES:
            message = (
                f"the constraint's arithmetic exceeds the limit of {MAX_ARITHMETIC_CASES:,} cases; "
                "sums of small integers need the fewest"
            )
            raise make_error("too-large", message)

    def make_boolean_cases(self, function: BDDFunction) -> ValueCases:
        """Return the cases of the Boolean that is true in the models of `function`."""
        cases: ValueCases = {True: function, False: ~function}
        return {value: guard for value, guard in cases.items() if guard != self.manager.false}

    def add_case(self, cases: ValueCases, value: float, guard: BDDFunction) -> None:
        """Record in `cases` that the result is `value` in the models of `guard`."""
        if guard != self.manager.false:
            value = math.nan if _is_nan(value) else value  # one object, so that all NaNs are one key
            cases[value] = cases[value] | guard if value in cases else guard

    def translate_select(
        self, condition: ValueCases, if_true: ValueCases, if_false: ValueCases
    ) -> ValueCases:
        """Return the cases of `if_true if condition else if_false`."""
        self.record_cases(len(if_true) + len(if_false))
        cases: ValueCases = {}
        for is_true, condition_guard in condition.items():
            for value, guard in (if_true if is_true else if_false).items():
                self.add_case(cases, value, condition_guard & guard)
        return cases

    def translate_operation(self, evaluate: Callable[..., float], operands: list[ValueCases]) -> ValueCases:
        """Return the cases of `evaluate` applied to `operands`, of which there are one or two."""
        self.record_cases(math.prod(map(len, operands)))
        cases: ValueCases = {}
        for combination in product(*(operand.items() for operand in operands)):
            values, guards = zip(*combination, strict=True)
            self.add_case(cases, evaluate(*values), guards[0] & guards[-1])
        self.manager.collect_garbage()
        return cases

    def translate_linear_comparison(
        self, terms: Sequence[LinearTerm], compare: Callable[..., float]
    ) -> BDDFunction:
        """Return the BDD of `compare(sum of terms, 0)`.

        A forward pass adds the terms in variable order, and keeps the partial sums that do not yet decide
        the comparison. A backward pass builds a BDD for each of those.
        """
        manager = self.manager

        def get_sort_key(term: LinearTerm) -> tuple[bool, int]:
            _, cases = term
            return len(cases) > 1, min(map(manager.get_level, cases.values()))  # constants come first

        scaled_terms = [
            [(coefficient * value, guard) for value, guard in cases.items()]
            for coefficient, cases in sorted(terms, key=get_sort_key)
        ]
        term_minima = [min(value for value, _ in term) for term in scaled_terms]
        term_maxima = [max(value for value, _ in term) for term in scaled_terms]
        remaining_min, remaining_max = math.fsum(term_minima), math.fsum(term_maxima)
        undecided_sums = {0.0}
        stages = []
        for term, term_min, term_max in zip(scaled_terms, term_minima, term_maxima, strict=True):
            self.record_cases(len(undecided_sums) * len(term))
            remaining_min -= term_min
            remaining_max -= term_max
            next_sums = {partial_sum + value for partial_sum in undecided_sums for value, _ in term}
            outcomes = {
                total: compare(total + remaining_min, 0)
                for total in next_sums
                if total + remaining_min > 0 or total + remaining_max < 0 or remaining_min == remaining_max
            }
            stages.append((undecided_sums, term, outcomes))
            undecided_sums = next_sums.difference(outcomes)

        next_bdds: dict[float, BDDFunction] = {}  # the comparison's BDD, by the sum that includes `term`
        for undecided_sums, term, outcomes in reversed(stages):
            for total, is_true in outcomes.items():
                next_bdds[total] = manager.true if is_true else manager.false
            (first_value, _), *other_cases = term
            bdds = {}
            for partial_sum in undecided_sums:
                bdd = next_bdds[partial_sum + first_value]
                for value, guard in other_cases:
                    bdd = guard.ite(next_bdds[partial_sum + value], bdd)
                bdds[partial_sum] = bdd
            next_bdds = bdds
        return next_bdds[0.0]
