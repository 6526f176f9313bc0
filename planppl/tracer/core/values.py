"""The types of the values that a traced program computes with.

A `Value` is a scalar (a literal, an IR node or a symbolic expression), a string, None, a tuple, a mutable
`ListValue`, a data `Cell`, or an immutable `Compound`.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from planppl.bytecode.constants import UNSET as UNSET
from planppl.bytecode.constants import Builtin, CompoundValue
from planppl.data.cell_kinds import MISSING_KIND, NUMBER_KIND
from planppl.diagnostics import NO_SPAN
from planppl.ir.dataflow import IrBuilder, IrNode, IrValue, as_float
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import Affine, Apply, Scalar, Table, get_number

type Compound = (
    View | Distribution | Function | SliceValue | RowLayout | MaybeAssigned | StringChoice | Builtin
)
type Value = Scalar | str | tuple[Value, ...] | ListValue | Cell | Compound | UNSET | None
SCALAR_TYPES = (float, int, IrNode, Affine, Table, Apply)

# The values of `ListValue.abstraction_kind` that only the checker uses.
UNKNOWN_WIDTH = "wide"  # the items are an `AbstractVector`
SUMMARY_LIST = "many"  # represents any number of lists, so it has only summary elements and never loses one

_NO_CELL_INDEX = -1.0


class View(CompoundValue[Value]):
    """A lazy sequence. Each subclass, in `views`, has its own `tag`; its arguments are its `components`."""

    __slots__ = ()
    tag: str


class DistributionTag(NamedTuple):
    """The part of a distribution value that is not a parameter."""

    family: str
    span_index: int
    is_abstract_vector: bool = False  # the checker does not know the number of parameters
    psdd_json: str = ""  # the circuit of a PSDD; empty in the checker, which loads none


class Distribution(CompoundValue[Value]):
    """A distribution value. Its family determines its `components`.

    They are a mask and two distributions for "either", a mean and a covariance for "MvGaussian", any value
    for "Delta", and the width for a PSDD. For any other family they are its scalar parameters.
    """

    __slots__ = ()
    tag: DistributionTag

    @property
    def has_unknown_width(self) -> bool:
        """Whether the number of parameters is unknown, which is possible only in the checker."""
        return self.tag.is_abstract_vector

    def get_parameters(self) -> list[Scalar]:
        """Return the components of a family whose parameters are scalars."""
        return _get_scalars(self.components)

    def get_choice(self) -> tuple[Scalar, Distribution, Distribution]:
        """Return the mask of an "either", the distribution under that mask, and the one elsewhere."""
        mask, first, second = self.components
        assert isinstance(first, Distribution) and isinstance(second, Distribution)
        return get_scalar(mask), first, second

    def get_mean_and_covariance(self) -> tuple[list[Scalar], list[list[Scalar]]]:
        """Return the mean of an "MvGaussian", and the rows of its covariance."""
        mean, covariance = self.components
        assert isinstance(covariance, tuple)
        return _get_scalars(mean), list(map(_get_scalars, covariance))


class Function(CompoundValue[Value]):
    """A user function. `tag` is the key of its bytecode. `components` are its defaults, then its captures."""

    __slots__ = ()
    tag: str


class SliceValue(CompoundValue[Value]):
    """The start, stop and step of a slice."""

    __slots__ = ()
    tag: None
    components: tuple[Value, Value, Value]


class RowLayout(CompoundValue[Value]):
    """The layout of the rows of a `TableView`. `tag` is a `TableRowLayout`, from `value_shapes`."""

    __slots__ = ()


class MaybeAssigned(CompoundValue[Value]):
    """A variable that only some particles have assigned: the mask of those particles, and its value."""

    __slots__ = ()
    tag: None
    components: tuple[Scalar, Value]


class StringChoice(CompoundValue[Value]):
    """A string that differs between particles: the index of each particle's string, and then the strings."""

    __slots__ = ()
    tag: None

    @property
    def index(self) -> Scalar:
        return get_scalar(self.components[0])

    @property
    def strings(self) -> list[str]:
        return list(map(str, self.components[1:]))


class Cell:
    """A data item that is read when the step runs: a number, None, a string or a sequence of cells.

    `cell_index` is its index in the data tables, or -1 if it wraps a value that the program computed.
    """

    __slots__ = ("cell_index", "kind", "value")

    def __init__(self, cell_index: IrValue, kind: IrValue, value: IrValue) -> None:
        self.cell_index = cell_index
        self.kind = kind
        self.value = value

    @staticmethod
    def from_index(builder: IrBuilder, cell_index: IrValue) -> Cell:
        """Return the cell whose kind and value are loaded from the data tables at `cell_index`."""
        kind = builder.load_entry("kind", cell_index)
        return Cell(cell_index, kind, builder.load_entry("value", cell_index))

    @staticmethod
    def from_value(value: Value) -> Cell:
        """Return `value`, which must be a cell, a number or None, as a cell."""
        if isinstance(value, Cell):
            return value
        if value is None:
            return Cell(_NO_CELL_INDEX, MISSING_KIND, 0.0)
        return Cell(_NO_CELL_INDEX, NUMBER_KIND, as_float(get_number(value)))

    @property
    def is_direct_load(self) -> bool:
        """Whether the kind and the value are loads at the cell's index, so that the index determines both."""
        return all(
            isinstance(node, IrNode) and node.opcode == Opcode.LOAD and node.args[0] == self.cell_index
            for node in (self.kind, self.value)
        )


class ComputedCell(Cell):
    """A number that was computed from cells, or a missing value if one of them is missing.

    `cell_index` is that of a missing operand, for error messages, or else that of the first.
    """

    __slots__ = ()


class HistoryRange(NamedTuple):
    """The slice `start:stop` of the items that the tape holds under `history_id`."""

    history_id: int
    start: int = 0
    stop: int | None = None
    has_references: bool = False  # whether an item refers to other items, as in `history.references`
    item_layout: Hashable = None  # set once `history.indexed_histories` has examined the items

    @property
    def is_full_history(self) -> bool:
        """Whether this is the history itself rather than a slice of it."""
        return self.stop is None


class Padding(NamedTuple):
    """The items of a list whose length differs between particles. See `operations.padded_lists`."""

    slots: tuple[Value, ...]
    length_bound: IrValue | None  # uniform; None if the only slot holds the last item, and the rest are lost


class ListValue:
    """A mutable list, array or dict. A dict has one of `keys` for each of `items`.

    If `prefix_length` is not None, that many items precede `items`. A run keeps them on the tape, at
    `history_range`, or in `padding`; the checker abstracts them as `summary_elements`.
    """

    def __init__(
        self, items: list[Value], clock: int, is_array: bool = False, keys: list[str] | None = None
    ) -> None:
        self.items = items
        self.is_array = is_array
        self.keys = keys
        self.created_at = self.modified_at = clock  # values of `Trace.clock`
        self.copy_span_index = NO_SPAN  # of a merge that created or copied the list in some particles
        self.prefix_length: IrValue | None = None
        self.history_range: HistoryRange | None = None
        self.padding: Padding | None = None
        self.initial_item_count: int | None = None  # at the start of the step; None for a new list
        self.max_lookback: IrValue = 0.0  # the greatest distance from the end that this step has accessed
        self.summary_elements: list[Value] = []
        self.abstraction_kind = UNKNOWN_WIDTH if isinstance(items, AbstractVector) else ""


class AbstractVector(list[Value]):
    """In the checker, the items of a vector whose width depends on the data.

    `WIDTH` items represent any number. Operations on entire vectors depend on their order, but the program
    can observe neither their order nor their count.
    """

    WIDTH = 3


def make_compound_value(value_class: type[Compound], tag: Hashable, components: Iterable[Value]) -> Compound:
    """Return an instance of `value_class` from the `tag` and `components` that another instance had."""
    value = object.__new__(value_class)
    initialize: Callable[..., None] = CompoundValue.__init__  # a subclass's own constructor takes no tag
    initialize(value, tag, *components)
    return value


def make_items_like(template: Value | list[Value], items: Iterable[Value]) -> list[Value]:
    """Return `items` as an `AbstractVector` if `template` has an unknown width, and otherwise as a list."""
    if isinstance(template, ListValue):
        is_abstract = template.abstraction_kind == UNKNOWN_WIDTH
    else:
        is_abstract = isinstance(template, AbstractVector)
    return AbstractVector(items) if is_abstract else list(items)


def get_scalar(value: Value) -> Scalar:
    """Return `value`, which the caller knows to be a number or an expression."""
    assert isinstance(value, SCALAR_TYPES)
    return value


def get_list(value: Value) -> ListValue:
    """Return `value`, which the caller knows to be a list, an array or a dict."""
    assert isinstance(value, ListValue)
    return value


def get_rows(matrix: ListValue) -> list[ListValue]:
    """Return the rows of the two-dimensional array `matrix`."""
    return list(map(get_list, matrix.items))


def _get_scalars(values: Value) -> list[Scalar]:
    """Return the items of `values`, which must be a tuple of scalars."""
    assert isinstance(values, tuple)
    return list(map(get_scalar, values))
