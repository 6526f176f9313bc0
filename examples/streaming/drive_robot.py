"""Steer the robot to the origin, with a linear-quadratic regulator on the filter's state estimate."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from simulators import CONTROL_COST, LQR_GAIN, STATE_COST, RobotSimulation, simulate_robot

import planppl


def run_control_loop(
    stream: planppl.Stream,
    rng: np.random.Generator,
    step_count: int = 500,
    simulator: Callable[[np.random.Generator], RobotSimulation] = simulate_robot,
) -> float:
    """Control `simulator` for `step_count` steps with the estimates of `stream`, and return the mean cost."""
    simulation = simulator(rng)
    row, state = next(simulation)
    total_cost = 0.0
    for _ in range(step_count - 1):
        estimate = stream.step(tuple(row.values()))
        control_input = float(LQR_GAIN @ [summary["mean"] for summary in estimate])
        row, state = simulation.send(control_input)
        total_cost += state @ STATE_COST @ state + CONTROL_COST[2, 2] * control_input**2
    return total_cost / (step_count - 1)


if __name__ == "__main__":
    model = planppl.load(Path(__file__).with_name("robot.ppl"))
    mean_cost = run_control_loop(model.stream(particles=1), np.random.default_rng(1))
    print(f"mean control cost: {mean_cost:.1f}")
