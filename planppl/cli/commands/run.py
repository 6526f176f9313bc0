"""`planppl run`: runs inference on a file or on standard input, and prints the result."""

import contextlib
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

import planppl
from planppl.cli.options import (
    READ_OPTION_NAMES,
    Keywords,
    add_format_option,
    add_program_argument,
    add_shared_options,
    extract_api_options,
    make_integer_parser,
    parse_fraction,
    parse_fraction_list,
)
from planppl.cli.output.error_reporting import print_diagnostics
from planppl.cli.output.progress import show_progress_bar
from planppl.diagnostics import make_error
from planppl.diagnostics.escaping import escape_unprintable
from planppl.inference.options import METHODS
lazy from planppl.api.streaming.state_guard import lock_state_file
lazy from planppl.cli.output.human_writer import HumanWriter
lazy from planppl.cli.output.structured_writers import WRITER_BY_FORMAT
lazy from planppl.cli.output.writer import ResultWriter
lazy from planppl.cli.signals import SignalHandler
lazy from planppl.cli.stdin_stream import feed_from_stdin

type RunResult = planppl.Posterior | planppl.Groups

# How long a signal waits for the current rows of a stream, before it aborts the command.
SIGNAL_TIMEOUT_SECONDS = 0.5
SAVING_SIGNAL_TIMEOUT_SECONDS = 30.0  # with --save-state, where aborting loses all the rows of the run
EXIT_SIGNAL_OFFSET = 128  # plus the signal's number, as in a shell


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the arguments of `run` on `parser`."""
    add_program_argument(parser)
    parser.add_argument(
        "--data", metavar="FILE", help="the data file, which replaces the program's; - streams standard input"
    )
    add_shared_options(parser, *READ_OPTION_NAMES)
    add_shared_options(parser, "arg", "model", "plan", "engine", "seed", "threads")
    parser.add_argument(
        "--particles",
        type=make_integer_parser(1),
        metavar="N",
        help="the particle count (without this and --method, both are chosen from the Monte Carlo error)",
    )
    parser.add_argument("--method", choices=METHODS, help="the inference method")
    parser.add_argument(
        "--samples",
        type=make_integer_parser(1),
        metavar="N",
        help="the sample count of rejection, mh and hmc (default: --particles), and of pmmh",
    )
    _add_flag(parser, "--force", "run a plan that `check` rejects")
    parser.add_argument(
        "--resample-below",
        type=parse_fraction,
        metavar="F",
        help="resample when the effective sample size is below F times the particle count (default: 0.5)",
    )
    parser.add_argument(
        "--forecast", type=make_integer_parser(0), metavar="K", help="append K rows of missing cells"
    )
    parser.add_argument(
        "--future", metavar="FILE", help="append the rows of this file, with covariates, as a forecast"
    )
    parser.add_argument(
        "--quantiles", type=parse_fraction_list, metavar="P,Q", help="report these quantiles of each number"
    )
    _add_flag(parser, "--predictive", "predict each observation from the earlier ones, and any forecast's")
    _add_flag(parser, "--covariance", "report the covariance of the numbers in the result and in each yield")
    _add_flag(parser, "--probabilities", "report the probabilities of each number with few integer values")
    parser.add_argument("--save-state", metavar="FILE", help="save the filter's state after the last row")
    parser.add_argument(
        "--resume", metavar="FILE", help="continue from a saved state; --data then holds only the new rows"
    )
    _add_flag(parser, "--overwrite", "let --save-state replace a state whose rows this run lacks")
    _add_flag(
        parser, "--allow-repeated-rows", "let --resume read the rows that the state was last saved with"
    )
    parser.add_argument(
        "--on-error",
        choices=("stop", "skip"),
        help="skip reports a row that fails, and goes on (default: stop)",
    )
    _add_flag(parser, "--row-diagnostics", "add the row, its log-likelihood and the ESS to each jsonl yield")
    parser.add_argument("--by", metavar="COLUMN", help="run separately for each value of this column")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run the groups of --by on a Dask scheduler")
    parser.add_argument("--plot", metavar="FILE", help="plot the result to a .png or .svg file")
    parser.add_argument(
        "--plot-xy", metavar="X,Y", help="make --plot a track of these two series, with ellipses"
    )
    parser.add_argument(
        "--plot-diagnostics", metavar="FILE", help="plot the one-step errors and their calibration"
    )
    parser.add_argument(
        "--explain", action="store_true", help="report which variables were sampled, and what was compiled"
    )
    add_format_option(parser, "json", "jsonl", "csv")


def _add_flag(parser: ArgumentParser, name: str, help_text: str) -> None:
    """Declare the flag `name`, which is passed to the API only if it is given."""
    parser.add_argument(name, action="store_true", default=None, help=help_text)


def run_command(arguments: Namespace) -> int:
    """Run the program in `arguments`, and return the exit status: with `--by`, the highest of any group."""
    model = planppl.load(arguments.file)
    options = extract_api_options(arguments, "data", "explain")
    writer = create_result_writer(arguments.format, arguments.quantiles or [], arguments.by is not None)
    if arguments.row_diagnostics and arguments.format != "jsonl":
        raise make_error("bad-option", "`--row-diagnostics` needs `--format jsonl`")
    writer.has_row_diagnostics = bool(arguments.row_diagnostics)
    writer.has_predictive = bool(arguments.predictive)
    writer.has_covariance = bool(arguments.covariance)
    if arguments.format == "human":
        options.setdefault("probabilities", "result")
    result: RunResult
    if arguments.data == "-":
        timeout = SAVING_SIGNAL_TIMEOUT_SECONDS if arguments.save_state else SIGNAL_TIMEOUT_SECONDS
        signals = SignalHandler(timeout)
        try:
            result = _run_on_stdin(model, options, writer, arguments, signals)
        except KeyboardInterrupt, OSError:
            if not signals.received_signal:
                raise
        if signals.received_signal:
            return EXIT_SIGNAL_OFFSET + signals.received_signal
    elif arguments.save_state or arguments.on_error == "skip":
        result = _run_file_as_stream(model, options, writer, arguments)
    else:
        with show_progress_bar() as progress:
            result = model.run(arguments.data, progress=progress, **options)
        _print_result(result, writer, arguments)
    if isinstance(result, planppl.Posterior):
        return 0
    return max((error.exit_status for error in result.errors.values()), default=0)


def create_result_writer(output_format: str, quantiles: Sequence[float], is_grouped: bool) -> ResultWriter:
    """Return the writer of `output_format`. The human format is separate so that it imports no orjson."""
    if output_format == "human":
        return HumanWriter(quantiles, is_grouped)
    return WRITER_BY_FORMAT[output_format](quantiles, is_grouped)


def _run_on_stdin(
    model: planppl.Model,
    options: Keywords,
    writer: ResultWriter,
    arguments: Namespace,
    signals: SignalHandler,
) -> RunResult:
    """Filter standard input until it ends or one of `signals` arrives, and print the result."""
    with lock_state_file(arguments.save_state):
        stream = model.stream(**options)
        with signals.install_handlers():
            feed_from_stdin(stream, writer, arguments, signals)
            if signals.received_signal and arguments.save_state:
                stream.save_state(
                    arguments.save_state
                )  # at once, since a supervisor may kill the process next
                cause = signals.received_signal.name.replace("SIGINT", "Ctrl-C")
                message = (
                    f"{cause} ended the data: the saved state is that after {stream.rows:,} rows in total"
                )
                stream.add_warning("interrupted", message)
            return _finish_stream(stream, writer, arguments)


def _run_file_as_stream(
    model: planppl.Model, options: Keywords, writer: ResultWriter, arguments: Namespace
) -> RunResult:
    with lock_state_file(arguments.save_state):
        with show_progress_bar() as progress:
            stream = model.stream(progress=progress, **options)
            stream.read_data(arguments.data)
        print_diagnostics(warning for warning in stream.take_live_warnings() if warning.code == "skipped-row")
        return _finish_stream(stream, writer, arguments)


def _finish_stream(
    stream: planppl.Stream | planppl.GroupStream, writer: ResultWriter, arguments: Namespace
) -> RunResult:
    """Print the result of `stream`. The state is saved last, so a failed command can be repeated."""
    with stream.finish_with_deferred_save() as result, contextlib.suppress(BrokenPipeError):
        _print_result(result, writer, arguments)
    return result


def _print_result(result: RunResult, writer: ResultWriter, arguments: Namespace) -> None:
    posteriors = {"": result} if isinstance(result, planppl.Posterior) else result
    writer.posteriors = posteriors
    writer.has_index = writer.has_index or any(
        posterior.time_index is not None for posterior in posteriors.values()
    )
    if writer.needs_labels:
        writer.remaining_labels = {
            group: iter(posterior.get_yield_labels() or ()) for group, posterior in posteriors.items()
        }
    if isinstance(result, planppl.Posterior):
        for yields in result.take_yields():
            writer.add_final_yields(yields)
    for group, posterior in posteriors.items() if writer.has_predictive else ():
        writer.add_predictions(posterior.take_predictions(), group)
    writer.write_summary(result.to_dict())
    if arguments.explain:
        file = sys.stdout if arguments.format == "human" else sys.stderr
        print("", *map(escape_unprintable, result.explanation), sep="\n", file=file)
    sys.stdout.flush()
    writer.report_diagnostics(result.diagnostics)
