"""Reductions such as `total += x`, in a loop that one step unrolls over a reloaded history.

A chain of operations would take quadratic memory, so the terms are collected and then combined in a balanced
tree. Saved states of version 1 may hold such terms from any loop. Other loops use `accumulators`.
"""

from planppl.bytecode.instructions import AccumulateImmediate
from planppl.ir.dataflow import INF
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import Expression, collect_variables
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.values import SCALAR_TYPES, ListValue, Value
from planppl.tracer.history.references import fold_balanced
from planppl.tracer.interpreter.accumulators import MAX_ACCUMULATOR_VARIABLES
from planppl.tracer.interpreter.calls import call_builtin
from planppl.tracer.operations import operators
from planppl.tracer.operations.sequences import get_items

_IDENTITY_ELEMENTS = frozendict(Add=0, Mult=1, max=-INF, min=INF)
_OPCODES = frozendict(Add=Opcode.ADD, Mult=Opcode.MUL, max=Opcode.MAX, min=Opcode.MIN)


def accumulate_term(
    trace: Trace,
    immediate: AccumulateImmediate,
    pending_terms: ListValue,
    accumulator: Value,
    term: Value,
) -> Value:
    """Return the new `accumulator`, after combining `term` with it or appending `term` to `pending_terms`.

    The checker defers no term, which can only make it sample more than a run does.
    """
    operator_name, is_in_place = immediate
    if (
        isinstance(accumulator, SCALAR_TYPES)
        and isinstance(term, Expression)
        and trace.host.has_data
        and trace.mask is True
    ):
        if pending_terms.items or pending_terms.prefix_length is not None:
            pending_terms.items.append(term)
            return accumulator
        if trace.is_single_use and len(collect_variables([accumulator])) > MAX_ACCUMULATOR_VARIABLES:
            pending_terms.items += accumulator, term
            return _IDENTITY_ELEMENTS[operator_name]
    if operator_name in ("min", "max"):
        return call_builtin(trace, operator_name, (accumulator, term), ())
    if is_in_place:
        return operators.apply_inplace_operator(trace, operator_name, accumulator, term)
    return operators.apply_binary_operator(trace, operator_name, accumulator, term)


def finalize_reduction(
    trace: Trace, operator_name: str, pending_terms: ListValue, accumulator: Value
) -> Value:
    """Return the reduction of `accumulator` and `pending_terms` by `operator_name`."""
    terms = get_items(trace, pending_terms)
    if not terms:
        return accumulator
    return fold_balanced(
        _OPCODES[operator_name], map(trace.coerce_to_scalar, [accumulator, *terms]), trace.span_index
    )
