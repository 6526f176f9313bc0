"""Searches over plans, for a minimal fix of a rejected plan and for all the maximal satisfiable plans.

Both searches branch only on the variables implicated in a violation (`SampleEvent.implicated_sites`).
"""

import heapq
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from planppl.checker.fixpoint import FixpointAnalysis
from planppl.checker.variables import VariableTable
from planppl.diagnostics import Edit, Fix

# The budget of the search for a fix trades the fix's minimality for the time of a rejection.
FIX_SEARCH_BASE_WORK = 30_000  # work units
FIX_SEARCH_CHECK_COUNT = 8  # further checks of the program, each of at most `FIX_SEARCH_BASE_WORK`
# Work units after which the list of plans is partial. Making one plan maximal may use as many again.
MAX_PLAN_SEARCH_WORK = 2_000_000

type PlanCheck = Callable[[Mapping[int, str]], FixpointAnalysis]  # analyzes the annotations by site
type PlanChanges = frozenset[tuple[str, str]]  # variable names, each with its new annotation
type _FixCost = tuple[int, int, int, list[int]]


class Plans(NamedTuple):
    """The satisfiable plans to which no `symbolic` variable can be added, each as annotations by name."""

    plans: list[dict[str, str]]
    partial: bool  # whether the search reached its work limit


class _CheckResult(NamedTuple):
    """The result of checking one plan, which is satisfiable if `failing_names` is empty."""

    failing_names: list[str]
    implicated_names: list[str]  # in the first violation
    triggering_names: list[str]  # the variables whose sampling forced that violation


class _MemoizedChecker:
    """Checks sets of changes to `base_plan`, each at most once, and counts the work."""

    def __init__(self, variables: VariableTable, base_plan: Mapping[int, str], check_plan: PlanCheck) -> None:
        self.variables = variables
        self.base_plan = base_plan
        self.check_plan = check_plan
        self.work_used = 0
        self._results: dict[PlanChanges, _CheckResult] = {}

    def check_changes(self, changes: PlanChanges) -> _CheckResult:
        """Return the result for `base_plan` with `changes` applied."""
        if changes not in self._results:
            plan = dict(self.base_plan)
            for name, annotation in changes:
                plan.update(dict.fromkeys(self.variables.sites_by_name[name], annotation))
            if "symbolic" not in plan.values():
                return _CheckResult([], [], [])
            analysis = self.check_plan({site: value for site, value in plan.items() if value != "auto"})
            self.record_result(changes, analysis)
            self.work_used += analysis.work_used
        return self._results[changes]

    def record_result(self, changes: PlanChanges, analysis: FixpointAnalysis) -> None:
        """Cache `analysis` as the result for `changes`."""
        violations = analysis.violations
        failing_names = self._get_names([*violations, *analysis.unproved_sites])
        if not violations:
            self._results[changes] = _CheckResult(failing_names, failing_names, [])
            return
        first_event = min(
            (samples[0] for samples in violations.values()),
            key=lambda sample: (not sample.is_certain, sample.discovery_index),
        ).event
        self._results[changes] = _CheckResult(
            failing_names,
            self._get_names(first_event.implicated_sites),
            self._get_names(first_event.triggering_sites),
        )

    def _get_names(self, sites: Iterable[int]) -> list[str]:
        """Return the variables of `sites`, without the anonymous ones that `base_plan` does not annotate."""
        variables = self.variables
        names = (
            variables.names_by_site[site]
            for site in sorted(sites)
            if site in variables.names_by_site
            and (site in self.base_plan or not variables.is_anonymous(site))
        )
        return list(dict.fromkeys(names))


def find_minimal_fix(variables: VariableTable, analysis: FixpointAnalysis, check_plan: PlanCheck) -> Fix:
    """Return changes that make the rejected plan of `analysis` satisfiable.

    Within the budget, they remove the fewest `symbolic` annotations, and then change the fewest others.
    """
    plan = analysis.settings.plan
    checker = _MemoizedChecker(variables, plan, check_plan)
    checker.record_result(frozenset(), analysis)
    failing_names = checker.check_changes(frozenset()).failing_names
    annotations = {
        name: {plan.get(site, "auto") for site in sites} for name, sites in variables.sites_by_name.items()
    }
    symbolic_names = [name for name in annotations if "symbolic" in annotations[name]]
    max_work = FIX_SEARCH_BASE_WORK + FIX_SEARCH_CHECK_COUNT * min(analysis.work_used, FIX_SEARCH_BASE_WORK)
    if analysis.is_aborted:  # each check would take as long, and would probably abort too
        max_work = -1

    def compute_cost(changes: PlanChanges) -> _FixCost:
        """Return the sort key of `changes`. Ties favor keeping the failing variables, then source order."""
        names = [name for name, _ in changes]
        removed_symbolic_count = sum("symbolic" in annotations[name] for name in names)
        first_sites = sorted(variables.sites_by_name[name][0] for name in names)
        return removed_symbolic_count, len(names), len(set(failing_names) & set(names)), first_sites

    # A greedy upper bound: sample the failing variables until none fails.
    best_changes: PlanChanges = frozenset()
    while names_to_sample := checker.check_changes(best_changes).failing_names:
        if checker.work_used > max_work:
            names_to_sample = symbolic_names
        best_changes |= {(name, "sample") for name in names_to_sample}

    # A best-first search for cheaper changes.
    queue: list[tuple[_FixCost, list[tuple[str, str]]]] = [(compute_cost(frozenset()), [])]
    queued_changes: set[PlanChanges] = set()
    while queue and checker.work_used <= max_work:
        changes = frozenset(heapq.heappop(queue)[1])
        result = checker.check_changes(changes)
        if not result.failing_names:
            best_changes = changes
            break
        additions = [(name, "sample") for name in result.implicated_names if annotations[name] != {"sample"}]
        additions += [(name, "auto") for name in result.triggering_names if annotations[name] == {"sample"}]
        for candidate in {changes | {addition} for addition in additions} - queued_changes:
            if (cost := compute_cost(candidate)) < compute_cost(best_changes):
                queued_changes.add(candidate)
                heapq.heappush(queue, (cost, sorted(candidate)))
    return _build_fix(variables, best_changes, failing_names)


def _build_fix(variables: VariableTable, changes: PlanChanges, failing_names: list[str]) -> Fix:
    """Return `changes` as a `Fix`, with source edits if every changed site can carry an annotation."""
    plan = dict(sorted(changes, key=lambda change: variables.sites_by_name[change[0]]))

    def format_names(annotation: str) -> str:
        return " and ".join(f"`{name}`" for name in plan if plan[name] == annotation)

    clauses = []
    if sampled_names := format_names("sample"):
        changes_all_failing = plan.keys() >= set(failing_names)
        clauses.append(
            f"sample {sampled_names} instead" if changes_all_failing else f"sample {sampled_names}"
        )
    if unannotated_names := format_names("auto"):
        clauses.append(f"remove `:sample` from {unannotated_names}")
    message = ", and ".join(clauses)

    changed_sites = [
        (variables.bytecode.sites[site_index], annotation)
        for name, annotation in plan.items()
        for site_index in variables.sites_by_name[name]
    ]
    if not all(site.is_simple_assignment for site, _ in changed_sites):
        return Fix(message, plan, ())
    edits = tuple(
        Edit(site.span, f"{site.name}:sample" if annotation == "sample" else f"{site.name}")
        for site, annotation in changed_sites
        if site.plan != annotation
    )
    return Fix(message, plan, edits)


def find_maximal_plans(variables: VariableTable, check_plan: PlanCheck) -> Plans:
    """Return the maximal satisfiable plans, by a depth-first search from the plan that is all `symbolic`.

    At a violation, each branch samples one implicated variable, and pins the earlier ones as `symbolic`.
    Anonymous variables stay unannotated, since the source cannot annotate them.
    """
    named_sites = [site for site in variables.names_by_site if not variables.is_anonymous(site)]
    all_names = list(dict.fromkeys(variables.names_by_site[site] for site in named_sites))
    checker = _MemoizedChecker(variables, dict.fromkeys(named_sites, "symbolic"), check_plan)

    def check_sampling(sampled_names: frozenset[str]) -> _CheckResult:
        return checker.check_changes(frozenset((name, "sample") for name in sampled_names))

    solutions: list[frozenset[str]] = []  # the minimal sets of sampled names
    pending = [(frozenset[str](), frozenset[str]())]
    while pending and not (solutions and checker.work_used > MAX_PLAN_SEARCH_WORK):
        sampled, pinned = pending.pop()
        if any(solution <= sampled for solution in solutions):
            continue
        if checker.work_used > MAX_PLAN_SEARCH_WORK:
            # Sampling everything gives one solution. The branch stays pending, so the result is partial.
            pending = [(sampled, pinned)]
            sampled = frozenset(all_names)
        result = check_sampling(sampled)
        if result.failing_names:
            names = [name for name in result.implicated_names if name not in sampled | pinned]
            branches = [(sampled | {name}, pinned.union(names[:index])) for index, name in enumerate(names)]
            pending += reversed(branches)
            continue
        for name in all_names:
            can_check = name in sampled and checker.work_used <= 2 * MAX_PLAN_SEARCH_WORK
            if can_check and not check_sampling(sampled - {name}).failing_names:
                sampled -= {name}
        solutions = [solution for solution in solutions if not sampled <= solution]
        solutions.append(sampled)
    solutions.sort(key=lambda solution: (len(solution), [name not in solution for name in all_names]))
    plans = [
        {name: "sample" if name in solution else "symbolic" for name in all_names} for solution in solutions
    ]
    return Plans(plans, partial=bool(pending))
