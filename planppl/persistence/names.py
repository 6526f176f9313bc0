"""The tables that map internal names to the names in a saved state.

A key is an internal name, and follows any change to the code. A value is in users' files, and never changes.
Names that users write (built-in functions, variables, engines, methods and plans) are stored as they are.
"""

from collections.abc import Mapping

from planppl.bytecode.constants import Builtin
from planppl.bytecode.opcodes import Opcode as BytecodeOpcode
from planppl.distributions import truncated
from planppl.inference.smc.population import SubpopulationStatus
from planppl.ir.operations import Opcode
from planppl.persistence.json_values import UnsavableValueError, make_type_error
from planppl.symbolic.expressions import ExpressionOpcode, SymbolicOpcode
from planppl.symbolic.psdd_nodes import PSDD_FAMILY
from planppl.tracer.core.values import (
    SUMMARY_LIST,
    UNKNOWN_WIDTH,
    Compound,
    Distribution,
    Function,
    MaybeAssigned,
    RowLayout,
    SliceValue,
    StringChoice,
    View,
)
from planppl.tracer.core.views import (
    BitsView,
    CellsView,
    EnumerateView,
    FixedView,
    RangeView,
    SliceView,
    StreamView,
    TableView,
    ZipView,
)


class NameTable[Key]:
    """A bijection between internal keys and their names in a saved state."""

    def __init__(self, description: str, saved_names: Mapping[Key, str]) -> None:
        """`description` says what a name denotes, for error messages. `saved_names` is the mapping."""
        self.description, self.saved_names = description, saved_names
        self._keys = {name: key for key, name in saved_names.items()}

    def encode_name(self, key: Key) -> str:
        """Return the saved name of `key`. Raise `UnsavableValueError` if it has none."""
        if key not in self.saved_names:
            raise UnsavableValueError(f"{key!r} is not {self.description} that a saved state can hold")
        return self.saved_names[key]

    def decode_name(self, name: object) -> Key:
        """Return the key whose saved name is `name`. Raise `DamagedStateError` if there is none."""
        if not isinstance(name, str) or name not in self._keys:
            raise make_type_error(name, self.description)
        return self._keys[name]


BYTECODE_OPCODES = NameTable[BytecodeOpcode](
    "a bytecode opcode",
    {
        BytecodeOpcode.MOVE: "move",
        BytecodeOpcode.REFINE_BOOLEAN: "known",
        BytecodeOpcode.JOIN: "join",
        BytecodeOpcode.UNARY_OP: "unary",
        BytecodeOpcode.BINARY_OP: "binary",
        BytecodeOpcode.CONCATENATE_OR_EXTEND: "lengthen",
        BytecodeOpcode.INPLACE_OP: "update",
        BytecodeOpcode.COMPARE: "compare",
        BytecodeOpcode.BUILD_TUPLE: "tuple",
        BytecodeOpcode.BUILD_LIST: "list",
        BytecodeOpcode.BUILD_DICT: "dict",
        BytecodeOpcode.BUILD_SLICE: "bounds",
        BytecodeOpcode.LOAD_SUBSCRIPT: "index",
        BytecodeOpcode.LOAD_ATTRIBUTE: "attribute",
        BytecodeOpcode.STORE_SUBSCRIPT: "store",
        BytecodeOpcode.IS_ALLOCATION_DEFERRED: "is_lazy",
        BytecodeOpcode.GROW_LIST: "grow",
        BytecodeOpcode.ENSURE_INDEX_ALLOCATED: "reach",
        BytecodeOpcode.TO_NEGATIVE_INDEX: "from_end",
        BytecodeOpcode.IS_LONG_SEQUENCE: "is_long",
        BytecodeOpcode.ACCUMULATE_TERM: "accumulate",
        BytecodeOpcode.FINALIZE_REDUCTION: "catch_up",
        BytecodeOpcode.CALL_METHOD: "method",
        BytecodeOpcode.MAKE_FUNCTION: "function",
        BytecodeOpcode.ASSERT: "assert",
        BytecodeOpcode.REJECT_FLOAT: "float_as_whole",
        BytecodeOpcode.LOAD_GLOBAL: "global",
        BytecodeOpcode.STORE_GLOBAL: "define",
        BytecodeOpcode.UNPACK: "unpack",
        BytecodeOpcode.JUMP: "jump",
        BytecodeOpcode.BRANCH: "branch",
        BytecodeOpcode.GET_ITERABLE: "iterate",
        BytecodeOpcode.ENTER_LOOP: "enter",
        BytecodeOpcode.HAS_NEXT: "more",
        BytecodeOpcode.GET_ITEM: "next",
        BytecodeOpcode.BACK_EDGE: "back",
        BytecodeOpcode.CALL: "call",
        BytecodeOpcode.RETURN: "exit",
        BytecodeOpcode.YIELD: "yield",
        BytecodeOpcode.END_DEFINITIONS: "loaded",
        BytecodeOpcode.CALL_MODEL: "launch",
        BytecodeOpcode.FINISH: "finish",
    },
)

# The operations of symbolic expressions.
EXPRESSION_OPCODES = NameTable[ExpressionOpcode](
    "an expression opcode",
    {
        Opcode.ADD: "add",
        Opcode.SUB: "sub",
        Opcode.MUL: "mul",
        Opcode.DIV: "div",
        Opcode.MOD: "mod",
        Opcode.POW: "pow",
        Opcode.NEG: "neg",
        Opcode.ABS: "abs",
        Opcode.MIN: "min",
        Opcode.MAX: "max",
        Opcode.FLOOR: "floor",
        Opcode.SQRT: "sqrt",
        Opcode.EXP: "exp",
        Opcode.LOG: "log",
        Opcode.LOG1P: "log1p",
        Opcode.LGAMMA: "lgamma",
        Opcode.SIN: "sin",
        Opcode.COS: "cos",
        Opcode.TAN: "tan",
        Opcode.TANH: "tanh",
        Opcode.ATAN2: "atan2",
        Opcode.LT: "lt",
        Opcode.LE: "le",
        Opcode.EQ: "eq",
        Opcode.AND: "and",
        Opcode.OR: "or",
        Opcode.NOT: "not",
        Opcode.SELECT: "select",
        SymbolicOpcode.TRUTH: "truth",
        SymbolicOpcode.ITEM: "item",
        Opcode.BIT: "bit",
        SymbolicOpcode.WRAP_ANGLE: "wrap_angle",
    },
)

# The families of graph nodes and of distribution values.
_BASE_FAMILY_NAMES = NameTable[str](
    "a distribution family",
    {
        "Gaussian": "Gaussian",
        "StudentT": "StudentT",
        "Cauchy": "Cauchy",
        "Laplace": "Laplace",
        "Uniform": "Uniform",
        "Gamma": "Gamma",
        "Exponential": "Exponential",
        "InvGamma": "InvGamma",
        "LogNormal": "LogNormal",
        "Lomax": "Lomax",
        "Beta": "Beta",
        "Dirichlet": "Dirichlet",
        "Poisson": "Poisson",
        "Binomial": "Binomial",
        "NegativeBinomial": "NegativeBinomial",
        "BetaBinomial": "BetaBinomial",
        "BetaNegativeBinomial": "BetaNegativeBinomial",
        "Bernoulli": "Bernoulli",
        "Categorical": "Categorical",
        "LogCategorical": "LogCategorical",
        "RandInt": "RandInt",
        "MvGaussian": "MvGaussian",
        "Delta": "Delta",
        "either": "either",
        "FinitePosterior": "FinitePosterior",
        "EmpiricalPosterior": "EmpiricalPosterior",
        "Potential": "Potential",
        "Bit": "Bit",
        "Psdd": "Psdd",
        "PsddDrawn": "PsddDrawn",
        "HalfNormal": "HalfNormal",
        "HalfCauchy": "HalfCauchy",
        "Weibull": "Weibull",
        "LogitBernoulli": "LogitBernoulli",
        "LogitBinomial": "LogitBinomial",
        "MeanNegativeBinomial": "MeanNegativeBinomial",
        "VonMises": "VonMises",
        "WrappedGaussian": "WrappedGaussian",
        "Multinomial": "Multinomial",
        "DirichletMultinomial": "DirichletMultinomial",
        "LKJ": "LKJ",
        "TapedItem": "TapedItem",
    },
)

# A truncated family has the name of its base, and then the suffix for its bounds.
_TRUNCATION_SUFFIXES = frozendict({(True, True): "Between", (True, False): "Above", (False, True): "Below"})
FAMILY_NAMES = NameTable[str](
    _BASE_FAMILY_NAMES.description,
    {
        **_BASE_FAMILY_NAMES.saved_names,
        **{
            family.name: _BASE_FAMILY_NAMES.encode_name(family.base.name)
            + _TRUNCATION_SUFFIXES[family.has_low, family.has_high]
            for family in truncated.FAMILIES
        },
    },
)

RECORD_CLASSES = NameTable[type[Compound]](
    "a record class",
    {
        SliceValue: "Bounds",
        Builtin: "Builtin",
        Distribution: "Distribution",
        RowLayout: "Form",
        Function: "Function",
        MaybeAssigned: "Partial",
        StringChoice: "StringChoice",
        View: "View",
    },
)

VIEW_CLASSES = NameTable[type[View]](
    "a view tag",
    {
        RangeView: "range",
        SliceView: "slice",
        ZipView: "zip",
        EnumerateView: "enumerate",
        FixedView: "fixed",
        TableView: "table",
        StreamView: "stream",
        CellsView: "cells",
        BitsView: "bits",
    },
)

VIEW_TAGS = NameTable[str](
    "a view tag",
    {
        "range": "range",
        "slice": "slice",
        "zip": "zip",
        "enumerate": "enumerate",
        "fixed": "fixed",
        "table": "table",
        "stream": "stream",
        "cells": "cells",
        "bits": "bits",
    },
)

LIST_SUMMARY_KINDS = NameTable[str]("a list kind", {UNKNOWN_WIDTH: "wide", SUMMARY_LIST: "many"})

SUBPOPULATION_STATUSES = NameTable[SubpopulationStatus](
    "a status", {"waiting": "waiting", "finished": "finished"}
)

# The stems of the variables that loop fusion introduces.
FUSION_VARIABLES = NameTable[str](
    "a loop-fusion variable",
    {
        "TURNS": "TURNS",
        "COUNT": "COUNT",
        "MADE": "MADE",
        "DUE": "DUE",
        "ROW": "ROW",
        "_": "_",
    },
)

# The prefixes that loop fusion gives to the loop variables of the producer and of the consumer.
FUSION_ROLES = NameTable[str]("a loop-fusion role", {"made": "made", "read": "read"})


def encode_node_kind(family: str, psdd_json: str) -> str:
    """Return the saved name of `family`, followed by `psdd_json`, which is empty except for a PSDD."""
    return FAMILY_NAMES.encode_name(family) + psdd_json


def decode_node_kind(value: object) -> tuple[str, str]:
    """Return the family and the PSDD's JSON that `encode_node_kind` combined into `value`."""
    prefix = FAMILY_NAMES.encode_name(PSDD_FAMILY)
    if isinstance(value, str) and value.startswith(prefix + "{"):
        return PSDD_FAMILY, value.removeprefix(prefix)
    return FAMILY_NAMES.decode_name(value), ""
