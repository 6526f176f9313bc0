"""An operation that raises in Python, or that exceeds a size limit, is an error at its source line."""

import pytest

import planppl

ROWS = [1.5, 2.0, None, 3.0]
SAMPLE_BOOLEAN = "b:sample = sample(Bernoulli(0.5))"

# Maps a message pattern to model bodies whose last line raises that error.
INVALID_BODIES = {
    "a number is needed": [
        "return rows[2] + 1",
        "return sum(rows)",
        "return -'a'",
        "observe(Gaussian(0, 1), rows)",
    ],
    "a sequence is needed": ["return rows[0][0]", "return len(3)", "a, b = 3"],
    "an integer is needed": ["return range(1.5)", "return [1, 2][0.0]", "return [1, 2][rows[0]]"],
    "out of range": [
        "return rows[7]",
        f"{SAMPLE_BOOLEAN}\nreturn [1][b]",
        "xs = [0] * len(rows)\nxs[-5] = 1",
    ],
    "cannot take": ["return 'a' + 1", "return [1] - [2]", "return None + 1", "return Gaussian(0, 1) + 1"],
    "division by zero": ["return 5 % 0", "return 1 // (rows[1] - 2)", f"{SAMPLE_BOOLEAN}\nreturn 1 / b"],
    "power": ["return 0 ** -1", "return (-rows[1]) ** 0.5"],
    "has no key": ["return {'a': 1}['b']"],
    "needs a distribution": ["return sample(3)", "observe(3, Gaussian(0, 1))"],
    "are needed here": ["a, b = 1, 2, 3", "a, b = rows"],
    "used before it is assigned": [f"{SAMPLE_BOOLEAN}\nif b:\n    y = 1\nreturn y"],
    "differs between particles": [f"{SAMPLE_BOOLEAN}\nif b:\n    yield 1"],
    "cannot be reported": [
        "return Gaussian(0, 1)",
        "xs = []\nfor y in rows:\n    xs.append(Delta(y))\nreturn xs",
    ],
    "not a number for some values": ["x = sample(Gaussian(0, 1))\nreturn log(x)"],
    "do not match": ["return array([1, 2]) @ array([1, 2, 3])"],
    "must": [
        "sample(Categorical([0.5, 0.6]))",
        "sample(MvGaussian([0, 0], [[1, 2], [2, 1]]))",
        "factor(inf)",
    ],
    "limited to": [
        "return 10 ** 10 ** 10",
        "return (rows[1] ** 60 + 1) % 2",
        "return [0] * 10 ** 9",
        "return range(10 ** 12)",
        "return eye(100000)",
        "return eye(130) @ eye(130)",
        "xs = [1]\nwhile True:\n    xs = xs + xs",
        "return [[0] * 100000 for i in range(100000)]",
        "xs = []\nfor i in range(3000):\n    xs = [xs]\nreturn xs",
        "xs = []\nxs.append(xs)\nreturn xs == xs",
        "return [i for i in range(10 ** 8)]",
        "return model(rows)",
        "xs = []\nfor y in rows:\n    xs.append(xs)\nreturn xs",
    ],
}


def run_body(body):
    """Run `model(rows)` with the unindented `body` on `ROWS`, and return the posterior."""
    lines = "".join(f"    {line}\n" for line in body.split("\n"))
    return planppl.loads(f"def model(rows):\n{lines}", "model.ppl").run(ROWS, particles=50, seed=1)


@pytest.mark.parametrize(
    ("pattern", "body"), [(pattern, body) for pattern, bodies in INVALID_BODIES.items() for body in bodies]
)
def test_error_reports_line_number(pattern, body):
    with pytest.raises(planppl.Error, match=pattern) as raised:
        run_body(body)
    assert raised.value.exit_status == 2
    last_line_number = 1 + len(body.splitlines())
    assert str(raised.value).startswith(f"model.ppl:{last_line_number}: ")


@pytest.mark.parametrize("body", ["assume(False)", "factor(-inf)", "observe(Bernoulli(0.5), rows[1])"])
def test_all_zero_weights_raise_inference_error(body):
    with pytest.raises(planppl.InferenceError, match=r"model\.ppl:2: every particle has weight zero"):
        run_body(body)


def test_integer_literal_arithmetic_is_exact():
    assert run_body("return 2 ** 62 + 1 - 2 ** 62, 3 ** 39 % 1000").result == [
        {"mean": 1, "sd": 0},
        {"mean": 3**39 % 1000, "sd": 0},
    ]


def test_log_weight_overflow_raises_inference_error():
    with pytest.raises(planppl.InferenceError, match=r"model\.ppl:\d: "):
        run_body("for y in rows:\n    factor(-1e308)\nreturn 1")
