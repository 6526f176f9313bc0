"""The structures and constants that Python and native code share. Every field is one 8-byte word.

Each structure has empty `__slots__`, so that setting an unknown field raises `AttributeError`.
"""

from ctypes import Structure, c_double, c_int64
from enum import IntEnum
from typing import Annotated, NamedTuple

VECTOR_WIDTH = 16  # particles per vector; the same on every CPU, so that sums have one order
BLOCK_SIZE = 128  # particles per register of the vector VM, over which it amortizes each dispatch
CHUNK_SIZE = 1024  # particles per work item of a thread, and per partial sum
MAX_FRAME_COUNT = 8  # iterations of a self-loop per job; see `cpu.lookahead`
PILOT_SIZE = 512  # particles from which the lookahead predicts the next resampling
WORD_BYTES = 8
CACHE_LINE_WORDS = 8

# The *surprise* of a step is its expected log-weight minus the gain of the best particle, in nats. A monitor
# keeps the cumulative sum of Page (1954) over it. docs/streams.md has their error rates.
SURPRISE_ALLOWANCE = 1.0  # subtracted at each step, so that the sum of a healthy filter returns to zero
MAX_STEP_SURPRISE = 5.0  # so that one outlier cannot raise the alarm
MAX_TOTAL_SURPRISE = 15.0
ENTROPY_POWER_SAMPLE_COUNT = 16  # particles from which the expected log-weight is estimated

# Addresses, each annotated with its type in the notation of `llvm.builder`.
FloatPointer = Annotated[int, "*double"]
Int64Pointer = Annotated[int, "*i64"]
Int32Pointer = Annotated[int, "*i32"]
RowPointerArray = Annotated[int, "**double"]
FunctionPointer = Annotated[int, "*i64"]
TablePointer = Annotated[int, "*TableDescriptor"]
TablePointerArray = Annotated[int, "**TableDescriptor"]
StepPointer = Annotated[int, "*StepDescriptor"]
StepPointerArray = Annotated[int, "**StepDescriptor"]
DriverStatePointer = Annotated[int, "*DriverState"]
ThreadPoolPointer = Annotated[int, "*ThreadPoolState"]
MonitorPointer = Annotated[int, "*DegeneracyMonitor"]
ChunkQueuePointer = Annotated[int, "*ChunkQueue"]

# (state, step, rows, extra_rows, start, count, prefetch_rows, prefetch_offset). With each particle that it
# reads from `rows`, a kernel may prefetch the one `prefetch_offset` later from `prefetch_rows`.
KERNEL_PARAMETER_TYPES = (
    "*DriverState",
    "*StepDescriptor",
    "**double",
    "*double",
    "i64",
    "i64",
    "**double",
    "i64",
)


class StructField(NamedTuple):
    """Locate and type one field of a shared structure."""

    word_offset: int
    element_type: str


STRUCT_FIELDS: dict[str, dict[str, StructField]] = {}  # by structure name, then by field name


def _register_struct[StructType: type[Structure]](struct: StructType) -> StructType:
    """Derive the ctypes fields of `struct`, and its entry in `STRUCT_FIELDS`, from its annotations."""
    scalar_types = {int: "i64", float: "double"}
    fields = STRUCT_FIELDS[struct.__name__] = {
        name: StructField(word_offset, scalar_types.get(annotation) or annotation.__metadata__[0])
        for word_offset, (name, annotation) in enumerate(struct.__annotations__.items())
    }
    struct._fields_ = [
        (name, c_double if field.element_type == "double" else c_int64) for name, field in fields.items()
    ]
    return struct


class DriverStatus(IntEnum):
    """Identify why the driver returned."""

    NO_MATCHING_STEP = 0
    PAUSED = 1
    FAULT = 2
    EXTINCT = 3
    BUDGET_EXHAUSTED = 4
    HOT_STEP = 5  # the next step has reached its `hot_threshold`
    BUFFER_FULL = 6  # the next step needs more capacity for its rows, its records or its moments
    CONTINUE = 7  # internal to the driver: a step was committed


class JobKind(IntEnum):
    """Identify the work that the threads do on each chunk."""

    SUM_WEIGHTS = 0
    SELECT_ANCESTORS = 1
    EXECUTE_STEP = 2


@_register_struct
class TableDescriptor(Structure):
    """Describe a float64 table: the data, the tape, or the table of a routine."""

    __slots__ = ()
    entries: FloatPointer
    length: int


@_register_struct
class SweepSegment(Structure):
    """Describe consecutive visits to one kernel of a sweep. `cpu.sweep` defines the terms."""

    __slots__ = ()
    kernel: FunctionPointer  # (segment, cells, registers): the interpreter, or compiled code
    bytecode: Int32Pointer
    literals: FloatPointer
    tables: RowPointerArray  # of the routines that the kernel calls
    constant_count: int
    address_count: int
    constants: FloatPointer  # (visit_count, constant_count)
    addresses: Int32Pointer  # (visit_count, address_count)
    visit_count: int


@_register_struct
class StepDescriptor(Structure):
    """Describe one step to the driver. Its guard, prologue and kernel are the vector VM's or compiled."""

    __slots__ = ()
    step_index: int
    next_sibling: StepPointer  # the next step from the same shape
    target_shape: int
    visit_count: int
    hot_threshold: int  # the `visit_count` at which the driver returns `HOT_STEP`
    guard: FunctionPointer  # (state, step) -> whether the step applies
    prologue: FunctionPointer  # (state, step): computes the uniform values
    kernel: FunctionPointer  # see `KERNEL_PARAMETER_TYPES`; null if nothing is varying
    fused_loop: FunctionPointer  # (state, step): repeats the step for as long as it can; may be null
    guard_bytecode: Int32Pointer
    prologue_bytecode: Int32Pointer
    kernel_bytecode: Int32Pointer
    scalar_values: FloatPointer  # the value of each scalar instruction
    scalar_count: int
    tables: TablePointerArray
    uniform_cost: int
    varying_cost: int
    # A result index >= 0 refers to `scalar_values`, and `~k` refers to extra row k.
    log_weight_index: int  # of the uniform part of the log-weight, which is NaN after a uniform fault
    uniform_slots: Int32Pointer
    uniform_slot_count: int
    indexed_write_count: int  # if positive, `uniform_slots` has this many values and then their slot indices
    reduce_max_count: int  # their operands are the first extra rows
    moments: Int32Pointer  # (mean, variance) pairs
    moment_count: int  # of pairs
    has_varying_moments: int
    exports: Int32Pointer
    export_count: int
    record: Int32Pointer
    record_length: int
    record_stride: int  # in words; 0 for a record that is written once
    extra_row_count: int
    written_rows: Int32Pointer  # the indices of the rows that the kernel writes
    written_row_count: int
    max_row_index: int  # that the kernel reads or writes
    writes_log_weights: int  # whether `written_rows` contains row 0
    varying_slot_count: int
    draw_count: int  # including the resampling draw of a checkpoint
    is_checkpoint: int
    should_pause: int
    can_look_ahead: int
    # The fields of `ir.step.WeightDiagnostics`: two indices in `scalar_values`, and an extra row.
    row_index: int  # -1 if the step is not monitored
    expected_log_weight_index: int
    entropy_power_row: int  # -1 if there is none


@_register_struct
class DegeneracyMonitor(Structure):
    """Accumulate the alarms of one particle filter: steps with a low ESS, or after too much surprise."""

    __slots__ = ()
    min_ess: float  # before resampling; a lower one raises an alarm
    total_surprise: float
    lowest_ess: float  # before resampling, over the steps so far
    alarm_count: int
    low_ess_count: int  # of those alarms
    current_row: int  # of the latest monitored step; -1 outside any `for` loop
    first_row: int  # with an alarm
    last_row: int


@_register_struct
class DriverState(Structure):
    """Hold a particle batch and its work buffers while native code advances it."""

    __slots__ = ()
    shape_id: int
    particle_count: int
    padded_count: int  # `particle_count`, rounded up to a multiple of `VECTOR_WIDTH`
    chunk_count: int
    varying_slot_count: int
    draw_counter: int
    stream_key: int
    is_resample_due: int
    is_only_batch: int
    shared_log_weight: float
    resample_threshold: float
    uniform_slots: FloatPointer
    row_buffers: FloatPointer  # as in `ParticleBatch`
    buffer_index: Int64Pointer
    row_capacity: int
    buffer_stride: int
    read_buffers: RowPointerArray  # the current buffer of each row
    write_buffers: RowPointerArray  # the other buffer of each row
    first_step_by_shape: StepPointerArray
    forced_step: StepPointer  # executed first, regardless of its guards; may be null
    current_step: StepPointer  # the last step selected
    committed_step: StepPointer  # the last step committed
    remaining_budget: int  # in units of `OpcodeInfo.native_cost`
    steps_until_merge: int
    is_cancelled: int  # set by another thread: no further chunk starts, and no step is committed
    thread_pool: ThreadPoolPointer  # may be null
    fill_uniforms: FunctionPointer  # as `fill_normals`
    fill_normals: FunctionPointer  # (draw_key, first_particle, count, target)
    job_kind: int
    is_resampling: int
    has_weight_sums: int  # whether the next five fields are current
    is_approximate: int  # whether the sums are approximate and `weights` is stale
    weights: FloatPointer  # each relative to the maximum in its chunk
    max_log_weight: float
    weight_sum: float
    squared_weight_sum: float
    ancestor_indices: Int32Pointer
    fraction_bits: int  # of the fixed-point offspring positions in resampling
    chunk_summaries: FloatPointer  # for each chunk: a `ChunkSummary`, its maxima, then its moments
    summary_stride: int
    scratch: FloatPointer  # for each thread: the extra rows, then the VM's registers
    scratch_stride: int
    extra_row_stride: int
    tape: TablePointer
    tape_capacity: int
    moment_steps: Int64Pointer  # the index of each executed step that has moments
    moment_step_count: int
    moments: FloatPointer
    moment_count: int  # in words
    moment_capacity: int
    exports: FloatPointer
    monitor: MonitorPointer  # may be null
    mean_log_entropy_power: float  # of the current step
    # The lookahead. A frame is a header, its chunk summaries, its uniform slots, then its scalar values.
    frames: FloatPointer  # those after the first; null if the batch is too small to gain from them
    frame_stride: int
    frame_count: int  # of the current job
    updated_rows: RowPointerArray  # the buffer of each row after the first frame
    pilot_rows: RowPointerArray
    lookahead_debt: int


@_register_struct
class ChunkSummary(Structure):
    """Hold the weight sums of one chunk, and the range of its offspring."""

    __slots__ = ()
    max_log_weight: float
    weight_sum: float
    squared_weight_sum: float
    weight_scale: float  # converts this chunk's relative weights to those of the batch
    offspring_start: int  # in fixed point
    offspring_end: int


@_register_struct
class ThreadPoolState(Structure):
    """Hold what the threads of a pool share."""

    __slots__ = ()
    driver_state: DriverStatePointer
    thread_count: int
    chunk_queues: ChunkQueuePointer  # one cache line per thread
    counters: Int64Pointer  # one cache line each, at `JOBS_POSTED_OFFSET` and `CHUNKS_DONE_OFFSET`


@_register_struct
class ChunkQueue(Structure):
    """Hold the chunks that one thread claims first, so that they stay in its cache."""

    __slots__ = ()
    remaining_count: int
    end: int


JOBS_POSTED_OFFSET = 0
CHUNKS_DONE_OFFSET = CACHE_LINE_WORDS
CHUNK_SUMMARY_WORDS = len(STRUCT_FIELDS["ChunkSummary"])
CHUNK_QUEUE_STRIDE = CACHE_LINE_WORDS // len(STRUCT_FIELDS["ChunkQueue"])  # in queues
_FRAME_STRUCT_WORDS = sum(
    len(STRUCT_FIELDS[name]) for name in ("DriverState", "StepDescriptor", "TableDescriptor")
)
FRAME_HEADER_WORDS = _FRAME_STRUCT_WORDS + -_FRAME_STRUCT_WORDS % CACHE_LINE_WORDS
