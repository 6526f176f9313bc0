"""Smooths the histories in a result by a backward pass over the tape, along each particle's lineage."""

from collections.abc import Iterator, Sequence
from typing import NoReturn

import numpy as np

from planppl.inference.execution import batch_operations
from planppl.inference.reporting.marginals import SubpopulationOutput
from planppl.inference.reporting.output_buffer import OutputBuffer
from planppl.inference.smc.population import Population, Subpopulation
from planppl.runtime.particle_batch import MIN_MERGE_BATCH_SIZE, ParticleBatch
from planppl.tracer.core.output_layouts import DictLayout, ListLayout, OutputLayout, get_value_layout
from planppl.tracer.core.signals import RestartRun
from planppl.tracer.core.values import HistoryRange

MERGE_INTERVAL_OUTPUTS = 4  # it trades the cost of a merge against that of summarizing duplicates


def _find_histories(
    layout: OutputLayout, path: tuple[int, ...] = ()
) -> Iterator[tuple[tuple[int, ...], HistoryRange, int]]:
    """Yield the index path, the taped range and the untaped item count of each history in `layout`."""
    layout = get_value_layout(layout)
    if isinstance(layout, ListLayout) and layout.history is not None:
        yield path, layout.history, len(layout.items)
    if isinstance(layout, ListLayout | DictLayout):
        for index, item in enumerate(layout.items):
            yield from _find_histories(item, (*path, index))


def has_histories(layout: OutputLayout) -> bool:
    """Return whether a result with `layout` has items on the tape, and so needs a backward pass."""
    return any(_find_histories(layout))


class _BackwardPopulation(Population):
    """Runs the backward pass, which requires the histories of all lineages to align item by item."""

    def _check_outputs_match(self, outputs: Sequence[SubpopulationOutput]) -> None:
        if len({item.output.tag for item in outputs}) > 1:
            self.restart_without_tape()

    def _flush_complete_outputs(self) -> None:
        """Also merge the lineages that have met, which the runtime does only between steps with no pause."""
        super()._flush_complete_outputs()
        [member, *others] = self.subpopulations
        is_large = member.batch.particle_count >= MIN_MERGE_BATCH_SIZE
        is_due = is_large and member.status == "ready" and member.output_count % MERGE_INTERVAL_OUTPUTS == 1
        # An estimate takes equally many samples from each particle, so merging would make it noisier.
        if is_due and not (others or self.output_buffer.has_sampled_estimates):
            member.batch.merge_duplicates()
            self.size = member.batch.particle_count

    def restart_without_tape(self) -> NoReturn:
        """Restart the run with histories kept in the particles' state, where they need not align."""
        raise RestartRun(self.step_cache.settings._replace(spills_histories=False))


def smooth_histories(output_buffer: OutputBuffer, finished_batches: Sequence[ParticleBatch]) -> None:
    """Output the smoothed items of each history in the result of `finished_batches`, from last to first."""
    history_layouts = {tuple(_find_histories(result.layout)) for result in output_buffer.weighted_results}
    if not any(history_layouts):
        return
    copies = [
        batch_operations.select_particles(batch, np.arange(batch.particle_count))
        for batch in finished_batches
    ]
    particle_count = sum(batch.particle_count for batch in copies)
    population = _BackwardPopulation(output_buffer.step_cache, output_buffer, particle_count, copies[0])
    population.subpopulations = list(map(Subpopulation, copies))
    if len(history_layouts) > 1:
        population.restart_without_tape()
    if len(copies) == 1:
        copies[0].schedule_merge()
    population.run()
    if len({subpopulation.output_count for subpopulation in population.subpopulations}) > 1:
        population.restart_without_tape()
