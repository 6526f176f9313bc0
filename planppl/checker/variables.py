"""Maps the variable names in a plan to sample sites.

A *variable* is the set of sites that assign to one name in one function. Its qualified name is
`function.name`, and a plan may use `name` alone if that is unique.

An *anonymous* site is one whose value is not assigned directly, as in `scale = abs(sample(...))`. It is a
variable of its own, `scale#1`: the target of its statement, and its ordinal among such sites in the function.
"""

import ast
from collections import Counter
from collections.abc import Collection, Mapping, Set

from planppl.bytecode.instructions import MAIN_FUNCTION_KEY
from planppl.bytecode.program import BytecodeProgram
from planppl.checker.assignments import DEFAULT_TARGET_NAME, AssignmentAnalysis
from planppl.diagnostics import Source, make_error
from planppl.frontend import Program
from planppl.frontend.program import find_reachable_names
from planppl.frontend.suggestions import suggest_similar_name

PLAN_ANNOTATIONS = ("symbolic", "sample", "auto")


class VariableTable:
    """The random variables of `bytecode` that are reachable from the model `model_name` or a top level."""

    def __init__(self, bytecode: BytecodeProgram, model_name: str) -> None:
        self.bytecode = bytecode
        self._assignments = AssignmentAnalysis(bytecode)
        reachable_functions = _find_reachable_functions(bytecode.program, model_name)
        has_anonymous_site = not all(site.name for site in bytecode.sites)
        target_names = self._assignments.find_target_names() if has_anonymous_site else {}
        anonymous_counts = Counter[str]()  # by qualified target name
        self.sites_by_qualified_name: dict[str, list[int]] = {}
        for site_index, site in enumerate(bytecode.sites):
            if (site.span.source, site.function_name.partition(".")[0]) not in reachable_functions:
                continue
            prefix = "" if site.function_name == MAIN_FUNCTION_KEY else f"{site.function_name}."
            qualified_name = prefix + (site.name or target_names.get(site_index, DEFAULT_TARGET_NAME))
            if not site.name:
                anonymous_counts[qualified_name] += 1
                qualified_name += f"#{anonymous_counts[qualified_name]}"
            self.sites_by_qualified_name.setdefault(qualified_name, []).append(site_index)

        short_names = {name: name.rpartition(".")[2] for name in self.sites_by_qualified_name}
        short_name_counts = Counter(short_names.values())
        self.sites_by_name: dict[str, list[int]] = {}  # by the shortest name that is unambiguous
        for qualified_name, short_name in short_names.items():
            name = short_name if short_name_counts[short_name] == 1 else qualified_name
            self.sites_by_name[name] = self.sites_by_qualified_name[qualified_name]
        self.names_by_site = {site: name for name, sites in self.sites_by_name.items() for site in sites}

    def get_name(self, site: int) -> str:
        """Return the name of the variable of `site` for a message: its source text if it is anonymous."""
        name = None if self.is_anonymous(site) else self.names_by_site.get(site)
        return name or self.bytecode.sites[site].span.text

    def is_anonymous(self, site: int) -> bool:
        """Return whether the value of `site` is not assigned directly to a name."""
        return self.bytecode.sites[site].name is None

    def find_gaussian_sites(self) -> set[int]:
        """Return the sites whose argument is written as a Gaussian."""
        return self._assignments.find_sites_by_family(("Gaussian", "Normal", "MvGaussian"))

    def has_recursive_site(self) -> bool:
        """Return whether a function with a site calls itself directly."""
        function_names = {site.function_name for site in self.bytecode.sites}
        return any(
            isinstance(node, ast.Name) and node.id == name
            for name, function in self.bytecode.program.main_module.functions.items()
            if name in function_names
            for node in ast.walk(function)
        )

    def find_receiving_sites(self, source_sites: Set[int]) -> set[int]:
        """Return `source_sites`, and the sites of each variable that is assigned a value of one of them."""
        receiving_sites = set(source_sites)
        for name, sites in self.sites_by_name.items():
            if self.find_source_names(name, source_sites):
                receiving_sites.update(sites)
        return receiving_sites

    def find_source_names(self, name: str, source_sites: Collection[int]) -> list[str]:
        """Return the variables with a site in `source_sites` whose values are assigned to `name`."""
        first_site = self.sites_by_name[name][0]
        if not source_sites or self.is_anonymous(first_site):
            return []
        sites = self._assignments.find_assigned_sites(first_site).intersection(source_sites)
        return list(
            dict.fromkeys(self.names_by_site.get(site) or self.get_name(site) for site in sorted(sites))
        )

    def resolve_plan(self, overrides: Mapping[str, str] | None = None) -> dict[int, str]:
        """Return the annotations other than `auto` by site, after applying `overrides`, which is by name."""
        plan = {site: self.bytecode.sites[site].plan or "auto" for site in self.names_by_site}
        for name, annotation in (overrides or {}).items():
            if annotation not in PLAN_ANNOTATIONS:
                raise make_error(
                    "bad-plan", f"the plan for `{name}` must be symbolic, sample or auto, got {annotation!r}"
                )
            plan.update(dict.fromkeys(self._resolve_name(str(name)), annotation))
        return {site: annotation for site, annotation in plan.items() if annotation != "auto"}

    def _resolve_name(self, name: str) -> list[int]:
        """Return the sites of the variable `name`, or raise `bad-plan` if it is ambiguous or unknown."""
        if sites := self.sites_by_name.get(name) or self.sites_by_qualified_name.get(name):
            return sites
        tables = self.sites_by_name, self.sites_by_qualified_name
        # The target of a comprehension or of `append` stands for its anonymous variables.
        if sites := [*table[key] for table in tables for key in table if key.partition("#")[0] == name]:
            return sites
        matches = [f"`{candidate}`" for candidate in self.sites_by_name if candidate.endswith(f".{name}")]
        if matches:
            raise make_error(
                "bad-plan", f"`{name}` is used in several functions: write {' or '.join(matches)}"
            )
        known_names = ", ".join(self.sites_by_name) or "none"
        hint = suggest_similar_name(name, self.sites_by_name) or f": it has {known_names}"
        raise make_error("bad-plan", f"the model has no random variable `{name}`{hint}")

    def classify_variables(
        self, sampled_sites: Collection[int], marginalized_sites: Collection[int]
    ) -> dict[str, str]:
        """Return, by name, `symbolic` (never sampled), `sample` (always sampled) or `dynamic` (either).

        A variable whose initial value is symbolic is `dynamic` if a sampled value is assigned to it later.
        """

        def classify_variable(name: str) -> str:
            sites = self.sites_by_name[name]
            if not any(site in sampled_sites for site in sites):
                return "dynamic" if self.find_source_names(name, sampled_sites) else "symbolic"
            return "dynamic" if any(site in marginalized_sites for site in sites) else "sample"

        return {name: classify_variable(name) for name in self.sites_by_name}


def _find_reachable_functions(program: Program, model_name: str) -> set[tuple[Source, str]]:
    """Return the source and name of each top level, and of each function that those or the model may call."""
    roots = [(program.main_module, model_name)]
    for module in program.modules:
        for statement in module.tree.body:
            if not isinstance(statement, ast.FunctionDef):
                roots += [(module, name) for name in _collect_names(statement)]
    reachable_names = find_reachable_names(
        roots, lambda module, name: _collect_names(module.functions[name]) if name in module.functions else ()
    )
    top_levels = {(module.source, MAIN_FUNCTION_KEY) for module in program.modules}
    return top_levels | {(module.source, name) for module, name in reachable_names}


def _collect_names(root: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(root) if isinstance(node, ast.Name)}
