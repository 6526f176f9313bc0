"""Estimates the memory of particles, and rejects a count that will not fit before it is allocated."""

lazy import proclimits
lazy import psutil

from planppl.diagnostics import Error, make_error

MAX_UNCHECKED_BYTES = 1 << 27  # any process is assumed to have this much, which avoids querying the system
BASE_PARTICLE_BYTES = 72  # for each particle, apart from its slots
VARYING_SLOT_BYTES = 32  # for each particle: a slot is double-buffered, and summaries make a copy
PRUNED_RECORDS_PER_PARTICLE = 12  # the tape records that remain when resampling lets lineages coalesce


def estimate_particle_bytes(varying_slot_count: int) -> int:
    """Return the bytes that one particle with `varying_slot_count` slots takes, without its tape records."""
    return BASE_PARTICLE_BYTES + VARYING_SLOT_BYTES * varying_slot_count


def get_available_bytes() -> int:
    """Return the bytes that this process can still allocate, given its machine, container and `ulimit -v`."""
    limits = [psutil.virtual_memory().available]
    if container_budget := proclimits.get_memory_budget():
        limits.append(container_budget.available)
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        address_space_limit = process.rlimit(psutil.RLIMIT_AS)[0]
        if address_space_limit >= 0:
            limits.append(address_space_limit - process.memory_info().vms)
    return max(int(min(limits)), 0)


def require_available_memory(
    count: int, item_bytes: float, item_noun: str = "particles", allocated_bytes: int = 0
) -> None:
    """Raise `too-large` unless `count` items of `item_bytes` each fit in memory.

    `allocated_bytes` of that total are already allocated. The message calls the items `item_noun`.
    """
    required_bytes = count * int(item_bytes)
    if required_bytes <= MAX_UNCHECKED_BYTES:
        return
    available_bytes = get_available_bytes() + allocated_bytes
    if required_bytes > available_bytes:
        # Round the requirement up and the supply down, so that they never print as equal.
        required_gigabytes = -(-required_bytes // 10**8) / 10
        available_gigabytes = available_bytes // 10**8 / 10
        message = (
            f"{count:,} {item_noun} need about {required_gigabytes:,.1f} GB of memory, and "
            f"{available_gigabytes:,.1f} GB is available: use at most {available_bytes // int(item_bytes):,}"
        )
        raise make_error("too-large", message)


def make_out_of_memory_error(particle_count: int) -> Error:
    """Return the error for a `MemoryError` in a run with `particle_count` particles."""
    message = f"{particle_count:,} particles need more memory than this process may use: use fewer"
    return make_error("too-large", message)
