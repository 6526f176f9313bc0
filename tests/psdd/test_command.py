"""The `planppl psdd` command."""

import gzip
import json
import math
import os
import subprocess
import sys

import pytest
from pytest import approx

from planppl.cli import main

ONE_OF_THREE = "p cnf 3 4\n1 2 3 0\n-1 -2 0\n-1 -3 0\n-2 -3 0\n"
ROWS = "1,0,0\n" * 5 + "0,1,0\n" * 2
EXPECTED_PROBABILITIES = [0.6, 0.28, 0.12]  # with a smoothing of 3
LEARN_ARGUMENTS = "learn rows.csv --constraint one.cnf --method bdd --smoothing 3 --out model"


@pytest.fixture
def run_psdd(tmp_path, monkeypatch, capsys):
    """Return a function that runs `planppl psdd` in `tmp_path`, and returns its output or error."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "one.cnf").write_text(ONE_OF_THREE)
    (tmp_path / "rows.csv").write_text("tea,coffee,=juice\n" + ROWS)

    def run_command(arguments, expected_status=0):
        assert main(["psdd", *arguments.split()]) == expected_status
        stdout, stderr = capsys.readouterr()
        if expected_status:
            return stderr
        return json.loads(stdout) if "--format json" in arguments else stdout

    return run_command


def test_learned_model_answers_each_command(run_psdd, tmp_path):
    assert "coffee" in run_psdd(LEARN_ARGUMENTS)
    info = run_psdd("info model --format json")
    assert (info["variables"], info["model_count"]) == (3, 3)
    assert info["entropy"] == approx(-sum(p * math.log(p) for p in EXPECTED_PROBABILITIES))
    assert run_psdd("query model --given Tea=0 --format json") == {
        "probability": approx(0.4),
        "log_probability": approx(math.log(0.4)),
        "marginals": approx([0, 0.7, 0.3]),
        "mpe": {"state": [0, 1, 0], "probability": approx(0.7), "exact": True},
    }
    assert "0.7" in run_psdd("query model --given 1=0")
    assert run_psdd("query model --given 1=1 --given 2=1 --format json")["probability"] == 0
    assert run_psdd("sample model --samples 2 --given 3=1") == "tea,coffee,'=juice\n0,0,1\n0,0,1\n"
    (tmp_path / "test.csv.gz").write_bytes(gzip.compress(b"1,0,0\r\n0,NA,\r\n"))
    assert run_psdd("eval model test.csv.gz --format json") == {
        "rows": 2,
        "mean_log_likelihood": approx(math.log(0.6 * 0.4) / 2),
        "impossible_rows": 0,
    }


@pytest.mark.parametrize(
    "text",
    [
        ",a,b,c\n0,1,0,0\n1,0,1,0\n2,1,0,0\n",
        '"","a","b","c"\n"1",1,0,0\n"2",0,1,0\n"3",1,0,0\n',
        ",0,1,2\n0,1,0,0\n1,0,1,0\n2,1,0,0\n",
        "1,0,0,\n0,1,0,\n1,0,0,\n",
        "1,0,0\n,,\n0,1,0\n1,0,0\n",
        "True False False\nFalse True False\nTrue False False\n",
    ],
)
def test_learn_accepts_tables_from_other_tools(run_psdd, tmp_path, text):
    (tmp_path / "rows.csv").write_text(text)
    run_psdd(LEARN_ARGUMENTS)
    assert run_psdd("query model --format json")["marginals"] == approx([1 / 2, 5 / 16, 3 / 16])


def test_vtree_option_learns_single_circuit(run_psdd, tmp_path):
    assert run_psdd("learn rows.csv --out m.psdd --vtree m.vtree --format json")["circuits"] == 1
    assert (tmp_path / "m.vtree").read_text().startswith("vtree 5")
    assert "JSON" in run_psdd("learn rows.csv --out m.psdd --circuits 2")


def test_learn_succeeds_under_address_space_limit(run_psdd):
    command = [sys.executable, "-m", "planppl", "psdd", "learn", "rows.csv", "--constraint", "one.cnf"]
    limited_command = ["sh", "-c", 'ulimit -v 4000000; exec "$@"', "sh", *command, "--threads", "1"]
    subprocess.run(
        limited_command, env={**os.environ, "OPENBLAS_NUM_THREADS": "1"}, capture_output=True, check=True
    )


@pytest.mark.parametrize("header", ["", "0,1,2\n", "1,2,3\n", "a,b,c\n"])
def test_eval_accepts_optional_header(run_psdd, tmp_path, header):
    (tmp_path / "test.csv").write_text(header + ROWS)
    assert run_psdd("eval one.cnf test.csv --format json")["rows"] == 7


def test_eval_counts_impossible_rows_separately(run_psdd, tmp_path):
    (tmp_path / "test.csv").write_text("1,0,0\n1,1,0\n")
    assert run_psdd("eval one.cnf test.csv --format json") == {
        "rows": 2,
        "mean_log_likelihood": None,
        "impossible_rows": 1,
        "mean_over_possible_rows": approx(-math.log(3)),
    }


def test_model_count_above_64_bits_is_exact(run_psdd, tmp_path):
    (tmp_path / "wide.cnf").write_text("p cnf 100 1\n1 2 0\n")
    assert run_psdd("info wide.cnf --format json")["model_count"] == 3 * 2**98


@pytest.mark.parametrize(
    ("rows", "location", "message"),
    [
        ("a,b,c\n1,0,0\n1,1,0\n", "rows.csv:3", "violates the constraint"),
        ("1,0,0\n0,2,0\n", "rows.csv:2", "a bit is 0 or 1"),
        ("1,0,0\n0,yes,0\n1,0,0\n", "rows.csv:2", "a bit is 0 or 1"),
        ("2,0,0\n0,1,0\n1,0,0\n", "rows.csv:1", "a bit is 0 or 1"),
        ("x,0,0\n0,1,0\n1,0,0\n", "rows.csv:1", "a bit is 0 or 1"),
        (ROWS + "0,1\n", "rows.csv:8", "2 cells"),
        ("1,0,0\n1,,1\n", "rows.csv:2", "for all values of its missing bits"),
        ("1,0,0\n,,\n1,1,0\n", "rows.csv:3", "row 3 violates"),
        pytest.param("0," * 10_000 + "1\n", "rows.csv", "limited to 10,000 variables", id="wide"),
        ("1,0\n", "one.cnf", "3 variables"),
        ("a,b,c\n", "rows.csv", "no rows"),
    ],
)
def test_invalid_row_error_has_location(run_psdd, tmp_path, rows, location, message):
    (tmp_path / "rows.csv").write_text(rows)
    error_report = run_psdd(LEARN_ARGUMENTS, expected_status=2)
    assert location in error_report and message in error_report
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("learn rows.csv --out rows.csv", "uses that file already"),
        ("learn rows.csv --out nowhere/model", "its directory does not exist"),
        ("query one.cnf --given 4=1", "numbered from 1 to 3"),
        ("query one.cnf --given 1=2", "VARIABLE=0"),
        ("query one.cnf --given 1=1,1=0", "both 0 and 1"),
        ("sample one.cnf --given 1=1,2=1", "probability zero"),
        ("sample one.cnf --samples 1e12", "`samples` must be"),
        ("info absent", "cannot read"),
    ],
)
def test_invalid_arguments_exit_with_message(run_psdd, arguments, message):
    assert message in run_psdd(arguments, expected_status=2)


def test_strudel_learns_from_rows_with_missing_bits(run_psdd, tmp_path):
    (tmp_path / "rows.csv").write_text("tea,coffee,juice\n" + "1,,\n" * 5 + "0,NA,0\n" * 2 + "0,0,1\n")
    options = "--method strudel --splits 3 --smoothing 1e-6 --out model.psdd --format json"
    assert run_psdd(f"learn rows.csv --constraint one.cnf {options}")["learned"]["method"] == "strudel"
    assert run_psdd("query model.psdd --format json")["marginals"] == approx([5 / 8, 2 / 8, 1 / 8], abs=1e-5)
