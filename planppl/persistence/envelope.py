"""The outer JSON document of a saved state: its format name, version and checksum."""

import hashlib
import json

from planppl.persistence.json_values import Json

FORMAT_NAME = "planppl state"
FORMAT_VERSION = 2  # `version_1` converts the previous one
SIGNATURE_SIZE = 100  # bytes at the start of a file, which must contain `FORMAT_NAME`


class EnvelopeError(Exception):
    """The file cannot be opened as a saved state. The message is a predicate of "this file"."""


def compute_digest(value: object) -> str:
    """Return the hexadecimal SHA-256 digest of the compact JSON text of `value`."""
    return hashlib.sha256(json.dumps(value, separators=(",", ":")).encode()).hexdigest()


def has_signature(data: bytes) -> bool:
    """Return whether `data`, the start of a file, names the format."""
    return FORMAT_NAME.encode() in data[:SIGNATURE_SIZE]


def encode_envelope(content: Json) -> bytes:
    """Return the bytes of a file that holds `content`."""
    document = {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        "sha256": compute_digest(content),
        "content": content,
    }
    return json.dumps(document, separators=(",", ":")).encode() + b"\n"


def decode_envelope(data: bytes) -> tuple[int, object]:
    """Return the version and the content of the file `data`. Raise `EnvelopeError` if any check fails."""
    try:
        document = json.loads(data)
        format_name, version = document["format"], document["version"]
        if format_name == FORMAT_NAME and version not in range(1, FORMAT_VERSION + 1):
            raise EnvelopeError(
                f"has format version {version!r:.20}, and this planppl reads versions 1 to {FORMAT_VERSION}"
            )
        if format_name == FORMAT_NAME and document["sha256"] == compute_digest(document["content"]):
            return version, document["content"]
        is_saved_state = format_name == FORMAT_NAME
    except ValueError, LookupError, TypeError, RecursionError:
        is_saved_state = has_signature(data)
    raise EnvelopeError("is damaged or cut short" if is_saved_state else f"is not a {FORMAT_NAME}")
