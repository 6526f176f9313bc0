"""The shapes of numbers, expressions and graphs: their structure, with the numbers moved into slots.

Shapes are dictionary keys, and one state may have 100,000 slots. They are named tuples because those hash and
compare about eight times faster than dataclasses, and their classes take a quarter of the time to create.
Tuples compare without regard to their class, so each member of a union has a distinct `discriminator`.

A `variable_index` refers to the `VariableShape` tuple that accompanies the shape. A `span_index` is an index
into the program's source spans, or -1.
"""

from typing import Literal, NamedTuple

from planppl.symbolic.expressions import ExpressionOpcode

type NumberShape = Slot | LiteralShape | NegationShape
type ScalarShape = NumberShape | AffineShape | TableShape | ApplyShape


class Slot(NamedTuple):
    """A number that is stored outside the shape. Uniform slots and varying slots are numbered separately."""

    slot_index: int
    is_uniform: bool
    is_boolean: bool
    is_angle: bool = False  # it comes from `wrap_angle`, so a report has its circular statistics
    discriminator: Literal["slot"] = "slot"


class LiteralShape(NamedTuple):
    """A number that is part of the shape.

    `is_boolean` distinguishes `True` from `1`. The `content` of a float is its `repr`, so that `1.0` differs
    from `1`, `-0.0` differs from `0.0`, and NaN equals itself.
    """

    content: int | str
    is_boolean: bool
    discriminator: Literal["literal"] = "literal"

    @property
    def value(self) -> float:
        """The Boolean, integer or float."""
        return float(self.content) if isinstance(self.content, str) else self.content


class NegationShape(NamedTuple):
    """The logical negation of `operand`."""

    operand: NumberShape
    discriminator: Literal["negation"] = "negation"


class AffineShape(NamedTuple):
    """`constant` plus `terms`, which are pairs of a variable index and its coefficient."""

    constant: NumberShape
    terms: tuple[tuple[int, NumberShape], ...]
    span_index: int
    discriminator: Literal["affine"] = "affine"


class TableShape(NamedTuple):
    """One of `entries` for each joint value of some finite variables."""

    variable_indices: tuple[int, ...]
    entries: tuple[NumberShape, ...]
    discriminator: Literal["table"] = "table"


class OperationShape(NamedTuple):
    """The definition of one `Apply` expression."""

    opcode: ExpressionOpcode
    arguments: tuple[ScalarShape, ...]
    span_index: int


class ApplyShape(NamedTuple):
    """A reference to an operation. Operations are numbered in order of definition, across the whole state.

    `definitions` has the operations that first occur here, in topological order.
    """

    definitions: tuple[OperationShape, ...]
    operation_index: int
    discriminator: Literal["apply"] = "apply"


class VariableShape(NamedTuple):
    """A random variable. `sites` is sorted, and `domain` is empty unless the variable is finite."""

    sites: tuple[int, ...]
    domain: tuple[LiteralShape, ...]
    is_summary: bool


class NodeShape(NamedTuple):
    """The distribution of a variable, given its parents."""

    family: str
    parameters: tuple[ScalarShape, ...]
    span_index: int
    domain: tuple[LiteralShape, ...]
    has_positive_variance: bool
    psdd_json: str = ""  # the circuit of a `PsddNode`


class DelayedSamplingLinks(NamedTuple):
    """The neighbours of a variable in the tree that the engine `ds` maintains."""

    parent_indices: tuple[int, ...]
    child_indices: tuple[int, ...]


class GraphShape(NamedTuple):
    """One of `nodes` and one of `links` per variable, and the variables that the tape refers to."""

    nodes: tuple[NodeShape, ...]
    links: tuple[DelayedSamplingLinks, ...]
    taped_variable_indices: tuple[int, ...]
