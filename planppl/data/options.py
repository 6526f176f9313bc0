"""Defines `ReadOptions`, which control how data is read. This module does not import NumPy."""

import codecs
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import NamedTuple

from planppl.support.option_validation import make_option_error

NO_INDEX = "none"  # the value of `index` that keeps the order of the rows
INPUT_FORMATS = ("csv", "jsonl")


class ReadOptions(NamedTuple):
    """The options of `read_csv` and of a run that concern data. None selects automatic detection."""

    # The name of the index column, or `NO_INDEX`. The field has the option's name, and hides `tuple.index`.
    index: str | None = None  # type: ignore[assignment]
    missing: tuple[str | float, ...] = ()  # markers of a missing cell, besides the standard ones
    encoding: str | None = None
    date_format: str | None = None  # in the syntax of `datetime.strptime`
    input_format: str | None = None  # one of `INPUT_FORMATS`

    @property
    def is_sort_requested(self) -> bool:
        """Whether `index` names a column, by which the rows are sorted."""
        return self.index not in (None, NO_INDEX)

    def override_with(self, other: ReadOptions) -> ReadOptions:
        """Return these options, replaced by those that are set in `other`. The markers of both apply."""
        merged = ReadOptions._make(new or old for old, new in zip(self, other, strict=True))
        return merged._replace(missing=tuple(dict.fromkeys(self.missing + other.missing)))


DEFAULT_READ_OPTIONS = ReadOptions()


def validate_read_options(keywords: Mapping[str, object]) -> ReadOptions:
    """Return the read options among `keywords`. Raise `bad-option` if one has an invalid value."""

    def get_string(name: str, requirement: str) -> str | None:
        value = keywords.get(name)
        if value is not None and not (isinstance(value, str) and value):
            raise make_option_error(name, requirement, value)
        return value

    options = ReadOptions(
        get_string("index", f'the name of a column, or "{NO_INDEX}"'),
        _validate_markers(keywords.get("missing")),
        get_string("encoding", "the name of a text encoding"),
        get_string("date_format", 'a format such as "%d/%m/%Y"'),
        get_string("input_format", " or ".join(INPUT_FORMATS)),
    )
    if options.encoding is not None and not _is_text_encoding(options.encoding):
        raise make_option_error(
            "encoding", "the name of a text encoding, such as shift_jis", options.encoding
        )
    if options.date_format is not None and "%" not in options.date_format:
        raise make_option_error("date_format", 'a format such as "%d/%m/%Y"', options.date_format)
    if options.input_format not in (None, *INPUT_FORMATS):
        raise make_option_error("input_format", " or ".join(INPUT_FORMATS), options.input_format)
    return options


def _validate_markers(value: object) -> tuple[str | float, ...]:
    if value is None:
        return ()
    markers: list[str | float] = []
    # The keys of a mapping from columns to markers, as pandas accepts, are not markers.
    for marker in (
        value if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) else [value]
    ):
        if isinstance(marker, bool) or not isinstance(marker, str | Real):
            raise make_option_error("missing", 'a list of numbers and strings, such as [-999, "M"]', value)
        markers.append(marker if isinstance(marker, str) else float(marker))
    return tuple(markers)


def _is_text_encoding(name: str) -> bool:
    try:
        "\n".encode(name)  # rejects a codec such as `zlib`, which is not for text
        codecs.getincrementaldecoder(name)
    except LookupError, ValueError:
        return False
    return True
