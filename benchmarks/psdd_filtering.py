"""Measure the cost of a symbolic PSDD in the particle filter, with a noisy sensor on every bit.

python -m benchmarks.psdd_filtering MODEL...

Each cell is the compilation time plus the time per row and particle.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np

import planppl
from benchmarks.markdown import print_header, print_row
from benchmarks.psdd_data import CIRCUIT_SOURCE
from planppl import psdd

PROGRAM_TEMPLATE = """
PRIOR = load_psdd({path!r})

def model(rows):
    noise = {noise_expression}
    s:symbolic = sample(PRIOR)
    for row in rows:
        for i in range(len(s)):
            observe(Gaussian(1 if s[i] else 0, noise), row[i])
        {output_statement}
    return s
"""
SENSOR_SD = 2.0  # of the simulated rows; the programs' variance is 4, or has mean 4
MODEL_HELP = (
    f"a file that `load_psdd` reads: the output of `planppl psdd learn`, or one from\n{CIRCUIT_SOURCE}"
)


class FilterCase(NamedTuple):
    """Give the fields of `PROGRAM_TEMPLATE` and the size of the run."""

    noise_expression: str
    output_statement: str
    row_count: int
    particle_count: int


CASES = frozendict(
    {
        "result only": FilterCase("4.0", "pass", 10_000, 1),
        "yield each row": FilterCase("4.0", "yield s", 1_000, 1),
        "sampled noise": FilterCase("sample(Gamma(40, 10))", "pass", 100, 100),
    }
)


def time_case(path: Path, prior: psdd.Psdd, case: FilterCase) -> str:
    """Return the table cell of `case` for `prior`, the model in the file `path`."""
    rng = np.random.default_rng(0)
    rows = rng.normal(prior.sample(1, seed=0), SENSOR_SD, (case.row_count, prior.variables))
    source = PROGRAM_TEMPLATE.format(
        path=str(path.resolve()),
        noise_expression=case.noise_expression,
        output_statement=case.output_statement,
    )
    timing = planppl.loads(source).run(rows, particles=case.particle_count, seed=1).to_dict()["timing"]
    microseconds = 1e6 * timing["run_s"] / case.row_count / case.particle_count
    return f"{timing['compile_s']:.2f} s + {microseconds:.2f} µs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL", help=MODEL_HELP)
    paths = parser.parse_args().models
    for path in paths:
        if not path.is_file():
            parser.error(f"{path} is not a file; expected {MODEL_HELP}")
    print_header("Model", "Bits", "Elements", *CASES)
    for path in paths:
        prior = psdd.load(path)
        cells = [time_case(path, prior, case) for case in CASES.values()]
        print_row(path.name, prior.variables, f"{prior.elements:,}", *cells)


if __name__ == "__main__":
    main()
