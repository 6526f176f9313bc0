"""Measures particle degeneracy, and builds the warnings for it.

Resampling replaces particles by copies of others. A population is *degenerate* when its static parameters,
or the early part of its histories, have few distinct samples left. The effective sample size (ESS) of the
weights alone does not show this, so the measures here count all the copies of one sample as one particle.

The *alarms* mark the rows at which a filter has lost its time-varying state. One is a low ESS. The other is
a run of observations that even the best particle explains badly, since heavy tails keep the weights even.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planppl.codegen.abi import VECTOR_WIDTH, DegeneracyMonitor
from planppl.diagnostics import Diagnostic, Span
from planppl.inference.execution.weights import compute_ess
from planppl.ir.prng import FloatArray

# Effective sample sizes, in distinct samples.
MIN_RELIABLE_ESS = 25  # below this, an estimated standard deviation is unreliable
MIN_LINEAGE_ESS = 10  # the same threshold, for the start of a history
MIN_UNANIMOUS_ESS = 5  # this many samples determine discrete static parameters, if they all agree

MIN_UNANIMOUS_WEIGHT_FRACTION = 0.999  # samples agree if one value has more than this fraction of the weight
LINEAGE_MERGE_INTERVAL = 8  # tape records between merges of lineages: a merge shrinks the arrays, at a cost

# The alarm on the ESS before resampling is at the smaller of these.
MIN_ROW_ESS = 50.0  # at which a mean has an error of 0.14 sd
MIN_ROW_ESS_FRACTION = 0.05  # of the particles, so that even weights never raise it

FIXED_COUNT_ADVICE = "omit `particles` and `method`, so that the run chooses a method that suits the model"


class Alarms(NamedTuple):
    """The range of rows that have an alarm. A row is -1 outside any `for` loop."""

    first_row: int
    last_row: int
    has_low_ess: bool  # if false, all the alarms are for surprise

    def merge_alarms(self, other: Alarms | None) -> Alarms:
        """Return the range that covers this one and `other`."""
        if other is None:
            return self
        first_row, last_row = min(self.first_row, other.first_row), max(self.last_row, other.last_row)
        return Alarms(first_row, last_row, self.has_low_ess or other.has_low_ess)


def create_monitor(particle_count: int) -> DegeneracyMonitor | None:
    """Return a monitor for a filter of `particle_count` particles, or None if it may run as a fused loop."""
    if particle_count <= VECTOR_WIDTH:
        return None
    min_ess = min(MIN_ROW_ESS, MIN_ROW_ESS_FRACTION * particle_count)
    return DegeneracyMonitor(min_ess=min_ess, lowest_ess=particle_count, current_row=-1)


def read_alarms(monitor: DegeneracyMonitor) -> Alarms:
    """Return the alarms of `monitor`, which must have some."""
    return Alarms(monitor.first_row, monitor.last_row, monitor.low_ess_count > 0)


def make_alarm_warning(alarms: Alarms, advice: str) -> Diagnostic:
    """Return the warning `degenerate` for `alarms`, whose message ends with `advice`."""
    rows = None if alarms.last_row < 0 else (max(alarms.first_row, 0), alarms.last_row)
    location = ""
    if rows:
        first, last = rows
        location = f" at row {first:,}" if first == last else f" at some of the rows {first:,} to {last:,}"
        location += ", counted from 0"
    if alarms.has_low_ess:
        cause = "a few of them have nearly all the weight"
    else:
        cause = "none explains the data, so they have lost the state or the model does not fit"
    message = f"the particles do not represent the posterior{location}, since {cause}: {advice}"
    return Diagnostic("degenerate", message, severity="warning", rows=rows)


def compute_distinct_ess(
    weights: FloatArray, key_columns: Sequence[FloatArray], are_copies_adjacent: bool, has_tag: bool
) -> float:
    """Return the ESS of `weights` when particles that are equal in all `key_columns` count as one.

    Resampling a single batch leaves copies adjacent, which saves a sort. With `has_tag`, the last column is
    the ancestor tag, and the result is infinite if enough distinct samples agree in the other columns.
    """
    if not are_copies_adjacent:
        order = np.lexsort(key_columns)
        weights = weights[order]
        key_columns = [column[order] for column in key_columns]
    ess = compute_ess(_sum_adjacent_duplicates(weights, key_columns))
    if has_tag and ess >= MIN_UNANIMOUS_ESS:
        heaviest_index = weights.argmax()
        agrees = np.all([column == column[heaviest_index] for column in key_columns[:-1]], axis=0)
        if weights[agrees].sum() > MIN_UNANIMOUS_WEIGHT_FRACTION * weights.sum():
            return math.inf
    return ess


def _sum_adjacent_duplicates(weights: FloatArray, key_columns: Sequence[FloatArray]) -> FloatArray:
    """Return the sum of `weights` over each run of adjacent particles that are equal in all `key_columns`."""
    is_run_start = np.zeros(len(weights), bool)
    is_run_start[0] = True
    for column in key_columns:
        is_run_start[1:] |= column[1:] != column[:-1]
    return np.add.reduceat(weights, is_run_start.nonzero()[0])


def compute_lineage_ess(
    tape: FloatArray, addresses: FloatArray, weights: FloatArray, shared_record_lengths: Sequence[int]
) -> float:
    """Return the ESS of the earliest per-particle records on `tape`, or any ESS below `MIN_LINEAGE_ESS`.

    `addresses` and `weights` hold each particle's latest record and weight. `shared_record_lengths` holds,
    for each record layout, the length that a record has if all particles share it.
    """
    # The words of a record at `address` are: its length at `address - 1`, the address of its predecessor
    # (negative if it has none), and the index of its layout.
    current = addresses.astype(np.intp)
    depth = 0
    while True:
        previous = tape[current].astype(np.intp)
        first = int(previous[0])
        is_earliest = previous.min() < 0 or tape[first - 1] == shared_record_lengths[int(tape[first + 1])]
        if is_earliest or depth % LINEAGE_MERGE_INTERVAL == 0:
            run_starts = np.flatnonzero(np.concatenate([[True], current[1:] != current[:-1]]))
            weights = np.add.reduceat(weights, run_starts)
            previous = previous[run_starts]
            ess = compute_ess(weights)
            if is_earliest or ess < MIN_LINEAGE_ESS:
                return ess
        current = previous
        depth += 1


def make_degeneracy_warning(
    name: str, span: Span | None, ess: float, is_history: bool, advice: str
) -> Diagnostic:
    """Return the `collapsed` warning for the variable `name`, which has `ess` distinct samples.

    With `is_history`, the warning concerns the variable's earlier values, and `ess` is not used. The
    message ends with `advice`.
    """
    if is_history:
        problem = (
            f"the earlier values of `{name}` are estimated from fewer than {MIN_LINEAGE_ESS} distinct "
            "samples, so they are unreliable"
        )
    else:
        samples = f"about {ess:.0f} distinct samples" if ess >= 1.5 else "one distinct sample"
        problem = (
            f"`{name}` is estimated from {samples}, so it and the values that depend on it are unreliable"
        )
    message = f"{problem}: {advice}"
    return Diagnostic("collapsed", message, span, "warning", variable=name)
