"""Programs have Python's semantics, whether their numbers are literals, data, sampled or symbolic."""

import math
from pathlib import Path

import numpy as np
import pytest

import planppl

SOURCE = Path(__file__).with_name("semantics.ppl").read_text()
PYTHON_NAMESPACE = {**vars(math), "array": np.array, "eye": np.eye}
exec(SOURCE, PYTHON_NAMESPACE)
CASES = [name for name in PYTHON_NAMESPACE if name.startswith("case_")]
ROWS = [1.5, -2.0, 3.25, 0.5, 2.0, 7.0]


def flatten_numbers(tree, key=None):
    """Flatten the nested containers `tree` to a list. A dict that has `key` contributes only that entry."""
    if isinstance(tree, dict):
        return [tree[key]] if key in tree else flatten_numbers(list(tree.values()), key)
    if isinstance(tree, (list, tuple, np.ndarray)):
        return [*flatten_numbers(child, key) for child in tree]
    return [float(tree)]


def collect_arrays(tree):
    """Return the arrays at the leaves of the nested containers `tree`, in order."""
    if isinstance(tree, np.ndarray):
        return [tree]
    children = tree.values() if isinstance(tree, dict) else tree
    return [*collect_arrays(child) for child in children]


def evaluate_in_python(case):
    """Return a matrix whose row k is the flattened result of the function named `case` for k in 0..3."""
    return np.array([flatten_numbers(PYTHON_NAMESPACE[case](k, list(ROWS))) for k in range(4)])


def load_model(case, body):
    """Load `model(rows)` with `body`, together with the function named `case` and the shared definitions."""
    definitions = [
        definition
        for definition in SOURCE.split("\n\n")
        if not definition.startswith("def case_") or definition.startswith(f"def {case}(")
    ]
    return planppl.loads("\n".join([*definitions, f"def model(rows):\n    {body}"]))


@pytest.mark.parametrize("case", CASES)
def test_literal_arguments_match_python(case):
    model = load_model(case, f"return [{case}(k, {ROWS}) for k in range(4)]")
    actual = model.run([], seed=1, particles=1).result
    assert flatten_numbers(actual, "mean") == pytest.approx(evaluate_in_python(case).ravel())


@pytest.mark.parametrize("case", CASES)
@pytest.mark.subsampled(2)
def test_data_arguments_match_python(case):
    for k, expected in enumerate(evaluate_in_python(case)):
        model = load_model(case, f"return {case}(rows[0], rows[1])")
        actual = model.run([k, ROWS], seed=1, particles=2).result
        assert flatten_numbers(actual, "mean") == pytest.approx(expected)


@pytest.mark.parametrize("plan", ["sample", "auto"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.subsampled(2)
def test_random_arguments_match_python(case, plan):
    body = f"""k = sample(RandInt(0, 3))
    value = {case}(k, rows)
    return k, value"""
    posterior = load_model(case, body).run(ROWS, seed=1, particles=40, plan={"k": plan})
    k_samples, value_samples = posterior.draws(60)
    actual = np.array(collect_arrays(value_samples)).T
    assert set(k_samples) == {0, 1, 2, 3}
    assert actual == pytest.approx(evaluate_in_python(case)[k_samples.astype(int)])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.subsampled(2)
def test_enumeration_matches_python(case):
    model = load_model(case, f"return {case}(sample(RandInt(0, 3)), rows)")
    actual = model.run(ROWS, seed=1, method="enumerate").result
    expected = evaluate_in_python(case)
    assert flatten_numbers(actual, "mean") == pytest.approx(expected.mean(axis=0))
    assert flatten_numbers(actual, "sd") == pytest.approx(expected.std(axis=0), abs=1e-7)


@pytest.mark.parametrize(("infer_call", "data"), [("infer(model, [1, 2, 4])", None), ("", [1, 2, 4])])
def test_model_can_mutate_its_data(infer_call, data):
    source = """
def model(rows):
    x:symbolic = sample(Gaussian(0, 1))
    rows.append(5)
    while rows:
        observe(Gaussian(x, 1), rows.pop(0))
    return x
"""
    posterior = planppl.loads(source + infer_call).run(data)
    assert posterior.result == pytest.approx({"mean": 12 / 5, "sd": 0.2**0.5})


@pytest.mark.parametrize(
    "name", ["mean", "variance", "map", "list", "sorted", "round", "unique", "dict", "cdf"]
)
def test_program_can_use_a_builtin_name_as_its_own(name):
    source = f"""
def {name}(xs):
    return xs[0] + 1

def as_parameter({name}):
    return [{name} + value for value in sorted_values()]

def sorted_values():
    return {{key: key for key in (1, 2)}}.values()

def model(rows):
    return {name}(rows), as_parameter(10), [{name} for {name} in rows], rows[:1] + [3]
"""
    result = planppl.loads(source).run([5.0], particles=1).result
    assert flatten_numbers(result, "mean") == [6, 11, 12, 5, 5, 3]
