"""The swap rules of the conjugate pairs.

A rule receives the variable `parent`, its distribution `prior` and the distribution `child`. It returns a
`Swap`, or a `Refusal` with the reason. It computes with IR values, so it serves the checker and all
executors.
"""

from collections.abc import Callable

from planppl.ir.dataflow import (
    IrNode,
    IrValue,
    absolute,
    add,
    as_float,
    div,
    equal,
    is_literal,
    select,
    sqrt,
    sub,
    sum_terms,
)
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import (
    Affine,
    Apply,
    Scalar,
    SymbolicOpcode,
    Table,
    Var,
    collect_variables,
    get_affine_parts,
    is_number,
    make_affine,
    match_single_variable,
)
from planppl.symbolic.nodes import POTENTIAL, Node, Refusal, Swap, swap_rule
from planppl.symbolic.normal_forms import Monomial, find_nonlinear_subexpression, match_monomial
lazy from planppl.routines.table_layouts import SLOPE_CANCELLATION_TOLERANCE

# Levels of IR nodes that a proof of a positive variance inspects. A failed proof costs a run-time select.
MAX_POSITIVITY_DEPTH = 4


def _require_float(scalar: Scalar) -> IrValue:
    assert is_number(scalar)
    return as_float(scalar)


def _is_provably_positive(variance: IrValue, depth: int = MAX_POSITIVITY_DEPTH) -> bool:
    """Return whether `variance`, a sum or select of nonnegative terms, is proved > 0 in `depth` levels."""
    if not isinstance(variance, IrNode):
        return variance > 0
    if depth == 0:
        return False
    if variance.opcode == Opcode.ADD:
        return any(_is_provably_positive(term, depth - 1) for term in variance.args)
    if variance.opcode == Opcode.SELECT:
        return all(_is_provably_positive(arm, depth - 1) for arm in variance.args[1:])
    return False


def _add_slopes(
    first: IrValue, second: IrValue, combine: Callable[[IrValue, IrValue], IrValue] = add
) -> IrValue:
    """Return `combine(first, second)`, a sum or a difference, or zero for a rounding residue.

    In a singular state, a variable of variance zero with such a slope would later get the reciprocal slope.
    """
    total = combine(first, second)
    is_singular = not isinstance(total, IrNode) or total.builder.has_singular_gaussians
    if not is_singular or is_literal(first, 0) or is_literal(second, 0):
        return total
    return select(absolute(total) < SLOPE_CANCELLATION_TOLERANCE * absolute(first), 0.0, total)


def _refuse_symbolic_parameters(*params: Scalar) -> Refusal | None:
    """Return a refusal for the first of `params` that is not a number, or None if all are numbers."""
    for param in params:
        if not is_number(param):
            cause = "a conjugate pair needs numbers for its other parameters, and `{name}` is in one of them"
            label = "this parameter depends on `{name}`"
            finding = "`{name}` is in a parameter that a conjugate pair needs as a number"
            return Refusal(tuple(collect_variables([param])), cause, param, label, finding=finding)
    return None


def _make_non_affine_refusal(mean: Scalar) -> Refusal:
    expression = find_nonlinear_subexpression(mean)
    cause = (
        "a Gaussian's mean stays exact when it is affine in Gaussian variables: a sum of them, each times "
        "a known factor"
    )
    label = "the mean is not affine in `{name}`"
    detail = "{part} uses `{name}` in another way"
    finding = "{part} is in the mean of a Gaussian, and is not affine in Gaussian variables"
    variables = tuple(collect_variables([expression]))
    return Refusal(variables, cause, expression, label, detail=detail, finding=finding)


def _make_non_monomial_refusal(variance: Scalar) -> Refusal:
    cause = (
        "a Gaussian's variance stays exact when it is an InvGamma variable, or one over a Gamma variable, "
        "times a known factor"
    )
    if isinstance(variance, Affine):
        label = "the variance is a sum that contains `{name}`"
        detail = "{part} is not, even if its other terms are sampled"
    else:
        label = "the variance is no multiple of `{name}`"
        detail = "{part} is not"
    finding = "`{name}`, which is {family}, is in the variance of a Gaussian, in a form that is not conjugate"
    variables = tuple(collect_variables([variance]))
    return Refusal(variables, cause, variance, label, detail=detail, finding=finding)


def _make_scale_mismatch_refusal(parent: Var, *variances: Scalar) -> Refusal:
    cause = (
        "a Gaussian mean and an unknown variance stay exact together only when the mean's own variance is "
        "a multiple of the same variable"
    )
    return Refusal(
        (parent, *collect_variables(variances)),
        cause,
        next(variance for variance in variances if not is_number(variance)),
        "the mean and the variance are both unknown",
        detail="Here it is not, so `{name}` or {partners} must be sampled",
        finding="a Gaussian has an unknown mean and an unknown variance, in `{name}` and {partners}",
    )


def make_no_rule_refusal(parent: Var, prior: Node, child: Node) -> Refusal:
    """Return the refusal for a `prior` that is not conjugate to the use of `parent` in `child`."""
    expression = next(param for param in child.params if parent in collect_variables([param]))
    usage = "a formula" if child.family_name == POTENTIAL else f"this parameter of {child.family_name}"
    cause = f"no rule keeps `{{name}}`, which is {prior.family_name}, exact in {usage}"
    label = f"`{{name}}` is not conjugate to this {child.family_name}"
    parameter = "a formula" if child.family_name == POTENTIAL else f"a parameter of a {child.family_name}"
    finding = f"`{{name}}`, which is {{family}}, is in {parameter}, to which it is not conjugate"
    return Refusal((parent,), cause, expression, label, finding=finding)


@swap_rule("Gaussian", "Gaussian")
def gaussian_mean(parent: Var, prior: Node, child: Node) -> Swap | Refusal:
    """Swap x ~ N(m, p s) with y ~ N(a x + b, r s), for a scale s that is 1 or has one shared variable.

    This is a scalar Kalman update. Both m and b may be affine in other variables.
    """
    prior_mean, prior_variance = prior.params
    mean, variance = child.params
    if isinstance(mean, (Apply, Table)):
        return _make_non_affine_refusal(mean)
    if isinstance(prior_mean, (Apply, Table)):
        return _make_non_affine_refusal(prior_mean)
    p, r = match_monomial(prior_variance), match_monomial(variance)
    if r is None or r.variable is parent:
        return _make_non_monomial_refusal(variance)
    if p is None:
        return _make_non_monomial_refusal(prior_variance)
    if not (p.has_same_scale(r) or is_literal(prior_variance, 0) or is_literal(variance, 0)):
        return _make_scale_mismatch_refusal(parent, variance, prior_variance)
    scale = p if p.variable else r

    offset_constant, mean_terms = get_affine_parts(mean)
    offset_terms = dict(mean_terms)
    a = offset_terms.pop(parent)
    covariance = a * p.coefficient
    innovation_variance = a * covariance + r.coefficient
    has_positive_variance = child.has_positive_variance or _is_provably_positive(innovation_variance)
    prior_constant, prior_terms = get_affine_parts(prior_mean)
    predicted_terms = offset_terms | {
        var: _add_slopes(offset_terms.get(var, 0.0), a * slope) for var, slope in prior_terms.items()
    }
    predicted_mean = make_affine(offset_constant + a * prior_constant, predicted_terms)

    def compute_posterior(value: Scalar) -> Node:
        assert not isinstance(value, (Apply, Table))
        is_informative = True if has_positive_variance else innovation_variance > 0.0
        precision = select(is_informative, div(1.0, innovation_variance), 0.0)
        gain = covariance * precision
        # This is 1 - gain * a, in a form without cancellation under a diffuse prior.
        prior_weight = select(is_informative, r.coefficient * precision, 1.0)
        value_constant, value_terms = get_affine_parts(value)
        terms = {
            var: _add_slopes(prior_weight * prior_terms.get(var, 0.0), gain * offset_terms.get(var, 0.0), sub)
            for var in prior_terms | offset_terms
        }
        for var, coefficient in value_terms.items():
            terms[var] = gain * coefficient
        # The second form shares the residual with the log density. It leaves a rounding error of the size of
        # `prior_constant`, which a backward pass over nearly deterministic variables would amplify.
        if value_terms or not child.has_positive_variance:
            constant = prior_weight * prior_constant + gain * (value_constant - offset_constant)
        else:
            constant = prior_constant + gain * (value_constant - get_affine_parts(predicted_mean)[0])
        posterior_variance = scale.build_with_coefficient(p.coefficient * prior_weight)
        return Node("Gaussian", make_affine(constant, terms), posterior_variance)

    marginal_variance = scale.build_with_coefficient(innovation_variance)
    marginal = Node(
        "Gaussian", predicted_mean, marginal_variance, has_positive_variance=has_positive_variance
    )
    return Swap(marginal, compute_posterior)


@swap_rule("InvGamma", "Gaussian")
@swap_rule("Gamma", "Gaussian")
def swap_gaussian_scale(parent: Var, prior: Node, child: Node) -> Swap | Refusal:
    """Swap s ~ InvGamma with y ~ N(m, c s), or s ~ Gamma with y ~ N(m, c / s). The marginal is StudentT."""
    mean, variance = child.params
    monomial = match_monomial(variance)
    if parent in collect_variables([mean]):
        return make_no_rule_refusal(parent, prior, child)._replace(expression=mean)
    exponent = 1 if prior.family_name == "InvGamma" else -1
    if monomial is None or not monomial.has_same_scale(Monomial(1.0, parent, exponent)):
        return _make_non_monomial_refusal(variance)
    if not is_number(mean):
        blocking_variables = (parent, *collect_variables([mean]))
        return _make_scale_mismatch_refusal(parent, variance)._replace(blocking_variables=blocking_variables)
    if refusal := _refuse_symbolic_parameters(*prior.params):
        return refusal
    shape, scale = map(_require_float, prior.params)

    def compute_posterior(value: Scalar) -> Node:
        residual = _require_float(value) - mean
        is_informative = True if child.has_positive_variance else monomial.coefficient > 0.0
        scale_increment = select(is_informative, div(0.5 * residual * residual, monomial.coefficient), 0.0)
        return Node(prior.family_name, shape + select(is_informative, 0.5, 0.0), scale + scale_increment)

    marginal = Node("StudentT", 2.0 * shape, mean, sqrt(div(monomial.coefficient * scale, shape)))
    return Swap(marginal, compute_posterior)


@swap_rule("Beta", "Bernoulli", "Binomial", "NegativeBinomial")
def swap_beta_probability(parent: Var, prior: Node, child: Node) -> Swap | Refusal:
    """Swap p ~ Beta(a, b) with a `child` whose success probability is p itself."""
    *count_params, probability = child.params
    if match_single_variable(probability) is not parent:
        cause = "a Beta variable is conjugate only where it is the probability itself"
        label = "the probability is a function of `{name}`"
        detail = "{part} is more than `{name}` alone"
        finding = "{part} is a probability, but is not one Beta variable alone"
        return Refusal(tuple(child.parents), cause, probability, label, detail=detail, finding=finding)
    if refusal := _refuse_symbolic_parameters(*count_params, *prior.params):
        return refusal
    a, b = map(_require_float, prior.params)
    n = _require_float(count_params[0]) if count_params else 1.0

    def compute_posterior(value: Scalar) -> Node:
        k = _require_float(value)
        successes, failures = (n, k) if child.family_name == "NegativeBinomial" else (k, n - k)
        return Node("Beta", a + successes, b + failures)

    if not count_params:
        return Swap(Node("Bernoulli", div(a, a + b), domain=child.domain), compute_posterior)
    return Swap(Node("Beta" + child.family_name, n, a, b), compute_posterior)


@swap_rule("Gamma", "Poisson", "Exponential", "Gamma")
def swap_gamma_rate(parent: Var, prior: Node, child: Node) -> Swap | Refusal:
    """Swap x ~ Gamma(shape, rate) with a Poisson or exponential `child` whose rate is c x."""
    # `canonicalize_prior` stores an Exponential as Gamma(1, rate).
    if child.family_name == "Gamma" and not is_literal(child.params[0], 1):
        return make_no_rule_refusal(parent, prior, child)
    monomial = match_monomial(child.params[-1])
    if monomial is None or not monomial.has_same_scale(Monomial(1.0, parent, 1)):
        cause = "a Gamma variable is conjugate to a rate that is that variable times a known factor"
        label = "the rate is no multiple of `{name}`"
        finding = "{part} is a rate, but is not a known multiple of one Gamma variable"
        return Refusal(tuple(child.parents), cause, child.params[-1], label, finding=finding)
    if refusal := _refuse_symbolic_parameters(*prior.params):
        return refusal
    shape, rate = map(_require_float, prior.params)
    c = monomial.coefficient
    if child.family_name == "Poisson":
        marginal = Node("NegativeBinomial", shape, div(rate, rate + c))
        return Swap(marginal, lambda value: Node("Gamma", shape + _require_float(value), rate + c))
    marginal = Node("Lomax", shape, div(rate, c))
    return Swap(marginal, lambda value: Node("Gamma", shape + 1.0, rate + c * _require_float(value)))


@swap_rule("Dirichlet", "Categorical", "Multinomial")
def swap_dirichlet_categorical(parent: Var, prior: Node, child: Node) -> Swap | Refusal:
    """Swap p ~ Dirichlet(alphas) with a `child` whose probabilities are all the entries of p, in order."""
    count_params = child.params[:1] if child.family_name == "Multinomial" else ()
    probabilities = child.params[len(count_params) :]
    is_entire_vector = len(probabilities) == len(prior.params) and all(
        isinstance(param, Apply)
        and param.opcode == SymbolicOpcode.ITEM
        and param.args[1] == index
        and parent in param.variables
        for index, param in enumerate(probabilities)
    )
    if not is_entire_vector:
        cause = "a Dirichlet variable is conjugate only where it is the whole list of probabilities"
        finding = "the probabilities depend on `{name}`, but are not one whole Dirichlet variable"
        return Refusal(tuple(child.parents), cause, finding=finding)
    if refusal := _refuse_symbolic_parameters(*count_params, *prior.params):
        return refusal
    alphas = list(map(_require_float, prior.params))

    def compute_posterior(value: Scalar) -> Node:
        if isinstance(value, Table):  # the counts of a Multinomial
            return Node("Dirichlet", *map(add, alphas, value.entries, strict=True))
        counts = (alpha + equal(_require_float(value), index) for index, alpha in enumerate(alphas))
        return Node("Dirichlet", *counts)

    if count_params:
        return Swap(Node("DirichletMultinomial", *count_params, *alphas), compute_posterior)
    inverse_total = div(1.0, sum_terms(alphas))
    marginal = Node("Categorical", *(alpha * inverse_total for alpha in alphas), domain=child.domain)
    return Swap(marginal, compute_posterior)


def canonicalize_prior(node: Node) -> Node:
    """Return `node` in the family that has the swap rules: Beta for Uniform(0, 1), Gamma for Exponential."""
    if node.family_name == "Uniform" and is_literal(node.params[0], 0) and is_literal(node.params[1], 1):
        return Node("Beta", 1.0, 1.0)
    if node.family_name == "Exponential":
        return Node("Gamma", 1.0, *node.params, span_index=node.span_index)
    return node
