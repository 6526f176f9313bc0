"""Find the particles and the time that each engine needs to reach a target error on ten streaming models.

python -m benchmarks.streaming [--repeats 10] [MODEL...]

The method is that of Atkinson et al. (2022); docs/inference.md describes it.
"""

import argparse
import math
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import islice, product
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

# The example scripts are not a package, so they are resolved after their directory is on `sys.path`.
lazy import drive_delayed_gps
lazy import drive_robot
lazy import drive_slam
lazy import simulators

import planppl
from benchmarks.markdown import print_header, print_row
from benchmarks.processes import REPOSITORY_ROOT

EXAMPLE_DIRECTORY = REPOSITORY_ROOT / "examples" / "streaming"
sys.path.insert(0, str(EXAMPLE_DIRECTORY))

STEP_COUNT = 500
ENGINES = ("none", "ds", "ssi")
PARTICLE_COUNTS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000)
TARGET_PARTICLE_COUNT = 1000  # the target error is the median error of `ds` with this many particles
ERROR_TOLERANCE_FACTOR = 10**0.5  # a run succeeds if its error is at most this multiple of the target
GATE_DISTANCE = 5.0  # a track matches a target only below this distance
UNMATCHED_COST = 1e9  # the assignment cost of a pair outside the gate; above any sum of gated distances
INFERENCE_FAILURE_STATUS = 3  # the exit status when every particle has weight zero

# The particle counts that the paper reports for `none` / `ds` / `ssi`.
PUBLISHED_PARTICLE_COUNTS = frozendict(
    beta_bernoulli="200 / 1 / 1",
    gaussian_gaussian="3,000 / 150 / 150",
    kalman="15 / 1 / 1",
    outlier="700 / 65 / 65",
    robot="85 / 1 / 1",
    slam="never / not given / 800",
    mtt="never / not given / 60",
    tree="150 / 90 / 1",
    wheels="550 / 550 / 1",
    delayed_gps="150 / 9 / 1",
)

type Positions = Mapping[int, Sequence[float]]  # (x, y) by identifier


class TrialResult(NamedTuple):
    """Hold the error of one run, in its model's own measure, and its duration."""

    error: float
    seconds: float


def match_tracks(targets: Positions, tracks: Positions, previous_matches: dict[int, int]) -> dict[int, int]:
    """Return the track of each matched target.

    Those of `previous_matches` that are still inside the gate are kept. The rest minimize the total distance.
    """
    distances = {
        (target, track): math.dist(targets[target], tracks[track])
        for target, track in product(targets, tracks)
    }
    matches = {
        target: track
        for target, track in previous_matches.items()
        if distances.get((target, track), math.inf) < GATE_DISTANCE
    }
    free_targets = [target for target in targets if target not in matches]
    free_tracks = [track for track in tracks if track not in matches.values()]
    costs = np.array([distances[pair] for pair in product(free_targets, free_tracks)])
    costs = costs.reshape(len(free_targets), len(free_tracks))
    assignment = linear_sum_assignment(np.where(costs < GATE_DISTANCE, costs, UNMATCHED_COST))
    for target_index, track_index in zip(*assignment, strict=True):
        if costs[target_index, track_index] < GATE_DISTANCE:
            matches[free_targets[target_index]] = free_tracks[track_index]
    return matches


def measure_tracking_error(stream: planppl.Stream, rng: np.random.Generator) -> float:
    """Return 1 / MOTA - 1 (multiple-object tracking accuracy), from one draw of the tracks at each step."""
    matches: dict[int, int] = {}
    error_count = target_count = 0
    for row, targets in islice(simulators.simulate_mtt(rng), STEP_COUNT):
        stream.step(tuple(row.values()))
        tracks = {int(identifier[0]): (x[0], y[0]) for identifier, x, y in stream.draws(1) if identifier[0]}
        previous_matches, matches = matches, match_tracks(targets, tracks, matches)
        switch_count = sum(previous_matches.get(target, track) != track for target, track in matches.items())
        error_count += len(tracks) + len(targets) - 2 * len(matches) + switch_count
        target_count += len(targets)
    return error_count / (target_count - error_count) if error_count < target_count else math.inf


@cache
def load_model(name: str) -> planppl.Model:
    return planppl.load(EXAMPLE_DIRECTORY / f"{name}.ppl")


def run_batch_trial(name: str, rng: np.random.Generator, options: dict[str, object]) -> TrialResult:
    """Return the mean squared error and the `run_s` of the model `name` on rows simulated with `rng`."""
    rows, true_states = zip(*islice(simulators.SIMULATORS[name](rng), STEP_COUNT), strict=True)
    data = np.array([list(row.values()) for row in rows], float).squeeze()
    report = load_model(name).run(data, **options).to_dict()
    yields = [value if isinstance(value, list) else [value] for value in report["yields"]]
    means = np.array([[summary["mean"] for summary in summaries] for summaries in yields])
    squared_errors = (means - np.reshape(true_states, (STEP_COUNT, -1))) ** 2
    return TrialResult(float(squared_errors.sum() / STEP_COUNT), report["timing"]["run_s"])


@cache
def run_trial(name: str, engine: str, particle_count: int, seed: int) -> TrialResult:
    """Run the model `name` once. `seed` seeds the filter only: every trial has the same simulator seed."""
    rng = np.random.default_rng(0)
    options = {"engine": engine, "particles": particle_count, "seed": seed, "threads": 1, "force": True}
    online_error_functions = {
        "robot": drive_robot.run_control_loop,
        "delayed_gps": drive_delayed_gps.run_control_loop,
        "slam": drive_slam.run_control_loop,
        "mtt": measure_tracking_error,
    }
    try:
        if name not in online_error_functions:
            return run_batch_trial(name, rng, options)
        start_time = time.perf_counter()
        error = online_error_functions[name](load_model(name).stream(**options), rng)
        return TrialResult(error, time.perf_counter() - start_time)
    except planppl.Error as exception:
        if exception.exit_status != INFERENCE_FAILURE_STATUS:
            raise
        return TrialResult(math.inf, math.nan)


def find_min_particle_count(name: str, engine: str, repeat_count: int, max_error: float) -> str:
    """Return a cell with the first count where 90% of runs are within `max_error`, and the median time."""
    max_failure_count = repeat_count // 10
    for particle_count in PARTICLE_COUNTS:
        durations, failure_count = [], 0
        for seed in range(repeat_count):
            error, seconds = run_trial(name, engine, particle_count, seed)
            durations.append(seconds)
            if not (math.isfinite(error) and error <= max_error):
                failure_count += 1
            if failure_count > max_failure_count:
                break
        else:
            return f"{particle_count:,} ({1000 * np.nanmedian(durations):,.1f} ms)"
    return "never"


def evaluate_model(repeat_count: int, name: str) -> list[str]:
    """Return the table cells of the model `name`, from `repeat_count` runs at each particle count."""
    errors = [run_trial(name, "ds", TARGET_PARTICLE_COUNT, seed).error for seed in range(repeat_count)]
    target_error = np.median(errors)
    max_error = ERROR_TOLERANCE_FACTOR * target_error
    cells = [find_min_particle_count(name, engine, repeat_count, max_error) for engine in ENGINES]
    return [f"`{name}`", f"{target_error:.3g}", *cells, PUBLISHED_PARTICLE_COUNTS[name]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = list(PUBLISHED_PARTICLE_COUNTS)
    parser.add_argument("models", nargs="*", choices=names, metavar="MODEL", help="default: all")
    parser.add_argument("--repeats", type=int, default=10, help="runs at each particle count")
    parser.add_argument("--workers", type=int, default=1, help="processes")
    options = parser.parse_args()
    print_header("Model", "Target error", *(f"`{engine}`" for engine in ENGINES), "Published particles")
    with ProcessPoolExecutor(options.workers) as pool:
        for cells in pool.map(partial(evaluate_model, options.repeats), options.models or names):
            print_row(*cells)


if __name__ == "__main__":
    main()
