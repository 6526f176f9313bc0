"""Rewrites the nodes of a step into cheaper ones, before native code generation.

A program's values and the faults stay exact. The log-weight and symbolic Gaussians may round differently.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from planppl.ir import dataflow
from planppl.ir.dataflow import IrNode, IrValue, is_literal, is_uniform, sort_topologically
from planppl.ir.operations import OPERATIONS, Opcode, is_expensive
from planppl.ir.step import Step, WeightDiagnostics
lazy from planppl.ir.contraction import contract_gaussian_algebra

MAX_ENTROPY_POWER_DEPTH = 3  # in nested products, which are searched for constant factors

type Substitution = dict[IrValue, IrValue]

_SIMPLIFYING_CONSTRUCTORS: Mapping[Opcode, Callable[..., IrValue]] = frozendict(
    {
        Opcode.ADD: dataflow.add,
        Opcode.AND: dataflow.and_,
        Opcode.OR: dataflow.or_,
        Opcode.NOT: dataflow.not_,
        Opcode.SELECT: dataflow.select,
    }
)


def _build_operation(opcode: Opcode, *args: IrValue) -> IrValue:
    constructor = _SIMPLIFYING_CONSTRUCTORS.get(opcode)
    return constructor(*args) if constructor else dataflow.apply_operation(opcode, *args)


def _is_select_of_uniforms(node: IrNode) -> bool:
    return node.opcode is Opcode.SELECT and all(map(is_uniform, node.args[1:]))


def _simplify_operation(node: IrNode, args: Sequence[IrValue]) -> IrValue:
    """Return the operation of `node` on the new operands `args`, in a cheaper form with the same value."""
    opcode = node.opcode
    varying_args = [arg for arg in args if type(arg) is IrNode and not arg.is_uniform]
    if len(varying_args) == 1 and _is_select_of_uniforms(varying_args[0]) and opcode is not Opcode.SELECT:
        # Inside the select, the operation runs once per arm and not per particle, and folds on literals.
        selection = varying_args[0]
        condition, *arms = selection.args
        will_fold = not any(isinstance(arg, IrNode) and arg is not selection for arg in (*args, *arms))
        if is_expensive(opcode) or will_fold:
            if_true, if_false = (
                _build_operation(opcode, *(arm if arg is selection else arg for arg in args)) for arm in arms
            )
            return dataflow.select(condition, if_true, if_false)
    if opcode is Opcode.LE and is_literal(args[0], 0):
        upper = args[1]
        if isinstance(upper, IrNode) and upper.opcode is Opcode.EXP:  # 0 <= exp(x) unless x is NaN
            return dataflow.equal(upper.args[0], upper.args[0])
    return _build_operation(opcode, *args)


def _collect_guard_facts(guards: Iterable[IrValue]) -> Substitution:
    """Return the Boolean nodes whose values follow from `guards`, with those values."""
    facts: Substitution = {}
    for guard in guards:
        if isinstance(guard, IrNode):
            facts[guard] = True
            if guard.opcode is Opcode.NOT and isinstance(guard.args[0], IrNode):
                facts[guard.args[0]] = False
    return facts


def _rewrite_nodes(
    nodes: Iterable[IrNode], rule: Callable[[IrNode, list[IrValue]], IrValue], facts: Substitution
) -> Substitution:
    """Return the replacement of each of the topologically sorted `nodes` that changes, starting from `facts`.

    `rule(node, new_args)` rebuilds each varying pure operation.
    """
    replacements = dict(facts)
    are_unchanged = replacements.keys().isdisjoint
    for node in nodes:
        opcode = node.opcode
        if are_unchanged(node.args) and (node.is_uniform or opcode not in OPERATIONS):
            if opcode is Opcode.EQ and node.is_uniform and IrNode not in map(type, node.args):
                replacements[node] = dataflow.equal(*node.args)
        elif node not in facts:
            args = [replacements.get(arg, arg) for arg in node.args]
            if opcode in OPERATIONS:
                rebuilt = _build_operation(opcode, *args) if node.is_uniform else rule(node, args)
            elif opcode is Opcode.REDUCE_MAX:
                rebuilt = dataflow.reduce_max(args[0])
            else:
                rebuilt = node.builder.intern_node(
                    opcode, tuple(args), node.immediate, node.is_uniform, node.is_boolean
                )
            if rebuilt is not node:
                replacements[node] = rebuilt
    return replacements


def _factor_faults(faults: Iterable[IrValue]) -> tuple[IrValue, ...]:
    """Return `faults` with those that have one uniform conjunct merged. The arms of a branch then cancel."""
    conditions_by_conjunct: dict[IrValue, list[IrValue]] = {}
    other_faults: list[IrValue] = []
    for fault in faults:
        if isinstance(fault, IrNode) and fault.opcode is Opcode.AND and sum(map(is_uniform, fault.args)) == 1:
            condition, conjunct = sorted(fault.args, key=is_uniform)
            conditions_by_conjunct.setdefault(conjunct, []).append(condition)
        else:
            other_faults.append(fault)
    merged_faults = (
        dataflow.and_(conjunct, dataflow.or_(*conditions))
        for conjunct, conditions in conditions_by_conjunct.items()
    )
    return (*other_faults, *merged_faults)


def _simplify_log_weight(log_weight: IrValue, shared_nodes: set[IrNode]) -> IrValue:
    """Return `log_weight` with fewer divisions and logarithms. The step computes `shared_nodes` anyway."""
    reciprocals = {
        node.args[1]: node
        for node in shared_nodes
        if node.opcode is Opcode.DIV and is_literal(node.args[0], 1)
    }

    def rewrite_operation(node: IrNode, args: list[IrValue]) -> IrValue:
        if node in shared_nodes:
            return node
        first = args[0]
        if node.opcode is Opcode.DIV and not isinstance(first, IrNode) and args[1] in reciprocals:
            return dataflow.mul(first, reciprocals[args[1]])
        if node.opcode is Opcode.LOG and isinstance(first, IrNode) and first.opcode is Opcode.EXP:
            return first.args[0]
        return _build_operation(node.opcode, *args)

    nodes = sort_topologically([log_weight], include_uniform=False)
    replacements = _rewrite_nodes(nodes, rewrite_operation, {})
    return replacements.get(log_weight, log_weight)


def _split_entropy_power(
    entropy_power: IrValue, depth: int = MAX_ENTROPY_POWER_DEPTH
) -> tuple[IrValue, IrValue]:
    """Return a uniform and a varying factor of `entropy_power`. The second is 1 if it is uniform."""
    if not isinstance(entropy_power, IrNode) or entropy_power.is_uniform:
        return entropy_power, 1.0
    if entropy_power.opcode is Opcode.MUL and depth:
        left, right = entropy_power.args
        if not isinstance(right, IrNode) and right > 0:
            return right, left
        (left_scale, left), (right_scale, right) = (
            _split_entropy_power(arg, depth - 1) for arg in (left, right)
        )
        if not any(map(is_uniform, entropy_power.args)):  # a uniform node might be negative
            return dataflow.mul(left_scale, right_scale), dataflow.mul(left, right)
    return 1.0, entropy_power


def list_state_outputs(step: Step) -> list[IrValue]:
    """Return the outputs of `step` other than its log-weight, its faults and its diagnostics."""
    moments = [*pair for pair in step.moments]
    return [*step.uniform_slots, *step.varying_slots, *moments, *step.exports, *step.record]


def _list_outputs(step: Step) -> list[IrValue]:
    return [step.log_weight, *step.faults, *list_state_outputs(step), *(step.diagnostics or ())]


def _substitute_outputs(
    step: Step, substitute_values: Callable[[Sequence[IrValue]], Sequence[IrValue]]
) -> Step:
    """Return a copy of `step` with `substitute_values` applied to each group of its outputs."""
    return replace(
        step,
        faults=tuple(substitute_values(step.faults)),
        log_weight=substitute_values([step.log_weight])[0],
        uniform_slots=tuple(substitute_values(step.uniform_slots)),
        varying_slots=tuple(substitute_values(step.varying_slots)),
        moments=tuple((mean, variance) for mean, variance in map(substitute_values, step.moments)),
        exports=tuple(substitute_values(step.exports)),
        record=tuple(substitute_values(step.record)),
        diagnostics=step.diagnostics and WeightDiagnostics(*substitute_values(step.diagnostics)),
    )


def simplify_step(step: Step) -> Step:
    """Return a copy of `step` whose outputs are cheaper to compute wherever its guards hold."""
    nodes = sort_topologically(_list_outputs(step))
    replacements = _rewrite_nodes(nodes, _simplify_operation, _collect_guard_facts(step.guards))
    step = _substitute_outputs(step, lambda values: [replacements.get(value, value) for value in values])
    if step.gaussian_slots:
        step = _substitute_outputs(step, contract_gaussian_algebra(step, _list_outputs(step)).rewrite_values)
    step.faults = _factor_faults(step.faults)
    if not is_uniform(step.log_weight):
        shared_nodes = set(
            sort_topologically([*step.faults, *list_state_outputs(step)], include_uniform=False)
        )
        step.log_weight = _simplify_log_weight(step.log_weight, shared_nodes)
    if step.diagnostics:
        row, expected_log_weight, entropy_power = step.diagnostics
        uniform_factor, entropy_power = _split_entropy_power(entropy_power)
        step.diagnostics = WeightDiagnostics(
            row, expected_log_weight - 0.5 * dataflow.log(uniform_factor), entropy_power
        )
    return step
