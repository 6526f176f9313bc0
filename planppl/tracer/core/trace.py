"""The trace of one step.

The interpreter executes a step once for all particles, on IR nodes and symbolic expressions. The trace is
the record of that execution: the guards under which it is valid, and its run-time checks, weight updates,
samples and outputs.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from planppl.bytecode.program import BytecodeProgram
from planppl.data.cell_kinds import FALSE_WORD_KIND, HAS_BOOLEAN_WORDS, NUMBER_KIND, TRUE_WORD_KIND
from planppl.diagnostics import NO_SPAN, Diagnostic
from planppl.ir.dataflow import INF, IrBuilder, IrNode, IrValue, and_, equal, is_uniform, not_, or_, select
from planppl.ir.operations import Opcode
from planppl.symbolic.abstract_values import UnkC
from planppl.symbolic.expressions import (
    Apply,
    Expression,
    SampledValue,
    Scalar,
    Table,
    Var,
    build_expression,
    collect_operations,
    collect_variables,
    is_number,
)
from planppl.symbolic.graph import SampleEvent
from planppl.symbolic.nodes import TAPED_ITEM, Refusal
from planppl.symbolic.substitution import Substitution
from planppl.tracer.core.errors import ProgramError, RuntimeCheck
from planppl.tracer.core.host import HostProtocol
from planppl.tracer.core.output_records import Output
from planppl.tracer.core.settings import TraceSettings
from planppl.tracer.core.signals import (
    MaterializeHistory,
    SplitOnMask,
    SplitOnValue,
)
from planppl.tracer.core.state import ProgramState
from planppl.tracer.core.type_checks import describe_type
from planppl.tracer.core.values import SCALAR_TYPES, AbstractVector, Cell, ComputedCell, ListValue, Value
lazy from planppl.tracer.core.prediction_records import PredictionRecorder

# List items that one step may allocate. It bounds the tracer's memory.
MAX_ALLOCATED_ITEMS = 20_000_000
# Variables in one expression, above which its uniform selects are specialized. A lower value traces more
# steps; a higher one samples more variables that the selects would discard.
MAX_SELECT_VARIABLES = 64

type Host = HostProtocol[Trace]


class WeightUpdate(NamedTuple):
    """Hold one term of a step's log weight, with its source span and data row for diagnostics."""

    log_weight: IrValue
    span_index: int
    row_cell_index: IrValue | None
    row_index: IrValue  # uniform: the iteration of the outermost `for` loop, or -1
    entropy_power: IrValue | None  # of an observation, if it is known


class Trace:
    """Record the effects of one step of `bytecode` while the interpreter executes it."""

    def __init__(
        self, bytecode: BytecodeProgram, settings: TraceSettings, host: Host, builder: IrBuilder | None = None
    ) -> None:
        """`builder` is that of the outer trace, if this one inlines a nested `infer`."""
        self.bytecode = bytecode
        self.settings = settings
        self.host = host
        self.builder = builder or IrBuilder()
        symbolic_sites = frozenset(site for site, choice in settings.plan.items() if choice == "symbolic")
        self.graph = host.create_graph(self.builder, settings.engine, symbolic_sites)
        self.graph.on_sample = self._record_sample
        self.graph.try_assume_empty = self._try_assume_empty

        # The context of the current instruction.
        self.state = ProgramState()
        self.mask: Scalar = True  # the running particles
        self.alive_mask: IrValue = True  # the particles whose weight this step has not set to zero
        self.span_index = NO_SPAN
        self.row_cell_index: IrValue | None = None  # the data cell of the outermost loop's current item
        self.clock = 1  # a logical time, which orders the creation and mutation of lists
        self.diverged_at = 1  # the `clock` of the latest divergence
        self.allocated_item_count = 0
        self.has_abstract_vector = False  # whether the checker has created one in this step
        self.temporary_roots: list[Scalar] = []  # live, although no register holds them yet
        self.held_roots: list[Scalar] = []  # the same, but kept from one instruction to the next
        self.consumed_expressions: list[Scalar] = []  # that a distribution, a weight or a yield has read

        # The call of a nested `infer` that this trace inlines, and the number of traces that enclose it.
        self.inlined_call: Value = None
        self.inlined_depth = 0

        # Specialization.
        self.is_single_use = False  # the step is valid only for the data on which it was traced
        self.has_read_data = False  # whether that is so because it read data, and holds no history
        self.guards: list[IrValue] = []
        self.branch_guard_count = 0  # of the guards on which the program's control flow depends
        self.specialized_values: dict[IrNode, float] = {}
        self.decisions: list[float] = []  # the results of `specialize_on` in the current instruction
        self.pending_decisions: list[float] = []  # made before the latest split, and yet to be replayed
        self.speculations: list[tuple[Var, IrValue]] = []  # each variable with a mask assumed to be empty

        # Effects.
        self.runtime_checks: list[RuntimeCheck] = []
        self.deferred_checks: list[Callable[[], object]] = []  # their variables may yet be sampled
        self.weight_updates: list[WeightUpdate] = []
        self.draws: list[tuple[SampleEvent, int]] = []  # each with the index of the span that forced it
        self.outputs: list[Output] = []
        self.prediction_recorder: PredictionRecorder | None = None  # if the host reports predictions
        self.warnings: list[Diagnostic] = []  # of the nested models whose posteriors it holds
        self.created_sites: set[int] = set()
        self.enumerated_sites: set[int] = set()
        self.origin_sites: dict[IrNode, frozenset[int]] = {}  # the sites of each sampled value
        self.condition_spans: dict[Scalar, int] = {}  # the span index at which each condition was tested

        # Hooks that higher layers install.
        # Returns whether particles that are not running also refer to a list.
        self.is_shared_list: Callable[[ListValue], bool] = lambda container: False
        # Marginalizes out the variables to which no live value refers.
        self.eliminate_dead_variables: Callable[[], None] = lambda: None
        # Refines a check against the PSDDs on which its symbolic condition depends.
        self.refine_runtime_check: Callable[[RuntimeCheck, Scalar], RuntimeCheck] = lambda check, _: check

    def _record_sample(self, event: SampleEvent, value: SampledValue) -> None:
        self.draws.append((event, self.span_index))
        self.host.record_sample(self, event, value)

    def _try_assume_empty(self, variable: Var, mask: IrValue) -> bool:
        """Speculate that `mask` holds in no particle, to keep `variable` symbolic. Return whether it does."""
        if not isinstance(mask, IrNode) or not self.host.can_speculate_empty(variable):
            return False
        self.speculations.append((variable, and_(self.alive_mask, mask)))
        return True

    def try_read_item(self, container: ListValue, index: IrNode) -> Value:
        """Return the item at the uniform `index` if a subclass can avoid merging the items, or else None."""
        return None

    def try_write_item(self, container: ListValue, index: IrNode, value: Value) -> bool:
        """Return whether a subclass has assigned `value` at the uniform `index`, without merging it."""
        return False

    def advance_clock(self) -> int:
        """Increment `clock` and return its new value."""
        self.clock += 1
        return self.clock

    def allocate_list(
        self, items: Iterable[Value], is_array: bool = False, keys: list[str] | None = None
    ) -> ListValue:
        """Return a new list, array or dict with a copy of `items`, which count against the step's limit."""
        copied_items = AbstractVector(items) if isinstance(items, AbstractVector) else list(items)
        container = ListValue(copied_items, self.advance_clock(), is_array, keys)
        self.allocated_item_count += len(copied_items)
        if self.allocated_item_count > MAX_ALLOCATED_ITEMS:
            message = f"one iteration of a loop is limited to allocating {MAX_ALLOCATED_ITEMS:,} items"
            raise ProgramError(message, "too-large")
        return container

    def make_unknown(self, uniform: bool = True) -> IrNode:
        """Return a fresh `UnkC`. If `uniform`, all particles share its value."""
        return UnkC.create_node(self.builder, uniform)

    @contextmanager
    def restrict_mask(self, condition: Scalar) -> Iterator[None]:
        """Restrict the running particles to those where `condition` holds, within the `with` block."""
        outer_mask = self.mask
        self.mask = build_expression(Opcode.AND, outer_mask, condition)
        try:
            yield
        finally:
            self.mask = outer_mask

    def require_condition(
        self,
        condition: Scalar,
        message: str,
        cell: Cell | None = None,
        message_value: Value = None,
        code: str = "run-time-error",
    ) -> None:
        """Report the error `message` in each running particle where `condition` is false.

        `cell` and `message_value` fill the placeholders of `message`, as in `RuntimeCheck`.
        """
        if condition is True:
            return
        if condition is False and cell is None:
            if type(message_value) in (int, float):
                message = message.replace("{value}", f"{message_value:g}")
            raise ProgramError(message, code)
        number = message_value if is_number(message_value) else None
        check = RuntimeCheck(self.alive_mask, self.span_index, message, code, cell, number)
        self.host.record_runtime_check(self, condition, check)

    def add_runtime_check(self, violation: Scalar, check: RuntimeCheck, may_defer: bool = True) -> None:
        """Make `check` fail in the particles where `violation` holds or, if it is symbolic, can hold.

        If that cannot be decided without sampling, the check is retried at the end of the step if
        `may_defer`, and is otherwise dropped.
        """
        violation = self.graph.substitute_samples(violation)
        if isinstance(violation, Expression):
            if not self.graph.contains_all(violation.variables):
                return
            if self.has_finite_domain(violation) and may_defer:
                self.require_no_references([violation])  # only their nodes can tell whether it is possible
            failure_mask = self._compute_possibility_mask(violation)
            if failure_mask is None:
                if may_defer:
                    self.deferred_checks.append(partial(self.add_runtime_check, violation, check, False))
                return
            check = check._replace(message_value=None)
        else:
            failure_mask = violation
        if failure_mask is not False:
            condition = and_(check.condition, failure_mask)
            check = check._replace(condition=condition, row_cell_index=self.row_cell_index)
            self.runtime_checks.append(self.refine_runtime_check(check, violation))

    def _compute_possibility_mask(self, condition: Expression) -> IrValue | None:
        """Return the mask of the particles in which `condition` can hold, or None if it is not computable."""
        if self.find_references([condition]):
            return None
        mask = self.graph.is_condition_possible(condition) if self.has_finite_domain(condition) else None
        if mask is None and isinstance(condition, Table):
            return or_(*condition.entries)
        return mask

    def has_finite_domain(self, expression: Expression) -> bool:
        """Return whether every variable of `expression` has a finite domain."""
        return all(variable.domain for variable in expression.variables)

    def can_stay_symbolic(self, condition: Scalar) -> bool:
        """Return whether `condition` can be tested without sampling any of its variables."""
        return not isinstance(condition, Expression) or self.has_finite_domain(condition)

    def is_reference(self, var: Var) -> bool:
        """Return whether `var` stands for a number on the tape, as in `history.references`."""
        return not var.sites and var in self.graph.nodes and self.graph.nodes[var].family_name == TAPED_ITEM

    def find_references(self, scalars: Iterable[Scalar]) -> list[Var]:
        """Return the variables of `scalars` that are references, from left to right."""
        return list(filter(self.is_reference, collect_variables(scalars)))

    def require_no_references(self, scalars: Iterable[Scalar]) -> None:
        """Raise `MaterializeHistory`, which resolves every reference, if `scalars` have one."""
        if self.find_references(scalars):
            raise MaterializeHistory

    def coerce_to_scalar(self, value: Value) -> Scalar:
        """Return `value` as a scalar, with samples substituted. Report an error if it is not numeric."""
        if isinstance(value, SCALAR_TYPES):
            return self.graph.substitute_samples(value)
        if isinstance(value, Cell):
            message = "{cell}, but a number is needed here"
            is_numeric, number = self.read_cell_number(value)
            self.require_condition(is_numeric, message, value, code="bad-cell")
            return number
        raise ProgramError(f"a number is needed here, but this is {describe_type(value)}", "type-error")

    def read_cell_number(self, cell: Cell) -> tuple[IrValue, IrValue]:
        """Return whether `cell` has a number, and that number. A Boolean word is 1 or 0."""
        is_numeric = equal(cell.kind, NUMBER_KIND)
        if isinstance(cell, ComputedCell) or not self.host.has_data_trait(self, HAS_BOOLEAN_WORDS):
            return is_numeric, cell.value
        is_true = equal(cell.kind, TRUE_WORD_KIND)
        number = select(is_numeric, cell.value, select(is_true, 1.0, 0.0))
        return or_(is_numeric, is_true, equal(cell.kind, FALSE_WORD_KIND)), number

    def force_value(self, value: Value, consumer: str, advice: str = "") -> IrValue:
        """Sample the variables of `value` and return it as a number.

        `consumer` is a noun phrase for the operation that needs the number. It and `advice` appear in the
        diagnostic if a sample violates the plan.
        """
        scalar = self.specialize_selects(self.coerce_to_scalar(value))
        if is_number(scalar):
            return scalar
        self.require_no_references([scalar])
        return self.graph.force_to_number(scalar, _make_force_refusal(consumer, advice))

    def force_variable(self, var: Var, consumer: str) -> None:
        """Sample `var`, which may be a vector, unless it has a value. `consumer` is as in `force_value`."""
        if var not in self.graph.sampled_values:
            self.graph.sample_variable(var, _make_force_refusal(consumer))

    def specialize_selects(self, scalar: Scalar, max_variables: int = MAX_SELECT_VARIABLES) -> Scalar:
        """Return `scalar` specialized on its uniform selects, if it has over `max_variables` variables.

        When the data selects one of many variables, forcing the result then samples only that one.
        """
        if isinstance(scalar, Apply) and len(scalar.variables) > max_variables:
            while (mask := _find_uniform_select_mask(scalar)) is not None:
                decision = bool(self._specialize_uniform(mask, (True, False)))
                scalar = Substitution({}, {mask: decision})(scalar)
        return scalar

    def specialize_finite_selects[Other](self, value: Scalar | Other) -> Scalar | Other:
        """Return `value` specialized on its uniform selects, if they select among finite variables.

        A select that is stored in the state would make those variables dependent.
        """
        if isinstance(value, Apply) and self.has_finite_domain(value):
            return self.specialize_selects(value, 1)
        return value

    def force_mask(self) -> IrValue:
        """Sample the variables of `mask` and return it, for an effect that cannot have a symbolic mask."""
        advice = "A choice among parameters, as in `Gaussian(a if c else b, 1)`, needs none"
        mask = self.force_value(self.mask, "a branch that samples, conditions or changes a list", advice)
        self.mask = mask
        return mask

    def require_unmasked(self) -> None:
        """Raise `SplitOnMask` unless all particles are running."""
        if self.force_mask() is not True:
            raise SplitOnMask

    def specialize_on(self, number: IrValue, candidates: Sequence[float] = (True, False)) -> float:
        """Return the literal value of `number` in the particles for which this step is traced.

        A uniform `number` adds a guard, and a varying one raises `SplitOnValue`. The checker explores each of
        `candidates`.
        """
        if not isinstance(number, IrNode):
            return number
        if self.pending_decisions:
            decision = self.pending_decisions.pop(0)
        elif number.is_uniform:
            decision = self._specialize_uniform(number, candidates)
        else:
            raise SplitOnValue(number, candidates)
        self.decisions.append(decision)
        return decision

    def _specialize_uniform(self, node: IrNode, candidates: Sequence[float]) -> float:
        """Return the host's value of the uniform `node`, and guard the step on that value."""
        if node.opcode == Opcode.NOT and isinstance(operand := node.args[0], IrNode):
            return not self._specialize_uniform(operand, candidates)
        if node not in self.specialized_values:
            decision = self.specialized_values[node] = self.host.decide_value(node, candidates)
            self.branch_guard_count += 1
            if node.is_boolean:
                self.guards.append(node if decision else not_(node))
            else:
                self.guards.append(equal(node, decision))
        return self.specialized_values[node]

    def specialize_on_integer(self, number: IrValue, candidates: Sequence[int]) -> int:
        """Return `specialize_on(number, candidates)`, which must be an integer.

        Particles that are not running take the value `candidates[0]`.
        """
        if isinstance(number, IrNode) and candidates and not number.is_uniform:
            number = select(self.force_mask(), number, candidates[0])
        decision = self.specialize_on(number, candidates)
        if not abs(decision) < INF or decision != int(decision):
            raise ProgramError(f"an integer is needed here, but this is {decision:g}", "type-error")
        return int(decision)

    def add_log_weight(
        self,
        mask: IrValue,
        log_weight: IrValue,
        may_vanish: bool = True,
        entropy_power: IrValue | None = None,
    ) -> None:
        """Add `log_weight` to the particles under `mask`. It can be -inf only if `may_vanish`."""
        log_weight = select(and_(self.alive_mask, mask), log_weight, 0.0)
        row_index = self._find_row_index()
        self.weight_updates.append(
            WeightUpdate(log_weight, self.span_index, self.row_cell_index, row_index, entropy_power)
        )
        if may_vanish:
            self.alive_mask = and_(self.alive_mask, log_weight > -INF)

    def _find_row_index(self) -> IrValue:
        """Return the iteration of the outermost active loop if it is a `for` loop and uniform, or else -1."""
        for frame in self.state.frames:
            for loop in frame.get_active_loops():
                next_index = (
                    None if loop.index_register is None else frame.paths[0].registers[loop.index_register]
                )
                return next_index - 1.0 if is_number(next_index) and is_uniform(next_index) else -1.0
        return -1.0


def make_speculation_key(span_index: int) -> Var:
    """Return a variable that identifies a speculation at `span_index` in `Trace.speculations`."""
    # Sites identify a speculation. This one is below `NO_SPAN`, so no variable of the program has it.
    return Var(frozenset([NO_SPAN - 2 - span_index]))


def _find_uniform_select_mask(scalar: Scalar) -> IrNode | None:
    """Return the first uniform IR node that is the condition of a select in `scalar`, or None."""
    for operation in collect_operations([scalar]):
        if operation.opcode == Opcode.SELECT:
            mask = operation.args[0]
            if isinstance(mask, IrNode) and mask.is_uniform:
                return mask
    return None


def _make_force_refusal(consumer: str, advice: str = "") -> Refusal:
    return Refusal((), f"{consumer} needs a value for `{{name}}`", detail=advice)
