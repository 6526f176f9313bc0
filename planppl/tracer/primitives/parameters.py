"""Builds distribution values from a program's arguments, and validates their parameters.

A symbolic parameter has no value to test. Its *validity proxy* is a number or a table that is valid exactly
when the parameter is, whatever values its variables take: for example, the coefficient `c` of a variance
`c * g` where `g` is a Gamma variable. A parameter without a proxy is validated after it has been sampled.
"""

from collections.abc import Sequence

from planppl.distributions import FAMILIES
from planppl.ir.dataflow import IrNode, IrValue, is_literal
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import (
    Apply,
    Scalar,
    SymbolicOpcode,
    Table,
    broadcast_entries,
    build_expression,
    collect_sorted_variables,
    collect_variables,
    is_number,
    is_tabular,
    make_table,
    match_single_variable,
)
from planppl.symbolic.nodes import Node
from planppl.symbolic.normal_forms import Monomial, match_monomial, sum_affine_coefficients
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.trace import MAX_SELECT_VARIABLES, Trace
from planppl.tracer.core.type_checks import has_unknown_width
from planppl.tracer.core.values import (
    AbstractVector,
    Distribution,
    DistributionTag,
    Value,
    get_list,
    get_rows,
)
from planppl.tracer.operations.arrays import (
    convert_to_array,
    format_array_size,
    get_known_width,
    get_rank,
    specialize_width,
)
from planppl.tracer.operations.linear_algebra import decompose_ldl
from planppl.tracer.operations.sequences import get_items, make_abstract_vector

# Parameters, as a family name and an index.
_GAUSSIAN_MEAN = ("Gaussian", 0)
_LOCATION_PARAMETERS = frozenset({_GAUSSIAN_MEAN, ("LogNormal", 0), ("WrappedGaussian", 0)})
_SCALE_PARAMETERS = frozenset(
    {("Gaussian", 1), ("LogNormal", 1), ("Poisson", 0), ("Exponential", 0), ("Gamma", 1)}
)
_PROBABILITY_PARAMETERS = frozenset({("Bernoulli", 0), ("Binomial", 1), ("NegativeBinomial", 1)})

INVALID_COVARIANCE_MESSAGE = "the covariance of MvGaussian must be symmetric and positive semi-definite"

type ValidityProxy = IrValue | Table | None  # None if the parameter has no proxy


def get_validity_proxy(
    trace: Trace, family_name: str, index: int, param: Scalar, parameter_count: int
) -> ValidityProxy:
    """Return the validity proxy of `param`, the parameter at `index` of the family's `parameter_count`."""
    if is_tabular(param):
        return param
    nodes = trace.graph.nodes
    role = (family_name, index)
    if role in _LOCATION_PARAMETERS and (total := sum_affine_coefficients(param)) is not None:
        return total
    if isinstance(param, Apply) and param.opcode == Opcode.SELECT and isinstance(param.args[0], IrNode):
        condition, *arms = param.args
        proxies = [get_validity_proxy(trace, family_name, index, arm, parameter_count) for arm in arms]
        operands = [0.0 if proxy is None else proxy for proxy in proxies]
        selected = build_expression(Opcode.SELECT, condition, *operands)
        return selected if is_tabular(selected) and is_fully_checkable(proxies) else None
    if role in _SCALE_PARAMETERS and (monomial := match_monomial(param)) and monomial.variable:
        is_positive = nodes[monomial.variable].family_name in ("Gamma", "InvGamma")
        return monomial.coefficient if is_positive else None
    if role in _PROBABILITY_PARAMETERS and (variable := match_single_variable(param)):
        return 0.5 if nodes[variable].family_name == "Beta" else None
    if (
        family_name in ("Categorical", "Multinomial")
        and isinstance(param, Apply)
        and param.opcode == SymbolicOpcode.ITEM
    ):
        vector = nodes[next(iter(param.variables))]
        width = FAMILIES[family_name].count_vector_entries(parameter_count)
        is_aligned = len(vector.params) == width and param.args[1] == index - (parameter_count - width)
        return 1 / width if vector.family_name == "Dirichlet" and is_aligned else None
    return None


def get_validity_proxies(trace: Trace, family_name: str, params: Sequence[Scalar]) -> list[ValidityProxy]:
    """Return the validity proxy of each of `params`."""
    return [
        get_validity_proxy(trace, family_name, index, param, len(params))
        for index, param in enumerate(params)
    ]


def is_fully_checkable(proxies: Sequence[ValidityProxy]) -> bool:
    """Return whether every parameter has a proxy in `proxies`, so that no check must be deferred."""
    return all(proxy is not None for proxy in proxies)


def revalidate_parameters(trace: Trace, node: Node) -> bool:
    """Defer a check of `node` after a sample changed it, and return whether it needs no further check."""
    _defer_validation(trace, node.family_name, node.params, True, node.span_index)
    return is_fully_checkable(get_validity_proxies(trace, node.family_name, node.params))


def _validate_parameters(trace: Trace, family_name: str, params: Sequence[Scalar]) -> bool:
    """Check each requirement whose `params` have validity proxies, and return whether all of them do."""
    params = [trace.graph.substitute_samples(param) for param in params]
    proxies = get_validity_proxies(trace, family_name, params)
    operands = [1.0 if proxy is None else proxy for proxy in proxies]  # requirements on a filler are skipped
    if not trace.host.can_check(operands):
        return is_fully_checkable(proxies)

    # Build the requirements for each joint assignment of the finite variables, and check each as a table.
    variables = collect_sorted_variables(operands)
    columns = [broadcast_entries(operand, variables) for operand in operands]
    family = FAMILIES[family_name]
    requirements_by_assignment = [family.build_requirements(*row) for row in zip(*columns, strict=True)]
    for instances in zip(*requirements_by_assignment, strict=True):
        indices, _, message = instances[0]
        if any(proxies[index] is None for index in indices):
            continue
        message_value = None
        if len(indices) == 1 and is_number(params[indices[0]]):
            message_value = params[indices[0]]
            message += ", got {value}"
        condition = make_table(variables, [instance.condition for instance in instances])
        trace.require_condition(condition, message, message_value=message_value, code="invalid-parameter")
    return is_fully_checkable(proxies)


def _defer_validation(
    trace: Trace, family_name: str, params: Sequence[Scalar], mask: Scalar, span_index: int
) -> None:
    """Validate `params` under `mask` at the end of the step, when more variables may have been sampled."""
    original_alive_mask = trace.alive_mask

    def run_validation() -> None:
        final_alive_mask = trace.alive_mask
        trace.mask = mask
        trace.span_index = span_index
        trace.alive_mask = original_alive_mask
        try:
            if trace.graph.contains_all(collect_variables(map(trace.graph.substitute_samples, params))):
                _validate_parameters(trace, family_name, params)
        finally:
            trace.alive_mask = final_alive_mask

    trace.deferred_checks.append(run_validation)


def _specialize_parameter(trace: Trace, family_name: str, index: int, param: Scalar) -> Scalar:
    """Return `param`, specialized to the selected variable if the data selects among many Gaussians.

    Gaussians stay symbolic only in the affine mean of a Gaussian. Elsewhere, all of them would be sampled.
    """
    if not isinstance(param, Apply) or len(param.variables) <= MAX_SELECT_VARIABLES:
        return param
    is_affine_mean = (family_name, index) == _GAUSSIAN_MEAN and sum_affine_coefficients(param) is not None
    has_gaussian = any(trace.graph.nodes[variable].is_gaussian for variable in param.variables)
    return trace.specialize_selects(param) if has_gaussian and not is_affine_mean else param


def _make_tag(trace: Trace, family_name: str, values: Sequence[Value]) -> DistributionTag:
    return DistributionTag(family_name, trace.span_index, isinstance(values, AbstractVector))


def build_distribution(trace: Trace, family_name: str, *arguments: Value) -> Distribution:
    """Return the distribution of `family_name` with `arguments`, and validate them now or after the step."""
    values: Sequence[Value] = arguments
    items: Sequence[Value] = ()
    if FAMILIES[family_name].has_vector_parameter:
        if not (items := get_items(trace, arguments[-1])):
            raise ProgramError(f"{family_name} needs a non-empty list", "invalid-parameter")
        values = (*arguments[:-1], *items)
    params = [
        _specialize_parameter(trace, family_name, index, trace.coerce_to_scalar(value))
        for index, value in enumerate(values)
    ]
    if not _validate_parameters(trace, family_name, params):
        _defer_validation(trace, family_name, params, trace.mask, trace.span_index)
    return Distribution(_make_tag(trace, family_name, items), *params)


def build_multivariate_gaussian(trace: Trace, mean: Value, cov: Value) -> Distribution:
    """Return the MvGaussian with `mean` of shape (n,) and `cov` of shape (n, n).

    Only the shapes are checked here. `factorize_covariance` validates the entries of `cov`.
    """
    means = convert_to_array(trace, mean)
    matrix = convert_to_array(trace, cov)

    # In the checker either width may be unknown. It takes the other's, or else both are abstract.
    if has_unknown_width(matrix) and len(means.items) > AbstractVector.WIDTH:
        means = trace.allocate_list(make_abstract_vector(trace, means), is_array=True)
    if get_rank(matrix) == 2:
        first_row = get_list(matrix.items[0])
        if width := get_known_width(means) or get_known_width(matrix) or get_known_width(first_row):
            means = get_list(specialize_width(trace, means, width))
            matrix = get_list(specialize_width(trace, matrix, width))

    if (
        get_rank(means) != 1
        or get_rank(matrix) != 2
        or len(matrix.items) != len(means.items)
        or len(get_list(matrix.items[0]).items) != len(means.items)
    ):
        raise ProgramError(
            "MvGaussian needs a vector `mean` and a square matrix `cov` of the same size, "
            f"got {format_array_size(means)} and {format_array_size(matrix)}",
            "invalid-parameter",
        )
    rows = tuple(tuple(map(trace.coerce_to_scalar, row.items)) for row in get_rows(matrix))
    tag = _make_tag(trace, "MvGaussian", get_items(trace, means))
    return Distribution(tag, tuple(map(trace.coerce_to_scalar, means.items)), rows)


def factorize_covariance(
    trace: Trace, covariance: Sequence[Sequence[Scalar]], presence_masks: Sequence[IrValue]
) -> tuple[list[list[IrValue]], list[Scalar]]:
    """Return the rows of L below its unit diagonal, and the pivots D, of `covariance` = L D L'.

    No item is conditioned on one whose entry in `presence_masks` is false. The variables of a
    non-diagonal `covariance` are sampled, unless it is a numeric matrix times a function of one variable.
    """
    indices = range(len(covariance))
    covariance = [[trace.graph.substitute_samples(entry) for entry in row] for row in covariance]
    if all(is_literal(covariance[i][j], 0) for i in indices for j in indices if i != j):
        return [[0.0] * i for i in indices], [covariance[i][i] for i in indices]

    scale = _match_common_scale(covariance)

    def get_coefficient(entry: Scalar) -> IrValue:
        if scale and (monomial := match_monomial(entry)):
            return monomial.coefficient
        return trace.force_value(entry, "a covariance that is not a multiple of one variable")

    coefficients = [[get_coefficient(entry) for entry in row] for row in covariance]
    _, _, is_valid = decompose_ldl(coefficients)
    trace.require_condition(is_valid, INVALID_COVARIANCE_MESSAGE, code="invalid-parameter")

    lower, pivots, _ = decompose_ldl(coefficients, presence_masks)
    return lower, [scale.build_with_coefficient(pivot) if scale else pivot for pivot in pivots]


def _match_common_scale(matrix: Sequence[Sequence[Scalar]]) -> Monomial | None:
    """Return a monomial of which every entry of the non-zero `matrix` is a multiple, or None."""
    monomials = [match_monomial(entry) for row in matrix for entry in row if not is_literal(entry, 0)]
    first = monomials[0]
    if first and all(monomial and monomial.has_same_scale(first) for monomial in monomials):
        return first
    return None
