"""A symbolic graph that logs its linear Gaussians as operations, instead of swapping them.

A *deferred* variable is a root whose only parameter is its id, so shapes and the tape hold it like any other.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, NoReturn

from planppl.inference.density.errors import UnsupportedDensityError
from planppl.ir.dataflow import IrBuilder, IrValue, and_, as_float, is_literal, is_uniform, not_, select
from planppl.ir.operations import Opcode
from planppl.routines.elimination_layout import OperationKind
from planppl.symbolic.expressions import (
    Affine,
    Apply,
    SampledValue,
    Scalar,
    Var,
    collect_variables,
    get_affine_parts,
    is_number,
    iterate_postorder,
    match_single_variable,
)
from planppl.symbolic.graph import SymbolicGraph
from planppl.symbolic.hoisting import HoistResult
from planppl.symbolic.nodes import MaskCase, Node, Refusal
from planppl.symbolic.normal_forms import flatten_to_affine

ANSWER_TABLE = "query answers"  # results of the elimination, with a column for each particle
COLUMN_COUNT_TABLE = "deferred column count"  # one entry

DEFERRED = "Deferred"
# The family of one node that no value refers to. It passes `_Counters` from each step to the next.
_COUNTERS = "DeferredCounters"


class DeferralMode(NamedTuple):
    """Describes the passes that will run the steps."""

    has_parameters: bool  # each particle has its own values of them, and so its own answers
    has_row_weights: bool  # each observation weights the particles in turn, as their yields need


class _Counters(NamedTuple):
    next_id: IrValue
    next_answer: IrValue  # the row of `ANSWER_TABLE`
    column: IrValue  # the particle's index when the program started


class LoggedOperation(NamedTuple):
    """Holds an operation of one step. `elimination_layout` describes the fields.

    The `target` of an observation is the row of its log density in `ANSWER_TABLE`, or -1.
    """

    kind: OperationKind
    target: IrValue
    variable_ids: Sequence[IrValue]
    coefficients: Sequence[IrValue]
    constant: IrValue = 0.0
    variance: IrValue = 0.0
    mask: IrValue = 1.0
    group_index: int = 0


class LoggedCovariance(NamedTuple):
    """Holds a matrix whose factorization has the numbers of the definitions from `first_operation` on."""

    first_operation: int
    rows: Sequence[Sequence[IrValue]]
    answer_row: IrValue  # which gets 1 if the matrix is not a covariance, and else 0


class EquationGraph(SymbolicGraph):
    """Defers each Gaussian with a numeric variance whose mean is affine in deferred variables."""

    defers_gaussians = True

    def __init__(self, builder: IrBuilder, symbolic_sites: frozenset[int], mode: DeferralMode) -> None:
        super().__init__(builder, symbolic_sites)
        self.mode = mode
        self.has_merged_choices = False
        self.log_weight: IrValue = 0.0  # of the step's deferred observations, if `mode.has_row_weights`
        self.operations: list[LoggedOperation] = []
        self.covariances: list[LoggedCovariance] = []
        # Called with the variables that need values. It may raise an exception to trace the program again.
        self.on_values_needed: Callable[[Iterable[Var]], None] = lambda variables: None
        self._counter_variable: Var | None = None

    def is_deferred(self, var: Var) -> bool:
        return self.nodes[var].family_name == DEFERRED

    def _get_id(self, var: Var) -> IrValue:
        (variable_id,) = filter(is_number, self.nodes[var].params)
        return variable_id

    def _get_counter_variable(self) -> Var:
        """Return the variable that holds the counters, which the program's first step creates."""
        if self._counter_variable is None:
            variables = (var for var, node in self.nodes.items() if node.family_name == _COUNTERS)
            self._counter_variable = next(variables, None)
        if self._counter_variable is None:
            column = self.builder.get_particle_index()
            self._counter_variable = super().add_node(Node(_COUNTERS, 0.0, 0.0, column), frozenset())
        return self._counter_variable

    def advance_counters(self, id_count: int = 0, answer_count: int = 0) -> _Counters:
        """Reserve `id_count` ids and `answer_count` rows of answers, and return the earlier counters."""
        var = self._get_counter_variable()
        counters = _Counters(*filter(is_number, self.nodes[var].params))
        next_id, next_answer = counters.next_id + float(id_count), counters.next_answer + float(answer_count)
        self.nodes[var] = Node(_COUNTERS, next_id, next_answer, counters.column)
        return counters

    def _match_sum(self, scalar: Scalar) -> IrValue | Affine | None:
        """Return `scalar` as an affine function of deferred variables, or None if it is not one."""
        is_deferred = all(map(self.is_deferred, collect_variables([scalar])))
        return flatten_to_affine(self.merge_choices(scalar)) if is_deferred else None

    def merge_choices(self, scalar: Scalar) -> Scalar:
        """Return `scalar`, in which a choice between two sums by the data is one sum that selects its ids."""
        if not isinstance(scalar, Apply):
            return scalar
        merged: dict[Apply, Scalar] = {}
        for operation in iterate_postorder(scalar, merged):
            args = [merged[arg] if isinstance(arg, Apply) else arg for arg in operation.args]
            is_unchanged = all(new is old for new, old in zip(args, operation.args, strict=True))
            choice = self._select_sum(*args) if operation.opcode == Opcode.SELECT else None
            merged[operation] = choice or (operation if is_unchanged else operation.simplify_with_args(args))
        return merged[scalar]

    def _select_sum(self, mask: Scalar, if_true: Scalar, if_false: Scalar) -> Affine | None:
        """Return the choice by a uniform `mask` between equally long sums of deferred variables, or None."""
        if not (
            is_number(mask)
            and is_uniform(mask)
            and isinstance(if_true, Affine)
            and isinstance(if_false, Affine)
        ):
            return None
        if len(if_true.terms) != len(if_false.terms) or not all(
            map(self.is_deferred, if_true.terms | if_false.terms)
        ):
            return None
        terms, self.has_merged_choices = {}, True
        for first, second in zip(if_true.terms, if_false.terms, strict=True):
            node = Node(DEFERRED, select(mask, self._get_id(first), self._get_id(second)))
            var = super().add_node(node, first.sites | second.sites)
            terms[var] = select(mask, if_true.terms[first], if_false.terms[second])
        return Affine(select(mask, if_true.constant, if_false.constant), terms)

    def split_terms(self, terms: Mapping[Var, IrValue]) -> tuple[list[IrValue], list[IrValue]]:
        return list(map(self._get_id, terms)), list(map(as_float, terms.values()))

    def _define_variable(self, mean: IrValue | Affine, variance: IrValue, sites: frozenset[int]) -> Var:
        constant, terms = get_affine_parts(mean)
        variable_id = self.advance_counters(id_count=1).next_id
        self.operations.append(
            LoggedOperation(OperationKind.DEFINE, variable_id, *self.split_terms(terms), constant, variance)
        )
        self.marginalized_sites |= sites
        return super().add_node(Node(DEFERRED, variable_id), sites)

    def _require_values(self, variables: Iterable[Var]) -> NoReturn:
        self.on_values_needed(variables)
        raise UnsupportedDensityError("a Gaussian state is used in a way that is not linear")

    # The methods of `SymbolicGraph`.

    def is_gaussian_variable(self, var: Var) -> bool:
        return self.is_deferred(var)

    def is_deferred_sum(self, scalar: Scalar) -> bool:
        return not is_number(scalar) and self._match_sum(scalar) is not None

    def have_common_scale(self, variables: Iterable[Var], *extra_nodes: Node) -> bool:
        return False  # which leaves the choices in a mean to `merge_choices`

    def find_retained_variables(self, live: set[Var]) -> set[Var]:
        return live | {self._get_counter_variable()}

    def add_node(self, node: Node, sites: frozenset[int]) -> Var:
        if node.is_gaussian and is_number(variance := node.params[1]):
            mean = self._match_sum(node.params[0])
            if mean is not None and is_literal(variance, 0) and (original := match_single_variable(mean)):
                self.marginalized_sites |= sites
                return super().add_node(self.nodes[original], sites)
            if mean is not None:
                return self._define_variable(mean, variance, sites)
        return super().add_node(node, sites)

    def defer_noise(
        self, covariance: Sequence[Sequence[IrValue]], sites: frozenset[int]
    ) -> tuple[list[Affine], IrValue]:
        _, answer_row, column = self.advance_counters(answer_count=1)
        self.covariances.append(LoggedCovariance(len(self.operations), covariance, answer_row))
        terms: dict[Var, IrValue] = {}  # the factorization replaces their coefficients
        for _ in covariance:
            terms[self._define_variable(Affine(0.0, terms), 0.0, sites)] = 0.0
        is_invalid = self.load_cell(ANSWER_TABLE, answer_row, column) > 0.0  # NaN while recording
        return [Affine(0.0, {var: 1.0}) for var in terms], not_(is_invalid)

    def observe_value(
        self,
        node: Node,
        value: SampledValue,
        mask: IrValue,
        present: IrValue = True,
        check_marginals: Callable[[HoistResult], None] | None = None,
    ) -> IrValue:
        """Return 0 for an observation of deferred variables, since the elimination computes its density."""
        node = self.substitute_node_samples(node)
        ancestors = self.find_ancestors(node.parents)
        if not any(map(self.is_deferred, ancestors)):
            return super().observe_value(node, value, mask, present, check_marginals)
        mean, variance = self._match_sum(node.params[0]), node.params[-1]
        if not (node.is_gaussian and mean is not None and is_number(variance) and is_number(value)):
            gaussians = [
                other for other in (node, *map(self.nodes.__getitem__, ancestors)) if other.is_gaussian
            ]
            self._require_values(collect_variables(other.params[1] for other in gaussians))
        constant, terms = get_affine_parts(mean)
        mask = and_(mask, present)
        numbers = constant - value, select(mask, variance, 1.0), as_float(mask)
        answer_row: IrValue = -1.0
        if self.mode.has_row_weights:
            _, answer_row, column = self.advance_counters(answer_count=1)
            self.log_weight += self.load_cell(ANSWER_TABLE, answer_row, column)
        self.operations.append(
            LoggedOperation(OperationKind.OBSERVE, answer_row, *self.split_terms(terms), *numbers)
        )
        return 0.0

    def sample_variable(
        self,
        var: Var,
        refusal: Refusal | None,
        mask: IrValue = True,
        outcomes: MaskCase = (),
        dependent_sites: frozenset[int] | None = None,
    ) -> SampledValue:
        if var in self.nodes and any(map(self.is_deferred, self.find_ancestors([var]))):
            self._require_values([var])
        return super().sample_variable(var, refusal, mask, outcomes, dependent_sites)

    def load_cell(self, table_name: str, row: IrValue, column: IrValue) -> IrValue:
        """Return an entry of a table that has a column for each particle, unless they share their answers."""
        if table_name == ANSWER_TABLE and not self.mode.has_parameters:
            return self.builder.load_entry(table_name, row)
        column_count = self.builder.load_entry(COLUMN_COUNT_TABLE, 0.0)
        return self.builder.load_entry(table_name, row * column_count + column)

    # The end of a step.

    def normalize_variables(self, roles: Iterable[Var], clears_sites: bool) -> None:
        """Give the deferred variables a form that recurs, in the order of `roles`.

        The tape's record gets a copy of each that it refers to, since the id identifies the variable.
        """
        deferred = [var for var in dict.fromkeys([*roles, *self.nodes]) if self.is_deferred(var)]
        self.move_to_front([self._get_counter_variable(), *deferred])
        for var in deferred:
            if var in self.taped_variables:
                del self.taped_variables[var]
                self.elimination_log.append((var, self.nodes[var]))
            if clears_sites:
                var.sites = frozenset()
