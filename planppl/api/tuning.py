"""Measures the Monte Carlo error that each candidate plan achieves within a time budget."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import NotRequired, TypedDict

import numpy as np

from planppl.api.call_options import CallOptions
from planppl.api.data_source import create_inputs
from planppl.api.loaded_program import LoadedProgram
from planppl.api.preparation import PreparedRun, prepare_run
from planppl.api.results.posterior import Posterior
from planppl.codegen.abi import WORD_BYTES
from planppl.diagnostics import Error, InferenceError, PlanError
from planppl.inference.execution import memory
from planppl.inference.execution.inputs import InputTables
from planppl.inference.options import InferenceOptions
from planppl.inference.result import InferenceResult
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.support.option_validation import is_real_number, make_option_error

# These counts and the pilot's duration trade the time that tuning takes against its reliability.
MAX_CANDIDATE_PLANS = 8  # maximal plans that are measured
REPLICATE_COUNT = 8  # pilot runs per plan, whose standard deviation is the Monte Carlo error
MAX_CALIBRATION_RUNS = 4  # full-size runs of the best plan, to fit its particle count to the budget
INITIAL_PARTICLE_COUNT = 16  # of a pilot run, from which the count grows
TARGET_PILOT_SECONDS = 0.05  # the run time at which the pilot's particle count stops growing

# A pilot run that fails with at most this many particles is retried with more, which may survive.
MAX_RETRIED_PARTICLE_COUNT = 100_000
TARGET_BUDGET_FRACTION = 0.9  # the run time that a particle count aims for; the rest is a safety margin
MIN_BUDGET_FRACTION = 0.75  # the fraction of the time or memory limit from which a count is accepted
MAX_MEMORY_FRACTION = 0.25  # of the available memory, for the particles of one run
# The tape's size is divided among at least this many particles, as a small run overstates the size of each.
MIN_TAPE_PARTICLE_COUNT = 10_000

MIN_RELATIVE_VARIANCE = 1e-24  # relative to the squared mean; below it, a number is constant up to rounding
MIN_VARIANCE_RATIO = 1e-4  # of within-run to between-run variance; it caps a number's error at 100 sd


class TrialSummary(TypedDict):
    """The measurements of one plan. If it failed, `failure` replaces every key but `plan`."""

    plan: dict[str, str]
    particles: NotRequired[int]  # the count that fills the budget
    exact: NotRequired[bool]  # whether no variable was sampled
    seconds: NotRequired[float]  # the run time with `particles`
    error: NotRequired[float]  # the Monte Carlo error of the means, in posterior standard deviations
    log_evidence_error: NotRequired[float]  # the standard deviation of the log evidence between runs
    failure: NotRequired[str]


class TuningResult(TypedDict):
    """The best plan and its particle count, the budget in seconds, and every trial, best first."""

    plan: dict[str, str]
    particles: int
    budget: float
    trials: list[TrialSummary]


class PlanTrial:
    """The measurement of one plan: pilot runs with few particles, extrapolated to the budget."""

    def __init__(
        self, plan: dict[str, str], prepared: PreparedRun, inputs: InputTables, options: InferenceOptions
    ) -> None:
        self.plan = plan
        self.particle_count = 1  # the count that fills the budget
        self.run_seconds = math.nan  # with `particle_count` particles
        self.failure: Error | None = None
        self._prepared = prepared
        self._inputs = inputs
        self._options = options
        self._pilot_particle_count = 1
        self._pilot_mean_error = math.nan  # in posterior standard deviations
        self._pilot_log_evidence_error = math.nan
        self._is_exact = False
        self._max_particle_count = math.inf  # that fits in memory
        self._run_count = 0

    def measure_errors(self, budget_seconds: float) -> None:
        """Run the pilots, and scale the particle count to `budget_seconds`. A failure sets `failure`."""
        try:
            particle_count = self._choose_pilot_particle_count(min(budget_seconds / 2, TARGET_PILOT_SECONDS))
            if self._is_exact:
                self.run_seconds = self._run_filter(1).timing["run_s"]
                self._pilot_mean_error = self._pilot_log_evidence_error = 0.0
                return
            replicates = [
                self._run_filter(particle_count).release_particles() for _ in range(REPLICATE_COUNT)
            ]
        except InferenceError as error:
            self.failure = error
            return
        self._pilot_particle_count = particle_count
        self._pilot_mean_error = _estimate_mean_error(replicates)
        log_evidences = [posterior.log_evidence or 0.0 for posterior in replicates]
        self._pilot_log_evidence_error = float(np.std(log_evidences, ddof=1))
        median_seconds = float(np.median([posterior.timing["run_s"] for posterior in replicates]))
        self._scale_to_budget(particle_count, median_seconds, budget_seconds)

    def calibrate_particle_count(self, budget_seconds: float) -> None:
        """Correct `particle_count` by full-size runs, because time is only roughly proportional to it."""
        if self._is_exact:
            return
        for _ in range(MAX_CALIBRATION_RUNS):
            self.run_seconds = self._run_filter(self.particle_count).timing["run_s"]
            if self.run_seconds > budget_seconds:
                is_final = self.particle_count == 1
            else:
                is_final = (
                    self.run_seconds >= MIN_BUDGET_FRACTION * budget_seconds
                    or self.particle_count >= MIN_BUDGET_FRACTION * self._max_particle_count
                )
            if is_final:
                return
            self._scale_to_budget(self.particle_count, self.run_seconds, budget_seconds)

    def extrapolate_errors(self) -> tuple[float, float]:
        """Return the errors of the means and the log evidence, scaled by 1 / sqrt(`particle_count`)."""
        scale = math.sqrt(self._pilot_particle_count / self.particle_count)
        return self._pilot_mean_error * scale, self._pilot_log_evidence_error * scale

    def build_summary(self) -> TrialSummary:
        """Return this trial's entry in the JSON of `planppl tune`."""
        if self.failure:
            return {"plan": self.plan, "failure": str(self.failure)}
        mean_error, log_evidence_error = self.extrapolate_errors()
        return {
            "plan": self.plan,
            "particles": self.particle_count,
            "exact": self._is_exact,
            "seconds": self.run_seconds,
            "error": mean_error,
            "log_evidence_error": log_evidence_error,
        }

    def _choose_pilot_particle_count(self, target_seconds: float) -> int:
        """Grow the count until a run takes `target_seconds`, proves exact or nears the memory limit."""
        particle_count = INITIAL_PARTICLE_COUNT
        while True:
            try:
                seconds = self._run_filter(particle_count).timing["run_s"]
            except InferenceError:
                if particle_count > MAX_RETRIED_PARTICLE_COUNT:
                    raise
                seconds = 0.0
            if seconds >= target_seconds or self._is_exact or 4 * particle_count >= self._max_particle_count:
                return particle_count
            particle_count *= 4 if seconds < target_seconds / 3 else 2

    def _run_filter(self, particle_count: int) -> Posterior:
        """Run the filter with a new seed, and update the memory limit and `_is_exact` from the run."""
        self._run_count += 1
        seed = self._options.seed + self._run_count
        options = replace(self._options, particles=particle_count, seed=seed, progress=None)
        particle_filter = ParticleFilter(self._prepared.problem, self._inputs, options)
        particle_filter.run()

        step_cache = particle_filter.step_cache
        tape_bytes = WORD_BYTES * step_cache.runtime.tape.used_words
        particle_bytes = memory.estimate_particle_bytes(step_cache.max_varying_slots) + tape_bytes / max(
            particle_count, MIN_TAPE_PARTICLE_COUNT
        )
        memory_limit = int(MAX_MEMORY_FRACTION * memory.get_available_bytes() / particle_bytes)
        self._max_particle_count = min(self._max_particle_count, memory_limit)
        self._is_exact = not particle_filter.execution_record.has_draws
        inference_result = InferenceResult.from_filter(particle_filter)
        return Posterior(inference_result, self._prepared, options, self._inputs.summarize_data())

    def _scale_to_budget(self, measured_count: int, measured_seconds: float, budget_seconds: float) -> None:
        """Set `particle_count` and `run_seconds` in proportion to one measured run."""
        time_limit = measured_count * TARGET_BUDGET_FRACTION * budget_seconds / measured_seconds
        self.particle_count = max(1, int(min(time_limit, self._max_particle_count)))
        self.run_seconds = measured_seconds * self.particle_count / measured_count


def _estimate_mean_error(replicates: list[Posterior]) -> float:
    """Return the standard deviation of a posterior mean between `replicates`, in posterior sds.

    It is the root mean square over the numbers that every replicate reports and that are not constant.
    """
    moments_by_series = defaultdict[tuple[str, str], list[list[tuple[float, float]]]](list)
    for posterior in replicates:
        for output, series_list in posterior.extract_series().items():
            for series in series_list:
                moments = [(summary["mean"], summary["sd"]) for summary in series.values]
                moments_by_series[output, series.name].append(moments)

    variance_ratios = [np.zeros(0)]
    for replicate_moments in moments_by_series.values():
        if len(replicate_moments) != len(replicates):
            continue
        step_count = min(map(len, replicate_moments))
        # Each has shape (step_count, replicate count).
        means, sds = np.array([moments[:step_count] for moments in replicate_moments], float).T
        between_variance = means.var(1, ddof=1)
        within_variance = np.square(sds).mean(1)
        varies = between_variance + within_variance > MIN_RELATIVE_VARIANCE * np.square(means).mean(1)
        posterior_variance = np.maximum(within_variance, MIN_VARIANCE_RATIO * between_variance)
        variance_ratios.append(between_variance[varies] / posterior_variance[varies])
    all_ratios = np.concatenate(variance_ratios)
    return math.sqrt(all_ratios.mean()) if len(all_ratios) else 0.0


def _list_candidate_plans(loaded: LoadedProgram, call: CallOptions) -> list[dict[str, str]]:
    """Return the maximal plans, the annotated plan if it is satisfiable, and the plan that samples all."""
    engine = call.explicit_options.get("engine", "ssi")
    model_name = call.explicit_options.get("model")
    plans = loaded.create_verdict(None, engine, model_name).search_plans().plans[:MAX_CANDIDATE_PLANS]
    verdict = loaded.create_verdict(None, engine, model_name)
    report, variables = verdict.build_report(), verdict.variables
    # As in the maximal plans, anonymous variables are left to the automatic plan.
    checked_plan = {
        name: choice
        for name, choice in report.plan.items()
        if not variables.is_anonymous(variables.sites_by_name[name][0])
    }
    if report.satisfiable and "dynamic" not in checked_plan.values():
        plans.append(checked_plan)
    plans.append(dict.fromkeys(checked_plan, "sample"))
    return [plan for index, plan in enumerate(plans) if plan not in plans[:index]]


def tune_model(loaded: LoadedProgram, data: object, budget_seconds: float, call: CallOptions) -> TuningResult:
    """Measure each candidate plan on `data`, and return the one of least error within `budget_seconds`."""
    if not is_real_number(budget_seconds) or not 0.0 < float(budget_seconds) < math.inf:
        raise make_option_error("budget", "a finite number of seconds > 0", budget_seconds)
    options = call.inference_options
    plans = _list_candidate_plans(loaded, call)
    inputs = create_inputs(loaded, data, call)
    trials: list[PlanTrial] = []
    rejections: list[PlanError] = []
    for index, plan in enumerate(plans):
        try:
            prepared = prepare_run(loaded, {**call.explicit_options, "plan": plan}, has_data=data is not None)
        except PlanError as rejection:
            rejections.append(rejection)
            continue
        trial = PlanTrial(plan, prepared, inputs, options)
        trial.measure_errors(budget_seconds)
        trials.append(trial)
        if options.progress:
            options.progress((index + 1) / (len(plans) + 1))  # calibration is the last unit of work

    successful_trials = [trial for trial in trials if not trial.failure]
    failed_trials = [trial for trial in trials if trial.failure]
    if not successful_trials:
        raise next((trial.failure for trial in trials if trial.failure), None) or rejections[0]
    successful_trials.sort(key=lambda trial: (trial.extrapolate_errors(), trial.run_seconds))
    best_trial = successful_trials[0]
    best_trial.calibrate_particle_count(budget_seconds)
    return {
        "plan": best_trial.plan,
        "particles": best_trial.particle_count,
        "budget": budget_seconds,
        "trials": [trial.build_summary() for trial in successful_trials + failed_trials],
    }
