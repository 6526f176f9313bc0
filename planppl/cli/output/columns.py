"""Transposes result trees of one structure into columns, so that a long series is formatted in bulk."""

from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from planppl.api.results.series import is_numeric_leaf
from planppl.api.results.types import ResultTree


class LeafColumns(NamedTuple):
    """The number at `path` in each of several trees. `statistics` has the means, sds and any quantiles."""

    path: str
    statistics: list[list[float | None]]


def try_split_columns(
    trees: Sequence[ResultTree], path: str, quantile_keys: Sequence[str]
) -> list[LeafColumns] | None:
    """Return the columns of each leaf of `trees`, whose paths extend `path` as in `iterate_leaves`.

    Return None unless all have one structure, whose leaves are numbers with just those statistics.
    """
    first = trees[0]
    if type(first) not in (list, dict) or len(set(map(type, trees))) > 1 or len(set(map(len, trees))) > 1:
        return None
    if is_numeric_leaf(first):
        return _try_split_numbers(trees, path, quantile_keys)
    if type(first) is list:
        paths = {position: f"{path}[{position}]" for position in range(len(first))}
    elif len(set(map(tuple, trees))) == 1:
        paths = {key: f"{path}.{key}" if path else key for key in first}
    else:
        return None
    all_columns: list[LeafColumns] = []
    for key, item_path in paths.items():
        columns = try_split_columns(list(map(itemgetter(key), trees)), item_path, quantile_keys)
        if columns is None:
            return None
        all_columns += columns
    return all_columns


def _try_split_numbers(
    leaves: Sequence[ResultTree], path: str, quantile_keys: Sequence[str]
) -> list[LeafColumns] | None:
    if len(leaves[0]) != 2 + bool(quantile_keys):
        return None
    try:
        statistics = [list(map(itemgetter(name), leaves)) for name in ("mean", "sd")]
        if quantile_keys:
            quantiles = list(map(itemgetter("quantiles"), leaves))
            statistics += (list(map(itemgetter(key), quantiles)) for key in quantile_keys)
    except KeyError, TypeError:  # some are dicts of the program
        return None
    has_only_numbers = {float, type(None)}.issuperset(map(type, statistics[0]))
    return [LeafColumns(path, statistics)] if has_only_numbers else None
