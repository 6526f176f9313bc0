"""The widening of the call stack, which makes recursion finite.

A *fold* is a run of frames that stand for any number of similar calls, in any order. Its last frame stores
its length in `folded_frame_count`.
"""

from collections import Counter
from collections.abc import Hashable

from planppl.checker.domain.signatures import compute_value_signature
from planppl.tracer.core.state import CallFrame, ProgramState
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_lists
from planppl.tracer.core.values import get_scalar
from planppl.tracer.operations.abstract_lists import join_values
from planppl.tracer.operations.merging import MergeError


def fold_recursion(trace: Trace, state: ProgramState, max_depth: int) -> bool:
    """Fold the suspended frames of one function, and return whether `state` changed.

    A function qualifies if it has more than `max_depth` suspended frames, or if some are already in a fold.
    """
    frames = state.frames
    suspended_frames = frames[:-1]
    folds = [
        range(last_index + 1 - frame.folded_frame_count, last_index + 1)
        for last_index, frame in enumerate(frames)
        if frame.folded_frame_count
    ]
    folded_functions = {frames[index].function for fold in folds for index in fold}
    for function, frame_count in Counter(frame.function for frame in suspended_frames).items():
        if frame_count <= max_depth and function not in folded_functions:
            continue
        indices = [index for index, frame in enumerate(suspended_frames) if frame.function is function]
        extent = range(indices[0], indices[-1] + 1)
        # Folds must not overlap, so the new one absorbs each that it intersects.
        indices += [*fold for fold in folds if not set(fold).isdisjoint(extent)]
        new_fold = range(min(indices), max(indices) + 1)
        if new_fold not in folds:
            _fold_frames(trace, state, slice(new_fold.start, new_fold.stop))
            return True
    return False


def _fold_frames(trace: Trace, state: ProgramState, frame_slice: slice) -> None:
    """Replace the frames in `frame_slice` by one for each program point and pattern of aliasing."""
    reference_counts = Counter(find_lists(state.iterate_roots()))

    def find_shared_lists(frame: CallFrame) -> Hashable:
        """Return the lists that `frame` refers to, with None for each that has no alias outside it."""
        lists = find_lists(frame.paths[0].registers)
        local_counts = Counter(lists)
        return tuple(value if reference_counts[value] > local_counts[value] else None for value in lists)

    frames = state.frames[frame_slice]
    keys = [(_get_program_point(frame), find_shared_lists(frame)) for frame in frames]
    representatives: dict[Hashable, CallFrame] = {}
    for frame, key in zip(frames, keys, strict=True):
        frame.folded_frame_count = 0
        try:
            _join_frames(trace, representatives.setdefault(key, frame), frame)
        except MergeError:
            signature = compute_value_signature(trace.graph, tuple(frame.paths[0].registers))
            representatives.setdefault((*key, signature), frame)
    outermost_frame, *inner_frames = representatives.values()
    fold = [outermost_frame, *sorted(inner_frames, key=_get_program_point)]
    fold[-1].folded_frame_count = len(fold)
    state.frames[frame_slice] = fold


def _join_frames(trace: Trace, target: CallFrame, source: CallFrame) -> None:
    """Join the masks and registers of `source` into `target`, or raise `MergeError`."""
    for target_path, source_path in zip(target.paths, source.paths, strict=True):
        joined = join_values(
            trace, (target_path.mask, *target_path.registers), (source_path.mask, *source_path.registers)
        )
        assert isinstance(joined, tuple)
        target_path.mask = get_scalar(joined[0])
        target_path.registers = list(joined[1:])


def _get_program_point(frame: CallFrame) -> tuple[str, tuple[int, ...]]:
    return frame.function.key, tuple(path.pc for path in frame.paths)
