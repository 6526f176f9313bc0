"""The methods of `HostProtocol` that are common to every host that has data."""

from collections.abc import Iterable, Sequence

from planppl.data.cell_kinds import HAS_MISSING_CELLS, MISSING_KIND
from planppl.ir.dataflow import INF, IrBuilder, IrNode, IrValue, and_, equal, is_integer_valued, not_, select
from planppl.ir.operations import Opcode
from planppl.symbolic.engines import ENGINES
from planppl.symbolic.expressions import SampledValue, Scalar, Table, build_expression, collect_variables
from planppl.symbolic.finite_tables import MAX_DOMAIN_SIZE
from planppl.symbolic.graph import SampleEvent, SymbolicGraph
from planppl.symbolic.inequalities import bound_mask
from planppl.symbolic.normalization.shapes import ShapeExtractor, StoragePolicy
from planppl.tracer.core.errors import RuntimeCheck
from planppl.tracer.core.host import FiniteBounds
from planppl.tracer.core.signals import RestartRun
from planppl.tracer.core.state import ProgramState
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_expressions
from planppl.tracer.core.type_checks import is_list
from planppl.tracer.core.values import Cell, ListValue, Value, View
from planppl.tracer.interpreter.unrolling import MAX_SHORT_LOOP_ITERATIONS
from planppl.tracer.operations.predication import is_streaming
from planppl.tracer.operations.sequences import coerce_to_integer, get_items, get_length

SYMBOLIC_LIMIT_MESSAGE = (
    "with this data, `{name}` is past a limit on what can stay symbolic: remove its annotation so that it "
    "can be sampled, or use `--force`"
)


class ConcreteHost:
    """Specializes a step on the data, and records its runtime checks. A subclass supplies the data.

    `HostProtocol` documents each method.
    """

    has_data = True
    _unpadded_sites: frozenset[int] = frozenset()  # of the variables that have kept a list from being padded

    def has_data_trait(self, trace: Trace, traits: int) -> bool:
        """Return whether the data has one of `traits`. One guard covers all the traits."""
        entry = trace.builder.load_entry("traits", 0.0)
        if isinstance(entry, IrNode) and entry not in trace.specialized_values:
            trace.specialized_values[entry] = trace.host.decide_value(entry, ())
            trace.guards.append(equal(entry, trace.specialized_values[entry]))
        return bool(int(trace.specialized_values[entry] if isinstance(entry, IrNode) else entry) & traits)

    def get_presence_mask(self, trace: Trace, value: Cell | IrNode) -> IrValue:
        """Return the mask under which `value` is present.

        Until the data has a gap, all values get one mask, so that similar series share their arithmetic. That
        mask always holds. It is not a literal, so that the graph has the structure that the checker analyzed.
        """
        if isinstance(value, Cell):
            self.record_observed_cell(value)
            if not value.is_direct_load or self.has_data_trait(trace, HAS_MISSING_CELLS):
                return not_(equal(value.kind, MISSING_KIND))
        return trace.builder.intern_node(Opcode.EQ, (0.0, 0.0), None, True, True)

    def record_observed_cell(self, cell: Cell) -> None:
        """Record that the model observes the column of `cell`, if the subclass needs to know."""

    def create_graph(self, builder: IrBuilder, engine: str, symbolic_sites: frozenset[int]) -> SymbolicGraph:
        return ENGINES[engine](builder, symbolic_sites)

    def choose_parameter_storage(self, extractor: ShapeExtractor) -> StoragePolicy:
        return extractor.store_parameter

    def widen_state(self, trace: Trace, state: ProgramState) -> bool:
        return False

    def record_sample(self, trace: Trace, event: SampleEvent, value: SampledValue) -> None:
        """Record the sites of `value`, and an error if a size limit has violated a verified plan."""
        violated_sites = event.sites & trace.graph.symbolic_sites
        settings = trace.settings
        is_unpadded = bool(event.sites) and event.sites <= self._unpadded_sites - settings.plan.keys()
        if event.refusal and (violated_sites or is_unpadded) and not is_streaming(trace):
            if is_unpadded:  # as it does not stay symbolic, it can be sampled before it is appended
                raise RestartRun(
                    settings._replace(plan={**settings.plan, **dict.fromkeys(event.sites, "sample")})
                )
            if settings.predication != "off":
                raise RestartRun(settings._replace(predication="off"))
            if settings.is_plan_verified and settings.spills_histories:  # the proof may assume no tape
                raise RestartRun(settings._replace(spills_histories=False))
        if trace.settings.is_plan_verified and event.refusal and violated_sites:
            variable_name = trace.bytecode.sites[min(violated_sites)].name or ""
            message = SYMBOLIC_LIMIT_MESSAGE.replace("{name}", variable_name)
            trace.runtime_checks.append(
                RuntimeCheck(trace.alive_mask, trace.span_index, message, "too-large")
            )
        for number in value if isinstance(value, tuple) else [value]:
            if isinstance(number, IrNode):
                trace.origin_sites[number] = event.sites

    def record_unpadded_items(self, trace: Trace, items: Sequence[Value]) -> None:
        """Record the sites of their variables, except Gaussians, which observations often inform."""
        graph = trace.graph
        for var in collect_variables(map(graph.substitute_samples, find_expressions(items))):
            if not graph.is_gaussian_variable(var):
                self._unpadded_sites |= var.sites

    def can_check(self, numbers: Iterable[Scalar]) -> bool:
        return True

    def record_runtime_check(self, trace: Trace, holds: Scalar, check: RuntimeCheck) -> None:
        mask = bound_mask(trace.mask) if trace.can_stay_symbolic(holds) else trace.mask
        is_violated = build_expression(Opcode.AND, mask, build_expression(Opcode.NOT, holds))
        trace.add_runtime_check(is_violated, check)

    def specialize_size(self, trace: Trace, size: IrValue, options: Sequence[int] = ()) -> int:
        return trace.specialize_on_integer(size, options)

    def specialize_bounds(self, trace: Trace, low: IrValue, high: IrValue) -> FiniteBounds | None:
        has_finite_domain = and_(
            is_integer_valued(low), is_integer_valued(high), low <= high, high - low < MAX_DOMAIN_SIZE
        )
        if not trace.specialize_on(has_finite_domain):
            return None
        return FiniteBounds(trace.specialize_on_integer(low, ()), trace.specialize_on_integer(high, ()))

    def copy_data(self, trace: Trace, data: Cell | View) -> ListValue:
        return trace.allocate_list(get_items(trace, data))

    def summarize_repetition(self, trace: Trace, sequence: Value, count: Scalar) -> None:
        return None

    def force_index(self, trace: Trace, index: Value) -> None:
        """Do nothing, since the slice or the store samples `index` itself."""

    def check_mixed_data_index(self, trace: Trace, index: Table) -> None:
        """Do nothing, since `record_sample` reports the sample if it violates a verified plan."""

    def compute_lookback(self, trace: Trace, items: Value, index: Value) -> IrValue:
        if not (is_list(items) and isinstance(index, IrNode) and index.is_uniform):
            return INF
        return select(index < 0, -index, get_length(trace, items) - index)

    def should_defer_allocation(self, trace: Trace, count: Value) -> bool:
        if isinstance(count, IrNode):
            is_long = count.is_uniform
        else:
            is_long = type(count) is int and count > MAX_SHORT_LOOP_ITERATIONS
        if is_long:
            coerce_to_integer(trace, count)  # checks the length, which no allocation does
        return is_long
