"""Rewriting of scalar expressions: substitution of sampled values, mapping of numbers, and renaming."""

from collections.abc import Callable, Mapping

from planppl.ir import dataflow
from planppl.ir.dataflow import IrNode, IrValue
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import (
    Affine,
    Apply,
    Expression,
    SampledValue,
    Scalar,
    SymbolicOpcode,
    Table,
    Var,
    count_table_entries,
    iterate_postorder,
    make_affine,
    select_table_slice,
    slice_table,
)


class Substitution:
    """Replace variables by their `sampled_values`, and resolve the selects on masks in `mask_outcomes`."""

    def __init__(
        self, sampled_values: Mapping[Var, SampledValue], mask_outcomes: Mapping[IrNode, bool] | None = None
    ) -> None:
        self.sampled_values = sampled_values
        self.mask_outcomes = mask_outcomes or {}
        self.cache: dict[Apply, Scalar] = {}

    def __call__(self, scalar: Scalar) -> Scalar:
        """Return `scalar` after the substitution, simplified. An unaffected `scalar` keeps its identity."""
        if not isinstance(scalar, Expression):
            return scalar
        has_sampled_variable = not self.sampled_values.keys().isdisjoint(scalar.variables)
        if isinstance(scalar, Apply) and (has_sampled_variable or self.mask_outcomes):
            if scalar not in self.cache:
                for operation in iterate_postorder(scalar, self.cache):
                    self.cache[operation] = self._substitute_operation(operation)
            return self.cache[scalar]
        if has_sampled_variable and isinstance(scalar, Affine):
            return self._substitute_affine(scalar)
        if has_sampled_variable and isinstance(scalar, Table):
            return self._substitute_table(scalar)
        return scalar

    def _get_scalar_sample(self, var: Var) -> IrValue:
        value = self.sampled_values[var]
        assert not isinstance(value, tuple)
        return value

    def _substitute_affine(self, affine: Affine) -> IrValue | Affine:
        constant, terms = affine.constant, dict(affine.terms)
        for var in affine.terms:
            if var in self.sampled_values:
                constant = dataflow.add(constant, dataflow.mul(terms.pop(var), self._get_scalar_sample(var)))
        return make_affine(constant, terms, affine.span_index)

    def _substitute_table(self, table: Table) -> IrValue | Table:
        result: IrValue | Table = table
        for var in table.variables:
            if var in self.sampled_values:
                result = select_table_slice(
                    self._get_scalar_sample(var), var.domain, slice_table(result, var)
                )
        return result

    def _substitute_operation(self, operation: Apply) -> Scalar:
        if operation.opcode == SymbolicOpcode.ITEM:
            vector = self.sampled_values.get(next(iter(operation.variables)))
            index = operation.args[1]
            return vector[index] if isinstance(vector, tuple) and isinstance(index, int) else operation
        mask = operation.args[0]
        if operation.opcode == Opcode.SELECT and isinstance(mask, IrNode) and mask in self.mask_outcomes:
            return self(operation.args[1 if self.mask_outcomes[mask] else 2])
        args = [self(arg) for arg in operation.args]
        if all(new is old for new, old in zip(args, operation.args, strict=True)):
            return operation
        return operation.simplify_with_args(args)


def map_leaves(function: Callable[[IrValue | Affine | Table], Scalar], scalar: Scalar) -> Scalar:
    """Return `scalar`, unsimplified, with `function` applied to each subexpression that is not an `Apply`."""
    if not isinstance(scalar, Apply):
        return function(scalar)
    results: dict[Apply, Apply] = {}
    for operation in iterate_postorder(scalar, results):
        args = (results[arg] if isinstance(arg, Apply) else function(arg) for arg in operation.args)
        results[operation] = operation.with_args(args)
    return results[scalar]


def map_numbers(function: Callable[[IrValue], IrValue], scalar: Scalar) -> Scalar:
    """Return `scalar` with `function` applied to each constant, coefficient, entry and numeric operand."""

    def map_leaf(leaf: IrValue | Affine | Table) -> Scalar:
        if isinstance(leaf, Affine):
            constant = function(leaf.constant)
            terms = {var: function(coefficient) for var, coefficient in leaf.terms.items()}
            return Affine(constant, terms, leaf.span_index)
        if isinstance(leaf, Table):
            return Table(leaf.variables, list(map(function, leaf.entries)))
        return function(leaf)

    return map_leaves(map_leaf, scalar)


def rename_variables(scalar: Scalar, renaming: Mapping[Var, Var]) -> Scalar:
    """Return `scalar` with `renaming` applied to its variables.

    If two variables map to one, only the structure of the result is meaningful, and not its numbers.
    """

    def rename_leaf(leaf: IrValue | Affine | Table) -> Scalar:
        if isinstance(leaf, Affine):
            terms = {renaming.get(var, var): coefficient for var, coefficient in leaf.terms.items()}
            return Affine(leaf.constant, terms, leaf.span_index)
        if isinstance(leaf, Table):
            variables = tuple(dict.fromkeys(renaming.get(var, var) for var in leaf.variables))
            return Table(variables, leaf.entries[-count_table_entries(variables) :])
        return leaf

    return map_leaves(rename_leaf, scalar)
