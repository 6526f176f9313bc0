"""Predicts the observations of a model with many static parameters, by Hamiltonian chains.

Draws from the posterior given a prefix of the observations are reweighted by each later one. When their
effective number is low, the chains move on to the longer prefix, and give new draws.
"""

import math

import numpy as np

from planppl.diagnostics import Diagnostic
from planppl.inference.density.prefixes import PrefixDensity
from planppl.inference.execution import cost_model
from planppl.inference.execution.prediction_steps import PriorWeights
from planppl.inference.execution.weights import compute_ess_from_log_weights
from planppl.inference.hmc.chains import CHAIN_COUNT, ChainGroup
from planppl.inference.hmc.integrator import evaluate_state
from planppl.inference.hmc.sampling import MIN_EFFICIENCY, measure_mixing, tune_and_sample
from planppl.inference.reporting.observation_names import read_array
from planppl.inference.reporting.prediction_buffer import PredictionBuffer
from planppl.inference.reporting.predictions import Predictions
from planppl.ir.prng import FloatArray
from planppl.runtime.particle_batch import compute_relative_weights

DRAW_COUNT = 1024  # for each prefix
MIN_ESS_FRACTION = 0.15  # of the draws, below which the prefix grows; it trades accuracy against the prefixes
ADAPTATION_LENGTH = 8  # transitions before and after the metric is fitted to a new prefix
MIN_EFFECTIVE_DRAWS = 20  # of the worst parameter at some prediction, below which the run warns
WORK_LIMIT = 4 * cost_model.EXTENSION_FACTOR * cost_model.DEFAULT_WORK_BUDGET


class GradientPredictor:
    """Predicts the observations of `density`, with random numbers from `rng`."""

    def __init__(self, density: PrefixDensity, rng: np.random.Generator) -> None:
        self._density = density
        self._rng = rng
        self._buffer = PredictionBuffer(density.step_cache)
        self._group = ChainGroup(density, rng, density.sample_starts(rng, CHAIN_COUNT))
        self._min_effective_draws = math.inf

    @property
    def is_additive(self) -> bool:
        return self._buffer.is_additive

    def _has_budget(self) -> bool:
        return self._density.used_work < WORK_LIMIT

    def run(self) -> tuple[Predictions, list[Diagnostic]]:
        """Return all the predictions, and a warning if some of them rest on few effective draws."""
        self._group.approach_posterior(self._has_budget)
        while True:
            points, efficiency = self._sample_prefix()
            prefix_length, log_weights = self._predict_visits(points, efficiency)
            if prefix_length == self._density.visit_count:
                break
            self._density.set_prefix_length(prefix_length)
            self._move_chains(points, log_weights)
        warnings = []
        if self._min_effective_draws < MIN_EFFECTIVE_DRAWS:
            message = (
                f"some rest on only {self._min_effective_draws:.0f} effective draws of Hamiltonian chains: "
                "narrow the priors that the early rows determine poorly"
            )
            warnings.append(Diagnostic("unsteady", message, severity="warning"))
        return self._buffer.take_predictions(), warnings

    def _sample_prefix(self) -> tuple[FloatArray, float]:
        """Return draws of the present prefix, and the effective draws of the worst parameter per draw."""
        group = self._group
        for is_tuned in False, True:
            group.adapt_to_draws(group.run_window(ADAPTATION_LENGTH, "shared"))
            group.run_window(ADAPTATION_LENGTH, "shared")
            draws = group.run_window(DRAW_COUNT // CHAIN_COUNT)
            efficiency = min(measure_mixing(draws).ess / DRAW_COUNT, 1.0)
            if is_tuned or efficiency >= MIN_EFFICIENCY:
                break
            tune_and_sample(group, self._has_budget)
        return draws.flat_points, efficiency

    def _predict_visits(self, points: FloatArray, efficiency: float) -> tuple[int, FloatArray]:
        """Predict visits from `points` while their weights allow. Return the next prefix, and the weights."""
        prefix_length, count = self._density.prefix_length, points.shape[1]
        log_weights, ess = np.zeros(count), float(count)
        for layout, arrays in self._density.iterate_later_visits(points):
            # Correlated draws and uneven weights each add to the variance of an estimate.
            effective_draws = (
                1.0 / (1.0 / ess + (1.0 / efficiency - 1.0) / count) if ess and efficiency else 0.0
            )
            self._min_effective_draws = min(self._min_effective_draws, effective_draws)
            self._buffer.add_particles(
                layout, arrays, PriorWeights(*compute_relative_weights(log_weights)), count, count
            )
            last = layout.predictions[-1].fields
            increments = read_array(arrays, last.log_prior_weight) + read_array(arrays, last.log_likelihood)
            log_weights = np.fmax(log_weights + increments, -math.inf)
            ess = compute_ess_from_log_weights(log_weights) if log_weights.max() > -math.inf else 0.0
            prefix_length += 1
            if ess < MIN_ESS_FRACTION * count and self._has_budget():
                break
        return prefix_length, log_weights

    def _move_chains(self, points: FloatArray, log_weights: FloatArray) -> None:
        """Restart the chains from `points`, selected by `log_weights`, under the density's new prefix."""
        group, weights = self._group, compute_relative_weights(log_weights)[0]
        if weights.any():
            starts = points[:, self._rng.choice(len(weights), CHAIN_COUNT, p=weights / weights.sum())]
        else:
            starts = self._density.sample_starts(self._rng, CHAIN_COUNT)
        group.state = evaluate_state(group.compute_gradients, starts)
        if not weights.any() or compute_ess_from_log_weights(log_weights) < CHAIN_COUNT:  # a large change
            group.approach_posterior(self._has_budget)
