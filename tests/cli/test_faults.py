"""`planppl run` on spreadsheet exports, and under bad rows, full disks, SIGKILL and Ctrl-C."""

import gzip
import io
import json
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx

from planppl.cli import main
from tests.cli.conftest import LEVEL

COMMAND = [sys.executable, "-m", "planppl"]
PLAIN_CSV = "day,y,note\n2024-01-01,1.5,é\n2024-01-02,,b\n2024-01-03,4.5,c\n"
CSV_VARIANTS = {
    "byte-order mark and Windows line ends": PLAIN_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "tabs": PLAIN_CSV.replace(",", "\t").encode(),
    "semicolons and decimal commas": PLAIN_CSV.replace(",", ";").replace(".", ",").encode("cp1252"),
    "spaces, quotes and capitals": PLAIN_CSV.replace(",", ", ")
    .replace("1.5", '"1.5"')
    .replace(" y", " Y")
    .encode(),
    "a title and blank rows": ("Flows at the weir\n\n" + PLAIN_CSV.replace("b\n", "b\n\n") + "\n").encode(),
    "#N/A and no last line end": PLAIN_CSV.replace(",,", ",#N/A,").strip().encode(),
    "gzip": gzip.compress(PLAIN_CSV.encode()),
    "UTF-16": PLAIN_CSV.encode("utf-16"),
}

requires_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


def run_on_bytes(content, data, capsys, monkeypatch):
    """Return the status, stdout and stderr of a run on `content`, as the file or the stdin in `data`."""
    Path("level.ppl").write_text(LEVEL + "infer(level, read_csv('absent.csv', columns=['y']))")
    Path("input").write_bytes(content)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    return main(["run", "level.ppl", "--data", data, "--format", "json"]), *capsys.readouterr()


@pytest.mark.parametrize("data", ["input", "-"])
@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_common_csv_variants_are_read(variant, data, capsys, monkeypatch):
    _, stdout, stderr = run_on_bytes(CSV_VARIANTS[variant], data, capsys, monkeypatch)
    if (variant, data) == ("UTF-16", "-"):
        assert not stdout and "save this file as CSV in UTF-8" in stderr
    else:
        assert not stderr
        assert [summary["mean"] for summary in json.loads(stdout)["yields"]] == approx([0.75, 0.75, 2])


@pytest.mark.parametrize("data", ["input", "-"])
def test_row_of_totals_is_rejected(data, capsys, monkeypatch):
    status, _, stderr = run_on_bytes((PLAIN_CSV + "Total,6,\n").encode(), data, capsys, monkeypatch)
    assert status == 2 and ":5: error: this row holds the total" in stderr
    assert run_on_bytes((PLAIN_CSV + "Total,7,\n").encode(), data, capsys, monkeypatch)[0] == 0


def test_bad_row_keeps_earlier_yields_of_a_stream(run_cli):
    status, stdout, stderr = run_cli("run level.ppl --data - --format jsonl", "y\n2\n4\nx\n6\n")
    assert status == 2 and "<stdin>:4" in stderr
    assert [json.loads(record)["mean"] for record in stdout.splitlines()] == approx([1, 2])


@pytest.mark.parametrize(("data", "name"), [("y.csv", "y.csv"), ("-", "<stdin>")])
def test_failed_group_sets_the_exit_status(run_cli, data, name):
    Path("level.ppl").write_text(LEVEL.replace("for y", "for _, y"))
    Path("y.csv").write_text('k,y\n"=a,""b",2\nb,x\n')
    status, stdout, stderr = run_cli(
        f"run level.ppl --data {data} --by k --format csv", Path("y.csv").read_text()
    )
    assert status == 2 and stderr.count(f"{name}:3: error: in group `b`") == 1
    assert '"\'=a,""b",result,,,1.0,' in stdout and "\nb,error," in stdout


@pytest.mark.parametrize(
    "command_line",
    [
        "run level.ppl --data y.csv --save-state old.svg",
        "run level.ppl --data y.csv --plot old.svg",
        "simulate level.ppl --out old.svg",
    ],
)
def test_full_disk_keeps_the_previous_file(run_cli, command_line):
    assert run_cli(command_line).status == 0
    Path("old.svg").write_text("old")
    original_paths = sorted(Path().iterdir())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        status, _, stderr = run_cli(command_line)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2 and "cannot write old.svg" in stderr
    assert Path("old.svg").read_text() == "old" and sorted(Path().iterdir()) == original_paths


def test_sigkill_during_a_save_keeps_the_previous_state(run_cli):
    run_cli("run level.ppl --data y.csv --save-state state")
    self_killing_script = (
        "import os, planppl.cli; os.fsync = lambda file: os.kill(os.getpid(), 9); planppl.cli.main()"
    )
    command_line = "run level.ppl --data y.csv --resume state --save-state state --allow-repeated-rows"
    assert subprocess.run([sys.executable, "-c", self_killing_script, *command_line.split()]).returncode == -9
    assert json.loads(run_cli(command_line + " --format json").stdout)["result"]["mean"] == approx(24 / 7)


def test_ctrl_c_saves_the_state_after_the_printed_rows(run_cli):
    Path("many.csv").write_text("y\n" + "2\n" * 3_000_000)
    command_line = "run level.ppl --data - --format jsonl --save-state state"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with (
        open("many.csv") as rows,
        subprocess.Popen([*COMMAND, *command_line.split()], stdin=rows, **pipes) as process,
    ):
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        row_count = len(process.stdout.readlines())  # the summary line offsets the yield read above
        assert f"after {row_count:,} rows" in process.stderr.read() and process.wait() == 130
    resumed = json.loads(run_cli("run level.ppl --data y.csv --resume state --format json").stdout)
    assert row_count < 3_000_000 and resumed["result"]["sd"] == approx((row_count + 4) ** -0.5)


def test_memory_check_uses_the_address_space_limit():
    command_line = f"ulimit -v 3000000; {' '.join(COMMAND)} run level.ppl --data y.csv --particles 1e8"
    completed = subprocess.run(["bash", "-c", command_line], capture_output=True, text=True)
    assert completed.returncode == 2 and re.search(r"and [012]\.\d GB is available", completed.stderr)


@requires_full_device
def test_unwritable_stderr_keeps_the_exit_status():
    with open("/dev/full", "w") as full_device:
        completed = subprocess.run(
            [*COMMAND, "run", "unsatisfiable.ppl", "--data", "y.csv"], stderr=full_device
        )
    assert completed.returncode == 1


@requires_full_device
def test_unwritable_stdout_prevents_the_save():
    command_line = "run level.ppl --data y.csv --save-state state"
    with open("/dev/full", "w") as full_device:
        assert subprocess.run([*COMMAND, *command_line.split()], stdout=full_device).returncode == 2
    assert not Path("state").exists()


@pytest.mark.parametrize(
    "command_line", ["run level.ppl --data y.csv --save-state ./y.csv", "simulate level.ppl --out level.ppl"]
)
def test_output_never_overwrites_an_input(run_cli, command_line):
    input_path = Path(command_line.split()[-1])
    original_text = input_path.read_text()
    assert "it is an input" in run_cli(command_line).stderr
    assert input_path.read_text() == original_text
