"""Functions of a history that is too long to reload, against dense linear algebra and backward sampling."""

import numpy as np
import pytest
from scipy import stats

import planppl
from tests.compiler.test_equivalent_spellings import SERIES, compute_reference
from tests.tracer.test_linear_gaussian import count_traced_steps

WALK_MODEL = """
def model(series):
    {prologue}
    x, xs, peak = 0, [], -inf
    for y in series:
        x = sample(Gaussian(x, 1))
        observe(Gaussian(x, 2), y)
        xs.append(x)
        {update}
    {epilogue}
"""


def load_walk(*epilogue, prologue="pass", update="pass"):
    source = WALK_MODEL.format(prologue=prologue, update=update, epilogue="\n    ".join(epilogue))
    return planppl.loads(source)


def get_column(summaries, key):
    return np.array([summary[key] for summary in summaries])


def assert_matches_draws(summary, draws):
    assert summary["mean"] == pytest.approx(draws.mean(), abs=0.08 * draws.std())
    assert summary["sd"] == pytest.approx(draws.std(), rel=0.1)


def test_local_functions_and_linear_sums_are_exact():
    model = load_walk(
        "steps = [b - a for a, b in zip(xs, xs[1:])]",
        "return [exp(v) for v in xs], steps, sum(xs) / len(xs) - x, xs[5] > 1",
    )
    posterior = model.run(SERIES, quantiles=[0.9])
    levels, steps, difference, is_above = posterior.result
    _, means, sds, _ = compute_reference()
    walk, identity = np.tri(len(SERIES)), np.eye(len(SERIES))
    covariance = np.linalg.inv(np.linalg.inv(walk @ walk.T) + identity / 2)
    loadings = np.vstack([np.diff(identity, axis=0), 1 / len(SERIES) - identity[-1]])
    assert posterior.exact and count_traced_steps(posterior) < 30
    assert get_column(levels, "mean") == pytest.approx(np.exp(means + sds**2 / 2))
    assert levels[7]["quantiles"]["0.9"] == pytest.approx(np.exp(stats.norm(means[7], sds[7]).ppf(0.9)))
    assert get_column([*steps, difference], "mean") == pytest.approx(loadings @ means)
    assert get_column([*steps, difference], "sd") ** 2 == pytest.approx(
        np.diag(loadings @ covariance @ loadings.T)
    )
    assert is_above["mean"] == pytest.approx(stats.norm(means[5], sds[5]).sf(1))


def test_sampled_functions_are_joint_with_the_final_state():
    """With a sampled number in each item, each particle has its own lineage."""
    model = load_walk(
        "first = -1",
        "for t, v in enumerate(xs):",
        "    if v > 3:",
        "        first = t",
        "        break",
        "top = max(xs)",
        "return first, top - x, [v - top for v in xs], xs",
        prologue="noise:sample = sample(Gaussian(0, 1e-20))",
        update="xs[-1] = x + noise",
    )
    posterior = model.run(SERIES, particles=8, seed=1)
    first, gap, gaps, states = posterior.result
    _, means, _, paths = compute_reference()
    assert_matches_draws(first, (paths > 3).argmax(axis=1))
    assert_matches_draws(gap, paths.max(axis=1) - paths[:, -1])
    assert_matches_draws(gaps[20], paths[:, 20] - paths.max(axis=1))
    assert get_column(states, "mean") == pytest.approx(means)
    assert count_traced_steps(posterior) < 30
    _, gap_draws, _, state_draws = posterior.draws(5)
    assert gap_draws == pytest.approx(np.max(state_draws, axis=0) - state_draws[-1], abs=1e-8)


def test_rare_event_of_a_long_history_is_estimated():
    _, means, sds, _ = compute_reference()
    limit = (means + 5 * sds).max()
    probabilities = stats.norm(means, sds).sf(limit)
    estimate = load_walk(f"return max(xs) > {limit}").run(SERIES, seed=1).result["mean"]
    assert probabilities.max() / 2 < estimate < 2 * probabilities.sum()


def test_accumulator_that_is_observed_later_is_reloaded():
    model = load_walk("factor(-peak)", "return peak", update="peak = max(x, peak)")
    posterior = model.run(SERIES[:12], particles=4000, seed=1)
    walk = np.tri(12)
    covariance = np.linalg.inv(np.linalg.inv(walk @ walk.T) + np.eye(12) / 2)
    peaks = np.random.default_rng(0).multivariate_normal(covariance @ SERIES[:12] / 2, covariance, 20_000)
    peaks = peaks.max(axis=1)
    assert posterior.result["mean"] == pytest.approx(np.average(peaks, weights=np.exp(-peaks)), abs=0.05)


def test_finite_accumulator_that_is_observed_later_is_sampled_in_its_loop():
    source = """
def model(series):
    total = 0
    for y in series:
        total += y * sample(Bernoulli(0.5))
    factor(total / 50)
    return total
"""
    posterior = planppl.loads(source).run(SERIES, particles=4000, seed=1)
    assert posterior.log_evidence == pytest.approx(np.log(0.5 + 0.5 * np.exp(SERIES / 50)).sum(), abs=0.05)
    assert count_traced_steps(posterior) < 30


def test_saved_stream_continues_its_accumulator(tmp_path):
    model = load_walk("return peak", update="peak = max(x, peak)")
    stream = model.stream(seed=1)
    stream.feed(SERIES[:100])
    stream.save_state(tmp_path / "state")
    stream = model.stream(resume=tmp_path / "state")
    stream.feed(SERIES[100:])
    assert_matches_draws(stream.finish().result, compute_reference()[-1].max(axis=1))


def test_counts_over_hidden_states_match_backward_sampling():
    source = """
def model(series):
    state, states, switch_count, time_in_state = 0, [], 0, 0
    for y in series:
        previous = state
        state = sample(Categorical([[0.9, 0.1], [0.2, 0.8]][state]))
        observe(Gaussian([0, 2][state], 4), y)
        states.append(state)
        switch_count += state != previous
        time_in_state = state + time_in_state
    counts = [0, 0]
    for state in states:
        counts[state] += 1
    return switch_count, time_in_state, counts[1], sum([a != b for a, b in zip([0] + states, states)])
"""
    transitions, rng = np.array([[0.9, 0.1], [0.2, 0.8]]), np.random.default_rng(0)
    beliefs = [np.array([1.0, 0.0])]
    for y in SERIES[:60]:
        joint = beliefs[-1] @ transitions * stats.norm([0, 2], 2).pdf(y)
        beliefs.append(joint / joint.sum())
    paths = [(rng.random(8000) < beliefs[-1][1]).astype(int)]
    for belief in beliefs[-2::-1]:
        weights = belief[:, None] * transitions[:, paths[-1]]
        paths.append((rng.random(8000) * weights.sum(axis=0) < weights[1]).astype(int))
    switch_counts, times = np.abs(np.diff(paths, axis=0)).sum(axis=0), np.sum(paths, axis=0)
    posterior = planppl.loads(source).run(SERIES[:60], seed=1)
    for summary, draws in zip(posterior.result, [switch_counts, times, times, switch_counts], strict=True):
        assert_matches_draws(summary, draws)
    assert posterior.particles == 1 and count_traced_steps(posterior) < 40


def test_branch_for_the_result_keeps_its_condition_symbolic():
    update = "if x > peak:\n            peak = x"
    assert load_walk("return peak", update=update).check(plan={"x": "symbolic"}).satisfiable
    assert not load_walk("factor(peak)", update=update).check(plan={"x": "symbolic"}).satisfiable


def test_a_stream_with_a_conditional_maximum_has_a_constant_state(tmp_path):
    stream = load_walk("return peak", update="peak = x if x > peak else peak").stream(particles=50, seed=1)
    sizes = []
    for rows in (SERIES[:50], SERIES[50:]):
        stream.feed(rows)
        stream.save_state(tmp_path / "state")
        sizes.append((tmp_path / "state").stat().st_size)
    assert sizes[1] < 1.2 * sizes[0]
