"""The options that several commands share, and the parsers of option values.

An option is passed to the Python interface as the keyword of the same name.
"""

import ast
import contextlib
import math
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Mapping
from typing import Any

from planppl.data.options import INPUT_FORMATS, ReadOptions

ENGINE_CHOICES = ("ssi", "ds", "bp", "none")
PLAN_CHOICES = ("symbolic", "sample", "auto")
# A duration takes the first unit that is a suffix of it, so "ms" precedes "s".
SECONDS_PER_UNIT = frozendict({"ms": 0.001, "s": 1.0, "min": 60.0, "m": 60.0, "h": 3600.0, "": 1.0})

type Keywords = dict[str, Any]  # for `**`; argparse does not type its values


class _MergeDicts(Action):
    """Merges the dicts that are parsed from each occurrence of an option."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, values: object, option_string: str | None = None
    ) -> None:
        assert isinstance(values, dict)
        setattr(namespace, self.dest, (getattr(namespace, self.dest) or {}) | values)


def make_integer_parser(minimum: int) -> Callable[[str], int]:
    """Return a parser of 64-bit integers >= `minimum`, which also accepts the form `1e6`."""

    def parse_integer(text: str) -> int:
        with contextlib.suppress(ValueError, OverflowError):
            number = int(float(text)) if "e" in text else int(text)
            if minimum <= number < 2**63 and float(number) == float(text):
                return number
        raise ArgumentTypeError(f"expected an integer >= {minimum} and < 2**63, got {text!r}")

    return parse_integer


def parse_fraction(text: str) -> float:
    """Return `text` as a number from 0 to 1."""
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise ArgumentTypeError(f"expected a number from 0 to 1, got {text!r}")


def parse_fraction_list(text: str) -> list[float]:
    """Return the comma-separated numbers in `text`, each from 0 to 1."""
    return [parse_fraction(item) for item in text.split(",")]


def parse_duration(text: str) -> float:
    """Return `text`, a positive number with an optional unit, in seconds."""
    unit = next(unit for unit in SECONDS_PER_UNIT if text.endswith(unit))
    with contextlib.suppress(ValueError):
        seconds = float(text.removesuffix(unit)) * SECONDS_PER_UNIT[unit]
        if 0 < seconds < math.inf:
            return seconds
    raise ArgumentTypeError(f"expected a duration such as 500ms, 3s or 2m, got {text!r}")


def _parse_plan(text: str) -> dict[str, str]:
    plan = {}
    for item in filter(str.strip, text.split(",")):
        name, _, choice = map(str.strip, item.partition("="))
        if not name or choice not in PLAN_CHOICES:
            raise ArgumentTypeError(f"expected NAME=symbolic, NAME=sample or NAME=auto, got {item!r}")
        plan[name] = choice
    return plan


def format_plan(plan: Mapping[str, str]) -> str:
    """Return `plan` as the value of a `--plan` option."""
    return ",".join(f"{name}={choice}" for name, choice in plan.items())


def _parse_model_argument(text: str) -> dict[str, object]:
    """Parse NAME=VALUE. VALUE is a literal such as 3, [1, 2], None, inf or true, or else a string."""
    name, separator, value = map(str.strip, text.partition("="))
    if not (separator and name.isidentifier()):
        raise ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return {name: ast.literal_eval(value)}
    with contextlib.suppress(ValueError):
        return {name: float(value)}
    if value.startswith(("[", "(", "{")):
        raise ArgumentTypeError(f"expected a literal list, tuple or dict, got {value!r}")
    return {name: {"true": True, "false": False}.get(value, value)}


def _parse_list(text: str) -> list[str]:
    return text.split(",")


READ_OPTION_NAMES = ReadOptions._fields
SHARED_OPTIONS: frozendict[str, Keywords] = frozendict(
    model={"metavar": "NAME", "help": "the model function, if no `infer` names one (default: the last)"},
    engine={"choices": ENGINE_CHOICES, "help": "the symbolic engine (default: ssi)"},
    plan={
        "type": _parse_plan,
        "action": _MergeDicts,
        "metavar": "X=symbolic,Y=sample",
        "help": "override the annotations of these variables",
    },
    arg={
        "type": _parse_model_argument,
        "action": _MergeDicts,
        "metavar": "NAME=VALUE",
        "help": "set an argument of the model function; may be repeated",
    },
    data={"metavar": "FILE", "help": "the data file, which replaces the program's"},
    index={
        "metavar": "COLUMN",
        "help": "sort and label the rows by this column, or none (default: the first of dates)",
    },
    missing={
        "type": _parse_list,
        "action": "extend",
        "metavar": "A,B",
        "help": "further markers of a missing cell",
    },
    encoding={"metavar": "NAME", "help": "the encoding of the data, such as shift_jis"},
    date_format={"metavar": "FORMAT", "help": "the format of the data's dates, such as %%d/%%m/%%Y"},
    input_format={"choices": INPUT_FORMATS, "help": "the format of text data (default: by the file's name)"},
    particles={
        "type": make_integer_parser(1),
        "metavar": "N",
        "help": "the count of a plain particle filter (default: a method and a count that suit the model)",
    },
    seed={"type": make_integer_parser(0), "metavar": "S", "help": "the random seed, for a repeatable result"},
    threads={
        "type": make_integer_parser(1),
        "metavar": "T",
        "help": "the number of CPU cores to use (default: all)",
    },
)


def add_program_argument(parser: ArgumentParser) -> None:
    """Add the path of the program to `parser`, as the positional argument `file`."""
    parser.add_argument("file", metavar="FILE", help="the program")


def add_shared_options(parser: ArgumentParser, *names: str) -> None:
    """Add the `SHARED_OPTIONS` that have `names` to `parser`."""
    for name in names:
        parser.add_argument(f"--{name.replace('_', '-')}", **SHARED_OPTIONS[name])


def add_format_option(parser: ArgumentParser, *formats: str) -> None:
    """Add `--format` to `parser`, with the choices "human", which is the default, and `formats`."""
    parser.add_argument(
        "--format", choices=("human", *formats), default="human", help="the output format (default: human)"
    )


def extract_api_options(arguments: Namespace, *excluded_names: str) -> Keywords:
    """Return the `arguments` that are set, except `file`, `format` and `excluded_names`, as keywords."""
    return {
        name: value
        for name, value in vars(arguments).items()
        if value is not None and name not in ("file", "format", *excluded_names)
    }
