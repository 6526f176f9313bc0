"""Escaping of untrusted text for display."""

import re

# Control characters, line and paragraph separators, bidirectional controls, and surrogates.
_UNPRINTABLE_PATTERN = r"[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def escape_unprintable(text: str) -> str:
    """Return `text` with a Python escape for each character that could end a line or control a terminal."""
    if text.isprintable():
        return text
    return re.sub(_UNPRINTABLE_PATTERN, lambda match: ascii(match[0]).strip("'"), text)
