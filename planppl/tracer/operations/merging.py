"""Merges several values into one, in which each particle has the option that it selects.

This generalizes `select` from scalars to structured values. The options must have the same structure, and
each scalar in the result selects among the corresponding scalars of the options.
"""

from collections.abc import Callable, Sequence
from functools import partial

from planppl.bytecode.constants import CompoundValue
from planppl.distributions import FAMILIES
from planppl.ir.dataflow import IrNode, IrValue, is_boolean, is_uniform
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import (
    Affine,
    Scalar,
    Table,
    build_expression,
    collect_variables,
    get_number,
    is_number,
    match_single_variable,
)
from planppl.symbolic.hoisting import MAX_HOIST_CASES
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.type_checks import is_list
from planppl.tracer.core.values import (
    SCALAR_TYPES,
    UNSET,
    Cell,
    ComputedCell,
    Distribution,
    DistributionTag,
    ListValue,
    MaybeAssigned,
    Padding,
    Value,
    get_list,
    make_compound_value,
)
from planppl.tracer.core.views import BitsView

# Options. An index into more literals than this loads from a constant table, in place of a tree of selects.
MAX_SELECT_TREE_LITERALS = 8
# Options. Distributions of different families merge into a chain of "either", with one level for each option.
MAX_DISTRIBUTION_ARMS = 32


class MergeError(Exception):
    """Signal that the options cannot be merged, usually because they differ in more than their scalars."""


class ValueMerger:
    """Merge sequences of options that all follow one choice.

    `select_scalar(options)` returns the scalar that each particle selects, and `get_option_mask(index)` the
    mask of the particles that select the option at `index`.
    """

    def __init__(
        self,
        trace: Trace,
        select_scalar: Callable[[Sequence[Scalar]], Scalar],
        get_option_mask: Callable[[int], Scalar],
    ) -> None:
        self.trace = trace
        self.select_scalar = select_scalar
        self.get_option_mask = get_option_mask
        # Whether to reject symbolic expressions, partial assignments and distributions with different tags.
        self.numbers_only = False
        # Whether data cells, which may be missing, must not be coerced to numbers.
        self.keeps_cells = False
        # Whether the choice can link finite variables. It cannot if the checker or the data makes it.
        self.may_link_variables = True
        # Returns the length and the padding that merge lists of different lengths, if those can be merged.
        self.merge_padded: Callable[[Sequence[ListValue]], tuple[IrValue, Padding]] | None = None
        # The merged list of each tuple of options, which preserves aliasing within the result.
        self.list_copies: dict[tuple[ListValue, ...], ListValue] = {}

    def __call__(self, options: Sequence[Value]) -> Value:
        """Return the merge of the non-empty `options`, or raise `MergeError`."""
        first = options[0]
        is_literal = type(first) in (str, int, float)
        if all(
            option is first or (is_literal and type(option) is type(first) and option == first)
            for option in options
        ):
            return first
        if any(option is UNSET or isinstance(option, MaybeAssigned) for option in options):
            return self._merge_partial_assignments(options)
        if all(isinstance(option, (*SCALAR_TYPES, Cell)) or option is None for option in options):
            return self._merge_leaves(options)
        if any(type(option) is not type(first) for option in options):
            raise MergeError

        # All options have the type of `first`, so the filters below only narrow their static type.
        if isinstance(first, tuple):
            return tuple(self._merge_itemwise([option for option in options if isinstance(option, tuple)]))
        if isinstance(first, ListValue):
            return self._merge_lists(tuple(map(get_list, options)))
        if isinstance(first, Distribution) and not self.numbers_only:
            distributions = [option for option in options if isinstance(option, Distribution)]
            return self._merge_distributions(distributions)
        if isinstance(first, BitsView):  # a particle holds the weights of one PSDD only
            vectors = (option.components[1] for option in options if isinstance(option, BitsView))
            if len(set(map(match_single_variable, vectors))) > 1:
                raise MergeError
            return first
        compounds = [option for option in options if isinstance(option, CompoundValue)]
        if isinstance(first, CompoundValue) and all(compound.tag == first.tag for compound in compounds):
            components = self._merge_itemwise([compound.components for compound in compounds])
            return make_compound_value(type(first), first.tag, components)
        raise MergeError

    def mark_aliased_copies(self, is_reachable: Callable[[ListValue], bool]) -> None:
        """Set `copy_span_index` on each merged list and its sources, if a mutation would miss an alias.

        That is so if a source still satisfies `is_reachable`, or was merged into several lists.
        """
        sources = [*set(options) for options in self.list_copies]
        for options, copy in self.list_copies.items():
            if any(is_reachable(source) or sources.count(source) > 1 for source in set(options)):
                for alias in (copy, *options):
                    alias.copy_span_index = self.trace.span_index

    def _merge_itemwise(self, options: Sequence[Sequence[Value]]) -> list[Value]:
        if len(set(map(len, options))) > 1:
            raise MergeError
        return [self(items) for items in zip(*options, strict=True)]

    def _merge_distributions(self, options: Sequence[Distribution]) -> Distribution:
        """Merge the parameters of three or more `options` of one family, or else chain them with "either"."""
        tag = options[0].tag
        signatures = {
            (option.tag.family, len(option.components), option.has_unknown_width) for option in options
        }
        if len(options) > 2 and len(signatures) == 1 and tag.family in (*FAMILIES, "MvGaussian"):
            return Distribution(tag, *self._merge_itemwise([option.components for option in options]))
        if len(options) > MAX_DISTRIBUTION_ARMS:
            raise MergeError
        choice_tag = DistributionTag("either", tag.span_index)
        merged = options[-1]
        for index in reversed(range(len(options) - 1)):
            merged = Distribution(choice_tag, self.get_option_mask(index), options[index], merged)
        return merged

    def _merge_partial_assignments(self, options: Sequence[Value]) -> MaybeAssigned:
        """Merge `options` of a variable that is unassigned in some particles."""
        if self.numbers_only:
            raise MergeError
        assignments = [
            option.components if isinstance(option, MaybeAssigned) else (option is not UNSET, option)
            for option in options
        ]
        placeholder = next(value for _, value in assignments if value is not UNSET)
        is_assigned = self.select_scalar(
            [self.trace.graph.substitute_samples(mask) for mask, _ in assignments]
        )
        merged = self([placeholder if value is UNSET else value for _, value in assignments])
        return MaybeAssigned(None, is_assigned, merged)

    def _merge_leaves(self, options: Sequence[Value]) -> Value:
        """Merge `options` that are scalars, data cells or None."""
        graph = self.trace.graph
        options = [
            graph.substitute_samples(option) if isinstance(option, SCALAR_TYPES) else option
            for option in options
        ]
        scalars = [option for option in options if isinstance(option, SCALAR_TYPES)]
        is_symbolic = not all(map(is_number, scalars))
        has_none = any(option is None for option in options)
        has_data_cell = any(type(option) is Cell for option in options)
        if is_symbolic and (self.numbers_only or has_none):
            raise MergeError
        if len(scalars) == len(options):
            if is_symbolic and self.may_link_variables and have_different_finite_variables(scalars):
                graph.reject_forest_assumption()
            return self.select_scalar(scalars)
        if not is_symbolic and is_number(self.get_option_mask(0)):
            cell = self._merge_cells([Cell.from_value(option) for option in options])
            return cell if has_none or has_data_cell else ComputedCell(cell.cell_index, cell.kind, cell.value)
        if has_none or (self.keeps_cells and has_data_cell and not is_symbolic):
            raise MergeError
        return self.select_scalar(
            [self._coerce_option(option, index) for index, option in enumerate(options)]
        )

    def _merge_cells(self, cells: Sequence[Cell]) -> Cell:
        cell_index = get_number(self.select_scalar([cell.cell_index for cell in cells]))
        cell_kind = get_number(self.select_scalar([cell.kind for cell in cells]))
        cell_value = get_number(self.select_scalar([cell.value for cell in cells]))
        if all(cell.is_direct_load for cell in cells):
            return Cell.from_index(self.trace.builder, cell_index)
        return Cell(cell_index, cell_kind, cell_value)

    def _coerce_option(self, option: Value, index: int) -> Scalar:
        """Return `option` as a scalar. Only the particles that select `index` can fail its type check."""
        with self.trace.restrict_mask(self.get_option_mask(index)):
            return self.trace.coerce_to_scalar(option)

    def _merge_lists(self, options: tuple[ListValue, ...]) -> ListValue:
        if options in self.list_copies:
            return self.list_copies[options]
        first = options[0]
        is_same_structure = all(
            option.is_array == first.is_array
            and option.keys == first.keys
            and option.abstraction_kind == first.abstraction_kind
            and option.prefix_length is None
            for option in options
        )
        if self.trace.span_index in self.trace.settings.exact_list_spans:
            raise MergeError
        is_ragged = not is_same_structure or any(len(option.items) != len(first.items) for option in options)
        if is_ragged and not (self.merge_padded and all(map(is_list, options))):
            raise MergeError
        keys = None if first.keys is None else list(first.keys)
        copy = self.trace.allocate_list([], first.is_array, keys)
        self.list_copies[options] = copy  # before the items, which may refer to `options`
        copy.copy_span_index = max(option.copy_span_index for option in options)
        copy.abstraction_kind = first.abstraction_kind
        if is_ragged and self.merge_padded:
            copy.prefix_length, copy.padding = self.merge_padded(options)
        else:
            copy.items = self._merge_itemwise([option.items for option in options])
        return copy


def have_different_finite_variables(options: Sequence[Scalar]) -> bool:
    """Return whether two of `options` depend on different non-empty sets of finite variables."""
    variable_sets = {
        frozenset(variable for variable in collect_variables([option]) if variable.domain)
        for option in options
    }
    return len(variable_sets - {frozenset()}) > 1


def make_conditional_merger(trace: Trace, condition: Scalar) -> ValueMerger:
    """Return a merger of two options that selects the first where `condition` holds."""
    return ValueMerger(
        trace,
        lambda options: build_expression(Opcode.SELECT, condition, *options, span_index=trace.span_index),
        lambda option_index: build_expression(Opcode.NOT, condition) if option_index else condition,
    )


def make_indexed_merger(trace: Trace, index: Scalar) -> ValueMerger:
    """Return a merger that selects the option at `index`, or any option if `index` is out of range."""
    merger = ValueMerger(
        trace,
        partial(_select_by_index, trace, index),
        lambda option_index: build_expression(Opcode.EQ, index, option_index),
    )
    merger.may_link_variables = not (is_number(index) and is_uniform(index))
    return merger


def _select_by_index(trace: Trace, index: Scalar, options: Sequence[Scalar]) -> Scalar:
    """Return `options[index]` as a `Table`, a load from a constant table, or a tree of selects."""
    numbers = [option for option in options if is_number(option)]
    if len(numbers) < len(options):
        is_gathered = all(is_number(option) or isinstance(option, Affine) for option in options)
        if is_number(index) and is_uniform(index) and len(options) > MAX_HOIST_CASES and not is_gathered:
            raise MergeError  # so that the caller specializes the trace on `index`
    elif isinstance(index, Table) and all(type(entry) in (int, bool) for entry in index.entries):
        entries = [numbers[entry % len(numbers)] for entry in index.entries if isinstance(entry, int)]
        return Table(index.variables, entries)
    elif (
        isinstance(index, IrNode)
        and len(options) > MAX_SELECT_TREE_LITERALS
        and not any(isinstance(number, (IrNode, bool)) for number in numbers)
    ):
        constants = tuple(float(number) for number in numbers if not isinstance(number, IrNode))
        return trace.builder.load_entry(trace.host.intern_constants(constants), index)
    return _build_select_tree(trace, index, options, 0, len(options))


def _build_select_tree(
    trace: Trace, index: Scalar, options: Sequence[Scalar], start: int, stop: int
) -> Scalar:
    """Return a balanced tree of selects that computes `options[index]` for `start <= index < stop`."""
    if stop - start == 1:
        return options[start]
    middle = (start + stop) // 2
    if is_number(index) and is_boolean(index) and middle == 1:
        is_lower_half = build_expression(Opcode.NOT, index)
    else:
        is_lower_half = build_expression(Opcode.LT, index, middle)
    lower = _build_select_tree(trace, index, options, start, middle)
    upper = _build_select_tree(trace, index, options, middle, stop)
    return build_expression(Opcode.SELECT, is_lower_half, lower, upper, span_index=trace.span_index)
