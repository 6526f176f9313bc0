"""Replacement of references by the expressions that they stand for, once the tape has been reloaded."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import (
    Affine,
    Apply,
    Expression,
    Scalar,
    Var,
    match_single_variable,
)
from planppl.tracer.core.values import Value
from planppl.tracer.history.references import (
    ItemReference,
    flatten_columns,
    fold_balanced,
    replace_variables,
)

_ASSOCIATIVE_OPCODES = (Opcode.ADD, Opcode.MUL, Opcode.MIN, Opcode.MAX, Opcode.AND, Opcode.OR)


class _Reduction:
    """Collect the `terms` of an associative `opcode`. A chain of operations would take quadratic memory."""

    def __init__(self, opcode: Opcode) -> None:
        self.opcode = opcode
        self.terms: list[Scalar] = []
        self._latest_prefix: tuple[int, Scalar] | None = None  # its number of terms, and its value

    def fold_prefix(self, term_count: int) -> Scalar:
        """Return the reduction of the first `term_count` terms."""
        if self._latest_prefix and self._latest_prefix[0] <= term_count:
            terms = [self._latest_prefix[1], *self.terms[self._latest_prefix[0] : term_count]]
        else:
            terms = self.terms[:term_count]
        self._latest_prefix = term_count, fold_balanced(self.opcode, terms)
        return self._latest_prefix[1]


class _Prefix(NamedTuple):
    """The first `term_count` terms of `reduction`."""

    reduction: _Reduction
    term_count: int


def _iterate_terms(opcode: Opcode, scalar: Scalar) -> Iterator[Scalar]:
    """Yield the operands of which `scalar` is the reduction by `opcode`."""
    pending = [scalar]
    while pending:
        match pending.pop():
            case Apply() as operation if operation.opcode == opcode:
                pending += reversed(operation.args)
            case Affine() as affine if opcode == Opcode.ADD:
                yield from (Affine(0.0, {var: coefficient}) for var, coefficient in affine.terms.items())
                yield affine.constant
            case term:
                yield term


class ReferenceResolver:
    """Resolves the variables of `references`. Each item must be added before those that refer to it."""

    def __init__(
        self, references: Mapping[Var, ItemReference], substitute_samples: Callable[[Scalar], Scalar]
    ) -> None:
        self._references = references
        self._substitute_samples = substitute_samples
        self._referenced_items = {(history_id, index) for history_id, _, index in references.values()}
        self._columns: dict[tuple[int, int], Sequence[Scalar | _Prefix]] = {}  # by history id and index

    def add_item(self, history_id: int, index: int, item: Value) -> None:
        """Record `item` as the one at `index` of the history `history_id`."""
        if (history_id, index) in self._referenced_items:
            self._columns[history_id, index] = list(map(self._resolve_lazily, flatten_columns(item)[1]))

    def resolve_scalar(self, scalar: Scalar) -> Scalar:
        """Return `scalar` without references."""
        if not isinstance(scalar := self._substitute_samples(scalar), Expression):
            return scalar
        replacements: dict[Var, Scalar] = {}
        for var in filter(self._references.__contains__, scalar.variables):
            column = self._get_column(var)
            if isinstance(column, _Prefix):
                column = column.reduction.fold_prefix(column.term_count)
            replacements[var] = column
        return replace_variables(scalar, replacements)

    def _get_column(self, var: Var) -> Scalar | _Prefix:
        history_id, column, index = self._references[var]
        return self._columns[history_id, index][column]

    def _resolve_lazily(self, scalar: Scalar) -> Scalar | _Prefix:
        """Return `scalar` without references, as a prefix of a reduction if it is one that has them."""
        opcode = scalar.opcode if isinstance(scalar, Apply) else Opcode.ADD
        if not isinstance(scalar, Apply | Affine) or self._references.keys().isdisjoint(scalar.variables):
            return self.resolve_scalar(scalar)
        if not isinstance(opcode, Opcode) or opcode not in _ASSOCIATIVE_OPCODES:
            return self.resolve_scalar(scalar)
        reduction, terms = _Reduction(opcode), []
        for term in _iterate_terms(opcode, scalar):
            var = match_single_variable(term)
            match self._get_column(var) if var and var in self._references else None:
                case _Prefix(earlier, count) if (
                    not reduction.terms and earlier.opcode == opcode and count == len(earlier.terms)
                ):
                    reduction = earlier
                case _:
                    terms.append(self.resolve_scalar(term))
        reduction.terms += terms
        return _Prefix(reduction, len(reduction.terms))
