"""`planppl check`: prints verdicts and diagnostics, for a terminal, an editor or CI."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
lazy import json

import planppl
from planppl.api.exceptions import convert_exception
from planppl.cli.options import Keywords, add_shared_options, extract_api_options
from planppl.diagnostics import Diagnostic, Error, Fix, PlanError, Source, Span, make_error
from planppl.frontend.sources import MAX_SOURCE_BYTES, decode_source, get_resource_directory, is_python_file
lazy from planppl.api.python_files import check_model, select_models
lazy from planppl.cli.output.rendering import format_plan_fields
lazy from planppl.cli.output.source_snippets import render_diagnostic
lazy from planppl.cli.output.terminal import TerminalRenderer, make_literal_text
lazy from planppl.diagnostics import formats
lazy from planppl.diagnostics.escaping import escape_unprintable
lazy from planppl.diagnostics.fixes import apply_edits_to_bytes, group_edits_by_source
lazy from planppl.support.files import write_atomically

OUTPUT_FORMATS = ("human", "gnu", "json", "github", "sarif")
EXIT_STATUS_BY_VERDICT = frozendict({True: 0, False: PlanError.exit_status, None: Error.exit_status})
MAX_FIXES_PER_FILE = 20  # rounds of `--fix`, each followed by a new check; the limit ensures termination

type Reports = list[tuple[str | None, planppl.Report]]  # each with its model's name, in a Python file


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the arguments of `check` on `parser`."""
    parser.add_argument("files", nargs="+", metavar="FILE", help=".ppl or .py files; - reads standard input")
    add_shared_options(parser, "plan", "engine", "model")
    parser.add_argument(
        "--format", choices=OUTPUT_FORMATS, help="the output format (default: human on a terminal, else gnu)"
    )
    parser.add_argument(
        "--columns", choices=("characters", "bytes"), help="the unit of column numbers (default: characters)"
    )
    parser.add_argument(
        "--stdin-filename",
        metavar="NAME",
        help="the path of the program on standard input, for its diagnostics and imports",
    )
    parser.add_argument("--fix", action="store_true", help="apply the verified changes to the annotations")


def run_command(arguments: Namespace) -> int:
    """Check each file in `arguments`, and return the highest of their exit statuses."""
    if arguments.fix and (arguments.plan or "-" in arguments.files):
        message = "`--fix` edits a file's annotations, so it cannot be combined with `-` or `--plan`"
        raise make_error("bad-option", message)
    output_format = arguments.format or ("human" if sys.stdout.isatty() else "gnu")
    exit_status = 0
    all_diagnostics: list[Diagnostic] = []
    for path in arguments.files:
        name = (arguments.stdin_filename or "<stdin>") if path == "-" else path
        for model_name, report in _check_file(path, name, arguments):
            file_span = Span(Source(name), 0)
            diagnostics = [item._replace(span=item.span or file_span) for item in report.diagnostics]
            if arguments.columns == "bytes" and output_format not in ("human", "sarif"):
                diagnostics = list(map(formats.convert_columns_to_bytes, diagnostics))
            _print_report(output_format, name, model_name, report._replace(diagnostics=tuple(diagnostics)))
            exit_status = max(exit_status, EXIT_STATUS_BY_VERDICT[report.satisfiable])
            all_diagnostics += diagnostics
    if output_format == "sarif":
        print(json.dumps(formats.build_sarif_log(all_diagnostics, planppl.__version__), indent=1))
    return exit_status


def _check_file(path: str, name: str, arguments: Namespace) -> Reports:
    """Return the reports for `path`, which diagnostics call `name`. Apply their fixes if `arguments` ask."""
    options = extract_api_options(arguments, "files", "columns", "stdin_filename", "fix")
    content = (
        sys.stdin.buffer.read(-1 if is_python_file(name) else MAX_SOURCE_BYTES + 1) if path == "-" else None
    )
    try:
        reports = _check_program(name, content, options)
        for _ in range(MAX_FIXES_PER_FILE if arguments.fix else 0):
            diagnostics = (item for _, report in reports for item in report.diagnostics)
            fix = next((item.fix for item in diagnostics if item.fix and item.fix.edits), None)
            if fix is None:
                break
            _apply_fix(fix)
            print(escape_unprintable(f"{path}: fixed: {fix.message}"), file=sys.stderr)
            reports = _check_program(name, content, options)
        return reports
    except Exception as exception:
        return [(None, _convert_to_report(exception))]


def _check_program(name: str, content: bytes | None, options: Keywords) -> Reports:
    """Return the reports for the file `name`, or for `content` in its place."""
    if not is_python_file(name):
        if content is None:
            return [(None, planppl.load(name).check(**options))]
        text = decode_source(name, content).text
        return [(None, planppl.loads(text, name, Path(name).parent).check(**options))]
    reports: Reports = []
    model_options = {key: value for key, value in options.items() if key != "model"}
    for model_name, definition in select_models(name, content, options.get("model")):
        try:
            reports.append((model_name, check_model(definition, **model_options)))
        except Exception as exception:
            reports.append((model_name, _convert_to_report(exception)))
    return reports


def _convert_to_report(exception: Exception) -> planppl.Report:
    """Return an error, even an internal one, as a report, so that the remaining models are still checked."""
    if isinstance(exception, OSError):
        raise exception
    error = convert_exception(exception)
    return planppl.Report(False if isinstance(error, PlanError) else None, {}, error.diagnostics)


def _apply_fix(fix: Fix) -> None:
    """Edit the files of `fix`. None is written unless the edits apply to all of them."""
    contents_by_path = {}
    for source, edits in group_edits_by_source(fix).items():
        path = Path(source.name)
        if path.resolve().parent == get_resource_directory("stdlib").resolve():
            message = "the fix would edit planppl's standard library: use `--plan`, or copy this file"
            raise make_error("cannot-fix", message, edits[0].span)
        contents_by_path[path] = apply_edits_to_bytes(path.read_bytes(), source, edits)
    for path, content in contents_by_path.items():
        write_atomically(path, content)


def _print_report(output_format: str, name: str, model_name: str | None, report: planppl.Report) -> None:
    """Print the `report` of the file `name`. SARIF is one document for all files, so it prints nothing."""
    match output_format:
        case "json":
            verdict = {
                "file": name,
                "satisfiable": report.satisfiable,
                "plan": report.plan,
                "diagnostics": list(map(formats.convert_to_json, report.diagnostics)),
                **({"model": model_name} if model_name else {}),
            }
            print(json.dumps(verdict))
        case "gnu":
            for diagnostic in report.diagnostics:
                print(*formats.format_gnu_lines(diagnostic), sep="\n")
        case "github":
            for diagnostic in report.diagnostics:
                print(formats.format_github_annotation(diagnostic))
        case "human":
            for diagnostic in report.diagnostics:
                render_diagnostic(diagnostic, sys.stdout)
            if report.satisfiable:
                _print_satisfiable_plan(f"{name}: {model_name}" if model_name else name, report.plan)


def _print_satisfiable_plan(name: str, plan: dict[str, str]) -> None:
    renderer = TerminalRenderer(sys.stdout)
    heading = make_literal_text(f"{name}: ") + make_literal_text("the plan holds", "bold green")
    renderer.print(heading, soft_wrap=True)
    renderer.write_fields({f"  {choice}": names for choice, names in format_plan_fields(plan).items()})
