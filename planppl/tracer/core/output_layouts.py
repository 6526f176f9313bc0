"""The structure of a yielded or returned value. A `leaf_index` is an index into the output's scalars."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from planppl.tracer.core.values import HistoryRange

type ScalarLayout = LiteralLayout | NumberLayout | CellLayout
type OutputLayout = ScalarLayout | OpaqueLayout | ListLayout | DictLayout | JointLayout | ReferenceLayout
type ValuePath = tuple[int | str, ...]  # the indices and keys that lead from a value to one of its scalars

MAX_OUTCOME_COUNT = 64  # integer values of a number whose probabilities are reported

_FIRST_REFERENCE_TAG = -16


class LiteralLayout(NamedTuple):
    """A number that is known when the step is traced."""

    value: float
    discriminator: Literal["literal"] = "literal"


class NumberLayout(NamedTuple):
    """A number or a random expression. If it `is_angle`, the next two leaves are its cosine and its sine.

    If it has `outcomes`, the next leaves are their indicators. A Boolean `is_indicator` of its own outcome 1.
    """

    leaf_index: int
    is_angle: bool = False
    outcomes: tuple[int, ...] = ()
    is_indicator: bool = False
    discriminator: Literal["number"] = "number"


class CellLayout(NamedTuple):
    """A data cell, whose kind is at `leaf_index` and whose value is at `leaf_index + 1`."""

    leaf_index: int
    discriminator: Literal["cell"] = "cell"


class OpaqueLayout(NamedTuple):
    """A string or None."""

    value: str | None
    discriminator: Literal["opaque"] = "opaque"


class ReferenceLayout(NamedTuple):
    """A number with references to the tape. It has no leaf: a later pass outputs it under `tag`."""

    tag: int
    discriminator: Literal["reference"] = "reference"


class ListLayout(NamedTuple):
    """A sequence. The elements of `history` are on the tape, and precede `items`."""

    items: tuple[OutputLayout, ...]
    history: HistoryRange | None = None
    discriminator: Literal["list"] = "list"


class DictLayout(NamedTuple):
    """A dict, with one of `items` for each of `keys`."""

    items: tuple[OutputLayout, ...]
    keys: tuple[str, ...]
    discriminator: Literal["dict"] = "dict"


class JointLayout(NamedTuple):
    """The root of an output whose covariance is reported: a list or a dict, with `scalars` at `paths`.

    From `pair_start`, the output's moments have an entry `(m[i], 0)` for each scalar, and then an entry
    `(m[i] + m[j], 2 * c[i, j])` for each pair i < j, where `m` and `c` are the means and the covariances in
    one particle. The variances of these entries over all particles give the covariance. If `pair_start` is
    None, it comes from the output's subgraph.
    """

    value: ListLayout | DictLayout
    paths: tuple[ValuePath, ...]
    scalars: tuple[ScalarLayout, ...]
    pair_start: int | None
    discriminator: Literal["joint"] = "joint"


def get_reference_tag(index: int) -> int:
    """Return the tag of the result's number `index`, of those with references. No other output has it."""
    return _FIRST_REFERENCE_TAG - index


def get_value_layout(layout: OutputLayout) -> OutputLayout:
    """Return the layout of the value itself, which a `JointLayout` wraps."""
    return layout.value if isinstance(layout, JointLayout) else layout


def has_references(layout: OutputLayout) -> bool:
    """Return whether a number or a history within `layout` has references to the tape."""
    match get_value_layout(layout):
        case ListLayout(_, HistoryRange(has_references=True)) | ReferenceLayout():
            return True
        case ListLayout(items) | DictLayout(items):
            return any(map(has_references, items))
    return False


def get_value_leaf(layout: NumberLayout | CellLayout) -> int:
    """Return the index of the leaf that holds the value of `layout`."""
    return layout.leaf_index + isinstance(layout, CellLayout)


def iterate_scalars(layout: OutputLayout, path: ValuePath = ()) -> Iterator[tuple[ValuePath, ScalarLayout]]:
    """Yield the path, which extends `path`, and the layout of each number or cell outside any history."""
    match get_value_layout(layout):
        case ListLayout(items, history=None):
            for index, item in enumerate(items):
                yield from iterate_scalars(item, (*path, index))
        case DictLayout(items, keys):
            for key, item in zip(keys, items, strict=True):
                yield from iterate_scalars(item, (*path, key))
        case LiteralLayout() | NumberLayout() | CellLayout() as scalar:
            yield path, scalar
