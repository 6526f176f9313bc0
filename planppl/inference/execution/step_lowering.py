"""Lowering of a traced transition to the IR step that the runtime executes."""

from collections.abc import Iterable, Sequence
from functools import reduce

from planppl.ir.dataflow import INF, IrValue, is_uniform, mul, sum_terms
from planppl.ir.step import Step, WeightDiagnostics
from planppl.symbolic.normalization.shape_types import LiteralShape, Slot
from planppl.tracer.core.state_shapes import StateShape
from planppl.tracer.core.trace import WeightUpdate
from planppl.tracer.core.transitions import Transition

MAX_MULTIPLIED_ENTROPY_POWERS = 8  # observations in a step; the product of more could underflow


def lower_transition(
    transition: Transition,
    source_id: int,
    target_id: int,
    guards: tuple[IrValue, ...],
    exports_subgraphs: bool,
) -> Step:
    """Return the step that performs `transition` from the shape `source_id` to `target_id` under `guards`.

    Its exports are those of `transition`, followed by those of each output if `exports_subgraphs`.
    """
    trace = transition.trace
    fault_masks = [check.condition for check in trace.runtime_checks]
    fault_masks += [mask for _, mask in trace.speculations]
    moments = [pair for output in trace.outputs for pair in output.moments or ()]
    if trace.outputs and not moments:
        moments = [(0.0, 0.0)]  # a placeholder, so that every step with outputs has moments
    output_exports = [*output.exports for output in trace.outputs] if exports_subgraphs else []
    return Step(
        source_id,
        target_id,
        guards,
        faults=tuple(dict.fromkeys(fault_masks)),
        log_weight=sum_terms(update.log_weight for update in trace.weight_updates),
        uniform_slots=tuple(transition.uniform_values),
        varying_slots=tuple(transition.varying_values),
        gaussian_slots=_find_gaussian_slots(transition),
        draw_count=trace.builder.draw_count,
        is_checkpoint=transition.boundary_kind == "checkpoint",
        moments=tuple(moments),
        exports=(*transition.exports, *output_exports),
        record=transition.tape_record,
        tape_slot=transition.tape_address_slot,
        diagnostics=_build_weight_diagnostics(trace.weight_updates, trace.state.is_divergent),
    )


def _collect_varying_slots(shapes: Iterable[object]) -> set[int]:
    """Return the indices of the varying slots in `shapes`, which are nested tuples."""
    indices, pending = set[int](), list(shapes)
    while pending:
        if isinstance(shape := pending.pop(), Slot):
            indices.update(() if shape.is_uniform else (shape.slot_index,))
        elif isinstance(shape, tuple):
            pending += shape
    return indices


def _find_gaussian_slots(transition: Transition) -> frozenset[int]:
    """Return the varying slots of the target of `transition` that only nondegenerate Gaussians refer to."""
    shape = transition.target_shape
    if (
        not (transition.varying_values and isinstance(shape, StateShape))
        or transition.trace.builder.has_singular_gaussians
    ):
        return frozenset()
    gaussians = {
        node
        for node in shape.graph.nodes
        if node.family == "Gaussian" and not isinstance(node.parameters[1], LiteralShape)
    }
    if not gaussians:
        return frozenset()
    other_shapes = [node for node in shape.graph.nodes if node not in gaussians]
    other_slots = _collect_varying_slots([*other_shapes, shape.globals, shape.frames, shape.result])
    return frozenset(_collect_varying_slots(gaussians) - other_slots)


def _build_weight_diagnostics(
    updates: Sequence[WeightUpdate], is_divergent: bool
) -> WeightDiagnostics | None:
    """Return the diagnostics of a step with `updates`, or None if those are the same in every particle."""
    varying_updates = [update for update in updates if not is_uniform(update.log_weight)]
    if not (varying_updates or (updates and is_divergent)):
        return None
    row = updates[-1].row_index
    entropy_powers = [update.entropy_power for update in varying_updates if update.entropy_power is not None]
    if not 0 < len(varying_updates) == len(entropy_powers) <= MAX_MULTIPLIED_ENTROPY_POWERS:
        return WeightDiagnostics(row, -INF, 1.0)
    shared_log_weight = sum_terms(update.log_weight for update in updates if is_uniform(update.log_weight))
    return WeightDiagnostics(row, shared_log_weight, reduce(mul, entropy_powers))
