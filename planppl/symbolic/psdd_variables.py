"""Represent the bits of PSDD variables in the graph, and condition on them exactly.

A PSDD variable is a *vector* of bits, whose node is a `PsddNode`. A bit becomes a Boolean child of its vector
when the program first reads it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial

from planppl.diagnostics import NO_SPAN, Error
from planppl.ir import dataflow
from planppl.ir.dataflow import INF, IrBuilder, IrNode, IrValue, equal, is_literal, maximum, select
from planppl.ir.operations import Opcode
from planppl.symbolic import finite_tables
from planppl.symbolic.abstract_values import UnkD
from planppl.symbolic.expressions import (
    NUMERIC_OPERATIONS,
    Apply,
    Scalar,
    Table,
    Var,
    broadcast_entries,
    collect_variables,
    get_number,
    iterate_postorder,
    make_variable_reference,
    map_table_entries,
)
from planppl.symbolic.finite_tables import BOOLEAN_DOMAIN
from planppl.symbolic.nodes import POTENTIAL, Node, Refusal, Swap
from planppl.symbolic.psdd_nodes import (
    SAMPLED_PSDD_FAMILY,
    LogWeightPair,
    PsddNode,
    get_psdd_node,
    select_entry,
)
lazy from planppl.psdd.constraints.translation import find_possible_values
lazy from planppl.psdd.formula import Formula

BIT_FAMILY = "Bit"
# The elements of a circuit, times the values of an output that is a function of several bits. It bounds the
# cost of the exact marginal, which conditions the circuit once for each value.
MAX_REPORTED_ELEMENTS = 100_000
_MIN_LOG_NORMALIZER = -1e300  # finite, because -inf - -inf is NaN

type NodeMap = Mapping[Var, Node]


def is_bit(nodes: NodeMap, var: Var) -> bool:
    """Return whether `var` is a bit of a PSDD variable."""
    return bool(var.domain) and nodes[var].family_name == BIT_FAMILY


def locate_bit(bit_node: Node) -> tuple[Var, IrValue]:
    """Return the vector of `bit_node` and its index there, which is -1 if the checker has joined several."""
    (reference,) = bit_node.params
    index = reference.args[1] if isinstance(reference, Apply) and reference.opcode == Opcode.BIT else -1
    return next(iter(bit_node.parents)), get_number(index)


def make_bit_node(vector: Var, index: IrValue) -> Node:
    """Return the node of the bit at `index` of `vector`."""
    reference = Apply(Opcode.BIT, (make_variable_reference(vector), index), NO_SPAN)
    return Node(BIT_FAMILY, reference, domain=BOOLEAN_DOMAIN)


def make_bit_marginal_node(probabilities: Sequence[IrValue], index: IrValue) -> Node:
    """Return the Bernoulli marginal of the bit at `index`. `probabilities` has an entry for each bit."""
    return Node("Bernoulli", select_entry(probabilities, index), domain=BOOLEAN_DOMAIN)


def find_bit_variables(nodes: NodeMap, vector: Var) -> dict[Var, IrValue]:
    """Return the index of each bit of `vector` that the program has read and may still use."""
    return {
        var: locate_bit(node)[1]
        for var, node in nodes.items()
        if node.family_name == BIT_FAMILY and vector in node.parents
    }


def find_common_vector(nodes: NodeMap, variables: Iterable[Var]) -> Var | None:
    """Return the unsampled vector of which all `variables` are bits, or None if there is none."""
    vectors: set[Var] = set()
    for var in variables:
        if not is_bit(nodes, var):
            return None
        vectors.update(nodes[var].parents)
    if len(vectors) != 1:
        return None
    (vector,) = vectors
    return None if nodes[vector].family_name == SAMPLED_PSDD_FAMILY else vector


def find_pending_vectors(nodes: NodeMap) -> list[Var]:
    """Return the vectors in `nodes` with evidence that has not been added to the particle's log-weight."""
    return [var for var, node in nodes.items() if isinstance(node, PsddNode) and node.has_pending_weight]


def take_pending_weight(nodes: dict[Var, Node], vector: Var) -> IrValue:
    """Clear and return the pending log-weight of `vector`, which the caller must add to the particle's."""
    node = get_psdd_node(nodes, vector)
    log_mass = node.compute_log_mass()
    nodes[vector] = node.with_pending_weight(False, -log_mass)
    return node.log_weight_offset + log_mass


def _find_swap_refusal(nodes: NodeMap, child: Node) -> Refusal | None:
    """Return the reason that `child`, which has a bit as a parent, cannot be swapped, or None if it can."""
    parents = tuple(child.parents)
    expression = max(child.params, key=lambda param: len(collect_variables([param])))
    if non_bit_parents := tuple(var for var in parents if not is_bit(nodes, var)):
        cause = "a PSDD stays exact where one of its bits chooses among numbers, and not among other unknowns"
        return Refusal(non_bit_parents, cause, expression, "this mixes a PSDD's bit with another unknown")
    if len(parents) > 1 or parents[0].is_summary or finite_tables.get_tabular_parameters(child) is None:
        cause = (
            "a PSDD stays exact under likelihoods that each read one bit, and under `assume` of a formula "
            "over its own bits. This reads several bits at once"
        )
        return Refusal(parents, cause, expression, "this reads more than one bit of `{name}`")
    if not child.domain and child.family_name != POTENTIAL:
        return Refusal(parents, "a mixture over a bit of `{name}` has no closed form")
    return None


def _replace_nan_likelihoods(child: Node) -> Node:
    """Return the finite node or potential `child` as tables of log-likelihoods, with -inf in place of NaN.

    A parameter of `child` may be invalid for a value of the bit that the vector rules out.
    """
    if child.domain:
        family_name, tables = finite_tables.LOG_CATEGORICAL, finite_tables.compute_log_probabilities(child)
    else:
        family_name, tables = POTENTIAL, [finite_tables.compute_log_likelihood(child, 0.0)]
    tables = [map_table_entries(lambda entry: maximum(entry, -INF), table) for table in tables]
    return Node(family_name, *tables, domain=child.domain)


def swap_bit_child(nodes: NodeMap, child: Node, may_defer_weight: bool) -> tuple[Var, Swap | Refusal]:
    """Swap `child`, whose parent is a bit, with that bit's vector.

    Return the vector and the swap, or a blocking variable and the refusal. With `may_defer_weight`, most of
    an observation's evidence becomes the vector's pending weight, which saves a pass over the circuit.
    """
    if refusal := _find_swap_refusal(nodes, child):
        return refusal.blocking_variables[0], refusal
    (bit,) = child.parents
    vector, index = locate_bit(nodes[bit])
    prior = get_psdd_node(nodes, vector)
    if not isinstance(prior, UnkD):
        child = _replace_nan_likelihoods(child)

    def compute_log_likelihoods(value: Scalar) -> LogWeightPair:
        table = finite_tables.compute_log_likelihood(child, get_number(value))
        if_false, if_true = broadcast_entries(table, (bit,))
        return if_false, if_true

    defers_weight = may_defer_weight and child.family_name == POTENTIAL
    if defers_weight:
        marginal = Node(POTENTIAL, maximum(*compute_log_likelihoods(0.0)))
    else:
        bit_marginal = make_bit_marginal_node(prior.compute_bit_marginals(), index)
        bit_swap = finite_tables.swap_finite_parent(bit, bit_marginal, child)
        assert isinstance(bit_swap, Swap)
        marginal = bit_swap.marginal

    def compute_posterior(value: Scalar) -> Node:
        if_false, if_true = compute_log_likelihoods(value)
        log_scale = maximum(maximum(if_false, if_true), _MIN_LOG_NORMALIZER)
        posterior = prior.add_log_weights(index, (if_false - log_scale, if_true - log_scale))
        if isinstance(posterior, UnkD):
            return posterior
        if defers_weight:
            return posterior.with_pending_weight(True, posterior.log_weight_offset)
        log_evidence = get_number(finite_tables.compute_log_likelihood(marginal, get_number(value)))
        log_weight_offset = prior.log_weight_offset + log_scale - log_evidence
        return posterior.with_pending_weight(posterior.has_pending_weight, log_weight_offset)

    return vector, Swap(marginal, compute_posterior)


def convert_to_formula(
    nodes: NodeMap, scalar: Scalar, bit_count: int, resolve_number: Callable[[IrNode], float]
) -> Formula:
    """Return `scalar`, an expression over the bits of one vector of length `bit_count`, as a formula.

    `resolve_number` returns the value of each IR node in `scalar`, and is called once for each.
    """
    builder = IrBuilder()
    bits = tuple(builder.read_slot(index, False, True) for index in range(bit_count))
    resolve_cached = cache(resolve_number)
    translations: dict[Apply, IrValue] = {}

    def translate_number(number: IrValue) -> float:
        return resolve_cached(number) if isinstance(number, IrNode) else number

    def translate_table(table: Table) -> IrValue:
        entries: list[IrValue] = list(map(translate_number, table.entries))
        for var in reversed(table.variables):  # the last variable distinguishes adjacent entries
            _, index = locate_bit(nodes[var])
            bit = bits[min(max(int(translate_number(index)), 0), bit_count - 1)]
            select_by_bit = cache(partial(select, bit))
            entries = list(map(select_by_bit, entries[1::2], entries[::2], strict=True))
        return entries[0]

    def translate_scalar(operand: Scalar) -> IrValue:
        if isinstance(operand, Table):
            return translate_table(operand)
        if isinstance(operand, Apply):
            return translations[operand]
        return translate_number(get_number(operand))

    if isinstance(scalar, Apply):
        for operation in iterate_postorder(scalar, translations):
            args = map(translate_scalar, operation.args)
            translations[operation] = NUMERIC_OPERATIONS[operation.opcode](*args)
    return Formula(translate_scalar(scalar), bits)


class _NonLiteralError(Exception):
    """Signal that an expression contains a number that is known only at run time."""


def _reject_non_literal(number: IrNode) -> float:
    raise _NonLiteralError


def _match_literal_formula(nodes: NodeMap, scalar: Scalar) -> tuple[PsddNode, Formula] | None:
    """Return the node of the vector that `scalar` reads, with a zero offset, and `scalar` as a formula.

    Return None unless `scalar` consists of literals and the bits of one loaded, unsampled vector.
    """
    vector = find_common_vector(nodes, collect_variables([scalar]))
    if vector is None or isinstance(node := get_psdd_node(nodes, vector), UnkD):
        return None
    try:
        formula = convert_to_formula(nodes, scalar, node.bit_count, _reject_non_literal)
    except _NonLiteralError:
        return None
    return node.with_pending_weight(node.has_pending_weight, 0.0), formula


def _compute_formula_log_mass(node: PsddNode, formula: Formula) -> IrValue:
    """Return the unnormalized log-probability of `formula` under `node`."""
    conditioned = node.condition_on(formula)
    return -INF if conditioned is None else conditioned.log_weight_offset + conditioned.compute_log_mass()


def is_condition_possible(nodes: NodeMap, condition: Scalar) -> IrValue | None:
    """Return whether `condition`, on the bits of one vector, has a positive probability.

    Return None if `condition` contains a number that is not a literal.
    """
    matched = _match_literal_formula(nodes, condition)
    return None if matched is None else _compute_formula_log_mass(*matched) > -INF


def compute_value_probabilities(nodes: NodeMap, scalar: Scalar) -> dict[IrValue, IrValue] | None:
    """Return the probability of each value of `scalar`, if it is a function of several bits of one vector.

    Return None for any other `scalar`, or if the conditioned circuits would be too many or too large.
    """
    if not isinstance(scalar, (Table, Apply)) or len(scalar.variables) < 2:
        return None
    matched = _match_literal_formula(nodes, scalar)
    if matched is None:
        return None
    node, formula = matched
    root, bits = formula
    try:
        values = find_possible_values(formula, MAX_REPORTED_ELEMENTS // node.interned_psdd.psdd.elements)
        log_masses = {
            value: _compute_formula_log_mass(node, Formula(equal(root, value), bits)) for value in values
        }
    except Error:  # a size limit was exceeded
        return None
    log_normalizer = maximum(dataflow.log_sum_exp(log_masses.values()), _MIN_LOG_NORMALIZER)
    return {
        value: dataflow.exp(log_mass - log_normalizer)
        for value, log_mass in log_masses.items()
        if not is_literal(log_mass, -INF)
    }
