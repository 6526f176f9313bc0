"""Computes the entropy power of an observation's predictive distribution, for the degeneracy alarms.

Here that is `exp(2 * entropy)`, so a replicate has the expected log density `-log(entropy_power) / 2`.
Entropy powers multiply, which saves a logarithm for each particle.
"""

import math

from planppl.ir.dataflow import IrValue, and_, div, exp, is_uniform, log, select
from planppl.symbolic.expressions import Table, is_number
from planppl.symbolic.graph import SymbolicGraph
from planppl.symbolic.hoisting import HoistResult
from planppl.symbolic.nodes import Node


def build_observation_entropy_power(result: HoistResult, mask: IrValue) -> IrValue | None:
    """Return the entropy power of each marginal in `result`, and 1 outside `mask`, or None if unknown."""
    entropy_power: IrValue = 1.0
    for case_mask, marginal in result.iterate_marginals():
        if (case_entropy_power := _build_marginal_entropy_power(marginal)) is None:
            return None
        entropy_power = select(and_(mask, case_mask), case_entropy_power, entropy_power)
    return entropy_power


def build_mixture_entropy_power(graph: SymbolicGraph, node: Node, mask: IrValue) -> IrValue | None:
    """Return the entropy power of `node` under `mask`, if it is a Gaussian whose variance a flag selects.

    Its marginal is then a potential, which has no entropy power. The flag's own entropy is left out.
    """
    if not (node.is_gaussian and is_number(node.params[0]) and isinstance(table := node.params[1], Table)):
        return None
    flag = graph.nodes.get(table.variables[0], node)
    numbers = [
        number for number in (*flag.params, *table.entries) if is_number(number) and is_uniform(number)
    ]
    if flag.family_name != "Bernoulli" or len(numbers) != 1 + len(table.entries) or len(table.entries) != 2:
        return None
    probability, false_variance, true_variance = numbers
    variance = false_variance * exp(probability * log(div(true_variance, false_variance)))
    return select(mask, math.tau * math.e * variance, 1.0)


def _build_marginal_entropy_power(marginal: Node) -> IrValue | None:
    """Return the entropy power of a location-scale `marginal`. Other families need only the ESS alarm."""
    params = [param for param in marginal.params if is_number(param)]
    match marginal.family_name, params:
        case "Gaussian", [_, variance]:
            return math.tau * math.e * variance
        case "Laplace", [_, scale]:
            return (2.0 * math.e) ** 2 * scale * scale
        case "Cauchy", [_, scale]:
            return (4.0 * math.pi) ** 2 * scale * scale
        case "StudentT", [df, _, scale] if is_uniform(df):
            # The entropy exceeds a Gaussian's by this, to within 0.02 nats for df >= 1.
            excess_entropy = div(1.0, df) + div(0.125, df * df)
            return math.tau * math.e * exp(2.0 * excess_entropy) * scale * scale
    return None
