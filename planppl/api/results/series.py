"""Flattens result trees into named series and scalars, for data frames, plots and tuning."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from planppl.api.output_names import ValueName
from planppl.api.results.types import ResultTree

MAX_UNABRIDGED_LENGTH = 12  # items; a longer list counts as a time series, and tables abridge it
EDGE_ITEM_COUNT = 3  # items that a table shows at each end of an abridged list
MAX_LABEL_LENGTH = 30  # characters; a longer expression is labelled "result" or "yield"
OPTIONAL_STATISTICS = ("circular_mean", "circular_sd", "median")  # keys that only some summaries have
_TREE_TYPES = (dict, list, str)


class Series(NamedTuple):
    """The values of one named number at successive steps, or a scalar."""

    name: str
    steps: Sequence[int] | None  # None for a scalar, which has one value
    values: Sequence[ResultTree]  # numeric leaves: dicts of statistics, or arrays of draws
    labels: Sequence[str | None] | None = None  # of the time index, one for each of `steps`
    path: tuple[int | str | None, ...] = ()  # of the number in its tree; None stands for the step
    step_count: int = 0  # of its list, including the steps at which it has no value
    initial_count: int = 0  # of the steps that are known to precede the first row


def is_numeric_leaf(tree: object) -> bool:
    """Return whether `tree` represents one number, as a dict of statistics or an array of draws."""
    if type(tree) is dict:  # a dict of the program may have the same keys, but its values are trees
        return "sd" in tree and not isinstance(tree.get("mean", ""), _TREE_TYPES)
    return isinstance(tree, np.ndarray) and tree.dtype.kind == "f"


def extract_result_series(tree: ResultTree, name: ValueName) -> list[Series]:
    """Return the series and scalars in `tree`, a model's return value, labelled from `name`."""
    return SeriesExtractor().extract_result(tree, name)


def extract_yield_series(trees: Sequence[ResultTree], name: ValueName) -> list[Series]:
    """Return a series for each number in `trees`, a model's successive yields, labelled from `name`."""
    return SeriesExtractor().extract_yields(range(len(trees)), trees, name)


def attach_labels(
    all_series: list[Series], labels: Sequence[str | None] | None, has_step_per_label: bool = False
) -> list[Series]:
    """Return `all_series` with `labels` on those of the same length, or on all if `has_step_per_label`."""
    if labels is None:
        return all_series
    return [
        series._replace(labels=[labels[step] for step in series.steps])
        if series.steps and (has_step_per_label or len(series.steps) == series.steps[-1] + 1 == len(labels))
        else series
        for series in all_series
    ]


class _Node(NamedTuple):
    """A position in a result tree, with the `name` of its expression and the `label` that it is shown by."""

    name: ValueName
    label: str
    path: tuple[int | str | None, ...] = ()

    def get_child(self, key: int | str) -> _Node:
        """Return the node of the item at `key`."""
        name, label, path = self
        if isinstance(key, str):
            child_label = f"{label}.{key}" if path else key
            return _Node(name.dict_items.get(key, ValueName()), child_label, (*path, key))
        if key >= len(name.tuple_items):
            return _Node(name.nested_item or ValueName(), f"{label}[{key}]", (*path, key))
        text = name.tuple_items[key].source_text
        child_label = label + text if text.startswith(".") else text or f"{label}[{key}]"
        return _Node(name.tuple_items[key], child_label, (*path, key))


def _make_root(name: ValueName, default_label: str) -> _Node:
    return _Node(name, name.source_text if 0 < len(name.source_text) <= MAX_LABEL_LENGTH else default_label)


class SeriesExtractor(NamedTuple):
    """Extracts the values for which `is_leaf` holds. Of a list of steps, it reads `select_steps(length)`."""

    is_leaf: Callable[[ResultTree], bool] = is_numeric_leaf
    select_steps: Callable[[int], Sequence[int]] = range

    def extract_result(self, tree: ResultTree, name: ValueName) -> list[Series]:
        """Return the series and scalars in `tree`, a model's return value."""
        return _deduplicate_names(self._extract_from_tree(tree, _make_root(name, "result")))

    def extract_yields(
        self, steps: Sequence[int], trees: Sequence[ResultTree], name: ValueName
    ) -> list[Series]:
        """Return a series for each leaf of `trees`, which are the yields of `steps`, including the last."""
        return _deduplicate_names(
            series._replace(step_count=steps[-1] + 1, initial_count=name.initial_count)
            for series in self._extract_across_steps(steps, trees, _make_root(name, "yield"))
        )

    def _extract_from_tree(self, tree: ResultTree, node: _Node) -> Iterator[Series]:
        if self.is_leaf(tree):
            yield Series(node.label, None, [tree], path=node.path)
        elif isinstance(tree, list) and _is_time_series(tree, node.name, self.is_leaf):
            steps = self.select_steps(len(tree))
            items = tree if len(steps) == len(tree) else [tree[step] for step in steps]
            item_node = _Node(node.name.list_item or ValueName(), node.label, (*node.path, None))
            for series in self._extract_across_steps(steps, items, item_node):
                yield series._replace(step_count=len(tree), initial_count=node.name.initial_count)
        else:
            for key, child in _iterate_children(tree):
                yield from self._extract_from_tree(child, node.get_child(key))

    def _extract_across_steps(
        self, steps: Sequence[int], trees: Sequence[ResultTree], node: _Node
    ) -> Iterator[Series]:
        """Yield a series for each path at which some of `trees`, one for each of `steps`, has a leaf."""
        is_leaf = self.is_leaf
        if all(map(is_leaf, trees)):
            if trees:
                yield Series(node.label, steps, trees, path=node.path)
            return
        # The key None collects the trees that are themselves leaves.
        children_by_key = defaultdict[int | str | None, tuple[list[int], list[ResultTree]]](lambda: ([], []))
        for step, tree in zip(steps, trees, strict=True):
            for key, child in [(None, tree)] if is_leaf(tree) else _iterate_children(tree):
                child_steps, children = children_by_key[key]
                child_steps.append(step)
                children.append(child)
        for key, (child_steps, children) in children_by_key.items():
            yield from self._extract_across_steps(
                child_steps, children, node if key is None else node.get_child(key)
            )


def _is_time_series(items: list[ResultTree], name: ValueName, is_leaf: Callable[[ResultTree], bool]) -> bool:
    """Return whether `items` holds one quantity at successive steps, rather than distinct quantities."""
    if name.tuple_items:
        return False
    if name.list_item or len(items) > MAX_UNABRIDGED_LENGTH:
        return True
    is_heterogeneous = len(set(map(is_leaf, items))) > 1
    has_long_item = any(isinstance(item, list) and len(item) > MAX_UNABRIDGED_LENGTH for item in items)
    return not is_heterogeneous and not has_long_item


def _iterate_children(tree: ResultTree) -> Iterable[tuple[int | str, ResultTree]]:
    if isinstance(tree, dict):
        return tree.items()
    return enumerate(tree) if isinstance(tree, list) else ()


def _deduplicate_names(all_series: Iterable[Series]) -> list[Series]:
    """Return `all_series` with apostrophes appended to each name that repeats an earlier one."""
    series_by_name: dict[str, Series] = {}
    for series in all_series:
        name = series.name
        while name in series_by_name:
            name += "'"
        series_by_name[name] = series._replace(name=name)
    return list(series_by_name.values())
