"""Constraints that are written as functions in the language."""

import math

import pytest
from pytest import approx

import planppl
from planppl import psdd
from tests.psdd.brute_force import compute_truth_table, enumerate_states, tabulate_psdd
from tests.psdd.programs import LOGIC_IMPORT, LOGIC_SOURCE, flatten_means

CONSTRAINT_BODIES = [
    "return permutation(x[:4]) or at_least(5, x)",
    "return len([b for b in x if b]) == 2",
    "for i in range(5):\n if x[i] and x[i + 1]:\n  return False\nreturn True",
    "i = 0\nwhile i < 6 and x[i]:\n i += 1\nreturn i % 2 == 0",
    "return [3, 1, 4, 1, 5, 9, 2, 6, 5, 3][sum(x)] > 2",
    "return x[sum(x[:3])]",
    "return sum([w * b for w, b in zip([0.5, 1.25, 3, 2, 7, 1], x)]) <= 6",
    "return x == x[::-1]",
    "return all(x[:sum(x)])",
    "return len(x) < 2 or x[0] != constraint(x[1:])",
    "n = 0\nfor b in x:\n if not b:\n  break\n n += 1\nreturn n in [1, 4]",
    "return any([x == [bit == 1 for bit in row] for row in ALLOWED])",
]


@pytest.mark.parametrize("body", CONSTRAINT_BODIES)
def test_constraint_matches_python_semantics(body, tmp_path):
    allowed_rows = [[1, 0, 0, 1, 1, 0], [0, 0, 0, 0, 1, 1]]
    csv_rows = "".join(str(row)[1:-1] + "\n" for row in allowed_rows)
    (tmp_path / "allowed.csv").write_text("a,b,c,d,e,f\n" + csv_rows)
    function_source = "def constraint(x):\n" + "".join(f"    {line}\n" for line in body.splitlines())
    namespace = {"sqrt": math.sqrt, "ALLOWED": allowed_rows}
    exec(LOGIC_SOURCE + function_source, namespace)
    expected = compute_truth_table(6, namespace["constraint"])

    source = LOGIC_IMPORT + 'ALLOWED = read_csv("allowed.csv")\n' + function_source
    prior = psdd.uniform(planppl.loads(source, directory=tmp_path), 6)
    assert tabulate_psdd(prior) == approx(expected / expected.sum())

    source += "D = uniform_psdd(6, constraint)\ndef model():\n    return sample(D)\ninfer(model)\n"
    actual = planppl.loads(source, directory=tmp_path).run().to_dict()
    assert flatten_means(actual["result"]) == approx(enumerate_states(6)[expected].mean(axis=0))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return sample(Bernoulli(0.5))", "cannot sample"),
        ("x[0]", "must return a Boolean"),
        ("return 1 / x[0] > 0", "division by zero"),
    ],
)
def test_invalid_constraint_raises(body, message):
    with pytest.raises(planppl.Error, match=message):
        planppl.loads(f"def constraint(x):\n    {body}\n").formula(3)


@pytest.mark.parametrize(
    ("body", "expected_count"),
    [
        ("return sum(1 + i % 2 for i in range(24) if x[i]) == 3", math.comb(12, 3) + 12 * 12),
        ("return all([not x[i - 1] for i in range(1, 24) if x[i]])", 121_393),  # a Fibonacci number
        (
            "on = [i for i in range(24) if x[i]]\n    return len(on) == 2 and on[1] - on[0] > 3",
            math.comb(21, 2),
        ),
        ("on = [1 + i % 2 for i in range(24) if x[i]]\n    return sum(on) == 2", math.comb(12, 2) + 12),
    ],
)
def test_constraint_can_filter_list_by_bits(body, expected_count):
    assert (
        psdd.uniform(planppl.loads(f"def constraint(x):\n    {body}\n"), 24).model_count() == expected_count
    )
