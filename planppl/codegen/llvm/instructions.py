"""Emits the computation of each linear IR instruction, for both the vector VM and compiled steps."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from planppl.codegen.abi import VECTOR_WIDTH
from planppl.codegen.llvm import vector_math
from planppl.codegen.llvm.builder import (
    FLOAT64,
    INT32,
    INT64,
    VOID,
    LlvmValue,
    Operand,
    call_intrinsic,
    fma,
    maximum,
    minimum,
    select,
)
from planppl.codegen.llvm.control_flow import emit_for_loop, emit_if, native_function
from planppl.ir import prng
from planppl.ir.operations import Opcode

type Emitter = Callable[..., LlvmValue]


def _wrap_boolean_emitter(emit: Emitter) -> Emitter:
    """Return `emit` with its operands converted to Booleans."""
    return lambda *args: emit(*(arg.as_condition() for arg in args))


def _wrap_float_emitter(emit: Emitter) -> Emitter:
    """Return `emit` with its operands converted to floats."""
    return lambda *args: emit(*(arg.convert_to(FLOAT64) for arg in args))


def _wrap_libm_emitter(name: str, emit_vector: Emitter) -> Emitter:
    """Return an emitter that calls libm's `name` on scalars, as Python does, and `emit_vector` on vectors."""
    return _wrap_float_emitter(
        lambda *args: vector_math.call_libm(name, *args) if args[0].width == 1 else emit_vector(*args)
    )


def _emit_select(condition: LlvmValue, if_true: LlvmValue, if_false: LlvmValue) -> LlvmValue:
    return select(condition.as_condition(), if_true.convert_to(FLOAT64), if_false.convert_to(FLOAT64))


ARITHMETIC_EMITTERS: Mapping[Opcode, Emitter] = frozendict(
    {
        Opcode.ADD: _wrap_float_emitter(operator.add),
        Opcode.SUB: _wrap_float_emitter(operator.sub),
        Opcode.MUL: _wrap_float_emitter(operator.mul),
        Opcode.DIV: _wrap_float_emitter(operator.truediv),
        Opcode.MOD: _wrap_float_emitter(vector_math.modulo),
        Opcode.POW: _wrap_float_emitter(vector_math.power),
        Opcode.NEG: _wrap_float_emitter(operator.neg),
        Opcode.ABS: _wrap_float_emitter(operator.abs),
        Opcode.MIN: _wrap_float_emitter(minimum),
        Opcode.MAX: _wrap_float_emitter(maximum),
        Opcode.FLOOR: _wrap_float_emitter(partial(call_intrinsic, "floor")),
        Opcode.SQRT: _wrap_float_emitter(partial(call_intrinsic, "sqrt")),
        Opcode.EXP: _wrap_libm_emitter("exp", vector_math.exp),
        Opcode.LOG: _wrap_libm_emitter("log", vector_math.log),
        Opcode.LOG1P: _wrap_libm_emitter("log1p", vector_math.log1p),
        Opcode.LGAMMA: _wrap_libm_emitter("lgamma", vector_math.lgamma),
        Opcode.SIN: _wrap_libm_emitter("sin", vector_math.sin),
        Opcode.COS: _wrap_libm_emitter("cos", vector_math.cos),
        Opcode.TAN: _wrap_libm_emitter("tan", vector_math.tan),
        Opcode.TANH: _wrap_libm_emitter("tanh", vector_math.tanh),
        Opcode.ATAN2: _wrap_libm_emitter("atan2", vector_math.atan2),
        Opcode.LT: _wrap_float_emitter(operator.lt),
        Opcode.LE: _wrap_float_emitter(operator.le),
        Opcode.EQ: _wrap_float_emitter(LlvmValue.eq),
        Opcode.AND: _wrap_boolean_emitter(operator.and_),
        Opcode.OR: _wrap_boolean_emitter(operator.or_),
        Opcode.NOT: _wrap_boolean_emitter(operator.invert),
        Opcode.SELECT: _emit_select,
        Opcode.FMA: _wrap_float_emitter(fma),
        Opcode.BOUNDED_EXP: _wrap_float_emitter(vector_math.bounded_exp),
        Opcode.BOUNDED_LOG: _wrap_float_emitter(vector_math.bounded_log),
    }
)


@native_function(inline=True)
def emit_table_load(entries: LlvmValue, length: LlvmValue, index: LlvmValue) -> LlvmValue:
    """Return `entries[index]`, or NaN unless 0 <= `index` < `length`. Entry 0 must always be readable."""
    is_in_range = (index >= 0.0) & (index < length.convert_to(FLOAT64))
    if index.width == 1 and index.builder.module.has_avx512:  # selects would become slow masked moves
        with emit_if(~is_in_range, is_unlikely=True):
            index.builder.emit_return(index.coerce_operand(math.nan))
        return entries[index.convert_to(INT64)]
    safe_index = select(is_in_range, index, 0.0).convert_to(INT64)
    return select(is_in_range, emit_gather(entries, safe_index), math.nan)


def emit_routine_call(table: LlvmValue, cells: LlvmValue, stride: Operand, count: Operand) -> None:
    """Call the routine that owns `table`, with the arguments that `Routine.table` describes."""
    builder = table.builder
    _, stride, count = builder.unify_operands(builder.make_constant(0, INT64), stride, count)
    builder.emit_call(table.convert_to("**i64")[0], VOID, table, cells, stride, count)


def emit_gather(entries: LlvmValue, indices: LlvmValue) -> LlvmValue:
    """Return the vector `entries[indices]`, loaded one lane at a time."""
    result = entries.builder.make_constant(0.0, FLOAT64, indices.width)
    for lane in range(indices.width):
        result = result.insert_lane(lane, entries[indices.extract_lane(lane)])
    return result


def emit_permute(vector: LlvmValue, indices: LlvmValue) -> LlvmValue:
    """Return `vector[indices % VECTOR_WIDTH]`, in a form that LLVM turns into permutes on AVX-512."""
    half = VECTOR_WIDTH // 2
    if not vector.builder.module.has_avx512:
        entries = vector.builder.allocate_array(FLOAT64, VECTOR_WIDTH)
        entries.store(vector)
        return emit_gather(entries, indices & VECTOR_WIDTH - 1)
    if indices.width > half:
        low, high = (emit_permute(vector, indices.shuffle_lanes(range(i, i + half))) for i in (0, half))
        return low.shuffle_lanes(range(VECTOR_WIDTH), high)
    indices_in_half = indices & half - 1
    permuted_halves = []
    for first_lane in 0, half:
        source = permuted = vector.shuffle_lanes(range(first_lane, first_lane + half))
        for lane in range(half):
            permuted = permuted.insert_lane(lane, source.extract_lane(indices_in_half.extract_lane(lane)))
        permuted_halves.append(permuted)
    return select((indices & half).eq(0), *permuted_halves)


def emit_integer_indices(first_particle: LlvmValue) -> LlvmValue:
    """Return the `VECTOR_WIDTH` consecutive integers from `first_particle`."""
    return first_particle.builder.make_constant_vector(range(VECTOR_WIDTH), INT64) + first_particle


def emit_particle_indices(first_particle: LlvmValue, width: int = VECTOR_WIDTH) -> LlvmValue:
    """Return the `width` consecutive integers from `first_particle`, as floats."""
    lanes = first_particle.builder.make_constant_vector(range(width), FLOAT64)
    return lanes + first_particle.convert_to(FLOAT64)


def emit_record_address(state: LlvmValue) -> LlvmValue:
    """Return the address of the next record on the tape of the `DriverState` `state`, as a float."""
    return (state.tape.length + 1).convert_to(FLOAT64)


def emit_prefetch(address: LlvmValue, cache_level: int) -> None:
    """Prefetch the cache line at `address` into the data cache of `cache_level`, for reading."""
    is_write, locality, is_data = (address.builder.make_constant(n, INT32) for n in (0, 4 - cache_level, 1))
    address.builder.emit_call("llvm.prefetch.p0", VOID, address, is_write, locality, is_data)


# The functions below emit the generator of `ir.prng`.


def _mix_bits(bits: LlvmValue) -> LlvmValue:
    for shift, multiplier in prng.MIX_ROUNDS:
        bits = (bits ^ bits >> shift) * multiplier
    return bits ^ bits >> prng.FINAL_MIX_SHIFT


def _convert_to_open_unit_interval(bits: LlvmValue) -> LlvmValue:
    return (bits >> 12 | vector_math.EXPONENT_BIAS << 52).bitcast() - (1.0 - 2.0**-53)


def emit_draw_key(state: LlvmValue, draw_index: Operand) -> LlvmValue:
    """Return the key of draw `draw_index`, counted from the draw counter of `state`."""
    return _mix_bits(state.stream_key + (state.draw_counter + draw_index) * prng.GOLDEN_GAMMA)


def emit_resampling_offset(state: LlvmValue) -> LlvmValue:
    """Return the draw from (0, 1) that the last checkpoint of `state` reserved for resampling."""
    return _convert_to_open_unit_interval(emit_draw_key(state, -1))


def emit_iteration_key(draw_key: LlvmValue, iteration: LlvmValue) -> LlvmValue:
    """Return `draw_key` advanced to the loop `iteration`, a float that is equal in all lanes."""
    return draw_key + iteration.extract_lane(0).convert_to(INT64) * prng.LOOP_ITERATION_STRIDE


def _generate_uniforms(draw_key: LlvmValue, first_particle: LlvmValue, lanes: Sequence[int]) -> LlvmValue:
    offsets = draw_key.builder.make_constant_vector([lane * prng.GOLDEN_GAMMA for lane in lanes], INT64)
    bits = _mix_bits(offsets + (draw_key + first_particle * prng.GOLDEN_GAMMA))
    return _convert_to_open_unit_interval(bits)


def emit_random_uniform(
    draw_key: LlvmValue, first_particle: LlvmValue, width: int = VECTOR_WIDTH
) -> LlvmValue:
    """Return a draw from (0, 1) for each of `width` particles from `first_particle`."""
    return _generate_uniforms(draw_key, first_particle, range(width))


def _compute_squared_radius(uniforms: LlvmValue) -> LlvmValue:
    return -2.0 * vector_math.unchecked_log(uniforms)


def _rotate_radius(squared_radius: LlvmValue, uniforms: LlvmValue) -> tuple[LlvmValue, LlvmValue]:
    return vector_math.polar_to_cartesian(call_intrinsic("sqrt", squared_radius), uniforms - 0.5)


def emit_random_normal(
    draw_key: LlvmValue, first_particle: LlvmValue, width: int = VECTOR_WIDTH
) -> LlvmValue:
    """Return a standard normal draw for each of `width` particles from `first_particle`, by Box-Muller."""
    half = prng.BOX_MULLER_GROUP_SIZE // 2
    radius_lanes = [lane for lane in range(width) if lane // half % 2 == 0]
    angle_lanes = [lane for lane in range(width) if lane // half % 2 == 1]
    radius_uniforms = _generate_uniforms(draw_key, first_particle, radius_lanes)
    angle_uniforms = _generate_uniforms(draw_key, first_particle, angle_lanes)
    x, y = _rotate_radius(_compute_squared_radius(radius_uniforms), angle_uniforms)
    lanes = radius_lanes + angle_lanes
    return x.shuffle_lanes([lanes.index(lane) for lane in range(width)], y)


def emit_uniform_fill(
    draw_key: LlvmValue, first_particle: LlvmValue, count: LlvmValue, target: LlvmValue
) -> None:
    """Fill `target` with a draw from (0, 1) for each of `count` particles from `first_particle`."""
    width = 2 * VECTOR_WIDTH  # a draw is one long dependency chain, so several are interleaved
    interleaved_count = count & -width
    with emit_for_loop(interleaved_count, width) as i:
        target[i] = emit_random_uniform(draw_key, first_particle + i, width)
    with emit_for_loop(count, VECTOR_WIDTH, interleaved_count) as i:
        target[i] = emit_random_uniform(draw_key, first_particle + i)


def emit_box_muller_transform(count: LlvmValue, target: LlvmValue) -> None:
    """Replace the `count` uniform draws in `target` by the normal draws of `emit_random_normal`.

    The CPU overlaps more iterations of two short loops than of one long loop.
    """
    half = prng.BOX_MULLER_GROUP_SIZE // 2
    with emit_for_loop(count, prng.BOX_MULLER_GROUP_SIZE) as i:
        target[i] = _compute_squared_radius((target + i).load(half))
    with emit_for_loop(count, prng.BOX_MULLER_GROUP_SIZE) as i:
        target[i], target[i + half] = _rotate_radius(
            (target + i).load(half), (target + (i + half)).load(half)
        )


RANDOM_EMITTERS: Mapping[Opcode, Emitter] = frozendict(
    {Opcode.RANDOM_UNIFORM: emit_random_uniform, Opcode.RANDOM_NORMAL: emit_random_normal}
)
