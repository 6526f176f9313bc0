"""Files that a released planppl wrote must still load and produce the recorded numbers.

These tests use only the command line, so they do not depend on any internal name.
"""

import json
import math
import shutil
from pathlib import Path

import pytest
from scipy import stats

from planppl.cli import main

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
STATE_FIXTURES = sorted(path.parent for path in FIXTURE_DIRECTORY.glob("*/*/saved.state"))
PSDD_FIXTURE = FIXTURE_DIRECTORY / "version_1" / "psdd_ensemble"
PENDING_OPERATIONS_FIXTURE = FIXTURE_DIRECTORY / "version_1" / "pending_operations"

# The last bits of a result depend on the CPU's vector instructions.
RELATIVE_TOLERANCE = 1e-9
ABSOLUTE_TOLERANCE = 1e-12  # for results whose exact value is 0

# Keys of a run's output that may change between releases, or that the first release lacked.
UNSTABLE_KEYS = frozenset({"timing", "plan", "warnings", "effective_draws", "index"})

# By index in the result of `PENDING_OPERATIONS_FIXTURE`: the moments of the numbers that 0.1.0 estimated
# from 4,000 samples, and that have a closed form,
X, Z = stats.norm(0.5, 0.1), stats.gamma(20, scale=0.1)
EXP_X = stats.lognorm(0.1, scale=math.exp(0.5))
CLOSED_FORM_MOMENTS = {
    (1, 7): (-EXP_X.mean(), EXP_X.std()),
    **{
        (3, index): (stats.bernoulli.mean(probability), stats.bernoulli.std(probability))
        for index, probability in {0: 0.5, 1: X.cdf(0.6), 2: Z.sf(2), 3: Z.sf(1.5), 6: X.sf(0.4)}.items()
    },
}
# and the probabilities of the conditions with a rare outcome, which subset simulation estimates.
RARE_PROBABILITIES = {(2, 9): 1 - X.expect(Z.cdf), (3, 7): Z.cdf(1)}


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def approximate_floats(value):
    """Return the JSON data `value` with each float replaced by a `pytest.approx` of it."""
    if isinstance(value, dict):
        return {key: approximate_floats(child) for key, child in value.items()}
    if isinstance(value, list):
        return [approximate_floats(child) for child in value]
    if isinstance(value, float):
        return pytest.approx(value, rel=RELATIVE_TOLERANCE, abs=ABSOLUTE_TOLERANCE)
    return value


def select_stable_fields(output):
    """Return a run's `output` without `UNSTABLE_KEYS`, also within each group."""
    if "groups" in output:
        return {"groups": {name: select_stable_fields(group) for name, group in output["groups"].items()}}
    return {key: value for key, value in output.items() if key not in UNSTABLE_KEYS}


def remove_medians(value):
    """Return the JSON data `value` without the medians beside infinite moments, which 0.1.0 lacks."""
    if isinstance(value, dict):
        return {key: remove_medians(child) for key, child in value.items() if key != "median"}
    return [remove_medians(child) for child in value] if isinstance(value, list) else value


def assert_output_matches(output, expected_path):
    expected = select_stable_fields(read_json(expected_path))
    if read_json(expected_path) == read_json(PENDING_OPERATIONS_FIXTURE / expected_path):
        for (group, index), (mean, sd) in CLOSED_FORM_MOMENTS.items():
            expected["result"][group][index] = {"mean": mean, "sd": sd}
        for (group, index), probability in RARE_PROBABILITIES.items():
            tolerance = 0.3 * min(probability, 1 - probability)
            mean, sd = pytest.approx(probability, abs=tolerance), stats.bernoulli.std(probability)
            expected["result"][group][index] = {"mean": mean, "sd": pytest.approx(sd, rel=0.15)}
    assert remove_medians(select_stable_fields(output)) == approximate_floats(expected)


@pytest.fixture
def run_command(capsys):
    """Return a function that runs planppl with `arguments` and returns its parsed JSON output."""

    def run_command(*arguments):
        exit_status = main(list(arguments))
        stdout, stderr = capsys.readouterr()
        assert exit_status == 0, stdout + stderr
        return json.loads(stdout)

    return run_command


@pytest.fixture(params=STATE_FIXTURES, ids=lambda directory: f"{directory.parent.name}/{directory.name}")
def resume_state(request, tmp_path, monkeypatch, run_command):
    """Change to a copy of one fixture, and return a function that resumes `state_path` with its options."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "fixture"))
    options = read_json("options.json")

    def resume_state(state_path, *arguments):
        return run_command(
            "run", "model.ppl", "--resume", state_path, "--format", "json", *options, *arguments
        )

    return resume_state


def test_state_fixtures_are_discovered():
    assert sum(directory.parent.name == "version_1" for directory in STATE_FIXTURES) == 36


def test_resume_without_rows_matches_expected_output(resume_state):
    assert_output_matches(resume_state("saved.state"), "expected_without_rows.json")


def test_resume_with_new_rows_matches_expected_output(resume_state):
    assert_output_matches(resume_state("saved.state", "--data", "new.csv"), "expected.json")


@pytest.mark.subsampled(2)
def test_resaved_state_matches_expected_output(resume_state):
    resume_state("saved.state", "--save-state", "resaved.state")
    assert_output_matches(resume_state("resaved.state"), "expected_without_rows.json")
    assert_output_matches(resume_state("resaved.state", "--data", "new.csv"), "expected.json")


@pytest.mark.parametrize("expected_path", ["eval.json", "query.json", "info.json"])
def test_psdd_model_matches_expected_output(expected_path, monkeypatch, run_command):
    monkeypatch.chdir(PSDD_FIXTURE)
    output = run_command(*read_json("commands.json")[expected_path])
    assert output == approximate_floats(read_json(expected_path))
