"""The distribution of a variable given its parents, and the registry of swap rules.

A *swap* reverses an edge: it rewrites p(parent) p(child | parent) as p(child) p(parent | child).
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from planppl.diagnostics import NO_SPAN
from planppl.distributions import FAMILIES, GAUSSIAN, Family
from planppl.ir.dataflow import IrNode
from planppl.symbolic.expressions import Expression, Scalar, Var, collect_variables

# A `family_name` that is not in `FAMILIES`. The node's one parameter is the log-likelihood of an observation,
# as a function of finite variables.
POTENTIAL = "Potential"
# Another such name. The node stands for a number on the tape, which its parameters identify.
TAPED_ITEM = "TapedItem"


class Node:
    """Represent an immutable distribution. Its parents are the variables of its parameters."""

    __slots__ = ("domain", "family_name", "has_positive_variance", "params", "parents", "span_index")

    def __init__(
        self,
        family_name: str,
        *params: Scalar,
        span_index: int = NO_SPAN,
        domain: tuple[float, ...] = (),
        has_positive_variance: bool = False,
    ) -> None:
        self.family_name = family_name
        self.params = params
        self.parents = collect_variables(params)
        self.span_index = span_index  # the source of the distribution, while its parameters await validation
        self.domain = domain  # its values if it is finite, else empty
        self.has_positive_variance = has_positive_variance  # for a Gaussian; False means unproved

    @property
    def family(self) -> Family:
        return FAMILIES[self.family_name]

    @property
    def is_gaussian(self) -> bool:
        return self.family_name == GAUSSIAN.name

    def with_params(self, params: Iterable[Scalar]) -> Node:
        """Return a copy of this node that has the parameters `params`."""
        return Node(
            self.family_name,
            *params,
            span_index=self.span_index,
            domain=self.domain,
            has_positive_variance=self.has_positive_variance,
        )


type PosteriorFunction = Callable[[Scalar], Node]  # the child's value -> the parent's distribution given it


class Swap(NamedTuple):
    """Hold a reversed edge: the child with the parent marginalized out, and the parent given the child."""

    marginal: Node
    posterior: PosteriorFunction


type MaskCase = tuple[tuple[IrNode, bool], ...]  # the outcomes of the masks that select one case


class Refusal(NamedTuple):
    """Explain why an edge cannot be reversed. The checker shows the texts to the user.

    In `cause`, `label` and `detail`, `{name}` expands to the variable that is sampled. In `detail`, `{part}`
    expands to the source of `expression`, and `{partners}` to the other `blocking_variables`.
    `finding` has those three, and `{family}` for the family of the variable.
    """

    blocking_variables: tuple[Var, ...]  # sampling any one of them makes progress
    cause: str
    expression: Scalar = 0.0  # the subexpression that breaks conjugacy
    label: str = ""  # what is wrong with `expression`; shown at its span
    is_imprecise: bool = False  # whether only the checker's widening causes the refusal
    detail: str = ""  # a sentence that follows `cause`
    related_variables: tuple[Var, ...] = ()  # other variables whose annotations may affect the refusal
    other_cases: tuple[tuple[Refusal, MaskCase], ...] = ()  # the refusals of the other mask cases
    finding: str = ""  # what the program does, for `--explain`, if `cause` only states the rule

    @property
    def span_index(self) -> int:
        return self.expression.span_index if isinstance(self.expression, Expression) else NO_SPAN


type SwapRule = Callable[[Var, Node, Node], Swap | Refusal]
SWAP_RULES: dict[tuple[str, str], SwapRule] = {}  # keyed by the families of the parent and the child


def swap_rule(parent_family: str, *child_families: str) -> Callable[[SwapRule], SwapRule]:
    """Return a decorator that registers a rule for `parent_family` with each of `child_families`.

    The rule receives the parent variable, the parent's node and the child's node.
    """

    def register_rule(rule: SwapRule) -> SwapRule:
        for child_family in child_families:
            SWAP_RULES[parent_family, child_family] = rule
        return rule

    return register_rule
