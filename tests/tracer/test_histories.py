"""Loops that build long lists reach a recurring state shape and return the correct posterior."""

import itertools

import numpy as np
import pytest
from scipy import stats
from scipy.special import gammaln, logsumexp

import planppl
from tests.tracer.test_linear_gaussian import (
    SERIES,
    WALK,
    assert_exact,
    compute_gaussian_posterior,
    count_traced_steps,
)

# One transition and observation of a random walk, indented for the body of a loop.
WALK_STEP = "x = sample(Gaussian(x, 1))\n        observe(Gaussian(x, 2), y)"


@pytest.mark.parametrize(
    ("setup", "append_statement", "result_expression"),
    [
        ("xs = []", "xs = xs + [x]", "xs"),
        ("xs = []", "xs += [x]", "xs"),
        ("xs = []", "append_item(xs, x)", "xs"),
        ("out = {'x': []}", "out['x'].append(x)", "out['x']"),
        ("xs = [5, 6]", "xs.append(x)", "xs[2:]"),
        ("xs = [5, 6]", "xs.append(x)", "[x for x in xs[2:]]"),
    ],
)
def test_appended_history_is_exact(setup, append_statement, result_expression):
    source = f"""
def append_item(items, item):
    items.append(item)

def model(series):
    x = 0
    {setup}
    for y in series:
        {WALK_STEP}
        {append_statement}
    return {result_expression}
"""
    assert_exact(source, SERIES, WALK, WALK)


@pytest.mark.parametrize(
    ("initializer", "target", "result_expression"),
    [
        ("array([0.0] * len(series))", "xs[t]", "2 * xs - xs"),
        ("[[0, 0] for y in range(len(series))]", "xs[t][1]", "[row[1] for row in xs]"),
        ("[[0] * width for _ in range(len(series))]", "xs[t][0]", "[sum(row) for row in xs]"),
    ],
)
def test_preallocated_history_is_exact(initializer, target, result_expression):
    source = f"""
def model(series):
    x, width = 0, len(series) // 8
    xs = {initializer}
    for t, y in enumerate(series):
        {WALK_STEP}
        {target} = x
    return {result_expression}
"""
    assert_exact(source, SERIES, WALK, WALK)


@pytest.mark.parametrize(
    ("setup", "history", "lag"),
    [
        ("container = {'x': [0] * 7}", "container['x']", 1),
        ("container = [[], [0] * 7]", "container[1]", 7),
        ("container = [0] * 7", "container", 3),
    ],
)
def test_history_indexed_by_loop_counter_in_callee_is_exact(setup, history, lag):
    source = f"""
def advance_walk(xs, t, y, lag):
    xs.append(sample(Gaussian(xs[t + 7 - lag], 1)))
    observe(Gaussian(xs[t + 7], 2), y)

def model(series):
    {setup}
    for t, y in enumerate(series):
        advance_walk({history}, t, y, {lag})
    return {history}[7:]
"""
    times = np.arange(len(WALK))
    walk = WALK * (np.subtract.outer(times, times) % lag == 0)
    assert_exact(source, SERIES, walk, walk, max_steps=60)


def test_delayed_observations_are_exact():
    source = """
def model(rows):
    xs = [0] * 3
    for delay, y in rows:
        xs.append(sample(Gaussian(xs[-1], 1)))
        observe(Gaussian(xs[-1 - delay], 2), y)
    return xs[3:]
"""
    delays = np.random.default_rng(0).integers(3, size=len(SERIES))
    observation_loadings = np.vstack([0 * WALK[:3], WALK])[3 + np.arange(len(WALK)) - delays]
    assert_exact(source, list(zip(delays, SERIES, strict=True)), observation_loadings, WALK, max_steps=60)


def test_list_concatenation_does_not_mutate_alias():
    source = "def model():\n    a = [1]\n    b = a\n    a = a + [2]\n    return len(a), len(b)"
    assert [summary["mean"] for summary in planppl.loads(source).run().result] == [2, 1]


@pytest.mark.parametrize(
    ("comprehension", "loop_target", "observation"),
    [
        ("[2 * y - 1 for y in series]", "y", "y"),
        ("[(y > 0, 2 * y - 1) for y in series]", "(sign, z)", "z if sign == (z > -1) else 0"),
        ("[array([y, y - 1]) for y in series]", "pair", "sum(pair)"),
        ("[y for y in series if y is not None]", "z", "2 * z - 1"),
    ],
)
def test_loop_over_list_computed_from_data_is_exact(comprehension, loop_target, observation):
    source = f"""
def model(series):
    x = 0
    prepared = {comprehension}
    for {loop_target} in prepared:
        y = {observation}
        {WALK_STEP}
    return [x]
"""
    assert_exact(source, SERIES, WALK, WALK[-1:], 2 * SERIES - 1)


@pytest.mark.parametrize(
    "mutation", ["rows[3] = [0]", "rows[3][0] = 0", "rows.pop(3)", "rows += [[-series[3]]]"]
)
def test_list_computed_from_data_is_mutable(mutation):
    source = f"""
def model(series):
    rows = [[y] for y in series]
    alias = rows
    first = rows[0][0]
    {mutation}
    return sum([row[0] for row in alias]) - first
"""
    assert planppl.loads(source).run(SERIES).result["mean"] == pytest.approx(SERIES[1:].sum() - SERIES[3])


def test_list_computed_from_data_at_module_level_is_passed_to_model(tmp_path):
    (tmp_path / "y.csv").write_text("y\n" + "\n".join(map(str, SERIES)))
    source = (
        "def model(rows):\n    return len(rows), sum(rows)\ninfer(model, [2 * y for y in read_csv('y.csv')])"
    )
    result = planppl.loads(source, directory=tmp_path).run().result
    assert [summary["mean"] for summary in result] == pytest.approx([len(SERIES), 2 * SERIES.sum()])


def test_history_across_subpopulations_matches_enumeration():
    """Paths with different strings cannot merge, so the population splits on every row."""
    source = """
def model(series):
    x = 0
    xs = []
    for y in series:
        mode = "volatile" if sample(Bernoulli(0.3)) else "stable"
        x = sample(Gaussian(x, 9 if mode == "volatile" else 1))
        observe(Gaussian(x, 2), y)
        xs.append(x)
    return xs
"""
    series = np.array([0.5, 4, 3.5, 4, -1, 0])
    modes = np.array(list(itertools.product([1, 3], repeat=len(series))))
    # Per mode sequence: the loadings, the posterior, and the log joint density with the observations.
    walks = [WALK[: len(series), : len(series)] * increment_sds for increment_sds in modes]
    components = [compute_gaussian_posterior(walk, walk, series) for walk in walks]
    log_joints, means, sds = map(np.array, zip(*components, strict=True))
    log_joints += np.log(np.where(modes == 3, 0.3, 0.7)).sum(axis=1)
    weights = np.exp(log_joints - logsumexp(log_joints))
    mean = weights @ means
    sd = np.sqrt(weights @ (sds**2 + means**2) - mean**2)
    posterior = planppl.loads(source).run(series, particles=20_000, seed=1)
    assert posterior.log_evidence == pytest.approx(logsumexp(log_joints), abs=0.04)
    assert [summary["mean"] for summary in posterior.result] == pytest.approx(mean, abs=0.03)
    assert [summary["sd"] for summary in posterior.result] == pytest.approx(sd, abs=0.03)
    assert np.mean(posterior.draws(1000), axis=1) == pytest.approx(mean, abs=0.2)


def test_history_of_random_length_reports_length_and_items():
    source = """
def model():
    selected = []
    for t in range(70):
        factor(0)
        if t >= 67 and sample(Bernoulli(0.5)) or t < 3:
            selected.append(t)
    return selected
"""
    result = planppl.loads(source).run(method="pf", particles=20_000, seed=1).result
    assert result["length"] == pytest.approx({"mean": 4.5, "sd": 0.75**0.5}, abs=0.03)
    # The mean of the first of 67, 68 and 69 to be appended, given that at least one is.
    fourth_mean = (67 / 2 + 68 / 4 + 69 / 8) / (7 / 8)
    assert [item["mean"] for item in result["items"]][:4] == pytest.approx([0, 1, 2, fourth_mean], abs=0.03)


def test_changepoint_model_matches_exact_evidence():
    """The expected evidence is a recursion over the start index of the last segment."""
    source = """
def model(counts):
    rate:symbolic = sample(Gamma(2, 1))
    for count in counts:
        if sample(Bernoulli(0.1)):
            rate:symbolic = sample(Gamma(2, 1))
        observe(Poisson(rate), count)
    return rate
"""
    counts = stats.poisson(np.repeat([1, 5, 2], 10)).rvs(random_state=0)

    def compute_segment_log_evidence(segment):
        shape = 2 + segment.sum()
        return gammaln(shape) - shape * np.log(1 + len(segment)) - gammaln(segment + 1).sum()

    prefix_log_evidences = [0.0]
    for end in range(1, len(counts) + 1):
        terms = [
            prefix_log_evidences[start]
            + np.log(0.1) * (start > 0)
            + np.log(0.9) * (end - start - 1)
            + compute_segment_log_evidence(counts[start:end])
            for start in range(end)
        ]
        prefix_log_evidences.append(logsumexp(terms))
    posterior = planppl.loads(source).run(counts, particles=50_000, seed=1)
    assert posterior.log_evidence == pytest.approx(prefix_log_evidences[-1], abs=0.06)
    assert count_traced_steps(posterior) < 8


def test_reductions_over_symbolic_variables_match_monte_carlo():
    source = """
def model(series):
    x, squared_error, exceedance_count, maximum = 0, 0, 0, -inf
    for y in series:
        x:symbolic = sample(Gaussian(x, 1))
        observe(Gaussian(x, 2), y)
        squared_error += (y - x) ** 2
        exceedance_count = exceedance_count + (x > y)
        maximum = max(maximum, x)
    return squared_error, exceedance_count, maximum
"""
    covariance = np.linalg.inv(np.linalg.inv(WALK @ WALK.T) + np.eye(len(SERIES)) / 2)
    paths = np.random.default_rng(0).multivariate_normal(covariance @ SERIES / 2, covariance, 20_000)
    totals = [((SERIES - paths) ** 2).sum(axis=1), (paths > SERIES).sum(axis=1), paths.max(axis=1)]
    posterior = planppl.loads(source).run(SERIES, particles=1, seed=1)
    for summary, total in zip(posterior.result, totals, strict=True):
        assert summary == pytest.approx({"mean": total.mean(), "sd": total.std()}, abs=0.07 * total.std())
    assert posterior.log_evidence == pytest.approx(compute_gaussian_posterior(WALK, WALK, SERIES)[0])
    assert count_traced_steps(posterior) < 16


@pytest.mark.parametrize(
    ("epilogue", "result_loadings"),
    [
        ("return [xs[t] - xs[t - 1] for t in range(1, len(xs))]", np.diff(WALK, axis=0)),
        ("return [xs[t] for t, y in enumerate(series) if y > -3]", WALK[SERIES > -3]),
        ("return [x for x, y in zip(xs, series) if y > -3]", WALK[SERIES > -3]),
        ("s = 0\n    for t in range(len(xs)):\n        s += xs[t]\n    return [s]", [WALK.sum(axis=0)]),
        ("return [sum(xs)]", [WALK.sum(axis=0)]),
    ],
)
def test_loop_over_completed_history_is_exact(epilogue, result_loadings):
    source = f"""
def model(series):
    x, xs = 0, []
    for y in series:
        {WALK_STEP}
        xs.append(x)
    {epilogue}
"""
    assert_exact(source, SERIES, WALK, result_loadings)


def test_history_per_series_is_exact():
    source = f"""
def smooth_series(series):
    x, xs = 0, []
    for y in series:
        {WALK_STEP}
        xs.append(x)
    return xs

def model(panel):
    return [smooth_series(series) for series in panel]
"""
    panel = np.random.default_rng(1).normal(size=(3, 300)).cumsum(axis=1)
    posterior = planppl.loads(source).run(panel.tolist())
    walk = np.tri(300)
    for actual, series in zip(posterior.result, panel, strict=True):
        _, means, sds = compute_gaussian_posterior(walk, walk, series)
        assert [summary["mean"] for summary in actual] == pytest.approx(means)
        assert [summary["sd"] for summary in actual] == pytest.approx(sds)
    assert count_traced_steps(posterior) < 60


def test_recursion_over_rows_is_exact():
    source = f"""
def filter_series(series, x):
    if series:
        y = series[0]
        {WALK_STEP}
        return filter_series(series[1:], x)
    return [x]

def model(series):
    return filter_series(series, 0)
"""
    assert_exact(source, SERIES, WALK, WALK[-1:])


def test_unobserved_nonlinear_chain_matches_monte_carlo():
    source = """
def model(series):
    x, path = 0, []
    for y in series:
        x:symbolic = sample(Gaussian(sin(x) + y, 1))
        path.append(x)
    return path
"""
    series = np.tile(SERIES, 3)
    rng = np.random.default_rng(0)
    paths = [np.zeros(20_000)]
    for y in series:
        paths.append(rng.normal(np.sin(paths[-1]) + y))
    posterior = planppl.loads(source).run(series, particles=1, seed=1)
    assert [summary["mean"] for summary in posterior.result] == pytest.approx(np.mean(paths[1:], 1), abs=0.1)
    assert [summary["sd"] for summary in posterior.result] == pytest.approx(np.std(paths[1:], 1), abs=0.1)
    assert count_traced_steps(posterior) < 100


def test_history_with_inverse_gamma_scale_is_exact():
    """The model is Gaussian given `scale`, so each variance is E[scale] times its value at scale = 1."""
    source = """
def model(series):
    scale:symbolic = sample(InvGamma(3, 2))
    xs = [0]
    for y in series:
        xs.append(sample(Gaussian(xs[-1], scale)))
        observe(Gaussian(xs[-1], 2 * scale), y)
    return [10 * x - 1 for x in xs[1:]]
"""
    _, means, sds = compute_gaussian_posterior(WALK, WALK, SERIES)
    quadratic_form = SERIES @ np.linalg.solve(WALK @ WALK.T + 2 * np.eye(len(WALK)), SERIES)
    scale_mean = stats.invgamma(3 + len(SERIES) / 2, scale=2 + quadratic_form / 2).mean()
    result = planppl.loads(source).run(SERIES).result
    assert [summary["mean"] for summary in result] == pytest.approx(10 * means - 1)
    assert [summary["sd"] for summary in result] == pytest.approx(10 * sds * np.sqrt(scale_mean))


def test_list_length_is_preserved_when_another_history_is_reloaded():
    source = """
def model(series):
    indices, lengths = [0] * len(series), [0, 0, 0]
    for t in range(len(series)):
        indices += [t]
        lengths.append(lengths[-1 - t % 3] * 0)
        lengths.append(len(indices))
    return lengths
"""
    actual = [summary["mean"] for summary in planppl.loads(source).run(SERIES).result]
    assert actual[4::2] == [len(SERIES) + 1 + t for t in range(len(SERIES))]


def test_draws_support_range_of_sampled_length():
    source = "def model():\n    n:sample = sample(RandInt(1, 2))\n    return n, {'counts': range(n)}"
    lengths, ranges = planppl.loads(source).run(particles=50, seed=1).draws(40)
    assert set(lengths) == {1, 2}
    assert list(ranges["counts"][1] == 1) == list(lengths == 2)
