"""Traces steps in which each parameter is an input, and decides which sites create parameters."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from planppl.bytecode.program import BytecodeProgram
from planppl.distributions.family import Family
from planppl.inference.density.errors import UnsupportedDensityError
from planppl.inference.density.indexed_states import MAX_MERGED_STATES, IndexedStates
from planppl.ir.dataflow import (
    INF,
    IrNode,
    IrValue,
    and_,
    exp,
    is_literal,
    is_uniform,
    lgamma,
    log_sum_exp,
    or_,
    sum_terms,
)
from planppl.symbolic.expressions import Apply, Expression, Table, collect_variables, is_number
from planppl.symbolic.graph import SampleEvent
from planppl.symbolic.nodes import Node
from planppl.symbolic.normal_forms import is_masked_select
from planppl.tracer.core.settings import TraceSettings
from planppl.tracer.core.trace import Host
from planppl.tracer.core.traversal import find_expressions, walk_values
from planppl.tracer.core.values import ListValue, Value
from planppl.tracer.primitives.guided_sampling import ConcreteTrace

PARAMETER_TABLE = "parameters"  # the values of the parameters, of shape (parameters, particles)
PARTICLE_COUNT_TABLE = "particle count"  # one entry
# The items of a multivariate Gaussian up to which they get pseudo-likelihoods. In a longer one, such as a
# Gaussian process, the data inform each item through the others, which a pseudo-likelihood cannot express.
MAX_CENTERED_ITEMS = 4


class SelectionChanged(Exception):
    """Report that a `ParameterSelection` has changed, so that the program must be traced again."""


@dataclass(eq=False)
class ParameterSelection:
    """Holds the rule for which continuous draws are parameters. Tracing refines it.

    The *depth* of a draw is the number of conditioning loops around it, and at least 1 if it is time-varying.
    A static variable is a parameter by default: kept symbolic, it would cost quadratic time in every row.
    """

    max_depth: int = 0  # up to which an unannotated draw is a parameter
    required_sites: set[int] = field(default_factory=set)  # parameters at any depth
    initial_state_sites: set[int] = field(default_factory=set)  # symbolic, unless they are required
    depths: dict[int, int] = field(default_factory=dict)  # the largest of each continuous site so far
    may_check_out_states: bool = True  # see `indexed_states`
    has_indexed_states: bool = False  # see `ParameterTrace.require_indexed_states`

    def require_sites(self, sites: Iterable[int], settings: TraceSettings) -> None:
        """Raise `SelectionChanged` after a change that may keep the continuous `sites` from being sampled.

        Return if there is none. The variables of enclosing loops become parameters first.
        """
        new_sites = {site for site in sites if site in self.depths and settings.plan.get(site) != "symbolic"}
        new_sites -= self.required_sites
        if not new_sites:
            return
        outer_depth = min(self.depths[site] for site in new_sites) - 1
        if outer_depth > self.max_depth:
            self.max_depth = outer_depth
        else:
            self.required_sites |= new_sites
        raise SelectionChanged


class ParameterDraw(NamedTuple):
    """Describes one parameter. Its prior is `family` with `params`, or already in the step's log-weight."""

    value: IrNode  # a load from `PARAMETER_TABLE`
    mask: IrValue  # the particles that make the draw
    family: Family | None = None
    params: Sequence[IrValue] = ()
    low: IrValue = -INF
    high: IrValue = INF
    log_jacobian: IrValue = 0.0  # included in that log-weight, if `value` is not on the program's own scale
    is_always_noncentered: bool = False


class ParameterTrace(ConcreteTrace):
    """Records a step whose first parameter has the index `first_parameter_index`."""

    def __init__(
        self, bytecode: BytecodeProgram, settings: TraceSettings, host: Host, selection: ParameterSelection
    ) -> None:
        super().__init__(bytecode, settings, host)
        self.selection = selection
        self.first_parameter_index: IrValue = 0.0
        self.parameters: list[ParameterDraw] = []
        self.parameter_events: set[int] = set()  # the indices in `draws` that are parameters
        self._indexed_states = IndexedStates(self, self._abandon_checkouts)
        self._depth = 0  # of the latest draw
        self._gaussian_origins: dict[IrNode, tuple[int, int]] = {}  # the site and depth of such a parameter

    def register_site(self, site: int, is_discrete: bool) -> bool:
        super().register_site(site, is_discrete)
        selection, annotation = self.selection, self.settings.plan.get(site)
        depth = sum(loop.may_condition for loop in self.state.get_active_loops())
        self._depth = depth = max(depth, int(self.starts_time_varying or bool(self.outputs)))
        if is_discrete:
            return False
        selection.depths[site] = max(depth, selection.depths.get(site, 0))
        is_parameter = site in selection.required_sites or (
            depth <= selection.max_depth
            and annotation != "symbolic"
            and site not in selection.initial_state_sites
        )
        if depth and not is_parameter:
            self._release_initial_states()
        return is_parameter

    def _release_initial_states(self) -> None:
        """Make symbolic the Gaussian parameters that are held in a variable that a running loop assigns."""
        origins = self._gaussian_origins
        if not origins:
            return
        loops = [(frame, loop) for frame in self.state.frames for loop in frame.get_active_loops()]
        sites = set[int]()
        for outer_depth, (frame, loop) in enumerate(item for item in loops if item[1].may_condition):
            names, registers = frame.function.register_names, frame.paths[0].registers
            assigned = {names[i]: registers[i] for i in loop.assigned_registers - loop.target_registers}
            assigned.pop("", None)  # a temporary
            values = {value for value in walk_values(assigned.values()) if isinstance(value, IrNode)}
            # A value has left its register if it was passed to the call that is running.
            sites.update(
                site
                for value, (site, depth) in origins.items()
                if depth <= outer_depth and (value in values or self.bytecode.sites[site].name in assigned)
            )
        self._release_sites(sites)

    def _release_sites(self, sites: set[int]) -> None:
        selection = self.selection
        if sites := sites - selection.required_sites - self.settings.plan.keys():
            selection.initial_state_sites |= sites
            raise SelectionChanged

    def add_log_weight(
        self,
        mask: IrValue,
        log_weight: IrValue,
        may_vanish: bool = True,
        entropy_power: IrValue | None = None,
    ) -> None:
        """Add `log_weight` under `mask`. A dead particle needs no masks, since NaN counts as -inf."""
        super().add_log_weight(mask, log_weight, may_vanish=False)

    def _compute_possibility_mask(self, condition: Expression) -> IrValue | None:
        """Return that mask behind a cheap test of the entries of a table, which lets a kernel skip it."""
        has_true_entry = or_(*condition.entries) if isinstance(condition, Table) else True
        mask = super()._compute_possibility_mask(condition)
        return None if mask is None else and_(has_true_entry, mask)

    def _load_parameter(self, offset: int = 0) -> IrNode:
        """Return the value of the parameter `offset` after the next one."""
        builder = self.builder
        row = self.first_parameter_index + float(len(self.parameters) + offset)
        index = row * builder.load_entry(PARTICLE_COUNT_TABLE, 0.0) + builder.get_particle_index()
        return builder.load_entry(PARAMETER_TABLE, index)

    def _record_parameter_event(self, site: int, value: IrValue | tuple[IrValue, ...]) -> None:
        self.parameter_events.add(len(self.draws))
        self.graph.on_sample(SampleEvent(frozenset([site]), None), value)

    def sample_guided(self, node: Node, site: int, item_index: int) -> IrValue:
        """Return the next parameter, which has the prior `node`."""
        mask = self.force_mask()
        node = self.graph.substitute_node_samples(node)
        self.selection.require_sites([*parent.sites for parent in node.parents], self.settings)
        if self._depth and any(parent.domain for parent in node.parents):
            # The sampled values would pin that variable, so each of its values would be a separate mode.
            raise UnsupportedDensityError("a finite variable selects the distribution of a sampled state")
        numbers = [param for param in node.params if is_number(param)]
        if node.is_gaussian and not node.parents and is_literal(numbers[1], 0):
            return numbers[0]
        bounds = node.family.get_support_bounds(*node.params)
        low, high = (self.force_value(bound, "a parameter's support") for bound in bounds)
        value = self._load_parameter()
        if node.parents:
            self.add_log_weight(mask, self._condition_on_value(node, value, mask))
        family = None if node.parents else node.family
        self.parameters.append(ParameterDraw(value, mask, family, numbers if family else (), low, high))
        if item_index >= MAX_CENTERED_ITEMS:
            items = self.parameters[-1 - item_index :]
            self.parameters[-len(items) :] = [item._replace(is_always_noncentered=True) for item in items]
        self._record_parameter_event(site, value)
        if node.is_gaussian:
            self._gaussian_origins[value] = site, self._depth
        return value

    def sample_guided_simplex(self, concentrations: Sequence[IrValue], site: int) -> list[IrValue]:
        """Return the items of a Dirichlet, whose parameters are their log-ratios to the last item."""
        mask = self.force_mask()
        log_ratios = [self._load_parameter(offset) for offset in range(len(concentrations) - 1)]
        all_log_ratios: list[IrValue] = [*log_ratios, 0.0]
        log_total = log_sum_exp(all_log_ratios)
        log_items = [log_ratio - log_total for log_ratio in all_log_ratios]
        log_constant = lgamma(sum_terms(concentrations)) - sum_terms(map(lgamma, concentrations))
        terms = (alpha * log_item for alpha, log_item in zip(concentrations, log_items, strict=True))
        self.add_log_weight(mask, log_constant + sum_terms(terms))
        for index, log_ratio in enumerate(log_ratios):
            log_jacobian = 0.0 if index else sum_terms(log_items)
            self.parameters.append(ParameterDraw(log_ratio, mask, log_jacobian=log_jacobian))
        items = tuple(map(exp, log_items))
        self._record_parameter_event(site, items)
        return list(items)

    def _abandon_checkouts(self) -> NoReturn:
        self.selection.may_check_out_states = False
        raise SelectionChanged

    def try_read_item(self, container: ListValue, index: IrNode) -> Value:
        return (
            self._indexed_states.read_item(container, index) if self.selection.may_check_out_states else None
        )

    def try_write_item(self, container: ListValue, index: IrNode, value: Value) -> bool:
        if not self.selection.may_check_out_states:
            return False
        origins = [self._gaussian_origins.get(item) for item in container.items if isinstance(item, IrNode)]
        is_written = self._indexed_states.write_item(container, index, value)
        if is_written:
            self._release_sites({origin[0] for origin in origins if origin})
        return is_written

    def require_indexed_states(self) -> None:
        """Make parameters of the dependent states that the data assign to the items of a long list.

        Kept symbolic, they would be one dense group, since no step knows which item it updates.
        """
        choices = [
            expression
            for expression in find_expressions(self.state.iterate_roots())
            if isinstance(expression, Apply)
            and is_masked_select(expression)
            and isinstance(mask := expression.args[0], IrNode)
            and is_uniform(mask)
        ]
        if len(choices) > MAX_MERGED_STATES:
            sites = {*variable.sites for variable in collect_variables(choices)}
            self.selection.has_indexed_states |= not sites.isdisjoint(self.selection.depths)
            self.selection.require_sites(sites, self.settings)

    def list_recorded_nodes(self) -> list[IrNode]:
        """Return the distinct nodes whose value at each visit a subclass needs from the recording."""
        return []

    @property
    def sampled_sites(self) -> set[int]:
        """The sites of the step's draws that are not parameters."""
        events = [event for index, (event, _) in enumerate(self.draws) if index not in self.parameter_events]
        return {*event.sites for event in events}

    def make_sampling_error(self) -> UnsupportedDensityError:
        """Return the error for a log-weight that depends on the samples of this step."""
        names = sorted({name for site in self.sampled_sites if (name := self.bytecode.sites[site].name)})
        subject = f"`{names[0]}`" if names else "a variable"
        return UnsupportedDensityError(f"{subject} has to be sampled, and is not a continuous parameter")
