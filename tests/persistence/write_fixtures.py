"""Write the fixtures of the current format version. Run it once, just before that version is released.

python -m tests.persistence.write_fixtures
"""

import contextlib
import io
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from planppl.cli import main
from planppl.persistence.envelope import FORMAT_VERSION

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
OLD_ROW_COUNT = 12

# Fixtures of version 1 whose programs have the labels that version 2 names in another way.
INHERITED_FIXTURES = (
    "by_groups",
    "fused_loop",
    "masked_loop",
    "records_and_views",
    "refuted_psdd_check",
    "suspended_call",
    "tracker_history",
)

STATE_SPACE_TEMPLATE = """\
def model(rows):
    {parameter}
    x = sample(Gaussian(0, 1))
    for row in rows:
        x = sample({transition})
        observe({observation}, row.count)
        yield x
    return x
"""
CLOSURE = """\
def model(rows):
    totals = {"yes": 0, "no": 0}
    x = sample(Gaussian(0, 1))
    def add_offset(value):
        return value + x
    scale = lambda value: 2 * value
    previous_day = None
    for row in rows:
        totals["yes" if row.open else "no"] += 1
        gap = 1 if previous_day is None else (row.day - previous_day) / 86400
        previous_day = row.day
        observe(Gaussian(scale(add_offset(row.day.weekday)), gap), row.count)
    return x, totals
"""


class Fixture(NamedTuple):
    """A program with its rows. `save_options` are given only when the state is saved."""

    source: str
    old_rows: str
    new_rows: str
    options: tuple[str, ...] = ()
    save_options: tuple[str, ...] = ("--seed", "1")


def build_new_fixtures():
    """Return a fixture for each strategy of an adaptive stream, and one with closures and dates, by name."""
    counts = np.random.default_rng(0).poisson(2, 16)
    lines = [
        f"2024-03-{day:02},{count},{'yes' if day % 3 else 'no'}\n" for day, count in enumerate(counts, 1)
    ]
    rows = ["".join(["day,count,open\n", *part]) for part in (lines[:OLD_ROW_COUNT], lines[OLD_ROW_COUNT:])]
    flag = "is_fast:sample = sample(Bernoulli(0.5))"
    variants = {
        "window": ("pass", "Gaussian(x, 0.1)", "Poisson(exp(x))"),
        "parameters": ("noise = sample(InvGamma(3, 2))", "Gaussian(x, 0.1)", "Gaussian(x, noise)"),
        "particles": ("pass", "Poisson(abs(x) + 1)", "Gaussian(x, 2)"),
        "enumeration": (flag, "Gaussian(x, 1 if is_fast else 0.1)", "Gaussian(x, 1)"),
        "strata": (flag, "Gaussian(x, 1 if is_fast else 0.1)", "StudentT(4, x, 1)"),
    }
    sources = {
        name: STATE_SPACE_TEMPLATE.format(parameter=parameter, transition=transition, observation=observation)
        for name, (parameter, transition, observation) in variants.items()
    }
    return {
        name: Fixture(source, *rows) for name, source in (sources | {"closures_and_dates": CLOSURE}).items()
    }


def read_inherited_fixture(name):
    directory = FIXTURE_DIRECTORY / "version_1" / name
    saved_options = json.loads((directory / "saved.state").read_text())["content"]["options"]
    return Fixture(
        *((directory / file_name).read_text() for file_name in ("model.ppl", "old.csv", "new.csv")),
        tuple(json.loads((directory / "options.json").read_text())),
        ("--seed", str(saved_options["seed"]), "--particles", str(saved_options["particles"])),
    )


def run_command(*arguments):
    """Run planppl with `arguments` on model.ppl, and return its JSON output without its timing."""
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        assert main(["run", "model.ppl", "--format", "json", "--threads", "1", *arguments]) == 0
    return json.loads(
        stdout.getvalue(), object_hook=lambda fields: {key: fields[key] for key in fields if key != "timing"}
    )


def write_fixture(directory, fixture):
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    with contextlib.chdir(directory):
        for name, text in (
            ("model.ppl", fixture.source),
            ("old.csv", fixture.old_rows),
            ("new.csv", fixture.new_rows),
        ):
            Path(name).write_text(text)
        Path("options.json").write_text(json.dumps(fixture.options) + "\n")
        run_command(
            "--data", "old.csv", "--save-state", "state.json", *fixture.options, *fixture.save_options
        )
        output = run_command("--data", "new.csv", "--resume", "state.json", *fixture.options)
        Path("expected.json").write_text(json.dumps(output) + "\n")
        Path(".state.json.lock").unlink()


if __name__ == "__main__":
    fixtures = {name: read_inherited_fixture(name) for name in INHERITED_FIXTURES} | build_new_fixtures()
    for fixture_name, new_fixture in fixtures.items():
        write_fixture(FIXTURE_DIRECTORY.resolve() / f"version_{FORMAT_VERSION}" / fixture_name, new_fixture)
