"""Diagnostics: messages with a source location, the exceptions that carry them, and their formats."""

from planppl.diagnostics.messages import (
    NO_SPAN,
    Diagnostic,
    Edit,
    Error,
    Fix,
    InferenceError,
    Label,
    PlanError,
    Source,
    Span,
    make_error,
)

__all__ = [
    "NO_SPAN",
    "Diagnostic",
    "Edit",
    "Error",
    "Fix",
    "InferenceError",
    "Label",
    "PlanError",
    "Source",
    "Span",
    "make_error",
]
