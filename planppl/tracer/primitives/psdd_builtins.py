"""Traces `uniform_psdd`, `load_psdd` and `learn_psdd`, and registers `sample` and `observe` for PSDDs.

The checker reads only the program: it loads, learns and compiles no circuit. Its PSDD distributions have an
empty `psdd_json`.
"""

from collections.abc import Sequence

from planppl.ir.dataflow import INF, IrNode, IrValue, and_, equal, is_boolean, not_, or_, select
from planppl.ir.operations import Opcode
from planppl.psdd.learning.options import LearningOptions
from planppl.symbolic.abstract_values import UnkD
from planppl.symbolic.expressions import (
    Scalar,
    build_expression,
    collect_variables,
    get_number,
    make_variable_reference,
)
from planppl.symbolic.graph import SampleEvent
from planppl.symbolic.nodes import Refusal
from planppl.symbolic.psdd_nodes import PSDD_FAMILY, PsddNode, UnloadedPsddNode
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.settings import MAX_STATIC_COMBINATIONS
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_expressions
from planppl.tracer.core.type_checks import describe_type
from planppl.tracer.core.values import (
    Cell,
    Distribution,
    DistributionTag,
    Function,
    ListValue,
    Value,
)
from planppl.tracer.core.views import BitsView
from planppl.tracer.operations.psdd_variables import convert_unlocated_errors, get_bit
from planppl.tracer.operations.sequences import coerce_to_integer, get_length
from planppl.tracer.primitives import conditioning, enumeration, observed_values, sampling
from planppl.tracer.primitives.psdd_checks import install_psdd_check_refinement
lazy from planppl.psdd.formula import MAX_VARIABLES
lazy from planppl.psdd.tracing.circuit_passes import trace_log_mass
lazy from planppl.psdd.tracing.interning import InternedPsdd, intern_psdd

# The optional parameters of `learn_psdd` that follow `constraint`, in positional order.
LEARNING_OPTION_NAMES = tuple(name for name in LearningOptions.__dataclass_fields__ if name != "threads")


def uniform_psdd(trace: Trace, n: Value, constraint: Value) -> Distribution:
    """Return the uniform distribution over the states of `n` bits that satisfy `constraint`."""
    _require_constraint(constraint)
    width = trace.force_value(coerce_to_integer(trace, n), "the width of a PSDD")
    is_in_range = and_(width >= 1, width <= MAX_VARIABLES)
    message = f"a PSDD must have 1 to {MAX_VARIABLES:,} bits, got {{value}}"
    trace.require_condition(is_in_range, message, message_value=width, code="bad-argument")
    if isinstance(width, IrNode) and not width.is_uniform:
        raise ProgramError("the width of a PSDD cannot be random", "type-error")
    with convert_unlocated_errors():
        interned = trace.host.psdd_provider.build_uniform(trace, width, constraint)
        return _make_distribution(trace, interned, width)


def load_psdd(trace: Trace, path: Value) -> Distribution:
    """Return the distribution of the PSDD in the file at `path`, which is relative to the program."""
    if not isinstance(path, str):
        raise ProgramError(
            f"the `path` of `load_psdd` must be a string, got {describe_type(path)}", "type-error"
        )
    with convert_unlocated_errors():
        return _make_distribution(trace, trace.host.psdd_provider.load_file(trace, path))


def learn_psdd(trace: Trace, rows: Value, constraint: Value = None, *option_values: Value) -> Distribution:
    """Return the distribution that is learned from `rows`, a sequence or a path, under `constraint`.

    `option_values` follows the order of `LEARNING_OPTION_NAMES`.
    """
    if constraint is not None:
        _require_constraint(constraint)
    options = dict(zip(LEARNING_OPTION_NAMES, option_values, strict=False))
    are_options_literal = all(
        value is None or isinstance(value, (str, int, float)) for value in option_values
    )
    if find_expressions([rows]) or not are_options_literal:
        raise ProgramError(
            "`learn_psdd` needs `rows` that are not random, and constant options", "type-error"
        )

    # These two calls only validate, so that the checker reports their errors too.
    with convert_unlocated_errors():
        LearningOptions.from_keywords(dict(options))
    if not isinstance(rows, str):
        get_length(trace, rows)

    with convert_unlocated_errors():
        interned = trace.host.psdd_provider.learn_from_rows(trace, rows, constraint, options)
        return _make_distribution(trace, interned)


def _require_constraint(constraint: Value) -> None:
    if not isinstance(constraint, (Function, str)):
        expected = "a constraint is a function of a list of bits, or the path of a .cnf or .sdd file"
        raise ProgramError(f"{expected}, got {describe_type(constraint)}", "type-error")


def _make_distribution(
    trace: Trace, interned: InternedPsdd | None, width: IrValue | None = None
) -> Distribution:
    """Return the distribution value of `interned`, whose one component is its width.

    In the checker `interned` is None, and `width` is None unless the program gives it.
    """
    tag = DistributionTag(PSDD_FAMILY, trace.span_index)
    if interned is None:
        return Distribution(tag, trace.make_unknown() if width is None else width)
    return Distribution(tag._replace(psdd_json=interned.json_text), interned.psdd.variables)


def _sample_psdd(trace: Trace, distribution: Distribution, site: int | None) -> Value:
    """Return the bits of a new PSDD variable: a view if it stays symbolic, or else a list of samples."""
    psdd_json = distribution.tag.psdd_json
    node: PsddNode
    if not psdd_json:
        width = get_number(distribution.components[0])
        node = UnloadedPsddNode(PSDD_FAMILY, "", False, trace.make_unknown(False))
    elif trace.settings.enumerates_support or enumeration.is_enumerated(trace, site):
        return _enumerate_states(trace, psdd_json, site)
    else:
        width = bit_count = intern_psdd(psdd_json).psdd.variables
        node = PsddNode(PSDD_FAMILY, psdd_json, False, 0.0, (0.0, 0.0) * bit_count)

    sites = sampling.make_site_set(site)
    if sampling.is_sampled_eagerly(trace, site):
        return _sample_bits(trace, node, width, sites)
    variable = trace.graph.add_node(node, sites)
    install_psdd_check_refinement(trace)
    return BitsView(width, make_variable_reference(variable))


def _sample_bits(trace: Trace, node: PsddNode, width: IrValue, sites: frozenset[int]) -> ListValue:
    """Return a list of `width` bits sampled from `node`. For an unknown `width`, one bit summarizes all."""
    if isinstance(node, UnkD):
        bit_count = 1 if isinstance(width, IrNode) else int(width)
        bits = [trace.make_unknown(False) > 0.0 for _ in range(bit_count)]
    else:
        bits = list(node.sample_bits(trace.builder))
    refusal = None
    if trace.settings.engine == "none":
        refusal = Refusal((), "the engine `none` draws every variable")
    trace.graph.on_sample(SampleEvent(sites, refusal), tuple(bits))
    bit_list = trace.allocate_list(bits)
    if isinstance(width, IrNode):
        bit_list.items = []
        bit_list.summary_elements = list(bits)
        bit_list.prefix_length = width
    return bit_list


def _enumerate_states(trace: Trace, psdd_json: str, site: int | None) -> ListValue:
    """Return each particle's bits in an enumeration of the PSDD's states, and weight by their probability."""
    psdd = intern_psdd(psdd_json).psdd
    states = psdd.enumerate_states(None if trace.settings.enumerates_support else MAX_STATIC_COMBINATIONS)
    if states is None:
        raise ProgramError("this PSDD has too many states for `enumerate`: use `pf`", "wrong-method")
    state_index = enumeration.select_support_value(trace, 0.0, len(states) - 1.0, site)
    log_probability, *bits = (
        trace.builder.load_entry(trace.host.intern_constants(tuple(column.tolist())), state_index)
        for column in (psdd.compute_log_likelihoods(states), *states.T.astype(float))
    )
    trace.add_log_weight(trace.force_mask(), log_probability)
    return trace.allocate_list(bit > 0.0 for bit in bits)


def _observe_psdd(trace: Trace, distribution: Distribution, value: Value) -> None:
    conditioning.apply_factor(trace, _build_log_probability(trace, distribution, value))


def _build_log_probability(trace: Trace, distribution: Distribution, value: Value) -> Scalar:
    """Return the log probability of the present bits of `value`, under a PSDD or a choice among PSDDs."""
    graph = trace.graph
    if distribution.tag.family == "either":
        condition, *arms = distribution.get_choice()
        log_probabilities = []
        for arm, mask in zip(arms, (condition, build_expression(Opcode.NOT, condition)), strict=True):
            with trace.restrict_mask(graph.substitute_samples(mask)):
                log_probabilities.append(_build_log_probability(trace, arm, value))
        return build_expression(
            Opcode.SELECT, *map(graph.substitute_samples, (condition, *log_probabilities))
        )

    if not distribution.tag.psdd_json:
        # The checker has no circuit, but must sample the same variables as a run.
        for expression in find_expressions([value]):
            variables = collect_variables([graph.substitute_samples(expression)])
            is_vector = any(isinstance(graph.nodes[variable], PsddNode) for variable in variables)
            trace.force_value(get_bit(trace, expression, 0) if is_vector else expression, "an observed value")
        return trace.make_unknown(False)

    psdd = intern_psdd(distribution.tag.psdd_json).psdd
    items = observed_values.read_observed_items(trace, value, psdd.variables)
    if psdd.names and isinstance(value, Cell) and value.is_direct_load:
        items = _reorder_by_column_name(trace, value, items, psdd.names)
    log_indicators = [*_build_log_indicators(trace, item) for item in items]
    return trace_log_mass(psdd, tuple(log_indicators))


def _reorder_by_column_name(trace: Trace, row: Cell, items: list[Value], names: Sequence[str]) -> list[Value]:
    """Return the `items` of `row` in the order of the PSDD's column `names`, if `row` has all of them.

    Otherwise the order is unchanged, and it is an error if `row` has one of `names` at a different index.
    """
    cells = [item for item in items if isinstance(item, Cell)]
    layout_index = trace.builder.load_entry("value", row.value - 1.0)
    # Negative for a name that the row does not have.
    offsets = [trace.builder.load_entry("field:" + name, layout_index) for name in names]
    has_all_names = and_(row.kind > 0.0, *(offset >= 0.0 for offset in offsets))
    is_reordered = or_(
        *(and_(offset >= 0.0, not_(equal(offset, index))) for index, offset in enumerate(offsets))
    )
    trace.require_condition(
        or_(has_all_names, row.kind <= 0.0, not_(is_reordered)),
        "{cell}: only some columns have the names of the PSDD's columns, and those are in another order",
        row,
        code="unknown-column",
    )
    return [
        Cell.from_index(trace.builder, select(has_all_names, row.value + offset, cell.cell_index))
        for offset, cell in zip(offsets, cells, strict=True)
    ]


def _build_log_indicators(trace: Trace, item: Value) -> tuple[IrValue, IrValue]:
    """Return the log indicators that the observed bit `item` is 0 and is 1. Both are 0 if it is missing."""
    is_present, observed = observed_values.read_observed_number(trace, item)
    allows_zero = or_(not_(is_present), equal(observed, 0.0))
    allows_one = or_(not_(is_present), equal(observed, 1.0))
    if isinstance(item, Cell):
        message = "{cell}, but a bit is 0 or 1"
        trace.require_condition(or_(allows_zero, allows_one), message, item, code="not-a-bit")
    elif not is_boolean(observed):
        message = "a bit is 0 or 1, got {value}"
        trace.require_condition(
            or_(allows_zero, allows_one), message, message_value=observed, code="not-a-bit"
        )
    return select(allows_zero, 0.0, -INF), select(allows_one, 0.0, -INF)


sampling.SAMPLE_HANDLERS[PSDD_FAMILY] = _sample_psdd
conditioning.OBSERVE_HANDLERS[PSDD_FAMILY] = _observe_psdd
