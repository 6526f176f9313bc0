"""Programs that observe rows under a PSDD or learn one from rows, and their input errors."""

import math
import random

import numpy as np
import pytest
from pytest import approx

import planppl
from tests.psdd.brute_force import enumerate_states, tabulate_psdd
from tests.psdd.programs import NO_ADJACENT_FUNCTION, build_source, load_with_prior

OBSERVING_MODEL = "def model(rows):\n    for row in rows:\n        observe(D, row)\n"


def test_observe_marginalizes_missing_bits(prior, prior_directory):
    rng, states = random.Random(0), enumerate_states(5)
    rows = [[rng.choice([bit, bit, None]) for bit in row] for row in prior.sample(40, seed=0).tolist()]
    is_consistent = [((states == row) | np.isnan(row)).all(axis=1) for row in np.array(rows, float)]
    actual = load_with_prior(OBSERVING_MODEL, prior_directory).run(rows)
    assert actual.log_evidence == approx(np.log(is_consistent @ tabulate_psdd(prior)).sum())


@pytest.mark.parametrize("emission", ["[D, U, E][z]", "D if z == 0 else U if z == 1 else E"])
def test_hidden_markov_model_with_psdd_emissions_is_exact(emission, prior, prior_directory):
    transitions = [[0.8, 0.1, 0.1], [0.2, 0.7, 0.1], [0.3, 0.3, 0.4]]
    source = f"""{NO_ADJACENT_FUNCTION}def has_two(x):
    return exactly(2, x)
U = uniform_psdd(5, has_no_adjacent)
E = uniform_psdd(5, has_two)
TRANSITIONS = {transitions}
def model(rows):
    z = 0
    for row in rows:
        z:symbolic = sample(Categorical(TRANSITIONS[z]))
        observe({emission}, row)
    return z
"""
    states = enumerate_states(5)
    has_no_adjacent = ~(states[:, 1:] & states[:, :-1]).any(axis=1)
    has_two = states.sum(axis=1) == 2
    emissions = np.array(
        [tabulate_psdd(prior), has_no_adjacent / has_no_adjacent.sum(), has_two / has_two.sum()]
    )
    state_indices = [5, 3, 0, 21, 9, 7, 18, 10]
    forward = np.array([1.0, 0, 0])
    for state_index in state_indices:
        forward = forward @ transitions * emissions[:, state_index]
    actual = load_with_prior(source, prior_directory).run(states[state_indices], particles=1)
    assert actual.exact and actual.log_evidence == approx(math.log(forward.sum()))
    assert actual.result["mean"] == approx(forward @ [0, 1, 2] / forward.sum())


def test_observe_matches_columns_by_name(tmp_path):
    (tmp_path / "train.csv").write_text("a,b\n" + "1,0\n" * 8 + "0,1\n" * 2)
    (tmp_path / "new.csv").write_text("b,a\n0,1\n")
    source = 'D = learn_psdd(read_csv("train.csv"), method="bdd", smoothing=1e-9)\n'
    source += 'def model(rows):\n    observe(D, rows[0])\ninfer(model, read_csv("new.csv"))\n'
    assert planppl.loads(source, directory=tmp_path).run().log_evidence == approx(math.log(0.8 * 0.8))
    (tmp_path / "new.csv").write_text("b,renamed\n0,1\n")
    with pytest.raises(planppl.Error, match="in another order"):
        planppl.loads(source, directory=tmp_path).run()


@pytest.mark.parametrize(
    "rows_expression",
    [
        'read_csv("t.csv")',
        '"t.csv"',
        'read_csv("t.csv")[1:]',
        "[[1, 0], [False, True]] + [[1, None]] * 2",
        '[r for r in read_csv("t.csv")]',
    ],
)
def test_learn_psdd_accepts_each_form_of_rows(rows_expression, tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n1,0\n0,1\n1,\n,0\n")  # the constraint implies the missing bits
    source = "def is_one_hot(x):\n    return x[0] != x[1]\n"
    source += f"D = learn_psdd({rows_expression}, is_one_hot, method='bdd', smoothing=1e-9)\n"
    actual = planppl.loads(source + build_source("return s"), directory=tmp_path).run([]).to_dict()
    assert actual["result"][0]["mean"] == approx(2 / 3 if "[1:]" in rows_expression else 3 / 4)


@pytest.mark.parametrize(
    ("statement", "location", "message"),
    [
        ("D = uniform_psdd(3, is_contradiction)", "model.ppl:3", "unsatisfiable"),
        ("D = uniform_psdd(0, is_contradiction)", "model.ppl:3", "1 to 10,000 bits"),
        ("D = uniform_psdd(3, 4)", "model.ppl:3", "a constraint is a function"),
        ("D = uniform_psdd(1, is_contradiction)", "model.ppl:2", "out of range"),
        ('D = load_psdd("absent.psdd")', "absent.psdd", "cannot read"),
        ('D = learn_psdd(read_csv("t.csv"))', "t.csv:3", "0 or 1"),
        ('D = learn_psdd(read_csv("t.csv")[:1], is_contradiction)', "model.ppl:3", "unsatisfiable"),
        ("D = learn_psdd([[1, 0], [1]])", "model.ppl:3", "row 2 has 1 cells"),
        ("D = learn_psdd([[1, 0]], method='best')", "model.ppl:3", "`method` must be"),
        ("D = learn_psdd([[1, 0, 1]])", "t.csv:2", "3 values are needed"),
        ("D = learn_psdd([[1, 0]])", "t.csv:3", "a bit is 0 or 1"),
    ],
)
def test_invalid_input_error_has_location(statement, location, message, tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n1,0\n0,2\n")
    source = f"def is_contradiction(x):\n    return x[1] and not x[1]\n{statement}\n{OBSERVING_MODEL}"
    with pytest.raises(planppl.Error, match=message) as error_info:
        planppl.loads(source, "model.ppl", tmp_path).run(tmp_path / "t.csv")
    assert location in str(error_info.value)


@pytest.mark.parametrize("rows_expression", ['read_csv("t.csv")', '[r for r in read_csv("t.csv")]'])
def test_learn_psdd_does_not_read_text_as_missing_bit(rows_expression, tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n1,tea\n0,coffee\n")
    source = f"D = learn_psdd({rows_expression})\n" + build_source("return s")
    with pytest.raises(planppl.Error, match="0 or 1"):
        planppl.loads(source, directory=tmp_path).run([])
