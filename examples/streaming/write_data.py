"""Write the data file of each streaming example. The controllers in these simulations read the true state."""

import csv
from pathlib import Path

import numpy as np
from simulators import LQR_GAIN, SIMULATORS, choose_slam_command

ROW_COUNT = 500
CONTROLLERS = frozendict(
    robot=lambda row, state: LQR_GAIN @ state,
    delayed_gps=lambda row, state: LQR_GAIN @ state,
    slam=lambda row, state: choose_slam_command(row["command"], state[0]),
)


def write_data_file(name: str) -> None:
    """Simulate the example `name`, and write NAME.csv beside its program."""
    simulation = SIMULATORS[name](np.random.default_rng(1))
    choose_command = CONTROLLERS.get(name, lambda row, state: None)
    row, state = next(simulation)
    with Path(__file__).with_name(f"{name}.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(row.keys())
        for _ in range(ROW_COUNT):
            writer.writerow("" if value is None else f"{value:.6g}" for value in row.values())
            row, state = simulation.send(choose_command(row, state))


if __name__ == "__main__":
    for name in SIMULATORS:
        write_data_file(name)
