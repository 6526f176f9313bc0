"""Rejection sampling with an empirical supremum (Caffo, Booth and Davison, 2002), in batches of trials.

A *trial* is one execution of the whole program from the prior.
"""

import math
from dataclasses import replace

import numpy as np

from planppl.diagnostics import Diagnostic, InferenceError
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.execution import batch_operations, memory
from planppl.inference.execution.degeneracy import MIN_RELIABLE_ESS
from planppl.inference.options import DEFAULT_SAMPLE_COUNT
from planppl.inference.result import InferenceResult
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.runtime.particle_batch import ParticleBatch

# Trials per batch. The minimum amortizes the fixed cost of a pass, and the maximum bounds its memory.
MIN_BATCH_SIZE = 4096
MAX_BATCH_SIZE = 1 << 19
# Factor by which a batch may exceed the previous one, since an early acceptance rate is noisy.
MAX_BATCH_GROWTH_FACTOR = 16
# Factor on the trials that the acceptance rate calls for, so that one more batch usually suffices.
TRIAL_SAFETY_FACTOR = 1.1
# Trials, or else the inverse fraction of the budget, after which the acceptance rate may abort the run.
MIN_TRIALS_BEFORE_ABORT = 1_000_000
ABORT_WORK_DIVISOR = 10
# The limit on trials is the larger of a total and a number per requested sample.
MAX_TRIALS = 100_000_000
MAX_TRIALS_PER_SAMPLE = 1000


class RejectionSampler:
    """Accepts each trial with the probability of its weight over the largest weight so far.

    The log-weight of an accepted particle is replaced by the highest log supremum that still accepts it, so
    that it can be tested again when the supremum rises.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.accepted_batches: list[ParticleBatch] = []
        self.max_log_weight = -math.inf
        self.log_total_weight = -math.inf  # of all the trials

    @property
    def accepted_count(self) -> int:
        return sum(batch.particle_count for batch in self.accepted_batches)

    def add_batches(self, finished_batches: list[ParticleBatch]) -> None:
        """Test the trials in `finished_batches`, whose weights it overwrites, and retest earlier ones."""
        for batch in finished_batches:
            log_batch_weight = batch_operations.compute_log_total_weight(batch)
            self.log_total_weight = float(np.logaddexp(self.log_total_weight, log_batch_weight))
            log_weights = batch.get_row_views()[0]
            log_weights += batch.shared_log_weight
            self.max_log_weight = max(self.max_log_weight, float(log_weights.max()))
            log_weights += self.rng.standard_exponential(batch.particle_count)
        candidates = [*self.accepted_batches, *finished_batches]
        self.accepted_batches = []
        for batch in candidates:
            if len(indices := np.flatnonzero(batch.get_row_views()[0] >= self.max_log_weight)):
                self.accepted_batches.append(batch_operations.select_particles(batch, indices))

    def check_acceptance_rate(self, target_count: int, trial_count: int, growth_factor: float) -> None:
        """Raise `few-samples` if `growth_factor` times `trial_count` would accept only the heaviest."""
        # The heaviest trial is accepted whatever its weight. That is sound only for the weight 1 of `assume`.
        required_count = min(target_count, MIN_RELIABLE_ESS) if self.max_log_weight else 1
        if 0 < self.accepted_count * growth_factor < required_count:
            message = (
                f"`rejection` accepted only the heaviest {self.accepted_count} of {trial_count:,} trials"
            )
            cause = "the data is too unlikely under the prior for `rejection`: try `pf`"
            raise InferenceError(Diagnostic("few-samples", message, cause=cause))

    def select_samples(self, sample_count: int, trial_count: int) -> list[ParticleBatch]:
        """Return up to `sample_count` random accepted particles, each with the evidence as its weight."""
        is_selected = self.rng.permutation(self.accepted_count) < min(sample_count, self.accepted_count)
        selected_batches, offset = [], 0
        for batch in self.accepted_batches:
            indices = np.flatnonzero(is_selected[offset : offset + batch.particle_count])
            offset += batch.particle_count
            if len(indices):
                selected = batch_operations.select_particles(batch, indices)
                selected.get_row_views()[0][:] = 0.0
                selected.shared_log_weight = self.log_total_weight - math.log(trial_count)
                selected_batches.append(selected)
        return selected_batches


def run_rejection_sampling(runner: PassRunner) -> InferenceResult:
    """Return up to the requested number of independent posterior samples."""
    target_count = runner.options.samples or runner.options.particles or DEFAULT_SAMPLE_COUNT
    memory.require_available_memory(target_count, memory.estimate_particle_bytes(2), "samples")
    runner.work_limit *= max(target_count * MAX_TRIALS_PER_SAMPLE / MAX_TRIALS, 1.0)
    sampler = RejectionSampler(runner.rng)
    output_pass, trial_count = _run_trials(runner, sampler, target_count)
    yield_draws = output_pass.effective_draws if output_pass.has_yields else math.inf
    output_pass.population.recompute_result(sampler.select_samples(target_count, trial_count))
    sample_count, warnings = output_pass.population.size, []
    if sample_count < target_count:
        message = (
            f"`rejection` accepted only {sample_count:,} of {trial_count:,} trials, "
            f"fewer than the {target_count:,} requested samples: try `pf`"
        )
        warnings.append(Diagnostic("few-samples", message, severity="warning"))
    details = {"rejection": {"tries": trial_count, "accepted": sampler.accepted_count}}
    result = runner.build_result(output_pass, warnings=warnings, details=details)
    return replace(result, particle_count=sample_count, effective_draws=min(sample_count, yield_draws))


def _run_trials(
    runner: PassRunner, sampler: RejectionSampler, target_count: int
) -> tuple[ParticleFilter, int]:
    """Feed `sampler` until it has `target_count` samples, or the trials or the budget run out.

    Return the largest pass, which supplies the yields, and the number of trials.
    """
    trial_limit = max(MAX_TRIALS, MAX_TRIALS_PER_SAMPLE * target_count)
    batch_size, trial_count = min(max(target_count, MIN_BATCH_SIZE), MAX_BATCH_SIZE), 0
    largest_pass: ParticleFilter | None = None
    last_failure: Diagnostic | None = None
    while sampler.accepted_count < target_count and trial_count < trial_limit and runner.remaining_work:
        trial_count += batch_size
        initial_work = runner.used_work
        try:
            batch_pass = _run_batch(runner, batch_size)
        except InferenceError as error:
            last_failure = error.diagnostics[0]
            if last_failure.code != "zero-weight":
                raise
        else:
            if largest_pass is None or batch_pass.particle_count > largest_pass.particle_count:
                largest_pass = batch_pass
            largest_pass.execution_record.merge_record(batch_pass.execution_record)
            sampler.add_batches(batch_pass.population.batches)
        shortfall_ratio = target_count / max(sampler.accepted_count, 1) - 1.0
        required_trials = TRIAL_SAFETY_FACTOR * trial_count * shortfall_ratio
        affordable_trials = batch_size * runner.remaining_work / (runner.used_work - initial_work + 1.0)
        if (
            trial_count >= min(MIN_TRIALS_BEFORE_ABORT, trial_limit)
            or runner.used_work > runner.work_limit / ABORT_WORK_DIVISOR
        ):
            growth_factor = min(1.0 + affordable_trials / trial_count, max(trial_limit / trial_count, 1.0))
            sampler.check_acceptance_rate(target_count, trial_count, growth_factor)
        size_limit = min(MAX_BATCH_GROWTH_FACTOR * batch_size, MAX_BATCH_SIZE, trial_limit - trial_count)
        batch_size = int(max(min(required_trials, affordable_trials, size_limit), MIN_BATCH_SIZE))
    if largest_pass is None:
        assert last_failure is not None
        message = f"`rejection` accepted none of {trial_count:,} trials: the last ones got weight zero here"
        cause = "the model rules this out, or it is too unlikely for `rejection`: try `pf`"
        raise InferenceError(last_failure._replace(message=message, cause=cause))
    return largest_pass, trial_count


def _run_batch(runner: PassRunner, batch_size: int) -> ParticleFilter:
    """Run and return a pass of `batch_size` independent trials."""
    options = replace(
        runner.make_pass_options(batch_size, seed=runner.generate_seed()), method="importance"
    ).with_statistics(runner.options)
    return runner.run_pass(ParticleFilter(runner.problem, runner.inputs, options))
