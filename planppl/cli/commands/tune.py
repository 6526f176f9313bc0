"""`planppl tune`: measures each plan on the data, and recommends a plan and a particle count."""

import sys
from argparse import ArgumentParser, Namespace

import planppl
from planppl.cli.options import (
    READ_OPTION_NAMES,
    add_format_option,
    add_program_argument,
    add_shared_options,
    extract_api_options,
    format_plan,
    parse_duration,
)
from planppl.cli.output.progress import show_progress_bar
from planppl.cli.output.rendering import create_renderer
lazy from planppl.api.tuning import TrialSummary, TuningResult
lazy from planppl.cli.output.encoding import write_json_lines

TABLE_HEADER = ("symbolic", "particles", "seconds", "error of means (sd)", "error of log evidence")


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the arguments of `tune` on `parser`."""
    add_program_argument(parser)
    parser.add_argument(
        "--budget",
        type=parse_duration,
        default=1.0,
        metavar="TIME",
        help="the time that one run may take, such as 500ms, 3s or 2m (default: 1s)",
    )
    add_shared_options(parser, "data", "arg", "seed", "threads", "engine", "model", *READ_OPTION_NAMES)
    add_format_option(parser, "json")


def run_command(arguments: Namespace) -> int:
    """Tune the program in `arguments`, print the trials, and return the exit status."""
    with show_progress_bar() as progress:
        tuning = planppl.load(arguments.file).tune(progress=progress, **extract_api_options(arguments))
    if arguments.format == "json":
        write_json_lines([tuning])
    else:
        _print_trials(tuning)
    return 0


def _print_trials(tuning: TuningResult) -> None:
    best_options = f"--particles {tuning['particles']}"
    if tuning["plan"]:
        best_options = f"--plan {format_plan(tuning['plan'])} {best_options}"
    renderer = create_renderer(sys.stdout)
    renderer.write_table(TABLE_HEADER, map(_format_trial, tuning["trials"]))
    renderer.write_line()
    renderer.write_fields({"best": best_options})


def _format_trial(trial: TrialSummary) -> list[str]:
    """Return the cells of `trial` under `TABLE_HEADER`."""
    symbolic_names = [name for name, choice in trial["plan"].items() if choice == "symbolic"]
    label = ", ".join(symbolic_names) or "nothing"
    if "failure" in trial:
        return [label, "failed"]
    if trial["exact"]:
        errors = ["exact", "exact"]
    else:
        errors = [f"{trial['error']:.2g}", f"{trial['log_evidence_error']:.2g}"]
    return [label, f"{trial['particles']:,}", f"{trial['seconds']:.2g}", *errors]
