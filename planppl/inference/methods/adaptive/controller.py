"""The controller of the default run: tries strategies in order, and spends work until the error is small.

`budget.estimates` defines the protocol of a strategy.
"""

import math
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain

from planppl.diagnostics import Error
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.execution import cost_model
from planppl.inference.methods.adaptive.advice import build_error_warnings, format_error
from planppl.inference.result import InferenceResult
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.tracer.primitives.large_gaussians import (
    LargeGaussianState,
    detect_large_states,
)
lazy from planppl.inference.budget.estimates import Estimate, EstimateSequence
lazy from planppl.inference.budget.monte_carlo_error import LOG_EVIDENCE_ERROR_PER_SD, WARNING_ERROR_SD
lazy from planppl.inference.methods.adaptive import deferred_gaussians
lazy from planppl.inference.methods.adaptive.selection import iterate_strategies

# The error at which refinement stops, in posterior standard deviations. It rises with the cube root of the
# work, so that a cheap model gets a precise answer and an expensive one a timely answer.
MIN_TOLERANCE_SD = 0.035  # up to `LOW_WORK`
MAX_TOLERANCE_SD = 0.07
LOW_WORK = 2.5e9
# The errors that justify an extended budget, in posterior standard deviations: a larger one would remain.
MIN_EXTENSION_ERROR_SD = 0.085
MAX_EXTENSION_ERROR_SD = 0.75

# Factors on the sample size from one estimate to the next.
MIN_GROWTH_FACTOR = 2.0  # below which another estimate is not worth its work
MAX_GROWTH_FACTOR = 32.0  # since the error that calls for it is noisy
SAFETY_FACTOR = 2.0  # on the factor that the error calls for, so that one more estimate usually suffices

# Fraction of the default budget that a strategy gets, however much the earlier ones have used.
MIN_STRATEGY_WORK_FRACTION = 0.2
# Nats by which a log evidence may fall short of another estimate's. By Markov's inequality, an unbiased
# estimate exceeds the evidence by that much with a probability under 0.007, so the lower one has lost mass.
MAX_LOG_EVIDENCE_DEFICIT = 5.0


def run_adaptive_inference(runner: PassRunner) -> InferenceResult:
    """Run the strategies that suit the model, and describe the best in the `effort` object of the result.

    If a pass meets a large Gaussian state, the run starts again, and first tries to defer its Gaussians.
    """
    problem, may_be_exact = runner.problem, True
    try:
        with detect_large_states(problem.settings):
            if exact_pass := runner.try_exact_pass(may_enumerate=True):
                return _build_exact_result(runner, exact_pass)
            may_be_exact = False
            return _run_strategies(runner, ())
    except LargeGaussianState as state:
        may_be_exact &= state.may_be_exact
        variable_count = state.variable_count
    runner.problem = problem
    with detect_large_states(problem.settings, math.inf):
        if may_be_exact and (
            exact_pass := deferred_gaussians.try_exact_pass(runner, variable_count)
            or runner.try_exact_pass(may_enumerate=True)
        ):
            return _build_exact_result(runner, exact_pass)
        return _run_strategies(runner, [deferred_gaussians.iterate_estimates(runner)])


def _build_exact_result(runner: PassRunner, exact_pass: ParticleFilter) -> InferenceResult:
    summary = "one particle, since inference sampled no variable"
    if exact_pass.execution_record.enumerated_sites:
        summary = "one particle for each combination of the finite static parameters"
    return runner.build_result(exact_pass, details={"effort": {"method": "exact", "summary": summary}})


def _run_strategies(runner: PassRunner, first_strategies: Iterable[EstimateSequence]) -> InferenceResult:
    """Return the best estimate of `first_strategies` and then of those that suit the model."""
    controller = Controller(runner)
    strategies = iterate_strategies(runner, lambda: controller.best_estimate)
    controller.run_strategies(chain(first_strategies, strategies))
    return controller.build_result()


class Controller:
    """Runs strategies within the budget of `runner`, and keeps the estimate with the smallest error."""

    def __init__(self, runner: PassRunner) -> None:
        self.runner = runner
        self.best_estimate: Estimate | None = None
        self._max_log_evidence = -math.inf

    @property
    def error_sd(self) -> float:
        """Return the error of the best estimate, or infinity if there is none."""
        return self._assess_error(self.best_estimate) if self.best_estimate else math.inf

    def _assess_error(self, estimate: Estimate) -> float:
        """Return the error of `estimate`, raised if another estimate has found far more evidence."""
        deficit = self._max_log_evidence - estimate.output_pass.log_evidence
        if not estimate.has_evidence or deficit <= MAX_LOG_EVIDENCE_DEFICIT:
            return estimate.error_sd
        return max(estimate.error_sd, deficit / LOG_EVIDENCE_ERROR_PER_SD)

    def run_strategies(self, strategies: Iterable[EstimateSequence]) -> None:
        """Run `strategies` in turn, until the best estimate needs no warning.

        A strategy that runs out of memory ends. That error is raised only if no strategy has an estimate.
        """
        memory_error: Error | None = None
        for strategy in strategies:
            try:
                self._run_strategy(strategy)
            except Error as error:
                if error.diagnostics[0].code != "too-large":
                    raise
                memory_error = error.with_traceback(None)  # whose frames hold the particles
            if self.error_sd <= WARNING_ERROR_SD:
                break
            self.runner.work_limit = cost_model.DEFAULT_WORK_BUDGET  # an extension serves one strategy
        if memory_error and not self.best_estimate:
            raise memory_error

    def _run_strategy(self, strategy: EstimateSequence) -> None:
        """Refine the estimates of `strategy`, until it returns or more work is not justified."""
        runner = self.runner
        min_work = MIN_STRATEGY_WORK_FRACTION * cost_model.DEFAULT_WORK_BUDGET
        runner.work_limit = max(runner.work_limit, runner.used_work + min_work)
        with closing(strategy), suppress(StopIteration):
            estimate = next(strategy)
            earlier_best = self.best_estimate
            while True:
                if estimate.has_evidence:
                    self._max_log_evidence = max(self._max_log_evidence, estimate.output_pass.log_evidence)
                # A strategy's latest estimate is its largest, even if its noisy error is not the smallest.
                is_best = not earlier_best or self._assess_error(estimate) < self._assess_error(earlier_best)
                self.best_estimate = estimate if is_best else earlier_best
                if not (growth := self._choose_growth(estimate)):
                    break
                estimate = strategy.send(growth)

    def _choose_growth(self, estimate: Estimate) -> float | None:
        """Return the factor on the size of `estimate` for the next one, or None to stop."""
        runner, error_sd = self.runner, self._assess_error(estimate)
        growth = MIN_GROWTH_FACTOR
        for _ in range(2):  # the tolerance depends on the work, and the work on the tolerance
            tolerance_sd = _compute_tolerance(runner.used_work + growth * estimate.work)
            growth = min(SAFETY_FACTOR * (error_sd / tolerance_sd) ** 2, MAX_GROWTH_FACTOR)
        if runner.used_work > cost_model.DEFAULT_WORK_BUDGET:
            tolerance_sd = MIN_EXTENSION_ERROR_SD
        if error_sd <= tolerance_sd or estimate.max_growth < MIN_GROWTH_FACTOR:
            return None
        is_recoverable = (
            estimate is self.best_estimate and MIN_EXTENSION_ERROR_SD < error_sd < MAX_EXTENSION_ERROR_SD
        )
        if is_recoverable and runner.remaining_work < MIN_GROWTH_FACTOR * estimate.work:
            runner.extend_budget()
        max_growth = min(runner.remaining_work / estimate.work, estimate.max_growth)
        if max_growth < MIN_GROWTH_FACTOR:
            return None
        return min(max(growth, MIN_GROWTH_FACTOR), max_growth)

    def build_result(self) -> InferenceResult:
        """Return the result of the best estimate, which must exist."""
        runner, estimate, error_sd = self.runner, self.best_estimate, self.error_sd
        assert estimate is not None
        output_pass = runner.rerun_with_quantiles(estimate.output_pass)
        error_phrase = format_error(output_pass, error_sd)
        effort = {
            "method": estimate.method,
            "error": error_sd,
            "work": round(runner.used_work),
            "summary": f"{estimate.description}; the Monte Carlo error is {error_phrase} sd",
        }
        warnings = list(estimate.warnings)
        if error_sd > WARNING_ERROR_SD:
            warnings += build_error_warnings(runner, estimate, error_sd)
        details = {"effort": effort, **estimate.details}
        result = runner.build_result(output_pass, runner.finished_pilot, warnings=warnings, details=details)
        if not estimate.has_evidence:
            result = replace(result, log_evidence=None)
        return replace(result, effective_draws=error_sd**-2 if error_sd else math.inf)


def _compute_tolerance(total_work: float) -> float:
    """Return the error that is not worth reducing in a run of `total_work`, in standard deviations."""
    return min(MIN_TOLERANCE_SD * math.cbrt(max(total_work / LOW_WORK, 1.0)), MAX_TOLERANCE_SD)
