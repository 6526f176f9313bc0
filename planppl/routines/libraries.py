"""The native libraries of the routines. Their emitters are imported only on a cache miss.

Importing this module loads llvmlite, so a module that the checker uses must import it lazily.
"""

import ctypes
import os
from collections.abc import Callable, Hashable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from planppl.codegen.abi import VECTOR_WIDTH
from planppl.codegen.llvm.jit import JitLibrary, LibrarySpec
from planppl.ir.prng import FloatArray
from planppl.routines.table_layouts import CircuitQuery
lazy from planppl.routines import (
    boolean_network_native,
    circuit_flows_native,
    circuit_native,
    elimination_native,
    gaussian_mixture_native,
    linear_gaussian_native,
    matrix_product_native,
    scan_native,
)

HAS_NATIVE_BACKEND = os.name == "posix"  # as in `Runtime`

BOOLEAN_NETWORK = LibrarySpec(
    "boolean_network",
    lambda: boolean_network_native.emit_module,
    ("score_rows", "count_families", "grow_network"),
)
CIRCUIT = LibrarySpec("circuit", lambda: circuit_native.emit_module, ("evaluate_circuit",))
CIRCUIT_FLOWS = LibrarySpec(
    "circuit_flows",
    lambda: circuit_flows_native.emit_module,
    (
        "sum_row_flows",
        "count_element_rows",
        "list_element_rows",
        "complete_default_counts",
        "subtract_default_scores",
        "normalize_decisions",
    ),
)
GAUSSIAN_MIXTURE = LibrarySpec(
    "gaussian_mixture", lambda: gaussian_mixture_native.emit_module, ("compute_mixture_cdf",)
)
LINEAR_GAUSSIAN = LibrarySpec(
    "linear_gaussian",
    lambda: linear_gaussian_native.emit_module,
    ("apply_swaps", "apply_singular_swaps", "compute_moments"),
)
ELIMINATION = LibrarySpec(
    "elimination", lambda: elimination_native.emit_module, ("eliminate_variables", "sample_variables")
)
SWAP_ADJOINT = LibrarySpec(
    "swap_adjoint", lambda: linear_gaussian_native.emit_adjoint_module, ("pull_back_swaps",)
)
MATRIX_PRODUCT = LibrarySpec(
    "matrix_product", lambda: matrix_product_native.emit_module, ("multiply_matrix_vector",)
)
SCAN_PROGRAM = LibrarySpec(
    "scan_program", lambda: scan_native.emit_program, ("run_row",), use_full_pipeline=False
)
SCAN = LibrarySpec("scan", lambda: scan_native.emit_module, ("run_scan",), use_full_pipeline=False)

_ROUTINE_TYPE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
_MIXTURE_CDF_TYPE = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int64, ctypes.c_int64, ctypes.c_double)
_pinned_libraries: dict[Hashable, JitLibrary] = {}


def load_function[*Args](spec: LibrarySpec[*Args], symbol: str, *arguments: *Args) -> int:
    """Return the address of `symbol` in the library of `spec` for `arguments`, which is never unloaded."""
    key = (spec, arguments)
    # With `setdefault`, threads that load the library at the same time all use the copy that is pinned.
    library = _pinned_libraries.get(key) or _pinned_libraries.setdefault(key, spec.load_library(*arguments))
    return library.get_symbol_address(symbol)


@cache
def _load_void_function(spec: LibrarySpec[()], symbol: str, parameter_count: int) -> Callable[..., object]:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * parameter_count)(load_function(spec, symbol))


def call_function(spec: LibrarySpec[()], symbol: str, *arguments: int | NDArray[np.generic]) -> None:
    """Call the void function `symbol` of `spec`, with each array in `arguments` passed by its address.

    An array that is not C-contiguous is copied first, so it must be an input.
    """
    values = [value if isinstance(value, int) else np.ascontiguousarray(value) for value in arguments]
    function = _load_void_function(spec, symbol, len(values))
    function(*(value if isinstance(value, int) else value.ctypes.data for value in values))


def call_native_routine(table: FloatArray, arguments: FloatArray, may_run_scalar: bool = True) -> FloatArray:
    """Return the cells after the routine of `table` has run on `arguments`, of shape (arguments, cases)."""
    case_count = arguments.shape[1]
    padded_count = 1 if case_count == 1 and may_run_scalar else case_count + -case_count % VECTOR_WIDTH
    cells = np.zeros((len(arguments), padded_count))
    cells[:, :case_count] = arguments
    _ROUTINE_TYPE(int(table.view(np.int64)[0]))(
        table.ctypes.data, cells.ctypes.data, padded_count, padded_count
    )
    return cells[:, :case_count]


def accumulate_circuit_flows(table: FloatArray, arguments: FloatArray, element_count: int) -> FloatArray:
    """Return each element's flow, summed over the cases, from a `table` for `CircuitQuery.FLOWS`."""
    argument_count, case_count = arguments.shape
    padded_count = case_count + -case_count % VECTOR_WIDTH
    memory = np.zeros(argument_count * padded_count + element_count * VECTOR_WIDTH)
    cells, flow_totals = np.split(memory, [argument_count * padded_count])
    cells.reshape(argument_count, -1)[:, :case_count] = arguments
    _ROUTINE_TYPE(int(table.view(np.int64)[0]))(
        table.ctypes.data, cells.ctypes.data, padded_count, padded_count
    )
    return np.asarray(flow_totals.reshape(element_count, -1).sum(axis=1))


def load_circuit_pass(query: CircuitQuery) -> int:
    """Return the address of the routine that answers `query`, for word 0 of a circuit's table."""
    return load_function(CIRCUIT, "evaluate_circuit", query)


@cache
def load_mixture_cdf() -> Callable[[int, int, float], float]:
    """Return the native function `(table_address, component_count, x) -> P(X <= x)` of a Gaussian mixture.

    The table has three rows: the weights, the means and the reciprocal standard deviations.
    `component_count` must be a multiple of the vector width.
    """
    return _MIXTURE_CDF_TYPE(load_function(GAUSSIAN_MIXTURE, "compute_mixture_cdf"))
