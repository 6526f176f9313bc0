"""The result that every inference method returns."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from planppl.diagnostics import Diagnostic
from planppl.inference.execution.record import ExecutionRecord
from planppl.inference.execution.step_cache import StepCache
from planppl.inference.reporting.trees import DrawTree, SummaryTree
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.inference.smc.population import Population

# The method-specific objects of the JSON output, by key: `effort`, `rejection`, `chains` or `mode`.
type MethodDetails = Mapping[str, object]


@dataclass(frozen=True, kw_only=True)
class InferenceResult:
    """Pairs the pass that holds the posterior's particles with the method's estimates and diagnostics.

    A method with several passes reports figures that differ from those of `output_pass`. Summaries are
    built on first access.
    """

    output_pass: ParticleFilter
    log_evidence: float | None  # None if the method has no reliable estimate
    ess: float
    effective_draws: float  # behind the worst reported number; infinite if the result is exact
    particle_count: int
    warnings: Sequence[Diagnostic]
    elapsed_seconds: float  # of all passes, including compilation and excluding data loading
    compile_seconds: float
    details: MethodDetails = frozendict()
    external_yields: list[SummaryTree] | None = None  # from another run, if `output_pass` cannot yield

    @classmethod
    def from_filter(
        cls, particle_filter: ParticleFilter, warnings: Sequence[Diagnostic] | None = None
    ) -> Self:
        """Return the result of the finished `particle_filter`. `warnings` replace its degeneracy warnings."""
        start_time = time.perf_counter()  # the estimates and warnings read all the weights
        with particle_filter.population.cache_estimates():
            return cls(
                output_pass=particle_filter,
                log_evidence=particle_filter.log_evidence,
                ess=particle_filter.ess,
                effective_draws=particle_filter.effective_draws,
                particle_count=particle_filter.particle_count,
                warnings=[
                    *(particle_filter.warnings if warnings is None else warnings),
                    *particle_filter.output_buffer.warnings,
                ],
                elapsed_seconds=particle_filter.elapsed_seconds + (time.perf_counter() - start_time),
                compile_seconds=particle_filter.compile_seconds,
            )

    @property
    def is_exact(self) -> bool:
        return self.output_pass.is_exact

    @property
    def result(self) -> SummaryTree:
        """Return the summary of the model's return value."""
        return self.output_pass.result

    @property
    def yields(self) -> list[SummaryTree]:
        """Return the summaries of the yields that `take_yield_batch` has not removed."""
        return self.output_pass.yields if self.external_yields is None else self.external_yields

    @property
    def execution_record(self) -> ExecutionRecord:
        return self.output_pass.execution_record

    @property
    def step_cache(self) -> StepCache:
        return self.output_pass.step_cache

    @property
    def population(self) -> Population:
        return self.output_pass.population

    def count_yields(self) -> int:
        """Return the number of buffered yields, without summarizing them."""
        if self.external_yields is not None:
            return len(self.external_yields)
        return self.output_pass.output_buffer.count_yields()

    def take_yield_batch(self) -> list[SummaryTree]:
        """Summarize and remove the next batch of buffered yields. After an empty batch, read `yields`."""
        return self.output_pass.output_buffer.take_yields(single_batch=True)

    def sample_result(self, count: int, histories: bool = True) -> DrawTree:
        """Return `count` joint draws of the result. Without `histories`, lists omit their taped items."""
        return self.output_pass.sample_result(count, histories)
