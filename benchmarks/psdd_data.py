"""The data sets of the PSDD benchmarks, with their constraints. The files are not part of the project."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from planppl.ir.dataflow import IrBuilder, IrValue, and_, equal, not_, or_, sum_terms
from planppl.psdd import Formula
from planppl.psdd.formats.bit_table import read_bit_table

DIGITS = [f"{d:07b}" for d in (0x7E, 0x30, 0x6D, 0x79, 0x33, 0x5B, 0x5F, 0x70, 0x7F, 0x7B)]


def exactly(k, x):
    return equal(sum_terms(x), k)


def permutation(x):
    n = round(len(x) ** 0.5)
    return and_(*(and_(exactly(1, x[n * i : n * i + n]), exactly(1, x[i::n])) for i in range(n)))


def shows_a_digit(x):
    return or_(*(and_(*(x[i] if on == "1" else not_(x[i]) for i, on in enumerate(d))) for d in DIGITS))


CONSTRAINTS = {
    "dublin_top5": lambda x: exactly(5, x),
    "dublin_ranking": permutation,
    "led": shows_a_digit,
    "dota": lambda x: and_(exactly(5, x[:113]), exactly(5, x[113:])),
    "nltcs": lambda x: True,
}


def formula(n: int, constraint: Callable[[Sequence[IrValue]], IrValue]) -> Formula:
    pool = IrBuilder()
    bits = tuple(pool.read_slot(i, True, True) for i in range(n))
    return Formula(constraint(bits), bits)


def rows(directory: Path, name: str, part: str) -> np.ndarray:
    return read_bit_table(next(directory.glob(f"{name}.{part}.csv*"))).bits
