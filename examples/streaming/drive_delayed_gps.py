"""Steer the robot to the origin when its GPS fixes are delayed."""

from functools import partial
from pathlib import Path

import drive_robot
import numpy as np
from simulators import simulate_delayed_gps

import planppl

run_control_loop = partial(drive_robot.run_control_loop, simulator=simulate_delayed_gps)

if __name__ == "__main__":
    model = planppl.load(Path(__file__).with_name("delayed_gps.ppl"))
    mean_cost = run_control_loop(model.stream(particles=1), np.random.default_rng(1))
    print(f"mean control cost: {mean_cost:.1f}")
