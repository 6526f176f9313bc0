"""Builds textual LLVM IR from Python expressions. A scalar or literal operand is broadcast to a vector.

No instruction has a fast-math flag, so equal expressions yield equal bits wherever they are emitted.
An element type is a string: `double`, `float`, `i64`, `i32`, `i1`, the name of a structure in `abi`, or
`*` before an element type. A width is a number of lanes, which is 1 for a scalar.
"""

import struct
from collections.abc import Callable, Sequence

from planppl.codegen.abi import STRUCT_FIELDS

type Operand = LlvmValue | float
type BinaryMethod = Callable[[LlvmValue, Operand], LlvmValue]

FLOAT64 = "double"
FLOAT32 = "float"
INT64 = "i64"
INT32 = "i32"
BOOL = "i1"
VOID = "void"
WIDE_MASK = "mask"  # a Boolean stored as 64 equal bits
_FLOAT_TYPES = (FLOAT64, FLOAT32)
_BITCAST_TYPES = frozendict({FLOAT64: INT64, INT64: FLOAT64, FLOAT32: INT32, INT32: FLOAT32})


def format_llvm_type(element_type: str, width: int = 1) -> str:
    """Return the LLVM syntax for `width` lanes of `element_type`."""
    scalar_type = "ptr" if element_type[0] == "*" else INT64 if element_type == WIDE_MASK else element_type
    return scalar_type if width == 1 else f"<{width} x {scalar_type}>"


def _get_alignment(element_type: str) -> int:
    return 4 if element_type in (INT32, FLOAT32) else 8


def _make_binary_method(
    float_mnemonic: str, integer_mnemonic: str, is_reflected: bool = False
) -> BinaryMethod:
    def emit_binary(self: LlvmValue, other: Operand) -> LlvmValue:
        left, right = self.builder.unify_operands(self, other)
        if is_reflected:
            left, right = right, left
        mnemonic = float_mnemonic if left.element_type in _FLOAT_TYPES else integer_mnemonic
        result_type = BOOL if "cmp" in mnemonic else left.element_type
        return left.builder.emit_instruction(f"{mnemonic} {left}, {right.name}", result_type, left.width)

    return emit_binary


def _make_bitwise_method(mnemonic: str) -> BinaryMethod:
    emit_binary = _make_binary_method("", mnemonic)

    def emit_bitwise(self: LlvmValue, other: Operand) -> LlvmValue:
        left, right = self.builder.unify_operands(self, other)
        return emit_binary(left.widen_mask(), right.widen_mask())

    return emit_bitwise


class LlvmValue:
    """Represent an SSA value, whose operators emit instructions.

    A pointer supports `+` and indexing as in C. The attributes of a pointer to a structure are its fields.
    """

    __slots__ = ("builder", "element_type", "name", "width")

    def __init__(self, builder: FunctionBuilder, name: str, element_type: str, width: int = 1) -> None:
        self.builder = builder
        self.name = name
        self.element_type = element_type
        self.width = width

    def __str__(self) -> str:
        return f"{self.llvm_type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("an LlvmValue has no truth value; use `emit_if` or `select`")

    @property
    def llvm_type(self) -> str:
        """Return the type in LLVM syntax."""
        return format_llvm_type(self.element_type, self.width)

    __radd__ = _make_binary_method("fadd", "add")
    __sub__ = _make_binary_method("fsub", "sub")
    __rsub__ = _make_binary_method("fsub", "sub", is_reflected=True)
    __mul__ = __rmul__ = _make_binary_method("fmul", "mul")
    __truediv__ = _make_binary_method("fdiv", "udiv")
    __rtruediv__ = _make_binary_method("fdiv", "udiv", is_reflected=True)
    __and__ = _make_bitwise_method("and")
    __or__ = _make_bitwise_method("or")
    __xor__ = _make_bitwise_method("xor")
    __lshift__ = _make_binary_method("", "shl")
    __rlshift__ = _make_binary_method("", "shl", is_reflected=True)
    __rshift__ = _make_binary_method("", "lshr")
    shift_right_signed = _make_binary_method("", "ashr")
    __lt__ = _make_binary_method("fcmp olt", "icmp slt")
    __le__ = _make_binary_method("fcmp ole", "icmp sle")
    __gt__ = _make_binary_method("fcmp ogt", "icmp sgt")
    __ge__ = _make_binary_method("fcmp oge", "icmp sge")
    eq = _make_binary_method("fcmp oeq", "icmp eq")
    ne = _make_binary_method("fcmp une", "icmp ne")
    is_below_unsigned = _make_binary_method("", "icmp ult")

    def __add__(self, other: Operand) -> LlvmValue:
        if self.element_type[0] != "*":
            return self.__radd__(other)
        offset = other if isinstance(other, LlvmValue) else self.builder.make_constant(other, INT64)
        pointee = self.element_type[1:]
        fields = STRUCT_FIELDS.get(pointee)
        pointee_type = f"[{len(fields)} x i64]" if fields else format_llvm_type(pointee)
        instruction = f"getelementptr {pointee_type}, {self}, {offset}"
        return self.builder.emit_instruction(instruction, self.element_type, offset.width)

    def __neg__(self) -> LlvmValue:
        return self._emit_same_type(f"fneg {self}") if self.element_type == FLOAT64 else 0 - self

    def __invert__(self) -> LlvmValue:
        return self._emit_same_type(f"xor {self}, {self.coerce_operand(-1).name}")

    def __abs__(self) -> LlvmValue:
        return call_intrinsic("fabs", self)

    def _emit_same_type(self, instruction: str) -> LlvmValue:
        return self.builder.emit_instruction(instruction, self.element_type, self.width)

    def _emit_cast(self, mnemonic: str, element_type: str) -> LlvmValue:
        instruction = f"{mnemonic} {self} to {format_llvm_type(element_type, self.width)}"
        return self.builder.emit_instruction(instruction, element_type, self.width)

    def coerce_operand(self, other: Operand) -> LlvmValue:
        """Return `other` broadcast to this value's width. A literal also takes this value's type."""
        return self.builder.unify_operands(self, other)[1]

    def convert_to(self, element_type: str) -> LlvmValue:
        """Return the same number as `element_type`. A float is truncated, and must be in range."""
        if element_type == self.element_type:
            return self
        if self.element_type == WIDE_MASK:
            return (self < 0).convert_to(element_type)
        if element_type == BOOL:
            return self.ne(0)
        if element_type[0] == "*":
            return LlvmValue(self.builder, self.name, element_type)
        if self.element_type == BOOL:
            return select(self, self.builder.make_constant(1, element_type), 0)
        if self.element_type == FLOAT32:
            return self._emit_cast("fpext", FLOAT64).convert_to(element_type)
        if self.element_type == FLOAT64:
            return self._emit_cast("fptosi", element_type)
        return self._emit_cast({FLOAT64: "sitofp", INT64: "zext", INT32: "trunc"}[element_type], element_type)

    def bitcast(self) -> LlvmValue:
        """Return the bits of a float as an integer, or the reverse."""
        return self._emit_cast("bitcast", _BITCAST_TYPES.get(self.element_type, FLOAT64))

    def extract_low_words(self) -> LlvmValue:
        """Return the low 32 bits of each lane of a vector of a multiple of eight 64-bit lanes.

        The lanes 2 and 3 of each eight change places with 4 and 5, which saves a permute on x86.
        """
        instruction = f"bitcast {self} to {format_llvm_type(INT32, 2 * self.width)}"
        words = self.builder.emit_instruction(instruction, INT32, 2 * self.width)
        lanes = [first + lane for first in range(0, self.width, 8) for lane in (0, 1, 4, 5, 2, 3, 6, 7)]
        return words.shuffle_lanes([2 * lane for lane in lanes])

    def widen_mask(self) -> LlvmValue:
        """Return a Boolean vector as a `WIDE_MASK` on a CPU without mask registers, else this value.

        LLVM would otherwise pack and unpack the lanes around each use.
        """
        if self.element_type != BOOL or self.width == 1 or self.builder.module.has_avx512:
            return self
        bits = call_intrinsic("arithmetic.fence", self._emit_cast("sext", INT64).bitcast()).bitcast()
        return LlvmValue(self.builder, bits.name, WIDE_MASK, self.width)

    def as_condition(self) -> LlvmValue:
        """Return this value as a `BOOL`, unless it is a `WIDE_MASK`."""
        return self if self.element_type == WIDE_MASK else self.convert_to(BOOL)

    def broadcast(self, width: int) -> LlvmValue:
        """Return a scalar repeated in `width` lanes. A value that is wide enough is returned unchanged."""
        if width <= self.width:
            return self
        if self.name[0] != "%":
            return LlvmValue(self.builder, f"splat ({self})", self.element_type, width)
        instruction = f"insertelement {format_llvm_type(self.element_type, width)} poison, {self}, i32 0"
        return self.builder.emit_instruction(instruction, self.element_type, width).shuffle_lanes([0] * width)

    def shuffle_lanes(self, lanes: Sequence[int], second: Operand = 0) -> LlvmValue:
        """Return the given `lanes` of the concatenation of this vector and `second`."""
        mask = self.builder.make_constant_vector(lanes, INT32)
        instruction = f"shufflevector {self}, {self.coerce_operand(second)}, {mask}"
        return self.builder.emit_instruction(instruction, self.element_type, len(lanes))

    def extract_lane(self, lane: Operand) -> LlvmValue:
        """Return the scalar in `lane`."""
        if self.width == 1:
            return self
        index = lane if isinstance(lane, LlvmValue) else f"i32 {lane}"
        return self.builder.emit_instruction(f"extractelement {self}, {index}", self.element_type)

    def insert_lane(self, lane: int, value: LlvmValue) -> LlvmValue:
        """Return this vector with `value` in `lane`."""
        return (
            value if self.width == 1 else self._emit_same_type(f"insertelement {self}, {value}, i32 {lane}")
        )

    def reduce_lanes(self, combine: Callable[[LlvmValue, LlvmValue], LlvmValue]) -> LlvmValue:
        """Return the reduction of the lanes by `combine`. It halves the vector, in one order on every CPU."""
        value = self
        while (half := value.width // 2) > 1:
            value = combine(value.shuffle_lanes(range(half)), value.shuffle_lanes(range(half, 2 * half)))
        return combine(value.extract_lane(0), value.extract_lane(1)) if half else value

    def reduce_any(self) -> LlvmValue:
        """Return whether any lane is true."""
        if self.width == 1:
            return self
        if self.element_type == WIDE_MASK and (half := self.width // 2) >= 4:
            return (self.shuffle_lanes(range(half)) | self.shuffle_lanes(range(half, 2 * half))).reduce_any()
        return self.builder.emit_call(f"llvm.vector.reduce.or.v{self.width}i1", BOOL, self.convert_to(BOOL))

    def load(self, width: int = 1) -> LlvmValue:
        """Return `width` consecutive elements from this address."""
        pointee = self.element_type[1:]
        instruction = f"load {format_llvm_type(pointee, width)}, {self}, align {_get_alignment(pointee)}"
        return self.builder.emit_instruction(instruction, pointee, width)

    def store(self, value: Operand) -> None:
        """Store `value` at this address."""
        pointee = self.element_type[1:]
        if isinstance(value, LlvmValue):
            value = value.convert_to(pointee)
        else:
            value = self.builder.make_constant(value, pointee)
        self.builder.body_lines.append(f"store {value}, {self}, align {_get_alignment(pointee)}")

    def __getitem__(self, index: Operand) -> LlvmValue:
        return (self + index).load()

    def __setitem__(self, index: Operand, value: Operand) -> None:
        (self + index).store(value)

    def get_field_pointer(self, name: str) -> LlvmValue:
        """Return the address of the field `name` of the structure at this address."""
        field = STRUCT_FIELDS.get(self.element_type[1:], {}).get(name)
        if field is None:
            raise AttributeError(f"an LlvmValue of type {self.element_type!r} has no field {name!r}")
        return self.convert_to("*" + field.element_type) + field.word_offset

    def __getattr__(self, name: str) -> LlvmValue:
        return self.get_field_pointer(name).load()

    def __setattr__(self, name: str, value: Operand) -> None:
        if name in LlvmValue.__slots__:
            object.__setattr__(self, name, value)
        else:
            self.get_field_pointer(name).store(value)

    def load_acquire(self) -> LlvmValue:
        """Load the integer at this address atomically, with acquire ordering."""
        return self.builder.emit_instruction(f"load atomic i64, {self} acquire, align 8", INT64)

    def store_release(self, value: LlvmValue) -> None:
        """Store the integer `value` at this address atomically, with release ordering."""
        self.builder.body_lines.append(f"store atomic {value}, {self} release, align 8")

    def fetch_add(self, increment: LlvmValue) -> LlvmValue:
        """Add `increment` to the integer at this address atomically, and return its previous value."""
        return self.builder.emit_instruction(f"atomicrmw add {self}, {increment} acq_rel", INT64)


class StackVariable:
    """Represent a mutable variable of the type of `initial_value`. LLVM promotes it to a register."""

    def __init__(self, initial_value: LlvmValue) -> None:
        self._builder = initial_value.builder
        self._prototype = initial_value.widen_mask()
        self._address = self._builder.emit_alloca(self._prototype.llvm_type)
        self.value = initial_value

    @property
    def value(self) -> LlvmValue:
        """Load the variable. Assigning to this property stores to it."""
        prototype = self._prototype
        instruction = f"load {prototype.llvm_type}, ptr {self._address}"
        return self._builder.emit_instruction(instruction, prototype.element_type, prototype.width)

    @value.setter
    def value(self, new_value: Operand) -> None:
        stored = self._prototype.coerce_operand(new_value).widen_mask()
        self._builder.body_lines.append(f"store {stored}, ptr {self._address}")


class ModuleBuilder:
    """Accumulate the functions of one LLVM module. `str` returns its IR."""

    def __init__(self, has_avx512: bool) -> None:
        self.has_avx512 = has_avx512
        self.functions: dict[str, FunctionBuilder] = {}
        self.declarations: dict[str, str] = {}

    def define_function(self, name: str, *parameter_types: str) -> FunctionBuilder:
        """Start an exported function `name`, with scalar parameters of `parameter_types`."""
        return FunctionBuilder(self, name, [(element_type, 1) for element_type in parameter_types])

    def __str__(self) -> str:
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" "no-builtins" }'
        return "\n".join([*self.declarations.values(), *map(str, self.functions.values()), attributes])


class FunctionBuilder:
    """Accumulate the body of one function of `module`. Each parameter is an (element type, width) pair."""

    def __init__(
        self,
        module: ModuleBuilder,
        name: str,
        parameter_types: Sequence[tuple[str, int]],
        linkage: str = "",
        inline_attribute: str = "",
    ) -> None:
        self.module = module
        self.name = name
        self.linkage = linkage
        self.inline_attribute = inline_attribute
        self.parameters = [LlvmValue(self, f"%p{i}", *pair) for i, pair in enumerate(parameter_types)]
        self.return_type = (VOID, 1)
        self.allocas: list[str] = []
        self.body_lines: list[str] = []
        self.name_count = 0
        self.current_label = "entry"
        module.functions[name] = self

    def __str__(self) -> str:
        parameters = ", ".join(map(str, self.parameters))
        signature = f"{format_llvm_type(*self.return_type)} @{self.name}({parameters})"
        header = f"define {self.linkage} {signature} {self.inline_attribute} #0 {{"
        terminator = "ret void" if self.return_type[0] == VOID else "unreachable"
        return "\n".join([header, "entry:", *self.allocas, *self.body_lines, terminator, "}"])

    def generate_name(self) -> str:
        """Return an unused name for a value or a label."""
        self.name_count += 1
        return f"n{self.name_count}"

    def emit_instruction(self, instruction: str, element_type: str, width: int = 1) -> LlvmValue:
        """Append the text `instruction`, and return its result of `width` lanes of `element_type`."""
        name = "%" + self.generate_name()
        self.body_lines.append(f"{name} = {instruction}")
        return LlvmValue(self, name, element_type, width)

    def emit_alloca(self, llvm_type: str) -> str:
        """Allocate an `llvm_type` in the entry block, aligned to a cache line, and return its name."""
        name = "%" + self.generate_name()
        self.allocas.append(f"{name} = alloca {llvm_type}, align 64")
        return name

    def allocate_array(self, element_type: str, count: int) -> LlvmValue:
        """Return a pointer to `count` uninitialized elements of `element_type` on the stack."""
        name = self.emit_alloca(f"[{count} x {format_llvm_type(element_type)}]")
        return LlvmValue(self, name, "*" + element_type)

    def allocate_variable(self, initial_value: float, element_type: str, width: int = 1) -> StackVariable:
        """Return a variable with the literal `initial_value` in each of its `width` lanes."""
        return StackVariable(self.make_constant(initial_value, element_type, width))

    def make_constant(self, value: float, element_type: str, width: int = 1) -> LlvmValue:
        """Return `value` in each of `width` lanes. An integer wraps to 64 bits, and a pointer is null."""
        if element_type in _FLOAT_TYPES:
            if element_type == FLOAT32:  # LLVM writes it as the equal double
                (value,) = struct.unpack("f", struct.pack("f", value))
            text = "0x" + struct.pack(">d", value).hex()
        elif element_type == BOOL:
            text = "true" if value else "false"
        else:
            text = "null" if element_type[0] == "*" else str((int(value) + 2**63) % 2**64 - 2**63)
        return LlvmValue(self, text, element_type).broadcast(width)

    def make_constant_vector(self, values: Sequence[float], element_type: str) -> LlvmValue:
        """Return a vector with one of `values` in each lane."""
        lanes = ", ".join(str(self.make_constant(value, element_type)) for value in values)
        return LlvmValue(self, f"<{lanes}>", element_type, len(values))

    def unify_operands(self, *operands: Operand) -> list[LlvmValue]:
        """Return `operands` at their largest width. Literals take the type of the first value, or float."""
        values = [operand for operand in operands if isinstance(operand, LlvmValue)]
        element_type = values[0].element_type if values else FLOAT64
        width = max((value.width for value in values), default=1)
        return [
            operand.broadcast(width)
            if isinstance(operand, LlvmValue)
            else self.make_constant(operand, element_type, width)
            for operand in operands
        ]

    def emit_call(
        self, function: str | LlvmValue, return_type: str, *arguments: LlvmValue, width: int = 1
    ) -> LlvmValue:
        """Call `function`, a name or a pointer, and return its result of `width` lanes of `return_type`.

        An undefined name is declared as external. One that returns a float is taken to be pure, as in libm.
        """
        result_type = format_llvm_type(return_type, width)
        if isinstance(function, str) and function not in self.module.functions:
            argument_types = ", ".join(argument.llvm_type for argument in arguments)
            is_libm = return_type == FLOAT64 and "." not in function
            attributes = "nounwind willreturn memory(none)" if is_libm else ""
            declaration = f"declare {result_type} @{function}({argument_types}) {attributes}"
            self.module.declarations[function] = declaration
        callee = "@" + function if isinstance(function, str) else function.name
        instruction = f"call {result_type} {callee}({', '.join(map(str, arguments))})"
        if return_type != VOID:
            return self.emit_instruction(instruction, return_type, width)
        self.body_lines.append(instruction)
        return LlvmValue(self, "", VOID)

    def emit_return(self, value: LlvmValue | None = None) -> None:
        """Return `value` from the function, which sets its return type, and start an unreachable block."""
        if value is not None:
            self.return_type = (value.element_type, value.width)
        self.body_lines.append("ret void" if value is None else f"ret {value}")
        self.emit_label(self.generate_name())

    def emit_label(self, label: str) -> None:
        """Start the block `label`. The previous block must have a terminator."""
        self.body_lines.append(label + ":")
        self.current_label = label

    def emit_jump(self, label: str) -> None:
        """Jump to `label`, and start an unreachable block."""
        self.body_lines.append(f"br label %{label}")
        self.emit_label(self.generate_name())

    def start_block(self, label: str) -> str:
        """Fall through to a new block `label`, and return `label`."""
        self.body_lines.append(f"br label %{label}")
        self.emit_label(label)
        return label

    def branch_unless(self, condition: LlvmValue, label: str, is_unlikely: bool = False) -> None:
        """Jump to `label` if `condition` is false. `is_unlikely` hints that `condition` is seldom true."""
        next_label = self.generate_name()
        hint = ', !prof !{!"branch_weights", i32 1, i32 1000}' if is_unlikely else ""
        self.body_lines.append(f"br {condition.convert_to(BOOL)}, label %{next_label}, label %{label}{hint}")
        self.emit_label(next_label)


def select(condition: LlvmValue, if_true: Operand, if_false: Operand) -> LlvmValue:
    """Return `if_true` in the lanes where `condition` holds, else `if_false`."""
    builder = condition.builder
    if_true, if_false = (arm.broadcast(condition.width) for arm in builder.unify_operands(if_true, if_false))
    instruction = f"select {condition.convert_to(BOOL)}, {if_true}, {if_false}"
    return builder.emit_instruction(instruction, if_true.element_type, if_true.width)


def minimum(a: LlvmValue, b: Operand) -> LlvmValue:
    """Return the smaller of `a` and `b`, or `b` if either is NaN."""
    return select(a < b, a, b)


def maximum(a: LlvmValue, b: Operand) -> LlvmValue:
    """Return the larger of `a` and `b`, or `b` if either is NaN."""
    return select(a > b, a, b)


def call_intrinsic(name: str, first: LlvmValue, *remaining: Operand) -> LlvmValue:
    """Call the intrinsic `llvm.<name>`, whose operands and result all have the type of `first`."""
    arguments = first.builder.unify_operands(first, *remaining)
    element_type, width = first.element_type, arguments[0].width
    suffix = (f"v{width}" if width > 1 else "") + {FLOAT64: "f64", FLOAT32: "f32"}.get(
        element_type, element_type
    )
    return first.builder.emit_call(f"llvm.{name}.{suffix}", element_type, *arguments, width=width)


def fma(a: LlvmValue, b: Operand, c: Operand) -> LlvmValue:
    """Return `a * b + c`, with one rounding on a CPU that has fused multiply-add."""
    return call_intrinsic("fmuladd", a, b, c)
