"""Separates a traced step into its arithmetic on parameters, and the routing of values between visits.

While a program is recorded, a varying slot or tape entry holds a *reference*: either a literal, or a tag that
names an output of an earlier visit. A varying node that only copies or selects references by uniform
conditions is an *alias*. The recording resolves aliases, so `effects[row.group]` costs a sweep one load.
"""

from collections.abc import Sequence
from typing import NamedTuple

from planppl.inference.density.parameter_trace import ParameterTrace
from planppl.inference.density.supports import apply_assumed_bounds, find_even_parameters
from planppl.inference.density.transforms import ParameterInputs, Transform, build_transform
from planppl.ir.dataflow import (
    INF,
    TAPE_TABLE_NAME,
    IrNode,
    IrValue,
    and_,
    is_literal,
    is_uniform,
    not_,
    or_,
    select,
    sort_topologically,
    sum_terms,
)
from planppl.ir.operations import Opcode
from planppl.ir.rewriting import NodeSubstitution
from planppl.tracer.core.transitions import Transition
from planppl.tracer.history.tape_records import RECORD_HEADER_SIZE

# The tag of output k of visit v is `FIRST_TAG + v * TAGS_PER_VISIT + k`, which a float holds exactly.
FIRST_TAG = -8_317_465_290_137_453.0
TAGS_PER_VISIT = 2**22


class ParameterTemplate(NamedTuple):
    """Locates one parameter in a step."""

    inputs: ParameterInputs
    output_indices: tuple[int, ...]  # of its value, and then of any location and scale of its prior


class StepTemplate(NamedTuple):
    """Holds the arithmetic of a step, as a function of `constants`, `aliases` and its parameters' inputs."""

    trace: ParameterTrace
    constants: list[IrNode]  # uniform
    aliases: list[IrNode]
    parameters: list[ParameterTemplate]
    prior_arguments: list[IrValue]
    outputs: list[IrValue]
    log_coordinate_density: IrValue
    log_value_density: IrValue  # without the Jacobians of the transforms
    faults: list[IrValue]
    slot_references: list[IrValue]  # for the varying slots of the target shape
    record_references: list[IrValue]
    recorded_references: list[IrValue]  # for `trace.list_recorded_nodes()`

    def list_logged_references(self) -> list[IrNode]:
        """Return those of `recorded_references` that are not literals, which each visit must log."""
        return [reference for reference in self.recorded_references if type(reference) is IrNode]


def _is_uniform_select(node: IrNode) -> bool:
    return node.opcode is Opcode.SELECT and is_uniform(node.args[0])


def _find_aliases(nodes: Sequence[IrNode]) -> tuple[set[IrValue], dict[IrValue, IrNode]]:
    """Return the aliases among the sorted varying `nodes`, and the other selects that may copy one."""
    aliases: set[IrValue] = set()
    routing_selects: dict[IrValue, IrNode] = {}
    for node in nodes:
        if node.opcode in (Opcode.SLOT, Opcode.RECORD_ADDRESS) or node.immediate == TAPE_TABLE_NAME:
            aliases.add(node)
        elif _is_uniform_select(node):
            arms = node.args[1:]
            if all(arm in aliases or is_uniform(arm) for arm in arms):
                aliases.add(node)
            elif any(arm in aliases or arm in routing_selects for arm in arms):
                routing_selects[node] = node
    return aliases, routing_selects


def read_reference(alias: IrValue) -> IrValue:
    """Return the reference that `alias` holds in the recording, which is a float even in a Boolean slot."""
    if isinstance(alias, IrNode) and alias.is_boolean and not alias.is_uniform:
        return alias.builder.read_slot(alias.index, is_uniform=False)
    return alias


def _strip_nan_guard(log_weight: IrValue) -> IrValue:
    """Return `log_weight` without an outer conversion of NaN to -inf, which only the total needs."""
    match log_weight:
        case IrNode(opcode=Opcode.MAX, args=(operand, bound)) if is_literal(bound, -INF):
            return _strip_nan_guard(operand)
        case IrNode(opcode=Opcode.SELECT, args=(condition, if_true, if_false)):
            if is_uniform(if_true) or is_uniform(if_false):  # a mask, and not a long chain of choices
                return select(condition, _strip_nan_guard(if_true), _strip_nan_guard(if_false))
    return log_weight


def _build_transforms(
    transition: Transition, trace: ParameterTrace, substitution: NodeSubstitution
) -> list[tuple[ParameterInputs, Transform]]:
    """Return the transform of each parameter of `trace`, and add its value to `substitution`."""
    if not trace.parameters:
        return []
    log_weights = [_strip_nan_guard(update.log_weight) for update in trace.weight_updates]
    draws = apply_assumed_bounds(trace.parameters, log_weights)
    results = [*(*output.exports, *[*pair for pair in output.moments or ()]) for output in trace.outputs]
    stored_values = [*transition.varying_values, *transition.tape_record, *trace.list_recorded_nodes()]
    even_parameters = find_even_parameters(draws, [*log_weights, *results, *stored_values])
    transforms = []
    for index, draw in enumerate(draws):
        mask, low, high, *params = substitution.rewrite_values([draw.mask, draw.low, draw.high, *draw.params])
        load_index = trace.builder.get_particle_index() + float(index)
        inputs = ParameterInputs(
            *(trace.builder.load_entry(name, load_index) for name in ParameterInputs._fields)
        )
        draw = draw._replace(mask=mask, low=low, high=high, params=params)
        transform = build_transform(draw, inputs, draw.value in even_parameters)
        substitution[draw.value] = transform.value
        transforms.append((inputs, transform))
    return transforms


def build_step_template(transition: Transition, visit_index: IrValue) -> StepTemplate:
    """Return the template of `transition`, whose references use the uniform `visit_index`."""
    trace = transition.trace
    assert isinstance(trace, ParameterTrace)
    substitution = NodeSubstitution()
    transforms = _build_transforms(transition, trace, substitution)
    rewrite = substitution.rewrite_values
    log_weight = sum_terms(rewrite([_strip_nan_guard(update.log_weight) for update in trace.weight_updates]))
    log_jacobian = sum_terms(rewrite([draw.log_jacobian for draw in trace.parameters]))
    log_densities = [
        log_weight + sum_terms(_strip_nan_guard(item.log_coordinate_density) for _, item in transforms),
        log_weight - log_jacobian + sum_terms(item.log_value_density for _, item in transforms),
    ]
    conditions = [check.condition for check in trace.runtime_checks if not is_uniform(check.condition)]
    faults = rewrite(list(dict.fromkeys(conditions))) if trace.weight_updates or transforms else []
    record_entries = transition.tape_record[RECORD_HEADER_SIZE:]
    stored_values = rewrite([*transition.varying_values, *record_entries, *trace.list_recorded_nodes()])
    reported_values = [*(item.value, *item.location_and_scale) for _, item in transforms]
    roots = [*log_densities, *faults, *stored_values, *reported_values]
    aliases, routing_selects = _find_aliases(sort_topologically(roots, include_uniform=False))

    # The uniform condition under which each value is stored, since its adjoint is 0 but its partials NaN.
    conditions_by_value: dict[IrValue, IrValue] = dict.fromkeys(stored_values, True)
    for node in reversed(routing_selects.values()):
        if node in conditions_by_value:
            for arm, condition in zip(node.args[1:], (node.args[0], not_(node.args[0])), strict=True):
                is_selected = and_(conditions_by_value[node], condition)
                conditions_by_value[arm] = or_(conditions_by_value.get(arm, False), is_selected)
    output_indices = {value: index for index, value in enumerate(dict.fromkeys(reported_values))}
    references: dict[IrValue, IrValue] = {}
    for value, condition in conditions_by_value.items():
        if value in aliases or is_uniform(value):
            references[value] = read_reference(value)
        elif value not in routing_selects:
            output_index = output_indices.setdefault(select(condition, value, 0.0), len(output_indices))
            references[value] = visit_index * float(TAGS_PER_VISIT) + (FIRST_TAG + output_index)
    for node in routing_selects.values():
        if node in conditions_by_value:
            references[node] = select(node.args[0], references[node.args[1]], references[node.args[2]])

    roots = [*log_densities, *faults, *output_indices]
    parameter_inputs = {*inputs for inputs, _ in transforms}
    computed_nodes = sort_topologically(roots, include_uniform=False, excluded=aliases | parameter_inputs)
    operands = [
        value
        for value in dict.fromkeys([*roots, *[*node.args for node in computed_nodes]])
        if type(value) is IrNode
    ]
    parameters = [
        ParameterTemplate(
            inputs,
            tuple(output_indices[value] for value in (item.value, *item.location_and_scale)),
        )
        for inputs, item in transforms
    ]
    stored_references = [references[value] if type(value) is IrNode else value for value in stored_values]
    slot_count = len(transition.varying_values)
    record_end = slot_count + len(record_entries)
    return StepTemplate(
        trace,
        constants=[node for node in operands if node.is_uniform],
        aliases=[node for node in operands if node in aliases],
        parameters=parameters,
        prior_arguments=rewrite([*draw.params for draw in trace.parameters]),
        outputs=list(output_indices),
        log_coordinate_density=log_densities[0],
        log_value_density=log_densities[1],
        faults=faults,
        slot_references=stored_references[:slot_count],
        record_references=[
            *transition.tape_record[:RECORD_HEADER_SIZE],
            *stored_references[slot_count:record_end],
        ],
        recorded_references=stored_references[record_end:],
    )
