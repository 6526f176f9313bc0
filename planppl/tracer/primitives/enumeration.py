"""Traces a finite variable that takes every value of its support, weighted by that value's probability.

An *enumerated* variable replaces each particle by one for each value, which is exact. A *stratified* variable
divides the particles equally among the values, and splits them into a subpopulation for each.
"""

from planppl.ir.dataflow import INF, IrValue, floor, is_literal, log, select
from planppl.symbolic.graph import SampleEvent
from planppl.symbolic.nodes import Node
from planppl.tracer.core.signals import EnumerateSupport
from planppl.tracer.core.trace import Trace
from planppl.tracer.primitives.guided_sampling import ConcreteTrace


def is_enumerated(trace: Trace, site: int | None) -> bool:
    """Return whether the settings enumerate or stratify a finite variable that `site` creates now."""
    is_listed = site in trace.settings.enumerated_sites
    return is_listed and isinstance(trace, ConcreteTrace) and not trace.is_time_varying


def has_finite_support(node: Node) -> bool:
    """Return whether `node` is a discrete scalar, with an upper bound."""
    is_count = node.family.is_discrete and not node.family.has_vector_support
    return is_count and not is_literal(node.family.get_support_bounds(*node.params)[1], INF)


def select_support_value(
    trace: Trace, low: IrValue, high: IrValue, site: int | None, is_boolean: bool = False
) -> IrValue:
    """Return each particle's integer from `low` to `high`, such that each integer has the original weight.

    The first call ends the step with a signal. The instruction then runs again on the new particles, with a
    pending decision: the index of the slot that holds their values or, if stratified, their common value.
    """
    mask = trace.force_mask()
    low, high = select(mask, low, 0.0), select(mask, high, 0.0)
    value: IrValue
    if trace.settings.is_stratified:
        value_count = high - low + 1.0
        value = low + floor(value_count * trace.builder.random_uniform())
        value = trace.specialize_on(value > 0.0) if is_boolean else trace.specialize_on_integer(value, [0])
        trace.add_log_weight(mask, log(value_count), may_vanish=False)
        trace.graph.on_sample(SampleEvent(frozenset(() if site is None else [site]), None), value)
    elif trace.pending_decisions:
        value = trace.builder.read_slot(int(trace.pending_decisions.pop(0)), False, is_boolean)
    else:
        raise EnumerateSupport(low, high)
    if site in trace.settings.enumerated_sites:
        trace.enumerated_sites.add(site)
    return value


def enumerate_node(trace: Trace, node: Node, site: int | None) -> IrValue:
    """Return each particle's value of a variable with the distribution `node`, and condition on it."""
    low, high = (
        trace.force_value(bound, "an enumeration") for bound in node.family.get_support_bounds(*node.params)
    )
    value = select_support_value(trace, low, high, site, node.family.has_boolean_support)
    mask = trace.force_mask()
    trace.add_log_weight(mask, trace.graph.observe_value(node, value, mask))
    return value
