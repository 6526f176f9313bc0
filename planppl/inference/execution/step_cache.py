"""The cache of traced steps, which connects the tracer to the runtime.

The runtime advances a batch until none of its steps applies. The cache then traces a step from the batch's
shape, acting as the tracer's host, and adds it to the runtime.
"""

import time
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Literal, NamedTuple, Self

import numpy as np

from planppl.codegen.abi import WORD_BYTES
from planppl.diagnostics import Error
from planppl.inference.execution import cost_model, memory
from planppl.inference.execution.inputs import InputTables
from planppl.inference.execution.provenance import AncestorKeySlots, ProvenanceTracker
from planppl.inference.execution.step_lowering import lower_transition
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.ir.dataflow import IrNode, IrValue, and_, is_uniform, not_, or_, sort_topologically
from planppl.ir.numpy_evaluator import EvaluationSchedule
from planppl.ir.operations import Opcode
from planppl.ir.prng import FloatArray
from planppl.ir.step import Step
from planppl.runtime.particle_batch import ParticleBatch
from planppl.runtime.state_machine import Runtime
from planppl.runtime.tape import Tape
from planppl.symbolic.expressions import SampledValue, Var
from planppl.symbolic.graph import SampleEvent
from planppl.tracer.core.detached_values import NestedResult
from planppl.tracer.core.host import ModelArgument
from planppl.tracer.core.output_records import Output
from planppl.tracer.core.shape_conversion import GeneralizationRule
from planppl.tracer.core.state_shapes import StateShape, extract_shape, instantiate_shape
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.transitions import BatchShape, RepeatedResultShape, Transition
from planppl.tracer.core.value_shapes import BackwardShape, TapeRecordLayout, ValueShape
from planppl.tracer.core.values import Cell
from planppl.tracer.history.tape_records import RECORD_HEADER_SIZE
from planppl.tracer.interpreter.concrete_host import ConcreteHost
from planppl.tracer.interpreter.dispatch import Interpreter
from planppl.tracer.interpreter.outputs import RESULT_TAG, YIELD_TAG, build_output
from planppl.tracer.primitives.guided_sampling import ConcreteTrace
lazy from planppl.inference.execution import prediction_steps
lazy from planppl.inference.execution.fault_diagnosis import FaultDiagnoser
lazy from planppl.inference.execution.gaussian_outputs import is_gaussian_output
lazy from planppl.tracer.constraints.evaluator import trace_constraint
lazy from planppl.tracer.constraints.psdd_provider import ConcretePsddProvider
lazy from planppl.tracer.core.prediction_records import PredictionRecorder
lazy from planppl.tracer.interpreter import smoothing
lazy from planppl.tracer.interpreter.observation_history import ObservationInterpreter

INITIAL_SHAPE_ID = 0  # of a batch before the program starts
# Hoisted cases in one step. With more, as when the data select one of many unknown variances, each further
# sample takes as many again.
MAX_CASES_BEFORE_DRAW = 100

type _OptionalPredictions = prediction_steps.StepPredictions | None  # an alias keeps that import lazy


class DrawEncountered(Exception):
    """Report that a step samples a variable in a pass that must be exact."""


class CachedStep(NamedTuple):
    """Pair a traced `transition` with the `step` that the runtime executes for it."""

    transition: Transition
    step: Step
    exports_subgraphs: bool  # the step also exports the slots of each output's marginal subgraph
    pauses_for_output: bool  # the caller, rather than the runtime, handles the step's outputs
    work_per_particle: int  # in the units of the work budget
    ancestor_key_slots: AncestorKeySlots  # the slots of its source shape that a final step exports first
    predictions: _OptionalPredictions = None

    @property
    def outputs(self) -> list[Output]:
        """The values that the step yields or returns."""
        return self.transition.trace.outputs


class StepEvent(NamedTuple):
    """Describe why `StepCache.advance_batch` returned."""

    reason: Literal["paused", "extinct", "budget", "waiting"]
    cached_step: CachedStep | None = None  # that paused, or that set every weight to zero
    failure: Error | None = None  # to raise if the extinct batch was the last one


def _reads_stream_table(guard: IrValue) -> bool:
    """Return whether `guard` tests the rows that a stream has, or the traits of its data."""
    nodes = sort_topologically([guard])
    return any(node.opcode is Opcode.LOAD and node.table_name in ("stream", "traits") for node in nodes)


class StepCache(ConcreteHost):
    """Trace each step of `problem` once, when a batch first needs it, and run it on `inputs`."""

    def __init__(self, problem: InferenceProblem, inputs: InputTables, options: InferenceOptions) -> None:
        self.bytecode = problem.variables.bytecode
        self.settings = problem.settings
        self.arguments = problem.arguments
        self._problem = problem
        self.options = options
        # Back references are weak, so that memory is freed without the cycle collector.
        self.inputs: InputTables = weakref.proxy(inputs)
        self._inputs_reference = weakref.ref(inputs)  # for a nested model, since a proxy cannot have a proxy
        get_table = partial(type(self)._get_table, weakref.proxy(self))
        self.runtime = Runtime(
            get_table, options.seed, options.threads, options.resample_below, options.executor
        )
        self.provenance = ProvenanceTracker()
        self.raises_on_draw = False  # whether tracing a step that samples raises `DrawEncountered`
        self.records_predictions = self.settings.predictions != "none"
        self.prior_weights: prediction_steps.PriorWeights | None = None  # of the latest step, if so
        self.max_varying_slots = 0  # that any step writes, including its exports
        self.cached_steps: list[CachedStep] = []  # in the runtime's order
        self.shapes: list[BatchShape] = [None]  # by shape id
        self.record_layouts: list[TapeRecordLayout] = []
        self.deoptimized_sites: set[int] = set()  # the `symbolic` sites that some particle has had to sample
        self.row_reading_shapes: set[int] = set()  # the ids of those whose next step always reads a new row
        self.tracing_seconds = 0.0
        self._shape_ids: dict[BatchShape, int] = {None: INITIAL_SHAPE_ID}
        self._layout_indices: dict[TapeRecordLayout, int] = {}
        self._cached_step_by_step: dict[Step, CachedStep] = {}
        # By shape id, the transitions before which a batch must not be resampled. Each is a guard and the id
        # of the shape from which its step starts, or None if the batch must wait for a row.
        self._redirects: dict[int, list[tuple[IrValue, int | None]]] = {}
        self._traced_batch = ParticleBatch(INITIAL_SHAPE_ID, [], [], np.zeros(1))
        self._initial_visit_counts: list[int] = []  # at the start of this pass

    @classmethod
    def get_or_create(
        cls,
        problem: InferenceProblem,
        inputs: InputTables,
        options: InferenceOptions,
        *subclass_arguments: Hashable,
        reuse_deoptimized: bool = False,
    ) -> Self:
        """Return a cache for a new pass, with the steps that earlier passes over `inputs` have traced.

        `subclass_arguments` go to the constructor and are part of the cache's key. A cache in which a
        speculation has failed is replaced unless `reuse_deoptimized`.
        """
        hashable_settings = problem.settings._replace(plan=frozendict(problem.settings.plan))
        key = (cls.__name__, hashable_settings, options.quantiles, options.executor, *subclass_arguments)
        step_cache: Self | None = inputs.step_caches.get(key)
        if step_cache is None or (step_cache.deoptimized_sites and not reuse_deoptimized):
            step_cache = inputs.step_caches[key] = cls(problem, inputs, options, *subclass_arguments)
        else:
            step_cache.reset_for_pass(options)
        return step_cache

    def reset_for_pass(self, options: InferenceOptions) -> None:
        """Apply `options`, and discard the tape, moments and timings of the previous pass."""
        self.options = options
        runtime = self.runtime
        runtime.seed = options.seed
        runtime.max_threads = options.threads
        runtime.resample_threshold = options.resample_below
        runtime.tape = Tape()
        runtime.take_moments()
        runtime.compile_seconds = self.tracing_seconds = 0.0
        self._initial_visit_counts = runtime.visit_counts
        self.raises_on_draw = False

    @property
    def keeps_distributions(self) -> bool:
        """Whether predictions need their whole distributions, beside their moments."""
        return bool(self.options.quantiles) or self.settings.predictions in ("fans", "mixtures")

    def _get_table(self, name: str) -> FloatArray:
        return self.inputs.get_table(name)

    def intern_shape(self, shape: BatchShape) -> int:
        """Return the id of `shape`, which is assigned at its first occurrence."""
        if shape not in self._shape_ids:
            self._shape_ids[shape] = self._allocate_shape_id(shape)
        return self._shape_ids[shape]

    def _allocate_shape_id(self, shape: BatchShape) -> int:
        """Return a fresh id for `shape`, from which no step starts yet."""
        self.shapes.append(shape)
        return len(self.shapes) - 1

    def create_trace(self, batch: ParticleBatch) -> ConcreteTrace:
        """Return an empty trace, which is specialized on the uniform slots of `batch`."""
        self._traced_batch = weakref.proxy(batch)  # so that its memory is freed without the cycle collector
        return ConcreteTrace(self.bytecode, self.settings, weakref.proxy(self))

    def get_visited_steps(self) -> list[tuple[CachedStep, int]]:
        """Return each step that this pass has executed, with its execution count."""
        count_pairs = zip_longest(self.runtime.visit_counts, self._initial_visit_counts, fillvalue=0)
        return [
            (cached_step, total - initial)
            for cached_step, (total, initial) in zip(self.cached_steps, count_pairs, strict=False)
            if total > initial
        ]

    def advance_batch(self, batch: ParticleBatch, is_only_batch: bool) -> StepEvent:
        """Execute steps on `batch`, tracing any that are missing, until the caller must handle an event.

        Unless `is_only_batch`, the batch pauses at each checkpoint and is not resampled.
        """
        while True:
            if self.records_predictions and not self.inputs.skips_predictions:
                threshold = self.runtime.resample_threshold * is_only_batch
                self.prior_weights = prediction_steps.read_prior_weights(batch, threshold)
            reason, step = self.runtime.advance_batch(batch, is_only_batch)
            if reason == "budget":
                return StepEvent(reason)
            if step is None:
                if not self._prepare_step(batch):
                    return StepEvent("waiting")
                continue
            cached_step = self._cached_step_by_step[step]
            transition = cached_step.transition
            if reason == "paused" and transition.boundary_kind != "failed":
                return StepEvent("paused", cached_step)
            diagnoser = FaultDiagnoser(self.runtime, self.inputs.cells, batch, transition.trace)
            if reason == "extinct":
                return StepEvent("extinct", cached_step, diagnoser.diagnose_invalid_weight())
            if reason == "paused":
                raise diagnoser.build_check_error(transition.trace.runtime_checks[-1], 0)
            if not self._try_deoptimize(diagnoser):
                if (cell_index := diagnoser.find_unknown_covariate()) is None:
                    raise diagnoser.diagnose_failure()
                self.inputs.defer_covariate_error(cell_index, diagnoser.diagnose_failure())

    def _try_deoptimize(self, diagnoser: FaultDiagnoser) -> bool:
        """Disable the first failed speculation of the step that faulted, and return whether there was one."""
        failed_variables = [
            variable
            for variable, mask in diagnoser.trace.speculations
            if diagnoser.find_first_particle(mask) is not None
        ]
        if not failed_variables:
            return False
        self.deoptimized_sites |= failed_variables[0].sites
        self._shape_ids.clear()  # every shape gets a fresh id, so that its steps are traced again
        diagnoser.batch.shape_id = self.intern_shape(self.shapes[diagnoser.batch.shape_id])
        return True

    def has_consumed_row(self, batch: ParticleBatch) -> bool:
        """Return whether the stream had one new row, and `batch` is back at a shape that waits for rows."""
        return self.inputs.has_single_pending_row and any(
            source_id is None for _, source_id in self._redirects.get(batch.shape_id, ())
        )

    def _prepare_step(self, batch: ParticleBatch) -> bool:
        """Ensure that some step applies to `batch`. Return False if it must wait for a row instead."""
        redirects = self._redirects.setdefault(batch.shape_id, [])
        source_id = next(
            (shape_id for guard, shape_id in redirects if self.runtime.evaluate_uniform(batch, guard)),
            batch.shape_id,
        )
        if source_id == batch.shape_id:
            start_time = time.perf_counter()
            initial_load_seconds = self.inputs.load_seconds
            transition = self._trace_transition(batch)
            is_waiting = transition.boundary_kind == "waiting"
            if is_waiting and all(map(_reads_stream_table, transition.trace.guards)):
                self.row_reading_shapes.add(batch.shape_id)
            source_id = None if is_waiting else self._add_transition(transition, batch.shape_id)
            if source_id != batch.shape_id and not transition.is_single_use:
                redirects.append((and_(*transition.trace.guards), source_id))
            load_seconds = self.inputs.load_seconds - initial_load_seconds
            self.tracing_seconds += time.perf_counter() - start_time - load_seconds
            if self.raises_on_draw and transition.trace.draws:
                raise DrawEncountered
        if source_id is None:
            return False
        if source_id != batch.shape_id:
            batch.shape_id = source_id
            batch.is_resample_due = False
        return True

    def _trace_transition(self, batch: ParticleBatch) -> Transition:
        """Return the next transition of `batch`: a program step, a backward step or a repeated result."""
        trace = self.create_trace(batch)
        shape = self.shapes[batch.shape_id]
        if shape is None or (isinstance(shape, StateShape) and shape.frames):
            trace.starts_time_varying = self.provenance.is_time_varying(shape)
            if self.records_predictions:
                trace.prediction_recorder = PredictionRecorder()
            transition = self._get_interpreter_class()(trace, shape).trace_step()
            if transition.boundary_kind in ("waiting", "failed"):
                return transition
            self.provenance.record_transition(shape, transition)
            return self.provenance.add_ancestor_tag(shape, transition)
        if isinstance(shape, StateShape):
            return smoothing.start_backward_pass(trace, shape)
        if isinstance(shape, BackwardShape):
            return smoothing.trace_backward_step(trace, shape, self.record_layouts)
        assert isinstance(shape, RepeatedResultShape)
        state = instantiate_shape(trace, shape.finished_state)
        trace.outputs.append(build_output(trace, state.result, RESULT_TAG))
        target_shape, extractor = extract_shape(trace, state, GeneralizationRule())
        return Transition("finished", trace, target_shape, extractor.uniform_values, extractor.varying_values)

    def _get_interpreter_class(self) -> type[Interpreter]:
        if self.settings.records_observations:
            return ObservationInterpreter
        return prediction_steps.SilentInterpreter if self.settings.omits_outputs else Interpreter

    def _transform_step(self, step: Step, transition: Transition) -> Step:
        """Return the `step` of `transition` as the runtime should execute it. Subclasses override this."""
        return step

    def _add_transition(self, transition: Transition, source_id: int) -> int:
        """Add the steps of `transition`, which was traced from the shape `source_id`, to the runtime.

        Return the id from which they start. It is a fresh one if the transition is single-use or final.
        """
        trace = transition.trace
        source_shape = self.shapes[source_id]
        guards = tuple(trace.guards)
        key_slots = AncestorKeySlots()
        if transition.boundary_kind == "finished":
            key_slots = self.provenance.get_ancestor_key_slots(source_shape)
            keys = [trace.builder.read_slot(slot_index, False) for slot_index in key_slots.varying_slots]
            transition = transition._replace(exports=(*keys, *transition.exports))
        slot_count = len(transition.varying_values) + len(transition.exports)
        self.max_varying_slots = max(self.max_varying_slots, slot_count)
        self._require_memory(transition)
        if transition.is_single_use or transition.boundary_kind in ("finished", "failed"):
            source_id = self._allocate_shape_id(source_shape)
            guards = ()

        is_divergent = isinstance(source_shape, StateShape) and source_shape.is_divergent
        pauses_at_boundary = transition.boundary_kind not in ("cut", "checkpoint")
        for exports_subgraphs, variant_guards in self._choose_variants(transition, guards):
            pauses_for_output = bool(trace.outputs) and (
                exports_subgraphs or is_divergent or pauses_at_boundary
            )
            target_id = self.intern_shape(transition.target_shape)
            step = lower_transition(transition, source_id, target_id, variant_guards, exports_subgraphs)
            step = replace(step, should_pause=pauses_at_boundary or pauses_for_output)
            variants: list[tuple[Step, prediction_steps.StepPredictions | None]] = [(step, None)]
            if self.records_predictions and trace.prediction_recorder:
                variants = prediction_steps.build_variants(
                    step, trace, is_divergent, self.keeps_distributions, self.inputs.main_source.is_stream
                )
            for variant, predictions in variants:
                step = self._transform_step(variant, transition)
                work = cost_model.estimate_step_work(step)
                if predictions and not predictions.is_logged:
                    work += cost_model.PREDICTION_COST * len(predictions.predictions)
                self._register_step(
                    CachedStep(
                        transition, step, exports_subgraphs, pauses_for_output, work, key_slots, predictions
                    )
                )
        return source_id

    def needs_subgraphs(self, outputs: Sequence[Output]) -> bool:
        """Return whether the summary of one of `outputs` needs more than its moments, even finite ones."""
        return any(
            output.moments is None
            or output.needs_subgraph
            or (self.options.quantiles and not is_gaussian_output(output))
            for output in outputs
        )

    def _choose_variants(
        self, transition: Transition, guards: tuple[IrValue, ...]
    ) -> list[tuple[bool, tuple[IrValue, ...]]]:
        """Return, for each step to build from `transition`, whether it exports subgraphs, and its guards.

        If the subgraphs of yields are optional, there are two steps. The table `keep` or an infinite moment
        selects the first.
        """
        trace = transition.trace
        is_needed = or_(
            self.needs_subgraphs(trace.outputs), *(output.may_be_infinite for output in trace.outputs)
        )
        has_yields = any(output.tag == YIELD_TAG for output in trace.outputs)
        if has_yields and self.settings.keeps_marginal_subgraphs:
            is_needed = or_(is_needed, trace.builder.load_entry("keep", 0.0) > 0.0)
        if isinstance(is_needed, IrNode):
            return [(True, (*guards, is_needed)), (False, (*guards, not_(is_needed)))]
        return [(bool(is_needed), guards)]

    def _register_step(self, cached_step: CachedStep) -> None:
        """Add `cached_step` to the runtime, and exclude its compilation time from `tracing_seconds`."""
        self._cached_step_by_step[cached_step.step] = cached_step
        self.cached_steps.append(cached_step)
        initial_compile_seconds = self.runtime.compile_seconds
        self.runtime.add_step(cached_step.step)
        self.tracing_seconds -= self.runtime.compile_seconds - initial_compile_seconds

    def _require_memory(self, transition: Transition) -> None:
        """Raise an error if the batch and the tape records of `transition` would not fit in memory."""
        bytes_per_particle = memory.estimate_particle_bytes(self.max_varying_slots)
        if not all(map(is_uniform, transition.tape_record)):
            record_count = self.inputs.row_count
            if self.options.resample_below:
                record_count = min(record_count, memory.PRUNED_RECORDS_PER_PARTICLE)
            bytes_per_particle += WORD_BYTES * (1 + len(transition.tape_record)) * record_count
        batch = self._traced_batch
        allocated_bytes = batch.row_buffers.nbytes + WORD_BYTES * self.runtime.tape.used_words
        memory.require_available_memory(
            batch.particle_count, bytes_per_particle, allocated_bytes=allocated_bytes
        )

    # The members of `HostProtocol` that `ConcreteHost` leaves to a subclass.

    @property
    def psdd_provider(self) -> ConcretePsddProvider:
        """The source of the program's PSDDs."""
        return ConcretePsddProvider(trace_constraint, self.inputs.cells)

    def decide_value(self, node: IrNode, candidates: Sequence[float]) -> float:
        """Return the value of the uniform `node` in the batch that is being traced."""
        value = self.runtime.evaluate_uniform(self._traced_batch, node)
        return bool(value) if node.is_boolean else float(value)

    def evaluate_over_range(self, numbers: Sequence[IrValue], count: int) -> list[list[float]]:
        """Return the values of each of `numbers` as the particle index runs up to `count`."""
        context = self.runtime.build_uniform_context(self._traced_batch)
        context.particle_count = count
        columns = EvaluationSchedule(numbers).evaluate_outputs(context)
        return [column.tolist() if isinstance(column, np.ndarray) else [column] * count for column in columns]

    def find_common_values(self, numbers: Sequence[IrValue]) -> list[float] | None:
        """Return the values of `numbers` if all live particles of the traced batch agree, else None."""
        columns = self.runtime.evaluate_per_particle(self._traced_batch, numbers)
        is_alive = self._traced_batch.copy_log_weights() > -np.inf
        distinct_values = [np.unique(column[is_alive]).tolist() for column in columns]
        return [value for (value,) in distinct_values] if set(map(len, distinct_values)) <= {1} else None

    def get_text(self, text_id: float) -> str:
        """Return the text of a cell whose value is `text_id`."""
        return self.inputs.cells.get_text(text_id)

    def infer_nested(self, trace: Trace, call: ValueShape) -> NestedResult:
        """Return the posterior of the detached `call` of a nested `infer`."""
        assert self._problem.infer_nested is not None
        return self._problem.infer_nested(self._problem, self._inputs_reference(), self.options, call)

    def is_continuous_site(self, trace: Trace, site: int) -> bool:
        """Return whether `site` has created a continuous variable, in `trace` or in an earlier step."""
        records: list[ProvenanceTracker | ConcreteTrace] = [self.provenance]
        if isinstance(trace, ConcreteTrace):
            records.append(trace)
        is_known = any(site in record.static_sites | record.time_varying_sites for record in records)
        return is_known and not any(site in record.discrete_sites for record in records)

    def record_sample(self, trace: Trace, event: SampleEvent, value: SampledValue) -> None:
        """Record the sample. If `raises_on_draw`, do not finish a step that is this expensive to trace."""
        if self.raises_on_draw and trace.graph.case_count > MAX_CASES_BEFORE_DRAW:
            raise DrawEncountered
        super().record_sample(trace, event, value)

    def record_observed_cell(self, cell: Cell) -> None:
        """Record the column of `cell` in the batch that is being traced, if a forecast may follow."""
        if self.inputs.may_have_forecast and isinstance(cell.cell_index, IrNode):
            if cell.cell_index.is_uniform:
                cell_indices = np.array([self.decide_value(cell.cell_index, ())])
            else:
                [cell_indices] = self.runtime.evaluate_per_particle(self._traced_batch, [cell.cell_index])
            self.inputs.cells.add_observed_columns(cell_indices)

    def register_data(self, key: Hashable, source: object) -> int | None:
        """Return the index of the data `source` in the table `roots`, or None if it is the stream."""
        return self.inputs.get_root_index(key, source)

    def intern_constants(self, values: tuple[float, ...]) -> str:
        """Return the name of a table that holds `values`."""
        return self.inputs.intern_constants(values)

    def get_argument(self, index: int, name: str, is_required: bool) -> ModelArgument | None:
        """Return the model's argument named `name`, or else the one at `index`, or None."""
        return self.arguments.get(name) or self.arguments.get(index)

    def intern_record_layout(self, layout: TapeRecordLayout) -> int:
        """Return the index of `layout` in `record_layouts`, and append it if it is new."""
        if layout not in self._layout_indices:
            self._layout_indices[layout] = len(self.record_layouts)
            self.record_layouts.append(layout)
        return self._layout_indices[layout]

    def read_lineage(self, address: IrValue) -> list[tuple[TapeRecordLayout, FloatArray]]:
        """Return the layout and entries of the highest-weight particle's records, from `address` back."""
        batch = self._traced_batch
        [addresses] = self.runtime.evaluate_per_particle(batch, [address])
        offset = int(addresses[batch.copy_log_weights().argmax()])
        tape = self.runtime.tape.get_contents()
        records: list[tuple[TapeRecordLayout, FloatArray]] = []
        while offset >= 0:
            layout = self.record_layouts[int(tape[offset + 1])]
            records.append((layout, tape[offset + RECORD_HEADER_SIZE :]))
            offset = int(tape[offset])
        return records

    def can_speculate_empty(self, variable: Var) -> bool:
        """Return whether no speculation on a site of `variable` has failed."""
        return self.deoptimized_sites.isdisjoint(variable.sites)
