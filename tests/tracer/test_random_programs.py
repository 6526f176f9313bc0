"""Differential tests and fuzz tests of the tracer on random programs."""

import pytest

from tests.tracer.function_programs import assert_function_program_matches_python
from tests.tracer.list_programs import assert_list_program_matches_python
from tests.tracer.mutants import run_mutant


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.subsampled(2)
def test_long_list_operations_match_python(seed):
    assert_list_program_matches_python(seed)


@pytest.mark.parametrize("seed", range(16))
def test_closures_and_sequence_builtins_match_python(seed):
    assert_function_program_matches_python(seed)


def test_mutant_returns_result_or_error_with_line_number():
    assert {run_mutant(seed) for seed in range(150)} == {True, False}
