"""The method `hmc`: Hamiltonian Monte Carlo on the continuous variables that the run draws."""

from dataclasses import replace

from planppl.diagnostics import Diagnostic, make_error
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.density.errors import UnsupportedDensityError
from planppl.inference.density.log_density import LogDensity
from planppl.inference.execution import memory
from planppl.inference.mcmc.convergence import list_unmixed_warnings
from planppl.inference.methods.adaptive.hmc_strategy import HmcSampler
from planppl.inference.methods.adaptive.mode_importance import search_modes
from planppl.inference.methods.adaptive.parameter_posterior import create_density_posterior
from planppl.inference.methods.metropolis_hastings import complete_by_adaptive_run
from planppl.inference.options import DEFAULT_SAMPLE_COUNT
from planppl.inference.result import InferenceResult

# Bytes per coordinate of a stored draw, including its copies, for the memory check.
BYTES_PER_COORDINATE = 48


def run_hmc(runner: PassRunner) -> InferenceResult:
    """Run chains until they have at least `runner.options.samples` draws."""
    sample_count = runner.options.samples or runner.options.particles or DEFAULT_SAMPLE_COUNT
    runner.extend_budget()  # since no other strategy can follow
    try:
        if not (posterior := create_density_posterior(runner)):
            LogDensity(runner.problem, runner.inputs, runner.options)  # raises the reason, if there is one
            raise UnsupportedDensityError("no weight depends on a sampled continuous variable")
        density = posterior.density
        memory.require_available_memory(
            sample_count, BYTES_PER_COORDINATE * density.dimension_count, "samples"
        )
        sampler = HmcSampler(posterior, search_modes(posterior))
    except UnsupportedDensityError as error:
        if exact_pass := runner.try_exact_pass():
            message = "inference is exact under this plan, so `hmc` had no variable to propose"
            return runner.build_result(
                exact_pass, warnings=[Diagnostic("ignored-option", message, severity="warning")]
            )
        runner.run_pilot()  # raises any error of the program
        message = (
            f"`hmc` needs a differentiable density, and there is none since {error}: use the default run"
        )
        raise make_error("wrong-method", message) from None

    sampler.extend_samples(sample_count)
    diagnostics = sampler.build_diagnostics()
    output_pass = runner.rerun_with_quantiles(sampler.run_output_pass())
    unmixed_warnings = list_unmixed_warnings(diagnostics, "`samples`")
    warnings = [*unmixed_warnings, *sampler.list_warnings()]
    result = replace(
        runner.build_result(output_pass, warnings=warnings, details={"chains": diagnostics}),
        log_evidence=output_pass.log_evidence if sampler.has_evidence and not unmixed_warnings else None,
        ess=diagnostics["ess"],
        effective_draws=sampler.estimate_error() ** -2,
    )
    return complete_by_adaptive_run(runner, result) if density.has_yields else result
