"""Emits the routines of `boolean_network`, which documents their arguments and has their NumPy references."""

from collections.abc import Sequence
from functools import reduce
from operator import add

from planppl.codegen.abi import WORD_BYTES
from planppl.codegen.llvm.builder import (
    FLOAT64,
    INT64,
    LlvmValue,
    ModuleBuilder,
    StackVariable,
    call_intrinsic,
    select,
)
from planppl.codegen.llvm.control_flow import emit_for_loop, emit_if, emit_switch
from planppl.routines.table_layouts import (
    FAMILY_STATE_COUNT,
    MAX_PARENTS,
    ROWS_PER_BLOCK,
    list_parent_subsets,
)

BLOCK_WORDS = ROWS_PER_BLOCK // WORD_BYTES  # for each variable
ACCUMULATOR_COUNT = 8  # rows that are scored at once, to hide the latency of an addition
ROW_PASS_PARAMETER_TYPES = ("*i64", INT64, INT64, "*i64", "*i64", "*double", "*double")


def _store_family_states(
    block: LlvmValue, variable_count: LlvmValue, parents: LlvmValue, states: LlvmValue
) -> None:
    """Store the state of each family in each row of `block`. `states` has the layout of a block."""
    with emit_for_loop(variable_count) as variable:
        words = (block + variable * BLOCK_WORDS).load(BLOCK_WORDS)
        for index in range(MAX_PARENTS):
            parent = parents[variable * MAX_PARENTS + index]
            words |= (block + parent * BLOCK_WORDS).load(BLOCK_WORDS) << (index + 1)
        (states + variable * BLOCK_WORDS).store(words)


def _load_state(states: LlvmValue, variable: LlvmValue, lane: LlvmValue) -> LlvmValue:
    address = states.convert_to("*i8") + variable * ROWS_PER_BLOCK + lane
    return states.builder.emit_instruction(f"load i8, {address}", "i8").convert_to(INT64)


def _define_row_scoring(module: ModuleBuilder) -> None:
    builder = module.define_function("score_rows", *ROW_PASS_PARAMETER_TYPES)
    blocks, block_count, variable_count, parents, states, log_conditionals, scores = builder.parameters
    with emit_for_loop(block_count) as block:
        _store_family_states(
            blocks + block * (variable_count + 1) * BLOCK_WORDS, variable_count, parents, states
        )
        with emit_for_loop(builder.make_constant(ROWS_PER_BLOCK, INT64), ACCUMULATOR_COUNT) as first_lane:
            totals = [builder.allocate_variable(0.0, FLOAT64) for _ in range(ACCUMULATOR_COUNT)]
            with emit_for_loop(variable_count) as variable:
                table = log_conditionals + variable * FAMILY_STATE_COUNT
                for offset, total in enumerate(totals):
                    total.value += table[_load_state(states, variable, first_lane + offset)]
            for offset, total in enumerate(totals):
                scores[block * ROWS_PER_BLOCK + first_lane + offset] = total.value


def _define_family_counting(module: ModuleBuilder) -> None:
    builder = module.define_function("count_families", *ROW_PASS_PARAMETER_TYPES)
    blocks, block_count, variable_count, parents, states, row_weights, counts = builder.parameters
    with emit_for_loop(block_count) as block:
        has_states = builder.allocate_variable(0, INT64)
        with emit_for_loop(builder.make_constant(ROWS_PER_BLOCK, INT64)) as lane:
            weight = row_weights[block * ROWS_PER_BLOCK + lane]
            with emit_if(weight > 0.0):
                with emit_if(has_states.value.eq(0)):
                    first_word = block * (variable_count + 1) * BLOCK_WORDS
                    _store_family_states(blocks + first_word, variable_count, parents, states)
                    has_states.value = 1
                with emit_for_loop(variable_count) as variable:
                    counts[variable * FAMILY_STATE_COUNT + _load_state(states, variable, lane)] += weight


class _GrowthEmitter:
    """Emit `grow_network`. A variable's gain is that of its best parents so far, or -1 once inserted."""

    def __init__(self, module: ModuleBuilder) -> None:
        types = ["*i64", INT64, INT64, INT64, "*double", "*double", "*double", "*i64", "*i64", "*double"]
        self.builder = module.define_function("grow_network", *types)
        self.columns, self.word_count, self.variable_count, first_variable = self.builder.parameters[:4]
        self.value_scores, self.total_scores, self.penalties = self.builder.parameters[4:7]
        self.parents, self.masks, self.gains = self.builder.parameters[7:]
        self.base_scores = self.gains + self.variable_count
        self.newest = StackVariable(first_variable)

    def emit_function(self) -> None:
        """Score each variable without parents, and then insert the variable of highest gain repeatedly."""
        totals = self._build_context_masks([])
        with emit_for_loop(self.variable_count) as variable:
            self.gains[variable] = 0.0
            self.base_scores[variable] = self._score_contexts(self._count_true_rows(variable, 1), totals)
        with emit_for_loop(self.variable_count - 1):
            newest = self.newest.value
            self.gains[newest] = -1.0
            parents = [self.parents[newest * MAX_PARENTS + index] for index in range(MAX_PARENTS)]
            is_present = [(parent < self.variable_count).convert_to(INT64) for parent in parents]
            for parent_count in emit_switch(reduce(add, is_present), MAX_PARENTS + 1):
                self._update_gains([newest, *parents[:parent_count]])

    def _load_word(self, variable: LlvmValue, word_index: LlvmValue) -> LlvmValue:
        return self.columns[variable * self.word_count + word_index]

    def _build_context_masks(self, family: Sequence[LlvmValue]) -> list[LlvmValue]:
        """Store the bit set of the rows in each state of `family`, and return the sizes of those sets."""
        context_count = 1 << len(family)
        with emit_for_loop(self.word_count) as word_index:
            masks = [self._load_word(self.variable_count, word_index)]
            for variable in family:
                word = self._load_word(variable, word_index)
                masks = [mask & literal for literal in (~word, word) for mask in masks]
            for context, mask in enumerate(masks):
                self.masks[word_index * context_count + context] = mask
        return self._count_true_rows(self.variable_count, context_count)

    def _count_true_rows(self, variable: LlvmValue, context_count: int) -> list[LlvmValue]:
        """Return the number of rows of each stored context in which `variable` is true."""
        counts = self.builder.allocate_variable(0, INT64, context_count)
        with emit_for_loop(self.word_count) as word_index:
            masks = (self.masks + word_index * context_count).load(context_count)
            counts.value += call_intrinsic("ctpop", masks & self._load_word(variable, word_index))
        return [counts.value.extract_lane(context) for context in range(context_count)]

    def _score_contexts(self, true_counts: Sequence[LlvmValue], totals: Sequence[LlvmValue]) -> LlvmValue:
        terms = (
            self.value_scores[true_count] + self.value_scores[total - true_count] - self.total_scores[total]
            for true_count, total in zip(true_counts, totals, strict=True)
        )
        return reduce(add, terms)

    def _update_gains(self, family: Sequence[LlvmValue]) -> None:
        """Offer the subsets of `family` as parents to each remaining variable, and select the next one."""
        subsets = list_parent_subsets(len(family))
        context_totals = self._build_context_masks(family)
        subset_totals = [_marginalize_counts(context_totals, subset) for subset in subsets]
        best_gain = self.builder.allocate_variable(-1.0, FLOAT64)
        with emit_for_loop(self.variable_count) as variable, emit_if(self.gains[variable] >= 0.0):
            true_counts = self._count_true_rows(variable, len(context_totals))
            for subset, totals in zip(subsets, subset_totals, strict=True):
                score = self._score_contexts(_marginalize_counts(true_counts, subset), totals)
                gain = score - self.base_scores[variable] - self.penalties[len(subset) - 1]
                with emit_if(gain > self.gains[variable], is_unlikely=True):
                    self.gains[variable] = gain
                    for index in range(MAX_PARENTS):
                        parent = family[subset[index]] if index < len(subset) else self.variable_count
                        self.parents[variable * MAX_PARENTS + index] = parent
            is_best = self.gains[variable] > best_gain.value
            best_gain.value = select(is_best, self.gains[variable], best_gain.value)
            self.newest.value = select(is_best, variable, self.newest.value)


def _marginalize_counts(counts: Sequence[LlvmValue], subset: Sequence[int]) -> list[LlvmValue]:
    """Return the sums of `counts` over the bits of their index that are not in `subset`."""
    subset_mask = sum(1 << bit for bit in subset)
    groups: dict[int, list[LlvmValue]] = {}
    for context, count in enumerate(counts):
        groups.setdefault(context & subset_mask, []).append(count)
    return [reduce(add, group) for group in groups.values()]


def emit_module(module: ModuleBuilder) -> None:
    """Define `score_rows`, `count_families` and `grow_network`."""
    _define_row_scoring(module)
    _define_family_counting(module)
    _GrowthEmitter(module).emit_function()
