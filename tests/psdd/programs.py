"""Builders of programs that sample a PSDD `D`, and a reference that runs the same source in Python."""

import math
from functools import partial
from pathlib import Path

import numpy as np

import planppl
from tests.psdd.brute_force import enumerate_states, tabulate_psdd

REPOSITORY_ROOT = Path(__file__).parents[2]
LOGIC_SOURCE = (REPOSITORY_ROOT / "stdlib" / "logic.ppl").read_text()
LOGIC_IMPORT = "from logic import exactly, at_most, at_least, implies, permutation\n"
NO_ADJACENT_FUNCTION = """def has_no_adjacent(x):
    for i in range(len(x) - 1):
        if x[i] and x[i + 1]:
            return False
    return True
"""
SENSOR_LOOP = (
    "for row in rows:\n for i in range(len(s)):\n  observe(Bernoulli(0.7 if s[i] else 0.4), row[i])\n"
)
ROWS = [  # five sensor readings and the index of a bit
    [1, 0, 1, 1, 0, 2],
    [0, 0, 1, 0, 1, 4],
    [1, 1, 1, 0, 0, 0],
    [1, 0, 0, 1, 1, 3],
    [0, 1, 1, 0, 0, 2],
] * 3


def build_source(body, annotation="symbolic"):
    """Return a function `model(rows)` that samples `s` from `D` with `annotation`, and then runs `body`."""
    lines = [f"s:{annotation} = sample(D)" if annotation else "s = sample(D)", *body.strip("\n").splitlines()]
    return NO_ADJACENT_FUNCTION + "def model(rows):\n" + "".join(f"    {line}\n" for line in lines)


def load_with_prior(source, directory):
    """Return the model of `source`, in which `D` is the file `prior.json` in `directory`."""
    return planppl.loads(f'{LOGIC_IMPORT}D = load_psdd("prior.json")\n{source}', "model.ppl", directory)


def flatten_means(tree):
    """Return the leaves of `tree` as floats. A summary is replaced by its mean."""
    if isinstance(tree, list | tuple):
        return [*flatten_means(subtree) for subtree in tree]
    return [tree["mean"] if isinstance(tree, dict) else float(tree)]


def compute_exact_posterior(source, prior, rows):
    """Return the log-evidence and the posterior means of `model(rows)`, by enumerating its executions.

    Besides `D`, which is `prior`, the program in `source` may sample Bernoulli variables.
    """
    states = enumerate_states(prior.variables).astype(bool).tolist()
    prior_outcomes = [outcome for outcome in zip(states, tabulate_psdd(prior), strict=True) if outcome[1]]
    pending_prefixes = [[]]

    def run_execution(prefix):
        """Return the weight and result of the execution that makes the choices `prefix` and then choice 0."""
        choices, factors = [], []

        def sample_outcome(distribution):
            if distribution is prior:
                outcomes = prior_outcomes
            else:
                outcomes = [(False, distribution(0)), (True, distribution(1))]
            if len(choices) < len(prefix):
                choices.append(prefix[len(choices)])
            else:
                pending_prefixes.extend([*choices, choice] for choice in range(1, len(outcomes)))
                choices.append(0)
            value, probability = outcomes[choices[-1]]
            factors.append(probability)
            return value

        namespace = {
            "D": prior,
            "sqrt": math.sqrt,
            "sample": sample_outcome,
            "Bernoulli": lambda p: lambda y: p if y else 1 - p,
            "Gaussian": lambda mean, variance: partial(_compute_gaussian_density, mean, variance),
            "Poisson": lambda rate: lambda y: rate**y * math.exp(-rate) / math.factorial(y),
            "observe": lambda density, y: factors.append(1 if y is None else density(y)),
            "assume": lambda condition: factors.append(bool(condition)),
            "factor": lambda log_weight: factors.append(math.exp(log_weight)),
        }
        exec(LOGIC_SOURCE + source, namespace)
        result = flatten_means(namespace["model"](rows))
        return math.prod(factors), result

    executions = []
    while pending_prefixes:
        executions.append(run_execution(pending_prefixes.pop()))
    weights, results = map(np.array, zip(*executions, strict=True))
    return math.log(weights.sum()), weights @ results / weights.sum()


def _compute_gaussian_density(mean, variance, y):
    return math.exp(-((y - mean) ** 2) / 2 / variance) / math.sqrt(2 * math.pi * variance)
