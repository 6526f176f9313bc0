"""Finds the reported numbers whose moments diverge in the tails of the sampled static parameters.

The exponential of a Gaussian has a mean in each particle. If the Gaussian's variance grows with a parameter
whose posterior has a polynomial tail, the mixture has none, although no sample is likely to show that. So a
*probe* replays the program with such parameters far out in their tails, and sees which numbers overflow.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from planppl.diagnostics import Error
from planppl.distributions import FAMILIES
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.reporting.heavy_tails import (
    MIN_INFINITE_MEAN_INDEX,
    MIN_INFINITE_SD_INDEX,
    MIN_TAIL_SAMPLE_SIZE,
    estimate_tail_index,
    make_infinite_moment_warning,
)
from planppl.inference.reporting.trees import SummaryTree
from planppl.inference.result import InferenceResult
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.ir.prng import FloatArray
from planppl.runtime.particle_batch import compute_relative_weights
from planppl.tracer.core.output_records import Output
from planppl.tracer.interpreter.outputs import RESULT_TAG
from planppl.tracer.primitives.guided_sampling import GuidedSites
lazy from planppl.inference.deferred.log_density import DeferredOutputPass
lazy from planppl.inference.replay.likelihood import LikelihoodEstimator, make_empty_coordinates
lazy from planppl.inference.reporting.joint_sampling import iterate_sampled_numbers

type _Number = dict[str, SummaryTree]

PROBE_LOG_MAGNITUDE = 100.0  # of a probed value, or of its reciprocal
# A polynomial tail loses about `PROBE_LOG_MAGNITUDE` nats for each row, and any lighter one over 1e40.
MIN_PROBE_LOG_DENSITY = -1e30
MAX_PROBED_PARAMETERS = 256  # each adds two particles to one pass
MAX_AFFINE_LOG_SLOPE = 1e-6  # which absorbs rounding
MEDIAN_LEVEL = 0.5


def mark_infinite_moments(runner: PassRunner, inference_result: InferenceResult) -> InferenceResult:
    """Return `inference_result` with a median in place of each moment that the parameters' tails void."""
    outputs = [*_mark_sampled_numbers(inference_result), *_mark_exponentials(runner, inference_result)]
    if not outputs:
        return inference_result
    span = inference_result.step_cache.bytecode.spans[max(outputs[0].span_index, 0)]
    warning = make_infinite_moment_warning(span)
    other_warnings = (other for other in inference_result.warnings if other.code != warning.code)
    return replace(inference_result, warnings=[warning, *other_warnings])


def _list_visited_outputs(inference_result: InferenceResult) -> list[Output]:
    return [*cached.outputs for cached, _ in inference_result.execution_record.visited_steps]


def _find_parameter_sites(inference_result: InferenceResult) -> frozenset[int]:
    """Return the sites of the continuous static variables that were sampled."""
    provenance = inference_result.step_cache.provenance
    sampled_sites = frozenset(inference_result.execution_record.sampled_sites)
    return sampled_sites - provenance.time_varying_sites - provenance.discrete_sites


def _discard_moments(summary: _Number, has_mean: bool, median: SummaryTree) -> None:
    """Replace the sd of `summary`, and its mean unless `has_mean`, by `median`."""
    summary.update(mean=summary["mean"] if has_mean else None, sd=None, median=median)


def _mark_sampled_numbers(inference_result: InferenceResult) -> Iterator[Output]:
    """Discard the divergent moments of the result's sampled numbers. If there are any, yield that output."""
    output_pass = inference_result.output_pass
    if not _find_parameter_sites(inference_result) or len(output_pass.population.batches) > 1:
        return
    if output_pass.min_ess < MIN_TAIL_SAMPLE_SIZE:
        return
    [batch] = output_pass.population.batches
    weights = compute_relative_weights(batch.copy_log_weights())[0]
    for path, values in iterate_sampled_numbers(output_pass.step_cache, batch):
        if (tail_index := estimate_tail_index(values, weights)) >= MIN_INFINITE_SD_INDEX:
            median = float(np.quantile(values, MEDIAN_LEVEL, weights=weights, method="inverted_cdf"))
            _discard_moments(
                _get_number(output_pass.result, path), tail_index < MIN_INFINITE_MEAN_INDEX, median
            )
            yield from (
                output for output in _list_visited_outputs(inference_result) if output.tag == RESULT_TAG
            )


def _get_number(tree: SummaryTree, path: Sequence[int | str]) -> _Number:
    """Return the dict at `path` in `tree`."""
    for key in path:
        assert isinstance(tree, list | dict)
        tree = tree[int(key)] if isinstance(tree, list) else tree[str(key)]
    assert isinstance(tree, dict)
    return tree


def _mark_exponentials(runner: PassRunner, inference_result: InferenceResult) -> Iterator[Output]:
    """Discard the moments that overflow in a probe. If there are any, yield an output with an exponential."""
    outputs = [output for output in _list_visited_outputs(inference_result) if output.has_exp]
    sites = _find_parameter_sites(inference_result)
    if not (outputs and sites) or inference_result.external_yields is not None:
        return

    output_pass = inference_result.output_pass
    if output_pass.execution_record.visited_steps[0][0].transition.trace.graph.defers_gaussians:
        probes = list(_run_deferred_probes(runner, output_pass))
    else:
        probes = list(_run_probes(runner, sites))
    trees = _list_outputs(output_pass) if probes else []
    if not any(True for probe in probes for _ in _pair_overflows(trees, _list_outputs(probe), trees)):
        return
    median_options = replace(output_pass.options, quantiles=(MEDIAN_LEVEL,))
    median_trees = _list_outputs(runner.run_pass(output_pass.copy_with_options(median_options)))
    for probe in probes:
        for summary, probed, quantiles in _pair_overflows(trees, _list_outputs(probe), median_trees):
            by_level = _get_number(quantiles, ["quantiles"])
            _discard_moments(summary, probed["mean"] is not None, by_level[str(MEDIAN_LEVEL)])
    yield outputs[0]


def _list_outputs(finished_pass: ParticleFilter) -> list[SummaryTree]:
    return [finished_pass.result, finished_pass.yields]


def _run_probes(runner: PassRunner, sites: frozenset[int]) -> Iterator[ParticleFilter]:
    """Yield finished probes of the parameters at `sites`. There are none if all their tails are light."""
    estimator = LikelihoodEstimator(
        runner, GuidedSites(sites), has_stochastic_likelihood=False, reads_tape=True
    )
    with suppress(Error):  # the program need not accept such values
        base = estimator.sample_missing_coordinates(make_empty_coordinates(1)).coordinates
        if not 0 < len(base) <= MAX_PROBED_PARAMETERS:
            return
        # A call path ends in the family's name and an item index.
        families = [FAMILIES[choice.call_path.split()[-2]] for choice in estimator.addresses.choices]
        is_identity = [family.has_full_support for family in families]
        far = np.where(is_identity, np.exp(PROBE_LOG_MAGNITUDE), PROBE_LOG_MAGNITUDE)[:, None]

        def compute_log_densities(points: FloatArray) -> FloatArray:
            states = estimator.evaluate_chains(points)
            return states.log_likelihoods + states.log_densities.sum(axis=0)

        for coordinates in _list_probe_coordinates(compute_log_densities, base, far):
            probe = estimator.run_output_pass(coordinates, np.zeros(1), has_yields=True)
            if probe.log_evidence > MIN_PROBE_LOG_DENSITY and probe.execution_record.sampled_sites <= sites:
                yield probe


def _run_deferred_probes(runner: PassRunner, output_pass: ParticleFilter) -> Iterator[ParticleFilter]:
    """Yield the probes of `_run_probes` for an `output_pass` whose Gaussians are deferred."""
    assert isinstance(output_pass, DeferredOutputPass)
    density, base = (
        output_pass.density,
        output_pass.solution.points[:, [output_pass.particles.log_weights.argmax()]],
    )
    # A parameter's value is affine in its coordinate, or grows as the exponential of `log_slopes` times that.
    increments = np.diff(density.compute_values(np.tile([0.0, 1.0, 2.0], (len(base), 1))))
    with np.errstate(all="ignore"):
        log_slopes = np.abs(np.log(increments[:, 1:] / increments[:, :1]))
        far = np.where(
            log_slopes > MAX_AFFINE_LOG_SLOPE, PROBE_LOG_MAGNITUDE / log_slopes, np.exp(PROBE_LOG_MAGNITUDE)
        )
    with suppress(Error):
        for point in _list_probe_coordinates(density.compute_log_densities, base, far):
            if density.compute_log_densities(point)[0] > MIN_PROBE_LOG_DENSITY:
                yield runner.run_pass(
                    density.create_output_pass(point, np.zeros(1), runner.make_pass_options(1))
                )


def _list_probe_coordinates(
    compute_log_densities: Callable[[FloatArray], FloatArray], base: FloatArray, far: FloatArray
) -> list[FloatArray]:
    """Return copies of `base`, of shape (parameters, 1), with each parameter in a polynomial tail if any.

    `far` has each one's coordinate in its upper tail. A parameter with two such tails has its upper one in
    the first copy, and its lower one in the second.
    """
    is_moved = np.eye(len(base), dtype=bool)
    log_densities = compute_log_densities(
        np.hstack([np.where(is_moved, sign * far, base) for sign in (1, -1)])
    )
    has_upper_tail, has_lower_tail = (log_densities > MIN_PROBE_LOG_DENSITY).reshape(2, -1, 1)
    if not (has_upper_tail | has_lower_tail).any():
        return []
    coordinates = [np.where(has_upper_tail, far, np.where(has_lower_tail, -far, base))]
    if (has_upper_tail & has_lower_tail).any():
        coordinates.append(np.where(has_lower_tail, -far, coordinates[0]))
    return coordinates


def _pair_overflows(
    tree: SummaryTree, probed: SummaryTree, other: SummaryTree
) -> Iterator[tuple[_Number, _Number, _Number]]:
    """Yield the summaries, in three trees of one output, of each number that has no sd in `probed`."""
    match tree, probed, other:
        case list(), list(), list():
            for items in zip(tree, probed, other, strict=False):
                yield from _pair_overflows(*items)
        case {"mean": float() | None, "sd": float() | None}, {"mean": float() | None, "sd": sd}, dict():
            assert isinstance(tree, dict) and isinstance(probed, dict)
            if sd is None:
                yield tree, probed, other
        case dict(), dict(), dict():
            for key in tree.keys() & probed.keys() & other.keys():
                yield from _pair_overflows(tree[key], probed[key], other[key])
