"""Common models are accepted, run exactly with one particle, and agree with a plain Python oracle."""

from pathlib import Path

import numpy as np
import pytest

import planppl
from tests.properties.oracle import compute_exact_posterior

SOURCE = Path(__file__).with_name("exact.ppl").read_text()
# The source of each function, by name. The first paragraph of the file is its docstring.
DEFINITIONS = {text.removeprefix("def ").partition("(")[0]: text for text in SOURCE.split("\n\n")[1:]}
HELPER_DEFINITIONS = [text for name, text in DEFINITIONS.items() if not name.startswith("case_")]
ROWS = [
    (0.5, 1.5, 1, 0, 2),
    (-0.3, 0.2, 0, 2, 0),
    (1.2, -1, 1, 1, 3),
    (0.1, 0.4, 0, 0, 1),
    (2.7, 0.3, 1, 2, 5),
]


def assert_exact(posterior, expected, tolerance=1e-9):
    """Assert that `posterior` is exact, with the log evidence and the moments of `expected`."""
    assert posterior.exact
    assert posterior.log_evidence == pytest.approx(expected.log_evidence, abs=tolerance)
    actual_moments = [(summary["mean"], summary["sd"]) for summary in posterior.result]
    expected_moments = np.column_stack([expected.means, expected.sds])
    np.testing.assert_allclose(actual_moments, expected_moments, atol=10 * tolerance)


@pytest.mark.parametrize("case", [name for name in DEFINITIONS if name.startswith("case_")])
def test_posterior_is_exact_and_matches_oracle(case):
    source = "\n\n".join([*HELPER_DEFINITIONS, DEFINITIONS[case].replace(case, "model")])
    posterior = planppl.loads(source).run(ROWS, particles=1, executor="arrays")  # also checks the plan
    oracle_uses_quadrature = "Gamma(" in source
    assert_exact(
        posterior, compute_exact_posterior(source, ROWS, 20_000), 2e-4 if oracle_uses_quadrature else 1e-9
    )


@pytest.mark.parametrize("annotation", [":symbolic", ""])
def test_hmm_is_exact_when_its_tables_are_data(annotation):
    case = "case_hmm_with_table_arguments"
    source = DEFINITIONS[case].replace(":symbolic", annotation)
    tables = {"transitions": [[0.8, 0.2], [0.3, 0.7]], "means": [-1, 1]}
    expected = compute_exact_posterior(f"{source}\nmodel = {case}", ROWS, 100)
    assert_exact(planppl.loads(source).run(ROWS, arg=tables, particles=1, executor="arrays"), expected)
