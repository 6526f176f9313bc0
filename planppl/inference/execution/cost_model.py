"""Estimates *work*: a measure of running time that does not depend on the machine.

One unit of work is one addition in one particle. A default run chooses its particle count from these
estimates rather than from a clock, so its result is reproducible, and changing a cost changes that result.
The cost of each opcode is the `budget_cost` in `OPCODE_TABLE`.
"""

from planppl.ir.dataflow import is_uniform, sort_topologically
from planppl.ir.operations import OPCODE_TABLE, Opcode
from planppl.ir.step import Step

DEFAULT_WORK_BUDGET = 100e9  # for a default run; it trades running time against Monte Carlo error
EXTENSION_FACTOR = 6  # multiplies the budget when the result has not converged within it

# Work for each particle.
STEP_COST = 30  # to run a step, apart from its operations
TAPE_WORD_COST = 60  # to record one word on the tape
PARTICLE_HANDLING_COST = 300  # to handle a pause
PREDICTION_COST = 400  # to mix one exported prediction
COORDINATE_COST = 1000  # to propose, record and accept one coordinate of an MCMC state
PROPOSAL_DENSITY_COST = 150  # to evaluate one coordinate under one mixture component of a proposal
FAULT_DIAGNOSIS_COST = 6000  # to find the cause of a failed pass

# Work that is independent of the number of particles.
PAUSE_COST = 2e6  # to return from the runtime to Python
TRACE_COST = 5e7  # to trace a step
CLUSTERING_COST = 5e8  # to cluster samples for a mixture proposal

MAX_KERNEL_OPERATIONS = 2000  # a step with more per-particle operations is assumed to run in the vector VM
VECTOR_VM_COST_FACTOR = 6  # the cost of an operation in the vector VM, relative to a kernel


def estimate_step_work(step: Step) -> int:
    """Return the work of `step` for one particle. Uniform operations and uniform records are free."""
    moments = [*pair for pair in step.moments]
    outputs = [step.log_weight, *step.varying_slots, *step.record, *step.exports, *moments]
    nodes = sort_topologically(outputs, include_uniform=False)
    operation_work = sum(OPCODE_TABLE[node.opcode].budget_cost for node in nodes)
    if len(nodes) > MAX_KERNEL_OPERATIONS:
        operation_work *= VECTOR_VM_COST_FACTOR
    routine_work = sum(node.routine.cost for node in nodes if node.opcode == Opcode.CALL)
    tape_word_count = 0 if all(map(is_uniform, step.record)) else 1 + len(step.record)
    return STEP_COST + operation_work + routine_work + TAPE_WORD_COST * tape_word_count
