"""Runs tempered SMC, and repeats it with larger ensembles while a mode may have been missed."""

import math

import numpy as np

from planppl.diagnostics import InferenceError
from planppl.inference.mcmc.bridge_sampling import refine_log_evidence
from planppl.inference.mcmc.ensemble import ChainEnsemble
from planppl.inference.replay.addresses import ChainStates
from planppl.inference.replay.likelihood import LikelihoodEstimator

# Chains that should reach a mode as rare as the one found. It trades missed modes against work.
TARGET_CHAINS_PER_RARE_MODE = 400
# Chains in one search, which bounds its memory.
MAX_SEARCH_CHAINS = 100_000
# Cap on the log of a rarity, against overflow. It is far beyond what `MAX_SEARCH_CHAINS` can serve.
MAX_LOG_RARITY = 20.0
# Factors on the chain count of the previous search.
MIN_SEARCH_GROWTH_FACTOR = 2  # below which another search is unlikely to find more
SEARCH_GROWTH_FACTOR = 3  # after a search has found a new mode, which suggests rarer ones
# Rise in the log evidence, in nats, that indicates a new mode and not noise.
MIN_LOG_EVIDENCE_GAIN = 0.2
# Nats between the median log-likelihoods of two ensembles, from which the worse one is discarded.
MAX_LOG_LIKELIHOOD_GAP = 30.0
# Sweeps with independence moves that correct the modes' weights. More give a smaller error for more work.
REBALANCING_SWEEPS = 4
# Likelihood evaluations that must fit in the budget before an optional sweep, which takes up to seven.
MIN_AFFORDABLE_EVALUATIONS = 10


def _estimate_mode_rarity(ensemble: ChainEnsemble) -> float:
    """Return roughly how many chains there were, at the worst stage, for each one near the final mode.

    At a smooth peak, tempered log-likelihoods fall short of the best by half the number of dimensions.
    """
    final_median = np.median(ensemble.states.log_likelihoods)
    largest_gap = max(
        stage.inverse_temperature * (final_median - np.median(stage.states.log_likelihoods))
        for stage in ensemble.stages
        if stage.inverse_temperature
    )
    return math.exp(min(largest_gap - 0.5 * len(ensemble.states.coordinates), MAX_LOG_RARITY))


def _merge_search(ensemble: ChainEnsemble, search: ChainEnsemble) -> None:
    """Give `ensemble` the stages of the larger `search`, and replace half of its chains by chains from it.

    If either has a much lower likelihood, keep only the other.
    """
    chain_count = ensemble.states.chain_count
    advantage = np.median(search.states.log_likelihoods) - np.median(ensemble.states.log_likelihoods)
    if abs(advantage) < MAX_LOG_LIKELIHOOD_GAP:
        replaced_count = chain_count // 2
    elif advantage > 0:
        replaced_count = chain_count
    else:
        return
    merged_states = ChainStates.concatenate_chains(
        [
            ensemble.states.select_evenly(chain_count - replaced_count),
            search.states.select_evenly(replaced_count),
        ]
    )
    ensemble.states = merged_states.select_chains(ensemble.rng.permutation(chain_count))
    ensemble.mixing_squared_error = 1.0
    ensemble.stages = [
        stage._replace(states=stage.states.select_evenly(chain_count)) for stage in search.stages
    ]
    ensemble.log_normalizer = search.log_normalizer


def can_afford_sweep(ensemble: ChainEnsemble) -> bool:
    """Return whether the remaining budget covers an optional sweep of `ensemble`."""
    required_work = MIN_AFFORDABLE_EVALUATIONS * ensemble.estimator.last_evaluation_work
    return ensemble.runner.remaining_work > required_work


def _rebalance_modes(ensemble: ChainEnsemble) -> None:
    """Correct the modes' weights, which tempering leaves noisy, by sweeps with independence moves."""
    ensemble.adapt_kernels()
    ensemble.uses_independence_moves = True
    for _ in range(REBALANCING_SWEEPS):
        if can_afford_sweep(ensemble):
            ensemble.run_sweep(adapts=True)
    ensemble.update_last_stage()


def anneal_with_mode_search(
    estimator: LikelihoodEstimator, chain_count: int, work_fraction: float
) -> ChainEnsemble:
    """Return `chain_count` chains at the posterior. Each annealing gets `work_fraction` of the work left."""
    runner, initial_work = estimator.runner, estimator.runner.used_work
    ensemble = ChainEnsemble(estimator, chain_count)
    ensemble.anneal_to_posterior(work_fraction * runner.remaining_work)
    if not ensemble.supports_independence_moves:
        return ensemble
    target_count = TARGET_CHAINS_PER_RARE_MODE * _estimate_mode_rarity(ensemble)
    work_per_chain = (runner.used_work - initial_work) / chain_count
    if not ensemble.is_single_proposal_sufficient:
        _rebalance_modes(ensemble)
    previous_count = chain_count
    while True:
        affordable_count = work_fraction * runner.remaining_work / work_per_chain
        search_count = int(min(target_count, affordable_count, MAX_SEARCH_CHAINS))
        if search_count < MIN_SEARCH_GROWTH_FACTOR * previous_count:
            break
        if previous_count == chain_count:  # the first search needs an accurate evidence to compare with
            refine_log_evidence(ensemble, chain_count)
        previous_log_evidence = ensemble.log_normalizer
        try:
            search = ChainEnsemble(estimator, search_count)
        except InferenceError:  # nearly all of the prior has zero likelihood
            break
        search.anneal_to_posterior(work_fraction * runner.remaining_work)
        _merge_search(ensemble, search)
        _rebalance_modes(ensemble)
        if not refine_log_evidence(ensemble, chain_count):
            break
        if ensemble.log_normalizer < previous_log_evidence + MIN_LOG_EVIDENCE_GAIN:
            break
        previous_count = search_count
        target_count = max(target_count, SEARCH_GROWTH_FACTOR * search_count)
    return ensemble
