"""Converts the content of a saved state from format version 1 to version 2.

Version 1 identifies instructions and temporaries by opcode and ordinal, and spans and sites by the order in
which lowering emitted them. So for the programs that it could hold, lowering must keep the number and the
order of the instructions with `_OPCODE_NAMES`. It may add instructions with other opcodes anywhere.

Function keys and the names of loop-fusion registers contain source positions. Comments and formatting change
those positions but not their order, so they are matched by order.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

from planppl.persistence.json_values import (
    decode_items,
    decode_list,
    decode_object,
    decode_string,
    require_valid,
)
from planppl.persistence.labels import (
    FunctionLabels,
    ProgramLabels,
    UnknownLabelError,
    append_ordinals,
    append_primes,
    encode_register_name,
    find_label,
)
from planppl.persistence.names import BYTECODE_OPCODES

type SourcePosition = tuple[int, int]  # a line and a column

_OPCODE_NAMES = frozenset(
    [
        "move",
        "known",
        "join",
        "unary",
        "binary",
        "lengthen",
        "update",
        "compare",
        "tuple",
        "list",
        "dict",
        "bounds",
        "index",
        "attribute",
        "store",
        "is_lazy",
        "grow",
        "reach",
        "from_end",
        "is_long",
        "accumulate",
        "catch_up",
        "method",
        "function",
        "assert",
        "float_as_whole",
        "global",
        "define",
        "unpack",
        "jump",
        "branch",
        "iterate",
        "enter",
        "more",
        "next",
        "back",
        "call",
        "exit",
        "yield",
        "loaded",
        "launch",
        "finish",
    ]
)
_LABEL_POSITION = re.compile(r" (\d{1,9}):(\d{1,9})'")


def migrate_content(content: Mapping[str, object], labels: ProgramLabels) -> Mapping[str, object]:
    """Return the version 1 `content` as version 2, for the program of `labels`.

    Raise `DamagedStateError` if it is malformed, and `UnknownLabelError` if it is of different bytecode.
    """
    options = decode_object(content["options"])
    size = 1 if options["method"] == "enumerate" else options["particles"]
    filters = {
        group: _migrate_filter(value, labels) | {"size": size}
        for group, value in decode_object(content["filters"]).items()
    }
    sites = zip(labels.site_labels, labels.program.sites, strict=True)
    site_labels = [label for label, site in sites if not site.is_observation]  # version 1 has no others
    tables = {"sites": site_labels, "spans": _list_span_labels(labels)}
    plan_fields: dict[str, object] = {"automatic_sites": [], "enumerated_sites": [], "stratified": False}
    cells = {**decode_object(content["cells"]), "details": None, "observed": []}
    data_fields: dict[str, object] = {"cells": cells, "index_option": None, "day_formats": {}}
    return decode_object({**content, **plan_fields, **data_fields, "labels": tables, "filters": filters})


def _list_span_labels(labels: ProgramLabels) -> list[list[str]]:
    """Return the label of each span, in the order of the span indices of version 1."""
    return [
        [function_label, label]
        for _, (function_label, label) in sorted(labels.span_labels.items())
        if (role := label.split()[1]) == "loop" or role in _OPCODE_NAMES
    ]


def _migrate_filter(value: object, labels: ProgramLabels) -> dict[str, object]:
    fields, program = decode_object(value), labels.program
    saved_keys = decode_items(fields["codes"], decode_string)
    keys = [key for key in program.functions if ":" in key]
    site_names = [f"{site.function_name}.{site.name}" for site in program.sites if not site.is_observation]
    if fields["sites"] != site_names or len(keys) != len(saved_keys):
        raise UnknownLabelError
    function_labels = dict(zip(saved_keys, map(labels.encode_function_key, keys), strict=True))

    subpopulations = []
    for member in map(decode_object, decode_list(fields["cohorts"])):
        shape = decode_object(member["shape"])
        frames = [_migrate_frame(frame, function_labels, labels) for frame in decode_list(shape["frames"])]
        subpopulations.append({**member, "shape": {"answers": [], **shape, "frames": frames}})
    # Version 1 has no record of anonymous variables, which `restore_filter` then derives from the particles.
    migrated = {
        **fields,
        "cohorts": subpopulations,
        "records_anonymous": False,
        "alarms": None,
        "yield_count": 0,
        "index": None,
        "surprise": 0.0,
        "lowest_ess": None,
    }
    return {name: _relabel_functions(field, function_labels) for name, field in migrated.items()}


def _relabel_functions(value: object, function_labels: Mapping[str, str]) -> object:
    """Return the JSON `value` with the key of each function value replaced by its label."""
    match value:
        case ["record", "Function", str(key), *defaults]:
            relabelled = [_relabel_functions(default, function_labels) for default in defaults]
            return ["record", "Function", function_labels.get(key, key), *relabelled]
        case list():
            return [_relabel_functions(item, function_labels) for item in value]
        case dict():
            return {name: _relabel_functions(item, function_labels) for name, item in value.items()}
    return value


def _migrate_frame(value: object, function_labels: Mapping[str, str], labels: ProgramLabels) -> list[object]:
    saved_key, folded_frame_count, saved_paths = decode_list(value, 3)
    function_label = function_labels.get(decode_string(saved_key), decode_string(saved_key))
    new_labels = labels.get_function_labels(labels.decode_function_key(function_label))
    old_labels = _Version1Labels(new_labels)
    paths = []
    for path in decode_list(saved_paths):
        instruction_label, mask, has_particles, saved_registers = decode_list(path, 4)
        pc = find_label(old_labels.instruction_labels, decode_string(instruction_label))
        pairs = [decode_list(pair, 2) for pair in decode_list(saved_registers)]
        registers = old_labels.find_registers(pc, [decode_string(label) for label, _ in pairs])
        values = [
            [new_labels.register_labels[register], pair[1]]
            for register, pair in zip(registers, pairs, strict=True)
        ]
        paths.append([new_labels.instruction_labels[pc], mask, has_particles, values])
    require_valid(paths, "a call frame has no path")
    return [function_label, folded_frame_count, paths]


def _find_positions(labels: Iterable[str]) -> list[SourcePosition]:
    """Return the distinct source positions that occur in `labels`, in ascending order."""
    return sorted(
        {(int(line), int(column)) for label in labels for line, column in _LABEL_POSITION.findall(label)}
    )


def _replace_positions(label: str, replacements: Mapping[SourcePosition, SourcePosition]) -> str:
    """Return `label` with each source position replaced by its value in `replacements`."""

    def format_replacement(position: re.Match[str]) -> str:
        line, column = replacements[int(position[1]), int(position[2])]
        return f" {line}:{column}'"

    return _LABEL_POSITION.sub(format_replacement, label)


class _Version1Labels:
    """The labels that version 1 gives to the instructions and the registers of one function, by index.

    `more 1/2` is the first of two instructions with that opcode. A register has its variable's name, else its
    role in a loop, else the label of the instruction that first writes it.
    """

    def __init__(self, new_labels: FunctionLabels) -> None:
        function = self._function = new_labels.function
        self.instruction_labels = append_ordinals(
            [BYTECODE_OPCODES.encode_name(instruction.opcode) for instruction in function.instructions]
        )
        roles: dict[int | None, str] = {}
        for instruction, label in zip(function.instructions, self.instruction_labels, strict=True):
            roles.setdefault(instruction.target_register, label)
        for ordinal, loop in enumerate(function.loops, 1):
            roles[loop.sequence_register] = f"sequence {ordinal}/{len(function.loops)}"
            roles[loop.index_register] = f"position {ordinal}/{len(function.loops)}"
        self.register_labels = append_primes(
            encode_register_name(name, "{}:{}".format) or roles.get(register, "")
            for register, name in enumerate(function.register_names)
        )
        self._registers = {label: register for register, label in enumerate(self.register_labels)}

    def find_registers(self, pc: int, saved_labels: Sequence[str]) -> list[int]:
        """Return the index of each of `saved_labels`, the assigned registers that are live at `pc`.

        Their source positions are mapped, in order, to those of the loop fusions that are live at `pc`.
        Raise `UnknownLabelError` unless exactly one such mapping fits, or the positions are unchanged.
        """
        saved_positions = _find_positions(saved_labels)
        live_positions = _find_positions(
            map(self.register_labels.__getitem__, self._function.get_live_registers(pc))
        )
        candidates: dict[tuple[SourcePosition, ...], list[int]] = {}
        for positions in combinations(live_positions, len(saved_positions)):
            replacements = dict(zip(saved_positions, positions, strict=True))
            labels = [_replace_positions(label, replacements) for label in saved_labels]
            if all(label in self._registers for label in labels):
                candidates[positions] = [self._registers[label] for label in labels]
        if len(candidates) == 1:
            return candidates.popitem()[1]
        if tuple(saved_positions) not in candidates:
            raise UnknownLabelError
        return candidates[tuple(saved_positions)]
