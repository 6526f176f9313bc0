"""Defines the kinds of data cell, and the traits of the data. A kind >= 0 denotes a sequence of that length.

Kinds are floats because steps load them from a float64 table.
"""

NUMBER_KIND = -1.0
MISSING_KIND = -2.0
# A cell of this kind or a lower one has text, and its value is the id of that text.
TEXT_KIND = -3.0
TRUE_WORD_KIND = -4.0  # such as `yes`, in a column of `yes` and `no`
FALSE_WORD_KIND = -5.0
MIXED_WORD_KIND = -6.0  # text in a column that has Boolean words among other cells
DATE_KIND = -7.0
AMBIGUOUS_DATE_KIND = -8.0  # a date whose day and month may be in either order
SCALAR_KINDS = tuple(float(kind) for kind in range(int(AMBIGUOUS_DATE_KIND), 0))

# The bits of the table `traits`. Each is set once any data has had such a cell, and a step that is traced
# before then omits the code for it.
HAS_MISSING_CELLS = 1
HAS_BOOLEAN_WORDS = 2
HAS_DATES = 4
HAS_FORECAST_ROWS = 8

MICROSECONDS_PER_SECOND = 1e6  # times are in microseconds, which a float64 holds exactly until the year 2255
MICROSECONDS_PER_DAY = 86_400 * MICROSECONDS_PER_SECOND

MAX_DATA_NESTING_DEPTH = 50  # levels of sequences; it bounds the recursion on data that contains itself
