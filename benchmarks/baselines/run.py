"""Time one baseline filter on one model, and print one line of JSON.

python -m benchmarks.baselines.run --model tracker --peer jax --particles 100000 --steps 100
python -m benchmarks.baselines.run --model tracker --steps 100 --write-data tracker.csv
"""

import argparse
import json
import time
from pathlib import Path

from benchmarks.baselines.problems import PROBLEMS, FilterResult, FloatArray, PreparedFilter
lazy from benchmarks.baselines import peer_jax, peer_numba, peer_numpy, peer_statsmodels

PEERS = ("numpy", "jax", "numba", "statsmodels")
DEFAULT_ROW_COUNT = 100


def parse_positive_integer(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be an integer >= 1, got {value}")
    return value


def prepare_filter(peer: str, model: str, rows: FloatArray, particle_count: int, seed: int) -> PreparedFilter:
    """Return the filter of `peer` for `model`. Only the library of that peer is imported."""
    match peer:
        case "numpy":
            return peer_numpy.prepare_filter(model, rows, particle_count, seed)
        case "jax":
            return peer_jax.prepare_filter(model, rows, particle_count, seed)
        case "numba":
            return peer_numba.prepare_filter(model, rows, particle_count, seed)
        case _:
            return peer_statsmodels.prepare_filter(rows)


def time_filter(run_filter: PreparedFilter) -> tuple[float, FilterResult]:
    """Return the wall-clock seconds and the result of one call of `run_filter`."""
    start_time = time.perf_counter()
    result = run_filter()
    return time.perf_counter() - start_time, result


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--model", required=True, choices=PROBLEMS)
    add("--peer", choices=PEERS)
    add("--particles", type=parse_positive_integer, default=1000, help="kalman always uses 1")
    add("--steps", type=parse_positive_integer, help=f"default: all rows of --data, else {DEFAULT_ROW_COUNT}")
    add("--data", type=Path, help="a CSV file with a header; default: simulated rows")
    add("--write-data", type=Path, help="write the simulated rows to this file and exit")
    add("--repeats", type=parse_positive_integer, default=5, help="timed calls after the first")
    add("--seed", type=int, default=0, help="seeds the filter, not the data")
    return parser


def main() -> None:
    parser = build_parser()
    options = parser.parse_args()
    problem = PROBLEMS[options.model]
    if options.seed < 0:
        parser.error(f"--seed must be an integer >= 0, got {options.seed}")
    if not (options.peer or options.write_data):
        parser.error("one of --peer and --write-data is required")
    if options.peer == "statsmodels" and options.model != "kalman":
        parser.error(f"--peer statsmodels requires --model kalman, got {options.model}")
    try:
        if options.write_data:
            problem.write_csv(options.write_data, options.steps or DEFAULT_ROW_COUNT)
            return
        if options.data:
            rows = problem.read_csv(options.data, options.steps)
        else:
            rows = problem.simulate_rows(options.steps or DEFAULT_ROW_COUNT)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    particle_count = 1 if options.model == "kalman" else options.particles
    run_filter = prepare_filter(options.peer, options.model, rows, particle_count, options.seed)
    first_call_seconds, (log_evidence, means) = time_filter(run_filter)
    run_seconds = min(time_filter(run_filter)[0] for _ in range(options.repeats))
    report = {
        "model": options.model,
        "peer": options.peer,
        "particles": particle_count,
        "steps": len(rows),
        "first_call_s": first_call_seconds,
        "run_s": run_seconds,
        "ns_per_particle_step": 1e9 * run_seconds / (particle_count * len(rows)),
        "log_evidence": log_evidence,
        "means": dict(zip(problem.result_names, means, strict=True)),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
