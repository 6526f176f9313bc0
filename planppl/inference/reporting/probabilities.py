"""Tabulates the probabilities of a reported number that takes few integer values."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from planppl.distributions import FAMILIES
from planppl.inference.reporting.marginals import MarginalEvaluator, MixtureComponent, SubpopulationOutput
from planppl.inference.reporting.trees import SummaryTree
from planppl.ir.prng import FloatArray
from planppl.tracer.core.output_layouts import MAX_OUTCOME_COUNT, LiteralLayout, NumberLayout
lazy from planppl.inference.reporting.quantiles import enumerate_atoms

type ProbabilityTable = Mapping[int, float]  # by value, in ascending order

MAX_OUTCOME_MAGNITUDE = 2.0**53  # from here on, every floating-point number is an integer
SCREENED_VALUE_COUNT = 256  # values that are examined first, which rules out most continuous numbers


def is_outcome(value: float) -> bool:
    """Return whether `value` is an integer that may be a key of a probability table."""
    return abs(value) < MAX_OUTCOME_MAGNITUDE and value == int(value)


def tabulate_moments(
    layout: NumberLayout | LiteralLayout, moments: Sequence[float]
) -> ProbabilityTable | None:
    """Return the probabilities of the number with `layout`, or None unless the flat `moments` give them."""
    if isinstance(layout, LiteralLayout):
        return {int(layout.value): 1.0} if is_outcome(layout.value) else None
    start = 2 * layout.leaf_index
    mean, variance = moments[start], moments[start + 1]
    if layout.outcomes:
        probabilities = moments[start + 2 : start + 2 + 2 * len(layout.outcomes) : 2]
        return {value: min(max(p, 0.0), 1.0) for value, p in zip(layout.outcomes, probabilities, strict=True)}
    if layout.is_indicator:
        probability = min(max(mean, 0.0), 1.0)
        return {0: 1.0 - probability, 1: probability}
    return {int(mean): 1.0} if variance == 0 and is_outcome(mean) else None


def tabulate_leaves(
    evaluator: MarginalEvaluator,
    subpopulation: SubpopulationOutput,
    sample_leaves: Callable[[], Sequence[MixtureComponent]],
) -> list[ProbabilityTable | None]:
    """Return the table of each leaf of `subpopulation`, from `sample_leaves` if it has no closed form."""
    tables = []
    for leaf_index, components in enumerate(evaluator.compute_components(subpopulation)):
        # A leaf with closed-form moments and no components is continuous.
        if not (components or evaluator.closed_form_moments[leaf_index]):
            components = [sample_leaves()[leaf_index]]
        tables.append(tabulate_components(components))
    return tables


def format_table(table: ProbabilityTable) -> SummaryTree:
    """Return `table` in its JSON form."""
    return {str(value): probability for value, probability in table.items()}


def tabulate_components(components: Sequence[MixtureComponent]) -> ProbabilityTable | None:
    """Return the probabilities of the mixture of `components`, or None unless it has few integer values."""
    totals = defaultdict[int, float](float)
    for component in components:
        if (atoms := _list_atoms(component)) is None:
            return None
        values, weights = atoms
        if not all(map(is_outcome, np.unique(values[:SCREENED_VALUE_COUNT]).tolist())):
            return None
        distinct_values, inverse = np.unique(values, return_inverse=True)
        if len(distinct_values) > MAX_OUTCOME_COUNT or not all(map(is_outcome, distinct_values.tolist())):
            return None
        masses = np.bincount(inverse, weights, len(distinct_values))
        for value, mass in zip(distinct_values.tolist(), masses.tolist(), strict=True):
            totals[int(value)] += mass
    return mix_tables([(1.0, totals)])


def mix_tables(parts: Sequence[tuple[float, ProbabilityTable | None]]) -> ProbabilityTable | None:
    """Return the normalized mixture of `parts`, each a weight and a table, or None if that has no table."""
    totals = defaultdict[int, float](float)
    for weight, table in parts:
        if table is None:
            return None
        for value, probability in table.items():
            totals[value] += weight * probability
    total = sum(totals.values())
    if len(totals) > MAX_OUTCOME_COUNT or not total > 0:
        return None
    return {value: totals[value] / total for value in sorted(totals)}


def _list_atoms(component: MixtureComponent) -> tuple[FloatArray, FloatArray] | None:
    """Return the possible values of `component` and their weights, or None unless they are few."""
    is_possible = component.weights > 0
    weights, offset, scale, *params = (
        np.broadcast_to(array, is_possible.shape)[is_possible]
        for array in (component.weights, component.offset, component.scale, *component.params)
    )
    if component.family is None or not len(weights):
        return offset, weights
    family = FAMILIES[component.family]
    if not family.is_discrete:
        return None
    bounds = family.get_support_bounds(*params)
    low, high = np.min(bounds[0]), np.max(bounds[1])
    if not high - low < MAX_OUTCOME_COUNT:
        return None
    support = np.arange(low, high + 1, dtype=float)
    values, masses = enumerate_atoms(component.family, support, params, scale, offset, weights)
    return values[masses > 0], masses[masses > 0]
