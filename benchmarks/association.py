"""Compare `examples/clutter.ppl` with a JPDA filter, and measure the coverage of a heading across pi."""

import argparse
import itertools
import math
import time

import numpy as np
from scipy import stats

import planppl
from benchmarks.baselines.problems import FloatArray
from benchmarks.markdown import print_header, print_row
from benchmarks.processes import BENCHMARK_DIRECTORY, REPOSITORY_ROOT
from examples import simulations

DETECTION_VARIANCE = 0.25
GATE_DISTANCE = 25.0  # the squared Mahalanobis distance beyond which JPDA ignores a detection
LOST_DISTANCE = 3.0  # a track is lost if it ends this far from its target, which is 6 sds of a detection
TRANSITION = np.kron([[1, 1], [0, 1]], np.eye(2))


def run_jpda(scans: list[list[list[float]]]) -> FloatArray:
    """Return the filtered positions, of shape (scans, targets, 2), from all the joint associations."""
    means = simulations.CLUTTER_STARTS.astype(float)
    covariances = np.tile(np.diag([1, 1, 0.0025, 0.0025]), (len(means), 1, 1))
    odds = simulations.DETECTION_PROBABILITY / simulations.CLUTTER_DENSITY
    positions = []
    for scan in scans:
        means = means @ TRANSITION.T
        covariances = TRANSITION @ covariances @ TRANSITION.T + simulations.compute_acceleration_covariance(
            0.001
        )
        innovation_covariances = covariances[:, :2, :2] + DETECTION_VARIANCE * np.eye(2)
        precisions = np.linalg.inv(innovation_covariances)
        residuals = np.reshape(scan, (1, -1, 2)) - means[:, None, :2]
        distances = np.einsum("tdi,tij,tdj->td", residuals, precisions, residuals)
        densities = np.exp(-0.5 * distances) * np.sqrt(np.linalg.det(precisions))[:, None] / math.tau
        # The last column, at index -1, is for a target that has no detection.
        weights = np.column_stack(
            [odds * densities, np.full(len(means), 1 - simulations.DETECTION_PROBABILITY)]
        )
        probabilities = np.zeros_like(weights)
        targets = np.arange(len(means))
        for indices in itertools.product(*([-1, *np.flatnonzero(row < GATE_DISTANCE)] for row in distances)):
            if all(index < 0 or indices.count(index) == 1 for index in indices):
                probabilities[targets, indices] += weights[targets, indices].prod()
        probabilities = (probabilities / probabilities.sum(axis=1, keepdims=True))[:, :-1]
        for target in targets:
            gain = covariances[target, :, :2] @ precisions[target]
            residual = probabilities[target] @ residuals[target]
            spread = (probabilities[target] * residuals[target].T) @ residuals[target] - np.outer(
                residual, residual
            )
            shrinkage = probabilities[target].sum() * innovation_covariances[target]
            means[target] += gain @ residual
            covariances[target] += gain @ (spread - shrinkage) @ gain.T
        positions.append(means[:, :2].copy())
    return np.array(positions)


def compare_with_jpda(scene_count: int) -> None:
    """Print the lost tracks, the error and the CPU time of each filter on `scene_count` scenes."""
    model = planppl.load(REPOSITORY_ROOT / "examples" / "clutter.ppl")
    scenes = [
        simulations.simulate_clutter(np.random.default_rng(seed)) for seed in range(100, 100 + scene_count)
    ]
    warning_codes = []

    def run_planppl(scans: list[list[list[float]]]) -> FloatArray:
        posterior = model.run([{"detections": scan} for scan in scans], seed=1, threads=1)
        warning_codes.extend(warning["code"] for warning in posterior.warnings)
        return np.array(
            [[[entry["mean"] for entry in position] for position in row] for row in posterior.yields]
        )

    print_header(
        "Filter",
        "Lost tracks",
        "RMSE",
        "CPU s a scene",
        title=f"Three crossing targets, {scene_count} scenes",
    )
    for name, run_filter in ("JPDA", run_jpda), ("planppl, default run", run_planppl):
        start_time = time.process_time()
        errors = np.linalg.norm(
            [run_filter(scene.columns["detections"]) - scene.states for scene in scenes], axis=-1
        )
        seconds = (time.process_time() - start_time) / scene_count
        lost_count = (errors[:, -1] > LOST_DISTANCE).sum()
        print_row(
            name,
            f"{lost_count} of {errors[:, -1].size}",
            f"{np.sqrt((errors**2).mean()):.3f}",
            f"{seconds:.2f}",
        )
    print(f"\nWarnings: {', '.join(warning_codes) or 'none'}")


def measure_heading_coverage(series_count: int, row_count: int = 200) -> None:
    """Print how often the 95% intervals of `models/heading.ppl` contain a heading that starts at pi."""
    source = (BENCHMARK_DIRECTORY / "models" / "heading.ppl").read_text()
    rng = np.random.default_rng(1)
    headings = math.pi + rng.normal(0, 0.1, (series_count, row_count)).cumsum(axis=1)
    readings = np.angle(np.exp(1j * rng.normal(headings, 0.3)))
    print_header(
        "Family", "Coverage", title=f"A heading across pi, {series_count} series of {row_count} rows"
    )
    for family, prefix in ("Gaussian", ""), ("WrappedGaussian", "circular_"):
        model = planppl.loads(source.replace("WrappedGaussian", family))
        rows = [model.run(series, seed=1, threads=1).yields for series in readings]
        means, sds = (
            np.array([[row[prefix + key] for row in series] for series in rows]) for key in ("mean", "sd")
        )
        is_covered = abs(np.angle(np.exp(1j * (headings - means)))) < stats.norm.ppf(0.975) * sds
        print_row(f"`{family}`", f"{is_covered.mean():.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenes", type=int, default=50, help="the number of scenes, and of heading series")
    arguments = parser.parse_args()
    measure_heading_coverage(arguments.scenes)
    compare_with_jpda(arguments.scenes)


if __name__ == "__main__":
    main()
