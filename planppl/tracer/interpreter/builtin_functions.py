"""The table of built-in functions, and the implementations of those that are not probabilistic primitives."""

from collections.abc import Callable, Hashable
from functools import partial, reduce
from typing import NamedTuple

from planppl.bytecode.constants import BUILTIN_CONSTANTS
from planppl.data.options import DEFAULT_READ_OPTIONS, ReadOptions, validate_read_options
from planppl.diagnostics import Error, Span
from planppl.frontend import Signature
from planppl.ir.dataflow import INF, IrNode, as_boolean
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import Affine, Apply, Scalar, build_expression, is_boolean
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.signals import CallPrelude
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.type_checks import is_list
from planppl.tracer.core.values import (
    SCALAR_TYPES,
    Cell,
    ListValue,
    Value,
)
from planppl.tracer.core.views import EnumerateView, RangeView, StreamView, ZipView
from planppl.tracer.interpreter import collection_builtins
from planppl.tracer.operations import abstract_lists, linear_algebra, mathematics, psdd_variables
from planppl.tracer.operations.arrays import convert_to_array, fold_scalars
from planppl.tracer.operations.comparisons import compare_values
from planppl.tracer.operations.dates import are_dates
from planppl.tracer.operations.indexing import compute_range_length, copy_data_if_mutable
from planppl.tracer.operations.merging import MergeError, make_conditional_merger
from planppl.tracer.operations.missing_values import propagate_missing
from planppl.tracer.operations.operators import apply_binary_operator
from planppl.tracer.operations.rounding import round_number
from planppl.tracer.operations.sequences import (
    MAX_RANGE_LENGTH,
    can_unroll_items,
    coerce_to_boolean,
    coerce_to_integer,
    get_items,
    get_length,
    is_streamed,
)
from planppl.tracer.primitives import (
    conditioning,
    constructors,
    distribution_queries,
    psdd_builtins,
    sampling,
)


class BuiltinDefinition(NamedTuple):
    """A built-in function. `function` takes the trace, and then the arguments by position."""

    signature: Signature
    function: Callable[..., Value]


class CsvFile(NamedTuple):
    """The data source of a call of `read_csv`."""

    path: str
    columns: tuple[str, ...] | None  # None selects all columns
    span: Span  # of the call
    options: ReadOptions = DEFAULT_READ_OPTIONS


BUILTINS: dict[str, BuiltinDefinition] = {}


def _register_builtin(name: str, parameter_list: str, function: Callable[..., Value]) -> None:
    """Add `function` to `BUILTINS` as `name`.

    `parameter_list` is separated by spaces. A trailing `?` marks an optional parameter, and `*` accepts any
    number of further arguments. Parameters after it are optional keywords.
    """
    positional_list, star, keyword_list = parameter_list.partition("*")
    tokens = positional_list.split()
    parameter_names = tuple(token.removesuffix("?") for token in tokens)
    required_count = sum(not token.endswith("?") for token in tokens)
    signature = Signature(parameter_names, required_count, bool(star), tuple(keyword_list.split()))
    BUILTINS[name] = BuiltinDefinition(signature, function)


def get_builtin_signatures() -> dict[str, Signature | None]:
    """Return the signature of each built-in name, or None if it is a constant. Omit the prelude's."""
    return {
        **dict.fromkeys(BUILTIN_CONSTANTS),
        **{name: definition.signature for name, definition in BUILTINS.items() if not name.startswith("__")},
    }


# Sequences


def require_iterable(trace: Trace, value: Value) -> Value:
    """Return `value`, after checking that it is a sequence or reads the stream."""
    if not is_streamed(value):
        get_length(trace, value)  # raises if it is not a sequence
    return value


def _call_range(trace: Trace, *arguments: Value) -> RangeView:
    bounds = [
        trace.force_value(coerce_to_integer(trace, argument), "the length of a range")
        for argument in arguments
    ]
    start, stop = (0, bounds[0]) if len(bounds) == 1 else (bounds[0], bounds[1])
    step = bounds[2] if len(bounds) == 3 else 1
    trace.require_condition(as_boolean(step), "the step of `range` cannot be zero")
    length = compute_range_length(start, stop, step)
    trace.require_condition(
        length <= MAX_RANGE_LENGTH, f"a range is limited to {MAX_RANGE_LENGTH:,} items", code="too-large"
    )
    return RangeView(length if isinstance(length, IrNode) else int(length), start, step)


def _call_zip(trace: Trace, *iterables: Value) -> ZipView:
    return ZipView(*(require_iterable(trace, iterable) for iterable in iterables))


def _call_enumerate(trace: Trace, iterable: Value, start: Value = 0) -> EnumerateView:
    return EnumerateView(require_iterable(trace, iterable), coerce_to_integer(trace, start))


# Reductions. Where the length is not a literal, a function of the prelude computes the result in a loop.


def _approximate_reduction(trace: Trace, sequence: Value) -> Scalar | None:
    """Return the checker's abstraction of any reduction of `sequence`, or None if it has none."""
    result = psdd_variables.approximate_bit_reduction(trace, sequence)
    return abstract_lists.approximate_list_reduction(trace, sequence) if result is None else result


def _call_sum(trace: Trace, iterable: Value, start: Value = 0) -> Value:
    if not can_unroll_items(trace, iterable):
        if (approximation := _approximate_reduction(trace, iterable)) is not None:
            return apply_binary_operator(trace, "Add", start, approximation)
        raise CallPrelude("total", iterable, start)
    items = get_items(trace, iterable)
    is_symbolic = any(isinstance(item, (Affine, Apply)) for item in items)
    if is_symbolic and all(isinstance(term, SCALAR_TYPES) for term in (start, *items)):
        terms = map(trace.coerce_to_scalar, items)
        return fold_scalars(trace, Opcode.ADD, terms, trace.coerce_to_scalar(start))
    return reduce(partial(apply_binary_operator, trace, "Add"), items, start)


def _select_extremum(trace: Trace, comparison: str, extremum: Value, item: Value) -> Value:
    """Return `item` where `comparison` holds between it and `extremum`, and `extremum` elsewhere."""
    condition = trace.force_value(
        compare_values(trace, comparison, item, extremum), "a comparison of sequences"
    )
    try:
        return make_conditional_merger(trace, condition)([item, extremum])
    except MergeError:
        return item if trace.specialize_on(condition) else extremum


def _call_min_or_max(
    opcode: Opcode, prelude_name: str, trace: Trace, *arguments: Value, key: Value = None
) -> Value:
    if key is not None:
        candidates = arguments[0] if len(arguments) == 1 else arguments
        raise CallPrelude("select_by_key", candidates, key, opcode == Opcode.MAX)
    name, comparison = ("min", "Lt") if opcode == Opcode.MIN else ("max", "Gt")
    if len(arguments) == 1 and not can_unroll_items(trace, arguments[0]):
        raise CallPrelude(prelude_name, arguments[0])
    items = get_items(trace, arguments[0]) if len(arguments) == 1 else arguments
    if not items:
        raise ProgramError(f"`{name}` needs a sequence that is not empty")
    if isinstance(items[0], (tuple, str)) or is_list(items[0]) or are_dates(trace, *items):
        return reduce(partial(_select_extremum, trace, comparison), items)

    def fold_items(first: Value, *others: Value) -> Scalar:
        return fold_scalars(trace, opcode, map(trace.coerce_to_scalar, others), trace.coerce_to_scalar(first))

    return propagate_missing(trace, fold_items, *items)


def _call_any_or_all(opcode: Opcode, prelude_name: str, trace: Trace, iterable: Value) -> Scalar:
    if not can_unroll_items(trace, iterable):
        if (approximation := _approximate_reduction(trace, iterable)) is not None:
            return coerce_to_boolean(trace, approximation)
        raise CallPrelude(prelude_name, iterable)
    conditions = (coerce_to_boolean(trace, item) for item in get_items(trace, iterable))
    return fold_scalars(trace, opcode, conditions, opcode == Opcode.AND)


# Numbers


def _call_int(trace: Trace, value: Value) -> Scalar:
    """Return `value` truncated towards zero."""
    x = trace.coerce_to_scalar(value)
    build = partial(build_expression, span_index=trace.span_index)
    if is_boolean(x):
        if isinstance(x, bool):
            return int(x)
        return build(Opcode.ADD, x, 0) if isinstance(x, IrNode) else build(Opcode.FLOOR, x)
    trace.require_condition(build(Opcode.LT, build(Opcode.ABS, x), INF), "`int` needs a finite number")
    if isinstance(x, (int, float)):
        return int(x)
    is_negative = build(Opcode.LT, x, 0)
    ceiling = build(Opcode.NEG, build(Opcode.FLOOR, build(Opcode.NEG, x)))
    return build(Opcode.SELECT, is_negative, ceiling, build(Opcode.FLOOR, x))


def _call_float(trace: Trace, value: Value) -> Scalar:
    if isinstance(value, str) and value.lower().lstrip("+-") in ("inf", "infinity"):
        return float(value)
    return build_expression(Opcode.MUL, 1.0, trace.coerce_to_scalar(value), span_index=trace.span_index)


# Data and distributions


def load_data_value(trace: Trace, key: Hashable, source: object) -> Value:
    """Register the data `source` with the host under `key`, and return the value that refers to it."""
    root_index = trace.host.register_data(key, source)
    trace.specialized_values.pop(trace.builder.load_entry("traits", 0.0), None)  # new data may add traits
    if root_index is None:
        return StreamView()
    root_cell = Cell.from_index(trace.builder, trace.builder.load_entry("roots", root_index))
    return copy_data_if_mutable(trace, root_cell)


def _call_read_csv(
    trace: Trace,
    path: Value,
    columns: Value = None,
    missing: Value = None,
    encoding: Value = None,
    date_format: Value = None,
) -> Value:
    column_names: list[Value] = []
    if columns is not None:
        column_names = [columns] if isinstance(columns, str) else get_items(trace, columns)
    if not (isinstance(path, str) and all(isinstance(name, str) for name in column_names)):
        raise ProgramError("`read_csv` takes a path and a list of column names, all as strings", "type-error")
    selected_columns = None if columns is None else tuple(map(str, column_names))
    markers = get_items(trace, missing) if isinstance(missing, (tuple, ListValue)) else missing
    try:
        options = validate_read_options(
            {"missing": markers, "encoding": encoding, "date_format": date_format}
        )
    except Error as error:
        raise ProgramError(error.diagnostics[0].message, "type-error") from None
    csv_file = CsvFile(path, selected_columns, trace.bytecode.spans[trace.span_index], options)
    return load_data_value(trace, csv_file, csv_file)


def _reject_call(trace: Trace, *arguments: Value) -> None:
    """Stand in for `infer` and `resample`, which need the interpreter's state."""
    raise AssertionError("the interpreter handles this built-in")


_register_builtin("len", "items", get_length)
_register_builtin("range", "start stop? step?", _call_range)
_register_builtin("zip", "*", _call_zip)
_register_builtin("enumerate", "iterable start?", _call_enumerate)
_register_builtin("sum", "iterable start?", _call_sum)
_register_builtin("min", "items * key", partial(_call_min_or_max, Opcode.MIN, "least"))
_register_builtin("max", "items * key", partial(_call_min_or_max, Opcode.MAX, "greatest"))
_register_builtin("any", "iterable", partial(_call_any_or_all, Opcode.OR, "some"))
_register_builtin("all", "iterable", partial(_call_any_or_all, Opcode.AND, "every"))
_register_builtin("list", "iterable?", collection_builtins.call_list)
_register_builtin("tuple", "iterable?", collection_builtins.call_tuple)
_register_builtin("dict", "pairs?", collection_builtins.call_dict)
_register_builtin("reversed", "sequence", collection_builtins.call_reversed)
_register_builtin("map", "function iterable *", collection_builtins.call_map)
_register_builtin("filter", "function iterable", collection_builtins.call_filter)
_register_builtin("sorted", "iterable key? reverse?", collection_builtins.call_sorted)
_register_builtin("__sort_by_keys__", "items keys reverse", collection_builtins.sort_by_keys)
_register_builtin("unique", "iterable", collection_builtins.call_unique)
_register_builtin("round", "number ndigits?", round_number)
_register_builtin("int", "x", lambda trace, x: propagate_missing(trace, partial(_call_int, trace), x))
_register_builtin("float", "x", lambda trace, x: propagate_missing(trace, partial(_call_float, trace), x))
_register_builtin("array", "items", convert_to_array)
_register_builtin("read_csv", "path columns? missing? encoding? date_format?", _call_read_csv)
_register_builtin("observe", "distribution value", conditioning.observe_value)
_register_builtin("assume", "condition", conditioning.assume_condition)
_register_builtin("factor", "log_weight", conditioning.apply_factor)
_register_builtin("sample", "distribution", sampling.sample_distribution)
_register_builtin("uniform_psdd", "n constraint", psdd_builtins.uniform_psdd)
_register_builtin("load_psdd", "path", psdd_builtins.load_psdd)
_register_builtin(
    "learn_psdd",
    "rows constraint? " + " ".join(f"{name}?" for name in psdd_builtins.LEARNING_OPTION_NAMES),
    psdd_builtins.learn_psdd,
)
_register_builtin("resample", "", _reject_call)
_register_builtin("infer", "model *", _reject_call)
for _module in (mathematics, linear_algebra, constructors, distribution_queries):
    for _name, _definition in _module.BUILTINS.items():
        _register_builtin(_name, *_definition)
