"""`planppl backtest`: scores a model's forecasts from successive origins."""

import sys
from argparse import ArgumentParser, Namespace

import planppl
from planppl.cli.options import (
    READ_OPTION_NAMES,
    add_format_option,
    add_program_argument,
    add_shared_options,
    extract_api_options,
    make_integer_parser,
)
from planppl.cli.output.error_reporting import print_diagnostics
from planppl.cli.output.progress import show_progress_bar
from planppl.cli.output.rendering import create_renderer
lazy from planppl.cli.output.encoding import write_json_lines

# The column of each score, and its format.
SCORE_COLUMNS = frozendict(
    mae=("MAE", ".4g"),
    naive_mae=("naive MAE", ".4g"),
    rmse=("RMSE", ".4g"),
    crps=("CRPS", ".4g"),
    log_score=("log score", ".3f"),
    coverage_90=("90% coverage", ".1%"),
)
LEGEND = "A naive forecast repeats the last observation. For the log score alone, higher is better."


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the arguments of `backtest` on `parser`."""
    add_program_argument(parser)
    count = make_integer_parser(1)
    parser.add_argument("--horizon", type=count, required=True, metavar="H", help="the rows in each forecast")
    parser.add_argument("--origins", type=count, required=True, metavar="K", help="the number of forecasts")
    parser.add_argument("--stride", type=count, metavar="S", help="the rows between origins (default: H)")
    add_shared_options(parser, "data", *READ_OPTION_NAMES)
    add_shared_options(parser, "arg", "model", "plan", "engine", "particles", "seed", "threads")
    parser.add_argument("--plot", metavar="FILE", help="plot the forecasts to a .png or .svg file")
    add_format_option(parser, "json")


def run_command(arguments: Namespace) -> int:
    """Backtest the program in `arguments`, print its scores, and return the exit status."""
    with show_progress_bar() as progress:
        backtest = planppl.load(arguments.file).backtest(progress=progress, **extract_api_options(arguments))
    if arguments.format == "json":
        write_json_lines([backtest.to_dict()])
    else:
        _print_scores(backtest)
    sys.stdout.flush()
    print_diagnostics(backtest.diagnostics)
    return 0


def _print_scores(backtest: planppl.Backtest) -> None:
    renderer = create_renderer(sys.stdout)
    rows = [
        [
            name,
            *(
                "-" if scores[key] is None else format(scores[key], spec)
                for key, (_, spec) in SCORE_COLUMNS.items()
            ),
        ]
        for name, scores in backtest.scores.items()
    ]
    renderer.write_table(["", *(title for title, _ in SCORE_COLUMNS.values())], rows)
    renderer.write_line()
    renderer.write_line(LEGEND, "dim")
    renderer.write_line()
    origins, index = backtest.origins, backtest.time_index
    ends = [
        f"row {origin:,}"
        + (f" ({label})" if index is not None and (label := index.format_label(origin - 1)) else "")
        for origin in dict.fromkeys([origins[0], origins[-1]])
    ]
    renderer.write_fields(
        {
            "origins": f"{len(origins):,}, after {' to '.join(ends)}",
            "horizon": f"{backtest.horizon:,} row{'s' * (backtest.horizon > 1)}",
            "seed": str(backtest.seed),
        }
    )
