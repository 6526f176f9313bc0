"""Converts a stream's sliding window to and from named arrays, for a saved state.

The rows of the window cannot be traced again, so their stages are stored as tables of nodes.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from planppl.inference.surrogate.fitting.series import Series
from planppl.inference.surrogate.model.stages import INPUT_TABLE, MAX_STAGE_DIMENSION, Stage, ValueKind
from planppl.inference.surrogate.window.anchors import Hypothesis
from planppl.inference.surrogate.window.sliding_window import MAX_HYPOTHESES, SlidingWindow
from planppl.ir.dataflow import IrBuilder, IrNode, IrValue, sort_topologically
from planppl.ir.operations import OPERATIONS, Opcode
from planppl.ir.prng import FloatArray
from planppl.runtime.scan import read_field

# The index of each name is part of the format, so new ones are appended.
SAVED_OPCODES = (
    *("constant", "slot", "load", "random_normal", "add", "sub", "mul", "div", "mod", "pow", "neg", "abs"),
    *("min", "max", "floor", "sqrt", "exp", "log", "log1p", "lgamma", "sin", "cos", "tan", "tanh", "atan2"),
    *("lt", "le", "eq", "and", "or", "not", "select"),
)
_NODE_WORDS = 4  # the index of the opcode, and three operands: earlier nodes, or else an index or a literal
_STAGE_HEADER_WORDS = 4  # the counts of the source slots, the target slots, the terms and the yields


def _encode_stage(stage: Stage, has_yields: bool) -> list[float]:
    """Return the header of `stage`, the nodes of its next values and its terms, and the table of nodes."""
    roots = [*stage.next_values.values(), *stage.terms]
    nodes = sort_topologically(roots)
    operands = [*roots, *(*node.args for node in nodes if node.opcode in OPERATIONS)]
    literals = list(dict.fromkeys(value for value in operands if not isinstance(value, IrNode)))
    values: list[IrValue] = [*literals, *nodes]
    indices = {value: index for index, value in enumerate(values)}
    words: list[float] = [len(stage.source_kinds), len(stage.target_kinds), len(stage.terms), has_yields]
    words += (indices[root] for root in roots)
    for literal in literals:
        words += SAVED_OPCODES.index(Opcode.CONSTANT), literal, 0, 0
    for node in nodes:
        if node.opcode in OPERATIONS:
            fields: Sequence[IrValue] = [indices[arg] for arg in node.args]
        else:
            fields = node.args if node.opcode is Opcode.LOAD else [node.index * (node.opcode is Opcode.SLOT)]
        numbers = [field for field in fields if not isinstance(field, IrNode)]
        words += [SAVED_OPCODES.index(node.opcode), *numbers, 0, 0][:_NODE_WORDS]
    return words


def _read_index(word: float, stop: float) -> int:
    if not (0 <= word < stop and word == int(word)):
        raise ValueError(f"the index {word} of a window is not an integer below {stop}")
    return int(word)


def _decode_stage(words: list[float], input_count: int) -> tuple[Stage, bool]:
    """Return the stage that `_encode_stage` has encoded as `words`, and whether it had yields."""
    source_count, target_count = (_read_index(word, MAX_STAGE_DIMENSION + 1) for word in words[:2])
    table_start = _STAGE_HEADER_WORDS + target_count + _read_index(words[2], len(words))
    builder = IrBuilder()
    values: list[IrValue] = []
    for start in range(table_start, len(words), _NODE_WORDS):
        opcode_index, *operands = words[start : start + _NODE_WORDS]
        match opcode := Opcode(SAVED_OPCODES[_read_index(opcode_index, len(SAVED_OPCODES))]):
            case Opcode.CONSTANT:
                values.append(operands[0])
            case Opcode.SLOT:
                values.append(builder.read_slot(_read_index(operands[0], source_count), False))
            case Opcode.LOAD:
                values.append(read_field(builder, INPUT_TABLE, _read_index(operands[0], input_count), True))
            case Opcode.RANDOM_NORMAL:
                values.append(builder.random_normal())
            case _:
                operation = OPERATIONS[opcode]
                args = tuple(values[_read_index(word, len(values))] for word in operands[: operation.arity])
                is_uniform = all(not isinstance(arg, IrNode) or arg.is_uniform for arg in args)
                values.append(builder.intern_node(opcode, args, None, is_uniform, operation.returns_boolean))
    roots = [values[_read_index(word, len(values))] for word in words[_STAGE_HEADER_WORDS:table_start]]
    source_kinds, target_kinds = (ValueKind.LATENT,) * source_count, (ValueKind.LATENT,) * target_count
    stage = Stage(builder, source_kinds, target_kinds, roots[:target_count], roots[target_count:])
    return stage, bool(words[3])


def export_window(window: SlidingWindow) -> dict[str, FloatArray]:
    """Return the state of `window` as one-dimensional arrays, which may have entries that are not finite."""
    catalog, rows, hypotheses = window.catalog, window.rows, window.hypotheses
    stage_indices, row_stages = np.unique(rows.stage_indices, return_inverse=True)
    stages = [
        _encode_stage(catalog.stages[index], bool(catalog.has_yields[index])) for index in stage_indices
    ]
    counts = window.first_row, window.closed_row_count, rows.inputs.shape[1], *hypotheses[0].noises.shape
    return {
        "counts": np.array(counts, float),
        "log_evidence": np.array([window.log_evidence]),
        "stage_lengths": np.array(list(map(len, stages)), float),
        "stages": np.array([*words for words in stages], float),
        "row_stages": row_stages.astype(float),
        "row_inputs": rows.inputs.ravel(),
        "log_masses": np.array([hypothesis.log_mass for hypothesis in hypotheses]),
        "anchors": np.concatenate([hypothesis.anchor for hypothesis in hypotheses]),
        "noises": np.concatenate([hypothesis.noises.ravel() for hypothesis in hypotheses]),
    }


def import_window(window: SlidingWindow, arrays: Mapping[str, FloatArray], slot_count: int) -> None:
    """Load `arrays`, a result of `export_window`, into the new `window` of a state of `slot_count` slots.

    Raise `KeyError`, `IndexError` or `ValueError` if they are malformed.
    """
    catalog = window.catalog
    first_row, closed_count, input_count, noise_rows, noise_count = (
        _read_index(word, 2**53) for word in arrays["counts"].tolist()
    )
    stage_ends = np.cumsum([_read_index(word, 2**31) for word in arrays["stage_lengths"].tolist()], dtype=int)
    stage_indices = []
    for words in np.split(arrays["stages"], stage_ends)[:-1]:
        key = words.tobytes(), input_count
        if key not in catalog.saved_stage_indices:
            catalog.saved_stage_indices[key] = catalog.add_stage(*_decode_stage(words.tolist(), input_count))
        stage_indices.append(catalog.saved_stage_indices[key])
    row_stages = [
        stage_indices[_read_index(word, len(stage_indices))] for word in arrays["row_stages"].tolist()
    ]
    stages = [catalog.stages[index] for index in row_stages]
    slot_counts = [*(len(stage.source_kinds) for stage in stages), slot_count]
    log_masses = arrays["log_masses"]
    if not (
        slot_counts[1:] == [len(stage.target_kinds) for stage in stages]
        and closed_count <= len(stages)
        and noise_rows <= closed_count + 1
        and noise_count <= MAX_STAGE_DIMENSION
        and 0 < len(log_masses) <= MAX_HYPOTHESES
    ):
        raise ValueError("the sizes of a window disagree")
    anchors = arrays["anchors"].reshape(len(log_masses), slot_counts[0] * (1 + slot_counts[0]))
    noises = arrays["noises"].reshape(len(log_masses), noise_rows, noise_count)
    window.hypotheses = list(map(Hypothesis, anchors, log_masses.tolist(), noises, strict=True))
    window.rows = Series(
        np.array(row_stages, np.int64), arrays["row_inputs"].reshape(len(stages), input_count)
    )
    window.first_row, window.closed_row_count = first_row, closed_count
    [window.log_evidence] = arrays["log_evidence"].tolist()
