"""The native libraries of the runtime. Their emitters are imported only on a cache miss."""

from functools import cache
from typing import NamedTuple

from planppl.codegen.llvm.jit import JitLibrary, LibrarySpec
lazy from planppl.codegen.cpu import driver, fused_loop, kernel, sweep, tape_compaction


class StepSymbols(NamedTuple):
    """Name the three functions that a `StepDescriptor` points to."""

    guard: str
    prologue: str
    kernel: str


VM_SYMBOLS = StepSymbols("interpret_guard", "interpret_prologue", "interpret_kernel")
KERNEL_SYMBOLS = StepSymbols("evaluate_guard", "run_prologue", "run_kernel")

# The first two run as fast with a few passes as with the full pipeline, and every first run waits for them.
DRIVER = LibrarySpec(
    "driver",
    lambda: driver.emit_module,
    ("advance_batch", "run_worker", "fill_uniforms", "fill_normals", *VM_SYMBOLS),
    use_full_pipeline=False,
)
KERNEL = LibrarySpec("kernel", lambda: kernel.emit_module, KERNEL_SYMBOLS, use_full_pipeline=False)
FUSED_LOOP = LibrarySpec("fused_loop", lambda: fused_loop.emit_module, ("run_fused_loop",))
SWEEP_VM = LibrarySpec(
    "sweep_vm", lambda: sweep.emit_interpreter, ("run_sweep", "interpret_segment"), use_full_pipeline=False
)
SWEEP_KERNEL = LibrarySpec(
    "sweep_kernel", lambda: sweep.emit_kernel, ("run_segment",), use_full_pipeline=False
)
TAPE_COMPACTION = LibrarySpec("tape_compaction", lambda: tape_compaction.emit_module, ("compact_tape",))


@cache
def load_core_library() -> JitLibrary:
    """Return the library of the driver and the vector VM. Worker threads run in it, so it stays loaded."""
    return DRIVER.load_library()
