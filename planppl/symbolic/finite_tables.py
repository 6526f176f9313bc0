"""Exact inference on finite variables, whose distributions are tables of log-probabilities.

A *finite* variable has a nonempty `domain`. Its swap with a child enumerates that domain, and applies Bayes's
rule at each joint value of the other finite parents.
"""

import math
import sys
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from planppl.ir import dataflow
from planppl.ir.dataflow import INF, IrNode, IrValue, div, exp, is_literal, log, maximum, select, sum_terms
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import (
    MAX_TABLE_ENTRIES,
    SampledValue,
    Scalar,
    Table,
    Var,
    broadcast_entries,
    build_expression,
    collect_sorted_variables,
    collect_variables,
    count_table_entries,
    is_number,
    is_tabular,
    make_table,
    map_table_entries,
    match_single_variable,
    select_by_value,
    select_table_slice,
    slice_table,
    stack_tables,
)
from planppl.symbolic.nodes import POTENTIAL, TAPED_ITEM, Node, Refusal, Swap
lazy from planppl.routines import matrix_product

LOG_CATEGORICAL = "LogCategorical"  # the family whose parameters are the log-probabilities of a domain
# Values of one finite variable. A transition table between two of them has `MAX_TABLE_ENTRIES` entries.
MAX_DOMAIN_SIZE = 128
BOOLEAN_DOMAIN = (False, True)
FINITE_FAMILIES_HINT = (
    f"Only a Bernoulli, or a Categorical or RandInt of up to {MAX_DOMAIN_SIZE} values, stays exact there"
)
# Scalar multiplications in a matrix-vector product. With more, it is one routine call, to keep the IR small.
MAX_TRACED_MATRIX_PRODUCTS = 100
# Nats. A literal log-likelihood of larger magnitude may hide a term that underflows, so it stays a log.
_MAX_LOG_MAGNITUDE = 200.0
# A finite lower bound on the shift of a log-sum-exp, because -inf - -inf is NaN.
_MIN_LOG_SCALE = -1e300


def get_finite_domain(family_name: str, params: Sequence[Scalar]) -> tuple[float, ...]:
    """Return the values of the distribution `family_name(*params)` if it is finite, else an empty tuple."""
    match family_name:
        case "Bernoulli":
            return BOOLEAN_DOMAIN
        case "Categorical" if len(params) <= MAX_DOMAIN_SIZE:
            return tuple(range(len(params)))
        case "RandInt":
            low, high = params
            if (
                isinstance(low, (int, float))
                and isinstance(high, (int, float))
                and 0 <= high - low < MAX_DOMAIN_SIZE
            ):
                return tuple(range(int(low), int(high) + 1))
    return ()


def get_domain_value(index: IrValue, domain: tuple[float, ...]) -> IrValue:
    """Return `domain[index]` as an IR value."""
    first = domain[0]
    if type(first) is int and domain == tuple(range(first, first + len(domain))):
        return dataflow.add(index, first)
    return select_by_value(index, range(len(domain)), domain)


def get_tabular_parameters(node: Node) -> list[IrValue | Table] | None:
    """Return the parameters of `node` if it has a density and all are numbers or tables, else None."""
    params = [param for param in node.params if is_tabular(param)]
    return params if len(params) == len(node.params) and node.family_name != TAPED_ITEM else None


def compute_log_likelihood(node: Node, value: SampledValue) -> IrValue | Table:
    """Return the log-density of `value` under `node`, whose parameters must be numbers or tables."""
    params = get_tabular_parameters(node)
    assert params is not None
    if node.family_name == POTENTIAL:
        return params[0]
    if node.family_name == LOG_CATEGORICAL and not isinstance(value, tuple):
        return select_table_slice(value, node.domain, params)
    return map_table_entries(partial(node.family.compute_log_density, value), *params)


def compute_log_probabilities(node: Node) -> list[IrValue | Table]:
    """Return the log-probability of each value in the domain of `node`."""
    if node.family_name == LOG_CATEGORICAL and (tables := get_tabular_parameters(node)):
        return tables
    return [compute_log_likelihood(node, value) for value in node.domain]


def _convert_to_log_categorical(node: Node) -> Node:
    return Node(LOG_CATEGORICAL, *compute_log_probabilities(node), domain=node.domain)


def convert_to_common_family(first: Node, second: Node) -> tuple[Node, Node]:
    """Return `first` and `second`, two distributions of one finite variable, in the same family.

    The family is `LOG_CATEGORICAL` if both have tabular parameters, else that of the one that does not.
    """
    if get_tabular_parameters(first) is None:
        return convert_to_common_family(second, first)[::-1]
    if get_tabular_parameters(second) is not None:
        return _convert_to_log_categorical(first), _convert_to_log_categorical(second)
    probabilities = [
        map_table_entries(convert_to_probability, table) for table in compute_log_probabilities(first)
    ]
    # A Categorical takes all the probabilities, and a Bernoulli only the last.
    return Node(second.family_name, *probabilities[-len(second.params) :], domain=second.domain), second


def build_log_indicator(condition: Scalar) -> Scalar:
    """Return the expression that is 0 where `condition` holds, else -inf."""
    return build_expression(Opcode.SELECT, condition, 0.0, -INF)


def convert_to_probability(log_probability: IrValue) -> IrValue:
    """Return `exp(log_probability)`. For a posterior, reuse the exponentials that its evidence computed."""
    match log_probability:
        case IrNode(opcode=Opcode.LOG, args=(probability,)):
            return probability
        case IrNode(opcode=Opcode.SUB, args=(log_numerator, IrNode(opcode=Opcode.LOG, args=(evidence,)))):
            return exp(log_numerator) * div(1.0, evidence)
        case IrNode(
            opcode=Opcode.SELECT,
            args=(mask, IrNode(opcode=Opcode.SUB, args=(_, IrNode(opcode=Opcode.LOG))) as posterior, prior),
        ):
            return select(mask, convert_to_probability(posterior), convert_to_probability(prior))
    return exp(log_probability)


class _BayesUpdate(NamedTuple):
    """Hold Bayes's rule for one finite variable, in log space.

    The evidence is `exp(log_scale) * scaled_evidence`, where `scaled_evidence` > 0.
    """

    log_priors: Sequence[IrValue]
    log_likelihoods: Sequence[IrValue]
    log_scale: IrValue
    scaled_evidence: IrValue

    def compute_log_evidence(self) -> IrValue:
        return self.log_scale + log(self.scaled_evidence)

    def compute_log_posterior(self, index: int) -> IrValue:
        """Return the log-posterior of the value at `index` in the domain. It is -inf if the evidence is 0."""
        log_joint = self.log_priors[index] + self.log_likelihoods[index]
        return _subtract_log_scale(log_joint, self.log_scale) - log(self.scaled_evidence)


class _UpdateTable(NamedTuple):
    """Hold an update for each joint value of the other finite parents, `variables`, in row-major order."""

    variables: tuple[Var, ...]
    updates: list[_BayesUpdate]

    def compute_log_evidence(self) -> IrValue | Table:
        return make_table(self.variables, [update.compute_log_evidence() for update in self.updates])

    def compute_log_posterior(self, index: int) -> IrValue | Table:
        return make_table(self.variables, [update.compute_log_posterior(index) for update in self.updates])


def _subtract_log_scale(log_value: IrValue, log_scale: IrValue) -> IrValue:
    return -INF if is_literal(log_value, -INF) else log_value - maximum(log_scale, _MIN_LOG_SCALE)


def _compute_scaled_sum(terms: Sequence[tuple[IrValue, float]]) -> tuple[IrValue, IrValue]:
    """Return the sum of `exp(log_value) * weight` over `terms`, as the largest `log_value` and a factor."""
    terms = [(log_value, weight) for log_value, weight in terms if not is_literal(log_value, -INF)]
    if len(terms) < 2:
        return terms[0] if terms else (-INF, 1.0)
    log_scale = reduce(maximum, [log_value for log_value, _ in terms])
    min_weight = min(weight for _, weight in terms)
    total = sum_terms(exp(_subtract_log_scale(log_value, log_scale)) * weight for log_value, weight in terms)
    return log_scale, maximum(min_weight, total)


def _exponentiate_literals(log_likelihoods: Iterable[Scalar]) -> tuple[float, ...] | None:
    """Return the exponentials of `log_likelihoods` if all are literals far from underflow, or None."""
    likelihoods = []
    for value in log_likelihoods:
        if not (isinstance(value, (int, float)) and abs(value) < _MAX_LOG_MAGNITUDE):
            return None
        likelihoods.append(math.exp(value))
    return tuple(likelihoods)


def _match_sampled_likelihoods(log_likelihoods: Sequence[IrValue]) -> list[IrValue]:
    """Return the operands of `log_likelihoods` if each is the logarithm of a varying node, or else nothing.

    They are then a column of a sampled transition matrix, so the evidence is a sum of products.
    """
    likelihoods = []
    for value in log_likelihoods:
        match value:
            case IrNode(opcode=Opcode.MAX, args=(IrNode(opcode=Opcode.LOG, args=(likelihood,)), bound)) if (
                is_literal(bound, -INF) and not value.is_uniform
            ):
                likelihoods.append(likelihood)
    return likelihoods if len(likelihoods) == len(log_likelihoods) else []


def _build_update(log_priors: Sequence[IrValue], log_likelihoods: Sequence[IrValue]) -> _BayesUpdate:
    """Return Bayes's rule on `log_priors` and `log_likelihoods`, which have one entry per domain value."""
    possible = [
        (log_prior, log_likelihood)
        for log_prior, log_likelihood in zip(log_priors, log_likelihoods, strict=True)
        if not is_literal(log_likelihood, -INF)
    ]
    if likelihoods := _match_sampled_likelihoods(log_likelihoods):
        # The likeliest value has a prior of at least 1 / K, beside whose term an underflow is negligible.
        pairs = zip(log_priors, likelihoods, strict=True)
        evidence = sum_terms(
            convert_to_probability(log_prior) * likelihood for log_prior, likelihood in pairs
        )
        log_scale = select(evidence > 0.0, 0.0, -INF)
        return _BayesUpdate(log_priors, log_likelihoods, log_scale, maximum(evidence, sys.float_info.min))
    weights = _exponentiate_literals(value for _, value in possible) if len(possible) > 2 else None
    if weights is None:
        terms = [(log_prior + log_likelihood, 1.0) for log_prior, log_likelihood in possible]
        return _BayesUpdate(log_priors, log_likelihoods, *_compute_scaled_sum(terms))
    # With literal likelihoods as weights, all columns of a transition matrix share the priors' exponentials.
    terms = [(log_prior, weight) for (log_prior, _), weight in zip(possible, weights, strict=True)]
    if len(terms) < len(log_priors):
        return _BayesUpdate(log_priors, log_likelihoods, *_compute_scaled_sum(terms))
    # The priors sum to 1, so the minimum weight is a constant term, beside which an underflow is negligible.
    min_weight = min(weights)
    excess = sum_terms(
        convert_to_probability(log_prior) * (weight - min_weight)
        for log_prior, weight in terms
        if weight > min_weight
    )
    return _BayesUpdate(log_priors, log_likelihoods, 0.0, excess + min_weight)


def _build_update_table(
    log_priors: Sequence[IrValue | Table], log_likelihoods: Sequence[IrValue | Table]
) -> _UpdateTable:
    """Return Bayes's rule at each joint value of the variables of `log_priors` and `log_likelihoods`."""
    variables = collect_sorted_variables([*log_priors, *log_likelihoods])
    prior_columns = zip(*(broadcast_entries(table, variables) for table in log_priors), strict=True)
    likelihood_columns = zip(*(broadcast_entries(table, variables) for table in log_likelihoods), strict=True)
    return _UpdateTable(variables, list(map(_build_update, prior_columns, likelihood_columns, strict=True)))


def _build_matrix_updates(
    log_priors: Sequence[IrValue | Table], log_likelihood_rows: Sequence[Sequence[IrValue | Table]]
) -> list[_UpdateTable] | None:
    """Return the update for each of `log_likelihood_rows` from one matrix-vector product.

    Return None unless the rows form a large literal matrix and all particles share `log_priors`.
    """
    uniform_log_priors = [value for value in log_priors if isinstance(value, IrNode) and value.is_uniform]
    if len(uniform_log_priors) < len(log_priors):
        return None
    if len(log_priors) * len(log_likelihood_rows) <= MAX_TRACED_MATRIX_PRODUCTS:
        return None
    matrix = tuple(filter(None, map(_exponentiate_literals, log_likelihood_rows)))
    if len(matrix) < len(log_likelihood_rows):
        return None
    # `_build_update` traces no product for the entries that equal the minimum of their row.
    if sum(len(row) - row.count(min(row)) for row in matrix) <= MAX_TRACED_MATRIX_PRODUCTS:
        return None
    priors = list(map(convert_to_probability, uniform_log_priors))
    tables = []
    for row, evidence in zip(matrix, matrix_product.multiply_matrix_vector(matrix, priors), strict=True):
        update = _BayesUpdate(uniform_log_priors, list(map(math.log, row)), 0.0, maximum(min(row), evidence))
        tables.append(_UpdateTable((), [update]))
    return tables


def _make_table_size_refusal(variables: Iterable[Var]) -> Refusal:
    cause = f"a table over `{{name}}` and its neighbours would have more than {MAX_TABLE_ENTRIES:,} entries"
    return Refusal(tuple(variables), cause)


def make_non_tabular_refusal(node: Node) -> Refusal:
    """Return the refusal for the first parameter of `node` that is neither a number nor a table."""
    expression = next(param for param in node.params if not is_tabular(param))
    if all(var.domain for var in node.parents):
        return _make_table_size_refusal(collect_variables([expression]))
    cause = "a finite variable stays exact where it chooses among numbers, and not among other unknowns"
    label = "this mixes `{name}` with another unknown"
    finding = "one distribution depends on both finite and continuous unknowns: `{name}` and {partners}"
    return Refusal(tuple(node.parents), cause, expression, label, finding=finding)


def swap_finite_parent(parent: Var, prior: Node, child: Node) -> Swap | Refusal:
    """Swap the finite `parent`, whose distribution is `prior`, with a finite or `POTENTIAL` `child`."""
    if get_tabular_parameters(prior) is None:
        return make_non_tabular_refusal(prior)._replace(blocking_variables=(parent, *prior.parents))
    variables = list(child.parents | prior.parents)
    if count_table_entries(variables) * max(len(child.domain), 1) > MAX_TABLE_ENTRIES:
        return _make_table_size_refusal(variables)
    if len(variables) > 1 and any(var.is_summary for var in variables):
        return _make_table_size_refusal(variables)._replace(is_imprecise=True)

    log_priors = compute_log_probabilities(prior)
    # There is a row for each value of the child, and a column for each of `parent`. A potential has one row.
    child_tables = compute_log_probabilities(child) if child.domain else [compute_log_likelihood(child, 0.0)]
    log_likelihood_rows = [slice_table(table, parent) for table in child_tables]
    update_tables = _build_matrix_updates(log_priors, log_likelihood_rows) or [
        _build_update_table(log_priors, row) for row in log_likelihood_rows
    ]
    log_evidences = [table.compute_log_evidence() for table in update_tables]

    def compute_posterior(value: Scalar) -> Node:
        params = []
        for index in range(len(log_priors)):
            slices = [table.compute_log_posterior(index) for table in update_tables]
            if not child.domain:
                params.append(slices[0])
            elif is_number(value):
                params.append(select_table_slice(value, child.domain, slices))
            else:
                child_variable = match_single_variable(value)
                assert child_variable is not None
                params.append(stack_tables(child_variable, slices))
        return Node(LOG_CATEGORICAL, *params, domain=prior.domain)

    marginal = Node(LOG_CATEGORICAL if child.domain else POTENTIAL, *log_evidences, domain=child.domain)
    return Swap(marginal, compute_posterior)
