"""Abstracts the posterior of a nested `infer` from the states in which the analysis of its model finishes."""

from collections.abc import Callable, Iterable, Iterator

from planppl.ir.dataflow import IrNode
from planppl.symbolic.expressions import Expression, is_boolean
from planppl.tracer.core.detached_values import copy_value, detach_value
from planppl.tracer.core.state_shapes import StateShape, instantiate_shape
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.value_shapes import ValueShape
from planppl.tracer.core.values import SCALAR_TYPES, AbstractVector, Distribution, Value
from planppl.tracer.primitives.posterior_forms import describe_posterior
from planppl.tracer.primitives.posteriors import FINITE_FAMILY, make_finite_posterior


def find_possible_posteriors(
    create_trace: Callable[[], Trace], finished_shapes: Iterable[StateShape], may_be_estimated: bool
) -> tuple[ValueShape, ...]:
    """Return detached distributions that cover the posterior of a run that ends in any of `finished_shapes`.

    If `may_be_estimated`, a run may sample or enumerate, and so have outcomes from all of those states.
    """
    posteriors = (*_iterate_posteriors(create_trace(), shape, may_be_estimated) for shape in finished_shapes)
    return tuple(dict.fromkeys(detach_value(posterior)[0] for posterior in posteriors))


def _iterate_posteriors(trace: Trace, shape: StateShape, may_be_estimated: bool) -> Iterator[Distribution]:
    result = instantiate_shape(trace, shape).result
    posterior = describe_posterior(trace, result, 0)
    if posterior and not (may_be_estimated and posterior.tag.family == FINITE_FAMILY):
        yield posterior
    if posterior and not may_be_estimated:
        return
    if isinstance(result, SCALAR_TYPES) and is_boolean(result):
        yield make_finite_posterior(0, (False, True), (trace.make_unknown(), trace.make_unknown()))
        return

    def erase_number(leaf: Value) -> Value:
        if not isinstance(leaf, (int, float, IrNode, Expression)):
            return leaf
        return trace.make_unknown() > 0.0 if is_boolean(leaf) else trace.make_unknown()

    outcomes = [copy_value(result, erase_number) for _ in range(AbstractVector.WIDTH)]
    yield make_finite_posterior(0, outcomes, [trace.make_unknown() for _ in outcomes], has_unknown_width=True)
