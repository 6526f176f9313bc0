"""Tests the degeneracy alarms of the particle filter, and the warning `degenerate`."""

import numpy as np
import pytest

import planppl

RANDOM_WALK_SOURCE = """
def model(readings):
    level:sample = sample(Gaussian(0, 1))
    for reading in readings:
        level:sample = sample(Gaussian(level, 0.02))
        {observation}
        yield level
    return level
"""
STUDENT_T = "observe(StudentT(4, level, 1), reading)"
GAUSSIAN = "observe(Gaussian(level, 1), reading)"
MIXTURE = "observe(Gaussian(level, 10000 if sample(Bernoulli(0.2)) else 1), reading)"
VOLATILITY = "observe(Gaussian(0, exp(level)), reading)"
# Lists of different lengths split the particles into subpopulations.
DIVERGENT = "observe(Gaussian(level + len([0] * sample(RandInt(1, 2))) - 1.5, 1), reading)"
SHIFT_ROW = 60


def simulate_readings(shift=0.0, seed=0):
    rng = np.random.default_rng(seed)
    readings = np.cumsum(rng.normal(0, 0.02**0.5, 80)) + rng.normal(0, 1, 80)
    readings[SHIFT_ROW:] += shift
    return readings


def list_alarm_warnings(posterior):
    return [warning for warning in posterior.warnings if warning["code"] == "degenerate"]


def run_filter(observation, readings, particles=1000, **options):
    model = planppl.loads(RANDOM_WALK_SOURCE.format(observation=observation))
    return model.run(readings, particles=particles, seed=1, threads=1, **options)


@pytest.mark.parametrize(
    ("observation", "max_delay"), [(GAUSSIAN, 0), (DIVERGENT, 0), (STUDENT_T, 4), (MIXTURE, 8)]
)
def test_lost_state_is_reported_at_its_rows(observation, max_delay):
    [warning] = list_alarm_warnings(run_filter(observation, simulate_readings(shift=40.0)))
    assert SHIFT_ROW <= warning["first_row"] <= SHIFT_ROW + max_delay
    assert warning["last_row"] == 79


@pytest.mark.parametrize("observation", [GAUSSIAN, DIVERGENT, STUDENT_T, MIXTURE, VOLATILITY])
def test_healthy_filter_has_no_alarm(observation):
    assert not list_alarm_warnings(run_filter(observation, simulate_readings()))


def test_isolated_outliers_and_gaps_raise_no_alarm():
    readings = simulate_readings()
    readings[[10, 30, 31, 50]] = 1e4
    readings[35:45] = np.nan
    assert not list_alarm_warnings(run_filter(STUDENT_T, readings))


@pytest.mark.parametrize("observation", [STUDENT_T, MIXTURE])
def test_executors_report_the_same_rows(observation):
    readings = simulate_readings(shift=40.0)
    warnings = [
        list_alarm_warnings(run_filter(observation, readings, particles=2500, executor=executor))
        for executor in ("arrays", "looped", "native")
    ]
    assert warnings[0] == warnings[1] == warnings[2] != []


def test_model_without_a_loop_has_no_rows():
    model = planppl.loads("def model():\n x:sample = sample(Gaussian(0, 1))\n observe(Gaussian(x, 1e-6), 1)")
    [warning] = list_alarm_warnings(model.run(particles=1000, seed=1))
    assert "first_row" not in warning


def test_stream_reports_an_alarm_once_when_its_row_arrives():
    readings = simulate_readings(shift=40.0)
    model = planppl.loads(RANDOM_WALK_SOURCE.format(observation=GAUSSIAN))
    stream = model.stream(particles=1000, seed=1)
    reported_rows = []
    for index, reading in enumerate(readings):
        stream.step(reading)
        reported_rows += [(index, warning.rows) for warning in stream.take_live_warnings()]
    assert reported_rows == [(SHIFT_ROW, (SHIFT_ROW, SHIFT_ROW))]
    assert stream.finish().warnings == run_filter(GAUSSIAN, readings).warnings
