"""Programs that differ only in spelling have the same posterior, and trace a bounded number of steps.

The model is a Gaussian random walk, whose exact posterior comes from dense linear algebra.
"""

import random
import re
from functools import cache

import numpy as np
import pytest

import planppl
from tests.tracer.test_linear_gaussian import compute_gaussian_posterior, count_traced_steps

ROW_COUNT = 300  # above the length up to which a history is reloaded
SERIES = np.sin(np.arange(ROW_COUNT) / 9) * 3 + np.random.default_rng(0).normal(size=ROW_COUNT)
WALK = np.tri(ROW_COUNT)
MAX_STEP_COUNT = 30

HELPERS = """
def larger(a, b):
    if a > b:
        return a
    return b

def simulate_walk(count):
    x, walk = 0, []
    for _ in range(count):
        x = sample(Gaussian(x, 1))
        walk.append(x)
    return walk

def observe_walk(walk, readings):
    for state, reading in zip(walk, readings):
        observe(Gaussian(state, 2), reading)
"""
# Each binds `y` to the rows, and has a statement that ends its body.
LOOPS = [
    ("for y in series:", "pass"),
    ("for t in range(len(series)):\n    y = series[t]", "pass"),
    ("for t, y in enumerate(series, 1):", "pass"),
    ("t = 0\nwhile t < len(series):\n    y = series[t]", "t += 1"),
]
# Each updates `peak`, the maximum of `x`, and `total`, the sum of its squares.
UPDATES = [
    "peak = max(x, peak)\ntotal = x * x + total",
    "peak = max(peak, x)\ntotal += x ** 2",
    "peak, total = max([peak, x]), total + x * x",
    "if x > peak:\n    peak = x\nsquare = x * x\ntotal = total + square",
    "peak = larger(x, peak)\ntotal -= -x * x",
    "peak = peak if peak >= x else x\ntotal = sum([total, x * x])",
    "sums['peak'] = max(x, sums['peak'])\nsums['total'] += x * x\npeak, total = sums['peak'], sums['total']",
]
# Each computes the same two values from the history `xs`.
EPILOGUES = [
    "peak, total = max(xs), sum(x * x for x in xs)",
    "for x in xs:\n    if x > peak:\n        peak = x\n    total += x * x",
    "for t in range(len(xs)):\n    peak, total = larger(xs[t], peak), total + xs[t] ** 2",
    "peak, total = -min(map(lambda x: -x, xs)), sum([x * x for x in reversed(xs)])",
]
PRODUCERS = [
    "xs = simulate_walk(len(series))",
    "x, xs = 0, []\nfor _ in series:\n    x = sample(Gaussian(x, 1))\n    xs = xs + [x]",
    "x, xs, t = 0, [], 0\nwhile len(series) > t:\n    t += 1\n    x = sample(Gaussian(x, 1))\n    xs += [x]",
    (
        "n = len(series)\nxs = n * [0]\nxs[0] = sample(Gaussian(0, 1))\n"
        "for t in range(n - 1):\n    xs[1 + t] = sample(Gaussian(xs[t], 1))"
    ),
    (
        "xs = zeros(len(series))\nxs[0] = sample(Gaussian(0, 1))\nt = 1\n"
        "while t <= len(series) - 1:\n    last = t - 1\n"
        "    xs[t] = sample(Gaussian(xs[last], 1))\n    t = t + 1"
    ),
]
CONSUMERS = [
    "observe_walk(xs, series)",
    "[observe(Gaussian(x, 2), y) for x, y in zip(xs, series)]",
    "t = 0\nwhile t < len(series):\n    observe(Gaussian(xs[t], 2), series[t])\n    t += 1",
    "for t, y in enumerate(series, start=1):\n    x = xs[t - 1]\n    observe(Gaussian(x, 2), y)",
    "k = 0\nfor y in series:\n    observe(Gaussian(xs[k], 2), y)\n    k += 1",
]


def indent(*blocks):
    return "\n".join("    " + line for block in blocks for line in block.splitlines())


def run_model(*blocks):
    """Return the posterior of the model whose body is `blocks`, after checking its evidence and its steps."""
    source = f"{HELPERS}\ndef model(series):\n{indent(*blocks)}\n"
    posterior = planppl.loads(source).run(SERIES, particles=1, seed=1)
    assert posterior.log_evidence == pytest.approx(compute_reference()[0]), source
    assert count_traced_steps(posterior) <= MAX_STEP_COUNT, source
    return posterior


@cache
def compute_reference():
    """Return the log evidence, the means and the sds of the states, and joint draws of them."""
    log_evidence, means, sds = compute_gaussian_posterior(WALK, WALK, SERIES)
    covariance = np.linalg.inv(np.linalg.inv(WALK @ WALK.T) + np.eye(ROW_COUNT) / 2)
    paths = np.random.default_rng(1).multivariate_normal(means, covariance, 8000, method="cholesky")
    return log_evidence, means, sds, paths


def add_suffix(text, index):
    """Return `text` with accumulators of its own, so that one model can hold several spellings."""
    return re.sub(r"\b(peak|total|sums)\b", rf"\g<1>{index}", text)


@pytest.mark.parametrize("index", range(len(LOOPS)))
def test_accumulator_spellings_agree(index):
    rng = random.Random(0)
    updates = rng.sample(UPDATES, len(UPDATES))[index :: len(LOOPS)]
    epilogue = rng.sample(EPILOGUES, len(EPILOGUES))[index]
    header, increment = LOOPS[index]
    append = ["xs.append(x)", "xs = xs + [x]", "xs += [x]", "xs.extend([x])"][index]
    indices = range(len(updates) + 1)
    posterior = run_model(
        "x, xs = 0, []",
        *(add_suffix("peak, total, sums = -inf, 0, {'peak': -inf, 'total': 0}", index) for index in indices),
        header,
        indent("x = sample(Gaussian(x, 1))\nobserve(Gaussian(x, 2), y)"),
        indent(*map(add_suffix, updates, indices, strict=False), append, increment),
        add_suffix(epilogue, indices[-1]),
        "return " + ", ".join(add_suffix("(peak, total)", index) for index in indices),
    )
    paths = compute_reference()[-1]
    for pair in posterior.result:
        for summary, draws in zip(pair, [paths.max(axis=1), (paths**2).sum(axis=1)], strict=True):
            assert summary == pytest.approx({"mean": draws.mean(), "sd": draws.std()}, abs=0.08 * draws.std())
        assert pair[0]["mean"] == pytest.approx(posterior.result[0][0]["mean"])  # from the same draws


@pytest.mark.parametrize("index", range(len(PRODUCERS)))
def test_loop_pair_spellings_are_fused(index):
    consumers = random.Random(0).sample(CONSUMERS, len(CONSUMERS))
    posterior = run_model(PRODUCERS[index], consumers[index], "return xs[-1]")
    _, means, sds, _ = compute_reference()
    assert posterior.result == pytest.approx({"mean": means[-1], "sd": sds[-1]})
