"""Traces `observe`, `assume` and `factor`, which condition the symbolic graph and weight the particles.

A *potential* is a node whose only parameter is a log weight. `assume`, `factor` and observations whose
likelihood is a table over finite variables all reduce to observing a potential.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched

from planppl.distributions import FAMILIES
from planppl.distributions.special_functions import build_simplified_log
from planppl.ir.dataflow import (
    INF,
    IrValue,
    absolute,
    and_,
    as_float,
    is_literal,
    is_uniform,
    not_,
    or_,
    select,
)
from planppl.ir.operations import Opcode
from planppl.symbolic import finite_tables
from planppl.symbolic.expressions import (
    Apply,
    SampledValue,
    Scalar,
    Table,
    build_expression,
    collect_variables,
    count_table_entries,
    get_number,
    is_number,
    is_tabular,
    map_table_entries,
    match_single_variable,
)
from planppl.symbolic.hoisting import HoistResult
from planppl.symbolic.nodes import POTENTIAL, Node
from planppl.symbolic.psdd_nodes import PSDD_FAMILY
from planppl.tracer.core.errors import RuntimeCheck
from planppl.tracer.core.signals import EndStep
from planppl.tracer.core.trace import Trace, make_speculation_key
from planppl.tracer.core.values import Cell, Distribution, Value
from planppl.tracer.operations import psdd_variables
from planppl.tracer.operations.comparisons import compare_equal
from planppl.tracer.operations.linear_algebra import compute_ldl_log_density
from planppl.tracer.operations.missing_values import get_absence_mask
from planppl.tracer.operations.sequences import (
    coerce_to_boolean,
)
from planppl.tracer.primitives import parameters
from planppl.tracer.primitives.entropy_power import (
    build_mixture_entropy_power,
    build_observation_entropy_power,
)
from planppl.tracer.primitives.large_gaussians import check_observed_ancestors, try_defer_items
from planppl.tracer.primitives.observed_values import Observation, read_observed_number, read_observed_vector
from planppl.tracer.primitives.sampling import (
    compute_conditional_mean,
    require_distribution,
    resolve_choice_arms,
)
lazy from planppl.symbolic.degeneracy import add_variance_floor, is_degenerate_sum
lazy from planppl.symbolic.inequalities import split_conjunction
lazy from planppl.symbolic.truncation import truncate_gaussians
lazy from planppl.tracer.core.prediction_records import ObservedNode
lazy from planppl.tracer.primitives.observation_predictions import record_observation

_ZERO_VARIANCE_MESSAGE = "the variance of an observed Gaussian must be > 0 where its mean is known exactly"


def observe_value(trace: Trace, distribution: Value, value: Value) -> None:
    """Trace `observe(distribution, value)`. A missing `value` leaves the weight unchanged."""
    distribution = require_distribution(distribution, "observe")
    _prepare_weight_update(trace, is_observation=True)
    handler = OBSERVE_HANDLERS.get(distribution.tag.family, observe_family)
    if recorder := trace.prediction_recorder:
        record_observation(trace, recorder, distribution, value, handler)
    else:
        handler(trace, distribution, value)


def assume_condition(trace: Trace, condition: Value) -> None:
    """Trace `assume(condition)`, which gives weight zero to the states where `condition` is false."""
    _prepare_weight_update(trace)
    conjuncts = [coerce_to_boolean(trace, condition)]
    while conjuncts:
        conjunct = trace.graph.substitute_samples(conjuncts.pop())
        if psdd_variables.try_assume_formula(trace, conjunct):
            continue
        conjunct = trace.graph.substitute_samples(conjunct)
        if not trace.can_stay_symbolic(conjunct):
            if len(operands := split_conjunction(conjunct)) > 1:
                conjuncts.extend(reversed(operands))
                continue
            conjunct = _sample_condition(trace, conjunct, conjuncts)
        if isinstance(conjunct, Apply) and conjunct.opcode == Opcode.AND:
            conjuncts.extend(reversed(conjunct.args))
        else:
            _observe_potential(trace, finite_tables.build_log_indicator(conjunct))


def _sample_condition(trace: Trace, condition: Scalar, later_conditions: Sequence[Scalar]) -> IrValue:
    """Sample the variables of the assumed `condition`, given that it holds if possible. Return its value.

    `later_conditions` are assumed next, and may bound the same sum on its other side.
    """
    condition = trace.specialize_selects(condition)
    if trace.settings.engine == "ssi":
        mask = trace.force_mask()
        log_probability = truncate_gaussians(trace.graph, condition, mask, later_conditions)
        if log_probability is not None:
            trace.add_log_weight(mask, log_probability)
    return trace.force_value(condition, "`assume`", finite_tables.FINITE_FAMILIES_HINT)


def apply_factor(trace: Trace, log_weight: Value) -> None:
    """Trace `factor(log_weight)`. Only a table over finite variables stays symbolic."""
    _prepare_weight_update(trace)
    increment = trace.coerce_to_scalar(log_weight)
    if not isinstance(increment, Table):
        increment = trace.force_value(increment, "`factor`")
    trace.require_condition(
        build_expression(Opcode.LT, increment, INF), "a log weight must not be NaN or positive infinity"
    )
    _observe_potential(trace, build_expression(Opcode.MUL, 1.0, increment))


def _prepare_weight_update(trace: Trace, is_observation: bool = False) -> None:
    """Force the mask, or end the step if it has outputs, which must not depend on a later weight."""
    if trace.outputs:
        raise EndStep
    trace.force_mask()
    if (recorder := trace.prediction_recorder) and not (is_observation or recorder.scope):
        recorder.has_other_weights = True


def _condition_graph(
    trace: Trace,
    node: Node,
    value: SampledValue,
    is_present: IrValue,
    check_marginals: Callable[[HoistResult], None] | None = None,
) -> IrValue:
    """Condition the graph on `node` having `value` under the mask `is_present`. Return the log density."""
    if node.parents:
        check_observed_ancestors(trace, node)
        trace.eliminate_dead_variables()

    def handle_hoist(result: HoistResult) -> None:
        if check_marginals:
            check_marginals(result)
        if trace.prediction_recorder and (scope := trace.prediction_recorder.scope):
            scope.nodes.append(ObservedNode(node, result, trace.graph.copy(), len(trace.weight_updates)))

    return trace.graph.observe_value(node, value, trace.force_mask(), is_present, handle_hoist)


def _observe_node(trace: Trace, node: Node, value: SampledValue, is_present: IrValue) -> None:
    """Condition the graph on `node` having `value` under the mask `is_present`, and weight the particles."""
    mask = and_(trace.force_mask(), is_present)
    entropy_power = build_mixture_entropy_power(trace.graph, node, mask)
    hoists: list[HoistResult] = []
    log_weight = _condition_graph(trace, node, value, is_present, hoists.append)
    if entropy_power is None and hoists and not is_uniform(log_weight):
        entropy_power = build_observation_entropy_power(hoists[0], mask)
    may_be_zero_weight = node.family_name == POTENTIAL or not node.family.has_full_support
    trace.add_log_weight(mask, log_weight, may_be_zero_weight, entropy_power)


def _observe_potential(trace: Trace, log_weight: Scalar, is_present: IrValue = True) -> None:
    _observe_node(trace, Node(POTENTIAL, log_weight), 0.0, is_present)


def _get_variance_proxy(trace: Trace, variance: Scalar) -> Scalar:
    """Return a scalar that is positive exactly where `variance` is, and is a number if possible."""
    proxy = parameters.get_validity_proxy(trace, "Gaussian", index=1, param=variance, parameter_count=2)
    return variance if proxy is None else proxy


def _require_positive_variance(trace: Trace, variance: Scalar, mean: Scalar, mask: IrValue) -> None:
    """Require `variance` > 0 under `mask`: a Gaussian of variance 0 around a known `mean` has no density."""
    if mask is False:
        return
    is_positive = build_expression(Opcode.LT, 0.0, _get_variance_proxy(trace, variance))
    with trace.restrict_mask(mask):
        if isinstance(mean, (int, float)):
            trace.require_condition(is_positive, _ZERO_VARIANCE_MESSAGE, code="invalid-parameter")
        elif is_positive is not True:
            # The checker must continue past this, since a run may keep a `mean` symbolic that it has sampled.
            check = RuntimeCheck(
                trace.alive_mask, trace.span_index, _ZERO_VARIANCE_MESSAGE, "invalid-parameter"
            )
            trace.host.record_runtime_check(trace, is_positive, check)


def _observe_gaussian(
    trace: Trace, mean: Scalar, variance: Scalar, value: IrValue, is_present: IrValue
) -> None:
    """Observe `value` from a Gaussian. Its `variance` may be 0 where its predictive variance is positive.

    Swaps are cheaper for a positive `variance`, so a step speculates on that until a particle has a 0.
    """
    node = Node("Gaussian", mean, variance, has_positive_variance=True)
    proxy = _get_variance_proxy(trace, variance)
    speculation_key = make_speculation_key(trace.span_index)
    has_finite_mean = all(variable.domain for variable in collect_variables([mean]))
    if trace.graph.is_deferred_sum(mean):
        _observe_node(trace, node, value, is_present)
    elif has_finite_mean or (isinstance(proxy, (int, float)) and proxy > 0):
        _require_positive_variance(trace, variance, mean, is_present)
        _observe_node(trace, node, value, is_present)
    elif not is_literal(proxy, 0) and trace.host.can_speculate_empty(speculation_key):
        _observe_node(trace, node, value, is_present)
        variance = trace.graph.substitute_samples(variance)
        _require_positive_variance(trace, variance, mean, is_present)  # a failed speculation preempts this
        proxy = _get_variance_proxy(trace, variance)
        entries = proxy.entries if isinstance(proxy, Table) else filter(is_number, [proxy])
        has_zero = or_(*(entry <= 0.0 for entry in entries))
        mask = and_(trace.alive_mask, trace.force_mask(), is_present, has_zero)
        trace.speculations.append((speculation_key, mask))
    else:
        _observe_noiseless_gaussian(trace, mean, variance, value, is_present)


def _observe_noiseless_gaussian(
    trace: Trace, mean: Scalar, variance: Scalar, value: IrValue, is_present: IrValue
) -> None:
    """Observe `value` from a Gaussian whose `variance` may be 0, and check its predictive variance."""
    if trace.host.can_check([mean]):
        # Observing a variable with a noise of its own sets its slopes to exact zeros. A sum leaves residues.
        variable = match_single_variable(mean)
        if variable is None or is_literal(trace.graph.nodes[variable].params[-1], 0):
            trace.builder.has_singular_gaussians = True
            if trace.graph.taped_variables:  # a backward pass will follow
                variance = add_variance_floor(trace.graph, mean, variance)
        is_degenerate = is_degenerate_sum(trace.graph, mean)
        _require_positive_variance(trace, variance, mean, and_(is_present, is_degenerate))

    def check_marginals(result: HoistResult) -> None:
        for mask, marginal in result.iterate_marginals(is_present):
            # The last parameter is the variance of a Gaussian, or the scale of a StudentT. A potential has
            # only finite parents, which add no variance.
            dispersion = variance if marginal.family_name == POTENTIAL else marginal.params[-1]
            _require_positive_variance(trace, trace.graph.substitute_samples(dispersion), mean, mask)

    log_weight = _condition_graph(trace, Node("Gaussian", mean, variance), value, is_present, check_marginals)
    trace.add_log_weight(and_(trace.force_mask(), is_present), log_weight, may_vanish=False)


def observe_family(trace: Trace, distribution: Distribution, value: Value) -> None:
    """Observe `value` from a `distribution` whose family is in `FAMILIES`."""
    family_name = distribution.tag.family
    observed: SampledValue
    if (family := FAMILIES[family_name]).has_vector_support:
        width = family.count_vector_entries(len(distribution.components))
        observations = read_observed_vector(trace, value, width, distribution.has_unknown_width)
        presence_masks = [mask for mask, _ in observations]
        is_present = and_(*presence_masks)
        observed = tuple(number for _, number in observations)
        trace.require_condition(
            or_(is_present, not_(or_(*presence_masks))),
            f"an observed {family_name} vector cannot be partly missing",
        )
    else:
        is_present, observed = read_observed_number(trace, value)
    params = [trace.graph.substitute_samples(param) for param in distribution.get_parameters()]
    if family_name == "Gaussian" and is_number(observed):
        _observe_gaussian(trace, params[0], params[1], observed, is_present)
    else:
        _observe_node(trace, Node(family_name, *params), observed, is_present)


def _observe_lognormal(trace: Trace, distribution: Distribution, value: Value) -> None:
    """Observe the logarithm of `value` from a Gaussian, so that every rule for that family applies."""
    is_present, observed = read_observed_number(trace, value)
    log_value = build_simplified_log(as_float(observed))
    is_in_support = absolute(log_value) < INF
    params = map(trace.graph.substitute_samples, distribution.get_parameters())
    node = Node("Gaussian", *params, has_positive_variance=True)
    log_density = _condition_graph(trace, node, select(is_in_support, log_value, 0.0), is_present)
    log_weight = select(is_in_support, log_density - log_value, -INF)  # the Jacobian is 1 / value
    trace.add_log_weight(and_(trace.force_mask(), is_present), log_weight)


def _observe_multivariate_gaussian(trace: Trace, distribution: Distribution, value: Value) -> None:
    """Observe each present item of `value` from its Gaussian conditional on the earlier items.

    If finite variables select the covariance, observe a table of the joint log density instead.
    """
    means, covariance = distribution.get_mean_and_covariance()
    observations = read_observed_vector(trace, value, len(means), distribution.has_unknown_width)

    params = [trace.graph.substitute_samples(param) for row in (means, *covariance) for param in row]
    tabular_params = [param for param in params if is_tabular(param)]
    if (
        any(isinstance(param, Table) for param in params[len(means) :])
        and len(tabular_params) == len(params)
        and count_table_entries(collect_variables(tabular_params)) <= finite_tables.MAX_DOMAIN_SIZE
    ):
        compute_log_density = partial(_compute_observed_log_density, trace, observations)
        _observe_potential(trace, map_table_entries(compute_log_density, *tabular_params))
        return

    if items := try_defer_items(trace, means, covariance, None):
        for item, (is_present, observed) in zip(items, observations, strict=True):
            _observe_gaussian(trace, item, 0.0, observed, is_present)
        return

    presence_masks = [mask for mask, _ in observations]
    lower, pivots = parameters.factorize_covariance(trace, covariance, presence_masks)
    innovations: list[Scalar] = []
    for mean, lower_row, pivot, (is_present, observed) in zip(
        means, lower, pivots, observations, strict=True
    ):
        conditional_mean = compute_conditional_mean(trace, mean, lower_row, innovations)
        conditional = parameters.build_distribution(trace, "Gaussian", conditional_mean, pivot)
        item_mean, item_variance = map(trace.graph.substitute_samples, conditional.get_parameters())
        _observe_gaussian(trace, item_mean, item_variance, observed, is_present)
        conditional_mean = trace.graph.substitute_samples(conditional_mean)
        innovations.append(build_expression(Opcode.SUB, observed, conditional_mean))


def _compute_observed_log_density(
    trace: Trace, observations: Sequence[Observation], *params: IrValue
) -> IrValue:
    """Return the Gaussian log density of the present `observations`.

    `params` holds the means, followed by the covariance in row-major order.
    """
    means, *covariance = batched(params, len(observations), strict=True)
    presence_masks = [mask for mask, _ in observations]
    lower, pivots = parameters.factorize_covariance(trace, covariance, presence_masks)
    for mean, pivot, is_present in zip(means, pivots, presence_masks, strict=True):
        _require_positive_variance(trace, pivot, mean, is_present)
    return compute_ldl_log_density(observations, means, lower, list(map(get_number, pivots)))


def _observe_delta(trace: Trace, distribution: Distribution, value: Value) -> None:
    """Assume that `value` is missing or equals the point of the Delta `distribution`."""
    (point,) = distribution.components
    is_absent = get_absence_mask(trace, value)
    if isinstance(value, Cell):
        trace.host.get_presence_mask(trace, value)  # records that its column is observed
    assume_condition(trace, build_expression(Opcode.OR, is_absent, compare_equal(trace, point, value)))


def _observe_choice(trace: Trace, distribution: Distribution, value: Value) -> None:
    """Observe `value` from a conditional choice between two distributions."""
    if psdd_variables.is_psdd(distribution):
        OBSERVE_HANDLERS[PSDD_FAMILY](trace, distribution, value)
        return

    # A table of log likelihoods keeps a finite condition symbolic, which `resolve_choice_arms` would sample.
    condition, true_arm, false_arm = distribution.get_choice()
    if (
        isinstance(trace.graph.substitute_samples(condition), Table)
        and true_arm.tag.family != false_arm.tag.family
        and _has_tabular_likelihood(trace, distribution)
    ):
        is_present, observed = read_observed_number(trace, value)
        log_likelihood = _build_log_likelihood(trace, distribution, observed, is_present)
        _observe_potential(trace, log_likelihood, is_present)
        return

    condition, arms = resolve_choice_arms(trace, distribution)
    assert is_number(condition)
    for mask, arm in zip((condition, not_(condition)), arms, strict=False):  # merged arms are a single one
        if mask is not False:
            with trace.restrict_mask(mask):
                observe_value(trace, arm, value)


def _has_tabular_likelihood(trace: Trace, distribution: Distribution) -> bool:
    """Return whether `distribution` is over scalars, and depends on finite variables only."""
    family_name = distribution.tag.family
    if family_name == "either":
        condition, *arms = distribution.get_choice()
        if not is_tabular(trace.graph.substitute_samples(condition)):
            return False
        return all(_has_tabular_likelihood(trace, arm) for arm in arms)
    is_scalar = family_name == "Delta" or (
        family_name in FAMILIES and not FAMILIES[family_name].has_vector_support
    )
    return is_scalar and all(
        is_tabular(trace.graph.substitute_samples(component)) for component in distribution.components
    )


def _build_log_likelihood(
    trace: Trace, distribution: Distribution, observed: IrValue, is_present: IrValue
) -> Scalar:
    """Return the log likelihood of `observed`, for a `distribution` that `_has_tabular_likelihood`."""
    family_name = distribution.tag.family
    if family_name == "either":
        condition, *arms = distribution.get_choice()
        condition = trace.graph.substitute_samples(condition)
        log_likelihoods = []
        for mask, arm in zip((condition, build_expression(Opcode.NOT, condition)), arms, strict=True):
            with trace.restrict_mask(mask):
                log_likelihoods.append(_build_log_likelihood(trace, arm, observed, is_present))
        return build_expression(Opcode.SELECT, condition, *log_likelihoods)
    params = [trace.graph.substitute_samples(param) for param in distribution.get_parameters()]
    if family_name == "Delta":
        return finite_tables.build_log_indicator(build_expression(Opcode.EQ, params[0], observed))
    if family_name == "Gaussian":
        _require_positive_variance(trace, params[1], params[0], is_present)
    return finite_tables.compute_log_likelihood(Node(family_name, *params), observed)


# By family name, for distributions that `observe_family` does not handle. `psdd_builtins` adds the PSDD.
OBSERVE_HANDLERS: dict[str, Callable[[Trace, Distribution, Value], None]] = {
    "LogNormal": _observe_lognormal,
    "MvGaussian": _observe_multivariate_gaussian,
    "Delta": _observe_delta,
    "either": _observe_choice,
}
