"""The opcodes of the bytecode."""

from enum import StrEnum, auto


class Opcode(StrEnum):
    """The operation of an instruction.

    Each comment has the form `operands; immediate -> result`. The result goes to the target register.
    An `operator` is the name of a class in Python's `ast` module, such as "Add".
    """

    # Variables
    MOVE = auto()  # value -> value
    # [fallback]; key -> the global `key`. The fallback is the built-in that it shadows once it is defined.
    LOAD_GLOBAL = auto()
    STORE_GLOBAL = auto()  # value; key
    UNPACK = auto()  # sequence; registers. Writes one item to each register.

    # Operators
    UNARY_OP = auto()  # value; operator -> result
    BINARY_OP = auto()  # left, right; operator -> result
    INPLACE_OP = auto()  # left, right; operator -> result of `left op= right`, which may mutate `left`
    # left, right -> `left + right`, for `a = a + [...]`. Extends `left` in place if it has no alias.
    CONCATENATE_OR_EXTEND = auto()
    COMPARE = auto()  # left, right; operator -> result. `not in` and `is not` add a `UNARY_OP`.
    # value; truth -> `truth` if `value` is a Boolean, else `value`. Follows the operand that short-circuits.
    REFINE_BOOLEAN = auto()

    # Containers
    BUILD_TUPLE = auto()  # *items -> tuple
    BUILD_LIST = auto()  # *items -> list
    BUILD_DICT = auto()  # key, value, key, value, ... -> dict
    BUILD_SLICE = auto()  # lower, upper, step -> slice
    LOAD_SUBSCRIPT = auto()  # container, index -> item
    STORE_SUBSCRIPT = auto()  # container, index, value
    LOAD_ATTRIBUTE = auto()  # owner; name -> attribute

    # Control flow
    JUMP = auto()  # Goes to the jump target.
    BRANCH = auto()  # condition; `BranchKind`. Goes to the jump target if `condition` is false.
    JOIN = auto()  # Does nothing. Ends a conditional, so that an inner one reconverges before an outer one.

    # Loops
    GET_ITERABLE = auto()  # value; `Loop` -> the sequence over which the loop iterates
    ENTER_LOOP = auto()  # ; `Loop`. Runs once, just before the loop header.
    HAS_NEXT = auto()  # sequence, index; `Loop`. Goes to the jump target if there is no item at `index`.
    GET_ITEM = auto()  # sequence, index; `Loop` -> item
    BACK_EDGE = auto()  # ; `Loop`. Goes to the loop header. A step may end here.

    # Functions
    MAKE_FUNCTION = auto()  # *default values, *captured values or boxes; function key -> function
    CALL = auto()  # callee, *positional arguments, *keyword arguments; `CallImmediate` -> result
    CALL_METHOD = auto()  # owner, *arguments; method name -> result
    RETURN = auto()  # value. The last instruction of a function; a `return` statement jumps to it.
    YIELD = auto()  # value. Outputs `value`.

    # The last three instructions of the top level, apart from those that evaluate the arguments of `infer`
    END_DEFINITIONS = auto()  # Marks the point at which all modules have run.
    CALL_MODEL = auto()  # *arguments of `infer`; keyword names -> the model's result
    FINISH = auto()  # result. Outputs `result` and ends the program.

    # Runtime errors
    ASSERT = auto()  # condition; message or None
    REJECT_FLOAT = auto()  # Fails, because the source has a float where an integer is required.

    # Histories and deferred allocation (see `compiler.analysis.list_access`)
    IS_ALLOCATION_DEFERRED = auto()  # length -> whether a list of that length grows on demand
    GROW_LIST = auto()  # list, length, fill value, index. Grows a deferred list to include `index`.
    # list, length, fill value, index -> the index from the start, after growing a deferred list to include it
    ENSURE_INDEX_ALLOCATED = auto()
    TO_NEGATIVE_INDEX = auto()  # history, index -> the index from the end, if that item is resident

    # Loop fusion and reductions (see `compiler.passes.loop_fusion` and `compiler.analysis.reductions`)
    IS_LONG_SEQUENCE = auto()  # value -> whether it is indexable, with a uniform length that may be large
    # pending terms, accumulator, term; `AccumulateImmediate` -> accumulator
    ACCUMULATE_TERM = auto()
    FINALIZE_REDUCTION = auto()  # pending terms, accumulator; operator, "min" or "max" -> accumulator
