"""Tracks which varying slots hold static parameters, so that their degeneracy can be measured.

A *static* site is sampled before the program's state starts to vary with time, and never again. A *static
slot* is a varying slot that depends on samples of static sites alone. A forward dataflow analysis over the
graph of shapes finds them. Particles that are equal in a few such slots, the *ancestor key*, are copies of
one sample, which is what `degeneracy.compute_distinct_ess` needs to know.

Two independent samples of a discrete parameter may be equal. So a shape with only discrete static parameters
gets an extra slot, the *ancestor tag*: the index of the particle that sampled them.
"""

from collections.abc import Mapping, Sequence, Set
from functools import cache
from typing import NamedTuple

from planppl.ir.dataflow import IrNode, IrValue, is_boolean, sort_topologically
from planppl.ir.operations import Opcode
from planppl.tracer.core.state_shapes import StateShape
from planppl.tracer.core.transitions import BatchShape, Transition
from planppl.tracer.primitives.guided_sampling import ConcreteTrace

type StaticSlotSites = dict[int, frozenset[int]]  # for each static slot, the sites that it depends on

MAX_ANCESTOR_KEY_SLOTS = 3  # at least one should differ between any two samples; more make the sort slower

# Their values differ between copies of one particle.
_PER_PARTICLE_SOURCES = frozenset(
    {Opcode.RANDOM_UNIFORM, Opcode.RANDOM_NORMAL, Opcode.PARTICLE_INDEX, Opcode.RECORD_ADDRESS}
)


class SlotDependencies(NamedTuple):
    """The input slots of a step, and the static sites sampled in it, that a value is computed from."""

    varying_slots: frozenset[int] = frozenset()
    sites: frozenset[int] = frozenset()


class AncestorKeySlots(NamedTuple):
    """The slots that distinguish copies of one sample of the static parameters from other samples."""

    varying_slots: Sequence[int] = ()
    sites: frozenset[int] = frozenset()  # of the static parameters
    has_ancestor_tag: bool = False  # whether the last of `varying_slots` is the ancestor tag


class SavedProvenance(NamedTuple):
    """The part of a `ProvenanceTracker` that a run needs to resume from one shape."""

    static_sites: Set[int]
    time_varying_sites: Set[int]
    discrete_sites: Set[int]
    taped_sites: Set[int]
    is_time_varying: bool  # of the shape
    static_slots: StaticSlotSites
    boolean_slots: Set[int]
    tag_slot: int | None


class _Edge(NamedTuple):
    """A traced step, as an edge of the graph of shapes."""

    target: BatchShape
    dependencies: Mapping[int, SlotDependencies]  # for each output slot that may be static


class ProvenanceTracker:
    """The facts about each site and each shape that follow from the steps traced so far."""

    def __init__(self) -> None:
        self.static_sites: set[int] = set()
        self.time_varying_sites: set[int] = set()
        self.discrete_sites: set[int] = set()
        self.taped_sites: set[int] = set()  # the sites whose samples are recorded in a history
        # Shapes below have no decisions; see `_strip_decisions`.
        self._time_varying_shapes: set[BatchShape] = set()
        self._static_slots: dict[BatchShape, StaticSlotSites] = {}
        self._boolean_slots: dict[BatchShape, set[int]] = {}
        self._tag_slots: dict[BatchShape, int | None] = {}
        self._edges: dict[BatchShape, list[_Edge]] = {}

    def is_time_varying(self, shape: BatchShape) -> bool:
        """Return whether a site that is sampled from `shape` onward counts as time-varying."""
        return _strip_decisions(shape) in self._time_varying_shapes

    def record_transition(self, shape: BatchShape, transition: Transition) -> None:
        """Update the analysis with `transition`, a newly traced step from `shape`."""
        trace = transition.trace
        assert isinstance(trace, ConcreteTrace)
        source, target = _strip_decisions(shape), _strip_decisions(transition.target_shape)
        self.static_sites |= trace.static_sites
        self.time_varying_sites |= trace.time_varying_sites
        self.discrete_sites |= trace.discrete_sites
        for value in transition.tape_record:
            if isinstance(value, IrNode):
                self.taped_sites.update(trace.origin_sites.get(value, ()))
        if (
            trace.starts_time_varying
            or trace.time_varying_sites
            or trace.outputs
            or transition.boundary_kind == "checkpoint"
        ):
            self._time_varying_shapes.add(target)

        static_sites = self.static_sites - self.time_varying_sites
        if static_sites and (
            self._static_slots.get(source) or any(draw.sites <= static_sites for draw, _ in trace.draws)
        ):
            values = transition.varying_values
            self._boolean_slots[target] = {slot for slot, value in enumerate(values) if is_boolean(value)}
            dependencies = _find_slot_dependencies(trace, values, static_sites)
            self._edges.setdefault(source, []).append(_Edge(target, dependencies))
            self._propagate_static_slots(source)

    def add_ancestor_tag(self, shape: BatchShape, transition: Transition) -> Transition:
        """Return `transition`, a step from `shape`, with an ancestor tag if its target needs one.

        Whether a shape has a tag is decided when a step first reaches it.
        """
        source, target = _strip_decisions(shape), _strip_decisions(transition.target_shape)
        if target in self._tag_slots:
            needs_tag = self._tag_slots[target] is not None
        else:
            needs_tag = (
                transition.boundary_kind != "finished"
                and bool(self._collect_static_sites(target))
                and not self._find_continuous_slots(target)
            )
        if not needs_tag:
            self._tag_slots[target] = None
            return transition
        self._tag_slots[target] = len(transition.varying_values)
        builder = transition.trace.builder
        source_slot = self._tag_slots.get(source) if self._collect_static_sites(source) else None
        tag = builder.get_particle_index() if source_slot is None else builder.read_slot(source_slot, False)
        return transition._replace(varying_values=(*transition.varying_values, tag))

    def get_ancestor_key_slots(self, shape: BatchShape) -> AncestorKeySlots:
        """Return the ancestor key of `shape`, which is empty if no slot can identify a sample."""
        shape = _strip_decisions(shape)
        sites = self._collect_static_sites(shape)
        if (tag_slot := self._tag_slots.get(shape)) is not None:
            slots = [slot for slot, slot_sites in self._static_slots.get(shape, {}).items() if slot_sites]
            return AncestorKeySlots([*slots, tag_slot], sites, has_ancestor_tag=True)
        slots = self._find_continuous_slots(shape)
        return AncestorKeySlots(slots, sites) if slots else AncestorKeySlots()

    def export_state(self, shape: BatchShape) -> SavedProvenance:
        """Return what `import_state` needs to resume from `shape`."""
        shape = _strip_decisions(shape)
        return SavedProvenance(
            static_sites=self.static_sites,
            time_varying_sites=self.time_varying_sites,
            discrete_sites=self.discrete_sites,
            taped_sites=self.taped_sites,
            is_time_varying=shape in self._time_varying_shapes,
            static_slots=self._static_slots.get(shape, {}),
            boolean_slots=self._boolean_slots.get(shape, set()),
            tag_slot=self._tag_slots.get(shape),
        )

    def import_state(self, shape: BatchShape, saved: SavedProvenance) -> None:
        """Record `saved` as the provenance of `shape`."""
        shape = _strip_decisions(shape)
        self.static_sites.update(saved.static_sites)
        self.time_varying_sites.update(saved.time_varying_sites)
        self.discrete_sites.update(saved.discrete_sites)
        self.taped_sites.update(saved.taped_sites)
        if saved.is_time_varying:
            self._time_varying_shapes.add(shape)
        self._static_slots[shape] = saved.static_slots
        self._boolean_slots[shape] = set(saved.boolean_slots)
        self._tag_slots[shape] = saved.tag_slot

    def _propagate_static_slots(self, start: BatchShape) -> None:
        """Update the static slots of the shapes that are reachable from `start`, up to a fixed point.

        A slot is static only if it is static along every edge, and its sites are the union over the edges.
        """
        worklist = [start]
        while worklist:
            source = worklist.pop()
            source_slots = self._static_slots.get(source, {})
            for target, dependencies in self._edges.get(source, ()):
                old_slots = self._static_slots.get(target)
                new_slots = {}
                sites_by_inputs = {
                    input_slots: frozenset[int]().union(*map(source_slots.__getitem__, input_slots))
                    for input_slots in {item.varying_slots for item in dependencies.values()}
                    if input_slots <= source_slots.keys()
                }
                for slot, (input_slots, sites) in dependencies.items():
                    if input_slots in sites_by_inputs and (old_slots is None or slot in old_slots):
                        old_sites = old_slots[slot] if old_slots else ()
                        new_slots[slot] = sites.union(sites_by_inputs[input_slots], old_sites)
                if new_slots != old_slots:
                    self._static_slots[target] = new_slots
                    worklist.append(target)

    def _collect_static_sites(self, shape: BatchShape) -> frozenset[int]:
        """Return the sites that the static slots of `shape` depend on."""
        return frozenset[int]().union(*self._static_slots.get(shape, {}).values())

    def _find_continuous_slots(self, shape: BatchShape) -> list[int]:
        """Return a few static slots of `shape` that appear to be continuous, those with the fewest sites."""
        static_slots = self._static_slots.get(shape, {})
        boolean_slots = self._boolean_slots.get(shape, ())
        slots = [
            slot
            for slot, sites in static_slots.items()
            if sites - self.discrete_sites and slot not in boolean_slots
        ]
        return sorted(slots, key=lambda slot: len(static_slots[slot]))[:MAX_ANCESTOR_KEY_SLOTS]


def _strip_decisions(shape: BatchShape) -> BatchShape:
    """Return `shape` without the decisions of a split, which do not change its slots."""
    return shape.with_decisions() if isinstance(shape, StateShape) else shape


def _find_slot_dependencies(
    trace: ConcreteTrace, varying_values: Sequence[IrValue], static_sites: Set[int]
) -> dict[int, SlotDependencies]:
    """Return, by slot, the dependencies of the `varying_values` that sample no site but `static_sites`."""
    by_node: dict[IrNode, SlotDependencies] = {}  # a node that is absent cannot be static

    @cache  # a routine has many results, which each depend on as many slots
    def merge_dependencies(operands: frozenset[SlotDependencies]) -> SlotDependencies:
        slots = frozenset[int]().union(*(operand.varying_slots for operand in operands))
        return SlotDependencies(slots, frozenset[int]().union(*(operand.sites for operand in operands)))

    for node in sort_topologically(varying_values):
        if node.opcode == Opcode.SLOT and not node.is_uniform:
            by_node[node] = SlotDependencies(varying_slots=frozenset([node.index]))
        elif sites := trace.origin_sites.get(node):
            if sites <= static_sites:
                by_node[node] = SlotDependencies(sites=sites)
        elif node.opcode not in _PER_PARTICLE_SOURCES:
            operands = [arg for arg in node.args if isinstance(arg, IrNode) and not arg.is_uniform]
            if all(operand in by_node for operand in operands):
                by_node[node] = merge_dependencies(frozenset(map(by_node.__getitem__, operands)))
    by_slot = {}
    for slot, value in enumerate(varying_values):
        if not isinstance(value, IrNode):
            by_slot[slot] = SlotDependencies()
        elif value in by_node:
            by_slot[slot] = by_node[value]
    return by_slot
