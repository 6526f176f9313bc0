"""Selects a step by evaluating its guards in Python, with the arithmetic that the tracer used."""

from planppl.ir.dataflow import IrNode, sort_topologically
from planppl.ir.numpy_evaluator import evaluate_uniform_nodes
from planppl.ir.step import Step
from planppl.runtime.context import ExecutionContext
from planppl.runtime.particle_batch import ParticleBatch


class StepMatcher:
    """Index steps by source shape, each with the sorted nodes of its guards."""

    def __init__(self) -> None:
        self._steps_by_shape: dict[int, list[tuple[Step, list[IrNode]]]] = {}

    def add_step(self, step: Step) -> None:
        """Make `step` a candidate for batches in its source shape."""
        self._steps_by_shape.setdefault(step.source_shape, []).append((step, sort_topologically(step.guards)))

    def find_matching_step(self, context: ExecutionContext, batch: ParticleBatch) -> Step | None:
        """Return the step whose guards hold for `batch`, if any."""
        if candidates := self._steps_by_shape.get(batch.shape_id):
            inputs = context.build_uniform_context(batch)
            values = inputs.uniform_values
            for step, guard_nodes in candidates:
                evaluate_uniform_nodes(guard_nodes, inputs)
                if all(values[guard] if isinstance(guard, IrNode) else guard for guard in step.guards):
                    return step
        return None
