"""Runs the fixpoint analysis with increasing precision, until a pass decides the plan.

1. A coarse pass does not distinguish the `symbolic` sites, so it has fewer states. It suffices for a proof.
2. The main pass finds the violations of each site.
3. If those may be artifacts of widening, a last pass uses a longer widening delay.
"""

from planppl.bytecode.program import BytecodeProgram
from planppl.checker.abstract_graph import NotAForest
from planppl.checker.domain.widening import WIDENING_DELAY
from planppl.checker.fixpoint import AnalysisLimits, FixpointAnalysis
from planppl.tracer.core.settings import TraceSettings
from planppl.tracer.core.signals import RestartRun
from planppl.tracer.interpreter.calls import ModelArguments

# These limits trade precision for the time of a check.
MAX_ANALYSIS_WORK = 1_000_000  # work units for each of the first two passes
RETRY_EXTRA_WORK = 30_000  # work units that the last pass may use beyond those that the main pass used
RETRY_WIDENING_DELAY = 48  # shapes at one program point, in the last pass


def mark_sites_sampled(settings: TraceSettings, sites: frozenset[int]) -> TraceSettings:
    """Return `settings` with each of `sites` annotated `sample` in its plan."""
    return settings._replace(plan={**settings.plan, **dict.fromkeys(sorted(sites), "sample")})


def run_fixpoint_analysis(
    bytecode: BytecodeProgram,
    settings: TraceSettings,
    arguments: ModelArguments,
    stop_at_first_violation: bool = False,
) -> FixpointAnalysis:
    """Return the analysis of `bytecode` under the plan and the engine of `settings`.

    The result's `settings` are those under which the program can run, and may differ from `settings`.
    """
    limits = AnalysisLimits(
        WIDENING_DELAY,
        MAX_ANALYSIS_WORK,
        stop_at_first_violation,
        assumes_forest=settings.engine == "ssi",
    )
    if not stop_at_first_violation and list(settings.plan.values()).count("symbolic") > 1:
        coarse_limits = limits._replace(stop_at_first_violation=True, distinguishes_sites=False)
        coarse_pass = _run_pass(bytecode, settings, arguments, coarse_limits)
        if coarse_pass.is_plan_proved or (coarse_pass.is_aborted and not coarse_pass.violations):
            return coarse_pass
        settings = coarse_pass.settings
        limits = limits._replace(assumes_forest=coarse_pass.limits.assumes_forest)

    main_pass = _run_pass(bytecode, settings, arguments, limits)
    if main_pass.is_aborted or main_pass.is_plan_proved or main_pass.is_conclusive:
        return main_pass

    retry_limits = main_pass.limits._replace(
        widening_delay=RETRY_WIDENING_DELAY,
        max_work=RETRY_EXTRA_WORK + main_pass.work_used,
        merges_nested_lists=False,
    )
    retry_pass = _run_pass(bytecode, main_pass.settings, arguments, retry_limits)
    if not retry_pass.is_aborted:
        return retry_pass
    for site, samples in retry_pass.forced_samples.items():
        main_pass.forced_samples.setdefault(site, {}).update(samples)
    return main_pass


def run_prefix_analysis(
    bytecode: BytecodeProgram,
    settings: TraceSettings,
    arguments: ModelArguments,
    max_work: int,
    max_checkpoint_count: int,
) -> FixpointAnalysis:
    """Return an analysis of each path up to `max_checkpoint_count` checkpoints, which proves nothing."""
    limits = AnalysisLimits(
        WIDENING_DELAY,
        max_work,
        stop_at_first_violation=False,
        assumes_forest=settings.engine == "ssi",
        max_checkpoint_count=max_checkpoint_count,
    )
    return _run_pass(bytecode, settings, arguments, limits)


def _run_pass(
    bytecode: BytecodeProgram, settings: TraceSettings, arguments: ModelArguments, limits: AnalysisLimits
) -> FixpointAnalysis:
    """Return one analysis, restarting it whenever an assumption in `settings` or `limits` fails."""
    while True:
        try:
            return FixpointAnalysis(bytecode, settings, arguments, limits)
        except RestartRun as restart:
            settings = restart.settings
        except NotAForest:
            limits = limits._replace(assumes_forest=False)
