"""Process large, densely connected groups of linear Gaussians by routines, instead of tracing each swap.

Tracing would create a quadratic number of IR nodes. Each entry point declines a group that is small, sparse
or not linear, and leaves it to the scalar swap rules.

All the variances of a group are multiples of one *scale*, which is 1, a random variable or its reciprocal.
Its *covariance parameters* are those multiples and the coefficients of the means, but not the means'
constants.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain, repeat
from typing import NamedTuple

from planppl.ir.dataflow import IrBuilder, IrNode, IrValue, equal, is_literal, is_uniform, select, sum_terms
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import Affine, Apply, Scalar, Table, Var, get_affine_parts, sort_variables
from planppl.symbolic.nodes import Node
from planppl.symbolic.normal_forms import Monomial, match_monomial
lazy from planppl.routines import linear_gaussian

# The parents or children that some variable of a dense group has. It rejects most graphs cheaply.
MIN_DENSE_DEGREE = 32
# The edges that a routine must process. Fewer are traced, so that their step can be compiled.
MIN_DENSE_EDGES = 700
# The square of the group's size, divided by those edges. A routine also stores each absent edge, as a zero.
MAX_ENTRIES_PER_EDGE = 16
# In variables. It bounds the routine's matrix, which grows with the square of this.
MAX_GROUP_SIZE = 4096
# The square of the number of children, divided by their edges. It bounds an elimination's fill-in.
MAX_FILL_RATIO = 8

type NodeMap = dict[Var, Node]
type Terms = Mapping[Var, IrValue]  # the coefficient of each variable in a sum


class LinearGaussian(NamedTuple):
    """A Gaussian with the mean `constant` plus `terms`, and `variance` times its group's scale."""

    constant: IrValue
    terms: Terms
    variance: IrValue


class PlannedSwap(NamedTuple):
    """The reversal of one edge, in the format of `SwapRoutine`.

    The variables that precede both of its ends are a slice of `GaussianGroup.order_snapshots`.
    """

    parent_index: int
    child_index: int
    snapshot_offset: int
    predecessor_count: int


def _match_linear_gaussian(node: Node) -> tuple[LinearGaussian, Monomial] | None:
    """Return `node` as a `LinearGaussian` and its scale, or None if it does not have that form."""
    if not node.is_gaussian or isinstance(mean := node.params[0], (Apply, Table)):
        return None
    variance = match_monomial(node.params[1])
    if variance is None:
        return None
    return LinearGaussian(*get_affine_parts(mean), variance.coefficient), variance._replace(coefficient=1.0)


def _is_dense(variable_count: int, edge_count: int) -> bool:
    return edge_count >= MIN_DENSE_EDGES and MAX_ENTRIES_PER_EDGE * edge_count >= variable_count**2


def _should_trace_means(constants: Iterable[IrValue], covariance_parameters: Iterable[IrValue]) -> bool:
    """Return whether only `constants` vary by particle. Tracing them lets all particles share one call."""
    return not all(map(is_uniform, constants)) and all(map(is_uniform, covariance_parameters))


class GaussianGroup:
    """Plan swaps among linear Gaussians that include all their ancestors, and apply them by one routine call.

    Variables are identified by their index in the initial topological order. Planning updates only
    `topological_order` and the edges in `parent_bitmasks`; `conditionals` keeps the initial distributions.
    """

    def __init__(self, conditionals: Mapping[Var, LinearGaussian], scale: Monomial) -> None:
        """`conditionals` has the distribution of each variable given its parents, in topological order."""
        self.variables = list(conditionals)
        self.conditionals = list(conditionals.values())
        self.scale = scale
        self.variable_indices = {var: index for index, var in enumerate(conditionals)}
        self.topological_order = list(range(len(conditionals)))
        self.variable_bitmasks = {var: 1 << index for var, index in self.variable_indices.items()}
        self.parent_bitmasks = list(map(self._compute_parent_bitmask, self.conditionals))
        self.deterministic_indices = {
            index
            for index, conditional in enumerate(self.conditionals)
            if is_literal(conditional.variance, 0)
        }
        self.planned_swaps: list[PlannedSwap] = []
        self.order_snapshots: list[int] = []  # for each move, the order without the variable that moves
        self.rewritten_edge_count = 0  # the total over the planned swaps

    @classmethod
    def from_ancestors(cls, nodes: NodeMap, variables: Iterable[Var]) -> GaussianGroup | None:
        """Return the group of `variables` and all that their means depend on.

        Return None unless all are linear Gaussians with one scale, which precedes them in topological order.
        """
        conditionals: dict[Var, LinearGaussian] = {}
        scales: set[Monomial] = set()
        pending = set(variables)
        while pending:
            var = pending.pop()
            matched = _match_linear_gaussian(nodes[var])
            if matched is None or len(conditionals) >= MAX_GROUP_SIZE:
                return None
            conditional, scale = matched
            conditionals[var] = conditional
            pending |= conditional.terms.keys() - conditionals.keys()
            if not is_literal(conditional.variance, 0):
                scales.add(scale)
        if len(scales) != 1:
            return None
        (scale,) = scales
        order = sort_variables(conditionals)
        if scale.variable and scale.variable.topological_index >= order[0].topological_index:
            return None
        return cls({var: conditionals[var] for var in order}, scale)

    def _compute_parent_bitmask(self, conditional: LinearGaussian) -> int:
        return sum(map(self.variable_bitmasks.__getitem__, conditional.terms))

    def append_observation(self, conditional: LinearGaussian) -> int:
        """Append a variable outside the graph, with the distribution `conditional`. Return its index."""
        index = len(self.conditionals)
        self.topological_order.append(index)
        self.conditionals.append(conditional)
        self.parent_bitmasks.append(self._compute_parent_bitmask(conditional))
        return index

    def plan_move(self, index: int, target_rank: int) -> None:
        """Plan the swaps that move the variable at `index` to `target_rank` in the topological order."""
        order, parents = self.topological_order, self.parent_bitmasks
        start_rank = order.index(index)
        del order[start_rank]
        moves_later = start_rank < target_rank
        ranks = range(start_rank, target_rank) if moves_later else reversed(range(target_rank, start_rank))
        for rank in ranks:
            parent, child = (index, order[rank]) if moves_later else (order[rank], index)
            if (parents[child] >> parent) & 1:
                parents[child] = (parents[parent] | parents[child]) ^ (1 << parent)
                if parent not in self.deterministic_indices:
                    parents[parent] = parents[child] | (1 << child)
                    self.deterministic_indices.discard(child)
                self.planned_swaps.append(PlannedSwap(parent, child, len(self.order_snapshots), rank))
                self.rewritten_edge_count += parents[child].bit_count() + 1
        self.order_snapshots += order
        order.insert(target_rank, index)

    @property
    def has_dense_swaps(self) -> bool:
        """Whether the planned swaps rewrite enough edges to justify a routine."""
        return _is_dense(len(self.conditionals), self.rewritten_edge_count)

    def pack_lower_triangle(self) -> list[IrValue]:
        """Return the coefficients of the means, as the rows of a strictly lower triangular matrix."""
        return [
            *map(conditional.terms.get, self.variables[:index], repeat(0.0), strict=False)
            for index, conditional in enumerate(self.conditionals)
        ]

    def apply_swaps(
        self, builder: IrBuilder, discarded_indices: Collection[int] = (), observed_value: IrValue = 0.0
    ) -> dict[int, LinearGaussian]:
        """Apply the planned swaps, and return the conditionals that change, except at `discarded_indices`.

        `observed_value` is the value of the variable that `append_observation` added, if there is one.
        """
        size = len(self.conditionals)
        triangle = self.pack_lower_triangle()
        constants = [conditional.constant for conditional in self.conditionals]
        variances = [conditional.variance for conditional in self.conditionals]
        traces_means = _should_trace_means([*constants, observed_value], chain(variances, triangle))
        routine = linear_gaussian.SwapRoutine(
            size, self.planned_swaps, self.order_snapshots, traces_means, builder.has_singular_gaussians
        )
        vectors = variances if traces_means else [*variances, *constants, observed_value]
        padding = [0.0] * (routine.row_offsets[0] - len(vectors))
        get_results = builder.call_routine(routine, [*vectors, *padding, *triangle])
        if traces_means:
            record_offsets = routine.record_offsets.tolist()
            for (parent, child, _, _), offset in zip(self.planned_swaps, record_offsets, strict=True):
                coefficient, gain = get_results([offset, offset + 1])
                constants[child] += coefficient * constants[parent]
                constants[parent] += gain * (observed_value - constants[child])
        else:
            constants = get_results(range(size, 2 * size))
        swapped_indices = {*(swap.parent_index, swap.child_index) for swap in self.planned_swaps}
        updates = {}
        for index in sorted(swapped_indices.difference(discarded_indices)):
            bitmask = self.parent_bitmasks[index]
            parents = [parent for parent in range(len(self.variables)) if (bitmask >> parent) & 1]
            edge_offsets = [routine.get_edge_offset(index, parent) for parent in parents]
            variance, *coefficients = get_results([index, *edge_offsets])
            terms = dict(zip(map(self.variables.__getitem__, parents), coefficients, strict=True))
            if index in self.deterministic_indices:
                variance = 0.0
            updates[index] = LinearGaussian(constants[index], terms, variance)
        return updates

    def build_node(self, conditional: LinearGaussian, has_positive_variance: bool = False) -> Node:
        """Return the graph node for `conditional`, whose variance is multiplied by the group's scale."""
        constant, terms, variance = conditional
        mean = Affine(constant, dict(terms)) if terms else constant
        scaled_variance = self.scale.build_with_coefficient(variance)
        return Node("Gaussian", mean, scaled_variance, has_positive_variance=has_positive_variance)

    def build_nodes(self, conditionals: Mapping[int, LinearGaussian]) -> NodeMap:
        """Return the graph nodes for `conditionals`, whose keys are variable indices."""
        return {
            self.variables[index]: self.build_node(conditional) for index, conditional in conditionals.items()
        }


def condition_on_observation(
    builder: IrBuilder, nodes: NodeMap, child: Node, value: IrValue, mask: IrValue
) -> Node:
    """Condition the Gaussian ancestors of `child` on its `value` under `mask`, and update `nodes`.

    Return `child` with those ancestors marginalized, or unchanged if they are not a dense group.
    """
    if len(nodes) < MIN_DENSE_DEGREE or not (matched := _match_linear_gaussian(child)):
        return child
    (constant, terms, variance), scale = matched
    group = GaussianGroup.from_ancestors(nodes, terms)
    if not group or group.scale != scale or len(group.conditionals) < MIN_DENSE_DEGREE:
        return child
    if isinstance(mask, IrNode) and mask.opcode == Opcode.EQ and IrNode not in map(type, mask.args):
        # Data without missing values has such a constant mask. Folding it later would rebuild every result.
        mask = equal(*mask.args)
    # Outside `mask`, the observation is independent noise, which leaves the group's distribution unchanged.
    masked_terms = {var: select(mask, coefficient, 0.0) for var, coefficient in terms.items()}
    observation = LinearGaussian(select(mask, constant, 0.0), masked_terms, select(mask, variance, 1.0))
    observation_index = group.append_observation(observation)
    group.plan_move(observation_index, 0)
    if not group.has_dense_swaps:
        return child
    updates = group.apply_swaps(builder, observed_value=select(mask, value, 0.0))
    marginal = updates.pop(observation_index)
    nodes.update(group.build_nodes(updates))
    return group.build_node(marginal, child.has_positive_variance)


def are_densely_connected(nodes: NodeMap, children: Collection[Var]) -> bool:
    """Return whether an edge between each pair of `children` would add little to their edge count."""
    return MAX_FILL_RATIO * sum(len(nodes[child].parents) for child in children) >= len(children) ** 2


def marginalize_variables(
    builder: IrBuilder, nodes: NodeMap, children: Mapping[Var, set[Var]], taped_variables: Collection[Var]
) -> tuple[list[Var], NodeMap]:
    """Make leaves of the dead variables in a dense group. `children` has the children of each dead variable.

    Return the variables that can be removed, in order of removal, and the nodes that change. The new node of
    a removable variable is omitted unless it is in `taped_variables`.
    """
    dense_children: set[Var] = set()
    for siblings in children.values():
        if len(siblings) >= MIN_DENSE_DEGREE and are_densely_connected(nodes, siblings):
            dense_children |= siblings
    overlapping = [siblings for siblings in children.values() if not dense_children.isdisjoint(siblings)]
    dense_children.update(*overlapping)
    group = GaussianGroup.from_ancestors(nodes, dense_children)
    if group is None:
        return [], {}
    indices = group.variable_indices
    leaves = [var for var in reversed(group.variables) if var in children and indices.keys() >= children[var]]
    for leaf_count, leaf in enumerate(leaves, 1):
        group.plan_move(indices[leaf], len(group.topological_order) - leaf_count)
    if not group.has_dense_swaps:
        return [], {}
    discarded_indices = [indices[leaf] for leaf in leaves if leaf not in taped_variables]
    return leaves, group.build_nodes(group.apply_swaps(builder, discarded_indices))


def reorder_variables(builder: IrBuilder, nodes: NodeMap, order: Sequence[Var]) -> NodeMap:
    """Return the nodes that change when a connected component takes `order`, or none if it is not dense."""
    if len(order) < MIN_DENSE_DEGREE or not (group := GaussianGroup.from_ancestors(nodes, order)):
        return {}
    for rank, var in enumerate(order):
        if group.topological_order[rank] != group.variable_indices[var]:
            group.plan_move(group.variable_indices[var], rank)
    return group.build_nodes(group.apply_swaps(builder)) if group.has_dense_swaps else {}


def _find_related_gaussians(nodes: NodeMap, var: Var) -> set[Var]:
    """Return `var`, the variables in its mean, and the Gaussians whose means descend from any of those."""
    related = {var, *_get_mean_variables(nodes[var])}
    for candidate, node in nodes.items():
        if not related.isdisjoint(_get_mean_variables(node)):
            related.add(candidate)
    return related


def _get_mean_variables(node: Node) -> Iterable[Var]:
    return node.params[0].terms if node.is_gaussian and isinstance(node.params[0], Affine) else ()


class DenseMoments:
    """Compute the means of the variables in all dense groups, and the variances of some sums of them."""

    def __init__(self, builder: IrBuilder, nodes: NodeMap, sums: Iterable[Affine]) -> None:
        """`sums` has the expressions for `find_marginal`. It is consumed only if a node has many parents."""
        self.means: dict[Var, IrValue] = {}
        self.variances: dict[frozenset[tuple[Var, IrValue]], Scalar] = {}  # by the terms of a sum
        pending = [var for var, node in nodes.items() if len(node.parents) >= MIN_DENSE_DEGREE]
        if not pending:
            return
        distinct_sums = {frozenset(affine.terms.items()): affine.terms for affine in sums}.values()
        while pending:
            related = _find_related_gaussians(nodes, pending.pop())
            overlapping_sums = [terms for terms in distinct_sums if not related.isdisjoint(terms)]
            group = GaussianGroup.from_ancestors(nodes, related.union(*overlapping_sums))
            if group and _is_dense(len(group.conditionals), sum(map(int.bit_count, group.parent_bitmasks))):
                members = group.variable_indices.keys()
                contained_sums = [terms for terms in distinct_sums if members >= terms.keys()]
                self._compute_group_moments(builder, group, contained_sums)
            pending = [var for var in pending if var not in related]

    def _compute_group_moments(self, builder: IrBuilder, group: GaussianGroup, sums: Sequence[Terms]) -> None:
        """Store the mean of each variable of `group` and the variance of each of `sums`."""
        size = len(group.conditionals)
        triangle = group.pack_lower_triangle()
        constants = [conditional.constant for conditional in group.conditionals]
        variances = [conditional.variance for conditional in group.conditionals]
        coefficients = [*terms.values() for terms in sums]
        workspace = [0.0] * size
        covariance_arguments = [*variances, *workspace, *coefficients, *triangle]
        traces_means = _should_trace_means(constants, covariance_arguments)
        sum_indices = [[group.variable_indices[var] for var in terms] for terms in sums]
        routine = linear_gaussian.MomentRoutine(size, sum_indices)
        variance_outputs = [0.0] * len(sums)
        mean_arguments = [0.0] * size if traces_means else constants
        get_results = builder.call_routine(
            routine, [*variance_outputs, *mean_arguments, *covariance_arguments]
        )
        results = get_results(range(len(sums) + size))
        sum_variances, means = results[: len(sums)], results[len(sums) :]
        for terms, variance in zip(sums, sum_variances, strict=True):
            self.variances[frozenset(terms.items())] = group.scale.build_with_coefficient(variance)
        for var, (constant, terms, _), mean in zip(group.variables, group.conditionals, means, strict=True):
            self.means[var] = self._compute_mean(constant, terms) if traces_means else mean

    def _compute_mean(self, constant: IrValue, terms: Terms) -> IrValue:
        return constant + sum_terms(coefficient * self.means[var] for var, coefficient in terms.items())

    def find_marginal(self, scalar: Scalar | None) -> Node | None:
        """Return the distribution of `scalar` given only its group's scale, if it is one of the sums."""
        if not self.variances or not isinstance(scalar, Affine):
            return None
        variance = self.variances.get(frozenset(scalar.terms.items()))
        if variance is None:
            return None
        return Node("Gaussian", self._compute_mean(scalar.constant, scalar.terms), variance)
