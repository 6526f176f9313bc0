"""Selects the inference method from the options, and runs it."""

from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.execution.inputs import InputTables
from planppl.inference.methods.infinite_moments import mark_infinite_moments
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.result import InferenceResult
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.tracer.primitives.large_gaussians import LargeGaussianState, detect_large_states
lazy from planppl.inference.methods.adaptive import deferred_gaussians
lazy from planppl.inference.methods.adaptive.controller import run_adaptive_inference
lazy from planppl.inference.methods.hamiltonian import run_hmc
lazy from planppl.inference.methods.laplace import run_laplace
lazy from planppl.inference.methods.metropolis_hastings import run_mcmc
lazy from planppl.inference.methods.rejection import run_rejection_sampling

# Gaussians from which one particle's steps take longer to trace than the equations take to record.
MIN_DEFERRED_PARTICLE_STATE_SIZE = 64


def run_inference(
    problem: InferenceProblem, inputs: InputTables, options: InferenceOptions
) -> InferenceResult:
    """Run `problem` on `inputs` by `options.method`, or adaptively if it and `particles` are both None."""
    return mark_infinite_moments(PassRunner(problem, inputs, options), _run_method(problem, inputs, options))


def _run_method(problem: InferenceProblem, inputs: InputTables, options: InferenceOptions) -> InferenceResult:
    match options.method:
        case None if options.particles is None:
            return run_adaptive_inference(PassRunner(problem, inputs, options))
        case "rejection":
            return run_rejection_sampling(PassRunner(problem, inputs, options))
        case "mh" | "pmmh":
            return run_mcmc(PassRunner(problem, inputs, options))
        case "hmc":
            return run_hmc(PassRunner(problem, inputs, options))
        case "laplace":
            return run_laplace(PassRunner(problem, inputs, options))
        case None if options.particles == 1:
            return _run_single_particle(PassRunner(problem, inputs, options))
        case _:
            return _run_filter(problem, inputs, options)


def _run_filter(problem: InferenceProblem, inputs: InputTables, options: InferenceOptions) -> InferenceResult:
    particle_filter = ParticleFilter(problem, inputs, options)
    particle_filter.run()
    return InferenceResult.from_filter(particle_filter)


def _run_single_particle(runner: PassRunner) -> InferenceResult:
    """Return a pass of one particle, which defers the Gaussians of a very large state if it is exact."""
    try:
        with detect_large_states(runner.problem.settings, MIN_DEFERRED_PARTICLE_STATE_SIZE):
            return _run_filter(runner.problem, runner.inputs, runner.options)
    except LargeGaussianState as state:
        may_be_exact, variable_count = state.may_be_exact, state.variable_count
    if may_be_exact and (exact_pass := deferred_gaussians.try_exact_pass(runner, variable_count)):
        return runner.build_result(exact_pass)
    return _run_filter(runner.problem, runner.inputs, runner.options)
