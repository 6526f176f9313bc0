"""The classes of views. A view is an immutable sequence whose items are computed when they are read."""

from planppl.ir.dataflow import IrValue
from planppl.symbolic.expressions import Scalar
from planppl.tracer.core.values import RowLayout, Value, View


class SizedView(View):
    """A view whose first component is its length."""

    __slots__ = ()
    components: tuple[IrValue, *tuple[Value, ...]]


class RangeView(SizedView):
    """`length` integers from `start`, at intervals of `step`."""

    __slots__ = ()
    components: tuple[IrValue, IrValue, IrValue]

    def __init__(self, length: IrValue, start: IrValue, step: IrValue) -> None:
        super().__init__("range", length, start, step)


class SliceView(SizedView):
    """`length` items of `source` from the index `start`, at intervals of `step`."""

    __slots__ = ()
    components: tuple[IrValue, IrValue, IrValue, Value]

    def __init__(self, length: IrValue, start: IrValue, step: IrValue, source: Value) -> None:
        super().__init__("slice", length, start, step, source)


class FixedView(SizedView):
    """The sequence `source`, with its `length` specialized to a literal."""

    __slots__ = ()
    components: tuple[IrValue, Value]

    def __init__(self, length: IrValue, source: Value) -> None:
        super().__init__("fixed", length, source)


class TableView(SizedView):
    """A materialized list, whose rows have `layout` and start at the data cell `start`."""

    __slots__ = ()
    components: tuple[IrValue, IrValue, RowLayout]

    def __init__(self, length: IrValue, start: IrValue, layout: RowLayout) -> None:
        super().__init__("table", length, start, layout)


class CellsView(SizedView):
    """A data sequence selected by finite variables. It is at `cell_index`, and its first item at `start`."""

    __slots__ = ()
    components: tuple[IrValue, Scalar, Scalar]

    def __init__(self, length: IrValue, start: Scalar, cell_index: Scalar) -> None:
        super().__init__("cells", length, start, cell_index)


class BitsView(SizedView):
    """The bits of the PSDD variable that `vector` refers to."""

    __slots__ = ()
    components: tuple[IrValue, Scalar]

    def __init__(self, length: IrValue, vector: Scalar) -> None:
        super().__init__("bits", length, vector)


class EnumerateView(View):
    """The items of `source`, each paired with an index that counts from `start`."""

    __slots__ = ()
    components: tuple[Value, Scalar]

    def __init__(self, source: Value, start: Scalar) -> None:
        super().__init__("enumerate", source, start)


class StreamView(View):
    """The rows of the stream."""

    __slots__ = ()
    components: tuple[()]

    def __init__(self) -> None:
        super().__init__("stream")


class ZipView(View):
    """Tuples of the corresponding items of `sources`."""

    __slots__ = ()

    def __init__(self, *sources: Value) -> None:
        super().__init__("zip", *sources)
