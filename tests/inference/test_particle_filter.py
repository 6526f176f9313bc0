"""A single pass warns of particle degeneracy, and rejects a particle count that exceeds the memory."""

import numpy as np
import pytest

import planppl
from tests.inference.references import simulate_random_walk

UNKNOWN_SCALE_SOURCE = """
def unknown_scale(ys):
    q = sample({prior})
    sd = sqrt(q + 0.1)
    x = 0
    for y in ys:
        x:sample = sample(Gaussian(x, sd=sd))
        observe(Gaussian(x, 1), y)
        yield x
    return 2 * sd
"""


def get_degenerate_names(posterior):
    return [warning["variable"] for warning in posterior.warnings if warning["code"] == "collapsed"]


@pytest.mark.parametrize(("particles", "expected_names"), [(200, ["q"]), (100_000, [])])
def test_function_of_static_parameter_warns_only_with_few_particles(particles, expected_names):
    model = planppl.loads(UNKNOWN_SCALE_SOURCE.format(prior="Gamma(2, 2)"))
    assert (
        get_degenerate_names(model.run(simulate_random_walk(100, 1, 1), particles=particles, seed=1))
        == expected_names
    )


def test_stream_warns_of_degenerate_static_parameter():
    stream = planppl.loads(UNKNOWN_SCALE_SOURCE.format(prior="Gamma(2, 2)")).stream(particles=200, seed=1)
    stream.feed(simulate_random_walk(100, 1, 1))
    assert get_degenerate_names(stream.finish()) == ["q"]


def test_unanimous_discrete_parameter_does_not_warn():
    model = planppl.loads(UNKNOWN_SCALE_SOURCE.format(prior="Bernoulli(0.5)"))
    assert get_degenerate_names(model.run(simulate_random_walk(100, 1, 1), particles=1000, seed=1)) == []


CHANGE_POINT_SOURCE = """
def change(ys):
    change_row:sample = sample(RandInt(0, 199))
    x = 0
    for t, y in enumerate(ys):
        x:sample = sample(Gaussian(0.5 * x, 0.1))
        observe(Gaussian(x + (0 if t < change_row else 1), 1), y)
        yield x
    return change_row
"""


@pytest.mark.parametrize(("particles", "expected_names"), [(300, ["change_row"]), (100_000, [])])
def test_copies_of_discrete_parameter_count_as_one_sample(particles, expected_names):
    ys = np.random.default_rng(0).normal(np.arange(200) >= 120)
    model = planppl.loads(CHANGE_POINT_SOURCE)
    assert get_degenerate_names(model.run(ys, particles=particles, seed=1)) == expected_names
    stream = model.stream(particles=particles, seed=1)
    stream.feed(ys)
    assert get_degenerate_names(stream.finish()) == expected_names


def test_sampled_initial_state_is_not_a_static_parameter():
    source = UNKNOWN_SCALE_SOURCE.format(prior="Delta(1)").replace(
        "x = 0", "x0:sample = sample(Gaussian(0, 1))\n    x = x0"
    )
    assert (
        get_degenerate_names(
            planppl.loads(source).run(simulate_random_walk(100, 1, 1), particles=200, seed=1)
        )
        == []
    )


@pytest.mark.parametrize("particles", [10**12, 10**30])
def test_particle_count_beyond_memory_is_rejected(particles):
    with pytest.raises(planppl.Error, match="GB of memory") as raised:
        planppl.loads(UNKNOWN_SCALE_SOURCE.format(prior="Gamma(2, 2)")).run([1.0], particles=particles)
    assert raised.value.exit_status == 2


@pytest.mark.parametrize(("particles", "expected_names"), [(100, ["x"]), (20_000, [])])
def test_start_of_history_warns_only_with_few_particles(particles, expected_names):
    source = (
        UNKNOWN_SCALE_SOURCE.format(prior="Delta(1)")
        .replace("x = 0", "x, xs = 0, []")
        .replace("yield x", "xs.append(x)")
    )
    model = planppl.loads(source.replace("2 * sd", "xs"))
    assert (
        get_degenerate_names(model.run(simulate_random_walk(100, 1, 1), particles=particles, seed=1))
        == expected_names
    )
