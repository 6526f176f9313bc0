"""Time warm filters in turn, so that a change in the machine's load affects all of them alike."""

import os
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from benchmarks.processes import REPOSITORY_ROOT

SERVER_MODULE = "benchmarks.workers.serve_filter"
# NumPy is never the fastest peer and needs no compilation, so its few calls have distinct seeds.
NUMPY_CALLS_PER_RUN = 2


class FilterRuns(NamedTuple):
    """Hold the minimum seconds in each run of one implementation, and the log evidence of each call."""

    seconds: list[float]
    log_evidences: list[float]


@contextmanager
def _start_server(
    python: str, arguments: Iterable[object], cores: set[int]
) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        [python, "-m", SERVER_MODULE, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=REPOSITORY_ROOT,
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    ) as server:
        yield server


def _time_call(server: subprocess.Popen[str], seed: int) -> tuple[float, float]:
    """Return the seconds and the log evidence of one call of the filter of `server` with `seed`."""
    assert server.stdin and server.stdout
    print(seed, file=server.stdin, flush=True)
    if not (reply := server.stdout.readline()):
        raise SystemExit(f"{server.args!r} exited with status {server.wait()}")
    seconds, log_evidence = map(float, reply.split())
    return seconds, log_evidence


def time_filters_in_turn(
    interpreters: Mapping[str, str],
    workload_arguments: Sequence[object],
    cores: set[int],
    run_count: int,
    repeat_count: int,
) -> dict[str, FilterRuns]:
    """Return `run_count` runs on `cores` of each implementation, which `interpreters` maps to its Python.

    A run is the best of `repeat_count` calls. `workload_arguments` are the model, the data and the particles.
    """
    results = {name: FilterRuns([], []) for name in interpreters}
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(_start_server(python, (name, *workload_arguments), cores))
            for name, python in interpreters.items()
        }
        for server in servers.values():
            _time_call(server, 1)
        for run_index in range(run_count):
            seconds: dict[str, list[float]] = {name: [] for name in servers}
            for repeat_index in range(max(repeat_count, NUMPY_CALLS_PER_RUN)):
                for name, server in servers.items():
                    if name != "numpy" or repeat_index < NUMPY_CALLS_PER_RUN:
                        seed = run_index * NUMPY_CALLS_PER_RUN + repeat_index if name == "numpy" else 1
                        call_seconds, log_evidence = _time_call(server, seed)
                        seconds[name].append(call_seconds)
                        results[name].log_evidences.append(log_evidence)
            for name, times in seconds.items():
                results[name].seconds.append(min(times))
    return results
