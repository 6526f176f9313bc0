"""The memory layout that the Gaussian elimination shares with its emitter. Every field is one 64-bit word."""

from enum import IntEnum


class OperationKind(IntEnum):
    """Identify what an operation does with its sum: a constant plus a coefficient times each variable."""

    DEFINE = 0  # the variable `target` is the sum plus a Gaussian noise
    OBSERVE = 1  # the sum plus a Gaussian noise is zero
    OBSERVE_WITH_FLOOR = 2  # the same with no noise, but for `RELATIVE_VARIANCE_FLOOR`
    QUERY_FILTERED = 3  # compute the distribution of the sum, given the earlier observations
    QUERY_SMOOTHED = 4  # the same, given all observations
    QUERY_SAMPLED = 5  # not for the routines: its variables need a joint sample, given all observations


# An operation. `constant`, `variance` and `mask` are indices of operands. `target` is a variable or the index
# of the first result. An observation has two results: the mean and the variance of its sum with the noise.
# Consecutive queries form a group, which has the joint distribution `mean + L z` for a unit lower triangular
# L and independent z. A query's results are its mean, the variance of its z, and `group_index` entries of L.
OPERATION_FIELDS = (
    "kind",
    "target",
    "group_index",
    "first_term",
    "term_count",
    "constant",
    "variance",
    "mask",
)
QUERY_HEADER_WORDS = 2
STORED_HEADER_WORDS = 2  # the constant and the variance of a stored distribution

# The argument of the routines. A name that ends in `s` is the address of an array of 64-bit words, or of
# 32-bit integers if it has an entry for each term. An array of numbers has a word for each lane of an entry.
HEADER_FIELDS = (
    "operation_count",
    "operations",
    "term_variables",
    "term_operands",
    "operands",
    "results",
    "positions",  # by variable: its index in the order of elimination
    "elimination_counts",  # by operation: the variables that are eliminated after it
    "row_stride",  # of `rows`: at least 2 more than the largest number of live variables
    "rows",  # by slot: the coefficient of each slot, and at the end the constant and the variance
    "sums",  # by query of a group: a row of coefficients
    "slots",  # by variable
    "slot_variables",
    "constant_flags",  # by slot: whether the row has no coefficient and no variance, in any lane
    "ordered_slots",  # the slots of the live variables by position, and then the free slots
    "first_stored_position",  # from which the conditional distribution of an eliminated variable is stored
    "first_stored_operand",  # each has its constant, its variance and its coefficients
    "stored_variables",  # the variable of each of those operands that is a coefficient
    "update_count",  # a result: the number of entries of `rows` that were updated or read
)
