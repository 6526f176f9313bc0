"""The generator of grammar/tables.json, the serialized form of the parser that `Lark.load` reads.

After a change to the grammar or to Lark's minor version, run this module with `python -m`.
"""

import json
from typing import Any

from lark.grammar import Rule
from lark.lexer import TerminalDef

from planppl.frontend.parsing.lark_parser import TABLES_FILE_NAME, build_parser, get_lark_series
from planppl.frontend.sources import get_resource_directory

type _Serialized = dict[str, Any]  # Lark's serialized form is untyped

_SHIFT = 0  # the tag of an action (tag, state). The other action is (tag, reference to a rule to reduce).


def generate_tables() -> str:
    """Return the content of the tables file. It depends only on the grammar and on Lark's version."""
    data, memo = build_parser().memo_serialize([TerminalDef, Rule])
    data["options"] = data["options"] | {"postlex": None}  # the loader supplies it
    data["parser"]["parser"] = _renumber_states(data["parser"]["parser"])
    tables = {"lark_series": get_lark_series(), "data": data, "memo": memo}
    return json.dumps(_convert_references(tables), separators=(",", ":")) + "\n"


def _renumber_states(table: _Serialized) -> _Serialized:
    """Return the LALR `table` with its states in breadth-first order and its symbols in alphabetical order.

    Lark's own numbering follows the iteration order of sets, which differs between processes. The new numbers
    are strings, like all keys in JSON, so that loading needs no conversion.
    """
    symbol_names = table["tokens"]
    symbol_ids = {name: str(index) for index, name in enumerate(sorted(symbol_names.values()))}
    ((start_rule, start_state),) = table["start_states"].items()
    state_ids = {start_state: "0"}
    queue = [start_state]
    states = {}
    for state in queue:
        actions = {}
        for symbol in sorted(table["states"][state], key=symbol_names.get):
            tag, target = table["states"][state][symbol]
            if tag == _SHIFT and target not in state_ids:
                state_ids[target] = str(len(state_ids))
                queue.append(target)
            actions[symbol_ids[symbol_names[symbol]]] = [tag, state_ids[target] if tag == _SHIFT else target]
        states[state_ids[state]] = actions
    return {
        "tokens": {symbol_id: name for name, symbol_id in symbol_ids.items()},
        "states": states,
        "start_states": {start_rule: state_ids[start_state]},
        "end_states": {start_rule: state_ids[table["end_states"][start_rule]]},
    }


def _convert_references(value: object) -> object:
    """Return `value` with a string in each reference `{"@": key}`, as the memo's keys are in JSON."""
    match value:
        case {"@": key}:
            return {"@": str(key)}
        case dict():
            return {key: _convert_references(item) for key, item in value.items()}
        case list():
            return [_convert_references(item) for item in value]
    return value


if __name__ == "__main__":
    (get_resource_directory("grammar") / TABLES_FILE_NAME).write_text(generate_tables())
