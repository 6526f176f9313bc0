"""The table layouts that routines share with their emitters, so that neither imports the other.

Word 0 of every table is the address of the routine's native code.
"""

from enum import IntEnum
from itertools import combinations

GAUSSIAN_HEADER_WORDS = 3  # the address, the variable count, and the swap count or sum count
SWAP_WORDS = 5  # parent, child, first predecessor word, predecessor count, record cell
SWAP_SCALAR_WRITES = 7  # the cells that a swap writes before the slopes of its predecessors

MAX_MATRIX_ROWS = 128  # the size of the native result buffer, which is on the stack

# After the address, the table of a circuit has its header, then each decision, then each element.
CIRCUIT_HEADER_FIELDS = ("variable_count", "decision_count", "element_count")
DECISION_FIELDS = ("first_element", "element_count", "random_cell")
ELEMENT_FIELDS = ("prime", "sub", "mantissa", "exponent")  # the last two are floats: the element's parameter


class CircuitQuery(IntEnum):
    """Identify what a pass over a circuit computes.

    The arguments are the log-weight of each literal, followed for `SAMPLE` by uniform random numbers.
    The first result is always the log-mass.
    """

    LOG_MASS = 0
    MARGINALS = 1  # then the probability that each variable is true
    SAMPLE = 2  # then the sampled value of each variable
    # As `MARGINALS`, but one more argument is the case's weight. The memory after the cells has a word for
    # each element and lane, to which the element's weighted flow is added.
    FLOWS = 3


FLOW_BLOCK_WORDS = 4  # the words of 64 rows that the upward pass over a circuit evaluates as one vector

MAX_PARENTS = 3  # of a variable in a Boolean network; each one doubles the size of the network's circuit
FAMILY_STATE_COUNT = 2 << MAX_PARENTS  # the joint values of a variable and its parents
ROWS_PER_BLOCK = 64  # at one byte each, a variable's values fill a cache line


def list_parent_subsets(family_size: int) -> list[tuple[int, ...]]:
    """Return the index sets of a family's members that may be another variable's parents. Each has 0."""
    others = range(1, family_size)
    return [(0, *subset) for size in range(MAX_PARENTS) for subset in combinations(others, size)]


# In a singular Gaussian network, a sum of two slopes below this fraction of either is a rounding residue.
SLOPE_CANCELLATION_TOLERANCE = 1e-11
# Noiseless observations of a moving average shrink the state's variance without limit. A backward pass would
# grow it again, and rounding errors with it. This noise, relative to the predictive variance, stops that.
RELATIVE_VARIANCE_FLOOR = 1e-14
