"""The labels that identify functions, instructions, registers, spans and sites in a saved state.

A label has a function, the preorder index of an AST node in its module, and a role. So neither comments and
formatting nor the order in which lowering emits instructions can change it.

    0.model                  a function; a later definition of the same name has one more prime
    17 more                  an instruction: its node and its opcode. `17 more 1/2` is the first of two such
    17 sequence, 21 call     a temporary: its role in a loop, or else the instruction that first writes it
    TURNS #9'                a variable of the loop fusion whose producer iterates over node 9
"""

import ast
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

from planppl.bytecode.instructions import MAIN_FUNCTION_KEY, BytecodeFunction, Instruction, Loop
from planppl.bytecode.program import BytecodeProgram
from planppl.compiler.analysis.list_access import PRIVATE_NAME_SUFFIX
from planppl.compiler.analysis.liveness import get_written_registers
from planppl.diagnostics import NO_SPAN, Span
from planppl.frontend import SourceModule, get_node_span
from planppl.persistence.names import BYTECODE_OPCODES, FUSION_ROLES, FUSION_VARIABLES

type SpanLabel = tuple[str, str]  # the labels of a function, and of an instruction or a loop in it

TOP_LEVEL_LABEL = "<main>"
_FUSION_REGISTER_NAME = re.compile(rf"(.+) (\d+):(\d+){PRIVATE_NAME_SUFFIX}")  # as the compiler writes it


class UnknownLabelError(Exception):
    """The compiled program lacks a function, a site, an instruction or a register of the saved state."""


def find_label(labels: Sequence[str], label: str) -> int:
    """Return the index of `label` in `labels`. Raise `UnknownLabelError` if it is absent."""
    if label not in labels:
        raise UnknownLabelError
    return labels.index(label)


def append_primes(labels: Iterable[str]) -> list[str]:
    """Return `labels`, with one more prime at each repetition of a label."""
    occurrences, distinct_labels = Counter[str](), []
    for label in labels:
        distinct_labels.append(label + "'" * occurrences[label])
        occurrences[label] += 1
    return distinct_labels


def append_ordinals(labels: Sequence[str]) -> list[str]:
    """Return `labels`, with " 1/2" after the first of two equal ones, and so on."""
    totals, ordinals, distinct_labels = Counter(labels), Counter[str](), []
    for label in labels:
        ordinals[label] += 1
        distinct_labels.append(f"{label} {ordinals[label]}/{totals[label]}")
    return distinct_labels


def encode_register_name(name: str, encode_position: Callable[[int, int], str]) -> str:
    """Return the saved form of the register `name`. Only those that loop fusion creates are translated.

    `encode_position` takes the line and the column offset of the producer's iterable.
    """
    if not (parsed := _FUSION_REGISTER_NAME.fullmatch(name)):
        return name
    stem, line, column = parsed.groups()
    if measured := re.fullmatch(r"len\((.+)\)", stem):
        saved_stem = f"len({encode_register_name(measured[1], encode_position)})"
    elif " " in stem:
        role, _, variable_name = stem.partition(" ")
        saved_stem = (
            f"{FUSION_ROLES.encode_name(role)} {encode_register_name(variable_name, encode_position)}"
        )
    else:
        saved_stem = FUSION_VARIABLES.encode_name(stem)
    return f"{saved_stem} {encode_position(int(line), int(column))}'"


def _iterate_preorder(tree: ast.AST) -> Iterator[ast.stmt | ast.expr]:
    """Yield the statements and expressions of `tree` in preorder, without its docstrings."""
    pending = [tree]
    while pending:
        node = pending.pop()
        if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            if isinstance(node, ast.stmt | ast.expr):
                yield node
            pending += reversed(list(ast.iter_child_nodes(node)))


class _NodeIndices:
    """The preorder indices of the nodes of `module`, by their positions, which are all that bytecode has."""

    def __init__(self, module: SourceModule) -> None:
        self.by_span: dict[Span, int] = {}  # of the innermost node
        self.by_start: dict[tuple[int, int], int] = {}  # of the outermost node at a line and a column offset
        for index, node in enumerate(_iterate_preorder(module.tree)):
            # Only parentheses would tell an expression statement from its value, which is the next node.
            self.by_span[get_node_span(module.source, node)] = index + isinstance(node, ast.Expr)
            self.by_start.setdefault((node.lineno, node.col_offset), index)


class FunctionLabels:
    """The labels of the instructions, the loops and the registers of one function, by index."""

    def __init__(self, function: BytecodeFunction, program_labels: ProgramLabels) -> None:
        self.function = function
        self._program_labels = program_labels

    def _label_by_node(self, span_indices_and_roles: Iterable[tuple[int, str]]) -> list[str]:
        get_node_label = self._program_labels.get_node_label
        labels = [f"{get_node_label(span_index)} {role}" for span_index, role in span_indices_and_roles]
        return [label.removesuffix(" 1/1") for label in append_ordinals(labels)]

    @cached_property
    def instruction_labels(self) -> list[str]:
        return self._label_by_node(
            (instruction.span_index, BYTECODE_OPCODES.encode_name(instruction.opcode))
            for instruction in self.function.instructions
        )

    def _label_loops(self, role: str) -> list[str]:
        return self._label_by_node((loop.span_index, role) for loop in self.function.loops)

    @cached_property
    def labels_by_span_index(self) -> dict[int, str]:
        owners: list[Instruction | Loop] = [*self.function.instructions, *self.function.loops]
        labels = [*self.instruction_labels, *self._label_loops("loop")]
        return {owner.span_index: label for owner, label in zip(owners, labels, strict=True)}

    @cached_property
    def register_labels(self) -> list[str]:
        """Variables that share a name, as those of two comprehensions do, also have their first writer."""
        function = self.function
        roles: dict[int | None, str] = {}
        for instruction, label in zip(function.instructions, self.instruction_labels, strict=True):
            for register in get_written_registers(instruction):
                roles.setdefault(register, label)
        roles |= zip(
            (loop.sequence_register for loop in function.loops), self._label_loops("sequence"), strict=True
        )
        roles |= zip(
            (loop.index_register for loop in function.loops), self._label_loops("position"), strict=True
        )
        first_registers: dict[str, int] = {}
        labels = []
        for register, name in enumerate(function.register_names):
            label = encode_register_name(name, self._encode_position)
            is_first = name and first_registers.setdefault(name, register) == register
            labels.append(label if is_first else f"{label} {roles.get(register, '')}".strip())
        return append_primes(labels)

    def _encode_position(self, line: int, column: int) -> str:
        span_index = self.function.instructions[-1].span_index
        return f"#{self._program_labels.get_node_indices(span_index).by_start[line, column]}"


class ProgramLabels:
    """Translates between the indices and keys of `program` and their labels."""

    def __init__(self, program: BytecodeProgram) -> None:
        self.program = program
        self._indices_by_source = {module.source: _NodeIndices(module) for module in program.program.modules}
        self._function_labels: dict[str, FunctionLabels] = {}
        keys = sorted(filter(_has_position, program.functions), key=_parse_position)
        labels = append_primes(key.partition(":")[0] for key in keys)
        self._labels_by_key = {MAIN_FUNCTION_KEY: TOP_LEVEL_LABEL} | dict(zip(keys, labels, strict=True))
        self._keys_by_label = {label: key for key, label in self._labels_by_key.items()}

    def get_node_indices(self, span_index: int) -> _NodeIndices:
        """Return the indices of the module that contains the span `span_index`."""
        return self._indices_by_source[self.program.spans[span_index].source]

    def get_node_label(self, span_index: int) -> str:
        """Return the index of the node with the span `span_index`, or "-" as for the prelude's code."""
        if span_index == NO_SPAN:
            return "-"
        return str(self.get_node_indices(span_index).by_span.get(self.program.spans[span_index], "-"))

    def encode_function_key(self, key: str) -> str:
        """Return the label of the function `key`. That of a prelude function is its name."""
        return self._labels_by_key.get(key, key)

    def decode_function_key(self, label: str) -> str:
        """Return the key of the function `label`."""
        return self._keys_by_label.get(label, label)

    def get_function_labels(self, key: str) -> FunctionLabels:
        """Return the labels within the function `key`. Raise `UnknownLabelError` if there is none."""
        if key not in self._function_labels:
            try:
                self._function_labels[key] = FunctionLabels(self.program.get_function(key), self)
            except KeyError:
                raise UnknownLabelError from None
        return self._function_labels[key]

    @cached_property
    def site_labels(self) -> list[str]:
        """The label of each `sample` site: its function, its variable and its node."""
        labels = []
        for site in self.program.sites:
            source, line, column, _, _ = site.span
            node_index = self._indices_by_source[source].by_start.get((line, column - 1))
            labels.append(f"{site.function_name}.{site.name} {node_index}")
        return append_primes(labels)

    @cached_property
    def span_labels(self) -> dict[int, SpanLabel]:
        """The label of each span, by index."""
        return {
            span_index: (function_label, label)
            for key, function_label in self._labels_by_key.items()
            for span_index, label in self.get_function_labels(key).labels_by_span_index.items()
            if span_index != NO_SPAN
        }

    @cached_property
    def span_indices(self) -> dict[SpanLabel, int]:
        """The inverse of `span_labels`."""
        return {label: span_index for span_index, label in self.span_labels.items()}


def _has_position(key: str) -> bool:
    """Return whether the function `key` is `<module prefix><name>:<line>`, with any further numbers."""
    return ":" in key


def _parse_position(key: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", key.partition(":")[2])]
