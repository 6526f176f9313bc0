"""Simulators for the streaming examples.

Each is an infinite generator of (data row, true state). One that has a controller receives its next command
through `send`.
"""

import math
from collections.abc import Generator, Iterator
from itertools import count

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solve_discrete_are

type FloatArray = NDArray[np.float64]
type Row = dict[str, float | None]  # None is a missing value
type Step[State] = tuple[Row, State]
type RobotSimulation = Generator[Step[FloatArray], float]

# The robot's state is its position, velocity and acceleration.
TRANSITION = np.array([[1, 0.1, 0], [0, 1, 0.1], [0, 0, 0]])
STATE_COST = np.diag([1, 0.1, 0.1])
CONTROL_COST = np.diag([1000, 1000, 1])
GPS_PERIOD = 50  # steps between fixes
MAX_GPS_DELAY = 5  # steps; the length of the history in delayed_gps.ppl
CELL_COUNT = 11  # as in slam.ppl
MAX_DETECTION_COUNT = 20  # points in a row of mtt.csv


def _compute_lqr_gain() -> FloatArray:
    """Return the linear-quadratic regulator's control input per unit of each state variable, shape (3,)."""
    transition = TRANSITION + np.diag([0, 0, 1e-6])
    cost_to_go = solve_discrete_are(transition, np.eye(3), STATE_COST, CONTROL_COST)
    return -np.linalg.solve(CONTROL_COST + cost_to_go, cost_to_go @ transition)[2]


LQR_GAIN = _compute_lqr_gain()


def choose_slam_command(command: int, position: float) -> int:
    """Return the next move, 1 or -1: inward if `position` is at an end of the strip, else `command`."""
    if position == CELL_COUNT - 1:
        return -1
    if position == 0:
        return 1
    return command


def _simulate_random_walk(rng: np.random.Generator) -> Iterator[float]:
    position = rng.normal(0, 50)
    while True:
        yield position
        position = rng.normal(position, 1)


def simulate_beta_bernoulli(rng: np.random.Generator) -> Iterator[Step[float]]:
    """Yield coin flips, with the coin's bias."""
    bias = rng.random()
    while True:
        yield {"flip": int(rng.random() < bias)}, bias


def simulate_gaussian_gaussian(rng: np.random.Generator) -> Iterator[Step[tuple[float, float]]]:
    """Yield independent Gaussian observations, with their mean and variance."""
    mean, sd = rng.normal(0, math.sqrt(10)), abs(rng.normal())
    while True:
        yield {"y": rng.normal(mean, sd)}, (mean, sd * sd)


def simulate_kalman(rng: np.random.Generator) -> Iterator[Step[float]]:
    """Yield noisy observations of a random walk, with its position."""
    for position in _simulate_random_walk(rng):
        yield {"y": rng.normal(position, 1)}, position


def simulate_outlier(rng: np.random.Generator) -> Iterator[Step[float]]:
    """Yield observations of a random walk that include outliers, with its position."""
    outlier_rate = rng.beta(100, 1000)
    for position in _simulate_random_walk(rng):
        is_outlier = rng.random() < outlier_rate
        yield {"y": rng.normal(0, 100) if is_outlier else rng.normal(position, 1)}, position


def simulate_tree(rng: np.random.Generator) -> Iterator[Step[tuple[float, float]]]:
    """Yield observations of a fixed root `a` and of a new child `b`, with both values."""
    a = rng.normal(0, 10)
    while True:
        b = rng.normal(a, math.sqrt(10))
        yield {"c": rng.normal(b, math.sqrt(1000)), "d": rng.normal(a, math.sqrt(1000))}, (a, b)


def simulate_wheels(rng: np.random.Generator) -> Iterator[Step[tuple[float, float]]]:
    """Yield the measured speeds of two wheels, with the robot's speed and turn rate."""
    for speed, turn_rate in zip(_simulate_random_walk(rng), _simulate_random_walk(rng), strict=True):
        left = rng.normal(speed - 2 * turn_rate, 1)
        right = rng.normal(speed + 2 * turn_rate, math.sqrt(0.95))
        yield {"left": left, "right": right}, (speed, turn_rate)


def simulate_robot(rng: np.random.Generator, has_gps_delay: bool = False) -> RobotSimulation:
    """Yield the control input, an accelerometer reading and an occasional GPS fix, with the robot's state.

    As in the published benchmark, the GPS has variance 0.1 although the filter assumes 0.001.
    """
    predicted_state = np.array([50, 0, 0.5])
    control_input = 0.0
    positions = [50.0] * MAX_GPS_DELAY  # newest first
    for step_index in count():
        state = rng.normal(predicted_state + np.array([0, 0, control_input]), 0.1)
        positions = [state[0], *positions[:MAX_GPS_DELAY]]
        row: Row = {"push": control_input, "felt": rng.normal(state[2], math.sqrt(0.1)), "fix": None}
        delay = int(rng.integers(2, MAX_GPS_DELAY + 1)) if has_gps_delay else 0
        has_fix = step_index % GPS_PERIOD == 0
        if has_fix:
            row["fix"] = rng.normal(positions[delay], math.sqrt(0.1))
        if has_gps_delay:
            row["delay"] = delay if has_fix else None
        control_input = yield row, state
        predicted_state = TRANSITION @ state


def simulate_delayed_gps(rng: np.random.Generator) -> RobotSimulation:
    """Yield the rows of `simulate_robot`, with each GPS fix delayed by two to five steps."""
    return simulate_robot(rng, has_gps_delay=True)


def simulate_slam(rng: np.random.Generator) -> Generator[Step[tuple[int, ...]], int]:
    """Yield the command and the observed colour of a cell, with the robot's position followed by the map."""
    strip = rng.random(CELL_COUNT) < 0.6
    position, command = 0, 1
    while True:
        if rng.random() > 0.1:  # otherwise the wheels slip
            position = min(max(position + command, 0), CELL_COUNT - 1)
        observation = int(rng.random() < (0.9 if strip[position] else 0.1))
        command = yield {"command": command, "seen": observation}, (position, *strip)


def simulate_mtt(rng: np.random.Generator) -> Iterator[Step[dict[int, FloatArray]]]:
    """Yield unlabelled detections of targets and clutter, with each target's position by its identifier."""
    column_names = [f"{axis}{index + 1}" for index in range(MAX_DETECTION_COUNT) for axis in "xy"]
    identifiers = count(1)
    targets: dict[int, FloatArray] = {}  # each state is (x, y, x velocity, y velocity)
    while True:
        targets = {
            identifier: state for identifier, state in targets.items() if rng.random() < math.exp(-0.02)
        }
        for _ in range(rng.poisson(0.1)):
            targets[next(identifiers)] = rng.normal(0, np.sqrt([1, 1, 0.001, 0.001]))
        for identifier, state in targets.items():
            position, velocity = state[:2], state[2:]
            predicted_state = [*(position + velocity), *velocity]
            targets[identifier] = rng.normal(predicted_state, np.sqrt([0.01, 0.01, 0.1, 0.1]))
        detections = [rng.normal(state[:2], 1) for state in targets.values()]
        detections += list(rng.normal(0, math.sqrt(10), (rng.poisson(1), 2)))  # clutter
        coordinates = rng.permutation(detections)[:MAX_DETECTION_COUNT].ravel().tolist()
        row: Row = {"points": len(coordinates) // 2, **dict.fromkeys(column_names)}
        row.update(zip(column_names, coordinates, strict=False))
        yield row, {identifier: state[:2] for identifier, state in targets.items()}


SIMULATORS = frozendict(
    beta_bernoulli=simulate_beta_bernoulli,
    gaussian_gaussian=simulate_gaussian_gaussian,
    kalman=simulate_kalman,
    outlier=simulate_outlier,
    tree=simulate_tree,
    wheels=simulate_wheels,
    robot=simulate_robot,
    delayed_gps=simulate_delayed_gps,
    slam=simulate_slam,
    mtt=simulate_mtt,
)
