"""Compare the checker with planppl's forced runs, and with Siren's verdicts, on the plans of Siren's models.

python -m benchmarks.verdicts DATA_DIRECTORY [MODEL...]

A plan is *kept* if no run samples a `symbolic` variable.
The exit status is 1 if an accepted plan is violated.
"""

import argparse
import csv
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import planppl
from benchmarks.markdown import print_header, print_row
from benchmarks.siren_data import SIREN_DATA_HELP, SIREN_DIRECTORY, SIREN_PROGRAMS, parse_siren_data_directory

ENGINES = ("ssi", "ds", "bp")
PARTICLE_COUNT = 16
# Particles for a second run of a rejected plan that the first run kept: some violations are in a rare branch.
RETRY_PARTICLE_COUNT = 20_000


class PlanVerdict(NamedTuple):
    """Hold what the checkers and the runs of planppl and Siren say about one plan."""

    model: str
    engine: str
    plan: str
    is_accepted: bool
    is_kept: bool
    is_accepted_by_siren: bool
    is_kept_by_siren: bool

    @property
    def is_false_alarm(self) -> bool:
        return self.is_kept and not self.is_accepted

    @property
    def is_unsound(self) -> bool:
        return self.is_accepted and not self.is_kept


def evaluate_plan(data_directory: Path, row: dict[str, str]) -> PlanVerdict:
    """Check and run the plan in `row`, a row of plan_verdicts.csv."""
    name, engine = row["model"], row["engine"]
    model, data = planppl.load(SIREN_PROGRAMS[name]), data_directory / f"{name}.csv"
    plan = dict(pair.split("=") for pair in row["plan"].split(";"))

    def is_violated(particle_count: int) -> bool:
        options = {"particles": particle_count, "seed": 1, "threads": 1, "force": True}
        return bool(model.run(data, plan=plan, engine=engine, **options).to_dict()["violations"])

    is_accepted = bool(model.check(plan=plan, engine=engine).satisfiable)
    particle_counts = [PARTICLE_COUNT] if is_accepted else [PARTICLE_COUNT, RETRY_PARTICLE_COUNT]
    return PlanVerdict(
        name,
        engine,
        row["plan"],
        is_accepted,
        is_kept=not any(map(is_violated, particle_counts)),
        is_accepted_by_siren=row["peer_checker_accepts"] == "true",
        is_kept_by_siren=row["runtime_keeps_plan"] == "true",
    )


def print_counts(label: str, verdicts: list[PlanVerdict]) -> None:
    """Print a table row with the numbers of kept, accepted and falsely rejected plans for each engine."""
    cells = []
    for engine in ENGINES:
        engine_verdicts = [verdict for verdict in verdicts if verdict.engine == engine]
        kept_count = sum(verdict.is_kept for verdict in engine_verdicts)
        accepted_count = sum(verdict.is_accepted for verdict in engine_verdicts)
        false_alarm_count = sum(verdict.is_false_alarm for verdict in engine_verdicts)
        cells.append(f"{kept_count} / {accepted_count} / {false_alarm_count}")
    print_row(label, *cells)


DISCREPANCIES = frozendict(
    {
        "accepted but violated": lambda verdict: verdict.is_unsound,
        "kept but rejected": lambda verdict: verdict.is_false_alarm,
        "accepted only by Siren": lambda verdict: verdict.is_accepted_by_siren and not verdict.is_accepted,
        "kept only by Siren": lambda verdict: verdict.is_kept_by_siren and not verdict.is_kept,
    }
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=parse_siren_data_directory, help=SIREN_DATA_HELP)
    parser.add_argument("models", nargs="*", choices=SIREN_PROGRAMS, metavar="MODEL", help="default: all")
    parser.add_argument("--workers", type=int, help="processes; default: one per core")
    options = parser.parse_args()
    names = options.models or list(SIREN_PROGRAMS)
    with (SIREN_DIRECTORY / "plan_verdicts.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["model"] in names]
    with ProcessPoolExecutor(options.workers) as pool:
        verdicts = list(pool.map(partial(evaluate_plan, options.data_directory), rows))

    print_header(
        "Model", *(f"`{engine}`" for engine in ENGINES), title="Plans kept / accepted / false alarms"
    )
    for name in names:
        print_counts(name, [verdict for verdict in verdicts if verdict.model == name])
    print_counts("Total", verdicts)
    for label, predicate in DISCREPANCIES.items():
        matches = list(filter(predicate, verdicts))
        print(f"\n{len(matches)} {label}")
        for verdict in matches:
            print(f"  {verdict.model} {verdict.engine} {verdict.plan}")
    return 1 if any(verdict.is_unsound for verdict in verdicts) else 0


if __name__ == "__main__":
    sys.exit(main())
