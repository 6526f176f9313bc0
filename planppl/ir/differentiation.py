"""Forward-mode and reverse-mode differentiation of the dataflow graph, from one table of partial derivatives.

A derivative is a graph of ordinary nodes, so every executor runs it and it can be differentiated again.
Booleans, table entries and random draws are constants. A NaN or an infinity in the arm that a `SELECT`, a
`MIN` or a `MAX` discards never reaches a derivative.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from planppl.ir.dataflow import (
    IrNode,
    IrValue,
    and_,
    apply_operation,
    div,
    floor,
    is_literal,
    log,
    maximum,
    minimum,
    mul,
    not_,
    or_,
    power,
    select,
    sort_topologically,
    sum_terms,
)
from planppl.ir.operations import Opcode

# The bound on a partial derivative at a pole, such as that of log(x) at 0. Its product with 0 is 0, not NaN.
MAX_PARTIAL = 1e300
# The recurrence raises the argument of digamma by this much, where the series has an error below 1e-13.
DIGAMMA_SHIFT = 8
# B(2k) / 2k for k = 1 to 6, where B is a Bernoulli number.
_DIGAMMA_COEFFICIENTS = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760)


class NotDifferentiableError(Exception):
    """Report that a derivative would pass through a node that has no rule, such as a sampler's loop."""


@runtime_checkable
class DifferentiableRoutine(Protocol):
    """Describe a routine that has a rule for reverse mode. The rule cannot itself be differentiated."""

    def pull_back(self, call: IrNode, adjoints: Mapping[int, IrValue]) -> Sequence[IrValue]:
        """Return the adjoint of each argument of `call`, given the nonzero `adjoints` of its results."""


class Masked(NamedTuple):
    """Represent a number that is `value` where the Boolean `mask` holds, and 0 elsewhere."""

    value: IrValue
    mask: IrValue = True


def digamma(x: IrValue) -> IrValue:
    """Return the derivative of `lgamma` at `x` > 0."""
    shifted = x + float(DIGAMMA_SHIFT)
    reciprocal = div(1.0, shifted)
    square = reciprocal * reciprocal
    series: IrValue = 0.0
    for coefficient in reversed(_DIGAMMA_COEFFICIENTS):
        series = mul(series + coefficient, square)
    recurrence = sum_terms(div(1.0, x + float(offset)) for offset in reversed(range(DIGAMMA_SHIFT)))
    return log(shifted) - 0.5 * reciprocal - series - recurrence


def _limit_partial(partial: IrValue) -> IrValue:
    return minimum(partial, MAX_PARTIAL)


def _split_on(condition: IrValue) -> tuple[Masked, Masked]:
    """Return the partials of a choice of the first operand where `condition` holds, else of the second."""
    return Masked(1.0, condition), Masked(1.0, not_(condition))


def _differentiate_power(y: IrNode, a: IrValue, b: IrValue) -> tuple[IrValue, Masked]:
    base_partial = maximum(_limit_partial(mul(b, power(a, b - 1.0))), -MAX_PARTIAL)
    return base_partial, Masked(y * log(a), a > 0.0)


def _differentiate_atan2(_: IrNode, a: IrValue, b: IrValue) -> tuple[IrValue, IrValue]:
    reciprocal = _limit_partial(div(1.0, a * a + b * b))
    return b * reciprocal, -(a * reciprocal)


# Each rule takes a node and its operands, and returns the node's partial derivative in each operand.
PARTIAL_RULES: Mapping[Opcode, Callable[..., Sequence[IrValue | Masked]]] = frozendict(
    {
        Opcode.ADD: lambda y, a, b: (1.0, 1.0),
        Opcode.SUB: lambda y, a, b: (1.0, -1.0),
        Opcode.MUL: lambda y, a, b: (b, a),
        Opcode.DIV: lambda y, a, b: (div(1.0, b), -(y * div(1.0, b))),
        Opcode.MOD: lambda y, a, b: (1.0, -floor(div(a, b))),
        Opcode.POW: _differentiate_power,
        Opcode.NEG: lambda y, a: (-1.0,),
        Opcode.ABS: lambda y, a: (select(a < 0.0, -1.0, 1.0),),
        Opcode.MIN: lambda y, a, b: _split_on(a < b),
        Opcode.MAX: lambda y, a, b: _split_on(a > b),
        Opcode.SQRT: lambda y, a: (_limit_partial(div(0.5, y)),),
        Opcode.EXP: lambda y, a: (y,),
        Opcode.LOG: lambda y, a: (_limit_partial(div(1.0, a)),),
        Opcode.LOG1P: lambda y, a: (_limit_partial(div(1.0, a + 1.0)),),
        Opcode.LGAMMA: lambda y, a: (digamma(a),),
        Opcode.SIN: lambda y, a: (apply_operation(Opcode.COS, a),),
        Opcode.COS: lambda y, a: (-apply_operation(Opcode.SIN, a),),
        Opcode.TAN: lambda y, a: (1.0 + y * y,),
        Opcode.TANH: lambda y, a: (1.0 - y * y,),
        Opcode.ATAN2: _differentiate_atan2,
        Opcode.SELECT: lambda y, condition, a, b: (0.0, *_split_on(condition)),
    }
)
# The opcodes that are constant between jumps, besides those that return a Boolean.
PIECEWISE_CONSTANT_OPCODES = frozenset(
    {Opcode.FLOOR, Opcode.LOAD, Opcode.RANDOM_UNIFORM, Opcode.RANDOM_NORMAL}
)


def _compute_partials(node: IrNode) -> list[Masked]:
    """Return the partial derivative of `node` in each of its operands."""
    if node.opcode not in PARTIAL_RULES:
        raise NotDifferentiableError(f"the operation `{node.opcode}` has no derivative rule")
    partials = PARTIAL_RULES[node.opcode](node, *node.args)
    return [partial if isinstance(partial, Masked) else Masked(partial) for partial in partials]


def _sum_masked(terms: Sequence[Masked]) -> Masked:
    """Return the sum of `terms`, with a `SELECT` only where their masks differ."""
    sums_by_mask: dict[IrValue, IrValue] = {}
    for value, mask in terms:
        if mask is not False and not is_literal(value, 0):
            sums_by_mask[mask] = sums_by_mask.get(mask, 0.0) + value
    match list(sums_by_mask.items()):
        case [(mask, value)]:
            return Masked(value, mask)
        case [(mask, value), (other_mask, other_value)] if or_(mask, other_mask) is True:
            if mask is not True and other_mask is not True:
                return Masked(select(mask, value, other_value))
    total = sum_terms(select(mask, value, 0.0) for mask, value in sums_by_mask.items())
    return Masked(total, or_(*sums_by_mask))


def _apply_mask(number: Masked) -> IrValue:
    return select(number.mask, number.value, 0.0)


def find_dependent_nodes(outputs: Iterable[IrValue], inputs: Container[IrValue]) -> list[IrNode]:
    """Return the nodes between `inputs` and `outputs` whose derivative may be nonzero, operands first."""
    dependent_nodes: dict[IrValue, IrNode] = {}
    for node in sort_topologically(outputs, excluded=inputs):
        is_constant = node.is_boolean or node.opcode in PIECEWISE_CONSTANT_OPCODES
        if not is_constant and any(arg in dependent_nodes or arg in inputs for arg in node.args):
            dependent_nodes[node] = node
    return list(dependent_nodes.values())


def differentiate_forward(outputs: Sequence[IrValue], tangents: Mapping[IrNode, IrValue]) -> list[IrValue]:
    """Return the derivative of each of `outputs`, given the derivatives `tangents` of some nodes.

    A key may be any float node, and is treated as independent of its own operands.
    """
    derivatives: dict[IrValue, IrValue] = dict([*tangents.items()])
    for node in find_dependent_nodes(outputs, tangents):
        terms = [
            Masked(mul(partial.value, derivatives[arg]), partial.mask)
            for arg, partial in zip(node.args, _compute_partials(node), strict=True)
            if arg in derivatives
        ]
        derivatives[node] = _apply_mask(_sum_masked(terms))
    return [derivatives.get(output, 0.0) for output in outputs]


def differentiate_reverse(
    cotangents: Iterable[tuple[IrValue, IrValue]], inputs: Sequence[IrNode]
) -> list[IrValue]:
    """Return the gradient in `inputs` of the sum of `weight * output` over the pairs `cotangents`.

    Each pair is (output, weight), and the weights count as constants. An input may be any float node, and is
    treated as independent of its own operands. The cost is a small multiple of that of the outputs.
    """
    terms: dict[IrValue, list[Masked]] = {}
    for output, weight in cotangents:
        terms.setdefault(output, []).append(Masked(weight))
    dependent_nodes = find_dependent_nodes(terms, set(inputs))
    differentiated_nodes = {*dependent_nodes, *inputs}
    result_adjoints: dict[IrValue, dict[int, IrValue]] = {}  # by call
    for node in reversed(dependent_nodes):
        adjoint = _sum_masked(terms.pop(node, ()))
        if adjoint.mask is False:
            continue
        if node.opcode is Opcode.RESULT:  # the call's own adjoint only collects the masks
            result_adjoints.setdefault(node.args[0], {})[node.index] = _apply_mask(adjoint)
            terms.setdefault(node.args[0], []).append(Masked(1.0, adjoint.mask))
            continue
        if node.opcode is Opcode.CALL and isinstance(node.routine, DifferentiableRoutine):
            arg_terms = [
                Masked(value, adjoint.mask) for value in node.routine.pull_back(node, result_adjoints[node])
            ]
        else:
            arg_terms = [
                Masked(mul(partial.value, adjoint.value), and_(partial.mask, adjoint.mask))
                for partial in _compute_partials(node)
            ]
        for arg, term in zip(node.args, arg_terms, strict=True):
            if arg in differentiated_nodes:
                terms.setdefault(arg, []).append(term)
    return [_apply_mask(_sum_masked(terms.get(node, ()))) for node in inputs]
