"""`planppl plans`: lists the maximal satisfiable plans."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
lazy import json

import planppl
from planppl.cli.options import (
    add_format_option,
    add_program_argument,
    add_shared_options,
    extract_api_options,
    format_plan,
)
from planppl.diagnostics import Diagnostic, PlanError
from planppl.diagnostics.escaping import escape_unprintable
lazy from planppl.cli.output.error_reporting import print_diagnostics
lazy from planppl.cli.output.rendering import format_plan_fields

CHOICE_MEANINGS = frozendict(
    symbolic="exact in each particle, on any data",
    sample="sampled, so the accuracy depends on the particle count",
)


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the arguments of `plans` on `parser`."""
    add_program_argument(parser)
    add_shared_options(parser, "engine", "model")
    add_format_option(parser, "json")


def run_command(arguments: Namespace) -> int:
    """Print the plans of the program in `arguments`. The exit status is 1 if there is none."""
    search = planppl.load(arguments.file).plans(**extract_api_options(arguments))
    if arguments.format == "json":
        print(json.dumps({"plans": search.plans, "partial": search.partial}))
    else:
        for plan in search.plans:
            print(*map(escape_unprintable, _describe_plan(plan)), sep="\n")
        if len(search.plans) > 1:
            print("# No plan keeps all these variables exact. `planppl tune` measures which one is best.")
    if search.partial:
        message = "the search reached its limit, so this list is partial"
        print_diagnostics([Diagnostic("partial-list", message, severity="warning")])
    return 0 if search.plans else PlanError.exit_status


def _describe_plan(plan: Mapping[str, str]) -> Iterator[str]:
    """Yield the option that selects `plan`, and then a comment on the variables of each choice."""
    yield f"--plan {format_plan(plan)}" if plan else "the model has no variable that needs a plan"
    for choice, names in format_plan_fields(plan).items():
        yield f"#   {CHOICE_MEANINGS[choice]}: {names}"
