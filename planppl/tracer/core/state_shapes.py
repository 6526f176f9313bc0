"""Conversion between a program state and its shape.

A shape is the hashable structure of a state and its graph, in which slots replace the numbers. Particles
that have the same shape execute the same traced step.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from planppl.ir.dataflow import IrNode
from planppl.symbolic.normalization.shape_types import GraphShape, NumberShape, Slot, VariableShape
from planppl.symbolic.normalization.shapes import StoragePolicy
from planppl.tracer.core.shape_conversion import (
    GeneralizationRule,
    ValueInstantiator,
    ValueShapeExtractor,
)
from planppl.tracer.core.state import CallFrame, MaskedPath, ProgramState
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.value_shapes import FrameShape, PathShape, StateFlags, ValueShape, find_shapes
from planppl.tracer.core.values import UNSET


@dataclass(frozen=True)  # `slots=True` would import `inspect`, which slows the start of `check`
class StateShape:
    """The shape of a `ProgramState`. It is a dictionary key on a hot path, so its hash is computed once."""

    variables: tuple[VariableShape, ...]
    graph: GraphShape
    globals: tuple[tuple[str, ValueShape], ...]
    frames: tuple[FrameShape, ...]
    result: ValueShape
    flags: StateFlags
    tape_address: NumberShape | None
    # The index of each varying slot that holds a sampled value, with the sites of that value.
    origin_sites: tuple[tuple[int, tuple[int, ...]], ...]
    decisions: tuple[float, ...] = ()  # the outcomes of the splits that the next instruction has requested
    _hash: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        key = (self._components, self.flags, self.origin_sites, self.decisions)
        object.__setattr__(self, "_hash", hash(key))

    def __hash__(self) -> int:
        return self._hash

    @property
    def _components(self) -> tuple[object, ...]:
        return self.variables, self.graph, self.globals, self.frames, self.result, self.tape_address

    @property
    def is_divergent(self) -> bool:
        """Whether the particles have been split into subpopulations."""
        return self.flags.is_divergent

    @property
    def tape_address_slot(self) -> int | None:
        """The varying slot that holds the latest record's address, or None if no varying slot does."""
        address = self.tape_address
        return address.slot_index if isinstance(address, Slot) and not address.is_uniform else None

    def find_components[Shape](self, shape_class: type[Shape]) -> Iterator[Shape]:
        """Yield each instance of `shape_class` within this shape."""
        return find_shapes(self._components, shape_class)

    def with_decisions(self, *decisions: float) -> StateShape:
        """Return this shape with `decisions` as the split outcomes of the next instruction."""
        return replace(self, decisions=decisions) if decisions or self.decisions else self


def extract_shape(
    trace: Trace, state: ProgramState, rule: GeneralizationRule, is_split: bool = False
) -> tuple[StateShape, ValueShapeExtractor]:
    """Return the shape of `state`, generalized by `rule`, and the extractor that holds its slots' values.

    If `is_split`, the particles are about to be split, so the shape is marked as divergent.
    """
    extractor = ValueShapeExtractor(trace.graph, state.is_divergent, rule)
    keep_literals = extractor.store_keeping_literals
    running_path = state.frames[-1].paths[0] if state.frames else None

    def extract_path(frame: CallFrame, path: MaskedPath) -> PathShape:
        registers = []
        for index, value in frame.get_live_values(path):
            if value is UNSET:
                continue
            store: StoragePolicy = keep_literals
            if path is running_path and index in rule.registers:
                store = extractor.store_mutable if rule.registers[index] else extractor.store_in_slot
            registers.append((index, extractor.extract_value(value, store)))
        has_particles = None
        if path.has_particles is not True:
            has_particles = extractor.allocate_slot(path.has_particles, True)
        mask = extractor.extract_scalar(path.mask, keep_literals)
        return PathShape(path.pc, mask, has_particles, tuple(registers))

    def extract_frame(frame: CallFrame) -> FrameShape:
        paths = tuple(extract_path(frame, path) for path in frame.paths)
        return FrameShape(frame.function.key, frame.folded_frame_count, paths)

    # The order of extraction determines the indices of slots and lists.
    variables = extractor.extract_variables()
    graph = extractor.extract_graph(rule.dense_groups, trace.host.choose_parameter_storage(extractor))
    global_shapes = tuple(
        (key, extractor.extract_value(value, keep_literals)) for key, value in state.globals.items()
    )
    frames = tuple(map(extract_frame, state.frames))
    result = extractor.extract_value(state.result, keep_literals)
    tape_address = None
    if state.tape_address is not None:
        store_address = extractor.store_in_varying_slot if state.is_divergent else keep_literals
        tape_address = store_address(state.tape_address)
    origin_sites = tuple(
        (slot_index, tuple(sorted(trace.origin_sites[value])))
        for slot_index, value in enumerate(extractor.varying_values)
        if isinstance(value, IrNode) and value in trace.origin_sites
    )
    flags = StateFlags(
        state.is_divergent or is_split,
        state.has_started_stream,
        state.history_count,
        trace.builder.has_singular_gaussians,
    )
    shape = StateShape(variables, graph, global_shapes, frames, result, flags, tape_address, origin_sites)
    return shape, extractor


def instantiate_shape(trace: Trace, shape: StateShape) -> ProgramState:
    """Return the state that `shape` describes. Load its graph, origin sites and decisions into `trace`."""
    instantiator = ValueInstantiator(trace.builder, shape.variables)
    instantiator.instantiate_graph(shape.graph, trace.graph)
    state = ProgramState()
    state.globals = {key: instantiator.instantiate_value(value) for key, value in shape.globals}
    for function_key, folded_frame_count, path_shapes in shape.frames:
        frame = CallFrame(trace.bytecode.get_function(function_key), [])
        frame.folded_frame_count = folded_frame_count
        for pc, mask, has_particles, register_shapes in path_shapes:
            registers = frame.make_registers(
                (index, instantiator.instantiate_value(value)) for index, value in register_shapes
            )
            path = MaskedPath(pc, instantiator.instantiate_scalar(mask), registers)
            if has_particles is not None:
                path.has_particles = instantiator.instantiate_number(has_particles)
            frame.paths.append(path)
        state.frames.append(frame)
    state.result = instantiator.instantiate_value(shape.result)
    state.is_divergent, state.has_started_stream, state.history_count, is_singular = shape.flags
    trace.builder.has_singular_gaussians = is_singular
    if shape.tape_address is not None:
        state.tape_address = instantiator.instantiate_number(shape.tape_address)
    for slot_index, sites in shape.origin_sites:
        for is_boolean in (True, False):
            trace.origin_sites[trace.builder.read_slot(slot_index, False, is_boolean)] = frozenset(sites)
    trace.pending_decisions = list(shape.decisions)
    return state
