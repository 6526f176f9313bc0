"""Records the steps that a program visits, and resolves their references to the addresses of cells."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.diagnostics import Error
from planppl.inference.density.errors import UnsupportedDensityError
from planppl.inference.density.step_caches import FinalState, RecordingStepCache
from planppl.inference.density.step_templates import FIRST_TAG, TAGS_PER_VISIT, StepTemplate
from planppl.inference.execution.step_cache import INITIAL_SHAPE_ID
from planppl.ir.dataflow import IrNode, IrValue
from planppl.ir.prng import FloatArray
from planppl.runtime.particle_batch import ParticleBatch
from planppl.runtime.sweeps import AddressArray

# Limits that bound the memory of a density to about a gigabyte each.
MAX_LOGGED_WORDS = 100_000_000
MAX_CELL_COUNT = 4_000_000

LOG_DENSITY_CELL = 0
FIRST_COORDINATE_CELL = 1

type ResolvedTags = tuple[NDArray[np.bool_], NDArray[np.intp]]


def _resolve_tags(references: FloatArray, output_cells: NDArray[np.intp]) -> ResolvedTags:
    """Return which of `references` are tags, and the cell of each, given the first of each visit's cells."""
    is_tag = (references >= FIRST_TAG) & (references < FIRST_TAG + TAGS_PER_VISIT * (len(output_cells) - 1))
    producers, offsets = np.divmod(np.where(is_tag, references - FIRST_TAG, 0).astype(int), TAGS_PER_VISIT)
    return is_tag, output_cells[producers] + offsets


class RecordedStep(NamedTuple):
    """Holds the arguments of `template` at each of its visits."""

    template: StepTemplate
    visit_indices: NDArray[np.intp]  # among the visits to all steps
    constants: dict[IrNode, FloatArray]
    inputs: dict[IrNode, AddressArray]
    first_output_cells: AddressArray
    first_parameter_indices: NDArray[np.intp]
    recorded_values: FloatArray  # of `template.recorded_references`, of shape (references, visits)


class Recording(NamedTuple):
    """Holds a whole execution.

    The cells are: the log density; a block for each field of `ParameterInputs`; the literals; the outputs.
    """

    steps: list[RecordedStep]
    parameter_count: int
    literals: FloatArray
    output_cells: NDArray[np.intp]  # the first of each visit, and then the number of cells
    final_state: FinalState
    final_cells: dict[int, int]  # by varying slot of `final_state`, unless its reference is a literal

    @property
    def cell_count(self) -> int:
        return int(self.output_cells[-1])

    def resolve_tags(self, references: FloatArray) -> ResolvedTags:
        """Return which of `references` are tags, and an array with the cell of each of those."""
        return _resolve_tags(references, self.output_cells)

    @property
    def fixed_cells(self) -> range:
        """The cells that depend on no coordinate: the pseudo-likelihoods and the literals."""
        return range(
            FIRST_COORDINATE_CELL + self.parameter_count,
            FIRST_COORDINATE_CELL + 3 * self.parameter_count + len(self.literals),
        )


def _run_program(step_cache: RecordingStepCache) -> tuple[NDArray[np.int64], FloatArray]:
    """Return the step index of each visit, and the concatenation of the values that the visits log."""
    batch = ParticleBatch(INITIAL_SHAPE_ID, [], [], np.zeros(1))
    step_indices, values = [], []
    word_count, is_finished = 0, False
    while not is_finished:
        try:
            reason, paused_step, _ = step_cache.advance_batch(batch, True)
        except Error as error:  # its diagnosis may have read references as numbers
            raise UnsupportedDensityError("the program fails") from error
        is_continued = (
            reason == "paused" and paused_step and step_cache.continues_after(paused_step.transition)
        )
        is_finished = reason != "budget" and not is_continued
        new_indices, moments = step_cache.runtime.take_moments()
        step_indices.append(new_indices)
        values.append(moments[1::2].copy())
        word_count += len(moments)
        if word_count > MAX_LOGGED_WORDS:
            raise UnsupportedDensityError("its steps need too much memory")
    return np.concatenate(step_indices), np.concatenate(values)


def _compute_offsets(sizes: list[int], step_indices: NDArray[np.int64]) -> NDArray[np.intp]:
    """Return the total of `sizes`, which are by step, before each visit and then after the last."""
    return np.concatenate([[0], np.cumsum(np.array(sizes)[step_indices])])


def _insert_literals(references: list[IrValue], logged_rows: FloatArray) -> FloatArray:
    """Return a row for each of `references`: the next of `logged_rows` for a node, or else the literal."""
    literals = np.array([0.0 if type(item) is IrNode else item for item in references], float)
    rows = np.repeat(literals[:, None], logged_rows.shape[1], axis=1)
    rows[np.array([type(item) is IrNode for item in references], bool)] = logged_rows
    return rows


def record_program(step_cache: RecordingStepCache) -> Recording:
    """Run the program of the new `step_cache`, and return its recording."""
    step_indices, values = _run_program(step_cache)
    templates = step_cache.templates
    alias_ends = [len(template.constants) + len(template.aliases) for template in templates]
    widths = [
        end + len(item.list_logged_references()) + 1 for end, item in zip(alias_ends, templates, strict=True)
    ]
    value_offsets = _compute_offsets(widths, step_indices)
    parameter_offsets = _compute_offsets([len(template.parameters) for template in templates], step_indices)
    output_offsets = _compute_offsets([len(template.outputs) for template in templates], step_indices)
    parameter_count = int(parameter_offsets[-1])

    def is_tag(references: FloatArray) -> NDArray[np.bool_]:
        return _resolve_tags(references, output_offsets)[0]

    visits = [np.flatnonzero(step_indices == index) for index in range(len(templates))]
    columns = [
        values[value_offsets[indices] + np.arange(width - 1)[:, None]]
        for indices, width in zip(visits, widths, strict=True)
    ]
    references = [
        rows[len(item.constants) : end]
        for rows, item, end in zip(columns, templates, alias_ends, strict=True)
    ]
    literals = np.unique(np.concatenate([rows[~is_tag(rows)] for rows in references]))
    first_literal_cell = FIRST_COORDINATE_CELL + 3 * parameter_count
    output_cells = first_literal_cell + len(literals) + output_offsets
    if output_cells[-1] > MAX_CELL_COUNT:
        raise UnsupportedDensityError("its steps need too much memory")

    def resolve_references(tags: FloatArray) -> NDArray[np.intp]:
        return np.where(*_resolve_tags(tags, output_cells), first_literal_cell + literals.searchsorted(tags))

    steps = []
    for template, indices, rows, tags in zip(templates, visits, columns, references, strict=True):
        cells = resolve_references(tags)
        inputs = dict(zip(template.aliases, cells.astype(np.int32), strict=True))
        for index, parameter in enumerate(template.parameters):
            for block, node in enumerate(parameter.inputs):
                first_cell = FIRST_COORDINATE_CELL + block * parameter_count + index
                inputs[node] = (first_cell + parameter_offsets[indices]).astype(np.int32)
        constants = dict(zip(template.constants, rows, strict=False))
        first_outputs = output_cells[indices].astype(np.int32)
        first_parameters = parameter_offsets[indices]
        recorded = _insert_literals(template.recorded_references, rows[len(constants) + len(tags) :])
        steps.append(
            RecordedStep(template, indices, constants, inputs, first_outputs, first_parameters, recorded)
        )
    visited_steps = [step for step in steps if len(step.visit_indices)]
    final_state = step_cache.final_state
    assert final_state is not None
    final_slots = np.flatnonzero(is_tag(final_state.references))
    final_addresses = resolve_references(final_state.references[final_slots])
    final_cells = dict(zip(final_slots.tolist(), final_addresses.tolist(), strict=True))
    return Recording(visited_steps, parameter_count, literals, output_cells, final_state, final_cells)
