"""The cache key covers every emitter source, a cache hit imports no emitter, and other CPUs are supported."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from planppl.codegen.cpu import libraries as cpu_libraries
from planppl.codegen.llvm import jit
from planppl.codegen.scheduling.lowering import lower_step
from planppl.routines import libraries as routine_libraries
from tests.runtime.state_machines import build_sampled_walk

LIBRARY_SPECS = [
    value
    for module in (cpu_libraries, routine_libraries)
    for name, value in vars(module).items()
    if name.isupper() and isinstance(value, jit.LibrarySpec)
]
ELF_MACHINE_AARCH64 = 183


def run_script(script, **environment):
    """Return the output lines of the Python `script`, run in a new process with extra `environment`."""
    return subprocess.check_output(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], env=os.environ | environment, text=True
    ).splitlines()


def test_library_names_are_unique():
    assert len({spec.name for spec in LIBRARY_SPECS}) == len(LIBRARY_SPECS) > 0


def test_digest_changes_with_every_module_that_emitters_import(tmp_path):
    emitter_modules = ", ".join(spec.get_emitter().__module__ for spec in LIBRARY_SPECS)
    imported_files = run_script(f"""
import sys, planppl
preloaded = set(sys.modules)
import {emitter_modules}
for name in sys.modules.keys() - preloaded:
    if name.startswith("planppl."):
        print(sys.modules[name].__file__)
""")
    sources = [Path(file).relative_to(jit.PACKAGE_DIRECTORY) for file in imported_files]
    assert Path("codegen/llvm/vector_math.py") in sources
    package = shutil.copytree(jit.PACKAGE_DIRECTORY, tmp_path / "planppl", ignore=lambda *_: ["__pycache__"])
    compute_digest = jit.compute_toolchain_digest.__wrapped__
    for source in sources:
        previous_digest = compute_digest(package)
        with open(package / source, "a") as file:
            file.write("# edited\n")
        assert compute_digest(package) != previous_digest, source


def test_cache_hit_imports_no_emitter(tmp_path):
    script = """
import sys
from planppl.routines import libraries, linear_gaussian
from tests.runtime.state_machines import run_random_step
run_random_step(0, 7, "native")
linear_gaussian.MomentRoutine(1, [[0]]).table
libraries.load_mixture_cdf()
print("planppl.codegen.llvm.builder" in sys.modules)  # which every emitter imports
"""
    outputs = [run_script(script, PLANPPL_CACHE=str(tmp_path / "cache")) for _ in range(2)]
    assert outputs == [["True"], ["False"]]


def test_libraries_compile_for_aarch64(monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = jit.CpuTarget("aarch64-unknown-linux-gnu", "generic", "")
    monkeypatch.setattr(jit, "get_host_target", lambda: target)
    linear_ir, _ = lower_step(build_sampled_walk(5))
    for llvm_ir in (
        cpu_libraries.DRIVER.generate_llvm_ir(),
        cpu_libraries.TAPE_COMPACTION.generate_llvm_ir(),
        cpu_libraries.KERNEL.generate_llvm_ir(linear_ir, True, 16),
        cpu_libraries.FUSED_LOOP.generate_llvm_ir(linear_ir),
        routine_libraries.GAUSSIAN_MIXTURE.generate_llvm_ir(),
    ):
        object_code = jit.compile_object_code(llvm_ir, target)
        assert (object_code[:4], object_code[18]) == (b"\x7fELF", ELF_MACHINE_AARCH64)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or "+avx2" not in jit.get_host_target().features, reason="needs AVX2"
)
@pytest.mark.parametrize("cpu", ["haswell", "x86-64"])
@pytest.mark.subsampled(2)
def test_code_for_older_cpu_is_correct(cpu):
    script = """
import numpy as np
from tests.codegen import test_vector_math
from tests.runtime import test_state_machine, test_tiering
from tests.runtime.state_machines import EXECUTORS, run_random_step
test_vector_math.test_lgamma_matches_scipy()
test_state_machine.test_offspring_counts_are_within_one_of_expectation(9000, 5)
for seed in 0, 7:
    arrays, interpreted, compiled = (run_random_step(seed, 1100, executor) for executor in EXECUTORS)
    np.testing.assert_array_equal(interpreted, compiled)
    np.testing.assert_allclose(interpreted, arrays, rtol=1e-9, atol=1e-10)
test_tiering.test_fused_loop_matches_vector_vm(14, 11)
"""
    run_script(script, PLANPPL_CPU=cpu)
