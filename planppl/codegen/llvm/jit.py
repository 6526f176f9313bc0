"""Compiles emitted LLVM IR to object code, and links it into the process.

The cache key of a library is made of its inputs: the source files, the target, its name and its arguments.
A cache hit therefore imports no emitter and builds no IR.
"""

import hashlib
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import llvmlite
import llvmlite.binding as llvm

from planppl.support import disk_cache
lazy from planppl.codegen.llvm.builder import ModuleBuilder

PACKAGE_DIRECTORY = Path(__file__).parents[2]
# Emitters import only these packages, so the cache key covers all of their source files.
EMITTER_PACKAGES = ("ir", "codegen", "routines")
# It bounds the memory of a long-lived process. The least recently used library is dropped first.
MAX_LOADED_LIBRARIES = 256


class CpuTarget(NamedTuple):
    """Identify the CPU to compile for, in LLVM's notation."""

    triple: str
    cpu: str
    features: str

    @property
    def has_avx512(self) -> bool:
        """Return whether the CPU has 32 registers of eight floats, and permutes their lanes by index."""
        return "+avx512f" in self.features


@cache
def get_host_target() -> CpuTarget:
    """Return the host CPU, or the older one that `PLANPPL_CPU` names, such as `haswell`."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple = llvm.get_process_triple()
    if cpu := os.environ.get("PLANPPL_CPU"):
        return CpuTarget(triple, cpu, "")
    return CpuTarget(triple, llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def find_emitter_sources(package_directory: Path) -> list[Path]:
    """Return the files under `package_directory` that generated code can depend on, in sorted order."""
    return sorted([*(package_directory / package).rglob("*.py") for package in EMITTER_PACKAGES])


@cache
def compute_toolchain_digest(package_directory: Path) -> bytes:
    """Return a hash of the llvmlite version, the target and the emitter sources in `package_directory`."""
    digest = hashlib.sha256(repr((llvmlite.__version__, get_host_target())).encode())
    for source in find_emitter_sources(package_directory):
        digest.update(source.read_bytes())
    return digest.digest()


def compile_object_code(llvm_ir: str, target: CpuTarget, use_full_pipeline: bool = False) -> bytes:
    """Return `llvm_ir` as an object file for `target`. `use_full_pipeline` doubles the compile time."""
    target_machine = llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )
    module = llvm.parse_assembly(llvm_ir, llvm.create_context())
    module.triple = target.triple
    module.data_layout = str(target_machine.target_data)
    module.verify()
    options = llvm.PipelineTuningOptions(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    pass_builder = llvm.create_pass_builder(target_machine, options)
    if use_full_pipeline:
        passes = pass_builder.getModulePassManager()
    else:
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.add_aggressive_dce_pass()
        passes.add_simplify_cfg_pass()
    passes.run(module, pass_builder)
    # With few registers, LLVM would run the parts of a wide vector one after another, to save spills. Their
    # latency then costs more. The option is global, so other users of llvmlite get its default back.
    llvm.set_option("planppl", f"-misched-regpressure={str(target.has_avx512).lower()}")
    try:
        return bytes(target_machine.emit_object(module))
    finally:
        llvm.set_option("planppl", "-misched-regpressure=true")


@cache
def _get_linker() -> llvm.LLJIT:
    get_host_target()  # initializes LLVM
    return llvm.create_lljit_compiler(use_jit_link=True)


class JitLibrary:
    """Hold linked `object_code`, which stays loaded for the lifetime of this object."""

    _library_ids = itertools.count()

    def __init__(self, object_code: bytes, exported_symbols: Sequence[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
        for symbol in exported_symbols:
            builder.export_symbol(symbol)
        self._tracker = builder.link(_get_linker(), f"planppl{next(self._library_ids)}")

    def get_symbol_address(self, symbol: str) -> int:
        """Return the address of the exported function `symbol`."""
        return int(self._tracker[symbol])


_loaded_libraries: dict[str, JitLibrary] = {}  # by cache key, least recently used first
_lock = threading.Lock()


class LibrarySpec[*Args]:
    """Describe a native library that is generated from arguments of the types `Args`.

    `get_emitter()` returns the function that fills a module; it is called only on a cache miss, so that the
    emitter can be imported lazily. `name` must be unique, since it stands for the emitter in the cache key.
    """

    def __init__(
        self,
        name: str,
        get_emitter: Callable[[], Callable[[ModuleBuilder, *Args], None]],
        exported_symbols: Sequence[str],
        use_full_pipeline: bool = True,
    ) -> None:
        self.name = name
        self.get_emitter = get_emitter
        self.exported_symbols = exported_symbols
        self.use_full_pipeline = use_full_pipeline

    def generate_llvm_ir(self, *arguments: *Args) -> str:
        """Return the IR of the library for `arguments` and the host target."""
        module = ModuleBuilder(get_host_target().has_avx512)
        self.get_emitter()(module, *arguments)
        return str(module)

    def _compute_cache_key(self, *arguments: *Args) -> str:
        key_material = compute_toolchain_digest(PACKAGE_DIRECTORY) + repr((self.name, arguments)).encode()
        return hashlib.sha256(key_material).hexdigest() + ".o"

    def is_cached(self, *arguments: *Args) -> bool:
        """Return whether the library for `arguments` can be loaded without compiling it."""
        key = self._compute_cache_key(*arguments)
        return key in _loaded_libraries or disk_cache.read_entry(key) is not None

    def load_library(self, *arguments: *Args) -> JitLibrary:
        """Return the library for `arguments`, from a cache if possible. Their `repr` must identify them."""
        key = self._compute_cache_key(*arguments)
        with _lock:
            library = _loaded_libraries.pop(key, None)
            if library is None:
                object_code = disk_cache.read_entry(key)
                if object_code is None:
                    llvm_ir = self.generate_llvm_ir(*arguments)
                    object_code = compile_object_code(llvm_ir, get_host_target(), self.use_full_pipeline)
                    disk_cache.write_entry(key, object_code)
                library = JitLibrary(object_code, self.exported_symbols)
            _loaded_libraries[key] = library
            if len(_loaded_libraries) > MAX_LOADED_LIBRARIES:
                del _loaded_libraries[next(iter(_loaded_libraries))]
            return library
