"""Reads a Parquet file with PyArrow."""

import copy

import numpy as np
lazy import pyarrow
lazy import pyarrow.parquet

from planppl.data.conversion import convert_frame_with_index
from planppl.data.formats import limits
from planppl.data.formats.limits import make_file_error
from planppl.data.table import Table
from planppl.support.optional_packages import require_package

_PANDAS_INDEX_PREFIX = "__index_level_"  # of the column in which pandas stores an unnamed index


def read_parquet(file_name: str, data: bytes) -> Table:
    """Return the table in the Parquet file `data`. The number of a row, from 1, stands for its line."""
    require_package("pyarrow", "a Parquet file", extra="formats")
    try:
        metadata = pyarrow.parquet.read_metadata(pyarrow.BufferReader(data))
        _check_size(file_name, metadata)
        # A dictionary stays encoded, since repeats of one long string could otherwise fill the memory.
        paths = [metadata.schema.column(index).path for index in range(metadata.num_columns)]
        file = pyarrow.parquet.ParquetFile(
            pyarrow.BufferReader(data), metadata=metadata, read_dictionary=paths
        )
        frame = file.read(use_threads=False)
        frame = frame.drop_columns(
            [
                field.name
                for field in frame.schema
                if field.name.startswith(_PANDAS_INDEX_PREFIX) and not pyarrow.types.is_temporal(field.type)
            ]
        )
        converted = convert_frame_with_index(frame)
    except MemoryError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, LookupError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise make_file_error("cannot-read", f"cannot read this Parquet file: {reason}", file_name) from None
    assert converted is not None
    table = converted.table
    return copy.replace(table, file_name=file_name, line_numbers=np.arange(1, len(table) + 1))


def _check_size(file_name: str, metadata: pyarrow.parquet.FileMetaData) -> None:
    """Raise `data-too-large` if `metadata` describes too many cells or bytes."""
    limits.check_cell_count(file_name, metadata.num_rows * metadata.num_columns)
    cell_count = byte_count = 0
    for group_index in range(metadata.num_row_groups):
        row_group = metadata.row_group(group_index)
        for column_index in range(row_group.num_columns):
            chunk = row_group.column(column_index)
            cell_count += chunk.num_values
            width = metadata.schema.column(column_index).length  # of a fixed-length value, or else 0
            byte_count += max(chunk.total_uncompressed_size, width * chunk.num_values)
    limits.check_cell_count(file_name, cell_count)
    limits.check_byte_count(file_name, byte_count)
