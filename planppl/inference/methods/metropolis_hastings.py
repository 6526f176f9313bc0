"""The methods `mh`, which proposes every draw, and `pmmh`, which proposes only the static parameters.

`pmmh` is particle marginal Metropolis-Hastings, a pseudo-marginal method: a particle filter for each chain
estimates the likelihood (Andrieu, Doucet and Holenstein, 2010).
"""

import math
from dataclasses import replace

import numpy as np

from planppl.diagnostics import Diagnostic, make_error
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.budget.pilot_run import PilotRun
from planppl.inference.execution import memory
from planppl.inference.mcmc.bridge_sampling import refine_log_evidence
from planppl.inference.mcmc.convergence import ChainDiagnostics, compute_r_hat_and_ess, list_unmixed_warnings
from planppl.inference.mcmc.ensemble import ChainEnsemble
from planppl.inference.mcmc.mode_search import anneal_with_mode_search
from planppl.inference.methods.adaptive.controller import run_adaptive_inference
from planppl.inference.options import DEFAULT_SAMPLE_COUNT
from planppl.inference.replay.addresses import ChainStates
from planppl.inference.replay.likelihood import LikelihoodEstimator, recheck_stochastic_likelihood
from planppl.inference.result import InferenceResult
from planppl.inference.smc.particle_filter import ParticleFilter

# A `STOCHASTIC_` constant applies if the likelihood is stochastic, so that each chain costs a whole filter.
# The counts trade accuracy against run time.
WARMUP_CHAINS = 1024
STOCHASTIC_WARMUP_CHAINS = 64
ADAPTATION_ROUNDS = 2  # after tempering, each of which refits the proposals
STOCHASTIC_ADAPTATION_ROUNDS = 4  # more, since fewer chains contribute to each fit
STOCHASTIC_SAMPLE_COUNT = 2400
LOW_COST_SAMPLE_COUNT = 20_000  # for `pmmh` with an exact likelihood that costs under `LOW_COST_FILTER_WORK`
LOW_COST_FILTER_WORK = 100_000  # work units per particle
BRIDGE_SAMPLES = 4000  # proposal samples for the evidence
STOCHASTIC_BRIDGE_SAMPLES = 400
THINNED_CHAIN_LENGTH = 50  # samples per chain; few, since many short chains vectorize better
STOCHASTIC_CHAIN_LENGTH = 200  # more, since these chains are not thinned
MIN_CHAINS = 4  # for R-hat to compare
MIN_CHAIN_LENGTH = 8  # samples, for each half of a split chain to have autocorrelations

# Divisors of the remaining work, which leave most of it for sampling.
TEMPERING_WORK_DIVISOR = 3
ADAPTATION_WORK_DIVISOR = 12  # for each round
THINNING_WORK_DIVISOR = 8  # for measuring how many sweeps decorrelate a chain
# Floor on the cost of a sweep of fewer chains, as a fraction of the full ensemble's, for its fixed costs.
MIN_SWEEP_WORK_FRACTION = 0.25

# The particle count of each chain's filter grows until the log-likelihood estimate is precise enough.
INITIAL_PARTICLES_PER_CHAIN = 32
MAX_PARTICLES_PER_CHAIN = 10_000
TARGET_LOG_LIKELIHOOD_VARIANCE = 1.0  # in squared nats, near the optimum for a pseudo-marginal chain
PARTICLE_SAFETY_FACTOR = 1.3  # on the count that the variance calls for, since its estimate is noisy
MIN_PARTICLE_GROWTH_FACTOR = 1.5  # below which a round is not worth its work
MAX_PARTICLE_GROWTH_FACTOR = 8.0  # per round, since a large variance is not inverse to the count

# Particles in the output pass of a stochastic likelihood, which bounds its memory.
MAX_OUTPUT_PASS_PARTICLES = 300_000
# Bytes per address of a stored sample, including its copies, for the memory check.
BYTES_PER_SAMPLED_ADDRESS = 64
# Evenly spaced addresses whose R-hat and ESS are computed, which bounds the cost of the diagnostics.
MAX_DIAGNOSED_ADDRESSES = 64


def run_mcmc(runner: PassRunner) -> InferenceResult:
    """Run `mh` or `pmmh`, according to `runner.options.method`."""
    options = runner.options
    if exact_pass := runner.try_exact_pass():
        message = f"inference is exact under this plan, so `{options.method}` had no variable to propose"
        warning = Diagnostic("ignored-option", message, severity="warning")
        return runner.build_result(exact_pass, warnings=[warning])

    is_pmmh = options.method == "pmmh"
    pilot = _run_pmmh_pilot(runner) if is_pmmh else runner.run_pilot()
    sample_count = options.samples or _choose_sample_count(pilot, is_pmmh, options.particles)
    runner.work_limit *= max(sample_count / DEFAULT_SAMPLE_COUNT, 1.0) ** 0.5
    is_stochastic = is_pmmh and pilot.has_stochastic_likelihood
    estimator = LikelihoodEstimator(
        runner,
        pilot.make_guide(includes_all_sites=not is_pmmh),
        has_stochastic_likelihood=is_stochastic,
        reads_tape=pilot.reads_tape,
    )
    ensemble = _warm_up_chains(estimator, sample_count)
    is_bridged = refine_log_evidence(ensemble, STOCHASTIC_BRIDGE_SAMPLES if is_stochastic else BRIDGE_SAMPLES)
    bytes_per_sample = BYTES_PER_SAMPLED_ADDRESS * (len(estimator.addresses) + 1)
    memory.require_available_memory(sample_count, bytes_per_sample, "samples")
    samples, diagnostics = _sample_chains(ensemble, sample_count)
    particle_count = estimator.particles_per_chain if is_pmmh else samples.chain_count
    output_pass = runner.rerun_with_quantiles(_run_output_pass(estimator, pilot, samples))

    warnings = list_unmixed_warnings(
        diagnostics, "`samples` or `particles`" if is_stochastic else "`samples`"
    )
    has_mixed = not warnings
    result = replace(
        runner.build_result(output_pass, pilot, warnings=warnings, details={"chains": diagnostics}),
        log_evidence=ensemble.log_normalizer if has_mixed and (is_bridged or not is_stochastic) else None,
        ess=diagnostics["ess"],
        effective_draws=diagnostics["ess"],
        particle_count=particle_count,
    )
    if pilot.has_yields or (has_mixed and result.log_evidence is None):
        return complete_by_adaptive_run(runner, result)
    return result


def complete_by_adaptive_run(runner: PassRunner, result: InferenceResult) -> InferenceResult:
    """Return `result` with the yields of an adaptive run, and with its evidence if `result` has none.

    Chains are conditioned on all the rows, and a yield must be conditioned only on the earlier ones.
    """
    options = replace(runner.options, method=None, particles=None, samples=None)
    adaptive = run_adaptive_inference(PassRunner(runner.problem, runner.inputs, options))
    takes_evidence = result.log_evidence is None and not adaptive.warnings
    return replace(
        result,
        external_yields=adaptive.yields,
        effective_draws=min(
            result.effective_draws, adaptive.effective_draws if adaptive.yields else math.inf
        ),
        log_evidence=adaptive.log_evidence if takes_evidence else result.log_evidence,
        warnings=[*result.warnings, *(adaptive.warnings if adaptive.yields else ())],
        elapsed_seconds=result.elapsed_seconds + adaptive.elapsed_seconds,
        compile_seconds=result.compile_seconds + adaptive.compile_seconds,
    )


def _run_pmmh_pilot(runner: PassRunner) -> PilotRun:
    """Return a pilot run with static parameters, marking unannotated ones `sample` if none is sampled."""
    pilot = runner.run_pilot()
    if not pilot.static_sites and pilot.unannotated_static_sites:
        runner.mark_sites_sampled(pilot.unannotated_static_sites)
        pilot = runner.run_pilot()
    if not pilot.static_sites:
        message = (
            "`pmmh` proposes the static parameters, the sampled variables that are created before the first "
            "conditioning loop, and this model has none: mark one `sample`, or use `pf`"
        )
        raise make_error("wrong-method", message)
    recheck_stochastic_likelihood(runner, pilot)
    return pilot


def _choose_sample_count(pilot: PilotRun, is_pmmh: bool, particles: int | None) -> int:
    """Return the default of the option `samples`, given the option `particles`."""
    if not is_pmmh:
        return particles or DEFAULT_SAMPLE_COUNT
    if pilot.has_stochastic_likelihood:
        sample_count = STOCHASTIC_SAMPLE_COUNT
    elif pilot.work_per_particle < LOW_COST_FILTER_WORK:
        sample_count = LOW_COST_SAMPLE_COUNT
    else:
        sample_count = DEFAULT_SAMPLE_COUNT
    return max(sample_count, particles or 0)


def _warm_up_chains(estimator: LikelihoodEstimator, sample_count: int) -> ChainEnsemble:
    """Return chains at the posterior, with proposals that are adapted to it."""
    runner = estimator.runner
    if estimator.has_stochastic_likelihood:
        estimator.particles_per_chain = runner.options.particles or INITIAL_PARTICLES_PER_CHAIN
        ensemble = ChainEnsemble(estimator, STOCHASTIC_WARMUP_CHAINS)
        ensemble.anneal_to_posterior(runner.remaining_work / TEMPERING_WORK_DIVISOR)
        if not runner.options.particles:
            _tune_particles_per_chain(ensemble, sample_count)
        round_count = STOCHASTIC_ADAPTATION_ROUNDS
    else:
        ensemble = anneal_with_mode_search(estimator, WARMUP_CHAINS, 1 / TEMPERING_WORK_DIVISOR)
        round_count = ADAPTATION_ROUNDS
    earlier_states: list[ChainStates] = []
    for _ in range(round_count):
        ensemble.adapt_kernels(earlier_states)
        earlier_states.append(ensemble.states)
        ensemble.run_until_mixed(runner.remaining_work / ADAPTATION_WORK_DIVISOR)
    ensemble.adapt_kernels(earlier_states)
    return ensemble


def _tune_particles_per_chain(ensemble: ChainEnsemble, sample_count: int) -> None:
    """Enlarge the chains' filters until the variance is on target, or `sample_count` would cost too much."""
    estimator, chain_count = ensemble.estimator, ensemble.states.chain_count
    while estimator.particles_per_chain < MAX_PARTICLES_PER_CHAIN:
        variance = estimator.estimate_noise_variance(ensemble.states.coordinates)
        # One evaluation per sample may cost four budgets in all. The latest evaluated each chain twice.
        affordable_growth = (
            4 * ensemble.runner.work_limit * chain_count * 2 / (sample_count * estimator.last_evaluation_work)
        )
        if variance < TARGET_LOG_LIKELIHOOD_VARIANCE or affordable_growth < MIN_PARTICLE_GROWTH_FACTOR:
            break
        required_growth = PARTICLE_SAFETY_FACTOR * variance / TARGET_LOG_LIKELIHOOD_VARIANCE
        growth = min(required_growth, MAX_PARTICLE_GROWTH_FACTOR, affordable_growth)
        estimator.particles_per_chain = int(
            min(estimator.particles_per_chain * growth, MAX_PARTICLES_PER_CHAIN)
        )
        states = estimator.evaluate_chains(ensemble.states.coordinates)
        if len(surviving_indices := np.flatnonzero(states.log_likelihoods > -math.inf)):
            ensemble.states = states.select_chains(np.resize(surviving_indices, chain_count))
        ensemble.step_size = 1.0


def _sample_chains(ensemble: ChainEnsemble, sample_count: int) -> tuple[ChainStates, ChainDiagnostics]:
    """Return `sample_count` samples under fixed proposals, ordered by chain, and their diagnostics.

    Chains with an exact likelihood are thinned to their decorrelation time, as far as the budget allows.
    """
    runner, warmup_chain_count = ensemble.runner, ensemble.states.chain_count
    initial_work = runner.used_work
    mixing_sweeps = ensemble.run_until_mixed(runner.remaining_work / THINNING_WORK_DIVISOR, adapts=False)
    is_thinned = ensemble.estimator.particles_per_chain == 1
    target_length = THINNED_CHAIN_LENGTH if is_thinned else STOCHASTIC_CHAIN_LENGTH
    chain_count = min(max(sample_count // target_length, MIN_CHAINS), warmup_chain_count)
    chain_length = max(math.ceil(sample_count / chain_count), MIN_CHAIN_LENGTH)
    sweeps_per_sample = 1
    if is_thinned:
        work_fraction = max(chain_count / warmup_chain_count, MIN_SWEEP_WORK_FRACTION)
        sweep_work = (runner.used_work - initial_work) / mixing_sweeps * work_fraction
        sweeps_per_sample = int(min(max(runner.remaining_work / chain_length / sweep_work, 1), mixing_sweeps))

    ensemble.states = ensemble.states.select_evenly(chain_count)
    ensemble.accepted_count = ensemble.proposed_count = 0
    iterations = []
    for _ in range(chain_length):
        for _ in range(sweeps_per_sample):
            ensemble.run_sweep(adapts=False)
        iterations.append(ensemble.states)
    samples = ChainStates.concatenate_chains(iterations)

    diagnosed_rows = samples.coordinates[:: 1 + len(samples.coordinates) // MAX_DIAGNOSED_ADDRESSES]
    statistics = [compute_r_hat_and_ess(row.reshape(chain_length, chain_count)) for row in diagnosed_rows]
    lowest_ess = min((ess for _, ess in statistics), default=float(sample_count))
    diagnostics = ChainDiagnostics(
        count=chain_count,
        samples=sample_count,
        acceptance=ensemble.accepted_count / max(ensemble.proposed_count, 1),
        ess=min(lowest_ess * sample_count / samples.chain_count, float(sample_count)),
        r_hat=max((r_hat for r_hat, _ in statistics), default=1.0),
    )
    last_indices = np.arange(samples.chain_count)[-sample_count:]
    indices_by_chain = last_indices[np.argsort(last_indices % chain_count, kind="stable")]
    return samples.select_chains(indices_by_chain), diagnostics


def _run_output_pass(estimator: LikelihoodEstimator, pilot: PilotRun, samples: ChainStates) -> ParticleFilter:
    """Run and return a replay that outputs the result, in which all `samples` end with equal weights."""
    sample_count = samples.chain_count
    if not estimator.has_stochastic_likelihood:
        capacity = max(pilot.limit_particle_count(sample_count, resamples=False), DEFAULT_SAMPLE_COUNT)
        samples = samples.select_chains(slice(None, None, math.ceil(sample_count / capacity)))
        # The replay multiplies each weight by the joint density, so start from its inverse.
        log_weights = -samples.log_likelihoods - samples.log_densities.sum(axis=0)
        return estimator.run_output_pass(samples.coordinates, log_weights, has_yields=False)
    estimator.particles_per_chain = max(estimator.particles_per_chain, 2 * INITIAL_PARTICLES_PER_CHAIN)
    # A rejection repeats a sample. Each run of repetitions gets one filter, weighted by its length.
    run_starts = np.flatnonzero(np.diff(samples.log_likelihoods, prepend=math.inf))
    max_filter_count = max(MAX_OUTPUT_PASS_PARTICLES // estimator.particles_per_chain, WARMUP_CHAINS)
    if len(run_starts) > max_filter_count:
        run_starts = np.arange(max_filter_count) * sample_count // max_filter_count
    run_lengths = np.diff(run_starts, append=sample_count)
    return estimator.run_output_pass(
        samples.coordinates[:, run_starts], np.log(run_lengths), has_yields=False, keeps_initial_weights=True
    )
