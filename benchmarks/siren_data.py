"""Locate Siren's 11 benchmark programs, which are in `siren/`, and their third-party data, which is not."""

import argparse
from pathlib import Path

SIREN_DIRECTORY = Path(__file__).parent / "siren"
SIREN_PROGRAMS = frozendict({path.stem: path for path in sorted(SIREN_DIRECTORY.glob("models/*.ppl"))})
SIREN_DATA_HELP = (
    "a directory with NAME.csv for each program in benchmarks/siren/models/; the data is from\n"
    "https://github.com/psg-mit/siren at commit d3ca59c, and benchmarks/siren/README.md lists the columns"
)


def parse_siren_data_directory(text: str) -> Path:
    """Return `text` as an absolute path, or raise an argparse error if a program's data file is not there."""
    directory = Path(text).resolve()
    if missing_names := [name for name in SIREN_PROGRAMS if not (directory / f"{name}.csv").is_file()]:
        raise argparse.ArgumentTypeError(f"{text} has no {missing_names[0]}.csv; expected {SIREN_DATA_HELP}")
    return directory
