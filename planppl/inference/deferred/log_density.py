"""The log density of a program's parameters with its deferred Gaussians integrated out, and its outputs."""

import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple
lazy from concurrent import futures

import numpy as np
from numpy.typing import NDArray

from planppl.codegen.abi import VECTOR_WIDTH, WORD_BYTES
from planppl.inference.deferred.elimination import GaussianSolver
from planppl.inference.deferred.equations import ANSWER_TABLE, COLUMN_COUNT_TABLE, EquationGraph
from planppl.inference.deferred.graph import DRAW_ROW_TABLE, DRAW_TABLE
from planppl.inference.deferred.step_caches import DeferredOutputCache, DeferredRecordingCache
from planppl.inference.deferred.system import TermArray, build_system
from planppl.inference.density.gradient_program import ForwardProgram
from planppl.inference.density.log_density import LogDensity
from planppl.inference.density.output_pass import OutputParticles, OutputPass
from planppl.inference.density.parameter_trace import ParameterSelection
from planppl.inference.density.recording import record_program
from planppl.inference.execution import memory
from planppl.inference.execution.inputs import InputTables
from planppl.inference.execution.step_cache import StepCache
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.reporting import joint_sampling
from planppl.inference.reporting.marginals import MIN_ESTIMATE_SAMPLES
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.ir.prng import FloatArray
from planppl.runtime.executors.thread_pool import limit_thread_count

MIN_THREADED_WORK = 1e6  # of one point; a shorter elimination would mostly wait for the interpreter's lock
MAX_THREAD_WORDS = 1 << 26  # in the solvers of all threads: 512 MB

type _BlockReader = Callable[[GaussianSolver, slice], None]


class Solution(NamedTuple):
    """Holds the results of the elimination at `points`."""

    points: FloatArray  # one for each particle. With no parameters, the only point may be repeated.
    log_priors: FloatArray  # with the observations that are not deferred
    log_densities: FloatArray
    tables: Mapping[str, FloatArray]  # that the steps read


def _sample_block(
    variables: TermArray, samples: FloatArray, seed: int, solver: GaussianSolver, lanes: slice
) -> None:
    """Fill the `lanes` of `samples`, which has a row for each of `variables`, whatever the order of calls."""
    if len(variables):
        block = samples[:, lanes]
        block[:] = solver.sample_variables(variables, np.random.default_rng([seed, lanes.start]))[
            :, : block.shape[1]
        ]


class DeferredDensity(LogDensity):
    """Adds the likelihood of the deferred observations to a `LogDensity`, which then has no gradient.

    Unless `allows_parameters`, the program must sample nothing, and the density at no point is its evidence.
    """

    def __init__(
        self,
        problem: InferenceProblem,
        inputs: InputTables,
        options: InferenceOptions,
        allows_parameters: bool,
    ) -> None:
        # Every pass runs the recorded transitions, so these must serve all the statistics of the run.
        settings = options.apply_statistics(problem.settings)._replace(keeps_marginal_subgraphs=True)
        problem = problem._replace(settings=settings)
        sampled_sites = {site for site, annotation in problem.settings.plan.items() if annotation == "sample"}
        state_sites = problem.variables.find_gaussian_sites() - sampled_sites
        selection = ParameterSelection(
            0 if allows_parameters else -1, initial_state_sites=state_sites, may_check_out_states=False
        )
        super().__init__(problem, inputs, options, selection)
        self.solver = GaussianSolver(self.system, VECTOR_WIDTH if self.dimension_count else 1)
        self._solver_work = 0.0  # of the latest likelihood, for one point
        self._max_threads = options.threads
        self._idle_solvers = SimpleQueue[GaussianSolver]()
        self._idle_solvers.put(self.solver)

    def _record_program(self, options: InferenceOptions) -> None:
        self.recording_cache = DeferredRecordingCache(self.problem, self.inputs, options, self._selection)
        self._recording = record_program(self.recording_cache)
        self.system = build_system(self._recording)

    def _create_program(self) -> ForwardProgram:
        return ForwardProgram(self._recording, self._includes_jacobian, self._may_compile, self.system.cells)

    @property
    def has_only_static_variables(self) -> bool:
        """Whether all deferred variables are live together, and none is an item of a large `MvGaussian`."""
        return self.solver.max_live_count == self.system.variable_count and not self.system.covariances

    @property
    def has_indexed_variables(self) -> bool:
        """Whether the data select among the deferred variables."""
        graphs = (step.template.trace.graph for step in self._recording.steps)
        return any(isinstance(graph, EquationGraph) and graph.has_merged_choices for graph in graphs)

    @property
    def solution_word_count(self) -> int:
        """The size of a `Solution` for each point."""
        return self.system.answer_count + len(self.solver.sampled_variables)

    @property
    def work_per_density(self) -> float:
        return super().work_per_density + self._solver_work

    def _count_threads(self, block_count: int) -> int:
        """Return the threads on which to solve `block_count` blocks, and create a solver for each."""
        if self._solver_work < MIN_THREADED_WORK:
            return 1
        max_count = min(block_count, MAX_THREAD_WORDS // self.solver.word_count)
        thread_count = limit_thread_count(min(self._max_threads, max_count))
        for _ in range(thread_count - self._idle_solvers.qsize()):
            self._idle_solvers.put(GaussianSolver(self.system, self.solver.lane_count))
        return thread_count

    def _solve_blocks(
        self, points: FloatArray, read_block: _BlockReader | None
    ) -> tuple[FloatArray, FloatArray]:
        """Return the log priors and the log densities at `points`. `read_block` follows each forward pass."""
        program, program_lock = self._program, threading.Lock()
        log_priors, log_likelihoods = np.empty((2, points.shape[1]))

        def solve_block(lanes: slice) -> tuple[float, float]:
            """Return the work of the forward pass, and that of the whole block, for one point."""
            solver = self._idle_solvers.get()
            try:
                with program_lock:
                    log_priors[lanes] = program.run_forward(points[:, lanes], includes_density=True)
                    cells = program.cells[self.system.cells, : solver.lane_count]
                solver.used_work, lane_count = 0.0, len(log_priors[lanes])
                log_likelihoods[lanes] = solver.compute_log_likelihoods(cells, bool(read_block))[:lane_count]
                forward_work = solver.used_work
                if read_block:
                    read_block(solver, slice(lanes.start, lanes.start + lane_count))
                return forward_work, solver.used_work
            finally:
                self._idle_solvers.put(solver)

        blocks = list(self._iterate_blocks(points.shape[1]))
        if (thread_count := self._count_threads(len(blocks))) > 1:
            with futures.ThreadPoolExecutor(thread_count) as executor:
                works = list(executor.map(solve_block, blocks))
        else:
            works = list(map(solve_block, blocks))
        for forward_work, block_work in works:
            self._solver_work = forward_work
            self.used_work += VECTOR_WIDTH * (program.density_work + block_work)
        with np.errstate(invalid="ignore"):
            log_densities = log_priors + log_likelihoods
        return log_priors, np.where(np.isfinite(log_densities), log_densities, -math.inf)

    def compute_log_densities(self, points: FloatArray) -> FloatArray:
        return self._solve_blocks(points, None)[1]

    def solve_points(self, points: FloatArray, seed: int) -> Solution:
        """Return what an output pass at `points` needs. `seed` is for the samples that outputs request."""
        variables, point_count = self.solver.sampled_variables, points.shape[1]
        memory.require_available_memory(point_count, WORD_BYTES * self.solution_word_count)
        answers = np.empty((self.system.answer_count, point_count))
        samples = np.empty((len(variables), point_count))

        def read_block(solver: GaussianSolver, lanes: slice) -> None:
            answers[:, lanes] = solver.answer_queries()[:, : lanes.stop - lanes.start]
            _sample_block(variables, samples, seed, solver, lanes)

        log_priors, log_densities = self._solve_blocks(points, read_block)
        # At an impossible point, only a check may fail: not an output or a weight that is NaN.
        is_impossible = log_densities == -math.inf
        answers[:, is_impossible] = np.nan_to_num(answers[:, is_impossible], posinf=0.0, neginf=0.0)
        if len(variables) and not self.dimension_count:
            points = np.zeros((0, MIN_ESTIMATE_SAMPLES))
            samples = self._sample_variables(variables, points, seed)
        tables = self._build_draw_tables(variables, samples) | {ANSWER_TABLE: answers}
        return Solution(points, log_priors, log_densities, tables)

    def _sample_variables(self, variables: TermArray, points: FloatArray, seed: int) -> FloatArray:
        """Return a joint sample of `variables` at each of `points`."""
        draw_count = points.shape[1]
        memory.require_available_memory(draw_count, WORD_BYTES * len(variables), "draws")
        samples = np.empty((len(variables), draw_count))
        sample_block = partial(_sample_block, variables, samples, seed)
        if self.dimension_count:
            self._solve_blocks(points, sample_block)
        else:  # `solve_points` has left the distributions of the only point in the only solver
            for lanes in self._iterate_blocks(draw_count):
                sample_block(self.solver, lanes)
        return samples

    def _build_draw_tables(self, variables: TermArray, samples: FloatArray) -> dict[str, FloatArray]:
        rows = np.full(self.system.variable_count, math.nan)
        rows[variables] = np.arange(len(variables))
        column_count = np.array(samples.shape[1:], float)
        return {DRAW_TABLE: samples, DRAW_ROW_TABLE: rows, COLUMN_COUNT_TABLE: column_count}

    def sample_tables(self, points: FloatArray, seed: int) -> dict[str, FloatArray]:
        """Return tables with a joint sample of the variables of all outputs, at each of `points`."""
        variables = self.solver.queried_variables
        return self._build_draw_tables(variables, self._sample_variables(variables, points, seed))

    def create_output_pass(
        self, points: FloatArray, log_weights: FloatArray, options: InferenceOptions
    ) -> DeferredOutputPass:
        return DeferredOutputPass(self, self.solve_points(points, options.seed), log_weights, options)


class DeferredOutputPass(OutputPass):
    """Runs a particle from each of `log_weights`, at the points of a `solution` of `density`.

    If the system has `weight_rows`, the pass adds their log densities. It changes no other weight.
    """

    def __init__(
        self, density: DeferredDensity, solution: Solution, log_weights: FloatArray, options: InferenceOptions
    ) -> None:
        self.density = density
        self.solution = solution
        log_weights = np.broadcast_to(log_weights, solution.points.shape[1:])
        options = replace(options, particles=len(log_weights), method="pf", samples=None, resample_below=0.0)
        particles = OutputParticles(log_weights, density.compute_values(solution.points))
        super().__init__(density.problem, density.inputs, options, density.recording_cache, particles)
        self.output_buffer.has_sampled_estimates = bool(len(density.solver.sampled_variables))

    def copy_with_options(self, options: InferenceOptions) -> ParticleFilter:
        return DeferredOutputPass(self.density, self.solution, self.particles.log_weights, options)

    def _get_step_cache(self, problem: InferenceProblem, options: InferenceOptions) -> StepCache:
        problem = self.density.problem
        self._cache = DeferredOutputCache.get_or_create(problem, self.inputs, options, self.recording_cache)
        self._cache.values = self.particles.values
        self._cache.tables = self.solution.tables
        return self._cache

    def sample_subpopulations(self, count: int, histories: bool) -> list[joint_sampling.SubpopulationDraws]:
        self.step_cache.runtime.tape = self._tape
        batches = self.population.batches
        return joint_sampling.sample_subpopulations(
            self.output_buffer, batches, count, histories, self._prepare_draws
        )

    def _prepare_draws(self, particle_indices: NDArray[np.intp]) -> None:
        """Fill the tables with a sample of the deferred variables for each of `particle_indices`."""
        points, seed = self.solution.points[:, particle_indices], self.output_buffer.generate_user_seed()
        self._cache.tables = self.density.sample_tables(points, seed)
