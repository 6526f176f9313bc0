"""Estimates the evidence by bridge sampling between the chains and a fit to them (Meng and Wong, 1996)."""

import math

import numpy as np

from planppl.inference.mcmc.ensemble import ChainEnsemble
from planppl.inference.proposals.student_t import MultivariateStudentT, StudentTMixture
from planppl.inference.replay.addresses import ChainStates
from planppl.ir.prng import FloatArray

# Overlap of the two samples, in effective samples, from which the estimate beats that of tempered SMC.
MIN_OVERLAP_SAMPLES = 16.0
# Nats by which the initial bracket exceeds the log-odds, enough to saturate the logistic function.
BRACKET_MARGIN = 50.0
# Halvings of the bracket, about one for each bit of a float's significand.
BISECTION_ITERATIONS = 50


def solve_bridge_equation(
    target_log_ratios: FloatArray, proposal_log_ratios: FloatArray
) -> tuple[float, float]:
    """Return the log normalizing constant of a target, and its overlap with a proposal in effective samples.

    The arguments are the log-ratios of the unnormalized target to the proposal, at samples from each.
    """
    target_count = len(target_log_ratios)
    log_odds = np.concatenate([target_log_ratios, proposal_log_ratios])
    log_odds += math.log(target_count / len(proposal_log_ratios))
    low, high = log_odds[np.isfinite(log_odds)].min() - BRACKET_MARGIN, log_odds.max() + BRACKET_MARGIN
    for _ in range(BISECTION_ITERATIONS):
        middle = 0.5 * (low + high)
        probabilities = 0.5 + 0.5 * np.tanh(0.5 * (log_odds - middle))  # that each sample is the target's
        if probabilities.sum() > target_count:
            low = middle
        else:
            high = middle
    return float(middle), float(probabilities @ (1.0 - probabilities))


def refine_log_evidence(ensemble: ChainEnsemble, sample_count: int) -> bool:
    """Correct the evidence of `ensemble` with `sample_count` proposal samples, and return whether it could.

    The chains must be at the posterior. Each half of them is bridged to a fit to the other half.
    """
    space = ensemble.parameter_space
    if not len(space):
        return False

    def compute_log_ratios(points: FloatArray, states: ChainStates, proposal: StudentTMixture) -> FloatArray:
        with np.errstate(all="ignore"):
            log_targets = states.log_likelihoods + space.compute_log_priors(points, states)
            return np.fmax(log_targets - space.compute_proposal_log_density(proposal, points), -math.inf)

    halves = ensemble.split_halves()
    proposals = [
        reference.mixture
        if ensemble.uses_independence_moves
        else StudentTMixture([MultivariateStudentT.fit_to_points(space.to_points(reference.coordinates))])
        for _, reference in halves
    ]
    half_count = sample_count // 2
    proposal_points = [proposal.sample_points(ensemble.rng, half_count) for proposal in proposals]
    evaluated = ensemble.estimator.evaluate_chains(space.to_coordinates(np.hstack(proposal_points)))
    proposal_states = [evaluated.select_chains(half) for half in (slice(half_count), slice(half_count, None))]
    target_states = [ensemble.states.select_chains(half) for half, _ in halves]
    target_points = [space.to_points(states.coordinates) for states in target_states]
    log_normalizer, overlap = solve_bridge_equation(
        np.concatenate([*map(compute_log_ratios, target_points, target_states, proposals, strict=True)]),
        np.concatenate([*map(compute_log_ratios, proposal_points, proposal_states, proposals, strict=True)]),
    )
    if overlap < MIN_OVERLAP_SAMPLES:
        return False
    ensemble.correct_log_normalizers(log_normalizer)
    return True
