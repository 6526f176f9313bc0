"""Emits the routines that follow complete rows through a deterministic circuit, as bit sets of rows.

The first five arguments of each are the circuit: its node count, the index of its constant true, and the
arrays `offsets`, `primes` and `subs` of `psdd.circuits.circuit`. `psdd.circuits.flows` and
`psdd.circuits.flow_matrix` call the routines, and have the NumPy equivalents.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from planppl.codegen.llvm.builder import (
    FLOAT64,
    INT64,
    LlvmValue,
    ModuleBuilder,
    StackVariable,
    call_intrinsic,
    maximum,
)
from planppl.codegen.llvm.control_flow import emit_for_loop, emit_if, emit_while_loop
from planppl.routines.table_layouts import FLOW_BLOCK_WORDS


class _CircuitFunction:
    """Emit the function `name`. `parameters` has those of `parameter_types`, which follow the circuit."""

    def __init__(self, module: ModuleBuilder, name: str, *parameter_types: str) -> None:
        self.builder = module.define_function(name, INT64, INT64, "*i64", "*i64", "*i64", *parameter_types)
        self.node_count, self.true_node, self.offsets, self.primes, self.subs = self.builder.parameters[:5]
        self.parameters = self.builder.parameters[5:]

    @contextmanager
    def loop_over_decisions(self, is_downward: bool = False) -> Iterator[LlvmValue]:
        with emit_for_loop(self.node_count, start=self.true_node + 1) as node:
            yield self.node_count + self.true_node - node if is_downward else node

    @contextmanager
    def loop_over_elements(self, node: LlvmValue) -> Iterator[LlvmValue]:
        with emit_for_loop(self.offsets[node + 1], start=self.offsets[node]) as element:
            yield element

    def sum_elements(self, node: LlvmValue, values: LlvmValue, stride: LlvmValue) -> LlvmValue:
        """Return the sum of `values`[element * `stride`] over the elements of `node`."""
        total = self.builder.allocate_variable(0.0, FLOAT64)
        with self.loop_over_elements(node) as element:
            total.value += values[element * stride]
        return total.value

    @contextmanager
    def loop_over_flows(self) -> Iterator[tuple[LlvmValue, LlvmValue, LlvmValue]]:
        """Yield an element, a row index and a non-empty bit set of the 64 rows from it that flow through.

        The first three `parameters` are the literals' bit sets, of shape (blocks, literals,
        `FLOW_BLOCK_WORDS`), the number of blocks, and `FLOW_BLOCK_WORDS` + 1 zero words for each node.
        """
        literals, block_count, satisfied = self.parameters[:3]
        flows = satisfied + self.node_count * FLOW_BLOCK_WORDS
        root = self.node_count - 1
        with emit_for_loop(block_count) as block:
            self._find_satisfying_rows(literals + block * self.true_node * FLOW_BLOCK_WORDS, satisfied)
            with emit_for_loop(self.builder.make_constant(FLOW_BLOCK_WORDS, INT64)) as word:
                flows[root] = satisfied[root * FLOW_BLOCK_WORDS + word]
                with emit_if(flows[root]), self.loop_over_decisions(is_downward=True) as node:
                    node_flow = flows[node]
                    with emit_if(node_flow), self.loop_over_elements(node) as element:
                        flows[node] = 0
                        prime, sub = self.primes[element], self.subs[element]
                        flow = node_flow & satisfied[prime * FLOW_BLOCK_WORDS + word]
                        flow &= satisfied[sub * FLOW_BLOCK_WORDS + word]
                        with emit_if(flow):
                            flows[prime] |= flow
                            flows[sub] |= flow
                            yield element, (block * FLOW_BLOCK_WORDS + word) * 64, flow

    def _find_satisfying_rows(self, literals: LlvmValue, satisfied: LlvmValue) -> None:
        def locate_rows(node: LlvmValue) -> LlvmValue:
            return satisfied + node * FLOW_BLOCK_WORDS

        with emit_for_loop(self.true_node) as literal:
            locate_rows(literal).store((literals + literal * FLOW_BLOCK_WORDS).load(FLOW_BLOCK_WORDS))
        locate_rows(self.true_node).store(self.builder.make_constant(-1, INT64, FLOW_BLOCK_WORDS))
        with self.loop_over_decisions() as node:
            rows = self.builder.allocate_variable(0, INT64, FLOW_BLOCK_WORDS)
            with self.loop_over_elements(node) as element:
                prime_rows = locate_rows(self.primes[element]).load(FLOW_BLOCK_WORDS)
                rows.value |= prime_rows & locate_rows(self.subs[element]).load(FLOW_BLOCK_WORDS)
            locate_rows(node).store(rows.value)


@contextmanager
def _loop_over_set_bits(word: LlvmValue) -> Iterator[LlvmValue]:
    remaining = StackVariable(word)
    with emit_while_loop(word.builder, lambda: remaining.value):
        bits = remaining.value
        yield call_intrinsic("ctpop", ~bits & bits - 1)
        remaining.value = bits & bits - 1


def _define_row_functions(module: ModuleBuilder) -> None:
    row_types = "*i64", INT64, "*i64"
    # It adds each element's value to the total of each row that flows through it.
    function = _CircuitFunction(module, "sum_row_flows", *row_types, "*double", "*double", "*double")
    element_values, totals, root_values = function.parameters[3:]
    with function.loop_over_flows() as (element, first_row, flow):
        value = element_values[element]
        with emit_if(element >= function.offsets[function.node_count - 1]), _loop_over_set_bits(flow) as bit:
            root_values[first_row + bit] = 0.0  # the row is in the support
        with emit_if(value.ne(0.0)), _loop_over_set_bits(flow) as bit:
            totals[first_row + bit] += value

    function = _CircuitFunction(module, "count_element_rows", *row_types, "*i64")
    with function.loop_over_flows() as (element, _, flow):
        function.parameters[3][element] += call_intrinsic("ctpop", flow)

    # It writes the rows of each element from its cursor on, unless the cursor is negative.
    function = _CircuitFunction(module, "list_element_rows", *row_types, "*i64", "*i32")
    cursors, row_indices = function.parameters[3:]
    with function.loop_over_flows() as (element, first_row, flow), emit_if(cursors[element] >= 0):
        cursor = StackVariable(cursors[element])
        with _loop_over_set_bits(flow) as bit:
            row_indices[cursor.value] = first_row + bit
            cursor.value += 1
        cursors[element] = cursor.value


def _define_count_completion(module: ModuleBuilder) -> None:
    """Define the downward pass of `FlowMatrix`, which fills in the flow counts of the default elements.

    The arguments are each node's default element, the number of cases, and the counts of the elements and of
    the nodes. Both are indexed last by case.
    """
    function = _CircuitFunction(module, "complete_default_counts", "*i64", INT64, "*double", "*double")
    defaults, case_count, counts, flows = function.parameters
    with function.loop_over_decisions(is_downward=True) as node, emit_for_loop(case_count) as case:
        remainder = flows[node * case_count + case] - function.sum_elements(node, counts + case, case_count)
        counts[defaults[node] * case_count + case] = maximum(remainder, 0.0)
        with function.loop_over_elements(node) as element:
            for child in function.primes[element], function.subs[element]:
                flows[child * case_count + case] += counts[element * case_count + case]


def _define_score_subtraction(module: ModuleBuilder) -> None:
    """Define the upward pass of `FlowMatrix`, which turns log θ into the gain over the default element.

    The arguments are as in the downward pass. A node's score is that of following the defaults from it.
    """
    function = _CircuitFunction(module, "subtract_default_scores", "*i64", INT64, "*double", "*double")
    defaults, case_count, scores, node_scores = function.parameters
    with function.loop_over_decisions() as node, emit_for_loop(case_count) as case:

        def compute_total(element: LlvmValue) -> LlvmValue:
            prime, sub = (
                children[element] * case_count + case for children in (function.primes, function.subs)
            )
            return scores[element * case_count + case] + node_scores[prime] + node_scores[sub]

        node_score = compute_total(defaults[node])
        node_scores[node * case_count + case] = node_score
        with function.loop_over_elements(node) as element:
            scores[element * case_count + case] = compute_total(element) - node_score


def _define_normalization(module: ModuleBuilder) -> None:
    """Define the routine that divides weights of shape (elements, cases) by their decision's total."""
    function = _CircuitFunction(module, "normalize_decisions", INT64, "*double")
    case_count, weights = function.parameters
    with function.loop_over_decisions() as node, emit_for_loop(case_count) as case:
        total = function.sum_elements(node, weights + case, case_count)
        with function.loop_over_elements(node) as element:
            weights[element * case_count + case] /= total


def emit_module(module: ModuleBuilder) -> None:
    """Define the three routines over rows, and the three over the elements' values."""
    _define_row_functions(module)
    _define_count_completion(module)
    _define_score_subtraction(module)
    _define_normalization(module)
