"""The errors of a traced program: those detected while a step is traced, and those checked when it runs."""

from typing import NamedTuple

from planppl.ir.dataflow import IrValue
from planppl.symbolic.abstract_values import TopE
from planppl.tracer.core.values import Cell


class RuntimeCheck(NamedTuple):
    """Describe an error that occurs in each particle where `condition` holds."""

    condition: IrValue
    span_index: int
    message: str  # `{cell}` is replaced by a description of `cell`, and `{value}` by `message_value`
    code: str = "run-time-error"
    cell: Cell | None = None
    message_value: IrValue | None = None
    row_cell_index: IrValue | None = None  # the data cell of the outermost loop's current item


class ProgramError(Exception):
    """Report an error that occurs in every running particle. `code` is its diagnostic code."""

    def __init__(self, message: str, code: str = "run-time-error") -> None:
        self.message = message
        self.code = code


class AnalysisAborted(Exception):
    """Report that an instruction's result is `top`, so that the checker cannot continue its analysis."""

    def __init__(self, top: TopE) -> None:
        self.top = top
