"""Traces operations on PSDD variables: reading a bit, assuming a formula, and applying pending weights.

A PSDD variable is a random bit vector whose distribution is a probabilistic sentential decision diagram.
An observation of its bits leaves a *pending weight*, which takes a pass over the circuit to compute.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from planppl.diagnostics import Error
from planppl.ir.dataflow import INF, IrNode, equal, is_uniform, not_, sum_terms
from planppl.ir.operations import Opcode
from planppl.symbolic import psdd_variables
from planppl.symbolic.abstract_values import TopE, UnkD, UnkE
from planppl.symbolic.expressions import (
    Apply,
    Scalar,
    Table,
    Var,
    build_expression,
    collect_operations,
    collect_variables,
    is_number,
    make_variable_reference,
    match_single_variable,
)
from planppl.symbolic.hoisting import HoistFailure
from planppl.symbolic.nodes import Refusal
from planppl.symbolic.psdd_nodes import PSDD_FAMILY, get_psdd_node
from planppl.tracer.core.errors import AnalysisAborted, ProgramError
from planppl.tracer.core.state import ProgramState
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.transitions import BoundaryKind
from planppl.tracer.core.traversal import find_expressions
from planppl.tracer.core.values import Distribution, Value
from planppl.tracer.core.views import BitsView, SliceView


def get_bit(trace: Trace, vector: Scalar, index: Scalar) -> Scalar:
    """Return the bit at `index` of the PSDD variable `vector`. It is symbolic unless `vector` is sampled."""
    graph = trace.graph
    bit_index = trace.force_value(index, "an index into a PSDD's bits")
    variable = match_single_variable(vector)
    if variable is None:  # the checker has joined several vectors
        if not (isinstance(vector, Apply) and vector.opcode == Opcode.SELECT):
            raise AnalysisAborted(TopE(trace.span_index))
        condition, *arms = vector.args
        return build_expression(Opcode.SELECT, condition, *(get_bit(trace, arm, bit_index) for arm in arms))
    if not isinstance(bit_index, IrNode):
        bit_index = int(bit_index)
    node = get_psdd_node(graph.nodes, variable)
    if node.is_sampled:
        return node.get_sampled_bit(bit_index)
    for bit, existing_index in psdd_variables.find_bit_variables(graph.nodes, variable).items():
        if existing_index == bit_index:
            return make_variable_reference(bit)
    bit_node = psdd_variables.make_bit_node(variable, bit_index)
    return make_variable_reference(graph.add_node(bit_node, variable.sites))


def approximate_bit_reduction(trace: Trace, sequence: Value) -> Scalar | None:
    """Return an `UnkE` for a sum or a test over `sequence`, so that the checker need not analyze a loop.

    Return None unless `sequence` is the bits of an abstract PSDD variable, or a uniform slice of them.
    """
    while isinstance(sequence, SliceView) and all(map(is_uniform, sequence.components[:3])):
        sequence = sequence.components[3]
    if not isinstance(sequence, BitsView):
        return None
    vector = sequence.components[1]
    if not all(isinstance(trace.graph.nodes[variable], UnkD) for variable in collect_variables([vector])):
        return None
    # Two bits represent any number of them, at indices that no normalized index equals.
    return UnkE.build_expression([get_bit(trace, vector, index) for index in (-1, -2)], trace.span_index)


def is_psdd(distribution: Distribution) -> bool:
    """Return whether `distribution` is a PSDD, or a choice among PSDDs."""
    if distribution.tag.family == "either":
        _, first, second = distribution.get_choice()
        return is_psdd(first) and is_psdd(second)
    return distribution.tag.family == PSDD_FAMILY


def is_psdd_formula(trace: Trace, formula: Scalar) -> bool:
    """Return whether the variables of `formula` are bits of one PSDD variable."""
    variables = collect_variables([trace.graph.substitute_samples(formula)])
    return psdd_variables.find_common_vector(trace.graph.nodes, variables) is not None


def try_assume_formula(trace: Trace, formula: Scalar) -> bool:
    """Condition a PSDD variable on `formula`, after sampling any other variables, and return True.

    Return False if `formula` depends on no bit, or is a table of a single bit; the caller handles those.
    """
    graph = trace.graph
    while True:
        formula = graph.substitute_samples(formula)
        variables = collect_variables([formula])
        bits = [variable for variable in variables if psdd_variables.is_bit(graph.nodes, variable)]
        if not bits or (len(variables) == 1 and not bits[0].is_summary and not isinstance(formula, Apply)):
            return False
        if (vector_variable := psdd_variables.find_common_vector(graph.nodes, variables)) is not None:
            _conjoin_formula(trace, vector_variable, formula)
            return True
        blocking_variables = tuple(variable for variable in variables if variable not in bits) or tuple(bits)
        cause = "`assume` keeps a PSDD exact when the formula has no unknowns but that PSDD's own bits"
        refusal = Refusal(blocking_variables, cause, formula, "this mixes `{name}` with another unknown")
        failure = HoistFailure(refusal, tuple(variables), {})
        graph.sample_variable(graph.choose_blocking_variable(failure), refusal)


def _conjoin_formula(trace: Trace, variable: Var, formula: Scalar) -> None:
    """Conjoin `formula` with the circuit of `variable`, in the running particles.

    The circuit belongs to the state's shape, so particles that assume different formulas must split.
    """
    if not trace.specialize_on(trace.force_mask()):
        return
    nodes = trace.graph.nodes
    node = get_psdd_node(nodes, variable)
    if isinstance(node, UnkD):  # the checker has no circuit, and only models the split
        if not _is_uniform_formula(trace, formula):
            trace.specialize_on(trace.make_unknown(False) > 0.0)
        return
    specialize = partial(_specialize_number, trace)
    with convert_unlocated_errors():
        constraint = psdd_variables.convert_to_formula(nodes, formula, node.bit_count, specialize)
        conditioned_node = node.condition_on(constraint)
    if conditioned_node is None:
        trace.add_log_weight(True, -INF)
    else:
        nodes[variable] = conditioned_node


def _is_uniform_formula(trace: Trace, formula: Scalar) -> bool:
    """Return whether all particles share every bit index and every number in `formula`."""
    numbers = [psdd_variables.locate_bit(trace.graph.nodes[bit])[1] for bit in collect_variables([formula])]
    operands = [*operation.args for operation in collect_operations([formula])]
    for operand in [formula, *operands]:
        if isinstance(operand, Table):
            numbers += operand.entries
        elif is_number(operand):
            numbers.append(operand)
    return all(map(is_uniform, numbers))


def _specialize_number(trace: Trace, number: IrNode) -> float:
    """Return `number` as a literal. NaN is tested separately, because it would fail an equality guard."""
    if number.is_boolean:
        return bool(trace.specialize_on(number))
    is_nan = trace.specialize_on(not_(equal(number, number)))
    return math.nan if is_nan else float(trace.specialize_on(number, ()))


def flush_pending_weights(trace: Trace, state: ProgramState, boundary_kind: BoundaryKind) -> None:
    """Apply the pending weights of the PSDD variables at a step boundary, unless they can be deferred.

    A finite weight that all particles share neither distinguishes particles nor eliminates one. So a loop
    that only observes needs no pass over the circuit.
    """
    nodes = trace.graph.nodes
    pending_variables = psdd_variables.find_pending_vectors(nodes)
    if not pending_variables:
        return
    live_variables = collect_variables(find_expressions(state.iterate_roots()))
    may_defer = boundary_kind != "finished" and not trace.outputs and not state.has_started_stream
    for variable in pending_variables:
        if may_defer and variable in live_variables:
            if boundary_kind != "checkpoint":
                continue
            log_weight = sum_terms(get_psdd_node(nodes, variable).log_weights)
            if is_uniform(log_weight) and not state.is_divergent and trace.specialize_on(log_weight > -INF):
                continue
        trace.add_log_weight(True, psdd_variables.take_pending_weight(nodes, variable))


@contextmanager
def convert_unlocated_errors() -> Iterator[None]:
    """Convert an `Error` without a span to a `ProgramError`, which is located at the running instruction."""
    try:
        yield
    except Error as error:
        diagnostic = error.diagnostics[0]
        if diagnostic.span is not None:
            raise
        raise ProgramError(diagnostic.message, diagnostic.code) from None
