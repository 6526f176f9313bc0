"""Emits mark-compact garbage collection of the tape. Links point backward, so one pass each way suffices.

The tape is divided into groups of 64 words. `bitmaps` has three words for each group: a bit for each live
record's address, a bit for each word that is kept, and the number of words kept before the group.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from planppl.codegen.abi import CACHE_LINE_WORDS
from planppl.codegen.llvm.builder import (
    BOOL,
    FLOAT64,
    INT64,
    LlvmValue,
    ModuleBuilder,
    StackVariable,
    call_intrinsic,
    maximum,
    minimum,
    select,
)
from planppl.codegen.llvm.control_flow import emit_for_loop, emit_if, emit_while_loop
from planppl.codegen.llvm.instructions import emit_prefetch

# In groups. It hides memory latency, since the hardware prefetcher cannot predict which groups are live.
PREFETCH_DISTANCE_GROUPS = 16
KEPT_WORDS, KEPT_BEFORE = 1, 2  # offsets in the three words of a group


def _count_zeros(intrinsic: str, bits: LlvmValue) -> LlvmValue:
    """Return the leading (`ctlz`) or trailing (`cttz`) zero count of the nonzero `bits`."""
    return bits.builder.emit_call(
        f"llvm.{intrinsic}.i64", INT64, bits, bits.builder.make_constant(True, BOOL)
    )


@contextmanager
def _emit_if_address(link: LlvmValue, limit: LlvmValue) -> Iterator[LlvmValue]:
    """Run the `with` block, on the float `link` as an integer, only if 1 <= `link` < `limit`."""
    with emit_if((link >= 1.0) & (link < limit.convert_to(FLOAT64))):
        yield link.convert_to(INT64)


def _prefetch_group(tape: LlvmValue, bitmaps: LlvmValue, group: LlvmValue) -> None:
    with emit_if(bitmaps[group * 3]):
        for offset in range(0, 64, CACHE_LINE_WORDS):
            emit_prefetch(tape + (group * 64 + offset), cache_level=1)


def _mark_record(bitmaps: LlvmValue, link: LlvmValue, limit: LlvmValue) -> None:
    """Mark the record at `link` as live, if `link` is an address below `limit`."""
    with _emit_if_address(link, limit) as address:
        bitmaps[(address >> 6) * 3] |= 1 << (address & 63)


def _forward_link(bitmaps: LlvmValue, link_pointer: LlvmValue, limit: LlvmValue) -> None:
    """Replace the link at `link_pointer` by its new address, if it is an address below `limit`."""
    with _emit_if_address(link_pointer[0], limit) as address:
        group = bitmaps + (address >> 6) * 3
        link_pointer.store(
            group[KEPT_BEFORE] + call_intrinsic("ctpop", group[KEPT_WORDS] & (1 << (address & 63)) - 1)
        )


def _mark_ancestors(tape: LlvmValue, bitmaps: LlvmValue, group_count: LlvmValue) -> None:
    """Mark the record that each live record links to, from the end of `tape` to its start."""
    with emit_for_loop(group_count) as i:
        group = group_count - 1 - i
        _prefetch_group(tape, bitmaps, maximum(group - PREFETCH_DISTANCE_GROUPS, 0))
        unvisited = tape.builder.allocate_variable(-1, INT64)
        with emit_while_loop(tape.builder, lambda: bitmaps[group * 3] & unvisited.value):
            bit = 63 - _count_zeros("ctlz", bitmaps[group * 3] & unvisited.value)
            unvisited.value = (1 << bit) - 1
            address = group * 64 + bit
            _mark_record(bitmaps, tape[address], address)


def _move_record(
    tape: LlvmValue,
    bitmaps: LlvmValue,
    start: LlvmValue,
    stop: LlvmValue,
    used_words: LlvmValue,
    kept_count: StackVariable,
) -> None:
    """Move `tape[start:stop]` down to `kept_count`, and update `kept_count` and `bitmaps`."""
    builder = tape.builder
    word = StackVariable(start)
    target = kept_count.value
    with emit_while_loop(builder, lambda: word.value < stop):
        group, bit = bitmaps + (word.value >> 6) * 3, word.value & 63
        count = minimum(stop - word.value, 64 - bit)
        group[KEPT_BEFORE] = select(group[KEPT_WORDS].eq(0), kept_count.value, group[KEPT_BEFORE])
        group[KEPT_WORDS] |= (builder.make_constant(-1, INT64) >> 64 - count) << bit
        kept_count.value += count
        word.value += count
    # A vector copy overruns the record, so it needs slack at both the target and the source.
    has_slack = (target + CACHE_LINE_WORDS <= start) & (stop + CACHE_LINE_WORDS <= used_words)
    with emit_if(has_slack), emit_for_loop(stop - start, CACHE_LINE_WORDS) as i:
        tape[target + i] = (tape + (start + i)).load(CACHE_LINE_WORDS)
    with emit_if(~has_slack & target.ne(start)), emit_for_loop(stop - start) as i:
        tape[target + i] = tape[start + i]


def emit_module(module: ModuleBuilder) -> None:
    """Define `compact_tape(tape, used_words, roots, log_weights, particle_count, bitmaps)`.

    It keeps the records that live particles reach from `roots`, updates `roots`, and returns the number of
    words kept. `bitmaps` must be zeroed, and cover `used_words // 64 + 1` groups.
    """
    builder = module.define_function("compact_tape", "*double", INT64, "*double", "*double", INT64, "*i64")
    tape, used_words, roots, log_weights, particle_count, bitmaps = builder.parameters
    with emit_for_loop(particle_count) as i:
        roots[i] = select(log_weights[i] > -math.inf, roots[i], -1.0)
        _mark_record(bitmaps, roots[i], used_words)
    group_count = (used_words >> 6) + 1
    _mark_ancestors(tape, bitmaps, group_count)

    kept_count = builder.allocate_variable(0, INT64)
    record_end = builder.allocate_variable(0, INT64)
    with emit_for_loop(group_count) as group:
        _prefetch_group(tape, bitmaps, minimum(group + PREFETCH_DISTANCE_GROUPS, group_count - 1))
        pending = StackVariable(bitmaps[group * 3])
        with emit_while_loop(builder, lambda: pending.value):
            address = group * 64 + _count_zeros("cttz", pending.value)
            pending.value &= pending.value - 1
            length = tape[address - 1]
            is_valid = (address > record_end.value) & (length >= 1.0)
            is_valid &= length <= (used_words - address).convert_to(FLOAT64)
            with emit_if(is_valid):
                record_end.value = address + length.convert_to(INT64)
                _move_record(tape, bitmaps, address - 1, record_end.value, used_words, kept_count)
                _forward_link(bitmaps, tape + (kept_count.value - length.convert_to(INT64)), address)
    with emit_for_loop(particle_count) as i:
        _forward_link(bitmaps, roots + i, used_words)
    builder.emit_return(kept_count.value)
