"""Builds the warnings of a default run that has missed its target error, with advice that suits the cause."""

from collections.abc import Iterable

from planppl.diagnostics import Diagnostic
from planppl.inference.budget.estimates import Estimate
from planppl.inference.budget.monte_carlo_error import WARNING_ERROR_SD
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.execution.degeneracy import make_alarm_warning
from planppl.inference.smc.particle_filter import ParticleFilter

MAX_LISTED_NAMES = 4
# Error that a recommended particle count aims at, in posterior standard deviations.
RECOMMENDED_ERROR_SD = 0.05


def format_error(output_pass: ParticleFilter, error_sd: float) -> str:
    """Return `error_sd` as a phrase. It is only a lower bound if `output_pass` has degenerate rows."""
    digit_count = 3 if float(f"{error_sd:.2g}") == WARNING_ERROR_SD else 2  # not to print the threshold
    return f"{'at least' if output_pass.alarms else 'about'} {float(f'{error_sd:.{digit_count}g}'):g}"


def build_error_warnings(runner: PassRunner, estimate: Estimate, error_sd: float) -> list[Diagnostic]:
    """Return `unsteady` for `estimate`, and the warnings that locate its degenerate rows and variables."""
    output_pass = estimate.output_pass
    advice = _choose_advice(runner, estimate, error_sd)
    sampled_names = _format_names(runner, output_pass.execution_record.sampled_sites)
    source = f" from sampling {sampled_names}" if sampled_names else ""
    message = (
        f"the Monte Carlo error{source} is {format_error(output_pass, error_sd)} posterior standard "
        f"deviations, above the threshold of {WARNING_ERROR_SD}: {advice}"
    )
    warnings = [Diagnostic("unsteady", message, severity="warning")]
    warnings += output_pass.list_collapsed_warnings(advice)
    if output_pass.alarms:
        warnings.append(make_alarm_warning(output_pass.alarms, advice))
    return warnings


def _choose_advice(runner: PassRunner, estimate: Estimate, error_sd: float) -> str:
    output_pass, problem = estimate.output_pass, runner.problem
    sampled_sites = output_pass.execution_record.sampled_sites
    annotated_states = {
        site
        for site in sampled_sites & output_pass.step_cache.provenance.time_varying_sites
        if problem.settings.plan.get(site) == "sample" and site not in problem.automatic_sites
    }
    if annotated_states:
        names = _format_names(runner, annotated_states)
        return f"remove the annotation `sample` from {names}, so that the run may integrate it out"
    if output_pass.alarms:
        return (
            "the model finds some observations nearly impossible, so check the data for outliers and jumps, "
            "and allow for them with wider or heavier-tailed noise"
        )
    if estimate.method == "pf" and not output_pass.list_collapsed_warnings(""):
        particle_count = output_pass.particle_count * (error_sd / RECOMMENDED_ERROR_SD) ** 2
        return f"set `particles` to about {float(f'{particle_count:.1g}'):,.0f}, if the memory allows"
    return (
        "narrow the priors that the data determine poorly, `assume` an order for interchangeable parameters, "
        "or use the method `pmmh` with a large `samples`"
    )


def _format_names(runner: PassRunner, sites: Iterable[int]) -> str:
    """Return the first few distinct variable names of `sites`, as a phrase."""
    names = [f"`{name}`" for name in dict.fromkeys(map(runner.problem.variables.get_name, sorted(sites)))]
    if len(names) > MAX_LISTED_NAMES:
        names[MAX_LISTED_NAMES - 1 :] = [f"{len(names) - MAX_LISTED_NAMES + 1} other variables"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
