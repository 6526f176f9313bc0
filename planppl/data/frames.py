"""Reads the columns of a data frame or a series of any library that Narwhals supports."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import narwhals
lazy from narwhals.typing import IntoLazyFrame, IntoSeries

from planppl.data.cell_kinds import MICROSECONDS_PER_DAY
from planppl.data.table import flatten_column_levels
from planppl.diagnostics import make_error
from planppl.ir.prng import FloatArray
lazy from planppl.data.time_index import TimeIndex

type Column = Sequence[object] | NDArray[np.generic] | EncodedColumn


class EncodedColumn(NamedTuple):
    """A column of text, as the index of each row's cell in `texts`, or NaN if it is missing."""

    codes: FloatArray
    texts: Sequence[str]


class FrameColumns(NamedTuple):
    """The `columns` of a frame, followed by one for each of `level_count` levels of its pandas index."""

    columns: list[Column]
    names: tuple[str, ...]  # empty if no column has one
    level_count: int
    zone_name: str  # of its timestamps, if they have a time zone


def read_frame_columns(data: object, includes_index: bool) -> FrameColumns | None:
    """Return the columns of `data`, and if `includes_index` of its index, or None unless it is a frame."""
    if type(data).__module__.partition(".")[0] in ("builtins", "numpy", "planppl"):  # avoids the import
        return None
    labels: list[object] = []
    if hasattr(data, "set_axis") and getattr(getattr(data, "columns", None), "has_duplicates", False):
        labels = list(getattr(data, "columns", ()))  # pandas allows duplicates, which Narwhals rejects
        data = data.set_axis(range(len(labels)), axis=1)
    try:
        frame = narwhals.from_native(data, allow_series=True, pass_through=True)
    except narwhals.exceptions.DuplicateError:
        message = "several columns of this data frame have the same name: give each a unique name"
        raise make_error("bad-data", message) from None
    if isinstance(frame, narwhals.LazyFrame):
        frame = _collect_frame(frame)
    if not isinstance(frame, narwhals.DataFrame | narwhals.Series):
        return None
    all_series = [frame] if isinstance(frame, narwhals.Series) else list(frame.iter_columns())
    if not all_series:
        raise make_error("bad-data", "a data frame needs at least one column")
    labels = labels or [series.name for series in all_series]
    names = ["" if label is None else str(label) for label in labels]
    if len(tuples := [label for label in labels if isinstance(label, tuple)]) == len(labels):  # a MultiIndex
        names = flatten_column_levels([list(map(str, level)) for level in zip(*tuples, strict=False)])
    index = narwhals.maybe_get_index(frame) if includes_index else None
    levels = [] if index is None else [index.get_level_values(level) for level in range(index.nlevels)]
    levels = [  # without the default index, and a level that repeats a column
        level
        for level in levels
        if (level.dtype.kind not in "iu" if level.name is None else str(level.name) not in names)
    ]
    all_series += [narwhals.from_native(level.to_series(), series_only=True) for level in levels]
    names += ["" if level.name is None else str(level.name) for level in levels]
    zones = (getattr(series.dtype, "time_zone", None) for series in reversed(all_series))
    columns = list(map(_convert_series, all_series))
    return FrameColumns(
        columns, tuple(names) if any(names) else (), len(levels), next(filter(None, zones), "")
    )


def _collect_frame[F: IntoLazyFrame](frame: narwhals.LazyFrame[F]) -> object:
    """Return the rows of the lazy `frame`. Raise `bad-data` if its query, which is the caller's, fails."""
    try:
        return frame.collect()
    except MemoryError:
        raise
    except Exception as error:
        message = f"the query of this lazy frame failed: {type(error).__name__}: {error}"
        raise make_error("bad-data", message) from error


def _convert_series[S: IntoSeries](series: narwhals.Series[S]) -> Column:
    """Return the cells of `series`, as an array where its type allows that."""
    dtype = series.dtype
    if dtype.is_numeric() or (dtype == narwhals.Boolean and not series.null_count()):
        return series.cast(narwhals.Float64).to_numpy()
    if isinstance(dtype, narwhals.Datetime | narwhals.Date) and len(series):
        return _convert_timestamps(series)
    if dtype == narwhals.Categorical and series.implementation.is_pyarrow():  # each string is decoded once
        array = series.to_arrow()
        categories = np.fromiter([*array.dictionary.to_pylist(), None], object)
        return list(categories[array.indices.cast("int64").fill_null(-1).to_numpy()])
    return series.to_list()


def _convert_timestamps[S: IntoSeries](series: narwhals.Series[S]) -> EncodedColumn:
    """Return the dates or timestamps in `series` as text, which has a time of day only if some has one."""
    times = np.full((len(series), 2), np.nan)
    if getattr(series.dtype, "time_zone", None):
        utc_times = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        times[:, 0] = _count_microseconds(utc_times.to_numpy())
        times[:, 1] = _count_microseconds(series.dt.replace_time_zone(None).to_numpy()) - times[:, 0]
    else:
        times[:, 0] = _count_microseconds(series.to_numpy())
    is_present = ~np.isnan(times[:, 0])
    has_clock = (times[is_present, 0] % MICROSECONDS_PER_DAY).any() or not np.isnan(times[:, 1]).all()
    labels = TimeIndex("", "timestamp" if has_clock else "date", times[is_present]).format_labels()
    texts = [str(label).replace("T", " ").removesuffix(" 00:00:00") for label in labels]
    return EncodedColumn(np.where(is_present, np.cumsum(is_present) - 1.0, np.nan), texts)


def _count_microseconds(timestamps: NDArray[np.generic]) -> FloatArray:
    microseconds = timestamps.astype("datetime64[us]")
    return np.where(np.isnat(microseconds), np.nan, microseconds.astype(np.int64))
