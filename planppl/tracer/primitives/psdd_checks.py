"""Refines runtime checks, so that a state to which a PSDD gives probability zero raises no error."""

from collections.abc import Iterable
from functools import partial
from itertools import product

from planppl.ir.dataflow import INF, IrValue, and_, or_, sum_terms
from planppl.symbolic import psdd_variables
from planppl.symbolic.abstract_values import UnkD
from planppl.symbolic.expressions import Scalar, Table, Var, get_number
from planppl.symbolic.hoisting import Hoister, HoistFailure
from planppl.symbolic.nodes import POTENTIAL, Node
from planppl.symbolic.psdd_nodes import PsddNode, get_psdd_node
from planppl.tracer.core.errors import RuntimeCheck
from planppl.tracer.core.trace import Trace, make_speculation_key


def install_psdd_check_refinement(trace: Trace) -> None:
    """Make `trace` refine its later runtime checks, if its graph holds a loaded PSDD."""
    if any(isinstance(node, PsddNode) and not isinstance(node, UnkD) for node in trace.graph.nodes.values()):
        trace.refine_runtime_check = partial(_refine_runtime_check, trace)


def _refine_runtime_check(trace: Trace, check: RuntimeCheck, violation: Scalar) -> RuntimeCheck:
    """Return `check`, restricted to the particles where `violation` has a positive probability.

    A PSDD may exclude the particle itself, or the bit values for which `violation` holds. Only a pass over
    the circuit can tell, so the step speculates that `check` never fails, and is traced again if it does.
    """
    nodes = trace.graph.nodes
    depends_on_bits = isinstance(violation, Table) and any(
        psdd_variables.is_bit(nodes, variable) for variable in violation.variables
    )
    if not depends_on_bits and not psdd_variables.find_pending_vectors(nodes):
        return check

    speculation_key = make_speculation_key(check.span_index)
    if trace.host.can_speculate_empty(speculation_key):
        trace.speculations.append((speculation_key, check.condition))
        return check

    for vector in psdd_variables.find_pending_vectors(nodes):
        trace.add_log_weight(True, psdd_variables.take_pending_weight(nodes, vector))
    failure_mask = and_(check.condition, trace.alive_mask)
    if isinstance(violation, Table):
        failure_mask = and_(failure_mask, _can_be_true(nodes, violation))
    return check._replace(condition=failure_mask)


def _can_be_true(nodes: psdd_variables.NodeMap, condition: Table) -> IrValue:
    """Return the mask under which `condition` holds for an assignment of positive probability."""
    value_tuples = product(*(variable.domain for variable in condition.variables))
    masks = []
    for values, entry in zip(value_tuples, condition.entries, strict=True):
        if entry is not False:
            assignment = zip(condition.variables, values, strict=True)
            masks.append(and_(entry, _is_assignment_possible(nodes, assignment)))
    return or_(*masks)


def _is_assignment_possible(
    nodes: psdd_variables.NodeMap, assignment: Iterable[tuple[Var, float]]
) -> IrValue:
    """Return the mask under which the joint `assignment` of finite variables has a positive probability.

    Any value counts as possible for a variable that cannot be conditioned on without sampling.
    """
    nodes = dict(nodes)
    log_probabilities = []
    for variable, value in assignment:
        indicator = Table((variable,), [0.0 if candidate == value else -INF for candidate in variable.domain])
        hoisted = Hoister(nodes, defers_weight=True)(Node(POTENTIAL, indicator))
        if not isinstance(hoisted, HoistFailure):
            log_probability = hoisted.select_over_marginals(lambda marginal: get_number(marginal.params[0]))
            log_probabilities.append(log_probability)
            nodes.update(hoisted.compute_posteriors(nodes, 0.0))
    for vector in psdd_variables.find_pending_vectors(nodes):
        log_probabilities.append(get_psdd_node(nodes, vector).compute_log_mass())
    return sum_terms(log_probabilities) > -INF
