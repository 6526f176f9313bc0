"""Finds the entry of a dict for a key, which may be a literal, a data cell or a computed number.

A run's dicts have literal keys: storing a new key specializes the step on it. The checker cannot do that, so
its dict then has `UNKNOWN_KEYS`, and a lookup may return any of the values.
"""

from planppl.data.cell_kinds import TEXT_KIND
from planppl.ir.dataflow import IrNode, IrValue, and_, is_integer_valued, select
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import Scalar, build_expression
from planppl.tracer.core.dict_keys import (
    UNKNOWN_KEYS,
    decode_key,
    encode_key,
    format_key,
    has_unknown_keys,
    is_literal_key,
)
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_expressions
from planppl.tracer.core.type_checks import describe_type
from planppl.tracer.core.values import SCALAR_TYPES, Cell, ListValue, Value, View, get_list
from planppl.tracer.operations.abstract_lists import smash_list
from planppl.tracer.operations.arrays import fold_scalars
from planppl.tracer.operations.comparisons import compare_equal
from planppl.tracer.operations.constants import is_shared
from planppl.tracer.operations.missing_values import require_known_cell
from planppl.tracer.operations.sequences import get_item, require_boolean_meaning, select_item

# Keys. A lookup of a data cell among this many is specialized on the key, which traces a step for each.
# Among more, it selects the value by index, as a lookup in a list does.
MAX_SPECIALIZED_KEYS = 8
MAX_KEY_SPAN = 2**17  # from the least integer key to the greatest, in a table that maps keys to indices


def load_dict_item(trace: Trace, mapping: ListValue, key: Value) -> Value:
    """Return `mapping[key]`."""
    if has_unknown_keys(mapping):
        force_key(trace, key)
        return get_item(trace, mapping.items[0], trace.make_unknown(is_shared(trace, key)))
    is_found, index = find_key_index(trace, mapping, key)
    if isinstance(key, Cell):
        trace.require_condition(is_found, "{cell}, which is not a key of the dict", key, code="key-error")
    elif is_literal_key(key):
        if not is_found:
            raise ProgramError(f"the dict has no key `{format_key(encode_key(key))}`", "key-error")
    else:
        trace.require_condition(is_found, "the dict has no such key", code="key-error")
    if is_found is False:  # only a run-time check can describe a cell, and this ends the path
        raise ProgramError("the dict has no such key", "key-error")
    return (
        mapping.items[int(index)]
        if isinstance(index, (int, float))
        else select_item(trace, mapping.items, index)
    )


def force_key(trace: Trace, key: Value) -> None:
    """Sample the variables of `key`."""
    for expression in find_expressions([key]):
        trace.force_value(expression, "a dict key")


def contains_key(trace: Trace, mapping: ListValue, key: Value) -> Scalar:
    """Return `key in mapping`."""
    if has_unknown_keys(mapping):
        force_key(trace, key)
        return trace.make_unknown(is_shared(trace, key)) > 0.0
    return _match_keys(trace, mapping, key)[0]


def find_key_index(trace: Trace, mapping: ListValue, key: Value) -> tuple[Scalar, Scalar]:
    """Return whether `key` is in `mapping`, which must have literal keys, and its index there or else 0."""
    keys = mapping.keys or ()
    if isinstance(key, Cell) and len(keys) <= MAX_SPECIALIZED_KEYS:
        for index, encoded_key in enumerate(keys):
            is_match = trace.force_value(compare_equal(trace, key, decode_key(encoded_key)), "a dict key")
            if trace.specialize_on(is_match):
                return True, index
        return False, 0
    return _match_keys(trace, mapping, key)


def _match_keys(trace: Trace, mapping: ListValue, key: Value) -> tuple[Scalar, Scalar]:
    """Do as `find_key_index` does, but without a guard."""
    keys = mapping.keys or []
    if is_literal_key(key):
        encoded_key = encode_key(key)
        return (True, keys.index(encoded_key)) if encoded_key in keys else (False, 0)
    if not isinstance(key, (*SCALAR_TYPES, Cell, tuple, View)):
        message = f"a dict key must be a string, a number or a tuple of those, got {describe_type(key)}"
        raise ProgramError(message, "type-error")
    if not all(map(trace.can_stay_symbolic, map(trace.graph.substitute_samples, find_expressions([key])))):
        force_key(trace, key)
    literals = list(map(decode_key, keys))
    if isinstance(key, Cell) and len(keys) > MAX_SPECIALIZED_KEYS and trace.host.has_data:
        if all(isinstance(literal, str) for literal in literals):
            return _look_up_text(trace, keys, key)
        integers = [int(item) for item in literals if isinstance(item, (int, float)) and item % 1 == 0]
        if len(integers) == len(keys) and max(integers) - min(integers) < MAX_KEY_SPAN:
            require_known_cell(trace, key)
            require_boolean_meaning(trace, key)
            is_number, number = trace.read_cell_number(key)
            return _look_up_integer(trace, integers, number, and_(is_number, is_integer_valued(number)))
    matches = [compare_equal(trace, key, literal) for literal in literals]
    index: Scalar = 0
    for candidate, is_match in enumerate(matches):
        index = build_expression(Opcode.SELECT, is_match, candidate, index, span_index=trace.span_index)
    return fold_scalars(trace, Opcode.OR, matches, False), index


def _look_up_text(trace: Trace, texts: list[str], cell: Cell) -> tuple[IrValue, IrValue]:
    """Return whether `cell` is one of `texts`, and its index, by one load from a table over the text ids."""
    require_known_cell(trace, cell)
    loads = [trace.builder.load_entry("text:" + text, 0.0) for text in texts]
    text_ids = [
        int(trace.host.decide_value(load, ())) if isinstance(load, IrNode) else load for load in loads
    ]
    return _look_up_integer(trace, text_ids, cell.value, cell.kind <= TEXT_KIND)


def _look_up_integer(
    trace: Trace, integers: list[int], number: IrValue, is_valid: IrValue
) -> tuple[IrValue, IrValue]:
    """Return whether `number` `is_valid` and is one of `integers`, and its index, by one table load."""
    indices = {integer: float(index) for index, integer in enumerate(integers)}
    low = min(integers)
    table = tuple(indices.get(integer, -1.0) for integer in range(low, max(integers) + 1))
    index = trace.builder.load_entry(trace.host.intern_constants(table), number - low)
    is_found = and_(is_valid, index >= 0.0)  # a load outside the table is NaN
    return is_found, select(is_found, index, 0.0)


def add_unknown_key(trace: Trace, mapping: ListValue, value: Value) -> None:
    """Add `value` to the checker's dict `mapping` under a key that it does not know."""
    if not has_unknown_keys(mapping):
        mapping.items = [trace.allocate_list(mapping.items)]
        mapping.keys = [UNKNOWN_KEYS]
    values = get_list(mapping.items[0])
    values.modified_at = trace.advance_clock()
    values.items.append(value)
    smash_list(trace, values)
