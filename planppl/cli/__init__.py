"""The command line: dispatches to a command, and converts its outcome into an exit status.

Only the module of the requested command is imported, so that `check` starts quickly.
"""

import gc
import io
import os
import sys
from argparse import ArgumentParser, HelpFormatter, Namespace
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from planppl import __version__
from planppl.diagnostics import Diagnostic, Error
from planppl.support.garbage_collection import reduce_gc_frequency
lazy from planppl.api.exceptions import convert_exception
lazy from planppl.cli.commands import backtest, check, compare, plans, psdd, run, simulate, tune
lazy from planppl.cli.output.error_reporting import print_diagnostics

# The statuses that a shell reports for a process killed by the signal: 128 plus its number.
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141


class CommandModule(Protocol):
    """The interface of each module in `planppl.cli.commands`."""

    def add_arguments(self, parser: ArgumentParser) -> None: ...

    def run_command(self, arguments: Namespace) -> int: ...


class Command(NamedTuple):
    """A command's line in the help text, and a function that resolves the lazy import of its module."""

    description: str
    load_module: Callable[[], CommandModule]


COMMANDS = frozendict(
    check=Command("prove that a program's plan holds for any data", lambda: check),
    run=Command("infer the posterior", lambda: run),
    backtest=Command("score forecasts from earlier rows against the later ones", lambda: backtest),
    compare=Command("rank models by their evidence on the same observations", lambda: compare),
    plans=Command("list the maximal satisfiable plans", lambda: plans),
    tune=Command("measure the plans on data, and choose a plan and a particle count", lambda: tune),
    simulate=Command("sample a data set from the model, as CSV", lambda: simulate),
    psdd=Command("learn and query distributions over constrained Boolean vectors", lambda: psdd),
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default the arguments of the process, and return its exit status."""
    command_line = list(sys.argv[1:] if argv is None else argv)
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # otherwise idle OpenBLAS threads busy-wait
    _prepare_standard_streams()
    try:
        with reduce_gc_frequency():
            exit_status = _dispatch_command(command_line)
            if argv is None:  # the process is about to exit, so skip the final garbage collections
                gc.freeze()
        sys.stdout.flush()
        return exit_status
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # An incomplete `check` must not look like a success. For other commands this is normal, as in `head`.
        return EXIT_BROKEN_PIPE if command_line[:1] == ["check"] else 0
    except OSError as error:
        print_diagnostics([Diagnostic("system-error", str(error))])
        return Error.exit_status
    except Exception as exception:
        converted = convert_exception(exception)
        print_diagnostics(converted.diagnostics)
        return converted.exit_status
    finally:
        _discard_unwritable_output()


def _prepare_standard_streams() -> None:
    """Replace each stream that the parent process closed, and make any text encodable on standard output."""
    if sys.stdin is None:
        sys.stdin = open(os.devnull)  # noqa: SIM115
    if sys.stdout is None:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _dispatch_command(command_line: list[str]) -> int:
    try:
        if not command_line or command_line[0] not in COMMANDS:
            return _print_overview(command_line)
        name, *command_arguments = command_line
        module = COMMANDS[name].load_module()
        parser = _create_parser(name, module)
        # These take several files, which may be on both sides of an option.
        has_files = name in ("check", "compare")
        parse_arguments = parser.parse_intermixed_args if has_files else parser.parse_args
        return module.run_command(parse_arguments(command_arguments))
    except SystemExit as request:  # argparse raises it after help, or for invalid arguments
        return int(request.code or 0)


def _create_parser(name: str, module: CommandModule) -> ArgumentParser:
    # argparse validates each argument with a formatter, which without a width imports shutil and its four
    # compression libraries to measure the terminal. Only the formatter that prints help needs that.
    parser = ArgumentParser(
        prog=f"planppl {name}",
        description=COMMANDS[name].description,
        formatter_class=partial(HelpFormatter, width=80),
    )
    module.add_arguments(parser)
    parser.formatter_class = HelpFormatter
    return parser


def _print_overview(command_line: list[str]) -> int:
    """Handle a `command_line` that names no command: print the version, the help or a usage error."""
    parser = ArgumentParser(
        prog="planppl",
        description="A probabilistic language for tracking and time series, with checked inference plans.",
        epilog="Exit status: 0 success; 1 the plan is not satisfiable; 2 an error; 3 inference failed.",
    )
    parser.add_argument("--version", action="version", version=f"planppl {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparsers.add_parser(name, help=command.description)
    parser.parse_args(command_line)
    parser.print_help(sys.stderr)
    return Error.exit_status


def _discard_unwritable_output() -> None:
    """Redirect a stream that cannot be flushed, or the flush at exit would fail and change the status."""
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
