"""Traces `sample`, which creates a random variable and samples it if the plan or the method requires it."""

from collections.abc import Callable, Sequence

from planppl.diagnostics import NO_SPAN
from planppl.distributions import FAMILIES
from planppl.ir.dataflow import IrNode, IrValue, is_literal, is_uniform, not_, select
from planppl.ir.operations import Opcode
from planppl.symbolic import finite_tables
from planppl.symbolic.expressions import (
    Apply,
    Scalar,
    SymbolicOpcode,
    Table,
    build_expression,
    collect_variables,
    is_number,
    make_variable_reference,
)
from planppl.symbolic.nodes import Node
from planppl.symbolic.substitution import map_numbers
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.host import FiniteBounds
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_expressions
from planppl.tracer.core.type_checks import describe_type
from planppl.tracer.core.values import AbstractVector, Distribution, Value, get_scalar
from planppl.tracer.operations.arrays import sum_scalars
from planppl.tracer.operations.merging import MergeError, make_conditional_merger
from planppl.tracer.primitives import enumeration, parameters
from planppl.tracer.primitives.guided_sampling import ConcreteTrace
from planppl.tracer.primitives.large_gaussians import try_defer_items

# The families with a requirement that relates their parameters to each other.
_JOINTLY_CONSTRAINED_FAMILIES = frozenset({"Categorical", "Multinomial", "Uniform", "RandInt"})


def sample_distribution(trace: Trace, distribution: Value, site: int | None) -> Value:
    """Trace `sample(distribution)` at `site`, and return its value, which may be symbolic."""
    distribution = require_distribution(distribution, "sample")
    trace.force_mask()
    if site is not None:
        trace.created_sites.add(site)
    handler = SAMPLE_HANDLERS.get(distribution.tag.family, sample_family)
    return handler(trace, distribution, site)


def require_distribution(value: Value, builtin_name: str) -> Distribution:
    """Return `value` if it is a distribution, else raise a type error that names `builtin_name`."""
    if not isinstance(value, Distribution):
        raise ProgramError(f"`{builtin_name}` needs a distribution, got {describe_type(value)}", "type-error")
    return value


def is_sampled_eagerly(trace: Trace, site: int | None) -> bool:
    """Return whether the engine or the plan samples a variable of `site` as soon as it is created."""
    return trace.settings.engine == "none" or (site is not None and trace.settings.plan.get(site) == "sample")


def make_site_set(site: int | None) -> frozenset[int]:
    """Return the set that contains only `site`, or the empty set if it is None."""
    return frozenset(() if site is None else [site])


def sample_family(trace: Trace, distribution: Distribution, site: int | None, item_index: int = 0) -> Value:
    """Create a variable of a `distribution` whose family is in `FAMILIES`, and return its value.

    `item_index` is its index in a multivariate Gaussian, which is part of the address of a guided draw.
    """
    family_name = distribution.tag.family
    span_index = distribution.tag.span_index
    graph = trace.graph
    mask = trace.force_mask()
    params: Sequence[Scalar] = [
        trace.specialize_finite_selects(graph.substitute_samples(param))
        for param in distribution.get_parameters()
    ]
    if trace.settings.enumerates_support:
        return _enumerate_support(trace, family_name, params)

    is_guided = (
        isinstance(trace, ConcreteTrace)
        and site is not None
        and family_name != "Multinomial"  # no proposal preserves the sum of its counts
        and trace.register_site(site, FAMILIES[family_name].is_discrete)
    )
    is_eager = is_guided or is_sampled_eagerly(trace, site)

    has_unknown_width = distribution.has_unknown_width
    if family_name == "RandInt" and not is_eager and (bounds := _specialize_bounds(trace, params, site)):
        params = (bounds.low, bounds.high)
        has_unknown_width = bounds.has_unknown_width
    domain = finite_tables.get_finite_domain(family_name, params)
    if has_unknown_width and domain and (is_eager or _decide_domain_is_too_large(trace, site)):
        domain = ()

    is_validated = True
    if collect_variables(params) or not is_eager:
        proxies = parameters.get_validity_proxies(trace, family_name, params)
        is_validated = parameters.is_fully_checkable(proxies)
        params = _mask_parameters(family_name, params, proxies, mask)
    if is_eager and collect_variables(params):
        trace.eliminate_dead_variables()
    # A node keeps its span only while its parameters still need validation.
    node = Node(family_name, *params, span_index=NO_SPAN if is_validated else span_index, domain=domain)
    if is_guided:
        assert isinstance(trace, ConcreteTrace) and site is not None
        return _sample_guided(trace, node, site, item_index)
    if enumeration.is_enumerated(trace, site) and enumeration.has_finite_support(node):
        return enumeration.enumerate_node(trace, node, site)

    variable = graph.create_variable(node, make_site_set(site), mask)
    if is_eager and variable in graph.nodes:
        graph.sample_variable(variable, None, mask)
    if FAMILIES[family_name].has_vector_support:
        items = [
            graph.substitute_samples(
                Apply(SymbolicOpcode.ITEM, (make_variable_reference(variable), index), span_index)
            )
            for index in range(FAMILIES[family_name].count_vector_entries(len(params)))
        ]
        return trace.allocate_list(AbstractVector(items) if has_unknown_width else items)
    if has_unknown_width and domain:  # `domain` only represents the real one, so the values are unknown
        return graph.substitute_samples(Table((variable,), [trace.make_unknown() for _ in domain]))
    return graph.substitute_samples(make_variable_reference(variable))


def _mask_parameters(
    family_name: str, params: Sequence[Scalar], proxies: Sequence[parameters.ValidityProxy], mask: IrValue
) -> Sequence[Scalar]:
    """Return `params` with valid defaults outside `mask`, where they have not been validated."""
    if mask is True:
        return params

    def mask_number(number: IrValue) -> IrValue:
        return select(mask, number, 1.0) if isinstance(number, IrNode) and not number.is_boolean else number

    are_all_literal = all(isinstance(param, (int, float)) for param in params)
    masked_params: list[Scalar] = []
    for index, (param, proxy) in enumerate(zip(params, proxies, strict=True)):
        is_dirichlet_item = (
            proxy is not None and isinstance(param, Apply) and param.opcode == SymbolicOpcode.ITEM
        )
        if proxy is not None and family_name not in _JOINTLY_CONSTRAINED_FAMILIES:
            masked_params.append(map_numbers(mask_number, param))
        elif is_dirichlet_item or are_all_literal:
            masked_params.append(param)
        else:
            default = _get_default_parameter(family_name, index, len(params))
            masked_params.append(build_expression(Opcode.SELECT, mask, param, default))
    return masked_params


def _get_default_parameter(family_name: str, index: int, parameter_count: int) -> float:
    """Return the parameter at `index` of one valid distribution of `family_name`."""
    if family_name == "Categorical":
        return 1 / parameter_count
    if family_name == "Multinomial":
        return 1 / (parameter_count - 1) if index else 1.0
    return 1.0 + index if family_name == "Uniform" else 1.0


def _decide_domain_is_too_large(trace: Trace, site: int | None) -> bool:
    """Return whether to treat a domain of unknown size as too large for a table.

    The checker explores both results, except at a symbolic `site`, where such a domain would be an error.
    """
    return site not in trace.graph.symbolic_sites and bool(trace.specialize_on(trace.make_unknown() > 0.0))


def _specialize_bounds(trace: Trace, bounds: Sequence[Scalar], site: int | None) -> FiniteBounds | None:
    """Return the `bounds` of a RandInt as literals if the data determines them, else None.

    In a loop that would trace too many steps, so there it applies only to a symbolic `site`.
    """
    uniform_bounds = [bound for bound in bounds if is_number(bound) and is_uniform(bound)]
    if len(uniform_bounds) < 2 or not any(isinstance(bound, IrNode) for bound in uniform_bounds):
        return None
    if trace.state.get_active_loops() and site not in trace.graph.symbolic_sites:
        return None
    return trace.host.specialize_bounds(trace, *uniform_bounds)


def _sample_guided(trace: ConcreteTrace, node: Node, site: int, item_index: int) -> Value:
    """Return the value of a guided draw of `node`."""
    if node.family_name != "Dirichlet":
        return trace.sample_guided(node, site, item_index)
    concentrations = [trace.force_value(param, "a sample from a Dirichlet") for param in node.params]
    return trace.allocate_list(trace.sample_guided_simplex(concentrations, site))


def _enumerate_support(trace: Trace, family_name: str, params: Sequence[Scalar]) -> IrValue:
    """Return each particle's value under the method `enumerate`, which requires a finite support."""
    node = Node(family_name, *params)
    if not enumeration.has_finite_support(node):
        reason = "has no upper bound" if node.family.is_discrete else "is continuous"
        reason = "gives a vector" if node.family.has_vector_support else reason
        message = f"`enumerate` needs a finite support, but {family_name} {reason}: use `pf`"
        raise ProgramError(message, "wrong-method")
    return enumeration.enumerate_node(trace, node, None)


def _sample_multivariate_gaussian(trace: Trace, distribution: Distribution, site: int | None) -> Value:
    """Return an array of Gaussian variables, each conditional on the earlier ones."""
    means, covariance = distribution.get_mean_and_covariance()
    if not is_sampled_eagerly(trace, site) and (sums := try_defer_items(trace, means, covariance, site)):
        return trace.allocate_list(sums, is_array=True)
    lower, pivots = parameters.factorize_covariance(trace, covariance, [True] * len(means))
    items: list[Scalar] = []
    innovations: list[Scalar] = []
    for mean, lower_row, pivot in zip(means, lower, pivots, strict=True):
        conditional_mean = compute_conditional_mean(trace, mean, lower_row, innovations)
        conditional = parameters.build_distribution(trace, "Gaussian", conditional_mean, pivot)
        item = get_scalar(sample_family(trace, conditional, site, item_index=len(items)))
        items.append(item)
        trace.temporary_roots.append(item)
        conditional_mean = trace.graph.substitute_samples(conditional_mean)
        innovations.append(build_expression(Opcode.SUB, item, conditional_mean))
    return trace.allocate_list(
        AbstractVector(items) if distribution.has_unknown_width else items, is_array=True
    )


def compute_conditional_mean(
    trace: Trace, mean: Scalar, lower_row: list[IrValue], innovations: list[Scalar]
) -> Scalar:
    """Return the mean of one item of a multivariate Gaussian, conditional on the earlier items.

    `mean` is its marginal mean, and `lower_row` is its row of L from `factorize_covariance`. `innovations`
    holds each earlier item minus its own conditional mean.
    """
    terms = [trace.graph.substitute_samples(mean)]
    for coefficient, innovation in zip(lower_row, innovations, strict=True):
        if not is_literal(coefficient, 0):
            terms.append(
                build_expression(Opcode.MUL, coefficient, trace.graph.substitute_samples(innovation))
            )
    return sum_scalars(trace, terms)


def _sample_delta(trace: Trace, distribution: Distribution, site: int | None) -> Value:
    """Return the point of the Delta `distribution`, and apply the plan of `site` to its variables."""
    (point,) = distribution.components
    for expression in find_expressions([point]):
        for variable in collect_variables([trace.graph.substitute_samples(expression)]):
            variable.sites |= make_site_set(site)
        if is_sampled_eagerly(trace, site):
            trace.force_value(expression, "a `sample` plan on a Delta")
    return point


def resolve_choice_arms(trace: Trace, distribution: Distribution) -> tuple[Scalar, list[Distribution]]:
    """Return the sampled condition of the conditional choice `distribution`, and its two arms.

    Arms of the same family and size need no sample: the result is then `True` and a single arm, whose
    parameters select on the condition.
    """
    condition, true_arm, false_arm = distribution.get_choice()
    condition = trace.graph.substitute_samples(condition)
    if (
        true_arm.tag.family == false_arm.tag.family
        and true_arm.tag.family in FAMILIES
        and len(true_arm.components) == len(false_arm.components)
        and true_arm.has_unknown_width == false_arm.has_unknown_width
    ):
        merge_values = make_conditional_merger(trace, condition)
        parameter_pairs = zip(true_arm.components, false_arm.components, strict=True)
        return True, [Distribution(true_arm.tag, *map(merge_values, parameter_pairs))]
    return trace.force_value(condition, "a choice between families of distributions"), [true_arm, false_arm]


def _has_scalar_samples(distribution: Distribution) -> bool:
    """Return whether `distribution`, or each arm if it is a choice, is a scalar family of `FAMILIES`."""
    if distribution.tag.family == "either":
        return all(map(_has_scalar_samples, distribution.get_choice()[1:]))
    return distribution.tag.family in FAMILIES and not FAMILIES[distribution.tag.family].has_vector_support


def _sample_choice(trace: Trace, distribution: Distribution, site: int | None) -> Value:
    """Sample a conditional choice: scalar arms under masks, and others by specializing on the condition."""
    condition, arms = resolve_choice_arms(trace, distribution)
    assert is_number(condition)
    if (
        not isinstance(condition, IrNode)
        or trace.settings.enumerates_support
        or not all(map(_has_scalar_samples, arms))
    ):
        return sample_distribution(trace, arms[0] if trace.specialize_on(condition) else arms[1], site)
    values = []
    for mask, arm in zip((condition, not_(condition)), arms, strict=True):
        with trace.restrict_mask(mask):
            values.append(sample_distribution(trace, arm, site))
            trace.temporary_roots += find_expressions(values)
    try:
        return make_conditional_merger(trace, condition)(values)
    except MergeError:
        raise ProgramError("the samples of these distributions have different sizes", "type-error") from None


# By family name, for distributions that `sample_family` does not handle. `psdd_builtins` adds the PSDD.
SAMPLE_HANDLERS: dict[str, Callable[[Trace, Distribution, int | None], Value]] = {
    "MvGaussian": _sample_multivariate_gaussian,
    "Delta": _sample_delta,
    "either": _sample_choice,
}
