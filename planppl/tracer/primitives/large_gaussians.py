"""Detects a large linear-Gaussian state, before the quadratic cost of tracing its swaps is paid."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from math import inf

from planppl.data.cell_kinds import NUMBER_KIND
from planppl.ir.dataflow import and_, equal, is_literal, is_uniform
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import Affine, Scalar, build_expression, collect_variables, is_number
from planppl.symbolic.nodes import Node
from planppl.symbolic.normal_forms import flatten_to_affine, match_monomial, sum_affine_coefficients
from planppl.tracer.core.settings import TraceSettings
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_expressions
from planppl.tracer.core.values import ComputedCell, ListValue, Value
from planppl.tracer.primitives.guided_sampling import ConcreteTrace
from planppl.tracer.primitives.parameters import INVALID_COVARIANCE_MESSAGE

# The Gaussian ancestors of an observation from which the state is large. With fewer, tracing is cheap.
MIN_LARGE_STATE_SIZE = 12
# The items of a correlated `MvGaussian` from which its factorization, which is cubic, is too long to trace.
MIN_LARGE_COVARIANCE_SIZE = 24
# The entries in a row of a matrix, from which the loop that builds it is too long to trace twice.
MIN_LONG_ROW_SIZE = 40

_COVARIANCE_CONSUMER = "a large covariance"

_min_reported_size = ContextVar("min_reported_size", default=inf)


class LargeGaussianState(Exception):
    """Report that a trace has met about `variable_count` dependent Gaussians.

    `may_be_exact` is false if the run has to sample a continuous variable.
    """

    def __init__(self, variable_count: int, may_be_exact: bool) -> None:
        self.variable_count = variable_count
        self.may_be_exact = may_be_exact


@contextmanager
def detect_large_states(settings: TraceSettings, min_size: float = 0) -> Iterator[None]:
    """Within the `with` block, let a trace raise `LargeGaussianState` for `min_size` variables or more.

    None does if a run under `settings` needs more from the state than its outputs and its evidence.
    """
    may_defer = settings.engine == "ssi" and settings.nested_call is None and settings.predictions == "none"
    token = _min_reported_size.set(min_size if may_defer else inf)
    try:
        yield
    finally:
        _min_reported_size.reset(token)


def _needs_samples(trace: Trace, variances: Sequence[Scalar]) -> bool:
    """Return whether `variances` have a continuous variable, other than one conjugate scale of them all."""
    variances = [trace.graph.substitute_samples(item) for item in variances if not is_literal(item, 0)]
    variables = [var for var in collect_variables(variances) if not var.domain]
    if len(variables) != 1 or trace.graph.nodes[variables[0]].family_name not in ("Gamma", "InvGamma"):
        return bool(variables)
    return not all(monomial and monomial.variable for monomial in map(match_monomial, variances))


def _report_large_state(trace: Trace, variable_count: int, variances: Sequence[Scalar]) -> None:
    """Raise `LargeGaussianState` if the run has asked for that. `variances` are some of the state's."""
    if variable_count >= _min_reported_size.get() and isinstance(trace, ConcreteTrace):
        has_draws = any(event.sites.isdisjoint(trace.discrete_sites) for event, _ in trace.draws)
        raise LargeGaussianState(variable_count, not (has_draws or _needs_samples(trace, variances)))


def check_observed_ancestors(trace: Trace, node: Node) -> None:
    """Report a large state if the observed `node` is a Gaussian that is linear in one.

    If the data select the variable, the state must have a time-varying part. A hierarchical model without
    one is sparse, and is traced faster.
    """
    graph = trace.graph
    if len(graph.nodes) < max(MIN_LARGE_STATE_SIZE, _min_reported_size.get()) or not node.is_gaussian:
        return
    mean = graph.substitute_samples(node.params[0])
    gaussians = [
        var for var in graph.find_ancestors(collect_variables([mean])) if graph.nodes[var].is_gaussian
    ]
    if len(gaussians) < MIN_LARGE_STATE_SIZE or not isinstance(trace, ConcreteTrace):
        return
    has_state = any(not var.sites.isdisjoint(trace.time_varying_sites) for var in gaussians)
    if isinstance(mean, Affine) or (has_state and sum_affine_coefficients(mean) is not None):
        variances = [graph.nodes[var].params[1] for var in gaussians]
        _report_large_state(trace, len(gaussians), [*variances, node.params[1]])


def _specialize_present_cells(trace: Trace, row: ListValue) -> None:
    """Replace the computed cells of `row` by their numbers if none is missing, to save a check for each."""
    cells = [item for item in row.items if isinstance(item, ComputedCell)]
    are_present = and_(*(equal(cell.kind, NUMBER_KIND) for cell in cells))
    if cells and is_uniform(are_present) and trace.specialize_on(are_present):
        row.items = [item.value if isinstance(item, ComputedCell) else item for item in row.items]


def check_matrix_rows(trace: Trace, values: Sequence[Value]) -> None:
    """Report a large state if a list in `values` starts with a long row, after one iteration of a loop.

    If the graph defers Gaussians, sample the variables of a kernel in that row instead, so that the other
    rows are only numbers.
    """
    for matrix in values:
        if not (isinstance(matrix, ListValue) and matrix.items):
            continue
        if isinstance(row := matrix.items[0], ListValue) and len(row.items) >= MIN_LONG_ROW_SIZE:
            expressions = find_expressions(row.items)
            kernel_entries = [entry for entry in expressions if flatten_to_affine(entry) is None]
            _report_large_state(trace, len(row.items), kernel_entries)
            if trace.graph.defers_gaussians and kernel_entries:
                trace.force_value(kernel_entries[0], _COVARIANCE_CONSUMER)
            if trace.graph.defers_gaussians and isinstance(last_row := matrix.items[-1], ListValue):
                _specialize_present_cells(trace, last_row)


def try_defer_items(
    trace: Trace, means: Sequence[Scalar], covariance: Sequence[Sequence[Scalar]], site: int | None
) -> list[Scalar] | None:
    """Return the items of a large, correlated MvGaussian of `site`, or None unless the graph defers them."""
    if len(means) < MIN_LARGE_COVARIANCE_SIZE or not isinstance(trace, ConcreteTrace):
        return None
    if all(is_literal(entry, 0) for index, row in enumerate(covariance) for entry in row[:index]):
        return None
    _report_large_state(trace, len(means), covariance[0])
    if not trace.graph.defers_gaussians or (site is not None and trace.register_site(site, False)):
        return None
    rows = [
        [entry if is_number(entry) else trace.force_value(entry, _COVARIANCE_CONSUMER) for entry in row]
        for row in covariance
    ]
    noises, is_valid = trace.graph.defer_noise(rows, frozenset(() if site is None else [site]))
    trace.require_condition(is_valid, INVALID_COVARIANCE_MESSAGE, code="invalid-parameter")
    items = [build_expression(Opcode.ADD, *pair) for pair in zip(means, noises, strict=True)]
    trace.temporary_roots += items
    return items
