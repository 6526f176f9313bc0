"""The learner's thread pool and progress reporting."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched

type ProgressCallback = Callable[[float], None]  # receives the completed fraction, from 0 to 1

MIN_TASK_COST_NS = 3e5  # a cheaper task does not repay the overhead of a thread


@dataclass
class WorkerPool:
    """A progress callback, and threads for array operations, which release the global interpreter lock."""

    executor: ThreadPoolExecutor
    thread_count: int
    report_progress: ProgressCallback

    def map_items[ItemT, ResultT](
        self, function: Callable[[ItemT], ResultT], items: Iterable[ItemT]
    ) -> list[ResultT]:
        """Return `function` of each of `items`, computed in parallel and listed in order."""
        return list(self.executor.map(function, items))

    def map_indices[ResultT](
        self, function: Callable[[int], ResultT], count: int, call_cost_ns: float
    ) -> list[ResultT]:
        """Return `function` of each index below `count`. Calls of low `call_cost_ns` share a task."""
        batch_size = math.ceil(MIN_TASK_COST_NS / max(call_cost_ns, 1.0))
        if self.thread_count == 1 or batch_size >= count:
            return list(map(function, range(count)))
        batches = batched(range(count), batch_size, strict=False)
        return [*results for results in self.executor.map(lambda batch: list(map(function, batch)), batches)]

    def discard_progress(self) -> WorkerPool:
        """Return a pool with the same threads that reports no progress."""
        return WorkerPool(self.executor, self.thread_count, lambda fraction: None)

    def restrict_progress_range(self, start: float, stop: float) -> WorkerPool:
        """Return a pool with the same threads, whose progress is rescaled to [`start`, `stop`]."""

        def report_progress(fraction: float) -> None:
            self.report_progress(start + (stop - start) * min(fraction, 1.0))

        return WorkerPool(self.executor, self.thread_count, report_progress)


@contextmanager
def open_worker_pool(thread_count: int, report_progress: ProgressCallback) -> Iterator[WorkerPool]:
    """Yield a pool of `thread_count` threads, and cancel its pending tasks on exit."""
    executor = ThreadPoolExecutor(thread_count)
    try:
        yield WorkerPool(executor, thread_count, report_progress)
    finally:
        executor.shutdown(cancel_futures=True)
