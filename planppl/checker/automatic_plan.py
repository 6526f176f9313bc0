"""Selects the automatic plan, which samples unannotated parameters to keep the states symbolic.

When a swap is refused, the `ssi` engine samples the newest blocking variable. That is the state and not its
variance or its loading, so it would sample again in every row. The search marks the blocking sites of a lower
`_Level` as `sample`, and analyzes the program again.

Each analysis covers only the first rows, so it is quick and proves nothing. `Verdict` proves the result.
"""

from collections import Counter
from enum import IntEnum
from typing import NamedTuple

from planppl.checker.analysis_passes import mark_sites_sampled, run_prefix_analysis
from planppl.checker.fixpoint import FixpointAnalysis
from planppl.checker.variables import VariableTable
from planppl.tracer.core.settings import TraceSettings
from planppl.tracer.interpreter.calls import ModelArguments

# Iterations of the conditioning loops in which a blocking parameter must appear. The second is the first
# whose previous state is not an initial value.
PREFIX_CHECKPOINT_COUNT = 2
# These limits trade the size of the programs that get an automatic plan for the start-up time of a run.
MAX_PREFIX_WORK = 60_000  # work units for one analysis; most programs pay for only one
MAX_SEARCH_WORK = 300_000  # work units for all of them


class _Level(IntEnum):
    """Orders the sites by the cost of sampling them. Each further enclosing loop adds 1 to `STATE`."""

    PARAMETER = 0  # static: created outside the loops that may condition
    GAUSSIAN_PARAMETER = 1  # any number of these may be symbolic together with the states
    INITIAL_VALUE = 2  # of a variable that a state is assigned to
    STATE = 3  # created in such a loop, or in a recursive call


class _Plan(NamedTuple):
    """The unannotated `sites` that are marked `sample`, and the `analysis` of the plan with those marks."""

    sites: frozenset[int]
    analysis: FixpointAnalysis


def select_automatic_sites(
    variables: VariableTable, settings: TraceSettings, arguments: ModelArguments
) -> frozenset[int]:
    """Return the sites to mark `sample` in `settings`. With none, the greedy order is kept."""
    return _PlanSearch(variables, settings, arguments).find_best_sites()


class _PlanSearch:
    """Analyzes the plan of `settings` with further sites marked `sample`, within `MAX_SEARCH_WORK`."""

    def __init__(self, variables: VariableTable, settings: TraceSettings, arguments: ModelArguments) -> None:
        self._variables = variables
        self._settings = settings
        self._arguments = arguments
        self._remaining_work = MAX_SEARCH_WORK
        self._levels: dict[int, int] = {}  # by site; an absent one is a `PARAMETER`
        self._required_sites: set[int] = set()  # each was the only lower cause of some sample

    def find_best_sites(self) -> frozenset[int]:
        """Return the marks of a plan that samples fewer states than the greedy order does, if one is found.

        A sampled state hides its later refusals, so the search continues past plans that are no better.
        """
        plan = self._try_plan(frozenset())
        if plan is None or not (plan.analysis.conflicts and plan.analysis.site_depths):
            return frozenset()
        self._assign_levels(plan.analysis)
        best_plan = plan
        while new_sites := self._find_blocking_sites(plan.analysis):
            if (next_plan := self._try_plan(plan.sites | new_sites)) is None:
                break
            plan = next_plan
            best_plan = min(best_plan, plan, key=self._rank_plan)
        return self._remove_redundant_sites(best_plan).sites

    def _assign_levels(self, analysis: FixpointAnalysis) -> None:
        variables, depths = self._variables, analysis.site_depths
        self._levels = dict.fromkeys(variables.find_gaussian_sites(), _Level.GAUSSIAN_PARAMETER)
        self._levels |= dict.fromkeys(variables.find_receiving_sites(depths.keys()), _Level.INITIAL_VALUE)
        self._levels |= {site: _Level.STATE + depth - 1 for site, depth in depths.items()}

    def _get_level(self, sites: frozenset[int]) -> int:
        return max((self._levels.get(site, _Level.PARAMETER) for site in sites), default=_Level.PARAMETER)

    def _rank_plan(self, plan: _Plan) -> list[int]:
        """Return the number of sites that `plan` may sample at each level above `PARAMETER`, highest first.

        If it samples a state, the static sites count as 0, since they then decide little.
        """
        counts = Counter(self._levels.get(site, _Level.PARAMETER) for site in plan.analysis.sampled_sites)
        has_sampled_state = max(counts, default=_Level.PARAMETER) >= _Level.STATE
        return [
            0 if has_sampled_state and level < _Level.STATE else counts[level]
            for level in range(max(self._levels.values()), _Level.PARAMETER, -1)
        ]

    def _try_plan(self, sites: frozenset[int]) -> _Plan | None:
        """Return the plan that marks `sites`, or None if it is rejected or the work limit is reached."""
        if self._remaining_work <= 0:
            return None
        analysis = run_prefix_analysis(
            self._variables.bytecode,
            mark_sites_sampled(self._settings, sites),
            self._arguments,
            min(MAX_PREFIX_WORK, self._remaining_work),
            PREFIX_CHECKPOINT_COUNT,
        )
        self._remaining_work -= analysis.work_used
        # The greedy order is the costliest to analyze, and its first conflicts suffice.
        is_usable = not analysis.violations and not (sites and analysis.is_aborted)
        return _Plan(sites, analysis) if is_usable and not analysis.has_costly_steps else None

    def _find_blocking_sites(self, analysis: FixpointAnalysis) -> set[int]:
        """Return the unannotated sites that make `analysis` sample a site of a higher level.

        If there are none, return the states that make it sample another, as a stochastic variance does.
        """
        lower_sites: set[int] = set()
        equal_sites: set[int] = set()
        for sampled_sites, blocking_sites in analysis.conflicts:
            level = self._get_level(sampled_sites)
            candidates = {
                site: self._get_level(variable_sites)
                for variable_sites in blocking_sites
                for site in variable_sites - sampled_sites
                if site in self._variables.names_by_site and site not in analysis.settings.plan
            }
            causes = {site for site, site_level in candidates.items() if site_level < level}
            if len(causes) == 1:
                self._required_sites |= causes
            lower_sites |= causes
            equal_sites.update(site for site in candidates if candidates[site] == level >= _Level.STATE)
        return lower_sites or equal_sites

    def _remove_redundant_sites(self, plan: _Plan) -> _Plan:
        """Return `plan` without the sites that can stay symbolic too, such as `mu` in `phi * (x - mu)`."""
        # If a state is still sampled, a site that was required for that state may be redundant.
        has_sampled_state = self._get_level(frozenset(plan.analysis.sampled_sites)) >= _Level.INITIAL_VALUE
        for site in sorted(plan.sites if has_sampled_state else plan.sites - self._required_sites):
            smaller_plan = self._try_plan(plan.sites - {site})
            if smaller_plan and smaller_plan.analysis.sampled_sites < plan.analysis.sampled_sites:
                plan = smaller_plan
        return plan
