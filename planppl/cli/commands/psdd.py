"""`planppl psdd`: learns, evaluates, queries and samples distributions over constrained Boolean vectors."""

import contextlib
import io
import math
import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterator, Mapping

import planppl
from planppl import psdd
from planppl.cli.options import (
    add_format_option,
    add_shared_options,
    extract_api_options,
    make_integer_parser,
    parse_fraction,
)
from planppl.cli.output.progress import show_progress_bar
from planppl.cli.output.rendering import create_renderer, format_value
from planppl.diagnostics import Error, make_error
from planppl.psdd.learning.options import LEARNING_METHODS, WEIGHTING_METHODS
from planppl.support.files import require_writable, write_atomically, write_csv
lazy from planppl.cli.output.encoding import write_json_lines
lazy from planppl.psdd.circuits.circuit import MISSING_BIT, BitArray
lazy from planppl.psdd.formats.bit_table import read_bit_table

type ReportFields = dict[str, object]

CSV_CHUNK_ROWS = 1024  # rows that are encoded at once, which bounds the size of the temporary array
BIT_BY_TEXT = frozendict({"0": 0, "1": 1, "false": 0, "true": 1})
SAMPLE_METHOD_FLAGS = frozendict(
    {
        "--exact": "enforce the constraint exactly, which may take exponential space",
        "--defer": "forget variables only at the leaves, which is faster",
        "--reuse": "share the nodes that have the same formula",
        "--split-free": "partition the unconstrained variables (default: only if there is no constraint)",
    }
)


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the subcommands of `psdd` and their arguments on `parser`."""
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)

    def add_subcommand(name: str, handler: Callable[[Namespace], None], description: str) -> ArgumentParser:
        subparser = subparsers.add_parser(name, help=description, description=description)
        subparser.set_defaults(handler=handler)
        if name != "learn":
            subparser.add_argument(
                "model", metavar="MODEL", help="a saved model, or a .psdd, .sdd or .cnf file"
            )
        if name in ("learn", "eval"):
            subparser.add_argument("data", metavar="DATA", help="a table of bits")
        if name in ("query", "sample"):
            subparser.add_argument(
                "--given",
                type=_parse_evidence,
                action="extend",
                metavar="1=1,NAME=0",
                help="condition on these bits, by variable number or name",
            )
        if name != "sample":
            add_format_option(subparser, "json")
        return subparser

    _add_learning_options(add_subcommand("learn", _learn_model, "learn a model from rows of bits"))
    add_subcommand("eval", _evaluate_rows, "compute the log-likelihood of rows, marginalizing missing bits")
    add_subcommand("query", _query_model, "compute the probability, marginals and most probable state")
    add_subcommand("info", _describe_model, "report a model's size, model count and entropy")
    sample_parser = add_subcommand("sample", _sample_rows, "sample rows, as CSV")
    sample_parser.add_argument(
        "--samples",
        type=make_integer_parser(0),
        default=10,
        metavar="N",
        help="the number of rows (default: 10)",
    )
    sample_parser.add_argument("--out", metavar="FILE", help="the output file (default: standard output)")
    add_shared_options(sample_parser, "seed")


def _add_learning_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--constraint", metavar="FILE", help="a .cnf file, an .sdd file, or a .ppl that defines `constraint`"
    )
    parser.add_argument(
        "--out", metavar="MODEL", help="the output file: JSON, or one circuit as text if it ends in .psdd"
    )
    parser.add_argument("--vtree", metavar="FILE", help="learn a single circuit, and save its vtree here")
    parser.add_argument(
        "--method",
        choices=LEARNING_METHODS,
        help="the learning method (default: auto); only `sample` may relax the constraint",
    )
    parser.add_argument(
        "--weights",
        choices=WEIGHTING_METHODS,
        help="fit each circuit separately, then choose the mixture weights by this method",
    )
    parser.add_argument(
        "--circuits", type=make_integer_parser(1), metavar="N", help="the number of circuits in the mixture"
    )
    parser.add_argument(
        "--smoothing", type=float, metavar="ROWS", help="each node's pseudo-count (default: cross-validated)"
    )
    parser.add_argument(
        "--splits",
        type=make_integer_parser(0),
        metavar="N",
        help="for --method strudel: the maximum number of splits (default: 5000)",
    )
    add_shared_options(parser, "seed", "threads")

    sample_options = parser.add_argument_group("options of --method sample")
    sample_options.add_argument(
        "--primes",
        type=make_integer_parser(1),
        metavar="K",
        help="the number of primes in a partial partition (default: 16, halved where a circuit is too large)",
    )
    sample_options.add_argument(
        "--lean",
        type=parse_fraction,
        metavar="P",
        help="the probability that a vtree node assigns a variable to its right child",
    )
    for flag, description in SAMPLE_METHOD_FLAGS.items():
        sample_options.add_argument(flag, action=BooleanOptionalAction, help=description)


def run_command(arguments: Namespace) -> int:
    """Run the subcommand that `arguments` selects, and return the exit status."""
    arguments.handler(arguments)
    return 0


def _learn_model(arguments: Namespace) -> None:
    _require_output_paths([arguments.out, arguments.vtree], [arguments.data, arguments.constraint])
    constraint = arguments.constraint
    if constraint and constraint.lower().endswith(".ppl"):
        constraint = planppl.load(constraint)
    options = extract_api_options(arguments, "handler", "data", "constraint", "out", "vtree")
    if arguments.vtree and options.setdefault("circuits", 1) != 1:
        message = f"`--vtree` needs a single circuit, got `--circuits {arguments.circuits}`"
        raise make_error("bad-option", message)
    with show_progress_bar() as progress:
        model = psdd.learn(arguments.data, constraint, progress=progress, **options)
    if arguments.out:
        model.save(arguments.out)
    if arguments.vtree:
        model.vtree.save(arguments.vtree)
    fields = _summarize_model(model) | {"saved": arguments.out}
    if len(model.circuits) > 1 and (arguments.out or "").lower().endswith(".psdd"):
        fields["note"] = "an ensemble is saved as JSON; for the .psdd format, add --circuits 1"
    _print_fields(fields, arguments.format)


def _evaluate_rows(arguments: Namespace) -> None:
    model = psdd.load(arguments.model)
    bits = read_bit_table(arguments.data, model.variables, model.names).bits
    log_likelihoods = model.compute_log_likelihoods(bits)
    finite_log_likelihoods = log_likelihoods[log_likelihoods > -math.inf]
    row_count = len(log_likelihoods)
    fields: ReportFields = {
        "rows": row_count,
        "mean_log_likelihood": float(log_likelihoods.mean()) if row_count else None,
        "impossible_rows": row_count - len(finite_log_likelihoods),
    }
    if 0 < len(finite_log_likelihoods) < row_count:
        fields["mean_over_possible_rows"] = float(finite_log_likelihoods.mean())
    if empty_row_count := int((bits == MISSING_BIT).all(axis=1).sum()):  # each has probability 1
        fields["empty_rows"] = empty_row_count
    _print_fields(fields, arguments.format)


def _query_model(arguments: Namespace) -> None:
    model = psdd.load(arguments.model)
    evidence = _collect_evidence(arguments)
    log_probability = model.log_probability(evidence)
    fields: ReportFields = {"probability": math.exp(log_probability), "log_probability": log_probability}
    if log_probability == -math.inf:
        _print_fields(fields | {"marginals": None, "mpe": None}, arguments.format)
        return

    marginals = model.marginals(evidence).tolist()
    mpe = model.mpe(evidence)
    if arguments.format == "json":
        fields["marginals"] = marginals
        fields["mpe"] = {"state": mpe.state, "probability": mpe.probability, "exact": mpe.exact}
    else:
        mpe_label = "most probable" if mpe.exact else "best found"
        rows = zip(model.names or range(1, model.variables + 1), marginals, mpe.state, strict=True)
        create_renderer(sys.stdout).write_table(
            ["variable", "marginal", mpe_label], (list(map(format_value, row)) for row in rows)
        )
        print()
        fields[f"{mpe_label} state's probability"] = mpe.probability
    _print_fields(fields, arguments.format)


def _describe_model(arguments: Namespace) -> None:
    model = psdd.load(arguments.model)
    fields = _summarize_model(model)
    fields["model_count"] = None
    with contextlib.suppress(Error):  # the union of the supports of relaxed circuits may be too large
        fields["model_count"] = model.model_count()
    fields["entropy"], fields["entropy_standard_error"] = model.entropy()
    _print_fields(fields, arguments.format)


def _sample_rows(arguments: Namespace) -> None:
    _require_output_paths([arguments.out], [arguments.model])
    model = psdd.load(arguments.model)
    states = model.sample(arguments.samples, _collect_evidence(arguments), arguments.seed)
    header = io.StringIO()
    if model.names:
        write_csv(header, [model.names])
    if arguments.out:
        write_atomically(arguments.out, b"".join([header.getvalue().encode(), *_encode_bit_rows(states)]))
    else:
        sys.stdout.write(header.getvalue())
        sys.stdout.writelines(map(bytes.decode, _encode_bit_rows(states)))


def _encode_bit_rows(states: BitArray) -> Iterator[bytes]:
    """Yield `states`, of shape (row count, variable count), as chunks of CSV."""
    for start in range(0, len(states), CSV_CHUNK_ROWS):
        characters = states[start : start + CSV_CHUNK_ROWS].repeat(2, axis=1) + ord("0")
        characters[:, 1::2] = ord(",")
        characters[:, -1] = ord("\n")
        yield characters.tobytes()


def _parse_evidence(text: str) -> list[tuple[str, int]]:
    """Return the variable and the bit of each assignment in `text`, the value of `--given`."""
    assignments = []
    for item in filter(str.strip, text.split(",")):
        name, _, value = map(str.strip, item.rpartition("="))
        if not name or value.lower() not in BIT_BY_TEXT:
            raise ArgumentTypeError(f"expected VARIABLE=0 or VARIABLE=1, got {item!r}")
        assignments.append((name, BIT_BY_TEXT[value.lower()]))
    return assignments


def _collect_evidence(arguments: Namespace) -> dict[str, int]:
    """Return the bits of all `--given` options, by variable. Raise if two of them conflict."""
    evidence: dict[str, int] = {}
    for name, bit in arguments.given or ():
        if evidence.setdefault(name, bit) != bit:
            raise make_error("bad-argument", f"variable {name} is given as both 0 and 1")
    return evidence


def _require_output_paths(output_paths: list[str | None], input_paths: list[str | None]) -> None:
    """Raise, before any long computation, unless each output is writable and distinct from other paths."""
    used_paths = {os.path.realpath(path) for path in input_paths if path}
    for path in filter(None, output_paths):
        if os.path.realpath(path) in used_paths:
            raise make_error("cannot-write", f"cannot write {path}: the command uses that file already")
        require_writable(path)
        used_paths.add(os.path.realpath(path))


def _summarize_model(model: psdd.Psdd) -> ReportFields:
    fields: ReportFields = {"variables": model.variables}
    if model.names:
        fields["names"] = list(model.names)
    fields["circuits"] = len(model.circuits)
    fields["elements"] = model.elements
    if model.learned:
        fields["learned"] = model.learned
    return fields


def _print_fields(fields: Mapping[str, object], output_format: str) -> None:
    if output_format == "json":
        write_json_lines([fields])
    else:
        texts = {name.replace("_", " "): format_value(value) for name, value in fields.items()}
        create_renderer(sys.stdout).write_fields(texts)
