"""The object cache saves compilations, and any fault in it is a miss."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from planppl.codegen.cpu import libraries
from planppl.codegen.llvm import jit
from planppl.support import disk_cache
from tests.runtime.state_machines import (
    build_kalman_walk,
    create_run,
    run_until_stopped,
    simulate_walk_tables,
)


@pytest.fixture
def count_compilations(tmp_path, monkeypatch):
    """Return a function that runs a filter, by default like a new process, and counts its compilations."""
    libraries.load_core_library()
    monkeypatch.setenv("PLANPPL_CACHE", str(tmp_path / "cache"))
    generated_libraries = []
    generate_llvm_ir = jit.LibrarySpec.generate_llvm_ir

    def record_generation(spec, *arguments):
        generated_libraries.append(spec.name)
        return generate_llvm_ir(spec, *arguments)

    monkeypatch.setattr(jit.LibrarySpec, "generate_llvm_ir", record_generation)

    def run_filter(is_new_process=True):
        generated_libraries.clear()
        if is_new_process:
            monkeypatch.setattr(jit, "_loaded_libraries", {})
        steps, tables = [build_kalman_walk(3)], simulate_walk_tables(3)
        runtime, batch = create_run(steps, 1, "native", tables, uniform_slots=(0, 0, 0))
        run_until_stopped(runtime, batch)
        assert batch.uniform_slots[2] == pytest.approx(8 / 13)
        return len(generated_libraries)

    return run_filter


def test_code_is_compiled_once_and_stored_privately(count_compilations):
    assert [count_compilations(), count_compilations(), count_compilations(is_new_process=False)] == [1, 0, 0]
    directory = Path(disk_cache.get_cache_directory())
    assert [path.stat().st_mode & 0o777 for path in (directory, *directory.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize(
    "corrupt_content", [lambda data: b"", lambda data: data[:-9], lambda data: data[:200] + b"?" + data[201:]]
)
def test_corrupt_entry_is_recompiled(count_compilations, corrupt_content):
    count_compilations()
    (entry,) = Path(disk_cache.get_cache_directory()).iterdir()
    entry.write_bytes(corrupt_content(entry.read_bytes()))
    assert [count_compilations(), count_compilations()] == [1, 0]


def test_world_writable_directory_is_ignored(count_compilations):
    count_compilations()
    os.chmod(disk_cache.get_cache_directory(), 0o777)
    assert count_compilations() == 1


def test_run_succeeds_without_usable_directory(count_compilations):
    Path(disk_cache.get_cache_directory()).write_text("a file where the directory should be")
    assert [count_compilations(), count_compilations(is_new_process=False), count_compilations()] == [1, 0, 1]


@pytest.mark.usefixtures("count_compilations")
def test_entry_count_is_bounded(monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_ENTRIES", 4)
    for key in range(20):
        disk_cache.write_entry(f"{key:064}", b"code")
    assert 0 < len(os.listdir(disk_cache.get_cache_directory())) <= 4


def test_concurrent_writers_share_one_entry(tmp_path):
    script = """
from planppl.support import disk_cache
for _ in range(40):
    disk_cache.write_entry("0" * 64, b"code" * 50_000)
    assert disk_cache.read_entry("0" * 64) == b"code" * 50_000
"""
    environment = {**os.environ, "PLANPPL_CACHE": str(tmp_path / "cache")}
    writers = [subprocess.Popen([sys.executable, "-c", script], env=environment) for _ in range(2)]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert len(os.listdir(tmp_path / "cache")) == 1
