"""Move the robot along the strip, and reverse when a posterior draw of its position is at an end."""

from pathlib import Path

import numpy as np
from simulators import choose_slam_command, simulate_slam

import planppl


def run_control_loop(stream: planppl.Stream, rng: np.random.Generator, step_count: int = 500) -> float:
    """Control the robot for `step_count` steps, and return the mean squared error of its position and map."""
    simulation = simulate_slam(rng)
    row, true_state = next(simulation)
    command, total_error = 1, 0.0
    for _ in range(step_count):
        position, strip = stream.step(tuple(row.values()))
        means = [summary["mean"] for summary in (position, *strip)]
        total_error += sum(
            (mean - true_value) ** 2 for mean, true_value in zip(means, true_state, strict=True)
        )
        position_draws, _ = stream.draws(1)
        command = choose_slam_command(command, position_draws[0])
        row, true_state = simulation.send(command)
    return total_error / step_count


if __name__ == "__main__":
    model = planppl.load(Path(__file__).with_name("slam.ppl"))
    mean_error = run_control_loop(model.stream(particles=800, seed=1), np.random.default_rng(1))
    print(f"mean squared error: {mean_error:.3f}")
