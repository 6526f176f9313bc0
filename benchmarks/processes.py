"""Run a child process and measure its time and peak memory, on Linux."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

BENCHMARK_DIRECTORY = Path(__file__).parent
REPOSITORY_ROOT = BENCHMARK_DIRECTORY.parent
WORKER_DIRECTORY = BENCHMARK_DIRECTORY / "workers"
PLANPPL_COMMAND = (sys.executable, "-m", "planppl")


class ProcessResult(NamedTuple):
    """Hold the standard output and the resource usage of a process that succeeded."""

    stdout: bytes
    wall_seconds: float
    cpu_seconds: float
    peak_memory_mb: float


def run_process(
    command: Iterable[object],
    *,
    working_directory: Path | None = None,
    environment: Mapping[str, str] = frozendict(),
    stdin_path: Path | None = None,
    capture_stdout: bool = True,
    pin_to_one_core: bool = False,
) -> ProcessResult:
    """Run `command` with the extra variables in `environment`. If it fails, exit with its standard error."""
    arguments = list(map(str, command))
    first_core = min(os.sched_getaffinity(0))
    with (
        open(stdin_path, "rb") if stdin_path else nullcontext() as stdin,
        tempfile.TemporaryFile() as stderr,
    ):
        start_time = time.perf_counter()
        with subprocess.Popen(
            arguments,
            stdin=stdin,
            stdout=subprocess.PIPE if capture_stdout else subprocess.DEVNULL,
            stderr=stderr,
            cwd=working_directory,
            # Bytecode caching stays on, because an installed package has its bytecode.
            env={**os.environ, "PYTHONDONTWRITEBYTECODE": "", **environment},
            preexec_fn=(lambda: os.sched_setaffinity(0, {first_core})) if pin_to_one_core else None,
        ) as process:
            stdout = process.stdout.read() if process.stdout else b""
            _, wait_status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(wait_status)
        wall_seconds = time.perf_counter() - start_time
        if process.returncode:
            stderr.seek(0)
            message = stderr.read().decode(errors="replace")
            sys.exit(f"`{shlex.join(arguments)}` exited with status {process.returncode}\n{message}")
    return ProcessResult(stdout, wall_seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
