"""The interface between the tracer and its host.

The host drives the tracer. It is a `ConcreteHost`, which has data, or the checker's `AbstractHost`. The type
parameter `TraceT` is always `Trace`, which cannot be imported here because a trace refers to its host.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from planppl.ir.dataflow import IrBuilder, IrNode, IrValue
from planppl.symbolic.expressions import SampledValue, Scalar, Table, Var
from planppl.symbolic.graph import SampleEvent, SymbolicGraph
from planppl.symbolic.normalization.shapes import ShapeExtractor, StoragePolicy
from planppl.tracer.core.detached_values import NestedResult
from planppl.tracer.core.errors import RuntimeCheck
from planppl.tracer.core.state import ProgramState
from planppl.tracer.core.value_shapes import TapeRecordLayout, ValueShape
from planppl.tracer.core.values import Cell, ListValue, Value, View
lazy from planppl.ir.prng import FloatArray
lazy from planppl.psdd.tracing.interning import InternedPsdd

type ModelArgument = tuple[str, object]  # ("value", a literal) or ("data", a data source)
type RecordEntries = Sequence[float] | FloatArray  # the tape, from the end of a record's header


class FiniteBounds(NamedTuple):
    """Hold the inclusive bounds of a finite domain."""

    low: int
    high: int
    has_unknown_width: bool = False  # in the checker: the domain stands for one of any size


class PsddProvider[TraceT](Protocol):
    """Supply a program's PSDDs. Each method returns None in the checker, which builds no circuit."""

    def build_uniform(self, trace: TraceT, width: IrValue, constraint: Value) -> InternedPsdd | None:
        """Return the uniform distribution over the states of `width` bits that satisfy `constraint`."""

    def load_file(self, trace: TraceT, path: str) -> InternedPsdd | None:
        """Return the PSDD in the file at `path`, which is relative to the program."""

    def learn_from_rows(
        self, trace: TraceT, rows: Value, constraint: Value, options: Mapping[str, Value]
    ) -> InternedPsdd | None:
        """Return the PSDD that is learned from `rows` under `constraint`, with the learner's `options`."""


class HostProtocol[TraceT](Protocol):
    """Make the decisions in which a run and the checker differ."""

    has_data: bool  # whether it can evaluate a node, which the checker cannot

    @property
    def psdd_provider(self) -> PsddProvider[TraceT]:
        """The source of the program's PSDDs."""

    # Inputs.

    def decide_value(self, node: IrNode, candidates: Sequence[float]) -> float:
        """Return the value of the uniform `node`. The checker explores each of `candidates`."""

    def evaluate_over_range(self, numbers: Sequence[IrValue], count: int) -> list[list[float]]:
        """Return the values of each of `numbers` as the particle index runs up to `count`, if `has_data`.

        That index must be their only varying input.
        """

    def find_common_values(self, numbers: Sequence[IrValue]) -> list[float] | None:
        """Return the values of `numbers` if `has_data` and all particles agree on them, else None."""

    def get_text(self, text_id: float) -> str:
        """Return the text of a cell whose value is `text_id`, if `has_data`."""

    def register_data(self, key: Hashable, source: object) -> int | None:
        """Return the index of the data `source` in the table `roots`, or None if it is the stream."""

    def infer_nested(self, trace: TraceT, call: ValueShape) -> NestedResult:
        """Return the posterior of the detached `call` of a nested `infer`. In a run it has only literals."""

    def is_continuous_site(self, trace: TraceT, site: int) -> bool:
        """Return whether `site`, of which `trace` holds a sample, is known to have a continuous family."""

    def intern_constants(self, values: tuple[float, ...]) -> str:
        """Return the name of a table that holds `values`."""

    def get_argument(self, index: int, name: str, is_required: bool) -> ModelArgument | None:
        """Return the model's argument at `index` or named `name`, or None if the caller passes none.

        The checker supplies data if the argument `is_required`.
        """

    def has_data_trait(self, trace: TraceT, traits: int) -> bool:
        """Return whether the data has one of the bits `traits`, from `cell_kinds`, and guard on that."""

    def get_presence_mask(self, trace: TraceT, value: Cell | IrNode) -> IrValue:
        """Return the mask under which `value`, which is observed, is not missing."""

    # The state and its shape.

    def create_graph(self, builder: IrBuilder, engine: str, symbolic_sites: frozenset[int]) -> SymbolicGraph:
        """Return an empty graph of `engine`."""

    def choose_parameter_storage(self, extractor: ShapeExtractor) -> StoragePolicy:
        """Return the method of `extractor` that stores the numbers of the graph's nodes."""

    def widen_state(self, trace: TraceT, state: ProgramState) -> bool:
        """Widen `state` if its program point has had too many shapes, and return whether it changed."""

    def record_sample(self, trace: TraceT, event: SampleEvent, value: SampledValue) -> None:
        """Record in `trace` what a run needs to know about the sampled `value`."""

    def record_unpadded_items(self, trace: TraceT, items: Sequence[Value]) -> None:
        """Record that the particles split, because a padded list cannot hold `items`."""

    # Checks.

    def can_check(self, scalars: Iterable[Scalar]) -> bool:
        """Return whether a condition on `scalars` can be checked. The checker can check only literals."""

    def record_runtime_check(self, trace: TraceT, condition: Scalar, check: RuntimeCheck) -> None:
        """Make `check` fail in each running particle where `condition` is false."""

    def can_speculate_empty(self, variable: Var) -> bool:
        """Return whether to speculate that no particle takes a branch that would sample `variable`."""

    # Sequences whose lengths the data determines.

    def specialize_size(self, trace: TraceT, size: IrValue, candidates: Sequence[int] = ()) -> int | None:
        """Return the length or stride `size` as a literal, or None if the checker does not know it."""

    def specialize_bounds(self, trace: TraceT, low: IrValue, high: IrValue) -> FiniteBounds | None:
        """Return the uniform bounds of a `RandInt` as literals, or None if they allow no finite domain."""

    def copy_data(self, trace: TraceT, data: Cell | View) -> ListValue:
        """Return a mutable list with the items of `data`."""

    def summarize_repetition(self, trace: TraceT, sequence: Value, count: Scalar) -> ListValue | None:
        """Return an abstraction of `sequence * count`, or None if it must be computed item by item."""

    def force_index(self, trace: TraceT, index: Value) -> None:
        """Sample the variables of `index` if a run needs its value for a slice or a store that follows."""

    def check_mixed_data_index(self, trace: TraceT, index: Table) -> None:
        """Check an `index` that is about to be sampled because it selects data cells of different kinds."""

    # Histories, which a run keeps on the tape.

    def intern_record_layout(self, layout: TapeRecordLayout) -> int:
        """Return the index that identifies `layout` on the tape."""

    def read_lineage(self, address: IrValue) -> Sequence[tuple[TapeRecordLayout, RecordEntries]]:
        """Return the layout and the entries of each record, from the one at `address` back to the first."""

    def compute_lookback(self, trace: TraceT, items: Value, index: Value) -> IrValue:
        """Return the distance of the computed `index` from the end of `items`, or infinity if unknown."""

    def should_defer_allocation(self, trace: TraceT, count: Value) -> bool:
        """Return whether a list of `count` items grows as it is indexed."""
