"""The opcode table is consistent, and the NumPy backend agrees with its constant folding."""

import numpy as np
import pytest

from planppl.ir.numpy_evaluator import NUMPY_FUNCTIONS
from planppl.ir.operations import OPCODE_TABLE, OPERATIONS, Opcode


def test_every_pure_operation_has_a_numpy_function():
    assert NUMPY_FUNCTIONS.keys() == OPERATIONS.keys()


@pytest.mark.parametrize("opcode", OPERATIONS)
def test_constant_folding_agrees_with_numpy(opcode):
    info = OPCODE_TABLE[opcode]
    is_logical = opcode in (Opcode.AND, Opcode.OR, Opcode.NOT)
    operands = ((True, False) if is_logical else (1.75, 0.5, 3.0))[: info.arity]
    expected = NUMPY_FUNCTIONS[opcode](*(np.array([operand]) for operand in operands))
    actual = info.fold_constants(*operands)
    assert actual == pytest.approx(expected.item(), rel=1e-14)
    assert isinstance(actual, bool) == info.returns_boolean
