"""One transition of Hamiltonian Monte Carlo, in which all chains take the same number of leapfrog steps."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.inference.hmc.metric import Metric
from planppl.ir.prng import FloatArray

# Takes points and whether the log densities are needed, and returns those and the gradients.
type GradientFunction = Callable[[FloatArray, bool], tuple[FloatArray, FloatArray]]

# The error in the energy, in nats, from which a trajectory has diverged. Stan and NumPyro use the same.
MAX_ENERGY_ERROR = 1000.0


class ChainState(NamedTuple):
    """Holds the position of each chain, in a column."""

    points: FloatArray
    log_densities: FloatArray
    gradients: FloatArray


class TransitionResult(NamedTuple):
    """Holds the new `state`, and the outcome of each chain's proposal."""

    state: ChainState
    acceptance_probabilities: FloatArray
    is_divergent: NDArray[np.bool_]
    is_outside_support: NDArray[np.bool_]  # it ended at a density of zero, without diverging


def compute_half_squared_norms(vectors: FloatArray) -> FloatArray:
    """Return half the squared length of each column of `vectors`."""
    squared_norms: FloatArray = np.einsum("ij,ij->j", vectors, vectors)
    return 0.5 * squared_norms


def evaluate_state(compute_gradients: GradientFunction, points: FloatArray) -> ChainState:
    """Return the state of chains at `points`."""
    return ChainState(points, *compute_gradients(points, True))


@np.errstate(all="ignore")
def run_transition(
    compute_gradients: GradientFunction,
    state: ChainState,
    metric: Metric,
    step_sizes: FloatArray,
    step_count: int,
    rng: np.random.Generator,
) -> TransitionResult:
    """Return the result of `step_count` leapfrog steps from `state`, with a size in `step_sizes` by chain."""
    points, log_densities, gradients = state
    momenta: FloatArray = rng.standard_normal(points.shape)
    initial_kinetic_energies = compute_half_squared_norms(momenta)
    # The change in the coordinates in one step, which takes one product with the covariance to update.
    displacements = metric.unwhiten_offsets(step_sizes * momenta)
    squared_sizes, points = np.square(step_sizes), points.copy()
    for index in range(step_count + 1):
        if index:
            points += displacements
            log_densities, gradients = compute_gradients(points, index == step_count)
        accelerations = metric.apply_covariance(gradients)
        accelerations *= squared_sizes if 0 < index < step_count else 0.5 * squared_sizes
        displacements += accelerations
    momenta = metric.whiten_offsets(displacements) / step_sizes
    kinetic_gains: FloatArray = compute_half_squared_norms(momenta) - initial_kinetic_energies
    energy_errors: FloatArray = kinetic_gains + (state.log_densities - log_densities)
    is_outside_support = (log_densities == -math.inf) & (kinetic_gains < MAX_ENERGY_ERROR)
    is_divergent = ~(energy_errors < MAX_ENERGY_ERROR) & ~is_outside_support
    log_probabilities: FloatArray = np.minimum(-energy_errors, 0.0)
    probabilities: FloatArray = np.exp(log_probabilities)
    probabilities[np.isnan(probabilities)] = 0.0
    is_accepted = rng.random(len(probabilities)) < probabilities
    proposal = ChainState(points, log_densities, gradients)
    new_state = ChainState(
        *(np.where(is_accepted, new, old) for new, old in zip(proposal, state, strict=True))
    )
    return TransitionResult(new_state, probabilities, is_divergent, is_outside_support)
