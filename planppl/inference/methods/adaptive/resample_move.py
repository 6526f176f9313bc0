"""The strategy `resample-move`: tempered SMC over static parameters whose likelihood is exact."""

import itertools
import math
from collections.abc import Iterator

from planppl.diagnostics import InferenceError
from planppl.inference.budget.estimates import Estimate, EstimateSequence
from planppl.inference.budget.monte_carlo_error import (
    ASSUMED_ERROR_SD,
    WARNING_ERROR_SD,
    estimate_monte_carlo_error,
)
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.budget.pilot_run import PilotRun
from planppl.inference.execution import cost_model
from planppl.inference.mcmc.bridge_sampling import refine_log_evidence
from planppl.inference.mcmc.ensemble import ChainEnsemble, TemperingStage
from planppl.inference.mcmc.mode_search import (
    anneal_with_mode_search,
    can_afford_sweep,
)
from planppl.inference.methods.adaptive.multiple_importance import MultipleImportanceSample
from planppl.inference.proposals.ess_monitor import EssMonitor
from planppl.inference.replay.likelihood import LikelihoodEstimator
from planppl.inference.smc.particle_filter import ParticleFilter

# The ensemble size.
MIN_CHAINS = 64  # whatever the budget, so that each half can be fitted
DEFAULT_CHAINS = 1024  # which give an error of about 0.03 posterior standard deviations
MAX_CHAINS = 4096  # which give half of that error
MIN_PASS_WORK = (
    6e7  # work per replay up to which the ensemble grows, since a smaller replay is mostly overhead
)
ESTIMATED_MOVE_COUNT = 40  # replays of a typical run, which the budget must cover

# Fractions of the remaining work. Each leaves the rest for the later phases.
TEMPERING_WORK_FRACTION = 0.6  # for each annealing
MIXING_WORK_FRACTION = 0.7  # for each round of mixing at the posterior
# Fraction of the work up to which an optional improvement is cheap enough to make.
OPTIONAL_WORK_FRACTION = 0.12

# Replays after which the proposals are fitted again, since the chains may have moved away from the fit.
MAX_PASSES_PER_ADAPTATION = 100
# Mixing error at which the moves stop, in posterior variances. It is half of `WARNING_ERROR_SD`, squared.
MAX_MIXING_SQUARED_ERROR = 0.05**2
# Proposal samples for bridge sampling, so that a small ensemble still reaches `MIN_OVERLAP_SAMPLES`.
MIN_BRIDGE_SAMPLES = 256
# Samples of each stage that an output pass keeps whatever its memory, so that a quarter of it has several.
MIN_OUTPUT_SAMPLES_PER_STAGE = 16
# Effective samples for each yield, which give an error of 0.07 posterior standard deviations.
TARGET_YIELD_ESS = 200
# Rounds that add samples for yields below that ESS. Each costs an output pass.
MAX_REFINEMENT_ROUNDS = 6


def iterate_resample_move_estimates(estimator: LikelihoodEstimator, pilot: PilotRun) -> EstimateSequence:
    """Anneal an ensemble to the posterior, and yield an output pass after each period of further moves."""
    runner = estimator.runner
    chain_count = _choose_chain_count(runner, pilot)
    try:
        ensemble = anneal_with_mode_search(estimator, chain_count, TEMPERING_WORK_FRACTION)
    except InferenceError:  # no chain can start
        return
    is_annealing_poor = ensemble.mixing_squared_error > WARNING_ERROR_SD**2
    stage_count = len(ensemble.stages) - 1  # after the prior
    description = (
        f"{chain_count:,} values of the static parameters were resampled and moved, "
        f"in {stage_count} tempering {'stages' if stage_count > 1 else 'stage'}"
    )
    work_allowance = MIXING_WORK_FRACTION * runner.remaining_work
    while True:
        initial_work = runner.used_work
        del ensemble.stages[stage_count + 1 :]
        _mix_at_posterior(ensemble, work_allowance)
        ensemble.stages += _generate_posterior_stages(ensemble)
        is_bridged = refine_log_evidence(ensemble, max(chain_count, MIN_BRIDGE_SAMPLES))
        ensemble.adapt_kernels()

        # A yield is conditioned on fewer rows, so it needs the wider samples of the tempered stages too.
        stages = ensemble.stages[0 if pilot.has_yields else stage_count :]
        sample = MultipleImportanceSample(ensemble, stages)
        monitoring_work = cost_model.PAUSE_COST * pilot.checkpoint_count
        if pilot.has_yields and monitoring_work < OPTIONAL_WORK_FRACTION * runner.work_limit:
            output_pass, error_sd = _run_monitored_output(sample, pilot)
        else:
            output_pass, error_sd = _run_split_sample_output(sample, pilot)
        error_sd = max(error_sd, output_pass.ess**-0.5, ensemble.mixing_squared_error**0.5)
        if is_annealing_poor and not is_bridged:  # the evidence then comes from that annealing
            error_sd = max(error_sd, ASSUMED_ERROR_SD)
        work = runner.used_work - initial_work
        max_growth = math.inf if ensemble.mixing_squared_error > MAX_MIXING_SQUARED_ERROR else 0.0
        growth = yield Estimate("resample-move", description, output_pass, error_sd, work, max_growth)
        work_allowance = MIXING_WORK_FRACTION * growth * work


def _choose_chain_count(runner: PassRunner, pilot: PilotRun) -> int:
    work_per_chain = pilot.work_per_particle + cost_model.COORDINATE_COST * pilot.draw_count
    target_count = max(max(MIN_PASS_WORK, pilot.fixed_work) / work_per_chain, DEFAULT_CHAINS)
    affordable_count = runner.remaining_work / (ESTIMATED_MOVE_COUNT * work_per_chain)
    return int(min(max(min(target_count, affordable_count), MIN_CHAINS), MAX_CHAINS))


def _mix_at_posterior(ensemble: ChainEnsemble, work_allowance: float) -> None:
    """Move the chains until their mixing error is small, or `work_allowance` is used up."""
    runner, evaluation_work = ensemble.runner, ensemble.estimator.last_evaluation_work
    work_limit = runner.used_work + work_allowance
    while ensemble.mixing_squared_error > MAX_MIXING_SQUARED_ERROR and runner.used_work < work_limit:
        ensemble.adapt_kernels()
        ensemble.run_until_mixed(
            min(work_limit - runner.used_work, MAX_PASSES_PER_ADAPTATION * evaluation_work)
        )
    ensemble.update_last_stage()


def _generate_posterior_stages(ensemble: ChainEnsemble) -> Iterator[TemperingStage]:
    """Yield further decorrelated posterior states of the chains, while samples are too few or are cheap."""
    runner, chain_count = ensemble.runner, ensemble.states.chain_count
    for generation_count in range(1, MAX_CHAINS // chain_count):
        has_few_samples = generation_count * chain_count < DEFAULT_CHAINS
        is_cheap = runner.used_work < OPTIONAL_WORK_FRACTION * cost_model.DEFAULT_WORK_BUDGET
        if (has_few_samples or is_cheap) and can_afford_sweep(ensemble):
            ensemble.adapt_kernels()
            ensemble.run_until_mixed(runner.remaining_work / 3)
            yield ensemble.stages[-1]._replace(states=ensemble.states)


def _choose_output_fraction(sample: MultipleImportanceSample, pilot: PilotRun) -> float:
    """Return the fraction of `sample` that fits in the memory of one pass."""
    capacity = max(pilot.limit_particle_count(sample.size, resamples=False), DEFAULT_CHAINS // 4)
    return min(max(capacity / sample.size, MIN_OUTPUT_SAMPLES_PER_STAGE / sample.chain_count), 1.0)


def _run_split_sample_output(
    sample: MultipleImportanceSample, pilot: PilotRun
) -> tuple[ParticleFilter, float]:
    """Return the output pass, and its error from the difference between two passes of a quarter its size.

    Those use chains with distant indices, which share few ancestors.
    """
    fraction = _choose_output_fraction(sample, pilot)
    first_pass, _ = sample.run_output_pass(0.0, fraction / 4)
    second_pass, _ = sample.run_output_pass(0.5, fraction / 4)
    # The difference has 2 * 4 times the variance of the full pass.
    error_sd = estimate_monte_carlo_error(first_pass, second_pass) / math.sqrt(8.0)
    del first_pass, second_pass  # frees their memory for the full pass
    return sample.run_output_pass(0.0, fraction)[0], error_sd


def _run_monitored_output(sample: MultipleImportanceSample, pilot: PilotRun) -> tuple[ParticleFilter, float]:
    """Return the output pass and the error of its yields, refining `sample` while any has a low ESS."""
    runner = sample.estimator.runner
    for round_index in itertools.count():
        initial_work, fraction = runner.used_work, _choose_output_fraction(sample, pilot)
        monitor = EssMonitor(min(TARGET_YIELD_ESS, sample.chain_count * fraction / 4))
        output_pass, points = sample.run_output_pass(0.0, fraction, monitor)
        can_afford_round = runner.remaining_work > 2 * (runner.used_work - initial_work)
        if round_index >= MAX_REFINEMENT_ROUNDS or not can_afford_round or not len(points):
            break
        if not (proposal := monitor.fit_refinement_proposal(points)):
            break
        sample.add_proposal_samples(proposal, 2 * sample.chain_count)
    return output_pass, monitor.error_sd
