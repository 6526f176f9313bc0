"""Observes a distribution whose parameters select one of many variables by masks, as `effects[group]` does.

Each outcome of the masks is a *case*. A variable that most cases depend on is *shared*, and the other
ancestors of a case are its *locals*. Hoisting each case would repeat the arithmetic for all of them, and one
affine sum with masked coefficients would add an edge between every pair of variables. So the distributions of
the locals are gathered into placeholder variables, which are hoisted once and then scattered back.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple, Self

from planppl.ir.dataflow import IrNode, IrValue, equal, select
from planppl.symbolic.expressions import (
    Affine,
    Apply,
    Scalar,
    Var,
    get_affine_parts,
    make_affine,
    sort_variables,
)
from planppl.symbolic.hoisting import MAX_MASK_DEPTH
from planppl.symbolic.nodes import Node
from planppl.symbolic.normal_forms import flatten_to_affine, is_masked_select

# The most variables that are treated as one sum, whose edges grow with the square of this.
MAX_SPARSE_VARIABLES = 16
MAX_CASE_ANCESTORS = 64  # of one case; it bounds the swaps of its hoist
MAX_PARAMETER_DEPTH = 64  # of the operations above a choice; it bounds the recursion

type _Linear = IrValue | Affine
type _CaseTree = int | tuple[IrNode, _CaseTree, _CaseTree]  # a case's index, or a mask and its two outcomes


class _UnsupportedChoice(Exception):
    """Signals that the cases of a distribution are too many, too large, not affine, or not alike."""


class _Case(NamedTuple):
    params: list[_Linear]
    ancestors: set[Var]


def _find_outer_mask(scalars: Sequence[Scalar]) -> IrNode | None:
    """Return the mask of the first choice in `scalars`."""
    for scalar in scalars:
        if isinstance(scalar, Apply):
            mask = scalar.args[0] if is_masked_select(scalar) else _find_outer_mask(scalar.args)
            if isinstance(mask, IrNode):
                return mask
    return None


def _resolve_choices(scalar: Scalar, outcomes: Mapping[IrNode, bool], depth: int = 0) -> Scalar:
    """Return `scalar` without its outer choices on the masks in `outcomes`.

    With no `outcomes`, each outer choice among few variables becomes an affine sum, if possible.
    """
    while isinstance(scalar, Apply) and is_masked_select(scalar):
        mask = scalar.args[0]
        if not isinstance(mask, IrNode) or mask not in outcomes:
            is_small = not outcomes and len(scalar.variables) <= MAX_SPARSE_VARIABLES
            affine = flatten_to_affine(scalar) if is_small else None
            return scalar if affine is None else affine
        scalar = scalar.args[1 if outcomes[mask] else 2]
    if not isinstance(scalar, Apply):
        return scalar
    if depth > MAX_PARAMETER_DEPTH:
        raise _UnsupportedChoice
    return scalar.simplify_with_args([_resolve_choices(arg, outcomes, depth + 1) for arg in scalar.args])


def _require_linear(params: Sequence[Scalar]) -> list[_Linear]:
    linear_params = [param for param in params if isinstance(param, (Affine, IrNode, float, int))]
    if len(linear_params) < len(params):
        raise _UnsupportedChoice
    return linear_params


def _list_cases(nodes: Mapping[Var, Node], node: Node) -> tuple[_CaseTree, list[_Case]]:
    """Return the tree of the masks in `node`, and its cases, which may not far outnumber its parents."""
    cases: list[_Case] = []
    outcomes: dict[IrNode, bool] = {}

    def split_cases(params: Sequence[Scalar]) -> _CaseTree:
        params = [_resolve_choices(param, outcomes) for param in params]
        if (mask := _find_outer_mask(params)) is None:
            cases.append(_Case(_require_linear(params), _find_case_ancestors(nodes, params)))
            return len(cases) - 1
        if len(cases) > 2 * len(node.parents) or len(outcomes) >= MAX_MASK_DEPTH:
            raise _UnsupportedChoice
        outcomes[mask] = True
        if_true = split_cases(params)
        outcomes[mask] = False
        if_false = split_cases(params)
        del outcomes[mask]
        return mask, if_true, if_false

    return split_cases(node.params), cases


def _find_case_ancestors(nodes: Mapping[Var, Node], params: Sequence[Scalar]) -> set[Var]:
    pending = [*param.terms for param in params if isinstance(param, Affine)]
    ancestors = set(pending)
    if len(ancestors) > MAX_SPARSE_VARIABLES:
        raise _UnsupportedChoice
    while pending:
        var = pending.pop()
        pending += nodes[var].parents.keys() - ancestors
        ancestors.update(nodes[var].parents)
        if var.domain or type(nodes[var]) is not Node or len(ancestors) > MAX_CASE_ANCESTORS:
            raise _UnsupportedChoice
    return ancestors


def _select_case(tree: _CaseTree, values: Sequence[IrValue]) -> IrValue:
    """Return the one of `values`, by case, that the masks of `tree` select."""
    if isinstance(tree, int):
        return values[tree]
    mask, if_true, if_false = tree
    return select(mask, _select_case(if_true, values), _select_case(if_false, values))


def _gather_parameter(
    tree: _CaseTree, params: Sequence[_Linear], renamings: Sequence[Mapping[Var, Var]]
) -> _Linear:
    """Return the one of `params`, by case, that `tree` selects, with the variables of `renamings`."""
    constants: list[IrValue] = []
    columns: dict[Var, list[IrValue]] = {}  # the coefficient of each variable, by case
    for index, (param, renaming) in enumerate(zip(params, renamings, strict=True)):
        constant, terms = get_affine_parts(param)
        constants.append(constant)
        for var, coefficient in terms.items():
            if (renamed := renaming.get(var, var)) not in columns:
                columns[renamed] = [0.0] * len(params)
            columns[renamed][index] = coefficient
    coefficients = {var: _select_case(tree, column) for var, column in columns.items()}
    return make_affine(_select_case(tree, constants), coefficients)


def _gather_node(tree: _CaseTree, nodes: Sequence[Node], renamings: Sequence[Mapping[Var, Var]]) -> Node:
    """Return the one of `nodes`, by case, that `tree` selects, with the variables of `renamings`."""
    if len({(node.family_name, len(node.params)) for node in nodes}) > 1:
        raise _UnsupportedChoice
    columns = zip(*(_require_linear(node.params) for node in nodes), strict=True)
    return Node(
        nodes[0].family_name,
        *(_gather_parameter(tree, column, renamings) for column in columns),
        has_positive_variance=all(node.has_positive_variance for node in nodes),
    )


def _scatter_node(mask: IrValue, posterior: Node, prior: Node, renaming: Mapping[Var, Var | None]) -> Node:
    """Return `posterior` under `mask`, else `prior`. `renaming` replaces its variables, or drops them."""
    params = []
    for new_param, old_param in zip(
        _require_linear(posterior.params), _require_linear(prior.params), strict=True
    ):
        new_constant, placeholder_terms = get_affine_parts(new_param)
        old_constant, old_terms = get_affine_parts(old_param)
        new_terms = {
            renamed: coefficient
            for var, coefficient in placeholder_terms.items()
            if (renamed := renaming.get(var, var))
        }
        terms = {
            var: select(mask, new_terms.get(var, 0.0), old_terms.get(var, 0.0))
            for var in new_terms | old_terms
        }
        params.append(make_affine(select(mask, new_constant, old_constant), terms))
    return Node(prior.family_name, *params, span_index=prior.span_index)


class GatheredChoice:
    """The distribution `node`, as a `child` of the variables in `nodes`: the shared ones and placeholders.

    `graph_nodes` has the distribution of every variable, and is left unchanged.
    """

    def __init__(self, graph_nodes: Mapping[Var, Node], node: Node) -> None:
        self._graph_nodes = graph_nodes
        tree, cases = _list_cases(graph_nodes, node)
        case_counts = Counter(chain.from_iterable(case.ancestors for case in cases))
        shared = {var for var, count in case_counts.items() if 2 * count > len(cases)}
        self.shared_variables = sort_variables(shared)
        locals_by_case = [sort_variables(case.ancestors - shared) for case in cases]
        self._placeholders = [Var(var.sites) for var in max(locals_by_case, key=len)]
        if not self._placeholders:
            raise _UnsupportedChoice
        # In a case with fewer locals, the first placeholders are independent Gaussians that nothing reads.
        self._locals: list[list[Var | None]] = [
            [*[None] * (len(self._placeholders) - len(variables)), *variables] for variables in locals_by_case
        ]
        renamings = [
            {var: placeholder for var, placeholder in zip(variables, self._placeholders, strict=True) if var}
            for variables in self._locals
        ]
        self.nodes = {var: graph_nodes[var] for var in self.shared_variables}
        padding = Node("Gaussian", 0.0, 1.0, has_positive_variance=True)
        for placeholder, column in zip(self._placeholders, zip(*self._locals, strict=True), strict=True):
            local_nodes = [graph_nodes[var] if var else padding for var in column]
            self.nodes[placeholder] = _gather_node(tree, local_nodes, renamings)
        columns = zip(*(case.params for case in cases), strict=True)
        self.child = node.with_params(_gather_parameter(tree, column, renamings) for column in columns)
        self._case_index = _select_case(tree, [float(index) for index in range(len(cases))])

    @classmethod
    def try_create(cls, graph_nodes: Mapping[Var, Node], node: Node) -> Self | None:
        """Return the gathered form of `node` if it has many parents, of which each case has only a few."""
        if len(node.parents) <= MAX_SPARSE_VARIABLES:
            return None
        try:
            return cls(graph_nodes, node)
        except _UnsupportedChoice:
            return None

    def try_scatter(self, posteriors: Mapping[Var, Node]) -> dict[Var, Node] | None:
        """Return the new distributions of the graph's variables, from `posteriors` of those in `nodes`.

        Return None if a posterior of a placeholder is not affine, or has another family than its prior.
        """
        placeholders = self._placeholders
        posteriors = {**self.nodes, **posteriors}
        if any(posteriors[var].family_name != self.nodes[var].family_name for var in placeholders):
            return None
        updated = {var: posteriors[var] for var in self.shared_variables}
        try:
            for index, variables in enumerate(self._locals):
                mask = equal(self._case_index, float(index))
                renaming = dict(zip(placeholders, variables, strict=True))
                for placeholder, var in renaming.items():
                    if var:
                        prior = updated.get(var) or self._graph_nodes[var]
                        updated[var] = _scatter_node(mask, posteriors[placeholder], prior, renaming)
        except _UnsupportedChoice:
            return None
        return updated
