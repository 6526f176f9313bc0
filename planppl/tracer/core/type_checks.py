"""Tests of the type of a value, and the names of types in error messages."""

from typing import TypeGuard

from planppl.tracer.core.values import (
    SCALAR_TYPES,
    UNKNOWN_WIDTH,
    Cell,
    Distribution,
    ListValue,
    Value,
    View,
)
from planppl.tracer.core.views import RangeView


def is_array(value: Value) -> TypeGuard[ListValue]:
    """Return whether `value` is an array."""
    return isinstance(value, ListValue) and value.is_array


def is_dict(value: Value) -> TypeGuard[ListValue]:
    """Return whether `value` is a dict."""
    return isinstance(value, ListValue) and value.keys is not None


def is_list(value: Value) -> TypeGuard[ListValue]:
    """Return whether `value` is a `ListValue` that is neither an array nor a dict."""
    return isinstance(value, ListValue) and not value.is_array and value.keys is None


def is_sequence(value: Value) -> bool:
    """Return whether `value` is a tuple, a string, a view or a list. Arrays and data cells are excluded."""
    return isinstance(value, (tuple, str, View)) or is_list(value)


def has_unknown_width(value: Value) -> TypeGuard[ListValue]:
    """Return whether `value` is the checker's abstraction of a vector whose width depends on the data."""
    return isinstance(value, ListValue) and value.abstraction_kind == UNKNOWN_WIDTH


def has_spilled_items(value: ListValue) -> bool:
    """Return whether the prefix of `value` is on the tape, as opposed to summarized, padded or absent."""
    return value.prefix_length is not None and not (
        value.summary_elements or value.abstraction_kind or value.padding
    )


def is_padded(value: Value) -> TypeGuard[ListValue]:
    """Return whether `value` is a list whose length differs between the particles of the batch."""
    return isinstance(value, ListValue) and value.padding is not None


def describe_type(value: Value) -> str:
    """Return the type of `value` as a noun phrase for an error message, such as "a list"."""
    match value:
        case None:
            return "None"
        case ListValue(is_array=True):
            return "an array"
        case ListValue():
            return "a list" if value.keys is None else "a dict"
        case RangeView():
            return "a range"
        case View():
            return "a sequence"
        case str():
            return "a string"
        case tuple():
            return "a tuple"
        case Cell():
            return "data"
        case Distribution():
            return "a distribution"
        case _:
            return "a number" if isinstance(value, SCALAR_TYPES) else "a function"
