"""Builds the summary trees that users see, from the layouts and the moments of outputs."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import repeat
from operator import setitem
lazy from statistics import NormalDist

import numpy as np

from planppl.data.cell_kinds import MISSING_KIND, NUMBER_KIND, TEXT_KIND
from planppl.data.heap import PythonData
from planppl.data.stream_heap import StreamHeap
from planppl.inference.reporting.marginals import (
    compute_mixture_moments,
)
from planppl.inference.reporting.probabilities import (
    format_table,
    tabulate_moments,
)
from planppl.inference.reporting.trees import SummaryTree
from planppl.inference.reporting.weighted_outputs import (
    WeightedOutput,
    add_probabilities,
    collect_components,
    compute_quantiles,
    condition_on_number,
    get_moment_columns,
)
from planppl.ir.prng import FloatArray
from planppl.tracer.core.output_layouts import (
    CellLayout,
    DictLayout,
    JointLayout,
    ListLayout,
    LiteralLayout,
    NumberLayout,
    OpaqueLayout,
    OutputLayout,
    ReferenceLayout,
    get_value_layout,
)
from planppl.tracer.core.values import HistoryRange
lazy from planppl.inference.reporting.covariance import (
    attach_covariances,
    decode_joint_moments,
    mix_joint_moments,
)


class Summarizer:
    """Builds summary trees, with a quantile at each of `quantile_levels`, and any tables of probabilities.

    `histories` has the trees of each history's items, by id. A method that takes `outputs` summarizes their
    mixture, and returns a tree for each time step. Several `outputs` always have exactly one time step.
    """

    def __init__(
        self,
        cells: StreamHeap,
        quantile_levels: Sequence[float],
        histories: Mapping[int, list[SummaryTree]],
        has_probabilities: bool,
    ) -> None:
        self._cells = cells
        self._quantile_levels = quantile_levels
        self._histories = histories
        self._has_probabilities = has_probabilities

    @cached_property
    def _z_scores(self) -> dict[str, float]:
        """The standard normal quantile at each level, by the level's key in a summary."""
        return {str(level): NormalDist().inv_cdf(level) for level in self._quantile_levels}

    def build_tree(self, layout: OutputLayout, moments: list[float]) -> SummaryTree:
        """Return the tree of one subpopulation at one time step. This path is faster without arrays."""
        if isinstance(layout, NumberLayout):
            if layout.is_angle:
                return self._summarize_angles([WeightedOutput(1.0, layout, np.array([moments]))])[0]
            mean, variance = moments[2 * layout.leaf_index : 2 * layout.leaf_index + 2]
        elif isinstance(layout, ListLayout):
            items = [self.build_tree(item, moments) for item in layout.items]
            return items if layout.history is None else self._get_history_items(layout.history) + items
        elif isinstance(layout, DictLayout):
            pairs = zip(layout.keys, layout.items, strict=True)
            return {key: self.build_tree(item, moments) for key, item in pairs}
        elif isinstance(layout, OpaqueLayout):
            return layout.value
        elif isinstance(layout, ReferenceLayout):
            return self._histories[layout.tag][0]
        elif isinstance(layout, JointLayout):
            return self._summarize_jointly([WeightedOutput(1.0, layout, np.array([moments]))])[0]
        elif isinstance(layout, CellLayout):
            kind, kind_variance, mean, variance = moments[2 * layout.leaf_index : 2 * layout.leaf_index + 4]
            if kind != NUMBER_KIND or kind_variance != 0.0:
                return self.build_trees([WeightedOutput(1.0, layout, np.array([moments]))])[0]
            layout = NumberLayout(layout.leaf_index + 1)
        else:
            mean, variance = float(layout.value), 0.0
        if not math.isfinite(mean + variance):
            output = WeightedOutput(1.0, NumberLayout(0), np.array([[mean, variance]]))
            return self._summarize_numbers([output])[0]
        sd = math.sqrt(variance) if variance > 0 else 0.0
        tree: dict[str, SummaryTree] = {"mean": mean, "sd": sd}
        if self._quantile_levels:
            tree["quantiles"] = {key: mean + sd * z_score for key, z_score in self._z_scores.items()}
        if self._has_probabilities and (table := tabulate_moments(layout, moments)):
            tree["probabilities"] = format_table(table)
        return tree

    def build_trees(self, outputs: Sequence[WeightedOutput]) -> list[SummaryTree]:
        """Return the tree of the mixture of `outputs` at each time step."""
        first = outputs[0]
        layout, step_count = first.layout, len(first.moments)
        if any(isinstance(output.layout, JointLayout) for output in outputs):
            return self._summarize_jointly(outputs)
        if any(isinstance(output.layout, CellLayout) for output in outputs):
            return self._summarize_cells(outputs)
        if step_count == len(outputs) == 1 and first.get_components is None:
            return [self.build_tree(layout, first.moments[0].tolist())]
        cases = _group_by_case(outputs)
        if len(cases) > 1:
            return [{"cases": [self._summarize_case(case, outputs) for case in cases]}]
        match layout:
            case ListLayout():
                return self._summarize_lists(outputs)
            case DictLayout():
                return self._summarize_dicts(outputs)
            case OpaqueLayout():
                return [layout.value] * step_count
            case ReferenceLayout():
                return self._histories[layout.tag]
        if all(isinstance(output.layout, NumberLayout) and output.layout.is_angle for output in outputs):
            return self._summarize_angles(outputs)
        return self._summarize_numbers(outputs)

    def _summarize_jointly(self, outputs: Sequence[WeightedOutput]) -> list[SummaryTree]:
        """Summarize `outputs`, and attach their covariance if all have scalars at the same paths."""
        trees = self.build_trees(
            [output._replace(layout=get_value_layout(output.layout)) for output in outputs]
        )
        layouts = [output.layout for output in outputs if isinstance(output.layout, JointLayout)]
        if len(layouts) < len(outputs) or any(layout.paths != layouts[0].paths for layout in layouts[1:]):
            return trees
        parts = [
            decode_joint_moments(layout, output.moments, output.covariance)
            for output, layout in zip(outputs, layouts, strict=True)
        ]
        mixture = mix_joint_moments(parts, np.array([output.weight for output in outputs]))
        return attach_covariances(trees, layouts[0].paths, mixture.covariances)

    def _summarize_case(
        self, case: Sequence[WeightedOutput], outputs: Sequence[WeightedOutput]
    ) -> SummaryTree:
        """Return the probability of `case`, a subset of `outputs`, and the value conditional on it."""
        member_ids = set(map(id, case))
        indicators = [output._replace(layout=LiteralLayout(id(output) in member_ids)) for output in outputs]
        return {"probability": self._summarize_numbers(indicators)[0], "value": self.build_trees(case)[0]}

    def _summarize_cells(self, outputs: Sequence[WeightedOutput]) -> list[SummaryTree]:
        """Summarize `outputs`, of which at least one is a data cell whose kind is known only at run time."""
        first = outputs[0]
        if len(outputs) == 1 and isinstance(first.layout, CellLayout):
            kind_leaf = first.layout.leaf_index
            if (first.moments[:, 2 * kind_leaf] == NUMBER_KIND).all():
                return self._summarize_numbers([first._replace(layout=NumberLayout(kind_leaf + 1))])
        trees = []
        for step in range(len(first.moments)):
            step_outputs = [output._replace(moments=output.moments[step : step + 1]) for output in outputs]
            trees.append(self.build_trees([*self._resolve_cell(output) for output in step_outputs])[0])
        return trees

    def _resolve_cell(self, output: WeightedOutput) -> list[WeightedOutput]:
        """Return `output`, at one time step, with the layout of its contents if it is a data cell.

        If particles disagree on the kind, each holds a number or None, and the result has an output for both.
        """
        if not isinstance(output.layout, CellLayout):
            return [output]
        kind_leaf = output.layout.leaf_index
        kind, kind_variance, mean, variance = output.moments[0, 2 * kind_leaf : 2 * kind_leaf + 4].tolist()
        if kind_variance == 0 and kind != NUMBER_KIND:
            return [output._replace(layout=_make_literal_layout(self._read_cell(kind, mean)))]

        number_layout = NumberLayout(kind_leaf + 1)
        number_probability = kind - MISSING_KIND  # the two kinds differ by 1
        if number_probability >= 1:
            return [output._replace(layout=number_layout)]
        # The value of a missing cell is zero, so conditioning on a number rescales the raw moments.
        conditional_mean = mean / number_probability
        conditional_variance = (variance + mean**2) / number_probability - conditional_mean**2
        moments = output.moments.copy()
        moments[0, 2 * kind_leaf + 2 : 2 * kind_leaf + 4] = conditional_mean, conditional_variance
        get_components = output.get_components and condition_on_number(output.get_components)
        return [
            WeightedOutput(output.weight * number_probability, number_layout, moments, get_components),
            output._replace(weight=output.weight * (1 - number_probability), layout=OpaqueLayout(None)),
        ]

    def _read_cell(self, kind: float, value: float) -> PythonData:
        """Return the contents of a cell with `kind` and `value` that is not a number."""
        if kind == MISSING_KIND:
            return None
        if kind <= TEXT_KIND:
            return self._cells.get_text(value)
        return [self._cells.to_python(int(value) + offset) for offset in range(int(kind))]

    def _summarize_numbers(self, outputs: Sequence[WeightedOutput]) -> list[SummaryTree]:
        """Summarize `outputs`. A number with no sd gets a median, if its distribution is available."""
        trees = self._summarize_moments(outputs)
        tree = trees[0]
        assert isinstance(tree, dict)
        if tree["sd"] is None and any(output.get_components for output in outputs):
            [median] = compute_quantiles(collect_components(outputs), [0.5])
            if math.isfinite(median):
                tree["median"] = median
        if self._has_probabilities:
            add_probabilities(trees, outputs)
        return trees

    def _summarize_moments(self, outputs: Sequence[WeightedOutput]) -> list[SummaryTree]:
        moment_columns = [get_moment_columns(output) for output in outputs]
        if len(outputs) == 1 and outputs[0].get_components and self._quantile_levels:
            [[mean, variance]] = moment_columns[0].tolist()
            if math.isfinite(mean + variance):  # on every row of a filter, so it avoids arrays
                quantiles = compute_quantiles(collect_components(outputs), self._quantile_levels)
                by_level: dict[str, SummaryTree] = {
                    str(level): quantile if math.isfinite(quantile) else None
                    for level, quantile in zip(self._quantile_levels, quantiles, strict=True)
                }
                return [{"mean": mean, "sd": math.sqrt(max(variance, 0.0)), "quantiles": by_level}]
        means, variances = moment_columns[0].T
        if len(outputs) > 1:
            weights = np.array([output.weight for output in outputs])
            mean, variance = compute_mixture_moments(weights, *np.concatenate(moment_columns).T)
            means, variances = np.array([mean]), np.array([variance])
        nonnegative_variances = np.maximum(variances, 0.0)
        reported_variances = np.where(np.isfinite(means), nonnegative_variances, math.nan)
        sds = np.sqrt(reported_variances)
        statistics = _convert_statistics(means), _convert_statistics(sds)
        if not self._quantile_levels:
            return [{"mean": mean, "sd": sd} for mean, sd in zip(*statistics, strict=True)]

        if len(outputs) == 1 and outputs[0].get_components is None:
            with np.errstate(all="ignore"):
                columns = [_convert_statistics(means + sds * z_score) for z_score in self._z_scores.values()]
        else:
            quantiles = compute_quantiles(collect_components(outputs), self._quantile_levels)
            columns = [[quantile] for quantile in _convert_statistics(np.array(quantiles))]
        quantile_dicts = _build_dicts(map(str, self._quantile_levels), columns, len(means))
        rows = zip(*statistics, quantile_dicts, strict=True)
        return [{"mean": mean, "sd": sd, "quantiles": by_level} for mean, sd, by_level in rows]

    def _summarize_angles(self, outputs: Sequence[WeightedOutput]) -> list[SummaryTree]:
        """Summarize `outputs` as numbers, and add the direction and the spread of their mean unit vector."""
        vectors = [
            output.moments[:, 2 * output.layout.leaf_index + 2 :: 2][:, :2]
            for output in outputs
            if isinstance(output.layout, NumberLayout)
        ]
        cosines, sines = np.average(vectors, axis=0, weights=[output.weight for output in outputs]).T
        with np.errstate(all="ignore"):
            log_lengths = np.log(np.hypot(cosines, sines))
            variances = np.maximum(-2.0 * log_lengths, 0.0)
            sds = np.sqrt(variances)
        columns = _convert_statistics(np.arctan2(sines, cosines)), _convert_statistics(sds + 0.0)
        trees = self._summarize_numbers(outputs)
        for tree, mean, sd in zip(trees, *columns, strict=True):
            assert isinstance(tree, dict)
            tree.update(circular_mean=mean, circular_sd=sd)
        return trees

    def _summarize_lists(self, outputs: Sequence[WeightedOutput]) -> list[SummaryTree]:
        layouts = [output.layout for output in outputs if isinstance(output.layout, ListLayout)]
        pairs = list(zip(outputs, layouts, strict=True))
        lengths = {len(layout.items) for layout in layouts}
        columns = []  # for each index, the item's tree at each time step
        for index in range(max(lengths)):
            items = [
                output._replace(layout=layout.items[index])
                for output, layout in pairs
                if index < len(layout.items)
            ]
            columns.append(self.build_trees(items))
        if len(lengths) > 1:
            length_outputs = [
                output._replace(layout=LiteralLayout(len(layout.items))) for output, layout in pairs
            ]
            length = self._summarize_numbers(length_outputs)[0]
            return [{"length": length, "items": [column[0] for column in columns]}]
        if (history := layouts[0].history) is not None:
            return [self._get_history_items(history) + [column[0] for column in columns]]
        if not columns:
            return [[] for _ in range(len(outputs[0].moments))]
        return [list(row) for row in zip(*columns, strict=True)]

    def _summarize_dicts(self, outputs: Sequence[WeightedOutput]) -> list[SummaryTree]:
        outputs_by_key: dict[str, list[WeightedOutput]] = {}
        for output in outputs:
            assert isinstance(output.layout, DictLayout)
            for key, item in zip(output.layout.keys, output.layout.items, strict=True):
                outputs_by_key.setdefault(key, []).append(output._replace(layout=item))
        columns = map(self.build_trees, outputs_by_key.values())
        return _build_dicts(outputs_by_key, columns, len(outputs[0].moments))

    def _get_history_items(self, history: HistoryRange) -> list[SummaryTree]:
        return self._histories[history.history_id][history.start : history.stop]


def _group_by_case(outputs: Sequence[WeightedOutput]) -> list[list[WeightedOutput]]:
    """Partition `outputs` into the numbers, the lists, the dicts, None, and each distinct string."""
    cases: dict[OpaqueLayout | type, list[WeightedOutput]] = {}
    for output in outputs:
        layout = output.layout
        layout_class = NumberLayout if isinstance(layout, LiteralLayout) else type(layout)
        cases.setdefault(layout if isinstance(layout, OpaqueLayout) else layout_class, []).append(output)
    return list(cases.values())


def _make_literal_layout(data: PythonData) -> OutputLayout:
    """Return a layout that contains `data` itself. A record becomes a list of its values."""
    if isinstance(data, list | dict):
        items = data.values() if isinstance(data, dict) else data
        return ListLayout(tuple(map(_make_literal_layout, items)))
    return OpaqueLayout(data) if data is None or isinstance(data, str) else LiteralLayout(data)


def _convert_statistics(values: FloatArray) -> list[SummaryTree]:
    """Return `values` as a list of floats, with None for each that is not finite."""
    if not (is_finite := np.isfinite(values)).all():
        pairs = zip(values.tolist(), is_finite.tolist(), strict=True)
        return [value if is_value_finite else None for value, is_value_finite in pairs]
    if values[0] == values[-1] and (values == values[0]).all():  # as the sd of a steady-state filter is
        return [values.item(0)] * len(values)
    statistics: list[SummaryTree] = values.tolist()
    return statistics


def _build_dicts(
    keys: Iterable[str], columns: Iterable[list[SummaryTree]], row_count: int
) -> list[SummaryTree]:
    """Return a dict for each of `row_count` rows, which maps each of `keys` to the entry of its column."""
    # Copying a template and filling it by columns takes half the time of `dict(zip(...))` for each row.
    template: dict[str, SummaryTree] = dict.fromkeys(keys)
    dicts = list(map(dict.copy, repeat(template, row_count)))
    for key, column in zip(template, columns, strict=True):
        deque(map(setitem, dicts, repeat(key), column, strict=False), maxlen=0)
    return [*dicts]
