"""A saved state never loses or repeats rows: under concurrent runs, signals, bad rows and wrong options."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx

import planppl
from planppl.api.streaming import state_guard
from tests.cli.conftest import LEVEL

COMMAND = [sys.executable, "-m", "planppl", "run", "level.ppl", "--threads", "1"]
UPDATE_OPTIONS = "--resume state --save-state state"


def read_saved_rows(path="state"):
    """Return the number and the sum of the rows in a state of `LEVEL`, from its posterior."""
    result = planppl.loads(LEVEL).run(resume=path).result
    precision = result["sd"] ** -2
    return approx((precision - 1, result["mean"] * precision))


def start_live_stream(options, rows):
    """Return a process that has filtered `rows` from standard input, and waits for more."""
    process = subprocess.Popen(
        [*COMMAND, "--data", "-", "--format", "jsonl", *options.split()],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    print("y", *rows, sep="\n", file=process.stdin, flush=True)
    for _ in rows:
        process.stdout.readline()
    return process


@pytest.fixture
def saved_state(run_cli):
    """Save the rows 2, 4 and 6 to the file `state`, and return its content."""
    assert run_cli("run level.ppl --data y.csv --save-state state").status == 0
    return Path("state").read_bytes()


def test_concurrent_updates_keep_the_rows_of_both(saved_state, run_cli, monkeypatch):
    Path("new.csv").write_text("y\n100\n200\n")
    with start_live_stream(UPDATE_OPTIONS, [10, 20]) as first:
        with subprocess.Popen([*COMMAND, "--data", "new.csv", *UPDATE_OPTIONS.split()]) as second:
            monkeypatch.setattr(state_guard, "LOCK_TIMEOUT_SECONDS", 1.0)
            assert "[state-locked]" in run_cli(f"run level.ppl --data new.csv {UPDATE_OPTIONS}").stderr
            first.communicate()
        assert (first.returncode, second.returncode) == (0, 0)
    assert read_saved_rows() == (7, 342)


def test_stream_does_not_replace_a_state_that_another_has_updated(saved_state):
    first, second = (planppl.loads(LEVEL).stream(resume="state") for _ in range(2))
    first.step(10.0)
    second.step(20.0)
    for _ in range(2):
        first.save_state("state")
    with pytest.raises(planppl.Error, match="another run has saved state"):
        second.save_state("state")
    assert read_saved_rows() == (4, 22)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_signal_saves_the_rows_so_far(number):
    with start_live_stream("--save-state state", [1, 2, 3]) as process:
        if number == signal.SIGHUP:  # the terminal is gone
            process.stdout.close()
        process.send_signal(number)
        assert process.wait() == 128 + number
        if number == signal.SIGTERM:
            assert "SIGTERM ended the data: the saved state is that after 3 rows" in process.stderr.read()
    assert read_saved_rows() == (3, 6)


@pytest.mark.parametrize("data", ["longer.csv", "-"])
def test_repeated_rows_are_refused(saved_state, run_cli, data):
    text = "y\n2\n4\n6\n8\n"
    Path("longer.csv").write_text(text)
    command_line = f"run level.ppl --data {data} {UPDATE_OPTIONS}"
    status, _, stderr = run_cli(command_line, text)
    assert status == 2 and "drop the first 3 rows" in stderr and Path("state").read_bytes() == saved_state
    assert run_cli(command_line + " --allow-repeated-rows", text).status == 0
    assert read_saved_rows() == (7, 32)


def test_repeated_rows_are_found_in_any_batches_and_after_a_call_without_rows():
    model = planppl.loads(LEVEL.replace("for y in", "for y, _ in"))
    rows = [{"y": index % 7 or None, "tag": f"t{index % 3}"} for index in range(40)]
    model.run(rows, save_state="state")
    model.run(resume="state", save_state="state")
    stream = model.stream(resume="state")
    with pytest.raises(planppl.Error, match="drop the first 40 rows"):
        for row in rows:
            stream.step(dict(reversed(row.items())))
    with pytest.raises(planppl.Error, match="drop the first 40 rows"):
        stream.save_state("state")


@pytest.mark.parametrize("rows", [[0], [1, 1, 1]])
def test_rows_of_one_value_may_recur(rows):
    planppl.loads(LEVEL).run(rows, save_state="state")
    planppl.loads(LEVEL).run(rows, resume="state", save_state="state")
    assert read_saved_rows() == (2 * len(rows), 2 * sum(rows))


@pytest.mark.parametrize("data", ["new.csv", "-"])
@pytest.mark.parametrize("text", ["y\n8\n10\n12\n14\n", "y\n2\n"])
def test_forgotten_resume_keeps_the_state(saved_state, run_cli, data, text):
    Path("new.csv").write_text(text)
    command_line = f"run level.ppl --data {data} --save-state state"
    status, _, stderr = run_cli(command_line, text)
    assert status == 2 and "[state-exists]" in stderr and Path("state").read_bytes() == saved_state
    assert run_cli(command_line + " --overwrite", text).status == 0
    assert Path("state").read_bytes() != saved_state


def test_run_from_the_same_first_rows_replaces_the_state(saved_state):
    model = planppl.loads(LEVEL)
    model.run([8, 10], resume="state", save_state="state")
    model.run([2, 4, 6, 1], save_state="state")
    assert read_saved_rows() == (4, 13)


@pytest.mark.parametrize("bad_line", ["oops"])
def test_bad_row_saves_a_live_stream_but_not_a_file_run(saved_state, run_cli, bad_line):
    text = "y\n" + "".join(f"{row}\n" for row in range(200)) + f"{bad_line}\n5\n"
    Path("new.csv").write_text(text)
    assert run_cli(f"run level.ppl --data new.csv {UPDATE_OPTIONS}").status == 2
    assert Path("state").read_bytes() == saved_state
    status, stdout, stderr = run_cli(f"run level.ppl --data - --format jsonl {UPDATE_OPTIONS}", text)
    assert status == 2 and "<stdin>:202" in stderr and "after 203 rows in total [state-saved]" in stderr
    assert len(stdout.splitlines()) == 200 and read_saved_rows() == (203, 12 + sum(range(200)))
    corrected_text = text.replace(bad_line, "1")
    assert "drop the first 200" in run_cli(f"run level.ppl --data - {UPDATE_OPTIONS}", corrected_text).stderr


@pytest.mark.parametrize("data", ["y.csv", "-"])
def test_skipped_rows_are_reported_with_row_diagnostics(run_cli, data):
    text = "y\n2\noops\n4\n"
    Path("y.csv").write_text(text)
    options = "--on-error skip --row-diagnostics --format jsonl"
    status, stdout, stderr = run_cli(f"run level.ppl --data {data} {options}", text)
    first, second, summary = map(json.loads, stdout.splitlines())
    assert status == 0 and ":3: warning:" in stderr and summary["warnings"][0]["code"] == "skipped-row"
    assert second["yield"]["mean"] == approx(2) and (second["row"], second["ess"]) == (1, 1)
    assert first["log_likelihood"] + second["log_likelihood"] == approx(summary["log_evidence"])
