"""The default run enumerates finite static parameters. Expected values come from brute force."""

from itertools import combinations, product

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logsumexp, softmax

import planppl
from tests.inference.grid_filter import build_grid, compute_grid_posterior

FAULT_MODEL = """
from logic import at_most

def has_few_faults(faults):
    return at_most(2, faults)

def model(alarms):
    faults = sample(uniform_psdd(12, has_few_faults))
    for index, alarm in enumerate(alarms):
        has_fault = any([faults[(index + 5 * offset) % 12] for offset in range(3)])
        observe(StudentT(3, 4 * has_fault, 1), alarm)
    return faults
"""
ALARMS = np.random.default_rng(0).choice([0.0, 4.0], 30).tolist()

SWITCH_MODEL = """
def model(readings):
    level = sample(Gaussian(0, 1))
    is_fast = sample(Bernoulli(0.001))
    for reading in readings:
        level = sample(Gaussian(level, 1.0 if is_fast else 0.04))
        observe(StudentT(5, level, 1), reading)
        yield is_fast
    return is_fast, level
"""
# The first 40 rows give `is_fast` a probability of 1e-9, and the rest reverse that.
SWITCH_READINGS = [0.0] * 40 + (6 * np.sin(np.arange(25) / 3)).tolist()


def compute_fault_posterior():
    """Return the marginals and the log evidence of `FAULT_MODEL`."""
    states = np.array(
        [np.isin(range(12), ones) for size in range(3) for ones in combinations(range(12), size)]
    )
    has_fault = states[:, (np.arange(len(ALARMS))[:, None] + [0, 5, 10]) % 12].any(axis=2)
    log_joints = stats.t.logpdf(ALARMS, 3, 4 * has_fault).sum(axis=1) - np.log(len(states))
    return softmax(log_joints) @ states, logsumexp(log_joints)


def compute_switch_log_joints(row_count):
    """Return the log probability of each value of `is_fast` and of the first rows of `SWITCH_READINGS`."""
    grid = build_grid(-14, 14, 0.15)
    log_likelihoods = stats.t.logpdf(np.array(SWITCH_READINGS)[:row_count, None], 5, grid)
    return [
        np.log(prior)
        + compute_grid_posterior(grid, stats.norm.logpdf(grid), grid, sd, log_likelihoods).log_evidence
        for prior, sd in [(0.999, 0.2), (0.001, 1.0)]
    ]


def test_psdd_under_any_likelihood_is_exact():
    posterior = planppl.loads(FAULT_MODEL).run(ALARMS)
    marginals, log_evidence = compute_fault_posterior()
    assert [bit["mean"] for bit in posterior.result] == pytest.approx(marginals, rel=1e-9)
    assert posterior.log_evidence == pytest.approx(log_evidence)
    assert (posterior.exact, posterior.plan, posterior.warnings) == (True, {"faults": "sample"}, [])
    assert posterior.explanation[0].startswith("`faults` was enumerated")


def test_dependent_and_conditional_supports_with_symbolic_variables():
    posterior = planppl.loads("""
def model(readings):
    chance = sample(Beta(2, 3))
    count = sample(Binomial(4, chance))
    offset = 0
    if count > 1:
        offset = sample(RandInt(0, count))
    mean:symbolic = sample(Gaussian(0, 4))
    for reading in readings:
        observe(Gaussian(mean + offset, 1 + count), reading)
    return chance, count, offset
""").run([3.0, 5.0])
    cases = [(count, offset) for count in range(5) for offset in range(count + 1 if count > 1 else 1)]
    log_joints = [
        stats.betabinom.logpmf(count, 4, 2, 3)
        - np.log(count + 1 if count > 1 else 1)
        + stats.multivariate_normal.logpdf([3, 5], [offset] * 2, 4 + (1 + count) * np.eye(2))
        for count, offset in cases
    ]
    count, offset = softmax(log_joints) @ cases
    assert posterior.exact
    assert [item["mean"] for item in posterior.result] == pytest.approx([(2 + count) / 9, count, offset])
    assert posterior.log_evidence == pytest.approx(logsumexp(log_joints))


def test_value_of_tiny_prior_probability_survives_hard_constraint():
    posterior = planppl.loads("""
def model(readings):
    flags:sample = [sample(Bernoulli(1e-5)) for _ in range(4)]
    assume(sum(flags) >= 2)
    for reading in readings:
        observe(Bernoulli(1 / (1 + exp(flags[0] - 2 * flags[1]))), reading)
    return flags
""").run([1, 1, 0, 1])
    states = np.array([state for state in product([0, 1], repeat=4) if sum(state) >= 2])
    chances = expit(2 * states[:, 1] - states[:, 0])
    weights = stats.bernoulli.pmf(states, 1e-5).prod(axis=1) * chances**3 * (1 - chances)
    assert [flag["mean"] for flag in posterior.result] == pytest.approx(weights @ states / weights.sum())


def test_large_support_falls_back_to_sampling():
    posterior = planppl.loads("""
def model(readings):
    size = sample(RandInt(0, 10_000_000))
    observe(Gaussian(size, sd=1e6), readings[0])
    return size
""").run([5e6], seed=1)
    assert not posterior.exact
    assert posterior.result["mean"] == pytest.approx(5e6, abs=1e5)


def test_unbounded_recursion_falls_back_to_sampling():
    posterior = planppl.loads("""
def geometric(p):
    return 0 if sample(Bernoulli(p)) else 1 + geometric(p)

def model():
    count = geometric(0.5)
    assume(count > 1)
    return count
""").run(seed=1, threads=1)
    assert posterior.result["mean"] == pytest.approx(3, abs=0.15)


def assert_matches_switch_posterior(yields, log_evidence):
    early, final = compute_switch_log_joints(40), compute_switch_log_joints(None)
    assert np.log(yields[39]["mean"]) == pytest.approx(early[1] - logsumexp(early), abs=0.7)
    assert yields[-1]["mean"] == pytest.approx(softmax(final)[1], abs=0.01)
    assert log_evidence == pytest.approx(logsumexp(final), abs=0.7)


def test_value_that_early_rows_disfavour_survives_sampled_states():
    posterior = planppl.loads(SWITCH_MODEL).run(SWITCH_READINGS, seed=1)
    assert_matches_switch_posterior(posterior.yields, posterior.log_evidence)


def test_values_keep_their_weights_without_yields():
    model = planppl.loads(SWITCH_MODEL.replace("        yield is_fast\n", ""))
    posterior = model.run(SWITCH_READINGS[:52], seed=1, threads=1)
    expected = softmax(compute_switch_log_joints(52))[1]
    assert posterior.result[0]["mean"] == pytest.approx(expected, abs=0.05)


def stream_with_resume(source, rows, split_row, state_path):
    """Return the yields and the posterior of a stream that is saved and resumed before `split_row`."""
    model = planppl.loads(source)
    stream = model.stream(seed=1)
    yields = stream.feed(rows[:split_row])
    stream.save_state(state_path)
    stream = model.stream(resume=state_path)
    return yields + stream.feed(rows[split_row:]), stream.finish()


def test_resumed_stream_enumerates_psdd_exactly(tmp_path):
    _, posterior = stream_with_resume(FAULT_MODEL, ALARMS, 20, tmp_path / "state")
    marginals, log_evidence = compute_fault_posterior()
    assert [bit["mean"] for bit in posterior.result] == pytest.approx(marginals, rel=1e-9)
    assert posterior.log_evidence == pytest.approx(log_evidence)
    assert (posterior.exact, posterior.plan, posterior.warnings) == (True, {"faults": "sample"}, [])


def test_each_group_of_stream_is_enumerated():
    model = planppl.loads(FAULT_MODEL.replace("1), alarm)", "1), alarm.value)"))
    stream = model.stream(by="unit")
    stream.feed([{"unit": unit, "value": alarm} for alarm in ALARMS for unit in "ab"])
    log_evidences = [posterior.log_evidence for posterior in stream.finish().values()]
    assert log_evidences == pytest.approx([compute_fault_posterior()[1]] * 2)


def test_resumed_stream_keeps_every_stratum(tmp_path):
    yields, posterior = stream_with_resume(SWITCH_MODEL, SWITCH_READINGS, 30, tmp_path / "state")
    assert_matches_switch_posterior(yields, posterior.log_evidence)
