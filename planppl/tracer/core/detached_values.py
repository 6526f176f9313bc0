"""Values that pass between a model and a nested `infer`, which have separate states and symbolic graphs.

A *detached* value is the shape of a value without variables. It is hashable, and belongs to no trace.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, override

from planppl.bytecode.constants import CompoundValue
from planppl.diagnostics import Diagnostic, Span
from planppl.ir.dataflow import IrBuilder, IrValue
from planppl.symbolic.graph import SymbolicGraph
from planppl.symbolic.normalization.shape_types import Slot
from planppl.tracer.core.shape_conversion import ValueInstantiator, ValueShapeExtractor
from planppl.tracer.core.value_shapes import ValueShape
from planppl.tracer.core.values import ListValue, Value, make_compound_value

# Levels of `infer` within one another. Each uses Python's stack, and the limit ends an unbounded recursion.
MAX_NESTED_INFERENCE_DEPTH = 64
_FRAMES_PER_LEVEL = 40  # of Python's stack
_FAILURE_PREFIX = "the model of this `infer` fails at"

type SlotReader = Callable[[int, bool], IrValue]  # takes a slot's index and whether it is Boolean


class NestedResult(NamedTuple):
    """The outcome of a nested `infer`. A run has one of `posteriors`, and the checker each possible one.

    There is none if the model fails, with `error_message` and `error_code`.
    """

    posteriors: tuple[ValueShape, ...]  # detached distributions
    sampled_sites: frozenset[int] | None = None  # in a run; None if the posterior is exact
    warnings: tuple[Diagnostic, ...] = ()
    error_message: str = ""
    error_code: str = "bad-infer"
    is_reusable: bool = True  # whether a step that holds the result may be cached


class NestingTooDeep(Exception):
    """Report that a nested `infer` may recurse without end."""


@contextmanager
def limit_nesting_depth(active_calls: list[ValueShape], call: ValueShape) -> Iterator[None]:
    """Add `call` to `active_calls` within the `with` block, and give Python the stack that it needs.

    Raise `NestingTooDeep` if `call` is already active, or if there are `MAX_NESTED_INFERENCE_DEPTH` others.
    """
    if call in active_calls or len(active_calls) >= MAX_NESTED_INFERENCE_DEPTH:
        raise NestingTooDeep
    active_calls.append(call)
    sys.setrecursionlimit(sys.getrecursionlimit() + _FRAMES_PER_LEVEL)
    try:
        yield
    finally:
        sys.setrecursionlimit(sys.getrecursionlimit() - _FRAMES_PER_LEVEL)
        active_calls.pop()


def describe_nested_failure(code: str, message: str, span: Span | None) -> NestedResult:
    """Return the result of a nested model that fails at `span`, with the error `code` and `message`."""
    if span and not message.startswith(_FAILURE_PREFIX):
        message = f"{_FAILURE_PREFIX} {span.location}: {message}"
    return NestedResult((), error_message=message, error_code=code)


def copy_value(
    root: Value, convert_leaf: Callable[[Value], Value] = lambda leaf: leaf, clock: int = 0
) -> Value:
    """Return a deep copy of `root`, with its aliasing, and `convert_leaf` of each value that has no parts.

    `clock` is the time at which the copied lists are created.
    """
    list_copies: dict[ListValue, ListValue] = {}

    def copy_part(value: Value) -> Value:
        if isinstance(value, tuple):
            return tuple(map(copy_part, value))
        if isinstance(value, CompoundValue):
            return make_compound_value(type(value), value.tag, map(copy_part, value.components))
        if not isinstance(value, ListValue):
            return convert_leaf(value)
        if value not in list_copies:
            keys = None if value.keys is None else list(value.keys)
            list_copy = list_copies[value] = ListValue([], clock, value.is_array, keys)
            list_copy.items = list(map(copy_part, value.items))
            list_copy.summary_elements = list(map(copy_part, value.summary_elements))
            list_copy.prefix_length = value.prefix_length
            list_copy.abstraction_kind = value.abstraction_kind
        return list_copies[value]

    return copy_part(root)


def detach_value(value: Value) -> tuple[ValueShape, tuple[IrValue, ...]]:
    """Return the shape of `value`, which must have no variables, and the IR nodes that its slots replace."""
    extractor = _NumberExtractor(SymbolicGraph(IrBuilder()))
    shape = extractor.extract_value(copy_value(value), extractor.store_keeping_literals)
    return shape, tuple(extractor.uniform_values)


def attach_value(builder: IrBuilder, shape: ValueShape, read_slot: SlotReader) -> Value:
    """Return the value that the detached `shape` describes, with the numbers of `read_slot`."""
    return _SlotInstantiator(builder, read_slot).instantiate_value(shape)


class _NumberExtractor(ValueShapeExtractor):
    """Stores uniform and varying numbers in one sequence of slots."""

    @override
    def allocate_slot(self, value: IrValue, uniform: bool) -> Slot:
        return super().allocate_slot(value, uniform=True)


class _SlotInstantiator(ValueInstantiator):
    def __init__(self, builder: IrBuilder, read_slot: SlotReader) -> None:
        super().__init__(builder, ())
        self._read_slot = read_slot

    @override
    def load_slot(self, index: int, is_uniform: bool, is_boolean: bool) -> IrValue:
        return self._read_slot(index, is_boolean)
