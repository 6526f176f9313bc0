"""Time planppl against the baseline filters on the same rows, and print Markdown tables.

python -m benchmarks.filters --python peers/bin/python [--only SECTION ...]

benchmarks/README.md creates the peers' environment. Each filter runs in its own process, and a time is
the minimum over warm repeats. The exit status is 1 if a log evidence disagrees with the peers'.
Requires Linux.
"""

import argparse
import json
import math
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from benchmarks.interleaving import time_filters_in_turn
from benchmarks.markdown import print_header, print_row
from benchmarks.processes import (
    BENCHMARK_DIRECTORY,
    PLANPPL_COMMAND,
    REPOSITORY_ROOT,
    WORKER_DIRECTORY,
    ProcessResult,
    run_process,
)

MODEL_DIRECTORY = BENCHMARK_DIRECTORY / "baselines" / "models"
BASELINE_MODULE = "benchmarks.baselines.run"
PACKAGE_MODULE = "benchmarks.smc_packages"
MODELS = ("tracker", "volatility", "outlier", "maneuver")
BASELINE_PEERS = ("numpy", "numba", "jax")
PACKAGE_PEERS = ("particles", "cuthbert")

LARGE_PARTICLE_COUNT = 100_000
SMALL_PARTICLE_COUNT = 16
LARGE_ROW_COUNT = 100_000
SMALL_ROW_COUNT = 100
RUN_COUNT = 3  # of which the sections `one-core` and `two-cores` report the median
REFERENCE_SEED_COUNT = 6  # runs of a peer from which the mean and sd of its log evidence are estimated
EVIDENCE_TOLERANCE_SD = 5  # wide, because an sd from so few seeds is imprecise
MAX_HISTORY_MEMORY_MB = 1000  # the target of the `history` section

# These variables restrict planppl and each peer to AVX2 instructions.
AVX2_ENVIRONMENT = frozendict(
    PLANPPL_CPU="x86-64-v3",
    NUMBA_CPU_NAME="x86-64-v3",
    NUMBA_CPU_FEATURES="",
    XLA_FLAGS="--xla_cpu_max_isa=AVX2",
    NPY_DISABLE_CPU_FEATURES="X86_V4 AVX512_ICL AVX512_SPR",
)


class Workload(NamedTuple):
    """Identify a filtering task, which planppl and each peer run on the same data."""

    model: str
    row_count: int
    particle_count: int


class FilterTiming(NamedTuple):
    """Hold the minimum time of a filter, its log evidence and the peak memory of its process."""

    run_seconds: float
    log_evidence: float
    peak_memory_mb: float


def parse_filter_timing(process: ProcessResult) -> FilterTiming:
    report = json.loads(process.stdout)
    return FilterTiming(report["run_s"], report["log_evidence"], process.peak_memory_mb)


def format_milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.1f}"


def format_target(target: str, is_met: bool) -> str:
    return target if is_met else f"{target}, **missed**"


def format_bounded_ratio(ratio: float, max_ratio: float) -> tuple[str, str]:
    """Return the cells for `ratio` and for its target, the upper bound `max_ratio`."""
    return f"{ratio:.2f}x", format_target(f"at most {max_ratio}x", ratio <= max_ratio)


@dataclass
class FilterRunner:
    """Run planppl and the peers in child processes, and count the log evidences that disagree."""

    peer_python: str
    repeat_count: int
    temporary_directory: Path
    is_restricted_to_avx2: bool
    disagreement_count: int = 0
    reference_evidences: dict[Workload, tuple[float, float]] = field(default_factory=dict)  # mean and sd

    def get_data_path(self, model: str, row_count: int) -> Path:
        """Return the path of `row_count` simulated rows for `model`, and write the file on first use."""
        path = self.temporary_directory / f"{model}-{row_count}.csv"
        if not path.exists():
            # In a child process, because children inherit this process's peak memory in `ru_maxrss`.
            options = "--model", model, "--steps", row_count, "--write-data", path
            run_process([sys.executable, "-m", BASELINE_MODULE, *options], working_directory=REPOSITORY_ROOT)
        return path

    def time_planppl(
        self,
        workload: Workload,
        *,
        pin_to_one_core: bool = False,
        program: Path | None = None,
        repeat_count: int | None = None,
    ) -> FilterTiming:
        """Time planppl on `workload`, with `program` in place of the baseline's program if it is given."""
        command = [
            sys.executable,
            WORKER_DIRECTORY / "time_filter.py",
            program or MODEL_DIRECTORY / f"{workload.model}.ppl",
            self.get_data_path(workload.model, workload.row_count),
            workload.particle_count,
            self.repeat_count if repeat_count is None else repeat_count,
        ]
        return parse_filter_timing(run_process(command, pin_to_one_core=pin_to_one_core))

    def run_peer(
        self,
        peer: str,
        workload: Workload,
        repeat_count: int,
        *,
        pin_to_one_core: bool = False,
        seed: int = 0,
    ) -> ProcessResult:
        """Run `peer` on `workload` in the peers' interpreter, `repeat_count` times after a warm-up."""
        module = [PACKAGE_MODULE] if peer in PACKAGE_PEERS else [BASELINE_MODULE, "--model", workload.model]
        command = [self.peer_python, "-m", *module, "--peer", peer]
        command += "--data", self.get_data_path(workload.model, workload.row_count)
        command += "--particles", workload.particle_count, "--seed", seed, "--repeats", repeat_count
        return run_process(command, working_directory=REPOSITORY_ROOT, pin_to_one_core=pin_to_one_core)

    def run_command(self, *arguments: object, **environment: str) -> ProcessResult:
        """Run `planppl` with `arguments`, outside the checkout so that it imports what the workers do."""
        command = [*PLANPPL_COMMAND, *arguments]
        return run_process(command, working_directory=self.temporary_directory, environment=environment)

    def time_command(self, *arguments: object) -> float:
        """Return the minimum wall-clock seconds of `planppl` with `arguments`."""
        return min(self.run_command(*arguments).wall_seconds for _ in range(2 + self.repeat_count))

    def estimate_reference_evidence(self, workload: Workload) -> tuple[float, float]:
        """Return the mean and the standard deviation over seeds of a peer's log evidence on `workload`."""
        if workload not in self.reference_evidences:
            peer = "numpy" if workload.particle_count >= LARGE_PARTICLE_COUNT else "numba"
            seed_count = 2 if workload.model == "kalman" else REFERENCE_SEED_COUNT  # kalman is deterministic
            processes = [self.run_peer(peer, workload, 1, seed=seed) for seed in range(seed_count)]
            evidences = [parse_filter_timing(process).log_evidence for process in processes]
            self.reference_evidences[workload] = statistics.mean(evidences), statistics.stdev(evidences)
        return self.reference_evidences[workload]

    def compare_log_evidence(self, log_evidence: float, workload: Workload) -> str:
        """Return a table cell with `log_evidence` and a peer's on `workload`, and count a disagreement."""
        if workload.particle_count < LARGE_PARTICLE_COUNT and workload.model in ("tracker", "outlier"):
            return "not compared"  # these filters diverge with few particles
        mean, sd = self.estimate_reference_evidence(workload)
        cell = f"{log_evidence:.2f} ({mean:.2f} ± {sd:.2f})"
        if math.isclose(log_evidence, mean, abs_tol=EVIDENCE_TOLERANCE_SD * sd, rel_tol=1e-10):
            return cell
        self.disagreement_count += 1
        return f"{cell} **disagrees**"


def print_comparison(
    runner: FilterRunner,
    models: Sequence[str],
    peers: Sequence[str],
    row_count: int,
    particle_count: int,
    *,
    min_speedup: float,
    pin_to_one_core: bool = False,
) -> None:
    """Print the time of planppl and of `peers` on `models`, and the speedup over the fastest peer."""
    core_count = 1 if pin_to_one_core else len(os.sched_getaffinity(0))
    title = f"Particles: {particle_count:,}. Rows: {row_count:,}. Cores: {core_count}."
    time_columns = [f"{name}, ms" for name in ("planppl", *peers)]
    print_header("Model", *time_columns, "Ratio to best", "Target", "Log evidence (peers')", title=title)
    for model in models:
        workload = Workload(model, row_count, particle_count)
        timing = runner.time_planppl(workload, pin_to_one_core=pin_to_one_core)
        peer_seconds = []
        for peer in peers:
            process = runner.run_peer(peer, workload, runner.repeat_count, pin_to_one_core=pin_to_one_core)
            peer_seconds.append(parse_filter_timing(process).run_seconds)
        speedup = min(peer_seconds) / timing.run_seconds
        print_row(
            model,
            *map(format_milliseconds, [timing.run_seconds, *peer_seconds]),
            f"{speedup:.2f}x",
            format_target(f"{min_speedup}x", speedup >= min_speedup),
            runner.compare_log_evidence(timing.log_evidence, workload),
        )


def print_median_comparison(runner: FilterRunner, cores: set[int], min_speedup: float) -> None:
    """Print the median times of planppl and the baselines on `cores`, and the median speedup."""
    interpreters = {"planppl": sys.executable, **dict.fromkeys(BASELINE_PEERS, runner.peer_python)}
    title = f"Particles: {LARGE_PARTICLE_COUNT:,}. Rows: {SMALL_ROW_COUNT:,}. Cores: {len(cores)}."
    time_columns = [f"{name}, ms" for name in interpreters]
    ratio_columns = "Ratio to best", f"Range of {RUN_COUNT} runs", "Target"
    print_header("Model", *time_columns, *ratio_columns, "Log evidence (peers')", title=title)
    for model in MODELS:
        arguments = model, runner.get_data_path(model, SMALL_ROW_COUNT), LARGE_PARTICLE_COUNT
        runs = time_filters_in_turn(interpreters, arguments, cores, RUN_COUNT, runner.repeat_count)
        seconds_by_run = zip(*(run.seconds for run in runs.values()), strict=True)
        speedups = [min(peer_seconds) / seconds for seconds, *peer_seconds in seconds_by_run]
        speedup = statistics.median(speedups)
        workload, evidences = (
            Workload(model, SMALL_ROW_COUNT, LARGE_PARTICLE_COUNT),
            runs["numpy"].log_evidences,
        )
        runner.reference_evidences[workload] = statistics.mean(evidences), statistics.stdev(evidences)
        print_row(
            model,
            *(format_milliseconds(statistics.median(run.seconds)) for run in runs.values()),
            f"{speedup:.2f}x",
            f"{min(speedups):.2f} to {max(speedups):.2f}",
            format_target(f"{min_speedup}x", speedup >= min_speedup),
            runner.compare_log_evidence(runs["planppl"].log_evidences[0], workload),
        )


def compare_on_two_cores(runner: FilterRunner) -> None:
    print_median_comparison(runner, set(sorted(os.sched_getaffinity(0))[:2]), min_speedup=3)


def compare_on_one_core(runner: FilterRunner) -> None:
    min_speedup = 1.5 if runner.is_restricted_to_avx2 else 2
    print_median_comparison(runner, {min(os.sched_getaffinity(0))}, min_speedup)


def compare_with_few_particles(runner: FilterRunner) -> None:
    size = LARGE_ROW_COUNT, SMALL_PARTICLE_COUNT
    print_comparison(runner, MODELS, ["numba"], *size, min_speedup=1.25, pin_to_one_core=True)


def compare_kalman_filters(runner: FilterRunner) -> None:
    print_comparison(runner, ["kalman"], ["numba", "jax"], 10 * LARGE_ROW_COUNT, 1, min_speedup=1)


def compare_with_packages(runner: FilterRunner) -> None:
    size = SMALL_ROW_COUNT, LARGE_PARTICLE_COUNT
    print_comparison(runner, ["volatility"], PACKAGE_PEERS, *size, min_speedup=10)


def measure_end_to_end(runner: FilterRunner) -> None:
    """Print the time of entire processes and API calls on the tracker, including start-up and compilation."""
    program = MODEL_DIRECTORY / "tracker.ppl"
    workload = Workload("tracker", SMALL_ROW_COUNT, SMALL_PARTICLE_COUNT)
    run_arguments = "run", program, "--particles", SMALL_PARTICLE_COUNT, "--data"
    data = runner.get_data_path("tracker", SMALL_ROW_COUNT)
    warm_seconds = runner.time_command(*run_arguments, data)
    empty_cache = str(runner.temporary_directory / "cache")
    cold_seconds = runner.run_command(*run_arguments, data, PLANPPL_CACHE=empty_cache).wall_seconds
    numpy_seconds = min(
        runner.run_peer("numpy", workload, 1).wall_seconds for _ in range(2 + runner.repeat_count)
    )
    title = f"The entire process: tracker, {SMALL_PARTICLE_COUNT} particles, {SMALL_ROW_COUNT} rows"
    print_header("Cold cache, ms", "Warm cache, ms", "NumPy script, ms", "Ratio", "Target", title=title)
    print_row(
        *map(format_milliseconds, (cold_seconds, warm_seconds, numpy_seconds)),
        *format_bounded_ratio(warm_seconds / numpy_seconds, 2.5),
    )

    def print_call_times(label: str, arguments: Sequence[object], *worker_arguments: object) -> None:
        worker = run_process([sys.executable, WORKER_DIRECTORY / "time_call.py", program, *worker_arguments])
        print_row(label, *map(format_milliseconds, (runner.time_command(*arguments), float(worker.stdout))))

    title = f"Entire calls: tracker, {SMALL_PARTICLE_COUNT} particles, warm cache"
    print_header("Call", "Command line, ms", "Python, ms", title=title)
    print_call_times("`check`", ["check", program])
    for row_count in SMALL_ROW_COUNT, LARGE_ROW_COUNT:
        data = runner.get_data_path("tracker", row_count)
        print_call_times(f"`run`, {row_count:,} rows", [*run_arguments, data], data, SMALL_PARTICLE_COUNT)


def measure_scaling(runner: FilterRunner) -> None:
    """Print the cost of a particle-step at four sizes, and its largest growth with particles or rows."""
    sizes = [
        (LARGE_PARTICLE_COUNT // 10, SMALL_ROW_COUNT),
        (LARGE_PARTICLE_COUNT, SMALL_ROW_COUNT),
        (10 * LARGE_PARTICLE_COUNT, SMALL_ROW_COUNT),
        (LARGE_PARTICLE_COUNT, 10 * SMALL_ROW_COUNT),
    ]
    size_columns = [f"{particle_count:,} x {row_count:,}" for particle_count, row_count in sizes]
    title = "Nanoseconds per particle-step (peak MB), by particles x rows"
    print_header("Model", *size_columns, "Growth", "Target", title=title)
    for model in MODELS:
        costs, cells = [], []
        for particle_count, row_count in sizes:
            timing = runner.time_planppl(Workload(model, row_count, particle_count))
            costs.append(1e9 * timing.run_seconds / (particle_count * row_count))
            cells.append(f"{costs[-1]:.2f} ({timing.peak_memory_mb:.0f})")
        small_cost, medium_cost, large_cost, long_cost = costs
        growth = max(medium_cost / small_cost, large_cost / small_cost, long_cost / medium_cost)
        print_row(model, *cells, *format_bounded_ratio(growth, 1.5))


def measure_history(runner: FilterRunner) -> None:
    """Print the time and the peak memory of the example tracker, which returns its smoothed history."""
    workload = Workload("tracker", 10 * SMALL_ROW_COUNT, LARGE_PARTICLE_COUNT)
    program = REPOSITORY_ROOT / "examples" / "tracker.ppl"
    timing = runner.time_planppl(workload, program=program, repeat_count=0)
    title = (
        f"The tracker with its history: {workload.particle_count:,} particles, {workload.row_count:,} rows"
    )
    print_header("Run, ms", "Peak MB", "Target", title=title)
    target = format_target(f"under {MAX_HISTORY_MEMORY_MB:,}", timing.peak_memory_mb < MAX_HISTORY_MEMORY_MB)
    print_row(format_milliseconds(timing.run_seconds), f"{timing.peak_memory_mb:.0f}", target)


# Each section's function, and the modules that it needs in the peers' interpreter.
SECTIONS = frozendict(
    {
        "two-cores": (compare_on_two_cores, BASELINE_PEERS),
        "one-core": (compare_on_one_core, BASELINE_PEERS),
        "few-particles": (compare_with_few_particles, ("numba",)),
        "kalman": (compare_kalman_filters, ("numba", "jax")),
        "packages": (compare_with_packages, PACKAGE_PEERS),
        "end-to-end": (measure_end_to_end, ("numpy",)),
        "scaling": (measure_scaling, ()),
        "history": (measure_history, ()),
    }
)


def find_missing_modules(python: str, module_names: set[str]) -> list[str]:
    """Return those of `module_names` that are not installed for the interpreter `python`."""
    script = "import sys, importlib.util as u; print(*(m for m in sys.argv[1:] if not u.find_spec(m)))"
    return run_process([python, "-c", script, *sorted(module_names)]).stdout.decode().split()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--python", default=sys.executable, help="the interpreter of the peers' environment")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="sections to run")
    parser.add_argument("--repeats", type=int, default=5, help="timed runs after the first")
    parser.add_argument("--avx2", action="store_true", help="restrict all code to AVX2, as on most laptops")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error(f"--repeats must be an integer >= 1, got {options.repeats}")
    if (peer_python := shutil.which(options.python)) is None:
        parser.error(f"--python must be an executable, got {options.python}; see benchmarks/README.md")
    peer_python = os.path.abspath(peer_python)  # resolving the symlink would leave the virtual environment
    if missing_modules := find_missing_modules(peer_python, {*SECTIONS[name][1] for name in options.only}):
        parser.error(
            f"{options.python} cannot import {', '.join(missing_modules)}; create the peers' environment "
            "as in benchmarks/README.md, and pass its interpreter as --python"
        )
    if options.avx2:
        os.environ.update(AVX2_ENVIRONMENT)
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["PYTHONPYCACHEPREFIX"] = str(Path(temporary_directory, "bytecode"))
        runner = FilterRunner(peer_python, options.repeats, Path(temporary_directory), options.avx2)
        for name in options.only:
            run_section, _ = SECTIONS[name]
            run_section(runner)
    return 1 if runner.disagreement_count else 0


if __name__ == "__main__":
    sys.exit(main())
