"""Simulate the data of the time-series and tracking examples. Run this to write the data files."""

import csv
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CLUTTER_STARTS = np.array([(-20, -10, 1, 0.5), (-20, 10, 1, -0.5), (-20, 0, 1, 0)])  # x, y, vx, vy
CLUTTER_HALF_WIDTH = 30.0  # of the square that the sensor covers
CLUTTER_DENSITY = 0.005
DETECTION_PROBABILITY = 0.9


class Simulation(NamedTuple):
    """The data `columns` by name, and the true `states` that the example estimates, with time first."""

    columns: dict[str, list[object]]
    states: NDArray[np.float64]


def compute_acceleration_covariance(intensity: float) -> NDArray[np.float64]:
    """Return the covariance that one step of white-noise acceleration adds to (x, y, vx, vy)."""
    return np.kron(intensity * np.array([[1 / 3, 1 / 2], [1 / 2, 1]]), np.eye(2)).astype(float)


def simulate_seasonal_forecast(rng: np.random.Generator, row_count: int = 96) -> Simulation:
    angles = 2 * np.pi * np.arange(row_count) / 12
    levels = 100 + np.cumsum(0.8 * 0.98 ** np.arange(row_count) + rng.normal(0, 1, row_count))
    means = levels + 12 * np.sin(angles) + 5 * np.cos(2 * angles)
    months = [f"{2018 + index // 12}-{1 + index % 12:02}-01" for index in range(row_count)]
    columns = {"month": months, "sales": rng.normal(means, 3).round(1).tolist()}
    return Simulation(columns, means)


def simulate_arma(rng: np.random.Generator, row_count: int = 300) -> Simulation:
    burn_in_count = 200
    innovations = rng.normal(0, 2, burn_in_count + row_count)
    values = np.zeros_like(innovations)
    for t in range(2, len(values)):
        values[t] = 1.1 * values[t - 1] - 0.5 * values[t - 2] + innovations[t] + 0.4 * innovations[t - 1]
    readings = 10 + values[burn_in_count:]
    return Simulation({"reading": readings.round(3).tolist()}, readings)


def simulate_seasonal_counts(rng: np.random.Generator, row_count: int = 140) -> Simulation:
    weekdays = np.arange(row_count) % 7
    effects = np.array([0.2, 0.1, 0.1, 0.15, 0.3, -0.3, -0.6])
    rates = np.exp(3.5 + np.cumsum(rng.normal(0, 0.04, row_count)) + effects[weekdays])
    visits = rng.negative_binomial(25, 25 / (25 + rates))
    return Simulation({"weekday": weekdays.tolist(), "visits": visits.tolist()}, rates)


def simulate_volatility(rng: np.random.Generator, row_count: int = 500) -> Simulation:
    deviations = np.zeros(row_count)
    for t in range(1, row_count):
        deviations[t] = 0.95 * deviations[t - 1] + rng.normal(0, 0.25)
    volatilities = np.exp((deviations - 0.5) / 2)
    return Simulation({"return": rng.normal(0, volatilities).round(3).tolist()}, volatilities)


def simulate_regimes(rng: np.random.Generator, row_count: int = 200) -> Simulation:
    regimes = np.zeros(row_count)
    for t in range(1, row_count):
        regimes[t] = rng.random() < (0.75 if regimes[t - 1] else 0.07)
    return Simulation({"growth": rng.normal(0.9 - 1.6 * regimes, 0.6).round(2).tolist()}, regimes)


def simulate_epidemic(rng: np.random.Generator, row_count: int = 80) -> Simulation:
    population, infectious = 10_000, 8.0
    susceptible = population - infectious
    infections = np.zeros(row_count)
    for t in range(row_count):
        infections[t] = -susceptible * np.expm1(-2.2 / 5 * infectious / population)
        susceptible -= infections[t]
        infectious = infectious * np.exp(-1 / 5) + infections[t]
    cases = rng.negative_binomial(20, 20 / (20 + 0.4 * infections))
    return Simulation({"cases": cases.tolist()}, infections)


def simulate_radar(rng: np.random.Generator, row_count: int = 60) -> Simulation:
    position, velocity, turn_rate = (
        -3050 + 1400j,
        5 - 65j,
        0.015,
    )  # complex numbers, so that a turn is a product
    states = np.zeros((row_count, 3))
    for t in range(row_count):
        turn_rate += rng.normal(0, 0.002)
        noise = rng.multivariate_normal(np.zeros(4), compute_acceleration_covariance(1))
        position += velocity * np.expm1(1j * turn_rate) / (1j * turn_rate) + complex(*noise[:2])
        velocity = velocity * np.exp(1j * turn_rate) + complex(*noise[2:])
        states[t] = position.real, position.imag, turn_rate
    distances = rng.normal(np.hypot(states[:, 0], states[:, 1]), 20)
    bearings = rng.normal(np.arctan2(states[:, 1], states[:, 0]), 0.01)
    wrapped_bearings = (bearings + np.pi) % (2 * np.pi) - np.pi
    columns = {"distance": distances.round(1).tolist(), "bearing": wrapped_bearings.round(4).tolist()}
    return Simulation(columns, states)


def simulate_clutter(rng: np.random.Generator, row_count: int = 40) -> Simulation:
    targets = rng.normal(CLUTTER_STARTS, [1, 1, 0.05, 0.05])
    scans: list[object] = []
    positions = np.zeros((row_count, len(targets), 2))
    for t in range(row_count):
        targets[:, :2] += targets[:, 2:]
        targets += rng.multivariate_normal(np.zeros(4), compute_acceleration_covariance(0.001), len(targets))
        positions[t] = targets[:, :2]
        detected = rng.normal(positions[t], 0.5)[rng.random(len(targets)) < DETECTION_PROBABILITY]
        false_count = rng.poisson(CLUTTER_DENSITY * (2 * CLUTTER_HALF_WIDTH) ** 2)
        false_detections = rng.uniform(-CLUTTER_HALF_WIDTH, CLUTTER_HALF_WIDTH, (false_count, 2))
        scans.append(rng.permutation(np.vstack([detected, false_detections])).round(2).tolist())
    return Simulation({"scan": list(range(row_count)), "detections": scans}, positions)


SIMULATORS = frozendict(
    seasonal_forecast=simulate_seasonal_forecast,
    arma=simulate_arma,
    seasonal_counts=simulate_seasonal_counts,
    volatility=simulate_volatility,
    regimes=simulate_regimes,
    epidemic=simulate_epidemic,
    radar=simulate_radar,
    clutter=simulate_clutter,
)


def simulate_example(name: str) -> Simulation:
    """Return the simulation that the data file of the example `name` holds."""
    return SIMULATORS[name](np.random.default_rng(1))


def write_data_file(name: str) -> None:
    """Write the data of the example `name`: as JSON Lines if its cells are lists, and otherwise as CSV."""
    columns = simulate_example(name).columns
    rows = list(zip(*columns.values(), strict=True))
    path = Path(__file__).with_name(name)
    if any(isinstance(cell, list) for cell in rows[0]):
        lines = (json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows)
        path.with_suffix(".jsonl").write_text("".join(lines))
    else:
        with path.with_suffix(".csv").open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([list(columns), *rows])


if __name__ == "__main__":
    for example_name in SIMULATORS:
        write_data_file(example_name)
