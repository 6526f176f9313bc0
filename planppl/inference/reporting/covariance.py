"""The covariance of the numbers in a yielded or returned value.

The root of a summary tree carries it as an attribute, so that it stays with its yield through streams, groups
and pickling, while the tree keeps its JSON form. `read_covariance` extracts it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planppl.inference.reporting.marginals import MarginalEvaluator, SubpopulationOutput, stratify_samples
from planppl.inference.reporting.trees import SummaryTree
from planppl.ir.prng import FloatArray
from planppl.tracer.core.output_layouts import JointLayout, LiteralLayout, ValuePath, get_value_leaf

type Matrix = Sequence[Sequence[float | None]]


class JointMoments(NamedTuple):
    """The means and the covariance of some scalars, at one or more time steps."""

    means: FloatArray  # (time steps, scalars)
    covariances: FloatArray  # (time steps, scalars, scalars)


class _ListWithCovariance(list[SummaryTree]):
    __slots__ = ("covariance", "paths")
    covariance: Matrix
    paths: Sequence[ValuePath]  # of the scalar of each row of `covariance`


class _DictWithCovariance(dict[str, SummaryTree]):
    __slots__ = ("covariance", "paths")
    covariance: Matrix
    paths: Sequence[ValuePath]


def decode_joint_moments(
    layout: JointLayout, moments: FloatArray, correlated: FloatArray | None = None
) -> JointMoments:
    """Return the joint moments of the scalars of `layout`, from `moments` of shape (time steps, entries).

    `correlated` is a matrix with the off-diagonal entries, if the step has not computed them.
    """
    step_count, size = len(moments), len(layout.scalars)
    means, variances = np.zeros((2, step_count, size))
    for index, scalar in enumerate(layout.scalars):
        if isinstance(scalar, LiteralLayout):
            means[:, index] = scalar.value
        else:
            start = 2 * get_value_leaf(scalar)
            means[:, index], variances[:, index] = moments[:, start : start + 2].T
    covariances = np.zeros((step_count, size, size))
    if correlated is not None:
        covariances[:] = correlated
    elif layout.pair_start is not None:
        rows, columns = np.triu_indices(size, 1)
        entries = moments[:, 2 * layout.pair_start + 1 :: 2]
        mean_variances, pair_variances = entries[:, :size], entries[:, size : size + len(rows)]
        with np.errstate(all="ignore"):
            pairs = 0.5 * (pair_variances - mean_variances[:, rows] - mean_variances[:, columns])
        covariances[:, rows, columns] = covariances[:, columns, rows] = pairs
    covariances[:, range(size), range(size)] = np.maximum(variances, 0.0)
    return JointMoments(means, covariances)


def compute_weighted_covariance(values: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the covariance of the rows of `values`, whose columns have the unnormalized `weights`."""
    is_possible = weights > 0
    values, weights = values[:, is_possible], weights[is_possible] / weights.sum()
    with np.errstate(all="ignore"):
        deviations = values - values[:, [weights.argmax()]]  # so that the size of a mean costs no accuracy
        deviations -= (deviations * weights).sum(axis=1, keepdims=True)
        deviations *= np.sqrt(weights)
        covariance: FloatArray = np.einsum("ik,jk->ij", deviations, deviations)
    return covariance


@np.errstate(all="ignore")
def rescale_covariance(matrix: FloatArray, variances: FloatArray) -> FloatArray:
    """Return the covariance that has the correlations of `matrix`, and `variances`."""
    scales = np.where(matrix.diagonal() > 0, np.sqrt(variances / matrix.diagonal()), 0.0)
    rescaled: FloatArray = matrix * np.outer(scales, scales)
    np.fill_diagonal(rescaled, variances)
    return rescaled


def evaluate_covariance(
    evaluator: MarginalEvaluator,
    subpopulation: SubpopulationOutput,
    layout: JointLayout,
    moments: FloatArray,
    seed: int,
) -> tuple[FloatArray, bool]:
    """Return the off-diagonal covariances of the scalars of `layout`, and whether any came from samples.

    A pair with no closed form gets the correlation of joint samples, times the sds in `moments`.
    """
    assert subpopulation.weights is not None
    leaf_by_row = {
        row: get_value_leaf(scalar)
        for row, scalar in enumerate(layout.scalars)
        if not isinstance(scalar, LiteralLayout)
    }
    leaf_indices = tuple(leaf_by_row.values())
    matrix = np.zeros((len(layout.scalars), len(layout.scalars)))
    if len(leaf_indices) < 2:
        return matrix, False
    covariance, sampled_pairs = evaluator.compute_mean_covariances(subpopulation, leaf_indices)
    all_means = evaluator.compute_particle_means(subpopulation)
    means = np.zeros((len(leaf_indices), len(subpopulation.weights)))
    is_sampled = np.zeros(covariance.shape, bool)
    for row, leaf_index in enumerate(leaf_indices):
        if (leaf_means := all_means[leaf_index]) is not None:
            means[row] = leaf_means
        elif len(subpopulation.weights) > 1:
            is_sampled[row] = is_sampled[:, row] = True
    covariance += compute_weighted_covariance(means, subpopulation.weights)
    for i, j in sampled_pairs:
        is_sampled[i, j] = is_sampled[j, i] = True
    if is_estimate := bool(is_sampled.any()):
        particle_indices, weights = stratify_samples(subpopulation)
        leaves = evaluator.sample_leaves(subpopulation, particle_indices, seed)
        sampled = compute_weighted_covariance(np.array([leaves[i] for i in leaf_indices], float), weights)
        variances = np.maximum(moments[1::2][list(leaf_indices)], 0.0)
        covariance = np.where(is_sampled, rescale_covariance(sampled, variances), covariance)
    matrix[np.ix_(list(leaf_by_row), list(leaf_by_row))] = covariance
    return matrix, is_estimate


def mix_joint_moments(parts: Sequence[JointMoments], weights: FloatArray) -> JointMoments:
    """Return the moments of the mixture of `parts` with `weights`. Several parts have one time step."""
    if len(parts) == 1:
        return parts[0]
    means = np.concatenate([part.means for part in parts])
    within = np.average([part.covariances for part in parts], axis=0, weights=weights)
    between = compute_weighted_covariance(means.T, weights)
    return JointMoments(np.average(means, axis=0, weights=weights)[None], within + between)


def attach_covariances(
    trees: Sequence[SummaryTree], paths: Sequence[ValuePath], covariances: FloatArray
) -> list[SummaryTree]:
    """Return shallow copies of `trees`, each with its item of `covariances`, over the scalars at `paths`."""
    roots: list[SummaryTree] = []
    for tree, covariance in zip(trees, covariances.tolist(), strict=True):
        assert isinstance(tree, list | dict)
        root = _ListWithCovariance(tree) if isinstance(tree, list) else _DictWithCovariance(tree)
        root.paths, root.covariance = paths, covariance
        roots.append(root)
    return roots


def _is_number(tree: SummaryTree) -> bool:
    """Return whether `tree` is the summary of a number. In a dict of the program, `sd` would be a tree."""
    return (
        isinstance(tree, dict)
        and isinstance(tree.get("sd", ""), float | None)
        and (isinstance(tree.get("mean", ""), float | None))
    )


def find_number(tree: SummaryTree, path: ValuePath) -> dict[str, SummaryTree] | None:
    """Return the summary of the number at `path` in `tree`, or None if there is no number."""
    for key in path:
        if isinstance(key, str):
            tree = tree.get(key) if isinstance(tree, dict) else None
        else:
            tree = tree[key] if isinstance(tree, list) else None
    return tree if isinstance(tree, dict) and _is_number(tree) else None


def list_means(tree: SummaryTree) -> list[SummaryTree]:
    """Return the mean of each number in `tree`, in order."""
    if isinstance(tree, dict):
        return [tree["mean"]] if _is_number(tree) else list_means(list(tree.values()))
    return [*list_means(item) for item in tree] if isinstance(tree, list) else []


def read_covariance(tree: SummaryTree) -> Matrix | None:
    """Return the covariance of the numbers in `tree`, the root of a yield or of a result.

    An entry that does not exist is None. Return None if `tree` is a container with no covariance.
    """
    if not isinstance(tree, _ListWithCovariance | _DictWithCovariance):
        if number := find_number(tree, ()):
            return [[sd * sd if isinstance(sd := number["sd"], float) else None]]
        return None if isinstance(tree, list | dict) else []
    items = tree.values() if isinstance(tree, dict) else tree
    is_flat = all(type(item) is dict and type(item.get("sd")) is float for item in items)
    return tree.covariance if is_flat and len(items) == len(tree.paths) else _select_numbers(tree)


def _select_numbers(tree: _ListWithCovariance | _DictWithCovariance) -> Matrix:
    """Return the covariance of those scalars of `tree` that are numbers, with None where one has no sd."""
    numbers = enumerate(find_number(tree, path) for path in tree.paths)
    has_sd = {index: number["sd"] is not None for index, number in numbers if number}
    matrix = tree.covariance
    if len(has_sd) == len(matrix) and all(has_sd.values()):
        return matrix
    return [[matrix[i][j] if has_sd[i] and has_sd[j] else None for j in has_sd] for i in has_sd]


def read_yield_covariance(tree: SummaryTree) -> Matrix | None:
    """Return the covariance of `tree`, a yield that may be wrapped in its row diagnostics."""
    # In a yielded dict, an item named `ess` would be a summary and not a plain number.
    if isinstance(tree, dict) and "yield" in tree and isinstance(tree.get("ess"), float | int):
        return read_covariance(tree["yield"])
    return read_covariance(tree)


def list_covariance_paths(tree: SummaryTree) -> list[ValuePath]:
    """Return the path in `tree` of the number of each row of `read_covariance(tree)`."""
    paths = tree.paths if isinstance(tree, _ListWithCovariance | _DictWithCovariance) else [()]
    return [path for path in paths if find_number(tree, path)]
