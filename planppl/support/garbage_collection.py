"""Tuning of Python's cyclic garbage collector."""

import contextlib
import gc
from collections.abc import Iterator

# Net allocations of objects between collections. Tracing and summaries create many long-lived objects,
# which the collector would scan repeatedly at its default threshold.
GC_ALLOCATION_THRESHOLD = 2_000_000


@contextlib.contextmanager
def reduce_gc_frequency() -> Iterator[None]:
    """Raise the collector's threshold to `GC_ALLOCATION_THRESHOLD` for the duration of the block."""
    previous_thresholds = gc.get_threshold()
    if not 0 < previous_thresholds[0] < GC_ALLOCATION_THRESHOLD:
        yield  # the collector is disabled, or another call has raised the threshold
        return
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*previous_thresholds)
