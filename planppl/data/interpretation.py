"""Decides what the cells of each column denote: missing values, Boolean words or dates. It finds the index.

These decisions concern a column as a whole. A stream makes them from the rows that have arrived.
"""

import contextlib
import copy
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from planppl.data import cell_kinds
from planppl.data.delimited.number_format import is_punctuation_marker
from planppl.data.options import NO_INDEX, ReadOptions
from planppl.data.table import (
    Table,
    TextMeanings,
    find_column_index,
    make_plain_meanings,
    resolve_column_indices,
)
from planppl.diagnostics import Diagnostic, Error, make_error
from planppl.ir.prng import FloatArray
lazy from planppl.data.dates import DAY_FORMATS, AmbiguousDateError, DateParser, find_zone, looks_like_date
lazy from planppl.data.time_index import TimeIndex

type ColumnKey = str | int

BOOLEAN_PAIRS = (("yes", "no"), ("y", "n"), ("t", "f"), ("on", "off"), ("true", "false"))
# The punctuation that is missing even in a column that has no number yet.
COMMON_MARKERS = frozenset({".", "..", "...", ":", "-", "--", "***", "****"})
COMPACT_DATE_RANGE = (1600_01_01, 2299_12_31)  # an index of integers in this range may be dates

_TRUE_WORDS = frozenset(pair[0] for pair in BOOLEAN_PAIRS)
_WORD_SPELLINGS = frozenset(
    "".join(letters)
    for word in itertools.chain(*BOOLEAN_PAIRS)
    for letters in itertools.product(*zip(word, word.upper(), strict=True))
)


class _ColumnState:
    """What the batches so far have shown about one column."""

    number_count: int = 0
    word_count: int = 0  # of the cells that are Boolean words
    other_text_count: int = 0
    words: frozenset[str] = frozenset()  # in lower case
    has_read_false_word: bool = False
    assumed_marker: str = ""  # punctuation that was read as missing before the column had a number
    has_clock: bool = False

    def __init__(self, date_format: str | None = None) -> None:
        self._date_format = date_format

    @cached_property
    def date_parser(self) -> DateParser:
        """The parser of the column's texts, which a column of numbers never loads."""
        return DateParser(self._date_format)

    @property
    def has_dates(self) -> bool:
        return "date_parser" in vars(self) and self.date_parser.has_dates

    @property
    def has_texts(self) -> bool:
        return bool(self.word_count or self.other_text_count) or self.has_dates

    @property
    def has_boolean_words(self) -> bool:
        """Whether all the cells so far are words of one Boolean pair."""
        has_other_cells = self.other_text_count or self.number_count
        return not has_other_cells and any(self.words.issubset(pair) for pair in BOOLEAN_PAIRS)


class ColumnInterpreter:
    """Interprets the successive batches of one source under `options`.

    If `is_index_optional`, a table that lacks the column of the option `index` has the automatic index.
    """

    def __init__(self, options: ReadOptions, is_index_optional: bool = False) -> None:
        self._options = options
        self._is_index_optional = is_index_optional
        self._states: dict[ColumnKey, _ColumnState] = {}
        self._index_key: ColumnKey | None = None  # of the automatic index, once it has been found
        self._marker_texts = {marker.strip() for marker in options.missing if isinstance(marker, str)}
        self._marker_numbers: list[float] = []
        for marker in options.missing:
            with contextlib.suppress(ValueError):
                self._marker_numbers.append(float(marker))

    def export_day_formats(self) -> dict[str, Sequence[str]]:
        """Return the formats that remain possible for each named column whose dates have excluded some."""
        return {
            key: state.date_parser.day_formats
            for key, state in self._states.items()
            if isinstance(key, str) and state.has_dates and state.date_parser.day_formats != DAY_FORMATS
        }

    def import_day_formats(self, day_formats: Mapping[str, Sequence[str]]) -> None:
        """Restore `day_formats`, a result of `export_day_formats`."""
        for name, formats in day_formats.items():
            state = self._states[name] = _ColumnState(self._options.date_format)
            state.date_parser.day_formats = formats

    def copy_for_future(self) -> ColumnInterpreter:
        """Return an independent copy for forecast rows, which need not have the index column."""
        interpreter = copy.deepcopy(self)
        interpreter._is_index_optional = True
        interpreter._index_key = None
        return interpreter

    def interpret_table(self, table: Table, first_index_candidate: int = 0) -> Table:
        """Return `table` with its `meanings` and its `index`, and with each marker as a missing cell.

        The search for a column of dates starts at `first_index_candidate`, and wraps around. Raise
        `ambiguous-date`, `bad-date` or `bad-index` if the index cannot be read.
        """
        table = self._remove_markers(table)
        if self._options.date_format is not None:
            table = self._convert_numeric_dates(table, self._options.date_format)
        meanings = make_plain_meanings(len(table.texts))
        table = copy.replace(table, meanings=meanings)
        if table.texts:
            table = copy.replace(table, values=table.values.copy(), is_text=table.is_text.copy())
        warnings: list[Diagnostic] = []
        ambiguous_texts: dict[int, str] = {}
        number_counts = (~(table.is_text | np.isnan(table.values))).sum(0).tolist()
        for column, has_text in enumerate(table.is_text.any(0).tolist()):
            state = self._get_state(table, column)
            state.number_count += number_counts[column]
            if has_text:
                try:
                    warnings += _interpret_texts(table, column, state, meanings)
                except AmbiguousDateError as error:
                    ambiguous_texts[column] = error.text
        self._require_date_format_use(table)
        table = copy.replace(table, warnings=tuple(warnings))
        if self._options.index == NO_INDEX:
            return table
        index_column = self._find_named_index(table)
        if index_column is None:
            index_column = self._find_automatic_index(table, ambiguous_texts, first_index_candidate)
        if index_column in ambiguous_texts:
            raise _make_ambiguity_error(table, index_column, ambiguous_texts[index_column])
        return table if index_column is None else self._attach_index(table, index_column)

    def find_index_key(self, names: tuple[str, ...]) -> ColumnKey | None:
        """Return the key of the index in rows with the columns `names`, as far as the batches have shown."""
        if self._options.is_sort_requested:
            column = find_column_index(names, self._options.index or "")
            return None if column < 0 else get_column_key(names, column)
        return self._index_key

    def is_plain_number_column(self, key: ColumnKey) -> bool:
        """Return whether the column `key` has had no text, and no option concerns its numbers."""
        options, state = self._options, self._states.get(key)
        if options.missing or options.date_format or options.is_sort_requested:
            return False
        return not (state and (state.has_texts or state.assumed_marker))

    def try_interpret_cell(self, key: ColumnKey, cell: float | str) -> tuple[float, float, float] | None:
        """Return the kind of `cell` in the column `key`, its instant as a label, and its offset from UTC.

        Return None if `cell` may change a decision about the column, which `interpret_table` must then make.
        """
        if (state := self._states.get(key)) is None:
            return None
        if not isinstance(cell, str):
            if cell != cell or cell in self._marker_numbers:
                return cell_kinds.MISSING_KIND, math.nan, math.nan
            may_be_date = COMPACT_DATE_RANGE[0] <= cell <= COMPACT_DATE_RANGE[1] or math.isinf(cell)
            if state.has_texts or state.assumed_marker or _is_numeric_date_format(self._options.date_format):
                return None
            return cell_kinds.NUMBER_KIND, math.nan if may_be_date else cell, math.nan
        if cell in self._marker_texts:
            return cell_kinds.MISSING_KIND, math.nan, math.nan
        if state.has_dates:
            time = state.date_parser.parse_text(cell)
            return None if time is None else (cell_kinds.DATE_KIND, *time)
        if (
            state.number_count
            or state.assumed_marker
            or bool(state.word_count) == bool(state.other_text_count)
        ):
            return None
        if state.word_count:
            if cell.lower() not in state.words or not state.has_boolean_words:
                return None
            is_true = cell.lower() in _TRUE_WORDS
            return cell_kinds.TRUE_WORD_KIND if is_true else cell_kinds.FALSE_WORD_KIND, math.nan, math.nan
        if cell in _WORD_SPELLINGS or self._options.date_format or looks_like_date(cell):
            return None
        return cell_kinds.TEXT_KIND, math.nan, math.nan

    def _get_state(self, table: Table, column: int) -> _ColumnState:
        key = get_column_key(table.column_names, column)
        if key not in self._states:
            self._states[key] = _ColumnState(self._options.date_format)
        return self._states[key]

    def _remove_markers(self, table: Table) -> Table:
        """Return `table` with a missing cell for each of the markers in the option `missing`."""
        if not self._options.missing:
            return table
        is_marker = ~table.is_text & np.isin(table.values, self._marker_numbers)
        is_marker_text = np.array(
            [type(text) is str and text in self._marker_texts for text in table.texts], bool
        )
        is_marker[table.is_text] = is_marker_text[table.values[table.is_text].astype(np.intp)]
        values = np.where(is_marker, np.nan, table.values)
        return copy.replace(table, values=values, is_text=table.is_text & ~is_marker)

    def _convert_numeric_dates(self, table: Table, date_format: str) -> Table:
        """Return `table` with text in its index column, if that has integers in `date_format`."""
        if not _is_numeric_date_format(date_format):
            return table
        width = len(re.sub("%.", "00", date_format.replace("%Y", "0000").replace("%j", "000")))
        index_column = self._find_named_index(table)
        for column in range(table.column_count) if index_column is None else [index_column]:
            is_number = ~(table.is_text[:, column] | np.isnan(table.values[:, column]))
            numbers, codes = np.unique(table.values[is_number, column], return_inverse=True)
            texts = [f"{number:0{width}.0f}" for number in numbers.tolist()]
            is_integer = (np.floor(numbers) == numbers).all() and set(map(len, texts)) == {width}
            if is_integer and DateParser(date_format).parse_texts(texts) is not None:
                values, is_text = table.values.copy(), table.is_text.copy()
                values[is_number, column] = len(table.texts) + codes
                is_text[is_number, column] = True
                return copy.replace(table, values=values, is_text=is_text, texts=[*table.texts, *texts])
        return table

    def _require_date_format_use(self, table: Table) -> None:
        """Raise `bad-date` if the option `date_format` fits no column."""
        date_format = self._options.date_format
        if date_format is None or np.isnan(table.values).all():
            return
        if not any(state.date_parser.uses_date_format for state in self._states.values()):
            message = f"no column has dates in the format `{date_format}`: correct or remove `--date-format`"
            raise make_error("bad-date", message, table.get_row_span(0))

    def _find_named_index(self, table: Table) -> int | None:
        """Return the column that the option `index` names, if any. Raise `unknown-column` if it is absent."""
        name = self._options.index
        if name is None or name == NO_INDEX or (self._is_index_optional and not table.has_column(name)):
            return None
        return resolve_column_indices(table.file_name, table.column_names, table.column_count, name)[0]

    def _attach_index(self, table: Table, column: int) -> Table:
        """Return `table` with `column` as its index."""
        name = table.column_names[column] if table.column_names else ""
        state = self._get_state(table, column)
        is_text = table.is_text[:, column]
        times = np.full((len(table), 2), np.nan)
        if state.has_dates:
            assert table.meanings is not None
            times[is_text] = table.meanings.times[table.values[is_text, column].astype(np.intp)]
            zone = None
            if table.zone_name and not np.isnan(times[:, 1]).all():
                with contextlib.suppress(LookupError, ValueError, OSError):  # such as a fixed offset
                    zone = find_zone(table.zone_name)
            index = TimeIndex(name, "timestamp" if state.has_clock else "date", times, zone)
            return copy.replace(table, index=index, index_column=column)
        if is_text.any():
            row_index = int(is_text.argmax())
            message = (
                f"the index `{name}` must hold dates or numbers, but this row has "
                f"{table.get_cell(row_index, column)!r}: if that is a date, give its `--date-format`"
            )
            raise make_error("bad-index", message, table.get_row_span(row_index))
        numbers = table.values[:, column]
        is_infinite = np.isinf(numbers)
        times[:, 0] = np.where(is_infinite, np.nan, numbers)
        if (dates := _try_parse_compact_dates(times[:, 0])) is not None:
            return copy.replace(table, index=TimeIndex(name, "date", dates))
        return copy.replace(table, index=TimeIndex(name, "number", times), index_column=column)

    def _find_automatic_index(
        self, table: Table, ambiguous_texts: dict[int, str], first_candidate: int
    ) -> int | None:
        """Return the first column of dates, or the one that an earlier batch had."""
        for column in itertools.chain(range(first_candidate, table.column_count), range(first_candidate)):
            key = get_column_key(table.column_names, column)
            has_dates = column in ambiguous_texts or self._states[key].has_dates
            if has_dates and self._index_key in (None, key):
                self._index_key = key
                return column
        return None


def _is_numeric_date_format(date_format: str | None) -> bool:
    """Return whether a date in `date_format` has only digits."""
    return date_format is not None and re.fullmatch("(?:%[YymdjHMS])+", date_format) is not None


def get_column_key(names: tuple[str, ...], column: int) -> ColumnKey:
    """Return the one of `names` that identifies `column`, or else `column`."""
    return names[column] if names and names.index(names[column]) == column else column


def _interpret_texts(
    table: Table, column: int, state: _ColumnState, meanings: TextMeanings
) -> list[Diagnostic]:
    """Store the meanings of the texts in `column`, and return any warning. Its markers become missing."""
    rows = np.flatnonzero(table.is_text[:, column])
    row_text_indices = table.values[rows, column].astype(np.intp)
    cell_counts = np.bincount(row_text_indices)
    text_indices = np.flatnonzero(cell_counts)
    entries = map(table.texts.__getitem__, text_indices.tolist())
    texts = [entry if isinstance(entry, str) else "" for entry in entries]
    counts = cell_counts[text_indices]

    try:
        times = state.date_parser.parse_texts(texts)
    except AmbiguousDateError:
        meanings.kinds[text_indices] = cell_kinds.AMBIGUOUS_DATE_KIND
        raise
    if times is not None:
        meanings.times[text_indices] = times
        meanings.kinds[text_indices[~np.isnan(times[:, 0])]] = cell_kinds.DATE_KIND
        has_time_of_day = (np.nan_to_num(times[:, 0]) % cell_kinds.MICROSECONDS_PER_DAY).any()
        state.has_clock |= bool(has_time_of_day or re.search(r":|T\d", f"{texts[0]} {texts[-1]}"))
        return []

    is_marker = _find_punctuation_markers(texts, counts, state)
    if is_marker.any():
        marker_rows = rows[np.isin(row_text_indices, text_indices[is_marker])]
        table.values[marker_rows, column] = np.nan
        table.is_text[marker_rows, column] = False
        texts, counts, text_indices = (
            list(itertools.compress(texts, ~is_marker)),
            counts[~is_marker],
            text_indices[~is_marker],
        )
    meanings.kinds[text_indices] = _classify_words(texts, counts, state)
    if texts and state.assumed_marker and not state.number_count:
        message = (
            f"`{state.assumed_marker}` was read as a missing number in the earlier rows of a column that "
            f"has the text {texts[0]!r}"
        )
        state.assumed_marker = ""
        return [Diagnostic("assumed-missing", message, table.get_row_span(int(rows[0])), "warning")]
    return []


def _find_punctuation_markers(
    texts: Sequence[str], counts: NDArray[np.intp], state: _ColumnState
) -> NDArray[np.bool_]:
    """Return which of `texts`, each of which fills `counts` cells, mark a missing number."""
    earlier_text_count = state.word_count + state.other_text_count
    if state.number_count:
        is_marker = np.array(list(map(is_punctuation_marker, texts)), bool)
        if state.number_count >= earlier_text_count + counts[~is_marker].sum():
            return is_marker
    elif not earlier_text_count and COMMON_MARKERS.issuperset(texts):
        state.assumed_marker = texts[0]
        return np.ones(len(texts), bool)
    return np.zeros(len(texts), bool)


def _classify_words(
    texts: Sequence[str], counts: NDArray[np.intp], state: _ColumnState
) -> Sequence[float] | float:
    """Return the kind of each of `texts`, or of all, in a column that has no dates."""
    spellings = _WORD_SPELLINGS.intersection(texts)
    word_count = int(counts[[text in spellings for text in texts]].sum()) if spellings else 0
    state.word_count += word_count
    state.other_text_count += int(counts.sum()) - word_count
    state.words |= {spelling.lower() for spelling in spellings}
    other_count = state.other_text_count + state.number_count
    if state.has_boolean_words:
        state.has_read_false_word |= not state.words <= _TRUE_WORDS
        return [
            cell_kinds.TRUE_WORD_KIND if text.lower() in _TRUE_WORDS else cell_kinds.FALSE_WORD_KIND
            for text in texts
        ]
    has_both_values = bool(state.words & _TRUE_WORDS and state.words - _TRUE_WORDS)
    is_mixed = state.has_read_false_word or (has_both_values and state.word_count > other_count)
    return cell_kinds.MIXED_WORD_KIND if is_mixed else cell_kinds.TEXT_KIND


def find_word_kinds(texts: Sequence[str]) -> Sequence[float] | float:
    """Return the kind of each of `texts`, or of all, which are all the cells of one column."""
    return _classify_words(texts, np.ones(len(texts), np.intp), _ColumnState())


def _try_parse_compact_dates(numbers: FloatArray) -> FloatArray | None:
    """Return the times array of `numbers` if all are dates such as 20240131, and otherwise None."""
    low, high = COMPACT_DATE_RANGE
    if not (len(numbers) and low <= numbers.min() and numbers.max() <= high) or (numbers % 1).any():
        return None
    distinct_numbers, codes = np.unique(numbers, return_inverse=True)
    times = DateParser("%Y%m%d").parse_texts([f"{number:.0f}" for number in distinct_numbers.tolist()])
    return None if times is None or np.isnan(times[:, 0]).any() else times[codes]


def _make_ambiguity_error(table: Table, column: int, day_text: str) -> Error:
    """Return the error for `day_text`, the start of a cell in `column`, at its first row."""
    cells = (table.get_cell(row_index, column) for row_index in range(len(table)))
    row_index, text = next((row, cell) for row, cell in enumerate(cells) if str(cell).startswith(day_text))
    separator = next((character for character in day_text if not character.isdigit()), "/")
    year = "%Y" if re.search(r"\d{4}", day_text) else "%y"
    clock = " " + ":".join(["%H", "%M", "%S"][: str(text).count(":") + 1]) if ":" in str(text) else ""
    day_first, month_first = (
        separator.join([*fields, year]) + clock for fields in (["%d", "%m"], ["%m", "%d"])
    )
    message = (
        f"the order of the day and the month in `{text}` is ambiguous: pass `--date-format '{day_first}'` or "
        f"`--date-format '{month_first}'`, or `--index none` to read it as text"
    )
    return make_error("ambiguous-date", message, table.get_row_span(row_index))
