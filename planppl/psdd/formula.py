"""A constraint as an IR dataflow graph, which the tracer builds. The checker loads this module."""

from collections.abc import Hashable
from typing import NamedTuple

from planppl.ir.dataflow import IrNode, IrValue, sort_topologically

MAX_VARIABLES = 10_000  # per PSDD


class Formula(NamedTuple):
    """A value `root` that depends only on constants and on `bits`, where `bits[i]` represents variable i."""

    root: IrValue
    bits: tuple[IrNode, ...]

    @property
    def structural_key(self) -> Hashable:
        """Return a key that is equal for formulas built by the same operations, in any `IrBuilder`."""
        labels: dict[IrNode, Hashable] = {bit: ("bit", index) for index, bit in enumerate(self.bits)}

        def get_label(value: IrValue) -> Hashable:
            return labels[value] if isinstance(value, IrNode) else value

        instructions: list[Hashable] = []
        for node in sort_topologically([self.root]):
            if node not in labels:
                labels[node] = ("instruction", len(instructions))
                instructions.append((node.opcode, *map(get_label, node.args)))
        return len(self.bits), tuple(instructions), get_label(self.root)
