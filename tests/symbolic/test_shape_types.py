"""Shapes are equal only if they describe the same structure."""

import math
from typing import TypeAliasType, get_args

import pytest

from planppl.symbolic.normalization.shape_types import NegationShape, Slot
from planppl.symbolic.normalization.shapes import extract_literal
from planppl.tracer.core.output_layouts import OutputLayout
from planppl.tracer.core.value_shapes import (
    BindingShape,
    CompoundShape,
    TableRowLayout,
    TupleShape,
    find_shapes,
)
from planppl.tracer.core.values import RowLayout


def list_union_members(union):
    if isinstance(union, TypeAliasType):
        return [*list_union_members(member) for member in get_args(union.__value__)]
    return [union]


@pytest.mark.parametrize("union", [BindingShape, OutputLayout])
def test_union_members_have_distinct_discriminators(union):
    members = list_union_members(union)
    assert all(member._fields[-1] == "discriminator" for member in members)
    assert len({member._field_defaults["discriminator"] for member in members}) == len(members) > 1


def test_literal_shapes_distinguish_types_and_signs():
    values = [True, 1, 1.0, False, 0, 0.0, -0.0, math.nan]
    shapes = list(map(extract_literal, values))
    assert len(set(shapes)) == len(values)
    assert [repr(shape.value) for shape in shapes] == list(map(repr, values))
    assert extract_literal(float("nan")) == extract_literal(math.nan)


def test_find_shapes_skips_slots_of_table_rows():
    state_slot, row_slot = Slot(0, True, True), Slot(7, True, False)
    root = TupleShape(
        (CompoundShape(RowLayout, TableRowLayout(row_slot, 8, 0), (NegationShape(state_slot),)),)
    )
    assert list(find_shapes(root, Slot)) == [state_slot]
