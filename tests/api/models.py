"""Programs, data and comparisons that the tests of the Python interface share."""

import numpy as np
from pytest import approx

from tests.cli.conftest import LEVEL

__all__ = [
    "LEVEL",
    "PARAMETRIZED_LEVEL",
    "VOLATILITY",
    "assert_close",
    "compute_level_posterior",
    "generate_rows",
]

# LEVEL with the prior mean as the parameter `n`.
PARAMETRIZED_LEVEL = LEVEL.replace("data)", "data, n=0)").replace("(0, 1)", "(n, 1)")

VOLATILITY = """
def volatility(data):
    h:sample = sample(Gaussian(-1, 0.4))
    path = []
    for row in data:
        h:sample = sample(Gaussian(-1 + 0.95 * (h + 1), 0.04))
        observe(Gaussian(0, exp(h)), row.y)
        path.append(h)
        yield h
    return path, h
"""


def compute_level_posterior(observations):
    """Return the exact mean and standard deviation of LEVEL's result, given `observations`."""
    precision = 1 + len(observations)
    return {"mean": sum(observations) / precision, "sd": precision**-0.5}


def flatten_tree(tree, path=""):
    """Return the leaves of the nested lists and dicts in `tree`, by path."""
    if not isinstance(tree, list | dict):
        return {path: tree}
    children = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {**flatten_tree(child, f"{path}/{key}") for key, child in children}


def assert_close(actual, expected, tolerance=1e-9):
    """Assert that two trees are equal, with floats compared to a relative or absolute `tolerance`."""
    expected_leaves = {
        path: approx(value, rel=tolerance, abs=tolerance) if isinstance(value, float) else value
        for path, value in flatten_tree(expected).items()
    }
    assert flatten_tree(actual) == expected_leaves


def generate_rows(row_count, seed=0):
    """Return random rows with the numbers `y`, which may be missing, and `z`, and one of three `tag`s."""
    rng = np.random.default_rng(seed)
    return [
        {"y": None if rng.random() < 0.1 else rng.normal(), "z": rng.normal(), "tag": f"t{rng.integers(3)}"}
        for _ in range(row_count)
    ]
