"""Emits the routine of `matrix_product`, which handles one uniform vector per call.

After the address, its table has the row count and the column count. The entries follow in blocks of
`VECTOR_WIDTH` rows, each in column-major order.
"""

from planppl.codegen.abi import VECTOR_WIDTH
from planppl.codegen.llvm.builder import FLOAT64, INT64, ModuleBuilder, fma
from planppl.codegen.llvm.control_flow import emit_for_loop
from planppl.routines.table_layouts import MAX_MATRIX_ROWS


def emit_module(module: ModuleBuilder) -> None:
    """Define the routine `multiply_matrix_vector`."""
    builder = module.define_function("multiply_matrix_vector", "*i64", "*double", INT64, INT64)
    table, cells, stride, _ = builder.parameters
    row_count, column_count, entries = table[1], table[2], (table + 3).convert_to("*double")
    results = builder.allocate_array(FLOAT64, MAX_MATRIX_ROWS)
    with emit_for_loop(row_count, VECTOR_WIDTH) as first_row:
        sums = builder.allocate_variable(0.0, FLOAT64, VECTOR_WIDTH)
        with emit_for_loop(column_count) as column:
            coefficients = (entries + first_row * column_count + column * VECTOR_WIDTH).load(VECTOR_WIDTH)
            sums.value = fma(coefficients, cells[column * stride].broadcast(VECTOR_WIDTH), sums.value)
        results[first_row] = sums.value
    with emit_for_loop(row_count) as row:
        cells[row * stride] = results[row]
