"""Emits Gaussian elimination over a list of operations, whose layout is in `elimination_layout`.

Each live variable has a row: its distribution given the live variables that are eliminated after it. A new
equation is swapped with those rows in order, which is a Givens rotation without square roots (Gentleman,
1973). No covariance is formed, so a vague prior loses no precision. Eliminating a variable drops its row.
"""

from typing import NamedTuple

from planppl.codegen.abi import VECTOR_WIDTH
from planppl.codegen.llvm.builder import (
    FLOAT64,
    INT64,
    FunctionBuilder,
    LlvmValue,
    ModuleBuilder,
    Operand,
    StackVariable,
    call_intrinsic,
    fma,
    select,
)
from planppl.codegen.llvm.control_flow import emit_for_loop, emit_if, emit_while_loop
from planppl.routines.elimination_layout import (
    HEADER_FIELDS,
    OPERATION_FIELDS,
    QUERY_HEADER_WORDS,
    STORED_HEADER_WORDS,
    OperationKind,
)
from planppl.routines.linear_gaussian_native import compute_swap_factors, remove_residue
from planppl.routines.table_layouts import RELATIVE_VARIANCE_FLOOR


class _Numbers(NamedTuple):
    """Index an array whose entries have `width` lanes."""

    base: LlvmValue
    width: int

    def skip_entries(self, entry_count: LlvmValue) -> _Numbers:
        return _Numbers(self.base + entry_count * self.width, self.width)

    def load(self, index: Operand) -> LlvmValue:
        return (self.base + index * self.width).load(self.width)

    def store(self, index: Operand, value: LlvmValue) -> None:
        self.base[index * self.width] = value


class _Emitter:
    """Emit the routines into `builder`, whose only parameter is the header, for `width` lanes."""

    def __init__(self, builder: FunctionBuilder, width: int) -> None:
        self.builder = builder
        self.width = width
        self.header = builder.parameters[0]
        self.operands, self.results, self.rows, self.sums = (
            _Numbers(self._load_address(name).convert_to("*double"), width)
            for name in ("operands", "results", "rows", "sums")
        )
        self.term_variables = self._load_address("term_variables").convert_to("*i32")
        self.term_operands = self._load_address("term_operands").convert_to("*i32")
        self.slots = self._load_address("slots")
        self.slot_variables = self._load_address("slot_variables")
        self.constant_flags = self._load_address("constant_flags")
        self.ordered_slots = self._load_address("ordered_slots")
        self.row_stride = self._load_integer("row_stride")
        self.constant_column, self.variance_column = self.row_stride - 2, self.row_stride - 1
        self.zero = builder.make_constant(0.0, FLOAT64, width)
        self.live_count, self.update_count = (builder.allocate_variable(0, INT64) for _ in range(2))
        self.next_stored_operand = StackVariable(self._load_integer("first_stored_operand"))

    def _load_integer(self, name: str) -> LlvmValue:
        return self.header[HEADER_FIELDS.index(name)]

    def _load_address(self, name: str) -> LlvmValue:
        return self.header.convert_to("**i64")[HEADER_FIELDS.index(name)]

    def _load_operation(self, index: LlvmValue) -> dict[str, LlvmValue]:
        words = self._load_address("operations") + index * len(OPERATION_FIELDS)
        return {name: words[offset] for offset, name in enumerate(OPERATION_FIELDS)}

    def _get_row(self, slot: LlvmValue) -> _Numbers:
        return self.rows.skip_entries(slot * self.row_stride)

    def _load_sum(
        self, operation: dict[str, LlvmValue], row: _Numbers, mask: LlvmValue | None = None
    ) -> None:
        """Store the coefficients of `operation` in `row`, by slot. They are zero outside `mask`."""
        with emit_for_loop(self.live_count.value) as rank:
            row.store(self.ordered_slots[rank], self.zero)
        first_term = operation["first_term"]
        with emit_for_loop(first_term + operation["term_count"], start=first_term) as term:
            slot = self.slots[self.term_variables[term].convert_to(INT64)]
            coefficient = self.operands.load(self.term_operands[term].convert_to(INT64))
            coefficient = coefficient if mask is None else select(mask, coefficient, 0.0)
            row.store(slot, row.load(slot) + coefficient)

    def _swap_with_row(
        self, rank: LlvmValue, constant: StackVariable, variance: StackVariable, new_slot: LlvmValue | None
    ) -> None:
        """Remove the variable at `rank` from the equation in `sums`, and condition its row on the equation.

        `new_slot` is that of the variable that the equation defines, or None if it is an observation.
        """
        slot = self.ordered_slots[rank]
        row, slope, noise_variance = self._get_row(slot), self.sums.load(slot), variance.value
        with emit_if(slope.ne(0.0).reduce_any()):
            row_constant, row_variance = row.load(self.constant_column), row.load(self.variance_column)
            variance.value, _, _, gain, shrinkage = compute_swap_factors(slope, row_variance, noise_variance)
            row.store(self.variance_column, row_variance * shrinkage)
            row.store(self.constant_column, shrinkage * row_constant - gain * constant.value)
            constant.value += slope * row_constant
            with emit_if(self.constant_flags[slot].eq(0)):
                # Without noise, a later swap would divide by a coefficient that is only a rounding residue.
                is_singular = noise_variance.eq(0.0).reduce_any()
                with emit_if(~is_singular):
                    self._rotate_coefficients(rank, slope, gain, shrinkage, is_singular=False)
                with emit_if(is_singular):
                    self._rotate_coefficients(rank, slope, gain, shrinkage, is_singular=True)
                if new_slot is not None:
                    row.store(new_slot, gain)
                    self.constant_flags[slot] = 0
                self.update_count.value += self.live_count.value - rank

    def _rotate_coefficients(
        self, rank: LlvmValue, slope: LlvmValue, gain: LlvmValue, shrinkage: LlvmValue, is_singular: bool
    ) -> None:
        """Update the coefficients after `rank` in its row and in `sums`, for a swap with these factors."""
        slot = self.ordered_slots[rank]
        row = self._get_row(slot)
        magnitude = StackVariable(row.load(self.variance_column))
        with emit_for_loop(self.live_count.value, start=rank + 1) as later_rank:
            column = self.ordered_slots[later_rank]
            row_entry, sum_entry = row.load(column), self.sums.load(column)
            shrunk_entry = shrinkage * row_entry
            new_row_entry, new_sum_entry = (
                fma(-gain, sum_entry, shrunk_entry),
                fma(slope, row_entry, sum_entry),
            )
            if is_singular:
                new_row_entry = remove_residue(new_row_entry, shrunk_entry)
                new_sum_entry = remove_residue(new_sum_entry, sum_entry)
                magnitude.value += abs(new_row_entry)
            row.store(column, new_row_entry)
            self.sums.store(column, new_sum_entry)
        if is_singular:
            self.constant_flags[slot] = ~magnitude.value.ne(0.0).reduce_any()

    def _insert_variable(self, variable: LlvmValue) -> tuple[LlvmValue, LlvmValue]:
        """Make `variable` live, and return its slot and its rank among the live variables."""
        positions, ordered_slots = self._load_address("positions"), self.ordered_slots
        slot, rank = ordered_slots[self.live_count.value], StackVariable(self.live_count.value)

        def precedes_previous() -> LlvmValue:
            previous_slot = ordered_slots[select(rank.value > 0, rank.value - 1, 0)]
            return (rank.value > 0) & (positions[variable] < positions[self.slot_variables[previous_slot]])

        self.slots[variable], self.slot_variables[slot], self.constant_flags[slot] = slot, variable, 0
        with emit_while_loop(self.builder, precedes_previous):
            ordered_slots[rank.value] = ordered_slots[rank.value - 1]
            rank.value -= 1
        ordered_slots[rank.value] = slot
        self.live_count.value += 1
        return slot, rank.value

    def _define_variable(self, operation: dict[str, LlvmValue]) -> None:
        slot, new_rank = self._insert_variable(operation["target"])
        self._load_sum(operation, self.sums)
        constant = StackVariable(self.operands.load(operation["constant"]))
        variance = StackVariable(self.operands.load(operation["variance"]))
        with emit_for_loop(new_rank) as rank:
            self._get_row(self.ordered_slots[rank]).store(slot, self.zero)
            self._swap_with_row(rank, constant, variance, slot)
        row = self._get_row(slot)
        with emit_for_loop(self.live_count.value, start=new_rank + 1) as rank:
            row.store(self.ordered_slots[rank], self.sums.load(self.ordered_slots[rank]))
        row.store(self.constant_column, constant.value)
        row.store(self.variance_column, variance.value)

    def _observe_sum(self, operation: dict[str, LlvmValue]) -> None:
        """Emit an observation. Outside its mask, it has the results 0 and 1."""
        mask = self.operands.load(operation["mask"]).ne(0.0)
        constant = StackVariable(select(mask, self.operands.load(operation["constant"]), 0.0))
        variance = StackVariable(self.operands.load(operation["variance"]))
        with emit_if(operation["kind"].eq(OperationKind.OBSERVE_WITH_FLOOR)):
            self._load_sum(operation, self.sums, mask)
            self._substitute_rows(self.sums)
            variance.value += RELATIVE_VARIANCE_FLOOR * self._compute_covariance(self.sums, self.sums)
        variance.value = select(mask, variance.value, 1.0)
        self._load_sum(operation, self.sums, mask)
        with emit_for_loop(self.live_count.value) as rank:
            self._swap_with_row(rank, constant, variance, None)
        self.results.store(operation["target"], constant.value)
        self.results.store(operation["target"] + 1, variance.value)

    def _substitute_rows(self, loadings: _Numbers) -> LlvmValue:
        """Turn the coefficients of variables in `loadings` into those of their noises. Return the mean."""
        mean = StackVariable(self.zero)
        with emit_for_loop(self.live_count.value) as rank:
            slot = self.ordered_slots[rank]
            row, loading = self._get_row(slot), loadings.load(slot)
            with emit_if(loading.ne(0.0).reduce_any()):
                mean.value += loading * row.load(self.constant_column)
                with emit_for_loop(self.live_count.value, start=rank + 1) as later_rank:
                    column = self.ordered_slots[later_rank]
                    loadings.store(column, fma(loading, row.load(column), loadings.load(column)))
                self.update_count.value += self.live_count.value - rank
        return mean.value

    def _compute_covariance(self, first: _Numbers, second: _Numbers) -> LlvmValue:
        """Return the covariance of two sums of the noises of the live variables."""
        covariance = StackVariable(self.zero)
        with emit_for_loop(self.live_count.value) as rank:
            slot = self.ordered_slots[rank]
            noise_variance = self._get_row(slot).load(self.variance_column)
            covariance.value += first.load(slot) * noise_variance * second.load(slot)
        return covariance.value

    def _answer_query(self, operation: dict[str, LlvmValue]) -> None:
        """Emit a query. Modified Gram-Schmidt makes its sum independent of the earlier ones of its group."""
        loadings = self.sums.skip_entries(operation["group_index"] * self.row_stride)
        results = self.results.skip_entries(operation["target"])
        self._load_sum(operation, loadings)
        results.store(0, self._substitute_rows(loadings))
        with emit_for_loop(operation["group_index"]) as earlier_index:
            earlier = self.sums.skip_entries(earlier_index * self.row_stride)
            earlier_variance = earlier.load(self.variance_column)
            covariance = self._compute_covariance(loadings, earlier)
            slope = select(earlier_variance > 0.0, covariance / earlier_variance, 0.0)
            results.store(earlier_index + QUERY_HEADER_WORDS, slope)
            with emit_for_loop(self.live_count.value) as rank:
                slot = self.ordered_slots[rank]
                loadings.store(slot, fma(-slope, earlier.load(slot), loadings.load(slot)))
        variance = self._compute_covariance(loadings, loadings)
        loadings.store(self.variance_column, variance)
        results.store(1, variance)

    def _eliminate_first_variable(self) -> None:
        """Free the slot of the first live variable, and store its row if its position is not too early."""
        ordered_slots = self.ordered_slots
        slot = ordered_slots[0]
        self.live_count.value -= 1
        with emit_for_loop(self.live_count.value) as rank:
            ordered_slots[rank] = ordered_slots[rank + 1]
        ordered_slots[self.live_count.value] = slot
        position = self._load_address("positions")[self.slot_variables[slot]]
        with emit_if(position >= self._load_integer("first_stored_position")):
            row, first_operand = self._get_row(slot), self.next_stored_operand.value
            stored = self.operands.skip_entries(first_operand)
            variables = self._load_address("stored_variables").convert_to("*i32") + (
                first_operand - self._load_integer("first_stored_operand")
            )
            stored.store(0, row.load(self.constant_column))
            stored.store(1, row.load(self.variance_column))
            with emit_for_loop(self.live_count.value) as rank:
                stored.store(rank + STORED_HEADER_WORDS, row.load(ordered_slots[rank]))
                variables[rank + STORED_HEADER_WORDS] = self.slot_variables[ordered_slots[rank]]
            self.next_stored_operand.value += self.live_count.value + STORED_HEADER_WORDS

    def emit_elimination(self) -> None:
        """Emit a routine that runs every operation, and eliminates each variable after its last use."""
        with emit_for_loop(self._load_integer("operation_count")) as index:
            operation = self._load_operation(index)
            kind = operation["kind"]
            with emit_if(kind.eq(OperationKind.DEFINE)):
                self._define_variable(operation)
            with emit_if(kind.eq(OperationKind.OBSERVE) | kind.eq(OperationKind.OBSERVE_WITH_FLOOR)):
                self._observe_sum(operation)
            with emit_if(kind >= OperationKind.QUERY_FILTERED):
                self._answer_query(operation)
            with emit_for_loop(self._load_address("elimination_counts")[index]):
                self._eliminate_first_variable()
        self.header[HEADER_FIELDS.index("update_count")] = self.update_count.value

    def emit_sampler(self) -> None:
        """Emit a routine that runs only definitions. `results` has each variable's noise, then its value.

        Its entries have `VECTOR_WIDTH` lanes even if the operands have one.
        """
        values = self.results._replace(width=VECTOR_WIDTH)
        with emit_for_loop(self._load_integer("operation_count")) as index:
            operation = self._load_operation(index)
            with emit_if(operation["kind"].eq(OperationKind.DEFINE)):
                target, first_term = operation["target"], operation["first_term"]
                scale = call_intrinsic("sqrt", self.operands.load(operation["variance"]))
                constant = self.operands.load(operation["constant"])
                value = StackVariable(fma(scale, values.load(target), constant))
                with emit_for_loop(first_term + operation["term_count"], start=first_term) as term:
                    coefficient = self.operands.load(self.term_operands[term].convert_to(INT64))
                    value.value = fma(
                        coefficient, values.load(self.term_variables[term].convert_to(INT64)), value.value
                    )
                values.store(target, value.value)


def emit_module(module: ModuleBuilder, width: int) -> None:
    """Define `eliminate_variables` and `sample_variables`, for entries of `width` lanes."""
    _Emitter(module.define_function("eliminate_variables", "*i64"), width).emit_elimination()
    _Emitter(module.define_function("sample_variables", "*i64"), width).emit_sampler()
