"""Applying the edits of a fix to the bytes of a file."""

import pytest

from planppl.diagnostics import Edit, Error, Span
from planppl.diagnostics.fixes import apply_edits_to_bytes
from tests.diagnostics.test_formats import EDIT, SOURCE


@pytest.mark.parametrize("byte_order_mark", ["", "\ufeff"])
@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
def test_edits_change_no_other_byte(byte_order_mark, line_ending):
    content = (byte_order_mark + SOURCE.text.replace("\n", line_ending)).encode()
    edits = [Edit(Span(SOURCE, 1, 5, 1, 6), "model"), EDIT, Edit(Span(SOURCE, 2, 6, 2, 6), ":int")]
    expected = (
        content.replace(b"f(y", b"model(y").replace(b"symbolic", b"sample").replace(b" = 1", b":int = 1")
    )
    assert apply_edits_to_bytes(content, SOURCE, edits) == expected


def test_edits_are_rejected_if_the_file_has_changed():
    with pytest.raises(Error, match="changed"):
        apply_edits_to_bytes(b"\n" + SOURCE.text.encode(), SOURCE, [EDIT])
