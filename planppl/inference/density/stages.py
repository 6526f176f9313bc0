"""Turns a recording into stages: the arithmetic that its log density needs, with invariant work hoisted."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from planppl.inference.density.errors import UnsupportedDensityError
from planppl.inference.density.recording import RecordedStep, Recording
from planppl.ir.dataflow import IrBuilder, IrNode, IrValue, sort_topologically
from planppl.ir.operations import OPERATIONS, RANDOM_OPCODES, Opcode
from planppl.ir.prng import FloatArray
from planppl.ir.rewriting import NodeSubstitution
from planppl.runtime.sweeps import AddressArray

# Work is hoisted out of a stage if that repeats it at most once in this many visits.
MIN_HOISTING_FACTOR = 4

_COMPUTED_OPCODES = frozenset({*OPERATIONS, Opcode.CALL, Opcode.RESULT})


class SampledValueError(Exception):
    """Report that the log density depends on the samples of `step`."""

    def __init__(self, step: RecordedStep) -> None:
        self.step = step


class StageOutput(NamedTuple):
    """Describes a value that a stage stores."""

    value: IrValue
    cells: AddressArray  # by visit
    is_read: bool  # by some stage, so that it has an adjoint


class SweepStage(NamedTuple):
    """Holds a graph over varying slots of its own builder, and the value of each slot at each visit."""

    builder: IrBuilder
    times: FloatArray
    constants: dict[IrNode, FloatArray]
    inputs: dict[IrNode, AddressArray]
    outputs: list[StageOutput]
    log_density: IrValue
    faults: list[IrValue]
    is_hoisted: bool = False


def _find_needed_inputs(step: RecordedStep, roots: Iterable[IrValue]) -> set[IrNode] | None:
    """Return the inputs of `step` that `roots` depend on, or None if they depend on an unsupported node."""
    roots = list(roots)
    nodes = sort_topologically(roots, include_uniform=False, excluded=step.inputs)
    if not all(node.opcode in _COMPUTED_OPCODES for node in nodes):
        return None
    return step.inputs.keys() & {*roots, *{*node.args for node in nodes}}


def _list_reported_outputs(step: RecordedStep) -> set[int]:
    return {*parameter.output_indices for parameter in step.template.parameters}


def has_chained_parameters(step: RecordedStep) -> bool:
    """Return whether a parameter of `step` is a state: one whose prior reads an earlier visit to `step`."""
    template, first_cells = step.template, step.first_output_cells
    if not template.parameters or len(first_cells) < 2:
        return False
    for node in _find_needed_inputs(step, template.prior_arguments) or ():
        cells = step.inputs[node]
        offsets = cells - first_cells[np.maximum(first_cells.searchsorted(cells, "right") - 1, 0)]
        if ((offsets >= 0) & (offsets < len(template.outputs))).any():
            return True
    return False


def _find_read_outputs(
    recording: Recording, log_densities: list[IrValue], read_cells: Iterable[int]
) -> tuple[list[set[int]], list[set[IrNode]]]:
    """Return, by step, the outputs and the inputs that are needed.

    They serve the steps' `log_densities`, the cells at `read_cells`, and the parameters' values.
    """
    steps = recording.steps
    is_read = np.zeros(recording.cell_count, bool)
    is_read[list(read_cells)] = True
    read_outputs = [set[int]() for _ in steps]
    needed_inputs = [set[IrNode]() for _ in steps]
    pending_roots = [
        [log_density, *(step.template.outputs[index] for index in _list_reported_outputs(step))]
        for step, log_density in zip(steps, log_densities, strict=True)
    ]
    while any(pending_roots):
        for step, roots, inputs in zip(steps, pending_roots, needed_inputs, strict=True):
            if (new_inputs := _find_needed_inputs(step, roots)) is None:
                nodes = sort_topologically(roots, include_uniform=False, excluded=step.inputs)
                if any(node.opcode in RANDOM_OPCODES for node in nodes):
                    raise SampledValueError(step)
                raise UnsupportedDensityError("a parameter selects an entry of the data")
            for node in new_inputs - inputs:
                is_read[step.inputs[node]] = True
            inputs |= new_inputs
        for step, roots, outputs in zip(steps, pending_roots, read_outputs, strict=True):
            cells = step.first_output_cells[:, None] + np.arange(len(step.template.outputs))
            new_outputs = set(np.flatnonzero(is_read[cells].any(axis=0)).tolist()) - outputs
            roots[:] = [step.template.outputs[index] for index in new_outputs]
            outputs |= new_outputs
    return read_outputs, needed_inputs


def _convert_step(
    step: RecordedStep, read_outputs: set[int], needed_inputs: set[IrNode], log_density: IrValue
) -> SweepStage:
    """Return the stage of `step`, in which each Boolean that is the same at every visit is folded."""
    template, builder, substitution = step.template, IrBuilder(), NodeSubstitution()
    constants, inputs = {}, {}
    for node, values in step.constants.items():
        if node.is_boolean and values.min() == values.max():
            substitution[node] = bool(values[0])
        else:
            substitution[node] = slot = builder.read_slot(len(substitution), False, node.is_boolean)
            constants[slot] = values
    for node, cells in step.inputs.items():
        substitution[node] = slot = builder.read_slot(len(substitution), False, node.is_boolean)
        inputs[slot] = cells
    # A check of a value that the density does not read is left to the output pass.
    faults = [
        fault
        for fault in template.faults
        if (fault_inputs := _find_needed_inputs(step, [fault])) is not None and fault_inputs <= needed_inputs
    ]
    indices = sorted(read_outputs | _list_reported_outputs(step))
    output_values = substitution.rewrite_values([template.outputs[index] for index in indices])
    outputs = [
        StageOutput(value, step.first_output_cells + index, index in read_outputs)
        for value, index in zip(output_values, indices, strict=True)
    ]
    log_density, *faults = substitution.rewrite_values([log_density, *faults])
    return SweepStage(
        builder, step.visit_indices.astype(float), constants, inputs, outputs, log_density, faults
    )


def _hoist_invariants(stage: SweepStage, first_free_cell: int) -> list[SweepStage]:
    """Return a stage for the nodes of `stage` whose operands seldom change, if any, and the remainder."""
    visit_count = len(stage.times)
    columns = {node: values.view(np.int64) for node, values in stage.constants.items()} | stage.inputs
    changes = {node: column[1:] != column[:-1] for node, column in columns.items()}
    starts_run = np.arange(visit_count) == 0
    invariant_nodes: set[IrValue] = set()
    for node in sorted(changes, key=lambda node: np.count_nonzero(changes[node])):
        if MIN_HOISTING_FACTOR * (1 + np.count_nonzero(starts_run[1:] | changes[node])) > visit_count:
            break
        starts_run[1:] |= changes[node]
        invariant_nodes.add(node)
    roots = [stage.log_density, *(output.value for output in stage.outputs)]
    operands = list(roots)
    for node in sort_topologically([*roots, *stage.faults], excluded=columns):
        is_operation = node.opcode in OPERATIONS
        if is_operation and all(arg in invariant_nodes for arg in node.args if type(arg) is IrNode):
            invariant_nodes.add(node)
        else:
            operands += node.args
    hoisted_nodes = [
        node
        for node in dict.fromkeys(operands)
        if type(node) is IrNode and node in invariant_nodes and node not in columns
    ]
    hoisted_faults = [fault for fault in stage.faults if fault in invariant_nodes]
    if not hoisted_nodes and not hoisted_faults:
        return [stage]

    run_indices = (np.cumsum(starts_run) - 1).astype(np.int32)
    substitution, inputs, hoisted_outputs = NodeSubstitution(), dict(stage.inputs), []
    first_slot = len(stage.builder.interned_nodes) + max(node.index for node in columns) + 1
    for index, node in enumerate(hoisted_nodes):
        substitution[node] = slot = stage.builder.read_slot(first_slot + index, False, node.is_boolean)
        inputs[slot] = first_free_cell + index + len(hoisted_nodes) * run_indices
        hoisted_outputs.append(StageOutput(node, inputs[slot][starts_run], is_read=True))
    hoisted_stage = SweepStage(
        stage.builder,
        stage.times[starts_run] - 0.5,
        {node: values[starts_run] for node, values in stage.constants.items()},
        {node: cells[starts_run] for node, cells in stage.inputs.items()},
        hoisted_outputs,
        log_density=0.0,
        faults=hoisted_faults,
        is_hoisted=True,
    )
    log_density, *values = substitution.rewrite_values(roots)
    remainder = stage._replace(
        inputs=inputs,
        outputs=[output._replace(value=value) for output, value in zip(stage.outputs, values, strict=True)],
        log_density=log_density,
        faults=substitution.rewrite_values([fault for fault in stage.faults if fault not in invariant_nodes]),
    )
    return [hoisted_stage, remainder]


def build_stages(
    recording: Recording, includes_jacobian: bool, read_cells: Iterable[int]
) -> tuple[list[SweepStage], int]:
    """Return the stages of `recording`, which also fill `read_cells`, and the number of their cells."""
    log_densities = [
        step.template.log_coordinate_density if includes_jacobian else step.template.log_value_density
        for step in recording.steps
    ]
    outputs, inputs = _find_read_outputs(recording, log_densities, read_cells)
    stages, cell_count = [], recording.cell_count
    for converted_stage in map(_convert_step, recording.steps, outputs, inputs, log_densities, strict=True):
        for stage in _hoist_invariants(converted_stage, cell_count):
            stages.append(stage)
            if stage.is_hoisted:
                cell_count += len(stage.times) * len(stage.outputs)
    return stages, cell_count


def build_value_stages(recording: Recording, read_cells: Iterable[int]) -> list[SweepStage]:
    """Return stages that compute only the parameters' values and priors, and the cells at `read_cells`."""
    zeros: list[IrValue] = [0.0] * len(recording.steps)
    outputs, inputs = _find_read_outputs(recording, zeros, read_cells)
    return list(map(_convert_step, recording.steps, outputs, inputs, zeros, strict=True))
