"""The encoding of a dict's keys as strings, in a `ListValue`, its shape and a saved state."""

lazy import json

from planppl.tracer.core.values import ListValue, Value

type Key = str | float | tuple[Key, ...] | None

_ENCODED_PREFIX = "\0"  # precedes the JSON of a key that is not a plain string
# In the checker, the only key of a dict whose keys depend on the data. Its item is a list of the values.
UNKNOWN_KEYS = _ENCODED_PREFIX


def is_literal_key(value: Value) -> bool:
    """Return whether `value` is a string, a literal number, None, or a tuple of those."""
    if isinstance(value, tuple):
        return all(map(is_literal_key, value))
    return value is None or isinstance(value, (str, int, float))


def has_unknown_keys(value: Value) -> bool:
    """Return whether `value` is the checker's abstraction of a dict whose keys depend on the data."""
    return isinstance(value, ListValue) and value.keys == [UNKNOWN_KEYS]


def encode_key(key: Value) -> str:
    """Return the string for the literal `key`. Numbers that are equal have the same one, as in Python."""
    if isinstance(key, str) and not key.startswith(_ENCODED_PREFIX):
        return key
    return _ENCODED_PREFIX + json.dumps(_normalize_key(key), ensure_ascii=False)


def decode_key(encoded_key: str) -> Key:
    """Return the key that `encode_key` maps to `encoded_key`."""
    if not encoded_key.startswith(_ENCODED_PREFIX):
        return encoded_key
    return _normalize_key(json.loads(format_key(encoded_key)))


def format_key(encoded_key: str) -> str:
    """Return the text under which an output or a message shows `encoded_key`."""
    return encoded_key.removeprefix(_ENCODED_PREFIX)


def _normalize_key(key: object) -> Key:
    """Return `key` with a tuple for each list, and an `int` for each integer-valued number."""
    if isinstance(key, (tuple, list)):
        return tuple(map(_normalize_key, key))
    if isinstance(key, (int, float)):
        return int(key) if key.is_integer() else key
    assert key is None or isinstance(key, str)
    return key
