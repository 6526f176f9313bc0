"""Emits the routine that evaluates a circuit of sums of products. `table_layouts` describes its table.

A value is a mantissa in [1, 2) and a base-2 exponent that is itself a float. No weights can make it
underflow, and only the literals need an `exp`.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from planppl.codegen.abi import VECTOR_WIDTH, WORD_BYTES
from planppl.codegen.llvm.builder import (
    FLOAT64,
    INT64,
    VOID,
    LlvmValue,
    ModuleBuilder,
    Operand,
    StackVariable,
    call_intrinsic,
    fma,
    maximum,
    minimum,
    select,
)
from planppl.codegen.llvm.control_flow import emit_for_loop, emit_if, emit_switch
from planppl.codegen.llvm.instructions import ARITHMETIC_EMITTERS
from planppl.codegen.llvm.vector_math import EXPONENT_BIAS, MANTISSA_MASK
from planppl.ir.operations import Opcode
from planppl.routines.table_layouts import (
    CIRCUIT_HEADER_FIELDS,
    DECISION_FIELDS,
    ELEMENT_FIELDS,
    CircuitQuery,
)

EXPONENT_OF_ZERO = -1e300  # finite, since -inf - -inf is NaN
EXPONENT_ROUNDING_MAGIC = 2.0**52 + EXPONENT_BIAS  # adding it leaves a biased exponent in the low bits
# A decision with up to this many elements gets straight-line code. It trades code size for loop overhead.
MAX_UNROLLED_ELEMENTS = 2


class _Element(NamedTuple):
    """Hold the operands of one element of a decision."""

    prime: LlvmValue
    sub: LlvmValue
    parameter: LlvmValue  # points to its mantissa and its exponent
    term: LlvmValue  # points to the element's term in the decision's sum
    flow_total: LlvmValue  # points to the sum of its flows over the cases so far


type ElementLoop = Callable[[], Iterator[_Element]]  # each call emits one loop over a decision's elements


def _exp2_integer(exponent: LlvmValue) -> LlvmValue:
    """Return 2**`exponent` for an integer-valued `exponent` <= 0, or zero below the normal floats."""
    return ((maximum(exponent, -EXPONENT_BIAS) + EXPONENT_ROUNDING_MAGIC).bitcast() << 52).bitcast()


class _PassEmitter:
    """Emit the passes that answer `query` for `width` particles, in scratch memory from the heap.

    The nodes are numbered: the literals, the constant 1, then the decisions. Each has two scratch cells.
    """

    def __init__(
        self, table: LlvmValue, cells: LlvmValue, stride: LlvmValue, query: CircuitQuery, width: int
    ) -> None:
        self.builder = table.builder
        self.stride = stride
        self.query = query
        self.width = width
        header = [table[1 + i] for i in range(len(CIRCUIT_HEADER_FIELDS))]
        self.variable_count, self.decision_count, element_count = header
        self.true_node = self.variable_count * 2
        self.root = self.true_node + self.decision_count
        self.decision_words = table + (1 + len(CIRCUIT_HEADER_FIELDS))
        self.element_words = self.decision_words + self.decision_count * len(DECISION_FIELDS)
        node_cell_count = (self.root + 1) * 2
        cell_count = node_cell_count + (0 if query is CircuitQuery.LOG_MASS else element_count)
        byte_count = cell_count * (WORD_BYTES * width) + 63 & -64
        alignment = byte_count.coerce_operand(64)
        self.scratch = self.builder.emit_call("aligned_alloc", "*double", alignment, byte_count)
        self.terms = self.scratch + node_cell_count * width
        self.flow_totals = cells + (self.true_node + 1) * stride  # for `FLOWS`; `width` words per element

    def _locate_mantissa(self, node: LlvmValue) -> LlvmValue:
        return self.scratch + node * (2 * self.width)

    def _locate_exponent(self, node: LlvmValue) -> LlvmValue:
        return self._locate_mantissa(node) + self.width

    _locate_flow = _locate_mantissa  # the downward pass does not need the mantissas

    def _load_mantissa(self, node: LlvmValue) -> LlvmValue:
        return self._locate_mantissa(node).load(self.width)

    def _load_exponent(self, node: LlvmValue) -> LlvmValue:
        return self._locate_exponent(node).load(self.width)

    def _load_flow(self, node: LlvmValue) -> LlvmValue:
        return self._locate_flow(node).load(self.width)

    def _make_constant(self, value: float) -> LlvmValue:
        return self.builder.make_constant(value, FLOAT64, self.width)

    def _store_normalized(self, node: LlvmValue, mantissa: LlvmValue, exponent: LlvmValue) -> None:
        """Store `mantissa` * 2**`exponent` as the value of `node`, with its mantissa scaled into [1, 2)."""
        bits = mantissa.bitcast()
        self._locate_mantissa(node).store((bits & MANTISSA_MASK | EXPONENT_BIAS << 52).bitcast())
        self._locate_exponent(node).store(
            exponent + ((bits >> 52 | EXPONENT_BIAS + 52 << 52).bitcast() - EXPONENT_ROUNDING_MAGIC)
        )

    def _switch_on_element_count(self, decision: LlvmValue) -> Iterator[ElementLoop]:
        """Yield a loop over the elements of `decision` for each unrolled count, and then the general loop."""
        decision_words = self.decision_words + decision * len(DECISION_FIELDS)
        first_element, element_count = decision_words[0], decision_words[1]

        def load_element(i: Operand) -> _Element:
            words = self.element_words + (first_element + i) * len(ELEMENT_FIELDS)
            prime, sub, parameter = words[0], words[1], (words + 2).convert_to("*double")
            offset = (first_element + i) * self.width
            return _Element(prime, sub, parameter, self.terms + offset, self.flow_totals + offset)

        def emit_general_loop() -> Iterator[_Element]:
            with emit_for_loop(element_count) as i:
                yield load_element(i)

        for case in emit_switch(minimum(element_count - 1, MAX_UNROLLED_ELEMENTS), MAX_UNROLLED_ELEMENTS + 1):
            if case == MAX_UNROLLED_ELEMENTS:
                yield emit_general_loop
            else:
                yield partial(iter, [load_element(i) for i in range(case + 1)])

    def emit_upward_pass(self, cells: LlvmValue) -> None:
        """Evaluate each node from the literals' log-weights in `cells`, and store the log-mass in cell 0."""
        with emit_for_loop(self.true_node) as literal:
            log_weight = (cells + literal * self.stride).load(self.width)
            log2_weight = maximum(log_weight * (1 / math.log(2)), EXPONENT_OF_ZERO)
            exponent = call_intrinsic("floor", log2_weight)
            mantissa = ARITHMETIC_EMITTERS[Opcode.EXP]((log2_weight - exponent) * math.log(2))
            self._store_normalized(literal, mantissa, exponent)
        self._store_normalized(self.true_node, self._make_constant(1.0), self._make_constant(0.0))

        with emit_for_loop(self.decision_count) as decision:
            for iterate_elements in self._switch_on_element_count(decision):
                self._sum_elements(self.true_node + 1 + decision, iterate_elements)
        exponent = self._load_exponent(self.root)
        log_mass = fma(exponent, math.log(2), ARITHMETIC_EMITTERS[Opcode.LOG](self._load_mantissa(self.root)))
        cells.store(select(exponent > EXPONENT_OF_ZERO / 2, log_mass, -math.inf))

    def _sum_elements(self, node: LlvmValue, iterate_elements: ElementLoop) -> None:
        """Store the value of the decision `node`, and each element's term if a downward pass follows."""

        def compute_exponent(element: _Element) -> LlvmValue:
            return (
                self._load_exponent(element.prime) + element.parameter[1] + self._load_exponent(element.sub)
            )

        max_exponent = StackVariable(self._make_constant(-math.inf))
        total = StackVariable(self._make_constant(-0.0))
        for element in iterate_elements():
            max_exponent.value = maximum(max_exponent.value, compute_exponent(element))
        for element in iterate_elements():
            product = (
                self._load_mantissa(element.prime) * element.parameter[0] * self._load_mantissa(element.sub)
            )
            term = product * _exp2_integer(compute_exponent(element) - max_exponent.value)
            total.value += term
            if self.query is not CircuitQuery.LOG_MASS:
                element.term.store(term)
        self._store_normalized(node, total.value, max_exponent.value)

    def emit_downward_pass(self, cells: LlvmValue) -> None:
        """Propagate a flow from the root, and store the true fraction of variable i in cell 1 + i."""
        with emit_for_loop(self.root) as node:
            self._locate_flow(node).store(self._make_constant(0.0))
        if self.query is CircuitQuery.FLOWS:
            self._locate_flow(self.root).store((cells + self.true_node * self.stride).load(self.width))
        else:
            self._locate_flow(self.root).store(self._make_constant(1.0))
        with emit_for_loop(self.decision_count) as reverse_index:
            decision = self.decision_count - 1 - reverse_index
            flow = self._load_flow(self.root - reverse_index)
            random_cell = cells + self.decision_words[decision * len(DECISION_FIELDS) + 2] * self.stride
            with emit_if((flow > 0.0).reduce_any()):
                for iterate_elements in self._switch_on_element_count(decision):
                    self._distribute_flow(flow, random_cell, iterate_elements)
        with emit_for_loop(self.variable_count) as variable:
            false_flow, true_flow = (self._load_flow(variable * 2 + value) for value in (0, 1))
            cells[(variable + 1) * self.stride] = true_flow / (true_flow + false_flow)

    def _distribute_flow(
        self, flow: LlvmValue, random_cell: LlvmValue, iterate_elements: ElementLoop
    ) -> None:
        """Divide a decision's `flow` among its elements, or pass it all to one sampled by `random_cell`."""

        def add_flow(element: _Element, increment: LlvmValue) -> None:
            for child in element.prime, element.sub:
                self._locate_flow(child).store(self._load_flow(child) + increment)

        total = StackVariable(self._make_constant(-0.0))
        for element in iterate_elements():
            total.value += element.term.load(self.width)
        if self.query is not CircuitQuery.SAMPLE:
            scale = flow / total.value
            for element in iterate_elements():
                element_flow = scale * element.term.load(self.width)
                add_flow(element, element_flow)
                if self.query is CircuitQuery.FLOWS:
                    element.flow_total.store(element.flow_total.load(self.width) + element_flow)
        else:
            threshold = random_cell.load(self.width) * total.value
            cumulative = StackVariable(self._make_constant(0.0))
            for element in iterate_elements():
                was_below = cumulative.value < threshold
                cumulative.value += element.term.load(self.width)
                add_flow(element, select(was_below & (threshold <= cumulative.value), flow, 0.0))


def emit_module(module: ModuleBuilder, query: CircuitQuery) -> None:
    """Define the routine `evaluate_circuit` for `query`, with a scalar and a vector path."""
    builder = module.define_function("evaluate_circuit", "*i64", "*double", INT64, INT64)
    table, cells, stride, count = builder.parameters
    for width, is_selected in (1, count.eq(1)), (VECTOR_WIDTH, count.ne(1)):
        with emit_if(is_selected):
            emitter = _PassEmitter(table, cells, stride, query, width)
            with emit_for_loop(count, width) as i:
                with emit_if(emitter.scratch.eq(0)):  # out of memory: a NaN log-mass stops the run
                    cells[i] = builder.make_constant(math.nan, FLOAT64, width)
                with emit_if(emitter.scratch):
                    emitter.emit_upward_pass(cells + i)
                    if query is not CircuitQuery.LOG_MASS:
                        emitter.emit_downward_pass(cells + i)
            builder.emit_call("free", VOID, emitter.scratch)
