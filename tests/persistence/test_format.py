"""The format does not depend on internal names or orders, and the decoder rejects malformed content."""

import json
import shutil

import pytest

import planppl
from planppl.bytecode.constants import CompoundValue
from planppl.bytecode.opcodes import Opcode
from planppl.cli import main
from planppl.compiler.lowering.statements import StatementLowering
from planppl.data.stream_heap import StreamHeap
from planppl.distributions import FAMILIES
from planppl.persistence import names
from planppl.persistence.cells import decode_cells, encode_cells
from planppl.persistence.envelope import encode_envelope
from planppl.persistence.json_values import DamagedStateError
from planppl.symbolic.expressions import NUMERIC_OPERATIONS
from planppl.tracer.interpreter import value_instructions
from tests.api.models import LEVEL
from tests.persistence.test_fixtures import FIXTURE_DIRECTORY, assert_output_matches, read_json


@pytest.mark.parametrize("name", ["fused_loop", "masked_loop", "suspended_call", "refuted_psdd_check"])
def test_state_resumes_after_lowering_changes_its_order(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY / "version_1" / name, tmp_path / "fixture"))
    command = ["run", "model.ppl", "--format", "json", *read_json("options.json")]
    assert main([*command, "--resume", "saved.state", "--save-state", "new.state"]) == 0
    capsys.readouterr()
    lower_block = StatementLowering.lower_block

    def lower_block_with_dead_code(lowering, statements):
        """Shift every instruction, temporary and span, as a new release of the compiler might."""
        for _ in range(3):
            lowering.add_span(statements[0] if statements else None)
            lowering.emit_value(Opcode.MOVE, None, (0,))
        lower_block(lowering, statements)

    monkeypatch.setattr(StatementLowering, "lower_block", lower_block_with_dead_code)
    assert main([*command, "--resume", "new.state", "--data", "new.csv"]) == 0
    assert_output_matches(json.loads(capsys.readouterr().out), "expected.json")


@pytest.mark.parametrize(
    ("table", "internal_keys"),
    [
        (names.BYTECODE_OPCODES, value_instructions.VALUE_INSTRUCTION_HANDLERS),
        (names.EXPRESSION_OPCODES, NUMERIC_OPERATIONS),
        (names.FAMILY_NAMES, FAMILIES),
        (names.RECORD_CLASSES, CompoundValue.__subclasses__()),
    ],
)
def test_name_table_round_trips_every_key(table, internal_keys):
    assert [table.decode_name(table.encode_name(key)) for key in internal_keys] == list(internal_keys)


def test_cells_round_trip_through_json():
    cells, data = StreamHeap(), [{"name": "text", "values": [1.5, None, []]}]
    root = cells.add_data(data)
    assert decode_cells(json.loads(json.dumps(encode_cells(cells)))).to_python(root) == data


@pytest.mark.parametrize("field", encode_cells(StreamHeap()))
@pytest.mark.parametrize("replacement", [None, "AAAA", -1, [[1]]])
def test_damaged_cells_are_rejected(field, replacement):
    cells = StreamHeap()
    cells.add_data([{"a": "text"}])
    if (field, replacement) == ("details", None):  # which is valid for cells without dates
        replacement = False
    with pytest.raises(DamagedStateError):
        decode_cells(encode_cells(cells) | {field: replacement})


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ('"Gaussian"', '"Gauss"', "is damaged: expected a distribution family, got 'Gauss'"),
        ('"stream"', '"river"', "is damaged: expected a view tag"),
        ('["uniform", 0,', '["uniform", 99,', "is damaged: a slot index is out of range"),
        ('["uniform", 0,', '["uniform", -1,', "is damaged: expected an integer >= 0"),
        ('"counter"', '"count"', "is damaged: the field `counter` is missing"),
        ('"waiting"', '"ready"', "is damaged: expected a status"),
        ('"method": "pf"', '"method": "mh"', "is damaged: the method is not a filter"),
        (' more"', ' more 1/2"', "compiles the program in another way"),
        (' position"', ' TURNS"', "compiles the program in another way"),
    ],
)
def test_forged_content_raises_bad_state(original, replacement, message, tmp_path):
    model, state_path = planppl.loads(LEVEL), tmp_path / "state"
    model.run([2, 4], save_state=state_path)
    content = json.dumps(read_json(state_path)["content"])
    assert original in content
    state_path.write_bytes(encode_envelope(json.loads(content.replace(original, replacement))))
    with pytest.raises(planppl.Error, match=message) as raised:
        model.run([6], resume=state_path)
    assert raised.value.diagnostics[0].code == "bad-state"
