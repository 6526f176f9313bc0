"""A runtime error is raised if and only if a state with non-zero probability reaches it."""

import math

import pytest
from scipy import stats

import planppl
from tests.psdd.programs import LOGIC_IMPORT, build_source, flatten_means

ONE_OF_THREE = (
    LOGIC_IMPORT + "def is_one_hot(x):\n    return exactly(1, x)\nD = uniform_psdd(3, is_one_hot)\n"
)
EXCLUDE_FIRST_BIT = "assume(not s[0])\n"
ROWS = [[0, -1.0], [0, -2.0]]  # an index, and a value that is invalid as a variance or a probability
GAUSSIAN_LOG_LIKELIHOOD = 2 * stats.norm.logpdf(0.5)

# Each statement fails if s[0] is true, and otherwise has the given log-likelihood over `ROWS`.
FAILING_STATEMENTS = {
    "variance from data": ("observe(Gaussian(0, row[1] if s[0] else 1), 0.5)", GAUSSIAN_LOG_LIKELIHOOD),
    "negated": ("observe(Gaussian(0, 1 if not s[0] else row[1]), 0.5)", GAUSSIAN_LOG_LIKELIHOOD),
    "index from data": ("observe(Gaussian(0, -1 if s[row[0]] else 1), 0.5)", GAUSSIAN_LOG_LIKELIHOOD),
    "sampled variance": (
        "v:sample = sample(Uniform(-2, -1))\n observe(Gaussian(0, v if s[0] else 1), 0.5)",
        GAUSSIAN_LOG_LIKELIHOOD,
    ),
    "child": ("z = sample(Bernoulli(row[1] if s[0] else 0.25))\n assume(z)", 2 * math.log(0.25)),
    "sampled child": ("z:sample = sample(Bernoulli(row[1] if s[0] else 1))\n assume(z)", 0.0),
    "division": ("x = 1 / (row[0] if s[0] else 1)", 0.0),
    "two bits": ("x = 1 / (row[0] if s[0] and not s[1] else 1)", 0.0),
    "with a Bernoulli variable": ("z = sample(Bernoulli(0.5))\n x = 1 / (row[0] if s[0] and z else 1)", 0.0),
}


def run_body(body, rows=ROWS, **options):
    return planppl.loads(ONE_OF_THREE + build_source(body, annotation="")).run(rows, seed=1, **options)


@pytest.mark.parametrize(("statement", "log_likelihood"), FAILING_STATEMENTS.values(), ids=FAILING_STATEMENTS)
def test_runtime_error_is_raised_only_for_possible_state(statement, log_likelihood):
    body = f"for row in rows:\n {statement}\nreturn s"
    actual = run_body(EXCLUDE_FIRST_BIT + body, particles=50)
    assert actual.log_evidence == pytest.approx(math.log(2 / 3) + log_likelihood)
    assert flatten_means(actual.to_dict()["result"]) == pytest.approx([0, 0.5, 0.5])
    with pytest.raises(planppl.Error, match=r"must be|division by zero"):
        run_body(body, particles=50)


@pytest.mark.parametrize(
    "failing_statement", ["x = 1 / (1 - c)", "x = [1][c]", "if c:\n x = [][0]", "x = sample(Gaussian(0, -c))"]
)
@pytest.mark.parametrize(
    "rejecting_statement", ["assume(not s[1])", "assume(s[0] or s[2])", "observe(Poisson(1 * s[0]), 1)"]
)
@pytest.mark.parametrize("intervening_loop", ["", "for row in rows:\n x = row[0]\n"])
@pytest.mark.subsampled(3)
def test_zero_weight_particle_raises_no_runtime_error(
    failing_statement, rejecting_statement, intervening_loop
):
    prefix = "assume(s[1])\nc:sample = sample(Bernoulli(0.5))\n"
    actual = run_body(
        f"{prefix}if c:\n {rejecting_statement}\n{intervening_loop}{failing_statement}\nreturn c",
        particles=200,
    )
    assert actual.result["mean"] == 0
    with pytest.raises(planppl.Error, match=r"division by zero|out of range|must be"):
        run_body(
            f"{prefix}if c:\n assume(s[1] or s[2])\n{intervening_loop}{failing_statement}\nreturn c",
            particles=200,
        )


def test_zero_weight_error_precedes_later_runtime_error():
    with pytest.raises(planppl.Error, match="weight zero"):
        run_body("assume(s[0])\nassume(s[rows[0][0] + 1])\nreturn rows[5]")


def test_stream_continues_after_error_in_impossible_state():
    body = (
        EXCLUDE_FIRST_BIT + f"for row in rows:\n {FAILING_STATEMENTS['variance from data'][0]}\n yield s[1]"
    )
    stream = planppl.loads(ONE_OF_THREE + build_source(body)).stream()
    assert [stream.step([0, variance])["mean"] for variance in (1, 1, -1, 1)] == pytest.approx([0.5] * 4)
