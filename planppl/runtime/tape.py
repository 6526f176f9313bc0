"""The tape: an append-only heap of linked records, from which the history of a particle is smoothed."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from planppl.ir.prng import FloatArray

MIN_TAPE_WORDS = 1 << 12  # the smallest limit, so that a short tape does not grow repeatedly
# The buffer has spare capacity of this many times its limit, up to `MAX_SPARE_WORDS`. That saves copies,
# and untouched pages use no memory.
SPARE_CAPACITY_FACTOR = 7
MAX_SPARE_WORDS = 1 << 27


class Tape:
    """Store records, each as its length followed by its entries.

    A record's address is the index of its first entry, which holds the address of the lineage's previous
    record, or -1. When `used_words` would exceed `limit_words`, the tape is compacted or grows.
    """

    def __init__(self) -> None:
        self.restore_contents(np.empty(0))

    def get_contents(self) -> FloatArray:
        """Return a view of all records, which is valid until the next step."""
        return self.buffer[: self.used_words]

    def restore_contents(self, contents: FloatArray) -> None:
        """Replace all records by a copy of `contents`."""
        self.buffer = np.array(contents, float)
        self.used_words = self.limit_words = len(contents)

    def reserve_words(self, word_count: int) -> None:
        """Raise the limit so that `word_count` more words fit, which may reallocate the buffer."""
        self.limit_words = max(self.used_words + word_count, MIN_TAPE_WORDS, self.limit_words)
        if self.limit_words > len(self.buffer):
            spare_words = min(SPARE_CAPACITY_FACTOR * self.limit_words, MAX_SPARE_WORDS)
            buffer = np.empty(self.limit_words + spare_words)
            buffer[: self.used_words] = self.get_contents()
            self.buffer = buffer

    def append_records(self, entries: Sequence[ArrayLike], record_count: int) -> None:
        """Append `record_count` records. Each of `entries` is a number, or an array with one per record."""
        word_count = record_count * (1 + len(entries))
        self.reserve_words(word_count)
        records = self.buffer[self.used_words : self.used_words + word_count].reshape(record_count, -1)
        records[:, 0] = len(entries)
        for column, entry in enumerate(entries, 1):
            records[:, column] = entry
        self.used_words += word_count
