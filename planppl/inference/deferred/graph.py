"""Gives the outputs of a step their distributions, although the variables in them are deferred.

An output logs a *query* for each of its sums of deferred variables, and reads the *answer* from a table.
"""

from collections.abc import Callable, Sequence

from planppl.inference.deferred.equations import ANSWER_TABLE, DEFERRED, EquationGraph, LoggedOperation
from planppl.inference.density.errors import UnsupportedDensityError
from planppl.ir.dataflow import IrValue
from planppl.routines.elimination_layout import QUERY_HEADER_WORDS, OperationKind
from planppl.symbolic.expressions import (
    Affine,
    Apply,
    SampledValue,
    Scalar,
    Table,
    Var,
    add_scaled,
    collect_operations,
    collect_variables,
    is_number,
    make_affine,
)
from planppl.symbolic.graph import SymbolicGraph
from planppl.symbolic.nodes import Node
from planppl.symbolic.normal_forms import flatten_to_affine, match_quadratic
from planppl.symbolic.substitution import Substitution, map_leaves

DRAW_TABLE = "deferred draws"  # joint samples of deferred variables, with a column for each particle
DRAW_ROW_TABLE = "deferred draw rows"  # by id: the variable's row in `DRAW_TABLE`

# The sums in one joint distribution, whose answer has a quadratic size. Each particle has one sample of more.
MAX_GROUP_SIZE = 64
MAX_EXACT_GROUP_SIZE = 512  # the same for a yield, or where the run would lose an exact result


def _count_sums(scalars: Sequence[Scalar]) -> int:
    """Return the number of affine expressions among `scalars` and their operands."""
    operands = [*scalars, *[*operation.args for operation in collect_operations(scalars)]]
    return len({operand for operand in operands if isinstance(operand, Affine)})


class DeferredGraph(EquationGraph):
    """Adds queries and samples of the deferred variables."""

    def copy(self) -> DeferredGraph:
        graph = DeferredGraph(self.builder, frozenset(), self.mode)
        graph.nodes, graph.sampled_values = dict(self.nodes), dict(self.sampled_values)
        return graph

    def _load_draw(self, variable_id: IrValue, column: IrValue) -> IrValue:
        return self.load_cell(DRAW_TABLE, self.builder.load_entry(DRAW_ROW_TABLE, variable_id), column)

    def _sample_root(self, node: Node) -> SampledValue:
        if node.family_name != DEFERRED:
            return super()._sample_root(node)
        (variable_id,) = filter(is_number, node.params)
        return self._load_draw(variable_id, self.builder.get_particle_index())

    def resolve_outputs(
        self, leaves: list[Scalar], is_smoothed: bool, is_joint: bool
    ) -> tuple[SymbolicGraph, list[Scalar]]:
        leaves = list(map(self._flatten_leaf, leaves))
        graph = SymbolicGraph(self.builder)
        graph.sampled_values = self.sampled_values
        graph.nodes = {var: node for var, node in self.nodes.items() if node.family_name != DEFERRED}
        noises: list[Var] = []
        for indices, descendants in self._group_leaves(leaves, is_joint):
            scalars = [
                *(leaves[index] for index in indices),
                *[*self.nodes[var].params for var in descendants],
            ]
            query = _Query(
                self, OperationKind.QUERY_SMOOTHED if is_smoothed else OperationKind.QUERY_FILTERED
            )
            resolve_scalar: Callable[[Scalar], Scalar] = query.resolve_scalar
            if is_smoothed and self._should_sample(scalars, is_joint):
                resolve_scalar = self._request_samples(scalars)
            for index in indices:
                leaves[index] = resolve_scalar(leaves[index])
            for var in sorted(descendants, key=lambda var: var.topological_index):
                graph.nodes[var] = self.nodes[var].with_params(map(resolve_scalar, self.nodes[var].params))
            graph.nodes |= query.noises
            noises += query.noises
        graph.move_to_front(noises)
        graph.nodes = {var: graph.nodes[var] for var in graph.find_ancestors(collect_variables(leaves))}
        return graph, leaves

    def _should_sample(self, scalars: Sequence[Scalar], is_joint: bool) -> bool:
        """Return whether `scalars` have too many sums for a joint distribution."""
        if (sum_count := _count_sums(scalars)) <= MAX_GROUP_SIZE:
            return False
        if self.mode.has_parameters or sum_count > MAX_EXACT_GROUP_SIZE:
            return True
        if any(operation.is_boolean for operation in collect_operations(scalars)):
            raise UnsupportedDensityError("a sample of the sums could miss a rare event")
        return not (is_joint or all(match_quadratic(scalar) for scalar in scalars))

    def _flatten_leaf(self, leaf: Scalar) -> Scalar:
        """Return `leaf` with as few sums as possible."""
        if not (isinstance(leaf, Apply) and any(map(self.is_deferred, leaf.variables))):
            return leaf
        leaf = self.merge_choices(leaf)
        affine = flatten_to_affine(leaf)
        return leaf if affine is None else affine

    def _request_samples(self, scalars: Sequence[Scalar]) -> Substitution:
        """Return a substitution of each particle's sample for each deferred variable of `scalars`."""
        terms = {var: 0.0 for var in collect_variables(scalars) if self.is_deferred(var)}
        variable_ids, coefficients = self.split_terms(terms)
        self.operations.append(LoggedOperation(OperationKind.QUERY_SAMPLED, 0.0, variable_ids, coefficients))
        column = self.advance_counters().column
        draws = (self._load_draw(variable_id, column) for variable_id in variable_ids)
        return Substitution(dict(zip(terms, draws, strict=True)))

    def _group_leaves(self, leaves: Sequence[Scalar], is_joint: bool) -> list[tuple[list[int], set[Var]]]:
        """Return the indices of `leaves` that need a joint query, with their ancestors that are not deferred.

        Those descend from a deferred variable, and no two groups share one. If `is_joint`, all form one.
        """
        dependents: set[Var] = set()
        for var, node in self.nodes.items():
            if node.family_name == DEFERRED or not dependents.isdisjoint(node.parents):
                dependents.add(var)
        groups: list[tuple[list[int], set[Var]]] = []
        grouped_variables: set[Var] = set()
        for index, leaf in enumerate(leaves):
            if not (ancestors := dependents.intersection(self.find_ancestors(collect_variables([leaf])))):
                continue
            indices, variables = [index], {var for var in ancestors if not self.is_deferred(var)}
            if is_joint or not grouped_variables.isdisjoint(variables):
                for group in [group for group in groups if is_joint or not variables.isdisjoint(group[1])]:
                    groups.remove(group)
                    indices, variables = group[0] + indices, group[1] | variables
            groups.append((indices, variables))
            grouped_variables |= variables
        return groups


class _Query:
    """Logs one group of queries of `kind` in `graph`, and expresses each sum by independent `noises`."""

    def __init__(self, graph: EquationGraph, kind: OperationKind) -> None:
        self.graph = graph
        self.kind = kind
        self.noises: dict[Var, Node] = {}
        self._answers: dict[frozenset[tuple[IrValue, IrValue]], IrValue | Affine] = {}

    def resolve_scalar(self, scalar: Scalar) -> Scalar:
        """Return `scalar` with each sum of deferred variables replaced by its answer."""
        return map_leaves(self._resolve_leaf, scalar)

    def _resolve_leaf(self, leaf: IrValue | Affine | Table) -> Scalar:
        if not isinstance(leaf, Affine):
            return leaf
        terms = {var: coefficient for var, coefficient in leaf.terms.items() if self.graph.is_deferred(var)}
        if not terms:
            return leaf
        variable_ids, coefficients = self.graph.split_terms(terms)
        key = frozenset(zip(variable_ids, coefficients, strict=True))
        if key not in self._answers or len(key) < len(terms):
            self._answers[key] = self._log_query(variable_ids, coefficients)
        other_terms = {var: coefficient for var, coefficient in leaf.terms.items() if var not in terms}
        return add_scaled(make_affine(leaf.constant, other_terms), 1.0, self._answers[key], leaf.span_index)

    def _log_query(self, variable_ids: Sequence[IrValue], coefficients: Sequence[IrValue]) -> Affine:
        graph, group_index = self.graph, len(self.noises)
        if group_index == MAX_EXACT_GROUP_SIZE:
            raise UnsupportedDensityError("an output is a function of too many sums")
        word_count = QUERY_HEADER_WORDS + group_index
        _, first_row, column = graph.advance_counters(answer_count=word_count)
        graph.operations.append(
            LoggedOperation(self.kind, first_row, variable_ids, coefficients, group_index=group_index)
        )
        mean, variance, *slopes = (
            graph.load_cell(ANSWER_TABLE, first_row + float(offset), column) for offset in range(word_count)
        )
        self.noises[Var(frozenset())] = Node("Gaussian", 0.0, variance)
        return Affine(mean, dict(zip(self.noises, [*slopes, 1.0], strict=True)))
