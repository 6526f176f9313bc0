"""Evaluates the dataflow graph: uniform nodes as Python floats, varying ones as NumPy arrays in chunks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import nan
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from scipy.special import gammaln

from planppl.ir import prng
from planppl.ir.dataflow import IrNode, IrValue, sort_topologically
from planppl.ir.operations import OPCODE_TABLE, Opcode
from planppl.ir.prng import FloatArray

type TableLookup = Callable[[str], FloatArray]
# Takes a draw's node, the loop iteration and a slice of the particles. Returns the value in each of those.
type DrawSource = Callable[[IrNode, int, slice], FloatArray]
# A float or a Boolean, an array of either, or the results of a call or a loop. The node determines which,
# and NumPy dispatches on it at run time.
type NodeValue = Any
type NodeArray = NDArray[Any]  # one float64 or Boolean per particle

# In particles. Larger chunks amortize the Python overhead per node; smaller ones fit in the CPU caches.
EVALUATION_CHUNK_SIZE = 8192
# A particle that is still in a loop after this many iterations leaves with its current state.
MAX_LOOP_ITERATIONS = 10_000
# In elements. Up to this size, `math.lgamma` is fast enough to avoid the import of SciPy.
MAX_SCALAR_LGAMMA_SIZE = 2048


def _lgamma(x: FloatArray) -> FloatArray:
    if x.size > MAX_SCALAR_LGAMMA_SIZE:
        return np.asarray(gammaln(x))
    return np.array(list(map(OPCODE_TABLE[Opcode.LGAMMA].fold_constants, x.tolist())))


NUMPY_FUNCTIONS: Mapping[Opcode, Callable[..., NodeValue]] = frozendict(
    {
        Opcode.ADD: np.add,
        Opcode.SUB: np.subtract,
        Opcode.MUL: np.multiply,
        Opcode.DIV: np.divide,
        Opcode.MOD: np.mod,
        Opcode.POW: np.power,
        Opcode.NEG: np.negative,
        Opcode.ABS: np.abs,
        Opcode.MIN: lambda a, b: np.where(a < b, a, b),
        Opcode.MAX: lambda a, b: np.where(a > b, a, b),
        Opcode.FLOOR: np.floor,
        Opcode.SQRT: np.sqrt,
        Opcode.EXP: np.exp,
        Opcode.LOG: np.log,
        Opcode.LOG1P: np.log1p,
        Opcode.LGAMMA: _lgamma,
        Opcode.SIN: np.sin,
        Opcode.COS: np.cos,
        Opcode.TAN: np.tan,
        Opcode.TANH: np.tanh,
        Opcode.ATAN2: np.arctan2,
        Opcode.LT: np.less,
        Opcode.LE: np.less_equal,
        Opcode.EQ: np.equal,
        Opcode.AND: np.logical_and,
        Opcode.OR: np.logical_or,
        Opcode.NOT: np.logical_not,
        Opcode.SELECT: np.where,
    }
)
_RANDOM_GENERATORS = frozendict(
    {Opcode.RANDOM_UNIFORM: prng.generate_uniforms, Opcode.RANDOM_NORMAL: prng.generate_normals}
)


@dataclass
class EvaluationContext:
    """Hold the inputs of one evaluation, and memoize the values of its uniform nodes."""

    particle_count: int
    uniform_slots: Sequence[float]
    varying_slots: Sequence[FloatArray]
    lookup_table: TableLookup
    stream_key: int = 0
    draw_counter: int = 0
    alive_mask: NDArray[np.bool_] | None = None  # None if all particles are alive
    record_address: int = 0  # of the step's first record
    record_stride: int = 0  # in words, between the records of consecutive particles
    draw_source: DrawSource | None = None  # replaces the random number generator
    uniform_values: dict[IrNode, NodeValue] = field(default_factory=dict)


def find_loop_variant_nodes(nodes: Iterable[IrNode]) -> dict[IrNode, int]:
    """Return the loop id of each of the topologically sorted `nodes` that changes between iterations."""
    loop_ids: dict[IrNode, int] = {}
    for node in nodes:
        opcode = node.opcode
        if opcode is Opcode.LOOP_VARIABLE:
            loop_ids[node] = node.loop_variable[0]
        elif opcode is Opcode.LOOP_ITERATION:
            loop_ids[node] = node.index
        elif loop_ids and opcode is not Opcode.LOOP:
            for arg in node.args:
                if arg in loop_ids:
                    loop_ids[node] = loop_ids[arg]
    return loop_ids


def group_loop_bodies(loop_ids: Mapping[IrNode, int]) -> dict[int, list[IrNode]]:
    """Return the nodes of each loop, given the result `loop_ids` of `find_loop_variant_nodes`."""
    bodies: dict[int, list[IrNode]] = {}
    for node, loop_id in loop_ids.items():
        bodies.setdefault(loop_id, []).append(node)
    return bodies


def evaluate_uniform_nodes(nodes: Iterable[IrNode], context: EvaluationContext) -> None:
    """Add the values of the topologically sorted uniform `nodes` to `context.uniform_values`."""
    values = context.uniform_values
    for node in nodes:
        if node in values:
            continue
        opcode = node.opcode
        args: list[NodeValue] = [values[arg] if type(arg) is IrNode else arg for arg in node.args]
        if opcode is Opcode.SLOT:
            value = context.uniform_slots[node.index]
            values[node] = bool(value) if node.is_boolean else float(value)
        elif opcode is Opcode.LOAD:
            table = context.lookup_table(node.table_name)
            values[node] = table.item(int(args[0])) if 0 <= args[0] < len(table) else nan
        elif opcode is Opcode.RECORD_ADDRESS:
            values[node] = float(context.record_address)
        elif opcode is Opcode.CALL:
            values[node] = node.routine(np.array(args)[:, None])[:, 0].tolist()
        elif opcode is Opcode.RESULT:
            values[node] = args[0][node.index]
        else:
            value = OPCODE_TABLE[opcode].fold_constants(*args)
            values[node] = value if node.is_boolean else float(value)


class EvaluationSchedule:
    """Order the nodes that `outputs` depend on, and free each intermediate array after its last use."""

    def __init__(self, outputs: Sequence[IrValue]) -> None:
        self.outputs = outputs
        nodes = sort_topologically(outputs)
        self.uniform_nodes = [node for node in nodes if node.is_uniform]
        loop_ids = find_loop_variant_nodes(nodes)
        self.loop_bodies = group_loop_bodies(loop_ids)
        # Each varying node outside a loop body, with the nodes whose last use it is.
        self.varying_schedule: list[tuple[IrNode, set[IrNode]]] = []
        live_nodes = {output for output in outputs if isinstance(output, IrNode)}
        for node in reversed(nodes):
            if node.is_uniform or node in loop_ids:
                continue
            users = [node, *self.loop_bodies.get(node.index, ())] if node.opcode is Opcode.LOOP else [node]
            operands = {arg for user in users for arg in user.args if isinstance(arg, IrNode)}
            last_uses = {arg for arg in operands if not arg.is_uniform and arg not in live_nodes}
            live_nodes |= last_uses
            self.varying_schedule.append((node, last_uses))
        self.varying_schedule.reverse()

    def evaluate_outputs(self, context: EvaluationContext) -> list[NodeValue]:
        """Return a new array for each varying output in `context`, and a float or a Boolean for any other."""
        evaluate_uniform_nodes(self.uniform_nodes, context)
        particle_count = context.particle_count
        varying_outputs = [node for node in self.outputs if isinstance(node, IrNode) and not node.is_uniform]
        arrays = {
            node: np.empty(particle_count, bool if node.is_boolean else float)
            for node in dict.fromkeys(varying_outputs)
        }
        if arrays:
            with np.errstate(all="ignore"):
                for start in range(0, particle_count, EVALUATION_CHUNK_SIZE):
                    particles = slice(start, min(start + EVALUATION_CHUNK_SIZE, particle_count))
                    values = _ChunkEvaluator(self, context, particles).evaluate_schedule()
                    for node, array in arrays.items():
                        array[particles] = values[node]
        return [
            (context.uniform_values if output.is_uniform else arrays)[output]
            if isinstance(output, IrNode)
            else output
            for output in self.outputs
        ]


class _ChunkEvaluator:
    """Evaluate the varying nodes of `schedule` for the slice `particles` of the batch."""

    def __init__(self, schedule: EvaluationSchedule, context: EvaluationContext, particles: slice) -> None:
        self.schedule = schedule
        self.context = context
        self.particles = particles
        self.values = dict(context.uniform_values)

    def evaluate_schedule(self) -> dict[IrNode, NodeValue]:
        """Return the values of the nodes that are live at the end of the schedule."""
        values = self.values
        for node, last_uses in self.schedule.varying_schedule:
            values[node] = self._run_loop(node) if node.opcode is Opcode.LOOP else self._evaluate_node(node)
            for dead_node in last_uses:
                values.pop(dead_node, None)
        return values

    def _get_values(self, args: Sequence[IrValue]) -> list[NodeValue]:
        return [self.values[arg] if type(arg) is IrNode else arg for arg in args]

    def _evaluate_node(self, node: IrNode) -> NodeValue:
        args = self._get_values(node.args)
        if function := NUMPY_FUNCTIONS.get(node.opcode):
            return function(*args)
        context, start, stop = self.context, self.particles.start, self.particles.stop
        match node.opcode:
            case Opcode.SLOT:
                slot = context.varying_slots[node.index][self.particles]
                return slot != 0 if node.is_boolean else slot
            case Opcode.LOAD:
                table = context.lookup_table(node.table_name)
                is_in_range = (args[0] >= 0) & (args[0] < len(table))
                entries = np.full(len(is_in_range), nan)
                entries[is_in_range] = table[args[0][is_in_range].astype(np.intp)]
                return entries
            case Opcode.PARTICLE_INDEX:
                return np.arange(start, stop, dtype=float)
            case Opcode.RECORD_ADDRESS:
                return context.record_address + context.record_stride * np.arange(start, stop, dtype=float)
            case Opcode.CALL:
                return node.routine(np.array(np.broadcast_arrays(*args)))
            case Opcode.RESULT:
                return args[0][node.index]
        if context.draw_source:
            return context.draw_source(node, args[0] if args else 0, self.particles)
        draw_key = prng.derive_draw_key(context.stream_key, context.draw_counter + node.index)
        return _RANDOM_GENERATORS[node.opcode](draw_key, start, stop, *args)

    def _run_loop(self, loop: IrNode) -> list[FloatArray]:
        """Return the final state of `loop`.

        A particle leaves when its condition is false or its state has a NaN; a dead one after one iteration.
        """
        variable_count = len(loop.args) // 2
        particle_count = self.particles.stop - self.particles.start
        initial_state = self._get_values(loop.args[:variable_count])
        state = [np.broadcast_to(value, particle_count) for value in initial_state]
        is_active = np.ones(particle_count, bool)
        for iteration in range(MAX_LOOP_ITERATIONS):
            for node in self.schedule.loop_bodies.get(loop.index, ()):
                if node.opcode is Opcode.LOOP_VARIABLE:
                    self.values[node] = state[node.loop_variable[1]]
                elif node.opcode is Opcode.LOOP_ITERATION:
                    self.values[node] = iteration
                else:
                    self.values[node] = self._evaluate_node(node)
            *next_state, should_continue = self._get_values(loop.args[variable_count:])
            state = [np.where(is_active, new, old) for new, old in zip(next_state, state, strict=True)]
            is_active &= should_continue
            for variable in state:
                is_active &= variable == variable  # false for NaN
            if self.context.alive_mask is not None:
                is_active &= self.context.alive_mask[self.particles]
            if not is_active.any():
                break
        return state


def evaluate_ir_values(
    values: Sequence[IrValue],
    particle_count: int,
    seed: int = 0,
    varying_slots: Iterable[ArrayLike] = (),
    uniform_slots: Sequence[float] = (),
    tables: TableLookup | Mapping[str, FloatArray] | None = None,
) -> list[NodeArray]:
    """Return each of `values` as a float or Boolean array of shape (`particle_count`,)."""
    context = EvaluationContext(
        particle_count,
        uniform_slots,
        [np.asarray(slot, float) for slot in varying_slots],
        tables if callable(tables) else (tables or {}).__getitem__,
        prng.derive_stream_key(seed),
    )
    return [
        broadcast(value, particle_count) for value in EvaluationSchedule(values).evaluate_outputs(context)
    ]


def broadcast(value: float | NodeArray, particle_count: int) -> NodeArray:
    """Return `value` itself if it is an array, else an array of `particle_count` copies of it."""
    if isinstance(value, np.ndarray):
        return value
    return np.full(particle_count, value, bool if isinstance(value, bool) else float)
