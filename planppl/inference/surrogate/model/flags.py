"""Sums Bernoulli draws, the *flags*, out of the weights of a step."""

from collections.abc import Sequence
from typing import NamedTuple

from planppl.inference.surrogate.errors import SurrogateUnsupportedError
from planppl.ir.dataflow import (
    IrNode,
    IrValue,
    exp,
    log,
    log1p,
    log_sum_exp,
    sort_topologically,
    sum_terms,
)
from planppl.ir.operations import Opcode
from planppl.ir.rewriting import replace_nodes

MAX_FLAGS_PER_TERM = 4  # each doubles the size of the term


class MarginalTerms(NamedTuple):
    """Holds log weights that depend on no flag, and a draw of each flag from its posterior given them."""

    terms: list[IrValue]
    flag_draws: dict[IrNode, IrValue]


def _find_flags(term: IrValue) -> list[IrNode]:
    """Return the nodes `uniform < probability` that `term` depends on."""
    return [
        node
        for node in sort_topologically([term], include_uniform=False)
        if node.opcode is Opcode.LT
        and isinstance(draw := node.args[0], IrNode)
        and draw.opcode is Opcode.RANDOM_UNIFORM
        and not draw.args
    ]


def sum_out_flags(log_weights: Sequence[IrValue]) -> MarginalTerms:
    """Return terms whose sum is that of `log_weights`, with the flags marginalized."""
    terms = list(log_weights)
    conditional_draws: dict[IrNode, IrValue] = {}  # each given the flags after it
    while any(flags_by_term := list(map(_find_flags, terms))):
        if max(map(len, flags_by_term)) > MAX_FLAGS_PER_TERM:
            raise SurrogateUnsupportedError(f"a weight depends on over {MAX_FLAGS_PER_TERM} Bernoulli draws")
        # No other flag's probability depends on the newest one.
        flag = max((*flags for flags in flags_by_term), key=lambda node: node.creation_index)
        pairs = list(zip(terms, flags_by_term, strict=True))
        log_weight = sum_terms(term for term, term_flags in pairs if flag in term_flags)
        uniform, probability = flag.args
        if_true = log(probability) + replace_nodes([log_weight], {flag: True})[0]
        if_false = log1p(-probability) + replace_nodes([log_weight], {flag: False})[0]
        marginal = log_sum_exp([if_true, if_false])
        conditional_draws[flag] = uniform < exp(if_true - marginal)
        terms = [*(term for term, term_flags in pairs if flag not in term_flags), marginal]
    flag_draws: dict[IrNode, IrValue] = {}
    for flag, draw in reversed(conditional_draws.items()):
        [flag_draws[flag]] = replace_nodes([draw], flag_draws)
    return MarginalTerms(terms, flag_draws)
