"""Fuses multiplications with additions in the Kalman algebra of a step, which no program can compare.

A program's own values keep Python's rounding, as does whatever reaches a discontinuous operation.
"""

from planppl.ir import dataflow
from planppl.ir.dataflow import IrNode, IrValue, is_reduce_max, sort_topologically
from planppl.ir.operations import Opcode
from planppl.ir.rewriting import NodeSubstitution
from planppl.ir.step import Step

# The opcodes whose results change only slightly if their operands round differently.
_SMOOTH_OPCODES = frozenset(
    {
        Opcode.ADD,
        Opcode.SUB,
        Opcode.MUL,
        Opcode.DIV,
        Opcode.NEG,
        Opcode.MAX,
        Opcode.SELECT,
        Opcode.EXP,
        Opcode.LOG,
    }
)


def is_varying_operation(value: IrValue, opcode: Opcode) -> bool:
    """Return whether `value` is a varying node with `opcode`."""
    return isinstance(value, IrNode) and value.opcode is opcode and not value.is_uniform


def fuse_product(product: IrValue, addend: IrValue, is_negated: bool = False) -> IrNode:
    """Return the `FMA` node of `addend` plus the varying `MUL` node `product`, or minus if `is_negated`."""
    assert isinstance(product, IrNode)
    left, right = product.args
    args = (left, dataflow.neg(right) if is_negated else right, dataflow.as_float(addend))
    return product.builder.intern_node(Opcode.FMA, args, None, False, False)


def contract_gaussian_algebra(step: Step, outputs: list[IrValue]) -> NodeSubstitution:
    """Return the substitution that fuses the sums of products in the `gaussian_slots` of `step`.

    `outputs` are all the outputs of `step`.
    """
    exact_roots = [value for slot, value in enumerate(step.varying_slots) if slot not in step.gaussian_slots]
    exact_roots += step.record
    exact_roots += [
        *node.args for node in step.uniform_slots if isinstance(node, IrNode) and is_reduce_max(node)
    ]
    exact_roots += (
        node
        for node in sort_topologically(outputs, include_uniform=False)
        if node.opcode not in _SMOOTH_OPCODES
    )
    exact_nodes = set(sort_topologically(exact_roots, include_uniform=False))
    roots = [value for slot, value in enumerate(step.varying_slots) if slot in step.gaussian_slots]
    substitution = NodeSubstitution()
    for node in sort_topologically(roots, include_uniform=False, excluded=exact_nodes):
        if node.opcode is Opcode.ADD or node.opcode is Opcode.SUB:
            left, right = substitution.rewrite_values(node.args)
            is_difference = node.opcode is Opcode.SUB
            if is_varying_operation(right, Opcode.MUL):
                substitution[node] = fuse_product(right, left, is_negated=is_difference)
            elif is_varying_operation(left, Opcode.MUL):
                substitution[node] = fuse_product(left, dataflow.neg(right) if is_difference else right)
    return substitution
