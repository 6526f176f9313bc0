"""Fusion of a producer loop, which samples variables, with the consumer loop that observes them."""

import math
import random

import numpy as np
import pytest

import planppl
from tests.tracer.test_linear_gaussian import SERIES, WALK, assert_exact
from tests.tracer.test_semantics import flatten_numbers

APPENDING_PRODUCER = """xs = [sample(Gaussian(0, 1))]
    for t in range(1, len(series)):
        x:symbolic = sample(Gaussian(xs[t - 1], 1))
        xs.append(x)"""
INDEXING_PRODUCER = """xs = [0] * len(series)
    xs[0] = sample(Gaussian(0, 1))
    for t in range(1, len(xs)):
        xs[t] = sample(Gaussian(xs[t - 1], 1))"""
CONSUMERS = [
    "for t in range(len(xs)):\n        observe(Gaussian(xs[t], 2), series[t])",
    "for t, y in enumerate(series):\n        observe(Gaussian(xs[t], 2), y)",
    "for x, y in zip(xs, series):\n        observe(Gaussian(x, 2), y)",
]


@pytest.mark.parametrize("consumer", CONSUMERS)
@pytest.mark.parametrize("producer", [APPENDING_PRODUCER, INDEXING_PRODUCER])
def test_fused_random_walk_is_exact_with_few_steps(producer, consumer):
    text = f"def model(series):\n    {producer}\n    {consumer}\n    return xs"
    assert_exact(text, SERIES, WALK, WALK, max_steps=40)


def test_two_producers_fuse_with_one_consumer():
    text = f"""
def model(series):
    {APPENDING_PRODUCER}
    extra = [sample(Gaussian(0, 1)) for t in series]
    for t, y in enumerate(series):
        observe(Gaussian(xs[t] + extra[t], 2), y)
    return xs + extra
"""
    walk, extra = np.hstack([WALK, 0 * WALK]), np.hstack([0 * WALK, np.eye(len(WALK))])
    assert_exact(text, SERIES, walk + extra, np.vstack([walk, extra]), max_steps=40)


def test_sampled_variables_are_resampled():
    """Without resampling between them, they would give a log evidence that is off by hundreds."""
    text = f"def model(series):\n    {APPENDING_PRODUCER}\n    {CONSUMERS[0]}\n    return xs[-1]"
    covariance = WALK @ WALK.T + 2 * np.eye(len(WALK))
    log_determinant = np.linalg.slogdet(2 * math.pi * covariance).logabsdet
    expected = -(log_determinant + SERIES @ np.linalg.solve(covariance, SERIES)) / 2
    posterior = planppl.loads(text).run(SERIES, particles=20_000, seed=1, plan={"x": "sample"})
    assert posterior.log_evidence == pytest.approx(expected, abs=0.3)


def generate_program(rng):
    """Return a program of `Delta` variables, which Python can run too. Most hazards prevent fusion."""

    def choose_rarely(*options, default="pass"):
        return rng.choice(options) if rng.random() < 0.2 else default

    previous = rng.choice(["xs[t - 1]", "xs[t - 1] - xs[t - 1] / 2", "carried"])
    increment = choose_rarely("len(xs)", "scale", "box[0]", "xs[-1]", default="t")
    item = f"sample(Delta({previous} / 2 + {increment}))"
    side_effect = choose_rarely(
        "scale += 1", "box[0] += t", "bump(box)", "others.append(t)", "xs[0] = t", "y = t"
    )
    body = f"\n        carried = x = {item}\n        {side_effect}\n        "
    initialization, producer = rng.choice(
        [
            ("xs = [1, 2]", f"for t in range(1, len(rows)):{body}xs.append(x)"),
            ("xs = [1]", f"for t, y in enumerate(rows):{body}xs.append(x + y)"),
            ("xs = [3] * (len(rows) + 1)", f"for t in range(1, len(rows)):{body}xs[t] = x"),
            ("xs = [3] * (len(rows) + 1)", f"for t in range(len(xs)):{body}xs[t] = x"),
            ("xs = array([3.0] * (len(rows) + 1))", f"for t in range(len(rows)):{body}xs[t] = x"),
            ("xs = []", "xs = [sample(Delta(t * scale + box[0])) for t in range(len(rows) + 1)]"),
            ("xs, t = [1, 2], 1", f"while t < len(rows):{body}xs = xs + [x]\n        t += 1"),
            ("xs = [1]", f"for t, y in enumerate(rows, 1):{body}xs += [x + y]"),
            ("xs = (len(rows) + 1) * [3]", f"for t in range(len(rows)):{body}u = 1 + t\n        xs[u] = x"),
            ("xs = []", "xs = build(len(rows) + 1, scale, box)"),
        ]
    )
    consumer_header, item_read = rng.choice(
        [
            ("t in range(len(rows))", "xs[t] + xs[t + 1]"),
            ("t in range(1, len(xs))", "xs[t - 1] - 2 * xs[t]"),
            ("t in range(3)", "xs[t]"),
            ("t, y in enumerate(rows)", "xs[t] * y"),
            ("t, (x, y) in enumerate(zip(xs, rows))", "x * y + xs[t + 1]"),
            ("t, x in enumerate(xs[1:])", "x - xs[t]"),
            ("t, x in enumerate(xs)", "x + len(xs)"),
            ("t, y in enumerate(rows, start=1)", "xs[t - 1] * y + xs[2 * t - t]"),
        ]
    )
    other_read = choose_rarely("xs[t - 1]", "alias[-1]", "scale", "carried", "len(others)", default="0")
    hazards = (
        "scale += 1",
        "box[0] = t",
        "bump(box)",
        "xs[t] = 0",
        "t = t",
        "others.append(t)",
        "carried = 0",
    )
    return f"""
def bump(box):
    box[0] += 1

def build(count, scale, box):
    items = [scale]
    for t in range(count):
        items.append(sample(Delta(items[-1] / 2 + t * box[0])))
    return items

def model(rows):
    scale = 2
    carried = 1
    box = [1]
    others = []
    t = y = x = 0
    {initialization}
    alias = {choose_rarely("xs", "box", default="[0]")}
    {producer}
    {choose_rarely("scale = 5", "factor(len(xs))", "factor(xs[-1])", "bump(alias)")}
    for {consumer_header}:
        factor(({item_read} + {other_read}) * t)
        {choose_rarely(*hazards)}
        {choose_rarely("if t == 2: break", "if t == 2: continue")}
    return xs, others, box, {choose_rarely("t", "x", "y", default="carried")}
"""


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.subsampled(2)
def test_fusion_preserves_python_semantics(seed):
    rng = random.Random(seed)
    text = generate_program(rng)
    rows = [rng.uniform(-1, 1) for _ in range(rng.choice([4, 9]))]
    log_weights = []
    namespace = {
        "sample": lambda value: value,
        "Delta": lambda value: value,
        "factor": log_weights.append,
        "array": np.array,
    }
    exec(text, namespace)
    expected = flatten_numbers(namespace["model"](rows))
    posterior = planppl.loads(text).run(rows, particles=1)
    assert flatten_numbers(posterior.result, "mean") == pytest.approx(expected), text
    assert posterior.log_evidence == pytest.approx(sum(log_weights)), text
