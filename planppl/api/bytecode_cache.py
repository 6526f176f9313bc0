"""Caches the bytecode of a process's first program on disk, so that a repeated command skips the compiler."""

import hashlib
import os
import pickle
import sys
from pathlib import Path

from planppl.bytecode.program import BytecodeProgram
from planppl.frontend import Program
from planppl.support import disk_cache
lazy from planppl.compiler.lowering import functions as lowering

PACKAGE_DIRECTORY = Path(__file__).parents[1]
COMPILER_PACKAGES = ("compiler", "bytecode", "frontend", "diagnostics")  # all that the compiler imports
MAX_CACHED_TEXT_LENGTH = 100_000  # in characters, over all modules; it bounds the size of an entry
_UNCACHED_ATTRIBUTES = ("program", "module_prefixes", "_lower_prelude_function")  # the constructor sets them


def _make_entry_name(program: Program) -> str:
    """Return a name that depends on the sources of `program`, and on the size and time of the compiler's."""
    versions = []
    for package in COMPILER_PACKAGES:
        for directory, subdirectories, file_names in os.walk(PACKAGE_DIRECTORY / package):
            subdirectories[:] = [name for name in subdirectories if name != "__pycache__"]
            for file_name in file_names:
                status = os.stat(path := os.path.join(directory, file_name))
                versions.append((path, status.st_size, status.st_mtime_ns))
    sources = [
        (
            module.source,
            {name: (program.modules.index(owner), item) for name, (owner, item) in module.imports.items()},
        )
        for module in program.modules
    ]
    return hashlib.sha256(ascii((sys.version, sorted(versions), sources)).encode()).hexdigest() + ".bytecode"


def load_bytecode(program: Program) -> BytecodeProgram:
    """Return `compile_program(program)`. A process that has imported the compiler does not use the cache."""
    is_large = sum(len(module.source.text) for module in program.modules) > MAX_CACHED_TEXT_LENGTH
    if is_large or "planppl.compiler.lowering.functions" in sys.modules:
        return lowering.compile_program(program)
    name = _make_entry_name(program)
    if (pickled := disk_cache.read_entry(name)) is None:
        bytecode = lowering.compile_program(program)
        tables = {key: table for key, table in vars(bytecode).items() if key not in _UNCACHED_ATTRIBUTES}
        disk_cache.write_entry(name, pickle.dumps(tables))
        return bytecode
    bytecode = BytecodeProgram(program, lambda *arguments: lowering.lower_prelude_function(*arguments))
    vars(bytecode).update(pickle.loads(pickled))
    return bytecode
