"""Feeds standard input to a stream, and writes each yield as soon as it is available."""

import sys
import time
from argparse import Namespace
from collections.abc import Iterator

from planppl.api.streaming.group_stream import GroupStream
from planppl.api.streaming.stream import Stream
from planppl.cli.output.error_reporting import print_diagnostics
from planppl.cli.output.writer import ResultWriter
from planppl.cli.signals import ForcedInterrupt, SignalHandler
from planppl.data.table import Table
from planppl.diagnostics import Error, make_error

# The target duration of one chunk of rows. Yields are written, and signals are handled, between chunks.
FLUSH_INTERVAL_SECONDS = 0.1
INITIAL_CHUNK_ROWS = 16  # the size of the first chunk, before any has been timed
MAX_CHUNK_GROWTH = 4  # the factor between successive chunk sizes, which limits the effect of one timing


def feed_from_stdin(
    stream: Stream | GroupStream, writer: ResultWriter, arguments: Namespace, signals: SignalHandler
) -> None:
    """Pass the rows of standard input to `stream`, and its yields to `writer`.

    One of `signals` ends the data between two rows, so that the stream has a result.
    """
    stream.retains_index |= arguments.format == "json"  # which holds all the yields too
    try:
        _write_new_output(stream, writer)
        chunk_size = INITIAL_CHUNK_ROWS
        for batch in _read_batches(stream):
            start = 0
            while start < max(len(batch), 1):  # an empty batch is pushed too, for its header
                start_time = time.perf_counter()
                rows = batch.select_rows(slice(start, start + chunk_size))
                with signals.defer_signals():
                    try:
                        stream.push_rows(rows)
                    finally:
                        _write_new_output(stream, writer)
                start += chunk_size
                target_size = int(FLUSH_INTERVAL_SECONDS * len(rows) / (time.perf_counter() - start_time))
                chunk_size = max(1, min(MAX_CHUNK_GROWTH * chunk_size, target_size))
    except ForcedInterrupt:
        raise
    except (KeyboardInterrupt, OSError) as exception:
        if signals.received_signal:  # the terminal may be gone, too
            return
        if isinstance(exception, BrokenPipeError) and arguments.save_state:
            message = "the output was closed before the data ended, so no state was saved"
            raise make_error("state-not-saved", message) from None
        raise


def _read_batches(stream: Stream | GroupStream) -> Iterator[Table]:
    """Yield the rows of standard input as they arrive, and stop reading if the model has returned."""
    batches = stream.parse_batches(sys.stdin.buffer)
    try:
        while (
            not (isinstance(stream, Stream) and stream.has_returned)
            and (batch := next(batches, None)) is not None
        ):
            yield batch
    except Error as error:
        stream.stop_at_error(error)


def _write_new_output(stream: Stream | GroupStream, writer: ResultWriter) -> None:
    """Write the yields, the errors of groups and the warnings of `stream` since the last call."""
    writer.has_index = writer.has_index or stream.has_index
    for group, predictions in stream.take_labeled_predictions().items():
        writer.add_predictions(predictions, group)
    new_yields = {"": stream.take_yields()} if isinstance(stream, Stream) else stream.take_yields()
    for group, yields in new_yields.items():
        labels = stream.get_yield_labels(len(yields), group) if yields and writer.needs_labels else None
        writer.add_yields(yields, group, labels)
    if isinstance(stream, GroupStream):
        writer.report_diagnostics(stream.diagnostics)
    sys.stdout.flush()
    for warning in stream.take_live_warnings():
        if (
            warning.rows or warning.code == "unsorted-index"
        ):  # the result may repeat it, so `writer` must remember it
            writer.report_diagnostics([warning])
        else:
            print_diagnostics([warning])
