"""Inference in programs that sample a PSDD, against enumeration and closed forms."""

import math

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import planppl
from planppl import psdd
from planppl.psdd.tracing import interning
from tests.psdd.brute_force import (
    STRUDEL_SEEDS,
    encode_states,
    enumerate_states,
    generate_psdd,
    tabulate_psdd,
)
from tests.psdd.programs import (
    LOGIC_IMPORT,
    REPOSITORY_ROOT,
    ROWS,
    SENSOR_LOOP,
    build_source,
    compute_exact_posterior,
    flatten_means,
    load_with_prior,
)

EXACT_BODIES = {
    "sensors": SENSOR_LOOP + "return s",
    "zip": "for row in rows:\n for b, y in zip(s, row):\n  observe(Gaussian(2 * b - 1, 3 + b), y)\nreturn s",
    "index from data": "for row in rows:\n observe(Poisson(1 + 2 * s[row[5]]), row[0])\nreturn s",
    "parameter from data": "for row in rows:\n observe(Gaussian(row[5] * s[-1], 4), row[0])\nreturn s",
    "missing observation": "observe(Bernoulli(0.9 if s[0] else 0.2), None)\nfactor(1.5 * s[1])\nreturn s",
    "no false positive": "for row in rows[:1]:\n observe(Bernoulli(0.5 if s[0] else 0), row[0])\nreturn s",
    "formulas": "assume(s[0] or s[1])\n" + SENSOR_LOOP + " assume(implies(s[1], not s[3]))\nreturn s",
    "sum": SENSOR_LOOP + "assume(exactly(2, s))\nreturn s",
    "any and all": "assume(any(s[2:]) and all([not (a and b) for a, b in zip(s, s[1:])]))\nreturn s",
    "halves": "assume(exactly(1, s[:3]) and exactly(1, s[3:]) or s[0] and at_least(3, s))\nreturn s",
    "literal slices": "assume(all([at_most(1, s[2 * i : 2 * i + 2]) for i in range(2)]))\nreturn s",
    "filtered sum": "assume(sum(i for i in range(5) if s[i]) < 4)\nreturn any([s[0] for b in s[3:] if b])",
    "permutation": "assume(permutation(s[1:]))\nreturn s",
    "slice from data": "for row in rows:\n assume(s[4] or at_most(1, s[: row[5]]))\nreturn s",
    "early return": "assume(s[1] or has_no_adjacent(s))\nreturn s",
    "slice": "assume(at_most(1, s[1:4]) and not s[0])\nreturn s[::-1]",
    "count from data": "for row in rows:\n assume(s[0] + s[1] + s[2] <= row[5] + 1)\nreturn s",
    "formula of indices": "for row in rows[:3]:\n assume(s[row[5]] or s[row[0]])\nreturn s",
    "guarded formula": "for row in rows:\n if row[5] == 3:\n  assume(s[0] != s[4])\nreturn s",
    "functions of bits": SENSOR_LOOP + "return sum(s), s[0] and not s[2], 3 * s[1] - s[4]",
    "latent": "z = sample(Bernoulli(0.8 if s[2] else 0.3))\n"
    + SENSOR_LOOP
    + " observe(Gaussian(z, 5), row[0])\nreturn s, z",
    "aliased bit": "b = s[3]\nfor row in rows:\n observe(Bernoulli(0.6 if b else 0.5), row[1])\nreturn b",
    "history": "history = []\nfor row in rows:\n observe(Gaussian(s[row[5]], 2), row[0])\n"
    " history.append(s[row[5]])\nreturn history",
    "two vectors": "t:symbolic = sample(D)\nassume(t[0] or t[1])\n"
    + SENSOR_LOOP
    + " observe(Gaussian(t[0], 9), row[2])\nreturn s, t",
    "safe division": "assume(s[0] or s[1])\nreturn 1 / (s[0] + s[1]) if s[0] or s[1] else 0",
}
SAMPLING_CASES = {  # the annotation of `s`, and the body
    "two bits": (
        "",
        "for row in rows[:4]:\n observe(Gaussian(s[0] + s[1], 2), row[0])\n" + SENSOR_LOOP + "return s",
    ),
    "branch after evidence": ("", SENSOR_LOOP + "if s[0]:\n factor(1)\nreturn s"),
    "annotated as sample": ("sample", SENSOR_LOOP + "return s"),
    "masked": (
        "symbolic",
        "c:sample = sample(Bernoulli(0.4))\nif c:\n assume(s[0] or s[4])\n factor(1.0 * s[2])\n"
        + SENSOR_LOOP
        + "return s, c",
    ),
    "sampled child": (
        "symbolic",
        SENSOR_LOOP + "z:sample = sample(Bernoulli(0.8 if s[1] else 0.1))\nfactor(z)\nreturn s, z",
    ),
    "sampled index": (
        "symbolic",
        "c:sample = sample(Bernoulli(0.5))\n"
        "for row in rows:\n observe(Gaussian(s[1 + c], 2), row[2])\nreturn s, c",
    ),
    "second symbolic variable": (
        "symbolic",
        "c = sample(Bernoulli(0.3))\nassume(c or s[0] or s[1])\n"
        "observe(Gaussian(c + s[2], 1), 2)\nreturn s, c",
    ),
    "replaced": (
        "symbolic",
        "c:sample = sample(Bernoulli(0.5))\nfactor(1.0 * s[0])\nif c:\n s:symbolic = sample(D)\n"
        + SENSOR_LOOP
        + "return s, c",
    ),
}


@pytest.mark.parametrize("body", EXACT_BODIES.values(), ids=EXACT_BODIES)
def test_symbolic_inference_is_exact(body, prior, prior_directory):
    source = build_source(body)
    actual = load_with_prior(source, prior_directory).run(ROWS, particles=1).to_dict()
    expected_log_evidence, expected_means = compute_exact_posterior(source, prior, ROWS)
    assert actual["exact"] and actual["plan"]["s"] == "symbolic"
    assert actual["log_evidence"] == approx(expected_log_evidence, abs=1e-9)
    assert flatten_means(actual["result"]) == approx(expected_means, abs=1e-9)


@pytest.mark.parametrize(("annotation", "body"), SAMPLING_CASES.values(), ids=SAMPLING_CASES)
def test_inference_with_sampled_variables_matches_enumeration(annotation, body, prior, prior_directory):
    source = build_source(body, annotation)
    actual = load_with_prior(source, prior_directory).run(ROWS[:5], particles=40_000, seed=1).to_dict()
    expected_log_evidence, expected_means = compute_exact_posterior(source, prior, ROWS[:5])
    assert (actual["plan"]["s"] == "symbolic") == (annotation == "symbolic")
    assert actual["log_evidence"] == approx(expected_log_evidence, abs=0.04)
    assert flatten_means(actual["result"]) == approx(expected_means, abs=0.02)


@pytest.mark.parametrize(
    "options", [{"method": "enumerate"}, {"engine": "ds"}, {"engine": "bp"}, {"engine": "none"}]
)
def test_other_methods_and_engines_match_enumeration(options, prior, prior_directory):
    source = build_source("assume(s[0] or s[1])\n" + SENSOR_LOOP + "return s", annotation="")
    is_exact = "method" in options
    sampling_options = {} if is_exact else {"particles": 40_000, "seed": 1}
    actual = load_with_prior(source, prior_directory).run(ROWS[:3], **options, **sampling_options)
    expected_log_evidence, expected_means = compute_exact_posterior(source, prior, ROWS[:3])
    assert actual.log_evidence == approx(expected_log_evidence, abs=1e-9 if is_exact else 0.04)
    assert flatten_means(actual.to_dict()["result"]) == approx(expected_means, abs=1e-9 if is_exact else 0.02)


def test_metropolis_hastings_weights_sampled_child_of_bit(prior, prior_directory):
    source = build_source(
        "factor(1.0 * s[1])\ny:sample = sample(Bernoulli(0.9 if s[0] else 0.1))\nfactor(0.5 * y)\nreturn s, y"
    )
    actual = load_with_prior(source, prior_directory).run([], method="mh", samples=20_000, seed=1).to_dict()
    expected_log_evidence, expected_means = compute_exact_posterior(source, prior, [])
    assert actual["log_evidence"] == approx(expected_log_evidence, abs=0.04)
    assert flatten_means(actual["result"]) == approx(expected_means, abs=0.02)


@pytest.mark.parametrize("seed", [*range(10), *STRUDEL_SEEDS[:2]])
def test_joint_samples_match_posterior_table(seed, tmp_path):
    prior = generate_psdd(seed)
    prior.save(tmp_path / "prior.json")
    model = load_with_prior(build_source("factor(2.0 * s[0])\nreturn s"), tmp_path)
    samples = model.run([], particles=1, seed=seed).draws(20_000)
    expected = tabulate_psdd(prior) * np.exp(2.0 * enumerate_states(prior.variables)[:, 0])
    counts = np.bincount(encode_states(np.array(samples).T).astype(int), minlength=len(expected))
    assert not counts[expected == 0].any()
    assert counts / 20_000 == approx(expected / expected.sum(), abs=0.015)


def test_independent_state_per_row_is_exact(prior, prior_directory):
    body = "for i in range(5):\n observe(Gaussian(s[i], 0.5), rows[i])\nreturn s"
    source = build_source(body).replace("model", "observe_row")
    source += "def model(rows):\n    history = []\n    for row in rows:\n"
    source += "        history.append(observe_row(row))\n        yield history[-1]\n    return history\n"
    actual = load_with_prior(source, prior_directory).run(ROWS, particles=1).to_dict()
    row_posteriors = [compute_exact_posterior(build_source(body, annotation=""), prior, row) for row in ROWS]
    row_log_evidences, row_means = zip(*row_posteriors, strict=True)
    assert actual["exact"] and actual["log_evidence"] == approx(sum(row_log_evidences))
    assert flatten_means(actual["yields"]) == approx(np.ravel(row_means)) == flatten_means(actual["result"])


def test_stream_filters_and_resumes_without_model_file(prior, tmp_path):
    prior.save(tmp_path / "prior.json")
    body = "assume(s[0] or s[1])\n" + SENSOR_LOOP
    model = load_with_prior(build_source(body + " yield s\nreturn s"), tmp_path)
    reference_source = build_source(body + "return s", annotation="")
    stream = model.stream()
    for row_count, row in enumerate(ROWS[:4], 1):
        _, expected_means = compute_exact_posterior(reference_source, prior, ROWS[:row_count])
        assert flatten_means(stream.step(row)) == approx(expected_means)
    model.run(ROWS[:4], save_state=tmp_path / "state")
    interning.intern_psdd.cache_clear()
    (tmp_path / "prior.json").unlink()
    resumed = model.run(ROWS[4:], resume=tmp_path / "state")
    assert resumed.log_evidence == approx(compute_exact_posterior(reference_source, prior, ROWS)[0])


def test_long_input_does_not_underflow():
    """Both sensors report true, which the constraint forbids."""
    source = LOGIC_IMPORT + "def is_one_hot(x):\n    return exactly(1, x)\nD = uniform_psdd(2, is_one_hot)\n"
    source += build_source(SENSOR_LOOP + "return s")
    actual = planppl.loads(source).run([[1, 1]] * 20_000 + [[1, 0]], particles=1)
    assert actual.log_evidence == approx(20_000 * math.log(0.28) + math.log((0.42 + 0.12) / 2))
    assert flatten_means(actual.to_dict()["result"]) == approx([7 / 9, 2 / 9])


def test_assumption_over_many_bits_has_hypergeometric_probability():
    """Of 5 true bits among 100, exactly 3 are in the first 30."""
    body = "assume(exactly(3, s[:30]))\nfor i in range(100):\n observe(Gaussian(s[i], 1), 0.5)\nreturn s"
    source = LOGIC_IMPORT + "def has_five(x):\n    return exactly(5, x)\nD = uniform_psdd(100, has_five)\n"
    actual = planppl.loads(source + build_source(body)).run([], particles=1)
    assert actual.log_evidence == approx(stats.hypergeom.logpmf(3, 100, 5, 30) + 100 * stats.norm.logpdf(0.5))
    assert flatten_means(actual.to_dict()["result"]) == approx([3 / 30] * 30 + [2 / 70] * 70)


@pytest.mark.parametrize(
    "body", ["assume(sum(s) > 3)", "assume(s[0] or s[1])\nassume(not s[0])\nassume(not s[1])"]
)
def test_impossible_assumption_raises(body, prior_directory):
    with pytest.raises(planppl.Error, match="weight zero"):
        load_with_prior(build_source(body + "\nreturn s"), prior_directory).run([])


def test_filtering_on_large_circuit_is_exact():
    """Each row of a 7 by 7 permutation matrix has one true bit, so a bit has prior odds of 1 to 6."""
    body = "for y in rows:\n observe(Gaussian(s[8], 1), y)\n yield s[8]\nreturn s[8]"
    model = planppl.loads(LOGIC_IMPORT + "D = uniform_psdd(49, permutation)\n" + build_source(body))
    for rows in ([2.0], [1.5, -0.25]):
        odds = math.exp(sum(y - 0.5 for y in rows)) / 6
        actual = model.run(rows, particles=1).to_dict()
        assert flatten_means([actual["yields"][-1], actual["result"]]) == approx([odds / (1 + odds)] * 2)
        assert actual["log_evidence"] == approx(stats.norm.logpdf(rows).sum() + math.log((1 + odds) * 6 / 7))


def test_pumps_example_matches_quadrature():
    examples_directory = REPOSITORY_ROOT / "examples"
    model = planppl.load(examples_directory / "pumps.ppl")
    states = enumerate_states(8)
    prior_table = tabulate_psdd(
        psdd.learn(examples_directory / "pumps_logbook.csv", model.formula(8, "allowed"))
    )
    assert ((prior_table > 0) == (states.sum(axis=1) == 3) & (states[:, 7] <= states[:, 6])).all()

    readings = np.genfromtxt(examples_directory / "pumps.csv", delimiter=",")[1:]
    reading_count = np.isfinite(readings).sum()
    variances = np.linspace(0.5, 5, 200)
    squared_errors = np.nansum((readings - states[:, None]) ** 2, axis=(1, 2))
    joint = np.exp(
        -squared_errors[:, None] / (2 * variances) - reading_count / 2 * np.log(2 * np.pi * variances)
    )
    joint *= prior_table[:, None] * stats.gamma.pdf(variances, 8, scale=1 / 4) * (variances[1] - variances[0])

    actual = model.run(particles=5_000, seed=1).to_dict()
    assert actual["plan"] == {"noise": "sample", "running": "symbolic"}
    assert actual["log_evidence"] == approx(math.log(joint.sum()), abs=0.05)
    expected_means = [*joint.sum(axis=1) @ states, joint.sum(axis=0) @ variances] / joint.sum()
    assert flatten_means(actual["result"]) == approx(expected_means, abs=0.02)


def test_change_point_model_matches_forward_algorithm(prior, prior_directory):
    body = (
        "for row in rows:\n changes:sample = sample(Bernoulli(0.2))\n if changes:\n  s:symbolic = sample(D)\n"
    )
    body += " for i in range(5):\n  observe(Bernoulli(0.7 if s[i] else 0.4), row[i])\nreturn s"
    states = enumerate_states(5)
    forward = prior_table = tabulate_psdd(prior)
    for row in ROWS:
        likelihoods = stats.bernoulli.pmf(row[:5], 0.4 + 0.3 * states).prod(axis=1)
        forward = (0.8 * forward + 0.2 * forward.sum() * prior_table) * likelihoods
    actual = (
        load_with_prior(build_source(body), prior_directory).run(ROWS, particles=10_000, seed=1).to_dict()
    )
    assert actual["plan"]["s"] == "symbolic"
    assert actual["log_evidence"] == approx(math.log(forward.sum()), abs=0.04)
    assert flatten_means(actual["result"]) == approx(forward @ states / forward.sum(), abs=0.02)
