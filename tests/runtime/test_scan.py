"""Scan programs compute what the NumPy evaluator does, whether they are interpreted or compiled."""

import numpy as np
import pytest
from scipy import stats

from planppl.ir.dataflow import IrBuilder, IrNode, apply_operation, as_float, not_, or_, select
from planppl.ir.numpy_evaluator import evaluate_ir_values
from planppl.ir.operations import OPERATIONS, Opcode
from planppl.ir.rewriting import replace_nodes
from planppl.runtime.scan import ProgramSet, Scan, ScanProgram, read_field

TABLE_NAMES = ("data", "carry", "results")
BOOLEAN_OPCODES = {Opcode.AND, Opcode.OR, Opcode.NOT, Opcode.SELECT}


def build_programs(*stores_by_kind, is_compiled=False):
    programs = ProgramSet()
    for stores in stores_by_kind:
        programs.add_program(program := ScanProgram(TABLE_NAMES, stores))
        if is_compiled:
            program.compile_code()
    return programs


def create_scan(row_kinds, field_count, lane_count=32):
    row_shape = (len(row_kinds), field_count, lane_count)
    return Scan({"data": row_shape, "carry": (1, 1, lane_count), "results": row_shape}, np.array(row_kinds))


def test_every_operation_matches_numpy_and_compiled_code_matches_the_interpreter():
    builder = IrBuilder()
    a, b = slots = [builder.read_slot(index, False) for index in range(2)]
    values = [
        as_float(apply_operation(opcode, *slots[: info.arity]))
        for opcode, info in OPERATIONS.items()
        if opcode not in BOOLEAN_OPCODES
    ]
    values += [select(or_(a < b, not_(a < 1.0)), a, 2.5), a + b * (a + 1.0), a - (b + 2.0) * b, 7.0]
    fields = {slot: read_field(builder, "data", slot.index) for slot in slots}
    stores = {("results", field): value for field, value in enumerate(replace_nodes(values, fields))}
    data = np.random.default_rng(0).uniform(0.1, 3, (3, 2, 32))
    results = []
    for is_compiled in False, True:
        scan = create_scan([0, 0, 0], len(values))
        scan.tables["data"][:, :2] = data
        scan.run_programs(build_programs(stores, is_compiled=is_compiled), range(3), np.ones(32, bool))
        results.append(scan.tables["results"])
    expected = [evaluate_ir_values(values, 32, varying_slots=row) for row in data]
    np.testing.assert_allclose(results[0], expected, rtol=1e-12, atol=1e-13)
    assert np.array_equal(*results)


@pytest.mark.parametrize("step", [1, -1])
def test_carry_follows_the_kinds_of_the_rows_in_enabled_vectors_only(step):
    builder = IrBuilder()
    carry, shared = read_field(builder, "carry", 0), read_field(builder, "data", 0, is_uniform=True)
    programs = build_programs({("carry", 0): carry + shared}, {("carry", 0): carry * 2.0 + 3.0})
    kinds = [0, 1, 1, 0, 0, 1]
    scan = create_scan(kinds, 1)
    scan.tables["data"][:, 0, 0] = np.arange(6)
    scan.run_programs(programs, range(6)[::step], np.arange(32) == 3)
    expected = 0
    for row in range(6)[::step]:
        expected = 2 * expected + 3 if kinds[row] else expected + row
    assert scan.tables["carry"].ravel().tolist() == [expected] * 16 + [0] * 16


def test_draws_are_standard_normal_and_distinct_across_rows_lanes_and_nodes():
    builder = IrBuilder()
    programs = build_programs({("results", field): builder.random_normal() for field in range(2)})
    scan = create_scan([0] * 100, 2)
    scan.run_programs(programs, range(100), np.ones(32, bool), draw_key=12345)
    draws = scan.tables["results"].ravel()
    assert len(set(draws)) == len(draws) and stats.kstest(draws, "norm").pvalue > 0.01


def test_replace_nodes_substitutes_simultaneously_and_folds():
    builder = IrBuilder()
    a, b = builder.read_slot(0, False), builder.read_slot(1, False)
    assert replace_nodes([a - b], {a: b, b: a}) == [b - a]
    [folded] = replace_nodes([select(a < b, a * b, b)], {a: 2.0, b: 3.0})
    assert not isinstance(folded, IrNode) and folded == 6.0
