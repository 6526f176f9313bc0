"""The log posterior density of a program, as a differentiable function of unconstrained coordinates."""

import math
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from planppl.codegen.abi import VECTOR_WIDTH
from planppl.inference.density.errors import UnsupportedDensityError
from planppl.inference.density.parameter_trace import ParameterSelection, SelectionChanged
from planppl.inference.density.recording import FIRST_COORDINATE_CELL, record_program
from planppl.inference.density.step_caches import RecordingStepCache
from planppl.inference.execution.inputs import InputTables
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.ir.prng import FloatArray
from planppl.runtime.sweeps import Sweep
from planppl.tracer.core.signals import RestartRun
from planppl.tracer.interpreter.outputs import YIELD_TAG
lazy from planppl.inference.density.gradient_program import ForwardProgram, GradientProgram
lazy from planppl.inference.density.output_pass import OutputParticles, OutputPass
lazy from planppl.inference.density.stages import SampledValueError, has_chained_parameters

# Candidates for each starting point, and the rounds of them after which a program counts as having none.
CANDIDATES_PER_START = 4
MAX_START_ROUNDS = 16
# The standard deviations of the candidates' coordinates, in turn. A vague prior needs the small ones.
CANDIDATE_SDS = (1.0, 2.0, 0.3, 0.01)


class LogDensity:
    """Evaluates prior times likelihood for `problem`, whose integral over the coordinates is the evidence.

    Points have the shape (dimensions, count). The constructor raises `UnsupportedDensityError` if a weight
    depends on a sampled discrete variable, if control flow depends on a parameter, or if the program fails.
    """

    def __init__(
        self,
        problem: InferenceProblem,
        inputs: InputTables,
        options: InferenceOptions,
        selection: ParameterSelection | None = None,
    ) -> None:
        if os.name != "posix":
            raise UnsupportedDensityError("this platform has no native back end")
        start_time, initial_load_seconds = time.perf_counter(), inputs.load_seconds
        self.problem = problem
        self.inputs = inputs
        self.used_work = 0.0  # of all evaluations so far, in the units of `cost_model`
        self._selection = selection or ParameterSelection()
        self._may_compile = options.executor != "looped"
        self._includes_jacobian = True
        while not self._try_build_program(options):
            pass
        self.dimension_count = self._recording.parameter_count
        traces = [step.template.trace for step in self._recording.steps]
        self.has_yields = any(output.tag == YIELD_TAG for trace in traces for output in trace.outputs)
        # Whether some parameters are states that a smoother or a filter may handle better.
        has_states = any(map(has_chained_parameters, self._recording.steps))
        self.has_latent_states = has_states and not self._selection.has_indexed_states
        self._locate_parameters()
        elapsed_seconds = time.perf_counter() - start_time - (inputs.load_seconds - initial_load_seconds)
        self._tracing_seconds = elapsed_seconds - self._program.compile_seconds

    def _try_build_program(self, options: InferenceOptions) -> bool:
        """Record the program, and return False if that changed the parameters or the trace settings."""
        try:
            self._record_program(options)
            try:
                self._program = self._create_program()
            except SampledValueError as error:
                trace = error.step.template.trace
                self._selection.require_sites(trace.sampled_sites, self.problem.settings)
                raise trace.make_sampling_error() from None
        except SelectionChanged:
            return False
        except RestartRun as restart:
            self.problem = self.problem._replace(settings=restart.settings)
            return False
        return True

    def _record_program(self, options: InferenceOptions) -> None:
        self._recording_cache = RecordingStepCache(self.problem, self.inputs, options, self._selection)
        self._recording = record_program(self._recording_cache)

    def _create_program(self) -> ForwardProgram:
        return GradientProgram(self._recording, self._includes_jacobian, self._may_compile)

    def _locate_parameters(self) -> None:
        """Find the cells of each parameter's value, and of the location and scale of a hierarchical prior."""
        cells = np.full((3, self.dimension_count), -1)
        for step in self._recording.steps:
            for offset, parameter in enumerate(step.template.parameters):
                indices = step.first_parameter_indices + offset
                for row, output_index in enumerate(parameter.output_indices):
                    cells[row, indices] = step.first_output_cells + output_index
        self._value_cells = cells[0]
        self.hierarchical_indices = np.flatnonzero(cells[1] >= 0)
        self._prior_cells = cells[1:, self.hierarchical_indices]
        self._pseudo_likelihood_cells = (
            FIRST_COORDINATE_CELL + self.hierarchical_indices + self.dimension_count * np.array([[1], [2]])
        )

    @property
    def compile_seconds(self) -> float:
        """The time spent so far on tracing, recording and generating code."""
        return self._tracing_seconds + self._program.compile_seconds

    @property
    def is_hierarchical(self) -> bool:
        """Whether the location or the scale of some prior depends on other parameters."""
        return bool(len(self.hierarchical_indices))

    @property
    def work_per_point(self) -> float:
        """The work of one gradient, in the units of `cost_model`. It is infinite if there is none."""
        return self._program.gradient_work if isinstance(self._program, GradientProgram) else math.inf

    @property
    def work_per_density(self) -> float:
        """The work of one log density without its gradient."""
        return self._program.density_work

    @property
    def includes_jacobian(self) -> bool:
        """Whether the density is that of the coordinates. If it is set to False, it is that of the values."""
        return self._includes_jacobian

    @includes_jacobian.setter
    def includes_jacobian(self, is_included: bool) -> None:
        if is_included != self._includes_jacobian:
            pseudo_likelihoods, self._includes_jacobian = self.pseudo_likelihoods, is_included
            self._tracing_seconds = self.compile_seconds
            self._program = self._create_program()
            self.pseudo_likelihoods = pseudo_likelihoods

    @property
    def pseudo_likelihoods(self) -> FloatArray:
        """The precision and the shift, as two rows, for each of `hierarchical_indices`; see `transforms`."""
        return self._program.cells[self._pseudo_likelihood_cells, 0]

    @pseudo_likelihoods.setter
    def pseudo_likelihoods(self, values: FloatArray) -> None:
        self._program.cells[self._pseudo_likelihood_cells] = values[..., None]

    def _iterate_blocks(self, point_count: int) -> Iterator[slice]:
        return (slice(start, start + VECTOR_WIDTH) for start in range(0, point_count, VECTOR_WIDTH))

    def compute_gradients(
        self, points: FloatArray, includes_density: bool = True
    ) -> tuple[FloatArray, FloatArray]:
        """Return the log densities and the gradients at `points`: -inf and 0 where either is not finite.

        Unless `includes_density`, which saves time, the first is 0 wherever the gradient is finite.
        """
        assert isinstance(self._program, GradientProgram)
        log_densities, gradients = np.empty(points.shape[1]), np.empty(points.shape)
        for lanes in self._iterate_blocks(points.shape[1]):
            log_densities[lanes] = block = self._program.run_forward(points[:, lanes], includes_density)
            gradients[:, lanes] = self._program.run_backward()[:, : len(block)]
            self.used_work += VECTOR_WIDTH * self._program.gradient_work
        if not (np.isfinite(log_densities).all() and np.isfinite(gradients).all()):
            is_invalid = ~(np.isfinite(log_densities) & np.isfinite(gradients).all(axis=0))
            log_densities[is_invalid], gradients[:, is_invalid] = -math.inf, 0.0
        return log_densities, gradients

    def compute_log_densities(self, points: FloatArray) -> FloatArray:
        """Return the log densities at `points`, with -inf where they are not finite."""
        log_densities = np.empty(points.shape[1])
        for lanes in self._iterate_blocks(points.shape[1]):
            log_densities[lanes] = self._program.run_forward(points[:, lanes], includes_density=True)
            self.used_work += VECTOR_WIDTH * self._program.density_work
        return np.where(np.isfinite(log_densities), log_densities, -math.inf)

    @cached_property
    def _value_sweep(self) -> Sweep:
        return self._program.create_value_sweep(())

    @cached_property
    def _final_state_sweep(self) -> Sweep | None:
        """The sweep that fills the final state, or None if the result needs a pass over the whole program."""
        recording = self._recording
        has_tape = any(step.template.record_references for step in recording.steps)
        if self.has_yields or has_tape or recording.final_state.shape is None:
            return None
        try:
            return self._program.create_value_sweep(recording.final_cells.values())
        except SampledValueError, UnsupportedDensityError:
            return None

    def _read_cells(self, sweep: Sweep, points: FloatArray, addresses: NDArray[np.intp]) -> FloatArray:
        """Return the cells at `addresses` after `sweep`, with one more axis for the `points`."""
        contents = np.empty((*addresses.shape, points.shape[1]))
        for lanes in self._iterate_blocks(points.shape[1]):
            self._program.run_sweep(sweep, block := points[:, lanes])
            contents[..., lanes] = self._program.cells[addresses, : block.shape[1]]
            self.used_work += VECTOR_WIDTH * sweep.work
        return contents

    def compute_values(self, points: FloatArray) -> FloatArray:
        """Return the values of the parameters at `points`. A simplex has its log-ratios to its last item."""
        return self._read_cells(self._value_sweep, points, self._value_cells)

    def compute_priors(self, points: FloatArray) -> FloatArray:
        """Return the prior locations and scales at `points`, of shape (2, hierarchical indices, points)."""
        return self._read_cells(self._value_sweep, points, self._prior_cells)

    def sample_candidates(self, rng: np.random.Generator, count: int) -> FloatArray:
        """Return `count` points on the scale of the priors, whose standard deviations cycle by column."""
        sds: FloatArray = np.resize(CANDIDATE_SDS, count)
        return sds * rng.standard_normal((self.dimension_count, count))

    def sample_starts(self, rng: np.random.Generator, count: int) -> FloatArray:
        """Return `count` dispersed points with a finite gradient, in order of decreasing density."""
        points, log_densities = np.zeros((self.dimension_count, 0)), np.zeros(0)
        candidate_count = CANDIDATES_PER_START * max(count, VECTOR_WIDTH)
        for _ in range(MAX_START_ROUNDS):
            sds = np.resize(CANDIDATE_SDS, candidate_count)
            candidates = self.sample_candidates(rng, candidate_count)
            candidate_densities = self.compute_gradients(candidates)[0]
            # Each start is the best of candidates with one sd, so that the starts stay dispersed.
            groups = np.argsort(sds, kind="stable").reshape(-1, CANDIDATES_PER_START)
            best = groups[np.arange(len(groups)), candidate_densities[groups].argmax(axis=1)]
            best = best[np.isfinite(candidate_densities[best])]
            points = np.hstack([points, candidates[:, best]])
            log_densities = np.append(log_densities, candidate_densities[best])
            if len(log_densities) >= count:
                break
        if not len(log_densities):
            raise UnsupportedDensityError("no starting point has a positive density and a finite gradient")
        order = np.argsort(-log_densities, kind="stable")
        return points[:, order[np.arange(count) * min(len(order), count) // count]]

    def create_output_pass(
        self, points: FloatArray, log_weights: FloatArray, options: InferenceOptions
    ) -> OutputPass:
        """Return a pass, which has not run, with a particle for each of `points` and its `log_weights`.

        Its log evidence is the log of the mean weight. Its yields are conditional on all the data.
        """
        options = replace(options, particles=len(log_weights), method="pf", samples=None, resample_below=0.0)
        if not (sweep := self._final_state_sweep):
            particles = OutputParticles(log_weights, self.compute_values(points))
        else:
            state, final_cells = self._recording.final_state, self._recording.final_cells
            value_cells = self._value_cells[self.dimension_count - state.parameter_count :]
            contents = self._read_cells(sweep, points, np.array([*final_cells.values(), *value_cells], int))
            slots: list[ArrayLike] = state.references.tolist()
            for slot, row in zip(final_cells, contents, strict=False):
                slots[slot] = row
            particles = OutputParticles(log_weights, contents[len(final_cells) :], state, slots)
        return OutputPass(self.problem, self.inputs, options, self._recording_cache, particles)
