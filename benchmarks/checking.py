"""Compare the CPU time of `planppl check` with that of importing Lark, and measure how the analysis scales.

python -m benchmarks.checking [PROGRAM.ppl ...]

Both processes read cached bytecode, as an installed package does. Each figure is the minimum of several runs.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import planppl
from benchmarks.processes import REPOSITORY_ROOT, run_process

PROCESS_REPEAT_COUNT = 15  # runs of each command; the first also writes the bytecode cache
ANALYSIS_REPEAT_COUNTS = frozendict({30: 5, 300: 2})  # runs by variable count; fewer where a run is slow


def print_start_up_times(programs: list[Path]) -> None:
    """Print the CPU time of `import lark`, and of `planppl check` on each of `programs`."""
    console_script = Path(sys.executable).with_name("planppl")
    commands = {"import lark": [sys.executable, "-c", "import lark"]}
    commands |= {f"check {program.name}": [console_script, "check", program] for program in programs}
    cpu_seconds = {label: [] for label in commands}
    with tempfile.TemporaryDirectory() as bytecode_directory:
        environment = {"PYTHONPYCACHEPREFIX": bytecode_directory}
        for _ in range(PROCESS_REPEAT_COUNT):
            for label, command in commands.items():
                process = run_process(command, environment=environment, capture_stdout=False)
                cpu_seconds[label].append(process.cpu_seconds)
    lark_seconds = min(cpu_seconds["import lark"])
    for label, seconds in cpu_seconds.items():
        print(f"{label:24} {1000 * min(seconds):6.0f} ms {min(seconds) / lark_seconds:5.2f}x")


def indent_lines(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def generate_level_step(name: str, mean_name: str) -> list[str]:
    """Return source lines that sample the variable `name` around `mean_name`, and observe it."""
    return [f"{name}:symbolic = sample(Gaussian({mean_name}, 1))", f"observe(Gaussian({name}, 1), y)"]


def generate_data_loop(body: list[str]) -> list[str]:
    return ["for y in data:", *indent_lines(body)]


def generate_chain(variable_count: int) -> list[str]:
    """Return one loop in which each variable depends on the previous one."""
    body = [*generate_level_step(f"x{(i + 1) % variable_count}", f"x{i}") for i in range(variable_count)]
    return ["x0 = 0", *generate_data_loop(body)]


def generate_series(variable_count: int) -> list[str]:
    """Return one loop in which every variable is live across iterations."""
    names = [f"x{i}" for i in range(variable_count)]
    body = [*generate_level_step(name, name) for name in names]
    return [*(f"{name} = 0" for name in names), *generate_data_loop(body)]


def generate_loops(variable_count: int) -> list[str]:
    """Return consecutive loops with one variable each."""
    return ["x = 0", *generate_data_loop(generate_level_step("x", "x")) * variable_count]


def generate_branches(variable_count: int) -> list[str]:
    """Return one loop in which each variable is under its own condition on the data."""
    branch_body = indent_lines(generate_level_step("x", "x"))
    body = [*(f"if y > {i}.5:", *branch_body) for i in range(variable_count)]
    return ["x = 0", *generate_data_loop(body)]


BODY_GENERATORS = frozendict(
    chain=generate_chain, series=generate_series, loops=generate_loops, branches=generate_branches
)


def time_analysis(body: list[str]) -> float:
    """Return the CPU seconds to load and check a model function with the source lines `body`."""
    source = "\n".join(["def model(data):", *indent_lines(body), ""])
    start_time = time.process_time()
    report = planppl.loads(source).check()
    cpu_seconds = time.process_time() - start_time
    assert report.satisfiable
    return cpu_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("programs", type=Path, nargs="*", default=[REPOSITORY_ROOT / "examples/tracker.ppl"])
    print_start_up_times(parser.parse_args().programs)
    print("\nLoading and checking, in ms, for", ", ".join(map(str, ANALYSIS_REPEAT_COUNTS)), "variables")
    for name, generate_body in BODY_GENERATORS.items():
        cells = []
        for variable_count, repeat_count in ANALYSIS_REPEAT_COUNTS.items():
            seconds = min(time_analysis(generate_body(variable_count)) for _ in range(repeat_count))
            cells.append(f"{1000 * seconds:8.0f}")
        print(f"{name:10}", *cells, flush=True)


if __name__ == "__main__":
    main()
