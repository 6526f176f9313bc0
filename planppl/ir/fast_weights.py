"""Builds the fast path of a varying log-weight, which is valid in a particle where its result is finite.

It merges logarithms and constants, fuses multiplications with additions, leaves out the special cases of
`exp` and `log`, and drops the faults that a finite result rules out. Any other particle falls back to the
original log-weight and faults.
"""

import math
from collections.abc import Collection, Sequence
from functools import reduce
from itertools import batched, filterfalse, zip_longest
from typing import NamedTuple

from planppl.ir.dataflow import IrNode, IrValue, is_literal, is_uniform, sort_topologically
from planppl.ir.operations import Opcode
from planppl.ir.simplifier import list_state_outputs
from planppl.ir.step import Step
lazy from planppl.ir import dataflow, ranges
lazy from planppl.ir.contraction import fuse_product, is_varying_operation
lazy from planppl.ir.rewriting import NodeSubstitution

# The largest factor to distribute over a sum, and the largest constant to move within one. A larger one could
# magnify the rounding of terms that cancel.
MAX_COEFFICIENT = 8
MAX_MOVED_CONSTANT = 100
# In nested nodes. It bounds the recursion of `_SumSplitter`.
MAX_REWRITE_DEPTH = 100
# A product of `MAX_FACTORS_PER_LOG` factors above `MIN_LOG_FACTOR` is never subnormal.
MAX_FACTORS_PER_LOG = 4
MIN_LOG_FACTOR = 1e-70
# In nodes. A larger weight has a fast path only if that saves logarithms: the fallback keeps its terms live.
MAX_WEIGHT_NODES = 150

_BOUNDED_OPCODES = frozendict({Opcode.EXP: Opcode.BOUNDED_EXP, Opcode.LOG: Opcode.BOUNDED_LOG})

type LogTerms = dict[IrValue, float]  # the sum of `coefficient * log(argument)`, keyed by argument


class FastWeight(NamedTuple):
    """Hold the fast path of a step. Where `is_valid`, no varying fault holds and `log_weight` is right."""

    is_valid: IrValue
    log_weight: IrValue
    entropy_power: IrValue  # that of the step's diagnostics, which may be inaccurate where not `is_valid`


class _Sum(NamedTuple):
    """Represent `remainder + constant + log_terms`, or else -inf where `is_impossible`."""

    remainder: IrValue
    constant: float = 0.0
    log_terms: frozendict[IrValue, float] = frozendict()
    is_impossible: IrValue = False


def _group_by_coefficient(terms: frozendict[IrValue, float]) -> dict[float, list[IrValue]]:
    groups: dict[float, list[IrValue]] = {}
    for argument, coefficient in terms.items():
        groups.setdefault(coefficient, []).append(argument)
    return groups


def _select_log_terms(condition: IrValue, if_true: _Sum, if_false: _Sum) -> frozendict[IrValue, float]:
    """Return terms in which both arms share each logarithm. An arm with fewer terms is padded with log(1)."""
    terms: LogTerms = {}
    true_groups, false_groups = map(_group_by_coefficient, (if_true.log_terms, if_false.log_terms))
    for coefficient in true_groups | false_groups:
        pairs = zip_longest(
            true_groups.get(coefficient, ()), false_groups.get(coefficient, ()), fillvalue=1.0
        )
        for true_argument, false_argument in pairs:
            argument = dataflow.select(condition, true_argument, false_argument)
            terms[argument] = terms.get(argument, 0.0) + coefficient
    return frozendict(terms)


def _is_uniform_branch(selection: IrNode) -> bool:
    """Return whether all particles take the same one of two varying arms, so that the other is skipped."""
    return list(map(is_uniform, selection.args)) == [True, False, False]


class _SumSplitter:
    """Separate the constants of a sum from its other terms, which keep their order.

    It separates the varying logarithms too if `extracts_logs`. `shared_nodes` are computed in any case, so
    they are not taken apart.
    """

    def __init__(self, shared_nodes: Collection[IrNode], extracts_logs: bool) -> None:
        self.shared_nodes = shared_nodes
        self.extracts_logs = extracts_logs
        self.extracted_logs: set[IrNode] = set()
        self._memo: dict[IrNode, _Sum] = {}

    def _match_operation(self, value: IrValue, opcode: Opcode) -> tuple[IrValue, ...]:
        """Return the operands of `value` if it is a varying `opcode` that is not shared, else ()."""
        is_match = is_varying_operation(value, opcode) and value not in self.shared_nodes
        return value.args if is_match and isinstance(value, IrNode) else ()

    def add_values(self, left: IrValue, right: IrValue) -> IrValue:
        """Return `left + right`, in fewer operations if they are products or selects on one condition."""
        if is_literal(left, 0) or is_literal(right, 0):
            return dataflow.add(left, right)
        for product, addend in (right, left), (left, right):
            if self._match_operation(product, Opcode.MUL):
                return fuse_product(product, addend)
        left_args, right_args = (self._match_operation(value, Opcode.SELECT) for value in (left, right))
        if left_args and right_args and left_args[0] is right_args[0]:
            return dataflow.select(
                left_args[0], *map(dataflow.add, left_args[1:], right_args[1:], strict=True)
            )
        if negated_args := self._match_operation(right, Opcode.NEG):
            return dataflow.sub(left, negated_args[0])
        return dataflow.add(left, right)

    def add_constant(self, total: _Sum) -> IrValue:
        """Return the remainder plus the constant of `total`. The first of a chain of products absorbs it."""
        args = self._match_operation(total.remainder, Opcode.FMA)
        if args and total.constant and self._match_operation(args[2], Opcode.MUL):
            assert isinstance(total.remainder, IrNode)
            new_args = (*args[:2], fuse_product(args[2], total.constant))
            return total.remainder.builder.intern_node(Opcode.FMA, new_args, None, False, False)
        return self.add_values(total.remainder, total.constant)

    def _scale_sum(self, total: _Sum, factor: float) -> _Sum:
        remainder, remainder_factor = total.remainder, factor
        args = self._match_operation(remainder, Opcode.MUL)
        if args and not isinstance(args[1], IrNode) and factor == -1:
            remainder, remainder_factor = args[0], -args[1]
        terms = frozendict({argument: factor * weight for argument, weight in total.log_terms.items()})
        scaled = dataflow.mul(remainder, remainder_factor)
        return _Sum(scaled, factor * total.constant, terms, total.is_impossible)

    def split_value(self, value: IrValue, depth: int = 0, is_negated: bool = False) -> _Sum:
        """Return a sum that equals `value` where it is finite. If `is_negated`, it is never impossible."""
        if not isinstance(value, IrNode):
            if value == -math.inf and not is_negated:
                return _Sum(0.0, is_impossible=True)
            return _Sum(0.0, value) if abs(value) <= MAX_MOVED_CONSTANT else _Sum(value)
        if value.is_uniform or value in self.shared_nodes or depth > MAX_REWRITE_DEPTH:
            return _Sum(value)
        if value not in self._memo:
            self._memo[value] = self._split_node(value, depth + 1)
        total = self._memo[value]
        return _Sum(value) if is_negated and total.is_impossible is not False else total

    def _split_node(self, node: IrNode, depth: int) -> _Sum:
        opcode, args = node.opcode, node.args
        if opcode is Opcode.LOG and self.extracts_logs:
            self.extracted_logs.add(node)
            return _Sum(0.0, log_terms=frozendict({args[0]: 1.0}))
        if opcode is Opcode.MAX and is_literal(args[1], -math.inf):
            return self.split_value(args[0], depth)
        if opcode is Opcode.NEG or opcode is Opcode.MUL:
            factor = -1.0 if opcode is Opcode.NEG else args[1]
            if not isinstance(factor, IrNode) and abs(factor) <= MAX_COEFFICIENT:
                return self._scale_sum(self.split_value(args[0], depth, is_negated=factor < 0), factor)
        if opcode is Opcode.ADD or opcode is Opcode.SUB:
            left = self.split_value(args[0], depth)
            right = self.split_value(args[1], depth, is_negated=opcode is Opcode.SUB)
            if opcode is Opcode.SUB:
                right = self._scale_sum(right, -1.0)
            terms = dict(left.log_terms)
            for argument, coefficient in right.log_terms.items():
                terms[argument] = terms.get(argument, 0.0) + coefficient
            remainder = self.add_values(left.remainder, right.remainder)
            is_impossible = dataflow.or_(left.is_impossible, right.is_impossible)
            return _Sum(remainder, left.constant + right.constant, frozendict(terms), is_impossible)
        if opcode is Opcode.SELECT and not _is_uniform_branch(node):
            if_true, if_false = self.split_value(args[1], depth), self.split_value(args[2], depth)
            remainder = dataflow.select(args[0], self.add_constant(if_true), self.add_constant(if_false))
            is_impossible = dataflow.select(args[0], if_true.is_impossible, if_false.is_impossible)
            return _Sum(remainder, 0.0, _select_log_terms(args[0], if_true, if_false), is_impossible)
        return _Sum(node)


def _group_factors(total: _Sum) -> list[tuple[float, Sequence[IrValue]]]:
    """Return the coefficient of each logarithm of `total`, and the factors of its argument."""
    return [
        (coefficient, factors)
        for coefficient, arguments in _group_by_coefficient(total.log_terms).items()
        for factors in batched(arguments, MAX_FACTORS_PER_LOG, strict=False)
    ]


def _is_shifted_exponential(node: IrNode) -> bool:
    """Return whether `node` is a term of `log_sum_exp`, whose argument is often far below zero."""
    argument = node.args[0]
    if node.opcode is not Opcode.EXP or not isinstance(argument, IrNode) or argument.opcode is not Opcode.SUB:
        return False
    return isinstance(shift := argument.args[1], IrNode) and shift.opcode is Opcode.MAX


def _find_nan_absorbing_operands(nodes: Sequence[IrNode]) -> list[IrValue]:
    """Return the operands of `nodes` in which a NaN could change a result that it does not make NaN."""
    return [
        *(node.args[:1] if node.opcode is Opcode.SELECT else node.args)
        for node in nodes
        if node.opcode not in ranges.NAN_PROPAGATING_OPCODES
    ]


def _drop_special_cases(
    total: IrValue, conditions: Sequence[IrValue], known: ranges.Ranges, shared_nodes: Collection[IrNode]
) -> tuple[NodeSubstitution, list[IrValue]]:
    """Return the substitution of bounded functions in `total`, and `conditions` simplified if it is finite.

    `known` has further ranges that may be assumed.
    """
    nodes = sort_topologically([total], include_uniform=False)
    ranges.narrow_range(known, total, ranges.FINITE)
    ranges.propagate_to_operands(known, nodes)
    candidates = [
        node
        for node in nodes
        if node.opcode in _BOUNDED_OPCODES and node not in shared_nodes and not _is_shifted_exponential(node)
    ]
    for node in candidates:
        if node.opcode is Opcode.EXP and node in known:
            ranges.narrow_range(known, node, ranges.POSITIVE)
            ranges.narrow_range(known, node.args[0], ranges.FINITE)
    ranges.propagate_to_operands(known, nodes)
    outcomes = ranges.decide_comparisons(known, sort_topologically(conditions, include_uniform=False))
    kept_nodes: dict[IrValue, IrValue] = {node: node for node in shared_nodes if not node.is_boolean}
    conditions = NodeSubstitution({**kept_nodes, **outcomes}).rewrite_values(conditions)

    # A NaN in a node of `known` always reaches `total`. In any other, it must have no other effect.
    absorbed = set(sort_topologically([*conditions, *_find_nan_absorbing_operands(nodes)], False))
    substitution = NodeSubstitution()
    for node in candidates:
        if node in known or node not in absorbed:
            args = tuple(substitution.rewrite_values(node.args))
            substitution[node] = node.builder.intern_node(
                _BOUNDED_OPCODES[node.opcode], args, None, False, False
            )
    return substitution, conditions


def build_fast_weight(step: Step) -> FastWeight | None:
    """Return the fast path of the simplified `step`, or None if it would not pay off."""
    if is_uniform(step.log_weight):
        return None
    entropy_power = step.diagnostics.entropy_power if step.diagnostics else 1.0
    nodes = sort_topologically([step.log_weight, *step.faults, entropy_power], include_uniform=False)
    calls_and_loops = [
        node for node in nodes if node.opcode in (Opcode.CALL, Opcode.LOOP)
    ]  # never duplicated
    shared_nodes = set(
        sort_topologically([*list_state_outputs(step), *calls_and_loops], include_uniform=False)
    )
    splitter = _SumSplitter(shared_nodes, extracts_logs=True)
    split = splitter.split_value(step.log_weight)
    if len(_group_factors(split)) >= len(splitter.extracted_logs):
        if len(sort_topologically([step.log_weight], False, shared_nodes)) > MAX_WEIGHT_NODES:
            return None
        split = _SumSplitter(shared_nodes, extracts_logs=False).split_value(step.log_weight)

    total = splitter.add_constant(split)
    known: ranges.Ranges = {}
    factor_checks: list[IrValue] = []
    for coefficient, factors in _group_factors(split):
        # A coefficient of zero is not folded, so that the NaN of an invalid factor remains.
        term = dataflow.apply_operation(Opcode.MUL, dataflow.log(reduce(dataflow.mul, factors)), coefficient)
        total = splitter.add_values(total, term)
        if len(factors) > 1:  # a NaN factor escapes this check, but not the one of `total`
            factor_checks.append(reduce(dataflow.minimum, factors) > MIN_LOG_FACTOR)
            for factor in factors:
                ranges.narrow_range(known, factor, ranges.Range(MIN_LOG_FACTOR, math.inf))
    if is_uniform(total):
        return None
    has_no_fault = dataflow.not_(dataflow.or_(*filterfalse(is_uniform, step.faults)))
    substitution, (has_no_fault, is_impossible) = _drop_special_cases(
        total, [has_no_fault, split.is_impossible], known, shared_nodes
    )
    total, entropy_power, is_impossible, *conditions = substitution.rewrite_values(
        [total, entropy_power, is_impossible, has_no_fault, *factor_checks]
    )
    is_valid = dataflow.and_(*conditions, dataflow.absolute(total) < math.inf)
    return FastWeight(is_valid, dataflow.select(is_impossible, -math.inf, total), entropy_power)
