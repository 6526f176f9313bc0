"""`planppl run`, `simulate` and `tune`. Given 2, 4 and 6, the level has mean 3 and variance 1/4."""

import contextlib
import csv
import json
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from pytest import approx

from planppl.cli.options import parse_duration
from tests.cli.conftest import LEVEL

MEANS = [1, 2, 3]
with_file_and_stdin = pytest.mark.parametrize("data", ["y.csv", "-"])


def run_program(run_cli, data, options, program="level.ppl"):
    """Run `program` with one particle on y.csv, as the file or the standard input in `data`."""
    return run_cli(f"run {program} --data {data} --particles 1 {options}", Path("y.csv").read_text())


@with_file_and_stdin
def test_json_format_includes_forecast_and_quantiles(run_cli, data):
    status, stdout, stderr = run_program(run_cli, data, "--format json --forecast 1 --quantiles 0.5")
    summary = json.loads(stdout)
    assert (status, stderr) == (0, "")
    assert [tree["mean"] for tree in summary["yields"]] == approx([*MEANS, 3])
    assert (summary["result"]["sd"], summary["result"]["quantiles"]["0.5"]) == approx((0.5, 3))


@with_file_and_stdin
def test_jsonl_format_has_a_line_for_each_yield(run_cli, data):
    *yields, summary = map(json.loads, run_program(run_cli, data, "--format jsonl").stdout.splitlines())
    assert [tree["mean"] for tree in [*yields, summary["result"]]] == approx([*MEANS, 3])


@with_file_and_stdin
def test_csv_format_has_yields_result_and_evidence(run_cli, data):
    *rows, evidence = csv.DictReader(run_program(run_cli, data, "--format csv").stdout.splitlines())
    assert [row["part"] + row["step"] for row in rows] == ["yield0", "yield1", "yield2", "result"]
    assert [float(row["mean"]) for row in rows] == approx([*MEANS, 3])
    assert evidence["part"] == "log_evidence"


@with_file_and_stdin
def test_human_format_has_table_plan_and_fields(run_cli, data):
    rows = [line.split() for line in run_program(run_cli, data, "--explain").stdout.splitlines()]
    assert ["x[2]", "3", "0.5"] in rows and ["symbolic", "x"] in rows and ["exact", "yes"] in rows


@with_file_and_stdin
@pytest.mark.parametrize(
    ("cell", "expected_message"), [("1.O5", "1.O5"), ('"1,234"', "decimals or thousands")]
)
def test_bad_cell_error_names_its_line(run_cli, data, cell, expected_message):
    Path("y.csv").write_text(f"y\n2\n{cell}\n")
    status, _, stderr = run_program(run_cli, data, "")
    assert status == 2 and expected_message in stderr
    assert ("<stdin>:3" if data == "-" else "y.csv:3") in stderr


def test_arg_option_sets_a_model_argument(run_cli):
    Path("given.ppl").write_text(
        LEVEL.replace("data)", "data, prior)").replace("(0, 1)", "(prior[0], prior[1])")
    )
    summary = json.loads(run_program(run_cli, "y.csv", "--arg prior=[8,1] --format json", "given.ppl").stdout)
    assert summary["result"]["mean"] == approx(5)


def test_unsatisfiable_plan_prints_no_result(run_cli):
    status, stdout, stderr = run_program(run_cli, "y.csv", "--format json", "unsatisfiable.ppl")
    assert (status, stdout) == (1, "") and stderr.startswith("unsatisfiable.ppl:2:12: error: ")


@pytest.mark.parametrize(
    "options",
    [
        "--particles 0",
        "--particles 1.5",
        "--particles 1e30",
        "--seed -1",
        "--threads many",
        "--quantiles 5,95",
        "--resample-below nan",
        "--plan x",
        "--plan x=exact",
        "--plan nobody=sample",
        "--arg 3",
        "--arg a=[1,",
        "--arg nobody=1",
        "--scheduler somewhere",
        "--data - --by y --scheduler somewhere",
        "--data absent",
    ],
)
def test_invalid_option_exits_with_status_2(run_cli, options):
    status, stdout, stderr = run_cli(f"run level.ppl --data y.csv {options}")
    assert (status, stdout) == (2, "") and "error: " in stderr


def test_usage_errors_exit_with_2_and_help_with_0(run_cli):
    command_lines = "", "nonsense", "--help", "--version", "run --help"
    assert [run_cli(line).status for line in command_lines] == [2, 2, 0, 0, 0]


def test_parse_duration_converts_units_to_seconds():
    assert list(map(parse_duration, ["500ms", "3s", "2m", "1.5"])) == [0.5, 3, 120, 1.5]


@contextlib.contextmanager
def start_stream_process():
    """Provide a streaming `planppl run` process that has printed the yield of its first row."""
    command = [sys.executable, "-m", "planppl", "run", "level.ppl", "--data", "-", "--format", "jsonl"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, **pipes) as process:
        watchdog = threading.Timer(60, process.kill)
        watchdog.start()
        try:
            process.stdin.write(b"y\n2\n")
            assert json.loads(process.stdout.readline())["mean"] == approx(1)
            yield process
        finally:
            watchdog.cancel()
            process.kill()


def test_stream_prints_each_yield_and_exits_cleanly_on_ctrl_c():
    with start_stream_process() as process:
        process.stdin.write(b"4\n")
        assert json.loads(process.stdout.readline())["mean"] == approx(2)
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (130, b"")


def test_stream_exits_cleanly_when_stdout_is_closed():
    with start_stream_process() as process:
        process.stdout.close()
        process.stdin.write(b"4\n")
        assert (process.wait(), process.stderr.read()) == (0, b"")


def test_simulate_output_is_readable_by_run(run_cli):
    assert run_cli("simulate level.ppl --steps 5000 --seed 1 --out simulated.csv").status == 0
    header, *cells = Path("simulated.csv").read_text().split()
    result = json.loads(run_program(run_cli, "simulated.csv", "--format json").stdout)["result"]
    assert header == "y" and result == approx({"mean": sum(map(float, cells)) / 5001, "sd": 5001**-0.5})


def test_tune_prints_the_best_plan(run_cli):
    assert "--plan x=symbolic --particles 1" in run_cli("tune level.ppl --data y.csv --budget 5ms").stdout


def test_grouped_stream_saves_and_resumes(run_cli):
    Path("level.ppl").write_text(LEVEL.replace("for y", "for _, y"))
    line = "run level.ppl --data - --by k --save-state state --format "
    records = list(map(json.loads, run_cli(line + "jsonl", "k,y\n07,2\n7,4\n07,4\n").stdout.splitlines()))
    means = sorted((record["group"], record["yield"]["mean"]) for record in records[:3])
    assert means == [("07", 1), ("07", approx(2)), ("7", 2)]
    groups = json.loads(run_cli(line + "json --resume state", "y,k\n6,07\n").stdout)["groups"]
    assert {key: group["result"]["mean"] for key, group in groups.items()} == approx({"07": 3, "7": 2})
    assert [len(group["yields"]) for group in groups.values()] == [1, 0]


@pytest.mark.parametrize("options", ["", "--method importance", "--plan x=sample"])
def test_long_series_is_printed_completely_and_in_order(run_cli, options):
    program = LEVEL.replace("yield x", "yield y\n        if y % 7 == 0:\n            yield -y, 'a'")
    Path("level.ppl").write_text(program.replace("(x, 1), y", "(x, 1), None"))
    Path("y.csv").write_text("\n".join(["y", *map(str, range(9000))]))
    yields = json.loads(run_cli(f"run level.ppl --data y.csv --format json {options}").stdout)["yields"]
    expected = [*([y, -y] if y % 7 == 0 else [y]) for y in range(9000)]
    assert [(tree[0] if isinstance(tree, list) else tree)["mean"] for tree in yields] == expected
