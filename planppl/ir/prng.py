"""Counter-based random numbers: a pure function of the seed, the draw, the loop iteration and the particle.

The generator is SplitMix64 (Steele, Lea and Flood, 2014), which passes BigCrush. The seed's stream yields a
key for each draw, and that key's stream yields 64 bits for each particle. `codegen.llvm.instructions` emits
the same generator.
"""

import math

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]

GOLDEN_GAMMA = 0x9E3779B97F4A7C15
MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # (shift, multiplier)
FINAL_MIX_SHIFT = 31
UINT64_MASK = 2**64 - 1
LOOP_ITERATION_STRIDE = (GOLDEN_GAMMA << 32) & UINT64_MASK
# In particles. The two halves of a group take the cosine and the sine of the same Box-Muller pairs.
BOX_MULLER_GROUP_SIZE = 16


def mix_bits(bits: int) -> int:
    """Return the SplitMix64 finalizer of the low 64 bits of `bits`."""
    bits &= UINT64_MASK
    for shift, multiplier in MIX_ROUNDS:
        bits = (bits ^ bits >> shift) * multiplier & UINT64_MASK
    return bits ^ bits >> FINAL_MIX_SHIFT


def derive_stream_key(seed: int) -> int:
    """Return the 64-bit stream key of `seed`. Distinct seeds of any size yield unrelated streams."""
    key = mix_bits(seed + GOLDEN_GAMMA)
    while (seed := seed >> 64) > 0:
        key = mix_bits(key + seed + GOLDEN_GAMMA)
    return key


def derive_draw_key(stream_key: int, draw_counter: int) -> int:
    """Return the 64-bit key of draw number `draw_counter` in the stream `stream_key`."""
    return mix_bits(stream_key + draw_counter * GOLDEN_GAMMA)


def generate_scalar_uniform(stream_key: int, draw_counter: int) -> float:
    """Return draw number `draw_counter` of the stream `stream_key` as one float in (0, 1)."""
    return ((derive_draw_key(stream_key, draw_counter) >> 12) + 0.5) * 2.0**-52


def generate_uniforms(draw_key: int, start: int, stop: int, iteration: int = 0) -> FloatArray:
    """Return a draw from (0, 1) for each particle in `range(start, stop)`, in loop iteration `iteration`."""
    bits = np.arange(start, stop, dtype=np.uint64)
    bits *= np.uint64(GOLDEN_GAMMA)
    bits += np.uint64((draw_key + iteration * LOOP_ITERATION_STRIDE) & UINT64_MASK)
    for shift, multiplier in MIX_ROUNDS:
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(multiplier)
    bits ^= bits >> np.uint64(FINAL_MIX_SHIFT)
    return ((bits >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52


def generate_normals(draw_key: int, start: int, stop: int, iteration: int = 0) -> FloatArray:
    """Return a standard normal draw for each particle in `range(start, stop)`, in iteration `iteration`.

    `start` must be a multiple of `BOX_MULLER_GROUP_SIZE`.
    """
    padded_stop = stop + -stop % BOX_MULLER_GROUP_SIZE
    uniforms = generate_uniforms(draw_key, start, padded_stop, iteration)
    pairs = uniforms.reshape(-1, 2, BOX_MULLER_GROUP_SIZE // 2)
    radius = np.sqrt(-2.0 * np.log(pairs[:, 0]))
    angle = 2.0 * math.pi * (pairs[:, 1] - 0.5)
    pairs[:, 0] = radius * np.cos(angle)
    pairs[:, 1] = radius * np.sin(angle)
    return pairs.reshape(-1)[: stop - start]
