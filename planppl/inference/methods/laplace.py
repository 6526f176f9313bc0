"""The method `laplace`: the posterior mode, and an importance sample from an approximation around it."""

from dataclasses import replace

import numpy as np

from planppl.diagnostics import Diagnostic, Error, make_error
from planppl.inference.budget.estimates import EstimateSequence
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.density.errors import UnsupportedDensityError
from planppl.inference.methods.adaptive.controller import Controller, run_adaptive_inference
from planppl.inference.methods.adaptive.mode_importance import ModeSampler, search_modes
from planppl.inference.methods.adaptive.parameter_posterior import DensityPosterior, build_density_posterior
from planppl.inference.proposals.modes import ModeSearch
from planppl.inference.proposals.quasi_newton import SearchBatch
from planppl.inference.reporting.trees import SummaryTree
from planppl.inference.result import InferenceResult
from planppl.ir.prng import FloatArray

MAX_DIMENSIONS = 300  # which bounds the cubic cost of a search
# Predicted gain at which the search for the reported mode ends, in nats: about 1e-6 standard deviations.
MODE_TOLERANCE = 1e-12
# Nats by which the density of the values may exceed that at the mode of their coordinates, beyond which it is
# unbounded. A bounded one rises by about a nat for each parameter that moves to its boundary.
MAX_BASE_RISE = 30.0
MAX_RISE_PER_DIMENSION = 2.0

NO_MODE_MESSAGE = (
    "the posterior density is unbounded, so it has no mode. If that is because a scale can shrink to 0 "
    "around the variables that it spreads, mark those `symbolic`"
)


def run_laplace(runner: PassRunner) -> InferenceResult:
    """Return an importance sample around the modes of the static parameters, with the detail `mode`."""
    try:
        posterior = build_density_posterior(runner)
    except UnsupportedDensityError as error:
        runner.run_pilot()  # which reports any error of the program
        raise _make_method_error(str(error)) from None
    density = posterior.density
    if density.has_latent_states:
        raise _make_method_error("a time-varying variable has to be sampled")
    if density.dimension_count > MAX_DIMENSIONS:
        raise _make_method_error(
            f"there are {density.dimension_count:,}, above the limit of {MAX_DIMENSIONS}"
        )
    search = search_modes(posterior, MAX_DIMENSIONS)
    if density.dimension_count and not search:
        raise _make_method_error("nearly all of their prior has zero likelihood")

    if search and not density.has_yields:
        controller = Controller(runner)
        controller.run_strategies([_iterate_estimates(posterior, search)])
        result = controller.build_result()
    else:  # a yield needs the posterior given each prefix of the rows
        options = replace(runner.options, method=None, particles=None)
        result = run_adaptive_inference(PassRunner(runner.problem, runner.inputs, options))

    mode, warnings = None, list(result.warnings)
    if not search:
        mode = _replace_by_means(result.result)
    elif (point := _find_mode(posterior, search)) is not None:
        mode = _replace_by_means(posterior.run_weighted_pass(point, np.zeros(1)).result)
    else:
        warnings.append(Diagnostic("no-mode", NO_MODE_MESSAGE, severity="warning"))
    return replace(result, details={**result.details, "mode": mode}, warnings=warnings)


def _make_method_error(reason: str) -> Error:
    message = f"`laplace` optimizes continuous static parameters, but {reason}: omit `method`"
    return make_error("wrong-method", message)


def _iterate_estimates(posterior: DensityPosterior, search: ModeSearch) -> EstimateSequence:
    """Yield importance samples however poor the fit is: only one if the option `particles` sets its size."""
    sampler = ModeSampler(posterior, search)
    if particle_count := posterior.runner.options.particles:
        yield next(sampler.iterate_estimates(particle_count))._replace(max_growth=0.0)
    else:
        yield from sampler.iterate_estimates(sampler.choose_sample_count())


def _find_mode(posterior: DensityPosterior, search: ModeSearch) -> FloatArray | None:
    """Return, as a column, the point that maximizes the density of the parameters' own values.

    That density has no Jacobian. Return None if it is unbounded.
    """
    posterior.density.includes_jacobian = False
    starts = search.searches.points
    levels = posterior.compute_log_densities(starts)
    scales = np.linalg.norm(search.searches.bases[0], axis=1)
    searches = SearchBatch(posterior, starts, levels, scales, MODE_TOLERANCE)
    searches.converge()
    max_rise = MAX_BASE_RISE + MAX_RISE_PER_DIMENSION * len(starts)
    return searches.points[:, :1] if searches.levels[0] <= levels.max() + max_rise else None


def _replace_by_means(tree: SummaryTree) -> SummaryTree:
    """Return `tree` with the mean of each number in place of its statistics."""
    match tree:
        case list(items):
            return [*map(_replace_by_means, items)]
        case {"mean": float() | None as mean, "sd": float() | None}:
            return mean
        case dict(fields):
            return {key: _replace_by_means(item) for key, item in fields.items()}
        case _:
            return tree
