"""The `.psdd` text format of the PSDD package and Juice: literals (L), Bernoulli nodes (T), decisions (D)."""

import math

from planppl.diagnostics import Source
from planppl.psdd.circuits.circuit import Circuit, Element, encode_literal
from planppl.psdd.dimacs import DimacsRecord, read_node_records
from planppl.psdd.formats.validation import InvalidModelError, ValidatingCircuitBuilder

# A `T` line stores only log P(true), from which the reader derives P(false). Above this value log P(true) has
# too few significant digits for that, so the writer recomputes it from log P(false).
MAX_ACCURATE_LOG_TRUE = -1e-3


def parse_circuit(source: Source) -> Circuit:
    """Return the validated circuit in `source`. Vtree ids are ignored, since the nodes imply the vtree."""
    records = read_node_records(source, "psdd")
    variables = (record.parse_literal(3)[0] for record in records if record.tag in ("L", "T"))
    builder = ValidatingCircuitBuilder(1 + max(variables, default=0))
    nodes_by_id: dict[int, int] = {}
    try:
        for record in records:
            node_id = record.parse_new_node_id(nodes_by_id)
            if record.tag == "L":
                record.require_field_count(4, "L id vtree literal")
                nodes_by_id[node_id] = encode_literal(*record.parse_literal(3))
            elif record.tag == "T":
                nodes_by_id[node_id] = builder.add_decision(_parse_bernoulli(record, builder.true_node))
            elif record.tag == "D":
                nodes_by_id[node_id] = builder.add_decision(_parse_decision(record, nodes_by_id))
            else:
                raise record.make_error("a line of a PSDD starts with L, T or D")
        return builder.build_circuit(nodes_by_id[node_id])
    except InvalidModelError as error:
        raise record.make_error(str(error)) from None


def _parse_bernoulli(record: DimacsRecord, true_node: int) -> list[Element]:
    """Return the elements of a `T` record, which ends in log P(true), optionally after log P(false)."""
    if len(record.fields) == 6:
        log_false, log_true = record.parse_float(4), record.parse_float(5)
    else:
        record.require_field_count(5, "T id vtree variable log-probability")
        log_true = record.parse_float(4)
        log_false = math.log(-math.expm1(log_true)) if log_true < 0 else -math.inf
    variable = record.parse_variable(3)
    return [
        (encode_literal(variable, True), true_node, log_true),
        (encode_literal(variable, False), true_node, log_false),
    ]


def _parse_decision(record: DimacsRecord, nodes_by_id: dict[int, int]) -> list[Element]:
    field_count = 4 + 3 * record.parse_integer(3)
    record.require_field_count(field_count, "D id vtree n, then n times: prime sub log-weight")
    elements = []
    for index in range(4, field_count, 3):
        prime = record.resolve_child(index, nodes_by_id)
        sub = record.resolve_child(index + 1, nodes_by_id)
        elements.append((prime, sub, record.parse_float(index + 2)))
    return elements


def format_circuit_lines(circuit: Circuit) -> list[str]:
    """Return the header line and the node lines of `circuit`, with the vtree ids that `Vtree.save` writes."""
    vtree = circuit.vtree
    parents_by_left_child = {
        left: node for node, (left, _) in enumerate(vtree.children, vtree.variable_count)
    }
    lines: list[str] = []
    node_ids: dict[int, int] = {}
    vtree_nodes: dict[int, int] = {}

    def emit_line(node: int, tag: str, vtree_node: int, *fields: object) -> None:
        node_ids[node] = len(lines)
        vtree_nodes[node] = vtree_node
        lines.append(" ".join(map(str, (tag, len(lines), vtree.inorder_indices[vtree_node], *fields))))

    def resolve_node_id(node: int) -> int:
        """Return the id of `node` in the file. A literal's line is emitted at its first use."""
        if node not in node_ids:
            variable, value = divmod(node, 2)
            emit_line(node, "L", variable, variable + 1 if value else -(variable + 1))
        return node_ids[node]

    for node in range(circuit.true_node + 1, circuit.node_count):
        elements = circuit.node_elements[node]
        first_prime, first_sub, _ = elements[0]
        if first_sub != circuit.true_node:
            fields = [
                *(resolve_node_id(prime), resolve_node_id(sub), log_theta)
                for prime, sub, log_theta in elements
            ]
            emit_line(node, "D", parents_by_left_child[vtree_nodes[first_prime]], len(elements), *fields)
        elif len(elements) == 1:  # a Bernoulli node with one value is written as its literal
            node_ids[node] = resolve_node_id(first_prime)
            vtree_nodes[node] = vtree_nodes[first_prime]
        else:
            log_false, log_true = (log_theta for _, _, log_theta in sorted(elements))
            if log_true > MAX_ACCURATE_LOG_TRUE:
                log_true = math.log1p(-math.exp(log_false))
            variable = first_prime // 2
            emit_line(node, "T", variable, variable + 1, log_true)
    return [f"psdd {len(lines)}", *lines]
