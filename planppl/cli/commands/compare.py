"""`planppl compare`: ranks models by their evidence on the same observations."""

import sys
from argparse import ArgumentParser, Namespace

import planppl
from planppl.cli.options import READ_OPTION_NAMES, add_format_option, add_shared_options, extract_api_options
from planppl.cli.output.error_reporting import print_diagnostics
from planppl.cli.output.progress import show_progress_bar
from planppl.cli.output.rendering import create_renderer
lazy from planppl.cli.output.encoding import write_json_lines

TABLE_HEADER = ("model", "log evidence", "error", "difference", "probability")


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the arguments of `compare` on `parser`."""
    parser.add_argument("files", nargs="+", metavar="FILE", help="the programs, at least two")
    add_shared_options(parser, "data", *READ_OPTION_NAMES)
    add_shared_options(parser, "arg", "model", "plan", "engine", "particles", "seed", "threads")
    add_format_option(parser, "json")


def run_command(arguments: Namespace) -> int:
    """Compare the programs in `arguments`, print their ranking, and return the exit status."""
    with show_progress_bar() as progress:
        options = extract_api_options(arguments, "files")
        comparison = planppl.compare(arguments.files, progress=progress, **options)
    if arguments.format == "json":
        write_json_lines([comparison.to_dict()])
    else:
        best_log_evidence = comparison.models[0]["log_evidence"]
        rows = [
            [
                model["file"],
                f"{model['log_evidence']:.2f}",
                f"{model['error']:.2g}" if model["error"] else "exact",
                f"{model['log_evidence'] - best_log_evidence:.2f}",
                f"{model['probability']:.3g}",
            ]
            for model in comparison.models
        ]
        create_renderer(sys.stdout).write_table(TABLE_HEADER, rows)
    sys.stdout.flush()
    print_diagnostics(comparison.diagnostics)
    return 0
