"""Compute closed-form marginal distributions of output expressions. Nothing here modifies the graph."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, product
from typing import NamedTuple

from planppl.distributions import FAMILIES
from planppl.distributions.circular import compute_sinusoid_moments, compute_wrapped_moments
from planppl.distributions.family import Moments
from planppl.ir.dataflow import (
    INF,
    IrNode,
    IrValue,
    as_float,
    div,
    is_literal,
    not_,
    select,
    sum_terms,
)
from planppl.ir.operations import Opcode
from planppl.symbolic import dense_gaussians, finite_tables, psdd_variables
from planppl.symbolic.expressions import (
    Affine,
    Apply,
    ExpressionOpcode,
    Scalar,
    SymbolicOpcode,
    Table,
    Var,
    add_scaled,
    collect_operations,
    collect_variables,
    get_affine_parts,
    is_number,
)
from planppl.symbolic.graph import SymbolicGraph
from planppl.symbolic.hoisting import Hoister, HoistFailure, is_known_variance_gaussian
from planppl.symbolic.inequalities import StepFunction, compute_step_probabilities, match_step_function
from planppl.symbolic.nodes import Node
from planppl.symbolic.normal_forms import find_first_mask, flatten_to_affine, match_monomial, match_quadratic
from planppl.symbolic.psdd_nodes import get_psdd_node
from planppl.symbolic.substitution import Substitution

# The nested masks on which one output is split. Each may double the number of mixture components.
MAX_MARGINAL_MASK_DEPTH = 8
# In a large, sparse graph, such as a long chain, the outputs share memoized covariances. Such a graph has:
SPARSE_NODE_THRESHOLD = 64  # more nodes than this,
MAX_SPARSE_MEAN_PARENTS = 16  # and at most this many parents per node, on average
# The terms of a sum whose variance comes from memoized covariances, of which it needs the square of this.
MAX_COVARIANCE_TERMS = 8

_RECIPROCAL_FAMILIES = frozendict(Gamma="InvGamma", InvGamma="Gamma")
_ITEM_FAMILIES = frozendict(Dirichlet="Beta", Multinomial="Binomial", DirichletMultinomial="BetaBinomial")
# The moments of each periodic function of a Gaussian, from its mean and variance.
_PERIODIC_MOMENTS: frozendict[ExpressionOpcode, Callable[[IrValue, IrValue], Moments]] = frozendict(
    {
        Opcode.SIN: partial(compute_sinusoid_moments, Opcode.SIN),
        Opcode.COS: partial(compute_sinusoid_moments, Opcode.COS),
        SymbolicOpcode.WRAP_ANGLE: compute_wrapped_moments,
    }
)


class MarginalComponent(NamedTuple):
    """The mixture component `offset + scale * X`, whose probability is `weight`.

    X has the family `family_name` with `params`, or is zero if `family_name` is None.
    """

    weight: IrValue
    offset: IrValue
    family_name: str | None = None
    params: tuple[IrValue, ...] = ()
    scale: IrValue = 1.0


def compute_marginal_moments(components: list[MarginalComponent]) -> tuple[IrValue, IrValue]:
    """Return the mean and the variance of the mixture of `components`."""
    weighted_moments = []
    for weight, offset, family_name, params, scale in components:
        mean, variance = FAMILIES[family_name].compute_moments(*params) if family_name else (0.0, 0.0)
        weighted_moments.append((weight, as_float(offset) + scale * mean, scale * scale * variance))
    if len(weighted_moments) == 1:
        return weighted_moments[0][1:]
    mixture_mean = sum_terms(_apply_weight(weight, mean) for weight, mean, _ in weighted_moments)
    mixture_variance = sum_terms(
        _apply_weight(weight, variance + (mean - mixture_mean) * (mean - mixture_mean))
        for weight, mean, variance in weighted_moments
    )
    return mixture_mean, mixture_variance


def _apply_weight(weight: IrValue, value: IrValue) -> IrValue:
    """Return `weight * value`, which is zero where `weight` is zero even if `value` is not finite."""
    if isinstance(weight, IrNode) and weight.is_boolean:
        return select(weight, value, 0.0)
    if not isinstance(value, IrNode) and abs(value) < INF:
        return weight * value
    return select(weight > 0.0, weight * value, 0.0)


class MarginalSolver:
    """Compute the marginals of the scalars in one output, and share intermediate results between them.

    A *Gaussian sum* is affine in variables that, like all their ancestors, are Gaussians with known
    variances.
    """

    def __init__(self, graph: SymbolicGraph, leaves: Iterable[Scalar] = ()) -> None:
        """`leaves` has the scalars of the output, so that a dense group needs only one call for them all."""
        self.graph = graph
        self.nodes = graph.nodes
        self.dense_moments = dense_gaussians.DenseMoments(graph.builder, graph.nodes, _iterate_sums(leaves))
        self.means: dict[Var, IrValue] = {}  # of the variables that a Gaussian sum may contain
        self.covariances: dict[tuple[Var, Var], IrValue] = {}  # the later variable comes first
        self.finite_marginals: dict[Var, Node] = {}  # of finite variables with at most one parent
        self.bit_marginals: dict[Var, list[IrValue]] = {}  # by PSDD variable
        self.unit_scale_solvers: dict[tuple[Var, int], MarginalSolver] = {}  # by scale variable and exponent
        node_count = len(self.nodes)
        edge_count = sum(len(node.parents) for node in self.nodes.values())
        self.is_sparse = (
            node_count > SPARSE_NODE_THRESHOLD and edge_count <= MAX_SPARSE_MEAN_PARENTS * node_count
        )
        dense_means = self.dense_moments.means
        for var, node in self.nodes.items():
            if is_known_variance_gaussian(node) and self._is_gaussian_sum(mean := node.params[0]):
                self.means[var] = dense_means[var] if var in dense_means else self._compute_mean(mean)

    def __call__(self, scalar: Scalar, mask_depth: int = 0) -> list[MarginalComponent] | None:
        """Return the distribution of `scalar` in each particle as a mixture, or None without a closed form.

        `mask_depth` is the number of masks on which the output has already been split.
        """
        scalar = self.graph.substitute_samples(scalar)
        if is_number(scalar):
            return [MarginalComponent(1.0, scalar)]
        if probabilities := psdd_variables.compute_value_probabilities(self.nodes, scalar):
            return [MarginalComponent(probability, value) for value, probability in probabilities.items()]
        if isinstance(scalar, Table):
            return self._solve_table(scalar)
        affine = flatten_to_affine(scalar)
        if node := self.dense_moments.find_marginal(affine):
            return self._solve_node(node)
        if affine is not None and self._is_gaussian_sum(affine):
            moments = (self._compute_mean(affine), self._compute_variance(affine))
            return [MarginalComponent(1.0, 0.0, "Gaussian", moments)]
        is_finite = all(var.domain for var in collect_variables([scalar]))
        if not is_finite and (step_function := match_step_function(scalar, allows_equality=True)):
            return self._solve_step_function(step_function, mask_depth)
        mask = find_first_mask([scalar])
        if mask is not None and mask_depth < MAX_MARGINAL_MASK_DEPTH:
            if_true = self(Substitution({}, {mask: True})(scalar), mask_depth + 1)
            if_false = self(Substitution({}, {mask: False})(scalar), mask_depth + 1)
            if if_true is None or if_false is None:
                return None
            return _restrict_to_mask(if_true, mask) + _restrict_to_mask(if_false, not_(mask))
        if isinstance(scalar, Apply):
            return self._solve_operation(scalar)
        assert isinstance(scalar, Affine)
        if self.is_sparse and (node := self._find_marginal_given_scale(scalar)):
            return self._solve_node(node)
        if len(scalar.terms) > 1:
            return self._solve_node(Node("Gaussian", scalar, 0.0))
        ((var, coefficient),) = scalar.terms.items()
        return self._solve_node(self.nodes[var], coefficient, scalar.constant)

    def compute_moments(self, scalar: Scalar) -> tuple[IrValue, IrValue] | None:
        """Return the mean and the variance of `scalar` in each particle, or None without a closed form.

        Quadratic forms in Gaussian sums have these, but no closed-form distribution. So do a wrapped Gaussian
        sum, its sine and its cosine.
        """
        if components := self(scalar):
            return compute_marginal_moments(components)
        scalar = self.graph.substitute_samples(scalar)
        if isinstance(scalar, Apply) and scalar.opcode in _PERIODIC_MOMENTS:
            return self._compute_periodic_moments(scalar)
        if self._is_exp_of_polynomial_tail(scalar):
            return INF, INF
        quadratic = match_quadratic(scalar)
        if quadratic is None:
            return None
        if not all(map(self._is_gaussian_sum, chain([quadratic.linear], *quadratic.products))):
            return None
        compute_mean, compute_covariance = self._compute_mean, self._compute_sum_covariance
        mean = compute_mean(quadratic.linear)
        linearization = quadratic.linear  # at the mean
        for x, y in quadratic.products:
            mean += compute_mean(x) * compute_mean(y) + compute_covariance(x, y)
            linearization = add_scaled(linearization, compute_mean(x), y)
            linearization = add_scaled(linearization, compute_mean(y), x)
        second_order_variance = sum_terms(  # by Isserlis's theorem
            compute_covariance(x, u) * compute_covariance(y, v)
            + compute_covariance(x, v) * compute_covariance(y, u)
            for (x, y), (u, v) in product(quadratic.products, repeat=2)
        )
        return mean, self._compute_variance(linearization) + second_order_variance

    def compute_joint_moments(
        self, sums: Sequence[IrValue | Affine]
    ) -> tuple[list[IrValue], list[list[IrValue]]]:
        """Return the means of the Gaussian `sums`, and the rows of their covariance."""
        rows = [[self._compute_sum_covariance(x, y) for y in sums[:i]] for i, x in enumerate(sums)]
        for i, x in enumerate(sums):
            rows[i] += [self._compute_variance(x), *(row[i] for row in rows[i + 1 :])]
        return list(map(self._compute_mean, sums)), rows

    def _compute_periodic_moments(self, operation: Apply) -> tuple[IrValue, IrValue] | None:
        """Return the moments of `operation`, a periodic function, if it is of a wrapped Gaussian sum."""
        wrapped = operation if operation.opcode == SymbolicOpcode.WRAP_ANGLE else operation.args[0]
        if not isinstance(wrapped, Apply) or wrapped.opcode != SymbolicOpcode.WRAP_ANGLE:
            return None
        angle = flatten_to_affine(wrapped.args[0])
        if angle is None or not self._is_gaussian_sum(angle):
            return None
        return _PERIODIC_MOMENTS[operation.opcode](self._compute_mean(angle), self._compute_variance(angle))

    def _is_exp_of_polynomial_tail(self, scalar: Scalar) -> bool:
        """Return whether `scalar` is an affine function of the exponential of a Student-t or a Cauchy."""
        if not isinstance(scalar, Apply):
            return False
        if affine := _match_affine_operation(scalar):
            return self._is_exp_of_polynomial_tail(affine[0])
        components = (self(scalar.args[0]) if scalar.opcode == Opcode.EXP else None) or []
        return bool(components) and all(item.family_name in ("StudentT", "Cauchy") for item in components)

    def _is_gaussian_sum(self, scalar: Scalar) -> bool:
        return is_number(scalar) or (isinstance(scalar, Affine) and self.means.keys() >= scalar.terms.keys())

    def _compute_mean(self, gaussian_sum: Scalar) -> IrValue:
        assert not isinstance(gaussian_sum, (Apply, Table))
        constant, terms = get_affine_parts(gaussian_sum)
        return constant + sum_terms(coefficient * self.means[var] for var, coefficient in terms.items())

    def _compute_variance(self, gaussian_sum: IrValue | Affine) -> IrValue:
        """Return the variance of `gaussian_sum`.

        Memoized covariances serve the many outputs of a long chain. In other graphs, back-substitution
        rewrites the sum in terms of the independent noises of its ancestors.
        """
        terms = dict(get_affine_parts(gaussian_sum)[1])
        if self.is_sparse and len(terms) <= MAX_COVARIANCE_TERMS:
            variance = self._compute_sum_covariance(gaussian_sum, gaussian_sum)
            return select(variance > 0.0, variance, 0.0)  # rounding can make it negative
        variance = 0.0
        for var in reversed(self.graph.find_ancestors(terms)):
            coefficient = terms[var]
            mean, noise_variance = self.nodes[var].params
            assert is_number(noise_variance)
            variance += coefficient * coefficient * noise_variance
            if isinstance(mean, Affine):
                for parent, parent_coefficient in mean.terms.items():
                    terms[parent] = terms.get(parent, 0.0) + coefficient * parent_coefficient
        return variance

    def _compute_sum_covariance(self, x: IrValue | Affine, y: IrValue | Affine) -> IrValue:
        """Return the covariance of the Gaussian sums `x` and `y`."""
        term_pairs = product(get_affine_parts(x)[1].items(), get_affine_parts(y)[1].items())
        return sum_terms(a * b * self._compute_variable_covariance(u, v) for (u, a), (v, b) in term_pairs)

    def _compute_variable_covariance(self, u: Var, v: Var) -> IrValue:
        """Return the covariance of `u` and `v`, without recursion, since a chain may be very long."""
        covariances = self.covariances
        requested_pair = _order_pair(u, v)
        pending = [requested_pair]
        while pending:
            later, earlier = pending[-1]
            mean, noise_variance = self.nodes[later].params
            terms = mean.terms if isinstance(mean, Affine) else {}
            missing = [pair for parent in terms if (pair := _order_pair(parent, earlier)) not in covariances]
            if missing:
                pending += missing
                continue
            covariance = sum_terms(
                coefficient * covariances[_order_pair(parent, earlier)]
                for parent, coefficient in terms.items()
            )
            if later is earlier and is_number(noise_variance):
                covariance += noise_variance
            covariances[pending.pop()] = covariance
        return covariances[requested_pair]

    def _find_marginal_given_scale(self, affine: Affine) -> Node | None:
        """Return the distribution of `affine` given only its scale variable, or None if it has none.

        Its variables and their ancestors must be Gaussians whose variances are multiples of that one
        variable.
        """
        first_node = self.nodes[next(iter(affine.terms))]
        scale = match_monomial(first_node.params[1]) if first_node.is_gaussian else None
        if scale is None or scale.variable is None:
            return None
        key = (scale.variable, scale.exponent)
        if key not in self.unit_scale_solvers:
            unit_scale_graph = SymbolicGraph(self.graph.builder)
            for var, node in self.nodes.items():
                variance = match_monomial(node.params[1]) if node.is_gaussian else None
                if variance and (variance.has_same_scale(scale) or is_literal(variance.coefficient, 0)):
                    unit_scale_graph.nodes[var] = node.with_params((node.params[0], variance.coefficient))
            self.unit_scale_solvers[key] = MarginalSolver(unit_scale_graph)
        solver = self.unit_scale_solvers[key]
        if not solver._is_gaussian_sum(affine):
            return None
        mean = solver._compute_mean(affine)
        return Node("Gaussian", mean, scale.build_with_coefficient(solver._compute_variance(affine)))

    def _solve_node(
        self, node: Node, scale: IrValue = 1.0, offset: IrValue = 0.0
    ) -> list[MarginalComponent] | None:
        """Return the marginal of `offset + scale * X`, where X has the distribution `node`, by hoisting."""
        hoisted = Hoister(self.nodes)(node)
        if isinstance(hoisted, HoistFailure):
            return None
        if any(root.family_name not in FAMILIES for _, root in hoisted.iterate_marginals()):
            return None
        return [
            MarginalComponent(mask, offset, root.family_name, tuple(filter(is_number, root.params)), scale)
            for mask, root in hoisted.iterate_marginals()
        ]

    def _solve_step_function(self, function: StepFunction, mask_depth: int) -> list[MarginalComponent] | None:
        """Return the two point masses of `function`, or None if its difference has no closed form."""
        components = self(function.difference, mask_depth)
        if not components:
            return None
        true_probability: IrValue = 0.0
        false_probability: IrValue = 0.0
        for weight, offset, family_name, params, scale in components:
            probabilities = compute_step_probabilities(function.opcode, offset, scale, family_name, params)
            if probabilities is None:
                return None
            holds, fails = probabilities
            true_probability += _apply_weight(weight, as_float(holds))
            false_probability += _apply_weight(weight, as_float(fails))
        return [
            MarginalComponent(true_probability, function.if_true),
            MarginalComponent(false_probability, function.if_false),
        ]

    def _solve_operation(self, operation: Apply) -> list[MarginalComponent] | None:
        """Return the marginal of `operation`, or None unless it has one of these forms.

        They are the exponential of a Gaussian, an item of a vector, a monomial in a Gamma or InvGamma, and
        an affine function of one of those.
        """
        if (affine := _match_affine_operation(operation)) and (components := self(affine[0])):
            _, shift, factor = affine
            return [
                component._replace(offset=shift + factor * component.offset, scale=factor * component.scale)
                for component in components
            ]
        if operation.opcode == Opcode.EXP:
            exponents = self(operation.args[0])
            if exponents and all(component.family_name == "Gaussian" for component in exponents):
                return [
                    MarginalComponent(
                        component.weight, 0.0, "LogNormal", compute_marginal_moments([component])
                    )
                    for component in exponents
                ]
        if operation.opcode == SymbolicOpcode.ITEM and isinstance(index := operation.args[1], int):
            return self._solve_vector_item(self.nodes[next(iter(operation.variables))], index)
        monomial = match_monomial(operation)
        var = monomial.variable if monomial else next(iter(operation.variables))
        if var is None or self.nodes[var].parents:
            return None
        family_name = self.nodes[var].family_name
        params = tuple(filter(is_number, self.nodes[var].params))
        if monomial and family_name in _RECIPROCAL_FAMILIES:
            if monomial.exponent != 1:
                family_name = _RECIPROCAL_FAMILIES[family_name]
            return [MarginalComponent(1.0, 0.0, family_name, params, monomial.coefficient)]
        return None

    def _solve_vector_item(self, vector: Node, index: int) -> list[MarginalComponent] | None:
        """Return the marginal of entry `index` of a variable whose distribution is `vector`, or None."""
        components = self._solve_node(vector)
        if components is None:
            return None
        item_components = []
        for component in components:
            count = component.params[:1] if vector.family.is_discrete else ()
            weights = component.params[len(count) :]
            family_name = _ITEM_FAMILIES[component.family_name or ""]
            others = () if family_name == "Binomial" else (sum_terms(weights[:index] + weights[index + 1 :]),)
            params = (*count, weights[index], *others)
            item_components.append(component._replace(family_name=family_name, params=params))
        return item_components

    def _solve_table(self, table: Table) -> list[MarginalComponent] | None:
        """Return the marginal of `table` as a mixture of point masses, or None if hoisting fails."""
        if len(table.variables) == 1:
            values = list(table.entries)
            node = self._marginalize_chain(table.variables[0])
        else:
            # Define a variable for the index of the table's value among its distinct values.
            values = list(dict.fromkeys(table.entries))
            log_indicators = (
                Table(
                    table.variables,
                    [0.0 if entry is value or entry == value else -INF for entry in table.entries],
                )
                for value in values
            )
            node = Node(finite_tables.LOG_CATEGORICAL, *log_indicators, domain=tuple(range(len(values))))
        hoisted = Hoister(self.nodes)(node)
        if isinstance(hoisted, HoistFailure):
            return None
        return [
            MarginalComponent(hoisted.select_over_marginals(partial(_compute_probability, outcome)), value)
            for outcome, value in zip(node.domain, values, strict=True)
        ]

    def _compute_bit_marginal(self, bit: Var) -> Node:
        vector, index = psdd_variables.locate_bit(self.nodes[bit])
        if vector not in self.bit_marginals:
            self.bit_marginals[vector] = get_psdd_node(self.nodes, vector).compute_bit_marginals()
        return psdd_variables.make_bit_marginal_node(self.bit_marginals[vector], index)

    def _marginalize_chain(self, var: Var) -> Node:
        """Return the node of `var` with its chain of single parents marginalized, each once per solver."""
        marginals = self.finite_marginals
        path = [var]
        while (ancestor := path[-1]) not in marginals and len(self.nodes[ancestor].parents) == 1:
            if psdd_variables.is_bit(self.nodes, ancestor):
                marginals[ancestor] = self._compute_bit_marginal(ancestor)
            else:
                path.extend(self.nodes[ancestor].parents)
        parent: Var | None = None
        for child in reversed(path):
            node = marginals.get(child, self.nodes[child])
            if parent and node.parents and not marginals[parent].parents:
                hoisted = Hoister({parent: marginals[parent]})(node)
                if not isinstance(hoisted, HoistFailure) and hoisted.marginal:
                    node = hoisted.marginal
            marginals[child] = node
            parent = child
        return marginals[var]


def _iterate_sums(leaves: Iterable[Scalar]) -> Iterator[Affine]:
    """Yield each of `leaves`, or the difference in its inequality, if affine, and else its affine parts."""
    for leaf in leaves:
        step_function = match_step_function(leaf)
        affine = flatten_to_affine(step_function.difference if step_function else leaf)
        if isinstance(affine, Affine):
            yield affine
        elif affine is None:
            for operation in collect_operations([leaf]):
                yield from (arg for arg in operation.args if isinstance(arg, Affine))


def _match_affine_operation(operation: Apply) -> tuple[Scalar, IrValue, IrValue] | None:
    """Return `operand`, `shift` and `factor` such that `operation` is `shift + factor * operand`, or None."""
    first, last = operation.args[0], operation.args[-1]
    if operation.opcode == Opcode.NEG:
        return first, 0.0, -1.0
    forms: dict[Opcode | SymbolicOpcode, tuple[Scalar, IrValue, IrValue]] = {}
    if is_number(last):
        forms[Opcode.ADD], forms[Opcode.SUB] = (first, last, 1.0), (first, -as_float(last), 1.0)
        forms[Opcode.MUL], forms[Opcode.DIV] = (first, 0.0, last), (first, 0.0, div(1.0, last))
    elif is_number(first):
        forms[Opcode.ADD], forms[Opcode.SUB] = (last, first, 1.0), (last, first, -1.0)
        forms[Opcode.MUL] = last, 0.0, first
    return forms.get(operation.opcode)


def _order_pair(u: Var, v: Var) -> tuple[Var, Var]:
    """Return `u` and `v`, with the later in topological order first."""
    return (u, v) if u.topological_index >= v.topological_index else (v, u)


def _compute_probability(value: float, root: Node) -> IrValue:
    """Return the probability of `value` under the finite node `root`, which has no parents."""
    log_probability = finite_tables.compute_log_likelihood(root, value)
    assert is_number(log_probability)
    return finite_tables.convert_to_probability(log_probability)


def _restrict_to_mask(components: list[MarginalComponent], mask: IrValue) -> list[MarginalComponent]:
    """Return `components` with weights of zero outside `mask`."""
    return [
        component._replace(weight=mask if component.weight == 1.0 else select(mask, component.weight, 0.0))
        for component in components
    ]
