"""Compilation of a constraint to a BDD. Its source is a function in the language, a `.cnf` or an `.sdd`."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

from oxidd.bdd import BDDFunction
from oxidd.util import DDMemoryError

from planppl.diagnostics import Source, Span, make_error
from planppl.psdd.circuits.bdd import MAX_BDD_NODES, MAX_INTERMEDIATE_BDD_NODES, BddManager
from planppl.psdd.circuits.circuit import Circuit
from planppl.psdd.constraints.translation import translate_formula
from planppl.psdd.dimacs import FilePath, read_circuit_source
from planppl.psdd.formats.constraint_text import Cnf, Sdd, parse_cnf, parse_sdd, read_header_tag
from planppl.psdd.formula import MAX_VARIABLES, Formula

# A manager's capacity as a multiple of the result's node limit. A lower value rejects a bad variable order
# sooner, and also rejects more orders whose intermediate results alone are large.
INTERMEDIATE_NODE_FACTOR = 16


@runtime_checkable
class FormulaProvider(Protocol):
    """A loaded program that defines a constraint function."""

    def formula(self, n: int) -> Formula:
        """Return the constraint over `n` variables."""


type ConstraintLike = FilePath | Formula | FormulaProvider


class CompiledConstraint(NamedTuple):
    """A constraint's BDD and the manager that owns it."""

    manager: BddManager
    root: BDDFunction


class Constraint(NamedTuple):
    """A constraint that can be compiled in any variable order."""

    variable_order: Sequence[int]  # all variables, in the order to try first
    build_bdd: Callable[[BddManager], BDDFunction]
    span: Span | None = None

    def try_compile_in_order(
        self, variable_order: Sequence[int], max_nodes: int
    ) -> CompiledConstraint | None:
        """Return the BDD in `variable_order`, or None if it has more than `max_nodes` nodes."""
        node_capacity = min(INTERMEDIATE_NODE_FACTOR * max_nodes, MAX_INTERMEDIATE_BDD_NODES)
        manager = BddManager(variable_order, node_capacity)
        try:
            root = self.build_bdd(manager)
        except DDMemoryError:
            return None
        return CompiledConstraint(manager, root) if root.node_count() <= max_nodes else None

    def compile_bdd(self) -> CompiledConstraint:
        """Return the BDD in `variable_order`, or else with the halves or thirds of that order interleaved.

        The order of the variables' indices is the second attempt, if `variable_order` is another one.
        """
        order, variable_count = tuple(self.variable_order), len(self.variable_order)
        block_sizes = [variable_count // count for count in (2, 3) if variable_count % count == 0]
        interleaved_orders = [tuple(*order[offset::size] for offset in range(size)) for size in block_sizes]
        for candidate_order in dict.fromkeys([order, tuple(range(variable_count)), *interleaved_orders]):
            if compiled := self.try_compile_in_order(candidate_order, MAX_BDD_NODES):
                return compiled
        message = (
            f"the constraint's BDD exceeds the limit of {MAX_BDD_NODES:,} nodes; it may fit if variables "
            "that constrain each other are adjacent, and all sums are of small integers"
        )
        raise make_error("too-large", message, self.span)

    def compile_satisfiable_bdd(self) -> CompiledConstraint:
        """Return `compile_bdd()`. Raise if no state satisfies the constraint."""
        compiled = self.compile_bdd()
        if not compiled.root.satisfiable():
            raise make_error("unsatisfiable-constraint", "the constraint is unsatisfiable", self.span)
        return compiled

    def build_uniform_circuit(self) -> Circuit:
        """Return the uniform distribution over the states that satisfy the constraint."""
        manager, root = self.compile_satisfiable_bdd()
        return manager.build_uniform_circuit(root)


def resolve_constraint(argument: ConstraintLike, variable_count: int | None) -> Constraint:
    """Return the constraint that the user's `argument` denotes, over `variable_count` variables if given."""
    if variable_count is None and isinstance(argument, Formula):
        variable_count = len(argument.bits)
    if variable_count is not None:
        if type(variable_count) is not int or not 1 <= variable_count <= MAX_VARIABLES:
            message = f"`variables` must be an integer from 1 to {MAX_VARIABLES:,}, got {variable_count!r}"
            raise make_error("bad-argument", message)
        if isinstance(argument, FormulaProvider):
            argument = argument.formula(variable_count)

    if isinstance(argument, Formula):
        constraint = Constraint(range(len(argument.bits)), partial(translate_formula, argument))
    elif isinstance(argument, str | os.PathLike) and not os.fspath(argument).endswith(".ppl"):
        constraint = parse_constraint(read_circuit_source(argument), variable_count)
    else:
        message = (
            "`constraint` must be the path of a .cnf or .sdd file, or a program from `planppl.load` "
            "with a known number of variables"
        )
        raise make_error("bad-argument", message)

    actual_count = len(constraint.variable_order)
    if variable_count not in (None, actual_count):
        message = f"the constraint has {actual_count} variables, but the rows have {variable_count}"
        raise make_error("wrong-width", message, constraint.span)
    return constraint


def parse_constraint(source: Source, variable_count: int | None = None) -> Constraint:
    """Return the constraint in `source`, an SDD or a CNF by its header. Only an SDD uses `variable_count`."""
    if read_header_tag(source) == "sdd":
        sdd = parse_sdd(source, variable_count)
        return Constraint(sdd.variable_order, partial(_build_sdd_bdd, sdd), Span(source, 0))
    cnf = parse_cnf(source)
    return Constraint(cnf.variable_order, partial(_build_cnf_bdd, cnf), Span(source, 0))


def _build_cnf_bdd(cnf: Cnf, manager: BddManager) -> BDDFunction:
    return manager.build_conjunction(
        manager.build_disjunction(manager.literal_bdds[literal] for literal in clause)
        for clause in cnf.clauses
    )


def _build_sdd_bdd(sdd: Sdd, manager: BddManager) -> BDDFunction:
    bdds: list[BDDFunction] = []
    for node in sdd.nodes:
        if isinstance(node, list):
            bdds.append(manager.build_disjunction(bdds[prime] & bdds[sub] for prime, sub in node))
        else:
            bdds.append(manager.true if node is None else manager.literal_bdds[node])
    return bdds[-1]
