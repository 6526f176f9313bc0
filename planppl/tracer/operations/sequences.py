"""Reads the lengths and items of sequences: lists, tuples, strings, dicts, data and lazy views.

It also coerces values to integers and Booleans. `indexing` adds the bounds checks of a program's subscripts.
"""

from collections.abc import Sequence
from functools import reduce

from planppl.data.cell_kinds import (
    FALSE_WORD_KIND,
    HAS_BOOLEAN_WORDS,
    MISSING_KIND,
    MIXED_WORD_KIND,
    NUMBER_KIND,
    TEXT_KIND,
)
from planppl.ir.dataflow import (
    INF,
    IrNode,
    IrValue,
    and_,
    equal,
    is_integer_valued,
    is_uniform,
    minimum,
    not_,
    or_,
)
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import (
    Expression,
    Scalar,
    SymbolicOpcode,
    Table,
    build_expression,
    collect_variables,
    is_number,
    make_table,
    may_exceed_growth_limit,
)
from planppl.symbolic.finite_tables import FINITE_FAMILIES_HINT
from planppl.tracer.core.dict_keys import decode_key, has_unknown_keys
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.signals import AwaitInput, MaterializeHistory, UnpadList
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_expressions, find_lists
from planppl.tracer.core.type_checks import (
    describe_type,
    has_spilled_items,
    has_unknown_width,
    is_array,
    is_padded,
)
from planppl.tracer.core.values import (
    SCALAR_TYPES,
    SUMMARY_LIST,
    AbstractVector,
    Cell,
    ListValue,
    Value,
    View,
)
from planppl.tracer.core.views import (
    BitsView,
    CellsView,
    EnumerateView,
    FixedView,
    RangeView,
    SizedView,
    SliceView,
    StreamView,
    TableView,
    ZipView,
)
from planppl.tracer.history.indexed_histories import is_indexed, load_indexed_item
from planppl.tracer.history.materialization import load_table_item
from planppl.tracer.operations.abstract_lists import read_summary_elements
from planppl.tracer.operations.merging import MergeError, make_indexed_merger
from planppl.tracer.operations.missing_values import require_known_cell
from planppl.tracer.operations.padded_lists import read_padded_item, trim_slots
from planppl.tracer.operations.psdd_variables import get_bit

# Items. The tracer stores each item of a list, so this bounds its memory.
MAX_LIST_LENGTH = 1_000_000
# Integers. A range is lazy, so this only bounds the iteration count of a loop over it.
MAX_RANGE_LENGTH = 1_000_000_000
# Finite variables. A symbolic index among more of them is sampled if their joint table may be too large.
MAX_ALWAYS_MERGED_VARIABLES = 2

NOT_STREAMABLE_MESSAGE = (
    "a stream can be read only by one `for` loop, directly or through `enumerate` or `zip`"
)
_UNMERGEABLE_CHOICE_REASON = "a choice among values of different types or shapes"

# The entries of the input table "stream", which describes the rows that are available to the step.
_STREAM_START_ROW = 0.0  # the index in the stream of the first such row
_STREAM_STOP_ROW = 1.0  # the index after the last one
_STREAM_START_CELL = 2.0  # the cell index of the first one
_STREAM_IS_CLOSED = 3.0  # positive if no more rows will arrive


def check_list_length(length: float) -> None:
    """Raise a `ProgramError` if a list of `length` items is too long."""
    if length > MAX_LIST_LENGTH:
        raise ProgramError(f"a list is limited to {MAX_LIST_LENGTH:,} items", "too-large")


def get_length(trace: Trace, sequence: Value) -> IrValue:
    """Return `len(sequence)`, and check that `sequence` is one. A stream has no length."""
    if isinstance(sequence, (tuple, str)):
        return len(sequence)
    if isinstance(sequence, ListValue):
        if sequence.abstraction_kind or has_unknown_keys(sequence):
            return trace.make_unknown()
        if sequence.prefix_length is None:
            return len(sequence.items)
        return sequence.prefix_length + len(sequence.items)
    if isinstance(sequence, Cell):
        message = "{cell}, but a sequence is needed here"
        trace.require_condition(sequence.kind >= 0.0, message, sequence, code="bad-cell")
        return sequence.kind  # the kind of a sequence is its length
    if not isinstance(sequence, View):
        raise ProgramError(f"a sequence is needed here, but this is {describe_type(sequence)}", "type-error")
    if isinstance(sequence, StreamView):
        raise ProgramError(NOT_STREAMABLE_MESSAGE, "not-streamable")
    if isinstance(sequence, ZipView):
        lengths = [get_length(trace, source) for source in sequence.components]
        return reduce(minimum, lengths) if lengths else 0
    if isinstance(sequence, SizedView):
        return sequence.components[0]
    return get_length(trace, sequence.components[0])


def has_known_length(trace: Trace, sequence: Value) -> bool:
    """Return whether the length of `sequence` is a literal. A list must have all its items available."""
    if isinstance(sequence, ListValue):
        require_all_items(sequence)
    return not isinstance(get_length(trace, sequence), IrNode)


def can_unroll_items(trace: Trace, sequence: Value) -> bool:
    """Return `has_known_length(sequence)`, but False for a padded or indexed list, which a loop can read."""
    return not (is_padded(sequence) or is_indexed(sequence)) and has_known_length(trace, sequence)


def find_capacity(sequence: Value) -> int | None:
    """Return the slot count of a padded list that bounds the length of `sequence`, or None."""
    if isinstance(sequence, (ZipView, EnumerateView, SliceView)):
        return min(filter(None, map(find_capacity, sequence.components)), default=None)
    padding = sequence.padding if isinstance(sequence, ListValue) else None
    return None if padding is None or padding.length_bound is None else len(padding.slots)


def require_all_items(sequence: ListValue) -> ListValue:
    """Return `sequence` for a read of any item. Raise a signal if it is padded or partly on the tape."""
    sequence.max_lookback = INF
    if sequence.padding is not None:
        raise UnpadList(sequence)
    if has_spilled_items(sequence):
        raise MaterializeHistory
    return sequence


def is_streamed(value: Value) -> bool:
    """Return whether `value` is the stream, or a view of it."""
    return isinstance(value, View) and (
        isinstance(value, StreamView) or any(map(is_streamed, value.components))
    )


def has_item(trace: Trace, sequence: Value, index: IrValue) -> IrValue:
    """Return whether `sequence` has an item at `index`. Raise `AwaitInput` if a stream cannot tell yet."""
    if isinstance(sequence, (ZipView, EnumerateView)) and sequence.components:
        sources = sequence.components[:1] if isinstance(sequence, EnumerateView) else sequence.components
        return and_(*(has_item(trace, source, index) for source in sources))
    if is_padded(sequence):
        trim_slots(trace, sequence)
    if isinstance(index, int) and index >= (find_capacity(sequence) or INF):
        return False
    if not is_streamed(sequence):
        return index < get_length(trace, sequence)
    if trace.specialize_on(index < trace.builder.load_entry("stream", _STREAM_STOP_ROW)):
        return True
    if trace.specialize_on(trace.builder.load_entry("stream", _STREAM_IS_CLOSED) > 0.0):
        return False
    raise AwaitInput


def get_item(trace: Trace, sequence: Value, index: Scalar) -> Value:
    """Return the item of `sequence` at `index`, which must be in range. The items of a dict are its keys."""
    if isinstance(sequence, Cell):
        return _load_cell(trace, build_expression(Opcode.ADD, sequence.value, index))
    if isinstance(sequence, View):
        return _get_view_item(trace, sequence, index)
    if is_indexed(sequence):
        return load_indexed_item(trace, sequence, index)
    if is_padded(sequence):
        return read_padded_item(trace, sequence, trace.force_value(index, _UNMERGEABLE_CHOICE_REASON))
    items: Sequence[Value]
    if isinstance(sequence, ListValue):
        if require_all_items(sequence).prefix_length is not None or sequence.abstraction_kind:
            return _get_abstract_item(trace, sequence, index)
        if (
            isinstance(index, IrNode)
            and index.is_uniform
            and (item := trace.try_read_item(sequence, index)) is not None
        ):
            return item
        if has_unknown_keys(sequence):
            return Cell.from_index(trace.builder, trace.make_unknown(is_number(index) and is_uniform(index)))
        if sequence.keys is not None and isinstance(index, int) and index < len(sequence.keys):
            return decode_key(sequence.keys[index])
        items = sequence.items if sequence.keys is None else list(map(decode_key, sequence.keys))
    else:
        assert isinstance(sequence, (tuple, str))
        items = sequence
    if not isinstance(index, (int, float)):
        return select_item(trace, items, index)
    if index >= len(items):  # on a path that only the checker takes
        raise ProgramError("this index is out of range", "index-error")
    return items[int(index)]


def _get_abstract_item(trace: Trace, sequence: ListValue, index: Scalar) -> Value:
    """Return an arbitrary item of one of the checker's lists, which does not track the order of its items."""
    is_exact_read = sequence.prefix_length is not None and trace.span_index in trace.settings.exact_list_spans
    nested_lists = find_lists(sequence.summary_elements + sequence.items)
    summary_lists = [nested for nested in nested_lists if nested.abstraction_kind == SUMMARY_LIST]
    if is_exact_read or summary_lists:
        index = trace.force_value(index, _UNMERGEABLE_CHOICE_REASON)
    is_uniform_index = is_number(index) and is_uniform(index)
    if not is_uniform_index:  # each particle may read a different one of the lists that a summary represents
        for summary in summary_lists:
            if summary.summary_elements and summary is not sequence:
                summary.summary_elements += [_get_abstract_item(trace, summary, index)]
    options = sequence.items if sequence.prefix_length is None else read_summary_elements(trace, sequence)
    if not isinstance(index, Expression):
        index = trace.make_unknown(is_uniform_index)
    return select_item(trace, options, index)


def _load_cell(trace: Trace, cell_index: Scalar) -> Value:
    """Return the data at `cell_index`.

    An index over finite variables stays symbolic if it selects among numbers, or sequences of equal length.
    """
    if isinstance(cell_index, Table) and all(map(is_uniform, cell_index.entries)):
        cells = [Cell.from_index(trace.builder, entry) for entry in cell_index.entries]
        cell_kind = cells[0].kind
        values = make_table(cell_index.variables, [cell.value for cell in cells])
        is_same_kind = and_(*(equal(cell.kind, cell_kind) for cell in cells[1:]))
        if trace.specialize_on(and_(is_same_kind, equal(cell_kind, NUMBER_KIND))):
            return values
        if trace.specialize_on(and_(is_same_kind, cell_kind >= 0.0)):
            return CellsView(cell_kind, values, cell_index)
        trace.host.check_mixed_data_index(trace, cell_index)
    return Cell.from_index(trace.builder, trace.force_value(cell_index, "an index into data"))


def _get_view_item(trace: Trace, view: View, index: Scalar) -> Value:
    match view:
        case RangeView(components=(_, start, step)):
            offset = index if step == 1 else build_expression(Opcode.MUL, step, index)
            return build_expression(Opcode.ADD, start, offset)
        case SliceView(components=(_, start, step, source)):
            offset = build_expression(Opcode.MUL, step, index)
            return get_item(trace, source, build_expression(Opcode.ADD, start, offset))
        case BitsView(components=(_, vector)):
            return get_bit(trace, vector, index)
        case TableView():
            return load_table_item(trace, view, index)
        case CellsView(components=(_, start, _)):
            return _load_cell(
                trace, build_expression(Opcode.ADD, trace.graph.substitute_samples(start), index)
            )
        case FixedView(components=(_, source)):
            return get_item(trace, source, index)
        case EnumerateView(components=(source, start)):
            return build_expression(Opcode.ADD, start, index), get_item(trace, source, index)
        case ZipView(components=sources):
            return tuple(get_item(trace, source, index) for source in sources)
    return _load_stream_row(trace, index)


def _load_stream_row(trace: Trace, index: Scalar) -> Cell:
    start_cell = trace.builder.load_entry("stream", _STREAM_START_CELL)
    row_offset = trace.force_value(index, "a stream") - trace.builder.load_entry("stream", _STREAM_START_ROW)
    return Cell.from_index(trace.builder, start_cell + row_offset)


def select_item(trace: Trace, options: Sequence[Value], index: Scalar) -> Value:
    """Return `options[index]` for a computed `index`: merge the options, or else specialize on the index."""
    if not options:
        raise ProgramError("this index is out of range: the sequence is empty", "index-error")
    if trace.is_single_use and isinstance(index, IrNode) and index.is_uniform:
        return options[trace.specialize_on_integer(index, ()) % len(options)]
    if isinstance(index, Table):
        variables = collect_variables(map(trace.graph.substitute_samples, find_expressions(options)))
        finite_variables = [
            variable for variable in variables if variable.domain and variable not in index.variables
        ]
        has_many_variables = len(finite_variables) > MAX_ALWAYS_MERGED_VARIABLES
        if has_many_variables and may_exceed_growth_limit([*finite_variables, *index.variables]):
            index = trace.force_value(index, "an index that chooses among many finite variables")
    merger = make_indexed_merger(trace, index)
    try:
        item = merger(options)
    except MergeError:
        forced_index = trace.force_value(index, _UNMERGEABLE_CHOICE_REASON)
        return options[specialize_index(trace, forced_index, len(options))]
    merger.mark_aliased_copies(lambda source: True)
    return item


def specialize_index(trace: Trace, index: IrValue, length: int) -> int:
    """Return `index` as a literal modulo `length`, which is in range even where its bounds check fails."""
    return trace.specialize_on_integer(index, range(length)) % length


def get_items(trace: Trace, sequence: Value, expected_length: int | None = None) -> list[Value]:
    """Return all the items of `sequence`. If its length is not a literal, it must equal `expected_length`.

    Without `expected_length`, a run specializes on the length, and the checker gets an `AbstractVector`.
    """
    if has_unknown_width(sequence):
        if expected_length is None:
            return AbstractVector(sequence.items)
        if expected_length <= AbstractVector.WIDTH:
            return sequence.items[:expected_length]
    if (
        isinstance(sequence, ListValue)
        and require_all_items(sequence).prefix_length is None
        and not (sequence.abstraction_kind or has_unknown_keys(sequence))
    ):
        return list(sequence.items if sequence.keys is None else map(decode_key, sequence.keys))
    length = get_length(trace, sequence)
    if isinstance(length, IrNode) and expected_length is not None:
        cell = sequence if isinstance(sequence, Cell) else None
        subject = "this has {value} items" if cell is None else "{cell}"
        message = f"{subject}, but {expected_length} are needed here"
        trace.require_condition(equal(length, expected_length), message, cell, length, "bad-width")
        length = expected_length
    literal_length = trace.host.specialize_size(trace, length)
    if literal_length is None:
        return make_abstract_vector(trace, sequence)
    check_list_length(literal_length)
    return [get_item(trace, sequence, index) for index in range(literal_length)]


def make_abstract_vector(trace: Trace, sequence: Value) -> AbstractVector:
    """Return an `AbstractVector` of the items of `sequence` at unknown indices."""
    trace.has_abstract_vector = True
    return AbstractVector(
        get_item(trace, sequence, trace.make_unknown()) for _ in range(AbstractVector.WIDTH)
    )


def get_aligned_items(trace: Trace, left: Value, right: Value) -> tuple[list[Value], list[Value]]:
    """Return the items of `left` and of `right`. If only one is abstract, it takes the other's length."""
    left_items, right_items = get_items(trace, left), get_items(trace, right)
    if isinstance(left_items, AbstractVector) == isinstance(right_items, AbstractVector):
        return left_items, right_items
    if isinstance(left_items, AbstractVector):
        return AbstractVector(get_items(trace, left, len(right_items))), right_items
    return left_items, AbstractVector(get_items(trace, right, len(left_items)))


def unpack_sequence(trace: Trace, sequence: Value, count: int) -> list[Value]:
    """Return the items of `sequence`, and check that there are exactly `count`."""
    items = get_items(trace, sequence, count)
    if len(items) != count:
        raise ProgramError(f"{count} values are needed here, but this has {len(items)}", "bad-width")
    return items


def coerce_to_integer(trace: Trace, value: Value, force_reason: str | None = None) -> Scalar:
    """Return `value` as a scalar, and check that it is an integer.

    Its variables are sampled unless all are finite. `force_reason` names a use that needs those sampled too.
    """
    scalar = trace.coerce_to_scalar(value)
    if isinstance(scalar, Expression):
        if force_reason:
            scalar = trace.force_value(scalar, force_reason)
        elif not trace.has_finite_domain(scalar):
            scalar = trace.force_value(scalar, "an index", FINITE_FAMILIES_HINT)
    is_integer = (
        is_integer_valued(scalar)
        if is_number(scalar)
        else build_expression(Opcode.EQ, build_expression(Opcode.FLOOR, scalar), scalar)
    )
    trace.require_condition(
        is_integer, "an integer is needed here, but this is {value}", message_value=scalar
    )
    return int(scalar) if isinstance(scalar, float) else scalar  # constant folding may have produced a float


def coerce_to_boolean(trace: Trace, value: Value) -> Scalar:
    """Return the truth value of `value`, by Python's rules, and by NumPy's for an array."""
    if isinstance(value, SCALAR_TYPES):
        return build_expression(
            SymbolicOpcode.TRUTH, trace.graph.substitute_samples(value), span_index=trace.span_index
        )
    if isinstance(value, Cell):
        is_nonzero_number = and_(equal(value.kind, NUMBER_KIND), not_(equal(value.value, 0.0)))
        is_true_text = value.kind <= TEXT_KIND
        if trace.host.has_data_trait(trace, HAS_BOOLEAN_WORDS):
            is_true_text = and_(is_true_text, not_(equal(value.kind, FALSE_WORD_KIND)))
        require_boolean_meaning(trace, value)
        require_known_cell(trace, value)
        return or_(is_nonzero_number, value.kind > 0.0, is_true_text)
    if is_array(value):
        if len(value.items) != 1 and not value.abstraction_kind:
            raise ProgramError("an array has no truth value: use `any` or `all`", "type-error")
        return coerce_to_boolean(trace, get_item(trace, value, 0))
    if isinstance(value, ListValue) and value.prefix_length is not None and value.items:
        return True
    if isinstance(value, ListValue) and has_spilled_items(value):
        return True
    if isinstance(value, (tuple, str, ListValue, View)):
        return get_length(trace, value) > 0
    return value is not None


def require_boolean_meaning(trace: Trace, cell: Cell) -> None:
    """Check that `cell` is not in a column that mixes Boolean words with others, where `no` is true."""
    if trace.host.has_data_trait(trace, HAS_BOOLEAN_WORDS):
        message = "{cell}, but true or false is needed here"
        trace.require_condition(not_(equal(cell.kind, MIXED_WORD_KIND)), message, cell, code="bad-cell")


def cell_equals_text(trace: Trace, cell: Cell, text: str) -> IrValue:
    """Return whether the data `cell` holds the string `text`."""
    return and_(cell.kind <= TEXT_KIND, equal(cell.value, trace.builder.load_entry("text:" + text, 0.0)))


def is_missing(value: Value) -> IrValue:
    """Return whether `value` is None or a missing data cell."""
    return equal(value.kind, MISSING_KIND) if isinstance(value, Cell) else value is None
