"""The value instructions, which need neither the registers nor the program counter.

A handler takes the trace, the instruction's immediate and the values of its operands, and returns the value
for the target register. `Opcode` documents the operands and the immediate of each.
"""

from collections.abc import Callable, Mapping
from itertools import batched

from planppl.bytecode.opcodes import Opcode
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.type_checks import is_dict
from planppl.tracer.core.values import Function, SliceValue, Value
from planppl.tracer.interpreter.collection_builtins import call_dict
from planppl.tracer.operations import comparisons, dicts, indexing, mutation, operators, sequences
lazy from planppl.tracer.interpreter import deferred_allocation, reductions, unrolling


def _execute_build_dict(trace: Trace, immediate: None, *keys_and_values: Value) -> Value:
    return call_dict(trace, tuple(batched(keys_and_values, 2, strict=True)))


def _execute_compare(trace: Trace, operator: str, left: Value, right: Value) -> Value:
    if operator == "In" and is_dict(right):
        return dicts.contains_key(trace, right, left)
    return comparisons.compare_values(trace, operator, left, right)


def _execute_assert(trace: Trace, message: float | str | None, value: Value) -> None:
    condition = sequences.coerce_to_boolean(trace, value)
    if not trace.can_stay_symbolic(condition):
        condition = trace.force_value(condition, "`assert`")
    suffix = f": {message}" if message else ""
    trace.require_condition(condition, f"this assertion fails{suffix}", code="assertion-failed")


def _execute_reject_float(trace: Trace, immediate: None) -> None:
    raise ProgramError(
        "an integer is needed here, but this is a float: write `//` or `int(...)`", "type-error"
    )


VALUE_INSTRUCTION_HANDLERS: Mapping[Opcode, Callable[..., Value]] = frozendict(
    {
        Opcode.MOVE: lambda trace, _, value: value,
        Opcode.UNARY_OP: operators.apply_unary_operator,
        Opcode.BINARY_OP: operators.apply_binary_operator,
        Opcode.INPLACE_OP: operators.apply_inplace_operator,
        Opcode.CONCATENATE_OR_EXTEND: operators.concatenate_or_extend,
        Opcode.COMPARE: _execute_compare,
        Opcode.REFINE_BOOLEAN: lambda trace, truth, value: comparisons.refine_boolean(value, truth),
        Opcode.BUILD_TUPLE: lambda trace, _, *items: items,
        Opcode.BUILD_LIST: lambda trace, _, *items: trace.allocate_list(items),
        Opcode.BUILD_DICT: _execute_build_dict,
        Opcode.BUILD_SLICE: lambda trace, _, *bounds: SliceValue(None, *bounds),
        Opcode.LOAD_SUBSCRIPT: lambda trace, _, value, index: indexing.evaluate_subscript(
            trace, value, index
        ),
        Opcode.STORE_SUBSCRIPT: lambda trace, _, *operands: mutation.store_item(trace, *operands),
        Opcode.LOAD_ATTRIBUTE: lambda trace, name, owner: indexing.get_attribute(trace, owner, name),
        Opcode.JOIN: lambda trace, _: None,
        Opcode.MAKE_FUNCTION: lambda trace, key, *defaults: Function(key, *defaults),
        Opcode.CALL_METHOD: mutation.call_method,
        Opcode.ASSERT: _execute_assert,
        Opcode.REJECT_FLOAT: _execute_reject_float,
        Opcode.IS_ALLOCATION_DEFERRED: lambda trace, _, length: trace.host.should_defer_allocation(
            trace, length
        ),
        Opcode.GROW_LIST: lambda trace, _, *operands: deferred_allocation.grow_list(trace, *operands),
        Opcode.ENSURE_INDEX_ALLOCATED: lambda trace, _, *operands: deferred_allocation.ensure_index_allocated(
            trace, *operands
        ),
        Opcode.TO_NEGATIVE_INDEX: lambda trace, _, *operands: indexing.convert_to_negative_index(
            trace, *operands
        ),
        Opcode.IS_LONG_SEQUENCE: lambda trace, _, value: unrolling.is_long_sequence(trace, value),
        Opcode.ACCUMULATE_TERM: reductions.accumulate_term,
        Opcode.FINALIZE_REDUCTION: reductions.finalize_reduction,
    }
)
