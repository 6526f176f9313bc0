"""Finds why a step failed, and builds an error that is located in the program and in the data."""

import math

import numpy as np

from planppl.data.cell_kinds import DATE_KIND, MISSING_KIND, NUMBER_KIND, TEXT_KIND
from planppl.data.stream_heap import StreamHeap
from planppl.diagnostics import Diagnostic, Error, InferenceError, Label, Span
from planppl.ir.dataflow import IrValue
from planppl.runtime.particle_batch import ParticleBatch
from planppl.runtime.state_machine import Runtime
from planppl.tracer.core.errors import RuntimeCheck
from planppl.tracer.core.trace import Trace


class FaultDiagnoser:
    """Reevaluates the checks and weights in a failed step's `trace`, on `batch` as it was before it."""

    def __init__(self, runtime: Runtime, cells: StreamHeap, batch: ParticleBatch, trace: Trace) -> None:
        self.runtime = runtime
        self.cells = cells
        self.batch = batch
        self.trace = trace
        self.is_alive = batch.copy_log_weights() > -math.inf

    def find_first_particle(self, condition: IrValue) -> int | None:
        """Return the index of the first live particle in which `condition` holds, or None."""
        [values] = self.runtime.evaluate_per_particle(self.batch, [condition])
        particle_indices = np.flatnonzero(self.is_alive & values.astype(bool))
        return int(particle_indices[0]) if len(particle_indices) else None

    def diagnose_failure(self) -> Error:
        """Return the error of the first runtime check that fails, or else that of the invalid weight."""
        for check in self.trace.runtime_checks:
            if (particle_index := self.find_first_particle(check.condition)) is not None:
                return self.build_check_error(check, particle_index)
        return self.diagnose_invalid_weight()

    def find_unknown_covariate(self) -> int | None:
        """Return the index of the forecast cell that fails the first failing check, if it is of that kind."""
        for check in self.trace.runtime_checks:
            if (particle_index := self.find_first_particle(check.condition)) is not None:
                if check.cell is None or check.code != "unknown-covariate":
                    return None
                return int(self._evaluate_value(check.cell.cell_index, particle_index))
        return None

    def diagnose_invalid_weight(self) -> Error:
        """Return the error at the first weight update that is infinite or NaN, or leaves no live particle."""
        updates = self.trace.weight_updates
        is_alive = self.is_alive
        evaluated = self.runtime.evaluate_per_particle(self.batch, [update.log_weight for update in updates])
        for update, log_weights in zip(updates, evaluated, strict=True):
            span = self._get_span(update.span_index)
            row_suffix = self._describe_row(update.row_cell_index)
            if not (log_weights[is_alive] < math.inf).all():
                message = f"this weight is infinite or not a number{row_suffix}"
                return InferenceError(Diagnostic("bad-weight", message, span))
            is_alive = is_alive & (log_weights > -math.inf)
            if not is_alive.any() or update is updates[-1]:
                message = f"every particle has weight zero after this{row_suffix}"
                cause = "it is impossible under the model, or too improbable for this number of particles"
                return InferenceError(Diagnostic("zero-weight", message, span, cause=cause))
        return self.build_check_error(self.trace.runtime_checks[-1], 0)

    def build_check_error(self, check: RuntimeCheck, particle_index: int) -> Error:
        """Return the error of `check`, with the values of particle `particle_index` in its message.

        If it concerns a cell that was read from a file, the error is located in that file.
        """
        span = self._get_span(check.span_index)
        value_text = "this value"
        if check.message_value is not None:
            value_text = f"{self._evaluate_value(check.message_value, particle_index):g}"
        message = check.message.replace("{value}", value_text)
        if check.cell is None:
            return Error(Diagnostic(check.code, message + self._describe_row(check.row_cell_index), span))

        cell_index = self._evaluate_value(check.cell.cell_index, particle_index)
        cell_span, cell_name, hint = None, "this value", ""
        if cell_index > 0:
            cell_span, cell_name = self.cells.describe_cell(int(cell_index))
            hint = self.cells.get_error_hint(int(cell_index))
        kind = self._evaluate_value(check.cell.kind, particle_index)
        value = self._evaluate_value(check.cell.value, particle_index)
        cell_text = f"{cell_name} {self._describe_contents(kind, value)}"
        if cell_span is None or span is None:
            return Error(Diagnostic(check.code, message.replace("{cell}", cell_text), span, cause=hint))

        message = message.removesuffix(" here") + f" at {span.location}"
        if hint:
            message += f": {hint}"
        related = (Label(span, "it is used here"),)
        return Error(Diagnostic(check.code, message.replace("{cell}", cell_text), cell_span, related=related))

    def _get_span(self, span_index: int) -> Span | None:
        return self.trace.bytecode.spans[span_index] if span_index >= 0 else None

    def _evaluate_value(self, value: IrValue, particle_index: int) -> float:
        return float(self.runtime.evaluate_per_particle(self.batch, [value])[0][particle_index])

    def _describe_contents(self, kind: float, value: float) -> str:
        """Return a predicate, such as "is missing", for a cell with `kind` and `value`."""
        if kind == DATE_KIND:
            return f"is the date {self.cells.get_text(value)}"
        if kind <= TEXT_KIND:
            return f"is the text {self.cells.get_text(value)!r}"
        if kind == MISSING_KIND:
            return "is missing"
        if kind == NUMBER_KIND:
            return f"is the number {value:g}"
        return f"has {kind:g} values"

    def _describe_row(self, row_cell_index: IrValue | None) -> str:
        """Return a suffix, such as ", at row 3", for the outermost loop's data row, or an empty string."""
        if row_cell_index is None or not (cell_index := self._evaluate_value(row_cell_index, 0)) > 0:
            return ""
        span, cell_name = self.cells.describe_cell(int(cell_index))
        location = span.location if span and span.line else cell_name.rpartition(" of ")[2]
        return f", at {location}"
