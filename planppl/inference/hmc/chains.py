"""A group of chains that adapts its coordinates, its metric, its step size and its trajectory length."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.codegen.abi import VECTOR_WIDTH
from planppl.inference.density.log_density import LogDensity
from planppl.inference.hmc.integrator import ChainState, evaluate_state, run_transition
from planppl.inference.hmc.metric import Metric, fit_metric
from planppl.inference.hmc.noncentering import refit_coordinates
from planppl.ir.prng import FloatArray

type Region = Callable[[FloatArray], NDArray[np.bool_]]  # whether each point is inside

CHAIN_COUNT = VECTOR_WIDTH
TARGET_ACCEPTANCE = 0.8
# The change in a log step size per unit of error in the acceptance, at the start of a window.
STEP_ADAPTATION_RATE = 1.5
# The trajectory length that decorrelates a standard Gaussian, and its random relative range.
QUARTER_PERIOD = 0.5 * math.pi
DURATION_JITTER = 0.4
# The random relative range of a step size. The smaller steps enter regions of higher curvature.
STEP_JITTER = 0.2
MAX_STEP_COUNT = 200  # in a trajectory of the mean length
# A trajectory with more steps that leaves the support says nothing about the step size.
MAX_SHORT_STEP_COUNT = 3

# The windows that bring the chains to the posterior.
APPROACH_WINDOW_LENGTH = 6  # in transitions
APPROACH_STEP_COUNT = 5  # in each trajectory of the first window. It grows by one in each further window.
MIN_APPROACH_WINDOWS = 3
MAX_APPROACH_WINDOWS = 40
# A chain is restarted if its log density is below the best by this many nats, and standard deviations.
STRAGGLER_MARGIN = 10.0
STRAGGLER_DEVIATIONS = 6.0
MAX_FITTED_DRAWS = 1024  # for the metric, which bounds the cost of a fit


class Draws(NamedTuple):
    """Holds consecutive transitions of all chains."""

    points: FloatArray  # (dimensions, transitions, chains)
    log_densities: FloatArray  # (transitions, chains)
    acceptance_probabilities: FloatArray
    is_divergent: NDArray[np.bool_]
    is_outside_support: NDArray[np.bool_]

    @property
    def flat_points(self) -> FloatArray:
        """The points as columns, in order of transition."""
        return self.points.reshape(len(self.points), -1)

    def append_draws(self, later: Draws) -> Draws:
        """Return these draws followed by `later`."""
        return Draws(*(np.concatenate(pair, axis=-2) for pair in zip(self, later, strict=True)))


class ChainGroup:
    """Runs a chain from each of `starts` on `density`, restricted to `region` if there is one.

    Without a region, the group owns the pseudo-likelihoods of `density`, and so its coordinates.
    """

    def __init__(
        self,
        density: LogDensity,
        rng: np.random.Generator,
        starts: FloatArray,
        metric: Metric | None = None,
        region: Region | None = None,
    ) -> None:
        self.density = density
        self.rng = rng
        self.region = region
        self.state = evaluate_state(self.compute_gradients, starts)
        slopes = np.median(np.abs(self.state.gradients), axis=1)
        bounded_slopes = np.maximum(slopes, 1.0)
        inverse_scales = np.sqrt(bounded_slopes)
        self.metric = metric or Metric.from_scales(1.0 / inverse_scales)
        self.step_sizes = np.full(CHAIN_COUNT, (1.0 if metric else 0.3) * len(starts) ** -0.25)
        self.duration = QUARTER_PERIOD
        self.duration_factor = 1.0  # for slow directions that the metric does not show
        self.target_acceptance = TARGET_ACCEPTANCE
        self.step_total = 0  # of leapfrog steps so far

    def compute_gradients(self, points: FloatArray, includes_density: bool) -> tuple[FloatArray, FloatArray]:
        """Evaluate the density, which is zero outside the region."""
        log_densities, gradients = self.density.compute_gradients(points, includes_density)
        if self.region and includes_density:
            log_densities[~self.region(points)] = -math.inf
        return log_densities, gradients

    @property
    def mean_step_count(self) -> float:
        """The number of typical steps in a trajectory of the mean length, up to `MAX_STEP_COUNT`."""
        typical_size = float(np.sort(self.step_sizes)[CHAIN_COUNT // 2])
        return min(max(self.duration * self.duration_factor / max(typical_size, 1e-300), 1.0), MAX_STEP_COUNT)

    def choose_steps(self, max_step_count: int = 2 * MAX_STEP_COUNT) -> tuple[FloatArray, int]:
        """Return random step sizes and a random step count for one trajectory."""
        jitter = self.rng.uniform(1.0 - DURATION_JITTER, 1.0 + DURATION_JITTER)
        step_count = min(max(int(jitter * self.mean_step_count + self.rng.random()), 1), max_step_count)
        self.step_total += step_count
        return self.step_sizes * self.rng.uniform(
            1.0 - STEP_JITTER, 1.0 + STEP_JITTER, CHAIN_COUNT
        ), step_count

    def run_window(
        self,
        length: int,
        adaptation: Literal["separate", "shared"] | None = None,
        max_step_count: int = 2 * MAX_STEP_COUNT,
    ) -> Draws:
        """Run `length` transitions. `adaptation` tunes the step sizes: "separate" by chain, or "shared"."""
        points = np.empty((self.density.dimension_count, length, CHAIN_COUNT))
        outcomes = []
        for index in range(length):
            step_sizes, step_count = self.choose_steps(max_step_count)
            self.state, *outcome = result = run_transition(
                self.compute_gradients, self.state, self.metric, step_sizes, step_count, self.rng
            )
            points[:, index] = self.state.points
            outcomes.append((self.state.log_densities, *outcome))
            if adaptation:
                errors = result.acceptance_probabilities - self.target_acceptance
                errors[result.is_outside_support & (step_count > MAX_SHORT_STEP_COUNT)] = 0.0
                if adaptation == "shared":
                    self.step_sizes *= math.exp(
                        STEP_ADAPTATION_RATE * errors.mean() / math.sqrt(1 + index / 4)
                    )
                else:
                    self.step_sizes *= np.exp(STEP_ADAPTATION_RATE * errors)
        return Draws(points, *map(np.array, zip(*outcomes, strict=True)))

    def _restart_stragglers(self, draws: Draws) -> NDArray[np.bool_]:
        """Move each chain whose density is far below the best to another chain. Return which were kept."""
        levels = draws.log_densities[len(draws.log_densities) // 2 :].mean(axis=0)
        margin = STRAGGLER_MARGIN + STRAGGLER_DEVIATIONS * math.sqrt(0.5 * len(draws.points))
        is_kept = levels >= min(levels.max() - margin, np.quantile(levels, 0.5))
        sources = np.where(
            is_kept, np.arange(CHAIN_COUNT), self.rng.choice(np.flatnonzero(is_kept), CHAIN_COUNT)
        )
        self.state = ChainState(*(array[..., sources] for array in self.state))
        self.step_sizes = self.step_sizes[sources]
        return is_kept

    def adapt_to_draws(self, draws: Draws) -> None:
        """Fit the coordinates, the metric and the trajectory length to `draws`, which end at the state."""
        is_kept = self._restart_stragglers(draws)
        stride = math.ceil(draws.log_densities.size / MAX_FITTED_DRAWS)
        earlier_points = draws.points[:, :-1:stride, is_kept].reshape(len(draws.points), -1)
        points = np.hstack([earlier_points, self.state.points])
        if self.density.is_hierarchical and not self.region:
            points, self.metric = refit_coordinates(self.density, points, self.metric, self.rng)
            self.state = evaluate_state(self.compute_gradients, points[:, -CHAIN_COUNT:])
        else:
            self.metric = fit_metric(points, self.compute_gradients(points, False)[1], self.metric)
        whitened = self.metric.whiten_offsets(points - points.mean(axis=1, keepdims=True))
        # The largest of many noisy standard deviations overestimates by about this fraction.
        selection_bias = math.sqrt(math.log(len(points)) / points.shape[1])
        max_deviation = float(whitened.std(axis=1).max()) / (1.0 + selection_bias)
        inside_fraction = 1.0 - float(draws.is_outside_support.mean())
        self.duration = QUARTER_PERIOD * max(max_deviation, 0.5) * max(inside_fraction, 0.1)

    def approach_posterior(self, has_budget: Callable[[], bool]) -> None:
        """Run short adaptive windows, until the log density stops rising or `has_budget` is false."""
        deviation = math.sqrt(0.5 * self.density.dimension_count)  # of the log density of a Gaussian
        previous_gain = -math.inf
        for index in range(MAX_APPROACH_WINDOWS):
            initial_level = float(np.median(self.state.log_densities))
            draws = self.run_window(APPROACH_WINDOW_LENGTH, "separate", APPROACH_STEP_COUNT + index)
            gain = float(np.median(self.state.log_densities)) - initial_level
            self.adapt_to_draws(draws)
            # The metric has changed, so the chains that needed small steps may no longer need them.
            self.step_sizes = np.sqrt(self.step_sizes * 0.7 * self.density.dimension_count**-0.25)
            is_level = max(gain, previous_gain) < 1.0 + deviation
            if index + 1 >= MIN_APPROACH_WINDOWS and (is_level or not has_budget()):
                break
            previous_gain = gain
        self.step_sizes[:] = np.median(self.step_sizes)
