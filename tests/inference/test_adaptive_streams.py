"""A stream with no particle count is accurate at every row, however it is batched, saved or resumed."""

import json

import numpy as np
import pytest
from pytest import approx
from scipy import stats
from scipy.special import logsumexp

import planppl
from planppl.inference.streaming import parameter_strategy
from tests.api.models import assert_close

OPTIONS = {"seed": 1, "threads": 1}
TWO_VARIANCES = """
def model(readings):
    q = sample(InvGamma(2, 1))
    r = sample(InvGamma(2, 1))
    level = sample(Gaussian(0, 100))
    for reading in readings:
        level = sample(Gaussian(level, q))
        observe(Gaussian(level, r), reading)
        yield log(r), level
    return log(r), level
"""
WITH_HISTORY = (
    TWO_VARIANCES.replace("    for", "    levels = []\n    for")
    .replace("yield log(r), level", "levels.append(level)")
    .replace("return log(r), level", "return levels")
)
# The state is discrete, so that only a particle filter applies.
COUNTER = """
def model(readings):
    count = 0
    for reading in readings:
        increment:sample = sample(Poisson(1))
        count += increment
        observe(Gaussian(count, 0.25), reading)
        yield count
"""


def simulate_level(row_count):
    rng = np.random.default_rng(0)
    return np.cumsum(rng.normal(0, 2, row_count)) + rng.normal(0, 10, row_count)


def compute_grid_posterior(readings):
    """Return the mean and the sd of the two yields of `TWO_VARIANCES` at each row, and the log evidence."""
    grid = np.linspace(-4, 9, 120)
    log_q, log_r = (axis.ravel() for axis in np.meshgrid(grid, grid))
    log_weights = sum(
        stats.invgamma(2).logpdf(np.exp(x)) + x + np.log(grid[1] - grid[0]) for x in (log_q, log_r)
    )
    means, variances, moments = np.zeros_like(log_q), 100.0, []
    for reading in readings:
        variances = variances + np.exp(log_q)
        total = variances + np.exp(log_r)
        log_weights = log_weights - 0.5 * ((reading - means) ** 2 / total + np.log(2 * np.pi * total))
        means, variances = means + variances / total * (reading - means), variances * np.exp(log_r) / total
        weights = np.exp(log_weights - logsumexp(log_weights))
        centers = np.array([weights @ log_r, weights @ means])
        moments.append(
            [centers, np.sqrt([weights @ log_r**2, weights @ (means**2 + variances)] - centers**2)]
        )
    return *np.transpose(moments, (1, 0, 2)), logsumexp(log_weights)


def read_means(yields):
    return np.array([[summary["mean"] for summary in item] for item in yields])


def test_refreshed_parameters_are_accurate_at_every_row_and_across_a_save(tmp_path, monkeypatch):
    monkeypatch.setattr(parameter_strategy, "MAX_FILE_RUN_ROWS", 0)  # so that the stream gives the result
    model, readings = planppl.loads(TWO_VARIANCES), simulate_level(300)
    means, sds, log_evidence = compute_grid_posterior(readings)
    stream = model.stream(**OPTIONS)
    yields = stream.feed(readings[:20])
    stream.save_state(tmp_path / "state")
    resumed = model.run(readings[20:], resume=tmp_path / "state", threads=1)
    assert np.abs((read_means(yields + resumed.yields) - means) / sds).max() < 0.35
    assert resumed.log_evidence == approx(log_evidence, abs=0.3) and not resumed.warnings
    assert "effort" not in resumed.to_dict()


@pytest.mark.parametrize(
    ("source", "readings"), [(TWO_VARIANCES, simulate_level(12)), (COUNTER, [*range(70), *range(76, 110)])]
)
def test_results_do_not_depend_on_the_batches(source, readings):
    model = planppl.loads(source)
    stream = model.stream(**OPTIONS)
    assert_close(
        [stream.step(float(reading)) for reading in readings], model.stream(**OPTIONS).feed(readings)
    )


def test_saving_a_state_does_not_change_a_run_on_a_file(tmp_path):
    model, readings, state_path = planppl.loads(WITH_HISTORY), simulate_level(60), tmp_path / "state"
    for rows, options in (readings[:40], {"save_state": state_path}), (readings[40:], {"resume": state_path}):
        expected = model.run(readings[: 40 + 20 * ("resume" in options)], forecast=2, **OPTIONS)
        actual = model.run(rows, forecast=2, **options, **OPTIONS)
        assert_close(actual.to_dict() | {"timing": None}, expected.to_dict() | {"timing": None})
    assert state_path.stat().st_size < 500_000  # it has the rows, and no history for each particle


def test_rare_row_is_rerun_with_more_particles_in_constant_memory(tmp_path):
    readings = np.array([*range(1, 41), *range(47, 300)], float)  # an increment of 7 has probability 7e-5
    counts = np.arange(330)
    transition = stats.poisson(1).pmf(counts[:, None] - counts)
    probabilities, log_evidence, means = (counts == 0) * 1.0, 0.0, []
    for reading in readings:
        probabilities = transition @ probabilities * stats.norm(counts, 0.5).pdf(reading)
        log_evidence += np.log(probabilities.sum())
        probabilities /= probabilities.sum()
        means.append(probabilities @ counts)

    stream = planppl.loads(COUNTER).stream(**OPTIONS)
    assert [summary["mean"] for summary in stream.feed(readings)] == approx(means, abs=0.15)
    assert stream.log_evidence == approx(log_evidence, abs=0.6) and not stream.warnings
    stream.save_state(tmp_path / "state")
    [saved] = json.loads((tmp_path / "state").read_text())["content"]["filters"].values()
    assert (saved["size"], saved["row_log"]) == (4096, None)
    assert stream._series.row_log.start_row > 200


def test_stream_warns_when_its_largest_filter_fails():
    stream = planppl.loads(COUNTER).stream(**OPTIONS)
    stream.feed([1, 2, 3, 30])
    assert [(warning["code"], warning["first_row"]) for warning in stream.warnings] == [("degenerate", 3)]


def test_parameters_beside_a_sampled_state_are_refreshed():
    source = TWO_VARIANCES.replace("level = sample", "level:sample = sample").replace("q = ", "q:sample = ")
    readings = simulate_level(40) / 8
    means, sds, _ = compute_grid_posterior(readings)
    stream = planppl.loads(source.replace("r = ", "r:sample = ")).stream(**OPTIONS)
    assert np.abs((read_means(stream.feed(readings)) - means) / sds)[2:].max() < 0.35


def test_history_that_is_read_after_an_early_return_is_recorded_on_demand():
    source = WITH_HISTORY.replace(
        "    return levels", "        if reading > 1e3:\n            break\n    return max(levels)"
    )
    model, readings = planppl.loads(source), [*simulate_level(6), 2e3, 0.0]
    stream = model.stream(**OPTIONS)
    stream.feed(readings)
    assert stream.has_returned and stream.finish().result == approx(
        model.run(readings, **OPTIONS).result, rel=0.2
    )


BOUNDED_NOISE = """
def model(rows):
    level = sample(Gaussian(2, 1))
    for count, limit in rows:
        level = sample(Gaussian(level, 0.003))
        observe(Poisson(exp(level)), count)
        if limit is not None:
            observe(Uniform(level - 0.05, level + 0.05), limit)
        yield level
"""


def test_window_is_saved_and_survives_a_bad_row(tmp_path):
    model = planppl.loads(BOUNDED_NOISE)
    rows = [(count, None) for count in np.random.default_rng(0).poisson(np.repeat([8, 40], 30))]
    expected = model.stream(**OPTIONS).feed(rows)
    assert expected[35]["mean"] > 3.3  # a particle filter lags far behind the jump at row 30
    stream = model.stream(on_error="skip", **OPTIONS)
    yields = stream.feed([*rows[:10], (-1, None), ("oops", None), *rows[10:25]])
    stream.save_state(tmp_path / "state")
    assert_close(yields + model.stream(resume=tmp_path / "state").feed(rows[25:]), expected)


def test_particle_filter_continues_a_window_that_cannot_fit_a_row(tmp_path):
    model, state_path = planppl.loads(BOUNDED_NOISE), tmp_path / "state"
    model.run([(8, None), (7, None)] * 5, save_state=state_path, **OPTIONS)
    stream = model.stream(resume=state_path)
    assert stream.step((8, 2.3))["mean"] == approx(2.3, abs=0.02)
    stream.save_state(state_path)
    assert model.stream(resume=state_path).step((8, None)) == approx(stream.step((8, None)))


def test_modes_that_the_window_misses_are_found_by_particles():
    model = planppl.loads("""
def model(heights):
    x = sample(Gaussian(0, sd=60))
    for height in heights:
        x = sample(Gaussian(x, 0.01))
        observe(Gaussian(sin(x / 3) + 0.01 * x, 0.01), height)
        yield x
""")
    grid = np.linspace(-400, 400, 40_001)
    masses = stats.norm(0, 60).pdf(grid) * stats.norm(np.sin(grid / 3) + 0.01 * grid, 0.1).pdf(0.3) * 0.02
    stream = model.stream(**OPTIONS)
    assert stream.step(0.3)["mean"] == approx(masses @ grid / masses.sum(), abs=5)
    assert stream.log_evidence == approx(np.log(masses.sum()), abs=0.15)
