"""Finds the predictors of a log weight in its dataflow graph, and the curvature with which to search."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from planppl.ir.dataflow import (
    IrNode,
    IrValue,
    div,
    is_literal,
    maximum,
    minimum,
    not_,
    select,
    sort_topologically,
)
from planppl.ir.differentiation import differentiate_forward
from planppl.ir.operations import Opcode
from planppl.ir.rewriting import replace_nodes


class Dependence:
    """Classifies the nodes between `inputs` and `roots`: all depend on `inputs`, and some affinely."""

    def __init__(self, roots: Sequence[IrValue], inputs: Collection[IrNode]) -> None:
        self.inputs = inputs
        self.nodes: dict[IrValue, IrNode] = {node: node for node in inputs}
        self.affine_nodes: set[IrValue] = set(inputs)
        for node in sort_topologically(roots, excluded=set(inputs)):
            is_dependent = [arg in self.nodes for arg in node.args]
            if any(is_dependent):
                self.nodes[node] = node
                if is_affine_operation(node.opcode, is_dependent) and all(map(self.is_affine, node.args)):
                    self.affine_nodes.add(node)

    def is_affine(self, value: IrValue) -> bool:
        """Return whether `value` is affine in the inputs, or constant."""
        return value in self.affine_nodes or value not in self.nodes

    def find_dominators(self, root: IrValue) -> list[IrNode]:
        """Return the float nodes on every path from the inputs to `root`, from `root` backwards."""
        dominators = []
        frontier = {self.nodes[root]}
        while frontier:
            node = max(frontier, key=lambda item: (item not in self.inputs, item.creation_index))
            frontier.remove(node)
            if not frontier and not node.is_boolean:
                dominators.append(node)
            if node in self.inputs:
                break
            frontier.update(self.nodes[arg] for arg in node.args if arg in self.nodes)
        return dominators

    def find_affine_frontier(self, root: IrValue) -> list[IrNode]:
        """Return the affine nodes that `root` depends on through other nodes only."""
        users = [
            node for node in sort_topologically([root], excluded=self.affine_nodes) if node in self.nodes
        ]
        operands = (arg for node in users for arg in node.args if arg in self.affine_nodes)
        return [self.nodes[operand] for operand in dict.fromkeys(operands)]


def is_affine_operation(opcode: Opcode, is_dependent: Sequence[bool]) -> bool:
    """Return whether `opcode` is affine in the operands for which `is_dependent` holds."""
    match opcode:
        case Opcode.MUL:
            return not all(is_dependent)
        case Opcode.DIV:
            return not is_dependent[1]
        case Opcode.SELECT:
            return not is_dependent[0]
    return opcode in (Opcode.ADD, Opcode.SUB, Opcode.NEG)


def _is_even_function(root: IrValue, argument: IrNode) -> bool:
    """Return whether `root` is evidently unchanged if `argument` is negated."""
    odd_nodes: set[IrValue] = {argument}
    for node in sort_topologically([root], excluded={argument}):
        odd_count = sum(arg in odd_nodes for arg in node.args)
        if node.opcode in (Opcode.MUL, Opcode.DIV, Opcode.NEG):
            if odd_count == 1:
                odd_nodes.add(node)
        elif odd_count and node.opcode not in (Opcode.ABS, Opcode.COS):
            return False
    return root not in odd_nodes


class Expansion(NamedTuple):
    """The surrogate `value + slope * d - curvature * d * d / 2`, where `d` is a predictor minus `point`."""

    point: IrValue
    value: IrValue
    slope: IrValue
    curvature: IrValue

    def move_to(self, point: IrValue) -> Expansion:
        """Return the same surrogate, expanded at `point`."""
        offset = point - self.point
        slope = self.slope - self.curvature * offset
        return Expansion(point, self.value + 0.5 * offset * (self.slope + slope), slope, self.curvature)


class Factor:
    """A log weight `term` as a function of one `predictor`, which is zero where `mask` is false.

    A *residual* is a predictor in which the term is even, as the error of a symmetric noise is. If a term has
    several predictors, each has a factor, with `fraction` of its value.
    """

    def __init__(
        self,
        term: IrValue,
        mask: IrValue,
        predictor: IrNode,
        is_residual: bool = False,
        fraction: float = 1.0,
    ) -> None:
        self.predictor = select(mask, predictor, 0.0)
        self.is_residual = is_residual
        self.fraction = fraction
        # A placeholder, since simplification may look through the predictor itself.
        self._argument = predictor.builder.intern_node(
            Opcode.UNKNOWN, (), predictor.creation_index, False, False
        )
        [self._value] = replace_nodes([select(mask, term, 0.0)], {predictor: self._argument})
        [self._slope] = differentiate_forward([self._value], {self._argument: 1.0})
        self._curvature = -differentiate_forward([self._slope], {self._argument: 1.0})[0]
        self._exact_point = predictor
        self.is_quadratic = Dependence([self._slope], [self._argument]).is_affine(self._slope)

    def _evaluate_at(self, point: IrValue, *values: IrValue) -> list[IrValue]:
        return replace_nodes(values, {self._argument: point})

    @property
    def has_heavy_tails(self) -> bool:
        """Return whether the factor may discount an outlier, and so give the posterior several modes."""
        return self.is_residual and not self.is_quadratic

    @property
    def is_refined(self) -> bool:
        """Return whether expectation propagation updates the factor. Only the search updates any other."""
        return not self.is_quadratic and self.fraction == 1.0

    def compute_log_weight(self, point: IrValue) -> IrValue:
        """Return the term where the predictor is `point`."""
        return self._evaluate_at(point, self._value)[0]

    def expand_at_peak(self) -> Expansion:
        """Return a surrogate for a residual, at zero. At a kink, the slope sets its curvature."""
        value, slope, curvature = self._evaluate_at(0.0, self._value, self._slope, self._curvature)
        return Expansion(0.0, value, 0.0, maximum(curvature, 2.0 * slope * slope))

    def expand_for_search(self) -> Expansion:
        """Return a concave surrogate at the predictor. A residual's is that of reweighted least squares."""
        value, slope, curvature = self._evaluate_at(
            self._exact_point, self._value, self._slope, self._curvature
        )
        if self.has_heavy_tails:
            peak_curvature = self.expand_at_peak().curvature
            secant_curvature = div(-slope, self.predictor)
            curvature = minimum(peak_curvature, maximum(secant_curvature, curvature))
            slope = select(secant_curvature > peak_curvature, -peak_curvature * self.predictor, slope)
        return Expansion(self.predictor, self.fraction * value, slope, maximum(curvature, 0.0))


def find_factors(term: IrValue, dependence: Dependence) -> list[Factor]:
    """Return the factors of `term`, which depends on the inputs of `dependence`."""
    mask: IrValue = True
    if isinstance(term, IrNode) and term.opcode is Opcode.SELECT and term.args[0] not in dependence.nodes:
        condition, if_true, if_false = term.args
        if is_literal(if_false, 0):
            mask, term = condition, if_true
        elif is_literal(if_true, 0):
            mask, term = not_(condition), if_false
    dominators = dependence.find_dominators(term)
    for node in dominators:
        if _is_even_function(term, node):
            return [Factor(term, mask, node, is_residual=True)]
    if affine_dominators := list(filter(dependence.is_affine, dominators)):
        return [Factor(term, mask, affine_dominators[0])]
    if not Dependence([term], dominators[-1:]).is_affine(term):
        return [Factor(term, mask, dominators[-1])]
    predictors = dependence.find_affine_frontier(term)
    return [Factor(term, mask, node, fraction=1 / len(predictors)) for node in predictors]
