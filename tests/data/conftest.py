"""Fixtures for the tests of tables."""

import pytest

from planppl.data.reading import read_table
from tests.data.sample_files import encode_content


@pytest.fixture
def read_content(tmp_path):
    """Return a function that writes its argument to `data.csv`, and reads that file as a table."""

    def write_and_read(content, **options):
        path = tmp_path / "data.csv"
        path.write_bytes(encode_content(content))
        return read_table(path, **options)

    return write_and_read
