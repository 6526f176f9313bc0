"""The widening of lists, which makes one abstract list stand for lists of every length.

A *summarized list* has a prefix of unknown length, and each item of that prefix is an instance of one of its
*summary elements*. A `SUMMARY_LIST` stands for any number of lists, so it has only summary elements.
The *layout* of a value is its structure of containers, without its scalars.
"""

from collections.abc import Hashable, Iterable, Sequence
from functools import partial, reduce
from types import NoneType

from planppl.checker.domain.signatures import MAX_NESTING_DEPTH, compute_item_signature
from planppl.tracer.core.state import ProgramState
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_lists, walk_values
from planppl.tracer.core.values import (
    SCALAR_TYPES,
    SUMMARY_LIST,
    UNKNOWN_WIDTH,
    AbstractVector,
    Cell,
    ListValue,
    Value,
    get_rows,
    make_items_like,
)
from planppl.tracer.operations.abstract_lists import (
    find_owned_lists,
    find_singleton_lists,
    join_values,
    smash_list,
)
from planppl.tracer.operations.arrays import get_rank

# Trailing items that a summarized list keeps exact, so that a read of `items[-1]` loses no precision.
EXACT_TAIL_LENGTH = 1


def widen_to_abstract_vector(trace: Trace, array: ListValue) -> bool:
    """Give `array` an unknown width, and return whether that was possible.

    It is not possible if `array` is empty, holds anything but scalars, or has a row with an alias.
    """
    rows = get_rows(array) if get_rank(array) == 2 else []
    row_reference_count = sum(reference in rows for reference in find_lists(trace.state.iterate_roots()))
    if not array.items or row_reference_count != len(rows):
        return False
    if not all(isinstance(value, (*SCALAR_TYPES, ListValue)) for value in walk_values([array])):
        return False
    columns = list(zip(*(row.items for row in rows), strict=False))

    def join_all(values: Iterable[Value]) -> Value:
        return reduce(partial(join_values, trace), values)

    def make_item() -> Value:
        if not rows:
            return join_all(array.items)
        return trace.allocate_list(make_items_like(rows[0], map(join_all, columns)), True)

    array.items = [make_item() for _ in range(AbstractVector.WIDTH)]
    array.abstraction_kind = UNKNOWN_WIDTH
    return True


def merge_sibling_lists(trace: Trace, lists: Sequence[ListValue], containers: Sequence[ListValue]) -> None:
    """Make each of `lists` a `SUMMARY_LIST`, and merge those that are siblings in one of `containers`."""
    for list_value in lists:
        list_value.abstraction_kind = SUMMARY_LIST
        smash_list(trace, list_value)
    while siblings := next(filter(None, map(_find_sibling_lists, containers)), None):
        _merge_lists(trace.state, *siblings)


def _find_sibling_lists(container: ListValue) -> tuple[ListValue, ListValue] | None:
    """Return two `SUMMARY_LIST`s with the same access path in the summary elements of `container`, if any."""
    lists_by_path: dict[tuple[int, ...], ListValue] = {}
    pending: list[tuple[tuple[int, ...], Value]] = [((), element) for element in container.summary_elements]
    while pending:
        path, value = pending.pop()
        if isinstance(value, ListValue) and value.abstraction_kind == SUMMARY_LIST:
            if lists_by_path.setdefault(path, value) is not value:
                return lists_by_path[path], value
        elif isinstance(value, (tuple, ListValue)) and len(path) <= MAX_NESTING_DEPTH:
            items = value if isinstance(value, tuple) else value.items
            pending += [((*path, index), item) for index, item in enumerate(items)]
    return None


def _merge_lists(state: ProgramState, target: ListValue, source: ListValue) -> None:
    """Move the summary elements of `source` to `target`, and redirect the references in `state`."""
    target.summary_elements += source.summary_elements
    target.copy_span_index = max(target.copy_span_index, source.copy_span_index)
    target.modified_at = max(target.modified_at, source.modified_at)
    source.summary_elements = []
    state.rewrite_values(lambda scalar: scalar, {source: target})


def summarize_list(trace: Trace, list_value: ListValue, joins_elements: bool) -> None:
    """Replace all but the tail of `list_value` by summary elements, one for each signature.

    If `joins_elements`, the elements that have the same layout are joined into one.
    """
    prefix = list_value.summary_elements + list_value.items[:-EXACT_TAIL_LENGTH]
    if not prefix:
        return
    list_value.items = list_value.items[-EXACT_TAIL_LENGTH:]
    list_value.summary_elements = prefix
    list_value.prefix_length = trace.make_unknown()
    alias_classes = _compute_alias_classes(trace.state) if find_lists(prefix) else {}
    elements: dict[object, Value] = {}
    signatures: set[object] = set()
    for item in prefix:
        element = _erase_literals(trace, item)
        aliases = tuple(alias_classes.get(nested_list) for nested_list in find_lists([element]))
        signature = compute_item_signature(trace.graph, element), aliases
        if signature in signatures:
            continue
        signatures.add(signature)
        key = (_compute_layout(element), aliases) if joins_elements else signature
        elements[key] = _join_elements(trace, elements[key], element) if key in elements else element
    list_value.summary_elements = sorted(elements.values(), key=lambda value: repr(_compute_layout(value)))


def _compute_alias_classes(state: ProgramState) -> dict[ListValue, Hashable]:
    """Return, for each list in `state`, what may refer to it. Elements that differ in this are not merged."""
    shared_lists = find_singleton_lists(state) | {
        list_value
        for list_value in find_lists(state.iterate_roots())
        if list_value.abstraction_kind == SUMMARY_LIST
    }
    owners_by_list: dict[ListValue, set[ListValue]] = {}
    for owner in shared_lists:
        for owned_list in find_owned_lists(tuple(owner.summary_elements), shared_lists):
            owners_by_list.setdefault(owned_list, set()).add(owner)
    return {
        **{owned_list: frozenset(owners) for owned_list, owners in owners_by_list.items()},
        **{shared_list: shared_list for shared_list in shared_lists},
    }


def _compute_layout(value: Value, depth: int = 0) -> object:
    """Return the layout of `value`, which is nested in `depth` containers."""
    if isinstance(value, (*SCALAR_TYPES, Cell)):
        return isinstance(value, Cell)
    if not isinstance(value, (tuple, ListValue)) or depth > MAX_NESTING_DEPTH:
        return value if isinstance(value, (str, NoneType)) else (id(value),)
    if isinstance(value, tuple):
        return tuple(_compute_layout(item, depth + 1) for item in value)
    if value.abstraction_kind == SUMMARY_LIST:
        return SUMMARY_LIST
    keys = value.keys and tuple(value.keys)
    contents = _compute_layout((tuple(value.items), tuple(value.summary_elements)), depth)
    return ListValue, value.abstraction_kind, value.is_array, keys, value.copy_span_index, contents


def _join_elements(trace: Trace, target: Value, source: Value) -> Value:
    """Return the join of two values of the same layout. The lists of `target` are updated in place."""
    if isinstance(target, tuple):
        assert isinstance(source, tuple)
        return tuple(map(partial(_join_elements, trace), target, source, strict=True))
    if not isinstance(target, ListValue):
        return join_values(trace, target, source)
    if target is not source:
        assert isinstance(source, ListValue)
        _join_items_in_place(trace, target.items, source.items)
        _join_items_in_place(trace, target.summary_elements, source.summary_elements)
    return target


def _join_items_in_place(trace: Trace, targets: list[Value], sources: list[Value]) -> None:
    for index, (target, source) in enumerate(zip(targets, sources, strict=True)):
        targets[index] = _join_elements(trace, target, source)


def _erase_literals(trace: Trace, value: Value) -> Value:
    """Return `value` with an `UnkC` in place of each literal that is not inside a list."""
    if isinstance(value, bool):
        return trace.make_unknown() > 0.0
    if isinstance(value, (int, float)):
        return trace.make_unknown()
    return tuple(_erase_literals(trace, item) for item in value) if isinstance(value, tuple) else value
