"""The stages of a model with their compiled passes, and sequences of executions of those stages."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.inference.surrogate.errors import SurrogateUnsupportedError
from planppl.inference.surrogate.fitting import quadrature
from planppl.inference.surrogate.fitting.programs import TABLE_NAMES, ProgramBuilder, Stores
from planppl.inference.surrogate.model.recording import InputLoggingStepCache, RecordedTransition
from planppl.inference.surrogate.model.stages import (
    SlotKinds,
    Stage,
    ValueKind,
    build_anchor_stage,
    build_stage,
    classify_slots,
)
from planppl.ir.prng import FloatArray
from planppl.runtime.scan import ProgramSet, ScanProgram

type Pass = Callable[[ProgramBuilder], Stores]
type IndexArray = NDArray[np.int64]


class Series(NamedTuple):
    """Holds consecutive executions of stages, which are its *rows*."""

    stage_indices: IndexArray  # into `StageCatalog.stages`
    inputs: FloatArray  # (rows, fields)

    @property
    def row_count(self) -> int:
        return len(self.stage_indices)

    def slice_rows(self, start: int, stop: int | None = None) -> Series:
        """Return the rows from `start` up to `stop`."""
        return Series(self.stage_indices[start:stop], self.inputs[start:stop])

    def concatenate(self, other: Series) -> Series:
        """Return these rows followed by those of `other`."""
        width = max(self.inputs.shape[1], other.inputs.shape[1])
        inputs = np.zeros((self.row_count + other.row_count, width))
        inputs[: self.row_count, : self.inputs.shape[1]] = self.inputs
        inputs[self.row_count :, : other.inputs.shape[1]] = other.inputs
        return Series(np.concatenate([self.stage_indices, other.stage_indices]), inputs)


EMPTY_SERIES = Series(np.zeros(0, np.int64), np.zeros((0, 0)))


class StageCatalog:
    """Builds a stage for each step of `step_cache`, and each pass over the stages when it is first needed."""

    def __init__(self, step_cache: InputLoggingStepCache) -> None:
        self.step_cache = step_cache
        self.stages: list[Stage] = []
        self.builders: list[ProgramBuilder] = []
        self.slot_kinds: dict[int, SlotKinds] = {0: ()}  # by shape id
        # By stage index.
        self.has_factors = self.has_yields = self.has_smooth_yields = np.zeros(0, bool)
        self.is_linear = True
        self.has_heavy_tails = False
        self.needs_refinement = False
        self.refines_all_factors = True
        self.table_widths: dict[str, int] = {}  # the fields that the stages need, by table
        self._stage_indices: list[int] = []  # by step index
        self.saved_stage_indices: dict[Hashable, int] = {}  # of the stages of saved states, by their encoding
        self._anchor_indices: dict[SlotKinds, int] = {}
        self._program_sets: dict[Pass, ProgramSet] = {}

    def take_series(self) -> Series:
        """Remove and return the rows that `step_cache` has logged."""
        self.add_new_steps()
        step_indices, inputs = self.step_cache.take_log()
        return Series(np.array(self._stage_indices, np.int64)[step_indices], inputs)

    def add_new_steps(self) -> None:
        """Add a stage for each step that has been traced since the last call."""
        step_cache, first_index = self.step_cache, len(self._stage_indices)
        if first_index == len(step_cache.recorded_steps):
            return
        if step_cache.deoptimized_sites:
            raise SurrogateUnsupportedError("a speculation has failed")
        shape_ids = [
            [step_cache.intern_shape(step_cache.shapes[shape_id]) for shape_id in (source_id, target_id)]
            for source_id, target_id in (
                (cached.step.source_shape, cached.step.target_shape) for cached in step_cache.cached_steps
            )
        ]
        self._classify_slots(shape_ids)
        for step_index, (source_id, target_id) in enumerate(shape_ids):
            kinds = self.slot_kinds[source_id], self.slot_kinds[target_id]
            if step_index >= first_index:
                stage = build_stage(step_cache.recorded_steps[step_index], *kinds)
                self._stage_indices.append(self.add_stage(stage))
            stage = self.stages[self._stage_indices[step_index]]
            if kinds != (stage.source_kinds, stage.target_kinds):
                raise SurrogateUnsupportedError("a later row has changed what the state depends on")

    def _classify_slots(self, shape_ids: list[list[int]]) -> None:
        """Raise `slot_kinds` to a fixed point over the steps, whose source and target are in `shape_ids`."""
        min_kind = ValueKind.PARAMETER if self.step_cache.parameter_sites else ValueKind.LATENT
        old_kinds = None
        while old_kinds != self.slot_kinds:
            old_kinds = dict(self.slot_kinds)
            for recorded, (source_id, target_id) in zip(
                self.step_cache.recorded_steps, shape_ids, strict=True
            ):
                kinds = classify_slots(
                    recorded.transition.varying_values, self.slot_kinds[source_id], min_kind
                )
                earlier_kinds = self.slot_kinds.get(target_id, kinds)
                if len(earlier_kinds) != len(kinds):
                    raise SurrogateUnsupportedError("a shape has slots that differ between its visits")
                self.slot_kinds[target_id] = tuple(map(max, kinds, earlier_kinds, strict=True))

    def add_stage(self, stage: Stage, has_yields: bool = False) -> int:
        """Add `stage` and return its index. With `has_yields`, it counts as yielding even if it does not."""
        self.stages.append(stage)
        self.builders.append(builder := ProgramBuilder(stage))
        for name, width in builder.table_widths.items():
            self.table_widths[name] = max(self.table_widths.get(name, 1), width)
        is_smooth = quadrature.compute_yield_moments(stage, lambda value: (value, value)) is not None
        self.has_factors = np.append(self.has_factors, bool(stage.factors))
        self.has_yields = np.append(self.has_yields, has_yields or bool(stage.yields or stage.predictions))
        self.has_smooth_yields = np.append(self.has_smooth_yields, is_smooth)
        self.is_linear &= stage.is_linear
        self.has_heavy_tails |= any(factor.has_heavy_tails for factor in stage.factors)
        self.needs_refinement |= any(factor.is_refined for factor in stage.factors)
        self.refines_all_factors &= all(factor.is_refined for factor in stage.factors)
        return len(self.stages) - 1

    def get_recorded_step(self, stage_index: int) -> RecordedTransition:
        """Return the step from which the stage `stage_index`, which is not an anchor, was built."""
        return self.step_cache.recorded_steps[self._stage_indices.index(stage_index)]

    def prepend_anchor(self, series: Series) -> Series:
        """Return `series` after a row that draws its first slots from an anchor."""
        slot_kinds = self.stages[series.stage_indices[0]].source_kinds
        if slot_kinds not in self._anchor_indices:
            self._anchor_indices[slot_kinds] = self.add_stage(build_anchor_stage(slot_kinds))
        return Series(np.array([self._anchor_indices[slot_kinds]]), np.zeros((1, 0))).concatenate(series)

    def get_programs(self, build_pass: Pass) -> ProgramSet:
        """Return the program that `build_pass` gives for each stage."""
        programs = self._program_sets.get(build_pass) or self._program_sets.setdefault(
            build_pass, ProgramSet()
        )
        for builder in self.builders[len(programs.programs) :]:
            programs.add_program(ScanProgram(TABLE_NAMES, build_pass(builder)))
        return programs
