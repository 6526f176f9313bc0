"""Divergence and reconvergence of particles at a branch whose condition is not uniform.

The branch forks the running path into two with complementary masks, and they merge when they reach the same
instruction. If their values cannot be merged, the particles split into subpopulations with separate shapes.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import combinations, pairwise

from planppl.bytecode import opcodes
from planppl.bytecode.constants import Builtin
from planppl.bytecode.instructions import BytecodeFunction
from planppl.ir.dataflow import IrNode
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import Scalar, build_expression, collect_variables
from planppl.tracer.core.state import CallFrame, MaskedPath, ProgramState
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_lists
from planppl.tracer.core.values import Cell, ListValue
from planppl.tracer.operations.merging import MergeError, make_conditional_merger
from planppl.tracer.operations.padded_lists import merge_padded
from planppl.tracer.operations.predication import can_drop_items, can_predicate, is_streaming
lazy from planppl.tracer.operations.string_choices import merge_register_values

_UNMERGEABLE_BRANCH_REASON = "a branch whose arms cannot be merged"


class DivergenceScheduler:
    """Forks, orders and merges the paths of `state`.

    The path with the lowest program counter runs first, so all paths of a call merge before it returns.
    """

    def __init__(self, trace: Trace, state: ProgramState) -> None:
        self.trace = trace
        self.state = state
        self.has_split = False  # whether any particles have split off or failed in this step
        # For the masks of the two arms of a branch, the mask before the branch and its condition.
        self._branch_origins: dict[tuple[Scalar, Scalar], tuple[Scalar, Scalar]] = {}
        trace.is_shared_list = self._is_held_by_waiting_path

    def _is_held_by_waiting_path(self, container: ListValue) -> bool:
        return container in find_lists(self.state.iterate_roots(include_running=False))

    def fork_path(self, frame: CallFrame, condition: Scalar, else_pc: int) -> None:
        """Advance the running path where `condition` holds, and send its other particles to `else_pc`."""
        trace, path = self.trace, frame.paths[0]
        span_index = trace.span_index
        mask = trace.graph.substitute_samples(path.mask)
        then_mask = build_expression(Opcode.AND, mask, condition, span_index=span_index)
        negation = build_expression(Opcode.NOT, condition)
        else_mask = build_expression(Opcode.AND, mask, negation, span_index=span_index)
        trace.condition_spans[condition] = span_index
        if then_mask is False:
            path.pc = else_pc
            return
        if else_mask is not False:
            self._branch_origins[then_mask, else_mask] = mask, condition
            trace.diverged_at = trace.advance_clock()
            path.mask = then_mask
            frame.paths.append(MaskedPath(else_pc, else_mask, list(path.registers)))
        path.pc += 1

    def drop_path_if_empty(self, path: MaskedPath) -> None:
        """Specialize on whether the last step left a particle on the running `path`, and drop it if not."""
        has_particles = path.has_particles
        path.has_particles = True
        if not self.trace.specialize_on(has_particles):
            self.drop_running_path()
        self.trace.decisions.clear()

    def drop_running_path(self) -> None:
        """Remove the running path. If it was the last of its frame, remove the caller's path too."""
        frames = self.state.frames
        while frames:
            del frames[-1].paths[0]
            if frames[-1].paths:
                self._restore_caller_mask()
                return
            frames.pop()

    def _restore_caller_mask(self) -> None:
        """Give the caller's mask to the innermost frame's path, if only one is left."""
        frames = self.state.frames
        if len(frames[-1].paths) == 1:
            frames[-1].paths[0].mask = frames[-2].paths[0].mask if len(frames) > 1 else True

    def split_on_mask(self) -> None:
        """Split the particles of the running path off as a subpopulation, which continues unmasked."""
        trace = self.trace
        trace.mask = self.state.frames[-1].paths[0].mask
        self.has_split = True
        if trace.specialize_on(trace.force_value(trace.mask, _UNMERGEABLE_BRANCH_REASON)):
            for frame in self.state.frames:
                del frame.paths[1:]
                frame.paths[0].mask = True
        else:
            self.drop_running_path()
        trace.decisions.clear()

    def schedule_next_path(self, frame: CallFrame) -> bool:
        """Order the paths of `frame`, and return whether the first can run.

        If two paths are at the same instruction, try to merge them and return False.
        """
        paths = frame.paths
        paths.sort(key=lambda path: path.pc)
        join_pc = next((path.pc for path, next_path in pairwise(paths) if path.pc == next_path.pc), None)
        if join_pc is None:
            return True
        first, second = self._choose_paths_to_merge([path for path in paths if path.pc == join_pc])
        paths[:] = [first, second, *(path for path in paths if path not in (first, second))]
        self._merge_paths(frame, first, second)
        return False

    def _choose_paths_to_merge(self, paths: list[MaskedPath]) -> tuple[MaskedPath, MaskedPath]:
        """Return the two arms of one branch if `paths` includes them, and otherwise its first two."""
        for first, second in combinations(paths, 2):
            if (first.mask, second.mask) in self._branch_origins:
                return first, second
            if (second.mask, first.mask) in self._branch_origins:
                return second, first
        return paths[0], paths[1]

    def _selects_observed_cell(
        self, function: BytecodeFunction, first: MaskedPath, second: MaskedPath, condition: Scalar
    ) -> bool:
        """Return whether a symbolic `condition` selects a data cell that is about to be observed.

        A symbolic select needs numbers, but the cell may be missing. `observe` would sample `condition` in
        any case, and sampling it before the merge preserves the cell. So it does for a continuous `condition`
        in an output, which may report the cell.
        """
        variables = collect_variables([condition])
        is_finite = self.trace.can_stay_symbolic(condition)
        if not variables or (is_finite and any(map(self.trace.graph.is_annotated_symbolic, variables))):
            return False
        for register in function.get_live_registers(first.pc):
            left, right = first.registers[register], second.registers[register]
            has_cell = isinstance(left, Cell) or isinstance(right, Cell)
            if (
                has_cell
                and left is not right
                and (not is_finite or _is_next_used_by_observe(function, first.pc, register))
            ):
                return True
        return False

    def _merge_paths(self, frame: CallFrame, first: MaskedPath, second: MaskedPath) -> None:
        """Merge `second` into `first`, which are the leading paths of `frame`.

        If their registers cannot be merged, specialize on a uniform condition, sample a symbolic one so that
        the merge is retried, or split on a varying one.
        """
        trace = self.trace
        substitute_samples = trace.graph.substitute_samples
        origin = self._branch_origins.get((first.mask, second.mask))
        if origin is None:  # as after a loop
            mask = build_expression(
                Opcode.OR, substitute_samples(first.mask), substitute_samples(second.mask)
            )
            condition = first.mask
        else:
            mask, condition = origin
        condition = substitute_samples(condition)
        trace.mask = mask
        trace.span_index = max(frame.function.instructions[first.pc].span_index, 0)
        if self._selects_observed_cell(frame.function, first, second, condition):
            trace.force_value(condition, "an observed value")
            return
        merger = make_conditional_merger(trace, condition)
        merger.keeps_cells = origin is None
        merger.numbers_only = isinstance(condition, IrNode) and condition.is_uniform
        # A later mutation of a merged list may restart the run, which a stream does not allow.
        if isinstance(condition, IrNode) and can_predicate(trace, condition) and not is_streaming(trace):
            merger.merge_padded = partial(merge_padded, trace, condition, drops_items=can_drop_items(trace))
        check_count = len(trace.runtime_checks)
        try:
            registers = frame.make_registers(
                (
                    register,
                    merge_register_values(merger, (first.registers[register], second.registers[register])),
                )
                for register in frame.function.get_live_registers(first.pc)
            )
        except MergeError:
            del trace.runtime_checks[check_count:]
            if not isinstance(condition, IrNode):
                trace.force_value(condition, _UNMERGEABLE_BRANCH_REASON)
                return
            if not condition.is_uniform:
                self.split_on_mask()
                return
            registers = first.registers if trace.specialize_on(condition) else second.registers
            merger.list_copies = {}
            trace.decisions.clear()
        first.registers = registers
        first.mask = mask
        del frame.paths[1]
        self._restore_caller_mask()
        if merger.list_copies:
            get_reachable_lists: Callable[[], set[ListValue]] = cache(
                lambda: set(find_lists(self.state.iterate_roots()))
            )
            merger.mark_aliased_copies(lambda source: source in get_reachable_lists())


def _is_next_used_by_observe(function: BytecodeFunction, pc: int, register: int) -> bool:
    """Return whether `observe` is the first use of the value in `register`, from `pc` and before a branch."""
    while pc < len(function.instructions):
        instruction = function.instructions[pc]
        if register in instruction.operands:
            if instruction.opcode != opcodes.Opcode.MOVE or instruction.target_register is None:
                match instruction.opcode, instruction.operands[0]:
                    case opcodes.Opcode.CALL, (Builtin(tag="observe"),):
                        return True
                return False
            register = instruction.target_register
        elif instruction.target_register == register:
            return False
        if instruction.jump_target is None:
            pc += 1
        elif instruction.opcode == opcodes.Opcode.JUMP and instruction.jump_target > pc:
            pc = instruction.jump_target
        else:
            return False
    return False
