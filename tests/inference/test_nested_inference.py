"""Nested `infer`, against closed forms and brute force."""

import numpy as np
import pytest
from scipy import integrate, stats

import planppl

SCHELLING = """
def alice(depth):
    choice = sample(Bernoulli(0.6))
    assume(choice == sample(infer(bob, depth - 1)))
    return choice

def bob(depth):
    choice = sample(Bernoulli(0.6))
    if depth > 0:
        assume(choice == sample(infer(alice, depth)))
    return choice
"""
IMPLICATURE = """
WORDS = ["none", "some", "all"]

def is_true(word, count):
    return {"none": count == 0, "some": count > 0, "all": count == 3}[word]

def literal_listener(word):
    count = sample(RandInt(0, 3))
    assume(is_true(word, count))
    return count

def speaker(count):
    word = WORDS[sample(RandInt(0, 2))]
    observe(infer(literal_listener, word), count)
    return word
"""
# P(word | count), with a row for each count and a column for each of the words.
SPEAKER_PROBABILITIES = np.array([[1, 0, 0], [0, 1, 0], [0, 1, 0], [0, 0.25, 0.75]])
CALIBRATION = """
def calibrate(ys, prior_mean=0):
    offset = sample(Gaussian(prior_mean, 4))
    for y in ys:
        observe(Gaussian(offset, 1), y)
    return offset
"""
ROBUST_LOCATION = """
def locate(y):
    x = sample(Laplace(0, 1))
    observe(Gaussian(x, 1), y)
    return x
"""


def load_model(definitions, body):
    return planppl.loads(definitions + "\ndef model(rows):\n    " + body.replace("\n", "\n    "))


def assert_moments(summary, mean, sd, **tolerance):
    assert (summary["mean"], summary["sd"]) == pytest.approx((mean, sd), **tolerance)


@pytest.mark.parametrize("depth", [1, 12])
def test_coordination_game_is_exact_and_has_no_inner_evidence(depth):
    model = load_model(SCHELLING, f"choice:symbolic = sample(infer(bob, {depth}))\nreturn choice")
    posterior = model.run([])
    odds = 1.5 ** (2 * depth + 1)
    assert posterior.exact and posterior.log_evidence == 0
    assert posterior.result["mean"] == pytest.approx(odds / (1 + odds))


@pytest.mark.parametrize("options", [{}, {"method": "enumerate"}])
def test_finite_argument_selects_a_posterior_over_strings(options):
    body = """count = sample(RandInt(0, 3))
for word in rows:
    observe(infer(speaker, count), word)
return count"""
    posterior = load_model(IMPLICATURE, body).run(["some", None, "some"], **options)
    weights = SPEAKER_PROBABILITIES[:, 1] ** 2 / 4
    assert posterior.exact
    assert posterior.log_evidence == pytest.approx(np.log(weights.sum()))
    assert posterior.result["mean"] == pytest.approx(np.average(range(4), weights=weights))


def test_sampled_string_is_enumerated():
    body = "count = sample(RandInt(0, 3))\nassume(sample(infer(speaker, count)) == 'some')\nreturn count"
    posterior = load_model(IMPLICATURE, body).run([])
    assert posterior.result["mean"] == pytest.approx(
        np.average(range(4), weights=SPEAKER_PROBABILITIES[:, 1])
    )


def test_gaussian_posterior_stays_symbolic_as_a_prior():
    body = """prior = infer(calibrate, rows)
x:symbolic = sample(prior)
observe(Gaussian(x, 1), 3)
return x, mean(prior), variance(prior)"""
    ys = np.sin(np.arange(100)).tolist()
    posterior = load_model(CALIBRATION, body).run(ys)
    mean, variance = sum(ys) / 100.25, 1 / 100.25
    assert posterior.exact
    assert posterior.log_evidence == pytest.approx(stats.norm(mean, (variance + 1) ** 0.5).logpdf(3))
    assert_moments(posterior.result[0], (sum(ys) + 3) / 101.25, 101.25**-0.5)
    assert [item["mean"] for item in posterior.result[1:]] == pytest.approx([mean, variance])


def test_call_on_each_row_is_inlined_into_a_recurring_step():
    body = "for row in rows:\n    yield mean(infer(calibrate, row[1:], prior_mean=row[0]))"
    rows = np.random.default_rng(0).normal(size=(200, 3))
    posterior = load_model(CALIBRATION, body).run(rows)
    assert [item["mean"] for item in posterior.yields] == pytest.approx(rows @ [0.25, 1, 1] / 2.25)
    assert len(posterior._inference_result.step_cache.cached_steps) < 10


def test_closure_returns_correlated_gaussians():
    body = """y = rows[0]
def pair():
    a = sample(Gaussian(0, 1))
    b = sample(Gaussian(a, 1))
    observe(Gaussian(b, 1), y)
    return a, b
a, b = sample(infer(pair))
return a - b"""
    posterior = load_model("", body).run([3.0])
    assert posterior.exact
    assert_moments(posterior.result, -1, (2 / 3) ** 0.5)


def test_conjugate_posteriors_merge_over_a_finite_argument():
    definitions = (
        "def bias(heads):\n    p = sample(Beta(1, 1))\n    observe(Binomial(2, p), heads)\n    return p"
    )
    posterior = load_model(definitions, "return mean(infer(bias, sample(RandInt(0, 2))))").run([])
    assert posterior.exact
    assert_moments(posterior.result, 0.5, np.std([0.25, 0.5, 0.75]))


def test_inexact_posterior_is_a_sample_with_moments():
    def integrate_power(power):
        return integrate.quad(lambda x: x**power * np.exp(-abs(x) - (x - 2) ** 2 / 2), -12, 12, points=[0])[0]

    mean = integrate_power(1) / integrate_power(0)
    variance = integrate_power(2) / integrate_power(0) - mean**2
    body = "posterior = infer(locate, 2)\nreturn sample(posterior), mean(posterior), variance(posterior)"
    posterior = load_model(ROBUST_LOCATION, body).run([], seed=1, particles=20_000)
    assert not posterior.exact and posterior.plan["x"] == "sample"
    assert_moments(posterior.result[0], mean, variance**0.5, abs=0.03)
    assert [item["mean"] for item in posterior.result[1:]] == pytest.approx([mean, variance], abs=0.03)


def test_inexact_discrete_posterior_can_be_observed():
    body = "observe(infer(lambda: floor(sample(Exponential(1)))), 1)"
    posterior = load_model("", body).run([], seed=1, particles=1)
    assert not posterior.exact
    assert np.exp(posterior.log_evidence) == pytest.approx(np.exp(-1) - np.exp(-2), abs=0.01)


def test_discrete_function_of_a_continuous_variable_is_a_valid_argument():
    body = "return mean(infer(calibrate, [], sample(Gaussian(0, 1)) > 0))"
    posterior = load_model(CALIBRATION, body).run([], seed=1, particles=4000)
    assert_moments(posterior.result, 0.5, 0.5, abs=0.03)


def test_choice_between_posteriors_over_strings():
    body = "return sample(infer(speaker, 3) if sample(Bernoulli(0.4)) else infer(speaker, 0)) == 'all'"
    assert load_model(IMPLICATURE, body).run([]).result["mean"] == pytest.approx(0.4 * 0.75)


def test_impossible_argument_value_may_fail():
    definitions = "def invert(k):\n    return 1 / k"
    body = "k = sample(RandInt(0, 2))\nassume(k > 0)\nreturn sample(infer(invert, k))"
    assert load_model(definitions, body).run([]).result["mean"] == pytest.approx(0.75)


def test_posterior_survives_a_saved_state(tmp_path):
    body = """words, location = infer(speaker, 3), infer(locate, 2)
for word in rows:
    observe(words, word)
    yield sample(location)"""
    model = load_model(IMPLICATURE + ROBUST_LOCATION, body)
    stream = model.stream(particles=50, seed=1)
    stream.feed(["all", "some"])
    stream.save_state(tmp_path / "state")
    resumed = model.stream(resume=tmp_path / "state")
    assert resumed.feed(["some"]) == stream.feed(["some"])
    assert resumed.log_evidence == pytest.approx(np.log(0.75 * 0.25**2))


@pytest.mark.parametrize(
    ("body", "expected_code", "expected_fragment"),
    [
        ("observe(infer(locate, 2), 0.5)", "bad-infer", "no density"),
        ("y = sample(Gaussian(0, 1))\nreturn mean(infer(locate, y))", "bad-infer", "`y` is neither"),
        ("y:sample = sample(Beta(1, 1))\nreturn mean(infer(lambda: 2 * y))", "bad-infer", "`y` is neither"),
        ("return mean(infer(lambda: assume(False)))", "bad-infer", "weight zero"),
        ("return mean(infer(lambda k: [1][k], sample(RandInt(0, 1))))", "index-error", "fails at"),
        ("return mean(infer(model, rows))", "too-deep", "recursion"),
        ("return mean(infer(3))", "bad-infer", "needs a function"),
    ],
)
def test_invalid_call_is_a_located_error(body, expected_code, expected_fragment):
    with pytest.raises(planppl.Error) as error:
        load_model(ROBUST_LOCATION, body).run([1.0], seed=1)
    diagnostic = error.value.diagnostics[0]
    assert diagnostic.code == expected_code and expected_fragment in diagnostic.message
    assert diagnostic.span.line == 8 + body.count("\n")


@pytest.mark.parametrize(
    ("definitions", "expected_variable"),
    [(ROBUST_LOCATION, "draw"), (ROBUST_LOCATION.replace("x =", "x:symbolic ="), "x")],
)
def test_checker_follows_the_nested_model(definitions, expected_variable):
    report = load_model(definitions, "draw:symbolic = sample(infer(locate, rows[0]))\nreturn draw").check()
    assert expected_variable in [diagnostic.variable for diagnostic in report.diagnostics]
