"""Encodes and decodes one series of a stream: its filter, and what the stream has recorded about it."""

import numpy as np

from planppl.data.stream_index import StreamIndex
from planppl.inference.execution.degeneracy import Alarms
from planppl.inference.streaming.adaptive_series import AdaptiveSeries
from planppl.inference.streaming.series_filter import SeriesFilter
from planppl.inference.streaming.window_strategy import WindowStrategy
from planppl.persistence.filters import encode_filter, restore_filter
from planppl.persistence.json_values import (
    DamagedStateError,
    Json,
    decode_array,
    decode_boolean,
    decode_integer,
    decode_list,
    decode_object,
    encode_array,
    require_valid,
)
from planppl.persistence.rows import decode_row_log, encode_row_log
from planppl.persistence.shape_decoding import ShapeDecoder
from planppl.persistence.shape_encoding import ShapeEncoder
from planppl.persistence.strategies import decode_strategy, encode_strategy
from planppl.persistence.time_index import decode_index, encode_index
lazy from planppl.inference.surrogate.window.online_filter import WindowFilter
lazy from planppl.inference.surrogate.window.saved_window import export_window, import_window
lazy from planppl.inference.surrogate.window.sliding_window import SlidingWindow


def encode_series(series: SeriesFilter, encoder: ShapeEncoder) -> Json:
    """Return the JSON object for `series`, which must be the active one of its stream."""
    fields = encode_filter(series.online_filter, encoder)
    fields |= {"alarms": series.alarms, "yield_count": series.yield_count}
    fields["index"] = encode_index(series.index.export_state())
    if isinstance(series, AdaptiveSeries):
        fields["strategy"] = encode_strategy(series.strategy)
        fields["row_log"] = encode_row_log(series.row_log) if series.needs_all_rows else None
        if isinstance(series.strategy, WindowStrategy):
            arrays = export_window(_get_window(series))
            fields["window"] = {name: encode_array(array, np.float64) for name, array in arrays.items()}
    return fields


def _get_window(series: SeriesFilter) -> SlidingWindow:
    assert isinstance(series.online_filter, WindowFilter) and series.online_filter.window
    return series.online_filter.window


def _restore_window(series: SeriesFilter, value: object) -> None:
    arrays = {name: decode_array(array, np.float64) for name, array in decode_object(value).items()}
    try:
        [batch] = series.online_filter.population.batches
        import_window(_get_window(series), arrays, batch.varying_slot_count)
    except LookupError, ValueError:
        raise DamagedStateError("the sliding window is inconsistent") from None


def restore_series(series: SeriesFilter, decoder: ShapeDecoder, value: object, column_count: int) -> None:
    """Load `value`, a result of `encode_series`, into the new `series`, of `column_count` columns."""
    fields = decode_object(value)
    if isinstance(series, AdaptiveSeries):
        series.strategy = decode_strategy(decoder, fields["strategy"], series.settings.has_yields)
        series.online_filter = series.create_filter()
        if fields["row_log"] is not None:
            series.row_log = decode_row_log(fields["row_log"])
            require_valid(series.row_log.stop_row == series.row_count, "the rows disagree with their count")
    restore_filter(series.online_filter, decoder, value)
    if isinstance(series, AdaptiveSeries) and isinstance(series.strategy, WindowStrategy):
        _restore_window(series, fields["window"])
    series.yield_count = decode_integer(fields["yield_count"])
    series.index = StreamIndex(decode_index(fields["index"], column_count))
    if fields["alarms"] is not None:
        first_row, last_row, has_low_ess = decode_list(fields["alarms"], 3)
        series.alarms = Alarms(
            decode_integer(first_row, -1), decode_integer(last_row, -1), decode_boolean(has_low_ess)
        )
