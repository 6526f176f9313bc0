"""Decides whether particles that differ in a list's length or in a recursion's depth stay in one batch.

The alternative is a split, which returns to Python. The checker assumes that split, which samples the fewest
variables. So a run restarts without predication if it samples a `symbolic` variable, and a stream, which
cannot restart, uses predication only if it has none.
"""

from planppl.ir.dataflow import IrNode
from planppl.symbolic.expressions import Scalar
from planppl.tracer.core.trace import Trace
from planppl.tracer.operations.sequences import is_streamed

# Frames of one function. Each level is a step over all particles, of which ever fewer are still running.
MAX_PREDICATED_DEPTH = 24


def is_streaming(trace: Trace) -> bool:
    """Return whether the program holds the stream or has started to read it."""
    return trace.state.has_started_stream or any(map(is_streamed, trace.state.iterate_roots()))


def can_predicate(trace: Trace, mask: Scalar) -> bool:
    """Return whether a change of structure may run under `mask`, in place of a split on it."""
    return isinstance(mask, IrNode) and not mask.is_uniform and is_predication_enabled(trace)


def is_predication_enabled(trace: Trace) -> bool:
    """Return whether `trace` is of a run that may avoid splits."""
    settings = trace.settings
    return (
        trace.host.has_data
        and settings.predication != "off"
        and not (settings.enumerates_support or settings.nested_call is not None or trace.inlined_depth)
        and not (trace.graph.symbolic_sites and is_streaming(trace))
    )


def can_drop_items(trace: Trace) -> bool:
    """Return whether a padded list may keep only its last item, until a read of another restarts the run."""
    return trace.settings.predication == "last-item" and not is_streaming(trace)


def can_predicate_recursion(trace: Trace, function_key: str) -> bool:
    """Return whether a recursive call of `function_key` may run under the mask of the running particles.

    Its earlier calls must form a chain. In a tree, all particles would visit every node that any one has.
    """
    frames = trace.state.frames
    first_index = next(index for index, frame in enumerate(frames) if frame.function.key == function_key)
    recursive_frames = frames[first_index:]
    call_sites = {(frame.function.key, frame.paths[0].pc) for frame in recursive_frames}
    return (
        can_predicate(trace, trace.force_mask())
        and len(recursive_frames) <= MAX_PREDICATED_DEPTH
        and len(call_sites) == len({key for key, _ in call_sites})
        and not any(frame.get_active_loops() for frame in recursive_frames)
    )
