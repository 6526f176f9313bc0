"""Parsers of constraint files: DIMACS `.cnf`, and the `.sdd` format of sentential decision diagrams."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from planppl.diagnostics import Source, Span
from planppl.psdd.circuits.circuit import encode_literal
from planppl.psdd.circuits.vtree import Vtree
from planppl.psdd.dimacs import iterate_records, make_malformed_file_error, read_node_records

# A literal, a disjunction of (prime, sub) node indices, which is false if empty, or None for true.
type SddNode = int | list[tuple[int, int]] | None


class Cnf(NamedTuple):
    """A formula in conjunctive normal form, with literals as from `encode_literal`."""

    variable_order: list[int]
    clauses: list[list[int]]


class Sdd(NamedTuple):
    """A sentential decision diagram. Children precede their parents in `nodes`, and the root is last."""

    variable_order: list[int]
    nodes: list[SddNode]


def read_header_tag(source: Source) -> str | None:
    """Return the tag of the first record of `source`, or None if it has no records."""
    header = next(iterate_records(source), None)
    return None if header is None else header.tag


def is_constraint_source(source: Source) -> bool:
    """Return whether `source` has the header of a `.cnf` or `.sdd` file."""
    # Test for JSON first, so that a large model is not tokenized.
    return not source.text.lstrip().startswith("{") and read_header_tag(source) in ("p", "sdd")


def _load_vtree_order(source: Source) -> Sequence[int]:
    """Return the variable order of the `.vtree` file with the same stem as `source`, if there is one."""
    vtree_path = os.path.splitext(source.name)[0] + ".vtree"
    return Vtree.load(vtree_path).variable_order if os.path.isfile(vtree_path) else ()


def parse_cnf(source: Source) -> Cnf:
    """Return the formula in `source`, in the variable order of a `.vtree` file with the same stem, if any.

    A clause ends at a 0 and may span lines.
    """
    records = iterate_records(source)
    header = next(records, None)
    if header is None or header.fields[:2] != ["p", "cnf"]:
        span = Span(source, 0) if header is None else header.span
        raise make_malformed_file_error("expected the header `p cnf VARIABLES CLAUSES`", span)
    header.require_field_count(4, "p cnf variables clauses")
    variable_count = header.parse_variable(2) + 1
    clauses: list[list[int]] = [[]]
    for record in records:
        if record.tag == "%":  # the end marker of SATLIB's files
            break
        for field_index in range(len(record.fields)):
            if record.parse_integer(field_index) == 0:
                clauses.append([])
                continue
            variable, value = record.parse_literal(field_index)
            if variable >= variable_count:
                raise record.make_error(
                    f"variable {variable + 1} exceeds the {variable_count} variables that the header declares"
                )
            clauses[-1].append(encode_literal(variable, value))
    if not clauses[-1]:
        clauses.pop()
    if len(clauses) != header.parse_integer(3):
        raise header.make_error(
            f"the header declares {header.fields[3]} clauses, but the file has {len(clauses)}"
        )
    ranked_variables = dict.fromkeys([*_load_vtree_order(source), *range(variable_count)])
    return Cnf([variable for variable in ranked_variables if variable < variable_count], clauses)


def parse_sdd(source: Source, variable_count: int | None) -> Sdd:
    """Return the diagram in `source`.

    The format omits the number of variables. It is taken from a `.vtree` file with the same stem, or else
    from `variable_count`, and is raised to cover every literal.
    """
    nodes: list[SddNode] = []
    indices_by_id: dict[int, int] = {}
    leaf_ids: dict[int, int] = {}  # the vtree id of each variable that occurs in a literal
    for record in read_node_records(source, "sdd"):
        node_id = record.parse_new_node_id(indices_by_id)
        if record.tag in ("F", "T"):
            record.require_field_count(2, f"{record.tag} id")
            nodes.append([] if record.tag == "F" else None)
        elif record.tag == "L":
            record.require_field_count(4, "L id vtree literal")
            variable, value = record.parse_literal(3)
            leaf_ids[variable] = record.parse_integer(2)
            nodes.append(encode_literal(variable, value))
        elif record.tag == "D":
            field_count = 4 + 2 * record.parse_integer(3)
            record.require_field_count(field_count, "D id vtree n, then n times: prime sub")
            children = [record.resolve_child(index, indices_by_id) for index in range(4, field_count)]
            nodes.append(list(zip(children[::2], children[1::2], strict=True)))
        else:
            raise record.make_error("a line of an SDD starts with F, T, L or D")
        indices_by_id[node_id] = len(nodes) - 1

    vtree_order = _load_vtree_order(source)
    variable_count = max(max(leaf_ids, default=-1) + 1, len(vtree_order) or variable_count or 0)
    if not variable_count:
        message = "the SDD contains no variable; put its .vtree file in the same directory"
        raise make_malformed_file_error(message, Span(source, 0))
    # The vtree's order takes precedence, then the order of the literals' leaves, then the variables' indices.
    ranked_variables = [*vtree_order, *sorted(leaf_ids, key=leaf_ids.__getitem__), *range(variable_count)]
    return Sdd(list(dict.fromkeys(ranked_variables)), nodes)
