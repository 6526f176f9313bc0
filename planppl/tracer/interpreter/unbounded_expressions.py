"""Unbounded expressions, which grow with each iteration of a loop.

A shape that contained one would never recur, so their variables are sampled at the loop's back edge.
"""

from collections.abc import Set

from planppl.bytecode.instructions import Loop
from planppl.ir.dataflow import IrNode, is_uniform
from planppl.symbolic.abstract_values import UnkE
from planppl.symbolic.expressions import (
    Scalar,
    Table,
    Var,
    collect_operations,
    collect_variables,
    may_exceed_growth_limit,
)
from planppl.symbolic.graph import SymbolicGraph
from planppl.symbolic.normal_forms import flatten_to_affine, is_unbounded_choice
from planppl.symbolic.normalization.elimination import MAX_SUM_DOMAIN_SIZE
from planppl.symbolic.psdd_variables import find_common_vector
from planppl.tracer.core.state import ProgramState
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_expressions

# The limits trade exact inference against the size of the shape.
# Operations in a nonlinear expression that a loop carries to its next iteration.
MAX_CARRIED_OPERATIONS = 32
# Entries, and variables, of a table that each particle stores separately. It is costly if it exceeds both.
MAX_VARYING_TABLE_ENTRIES = 16
MAX_VARYING_TABLE_VARIABLES = 2


def sample_unbounded_expressions(
    trace: Trace, state: ProgramState, loop: Loop, inherited_variables: Set[Var]
) -> None:
    """Sample the unbounded expressions of `state` at the back edge of `loop`.

    `inherited_variables` are those that existed before this step.
    """
    _sample_growing_choices(trace, state, inherited_variables)
    if not loop.may_condition and any(outer.may_condition for outer in state.get_active_loops()):
        _sample_iterated_functions(trace, state, loop)


def _sample_growing_choices(trace: Trace, state: ProgramState, inherited_variables: Set[Var]) -> None:
    """Sample the variables of each choice that has gained cases in this step and cannot stay symbolic."""
    graph = trace.graph
    mask = state.frames[-1].paths[0].mask
    may_have_exited_particles = isinstance(mask, IrNode) and not mask.is_uniform
    for root in find_expressions(state.iterate_roots()):
        expression = graph.substitute_samples(root)
        variables = collect_variables([expression])
        if all(var in inherited_variables for var in variables) or any(map(trace.is_reference, variables)):
            continue
        has_grown = any(var in inherited_variables for var in variables)
        variables_to_sample = _find_unbounded_variables(graph, expression) if has_grown else []
        if not variables_to_sample and (
            may_have_exited_particles or (has_grown and _is_costly_table(expression))
        ):
            variables_to_sample = [var for var in variables if var.domain and _can_sample(graph, var)]
        for var in variables_to_sample:
            trace.force_variable(var, "a choice that gains cases in each iteration of a loop")


def _sample_iterated_functions(trace: Trace, state: ProgramState, loop: Loop) -> None:
    """Sample the deep nonlinear expressions that `loop` carries, where the plan allows it."""
    graph, frame = trace.graph, state.frames[-1]
    registers = frame.paths[0].registers
    carried_registers = loop.assigned_registers.intersection(
        frame.function.get_live_registers(loop.header_pc)
    )
    for root in find_expressions(registers[register] for register in sorted(carried_registers)):
        expression = graph.substitute_samples(root)
        if _is_deep_nonlinear(expression) and all(
            _can_sample(graph, var) and not trace.is_reference(var) for var in collect_variables([expression])
        ):
            trace.force_value(expression, "a function that is applied again in each iteration of a loop")


def is_growing_choice(graph: SymbolicGraph, expression: Scalar) -> bool:
    """Return whether `expression` has too many cases to stay symbolic, given that it has gained some."""
    return bool(_find_unbounded_variables(graph, expression)) or _is_costly_table(expression)


def _is_deep_nonlinear(expression: Scalar) -> bool:
    """Return whether `expression` is a deep, nonlinear function of variables without finite domains.

    An example is the state of a differential equation between two observations. An `UnkE` counts as deep,
    because widening hides the depth.
    """
    operations = collect_operations([expression])
    is_deep = len(operations) > MAX_CARRIED_OPERATIONS or any(
        isinstance(operation, UnkE) for operation in operations
    )
    return (
        is_deep
        and flatten_to_affine(expression) is None
        and not any(var.domain for var in collect_variables([expression]))
    )


def _find_unbounded_variables(graph: SymbolicGraph, expression: Scalar) -> list[Var]:
    """Return the variables to sample under any plan, because no sum variable can replace `expression`."""
    variables = collect_variables([expression])
    if find_common_vector(graph.nodes, variables) and all(map(graph.is_annotated_symbolic, variables)):
        return []  # a formula over a PSDD's bits, which its width bounds
    if is_unbounded_choice(expression):
        return [var for var in variables if not graph.is_gaussian_variable(var)]
    if _may_lack_sum_variable(expression) and may_exceed_growth_limit(variables):
        return [var for var in variables if var.domain]
    return []


def _may_lack_sum_variable(expression: Scalar) -> bool:
    """Return whether the values of `expression` may be too many for a sum variable, or not literals."""
    entries = set(expression.entries if isinstance(expression, Table) else ())
    return (
        len(entries) > MAX_SUM_DOMAIN_SIZE
        or any(isinstance(entry, IrNode) for entry in entries)
        or any(isinstance(operation, UnkE) for operation in collect_operations([expression]))
    )


def _is_costly_table(expression: Scalar) -> bool:
    """Return whether `expression` is a large table that is varying or has outgrown a sum variable."""
    if not isinstance(expression, Table) or len(expression.entries) <= MAX_VARYING_TABLE_ENTRIES:
        return False
    if all(map(is_uniform, expression.entries)):
        literals = {entry for entry in expression.entries if not isinstance(entry, IrNode)}
        return len(literals) > MAX_SUM_DOMAIN_SIZE
    return len(expression.variables) > MAX_VARYING_TABLE_VARIABLES


def _can_sample(graph: SymbolicGraph, var: Var) -> bool:
    """Return whether sampling `var` cannot violate the plan."""
    return not any(map(graph.is_annotated_symbolic, graph.find_ancestors([var])))
