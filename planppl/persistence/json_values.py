"""Type checks and array encoding for the JSON values in a saved state."""

import base64
import reprlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

type Json = bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None


class DamagedStateError(Exception):
    """The content of a saved state is malformed or inconsistent. The message names the defect."""


class UnsavableValueError(Exception):
    """The state contains a value that the format cannot represent."""


def require_valid(condition: object, defect: str) -> None:
    """Raise `DamagedStateError` with the message `defect` unless `condition` is true."""
    if not condition:
        raise DamagedStateError(defect)


def make_type_error(value: object, expected: str) -> DamagedStateError:
    """Return the error for a JSON `value` that does not match the description `expected`."""
    return DamagedStateError(f"expected {expected}, got {reprlib.repr(value):.60}")


def decode_boolean(value: object) -> bool:
    """Return `value`, which must be a Boolean."""
    if not isinstance(value, bool):
        raise make_type_error(value, "a Boolean")
    return value


def decode_integer(value: object, minimum: int = 0, limit: int = 2**62) -> int:
    """Return `value`, which must be an integer with `minimum <= value < limit`."""
    if type(value) is not int or not minimum <= value < limit:
        raise make_type_error(value, f"an integer >= {minimum} and < {limit}")
    return value


def decode_float(value: object) -> float:
    """Return `value`, which must be a number, as a float."""
    return value if isinstance(value, float) else float(decode_integer(value, -(2**62)))


def decode_string(value: object) -> str:
    """Return `value`, which must be a string."""
    if not isinstance(value, str):
        raise make_type_error(value, "a string")
    return value


def decode_list(value: object, length: int | None = None) -> Sequence[object]:
    """Return `value`, which must be a JSON array, with `length` elements if that is given."""
    if not isinstance(value, list) or length not in (None, len(value)):
        raise make_type_error(value, "an array" if length is None else f"an array of length {length}")
    return value


def decode_items[Item](value: object, decode_item: Callable[[object], Item]) -> tuple[Item, ...]:
    """Return the elements of the JSON array `value`, each converted by `decode_item`."""
    return tuple(map(decode_item, decode_list(value)))


def decode_pairs[First, Second](
    value: object, decode_first: Callable[[object], First], decode_second: Callable[[object], Second]
) -> tuple[tuple[First, Second], ...]:
    """Return the pairs in the JSON array `value`, converted by `decode_first` and `decode_second`."""
    pairs = (decode_list(pair, 2) for pair in decode_list(value))
    return tuple((decode_first(first), decode_second(second)) for first, second in pairs)


class _RequiredFields(dict[str, object]):
    def __missing__(self, key: str) -> object:
        raise DamagedStateError(f"the field `{key}` is missing")


def decode_object(value: object) -> Mapping[str, object]:
    """Return the fields of the JSON object `value`. Indexing a missing one raises `DamagedStateError`."""
    if not isinstance(value, dict):
        raise make_type_error(value, "an object")
    return _RequiredFields(value)


def encode_array(array: NDArray[np.generic], element_type: type[np.generic]) -> str:
    """Return the base64 text of `array`, as little-endian `element_type` in row-major order."""
    return base64.b64encode(array.astype(np.dtype(element_type).newbyteorder("<")).tobytes()).decode()


def decode_array[Element: np.generic](value: object, element_type: type[Element]) -> NDArray[Element]:
    """Return a flat, writable array of `element_type` from `value`, a result of `encode_array`."""
    try:
        content = base64.b64decode(decode_string(value))
        return np.frombuffer(content, np.dtype(element_type).newbyteorder("<")).astype(element_type)
    except ValueError:
        raise make_type_error(value, "a base64-encoded array") from None
