"""States of format version 2 must still resume, and give the recorded result."""

import contextlib

import pytest
from pytest import approx

from planppl.cli.output.writer import iterate_leaves
from tests.persistence.test_fixtures import approximate_floats, read_json
from tests.persistence.write_fixtures import FIXTURE_DIRECTORY, run_command

DIRECTORIES = sorted(path.parent for path in FIXTURE_DIRECTORY.glob("version_2/*/state.json"))
# In posterior sd. A later release may sample an adaptive stream in another way.
ADAPTIVE_TOLERANCE = 0.25


@pytest.mark.parametrize("directory", DIRECTORIES, ids=lambda directory: directory.name)
def test_state_resumes_to_the_recorded_result(directory):
    with contextlib.chdir(directory):
        output = run_command("--data", "new.csv", "--resume", "state.json", *read_json("options.json"))
        expected, saved_options = read_json("expected.json"), read_json("state.json")["content"]["options"]
    for group, recorded in expected.get("groups", {"": expected}).items():
        actual = output["groups"][group] if group else output
        values, recorded_values = ([summary["result"], summary["yields"]] for summary in (actual, recorded))
        if saved_options["particles"]:
            assert [values, actual["log_evidence"]] == approximate_floats(
                [recorded_values, recorded["log_evidence"]]
            )
            continue
        assert actual["log_evidence"] == approx(recorded["log_evidence"], abs=0.3)
        for (_, leaf, _), (_, recorded_leaf, _) in zip(
            iterate_leaves(values, ""), iterate_leaves(recorded_values, ""), strict=True
        ):
            assert leaf == approx(recorded_leaf, abs=ADAPTIVE_TOLERANCE * recorded_leaf["sd"])


def test_fixtures_have_every_strategy():
    filters = [
        *read_json(directory / "state.json")["content"]["filters"].values() for directory in DIRECTORIES
    ]
    kinds = {fields["strategy"]["kind"] for fields in filters if "strategy" in fields}
    assert kinds == {"window", "parameters", "particles"}
