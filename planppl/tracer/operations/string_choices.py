"""Strings that differ between particles, such as the name of a regime, stored so that those need not split.

A `StringChoice` lives only in a register. A comparison, a subscript or an operator is evaluated for each of
its strings, and the results are merged. Any other use splits the particles by the string. Its index may
depend on finite variables, which then stay symbolic.
"""

from collections.abc import Callable, Sequence

from planppl.bytecode.opcodes import Opcode
from planppl.ir.dataflow import is_uniform
from planppl.symbolic.expressions import Scalar, is_number
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.signals import CallPrelude
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.type_checks import is_list
from planppl.tracer.core.values import SCALAR_TYPES, Function, StringChoice, Value, get_scalar
from planppl.tracer.operations.indexing import normalize_index
from planppl.tracer.operations.merging import MergeError, ValueMerger, make_indexed_merger
from planppl.tracer.operations.predication import is_predication_enabled, is_streaming
from planppl.tracer.operations.sequences import specialize_index

MAX_CHOICE_STRINGS = 64  # each multiplies the arithmetic of an operation on the choice
_LIFTED_OPCODES = frozenset({Opcode.COMPARE, Opcode.LOAD_SUBSCRIPT, Opcode.BINARY_OP})


def _is_random(scalar: Scalar) -> bool:
    return not (is_number(scalar) and is_uniform(scalar))


def _make_choice_merger(trace: Trace, choice: StringChoice) -> ValueMerger:
    return make_indexed_merger(trace, trace.graph.substitute_samples(choice.index))


def _try_merge_strings(merger: ValueMerger, options: Sequence[Value]) -> StringChoice | None:
    """Return the one of `options` that `merger` selects, or None unless they are a few different strings."""
    trace = merger.trace
    candidates = [StringChoice(None, 0, option) if isinstance(option, str) else option for option in options]
    choices = [choice for choice in candidates if isinstance(choice, StringChoice)]
    strings = sorted({*choice.strings for choice in choices})
    if len(choices) < len(options) or not 1 < len(strings) <= MAX_CHOICE_STRINGS:
        return None
    if not (_is_random(merger.get_option_mask(0)) and is_predication_enabled(trace)):
        return None
    indices = [
        choice.index
        if choice.strings == strings
        else _make_choice_merger(trace, choice)(list(map(strings.index, choice.strings)))
        for choice in choices
    ]
    return StringChoice(None, get_scalar(merger(indices)), *strings)


def merge_register_values(merger: ValueMerger, options: Sequence[Value]) -> Value:
    """Return `merger(options)` for a register, which may hold a `StringChoice`."""
    has_strings = isinstance(options[0], (str, StringChoice)) and len(set(map(id, options))) > 1
    return (_try_merge_strings(merger, options) if has_strings else None) or merger(options)


def try_index_strings(trace: Trace, container: Value, index: Value) -> StringChoice | None:
    """Return `container[index]` if `container` is a sequence of strings and `index` is random, else None."""
    if not (isinstance(index, SCALAR_TYPES) and _is_random(index) and trace.host.has_data):
        return None
    items = container.items if is_list(container) and container.prefix_length is None else container
    if not (isinstance(items, (list, tuple)) and items and all(isinstance(item, str) for item in items)):
        return None
    return _try_merge_strings(make_indexed_merger(trace, normalize_index(trace, index, len(items))), items)


def accepts_string_choices(opcode: Opcode, operands: Sequence[Value]) -> bool:
    """Return whether the instruction `opcode` only moves `operands` into other registers."""
    is_user_call = opcode == Opcode.CALL and isinstance(operands[0], Function)
    return is_user_call or opcode in (Opcode.MOVE, Opcode.RETURN)


def specialize_strings(trace: Trace, operands: Sequence[Value]) -> list[Value]:
    """Return `operands` with a literal string for each choice, by splitting the particles."""

    def specialize_choice(choice: StringChoice) -> str:
        index = trace.force_value(choice.index, "a choice among strings")
        return choice.strings[specialize_index(trace, index, len(choice.strings))]

    return [specialize_choice(item) if isinstance(item, StringChoice) else item for item in operands]


def evaluate_for_each_string(
    trace: Trace, opcode: Opcode, compute_value: Callable[..., Value], operands: Sequence[Value]
) -> Value:
    """Return `compute_value(*operands)`, the value of the instruction `opcode`, with no split if possible."""
    choice = next((operand for operand in operands if isinstance(operand, StringChoice)), None)
    if choice is None:
        return compute_value(*operands)
    check_count = len(trace.runtime_checks)
    if opcode in _LIFTED_OPCODES:
        merger = _make_choice_merger(trace, choice)
        try:
            results = []
            for index, string in enumerate(choice.strings):
                with trace.restrict_mask(merger.get_option_mask(index)):
                    case = [string if operand is choice else operand for operand in operands]
                    results.append(evaluate_for_each_string(trace, opcode, compute_value, case))
            value = merge_register_values(merger, results)
            if not (merger.list_copies and is_streaming(trace)):  # mutating a copy would restart the run
                merger.mark_aliased_copies(lambda source: True)
                return value
        except MergeError, ProgramError, CallPrelude:
            pass  # an error may concern a string that no particle has
        del trace.runtime_checks[check_count:]
    return compute_value(*specialize_strings(trace, operands))
