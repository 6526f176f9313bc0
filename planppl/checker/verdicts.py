"""The checker's entry point: the verdict for one program, model, plan and engine."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from planppl.checker.analysis_passes import mark_sites_sampled, run_fixpoint_analysis
from planppl.checker.fixpoint import FixpointAnalysis
from planppl.checker.variables import VariableTable
from planppl.diagnostics import Diagnostic, Error, PlanError
from planppl.tracer.core.settings import TraceSettings
from planppl.tracer.interpreter.calls import ModelArguments
lazy from planppl.checker.automatic_plan import select_automatic_sites
lazy from planppl.checker.messages import build_failure_diagnostics, build_plan_diagnostics
lazy from planppl.checker.plan_search import Plans, find_maximal_plans, find_minimal_fix


class Report(NamedTuple):
    """The result of checking a plan."""

    satisfiable: bool | None  # None if every input ends in an error
    plan: dict[str, str]  # `symbolic`, `sample` or `dynamic`, by variable name
    diagnostics: tuple[Diagnostic, ...]


class SampledSites(NamedTuple):
    """The sites of the static `parameters` that a run may sample, and whether it may sample anything else."""

    parameters: frozenset[int] = frozenset()
    has_other_draws: bool = False


class Verdict:
    """Answers queries about the plan in `settings`. The analysis runs when a query first needs it."""

    def __init__(
        self,
        variables: VariableTable,
        settings: TraceSettings,
        arguments: ModelArguments,
        automatic_sites: frozenset[int] | None = None,
    ) -> None:
        """Use `automatic_sites`, if it is not None, in place of the search for the automatic plan."""
        self.variables = variables
        self.requested_settings = settings
        self.arguments = arguments
        self._fixed_automatic_sites = automatic_sites

    @cached_property
    def greedy_analysis(self) -> FixpointAnalysis:
        """The analysis of the requested plan, with each unannotated variable left to the engine."""
        return run_fixpoint_analysis(self.variables.bytecode, self.requested_settings, self.arguments)

    @property
    def analysis(self) -> FixpointAnalysis:
        """The analysis of the requested plan together with the automatic plan."""
        return self._marked_analysis if self.automatic_sites else self.greedy_analysis

    @cached_property
    def automatic_sites(self) -> frozenset[int]:
        """The unannotated sites that the automatic plan marks `sample`: none, if that fails a proof."""
        needs_proof = self._proposed_sites and "symbolic" in self.requested_settings.plan.values()
        if needs_proof and not self._marked_analysis.is_plan_proved:
            return frozenset()
        return self._proposed_sites

    @cached_property
    def _proposed_sites(self) -> frozenset[int]:
        settings, sites = self.requested_settings, self._fixed_automatic_sites
        if sites is not None:
            return sites.intersection(self.variables.names_by_site).difference(settings.plan)
        if not self._may_have_automatic_plan():
            return frozenset()
        return select_automatic_sites(self.variables, settings, self.arguments)

    @cached_property
    def _marked_analysis(self) -> FixpointAnalysis:
        settings = mark_sites_sampled(self.requested_settings, self._proposed_sites)
        return run_fixpoint_analysis(self.variables.bytecode, settings, self.arguments)

    def _may_have_automatic_plan(self) -> bool:
        """Return whether the program may have an unannotated parameter and a state that can stay symbolic."""
        settings, sites = self.requested_settings, self.variables.names_by_site
        if settings.engine != "ssi" or sites.keys() <= settings.plan.keys():
            return False
        if sum(settings.plan.get(site) != "sample" for site in sites) < 2:
            return False
        functions = self.variables.bytecode.functions.values()
        has_loop = any(
            loop.may_condition and loop.may_sample for function in functions for loop in function.loops
        )
        return has_loop or self.variables.has_recursive_site()

    @property
    def verified_settings(self) -> TraceSettings:
        """The settings under which the analysis covers a run. Without forced samples, histories may spill."""
        settings = self.analysis.settings
        return settings._replace(
            spills_histories=settings.spills_histories or not self.analysis.forced_samples
        )

    @property
    def is_exact(self) -> bool:
        """Whether no run samples any variable."""
        return not self.analysis.has_samples and self.analysis.top is None

    def classify_sampled_sites(self) -> SampledSites:
        """Return what a run may sample. The initial value of a state is not a parameter."""
        analysis = self.analysis
        state_sites = self.variables.find_receiving_sites(analysis.site_depths.keys())
        parameters = frozenset(analysis.sampled_sites - state_sites)
        is_complete = analysis.top is None and not analysis.has_samples_without_site
        return SampledSites(parameters, not is_complete or parameters != analysis.sampled_sites)

    def resolve_run_settings(self, force: bool) -> TraceSettings:
        """Return the settings for a restartable run, or raise if the plan is rejected.

        With `force`, or with no `symbolic` annotation, nothing is proved, and the run adapts its settings.
        """
        if force or "symbolic" not in self.requested_settings.plan.values():
            return mark_sites_sampled(self.requested_settings, self.automatic_sites)
        self.require_proved_plan()
        # If the tape leads to a violation, the run restarts without it.
        return self.verified_settings._replace(is_plan_verified=True, spills_histories=True)

    def require_proved_plan(self) -> None:
        """Raise the diagnostics of the report unless every `symbolic` annotation is proved."""
        if not self.analysis.is_plan_proved:
            report = self.build_report()
            error_class = Error if report.satisfiable is None else PlanError
            raise error_class(*report.diagnostics)

    def get_inferred_plan(self) -> dict[str, str]:
        """Return `symbolic`, `sample` or `dynamic` by variable name.

        If the analysis reached a top element, each variable that is neither proved nor annotated `sample`
        is `dynamic`.
        """
        analysis = self.analysis
        plan = analysis.settings.plan
        uncertain_sites = set(analysis.unproved_sites)
        if analysis.top is not None:
            uncertain_sites.update(site for site in self.variables.names_by_site if site not in plan)
        annotated_sample_sites = {site for site, annotation in plan.items() if annotation == "sample"}
        return self.variables.classify_variables(
            analysis.sampled_sites | uncertain_sites | annotated_sample_sites,
            analysis.marginalized_sites | uncertain_sites,
        )

    def build_report(self) -> Report:
        """Return the report for the requested plan. If it is rejected, each of its errors carries a fix."""
        plan_errors = build_plan_diagnostics(self.variables, self.analysis)
        warnings = self.variables.bytecode.program.warnings
        program_diagnostics = (*build_failure_diagnostics(self.analysis), *warnings)
        if self.analysis.always_fails:
            return Report(None, {}, (*program_diagnostics, *plan_errors))
        if plan_errors:
            fix = find_minimal_fix(self.variables, self.analysis, self._check_plan)
            plan_errors = [error._replace(fix=fix) for error in plan_errors]
        return Report(not plan_errors, self.get_inferred_plan(), (*plan_errors, *program_diagnostics))

    def search_plans(self) -> Plans:
        """Return the maximal satisfiable plans, or raise if every input ends in an error."""
        if self.greedy_analysis.always_fails:
            raise Error(*build_failure_diagnostics(self.greedy_analysis))
        return find_maximal_plans(self.variables, self._check_plan)

    def _check_plan(self, plan: Mapping[int, str]) -> FixpointAnalysis:
        """Return the analysis of another `plan`, up to its first violation."""
        settings = self.requested_settings._replace(plan=plan)
        return run_fixpoint_analysis(
            self.variables.bytecode, settings, self.arguments, stop_at_first_violation=True
        )
