"""The value of an output in one subpopulation, and the distribution of a number over several."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple
lazy from statistics import NormalDist

import numpy as np

from planppl.data.cell_kinds import NUMBER_KIND
from planppl.inference.reporting.marginals import (
    MIN_ESTIMATE_SAMPLES,
    MixtureComponent,
    make_point_masses,
)
from planppl.inference.reporting.probabilities import (
    ProbabilityTable,
    format_table,
    mix_tables,
    tabulate_moments,
)
from planppl.inference.reporting.trees import SummaryTree
from planppl.ir.prng import FloatArray
from planppl.tracer.core.output_layouts import (
    LiteralLayout,
    NumberLayout,
    OutputLayout,
)
lazy from planppl.inference.reporting.quantiles import compute_mixture_quantiles

# Takes a leaf index and whether samples are required instead of a closed form. Returns the leaf's mixture.
type ComponentLookup = Callable[[int, bool], list[MixtureComponent]]


class WeightedOutput(NamedTuple):
    """A value in one subpopulation, at one or more time steps.

    If quantiles are requested and `get_components` is None, each number is a constant or a Gaussian.
    """

    weight: float  # of the subpopulation, unnormalized
    layout: OutputLayout
    moments: FloatArray  # (time steps, 2 * leaves): the mean and the variance of each leaf
    get_components: ComponentLookup | None = None
    tables: Sequence[ProbabilityTable | None] | None = None  # of each leaf, if they came from the subgraph
    covariance: FloatArray | None = None  # of the scalars of a `JointLayout`, if it came from the subgraph


def add_probabilities(trees: Sequence[SummaryTree], outputs: Sequence[WeightedOutput]) -> None:
    """Add a table to each of `trees` at which the mixture of `outputs`, a number, has few integer values."""
    tables: list[list[ProbabilityTable | None]] = []  # by output and time step
    for output in outputs:
        layout, moments = output.layout, output.moments
        assert isinstance(layout, NumberLayout | LiteralLayout)
        if isinstance(layout, NumberLayout):
            if not (layout.outcomes or layout.is_indicator):
                if output.tables is not None:
                    tables.append([output.tables[layout.leaf_index]])
                    continue
                if get_moment_columns(output)[:, 1].all():
                    return
            start = 2 * layout.leaf_index
            moments = moments[:, start : start + 2 + 2 * len(layout.outcomes)]
            layout = layout._replace(leaf_index=0)
        tables.append([tabulate_moments(layout, step_moments) for step_moments in moments.tolist()])
    if len(outputs) > 1:
        tables = [[mix_tables([(item.weight, table) for item, [table] in zip(outputs, tables, strict=True)])]]
    for tree, table in zip(trees, tables[0], strict=True):
        if table and isinstance(tree, dict):
            tree["probabilities"] = format_table(table)


def get_moment_columns(output: WeightedOutput) -> FloatArray:
    """Return the means and the variances, with shape (time steps, 2), of an `output` that is one number."""
    if isinstance(output.layout, NumberLayout):
        start = 2 * output.layout.leaf_index
        return output.moments[:, start : start + 2]
    assert isinstance(output.layout, LiteralLayout)
    return np.broadcast_to([float(output.layout.value), 0.0], (len(output.moments), 2))


def condition_on_number(get_components: ComponentLookup) -> ComponentLookup:
    """Return a lookup of a cell's value that is restricted to the samples in which the cell is a number."""

    def get_conditional_components(value_leaf: int, requires_samples: bool) -> list[MixtureComponent]:
        [kinds] = get_components(value_leaf - 1, True)
        [values] = get_components(value_leaf, True)
        weights = values.weights * (kinds.offset == NUMBER_KIND)
        return [values._replace(weights=weights / weights.sum())]

    return get_conditional_components


def collect_components(
    outputs: Sequence[WeightedOutput], requires_samples: bool = False
) -> list[MixtureComponent]:
    """Return the mixture of `outputs`, which are numbers. If they have several families, it is of samples."""
    components = []
    for weight, layout, moments, get_components, *_ in outputs:
        if isinstance(layout, LiteralLayout):
            components.append(make_point_masses(np.array([float(layout.value)]), np.array([weight])))
            continue
        assert isinstance(layout, NumberLayout)
        if get_components:
            leaf_components = get_components(layout.leaf_index, requires_samples)
        else:
            mean, variance = moments[0, 2 * layout.leaf_index : 2 * layout.leaf_index + 2]
            leaf_components = [_make_gaussian_component(mean, variance, requires_samples)]
        components += [
            component if weight == 1 else component._replace(weights=component.weights * weight)
            for component in leaf_components
        ]
    families = {(component.family, len(component.params)) for component in components if component.family}
    return components if len(families) <= 1 else collect_components(outputs, requires_samples=True)


def _make_gaussian_component(mean: float, variance: float, requires_samples: bool) -> MixtureComponent:
    """Return Gaussian(`mean`, `variance`). With `requires_samples`, return its evenly spaced quantiles."""
    if requires_samples:
        levels = ((index + 0.5) / MIN_ESTIMATE_SAMPLES for index in range(MIN_ESTIMATE_SAMPLES))
        z_scores = np.array(list(map(NormalDist().inv_cdf, levels)))
        weights = np.full(MIN_ESTIMATE_SAMPLES, 1 / MIN_ESTIMATE_SAMPLES)
        return make_point_masses(mean + math.sqrt(variance) * z_scores, weights)
    means = np.array([mean + 0.0])  # adding 0.0 turns -0.0 into 0.0
    if variance > 0:
        return MixtureComponent(
            "Gaussian", np.ones(1), np.zeros(1), np.ones(1), (means, np.array([variance]))
        )
    return make_point_masses(means, np.ones(1))


def compute_quantiles(components: Sequence[MixtureComponent], levels: Sequence[float]) -> list[float]:
    """Return the quantiles at `levels` of `components`, which are point masses or have one common family."""
    if len(components) == 1:
        [(family, weights, offset, scale, parameters)] = components
        return compute_mixture_quantiles(family, parameters, scale, offset, weights, levels)
    reference = next((component for component in components if component.family), components[0])
    # A point mass joins the family with scale zero and with any valid parameters.
    valid_params = [param[[reference.weights.argmax()]] for param in reference.params]
    blocks = []
    for component in components:
        scale, params = (
            (component.scale, component.params) if component.family else (np.zeros(1), valid_params)
        )
        blocks.append(np.broadcast_arrays(component.weights, scale, component.offset, *params))
    weights, scale, offset, *params = map(np.concatenate, zip(*blocks, strict=True))
    return compute_mixture_quantiles(reference.family, params, scale, offset, weights, levels)
