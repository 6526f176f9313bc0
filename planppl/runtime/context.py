"""The state of a run that the executors share with their caller."""

import math

import numpy as np
from numpy.typing import NDArray

from planppl.codegen.abi import DegeneracyMonitor
from planppl.ir import prng
from planppl.ir.dataflow import TAPE_TABLE_NAME, IrNode, IrValue, sort_topologically
from planppl.ir.numpy_evaluator import EvaluationContext, TableLookup, evaluate_uniform_nodes
from planppl.ir.prng import FloatArray
from planppl.runtime.particle_batch import ParticleBatch, compute_relative_weights, resample_systematic
from planppl.runtime.tape import Tape


class ExecutionContext:
    """Hold the settings, the tape and the outputs of a run. Its attributes may be replaced between calls."""

    def __init__(
        self, lookup_table: TableLookup, seed: int, max_threads: int, resample_threshold: float
    ) -> None:
        self.lookup_table = lookup_table
        self.seed = seed
        self.max_threads = max_threads
        self.resample_threshold = resample_threshold  # the ESS below which to resample, as a fraction
        self.tape = Tape()
        self.monitor: DegeneracyMonitor | None = None  # a batch that is not the only one just sets its row
        self.exports: list[FloatArray] = []  # of the last step that paused; a uniform one has length 1
        self.compile_seconds = 0.0

    def _lookup_table_or_tape(self, name: str) -> FloatArray:
        return self.tape.get_contents() if name == TAPE_TABLE_NAME else self.lookup_table(name)

    def build_uniform_context(self, batch: ParticleBatch) -> EvaluationContext:
        """Return the inputs with which to evaluate uniform nodes on `batch`."""
        slots = batch.uniform_slots.tolist()
        return EvaluationContext(
            1, slots, (), self._lookup_table_or_tape, record_address=self.tape.used_words + 1
        )

    def build_evaluation_context(self, batch: ParticleBatch) -> EvaluationContext:
        """Return the inputs with which to evaluate any node on `batch`, valid until the next step."""
        inputs = self.build_uniform_context(batch)
        log_weights, *inputs.varying_slots = batch.get_row_views()
        inputs.particle_count = batch.particle_count
        inputs.alive_mask = log_weights > -math.inf
        inputs.stream_key = prng.derive_stream_key(self.seed)
        inputs.draw_counter = batch.draw_counter
        return inputs

    def evaluate_uniform(self, batch: ParticleBatch, value: IrValue) -> float:
        """Return the uniform `value` on `batch`, as a float or a Boolean."""
        if not isinstance(value, IrNode):
            return value
        inputs = self.build_uniform_context(batch)
        evaluate_uniform_nodes(sort_topologically([value]), inputs)
        result: float = inputs.uniform_values[value]
        return result

    def sample_ancestor_indices(self, log_weights: FloatArray, draw_counter: int) -> NDArray[np.intp]:
        """Return ancestors for `log_weights` by systematic resampling, with draw number `draw_counter`."""
        offset = prng.generate_scalar_uniform(prng.derive_stream_key(self.seed), draw_counter)
        return resample_systematic(compute_relative_weights(log_weights)[0], offset)
