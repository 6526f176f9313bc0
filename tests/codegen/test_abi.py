"""An unknown field of a shared structure raises, in Python and in emitted code."""

import pytest

from planppl.codegen import abi
from planppl.codegen.llvm.builder import ModuleBuilder


@pytest.mark.parametrize("struct_name", abi.STRUCT_FIELDS)
def test_setting_unknown_field_raises(struct_name):
    struct_type = getattr(abi, struct_name)
    with pytest.raises(AttributeError, match="misspelled"):
        struct_type(misspelled=1)
    with pytest.raises(AttributeError, match="misspelled"):
        struct_type().misspelled = 1


def test_emitting_access_to_unknown_field_raises():
    (state,) = ModuleBuilder(has_avx512=False).define_function("f", "*DriverState").parameters
    with pytest.raises(AttributeError, match="no field 'misspelled'"):
        state.misspelled = 1
    with pytest.raises(AttributeError, match="no field 'misspelled'"):
        _ = state.misspelled
