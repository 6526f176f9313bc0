"""Measure default streams: coverage on simulated tracks, speed beside FilterPy, and a million rows.

python -m benchmarks.tracking coverage [--tracks 50] [SCENARIO...]
python -m benchmarks.tracking speed --python peers/bin/python
python -m benchmarks.tracking scaling [--rows 100000 1000000]

Each track is drawn from its model's prior, so a right filter's 95% intervals cover the truth 95% of the time.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import planppl
from benchmarks.markdown import print_header, print_row
from benchmarks.processes import BENCHMARK_DIRECTORY, PLANPPL_COMMAND, WORKER_DIRECTORY, run_process

MODEL_DIRECTORY = BENCHMARK_DIRECTORY / "models" / "tracking"
TRACK_ROWS = 60
LOST_ERROR_SD = 5.0  # of the last estimate, from which a track counts as lost
MAP_CELL_COUNT = 1500
SPEED_ROWS = 3000
SPEED_ROUNDS = 5

TRANSITION = np.kron(np.eye(2), [[1.0, 1.0], [0.0, 1.0]])  # of (x, x velocity, y, y velocity)
UNIT_NOISE = np.kron(np.eye(2), [[1 / 3, 1 / 2], [1 / 2, 1]])
RADAR_PRIOR_SDS = np.array([2000.0, 30.0, 2000.0, 30.0])
RADAR_NOISE_SDS = np.array([5.0, 0.002])
PRIOR_MEAN = np.array([5000.0, 0.0, 5000.0, 0.0])

type Track = tuple[np.ndarray, np.ndarray]  # the rows, and the true values of the yields


def simulate_target(
    rng: np.random.Generator, prior_sds: np.ndarray, intensity: float, row_count: int
) -> np.ndarray:
    """Return the positions, of shape (`row_count`, 2), of a target under white-noise acceleration."""
    state, positions = rng.normal(PRIOR_MEAN, prior_sds), []
    for noise in rng.multivariate_normal(np.zeros(4), intensity * UNIT_NOISE, row_count):
        state = TRANSITION @ state + noise
        positions.append(state[::2])
    return np.array(positions)


def simulate_radar(rng: np.random.Generator, row_count: int = TRACK_ROWS) -> Track:
    positions = simulate_target(rng, RADAR_PRIOR_SDS, 0.1, row_count)
    x, y = positions.T
    return rng.normal(np.column_stack([np.hypot(x, y), np.arctan2(y, x)]), RADAR_NOISE_SDS), positions


def simulate_bearings(rng: np.random.Generator) -> Track:
    """The observer turns by a right angle at a third of the rows, which makes the range observable."""
    positions = simulate_target(rng, np.array([1500.0, 10.0, 1500.0, 10.0]), 0.01, TRACK_ROWS)
    velocities = np.where(np.arange(TRACK_ROWS)[:, None] < TRACK_ROWS // 3, [40.0, 0.0], [0.0, 40.0])
    observer = velocities.cumsum(axis=0)
    x, y = (positions - observer).T
    return np.column_stack([observer, rng.normal(np.arctan2(y, x), 0.005)]), positions


def compute_height(x: np.ndarray) -> np.ndarray:
    return 30 * np.sin(x / 40) + 15 * np.sin(x / 17 + 1) + 8 * np.sin(x / 7.3 + 2)


def simulate_map(
    rng: np.random.Generator, snap_position: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> Track:
    distances = np.full(TRACK_ROWS, 3.0)
    positions = rng.normal(500, 150) + rng.normal(distances, 0.5).cumsum()
    heights = rng.normal(compute_height(snap_position(positions)), 2)
    return np.column_stack([distances, heights]), positions[:, None]


def simulate_grid_map(rng: np.random.Generator) -> Track:
    return simulate_map(rng, lambda x: np.floor(x.clip(0, MAP_CELL_COUNT - 1)))


SCENARIOS = frozendict(
    radar=simulate_radar, bearings=simulate_bearings, smooth_map=simulate_map, grid_map=simulate_grid_map
)


def run_iterated_ekf(rows: np.ndarray) -> np.ndarray:
    """Return the positions that an iterated extended Kalman filter estimates from the radar `rows`."""
    mean, covariance, estimates = PRIOR_MEAN, np.diag(RADAR_PRIOR_SDS**2), []
    for row in rows:
        mean, covariance = TRANSITION @ mean, TRANSITION @ covariance @ TRANSITION.T + 0.1 * UNIT_NOISE
        point = mean
        for _ in range(20):
            x, y = point[::2]
            distance = np.hypot(x, y)
            jacobian = np.array([[x, 0, y, 0], [-y / distance, 0, x / distance, 0]]) / distance
            innovation = row - [distance, np.arctan2(y, x)] - jacobian @ (mean - point)
            total = jacobian @ covariance @ jacobian.T + np.diag(RADAR_NOISE_SDS**2)
            gain = np.linalg.solve(total, jacobian @ covariance).T
            point = mean + gain @ innovation
        mean, covariance = point, covariance - gain @ total @ gain.T
        estimates.append(mean[::2])
    return np.array(estimates)


def compute_rmse(errors: list[np.ndarray]) -> float:
    """Return the root mean square of the distances in `errors`, which has an array for each track."""
    return float(np.sqrt(np.square(errors).sum(axis=-1).mean()))


def measure_coverage(name: str, track_count: int) -> None:
    """Stream `track_count` tracks of the scenario `name`, and print its table row."""
    model = planppl.load(MODEL_DIRECTORY / f"{name}.ppl")
    arguments = {"heights": compute_height(np.arange(MAP_CELL_COUNT))} if name == "grid_map" else {}
    coverages, errors, ekf_errors, lost_count, silent_seeds, warned_count = [], [], [], 0, [], 0
    start_time = time.process_time()
    for seed in range(track_count):
        rows, truth = SCENARIOS[name](np.random.default_rng(seed))
        stream = model.stream(seed=seed, threads=1, arg=arguments)
        yields = stream.feed(rows)
        means, sds = (np.array([[leaf[key] for leaf in item] for item in yields]) for key in ("mean", "sd"))
        errors.append(means - truth)
        coverages.append(np.abs(errors[-1]) < 1.96 * sds)
        is_lost = (np.abs(errors[-1][-1]) > LOST_ERROR_SD * sds[-1]).any()
        lost_count += is_lost
        warned_count += bool(stream.warnings)
        silent_seeds += [seed] * bool(is_lost and not stream.warnings)
        if name == "radar":
            ekf_errors.append(run_iterated_ekf(rows) - truth)
    print_row(
        f"`{name}`",
        f"{np.mean(coverages):.1%}",
        lost_count,
        " ".join(map(str, silent_seeds)) or "none",
        warned_count,
        f"{compute_rmse(errors):.4f}",
        f"{compute_rmse(ekf_errors):.4f}" if ekf_errors else "",
        f"{(time.process_time() - start_time) / track_count:.2f}",
    )


def measure_speed(peer_python: str) -> None:
    """Print the CPU time of a radar row through `feed` and in FilterPy's UKF, and the latency of `step`."""
    model = planppl.load(MODEL_DIRECTORY / "radar.ppl")
    rows, _ = simulate_radar(np.random.default_rng(0), SPEED_ROWS)
    feed_seconds, peer_seconds = [], []
    with tempfile.TemporaryDirectory() as directory:
        rows_path = Path(directory) / "rows.json"
        rows_path.write_text(json.dumps(rows.tolist()))
        for _ in range(SPEED_ROUNDS):
            stream = model.stream(seed=0, threads=1)
            stream.warm_up(rows[0])
            start_time = time.process_time()
            stream.feed(rows)
            feed_seconds.append((time.process_time() - start_time) / SPEED_ROWS)
            process = run_process([peer_python, WORKER_DIRECTORY / "time_filterpy.py"], stdin_path=rows_path)
            peer_seconds.append(float(process.stdout))
    stream, latencies = model.stream(seed=0, threads=1), []
    stream.warm_up()
    for row in rows.tolist():
        start_time = time.thread_time()
        stream.step(row)
        latencies.append(time.thread_time() - start_time)
    print_header("`feed`, µs a row", "FilterPy UKF, µs", "Ratio", "`step` median, µs", "`step` worst, µs")
    feed, peer = np.median(feed_seconds), np.median(peer_seconds)
    figures = (f"{1e6 * seconds:,.0f}" for seconds in (feed, peer, np.median(latencies), max(latencies)))
    feed_text, peer_text, *latency_texts = figures
    print_row(feed_text, peer_text, f"{feed / peer:.2f}", *latency_texts)


def measure_scaling(row_counts: list[int]) -> None:
    """Print the time, the memory and the result of a stream whose two unknown variances are 0.1 and 1."""
    print_header("Rows", "CPU s", "Peak MB", "Variances", "Warnings")
    for row_count in row_counts:
        rng = np.random.default_rng(0)
        readings = rng.normal(0, 0.1**0.5, row_count).cumsum() + rng.normal(0, 1, row_count)
        with tempfile.TemporaryDirectory() as directory:
            data_path = Path(directory) / "readings.csv"
            np.savetxt(data_path, readings, "%.6f", header="y", comments="")
            options = ["--data", "-", "--format", "json", "--seed", "1", "--threads", "1"]
            process = run_process(
                [*PLANPPL_COMMAND, "run", MODEL_DIRECTORY / "two_variances.ppl", *options],
                stdin_path=data_path,
            )
        summary = json.loads(process.stdout)
        print_row(
            f"{row_count:,}",
            f"{process.cpu_seconds:.1f}",
            f"{process.peak_memory_mb:.0f}",
            ", ".join(f"{leaf['mean']:.4f} ± {leaf['sd']:.4f}" for leaf in summary["result"]),
            " ".join(warning["code"] for warning in summary["warnings"]) or "none",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("coverage", "speed", "scaling"))
    parser.add_argument("scenarios", nargs="*", choices=SCENARIOS, metavar="SCENARIO", help="default: all")
    parser.add_argument("--tracks", type=int, default=50)
    parser.add_argument("--python", default="peers/bin/python", help="an interpreter that has FilterPy")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_intermixed_args()
    if options.part == "speed":
        measure_speed(options.python)
    elif options.part == "scaling":
        measure_scaling(options.rows)
    else:
        print_header(
            "Scenario", "Coverage", "Lost", "Lost in silence", "Warned", "RMSE", "Iterated EKF", "CPU s"
        )
        for name in options.scenarios or SCENARIOS:
            measure_coverage(name, options.tracks)


if __name__ == "__main__":
    main()
