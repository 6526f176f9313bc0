"""Worker threads that persist between runs. They sleep in Python and work in native code."""

import ctypes
import math
import os
import threading
from collections.abc import Callable
from functools import cache
lazy from concurrent import futures

import numpy as np
lazy import proclimits

from planppl.codegen import abi
from planppl.runtime.particle_batch import allocate_aligned

MAX_THREADS = 64  # an upper bound on the size of a pool, whatever the CPU quota
# The interval between checks for a signal that another thread received. It bounds the latency of Ctrl-C.
SIGNAL_POLL_SECONDS = 0.05

type WorkerFunction = Callable[[int, int], None]  # native: (address of a `ThreadPoolState`, thread index)


def limit_thread_count(requested_count: int) -> int:
    """Return `requested_count` limited to the container's CPU quota, beyond which threads stall each other.

    One or two threads are granted without reading the quota, so a small run does not import `proclimits`.
    """
    if requested_count <= 2:
        return max(requested_count, 1)
    return min(requested_count, _get_container_cpu_limit())


@cache
def _get_container_cpu_limit() -> int:
    return min(math.ceil(proclimits.get_cpu_limit() or MAX_THREADS), MAX_THREADS)


class ThreadPool:
    """Own `thread_count - 1` workers that call `run_worker` when woken. The caller is thread 0."""

    def __init__(self, thread_count: int, run_worker: WorkerFunction) -> None:
        self.thread_count = thread_count
        # One cache line for each of the two counters, then one for each thread's queue.
        self._shared_words = allocate_aligned((2 + thread_count) * abi.CACHE_LINE_WORDS, np.int64)
        self._shared_words[:] = 0
        self.shared_state = abi.ThreadPoolState(
            thread_count=thread_count,
            counters=self._shared_words.ctypes.data,
            chunk_queues=self._shared_words[2 * abi.CACHE_LINE_WORDS :].ctypes.data,
        )
        self.address = ctypes.addressof(self.shared_state)
        self._wake_events = [threading.Event() for _ in range(1, thread_count)]
        for thread_index, event in enumerate(self._wake_events, 1):
            threading.Thread(
                target=self._serve_jobs, args=(run_worker, thread_index, event), daemon=True
            ).start()

    def _serve_jobs(self, run_worker: WorkerFunction, thread_index: int, wake_event: threading.Event) -> None:
        while wake_event.wait():
            run_worker(self.address, thread_index)
            wake_event.clear()

    def wake_workers(self) -> None:
        """Make each sleeping worker poll for jobs."""
        for event in self._wake_events:
            if not event.is_set():
                event.set()


_idle_pools: dict[int, list[ThreadPool]] = {}  # by thread count
os.register_at_fork(after_in_child=_idle_pools.clear)  # a child process inherits no threads


def acquire_pool(thread_count: int, run_worker: WorkerFunction) -> ThreadPool:
    """Return an idle pool of `thread_count` threads, or else a new one that calls `run_worker`."""
    try:
        return _idle_pools.setdefault(thread_count, []).pop()
    except IndexError:
        return ThreadPool(thread_count, run_worker)


def release_pool(pool: ThreadPool) -> None:
    """Make `pool` available to `acquire_pool`."""
    _idle_pools.setdefault(pool.thread_count, []).append(pool)


def run_interruptibly(run_driver: Callable[[int], int], state: abi.DriverState) -> int:
    """Return the status of `run_driver` on `state`, and cancel it on an exception such as an interrupt.

    Python handles signals only between native calls, so the call is made from another thread.
    """
    with futures.ThreadPoolExecutor(1) as executor:
        try:
            future = executor.submit(run_driver, ctypes.addressof(state))
            while not futures.wait([future], SIGNAL_POLL_SECONDS).done:
                pass
        finally:
            state.is_cancelled = 1
    return future.result()
