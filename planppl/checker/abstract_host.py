"""The tracer's host in the checker, which has no data, and so answers with unknown values."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

from planppl.checker.abstract_graph import ABSTRACT_ENGINES, AbstractGraph
from planppl.data.cell_kinds import MISSING_KIND
from planppl.ir.dataflow import INF, IrBuilder, IrNode, IrValue, equal, not_
from planppl.symbolic.expressions import SampledValue, Scalar, Table, Var, is_number
from planppl.symbolic.graph import SampleEvent
from planppl.symbolic.normalization.shapes import ShapeExtractor, StoragePolicy
from planppl.tracer.core.errors import ProgramError, RuntimeCheck
from planppl.tracer.core.host import FiniteBounds, ModelArgument
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_expressions
from planppl.tracer.core.type_checks import is_list
from planppl.tracer.core.value_shapes import TapeRecordLayout
from planppl.tracer.core.values import AbstractVector, Cell, ListValue, SliceValue, Value, View
from planppl.tracer.interpreter.calls import ModelArguments
from planppl.tracer.operations.abstract_lists import smash_list
from planppl.tracer.operations.sequences import get_item, has_known_length


class AbstractPsddProvider:
    """Loads, learns and compiles nothing, so the node of each PSDD variable is an `UnkD`."""

    def build_uniform(self, trace: Trace, width: IrValue, constraint: Value) -> None:
        return None

    def load_file(self, trace: Trace, path: str) -> None:
        return None

    def learn_from_rows(
        self, trace: Trace, rows: Value, constraint: Value, options: Mapping[str, Value]
    ) -> None:
        return None


class AbstractHost:
    """`HostProtocol`, except the three methods that `FixpointAnalysis` adds."""

    has_data = False
    psdd_provider = AbstractPsddProvider()

    def __init__(self, arguments: ModelArguments, assumes_forest: bool) -> None:
        """Pass `arguments` to the model, and `assumes_forest` to each graph."""
        self.arguments = arguments
        self._assumes_forest = assumes_forest
        self._table_indices: dict[Hashable, int] = {}

    def evaluate_over_range(self, numbers: Sequence[IrValue], count: int) -> list[list[float]]:
        raise AssertionError("the checker has no data")

    def find_common_values(self, numbers: Sequence[IrValue]) -> None:
        return None

    def get_text(self, text_id: float) -> str:
        raise AssertionError("the checker has no data")

    def is_continuous_site(self, trace: Trace, site: int) -> bool:
        return False

    def register_data(self, key: Hashable, source: object) -> int:
        return self._table_indices.setdefault(key, len(self._table_indices))

    def intern_constants(self, values: tuple[float, ...]) -> str:
        return f"constants:{self._table_indices.setdefault(values, len(self._table_indices))}"

    def get_argument(self, position: int, name: str, is_required: bool) -> ModelArgument | None:
        """Return the caller's argument for `name`, or unknown data if it is absent and `is_required`."""
        argument = self.arguments.get(name) or self.arguments.get(position)
        return ("data", None) if argument is None and is_required else argument

    def has_data_trait(self, trace: Trace, traits: int) -> bool:
        """Return False: a trait changes only how a number is computed from cells, and that is unknown."""
        return False

    def get_presence_mask(self, trace: Trace, value: Cell | IrNode) -> IrValue:
        """Return the mask under which `value` is not missing. Any cell or computed number may be missing."""
        # The work limit counts IR nodes, and includes the two of a run's guard on the traits.
        equal(trace.builder.load_entry("traits", 0.0), 0.0)
        return not_(equal(value.kind, MISSING_KIND)) if isinstance(value, Cell) else equal(value, value)

    def create_graph(self, builder: IrBuilder, engine: str, symbolic_sites: frozenset[int]) -> AbstractGraph:
        """Return an empty abstract graph of `engine`."""
        graph = ABSTRACT_ENGINES[engine](builder, symbolic_sites)
        graph.assumes_forest = self._assumes_forest
        return graph

    def choose_parameter_storage(self, extractor: ShapeExtractor) -> StoragePolicy:
        """Return the policy that erases the numbers in nodes, so that more shapes are equal."""
        return extractor.store_erased_parameter

    def record_sample(self, trace: Trace, event: SampleEvent, value: SampledValue) -> None:
        """Do nothing, since the sites of a sampled number would only multiply the shapes."""

    def record_unpadded_items(self, trace: Trace, items: Sequence[Value]) -> None:
        raise AssertionError("the checker pads no list")

    def can_check(self, numbers: Iterable[Scalar]) -> bool:
        """Return whether all `numbers` are literals."""
        return all(isinstance(number, (int, float)) for number in numbers)

    def record_runtime_check(self, trace: Trace, holds: Scalar, check: RuntimeCheck) -> None:
        """Do nothing, since the checker reports only the errors that occur for all data."""

    def can_speculate_empty(self, var: Var) -> bool:
        return False

    def specialize_size(self, trace: Trace, size: IrValue, options: Sequence[int] = ()) -> int | None:
        """Return `size` if it is a literal, and otherwise None."""
        return None if isinstance(size, IrNode) else trace.specialize_on_integer(size, options)

    def specialize_bounds(self, trace: Trace, low: IrValue, high: IrValue) -> FiniteBounds:
        """Return the bounds of an abstract vector, which stand for every `low` and `high`."""
        trace.has_abstract_vector = True
        return FiniteBounds(0, AbstractVector.WIDTH - 1, has_unknown_width=True)

    def copy_data(self, trace: Trace, data: Cell | View) -> ListValue:
        """Return a list of unknown length whose summary element is any item of `data`."""
        summary = trace.allocate_list([])
        summary.prefix_length = trace.make_unknown()
        summary.summary_elements = [get_item(trace, data, trace.make_unknown())]
        return summary

    def summarize_repetition(self, trace: Trace, sequence: Value, count: Scalar) -> ListValue | None:
        """Explore `[0] * n` with two items, which makes a violation certain, and with any number of items."""
        if not (isinstance(count, IrNode) and count.is_uniform and is_list(sequence)):
            return None
        if not (has_known_length(trace, sequence) and sequence.items and all(map(is_number, sequence.items))):
            return None
        if trace.specialize_on(equal(count, 2)):
            return trace.allocate_list(sequence.items * 2)
        summary = trace.allocate_list(sequence.items)
        smash_list(trace, summary)
        return summary

    def force_index(self, trace: Trace, index: Value) -> None:
        """Sample the variables of `index`, as a run may do whatever the length of the sequence."""
        operation = "a slice" if isinstance(index, SliceValue) else "an item assignment"
        for expression in find_expressions([index]):
            trace.force_value(expression, operation)

    def check_mixed_data_index(self, trace: Trace, index: Table) -> None:
        """Raise `bad-cell` if `index` has a `symbolic` variable, which a run must not sample."""
        if any(map(trace.graph.is_annotated_symbolic, index.variables)):
            raise ProgramError(
                "a `symbolic` index into data needs numbers, or rows of one length", "bad-cell"
            )

    # The checker has no tape. It defers nothing, which can only add forced samples.

    def intern_record_layout(self, template: TapeRecordLayout) -> int:
        return 0

    def read_lineage(self, address: IrValue) -> list[tuple[TapeRecordLayout, Sequence[float]]]:
        return []

    def compute_lookback(self, trace: Trace, items: Value, index: Value) -> IrValue:
        return INF

    def should_defer_allocation(self, trace: Trace, count: Value) -> bool:
        return False
