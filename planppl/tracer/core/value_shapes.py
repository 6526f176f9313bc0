"""The shapes of program values and call frames, and the layouts of tape records and table rows.

They follow the conventions of the scalar shapes, which they extend.
"""

from collections.abc import Hashable, Iterator
from typing import Literal, NamedTuple

from planppl.symbolic.normalization.shape_types import (
    GraphShape,
    NodeShape,
    NumberShape,
    ScalarShape,
    Slot,
    VariableShape,
)
from planppl.tracer.core.values import Compound, HistoryRange

type ValueShape = (
    ScalarShape | UnsetShape | OpaqueShape | TupleShape | CellShape | CompoundShape | ListShape | AliasShape
)
type BindingShape = ValueShape | VariableReference


class UnsetShape(NamedTuple):
    """The content of an unassigned register."""

    discriminator: Literal["unset"] = "unset"


class OpaqueShape(NamedTuple):
    """A value that contains no number, such as a string or None."""

    value: str | None
    discriminator: Literal["opaque"] = "opaque"


class TupleShape(NamedTuple):
    """A tuple of values."""

    items: tuple[ValueShape, ...]
    discriminator: Literal["tuple"] = "tuple"


class CellShape(NamedTuple):
    """A data cell. `contents` has its kind and its value, or is None if they are read at `cell_index`."""

    cell_index: NumberShape
    contents: tuple[NumberShape, NumberShape] | None
    is_computed: bool = False  # whether it is a `ComputedCell`
    discriminator: Literal["cell"] = "cell"


class CompoundShape(NamedTuple):
    """A compound value: an instance of `value_class`, with the shapes of its `components`."""

    value_class: type[Compound]
    tag: Hashable
    components: tuple[ValueShape, ...]
    discriminator: Literal["record"] = "record"


class PaddingShape(NamedTuple):
    """The shape of a `Padding`."""

    slots: tuple[ValueShape, ...]
    length_bound: NumberShape | None


class ListShape(NamedTuple):
    """The first occurrence of a list, an array or a dict."""

    is_array: bool
    keys: tuple[str, ...] | None  # of a dict
    is_modified: bool  # since the start of a long loop
    copy_span_index: int  # `ListValue.copy_span_index`
    history: HistoryRange | None
    prefix_length: NumberShape | None  # the number of elements before `items`
    items: tuple[ValueShape, ...]
    summary_elements: tuple[ValueShape, ...]  # the checker's abstraction of the prefix
    abstraction_kind: str  # `ListValue.abstraction_kind`; empty outside the checker
    padding: PaddingShape | None = None
    discriminator: Literal["list"] = "list"


class AliasShape(NamedTuple):
    """A later occurrence of a list. Lists are numbered in order of first occurrence."""

    list_index: int
    discriminator: Literal["alias"] = "alias"


class VariableReference(NamedTuple):
    """A taped variable that has not been sampled."""

    variable_index: int
    discriminator: Literal["variable"] = "variable"


class PathShape(NamedTuple):
    """A masked path. `registers` pairs the index of each live, assigned register with its value."""

    pc: int
    mask: ScalarShape
    has_particles: NumberShape | None  # None if the path is known to have a particle
    registers: tuple[tuple[int, ValueShape], ...]


class FrameShape(NamedTuple):
    """A call frame. `folded_frame_count` is zero unless the checker has folded a recursion."""

    function_key: str
    folded_frame_count: int
    paths: tuple[PathShape, ...]


class StateFlags(NamedTuple):
    """The fields of a state that are not values."""

    is_divergent: bool
    has_started_stream: bool  # `ProgramState.has_started_stream`
    history_count: int
    has_singular_gaussians: bool  # `IrBuilder.has_singular_gaussians`


class TableRowLayout(NamedTuple):
    """The layout of the rows of a materialized list. The slots of `item` are offsets into a row."""

    item: ValueShape
    slot_count: int
    span_index: int  # of the statement that materialized the list


class TapeRecordLayout(NamedTuple):
    """The layout of a tape record. The record stores its uniform slots before its varying slots."""

    variables: tuple[VariableShape, ...]  # those that remain taped, then those that the step eliminated
    nodes: tuple[NodeShape, ...]  # of the eliminated variables
    bindings: tuple[BindingShape, ...]  # of the variables that were taped at the start of the step
    items: tuple[tuple[int, ValueShape], ...]  # each with its history id
    uniform_count: int


class BackwardShape(NamedTuple):
    """The state of the backward pass, before it reads the tape record at `address`."""

    history_ids: tuple[int, ...]  # of the histories to report
    is_divergent: bool
    variables: tuple[VariableShape, ...]
    graph: GraphShape
    bindings: tuple[BindingShape, ...]
    address: NumberShape
    layout_index: NumberShape | None  # of the record; None until the particles are split by it
    has_singular_gaussians: bool  # `IrBuilder.has_singular_gaussians`
    discriminator: Literal["backward"] = "backward"


def find_shapes[Shape](root: tuple[object, ...], shape_class: type[Shape]) -> Iterator[Shape]:
    """Yield each instance of `shape_class` within `root`, which is a shape or a tuple of shapes.

    The tags of compound values are skipped, since the slots of a `TableRowLayout` are not those of `root`.
    """
    pending: list[object] = [root]
    while pending:
        shape = pending.pop()
        if isinstance(shape, shape_class):
            yield shape
        if isinstance(shape, CompoundShape):
            pending += shape.components
        elif isinstance(shape, tuple) and not isinstance(shape, Slot):
            pending += shape
