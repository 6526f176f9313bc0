"""Multiple importance sampling of the static parameters' prior, with the balance heuristic."""

import math
from collections.abc import Sequence

import numpy as np

from planppl.inference.execution.weights import temper_log_weights
from planppl.inference.mcmc.ensemble import ChainEnsemble, TemperingStage
from planppl.inference.proposals.ess_monitor import EssMonitor
from planppl.inference.proposals.student_t import StudentTMixture
from planppl.inference.replay.addresses import ChainStates
from planppl.inference.replay.parameter_space import StaticParameterSpace
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.ir.prng import FloatArray


class MultipleImportanceSample:
    """Pools the chains of `stages` and the samples of any proposals, each weighted by all the densities."""

    def __init__(self, ensemble: ChainEnsemble, stages: Sequence[TemperingStage]) -> None:
        self.estimator = ensemble.estimator
        self.rng = ensemble.rng
        self.chain_count = ensemble.states.chain_count
        self.stages = stages
        self.proposals: list[StudentTMixture] = []
        self.sample_counts = [stage.states.chain_count for stage in stages]  # and then of each proposal
        states = ChainStates.concatenate_chains([stage.states for stage in stages])
        self.states = states.pad_to_rows(len(self.estimator.addresses))
        self.parameter_space = StaticParameterSpace(self.estimator, self.states.coordinates)
        self.points = self.parameter_space.to_points(self.states.coordinates)
        self._update_weights()

    @property
    def size(self) -> int:
        """Return the number of samples that output passes select from."""
        return self.states.chain_count

    def add_proposal_samples(self, proposal: StudentTMixture, count: int) -> None:
        """Add `count` samples of `proposal`, and weight all the samples again."""
        points = self.rng.permutation(proposal.sample_points(self.rng, count), axis=1)
        states = self.estimator.evaluate_chains(self.parameter_space.to_coordinates(points))
        self.states = ChainStates.concatenate_chains([self.states, states])
        self.points = np.hstack([self.points, points])
        self.sample_counts.append(count)
        self.proposals.append(proposal)
        self._update_weights()

    def _update_weights(self) -> None:
        """Weight each sample by the inverse of the count-weighted sum of the densities.

        The output pass multiplies that by the prior and the likelihood.
        """
        _, log_densities, log_likelihoods = self.states
        space = self.parameter_space
        with np.errstate(all="ignore"):
            log_priors = log_densities.sum(axis=0)
            log_terms = [
                temper_log_weights(log_likelihoods, stage.inverse_temperature)
                - stage.log_normalizer
                + log_priors
                for stage in self.stages
            ]
            # A proposal samples the addresses outside the parameter space from their priors.
            unfitted_log_priors = np.delete(log_densities, space.address_rows, axis=0).sum(axis=0)
            log_terms += [
                space.compute_proposal_log_density(proposal, self.points) + unfitted_log_priors
                for proposal in self.proposals
            ]
            self._log_weights = -np.logaddexp.reduce(log_terms + np.log(self.sample_counts)[:, None])
            self._log_weights[~np.isfinite(self._log_weights + log_priors)] = -math.inf
        # The index of each sample within its source, as a fraction of that source's count.
        self._relative_indices = np.concatenate([np.arange(count) / count for count in self.sample_counts])

    def run_output_pass(
        self, start: float, fraction: float, ess_monitor: EssMonitor | None = None
    ) -> tuple[ParticleFilter, FloatArray]:
        """Return an output pass from `fraction` of each source's samples, and their points.

        `start` is the first of those samples, as a fraction of the source's count.
        """
        selected = np.flatnonzero(
            (start <= self._relative_indices) & (self._relative_indices < start + fraction)
        )
        log_weights = self._log_weights[selected] + math.log(len(selected) / fraction)
        output_pass = self.estimator.run_output_pass(
            self.states.coordinates[:, selected], log_weights, has_yields=True, ess_monitor=ess_monitor
        )
        return output_pass, self.points[:, selected]
