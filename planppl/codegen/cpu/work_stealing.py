"""Emits the distribution of a job's chunks among threads, by work stealing.

A thread empties its own queue first, and then those of the other threads. A job therefore never waits for a
sleeping thread, only for a chunk in progress. `pool` points to a `ThreadPoolState`.
"""

from collections.abc import Callable

from planppl.codegen.abi import CHUNK_QUEUE_STRIDE, CHUNKS_DONE_OFFSET, JOBS_POSTED_OFFSET
from planppl.codegen.llvm.builder import INT32, INT64, FunctionBuilder, LlvmValue, ModuleBuilder, select
from planppl.codegen.llvm.control_flow import emit_for_loop, emit_if, emit_while_loop

# Polls of the job counter, about a microsecond in all, between an idle worker's calls of `sched_yield`.
SPINS_PER_YIELD = 2000
# The same for the thread that waits for a job to end. On a busy machine a yield loses the core for
# milliseconds, so this allows a worker the time to finish its last chunk.
JOIN_SPINS_PER_YIELD = 50 * SPINS_PER_YIELD
# Yields before an idle worker goes back to sleep. It trades idle CPU time for wake-up latency.
MAX_IDLE_YIELDS = 400

type ChunkTask = Callable[[LlvmValue, LlvmValue, LlvmValue], object]  # (state, chunk index, thread index)


def _drain_queues(pool: LlvmValue, thread_index: LlvmValue, task: ChunkTask) -> None:
    """Run `task` on every chunk that can be claimed, starting with the queue of `thread_index`."""
    builder, thread_count = pool.builder, pool.thread_count
    done_count = builder.allocate_variable(0, INT64)
    with emit_for_loop(thread_index + thread_count, start=thread_index) as i:
        queue = pool.chunk_queues + select(i < thread_count, i, i - thread_count) * CHUNK_QUEUE_STRIDE
        with emit_while_loop(builder, lambda: queue.get_field_pointer("remaining_count").load_acquire() > 0):
            remaining = queue.get_field_pointer("remaining_count").fetch_add(builder.make_constant(-1, INT64))
            with emit_if(remaining > 0):
                task(pool.driver_state, queue.end - remaining, thread_index)
                done_count.value += 1
    with emit_if(done_count.value):
        (pool.counters + CHUNKS_DONE_OFFSET).fetch_add(done_count.value)


def _spin_while(
    builder: FunctionBuilder, emit_condition: Callable[[], LlvmValue], max_spins: int
) -> LlvmValue:
    """Poll `emit_condition()` up to `max_spins` times. Return whether it still holds, after a yield if so."""
    spin_count = builder.allocate_variable(0, INT64)
    with emit_while_loop(builder, lambda: emit_condition() & (spin_count.value < max_spins)):
        spin_count.value += 1
    still_holds = emit_condition()
    with emit_if(still_holds):
        builder.emit_call("sched_yield", INT32)
    return still_holds


def emit_parallel_job(state: LlvmValue, task: ChunkTask) -> None:
    """Post the chunks of `state` to its thread pool, run `task` on them too, and wait until all are done."""
    builder, pool, chunk_count = state.builder, state.thread_pool, state.chunk_count
    (pool.counters + CHUNKS_DONE_OFFSET).store_release(builder.make_constant(0, INT64))
    with emit_for_loop(pool.thread_count) as thread_index:
        queue = pool.chunk_queues + thread_index * CHUNK_QUEUE_STRIDE
        queue.end = end = chunk_count * (thread_index + 1) / pool.thread_count
        remaining_count = queue.get_field_pointer("remaining_count")
        remaining_count.store_release(end - chunk_count * thread_index / pool.thread_count)
    (pool.counters + JOBS_POSTED_OFFSET).fetch_add(builder.make_constant(1, INT64))
    _drain_queues(pool, builder.make_constant(0, INT64), task)

    def is_unfinished() -> LlvmValue:
        return (pool.counters + CHUNKS_DONE_OFFSET).load_acquire() < chunk_count

    with emit_while_loop(builder, lambda: _spin_while(builder, is_unfinished, JOIN_SPINS_PER_YIELD)):
        pass


def emit_worker_loop(module: ModuleBuilder, task: ChunkTask) -> None:
    """Define `run_worker(pool, thread_index)`, which runs `task` for each job and returns when idle."""
    builder = module.define_function("run_worker", "*ThreadPoolState", INT64)
    pool, thread_index = builder.parameters
    jobs_posted = pool.counters + JOBS_POSTED_OFFSET
    idle_count = builder.allocate_variable(0, INT64)
    jobs_seen = builder.allocate_variable(-1, INT64)
    with emit_while_loop(builder, lambda: idle_count.value < MAX_IDLE_YIELDS):
        idle_count.value += 1
        is_idle = _spin_while(
            builder, lambda: jobs_posted.load_acquire().eq(jobs_seen.value), SPINS_PER_YIELD
        )
        with emit_if(~is_idle):
            jobs_seen.value = jobs_posted.load_acquire()
            idle_count.value = 0
            _drain_queues(pool, thread_index, task)
