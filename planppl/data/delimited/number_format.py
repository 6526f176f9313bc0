"""Classifies the text of a cell as a number, a missing value or text.

A numeral such as `1,234` is *ambiguous*: its separator may mark decimals or thousands. The unambiguous
numerals of the same file determine which.
"""

import copy
import math
import re
from collections.abc import Sequence

MISSING_MARKERS = (
    *("", "NA", "na", "N/A", "n/a", "#N/A", "<NA>"),
    *("NaN", "nan", "NAN", "-nan"),
    *("null", "NULL", "Null"),
)
SPECIAL_CELL_VALUES: frozendict[str, float] = frozendict(
    dict.fromkeys(MISSING_MARKERS, math.nan)
    | dict.fromkeys(["True", "TRUE", "true"], 1.0)
    | dict.fromkeys(["False", "FALSE", "false"], 0.0)
    | {sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("inf", "Inf", "Infinity")}
)

_OPPOSITE_SEPARATOR = frozendict({".": ",", ",": "."})
_SPACE_SEPARATORS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"  # these only ever separate thousands
_TO_PYTHON_SYNTAX = str.maketrans("\N{MINUS SIGN},", "-.", _SPACE_SEPARATORS)

_SIGN = "[-+\N{MINUS SIGN}]?"
_EXPONENT = f"(?:[eE]{_SIGN}[0-9]+)?"
_LEADING_GROUP = "[1-9][0-9]{0,2}"  # the digits before the first thousands separator
_GROUPED_INTEGER = (
    rf"{_LEADING_GROUP}(?P<thousands>[.,{_SPACE_SEPARATORS}])[0-9]{{3}}(?:(?P=thousands)[0-9]{{3}})*"
)
_FRACTIONAL_PART = r"(?P<decimal>(?!(?P=thousands))[.,])[0-9]*"
# It matches the separator of an ambiguous numeral as `decimal`.
_NUMERAL = re.compile(
    rf"{_SIGN}(?=[.,]?[0-9])(?:[0-9]*|{_GROUPED_INTEGER})(?:{_FRACTIONAL_PART})?{_EXPONENT}"
)
_AMBIGUOUS_NUMERAL = re.compile(f"{_SIGN}{_LEADING_GROUP}[.,][0-9]{{3}}")
# Symbols such as `$` and `%` are excluded, since they are units.
_MARKER_CHARACTERS = "-.:*?_/#+,;!=~\N{EN DASH}\N{EM DASH}\N{MINUS SIGN}\N{HORIZONTAL ELLIPSIS}"


def _make_line_pattern(pattern: str) -> str:
    """Return a regular expression that finds a line with only an optional sign and `pattern`.

    It is compiled on first use, since most files need few of these.
    """
    return f"(?m)^ *{_SIGN}{pattern} *$"


# By separator: a numeral in which it can only mark decimals, such as 0.5.
_DECIMAL_EVIDENCE = frozendict(
    (mark, _make_line_pattern(f"(?!{_LEADING_GROUP}[{mark}][0-9]{{3}} *$)[0-9]*[{mark}][0-9]+{_EXPONENT}"))
    for mark in _OPPOSITE_SEPARATOR
)
# By separator: a numeral in which it marks thousands and the other one marks decimals, such as 1,234.5.
_THOUSANDS_EVIDENCE = frozendict(
    (mark, _make_line_pattern(f"{_LEADING_GROUP}(?:[{mark}][0-9]{{3}})+[{opposite_mark}][0-9]+"))
    for mark, opposite_mark in _OPPOSITE_SEPARATOR.items()
)
# Such as 1,234,567. Repeated points are no evidence, because the cell may be an IP address.
_REPEATED_COMMAS = _make_line_pattern(f"{_LEADING_GROUP}(?:,[0-9]{{3}}){{2,}}")
_THREE_DIGIT_INTEGER = _make_line_pattern("[1-9][0-9]{2}")
_AMBIGUOUS_POINT = _make_line_pattern(f"{_LEADING_GROUP}[.][0-9]{{3}}")


def is_numeral(cell: str) -> bool:
    """Return whether `cell` is a number under some choice of separators."""
    return bool(_NUMERAL.fullmatch(cell))


def is_all_text(cells: Sequence[str]) -> bool:
    """Return True only if none of `cells` is a numeral or a special value. One search covers them all."""
    possible_numeral = f"\n{_SIGN}[0-9.,{_SPACE_SEPARATORS}]++{_EXPONENT}\n"
    return SPECIAL_CELL_VALUES.keys().isdisjoint(cells) and not re.search(
        possible_numeral, "\n".join(["", *cells, ""])
    )


def is_punctuation_marker(cell: str) -> bool:
    """Return whether `cell` has only punctuation, which marks a missing value in a column of numbers."""
    return bool(cell) and not cell.strip(_MARKER_CHARACTERS)


def explain_ambiguous_numeral(text: str) -> str:
    """Return the reason why the numeral `text` was read as text, or an empty string if it is no numeral."""
    match = _NUMERAL.fullmatch(text)
    if not match:
        return ""
    separator = match["decimal"] or match["thousands"]
    if not separator or separator in _SPACE_SEPARATORS:
        return "the file stores this number as a string" if text.isdigit() else ""
    if separator == "." and not (match["thousands"] or _AMBIGUOUS_NUMERAL.fullmatch(text)):
        return "the file stores this number as a string, or its other numbers have a decimal comma"
    return (
        f"`{text}` is ambiguous, since the file does not determine whether `{separator}` marks decimals or "
        "thousands: save its numbers with a decimal point and no thousands separator"
    )


class NumberFormat:
    """The decimal and thousands separators that the unambiguous numerals of a file have used so far."""

    def __init__(self) -> None:
        self.decimal_separators: set[str] = set()
        self.thousands_separators: set[str] = set()
        self.has_ambiguous_point = False  # a cell such as `1.234` came while `decimal_separators` was empty

    def copy_state(self) -> NumberFormat:
        """Return an independent copy."""
        number_format = copy.copy(self)
        number_format.decimal_separators = set(self.decimal_separators)
        number_format.thousands_separators = set(self.thousands_separators)
        return number_format

    @property
    def decimal_separator(self) -> str:
        """A point, unless the file has marked decimals only with commas."""
        return "," if self.decimal_separators == {","} else "."

    def infer_separators(self, cells: str) -> None:
        """Record the separators that `cells`, a string with one cell on each line, uses unambiguously."""
        marks = [mark for mark in _OPPOSITE_SEPARATOR if mark in cells]
        for mark in marks:
            if (
                len(marks) == 2
                and mark not in self.thousands_separators
                and re.search(_THOUSANDS_EVIDENCE[mark], cells)
            ):
                self.thousands_separators.add(mark)
                self.decimal_separators.add(_OPPOSITE_SEPARATOR[mark])
            if mark not in self.decimal_separators and re.search(_DECIMAL_EVIDENCE[mark], cells):
                self.decimal_separators.add(mark)
        if "," in marks and "," not in self.thousands_separators and re.search(_REPEATED_COMMAS, cells):
            self.thousands_separators.add(",")
        if "." in marks and not self.decimal_separators and re.search(_AMBIGUOUS_POINT, cells):
            self.has_ambiguous_point = True

    def infer_decimal_comma(self, column: str) -> None:
        """Assume a decimal comma if there is no other evidence, and `column` has both `1.234` and `999`.

        `column` has one cell on each line. In a semicolon-delimited file, that `1.234` is rarely a fraction.
        """
        if (
            not self.decimal_separators
            and re.search(_AMBIGUOUS_POINT, column)
            and re.search(_THREE_DIGIT_INTEGER, column)
        ):
            self.decimal_separators.add(",")

    def parse_number(self, cell: str) -> float | None:
        """Return the value of `cell`: NaN if it is missing, and None for text or an unresolved numeral."""
        match = _NUMERAL.fullmatch(cell)
        if not match:
            return SPECIAL_CELL_VALUES.get(cell)
        decimal_mark, thousands_mark = match["decimal"], match["thousands"]
        if decimal_mark and decimal_mark != self.decimal_separator:
            if decimal_mark not in self.thousands_separators or not _AMBIGUOUS_NUMERAL.fullmatch(cell):
                return None
            thousands_mark = decimal_mark
        elif thousands_mark == "." and not decimal_mark and "." not in self.thousands_separators:
            return None
        if thousands_mark:
            cell = cell.replace(thousands_mark, "")
        return float(cell.translate(_TO_PYTHON_SYNTAX))
