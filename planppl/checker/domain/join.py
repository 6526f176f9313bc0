"""The join of two abstract states that differ only in their scalars and their graphs.

`join_states` aligns the variables of the two graphs, and then joins the nodes and the scalars pointwise.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial

from planppl.checker.domain.scalar_join import ScalarJoiner
from planppl.symbolic.expressions import Scalar, Var, collect_variables, is_boolean, sort_variables
from planppl.symbolic.finite_tables import LOG_CATEGORICAL
from planppl.symbolic.nodes import Node
from planppl.symbolic.psdd_nodes import PsddNode
from planppl.symbolic.substitution import rename_variables
from planppl.tracer.core.shape_conversion import GeneralizationRule
from planppl.tracer.core.state_shapes import StateShape, extract_shape, instantiate_shape
from planppl.tracer.core.trace import Trace

# One variable of either state, or a pair of variables that the join identifies, each with its state.
type _AlignedVariables = list[tuple[DecomposedState, Var]]


class DecomposedState:
    """An abstract state, split into a graph (`nodes`), its `scalars`, and the `skeleton` that holds those.

    The skeleton is the shape of the frames and containers, with a placeholder for each scalar.
    """

    def __init__(self, create_trace: Callable[[], Trace], shape: StateShape) -> None:
        trace = create_trace()
        state = instantiate_shape(trace, shape)
        graph = trace.graph
        self.shape = shape
        self.symbolic_sites = graph.symbolic_sites
        self.nodes, graph.nodes = graph.nodes, {}
        self.taped_variables, graph.taped_variables = graph.taped_variables, {}
        self.scalars: list[Scalar] = []
        state.rewrite_values(self._extract_scalar)
        self.skeleton = extract_shape(trace, state, GeneralizationRule(mark_dirty_after=0))[0]
        # For each variable, the indices of the scalars that refer to it.
        self.use_indices: dict[Var, set[int]] = {var: set() for var in self.nodes}
        for scalar_index, scalar in enumerate(self.scalars):
            for var in collect_variables([scalar]):
                self.use_indices[var].add(scalar_index)

    def _extract_scalar(self, scalar: Scalar) -> Scalar:
        """Append `scalar` to `scalars`, and return its placeholder, which tells only if it is a Boolean."""
        self.scalars.append(scalar)
        return is_boolean(scalar)

    def get_alignment_key(self, var: Var) -> Hashable:
        """Return the properties of `var` that another variable must share to be joined with it."""
        node = self.nodes[var]
        return var.sites.isdisjoint(self.symbolic_sites), repr(var.domain), node.family_name, len(node.params)


def join_states(trace: Trace, old: DecomposedState, new: DecomposedState) -> StateShape:
    """Return the join of `old` and `new`, which must have equal skeletons. `trace` must be empty."""
    state = instantiate_shape(trace, old.shape)
    joiner = _GraphJoiner(trace, old, new)
    trace.graph.nodes = {var: joiner.join_nodes(var) for var in joiner.source_nodes}
    taped_variables = joiner.get_representatives(
        joiner.renaming[var] for var in old.taped_variables | new.taped_variables
    )
    trace.graph.taped_variables = {var: None for var in trace.graph.nodes if var in taped_variables}
    joined_scalars = map(joiner.join_scalars, zip(old.scalars, new.scalars, strict=True))
    state.rewrite_values(lambda _: next(joined_scalars))
    return extract_shape(trace, state, GeneralizationRule(mark_dirty_after=0))[0]


def _align_variables(old: DecomposedState, new: DecomposedState) -> list[_AlignedVariables]:
    """Return the variables of both states, in an order that is consistent with each, paired where possible.

    This is a weighted longest common subsequence: a pair scores higher the more sites and uses it shares.
    """
    old_variables, new_variables = list(old.nodes), list(new.nodes)
    old_keys = list(map(old.get_alignment_key, old_variables))
    new_keys = list(map(new.get_alignment_key, new_variables))
    if old_keys == new_keys:
        pairs = list(zip(old_variables, new_variables, strict=True))
        if all(old_var.sites >= new_var.sites for old_var, new_var in pairs):
            return [[(old, old_var), (new, new_var)] for old_var, new_var in pairs]

    # `scores[i][j]` is the best score for the first `i` old variables and the first `j` new ones.
    scores = [[0] * (len(new_variables) + 1) for _ in range(len(old_variables) + 1)]
    for i, old_var in enumerate(old_variables):
        for j, new_var in enumerate(new_variables):
            old_uses, new_uses = old.use_indices[old_var], new.use_indices[new_var]
            covers_sites = old_var.sites >= new_var.sites
            has_same_uses = bool(new_uses) and old_uses == new_uses
            can_pair = old_keys[i] == new_keys[j] and (covers_sites or has_same_uses)
            pair_score = 1 + covers_sites + len(old_uses & new_uses) if can_pair else 0
            scores[i + 1][j + 1] = max(scores[i][j] + pair_score, scores[i][j + 1], scores[i + 1][j])

    alignment: list[_AlignedVariables] = []
    i, j = len(old_variables), len(new_variables)
    while i or j:
        if j and scores[i][j] == scores[i][j - 1]:
            j -= 1
            alignment.append([(new, new_variables[j])])
        elif scores[i][j] == scores[i - 1][j]:
            i -= 1
            alignment.append([(old, old_variables[i])])
        else:
            i, j = i - 1, j - 1
            alignment.append([(old, old_variables[i]), (new, new_variables[j])])
    return alignment[::-1]


class _GraphJoiner:
    """Creates the variables of the joined graph, and joins nodes and scalars over them.

    Variables with the same alignment key and uses form an equivalence class, of which only the oldest and the
    newest are kept. The newest summarizes those between, which bounds the size of the graph.
    """

    def __init__(self, trace: Trace, old: DecomposedState, new: DecomposedState) -> None:
        self.scalar_joiner = ScalarJoiner(trace)
        self.renaming: dict[Var, Var] = {}  # from the variables of both states to the joined ones
        self.equivalence_classes: dict[Var, list[Var]] = {}  # by member, oldest first
        self.source_nodes: dict[Var, list[tuple[Var, Node]]] = {}  # what each kept variable stands for
        classes_by_key: dict[Hashable, list[Var]] = {}
        for aligned in _align_variables(old, new):
            first_state, first_var = aligned[0]
            _, last_var = aligned[-1]
            is_summary = first_var.is_summary or last_var.is_summary
            var = Var(first_var.sites | last_var.sites, first_var.domain, is_summary)
            self.renaming[first_var] = self.renaming[last_var] = var
            self.source_nodes[var] = [(source, state.nodes[source]) for state, source in aligned]
            use_indices = frozenset[int]().union(*(state.use_indices[source] for state, source in aligned))
            class_key = first_state.get_alignment_key(first_var), use_indices or var.sites
            self.equivalence_classes[var] = classes_by_key.setdefault(class_key, [])
            self.equivalence_classes[var].append(var)
        for members in classes_by_key.values():
            oldest, newest = members[0], members[-1]
            for var in members[1:-1]:
                self.source_nodes[newest] += self.source_nodes.pop(var)
                oldest.sites = newest.sites = oldest.sites | newest.sites | var.sites
                newest.is_summary = True

    def get_representatives(self, variables: Iterable[Var], child: Var | None = None) -> frozenset[Var]:
        """Return the kept variables that stand for `variables`, and precede `child` if it is given.

        Several members of one equivalence class map to two representatives, so that they remain distinct.
        """
        representatives: set[Var] = set()
        for var in sorted(variables, key=lambda var: -var.topological_index):
            members = self.equivalence_classes[var]
            oldest, newest = members[0], members[-1]
            follows_child = child is not None and newest.topological_index >= child.topological_index
            uses_oldest = var is oldest or newest in representatives or follows_child
            representatives.add(oldest if uses_oldest else newest)
        return frozenset(representatives)

    def join_scalars(
        self, operands: Sequence[Scalar], child: Var | None = None, is_linear_parameter: bool = False
    ) -> Scalar:
        """Return the join of `operands` over the kept variables. They parameterize `child`, if given."""
        operands = [rename_variables(operand, self.renaming) for operand in operands]
        if len(operands) <= 2 and all(var in self.source_nodes for var in collect_variables(operands)):
            joined = self.scalar_joiner.join_structurally(operands[0], operands[-1])
            if joined is not None:
                return joined
        get_representatives = partial(self.get_representatives, child=child)
        return self.scalar_joiner.join_as_choice(operands, get_representatives, is_linear_parameter)

    def join_nodes(self, var: Var) -> Node:
        """Return the join of the distributions for which `var` stands, and set its delayed-sampling edges."""
        sources = [source for source, _ in self.source_nodes[var]]
        nodes = [node for _, node in self.source_nodes[var]]
        parents = self.get_representatives(
            {self.renaming[parent] for source in sources for parent in source.conditional_parents}, var
        )
        children = self.get_representatives(
            {self.renaming[child] for source in sources for child, _ in source.marginalized_children}
        )
        var.conditional_parents = tuple(sort_variables(parents))
        var.marginalized_children = tuple((child, True) for child in sort_variables(children - {var}))

        first_node = nodes[0]
        params: list[Scalar] = []
        for index, operands in enumerate(zip(*(node.params for node in nodes), strict=True)):
            is_linear = first_node.family_name == LOG_CATEGORICAL or (first_node.is_gaussian and index == 0)
            params.append(self.join_scalars(operands, var, is_linear))
        if isinstance(first_node, PsddNode):
            return first_node.with_params(params)
        return Node(first_node.family_name, *params, domain=first_node.domain)
